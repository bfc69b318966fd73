"""What was on time against load, as an SVG that reads on light and dark pages."""

import math
from dataclasses import dataclass
from html import escape

Lines = dict[str, list[tuple[float, float]]]

WIDTH, HEIGHT, PANEL, TOP, BOTTOM = 880, 400, 360, 92, 348
COLOURS = ["#1f6fd0", "#d1691b", "#1d9a78", "#9a5fc4", "#6b7480", "#c23b5a"]
DASHES = ["none", "7 3", "2 3", "9 3 2 3", "4 4", "none"]


@dataclass(frozen=True)
class Axes:
    load: str
    # Whether the values are shares, or else counts.
    shares: bool


def draw(title: str, panels: dict[str, Lines], axes: Axes) -> str:
    """Two panels side by side, each with a line for every gateway."""
    parts = [
        f'<rect width="{WIDTH}" height="{HEIGHT}" rx="6" fill="#fff"/>',
        f'<text x="20" y="28" font-size="16" font-weight="600" fill="#1c2128">{escape(title)}</text>',
    ]
    for index, name in enumerate(next(iter(panels.values()))):
        x = 20 + index * 135
        parts.append(
            f'<path d="M{x} 48h28" {_stroke(index)}/><text x="{x + 34}" y="52">{escape(name)}</text>'
        )
    highest = max(
        (value for lines in panels.values() for line in lines.values() for _, value in line), default=0
    )
    levels = [0, 0.2, 0.4, 0.6, 0.8, 0.9, 1] if axes.shares else _ticks(highest)
    for index, (heading, lines) in enumerate(panels.items()):
        parts += _panel(60 + index * (PANEL + 75), heading, lines, axes, levels)
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" role="img"'
    font = 'font-family="system-ui, sans-serif" font-size="13" fill="#49525c"'
    return "\n".join([f"{head} {font}><title>{escape(title)}</title>", *parts, "</svg>\n"])


def _ticks(highest: float) -> list[float]:
    """Round numbers from zero to `highest` or a little above."""
    highest = highest or 1
    power = 10 ** math.floor(math.log10(highest / 6))
    step = next(factor * power for factor in (1, 2, 5, 10) if highest / (factor * power) <= 7)
    return [tick * step for tick in range(math.ceil(highest / step) + 1)]


def _panel(left: int, heading: str, lines: Lines, axes: Axes, levels: list[float]) -> list[str]:
    loads = _ticks(max((load for points in lines.values() for load, _ in points), default=1))

    def x(load: float) -> str:
        return f"{left + PANEL * load / loads[-1]:.1f}"

    def y(value: float) -> str:
        return f"{BOTTOM - (BOTTOM - TOP) * value / levels[-1]:.1f}"

    parts = [f'<text x="{left}" y="{TOP - 12}" font-weight="600">{escape(heading)}</text>']
    for level in levels:
        colour = "#9aa4af" if axes.shares and level == 0.9 else "#e6e9ed"
        label = f"{level:.0%}" if axes.shares else f"{level:g}"
        parts.append(f'<path d="M{left} {y(level)}h{PANEL}" stroke="{colour}"/>')
        parts.append(f'<text x="{left - 8}" y="{y(level)}" dy="4" text-anchor="end">{label}</text>')
    for load in loads:
        parts.append(f'<text x="{x(load)}" y="{BOTTOM + 18}" text-anchor="middle">{load:g}</text>')
    parts.append(f'<text x="{left + PANEL / 2}" y="{BOTTOM + 38}" text-anchor="middle">{axes.load}</text>')
    for index, points in reversed(list(enumerate(lines.values()))):
        parts.append(f'<polyline points="{" ".join(f"{x(a)},{y(b)}" for a, b in points)}" {_stroke(index)}/>')
        colour = COLOURS[index % len(COLOURS)]
        parts += [f'<circle cx="{x(a)}" cy="{y(b)}" r="3" fill="{colour}"/>' for a, b in points]
    return parts


def _stroke(index: int) -> str:
    colour, dashes = COLOURS[index % len(COLOURS)], DASHES[index % len(DASHES)]
    return f'fill="none" stroke="{colour}" stroke-width="{2 if index else 3}" stroke-dasharray="{dashes}"'
