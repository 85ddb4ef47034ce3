"""The lists in `docs/reference/models.md`, from the sweep's results."""

import collections
import re
import textwrap
from pathlib import Path

import transformers

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "models.md"
POPULAR = {
    "Llama 2, 3, 3.1, 3.2 and 3.3; SmolLM2": ["llama"],
    "Llama 3.2 Vision": ["mllama"],
    "Llama 4 Scout and Maverick": ["llama4"],
    "Qwen2.5, Qwen3": ["qwen2", "qwen3"],
    "Qwen3-30B-A3B, Qwen3-235B-A22B": ["qwen3_moe"],
    "Qwen3-Next, Qwen3.5": ["qwen3_next", "qwen3_5", "qwen3_5_moe"],
    "Qwen2.5-VL, Qwen3-VL": ["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"],
    "Gemma 2, 3 and 4": ["gemma2", "gemma3_text", "gemma3", "gemma4"],
    "Mistral 7B, Mistral Small 3, Ministral 3": ["mistral", "mistral3", "ministral3"],
    "Mixtral": ["mixtral"],
    "gpt-oss": ["gpt_oss"],
    "DeepSeek-V3 and R1": ["deepseek_v3"],
    "GLM-4, GLM-4.5": ["glm4", "glm4_moe"],
    "Phi-3, Phi-4": ["phi3"],
    "Granite 3 and 4": ["granite", "granitemoehybrid"],
    "OLMo 2 and 3": ["olmo2", "olmo3"],
    "SmolLM3": ["smollm3"],
    "SmolVLM": ["idefics3", "smolvlm"],
    "T5, Flan-T5, BART": ["t5", "bart"],
}


def write_page(results):
    text = PAGE.read_text()
    for mark, content in (("popular", _popular(results)), ("every type", _every_type(results))):
        before, rest = text.split(f"<!-- {mark} -->\n")
        text = f"{before}<!-- {mark} -->\n{content}\n{rest[rest.index('<!-- end -->') :]}"
    PAGE.write_text(text)


def _popular(results):
    lines = ["| Checkpoints | `model_type` | [Path](#paths) | With images |", "| --- | --- | --- | --- |"]
    for name, kinds in POPULAR.items():
        assert all(results[kind]["verdict"] == "right" for kind in kinds), f"{name} must work"
        paths = dict.fromkeys(results[kind]["path"] for kind in kinds)
        seeing = [results[kind]["images"] for kind in kinds if results[kind]["images"]]
        ways = {one.get("path", one["verdict"]) for one in seeing if one["verdict"] != "unbuilt"}
        with_images = " or ".join(sorted(ways)) or "untested" * bool(seeing)
        lines.append(f"| {name} | {_listed(kinds)} | {' or '.join(paths)} | {with_images} |")
    return "\n".join(lines)


def _every_type(results):
    groups = collections.defaultdict(list)
    for kind, result in sorted(results.items()):
        groups[_heading(kind, result)].append(kind)
    counts = collections.Counter(result["verdict"] for result in results.values())
    images = collections.defaultdict(list)
    for kind, result in sorted(results.items()):
        images[result.get("images", {}).get("verdict")].append(kind)
    paragraphs = [
        f"Of {len(results)} types in transformers {transformers.__version__}, {counts['right']} are right "
        f"and {counts['refused']} are refused. The other {counts['unbuilt']} are untested. "
        f"{sum(bool(result.get('has_noise')) for result in results.values())} of those that are right have "
        "dropout or router noise in their default config.",
        f"The {len(images['right'])} marked † are right with images too. {len(images['unbuilt'])} more take "
        "images, but are untested with them. These are refused with images, and train on text: "
        f"{_listed(images['refused'])}.",
        *(
            f"**{heading}** {_listed(groups[heading], images['right'])}"
            for heading in sorted(groups, key=_order)
        ),
    ]
    return "\n\n".join(textwrap.fill(text, 120, break_on_hyphens=False) for text in paragraphs)


def _heading(kind, result):
    if result["verdict"] == "right":
        left_out = any("get no adapters" in notice for notice in result["notices"])
        return f"Right, {result['path']}{', but the routed experts get no adapters' * left_out}:"
    if result["verdict"] == "refused":
        cause = result["cause"].removeprefix("model.name: ").partition(". ")[0].replace(f" {kind} ", " ")
        return f"Refused, since {re.sub(r'its [a-z_.]+ even', 'a tower even', cause)}:"
    return "Untested, since no tiny model could be built that transformers itself trains on text alone:"


def _order(heading):
    return not heading.startswith("Right"), heading


def _listed(kinds, marked=()):
    return ", ".join(f"`{kind}`{'†' * (kind in marked)}" for kind in kinds)
