"""Thoughts, tool calls and flags: all is learned, shown or counted, and targets are what a model writes."""

import dataclasses
import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rayft.data.encoding.encoders import prompt_ids
from rayft.errors import ConfigError, DataError
from rayft.models.tokenizer import chat_template_text
from tests.data import samples
from tests.data.encoding import styles
from tests.data.encoding.rules import check_rules, conversations
from tests.data.encoding.styles import STYLES, words_for
from tests.data.samples import chat, config_for, examples_of, prepared_for, write

TIDE = {"name": "tide", "parameters": {"type": "object", "properties": {"port": {"type": "string"}}}}
PLAIN_CALLS = styles.NEXT_HEADER_STOPS


@pytest.fixture
def shown(tmp_path):
    """Each example with its targets in [[ ]], and the warnings as one text."""

    def show(template, *rows, arguments=None, **data):
        words, notices = dataclasses.replace(words_for(template), template_arguments=arguments or {}), []
        texts = []
        for example in examples_of(write(tmp_path / "rows.jsonl", rows), words, notices, **data):
            runs = itertools.groupby(zip(example.input_ids, example.labels, strict=True), lambda p: p[1] >= 0)
            pieces = [(learned, words.tokenizer.decode([p[0] for p in run])) for learned, run in runs]
            texts.append("".join(f"[[{text}]]" if learned else text for learned, text in pieces))
        return texts, " ".join(notices)

    return show


def calling(arguments, **fields):
    call = {"type": "function", "function": {"name": "tide", "arguments": arguments}}
    return [*chat("q"), {"role": "assistant", "tool_calls": [call], **fields}]


@pytest.mark.parametrize("style", [*STYLES, "chatml"])
@settings(max_examples=25)
@given(data=st.data())
@pytest.mark.slow
def test_both_rules_hold_for_generated_conversations(style, data):
    template, stops = STYLES.get(style) or (chat_template_text(style), ["<|im_end|>"])
    row = data.draw(conversations(most_calls=1 if style == "channels" else 2))
    check_rules(words_for(template), stops, row, "answers")
    remarks = check_rules(words_for(template), stops, row, "each_answer")
    if style not in ("ChatML", "short ids", "results inside"):  # which write no thought at all
        assert not remarks


def test_a_call_keeps_a_stop_that_the_template_writes_only_because_of_earlier_turns(shown):
    template = (
        "{% set seen = namespace(call=false) %}{% for m in messages %}" + styles.HEADER + "{{ m.content }}"
        "{% if m.tool_calls %}" + styles.CALLS + "<done>{{ eos_token if seen.call }}"
        "{% set seen.call = true %}{% elif m.role == 'assistant' %}{{ eos_token }}{% endif %}"
        "{% endfor %}{{ '<A>' if add_generation_prompt }}"
    )  # fmt: skip
    turn = [calling({"port": "Brest"})[1], {"role": "tool", "content": "low"}]
    (text,), _ = shown(template, {"messages": [*chat("q"), *turn, *turn, *turn]})
    assert text.count("<done>]]<R>") == 1
    assert text.count("<done></s>]]<R>") == 2


def test_the_last_thought_is_learned_where_the_prompt_opens_one(shown):
    inline, field = chat("q", "<muse>Six sevens.</muse> 42"), chat("q", "42")
    field[1]["reasoning_content"] = "Six sevens."
    texts, notices = shown(styles.DELETES_THOUGHTS, {"messages": inline}, {"messages": field})
    assert texts == [
        "<U>q<A><muse>\n[[Six sevens.</muse> 42</s>]]",
        "<U>q<A><muse>\n[[Six sevens.\n</muse>\n\n42</s>]]",
    ]
    assert "with a thought" not in notices


@pytest.mark.parametrize("train_on", ["answers", "each_answer"])
def test_an_earlier_thought_that_would_be_dropped_is_learned_in_an_example_of_its_own(shown, train_on):
    row = {"messages": chat("q", "<muse>\none</muse>a", "r", "two</muse>b")}
    texts, notices = shown(styles.DELETES_THOUGHTS, row, train_on=train_on)
    assert texts == ["<U>q<A><muse>\n[[one</muse>a</s>]]", "<U>q<A>a</s><U>r<A><muse>\n[[two</muse>b</s>]]"]
    assert ("1 row split" in notices) == (train_on == "answers") and "a thought that" not in notices


