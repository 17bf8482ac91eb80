import json
import os
import signal
import subprocess
import time
import zlib
from contextlib import contextmanager
from copy import copy
from functools import partial
from pathlib import Path

import pytest
from msgspec.structs import replace

from cli.main import main
from passopt.errors import InputError
from passopt.objects.object_file import read_contents
from passopt.tuning.commands import record_build
from passopt.tuning.evaluator import ProgramEvaluator, branch_counts
from passopt.tuning.profilers import open_profiler
from passopt.tuning.project import Project, ProjectBuild
from passopt.tuning.relinking import Archive
from passopt.tuning.workload import Workload

# `step` is too large for -O3 to inline. Once it is inlined its hash is dead, and that is nine tenths of the work.
HOT = f"""
__attribute__((visibility("hidden"))) void step(unsigned x, unsigned *sum, unsigned *hash) {{
    *sum = *sum * 3 + x;
    {"x = (x ^ x >> 7) * 0x9E3779B1u;" * 45}
    *hash = x;
}}
unsigned work(unsigned turns) {{
    unsigned sum = 0, unused;
    for (unsigned at = 0; at < turns; at++) step(at * at, &sum, &unused), sum ^= sum >> 9;
    return sum;
}}
"""
MAIN = """
int printf(const char *, ...), atoi(const char *);
unsigned work(unsigned);
int main(int count, char **words) { printf("%u\\n", work(atoi(words[1]))); }
"""
MAKE_STATIC = """
app: main.o libhot.a
\t$(CC) main.o -L. -lhot -Wl,-Map=app.map -s -o app
libhot.a: hot.c
\t$(CC) -O3 -MD -c hot.c && ar rcs libhot.a hot.o && rm hot.o
\t$(CC) -O3 -Dwork=other -c hot.c -o other.o
"""
MAKE_SHARED = """
app: main.c hot.c
\t$(CC) -O2 -fPIC -c hot.c && $(CC) -shared -Wl,hot.o -o libhot.so && $(CC) -O2 main.c ./libhot.so -o app
"""
CMAKE = """
cmake_minimum_required(VERSION 3.16)
set(CMAKE_C_COMPILER_WORKS 1)
project(app C)
add_library(hot SHARED hot.c)
set_target_properties(hot PROPERTIES VERSION 1.2 SOVERSION 1)
add_executable(app main.c)
target_link_libraries(app hot)
"""
MESON = "project('app', 'c')\nexecutable('app', 'main.c', link_with: static_library('hot', 'hot.c'))\n"


@pytest.fixture
def tree(tmp_path, monkeypatch, passopt_command, toolchain):
    (folder := tmp_path / "my projé").mkdir()
    (folder / "hot.c").write_text(HOT)
    (folder / "main.c").write_text(MAIN)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("CC", f"{passopt_command} cc {toolchain.compiler.command[0]}")
    return folder


def files_of(tree):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in tree.rglob("*") if path.is_file()}


@pytest.fixture
def opened(tmp_path, toolchain, pool):
    @contextmanager
    def evaluator(build, executable="app", run=("{exe}", "300000")):
        (scratch := tmp_path / "scratch").mkdir()
        project = Project(record_build(build), Path(executable), scratch)
        workload = Workload(name="app", sources=(), run=run, folder=Path.cwd())
        profiler, open_build = open_profiler("wall", toolchain.compiler), partial(ProjectBuild, project)
        with ProgramEvaluator(workload, toolchain.compiler, pool, profiler, open_build=open_build) as found:
            yield found

    return evaluator


def check_that_a_candidate_runs_its_own_code(evaluator, tree):
    before, ((index, file),) = files_of(tree), evaluator.files.items()
    assert evaluator.build.sources[index] == Path("hot.c")
    plan = file.first_plan("light").with_early(inlining={"step": "always"})
    names = {function.name for function in evaluator.profile(evaluator.keep({index: plan}).program)}
    assert "work" in names
    assert "step" in {function.name for function in evaluator.baseline_profile} - names
    assert files_of(tree) == before


