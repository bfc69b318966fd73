"""A gateway with its replicas, and the checks that every case makes of it."""

import asyncio
import contextlib
import http.client
import json
import re
import time
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path

from rig.stage import Process, Stage, answers, free_ports

from .client import KEY, WHOLE, Call, Ending, tally

# What a request holds while it lasts.
HELD = (
    "requests_in_flight",
    "connections",
    "body_bytes",
    "queue_requests",
    "queue_bytes",
    "replica_in_flight",
    "tenant_in_flight",
    "tenant_reserved_tokens",
    "cache_flights",
)
BYSTANDER = "bystander"


class Site:
    gateway: Process

    def __init__(self, stage: Stage, hopwise: Path, seconds: int, seed: int) -> None:
        self.stage, self.hopwise, self.seconds, self.seed = stage, hopwise, seconds, seed
        self.port, self.admin_port = free_ports(), free_ports()
        self.checks: list[dict[str, object]] = []

    def check(self, claim: str, passed: bool, seen: str) -> None:
        self.checks.append({"claim": claim, "passed": passed, "seen": seen})
        print(f"  {'ok    ' if passed else 'FAILED'} {claim}: {seen}", flush=True)

    def show_log_if_failed(self) -> None:
        if not all(check["passed"] for check in self.checks):
            print(f"The end of the gateway's log:\n{self.gateway.log.read_text(errors='replace')[-3000:]}")

    def replica(self, port: int, model: str, *flags: object) -> Process:
        process = self.stage.start(
            [self.hopwise, "sim", "--replicas", 1, "--port", port, "--model", model, *flags]
        )
        process.wait_until(lambda: answers(port, "/health"))
        return process

    def configure(self, pools: dict[str, list[int]], more: str = "") -> None:
        """Writes the config. `more` is in dotted keys."""
        lines = [
            f"server.listen = '127.0.0.1:{self.port}'",
            f"server.admin_listen = '127.0.0.1:{self.admin_port}'",
            "server.secret = 'soak'\nserver.access_log = 'access.log'\nserver.upgrade_dir = 'run'",
            f"tenants.soak.keys = ['{KEY}']",
            *(
                f"pools.{name}.replicas = {json.dumps([f'http://127.0.0.1:{port}' for port in ports])}"
                for name, ports in pools.items()
            ),
            more,
        ]
        self.stage.write("new.toml", "\n".join(lines)).replace(self.stage.folder / "hopwise.toml")

    def serve(self, *flags: str, limits: Sequence[str] = ()) -> None:
        """`limits` are flags of prlimit."""
        command = [self.hopwise, "serve", "--config", "hopwise.toml", *flags]
        process = self.stage.start(["prlimit", *limits, *command] if limits else command)
        process.wait_until(lambda: "serving http" in process.log.read_text(errors="replace"))
        self.gateway = process

    def serve_beside_bystanders(self, more: str, *flags: object, limits: Sequence[str] = ()) -> None:
        """One replica of the model `sim`, with `flags`, and one for other traffic."""
        ports = {"sim": free_ports(), BYSTANDER: free_ports()}
        self.replica(ports["sim"], "sim", *flags)
        self.replica(ports[BYSTANDER], BYSTANDER, "--pace", "50ms")
        self.configure({name: [port] for name, port in ports.items()}, more)
        self.serve(limits=limits)
        self.gateway.wait_until(lambda: self.metrics().get("replica_available") == len(ports))

    def metrics(self) -> dict[str, float]:
        """The sum of each family's series."""
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.admin_port, timeout=30)
        ) as admin:
            admin.request("GET", "/metrics")
            text = admin.getresponse().read().decode()
        sums: dict[str, float] = {}
        for name, value in re.findall(r"^hopwise_(\w+).* (\S+)$", text, re.MULTILINE):
            sums[name] = sums.get(name, 0) + float(value)
        return sums

    async def until(self, holds: Callable[[dict[str, float]], bool], seconds: float = 30) -> dict[str, float]:
        """The metrics once they satisfy `holds`, or once time is up."""
        deadline = time.monotonic() + seconds
        while not holds(metrics := await asyncio.to_thread(self.metrics)) and time.monotonic() < deadline:
            await asyncio.sleep(0.2)
        return metrics

    def memory_mib(self, field: str = "VmRSS") -> float:
        status = Path(f"/proc/{self.gateway.child.pid}/status").read_text()
        return int(status.partition(f"{field}:")[2].split()[0]) / 1024

    def check_peak_memory(self, most_mib: int) -> None:
        peak = self.memory_mib("VmHWM")
        self.check(f"peak memory is under {most_mib:,} MiB", peak < most_mib, f"{peak:.0f} MiB")

    async def check_idle(self) -> None:
        def held(metrics: dict[str, float]) -> dict[str, float]:
            return {name: metrics[name] for name in HELD if metrics.get(name)}

        metrics = await self.until(lambda metrics: not held(metrics))
        is_idle = HELD[0] in metrics and not held(metrics)
        self.check("gauges return to zero", is_idle, str(held(metrics) or "all zero"))

    @contextlib.asynccontextmanager
    async def bystanders(self) -> AsyncIterator[None]:
        """Five short streams a second, none of which may suffer."""
        calls: list[asyncio.Task[Ending]] = []

        async def arrive() -> None:
            while True:
                calls.append(asyncio.create_task(Call(self.port, BYSTANDER, 4).run()))
                await asyncio.sleep(0.2)

        arrivals = asyncio.create_task(arrive())
        yield
        arrivals.cancel()
        endings = await asyncio.gather(*calls)
        self.check("other traffic continues", {ending.kind for ending in endings} == {WHOLE}, tally(endings))
