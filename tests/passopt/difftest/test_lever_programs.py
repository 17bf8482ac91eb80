import itertools
from dataclasses import replace

import pytest

from passopt.compiler.invocation import run_compiler
from passopt.compiler.toolchain import embedded_compiler
from passopt.compiler.unit import language_of
from passopt.corpus.targets import TARGETS
from passopt.difftest.campaign import lever_cases
from passopt.difftest.execution import differences, link_image, measure, runtime_object, secret_differences
from passopt.difftest.generator.lever_programs import KINDS, lever_program
from passopt.difftest.lever_trial import LeverTrial
from passopt.difftest.programs import SOURCES
from passopt.difftest.trial import TrialOptions, WatchedPool
from passopt.objectives.objective import Objective
from passopt.objectives.size import SizeObjective
from passopt.objects.object_file import read_object
from passopt.policy.actions import default_actions
from passopt.policy.proposers import RandomProposer

CHECKED = ("-O0", "-fsanitize=undefined", "-fno-sanitize=function,vptr", "-fsanitize-trap=all")
DRIVER = """
int main(int count, char **arguments) {
    if (count > 1) { try_secrets(subject); return 0; }
    begin_check(); note(subject(100, 5)); end_check("subject");
}
"""
SUM = "u32 subject(u32 a, u32 b) { return a + b; }"
BUFFER = "u32 subject(u32 a, u32 b) {{ u8 bytes[{}]; fill_eight(bytes, a); return b; }}"
RECURSION = "u32 subject(u32 a, u32 b) {{ u8 bytes[{}]; if (a) subject(a - 1, b); fill_eight(bytes, a); return b; }}"
TABLE = "{} u8 table[{}] = {{1}}; u32 subject(u32 a, u32 b) {{ note_bytes(table, 4); return b; }}"
KEY = """u32 subject(u32 a, u32 b) {{
    u32 key[16]; fill_key(key, 64); for (int i = 0; i < {}; i++) ((volatile u32 *)key)[15 - i] = 0; return b;
}}"""


@pytest.fixture(autouse=True)
def emulators(needs):
    needs(
        "qemu-x86_64",
        "qemu-aarch64",
        "qemu-arm",
        "qemu-riscv32",
        "/usr/include/newlib",
        "node",
        "/usr/include/wasm32-wasi",
    )


def compiled(source, flags):
    return run_compiler(embedded_compiler(), flags, source, language_of(source))[0]


def footprint(image, target, objects, flags=("--gc-sections", "-znorelro")):
    assert link_image(image, target, [runtime_object(embedded_compiler(), target, "harness.c"), *objects], flags) == ""
    return measure(image, target)


@pytest.fixture
def pair(tmp_path):
    """Builds two versions of `subject`, and gives what each does."""

    def build(target, *texts):
        flags = (f"--target={TARGETS[target].triple}", f"-I{SOURCES}", "-O1", "-fno-stack-protector")
        for at, text in enumerate(texts):
            (source := tmp_path / f"{at}.c").write_text(
                f'#include "harness.h"\n__attribute__((weak)) entry subject;{text}{DRIVER}'
            )
            yield footprint(tmp_path / str(at), target, [compiled(source, flags)])

    return build


def problems(before, after):
    return {difference.problem for difference in differences(before, after, 64, for_size=False)}


@pytest.mark.parametrize(("kind", "target"), list(zip(KINDS, itertools.cycle(TARGETS))))
def test_a_program_has_no_undefined_behaviour_and_prints_the_same_unoptimised(kind, target, tmp_path):
    program = lever_program(kind, target, tmp_path, kind=kind)
    driver = compiled(program.driver, (*program.flags, "-ffreestanding"))
    small, checked = (
        footprint(
            tmp_path / "program",
            target,
            [driver, *(compiled(source, (*program.flags, *level)) for source in program.sources)],
            program.link_flags,
        )
        for level in (("-Oz",), CHECKED)
    )
    assert small.behaviour.succeeded and small.behaviour == checked.behaviour
    assert any(check.label.startswith(kind) for check in small.checks)


