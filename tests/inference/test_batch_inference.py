"""A file's answers equal stock transformers', and neither the cluster nor a stop changes a sample."""

import contextlib
import json
import re

import pytest
import ray

import rayft
from rayft.errors import ConfigError
from rayft.inference.answer_file import AnswerFile
from tests.support.clusters import BIN, Driver, Nodes, read_lines
from tests.support.plain_loop import load_model
from tests.support.runs import command, contents, load_stock, make_run, stock_answer
from tests.support.tiny import write_rows

HERE = "parallel.in_process=true"
DRAWING = ["sampling.temperature=1", "sampling.per_prompt=2", "sampling.max_tokens=12"]


class Stopped(Exception):
    pass


def prompts(folder, count):
    return write_rows(folder / "in.jsonl", [{"id": n, "prompt": "ab" * (n % 7 + 1)} for n in range(count)])


def stopped_midway(run, data, out, *settings, **options):
    def stop(done, total, _):
        if done >= total // 2:
            raise Stopped

    with pytest.raises(Stopped):
        rayft.generate_file(run.path, data, out, [HERE, *settings], on_progress=stop, batch_size=2, **options)


@pytest.mark.parametrize("base", [False, True])
def test_rows_keep_their_order_and_columns_and_get_stock_greedy_answers(lora_run, tmp_path, base):
    (tmp_path / "in.csv").write_text("id;question;answer\n007;hello there;x\n2;é;\n")
    out, before = tmp_path / "out.jsonl", contents(lora_run.path)
    words = ["--data", tmp_path / "in.csv", "--out", out, "--system", "s", "--max-new-tokens", 6, HERE]
    result = command("generate", lora_run.path, *words, *["--base"] * base)
    assert result.exit_code == 0, result.stderr
    model = load_model(lora_run.model) if base else load_stock(lora_run.path / "final")

    def answered(question):
        messages = [{"role": "system", "content": "s"}, {"role": "user", "content": question}]
        return {
            "completions": [stock_answer(model, lora_run.model, messages, 6)],
            "finish_reasons": ["length"],
        }

    assert read_lines(out) == [
        {"id": "007", "question": "hello there", "answer": "x", **answered("hello there")},
        {"id": "2", "question": "é", "answer": "", **answered("é")},
    ]
    assert "2 answers were cut off" in result.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "out.jsonl"]
    assert contents(lora_run.path) == before


def test_the_training_file_is_answered_as_it_was_learned_and_a_bad_row_keeps_its_place(chat_run, tmp_path):
    rows = read_lines(chat_run.path.parents[1] / "train.jsonl")
    rows.insert(1, {"messages": [{"role": "user", "content": "x" * 300}]})
    with pytest.raises(
        rayft.InputError, match=r"row 2: its prompt has 3\d\d tokens, and the model takes 256"
    ):
        rayft.generate_file(chat_run.path, rows, tmp_path / "out.jsonl", [HERE])
    assert not list(tmp_path.iterdir())
    done = rayft.generate_file(chat_run.path, rows, tmp_path / "out.jsonl", [HERE, "data.skip_bad_rows=true"])
    lines = read_lines(done.out)
    assert [line["completions"] for line in lines] == [["é 1"], [], ["x<tag>\x1b[0m"], ["sys"], ["three"]]
    assert [line["messages"] for line in lines] == [row["messages"] for row in rows]
    assert "the model takes 256" in lines[1]["skip_reason"]
    assert (done.step, done.rows, done.skipped, done.truncated) == (80, 5, 1, 0)


def test_a_run_on_plain_text_continues_each_line_as_it_does_a_single_prompt(llama, tmp_path):
    rows = [{"text": "one two three"}] * 4
    run = make_run(tmp_path, llama, "train.max_steps=1", rows=rows, eval_rows=rows)
    (tmp_path / "in.txt").write_text("one two\n")
    done = rayft.generate_file(run.path, tmp_path / "in.txt", tmp_path / "o.jsonl", [HERE, DRAWING[2]])
    alone = rayft.generate(run.path, "one two", max_new_tokens=12).answer
    assert [line["completions"] for line in read_lines(done.out)] == [[alone]]


