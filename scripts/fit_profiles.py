"""Fits the simulator's measured profiles, and reports how far each is from data it was not fitted to.

Usage: fit_profiles.py DATA_DIR [--no-fit]

docs/simulator.md says what DATA_DIR holds. The fitted constants are printed in seconds, to be copied
into src/lab/sim/engine/profile.rs. The errors are those of the constants in that file, and every
time comes from the Rust engine, through examples/price_work.rs.
"""

import argparse
import csv
import gzip
import json
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Cost = dict[str, float]
Ask = Callable[[dict[str, Any]], Any]

# Longer steps compile kernels, and shorter ones cannot have read the weights.
SHORTEST_STEP, LONGEST_STEP = 3e-3, 0.6
# A run is fitted to this many of its first requests, and judged on the others.
FITTED_REQUESTS = 100

LINEAR = {
    "step": 10e-3,
    "sequence": 50e-6,
    "context_token": 20e-9,
    "prefill_token": 30e-6,
    "prefill_position": 1e-9,
}
# The runs' contexts are all short and alike, so they cannot tell what context and position cost.
RUN = {"step": 20e-3, "sequence": 50e-6, "prefill_token": 100e-6}


@dataclass(frozen=True)
class Fit:
    profile: str
    source: str
    # The costs to fit, each with the value that the search starts from.
    start: Cost
    # Costs that are set to zero, to show what the fit is like without them.
    without: Cost = field(default_factory=dict)
    ranks: int = 1


STEP_FITS = [
    Fit("qwen-32b-b300", "qwen3-32b-tp2", LINEAR | {"prefill_step": 10e-3}),
    Fit(
        "deepseek-v4-b300",
        "deepseek-v4-flash-tp4-ep4",
        LINEAR | {"prefill_step": 20e-3, "large_step_floor": 70e-3, "batch_doubling": 0.5e-3},
    ),
]
LINEAR_MOE = Fit("deepseek-v4-b300", STEP_FITS[1].source, LINEAR, {"large_step_floor": 0, "batch_doubling": 0})
RUN_FITS = [
    Fit("llama-8b-rtx4090", "RTX4090_Llama-3.1-8B", RUN),
    Fit("llama-8b-rtx6000", "RTXPRO6000_Llama-3.1-8B", RUN),
    Fit("qwen-32b-rtx6000", "RTXPRO6000_Qwen3-32B", RUN),
    Fit(
        "qwen-30b-moe-rtx6000",
        "RTXPRO6000_Qwen3-30B-A3B-Instruct-2507",
        RUN | {"step": 8e-3, "batch_doubling": 3e-3},
        ranks=2,
    ),
]


@dataclass(frozen=True)
class Steps:
    shapes: list[dict[str, int]]
    seconds: Floats

    def errors(self, ask: Ask, cost: Cost) -> dict[str, Floats]:
        """The logarithms of simulated over measured times, by the kind of step."""
        errors = np.log(np.array(ask({"cost": cost, "steps": self.shapes})["steps"]) / self.seconds)
        prefills = np.array([shape["prefill_tokens"] > 0 for shape in self.shapes])
        return {"decode": errors[~prefills], "prefill": errors[prefills]}


