"""Steady load while replicas fail or fall sick, the store fails, the config is reloaded and the binary is upgraded."""

import asyncio
import random
import signal
import socket
import statistics
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from rig import tools
from rig.stage import Process, RigError, free_ports

from .answer import CHAT, COMPLETIONS, RESPONSES
from .client import RESUMED, WHOLE, Call, Ending, tally
from .site import Site

LEAST_SECONDS = 90
REPLICAS = 3
REQUESTS_PER_SECOND = 25
OUTAGE_SECONDS = 4
# Long enough for the gateway to stop waiting for the replica's first tokens.
FROZEN_SECONDS = 12
SICK_SECONDS = 5
# Lines of the simulator's --sickness-file. The probes of such a replica still pass.
SICKNESSES = (
    "status 400",
    "status 404",
    "status 500",
    "garbage",
    "silence",
    "error-after 3",
    "abort-after 0",
    "abort-after 3",
    "stall-after 3",
)
# How long a replica that is well again may go without serving an answer.
RECOVERY_SECONDS = 60
# Memory is flat if it grows by less than this between the third and the last sixth of a process's life.
FLAT_MIB = 2
BELIEVED_REJECTIONS = 3
# The gateway keeps its latest few thousand requests, so in a shorter run it is still filling up.
FLAT_SECONDS = 540

# The index and the cache are small so that they fill early: any later growth is a leak. The limits are
# far above the load, but a slot that leaks in each fault would reach them. The wait for a first
# token ends requests on a silent replica, and is too long to help with a frozen one.
CONFIG = """
store.url = 'redis://127.0.0.1:{store}'
cache.max_size = '256KiB'
cache.max_entry = '64KiB'
pools.main.max_index_size = '256KiB'
pools.main.resume = true
pools.main.stall_timeout = '3s'
pools.main.first_token_timeout = '15s'
tenants.soak.requests_per_minute = {rate}
tenants.soak.tokens_per_minute = 10000000
tenants.soak.max_concurrent = 128
"""

Fault = Callable[[], Awaitable[None]]


