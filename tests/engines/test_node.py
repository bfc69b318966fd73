"""Runs node/openai.test.mjs against gateways that this process owns."""

import os
import subprocess
from pathlib import Path

from harness import PATIENCE_SECONDS, Server, require


def test_openais_node_sdk(url: str, doomed: tuple[str, Server]) -> None:
    doomed_url, replica = doomed
    settings = {
        "GATEWAY_URL": url,
        "DOOMED_GATEWAY_URL": doomed_url,
        "DOOMED_REPLICA_PID": str(replica.process.pid),
    }
    subprocess.run(
        [require("node"), "--test", "--test-reporter=spec", "openai.test.mjs"],
        cwd=Path(__file__).parent / "node",
        env=os.environ | settings,
        timeout=PATIENCE_SECONDS,
        check=True,
    )