def test_a_row_stays_one_example_if_it_loses_no_thought_that_is_learned(shown):
    thoughtless, masked = chat("q", "a", "r", "two</muse>b"), chat("q", "one</muse>a", "r", "two</muse>b")
    masked[1]["weight"] = 0
    assert shown(styles.DELETES_THOUGHTS, {"messages": thoughtless}, {"messages": masked})[0] == [
        "<U>q<A>[[a</s>]]<U>r<A><muse>\n[[two</muse>b</s>]]",
        "<U>q<A>a</s><U>r<A><muse>\n[[two</muse>b</s>]]",
    ]


@pytest.mark.parametrize("train_on", ["answers", "each_answer"])
@pytest.mark.parametrize(("turns", "question"), [(400, "q"), (60, "q" * 10_000)], ids=["many", "long"])
def test_a_conversation_whose_examples_would_grow_too_large_is_refused(shown, turns, question, train_on):
    row = {"messages": chat(*[question, "hm</muse>a"] * turns)}
    with pytest.raises(DataError, match=rf"rows\.jsonl:1: an example for each of its {turns} .*last_answer"):
        shown(styles.DELETES_THOUGHTS, row, train_on=train_on, max_length=10_000)


def test_a_tag_that_the_prompt_already_holds_is_no_target(shown):
    template = samples.CHATML.replace("assistant\n{% endif %}", "assistant\n<muse>{% endif %}")
    (text,), _ = shown(template, {"messages": chat("q", "<muse>why</muse>a")})
    assert text.endswith("assistant\n<muse>[[why</muse>a<|im_end|>]]\n")


def test_the_next_header_is_a_target_after_every_answer(shown):
    rows = [{"messages": chat("One?", "Uno.", "Two?", "Dos.")}, {"messages": calling({})}]
    assert shown(styles.NEXT_HEADER_STOPS, *rows)[0] == [
        "<U>One?<A>[[Uno.<U>]]Two?<A>[[Dos.<U>]]",
        '<U>q<A>[[<call>{"name": "tide", "arguments": {}}<R>]]',
    ]


