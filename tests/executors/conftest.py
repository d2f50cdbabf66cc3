import sys

import pytest


@pytest.fixture(scope="session", autouse=True)
def skip_without_ray():
    if sys.version_info >= (3, 15):
        pytest.skip("Ray has no build for Python 3.15")
