"""Datasets of a hub on loopback, as the real `datasets` and `huggingface_hub` find them."""

import json
import shutil

import datasets
import pyarrow as pa
import pytest
import ray
from pyarrow import parquet

from rayft.data.feeding.feed import LocalFeed
from rayft.data.preparing.corpus import find_corpora
from rayft.data.preparing.prepare import check_sources, is_prepared
from rayft.data.preparing.prompts import eval_prompts
from rayft.data.reading.hub_files import files_with_images, hub_builder
from rayft.errors import DataError
from rayft.images import content_of
from rayft.inference.prompt_file import _estimated_images
from rayft.plan import data_size
from tests.data.pictures import png, seeing
from tests.data.samples import config_for, numbered, prepared_for, steps, write
from tests.support.mock_hub import mock_dataset_hub

ID = "some/set"
FEATURES = datasets.Features(
    prompt=datasets.Value("string"), completion=datasets.Value("string"), images=[datasets.Image()]
)
CARD = """---
configs:
- config_name: big
  data_dir: big
{}---
"""
DESCRIBED = """dataset_info:
- config_name: big
  features:
  - {name: prompt, dtype: string}
  - {name: completion, dtype: string}
  - {name: images, list: image}
"""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (tmp_path / "repository/big").mkdir(parents=True)
    (tmp_path / "repository/README.md").write_text(CARD.format(""))
    with mock_dataset_hub({ID: tmp_path / "repository"}, tmp_path / "driver", monkeypatch) as hub:
        yield hub


def publish(hub, each=4):
    """Three files for training and one for testing. Row N has picture N."""
    for number, name in enumerate(["train-0", "train-1", "train-2", "test"]):
        rows = [
            {"prompt": "What?", "completion": f"No. {n}", "images": [{"bytes": png(n), "path": f"{n}.png"}]}
            for n in range(number * each, (number + 1) * each)
        ]
        table = pa.Table.from_pylist(rows, FEATURES.arrow_schema)
        parquet.write_table(table, hub.folders[ID] / f"big/{name}.parquet", row_group_size=3)


def pictures_in(prepared, config):
    (batch,) = LocalFeed(prepared, config, 0, 1).train_batches(1, 1)
    return [content_of(image) for (one,) in batch.examples for image in one.images]


def downloaded(cache):
    return sorted(path.stem for path in cache.rglob("*.parquet") if path.is_file() and path.stat().st_size)


def start_again_offline(hub, monkeypatch):
    hub_builder.cache_clear()
    files_with_images.cache_clear()
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    hub.intercept = lambda *_: 500


def test_text_is_loaded_by_config_split_and_revision_and_then_needs_no_network(hub, tmp_path, monkeypatch):
    write(hub.folders[ID] / "big/train.jsonl", numbered(6))
    write(hub.folders[ID] / "big/test.jsonl", numbered(2, 50))
    source = {"path": ID, "config": "big", "revision": "v2"}
    config = config_for(source | {"split": "train[2:4]+test"}, tmp_path, shuffle=False)
    assert steps(prepared_for(config), config, 1, 1) == [[2, 3, 50, 51]]
    prepared = prepared_for(config_for(source, tmp_path, eval=source))
    assert (prepared.train_examples, prepared.eval_examples) == (6, 2)
    assert "/resolve/v2/" in hub.requests[0]
    with pytest.raises(DataError, match=r"no file or folder here, and cannot be loaded from the hub.*small"):
        prepared_for(config_for(source | {"config": "small"}, tmp_path))
    start_again_offline(hub, monkeypatch)
    assert prepared_for(config_for(source, tmp_path, eval=source)).origins == prepared.origins


@pytest.mark.parametrize("card", ["", DESCRIBED], ids=["by a footer", "by its card"])
def test_a_slice_of_images_downloads_only_its_files_and_has_the_rows_of_datasets(hub, tmp_path, card):
    publish(hub)
    (hub.folders[ID] / "README.md").write_text(CARD.format(card))
    config = config_for({"path": ID, "split": "train[40%:90%]"}, tmp_path, 12, shuffle=False)
    check_sources(config, seeing()[0])
    assert not is_prepared(config, seeing()[0]) and not downloaded(tmp_path / "driver")
    prepared = prepared_for(config, seeing()[0])
    assert downloaded(tmp_path / "driver") == ["train-1", "train-2"]
    assert pictures_in(prepared, config) == list(map(png, range(5, 11)))
    theirs = config_for(datasets.load_dataset(ID, split="train[40%:90%]"), tmp_path / "theirs")
    assert prepared.train_digest == prepared_for(theirs, seeing()[0]).train_digest


def test_a_changed_file_on_the_hub_is_prepared_again(hub, tmp_path, monkeypatch):
    config = config_for(ID, tmp_path, 12, shuffle=False)
    for each, is_cached in [(2, False), (2, True), (1, False)]:
        publish(hub, each)
        with mock_dataset_hub(hub.folders, tmp_path / "cache", monkeypatch):
            assert is_prepared(config, seeing()[0]) == is_cached
            assert pictures_in(prepared_for(config, seeing()[0]), config) == list(map(png, range(3 * each)))
            assert bool(downloaded(tmp_path / "cache")) != is_cached
        shutil.rmtree(tmp_path / "cache")


