"""A run's inputs are known by their content."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch

import rayft
from rayft.run.inputs.content import Inputs
from rayft.run.record import read_record
from rayft.storage import hashing
from rayft.storage.location import open_folder
from tests.support.bare_driver import train_without_ray
from tests.support.plain_loop import assert_same_steps, load_model, with_adapter
from tests.support.runs import contents
from tests.support.tiny import CHAT_TEMPLATE, tiny_settings

CONSTANT = "optimizer.schedule=constant"


def edit_the_middle(file, name="lm_head.weight"):
    tensors = safetensors.torch.load_file(file)
    tensors[name][100:200] *= 3
    safetensors.torch.save_file(tensors, file, {"format": "pt"})


def upload(folder, uri):
    for name, content in contents(folder).items():
        open_folder(uri).write(name, content)


@pytest.mark.slow
def test_a_base_edited_in_the_middle_is_refused_wherever_it_is_read(shop):
    shop.train("a", "train.stop_after_step=1")
    run, weights = open_folder(str(shop.runs / "a")), shop.base / "model.safetensors"
    record, original = read_record(run), weights.read_bytes()
    edit_the_middle(weights)
    for read in (
        lambda: shop.train("a"),
        lambda: shop.train("b", f"train.branch_from={run}/checkpoints/step-000001"),
        lambda: rayft.export_run(run.uri, shop.folder / "merged", merge=True),
        lambda: rayft.finish(run.uri),
        lambda: Inputs(run, record).check(record.config),  # as a worker does
    ):
        with pytest.raises(rayft.InputError, match=r"model\.safetensors differs"):
            read()
    weights.write_bytes(original)
    moved = shop.base.rename(shop.folder / "moved")
    (moved / "notes.py").write_text("# no part of the model")
    assert len(shop.train("a", f"model.name={moved}")) == 3


def test_an_export_has_the_tokenizer_and_template_that_the_run_trained_with(shop):
    shop.train("a", *shop.chat, "train.epochs=2", "train.stop_after_step=1")
    tokenizer = (shop.base / "tokenizer.json").read_text()
    (shop.base / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (shop.base / "tokenizer.json").write_text(tokenizer.replace("<a>", "<z>"))
    rayft.export_run(shop.runs / "a", out := shop.folder / "merged", merge=True)
    assert (out / "chat_template.jinja").read_text() == CHAT_TEMPLATE
    assert (out / "tokenizer.json").read_text() == tokenizer
    with pytest.raises(rayft.InputError, match=r"chat_template\.jinja differs") as refusal:
        shop.train("a", *shop.chat, "train.epochs=2")
    shutil.copytree(str(refusal.value).rpartition(" in ")[2].rstrip("."), shop.base, dirs_exist_ok=True)
    assert len(shop.train("a", *shop.chat, "train.epochs=2")) == 2


@pytest.mark.slow
def test_a_child_goes_on_from_the_result_that_it_began_with(shop):
    shop.train("sft", "lora.r=4")
    shop.train("full", "lora=null")
    children = {
        "dpo": [*shop.dpo, f"lora.init_from={shop.runs}/sft/final"],
        "tuned": [f"model.name={shop.runs}/full/final"],
    }
    unbroken = {name: shop.train(f"{name}-unbroken", *settings) for name, settings in children.items()}
    for name, settings in children.items():
        shop.train(name, *settings, "train.stop_after_step=1")
    shop.train("sft", "lora.r=4", "train.epochs=2")
    shop.train("full", "lora=null", "train.epochs=2")
    shutil.rmtree(shop.runs / "dpo" / "reference")
    for name, settings in children.items():
        assert_same_steps(shop.train(name, *settings), unbroken[name])
    adapter = json.loads((shop.runs / "tuned" / "final" / "adapter_config.json").read_text())
    assert adapter["base_model_name_or_path"] == f"{shop.runs}/full/results/step-000003"


@pytest.mark.slow
def test_replacing_the_starting_adapter_does_not_change_the_reference(shop):
    with_adapter(load_model(shop.base), prior := shop.folder / "prior")
    settings = [*shop.dpo, f"lora.init_from={prior}", CONSTANT]
    unbroken = shop.train("unbroken", *settings, "train.epochs=2")
    shop.train("dpo", *settings)
    with_adapter(load_model(shop.base), other := shop.folder / "other")
    tensors = safetensors.torch.load_file(other / "adapter_model.safetensors")
    safetensors.torch.save_file({k: v * 2 for k, v in tensors.items()}, other / "adapter_model.safetensors")
    with pytest.raises(rayft.InputError, match=r"adapter_model\.safetensors differs"):
        shop.train("dpo", *settings, "train.epochs=2", f"lora.init_from={other}")
    shutil.copytree(other, prior, dirs_exist_ok=True)
    shutil.rmtree(shop.runs / "dpo" / "reference")
    assert_same_steps(shop.train("dpo", *settings, "train.epochs=2"), unbroken)


def test_a_large_file_is_read_once_until_it_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(hashing, "_TICK_NS", 0)
    folder, notes, size = open_folder(str(tmp_path)), open_folder(str(tmp_path / "notes")), 2**24
    folder.write("weights", bytes(size))
    zeros = "080acf35a507ac9849cfcba47dc2ad83e01b75663a516279c8b9d243b719643e"  # by sha256sum
    with mock.patch.object(folder, "open_read", wraps=folder.open_read) as reads:
        assert [hashing.sha256_of(folder, "weights", notes) for _ in range(3)] == [zeros] * 3
        assert reads.call_count == 1
    before = (path := Path(tmp_path, "weights")).stat()
    path.write_bytes(bytes(size - 1) + b"1")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert hashing.sha256_of(folder, "weights", notes) != zeros


def test_weights_in_s3_are_known_by_their_version(shop, s3):
    bucket = s3.new_uri()
    upload(shop.base, base := f"{bucket}/base")
    settings = [*tiny_settings(base, f"{bucket}/runs", shop.rows), f"storage={shop.runs}"]
    train_without_ray(*settings, "train.stop_after_step=1")
    upload(shop.base, base)  # the same bytes again
    train_without_ray(*settings, "train.stop_after_step=2")
    edit_the_middle(shop.base / "model.safetensors")
    upload(shop.base, base)
    with pytest.raises(rayft.InputError, match=r"model\.safetensors differs"):
        train_without_ray(*settings)
