"""The adapter that `lora.init_from` names."""

import json
from pathlib import Path

import torch

from rayft.config.sections import LoraConfig
from rayft.errors import ConfigError, ModelError
from rayft.models.hub import adapter_files
from rayft.models.lora import ADAPTER_KEY_PREFIX
from rayft.models.skeleton import Skeleton
from rayft.models.tensor_files import TensorFiles
from rayft.storage.weight_source import Renamed

_SETTINGS = {"r": "r", "alpha": "lora_alpha", "rslora": "use_rslora", "dora": "use_dora"}
_UNSUPPORTED = ("rank_pattern", "alpha_pattern", "lora_bias", "target_parameters", "trainable_token_indices")


class PriorAdapter(Renamed):
    """Refuses an adapter that does not fit: PEFT would load what matches and say nothing."""

    def __init__(self, lora: LoraConfig, source: str, skeleton: Skeleton) -> None:
        self._source = source
        settings, weights = adapter_files(source)
        self._check_settings(lora, settings)
        self.files = TensorFiles([weights])
        # PEFT also saves the frozen weights of adapted embeddings.
        keys = {
            key.removeprefix(ADAPTER_KEY_PREFIX): key
            for key in self.files.entries
            if ".base_layer." not in key
        }
        taken: dict[str, str] = {}
        for name in skeleton.trainable:
            if found := [keys.pop(alias) for alias in skeleton.names[name] if alias in keys]:
                taken[name] = found[0]
                self._check_tensor(name, found, skeleton.shapes[name])
        missing = [name for name in skeleton.trainable if ".lora_" in name and name not in taken]
        if missing or keys:
            raise ConfigError(self._other_modules(missing, list(keys)))
        super().__init__(self.files, taken)

    def _check_settings(self, lora: LoraConfig, path: Path) -> None:
        try:
            saved = json.loads(path.read_text(encoding="utf-8-sig"))
        except ValueError as error:
            raise ModelError(
                f"lora.init_from: {path} is not JSON ({error}). Save the adapter again."
            ) from None
        if saved.get("peft_type") != "LORA" or any(saved.get(key) for key in _UNSUPPORTED):
            raise ModelError(
                f"lora.init_from: {self._source} is not a plain LoRA adapter with one rank and scale. "
                "Merge it into its model and fine-tune that."
            )
        theirs = {key: saved.get(name, False) for key, name in _SETTINGS.items()}
        if needed := [
            f"lora.{key}={json.dumps(value)}" for key, value in theirs.items() if value != getattr(lora, key)
        ]:
            raise ConfigError(f"lora.init_from: {self._source} has other settings. Add {' '.join(needed)}.")

    def _check_tensor(self, name: str, keys: list[str], shape: tuple[int, ...]) -> None:
        if (saved := self.files.entries[keys[0]].shape) != shape:
            raise ModelError(
                f"lora.init_from: {name} is {list(saved)} in {self._source}, but this model needs "
                f"{list(shape)}. Use the model that the adapter was trained on."
            )
        if not all(torch.equal(self.files.whole(keys[0]), self.files.whole(key)) for key in keys[1:]):
            raise ConfigError(
                f"lora.init_from: {keys[0]} and {keys[1]} differ, but are one weight in this run. "
                "For separate attention adapters, target q_proj, k_proj and v_proj instead of qkv_proj."
            )

    def _other_modules(self, missing: list[str], extra: list[str]) -> str:
        keys = self.files.entries
        adapted = sorted({key.partition(".lora_")[0].rpartition(".")[2] for key in keys if ".lora_" in key})
        fault = f"lacks {missing[0]}" if missing else f"has {extra[0]}, which this run does not train"
        return (
            f"lora.init_from: {self._source} {fault}. It adapts lora.targets=[{','.join(adapted)}]; "
            "set that, and name in lora.train_modules any modules that it holds in full."
        )
