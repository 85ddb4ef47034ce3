"""Products in 8 bits, emulated."""

import pytest
import torch
from torch import nn

from rayft.errors import ConfigError
from rayft.models.forward.fused.fp8 import hold_frozen
from rayft.models.forward.fused.projections import project
from tests.support.plain_loop import assert_same_steps, load_model, train_plainly, with_adapter
from tests.support.ranks import train_bare
from tests.support.tiny import checked_model, save_model, tiny_config, token_rows


def rounded(tensor, kind):
    scale = torch.finfo(kind).max / tensor.abs().max()
    return (tensor * scale).to(kind).float() / scale


@pytest.mark.parametrize("held", [False, True])
def test_products_are_those_of_operands_rounded_to_eight_bits(held):
    torch.manual_seed(0)
    layer, rows = nn.Linear(32, 48, bias=False), torch.randn(7, 32, requires_grad=True)
    grad = torch.randn(7, 48)
    weight = rounded(layer.weight, torch.float8_e4m3fn)
    assert list(map(len, hold_frozen([layer.requires_grad_(not held)]))) == [0] * held
    [output] = project([layer], rows, fp8=True)
    output.backward(grad)
    torch.testing.assert_close(output, rounded(rows, torch.float8_e4m3fn) @ weight.T)
    torch.testing.assert_close(rows.grad, rounded(grad, torch.float8_e5m2) @ weight)
    torch.testing.assert_close(layer.weight.grad, None if held else grad.T @ rows)


def test_a_run_follows_the_plain_loop_loosely_and_differs_from_bf16(tmp_path):
    folder, rows = save_model(tmp_path / "model", intermediate_size=48), token_rows(12)
    model, runs = with_adapter(load_model(folder), tmp_path / "adapter"), {}
    for name, precision, reshard in [("bf16", "bf16", True), ("fp8", "fp8", True), ("held", "fp8", False)]:
        settings = [f"model.precision={precision}", f"lora.init_from={tmp_path / 'adapter'}"]
        config = tiny_config(folder, tmp_path / name, *settings, f"parallel.reshard={reshard}")
        runs[name] = train_bare(config, rows, 2).steps
    assert_same_steps(runs["held"], runs["fp8"], 1e-6)
    assert_same_steps(runs["fp8"], train_plainly(model, rows, config), 3e-2, keys=("loss",))
    assert runs["fp8"][0]["loss"] != runs["bf16"][0]["loss"]


def test_what_cannot_run_in_fp8_is_refused_before_weights_load(llama, tmp_path):
    with pytest.raises(ConfigError, match="without DoRA"):
        checked_model(tiny_config(llama, tmp_path, "model.precision=fp8", "lora.dora=true"))
