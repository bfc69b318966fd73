"""Kills a replica at an exact point in its answer, however the machine schedules the test."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from harness import Server


class Tripwire:
    """Stands between a gateway and its replicas, and passes their bytes on unchanged.

    The first replica to stream `events` events gets SIGKILL. Whatever it had written beyond
    them is lost, as it would be in a dead host's buffers.
    """

    def __init__(self, events: int) -> None:
        self.events = events
        self.victim: Server | None = None

    @contextmanager
    def before(self, replica: Server) -> Iterator[str]:
        """A URL that leads to `replica`."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            threading.Thread(
                target=self._accept, args=(listener, replica), daemon=True
            ).start()
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                listener.shutdown(socket.SHUT_RDWR)

    def _accept(self, listener: socket.socket, replica: Server) -> None:
        with suppress(OSError):
            while True:
                front, _ = listener.accept()
                threading.Thread(
                    target=self._relay, args=(front, replica), daemon=True
                ).start()

    def _relay(self, front: socket.socket, replica: Server) -> None:
        address = ("127.0.0.1", int(replica.url.rpartition(":")[2]))
        with front, suppress(OSError), socket.create_connection(address) as back:
            threading.Thread(target=copy, args=(front, back), daemon=True).start()
            try:
                self._watch(back, front, replica)
            finally:
                front.shutdown(socket.SHUT_RDWR)

    def _watch(
        self, back: socket.socket, front: socket.socket, replica: Server
    ) -> None:
        stream = b""
        while data := back.recv(1 << 16):
            if self.victim is None and (stream or b"text/event-stream" in data):
                sent = len(stream)
                stream += data
                *events, beyond = stream.split(b"\n\n", self.events)
                if len(events) == self.events:
                    self.victim = replica
                    front.sendall(stream[sent : len(stream) - len(beyond)])
                    replica.kill()
                    return
            front.sendall(data)


def copy(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)
