"""Links by wasm-ld, whose modules run under Node."""

import shutil
from pathlib import Path

import pytest

from passopt.objects.object_file import read_contents

EXAMPLES = Path(__file__).parents[4] / "examples"
CLANG = ("clang-22", "--target=wasm32-wasi", "-Wno-deprecated", "-Oz")
STRICT = {"PASSOPT_STRICT": "1"}
# Nothing refers to `ready`, and a native object has the weak `name`. Only the linker's own rules keep both right.
START = """int printf(const char *, ...);
__attribute__((constructor)) static void ready(void) { printf("ready\\n"); }
__attribute__((import_module("wasi_snapshot_preview1"), import_name("sched_yield"))) int rest(void);
__attribute__((export_name("pause"))) int pause_once(void) { return rest(); }
const char *name(void) { return "strong"; }
"""
NATIVE = """int puts(const char *); __attribute__((weak)) const char *name(void) { return "weak"; }
__attribute__((constructor)) static void first(void) { puts(name()); }
"""


@pytest.fixture(autouse=True)
def tools(needs):
    needs("wasm-ld-22", "wasm-opt", "node", "/usr/lib/wasm32-wasi", "/usr/lib/llvm-22/lib/clang/22/lib/wasi")


def printed(project, module):
    return project.run("node", EXAMPLES / "wasm/run.mjs", module).stdout


def assert_smaller_and_alike(project, ours, theirs):
    assert project.size(ours) < project.size(theirs)
    assert read_contents(project.read(ours)).interface == read_contents(project.read(theirs)).interface
    assert printed(project, ours) == printed(project, theirs) != ""


@pytest.mark.parametrize(("lto", "more"), [("-flto", ()), ("-flto=thin", ("--no-wasm-opt",))])
def test_a_link_with_archives_and_native_objects_gives_a_smaller_module_that_does_the_same(project, lto, more):
    project.write("start.c", START)
    project.write("native.c", NATIVE)
    project.run(*CLANG, lto, "-c", "main.c", "mix.c", "start.c")
    project.run(*CLANG, "-c", "native.c")
    (project / "lib (é)").mkdir()
    project.run("ar", "rcS", "lib (é)/libmix.a", "mix.o")
    link = (*CLANG, lto, *more, "native.o", "main.o", "-Wl,start.o", "-L", "lib (é)", "-lmix")
    project.run(*link, "-o", "plain.wasm")
    before = set(project.folder.rglob("*"))
    done = project.cc(*link, "-Wl,--Map=map", "-o", "small.wasm", **STRICT)
    assert {path.name for path in set(project.folder.rglob("*")) - before} == {"map", "small.wasm"}
    assert_smaller_and_alike(project, "small.wasm", "plain.wasm")
    assert printed(project, "small.wasm").startswith("strong\nready\n")
    assert "the export pause" in read_contents(project.read("small.wasm")).interface
    assert not done.stderr and b"small.wasm.lto.o:" in project.read("map") and b"passopt-" not in project.read("map")
    assert project.stats()["bytes_saved"] == project.size("plain.wasm") - project.size("small.wasm")


def test_one_call_that_compiles_and_links_gives_a_smaller_module_without_lto(new_project):
    project = new_project()
    project.run(*CLANG, "main.c", "mix.c", "-o", "plain.wasm")
    project.cc(*CLANG, "main.c", "mix.c", "-o", "small.wasm", **STRICT)
    assert_smaller_and_alike(project, "small.wasm", "plain.wasm")


def test_one_call_that_compiles_and_links_a_reactor_is_searched(project):
    project.write("lib.c", '__attribute__((export_name("next"))) int next(int x) { return x + 1; }')
    project.cc(*CLANG, "-mexec-model=reactor", "lib.c", "-o", "lib.wasm", **STRICT)
    assert "the export _initialize" in read_contents(project.read("lib.wasm")).interface


def test_bitcode_that_the_command_does_not_name_itself_leaves_the_link_as_it_is(project):
    project.write("start.c", START)
    project.write("more.cfg", "-Wl,start.o")
    project.run(*CLANG, "-flto", "-c", "main.c", "mix.c", "start.c")
    link = (*CLANG, "-flto", "--no-wasm-opt", "--config=./more.cfg", "main.o", "mix.o", "-o", "app.wasm")
    project.run(*link)
    plain = project.read("app.wasm")
    assert "left as it is" in project.cc(*link).stderr
    assert project.read("app.wasm") == plain


def test_a_link_that_fails_ends_with_the_linkers_own_error(project):
    project.run(*CLANG, "-flto", "-c", "main.c")
    ours, theirs = (run(*CLANG, "-flto", "main.o", check=False) for run in (project.cc, project.run))
    assert (ours.returncode, ours.stderr) == (theirs.returncode, theirs.stderr) and "undefined symbol" in ours.stderr


def test_the_example_shrinks_and_prints_the_same(project):
    shutil.copytree(EXAMPLES, project / "examples", ignore=shutil.ignore_patterns("node"))
    project.run("make", "CC=clang-22", cwd="examples/wasm")
    (project / "examples/wasm/logger.wasm").rename(project / "plain.wasm")
    project.run("make", "-B", "CC=passopt cc clang-22", cwd="examples/wasm", **STRICT)
    assert_smaller_and_alike(project, "examples/wasm/logger.wasm", "plain.wasm")
