import sys

import pytest

from passopt.launcher.calls import Declined, read_calls


@pytest.fixture
def here(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    for name in ("start.S", "conftest.c", "a.o"):
        project.write(name, "")
    return project


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("gcc -Oz -c mix.c", "not clang"),
        ("clang -c mix.c", "-O0"),
        ("clang -Oz -O2 -c mix.c", "-O2 has no speed plan"),
        ("clang -Oz -fsanitize=address -c mix.c", "-fsanitize=address"),
        ("clang -Oz --coverage -c mix.c", "--coverage"),
        ("clang -Oz -fsave-optimization-record -c mix.c", "-fsave-optimization-record"),
        ("clang -Oz -E mix.c", "no object"),
        ("clang -Oz -S mix.c", "no object"),
        ("clang -Oz -M mix.c", "no object"),
        ("clang -Oz -c -x c -", "not a file"),
        ("clang -Oz -c absent.c", "not a file"),
        ("clang -Oz -c mix.c -o /dev/null", "not a file"),
        ("clang -Oz -c start.S", "not C or C"),
        ("clang -Oz -c -x c-header mix.c", "not C or C"),
        ("clang -Oz -c conftest.c", "probe"),
        ("clang -Oz a.o -o program", "without LTO"),
        ("clang mix.c main.c -o program", "-O0"),
        ("ld.lld a.o -o program", "without LTO"),
        ("clang -Oz -flto -c mix.c", "at the link"),
        ("clang @absent", "response file"),
        ("clang -Oz -flto -fuse-ld=gold a.o", "other than lld"),
        ("clang -Oz -c -- mix.c", "follow --"),
        ("clang -Oz -c mix.c --version", "no object"),
        ("clang -v", "no input"),
    ],
)
def test_a_doubtful_call_is_declined_with_its_reason(here, line, reason):
    with pytest.raises(Declined, match=reason):
        read_calls(line.split())


def test_the_value_of_an_option_is_not_an_input(here):
    (call,) = read_calls("clang++ -Os -include main.c -MD -MF main.c -I . -c mix.c -oout.o".split())
    assert (call.source, call.output, call.language) == ("mix.c", "out.o", "c++")
    assert read_calls(["zig", "c++", "-Os", "-c", "mix.c"])[0].language == "c"


def test_response_files_are_read_as_people_save_them(here):
    here.write("mes données/é.c", "")
    here.write("outer", '\ufeff-Oz @inner\r\n"mes données/é.c"\r\n')
    here.write("inner", '-c -DNAME=\\"x\\"')
    (call,) = read_calls(["clang", "@outer"])
    assert (call.source, call.flags) == ("mes données/é.c", ["-Oz", '-DNAME="x"'])


def test_a_response_file_that_includes_itself_is_declined(here):
    here.write("loop", "@loop")
    with pytest.raises(Declined, match="response file"):
        read_calls(["clang", "@loop"])


def test_a_passed_through_call_is_the_compilers_own_and_is_counted(project):
    words = ("clang-22", "-Oz", "-x", "c", "-", "-S", "-o", "-")
    assert project.cc(*words, input="int x;").stdout == project.run(*words, input="int x;").stdout
    project.cc("clang-22", "-Oz", "-c", "mix.c", PASSOPT_DISABLE="1")
    assert project.stats()["passed_through"] == {"it writes no object": 1, "PASSOPT_DISABLE is set": 1}
    assert "it writes no object" in project.run("passopt", "stats").stdout
    project.run("passopt", "stats", "--zero")
    assert project.stats()["calls"] == 0


def test_a_passed_through_call_loads_next_to_nothing(project):
    log = project.cc("clang-22", "-Oz", "-fsanitize=address", "-c", "main.c", PYTHONPROFILEIMPORTTIME="1").stderr
    bare = project.run(sys.executable, "-c", "pass", PYTHONPROFILEIMPORTTIME="1").stderr
    loaded, anyway = ({line.rpartition("|")[2].strip() for line in text.splitlines()} for text in (log, bare))
    assert "passopt.launcher.calls" in loaded
    assert not (loaded - anyway) & {"typing", "dataclasses", "pathlib", "argparse", "subprocess", "msgspec"}


def test_a_missing_compiler_is_one_line(project):
    for level in ("-O2", "-Oz"):
        done = project.cc("clang-0", level, "-c", "mix.c", check=False)
        assert (done.returncode, done.stderr.count("\n")) == (1, 1)
        assert "cannot run the compiler clang-0" in done.stderr


def test_no_compiler_is_wrong_usage(project):
    assert project.cc(check=False).returncode == 2
    assert "COMPILER_LAUNCHER" in project.cc("--help").stdout
