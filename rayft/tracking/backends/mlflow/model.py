"""A run's results as logged models and as versions in the registry. All of it can be repeated."""

import json
import platform
import posixpath
import tempfile
from importlib import metadata, resources
from pathlib import Path
from typing import Any

import yaml
from mlflow import MlflowClient, MlflowException, pyfunc
from mlflow.entities import LoggedModel, LoggedModelOutput, LoggedModelStatus, Metric, Run
from mlflow.entities.model_registry import ModelVersion
from mlflow.environment_variables import MLFLOW_HTTP_REQUEST_TIMEOUT
from mlflow.models import Model, ModelSignature
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.types import ColSpec, Schema, llm

from rayft.images import PROCESSOR_FILES
from rayft.storage.checkpoint_paths import result_name
from rayft.storage.folder import Folder
from rayft.storage.location import LocalFolder, open_folder
from rayft.text import without_secrets
from rayft.tracking.backends.protocol import Reply, ResultFiles, RunInfo

_STEP_TAG, _URI_TAG, _DIGEST_TAG = "rayft.step", "rayft.uri", "rayft.digest"
_EXTERNAL_TAG = "mlflow.model.isExternal"
_SLOWEST_BYTES_PER_S = 500_000


_CHAT, _COMPLETIONS = "llm/v1/chat", "llm/v1/completions"
_SIGNATURES = {
    _CHAT: ModelSignature(llm.CHAT_MODEL_INPUT_SCHEMA, llm.CHAT_MODEL_OUTPUT_SCHEMA),
    _COMPLETIONS: ModelSignature(llm.COMPLETIONS_MODEL_INPUT_SCHEMA, llm.COMPLETIONS_MODEL_OUTPUT_SCHEMA),
    None: ModelSignature(Schema([ColSpec("string")]), Schema([ColSpec("string")])),
}
# The pipeline is one for text. It would write an image's placeholder, and answer without having seen it.
_REFUSING_IMAGES = (
    "{% for one in messages if one.content is iterable and one.content is not string %}"
    "{% for part in one.content if part.type != 'text' %}"
    "{{ raise_exception('This pipeline takes text only. For images, open the model with AutoProcessor.') }}"
    "{% endfor %}{% endfor %}"
)
_AUTO_CLASSES = {"CAUSAL_LM": "AutoModelForCausalLM", "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM"}
_PACKAGES = ("mlflow", "torch", "transformers", "tokenizers", "sentencepiece", "accelerate")


