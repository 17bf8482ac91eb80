"""A frame pointer goes only to functions that have the register to spare, and changes nothing that they do."""

import pytest
from msgspec.structs import replace

from passopt.checks.machine.code import Code
from passopt.levers.frame_pointers import may_keep_one, with_usual_frame_pointers
from passopt.levers.late_pipeline import LATE_PIPELINES
from passopt.objectives.size import SizeObjective
from passopt.search.options import SearchOptions

X86 = "--target=x86_64-linux-gnu"
PROLOGUE = bytes.fromhex("554889e5")  # push %rbp; mov %rsp, %rbp
PUSHES = "{} long {}(long a, long b, long c, long d) {{ {} put(a); put(b); put(c); put(d); return a ^ b ^ c ^ d; }}"
PLAIN = "void put(long);" + PUSHES.format("", "first", "") + PUSHES.format("", "second", "")


def framed(built):
    code = Code(built)
    return {name for name in built.functions if code.content(name)[0].startswith(PROLOGUE)}


@pytest.mark.parametrize("version", ["oldest", "system", "newest"])
def test_a_frame_pointer_goes_to_the_function_named_and_shortens_its_unwind_entry(request, version):
    rig = request.getfixturevalue(f"{version}_rig")
    unit = rig.unit(PLAIN, X86)
    without, built = (rig.build(unit, rig.plan(frame_pointers=names)) for names in ((), ("first", "gone")))
    assert (framed(without), framed(built)) == (set(), {"first"})
    assert built.size < without.size


def test_a_function_that_needs_the_register_or_is_to_be_left_alone_gets_none(system_rig):
    others = {
        "assembly": ("", '__asm__ volatile("xor %%ebp, %%ebp" ::: "rbp");'),
        "calls_assembly": ("", "assembly(a, b, c, d);"),
        "placed": ('__attribute__((section(".ram")))', ""),
        "unoptimised": ("__attribute__((optnone, noinline))", ""),
        "excluded": ("", ""),
    }
    source = PLAIN + "".join(PUSHES.format(before, name, body) for name, (before, body) in others.items())
    objective = SizeObjective(system_rig.unit(source, X86), system_rig.pool, SearchOptions(excluded="excluded".__eq__))
    plan = replace(objective.first_plan(), frame_pointers=("first", *others))
    assert framed(objective.build(plan)) == {"first"}


def test_assembly_that_is_called_through_a_pointer_is_not_inlined_beside_a_frame_pointer(system_rig):
    source = """void put(long); void wipe(void) { __asm__ volatile("xor %%ebp, %%ebp" ::: "rbp"); }
        void f(long a) {
            void (*table[])(void) = {wipe, wipe}, (*call)(void) = 0;
            for (int i = 0; i < 1; i++) call = table[i];
            put(a); call(); put(a);
        }"""
    objective = SizeObjective(system_rig.unit(source, X86), system_rig.pool)
    plan = replace(objective.first_plan(), default=system_rig.plan().default, ending=LATE_PIPELINES["inline"])
    without, built = (objective.build(replace(plan, frame_pointers=names)) for names in ((), ("f",)))
    assert framed(built) == {"f"}
    assert ["wipe" in Code(each).function("f").callees for each in (without, built)] == [False, True]


def test_a_calling_convention_that_passes_an_argument_in_the_register_gets_none(system_rig):
    ir = """target triple = "x86_64-pc-linux-gnu"
        declare void @put(i64)
        declare ghccc void @next(i64, i64)
        define ghccc void @haskell(i64 %base, i64 %stack) { call void @put(i64 %stack)  ret void }
        define void @enters(i64 %a) { call ghccc void @next(i64 %a, i64 %a)  ret void }
        define void @plain(i64 %a) { call void @put(i64 %a)  ret void }"""
    objective = SizeObjective(system_rig.unit(ir, language="ir"), system_rig.pool)
    assert may_keep_one(objective, objective.source) == ["plain"]


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ((X86,), ("first", "second")),
        ((X86, "-fno-omit-frame-pointer"), ()),
        ((X86, "-fno-asynchronous-unwind-tables"), ()),
        (("--target=i686-linux-gnu", "-mregparm=3"), ()),
        (("--target=aarch64-linux-gnu", "-fomit-frame-pointer"), ()),
    ],
)
def test_a_search_starts_with_frame_pointers_only_where_they_can_save_bytes(system_rig, flags, names):
    objective = SizeObjective(system_rig.unit(PLAIN, *flags), system_rig.pool)
    assert with_usual_frame_pointers(system_rig.plan(), objective).frame_pointers == names


def test_an_exception_unwinds_through_a_frame_pointer_and_restores_the_callers_registers(system_rig):
    rig = system_rig
    if (unit := rig.unit(f'extern "C" {{ {PLAIN} }}', language="c++")).baseline.architecture != "EM_X86_64":
        pytest.skip("needs an x86-64 machine")
    main = """extern "C" { int printf(const char *, ...); long first(long, long, long, long);
        void put(long n) { if (n == 3) throw 7; } }
        volatile long v = 1;
        int main() {
            long a = v, b = 2 * v, c = 3 * v, d = 4 * v, e = 5 * v, f = 6 * v;
            try { first(9, 8, 3, 6); } catch (int n) { printf("%d %ld%ld%ld%ld%ld%ld", n, a, b, c, d, e, f); }
        }"""
    built = rig.build(unit, rig.plan(frame_pointers=("first",)))
    assert framed(built) == {"first"}
    assert rig.run(built, rig.unit(main, language="c++").baseline, flags=["-lstdc++"]) == "7 123456"
