"""A replica is killed in mid-answer, and the official SDKs get the answer of an unbroken run."""

from collections.abc import Callable
from dataclasses import dataclass

import anthropic
import openai
import pytest
from harness import Server, gateway, llama, simulator
from openai.types.responses import Response, ResponseStreamEvent
from tripwire import Tripwire

# The model is sure of each token of this, so no processor's rounding can change one.
COUNTING = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12,"
QUESTION = "Repeat this sentence exactly: The quick brown fox jumps over the lazy dog and runs far away into the green forest."
TOKENS = 16
# In every API this is after some of the text, and well before its end.
CUT_AFTER_EVENTS = 9


@dataclass
class Answer:
    text: str
    ending: str | None
    prompt_tokens: int
    output_tokens: int


Ask = Callable[[str, str], Answer]


def connect(url: str) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


def chat(url: str, model: str) -> Answer:
    with connect(url).chat.completions.stream(
        model=model,
        messages=[{"role": "user", "content": QUESTION}],
        max_tokens=TOKENS,
        temperature=0,
        stream_options={"include_usage": True},
    ) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        # get_final_completion() raises for an answer that reached its limit.
        final = stream.current_completion_snapshot
    assert len({chunk.id for chunk in chunks}) == 1
    assert sum(bool(c.delta.role) for chunk in chunks for c in chunk.choices) == 1
    (choice,), usage = final.choices, final.usage
    assert usage and usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    return Answer(
        choice.message.content or "",
        choice.finish_reason,
        usage.prompt_tokens,
        usage.completion_tokens,
    )


def completions(url: str, model: str) -> Answer:
    chunks = list(
        connect(url).completions.create(
            model=model,
            prompt=COUNTING,
            max_tokens=TOKENS,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
        )
    )
    assert len({chunk.id for chunk in chunks}) == 1
    choices = [choice for chunk in chunks for choice in chunk.choices]
    (usage,) = [chunk.usage for chunk in chunks if chunk.usage]
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    return Answer(
        "".join(choice.text for choice in choices),
        choices[-1].finish_reason,
        usage.prompt_tokens,
        usage.completion_tokens,
    )


def messages(url: str, model: str) -> Answer:
    client = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)
    with client.messages.stream(
        model=model,
        messages=[{"role": "user", "content": QUESTION}],
        max_tokens=TOKENS,
        extra_body={"temperature": 0},
    ) as stream:
        kinds = [event.type for event in stream]
        final = stream.get_final_message()
    for once in ("message_start", "content_block_start", "message_stop"):
        assert kinds.count(once) == 1
    (block,), usage = final.content, final.usage
    assert block.type == "text"
    return Answer(
        block.text,
        final.stop_reason,
        usage.input_tokens + (usage.cache_read_input_tokens or 0),
        usage.output_tokens,
    )


def responses(url: str, model: str) -> Answer:
    events = list(
        connect(url).responses.create(
            model=model,
            input=QUESTION,
            max_output_tokens=TOKENS,
            temperature=0,
            stream=True,
        )
    )
    last = events[-1]
    assert last.type == "response.completed"
    assert item_ids(events) == {item.id for item in last.response.output}
    assert [e.response.id for e in events if e.type == "response.created"] == [
        last.response.id
    ]
    text = "".join(e.delta for e in events if e.type == "response.output_text.delta")
    assert [e.text for e in events if e.type == "response.output_text.done"] == [text]
    return finished_response(last.response, text)


def responses_helper(url: str, model: str) -> Answer:
    with connect(url).responses.stream(model=model, input=QUESTION) as stream:
        deltas = [e for e in stream if e.type == "response.output_text.delta"]
        return finished_response(stream.get_final_response(), deltas[-1].snapshot)


def item_ids(events: list[ResponseStreamEvent]) -> set[str]:
    return {e.item_id for e in events if e.type == "response.output_text.delta"}


def finished_response(response: Response, streamed_text: str) -> Answer:
    usage = response.usage
    assert response.output_text == streamed_text
    assert usage and usage.total_tokens == usage.input_tokens + usage.output_tokens
    return Answer(
        streamed_text, response.status, usage.input_tokens, usage.output_tokens
    )


def check_resumes(ask: Ask, model: str, one: Server, two: Server) -> None:
    unbroken = ask(one.url, model)
    tripwire = Tripwire(CUT_AFTER_EVENTS)
    with (
        tripwire.before(one) as first,
        tripwire.before(two) as second,
        gateway(first, second, config="resume = true") as front,
    ):
        resumed = ask(front.url, model)
    assert tripwire.victim and unbroken.output_tokens > CUT_AFTER_EVENTS
    assert resumed == unbroken


@pytest.mark.parametrize("ask", [chat, completions, messages, responses])
def test_llama_gives_the_unbroken_answer(ask: Ask) -> None:
    with llama(1) as one, llama(1) as two:
        check_resumes(ask, "smol", one, two)


def test_the_responses_helper_accumulates_the_unbroken_answer() -> None:
    """llama.cpp's events lack the indexes that this helper needs, even with no gateway."""
    with simulator() as one, simulator() as two:
        check_resumes(responses_helper, "sim", one, two)
