import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def graph_mode():
    """Start every test in GRAPH_MODE, whatever the one before it set."""
    import mindspore as ms

    ms.set_context(mode=ms.GRAPH_MODE)
