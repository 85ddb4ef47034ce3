"""Sources and formats, as people really save them."""

import bz2
import gzip
import json
import lzma

import datasets
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import feather, parquet

from rayft.config.data import Source
from rayft.data.preparing.prepare import check_sources
from rayft.data.reading.rows import MAX_ROW_SIZE
from rayft.data.reading.sources import with_absolute_sources
from rayft.errors import ConfigError, DataError
from tests.data import samples
from tests.data.samples import chat, config_for, examples_of, number_of, numbered, read, vocabulary, write

PAIRS = [
    ("When?", "2024-01-02"),
    ("Agent", "007"),
    ('Größe, "genau"; bitte\nneu', "NA"),
    ("x\u2028y", "1.50"),
]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
FRAME = pd.DataFrame(ROWS)
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = FRAME.to_csv(index=False)


def seen(prompt, completion):
    return f"<s>[INST]{prompt}[/INST]{completion}</s>", f"{completion}</s>"


def plainly(path, notices=None, **data):
    return read(path, vocabulary(samples.MISTRAL), notices, **data)


def arrow_bytes(write_table):
    sink = pa.BufferOutputStream()
    write_table(pa.Table.from_pylist(ROWS), sink)
    return sink.getvalue().to_pybytes()


def arrow_stream(table, sink):
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)


FILES = {
    "clean.jsonl": JSONL,
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "powershell.jsonl": JSONL.encode("utf-16"),
    "utf-32.jsonl": JSONL.encode("utf-32"),
    "commas.JSONL": JSONL.replace("}\n", "},\n"),
    "lines.json": JSONL.rstrip(),
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1),
    **{f"pandas-{kind}.json": FRAME.to_json(orient=kind) for kind in ("columns", "index", "split", "table")},
    "clean.csv": CSV,
    "pandas-index.csv": FRAME.to_csv(),
    "excel.csv": "\ufeff" + FRAME.to_csv(index=False, sep=";").replace("\n", "\r\n") + ";\r\n;\r\n",
    "sep-line.csv": "sep=;\n" + FRAME.to_csv(index=False, sep=";"),
    "title.csv": "My export,\n,\n" + CSV.replace("prompt,completion", "Prompt ,COMPLETION"),
    "details.csv": "Export, March\nBy;me\n\n" + FRAME.assign(id=1).to_csv(index=False, sep=";"),
    "bars.csv": FRAME.to_csv(index=False, sep="|"),
    "trailing-commas.csv": FRAME.assign(**{" ": ""}).to_csv(index=False),
    "joined.csv": FRAME[:2].to_csv(index=False) + "\ufeff" + FRAME[2:].to_csv(index=False),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "clean.tsv": FRAME.to_csv(index=False, sep="\t"),
    "excel-unicode.txt": FRAME.to_csv(index=False, sep="\t").encode("utf-16"),
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "a.csv.bz2": bz2.compress(CSV.encode()),
    "a.json.xz": lzma.compress(json.dumps(ROWS).encode()),
    "a.jsonl.zst": pa.compress(JSONL.encode(), "zstd", asbytes=True),
    "a.csv.lz4": pa.compress(CSV.encode(), "lz4", asbytes=True),
    "a.parquet": arrow_bytes(parquet.write_table),
    "a.parquet.gz": gzip.compress(arrow_bytes(parquet.write_table)),
    "only-its-pages.parquet.gzip": FRAME.to_parquet(compression="gzip"),
    "a.feather": arrow_bytes(feather.write_feather),
    "a.arrow": arrow_bytes(arrow_stream),
}


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(folder / name)


@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_gives_the_same_tokens_and_cells_stay_text(tmp_path, name):
    assert plainly(saved(tmp_path, name, FILES[name])) == [seen(*pair) for pair in PAIRS]


def test_a_column_of_prompts_without_values_is_counted(tmp_path):
    plainly(saved(tmp_path, "a.csv", "prompt,completion\n,a\n ,b\nq,c\n"), notices := [])
    assert "2 rows with an empty prompt" in notices[1]


@pytest.mark.parametrize("frame", ["{}\n{}", "[{}, {}]", '{{"data": [{}, {}]}}'])
def test_a_bare_json_number_keeps_its_spelling(tmp_path, frame):
    rows = frame.format('{"question": "a", "answer": 1.50, "id": NaN}', '{"question": "b", "answer": 72}')
    assert plainly(saved(tmp_path, "a.json", rows)) == [seen("a", "1.50"), seen("b", "72")]


def test_a_json_array_larger_than_any_buffer_is_read_whole(tmp_path):
    path = saved(tmp_path, "a.json", json.dumps(numbered(3000), indent=1))
    assert [number_of(example) for example in examples_of(path)] == list(range(3000))