class ModelWriter:
    def __init__(self, client: MlflowClient, run_id: str, info: RunInfo, reply: Reply) -> None:
        self._client, self._info, self._reply = client, info, reply
        self._timeout_s = MLFLOW_HTTP_REQUEST_TIMEOUT.get()
        self._run: Run = client.get_run(run_id)
        self._run_id = run_id
        self._models: dict[int, str] = {}  # their ids, by step

    def log(self, result: ResultFiles) -> None:
        """MLflow 2 has no logged models, so there the files go among the run's artifacts."""
        try:
            model = self._find_or_create(result)
        except MlflowException as error:
            if error.error_code != "ENDPOINT_NOT_FOUND":
                raise
            self._upload(result, self._among_artifacts(result), None)
            return
        self._upload(result, model.artifact_location, model.model_id)
        self._add_metrics(model, result.step)
        # A run's page lists only its outputs. Logging one twice breaks a primary key.
        outputs = self._run.outputs.model_outputs if self._run.outputs else []
        if not any(output.model_id == model.model_id for output in outputs):
            self._client.log_outputs(self._run_id, [LoggedModelOutput(model.model_id, result.step)])
        if model.tags[_URI_TAG] != result.uri:
            self._client.set_logged_model_tags(model.model_id, {_URI_TAG: result.uri})
        if _EXTERNAL_TAG in model.tags:  # an earlier release made it, with no files
            self._client.delete_logged_model_tag(model.model_id, _EXTERNAL_TAG)
        if model.status != LoggedModelStatus.READY:
            self._client.finalize_logged_model(model.model_id, LoggedModelStatus.READY)
        self._models[result.step] = model.model_id

    def register(self, name: str, results: list[ResultFiles]) -> None:
        """One version for each of these, which are logged, and of which the last is the run's latest."""
        found = self._client.search_model_versions(f"run_id = '{self._run_id}'")
        versions = {one.step: [v for v in found if _is_of(v.tags, one)] for one in results}
        # A gap before the last that is registered was deleted by somebody, and would come back as the latest.
        have = [at for at, one in enumerate(results) if any(v.name == name for v in versions[one.step])]
        for position, result in enumerate(results):
            for version in list(versions[result.step]):
                if version.tags.get(_URI_TAG) != result.uri:
                    self._client.set_model_version_tag(version.name, version.version, _URI_TAG, result.uri)
                if not self._is_bound(version) and result.uri != f"{self._info.folder}/final":
                    self._hand_over(version, result, versions[result.step])
            if position > max(have, default=-1):
                versions[result.step].append(self._create_version(name, result))
        for last in results[-1:]:
            number = max(int(one.version) for one in versions[last.step] if one.name == name)
            self._reply({"registered": f"models:/{name}/{number} (step {last.step})"})

    def _find_or_create(self, result: ResultFiles) -> LoggedModel:
        experiment_id = self._run.info.experiment_id
        for model in self._client.search_logged_models([experiment_id], f"source_run_id = '{self._run_id}'"):
            if _is_of(model.tags, result):
                return self._client.get_logged_model(model.model_id)
        return self._client.create_logged_model(experiment_id, "final", self._run_id, _tags(result))

    def _among_artifacts(self, result: ResultFiles) -> str:
        return f"{self._run.info.artifact_uri}/{result_name(result.step)}{_suffix(result)}"

    def _upload(self, result: ResultFiles, location: str, model_id: str | None) -> None:
        """It goes on from the files that arrived. If it or its base has moved, it is described anew."""
        store, done_tag = get_artifact_repository(location), f"rayft.result.{result.step}{_suffix(result)}"
        places = " on ".join(filter(None, [result.uri, result.base]))
        present = {one.path: one.file_size for one in store.list_artifacts()}
        if "MLmodel" in present and self._run.data.tags.get(done_tag) == places:
            return
        is_uploaded = result.is_adapter or sum(result.files.values()) <= self._info.upload_limit_gb * 1e9
        for name, size in result.files.items():
            if is_uploaded and present.get(name) != size:
                self._send(open_folder(result.uri), name, size, store)
        with tempfile.TemporaryDirectory(prefix="rayft-mlflow-") as temporary:
            model = Model(location, self._run_id, model_id=model_id)
            describe_model(result, self._info, is_uploaded, model, Path(temporary))
            sizes = (description := LocalFolder(Path(temporary))).files()
            for name in sorted(sizes, key=lambda name: name == "MLmodel"):
                self._send(description, name, sizes[name], store)
        self._client.set_tag(self._run_id, done_tag, places)

    def _send(self, folder: Folder, name: str, size: int, store: ArtifactRepository) -> None:
        seconds = size / _SLOWEST_BYTES_PER_S
        # A server that passes a file on to its own storage answers only after that.
        MLFLOW_HTTP_REQUEST_TIMEOUT.set(int(self._timeout_s + seconds))
        self._reply({"upload_s": seconds})
        with tempfile.TemporaryDirectory(prefix="rayft-mlflow-") as staging:
            if (root := folder.local_path) is None:
                LocalFolder(root := Path(staging)).copy_from(folder, name)
            store.log_artifact(str(root / name), posixpath.dirname(name) or None)

    def _add_metrics(self, model: LoggedModel, step: int) -> None:
        """They go to the run as well, which skips only a value that it has with the very same time."""
        keys = {key for key in self._run.data.metrics if key == "loss" or key.startswith("eval_")}
        metrics = [
            Metric(key, one.value, one.timestamp, step, model_id=model.model_id)
            for key in keys - {one.key for one in model.metrics or []}
            for one in self._client.get_metric_history(self._run_id, key)
            if one.step == step
        ]
        self._client.log_batch(self._run_id, metrics=metrics)

    def _is_bound(self, version: ModelVersion) -> bool:
        """Earlier releases also gave `final/` as the source, or a whole run."""
        return version.source.startswith(("models:/", self._run.info.artifact_uri))

    def _hand_over(self, old: ModelVersion, result: ResultFiles, others: list[ModelVersion]) -> None:
        """A version's source cannot change, so a new version takes its aliases."""
        new = next((one for one in others if one.name == old.name and self._is_bound(one)), None)
        if new is None:
            others.append(new := self._create_version(old.name, result))
        if "rayft.replaced_by" not in old.tags:
            for alias in self._client.get_model_version(old.name, old.version).aliases:
                self._client.set_registered_model_alias(old.name, alias, new.version)
            self._client.set_model_version_tag(old.name, old.version, "rayft.replaced_by", new.version)
            warning = (
                f"Version {old.version} of {old.name!r} in MLflow is not bound to step {result.step}, and "
                f"MLflow cannot change that. Use version {new.version}, which is, and which has its aliases."
            )
            self._reply({"warning": warning})

    def _create_version(self, name: str, result: ResultFiles) -> ModelVersion:
        try:
            self._client.create_registered_model(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        model_id = self._models.get(result.step)
        source = f"models:/{model_id}" if model_id else self._among_artifacts(result)
        return self._client.create_model_version(
            name, source, self._run_id, _tags(result), await_creation_for=0, model_id=model_id
        )


def _tags(result: ResultFiles) -> dict[str, str]:
    tags = {_URI_TAG: result.uri, _STEP_TAG: str(result.step)}
    return tags | {_DIGEST_TAG: result.digest} if result.digest else tags


def _is_of(tags: dict[str, str], result: ResultFiles) -> bool:
    """A run that was restored from a backup can reach the same step with other weights."""
    return (tags.get(_STEP_TAG), tags.get(_DIGEST_TAG)) == (str(result.step), result.digest)


def _suffix(result: ResultFiles) -> str:
    return f"-{result.digest[:8]}" if result.digest else ""


def describe_model(result: ResultFiles, info: RunInfo, is_uploaded: bool, model: Model, out: Path) -> None:
    """Writes `model`, which has its ids already, to `out` with all that it needs but the result's files.

    `mlflow.transformers.save_model` would want the model in memory. The result's own files lie beside these,
    so that a downloaded model also opens with plain PEFT or transformers.
    """
    source, tokenizer = open_folder(result.uri), LocalFolder(out / "components" / "tokenizer")
    for name in result.files:
        if not name.endswith((".safetensors", ".md", "adapter_config.json")):
            tokenizer.write(name, source.read(name))
    if result.is_adapter:
        settings = json.loads(source.read("adapter_config.json"))
        origin = result.base or settings["base_model_name_or_path"]
        is_causal = settings["task_type"] != "SEQ_2_SEQ_LM"
        kind = _AUTO_CLASSES.get(settings["task_type"]) or settings["auto_mapping"]["base_model_class"]
    else:
        settings = json.loads(source.read("config.json"))
        origin, is_causal = result.uri, not settings.get("is_encoder_decoder")
        kind = settings["architectures"][0]

    if is_uploaded and is_causal and not result.is_adapter:
        flavor = {"pipeline_model_type": kind, "model_binary": "."}
    else:
        # The flavour's own references reach no S3, and would lose added tokens, template and stop tokens.
        flavor = {"pipeline_model_type": "Reference", "model_binary": "reference"}
        _write_reference(
            LocalFolder(out / "reference"),
            weights=None if is_uploaded and not result.is_adapter else origin,
            weights_hashes=result.hashes,
            weights_class=kind,
            weights_revision=settings.get("revision"),
            has_adapter=result.is_adapter,
            overrides=info.overrides if result.is_adapter else {},
            source_prefix=info.prefix,
        )
    if result.is_adapter:
        flavor["peft_adaptor"] = "."

    task, options = None, {"max_new_tokens": 256}
    if is_causal:
        task = _CHAT if _keep_template(tokenizer, info.template_arguments) else _COMPLETIONS
        flavor["inference_task"], model.metadata = task, {"task": task}
        # A template writes its own first token. A loader can only change the options that are named here.
        does_sample = json.loads(source.read("generation_config.json")).get("do_sample", True)
        options |= {"add_special_tokens": task != _CHAT, "do_sample": does_sample}
    model.signature = _SIGNATURES[task]
    model.add_flavor(
        "transformers",
        transformers_version=metadata.version("transformers"),
        task="text-generation" if is_causal else "text-to-text",
        instance_type="TextGenerationPipeline",
        source_model_name=origin,
        components=["tokenizer"],
        tokenizer_type="AutoTokenizer",
        **flavor,
    )
    pyfunc.add_to_model(
        model,
        "mlflow.transformers",
        conda_env="conda.yaml",
        python_env="python_env.yaml",
        model_config=options,
    )
    model.save(out / "MLmodel")
    _write_requirements(out, (*_PACKAGES, "peft") if result.is_adapter else _PACKAGES)


def _write_reference(out: LocalFolder, **values: Any) -> None:
    classes = {"AutoConfig": "reference.ReferenceConfig", "AutoModel": "reference.Reference"}
    config = {"model_type": "rayft_reference", "architectures": ["Reference"], "auto_map": classes, **values}
    out.write("config.json", json.dumps(config, indent=2).encode() + b"\n")
    out.write("reference.py", resources.files(__package__).joinpath("reference.py").read_bytes())


def _keep_template(tokenizer: LocalFolder, arguments: dict[str, Any]) -> bool:
    """Whether there is a chat template. MLflow passes it no variables, so the run's become its defaults."""
    if tokenizer.exists("chat_template.jinja"):
        template = tokenizer.read("chat_template.jinja").decode()
    else:
        files = filter(tokenizer.exists, ("tokenizer_config.json", "chat_template.json"))
        template = next(filter(None, (json.loads(tokenizer.read(f)).get("chat_template") for f in files)), "")
    if isinstance(template, list):
        template = next((one["template"] for one in template if one["name"] == "default"), "")
    if template:
        defaults = "".join(
            f"{{% set {name} = {name} if {name} is defined else {value!r} %}}"
            for name, value in arguments.items()
        )
        defaults += _REFUSING_IMAGES * any(map(tokenizer.exists, PROCESSOR_FILES))
        # transformers drops one newline after a tag, which must not be the template's own.
        defaults = defaults and without_secrets(defaults) + "\n"
        tokenizer.write("chat_template.jinja", (defaults + template).encode())
    return bool(template)


def _write_requirements(out: Path, packages: tuple[str, ...]) -> None:
    """Without a build's suffix, such as torch's +cpu, which PyPI does not have."""
    pins = [f"{name}=={metadata.version(name).partition('+')[0]}" for name in packages]
    python = platform.python_version()
    virtualenv = {"python": python, "build_dependencies": ["pip"], "dependencies": ["-r requirements.txt"]}
    conda = {"channels": ["conda-forge"], "dependencies": [f"python={python}", "pip", {"pip": pins}]}
    (out / "requirements.txt").write_text("\n".join(pins) + "\n")
    (out / "python_env.yaml").write_text(yaml.safe_dump(virtualenv))
    (out / "conda.yaml").write_text(yaml.safe_dump({"name": "mlflow-env", **conda}))
