#!/usr/bin/env python3
"""Injects each cause of slowness alone, and checks hopwise's verdict and its measurement of the delay.

It runs in network namespaces of its own, which go when it does. It needs Linux and
`apt install iproute2 nginx-light vde-switch vde-wirefilter`.
"""

import argparse
import os
import signal
import subprocess
import sys
from pathlib import Path

from faults_cases import CASES, Case
from faults_scene import Scene, tool
from rig import results, tools
from rig.stage import RigError, Stage, run_main

INSIDE = "HOPWISE_FAULTS_NAMESPACE"
CASE_SECONDS = 90
TOLERANCE = 0.1
ENGINES = {"reporting": True, "silent": False}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of: {', '.join(CASES)}; default: all")
    parser.add_argument(
        "--engines",
        nargs="+",
        choices=ENGINES,
        default=list(ENGINES),
        help="whether they report their own times",
    )
    parser.add_argument("--hopwise", type=Path, help="the binary to test; default: a release build")
    parser.add_argument("--out", type=Path, default=results.FOLDER / "faults.json")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    hopwise = tools.hopwise(args.hopwise)
    isolate(hopwise)

    rows = [
        run(name, CASES[name], hopwise, engine) for engine in args.engines for name in args.cases or CASES
    ]
    results.save(args.out, "faults", rows)
    for engine in args.engines:
        heading = ["Fault", "Verdict", "Judged", "Entry", "Injected ms", "Measured ms", "Error"]
        print(f"\nWith {engine} engines:\n")
        print(results.table([heading, *(cells(row) for row in rows if row["engine"] == engine)]))
    # An estimate is held to nothing but being marked as one.
    misses = [
        row
        for row in rows
        if row["error"] is not None and abs(row["error"]) > TOLERANCE and not row["estimate"]
    ]
    return int(bool(misses) or any(row["judged"] in ("missed", "wrong") for row in rows))


def isolate(hopwise: Path) -> None:
    """Starts this script again in a new network namespace, unless that is where it is."""
    if os.environ.get(INSIDE) != str(os.getpid()):
        unshare = [tool("unshare"), "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
        command = [*unshare, sys.executable, *sys.argv, "--hopwise", str(hopwise)]
        os.execve(command[0], command, os.environ | {INSIDE: str(os.getpid())})
    subprocess.run([tool("ip"), "link", "set", "lo", "up"], check=True)


def run(name: str, case: Case, hopwise: Path, engine: str) -> results.Row:
    def give_up(*_: object) -> None:
        raise RigError(f"{name} took over {CASE_SECONDS} s")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(CASE_SECONDS)
    with Stage() as stage:
        injected, request = case.inject(Scene(stage, hopwise, ENGINES[engine]))
    signal.alarm(0)
    verdict = request["verdict"]
    print(f"{name}, {engine}: {verdict['sentence']}", file=sys.stderr)
    # The waterfall's parts come last, so that they win over entries of the same name.
    found = {each["name"]: each for each in request["timing"] + request["waterfall"]}.get(case.entry, {})
    return {
        "case": name,
        "engine": engine,
        "verdict": verdict,
        "judged": judge(case.cause, verdict["causes"], verdict["certain"]),
        "entry": case.entry,
        "injected_ms": injected,
        "measured_ms": found.get("ms"),
        "estimate": found.get("estimate", not found) and not ENGINES[engine],
        "error": found.get("ms", 0) / injected - 1 if injected else None,
    }


def judge(cause: str | None, named: list[str], certain: bool) -> str:
    if named == ([cause] if cause else []):
        return "right"
    if cause in named:
        return "among those named"
    return "wrong" if named and certain else "missed"


def cells(row: results.Row) -> list[str]:
    verdict, measured = row["verdict"], row["measured_ms"]
    named = (", " if verdict["certain"] else " or ").join(verdict["causes"]) or "nothing"
    figures = ["-", "-", "-"]
    if row["injected_ms"]:
        figures[0] = f"{row['injected_ms']:.0f}"
    if row["injected_ms"] and measured is not None:
        figures[1:] = [f"{'~' if row['estimate'] else ''}{measured:.0f}", f"{row['error']:+.1%}"]
    return [row["case"], named, row["judged"], row["entry"] or "-", *figures]


if __name__ == "__main__":
    run_main(main)
