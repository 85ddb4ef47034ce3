"""A 4-bit base, against the plain loop on weights that bitsandbytes has quantized whole."""

import itertools
import sys

import peft
import pytest
import torch
from torch import nn

from rayft.engine.loading import load
from rayft.engine.ranks import Ranks
from rayft.errors import ConfigError, ModelError, SetupError
from rayft.models.initial_weights import InitialWeights
from rayft.models.names import named_weights
from rayft.models.opened import OpenedModel
from rayft.models.precision import DTYPES
from rayft.models.quantized import quantizer
from rayft.models.skeleton import build_skeleton
from rayft.models.tensor_files import TensorFiles
from rayft.sharding.backend import allocate
from tests.engine.test_tuning import starting_values, with_values
from tests.support.nf4 import rounded
from tests.support.plain_loop import assert_same_steps, load_model, train_plainly, with_adapter
from tests.support.ranks import on_ranks, train_bare
from tests.support.runs import T5
from tests.support.tiny import checked_model, save_model, tiny_config

NF4 = "lora.quantize_base=nf4"
DOWN = "model.layers.0.mlp.down_proj"


def quantized(weight):
    return quantizer().quantize_4bit(weight.detach(), quant_type="nf4")


def with_rounded_weights(model, spared=("lm_head",)):
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and not name.endswith(spared):
            module.weight.data = rounded(module.weight)
    return model


def skeleton_of(config, dtype=torch.float32):
    skeleton = build_skeleton(OpenedModel(config.model), config.lora, dtype, with_files=True)
    return skeleton, InitialWeights(config, skeleton)


def test_it_equals_the_plain_loop_through_changes_of_workers_and_backend(rows, tmp_path):
    # Biases, and matrices that end in the middle of a group of 64.
    folder = save_model(tmp_path / "model", "qwen2", intermediate_size=45)
    model = with_adapter(with_rounded_weights(load_model(folder)), tmp_path / "adapter")
    settings = [NF4, f"lora.init_from={tmp_path / 'adapter'}", "train.max_steps=6"]

    def leg(workers, *more):
        run = train_bare(tiny_config(folder, tmp_path, *settings, *more), rows, workers)
        assert run.plan.fused_blocks, run.notices
        return run.steps

    steps = leg(1, "train.stop_after_step=2")
    steps += leg(3, "train.stop_after_step=4", "parallel.reshard=true")
    steps += leg(2, "parallel.strategy=zero3", "parallel.activation_checkpointing=true")
    assert_same_steps(steps, train_plainly(model, rows, tiny_config(folder, tmp_path, *settings)))


@pytest.mark.slow
def test_dora_on_some_layers_starts_from_the_rounded_weights(llama, rows, tmp_path):
    settings = [NF4, "lora.dora=true", "lora.targets=[q_proj,down_proj]", "lora.train_modules=[o_proj]"]
    settings += ["parallel.reshard=true"]
    values = starting_values(llama, tmp_path / "start", rows, *settings)
    base = with_rounded_weights(load_model(llama), ("lm_head", "o_proj"))
    adapter = peft.LoraConfig(r=16, lora_alpha=32, target_modules=["q_proj", "down_proj"], use_dora=True)
    model = peft.get_peft_model(base, adapter)
    with_values(model, {name: value for name, value in values.items() if "lora_A" in name})
    for layer in base.model.layers:
        layer.self_attn.o_proj.requires_grad_(True)
    config = tiny_config(llama, tmp_path, *settings)
    assert_same_steps(train_bare(config, rows, 2).steps, train_plainly(model, rows, config))


@pytest.mark.slow
def test_an_encoder_decoder_keeps_the_layers_that_transformers_keeps(rows, tmp_path):
    folder = save_model(tmp_path / "model", "t5", T5)
    model = with_adapter(with_rounded_weights(load_model(folder), ("lm_head", "wo")), tmp_path / "adapter")
    config = tiny_config(folder, tmp_path, NF4, f"lora.init_from={tmp_path / 'adapter'}")
    assert_same_steps(train_bare(config, rows, 2).steps, train_plainly(model, rows, config))


