"""What fails a check goes back to the compiler's way, in a search and in a replay, and the rest keeps its gain."""

import pytest
from msgspec.structs import replace

from passopt.catalogue import PREPARE
from passopt.checks.checker import Checker
from passopt.checks.flaw import Flaw, Rules
from passopt.levers.early_pipeline import EARLY_PIPELINES
from passopt.objectives.size import SizeObjective
from passopt.objectives.speed import SpeedObjective
from passopt.plans.plan import ModuleStage
from passopt.search.options import SearchOptions
from passopt.search.repair import Repair

X86 = "--target=x86_64-linux-gnu"
GAINS = """int fold(const int *v, int n, int m) {
    int s = 0; for (int i = 0; i < n; i++) for (int j = 0; j < m; j++) s += v[i] * j ^ v[j]; return s;
}"""
BUFFER = """struct item { struct item *next; int a, b; }; void print(char *, int);
    static void show(int n) { char text[48]; print(text, n); print(text + 1, n); print(text + 2, n); }
    void walk(struct item *at) { if (at) { walk(at->next); show(at->a); show(at->b); } }"""
OFFENDERS = {
    "a frame in a cycle": (BUFFER, "walk", {"show": "always"}),
    "a tail call": ("int next(int); int step(int n) { return next(n * 3); }", "step", {}),
    "a library call": (
        'int strncmp(const char *, const char *, unsigned long); int is(char *s) { return !strncmp(s, "ab", 2); }',
        "is",
        {},
    ),
    "a select": (
        "unsigned pick(unsigned k, unsigned a, unsigned b) { if (k > 9) a += b * 3; return a; }",
        "pick",
        {},
    ),
    "RAM": (
        "static int table[64] = {3, 1, 4}; static int at(int *t, int i) { return t[i & 63]; }"
        "static int more[64] = {2}; int get(int i) { return at(table, i) + at(more, i); }",
        "get",
        {"at": "never"},
    ),
}


def lean_plan(rig, inlining=None, backend=("-disable-lsr",)):
    """So few passes that `fold` shrinks, and the compiler's work on other functions is left undone."""
    stage = ModuleStage(PREPARE, inlining or {}, EARLY_PIPELINES["lean"], backend)
    return replace(rig.plan(), stage=stage, default="")


@pytest.mark.parametrize("kind", OFFENDERS)
def test_a_replay_puts_the_offender_back_and_keeps_the_rest(system_rig, kind):
    rig, (source, offender, inlining) = system_rig, OFFENDERS[kind]
    unit, plan = rig.unit(GAINS + source, X86), lean_plan(rig, inlining)
    if kind == "a frame in a cycle":
        plan = replace(plan, default="tailcallelim")
    checker = Checker(unit.baseline, Rules())
    flaw, *_ = checker.flaws(rig.build(unit, plan), linked=False)
    check = {"a select": "secrets", "RAM": "symbols", "a library call": "symbols", "a frame in a cycle": "stack"}
    assert str(flaw).startswith(f"the {check.get(kind, 'code')} check: ") and min(flaw.functions) in str(flaw)
    outcome = rig.replay(unit, plan)
    assert outcome.fallback is None and checker.flaws(outcome.result) == []
    assert list(outcome.plan.stage.stock) == [offender]
    assert outcome.result.functions["fold"] < unit.baseline.functions["fold"]
    assert rig.build(unit, outcome.plan).content == outcome.result.content


def test_a_search_gains_beside_every_offender_and_is_not_charged_for_repairs(libllvm_rig):
    unit = libllvm_rig.unit(GAINS + "".join(source for source, *_ in OFFENDERS.values()), X86)
    outcome = libllvm_rig.search(unit, budget=2)
    assert outcome.gain > 0 and Checker(unit.baseline, Rules()).flaws(outcome.result) == []
    assert outcome.tries <= 2 * len(unit.baseline.functions)
    assert libllvm_rig.replay(unit, outcome.plan).result.content == outcome.result.content


def test_a_back_end_option_that_makes_branches_needs_code_with_no_secrets(system_rig):
    rig, option = system_rig, "-x86-br-merging-base-cost=-1"
    unit = rig.unit(
        GAINS + "void yes(void); void same(long a, long b, long c, long d) { if (!((a ^ b) | (c ^ d))) yes(); }", X86
    )
    plan = lean_plan(rig, backend=("-disable-lsr", option))
    plan = replace(plan, functions={"same": rig.plan().default})
    with pytest.warns(UserWarning, match="could branch on a secret"):
        assert rig.replay(unit, plan).plan.stage.backend == ("-disable-lsr",)
    free = rig.replay(unit, plan, no_secrets=True)
    assert option in free.plan.stage.backend
    assert "branches" in Checker(unit.baseline, Rules()).flaws(free.result)[0].reason


def test_a_speed_plan_is_repaired_too(system_rig):
    unit = system_rig.unit(GAINS + BUFFER.replace("48", "2000"), X86, "-O3")
    file = SpeedObjective(unit, system_rig.pool)
    plan = file.first_plan("light")
    plan = replace(plan, stage=replace(plan.stage, inlining={"show": "always"}))
    assert file.build(plan).frames["walk"] > unit.baseline.frames["walk"]
    mended, built = file.checked(plan)
    assert "walk" in mended.stage.stock and built.frames["walk"] <= unit.baseline.frames["walk"]
    assert file.build(mended).content == built.content


def test_a_processor_whose_code_cannot_be_checked_keeps_the_baseline(system_rig):
    outcome = system_rig.search(system_rig.unit(GAINS, "--target=powerpc-none-elf"), budget=2)
    assert "only for little-endian x86, Arm and RISC-V" in outcome.fallback


def test_the_outliner_moves_no_code_in_or_out_of_an_excluded_function(system_rig):
    source = """
        #define PULSES(p) p[1] = 11; p[2] = 12; p[3] = 13; p[4] = 14; p[5] = 15; p[6] = 16; p[7] = 17;
        void timed(volatile int *p) { PULSES(p) }
        void other(volatile int *p, int n) { while (n--) *p = n; PULSES(p) }"""
    rig = system_rig
    unit = rig.unit(source, "--target=thumbv7em-none-eabi")
    plan = replace(rig.plan(), stage=ModuleStage(), default="", functions={"other": "reg2mem"})
    assert rig.build(unit, plan).functions["timed"] != unit.baseline.functions["timed"]
    objective = SizeObjective(unit, rig.pool, SearchOptions(excluded={"timed"}.__contains__))
    checker, built = Checker(unit.baseline, objective.rules), objective.build(plan)
    assert checker.flaws(built)[0] == Flaw(
        "it changes the excluded function timed", frozenset({"timed", "other"}), "symbols"
    )
    _, mended, flaws = Repair(objective, checker).run(plan, built)
    assert not flaws and mended.functions["timed"] == unit.baseline.functions["timed"]


def test_frame_pointers_that_outweigh_the_savings_in_code_go_before_any_passes_do(system_rig):
    names, body = [f"f{number}" for number in range(24)], "put(a); put(b); put(c); put(d); return a ^ b ^ c ^ d;"
    source = "void put(int);" + "".join(f"int {name}(int a, int b, int c, int d) {{ {body} }}" for name in names)
    unit, plan = system_rig.unit(GAINS + source, X86), replace(lean_plan(system_rig), frame_pointers=tuple(names))
    assert [flaw.kind for flaw in Checker(unit.baseline, Rules()).flaws(system_rig.build(unit, plan))] == ["link size"]
    outcome = system_rig.replay(unit, plan)
    assert outcome.gain > 0 and not outcome.plan.early.stock
