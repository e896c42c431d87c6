import pytest


@pytest.fixture
def seeds(request):
    return range(request.config.getoption("--port-seeds"))
