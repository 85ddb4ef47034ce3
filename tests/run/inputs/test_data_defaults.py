"""The lengths and tokens that a new run takes from its model."""

import peft
import pytest
import safetensors.torch
import torch
import transformers

from rayft.errors import ConfigError
from rayft.models.forward.limits import context_length
from rayft.models.opened import OpenedModel
from rayft.run.inputs.vocabulary import vocabulary_for, with_data_defaults
from tests.data.samples import examples_of
from tests.support.bare_driver import train_without_ray
from tests.support.hub_models import FLAN_T5, SMOLLM
from tests.support.tiny import byte_tokenizer, save_model, tiny_config, tiny_settings, write_rows

OWN_END = "{% for m in messages %}{{ m.role }}: {{ m.content }}<stop>{% endfor %}"
NO_END = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def settled(tmp_path):
    def settle(model, *settings, row=None):
        rows = write_rows(tmp_path / "rows.jsonl", [row or {"prompt": "Hi", "completion": "Hello"}])
        given = tiny_config(model, tmp_path, f"data.train={rows}", *settings)
        config = with_data_defaults(given, OpenedModel(given.model))
        assert with_data_defaults(config, OpenedModel(config.model)) == config
        return config

    return settle


@pytest.mark.parametrize(
    ("kind", "settings", "lengths"),
    [
        ("llama", {"max_position_embeddings": 99}, (99, 99)),
        ("gemma3", {"text_config": {"max_position_embeddings": 99}}, (99, 99)),
        ("gpt2", {"n_positions": 99}, (99, 99)),
        ("mpt", {"max_seq_len": 99}, (99, 99)),
        ("led", {"max_encoder_position_embeddings": 99, "max_decoder_position_embeddings": 9}, (99, 9)),
        *[(kind, {}, (None, None)) for kind in ("t5", "mamba", "bloom")],
    ],
)
def test_a_models_context_is_found_under_each_of_its_names(kind, settings, lengths):
    architecture = transformers.AutoConfig.for_model(kind, **settings)
    assert (context_length(architecture, "encoder"), context_length(architecture)) == lengths


def test_the_length_is_the_context_but_joined_text_stays_in_short_blocks(tiny, settled):
    huge = "model.overrides.max_position_embeddings=131072"
    assert settled(tiny, huge).data.max_length == 131072
    assert settled(tiny, huge, "data.max_length=7").data.max_length == 7
    assert settled(tiny, huge, "data.join_text=true").data.max_length == 2048
    assert settled(tiny, "data.join_text=true").data.max_length == 256


@pytest.mark.hub
@pytest.mark.parametrize("model", [SMOLLM, FLAN_T5])
def test_a_long_answer_is_learned_whole(settled, model):
    answer = " ".join(map(str, range(900)))
    config = settled(model, "lora=null", row={"prompt": "Count.", "completion": answer})
    words = vocabulary_for(OpenedModel(config.model))
    (example,) = examples_of(config.data.train, words, max_length=config.data.max_length)
    assert words.tokenizer.decode(example.labels[example.labels >= 0]) == answer + words.tokenizer.eos_token


def test_chatml_adds_its_markers_and_lora_trains_their_rows(tiny, settled):
    config, markers = settled(tiny, "model.chat_template=chatml"), ("<|im_start|>", "<|im_end|>")
    assert config.model.add_tokens == config.lora.train_tokens == markers
    words = vocabulary_for(OpenedModel(config.model))
    (example,) = examples_of(config.data.train, words)
    assert (
        words.tokenizer.convert_ids_to_tokens(example.labels[example.labels >= 0].tolist())[-1] == markers[1]
    )
    whole = settled(tiny, "model.chat_template=chatml", "model.add_tokens=[<own>]")
    assert (whole.model.add_tokens, whole.lora.train_tokens) == (("<own>", *markers), ())


def test_a_chatml_run_continues_with_its_markers_and_its_export_stops_at_the_end_of_a_turn(tiny, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Hi", "completion": "Hello"}] * 8)
    settings = [*tiny_settings(tiny, tmp_path, rows), "model.chat_template=chatml"]
    train_without_ray(*settings, "train.stop_after_step=1")
    result, steps = train_without_ray(*settings)
    final = f"{result.run}/final"
    end = transformers.AutoTokenizer.from_pretrained(final).get_vocab()["<|im_end|>"]
    assert len(steps) == 2 and end in transformers.GenerationConfig.from_pretrained(final).eos_token_id
    assert end in peft.PeftConfig.from_pretrained(final).trainable_token_indices["lm_head"]


def test_a_models_own_end_marker_is_added_if_it_is_no_token(tmp_path, settled):
    folder, tokenizer = save_model(tmp_path / "model"), byte_tokenizer()
    tokenizer.chat_template = OWN_END
    tokenizer.save_pretrained(folder)
    assert settled(folder).lora.train_tokens == ("<stop>",)
    assert not settled(folder, row={"text": "No template applies."}).model.add_tokens


@pytest.mark.parametrize(
    ("template", "remedy"),
    [(OWN_END, 'model.add_tokens=["<stop>"]'), (NO_END, "data.keep_rows_with=[lost_stop]")],
)
def test_a_users_template_that_cannot_stop_is_refused_with_a_remedy(
    tiny, settled, tmp_path, template, remedy
):
    (tmp_path / "own.jinja").write_text(template)
    setting = f"model.chat_template={tmp_path / 'own.jinja'}"
    with pytest.raises(ConfigError, match="would not learn to stop") as refusal:
        settled(tiny, setting)
    assert remedy in str(refusal.value)
    config = settled(tiny, setting, remedy)
    words = vocabulary_for(OpenedModel(config.model))
    assert examples_of(config.data.train, words, keep_rows_with=config.data.keep_rows_with)


def test_lora_trains_an_end_token_that_the_base_never_learned(tiny, tmp_path, settled):
    folder = save_model(tmp_path / "model")
    tensors = safetensors.torch.load_file(f"{folder}/model.safetensors")
    tensors["lm_head.weight"][2:7] = tensors["lm_head.weight"][2] + torch.randn(5, 32) * 0.005
    safetensors.torch.save_file(tensors, f"{folder}/model.safetensors")
    assert settled(folder).lora.train_tokens == ("<|end|>",)
    assert settled(tiny).lora.train_tokens == ()
    assert settled(folder, "lora.train_modules=lm_head").lora.train_tokens == ()
    assert settled(folder, "lora.train_modules=embed_tokens").lora.train_modules == (
        "embed_tokens",
        "lm_head",
    )
