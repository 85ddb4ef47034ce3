"""A model's config, tokenizer and weight files, each opened once and only if it is needed."""

import dataclasses
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from rayft.config.sections import ModelConfig
from rayft.errors import ConfigError
from rayft.framing import Framing, framing_of
from rayft.images import PROCESSOR_FILES, Processor
from rayft.models.dequantized import Quantization, quantization_of
from rayft.models.hub import load_architecture, small_files, weight_files
from rayft.models.tensor_files import TensorFiles
from rayft.models.tokenizer import load_tokenizer
from rayft.storage.tensors import WeightSource


class OpenedModel:
    """A model's config, tokenizer and weights. They are shared, so copy one before changing it."""

    def __init__(self, settings: ModelConfig, *, download: bool = True, small: str | None = None) -> None:
        """Without `download`, a hub model's weights are read where they are: for a reader of only a few.

        `small` is a folder from which to take the tokenizer and the other small files.
        """
        self.settings, self._download, self._small = settings, download, small
        self._of_small_files = dataclasses.replace(settings, name=small) if small else settings

    def without_download(self) -> "OpenedModel":
        return OpenedModel(self.settings, download=False, small=self._small)

    @property
    def small_files(self) -> dict[str, Path]:
        return small_files(self._of_small_files)

    @cached_property
    def architecture(self) -> Any:
        """The transformers config as trained: with room for added tokens."""
        architecture = load_architecture(self._of_small_files)
        architecture.name_or_path = self.settings.name
        if self.settings.add_tokens:
            text = architecture.get_text_config() if framing_of(architecture).is_causal else architecture
            if getattr(text, "hidden_size_per_layer_input", 0) and (
                text.vocab_size_per_layer_input == text.vocab_size < len(self.tokenizer)
            ):
                raise ConfigError(
                    "model.add_tokens: this model also has embeddings for each layer, which cannot grow. "
                    "Use some of its unused tokens, and name them in lora.train_tokens."
                )
            text.vocab_size = max(text.vocab_size, len(self.tokenizer))
        return architecture

    @property
    def framing(self) -> Framing:
        return framing_of(self.architecture)

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self._of_small_files)

    @cached_property
    def processor(self) -> Processor | None:
        """None for a model that takes no images, or is opened as one."""
        if self.settings.as_text_model or not hasattr(self.architecture, "vision_config"):
            return None
        if (files := self.small_files).keys().isdisjoint(PROCESSOR_FILES):
            return None
        contents = {name: path.read_bytes() for name, path in files.items()}
        return Processor(self.settings.name, contents, self.settings.max_image_pixels)

    def generation_config(self, end_ids: Iterable[int]) -> Any:
        """The model's own, which also stops at those tokens."""
        from transformers import GenerationConfig

        try:
            generation = GenerationConfig.from_pretrained(self.small_files["config.json"].parent)
        except OSError:
            generation = GenerationConfig.from_model_config(self.architecture)
        own = generation.eos_token_id
        own = [] if own is None else [own] if isinstance(own, int) else own
        generation.eos_token_id = list(dict.fromkeys([*end_ids, *own])) or None
        if generation.decoder_start_token_id is None and self.architecture.model_type in ("mbart", "plbart"):
            # In training their decoder begins with the target's last token, which names its language.
            framed = self.tokenizer("")["input_ids"]
            generation.decoder_start_token_id = framed[-1] if framed else self.tokenizer.eos_token_id
        return generation

    @cached_property
    def files(self) -> TensorFiles | None:
        """The weight files, or None for a model that starts from random weights."""
        if not self.settings.pretrained:
            return None
        return TensorFiles(weight_files(self.settings, download=self._download))

    @cached_property
    def quantization(self) -> Quantization | None:
        return quantization_of(self.architecture, self.settings.name) if self.settings.pretrained else None

    @cached_property
    def weights(self) -> WeightSource | None:
        """The files' tensors, as plain numbers."""
        return self.quantization.undone(self.files) if self.quantization and self.files else self.files
