"""The parts from which a fault is built: replicas, a gateway, a far host, and the probe."""

import contextlib
import http.client
import json
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rig.stage import Process, RigError, Stage, answers, free_ports

Request = dict[str, Any]

LOOPBACK = "127.0.0.1"
CHAT = "/v1/chat/completions"

# The two ends of the link to the far host. They exist only in this script's namespaces.
NEAR, FAR = "10.77.0.1", "10.77.0.2"

# Helpers that only sleep end by themselves after this, even if the script is killed outright.
LIFETIME = 120


@dataclass
class Scene:
    stage: Stage
    hopwise: Path
    engines_report: bool
    port: int = field(default_factory=free_ports)
    admin: int = field(default_factory=free_ports)
    # The start of a command that runs on the far host.
    far: list[str] = field(default_factory=list)

    def replica(self, *flags: object, port: int | None = None, far: bool = False) -> tuple[int, Process]:
        port = port or free_ports()
        command = [self.hopwise, "sim", "--replicas", 1, "--port", port, "--host", FAR if far else LOOPBACK]
        reports = ["--per-request-metrics"] if self.engines_report else []
        process = self.stage.start([*(self.far if far else []), *command, *reports, *flags])
        process.wait_until(lambda: "http://" in process.log.read_text())
        return port, process

    def gateway(self, *ports: int, host: str = LOOPBACK, pool: str = "", learn: bool = True) -> None:
        """Returns once it has seen enough requests to estimate, as one in service has."""
        server = (
            f"listen = '0.0.0.0:{self.port}'\nadmin_listen = '{LOOPBACK}:{self.admin}'\naccess_log = 'off'"
        )
        replicas = [f"http://{host}:{port}" for port in ports]
        config = self.stage.write(
            "hopwise.toml", f"[server]\n{server}\n[pools.main]\nreplicas = {replicas}\n{pool}"
        )
        process = self.stage.start([self.hopwise, "serve", "--config", config])
        process.wait_until(lambda: answers(self.admin, "/readyz"))
        for tokens in (100, 2000) if learn else ():
            self.probe("--requests", 3, "--prompt-tokens", tokens, "--max-tokens", 1)

    def probe(
        self,
        *flags: object,
        port: int | None = None,
        far: bool = False,
        meanwhile: Callable[[], None] | None = None,
    ) -> Request:
        """The request that the probe gives its verdict on."""
        url = f"http://{NEAR if far else LOOPBACK}:{port or self.port}"
        process = self.stage.start([*(self.far if far else []), self.hopwise, "probe", url, "--json", *flags])
        if meanwhile:
            meanwhile()
        report = json.loads(process.wait())
        return dict(report["requests"][report["slowest"]])

    def delayed_link(self, one_way_ms: int) -> None:
        """Packets are delayed in user space, since not every kernel has netem."""
        hub = self.stage.folder / "hub"
        # Each of the two ends when its standard input does.
        plug = f"sleep {LIFETIME} | {tool('vde_switch')} --hub --tap near --sock {hub}"
        switch = self.stage.start(["sh", "-c", plug])
        switch.wait_until(lambda: (hub / "ctl").exists() and has_link("near"))
        wire = f"sleep {LIFETIME} | {tool('wirefilter')} -v {hub}:tap://far -d {one_way_ms}"
        self.stage.start(["sh", "-c", wire]).wait_until(lambda: has_link("far"))
        self._plug_in()

    def narrow_uplink(self, bits_a_second: int) -> None:
        call(tool("ip"), "link", "add", "near", "type", "veth", "peer", "name", "far")
        self._plug_in()
        shape = ["tbf", "rate", f"{bits_a_second}bit", "burst", "4kb", "limit", "4mb"]
        call(*self.far, tool("tc"), "qdisc", "add", "dev", "far", "root", *shape)

    def _plug_in(self) -> None:
        """Moves the link called `far` into a new namespace, which lasts as long as the stage."""
        host = self.stage.start([tool("unshare"), "--net", "sleep", LIFETIME])
        pid, ip = host.child.pid, tool("ip")
        host.wait_until(lambda: os.readlink(f"/proc/{pid}/ns/net") != os.readlink("/proc/self/ns/net"))
        self.far = [tool("nsenter"), "--target", str(pid), "--net"]
        call(ip, "link", "set", "far", "netns", pid)
        ends = [([], "near", NEAR, "02:00:00:00:00:01"), (self.far, "far", FAR, "02:00:00:00:00:02")]
        for (there, link, address, hardware), other in zip(ends, reversed(ends), strict=True):
            call(*there, ip, "link", "set", link, "address", hardware, "up")
            call(*there, ip, "address", "add", f"{address}/30", "dev", link)
            # ARP would add a round trip to the first connection.
            call(*there, ip, "neighbour", "replace", other[2], "lladdr", other[3], "dev", link)


def tool(name: str) -> str:
    found = shutil.which(name, path=os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"]))
    if not found:
        raise RigError(f"{name} is not on PATH; on Debian, `apt install iproute2 vde-switch vde-wirefilter`")
    return found


def call(*command: object) -> None:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise RigError(f"`{' '.join(map(str, command))}` failed: {done.stderr}")


def has_link(name: str) -> bool:
    return f" {name}:" in Path("/proc/self/net/dev").read_text()


def until(holds: Callable[[], bool]) -> None:
    """The case's own time limit bounds this."""
    while not holds():
        time.sleep(0.005)


def get(port: int, path: str) -> str:
    with contextlib.closing(http.client.HTTPConnection(LOOPBACK, port, timeout=10)) as connection:
        connection.request("GET", path)
        return connection.getresponse().read().decode()


def metric(port: int, name: str) -> float:
    lines: Sequence[str] = get(port, "/metrics").splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith((name + "{", name + " ")))


def chat(prompt_tokens: int, max_tokens: int) -> str:
    messages = [{"role": "user", "content": " abc" * prompt_tokens}]
    return json.dumps({"model": "sim", "stream": True, "max_tokens": max_tokens, "messages": messages})


def begin_stream(port: int, body: str) -> http.client.HTTPResponse:
    """A stream that has had its first token. Closing it hangs up."""
    connection = http.client.HTTPConnection(LOOPBACK, port, timeout=30)
    connection.request("POST", CHAT, body, {"content-type": "application/json", "connection": "close"})
    response = connection.getresponse()
    response.read(1)
    return response
