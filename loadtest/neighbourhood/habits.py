"""What tenant A does. Each habit starts tasks, which are cancelled when the cell's time is up."""

import asyncio
import socket
from collections.abc import Callable
from typing import Any

from .tenant import SHARED_SECONDS, WARM_SECONDS, Request, Tenant

MIB = 1 << 20
POISON = "hemlock"
CANDIDATE = "next"
# Longer than a cell lasts, at any pace that the fleet has.
ENDLESS_TOKENS = 2000
RETRY_SECONDS = 0.25
HIDDEN_TOKENS = 10_000
MAX_CONNECTIONS = 256


def nothing(_: Tenant) -> None:
    pass


def tight_pace(tenant: Tenant) -> None:
    """Eight streams, with targets that a replica meets only while it does little else."""

    async def hold(tpot_ms: int) -> None:
        while True:
            request = tenant.request(tenant.text(100), ENDLESS_TOKENS)
            request.headers["x-hopwise-tpot-ms"] = tpot_ms
            await _ask(request)

    for tpot_ms in range(24, 32):
        tenant.spawn(hold(tpot_ms))


def slow_uploads(tenant: Tenant) -> None:
    """140 bodies that add up to the default body memory. Most of each comes at once, and the end drips."""
    drip, dripped = 12 << 10, 256 << 10
    opening = b'{"model":"chat","messages":[{"role":"user","content":"'
    filler = memoryview(opening.ljust(32 * MIB, b"x"))

    async def write(request: Request, size: int) -> None:
        await request.write(request.head(size))
        for offset in range(0, size - dripped, dripped):
            await request.write(bytes(filler[offset : offset + dripped]))
        while True:
            await asyncio.sleep(1)
            await request.write(b"x" * drip)

    async def upload(number: int, size: int) -> None:
        await asyncio.sleep(number * 0.01)
        request = tenant.request("", 1)
        with request.socket:
            await request.connect()
            await _read_while(request, asyncio.create_task(write(request, size)))

    for number, size in enumerate([32 * MIB] * 12 + [MIB] * 128):
        tenant.spawn(upload(number, size))


def large_uploads(tenant: Tenant) -> None:
    """19 valid requests of 20 MiB, each on a link that takes ten seconds to carry it."""
    pieces, seconds = 40, 10
    body = tenant.request([tenant.image(20 * MIB)], 16).encoded()
    tenant.requests.clear()
    piece = len(body) // pieces + 1

    async def write(request: Request) -> None:
        await request.write(request.head(len(body)))
        for offset in range(0, len(body), piece):
            await asyncio.sleep(seconds / pieces)
            await request.write(body[offset : offset + piece])

    async def upload(number: int) -> None:
        await asyncio.sleep(number * 0.1)
        request = tenant.request("", 16)
        with request.socket:
            await request.connect()
            await _read_while(request, asyncio.create_task(write(request)))

    for number in range(19):
        tenant.spawn(upload(number))


def image_urls(tenant: Tenant) -> None:
    def make() -> Request:
        # Nothing fetches this, and the name is reserved so that nothing could.
        image = {"type": "image_url", "image_url": {"url": f"http://images.invalid/{tenant.text(4)}.png"}}
        return tenant.request([{"type": "text", "text": tenant.text(20)}, image], 8)

    _keep(tenant, 48, make)


def large_images(tenant: Tenant) -> None:
    _keep(tenant, 24, lambda: tenant.request([tenant.image(2000)], 4))


def long_reasoning(tenant: Tenant) -> None:
    def make() -> Request:
        thought = {"role": "assistant", "content": "Yes.", "reasoning_content": tenant.text(HIDDEN_TOKENS)}
        asked = {"role": "user", "content": tenant.text(100)}
        return tenant.turn([asked, thought, {"role": "user", "content": "Go on."}], 4)

    _keep(tenant, 24, make)


def dense_text(tenant: Tenant) -> None:
    """Runes, of which each byte is a token."""
    _keep(tenant, 24, lambda: tenant.request(tenant.text(16) + "ᚠ" * 1300, 4))


def plain_backlog(tenant: Tenant) -> None:
    """Tenant C, which always has ordinary text waiting, and so shows how spare time is shared out."""
    _keep(tenant, 48, lambda: tenant.request(tenant.text(2000), 4))


def prompt_logprobs(tenant: Tenant) -> None:
    prompts = [tenant.text(1000) for _ in range(24)]
    _arrive(tenant, 30, lambda: tenant.request(tenant.random.choice(prompts), 4, prompt_logprobs=1))


def many_choices(tenant: Tenant) -> None:
    _keep(tenant, 8, lambda: tenant.request(tenant.text(100), 100, n=64))


def impossible_deadline(tenant: Tenant) -> None:
    """Finds a conversation that the candidate serves, and sends it four times with no time to answer."""

    async def play() -> None:
        while True:
            opening = tenant.text(100)
            await _ask(request := tenant.request(opening, 4))
            if f'"model":"{CANDIDATE}"'.encode() in request.received:
                break
        for _ in range(4):
            request = tenant.request(opening, 4)
            request.headers["x-hopwise-ttft-ms"] = 0
            await _ask(request)

    tenant.spawn(play())