def test_tune_leaves_a_plain_build_and_plans_that_later_builds_replay(tree, needs, output_of, monkeypatch, capsys):
    monkeypatch.setattr("passopt.tuning.confirmation._MOST_PAIRS", 10)
    needs("make", "ar")
    (tree / "Makefile").write_text(MAKE_STATIC)
    subprocess.run(["make"], check=True, capture_output=True)
    plain, expected = files_of(tree), output_of(tree / "app", "12345")
    runs = ("--run", "{exe} 1000000", "--holdout", "{exe} 900000", "--no-branch-counts", "--policy", "fixed")
    assert main(["tune", "--build", "make -B", "--exe", "app", *runs, "--budget", "4", "--json"]) == 0
    result, plan = json.loads(capsys.readouterr().out), tree / "passopt-plans/hot.c.speed.json"
    assert (result["fallback"], result["plans"]) == (None, [str(plan)])
    assert result["holdout_interval"][0] <= result["holdout_speedup"] <= result["holdout_interval"][1]
    assert [run["holdout"] for run in result["runs"]] == [False, True]
    left = {path: content for path, (content, _) in files_of(tree).items() if path != plan}
    assert left == {path: content for path, (content, _) in plain.items()}
    assert subprocess.run(["make", "-B"], capture_output=True).stderr == b""
    assert (tree / "other.o").read_bytes() == left[tree / "other.o"]
    assert (tree / "app").read_bytes() != left[tree / "app"]
    assert output_of(tree / "app", "12345") == expected
    record_build(("make", "-B"))  # another tuning starts from the compiler's own code
    assert (tree / "app").read_bytes() == left[tree / "app"]


def test_a_candidate_runs_its_own_shared_library_whatever_the_run_sets(opened, tree, needs):
    (tree / "Makefile").write_text(MAKE_SHARED)
    with opened((needs("make"),), run=("env", f"LD_LIBRARY_PATH={tree}", "{exe}", "300000")) as evaluator:
        check_that_a_candidate_runs_its_own_code(evaluator, tree)
        assert b"work" in zlib.decompress(branch_counts(evaluator))


@pytest.mark.parametrize("generator", ["Unix Makefiles", "Ninja"])
def test_cmake_needs_no_launcher_for_its_links(tmp_path, tree, needs, passopt_command, toolchain, generator):
    (tree / "CMakeLists.txt").write_text(CMAKE)
    options = (f"-DCMAKE_C_COMPILER={toolchain.compiler.command[0]}", "-DCMAKE_BUILD_TYPE=Release", "-G", generator)
    options += ("-DCMAKE_NINJA_FORCE_RESPONSE_FILE=1",)  # as for the long link of a large project
    launcher = f"-DCMAKE_C_COMPILER_LAUNCHER={passopt_command};cc"
    subprocess.run([needs("cmake", "make", "ninja"), "-B", "out", *options, launcher], check=True, capture_output=True)
    (scratch := tmp_path / "scratch").mkdir()
    project = Project(record_build(("cmake", "--build", "out")), Path("out/app"), scratch)
    assert [(library.name, len(library.parts)) for library in project.libraries] == [("libhot.so.1", 1)]


def test_a_member_of_mesons_thin_archive_is_replaced(opened, tree, needs):
    (tree / "meson.build").write_text(MESON)
    setup = [needs("meson", "ninja", "ar"), "setup", "out", "--buildtype=release"]
    subprocess.run(setup, check=True, capture_output=True)
    with opened(("ninja", "-C", "out"), "out/app") as evaluator:
        check_that_a_candidate_runs_its_own_code(evaluator, tree)


