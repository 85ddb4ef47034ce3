"""From an image's file to what a model takes: the one decoder, and the model's own processor."""

import contextlib
import functools
import hashlib
import importlib
import io
import json
import math
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rayft.batch import Image
from rayft.errors import ConfigError, DataError, ModelError
from rayft.storage.location import open_folder

if TYPE_CHECKING:  # the engine runs on text without Pillow
    from PIL.Image import Image as Picture

MAX_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
_KEPT_SPELLINGS = 1024
_SOFT_TOKENS = (70, 140, 280, 560, 1120)  # the only budgets that Gemma 4's processor takes
_LARGE_EDGE = 2048  # of an image that shows how many pixels a processor keeps at most
_FILTERS_LOCK = threading.Lock()
_PNG_BITS_AT = 24
_TIFF_BITS, _TIFF_PHOTOMETRIC, _WHITE_IS_ZERO = 258, 262, 0
_ORIENTATION = 0x0112
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


class BadImage(DataError):
    """Its text follows the image's name, and gives the cause and a remedy."""


def content_of(image: Image) -> bytes:
    if image.content is not None:
        return image.content
    folder, _, name = image.uri.rpartition("/")
    with contextlib.suppress(FileNotFoundError):
        if Image.of(content := open_folder(folder or "/").read(name)) == image:
            return content
    raise DataError(
        f"The image {image.uri} is missing or has changed. Every node must see the same storage. "
        "Run the same command again."
    )


