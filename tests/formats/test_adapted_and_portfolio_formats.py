"""What users stored with a release must open in every later one. Never change these samples: add new ones."""

from pathlib import Path

from passopt.compiler.unit import load_unit
from passopt.driver.policies import load_proposer
from passopt.objectives.size import SizeObjective
from passopt.policy.defaults import ProjectDefaults
from passopt.policy.network import load_policy
from passopt.portfolio.portfolio import QMixingProposer
from passopt.search.options import SearchOptions
from ppo.portfolio.record import RunRecord

SAMPLES = Path(__file__).parent


def test_a_policy_of_version_2_has_its_per_project_defaults():
    defaults = ProjectDefaults("light", True, "propagate", {"EM_X86_64": ("-disable-lsr",)})
    assert load_policy(SAMPLES / "policy-2-habits").defaults == defaults


def test_a_portfolio_of_version_1_drives_a_search(toolchain, pool):
    proposer = load_proposer(SAMPLES / "portfolio-1")
    assert isinstance(proposer, QMixingProposer) and proposer.portfolio.shares == [0.25, 0.75]
    unit = load_unit(SAMPLES / "twins.c", [], toolchain.compiler, pool)
    assert SizeObjective(unit, pool, SearchOptions(budget=2)).search(proposer).tries > 0


def test_a_portfolio_run_of_version_1_has_its_settings_and_times():
    record = RunRecord(SAMPLES / "portfolio-1", {"rounds": 9}, "0123abcd")
    assert (record.config.steps, record.config.rounds, record.seconds) == (320, 9, {"payoff table": 1.5})