@dataclass(frozen=True)
class Run:
    arrivals: list[dict[str, float]]
    timings: list[dict[str, float]]
    judged: slice

    def errors(self, ask: Ask, cost: Cost) -> dict[str, Floats]:
        """The logarithms of simulated over measured times. Every arrival is played, judged or not."""
        simulated = phases(ask({"cost": cost, "arrivals": self.arrivals})["arrivals"])
        return {name: np.log(simulated[name] / real)[self.judged] for name, real in phases(self.timings).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--no-fit", action="store_true", help="only report the profiles' errors")
    args = parser.parse_args()
    if not (args.data / "steps").is_dir() or not (args.data / "runs").is_dir():
        parser.error(f"{args.data} must hold the folders steps and runs")
    program = build()
    for fit in [*STEP_FITS, LINEAR_MOE, *RUN_FITS]:
        fitted, held_out = read_run(args.data, fit) if fit in RUN_FITS else read_steps(args.data, fit)
        with engine(program, fit) as ask:
            cost: Cost = {}
            if fit.without or not args.no_fit:
                cost = search(ask, fit, fitted)
                constants = ", ".join(f"{name}: {value:.2e}" for name, value in cost.items())
                print(f"{title(fit)}: fitted {constants}")
            report(title(fit), held_out.errors(ask, cost if fit.without else {}))


def title(fit: Fit) -> str:
    return f"{fit.profile} as a linear model" if fit.without else fit.profile


def report(name: str, errors: dict[str, Floats]) -> None:
    for kind, logarithms in errors.items():
        relative = np.expm1(logarithms)
        median, p90 = np.percentile(np.abs(relative), [50, 90])
        print(
            f"{name}: {kind}, {len(relative)} held out: "
            f"median {median:.1%}, p90 {p90:.1%}, median with sign {np.median(relative):+.1%}",
            flush=True,
        )


def read_steps(data: Path, fit: Fit) -> tuple[Steps, Steps]:
    """The steps of a synthetic sweep, to fit, and those of the recorded traffic, to hold out."""
    with gzip.open(data / "steps" / f"{fit.source}.csv.gz", "rt") as file:
        rows = [row for row in csv.DictReader(file) if SHORTEST_STEP < seconds_of(row) < LONGEST_STEP]
    sweep = [row for row in rows if row["workload_segment"] == "sweep"]
    traffic = [row for row in rows if row["workload_segment"] != "sweep"]
    return steps_of(sweep), steps_of(traffic)


def seconds_of(row: dict[str, str]) -> float:
    return float(row["latency_ms"]) / 1e3


def steps_of(rows: list[dict[str, str]]) -> Steps:
    columns = {
        "prefilling": "ctx_requests",
        "prefill_tokens": "ctx_tokens",
        "prefill_context": "ctx_kv_tokens",
        "decoding": "decode_requests",
        "decode_context": "decode_kv_tokens",
    }
    shapes = [{name: int(row[column]) for name, column in columns.items()} for row in rows]
    return Steps(shapes, np.array([seconds_of(row) for row in rows]))


def read_run(data: Path, fit: Fit) -> tuple[Run, Run]:
    """One run twice: judged on its first requests, and on the others."""
    lines = (data / "runs" / f"{fit.source}_vllm_requests.jsonl").read_text().splitlines()
    rows = sorted((json.loads(line) for line in lines), key=lambda row: row["queued_ts"])
    start = rows[0]["queued_ts"]
    arrivals = [
        {"at": row["queued_ts"] - start, "prompt_tokens": row["input_toks"], "output_tokens": row["output_toks"]}
        for row in rows
    ]
    stamps = {"started": "scheduled_ts", "first_token": "first_token_ts", "last_token": "last_token_ts"}
    timings = [{name: row[stamp] - row["queued_ts"] for name, stamp in stamps.items()} for row in rows]
    return Run(arrivals, timings, slice(FITTED_REQUESTS)), Run(arrivals, timings, slice(FITTED_REQUESTS, None))


def phases(timings: list[dict[str, float]]) -> dict[str, Floats]:
    started, first, last = (
        np.array([timing[name] for timing in timings]) for name in ["started", "first_token", "last_token"]
    )
    # Both sides generate the same tokens, so the error of the decode time is that of the pace.
    return {"first token": first, "pace": last - first, "total": last, "prefill alone": first - started}


def search(ask: Ask, fit: Fit, data: Steps | Run) -> Cost:
    """Minimises the mean size of the errors, over the logarithms of the costs so that each stays positive."""
    start = np.log(np.array(list(fit.start.values())))

    def cost_at(point: Floats) -> Cost:
        cost = {name: float(value) for name, value in zip(fit.start, np.exp(point), strict=True)}
        return {"prefill_step": cost["step"]} | cost | fit.without

    def loss(point: Floats) -> float:
        errors = data.errors(ask, cost_at(point))
        errors.pop("prefill alone", None)
        # A slight pull towards the start settles the costs that the data leave open.
        pull = 1e-4 * np.square(point - start).sum()
        return float(np.abs(np.concatenate(list(errors.values()))).mean() + pull)

    return cost_at(minimise(loss, start))


def minimise(loss: Callable[[Floats], float], centre: Floats) -> Floats:
    """The cross-entropy method. It needs no slopes, which mislead where a schedule moves in jumps."""
    random = np.random.default_rng(1)
    size = len(centre)
    spread: Floats = 0.25 * np.eye(size)
    for _ in range(12 * size):
        points = random.multivariate_normal(centre, spread, 8 * size, method="cholesky")
        best = np.array(sorted(points, key=loss)[: 2 * size])
        moves = best - centre
        spread = 0.5 * spread + 0.5 * moves.T @ moves / len(best)
        centre = best.mean(axis=0)
    return centre


def build() -> str:
    """Builds the example, and returns its path."""
    command = ["cargo", "build", "--quiet", "--example", "price_work", "--message-format", "json"]
    built = subprocess.run(command, cwd=Path(__file__).parent.parent, check=True, stdout=subprocess.PIPE)
    messages = [json.loads(line) for line in built.stdout.splitlines()]
    return next(str(m["executable"]) for m in messages if m.get("target", {}).get("name") == "price_work")


@contextmanager
def engine(program: str, fit: Fit) -> Iterator[Ask]:
    command = [program, "--profile", fit.profile, "--ranks", str(fit.ranks), "--cache-output"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def ask(work: dict[str, Any]) -> Any:
            assert process.stdin is not None and process.stdout is not None
            print(json.dumps(work), file=process.stdin, flush=True)
            answer = process.stdout.readline()
            if not answer:
                raise SystemExit(f"{program} stopped")
            return json.loads(answer)

        yield ask


if __name__ == "__main__":
    main()
