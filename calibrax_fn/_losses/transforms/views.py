"""Learning from pairs of embeddings that belong together, with no labels."""

from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from calibrax_fn._contract import options
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import Embeddings, Key, Labels, Scalar, Where
from calibrax_fn._losses.params.containers import LogitScale, table_sizes
from calibrax_fn._losses.params.marks import Frozen, without_marks
from calibrax_fn._losses.transforms.calling import call_loss, needs_references, split_key
from calibrax_fn._losses.transforms.memory_bank import banks_in
from calibrax_fn._losses.transforms.traits import Traits, declares, passes_options_on, traits_of


@typechecked
def two_view_loss(loss: Callable[..., Any]) -> Callable[..., Any]:
    """A loss on `emb = (first, second)`, two views of each example, pooled into one batch.

    With `labels=None` a row's only positive is its other view. Every other row of both views is a
    negative. `two_view_loss(ntxent_loss)` is SimCLR (Chen et al., ICML 2020).

    >>> simclr = cfn.two_view_loss(cfn.ntxent_loss)
    >>> round(float(simclr(None, (jnp.eye(2), jnp.eye(2)), None)), 4)
    0.2395
    """

    def pooled(params: Any, views: Any, labels: Any, key: Any, where: Where, **given: Any) -> Any:
        def twice(x: Any) -> Any:
            return (jnp if options.is_traced(x) else np).concatenate([x, x])

        mask = None if where is None else twice(where)
        value, aux = call_loss(
            loss, params, jnp.concatenate(views), twice(labels), key, mask, **given
        )
        return value.reshape(2, -1).sum(0) if value.ndim else value, aux

    return _on_two(pooled, traits_of(loss))


@typechecked
def two_tower_loss(loss: Callable[..., Any]) -> Callable[..., Any]:
    """A pair loss from each of `emb = (first, second)` to the other: the mean of both directions.

    Rows of one tower are never paired. With `labels=None` row `i` matches only row `i`. Around
    `siglip_loss` it is SigLIP, and around `learned_temperature(ntxent_loss)` CLIP (Radford et al.,
    ICML 2021).

    >>> towers = cfn.two_tower_loss(cfn.ntxent_loss)
    >>> round(float(towers(None, (jnp.eye(2), jnp.eye(2)), None)), 4)
    0.1269
    """
    needs_references(loss, "two_tower_loss")

    def across(params: Any, views: Any, labels: Any, key: Any, where: Where, **given: Any) -> Any:
        given |= {"ref_labels": labels, "ref_where": where}
        there, back = (
            call_loss(loss, params, a, labels, part_key, where, ref_emb=b, **given)
            for (a, b), part_key in zip((views, views[::-1]), split_key(key, 2), strict=True)
        )
        return jax.tree.map(_mean_of_directions, there, back)

    return _on_two(across, traits_of(loss))


def _mean_of_directions(there: Any, back: Any) -> Any:
    # A parameter that the loss only hands back must stay the very same, to count as unchanged.
    return there if there is back else (there + back) / 2


def _on_two(compute: Callable[..., Any], inner: Traits) -> Callable[..., Any]:
    @typechecked
    def on_two(
        params: Any,
        emb: tuple[Embeddings, Embeddings] | list[Embeddings],
        labels: Labels | None = None,
        key: Key | None = None,
        *,
        where: Where = None,
        has_aux: bool = False,
        **hyperparameters: Any,
    ) -> Annotated[Any, Traits(inner.masks, minable=False, references=False)]:
        if len(emb) != 2 or emb[0].shape != emb[1].shape:
            raise ValueError(
                f"`emb` must be two arrays of one shape, but is {[x.shape for x in emb]}."
            )
        if labels is None:
            if banks_in(params) or table_sizes(params):
                raise ValueError(
                    "A memory bank or a table of classes needs labels that mean the same in every "
                    "batch. Pass each example's index as its label."
                )
            labels = np.arange(len(emb[0]))
        result = compute(params, tuple(emb), labels, key, where, **hyperparameters)
        return result if has_aux else result[0]

    return on_two


@typechecked
def learned_temperature(
    loss: Callable[..., Any], *, max_scale: Scalar = 100.0
) -> Callable[..., Any]:
    """A loss whose temperature is `1 / min(exp(log_scale), max_scale)`, from `init_logit_scale`.

    The bias is not used, since a softmax cancels it. `aux` has the `"temperature"`.

    >>> clip = cfn.two_tower_loss(cfn.learned_temperature(cfn.ntxent_loss))
    >>> round(float(clip(cfn.init_logit_scale(2.0), (jnp.eye(2), jnp.eye(2)), None)), 4)
    0.1269
    """
    if not (declares(loss, "temperature") or passes_options_on(loss)):
        raise ValueError("`learned_temperature` needs a loss with the keyword `temperature`.")
    ceiling = options.positive("max_scale", max_scale)

    @typechecked
    def tempered(
        params: LogitScale | Frozen,
        emb: Any,
        labels: Any,
        key: Key | None = None,
        *,
        where: Where = None,
        has_aux: bool = False,
        **hyperparameters: Any,
    ) -> Annotated[Any, traits_of(loss)]:
        scale = without_marks(params)
        log_scale = scale.log_scale if scale.learnable else jax.lax.stop_gradient(scale.log_scale)
        chosen = {"temperature": 1 / jnp.minimum(jnp.exp(log_scale), ceiling)}
        value, aux = call_loss(loss, None, emb, labels, key, where, **chosen, **hyperparameters)
        return (value, aux | chosen) if has_aux else value

    return tempered
