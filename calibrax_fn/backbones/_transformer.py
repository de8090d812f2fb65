"""The transformer encoder that DINOv2 and BERT share."""

import functools
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from calibrax_fn.backbones._files import TakeTensor

Tokens: TypeAlias = Float[Array, "batch tokens dim"]
Mask: TypeAlias = Bool[Array, "batch tokens"] | None


class EncoderConfig(NamedTuple):
    """Settings that the weights do not imply. `norm_first` selects pre-LayerNorm blocks."""

    heads: int
    epsilon: float
    norm_first: bool


def take_affine(take: TakeTensor, name: str) -> PyTree:
    """Take the parameters of a LayerNorm, or of a dense layer as `(inputs, outputs)`."""
    return {"weight": take(f"{name}.weight").T, "bias": take(f"{name}.bias")}


def dense(x: Tokens, weights: PyTree) -> Tokens:
    """`x @ weight + bias`."""
    return x @ weights["weight"] + weights["bias"][None, None]


def layer_norm(x: Tokens, weights: PyTree, epsilon: float) -> Tokens:
    """LayerNorm, with its moments in at least float32."""
    wide = x.astype(jnp.float32) if x.dtype.itemsize < 4 else x
    y = jax.nn.standardize(wide, variance=wide.var(-1, keepdims=True), epsilon=epsilon)
    return y.astype(x.dtype) * weights["weight"][None, None] + weights["bias"][None, None]


@functools.partial(jax.jit, static_argnames=("encoder", "keep"))
def encoder_layer(
    x: Tokens, weights: PyTree, mask: Mask, encoder: EncoderConfig, keep: int | None = None
) -> Tokens:
    """Attention over the tokens in `mask`, then an MLP. Returns only the first `keep` tokens."""

    def attention(x: Tokens) -> Tokens:
        query = dense(x[:, :keep], weights["query"])
        key, value = dense(x, weights["key"]), dense(x, weights["value"])
        return dense(_attend(query, key, value, mask, encoder.heads), weights["out"])

    def mlp(x: Tokens) -> Tokens:
        x = dense(x, weights["up"])
        # The exact GELU. `jax.nn.gelu` goes through `erfc`, which takes over twice as long.
        return dense(x * (0.5 + 0.5 * jax.lax.erf(x * 0.5**0.5)), weights["down"])

    for name, branch in (("attention", attention), ("mlp", mlp)):
        norm = functools.partial(
            layer_norm, weights=weights[f"{name}_norm"], epsilon=encoder.epsilon
        )
        if encoder.norm_first:
            x = x[:, :keep] + branch(norm(x)) * weights[f"{name}_scale"][None, None]
        else:
            x = norm(x[:, :keep] + branch(x))
    return x


def _attend(query: Tokens, key: Tokens, value: Tokens, mask: Mask, heads: int) -> Tokens:
    """Multi-head attention.

    Putting the heads before the tokens, and normalising last, is faster on a CPU than `jax.nn`'s.
    """
    size = query.shape[-1] // heads
    q, k, v = (x.reshape(*x.shape[:2], heads, size).swapaxes(1, 2) for x in (query, key, value))
    scores = (q * size**-0.5) @ k.mT
    if mask is not None:
        scores = jnp.where(mask[:, None, None], scores, -jnp.inf)
    unnormalised = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    return (
        (unnormalised @ v / unnormalised.sum(-1, keepdims=True)).swapaxes(1, 2).reshape(query.shape)
    )
