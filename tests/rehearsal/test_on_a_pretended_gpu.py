"""The CUDA path at real widths, without a GPU. A tensor on the wrong device fails any of these."""

import pytest

from benchmarks.architectures import LLAMA_8B, OTHERS
from tests.support.rehearsal.process import is_possible, rehearsing
from tests.support.rehearsal.scenario import Scenario

pytestmark = pytest.mark.skipif(not is_possible(), reason="it needs Linux and a CPU build of PyTorch")


def shallow(architecture):
    """With a small vocabulary, or the head would dwarf so few blocks."""
    return architecture | {"num_hidden_layers": 2, "vocab_size": 32003}


LLAMA = shallow(LLAMA_8B)
MANY = {"workers": 16, "batch_size": 64}
IN_TWO_PASSES = "parallel.micro_batch_tokens=4096"
# The scenario, and a kernel that its step must launch.
CASES = {
    "LoRA": (Scenario(LLAMA, ("lora.dropout=0.1",), length=2000), "dropped_a_gradient"),
    "QLoRA in fp16": (Scenario(LLAMA, ("lora.quantize_base=nf4",), "T4"), "dequantize_4bit"),
    "fp8": (Scenario(LLAMA, ("model.precision=fp8", IN_TWO_PASSES)), "scaled_mm"),
    "full": (
        Scenario(
            LLAMA, ("lora=null", "parallel.hybrid=true", "parallel.reshard=true", IN_TWO_PASSES), **MANY
        ),
        "addmm",
    ),
    "ZeRO-3": (Scenario(LLAMA, ("lora=null", "parallel.strategy=zero3"), **MANY), "attention"),
    "long": (Scenario(LLAMA, workers=2, batch_size=1, length=750_000), "varlen"),
    "a mixture with sinks": (Scenario(shallow(OTHERS["gpt-oss-20b"])), "grouped_mm"),
    "padded": (Scenario(shallow(OTHERS["lfm2"]) | {"full_attn_idxs": [1]}, shortest=1900), "convolution"),
}


@pytest.fixture(scope="module")
def rehearse():
    with rehearsing() as rehearse:
        yield rehearse


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_a_step_waits_for_the_device_once_and_peaks_where_the_plan_says(rehearse, case):
    scenario, kernel = CASES[case]
    outcome = rehearse(scenario)
    assert outcome.launched(kernel)
    assert len(outcome.ready["notices"]) == (case == "padded"), outcome.ready["notices"]
    assert outcome.ready["precision"] == {"QLoRA in fp16": "fp16", "fp8": "fp8"}.get(case, "bf16")
    ours = [line for line in outcome.step.waits if not line.startswith("stage3.py")]  # DeepSpeed has its own
    assert [line.partition(":")[0] for line in ours] == ["ranks.py"]
    assert len(outcome.step.waits) <= 3 and not outcome.step.idle_exchanges
    assert abs(outcome.plan_error) < 0.1
    assert (outcome.ready["sequence"], outcome.ready["mlp_in_tiles"]) == (
        (2, True) if case == "long" else (1, False)
    )
    assert outcome.loading_peak_bytes <= outcome.step.peak_bytes


@pytest.mark.slow
def test_a_mixture_waits_no_more_than_a_dense_model_and_launches_nothing_for_each_expert(rehearse):
    mixture = shallow(OTHERS["qwen3-30b-a3b"])
    dense, few, many = (
        rehearse(Scenario(architecture, probes=False))
        for architecture in (LLAMA, mixture | {"num_experts": 16}, mixture)
    )
    assert many.ready["fused_blocks"] and many.launched("grouped_mm")
    assert len(many.step.waits) <= len(dense.step.waits)
    assert len(many.step.kernels) == len(few.step.kernels)
    assert abs(many.plan_error) < 0.1


@pytest.mark.slow
def test_without_a_compiler_the_budget_shrinks_to_hold_the_scores(rehearse):
    outcome = rehearse(Scenario(shallow(OTHERS["gemma2-9b"]), gpu="L4", length=4096, compiles=False))
    assert "No step is compiled" in outcome.ready["notices"][0]
    assert outcome.ready["micro_batch_tokens"] < 16384
    assert outcome.step.peak_bytes < outcome.available_bytes
