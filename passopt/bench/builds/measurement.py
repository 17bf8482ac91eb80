"""Building a program plainly and through `passopt cc`, one straight after the other."""

import json
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from passopt.bench.builds.build import GCC, Build, Image
from passopt.bench.builds.platforms import MODES
from passopt.bench.builds.programs import Program
from passopt.bench.builds.trees import Tree, tree_pair
from passopt.bench.searches import Selection
from passopt.errors import ToolchainError


@dataclass(frozen=True)
class Baselines:
    """A program's images without passopt."""

    engine: str
    program: str
    images: dict[str, Image]  # for each of MODES, and GCC


@dataclass(frozen=True)
class BuildCost:
    """What a build from nothing costs. Seconds are of CPU, in all its processes."""

    compile_seconds: float
    link_seconds: float
    link_resident_bytes: int  # at the peak

    @property
    def seconds(self) -> float:
        return self.compile_seconds + self.link_seconds


@dataclass(frozen=True)
class LaunchedBuild:
    """A build through passopt with an empty cache, beside the same build without it."""

    engine: str
    policy: str
    budget: int
    program: str
    mode: str
    plain_image: Image
    plain_cost: BuildCost
    image: Image
    cost: BuildCost
    fallbacks: dict[str, int]  # why the compiler's result was kept, and how often
    edited_image: Image
    relink_seconds: float  # after the edit, the compile of the edited file included

    @property
    def gain(self) -> float:
        return 1 - self.image.bytes / self.plain_image.bytes

    @property
    def code_gain(self) -> float | None:
        ours, plain = self.image.code_bytes, self.plain_image.code_bytes
        return 1 - ours / plain if ours and plain else None


@contextmanager
def _trees(selection: Selection, **variables: str) -> Iterator[tuple[Tree, Tree]]:
    with tempfile.TemporaryDirectory(prefix="passopt-builds-") as scratch:
        yield tree_pair(Path(scratch), "build", selection.toolchain, **variables)


def measure_baselines(program: Program, selection: Selection) -> Baselines:
    """Build and run the program with clang in each mode, and with gcc."""
    images = {}
    with _trees(selection) as (tree, _):
        for mode in (*MODES, GCC):
            build = Build(program, mode, tree)
            build.copy_sources()
            build.compile()
            build.link()
            images[mode] = build.image()
    return Baselines(selection.engine, program.name, images)


def _take_fallbacks(tree: Tree) -> dict[str, int]:
    """Return the reasons that `passopt stats` has counted, and start counting again."""
    counts = json.loads(tree.require(tree.launcher[0], "stats", "--json"))
    tree.require(tree.launcher[0], "stats", "--zero")
    return dict(Counter(counts["fallbacks"]) + Counter(counts["passed_through"]))


def _link(build: Build, compile_seconds: float) -> BuildCost:
    usage = build.link()
    return BuildCost(compile_seconds, usage.cpu_seconds, usage.resident_bytes)


def measure_build(program: Program, mode: str, budget: int, selection: Selection) -> LaunchedBuild:
    """Build and run the program without passopt, with it, and with it again after the program's edit."""
    variables = {"PASSOPT_BUDGET": str(budget), "PASSOPT_POLICY": str(selection.policy_folder.resolve())}
    with _trees(selection, **variables) as trees:
        plain, launched = (Build(program, mode, tree) for tree in trees)
        plain.copy_sources()
        launched.copy_sources()
        plain_cost, plain_image = _link(plain, plain.compile()), plain.image()

        compile_seconds, compile_fallbacks = launched.compile(), _take_fallbacks(launched.tree)
        cost, link_fallbacks = _link(launched, compile_seconds), _take_fallbacks(launched.tree)
        image, content = launched.image(), launched.content()

        relink_seconds = launched.compile(launched.edit()) + launched.link().cpu_seconds
        if launched.content() == content:
            raise ToolchainError(f"the edit to {program.edit.file} did not change the image of {program.name}")
        return LaunchedBuild(
            engine=selection.engine,
            policy=selection.identities["policy"],
            budget=budget,
            program=program.name,
            mode=mode,
            plain_image=plain_image,
            plain_cost=plain_cost,
            image=image,
            cost=cost,
            fallbacks=compile_fallbacks if mode == "none" else link_fallbacks,
            edited_image=launched.image(),
            relink_seconds=relink_seconds,
        )