def decode(content: bytes) -> "Picture":
    """The picture as a viewer shows it: upright, on white, in 8-bit RGB. Of several frames, the first."""
    import PIL.Image

    too_large = BadImage(f"has more than {MAX_PIXELS:,} pixels. Scale it down")
    try:
        with _without_warnings():
            image = PIL.Image.open(io.BytesIO(content), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise too_large
        image.load()
        turn = _TURNS.get(_orientation(image))
        if image.format == "PNG" and image.mode == "L" and "transparency" in image.info:
            # Pillow widens greys of 2 or 4 bits, but not the one that is transparent.
            image.info["transparency"] *= 255 // (2 ** content[_PNG_BITS_AT] - 1)
        rgb = _as_rgb(image)
    except (BadImage, MemoryError):  # the second says nothing of the image
        raise
    except PIL.Image.DecompressionBombError:
        raise too_large from None
    except PIL.UnidentifiedImageError:
        raise BadImage(f"is not an image, or is damaged. Give one of {', '.join(FORMATS)}") from None
    except Exception as error:  # each format's reader fails in its own ways
        raise BadImage(f"is damaged ({error}). Replace it") from None
    rgb.info = {}  # so that nothing turns it again
    return rgb if turn is None else rgb.transpose(PIL.Image.Transpose[turn])


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """Of odd metadata, and of sizes that are refused. Threads take turns, since they share the filters."""
    with _FILTERS_LOCK, warnings.catch_warnings(action="ignore"):
        yield


def _orientation(image: "Picture") -> int:
    try:
        with _without_warnings():
            return int(image.getexif().get(_ORIENTATION, 1))
    except Exception:  # a viewer ignores metadata that it cannot read
        return 1


def _as_rgb(image: "Picture") -> "Picture":
    import PIL.Image

    if image.mode in ("I", "F"):
        raise BadImage("has signed or 32-bit values, whose range is unknown. Save it with 8 or 16 bits")
    if image.mode.startswith("I;16"):  # Pillow would clip it to white
        values, tags = np.asarray(image), getattr(image, "tag_v2", {})
        grey = values >> (tags.get(_TIFF_BITS, [16])[0] - 8)  # 12 bits come in this mode too
        grey = 255 - grey if tags.get(_TIFF_PHOTOMETRIC) == _WHITE_IS_ZERO else grey
        grey = np.where(values == image.info.get("transparency", -1), 255, grey)
        image = PIL.Image.fromarray(grey.astype(np.uint8))
    if image.has_transparency_data:
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def as_png(picture: "Picture") -> Image:
    """A file that decodes to the same picture. What PNG cannot hold becomes a TIFF."""
    import PIL.Image

    file, exif = io.BytesIO(), PIL.Image.Exif()
    picture.load()
    exif[_ORIENTATION] = _orientation(picture)
    if picture.mode.startswith("I;16"):  # what its values mean may be in tags that would be lost
        picture = _as_rgb(picture)
    is_plain = picture.mode in ("1", "L", "LA", "P", "RGB", "RGBA")
    picture.save(file, "PNG" if is_plain else "TIFF", exif=exif, compress_level=1)
    return Image.of(file.getvalue())


def file_of(picture: "Picture") -> bytes:
    """The bytes of the file that it was opened from, if it is still unread. Else it is compressed anew."""
    name = getattr(picture, "filename", None)
    if name and getattr(picture, "tile", None) and not picture.tell():
        return Path(name).read_bytes()
    return content_of(as_png(picture))


def _blank(width: int = 64, height: int = 64) -> "Picture":
    import PIL.Image

    return PIL.Image.new("RGB", (width, height))


class Processor:
    """A model's own processor, under `model.max_image_pixels`.

    That limit goes into the processor's own settings, and rayft scales no image itself. So an export, which
    has those settings, sees an image as training did.

    It holds the model's small files and opens them when it is first used, so it can be sent to any node.
    """

    def __init__(self, name: str, files: Mapping[str, bytes], max_pixels: int | None = None) -> None:
        self.name, self.max_pixels = name, max_pixels
        stored = {file: files[file] for file in PROCESSOR_FILES if file in files}
        limited = {
            file: one for file in stored if max_pixels and (one := _with_limit(stored[file], max_pixels))
        }
        self.settings_files = stored | limited
        self._unstated_limit = None if limited else max_pixels
        self._files = {**files, **self.settings_files}
        self._spellings: dict[tuple[int, int], str] = {}  # by the size of an image

    def __reduce__(self) -> tuple[Any, ...]:
        return Processor, (self.name, self._files, self.max_pixels)

    @functools.cached_property
    def digest(self) -> str:
        """Of all that decides an image's tokens and pixels, but for the tokenizer."""
        files = {name: one for name, one in self._files.items() if name.startswith("chat_template.")}
        basis = sorted((files | self.settings_files).items()), self.max_pixels
        return hashlib.sha256(repr(basis).encode()).hexdigest()

    @functools.cached_property
    def own(self) -> Any:
        """The transformers processor."""
        with tempfile.TemporaryDirectory() as folder:
            for name, content in self._files.items():
                (path := Path(folder, name)).parent.mkdir(exist_ok=True, parents=True)
                path.write_bytes(content)
            try:
                processor = open_processor(folder)
            except Exception as error:
                raise self._unusable(" ".join(str(error).replace(folder, self.name).split())) from error
        if not getattr(processor, "image_token", None):
            raise self._unusable(f"{type(processor).__name__} has no token that stands for an image.")
        if self._unstated_limit and not _stays_within(processor, self._unstated_limit):
            raise ConfigError(
                f"model.max_image_pixels: rayft knows no such setting for the processor of {self.name}, so "
                "an export would see larger images than training did. Set it to null. For fewer tokens, "
                "scale the image files down, both to train and to serve."
            )
        return processor

    @property
    def placeholder(self) -> str:
        """What a chat template writes for an image, and the processor replaces."""
        return str(self.own.image_token)

    @functools.cached_property
    def token_ids(self) -> list[int]:
        """The ids that the model takes for parts of an image. No text may hold one."""
        return [number for number in self.own.image_token_ids if number is not None]

    def spelling(self, image: Image) -> str:
        """The text that takes the placeholder's place. Its ends may form tokens with the text around it."""
        picture = decode(content_of(image))
        if picture.size not in self._spellings:  # a processor is far slower than the decoder
            if len(self._spellings) >= _KEPT_SPELLINGS:
                self._spellings.clear()
            made = self._run([picture], return_text_replacement_offsets=True)
            replaced, tokenizer = made.get("text_replacement_offsets"), self.own.tokenizer
            self._spellings[picture.size] = (
                replaced[0][0]["replacement"] if replaced else tokenizer.decode(made["input_ids"][0])
            )
        return self._spellings[picture.size]

    @functools.cached_property
    def treats_images_alone(self) -> bool:
        """Whether an image gets the same tokens beside another. LLaVA-OneVision gives it fewer."""
        one, two = (self._run([_blank()] * count)["input_ids"] for count in (1, 2))
        return 2 * np.isin(one, self.token_ids).sum() == np.isin(two, self.token_ids).sum()

    def ids(self, image: Image) -> list[int]:
        """The ids of its spelling alone."""
        return self.own.tokenizer.encode(self.spelling(image), add_special_tokens=False)

    def inputs(self, images: Iterable[Image]) -> dict[str, Any]:
        """The model's tensors for those images of one sequence: `pixel_values`, and grids, sizes or masks."""
        made = self._run([decode(content_of(image)) for image in images])
        of_text = {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"}
        return {name: value for name, value in made.items() if name not in of_text}

    def token_types(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        """The inputs, in the shape of `ids`, that tell the model which tokens are an image's. Often none."""
        return {name: np.isin(ids, self.token_ids).astype(np.int64) for name in self._token_type_names}

    @functools.cached_property
    def _token_type_names(self) -> list[str]:
        made = self._run([_blank()])
        expected = np.isin(made["input_ids"], self.token_ids)
        names = [
            name for name in ("token_type_ids", "mm_token_type_ids") if name in made and made[name].any()
        ]
        if not all(np.array_equal(made[name], expected) for name in names):
            raise self._unusable("it marks other tokens than an image's own.")
        return names

    def _run(self, pictures: list["Picture"], **options: Any) -> Any:
        processor, text = self.own, " ".join([self.placeholder] * len(pictures))
        try:
            return processor(
                text=[text], images=[pictures], add_special_tokens=False, return_tensors="pt", **options
            )
        except (ValueError, ArithmeticError) as error:  # as for a strip that is one pixel high
            raise BadImage(f"is refused by the model's processor ({error}). Replace it") from None

    def _unusable(self, cause: str) -> ModelError:
        return ModelError(
            f"model.name: cannot use the processor of {self.name}: {cause}\n"
            "If it lacks a package, install that on every node. Or choose another model."
        )


def open_processor(folder: str | Path) -> Any:
    """What `AutoProcessor` opens, but for text and images only, and with Pillow doing the resizing.

    torchvision's pixels differ a little, so a run would depend on whether a node has it. And a build of it
    that does not fit torch breaks all of transformers, so rayft does not ask for it. It is used only by the
    families that have no other image processor.
    """
    from transformers import AutoImageProcessor, AutoTokenizer
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    paths = (Path(folder, name) for name in (*PROCESSOR_FILES, "tokenizer_config.json", "config.json"))
    stored = [json.loads(path.read_bytes()) for path in paths if path.is_file()]
    named = (
        one.get("processor_class") or PROCESSOR_MAPPING_NAMES.get(one.get("model_type")) for one in stored
    )
    kind = processor_class(next(filter(None, named), "no processor"))
    parts = dict.fromkeys(kind.get_attributes()) | {
        "image_processor": AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False),
        "tokenizer": AutoTokenizer.from_pretrained(folder, trust_remote_code=False),
    }
    return kind.from_dict(kind.get_processor_dict(folder)[0] | parts)


def processor_class(name: str) -> Any:
    """transformers' class of that name, which here takes None for its parts for video and audio."""
    import transformers

    is_missing = name == "PixtralProcessor" and not transformers.utils.is_torchvision_available()
    own = _pixtral_processor() if is_missing else getattr(transformers, name)
    return type(name, (own,), {"check_argument_for_proper_class": lambda *_: None})


def _pixtral_processor() -> Any:
    """Without torchvision, transformers cannot import this class. It is rayft's only patch to a library.

    Its module takes one function, which only counts tokens for vLLM, from torchvision's image processor.
    Pillow's has the same function, and stands in for the length of that import.
    """
    package = "transformers.models.pixtral"
    absent = f"{package}.image_processing_pixtral"
    sys.modules[absent] = importlib.import_module(f"{package}.image_processing_pil_pixtral")
    try:
        return importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor
    finally:
        del sys.modules[absent]


def _with_limit(settings_file: bytes, max_pixels: int) -> bytes | None:
    """The file with the limit among the processor's own settings, or None if it has no place for one."""
    whole = json.loads(settings_file)
    settings = whole.get("image_processor", whole)
    size = settings["size"] if isinstance(settings.get("size"), dict) else {}
    edge, is_by_edge = math.isqrt(max_pixels), size.keys() == {"longest_edge"}
    if is_by_edge and settings.get("do_image_splitting") and isinstance(settings.get("max_image_size"), dict):
        # As SmolVLM's, it enlarges every image to that edge and cuts it into tiles.
        tile = settings["max_image_size"]["longest_edge"]
        size["longest_edge"] = min(size["longest_edge"], max(1, edge // tile) * tile)
    elif is_by_edge and "patch_size" in settings:  # as Pixtral's
        size["longest_edge"] = min(size["longest_edge"], edge)
    elif {"merge_size", "temporal_patch_size"} <= settings.keys() and (size or settings.get("max_pixels")):
        # As Qwen's, it counts pixels, under either pair of names.
        for limits in (settings, size):
            names = filter(limits.get, ("min_pixels", "max_pixels", "shortest_edge", "longest_edge"))
            limits |= {name: min(limits[name], max_pixels) for name in names}
    elif {"max_soft_tokens", "patch_size", "pooling_kernel_size"} <= settings.keys():
        # As Gemma 4's, it scales every image to fill that many tokens.
        tokens = max_pixels // (settings["patch_size"] * settings["pooling_kernel_size"]) ** 2
        budget = max((one for one in _SOFT_TOKENS if one <= tokens), default=_SOFT_TOKENS[0])
        settings["max_soft_tokens"] = min(settings["max_soft_tokens"], budget)
    else:
        return None
    return json.dumps(whole, indent=2).encode()


def _stays_within(processor: Any, max_pixels: int) -> bool:
    """Whether it keeps no more pixels of a large image, or has one size for all images, as Gemma 3's has."""

    def kept(width: int, height: int) -> int:
        made = processor(text=[processor.image_token], images=[[_blank(width, height)]], return_tensors="pt")
        return max(int(one.numel()) for name, one in made.items() if name.startswith("pixel_values")) // 3

    edge = max(math.isqrt(min(max_pixels, MAX_PIXELS)), _LARGE_EDGE)
    return kept(4 * edge // 3, edge) <= max(max_pixels, kept(64, 64))
