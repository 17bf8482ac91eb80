import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
from msgspec.structs import replace

from passopt import catalogue
from passopt.catalogue import PREPARE
from passopt.compiler.toolchain import Compiler, find_toolchain
from passopt.compiler.unit import load_unit
from passopt.engines.pool import EnginePool
from passopt.levers.early_pipeline import EARLY_PIPELINES
from passopt.levers.late_pipeline import LATE_PIPELINES
from passopt.objectives.size import SizeObjective
from passopt.plans.plan import ModuleStage, Plan
from passopt.policy.network import load_policy
from passopt.policy.proposers import PolicyProposer
from passopt.search.options import SearchOptions


@dataclass(frozen=True)
class Rig:
    """A compiler and its engine, with short ways to drive them."""

    compiler: Compiler
    pool: EnginePool
    linker: Compiler
    folders: pytest.TempPathFactory

    def unit(self, source, *flags, language="c"):
        if isinstance(source, Path):
            return load_unit(source, flags, self.compiler, self.pool)
        return load_unit(source.encode(), flags, self.compiler, self.pool, language)

    def search(self, unit, proposer=None, **options):
        return SizeObjective(unit, self.pool, SearchOptions(**options)).search(
            proposer or PolicyProposer(load_policy())
        )

    def replay(self, unit, plan, **options):
        return SizeObjective(unit, self.pool, SearchOptions(**options)).replay(plan)

    def plan(self, inlining=None, **changes):
        """A light early pipeline and the stock passes, whatever any policy would choose."""
        pipeline = EARLY_PIPELINES["light"]
        stage = ModuleStage(PREPARE, inlining or {}, pipeline)
        return replace(Plan(stage=stage, default=",".join(catalogue.STOCK), ending=LATE_PIPELINES["plain"]), **changes)

    def build(self, unit, plan):
        """The plan's object, even where a search would refuse it."""
        return SizeObjective(unit, self.pool).build(plan)

    def save(self, compiled):
        path = self.folders.mktemp("object") / "a.o"
        path.write_bytes(compiled.content)
        return path

    def link(self, *objects, flags=()):
        program = self.folders.mktemp("link") / "program"
        subprocess.run([*self.linker.command, *map(self.save, objects), *flags, "-o", program], check=True)
        return program

    def run(self, *objects, flags=()):
        done = subprocess.run([self.link(*objects, flags=flags)], capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done
        return done.stdout


@pytest.fixture(scope="session")
def system_rig(toolchain, pool, tmp_path_factory):
    return Rig(toolchain.compiler, pool, toolchain.compiler, tmp_path_factory)


@pytest.fixture(scope="session")
def embedded_rig(toolchain, embedded_toolchain, embedded_pool, tmp_path_factory):
    return Rig(embedded_toolchain.compiler, embedded_pool, toolchain.compiler, tmp_path_factory)


def _rig_of(clang, folders):
    found = find_toolchain(clang, "libllvm")
    with EnginePool(found.library, jobs=1) as started:
        yield Rig(found.compiler, started, found.compiler, folders)


@pytest.fixture(scope="session")
def oldest_rig(needs, tmp_path_factory):
    yield from _rig_of(needs("clang-19"), tmp_path_factory)


@pytest.fixture(scope="session")
def newest_rig(needs, tmp_path_factory):
    """Its clang is not on the PATH, where it would be the default."""
    yield from _rig_of(needs(os.environ.get("PASSOPT_TEST_CLANG_23", "clang-23")), tmp_path_factory)


@pytest.fixture(scope="session", params=["system", "oldest"])
def libllvm_rig(request):
    """Each LLVM that can run module passes."""
    return request.getfixturevalue(f"{request.param}_rig")


@pytest.fixture(scope="session", params=["system", "oldest", "embedded"])
def rig(request):
    return request.getfixturevalue(f"{request.param}_rig")
