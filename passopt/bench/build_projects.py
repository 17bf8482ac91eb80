"""Real projects that are built with their own Make or CMake files, and how each is checked."""

import gzip
import shlex
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from passopt.corpus.fetch import Sdist, fetch
from passopt.corpus.projects import PROJECTS
from passopt.corpus.targets import target_flags
from passopt.errors import ToolchainError

_SOURCES = Path(__file__).parent / "build_sources"
_ZOPFLI = Sdist("zopfli", "0.2.3.post1", "96484dc0f48be1c5d7ae9f38ed1ce41e3675fd506b27c11a6607f14b49101e99")
_H3 = Sdist("h3", "4.1.2", "505344f080b2fee96c1124fc0f9d9ba56c74cb46d17692b8ab5de6ce241b3ad0")
_FLAGS = "-Oz -DNDEBUG -ffunction-sections -fdata-sections"
_NOT_IN_CORPUS = "none"
_ZOPFLI_LIBRARY = "libzopfli.so.1.0.3"


@dataclass(frozen=True)
class Tree:
    """A folder to build in, with or without the launcher."""

    folder: Path
    cc: str
    cxx: str
    launcher: tuple[str, ...]
    environment: Mapping[str, str]
    jobs: int

    def run(self, *command: str | Path) -> subprocess.CompletedProcess[bytes]:
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            return subprocess.run(
                command, cwd=self.folder, env=self.environment, stdin=subprocess.DEVNULL, capture_output=True
            )
        except OSError as error:
            raise ToolchainError(f"cannot run {command[0]}: {error.strerror}") from error

    def require(self, *command: str | Path) -> bytes:
        if (done := self.run(*command)).returncode:
            cause = done.stderr.decode(errors="replace").strip()[-400:]
            raise ToolchainError(f"{command[0]} failed in {self.folder.name}: {cause}")
        return done.stdout

    def make_command(self, *words: str) -> tuple[str, ...]:
        return ("make", f"-j{self.jobs}", f"CC={shlex.join((*self.launcher, self.cc))}", *words)

    def cmake(self, source: Path, options: Sequence[str], flags: str = _FLAGS) -> None:
        settings = ["-DBUILD_SHARED_LIBS=ON", "-DCMAKE_BUILD_TYPE=None", "-DCMAKE_POLICY_VERSION_MINIMUM=3.5"]
        for language, compiler in (("C", self.cc), ("CXX", self.cxx)):
            settings += [f"-DCMAKE_{language}_COMPILER={compiler}", f"-DCMAKE_{language}_FLAGS={flags}"]
            settings += [f"-DCMAKE_{language}_COMPILER_LAUNCHER={';'.join(self.launcher)}"]
        self.require("cmake", "-S", source, "-B", ".", *settings, *options)
        self.require("cmake", "--build", ".", "-j", str(self.jobs))


@dataclass(frozen=True)
class BuildProject:
    name: str
    language: str
    system: str
    split: str  # of the corpus
    links: tuple[str, ...]  # the linked files, in the tree
    build: Callable[[Tree, str], None]  # with these linker flags
    check: Callable[[Tree, Tree], bool]  # a tree, and the plain one


def _corpus(name: str) -> tuple[Callable[[], Path], str]:
    project = next(project for project in PROJECTS if project.name == name)
    return project.root, project.split


_CONVERSION_ROOT, _CONVERSION_SPLIT = _corpus("double-conversion")
LITTLEFS_ROOT, _LITTLEFS_SPLIT = _corpus("littlefs")


def zopfli_root() -> Path:
    return fetch(_ZOPFLI) / "zopfli"


def conversion_root() -> Path:
    return _CONVERSION_ROOT().parent


def _copy(source: Path, tree: Tree) -> None:
    if not tree.folder.exists():
        shutil.copytree(source, tree.folder)


def zopfli_command(tree: Tree, linker_flags: str = "") -> tuple[str, ...]:
    _copy(zopfli_root(), tree)
    return tree.make_command(f"CFLAGS={_FLAGS}", f"LDFLAGS={linker_flags}", "libzopfli")


def _build_zopfli(tree: Tree, linker_flags: str) -> None:
    tree.require(*zopfli_command(tree, linker_flags))


