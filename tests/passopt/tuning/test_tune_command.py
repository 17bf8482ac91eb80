import dataclasses
import json
import shutil
import subprocess
from pathlib import Path

import pytest
from msgspec.structs import replace

from passopt.compiler.unit import load_unit
from passopt.launcher.calls import speed_plan_path
from passopt.launcher.plans import BISECT_VARIABLE
from passopt.objectives.speed import SpeedObjective
from passopt.policy.network import load_policy, shipped_policy
from passopt.tuning.profilers import COUNTED_PROFILER

# `step` is too large for -O3 to inline. Once it is inlined its hash is dead, and that is nine tenths of the work.
UNUSED_HASH = f"""
#include <stdio.h>
#include <stdlib.h>
void step(unsigned x, unsigned *sum, unsigned *hash) {{
    *sum = *sum * 3 + x;
    {"x = (x ^ x >> 7) * 0x9E3779B1u;" * 45}
    *hash = x;
}}
int main(int count, char **words) {{
    unsigned sum = 0, unused;
    for (unsigned at = 0, turns = atoi(words[1]); at < turns; at++) step(at * at, &sum, &unused), sum ^= sum >> 9;
    printf("%u\\n", sum);
}}
"""


@pytest.fixture
def folder(two_loops, tmp_path):
    shutil.copy(two_loops.sources[0], tmp_path)
    return tmp_path


@pytest.fixture
def tuned_object(folder, toolchain, pool):
    """A plan where tune leaves one, whatever a timing would say today, and its object."""
    file = SpeedObjective(load_unit(folder / "loops.c", ["-O3"], toolchain.compiler, pool), pool)
    plan = replace(file.first_plan("light"), functions={"scan": "loop-unroll<O3>"}, speedup=1.1)
    (path := Path(speed_plan_path(folder / "loops.c"))).parent.mkdir()
    plan.save(path)
    assert file.build(plan).content != file.unit.baseline.content
    return file.build(plan).content


@pytest.fixture
def clang(toolchain):
    return toolchain.compiler.command[0]


def test_tune_finds_a_large_gain_and_writes_a_right_program_that_cc_replays(run_passopt, tmp_path, clang, output_of):
    (tmp_path / "hash.c").write_text(UNUSED_HASH)
    words = ("--budget", 6, "--profiler", COUNTED_PROFILER, "--no-branch-counts", "-o", "fast", "--json")
    words += ("--policy", "fixed")
    done = run_passopt("tune", "hash.c", "--run", "./{exe} 1000000", *words, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["fallback"] is None and len(result["plans"]) == 1 and result["candidates"] <= 6
    assert [function["name"] for function in result["functions"]] == ["main"]  # the counted profile has lost `step`
    assert 1 < result["interval"][0] <= result["speedup"] <= result["interval"][1]
    subprocess.run([clang, "-O3", "hash.c", "-o", "plain"], cwd=tmp_path, check=True)
    assert output_of(tmp_path / "fast", "12345") == output_of(tmp_path / "plain", "12345")
    assert run_passopt("cc", clang, "-O3", "hash.c", "-lm", "-o", "replayed", cwd=tmp_path).returncode == 0
    assert (tmp_path / "replayed").read_bytes() == (tmp_path / "fast").read_bytes()


def test_tune_claims_only_what_its_interval_confirms(run_passopt, folder):
    done = run_passopt("tune", "loops.c", "--run", "./{exe} 1000000", "--budget", 1, "--json", cwd=folder)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    low, high = result["interval"]
    assert result["best_candidate"] and low <= result["speedup"] <= high
    assert (low > 1) == (result["fallback"] is None) == bool(result["plans"]) == (result["speedup"] != 1)


def test_tune_says_why_the_last_candidate_failed_if_none_ran_right(run_passopt, folder):
    run = "sh -c '{exe} 9000000 && cksum < {exe}'"  # so every other program gives other output
    done = run_passopt("tune", "loops.c", "--run", run, "--budget", 1, "--json", cwd=folder)
    assert (done.returncode, json.loads(done.stdout)["fallback"]) == (0, "no candidate was built and ran right")
    assert "the last candidate failed: standard output differs" in done.stderr


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        (["loops.c"], 2, "--run"),
        (["loops.c", "--run", "./loops"], 2, "{exe}"),
        (["loops.c", "--run", "{exe} 1", "--holdout", "{exe}  1"], 2, "must differ"),
        (["loops.c", "--run", "{exe} 1", "--holdout", "{exe}"], 1, "'{exe}': the command was killed"),
        (["--build", "make", "--run", "{exe}"], 2, "go together"),
        (["missing.c", "--run", "{exe}"], 1, "cannot read"),
        (["loops.c", "--run", "{exe}"], 1, "was killed"),
        (["loops.c", "--run", "{exe} 1", "-o", "loops.c"], 1, "also an input"),
        (["loops.c", "--run", "{exe} 1", "--", "-Os"], 1, "does not ask for speed"),
        (["loops.c", "--run", "{exe} 1", "--", "-flto"], 1, "-flto"),
        (["loops.c", "--run", "{exe} 1", "--", "-Dprintf=missing"], 1, "cannot link"),
    ],
)
def test_bad_input_gets_one_line_and_no_output(run_passopt, folder, words, status, cause):
    done = run_passopt("tune", *words, cwd=folder)
    assert (done.returncode, done.stdout) == (status, "")
    assert cause in done.stderr.splitlines()[-1]
    assert status == 2 or done.stderr.count("\n") == 1
    assert [path.name for path in folder.iterdir()] == ["loops.c"]


