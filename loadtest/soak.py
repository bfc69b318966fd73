#!/usr/bin/env python3
"""Checks that hopwise survives faults and floods: every request ends clearly, and memory stays bounded.

Everything listens on loopback and stops when this does. docs/guarantees.md describes the cases.
"""

import argparse
import asyncio
import time
from pathlib import Path

from rig import results, tools
from rig.stage import Stage, run_main
from soaking import faults, floods, memory
from soaking.site import Site

CASES = {
    "faults": faults.run,
    "streams": floods.streams,
    "stalled": floods.stalled_readers,
    "drippers": floods.header_drippers,
    "uploads": floods.uploads,
    "memory": memory.mix,
    "burst": memory.burst,
    "connections": floods.connection_limit,
    "descriptors": floods.no_descriptors,
}
# Beyond its planned time, a case that is still running has hung.
PATIENCE_SECONDS = 180


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)} (default: all)")
    parser.add_argument("--seconds", type=tools.count, default=600, help="how long `faults` runs (600)")
    parser.add_argument("--seed", type=int, default=1, help="for the load and the order of the faults (1)")
    parser.add_argument("--hopwise", type=Path, help="the binary (default: a release build of this checkout)")
    parser.add_argument("--out", type=Path, default=results.FOLDER / "soak.json", help="where the results go")
    args = parser.parse_args()
    if unknown := [case for case in args.cases if case not in CASES]:
        parser.error(f"no case is called {unknown[0]}; choose from {', '.join(CASES)}")
    if args.seconds < faults.LEAST_SECONDS:
        parser.error(f"--seconds must be at least {faults.LEAST_SECONDS}, for each fault to happen once")

    hopwise = tools.hopwise(args.hopwise)
    rows: list[results.Row] = []
    for case in args.cases or CASES:
        print(f"\n{case}", flush=True)
        start, limit = time.monotonic(), PATIENCE_SECONDS + (args.seconds if case == "faults" else 0)
        with Stage() as stage:
            site = Site(stage, hopwise, args.seconds, args.seed)
            try:
                asyncio.run(asyncio.wait_for(CASES[case](site), limit))
            except TimeoutError:
                site.check("it ends by itself", False, f"still running after {limit} s")
            site.show_log_if_failed()
        rows.append({"case": case, "seconds": round(time.monotonic() - start), "checks": site.checks})
    results.save(args.out, "soak", rows)
    failed = [row["case"] for row in rows if not all(check["passed"] for check in row["checks"])]
    print(f"\nFAILED: {', '.join(failed)}" if failed else "\nAll passed.")
    return 1 if failed else 0


if __name__ == "__main__":
    run_main(main)
