"""The subject `rust`: real programs from Debian's sources, built for size with `cargo` and with `passopt cargo`."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import median

from passopt.bench.builds.trees import Tree, tree_pair
from passopt.bench.results import Journal, Report, markdown_table
from passopt.bench.searches import Selection
from passopt.bench.subjects import Benchmark
from passopt.bench.usage import cpu_seconds
from passopt.corpus.fetch import debian_path
from passopt.errors import ToolchainError
from passopt.launcher.cargo.toolchain import find_rust_toolchain
from passopt.objects.object_file import read_object
from passopt.search.budget import EFFORTS

_REGISTRY = Path("/usr/share/cargo/registry")
_CONFIG = f"""
[source]
crates-io.replace-with = "debian"
debian.directory = "{_REGISTRY}"

[build]
rustflags = ["--cap-lints=warn"]  # as cargo treats any crate from a registry: newer lints refuse old code

[profile.release]
opt-level = "z"
lto = "fat"
codegen-units = 1
panic = "abort"
strip = true
"""
_BUILD = ("cargo", "build", "--release", "--offline", "--target-dir=target")
# With LTO, each test program would repeat the search of the standard library, and add one of Rust's test runner.
_TEST = ("cargo", "test", *_BUILD[2:], "--tests", "--config=profile.release.lto=false")
_LEGEND = (
    "Bytes are those of every section that is loaded. The program must print what the plain one prints. "
    "Its own tests are built through passopt too, without LTO. CPU time is that of the build, less its dependencies."
)


@dataclass(frozen=True)
class RustProgram:
    """A crate that Debian packages, and runs of its program."""

    name: str
    version: str
    program: str
    runs: tuple[str, ...]  # the arguments of each, separated by spaces
    test_crates: str = ""  # that Debian's package does not bring
    split: str = "validation"
    stale_tests: tuple[str, ...] = ()  # that fail with cargo alone too


PROGRAMS = (
    RustProgram("rustdoc-stripper", "0.1.12", "rustdoc-stripper", ("--help", "-s -n -d src"), "tempfile"),
    RustProgram(
        "xml-rs",
        "0.8.3",
        "xml-analyze",
        tuple(f"tests/documents/sample_{number}.xml" for number in range(1, 5)),
        "doc-comment lazy-static",
        stale_tests=("test_next_char_from",),
    ),
    RustProgram("hexyl", "0.8.0", "hexyl", ("--help", "README.md", "--color=never --border=ascii -n 2KiB src/lib.rs")),
    RustProgram("lscolors", "0.13.0", "lscolors", ("src/lib.rs src README.md",), "tempfile", "development"),
)


@dataclass(frozen=True)
class Setting:
    """What a measurement was made with."""

    rust: str
    policy: str
    budget: int
    program: str


@dataclass(frozen=True)
class RustBuild:
    """A build through passopt with an empty cache, beside the same build without it."""

    setting: Setting
    plain_bytes: int
    bytes: int
    seconds: float
    prints_the_same: bool

    @property
    def gain(self) -> float:
        return 1 - self.bytes / self.plain_bytes


@dataclass(frozen=True)
class RustTests:
    """A run of a program's own tests, built through passopt."""

    setting: Setting
    passed: int | None  # None if any failed


def _copy_sources(program: RustProgram, folder: Path) -> None:
    packages = " ".join(f"librust-{name}-dev" for name in (program.name, *program.test_crates.split()))
    for name in program.test_crates.split():
        debian_path(next(_REGISTRY.glob(f"{name.replace('-', '?')}-[0-9]*"), _REGISTRY / name), packages)
    shutil.copytree(debian_path(_REGISTRY / f"{program.name}-{program.version}", packages), folder)
    (folder / ".cargo").mkdir(exist_ok=True)
    (folder / ".cargo/config.toml").write_text(_CONFIG)


def _size_and_output(program: RustProgram, tree: Tree) -> tuple[int, list[str] | None]:
    """Measure and run what was last built. A run may edit the sources, so each has a copy of them."""
    image = tree.folder / "target/release" / program.program
    size, printed = read_object(image.read_bytes()).size, []
    for run in program.runs:
        copy = Tree(tree.folder.with_name("run"), tree.cc, (), tree.environment)
        shutil.rmtree(copy.folder, ignore_errors=True)
        shutil.copytree(tree.folder, copy.folder, ignore=shutil.ignore_patterns("target"))
        try:  # some list a hash table, in another order each time
            printed += sorted(copy.require(image, *run.split()).split())
        except ToolchainError:
            return size, None
    return size, printed


