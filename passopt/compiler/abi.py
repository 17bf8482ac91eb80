"""Whether clang, put in the place of a build's own compiler, writes objects that link with the build's."""

import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from passopt.compiler.compile_commands import CompileCommand
from passopt.compiler.flags import without_side_effects
from passopt.compiler.invocation import run_compiler, run_program
from passopt.compiler.toolchain import Compiler
from passopt.compiler.unit import language_of
from passopt.errors import InputError
from passopt.objects.object_file import read_contents

_SCALARS = "short,int,long,long long,float,double,long double,void *,__WCHAR_TYPE__".split(",")
_FAST_TYPES = [f"int_fast{bits}_t" for bits in (8, 16, 32, 64)]
_CONVENTIONS = """__ARM_PCS_VFP __ARM_EABI__ __riscv_float_abi_single __riscv_float_abi_double __riscv_abi_rve
    __ARM_ROPI __ARM_RWPI __mips_hard_float __LONG_DOUBLE_IEEE128__ __linux__ _GLIBCXX_USE_CXX11_ABI""".split()
# Each becomes the size of an array, which the symbol table shows.
_FACTS = {
    "the size of an enum (see -fshort-enums)": "sizeof(enum passopt_small)",
    "the sign of char": "(char)-1 < 0",
    "the sign of wchar_t": "(__WCHAR_TYPE__)-1 < 0",
    "the layout of bit-fields": "sizeof(struct passopt_bits)",
    **{f"the size of {name}": f"sizeof({name})" for name in (*_SCALARS, *_FAST_TYPES)},
    **{f"the alignment of {name}": f"sizeof(struct passopt_after{n})" for n, name in enumerate(_SCALARS)},
}
_PROBE = "\n".join(
    (
        "#if __has_include(<stdint.h>)\n#include <stdint.h>\n#else",
        *(f"typedef __{name.upper()[:-2]}_TYPE__ {name};" for name in ("int32_t", "int64_t", "intptr_t", *_FAST_TYPES)),
        "#endif",
        "enum passopt_small { passopt_one }; struct passopt_bits { char a : 3; int b : 5; char c; int : 0; char d; };",
        *(f"struct passopt_after{number} {{ char a; {name} b; }};" for number, name in enumerate(_SCALARS)),
        *(f"char passopt_fact{number}[1 + ({value})] = {{1}};" for number, value in enumerate(_FACTS.values())),
        *(f"#if {macro} + 0\nchar passopt_has{macro} = 1;\n#endif" for macro in _CONVENTIONS),
        # C++ writes the types into the symbol.
        "void passopt_types(int32_t a, int64_t c, intptr_t d, __SIZE_TYPE__ e, __builtin_va_list f) {}",
    )
)
_IGNORED = re.compile(r"argument unused during compilation: '(-[mf][^']*|--?specs[^']*)'")


@lru_cache(maxsize=64)
def _facts(command: tuple[str, ...], language: str, directory: Path) -> dict[str, object]:
    """Return what a compiler's object for the probe shows of its ABI."""
    with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
        source, output = Path(scratch, "probe"), Path(scratch, "probe.o")
        source.write_text(f"{_PROBE}\n")
        done = run_program([*command, "-w", "-c", "-x", language, str(source), "-o", str(output)], directory)
        try:
            contents = read_contents(output.read_bytes())
        except (OSError, InputError) as error:
            said = next(
                (line for line in os.fsdecode(done.stderr).splitlines() if "error" in line), "it wrote no object"
            )
            raise InputError(f"cannot tell the ABI of {Path(command[0]).name}: {said[:300]}") from error
    sizes = {symbol.name: symbol.size for symbol in contents.symbols}
    return {
        "the target (see --target)": (contents.processor, contents.word, contents.little_endian),
        **{fact: sizes.get(f"passopt_fact{number}") for number, fact in enumerate(_FACTS)},
        **{macro: f"passopt_has{macro}" in sizes for macro in _CONVENTIONS},
        "the C++ names of integer types": [name for name in sizes if name.startswith("_Z13passopt_types")],
    }


def _uses(name: str, preprocessed: bytes) -> bool:
    """Return whether the type `name`, signed or not, appears other than as the name that a typedef gives."""
    return bool(re.search(rf"\bu?{name}\b(?!\s*;)".encode(), preprocessed))


def check_same_abi(own: Sequence[str], clang: Compiler, command: CompileCommand, more_flags: Sequence[str]) -> None:
    """Raise InputError unless `clang`, with `more_flags`, agrees on the ABI with the compiler that `command` names."""
    found = shutil.which(own[0])
    if not found:
        raise InputError(f"cannot check that {clang.name} has the ABI of {own[0]}, which is not installed")
    if not more_flags and (found, *own[1:]) == (shutil.which(clang.command[0]), *clang.command[1:]):
        return
    flags, directory = without_side_effects(command.flags), command.directory
    language = language_of(command.source, (*command.flags, *more_flags))
    if language == "ir":  # it has its own
        return
    probed = "c++" if "c++" in language or "++" in "".join((Path(own[0]).name, *own[1:])) else "c"
    replaced = (*clang.command, *flags, *without_side_effects(more_flags), *clang.last_flags)
    theirs, ours = _facts((*own, *flags), probed, directory), _facts(replaced, probed, directory)
    different = [fact for fact in theirs if theirs[fact] != ours[fact]]
    if any(fact.endswith(tuple(_FAST_TYPES)) for fact in different):  # they differ on many targets, and are seldom used
        asking = (*flags, *without_side_effects(more_flags), "-E")
        text = run_compiler(clang, asking, command.source, language, directory)[0]
        unused = tuple(name for name in _FAST_TYPES if not _uses(name, text))
        different = [fact for fact in different if not fact.endswith(unused)]
    if different:
        raise InputError(f"{clang.name} and {Path(own[0]).name} have different ABIs: they disagree on {different[0]}")
    asked = run_program(
        [*replaced, "-Wunused-command-line-argument", "-###", "-c", "-x", probed, os.devnull], directory
    )
    if ignored := _IGNORED.search(os.fsdecode(asked.stderr)):
        raise InputError(f"{clang.name} ignores {ignored[1]}, which may change the ABI under {Path(own[0]).name}")
