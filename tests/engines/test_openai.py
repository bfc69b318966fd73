"""OpenAI's Python SDK through the gateway, against the simulator."""

import json

import httpx2
import openai
import pytest
from harness import Server, gateway, simulator
from openai.types.chat import ChatCompletionMessageParam, ChatCompletionToolParam

HELLO: list[ChatCompletionMessageParam] = [{"role": "user", "content": "Hello"}]
CITY: dict[str, object] = {"type": "object", "properties": {"city": {"type": "string"}}}
# Far more tokens than any test waits for.
ENDLESS = 100_000

# The SDK marks text completions as deprecated, but engines still serve them.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def connect(url: str, key: str = "app-key") -> openai.OpenAI:
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)


def test_a_stream_adds_up_to_the_whole_answer(url: str) -> None:
    create = connect(url).chat.completions.create
    whole = create(model="sim", messages=HELLO, max_tokens=6)
    chunks = list(create(model="sim", messages=HELLO, max_tokens=6, stream=True))
    # Indexing would fail on a usage chunk, which this caller did not ask for.
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == whole.choices[0].message.content
    assert chunks[-1].choices[0].finish_reason == "length"
    assert whole._request_id


def test_usage_comes_last_when_asked_for(url: str) -> None:
    *_, last = connect(url).completions.create(
        model="sim",
        prompt=[1, 2, 3],
        max_tokens=5,
        n=2,
        stream=True,
        stream_options={"include_usage": True},
    )
    assert last.choices == [] and last.usage
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (3, 10)


def test_a_streamed_tool_call_and_its_result(url: str) -> None:
    completions = connect(url).chat.completions
    tools: list[ChatCompletionToolParam] = [
        {"type": "function", "function": {"name": "weather", "parameters": CITY}}
    ]
    with completions.stream(model="sim", messages=HELLO, tools=tools) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls or []
    name, arguments = call.function.name, call.function.arguments
    assert name == "weather" and json.loads(arguments)["city"]

    exchange: list[ChatCompletionMessageParam] = [
        {
            "role": "assistant",
            "tool_calls": [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": name, "arguments": arguments},
                }
            ],
        },
        {"role": "tool", "tool_call_id": call.id, "content": "Rain"},
    ]
    answer = completions.create(model="sim", messages=HELLO + exchange, tools=tools)
    assert answer.choices[0].message.content


def test_models_and_embeddings(url: str) -> None:
    client = connect(url)
    assert [model.id for model in client.models.list()] == ["sim"]
    one, two, again = client.embeddings.create(
        model="sim", input=["one", "two", "one"]
    ).data
    assert one.embedding == again.embedding != two.embedding


def test_a_response_is_continued_on_its_replica_by_its_tenant_alone(url: str) -> None:
    responses = connect(url).responses
    with responses.stream(model="sim", input="Hello") as stream:
        text = "".join(
            e.delta for e in stream if e.type == "response.output_text.delta"
        )
        response = stream.get_final_response()
    assert text and text == response.output_text
    # Only one of the two replicas knows each id.
    latest = response.id
    for turn in range(5):
        latest = responses.create(
            model="sim",
            input=f"Turn {turn}",
            previous_response_id=latest,
            max_output_tokens=2,
        ).id
    with pytest.raises(openai.NotFoundError):
        stranger = connect(url, "narrow-key").responses
        stranger.create(model="sim", input="Hello", previous_response_id=latest)


@pytest.mark.parametrize(
    ("key", "model", "deadline", "error", "code"),
    [
        ("wrong-key", "sim", "60000", openai.AuthenticationError, "invalid_api_key"),
        ("app-key", "absent", "60000", openai.NotFoundError, "model_not_found"),
        ("app-key", "sim", "soon", openai.BadRequestError, "invalid_request"),
    ],
)
def test_refusals_raise_the_matching_error(
    url: str,
    key: str,
    model: str,
    deadline: str,
    error: type[openai.APIStatusError],
    code: str,
) -> None:
    with pytest.raises(error) as raised:
        connect(url, key).chat.completions.create(
            model=model,
            messages=HELLO,
            stream=True,
            extra_headers={"x-hopwise-ttft-ms": deadline},
        )
    assert raised.value.code == code and raised.value.request_id


def test_an_engines_own_complaint_reaches_the_caller(url: str) -> None:
    with pytest.raises(openai.BadRequestError, match="at least 1"):
        connect(url).chat.completions.create(
            model="sim", messages=HELLO, n=0, stream=True
        )


def test_a_rate_limit_is_retried_until_it_lifts(url: str) -> None:
    client = connect(url, "narrow-key")
    holder = client.chat.completions.create(
        model="sim", messages=HELLO, max_tokens=ENDLESS, stream=True
    )
    statuses = []

    def let_go(response: httpx2.Response) -> None:
        statuses.append(response.status_code)
        holder.close()

    watched = openai.DefaultHttpxClient(event_hooks={"response": [let_go]})
    patient = client.with_options(max_retries=20, http_client=watched)
    patient.chat.completions.create(model="sim", messages=HELLO, max_tokens=1)
    assert (statuses[0], statuses[-1]) == (429, 200)


def test_a_hopeless_deadline_is_not_retried() -> None:
    with simulator() as replica, gateway(replica.url) as front:
        create = connect(front.url).with_options(max_retries=5).completions.create
        # Let the gateway learn what prefill costs.
        for size in range(1, 13):
            list(
                create(
                    model="sim",
                    prompt=f"{size:04}" * 500 * size,
                    max_tokens=2,
                    stream=True,
                )
            )
        with pytest.raises(openai.InternalServerError) as raised:
            deadline = {"x-hopwise-ttft-ms": "300"}
            create(
                model="sim",
                prompt="long" * 100_000,
                stream=True,
                extra_headers=deadline,
            )
    assert raised.value.code == "deadline_unreachable"
    assert raised.value.request.headers["x-stainless-retry-count"] == "0"


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_a_stream_that_breaks_raises(doomed: tuple[str, Server], api: str) -> None:
    url, replica = doomed
    client = connect(url)
    stream = (
        client.chat.completions.create(
            model="sim", messages=HELLO, max_tokens=ENDLESS, stream=True
        )
        if api == "chat"
        else client.responses.create(
            model="sim", input="Hello", max_output_tokens=ENDLESS, stream=True
        )
    )
    replica.kill()
    with pytest.raises(openai.APIError) as raised:
        list(stream)
    assert raised.value.code == "replica_failed"
