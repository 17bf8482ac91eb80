"""Each case names a file that the test wrote. FILE stands for its path."""

import subprocess

import pytest

from env_service.server.confinement import check_assembly
from passopt.errors import InputError

CONTENT = "int private_error_text;\n"

READING_SOURCES = {
    "include": '#include "FILE"',
    "include by digraph and splice": '/**/ %:inc\\\nlude "FILE"',
    "include by macro": '#define NAME "FILE"\n#include NAME',
    "embed": 'char a[] = {\n#embed "FILE"\n};',
    "incbin": r'asm(".incbin \"FILE\"");',
    "assembler include": r'asm(".include \"FILE\"");',
    "escapes and concatenation": r'void f(void) { asm("nop\n\x2e" "INC" "bin \042FILE\042"); }',
    "assembler macro": r'asm(".macro m a\n.inc\\a \"FILE\"\n.endm\nm bin");',
    "operands": 'extern char a asm(".incbin"), b asm("FILE"); void f(void) { asm("%c0 %c1" :: "s"(&a), "s"(&b)); }',
}


@pytest.fixture
def private_file(tmp_path):
    (tmp_path / "private").write_text(CONTENT)
    return tmp_path / "private"


@pytest.mark.parametrize("case", READING_SOURCES)
def test_source_that_would_read_a_file_is_refused(client, refusal, toolchain, private_file, case):
    source = READING_SOURCES[case].replace("FILE", str(private_file))
    command = [*toolchain.compiler.command, "-fno-pic", "-c", "-x", "cpp-output", "-", "-o", "-"]
    plain = subprocess.run(command, input=source.encode(), capture_output=True)
    assert b"private_error_text" in plain.stdout + plain.stderr, "the compiler alone does read it"

    message = refusal("INVALID_ARGUMENT", client.optimise, source, "c", include_object=True)
    assert "the server re" in message.partition(": ")[2] and "private_error_text" not in message


@pytest.mark.parametrize(
    "ir",
    [
        r'module asm "\2Einclude \22FILE\22"',
        'module\n; a comment\nasm ".incbin \\22FILE\\22"',
        'define void @f() {\n call void asm sideeffect "1: .incbin \\22FILE\\22", ""()\n ret void\n}',
    ],
)
def test_ir_that_would_read_a_file_is_refused(client, refusal, private_file, ir):
    message = refusal("INVALID_ARGUMENT", client.optimise, ir.replace("FILE", str(private_file)))
    assert "refuses the assembly" in message and "private_error_text" not in message


@pytest.mark.parametrize(
    "source",
    [
        '# 1 "FILE"\nint broken(',
        '#pragma GCC dependency "FILE"\nint broken(',
        '_Pragma("GCC dependency \\"FILE\\"")',
        '#if __has_include("FILE")\n#error present\n#else\n#error absent\n#endif',
    ],
)
def test_diagnostics_are_the_same_whether_or_not_a_file_exists(client, refusal, private_file, source):
    source = source.replace("FILE", str(private_file))
    with_file = refusal("INVALID_ARGUMENT", client.optimise, source, "c")
    private_file.unlink()
    assert refusal("INVALID_ARGUMENT", client.optimise, source, "c") == with_file


def test_ordinary_assembly_line_markers_and_strings_pass(client):
    source = r"""# 1 "/no/such/file.c"
        const char *text = "module asm \".incbin\"";
        int renamed(int) asm("other");
        int f(int a) { asm volatile(".p2align 2\n.Lhere%=: nop /* %0 */" : "+r"(a) :: "memory"); return renamed(a); }
    """
    assert [function.name for function in client.optimise(source, "c", budget=0).functions] == ["f"]


@pytest.mark.parametrize(
    "template",
    [".rept 9", "nop; .altmacro", r"nop\0D.irp a", "a: b : .fill 9", "/* */ .org 9", "$0 $1", "$(.a$|.b$)", ".byte$0"],
)
def test_a_statement_must_begin_with_a_mnemonic_or_a_listed_directive(template):
    with pytest.raises(InputError, match="refuses the assembly"):
        check_assembly(f'  call void asm sideeffect "{template}", ""()'.encode())


def test_a_name_that_needs_quotes_may_not_stand_beside_operands():
    assembly = b'  call void asm "mov $0", "s"(ptr @a)\n'
    check_assembly(b'@"\\01plain" = global i8 0\n' + assembly)
    with pytest.raises(InputError, match="symbol name"):
        check_assembly(b'@"a/b" = global i8 0\n' + assembly)


def test_assembly_in_an_unknown_form_is_refused():
    with pytest.raises(InputError, match="cannot check"):
        check_assembly(b'module asm(future: "x")\n  ".incbin"')