@pytest.mark.parametrize(
    ("name", "row", "columns"),
    [
        ("messages", {"messages": chat("q\n\ni", "a")}, {}),
        ("messages", {"messages": json.dumps(chat("q\n\ni", "a"))}, {}),
        ("messages", {"messages": repr(chat("q\n\ni", "a"))}, {}),
        ("messages", {"dialog": chat("q\n\ni", "a")}, {"messages": "dialog"}),
        (
            "ShareGPT",
            {"conversations": [{"from": "human", "value": "q\n\ni"}, {"from": "gpt", "value": "a"}]},
            {},
        ),
        ("Alpaca", {"instruction": "q", "input": "i", "output": "a"}, {}),
        ("Alpaca", {"instruction": "q\n\ni", "input": "", "output": "a", "text": "Q: q A: a, i"}, {}),
        ("question/answer", {"question": "q\n\ni", "answer": "a"}, {}),
        ("prompt/completion", {"prompt": chat("q\n\ni"), "completion": chat("", "a")[1:]}, {}),
        ("prompt/completion", {"text": "q\n\ni", "label": "a"}, {"prompt": "text", "completion": "label"}),
    ],
)
def test_each_format_is_announced_and_becomes_the_same_conversation(tmp_path, name, row, columns):
    notices = []
    assert plainly(write(tmp_path / "a.jsonl", [row]), notices, columns=columns) == [seen("q\n\ni", "a")]
    assert f"read as {name}," in notices[0]


def test_an_optional_column_counts_although_the_first_row_lacks_it(tmp_path):
    rows = [{"instruction": "q", "output": "a"}, {"instruction": "q", "input": "i", "output": "a"}]
    assert plainly(write(tmp_path / "a.jsonl", rows)) == [seen("q", "a"), seen("q\n\ni", "a")]


def test_a_files_only_row_is_not_taken_for_a_wrapper(tmp_path):
    row = {"prompt": "q", "completion": "a", "sources": [{"text": "elsewhere"}]}
    assert plainly(write(tmp_path / "a.jsonl", [row])) == [seen("q", "a")]


def test_parquet_messages_with_nulls_for_absent_fields_are_read(tmp_path):
    messages = chat("1", "a", "2", "b")
    messages[1]["weight"] = 0
    parquet.write_table(pa.Table.from_pylist([{"messages": messages}]), tmp_path / "a.parquet")
    assert plainly(str(tmp_path / "a.parquet"))[0][1] == "b</s>"


def test_a_tool_call_in_parquet_gains_no_arguments_from_other_rows(tmp_path):
    calls = [[{"function": {"name": "f", "arguments": arguments}}] for arguments in ({"a": 1}, {"b": 2})]
    rows = [{"messages": [*chat("q"), {"role": "assistant", "tool_calls": call}]} for call in calls]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert read(str(tmp_path / "a.parquet")) == read(write(tmp_path / "a.jsonl", rows))


def test_mlperf_parquet_is_used_as_given(tmp_path):
    ids = [number % 250 for number in range(8192)]
    labels = [-100] * 5000 + ids[4999:-1]
    parquet.write_table(pa.table({"input_ids": [ids] * 3, "labels": [labels] * 3}), tmp_path / "a.parquet")
    examples = examples_of(str(tmp_path / "a.parquet"), max_length=8192)
    assert [(e.input_ids.tolist(), e.labels.tolist()) for e in examples] == [(ids, labels)] * 3


def test_a_text_file_has_an_example_on_each_line(tmp_path):
    texts = [text for text, _ in read(saved(tmp_path, "a.txt", "text\r\n\r\n two, too \r\n"))]
    assert texts == ["<s>text</s>", "<s> two, too </s>"]


@pytest.mark.parametrize("first", ["Question, answer", "prompt\tcompletion", '{"text": "a"}'])
def test_a_text_file_is_text_whatever_it_begins_with(tmp_path, first):
    texts = [text for text, _ in read(saved(tmp_path, "a.txt", f"{first}\nb, c\n"))]
    assert texts == [f"<s>{first}</s>", "<s>b, c</s>"]


def test_a_markdown_file_is_one_document(tmp_path):
    texts = [text for text, _ in read(saved(tmp_path, "a.md", "# Tides\r\n\r\nTwice a day.\r\n"))]
    assert texts == ["<s># Tides\n\nTwice a day.</s>"]


def test_a_byte_order_mark_outranks_the_encoding_of_a_source(tmp_path):
    path = saved(tmp_path, "a.csv", "\ufeffprompt,completion\nq,café\n")
    assert plainly({"path": path, "encoding": "cp1252"}) == [seen("q", "café")]


