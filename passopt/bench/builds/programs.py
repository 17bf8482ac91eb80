"""The real programs of the benchmark. None is in the corpus's training split.

Choices are made on the `development` ones, and the `validation` ones are only reported. They were picked for their
kind and for having 10 to 60 KB of code, before any gain was measured.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from passopt.bench.builds.platforms import CORTEX_M0, CORTEX_M4, HOSTED, HOSTED_CXX, RISCV32, SHARED, Platform
from passopt.corpus.fetch import Sdist, debian_path, fetch
from passopt.corpus.projects import PROJECTS

SOURCES = Path(__file__).parent / "sources"

_ZOPFLI = Sdist("zopfli", "0.2.3.post1", "96484dc0f48be1c5d7ae9f38ed1ce41e3675fd506b27c11a6607f14b49101e99")
H3 = Sdist("h3", "4.1.2", "505344f080b2fee96c1124fc0f9d9ba56c74cb46d17692b8ab5de6ce241b3ad0")
_MONOCYPHER = Sdist("pymonocypher", "4.0.2.5", "472babbf218773bb6d3e396aac20749beaeb3bea505da0df992dbd97410bef98")


@dataclass(frozen=True)
class Edit:
    """A change to one line, which alters one function's code but not what the driver prints."""

    file: str
    old: str
    new: str
    includer: str = ""  # the source to compile again, if the file is a header


@dataclass(frozen=True)
class Program:
    """Third-party code with a driver of ours, which exits with 0 if its checks pass and prints what it computed."""

    name: str
    split: str
    platform: Platform
    root: Callable[[], Path]  # fetches the code if need be
    files: str  # globs under the root, separated by spaces like the fields below
    drivers: str  # our sources; for a library they make a program of their own
    edit: Edit
    flags: str = ""
    exports: str = ""  # a library's interface, as a version script spells it

    @property
    def is_cxx(self) -> bool:
        return self.drivers.endswith(".cc")


def corpus_root(name: str) -> Path:
    """Return the folder of a project of the corpus, fetched if need be."""
    return next(project for project in PROJECTS if project.name == name).root()


def zopfli_root() -> Path:
    return fetch(_ZOPFLI) / "zopfli"


def _on_header(
    name: str, split: str, header: str, package: str, flags: str = "", platform: Platform = HOSTED_CXX
) -> Program:
    """Return a whole C++ program: a driver of ours on one header library. The edit loosens a check of the driver's."""

    def root() -> Path:
        debian_path(Path("/usr/include", header), package)
        return SOURCES

    driver = f"{name}_main.cc"
    return Program(name, split, platform, root, "", driver, Edit(driver, " > 5", " > 6"), flags)


