#!/usr/bin/env python3
"""Switches each mechanism of the scheduler off in `hopwise replay`, and reports what that costs."""

import argparse
import json
import os
import re
import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from rig import results, tools
from rig.stage import run_main

# TRACE and SESSIONS stand for the recorded traffic. A case that needs a file is left out without it.
CASES = {
    "trace": "TRACE --rate 20",
    "no deadlines": "TRACE --rate 13 --no-deadlines",
    "no deadlines, overload": "TRACE --rate 16 --no-deadlines",
    "not streamed": "TRACE --rate 13 --no-stream",
    "no reports": "TRACE --rate 16 --no-reports",
    "two gateways": "TRACE --rate 20 --gateways 2",
    "mixed fleet": "TRACE --rate 9 --slow 4",
    "flood": "TRACE --rate 6 --requests 300 --flood 240",
    "dense ranks": "TRACE --rate 7 --profile dense --replicas 2 --ranks 4",
    "prefill first": "TRACE --rate 8 --profile moe --prefill-first --chunk-tokens 16384",
    "odd engine": "TRACE --rate 8 --profile deepseek-v4-b300 --replicas 4 --varied-tokens --hold-back runs",
    "few sequences": "TRACE --rate 8 --max-sequences 6",
    "chat": "--workload chat --rate 240 --requests 5000",
    "tools": "--workload agent --rate 85",
    "rag": "--workload rag --rate 90",
    "tight pace": "--workload unique --rate 55 --tpot-ms 15",
    "agents": "SESSIONS --users 96 --profile moe",
    "chat beside agents": "SESSIONS --users 96 --profile moe --rate 10 --own-tenant",
    "agents, host tier": "SESSIONS --users 160 --profile moe --host-tokens 2100000",
    "agents, dense": "SESSIONS --users 32 --profile dense --cached-counts absent",
}


@dataclass(frozen=True)
class Figure:
    """One measure of one case, in points: a share in percent, or turns on time a minute."""

    case: str
    measure: str


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("mechanisms", nargs="*", help="as in `hopwise replay --without`; default: each in turn")
    add("--trace", type=Path, help="a trace in Mooncake's format")
    add("--sessions", type=Path, help="recorded agent sessions; default: the built-in ones")
    add("--hopwise", type=Path, help="the binary; default: a release build of this checkout")
    add("--seeds", type=tools.count, default=2, help="runs of each case; default 2")
    add("--all", action="store_true", help="show every figure, not only the extremes")
    return parser.parse_args()


def main() -> int:
    args = arguments()
    hopwise = tools.hopwise(args.hopwise)
    files = {"TRACE": ["--trace", args.trace], "SESSIONS": ["--sessions", args.sessions] if args.sessions else []}
    cases = {
        name: [str(part) for word in flags.split() for part in files.get(word, [word])]
        for name, flags in CASES.items()
        if args.trace or "TRACE" not in flags
    }
    whole = measure(hopwise, cases, args.seeds, [])
    print(results.table([["Case", "Measure", "Simulated"], *([f.case, f.measure, f"{whole[f]:.1f}"] for f in whole)]))
    print("\n| Without | Largest loss | Largest gain |\n|---|---|---|")
    for mechanism in args.mechanisms or mechanisms(hopwise):
        figures = measure(hopwise, cases, args.seeds, ["--without", mechanism])
        changes = sorted((figures[figure] - whole[figure], figure.case, figure.measure) for figure in whole)
        shown = changes if args.all else [changes[0], changes[-1]]
        cells = [f"{change:+.1f} ({case}, {name})" for change, case, name in shown]
        print(f"| `{mechanism}` | {' | '.join(cells)} |", flush=True)
    return 0


def mechanisms(hopwise: Path) -> list[str]:
    text = tools.replay(hopwise, ["--help"])
    listed = text.split("--without", 1)[1].split("\n      --", 1)[0]
    return re.findall(r"^\s+- ([a-z-]+):", listed, re.MULTILINE)


def measure(hopwise: Path, cases: dict[str, list[str]], seeds: int, flags: list[str]) -> dict[Figure, float]:
    """The mean over the seeds of each figure."""
    runs = [(case, seed) for case in cases for seed in range(1, seeds + 1)]
    commands = [[*cases[case], *flags, "--policy", "hopwise", "--json", "--seed", str(seed)] for case, seed in runs]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        rows = [json.loads(line) for line in pool.map(lambda command: tools.replay(hopwise, command), commands)]
    values: dict[Figure, list[float]] = {}
    for (case, _), row in zip(runs, rows, strict=True):
        points = {"turns": row["agents"]["on_time_per_minute"]} if row["agents"] else {}
        if row["requests"]:
            points |= {"requests": 100 * row["requests"]["on_time"], "tokens": 100 * row["requests"]["tokens_on_time"]}
        for name, value in points.items():
            values.setdefault(Figure(case, name), []).append(value)
    return {figure: statistics.mean(each) for figure, each in values.items()}


if __name__ == "__main__":
    run_main(main)
