"""Scenarios, and one run of one."""

import json
import time
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from . import aiperf, fleet, gateways
from .results import Row
from .stage import RigError, Stage, idle_seconds

BYTES_PER_TOKEN = 4
SETTINGS = ("metrics", "sized", "shed", "flags", "from", "to")
WEIGHTS = {"smg": 2, "vllm-router": 6}
TENANTS = '[tenants.steady]\nkeys = ["sk-load-test-steady"]\n[tenants.flood]\nkeys = ["sk-load-test-flood"]\n'


@dataclass(frozen=True)
class Scenario:
    name: str
    about: str
    # Requests a second, in simulated time.
    rates: list[float]
    # "trace", or a built-in workload of `hopwise bench`.
    workload: str = "trace"
    requests: int = 3000
    # Simulated seconds in one real second.
    speed: float = 4
    tokens_per_event: int = 16
    replicas: int = 8
    cache_tokens: int = 1_000_000
    # More flags for `hopwise sim` and `hopwise bench`.
    sim: list[object] = field(default_factory=list)
    bench: list[object] = field(default_factory=list)
    # A second tenant sends the same kind of traffic at this rate. Only the first is reported.
    flood_rate: float = 0
    generator: str = "bench"
    gateways: list[str] = field(default_factory=lambda: list(gateways.USUAL))
    # For each peer, the settings to try. Its best at each rate is the one reported.
    settings: dict[str, list[Row]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        def check(holds: bool, problem: str) -> None:
            if not holds:
                raise RigError(f"scenario {self.name}: {problem}")

        rates = self.rates if isinstance(self.rates, list) else []
        positive = [isinstance(rate, int | float) and rate > 0 for rate in rates]
        check(bool(positive) and all(positive), "rates must be a list of numbers above 0")
        for name in [*self.gateways, *self.settings]:
            check(name in gateways.COMMANDS, f"{name} is not one of {', '.join(gateways.COMMANDS)}")
        for name, entries in self.settings.items():
            check(isinstance(entries, list), f"settings.{name} must be a list of tables")
            for key in (key for entry in entries for key in entry):
                check(
                    key in SETTINGS, f"settings.{name} has {key}, which is not one of {', '.join(SETTINGS)}"
                )
        for name in self.gateways:
            for rate in rates:
                check(bool(self.settings_at(name, rate)), f"no entry of settings.{name} covers {rate:g}/s")

    def settings_at(self, gateway: str, rate: float) -> list[Row]:
        entries = self.settings.get(gateway, [{}])
        return [entry for entry in entries if entry.get("from", 0) <= rate <= entry.get("to", rate)]


def read(path: Path) -> dict[str, Scenario]:
    try:
        tables = tomllib.loads(path.read_text())
        common = tables.pop("settings", {})
        return {
            name: Scenario(name, **keys | {"settings": common | keys.get("settings", {})})
            for name, keys in tables.items()
        }
    except (OSError, AttributeError, TypeError, tomllib.TOMLDecodeError) as error:
        raise RigError(f"cannot read {path}: {error}") from error


@dataclass(frozen=True)
class Run:
    scenario: Scenario
    gateway: str
    # scenarios.toml explains the keys.
    settings: Row
    rate: float
    seed: int

    def __str__(self) -> str:
        settings = f" {json.dumps(self.settings)}" if self.settings else ""
        return f"{self.scenario.name} at {self.rate:g}/s, {self.gateway}{settings}"

    @property
    def weight(self) -> float:
        """Requests in a real second, weighted by roughly what one costs the machine."""
        return (self.rate + self.scenario.flood_rate) * self.scenario.speed * WEIGHTS.get(self.gateway, 1)

    def measure(self, hopwise: Path, trace: Path | None) -> Row:
        scenario = self.scenario
        with Stage() as stage:
            port = self._start(stage, hopwise)
            idle, start = idle_seconds(), time.monotonic()
            if scenario.generator == "aiperf" and trace:
                figures = aiperf.measure(stage, port, trace, scenario.requests, self.rate, scenario.speed)
            else:
                figures = self._bench(stage, port, hopwise, trace)
            busy = 1 - (idle_seconds() - idle) / (time.monotonic() - start)
        run = {"gateway": self.gateway, "settings": self.settings, "rate": self.rate, "seed": self.seed}
        return run | {"speed": scenario.speed, "machine_busy": busy} | figures

    def _start(self, stage: Stage, hopwise: Path) -> int:
        scenario, settings = self.scenario, self.settings
        flags = [
            *("--speed", scenario.speed, "--tokens-per-event", scenario.tokens_per_event),
            *("--cache-tokens", scenario.cache_tokens, *scenario.sim),
            *([] if settings.get("metrics", True) else ["--no-metrics"]),
        ]
        # smg can be told how much the fleet really caches, and trim its index to that often.
        index = scenario.cache_tokens * BYTES_PER_TOKEN * scenario.replicas
        sized = (
            ("--max-tree-size", str(index), "--eviction-interval-secs", "2") if settings.get("sized") else ()
        )
        setup = gateways.Setup(
            hopwise,
            fleet.start(stage, hopwise, scenario.replicas, flags),
            shed=settings.get("shed", 0),
            queue_ms=max(1, round(500 / scenario.speed)),
            flags=(*sized, *settings.get("flags", "").split()),
            config=TENANTS if scenario.flood_rate else "",
            key="sk-load-test-steady",
        )
        return gateways.start(self.gateway, stage, setup)[1]

    def _bench(self, stage: Stage, port: int, hopwise: Path, trace: Path | None) -> Row:
        scenario = self.scenario
        source = ["--trace", trace] if scenario.workload == "trace" else ["--workload", scenario.workload]
        bench = [hopwise, "bench", f"127.0.0.1:{port}", "--model", fleet.MODEL, "--speed", scenario.speed]
        bench += [*source, *scenario.bench]
        flood = None
        if scenario.flood_rate:
            count = round(scenario.requests * scenario.flood_rate / self.rate)
            load = ["--rate", scenario.flood_rate, "--requests", count, "--json", "flood.json"]
            flood = stage.start([*bench, *load, "--api-key", "sk-load-test-flood"])
        load = [
            "--rate",
            self.rate,
            "--requests",
            scenario.requests,
            "--seed",
            self.seed,
            "--json",
            "run.json",
        ]
        steady = stage.start([*bench, *load, "--api-key", "sk-load-test-steady"])

        runs: list[Row] = []
        for process, file in [(steady, "run.json"), *([(flood, "flood.json")] if flood else [])]:
            # Its status is an error if nothing was served, and that is a result too.
            process.child.wait()
            if not (stage.folder / file).exists():
                process.fail("bench failed")
            runs.append(json.loads((stage.folder / file).read_text())["points"][0]["runs"][0])
        return {
            "kept_schedule": all(run["kept_schedule"] for run in runs),
            "metrics": runs[0]["metrics"],
            "errors": runs[0]["errors"],
        } | ({"flood": runs[1]["metrics"]} if flood else {})
