"""What a row is read as: each format as it is, and a refusal where it could mean two things."""

import csv
import json
import re
import shlex

import datasets
import pandas as pd
import pyarrow as pa
import pytest
import yaml
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from pyarrow import feather, parquet

from rayft.config.data import Source
from rayft.errors import DataError
from tests.data import samples
from tests.data.samples import chat, examples_of, sequences_in, text_of, vocabulary, write

WORDS = vocabulary(samples.CHATML)
END = "<|im_end|>"


def rendered(messages, tools=None):
    return WORDS.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)


def answering(question, *answers):
    return [(rendered(chat(question, answer)), answer + END) for answer in answers]


def sides_of(path, notices=None, **data):
    """The text and the targets of each example, or of each of its sides."""
    examples = examples_of(path, WORDS, notices, **data)
    return [(text_of(side.input_ids), text_of(side.labels)) for e in examples for side in sequences_in(e)]


def as_csv(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        for row in rows:
            writer.writerow(
                {key: cell if isinstance(cell, str) else json.dumps(cell) for key, cell in row.items()}
            )


KINDS = {
    "a.jsonl": write,
    "a.json": lambda path, rows: path.write_text(json.dumps(rows, indent=1)),
    "a.csv": as_csv,
    "pandas.tsv": lambda path, rows: pd.DataFrame(rows).to_csv(path, sep="\t"),
    "a.parquet": lambda path, rows: parquet.write_table(pa.Table.from_pylist(rows), path),
    "a.arrow": lambda path, rows: feather.write_feather(pa.Table.from_pylist(rows), path),
}


@pytest.fixture
def saved(tmp_path):
    def save(*rows, kind="a.jsonl"):
        KINDS[kind](tmp_path / kind, list(rows))
        return str(tmp_path / kind)

    return save


def sharegpt(messages):
    names = {"system": "system", "user": "human", "assistant": "gpt"}
    return [{"from": names[message["role"]], "value": message["content"]} for message in messages]


def bedrock(messages):
    return [message | {"content": [{"text": message["content"]}]} for message in messages]


def vertex(messages):
    names = {"user": "user", "assistant": "model"}
    return [{"role": names[message["role"]], "parts": [{"text": message["content"]}]} for message in messages]


def said(role, content):
    return {"role": role, "content": content}


def supervised_rows(system, question, answer):
    turns, opening = chat(question, answer), [said("system", system)]
    return [
        {"messages": opening + turns},
        {"system": system, "messages": turns, "prompt": question},
        {"conversations": sharegpt(opening + turns)},
        {"system": system, "prompt": question, "completion": answer},
        {"prompt": opening + turns[:1], "completion": turns[1:]},
        {"prompt": opening + turns[:1], "completion": turns},
        {"system": system, "instruction": question, "input": "", "output": answer},
        {"system": system, "instruction": "", "input": question, "output": answer},
        {"system_prompt": system, "question": question, "answer": answer},
        {"system": system, "query": question, "response": answer},
        {
            "schemaVersion": "bedrock-conversation-2024",
            "system": [{"text": system}],
            "messages": bedrock(turns),
        },
        {"systemInstruction": {"role": "system", "parts": [{"text": system}]}, "contents": vertex(turns)},
    ]


def pair_rows(system, question, good, bad):
    asked = [said("system", system), said("user", question)]
    yes, no = [said("assistant", good)], [said("assistant", bad)]
    candidates = [
        {"content": [{"text": text}], "preferenceLabel": label}
        for text, label in [(bad, "non-preferred"), (good, "preferred")]
    ]
    return [
        {"system": system, "prompt": question, "chosen": good, "rejected": bad},
        {"prompt": asked, "chosen": yes, "rejected": no},
        {"chosen": asked + yes, "rejected": asked + no},
        {"prompt": question, "chosen": asked + yes, "rejected": asked + no, "messages": asked + yes},
        {"conversations": sharegpt(asked), "chosen": sharegpt(yes)[0], "rejected": sharegpt(no)[0]},
        {"messages": asked + yes, "rejected_response": bad},
        {"messages": asked + yes, "rejected_messages": asked + no},
        {"system": system, "query": question, "response": good, "rejected_response": bad},
        {"input": {"messages": asked, "tools": []}, "preferred_output": yes, "non_preferred_output": no},
        {
            "system": [{"text": system}],
            "messages": [
                *bedrock(asked[1:]),
                {"role": "assistant", "content": None, "candidates": candidates},
            ],
        },
    ]


TRAPS = [
    *(
        "null",
        "NaN",
        "None",
        "[]",
        "{}",
        "007",
        "1.50",
        "true",
        "=A1",
        "\\n",
        "'",
        '"',
        ",",
        ";",
        "\t",
        "\n\n",
    ),
    *("é🙂\u2028", " ", "{{ x }}", "} {", "array([1], dtype=object)", "[1, 2]", "[{", "user: ", "<b>"),
    *('{"name": "Ada", "role": "user"}', '[{"role": "user"}]', "{'input_ids': 1", '[{"from": "Lima"}]'),
]
TEXT = st.lists(st.sampled_from(TRAPS), min_size=1, max_size=3).map("".join).filter(str.strip)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=10, derandomize=True, deadline=None, phases=[Phase.generate])
@given(system=TEXT, question=TEXT, answers=st.lists(TEXT, min_size=2, max_size=2, unique=True))
def test_every_format_in_every_kind_of_file_gives_the_tokenizers_own_tokens(
    tmp_path_factory, kind, system, question, answers
):
    expected = [
        (
            WORDS.tokenizer.apply_chat_template([said("system", system), *chat(question, answer)])[
                "input_ids"
            ],
            answer + END,
        )
        for answer in answers
    ]
    for objective, rows, sides in [
        ("sft", supervised_rows(system, question, answers[0]), expected[:1]),
        ("dpo", pair_rows(system, question, *answers), expected),
    ]:
        folder = tmp_path_factory.mktemp("formats")
        for number, row in enumerate(rows):
            KINDS[kind](folder / f"{number}-{kind}", [row])
        examples = examples_of(str(folder), WORDS, objective=objective)
        found = [(s.input_ids.tolist(), text_of(s.labels)) for e in examples for s in sequences_in(e)]
        assert found == sides * len(rows)


SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TIDE = {"name": "tide", "description": "Tides."}
CALLS = [{"name": "tide", "arguments": {"port": port}} for port in ("Ys", "Brest")]
RESULTS = [{"metres": 6}, {"metres": 7}]
NOVA_CALLS = [
    {"toolUse": {"toolUseId": str(i), "name": "tide", "input": c["arguments"]}} for i, c in enumerate(CALLS)
]
NOVA_RESULTS = [
    {"toolResult": {"toolUseId": str(i), "content": [{"json": r}]}} for i, r in enumerate(RESULTS)
]
WITH_TOOLS = {
    "Bedrock": {
        "toolConfig": {"tools": [{"toolSpec": TIDE | {"inputSchema": {"json": SCHEMA}}}]},
        "messages": chat([{"text": "q"}], [{"text": "Wait."}, *NOVA_CALLS], NOVA_RESULTS, [{"text": "a"}]),
    },
    "Vertex": {
        "tools": [{"functionDeclarations": [TIDE | {"parameters": SCHEMA}]}],
        "contents": [
            {"role": "user", "parts": [{"text": "q"}]},
            {
                "role": "model",
                "parts": [
                    {"text": "Wait."},
                    *({"functionCall": {"name": "tide", "args": c["arguments"]}} for c in CALLS),
                ],
            },
            {"parts": [{"functionResponse": {"name": "tide", "response": result}} for result in RESULTS]},
            {"role": "model", "parts": [{"text": "a"}]},
        ],
    },
    "ms-swift": {
        "tools": json.dumps([TIDE | {"parameters": SCHEMA}]),
        "messages": [
            *chat("q", "Wait."),
            *(said("tool_call", json.dumps(call)) for call in CALLS),
            *(said("tool_response", json.dumps(result)) for result in RESULTS),
            said("assistant", "a"),
        ],
    },
}


