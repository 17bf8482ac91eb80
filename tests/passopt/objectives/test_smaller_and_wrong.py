"""Ways to make an object smaller that break the program or grow its link. Plans force each, so no policy is needed."""

import io

import pytest
from elftools.elf.elffile import ELFFile

from passopt.levers.late_pipeline import LATE_PIPELINES
from passopt.objects.object_file import read_object

PRINT_ANSWER = 'int printf(const char *, ...); int answer(void); int main(void) { printf("%d", answer()); }'
STORES = "".join(f"p[{index}] = p[{index + 1}] * {2 * index + 3} + x;" for index in range(10))
EVERY_LATE_PIPELINE = ",".join(LATE_PIPELINES.values())


def triplets(attribute="", name="f"):
    """Three functions that differ only in how they end, so that they could share code."""
    bodies = (STORES + ending for ending in ("", "*p = x;", "if (x) p[x] = *p;"))
    return "".join(f"{attribute} void {name}{n}(volatile int *p, int x) {{ {body} }}" for n, body in enumerate(bodies))


def sections_of_functions(compiled):
    elf = ELFFile(io.BytesIO(compiled.content))
    return {name: elf.get_section(compiled.defined[name].address[0]).name for name in compiled.functions}


def test_a_forced_inline_takes_effect_where_it_is_legal(libllvm_rig):
    unit = libllvm_rig.unit(
        f"static void big(volatile int *p, int x) {{ {STORES} }} void f(int *p) {{ big(p, *p); big(p + 9, p[1]); }}"
    )
    assert "big" in libllvm_rig.build(unit, libllvm_rig.plan()).functions
    assert "big" not in libllvm_rig.build(unit, libllvm_rig.plan({"big": "always"})).functions


def test_a_weak_hook_is_never_inlined_so_its_override_runs(libllvm_rig):
    rig = libllvm_rig
    library = rig.unit("__attribute__((weak)) int hook(void) { return 1; } int answer(void) { return hook(); }")
    program = rig.unit(f"int hook(void) {{ return 42; }} {PRINT_ANSWER}")
    assert (
        rig.run(rig.build(library, rig.plan({"hook": "always"}, ending=EVERY_LATE_PIPELINE)), program.baseline) == "42"
    )


def test_a_function_that_a_program_can_interpose_is_never_inlined(libllvm_rig):
    rig = libllvm_rig
    unit = rig.unit(
        "int hook(void) { return 1; } int answer(void) { return hook(); }", "-fPIC", "-fsemantic-interposition"
    )
    library = rig.link(rig.build(unit, rig.plan({"hook": "always"})), flags=["-shared"])
    assert rig.run(rig.unit(f"int hook(void) {{ return 42; }} {PRINT_ANSWER}").baseline, flags=[library]) == "42"


@pytest.mark.parametrize("attribute", ["noinline", 'target("avx2")'])
def test_a_callee_that_llvm_may_not_inline_is_not_forced(libllvm_rig, attribute):
    source = f"static __attribute__(({attribute})) void g(volatile int *p) {{ *p = 1; }} void f(int *p) {{ g(p); }}"
    unit = libllvm_rig.unit(source, "--target=x86_64-linux-gnu")
    assert "g" in libllvm_rig.build(unit, libllvm_rig.plan({"g": "always"})).functions


def test_no_code_leaves_the_section_that_the_programmer_gave_it(libllvm_rig):
    unit = libllvm_rig.unit(triplets('__attribute__((section(".ramfunc")))'))
    built = libllvm_rig.build(unit, libllvm_rig.plan(ending=EVERY_LATE_PIPELINE))
    assert sections_of_functions(built) == dict.fromkeys(("f0", "f1", "f2"), ".ramfunc")


def test_a_search_leaves_placed_functions_as_they_are_beside_others(rig):
    unit = rig.unit(triplets('__attribute__((section(".ramfunc")))', "ram") + triplets())
    result = rig.search(unit, budget=16).result
    before, after = (
        ELFFile(io.BytesIO(each.content)).get_section_by_name(".ramfunc") for each in (unit.baseline, result)
    )
    assert after.data() == before.data()


@pytest.mark.parametrize(
    "definition",
    [
        '__attribute__((interrupt("IRQ"))) static void NAME(void) { volatile int *p = (int *)64, x = *p; '
        + STORES
        + "}",
        '__attribute__((naked)) static void NAME(void) { __asm__("nop; nop; nop; nop; nop; nop; bx lr"); }',
    ],
    ids=["interrupt", "naked"],
)
def test_handlers_are_neither_merged_nor_outlined(libllvm_rig, definition):
    source = "".join(definition.replace("NAME", name) for name in "abc") + "void (*const vectors[])(void) = {a, b, c};"
    unit = libllvm_rig.unit(source, "--target=armv7a-none-eabi")
    built = libllvm_rig.build(unit, libllvm_rig.plan(ending=EVERY_LATE_PIPELINE))
    assert built.functions.keys() == {"a", "b", "c"}
    assert min(built.functions.values()) > 16