@pytest.mark.parametrize(
    ("template", "row", "cause"),
    [
        (
            styles.TOOLS + samples.CHATML.replace("in messages", "in messages if m.role != 'system'"),
            {"system": "In French.", "messages": chat("q", "a"), "tools": [TIDE]},
            r"drops message 1 \(system\)",
        ),
        (
            samples.CHATML.replace("in messages", "in messages if m.role != 'tool'"),
            {"messages": [*calling({}), {"role": "tool", "content": "3"}]},
            r"drops message 3 \(tool\)",
        ),
        (
            styles.CHANNELS,
            {"messages": [*chat("q"), {"role": "assistant", "tool_calls": [TIDE, TIDE]}]},
            "does not write the call of 'tide'",
        ),
        (
            PLAIN_CALLS.replace("| tojson", ".name"),
            {"messages": calling({"a": "b"})},
            "an argument of 'tide'",
        ),
        (PLAIN_CALLS.replace("| tojson", ".name"), {"messages": calling({"days": 2})}, "the argument 'days'"),
        (PLAIN_CALLS, {"messages": chat("q", [12, 7])}, r"is \[12, 7\], not text"),
        (PLAIN_CALLS, {"messages": calling("[1]")}, "Write them as an object"),
        (PLAIN_CALLS, {"messages": chat("q", "a"), "images": ["cat"]}, "takes text only"),
        (PLAIN_CALLS, {"prompt": "q", "completion": "a", "image": "cat.PNG"}, "takes text only"),
        (PLAIN_CALLS, {"messages": calling({}, loss_weight=0.5)}, "has the loss_weight 0.5"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_row_that_would_lose_something_else_is_bad_in_any_place(shown, template, row, cause):
    first = {key: value for key, value in row.items() if key in ("prompt", "completion")}
    with pytest.raises(DataError, match=rf"rows\.jsonl:2: .*{cause}"):
        shown(template, first or {"messages": chat("q", "a")}, row)


def test_tools_and_calls_as_sharegpt_has_them_suit_a_strict_template(shown):
    call = json.dumps({"name": "tide", "arguments": {"port": "Brest"}})
    turns = [("human", "q"), ("function_call", call), ("observation", "6"), ("gpt", "Six.")]
    row = {
        "conversations": [{"from": who, "value": text} for who, text in turns],
        "tools": json.dumps([TIDE]),
    }
    assert shown(styles.SHORT_IDS, row)[0] == [
        f"can tide: \n[INST]q[/INST][[<call>{call}call00001</s>]]<R>6 call00001.[[Six.</s>]]"
    ]
    assert shown(styles.RESULTS_INSIDE, row)[0] == [
        f"can tide: \n<U>q<end><A>[[<call>{call}<R>]]tide=6;[[Six.<end>]]"
    ]


def test_a_schema_that_is_left_out_is_counted_although_a_call_names_its_tool(shown):
    row = {"messages": calling({}), "tools": [TIDE]}
    assert "whose schema" not in shown(PLAIN_CALLS, row)[1]
    texts, notices = shown(PLAIN_CALLS.replace(styles.TOOLS, ""), row, keep_rows_with=["lost_schema"])
    assert texts == ['<U>q<A>[[<call>{"name": "tide", "arguments": {}}<R>]]']
    assert "1 row kept with a tool whose schema the chat template leaves out" in notices


@pytest.mark.parametrize(
    ("result", "text"),
    [
        ([12, 7, 3], "[12, 7, 3]"),
        (["a", "b"], '["a", "b"]'),
        ([], "[]"),
        ({"port": "Brést"}, '{"port": "Brést"}'),
        ([{"type": "inn", "text": "a"}], '[{"type": "inn", "text": "a"}]'),
        ([{"type": "text", "text": "a"}], "a"),
    ],
)
def test_a_result_that_is_data_is_shown_as_json(shown, result, text):
    messages = [*calling({}), {"role": "tool", "content": result}, *chat("", "ok")[1:]]
    assert shown(PLAIN_CALLS, {"messages": messages})[0][0].endswith(f"<R>]]{text}<A>[[ok<U>]]")


def test_results_keep_their_calls_when_ids_are_replaced(shown):
    calls = [{"id": f"call_long_{name}", "function": {"name": name}} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": f"call_long_{name}", "content": name} for name in "ba"]
    row = {"messages": [*chat("q"), {"role": "assistant", "tool_calls": calls}, *results]}
    assert shown(styles.SHORT_IDS, row)[0][0].endswith("<R>b call00002.<R>a call00001.")


@pytest.mark.parametrize("encoded", [0, 1, 2])
def test_arguments_reach_each_template_in_its_own_form_however_they_were_encoded(shown, encoded):
    arguments = {"port": "Brést"}
    for _ in range(encoded):
        arguments = json.dumps(arguments, ensure_ascii=False)
    row = {"messages": calling(arguments)}
    assert '[[<call>tide {"port": "Brést"}</s>]]' in shown(styles.DELETES_THOUGHTS, row)[0][0]
    assert '"arguments": {"port": "Brést"}}' in shown(PLAIN_CALLS, row)[0][0]


def test_null_arguments_are_counted_and_null_parameters_of_tools_removed(shown):
    padded = {"name": "tide", "parameters": {"properties": {"port": {"default": None}, "n": None}}}
    (text,), notices = shown(
        samples.CHATML, {"messages": calling({"port": "B", "n": None}), "tools": [padded]}
    )
    assert '"properties": {"port": {"default": null}}' in text and '{"port": "B", "n": null}' in text
    assert "1 row with a tool call's argument of null" in notices


@pytest.mark.parametrize(
    "flag", [{"train": False}, {"training": "false"}, {"loss_weight": 0.0}, {"masked": True}]
)
def test_a_flag_keeps_an_answer_out_of_the_loss(shown, flag):
    messages = chat("q", "5", "again", "4")
    messages[1] |= flag
    assert shown(PLAIN_CALLS, {"messages": messages})[0] == ["<U>q<A>5<U>again<A>[[4<U>]]"]
    assert "data.train_on=all learns" in shown(PLAIN_CALLS, {"messages": messages}, train_on="all")[1]


def test_history_is_learned_although_the_first_row_has_none(shown):
    rows = [{"instruction": "q", "output": "a"}, {"instruction": "q", "output": "a", "history": [["p", "b"]]}]
    assert shown(PLAIN_CALLS, *rows)[0][1] == "<U>p<A>[[b<U>]]q<A>[[a<U>]]"


def test_a_conversation_labelled_false_is_left_out_and_counted(shown):
    rows = [
        {"prompt": "q", "completion": text, "label": label} for text, label in [("a", True), ("b", False)]
    ]
    texts, notices = shown(PLAIN_CALLS, *rows)
    assert texts == ["<U>q<A>[[a<U>]]"]
    assert "1 row left out: marked as a bad answer" in notices and "not used" not in notices


def test_parts_are_read_under_any_usual_key_and_may_hold_the_thought(shown):
    parts = [{"type": "reasoning", "value": "hm"}, {"type": "text", "value": "a"}]
    assert shown(PLAIN_CALLS, {"messages": chat([{"type": "text", "value": "q"}], parts)})[0] == [
        "<U>q<A>[[<muse>hm</muse>a<U>]]"
    ]


def test_whatever_plays_no_part_is_named_in_whichever_row_it_is(shown):
    messages = [{"role": "system", "content": "s"}, *chat("q", "a")]
    messages[1] |= {"name": "Ann", "train": True, "mood": "calm", "padding": None}
    rows = [{"messages": chat("q", "a")}, {"messages": messages, "grade": 3, "label": 2}]
    _, notices = shown(PLAIN_CALLS, *rows)
    assert "not used: 'grade', 'label', 'mood (of a message)')" in notices
    assert all(text in notices for text in ("speaker's name", "a message that is no answer"))


def test_a_template_may_take_contents_only_as_parts_or_write_their_length(shown):
    parts = "{% for part in m.content %}{{ part['text'] }}{% endfor %}"
    row = {"messages": chat("q", "a")}
    assert shown(PLAIN_CALLS.replace("{{ m.content }}", parts), row)[0] == ["<U>q<A>[[a<U>]]"]
    counting = PLAIN_CALLS.replace(
        "{{ m.content }}", "{{ m.content }}{{ m.content | length if m.role == 'user' }}"
    )
    assert shown(counting, {"messages": chat("qq", "a")})[0] == ["<U>qq2<A>[[a<U>]]"]


def test_template_arguments_reach_training_and_prompts(shown):
    row, template = {"messages": chat("q", "a")}, styles.KEEPS_LAST_THOUGHTS
    assert shown(template, row)[0] == ["<U>q<end>\n<A><muse>\n[[</muse>a<end>]]\n"]
    assert shown(template, row, arguments={"thinking": False})[0] == [
        "<U>q<end>\n<A><muse>\n</muse>[[a<end>]]\n"
    ]
    words = dataclasses.replace(words_for(template), template_arguments={"thinking": False})
    assert words.tokenizer.decode(prompt_ids("q", config_for("-"), words, "messages")).endswith("</muse>")
    with pytest.raises(ConfigError, match=r"template_arguments\.thinkin would have no effect"):
        shown(template, row, arguments={"thinkin": False})


@pytest.mark.parametrize(
    ("template", "more", "stops"),
    [
        (styles.CHANNELS, [], ["<done>"]),
        (styles.CHANNELS, [{"text": "t"}], ["<done>", "</s>"]),
        (styles.NEXT_HEADER_STOPS, [], ["<U>"]),
    ],
    ids=["channels", "and text", "header"],
)
def test_only_what_ends_a_final_answer_or_a_text_becomes_a_stop_token(tmp_path, template, more, stops):
    write(tmp_path / "in/1.jsonl", [{"messages": chat("q", "a", "r", "b")}])
    write(tmp_path / "in/2.jsonl", more)
    words, notices = words_for(template), []
    prepared = prepared_for(config_for(str(tmp_path / "in"), tmp_path), words, notices)
    assert words.tokenizer.convert_ids_to_tokens(list(prepared.end_of_turn_ids)) == stops
    assert len(notices) == 1
