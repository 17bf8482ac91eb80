import re

import pytest

from passopt.compiler.invocation import run_compiler
from passopt.corpus.targets import TARGETS, target_flags
from passopt.difftest.campaign import CSMITH, Case, cases, run_cases
from passopt.difftest.execution import TIMED_OUT, execute
from passopt.difftest.programs import SOURCES, SourceProgram, csmith_program
from passopt.difftest.trial import Trial, TrialOptions, WatchedPool
from passopt.errors import ToolchainError
from passopt.plans.plan import load_plan
from passopt.policy.actions import default_actions
from passopt.policy.proposers import RandomProposer

THROWS = """
extern "C" int puts(const char *);
volatile int given = 1;
__attribute__((noinline)) void refuse() { if (given) throw 1; }
extern "C" __attribute__((noinline)) int guarded() { try { refuse(); } catch (int) { return 1; } return 0; }
int main() { puts(guarded() ? "caught" : "missed"); }
"""
ARITHMETIC = """
#include <string.h>
#include "runtime.h"
volatile int64_t values[] = {-0x7123456789abcdef, 0x1234567890, -77, 5};
volatile int count = 37;
char bytes[64];
int main(void) {
    for (int i = 0; i < 16; i++) {
        int64_t a = values[i / 4], b = values[i % 4];
        observe(a / b), observe(a % b), observe((uint64_t)a / b), observe((uint64_t)a % b);
        observe(a >> count), observe((uint64_t)a >> count), observe((uint64_t)a << count);
    }
    memset(bytes, 9, count), memset(bytes + 3, 0, count - 30), memmove(bytes + 5, bytes, count);
    for (int i = 0; i < 64; i++) observe(bytes[i]);
    print_checksum();
}
"""


@pytest.fixture(scope="module")
def watched(toolchain):
    with WatchedPool(toolchain.library) as started:
        yield started


def program_of(folder, text, target="x86-64", name="program.c", **more):
    (folder / name).write_text(text)
    return SourceProgram("program", target, (folder / name,), (*target_flags(target, False), f"-I{SOURCES}"), **more)


def options(folder, **more):
    return TrialOptions(RandomProposer(default_actions()), folder, **more)


def run_plainly(program, compiler, *more):
    built = run_compiler(compiler, (*program.flags, "-Oz"), program.sources[0], "c")[0]
    return execute(program, [built], compiler, *more)


def test_csmith_programs_print_what_their_baselines_print_on_every_target(toolchain, tmp_path):
    results = list(run_cases(cases(len(TARGETS), [], list(TARGETS), 0), toolchain, options(tmp_path), jobs=1))
    assert [finding for _, tally in results for finding in tally.mismatches] == []
    assert {case.target for case, tally in results if tally.builds["random"]} == set(TARGETS)
    assert {"an inlined site", "a frame pointer"} <= {name for _, tally in results for name in tally.passes}


def test_the_embedded_engine_is_tested_with_its_own_passes(embedded_toolchain, embedded_pool, tmp_path):
    ((_, tally),) = run_cases([Case(CSMITH, "thumb2", 2)], embedded_toolchain, options(tmp_path), jobs=1)
    assert tally.builds["random"] == 1 and not tally.mismatches
    assert (passes := {name for name in tally.passes if name[0] != "-"}) and passes <= embedded_pool.info.passes


def test_the_runtime_computes_the_same_on_every_target(toolchain, tmp_path):
    seen = {run_plainly(program_of(tmp_path, ARITHMETIC, target), toolchain.compiler) for target in TARGETS}
    (behaviour,) = seen
    assert behaviour.succeeded and re.fullmatch(rb"[0-9a-f]{16}\n", behaviour.output)
    other = program_of(tmp_path, ARITHMETIC.replace("-77", "-78"))
    assert run_plainly(other, toolchain.compiler) != behaviour


def test_a_pass_that_changes_meaning_is_caught_and_named(toolchain, watched, tmp_path):
    program = program_of(tmp_path, THROWS, name="throws.cpp", hosted=True)
    tampered = options(tmp_path / "found", budget=0, extra_passes=("lower-invoke",) * 200)
    (finding,) = Trial(program, toolchain.compiler, watched, tampered).run(0).mismatches
    assert (finding.problem, finding.passes) == ("SIGABRT", ["lower-invoke"])
    (folder,) = (tmp_path / "found").iterdir()
    assert load_plan(folder / "throws.plan.json").functions == {"guarded": "lower-invoke"}
    assert (folder / "throws.cpp").read_text() == THROWS
    assert (folder / "expected.txt").read_text() == "exit 0\ncaught\n"


def test_a_failure_of_llvm_is_counted_and_reduced_but_is_no_mismatch(toolchain, watched, tmp_path):
    program = program_of(tmp_path, "int main(void) { return 0; }")
    broken = options(tmp_path / "found", budget=0, extra_passes=("no-such-pass",) * 200)
    tally = Trial(program, toolchain.compiler, watched, broken).run(0)
    assert [finding.passes for finding in tally.failed_plans] == [["no-such-pass"]]
    assert tally.failures.total() == 1 and not tally.builds and not tally.mismatches


def test_a_generated_program_that_never_ends_is_skipped_and_counted(toolchain, watched, tmp_path):
    program = program_of(tmp_path, "int main(void) { for (;;); }", generated=True)
    tally = Trial(program, toolchain.compiler, watched, options(tmp_path)).run(0)
    assert tally.skipped == {f"the baseline: {TIMED_OUT}": 1} and not tally.programs


def test_a_program_with_the_systems_library_is_stopped_too(embedded_toolchain, tmp_path):
    program = program_of(tmp_path, "int main(void) { for (;;); }", hosted=True)
    assert run_plainly(program, embedded_toolchain.compiler, 1).ending == TIMED_OUT


def test_a_real_program_whose_baseline_fails_is_an_error(toolchain, watched, tmp_path):
    program = program_of(tmp_path, "int main(void) { return 3; }")
    with pytest.raises(ToolchainError, match="exit 3"):
        Trial(program, toolchain.compiler, watched, options(tmp_path)).run(0)


def test_a_seed_gives_one_program_and_another_seed_another(tmp_path):
    first, again, other = (csmith_program(seed, "x86-64", tmp_path).sources[0].read_bytes() for seed in (1, 1, 2))
    assert first == again != other


def test_programs_that_need_a_system_are_not_sent_to_bare_metal():
    assert {case.program for case in cases(0, ["lua", "zlib"], ["thumb2"], 0)} == {"zlib"}
