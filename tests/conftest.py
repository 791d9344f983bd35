import gc

import hypothesis
import jax
import pytest

pytest_plugins = ["tests.no_gpu", "tests.thinning"]

# Tracing makes many small objects, and the default thresholds spend much of a run on them.
gc.set_threshold(100_000, 50, 100)

# The sharding tests need several devices. Everything else runs on the first.
jax.config.update("jax_num_cpu_devices", 8)

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.register_profile(
    "long", hypothesis.settings.get_profile("quick"), derandomize=False, max_examples=500
)
hypothesis.settings.register_profile(
    "few", hypothesis.settings.get_profile("quick"), max_examples=10
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _young_heap():
    """JAX's leak checker walks every object that is not frozen, many times over."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=["xla", "llvm"])
def backend(request):
    """Each CPU back end by name, so that a fallback cannot pass for it."""
    return request.param


@pytest.fixture(
    params=["xla", "llvm", pytest.param("triton_interpreter", marks=pytest.mark.triton)]
)
def any_backend(request):
    return request.param


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
