"""Anthropic's Python SDK through the gateway, against the simulator."""

import anthropic
import httpx2
import pytest
from anthropic.types import MessageParam, ToolParam
from harness import Server

HELLO: list[MessageParam] = [{"role": "user", "content": "Hello"}]
# Far more tokens than any test waits for.
ENDLESS = 100_000


def connect(url: str, key: str = "app-key") -> anthropic.Anthropic:
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0)


def test_a_stream_adds_up_to_the_whole_answer_and_finds_its_prefix(url: str) -> None:
    messages, system = connect(url).messages, "Be brief. " * 400
    whole = messages.create(model="sim", system=system, messages=HELLO, max_tokens=6)
    with messages.stream(
        model="sim", system=system, messages=HELLO, max_tokens=6
    ) as stream:
        text = "".join(stream.text_stream)
        usage = stream.get_final_message().usage
    assert whole.content[0].type == "text" and whole.content[0].text == text
    assert usage.output_tokens == 6 and (usage.cache_read_input_tokens or 0) > 900
    assert whole._request_id


def test_a_streamed_tool_call_and_its_result(url: str) -> None:
    messages = connect(url).messages
    schema: dict[str, object] = {
        "type": "object",
        "properties": {"city": {"type": "string"}},
    }
    tools: list[ToolParam] = [{"name": "weather", "input_schema": schema}]
    with messages.stream(
        model="sim", messages=HELLO, tools=tools, max_tokens=6
    ) as stream:
        (call,) = stream.get_final_message().content
    assert call.type == "tool_use" and call.name == "weather" and call.input["city"]

    exchange: list[MessageParam] = [
        {
            "role": "assistant",
            "content": [
                {
                    "type": "tool_use",
                    "id": call.id,
                    "name": call.name,
                    "input": call.input,
                }
            ],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": call.id, "content": "Rain"}
            ],
        },
    ]
    answer = messages.create(
        model="sim", messages=HELLO + exchange, tools=tools, max_tokens=6
    )
    assert answer.content[0].type == "text"


@pytest.mark.parametrize(
    ("key", "model", "error", "kind"),
    [
        ("wrong-key", "sim", anthropic.AuthenticationError, "authentication_error"),
        ("app-key", "absent", anthropic.NotFoundError, "not_found_error"),
    ],
)
def test_refusals_have_this_apis_shape(
    url: str, key: str, model: str, error: type[anthropic.APIStatusError], kind: str
) -> None:
    with pytest.raises(error) as raised:
        connect(url, key).messages.create(model=model, messages=HELLO, max_tokens=1)
    body = raised.value.response.json()
    assert (body["type"], body["error"]["type"]) == ("error", kind)
    assert raised.value.request_id


def test_a_rate_limit_is_retried_until_it_lifts(url: str) -> None:
    client = connect(url, "narrow-key")
    holder = client.messages.create(
        model="sim", messages=HELLO, max_tokens=ENDLESS, stream=True
    )
    statuses = []

    def let_go(response: httpx2.Response) -> None:
        statuses.append(response.status_code)
        holder.close()

    watched = anthropic.DefaultHttpxClient(event_hooks={"response": [let_go]})
    patient = client.with_options(max_retries=20, http_client=watched)
    patient.messages.create(model="sim", messages=HELLO, max_tokens=1)
    assert (statuses[0], statuses[-1]) == (429, 200)


def test_a_stream_that_breaks_raises(doomed: tuple[str, Server]) -> None:
    url, replica = doomed
    stream = connect(url).messages.create(
        model="sim", messages=HELLO, max_tokens=ENDLESS, stream=True
    )
    replica.kill()
    with pytest.raises(anthropic.APIStatusError) as raised:
        list(stream)
    assert isinstance(raised.value.body, dict)
    assert raised.value.body["error"]["code"] == "replica_failed"
