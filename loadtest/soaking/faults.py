"""Steady load while replicas and the store fail, the config is reloaded and the binary is upgraded."""

import asyncio
import random
import signal
import socket
import statistics
import time
from collections import Counter
from pathlib import Path

from rig import tools
from rig.stage import Process, free_ports

from .client import WHOLE, Call, Ending, tally
from .site import Site

LEAST_SECONDS = 90
REPLICAS = 3
REQUESTS_PER_SECOND = 25
OUTAGE_SECONDS = 4
# Long enough for the gateway to stop waiting for the replica's first tokens.
FROZEN_SECONDS = 12
# Memory is flat if it grows by less than this between the third and the last sixth of a process's life.
FLAT_MIB = 2
# The gateway keeps its latest few thousand requests, so in a shorter run it is still filling up.
FLAT_SECONDS = 540

# The index and the cache are small so that they fill early: any later growth is a leak. The limits are
# far above the load, but a slot that leaks in each fault would reach them.
CONFIG = """
store.url = 'redis://127.0.0.1:{store}'
cache.max_size = '256KiB'
cache.max_entry = '64KiB'
pools.main.max_index_size = '256KiB'
pools.main.stall_timeout = '3s'
tenants.soak.requests_per_minute = {rate}
tenants.soak.tokens_per_minute = 10000000
tenants.soak.max_concurrent = 128
"""


class Faults:
    """Each takes away one thing for a while, and returns when it is back."""

    def __init__(self, site: Site) -> None:
        self.site, self.random = site, random.Random(site.seed)
        self.store_port, self.ports = free_ports(), [free_ports() for _ in range(REPLICAS)]
        self.store = self._start_store()
        self.replicas = {port: self._start_replica(port) for port in self.ports}
        self.done: Counter[str] = Counter()
        # When a replica was out, which alone excuses an interrupted stream.
        self.outages: list[tuple[float, float]] = []
        self.surprises: list[str] = []
        self._configure()
        site.serve()

    async def run(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        # These come first, so that one process lives through all the rest and can show a leak.
        await self.inject("upgrade", "kill_store_and_upgrade", "upgrade")
        names = ["kill_replica", "freeze_replica", "freeze_then_kill_replica", "kill_store", "freeze_store"]
        names += ["reload", "bad_reload"]
        while True:
            for name in self.random.sample(names, len(names)):
                if time.monotonic() >= end and all(self.done[name] for name in names):
                    return
                await self.inject(name)

    async def inject(self, *names: str) -> None:
        for name in names:
            await asyncio.sleep(2)
            start = time.monotonic()
            await getattr(self, name)()
            if name.endswith("replica"):
                self.outages.append((start, time.monotonic()))
            await self._expect(name, replica_available=REPLICAS, store_up=1, config_valid=1)
            self.done[name] += 1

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

    def _start_replica(self, port: int) -> Process:
        return self.site.replica(port, "sim", "--pace", "100ms")

    def _start_store(self) -> Process:
        flags = ["--bind", "127.0.0.1", "--port", self.store_port, "--save", ""]
        store = self.site.stage.start([tools.program("valkey-server"), *flags])
        store.wait_until(lambda: "Ready to accept" in store.log.read_text())
        return store


async def run(site: Site) -> None:
    faults, choose = Faults(site), random.Random(site.seed)
    openings = [choose.randbytes(1000).hex() for _ in range(8)]
    seen: list[tuple[Ending, float, float]] = []
    memory: list[tuple[int, float, int]] = []

    async def ask() -> None:
        """Mostly streams. One in five is not streamed, and one in ten can be cached."""
        roll, prompt = choose.random(), choose.choice(openings) + choose.randbytes(500).hex()
        call = Call(site.port, "sim", choose.randint(2, 16), prompt, stream=roll > 0.2)
        if choose.random() < 0.1:
            call.body |= {
                "temperature": 0,
                "messages": [{"role": "user", "content": choose.choice(openings)}],
            }
        seen.append((await call.run(), call.started, call.ended))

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
    _check_endings(site, seen, faults.outages)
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


def _check_endings(
    site: Site, seen: list[tuple[Ending, float, float]], outages: list[tuple[float, float]]
) -> None:
    endings = [ending for ending, _, _ in seen]
    kinds = {ending.kind for ending in endings}
    site.check("every request ends whole or in an explicit error", "lost" not in kinds, tally(endings))
    tokenless = [ending for ending in endings if ending.kind == "refused"]
    site.check("none that had no token fails", WHOLE in kinds and not tokenless, f"{tally(tokenless)} failed")
    unexcused = [
        ending
        for ending, started, ended in seen
        if ending.kind == "interrupted" and not any(started < to and ended > since for since, to in outages)
    ]
    site.check("only a replica's failure interrupts a stream", not unexcused, f"{tally(unexcused)} otherwise")
