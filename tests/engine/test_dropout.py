"""Adapters' dropout follows from the seed, the step, the example and the layer, so no layout changes it."""

import functools
import hashlib
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from rayft.models.forward.dropout import Masks, token_keys
from tests.support import plain_loop
from tests.support.plain_loop import assert_same_steps, load_model, train_plainly, with_adapter
from tests.support.ranks import on_ranks, train_bare
from tests.support.tiny import save_model, tiny_config, token_rows

RATE, BATCH = 0.3, 4


def words(text, count):
    return np.frombuffer(hashlib.shake_128(text.encode()).digest(4 * count), "<u4").astype(object)


def written_out(example, layer, length, width):
    """The stored definition, in Python's unbounded integers."""
    factors, offsets = words(example, 2 * length).reshape(-1, 2).T
    draws = ((factors | 1)[:, None] * words(layer, width) + offsets[:, None] + 2**31) % 2**32
    return torch.tensor((draws >= int(RATE * 2**32)).astype(bool))


def drop_as_defined(model, monkeypatch):
    """Makes the plain loop's stock layers use those masks."""
    seen, summed_loss = [], plain_loop.summed_loss
    monkeypatch.setattr(plain_loop, "summed_loss", lambda *both: seen.append(0) or summed_loss(*both))

    def dropped(name, rows):
        step, position = divmod(len(seen) - 1, BATCH)
        return rows * written_out(f"0/{step + 1}/{position}", name, *rows.shape[1:]) / (1 - RATE)

    for name, layer in model.base_model.model.named_modules():
        if hasattr(layer, "lora_dropout"):
            layer.lora_dropout["default"].forward = functools.partial(dropped, name)


@pytest.mark.parametrize(
    ("family", "first", "second"),
    [
        ("llama", ["parallel.reshard=false"], ["parallel.strategy=zero3", "parallel.micro_batch_tokens=1"]),
        ("bloom", [], ["parallel.activation_checkpointing=true"]),
    ],
)
@pytest.mark.slow
def test_a_run_that_changes_its_layout_equals_the_plain_loop(tmp_path, monkeypatch, family, first, second):
    folder, rows = save_model(tmp_path / "model", family), token_rows(3 * BATCH)
    model = with_adapter(load_model(folder), tmp_path / "adapter", r=2, lora_dropout=RATE)
    settings = [f"lora.init_from={tmp_path / 'adapter'}", "lora.r=2", f"lora.dropout={RATE}"]
    steps = train_bare(
        tiny_config(folder, tmp_path, *settings, *first, "train.stop_after_step=1"), rows
    ).steps
    config = tiny_config(folder, tmp_path, *settings, *second)
    steps += (run := train_bare(config, rows, 2)).steps
    assert run.plan.fused_blocks == (family == "llama"), run.notices
    drop_as_defined(model, monkeypatch)
    assert_same_steps(steps, train_plainly(model, rows, config))


def masks_for(tokens, width, layers):
    columns = torch.from_numpy(token_keys(["columns"], [layers * width])[:, 1].copy()).view(layers, width)
    return Masks(torch.from_numpy(token_keys(["tokens"], [tokens])), columns, RATE)


def test_masks_drop_the_stated_share_and_are_unrelated_between_tokens_columns_and_layers():
    size, masks = 1024, masks_for(1024, 1024, 2)
    first, second = (masks.applied(torch.ones(size, size), layer) for layer in range(2))
    assert first.mean() == pytest.approx(1 - RATE, abs=0.002)
    for lines in (torch.cat([first, second]), torch.cat([first.T, second.T])):
        related = torch.corrcoef(lines).fill_diagonal_(0) * size**0.5  # standard normal, if independent
        assert related.std() == pytest.approx(1, abs=0.02)
        assert related.abs().max() < 6


def kernels_against_autograd(_):
    """In Triton's interpreter, from where `make test` puts it. Only a rank's process may see it."""
    os.environ["TRITON_INTERPRET"] = "1"
    sys.path.append(str(Path(sys.prefix) / "triton"))
    from rayft.models.forward.gpu import dropout_kernels as kernels

    torch.manual_seed(0)
    for tokens, width, layers, rank in [(70, 100, 3, 5), (1100, 64, 1, 32)]:
        masks = masks_for(tokens, width, layers)
        shapes = (tokens, width), (layers * rank, width), (tokens, layers * rank)
        rows, a, grad = (torch.randn(shape).half() for shape in shapes)
        exact = [rows.double().requires_grad_(), a.double().requires_grad_()]
        low = torch.cat(
            [masks.applied(exact[0], at) @ one.T for at, one in enumerate(exact[1].chunk(layers))], 1
        )
        expected = [low, *torch.autograd.grad(low, exact, grad.double())]
        found = (
            kernels.low(rows, a, masks),
            kernels.rows_gradient(grad, a, masks),
            kernels.a_gradient(grad, rows, masks),
        )
        torch.testing.assert_close(list(found), [one.half() for one in expected], rtol=1e-3, atol=1e-3)


def test_the_gpu_kernels_give_autograds_products():
    on_ranks(1, kernels_against_autograd)


NOISY = {"gpt2": {}, "mixtral": {"num_local_experts": 3, "router_jitter_noise": 0.2}}


@pytest.mark.parametrize("kind", NOISY)
def test_a_models_own_noise_is_off_unless_it_is_asked_for(kind, rows, tmp_path):
    folder = save_model(tmp_path / "model", kind, **NOISY[kind])
    quiet, settings = load_model(folder).eval(), ["lora=null", "train.max_steps=2"]
    quiet.train = lambda *_: quiet
    config = tiny_config(folder, tmp_path, *settings)
    expected = train_plainly(quiet, rows, config)
    assert_same_steps(train_bare(config, rows, 2).steps, expected)
    noisy = tiny_config(folder, tmp_path / "noisy", *settings, "model.own_dropout=true")
    assert train_bare(noisy, rows).steps[0]["grad_norm"] != pytest.approx(expected[0]["grad_norm"], rel=1e-3)
