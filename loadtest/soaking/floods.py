"""Clients that want more than there is, or that misbehave, beside ordinary traffic."""

import asyncio
import json
import resource
import socket

from rig.stage import RigError

from .client import WHOLE, Call, Ending, tally
from .site import BYSTANDER, Site

STREAMS = 5000
STALLED_READERS = 100
DRIPPERS = 1000
UPLOADS, UPLOAD_BYTES = 100, 30 << 20
DESCRIPTORS, CROWD = 256, 600

ROOMY = ("--max-sequences", 2 * STREAMS, "--cache-tokens", 10_000_000)


async def streams(site: Site) -> None:
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < (needed := 2 * STREAMS + 512):
        raise RigError(f"this case needs `ulimit -Hn` to be at least {needed}")
    # Each lasts 40 s, with an event every 5.
    site.serve_beside_bystanders("", "--pace", "250ms", "--tokens-per-event", 20, *ROOMY)
    calls: list[Call] = []
    running: list[asyncio.Task[Ending]] = []
    async with site.bystanders():
        while len(calls) < STREAMS:
            batch = [Call(site.port, "sim", 160, f"Hello {len(calls) + n}") for n in range(100)]
            calls += batch
            running += [asyncio.create_task(call.run()) for call in batch]
            # Few enough are without a token for the default max_queue to hold them.
            while sum(not call.received and not call.is_over for call in calls[-1500:]) > 500:
                await asyncio.sleep(0.05)
        while not all(call.received or call.is_over for call in calls):
            await asyncio.sleep(0.1)
        at_once = sum(call.is_streaming() for call in calls)
        endings = await asyncio.gather(*running)
    site.check(f"{STREAMS:,} streams are open at once", at_once == STREAMS, f"{at_once:,}")
    _check_endings(site, "all end whole", endings, {WHOLE})
    site.check_peak_memory(1024)
    await site.check_idle()


async def stalled_readers(site: Site) -> None:
    site.serve_beside_bystanders("server.write_timeout = '3s'", "--pace", "0s", *ROOMY)
    # Each answer is about 4 MB.
    calls = [Call(site.port, "sim", 20_000) for _ in range(STALLED_READERS)]
    async with site.bystanders():
        for call in calls:
            call.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16 << 10)
            await call.send()
        log = site.stage.folder / "access.log"
        await site.until(lambda _: log.read_text().count('"sim"') >= len(calls), 120)
    await site.check_idle()
    endings = await asyncio.gather(*(call.read() for call in calls))
    _check_endings(site, "each is cut off, and can tell", endings, {"broken off"})
    site.check_peak_memory(128)


async def header_drippers(site: Site) -> None:
    site.serve_beside_bystanders("")

    async def drip() -> Ending:
        call = Call(site.port, "sim", 1)
        with call.socket:
            await call.connect()
            answer = asyncio.create_task(call.read())
            for byte in call.head(0):
                await call.write(bytes([byte]))
                if (await asyncio.wait([answer], timeout=1))[0]:
                    break
            return await answer

    async with site.bystanders():
        endings = await asyncio.gather(*(drip() for _ in range(DRIPPERS)))
    _check_endings(site, "each is told that it was too slow", endings, {"refused 408 timeout"})
    site.check_peak_memory(128)
    await site.check_idle()


async def uploads(site: Site) -> None:
    # Beyond this limit on its writable memory, an allocation fails and the process dies.
    site.serve_beside_bystanders("", "--pace", "50ms", limits=[f"--data={1 << 30}"])
    calls = [Call(site.port, "sim", 4) for _ in range(UPLOADS)]
    body = json.dumps(calls[0].body | {"attachment": "x" * UPLOAD_BYTES}).encode()
    most, all_begun = body[:-1], asyncio.Barrier(UPLOADS)

    async def upload(call: Call) -> Ending:
        with call.socket:
            await call.connect()
            await call.write(call.head(len(body)))
            answer, sending = asyncio.create_task(call.read()), asyncio.create_task(call.write(most))
            await asyncio.wait([answer, sending], return_when=asyncio.FIRST_COMPLETED)
            sending.cancel()
            # None ends until all that were let in are in memory together.
            await all_begun.wait()
            if not answer.done():
                await call.write(body[-1:])
            return await answer

    async with site.bystanders():
        endings = await asyncio.gather(*map(upload, calls))
    _check_endings(site, "each is served or refused", endings, {WHOLE, "refused 503 queue_full"})
    site.check("some are served", Ending(WHOLE) in endings, str(endings.count(Ending(WHOLE))))
    site.check_peak_memory(1024)
    await site.check_idle()


async def connection_limit(site: Site) -> None:
    """The gateway sizes max_connections to its descriptors, and so never runs out."""
    await _crowd(site, "")


async def no_descriptors(site: Site) -> None:
    """With max_connections set too high, it does run out."""
    await _crowd(site, f"server.max_connections = {2 * CROWD}")


async def _crowd(site: Site, config: str) -> None:
    site.serve_beside_bystanders(config, "--pace", "250ms", *ROOMY, limits=[f"--nofile={DESCRIPTORS}"])
    earlier = [Call(site.port, BYSTANDER, 160) for _ in range(10)]
    running = asyncio.gather(*(call.run() for call in earlier))
    while not all(call.received or call.is_over for call in earlier):
        await asyncio.sleep(0.05)
    endings = await asyncio.gather(*(Call(site.port, "sim", 8).run() for _ in range(CROWD)))
    _check_endings(site, f"each of {CROWD} is served or refused", endings, {WHOLE, "refused 503 queue_full"})
    site.check("the limit was reached", set(endings) != {Ending(WHOLE)}, f"{DESCRIPTORS} descriptors")
    _check_endings(site, "streams that were open carry on", await running, {WHOLE})
    async with site.bystanders():
        await asyncio.sleep(2)
    blamed = site.gateway.log.read_text().count("WARN replica")
    site.check("no replica is blamed", blamed == 0, f"{blamed} warnings")
    await site.check_idle()


def _check_endings(site: Site, claim: str, endings: list[Ending], allowed: set[str]) -> None:
    site.check(claim, set(map(str, endings)) <= allowed, tally(endings))