@pytest.mark.parametrize("level", ["-O2", "-O3"])
def test_cc_replays_a_plan_from_any_folder(run_passopt, folder, clang, tuned_object, level):
    (build := folder / "build").mkdir()
    done = run_passopt("cc", clang, level, "-MD", "-c", "../loops.c", cwd=build)
    assert (done.returncode, done.stderr) == (0, "")
    assert (build / "loops.o").read_bytes() == tuned_object
    assert (build / "loops.d").read_text().startswith("loops.o:")


def test_cc_leaves_an_untuned_source_of_the_same_call_alone(run_passopt, folder, clang, tuned_object):
    shutil.copy(folder / "loops.c", folder / "other.c")
    subprocess.run([clang, "-O3", "-c", "other.c", "-o", "plain.o"], cwd=folder, check=True)
    assert run_passopt("cc", clang, "-O3", "-c", "other.c", "loops.c", cwd=folder).stderr == ""
    assert (folder / "other.o").read_bytes() == (folder / "plain.o").read_bytes()
    assert (folder / "loops.o").read_bytes() == tuned_object


def test_cc_caches_a_speed_plans_object_until_the_plan_changes(run_passopt, folder, clang, tuned_object):
    def build():
        cache = {"PASSOPT_CACHE_DIR": str(folder / "cache")}
        run_passopt("cc", clang, "-O3", "-c", "loops.c", cwd=folder, env=cache)
        stats = json.loads(run_passopt("stats", "--json", env=cache).stdout)
        return (folder / "loops.o").read_bytes() == tuned_object, stats["cache_hits"], stats["plans_replayed"]

    assert [build(), build()] == [(True, 0, 1), (True, 1, 2)]
    path = Path(speed_plan_path(folder / "loops.c"))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"stage": None}))
    assert build() == (False, 1, 2)


@pytest.mark.parametrize("mode", [["-c"], []], ids=["compile", "compile and link"])
def test_bisect_sees_a_speed_plan_and_can_force_a_part_of_it(run_passopt, folder, clang, tuned_object, mode):
    def build():
        run_passopt("cc", clang, "-O3", *mode, "loops.c", "-o", "out", cwd=folder, env={BISECT_VARIABLE: str(shared)})
        return (folder / "out").read_bytes()

    (shared := folder / "bisect").mkdir()
    whole, (suspect,) = build(), shared.glob("*.json")
    plan = json.loads(json.loads(suspect.read_text())["plan"])
    (shared / "trial").mkdir()
    baseline = build()
    (shared / "trial" / suspect.name).write_text(json.dumps(plan | {"default": "", "functions": {}}))
    assert plan["objective"] == "speed" and len({whole, baseline, build()}) == 3


def test_cc_replays_a_plan_in_a_call_that_also_links(run_passopt, folder, clang, tuned_object):
    (folder / "tuned.o").write_bytes(tuned_object)
    subprocess.run([clang, "tuned.o", "-o", "expected"], cwd=folder, check=True)
    assert run_passopt("cc", clang, "-O3", "loops.c", cwd=folder).returncode == 0
    assert (folder / "a.out").read_bytes() == (folder / "expected").read_bytes()


@pytest.mark.parametrize(("spoilt", "warning"), [("loops.c", "stale"), ("passopt-plans/loops.c.speed.json", "JSON")])
def test_cc_gives_the_compilers_object_for_a_stale_or_broken_plan(
    run_passopt, folder, clang, tuned_object, spoilt, warning
):
    (folder / spoilt).write_text((folder / spoilt).read_text() + "int added(void) { return 1; }")
    subprocess.run([clang, "-O3", "-c", "loops.c", "-o", "plain.o"], cwd=folder, check=True)
    done = run_passopt("cc", clang, "-O3", "-c", "loops.c", cwd=folder)
    assert done.returncode == 0
    assert warning in done.stderr
    assert (folder / "loops.o").read_bytes() == (folder / "plain.o").read_bytes()


def test_infer_says_that_its_plan_for_speed_is_predicted(run_passopt, folder):
    dataclasses.replace(load_policy(shipped_policy("speed")), gain_threshold=-1.0).save(folder / "bold")
    words = ("infer", "loops.c", "--objective", "speed", "--policy", "bold", "--plan-out", "plan.json", "--json")
    result = json.loads(run_passopt(*words, cwd=folder).stdout)
    assert (result["objective"], result["predicted"], result["fallback"]) == ("speed", True, None)
    done = run_passopt("infer", "loops.c", "--plan", "plan.json", "-o", "again.o", cwd=folder)
    assert "predicted, not measured" in done.stdout
    assert (folder / "again.o").read_bytes() == (folder / "loops.o").read_bytes()


def test_the_program_never_replaces_a_file_that_the_run_reads(run_passopt, folder):
    (folder / "loops").write_text("input")
    done = run_passopt("tune", "loops.c", "--run", "{exe} 1 --from=loops", cwd=folder)
    assert "also an input" in done.stderr
    assert (folder / "loops").read_text() == "input"
