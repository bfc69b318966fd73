"""Stored results, and tables of them."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import tools
from .stage import ROOT, RigError

FOLDER = ROOT / "loadtest/results"
VERSION = 1

Row = dict[str, Any]


def save(path: Path, kind: str, rows: list[Row]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    stored = {"format": f"hopwise-{kind}", "version": VERSION, "machine": tools.machine(), "rows": rows}
    path.write_text(json.dumps(stored, indent=1) + "\n")


def load(path: Path, kind: str) -> list[Row]:
    try:
        stored = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise RigError(f"cannot read {path}: {error}") from error
    if not isinstance(stored, dict) or (stored.get("format"), stored.get("version")) != (
        f"hopwise-{kind}",
        VERSION,
    ):
        raise RigError(f"{path} is not version {VERSION} of hopwise-{kind}")
    return list(stored["rows"])


def table(rows: Sequence[Sequence[str]]) -> str:
    """Markdown that also reads well in a terminal. The first row is the heading."""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]

    def line(row: Sequence[str]) -> str:
        cells = [row[0].ljust(widths[0]), *(c.rjust(w) for c, w in zip(row[1:], widths[1:], strict=True))]
        return f"| {' | '.join(cells)} |"

    return "\n".join(map(line, [rows[0], rule, *rows[1:]]))
