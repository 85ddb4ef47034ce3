"""The cache: what it is keyed by, what it announces, and what happens when it is damaged."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from rayft.config.data import Source
from rayft.data.feeding.feed import LocalFeed, source_rows
from rayft.data.preparing import cache, corpus, parts
from rayft.data.preparing.prepare import check_sources, is_prepared, prepare
from rayft.data.reading.source_file import SourceFile
from rayft.data.store import shards
from rayft.errors import DataError, SetupError
from tests.data import samples
from tests.data.samples import config_for, numbered, prepared_for, steps, vocabulary, write

ROWS = [{"prompt": f"q{number}", "completion": "a" * number} for number in range(30)]


@pytest.fixture
def config(tmp_path):
    return config_for(write(tmp_path / "t.jsonl", numbered(300)), tmp_path / "runs", batch_size=300)


def test_a_hit_needs_no_cluster_and_repeats_the_notices_under_the_present_name(tmp_path):
    first, second = [], []
    prepared_for(
        config_for(write(tmp_path / "old.jsonl", ROWS), tmp_path, max_length=40, too_long="cut"), None, first
    )
    config = config_for(write(tmp_path / "new.jsonl", ROWS), tmp_path, max_length=40, too_long="cut")
    assert is_prepared(config, vocabulary())
    prepared = prepare(config, vocabulary(), on_cluster=True, notice=second.append, progress=pytest.fail)
    assert second == [text.replace("old.jsonl", "new.jsonl") for text in first]
    assert any("rows cut" in text for text in second) and any("1 row left out" in text for text in second)
    assert "new.jsonl" in source_rows(prepared, config, 1)[0]


def test_content_tokenizer_template_and_settings_each_change_the_key(tmp_path):
    path = write(tmp_path / "t.jsonl", ROWS)
    prepared_for(config_for(path, tmp_path))
    assert is_prepared(config_for(path, tmp_path, seed=1, batch_size=9, shuffle=False), vocabulary())
    for words in (vocabulary(samples.GEMMA), vocabulary(frame="$A")):
        assert not is_prepared(config_for(path, tmp_path), words)
    swapped = {"prompt": "completion", "completion": "prompt"}
    for setting in ({"max_length": 99}, {"train_on": "all"}, {"columns": swapped}, {"eval_fraction": 0.5}):
        assert not is_prepared(config_for(path, tmp_path, **setting), vocabulary())
    Path(path).write_text(Path(path).read_text().replace("q7", "q8"))
    assert not is_prepared(config_for(path, tmp_path), vocabulary())


def test_an_unchanged_file_is_not_opened_again_and_a_changed_one_is(config, monkeypatch):
    expected = prepared_for(config)
    with monkeypatch.context() as patch:
        patch.setattr(SourceFile, "open", None)
        check_sources(config, vocabulary())
        assert is_prepared(config, vocabulary())
        assert prepared_for(config) == expected
    before = Path(config.data.train).stat()
    write(config.data.train, numbered(300)[::-1])
    os.utime(config.data.train, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not is_prepared(config, vocabulary())


@pytest.fixture
def tiny_parts(monkeypatch):
    """Parts of a few rows, and shards of one block."""
    monkeypatch.setattr(corpus, "CHUNK_BYTES", 300)
    monkeypatch.setattr(corpus, "_PARTS", 60)
    monkeypatch.setattr(parts, "CHUNK_BYTES", 300)
    monkeypatch.setattr(shards, "SHARD_BLOCKS", 1)
    for module in (shards, cache):
        monkeypatch.setattr(module, "SHARD_ROWS", 256)


@pytest.mark.parametrize("settings", [{}, {"eval_fraction": 0.2}, {"join_text": True, "max_length": 16}])
def test_the_digest_depends_on_content_alone_and_not_on_files_or_parts(tmp_path, settings):
    def digests(source, storage):
        prepared = prepared_for(config_for(source, tmp_path / storage, **settings))
        return prepared.train_digest, prepared.eval_digest

    rows = numbered(700)
    expected = digests(write(tmp_path / "whole.jsonl", rows), "whole")
    write(tmp_path / "parts/1.jsonl", rows[:333])
    parquet.write_table(pa.Table.from_pylist(rows[333:]), tmp_path / "parts/2.parquet")
    assert digests(str(tmp_path / "parts"), "parts") == expected
    assert digests(write(tmp_path / "other.jsonl", [rows[1], rows[0], *rows[2:]]), "other") != expected


@pytest.mark.parametrize("fraction", [None, 0.05, 0.5])
@pytest.mark.parametrize("length", [None, 3, 400])
@pytest.mark.slow
def test_shards_made_from_many_parts_hold_the_rows_or_blocks_in_order(tmp_path, tiny_parts, length, fraction):
    draw = np.random.default_rng(0)
    units = [draw.integers(250, size=3 + number * 37 % 23).tolist() for number in range(1024)]
    rows = [{"input_ids": unit} for unit in units]
    joining = {"join_text": True, "max_length": length} if length else {}
    if length:
        ids = [number for unit in units for number in unit]
        units = [ids[start : start + length] for start in range(0, len(ids) - length + 1, length)]
    path = write(tmp_path / "t.jsonl", rows)
    config = config_for(path, tmp_path, 10**4, shuffle=False, eval_fraction=fraction, **joining)
    feed = LocalFeed(prepared_for(config), config, 0, 1)
    trained, held = (
        [example.input_ids.tolist() for share in shares for (example,) in share.examples]
        for shares in (feed.train_batches(1, 1), feed.eval_batches())
    )
    assert len(held) == pytest.approx((fraction or 0) * len(units), abs=1)
    assert held == [unit for unit in units if unit in held]
    assert trained == [unit for unit in units if unit not in held]
    assert trained == [
        example.input_ids.tolist() for example in samples.examples_of(path, eval_fraction=fraction, **joining)
    ]


def test_a_block_of_joined_text_has_the_line_of_its_first_token(tmp_path, tiny_parts):
    lengths = [3, 2000, 1, 1, 1, 1, 700, 2, 90]
    path = write(
        tmp_path / "t.jsonl", [{"input_ids": [line] * count} for line, count in enumerate(lengths, 1)]
    )
    config = config_for(path, tmp_path, 10**4, shuffle=False, join_text=True, max_length=3)
    expected = [f"{path}:{line}" for line in np.repeat(range(1, 10), lengths)[::3]]
    assert source_rows(prepared_for(config), config, 1) == expected
    assert [row.place for row in samples.training_examples(config, vocabulary(), print)] == expected


def test_a_transform_is_called_again_and_the_cache_is_found_by_its_rows(tmp_path):
    system, path = tmp_path / "system.txt", write(tmp_path / "t.jsonl", ROWS[1:])
    source = Source(path=path, transform=lambda row: row | {"system": system.read_text()})
    system.write_text("Be brief.")
    brief = prepared_for(config_for(source, tmp_path))
    system.write_text("Be brief, yes.")
    assert prepared_for(config_for(source, tmp_path)).train_tokens == brief.train_tokens + 29 * len(", yes")
    config = config_for(Source(path=path, transform=lambda row: row | {"system": "Be brief."}), tmp_path)
    assert prepare(config, vocabulary(), on_cluster=False, notice=print, progress=pytest.fail) == brief


def test_what_a_transform_remembers_of_the_hashing_does_not_reach_the_tokenizing(tmp_path):
    seen = set()
    source = Source(
        path=ROWS[1:] * 2,
        transform=lambda row: None if row["prompt"] in seen else seen.add(row["prompt"]) or row,
    )
    assert prepared_for(config_for(source, tmp_path)).train_examples == 29


def test_other_weights_give_another_digest(tmp_path):
    a, b = write(tmp_path / "a.jsonl", numbered(20)), write(tmp_path / "b.jsonl", numbered(20, 20))
    configs = [
        config_for([{"path": a, "weight": x}, {"path": b, "weight": y}], tmp_path)
        for x, y in ((1, 3), (0.25, 0.75), (1, 1))
    ]
    first, same, other = (prepared_for(config).train_digest for config in configs)
    assert first == same != other


@pytest.mark.slow
def test_rows_are_found_across_shards(tmp_path):
    rows = [{"input_ids": [number // 200 % 250, number % 200]} for number in range(66_000)]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "t.parquet")
    config = config_for(str(tmp_path / "t.parquet"), tmp_path, batch_size=1000, shuffle=False)
    prepared = prepared_for(config)
    assert len(list(Path(prepared.train[0].cache).rglob("*.tokens"))) == 2
    assert steps(prepared, config, 66, 66, 2) == [list(range(15_000, 16_000))]
    assert is_prepared(config, vocabulary())


def test_skipped_rows_are_listed_in_a_report(tmp_path):
    path, notices = write(tmp_path / "t.jsonl", [{"prompt": "q"}, *ROWS, "text"]), []
    prepared = prepared_for(config_for(path, tmp_path, skip_bad_rows=True), None, notices)
    report = Path(prepared.train[0].cache, "skipped.jsonl")
    assert f"2 rows skipped as bad, listed in {report}" in notices[-1]
    rows = [json.loads(line) for line in report.read_text().splitlines()]
    assert [(row["file"], row["line"]) for row in rows] == [(path, 1), (path, 32)]
    assert "no column 'completion'" in rows[0]["cause"]


def test_an_interrupted_prepare_keeps_its_parts_and_nothing_that_looks_whole(config, tiny_parts, monkeypatch):
    def interrupt(done):
        if len(list(Path(config.storage).rglob("*.npz"))) == 20:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepare(config, vocabulary(), on_cluster=False, notice=print, progress=interrupt)
    assert not is_prepared(config, vocabulary())
    *_, damaged = sorted(Path(config.storage).rglob("*.npz"))
    first_again = int(np.load(damaged)["entries"]["position"][0])
    damaged.write_bytes(b"damaged")
    tokenize, lines = parts.tokenize, []
    monkeypatch.setattr(
        parts, "tokenize", lambda c, *more: lines.extend(p for p, _ in c.rows()) or tokenize(c, *more)
    )
    assert sorted(steps(prepared_for(config), config, 1, 1)[0]) == list(range(300))
    assert first_again > 50 and lines == list(range(first_again, 301))
    assert not list(Path(config.storage).rglob("*.npz"))


def test_parts_that_were_cut_to_another_size_are_not_taken_up(config, tiny_parts, monkeypatch):
    def interrupt(done):
        if done > 0.2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepare(config, vocabulary(), on_cluster=False, notice=print, progress=interrupt)
    monkeypatch.setattr(corpus, "_PARTS", 10)
    assert sorted(steps(prepared_for(config), config, 1, 1)[0]) == list(range(300))


def test_a_file_that_changes_while_it_is_read_is_refused(config):
    def change(_):
        write(config.data.train, numbered(10))

    with pytest.raises(DataError, match="changed while it was being read"):
        prepare(config, vocabulary(), on_cluster=False, notice=print, progress=change)
    write(config.data.train, numbered(300))
    assert not is_prepared(config, vocabulary())


def test_concurrent_prepares_agree_and_leave_a_whole_cache(config):
    vocabulary()
    with ThreadPoolExecutor(4) as pool:
        results = set(pool.map(prepared_for, [config] * 4))
    assert len(results) == 1
    assert sorted(steps(results.pop(), config, 1, 1)[0]) == list(range(300))


@pytest.mark.parametrize("pattern", ["*.tokens", "*.index", shards.MANIFEST])
@pytest.mark.parametrize("damage", ["missing", "truncated", "changed"])
def test_damage_is_never_read_and_the_next_prepare_mends_it(config, pattern, damage):
    prepared = prepared_for(config)
    expected = steps(prepared, config, 1, 1)
    (path,) = Path(prepared.train[0].cache).rglob(pattern)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.unlink()
    if damage != "missing":
        path.write_bytes(content if damage == "changed" else content[: len(content) // 3])
    if pattern != shards.MANIFEST:
        with pytest.raises(DataError, match=r"is (damaged|missing)"):
            steps(prepared, config, 1, 1)
    assert not is_prepared(config, vocabulary())
    assert steps(prepared_for(config), config, 1, 1) == expected


def test_storage_that_cannot_be_written_is_named(config):
    with pytest.raises(SetupError, match="Cannot keep tokenized data"):
        prepared_for(config_for(config.data.train, config.data.train))
