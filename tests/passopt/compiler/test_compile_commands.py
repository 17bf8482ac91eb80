import json

import pytest

from passopt.compiler.compile_commands import CompileCommand, read_compile_commands
from passopt.errors import InputError


@pytest.fixture
def read(tmp_path):
    def written(*records, encoding="utf-8"):
        path = tmp_path / "compile_commands.json"
        document = [{"directory": str(tmp_path / "build"), "file": "../src/a b é.c"} | record for record in records]
        path.write_text(json.dumps(document, indent=1, ensure_ascii=False), encoding, newline="\r\n")
        return read_compile_commands(path)

    return written


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "record",
    [
        {"command": r'clang -Oz -DA=\"x\" -c "../src/a b é.c" -o a.o'},
        {"arguments": ["clang", "-Oz", '-DA="x"', "-oa.o", "-c", "--", "../src/a b é.c"]},
        {"command": "/usr/bin/ccache clang -Oz '-DA=\"x\"' -c '../src/a b é.c'", "output": "a.o"},
        {"command": "env A=1 /bin/passopt cc ccache clang -Oz '-DA=\"x\"' -c '../src/a b é.c' -o a.o"},
    ],
)
def test_every_spelling_gives_the_same_command(read, tmp_path, record, encoding):
    source, build = tmp_path / "src/a b é.c", tmp_path / "build"
    expected = CompileCommand(source, build, ("clang",), ("-Oz", '-DA="x"'), build / "a.o", "../src/a b é.c")
    assert read(record, encoding=encoding) == [expected]


def test_response_files_are_read_in_place(read, tmp_path):
    (tmp_path / "build").mkdir()
    (tmp_path / "build/outer.rsp").write_bytes(b'\xef\xbb\xbf-I"my folder"\r\n@inner.rsp\r\n')
    (tmp_path / "build/inner.rsp").write_text("-DB -c")
    assert read({"command": "cc -DA @outer.rsp -DC"})[0].flags == ("-DA", "-Imy folder", "-DB", "-DC")
    (tmp_path / "build/inner.rsp").write_text("@outer.rsp")
    with pytest.raises(InputError, match="response files"):
        read({"command": "cc @outer.rsp"})


def test_a_file_has_one_command_for_each_way_that_it_is_compiled(read):
    commands = read({"command": "cc -fPIC"}, {"command": "cc"}, {"command": "cc -fPIC"})
    assert [command.flags for command in commands] == [("-fPIC",), ()]


def test_values_of_other_flags_are_not_taken_for_the_output(read):
    (command,) = read({"command": "zig cc -mllvm -outline-all -MT a.o -o b.o"})
    assert (command.compiler, command.flags) == (("zig", "cc"), ("-mllvm", "-outline-all", "-MT", "a.o"))


@pytest.mark.parametrize(
    ("record", "cause"),
    [({}, "no compiler"), ({"command": "cc 'a"}, "entry 1"), ({"command": 3}, "not a"), ({"command": "cc @x"}, "read")],
)
def test_a_bad_entry_is_named(read, record, cause):
    with pytest.raises(InputError, match=cause):
        read(record)
