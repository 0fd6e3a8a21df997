import gc
import shutil
import sys

import pytest
from hypothesis import HealthCheck, settings

from ms_optim import native

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """MindSpore collects garbage before each compile; spare it all that has been imported."""
    gc.freeze()


@pytest.fixture(autouse=True)
def graph_mode():
    """Start every test in GRAPH_MODE, whatever the one before it set."""
    import mindspore as ms

    ms.set_context(mode=ms.GRAPH_MODE)


@pytest.fixture(params=["native", "graph"])
def backend(request):
    """Each back end. The native one is skipped only where there is no compiler to build it."""
    if request.param == "native":
        request.getfixturevalue("library")
    return request.param


@pytest.fixture
def library():
    """The native library, with its settings restored afterwards."""
    if sys.platform != "linux" or not (native.library.PATH.exists() or shutil.which("g++")):
        pytest.skip("the native library needs Linux and a compiler")
    loaded = native.load()
    before = loaded.instructions, loaded.blas, loaded.panels, loaded.threads
    yield loaded
    for restore, value in zip(
        (loaded.use_instructions, loaded.use_blas, loaded.use_panels, loaded.use_threads), before
    ):
        restore(value)
    loaded.use_caches(*native.machine.cache_sizes())
