"""Opening what `--policy` names: a policy, a training run, a portfolio, the shipped policy or a control.

NumPy loads only when one is opened.
"""

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from passopt.errors import InputError
from passopt.storage import attempting, read_bytes

if TYPE_CHECKING:
    from passopt.policy.agent import Agent, AgentProposer
    from passopt.policy.proposers import PolicyProposer, Proposer
    from passopt.portfolio.portfolio import PortfolioProposer

PORTFOLIO_FILE = "portfolio.json"
SHIPPED, CONTROLS = "shipped", ("random", "fixed")
POLICY_WORDS = (SHIPPED, *CONTROLS)  # as text, these name no folder: ./fixed does

PolicyName = str | PathLike[str] | None


def policy_folder(name: PolicyName) -> Path | None:
    """Return the folder that `name` is, or None for the shipped policy and the controls."""
    return Path(name) if name and name not in POLICY_WORDS else None


def is_portfolio(folder: Path) -> bool:
    with attempting(f"read {folder}"):
        return (folder / PORTFOLIO_FILE).is_file()


def policy_files(name: PolicyName) -> list[bytes]:
    """Return the content of every file from which that policy might be loaded. For a word, that word."""
    if not (folder := policy_folder(name)):
        return [str(name or SHIPPED).encode()]
    folders = (folder, folder / "best", folder / "policy", *sorted(folder.glob("members/*")))
    files = [file for each in folders if each.is_dir() for file in sorted(each.iterdir())]
    return [read_bytes(file) for file in files if file.suffix in (".json", ".npz") and file.is_file()]


def load_proposer(
    folder: Path | None = None, unchecked: bool = False, objective: str = "size"
) -> "PolicyProposer | PortfolioProposer":
    """Return the proposer for what is in `folder`, or else for the objective's shipped policy."""
    from passopt.policy.network import load_policy, shipped_policy
    from passopt.policy.proposers import PolicyProposer

    proposer: PolicyProposer | PortfolioProposer
    if is_portfolio(folder := folder or shipped_policy(objective)):
        from passopt.portfolio.portfolio import load_portfolio, portfolio_proposer  # the core's one import of an extra

        proposer = portfolio_proposer(load_portfolio(folder, unchecked))
    else:
        proposer = PolicyProposer(load_policy(folder, unchecked))
    if (found := proposer.policy.objective) != objective:
        raise InputError(f"the policy in {folder} is for {found[:40]!r}, not for {objective}")
    return proposer


def named_proposer(name: PolicyName, unchecked: bool = False, objective: str = "size") -> "Proposer":
    """Return the proposer of a control, which has the shipped policy's actions, or else of a policy."""
    if name not in CONTROLS:
        return load_proposer(policy_folder(name), unchecked, objective)
    from passopt.policy.actions import default_actions
    from passopt.policy.proposers import FixedProposer, RandomProposer

    return (FixedProposer if name == "fixed" else RandomProposer)(default_actions(objective))


def agent_proposer(agent: "Agent", objective: str) -> "AgentProposer":
    """Return the proposer in which `agent` chooses among the actions of the objective's shipped policy."""
    from passopt.policy.agent import AgentProposer
    from passopt.policy.network import load_policy, shipped_policy

    return AgentProposer(load_policy(shipped_policy(objective)), agent)
