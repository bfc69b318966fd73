#!/usr/bin/env python3
"""Measures how long each agent waits for a turn that gets no token. Usage: waits.py [SECONDS]"""

import os
import select
import signal
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory

import clients

INTERVAL = 15
COMMENT = b": waiting\n"
# What the server sends every INTERVAL. With None, it does not even send a head.
CASES = [
    ("claude", "no head", None),
    ("claude", "comments", COMMENT),
    ("claude", "events", b'event: ping\ndata: {"type": "ping"}\n\n'),
    ("codex", "no head", None),
    ("codex", "comments", COMMENT),
    ("codex", "events", b'event: keepalive\ndata: {"type":"keepalive"}\n\n'),
]


def measure(name: str, label: str, keepalive: bytes | None, limit: float) -> None:
    result: Future[str] = Future()

    class Silent(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            self.rfile.read(int(self.headers["content-length"]))
            began = time.monotonic()
            outcome = "hung up after {:.0f} s" if self.hold(began + limit) else "still waiting after {:.0f} s"
            if not result.done():
                result.set_result(outcome.format(time.monotonic() - began))

        def hold(self, until: float) -> bool:
            """Says whether the client left."""
            if keepalive:
                self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n")
            while time.monotonic() < until:
                if keepalive:
                    self.wfile.write(b"%x\r\n%s\r\n" % (len(keepalive), keepalive))
                if select.select([self.connection], [], [], INTERVAL)[0]:
                    return True
            return False

        def log_message(self, *_: object) -> None:
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Silent)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with TemporaryDirectory(ignore_cleanup_errors=True) as home:
        agent = clients.start(name, f"http://127.0.0.1:{server.server_port}", Path(home), "Say hello.")
        try:
            print(f"{name}, {label}: {result.result(limit + 120)}", flush=True)
        finally:
            os.killpg(agent.pid, signal.SIGKILL)


if __name__ == "__main__":
    clients.isolate()
    seconds = float(sys.argv[1]) if len(sys.argv) > 1 else 660
    with ThreadPoolExecutor(len(CASES)) as pool:
        list(pool.map(lambda case: measure(case[0], case[1], case[2], seconds), CASES))
