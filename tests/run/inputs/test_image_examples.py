"""A run's own examples include its images, and whatever identifies an example tells images apart."""

import hashlib
import json
import shutil

import numpy as np
import pytest

import rayft
from rayft.batch import IGNORED, Image, Sequence
from rayft.data.feeding.feed import LocalFeed
from rayft.engine.reference import ReferenceLogprobs
from rayft.run.live.opening import Opening
from rayft.tracking.console.terminal import Console
from tests.data.pictures import asking, png, write_pictures
from tests.data.samples import write
from tests.support.bare_driver import train_without_ray
from tests.support.runs import command
from tests.support.tiny import tiny_settings
from tests.support.tiny_vision import save_vision_model


@pytest.fixture(scope="module")
def paused(tmp_path_factory):
    """Its two steps have the same ids, and different images."""
    folder = tmp_path_factory.mktemp("project")
    write_pictures(folder / "data", 7)
    rows = write(folder / "data/rows.jsonl", [asking(0), asking(3), asking(6)])
    settings = tiny_settings(save_vision_model(folder / "model", "qwen3_vl"), folder / "runs", rows)
    settings += ["train.batch_size=1", "data.shuffle=false"]
    _, steps = train_without_ray(*settings, "train.stop_after_step=2")
    return folder, settings, steps


def images_of_last_step(settings):
    opening = Opening(config := rayft.load_config(None, settings))
    data = opening.prepare_data(Console())
    opening.record(data, {})
    (batch,) = LocalFeed(data, config, 0, 1).train_batches(3, 3)
    return [image.content for image in batch.examples[0][0].images]


def test_a_steps_digest_is_that_of_its_ids_and_images(paused):
    _, settings, steps = paused
    shown = json.loads(command("data", "preview", "--json", "--step", 2, *settings).stdout)
    assert shown["images"] == [hashlib.sha256(png(3)).hexdigest()]
    content = np.array(shown["input_ids"], "<i8").tobytes() + hashlib.sha256(png(3)).digest()
    digest = hashlib.sha256(hashlib.sha256(content).digest()[:7] + b"\0").hexdigest()[:16]
    assert steps[0]["batch_digest"] != steps[1]["batch_digest"] == digest


def test_the_preview_gives_each_images_size_and_tokens(paused):
    for more in ([], ["--step", 1]):
        shown = command("data", "preview", *more, *paused[1]).stdout
        assert "image 1: 24x24 pixels, 9 tokens" in shown  # patches of 4, merged by 2
        assert "<|vision_start|><|image_pad|>*9<|vision_end|>What?" in shown


def test_a_run_does_not_go_on_with_an_edited_image(paused):
    folder, settings, _ = paused
    (folder / "data/6.png").write_bytes(png(9))
    with pytest.raises(rayft.InputError, match=r"data\.train: its content has changed"):
        images_of_last_step(settings)
    (folder / "data/6.png").write_bytes(png(6))
    assert images_of_last_step(settings) == [png(6)]


def test_a_run_that_is_moved_takes_its_images_along(paused, tmp_path):
    folder, settings, _ = paused
    shutil.copytree(folder / "runs/tiny", tmp_path / "tiny")
    (folder / "data").rename(folder / "gone")
    found = images_of_last_step([*settings, f"storage={tmp_path}"])
    (folder / "gone").rename(folder / "data")
    assert found == [png(6)] and len(list(tmp_path.glob(".shards/images/*/*"))) == 3


def test_the_reference_tells_images_apart():
    ids, labels, reference = np.array([1, 2]), np.array([IGNORED, 2]), ReferenceLogprobs()
    one, other = (Sequence(ids, labels, images=(Image.of(png(seed)),)) for seed in (0, 3))
    reference.add(one, np.array([-1.0]))
    assert [reference.has(each) for each in (one, other, Sequence(ids, labels))] == [True, False, False]
