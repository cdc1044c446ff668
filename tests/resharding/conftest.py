import pytest
from resharding.support import host_devices


@pytest.fixture(scope="module", autouse=True)
def many_devices():
    host_devices()
