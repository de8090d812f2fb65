"""The same guarantees with every kind of PRNG key."""

import jax
import jax.numpy as jnp

from calibrax_fn._contract.types import Key, is_typed_key

_THREEFRY = "threefry2x32"


def mappable(key: Key) -> Key:
    """A key whose descendants give under `vmap` what each gives alone.

    Threefry keys do. Of a batch of `rbg` keys, `vmap` uses only the first.
    """
    typed = key if is_typed_key(key) else jax.random.wrap_key_data(jnp.asarray(key))
    if str(jax.random.key_impl(typed)) == _THREEFRY:
        return key
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl=_THREEFRY)
