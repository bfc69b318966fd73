"""Ollama's official client, in front of a real Ollama that shares its pool with a real llama.cpp."""

from collections.abc import Callable, Iterator

import ollama
import pytest
from harness import Server, gateway

CONFIG = """
[models.nick]
model = "smol:latest"

[tenants.app]
keys = ["app-key"]
models = ["smol", "nick"]
max_output_tokens = 3
"""
HELLO = [{"role": "user", "content": "Count to twenty."}]
GREEDY = {"temperature": 0}


@pytest.fixture(scope="module")
def client(real_ollama: Server, real_llama: Server) -> Iterator[ollama.Client]:
    with gateway(real_llama.url, real_ollama.url, config=CONFIG) as front:
        yield ollama.Client(front.url, headers={"authorization": "Bearer app-key"})


def test_chat_and_generate_are_held_to_the_cap(client: ollama.Client) -> None:
    parts = list(client.chat("smol", HELLO, stream=True, options=GREEDY))
    whole = client.chat("nick", HELLO, options=GREEDY | {"num_predict": -1})
    assert "".join(part.message.content or "" for part in parts) == whole.message.content
    last = list(
        client.generate("smol", "Count to twenty.", stream=True, options=GREEDY)
    )[-1]
    for answer in (parts[-1], whole, last):
        assert (answer.done_reason, answer.eval_count) == ("length", 3)


def test_embeddings_and_look_ups(client: ollama.Client) -> None:
    assert [len(row) for row in client.embed("smol", ["a", "b"]).embeddings] == [
        576,
        576,
    ]
    assert len(client.embeddings("smol", "a").embedding) == 576
    assert {model.model for model in client.list().models} == {"nick", "smol:latest"}
    shown = client.show("nick")
    assert shown.details and shown.details.family == "llama"
    assert "blobs" not in shown.model_dump_json()


def test_refusals_raise_with_their_message(client: ollama.Client) -> None:
    refused: list[tuple[Callable[[], object], int, str]] = [
        (lambda: list(client.chat("other", HELLO, stream=True)), 403, "may not use"),
        (lambda: client.generate("smol", keep_alive=0), 403, "keep_alive"),
        (lambda: client.copy("smol", "twin"), 404, "managed on the replicas"),
        (lambda: client.delete("smol"), 404, "managed on the replicas"),
        (client.ps, 404, "managed on the replicas"),
    ]
    for call, status, words in refused:
        with pytest.raises(ollama.ResponseError) as raised:
            call()
        assert raised.value.status_code == status and words in raised.value.error
