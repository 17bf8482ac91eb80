"""Strict mode, and the line that a link prints without it."""

import pytest


@pytest.fixture
def project(project):
    project.write("passopt.toml", "strict = true\n[exclude]\nfiles = ['delay.c']")
    for name in ("a.c", "delay.c", "conftest.c"):
        project.write(name, "int main(void) { return 0; }")
    project.write("data.c", "int table[] = {1, 2};")
    project.write("start.S", "nop")
    project.write("board.cfg", "-mllvm -enable-tbaa=false")
    project.write("out", "an older build")
    return project


def check_refused(project, done, reason):
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert reason in done.stderr and not (project / "out").exists()


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("gcc -Os -c a.c", "not clang"),
        ("gcc -Os -flto -c a.c", "not clang"),
        ("clang-22 -Oz -pg -c a.c", "-pg"),
        ("clang-22 -Oz -pg a.c", "-pg"),
    ],
)
def test_a_declined_call_for_size_fails_and_leaves_no_output(project, line, reason):
    check_refused(project, project.cc(*line.split(), "-o", "out", check=False), reason)
    project.cc(*line.split(), "-o", "out", PASSOPT_STRICT="0")


def test_a_compile_that_is_not_understood_fails_from_the_cache_too(project):
    words = ("clang-22", "--config=./board.cfg", "-Oz", "-c", "a.c", "-o", "out")
    assert project.cc(*words, PASSOPT_STRICT="0").stderr == ""
    check_refused(project, project.cc(*words, check=False), "-enable-tbaa")
    assert project.stats()["cache_hits"] == 1


@pytest.mark.parametrize(
    "line",
    [
        "-Oz -c a.c",
        "-Oz -c data.c",
        "-Oz -pg -c data.c",
        "-Oz -pg -c delay.c",
        "-Oz -pg -c conftest.c",
        "-Oz -pg -c -x c /dev/null",
        "-Oz -c start.S",
        "-Oz -flto -c a.c",
        "-O2 -pg -c a.c",
        "-Oz delay.c",
    ],
)
def test_a_call_with_nothing_to_gain_or_no_work_for_passopt_is_no_failure(project, line):
    assert project.cc("clang-22", *line.split(), "-o", "out").stderr == ""
    assert project.read("out") != b"an older build"


def test_the_compilers_own_error_comes_first(project):
    project.write("a.c", "int main(void) { return }")
    done = project.cc("clang-22", "-Oz", "-pg", "-c", "a.c", check=False)
    assert "expected expression" in done.stderr and "strict" not in done.stderr


def test_a_link_for_size_that_is_left_alone_says_why_or_fails(project, needs):
    needs("ld.lld-22")
    words = ("clang-22", "-flto", "-fuse-ld=lld", "-r", "a.o", "-o", "out")
    project.run("clang-22", "-O2", "-flto", "-c", "a.c")
    assert project.cc(*words).stderr == ""
    project.run("clang-22", "-Oz", "-flto", "-c", "a.c")
    said = project.cc(*words, PASSOPT_STRICT="0").stderr
    assert said == "passopt: warning: out is left as it is: LTO with the linker option -r\n"
    check_refused(project, project.cc(*words, check=False), "linker option -r")


def test_a_link_that_cannot_be_searched_fails_only_if_it_is_for_size(project, needs):
    needs("ld.lld-22")
    project.write("passopt.toml", "strict = true")
    words = ("clang-22", "-flto", "-fuse-ld=lld", "a.o", "-o", "out")
    project.run("clang-22", "-O2", "-flto", "-c", "a.c")
    assert project.cc(*words).stderr == ""
    project.run("clang-22", "-Oz", "-flto", "-c", "a.c")
    check_refused(project, project.cc(*words, check=False, PASSOPT_POLICY="absent"), "no policy")


def test_a_bad_value_is_one_line(project):
    done = project.cc("clang-22", "-Oz", "-c", "a.c", check=False, PASSOPT_STRICT="maybe")
    assert done.returncode == 1 and "PASSOPT_STRICT: bad value for strict" in done.stderr
