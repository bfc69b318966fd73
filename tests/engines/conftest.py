"""Gateways in front of the simulator, and the real engines that tests share."""

from collections.abc import Iterator

import pytest
from harness import Server, gateway, llama, ollama, simulator

TENANTS = """
[tenants.app]
keys = ["app-key"]

[tenants.narrow]
keys = ["narrow-key"]
max_concurrent = 1
"""


@pytest.fixture(scope="session")
def url() -> Iterator[str]:
    """A gateway with the keys `app-key` and, for one request at a time, `narrow-key`."""
    with (
        simulator() as one,
        simulator() as two,
        gateway(one.url, two.url, config=TENANTS) as front,
    ):
        yield front.url


@pytest.fixture
def doomed() -> Iterator[tuple[str, Server]]:
    """A gateway's URL, and its only replica for the test to kill."""
    with simulator() as replica, gateway(replica.url) as front:
        yield front.url, replica


@pytest.fixture(scope="session")
def real_llama() -> Iterator[Server]:
    with llama(1) as server:
        yield server


@pytest.fixture(scope="session")
def real_ollama() -> Iterator[Server]:
    with ollama() as server:
        yield server
