"""Measures what a gateway itself costs, in front of replicas that cost next to nothing."""

import contextlib
import http.client
import itertools
import json
import os
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from . import fleet, gateways, tools
from .stage import Process, RigError, Stage, answers, free_ports

Figures = dict[str, float]

# The gateway has one core to itself. The replicas and the clients share another.
CPUS = os.sched_getaffinity(0)
GATEWAY_CPU, OTHER_CPU = min(CPUS), max(CPUS)
ROOMY = ("--max-sequences", 20_000, "--cache-tokens", 30_000_000, "--block-tokens", 1024)
EVENTS_PER_SECOND = 10_000
EVERYTHING = f"""resume = true
[classes.chat]
ttft = "60s"
tpot = "1s"
[models.{fleet.MODEL}]
price = {{ prompt = 1, output = 2 }}
"""


@dataclass(frozen=True)
class Case:
    # Headings for its figures, with the figures' keys.
    rows: dict[str, str]
    measure: Callable[["Trial"], Figures]
    prompt_bytes: int = 1024
    clients: int = 32
    replicas: int = 4
    tenants: int = 0
    # As requests.lua takes it.
    prompts: str = "new"
    # With a class, a budget, prices, the ledger, the response cache and resume, beside its tenants.
    everything: bool = False
    # With this set, the gateway is not held to one core.
    threads: int | None = None
    only_hopwise: bool = False