@pytest.mark.parametrize(("precision", "strategy"), [("bf16", "fsdp"), ("fp16", "zero3")])
@pytest.mark.slow
def test_half_precision_moves_the_codes_intact(llama, rows, tmp_path, precision, strategy):
    model = with_adapter(with_rounded_weights(load_model(llama)), tmp_path / "adapter")
    settings = [NF4, f"model.precision={precision}", f"parallel.strategy={strategy}", "optimizer.lr=1e-3"]
    settings += ["parallel.reshard=true", f"lora.init_from={tmp_path / 'adapter'}"]
    config = tiny_config(llama, tmp_path, *settings)
    steps = train_bare(config, rows, 2).steps
    assert_same_steps(steps, train_plainly(model, rows, config), tolerance=1e-2, keys=["loss"])


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_any_slice_has_the_librarys_own_bytes(llama, tmp_path, precision):
    skeleton, initial = skeleton_of(tiny_config(llama, tmp_path, NF4), DTYPES[precision])
    codes, state = quantized(load_model(llama).get_submodule(DOWN).weight)
    for part, expected in (("codes", codes), ("scales", state.absmax)):
        [size] = skeleton.shapes[f"{DOWN}.{part}"]
        cuts = [0, 3, 3, 17, size - 1, size]
        pieces = [initial.read(f"{DOWN}.{part}", *span) for span in itertools.pairwise(cuts)]
        assert torch.equal(torch.cat(pieces).view(torch.uint8), expected.flatten().view(torch.uint8))


def bytes_held_and_read(send, job, feed):
    """Of the blocks' matrices, on this rank."""
    read, elements_read = TensorFiles.read, []

    def counting(files, key, start, stop):
        elements_read.append((stop - start) * ("_proj." in key))
        return read(files, key, start, stop)

    TensorFiles.read = counting
    learner = load(job, Ranks())[0]
    weights = named_weights(learner.model.model).items()
    held = [
        learner.backend.frozen[weight].value.nbytes
        for name, weight in weights
        if "_proj." in name and not weight.requires_grad
    ]
    return sum(held), sum(elements_read)


def test_a_rank_reads_and_holds_only_its_share_at_four_and_a_half_bits(llama, rows, tmp_path):
    weights = 2 * 32 * (32 + 16 + 16 + 32 + 3 * 44)
    config = tiny_config(llama, tmp_path, NF4, "parallel.reshard=true")
    for held, read in train_bare(config, rows, 2, function=bytes_held_and_read).results:
        assert held == weights / 2 * 4.5 / 8
        assert read == 2 * weights / 2  # once for the codes and once for the scales


def test_a_layer_keeps_no_dense_weight_for_the_backward_pass(llama, tmp_path):
    skeleton, initial = skeleton_of(tiny_config(llama, tmp_path, NF4))
    layer = skeleton.quantized[f"{DOWN}.weight"]
    assert layer.weight.shape == (32, 44)
    allocate(layer.parameters(), torch.device("cpu"), frozen=torch.float32, trained=torch.float32)
    for name, parameter in named_weights(layer).items():
        parameter.copy_(initial.whole(f"{DOWN}.{name}"))
    inputs, kept = torch.randn(3, 44, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda x: x):
        layer(inputs).sum().backward()
    assert not kept
    expected = rounded(load_model(llama).get_submodule(DOWN).weight)
    assert torch.equal(layer.dense(), expected)
    torch.testing.assert_close(inputs.grad, expected.sum(dim=0).expand(3, -1))


def library_after_building(send, config):
    build_skeleton(OpenedModel(config.model), config.lora)
    return "bitsandbytes" in sys.modules


def test_a_run_without_it_does_not_import_the_library(llama, tmp_path):
    assert on_ranks(1, library_after_building, tiny_config(llama, tmp_path)) == [False]


def test_what_cannot_be_done_is_refused_before_any_weight_loads(llama, tmp_path, monkeypatch):
    gpt2 = save_model(tmp_path / "gpt2", "gpt2")
    with pytest.raises(ConfigError, match=r"gpt2 model have no frozen torch\.nn\.Linear"):
        checked_model(tiny_config(gpt2, tmp_path, NF4))
    with pytest.raises(ModelError, match=r"gate_proj\.weight is \[44, 32\]"):
        checked_model(tiny_config(llama, tmp_path, NF4, "model.overrides.intermediate_size=48"))
    with pytest.raises(ConfigError, match="fp8"):
        tiny_config(llama, tmp_path, NF4, "model.precision=fp8")
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(SetupError, match="pip install 'bitsandbytes"):
        checked_model(tiny_config(llama, tmp_path, NF4))
