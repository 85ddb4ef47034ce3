"""The one decoder, and the wrapper around a model's processor."""

import importlib.util
import inspect
import io
import json
import pickle
import re
import struct
import sys
import zlib

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import transformers

from rayft.batch import Image
from rayft.data.reading.image_files import ImageFolder, read_image
from rayft.errors import ConfigError, DataError, ModelError
from rayft.images import (
    BadImage,
    Processor,
    as_png,
    content_of,
    decode,
    file_of,
    open_processor,
    processor_class,
)
from tests.support.tiny_vision import FAMILIES, picture, save_processor, tokenizer_with

WHITE = (255, 255, 255)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def pixels(image):
    return [tuple(one) for one in np.asarray(image).reshape(-1, 3).tolist()]


def of(rows, mode):
    image = PIL.Image.new(mode, (len(rows), 1))
    image.putdata(rows)
    return image


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_each_rotation_is_applied_once(kind):
    upright = decode(saved(picture(1), kind))
    for orientation in range(1, 9):
        (exif := PIL.Image.Exif())[0x0112] = orientation
        content = saved(picture(1), kind, exif=exif)
        expected = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(content)))
        assert (found := decode(content)).size == (upright.size if orientation < 5 else upright.size[::-1])
        assert pixels(found) == pixels(expected) == pixels(PIL.ImageOps.exif_transpose(found))
        assert pixels(decode(file_of(PIL.Image.open(io.BytesIO(content))))) == pixels(expected)


def palette(transparent=None):
    image = of([0, 1], "P")
    image.putpalette([10, 20, 30, 200, 100, 0])
    return saved(image, **({} if transparent is None else {"transparency": transparent}))


def sixteen_bits(kind, order="<", **options):
    return saved(PIL.Image.fromarray(np.array([[0, 100 * 257, 65535]], f"{order}u2")), kind, **options)


def twelve_bits():
    """Pillow writes none, so a TIFF of 16 bits gets another header and other values."""
    content = sixteen_bits("TIFF").replace(*(struct.pack("<HHIH", 258, 3, 1, bits) for bits in (16, 12)))
    return content[:-6] + bytes.fromhex("000640fff000")


def chunk(body):
    return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))


def four_bits_with_a_hole():
    header, values = struct.pack(">IIBBBBB", 2, 1, 4, 0, 0, 0, 0), zlib.compress(b"\x00\x12")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        map(chunk, [b"IHDR" + header, b"tRNS\0\2", b"IDAT" + values, b"IEND"])
    )


GREYS = [(0, 0, 0), (100, 100, 100), WHITE]
COLOURS = {
    "alpha": (
        saved(of([(0, 0, 0, 0), (9, 8, 7, 255), (0, 0, 0, 51)], "RGBA")),
        [WHITE, (9, 8, 7), (204,) * 3],
    ),
    "grey with alpha": (saved(of([(0, 0), (7, 255)], "LA")), [WHITE, (7, 7, 7)]),
    "one colour transparent": (
        saved(of([(1, 2, 3), (4, 5, 6)], "RGB"), transparency=(1, 2, 3)),
        [WHITE, (4, 5, 6)],
    ),
    "palette": (palette(), [(10, 20, 30), (200, 100, 0)]),
    "palette with a hole": (palette(0), [WHITE, (200, 100, 0)]),
    "one bit": (saved(of([0, 255], "1")), [(0, 0, 0), WHITE]),
    "CMYK": (saved(of([(255, 0, 0, 0), (0, 0, 0, 255)], "CMYK"), "TIFF"), [(0, 255, 255), (0, 0, 0)]),
    "CMYK JPEG": (saved(PIL.Image.new("CMYK", (1, 1), (0, 255, 255, 0)), "JPEG", quality=100), [(255, 0, 0)]),
    "16 bits": (sixteen_bits("PNG"), GREYS),
    "16 bits, high byte first": (sixteen_bits("TIFF", ">"), GREYS),
    "16 bits with a hole": (sixteen_bits("PNG", transparency=0), [WHITE, *GREYS[1:]]),
    "16 bits, white is zero": (
        sixteen_bits("TIFF").replace(*(struct.pack("<HHIH", 262, 3, 1, kind) for kind in (1, 0))),
        [WHITE, (155, 155, 155), (0, 0, 0)],
    ),
    "12 bits": (twelve_bits(), GREYS),
    "unreadable metadata": (saved(of([(1, 2, 3)], "RGB"), exif=b"Exif\0\0no such thing"), [(1, 2, 3)]),
    "frames": (
        saved(of([(9, 9, 9)], "RGB"), "GIF", save_all=True, append_images=[of([WHITE], "RGB")]),
        [(9, 9, 9)],
    ),
}


@pytest.mark.parametrize("name", COLOURS)
def test_colours_are_those_that_a_viewer_shows(name):
    content, expected = COLOURS[name]
    assert pixels(decode(content)) == expected
    assert pixels(decode(file_of(PIL.Image.open(io.BytesIO(content))))) == expected


def test_a_transparent_grey_of_few_bits_is_white():
    assert pixels(decode(four_bits_with_a_hole())) == [(17, 17, 17), WHITE]


def claiming(width, height):
    """A PNG whose header alone says that it is that large."""
    content, header = saved(picture(0)), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return content[:8] + chunk(header) + content[33:]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (saved(picture(0).resize((200, 200)), "JPEG")[:2000], "is damaged"),
        (saved(picture(0))[:900], "is damaged"),
        (b"", "not an image"),
        (b"<html>Not found</html>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not an image"),  # it would be run
        (saved(PIL.Image.new("F", (2, 2)), "TIFF"), "range is unknown"),
        *((claiming(side, side), "more than 80,000,000 pixels") for side in (9000, 10_000, 60_000)),
    ],
    ids=range(9),
)
@pytest.mark.filterwarnings("error")
def test_what_cannot_be_shown_is_refused(content, cause):
    with pytest.raises(BadImage, match=cause):
        decode(content)


