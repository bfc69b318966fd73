"""Tenant B: conversations that take a small part of the fleet, and what became of them."""

import asyncio
import statistics
from collections import Counter, deque
from dataclasses import dataclass, field

from rig.results import Row
from soaking.client import WHOLE

from .tenant import SHARED_SECONDS, WARM_SECONDS, Request, Tenant

RATE = 10
TTFT_MS, TPOT_MS = 1000, 60
CONVERSATIONS, MOST_TURNS = 24, 8
# After this, a request counts as an error.
PATIENCE_SECONDS = 8
PHOTO_BYTES, PHOTO_EVERY = 6 << 20, 16
QUESTIONS, QUESTION_RATE = 12, 4


@dataclass
class Conversation:
    turns_left: int
    messages: list[dict[str, object]] = field(default_factory=list)
    # The length of the latest prompt, which a replica should still hold.
    known_tokens: int = 0


@dataclass
class Seen:
    is_measured: bool
    error: str | None
    ttft_ms: float
    tpot_ms: float

    def is_on_time(self) -> bool:
        return not self.error and self.ttft_ms <= TTFT_MS and self.tpot_ms <= TPOT_MS


class Innocent:
    def __init__(self, tenant: Tenant, sends_photos: bool, repeats_questions: bool) -> None:
        self.tenant, self.sends_photos, self.repeats_questions = tenant, sends_photos, repeats_questions
        self.idle: deque[Conversation] = deque()
        self.under_way = 0
        self.seen: list[Seen] = []
        # For each later turn and each repeated question, whether it found what the earlier one left.
        self.prefix_hits: list[bool] = []
        self.answer_hits: list[bool] = []

    async def play(self) -> Row:
        tenant = self.tenant
        times = tenant.arrivals(RATE, 0, WARM_SECONDS) + tenant.arrivals(RATE, WARM_SECONDS, SHARED_SECONDS)
        if self.repeats_questions:
            tenant.spawn(self._repeat_questions())
        for number, second in enumerate(times, 1):
            await tenant.until(second)
            has_photo = self.sends_photos and number % PHOTO_EVERY == 0
            tenant.spawn(self._take_turn(second >= WARM_SECONDS, has_photo))
        await asyncio.gather(*tenant.tasks)
        return self._figures()

    async def _take_turn(self, is_measured: bool, has_photo: bool) -> None:
        tenant = self.tenant
        if self.idle and len(self.idle) + self.under_way >= CONVERSATIONS:
            talk = self.idle.popleft()
        else:
            talk = Conversation(tenant.random.randint(3, MOST_TURNS))
        text = tenant.text(tenant.random.randint(*((50, 150) if talk.messages else (600, 1400))))
        content = [{"type": "text", "text": text}, tenant.image(PHOTO_BYTES)] if has_photo else text
        messages: list[dict[str, object]] = [*talk.messages, {"role": "user", "content": content}]
        request = tenant.turn(messages, tenant.random.randint(24, 40))
        self.under_way += 1
        is_whole = await self._ask(request, is_measured)
        self.under_way -= 1
        if not is_whole or not request.answer:
            return
        usage = request.usage()
        if is_measured and talk.known_tokens:
            self.prefix_hits.append(usage["cached"] >= 0.9 * talk.known_tokens)
        talk.messages = [*messages, {"role": "assistant", "content": request.answer.text}]
        talk.known_tokens = usage["prompt"]
        talk.turns_left -= 1
        # A photo ends its conversation, so that it is uploaded only once.
        if talk.turns_left and not has_photo:
            self.idle.append(talk)

    async def _repeat_questions(self) -> None:
        async def ask(number: int) -> None:
            request = self.tenant.request(f"Question {number % QUESTIONS}", 24, temperature=0)
            await self._ask(request, is_measured=False)
            if number >= QUESTIONS:
                head = request.received.partition(b"\r\n\r\n")[0]
                self.answer_hits.append(b"; hit" in head or b";hit" in head)

        async with asyncio.TaskGroup() as group:
            for number in range(QUESTION_RATE * (WARM_SECONDS + SHARED_SECONDS)):
                await self.tenant.until(number / QUESTION_RATE)
                group.create_task(ask(number))

    async def _ask(self, request: Request, is_measured: bool) -> bool:
        try:
            ending = str(await asyncio.wait_for(request.timed(), PATIENCE_SECONDS))
        except TimeoutError:
            ending = "gave up"
        ttft = request.first_token - request.began
        tpot = (request.ended - request.first_token) / (request.tokens - 1)
        self.seen.append(Seen(is_measured, None if ending == WHOLE else ending, ttft * 1e3, tpot * 1e3))
        return ending == WHOLE

    def _figures(self) -> Row:
        measured = [seen for seen in self.seen if seen.is_measured]
        served = [seen for seen in measured if not seen.error]
        return {
            "requests": len(measured),
            "on_time": _share([seen.is_on_time() for seen in measured]),
            "missed": sum(not seen.is_on_time() for seen in self.seen),
            "errors": dict(Counter(seen.error for seen in self.seen if seen.error)),
            "ttft_p95_ms": _p95([seen.ttft_ms for seen in served]),
            "tpot_p95_ms": _p95([seen.tpot_ms for seen in served]),
            "prefix_hits": _share(self.prefix_hits),
            "answer_hits": _share(self.answer_hits),
        }


def _share(results: list[bool]) -> float:
    return sum(results) / max(len(results), 1)


def _p95(values: list[float]) -> float | None:
    return statistics.quantiles(values, n=20, method="inclusive")[-1] if len(values) > 1 else None
