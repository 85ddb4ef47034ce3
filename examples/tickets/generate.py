"""Write train.jsonl and eval.jsonl: made-up support tickets, each answered by one line of JSON."""

import json
import random
import sys
from pathlib import Path

ROWS = {"train.jsonl": 400, "eval.jsonl": 32}
SYSTEM = "File the ticket as JSON."
# No product is in both files, so a model must read the held-out tickets and cannot recall them.
PRODUCTS = {
    "train.jsonl": "kettle router monitor printer blender camera keyboard lamp tablet heater speaker toaster "
    "charger drill watch laptop microwave scanner fan phone earbuds scales trainers curtains",
    "eval.jsonl": "projector mixer webcam radio console vacuum shaver binoculars",
}
COMPLAINTS = {
    "billing": [
        "I was charged twice for the {}.",
        "The invoice for my {} shows the wrong price.",
        "You billed me too much for a {}.",
        "My discount is missing from the bill for the {}.",
        "Why is there an extra fee on my {} invoice?",
        "My card was debited again for the {}.",
        "The receipt for the {} has the wrong tax on it.",
        "I paid more for the {} than the listed price.",
    ],
    "shipping": [
        "My {} still has not arrived.",
        "The {} was delivered to the wrong address.",
        "Tracking for my {} has not moved in a week.",
        "Where is the {} I ordered?",
        "The courier seems to have lost my {}.",
        "The parcel with my {} is ten days late.",
        "When will you dispatch my {}?",
        "Nobody came to deliver the {}.",
    ],
    "defect": [
        "The {} will not turn on.",
        "My {} stopped working after two days.",
        "The new {} makes a loud buzzing noise.",
        "There is a crack in my {}.",
        "The {} keeps switching itself off.",
        "My {} arrived broken.",
        "The {} came with a big dent.",
        "The {} arrived scratched and does not work.",
    ],
    "return": [
        "I want to send the {} back.",
        "How do I return this {}?",
        "I changed my mind about the {}.",
        "Please email me a return label for the {}.",
        "I no longer need the {}, can you take it back?",
        "The {} arrived, but I would like to return it.",
        "Can I exchange the {} for another colour?",
        "I ordered the {} by mistake and want to give it back.",
    ],
}
URGENCY = {
    "high": ["This is urgent!", "I need this sorted today.", "Please help right away.", "It cannot wait."],
    "normal": ["", "Thanks.", "Please let me know.", "Can you help?"],
    "low": ["No rush.", "Whenever you have time.", "Next month is fine.", "Take your time."],
}
GREETINGS = ["", "", "Hi,", "Hello.", "Good morning.", "Dear support,"]
ORDER_MENTIONS = ["Order {}.", "My order number is {}.", "This is about order #{}.", "(order {})"]


def ticket(rng: random.Random, products: list[str], order: int) -> dict:
    category, priority = rng.choice(list(COMPLAINTS)), rng.choice(list(URGENCY))
    product, has_order = rng.choice(products), rng.random() < 0.85
    body = [
        rng.choice(COMPLAINTS[category]).format(product),
        rng.choice(ORDER_MENTIONS).format(order) * has_order,
    ]
    rng.shuffle(body)
    text = " ".join(filter(None, [rng.choice(GREETINGS), *body, rng.choice(URGENCY[priority])]))
    answer = {
        "category": category,
        "priority": priority,
        "product": product,
        "order": order if has_order else None,
    }
    turns = {"system": SYSTEM, "user": text, "assistant": json.dumps(answer)}
    return {"messages": [{"role": role, "content": content} for role, content in turns.items()]}


def in_words(answer: str) -> str:
    """T5's vocabulary has no braces."""
    return ", ".join(f"{key}: {value or 'none'}" for key, value in json.loads(answer).items())


def judged(messages: list[dict], rng: random.Random) -> dict:
    """The right answer, and the same with another category or priority."""
    *prompt, right = messages
    wrong, key = json.loads(right["content"]), rng.choice(["category", "priority"])
    wrong[key] = rng.choice(
        [one for one in (COMPLAINTS if key == "category" else URGENCY) if one != wrong[key]]
    )
    return {"prompt": prompt, "chosen": [right], "rejected": [{**right, "content": json.dumps(wrong)}]}


def main(folder: Path) -> None:
    rng, seen = random.Random(0), set()
    folder.mkdir(parents=True, exist_ok=True)
    for name, count in ROWS.items():
        lines: list[str] = []
        while len(lines) < count:
            line = json.dumps(ticket(rng, PRODUCTS[name].split(), order=rng.randrange(1000, 10000))) + "\n"
            if line not in seen:
                seen.add(line)
                lines.append(line)
        (folder / name).write_text("".join(lines))
    conversations = [
        json.loads(line)["messages"] for line in (folder / "train.jsonl").read_text().splitlines()
    ]
    tickets = [messages[1:] for messages in conversations]
    preferences = [judged(messages, rng) for messages in conversations[:200]]
    pairs = [
        {"prompt": user["content"], "completion": in_words(answer["content"])} for user, answer in tickets
    ]
    texts = [{"text": f"{pair['prompt']}\n{pair['completion']}"} for pair in pairs]
    for name, rows in {"pairs.jsonl": pairs, "text.jsonl": texts, "preferences.jsonl": preferences}.items():
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent)
