"""A model's files from a folder, from S3 and from the hub."""

import dataclasses
import shutil
import threading
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers
from huggingface_hub import constants

from rayft.checkpoint.store import CheckpointStore
from rayft.config.sections import ModelConfig
from rayft.errors import HubOutageError, ModelError
from rayft.export.final import write_result
from rayft.models.hub import fetch_model, load_architecture, local_source, small_files, weight_files
from rayft.models.opened import OpenedModel
from rayft.models.tensor_files import TensorFiles
from rayft.run.inputs.content import hashes_of
from rayft.run.live.opening import Opening
from rayft.run.record import read_record
from rayft.run.snapshot import checkpoint_snapshot
from rayft.storage.location import open_folder
from tests.support.mock_hub import COMMIT, mock_hub
from tests.support.plain_loop import load_model
from tests.support.runs import make_run
from tests.support.tiny import checked_model, tiny_config, token_rows, write_rows

SMALL = {
    *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"),
    *("chat_template.jinja", "additional_chat_templates/tools.jinja", "preprocessor_config.json", "own.py"),
}


@pytest.fixture(scope="module")
def sharded(tmp_path_factory, llama):
    """In several weight files, and with others beside them that are no part of the model."""
    folder = tmp_path_factory.mktemp("sharded")
    load_model(llama).save_pretrained(folder, max_shard_size="40KB")
    transformers.AutoTokenizer.from_pretrained(llama).save_pretrained(folder)
    extra = ("additional_chat_templates/tools.jinja", "preprocessor_config.json", "own.py")
    for name in (*extra, "onnx/config.json", "pytorch_model.bin", "train.json", "README.md"):
        open_folder(str(folder)).write(name, b"{}")
    return folder


@pytest.fixture(scope="module")
def adapter(tmp_path_factory, llama):
    folder = tmp_path_factory.mktemp("adapter")
    settings = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(load_model(llama), settings).save_pretrained(folder)
    return folder


@pytest.fixture
def hub(tmp_path, monkeypatch, sharded, adapter):
    with mock_hub({"acme/model": sharded, "acme/adapter": adapter}, tmp_path / "cache", monkeypatch) as hub:
        yield hub


@pytest.fixture(params=["folder", "s3", "hub"])
def names(request, tmp_path, monkeypatch, sharded, adapter):
    """The model and the adapter, as a config would name them."""
    if request.param == "folder":
        return str(sharded), str(adapter)
    if request.param == "hub":
        return tuple(request.getfixturevalue("hub").folders)
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "cache"))
    return tuple(uploaded(request.getfixturevalue("s3"), folder) for folder in (sharded, adapter))


def uploaded(s3, folder):
    local, remote = open_folder(str(folder)), open_folder(s3.new_uri())
    for name in local.files():
        remote.write(name, local.read(name))
    return remote.uri


def test_the_small_files_are_the_models_own_and_no_others(names, sharded):
    found = small_files(ModelConfig(name=names[0]))
    assert {name: path.read_bytes() for name, path in found.items()} == {
        name: (sharded / name).read_bytes() for name in SMALL
    }


def test_the_weights_are_those_that_were_saved(names, llama, tmp_path):
    files = TensorFiles(weight_files(ModelConfig(name=names[0])))
    saved = safetensors.torch.load_file(f"{llama}/model.safetensors")
    torch.testing.assert_close({name: files.whole(name) for name in files.entries}, saved, rtol=0, atol=0)
    assert not list(tmp_path.glob("cache/rayft/**/*.safetensors"))


def test_an_adapter_is_the_same_from_anywhere_and_stock_peft_opens_it(names, llama, adapter):
    def digest(model, source):
        config = tiny_config(model, "unused", "lora.r=4", "lora.alpha=8", f"lora.init_from={source}")
        checked_model(config)
        return hashes_of(config)["lora.init_from"]

    assert digest(*names) == digest(llama, adapter)
    loaded = peft.PeftModel.from_pretrained(load_model(llama), local_source(names[1]))
    saved = safetensors.torch.load_file(adapter / "adapter_model.safetensors")
    torch.testing.assert_close(peft.get_peft_model_state_dict(loaded, save_embedding_layers=False), saved)


def test_an_adapter_given_as_the_model_points_to_init_from(names, llama):
    with pytest.raises(ModelError, match=f"is an adapter.*model.name={llama} lora.init_from={names[1]}"):
        load_architecture(ModelConfig(name=names[1]))


def test_a_model_replaced_in_s3_is_read_anew(s3, sharded, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path))
    model = ModelConfig(name=uploaded(s3, sharded))
    assert load_architecture(model).max_position_embeddings == 256
    longer = (sharded / "config.json").read_bytes().replace(b": 256", b": 1024")
    open_folder(model.name).write("config.json", longer)
    assert load_architecture(model).max_position_embeddings == 1024
    with pytest.raises(ModelError, match="there are no files there"):
        load_architecture(ModelConfig(name=f"{model.name}/elsewhere"))