@pytest.mark.parametrize(("options", "bits"), [("rcs", "32"), ("rcsT", "32"), ("rcs", "0")])
def test_a_rewritten_archive_links_with_its_old_index(tmp_path, toolchain, llvm_tool, options, bits):
    def compiled(name, text):
        command = [*toolchain.compiler.command, "-c", "-xc", "-", "-o", name]
        subprocess.run(command, input=text.encode(), check=True, cwd=tmp_path)
        return name

    names = [compiled("a name that is long é.o", "int a = 1;"), "odd.txt", compiled("b.o", "int b = 2;")]
    (tmp_path / "odd.txt").write_text("odd")
    variables = {"SYM64_THRESHOLD": str(2 ** int(bits))}  # past this size, the index has wider offsets
    subprocess.run([llvm_tool("llvm-ar"), options, "lib.a", *names], check=True, cwd=tmp_path, env=variables)
    longer = (tmp_path / compiled("new.o", "int a = 40; static char c[999] __attribute__((used)) = {1};")).read_bytes()
    copy = Archive(tmp_path / "lib.a").rewritten({0: longer}, tmp_path)
    program = compiled("main.o", "extern int a, b; int main(void) { return a + b; }")
    subprocess.run([*toolchain.compiler.command, program, copy], check=True, cwd=tmp_path)
    assert subprocess.run(tmp_path / "a.out").returncode == 42
    assert [each.name for each in Archive(copy).members] == names


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("echo 'a.c:1: error: no'; echo bye; exit 1", "the build failed: a.c:1: error: no"),
        ("$CC -O2 main.c -o app", "the build failed: .*undefined .*work"),
        ("$CC -Os main.c hot.c -o app && $CC main.c hot.c -o other && mv other app", "-Os does not ask for speed"),
        ("true", "must rebuild everything through passopt cc"),
        ("$CC -O2 main.c hot.c -o app && $CC -O0 main.c hot.c -o other && mv other app", "gives other code"),
        ("$CC -O2 main.c hot.c -Wl,--out-implib=stub -o app", "without changing .*stub"),
    ],
)
def test_a_build_that_cannot_be_repeated_is_refused_and_left_as_it_is(tree, tmp_path, script, cause):
    before = files_of(tree)
    with pytest.raises(InputError, match=cause):
        commands = record_build(("sh", "-c", script))
        before = files_of(tree)
        (scratch := tmp_path / "scratch").mkdir()
        Project(commands, Path("app"), scratch)
    assert files_of(tree) == before


def test_an_excluded_source_is_not_tuned_and_an_object_that_is_built_anew_stops_the_tuning(opened, tree):
    (tree / "passopt.toml").write_text('[exclude]\nfiles = ["hot.c"]')
    with opened(("sh", "-c", "$CC -O2 -c main.c hot.c && $CC main.o hot.o -o app")) as evaluator:
        assert (evaluator.files, evaluator.left_alone) == ({}, {Path("hot.c"): "the file is excluded"})
        os.utime("main.o", ns=(0, 0))
        with pytest.raises(InputError, match=r"main\.o changed while"):
            evaluator.build.linked([copy(part) for part in evaluator.build.parts]).__enter__()


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("$CC -O2 -x c main.c hot.c -o app", "with -x"),
        ("$CC -O2 -ftime-trace main.c hot.c -o app", "writes another file"),
        ("$CC -O2 -c -- main.c hot.c && $CC main.o hot.o -o app", "follow --"),
        ("touch none.s && $CC -O2 -c main.c hot.c none.s && $CC main.o hot.o -o app", "not C or C++"),
        ("$CC -O2 -c main.c hot.c -lm && $CC main.o hot.o -o app", "clang warns: -lm"),
        ("touch passopt-plans && $CC -O2 main.c hot.c -o app", "cannot be written"),
    ],
)
def test_a_source_is_not_tuned_if_no_later_build_would_replay_its_plan(opened, tree, script, reason):
    with opened(("sh", "-c", script)) as evaluator:
        assert not evaluator.files
        assert reason in evaluator.left_alone[Path("hot.c")]


def test_a_link_with_lto_is_refused_if_no_later_build_would_replay_its_plan(opened, tree, llvm_tool):
    llvm_tool("ld.lld")
    build = ("sh", "-c", "$CC -O2 -flto -fuse-ld=lld -finline-limit=9 main.c hot.c -o app")
    with pytest.raises(InputError, match=r"clang warns: .*-finline-limit"), opened(build):
        pass


