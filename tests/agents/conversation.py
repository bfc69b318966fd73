#!/usr/bin/env python3
"""Real Claude Code and Codex each finish a conversation with tool calls, on one replica of four."""

import json
import os
import re
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import clients

HOPWISE = os.environ.get("HOPWISE", str(Path(__file__).parents[2] / "target/debug/hopwise"))
CALLS = 4
ANSWER = "All four calls are done."
Event = dict[str, Any]

# The port of the replica that got each turn.
turns: list[int] = []


def messages(done: int, tokens: int) -> list[Event]:
    block: Event = {"type": "text", "text": ""}
    delta = {"type": "text_delta", "text": ANSWER}
    if done < CALLS:
        block = {"type": "tool_use", "id": f"toolu_{done}", "name": "Bash", "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps({"command": f"echo {done}"})}
    usage = {"input_tokens": tokens, "output_tokens": 5}
    message = {"id": f"msg_{done}", "type": "message", "role": "assistant", "model": "coder"}
    return [
        {"type": "message_start", "message": message | {"content": [], "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use" if done < CALLS else "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    ]


def responses(done: int, tokens: int) -> list[Event]:
    item: Event = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": ANSWER}]}
    if done < CALLS:
        arguments = json.dumps({"cmd": f"echo {done}"})
        item = {"type": "function_call", "call_id": f"call_{done}", "name": "exec_command", "arguments": arguments}
    usage = {"input_tokens": tokens, "output_tokens": 5, "total_tokens": tokens + 5}
    response = {"id": f"resp_{done}", "object": "response"}
    return [
        {"type": "response.created", "response": response},
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": response | {"status": "completed", "output": [item], "usage": usage}},
    ]


class Replica(BaseHTTPRequestHandler):
    """Calls a tool until the conversation holds CALLS results, and then answers."""

    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        self.reply("application/json", json.dumps({"data": [{"id": "coder", "owned_by": "vllm"}]}))

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"])).decode()
        assert json.loads(body)["model"] == "coder"
        turns.append(self.connection.getsockname()[1])
        done = len(re.findall(r'"type": ?"(?:tool_result|function_call_output)"', body))
        events = (messages if "messages" in self.path else responses)(done, len(body) // 4)
        # As a short prefill would. A replica that takes no time gives a conversation no reason to return.
        time.sleep(0.3 if done == 0 else 0.03)
        self.reply("text/event-stream", "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events))

    def reply(self, kind: str, body: str) -> None:
        self.wfile.write(f"HTTP/1.1 200 OK\r\ncontent-type: {kind}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())


def converse(name: str, url: str) -> None:
    turns.clear()
    with TemporaryDirectory(ignore_cleanup_errors=True) as home:
        agent = clients.start(name, url, Path(home), "Run four commands.")
        try:
            output, _ = agent.communicate(timeout=180)
        finally:
            agent.kill()
    assert agent.returncode == 0 and ANSWER in output, output
    assert len(turns) == CALLS + 1 and len(set(turns)) == 1, turns
    print(f"{name}: {len(turns)} turns, all on one replica of four", flush=True)


def main(folder: Path) -> None:
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), Replica) for _ in range(4)]
    for server in servers:
        threading.Thread(target=server.serve_forever, daemon=True).start()
    config = folder / "hopwise.toml"
    config.write_text(
        f"pools.main.replicas = {[f'http://127.0.0.1:{server.server_port}' for server in servers]}\n"
        f"models.'claude-*'.model = 'coder'\ntenants.team.keys = ['{clients.KEY}']\n"
    )
    # The namespace is this script's own, so the default port is free.
    command = [HOPWISE, "serve", "--config", str(config)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as gateway:
        try:
            assert gateway.stderr is not None
            log = ""
            while log.count(" is up") < len(servers) or "serving" not in log:
                line = gateway.stderr.readline()
                assert line, log
                log += line
            for name in ["claude", "codex"]:
                converse(name, "http://127.0.0.1:8700")
        finally:
            gateway.kill()


if __name__ == "__main__":
    clients.isolate()
    with TemporaryDirectory() as scratch:
        main(Path(scratch))
