"""Requests on bare sockets, and a strict reading of how each one ended."""

import asyncio
import contextlib
import http.client
import io
import json
import socket
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, cast

KEY = "sk-soak"
WHOLE = "whole"


@dataclass(frozen=True)
class Ending:
    # WHOLE; "refused" or "interrupted" with an explicit error, before or after a token; or "lost".
    kind: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.kind} {self.detail}".strip()


class Call:
    """One request on a connection of its own."""

    def __init__(self, port: int, model: str, tokens: int, prompt: str = "Hello", **fields: object) -> None:
        self.port, self.tokens = port, tokens
        message = {"role": "user", "content": prompt}
        self.body = {"model": model, "max_tokens": tokens, "messages": [message], "stream": True} | fields
        if self.body["stream"]:
            self.body["stream_options"] = {"include_usage": True}
        self.received = bytearray()
        self.socket = socket.socket()
        self.socket.setblocking(False)
        self.started = self.ended = time.monotonic()
        self.is_over = False

    def head(self, length: int) -> bytes:
        return (
            f"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {KEY}\r\n"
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
        self.ended, self.is_over = time.monotonic(), True
        return judge(bytes(self.received), self.tokens)

    async def run(self) -> Ending:
        with self.socket:
            await self.send()
            return await self.read()

    def is_streaming(self) -> bool:
        return not self.is_over and self.received.startswith(b"HTTP/1.1 200")


def judge(received: bytes, tokens: int) -> Ending:
    response = http.client.HTTPResponse(cast(socket.socket, _Recording(received)))
    try:
        response.begin()
        text = response.read().decode()
        if response.getheader("content-type", "").startswith("text/event-stream"):
            lines = [line[5:].strip() for line in text.splitlines() if line.startswith("data:")]
            last: Any = json.loads([line for line in lines if line != "[DONE]"][-1])
            is_closed = lines[-1] == "[DONE]"
        else:
            last, is_closed = json.loads(text), True
        if response.status != http.HTTPStatus.OK:
            return Ending("refused", f"{response.status} {last['error']['code']}")
        if "error" in last:
            return Ending("interrupted", last["error"]["code"])
        if is_closed and last["usage"]["completion_tokens"] == tokens:
            return Ending(WHOLE)
    except http.client.IncompleteRead:
        return Ending("lost", "broken off")
    except (http.client.HTTPException, ValueError, LookupError, TypeError):
        return Ending("lost", "unreadable" if received else "no answer")
    return Ending("lost", "silently short")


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
