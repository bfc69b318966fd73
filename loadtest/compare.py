#!/usr/bin/env python3
"""Runs hopwise and its peers, each on a fresh simulated fleet, and reports the share of requests on time."""

import argparse
import json
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

from rig import gateways, plot, results, scenario, tools
from rig.results import Row
from rig.scenario import Run, Scenario
from rig.stage import RigError, run_main

MOST_AT_ONCE = 16
# Short of CPU, a costly gateway does far worse than it would on a machine of its own.
TOO_BUSY = 0.8
SHARE = "run side by side up to this many requests a real second (smg counts double, vllm-router 6 times)"
PANELS = {"Requests on time": "on_time", "Prompt tokens on time": "tokens_on_time"}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "scenarios",
        nargs="*",
        default=["trace"],
        help="names from the scenario file, or `all`; default: trace",
    )
    add("--trace", type=Path, help="a trace in Mooncake's format, for the scenarios that replay one")
    add("--hopwise", type=Path, help="the binary; default: a release build of this checkout")
    add("--gateways", nargs="+", choices=gateways.COMMANDS, help="default: the scenario's")
    add("--rates", nargs="+", type=float, help="requests a second; default: the scenario's")
    add("--speed", type=float, help="simulated seconds in a real one; default: the scenario's")
    add("--repeats", type=tools.count, default=1, help="tables give their median and range; default 1")
    add("--share", type=float, default=0, metavar="RATE", help=SHARE)
    add("--file", type=Path, default=Path(__file__).with_name("scenarios.toml"), help="the scenario file")
    add("--out", type=Path, default=results.FOLDER, help="the folder for SCENARIO.json and SCENARIO.svg")
    add("--add", action="store_true", help="add to the runs stored there, instead of replacing them")
    add("--report", action="store_true", help="run nothing, and report the runs stored there")
    return parser.parse_args()


def main() -> int:
    args = arguments()
    known = scenario.read(args.file)
    names = list(known) if args.scenarios == ["all"] else args.scenarios
    if unknown := [name for name in names if name not in known]:
        raise RigError(f"there is no scenario {unknown[0]}; there are {', '.join(known)}")
    overrides = {key: value for key in ("gateways", "rates", "speed") if (value := getattr(args, key))}
    chosen = [replace(known[name], **overrides) for name in names]
    stored: dict[str, list[Row]] = {name: [] for name in names}
    for name in names:
        path = args.out / f"{name}.json"
        if args.report or (args.add and path.exists()):
            stored[name] = results.load(path, "comparison")
    failures = 0 if args.report else run_all(chosen, args, stored)
    for each in chosen:
        if stored[each.name]:
            report(each, stored[each.name], args.out)
    return 1 if failures else 0


def run_all(chosen: list[Scenario], args: argparse.Namespace, stored: dict[str, list[Row]]) -> int:
    """Adds each run to `stored` and to its file. Returns how many could not be made."""
    trace = args.trace.resolve() if args.trace else None
    if any(each.workload == "trace" for each in chosen) and not (trace and trace.is_file()):
        raise RigError("give --trace a trace file; loadtest/README.md says where to get one")
    hopwise = tools.hopwise(args.hopwise)
    for each in chosen:
        gateways.prepare(each.gateways)
        if each.generator == "aiperf":
            tools.program("aiperf")
    runs = [
        Run(each, gateway, settings, rate, last_seed(stored[each.name], gateway, settings, rate) + repeat)
        for each in chosen
        for repeat in range(1, args.repeats + 1)
        for rate in each.rates
        for gateway in each.gateways
        for settings in each.settings_at(gateway, rate)
    ]
    failures, start = 0, time.monotonic()
    with ThreadPoolExecutor(MOST_AT_ONCE) as pool:
        finished = side_by_side(runs, args.share, lambda run: pool.submit(run.measure, hopwise, trace))
        for done, (run, future) in enumerate(finished, 1):
            try:
                row = future.result()
            except RigError as error:
                failures, outcome = failures + 1, f"error: {error}"
            else:
                stored[run.scenario.name].append(row)
                results.save(args.out / f"{run.scenario.name}.json", "comparison", stored[run.scenario.name])
                outcome = f"{row['metrics']['on_time']:.1%} on time{doubt([row])}"
            print(f"[{done}/{len(runs)}, {time.monotonic() - start:.0f} s] {run}: {outcome}", file=sys.stderr)
    return failures


def last_seed(rows: list[Row], gateway: str, settings: Row, rate: float) -> int:
    """An added run goes on from here, so that it repeats no stored one."""
    same = (
        row for row in rows if (row["gateway"], row["settings"], row["rate"]) == (gateway, settings, rate)
    )
    return max((int(row["seed"]) for row in same), default=0)


def side_by_side(
    runs: list[Run], share: float, start: Callable[[Run], Future[Row]]
) -> Iterator[tuple[Run, Future[Row]]]:
    """Starts the runs in order, as the machine has room for them, and gives each as it ends."""
    waiting, going = list(runs), dict[Future[Row], Run]()
    while waiting or going:
        if waiting and (not going or sum(run.weight for run in [waiting[0], *going.values()]) <= share):
            going[start(waiting[0])] = waiting[0]
            del waiting[0]
        else:
            for future in wait(going, return_when=FIRST_COMPLETED).done:
                yield going.pop(future), future


def best(rows: list[Row]) -> dict[str, dict[float, list[Row]]]:
    """For each gateway and rate, the runs with the settings that had the most requests on time."""
    groups: dict[tuple[str, float], dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in sorted(rows, key=lambda row: (list(gateways.COMMANDS).index(row["gateway"]), row["rate"])):
        groups[row["gateway"], row["rate"]][json.dumps(row["settings"])].append(row)
    found: dict[str, dict[float, list[Row]]] = defaultdict(dict)
    for (gateway, rate), tried in groups.items():
        found[gateway][rate] = max(
            tried.values(), key=lambda runs: statistics.median(values(runs, "on_time"))
        )
    return found


def report(each: Scenario, rows: list[Row], folder: Path) -> None:
    found, rates = best(rows), sorted({row["rate"] for row in rows})

    def cell(runs: list[Row], key: str) -> str:
        shares = values(runs, key)
        spread = f" ({min(shares):.1%} to {max(shares):.1%})" if len(shares) > 1 else ""
        return f"{statistics.median(shares):.1%}{spread}{doubt(runs)}" if shares else ""

    def line(at: dict[float, list[Row]], key: str) -> list[tuple[float, float]]:
        return [
            (rate, statistics.median(shares)) for rate, runs in at.items() if (shares := values(runs, key))
        ]

    print(f"\n{each.about} (simulated)")
    for heading, key in PANELS.items():
        lines = [[name, *(cell(at.get(rate, []), key) for rate in rates)] for name, at in found.items()]
        if values(rows, key):
            print("\n" + results.table([[heading, *(f"{rate:g}/s" for rate in rates)], *lines]))
    panels = {heading: {name: line(at, key) for name, at in found.items()} for heading, key in PANELS.items()}
    (folder / f"{each.name}.svg").write_text(plot.draw(f"{each.about} (simulated)", panels))


def values(runs: list[Row], key: str) -> list[float]:
    return [run["metrics"][key] for run in runs if key in run["metrics"]]


def doubt(runs: list[Row]) -> str:
    if not all(run.get("kept_schedule", True) for run in runs):
        return " (generator fell behind)"
    return " (machine too busy)" if any(run["machine_busy"] > TOO_BUSY for run in runs) else ""


if __name__ == "__main__":
    run_main(main)