def test_a_seed_gives_one_program_and_each_other_seed_another(tmp_path):
    texts = [lever_program(seed, "x86-64", tmp_path, kind="wipes").sources[0].read_text() for seed in "aabcdef"]
    assert texts[0] == texts[1] and len(set(texts)) == 6


def test_a_campaign_gives_each_seed_once_and_each_target_its_share():
    wanted = lever_cases(500, list(TARGETS), 70)
    assert sorted(case.seed for case in wanted) == list(range(70, 570))
    assert {sum(case.target == target for case in wanted) for target in TARGETS} == {100}


@pytest.mark.parametrize(
    ("target", "good", "bad", "problem"),
    [
        ("x86-64", SUM, SUM.replace("+", "-"), "output"),
        ("thumb2", SUM, SUM.replace("return", "__builtin_trap(); return"), "output"),
        *((target, RECURSION.format(16), RECURSION.format(32), "stack") for target in TARGETS),
        ("riscv32", BUFFER.format(16), BUFFER.format(96), "stack"),
        ("wasm32", SUM, SUM.replace("return", "__builtin_trap(); return"), "output"),
        ("wasm32", TABLE.format("", 64), TABLE.format("", 128), "RAM"),
        ("aarch64", TABLE.format("const", 64), TABLE.format("", 64), "RAM"),
        *((target, KEY.format(16), KEY.format(8), "wipe") for target in TARGETS),
    ],
    ids=lambda value: value if len(value) < 10 else "",
)
def test_each_comparison_fails_on_a_worse_program_and_not_on_a_better(pair, target, good, bad, problem):
    before, after = pair(target, good, bad)
    assert problems(before, after) == {problem} and not problems(before, before)
    assert problem == "output" or not problems(after, before)


def test_a_frame_outside_a_cycle_may_grow_within_the_limit(pair):
    assert not problems(*pair("riscv32", BUFFER.format(16), BUFFER.format(80)))


def test_a_larger_image_is_a_difference_when_size_is_the_aim(pair):
    before, after = pair("thumb2", TABLE.format("const", 64), TABLE.format("const", 68))
    assert [difference.problem for difference in differences(before, after, 64, for_size=True)] == ["linked size"]
    assert not list(differences(after, before, 64, for_size=True))


@pytest.mark.parametrize("target", TARGETS)
def test_a_new_branch_on_a_secret_is_a_difference_and_one_that_the_baseline_has_is_not(pair, target):
    masked, branching = pair(target, SUM, SUM.replace("return", "if (a & 1) note(b); return"))
    assert [difference.problem for difference in secret_differences(masked, branching)] == ["branch on a secret"]
    assert not [*secret_differences(masked, masked), *secret_differences(branching, branching)]


def test_a_wrong_result_is_counted_and_saved_and_an_unchanged_one_is_not(embedded_toolchain, tmp_path, monkeypatch):
    def trial(result_of):
        def tampered(objective, proposer):
            return replace(Objective.search(objective, proposer), result=result_of(objective.unit))

        monkeypatch.setattr(SizeObjective, "search", tampered)
        options = TrialOptions(RandomProposer(default_actions()), tmp_path, budget=1)
        return LeverTrial(0, "x86-64", embedded_toolchain.compiler, pool, options).run()

    def miscompiled(unit):
        return read_object(*run_compiler(unit.compiler, (*unit.flags, "-Dreturn=return 1 +"), unit.name, "c"))

    monkeypatch.setattr("passopt.difftest.lever_trial._SEARCH_SHARE", 1)
    monkeypatch.setattr("passopt.difftest.lever_trial._PROGRAMS_FOR_A_SEED", 1)
    with WatchedPool(embedded_toolchain.library) as pool:
        unchanged, wrong = trial(lambda unit: unit.baseline), trial(miscompiled)
    assert not unchanged.programs and unchanged.skipped.total() == 1
    assert wrong.programs == {"x86-64": 1} and any(each.problem.startswith("output") for each in wrong.mismatches)
    (folder,) = tmp_path.iterdir()
    assert {"file0.c", "file0.plan.json", "main.c", "flags.txt", "result"} <= {path.name for path in folder.iterdir()}
