"""Making every kind of PRNG key safe to use under `vmap`."""

import jax
import jax.numpy as jnp

from calibrax_fn._contract.types import Key, is_typed_key

_THREEFRY = "threefry2x32"


def mappable(key: Key) -> Key:
    """A Threefry key: `key` itself if it is one, or else one derived from it.

    Keys split from it give the same numbers under `vmap` as one by one. That is not so for `rbg`
    keys, of which `vmap` uses only the first.
    """
    typed = key if is_typed_key(key) else jax.random.wrap_key_data(jnp.asarray(key))
    if str(jax.random.key_impl(typed)) == _THREEFRY:
        return key
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl=_THREEFRY)
