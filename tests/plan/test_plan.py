import gzip
import json
import random

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from typer.testing import CliRunner

from benchmarks.architectures import LLAMA_70B, OTHERS
from rayft.cli.app import app
from rayft.config.loading import load_config
from rayft.data.preparing.prepare import prepare
from rayft.errors import ConfigError
from rayft.execution import ExecutionPlan
from rayft.memory.choice import choose_plan
from rayft.memory.estimate import Workload
from rayft.memory.sizes import sizes_of
from rayft.models.opened import OpenedModel
from rayft.models.skeleton import build_skeleton
from rayft.plan import data_size
from rayft.plan.hardware import named_cluster
from rayft.run.inputs.vocabulary import vocabulary_for
from tests.support.tiny import byte_tokenizer, save_model, token_rows, write_rows

GIB = 2**30
LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}


def invoke(*arguments):
    return CliRunner().invoke(app, ["plan", *map(str, arguments)], catch_exceptions=False)


def plan(*arguments):
    result = invoke(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def llama_8b(tmp_path_factory):
    """A folder with nothing but config.json."""
    folder = tmp_path_factory.mktemp("llama-8b")
    settings = {"model_type": "llama", "vocab_size": 128256, "num_key_value_heads": 8, **LLAMA_8B}
    (folder / "config.json").write_text(json.dumps(settings))
    return f"model.name={folder}"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return f"model.name={save_model(tmp_path_factory.mktemp('tiny'))}"


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_config_alone_gives_the_counts_of_a_hand_calculation(llama_8b, tmp_path):
    found = plan(
        llama_8b, "lora.r=8", "lora.targets=[q_proj,v_proj]", "data.train=x.jsonl", "--cluster", "H100"
    )
    adapters = 32 * 8 * ((4096 + 4096) + (4096 + 1024))
    assert (found["parameters"], found["trainable_parameters"]) == (8_030_261_248 + adapters, adapters)
    assert found["checkpoint_bytes"] == 12 * adapters
    needs = found["layouts"][0]["memory_bytes"]
    assert (needs["weights"], needs["optimizer"]) == (2 * 8_030_261_248 + 4 * adapters, 8 * adapters)
    assert (found["steps"], found["data"]["basis"]) == (None, "assumed")
    assert "no tokenizer" in found["notices"][0]
    assert not list(tmp_path.iterdir())


def test_both_ends_of_an_elastic_range_are_planned_and_hybrid_shards_within_a_node(llama_8b):
    settings = [llama_8b, "lora=null", "parallel.workers=[8,32]", "--cluster", "32 H100"]
    sharded, hybrid = (
        [
            (layout["workers"], layout["memory_bytes"]["optimizer"])
            for layout in plan(*settings, more)["layouts"]
        ]
        for more in ("parallel.hybrid=false", "parallel.hybrid=true")
    )
    assert sharded == [(8, 8_030_261_248), (32, 8_030_261_248 // 4)]
    assert hybrid == [(8, 8_030_261_248), (32, 8_030_261_248)]


@pytest.mark.parametrize(
    ("settings", "expected", "words"),
    [
        (["parallel.workers=[1,16]"], [(True, True), (False, False)], "With 16 workers, no step is redone:"),
        (["parallel.workers=8"], [(False, True)], "no step is redone unless the node is lost"),
        (["parallel.workers=16", "lora=null"], [(True, True)], "are redone: the trained state, of 89.7 GiB"),
    ],
)
def test_it_says_which_faults_redo_steps_and_why(llama_8b, settings, expected, words):
    settings = [llama_8b, *settings, "--cluster", "16 H100"]
    found = plan(*settings)["redone_steps"]
    assert [(one["after_lost_worker"], one["after_lost_node"]) for one in found] == expected
    assert words in invoke(*settings).stdout


def test_each_remedy_makes_the_run_fit_when_it_is_typed_in(llama_8b):
    settings = [llama_8b, "lora=null", "parallel.activation_checkpointing=false", "--cluster", "2 A100-40GB"]
    found = plan(*settings)
    assert not found["layouts"][0]["fits"]
    assert len(found["remedies"]) >= 3
    for remedy in found["remedies"]:
        assert plan(*settings, *remedy.partition("#")[0].split())["layouts"][0]["fits"], remedy
    text = invoke(*settings).stdout
    assert "does not fit on 2 x A100-40GB" in text and found["remedies"][0] in text


@pytest.mark.parametrize(("gpu", "checkpointing"), [("L4", True), ("H100", False)])
def test_auto_recomputes_only_when_memory_is_short_and_a_run_chooses_as_planned(llama_8b, gpu, checkpointing):
    [layout] = plan(llama_8b, "--cluster", gpu)["layouts"]
    assert (layout["activation_checkpointing"], layout["fits"]) == (checkpointing, True)
    config = load_config(None, [llama_8b, "data.train=x"])
    sizes = sizes_of(build_skeleton(OpenedModel(config.model), config.lora))
    start, load = (
        sizes.with_expected_kernels(ExecutionPlan(precision="bf16")),
        Workload(on_cpu=False, longest=2048),
    )
    chosen, _ = choose_plan(config.parallel, sizes, start, load, layout["available_bytes"])
    assert chosen.memory_settings().items() <= layout.items()


@pytest.mark.parametrize(("precision", "bits"), [("bf16", 16), ("fp32", 32)])
def test_a_four_bit_base_has_the_same_parameters_at_four_and_a_half_bits(llama_8b, precision, bits):
    settings = [llama_8b, f"model.precision={precision}", "--cluster", "H100"]
    plain, packed = (plan(*settings, *more) for more in ([], ["lora.quantize_base=nf4"]))
    assert packed["parameters"] == plain["parameters"]
    in_blocks = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    saved = plain["layouts"][0]["memory_bytes"]["weights"] - packed["layouts"][0]["memory_bytes"]["weights"]
    assert saved == in_blocks * (bits - 4.5) / 8


@pytest.mark.parametrize(("settings", "gpu"), [([], "A6000"), (["lora.experts=false"], "L4")])
def test_qlora_on_a_mixture_of_30_billion_fits_one_card(tmp_path, settings, gpu):
    (tmp_path / "config.json").write_text(json.dumps(OTHERS["qwen3-30b-a3b"]))
    found = plan(f"model.name={tmp_path}", "lora.quantize_base=nf4", *settings, "--cluster", gpu)
    assert round(found["parameters"] - found["trainable_parameters"], -8) == 30.5e9
    assert (found["data"]["longest"], found["layouts"][0]["fits"]) == (2048, True)


def test_a_long_example_takes_more_workers_than_the_step_has_examples(llama_8b):
    settings = [llama_8b, "data.max_length=1048576", "train.batch_size=1", "--cluster", "8 H100"]
    [layout] = plan(*settings)["layouts"]
    assert (layout["workers"], layout["sequence"], layout["fits"]) == (8, 8, True)
    assert layout["sequence_traffic_bytes"] == 7 * 131072 * 32 * 2 * 1024 * (2 + 2 + 4)
    assert "sequence-parallel degree" in invoke(*settings).stdout


def test_70b_at_131072_tokens_fits_sixteen_gpus_by_sharing(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    [layout] = plan(f"model.name={tmp_path}", "data.max_length=131072", "--cluster", "16 H100")["layouts"]
    assert layout["fits"] and 1 < layout["sequence"] <= 8 and not layout["offloaded_blocks"]


def test_a_longest_example_that_does_not_fit_is_named_first_with_a_length_that_does(tmp_path):
    sizes = {**LLAMA_8B, "vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 131072}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **sizes}))
    byte_tokenizer().save_pretrained(tmp_path)
    rows = [{"prompt": "q", "completion": "a" * length} for length in (9, 120_000)]
    settings = [f"model.name={tmp_path}", "--cluster", "L4"]
    settings.append(f"data.train={write_rows(tmp_path / 'rows.jsonl', rows)}")
    first = invoke(*settings).stdout.partition("\n")[0]
    assert first.startswith("The longest example, of 120,0")
    found = plan(*settings, *[word for word in first.split() if "=" in word])
    assert found["layouts"][0]["fits"] and found["data"]["examples"] == 1


def test_a_gpu_without_bf16_gets_fp16_unless_the_family_overflows_in_it(llama_8b, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gemma2", "num_hidden_layers": 2}')
    plans = [plan(model, "--cluster", "T4") for model in (llama_8b, f"model.name={tmp_path}")]
    assert [one["layouts"][0]["precision"] for one in plans] == ["fp16", "fp32"]


def test_steps_and_tokens_are_counted_from_small_data_without_writing(tiny, tmp_path):
    rows = token_rows(10)
    settings = [tiny, f"data.train={write_rows(tmp_path / 'rows.jsonl', rows)}", "train.batch_size=4"]
    lengths = [len(row["input_ids"]) for row in rows]
    found = plan(*settings, "train.epochs=2")
    assert found["data"] == {
        "basis": "counted",
        "examples": 10,
        "tokens": sum(lengths),
        "longest": max(lengths),
        "has_images": False,
    }
    assert (found["steps"], found["tokens"], found["hardware"]["count"]) == (6, 2 * sum(lengths), 1)
    assert plan(*settings, "train.max_steps=7")["steps"] == 7
    assert [path.name for path in tmp_path.iterdir()] == ["rows.jsonl"]


@pytest.mark.parametrize(("split", "rows"), [("[:25%]", 1000), ("[40%:]", 2400)])
def test_a_large_slice_is_estimated_from_its_own_rows(tiny, tmp_path, monkeypatch, split, rows):
    monkeypatch.setattr(data_size, "SAMPLE_TOKENS", 20_000)
    for name in "ab":
        (tmp_path / f"{name}.jsonl").write_text((json.dumps({"input_ids": [100] * 100}) + "\n") * 2000)
    estimate = plan(tiny, f"data.train={{path: '*.jsonl', split: 'train{split}'}}")["data"]
    assert (estimate["basis"], estimate["examples"]) == ("sampled", rows)


def test_a_parquet_file_of_one_row_group_is_estimated_from_its_rows(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(data_size, "SAMPLE_TOKENS", 20_000)
    ids = np.random.default_rng(0).integers(7, 263, (4000, 100)).tolist()
    parquet.write_table(pa.table({"input_ids": ids}), tmp_path / "rows.parquet")
    estimate = plan(tiny, "data.train=rows.parquet")["data"]
    assert (estimate["basis"], estimate["examples"]) == ("sampled", 4000)


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.jsonl.gz"])
@pytest.mark.slow
def test_large_data_is_estimated_from_its_beginning_until_it_is_prepared(tiny, tmp_path, monkeypatch, name):
    monkeypatch.setattr(data_size, "SAMPLE_TOKENS", 300_000)
    generator = random.Random(0)
    rows = [{"input_ids": generator.choices(range(7, 263), k=200)} for _ in range(4000)]
    content = "".join(json.dumps(row) + "\n" for row in rows).encode()
    (tmp_path / name).write_bytes(gzip.compress(content, 1) if name.endswith(".gz") else content)
    estimate = plan(tiny, f"data.train={name}")["data"]
    assert (estimate["basis"], estimate["longest"]) == ("sampled", 200)
    assert plan(tiny, f"data.train={name}", "data.max_length=250")["data"]["longest"] == 250
    assert estimate["examples"] == pytest.approx(4000, rel=0.15)
    config = load_config(None, [tiny, f"data.train={name}", "data.max_length=256"])
    prepare(config, vocabulary_for(OpenedModel(config.model)), on_cluster=False, notice=print)
    exact = {"basis": "counted", "examples": 4000, "tokens": 800_000, "longest": 200, "has_images": False}
    assert plan(tiny, f"data.train={name}")["data"] == exact


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("data.train=absent.jsonl", "absent.jsonl"),
        ("lora.targets=[query]", "q_proj"),
        ("--cluster=3 TPU", "H100"),
    ],
)
def test_bad_input_is_refused_with_its_cause(tiny, argument, words):
    result = invoke(tiny, argument)
    assert (result.exit_code, words in result.stderr) == (2, True)


def test_data_that_is_elsewhere_can_be_left_unread(tiny):
    found = plan(tiny, "data.train=absent.jsonl", "train.max_steps=3", "data.max_length=100", "--no-data")
    assert (found["steps"], found["tokens"]) == (3, 3 * 32 * 100)


@pytest.mark.parametrize(
    ("text", "count", "gib", "bf16"),
    [
        ("16 H100", 16, 80, True),
        ("8xa100-40gb", 8, 40, True),
        ("4 96GB", 4, 96, True),
        ("4090", 1, 24, True),
        ("2 T4", 2, 15, False),
    ],
)
def test_a_cluster_can_be_named_in_the_usual_ways(text, count, gib, bf16):
    hardware = named_cluster(text)
    assert (hardware.count, hardware.bf16) == (count, bf16)
    assert gib - 2 < hardware.free_bytes / GIB < gib


@pytest.mark.parametrize("text", ["", "16", "0 H100", "-1 H100", "2 0GB"])
def test_a_cluster_without_devices_is_refused(text):
    with pytest.raises(ConfigError, match="--cluster"):
        named_cluster(text)


@pytest.mark.slow
def test_the_samplers_cache_and_its_copy_of_the_model_are_counted(llama_8b):
    def layout(cluster, *settings):
        return plan(llama_8b, "--cluster", cluster, "data.max_length=1024", *settings)["layouts"][0]

    def needed(*settings):
        return layout("8 H100", "rewards=valid_json", *settings)["sampling_bytes"]

    assert layout("8 H100")["sampling_bytes"] == 0
    # A token has 8 keys and 8 values of 128 two-byte numbers, in each of 32 blocks.
    more = needed("sampling.cache_tokens=20000") - needed("sampling.cache_tokens=10000")
    assert more == pytest.approx(10_000 * 32 * 2 * 8 * 128 * 2, rel=0.05)
    copy = needed("parallel.strategy=zero3") - needed("parallel.strategy=zero3", "sampling.cache_tokens=0")
    assert copy > 2 * 8e9

    caches = [layout(f"8 {size}GB", "train.eval_samples=2", "parallel.reshard=true") for size in (80, 26, 16)]
    assert caches[0]["cache_tokens"] == 65536 > caches[1]["cache_tokens"] > caches[2]["cache_tokens"] == 0
    assert all(one["fits"] for one in caches)
    assert not layout("8 H100", "rewards=valid_json", "sampling.cache_tokens=1000000")["fits"]
    shown = invoke(llama_8b, "--cluster", "8 16GB", "data.max_length=1024", "rewards=valid_json").stdout
    assert "total while sampling" in shown and "none (sharded, slow)" in shown


def test_grpo_needs_the_whole_model_on_a_worker_and_each_remedy_makes_it_fit(llama_8b):
    usual = [llama_8b, "data.max_length=1024", "train.max_steps=10", "--cluster", "8 16GB"]
    grpo = [*usual, "objective.name=grpo", "rewards=[valid_json]"]
    assert plan(*usual)["layouts"][0]["fits"]
    found = plan(*grpo)
    assert found["tokens"] == 10 * 32 * 8 * 1024
    assert not found["layouts"][0]["fits"]
    remedies = [remedy.partition("#")[0].split() for remedy in found["remedies"]]
    assert ["lora.quantize_base=nf4"] in remedies and ["sampling.cache_tokens=0"] in remedies
    assert all(plan(*grpo, *remedy)["layouts"][0]["fits"] for remedy in remedies)


def test_the_kl_term_of_grpo_costs_a_copy_of_the_trained_weights_on_the_host(llama_8b):
    grpo = [llama_8b, "objective.name=grpo", "rewards=[valid_json]", "--cluster", "4 H100"]
    plain, held_back = (plan(*grpo, f"objective.beta={beta}") for beta in (0, 0.1))
    hosts = [found["layouts"][0]["memory_bytes"]["host"] for found in (plain, held_back)]
    assert hosts[1] - hosts[0] == 4 * plain["trainable_parameters"] // 4
