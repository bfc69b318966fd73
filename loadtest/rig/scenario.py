"""The scenario file."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from . import gateways, programs
from .results import Row
from .stage import RigError

SETTINGS = ("metrics", "sized", "shed", "programs", "session_ids", "flags", "from", "to")


@dataclass(frozen=True)
class Scenario:
    name: str
    about: str
    # Requests a second, in simulated time.
    rates: list[float] = field(default_factory=list)
    # In place of rates: numbers of coding agents, who play sessions for `duration` simulated seconds.
    users: list[int] = field(default_factory=list)
    duration: int = 900
    # Beside the agents, `workload` arrives at this rate with no deadlines. Both are reported.
    chat_rate: float = 0
    # "trace", or a built-in workload of `hopwise bench`.
    workload: str = "trace"
    requests: int = 3000
    # Simulated seconds in one real second.
    speed: float = 4
    tokens_per_event: int = 16
    replicas: int = 8
    # The hardware, for `hopwise sim` and for the yardstick.
    profile: str = ""
    # Engines behind each replica's port.
    ranks: int = 1
    # What one engine holds on its GPUs, whatever the profile, and in host memory.
    cache_tokens: int = 1_000_000
    host_tokens: int = 0
    # More flags for `hopwise sim` and `hopwise bench`.
    sim: list[object] = field(default_factory=list)
    bench: list[object] = field(default_factory=list)
    # A second tenant sends the same kind of traffic at this rate. Only the first is reported.
    flood_rate: float = 0
    generator: str = "bench"
    gateways: list[str] = field(default_factory=lambda: list(gateways.USUAL))
    # For each peer, the settings to try. Its best at each load is the one reported.
    settings: dict[str, list[Row]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        def check(holds: bool, problem: str) -> None:
            if not holds:
                raise RigError(f"scenario {self.name}: {problem}")

        check(bool(self.rates) != bool(self.users), "give either rates or users")
        kinds = (int,) if self.users else (int, float)
        loads = self.loads if isinstance(self.loads, list) else []
        positive = [isinstance(load, kinds) and load > 0 for load in loads]
        expected = (
            "users must be a list of whole numbers" if self.users else "rates must be a list of numbers"
        )
        check(bool(positive) and all(positive), f"{expected} above 0")
        check(bool(self.users) or not self.chat_rate, "chat_rate needs users")
        check(not (self.users and self.flood_rate), "flood_rate needs rates")
        check(not self.users or self.generator == "bench", "only the generator bench can play users")
        for name in [*self.gateways, *self.settings]:
            check(name in gateways.COMMANDS, f"{name} is not one of {', '.join(gateways.COMMANDS)}")
        for name, entries in self.settings.items():
            check(isinstance(entries, list), f"settings.{name} must be a list of tables")
            for key in (key for entry in entries for key in entry):
                check(
                    key in SETTINGS, f"settings.{name} has {key}, which is not one of {', '.join(SETTINGS)}"
                )
            if any("programs" in entry for entry in entries):
                check(name == "vllm-router", f"settings.{name} has programs, which is for vllm-router")
                known = (self.profile or "reference") in programs.COSTS
                check(known or name not in self.gateways, f"rig/programs.py has no costs for {self.profile}")
        for name in self.gateways:
            for load in loads:
                check(
                    bool(self.settings_at(name, load)),
                    f"no entry of settings.{name} covers {self.show(load)}",
                )

    @property
    def loads(self) -> Sequence[float]:
        return self.users or self.rates

    @property
    def load_key(self) -> str:
        """Where a stored run has its load."""
        return "users" if self.users else "rate"

    @property
    def needs_trace(self) -> bool:
        return self.workload == "trace" and bool(self.rates or self.chat_rate)

    def show(self, load: float) -> str:
        return f"{load:g} users" if self.users else f"{load:g}/s"

    def settings_at(self, gateway: str, load: float) -> list[Row]:
        entries = self.settings.get(gateway, [{}])
        return [entry for entry in entries if entry.get("from", 0) <= load <= entry.get("to", load)]


def read(path: Path) -> dict[str, Scenario]:
    try:
        tables = tomllib.loads(path.read_text())
        common = {"settings": tables.pop("settings", {})}
        complete: dict[str, Row] = {}
        for name, keys in tables.items():
            like = keys.pop("like", None)
            if like is not None and like not in complete:
                raise RigError(f"scenario {name}: like must name an earlier scenario, not {like}")
            base = complete.get(like, common)
            complete[name] = base | keys | {"settings": base["settings"] | keys.get("settings", {})}
        return {name: Scenario(name, **keys) for name, keys in complete.items()}
    except (OSError, AttributeError, TypeError, tomllib.TOMLDecodeError) as error:
        raise RigError(f"cannot read {path}: {error}") from error
