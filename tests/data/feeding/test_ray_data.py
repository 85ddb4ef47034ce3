"""Preparing and streaming on a real cluster."""

import dataclasses
import os
import threading
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import ray
from pyarrow import parquet
from ray.data.extensions import ArrowPythonObjectArray, ArrowTensorArray

from rayft.config.data import Source
from rayft.data.feeding.feed import LocalFeed
from rayft.data.feeding.stream import RayFeed
from rayft.data.preparing import image_survey, parts, prompts
from rayft.data.ray_data import packed, through_stages
from rayft.data.reading.source_file import SourceFile
from rayft.data.store.shards import ShardReader
from rayft.errors import DataError, SetupError
from rayft.images import content_of
from rayft.storage import s3 as s3_bucket
from tests.data.pictures import asking, png, seeing, write_pictures
from tests.data.samples import config_for, global_batches, number_of, numbered, prepared_for, steps, write

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module", autouse=True)
def cluster():
    ray.init(num_cpus=2, include_dashboard=False, object_store_memory=2**28)
    yield
    ray.shutdown()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    train, evaluation = (
        write(folder / "t.jsonl", numbered(1003)),
        write(folder / "e.jsonl", numbered(7, 2000)),
    )
    config = config_for(train, folder, batch_size=8, eval=evaluation)
    return prepared_for(config), config