@pytest.mark.parametrize("title", ["", "Tickets\n", "Tickets,May,\n,,\n"])
def test_the_first_full_row_is_the_header_whatever_lies_below(tmp_path, title):
    path = saved(tmp_path, "a.csv", f"{title}id,type,body\n1,call,Ring\n2,text,Lost\n3,mail,Refund\n")
    with pytest.raises(DataError, match=r"(?s)'id', 'type', 'body'.*data\.columns"):
        read(path)
    texts = [text for text, _ in read(path, columns={"text": "body"})]
    assert texts == ["<s>Ring</s>", "<s>Lost</s>", "<s>Refund</s>"]


def test_in_a_table_of_one_column_a_comma_is_text(tmp_path):
    texts = [text for text, _ in read(saved(tmp_path, "a.csv", 'text\na, b\n"c, ""d"""\n'))]
    assert texts == ["<s>a, b</s>", '<s>c, "d"</s>']


def test_when_nothing_fits_the_error_lists_the_columns_and_a_mapping_that_works(tmp_path):
    path = saved(tmp_path, "a.csv", "id,article,summary\n1,long,short\n")
    with pytest.raises(DataError, match="'id', 'article', 'summary'") as caught:
        plainly(path)
    assert "data.columns.prompt=article data.columns.completion=summary" in str(caught.value)
    assert plainly(path, columns={"prompt": "article", "completion": "summary"}) == [seen("long", "short")]


