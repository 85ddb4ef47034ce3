"""Draws the README's picture: an undisturbed run's loss and a disturbed one's, with their workers below.

    python -m benchmarks.goodput --model 135m --minutes 8 --calm-minutes 2 --storage FOLDER
    python -m benchmarks.promise FOLDER docs/promise.png

It shows each step that both runs took, without smoothing.
"""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
from PIL import Image

CALM = {"color": "#a9cdf2", "linewidth": 7, "solid_capstyle": "round", "label": "undisturbed"}
DISTURBED = {"color": "#12305e", "linewidth": 1.4, "label": "killed and resized"}
FAULT_COLOUR = "#c2410c"
LABELS = {  # by words of the event's cause
    "killed": "worker killed",
    "was lost": "node lost",
    "did not respond": "worker frozen",
    "drained": "node drained",
    "room for": "node added",
}


def lines(path):
    """A run that was killed may have left half of its last line."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


def restarts(events):
    """A label for each step after which the workers were replaced."""
    causes = {one["step"]: one["cause"] for one in events if one["event"] in ("recovered", "resize")}
    return {
        step: next((label for words, label in LABELS.items() if words in cause), "restart")
        for step, cause in causes.items()
    }


def draw(calm, disturbed, marks):
    figure, (losses, workers) = plt.subplots(
        2, sharex=True, figsize=(8, 3.9), height_ratios=(4, 1), layout="constrained", dpi=160
    )
    last = min(len(calm), len(disturbed))
    for steps, style in ((calm[:last], CALM), (disturbed[:last], DISTURBED)):
        numbers = [step["step"] for step in steps]
        losses.plot(numbers, [step["loss"] for step in steps], **style)
        workers.step(numbers, [step["workers"] for step in steps], where="mid", **style)
    for step, label in marks.items():
        if step < last:
            for axes in (losses, workers):
                axes.axvline(step + 0.5, color=FAULT_COLOUR, linewidth=1, linestyle=":")
            # A node is added a few steps after one was lost, so its label goes on the other side.
            side, place = "left" if label == "node added" else "right", losses.get_xaxis_transform()
            losses.text(step + 0.5, 0.94, f" {label} ", color=FAULT_COLOUR, ha=side, transform=place)
    losses.set(ylabel="loss (log scale)", yscale="log", xlim=(0, last + 1))
    losses.set_ylim(top=2 * max(step["loss"] for step in calm))
    losses.yaxis.set_major_formatter("{x:g}")
    losses.legend(loc="lower left", edgecolor="none", framealpha=1)
    workers.set(xlabel="step", ylabel="workers", yticks=(1, 2), ylim=(0.6, 2.4))
    for axes in (losses, workers):
        axes.spines[["top", "right"]].set_visible(False)
    figure.align_ylabels()
    figure.get_layout_engine().set(w_pad=0.12, h_pad=0.08)
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("storage", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    calm, disturbed = (lines(options.storage / name / "metrics.jsonl") for name in ("calm", "disturbed"))
    marks = restarts(lines(options.storage / "disturbed" / "events.jsonl"))
    draw(calm, disturbed, marks).savefig(options.picture, facecolor="white")  # legible on a dark page too
    Image.open(options.picture).convert("RGB").quantize(64).save(options.picture, optimize=True)


if __name__ == "__main__":
    main()
