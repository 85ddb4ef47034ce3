"""A second stage inherits the first."""

import dataclasses
import json
import shutil

import peft
import pytest
import torch

import rayft
from rayft.run.inputs.resolving import with_defaults
from tests.run.conftest import Workshop
from tests.run.inputs.test_content import edit_the_middle
from tests.support.plain_loop import load_model, mean_loss
from tests.support.tiny import save_model, tiny_settings, token_rows

TEMPLATE = "{% for m in messages %}<a>{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<a>assistant: {% endif %}"
FIRST = ["lora.r=4", "lora.alpha=12", "lora.rslora=true", "lora.targets=[q_proj,up_proj]"]
FIRST += ["model.add_tokens=[<x>,<y>]", f"model.chat_template={TEMPLATE}"]


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    shop = Workshop(tmp_path_factory.mktemp("first"))
    shop.chat += [shop.chat[0].replace("data.train", "data.eval")]
    shop.steps = shop.train("sft", *shop.chat, *FIRST)
    rayft.export_run(shop.runs / "sft", shop.folder / "exported")
    return shop


@pytest.mark.parametrize("place", ["runs/sft/final", "exported"])
def test_the_adapter_alone_brings_its_settings(first, place):
    name = place.replace("/", "-")
    steps = first.train(name, *first.chat, f"lora.init_from={first.folder / place}", "optimizer.lr=0")
    assert steps[0]["batch_digest"] == first.steps[0]["batch_digest"]
    assert steps[0]["loss"] == pytest.approx(first.steps[-1]["eval_loss"], rel=1e-5)
    assert (first.runs / name / "final" / "chat_template.jinja").read_text() == TEMPLATE
    saved = json.loads((first.runs / name / "final" / "adapter_config.json").read_text())
    assert (saved["r"], saved["lora_alpha"], sorted(saved["target_modules"])) == (
        4,
        12,
        ["q_proj", "up_proj"],
    )
    assert first.train(name, *first.chat, f"lora.init_from={first.folder / place}", "optimizer.lr=0") == steps


@pytest.mark.parametrize("place", ["runs/sft/final", "exported"])
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("lora.r=16", "has lora.r=4"),  # the default, but asked for
        ("lora.rslora=false", "has lora.rslora=true"),
        ("lora.targets=all-linear", "lacks model.layers.0"),
        ("model.add_tokens=[<y>,<x>]", "in that order"),
        ("model.chat_template=chatml", "not the one that"),
    ],
)
def test_a_setting_that_contradicts_it_is_refused(first, place, setting, message):
    with pytest.raises(rayft.InputError, match=message):
        first.train("refused", *first.chat, f"lora.init_from={first.folder / place}", setting)


def test_a_scripts_defaults_leave_the_choice_to_the_adapter(first):
    script = rayft.load_config(None, tiny_settings(first.base, first.runs))
    given = rayft.load_config(None, [f"lora.init_from={first.folder / 'exported'}"], defaults=script)
    built = dataclasses.replace(script, lora=rayft.LoraConfig(init_from=given.lora.init_from))
    assert (script.lora.r, with_defaults(given).lora.r, with_defaults(built).lora.r) == (16, 4, 4)


def test_a_runs_adapter_is_refused_on_another_base_and_an_exported_one_gets_a_notice(first, tmp_path, capsys):
    other = save_model(tmp_path / "other", hidden_size=128)
    settings = [*first.chat, f"model.name={other}"]
    first.train("same", *settings, f"lora.init_from={first.runs}/sft/final")
    edit_the_middle(tmp_path / "other" / "model.safetensors")
    with pytest.raises(rayft.InputError, match=f"Set model.name={first.base}"):
        first.train("other", *settings, f"lora.init_from={first.runs}/sft/final")
    first.train("other", *settings, f"lora.init_from={first.folder}/exported")
    assert f"names {first.base} as its base" in "".join(capsys.readouterr())


def test_the_template_that_came_from_the_base_is_inherited_and_a_changed_tokenizer_is_refused(shop):
    (shop.base / "chat_template.jinja").write_text(TEMPLATE)
    before = shop.train("sft", *shop.chat)
    (shop.base / "chat_template.jinja").write_text(TEMPLATE.replace("<a>", "new "))
    second = [*shop.chat, f"lora.init_from={shop.runs}/sft/final"]
    assert shop.train("next", *second)[0]["batch_digest"] == before[0]["batch_digest"]
    assert (shop.runs / "next" / "final" / "chat_template.jinja").read_text() == TEMPLATE

    tokenizer = json.loads((shop.base / "tokenizer.json").read_text())
    (shop.base / "tokenizer.json").write_text(json.dumps(tokenizer | {"normalizer": {"type": "Lowercase"}}))
    with pytest.raises(rayft.InputError, match="another tokenizer"):
        shop.train("refused", *second)


@pytest.mark.parametrize("text", ["learning_rate: 0.1", "resolved: true", "{{ not yaml"])
def test_a_users_own_config_beside_a_folder_named_final_makes_no_run(first, tmp_path, text):
    shutil.copytree(first.folder / "exported", tmp_path / "final")
    (tmp_path / "config.yaml").write_text(text)
    settings = [*tiny_settings(first.base, first.runs), f"lora.init_from={tmp_path}/final"]
    assert with_defaults(rayft.load_config(None, settings)).lora.r == 4


def test_an_adapter_that_peft_put_on_some_layers_goes_on_as_it_is(shop):
    settings = {"r": 2, "target_modules": ["v_proj"], "layers_to_transform": [1], "modules_to_save": ["norm"]}
    prior = peft.get_peft_model(load_model(shop.base), peft.LoraConfig(**settings, init_lora_weights=True))
    with torch.no_grad():
        for weight in prior.parameters():
            weight.add_(0.1 * weight.requires_grad)
    prior.save_pretrained(shop.folder / "prior")
    steps = shop.train("next", f"lora.init_from={shop.folder / 'prior'}", "data.shuffle=false")
    assert steps[0]["loss"] == pytest.approx(mean_loss(prior, token_rows(12)[:4]), rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "rate"),
    [
        ([], 2e-4),
        (["lora=null"], 2e-5),
        (["lora=null", "model.pretrained=false"], 2e-4),
        (["objective.name=dpo"], 1e-5),
        (["objective.name=simpo", "lora=null"], 1e-6),
    ],
)
def test_the_rate_follows_from_the_objective_and_the_way_of_tuning(shop, settings, rate):
    settings = [*(shop.dpo if "objective" in str(settings) else []), *settings, "optimizer.lr=null"]
    assert shop.train("a", *settings, "train.max_steps=1")[0]["lr"] == rate
    assert rayft.load_config(shop.runs / "a" / "config.yaml").optimizer.lr == rate
