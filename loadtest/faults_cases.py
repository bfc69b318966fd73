"""The faults. Each returns the milliseconds that it injected, and hopwise's account of a request that met it."""

import json
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from faults_scene import FAR, LOOPBACK, Request, Scene, begin_stream, chat, get, metric, until
from rig import tools
from rig.stage import answers, free_ports

Injected = tuple[float, Request]

ONE_WAY_MS = 100
HOLD_MS = 1500
PACE_MS = 10
PACE = ("--pace", f"{PACE_MS}ms")

# An engine whose prefill costs a known time a token, and little else.
PREFILL_TOKENS, PREFILL_US = 10_000, 100
PREFILL = ("--prefill-token-us", PREFILL_US, "--prefill-position-ns", 0, "--step-ms", 2)


@dataclass
class Case:
    inject: Callable[[Scene], Injected]
    # What the verdict should name, and the waterfall's part or the timing entry that should show the delay.
    cause: str | None
    entry: str


def no_fault(scene: Scene) -> Injected:
    scene.gateway(scene.replica(*PACE)[0])
    return 0, scene.probe()


def client_link(scene: Scene) -> Injected:
    scene.delayed_link(ONE_WAY_MS)
    scene.gateway(scene.replica(*PACE)[0])
    return 2 * ONE_WAY_MS, scene.probe(far=True)


def upload(scene: Scene) -> Injected:
    tokens, rate = 60_000, 2_000_000
    scene.narrow_uplink(rate)
    scene.gateway(scene.replica(*PACE)[0])
    # A token is four bytes, and an Ethernet frame of 1514 bytes carries 1448.
    bits = tokens * 4 * 8 * 1514 / 1448
    return bits / rate * 1000, scene.probe("--requests", 1, "--prompt-tokens", tokens, far=True)


def buffering_nginx(scene: Scene) -> Injected:
    tokens, port = 101, free_ports()
    scene.gateway(scene.replica(*PACE)[0])
    folders = "".join(f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    # Left to itself, nginx obeys the gateway's request not to buffer.
    buffers = "proxy_ignore_headers X-Accel-Buffering; proxy_buffer_size 64k; proxy_buffers 8 64k;"
    server = (
        f"listen {LOOPBACK}:{port}; location / {{ proxy_pass http://{LOOPBACK}:{scene.port}; {buffers} }}"
    )
    text = f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {folders} server {{ {server} }} }}"
    config = scene.stage.write("nginx.conf", text)
    nginx = scene.stage.start(
        [tools.program("nginx"), "-e", "stderr", "-p", scene.stage.folder, "-c", config]
    )
    nginx.wait_until(lambda: answers(port, "/v1/models"))
    return (tokens - 1) * PACE_MS, scene.probe("--requests", 1, "--max-tokens", tokens, port=port)


def gateway_queue(scene: Scene) -> Injected:
    scene.gateway(scene.replica(*PACE)[0], pool="max_in_flight = 1")
    return behind_another(scene, scene.port, lambda: metric(scene.admin, "hopwise_queue_requests") > 0)


def replica_link(scene: Scene) -> Injected:
    scene.delayed_link(ONE_WAY_MS)
    scene.gateway(scene.replica(*PACE, far=True)[0], host=FAR)
    return 2 * ONE_WAY_MS, scene.probe()


def retry(scene: Scene) -> Injected:
    with ThreadingHTTPServer((LOOPBACK, 0), FailingReplica) as failing:
        threading.Thread(target=failing.serve_forever, daemon=True).start()
        scene.gateway(failing.server_port, scene.replica(*PACE)[0], learn=False)
        # The gateway chooses the replica, so it may take a few requests to meet this one.
        for _ in range(20):
            request = scene.probe("--requests", 1)
            if request["route"].startswith("retry"):
                break
        failing.shutdown()
    return HOLD_MS, request


