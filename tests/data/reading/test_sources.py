"""Data from Python and from `datasets`, and what spares users a conversion script."""

import functools
import json
import pickle
import sys

import datasets
import numpy as np
import pyarrow as pa
import pytest
import yaml
from pyarrow import feather, parquet

import rayft
from rayft.config.data import Columns, Source, storable
from rayft.config.validation import plain, validated
from rayft.data.preparing.prepare import check_sources, is_prepared
from rayft.data.reading.sources import find_files
from rayft.data.reading.transforms import transform_from
from rayft.errors import ConfigError, DataError
from rayft.run.inputs.resolving import with_absolute_paths
from rayft.run.live.opening import Opening
from rayft.run.record import read_record
from rayft.tracking.console.terminal import Console
from tests.data.reading.test_files import numbers, plainly, saved, seen
from tests.data.samples import chat, config_for, numbered, prepared_for, read, vocabulary, write
from tests.support.tiny import save_model


def call(name, **arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}


def tool(name, parameter):
    return {"name": name, "parameters": {"properties": {parameter: {"type": "string"}}}}


SETS = {
    "mixed answers": [
        {"question": "Legs?", "answer": 10},
        {"question": "Colour?", "answer": 'Red,\n"mostly"'},
    ],
    "mixed contents": [
        {"messages": chat([{"type": "text", "text": "Hi"}], "Hello")},
        {"messages": chat("Bye", "So long"), "system": "Be brief."},
    ],
    "tools": [
        {"messages": [*chat("q"), call("tide", port="Brest")], "tools": [tool("tide", "port")]},
        {"messages": [*chat("q"), call("double", n=2)], "tools": [tool("double", "n")]},
        {"messages": chat("q", "a")},
    ],
    "arguments of mixed types": [
        {"messages": [*chat("q"), call("f", value=value)]} for value in ("é/", 2, [1, "b"], {"c": None})
    ],
    "nulls that are meant": [
        {
            "messages": [*chat("q"), call("tide", port=port, day=None)],
            "tools": [{"name": "tide", "parameters": {"properties": {"day": {"default": None}}}}],
        }
        for port in ("Brest", "Ys")
    ],
    "history": [
        {"instruction": "q", "output": "a"},
        {"instruction": "q", "output": "a", "history": [["p", "b"]]},
    ],
}


def from_python(train):
    return rayft.DataConfig(train=train).train


