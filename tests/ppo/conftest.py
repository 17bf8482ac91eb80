import pytest

from env_service.client import Client
from env_service.local_server import local_server
from passopt.actions import ActionSet
from ppo.first_policy import fresh_policy

_FUNCTION = """
int scale_{n}(int *values, int count) {{
    int total = 0;
    for (int i = 0; i < count; i++) {{
        if (values[i] % {n} == 1) total += values[i] * {n} + values[i] * {n};
        else values[i] = total ^ (total >> {n});
    }}
    return total;
}}
"""


@pytest.fixture(scope="session")
def tiny_corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    for first in (3, 5, 7):
        (folder / f"scale{first}.c").write_text("".join(_FUNCTION.format(n=n) for n in (first, first + 1)))
    return folder


@pytest.fixture(scope="session")
def few_actions():
    """`start:` alone leaves a function far larger than its baseline."""
    return ActionSet(["stop", "start:", "append:adce", "append:dse", "prepend:adce", "prepend:dse", "drop:adce"])


@pytest.fixture(scope="session")
def training_server(tiny_corpus, few_actions, tmp_path_factory):
    folder = tmp_path_factory.mktemp("policy")
    fresh_policy(few_actions, (4,), 0).save(folder)
    with local_server([tiny_corpus], folder, jobs=1) as address:
        yield address


@pytest.fixture
def training_client(training_server):
    with Client(training_server) as client:
        yield client
