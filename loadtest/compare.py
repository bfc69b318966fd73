#!/usr/bin/env python3
"""Runs hopwise and its peers, each on a fresh simulated fleet, and reports how much was on time."""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

from rig import gateways, report, results, scenario, tools
from rig.results import Row
from rig.run import Inputs, Run
from rig.scenario import Scenario
from rig.stage import RigError, run_main

MOST_AT_ONCE = 16
SHARE = "run side by side up to this many requests a real second (smg counts double, vllm-router 6 times)"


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
    add("--sessions", type=Path, help="recorded sessions, for the agent scenarios; default: built-in ones")
    add("--hopwise", type=Path, help="the binary; default: a release build of this checkout")
    add("--gateways", nargs="+", choices=gateways.COMMANDS, help="default: the scenario's")
    add("--rates", nargs="+", type=float, help="requests a second; default: the scenario's")
    add("--users", nargs="+", type=tools.count, help="numbers of agents; default: the scenario's")
    add(
        "--duration", type=tools.count, help="simulated seconds that agents play for; default: the scenario's"
    )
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
    chosen = [overridden(known[name], args) for name in names]
    stored: dict[str, list[Row]] = {name: [] for name in names}
    for name in names:
        path = args.out / f"{name}.json"
        if args.report or (args.add and path.exists()):
            stored[name] = results.load(path, "comparison")
    failures = 0 if args.report else run_all(chosen, args, stored)
    for each in chosen:
        if stored[each.name]:
            report.write(each, stored[each.name], args.out)
    return 1 if failures else 0


def overridden(each: Scenario, args: argparse.Namespace) -> Scenario:
    keys = ("gateways", "speed", *(("users", "duration") if each.users else ("rates",)))
    return replace(each, **{key: value for key in keys if (value := getattr(args, key))})


def run_all(chosen: list[Scenario], args: argparse.Namespace, stored: dict[str, list[Row]]) -> int:
    """Adds each run to `stored` and to its file. Returns how many could not be made."""
    trace = args.trace.resolve() if args.trace else None
    if any(each.needs_trace for each in chosen) and not (trace and trace.is_file()):
        raise RigError("give --trace a trace file; loadtest/README.md says where to get one")
    sessions = args.sessions.resolve() if args.sessions else None
    if sessions and not sessions.exists():
        raise RigError(f"{args.sessions} does not exist")
    inputs = Inputs(tools.hopwise(args.hopwise), trace, sessions)
    for each in chosen:
        gateways.prepare(each.gateways)
        if each.generator == "aiperf":
            tools.program("aiperf")
    runs = [
        Run(each, gateway, settings, load, last_seed(stored[each.name], gateway, settings, load) + repeat)
        for each in chosen
        for repeat in range(1, args.repeats + 1)
        for load in each.loads
        for gateway in each.gateways
        for settings in each.settings_at(gateway, load)
    ]
    failures, start = 0, time.monotonic()
    with ThreadPoolExecutor(MOST_AT_ONCE) as pool:
        finished = side_by_side(runs, args.share, lambda run: pool.submit(run.measure, inputs))
        for done, (run, future) in enumerate(finished, 1):
            try:
                row = future.result()
            except RigError as error:
                failures, outcome = failures + 1, f"error: {error}"
            else:
                stored[run.scenario.name].append(row)
                results.save(args.out / f"{run.scenario.name}.json", "comparison", stored[run.scenario.name])
                outcome = report.outcome(row)
            print(f"[{done}/{len(runs)}, {time.monotonic() - start:.0f} s] {run}: {outcome}", file=sys.stderr)
    return failures


def last_seed(rows: list[Row], gateway: str, settings: Row, load: float) -> int:
    """An added run goes on from here, so that it repeats no stored one."""
    alike = (row for row in rows if (row["gateway"], row["settings"]) == (gateway, settings))
    same = (row for row in alike if row.get("users", row.get("rate")) == load)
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


if __name__ == "__main__":
    run_main(main)