def test_a_restart_with_a_cached_model_asks_the_hub_nothing(hub, tmp_path):
    data = write_rows(tmp_path / "train.jsonl", token_rows(4))

    def start(*settings):
        opening = Opening(tiny_config("acme/model", tmp_path / "runs", f"data.train={data}", *settings))
        fetch_model(opening.config)
        assert opening.model.files.entries and opening.model.tokenizer.chat_template
        return opening.config.model.revision

    assert start() == COMMIT
    assert not [request for request in hub.requests if "onnx" in request or ".bin" in request]
    hub.requests.clear()
    start(f"model.revision={COMMIT}")  # as a continued run inherits it
    assert hub.requests == []


def test_weight_files_are_downloaded_side_by_side(hub):
    both = threading.Barrier(2, timeout=20)

    def meet(method, path):
        if method == "GET" and ("model-00001" in path or "model-00002" in path):
            both.wait()

    hub.intercept = meet
    weight_files(ModelConfig(name="acme/model"))
    assert not both.broken


@pytest.mark.parametrize("file", ["model.safetensors", "model-00002", "chat_template.jinja"])
def test_an_outage_of_the_hub_is_not_taken_for_a_missing_file(hub, file):
    hub.intercept = lambda method, path: 503 if file in path else None
    with pytest.raises(HubOutageError, match=r"(?s)503.*The hub gave no answer"):
        fetch_model(tiny_config("acme/model", "unused"))


@pytest.mark.parametrize(
    ("status", "kind"), [(403, ModelError), (429, HubOutageError), (502, HubOutageError)]
)
def test_a_download_that_fails_is_an_outage_unless_it_is_refused(hub, status, kind):
    hub.intercept = lambda method, path: status if method == "GET" and "model-00002" in path else None
    with pytest.raises(ModelError) as raised:
        weight_files(ModelConfig(name="acme/model"))
    assert raised.type is kind


def test_a_repository_without_safetensors_is_refused_with_no_download(hub, llama, tmp_path):
    hub.folders["acme/old"] = folder = Path(shutil.copytree(llama, tmp_path / "old"))
    hub.folders["acme/new"] = llama
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match="loads no pickled"):
        checked_model(tiny_config("acme/old", "unused"))
    checked_model(tiny_config("acme/new", "unused"))
    assert not [one for one in hub.requests if one.startswith("GET") and one.endswith(".safetensors")]


@pytest.mark.parametrize("serves_ranges", [True, False])
def test_weights_are_read_in_ranges_where_the_hub_serves_them(hub, llama, tmp_path, serves_ranges):
    hub.serves_ranges = serves_ranges
    files = TensorFiles(weight_files(ModelConfig(name="acme/model"), download=False))
    saved = safetensors.torch.load_file(f"{llama}/model.safetensors")["model.embed_tokens.weight"]
    assert torch.equal(files.read("model.embed_tokens.weight", 5, 900), saved.view(-1)[5:900])
    assert any(tmp_path.glob("cache/**/snapshots/*/*.safetensors")) != serves_ranges


@pytest.mark.parametrize("tuning", ["lora=null", "lora.train_modules=[lm_head]"])
def test_the_result_is_written_without_downloading_the_base(hub, sharded, tmp_path, tuning):
    run = make_run(tmp_path, str(sharded), tuning, "train.max_steps=1")
    record, store = read_record(open_folder(run.uri)), CheckpointStore(open_folder(run.uri))
    model = dataclasses.replace(record.config.model, name="acme/model", revision=COMMIT)
    record = dataclasses.replace(record, config=dataclasses.replace(record.config, model=model))
    snapshot = checkpoint_snapshot(store, store.checked(1))
    out = open_folder(
        write_result(open_folder(str(tmp_path / "out")), record, OpenedModel(model), snapshot).uri
    )
    assert not list(tmp_path.glob("cache/**/snapshots/*/*.safetensors"))
    [weights] = (run.path / "final").glob("*.safetensors")
    assert out.read(weights.name) == weights.read_bytes()


def test_a_mirror_that_lists_no_files_still_serves_the_model(hub):
    hub.intercept = lambda method, path: 404 if "/tree/" in path else None
    assert {"chat_template.jinja", "generation_config.json"} < small_files(
        ModelConfig(name="acme/model")
    ).keys()


def test_a_missing_weight_file_is_named(sharded, tmp_path):
    folder = Path(shutil.copytree(sharded, tmp_path / "model"))
    (lost := next(folder.glob("model-00002*"))).unlink()
    with pytest.raises(ModelError, match=f"it has no {lost.name}"):
        weight_files(ModelConfig(name=str(folder)))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu])
def test_8_bit_floats_are_read(tmp_path, dtype):
    values = torch.tensor([0.25, 1.0, 8.0, 64.0])
    safetensors.torch.save_file({"weight": values.to(dtype)}, tmp_path / "file")
    assert TensorFiles([tmp_path / "file"]).read("weight", 1, 4).float().tolist() == [1.0, 8.0, 64.0]
