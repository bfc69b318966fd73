"""Plays one side of a cell and prints its figures as JSON.

Each side has a process of its own, so that A's work cannot delay B's clock.
"""

import asyncio
import json
import sys
import time
from collections import Counter

from rig.results import Row

from . import habits
from .cells import CELLS, Cell
from .innocent import Innocent
from .tenant import SHARED_SECONDS, WARM_SECONDS, Tenant

TICK_SECONDS = 0.05


async def play(side: str, cell: Cell, tenant: Tenant) -> Row:
    lags = [max(time.monotonic() - tenant.start, 0)]
    watching = asyncio.create_task(_watch_lag(lags))
    if side == "b":
        figures = await Innocent(tenant, cell.b_sends_photos, cell.b_repeats_questions).play()
    else:
        await tenant.until(WARM_SECONDS)
        (cell.habit if side == "a" else habits.plain_backlog)(tenant)
        figures = await _finish(tenant)
    watching.cancel()
    return figures | {"lag_ms": max(lags) * 1e3}


async def _finish(tenant: Tenant) -> Row:
    await tenant.until(WARM_SECONDS + SHARED_SECONDS)
    for task in tenant.tasks:
        if task.done():
            # A habit that broke must not pass for a quiet neighbour.
            task.result()
        task.cancel()
    usages = [request.usage() for request in tenant.requests]
    return {
        "outcomes": dict(Counter(request.outcome() for request in tenant.requests)),
        "tokens": sum(usage["prompt"] + usage["completion"] for usage in usages),
    }


async def _watch_lag(lags: list[float]) -> None:
    while True:
        due = time.monotonic() + TICK_SECONDS
        await asyncio.sleep(TICK_SECONDS)
        lags.append(time.monotonic() - due)


def main() -> None:
    side, name, port, seed, start = sys.argv[1:]
    tenant = Tenant(side, int(port), int(seed), float(start))
    print(json.dumps(asyncio.run(play(side, CELLS[name], tenant))))


if __name__ == "__main__":
    main()
