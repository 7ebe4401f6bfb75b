import pytest

from backstay import Runtime


@pytest.fixture
def rt(store):
    with Runtime(store) as runtime:
        yield runtime