def test_empty_prompts_are_counted(lora_run, tmp_path):
    rows, notices = [{"prompt": text} for text in ("a", " ", "b", "")], []
    rayft.generate_file(
        lora_run.path, rows, tmp_path / "o.jsonl", [HERE, DRAWING[2]], on_notice=notices.append
    )
    assert re.fullmatch(r"2 rows with an empty prompt \(first: .*row 2\)\.", notices[0])
    rayft.generate(lora_run.path, "", max_new_tokens=1, on_notice=notices.append)
    assert notices[1] == "The prompt is empty."


def test_neither_the_batch_size_nor_a_stop_changes_a_sample(lora_run, tmp_path):
    data, out, starts = prompts(tmp_path, 14), tmp_path / "out.jsonl", []
    whole = read_lines(rayft.generate_file(lora_run.path, data, tmp_path / "a.jsonl", [HERE, *DRAWING]).out)
    assert len({text for line in whole for text in line["completions"]}) == 28
    stopped_midway(lora_run, data, out, *DRAWING)
    assert not out.exists()
    (tmp_path / "out.jsonl.partial" / "000000000000.part").write_text('{"0": [["cut')
    rayft.generate_file(
        lora_run.path, data, out, [HERE, *DRAWING], batch_size=3, on_progress=lambda *now: starts.append(now)
    )
    assert starts[0] == (6, 14, None)  # seven were answered, and one of those was damaged
    assert read_lines(out) == whole
    other = rayft.generate_file(lora_run.path, data, tmp_path / "b.jsonl", [HERE, *DRAWING, "seed=1"])
    assert read_lines(other.out) != whole


def test_begun_answers_are_not_continued_with_anything_else(lora_run, full_run, tmp_path):
    data, out = prompts(tmp_path, 4), tmp_path / "out.jsonl"
    stopped_midway(lora_run, data, out, *DRAWING, step=3)
    kept = contents(tmp_path)
    for run, rows, settings, options, message in [
        (lora_run, data, [], {}, "with the model of step 3, not of step 4"),
        (lora_run, data, [], {"base": True}, "not of --base"),
        (full_run, data, [], {"step": 3}, "with other weights"),
        (lora_run, read_lines(data)[::-1], [], {"step": 3}, "with other rows or prompts"),
        (lora_run, data, [], {"step": 3, "system": "s"}, "with other rows or prompts"),
        (lora_run, data, ["sampling.temperature=0.5"], {"step": 3}, "with sampling.temperature 1.0, not 0.5"),
        (lora_run, data, ["seed=9"], {"step": 3}, "with seed"),
    ]:
        with pytest.raises(ConfigError, match=message):
            rayft.generate_file(run.path, rows, out, [HERE, *DRAWING, *settings], **options)
    assert contents(tmp_path) == kept


def test_two_commands_with_one_output_do_not_mix_their_answers(tmp_path):
    first, second = (AnswerFile(f"{tmp_path}/out.jsonl") for _ in range(2))
    first.begin({"seed": 1}, rows=2)
    second.begin({"seed": 2}, rows=2)
    with pytest.raises(ConfigError, match="begun with seed 2, not 1"):
        first.add({0: [("first", "stop", 1)]})
    second.add({1: [("second", "stop", 1)]})
    assert AnswerFile(f"{tmp_path}/out.jsonl").begin({"seed": 2}, rows=2).tolist() == [False, True]