@pytest.mark.parametrize("kind", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize("vendor", WITH_TOOLS)
def test_each_vendors_tools_calls_and_results_become_the_usual_ones(saved, vendor, kind):
    messages = [
        said("user", "q"),
        said("assistant", "Wait.") | {"tool_calls": [{"function": call} for call in CALLS]},
        *(said("tool", json.dumps(result)) for result in RESULTS),
        said("assistant", "a"),
    ]
    text = rendered(messages, [{"type": "function", "function": TIDE | {"parameters": SCHEMA}}])
    calls = "".join(f"<call>{json.dumps(call)}</call>" for call in CALLS)
    assert sides_of(saved(WITH_TOOLS[vendor], kind=kind)) == [(text, f"Wait.{calls}{END}a{END}")]


@pytest.mark.parametrize(
    "thought", [{"reasoningContent": {"reasoningText": {"text": "hm"}}}, {"text": "hm", "thought": True}]
)
def test_a_vendors_thought_is_learned_as_one(saved, thought):
    path = saved({"messages": chat("q", [thought, {"text": "a"}])})
    assert samples.read(path, vocabulary(samples.REASONING))[0][1] == f"<think>hm</think>a{END}"


def test_an_answer_with_loss_false_is_not_learned(saved):
    messages = chat("2 + 2?", "5", "Check again.", "4")
    messages[1]["loss"], messages[3]["loss"] = False, True
    assert sides_of(saved({"messages": messages}))[0][1] == f"4{END}"


@pytest.mark.parametrize("kind", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize("objective", ["sft", "kto"])
def test_a_completion_that_repeats_its_prompt_has_it_once(saved, objective, kind):
    path = saved({"prompt": "Peru?", "completion": chat("Peru?", "Lima."), "label": True}, kind=kind)
    assert sides_of(path, objective=objective) == answering("Peru?", "Lima.")


def test_answers_that_a_completion_repeats_from_its_prompt_are_not_learned(saved):
    whole = chat("p", "b", "q", "a")
    assert sides_of(saved({"prompt": whole[:3], "completion": whole})) == [(rendered(whole), f"a{END}")]


@pytest.mark.parametrize("kind", ["a.jsonl", "pandas.tsv", "a.parquet"])
def test_a_row_without_an_answer_is_left_out_and_counted_from_any_file(saved, kind):
    rows, notices = [{"prompt": "Peru?", "completion": "Lima"}, {"prompt": "Chad?", "completion": None}], []
    assert sides_of(saved(*rows, kind=kind), notices) == answering("Peru?", "Lima")
    assert "1 row left out: an empty answer" in notices[1]


def test_a_conversation_or_pair_without_an_answer_is_left_out_but_an_empty_rejected_one_is_kept(saved):
    notices = []
    assert sides_of(saved({"messages": chat("q")}, {"messages": chat("q", "a")}), notices) == answering(
        "q", "a"
    )
    for chosen in ("", None):
        path = saved(
            *({"prompt": "q", "chosen": one, "rejected": other} for one, other in [("a", ""), (chosen, "b")])
        )
        assert sides_of(path, notices, objective="dpo") == answering("q", "a", "")
    assert re.findall("1 row left out: (.*) answer", "\n".join(notices)) == ["no", "an empty", "no"]


@pytest.mark.parametrize("kind", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize(
    "answer",
    [
        '{"name": "Ada", "role": "user"}',
        json.dumps(chat("Hi")),
        json.dumps(chat("Hi", "Ho")),
        '{"input_ids": [1]}',
    ],
)
def test_an_answer_in_json_is_learned_as_written(saved, answer, kind):
    other = answer.replace(":", " :")
    assert sides_of(saved({"prompt": "q", "completion": answer}, kind=kind)) == answering("q", answer)
    path = saved({"prompt": "q", "chosen": answer, "rejected": other}, kind=kind)
    assert sides_of(path, objective="dpo") == answering("q", answer, other)


@pytest.mark.parametrize("as_parts", [False, True])
def test_messages_are_read_from_a_cell_as_datasets_prints_them(tmp_path, as_parts):
    texts, path = ("It's } {'x'}", "Lima.", "Cusco."), tmp_path / "a.csv"
    chosen, rejected = ((bedrock if as_parts else list)(chat(texts[0], text)) for text in texts[1:])
    datasets.Dataset.from_list([{"prompt": texts[0], "chosen": chosen, "rejected": rejected}]).to_csv(path)
    assert sides_of(str(path), objective="dpo") == answering(*texts)


def test_a_huge_printed_list_is_refused_before_python_parses_it(saved):
    with pytest.raises(DataError, match="Store it as JSON"):
        sides_of(saved({"messages": repr([1] * 10**5 + ["x"])}))


def test_printed_messages_that_were_shortened_are_not_learned_as_text(saved):
    cell = "[{'role': 'user', 'content': 'q'} ... {'role': 'assistant', 'content': 'a'}]"
    with pytest.raises(DataError, match="looks like messages"):
        sides_of(saved({"prompt": "q", "completion": cell}, kind="a.csv"))


@pytest.mark.parametrize("objective", ["dpo", "kto"])
@pytest.mark.parametrize("columns", [{}, {"chosen": "messages"}])
def test_the_last_answer_in_messages_is_chosen_over_a_rejected_response(saved, objective, columns):
    earlier = ("Hi", "Hello.", "Largest planet?")
    path = saved({"messages": chat(*earlier, "Jupiter."), "rejected_response": "Mars."})
    assert sides_of(path, objective=objective, columns=columns) == [
        (rendered(chat(*earlier, answer)), answer + END) for answer in ("Jupiter.", "Mars.")
    ]


@pytest.mark.parametrize("prompt", [{"query": "Peru?"}, {"instruction": "", "input": "Peru?"}])
def test_answers_that_begin_alike_keep_their_prompt(saved, prompt):
    path = saved(prompt | {"chosen": "It is Lima.", "rejected": "It is Cusco."})
    assert sides_of(path, objective="dpo") == answering("Peru?", "It is Lima.", "It is Cusco.")


@pytest.mark.parametrize("beside", [{"prompt": ""}, {"system": "Be brief."}])
def test_two_texts_are_whole_only_in_a_row_with_nothing_else(saved, beside):
    row, notices = {"id": "7", "chosen": "Q: a", "rejected": "Q: b"}, []
    assert sides_of(saved(row), notices, objective="dpo") == [(f"<s>Q: {x}</s>", f"{x}</s>") for x in "ab"]
    assert "read as two whole texts with no template (" in notices[0]
    with pytest.raises(DataError, match="it has no prompt"):
        sides_of(saved(row | beside), objective="dpo")


@pytest.mark.parametrize("prompt", [{}, {"prompt": "Peru?"}])
def test_a_pair_may_open_with_a_greeting(saved, prompt):
    talks = [[said("assistant", "Welcome!"), *chat("Peru?", answer)] for answer in ("Lima.", "Cusco.")]
    assert sides_of(saved(prompt | {"chosen": talks[0], "rejected": talks[1]}), objective="dpo") == [
        (rendered(talk), talk[-1]["content"] + END) for talk in talks
    ]


@pytest.mark.parametrize(
    ("row", "columns", "question"),
    [
        ({"prompt": "Who won?", "context": "Ana beat Bo."}, {}, "Who won?\n\nAna beat Bo."),
        ({"prompt": "Who won?", "context": "Ana beat Bo."}, {"unused": ["context"]}, "Who won?"),
        ({"prompt": "Ana beat Bo. Who won?", "context": "Ana beat Bo."}, {}, "Ana beat Bo. Who won?"),
    ],
)
def test_a_context_follows_a_prompt_that_lacks_it(saved, row, columns, question):
    assert sides_of(saved(row | {"response": "Ana."}), columns=columns) == answering(question, "Ana.")


def remedies(error):
    """Each run of settings in a message, read as a shell and the command line would."""
    runs = re.findall(r"set ((?:data\.columns\.\w+=(?:'[^']*'|\w+) ?)+)", str(error))
    settings = ([word.removeprefix("data.columns.").split("=") for word in shlex.split(run)] for run in runs)
    return [{part: yaml.safe_load(value) for part, value in one} for one in settings]


def with_system(*answers):
    return [(rendered([said("system", "extra"), *chat("q", answer)]), answer + END) for answer in answers]


QA, PAIR = {"question": "q", "answer": "a"}, {"chosen": chat("q", "a"), "rejected": chat("q", "b")}


@pytest.mark.parametrize("kind", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    ("row", "outcomes"),
    [
        ({"text": "long", "summary": "lo"}, [answering("long", "lo"), [("<s>long</s>",) * 2]]),
        ({"prompt": "q", "text": "long"}, [answering("q", "long"), [("<s>long</s>",) * 2]]),
        ({"text": "fine", "label": "good"}, [answering("fine", "good"), [("<s>fine</s>",) * 2]]),
        (QA | {"text": "A"}, [answering("q\n\nA", "a"), answering("q", "a")]),
        (QA | {"sql_context": "extra"}, [answering("q\n\nextra", "a"), answering("q", "a")]),
        (QA | {"input_text": "extra"}, [answering("q\n\nextra", "a"), answering("q", "a")]),
        (QA | {"label": 0}, [answering("q", "a")]),
        (QA | {"solution": "why"}, [answering("q", "why"), answering("q", "a")]),
        (QA | {"Passage": "extra"}, [answering("q\n\nextra", "a"), answering("q", "a")]),
        (QA | {"instruction": "extra"}, [answering("q\n\nextra", "a"), answering("q", "a")]),
        ({"messages": chat("q", "a"), "context": "extra"}, [with_system("a"), answering("q", "a")]),
        (
            {"messages": chat("q", "a"), "prompt": "x", "completion": "z"},
            [answering("x", "z"), answering("q", "a")],
        ),
        ({"messages": chat("q"), "response": "z"}, [answering("q", "z")]),
        ({"prompt": "other", "completion": chat("q", "a")}, [answering("q", "a")]),
        ({"messages": [said("system", "extra"), *chat("q", "a")], "system": "other"}, [with_system("a")]),
        (PAIR | {"prompt": "other"}, [answering("q", "a", "b")]),
        (PAIR | {"passage": "extra"}, [with_system("a", "b"), answering("q", "a", "b")]),
        (
            {"die Frage": "q", "chosen": "Q a", "rejected": "Q b"},
            [answering("q", "Q a", "Q b"), [(f"<s>Q {x}</s>", f"{x}</s>") for x in "ab"]],
        ),
    ],
)
def test_a_row_with_two_readings_is_refused_with_settings_that_give_each(saved, row, outcomes, kind):
    path, objective = saved(row, kind=kind), "dpo" if "chosen" in row else "sft"
    with pytest.raises(DataError) as caught:
        sides_of(path, objective=objective)
    for columns, outcome in zip(remedies(caught.value)[: len(outcomes)], outcomes, strict=True):
        assert sides_of(path, objective=objective, columns=columns) == outcome


@pytest.mark.parametrize("kind", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Add.", "input": "1, 2", "output": "3", "text": "# Task\nAdd.\n# In\n1, 2\n# Out\n3"},
        {"prompt": "add. 1,2", "prompt_id": "x", "messages": chat("Add.\n\n1, 2", "3")},
        {"problem": "Add.\n\n1, 2", "solution": "3", "messages": chat("Add.\n\n1, 2", "3")},
    ],
)
def test_columns_that_only_repeat_the_conversation_are_no_reason_to_refuse(saved, row, kind):
    assert sides_of(saved(row, kind=kind)) == answering("Add.\n\n1, 2", "3")


@pytest.mark.parametrize(
    "more",
    [
        {"A": "one", "B": "two"},
        {"option_1": "one", "option_2": "two"},
        {"choices": ["one", "two"]},
        {"context": "one", "choices": "two"},
    ],
)
def test_options_that_no_mapping_can_take_are_refused_until_a_transform_puts_them_in_the_prompt(saved, more):
    path = saved(QA | more)
    with pytest.raises(DataError, match="put it in the prompt with a transform"):
        sides_of(path)
    source = Source(path=path, transform=lambda row: row | {"question": "q one two", "context": None})
    assert sides_of(source) == answering("q one two", "a")
