"""One run of a scenario: a fresh fleet, a fresh gateway, and the load."""

import json
import time
from dataclasses import dataclass
from pathlib import Path

from . import aiperf, fleet, gateways, programs
from .results import Row
from .scenario import Scenario
from .stage import Process, Stage, idle_seconds

BYTES_PER_TOKEN = 4
WEIGHTS = {"smg": 2, "vllm-router": 6}
# An agent sends about as many bytes as this many requests a second of the conversation trace.
USER_WEIGHT = 0.2
KEY = "sk-load-test-steady"
FLOOD_KEY = "sk-load-test-flood"
TENANTS = f'[tenants.steady]\nkeys = ["{KEY}"]\n[tenants.flood]\nkeys = ["{FLOOD_KEY}"]\n'
# How long hopwise may hold an agent's turn, in simulated seconds. It is the default at real speed.
MAX_WAIT = 300
# The share of an agents' run that `hopwise bench` does not count.
AGENTS_WARM_UP = 1 / 3


@dataclass(frozen=True)
class Inputs:
    hopwise: Path
    trace: Path | None
    sessions: Path | None


@dataclass(frozen=True)
class Run:
    scenario: Scenario
    gateway: str
    # scenarios.toml explains the keys.
    settings: Row
    # Users in a scenario that has them, and otherwise requests a second.
    load: float
    seed: int

    def __str__(self) -> str:
        settings = f" {json.dumps(self.settings)}" if self.settings else ""
        return f"{self.scenario.name} at {self.scenario.show(self.load)}, {self.gateway}{settings}"

    @property
    def weight(self) -> float:
        """Requests in a real second, weighted by roughly what one costs the machine."""
        scenario = self.scenario
        own = self.load * USER_WEIGHT if scenario.users else self.load
        rate = own + scenario.flood_rate + scenario.chat_rate
        # With agents, the simulator and the generator cost more than any gateway.
        return rate * scenario.speed * (1 if scenario.users else WEIGHTS.get(self.gateway, 1))

    def measure(self, inputs: Inputs) -> Row:
        scenario = self.scenario
        with Stage() as stage:
            port = self._start(stage, inputs.hopwise)
            idle, start = idle_seconds(), time.monotonic()
            if scenario.generator == "aiperf" and inputs.trace:
                figures = aiperf.measure(
                    stage, port, inputs.trace, scenario.requests, self.load, scenario.speed
                )
            elif scenario.users:
                figures = self._bench(stage, port, inputs.hopwise, self._agent_loads(inputs))
            else:
                figures = self._bench(stage, port, inputs.hopwise, self._open_loads(inputs))
            busy = 1 - (idle_seconds() - idle) / (time.monotonic() - start)
        run = {
            "gateway": self.gateway,
            "settings": self.settings,
            scenario.load_key: self.load,
            "seed": self.seed,
        }
        return run | {"speed": scenario.speed, "machine_busy": busy} | figures

    def _start(self, stage: Stage, hopwise: Path) -> int:
        scenario = self.scenario
        flags = [
            *("--speed", scenario.speed, "--tokens-per-event", scenario.tokens_per_event),
            *(["--profile", scenario.profile] if scenario.profile else []),
            *(["--ranks", scenario.ranks] if scenario.ranks > 1 else []),
            *(["--host-tokens", scenario.host_tokens] if scenario.host_tokens else []),
            *("--cache-tokens", scenario.cache_tokens, *scenario.sim),
            *([] if self.settings.get("metrics", True) else ["--no-metrics"]),
        ]
        max_wait = f'max_wait = "{round(MAX_WAIT * 1e3 / scenario.speed)}ms"\n' if scenario.users else ""
        setup = gateways.Setup(
            hopwise,
            fleet.start(stage, hopwise, scenario.replicas, flags),
            shed=self.settings.get("shed", 0) * scenario.ranks,
            queue_ms=max(1, round(500 / scenario.speed)),
            flags=tuple(self._router_flags()),
            config=max_wait + (TENANTS if scenario.flood_rate else ""),
            key=KEY,
        )
        return gateways.start(self.gateway, stage, setup)[1]

    def _router_flags(self) -> list[str]:
        scenario, settings = self.scenario, self.settings
        engine_tokens = scenario.cache_tokens + scenario.host_tokens
        flags = []
        if settings.get("sized"):
            # smg can be told how much the fleet really caches, and trim its index to that often.
            index = engine_tokens * BYTES_PER_TOKEN * scenario.replicas * scenario.ranks
            flags += ["--max-tree-size", str(index), "--eviction-interval-secs", "2"]
        if "programs" in settings:
            profile = scenario.profile or "reference"
            flags += programs.flags(settings["programs"], profile, engine_tokens, scenario.speed)
        if self.gateway == "vllm-router" and scenario.ranks > 1:
            flags += ["--intra-node-data-parallel-size", str(scenario.ranks)]
        return [*flags, *settings.get("flags", "").split()]

    def _open_loads(self, inputs: Inputs) -> dict[str, list[object]]:
        scenario = self.scenario
        source = self._source(inputs)
        own = ["--rate", self.load, "--requests", scenario.requests, "--seed", self.seed, "--api-key", KEY]
        if not scenario.flood_rate:
            return {"metrics": [*source, *own]}
        count = round(scenario.requests * scenario.flood_rate / self.load)
        flood = ["--rate", scenario.flood_rate, "--requests", count, "--api-key", FLOOD_KEY]
        return {"flood": [*source, *flood], "metrics": [*source, *own]}

    def _agent_loads(self, inputs: Inputs) -> dict[str, list[object]]:
        scenario = self.scenario
        common = ["--duration", f"{scenario.duration}s", "--seed", self.seed, "--api-key", KEY]
        agents = [*common, "--users", self.load]
        if inputs.sessions:
            agents += ["--sessions", inputs.sessions]
        if self.settings.get("session_ids", "programs" in self.settings):
            agents.append("--session-ids")
        if not scenario.chat_rate:
            return {"metrics": agents}
        chat = ["--rate", scenario.chat_rate, "--warm-up", AGENTS_WARM_UP, "--no-deadlines"]
        return {"metrics": agents, "chat": [*common, *self._source(inputs), *chat]}

    def _source(self, inputs: Inputs) -> list[object]:
        workload = self.scenario.workload
        return ["--trace", inputs.trace] if workload == "trace" else ["--workload", workload]

    def _bench(self, stage: Stage, port: int, hopwise: Path, loads: dict[str, list[object]]) -> Row:
        """Sends the loads side by side. Each one's figures go under its key, and `metrics` is the main one."""
        scenario = self.scenario
        bench = [hopwise, "bench", f"127.0.0.1:{port}", "--model", fleet.MODEL, "--speed", scenario.speed]
        bench += [*(["--profile", scenario.profile] if scenario.profile else []), *scenario.bench]
        started = {key: stage.start([*bench, *load, "--json", f"{key}.json"]) for key, load in loads.items()}
        runs = {key: _result(process, stage.folder / f"{key}.json") for key, process in started.items()}
        return {
            "kept_schedule": all(run["kept_schedule"] for run in runs.values()),
            "errors": runs["metrics"]["errors"],
        } | {key: run["metrics"] for key, run in runs.items()}


def _result(bench: Process, file: Path) -> Row:
    # Its status is an error if nothing was served, and that is a result too.
    bench.child.wait()
    if not file.exists():
        bench.fail("bench failed")
    run: Row = json.loads(file.read_text())["points"][0]["runs"][0]
    return run
