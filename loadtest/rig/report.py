"""A scenario's runs as tables and a plot."""

import json
import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from . import gateways, plot, results
from .results import Row
from .scenario import Scenario

# Short of CPU, a costly gateway does far worse than it would on a machine of its own.
TOO_BUSY = 0.8


@dataclass(frozen=True)
class Figure:
    heading: str
    key: str
    format: str = "{:.1%}"
    unit: float = 1
    # Which load of the run it describes.
    load: str = "metrics"

    def values(self, runs: list[Row]) -> list[float]:
        return [run[self.load][self.key] / self.unit for run in runs if self.key in run.get(self.load, {})]


# In each list, the first figure decides which of a peer's settings is its best.
REQUESTS = [Figure("Requests on time", "on_time"), Figure("Prompt tokens on time", "tokens_on_time")]
TURNS = [
    Figure("Turns on time a minute", "turns_on_time_per_minute", "{:.0f}"),
    Figure("All turns a minute", "turns_per_minute", "{:.0f}"),
    Figure("Prompt tokens cached", "hit_rate"),
    Figure("Median wait", "ttft_p50", "{:.1f} s", unit=1e3),
    Figure("Longest wait", "ttft_max", "{:.0f} s", unit=1e3),
]
CHAT = [
    Figure("Conversations' requests on time", "on_time", load="chat"),
    Figure("Conversations' prompt tokens on time", "tokens_on_time", load="chat"),
]

# For each gateway and load, its runs.
Best = dict[str, dict[float, list[Row]]]


def write(scenario: Scenario, rows: list[Row], folder: Path) -> None:
    """Prints the tables, and draws the first two in the folder."""
    title = f"{scenario.about} (simulated)"
    print(f"\n{title}")
    figures = TURNS if scenario.users else REQUESTS
    for group in [figures, *([CHAT] if scenario.chat_rate else [])]:
        found = _best(scenario, rows, group[0])
        for figure in group:
            if figure.values(rows):
                print("\n" + _table(scenario, found, figure))
    found = _best(scenario, rows, figures[0])
    panels = {figure.heading: _lines(found, figure) for figure in figures[:2]}
    axes = plot.Axes("Users", shares=False) if scenario.users else plot.Axes("Requests a second", shares=True)
    (folder / f"{scenario.name}.svg").write_text(plot.draw(title, panels, axes))


def outcome(row: Row) -> str:
    """One run in a few words."""
    if "users" not in row:
        return f"{row['metrics']['on_time']:.1%} on time{_doubt([row])}"
    chat = f", {row['chat']['on_time']:.1%} of conversations' requests" if "chat" in row else ""
    return f"{row['metrics']['turns_on_time_per_minute']:.0f} turns on time a minute{chat}{_doubt([row])}"


def _best(scenario: Scenario, rows: list[Row], figure: Figure) -> Best:
    """For each gateway and load, the runs with the settings under which the figure was highest."""
    key = scenario.load_key
    groups: dict[tuple[str, float], dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in sorted(rows, key=lambda row: (list(gateways.COMMANDS).index(row["gateway"]), row[key])):
        groups[row["gateway"], row[key]][json.dumps(row["settings"])].append(row)
    found: Best = defaultdict(dict)
    for (gateway, load), tried in groups.items():
        found[gateway][load] = max(
            tried.values(), key=lambda runs: statistics.median(figure.values(runs) or [0])
        )
    return found


def _table(scenario: Scenario, found: Best, figure: Figure) -> str:
    loads = sorted({load for at in found.values() for load in at})
    lines = [[name, *(_cell(at.get(load, []), figure) for load in loads)] for name, at in found.items()]
    return results.table([[figure.heading, *map(scenario.show, loads)], *lines])


def _cell(runs: list[Row], figure: Figure) -> str:
    values, show = figure.values(runs), figure.format.format
    if not values:
        return ""
    spread = f" ({show(min(values))} to {show(max(values))})" if len(values) > 1 else ""
    return f"{show(statistics.median(values))}{spread}{_doubt(runs)}"


def _lines(found: Best, figure: Figure) -> plot.Lines:
    return {
        name: [
            (load, statistics.median(values)) for load, runs in at.items() if (values := figure.values(runs))
        ]
        for name, at in found.items()
    }


def _doubt(runs: list[Row]) -> str:
    if not all(run.get("kept_schedule", True) for run in runs):
        return " (generator fell behind)"
    return " (machine too busy)" if any(run["machine_busy"] > TOO_BUSY for run in runs) else ""