def test_a_file_that_appears_meanwhile_is_kept_and_so_are_the_answers(lora_run, tmp_path):
    data, out, notices = prompts(tmp_path, 2), tmp_path / "out.jsonl", []
    with pytest.raises(ConfigError, match="has appeared meanwhile"):
        rayft.generate_file(
            lora_run.path, data, out, [HERE, *DRAWING], on_progress=lambda *_: out.write_text("mine")
        )
    assert out.read_text() == "mine"
    out.unlink()
    rayft.generate_file(lora_run.path, data, out, [HERE, *DRAWING], on_notice=notices.append)
    assert (notices, len(read_lines(out))) == (["Continuing: 2 of 2 rows are answered already."], 2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--data in.jsonl --out in.jsonl", "is already there"),
        ("--data in.jsonl --out mine.jsonl", "something else is there"),
        ("--data in.jsonl --out out.csv", "end out.csv in .jsonl"),
        ("--data in.jsonl", "--data and --out go together"),
        ("--data in.jsonl --out out.jsonl --prompt a", "Give either"),
        ("--data gone.jsonl --out out.jsonl", "--data: nothing is at gone.jsonl"),
        ("--data done.jsonl --out out.jsonl", "done.jsonl:1: it has a column 'completions'"),
        ("--data in.jsonl --out out.jsonl lora.r=2", "lora.r cannot be set"),
        ("--data in.jsonl --out out.jsonl sampling.per_prompt=2", "would all be equal"),
        ("--data in.jsonl --out out.jsonl data.columns.prompt=ask", "the columns are 'id', 'prompt'"),
    ],
)
def test_bad_input_is_refused_before_a_cluster_starts(lora_run, tmp_path, monkeypatch, words, message):
    prompts(tmp_path, 1)
    (tmp_path / "done.jsonl").write_text(json.dumps({"prompt": "a", "completions": []}))
    (tmp_path / "mine.jsonl.partial").write_text("mine")
    before = contents(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rayft.launch.cluster.connection.Connection.open", None)
    monkeypatch.setattr("rayft.launch.cluster.fork_server.ForkServer.if_possible", lambda *_: None)
    result = command("generate", lora_run.path, *words.split())
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
    assert contents(tmp_path) == before


@pytest.mark.cluster
@pytest.mark.slow
def test_losing_every_worker_is_told_and_ends_in_time_and_ray_adds_nothing(
    lora_run, tmp_path, monkeypatch, capfd
):
    data, out, notices = prompts(tmp_path, 240), tmp_path / "out.jsonl", []

    def lose_the_only_node(done, *_):
        if done and nodes.nodes:
            monkeypatch.setattr("rayft.launch.answer_pool._START_S", 0)
            nodes.lose()

    with Nodes(1) as nodes, contextlib.ExitStack() as stack:
        stack.callback(ray.shutdown)
        ray.init(nodes.environment["RAY_ADDRESS"], log_to_driver=False)
        listeners = {"on_progress": lose_the_only_node, "on_notice": notices.append}
        with pytest.raises(rayft.TrainingError, match=r"Gave up after waiting 1 s \(parallel.max_wait_s\)"):
            rayft.generate_file(
                lora_run.path, data, out, ["parallel.max_wait_s=1"], batch_size=1, **listeners
            )
    assert notices[:2] == ["Answering on 1 CPU worker.", "Waiting up to 1 s for a free CPU."]
    assert notices[2].endswith("The same command continues from there.")
    assert "constructor arguments" not in "".join(capfd.readouterr())  # Ray says it once in a process


@pytest.mark.cluster
@pytest.mark.slow
def test_three_workers_give_one_workers_samples_through_a_lost_node_and_a_killed_command(lora_run, tmp_path):
    data, out, partial = prompts(tmp_path, 240), tmp_path / "out.jsonl", tmp_path / "out.jsonl.partial"
    alone = rayft.generate_file(lora_run.path, data, tmp_path / "alone.jsonl", [HERE, *DRAWING])
    words = [BIN / "rayft", "generate", lora_run.uri, "--data", data, "--out", out, *DRAWING, HERE]
    with Driver(lora_run.uri, [*words, "--batch-size", "5"]) as killed:
        killed.wait_until(lambda: list(partial.glob("*.part")), "the first answers")
    assert not out.exists()
    notices = []

    def lose_a_busy_node(done, total, _):
        if done > total / 2 and len(nodes.nodes) == 3:
            assert len(nodes.actors("MapWorker")) == 3
            nodes.lose()

    with Nodes(3) as nodes, contextlib.ExitStack() as stack:
        stack.callback(ray.shutdown)
        ray.init(nodes.environment["RAY_ADDRESS"], log_to_driver=False)
        listeners = {"on_progress": lose_a_busy_node, "on_notice": notices.append}
        rayft.generate_file(lora_run.path, data, out, DRAWING, batch_size=3, **listeners)
        assert len(nodes.nodes) == 2
    assert notices[0].startswith("Continuing") and notices[-1] == "Answering on 3 CPU workers."
    assert read_lines(out) == read_lines(alone.out)
