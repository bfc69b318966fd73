"""One run of one cell, on a fresh fleet and a fresh gateway."""

import contextlib
import http.client
import json
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from rig.results import Row
from rig.stage import ROOT, Process, Stage, answers, free_ports, idle_seconds

from . import checks
from .cells import CELLS, Cell
from .innocent import TPOT_MS, TTFT_MS

REPLICAS = 2
# The reference profile with longer steps and a smaller batch, so that a full fleet costs little CPU.
FLEET: dict[str, object] = {"--step-ms": 20, "--max-sequences": 32, "--cache-tokens": 200_000}
# For the players to start.
LEAD_SECONDS = 1
# A player that is still running after this has hung.
PATIENCE_SECONDS = 90


@dataclass(frozen=True)
class Setup:
    hopwise: Path
    simulator: Path
    # Leaves A out, to show that B passes the cell's own setting.
    alone: bool


def run(name: str, seed: int, setup: Setup) -> Row:
    cell = CELLS[name]
    port, admin_port = free_ports(), free_ports()
    with Stage() as stage:
        pools = {"main": _fleet(stage, setup.simulator, "sim", REPLICAS, FLEET | cell.fleet)}
        if cell.other_model:
            pools[cell.other_model] = _fleet(stage, setup.simulator, cell.other_model, 1, FLEET)
        stage.write("hopwise.toml", _config(cell, pools, port, admin_port))
        limits = ["prlimit", f"--data={cell.memory_limit}"] if cell.memory_limit else []
        gateway = stage.start([*limits, setup.hopwise, "serve", "--config", "hopwise.toml"])
        replicas = sum(map(len, pools.values()))
        gateway.wait_until(lambda: _sum(_metrics(admin_port), "replica_available") == replicas)
        gateway.wait_until(lambda: answers(port, "/v1/models", key="sk-b"))

        sides = ["b", *([] if setup.alone else ["a"]), *(["c"] if cell.has_rival else [])]
        began, idle = time.monotonic(), idle_seconds()
        command = [sys.executable, "-m", "neighbourhood.play"]
        env = {"PYTHONPATH": str(ROOT / "loadtest")}
        players = {
            side: stage.start([*command, side, name, port, seed, began + LEAD_SECONDS], env=env)
            for side in sides
        }
        row: Row = {"cell": name, "seed": seed, "a": {"outcomes": {}, "tokens": 0, "lag_ms": 0}}
        row |= {side: _figures(player) for side, player in players.items()}
        row["busy"] = 1 - (idle_seconds() - idle) / (time.monotonic() - began)
        metrics = _metrics(admin_port)
        row["gateway"] = {
            "alive": gateway.child.poll() is None,
            "rolled_back": _sum(metrics, "canary_rolled_back"),
            "late": _sum(metrics, 'target_requests_total{class="chat",on_time="false"'),
        }
    also = [check(row) for check in cell.also]
    row["also"] = [{"seen": seen, "passed": passed} for seen, passed in also]
    row["passed"] = checks.is_served(row) and all(passed for _, passed in also)
    return row


def _fleet(stage: Stage, simulator: Path, model: str, replicas: int, flags: dict[str, object]) -> list[str]:
    words = [word for pair in flags.items() for word in pair if word is not None]
    fleet = stage.start([simulator, "sim", "--replicas", replicas, "--port", 0, "--model", model, *words])

    def urls() -> list[str]:
        return re.findall(r"^(http://\S+)\n", fleet.log.read_text(), re.MULTILINE)

    fleet.wait_until(lambda: len(urls()) == replicas)
    return urls()


def _config(cell: Cell, pools: dict[str, list[str]], port: int, admin_port: int) -> str:
    classes = {"a": cell.class_name, "b": "chat", "c": cell.class_name}
    lines = [
        f"server.listen = '127.0.0.1:{port}'",
        f"server.admin_listen = '127.0.0.1:{admin_port}'",
        "server.secret = 'neighbours'\nserver.access_log = 'off'\nserver.upgrade_dir = 'run'",
        "server.threads = 2",
        "models.chat.model = 'sim'\nmodels.chat.pool = 'main'",
        f"classes.chat = {{ priority = 1, ttft = '{TTFT_MS}ms', tpot = '{TPOT_MS}ms', objective = 0.99 }}",
        "classes.patient.priority = 1\nclasses.batch.priority = 0",
        *(f"pools.{name}.replicas = {json.dumps(urls)}" for name, urls in pools.items()),
        *(f"tenants.{name}.keys = ['sk-{name}']" for name in classes),
        *(f"tenants.{name}.classes = ['{allowed}']" for name, allowed in classes.items()),
        cell.config,
    ]
    return "\n".join(lines)


def _figures(player: Process) -> Row:
    try:
        player.child.wait(PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        player.fail("did not end")
    return dict(json.loads(next(line for line in player.wait().splitlines() if line.startswith("{"))))


def _metrics(port: int) -> str:
    """Empty if the gateway does not answer."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10)) as admin:
        try:
            admin.request("GET", "/metrics")
            return admin.getresponse().read().decode()
        except (OSError, http.client.HTTPException):
            return ""


def _sum(metrics: str, prefix: str) -> float | None:
    lines = [line for line in metrics.splitlines() if line.startswith(f"hopwise_{prefix}")]
    return sum(float(line.split()[-1]) for line in lines) if lines else None
