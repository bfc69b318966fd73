"""The table: a line for each cell, with B's worst figures over the seeds."""

from collections import Counter

from rig import results
from rig.results import Row

from .tenant import SHARED_SECONDS

# B's clock must be good to a small part of its targets. The others only have to keep their load up.
MOST_LAG_MS = {"a": 500, "b": 100, "c": 500}
MOST_BUSY = 0.8
HEADING = "Cell|Passed|B on time|B's errors|First token p95|Pace p95|Also|A's tokens/s|A's requests"
NOTE = f"* A generator fell behind, or the machine was over {MOST_BUSY:.0%} busy. Use fewer --jobs."


def is_doubtful(run: Row) -> bool:
    is_behind = any(run[side]["lag_ms"] > most for side, most in MOST_LAG_MS.items() if side in run)
    return is_behind or run["busy"] > MOST_BUSY


def table(runs: list[Row]) -> str:
    names = dict.fromkeys(run["cell"] for run in runs)
    lines = [_line(name, [run for run in runs if run["cell"] == name]) for name in names]
    text = results.table([HEADING.split("|"), *lines])
    return f"{text}\n\n{NOTE}" if any(map(is_doubtful, runs)) else text


def _line(name: str, runs: list[Row]) -> list[str]:
    shown = min(runs, key=lambda run: sum(check["passed"] for check in run["also"]))
    also = [check["seen"] for check in shown["also"]]
    if not all(run["gateway"]["alive"] for run in runs):
        also.append("gateway died")
    outcomes = sum((Counter(run["a"]["outcomes"]) for run in runs), Counter[str]())
    return [
        f"{name} *" if any(map(is_doubtful, runs)) else name,
        f"{sum(run['passed'] for run in runs)} of {len(runs)}",
        f"{min(run['b']['on_time'] for run in runs):.1%}",
        str(sum(sum(run["b"]["errors"].values()) for run in runs)),
        _worst_ms(runs, "ttft_p95_ms"),
        _worst_ms(runs, "tpot_p95_ms"),
        ", ".join(also),
        f"{sum(run['a']['tokens'] for run in runs) / len(runs) / SHARED_SECONDS:,.0f}",
        _tally(outcomes),
    ]


def _worst_ms(runs: list[Row], figure: str) -> str:
    values = [run["b"][figure] for run in runs if run["b"][figure] is not None]
    return f"{max(values):,.0f} ms" if values else ""


def _tally(outcomes: Counter[str]) -> str:
    served, unfinished = outcomes["served"], outcomes["unfinished"]
    counts = {"served": served, "failed": outcomes.total() - served - unfinished, "open": unfinished}
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
