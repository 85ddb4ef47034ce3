import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "tickets"


def test_the_committed_rows_are_what_the_generator_writes(tmp_path):
    subprocess.run([sys.executable, EXAMPLE / "generate.py", tmp_path], check=True)
    for name in ("train.jsonl", "eval.jsonl", "pairs.jsonl", "text.jsonl"):
        assert (tmp_path / name).read_bytes() == (EXAMPLE / name).read_bytes()


def test_no_evaluation_row_is_trained_on():
    train, evaluation = (
        set((EXAMPLE / name).read_text().splitlines()) for name in ("train.jsonl", "eval.jsonl")
    )
    assert (len(train), len(evaluation), len(train | evaluation)) == (400, 32, 432)
