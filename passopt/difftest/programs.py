"""The programs under test: Csmith's, and real ones of several files with a driver of ours."""

import random
import re
from dataclasses import dataclass
from pathlib import Path

from passopt.corpus.fetch import debian_path, run_csmith
from passopt.corpus.projects import PROJECTS_BY_NAME, source_files
from passopt.corpus.targets import target_flags

SOURCES = Path(__file__).parent / "sources"

_CSMITH_BYTES = range(4_000, 22_000)  # smaller ones fold to a constant; larger ones cost more than they find
_CSMITH_FEATURES = ("pointers", "arrays", "structs", "bitfields", "jumps", "volatiles", "math64", "inline-function")
# Unions and packed structs give programs with undefined behaviour now and then.
_CSMITH_FIXED = "--concise --no-unions --no-packed-struct --max-array-dim 2 --max-array-len-per-dim 5"


@dataclass(frozen=True)
class SourceProgram:
    """The sources and flags of a program under test, for one target."""

    name: str
    target: str
    sources: tuple[Path, ...]
    flags: tuple[str, ...]
    hosted: bool = False  # it needs the system's libraries, not only runtime.c
    arguments: tuple[str, ...] = ()
    generated: bool = False  # so it may never end


@dataclass(frozen=True)
class RealProgram:
    project: str  # of the corpus
    driver: str = ""  # in SOURCES, like the script
    script: str = ""
    without: tuple[str, ...] = ()
    hosted: bool = False


REAL_PROGRAMS = {
    "zlib": RealProgram("zlib", "zlib_round_trips.c", without=("gz*", "infback.c", "compress.c", "uncompr.c")),
    "lz4": RealProgram("lz4", "lz4_round_trips.c"),
    "lua": RealProgram("lua", script="exercise.lua", hosted=True),
    "marisa": RealProgram("marisa-trie", "marisa_queries.cpp", hosted=True),
}


def real_program(name: str, target: str) -> SourceProgram:
    real = REAL_PROGRAMS[name]
    project = PROJECTS_BY_NAME[real.project]
    files = source_files(project, target)
    paths = [file.path for file in files if not any(map(file.path.match, real.without))]
    if name == "lz4":
        paths.append(project.root() / "xxhash.c")  # the corpus leaves it out, as a copy of another project
    return SourceProgram(
        name=name,
        target=target,
        sources=(*paths, *([SOURCES / real.driver] if real.driver else [])),
        flags=(*files[0].flags, f"-I{project.root()}", f"-I{SOURCES}"),
        hosted=real.hosted,
        arguments=(str(SOURCES / real.script),) if real.script else (),
    )


def _csmith_options(rng: random.Random) -> list[str]:
    """Draw Csmith's options. Programs that each lack some features find more faults than those with all."""
    return [
        *f"--seed {rng.getrandbits(31)} {_CSMITH_FIXED} --max-funcs {rng.randint(3, 7)}".split(),
        *f"--max-block-depth {rng.randint(2, 3)} --max-block-size {rng.randint(2, 4)}".split(),
        *f"--max-expr-complexity {rng.randint(2, 5)}".split(),
        *(f"--{feature}" if rng.random() < 0.65 else f"--no-{feature}" for feature in _CSMITH_FEATURES),
    ]


def _with_some_exported(text: bytes, rng: random.Random) -> bytes:
    """Export some globals and functions: less of those is folded away, while static ones exercise module passes."""
    for kind in (rb"\bg_\d+", rb"\bfunc_\d+\("):
        if rng.random() < 0.6:
            text = re.sub(rb"(?m)^static (?![^=(\n]*inline)(?=[^=(\n]*" + kind + rb")", b"", text)
    return text


def csmith_program(seed: int, target: str, folder: Path) -> SourceProgram:
    """Write the program for `seed` into `folder`, and return it."""
    rng, text = random.Random(seed), b""
    headers = debian_path(Path("/usr/include/csmith"), "libcsmith-dev")
    while len(text) not in _CSMITH_BYTES:
        text = run_csmith(_csmith_options(rng))
    source = folder / f"csmith-{seed}.c"
    source.write_bytes(_with_some_exported(text, rng))
    # A loop that never ends must stay one: otherwise it is undefined, and two right builds may differ.
    flags = (*target_flags(target, cxx=False), f"-I{SOURCES}", f"-I{headers}", "-w", "-fno-finite-loops")
    lenient = ("-Wno-error=incompatible-pointer-types", "-Wno-error=int-conversion")
    return SourceProgram(source.stem, target, (source,), (*flags, *lenient), generated=True)
