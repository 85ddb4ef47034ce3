"""Rows with images, as people have them, against the model's own processor."""

import base64
import copy
import dataclasses
import hashlib
import json
import os

import datasets
import PIL.Image
import pyarrow as pa
import pytest
from pyarrow import parquet
from tokenizers.processors import TemplateProcessing

from rayft.config.data import Source
from rayft.data.encoding.encoders import prompt_for
from rayft.data.reading.image_files import ImageFolder
from rayft.data.reading.rows import BadRow
from rayft.data.reading.source_file import ReadOptions, SourceFile
from rayft.errors import DataError
from rayft.images import Processor, content_of, decode
from tests.data import samples
from tests.data.pictures import IMAGE, asking, png, seeing, text, write_pictures
from tests.data.samples import chat, examples_of
from tests.support.tiny_vision import FAMILIES, chat_template, picture

CODE = base64.b64encode(png(0)).decode()
URL = f"data:image/png;base64,{CODE}"
WHAT = text("What?")


@pytest.fixture
def saved(tmp_path):
    write_pictures(tmp_path)
    return lambda *rows: samples.write(tmp_path / "rows.jsonl", rows)


def by_processor(messages, seeds, family="qwen3_vl", **options):
    _, processor = seeing(family)
    messages = [
        one | {"content": [text(c)] if isinstance(c := one["content"], str) else c} for one in messages
    ]
    rendered = processor.apply_chat_template(messages, **options)
    pictures = [list(map(picture, seeds))] if seeds else None
    return processor(text=[rendered], images=pictures, return_tensors="pt")["input_ids"][0].tolist()


def learned(sequence, family="qwen3_vl"):
    return samples.text_of(sequence.labels, seeing(family)[0])


def shows(sequence, *seeds):
    found = [decode(content_of(image)).tobytes() for image in sequence.images]
    return found == [picture(seed).tobytes() for seed in seeds]


@pytest.mark.parametrize("family", FAMILIES)
def test_ids_are_the_processors_and_only_answers_are_learned(saved, family):
    talks = [
        (chat([IMAGE, WHAT], "Noise."), [0]),
        (chat("Hello.", "Hi."), []),
        (chat([text("This "), IMAGE, text(" or "), IMAGE], "Both.", [IMAGE], "Too."), [1, 2, 1]),
    ]
    path = saved(*({"messages": talk, "images": [f"{n}.png" for n in seeds]} for talk, seeds in talks))
    for one, (talk, seeds) in zip(examples_of(path, seeing(family)[0]), talks, strict=True):
        assert one.input_ids.tolist() == by_processor(talk, seeds, family) and shows(one, *seeds)
        assert learned(one, family) == "".join(f"{said['content']}<|end|>" for said in talk[1::2])


def with_part(part):
    return {"messages": chat([part, WHAT], "Noise.")}


def llava(question):
    return [{"from": "human", "value": question}, {"from": "gpt", "value": "Noise."}]


