"""Each request goes to a real engine directly and through the gateway. Only what docs/api.md lists may differ."""

import json
import urllib.error
import urllib.request
from collections.abc import Iterator
from typing import Any

import pytest
from harness import PATIENCE_SECONDS, Server, gateway

HI = [{"role": "user", "content": "Hi \u00e9"}]
TOOLS = [
    {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
]
BASE = {"model": "smol", "temperature": 0}
CHAT = BASE | {"messages": HI, "max_tokens": 2}
NATIVE = {"model": "smol", "options": {"temperature": 0, "num_predict": 2}}
LOGPROBS = {"logprobs": True, "top_logprobs": 2}


def both_ways(*cases: tuple[str, dict[str, Any]]) -> list[tuple[str, Any]]:
    return [
        (path, body | {"stream": stream})
        for path, body in cases
        for stream in (False, True)
    ]


SHARED = [
    *both_ways(
        ("/v1/chat/completions", CHAT),
        ("/v1/chat/completions", CHAT | LOGPROBS),
        ("/v1/chat/completions", CHAT | {"tools": TOOLS}),
        ("/v1/chat/completions", CHAT | {"messages": 5}),
        ("/v1/completions", BASE | {"prompt": "One,", "max_tokens": 2}),
        ("/v1/responses", BASE | {"input": "Hi", "max_output_tokens": 2}),
        ("/v1/messages", CHAT),
    ),
    (
        "/v1/chat/completions",
        CHAT | {"stream": True, "stream_options": {"include_usage": True}},
    ),
    ("/v1/chat/completions", CHAT | {"stream": None, "unknown": [{}], "stop": []}),
    (
        "/v1/chat/completions",
        "\n" + json.dumps(CHAT, indent=1).replace("smol", "sm\\u006fl"),
    ),
    ("/v1/embeddings", {"model": "smol", "input": "Hi"}),
]
LLAMA = [
    ("/tokenize", {"content": "Hi there"}),
    ("/detokenize", {"tokens": [100, 200]}),
    ("/apply-template", {"messages": HI}),
    ("/v1/messages/count_tokens", CHAT),
    ("/v1/rerank", {"model": "smol", "query": "a", "documents": ["b"]}),
]
OLLAMA = [
    *both_ways(
        ("/api/chat", NATIVE | {"messages": HI} | LOGPROBS),
        ("/api/chat", NATIVE | {"messages": HI, "tools": TOOLS}),
        ("/api/generate", NATIVE | {"prompt": "Hi"}),
    ),
    ("/api/chat", NATIVE | {"messages": HI}),
    ("/api/chat", NATIVE | {"messages": HI, "stream": "no"}),
    ("/api/generate", {"model": "smol"}),
    ("/api/embed", {"model": "smol", "input": ["a", "b"]}),
    ("/api/embeddings", {"model": "smol", "prompt": "a"}),
    ("/api/show", {"model": "smol"}),
    ("/api/tags", None),
    ("/api/version", None),
]

# The engine itself changes these from call to call. They must be there all the same.
VARYING = ("id", "_id", "created", "_at", "_duration", "_ms", "_second")
# Ollama builds these texts from a map, in no fixed order.
UNORDERED = ("modelfile", "parameters")
BLANK_USAGE = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}


@pytest.fixture(scope="module")
def pair(request: pytest.FixtureRequest) -> Iterator[tuple[Server, Server]]:
    engine = request.getfixturevalue(f"real_{request.param}")
    with gateway(engine.url) as front:
        yield engine, front


@pytest.mark.parametrize(
    ("pair", "cases"),
    [("llama", SHARED + LLAMA), ("ollama", SHARED + OLLAMA)],
    indirect=["pair"],
)
def test_the_gateway_changes_no_answer(
    pair: tuple[Server, Server], cases: list[tuple[str, Any]]
) -> None:
    engine, front = pair
    differences, answered = [], 0
    for path, body in cases:
        # The first call fills the engine's cache, so that the other two find it alike.
        _, direct, through = (
            send(server.url + path, body) for server in (engine, engine, front)
        )
        answered += direct[0] == 200
        if direct != through:
            differences.append(
                f"{path} {body}\n  direct:  {direct}\n  through: {through}"
            )
    assert not differences, "\n".join(differences)
    assert answered >= len(cases) - 5


def send(url: str, body: Any) -> tuple[int, str, list[Any]]:
    """The status, the media type, and each line of the body that is no comment."""
    text = body if isinstance(body, str) else json.dumps(body)
    data = None if body is None else text.encode()
    request = urllib.request.Request(url, data, {"content-type": "application/json"})
    try:
        response = urllib.request.urlopen(request, timeout=PATIENCE_SECONDS)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        kind, lines = response.headers.get_content_type(), response.read().splitlines()
    if kind == "text/event-stream":
        lines = [line for line in lines if line and not line.startswith(b":")]
    return response.status, kind, [read_line(line) for line in lines]


def read_line(line: bytes) -> Any:
    try:
        return json.loads(line.removeprefix(b"data: "), object_hook=steady)
    except ValueError:
        return line


def steady(members: dict[str, Any]) -> dict[str, Any]:
    # Asked for usage, Ollama also puts a blank one into each chunk of a completion.
    if members.get("usage") == BLANK_USAGE:
        del members["usage"]
    for key, value in members.items():
        if key.endswith(VARYING):
            members[key] = None
        elif key in UNORDERED and isinstance(value, str):
            members[key] = sorted(value.splitlines())
    return members
