"""The object readers, held against pyelftools on what the compiler writes."""

import io
import random
import re
import subprocess
from contextlib import suppress

import pytest
from elftools.elf.elffile import ELFFile

from passopt.compiler.invocation import run_compiler
from passopt.errors import InputError
from passopt.objects.contents import COMMON
from passopt.objects.object_file import read_contents, read_object

SOURCE = b"""int shared, table[9] = {1}; void out(int *);
    __attribute__((weak)) void hook(void) { out(table + 3); }
    __attribute__((visibility("hidden"))) void inner(void) { out(&shared); }
    __attribute__((constructor)) static void start(void) { hook(); }"""


def compiled(toolchain, target="x86_64-linux-gnu", common="-fcommon"):
    return run_compiler(toolchain.compiler, (f"--target={target}", "-Oz", common), SOURCE, "c")[0]


@pytest.mark.parametrize("target", ["x86_64-linux-gnu", "thumbv7m-none-eabi", "riscv32-elf", "powerpc64-linux-gnu"])
def test_elf_is_read_as_pyelftools_reads_it(toolchain, target):
    content = compiled(toolchain, target)
    ours, theirs = read_contents(content), ELFFile(io.BytesIO(content))
    assert (ours.processor, 8 * ours.word, ours.is_linked) == (theirs["e_machine"], theirs.elfclass, False)
    assert [(each.name, each.offset, each.size, each.alignment) for each in ours.sections] == [
        (each.name, each["sh_offset"], each["sh_size"], each["sh_addralign"]) for each in theirs.iter_sections()
    ]
    assert [(each.name, each.value, each.size) for each in ours.symbols] == [
        (each.name, each["st_value"], each["st_size"]) for each in theirs.get_section_by_name(".symtab").iter_symbols()
    ]
    assert {index: [(each.offset, each.kind) for each in found] for index, found in ours.relocations.items()} == {
        table["sh_info"]: sorted(
            ((r["r_offset"], r["r_info_type"]) for r in table.iter_relocations()), key=lambda r: r[0]
        )
        for table in theirs.iter_sections()
        if table["sh_type"] in ("SHT_REL", "SHT_RELA")
    }


def test_symbols_and_sections_are_described_in_words_of_no_format(toolchain):
    built = read_object(compiled(toolchain))
    assert {name: built.defined[name][1:4] for name in ("hook", "inner", "start", "table")} == {
        "hook": ("function", "weak", "default"),
        "inner": ("function", "global", "hidden"),
        "start": ("function", "local", "default"),
        "table": ("data", "global", "default"),
    }
    assert (built.undefined, built.defined["shared"].section) == ({"out"}, COMMON)
    assert [each.name for each in built.contents.sections if each.retained and each.in_ram] == [".init_array"]


def test_a_file_of_another_format_is_refused(toolchain):
    with pytest.raises(InputError, match="not an ELF or WASM object"):
        read_object(compiled(toolchain, "x86_64-windows-gnu"))


def test_damaged_headers_raise_nothing_but_an_input_error(toolchain):
    content, rng = compiled(toolchain), random.Random(0)
    for length in (4, 40, len(content) - 1):
        with pytest.raises(InputError, match="damaged"):
            read_contents(content[:length])
    for place in range(4, 64):
        with suppress(InputError):
            read_contents(content[:place] + rng.randbytes(1) + content[place + 1 :])


def test_webassembly_is_read_as_llvm_reads_it(toolchain, llvm_tool, tmp_path):
    (path := tmp_path / "a.o").write_bytes(content := compiled(toolchain, "wasm32-wasip1", "-fno-common"))
    ours = read_contents(content)
    listed = subprocess.check_output([llvm_tool("llvm-nm"), "--print-size", "--radix=d", path], text=True)
    assert {line.split()[-1] for line in listed.splitlines()} == {each.name for each in ours.symbols}
    assert re.search(rf" 0*{read_object(content).defined['table'].size} D table$", listed, re.MULTILINE)
    relocations = subprocess.check_output([llvm_tool("llvm-readobj"), "--relocations", path], text=True)
    assert re.findall(r"R_WASM_\w+ (\w+) ?(\d*)", relocations) == [
        (each.symbol.name, str(each.addend) if each.symbol.kind == "data" else "")
        for found in ours.relocations.values()
        for each in found
    ]
    assert [each.name for each in ours.symbols if each.section > 0 and ours.sections[each.section].retained] == [
        "start"
    ]


def test_damaged_webassembly_raises_nothing_but_an_input_error(toolchain):
    content, rng = compiled(toolchain, "wasm32-wasip1", "-fno-common"), random.Random(0)
    with pytest.raises(InputError, match="damaged"):
        read_contents(content[:-1])
    for place in range(4, len(content)):
        with suppress(InputError):
            read_contents(content[:place] + rng.randbytes(1) + content[place + 1 :])