FORMS = {
    "TRL": with_part(IMAGE) | {"images": ["0.png"]},
    "TRL, padded": with_part(IMAGE | {"text": None, "index": 0}) | {"image": "0.png"},
    "TRL, no parts": {"messages": chat("What?", "Noise."), "images": ["0.png"]},
    "TRL, prompt": {
        "prompt": chat([IMAGE, WHAT]),
        "completion": chat("", [text("Noise.")])[1:],
        "image": URL,
    },
    "LLaMA-Factory": {"messages": chat("<image>What?", "Noise."), "images": ["./0.png"]},
    "Alpaca": {"instruction": "<image>What?", "output": "Noise.", "images": '["0.png"]'},
    "LLaVA": {"id": 7, "image": "0.png", "conversations": llava("<image>\nWhat?")},
    "questions": {"question": "What?", "answer": "Noise.", "Image": {"bytes": None, "path": "0.png"}},
    "Windows": {"question": "What?", "answer": "Noise.", "image": " .\\0.png "},
    "bare base64": {"question": "What?", "answer": "Noise.", "image": CODE},
    "OpenAI": with_part({"type": "image_url", "image_url": {"url": URL, "detail": "low"}}),
    "OpenAI's responses": with_part({"type": "input_image", "image_url": URL}),
    "axolotl's path": with_part(IMAGE | {"path": "0.png"}),
    "axolotl's url": with_part(IMAGE | {"url": URL}),
    "axolotl's base64": with_part(IMAGE | {"base64": CODE}),
    "Qwen": with_part(IMAGE | {"image": "file://0.png"}),
    "Anthropic": with_part(IMAGE | {"source": {"type": "base64", "media_type": "image/png", "data": CODE}}),
    "Bedrock": with_part({"image": {"format": "png", "source": {"bytes": CODE}}}),
    "Vertex": with_part({"inlineData": {"mimeType": "image/png", "data": CODE}}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_row_gives_the_same_example(saved, form):
    (one,) = examples_of(saved(FORMS[form]), seeing()[0])
    assert one.input_ids.tolist() == by_processor(chat([IMAGE, WHAT], "Noise."), [0])
    assert [image.digest for image in one.images] == [hashlib.sha256(png(0)).hexdigest()]


def test_parquet_holds_bytes_or_a_path_or_neither(tmp_path, saved):
    cells = [{"bytes": png(1), "path": "gone.png"}, {"bytes": None, "path": "2.png"}, {}, None]
    table = pa.Table.from_pylist([{"question": "What?", "answer": "Noise.", "scan": one} for one in cells])
    parquet.write_table(table, path := str(tmp_path / "rows.parquet"))
    first, second, *rest = examples_of(path, seeing()[0], columns={"images": "scan"})
    assert shows(first, 1) and shows(second, 2) and [one.images for one in rest] == [(), ()]


@pytest.mark.parametrize("form", ["dataset", "list", "transform"])
def test_python_may_give_pil_images(tmp_path, saved, form):
    opened = PIL.Image.open(tmp_path / "2.png")
    rows = [{"question": "What?", "answer": "Noise.", "images": [picture(1), opened]}]
    given = {
        "dataset": lambda: Source(path=datasets.Dataset.from_list(rows)),
        "list": lambda: Source(path=[rows[0] | {"images": [png(1), tmp_path / "2.png"]}, *rows]),
        "transform": lambda: Source(path=saved({"n": 1}), transform=lambda _: rows),
    }
    assert {shows(one, 1, 2) for one in examples_of(given[form](), seeing()[0])} == {True}


def test_a_source_may_name_the_folder_of_its_images(tmp_path):
    write_pictures(tmp_path / "scans")
    source = {
        "path": samples.write(tmp_path / "rows.jsonl", [asking(1)]),
        "image_folder": f"{tmp_path}/scans",
    }
    assert shows(*examples_of(source, seeing()[0]), 1)


def test_rows_from_a_bucket_name_files_only_there_or_in_their_folder():
    def folder(given=None):
        return SourceFile(
            "s3://b/data/rows.jsonl", 1, (), ReadOptions("", None, image_folder=given)
        ).image_folder

    assert folder().located("../scans/a.png") == "s3://b/scans/a.png"
    assert folder("/mnt/scans").located("a.png") == "/mnt/scans/a.png"
    for path in ("/home/a.png", "file:///home/a.png", "../../b2/a.png", "s3://b2/a.png"):
        for one in (folder(), folder("/mnt/scans"), ImageFolder("/hub", ("/hub",))):
            with pytest.raises(BadRow, match=r"is outside .* image_folder"):
                one.located(path)


def with_images(*images):
    return asking(0) | {"images": list(images)}


BAD = [
    (asking(0) | {"images": ["0.png", "1.png"]}, "2 images and 1 placeholder"),
    (asking(0, 1) | {"images": ["0.png"]}, "1 image and 2 placeholders"),
    (
        {"prompt": "<image>\nWhat?", "completion": "a", "scan": "0.png"},
        "0 images and 1 .* data.columns.images",
    ),
    ({"prompt": chat("a", "b", "c"), "completion": "d", "image": "0.png"}, "1 image and 0 placeholders"),
    (with_images("https://example.com/a.png?key=k"), r"example.com/a.png' is an address.* Download"),
    (with_images("9.png"), "9.png' is not there"),
    (with_images("a\0.png"), "is not there"),
    (with_images("half.png"), "half.png' is damaged"),
    (with_images("rows.jsonl"), "is not an image"),
    (with_images("pipe"), "is not a file"),
    (with_images("huge.png"), "larger than 64 MiB"),
    (with_images("strip.png"), "is refused by the model's processor"),
    (with_images("data:image/png;base64,A"), "not valid base64"),
    (with_images(7), "its image is 7"),
    (with_images("clip.mp4"), "has video or audio"),
    (asking() | {"videos": ["a.mp4"]}, "has videos"),
    (asking() | {"prompt": chat([{"type": "input_audio", "input_audio": {}}])}, "has audio"),
    (asking() | {"prompt": chat([{"fileData": {"mimeType": "video/mp4", "fileUri": "a"}}])}, "has video"),
    (asking() | {"completion": chat("", [IMAGE | {"path": "0.png"}])[1:]}, "an answer with an image"),
    (asking(0, question="<|image_pad|>"), "would take for another image"),
]


@pytest.mark.parametrize(("row", "cause"), BAD, ids=[cause for _, cause in BAD])
def test_a_bad_row_is_named_by_its_file_and_line(tmp_path, saved, row, cause):
    (tmp_path / "half.png").write_bytes(png(0)[:900])
    PIL.Image.new("RGB", (900, 1)).save(tmp_path / "strip.png")
    os.mkfifo(tmp_path / "pipe")
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(2**26 + 1)
    with pytest.raises(DataError, match=rf"rows.jsonl:2: .*{cause}"):
        examples_of(path := saved(asking(), row), seeing()[0])
    assert len(examples_of(path, seeing()[0], skip_bad_rows=True)) == 1


@pytest.mark.parametrize("form", ["TRL", "LLaVA", "OpenAI"])
def test_a_model_for_text_refuses_images(saved, form):
    with pytest.raises(DataError, match="this model takes text only"):
        examples_of(saved(FORMS[form]))


def test_plain_text_does_not_drop_an_image(saved):
    path = saved({"text": "Noise.", "image": "0.png"})
    with pytest.raises(DataError, match=r"no place for its column 'image'.*data.columns.unused"):
        examples_of(path, seeing()[0])
    assert examples_of(path, seeing()[0], columns={"unused": ["image"]})


@pytest.mark.parametrize("family", ["llava", "gemma3"])
def test_an_image_token_in_a_text_stays_text(saved, family):
    words, _ = seeing(family)
    said = f"Is {words.tokenizer.decode(words.image_id)} a tag?"
    path = saved(asking(question=said, answer=said))
    found = examples_of(path, words) + examples_of({"path": path, "template": False}, words)
    found += examples_of(path, words, objective="grpo") + examples_of(saved({"text": said}), words)
    assert all(
        words.image_id not in one.input_ids and said in samples.text_of(one.input_ids, words) for one in found
    )
    with pytest.raises(DataError, match="needs an image"):
        examples_of(saved({"input_ids": [1, words.image_id]}), words)


def test_an_image_is_never_cut_and_never_a_target(saved):
    words, talk = seeing("smolvlm")[0], chat([IMAGE, WHAT], "One.", [IMAGE, WHAT], "Two.")
    path, ids = saved({"messages": talk, "images": ["0.png", "1.png"]}), by_processor(talk, [0, 1], "smolvlm")
    start = len(by_processor(talk[:2], [0], "smolvlm")) + len("#user\n")
    end = start + len(by_processor(chat([IMAGE]), [1], "smolvlm")) - len("#user\n#\n")
    for limit, length, seeds in ((start + 1, start, [0]), (end - 1, start, [0]), (end, end, [0, 1])):
        (one,) = examples_of(path, words, max_length=limit, too_long="cut")
        assert one.input_ids.tolist() == ids[:length] and shows(one, *seeds)
    (one,) = examples_of(path, words, train_on="all")
    turn = "<|start|>user\nWhat?<|end|>\n<|start|>assistant\n{}<|end|>\n"
    assert learned(one, "smolvlm") == turn.format("One.") + turn.format("Two.")
    first, second = examples_of(path, words, train_on="each_answer")
    assert shows(first, 0) and shows(second, 0, 1) and learned(second, "smolvlm") == "Two.<|end|>"


def test_the_processors_template_serves_images_unless_another_is_set(saved):
    words, _ = seeing("llava")
    other = json.dumps({"chat_template": "Look. " + chat_template("<image>\n")}).encode()
    _, (name, files, _) = words.processor.__reduce__()
    words = dataclasses.replace(words, processor=Processor(name, files | {"chat_template.json": other}))
    path = saved(asking(0), asking())
    seen, plain = (samples.text_of(one.input_ids, words) for one in examples_of(path, words))
    assert seen.startswith(f"Look. <|start|>user\n{'<image>' * 9}\nWhat?") and plain.startswith("<|start|>")
    for_text, _ = seeing("llava", "{% for m in messages %}<|start|>{{ m.content }}<|end|>{% endfor %}")
    seen = samples.text_of(examples_of(path, for_text)[0].input_ids, words)
    assert seen == f"<|start|>{'<image>' * 9}What?<|end|><|start|>Noise.<|end|>"


def test_a_first_token_that_the_template_lacks_is_added_as_the_processor_adds_it(saved):
    words, processor = seeing("llava")
    processor = copy.deepcopy(processor)
    first = [("<pad>", processor.tokenizer.pad_token_id)]
    processor.tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<pad> $A", special_tokens=first
    )
    talk = chat([IMAGE | {"image": picture(0)}, WHAT], [text("Noise.")])
    (expected,) = processor.apply_chat_template(talk, tokenize=True)
    words = dataclasses.replace(words, tokenizer=processor.tokenizer)
    (one,) = examples_of(saved(asking(0)), words, train_on="all")
    assert one.input_ids.tolist() == expected and expected[0] == first[0][1]
    assert (one.labels == -100).tolist() == [number == words.image_id for number in expected]


def test_a_row_without_a_template_keeps_its_text(saved):
    source = {"path": saved(asking(0) | {"prompt": "Q: <image>\nA:"}), "template": False}
    (one,) = examples_of(source, words := seeing("llava")[0])
    assert samples.text_of(one.input_ids, words) == f"Q: {'<image>' * 9}\nA:Noise.<|end|>"


def test_both_sides_of_a_pair_have_its_images(saved):
    def whole(path, answer):
        return chat([IMAGE | {"path": path}, WHAT], answer)

    rows = [
        {"prompt": chat([IMAGE, WHAT]), "chosen": "Yes.", "rejected": "No.", "images": ["1.png"]},
        {"chosen": whole("1.png", "Yes."), "rejected": whole("1.png", "No.")},
    ]
    for row in rows:
        (pair,) = examples_of(saved(row), seeing()[0], objective="dpo")
        for side, answer in zip(pair, ("Yes.", "No."), strict=True):
            assert side.input_ids.tolist() == by_processor(chat([IMAGE, WHAT], answer), [1]) and shows(
                side, 1
            )
            assert learned(side) == f"{answer}<|end|>"
    with pytest.raises(DataError, match="different images"):
        examples_of(saved(rows[1] | {"rejected": whole("2.png", "No.")}), seeing()[0], objective="dpo")
    ((labelled,),) = examples_of(saved(asking(2) | {"label": True}), seeing()[0], objective="kto")
    assert labelled.is_chosen and shows(labelled, 2)


def test_a_prompt_has_its_images_but_its_columns_have_no_bytes(tmp_path, saved):
    expected = by_processor(chat([IMAGE, WHAT]), [0], add_generation_prompt=True)
    (one,) = examples_of(saved(FORMS["TRL, prompt"]), seeing()[0], objective="grpo")
    assert one.prompt.ids == expected and shows(one, 0) and shows(one.prompt, 0)
    assert (one.prompt.content, one.prompt.answer) == (chat([IMAGE, WHAT]), "Noise.")
    assert one.prompt.columns["image"] == f"sha256:{hashlib.sha256(png(0)).hexdigest()}"
    typed = prompt_for("What?", samples.config_for("x"), seeing()[0], "messages", None, [f"{tmp_path}/0.png"])
    assert typed.ids == expected and shows(typed, 0)
