"""Answers equal those of stock transformers, or those that the run has learned by heart."""

import pytest
import torch
import transformers

from rayft.errors import DataError
from rayft.inference.generation import generate
from tests.support.plain_loop import load_model
from tests.support.runs import T5, command, load_stock, make_run, stock_answer
from tests.support.tiny import save_model

QUESTION = [{"role": "system", "content": "s"}, {"role": "user", "content": "hello"}]


@pytest.mark.parametrize("name", ["lora_run", "full_run"])
def test_both_answers_equal_stock_greedy_generation(request, name):
    run = request.getfixturevalue(name)
    found = generate(run.path, "hello", system="s", base=True, max_new_tokens=12)
    assert found.base_answer == stock_answer(load_model(run.model), run.model, QUESTION, 12)
    assert found.answer == stock_answer(load_stock(run.path / "final"), run.model, QUESTION, 12)
    assert found.answer != found.base_answer


def test_an_answer_streams_in_whole_characters_and_stops_at_the_end_of_the_turn(chat_run):
    pieces, notices = [], []
    generate(chat_run.path, "a", on_text=lambda *piece: pieces.append(piece), on_notice=notices.append)
    assert pieces == [("trained", "é"), ("trained", " "), ("trained", "1")]
    assert not notices


def test_the_system_message_is_framed_as_in_training(chat_run):
    assert command("generate", chat_run.path, "--prompt", "a", "--system", "s").stdout == "sys\n"


def test_the_command_labels_both_answers_shows_added_tokens_and_spells_out_control_characters(chat_run):
    result = command("generate", chat_run.path, "--prompt", "bbb", "--base", "--max-new-tokens", "9")
    assert result.stdout.startswith("Before training:\n")
    assert result.stdout.endswith("\n\nAfter training:\nx<tag>\\x1b[0m\n")
    assert result.stderr == "The base model's answer was cut off after 9 tokens.\n"


def test_a_prompt_that_leaves_no_room_is_refused(lora_run):
    with pytest.raises(DataError, match="the model takes 256"):
        generate(lora_run.path, "x" * 256)


def test_an_encoder_decoder_gets_its_prefix(tmp_path):
    rows = [{"prompt": "ab", "completion": "one"}, {"prompt": "cd", "completion": "two"}]
    settings = ["data.prefix=go: ", "lora=null", "train.max_steps=2"]
    run = make_run(tmp_path, save_model(tmp_path / "t5", "t5", T5), *settings, rows=rows, eval_rows=rows)
    source = torch.tensor([run.eval_rows[0]["input_ids"]])
    expected = load_stock(run.path / "final").generate(source, do_sample=False, max_new_tokens=8)[0]
    text = transformers.AutoTokenizer.from_pretrained(run.model).decode(expected, skip_special_tokens=True)
    assert text
    assert generate(run.path, "ab", max_new_tokens=8).answer == text
