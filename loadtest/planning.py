#!/usr/bin/env python3
"""How near `hopwise plan`, from a recording at half load, comes to the capacity that `bench` then measures."""

import argparse
import json
import shlex
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

OBJECTIVE = 0.9
# The search for capacity moves by this ratio, and gives up after this many runs.
STRIDE = 1.15
MOST_RUNS = 8
PATIENCE = 3600
# Simulated replicas run faster than the clock, up to this many requests a real second, or this much for agents.
MOST_RATE = 20
AGENTS_SPEED = 10
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Case:
    """One kind of traffic on one kind of replica. Loads are in simulated time, as `bench` reports them."""

    args: argparse.Namespace
    profile: str | None
    workload: str
    folder: Path
    speed: float = 1

    @property
    def name(self) -> str:
        return f"{self.workload} on {self.profile or 'the given replicas'}"

    @property
    def is_agents(self) -> bool:
        return self.workload == "agents"

    def result(self, *words: object) -> Any:
        """Runs a command that writes JSON."""
        path = self.folder / "result.json"
        command = [self.args.hopwise, *map(str, words), "--json", str(path)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False)
        if done.returncode != 0:
            raise RuntimeError(done.stderr.strip().splitlines()[-1])
        return json.loads(path.read_text())

    @contextmanager
    def process(self, *words: object) -> Iterator[subprocess.Popen[bytes]]:
        command = [self.args.hopwise, *map(str, words)]
        child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            yield child
        finally:
            child.kill()
            child.wait()

    @contextmanager
    def gateway(self) -> Iterator[tuple[str, str]]:
        """A fresh gateway, on fresh replicas unless they were given. Yields its URL and its admin URL."""
        with ExitStack() as stack:
            replicas = list(self.args.replica)
            for _ in range(self.args.replicas if self.profile else 0):
                port = free_port()
                flags = ("--profile", self.profile, "--speed", self.speed)
                stack.enter_context(self.process("sim", "--replicas", 1, "--port", port, *flags))
                replicas.append(f"http://127.0.0.1:{port}")
                wait_for(f"{replicas[-1]}/health")
            public, admin = (f"127.0.0.1:{free_port()}" for _ in range(2))
            addresses = ("--listen", public, "--admin-listen", admin, "--threads", 1)
            stack.enter_context(self.process("serve", *addresses, "--replica", *replicas))
            wait_for(f"http://{admin}/readyz")
            yield f"http://{public}", f"http://{admin}"

    def bench(self, url: str, load: float, seed: int) -> float:
        """The share on time."""
        flags: list[object] = [
            "--speed",
            self.speed,
            "--seed",
            seed,
            *shlex.split(self.args.bench_flags),
        ]
        flags += ["--ttft", f"{self.args.ttft_ms}ms", "--tpot", f"{self.args.tpot_ms}ms"]
        if self.profile:
            flags += ["--profile", self.profile]
        if self.is_agents:
            flags += ["--users", max(1, round(load)), "--duration", f"{self.args.seconds}s"]
        else:
            flags += ["--workload", self.workload, "--rate", load, "--requests", self.args.requests]
        return float(self.result("bench", url, *flags)["points"][0]["summary"]["on_time"]["median"])

    def guess(self) -> float:
        """Only decides the load at which to record."""
        if self.args.guess:
            return float(self.args.guess)
        traffic = (
            ("--users", 8)
            if self.is_agents
            else ("--workload", self.workload, "--rate", 5, "--grow-by", "pace")
        )
        fleet = ("--profile", self.profile, "--replicas", self.args.replicas)
        return float(capacity(self.result("plan", *traffic, *fleet, "--quick", "--seeds", 1))["value"])

    def predict(self, load: float) -> list[float]:
        """Records at this load and plans. Gives the capacity, then the ends of its range."""
        trace, profile = self.folder / "trace.jsonl", self.folder / "profile.json"
        with self.gateway() as (url, admin):
            files = ("--trace", trace, "--profile", profile)
            with self.process("record", admin, "--duration", f"{PATIENCE}s", *files) as recorder:
                wait_for(f"{admin}/api/recording")
                self.bench(url, load, seed=1)
                recorder.terminate()
                if recorder.wait(PATIENCE) != 0:
                    raise RuntimeError("the recording failed")
        # The recording is in real time. `bench` sends its deadlines, except for agents.
        speed = self.speed
        flags = ["--loop", "open", "--grow-by", "pace", "--duration", f"{PATIENCE}s"]
        if self.is_agents:
            times = {
                "--ttft": self.args.ttft_ms,
                "--tpot": self.args.tpot_ms,
                "--duration": self.args.seconds * 1000,
            }
            flags = [
                "--loop",
                "closed",
                *(f"{flag}={round(ms * 1000 / speed)}us" for flag, ms in times.items()),
            ]
        found = capacity(self.result("plan", *files, *flags, "--quick"))
        return [
            float(found[key] or "nan") / (1 if self.is_agents else speed) for key in ("value", "low", "high")
        ]

    def on_time(self, load: float) -> float:
        with self.gateway() as (url, _):
            share = self.bench(url, load, seed=2)
        print(f"  {self.name} at {load:.3g}: {share:.1%} on time", flush=True)
        return share


