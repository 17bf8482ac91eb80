"""Functions are written in assembly here, so each test says just which instructions are read."""

import pytest

from passopt.checks.checker import Checker
from passopt.checks.flaw import Rules
from passopt.checks.machine.code import INDIRECT, Code, Unreadable
from passopt.checks.machine.dataflow import Dataflow
from passopt.checks.machine.operations import Trap
from passopt.checks.machine.sources import ARGUMENTS, REGISTER_ARGUMENTS, Origins, bits, position_of
from passopt.checks.pairs import Program
from passopt.compiler.invocation import run_compiler
from passopt.objects.object_file import read_object

TARGETS = {
    "x86-64": ("--target=x86_64-linux-gnu -masm=intel", "jne 9f; 9: ret"),
    "i386": ("--target=i686-linux-gnu -masm=intel", "jne 9f; 9: ret"),
    "thumb": ("--target=thumbv7em-none-eabihf -mcpu=cortex-m7", "bne 9f; nop; 9: bx lr"),
    "arm": ("--target=armv7a-linux-gnueabihf -marm -mfpu=neon", "bne 9f; 9: bx lr"),
    "aarch64": ("--target=aarch64-linux-gnu -march=armv9-a", "b.ne 9f; 9: ret"),
    "riscv": ("--target=riscv32-unknown-elf -march=rv32imac_zcmp_zicond", "bnez t1, 9f; 9: ret"),
}
STACKED = REGISTER_ARGUMENTS
# The instructions before a branch, and the arguments that it then depends on.
FLOWS = [
    ("x86-64", "mov rdx, rdi; mov rax, rsi; div rcx; test eax, eax", {0, 1, 3}),
    ("x86-64", "mov eax, edi; mov ah, cl; test eax, eax", {0, 3}),
    ("x86-64", "cmp edi, esi; sbb edx, edx; test edx, edx", {0, 1}),
    ("x86-64", "xor esi, esi; test edi, edi; cmove esi, edx; test esi, esi", {0, 2}),
    ("x86-64", "mov eax, edi; lock cmpxchg [rip + g], esi", {0}),
    ("x86-64", "mov [rsp - 8], edi; mov [rsp - 7], sil; cmp dword ptr [rsp - 8], 0", {0, 1}),
    ("x86-64", "mov [rsp - 8], rdx; cmp byte ptr [rsp - 3], 0", {2}),
    ("x86-64", "mov rbx, rsi; call g; test ebx, ebx", {1}),
    ("i386", "call 1f; 1: pop ebx; cmp dword ptr [esp + 8], 0", {STACKED + 1}),
    ("i386", "fld dword ptr [esp + 4]; fldz; fucompp; fnstsw ax; cmp ecx, 0; sahf", {STACKED}),
    ("thumb", "cmp r1, #0; it eq; moveq r0, r2; cmp r0, #1", {0, 1, 2}),
    ("thumb", "cmp r1, #0; ite eq; moveq r0, r2; movne r0, r3; cmp r0, #1", {1, 2, 3}),
    ("thumb", "cmp r1, #0; itt ne; movne r3, #4; addne r0, r3; cmp r0, #1", {0, 1}),
    ("thumb", "cmp r1, #0; itte eq; moveq r0, #1; cmpeq r2, #0; movne r0, r3; cmp r0, #1", {1, 2, 3, 0}),
    ("thumb", "push {r2, r3}; cmp r0, r0; it eq; addeq sp, #8; ldr r0, [sp]; cmp r0, #0", {2}),
    ("thumb", "umull r0, r1, r2, r3; cmp r1, #0", {2, 3}),
    ("thumb", "lsrs r1, r1, #1; rrx r0, r0; cmp r0, #0", {0, 1}),
    ("thumb", "push {r1, r2}; ldr r0, [sp, #4]; add sp, #8; cmp r0, #0", {2}),
    ("thumb", "vmov s2, r3; vcmp.f32 s2, #0; vmrs APSR_nzcv, fpscr", {3}),
    ("arm", "vmov d16, r1, r2; vorr.i32 d16, #1; vmov r0, r3, d16; cmp r0, #0", {1, 2}),
    ("arm", "ldr r0, [sp, #8]; teq r0, r1, lsl r2", {1, 2, STACKED + 2}),
    ("aarch64", "cmp x0, #1; ccmp x3, #2, #0, eq", {0, 3}),
    ("aarch64", "stp x1, x2, [sp, #-16]!; ldp x4, x5, [sp], #16; cmp x5, #0", {2}),
    ("aarch64", "incb x2; rdvl x1, #1; cmp x1, x2", {2}),
    ("riscv", "czero.eqz t1, a1, a2", {1, 2}),
    ("riscv", "call t0, __riscv_save_4; lw t1, 36(sp)", {STACKED + 1}),
    ("riscv", "cm.push {ra, s0-s1}, -16; cm.mvsa01 s0, s1; call g; mv t1, s1", {1}),
]


@pytest.fixture
def assemble(toolchain):
    """Gives an object in which `f` has these instructions."""

    def build(target, text):
        lines = "\\n".join([".globl f", ".type f, %function", "f:", *text.split("; "), ".size f, . - f"])
        flags = ["-Oz", *TARGETS[target][0].split()]
        return read_object(*run_compiler(toolchain.compiler, flags, f'__asm__("{lines}");'.encode(), "c"))

    return build


