#!/usr/bin/env python3
"""Checks that a tenant inside its share keeps its service, whatever one other tenant does.

Everything listens on loopback and stops when this does. loadtest/README.md describes the cells.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from neighbourhood import report
from neighbourhood.cells import CELLS
from neighbourhood.run import Setup, run
from rig import results, tools
from rig.stage import run_main


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    names = ", ".join(CELLS)
    parser.add_argument("--cells", nargs="+", choices=CELLS, metavar="CELL", help=f"any of {names} (all)")
    parser.add_argument("--seeds", type=tools.count, default=3, help="runs of each cell (3)")
    parser.add_argument("--jobs", type=tools.count, default=4, help="runs side by side (4)")
    parser.add_argument("--alone", action="store_true", help="leave the neighbour out of every cell")
    parser.add_argument(
        "--hopwise", type=Path, help="the gateway (default: a release build of this checkout)"
    )
    parser.add_argument("--simulator", type=Path, help="the binary that runs the fleet (default: the same)")
    parser.add_argument(
        "--out", type=Path, default=results.FOLDER / "neighbours.json", help="for the results"
    )
    args = parser.parse_args()

    hopwise = tools.hopwise(args.hopwise)
    setup = Setup(hopwise, tools.hopwise(args.simulator or hopwise), args.alone)
    cells = dict.fromkeys(args.cells or CELLS)
    rows: list[results.Row] = []
    pool = ThreadPoolExecutor(args.jobs)
    try:
        runs = [pool.submit(run, name, seed, setup) for seed in range(1, args.seeds + 1) for name in cells]
        for running in runs:
            rows.append(row := running.result())
            verdict = "passed" if row["passed"] else "FAILED"
            print(f"{len(rows)}/{len(runs)} {row['cell']}, seed {row['seed']}: {verdict}", file=sys.stderr)
    finally:
        pool.shutdown(cancel_futures=True)
    results.save(args.out, "neighbours", rows)
    print(report.table(rows))
    failed = dict.fromkeys(row["cell"] for row in rows if not row["passed"])
    print(f"\nFAILED: {', '.join(failed)}" if failed else "\nAll passed.")
    return 1 if failed else 0


if __name__ == "__main__":
    run_main(main)
