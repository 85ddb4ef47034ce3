"""The throughput benchmark's records as Markdown."""

import statistics
from typing import Any

Record = dict[str, Any]
PEERS = ("trainer", "trl")


def summary(records: list[Record]) -> str:
    """`records` are the lines of `--json`, so a run that was cut short has a table too."""
    run = next(record for record in records if record["kind"] == "run")
    machine, sizes = run["machine"], run["sizes"]
    limit = machine["peak_flops"] / run["flops_per_token"]
    rounds = {
        name: [one for one in records if one["kind"] == "round" and one["contender"] == name]
        for name in run["contenders"]
    }
    measured = {name: [one for one in some if "error" not in one] for name, some in rounds.items()}
    speeds = {name: _median(some, "tokens_per_s") for name, some in measured.items() if some}
    best_peer = max((speeds[name] for name in PEERS if name in speeds), default=None)
    lines = [
        f"Case `{run['case']}` on {machine['name']}, {machine['precision']}; "
        + ", ".join(f"{name} {version}" for name, version in machine["versions"].items()),
        f"Rounds: {sizes['rounds']}. Timed steps in each: {sizes['steps']}, of batch {sizes['batch_size']}, "
        f"{run['tokens']:,} tokens in all." + "".join(f" `{one}`" for one in run["overrides"]),
        "",
        "| Contender | Setting | Tokens/s | Min-max | Against the best peer | Share of the limit "
        "| Peak memory, GiB | To the first step, s | Last loss |",
        "|" + " --- |" * 9,
    ]
    for name, some in measured.items():
        if not some:
            lines.append(f"| {name} | {'absent' if name in run['absent'] else 'no result'} |" + " |" * 7)
            continue
        each, failed = [one["tokens_per_s"] for one in some], len(rounds[name]) - len(some)
        cells = [
            name + (f" ({failed} of its rounds failed)" if failed else ""),
            some[-1]["setting"],
            f"{speeds[name]:,.1f}",
            f"{min(each):,.1f}-{max(each):,.1f}",
            f"{speeds[name] / best_peer:.2f}" if best_peer else "",
            f"{speeds[name] / limit:.0%}",
            f"{max(one['peak_memory_bytes'] for one in some) / 2**30:.2f}",
            f"{_median(some, 'startup_s'):.1f}",
            f"{some[-1]['losses'][-1]:.4f}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    lines += [
        "",
        f"The limit is {limit:,.0f} tokens/s: a matrix-multiply peak of {machine['peak_flops'] / 1e9:,.0f} "
        f"GFLOP/s, over {run['flops_per_token'] / 1e9:.3g} GFLOP a token.",
    ]
    if "rayft" in speeds and "rayft-bare" in speeds:
        cost = speeds["rayft-bare"] / speeds["rayft"] - 1
        lines.append(f"A step of the public command takes {cost:+.1%} against the bare engine's.")
    if others := [one for one in measured.get("rayft", []) if one["cores_for_others"] is not None]:
        lines.append(
            f"Beside its worker, its processes use {_median(others, 'cores_for_others'):.1%} of a core."
        )
    return "\n".join(lines)


def _median(records: list[Record], key: str) -> float:
    return float(statistics.median(record[key] for record in records))