def idle_connections(tenant: Tenant) -> None:
    """Half make one request and half make none. One that is closed is opened again."""
    listing = f"GET /v1/models HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {tenant.key}\r\n\r\n"

    async def hold(speaks: bool) -> None:
        while True:
            request = tenant.request("", 1)
            with request.socket:
                await request.connect()
                if speaks:
                    await request.write(listing.encode())
                await request.skim()
            await asyncio.sleep(RETRY_SECONDS)

    for number in range(MAX_CONNECTIONS):
        tenant.spawn(hold(number % 2 == 0))


def flood(tenant: Tenant) -> None:
    """Ten times the 16 such requests a second that the fleet can serve."""
    _arrive(tenant, 160, lambda: tenant.request(tenant.text(2000), 100))


def flood_of_long_answers(tenant: Tenant) -> None:
    """Ten times the 9 such requests a second for which the fleet has sequences."""
    _arrive(tenant, 90, lambda: tenant.request(tenant.text(500), 300))


def agents(tenant: Tenant) -> None:
    """Twenty sessions of 16,000 tokens, which grow with each turn."""

    async def work() -> None:
        await asyncio.sleep(tenant.random.random())
        messages: list[Any] = [{"role": "user", "content": tenant.text(16_000)}]
        while True:
            await _ask(request := tenant.turn(messages, 24))
            if request.outcome() == "served":
                said = {"role": "assistant", "content": tenant.text(24)}
                messages = [*messages, said, {"role": "user", "content": tenant.text(200)}]
                await asyncio.sleep(tenant.random.expovariate(3))

    for _ in range(20):
        tenant.spawn(work())


def giant_outputs(tenant: Tenant) -> None:
    _keep(tenant, 100, lambda: tenant.request(tenant.text(100), ENDLESS_TOKENS))


def giant_prompts(tenant: Tenant) -> None:
    _keep(tenant, 4, lambda: tenant.request(tenant.text(50_000), 8))


def unread_streams(tenant: Tenant) -> None:
    _never_read(tenant, 10, lambda: tenant.request(tenant.text(100), 300))


def unread_answers(tenant: Tenant) -> None:
    _never_read(tenant, 8, lambda: _embeddings(tenant, 48, 4096))


def cache_flood(tenant: Tenant) -> None:
    """Cacheable answers, each of which is asked for several times so that it looks popular."""

    async def fill() -> None:
        while True:
            await _ask(first := _embeddings(tenant, 1, 4096))
            for _ in range(4):
                again = _embeddings(tenant, 1, 4096)
                again.body = first.body
                await _ask(again)
            await asyncio.sleep(0.1)

    for _ in range(3):
        tenant.spawn(fill())


def failing_requests(tenant: Tenant) -> None:
    """Some get a 500 from every replica, and some a 400."""
    _arrive(tenant, 20, lambda: tenant.request(f"{tenant.text(100)} {POISON}", 8))
    _arrive(tenant, 10, lambda: tenant.request(tenant.text(100), 8, continue_final_message=True))


def _embeddings(tenant: Tenant, inputs: int, dimensions: int) -> Request:
    request = tenant.request("", 0)
    request.path = "/v1/embeddings"
    texts = [tenant.text(8) for _ in range(inputs)]
    request.body = {"model": "embed", "input": texts, "dimensions": dimensions}
    return request


async def _ask(request: Request) -> None:
    await request.skimmed()
    if request.outcome() != "served":
        await asyncio.sleep(RETRY_SECONDS)


async def _read_while(request: Request, writing: asyncio.Task[None]) -> None:
    """An answer ends the upload, as it does for a client that notices an early refusal."""
    try:
        await request.skim()
    finally:
        writing.cancel()


def _keep(tenant: Tenant, count: int, make: Callable[[], Request]) -> None:
    """Keeps `count` requests open."""

    async def loop() -> None:
        await asyncio.sleep(tenant.random.random() * RETRY_SECONDS)
        while True:
            await _ask(make())

    for _ in range(count):
        tenant.spawn(loop())


def _arrive(tenant: Tenant, rate: float, make: Callable[[], Request]) -> None:
    async def ask(second: float) -> None:
        await tenant.until(second)
        await make().skimmed()

    for second in tenant.arrivals(rate, WARM_SECONDS, SHARED_SECONDS):
        tenant.spawn(ask(second))


def _never_read(tenant: Tenant, rate: float, make: Callable[[], Request]) -> None:
    async def ask(second: float) -> None:
        await tenant.until(second)
        request = make()
        request.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 << 10)
        # The socket stays open until the process ends.
        await request.send()

    for second in tenant.arrivals(rate, WARM_SECONDS, SHARED_SECONDS):
        tenant.spawn(ask(second))