def stored_files(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def padded(count):
    return [row | {"padding": "x" * 2000} for row in numbered(count)]


def as_lists(batches):
    return [
        (
            share.positions,
            share.batch_size,
            [(e.input_ids.tolist(), e.labels.tolist()) for (e,) in share.examples],
        )
        for share in batches
    ]


@pytest.mark.parametrize("files", [1, 12], ids=["one file for all tasks", "a task for each file"])
def test_tasks_read_and_write_the_same_bytes_as_one_process(tmp_path, capfd, monkeypatch, files):
    rows = [{"prompt": f"q{n}", "completion": "a" * (1 + n % 50), "padding": "x" * 2000} for n in range(1500)]
    for number in range(files):
        write(tmp_path / f"in/{number}.jsonl", [*rows[number::files], {"prompt": "no answer"}])
    parquet.write_table(pa.Table.from_pylist(numbered(300)), tmp_path / "in/last.parquet")
    for name, on_cluster in (("here", False), ("there", True)):
        config = config_for(str(tmp_path / "in"), tmp_path / name, skip_bad_rows=True, eval_fraction=0.1)
        prepared = prepared_for(config, on_cluster=on_cluster)
        monkeypatch.setattr(SourceFile, "open", None)  # this process can no longer read a source or a part
        monkeypatch.setattr(np, "load", None)
    assert (prepared.train_examples, prepared.eval_examples) == (1620, 180)
    assert stored_files(tmp_path / "there") == stored_files(tmp_path / "here")
    assert capfd.readouterr() == ("", "")


def test_tasks_join_text_as_one_process_does(tmp_path):
    path, settings = write(tmp_path / "t.jsonl", padded(500)), {"join_text": True, "max_length": 16}
    for name, on_cluster in (("here", False), ("there", True)):
        prepared_for(config_for(path, tmp_path / name, **settings), on_cluster=on_cluster)
    assert stored_files(tmp_path / "there") == stored_files(tmp_path / "here")


def test_a_bad_row_found_by_a_task_is_a_plain_data_error(tmp_path):
    path = write(tmp_path / "t.jsonl", [*padded(500), {"input_ids": [1, 9999]}])
    with pytest.raises(DataError, match=r"^\S+t\.jsonl:501: input_ids has the token id 9999"):
        prepared_for(config_for(path, tmp_path), on_cluster=True)


def test_the_driver_reads_a_file_that_the_tasks_do_not_see(tmp_path, monkeypatch):
    write(tmp_path / "in/t.jsonl", padded(500))
    monkeypatch.chdir(tmp_path / "in")  # a relative path then leads nowhere in other processes
    config, notices = config_for("t.jsonl", tmp_path, 500, shuffle=False), []
    assert steps(prepared_for(config, None, notices, on_cluster=True), config, 1, 1) == [list(range(500))]
    assert "not every node sees t.jsonl" in notices[0]


def test_a_ray_dataset_is_read_in_order_and_a_transform_runs_in_tasks(tmp_path):
    driver = os.getpid()

    def doubled(row):
        assert os.getpid() != driver
        return [{"input_ids": [number // 200, number % 200]} for number in (2 * row["id"], 2 * row["id"] + 1)]

    source = Source(path=ray.data.range(100, override_num_blocks=4), transform=doubled)
    config = config_for(source, tmp_path, 200, shuffle=False)
    assert steps(prepared_for(config, on_cluster=True), config, 1, 1) == [list(range(200))]
    assert not source.path.value.context.execution_options.preserve_order


def test_a_ray_datasets_own_objects_are_read_and_its_bad_rows_skipped(tmp_path):
    objects = ArrowPythonObjectArray.from_objects([(0, 1), (0, 2), (0, 3)])
    table = pa.table({"input_ids": objects, "note": pa.array(["1", "{", "3"], pa.json_())})
    config = config_for(Source(path=ray.data.from_arrow(table)), tmp_path, shuffle=False, skip_bad_rows=True)
    assert steps(prepared_for(config), config, 1, 1) == [[1, 3]]


def test_tasks_read_rays_tensors_through_a_transform_from_a_file(tmp_path):
    ids = ArrowTensorArray.from_numpy([np.array([0, 1]), np.array([0, 2, 7])])
    parquet.write_table(pa.table({"ids": ids}), tmp_path / "t.parquet")
    (tmp_path / "ending.py").write_text("import functools\n@functools.cache\ndef end():\n    return [9]\n")
    (tmp_path / "mine.py").write_text(
        "from ending import end\nended = lambda row: {'input_ids': row['ids'] + end()}\n"
    )
    source = {"path": f"{tmp_path}/t.parquet", "transform": f"{tmp_path}/mine.py:ended"}
    config = config_for(source, tmp_path, shuffle=False)
    share = next(LocalFeed(prepared_for(config, on_cluster=True), config, 0, 1).train_batches(1, 1))
    assert [example.input_ids.tolist() for (example,) in share.examples] == [[0, 1, 9], [0, 2, 7, 9]]


def test_batches_come_from_ray_data_tasks_and_equal_the_local_ones(data, monkeypatch, capfd):
    expected = as_lists(LocalFeed(*data, 1, 3).train_batches(100, 300))
    monkeypatch.setattr(ShardReader, "examples", None)  # this process can no longer read a shard
    assert as_lists(RayFeed(*data, 1, 3).train_batches(100, 300)) == expected
    assert capfd.readouterr() == ("", "")


def test_evaluation_holds_each_example_once_every_time(data):
    feeds = [RayFeed(*data, rank, 2) for rank in range(2)]
    for _ in range(2):
        assert global_batches([feed.eval_batches() for feed in feeds]) == [list(range(2000, 2007))]


def test_a_stream_keeps_its_order_from_one_dataset_to_the_next(data, monkeypatch):
    monkeypatch.setattr("rayft.data.feeding.feed._READ_EXAMPLES", 16)
    assert global_batches([RayFeed(*data, 0, 1).train_batches(1, 40)]) == steps(*data, 1, 40)
    prepared = dataclasses.replace(data[0], eval=data[0].train)
    batches = RayFeed(prepared, config_for("unused", batch_size=100), 0, 1).eval_batches()
    assert [number_of(example) for share in batches for example in share.examples] == list(range(1003))


def test_one_task_hands_over_each_row_before_it_makes_the_next(tmp_path):
    def rows(folder):
        for number in range(3):
            yield {"number": number, "process": os.getpid()}
            deadline = time.monotonic() + 20
            while not (folder / str(number)).exists():
                assert time.monotonic() < deadline, "the row was held back"
                time.sleep(0.01)

    received = []
    for row in through_stages([packed(tmp_path)], [(rows, 1, 0)], in_order=True):
        (tmp_path / str(row["number"])).touch()
        received.append(row)
    assert received == [{"number": number, "process": received[0]["process"]} for number in range(3)]
    assert ray.data.DataContext.get_current().target_max_block_size > 1  # other datasets keep their blocks


def test_an_endless_stream_starts_late_and_can_be_abandoned(data):
    stream = RayFeed(*data, 0, 1).train_batches(10**7, 10**12)
    assert global_batches([[next(stream)]]) == steps(*data, 10**7, 10**7)
    stream.close()
    assert "rayft-data" not in [thread.name for thread in threading.enumerate()]
    assert list(stream) == []


def test_a_damaged_shard_reaches_the_worker_as_a_data_error(tmp_path):
    config = config_for(write(tmp_path / "t.jsonl", numbered(4)), tmp_path)
    prepared = prepared_for(config)
    (shard,) = Path(prepared.train[0].cache).rglob("*.tokens")
    shard.write_bytes(b"\1" + shard.read_bytes()[1:])
    with pytest.raises(DataError, match=r"^The tokenized data \S+ is damaged"):
        next(RayFeed(prepared, config, 0, 1).train_batches(1, 1))


def test_a_refusal_by_s3_in_a_task_reaches_the_worker_as_that_refusal():
    def refused(*_):
        raise s3_bucket._RefusalError("s3://bucket/a: AWS refused access")

    with pytest.raises(SetupError, match=r"^s3://bucket/a: AWS refused access$"):
        next(through_stages([packed(None)], [(refused, 1, 0)], in_order=True))


def test_the_steps_before_a_damaged_read_still_arrive(tmp_path, monkeypatch):
    monkeypatch.setattr("rayft.data.feeding.feed._READ_STEPS", 1)
    config = config_for(write(tmp_path / "t.jsonl", numbered(8)), tmp_path, shuffle=False)
    prepared = prepared_for(config)
    (shard,) = Path(prepared.train[0].cache).rglob("*.tokens")
    shard.write_bytes(shard.read_bytes()[:-1] + b"\1")
    stream = RayFeed(prepared, config, 0, 1).train_batches(1, 2)
    assert global_batches([[next(stream)]]) == [[0, 1, 2, 3]]
    with pytest.raises(DataError, match=r"^The tokenized data \S+ is damaged"):
        next(stream)


def test_nothing_waits_for_a_cpu_when_others_hold_them_all(tmp_path):
    held = ray.util.placement_group([{"CPU": 2}])
    assert held.wait(60)
    try:
        config = config_for(write(tmp_path / "t.jsonl", padded(200)), tmp_path, shuffle=False)
        stream = RayFeed(prepared_for(config, on_cluster=True), config, 0, 1).train_batches(1, 2)
        assert global_batches([stream]) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    finally:
        ray.util.remove_placement_group(held)


def streamed_images(prepared, config):
    (batch,) = RayFeed(prepared, config, 0, 1).train_batches(1, 1)
    return [image.content for (one,) in batch.examples for image in one.images]


@pytest.mark.slow
def test_tasks_read_store_and_stream_images_that_this_process_never_opens(tmp_path, monkeypatch):
    write_pictures(tmp_path, 150)
    path = write(tmp_path / "t.jsonl", map(asking, range(150)))
    here = prepared_for(config_for(path, tmp_path / "here"), seeing()[0])
    monkeypatch.setattr(image_survey, "read_image", None)
    monkeypatch.setattr(parts, "tokenize", None)
    monkeypatch.setattr(ShardReader, "with_contents", None)
    config = config_for(path, tmp_path / "there", 150, shuffle=False)
    there = prepared_for(config, seeing()[0], on_cluster=True)
    assert (there.origins, there.train_digest) == (here.origins, here.train_digest)
    assert streamed_images(there, config) == list(map(png, range(150)))


@pytest.mark.parametrize("folder", [None, "/proc/self/cwd"], ids=["by a task", "which only the driver sees"])
@pytest.mark.slow
def test_evaluation_prompts_have_their_images(tmp_path, monkeypatch, folder):
    write_pictures(tmp_path, 20)
    monkeypatch.chdir(tmp_path)
    source = {"path": write(tmp_path / "t.jsonl", map(asking, range(20))), "image_folder": folder}
    config = config_for(source, tmp_path, eval=source)
    prepared = prepared_for(config, seeing()[0])
    if not folder:
        monkeypatch.setattr(prompts, "prompts_in", None)
    found = prompts.eval_prompts(config, seeing()[0], prepared, join_cluster=lambda: None)
    assert [content_of(image) for one in found for image in one.images] == list(map(png, range(20)))


@pytest.mark.slow
def test_images_that_only_the_driver_sees_are_not_skipped_as_bad(tmp_path, monkeypatch):
    write_pictures(tmp_path, 20)
    monkeypatch.chdir(tmp_path)  # in other processes that folder is then another
    source = {"path": write(tmp_path / "t.jsonl", map(asking, range(20))), "image_folder": "/proc/self/cwd"}
    config, notices = config_for(source, tmp_path, 20, shuffle=False, skip_bad_rows=True), []
    prepared = prepared_for(config, seeing()[0], notices, on_cluster=True)
    assert streamed_images(prepared, config) == list(map(png, range(20)))
    assert "not every node sees /proc/self/cwd/0.png" in notices[0]
