"""Enforcing annotations at run time, and explaining the usual mistakes in a sentence."""

import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar, cast

import numpy as np
from beartype import beartype
from beartype.door import is_bearable
from jaxtyping import TypeCheckError, jaxtyped

from calibrax_fn._contract.options import one_of

Function = TypeVar("Function", bound=Callable[..., Any])

_MATRICES = {"emb", "ref_emb", "query", "gallery", "a", "b", "similarity"}
_MADE_BY = {
    "Proxies": "init_proxies",
    "LinearHead": "init_linear_head",
    "LogitScale": "init_logit_scale",
    "Boundary": "init_boundary",
    "RunningHistogram": "init_running_histogram",
    "MemoryBank": "init_memory_bank",
    "Combined": "init_combined",
    "AdaFaceParams": "init_adaface",
    "Centers": "init_centers",
}


def typechecked(function: Function) -> Function:
    """Check the arguments and the result against the annotations, shapes included."""
    checked = jaxtyped(typechecker=beartype)(function)

    @functools.wraps(function)
    def public(*args: Any, **kwargs: Any) -> Any:
        try:
            return checked(*args, **kwargs)
        except TypeError:
            if (clearer := _explained(function, args, kwargs)) is None:
                raise
        raise clearer

    return cast(Function, public)


def unpacked_keywords(signature: inspect.Signature) -> dict[str, Any]:
    """The keywords that `**name: Unpack[Options]` stands for, with their annotations."""
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD and typing.get_args(parameter.annotation):
            return getattr(typing.get_args(parameter.annotation)[0], "__annotations__", {})
    return {}


def check_keywords(name: str, given: Mapping[str, Any], annotations: Mapping[str, Any]) -> None:
    """Check what was passed through `**keywords`, which beartype does not look into."""
    for keyword, value in given.items():
        if keyword not in annotations:
            raise TypeError(f"{name}() got an unexpected keyword argument {keyword!r}")
        if not is_bearable(value, annotations[keyword]):
            raise _remedy(name, keyword, value, annotations[keyword]) or TypeCheckError(
                f"`{keyword}` of `{name}` must be {annotations[keyword]}, with sizes that agree "
                f"with the other arguments, but is {_shown(value)}."
            )


def _explained(function: Callable[..., Any], args: Any, kwargs: Any) -> Exception | None:
    """A clearer error, if the first argument that is wrong is a usual mistake."""
    signature, name = inspect.signature(function), function.__name__
    if list(signature.parameters)[:2] in (["params", "emb"], ["params", "similarity"]):
        shifted = [getattr(x, "ndim", None) for x in args[:2]] in ([2, 1], [2, 2])
        if shifted or not (args or "params" in kwargs):
            wanted = _params_wanted(signature.parameters["params"].annotation)
            return TypeCheckError(f"`{name}` takes `params` before the data: pass {wanted}.")
    try:
        arguments = signature.bind(*args, **kwargs).arguments
    except TypeError:
        return None
    with jaxtyped("context"):  # pyright: ignore[reportGeneralTypeIssues]
        for keyword, value in arguments.items():
            parameter = signature.parameters[keyword]
            variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            annotation = parameter.annotation
            if not (variadic or annotation is parameter.empty or is_bearable(value, annotation)):
                return _remedy(name, keyword, value, annotation)
    return None


def _remedy(name: str, keyword: str, value: Any, annotation: Any) -> Exception | None:
    """What to do about an argument that does not fit its annotation."""
    kinds = (annotation, *typing.get_args(annotation))
    choices = [c for kind in kinds if typing.get_origin(kind) is Literal for c in kind.__args__]
    if choices and isinstance(value, str):
        try:
            one_of(*choices)(keyword, value)
        except ValueError as error:
            return error
    ndim, start = getattr(value, "ndim", None), f"`{keyword}` of `{name}` is {_shown(value)}, but"
    if keyword == "params":
        advice = f"must be {_params_wanted(annotation)}."
    elif getattr(annotation, "__name__", "") == "TrainState":
        advice = (
            "must be a `TrainState`. Make one from a model with `cfn.init_train_state`, or take "
            "the first of what `fit` returns: `state, history = cfn.fit(...)`."
        )
    elif keyword.endswith("labels") and ndim == 2:
        advice = (
            "must be one integer for each row. Use `labels.ravel()` for a column and "
            "`labels.argmax(1)` for one-hot labels. With multi-hot labels, call the loss's "
            "`..._from_similarity` form with the positives `labels @ labels.T > 0`."
        )
    elif keyword.endswith("labels") and not _holds_integers(value):
        advice = "must be an array of integers. `data.encode_labels` numbers names from 0."
    elif keyword in _MATRICES and ndim == 1:
        advice = f"must have a row for each example. For a single vector, pass `{keyword}[None]`."
    else:
        return None
    return TypeCheckError(f"{start} {advice}")


def _holds_integers(value: Any) -> bool:
    return isinstance(getattr(value, "dtype", None), np.dtype) and value.dtype.kind in "iu"


def _params_wanted(annotation: Any) -> str:
    if annotation is None:
        return "`None`, since this loss learns nothing"
    for kind in (annotation, *typing.get_args(annotation)):
        if maker := _MADE_BY.get(getattr(kind, "__name__", "")):
            return f"the `{kind.__name__}` from `cfn.{maker}`"
    return "the loss's parameters, or `None` if it learns nothing"


def _shown(value: Any) -> str:
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"an array of {value.dtype} with shape {value.shape}"
    return "`None`" if value is None else f"of type {type(value).__name__}"
