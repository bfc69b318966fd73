"""Starts gateways and replicas on free loopback ports, and reads the gateway's headers."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

ROOT = Path(__file__).parents[2]
HOPWISE = os.environ.get("HOPWISE", str(ROOT / "target/debug/hopwise"))

# Only ends a test that would otherwise hang. No test depends on being quick.
PATIENCE_SECONDS = 180


@dataclass
class Server:
    url: str
    process: subprocess.Popen[bytes]

    @property
    def name(self) -> str:
        """What the gateway calls this replica."""
        return self.url.removeprefix("http://")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


@dataclass
class Gateway(Server):
    admin_url: str


def require(program: str | Path) -> str:
    """Finds a program, or skips the test where tools are optional."""
    found = shutil.which(program)
    if found is None:
        message = f"{program} is missing"
        if os.environ.get("HOPWISE_REQUIRE_TOOLS") == "1":
            pytest.fail(message)
        pytest.skip(message)
    return found


@contextmanager
def simulator(*flags: str) -> Iterator[Server]:
    command = [HOPWISE, "sim", "--replicas", "1", "--port", "0", *flags]
    with running(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        yield Server(process.stdout.readline().decode().strip(), process)


@contextmanager
def llama(slots: int) -> Iterator[Server]:
    """A llama.cpp replica that remembers one conversation for each slot."""
    (port,) = free_ports(1)
    command = [
        require(ROOT / ".cache/llama/bin/llama-server"),
        *("--model", str(ROOT / ".cache/smol.gguf"), "--alias", "smol"),
        *("--host", "127.0.0.1", "--port", str(port)),
        *("--offline", "--no-webui", "--metrics", "--threads", "1", "--poll", "0"),
        *("--parallel", str(slots), "--ctx-size", str(2048 * slots)),
        *("--cache-ram", "0", "--log-verbosity", "1"),
    ]
    with running(command) as process:
        server = Server(f"http://127.0.0.1:{port}", process)
        wait_until(lambda: fetch(f"{server.url}/health") is not None, process)
        yield server


@contextmanager
def gateway(*replicas: str, config: str | None = None) -> Iterator[Gateway]:
    """A gateway that is ready. With `config`, the replicas are added to that text."""
    listen, admin = (f"127.0.0.1:{port}" for port in free_ports(2))
    with ExitStack() as stack:
        if config is None:
            flags = [f"--replica={url}" for url in replicas]
            flags += ["--listen", listen, "--admin-listen", admin]
        else:
            file = Path(stack.enter_context(TemporaryDirectory())) / "hopwise.toml"
            file.write_text(
                f'[server]\nlisten = "{listen}"\nadmin_listen = "{admin}"\n'
                f'secret = "only-for-these-tests"\n'
                f"[pools.main]\nreplicas = {json.dumps(replicas)}\n{config}"
            )
            flags = ["--config", str(file)]
        process = stack.enter_context(running([HOPWISE, "serve", *flags]))
        wait_until(lambda: fetch(f"http://{admin}/readyz") is not None, process)
        yield Gateway(f"http://{listen}", process, f"http://{admin}")


def parameters(member: str) -> dict[str, str]:
    """Reads `first;a=1;b=2`, with `first` under the empty key."""
    first, *rest = member.strip().split(";")
    return {"": first} | {
        key: value for key, _, value in (p.partition("=") for p in rest)
    }


def server_timing(header: str) -> dict[str, float]:
    members = map(parameters, header.split(","))
    return {member[""]: float(member["dur"]) for member in members if "dur" in member}


@contextmanager
def running(
    command: list[str], stdout: int | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=stdout) as process:
        try:
            yield process
        finally:
            process.kill()


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
        return [stack.enter_context(each).getsockname()[1] for each in sockets]


def fetch(url: str) -> str | None:
    """The body of a successful GET."""
    try:
        with urllib.request.urlopen(url, timeout=PATIENCE_SECONDS) as response:
            return str(response.read().decode())
    except OSError:
        return None


def wait_until(condition: Callable[[], bool], process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert process.poll() is None, f"{process.args!r} exited"
        assert time.monotonic() < deadline, f"{process.args!r} never became ready"
        time.sleep(0.02)
