"""Replays a trace with aiperf, a generator and a judge that share no code with `hopwise bench`."""

import itertools
import json
from pathlib import Path

from . import fleet, tools
from .results import Row
from .stage import Stage

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# aiperf has one target for all requests, so it cannot allow a long prompt more time.
TTFT_MS, TPOT_MS = 3000, 100


def measure(stage: Stage, port: int, trace: Path, requests: int, rate: float, speed: float) -> Row:
    with trace.open(encoding="utf-8-sig") as file:
        lines = [json.loads(line) for line in itertools.islice(filter(str.strip, file), requests)]
    paced = [line | {"timestamp": round(index / rate / speed * 1e3)} for index, line in enumerate(lines)]
    ttft, tpot = round(TTFT_MS / speed), round(TPOT_MS / speed)
    command = [
        *(tools.program("aiperf"), "profile", "-m", fleet.MODEL, "--tokenizer", TOKENIZER),
        *("--url", f"http://127.0.0.1:{port}", "--endpoint-type", "chat", "--streaming"),
        *("--input-file", stage.write("trace.jsonl", "".join(json.dumps(line) + "\n" for line in paced))),
        *("--custom-dataset-type", "mooncake_trace", "--fixed-schedule", "--use-server-token-count"),
        # Without the leading zero, aiperf turns the value into a number and then rejects it.
        *("-H", f"x-hopwise-ttft-ms:0{ttft}", "-H", f"x-hopwise-tpot-ms:0{tpot}"),
        *("--goodput", f"time_to_first_token:{ttft} inter_token_latency:{tpot}"),
        *("--no-gpu-telemetry", "--no-server-metrics", "--ui", "none", "--artifact-dir", "aiperf"),
        *("--workers-max", 1, "--record-processors", 1),
    ]
    stage.start(command).wait()
    report = json.loads((stage.folder / "aiperf/profile_export_aiperf.json").read_text())

    def share(name: str) -> float:
        return float((report.get(name) or {}).get("avg", 0)) / len(lines)

    metrics = {"on_time": share("good_request_count"), "failed": 1 - share("request_count")}
    return {"metrics": metrics | {"ttft_p50": report["time_to_first_token"]["p50"] * speed}}
