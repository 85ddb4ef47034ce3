"""The engine on every accelerator of this machine. They need PyTorch, transformers, PEFT and pytest alone:

python -m pytest --confcutdir=tests/gpu tests/gpu

REHEARSE_ON_CPU=1 runs them on two CPU ranks instead, to try another set of library versions without a GPU.
"""

import dataclasses
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

import rayft
from rayft.config.sections import USUAL_LORA
from rayft.models.forward.dropout import Masks, token_keys
from rayft.models.forward.fused.mixture import through_experts
from rayft.models.forward.gpu import compiled
from rayft.models.opened import OpenedModel
from rayft.models.skeleton import build_skeleton
from tests.support.nf4 import rounded
from tests.support.plain_loop import assert_same_steps, load_model, mean_loss, train_plainly, with_adapter
from tests.support.ranks import RankError, on_ranks, run_engine, train_bare
from tests.support.tiny import SIZES, VOCABULARY, rows_that_begin_alike, save_model, token_rows

REHEARSAL = bool(os.environ.get("REHEARSE_ON_CPU"))
WORKERS = 2 if REHEARSAL else min(2, torch.accelerator.device_count())
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not WORKERS, reason="this machine has no accelerator")]
needs_cuda = pytest.mark.skipif(REHEARSAL, reason="it calls CUDA itself")
SHAPE = SIZES | {"hidden_size": 128, "intermediate_size": 176, "initializer_range": 0.1}
ROUNDING = {"fp32": 1e-4, "bf16": 1e-2, "fp16": 1e-2, "fp8": 5e-2}


@dataclasses.dataclass
class Setup:
    config: rayft.Config
    model: torch.nn.Module  # for the plain loop, on the CPU in fp32


def set_up(folder, precision, family="llama", sizes=SHAPE, lora=True, **parallel):
    name = save_model(folder / "model", family, sizes)
    model = with_adapter(load_model(name), folder / "adapter") if lora else load_model(name)
    config = rayft.Config(
        storage=str(folder),
        model=rayft.ModelConfig(name=name, precision=precision),
        lora=rayft.LoraConfig(init_from=str(folder / "adapter"), **USUAL_LORA) if lora else None,
        data=rayft.DataConfig(train="unused"),
        train=rayft.TrainConfig(batch_size=6, epochs=2),
        optimizer=rayft.OptimizerConfig(lr=1e-3, eps=1e-6),
        parallel=rayft.ParallelConfig(**parallel),
    )
    return Setup(config, model)


def train(config, rows, **options):
    return train_bare(config, rows, WORKERS, accelerator=not REHEARSAL, **options)


def check_against_plain_loop(setup, rows, **options):
    eval_rows, tolerance = token_rows(5, seed=1), ROUNDING[setup.config.model.precision]
    run = train(setup.config, rows, eval_rows=eval_rows, **options)
    assert_same_steps(run.steps, train_plainly(setup.model, rows, setup.config), tolerance)
    assert run.steps[-1]["eval_loss"] == pytest.approx(mean_loss(setup.model, eval_rows), rel=tolerance)
    assert run.notices == []
    return run


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("lora", [True, False])
def test_training_equals_the_plain_loop(tmp_path, precision, lora):
    setup = set_up(tmp_path, precision, lora=lora, micro_batch_tokens=70)
    assert check_against_plain_loop(setup, rows_that_begin_alike(14)).plan.fused_blocks


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", {"sliding_window": 5}),
        ("qwen3", {"head_dim": 16}),
        ("gemma3_text", {"head_dim": 16, "sliding_window": 5}),
        ("phi", {}),
        ("gemma2", {"head_dim": 16, "sliding_window": 5, "attn_logit_softcapping": 1.5}),
    ],
)
def test_packed_attention_keeps_examples_apart_and_respects_windows(tmp_path, family, settings):
    check_against_plain_loop(set_up(tmp_path, "bf16", family, SHAPE | settings), token_rows(14))


@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("parallel", [{"activation_checkpointing": True, "reshard": True}, {"offload": True}])
def test_ways_of_saving_memory_change_nothing(tmp_path, parallel, lora):
    check_against_plain_loop(set_up(tmp_path, "fp32", lora=lora, **parallel), token_rows(14))


