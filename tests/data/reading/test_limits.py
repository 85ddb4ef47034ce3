"""Small files that unpack to much: memory stays bounded, or the file is refused before it is unpacked."""

import gzip
import random

import pyarrow as pa
import pytest
from pyarrow import parquet

from rayft.config.data import Columns, Source
from rayft.data.reading.chunks import read_chunks
from rayft.data.reading.sources import find_files
from rayft.errors import DataError

MIB = 2**20


def chunks_of(path):
    (file,), _ = find_files(Source(path=str(path)), Columns(), "data.train", "sequences")
    return read_chunks(file, 0)


def repeated(value, count):
    return pa.DictionaryArray.from_arrays(pa.array([0] * count, pa.int8()), [value])


def test_a_large_value_that_parquet_stores_once_is_not_unpacked_for_every_row_at_once(tmp_path):
    table = pa.table({"text": repeated("x" * 8 * MIB, 128)})
    parquet.write_table(table, tmp_path / "a.parquet", store_schema=False, dictionary_pagesize_limit=2**30)
    before, chunks = pa.total_allocated_bytes(), chunks_of(tmp_path / "a.parquet")
    assert [len(row["text"]) for _, row in next(chunks).rows()] == [8 * MIB]
    assert pa.total_allocated_bytes() - before < 300 * MIB  # 256 for rows, of 1,024, and the dictionary


def test_a_row_group_that_would_unpack_whole_is_refused_and_a_column_that_is_not_used_is_not_read(tmp_path):
    large = pa.chunked_array([pa.array(["x" * 2 * MIB])] * 130)
    path, options = tmp_path / "a.parquet", {"compression": "zstd", "use_dictionary": False}
    parquet.write_table(pa.table({"text": large}), path, **options)
    with pytest.raises(DataError, match=r"'text' unpacks to more than 256 MiB.*smaller row_group_size"):
        next(chunks_of(path))
    parquet.write_table(pa.table({"text": large}), path, row_group_size=10, **options)
    assert [position for position, _ in next(chunks_of(path)).rows()] == [-1]
    parquet.write_table(pa.table({"text": ["t"] * 130, "scan": large}), path, **options)
    assert [row for _, row in next(chunks_of(path)).rows()] == [{"text": "t"}] * 130


@pytest.mark.slow
def test_a_row_group_of_a_hundred_photographs_is_read_within_a_limit_of_its_own(tmp_path, monkeypatch):
    photographs = [random.Random(seed).randbytes(3 * MIB) for seed in range(100)]
    table = pa.table({"text": ["t"] * 100, "image": [{"bytes": one} for one in photographs]})
    parquet.write_table(table, tmp_path / "a.parquet")
    rows = (row for chunk in chunks_of(tmp_path / "a.parquet") for _, row in chunk.rows())
    assert all(row["image"]["bytes"] == one for row, one in zip(rows, photographs, strict=True))
    monkeypatch.setattr("rayft.data.reading.arrow_files._MOST_STORED_BYTES", 290 * MIB)
    with pytest.raises(DataError, match=r"unpacks to more than 290 MiB in a row group of 100 rows"):
        next(chunks_of(tmp_path / "a.parquet"))


@pytest.mark.parametrize(
    ("name", "start", "piece", "message"),
    [
        ("a.jsonl.gz", '{"text": "', "x", r"gz:1: it is longer than"),
        ("a.json.gz", '[\n{"text": "', "x", r"gz:2: it is longer than"),
        ("a.csv.gz", "id,text\n", "x", r"gz:2: it is longer than"),
        ("a.csv.gz", 'id,text\n"', "x" * 1020 + '\n","', r"gz:2: it is longer than"),
        ("a.arrow.gz", "", "x", "unpacks to more than 256 MiB"),
    ],
    ids=["line", "array", "cell", "cells", "arrow"],
)
def test_a_row_of_a_gigabyte_is_refused_before_its_end_is_read(tmp_path, name, start, piece, message):
    member = gzip.compress(piece.encode() * (MIB // len(piece)))
    (tmp_path / name).write_bytes(gzip.compress(start.encode()) + member * 1024 + b"damaged")
    with pytest.raises(DataError, match=message):
        next(chunks_of(tmp_path / name))
