"""An evaluation's answers are transformers' own greedy ones, and their rewards can choose the best step."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers.processors import TemplateProcessing

import rayft
from rayft.checkpoint.store import CheckpointStore
from rayft.run.status import runs_in
from rayft.run.stored_run import open_run
from rayft.sampling.request import framing_ids
from rayft.storage.location import open_folder
from tests.engine.test_families import BART
from tests.support.bare_driver import train_without_ray
from tests.support.ranks import RankError
from tests.support.runs import T5, load_stock
from tests.support.tiny import VOCABULARY, byte_tokenizer, save_model, tiny_settings, token_rows, write_rows

ROWS = [
    {"prompt": prompt, "completion": answer}
    for prompt, answer in [("a", "one"), ("bb", "two"), ("c", "three"), ("d" * 60, "e" * 30)]
]


def stock_answers(final, samples):
    model, tokenizer = load_stock(final), transformers.AutoTokenizer.from_pretrained(final)
    for sample in samples:
        prompt = torch.tensor([tokenizer(sample["prompt"], add_special_tokens=False)["input_ids"]])
        written = model.generate(input_ids=prompt, do_sample=False, max_new_tokens=12, eos_token_id=2)[0]
        own = written[1 if model.config.is_encoder_decoder else prompt.shape[1] :].tolist()
        yield tokenizer.decode([one for one in own if one != 2], clean_up_tokenization_spaces=False).strip()


@pytest.fixture
def settings(llama, tmp_path):
    """Two of the three prompts are trained on."""
    train, held_out = write_rows(tmp_path / "a.jsonl", ROWS[:2]), write_rows(tmp_path / "b.jsonl", ROWS)
    return [
        *tiny_settings(llama, tmp_path, train),
        f"data.eval={held_out}",
        "optimizer.lr=1e-2",
        "train.max_steps=12",
        "sampling.max_tokens=12",
    ]


@pytest.mark.parametrize(
    ("kind", "workers", "layout"),
    [
        ("llama", 2, "parallel.sequence=2"),
        pytest.param("t5", 2, "sampling.cache_tokens=0", marks=pytest.mark.slow),
    ],
)
def test_they_are_the_final_models_greedy_answers(settings, tmp_path, kind, workers, layout):
    if kind == "t5":
        settings.append(f"model.name={save_model(tmp_path / 't5', 't5', T5)}")
    result, steps = train_without_ray(*settings, layout, "train.eval_samples=3", workers=workers)
    samples = steps[-1]["samples"]
    assert [sample["expected"] for sample in samples] == ["one", "two", "three"]
    assert [sample["answer"] for sample in samples] == list(stock_answers(result.final, samples))
    assert kind == "t5" or [one["answer"] == one["expected"] for one in samples] == [True, True, False]


def test_the_token_that_begins_each_of_barts_answers_is_no_part_of_their_text(settings, tmp_path):
    ends = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2}
    bart = save_model(tmp_path / "bart", "bart", BART, vocab_size=VOCABULARY, **ends)
    transformers.GenerationConfig(**ends, forced_bos_token_id=1).save_pretrained(bart)
    settings += [f"model.name={bart}", "train.max_steps=1", "sampling.max_tokens=1", "train.eval_samples=1"]
    assert [one["answer"] for one in train_without_ray(*settings)[1][-1]["samples"]] == [""]


def test_mbart_answers_from_the_token_that_training_began_with_and_without_its_language(settings, tmp_path):
    ends = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    mbart, tokenizer = (
        save_model(tmp_path / "m", "mbart", BART, vocab_size=VOCABULARY, **ends),
        byte_tokenizer(),
    )
    marks = [("<|end|>", 2), ("xx_XX", language := 5)]  # as in mBART-25, the language comes last
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("$A <|end|> xx_XX", special_tokens=marks)
    tokenizer.save_pretrained(mbart)
    settings += [f"model.name={mbart}", "lora=null", "train.max_steps=30", "train.eval_samples=2"]
    result, steps = train_without_ray(*settings)
    assert [one["answer"] for one in steps[-1]["samples"]] == ["one", "two"]
    model = load_stock(result.final)
    labels = torch.tensor([tokenizer("one")["input_ids"]])
    begun = model.prepare_decoder_input_ids_from_labels(labels)[0, 0]
    assert model.generation_config.decoder_start_token_id == begun == language
    assert language in framing_ids(model.config, transformers.GenerationConfig(), tokenizer)


def test_the_plain_templates_space_is_no_part_of_an_answer(settings, llama, tmp_path):
    plain = shutil.copytree(llama, tmp_path / "plain")
    (plain / "chat_template.jinja").unlink()
    same = reward_in(tmp_path, "return [one == own for one, own in zip(completions, expected)]")
    settings += [f"model.name={plain}", same, f"data.eval={tmp_path}/a.jsonl", "train.max_steps=30"]
    result, steps = train_without_ray(*settings)
    assert steps[-1]["samples"][0]["prompt"].endswith("Assistant:") and steps[-1]["eval_reward/mine"] == 1
    assert rayft.generate(result.run, "a").answer == "one"
    done = rayft.generate_file(result.run, ROWS[:1], tmp_path / "out.jsonl", ["parallel.in_process=true"])
    assert json.loads(Path(done.out).read_text())["completions"] == ["one"]


@pytest.mark.slow
def test_under_zero3_with_dropout_and_an_idle_rank_they_change_no_loss(settings):
    settings += ["parallel.strategy=zero3", "lora.dropout=0.2", "train.max_steps=3", "train.eval_every=2"]
    plain = train_without_ray(*settings, "name=plain", workers=2)[1]
    result, steps = train_without_ray(*settings, "train.eval_samples=1", workers=2)
    assert [step["loss"] for step in steps] == [step["loss"] for step in plain]
    assert [steps[-1]["samples"][0]["answer"]] == list(stock_answers(result.final, steps[-1]["samples"]))


def test_data_without_prompts_is_refused(settings, tmp_path):
    rows = [{"input_ids": row["input_ids"]} for row in token_rows(2)]
    with pytest.raises(rayft.InputError, match="no prompts"):
        train_without_ray(
            *settings, f"data.eval={write_rows(tmp_path / 'c.jsonl', rows)}", "train.eval_samples=1"
        )


def reward_in(folder, body):
    (folder / "mine.py").write_text(f"def mine(prompts, completions, expected):\n    {body}\n")
    return f"rewards=[exact_match, {{function: '{folder}/mine.py:mine', weight: 2}}]"


def test_the_step_with_the_best_reward_is_kept_and_given_though_another_has_the_lowest_loss(
    settings, tmp_path
):
    """The reward is for being wrong, so it falls as the loss does."""
    wrong = reward_in(tmp_path, "return [one != own for one, own in zip(completions, expected)]")
    settings += [wrong, f"data.eval={tmp_path}/a.jsonl", "train.eval_every=2", "train.max_steps=40"]
    settings += ["train.best_metric=eval_reward/mine", "train.patience=3", "checkpoint.keep=1"]
    result, steps = train_without_ray(*settings)
    evaluated = {line["step"]: line for line in steps if "eval_loss" in line}
    assert [evaluated[step]["eval_reward/mine"] for step in (2, 8)] == [1, 0]
    assert [evaluated[step]["eval_reward"] for step in (2, 8)] == [2, 1]
    assert min(evaluated, key=lambda step: evaluated[step]["eval_loss"]) == 8
    assert (result.step, result.result_step) == (8, 2)
    assert CheckpointStore(open_folder(result.run)).steps() == [2, 8]
    samples = evaluated[2]["samples"]
    assert [one["answer"] for one in samples] == list(stock_answers(result.final, samples))
    assert [one["reward/mine"] for one in samples] == [1, 1]
    with open_run(result.run).held_snapshot("best", print) as best:
        assert best.step == 2
    [listed] = runs_in(str(tmp_path))
    assert (listed.best_metric, listed.best_value, listed.best_step) == ("eval_reward/mine", 1, 2)
    assert train_without_ray(*settings)[0].result_step == 2  # it stays finished


@pytest.mark.slow
def test_a_reward_that_raises_on_one_rank_loses_no_step_and_may_be_mended(settings, tmp_path):
    settings += ["train.max_steps=6", "train.eval_every=3", "checkpoint.every_steps=100"]
    settings += ["train.best_metric=eval_reward", "sampling.temperature=1", "sampling.per_prompt=2"]
    broken = reward_in(tmp_path, "return [1 / (own != 'two') for own in expected]")
    with pytest.raises(RankError, match=r"mine, for \S*b\.jsonl:2, raised ZeroDivisionError"):
        train_without_ray(*settings, broken, workers=3)
    assert CheckpointStore(open_folder(f"{tmp_path}/tiny")).steps() == [2]

    mended = reward_in(tmp_path, "return [len(one) for one in completions]")
    continued = train_without_ray(*settings, mended, workers=2)[1]
    undisturbed = train_without_ray(*settings, mended, "name=alone")[1]
    for step in (2, 5):
        assert len(continued[step]["samples"]) == 8
        assert continued[step]["samples"] == undisturbed[step]["samples"]


def test_a_changed_reward_starts_the_best_step_and_the_patience_anew(settings, tmp_path):
    settings += ["train.eval_every=1", "train.best_metric=eval_reward/mine", "sampling.max_tokens=2"]
    train_without_ray(*settings, reward_in(tmp_path, "return [5]"), "train.stop_after_step=2")
    result, steps = train_without_ray(*settings, reward_in(tmp_path, "return [1]"), "train.patience=1")
    assert [line["evals_since_best"] for line in steps] == [0, 1, 0, 1]
    assert result.result_step == 3


def test_a_step_that_only_equals_the_best_reward_is_not_saved(settings, tmp_path):
    settings += ["train.eval_every=1", "train.best_metric=eval_reward/mine", "sampling.max_tokens=1"]
    settings += ["train.max_steps=4", "checkpoint.every_steps=100", "checkpoint.keep=4"]
    result, _ = train_without_ray(*settings, reward_in(tmp_path, "return [5]"))
    assert CheckpointStore(open_folder(result.run)).steps() == [1, 4]
