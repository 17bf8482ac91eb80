"""One file's search, as a Ray task. All that it needs comes in its arguments."""

from dataclasses import dataclass, replace
from functools import cache

import ray

from passopt.cluster.setups import Setup
from passopt.compiler.invocation import run_compiler
from passopt.compiler.unit import Unit
from passopt.driver.driver import Optimiser, Options
from passopt.errors import CompileFailure, PassoptError, ToolchainError
from passopt.policy.proposers import Proposer
from passopt.search.outcome import Outcome


@dataclass(frozen=True)
class Refusal:
    reason: str
    node: str | None = None  # if the fault is the node's, not the file's


@cache
def _optimiser(options: Options) -> Optimiser:
    """Ray keeps this process for later files, and its compile workers end with it."""
    return Optimiser(options)


def _gives_the_baseline(unit: Unit) -> bool:
    """Assembly that includes a file, a flag that names one, or a compiler that is set up otherwise shows here."""
    try:
        content, _ = run_compiler(unit.compiler, unit.quiet_flags, unit.bitcode, "ir")
    except CompileFailure:
        return False
    return content == unit.baseline.content


def search_on_node(unit: Unit, setup: Setup, options: Options, proposer: Proposer) -> Outcome | Refusal:
    optimiser = _optimiser(options)
    optimiser.proposer = proposer
    try:
        toolchain = setup.toolchain()
        optimiser.pool(toolchain.library).info  # noqa: B018 (the library loads)
    except ToolchainError as error:
        return Refusal(f"a node is left out: {error}", ray.get_runtime_context().get_node_id())
    unit = replace(unit, compiler=toolchain.compiler, directory=None)
    if not _gives_the_baseline(unit):
        return Refusal("a node's compiler does not give its baseline")
    try:
        return optimiser.search(unit, toolchain)
    except PassoptError as error:
        return Refusal(str(error))
