"""One tenant's clock and requests, with the times that its client saw."""

import asyncio
import contextlib
import json
import random
import re
import time
from collections.abc import Coroutine
from typing import Any

from soaking.client import KEY, Call, Ending

# The neighbour joins after the first span, and both tenants stop sending after the second.
WARM_SECONDS, SHARED_SECONDS = 3, 16
BYTES_PER_TOKEN = 4
# Every token of a simulated answer begins with a space.
TOKEN = b'"content":" '
USAGE = re.compile(rb'"(prompt|completion|cached)_tokens":(\d+)')
CODE = re.compile(rb'"error":\s*\{.*?"code":\s*"?(\w+)')


class Request(Call):
    """A streamed chat, unless `path` and `body` are replaced."""

    def __init__(self, tenant: "Tenant", messages: list[Any], tokens: int, **fields: object) -> None:
        super().__init__(tenant.port, "chat", tokens)
        self.body |= {"messages": messages, **fields}
        self.key = tenant.key
        self.headers: dict[str, object] = {}
        self.began = self.first_token = self.ended = time.monotonic()

    def head(self, length: int) -> bytes:
        more = "".join(f"\r\n{name}: {value}" for name, value in self.headers.items())
        return super().head(length).replace(KEY.encode(), f"{self.key}{more}".encode())

    def encoded(self) -> bytes:
        return json.dumps(self.body, ensure_ascii=False).encode()

    async def send(self) -> None:
        body = self.encoded()
        self.began = time.monotonic()
        await self.connect()
        await self.write(self.head(len(body)) + body)

    async def timed(self) -> Ending:
        """Sends it, notes when its first token and its end come, and checks the answer strictly."""
        with self.socket:
            await self.send()
            while TOKEN not in self.received and await self._receive():
                pass
            self.first_token = time.monotonic()
            ending = await self.read()
            self.ended = time.monotonic()
            return ending

    async def skim(self) -> None:
        """Reads the answer in a few large pieces, which costs far less than reading each event."""
        while await self._receive():
            if self.is_streaming() and self.body.get("stream") and b"[DONE]" not in self.received[-32:]:
                await asyncio.sleep(0.1)
        self.is_over = True

    async def skimmed(self) -> None:
        with self.socket:
            await self.send()
            await self.skim()

    def outcome(self) -> str:
        if not self.is_over:
            return "unfinished"
        status = self.received[9:12].decode()
        if error := CODE.search(self.received[-2000:]):
            return f"{status} {error[1].decode()}"
        return "served" if status == "200" else status or "closed"

    def usage(self) -> dict[str, int]:
        """The engine's counts, or the tokens that came if the answer has none."""
        counts = {name.decode(): int(count) for name, count in USAGE.findall(self.received[-2000:])}
        return {"prompt": 0, "cached": 0, "completion": self.received.count(TOKEN)} | counts

    async def _receive(self) -> bool:
        data = b""
        with contextlib.suppress(OSError):
            data = await asyncio.get_running_loop().sock_recv(self.socket, 1 << 20)
        self.received += data
        return bool(data)


class Tenant:
    def __init__(self, name: str, port: int, seed: int, start: float) -> None:
        """`start` is the moment, on the monotonic clock, from which the cell's times count."""
        self.key, self.port, self.seed, self.start = f"sk-{name}", port, seed, start
        self.random = random.Random(f"{name} {seed}")
        self.requests: list[Request] = []
        self.tasks: list[asyncio.Task[None]] = []

    def request(self, content: object, tokens: int, **fields: object) -> Request:
        return self.turn([{"role": "user", "content": content}], tokens, **fields)

    def turn(self, messages: list[Any], tokens: int, **fields: object) -> Request:
        self.requests.append(Request(self, messages, tokens, **fields))
        return self.requests[-1]

    def text(self, tokens: int) -> str:
        return self.random.randbytes(tokens * BYTES_PER_TOKEN // 2).hex()

    def image(self, size: int) -> dict[str, object]:
        """An inline image that no earlier request had."""
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{self.text(8):A<{size}}"}}

    def arrivals(self, rate: float, begin: float, seconds: float) -> list[float]:
        """A Poisson process, given that it has the expected number of arrivals."""
        return sorted(begin + self.random.random() * seconds for _ in range(round(rate * seconds)))

    async def until(self, second: float) -> None:
        await asyncio.sleep(self.start + second - time.monotonic())

    def spawn(self, work: Coroutine[None, None, None]) -> None:
        self.tasks.append(asyncio.create_task(work))
