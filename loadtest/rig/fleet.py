"""A fresh fleet of simulated replicas."""

from collections.abc import Sequence
from pathlib import Path

from .stage import Stage, answers, free_ports

MODEL = "sim"


def start(
    stage: Stage,
    hopwise: Path,
    replicas: int,
    flags: Sequence[object],
    cpu: int | None = None,
    model: str = MODEL,
) -> list[int]:
    """The replicas' ports. `flags` are those of `hopwise sim`."""
    first = free_ports(replicas)
    process = stage.start(
        [hopwise, "sim", "--model", model, "--replicas", replicas, "--port", first, *flags], cpu
    )
    process.wait_until(lambda: answers(first + replicas - 1, "/health"))
    return list(range(first, first + replicas))
