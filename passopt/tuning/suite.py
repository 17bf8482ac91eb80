"""The built-in workloads: kernels written here, and drivers around the corpus's projects.

A driver has its project's split. Each takes a number of rounds: `rounds` of them take about 0.35 s at -O3 on a 2020s
server, and `short_rounds` 30 to 50 million instructions. A seed may follow, which gives it other data.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from passopt.corpus.projects import PROJECTS_BY_NAME, SPLITS
from passopt.errors import InputError
from passopt.tuning.workload import EXECUTABLE, Command, Workload, chosen_names

FOLDER = Path(__file__).parent / "workloads"
SEARCH_INPUT, HOLDOUT_INPUT, UNSEEN_INPUT = range(3)  # seeds. A run that names none has the first
_TRAINING_SHARE = 0.3


class _BuiltIn(NamedTuple):
    """A kernel of ours or, if it names a project, our driver for that project."""

    name: str
    rounds: int
    short_rounds: int
    files: str  # ours, separated by spaces
    project: str = ""
    library: str = ""  # the project's files that it needs, or patterns for them
    flags: str = ""

    @property
    def split(self) -> str:
        if self.project:
            return PROJECTS_BY_NAME[self.project].split
        return "development" if self.name == "ray-tracer" else "training"

    def workload(self) -> Workload:
        sources = [FOLDER / ("drivers" if self.project else "kernels") / name for name in self.files.split()]
        flags = []
        if project := PROJECTS_BY_NAME.get(self.project):
            sources += [path for pattern in self.library.split() for path in sorted(project.root().glob(pattern))]
            flags = [f"-I{project.root() / folder}" for folder in project.includes.split() or ["."]]
            # The harness is C, so the flags of a C++ project cannot name a standard.
            flags += [flag for flag in f"{project.flags} {self.flags}".split() if not flag.startswith("-std=")]
        return Workload(
            name=self.name,
            sources=(*sources, FOLDER / "harness.c"),
            run=(EXECUTABLE, str(self.rounds)),
            short_run=(EXECUTABLE, str(self.short_rounds)),
            flags=(*flags, "-DNDEBUG", "-w"),
            split=self.split,
            project=self.project or self.name,
        )


_DEFLATE = "deflate.c trees.c adler32.c crc32.c zutil.c"
_ERFA = (
    "ab.c cal2jd.c cp.c ir.c jd2cal.c ld.c ldsun.c pdp.c pm.c pn.c ppp.c ppsp.c pvu.c "
    "pxp.c rx.c rxp.c rz.c s2c.c sxp.c zp.c"
)
_LUA = (
    "lapi.c lauxlib.c lbaselib.c lcode.c lctype.c ldebug.c ldo.c ldump.c lfunc.c lgc.c llex.c lmem.c lobject.c "
    "lopcodes.c lparser.c lstate.c lstring.c lstrlib.c ltable.c ltablib.c ltm.c lundump.c lvm.c lzio.c"
)
_DOUBLE_CONVERSION = (
    "double-to-string.cc string-to-double.cc fast-dtoa.cc fixed-dtoa.cc bignum-dtoa.cc bignum.cc strtod.cc "
    "cached-powers.cc"
)
_CMARK = (
    "src/blocks.c src/inlines.c src/html.c src/node.c src/buffer.c src/cmark.c src/cmark_ctype.c src/iterator.c "
    "src/houdini_href_e.c src/houdini_html_e.c src/houdini_html_u.c src/references.c src/footnotes.c src/map.c "
    "src/scanners.c src/utf8.c src/linked_list.c"
)
_MARISA = (
    "lib/marisa/trie.cc lib/marisa/agent.cc lib/marisa/keyset.cc lib/marisa/grimoire/trie/louds-trie.cc "
    "lib/marisa/grimoire/trie/tail.cc lib/marisa/grimoire/vector/bit-vector.cc lib/marisa/grimoire/io/mapper.cc "
    "lib/marisa/grimoire/io/reader.cc lib/marisa/grimoire/io/writer.cc"
)
_WORLD = (
    "src/fft.cpp src/common.cpp src/matlabfunctions.cpp src/dio.cpp src/stonemask.cpp src/cheaptrick.cpp "
    "src/d4c.cpp src/synthesis.cpp"
)

_ENTRIES = (
    _BuiltIn("sorting", 700, 18, "sorting.c"),
    _BuiltIn("hash-table", 370, 8, "hash_table.c"),
    _BuiltIn("interpreter", 4500, 113, "interpreter.c"),
    _BuiltIn("alignment", 940, 12, "alignment.c"),
    _BuiltIn("stencil", 1900, 14, "stencil.c"),
    _BuiltIn("sparse-solver", 1100, 11, "sparse_solver.c"),
    _BuiltIn("dense-algebra", 2400, 22, "dense_algebra.c"),
    _BuiltIn("fourier", 8300, 61, "fourier.c"),
    _BuiltIn("n-body", 980, 15, "n_body.cpp"),
    _BuiltIn("graph-search", 620, 20, "graph_search.cpp"),
    _BuiltIn("entropy-coding", 760, 13, "entropy_coding.c"),
    _BuiltIn("tokeniser", 860, 9, "tokeniser.c"),
    _BuiltIn("image-filter", 970, 10, "image_filter.c"),
    _BuiltIn("zlib-deflate", 760, 17, "zlib_deflate.c", "zlib", _DEFLATE),
    _BuiltIn("zlib-inflate", 4400, 83, "zlib_inflate.c", "zlib", f"inflate.c inffast.c inftrees.c {_DEFLATE}"),
    _BuiltIn("pycryptodome", 7100, 73, "pycryptodome.c", "pycryptodome", "chacha20.c poly1305.c SHA256.c keccak.c"),
    _BuiltIn("erfa", 7600, 150, "erfa.c", "erfa", _ERFA),
    _BuiltIn("hiredis", 2700, 40, "hiredis.c", "hiredis", "read.c sds.c alloc.c"),
    _BuiltIn("lua", 310, 4, "lua.c", "lua", _LUA, "-Dluai_makeseed(...)=0"),
    _BuiltIn("tinyxml2", 620, 9, "tinyxml2.cpp", "tinyxml2", "tinyxml2.cpp"),
    _BuiltIn("heatshrink", 240, 4, "heatshrink.c", "heatshrink", "heatshrink_??coder.c"),
    _BuiltIn("chipmunk", 4400, 120, "chipmunk.c", "chipmunk", "src/chipmunk.c src/cp[!H]*.c src/cpHashSet.c"),
    _BuiltIn("ray-tracer", 530, 8, "ray_tracer.cpp"),
    _BuiltIn("lz4", 6100, 99, "lz4.c", "lz4", "lz4.c"),
    _BuiltIn("libyaml", 680, 8, "libyaml.c", "libyaml", "scanner.c parser.c reader.c api.c"),
    _BuiltIn("double-conversion", 13000, 168, "double_conversion.cpp", "double-conversion", _DOUBLE_CONVERSION),
    _BuiltIn("cmark-gfm", 460, 7, "cmark_gfm.c", "cmark-gfm", _CMARK),
    _BuiltIn("marisa", 720, 12, "marisa.cpp", "marisa-trie", _MARISA),
    _BuiltIn("stb-png-decode", 2800, 30, "stb_png_decode.c png_files.c", "stb"),
    _BuiltIn("stb-jpeg-decode", 5600, 61, "stb_jpeg_decode.c jpeg_files.c", "stb"),
    _BuiltIn("stb-png-write", 230, 4, "stb_png_write.c", "stb"),
    _BuiltIn("stb-resize", 900, 7, "stb_resize.c", "stb"),
    _BuiltIn("stb-dxt", 1000, 12, "stb_dxt.c", "stb"),
    _BuiltIn("stb-sprintf", 14000, 177, "stb_sprintf.c", "stb"),
    _BuiltIn("stb-c-lexer", 1200, 14, "stb_c_lexer.c", "stb"),
    _BuiltIn("littlefs", 2300, 28, "littlefs.c", "littlefs", "lfs.c lfs_util.c bd/lfs_rambd.c", "-DLFS_NO_DEBUG"),
    _BuiltIn("clipper", 710, 13, "clipper.cpp", "clipper", "clipper.cpp"),
    _BuiltIn("world", 120, 1, "world.cpp", "world", _WORLD),
)


def builtin_names(split: str | None = None) -> list[str]:
    """Return the names of the workloads of `split`, or of all. Nothing is fetched."""
    if split not in (None, *SPLITS):
        raise InputError(f"there is no split {split!r:.80}: choose from {', '.join(SPLITS)}")
    return [entry.name for entry in _ENTRIES if split in (None, entry.split)]


def builtin_workloads(split: str | None = None, names: Sequence[str] | None = None) -> list[Workload]:
    """Return the workloads of `split`, or only `names`, in that order. Only their projects are fetched."""
    entries = {entry.name: entry for entry in _ENTRIES}
    return [entries[name].workload() for name in chosen_names(builtin_names(split), names, split or "built-in")]


def run_on(workload: Workload, seed: int, share: float = 1.0) -> Command:
    """Return the command that runs a built-in workload on the input of `seed`, for a `share` of its rounds."""
    return EXECUTABLE, str(max(1, round(int(workload.run[1]) * share))), *[str(seed)] * (seed != SEARCH_INPUT)


def for_training(workload: Workload) -> Workload:
    """Return a built-in workload with a run of about 0.1 s, since many short runs teach more than a few long ones."""
    return replace(workload, run=run_on(workload, SEARCH_INPUT, _TRAINING_SHARE))
