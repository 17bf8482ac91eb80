import pytest

from env_service.client import Client
from env_service.local_server import local_server
from passopt.policy.actions import ActionSet
from ppo.model.initialisation import fresh_policy

_ACTIONS = ActionSet(["stop", "start:", "append:adce", "append:dse", "prepend:adce", "prepend:dse", "drop:adce"])
# One action makes every function larger, and one always fails.
_RASH_ACTIONS = ActionSet(["stop", "start:reg2mem", "append:adce", "append:no-such-pass"], unchecked=True)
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


def _preferring(logits, actions=_ACTIONS):
    policy = fresh_policy(actions, (8,), 0)
    policy.actor[-1][1][:] = [logits.get(name, 0) for name in actions.names]
    return policy


@pytest.fixture(scope="session")
def preferring():
    """Makes a policy for `training_server` that has these logits in every state."""
    return _preferring


@pytest.fixture(scope="session")
def rashly_preferring():
    """The same for `rash_server`."""
    return lambda logits: _preferring(logits, _RASH_ACTIONS)


@pytest.fixture(scope="session")
def training_server(tiny_corpus, tmp_path_factory):
    _preferring({}).save(folder := tmp_path_factory.mktemp("policy"))
    with local_server([tiny_corpus], folder, jobs=1) as address:
        yield address


@pytest.fixture(scope="session")
def rash_server(tiny_corpus, tmp_path_factory):
    _preferring({}, _RASH_ACTIONS).save(folder := tmp_path_factory.mktemp("policy"))
    with local_server([tiny_corpus], folder, unchecked_passes=True, jobs=1) as address:
        yield address


@pytest.fixture
def training_client(training_server):
    with Client(training_server) as client:
        yield client
