"""Results, loaded from MLflow in a process without rayft, against stock PEFT and transformers."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jinja2
import mlflow
import peft
import pytest
import torch
import transformers
from mlflow import MlflowClient
from tokenizers.processors import TemplateProcessing

from rayft.config.loading import load_config
from rayft.run.live.attempt import Attempt
from rayft.run.live.tracked import tracked_results
from rayft.run.record import read_record
from rayft.storage.location import open_folder
from rayft.tracking.backends.mlflow.address import read_link
from rayft.tracking.backends.mlflow.run import MlflowBackend
from rayft.tracking.backends.protocol import Backlog, ResultFiles
from rayft.tracking.log.runlog import RunLog
from rayft.tracking.mirror import run_info
from tests.support.bare_driver import train_without_ray
from tests.support.runs import T5, load_stock
from tests.support.tiny import SIZES, byte_tokenizer, save_model, tiny_settings, write_rows
from tests.support.tiny_vision import save_vision_model
from tests.tracking.drivers import history, result_in

QUESTION = [{"role": "user", "content": "a"}]
CHATS = [{"messages": [*QUESTION, {"role": "assistant", "content": text}]} for text in ("b", "c", "de", "f")]
COMMIT, LATER_COMMIT = "a" * 40, "b" * 40
TEMPLATE = (
    "\n{{ mood }}{% for turn in messages %}<|start|>{{ turn.role }}:{{ turn.content }}<x>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant:{% endif %}"
)
RETOKENIZED = [
    "model.add_tokens=[<x>]",
    f"model.chat_template={json.dumps(TEMPLATE)}",
    "model.template_arguments.mood=it's fine",
]


def loaded(uri, requests, folder, **environment):
    environment |= {"MLFLOW_TRACKING_URI": uri, "HF_MODULES_CACHE": str(folder / "modules")}
    command = [sys.executable, "-P", Path(__file__).with_name("loading.py"), json.dumps(requests)]
    done = subprocess.run(command, env=os.environ | environment, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def assert_is(answer, result, prompt=QUESTION, **variables):
    model, tokenizer = load_stock(result), transformers.AutoTokenizer.from_pretrained(result)
    ids = torch.tensor([[9, 40, 77, len(tokenizer) - 1]])
    logits = model(input_ids=ids, labels=ids).logits
    torch.testing.assert_close(torch.tensor(answer["logits"]), logits, atol=1e-4, rtol=1e-4)
    generation = transformers.GenerationConfig.from_pretrained(result)
    assert answer["stops"] == generation.eos_token_id
    if isinstance(prompt, str):
        given = tokenizer(prompt, return_tensors="pt")
    else:
        given = tokenizer.apply_chat_template(
            prompt, add_generation_prompt=True, return_tensors="pt", **variables
        )
    length = 0 if model.config.is_encoder_decoder else given["input_ids"].shape[1]
    most = 256 if model.config.is_encoder_decoder else 8
    output = model.generate(**given, max_new_tokens=most, eos_token_id=generation.eos_token_id)[0]
    text, reply = tokenizer.decode(output[length:], skip_special_tokens=True), answer["reply"]
    if model.config.is_encoder_decoder:
        assert reply == text
    else:
        (choice,) = reply["choices"]
        assert choice.get("text", choice.get("message", {}).get("content")) == text.lstrip()
        assert reply["usage"]["total_tokens"] == len(output)


def deliver(uri, folder, results, *settings, warn=pytest.fail):
    """As the process that talks to MLflow does at the end."""
    config = load_config(None, ["model.name=a", "data.train=b", f"mlflow.uri={uri}", *settings])
    info = run_info(config, folder, folder.uri.encode().hex(), {}, [])
    run = MlflowBackend(info, lambda reply: "warning" in reply and warn(reply["warning"]))
    run.deliver(Backlog(results=results))
    return run.run_id


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('store')}/mlflow.db"


def save_bases(root):
    with_first_token = byte_tokenizer()
    with_first_token.backend_tokenizer.post_processor = TemplateProcessing(
        single="<a> $A", special_tokens=[("<a>", 4)]
    )
    for name in ("llama", "plain"):
        save_model(root / name)
        with_first_token.save_pretrained(root / name)
    (root / "plain" / "chat_template.jinja").unlink()
    save_model(root / "t5", "t5", T5)
    vision = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"boi_token_index": 4, "eoi_token_index": 5, "image_token_index": 6, "mm_tokens_per_image": 4}
    sizes = {
        "text_config": SIZES | {"head_dim": 8},
        "vision_config": vision | {"image_size": 8, "patch_size": 4},
    }
    save_model(root / "gemma3", "gemma3", sizes | tokens)


KINDS = {
    "adapter": ("llama", CHATS, RETOKENIZED),
    "whole": ("llama", CHATS, [*RETOKENIZED, "lora=null"]),
    "wrapper": ("gemma3", CHATS, []),
    "text": ("plain", [{"text": "abc"}] * 4, ["lora=null", "mlflow.upload_limit_gb=0"]),
    "t5": ("t5", [{"prompt": "a", "completion": "b"}] * 4, ["data.prefix=say."]),
    "whole-t5": ("t5", [{"prompt": "a", "completion": "b"}] * 4, ["data.prefix=say.", "lora=null"]),
}


@pytest.fixture(scope="module")
def kinds(tmp_path_factory, store, s3_server):
    """A result of each kind, and of each place that a result or its base may be in."""
    root, places, requests = tmp_path_factory.mktemp("kinds"), {}, {}
    save_bases(root)

    def register(name, result, settings, stock, request):
        deliver(
            store, open_folder(str(root / "runs" / name)), [result], *settings, f"mlflow.register_as={name}"
        )
        places[name], requests[f"models:/{name}/1"] = stock, request

    chat = {"messages": QUESTION, "max_tokens": 8}
    for name, (base, rows, settings) in KINDS.items():
        usual = tiny_settings(root / base, root / "runs", write_rows(root / f"{name}.jsonl", rows))
        run, _ = train_without_ray(
            *usual, f"name={name}", "train.max_steps=2", "optimizer.lr=2e-2", *settings
        )
        (result,) = tracked_results(folder := open_folder(run.run), read_record(folder), RunLog(folder))
        request = {"t5": "a", "plain": {"prompt": "a", "max_tokens": 8}}.get(base, chat)
        register(name, result, settings, result.uri, request)

    cache, bucket = root / "hub" / "models--org--base", s3_server.new_uri()
    shutil.copytree(root / "llama", cache / "snapshots" / COMMIT)
    save_model(cache / "snapshots" / LATER_COMMIT, initializer_range=0.1)
    open_folder(str(cache)).write("refs/main", LATER_COMMIT.encode())
    with pytest.MonkeyPatch.context() as patch:
        for variable, value in s3_server.environment.items():
            patch.setenv(variable, value)

        def copied(source, uri):
            for name in open_folder(str(source)).files():
                open_folder(uri).write(name, Path(source, name).read_bytes())
            return open_folder(uri)

        copied(root / "llama", f"{bucket}/base")
        for name, base, revision in (("on-hub", "org/base", COMMIT), ("on-s3", f"{bucket}/base", None)):
            folder = copied(places["adapter"], f"{bucket}/{name}")
            settings = json.loads(folder.read("adapter_config.json"))
            settings |= {"base_model_name_or_path": base, "revision": revision}
            folder.write("adapter_config.json", json.dumps(settings).encode())
            register(name, ResultFiles(2, folder.uri, folder.files()), RETOKENIZED, places["adapter"], chat)
        folder = copied(places["whole"], f"{bucket}/large")
        settings = [*RETOKENIZED, "mlflow.upload_limit_gb=0"]
        register("large", ResultFiles(2, folder.uri, folder.files()), settings, places["whole"], chat)
        answers = loaded(store, requests, root, HF_HUB_CACHE=str(root / "hub"))
    mlflow.set_tracking_uri(None)
    return SimpleNamespace(places=places, answers={name: answers[f"models:/{name}/1"] for name in places})


@pytest.mark.parametrize("name", [*KINDS, "on-hub", "on-s3", "large"])
@pytest.mark.slow
def test_both_loaders_give_the_result_as_it_was_trained_to_be_prompted(kinds, name):
    prompt = {"t5": "say.a", "whole-t5": "say.a", "text": "a"}.get(name, QUESTION)
    assert_is(kinds.answers[name], kinds.places[name], prompt, mood="it's fine")


@pytest.mark.slow
def test_neither_loader_answers_about_an_image_that_it_has_not_seen(store, tmp_path):
    base = save_vision_model(tmp_path / "base", "llava")
    settings = tiny_settings(base, tmp_path / "runs", write_rows(tmp_path / "rows.jsonl", CHATS))
    result, _ = train_without_ray(*settings, "lora=null", "train.max_steps=1", "parallel.in_process=true")
    final, client = open_folder(f"{result.run}/final"), MlflowClient(store)
    run_id = deliver(store, open_folder(str(result.run)), [ResultFiles(1, final.uri, final.files())])
    (output,) = client.get_run(run_id).outputs.model_outputs
    uri = client.get_logged_model(output.model_id).artifact_location
    pipeline, served = mlflow.transformers.load_model(uri), mlflow.pyfunc.load_model(uri)
    in_parts = [{"role": "user", "content": [{"type": "text", "text": "a"}]}]
    for messages in (QUESTION, in_parts):
        assert pipeline.tokenizer.apply_chat_template(messages, tokenize=False) == "<|start|>user\na<|end|>\n"
    for part in ({"type": "image"}, {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}):
        messages = [{"role": "user", "content": [part, *in_parts[0]["content"]]}]
        with pytest.raises(jinja2.TemplateError, match="takes text only"):
            pipeline(messages)
        with pytest.raises(mlflow.MlflowException, match="Failed to enforce schema"):
            served.predict({"messages": messages})


def test_only_what_is_small_is_uploaded_and_nothing_is_pickled(kinds, store):
    client = MlflowClient(store, store)
    folders = {name: open_folder(client.get_model_version_download_uri(name, 1)) for name in kinds.places}
    suffixes = {name: {Path(file).suffix for file in folder.files()} for name, folder in folders.items()}
    assert {name for name in suffixes if ".safetensors" not in suffixes[name]} == {"text", "large"}
    assert set.union(*suffixes.values()) == {
        "",
        ".safetensors",
        ".json",
        ".jinja",
        ".md",
        ".py",
        ".txt",
        ".yaml",
    }
    assert ".py" not in suffixes["whole"]
    requirements = folders["adapter"].read("requirements.txt").decode()
    assert f"transformers=={transformers.__version__}\n" in requirements
    assert "peft==" in requirements
    assert "rayft" not in requirements


@pytest.mark.slow
def test_through_a_server_a_version_keeps_its_weights_when_the_run_is_extended(server, llama, tmp_path):
    rows, client = write_rows(tmp_path / "rows.jsonl", CHATS), MlflowClient(server.uri, server.uri)
    settings = [
        *tiny_settings(llama, tmp_path / "runs", rows),
        f"data.eval={rows}",
        f"mlflow.uri={server.uri}",
    ]
    settings += ["mlflow.register_as=bot", "mlflow.experiment=extended"]
    first, _ = train_without_ray(*settings, "train.max_steps=2")
    shutil.copytree(first.final, tmp_path / "first")
    client.set_registered_model_alias("bot", "production", 1)
    second, steps = train_without_ray(*settings, "train.max_steps=4")

    expected = {"/1": tmp_path / "first", "@production": tmp_path / "first", "/2": second.final}
    request = {"messages": QUESTION, "max_tokens": 8}
    answers = loaded(server.uri, {f"models:/bot{version}": request for version in expected}, tmp_path)
    for version, result in expected.items():
        assert_is(answers[f"models:/bot{version}"], result)
    assert answers["models:/bot/1"]["logits"] != answers["models:/bot/2"]["logits"]

    experiment = [client.get_experiment_by_name("extended").experiment_id]
    losses = [(step["step"], step["eval_loss"]) for step in steps if "eval_loss" in step]
    for limit, found in ((losses[0][1] + 1, ["2", "4"]), ((losses[0][1] + losses[1][1]) / 2, ["4"])):
        models = client.search_logged_models(experiment, f"metrics.eval_loss < {limit}")
        assert sorted(model.tags["rayft.step"] for model in models) == found
    (run,) = client.search_runs(experiment)
    assert history(client, run, "eval_loss") == losses
    assert len(history(client, run, "loss")) == 4


def test_an_earlier_releases_versions_lead_to_their_own_weights(store, tmp_path):
    folder, warnings = open_folder(str(tmp_path)), []
    run_id, client = deliver(store, folder, []), MlflowClient(store, store)
    tags = {"rayft.uri": f"{folder}/final", "rayft.step": "3"}
    experiment = client.get_run(run_id).info.experiment_id
    model = mlflow.create_external_model("final", run_id, tags, experiment_id=experiment)
    for name, source in (("direct", f"{folder}/final"), ("served", f"models:/{model.model_id}")):
        client.create_registered_model(name)
        client.create_model_version(name, source, run_id, tags)
        client.set_registered_model_alias(name, "production", 1)

    results = [result_in(folder, 3), result_in(folder, 6)]
    for _ in range(2):
        deliver(store, folder, results, "mlflow.register_as=direct", warn=warnings.append)

    for version, step in {"served/1": 3, "direct@production": 3, "direct/2": 3, "direct/latest": 6}.items():
        place = Path(mlflow.artifacts.download_artifacts(f"models:/{version}"))
        assert (place / "adapter_model.safetensors").read_text() == f"weights of step {step}"
        assert "transformers" in mlflow.models.Model.load(place).flavors
    assert client.get_model_version("direct", 1).tags["rayft.uri"] == results[0].uri
    assert len(client.search_model_versions(f"run_id = '{run_id}'")) == 4
    (warning,) = warnings
    assert "Use version 2" in warning


@pytest.fixture
def registering(store, tmp_path, monkeypatch):
    """Trains a run of one step and delivers it, or loads a version, in this process."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    rows = write_rows(tmp_path / "rows.jsonl", CHATS)

    def train(name, base, *settings):
        usual = [*tiny_settings(base, tmp_path, rows), f"name={name}", "train.max_steps=1"]
        with mock.patch("rayft.run.live.attempt.Attempt.close", autospec=True, side_effect=close) as closed:
            result, _ = train_without_ray(*usual, *settings)
        attempt = closed.call_args.args[0]
        results = tracked_results(attempt.folder, attempt.record, RunLog(attempt.folder))
        deliver(store, attempt.folder, results, f"mlflow.register_as={name}", *settings)
        return Path(result.result)

    def gives(version, expected):
        ids = torch.tensor([[9, 40, 77]])
        model = mlflow.transformers.load_model(f"models:/{version}").model
        return torch.allclose(model(ids).logits, expected(ids).logits, atol=1e-5)

    close = Attempt.close
    mlflow.set_tracking_uri(store)
    yield train, gives
    mlflow.set_tracking_uri(None)


