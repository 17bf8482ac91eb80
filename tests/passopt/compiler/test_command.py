import random
import subprocess

import pytest

from passopt.compiler.command import CommandLine, with_response_files, words_of
from passopt.compiler.expansion import jobs_in
from passopt.compiler.flags import flag_against_object, level_of, without_side_effects
from passopt.errors import InputError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_words_are_split_as_clang_splits_them(toolchain, tmp_path, encoding):
    rng, files = random.Random(encoding), [f"@{number}.rsp" for number in range(60)]
    for name in files:
        pieces = rng.choices(["a", "é", "#", "\\", "\\\\", '"', "'", "\f", " -Ib", "\t-Ic", "\r\n-Id"], k=12)
        (tmp_path / name[1:]).write_bytes("".join(["-Ia", *pieces]).encode(encoding))

    def expanded(words):
        command = [*toolchain.compiler.command, *words, "-###", "-c", "-xc", "/dev/null"]
        return jobs_in(subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stderr)

    assert expanded(with_response_files(files, tmp_path)) == expanded(files) != ()


def test_other_quoting_rules_are_refused(tmp_path):
    (tmp_path / "a.rsp").write_text("-DA")
    with pytest.raises(InputError, match="rsp-quoting"):
        with_response_files(["--rsp-quoting=windows", "@a.rsp"], tmp_path)


def test_a_command_is_split_into_compiler_options_inputs_and_output():
    line = CommandLine("zig cc -DA=1 -D B -include -c a.c -xc++ b.c -x none -oout -mcpu=m4 c.o -- -d.CPP".split())
    assert (line.compiler, line.output, line.mode) == (["zig", "cc"], "out", "link")
    options = [("-D", "A=1"), ("-D", "B"), ("-include", "-c"), ("-mcpu=", "m4")]
    assert [(each.name, each.value) for each in line.options] == options
    inputs = [("a.c", "c"), ("b.c", "c++"), ("c.o", None), ("-d.CPP", "c++")]
    assert [(each.path, each.language) for each in line.inputs] == inputs


def test_any_words_are_given_back_as_they_were_typed():
    rng = random.Random(0)
    for _ in range(200):
        words = [*rng.choices(["-o", "-ox", "-Xclang", "-MF", "-MFx", "--", "-", "", "a.c", "-f=", "-c"], k=8), "z"]
        assert words_of(CommandLine(["clang", *words]).arguments) == tuple(words)


def test_the_value_of_an_option_is_never_taken_for_a_flag():
    flags = "-Oz -Xlinker -O1 -Xlinker -S -I -xyz -include -MD".split()
    assert (level_of(flags), flag_against_object(flags), without_side_effects(flags)) == ("-Oz", None, tuple(flags))
    assert CommandLine(["clang", "-c", *flags]).mode == "compile"
    assert level_of(["-Os", "-Xclang", "-Oz"]) == "-Oz"


def test_flags_that_write_side_files_are_dropped_in_every_spelling():
    flags = "-MD -MF a.d -MTa.o -Wp,-MMD,a=b.d -xc -x c -save-temps=obj --serialize-diagnostics a.dia -Wp,-DA -c"
    assert without_side_effects(flags.split()) == ("-Wp,-DA",)
