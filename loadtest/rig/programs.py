"""vllm-router's program scheduling, told what a simulated fleet holds and what its work costs."""

import json
from dataclasses import dataclass

from .results import Row


@dataclass(frozen=True)
class Costs:
    """A profile of `hopwise sim`, in seconds."""

    step: float
    sequence: float
    context_token: float
    prefill_step: float
    prefill_token: float
    prefill_position: float


COSTS = {
    "reference": Costs(6e-3, 28e-6, 21e-9, 6e-3, 28e-6, 0.9e-9),
    "dense": Costs(13.5e-3, 25e-6, 43e-9, 13.5e-3, 45e-6, 1.7e-9),
    "moe": Costs(15.6e-3, 176e-6, 14e-9, 40e-3, 40e-6, 1.0e-9),
}
# In simulated seconds. All but the first are the router's defaults.
TIMES = {
    "max_acting_ttl_seconds": 60,
    "metrics_interval_seconds": 1,
    "queue_timeout_seconds": 600,
    "force_resume_timeout_seconds": 300,
    "paused_retention_ttl_seconds": 1800,
    "shared_prefix_freshness_warmup_seconds": 100,
}


def flags(settings: Row, profile: str, engine_tokens: int, speed: float) -> list[str]:
    """`settings` is a `programs` table of scenarios.toml, and `engine_tokens` is what one engine holds."""
    others = dict(settings)
    capacity = others.pop("capacity", 1)
    prefill = others.pop("prefill", 1) / speed
    costs = COSTS[profile]
    config = {
        "program_scheduling_enable_key": "auto",
        "global_queue": True,
        "binding_strategy": "least_program_count",
        "token_capacity_per_dp_rank": round(capacity * engine_tokens),
        "prefill_cost_model": {
            "intercept_seconds": costs.prefill_step * prefill,
            "linear_seconds_per_1k_tokens": costs.prefill_token * 1e3 * prefill,
            "quadratic_seconds_per_1k_tokens_squared": costs.prefill_position / 2 * 1e6 * prefill,
            "decode_throughput_alpha": 0.15,
        },
        "decode_throughput_model": {
            "fixed_step_seconds": costs.step / speed,
            "batch_step_seconds_per_request": costs.sequence / speed,
            "context_step_seconds_per_token": costs.context_token / speed,
        },
    }
    times = {name: seconds / speed for name, seconds in TIMES.items()}
    return [
        *("--policy", "consistent_hash", "--enable-program-scheduling"),
        *("--program-scheduling-config-json", json.dumps(config | times | others)),
    ]