@pytest.mark.parametrize(("precision", "lora"), [("fp32", False), ("bf16", True)])
def test_zero3_equals_the_plain_loop(tmp_path, precision, lora):
    if not find_spec("deepspeed"):  # importing it here would question the GPU
        pytest.skip("it needs DeepSpeed")
    check_against_plain_loop(set_up(tmp_path, precision, lora=lora, strategy="zero3"), token_rows(14))


@pytest.mark.skipif(WORKERS < 2, reason="it needs two devices")
@pytest.mark.parametrize(("precision", "window"), [("fp32", None), ("bf16", 5)])
def test_two_workers_that_share_each_pass_equal_the_plain_loop(tmp_path, precision, window):
    setup = set_up(tmp_path, precision, "mistral", SHAPE | {"sliding_window": window}, sequence=2)
    check_against_plain_loop(setup, token_rows(14))


def test_sinks_equal_the_plain_loop(tmp_path):
    sizes = SHAPE | {"head_dim": 16, "sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2}
    check_against_plain_loop(set_up(tmp_path, "fp32", "gpt_oss", sizes, lora=False), token_rows(14))


def test_blocks_of_one_round_length_equal_the_plain_loop(tmp_path):
    blocks = torch.randint(7, VOCABULARY, (6, 512), generator=torch.Generator().manual_seed(0)).tolist()
    setup = set_up(tmp_path, "bf16", sizes=SHAPE | {"max_position_embeddings": 512})
    check_against_plain_loop(setup, [{"input_ids": ids, "labels": ids} for ids in blocks])


def compiling_everything(send, job, feed):
    compiled.is_worth_compiling = compiled.could_pay = lambda *_: True
    run_engine(send, job, feed)
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.parametrize(
    ("precision", "lora"), [("fp32", True), ("bf16", True), ("bf16", False), ("fp8", True)]
)
def test_compiled_steps_equal_the_plain_loop(tmp_path, precision, lora):
    setup = set_up(tmp_path, precision, lora=lora)
    assert min(check_against_plain_loop(setup, token_rows(12), function=compiling_everything).results) >= 6


def errors_of_fused_experts(_, config):
    """Against the model's own in fp32, for the same routing, which leaves one expert without a token."""
    torch.manual_seed(0)
    device = torch.device("cpu" if REHEARSAL else "cuda")
    compiled.is_worth_compiling = lambda _: not REHEARSAL
    mlp = build_skeleton(OpenedModel(config.model), config.lora).blocks[0].mlp.to_empty(device=device)
    for weight in mlp.requires_grad_().parameters():
        weight.data = torch.randn_like(weight).mul(0.1).bfloat16().float()
    router = mlp.router if hasattr(mlp, "router") else mlp.gate
    chosen = torch.rand(343, 4, device=device).topk(2).indices + 1
    rows, weights, grad = (torch.randn(343, width, device=device).bfloat16() for width in (128, 2, 128))

    def results(forward, dtype):
        inputs = [one.to(dtype).detach().requires_grad_() for one in (rows, weights)]
        router.forward = lambda _: (None, inputs[1], chosen)
        output = forward(mlp.to(dtype), inputs[0])
        return output, *torch.autograd.grad(output, [*inputs, *mlp.experts.parameters()], grad.to(dtype))

    exact = results(lambda mlp, rows: mlp.experts(rows, chosen, router(rows)[1]), torch.float32)
    pairs = zip(results(through_experts, torch.bfloat16), exact, strict=True)
    return [((ours - right).norm() / right.norm()).item() for ours, right in pairs]


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_fused_experts_in_bf16_give_the_gradients_of_fp32(tmp_path, family):
    sizes = SHAPE | {
        "head_dim": 16,
        "num_local_experts": 5,
        "moe_intermediate_size": 48,
        "num_hidden_layers": 1,
    }
    config = dataclasses.replace(
        set_up(tmp_path, "bf16", family, sizes, lora=False).config, lora=rayft.LoraConfig()
    )
    [errors] = on_ranks(1, errors_of_fused_experts, config, accelerator=not REHEARSAL)
    assert max(errors) < 2**-5, errors


def dropout_products(_):
    from rayft.models.forward.fused.projections import LoraDown, kernels_for

    torch.manual_seed(0)
    keys = [torch.from_numpy(token_keys([seed], [1500])).cuda() for seed in "ab"]
    down = LoraDown([0, 1, 2], 2.0, masks=Masks(keys[0], keys[1].view(3, 1000), 0.1))
    tensors = [
        torch.randn(shape, device="cuda").bfloat16() for shape in [(1500, 1000), (48, 1000), (1500, 48)]
    ]

    def products(rows, a, grad):
        of_a = torch.cat(list(down.a_gradients(grad, rows)))
        return down.low(rows, a), down.rows_gradient(grad, a), of_a

    compiled.expect_rows(1 << 20)
    pairs = zip(products(*tensors), products(*(one.double() for one in tensors)), strict=True)
    return bool(kernels_for(keys[0].device)), max(
        ((ours - exact).norm() / exact.norm()).item() for ours, exact in pairs
    )


@needs_cuda
def test_the_dropout_kernels_give_the_products_of_the_masked_input():
    [(has_kernels, error)] = on_ranks(1, dropout_products, accelerator=True)
    if not has_kernels:
        pytest.skip("they need Triton, and Ampere or later")
    assert error < 2**-8


def test_a_resumed_bf16_run_of_short_examples_repeats_exactly(tmp_path):
    rows, config = rows_that_begin_alike(14), set_up(tmp_path, "bf16").config
    straight = train(dataclasses.replace(config, name="straight"), rows).steps
    paused = dataclasses.replace(config, train=dataclasses.replace(config.train, stop_after_step=2))
    assert_same_steps(train(paused, rows).steps + train(config, rows).steps, straight, tolerance=0)


def test_a_run_begun_on_a_gpu_goes_on_on_processors(tmp_path):
    rows, setup = token_rows(14), set_up(tmp_path, "fp32")
    config = setup.config
    paused = dataclasses.replace(config, train=dataclasses.replace(config.train, stop_after_step=2))
    steps = train(paused, rows).steps + train_bare(config, rows, 3).steps
    assert_same_steps(steps, train_plainly(setup.model, rows, config))


@pytest.mark.parametrize(("precision", "gathered"), [("fp32", False), ("bf16", False), ("bf16", True)])
def test_a_four_bit_base_gives_the_plain_loop_on_its_dequantized_weights(tmp_path, precision, gathered):
    pytest.importorskip("bitsandbytes")
    if gathered and torch.__version__ < "2.12":
        pytest.skip("FSDP shards integers from PyTorch 2.12 on")
    setup = set_up(tmp_path, precision, offload=gathered)
    for name, weight in setup.model.named_parameters():
        if name.endswith("base_layer.weight"):
            weight.data = rounded(weight)
    lora = dataclasses.replace(setup.config.lora, quantize_base="nf4")
    check_against_plain_loop(Setup(dataclasses.replace(setup.config, lora=lora), setup.model), token_rows(14))


def with_little_memory(send, job, feed):
    """The plan sees all of the device, and the allocator may take 600 MiB of it."""
    torch.cuda.set_per_process_memory_fraction((600 << 20) / torch.cuda.mem_get_info()[1])
    return run_engine(send, dataclasses.replace(job, memory_backoffs=int(job.config.name)), feed)


@needs_cuda
def test_backoffs_get_a_run_out_of_running_out_of_memory(tmp_path):
    sizes = SHAPE | {"intermediate_size": 2048, "num_hidden_layers": 8}
    config, rows = set_up(tmp_path, "fp32", sizes=sizes).config, token_rows(600, longest=64)
    config = dataclasses.replace(config, train=rayft.TrainConfig(batch_size=600))
    with pytest.raises(RankError, match="out of memory"):
        train(dataclasses.replace(config, name="0"), rows, function=with_little_memory)
    [step] = train(dataclasses.replace(config, name="4"), rows, function=with_little_memory).steps
    [roomy] = train(config, rows).steps
    assert_same_steps([step], [roomy])


FORKING = """
import os, torch
from rayft.launch.cluster import fork_server
fork_server._import_libraries("fsdp")
assert not fork_server.cuda_is_initialised()
if os.fork() == 0:
    print(torch.ones(3, device="cuda").sum().item(), fork_server.cuda_is_initialised(), flush=True)
    os._exit(0)
os.wait()
"""


@needs_cuda
@pytest.mark.skipif(find_spec("torchao") is not None, reason="importing torchao initialises CUDA")
def test_a_process_forked_after_the_imports_can_use_the_gpu():
    done = subprocess.run([sys.executable, "-c", FORKING], capture_output=True, text=True)
    assert done.stdout.split() == ["3.0", "True"], done.stderr
