"""Ways to make an object smaller that break the program or grow its link. Plans force each, so no policy is needed."""

import io

import pytest
from elftools.elf.elffile import ELFFile

from passopt import stages
from passopt.objects import objection, read_object

PRINT_ANSWER = 'int printf(const char *, ...); int answer(void); int main(void) { printf("%d", answer()); }'
STORES = "".join(f"p[{index}] = p[{index + 1}] * {2 * index + 3} + x;" for index in range(10))
EVERY_ENDING = f"{stages.ENDINGS['outline']},{stages.ENDINGS['inline']}"


def triplets(attribute="", name="f"):
    """Three functions that differ only in how they end, which is what the outliner looks for."""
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
    assert rig.run(rig.build(library, rig.plan({"hook": "always"}, ending=EVERY_ENDING)), program.baseline) == "42"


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


def test_outlining_takes_effect_on_ordinary_functions(libllvm_rig):
    built = libllvm_rig.build(libllvm_rig.unit(triplets()), libllvm_rig.plan(outlining=True))
    assert any(name.startswith("outlined_ir_func") for name in built.functions)


def test_plain_functions_share_no_code_with_one_for_a_newer_cpu(libllvm_rig):
    source = triplets().replace("void f0", '__attribute__((target("avx2"))) void f0')
    unit = libllvm_rig.unit(source.replace("int *p", "float *p"), "--target=x86_64-linux-gnu", "-ffp-contract=off")
    built = libllvm_rig.build(unit, libllvm_rig.plan(outlining=True))
    text = ELFFile(io.BytesIO(built.content)).get_section_by_name(".text").data()

    def uses_avx(name):
        return b"\xc5\xfa\x10" in text[built.defined[name].address[1] :][: built.functions[name]]  # vmovss

    assert "outlined_ir_func_0" in built.functions
    assert list(filter(uses_avx, built.functions)) == ["f0"]


def test_a_function_that_asks_for_its_frame_gets_its_own(libllvm_rig):
    rig = libllvm_rig
    note = "static inline __attribute__((always_inline)) void note(void) { top = __builtin_frame_address(0); }"
    source = triplets().replace(STORES, f"{STORES} note(); {STORES}")
    unit = rig.unit(
        f"extern void *volatile top; {note} {source}", "-fno-optimize-sibling-calls", "-fno-omit-frame-pointer"
    )
    check = """void *volatile top; void f1(int *, int); int p[64];
        int answer(void) { f1(p, 1); return *(void **)top == __builtin_frame_address(0); }"""
    built = rig.build(unit, rig.plan(outlining=True, ending=EVERY_ENDING))
    assert rig.run(built, rig.unit(check + PRINT_ANSWER, "-fno-omit-frame-pointer").baseline) == "1"


def test_an_exception_passes_through_code_shared_with_a_function_that_throws_none(libllvm_rig):
    rig, flag = libllvm_rig, "-fno-asynchronous-unwind-tables"
    callees = """volatile int v; [[gnu::noinline]] static void quiet() { v = 1; }
        [[gnu::noinline]] static void loud() { if (!v) throw 42; }"""
    source = (
        triplets().replace(STORES, f"{STORES} CALL(); {STORES}").replace("CALL", "quiet", 1).replace("CALL", "loud")
    )
    built = rig.build(rig.unit(callees + source, flag, language="c++"), rig.plan(outlining=True))
    catcher = """void f1(volatile int *, int); int p[64];
        extern "C" int answer() { try { f1(p, 1); } catch (int thrown) { return thrown; } return 0; }"""
    others = rig.unit(catcher, language="c++").baseline, rig.unit(PRINT_ANSWER).baseline
    assert "outlined_ir_func_0" in built.functions
    assert rig.run(built, *others, flags=["-lstdc++"]) == "42"


