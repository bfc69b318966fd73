#!/usr/bin/env python3
"""Prints the tables of docs/replay.md that compare policies and fleets."""

import argparse
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from rig import results, tools
from rig.stage import run_main

AGENTS = [
    "--profile moe --users 96",
    "--profile moe --users 96 --no-reports",
    "--profile moe --users 96 --gateways 2",
    "--profile moe --users 96 --slowdown 0.1",
    "--profile moe --users 192",
    "--profile dense --users 40",
    "--profile reference --users 128",
    "--profile qwen-32b-b300 --replicas 4 --users 64",
    "--profile deepseek-v4-b300 --replicas 2 --cache-tokens 1500000 --users 48",
]
CONVERSATIONS = [
    "--rate 16",
    "--rate 16 --no-reports",
    "--rate 16 --gateways 2",
    "--rate 13 --no-stream",
    "--rate 9 --slow 4",
    "--rate 2.6 --slowdown 5 --cache-tokens 250000",
    "--rate 6 --requests 300 --flood 240",
]
SPLITS = [
    "--workload unique --rate 55 --tpot-ms 15",
    "--trace TRACE --rate 9 --tpot-ms 20",
    "--workload unique --rate 80",
    "--trace TRACE --rate 16",
]
PREFILL_REPLICAS = (4, 5, 6, 7)


class Tables:
    def __init__(self, args: argparse.Namespace) -> None:
        self.hopwise = tools.hopwise(args.hopwise)
        self.files = {"TRACE": args.trace, "SESSIONS": args.sessions}

    def replay(self, flags: str, policies: str) -> list[Any]:
        """One result for each policy."""
        words = [str(self.files.get(word, word)) for word in flags.split()]
        printed = tools.replay(self.hopwise, [*words, "--policy", policies, "--json"])
        return [json.loads(line) for line in printed.splitlines()]

    def agents(self, flags: str) -> list[str]:
        scores = [
            row["agents"] for row in self.replay(f"--sessions SESSIONS {flags}", "hopwise,sticky,lmetric")
        ]
        own, *others = (
            f"{each['on_time_per_minute']:.0f} ({each['turns_per_minute']:.0f})" for each in scores
        )
        return [own, f"{scores[0]['longest_wait']:.0f} s", *others]

    def conversations(self, flags: str) -> list[str]:
        own, other = (row["requests"] for row in self.replay(f"--trace TRACE {flags}", "hopwise,lmetric"))
        shares = [f"{own[key]:.1%}" for key in ("on_time", "tokens_on_time", "served_on_time")]
        return [*shares, f"{own['prediction_error']:.0%}", f"{other['on_time']:.1%}"]

    def splits(self, flags: str) -> list[str]:
        fleets = [flags, *(f"{flags} --prefill {count}" for count in PREFILL_REPLICAS)]
        return [f"{self.replay(fleet, 'hopwise')[0]['requests']['on_time']:.1%}" for fleet in fleets]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", type=Path, required=True, help="a trace in Mooncake's format")
    parser.add_argument("--sessions", type=Path, required=True, help="recorded agent sessions")
    parser.add_argument("--hopwise", type=Path, help="the binary; default: a release build of this checkout")
    tables = Tables(parser.parse_args())
    shares = [
        "On time",
        "By prompt tokens",
        "Of those served",
        "Median prediction error",
        "`lmetric`, on time",
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for headings, cases, cells in [
            (["hopwise", "Its longest wait", "`sticky`", "`lmetric`"], AGENTS, tables.agents),
            (shares, CONVERSATIONS, tables.conversations),
            (["Mixed", *(f"{count} prefill" for count in PREFILL_REPLICAS)], SPLITS, tables.splits),
        ]:
            rows = [[f"`{flags}`", *row] for flags, row in zip(cases, pool.map(cells, cases), strict=True)]
            print(results.table([["Flags", *headings], *rows]), end="\n\n", flush=True)
    return 0


if __name__ == "__main__":
    run_main(main)
