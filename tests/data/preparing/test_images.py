"""Images in the cache, and on their way from it to the workers."""

import dataclasses
import json
import os
import shutil
from pathlib import Path

import pytest

from rayft.data.feeding.feed import LocalFeed, train_schedule
from rayft.data.preparing import image_survey, parts
from rayft.data.preparing.prepare import is_prepared
from rayft.data.preparing.prompts import eval_prompts
from rayft.errors import DataError
from rayft.images import Processor, content_of
from rayft.storage.location import open_folder
from tests.data.pictures import asking, png, seeing, write_pictures
from tests.data.samples import config_for, prepared_for, write

ROWS = [asking(0), asking(1, 0), asking(), asking(2)]


@pytest.fixture
def config(tmp_path):
    write_pictures(tmp_path / "data", 4)
    return config_for(write(tmp_path / "data/rows.jsonl", ROWS), tmp_path / "runs", shuffle=False)


def prepared(config, notices=None):
    return prepared_for(config, seeing()[0], notices)


def fed(data, config):
    (batch,) = LocalFeed(data, config, 0, 1).train_batches(1, 1)
    return [[image.content for image in one.images] for (one,) in batch.examples]


def stored_images(data):
    return sorted(Path(data.train[0].root).glob("**/images/*/*"))


def test_workers_get_the_files_bytes_which_are_stored_once(tmp_path, config):
    data = prepared(config, notices := [])
    prepared(config_for(config.data.train, config.storage, eval=config.data.train, max_length=99))
    shutil.rmtree(tmp_path / "data")
    assert fed(data, config) == [[png(0)], [png(1), png(0)], [], [png(2)]]
    assert sorted(path.read_bytes() for path in stored_images(data)) == sorted(map(png, range(3)))
    (batch,) = LocalFeed(data, config, 0, 1).train_batches(1, 1)
    lengths = [len(one.input_ids) for (one,) in batch.examples]
    assert (data.has_images, data.longest, data.train_tokens) == (True, max(lengths), sum(lengths))
    assert "with 4 images" in notices[0]


def test_an_image_is_known_by_its_bytes_and_not_by_its_place_or_times(tmp_path, config):
    first, path = prepared(config), tmp_path / "data/0.png"
    assert is_prepared(config, seeing()[0])
    times = path.stat()
    path.write_bytes(png(3))  # of the same size, so the ids stay the same
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert not is_prepared(config, seeing()[0])
    edited = prepared(config)
    assert edited.train_digest != first.train_digest
    assert (fed(edited, config)[0], fed(first, config)[0]) == ([png(3)], [png(0)])
    path.write_bytes(png(0))
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    assert prepared(config_for(f"{moved}/rows.jsonl", config.storage)).origins == first.origins


def test_an_image_that_was_missing_is_found_later(tmp_path, config):
    config = config_for(config.data.train, config.storage, skip_bad_rows=True)
    (tmp_path / "data/2.png").unlink()
    assert prepared(config).train_examples == 3
    (tmp_path / "data/2.png").write_bytes(png(2))
    assert prepared(config).train_examples == 4


def test_a_settled_image_is_not_read_again(config, monkeypatch):
    monkeypatch.setattr("rayft.storage.hashing._TICK_NS", 0)
    first = prepared(config)
    monkeypatch.delattr(image_survey, "read_image")
    assert prepared(config) == first


def test_an_image_that_changes_meanwhile_leaves_no_cache(tmp_path, config, monkeypatch):
    tokenize = parts.tokenize
    monkeypatch.setattr(
        parts, "tokenize", lambda *a: (tmp_path / "data/0.png").write_bytes(png(3)) and tokenize(*a)
    )
    with pytest.raises(DataError, match="changed while"):
        prepared(config)
    assert not list((tmp_path / "runs").glob("**/manifest.json"))


def test_the_processor_decides_the_cache_of_images_but_not_that_of_text(tmp_path, config):
    words, _ = seeing()
    _, (name, files, _) = words.processor.__reduce__()
    limited = dataclasses.replace(words, processor=Processor(name, files, 128))
    assert prepared_for(config, limited).train_tokens < prepared(config).train_tokens
    config = config_for(write(tmp_path / "text.jsonl", [asking()]), config.storage)
    blind = dataclasses.replace(words, processor=None, image_id=None)
    assert prepared_for(config, blind) == prepared_for(config, limited) == prepared(config)
    assert not prepared(config).has_images


def test_a_damaged_stored_image_is_refused_and_then_stored_again(config):
    data = prepared(config)
    expected = fed(data, config)
    stored_images(data)[0].write_bytes(png(3))
    with pytest.raises(DataError, match=r"is damaged. Run the same command again"):
        fed(data, config)
    assert fed(prepared(config), config) == expected


def test_one_question_over_other_images_is_another_prompt(tmp_path, config):
    held = write(tmp_path / "data/held.jsonl", [asking(0, answer="Dots."), asking(3)])
    config = config_for(config.data.train, config.storage, eval=held)
    data = prepared(config, notices := [])
    assert notices[-1].startswith("1 of 2 evaluation examples with a prompt")
    for _ in range(2):  # the second time they are stored
        prompts = eval_prompts(config, seeing()[0], data)
        assert [content_of(image) for prompt in prompts for image in prompt.images] == [png(0), png(3)]
        assert {image.content for prompt in prompts for image in prompt.images} == {None}
    rows = write(tmp_path / "data/same.jsonl", list(map(asking, range(4))))
    assert prepared(config_for(rows, config.storage, eval_fraction=0.25)).eval_examples == 1


def test_workers_read_less_far_ahead_when_images_are_large(config):
    schedule = train_schedule(prepared(config), config, 0, 1)
    large = dataclasses.replace(schedule, sets=(dataclasses.replace(schedule.sets[0], image_bytes=2**21),))
    assert [max(map(len, one.reads(1, 1000))) for one in (schedule, large)] == [128, 2]


@pytest.mark.slow
def test_images_come_from_s3_and_are_stored_there(s3):
    bucket = open_folder(s3.new_uri())
    bucket.write("data/rows.jsonl", json.dumps(asking(0) | {"images": ["../scans/0.png"]}).encode())
    config = config_for(f"{bucket}/data/rows.jsonl", f"{bucket}/runs")
    with pytest.raises(DataError, match=r"rows.jsonl:1: its image 's3://.*/scans/0.png' is not there"):
        prepared(config)
    for seed in (0, 3):
        bucket.write("scans/0.png", png(seed))
        assert fed(prepared(config), config) == [[png(seed)]]