@contextmanager
def _tree(program: RustProgram, budget: int, selection: Selection) -> Iterator[Tree]:
    variables = {"PASSOPT_BUDGET": str(budget), "PASSOPT_POLICY": str(selection.policy_folder.resolve())}
    with tempfile.TemporaryDirectory(prefix="passopt-rust-") as scratch:
        tree = tree_pair(Path(scratch), "build", selection.toolchain, PASSOPT_STRICT="1", **variables)[1]
        _copy_sources(program, tree.folder)
        yield tree


def _build(program: RustProgram, setting: Setting, tree: Tree) -> RustBuild:
    tree.require(*_BUILD)
    plain_bytes, expected = _size_and_output(program, tree)
    before = cpu_seconds()
    tree.require(tree.launcher[0], *_BUILD)
    seconds = cpu_seconds() - before
    size, printed = _size_and_output(program, tree)
    return RustBuild(setting, plain_bytes, size, seconds, bool(printed) and printed == expected)


def _test(program: RustProgram, setting: Setting, tree: Tree) -> RustTests:
    tree.require(tree.launcher[0], *_TEST, "--no-run")
    try:
        printed = tree.require(tree.launcher[0], *_TEST, "--", *(f"--skip={name}" for name in program.stale_tests))
    except ToolchainError:
        return RustTests(setting, None)
    return RustTests(setting, sum(map(int, re.findall(r"test result: ok\. (\d+)", printed))))


def _table(builds: list[RustBuild], tests: list[RustTests]) -> str:
    outcomes = {each.setting: "FAIL" if each.passed is None else f"{each.passed} pass" for each in tests}
    rows = [
        [
            *(each.setting.program, f"{each.plain_bytes:,}", f"{each.bytes:,}", f"{each.gain:.2%}"),
            *(f"{each.seconds:.0f}", "same" if each.prints_the_same else "FAIL", outcomes.get(each.setting, "-")),
        ]
        for each in builds
    ]
    last = ["median", "", "", f"{median(each.gain for each in builds):.2%}", "", "", ""]
    return markdown_table(("program", "cargo", "passopt cargo", "gain", "CPU s", "output", "tests"), [*rows, last])


def rust_report(benchmark: Benchmark) -> Report | None:
    """Measure what the journals lack of the split's programs, and report all that they have."""
    selection, policy = benchmark.selection, benchmark.selection.identities["policy"]
    builds = Journal(benchmark.folder / "rust-builds.jsonl", RustBuild)
    tests = Journal(benchmark.folder / "rust-tests.jsonl", RustTests)
    chosen = (each for each in PROGRAMS if each.name in (selection.projects or [each.name]))
    programs = {each.name: each for each in chosen if each.split == selection.split}
    budgets = (benchmark.budgets or [EFFORTS["default"]]) if benchmark.measuring else ()
    rust = find_rust_toolchain(["rustc"]).version if budgets and programs else ""
    settings = [Setting(rust, policy, budget, name) for budget, name in product(budgets, programs)]
    for setting in (each for each in settings if not builds.read(setting=each)):
        with _tree(programs[setting.program], setting.budget, selection) as tree:
            builds.append(_build(programs[setting.program], setting, tree))
    for setting in (each for each in settings if not tests.read(setting=each)):
        with _tree(programs[setting.program], setting.budget, selection) as tree:
            tests.append(_test(programs[setting.program], setting, tree))
    found = [each for each in builds.read() if each.setting.policy == policy and each.setting.program in programs]
    groups: dict[str, list[RustBuild]] = {}
    for build in sorted(found, key=lambda each: each.setting.budget):
        groups.setdefault(f"Rust {build.setting.rust}, budget {build.setting.budget}", []).append(build)
    blocks = [_LEGEND, *(f"### {title}\n\n{_table(group, tests.read())}" for title, group in groups.items())]
    medians = {title: median(each.gain for each in group) for title, group in groups.items()}
    return Report("\n\n".join(blocks), {"builds": found, "tests": tests.read(), "medians": medians}) if found else None
