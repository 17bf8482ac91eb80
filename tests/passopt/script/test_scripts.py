"""A script builds the promised object with stock tools, or stops and leaves the output alone."""

import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest

from passopt.errors import InputError
from passopt.objectives.objective import objective_named
from passopt.objectives.size import SizeObjective
from passopt.objectives.speed import SpeedObjective
from passopt.objects.object_file import read_object
from passopt.plans.admission import same_code
from passopt.plans.lever import Sampling
from passopt.plans.plan import ModuleStage, Plan
from passopt.script.writer import ScriptWriter
from passopt.search.options import SearchOptions

C = r"""
int puts(const char *);
static int twice(int a) { return a > 9 ? puts("a") : 2 * a; }
int odd(int *p, int n) __asm__("$(touch x) `y` 'z' \"\\ é");
int odd(int *p, int n) { int s = 0; while (n--) s += twice(p[3 * n]); return s; }
int spared(int a) { return puts("b") + a; }
int both(int *p) { return odd(p, twice(*p)) + odd(p + 1, p[1]); }
"""
CXX = """
int may_throw(int);
inline int &count() { static int n; return n; }
template <int N> int sum(int *p) { int s = 0; while (*p) s += may_throw(*p++) * N; return s; }
int total(int *p) { try { return sum<3>(p) + sum<3>(p + 1) + count()++; } catch (int e) { return count() + e; } }
"""
X86 = "--target=x86_64-linux-gnu"  # the one target that has every lever
SMALL = Plan(stage=ModuleStage(), default="sink")


def sh(script, *words, cwd, **variables):
    return subprocess.run(["sh", script, *words], cwd=cwd, env=os.environ | variables, capture_output=True, text=True)


def written(objective, plan, source, language, script):
    promised = objective.build(plan)
    script.write_bytes(ScriptWriter(objective, plan, promised).for_file(source, language, script))
    return promised


@pytest.fixture(scope="module", autouse=True)
def tools(llvm_tool):
    llvm_tool("opt")


@pytest.mark.parametrize(
    ("name", "code", "language", "flags"),
    [("size", C, "c", [X86]), ("size", CXX, "c++", [X86, "-g"]), ("speed", C, "c", [])],
    ids=["C", "C++", "speed"],
)
def test_a_plan_that_uses_every_lever_gives_the_same_code(system_rig, tmp_path, name, code, language, flags):
    (source := tmp_path / "source").write_text(code)
    kind, rng = objective_named(name), random.Random(0)
    unit = system_rig.unit(source, kind.level, "-x", language, *flags)
    objective = kind(unit, system_rig.pool, SearchOptions(excluded="spared".__eq__ if name == "size" else None))
    levers = {lever.name for lever in kind.levers} - {"counts"}
    plans = (objective.random_plan(Sampling(rng, random.Random(5))) for _ in range(300))
    plan = next(plan for plan in plans if {each.part for each in objective.decisions(plan)} == levers)
    promised = written(objective, plan, source, language, tmp_path / "a.sh")
    assert sh("a.sh", "a.o", cwd=tmp_path).stderr == ""
    assert same_code(read_object((tmp_path / "a.o").read_bytes()), promised)
    assert sorted(os.listdir(tmp_path)) == ["a.o", "a.sh", "source"]


def test_a_plan_with_branch_counts_is_refused(system_rig, tmp_path):
    objective = SpeedObjective(system_rig.unit(C, "-O3"), system_rig.pool)
    plan = objective.first_plan(profile=b"x\x9cK\x04\x00\x00b\x00b")
    with pytest.raises(InputError, match="branch counts"):
        ScriptWriter(objective, plan, objective.unit.baseline).for_content(C.encode(), "cpp-output")


def test_a_source_that_holds_the_date_needs_a_fixed_one(system_rig, tmp_path, monkeypatch):
    (source := tmp_path / "f.c").write_text("const char built[] = __DATE__;")
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "1000000000")
    objective = SizeObjective(system_rig.unit(source), system_rig.pool)
    written(objective, Plan(), source, "c", tmp_path / "a.sh")
    monkeypatch.delenv("SOURCE_DATE_EPOCH")
    assert sh("a.sh", "a.o", cwd=tmp_path).stderr == "" and b"2001" in (tmp_path / "a.o").read_bytes()
    with pytest.raises(InputError, match="SOURCE_DATE_EPOCH"):
        written(objective, Plan(), source, "c", tmp_path / "a.sh")


@pytest.fixture(scope="module")
def original(system_rig, tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "hé ader").mkdir()
    (folder / "hé ader/n.h").write_text("#define N 7\n")
    (folder / "-f.c").write_text('#include "n.h"\nint f(int a) { return a * N; }\n')
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        objective = SizeObjective(system_rig.unit(Path("-f.c"), "-Ihé ader", "-g"), system_rig.pool)
        return folder, written(objective, SMALL, Path("-f.c"), "c", Path("f.sh"))


@pytest.fixture
def project(original, tmp_path):
    return Path(shutil.copytree(original[0], tmp_path / "a copy"))


def test_a_script_moves_with_its_project_and_runs_from_any_folder(original, project):
    assert os.fsencode(original[0]) not in (project / "f.sh").read_bytes()
    assert sh(project / "f.sh", "f.o", cwd=project.parent).stderr == ""
    assert same_code(read_object((project.parent / "f.o").read_bytes()), original[1])


def refusal(project, output="f.o", **variables):
    (project / "f.o").write_text("old")
    done = sh("f.sh", output, cwd=project, **variables)
    assert (done.returncode, done.stderr.count("\n"), (project / "f.o").read_text()) == (1, 1, "old")
    return done.stderr


def test_a_changed_header_stops_it(project):
    (project / "hé ader/n.h").write_text("#define N 9\n")
    assert "the source has changed" in refusal(project)


def test_another_llvm_stops_it(project, needs):
    assert "LLVM has changed" in refusal(project, PASSOPT_CLANG=needs("clang-19"))


def test_an_object_with_other_code_is_not_written(project):
    assert "not the one that passopt checked" in refusal(project, CCC_OVERRIDE_OPTIONS="#+-fno-omit-frame-pointer")


def test_with_no_scratch_folder_it_stops_and_removes_nothing(project):
    assert "cannot make a folder" in refusal(project, TMPDIR=str(project / "missing"))


def test_it_does_not_write_over_its_source(project):
    assert "also the input" in refusal(project, "./-f.c")


def test_a_script_builds_webassembly(system_rig, tmp_path):
    (source := tmp_path / "a.c").write_text(C.replace("__asm__", ";//"))
    objective = SizeObjective(system_rig.unit(source, "--target=wasm32", "-g"), system_rig.pool)
    promised = written(objective, system_rig.plan(), source, "c", tmp_path / "a.sh")
    assert sh("a.sh", "a.o", cwd=tmp_path).returncode == 0
    assert same_code(read_object((tmp_path / "a.o").read_bytes()), promised)
