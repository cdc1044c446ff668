import pytest

from tilewright import layout


@pytest.fixture(autouse=True)
def first_thread():
    layout.set_global_thread_position(0, 0)
    yield
    layout.set_global_thread_position(0, 0)
