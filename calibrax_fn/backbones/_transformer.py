"""The transformer encoder that DINOv2 and BERT share."""

import functools
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from calibrax_fn.backbones._files import Take

Tokens: TypeAlias = Float[Array, "batch tokens dim"]
Mask: TypeAlias = Bool[Array, "batch tokens"] | None


class Encoder(NamedTuple):
    """What the weights do not say. With `norm_first`, LayerNorm comes before each branch."""

    heads: int
    epsilon: float
    norm_first: bool


def take_affine(take: Take, name: str) -> PyTree:
    """A LayerNorm, or a dense layer with its weight as `(inputs, outputs)`."""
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
    x: Tokens, weights: PyTree, mask: Mask, encoder: Encoder, keep: int | None = None
) -> Tokens:
    """Attention to the tokens in `mask`, then an MLP. Only the first `keep` tokens come out."""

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
    """With heads before tokens and the division last, it beats `jax.nn`'s attention on CPUs."""
    size = query.shape[-1] // heads
    q, k, v = (x.reshape(*x.shape[:2], heads, size).swapaxes(1, 2) for x in (query, key, value))
    scores = (q * size**-0.5) @ k.mT
    if mask is not None:
        scores = jnp.where(mask[:, None, None], scores, -jnp.inf)
    shares = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    return (shares @ v / shares.sum(-1, keepdims=True)).swapaxes(1, 2).reshape(query.shape)
