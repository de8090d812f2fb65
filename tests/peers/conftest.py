import jax
import pytest


@pytest.fixture(autouse=True)
def standard_promotion():
    """The peers are not written for strict promotion."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