@pytest.mark.parametrize("name", SETS)
def test_a_dataset_gives_the_tokens_of_its_json_lines_however_it_is_kept(tmp_path, name):
    path = write(tmp_path / "rows.jsonl", SETS[name])
    dataset = datasets.Dataset.from_json(path, cache_dir=str(tmp_path / "cache"))
    dataset.to_parquet(tmp_path / "rows.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    for source in (dataset, from_python(SETS[name]), str(tmp_path / "rows.parquet"), str(tmp_path / "saved")):
        assert read(source) == read(path)


def test_a_null_that_a_table_cannot_tell_from_padding_is_left_out_and_counted(tmp_path):
    tools = [[{"name": "f", "parameters": {"properties": {"n": {"default": n}}}}] for n in (None, 3, 4)]
    calls = [call("f", a=1), call("f", b=2, c=None), call("f", a=1, b=2, c=None)]
    rows = [{"messages": [*chat("q"), one], "tools": own} for one, own in zip(calls, tools, strict=True)]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    notices = []
    targets = [target for _, target in read(str(tmp_path / "a.parquet"), None, notices)]
    for target, arguments in zip(targets, [{"a": 1}, {"b": 2}, {"a": 1, "b": 2, "c": None}], strict=True):
        assert json.dumps(arguments) in target
    assert "2 rows with a null in a tool's schema or arguments" in notices[1]


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_column_of_pickles_is_refused_unless_it_is_not_used(tmp_path, suffix, nested):
    metadata = {"ARROW:extension:name": "ray.data.arrow_pickled_object", "ARROW:extension:metadata": ""}
    field, value = pa.field("content", pa.large_binary(), metadata=metadata), pickle.dumps("a")
    if nested:
        field, value = pa.field("content", pa.list_(pa.struct([field]))), [{"content": value}]
    path = str(tmp_path / f"a.{suffix}")
    write_table = parquet.write_table if suffix == "parquet" else feather.write_feather
    write_table(pa.table([["t"], [value]], pa.schema([("text", pa.string()), field])), path)
    assert read(path)[0][0] == "<s>t</s>"
    for source in (
        {"path": path, "columns": {"text": "content"}},
        Source(path=path, transform=lambda row: row),
    ):
        with pytest.raises(
            DataError, match=rf"a\.{suffix}: the column 'content' holds pickled Python objects"
        ):
            read(source)


def test_a_dataset_is_read_as_its_user_sees_it():
    dataset = datasets.Dataset.from_list(numbered(6))
    assert numbers(dataset.select([4, 1, 3]).with_format("numpy")) == [4, 1, 3]
    assert (
        numbers(dataset.with_transform(lambda batch: {"input_ids": [[0, 9]] * len(batch["input_ids"])}))
        == [9] * 6
    )
    assert numbers(datasets.DatasetDict(test=dataset, train=dataset.select([2]))) == [2]


def test_lists_of_rows_and_lists_of_sources_are_told_apart(tmp_path):
    path = write(tmp_path / "a.jsonl", numbered(1, 7))
    rows = [{"path": "main.py", "input_ids": np.array([0, 5])}]
    assert numbers(from_python(rows)) == [5]
    assert numbers(from_python([rows, path, {"path": path}, Source(path=rows, weight=1)])) == [5, 7, 7, 5]
    with pytest.raises(DataError, match=r"python:list, row 2: the completion is .*'object'"):
        read(from_python([{"prompt": "q", "completion": "a"}, {"prompt": "q", "completion": object()}]))


def test_rows_from_python_count_by_content_and_are_read_at_each_start(tmp_path):
    rows = numbered(20)
    config = with_absolute_paths(config_for(from_python(rows), tmp_path))
    digest = prepared_for(config).train_digest
    assert digest == prepared_for(config_for(write(tmp_path / "a.jsonl", rows), tmp_path)).train_digest
    assert is_prepared(config_for(from_python(numbered(20)), tmp_path), vocabulary())
    rows.reverse()
    assert prepared_for(config).train_digest != digest


def test_a_record_names_python_objects_and_cannot_be_run_without_them():
    data = storable(rayft.DataConfig(train=numbered(3), eval=Source(path="a", transform=lambda row: row)))
    config = validated(yaml.safe_load(yaml.safe_dump({"model": {"name": "m"}, "data": plain(data)})))
    assert (config.data.train.path, config.data.eval.transform) == ("python:list", "python:<lambda>")
    with pytest.raises(DataError, match="was given from Python"):
        check_sources(config, vocabulary())


TASK = {"task": "q", "instances": [{"input": "i", "output": "a"}, {"output": "b"}]}


@pytest.mark.parametrize("as_text", [False, True])
def test_a_path_reaches_into_the_only_row_of_a_file_and_the_rest_is_named(tmp_path, as_text):
    row = TASK | {"instances": json.dumps(TASK["instances"])} if as_text else TASK
    path, notices = write(tmp_path / "a.jsonl", [row]), []
    assert plainly(path, notices, columns={"prompt": "Task", "completion": "instances.0.output"}) == [
        seen("q", "a")
    ]
    assert "not used: 'instances.0.input', 'instances.1')" in notices[0]
    with pytest.raises(DataError, match=r"a\.jsonl:1: it has no column 'instances\.2\.output'"):
        plainly(path, columns={"prompt": "task", "completion": "instances.2.output"})


def test_the_only_line_is_a_row_and_a_wrappers_other_keys_are_named(tmp_path):
    whole, notices = {"context": "c", "pairs": [{"question": "q", "answer": "a"}]}, []
    with pytest.raises(DataError, match="no format fits the columns 'context', 'pairs'"):
        plainly(write(tmp_path / "a.jsonl", [whole]))
    assert plainly(write(tmp_path / "a.json", [whole]), notices) == [seen("q", "a")]
    assert "'context (beside the rows)'" in notices[0]


def test_the_only_row_is_not_taken_apart_for_its_table_nor_before_its_transform(tmp_path):
    table = {"columns": ["text"], "data": [["cell"]]}
    for name in ("a.jsonl", "a.json"):
        assert plainly(write(tmp_path / name, [table | {"question": "q", "answer": "a"}])) == [seen("q", "a")]
        source = Source(path=write(tmp_path / name, [TASK]), transform=each_instance)
        assert plainly(source) == [seen("q", "a"), seen("q", "b")]
    with pytest.raises(DataError, match="no format fits the columns 'columns', 'data', 'title'"):
        plainly(write(tmp_path / "a.jsonl", [table | {"title": "t"}]))


@pytest.mark.parametrize(
    ("columns", "advice"),
    [
        ("chosen_messages,rejected_messages", "prompt=COLUMN data.columns.completion=COLUMN"),
        ("title,body,reply", "prompt=COLUMN data.columns.completion=COLUMN"),
        ("reply,query,user_id", "prompt=query data.columns.completion=reply"),
    ],
)
def test_advice_names_columns_only_where_they_leave_no_doubt(tmp_path, columns, advice):
    with pytest.raises(DataError, match=advice):
        plainly(saved(tmp_path, "a.csv", f"{columns}\n{columns.upper()}\n"))


def each_instance(row, key="output"):
    for instance in row["instances"]:
        yield {"prompt": row["task"], "completion": instance[key]}


def test_a_transform_gives_no_one_or_several_rows_and_its_faults_are_bad_rows(tmp_path):
    path, notices = write(tmp_path / "a.jsonl", [{"task": "r", "instances": []}, TASK]), []
    assert plainly(Source(path=path, transform=each_instance), notices) == [seen("q", "a"), seen("q", "b")]
    assert "1 row left out by the transform" in notices[1]
    table = saved(tmp_path, "a.csv", "x,y\n1,2\n3,4\n")
    one = Source(
        path=table, transform=lambda row: None if row["x"] == "1" else {"question": "q", "answer": row["y"]}
    )
    assert plainly(one) == [seen("q", "4")]
    for function, cause in [
        (
            functools.partial(each_instance, key="input"),
            r":2: the transform .* fails on it \(KeyError: 'input'",
        ),
        (lambda row: "text", ":1: the transform .* gives 'text'"),
        (lambda row: row, ":1: after the transform, no format fits"),
    ]:
        with pytest.raises(DataError, match=cause):
            plainly(Source(path=path, transform=function))


def test_a_transform_may_give_arrays_and_tuples():
    def rows(row):
        yield {"input_ids": np.array([0, 5]), "scores": np.zeros(3)}
        yield {"input_ids": (np.int64(0), 6)}

    assert numbers(Source(path=[TASK], transform=rows)) == [5, 6]


@pytest.mark.parametrize("kind", [ImportError, FileNotFoundError, MemoryError])
def test_what_a_node_lacks_is_not_skipped_as_a_bad_row(kind):
    def failing(row):
        raise kind("the cause")

    with pytest.raises(DataError, match=r"^The transform python:failing fails for lack .*the cause"):
        read(Source(path=[TASK], transform=failing), skip_bad_rows=True)


HELPERS = """
import functools

class Voice:
    def say(self):
        return {!r}

VOICES = [Voice()]

@functools.cache
def repeated(times):
    return repeated(times - 1) + VOICES[0].say() if times else ""
"""


def test_classes_and_cached_helpers_go_with_a_transform(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    code = "from voices_for_rows import repeated\nflatten = lambda row: {'text': repeated(2)}\n"
    setting = saved(tmp_path, "mine.py", code) + ":flatten"
    for word in "aba":
        saved(tmp_path, "voices_for_rows.py", HELPERS.format(word))
        transform = transform_from(setting, "data.train")
        del sys.modules["voices_for_rows"]  # as on a node, it can now not be imported
        assert transform.rows({}) == [{"text": 2 * word}]


@pytest.mark.parametrize("piece", ["[:20%]", "[3:9]", "[-4:]", "[33%:66%]"])
def test_a_slice_takes_the_rows_that_datasets_takes(tmp_path, piece):
    rows = numbered(23)
    for number, start in enumerate(range(0, 23, 8)):
        write(tmp_path / f"files/{number}.jsonl", rows[start : start + 8])
    files, cache = sorted(map(str, tmp_path.glob("files/*"))), str(tmp_path / "cache")
    chosen = datasets.load_dataset("json", data_files=files, split=f"train{piece}", cache_dir=cache)
    dataset = datasets.Dataset.from_list(rows)
    datasets.DatasetDict(test=dataset).save_to_disk(tmp_path / "saved", num_shards={"test": 3})
    expected = [ids[1] for ids in chosen["input_ids"]]
    for path, split in [
        (f"{tmp_path}/files", "train"),
        (f"{tmp_path}/saved", "test"),
        (dataset, ""),
        (rows, ""),
    ]:
        source = Source(path=path, split=split + piece)
        assert numbers(source) == expected
        assert prepared_for(config_for(source, tmp_path)).train_examples == len(expected)


@pytest.mark.parametrize(
    "names",
    [
        ["train.jsonl", "my-train2.jsonl", "test.jsonl", "constraints.jsonl"],
        ["training/test.jsonl", "eval/a.jsonl", "train.jsonl"],
        [f"data/{split}-00000-of-00001.jsonl" for split in ("train", "train_gen", "test")],
    ],
)
def test_a_folders_split_has_the_files_that_datasets_gives_it(tmp_path, names):
    folder = tmp_path / "set"
    places = {write(folder / name, numbered(1, number)): number for number, name in enumerate(names)}
    patterns = datasets.data_files.get_data_patterns(str(folder))
    files = datasets.data_files.DataFilesDict.from_patterns(patterns, str(folder))
    for split in ("train", "test"):
        expected = {places[file] for file in files[split]}
        assert set(numbers({"path": str(folder), "split": f"{split}[:100%]"})) == expected
    assert 2 not in numbers({"path": f"{folder}/**/*.jsonl", "split": "train"})
    with pytest.raises(DataError, match="has the splits"):
        numbers({"path": str(folder), "split": "validation"})


def folder_of(folder, *names):
    """The files' rows have the numbers 0, 1, ..."""
    for number, name in enumerate(names):
        write(folder / name, numbered(1, number))
    return str(folder)


@pytest.mark.parametrize(
    "names",
    [
        ["train.jsonl", "test.jsonl"],
        ["Train.jsonl", "Dev.jsonl", "Test.jsonl", "notes.md"],
        ["train/a.jsonl", "validation/a.jsonl", "test/a.jsonl"],
        ["trainset.jsonl", "testData.jsonl"],
        ["training/train.jsonl", "training/test.jsonl"],
        ["data/train-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl"],
    ],
)
def test_a_folder_with_splits_gives_one_to_train_on_and_another_to_evaluate_on(tmp_path, names):
    folder = folder_of(tmp_path / "test-set", *names)
    assert numbers(folder) == [0]
    (file,), _ = find_files(Source(path=folder), Columns(), "data.eval", "sequences")
    assert file.name == f"{folder}/{names[1]}"
    assert {0, 1} <= set(numbers(f"{folder}/**/*.jsonl"))


@pytest.mark.parametrize("other", ["more.jsonl", "train-and-test.jsonl"])
def test_a_file_of_no_clear_split_is_neither_trained_on_nor_dropped_unasked(tmp_path, other):
    folder = folder_of(tmp_path, "train.jsonl", "test.jsonl", other)
    with pytest.raises(DataError, match=f"not clear which one {other} belongs to"):
        numbers(folder)
    assert 1 not in numbers({"path": folder, "split": "train"})
    assert sorted(numbers(f"{folder}/*")) == [0, 1, 2]


def test_an_encoding_is_handed_to_the_decoder(tmp_path):
    path = saved(tmp_path, "a.csv", "Größe;€\nq;café\n".encode("cp1252"))
    source = {"path": path, "encoding": "cp1252", "columns": {"prompt": "Größe", "completion": "€"}}
    assert plainly(source) == [seen("q", "café")]
    prepared_for(config_for(source, tmp_path))
    assert not is_prepared(config_for(source | {"encoding": "cp1250"}, tmp_path), vocabulary())


@pytest.mark.parametrize(
    ("setting", "error", "message"),
    [
        ({"encoding": "base64"}, ConfigError, "encoding is 'base64'"),
        ({"split": "train[:200%]"}, ConfigError, "such as train"),
        ({"split": "train[:5]+train[7:]"}, ConfigError, "list them as sources"),
        ({"split": "test[:5]"}, ConfigError, "has no splits"),
        ({"split": "[:1%]"}, DataError, "takes none of 3 rows"),
        ({"transform": "flatten"}, ConfigError, "module:function"),
        ({"transform": "no_such_module:flatten"}, ConfigError, "No module named"),
        ({"transform": "json:decoder"}, ConfigError, "is no function"),
    ],
)
def test_a_setting_that_cannot_be_right_is_refused(tmp_path, setting, error, message):
    with pytest.raises(error, match=message):
        read({"path": write(tmp_path / "a.jsonl", numbered(3)), **setting})


def test_a_run_takes_rows_from_python_and_its_record_and_workers_get_only_their_name(tmp_path):
    save_model(tmp_path / "model")
    data = rayft.DataConfig(train=[{"prompt": "q", "completion": f"a{number}"} for number in range(9)])
    model = rayft.ModelConfig(name=str(tmp_path / "model"))
    opening = Opening(validated(rayft.Config(model=model, data=data, storage=str(tmp_path / "runs"))))
    prepared = opening.prepare_data(Console())
    opening.record(prepared, {})[0].write(opening.folder)
    assert prepared.train_examples == 9
    assert read_record(opening.folder).config.data.train == Source(path="python:list")
