"""Starts gateways and replicas on free loopback ports, and reads the gateway's headers."""

import json
import os
import re
import shutil
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, TypeVar

import pytest

ROOT = Path(__file__).parents[2]
HOPWISE = os.environ.get("HOPWISE", str(ROOT / "target/debug/hopwise"))

# Only ends a test that would otherwise hang. No test depends on being quick.
PATIENCE_SECONDS = 180

ANY_PORT = "127.0.0.1:0"
SERVING = re.compile(r"serving (\S+)/v1, with the admin port at (\S+)\n")

T = TypeVar("T")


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
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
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
        wait_for(lambda: answers(f"{server.url}/health"), process)
        yield server


# Ollama offers tools only to a model whose template mentions them.
MODELFILE = (
    f"""
FROM {ROOT / ".cache/smol.gguf"}
PARAMETER num_thread 1
PARAMETER num_ctx 1024
"""
    + '''
TEMPLATE """{{ if .Tools }}{{ .Tools }}{{ end }}{{ range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}<|im_end|>
{{ end }}<|im_start|>assistant
"""
'''
)


@contextmanager
def ollama() -> Iterator[Server]:
    """An Ollama with a home of its own, which holds the model `smol`."""
    program = require(ROOT / ".cache/ollama/bin/ollama")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with TemporaryDirectory() as home:
        env = {"HOME": home, "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
        Path(home, "Modelfile").write_text(MODELFILE)
        with subprocess.Popen([program, "serve"], env=env) as process:
            try:
                wait_for(lambda: answers(f"http://{address}"), process)
                subprocess.run(
                    [program, "create", "smol"], cwd=home, env=env, check=True
                )
                yield Server(f"http://{address}", process)
            finally:
                # Killing it would leave the process that runs the model behind.
                process.terminate()


@contextmanager
def gateway(*replicas: str, config: str | None = None) -> Iterator[Server]:
    """A gateway that is ready. With `config`, the replicas are added to that text."""
    with TemporaryDirectory() as folder:
        file, log = Path(folder, "hopwise.toml"), Path(folder, "log")
        command = [HOPWISE, "serve", "--listen", ANY_PORT, "--admin-listen", ANY_PORT]
        if config is None:
            command += [f"--replica={url}" for url in replicas]
        else:
            file.write_text(
                f"[pools.main]\nreplicas = {json.dumps(replicas)}\n{config}"
            )
            command += ["--config", str(file)]
        with log.open("wb") as stderr, running(command, stderr=stderr) as process:
            try:
                url, admin = wait_for(
                    lambda: SERVING.search(log.read_text()), process
                ).groups()
                wait_for(lambda: answers(f"{admin}/readyz"), process)
                # One replica makes the gateway ready, but the tests count on all of them.
                wait_for(
                    lambda: log.read_text().count(" is up") >= len(replicas), process
                )
                yield Server(url, process)
            finally:
                print(log.read_text())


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
    command: list[str], stdout: int | None = None, stderr: IO[bytes] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command, stdout=stdout, stderr=stderr) as process:
        try:
            yield process
        finally:
            process.kill()


def answers(url: str) -> bool:
    try:
        urllib.request.urlopen(url, timeout=PATIENCE_SECONDS).close()
    except OSError:
        return False
    return True


def wait_for(look: Callable[[], T | None], process: subprocess.Popen[bytes]) -> T:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (found := look()):
        assert process.poll() is None, f"{process.args!r} exited"
        assert time.monotonic() < deadline, f"{process.args!r} never became ready"
        time.sleep(0.02)
    return found