def behaviour(built, analysis=Dataflow):
    code = Code(built)
    return analysis(code.function("f"), code.instruction_set, Origins(), lambda _: None).behaviour()


@pytest.mark.parametrize(("target", "text", "expected"), FLOWS)
def test_a_condition_is_traced_to_the_arguments_that_it_depends_on(assemble, target, text, expected):
    [sources] = behaviour(assemble(target, f"{text}; {TARGETS[target][1]}")).branches
    assert {position_of(each) for each in bits(sources & ARGUMENTS)} == expected


@pytest.mark.parametrize(
    ("target", "text"),
    [
        ("x86-64", "call first; call rax; jmp last"),
        ("x86-64", "call [rip + first@GOTPCREL]; call [rip + hook]; jmp last@PLT"),
        ("i386", "call first; call eax; jne last; ret"),
        ("thumb", "bl first; blx r3; b.w last"),
        ("arm", "blne first; blx r3; b last"),
        ("aarch64", "bl first; blr x3; b last"),
        ("riscv", "call first; jalr a3; tail last"),
    ],
)
def test_calls_and_tail_calls_get_the_names_of_their_relocations(assemble, target, text):
    function = Code(assemble(target, text)).function("f")
    assert (function.calls, function.jumps) == ({"first": 1, INDIRECT: 1}, {"last": 1})


def test_nothing_follows_a_call_that_never_returns(assemble):
    built = assemble("x86-64", "test edi, edi; je 1f; call give_up; 1: ret")
    read = (Code(built, frozenset(names)).function("f") for names in ([], ["give_up"]))
    assert [Trap in map(type, each.operations) for each in read] == [False, True]


@pytest.mark.parametrize(("branch", "entry"), [("tbb [pc, r0]", ".byte"), ("tbh [pc, r0, lsl #1]", ".short")])
def test_a_thumb_table_leads_to_its_own_cases_only(assemble, branch, entry):
    def switch(register):
        table = f"mov r12, {register}; {branch}; 1: {entry} (2f - 1b) / 2, (3f - 1b) / 2"
        return f"{table}; 2: bx lr; 3: cmp r12, #0; bne 2b; bx lr"

    found = behaviour(assemble("thumb", f"cmp r3, #0; beq 8f; {switch('r1')}; 8: {switch('r2')}")).branches
    assert sorted([position_of(each) for each in bits(sources)] for sources in found.elements()) == [
        [0], [0], [1], [2], [3]
    ]  # fmt: skip


def test_a_literal_pool_is_not_read_as_code(assemble):
    assert not behaviour(assemble("thumb", "ldr r1, 1f; cmp r0, r1; bx lr; .p2align 2; 1: .word 0xd0fed0fe")).branches


def test_code_that_cannot_be_read_must_stay_as_it_is(assemble):
    baseline, candidate = (assemble("x86-64", f"mov eax, {number}; .byte 0x06; ret") for number in (1, 2))
    checker = Checker(baseline, Rules())
    assert checker.flaws(baseline, linked=False) == []
    assert [each.reason for each in checker.flaws(candidate, linked=False)] == ["f has code that passopt cannot read"]


def test_a_wipe_counts_among_more_clearing_stores_than_are_followed(assemble):
    others = "; ".join(f"mov byte ptr [rbx + {2 * index}], 0" for index in range(300))
    text = f"mov rbx, rdi; sub rsp, 24; mov rdi, rsp; call g; mov qword ptr [rsp + 8], 0; {others}; add rsp, 24; ret"
    assert behaviour(assemble("x86-64", text)).wiped == 8


def test_each_case_of_a_large_switch_in_a_loop_is_visited_only_a_few_times(assemble):
    cases = (f"add ebx, [rsi + {4 * index}]; je done; jmp next" for index in range(500))
    built = assemble("x86-64", "; ".join(["next: mov eax, [rdi]; inc rdi; jmp [8 * rax + table]", *cases, "done: ret"]))
    steps = []

    class Counting(Dataflow):
        def _step(self, each, index):
            steps.append(index)
            return super()._step(each, index)

    assert behaviour(built, Counting).branches.total() == 501
    assert len(steps) < 5 * len(set(steps))


def _calling(toolchain, callees):
    source = "".join(f"void {name}(void);" for name in ("out", *callees))
    source += "".join(f"void {name}(void) {{ {'(); '.join(each)}(); }}" for name, each in callees.items())
    code = Code(read_object(*run_compiler(toolchain.compiler, ["-O0"], source.encode(), "c")))
    return Program(code.symbols, lambda _: code, Origins())


def test_callees_that_many_paths_reach_are_each_read_once(toolchain):
    ladder = {f"{side}{rung}": (f"a{rung + 1}", f"b{rung + 1}") for rung in range(40) for side in "ab"}
    ladder |= {"a40": ("out",), "b40": ("out",)}
    assert _calling(toolchain, ladder).calls("a0", frozenset(ladder)).calls == {"out": 2**40}


def test_too_many_paths_among_callees_that_call_each_other_are_refused(toolchain):
    names = [f"f{number}" for number in range(24)]
    with pytest.raises(Unreadable):
        _calling(toolchain, dict.fromkeys(names, names)).calls("f0", frozenset(names))
