"""Starts real coding agents with an empty environment, a new home and a dummy key."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

KEY = "a-dummy-key-for-tests"
CODEX_CONFIG = """\
model = "coder"
model_provider = "hopwise"
check_for_update_on_startup = false
analytics.enabled = false

[model_providers.hopwise]
name = "hopwise"
base_url = "{url}/v1"
env_key = "HOPWISE_KEY"
wire_api = "responses"
"""


def isolate() -> None:
    """Runs this script again in a network namespace of its own, which has only loopback."""
    if os.environ.get("HOPWISE_ISOLATED") != "1":
        os.environ["HOPWISE_ISOLATED"] = "1"
        os.execvp("unshare", ["unshare", "--net", "--map-root-user", sys.executable, *sys.argv])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def program(name: str) -> str:
    found = shutil.which(name)
    if found is None:
        sys.exit(f"{name} is not on PATH. docs/agents.md says how to install it.")
    return found


def start(name: str, url: str, home: Path, prompt: str) -> subprocess.Popen[str]:
    """Starts `claude` or `codex` on one prompt, in a process group of its own."""
    variables = {"HOME": str(home), "PATH": f"{Path(program('node')).parent}:/usr/bin:/bin"}
    if name == "claude":
        variables |= {
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": KEY,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }
        arguments = ["-p", prompt]
    else:
        (home / ".codex").mkdir()
        (home / ".codex/config.toml").write_text(CODEX_CONFIG.format(url=url))
        variables["HOPWISE_KEY"] = KEY
        arguments = ["exec", "--skip-git-repo-check", prompt]
    return subprocess.Popen(
        ["env", "-i", *(f"{key}={value}" for key, value in variables.items()), program(name), *arguments],
        cwd=home,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