class Faults:
    """Each takes away one thing for a while, and returns when it is back.

    So two replicas are always well, and either has room for the whole load: nothing excuses a lost answer.
    """

    def __init__(self, site: Site) -> None:
        self.site, self.random = site, random.Random(site.seed)
        self.store_port, self.ports = free_ports(), [free_ports() for _ in range(REPLICAS)]
        self.store = self._start_store()
        self.replicas = {port: self._start_replica(port) for port in self.ports}
        self.done: Counter[str] = Counter()
        self.current = "no fault"
        # The replica of each whole answer, in order.
        self.served: list[str | None] = []
        self.surprises: list[str] = []
        self._configure()
        site.serve()

    async def run(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        # These come first, so that one process lives through all the rest and can show a leak.
        for first in (self.upgrade, self.kill_store_and_upgrade, self.upgrade):
            await self.inject(first.__name__, first)
        plain: list[Fault] = [self.kill_replica, self.freeze_replica, self.freeze_then_kill_replica]
        plain += [self.kill_store, self.freeze_store, self.reload, self.bad_reload]
        faults = {fault.__name__: fault for fault in plain}
        faults |= {f"sick ({sickness})": partial(self.sicken_replica, sickness) for sickness in SICKNESSES}
        while True:
            for name in self.random.sample(list(faults), len(faults)):
                if time.monotonic() >= end and all(self.done[name] for name in faults):
                    return
                await self.inject(name, faults[name])

    async def inject(self, name: str, fault: Fault) -> None:
        await asyncio.sleep(2)
        self.current = name
        await fault()
        await self._expect(name, replica_available=REPLICAS, store_up=1, config_valid=1)
        self.done[name] += 1

    async def sicken_replica(self, sickness: str) -> None:
        # One that has just served is sure to be getting requests.
        port = next(int(name.rpartition(":")[2]) for name in reversed(self.served) if name)
        self._set_sickness(port, sickness)
        await asyncio.sleep(SICK_SECONDS)
        self._set_sickness(port, "")
        # What it serves from now on, it began after it was well.
        await asyncio.sleep(2)
        since, deadline = len(self.served), time.monotonic() + RECOVERY_SECONDS
        while f"127.0.0.1:{port}" not in self.served[since:]:
            if time.monotonic() > deadline:
                self.surprises.append(f"{self.current}: unused {RECOVERY_SECONDS} s after it was well")
                return
            await asyncio.sleep(0.2)

    async def kill_replica(self, frozen_seconds: float = 0) -> None:
        port = self.random.choice(self.ports)
        self.replicas[port].child.send_signal(signal.SIGSTOP)
        await asyncio.sleep(frozen_seconds)
        self.replicas[port].child.kill()
        await self._expect("kill_replica", replica_available=REPLICAS - 1)
        await asyncio.sleep(OUTAGE_SECONDS / 2)
        self.replicas[port] = await asyncio.to_thread(self._start_replica, port)

    async def freeze_then_kill_replica(self) -> None:
        await self.kill_replica(OUTAGE_SECONDS / 2)

    async def freeze_replica(self) -> None:
        replica = self.replicas[self.random.choice(self.ports)]
        await self._freeze(replica, FROZEN_SECONDS, replica_available=REPLICAS - 1)

    async def kill_store(self, upgrade: bool = False) -> None:
        self.store.child.kill()
        await self._expect("kill_store", store_up=0)
        await (self.upgrade() if upgrade else asyncio.sleep(OUTAGE_SECONDS))
        self.store = await asyncio.to_thread(self._start_store)

    async def freeze_store(self) -> None:
        await self._freeze(self.store, OUTAGE_SECONDS, store_up=0)

    async def reload(self) -> None:
        before = (await asyncio.to_thread(self.site.metrics)).get("reloads_total", 0)
        self._configure()
        self.site.gateway.child.send_signal(signal.SIGHUP)
        await self._expect("reload", reloads_total=before + 1)

    async def bad_reload(self) -> None:
        self._configure("pools.main.no_such_key = 1")
        await self._expect("bad_reload", config_valid=0)
        self._configure()

    async def upgrade(self) -> None:
        old = self.site.gateway
        await asyncio.to_thread(self.site.serve, "--upgrade")
        await asyncio.to_thread(old.wait)

    async def kill_store_and_upgrade(self) -> None:
        await self.kill_store(upgrade=True)

    def leases(self) -> int:
        """The slots that the store has on the tenant's account."""
        with socket.create_connection(("127.0.0.1", self.store_port), timeout=10) as store:
            store.sendall(b"ZCARD hopwise:v1:{soak}:leases\r\n")
            return int(store.recv(64)[1:])

    async def _freeze(self, process: Process, seconds: float, **expected: float) -> None:
        process.child.send_signal(signal.SIGSTOP)
        await asyncio.gather(asyncio.sleep(seconds), self._expect(f"freezing {process.name}", **expected))
        process.child.send_signal(signal.SIGCONT)

    async def _expect(self, fault: str, **expected: float) -> None:
        metrics = await self.site.until(lambda metrics: expected.items() <= metrics.items())
        if not expected.items() <= metrics.items():
            self.surprises.append(f"{fault}: { ({name: metrics.get(name) for name in expected}) }")

    def _configure(self, more: str = "") -> None:
        rate = self.random.randrange(50_000, 60_000)
        self.site.configure({"main": self.ports}, CONFIG.format(store=self.store_port, rate=rate) + more)

    def _set_sickness(self, port: int, sickness: str) -> None:
        self.site.stage.write(f"sickness-{port}", sickness)
        self.replicas[port].child.send_signal(signal.SIGHUP)

    def _start_replica(self, port: int) -> Process:
        file = self.site.stage.write(f"sickness-{port}", "")
        return self.site.replica(port, "sim", "--pace", "100ms", "--sickness-file", file)

    def _start_store(self) -> Process:
        flags = ["--bind", "127.0.0.1", "--port", self.store_port, "--save", ""]
        store = self.site.stage.start([tools.program("valkey-server"), *flags])
        store.wait_until(lambda: "Ready to accept" in store.log.read_text())
        return store


async def run(site: Site) -> None:
    faults, choose = Faults(site), random.Random(site.seed)
    openings = [choose.randbytes(1000).hex() for _ in range(8)]
    # The gateway does not know this replica. It says at once what each answer should be.
    reference = free_ports()
    site.replica(reference, "sim", "--pace", "0s")
    streams: list[Ending] = []
    others: list[Ending] = []
    failures: Counter[str] = Counter()
    memory: list[tuple[int, float, int]] = []

    async def ask() -> None:
        """Mostly streams. One in five is not streamed, and one in ten can be cached."""
        is_stream, tokens = choose.random() > 0.2, choose.randint(2, 16)
        prompt = choose.choice(openings) + choose.randbytes(500).hex()
        path = choose.choice([CHAT, CHAT, CHAT, COMPLETIONS, RESPONSES])
        temperature = 1
        if choose.random() < 0.1:
            path, prompt, temperature = CHAT, choose.choice(openings), 0
        call = Call(site.port, "sim", tokens, prompt, path, stream=is_stream, temperature=temperature)
        began_in = faults.current
        ending = await call.run()
        if ending.kind in (WHOLE, RESUMED):
            unbroken = Call(reference, "sim", tokens, prompt, path, stream=False)
            await unbroken.run()
            if call.answer is None or unbroken.answer is None:
                raise RigError("the reference replica gave no answer")
            if difference := call.answer.difference(unbroken.answer):
                ending = Ending("wrong", difference)
        (streams if is_stream else others).append(ending)
        if ending.kind == WHOLE:
            faults.served.append(call.replica)
        elif ending.kind != RESUMED:
            during = began_in if began_in == faults.current else f"{began_in}, then {faults.current}"
            failures[f"{during}: {path}{' stream' if is_stream else ''} {ending}"] += 1

    async with asyncio.TaskGroup() as group:
        injecting = group.create_task(faults.run(site.seconds))
        while not injecting.done():
            group.create_task(ask())
            await asyncio.sleep(choose.expovariate(REQUESTS_PER_SECOND))
            if choose.random() < 1 / REQUESTS_PER_SECOND:
                pid = site.gateway.child.pid
                memory.append((pid, site.memory_mib(), len(list(Path(f"/proc/{pid}/fd").iterdir()))))

    done = ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in sorted(faults.done.items()))
    site.check(
        "each fault is noticed, and so is its end", not faults.surprises, "; ".join(faults.surprises) or done
    )
    await _check_endings(site, streams, others, faults.done["sick (status 400)"])
    for failure, count in failures.items():
        print(f"           {count} in or after {failure}")
    await site.check_idle()
    await asyncio.sleep(1)
    site.check("the store holds no slot", (leases := faults.leases()) == 0, f"{leases} held")
    life = [sample for sample in memory if sample[0] == site.gateway.child.pid]
    early, late = life[len(life) // 3 : len(life) // 2], life[-len(life) // 6 :]
    before, after = (statistics.median(sample[1] for sample in part) for part in (early, late))
    growth = f"{before:.1f} MiB, then {after:.1f} MiB"
    if site.seconds < FLAT_SECONDS:
        print(f"  -      memory is judged only from --seconds {FLAT_SECONDS}: {growth}")
    else:
        site.check("memory is flat", after - before < FLAT_MIB, growth)
    before, after = (statistics.median(sample[2] for sample in part) for part in (early, late))
    site.check("descriptors are flat", after < 1.5 * before, f"{before:.0f}, then {after:.0f}")


async def _check_endings(site: Site, streams: list[Ending], others: list[Ending], rejecting: int) -> None:
    unclear = [ending for ending in streams + others if ending.kind in ("broken", "wrong")]
    site.check(
        "every request gets the unbroken answer or an explicit error",
        not unclear,
        f"{len(streams + others):,} requests; {tally(unclear)} otherwise",
    )
    # A replica's first 400s cannot be told from a client's own mistakes, so they are passed on.
    believed = [ending for ending in streams + others if ending.detail.startswith("400")]
    site.check(
        "a replica that answers 400 to everything is soon doubted",
        len(believed) <= BELIEVED_REJECTIONS * rejecting,
        f"{len(believed)} reached a client, in {rejecting} such faults",
    )
    streams, others = ([ending for ending in part if ending not in believed] for part in (streams, others))
    kinds = Counter(ending.kind for ending in streams)
    lost = [ending for ending in streams if ending.kind not in (WHOLE, RESUMED)]
    counts = f"{kinds[WHOLE]:,} whole, {kinds[RESUMED]:,} resumed, {len(lost):,} lost"
    site.check("no stream is lost", not lost, f"{counts} ({tally(lost)})" if lost else counts)
    site.check("no other request fails", set(others) == {Ending(WHOLE)}, tally(others))
    counted = (await asyncio.to_thread(site.metrics)).get("resumes_total", 0)
    # A stream can be resumed more than once.
    site.check(
        "resumes happen and are counted", 0 < kinds[RESUMED] <= counted, f"{counted:,.0f} in the metrics"
    )