def test_a_reference_is_read_only_if_its_file_is_unchanged(tmp_path):
    (path := tmp_path / "a.png").write_bytes(content := saved(picture(0)))
    reference = Image.of(content, str(path)).as_reference()
    assert reference.content is None and content_of(reference) == content
    path.write_bytes(saved(picture(1)))
    with pytest.raises(DataError, match="missing or has changed"):
        content_of(reference)


def test_a_file_is_found_by_either_spelling_of_an_accent(tmp_path):
    for stored, given in (("\u00e9.png", "e\u0301.png"), ("a\u0308.png", "\u00e4.png")):
        (tmp_path / stored).write_bytes(stored.encode())
        assert read_image(ImageFolder(str(tmp_path)).located(given)) == stored.encode()


def with_files_of(own, folder, max_pixels=None):
    """The wrapper of that processor, as a node gets it."""
    save_processor(own, folder)
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    return pickle.loads(pickle.dumps(Processor("model", files, max_pixels)))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_wrapper_gives_what_the_processor_gives(tmp_path, family):
    processor = with_files_of(own := FAMILIES[family]()[0], tmp_path)
    for seed in (0, 1, 3):  # the last has the size of the first
        made = dict(own(text=[own.image_token], images=[[picture(seed)]], return_tensors="pt"))
        image, ids = as_png(picture(seed)), made.pop("input_ids").numpy()
        found = processor.inputs([image]) | processor.token_types(ids)
        assert processor.ids(image) == ids[0].tolist()
        assert found.keys() == made.keys() - {"attention_mask"}
        assert all(np.array_equal(found[name], made[name]) for name in found)
    assert processor.treats_images_alone


@pytest.mark.parametrize("family", FAMILIES)
def test_an_export_sees_an_image_as_training_did_under_a_limit_on_pixels(tmp_path, family):
    own, _ = FAMILIES[family]()
    if family == "gemma4":
        own.image_processor.max_soft_tokens = 280
    image = as_png(large := picture(0).resize((96, 96)))
    free, limited = (with_files_of(own, tmp_path, most) for most in (None, 256))
    has_one_size = family in ("llava", "gemma3")
    assert (len(limited.ids(image)) < len(free.ids(image))) != has_one_size
    for name, content in limited.settings_files.items():  # as an export has them
        (tmp_path / name).write_bytes(content)
    served = open_processor(tmp_path)(text=[own.image_token], images=[[large]], return_tensors="pt")
    assert np.array_equal(served["pixel_values"], limited.inputs([image])["pixel_values"])
    assert served["input_ids"][0].tolist() == limited.ids(image)


@pytest.mark.parametrize(
    ("settings", "changed"),
    [
        ({"max_pixels": 10**7, "merge_size": 2, "temporal_patch_size": 2}, {"max_pixels": 600**2}),
        ({"size": {"longest_edge": 1540}, "patch_size": 14}, {"size": {"longest_edge": 600}}),
        ({"max_soft_tokens": 280, "patch_size": 16, "pooling_kernel_size": 3}, {"max_soft_tokens": 140}),
    ],
    ids=["Qwen2.5-VL", "Mistral 3", "Gemma 4"],
)
def test_the_limit_goes_into_settings_as_they_are_published(settings, changed):
    files = {"processor_config.json": json.dumps({"image_processor": settings}).encode()}
    (found,) = Processor("model", files, 600**2).settings_files.values()
    assert json.loads(found) == {"image_processor": settings | changed}


def test_a_limit_that_an_export_could_not_keep_is_refused(tmp_path):
    sizes = {"size": {"shortest_edge": 48}, "crop_size": {"height": 48, "width": 48}}
    tiling = transformers.LlavaNextImageProcessorPil(**sizes, image_grid_pinpoints=[[96, 96], [192, 192]])
    own = processor_class("LlavaNextProcessor")(
        tiling, tokenizer_with("<image>"), 4, "full", "{{ messages }}"
    )
    assert with_files_of(own, tmp_path, 192**2 + 48**2).ids(as_png(picture(0)))  # its tiles, and an overview
    with pytest.raises(ConfigError, match="an export would see larger images than training did"):
        with_files_of(own, tmp_path, 192**2).ids(as_png(picture(0)))


def test_pixtrals_processor_still_needs_the_stand_in_and_none_is_left():
    """If the first fails, transformers has changed that import: `_pixtral_processor` may be needless."""
    package = "transformers.models.pixtral"
    module = inspect.getmodule(processor_class("PixtralProcessor").__base__)
    imported = re.findall(r"from \.image_processing_pixtral import (.*)", inspect.getsource(module))
    assert imported == ["get_resize_output_image_size"]
    own = sys.modules.get(name := f"{package}.image_processing_pixtral")
    assert own is None or own.__name__ == name


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"processor_class": "OwnCodeProcessor"}, "OwnCodeProcessor"),
        (
            {"processor_class": "Llama4Processor", "image_processor_type": "Llama4ImageProcessor"},
            "torchvision",
        ),
    ],
)
def test_a_processor_that_cannot_be_opened_is_a_fault_of_the_model(settings, cause):
    if importlib.util.find_spec(cause):
        pytest.skip(f"{cause} is installed")
    files = {"preprocessor_config.json": json.dumps(settings).encode()}
    with pytest.raises(ModelError, match=rf"cannot use the processor of some/model: .*{cause}"):
        Processor("some/model", files).ids(as_png(picture(0)))