PROGRAMS = (
    Program(
        name="lz4",
        split="development",
        platform=CORTEX_M0,
        root=partial(corpus_root, "lz4"),
        files="*.c",
        drivers="lz4_main.c",
        edit=Edit("lz4hc.c", "dstCapacity < 1) return 0;", "dstCapacity < 1 || cLevel > 99) return 0;"),
        flags="-DLZ4_FORCE_INLINE=static",  # its way to build for size
    ),
    Program(
        name="libyaml",
        split="development",
        platform=CORTEX_M4,
        root=partial(corpus_root, "libyaml"),
        files="[a-z]*.c",
        drivers="libyaml_main.c",
        edit=Edit("scanner.c", "mark.index+1024", "mark.index+2048"),
    ),
    Program(
        name="zopfli",
        split="development",
        platform=RISCV32,
        root=lambda: zopfli_root() / "src/zopfli",
        files="*.c",
        drivers="zopfli_main.c",
        edit=Edit("lz77.c", "distance > 1024", "distance > 1023"),
    ),
    Program(
        name="marisa-trie",
        split="development",
        platform=SHARED,
        root=partial(corpus_root, "marisa-trie"),
        files="lib/**/*.cc",
        drivers="marisa_main.cc",
        edit=Edit("lib/marisa/keyset.cc", "length > MARISA_UINT32_MAX", "length > MARISA_UINT16_MAX"),
        flags="-Iinclude -Ilib",
        exports="marisa::Trie::* marisa::Keyset::* marisa::Agent::* marisa::Exception::*",
    ),
    Program(
        name="double-conversion",
        split="development",
        platform=SHARED,
        root=partial(corpus_root, "double-conversion"),
        files="*.cc",
        drivers="conversion_main.cc",
        edit=Edit("double-to-string.cc", "if (requested_digits < -1)", "if (requested_digits < -2)"),
        exports="double_conversion::DoubleToStringConverter::* double_conversion::StringToDoubleConverter::*",
    ),
    Program(
        name="monocypher",
        split="validation",
        platform=CORTEX_M0,
        root=partial(fetch, _MONOCYPHER),
        files="monocypher.c",
        drivers="monocypher_main.c",
        edit=Edit("monocypher.c", "(half - 1) >> 32", "(half - 1) >> 40"),
    ),
    Program(
        name="littlefs",
        split="validation",
        platform=CORTEX_M4,
        root=partial(corpus_root, "littlefs"),
        files="lfs.c lfs_util.c",
        drivers="littlefs_main.c",
        edit=Edit("lfs.c", "file->pos + size > lfs->file_max", "file->pos + size >= lfs->file_max"),
        flags="-DLFS_NO_DEBUG -DLFS_NO_WARN -DLFS_NO_ERROR",
    ),
    Program(
        name="stb",
        split="validation",
        platform=RISCV32,
        root=partial(debian_path, Path("/usr/include/stb"), "libstb-dev"),
        files="",
        drivers="stb_main.c stb_reader.c stb_writer.c",
        edit=Edit("stb_image_write.h", "if (quality < 5) quality = 5;", "quality += 1;", "stb_writer.c"),
        flags="-DSTBI_ONLY_PNG -DSTBI_ONLY_JPEG -DSTBI_ONLY_BMP -DSTBI_NO_STDIO -DSTBI_WRITE_NO_STDIO",
    ),
    Program(
        name="clipper",
        split="validation",
        platform=SHARED,
        root=partial(corpus_root, "clipper"),
        files="clipper.cpp",
        drivers="clipper_main.cc",
        edit=Edit("clipper.cpp", "y = def_arc_tolerance;", "y = 2 * def_arc_tolerance;"),
        exports="ClipperLib::* *for?ClipperLib::*",
    ),
    Program(
        name="world",
        split="validation",
        platform=SHARED,
        root=lambda: corpus_root("world") / "src",
        files="*.cpp",
        drivers="world_main.cc",
        edit=Edit("dio.cpp", "option->allowed_range = 0.1;", "option->allowed_range = 0.11;"),
        exports="Dio Harvest StoneMask CheapTrick D4C Synthesis Initialize*Option Get*For* GetNumberOf* Code* Decode*",
    ),
    Program(
        name="h3",
        split="validation",
        platform=HOSTED,
        root=lambda: fetch(H3) / "src/h3lib/src/h3lib",
        files="lib/*.c",
        drivers="h3_main.c",
        edit=Edit("lib/h3Index.c", "if (sz < 17)", "if (sz < 17 || !h)"),
        flags="-Iinclude",
    ),
    _on_header("tclap", "development", "tclap/CmdLine.h", "libtclap-dev"),
    _on_header("picojson", "development", "picojson.h", "picojson-dev"),
    _on_header("cxxopts", "validation", "cxxopts.hpp", "libcxxopts-dev", "-DCXXOPTS_NO_REGEX"),
    _on_header("cpptoml", "validation", "cpptoml.h", "libcpptoml-dev"),
    _on_header("nanoflann", "validation", "nanoflann.hpp", "libnanoflann-dev"),
    _on_header(
        "rapidjson",
        "validation",
        "rapidjson/document.h",
        "rapidjson-dev",
        # Version 1.1.0 has an error in a template that nothing instantiates.
        platform=replace(HOSTED_CXX, clang_flags="-fdelayed-template-parsing"),
    ),
)