TWINS = {
    "their own address": (
        "extern void *now; void a(int *p, int x) { BODY now = a; } void b(int *p, int x) { BODY now = b; }",
        "void *now; void a(), b(); int answer(void) { int p[16] = {0};"
        "a(p, 1); int n = now == a; b(p, 1); return 40 + n + (now == b); }",
    ),
    "type tags": (
        "static __attribute__((noinline)) long a(long *d, long long *s) { *s = 1; *d = 2; return *s; }"
        "static __attribute__((noinline)) long b(long *d, long *s) { *s = 1; *d = 42; return *s; }"
        "long f(long *d, long long *s) { return a(d, s); } long g(long *d, long *s) { return b(d, s); }",
        "long g(long *, long *); int answer(void) { long v; return g(&v, &v); }",
    ),
}


@pytest.mark.parametrize("kind", TWINS)
def test_a_stored_plan_that_merges_and_outlines_does_neither(libllvm_rig, kind):
    rig, (source, driver) = libllvm_rig, TWINS[kind]
    unit = rig.unit(source.replace("BODY", STORES) + triplets(name="h"))
    plan = rig.plan(ending=f"mergefunc,iroutliner,{LATE_PIPELINES['plain']}")
    with pytest.warns(UserWarning) as said:
        result = rig.replay(unit, plan).result
    assert {str(each.message).split()[2] for each in said} == {"mergefunc", "iroutliner"}
    assert result.functions == rig.replay(unit, rig.plan()).result.functions
    assert rig.run(result, rig.unit(driver + PRINT_ANSWER, "-w").baseline) == "42"


def test_a_function_that_the_program_overrides_does_not_take_its_twin_with_it(rig):
    twins = "".join(f"int {name}(volatile int *p, int x) {{ {STORES} return 42; }}" for name in ("hook", "other"))
    library = rig.link(rig.search(rig.unit(twins, "-fPIC"), budget=2).result, flags=["-shared"])
    program = "int hook(); int other() { return 1; } int answer(void) { int p[16] = {0}; return hook(p, 1); }"
    assert rig.run(rig.unit(program + PRINT_ANSWER, "-w").baseline, flags=[library]) == "42"


def test_inlining_an_inline_function_away_does_not_grow_the_link(libllvm_rig):
    rig = libllvm_rig
    shared = f"inline void shared(volatile int *p, int x) {{ {STORES} }}"
    uses = (f"void use{n}(int *p, int x) {{ shared(p + {n}, x); *p = {n}; }}" for n in range(4))
    units = [rig.unit(shared + use, language="c++") for use in uses]
    assert all("_Z6sharedPVii" in unit.baseline.functions for unit in units)
    results = [rig.replay(unit, rig.plan({"_Z6sharedPVii": "always"})).result for unit in units]
    before, after = (
        read_object(rig.link(*objects, flags=["-shared"]).read_bytes()).size
        for objects in ([unit.baseline for unit in units], results)
    )
    assert after <= before


def test_the_bounds_checks_of_fortify_source_stay(libllvm_rig):
    rig = libllvm_rig
    source = """#include <string.h>
        char buffer[16];
        void copy(char *to, const char *from, size_t n) { memcpy(to, from, n); }
        void fill(const char *s, size_t n) { char *at = buffer; for (int i = 0; i < 4; i++) at++; memcpy(at, s, n); }"""
    unit = rig.unit(source, "-D_FORTIFY_SOURCE=2")
    assert "__memcpy_chk" in unit.baseline.undefined
    assert "__memcpy_chk" not in rig.build(unit, rig.plan()).undefined
    for outcome in (rig.search(unit, budget=2), rig.replay(unit, rig.plan())):
        assert "__memcpy_chk" in outcome.result.undefined


def test_bounds_checks_stay_in_a_file_that_defines_their_routine(system_rig):
    source = """#include <string.h>
        char buffer[16]; volatile size_t room;
        void *__memcpy_chk(void *to, const void *from, size_t n, size_t most) { room = most; return to; }
        void fill(const char *s, size_t n) { char *at = buffer; for (int i = 0; i < 4; i++) at++; memcpy(at, s, n); }"""
    unit = system_rig.unit(source, "-D_FORTIFY_SOURCE=3")
    assert "could drop checks" in system_rig.replay(unit, system_rig.plan()).fallback


def test_a_programs_own_bounds_check_stays_whatever_it_ends_in(libllvm_rig):
    rig = libllvm_rig
    source = """void use(char *, unsigned long), refuse(void);
        static inline __attribute__((always_inline)) void checked(char *p, unsigned long n) {
            if (n > __builtin_object_size(p, 0)) refuse(); else use(p, n);
        }
        void other(void) { refuse(); }
        void fill(unsigned long n) { char a[32], *at = a; for (int i = 0; i < 3; i++) at += 3; checked(at, n); }"""
    driver = """int seen; void fill(unsigned long); void use(char *p, unsigned long n) { seen = 1; }
        void refuse(void) { seen = 42; } int answer(void) { fill(30); return seen; }"""
    unit, main = rig.unit(source), rig.unit(driver + PRINT_ANSWER).baseline
    assert rig.run(rig.build(unit, rig.plan()), main) == "1"
    for outcome in (rig.search(unit, budget=4), rig.replay(unit, rig.plan())):
        assert rig.run(outcome.result, main) == "42"
