"""Each format is made here by its definition, so the right values owe nothing to the code that reads it."""

import itertools
import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

import rayft
from rayft.errors import ModelError
from rayft.models.opened import OpenedModel
from rayft.models.quantized import quantizer
from tests.families.shrinking import save_tiny
from tests.support.plain_loop import load_model, mean_loss
from tests.support.runs import load_stock, make_run
from tests.support.tiny import save_model, skeleton_of, tiny_config

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def mxfp4(key, weight):
    if weight.ndim < 3:
        return None
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
    powers = torch.randint(119, 123, codes.shape[:-1], dtype=torch.uint8)
    value = (FP4[codes.long()] * 2.0 ** (powers.float() - 127)[..., None]).flatten(2).mT
    return value, {f"{key}_blocks": codes[..., ::2] | codes[..., 1::2] << 4, f"{key}_scales": powers}


def fp8_in_blocks(key, weight):
    """Blocks of 12 by 20 overhang every matrix."""
    if not key.endswith("_proj.weight"):
        return None
    codes, (rows, columns) = (weight * 50).to(torch.float8_e4m3fn), weight.shape
    scales = (torch.rand(-(-rows // 12), -(-columns // 20)) + 1) / 70
    spread = scales.repeat_interleave(12, 0).repeat_interleave(20, 1)[:rows, :columns]
    return codes.float() * spread, {key: codes, f"{key}_scale_inv": scales}


def fp8_with_one_scale(key, weight):
    if not (key.endswith("_proj.weight") and "language_model" in key):
        return None
    codes, scale = (weight * 50).to(torch.float8_e4m3fn), torch.tensor(0.021)
    activations = {key.replace("weight", "activation_scale"): torch.tensor(1.0)}
    return codes.float() * scale, {key: codes, f"{key}_scale_inv": scale, **activations}


def four_bits(key, weight):
    if not key.endswith("_proj.weight"):
        return None
    codes, state = quantizer().quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
    parts = {f"{key}.{name}": part.clone() for name, part in state.as_dict(packed=True).items()}
    state.shape = (weight.numel() // 64, 64)  # its AVX-512 kernel misreads rows that end inside a group
    return quantizer().dequantize_4bit(codes, state).view_as(weight), {key: codes, **parts}


FORMATS = {
    "mxfp4": (mxfp4, {"quant_method": "mxfp4"}),
    "fp8 in blocks": (fp8_in_blocks, {"quant_method": "fp8", "weight_block_size": [12, 20]}),
    "fp8 with one scale": (fp8_with_one_scale, {"quant_method": "fp8", "weight_block_size": None}),
    "4 bits": (four_bits, {"quant_method": "bitsandbytes", "load_in_4bit": True}),
}


def save_base(name, folder):
    if name == "mxfp4":
        experts = {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 64}
        return save_model(folder, "gpt_oss", head_dim=8, **experts)
    return save_tiny(
        {"fp8 in blocks": "qwen3_moe", "fp8 with one scale": "mistral3"}.get(name, "llama"), folder
    )


def mark(folder, settings):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": settings}))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.slow
def test_a_quantized_model_trains_on_its_true_values_and_exports_unquantized(name, tmp_path):
    (quantize, settings), stored, true = FORMATS[name], {}, {}
    folder, twin = save_base(name, tmp_path / "model"), save_base(name, tmp_path / "twin")
    for key, weight in safetensors.torch.load_file(f"{folder}/model.safetensors").items():
        value, parts = quantize(key, weight) or (weight, {key: weight})
        true[key], stored = value.contiguous(), stored | parts
    assert stored.keys() != true.keys()
    safetensors.torch.save_file(stored, f"{folder}/model.safetensors")
    safetensors.torch.save_file(true, f"{twin}/model.safetensors")
    mark(folder, settings)

    config = tiny_config(folder, tmp_path)
    weights = OpenedModel(config.model).weights
    assert weights.shapes == {key: value.shape for key, value in true.items()}
    for key, value in true.items():
        cuts = [0, 0, value.numel() // 3, value.numel() - 1, value.numel()]
        pieces = [weights.read(key, *span) for span in itertools.pairwise(cuts)]
        torch.testing.assert_close(torch.cat(pieces), value.flatten(), rtol=1e-6, atol=0)
    assert "dequantized as they load" in skeleton_of(config).notices[0]

    run = make_run(tmp_path, folder, "optimizer.lr=0", "train.max_steps=1")
    assert run.eval_loss == pytest.approx(mean_loss(load_model(twin), run.eval_rows), rel=1e-5)
    rayft.export_run(run.uri, tmp_path / "out", merge=True)
    assert "quantization_config" not in (tmp_path / "out" / "config.json").read_text()
    assert mean_loss(load_stock(tmp_path / "out"), run.eval_rows) == pytest.approx(run.eval_loss, rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "named"),
    [({"quant_method": "awq"}, "awq"), ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "8-bit")],
)
def test_another_format_is_refused_by_name(settings, named, tmp_path):
    mark(folder := save_model(tmp_path / "model"), settings)
    with pytest.raises(ModelError, match=f"quantized with .*{named}, and rayft reads only"):
        skeleton_of(tiny_config(folder, tmp_path))
