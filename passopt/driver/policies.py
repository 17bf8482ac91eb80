"""Opening what `--policy` names: a policy, a training run or a portfolio. NumPy loads only when one is opened."""

from pathlib import Path
from typing import TYPE_CHECKING

from passopt.errors import InputError
from passopt.storage import attempting, read_bytes

if TYPE_CHECKING:
    from passopt.policy.proposers import PolicyProposer
    from passopt.portfolio.portfolio import PortfolioProposer

PORTFOLIO_FILE = "portfolio.json"


def is_portfolio(folder: Path) -> bool:
    with attempting(f"read {folder}"):
        return (folder / PORTFOLIO_FILE).is_file()


def policy_files(folder: Path) -> list[bytes]:
    """Return the content of every file from which the policy in `folder` might be loaded."""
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
