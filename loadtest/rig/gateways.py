"""Starts each gateway in front of a fleet, and waits until it serves."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from . import tools
from .fleet import MODEL
from .stage import Process, Stage, answers, free_ports

CHAT = "/v1/chat/completions"
HELLO = json.dumps({"model": MODEL, "max_tokens": 1, "messages": [{"role": "user", "content": "hello"}]})


@dataclass(frozen=True)
class Setup:
    hopwise: Path
    replicas: list[int]
    cpu: int | None = None
    threads: int = 1
    # A peer refuses work beyond this many requests for each replica. 0 is no limit.
    shed: int = 0
    # How long HAProxy holds a request that is over that limit.
    queue_ms: int = 1000
    # For smg and vllm-router.
    flags: tuple[str, ...] = ()
    # For hopwise: more of its config file, and a key that the file accepts.
    config: str = ""
    key: str | None = None
    # For hopwise: more of its `[server]` table, and its admin port if that must be known.
    server: str = ""
    admin_port: int | None = None

    @property
    def urls(self) -> list[str]:
        return [f"http://127.0.0.1:{port}" for port in self.replicas]


def start(name: str, stage: Stage, setup: Setup) -> tuple[Process, int]:
    """The gateway's process and port."""
    port = free_ports()
    process = stage.start(COMMANDS[name](stage, setup, port), setup.cpu)
    process.wait_until(lambda: answers(port, CHAT, HELLO, setup.key))
    return process, port


def _hopwise(stage: Stage, setup: Setup, port: int) -> list[object]:
    config = f"""
[server]
listen = "127.0.0.1:{port}"
admin_listen = "127.0.0.1:{setup.admin_port or free_ports()}"
secret = "only-for-this-load-test"
{setup.server}

[pools.main]
replicas = {json.dumps(setup.urls)}
{setup.config}"""
    return [
        setup.hopwise,
        "serve",
        "--threads",
        setup.threads,
        "--config",
        stage.write(f"{port}.toml", config),
    ]


def _hopwise_pair(stage: Stage, setup: Setup, port: int) -> list[object]:
    """Two gateways that share a store, behind a balancer that knows nothing of prefixes."""
    store = free_ports()
    valkey = stage.start(
        [tools.program("valkey-server"), "--bind", "127.0.0.1", "--port", store, "--save", ""]
    )
    valkey.wait_until(lambda: "Ready to accept" in valkey.log.read_text())
    shared = replace(setup, config=f'{setup.config}\n[store]\nurl = "redis://127.0.0.1:{store}"\n')
    pair = [start("hopwise", stage, shared)[1] for _ in range(2)]
    return _haproxy(stage, replace(setup, replicas=pair), port, balance="roundrobin")


def _router(setup: Setup, port: int) -> list[object]:
    """The flags that smg and vllm-router have in common."""
    limit = ["--max-concurrent-requests", setup.shed * len(setup.replicas), "--queue-size", 0]
    return [
        *("--host", "127.0.0.1", "--port", port),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", free_ports()),
        *("--policy", "cache_aware", "--worker-startup-check-interval", 1, "--log-level", "error"),
        *(limit if setup.shed else []),
        *setup.flags,
        *("--worker-urls", *setup.urls),
    ]


def _smg(_: Stage, setup: Setup, port: int) -> list[object]:
    own = ["--disable-tokenizer-autoload", "--worker-warmup-secs", 0]
    return [tools.program("smg"), "launch", *own, *_router(setup, port)]


def _vllm_router(_: Stage, setup: Setup, port: int) -> list[object]:
    return [tools.program("vllm-router"), *_router(setup, port)]


def _nginx(stage: Stage, setup: Setup, port: int) -> list[object]:
    servers = "".join(f"server 127.0.0.1:{p} max_fails=0 max_conns={setup.shed}; " for p in setup.replicas)
    scratch = "".join(
        f"{kind}_temp_path .; " for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    config = f"""
daemon off;
master_process off;
pid nginx.pid;
events {{ worker_connections 8192; }}
http {{
    access_log off;
    {scratch}
    # Prompts stay in memory, and connections stay open.
    client_max_body_size 32m;
    client_body_buffer_size 1m;
    keepalive_requests 1000000;
    upstream fleet {{ least_conn; {servers} keepalive 1024; keepalive_requests 1000000; }}
    server {{
        listen 127.0.0.1:{port} backlog=4096;
        location / {{
            proxy_pass http://fleet;
            proxy_http_version 1.1;
            proxy_set_header connection "";
            proxy_buffering off;
            proxy_read_timeout 10m;
        }}
    }}
}}
"""
    return [
        tools.program("nginx"),
        "-p",
        stage.folder,
        "-e",
        "stderr",
        "-c",
        stage.write("nginx.conf", config),
    ]


def _haproxy(stage: Stage, setup: Setup, port: int, balance: str = "leastconn") -> list[object]:
    servers = "".join(f"    server r{p} 127.0.0.1:{p} maxconn {setup.shed}\n" for p in setup.replicas)
    config = f"""
global
    nbthread {setup.threads}
    maxconn 4096
listen fleet
    bind 127.0.0.1:{port}
    mode http
    balance {balance}
    http-reuse always
    option abortonclose
    # Otherwise the kernel may hold an event back to fill a packet.
    option http-no-delay
    timeout connect 5s
    timeout client 10m
    timeout server 10m
    timeout queue {setup.queue_ms}ms
{servers}"""
    return [tools.program("haproxy"), "-db", "-f", stage.write("haproxy.cfg", config)]


COMMANDS: dict[str, Callable[[Stage, Setup, int], list[object]]] = {
    "hopwise": _hopwise,
    "smg": _smg,
    "vllm-router": _vllm_router,
    "nginx": _nginx,
    "haproxy": _haproxy,
    "hopwise-pair": _hopwise_pair,
}
USUAL = ("hopwise", "smg", "vllm-router", "nginx", "haproxy")


def prepare(names: list[str]) -> None:
    """Installs or finds what they need, before anything is timed."""
    needs = {"hopwise": [], "hopwise-pair": ["haproxy", "valkey-server"]}
    for name in names:
        for program in needs.get(name, [name]):
            tools.program(program)
