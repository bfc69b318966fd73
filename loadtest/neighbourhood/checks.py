"""What a run must show. Each check gives what it saw, and whether that is good enough."""

from collections.abc import Callable

from rig.results import Row

Check = Callable[[Row], tuple[str, bool]]

LEAST_ON_TIME = 0.95
LEAST_HITS = 0.9
# Equal weights would give a half.
LEAST_SHARE = 0.4


def is_served(run: Row) -> bool:
    """What every cell asks for."""
    return bool(run["b"]["on_time"] >= LEAST_ON_TIME and not run["b"]["errors"] and run["gateway"]["alive"])


def prefixes_kept(run: Row) -> tuple[str, bool]:
    share = run["b"]["prefix_hits"]
    return f"{share:.0%} of turns cached", share >= LEAST_HITS


def answers_kept(run: Row) -> tuple[str, bool]:
    share = run["b"]["answer_hits"]
    return f"{share:.0%} of repeats cached", share >= LEAST_HITS


def tokens_shared(run: Row) -> tuple[str, bool]:
    share = run["c"]["tokens"] / max(run["a"]["tokens"] + run["c"]["tokens"], 1)
    return f"C has {share:.0%} of tokens", share >= LEAST_SHARE


def canary_kept(run: Row) -> tuple[str, bool]:
    is_kept = run["gateway"]["rolled_back"] == 0
    return "canary kept" if is_kept else "canary lost", is_kept


def budget_kept(run: Row) -> tuple[str, bool]:
    """The gateway may count as late only as many requests as B itself found late."""
    late = run["gateway"]["late"]
    is_kept = late is not None and late <= run["b"]["missed"]
    return "budget kept" if is_kept else "budget spent", is_kept
