"""The LTO links of the corpus: small programs and libraries, which lld merges from the files of one project."""

import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from passopt.compiler.expansion import jobs_in
from passopt.compiler.invocation import run_compiler, run_program
from passopt.compiler.toolchain import Compiler
from passopt.compiler.unit import language_of
from passopt.corpus.projects import PROJECTS_BY_NAME, SourceFile, source_files
from passopt.corpus.targets import CORPUS_TARGETS
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure, InputError
from passopt.launcher.links.code_generator import CodeGenerator
from passopt.launcher.links.lld import Lld
from passopt.launcher.links.modules import LinkInputs, run_lto
from passopt.launcher.links.unit import MergedUnit
from passopt.launcher.results import LinkFails
from passopt.objects.object_file import read_object
from passopt.plans.admission import LOST_SETTING, same_code

_LTO = ("-Oz", "-flto", "-ffunction-sections", "-fdata-sections")
# No C library is linked, since the image is never run.
_LINK = ("-fuse-ld=lld", "-nostdlib", "-Wl,--gc-sections,--unresolved-symbols=ignore-all,--entry=0")


@dataclass(frozen=True)
class SourceLink:
    """One link, with all that is needed to do it for one target."""

    project: str
    split: str
    name: str
    target: str
    files: tuple[SourceFile, ...]  # as in an archive, only those that the roots need are taken
    roots: tuple[str, ...]  # globs of the symbols that stay visible


@dataclass(frozen=True)
class _Links:
    """The links of a project. Every string is a list, separated by spaces."""

    project: str
    targets: str
    roots: dict[str, str]  # by the link's name
    files: str = "*"  # globs, matched from the right


_LINKS = (
    _Links(
        "zlib",
        "thumb2 x86-64 cortex-m0",
        {"inflate": "uncompress", "deflate": "compress2"},
        "adler32.c crc32.c *compr*.c deflate.c inf*.c trees.c zutil.c",
    ),
    _Links("lua", "riscv32 thumb2", {"parser": "luaY_parser"}, "lparser.c llex.c lcode.c"),
    _Links("lua", "cortex-m0 x86-64", {"strings": "luaopen_string luaopen_table"}, "lstrlib.c ltablib.c lauxlib.c"),
    _Links("brotli", "riscv32 x86-64", {"decode": "BrotliDecoderDecompress"}, "dec/*"),
    _Links("libpng", "thumb2", {"write": "png_create_write_struct png_write_info png_write_row"}, "png.c png[emw]*.c"),
    _Links("hiredis", "x86-64", {"client": "redisConnect redisCommand redisFree freeReplyObject"}),
    _Links("tree-sitter", "riscv32", {"parse": "ts_parser_new ts_parser_parse_string", "query": "ts_query_new"}),
    _Links("chipmunk", "thumb2", {"step": "cpSpaceNew cpSpaceStep"}, "cp[ABH]*.c cpSpa*.c cpCollision.c"),
    _Links("ubertooth", "thumb2 cortex-m0 riscv32", {"radio": "main *_IRQHandler"}),
    _Links("wasm3", "cortex-m0 riscv32", {"load": "m3_New* m3_ParseModule m3_LoadModule m3_Free*"}),
    _Links(
        "vl53l1x",
        "cortex-m0 riscv32 thumb2",
        {"ranging": "VL53L1_*Init VL53L1_St*Measurement VL53L1_GetRangingM*", "calibration": "VL53L1_Perform*"},
    ),
    _Links(
        "vl53l3cx",
        "thumb2 x86-64",
        {"ranging": "VL53LX_GetMultiRangingData", "histogram": "VL53LX_hist_process_data"},
    ),
    _Links(
        "fatfs",
        "thumb2 cortex-m0 riscv32",
        {"logger": "f_mount f_open f_write f_close", "folders": "f_mount f_mkdir f_rename f_unlink f_*dir"},
    ),
    _Links("tinyxml2", "x86-64 thumb2 cortex-m0", {"read": "*XMLDocument5Parse* *XMLDocumentC1* *XMLElement*Query*"}),
    _Links("kiwi", "x86-64 thumb2 riscv32", {"layout": "_Z6layout*"}),
    _Links("args", "x86-64", {"options": "main"}),
    _Links("mustache", "x86-64", {"page": "_Z4page*"}),
    _Links("nlohmann-json", "x86-64", {"parse": "_Z5parse*", "print": "_Z5print*", "patch": "_Z7patched*"}),
    _Links("stl", "x86-64", {"regex": "_Z7matches*"}, "stl_regex.cpp"),
    _Links("stl", "x86-64 riscv32", {"routes": "_Z6routes*"}, "stl_routes.cpp"),
    _Links("stl", "x86-64 cortex-m0", {"calculator": "_Z9calculate*"}, "stl_calculator.cpp"),
    _Links("ninja", "x86-64", {"manifest": "*ManifestParserC1*"}, "manifest_parser.cc lexer.cc eval_env.cc state.cc"),
    _Links("jsonnet", "x86-64", {"lexer": "*jsonnet_lex* *jsonnet_unlex*"}, "lexer.cpp"),
    _Links("fasttext", "x86-64", {"words": "*DictionaryC1* *Dictionary12readFromFile* *getLine*"}, "dictionary.cc"),
    _Links("soem", "thumb2 cortex-m0", {"master": "ecx_init ecx_config* ecx_*_processdata ecx_SDO*"}),
    _Links("libyaml", "riscv32", {"load": "yaml_parser_initialize yaml_parser_load"}),
    _Links("libyaml", "thumb2", {"dump": "yaml_emitter_initialize yaml_emitter_dump"}),
    _Links("cmark-gfm", "x86-64", {"parse": "cmark_parse_document"}, "blocks.c inlines.c buffer.c node.c utf8.c"),
    _Links("marisa-trie", "x86-64", {"search": "_ZN6marisa4Trie4load* _ZNK6marisa4Trie*search*"}),
    _Links("double-conversion", "x86-64 riscv32", {"convert": "*ToShortestIeeeNumber* *14StringToDoubleEPKc*"}),
)


