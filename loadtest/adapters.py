#!/usr/bin/env python3
"""What a fleet with long lists of adapters costs the gateway: to start, to watch, and when replicas fail."""

import argparse
import asyncio
import json
import os
import socket
import tempfile
import time
from collections.abc import Awaitable
from pathlib import Path

PATIENCE = 120
IDLE_SECONDS = 7


class Replica:
    """Lists its adapters, and passes its health check for as long as it is well."""

    def __init__(self, models: bytes) -> None:
        self.models = models
        self.is_well = True

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while self.is_well:
                head = await reader.readuntil(b"\r\n\r\n")
                body = self.models if head.startswith(b"GET /v1/models ") else b""
                writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body))
                await writer.drain()
        except (asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            pass
        writer.close()


def model_list(replica: int, args: argparse.Namespace) -> bytes:
    names = ["base"] + [f"adapter-{number}" for number in range(args.adapters)]
    if args.distinct:
        names.append(f"only-on-{replica}")
    entries = [{"id": name, "object": "model", "created": replica, "owned_by": "vllm"} for name in names]
    return json.dumps({"object": "list", "data": entries}).encode()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


async def available(port: int) -> int:
    try:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"GET /metrics HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n")
        lines = (await reader.read()).splitlines()
        writer.close()
    except OSError:
        return -1
    return sum(line.startswith(b"hopwise_replica_available{") and line.endswith(b" 1") for line in lines)


async def until_available(port: int, count: int) -> None:
    while await available(port) != count:
        await asyncio.sleep(1)


async def measure(args: argparse.Namespace, folder: Path) -> None:
    replicas = [Replica(model_list(number, args)) for number in range(args.replicas)]
    servers = [await asyncio.start_server(replica.serve, "127.0.0.1", 0) for replica in replicas]
    urls = [f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}" for server in servers]
    config, port = folder / "hopwise.toml", free_port()
    config.write_text(f"pools.main.replicas = {json.dumps(urls)}\n")
    flags = ["--config", str(config), "--listen", "127.0.0.1:0", "--admin-listen", f"127.0.0.1:{port}"]
    quiet = asyncio.subprocess.DEVNULL
    gateway = await asyncio.create_subprocess_exec(args.hopwise, "serve", *flags, stdout=quiet, stderr=quiet)

    async def report(what: str, work: Awaitable[None], cpu_before: float) -> None:
        began = time.monotonic()
        try:
            await asyncio.wait_for(work, args.patience)
        except TimeoutError:
            what += " (not finished)"
        cpu = cpu_seconds(gateway.pid) - cpu_before
        print(f"{what}: {cpu:.2f} s of CPU in {time.monotonic() - began:.1f} s", flush=True)

    try:
        await report("start", until_available(port, args.replicas), 0)
        await report("idle", asyncio.sleep(IDLE_SECONDS), cpu_seconds(gateway.pid))
        failing = args.replicas // 4
        for replica in replicas[:failing]:
            replica.is_well = False
        taken_out = until_available(port, args.replicas - failing)
        await report("a quarter fail", taken_out, cpu_seconds(gateway.pid))
    finally:
        gateway.kill()
        await gateway.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hopwise", type=Path, required=True, help="the binary")
    parser.add_argument("--replicas", type=int, default=200, help="default 200")
    parser.add_argument("--adapters", type=int, default=2000, help="on each replica; default 2000")
    parser.add_argument("--distinct", action="store_true", help="no two replicas list the same")
    parser.add_argument("--patience", type=int, default=PATIENCE, help="the most seconds for each step")
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure(parser.parse_args(), Path(folder)))


if __name__ == "__main__":
    main()