@dataclass(frozen=True)
class Trial:
    case: Case
    gateway: str
    hopwise: Path
    seconds: int
    stage: Stage
    admin_port: int = field(default_factory=free_ports)

    def start(self, *sim_flags: object, config: str = "") -> tuple[Process, int, list[int]]:
        """The gateway's process and port, and the replicas' ports."""
        case = self.case
        flags = [*ROOMY, "--context-tokens", 1_000_000, *sim_flags]
        # A simulator has one thread, so several cores need several simulators.
        groups = [1] * case.replicas if case.threads else [case.replicas]
        replicas = [
            port
            for size in groups
            for port in fleet.start(self.stage, self.hopwise, size, flags, self.other_cpu)
        ]
        # Limits that are checked on every request and never reached.
        limits = "requests_per_minute = 100000000\ntokens_per_minute = 4000000000\nmax_concurrent = 10000"
        if case.everything:
            limits += '\ndefault_class = "chat"\nbudget = { cost = 1e9, per = "month" }'
            config += EVERYTHING
        tenants = [
            f'[tenants.t{n}]\nkeys = ["sk-load-test-{n}"]\n{limits}\n' for n in range(1, case.tenants + 1)
        ]
        setup = gateways.Setup(
            self.hopwise,
            replicas,
            cpu=None if case.threads else GATEWAY_CPU,
            threads=case.threads or 1,
            config=config
            + "".join(tenants)
            + ("[cache]\n" if case.prompts == "same" or case.everything else ""),
            server='state_dir = "state"' if case.everything else "",
            admin_port=self.admin_port,
            key="sk-load-test-1" if tenants else None,
        )
        return *gateways.start(self.gateway, self.stage, setup), replicas

    @property
    def other_cpu(self) -> int | None:
        return None if self.case.threads else OTHER_CPU

    def wrk(self, port: int, seconds: int) -> Figures:
        case = self.case
        script = ["-s", Path(__file__).with_name("requests.lua"), f"http://127.0.0.1:{port}", "--"]
        arguments = [fleet.MODEL, case.prompt_bytes, case.tenants, case.prompts]
        threads = max(1, len(CPUS) // 4) if case.threads else 1
        command = [
            tools.program("wrk"),
            f"-t{threads}",
            f"-c{case.clients}",
            f"-d{seconds}s",
            "--timeout",
            "30s",
        ]
        output = self.stage.start([*command, *script, *arguments], self.other_cpu).wait()
        result: Figures = json.loads(output.splitlines()[-1])
        if result["failed"] or not result["requests"]:
            raise RigError(f"not every request succeeded:\n{output}")
        return result

    def lock_counts(self) -> list[float]:
        """The holds of the pool's lock so far, their seconds, and the long ones. A peer has none."""
        if self.gateway != "hopwise":
            return [0, 0, 0]
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.admin_port, timeout=10)
        ) as admin:
            admin.request("GET", "/metrics")
            lines = admin.getresponse().read().decode().splitlines()
        names = [f"hopwise_pool_lock_{name}_total" for name in ("holds", "seconds", "long_holds")]
        return [sum(float(line.split()[-1]) for line in lines if line.startswith(name)) for name in names]

    def lock_figures(self, before: list[float], count: float) -> Figures:
        """For each of `count` requests or events since `before`."""
        holds, seconds, long = (now - then for now, then in zip(self.lock_counts(), before, strict=True))
        return {"holds": holds / count, "held_us": seconds / count * 1e6, "long": long / max(holds, 1) * 1e6}

    def warm_up(self, port: int) -> None:
        with contextlib.ExitStack() as sockets:
            for number in range(5):
                self.open_streams(sockets, port, range(number * 20, number * 20 + 20), tokens=1)

    def open_streams(
        self, keep: contextlib.ExitStack, port: int, numbers: range, tokens: int
    ) -> list[socket.socket]:
        """Returns once each has its first token. Prompts differ only at the end, so an index stays small."""
        opened = []
        for number in numbers:
            message = {"role": "user", "content": " the" * (self.case.prompt_bytes // 4) + str(number)}
            body = json.dumps(
                {"model": fleet.MODEL, "stream": True, "max_tokens": tokens, "messages": [message]}
            )
            head = f"POST {gateways.CHAT} HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-type: application/json\r\n"
            key = "authorization: Bearer sk-load-test-1\r\n" if self.case.tenants else ""
            opened.append(keep.enter_context(socket.create_connection(("127.0.0.1", port), timeout=20)))
            opened[-1].sendall(f"{head}{key}content-length: {len(body)}\r\n\r\n{body}".encode())
        for stream in opened:
            received = b""
            while b"data:" not in received:
                piece = stream.recv(4096)
                received += piece
                if not piece or not b"HTTP/1.1 200".startswith(received[:12]):
                    raise RigError(f"a stream did not open: {received[:500]!r}")
        return opened


def per_request(trial: Trial) -> Figures:
    """Clients that each send their next request as soon as the last is answered."""
    gateway, port, _ = trial.start("--pace", "0s")
    trial.warm_up(port)
    locks, before = trial.lock_counts(), gateway.cpu_seconds()
    result = trial.wrk(port, trial.seconds)
    used, requests = gateway.cpu_seconds() - before, result["requests"]
    figures = {"cpu_us": used / requests * 1e6, "rate": requests / result["seconds"]}
    return figures | trial.lock_figures(locks, requests)


def added_latency(trial: Trial) -> Figures:
    """The same client straight to a replica, then through the gateway."""
    _, port, replicas = trial.start("--pace", "0s")
    trial.warm_up(port)
    direct, through = trial.wrk(replicas[0], trial.seconds), trial.wrk(port, trial.seconds)
    return {key: through[key] - direct[key] for key in ("p50", "p99")}


def per_event(trial: Trial) -> Figures:
    """Long streams at a fixed pace. CPU is counted only while all of them are open."""
    streams = trial.case.clients
    pace = streams / EVENTS_PER_SECOND
    gateway, port, _ = trial.start("--pace", f"{round(pace * 1e3)}ms")
    opening = 1 + 5 * pace
    tokens = round((opening + trial.seconds + 0.3) / pace)
    line = {"input_length": trial.case.prompt_bytes // 4, "output_length": tokens, "timestamp": 0}
    trace, out = (
        trial.stage.write("streams.jsonl", f"{json.dumps(line)}\n" * streams),
        trial.stage.folder / "out",
    )
    load = ["--trace", trace, "--rate", streams * 2, "--warm-up", 0, "--no-deadlines", "--json", out]
    bench = trial.stage.start(
        [trial.hopwise, "bench", f"127.0.0.1:{port}", "--model", fleet.MODEL, *load], trial.other_cpu
    )
    bench.wait_until(lambda: "Sending" in bench.log.read_text())
    time.sleep(opening)
    locks, before, start = trial.lock_counts(), gateway.cpu_seconds(), time.monotonic()
    time.sleep(trial.seconds)
    used, elapsed = gateway.cpu_seconds() - before, time.monotonic() - start
    figures = trial.lock_figures(locks, elapsed * EVENTS_PER_SECOND)
    bench.wait()
    metrics = json.loads(out.read_text())["points"][0]["runs"][0]["metrics"]
    if metrics["failed"] or metrics["ttft_p99"] / 1e3 > opening - 0.5:
        bench.fail("did not have every stream open in time")
    return figures | {"cpu_us": used / (elapsed * streams * 1e3 / metrics["tpot_p50"]) * 1e6}


def per_stream(trial: Trial) -> Figures:
    """The growth of resident memory, once every stream has had its first token and is waiting for more."""
    gateway, port, _ = trial.start("--pace", "2ms", "--tokens-per-event", 10_000)
    replace(trial, case=replace(trial.case, prompt_bytes=1024)).warm_up(port)
    before, streams, wave = gateway.resident_kb(), trial.case.clients, 10
    with contextlib.ExitStack() as sockets:
        for first in range(0, streams, wave):
            trial.open_streams(sockets, port, range(first, first + wave), tokens=20_000)
        return {"kb": (gateway.resident_kb() - before) / streams}


def stall(trial: Trial) -> Figures:
    """The longest gap between tokens due every 5 ms, while one 30 MiB prompt after another passes the gateway.

    A second stream goes straight to its replica, to show the gaps that the busy machine causes by itself.
    """
    flags = [*ROOMY, "--context-tokens", 10_000_000, "--pace", "0s"]
    [other] = fleet.start(trial.stage, trial.hopwise, 1, flags, trial.other_cpu, model="long")
    pool = f'[pools.long]\nreplicas = ["http://127.0.0.1:{other}"]\n'
    _, port, replicas = trial.start("--pace", "5ms", config=pool)
    message = {"role": "user", "content": " the" * (30 << 18)}
    body = json.dumps({"model": "long", "max_tokens": 1, "messages": [message]}).encode()

    def upload() -> None:
        if not answers(port, gateways.CHAT, body):
            raise RigError("a long prompt was not answered")

    def longest_gap(port: int) -> float:
        with contextlib.ExitStack() as sockets:
            [stream] = trial.open_streams(sockets, port, range(1), tokens=100_000)
            times = [time.monotonic()]
            while times[-1] < times[0] + trial.seconds:
                if not stream.recv(65536):
                    raise RigError("the stream ended early")
                times.append(time.monotonic())
        return max(later - earlier for earlier, later in itertools.pairwise(times)) * 1e3

    upload()
    with ThreadPoolExecutor(3, initializer=os.sched_setaffinity, initargs=(0, {OTHER_CPU})) as threads:
        through, direct = threads.submit(longest_gap, port), threads.submit(longest_gap, replicas[0])
        while not through.done():
            threads.submit(upload).result()
        return {"through": through.result(), "direct": direct.result()}
