"""A tiny model, and runs of it that several folders of tests look at."""

import pytest

from tests.support.runs import make_run
from tests.support.tiny import save_model


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), tie_word_embeddings=True)


@pytest.fixture(scope="session")
def lora_run(tmp_path_factory, llama):
    """Finished, with every step evaluated and kept. It overfits, so its last step is not its best."""
    settings = ["train.max_steps=4", "train.eval_every=1", "checkpoint.every_steps=1", "optimizer.lr=1e-2"]
    return make_run(tmp_path_factory.mktemp("lora"), llama, *settings, workers=2)


@pytest.fixture(scope="session")
def full_run(tmp_path_factory, llama):
    return make_run(tmp_path_factory.mktemp("full"), llama, "lora=null", "parallel.strategy=zero3", workers=2)


@pytest.fixture(scope="session")
def chat_run(tmp_path_factory, llama):
    """It has learned its four answers by heart. One depends on a system message, one has an added token."""
    pairs = [([], "a", "é 1"), ([], "bbb", "x<tag>\x1b[0m"), (["s"], "a", "sys"), ([], "cc", "three")]
    rows = [
        {
            "messages": [
                *({"role": "system", "content": text} for text in system),
                {"role": "user", "content": prompt},
                {"role": "assistant", "content": answer},
            ]
        }
        for system, prompt, answer in pairs
    ]
    unseen = {"messages": [{"role": "user", "content": "dd"}, {"role": "assistant", "content": "never"}]}
    settings = ["train.max_steps=80", "optimizer.lr=1e-2", "model.add_tokens=[<tag>]"]
    return make_run(tmp_path_factory.mktemp("chat"), llama, *settings, rows=rows, eval_rows=[*rows, unseen])
