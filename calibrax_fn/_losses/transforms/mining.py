"""A loss behind a miner."""

import functools
from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp

from calibrax_fn._contract.facts import Facts, attempt, traced_facts
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import REFERENCE_KEYWORDS, Embeddings, Key, Labels, Where
from calibrax_fn._losses.transforms.calling import call_loss, distance_argument, split_key
from calibrax_fn._losses.transforms.traits import (
    Traits,
    bound_keywords,
    declares,
    passes_options_on,
    takes_references,
    traits_of,
    unjitted,
)


@typechecked
def mined_loss(loss: Callable[..., Any], miner: Callable[..., Any]) -> Callable[..., Any]:
    """A loss that sees only what `miner` selects.

    The miner uses the loss's distance unless it was given one, and replaces the loss's `mining`.
    Pair losses read a triplet as the pairs `(a, p)` and `(a, n)`; losses over classes keep the rows
    that any triplet or pair names. Your own loss fits if it declares the keyword `mined`. A keyword
    `miner_<name>` in a call goes to the miner as `<name>`.

    >>> loss = cfn.mined_loss(cfn.triplet_margin_loss, cfn.mine_batch_hard)
    >>> emb, labels = jnp.array([[0.0], [2.0], [3.0], [9.0]]), jnp.array([0, 0, 1, 2])
    >>> float(loss(None, emb, labels, margin=0.5))
    0.75
    """
    loss, miner, inner = unjitted(loss), unjitted(miner), traits_of(loss)
    if not inner.minable:
        raise ValueError(
            "This loss cannot be told what a miner selects: it, or a part of it, has no keyword "
            "`mined`. A loss that is already mined, or on a similarity matrix, has none."
        )
    masks = inner.masks and declares(miner, "where")
    traits = Traits(masks, minable=False, references=inner.references and takes_references(miner))
    # Tracing takes longer than an eager call, so it is done once for each choice of `distance`.
    miner_options: dict[str | None, dict[str, str]] = {}

    @typechecked
    def mined(
        params: Any,
        emb: Embeddings,
        labels: Labels,
        key: Key | None = None,
        *,
        where: Where = None,
        has_aux: bool = False,
        **hyperparameters: Any,
    ) -> Annotated[Any, traits]:
        miner_key, loss_key = split_key(key, 2)
        keywords = {k: v for k, v in hyperparameters.items() if k in REFERENCE_KEYWORDS}
        for name in [name for name in hyperparameters if name.startswith("miner_")]:
            keywords[name.removeprefix("miner_")] = hyperparameters.pop(name)
        if where is not None:
            if not declares(miner, "where"):
                raise ValueError(
                    "This miner has no keyword `where`, so it cannot skip masked rows."
                )
            keywords["where"] = where
        mine = functools.partial(miner, emb, labels, miner_key, **keywords)
        score = functools.partial(
            call_loss, loss, params, emb, labels, loss_key, where, **hyperparameters
        )
        asked = hyperparameters.get("distance")
        found = {} if "distance" in keywords else miner_options.get(asked)
        if found is None:
            named = asked or distance_argument(loss)
            found = _options_for(miner, mine, score, named)
        value, aux = score(mined=mine(**found))
        # Only a call that has worked can be trusted to have shown the distance.
        if "distance" not in keywords:
            miner_options[asked] = found
        return (value, aux) if has_aux else value

    return mined


def _options_for(
    miner: Callable[..., Any],
    mine: Callable[..., Any],
    score: Callable[..., Any],
    named: str | None,
) -> dict[str, str]:
    """The loss's distance as an option of the miner, if that takes one and has none yet."""

    def selection(**options: str) -> Any:
        return jax.eval_shape(functools.partial(mine, **options))

    takes_one = declares(miner, "distance") or passes_options_on(miner)
    if not takes_one or "distance" in bound_keywords(miner):
        return {}
    shapes = attempt(lambda: selection(distance="l2"))
    if shapes is None and (attempt(selection) or not declares(miner, "distance")):
        return {}  # A wrapper that sets the distance itself, or is around a miner that has none.

    def stand_in() -> Any:
        return score(mined=jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes))[0]

    facts = attempt(lambda: traced_facts(stand_in)) or [{"distance_argument": named}]
    distances = _distances(facts)
    if len(distances) > 1:
        raise ValueError(
            f"The parts of this loss use different distances, {sorted(distances)}. Give the "
            "miner one with `functools.partial(miner, distance=...)`, or mine each part alone."
        )
    return {"distance": distances.pop()} if distances else {}


def _distances(facts: Facts) -> set[str]:
    """For each part, what the built-in losses in it measure with, or else its own `distance`."""
    distances, in_part = set(), set()
    for fact in facts:
        if fact.get("mined"):
            in_part.add(fact["distance"])
        elif "distance_argument" in fact:
            distances |= in_part or {fact["distance_argument"]}
            in_part = set()
    return distances - {None}
