"""The programs that are tuned: the built-in workloads, and libraries that their own build files make."""

import shlex
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from passopt.bench.builds.programs import H3
from passopt.bench.builds.trees import Tree
from passopt.compiler.toolchain import Compiler
from passopt.corpus.fetch import Sdist, fetch
from passopt.corpus.projects import PROJECTS_BY_NAME
from passopt.tuning.commands import one_command
from passopt.tuning.suite import FOLDER, HOLDOUT_INPUT, SEARCH_INPUT, builtin_names, builtin_workloads, run_on
from passopt.tuning.workload import EXECUTABLE, Command, Workload

OUTPUT = Path("out/program")  # in a tree
_SHARE_OF_ROUNDS = 0.25  # about 0.1 s: two runs that take turns on a core can be told apart to 1% even so
_LIBDEFLATE = Sdist("deflate", "0.7.0", "d0b5eeff9612791f55b181cd5f0eeaadffa06a49943d23b179e3e082e9f7dcee")


@dataclass(frozen=True)
class OwnBuild:
    """A library as its project ships it. Our build file calls the project's own, and links our driver with that."""

    name: str
    rounds: int  # as a built-in workload has them
    build_file: str
    root: Callable[[], Path]  # fetches the project if need be

    def configure(self, tree: Tree, compiler: Compiler, flags: Sequence[str]) -> Command:
        """Set `tree` up for a build with `flags`, and return the command that rebuilds everything."""
        if not (tree.folder / "project").exists():
            shutil.copytree(FOLDER, tree.folder, dirs_exist_ok=True)
            shutil.copytree(self.root(), tree.folder / "project")
        ours, given = FOLDER / "builds" / self.build_file, shlex.join(("-O3", "-DNDEBUG", "-w", *flags))
        if ours.suffix == ".mk":
            cc = shlex.join((*tree.launcher, *compiler.command))
            return "make", "-B", "-f", str(ours), f"CC={cc}", f"CFLAGS={given}"
        shutil.copy(ours, tree.folder / "CMakeLists.txt")
        settings = {
            "BUILD_TYPE": "None",  # so that a project adds no level of its own
            "C_COMPILER": ";".join(compiler.command),
            "C_FLAGS": given,
            **dict.fromkeys(("C_COMPILER_LAUNCHER", "C_LINKER_LAUNCHER"), ";".join(tree.launcher)),
        }
        if (cache := tree.folder / OUTPUT.parent / "CMakeCache.txt").exists():
            del settings["C_COMPILER"]  # naming it again may make CMake forget the rest
        tree.require("cmake", "-B", cache.parent, *(f"-DCMAKE_{name}={value}" for name, value in settings.items()))
        return "cmake", "--build", str(OUTPUT.parent), "--clean-first"


OWN_BUILDS = {  # all are in the validation split
    each.name: each
    for each in (
        OwnBuild("littlefs", 2300, "littlefs.mk", PROJECTS_BY_NAME["littlefs"].root),
        OwnBuild("h3", 40000, "h3.cmake", lambda: fetch(H3) / "src/h3lib"),
        OwnBuild("libdeflate", 480, "libdeflate.cmake", lambda: fetch(_LIBDEFLATE) / "libdeflate"),
    )
}


def program_names(split: str) -> list[str]:
    return list(dict.fromkeys((*builtin_names(split), *(OWN_BUILDS if split == "validation" else ()))))


class Program:
    """A workload with its inputs, and the way in which it is built."""

    def __init__(self, name: str) -> None:
        self.own_build = own = OWN_BUILDS.get(name)
        if own:
            self._whole = Workload(name=name, sources=(), run=(EXECUTABLE, str(own.rounds)))
        else:
            (self._whole,) = builtin_workloads(names=[name])

    def run(self, seed: int) -> Command:
        return run_on(self._whole, seed, _SHARE_OF_ROUNDS)

    def workload(self, flags: Sequence[str] = ()) -> Workload:
        """Return what tune is given: the search's input and the holdout, but not the third."""
        runs, flags = (self.run(SEARCH_INPUT), self.run(HOLDOUT_INPUT)), (*self._whole.flags, *flags)
        return replace(self._whole, run=runs[0], holdouts=runs[1:], short_run=(), flags=flags)

    def command(self, tree: Tree, compiler: Compiler, flags: Sequence[str] = ()) -> Command:
        """Return the command that builds OUTPUT in `tree`, with -O3 and `flags`."""
        (tree.folder / OUTPUT.parent).mkdir(parents=True, exist_ok=True)
        if self.own_build:
            return self.own_build.configure(tree, compiler, flags)
        return *one_command(self.workload(flags), compiler), "-o", str(OUTPUT)
