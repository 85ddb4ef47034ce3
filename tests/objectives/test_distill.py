"""Distillation, against a plain loop that takes both models' whole logits."""

import copy
import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from pyarrow import parquet
from torch.nn.functional import kl_div

import rayft
from rayft.cli.results import table
from rayft.errors import ConfigError, ModelError
from rayft.plan.hardware import Hardware
from rayft.plan.planning import make_plan
from tests.objectives.plain import joined
from tests.objectives.test_own_loss import FULL_RATE, IN_PROCESS, PLAIN, target_logprobs, train_by_hand
from tests.run.conftest import Workshop
from tests.support.bare_driver import train_without_ray
from tests.support.mock_hub import mock_hub
from tests.support.plain_loop import assert_same_steps, load_model, logits_and_targets, with_adapter
from tests.support.tiny import VOCABULARY, byte_tokenizer, save_model, tiny_settings, token_rows

ROWS = token_rows(12)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """The teacher is deeper, of another family, caps its logits, and has padding rows."""
    shop = Workshop(tmp_path_factory.mktemp("shop"))
    shop.adapted = with_adapter(load_model(shop.base), shop.folder / "prior")
    sizes = {"num_hidden_layers": 3, "head_dim": 8, "vocab_size": VOCABULARY + 9}
    shop.teacher = save_model(shop.folder / "teacher", "gemma2", final_logit_softcapping=2.0, **sizes)
    return shop


def distilling(shop, storage, teacher=None):
    own = ["objective.name=distill", f"objective.teacher={teacher or shop.teacher}"]
    return [*tiny_settings(shop.base, storage, shop.rows), *PLAIN, *own]


def at_targets(model, rows):
    pairs = [logits_and_targets(model, row) for row in rows]
    return torch.cat([logits[targets != -100, :VOCABULARY] for logits, targets in pairs]).log_softmax(dim=1)


def forward_kl_from(teacher):
    def loss(student, _, rows):
        taught = at_targets(teacher, rows).detach()
        return kl_div(at_targets(student, rows), taught, reduction="batchmean", log_target=True)

    return loss


@pytest.mark.parametrize(
    ("layout", "workers"),
    [
        (["parallel.strategy=zero3", "parallel.micro_batch_tokens=24"], 3),
        (["parallel.sequence=2", "parallel.reshard=true"], 2),
        pytest.param(["parallel.reshard=true", "parallel.micro_batch_tokens=24"], 3, marks=pytest.mark.slow),
        pytest.param(["parallel.strategy=zero3"], 1, marks=pytest.mark.slow),
    ],
)
def test_it_equals_a_plain_loop(shop, tmp_path, layout, workers):
    settings = [*distilling(shop, tmp_path), f"lora.init_from={shop.folder}/prior", *layout]
    expected = train_by_hand(shop.adapted, ROWS, forward_kl_from(load_model(shop.teacher)))
    assert_same_steps(train_without_ray(*settings, workers=workers)[1], expected)


