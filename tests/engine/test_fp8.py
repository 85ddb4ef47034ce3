"""Products in 8 bits, by torchao's emulation."""

import importlib
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from rayft.errors import ConfigError, SetupError
from rayft.models.forward.fused.projections import project
from tests.support.plain_loop import assert_same_steps, load_model, train_plainly, with_adapter
from tests.support.ranks import on_ranks, run_engine, train_bare
from tests.support.tiny import checked_model, save_model, tiny_config, token_rows


def import_torchao():
    """From where `make test` puts it. Only in a rank's process, so that no other test sees it."""
    sys.path.append(str(Path(sys.prefix) / "fp8"))
    importlib.import_module("torchao")


def rounded(tensor, kind):
    scale = torch.finfo(kind).max / tensor.abs().max()
    return (tensor * scale).to(kind).float() / scale


def check_products(_):
    import_torchao()
    torch.manual_seed(0)
    layer, rows = nn.Linear(32, 48, bias=False), torch.randn(7, 32, requires_grad=True)
    grad = torch.randn(7, 48)
    [output] = project([layer], rows, fp8=True)
    output.backward(grad)
    weight = rounded(layer.weight, torch.float8_e4m3fn)
    torch.testing.assert_close(output, rounded(rows, torch.float8_e4m3fn) @ weight.T)
    torch.testing.assert_close(rows.grad, rounded(grad, torch.float8_e5m2) @ weight)
    torch.testing.assert_close(layer.weight.grad, grad.T @ rows)


def test_products_are_those_of_operands_rounded_to_eight_bits():
    on_ranks(1, check_products)


def run_with_torchao(send, job, feed):
    import_torchao()
    return run_engine(send, job, feed)


def test_a_run_follows_the_plain_loop_loosely_and_differs_from_bf16(tmp_path):
    folder, rows = save_model(tmp_path / "model", intermediate_size=48), token_rows(12)
    model, runs = with_adapter(load_model(folder), tmp_path / "adapter"), {}
    for precision, function in (("bf16", run_engine), ("fp8", run_with_torchao)):
        settings = [f"model.precision={precision}", f"lora.init_from={tmp_path / 'adapter'}"]
        config = tiny_config(folder, tmp_path / precision, *settings)
        runs[precision] = train_bare(config, rows, 2, function=function).steps
    assert_same_steps(runs["fp8"], train_plainly(model, rows, config), 3e-2, keys=("loss",))
    assert runs["fp8"][0]["loss"] != runs["bf16"][0]["loss"]


def test_what_cannot_run_in_fp8_is_refused_before_weights_load(llama, tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match="without DoRA"):
        checked_model(tiny_config(llama, tmp_path, "model.precision=fp8", "lora.dora=true"))
    monkeypatch.setitem(sys.modules, "torchao", None)
    with pytest.raises(SetupError, match="pip install 'torchao"):
        checked_model(tiny_config(llama, tmp_path, "model.precision=fp8"))