GOOD = '{"prompt": "q", "completion": "a"}\n'


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "q", "completion": "a"', "not valid JSON"),
        ('{"prompt": "q"}', "no column 'completion'"),
        ('{"prompt": null, "completion": "a"}', "prompt has no value"),
        ('{"prompt": NaN, "completion": "a"}', "prompt has no value"),
        ('{"prompt": "q", "completion": {"a": 1}}', "not text"),
        ('{"prompt": "q", "completion": "a", "completion": "b"}', "twice"),
        ('{"prompt": "q", "completion": "\\ud83d"}', "surrogate"),
        ('{"prompt": "caf\udce9", "completion": "a"}', "not UTF-8"),
        ('["q", "a"]', "not a JSON object"),
        ('{"prompt": [{"role": "robot", "content": "q"}], "completion": "a"}', "role 'robot'"),
        (
            '{"prompt": [{"role": "user", "content": [{"type": "image_url"}]}], "completion": "a"}',
            "0 images and 1 placeholder",
        ),
        pytest.param('{"x": ' + "[" * 65 + "]" * 65 + "}", "nested more than 64", id="deep"),
        pytest.param('{"x": ' + "[" * 10**5, "nested more than 64", id="very deep"),
        pytest.param('{"prompt": "' + "x" * MAX_ROW_SIZE + '"}', "longer than 16,777,216", id="long"),
    ],
)
def test_a_bad_row_is_named_with_its_cause_or_skipped(tmp_path, line, cause):
    path = saved(tmp_path, "a.jsonl", f"{GOOD}\n{line}\n{GOOD}".encode(errors="surrogateescape"))
    with pytest.raises(DataError, match=rf"a\.jsonl:3: .*{cause}"):
        check_sources(config_for(path), vocabulary())
    assert plainly(path, skip_bad_rows=True) == [seen("q", "a")] * 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.csv",
            'prompt,completion\n"two\nlines",a\nq,a,b\n',
            r"a\.csv:4: the header has 2 cells, and this row has 3",
        ),
        ("a.csv", 'prompt,completion\nq,"open\nr,b\n', r"a\.csv:2: its quotes do not pair up"),
        ("a.csv", "prompt,completion\nq,café\n".encode("cp1252"), r"a\.csv:2: it is not UTF-8"),
        ("a.csv", "prompt,completion,prompt\nq,a,r\n", "two columns are named 'prompt'"),
        ("a.csv", "prompt,completion\n", "has no rows"),
        ("a.jsonl", "", "has no rows"),
        ("a.json", f"[\n{GOOD},\n", "ends inside a JSON array"),
        ("a.json", f"[\n{GOOD},\n{{'prompt': 1}}]", r"a\.json:4: it is not valid JSON"),
        ("a.json", f'[{GOOD.strip()}, {{"prompt": "q"}}]', r"a\.json, row 2: it has no column"),
        ("a.jsonl.gz", gzip.compress(GOOD.encode() * 9)[:-9], "cannot read it"),
        ("a.parquet", FILES["a.parquet"][:-9], "cannot read it"),
        ("a.xlsx", b"PK\x03\x04rest", "Excel workbook"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.csv", "word\ncat\ntext\ndog\n", r"a\.csv:1: .*'word'"),
        ("a.jsonl", GOOD.encode("utf-16-be"), "give its true encoding"),
        ("a.jsonl.gz", GOOD, "Not a gzipped file.*what its suffix says"),
        ("a.txt", gzip.compress(b"text"), r"Add \.gz to its name"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("rows", GOOD, "cannot tell what kind"),
        ("a.dat", "what is this", "cannot tell what kind"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_an_unusable_file_gets_a_message_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(DataError, match=message):
        check_sources(config_for(saved(tmp_path, name, content)), vocabulary())


def rows_or_a_clear_error(path, **data):
    try:
        assert examples_of(path, **data)
    except DataError as error:
        assert path in str(error)


@settings(max_examples=400)
@given(
    name=st.sampled_from([*FILES, "a.txt"]),
    start=st.integers(0, 900),
    length=st.sampled_from([0, 1, 5, 10**4]),
    noise=st.binary(max_size=12) | st.text('{}[]",:;\n\t\\0', max_size=6).map(str.encode),
)
def test_any_bytes_give_rows_or_a_clear_error(tmp_path_factory, name, start, length, noise):
    content = FILES.get(name, CSV)
    content = content if isinstance(content, bytes) else content.encode()
    start %= len(content)
    damaged = content[:start] + noise + content[start + length :]
    rows_or_a_clear_error(saved(tmp_path_factory.getbasetemp(), name, damaged))


KEYS = st.sampled_from(
    ["role", "content", "type", "text", "tool_calls", "function", "name", "arguments", "weight"]
)
VALUES = st.recursive(
    st.sampled_from(
        [None, True, 0, 1, -5, 2.5, 10**30, "", "user", "assistant", "function_call", "[1]", "{"]
    ),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=8,
)
MESSAGES = st.lists(
    st.dictionaries(KEYS, VALUES, max_size=2).map({"role": "assistant", "content": "a"}.__or__)
)
COLUMNS = [["messages", "tools", "system"], ["prompt", "completion"], ["input_ids", "labels"], ["text"]]


@settings(max_examples=200)
@given(columns=st.sampled_from(COLUMNS), values=st.lists(VALUES | MESSAGES, min_size=1, max_size=3))
def test_any_json_in_a_known_column_gives_rows_or_a_clear_error(tmp_path_factory, columns, values):
    rows_or_a_clear_error(
        write(tmp_path_factory.getbasetemp() / "any.jsonl", [dict(zip(columns, values, strict=False))])
    )


def numbers(source):
    return [number_of(example) for example in examples_of(source)]


def test_folders_globs_and_lists_are_read_in_natural_order_without_stray_files(tmp_path):
    folder = tmp_path / "set [1]"
    for number, name in enumerate(["part-2.jsonl", "part-10.jsonl", "sub/part-1.jsonl"]):
        write(folder / name, numbered(1, number))
    for name in ("README.md", ".DS_Store", "._part-2.jsonl", "_SUCCESS", "~$lock.csv", "notes.docx"):
        (folder / name).write_text("not data")
    assert numbers(f"{tmp_path}/*/**/part-*.jsonl") == [0, 1, 2]
    (folder / "circle").symlink_to(folder)
    assert numbers(str(folder)) == [0, 1, 2]
    (folder / "notes.docx").unlink()
    assert numbers(f"{tmp_path}/*/*") == [0, 1]
    assert numbers([str(folder / "sub"), {"path": str(folder / "part-2.jsonl")}]) == [2, 0]


def test_a_save_to_disk_folder_is_read_by_split(tmp_path):
    splits = {"train": numbered(5), "test": numbered(2, 50)}
    saved_set = datasets.DatasetDict(
        {name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}
    )
    saved_set.save_to_disk(tmp_path, num_shards={"train": 2, "test": 1})
    assert numbers(str(tmp_path)) == [0, 1, 2, 3, 4]
    assert numbers({"path": str(tmp_path), "split": "test"}) == numbers(str(tmp_path / "test")) == [50, 51]
    with pytest.raises(DataError, match="has the splits train, test"):
        numbers({"path": str(tmp_path), "split": "dev"})


@pytest.mark.parametrize(
    ("train", "more", "error", "message"),
    [
        ("missing/train.jsonl", {}, DataError, "data.train: nothing is at missing/train.jsonl"),
        ("gs://bucket/a.jsonl", {}, DataError, "Download it"),
        ("", {}, ConfigError, "data.train is empty"),
        ([], {}, ConfigError, "empty list"),
        ("a.jsonl", {"eval": "b.jsonl", "eval_fraction": 0.1}, ConfigError, "Keep one"),
        ("a.jsonl", {"eval": {"path": "b.jsonl", "weight": 2}}, ConfigError, "counts once"),
    ],
)
def test_a_source_that_cannot_be_right_is_refused(train, more, error, message):
    with pytest.raises(error, match=message):
        check_sources(config_for(train, **more), vocabulary())


def test_only_local_paths_are_made_absolute():
    data = config_for(["a", {"path": "b", "weight": 2}, "s3://c/d"], eval="e").data
    moved = with_absolute_sources(data, lambda path: f"/root/{path}")
    assert moved.train == ("/root/a", Source(path="/root/b", weight=2), "s3://c/d")
    assert moved.eval == "/root/e"
