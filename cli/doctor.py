"""`passopt doctor`: the compilers and engines found, and what to install for more."""

import shutil
from argparse import ArgumentParser, Namespace
from dataclasses import asdict, dataclass

from colorama import Fore

from cli.output import paint, print_json, printable
from passopt import __version__
from passopt.compiler.toolchain import (
    EMBEDDED_LIBRARY,
    EMBEDDED_MAJOR,
    OLDEST_MAJOR,
    Compiler,
    embedded_compiler,
    find_library,
    find_toolchain,
    identify,
    system_compilers,
    toolchain_for,
)
from passopt.errors import PassoptError

# Both C and C++, which start from different module pipelines. Every engine finds a gain in it.
_PROBE = b"""
void put(int, const void *);
static int weigh(const short *row, int count) {
    int sum = 0;
    for (int i = 0; i < count; i++) sum += row[i] > 9 ? row[i] * 3 : row[i] - 1000;
    return sum;
}
void report(short (*rows)[12], int count) {
    for (int i = 0; i < count; i++)
        for (int j = 0; j < 12; j++)
            if (rows[i][j] == 12345) put(weigh(rows[i], j), "found");
            else if (rows[i][j] < 0) put(70000 + j, rows[i]);
}
"""


@dataclass(frozen=True)
class CompilerFinding:
    """One compiler, and the engine that goes with it."""

    compiler: str
    version: str | None = None
    engine: str | None = None
    library: str | None = None
    llvm: str | None = None
    passes: int = 0  # of the catalogue, that it can run
    gain: float | None = None  # of a small search: the lower of C's and C++'s
    problem: str | None = None


@dataclass(frozen=True)
class RustFinding:
    """The rustc on the PATH, and the LLVM that `passopt cargo` would use with it."""

    compiler: str
    version: str | None = None
    library: str | None = None
    llvm: str | None = None
    passes: int = 0
    problem: str | None = None


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--cc", metavar="PATH", help="check this clang, and not those on the PATH")
    parser.add_argument("--json", action="store_true", help="print one JSON document")


def _examine(compiler: Compiler, engine: str = "auto") -> CompilerFinding:
    """Return what a small search with `compiler` finds. A library that loads may still be of no use."""
    from passopt.driver.driver import Driver, Options

    try:
        toolchain = toolchain_for(compiler, engine)
        with Driver(Options(jobs=1)) as driver:
            info = driver.pool(toolchain.library).info
            results = [driver.optimise_source(_PROBE, (), language=each, toolchain=toolchain) for each in ("c", "c++")]
    except PassoptError as error:
        return CompilerFinding(compiler.command[0], compiler.version, problem=str(error))
    worst = min(results, key=lambda result: result.gain)
    return CompilerFinding(
        compiler=compiler.command[0],
        version=compiler.version,
        engine=info.name,
        library=toolchain.library,
        llvm=info.llvm_version,
        passes=len(info.passes),
        gain=worst.gain,
        problem=worst.fallback and f"a small search gained nothing: {worst.fallback}",
    )


def _examine_embedded() -> CompilerFinding:
    try:
        return _examine(embedded_compiler(), "llvmlite")
    except PassoptError as error:
        return CompilerFinding("ziglang", problem=str(error))


def _examine_rust(rustc: str) -> RustFinding:
    from passopt.engines.pool import EnginePool
    from passopt.launcher.cargo.toolchain import find_rust_toolchain

    try:
        toolchain = find_rust_toolchain([rustc])
        with EnginePool(toolchain.library, 1) as pool:
            return RustFinding(rustc, toolchain.version, pool.library, pool.info.llvm_version, len(pool.info.passes))
    except PassoptError as error:
        return RustFinding(rustc, problem=str(error))


def _mark(problem: str | None) -> str:
    return paint("fails", Fore.RED) if problem else paint("works", Fore.GREEN)


def _advice(compilers: list[Compiler], findings: list[CompilerFinding]) -> list[str]:
    lacking = sorted({each.major for each in compilers if each.major >= OLDEST_MAJOR and not find_library(each)})
    advice = [
        f"for every pass with clang {major}: apt install libllvm{major}, or set PASSOPT_LIBLLVM" for major in lacking
    ]
    if not lacking and not any(finding.engine == "libllvm" for finding in findings):
        advice.append(
            f"for every pass, and larger gains: apt install clang-{EMBEDDED_MAJOR}, "
            f"or from conda-forge clang={EMBEDDED_MAJOR} and clangxx={EMBEDDED_MAJOR}"
        )
    return advice


def run(arguments: Namespace) -> int:
    from passopt.policy.network import SHIPPED_POLICY, load_policy

    distinct: dict[str, Compiler] = {}  # clang and clang-22 are often one program
    for compiler in [identify(arguments.cc)] if arguments.cc else system_compilers():
        distinct.setdefault(compiler.identity, compiler)
    compilers = list(distinct.values())
    findings = [*map(_examine, compilers), _examine_embedded()]
    advice, actions = _advice(compilers, findings), len(load_policy().actions)
    rust = _examine_rust(rustc) if (rustc := shutil.which("rustc")) else None
    try:
        default = find_toolchain(arguments.cc).compiler.command[0]
    except PassoptError:
        default = None
    if arguments.json:
        found = {"default": default, "compilers": [asdict(finding) for finding in findings], "advice": advice}
        policy = {"folder": str(SHIPPED_POLICY), "actions": actions}
        print_json({"version": __version__, **found, "rust": rust and asdict(rust), "policy": policy})
        return 0
    print(f"passopt {__version__}, with a policy of {actions} actions")
    for finding in findings:
        mark, role = _mark(finding.problem), ", the default" if finding.compiler == default else ""
        print(f"{mark}  {printable(finding.compiler)} (clang {finding.version or 'not found'}{role})")
        where = "embedded" if finding.library == EMBEDDED_LIBRARY else finding.library
        engine = f"{finding.engine} engine, LLVM {finding.llvm}, {finding.passes} passes: {where}"
        print(f"       {printable(finding.problem or engine)}")
    if rust:
        print(f"{_mark(rust.problem)}  {printable(rust.compiler)} (Rust {rust.version or 'for passopt cargo'})")
        print(f"       {printable(rust.problem or f'LLVM {rust.llvm}, {rust.passes} passes: {rust.library}')}")
    for line in advice:
        print(paint(line, Fore.YELLOW))
    return 0