def engine_queue(scene: Scene) -> Injected:
    port, _ = scene.replica(*PACE, "--max-sequences", 1)
    scene.gateway(port)
    return behind_another(scene, port, lambda: metric(port, "vllm:num_requests_waiting") > 0)


def cold_prefill(scene: Scene) -> Injected:
    scene.gateway(scene.replica(*PREFILL)[0])
    return PREFILL_TOKENS * PREFILL_US / 1000, scene.probe("--requests", 1, "--prompt-tokens", PREFILL_TOKENS)


def slow_decode(scene: Scene) -> Injected:
    pace_ms = 80
    scene.gateway(scene.replica("--pace", f"{pace_ms}ms")[0])
    return pace_ms, scene.probe("--requests", 1)


def preemption(scene: Scene) -> Injected:
    # Both prompts fit, but their answers do not, and the engine gives up the newer one.
    port, _ = scene.replica(*PACE, "--cache-tokens", 4096)
    scene.gateway(port)
    flags = ["--prompt-tokens", 1900, "--max-tokens", 150]
    return behind_another(scene, port, lambda: metric(port, "vllm:num_preemptions_total") > 0, *flags)


def slow_reader(scene: Scene) -> Injected:
    # The probe always reads at once, so this is a client of its own, judged by the admin API.
    scene.gateway(scene.replica("--pace", "0s")[0])
    with begin_stream(scene.port, chat(100, 8000)) as stream:
        time.sleep(HOLD_MS / 1000)
        stream.read()
    return HOLD_MS, json.loads(get(scene.admin, f"/api/requests/{stream.headers['x-request-id']}"))


def cold_replica(scene: Scene) -> Injected:
    port, replica = scene.replica(*PREFILL)
    scene.gateway(port)
    flags = ["--requests", 1, "--body", scene.stage.write("body.json", chat(PREFILL_TOKENS, 32))]
    scene.probe(*flags)
    replica.child.kill()
    until(lambda: not answers(scene.admin, "/readyz"))
    scene.replica(*PREFILL, port=port)
    until(lambda: answers(scene.admin, "/readyz"))
    return PREFILL_TOKENS * PREFILL_US / 1000, scene.probe(*flags)


def behind_another(scene: Scene, port: int, is_held: Callable[[], bool], *flags: object) -> Injected:
    """Probes while a long stream from `port` is in the way, and ends that one `HOLD_MS` after it holds the probe up."""
    other = begin_stream(port, chat(2000, 2000))

    def release() -> None:
        until(is_held)
        time.sleep(HOLD_MS / 1000)
        other.close()

    return HOLD_MS, scene.probe("--requests", 1, *flags, meanwhile=release)


class FailingReplica(BaseHTTPRequestHandler):
    """Looks healthy, and fails every request after `HOLD_MS`."""

    def do_GET(self) -> None:
        self.answer(200, {"data": [{"id": "sim"}]})

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        time.sleep(HOLD_MS / 1000)
        self.answer(500, {"error": {"message": "injected"}})

    def answer(self, status: int, body: object) -> None:
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, format: str, *args: object) -> None:
        pass


CASES = {
    "no-fault": Case(no_fault, None, ""),
    "client-link": Case(client_link, "client-link", "transit"),
    "upload": Case(upload, "upload", "upload"),
    "buffering-nginx": Case(buffering_nginx, "buffering-proxy", "buffered"),
    "gateway-queue": Case(gateway_queue, "gateway-queue", "queue"),
    "replica-link": Case(replica_link, "replica-link", "replica-rtt"),
    "retry": Case(retry, "retry", "retry"),
    "engine-queue": Case(engine_queue, "engine-queue", "engine-queue"),
    "cold-prefill": Case(cold_prefill, "prefill", "engine-prefill"),
    "slow-decode": Case(slow_decode, "decode", "tpot"),
    "preemption": Case(preemption, "preemption", "stall"),
    "slow-reader": Case(slow_reader, "slow-reader", "blocked"),
    "cold-replica": Case(cold_replica, "cold-replica", "engine-prefill"),
}
