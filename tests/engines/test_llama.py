"""OpenAI's SDK, changed only in its base URL, in front of two real llama.cpp replicas."""

import random
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import openai
import pytest
from harness import Server, gateway, llama, parameters, server_timing
from openai.types.chat import ChatCompletionMessageParam

# One replica could hold them all, so the test does not depend on how they are spread.
CONVERSATIONS = 4
TURNS = 4
PHASES = ["upload", "gateway", "queue", "retry", "connect", "tls", "send", "replica"]
THINGS = ["apples", "boats", "clocks", "drums", "kites", "lamps", "maps", "ropes"]


@dataclass
class Fleet:
    client: openai.OpenAI
    replicas: dict[str, Server]


@dataclass
class Turn:
    text: str
    replica: str
    route: dict[str, str]
    timing: dict[str, float]
    prompt_tokens: int
    cached_tokens: int


@pytest.fixture
def fleet() -> Iterator[Fleet]:
    with (
        llama(CONVERSATIONS) as one,
        llama(CONVERSATIONS) as two,
        gateway(one.url, two.url) as front,
        openai.OpenAI(
            base_url=f"{front.url}/v1", api_key="none", max_retries=0
        ) as client,
    ):
        yield Fleet(client, {one.name: one, two.name: two})


def test_conversations_stay_on_their_warm_replica(
    fleet: Fleet, capsys: pytest.CaptureFixture[str]
) -> None:
    dice = random.Random(1)
    histories: list[list[ChatCompletionMessageParam]] = [
        [{"role": "system", "content": stock_list(dice, 14)}]
        for _ in range(CONVERSATIONS)
    ]
    turns: list[list[Turn]] = [[] for _ in histories]
    for _ in range(TURNS):
        # In a fixed order, taking replicas in rotation would pass too.
        for index in dice.sample(range(CONVERSATIONS), CONVERSATIONS):
            question = f"{stock_list(dice, dice.randint(1, 4))} What is in stock?"
            histories[index].append({"role": "user", "content": question})
            turn = chat(fleet.client, histories[index])
            histories[index].append({"role": "assistant", "content": turn.text})
            turns[index].append(turn)

    for conversation in turns:
        for earlier, turn in pairwise(conversation):
            assert (turn.replica, turn.route[""]) == (earlier.replica, "prefix")
            assert turn.cached_tokens >= 0.9 * earlier.prompt_tokens
        for turn in conversation:
            assert turn.text
            total = sum(turn.timing.get(phase, 0) for phase in PHASES)
            assert total == pytest.approx(turn.timing["ttft"], abs=0.05)
    assert {conversation[0].replica for conversation in turns} == set(fleet.replicas)

    warm = [turn for conversation in turns for turn in conversation[TURNS // 2 :]]
    with capsys.disabled():
        print(f"\n{prediction_report(warm)}")


def test_a_killed_replica_raises_and_the_next_requests_succeed(fleet: Fleet) -> None:
    messages: list[ChatCompletionMessageParam] = [
        {"role": "user", "content": "Count up."}
    ]
    stream = fleet.client.chat.completions.create(
        model="smol",
        messages=messages,
        stream=True,
        max_tokens=2000,
        extra_body={"ignore_eos": True},
    )
    next(stream)
    victim = stream.response.headers["x-hopwise-replica"]
    fleet.replicas[victim].kill()
    with pytest.raises(openai.APIError) as raised:
        list(stream)
    assert raised.value.code == "replica_failed"

    for _ in range(3):
        turn = chat(fleet.client, messages)
        assert turn.text and turn.replica != victim


def stock_list(dice: random.Random, lines: int) -> str:
    return " ".join(
        f"There are {dice.randint(2, 99)} {dice.choice(THINGS)} on shelf {dice.randint(1, 9)}."
        for _ in range(lines)
    )


def chat(client: openai.OpenAI, messages: list[ChatCompletionMessageParam]) -> Turn:
    stream = client.chat.completions.create(
        model="smol",
        messages=messages,
        stream=True,
        stream_options={"include_usage": True},
        max_tokens=8,
        temperature=0,
    )
    chunks = list(stream)
    headers, usage = stream.response.headers, chunks[-1].usage
    assert usage and usage.prompt_tokens_details
    return Turn(
        text="".join(c.delta.content or "" for chunk in chunks for c in chunk.choices),
        replica=headers["x-hopwise-replica"],
        route=parameters(headers["x-hopwise-route"]),
        timing=server_timing(headers["server-timing"]),
        prompt_tokens=usage.prompt_tokens,
        cached_tokens=usage.prompt_tokens_details.cached_tokens or 0,
    )


def prediction_report(turns: list[Turn]) -> str:
    """Reported, never asserted: it depends on what else the machine is doing."""
    # A prediction counts from dispatch.
    actual = [sum(turn.timing.get(phase, 0) for phase in PHASES[4:]) for turn in turns]
    errors = [
        abs(float(turn.route["predicted-ms"]) - ms) for turn, ms in zip(turns, actual)
    ]
    share = statistics.median(error / ms for error, ms in zip(errors, actual))
    return (
        f"predicted-ms over {len(turns)} warm turns: median error {share:.0%}"
        f" ({statistics.median(errors):.0f} ms; median actual {statistics.median(actual):.0f} ms)"
    )