def _check_zopfli(tree: Tree, plain: Tree) -> bool:
    sample = "src/zopfli/deflate.c"
    for each in (tree, plain):
        shutil.copyfile(each.folder / _ZOPFLI_LIBRARY, each.folder / "libzopfli.so.1")
        library = ("-Isrc/zopfli", _ZOPFLI_LIBRARY, "-Wl,-rpath,$ORIGIN")
        each.require(each.cc, _SOURCES / "zopfli_gzip.c", *library, "-o", "gzip")
    packed, expected = tree.run("./gzip", sample).stdout, plain.require("./gzip", sample)
    return packed == expected and gzip.decompress(packed) == (tree.folder / sample).read_bytes()


def _build_conversion(tree: Tree, linker_flags: str) -> None:
    tree.cmake(conversion_root(), [f"-DCMAKE_SHARED_LINKER_FLAGS={linker_flags}"])


def _check_conversion(tree: Tree, plain: Tree) -> bool:
    """Its own tests, which are 18 MB of tables: they are built once, unoptimised, and given this tree's library."""
    tests = Tree(plain.folder / "tests", plain.cc, plain.cxx, (), plain.environment, plain.jobs)
    if not tests.folder.exists():
        tests.cmake(conversion_root(), ["-DBUILD_TESTING=ON"], flags="-O0 -DNDEBUG")
    shutil.copyfile(tree.folder / "libdouble-conversion.so", tests.folder / "libdouble-conversion.so")
    return tests.run("ctest", "--no-tests=error").returncode == 0


def _build_h3(tree: Tree, linker_flags: str) -> None:
    absent = ("BUILD_TESTING", "BUILD_BENCHMARKS", "BUILD_FUZZERS", "BUILD_FILTERS", "BUILD_GENERATORS")
    options = [f"-D{name}=OFF" for name in (*absent, "ENABLE_FORMAT", "ENABLE_LINTING", "ENABLE_DOCS")]
    tree.cmake(fetch(_H3) / "src/h3lib", [*options, f"-DCMAKE_SHARED_LINKER_FLAGS={linker_flags}"])


def _check_h3(tree: Tree, plain: Tree) -> bool:
    """The source distribution lacks H3's tests."""
    for each in (tree, plain):
        library = ("-Isrc/h3lib/include", "-Llib", "-lh3", "-Wl,-rpath,$ORIGIN/lib")
        each.require(each.cc, _SOURCES / "h3_round_trip.c", *library, "-o", "round-trip")
    done = tree.run("./round-trip")
    return done.returncode == 0 and done.stdout == plain.require("./round-trip")


def _build_firmware(tree: Tree, linker_flags: str, lto: str = "") -> None:
    _copy(_SOURCES / "firmware", tree)
    if not (tree.folder / "littlefs").exists():
        (tree.folder / "littlefs").symlink_to(LITTLEFS_ROOT())
    flags = f"{shlex.join(target_flags('thumb2', cxx=False))} {_FLAGS} {lto}"
    tree.require(*tree.make_command("LITTLEFS=littlefs", f"CFLAGS={flags}", f"LDFLAGS={linker_flags}"))


def _check_firmware(tree: Tree, plain: Tree) -> bool:
    return tree.run("qemu-arm", "firmware.elf").returncode == 0


_IMAGE = ("firmware.elf",)
BUILD_PROJECTS = (
    BuildProject("zopfli", "c", "make", _NOT_IN_CORPUS, (_ZOPFLI_LIBRARY,), _build_zopfli, _check_zopfli),
    BuildProject("h3", "c", "cmake", _NOT_IN_CORPUS, ("lib/libh3.so.1",), _build_h3, _check_h3),
    BuildProject(
        name="double-conversion",
        language="c++",
        system="cmake",
        split=_CONVERSION_SPLIT,
        links=("libdouble-conversion.so.3.2.0",),
        build=_build_conversion,
        check=_check_conversion,
    ),
    BuildProject("littlefs-cortex-m4", "c", "make", _LITTLEFS_SPLIT, _IMAGE, _build_firmware, _check_firmware),
    BuildProject(
        name="littlefs-cortex-m4-lto",
        language="c",
        system="make",
        split=_LITTLEFS_SPLIT,
        links=_IMAGE,
        build=partial(_build_firmware, lto="-flto"),
        check=_check_firmware,
    ),
)
