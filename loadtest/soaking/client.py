"""Requests on bare sockets, and a strict reading of how each one ended."""

import asyncio
import contextlib
import http.client
import io
import json
import re
import socket
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import cast

from . import answer
from .answer import CHAT, COMPLETIONS, RESPONSES, Answer

KEY = "sk-soak"
WHOLE, RESUMED = "whole", "resumed"
RESUME = re.compile(r"^: server-timing.*\bresume-1;", re.MULTILINE)


@dataclass(frozen=True)
class Ending:
    # WHOLE, or RESUMED if it is whole but came from more than one replica; "refused" or "interrupted"
    # with an explicit error, before or after a token; "broken" with none; or complete but "wrong".
    kind: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.kind} {self.detail}".strip()


class Call:
    """One request on a connection of its own."""

    def __init__(
        self, port: int, model: str, tokens: int, prompt: str = "Hello", path: str = CHAT, **fields: object
    ) -> None:
        self.port, self.tokens, self.path = port, tokens, path
        by_path: dict[str, dict[str, object]] = {
            CHAT: {"max_tokens": tokens, "messages": [{"role": "user", "content": prompt}]},
            COMPLETIONS: {"max_tokens": tokens, "prompt": prompt},
            RESPONSES: {"max_output_tokens": tokens, "input": prompt, "store": False},
        }
        self.body = by_path[path] | {"model": model, "stream": True} | fields
        if self.body["stream"] and path != RESPONSES:
            self.body["stream_options"] = {"include_usage": True}
        # What came, if it was complete, and from which replica it began.
        self.answer: Answer | None = None
        self.replica: str | None = None
        self.received = bytearray()
        self.socket = socket.socket()
        self.socket.setblocking(False)
        self.is_over = False

    def head(self, length: int) -> bytes:
        return (
            f"POST {self.path} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {KEY}\r\n"
            f"connection: close\r\ncontent-type: application/json\r\ncontent-length: {length}\r\n\r\n"
        ).encode()

    async def connect(self) -> None:
        # A failure shows as an answer that never came.
        with contextlib.suppress(OSError):
            await asyncio.get_running_loop().sock_connect(self.socket, ("127.0.0.1", self.port))

    async def write(self, data: bytes) -> None:
        # The gateway may refuse and close before it has read everything.
        with contextlib.suppress(OSError):
            await asyncio.get_running_loop().sock_sendall(self.socket, data)

    async def send(self) -> None:
        body = json.dumps(self.body).encode()
        await self.connect()
        await self.write(self.head(len(body)) + body)

    async def read(self) -> Ending:
        with contextlib.suppress(OSError):
            while data := await asyncio.get_running_loop().sock_recv(self.socket, 1 << 16):
                self.received += data
        self.is_over = True
        try:
            return self._judge()
        except http.client.IncompleteRead:
            return Ending("broken", "off")
        except (http.client.HTTPException, ValueError, LookupError, TypeError, AttributeError):
            return Ending("broken", "and unreadable" if self.received else "before any answer")

    async def run(self) -> Ending:
        with self.socket:
            await self.send()
            return await self.read()

    def is_streaming(self) -> bool:
        return not self.is_over and self.received.startswith(b"HTTP/1.1 200")

    def _judge(self) -> Ending:
        response = http.client.HTTPResponse(cast(socket.socket, _Recording(bytes(self.received))))
        response.begin()
        self.replica = response.getheader("x-hopwise-replica")
        text = response.read().decode()
        if response.getheader("content-type", "").startswith("text/event-stream"):
            lines = [line[5:].strip() for line in text.splitlines() if line.startswith("data:")]
            events = [json.loads(line) for line in lines if line != "[DONE]"]
            is_closed = self.path == RESPONSES or lines.count("[DONE]") == 1 and lines[-1] == "[DONE]"
        else:
            events, is_closed = [json.loads(text)], True
        if response.status != http.HTTPStatus.OK:
            return Ending("refused", f"{response.status} {events[-1]['error']['code']}")
        if code := next(filter(None, map(answer.error_code, events)), None):
            return Ending("interrupted", code)
        self.answer = answer.read(self.path, events)
        if not is_closed or [output for _, output, _ in self.answer.usages] != [self.tokens]:
            return Ending("wrong", "length")
        return Ending(RESUMED if RESUME.search(text) else WHOLE)


def tally(endings: Iterable[Ending]) -> str:
    return (
        ", ".join(f"{count:,} {name}" for name, count in Counter(map(str, endings)).most_common()) or "none"
    )


class _Recording:
    """Stands in for the socket from which http.client reads."""

    def __init__(self, received: bytes) -> None:
        self._received = received

    def makefile(self, _: str) -> io.BytesIO:
        return io.BytesIO(self._received)
