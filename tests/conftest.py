import gc
import os
import re
from pathlib import Path

import jax
import pytest
from hypothesis import settings

# Most of the suite's time is compilation, and these flags halve it. To test the code that users
# get, as CI does too, set XLA_FLAGS to the empty string.
QUICK_COMPILATION = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    # The test workers already fill the cores, so splitting a program between threads only costs.
    " --xla_cpu_parallel_codegen_split_count=1"
)
if jax.__version__.startswith("0.10."):
    QUICK_COMPILATION += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", QUICK_COMPILATION)

# Tracing makes many objects that JAX's caches keep, and each full collection walks all of them.
gc.set_threshold(50_000, 20, 100)

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")

os.environ["MPLBACKEND"] = "Agg"

# What XLA's optimiser could break: the bits of a resumed run, kernels that rely on barriers, and
# arithmetic at its limits. Each file has a pattern for the names of such tests.
OPTIMISED = {
    "training/test_resume.py": "",
    "training/test_hosts.py": "",
    "training/test_epoch.py": "convolution|pooling",
    "losses/test_edge_cases.py": "",
}


@pytest.hookimpl(tryfirst=True)  # Before `-m` reads the marks.
def pytest_collection_modifyitems(items):
    for name, pattern in OPTIMISED.items():
        file = Path(__file__).parent / name
        if not (file.exists() and re.search(rf"def test\w*({pattern})", file.read_text("utf-8"))):
            raise pytest.UsageError(f"OPTIMISED in tests/conftest.py matches no test of {name}.")
        for item in items:
            if item.path == file and re.search(pattern, item.name):
                item.add_marker("optimised")


@pytest.fixture(scope="module")
def small_blocks():
    """Make a small batch take the path of a huge one: several blocks, each with its own product."""
    from calibrax_fn._blocked import blocks, matrices
    from calibrax_fn._losses.custom import cross_entropy

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "_BLOCK_SCORES", 1)
        patch.setattr(blocks, "_LEAST_ROWS", 4)
        patch.setattr(matrices, "_WHOLE_GRAM", 0)
        patch.setattr(matrices, "_LEAST_TO_FOLD", 2)
        # The grid's tables with one centre for each class stay whole.
        patch.setattr(cross_entropy, "_MOST_CENTRES_AT_ONCE", 16)
        jax.clear_caches()
        yield
    jax.clear_caches()


@pytest.fixture
def users_flags(monkeypatch):
    """New processes compile as they would for a user."""
    monkeypatch.delenv("XLA_FLAGS")


@pytest.fixture(scope="session")
def data_dir():
    folder = os.environ.get("CALIBRAX_FN_DATA")
    if not folder:
        pytest.skip("Set CALIBRAX_FN_DATA to the folder that holds omniglot/.")
    return Path(folder)


@pytest.fixture
def compilations():
    """A list that grows by one with each program that XLA compiles."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