@pytest.mark.parametrize(
    ("layout", "workers"),
    [
        ([IN_PROCESS, "sampling.temperature=0.7"], 1),
        (["parallel.reshard=true", "parallel.micro_batch_tokens=48"], 3),
        pytest.param(["parallel.strategy=zero3"], 3, marks=pytest.mark.slow),
        pytest.param(["parallel.strategy=zero3"], 1, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_on_policy_it_equals_a_plain_loop_on_the_same_samples(shop, tmp_path, layout, workers):
    settings = [*distilling(shop, tmp_path), *shop.chat, f"lora.init_from={shop.folder}/prior", *layout]
    settings += ["objective.on_policy=true", "sampling.max_tokens=5", "sampling.per_prompt=2"]
    result, steps = train_without_ray(
        *settings, "data.eval=" + shop.chat[0].partition("=")[2], workers=workers
    )
    teacher, temperature = load_model(shop.teacher), 0.7 if IN_PROCESS in layout else 1
    files = iter(sorted(Path(result.run, "samples").glob("*.parquet")))

    def reverse_kl(student, *_):
        rows = [
            joined(one["prompt_ids"], one["completion_ids"])
            for one in parquet.read_table(next(files)).to_pylist()
        ]
        assert len(rows) == 4 * 2
        taught, own = ((at_targets(one, rows) / temperature).log_softmax(dim=1) for one in (teacher, student))
        return kl_div(taught.detach(), own, reduction="batchmean", log_target=True)

    assert_same_steps(steps, train_by_hand(shop.adapted, ROWS, reverse_kl))
    assert steps[-1]["eval_loss"] < steps[0]["loss"]


@pytest.mark.slow
def test_on_policy_the_evaluation_is_the_same_with_more_workers_than_a_step_has_prompts(shop, tmp_path):
    settings = [*shop.chat, "data.eval=" + shop.chat[0].partition("=")[2], "objective.on_policy=true"]
    settings += ["sampling.max_tokens=5", "train.batch_size=1", "train.max_steps=1"]
    alone, [expected] = train_without_ray(*distilling(shop, tmp_path / "alone"), *settings, IN_PROCESS)
    [step] = train_without_ray(*distilling(shop, tmp_path), *settings, workers=2)[1]
    assert step["eval_loss"] == pytest.approx(expected["eval_loss"], rel=1e-4)
    scores = rayft.evaluate(alone.run, [IN_PROCESS])
    assert scores.trained.loss == pytest.approx(expected["eval_loss"], rel=1e-4)
    assert scores.trained.perplexity is None and table(scores).split()[2:4] == ["loss", "base"]
    with pytest.raises(ConfigError, match="temperature=0 draws none"):
        rayft.evaluate(alone.run, [IN_PROCESS, "sampling.temperature=0"])


def test_samples_that_another_run_left_behind_are_not_replayed(shop, tmp_path):
    (tmp_path / "tiny/samples").mkdir(parents=True)
    (tmp_path / "tiny/samples/step-000001.parquet").touch()
    with pytest.raises(ConfigError, match=r"holds results but no config\.yaml"):
        train_without_ray(*distilling(shop, tmp_path), *shop.chat, "objective.on_policy=true", IN_PROCESS)


def test_a_paused_run_continues_with_a_moved_teacher_and_with_no_other(shop, tmp_path):
    teacher = shutil.copytree(shop.teacher, tmp_path / "teacher")
    more = [IN_PROCESS, "lora=null", f"optimizer.lr={FULL_RATE}", f"data.eval={shop.rows}"]
    run = train_without_ray(*distilling(shop, tmp_path, teacher), *more, "train.stop_after_step=2")[0].run
    save_model(teacher, "llama")
    with pytest.raises(ConfigError, match=r"objective\.teacher: its content has changed"):
        train_without_ray(*distilling(shop, tmp_path, teacher), *more)
    with pytest.raises(ModelError, match="is not the teacher that the run began with"):
        rayft.evaluate(run, [IN_PROCESS])

    steps, student = train_without_ray(*distilling(shop, tmp_path), *more)[1], load_model(shop.base)
    kl = forward_kl_from(load_model(shop.teacher))
    assert_same_steps(steps, train_by_hand(student, ROWS, kl, FULL_RATE))
    scores, trained = rayft.evaluate(run, [IN_PROCESS]), load_model(f"{run}/final")
    assert scores.base.loss == pytest.approx(kl(student, None, ROWS).item(), rel=1e-4)
    assert steps[-1]["eval_loss"] == pytest.approx(kl(trained, None, ROWS).item(), rel=1e-4)
    surprise = -torch.cat([target_logprobs(trained, row) for row in ROWS]).mean()
    assert scores.trained.perplexity == pytest.approx(surprise.exp().item(), rel=1e-3)


def test_a_runs_adapter_teaches_a_student_whose_head_has_an_adapter(shop, tmp_path):
    first = train_without_ray(*tiny_settings(shop.base, tmp_path, shop.rows), "name=first", IN_PROCESS)[0]
    teacher = peft.PeftModel.from_pretrained(load_model(shop.base), f"{first.run}/final")
    student = with_adapter(load_model(shop.base), tmp_path / "prior", target_modules=["v_proj", "lm_head"])
    student.save_pretrained(tmp_path / "prior", save_embedding_layers=False)
    with pytest.raises(ConfigError, match=f"is a run. Give its result: {first.run}/final"):
        train_without_ray(*distilling(shop, tmp_path, first.run))
    settings = [*distilling(shop, tmp_path, f"{first.run}/final"), f"lora.init_from={tmp_path}/prior"]
    result, steps = train_without_ray(*settings, IN_PROCESS)
    assert_same_steps(steps, train_by_hand(student, ROWS, forward_kl_from(teacher)))
    assert rayft.load_config(f"{result.run}/config.yaml").objective.teacher.endswith("results/step-000003")


def test_someone_elses_adapter_stays_on_the_commit_of_its_base_that_the_run_began_with(
    shop, tmp_path, monkeypatch
):
    adapter = shutil.copytree(shop.folder / "prior", tmp_path / "adapter")
    named = json.loads((adapter / "adapter_config.json").read_text()) | {
        "base_model_name_or_path": "org/base"
    }
    (adapter / "adapter_config.json").write_text(json.dumps(named))
    settings = [*distilling(shop, tmp_path, adapter), IN_PROCESS]
    with mock_hub({"org/base": shop.base}, tmp_path / "cache", monkeypatch) as hub:
        train_without_ray(*settings, "train.stop_after_step=1")
        monkeypatch.setattr("tests.support.mock_hub.COMMIT", "1" * 40)
        hub.folders["org/base"] = save_model(tmp_path / "later", initializer_range=0.5)
        steps = train_without_ray(*settings)[1]
    assert_same_steps(
        steps, train_without_ray(*distilling(shop, tmp_path / "b", shop.folder / "prior"), IN_PROCESS)[1]
    )


def test_an_own_loss_gets_the_teachers_logprobs(shop, tmp_path):
    (tmp_path / "gap.py").write_text(
        "def gap(one):\n    return (one.logprobs - one.teacher_logprobs).square().sum()\n"
    )
    teacher = load_model(shop.teacher)

    def by_hand(student, _, rows):
        gaps = [target_logprobs(student, row) - target_logprobs(teacher, row).detach() for row in rows]
        return torch.cat(gaps).square().mean()

    settings = [*distilling(shop, tmp_path), f"lora.init_from={shop.folder}/prior", IN_PROCESS]
    steps = train_without_ray(*settings, f"objective.loss={tmp_path}/gap.py:gap")[1]
    assert_same_steps(steps, train_by_hand(copy.deepcopy(shop.adapted), ROWS, by_hand))


def test_a_teacher_that_cannot_teach_this_student_is_refused_before_the_run_exists(shop, tmp_path):
    other, tokenizer = shutil.copytree(shop.teacher, tmp_path / "other"), byte_tokenizer()
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(other)
    for teacher, message in [
        (other, "another vocabulary than .* Only the teacher has '<think>' as token 263"),
        (save_model(tmp_path / "short", max_position_embeddings=8), r"takes 8\. Set data\.max_length=8"),
        (tmp_path / "absent", r"^objective\.teacher: there is no folder"),
        ("null", r"needs a model to learn from"),
    ]:
        with pytest.raises(rayft.InputError, match=message):
            train_without_ray(*distilling(shop, tmp_path / "runs", teacher))
    assert not (tmp_path / "runs/tiny/config.yaml").exists()


@pytest.mark.parametrize(("teacher", "precision"), [("base", "fp16"), ("teacher", "fp32")])
@pytest.mark.slow
def test_without_bf16_auto_takes_fp16_only_if_it_suits_the_teacher_too(
    shop, tmp_path, monkeypatch, teacher, precision
):
    monkeypatch.setattr("rayft.engine.device.has_fast_bf16", lambda _: False)
    monkeypatch.setattr("rayft.engine.device.has_fast_fp16", lambda _: True)
    settings = [*distilling(shop, tmp_path, shop.folder / teacher), IN_PROCESS, "train.max_steps=1"]
    run = rayft.train(rayft.load_config(None, [*settings, "model.precision=auto"])).run
    assert rayft.load_config(f"{run}/config.yaml").model.precision == precision


def test_the_plan_counts_the_teachers_share_and_no_logits_for_it(shop, tmp_path):
    def memory(workers, length, vocabulary=None):
        settings = [f"model.name={shop.base}", "data.train=unused", f"data.max_length={length}"]
        if vocabulary:
            architecture = json.loads((shop.base / "config.json").read_text()) | {"vocab_size": vocabulary}
            (tmp_path / "config.json").write_text(json.dumps(architecture))
            settings += ["objective.name=distill", f"objective.teacher={tmp_path}"]
        config = rayft.load_config(None, [*settings, "parallel.reshard=true", "parallel.sequence=1"])
        hardware = Hardware("H100", workers, workers, 80 * 2**30, True)
        return make_plan(config, hardware, lambda _: [workers], read_data=False).layouts[0].memory

    with_teacher = memory(4, 256, 100_000)
    with torch.device("meta"):
        teacher = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(tmp_path)
        )
    assert with_teacher.weights - memory(4, 256).weights == pytest.approx(
        teacher.num_parameters() * 2 / 4, abs=1
    )
    assert memory(4, 256, 200_000).activations == with_teacher.activations
