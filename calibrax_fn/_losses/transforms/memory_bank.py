"""Pairing each batch with the embeddings of recent ones."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Integer

from calibrax_fn._contract import options
from calibrax_fn._contract.labels import fits_jax
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import Embeddings, Key, Labels, Size, Where
from calibrax_fn._geometry.vectors import kept_rows
from calibrax_fn._losses.params.marks import NEW_PARAMS, Frozen, renewed, state_field, without_marks
from calibrax_fn._losses.transforms.calling import call_loss, needs_references
from calibrax_fn._losses.transforms.traits import Traits


class MemoryBank(eqx.Module):
    """A ring of past embeddings, with the parameters of the loss that reads it.

    Attributes:
        params: The inner loss's parameters.
        labels, filled, embeddings: One entry per slot.
        next_slot: The oldest slot, which is overwritten next.
        batches: How many batches it has seen.
    """

    params: Any
    labels: Integer[Array, "slots"] = state_field()
    filled: Bool[Array, "slots"] = state_field()
    next_slot: Integer[Array, ""] = state_field()
    batches: Integer[Array, ""] = state_field()
    embeddings: Float[Array, "slots dim"] = state_field()


@typechecked
def init_memory_bank(size: Size, embedding_dim: Size, params: Any = None) -> MemoryBank:
    """An empty bank for `memory_bank_loss`, around the inner loss's `params`.

    >>> cfn.init_memory_bank(4096, 128).embeddings.shape
    (4096, 128)
    """
    slots, dim = options.size("size", size), options.size("embedding_dim", embedding_dim)
    return MemoryBank(
        params,
        labels=jnp.zeros(slots, int),
        filled=jnp.zeros(slots, bool),
        next_slot=jnp.zeros((), int),
        batches=jnp.zeros((), int),
        embeddings=jnp.zeros((slots, dim)),
    )


@typechecked
def memory_bank_loss(loss: Callable[..., Any], *, warmup: Size = 0) -> Callable[..., Any]:
    """A pair loss whose rows are paired with their own batch and with a `MemoryBank`.

    No row is paired with itself or with an empty slot, and no gradient flows into the bank. With
    `has_aux=True` the bank comes back in `aux["params"]` with the batch added; the trainer carries
    it on. For the first `warmup` batches, while embeddings change too fast to keep, it stays empty.
    Wang et al., "Cross-Batch Memory for Embedding Learning", CVPR 2020.

    >>> loss, bank = cfn.memory_bank_loss(cfn.contrastive_loss), cfn.init_memory_bank(8, 1)
    >>> _, aux = loss(bank, jnp.array([[0.0]]), jnp.array([7]), has_aux=True)
    >>> float(loss(aux["params"], jnp.array([[3.0]]), jnp.array([7])))
    9.0
    """
    needs_references(loss, "memory_bank_loss")
    waiting = options.at_least(0)("warmup", warmup)

    @typechecked
    def banked(
        params: MemoryBank | Frozen,
        emb: Embeddings,
        labels: Labels,
        key: Key | None = None,
        *,
        where: Where = None,
        has_aux: bool = False,
        **hyperparameters: Any,
    ) -> Annotated[Any, Traits(masks=True, minable=False, references=False)]:
        bank = without_marks(params)
        if emb.shape[1] != bank.embeddings.shape[1]:
            width = bank.embeddings.shape[1]
            raise ValueError(f"`emb` has {emb.shape[1]} dimensions, but the bank has {width}.")
        if not fits_jax(labels):
            raise ValueError("A memory bank cannot hold labels beyond 32 bits: number them from 0.")
        kept = jnp.ones(len(emb), bool) if where is None else jnp.asarray(where)
        points, classes = kept_rows(emb, kept), jnp.asarray(labels).astype(bank.labels.dtype)
        stored = jax.lax.stop_gradient(bank.embeddings).astype(points.dtype)
        reference = {
            "ref_emb": jnp.concatenate([points, stored]),
            "ref_labels": jnp.concatenate([classes, bank.labels]),
            "ref_where": jnp.concatenate([kept, bank.filled]),
            "ref_self": jnp.arange(len(emb)),
        }
        value, aux = call_loss(
            loss, bank.params, points, classes, key, where, **reference, **hyperparameters
        )
        if not has_aux:
            return value
        bank = dataclasses.replace(bank, params=aux.get(NEW_PARAMS, bank.params))
        new = _remember(
            bank, jax.lax.stop_gradient(points), classes, kept & (bank.batches >= waiting)
        )
        return value, aux | {NEW_PARAMS: renewed(params, new)}

    return banked


def _remember(
    bank: MemoryBank, emb: Float[Array, "batch dim"], labels: Labels, kept: Bool[Array, "batch"]
) -> MemoryBank:
    size, ordinal, count = len(bank.labels), jnp.cumsum(kept) - 1, kept.sum()
    # If the batch is larger than the bank, only its last rows are kept: no slot is written twice.
    slots = jnp.where(kept & (ordinal >= count - size), (bank.next_slot + ordinal) % size, size)
    return MemoryBank(
        bank.params,
        embeddings=bank.embeddings.at[slots].set(emb.astype(bank.embeddings.dtype), mode="drop"),
        labels=bank.labels.at[slots].set(labels, mode="drop"),
        filled=bank.filled.at[slots].set(True, mode="drop"),
        next_slot=(bank.next_slot + count) % size,
        batches=bank.batches + 1,
    )


def banks_in(params: Any) -> list[MemoryBank]:
    """Every bank in a loss's parameters."""

    def is_bank(node: Any) -> bool:
        return isinstance(node, MemoryBank)

    return list(filter(is_bank, jax.tree.leaves(params, is_leaf=is_bank)))
