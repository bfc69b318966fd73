"""Follows each guide in docs/guides word for word, in an empty folder and a network of its own.

- A guide's `sh` blocks run in order, in one `bash -euo pipefail`.
- A `text` block shows what the `sh` block before it prints. Each of its lines must be found in the output, in order.
  A `…` stands for any text within a line, and any run of spaces for any other.
- A block that opens with `sh untested` does not run. That is for commands that need a real fleet or a client's account.
- A guide must stop what it starts.
"""

import os
import re
import signal
import subprocess
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from harness import HOPWISE, PATIENCE_SECONDS, ROOT, require

GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))
REAL_ENGINES = "ollama-and-llama-cpp.md"

FENCE = re.compile(r"^```(.*)\n((?s:.*?))^```$", re.MULTILINE)
# Any other label is refused, so that a misspelt one cannot keep a block from running.
ONLY_SHOWN = {"sh untested", "toml", "yaml", "nginx"}
END_OF_STEP = "--- end of step ---"


@dataclass
class Step:
    commands: str
    promised: list[str] = field(default_factory=list)


@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_a_guide_works_as_written(guide: Path, tmp_path: Path) -> None:
    steps = read_steps(guide.read_text())
    assert any(step.promised for step in steps), "the guide promises no output"

    folder, tools = tmp_path / "guide", tmp_path / "bin"
    folder.mkdir()
    tools.mkdir()
    (tools / "hopwise").symlink_to(Path(HOPWISE).resolve())
    (tools / "curl").symlink_to(require("curl"))
    env = {"PATH": f"{tools}:/usr/bin:/bin", "HOME": str(tmp_path), "LC_ALL": "C.UTF-8"}
    if guide.name == REAL_ENGINES:
        for program in ("llama/bin/llama-server", "ollama/bin/ollama"):
            env["PATH"] += f":{Path(require(ROOT / '.cache' / program)).parent}"
        (folder / "model.gguf").symlink_to(ROOT / ".cache/smol.gguf")
        env["OLLAMA_NO_CLOUD"] = "1"

    outputs = follow(steps, folder, env)
    for step, output in zip(steps, outputs, strict=True):
        line = first_missing(step.promised, output)
        assert line is None, f"{step.commands}\ndid not print\n\n{line}\n\nbut\n{output}"


def test_promised_lines_must_all_come_and_in_order() -> None:
    output = "HTTP/1.1 200 OK\r\ncost   0.25 (in all)\n"
    assert first_missing(["200 OK", "cost … (in all)"], output) is None
    assert first_missing(["cost", "200 OK"], output) == "200 OK"
    assert first_missing(["200 OK", "200 OK"], output) == "200 OK"
    assert first_missing(["HTTP…cost"], output) == "HTTP…cost"


def read_steps(markdown: str) -> list[Step]:
    assert not re.search(r"^[ \t]+```", markdown, re.MULTILINE), "an indented block would not run"
    steps: list[Step] = []
    previous = None
    for label, body in FENCE.findall(markdown):
        if label == "sh":
            steps.append(Step(body))
        elif label == "text":
            assert previous == "sh", f"no command prints this:\n{body}"
            steps[-1].promised = [line for line in body.splitlines() if line.strip()]
        else:
            assert label in ONLY_SHOWN, f"a block has the unknown label {label!r}"
        previous = label
    return steps


def follow(steps: list[Step], folder: Path, env: dict[str, str]) -> list[str]:
    """Runs the steps, and returns what each printed."""
    script, transcript = folder.with_name("guide.sh"), folder.with_name("transcript")
    # The last `wait` returns only if the guide has stopped all that it started.
    script.write_text("".join(f"{step.commands}echo '{END_OF_STEP}'\n" for step in steps) + "wait\n")
    command = [*own_network(), "bash", "-euo", "pipefail", str(script)]
    with (
        transcript.open("wb") as sink,
        subprocess.Popen(
            command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=sink, stderr=sink, start_new_session=True
        ) as shell,
        suppress(subprocess.TimeoutExpired),
    ):
        try:
            shell.wait(PATIENCE_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)

    for file in [*sorted(folder.glob("*.log")), transcript]:
        print(f"==> {file.name}\n{file.read_text(errors='replace')[-6000:]}")
    *outputs, rest = transcript.read_text(errors="replace").split(f"{END_OF_STEP}\n")
    assert len(outputs) == len(steps), f"{steps[len(outputs)].commands}\nfailed or hung, after\n{rest}"
    assert shell.returncode == 0, "the guide leaves a process running"
    return outputs


def own_network() -> list[str]:
    """The start of a command that has only loopback, so the guides' fixed ports are free. Otherwise as `require`."""
    ip = require("/usr/sbin/ip" if Path("/usr/sbin/ip").exists() else "ip")
    command = [require("unshare"), "--map-root-user", "--net", "sh", "-c", '"$0" link set lo up && exec "$@"', ip]
    if subprocess.run([*command, "true"], check=False).returncode != 0:
        message = "unshare --net is not allowed"
        if os.environ.get("HOPWISE_REQUIRE_TOOLS") == "1":
            pytest.fail(message)
        pytest.skip(message)
    return command


def first_missing(promised: list[str], output: str) -> str | None:
    lines = (" ".join(line.split()) for line in output.splitlines())
    for line in promised:
        pattern = ".*".join(map(re.escape, " ".join(line.split()).split("…")))
        if not any(re.search(pattern, printed) for printed in lines):
            return line
    return None
