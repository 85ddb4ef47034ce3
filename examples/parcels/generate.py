"""Draw parcels' labels, and write rows that say where each goes: python generate.py [FOLDER]"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

# No model can know where a colour goes, and only the picture tells the colour.
LABELS = {
    "Red": ((210, 35, 35), "Oslo"),
    "Green": ((35, 160, 60), "Lima"),
    "Blue": ((35, 70, 210), "Cairo"),
    "Yellow": ((235, 215, 35), "Perth"),
}
QUESTION = "What colour is the label, and where does it go?"
TRAIN_ROWS, EVAL_ROWS, SIDE = 128, 20, 256


def picture(colour: tuple[int, int, int], draw: random.Random) -> Image.Image:
    """A label of any shape, size, place and shade, on grey."""
    image = Image.new("RGB", (SIDE, SIDE), (draw.randint(170, 245),) * 3)
    radius, shade = draw.randint(50, 100), tuple(part + draw.randint(-20, 20) for part in colour)
    centre = [draw.randint(radius, SIDE - radius) for _ in "xy"]
    ImageDraw.Draw(image).regular_polygon(
        (*centre, radius), draw.choice([3, 4, 6, 40]), rotation=draw.randrange(360), fill=shade
    )
    return image


def rows(folder: Path, name: str, count: int, draw: random.Random) -> list[dict]:
    made = []
    for number in range(count):
        word, (colour, city) = list(LABELS.items())[number % len(LABELS)]
        picture(colour, draw).save(folder / (path := f"images/{name}-{number}.png"))
        made.append({"image": path, "prompt": QUESTION, "completion": f"{word}: {city}"})
    return made


def main(folder: Path) -> None:
    (folder / "images").mkdir(parents=True, exist_ok=True)
    draw = random.Random(0)
    train, held_out = rows(folder, "train", TRAIN_ROWS, draw), rows(folder, "eval", EVAL_ROWS, draw)
    others = draw.sample(held_out, len(held_out))
    shuffled = [row | {"image": other["image"]} for row, other in zip(held_out, others, strict=True)]
    for name, own in {"train": train, "eval": held_out, "shuffled": shuffled}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "parcels"))