@pytest.mark.parametrize("limit", [0, 2])
def test_other_weights_at_the_same_step_and_path_are_another_version(registering, llama, limit):
    train, gives = registering
    name, settings = f"again{limit}", ["lora=null", f"mlflow.upload_limit_gb={limit}"]
    result = train(name, llama, *settings)
    first = load_stock(result)
    assert gives(f"{name}/1", first)
    shutil.rmtree(result.parents[1])
    assert train(name, llama, *settings, "optimizer.lr=0.1") == result
    assert gives(f"{name}/2", load_stock(result))
    if limit:
        assert gives(f"{name}/1", first)
    else:
        with pytest.raises(ValueError, match="does not hold the weights"):
            gives(f"{name}/1", first)


@pytest.mark.parametrize("on_s3", [False, True])
def test_an_adapter_refuses_other_weights_in_its_bases_place_and_follows_a_base_that_moved(
    registering, llama, tmp_path, request, on_s3
):
    train, gives = registering
    root = open_folder(request.getfixturevalue("s3").new_uri() if on_s3 else str(tmp_path))
    for path in Path(llama).iterdir():
        for place in ("base", "moved"):
            (root / place).write(path.name, path.read_bytes())
    name = f"based-{on_s3}"
    expected = peft.PeftModel.from_pretrained(load_stock(llama), train(name, f"{root}/base"))
    assert gives(f"{name}/1", expected)
    root.write("base/model.safetensors", root.read("base/model.safetensors")[:-4] + b"edit")
    with pytest.raises(ValueError, match=r"model\.safetensors differs"):
        gives(f"{name}/1", expected)
    train(name, f"{root}/moved")
    assert gives(f"{name}/1", expected)


