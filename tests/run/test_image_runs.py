"""Runs on rows with images, from their files to an export that stock transformers loads."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import rayft
from rayft.errors import ConfigError, ModelError
from rayft.plan.hardware import Hardware
from rayft.plan.planning import make_plan
from tests.engine.test_images import processor_of, stock
from tests.objectives.test_own_loss import EXAMPLES, IN_PROCESS, PLAIN, plain_focal, train_by_hand
from tests.support.bare_driver import train_without_ray
from tests.support.clusters import Nodes, rayft_train
from tests.support.plain_loop import (
    assert_same_steps,
    load_model,
    logits_and_targets,
    mean_loss,
    train_plainly,
)
from tests.support.runs import load_stock
from tests.support.tiny import save_model, tiny_settings
from tests.support.tiny_vision import chat_template, processed_rows, save_vision_model, write_image_rows


def settings_for(family, folder):
    base, data = save_vision_model(folder / "base", family), write_image_rows(folder)
    return base, [*tiny_settings(base, folder / "runs", data), *PLAIN]


@pytest.mark.parametrize(
    "tuning",
    [
        ["model.train_vision=true", "lora.r=4"],
        ["model.train_vision=true", "lora=null"],
        ["lora=null"],
    ],
    ids=["adapters on the tower", "all weights", "all but the tower"],
)
@pytest.mark.slow
def test_exports_give_the_runs_loss_with_their_own_processor(tuning, tmp_path):
    base, settings = settings_for("smolvlm", tmp_path)
    template = chat_template("Look: <image>")
    (tmp_path / "template.jinja").write_text(template)
    Path(base, "chat_template.json").write_text(json.dumps({"chat_template": chat_template("<image>")}))
    settings += [f"data.eval={tmp_path}/rows.jsonl", f"model.chat_template={tmp_path}/template.jinja"]
    result, steps = train_without_ray(*settings, *tuning, "model.max_image_pixels=1000", IN_PROCESS)
    rayft.export_run(result.run, tmp_path / "whole", merge="lora=null" not in tuning)
    for folder in (Path(result.run, "final"), tmp_path / "whole"):
        processor = transformers.AutoProcessor.from_pretrained(folder)
        assert (processor.chat_template, processor.image_processor.size.longest_edge) == (template, 16)
        loss = mean_loss(load_stock(folder), processed_rows(processor))
        assert loss == pytest.approx(steps[-1]["eval_loss"], rel=1e-5)
    before, after = (load_model(one).model.connector.state_dict() for one in (base, tmp_path / "whole"))
    assert all(map(torch.equal, before.values(), after.values())) == ("model.train_vision=true" not in tuning)
    if "lora.r=4" in tuning:  # a second stage takes the tower's adapters, in the run's folder or out of it
        rayft.export_run(result.run, tmp_path / "adapter")
        for number, source in enumerate([Path(result.run, "final"), tmp_path / "adapter"]):
            again = [f"name=stage{number}", f"lora.init_from={source}", "model.max_image_pixels=1000"]
            first = train_without_ray(
                *settings, *again, "train.batch_size=12", "train.max_steps=1", IN_PROCESS
            )
            assert first[1][0]["loss"] == pytest.approx(steps[-1]["eval_loss"], rel=1e-5)


@pytest.mark.slow
def test_a_loss_of_ones_own_equals_the_plain_loop(tmp_path):
    base, settings = settings_for("llava", tmp_path)
    model, more = stock(base, tmp_path, lora=True, trains_tower=False)
    more += [f"objective.loss={EXAMPLES}:focal", "optimizer.eps=1e-6", IN_PROCESS]
    expected = train_by_hand(model, processed_rows(processor_of("llava")), plain_focal)
    assert_same_steps(train_without_ray(*settings, *more)[1], expected)


@pytest.mark.slow
def test_a_teacher_sees_the_images_with_its_own_tower(tmp_path):
    base, settings = settings_for("gemma3", tmp_path)
    model, more = stock(base, tmp_path, lora=True, trains_tower=False)
    settings += [*more, "optimizer.eps=1e-6", "objective.name=distill", "parallel.reshard=true"]
    teacher = save_vision_model(tmp_path / "teacher", "gemma3", seed=1)
    taught = load_model(teacher).requires_grad_(False)

    def at_targets(one, rows):
        pairs = [logits_and_targets(one, row) for row in rows]
        known = len(processor_of("gemma3").tokenizer)
        return torch.cat([logits[targets != -100, :known] for logits, targets in pairs]).log_softmax(dim=1)

    def divergence(student, _, rows):
        pair = at_targets(student, rows), at_targets(taught, rows)
        return torch.nn.functional.kl_div(*pair, reduction="batchmean", log_target=True)

    steps = train_without_ray(*settings, f"objective.teacher={teacher}", workers=2)[1]
    assert_same_steps(steps, train_by_hand(model, processed_rows(processor_of("gemma3")), divergence))

    blind = save_model(tmp_path / "blind", vocab_size=281)
    processor_of("gemma3").tokenizer.save_pretrained(blind)
    with pytest.raises(ModelError, match="does not turn an image into the same tokens"):
        train_without_ray(*settings, "name=blind", f"objective.teacher={blind}")


def test_a_plan_counts_the_tower_only_if_there_are_images(tmp_path):
    base, settings = settings_for("smolvlm", tmp_path)
    (text := tmp_path / "text.jsonl").write_text('{"text": "No image is in this row."}\n')

    def plan(*more):
        config = rayft.load_config(None, [*settings, "lora=null", *more])
        return make_plan(config, Hardware("H100", 2, 2, 80 << 30, True), lambda _: [2], read_data=True)

    model = load_model(base)
    tower = sum(
        one.numel() for part in (model.model.vision_model, model.model.connector) for one in part.parameters()
    )
    blind, frozen, trained = plan(f"data.train={text}"), plan(), plan("model.train_vision=true")
    assert (blind.parameters + tower, frozen.parameters) == (model.num_parameters(),) * 2
    assert (frozen.trainable_parameters + tower, trained.trainable_parameters) == (
        model.num_parameters(),
    ) * 2
    # Whole on each worker, in fp32.
    assert frozen.layouts[0].memory.weights - blind.layouts[0].memory.weights == 4 * tower
    with pytest.raises(ConfigError, match="the data has no images"):
        train_without_ray(*settings, f"data.train={text}", "model.train_vision=true")


@pytest.mark.cluster
@pytest.mark.slow
def test_on_a_cluster_a_trained_tower_comes_through_a_killed_worker(tmp_path):
    base, settings = settings_for("qwen3_vl", tmp_path)
    model, more = stock(base, tmp_path, lora=True, trains_tower=True)
    settings += [*more, "optimizer.lr=1e-4", "parallel.workers=2", "train.max_steps=60"]
    with Nodes(2) as nodes, rayft_train(tmp_path / "runs/tiny", settings, nodes.environment) as driver:
        driver.wait_until(lambda: len(driver.steps()) > 3, "some steps")
        nodes.workers()[0].kill()
        assert driver.exit_code() == 0, driver.output()
        assert driver.events("recovered")
        steps = driver.steps()
    rows = processed_rows(processor_of("qwen3_vl"))
    assert_same_steps(steps, train_plainly(model, rows, rayft.load_config(None, settings)))
