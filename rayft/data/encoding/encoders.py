"""The encoder that a recipe calls for."""

from collections.abc import Sequence
from pathlib import Path

from rayft.batch import Prompt
from rayft.config.sections import Config
from rayft.data.encoding.conversation import CellReader
from rayft.data.encoding.encoder import Encoder
from rayft.data.encoding.image_tokens import with_images
from rayft.data.encoding.pairs import PreferenceEncoder
from rayft.data.encoding.recipe import PREFERENCES, Recipe, Vocabulary, recipe_for
from rayft.data.encoding.source_and_target import SourceAndTargetEncoder
from rayft.data.reading.image_files import ImageFolder
from rayft.data.reading.row_format import UNTEMPLATED
from rayft.data.reading.rows import BadRow
from rayft.errors import DataError

_encoders: dict[str, Encoder] = {}


def encoder_for(recipe: Recipe) -> Encoder:
    """Building one takes up to a second, so a process keeps its last."""
    plain = Encoder if recipe.framing.is_causal else SourceAndTargetEncoder
    key = recipe.digest + recipe.image_digest
    encoder = _encoders.get(key) or (PreferenceEncoder if recipe.kind in PREFERENCES else plain)(recipe)
    _encoders.clear()
    _encoders[key] = encoder
    return encoder


def prompt_ids(
    text: str, config: Config, vocabulary: Vocabulary, format_name: str, system: str | None = None
) -> list[int]:
    """A prompt framed as training framed rows of that format (`PreparedData.format`)."""
    try:
        return encoder_for(recipe_for(config.data, vocabulary)).prompt_ids(
            text, format_name.split(", ")[0], system
        )
    except BadRow as fault:
        advice = " If the template takes no system message, leave out --system." if system else ""
        raise DataError(f"The prompt cannot be used: {fault}.{advice}") from None


def prompt_for(
    text: str,
    config: Config,
    vocabulary: Vocabulary,
    format_name: str,
    system: str | None = None,
    images: Sequence[str] = (),
) -> Prompt:
    """As `prompt_ids`, with those image files before the text, or where it says <image>."""
    if not images:
        return Prompt(prompt_ids(text, config, vocabulary, format_name, system), text)
    encoder = encoder_for(recipe_for(config.data, vocabulary))
    try:
        reader = CellReader({"images": list(images), "system": system})
        asked = reader.conversation([({"role": "user", "content": text}, False)])
        asked = with_images(asked, ImageFolder(str(Path.cwd())), encoder.recipe.processor)
        ids = encoder.prompt(asked, use_template=not format_name.split(", ")[0].endswith(UNTEMPLATED))
    except BadRow as fault:
        raise DataError(f"The prompt cannot be used: {fault}.") from None
    return Prompt(ids, text, images=tuple(one.image for one in asked.images))
