"""Processes that start together on loopback and always stop together."""

import contextlib
import http.client
import itertools
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Self

ROOT = Path(__file__).resolve().parents[2]
CACHE = ROOT / ".cache"
START_SECONDS = 60

# Below the ephemeral range, so that no outgoing connection takes a port before its server does.
_ports = itertools.count(os.getpid() * 97)
_lock = threading.Lock()
_running: set[subprocess.Popen[bytes]] = set()
_stopping = threading.Event()


class RigError(Exception):
    """Something that the user can put right; shown without a traceback."""


@dataclass
class Process:
    name: str
    child: subprocess.Popen[bytes]
    log: Path

    def cpu_seconds(self) -> float:
        """User and system time of all its threads."""
        # Linux's id for the clock of another process, as clock_getcpuclockid gives it.
        return time.clock_gettime(~self.child.pid << 3 | 2)

    def resident_kb(self) -> float:
        return (
            int(Path(f"/proc/{self.child.pid}/statm").read_text().split()[1]) * resource.getpagesize() / 1e3
        )

    def wait(self) -> str:
        """Its output, once it has ended well."""
        if self.child.wait() != 0:
            self.fail("failed")
        return self.log.read_text(errors="replace")

    def wait_until(self, ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not ready():
            if self.child.poll() is not None or time.monotonic() > deadline:
                self.fail("did not start")
            time.sleep(0.05)

    def fail(self, what: str) -> NoReturn:
        raise RigError(f"{self.name} {what}:\n{self.log.read_text(errors='replace')[-1500:]}")


class Stage:
    """A scratch folder and the processes started in it. Leaving the `with` block ends them."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="hopwise-loadtest-"))
        self._processes: list[Process] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in reversed(self._processes):
            _kill(process.child)
        shutil.rmtree(self.folder, ignore_errors=True)

    def start(
        self, command: Sequence[object], cpu: int | None = None, env: dict[str, str] | None = None
    ) -> Process:
        name = Path(str(command[0])).name
        log = self.folder / f"{len(self._processes)}-{name}.log"
        words = [*([] if cpu is None else ["taskset", "-c", str(cpu)]), *map(str, command)]
        with _lock, log.open("wb") as output:
            if _stopping.is_set():
                raise RigError("stopped")
            child = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=self.folder,
                env=os.environ | (env or {}),
                start_new_session=True,
            )
            _running.add(child)
        self._processes.append(Process(name, child, log))
        return self._processes[-1]

    def write(self, name: str, text: str) -> Path:
        (self.folder / name).write_text(text)
        return self.folder / name


def run_main(main: Callable[[], int]) -> NoReturn:
    """Runs a command so that no signal and no error leaves a process behind."""

    def stop(number: int, _: object) -> None:
        _stopping.set()
        for child in list(_running):
            _kill(child, wait=False)
        sys.exit(128 + number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, stop)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    try:
        sys.exit(main())
    except RigError as error:
        sys.exit(f"error: {error}")


def idle_seconds() -> float:
    """How long the average core has had nothing to do."""
    idle, waiting = map(int, Path("/proc/stat").read_text().split()[4:6])
    return (idle + waiting) / os.sysconf("SC_CLK_TCK") / (os.cpu_count() or 1)


def free_ports(count: int = 1) -> int:
    """The first of `count` ports in a row that nothing listens on."""
    found: list[int] = []
    with _lock:
        while len(found) < count:
            port = 12000 + next(_ports) % 20000
            try:
                socket.create_server(("127.0.0.1", port)).close()
            except OSError:
                continue
            found = [*found, port] if found and found[-1] == port - 1 else [port]
    return found[0]


def answers(port: int, path: str, body: str | bytes | None = None, key: str | None = None) -> bool:
    """Whether a GET, or a POST of `body`, gets a 200."""
    headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {})
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
        try:
            connection.request("POST" if body else "GET", path, body, headers)
            response = connection.getresponse()
            response.read()
        except (OSError, http.client.HTTPException):
            return False
        return response.status == http.HTTPStatus.OK


def _kill(child: subprocess.Popen[bytes], wait: bool = True) -> None:
    # Once a child has been waited for, its id may be another's.
    if child.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
    if wait:
        child.wait()
        _running.discard(child)