def capacity(plan: Any) -> Any:
    if plan["capacity"]["load"] is None:
        raise RuntimeError("the plan found no capacity")
    return plan["capacity"]["load"]


def measure(on_time: Callable[[float], float], load: float, is_whole: bool) -> float:
    """Steps from `load` until the objective is crossed, and interpolates between the last two runs."""
    load = round(load) if is_whole else load
    share = on_time(load)
    for _ in range(MOST_RUNS - 1):
        is_met = share >= OBJECTIVE
        following = load * STRIDE if is_met else load / STRIDE
        if is_whole:
            following = max(round(following), load + 1) if is_met else min(round(following), load - 1)
        if following <= 0:
            break
        following_share = on_time(following)
        if (following_share >= OBJECTIVE) != is_met:
            return load + (following - load) * (share - OBJECTIVE) / (share - following_share)
        load, share = following, following_share
    raise RuntimeError("no run crossed the objective")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def wait_for(url: str) -> None:
    for _ in range(300):
        try:
            DIRECT.open(url, timeout=5).close()
            return
        except OSError:
            time.sleep(0.1)
    raise RuntimeError(f"{url} did not answer")


def report(case: Case) -> bool:
    """Prints a case's result, and says whether it has one."""
    name = case.name
    try:
        case.folder.mkdir()
        half = case.guess() / 2
        fastest = AGENTS_SPEED if case.is_agents else max(1, round(MOST_RATE / (2 * half)))
        case.speed = case.args.speed or (fastest if case.profile else 1)
        predicted, low, high = case.predict(half)
        print(
            f"{name}: recorded at {half:.3g}, predicted {predicted:.3g} ({low:.3g} to {high:.3g})", flush=True
        )
        measured = measure(case.on_time, predicted, case.is_agents)
    except (RuntimeError, subprocess.TimeoutExpired) as error:
        print(f"{name}: no result: {error}", flush=True)
        return False
    print(f"{name}: measured {measured:.3g}, an error of {predicted / measured - 1:+.0%}", flush=True)
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--hopwise", default="target/release/hopwise", help="the binary")
    add("--profiles", nargs="+", default=["reference", "dense", "moe"], help="of `hopwise sim`")
    add(
        "--workloads",
        nargs="+",
        default=["chat", "agents"],
        choices=["chat", "agent", "rag", "unique", "agents"],
    )
    add("--replicas", type=int, default=2, help="how many to simulate")
    add("--replica", nargs="+", default=[], metavar="URL", help="engines that are already running, instead")
    add("--guess", type=float, help="a rough capacity, at half of which to record; --replica needs it")
    add("--speed", type=float, help="of the simulator and of `bench`; default: by the load")
    add("--jobs", type=int, default=1, help="cases to run at once")
    add("--requests", type=int, default=1500, help="in each run of an open loop")
    add("--seconds", type=int, default=900, help="the simulated length of each run of agents")
    add("--ttft-ms", type=int, default=2000)
    add("--tpot-ms", type=int, default=100)
    add("--bench-flags", default="", help="such as --bench-flags='--max-prompt-tokens 200'")
    args = parser.parse_args()
    if args.replica and not args.guess:
        parser.error("--replica needs --guess")
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(args.jobs) as threads:
        profiles = [None] if args.replica else args.profiles
        cases = [
            Case(args, profile, workload, Path(folder, f"{workload}-{profile}"))
            for workload in args.workloads
            for profile in profiles
        ]
        results = list(threads.map(report, cases))
    return 0 if all(results) else 1


if __name__ == "__main__":
    raise SystemExit(main())
