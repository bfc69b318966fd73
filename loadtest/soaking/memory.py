"""Everything that takes memory, at once, under a small limit; and memory going back after a burst."""

import asyncio
import contextlib
import itertools
import json
import random
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import ClassVar

from rig.stage import free_ports

from .client import WHOLE, Call
from .site import BYSTANDER, Site

MIB = 1 << 20
LIMIT = 256 * MIB
MODEL, FLOOD_KEY = "embed", "sk-flood"
PHASE_SECONDS = 5
# More than the budget has room for.
CROWD = 1500
# Of the answers, in bytes. Sizes that differ are what fragments an allocator's memory.
ANSWER_SIZES = (3_900_000, 3_900_000, 1_100_000, 300_000, 40_000)
UPLOAD_SIZES = (30 * MIB, 20 * MIB, 5 * MIB, 900_000, 100_000)
PADDING = memoryview(b"x" * max(UPLOAD_SIZES))


class Embedder(BaseHTTPRequestHandler):
    """A replica whose answers are as long as their input says."""

    protocol_version = "HTTP/1.1"
    answers: ClassVar = {
        size: b'{"object":"list","data":[{"index":0,"embedding":[%s1]}]}' % (b"0.12345678," * (size // 11))
        for size in ANSWER_SIZES
    }

    def do_GET(self) -> None:
        self._send(json.dumps({"data": [{"id": MODEL}]}).encode())

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self._send(self.answers[int(request["input"].split()[0])])

    def handle(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            super().handle()

    def log_message(self, *_: object) -> None:
        pass

    def _send(self, body: bytes) -> None:
        head = f"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        self.wfile.write(head.encode())
        self.wfile.write(body)


class EmbedderServer(ThreadingHTTPServer):
    request_queue_size = 1024


class Flood:
    """One tenant's clients, none of which ends what it begins."""

    def __init__(self, site: Site) -> None:
        self.site, self.random, self.serial = site, random.Random(site.seed), itertools.count()
        self.statuses: Counter[str] = Counter()

    async def upload(self, size: int = 0) -> None:
        size = size or self.random.choice(UPLOAD_SIZES)
        await self._hold(self._head(size), PADDING[: size - 1])

    async def miss(self) -> None:
        await self._embed(f"{self.random.choice(ANSWER_SIZES)} {next(self.serial)}")

    async def hit(self) -> None:
        await self._embed(f"{self.random.choice(ANSWER_SIZES)} again {self.random.randrange(4)}")

    async def head(self) -> None:
        await self._hold(b"POST /v1/embeddings HTTP/1.1\r\nx-padding: ", PADDING[:60_000])

    async def _embed(self, text: str) -> None:
        body = json.dumps({"model": MODEL, "input": text}).encode()
        await self._hold(self._head(len(body)), memoryview(body))

    def _head(self, length: int) -> bytes:
        return (
            f"POST /v1/embeddings HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {FLOOD_KEY}\r\n"
            f"content-length: {length}\r\n\r\n"
        ).encode()

    async def _hold(self, head: bytes, body: memoryview) -> None:
        """Sends until there is an answer, reads only its status, and stays until it is cancelled."""
        loop = asyncio.get_running_loop()
        with socket.socket() as client, contextlib.suppress(OSError):
            client.setblocking(False)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16 << 10)
            await loop.sock_connect(client, ("127.0.0.1", self.site.port))
            await loop.sock_sendall(client, head)
            sending = asyncio.create_task(loop.sock_sendall(client, body))
            try:
                if status := (await loop.sock_recv(client, 12))[9:].decode():
                    self.statuses[status] += 1
            finally:
                sending.cancel()
                await asyncio.gather(sending, return_exceptions=True)
            await asyncio.Event().wait()


async def mix(site: Site) -> None:
    with _serving(site, [f"--data={LIMIT}"]):
        flood, before = Flood(site), site.memory_mib("RssAnon")
        # Each kind alone, and then all together, so that each inherits the memory that the others have left.
        phases: list[dict[Callable[[], Coroutine[None, None, None]], int]] = [
            {flood.miss: 200},
            {flood.miss: CROWD},
            {flood.upload: 60},
            {flood.head: 600},
            {flood.hit: 200},
            *[{flood.miss: 150, flood.hit: 150, flood.upload: 40, flood.head: 200}] * 3,
        ]
        most_data, large = 0.0, []
        async with site.bystanders():
            for phase in phases:
                kinds = [kind for kind, count in phase.items() for _ in range(count)]
                flood.random.shuffle(kinds)
                clients = [asyncio.create_task(kind()) for kind in kinds]
                end = time.monotonic() + PHASE_SECONDS
                while time.monotonic() < end and site.gateway.child.poll() is None:
                    most_data = max(most_data, site.memory_mib("VmData"))
                    await asyncio.sleep(0.05)
                large.append(await Call(site.port, BYSTANDER, 4, attachment="x" * 8 * MIB).run())
                await _stop(clients)
        is_alive = site.gateway.child.poll() is None
        site.check(
            "the process lives", is_alive, f"at most {most_data:.0f} of {LIMIT // MIB} MiB were mapped"
        )
        if not is_alive:
            return
        served = sum(ending.kind == WHOLE for ending in large)
        site.check(
            "another tenant's 8 MiB uploads are served", served == len(large), f"{served} of {len(large)}"
        )
        site.check(
            "the flood is served or refused", set(flood.statuses) == {"200", "503"}, str(dict(flood.statuses))
        )
        site.check_peak_memory(LIMIT // MIB)
        await site.check_idle()
        cached = site.metrics().get("cache_bytes", 0) / MIB
        await _check_given_back(site, before + cached)


async def burst(site: Site) -> None:
    with _serving(site, []):
        flood, before = Flood(site), site.memory_mib("RssAnon")
        clients = [asyncio.create_task(flood.upload(size)) for size in [20 * MIB] * 10 + [250_000] * 450]
        await site.until(lambda _: site.memory_mib("RssAnon") > before + 300)
        peak = site.memory_mib("RssAnon")
        site.check("a burst takes 300 MiB", peak > before + 300, f"from {before:.0f} to {peak:.0f} MiB")
        await _stop(clients)
        await _check_given_back(site, before)


@contextlib.contextmanager
def _serving(site: Site, limits: list[str]) -> Iterator[None]:
    with EmbedderServer(("127.0.0.1", 0), Embedder) as embedder:
        threading.Thread(target=embedder.serve_forever, daemon=True).start()
        try:
            ports = {MODEL: embedder.server_port, BYSTANDER: free_ports()}
            site.replica(ports[BYSTANDER], BYSTANDER, "--pace", "50ms")
            pools = {name: [port] for name, port in ports.items()}
            # As many threads as the default gives under that limit, however many cores there are.
            site.configure(pools, f"cache = {{}}\ntenants.flood.keys = ['{FLOOD_KEY}']\nserver.threads = 4")
            site.serve(limits=limits)
            site.gateway.wait_until(lambda: site.metrics().get("replica_available") == len(pools))
            yield
        finally:
            embedder.shutdown()


async def _stop(clients: list[asyncio.Task[None]]) -> None:
    for client in clients:
        client.cancel()
    await asyncio.gather(*clients, return_exceptions=True)


async def _check_given_back(site: Site, expected_mib: float) -> None:
    """It sends nothing meanwhile, not even to the admin port."""
    start, most = time.monotonic(), expected_mib + 40
    while (now := site.memory_mib("RssAnon")) > most and time.monotonic() < start + 20:
        await asyncio.sleep(0.2)
    seen = f"{now:.0f} MiB after {time.monotonic() - start:.0f} s"
    site.check(f"memory falls under {most:.0f} MiB once it is idle", now <= most, seen)