def source_links() -> list[SourceLink]:
    """Return the links of the standard corpus. Their projects are fetched if need be."""
    links = []
    for each in _LINKS:
        project = PROJECTS_BY_NAME[each.project]
        for target in each.targets.split():
            files = tuple(f for f in source_files(project, target) if any(map(f.path.match, each.files.split())))
            links += [
                SourceLink(project.name, project.split, f"{name}.lto", target, files, tuple(roots.split()))
                for name, roots in each.roots.items()
            ]
    return links


class Linker:
    """Has lld do links. A file that several of them share is compiled once."""

    def __init__(self, compiler: Compiler, pool: EnginePool) -> None:
        self.compiler, self.pool = compiler, pool
        self._bitcode = cache(self._compile)

    def _compile(self, file: SourceFile) -> bytes:
        return run_compiler(self.compiler, (*file.flags, *_LTO), file.path, language_of(file.path), file.directory)[0]

    def _lld(self, link: SourceLink, scratch: Path) -> Lld:
        machine, output = CORPUS_TARGETS[link.target], "image"
        inputs = [scratch / f"{number}.o" for number in range(len(link.files))]
        for path, file in zip(inputs, link.files, strict=True):
            path.write_bytes(self._bitcode(file))
        words = (
            *(f"--target={machine.triple}", *machine.processor_flags, *_LTO, *_LINK),
            *(f"-Wl,--undefined-glob={root}" for root in link.roots),
            *("-Wl,--start-lib", *map(str, inputs), "-Wl,--end-lib", "-o", output),
        )
        shown = run_program([*self.compiler.command, "-###", *words])
        if shown.returncode:
            raise InputError(f"{self.compiler.name} cannot link with lld: apt install lld-{self.compiler.major}")
        return Lld(tuple(jobs_in(shown.stderr)[-1]), output)

    def unit(self, link: SourceLink) -> MergedUnit:
        """Return the link's merged module, with lld's own code as its baseline. Raises InputError or CompileFailure."""
        with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
            lld = self._lld(link, Path(scratch))
            try:
                image, (module,), _ = run_lto(lld, LinkInputs({}, {}, thin=False), Path(scratch))
            except LinkFails as error:
                raise CompileFailure("error", str(error)) from error
            except FileNotFoundError as error:  # lld saves no module if it takes no file
                raise InputError(f"no file defines {' or '.join(link.roots)}") from error
            independent = image.file.contents.is_position_independent
        generator = CodeGenerator.like(lld, self.compiler, self.pool.read(module.start), independent)
        ours = generator.generate(module.optimised)[0]  # lld reports no stack frames
        if not same_code(ours, baseline := read_object(module.object, ours.frames)):
            raise InputError(LOST_SETTING)
        return MergedUnit(
            link.name,
            self.compiler,
            ("-Oz", *generator.driver_flags),
            module.start,
            baseline,
            after_lto=module.optimised,
            inlined=module.inlinings,
            generator=generator,
        )
