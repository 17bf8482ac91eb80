from pathlib import Path

import pytest

from cli.options import trained_policy
from env_service.sequence.live_policy import LivePolicy
from passopt.driver.driver import Driver, Options
from passopt.errors import InputError
from passopt.policy.proposers import FixedProposer, PolicyProposer, RandomProposer


@pytest.mark.parametrize("objective", ["size", "speed"])
@pytest.mark.parametrize(
    ("word", "kind"), [("shipped", PolicyProposer), ("random", RandomProposer), ("fixed", FixedProposer)]
)
def test_a_word_names_the_same_proposer_for_a_search_and_for_a_server(word, kind, objective):
    usual, served = LivePolicy(objective).current(), LivePolicy(objective, word).current()
    for proposer in (Driver(Options(policy=word, objective=objective)).proposer, served.proposer):
        assert type(proposer) is kind and proposer.actions.names == usual.policy.action_names
    assert (served.identity == usual.identity) == (word == "shipped")


@pytest.mark.parametrize("name", ["./fixed", Path("fixed"), "./shipped"])
def test_a_folder_may_have_the_name_of_a_word(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=f"no policy in {Path(name)}"):
        Driver(Options(policy=name)).proposer  # noqa: B018
    assert (trained_policy("shipped"), trained_policy("./shipped")) == (None, Path("shipped"))
