"""Gateways in front of the simulator, for the SDK tests."""

from collections.abc import Iterator

import pytest
from harness import Server, gateway, simulator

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
