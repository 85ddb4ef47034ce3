"""Reading a conversation's images, and putting the processor's tokens for each in its place."""

import dataclasses
import re
from typing import TypeVar

from rayft.batch import Image
from rayft.data.encoding.content import Preference, Side, sides_of
from rayft.data.encoding.conversation import Conversation, SpelledImage
from rayft.data.encoding.image_cells import ImageSource
from rayft.data.encoding.labelling.bounds import Span
from rayft.data.encoding.labelling.labeller import Labelled
from rayft.data.reading.image_files import ImageFolder, named, read_image
from rayft.data.reading.rows import BadRow
from rayft.images import BadImage, Processor
from rayft.text import counted

C = TypeVar("C", bound=Side | Preference)


def sources_in(content: Side | Preference) -> tuple[ImageSource, ...]:
    first, *others = (side.sources if isinstance(side, Conversation) else () for side in sides_of(content))
    if any(other != first for other in others):
        raise BadRow("its two sides have different images. Give them the same")
    return first


def with_images(content: C, folder: ImageFolder, processor: Processor | None) -> C:
    """With each image read, decoded to see that it is whole, and measured by the processor."""
    if not (sources := sources_in(content)):
        return content
    if processor is None:
        raise BadRow(
            "it has an image, and this model takes text only. Choose a model for images that comes with its "
            "processor, without model.as_text_model, or remove the images"
        )
    if len(sources) > 1 and not processor.treats_images_alone:
        raise BadRow("it has several images, and rayft can give this model's processor only one. Keep one")
    images = tuple(_spelled(source, number, folder, processor) for number, source in enumerate(sources, 1))

    def given(side: Side) -> Side:
        assert isinstance(side, Conversation)
        if processor.placeholder in repr((side.messages, side.tools)):
            raise BadRow(
                f"its text holds {processor.placeholder}, which the model would take for another image. "
                "Remove that. An image's place is marked by <image>, in a question"
            )
        return dataclasses.replace(side, images=images)

    if isinstance(content, Preference):
        return dataclasses.replace(content, sides={name: given(side) for name, side in content.sides.items()})
    return given(content)  # type: ignore[return-value]


def _spelled(source: ImageSource, number: int, folder: ImageFolder, processor: Processor) -> SpelledImage:
    uri = folder.located(source) if isinstance(source, str) else ""
    image = Image.of(source if isinstance(source, bytes) else read_image(uri), uri)
    try:
        return SpelledImage(image, processor.spelling(image))
    except BadImage as fault:
        raise BadRow(f"its image {named(uri) if uri else number} {fault}") from None


def spelled_out(
    labelled: Labelled, images: tuple[SpelledImage, ...], placeholder: str
) -> tuple[Labelled, list[Span]]:
    """The text as the processor would tokenize it, and where each image lies in that."""
    starts = [match.start() for match in re.finditer(re.escape(placeholder), labelled.text)]
    if len(starts) != len(images):
        raise BadRow(
            f"the chat template writes {counted(len(starts), 'placeholder')} for its "
            f"{counted(len(images), 'image')}. Put the images in the user's messages, or change the template"
        )
    placed = list(zip(starts, (image.spelling for image in images), strict=True))

    def moved(at: int) -> int:
        return at + sum(len(spelling) - len(placeholder) for start, spelling in placed if start < at)

    first, *pieces = labelled.text.split(placeholder)
    text = first + "".join(image.spelling + piece for image, piece in zip(images, pieces, strict=True))
    spans = {index: [(moved(a), moved(b)) for a, b in own] for index, own in labelled.spans.items()}
    places = [(moved(start), moved(start) + len(spelling)) for start, spelling in placed]
    return Labelled(text, spans, labelled.losses), places
