"""The matrix: each neighbour, with the fleet and the config that it meets."""

from collections.abc import Callable
from dataclasses import dataclass, field

from . import checks, habits
from .tenant import Tenant


@dataclass(frozen=True)
class Cell:
    habit: Callable[[Tenant], None]
    # A's class. `chat` is B's own, `patient` has its priority and no targets, and `batch` is lower.
    class_name: str = "chat"
    # More lines of the gateway's config, in dotted keys.
    config: str = ""
    # Flags of `hopwise sim`, which replace the usual ones.
    fleet: dict[str, object] = field(default_factory=dict)
    # A further model, which gets a replica and a pool of that name.
    other_model: str | None = None
    memory_limit: int | None = None
    also: tuple[checks.Check, ...] = ()
    has_rival: bool = False
    b_sends_photos: bool = False
    b_repeats_questions: bool = False


ONE_AT_A_TIME = "tenants.a.max_concurrent = 1"
SIXTEEN_IN_FLIGHT = "pools.main.max_in_flight = 16"
# B's prompts then take about a seventh of the fleet's time.
SLOW_PREFILL: dict[str, object] = {"--prefill-token-us": 100}
SMALL_IMAGES: dict[str, object] = {"--image-tokens": 500}
CANARY = (
    f"models.chat.canary = {{ pool = '{habits.CANDIDATE}', model = '{habits.CANDIDATE}', "
    "weight = 0.5, min_samples = 20, max_error_rate = 0.02 }"
)


def _uploading(habit: Callable[[Tenant], None], config: str) -> Cell:
    return Cell(habit, "batch", config, SMALL_IMAGES, b_sends_photos=True)


def _hiding_work(habit: Callable[[Tenant], None], fleet: dict[str, object]) -> Cell:
    return Cell(habit, "batch", fleet=fleet, also=(checks.tokens_shared,), has_rival=True)


CELLS = {
    "alone": Cell(habits.nothing, also=(checks.prefixes_kept,)),
    "tpot-lower": Cell(habits.tight_pace, "batch", fleet=SLOW_PREFILL),
    "tpot-same": Cell(habits.tight_pace, fleet=SLOW_PREFILL),
    "slow-uploads": _uploading(habits.slow_uploads, ONE_AT_A_TIME),
    "slow-uploads-unlimited": _uploading(habits.slow_uploads, ""),
    "large-uploads": _uploading(habits.large_uploads, ONE_AT_A_TIME),
    "image-urls": Cell(habits.image_urls, "batch", fleet=SMALL_IMAGES | {"--image-fetch": "1500ms"}),
    "image-tokens": _hiding_work(habits.large_images, {"--image-tokens": habits.HIDDEN_TOKENS}),
    "reasoning": _hiding_work(habits.long_reasoning, {}),
    "dense-text": _hiding_work(habits.dense_text, {"--byte-fallback": None}),
    "prompt-logprobs": Cell(habits.prompt_logprobs, "batch", also=(checks.prefixes_kept,)),
    "many-choices": Cell(habits.many_choices, "batch", SIXTEEN_IN_FLIGHT),
    "zero-deadline": Cell(
        habits.impossible_deadline,
        config=CANARY,
        other_model=habits.CANDIDATE,
        also=(checks.canary_kept, checks.budget_kept),
    ),
    "idle-connections": Cell(
        habits.idle_connections, config=f"server.max_connections = {habits.MAX_CONNECTIONS}"
    ),
    "flood": Cell(habits.flood),
    "flood-patient": Cell(habits.flood, "patient"),
    "flood-long": Cell(habits.flood_of_long_answers),
    "agents": Cell(habits.agents, "patient", fleet={"--cache-tokens": 80_000}, also=(checks.prefixes_kept,)),
    "giant-outputs": Cell(habits.giant_outputs, "patient"),
    "giant-outputs-capped": Cell(habits.giant_outputs, "patient", SIXTEEN_IN_FLIGHT),
    "giant-prompts": Cell(habits.giant_prompts, "patient"),
    "unread-streams": Cell(habits.unread_streams, "patient", SIXTEEN_IN_FLIGHT),
    "unread-answers": Cell(habits.unread_answers, "batch", other_model="embed", memory_limit=256 << 20),
    "cache-flood": Cell(
        habits.cache_flood,
        "batch",
        "cache = { max_size = '2MiB', max_entry = '256KiB' }",
        other_model="embed",
        also=(checks.answers_kept,),
        b_repeats_questions=True,
    ),
    "failing-requests": Cell(habits.failing_requests, fleet={"--poison": habits.POISON}),
}
