"""A run on a 4-bit base, after training."""

import pytest
import torch
from huggingface_hub import ModelCard

from rayft.export.exporting import export_run
from rayft.inference.generation import generate
from tests.engine.test_qlora import NF4, with_rounded_weights
from tests.inference.test_eval import losses_on_bare_ranks
from tests.support.plain_loop import load_model, mean_loss, summed_loss
from tests.support.runs import load_stock, make_run, stock_answer
from tests.support.tiny import save_model


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """The card's code loads it with bitsandbytes, whose AVX-512 kernel misreads rows of 32."""
    return save_model(tmp_path_factory.mktemp("llama"), tie_word_embeddings=True, hidden_size=64)


@pytest.fixture(scope="module")
def run(tmp_path_factory, llama):
    settings = [NF4, "lora.targets=[q_proj,down_proj]", "lora.train_modules=[o_proj]", "optimizer.lr=1e-2"]
    return make_run(tmp_path_factory.mktemp("qlora"), llama, *settings, workers=2)


@pytest.fixture(scope="module")
def base(llama):
    return with_rounded_weights(load_model(llama), ("lm_head", "o_proj"))


def test_the_merged_model_gives_the_logged_loss_and_the_runs_answers(run, base, tmp_path):
    export_run(run.path, tmp_path / "merged", merge=True)
    merged = load_stock(tmp_path / "merged")
    assert mean_loss(merged, run.eval_rows) == pytest.approx(run.eval_loss, rel=1e-5)
    found = generate(run.path, "hello", base=True, max_new_tokens=8)
    question = [{"role": "user", "content": "hello"}]
    assert found.answer == stock_answer(merged, run.model, question, 8)
    assert found.base_answer == stock_answer(base, run.model, question, 8)


def test_evaluation_gives_the_logged_loss_and_that_of_the_rounded_base(run, base):
    losses = losses_on_bare_ranks(run.path, 2)
    assert losses.trained["loss"] == pytest.approx(run.eval_loss, rel=1e-5)
    assert losses.base["loss"] == pytest.approx(mean_loss(base, run.eval_rows), rel=1e-5)


@torch.no_grad()
def test_the_cards_code_loads_the_adapter_onto_the_base_that_it_was_trained_on(run, monkeypatch):
    monkeypatch.chdir(run.path / "final")
    exec(ModelCard.load("README.md").text.split("```python")[1].split("```")[0], names := {})
    model = names["model"].train()  # in evaluation mode, bitsandbytes computes in bf16 on some CPUs
    sums, counts = zip(*(summed_loss(model, row) for row in run.eval_rows), strict=True)
    assert float(sum(sums)) / sum(counts) == pytest.approx(run.eval_loss, rel=1e-5)
