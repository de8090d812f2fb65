"""A loss behind a miner."""

from collections.abc import Callable
from typing import Any

from calibrax_fn._contract.types import (
    REFERENCE_KEYWORDS,
    Embeddings,
    Key,
    Labels,
    Where,
    typechecked,
)
from calibrax_fn.losses.calling import call_loss, split_key
from calibrax_fn.losses.traits import (
    Traits,
    bound_keywords,
    declares,
    takes_references,
    traits_of,
    unjitted,
    with_traits,
)
from calibrax_fn.miners.triplets import mine_batch_hard


@typechecked
def mined_loss(loss: Callable[..., Any], miner: Callable[..., Any]) -> Callable[..., Any]:
    """A loss that sees only what `miner` selects.

    The miner uses the loss's distance unless it was given one, and replaces the loss's `mining`.
    Pair losses read a triplet as the pairs `(a, p)` and `(a, n)`; losses over classes keep the rows
    that any triplet or pair names. Your own loss fits if it declares the keyword `mined`.

    >>> loss = cfn.mined_loss(cfn.triplet_margin_loss, cfn.mine_batch_hard)
    >>> emb, labels = jnp.array([[0.0], [2.0], [3.0], [9.0]]), jnp.array([0, 0, 1, 2])
    >>> float(loss(None, emb, labels, margin=0.5))
    0.75
    """
    miner = unjitted(miner)
    traits, given = traits_of(loss), bound_keywords(miner)
    if not traits.minable:
        raise ValueError(
            "This loss cannot be told what a miner selects: it, or a part of it, has no keyword "
            "`mined`. A loss that is already mined, or on a similarity matrix, has none."
        )
    follows = declares(miner, "distance") and "distance" not in given
    if follows and len(traits.distances) > 1:
        raise ValueError(
            f"The parts of this loss use different distances, {sorted(traits.distances)}. Give the "
            "miner one with `functools.partial(miner, distance=...)`, or mine each part alone."
        )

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
    ) -> Any:
        miner_key, loss_key = split_key(key, 2)
        distance = hyperparameters.get("distance", min(traits.distances, default=None))
        keywords: dict[str, Any] = {"distance": distance} if follows and distance else {}
        if where is not None:
            if not declares(miner, "where"):
                raise ValueError(
                    "This miner has no keyword `where`, so it cannot skip masked rows."
                )
            keywords["where"] = where
        keywords |= {k: v for k, v in hyperparameters.items() if k in REFERENCE_KEYWORDS}
        selection = miner(emb, labels, miner_key, **keywords)
        value, aux = call_loss(
            loss, params, emb, labels, loss_key, where, mined=selection, **hyperparameters
        )
        return (value, aux) if has_aux else value

    limit = None if getattr(miner, "func", None) is mine_batch_hard else given.get("max_positives")
    masks = traits.masks and declares(miner, "where")
    references = traits.references and takes_references(miner)
    return with_traits(mined, Traits(masks, False, references, traits.distances, True, limit))
