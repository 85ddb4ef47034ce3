import pytest

from tests.support.tiny import save_model, token_rows


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), tie_word_embeddings=True)


@pytest.fixture
def rows():
    return token_rows(10)  # with batches of 4, each epoch ends on a short step