def test_images_that_were_downloaded_need_no_network_and_go_before_an_older_copy(hub, tmp_path, monkeypatch):
    publish(hub, 1)
    datasets.load_dataset(ID)
    shutil.rmtree(tmp_path / "driver/hub")  # the hub here has only one commit
    publish(hub)
    config = config_for({"path": ID, "split": "train[-2:]"}, tmp_path, shuffle=False)
    prepared_for(config, seeing()[0])
    start_again_offline(hub, monkeypatch)
    assert is_prepared(config, seeing()[0])
    config = config_for({"path": ID, "split": "train[-3:]"}, tmp_path, shuffle=False)
    assert pictures_in(prepared_for(config, seeing()[0]), config) == [png(9), png(10), png(11)]


def test_a_dataset_that_is_gone_from_the_hub_is_not_taken_from_an_earlier_list(hub, tmp_path, monkeypatch):
    publish(hub)
    prepared_for(config := config_for(ID, tmp_path), seeing()[0])
    with (
        mock_dataset_hub({}, tmp_path / "driver", monkeypatch),
        pytest.raises(DataError, match="cannot be loaded from the hub"),
    ):
        prepared_for(config, seeing()[0])


def test_a_plan_counts_a_prepared_slice_however_large_its_split_is(hub, tmp_path, monkeypatch):
    publish(hub)
    monkeypatch.setattr(data_size, "_QUICK_TO_HASH_BYTES", 1)
    prepared_for(config := config_for({"path": ID, "split": "train[:5]"}, tmp_path), seeing()[0])
    monkeypatch.setattr(data_size, "Excerpt", None)
    found = data_size.data_size(config, seeing()[0], None)
    assert (found.basis, found.examples) == ("counted", 5)


@pytest.mark.parametrize(("split", "first"), [("train[-2:]+test", 10), ("all", 0)])
def test_splits_with_images_can_be_joined(hub, tmp_path, split, first):
    publish(hub)
    config = config_for({"path": ID, "split": split}, tmp_path, 16, shuffle=False)
    assert pictures_in(prepared_for(config, seeing()[0]), config) == list(map(png, range(first, 16)))


def test_the_images_of_prompts_are_counted_without_a_download(hub, tmp_path):
    publish(hub, 20)
    (corpus,) = find_corpora(config_for(ID, tmp_path))
    assert _estimated_images(corpus) == pytest.approx(60, rel=0.25) and not downloaded(tmp_path / "driver")


def test_a_filter_in_the_card_applies(hub, tmp_path):
    publish(hub)
    (hub.folders[ID] / "README.md").write_text(
        CARD.format("  filters: [[completion, in, [No. 7, No. 13]]]\n")
    )
    config = config_for(ID, tmp_path)
    assert pictures_in(prepared_for(config, seeing()[0]), config) == [png(7)]


def test_a_folder_of_images_on_the_hub_is_read(hub, tmp_path):
    for n in range(3):
        (hub.folders[ID] / f"big/{n}.png").write_bytes(png(n))
    rows = [{"file_name": f"{n}.png", "prompt": "What?", "completion": "No."} for n in range(3)]
    (hub.folders[ID] / "big/metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    config = config_for(ID, tmp_path, shuffle=False)
    assert pictures_in(prepared_for(config, seeing()[0]), config) == list(map(png, range(3)))


def test_a_wrong_split_costs_no_download_and_a_failed_download_names_the_file(hub, tmp_path):
    publish(hub)
    with pytest.raises(DataError, match="has the splits train, test"):
        check_sources(config_for({"path": ID, "split": "dev"}, tmp_path), seeing()[0])
    assert not downloaded(tmp_path / "driver")
    hub.intercept = lambda _, path: 403 if path.endswith("train-1.parquet") else None
    with pytest.raises(DataError, match=r"^hf://datasets/some/set/big/train-1.parquet: cannot download it"):
        prepared_for(config_for(ID, tmp_path, skip_bad_rows=True), seeing()[0])


@pytest.mark.slow
@pytest.mark.cluster
def test_nodes_download_the_images_and_the_driver_only_what_they_cannot(hub, tmp_path, monkeypatch):
    publish(hub, 30)
    monkeypatch.setattr("rayft.data.preparing.corpus.SMALL_BYTES", 0)  # so that these count as many
    variables = {"HF_ENDPOINT": hub.endpoint, "HF_HUB_CACHE": str(tmp_path / "node"), "HF_HUB_OFFLINE": "0"}
    ray.init(
        num_cpus=2, include_dashboard=False, object_store_memory=2**28, runtime_env={"env_vars": variables}
    )
    try:
        config = config_for(ID, tmp_path / "runs", 90, shuffle=False, eval=ID)
        prepared = prepared_for(config, seeing()[0], on_cluster=True)
        assert pictures_in(prepared, config) == list(map(png, range(90)))
        found = eval_prompts(config, seeing()[0], prepared, join_cluster=lambda: None)
        assert [content_of(image) for one in found for image in one.images] == list(map(png, range(90, 120)))
        assert downloaded(tmp_path / "node") == ["test", "train-0", "train-1", "train-2"]
        assert not downloaded(tmp_path / "driver")

        config, notices = config_for(ID, tmp_path / "other", 90, shuffle=False), []
        prepared_for(config_for({"path": ID, "split": "train[30:60]"}, tmp_path / "slice"), seeing()[0])
        shutil.rmtree(tmp_path / "node")  # only the driver has that file now, and nobody can get it
        hub.intercept = lambda _, path: 401 if path.endswith("train-1.parquet") else None
        again = prepared_for(config, seeing()[0], notices, on_cluster=True)
        assert again.train_digest == prepared.train_digest
        assert "not every node sees hf://datasets/some/set/" in notices[0] and "HF_TOKEN" in notices[0]
    finally:
        ray.shutdown()