def test_a_links_plan_has_the_name_that_its_command_gives(opened, tree, llvm_tool):
    llvm_tool("ld.lld")
    script = "$CC -O2 -flto -fuse-ld=lld main.c hot.c -o app && mv app app-1 && ln -s app-1 app"
    with opened(("sh", "-c", script)) as evaluator:
        assert evaluator.build.plan_paths == [tree / "passopt-plans/app.link.speed.json"]


def test_an_object_that_the_linkers_response_file_names_is_replaced(opened, tree):
    script = "mkdir out && cd out && $CC -O2 -c ../hot.c && echo hot.o > list && $CC ../main.c -Wl,@list -o ../app"
    with opened(("sh", "-c", script)) as evaluator:
        check_that_a_candidate_runs_its_own_code(evaluator, tree)


def test_tune_warns_of_a_build_that_leaves_out_the_hot_file(tree, run_passopt, toolchain):
    subprocess.run([*toolchain.compiler.command, "-O2", "-c", "hot.c"], check=True)
    build = f"{os.environ['CC']} main.c hot.o -o app"
    done = run_passopt("tune", "--build", build, "--exe", "app", "--run", "{exe} 300000", cwd=tree)
    assert done.returncode == 0
    assert "does --build rebuild everything" in done.stderr


def test_ctrl_c_lets_the_build_delete_what_is_half_written(tree, passopt_command, needs):
    (tree / "Makefile").write_text("app:\n\ttouch app && sleep 100\n")
    words = [passopt_command, "tune", "--build", needs("make"), "--exe", "app", "--run", "{exe}"]
    with subprocess.Popen(words, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        while not (tree / "app").exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    assert sorted(os.listdir(tree)) == ["Makefile", "hot.c", "main.c"]


@pytest.fixture
def profile_use(tree, toolchain, llvm_tool):
    """The flag for the user's own profile of the program."""
    subprocess.run([*toolchain.compiler.command, "-O3", "-fprofile-generate", "main.c", "hot.c"], check=True)
    subprocess.run(["./a.out", "9000"], env={"LLVM_PROFILE_FILE": "raw"}, check=True, capture_output=True)
    subprocess.run([llvm_tool("llvm-profdata"), "merge", "raw", "-o", "own.profdata"], check=True)
    return "-fprofile-use=../own.profdata"


def code_of(path):
    contents = read_contents(Path(path).read_bytes())
    return [contents.data(section) for section in contents.sections if section.is_code]


@pytest.mark.parametrize("lto", ["", "-flto=thin"])
def test_the_users_profile_and_lto_are_the_baseline_and_the_replay_gives_the_code_that_was_timed(
    opened, tree, profile_use, llvm_tool, lto
):
    llvm_tool("ld.lld")
    flags = f"-O3 {profile_use} {lto}"
    link = f"$CC {flags} -fuse-ld=lld main.o hot.o -o ../app"  # in a folder of its own, as with CMake and Meson
    build = ("sh", "-c", f"mkdir -p out && cd out && $CC {flags} -c ../main.c ../hot.c && {link}")
    with opened(build, run=("{exe}", "3000000")) as evaluator:  # LTO leaves a tenth of the work
        before, ((index, file),) = files_of(tree), evaluator.files.items()
        assert code_of(evaluator.baseline.executable) == code_of("app")
        kept = evaluator.keep({index: file.first_plan("light", branch_counts(evaluator))})
        assert evaluator.profile(kept.program)
        timed, path = code_of(kept.program.executable), evaluator.build.plan_paths[index]
    assert files_of(tree) == before
    assert timed != code_of("app")
    path.parent.mkdir()
    replace(kept.plans[index], speedup=1.1).save(path)
    assert subprocess.run(build, capture_output=True).stderr == b""
    assert code_of("app") == timed
    without = [word.replace(profile_use, "") for word in build]
    assert b"stale speed plan" in subprocess.run(without, capture_output=True).stderr