def test_a_deleted_version_does_not_come_back_as_the_latest(store, tmp_path):
    folder = open_folder(str(tmp_path))
    results = [result_in(folder, 3), result_in(folder, 6)]
    deliver(store, folder, results, "mlflow.register_as=pruned")
    (client := MlflowClient(store, store)).delete_model_version("pruned", 1)
    deliver(store, folder, results, "mlflow.register_as=pruned")
    assert [one.tags["rayft.step"] for one in client.search_model_versions("name = 'pruned'")] == ["6"]


@pytest.mark.slow
def test_a_copied_run_is_a_second_run_with_the_whole_history_and_leaves_the_first_alone(
    store, llama, tmp_path
):
    rows, client = write_rows(tmp_path / "rows.jsonl", CHATS), MlflowClient(store, store)
    settings = [*tiny_settings(llama, tmp_path, rows), f"mlflow.uri={store}", "mlflow.experiment=copied"]
    train_without_ray(*settings, "train.max_steps=2")
    first = client.get_run(read_link(open_folder(f"{tmp_path}/tiny")).run_id)
    copy = shutil.copytree(tmp_path / "tiny", tmp_path / "copy")
    _, steps = train_without_ray("train.max_steps=3", file=copy / "config.yaml")

    assert client.get_run(first.info.run_id).to_dictionary() == first.to_dictionary()
    second = client.get_run(read_link(open_folder(str(copy))).run_id)
    assert second.info.run_id != first.info.run_id
    assert history(client, second, "loss") == [(step["step"], step["loss"]) for step in steps]
    assert len(steps) == 3
    assert second.data.tags["rayft.checkpoint"] == f"{copy}/checkpoints/step-000003"
