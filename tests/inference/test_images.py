"""`rayft generate` and `rayft eval` on images give what stock transformers gives with the run's result."""

import base64
from pathlib import Path
from types import SimpleNamespace

import pytest

import rayft
from rayft import images
from rayft.images import decode, open_processor
from tests.support.bare_driver import train_without_ray
from tests.support.clusters import read_lines
from tests.support.plain_loop import load_model
from tests.support.runs import command, contents, load_stock
from tests.support.stock_vision import asked
from tests.support.tiny import tiny_settings, write_rows
from tests.support.tiny_vision import exchange, picture, save_vision_model, write_image_rows

pytestmark = pytest.mark.slow

HERE, QUESTION, SEEDS = "parallel.in_process=true", "What is it?", [[6], [9], [], [7, 8]]


def as_url(path):
    return "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    base = save_vision_model(folder / "base")
    held_out = write_rows(folder / "eval.jsonl", [exchange(folder, own, QUESTION) for own in SEEDS])
    settings = [*tiny_settings(base, folder / "runs", write_image_rows(folder)), f"data.eval={held_out}"]
    settings += ["model.train_vision=true", "train.eval_samples=4", "sampling.max_tokens=6"]
    result, steps = train_without_ray(*settings, workers=2)
    processor = open_processor(base)

    def answer(model, seeds):
        made, ends = asked(processor, seeds, QUESTION), [2, processor.image_token_id]
        ids = model.generate(**made, max_new_tokens=6, do_sample=False, eos_token_id=ends)
        return processor.decode(
            [one for one in ids[0, made["input_ids"].shape[1] :].tolist() if one not in (0, 2)]
        )

    models = load_model(base), load_stock(f"{result.run}/final")
    before, after = ([answer(model, own) for own in SEEDS] for model in models)
    assert before != after and after[0] != after[1]
    return SimpleNamespace(path=result.run, folder=folder, last=steps[-1], before=before, after=after)


def test_one_prompt_is_answered_with_its_images_in_order(run):
    files = [run.folder / f"{seed}.png" for seed in SEEDS[3]]
    found = rayft.generate(run.path, QUESTION, images=files, base=True, max_new_tokens=6)
    assert (found.base_answer, found.answer) == (run.before[3], run.after[3])
    result = command("generate", run.path, "--prompt", QUESTION, "--image", run.folder / "eval.jsonl")
    assert result.exit_code == 2 and "eval.jsonl' is not an image" in result.stderr


def test_a_files_rows_name_or_hold_their_images_and_a_changed_one_is_not_continued(run, tmp_path):
    rows = [exchange(tmp_path, own, QUESTION) for own in SEEDS]
    rows[1]["images"] = [as_url(tmp_path / "9.png")]
    data, out = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"

    def stop(done, *_):
        if done:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        rayft.generate_file(run.path, data, out, [HERE], batch_size=1, on_progress=stop)
    picture(9).save(tmp_path / "6.png")
    with pytest.raises(rayft.InputError, match="begun with other rows or prompts"):
        rayft.generate_file(run.path, data, out, [HERE])
    picture(6).save(tmp_path / "6.png")
    lines = read_lines(rayft.generate_file(run.path, data, out, [HERE]).out)
    assert [line["completions"] for line in lines] == [[one] for one in run.after]
    assert lines[3]["images"] == ["7.png", "8.png"] and lines[1]["images"][0].startswith("sha256:")


@pytest.mark.cluster
def test_tasks_read_a_files_many_images_and_leave_nothing_behind(run, tmp_path, monkeypatch):
    named = [exchange(tmp_path, own, QUESTION) for own in SEEDS]
    held = [row | {"images": [as_url(tmp_path / name) for name in row["images"]]} for row in named]
    data = write_rows(tmp_path / "in.jsonl", [*named * 20, *held * 20, named[0] | {"images": ["gone.png"]}])
    before, decoded = contents(Path(run.path)), []
    monkeypatch.setattr(images, "decode", lambda content: decoded.append(content) or decode(content))
    done = rayft.generate_file(run.path, data, tmp_path / "out.jsonl", ["data.skip_bad_rows=true"])
    *lines, last = read_lines(done.out)
    assert [line["completions"] for line in lines] == [[one] for one in run.after] * 40
    assert "gone.png' is not there" in last["skip_reason"]
    assert len(decoded) < 40  # of 160: those beside the missing one
    assert contents(Path(run.path)) == before


def test_evaluations_answer_with_the_images_and_name_their_rows(run, tmp_path):
    assert [row["answer"] for row in run.last["samples"]] == [one.strip() for one in run.after]
    found = rayft.evaluate(run.path, [HERE, "sampling.max_tokens=6"], answers=tmp_path / "answers.jsonl")
    assert found.trained.loss == pytest.approx(run.last["eval_loss"], rel=1e-4)
    lines = read_lines(tmp_path / "answers.jsonl")
    assert [line["answer"] for line in lines] == [one.strip() for one in run.after]
    assert [line["base_answer"] for line in lines] == [one.strip() for one in run.before]
    assert lines[1]["source"].endswith("eval.jsonl:2") and "<image><image>" not in lines[1]["prompt"]
