"""Inlining at one call site changes that caller alone, and only where LLVM could have done it."""

import subprocess

import pytest
from msgspec.structs import replace

from passopt.checks.checker import Checker
from passopt.checks.flaw import Rules
from passopt.levers.inlined_sites import legal_sites
from passopt.objectives.size import SizeObjective
from passopt.plans.plan import ModuleStage
from passopt.search.options import SearchOptions
from passopt.search.repair import Repair

X86 = "--target=x86_64-linux-gnu"
STORES = "".join(f"p[{index}] = p[{index + 1}] * {2 * index + 3} + x;" for index in range(8))
BIG = f"void big(volatile int *p, int x) {{ {STORES} }}"
TWO_CALLERS = (
    f"static {BIG} void f(int *p) {{ big(p, *p); big(p + 1, 5); }} void g(int *p) {{ big(p, p[2]); *p += 1; }}"
)
MAIN = """int printf(const char *, ...); void f(int *), g(int *);
    int main(void) { int p[16] = {1, 2, 3, 4, 5, 6, 7, 8, 9}; f(p), g(p); printf("%d %d", p[0], p[5]); }"""
# For each name, what stands before its callee, in that callee, before its caller, and before the call.
SITES = {
    "legal": ("", "", "", ""),
    "weak": ("__attribute__((weak))", "", "", ""),
    "noinline": ("__attribute__((noinline))", "", "", ""),
    "noinline_call": ("", "", "", "[[clang::noinline]]"),
    "features": ('__attribute__((target("avx2")))', "", "", ""),
    "from_section": ('__attribute__((section(".ram")))', "", "", ""),
    "into_section": ("", "", '__attribute__((section(".ram")))', ""),
    "into_optnone": ("", "", "__attribute__((optnone, noinline))", ""),
    "from_excluded": ("", "", "", ""),
    "into_excluded": ("", "", "", ""),
    "returns_twice": ("", "if (_setjmp((void *)p)) return;", "", ""),
    "recursive": ("", "if (x) callee_recursive(p + 1, x - 1);", "", ""),
    "assembly": ("", '__asm__ volatile("once:");', "", ""),
    "return_address": ("", "x += (long)__builtin_return_address(0);", "", ""),
}


@pytest.fixture(params=["restaged", "own IR"])
def plan_with(request, system_rig):
    plan = system_rig.plan()
    plan = plan if request.param == "restaged" else replace(plan, stage=ModuleStage(), default="")
    return lambda **sites: plan.with_early(sites={caller: (callee,) for caller, callee in sites.items()})


def test_a_site_changes_its_caller_alone_and_not_what_it_prints(system_rig, plan_with):
    unit, main = system_rig.unit(TWO_CALLERS), system_rig.unit(MAIN).baseline
    none, one, both = (
        system_rig.build(unit, plan) for plan in (plan_with(), plan_with(g="big"), plan_with(f="big", g="big"))
    )
    assert {name for name in none.functions if one.functions[name] != none.functions[name]} == {"g"}
    assert both.functions.keys() == {"f", "g"}
    assert system_rig.run(one, main) == system_rig.run(both, main) == system_rig.run(unit.baseline, main)


@pytest.mark.parametrize("version", ["oldest", "system", "newest"])
def test_a_plan_inlines_at_no_site_where_that_is_illegal(request, version):
    rig, source = request.getfixturevalue(f"{version}_rig"), "int _setjmp(void *) __attribute__((returns_twice));"
    for name, (callee, body, caller, call) in SITES.items():
        source += f"{callee} void callee_{name}(volatile int *p, int x) {{ {body} {STORES} }}"
        source += f"{caller} void caller_{name}(int *p) {{ {call} callee_{name}(p, *p); }}"
    excluded = {"callee_from_excluded", "caller_into_excluded"}.__contains__
    objective = SizeObjective(rig.unit(source, X86, "-std=c23"), rig.pool, SearchOptions(excluded=excluded))
    plan = objective.first_plan()
    forced = plan.with_early(sites={f"caller_{name}": (f"callee_{name}",) for name in SITES})
    for each, inlined in ((plan, set()), (forced, {"legal"})):
        functions = objective.staged(each).functions
        assert {name for name in SITES if f"callee_{name}" not in functions[f"caller_{name}"].calls} == inlined


def test_sites_that_the_code_no_longer_has_change_nothing(system_rig, plan_with):
    unit = system_rig.unit(TWO_CALLERS)
    stale = plan_with(gone="big", f="g", g="gone", big="big")
    assert system_rig.build(unit, stale).content == system_rig.build(unit, plan_with()).content


def test_calls_that_must_be_jumps_stay_jumps_when_functions_are_inlined_into_each_other(system_rig, plan_with):
    step = (
        "int {0}(volatile int *p, int x) {{ {2} if (!x) return 42; __attribute__((musttail)) return {1}(p, x - 1); }}"
    )
    source = "int odd(volatile int *, int);" + step.format("even", "odd", STORES) + step.format("odd", "even", STORES)
    main = """int printf(const char *, ...), even(int *, int);
        int main(void) { int p[16] = {0}; printf("%d", even(p, 2000000)); }"""
    unit = system_rig.unit(source, "-fwrapv")
    built = system_rig.build(unit, plan_with(even="odd", odd="even"))
    assert built.size > unit.baseline.size
    assert system_rig.run(built, system_rig.unit(main).baseline) == "42"


def test_an_inline_function_that_other_files_share_stays_when_its_last_site_is_inlined(system_rig, plan_with):
    unit = system_rig.unit(f'extern "C" {{ inline {BIG} void f(int *p) {{ big(p, *p); }} }}', language="c++")
    built = system_rig.build(unit, plan_with(f="big"))
    assert built.functions["f"] > unit.baseline.functions["f"] and built.defined["big"].binding == "weak"


def test_debug_information_changes_no_inlined_code_and_stays_valid(system_rig, plan_with, llvm_tool):
    plain, debug = (system_rig.build(system_rig.unit(TWO_CALLERS, *more), plan_with(f="big")) for more in ((), ("-g",)))
    assert plain.functions == debug.functions
    subprocess.run([llvm_tool("llvm-dwarfdump"), "--verify", "--quiet", system_rig.save(debug)], check=True)


def test_a_site_that_grows_a_recursive_frame_is_undone_and_the_others_stay(system_rig, plan_with):
    source = f"""void print(char *, int);
        void show(int n) {{ char text[480]; print(text, n); print(text + 1, n); print(text + 2, n); }}
        void walk(int n) {{ if (n) {{ walk(n / 2); show(n); walk(n / 3); show(-n); }} }}
        {TWO_CALLERS}"""
    unit, plan = system_rig.unit(source, X86), plan_with(walk="show", g="big")
    objective = SizeObjective(unit, system_rig.pool)
    built = objective.build(plan)
    assert built.frames["walk"] > unit.baseline.frames["walk"] + 400
    mended, built, flaws = Repair(objective, Checker(unit.baseline, Rules(linked_later=False))).run(plan, built)
    assert (flaws, mended.early.sites) == ([], {"g": ("big",)})
    assert built.frames["walk"] <= unit.baseline.frames["walk"]


def test_llvmlite_offers_no_site_and_passes_over_those_of_a_plan(embedded_rig):
    objective = SizeObjective(embedded_rig.unit(TWO_CALLERS), embedded_rig.pool)
    plan = objective.first_plan()
    assert not list(legal_sites(plan, objective))
    assert objective.finished(plan.with_early(sites={"f": ("big",)})) == objective.finished(plan)
