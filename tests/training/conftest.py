import jax
import pytest


@pytest.fixture(autouse=True)
def standard_promotion():
    """Equinox's layers and Optax's schedules mix integers with floats."""
    with jax.numpy_dtype_promotion("standard"):
        yield
