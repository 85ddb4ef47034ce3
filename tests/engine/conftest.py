import pytest

from tests.support.tiny import token_rows


@pytest.fixture
def rows():
    return token_rows(10)  # with batches of 4, each epoch ends on a short step
