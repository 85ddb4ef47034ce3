"""Runs that a release paused go on as it would have gone on, from the shards that it prepared."""

import json
import shutil

import peft
import pytest
import torch
import transformers

import rayft
from tests.release.folders import STORED, logged_steps, placed
from tests.release.resuming import notices_of_opening, resume_on_this_rank
from tests.release.surface import releases
from tests.support.clusters import rayft_train
from tests.support.plain_loop import assert_same_steps, summed_loss
from tests.support.ranks import on_ranks

RUNS = sorted(path.parent.relative_to(STORED).as_posix() for path in STORED.glob("*/*/storage/*/config.yaml"))
EXACT = ("step", "epoch", "examples", "tokens", "target_tokens", "batch_digest")
METRICS_KEYS = {key for release in releases().values() for key in release["metrics_keys"]}


def first_release(run):
    return f"0.1-prepared/{run}/storage/run"


def shards(run):
    """Shards that are made again may have the same bytes, but not the same times."""
    root = run.parent / ".shards"
    files = [*root.glob("*/manifest.json"), *root.glob("*/examples/*"), *root.glob("*/held-out/*")]
    assert files
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def assert_as_unbroken(steps, expected):
    assert_same_steps(steps, expected)
    for found, wanted in zip(steps, expected, strict=True):
        assert {key: found[key] for key in EXACT} == {key: wanted[key] for key in EXACT}
        assert found.get("eval_loss", 0) == pytest.approx(wanted.get("eval_loss", 0), rel=1e-4)
    assert set(steps[-1]) >= METRICS_KEYS


def named_class(folder):
    return getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])


def stock_model(run, export):
    """The export on its base's class, loaded by transformers and PEFT alone."""
    config = rayft.load_config(run / "config.yaml")
    base, is_adapter = run.parents[1] / "model", (export / "adapter_config.json").exists()
    kind, options = named_class(base), {"dtype": torch.float32, "attn_implementation": "eager"}
    if not is_adapter:
        model, report = kind.from_pretrained(export, output_loading_info=True, **options)
        assert named_class(export) is kind
        assert not any(report.values()), report
        return model.eval()
    if config.lora.quantize_base:
        nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.float32}
        options["quantization_config"] = transformers.BitsAndBytesConfig(load_in_4bit=True, **nf4)
    model = kind.from_pretrained(base, **options)
    if config.model.add_tokens:
        size = len(transformers.AutoTokenizer.from_pretrained(export))
        model.resize_token_embeddings(size, mean_resizing=False)
    # In evaluation mode, bitsandbytes computes in bf16 on some CPUs.
    return peft.PeftModel.from_pretrained(model, export).train(bool(config.lora.quantize_base))


@torch.no_grad()
def loss_of(model, rows):
    sums, counts = zip(*(summed_loss(model, row) for row in rows), strict=True)
    return float(sum(sums)) / sum(counts)


def test_every_run_of_the_first_release_is_there():
    runs = ["mixed_sources", "dropout_and_added_tokens", "dropped_thoughts", "experts_nf4", "experts_adapted"]
    assert set(map(first_release, [*runs, "gemma3", "qwen3_5"])) <= set(RUNS)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_on_its_stored_shards_as_if_unbroken(name, tmp_path):
    run, expected = placed(name, tmp_path)
    before, earlier = shards(run), logged_steps(run)
    workers = earlier[-1]["workers"]  # dropout repeats only on the same layout
    resumed = on_ranks(workers, resume_on_this_rank, run)[0]
    assert_as_unbroken(earlier + resumed, expected["steps"])
    assert shards(run) == before


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("name", RUNS)
def test_a_run_exports_to_its_logged_loss(name, merge, tmp_path):
    run, expected = placed(name, tmp_path)
    rayft.export_run(run, tmp_path / "out", merge=merge)
    loss = loss_of(stock_model(run, tmp_path / "out"), expected["eval_rows"])
    assert loss == pytest.approx(logged_steps(run)[-1]["eval_loss"], rel=1e-5)


@pytest.mark.cluster
@pytest.mark.slow
def test_rayft_train_finishes_a_run_on_its_stored_shards(tmp_path):
    name = first_release("dropped_thoughts")
    run, expected = placed(name, tmp_path)
    before = shards(run)
    with rayft_train(run, [run / "config.yaml", "train.stop_after_step=null"]) as driver:
        assert driver.exit_code() == 0, driver.output()
        assert [event["step"] for event in driver.events("start")] == [0, 4]
    assert_as_unbroken(logged_steps(run), expected["steps"])
    assert shards(run) == before
    loss = loss_of(stock_model(run, run / "final"), expected["eval_rows"])
    assert loss == pytest.approx(expected["steps"][-1]["eval_loss"], rel=1e-4)


def test_a_run_whose_labels_were_wrong_says_so_with_its_shards_and_without(tmp_path):
    run, _ = placed(first_release("dropped_thoughts"), tmp_path)
    assert "continues on the tokens and labels that it began with" in " ".join(notices_of_opening(run))
    shutil.rmtree(run.parent / ".shards")
    with pytest.raises(
        rayft.InputError, match=r"(?s)corrected since: thoughts.*rayft export.*lora\.init_from"
    ):
        notices_of_opening(run)


def test_a_run_whose_labels_were_right_does_without_its_shards(tmp_path):
    run, _ = placed(first_release("mixed_sources"), tmp_path)
    shutil.rmtree(run.parent / ".shards")
    assert "began with" not in " ".join(notices_of_opening(run))