@pytest.mark.parametrize("outlining", [True, False], ids=["in the stage", "in the ending"])
def test_no_code_leaves_the_section_that_the_programmer_gave_it(libllvm_rig, outlining):
    unit = libllvm_rig.unit(triplets('__attribute__((section(".ramfunc")))'))
    built = libllvm_rig.build(unit, libllvm_rig.plan(outlining=outlining, ending=EVERY_ENDING))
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
    built = libllvm_rig.build(unit, libllvm_rig.plan(outlining=True, ending=EVERY_ENDING))
    assert built.functions.keys() == {"a", "b", "c"}
    assert min(built.functions.values()) > 16


def test_equal_functions_keep_distinct_addresses(libllvm_rig):
    rig = libllvm_rig
    twins = "".join(
        f"{kind} void {name}(volatile int *p, int x) {{ {STORES} }}"
        for kind, name in zip(("", "", "static", "static"), "abcd", strict=True)
    )
    unit = rig.unit(f"{twins} void *volatile all[] = {{a, b, c, d}};")
    merged = rig.build(unit, rig.plan(ending=stages.ENDINGS["merge"]))
    count = """extern void *all[];
        int answer(void) { int n = 0; for (int i = 0; i < 16; i++) n += all[i / 4] == all[i % 4]; return n; }"""
    assert merged.size < unit.baseline.size
    assert rig.run(merged, rig.unit(count + PRINT_ANSWER).baseline) == "4"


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


def test_nothing_is_outlined_from_functions_of_which_the_linker_keeps_one_copy(libllvm_rig):
    unit = libllvm_rig.unit(triplets("inline") + "void (*all[])(volatile int *, int) = {f0, f1, f2};", language="c++")
    built = libllvm_rig.build(unit, libllvm_rig.plan(outlining=True, ending=EVERY_ENDING))
    assert built.functions.keys() == unit.baseline.functions.keys()


def test_gc_sections_still_drops_the_unused_callers_of_outlined_code(libllvm_rig):
    rig = libllvm_rig
    unit = rig.unit(triplets(), "-ffunction-sections", "-fno-asynchronous-unwind-tables")
    main = rig.unit("void f0(int *, int); int p[64]; int main(void) { f0(p, 1); }").baseline
    result = rig.replay(unit, rig.plan(outlining=True)).result
    before, after = (
        read_object(rig.link(each, main, flags=["-Wl,--gc-sections"]).read_bytes()) for each in (unit.baseline, result)
    )
    assert not {"f1", "f2"} & after.functions.keys()
    assert after.size <= before.size + 32  # a call and its padding, where the outlined code is used just once


def test_a_forced_inline_may_not_grow_a_stack_frame_past_the_limit(libllvm_rig):
    rig = libllvm_rig
    unit = rig.unit(
        "void fill(char *); int more(int);"
        "static void log_line(int a) { char line[2048]; line[0] = a; fill(line); fill(line + 1); fill(line + 2); }"
        "int f(int x) { log_line(x); return more(x) + 1; } int g(int x) { log_line(x + 1); return more(x) + 2; }"
    )
    plan = rig.plan({"log_line": "always"})
    built = rig.build(unit, plan)
    assert unit.baseline.frames["f"] < 64 < 2048 <= built.frames["f"]
    outcome = rig.replay(unit, plan)
    assert "stack frame" in outcome.fallback
    assert outcome.result.content == unit.baseline.content
    assert objection(built, unit.baseline, frame_growth=4096) is None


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


def test_a_candidate_may_not_need_a_symbol_that_the_baseline_does_not(system_rig):
    plain, needy = (system_rig.unit(f"void g(void); void f(void) {{ {call} }}").baseline for call in ("", "g();"))
    assert "symbol g" in objection(needy, plain)
    assert objection(plain, needy) is None


@pytest.mark.parametrize("change", ["static", "__attribute__((weak))", '__attribute__((visibility("hidden")))'])
def test_a_candidate_may_not_change_an_exported_symbol(system_rig, change):
    before, after = (system_rig.unit(f"{word} void f(void) {{}}").baseline for word in ("", change))
    assert "exported symbol f" in objection(after, before)
