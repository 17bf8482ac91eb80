import platform

import pytest

from passopt.compiler.invocation import run_compiler
from passopt.objects.object_file import read_object
from passopt.tuning.block_assembly import add_counters
from passopt.tuning.block_counts import BlockCountProfiler, block_cycles
from passopt.tuning.program import FunctionId, Part, linked, plain_part, plain_program
from passopt.tuning.running import Runner
from passopt.tuning.workload import Workload

x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="block counts are for x86-64")

# The sign of its argument, plus 10. Flags, %rax and both ends of the red zone all live across its blocks.
DELICATE = """\t.text
\t.globl\tsign
\t.type\tsign,@function
sign:
\tmovq\t$4, -8(%rsp)
\tmovq\t$5, -128(%rsp)
\tmovl\t$1, %eax
\tcmpl\t$0, %edi
\tje\t.LBB0_2
\tjl\t.LBB0_1
\tleal\t1(%rax), %eax
\tjmp\t.LBB0_2
.LBB0_1:
\tleal\t-1(%rax), %eax
.LBB0_2:
\taddq\t-8(%rsp), %rax
\taddq\t-128(%rsp), %rax
\tretq
.Lfunc_end0:
\t.size\tsign, .Lfunc_end0-sign
\t.section\t".note.GNU-stack","",@progbits
"""
AWKWARD = """
#include <stdio.h>
thread_local int calls;
__attribute__((noinline)) int café(int x) {
    calls++;
    if (x % 3 == 0) throw x;
    __asm__ volatile("test %0, %0; jz 1f; neg %0; 1:" : "+r"(x));
    return x;
}
int main() {
    static void *const places[] = {&&even, &&odd};
    volatile int sum = 0;
    for (int x = 0; x < 50; x++) {
        try { sum = sum + café(x); } catch (int thrown) { sum = sum + 2 * thrown; }
        goto *places[sum & 1];
    even: sum = sum + 7;
    odd: sum = sum * 3 % 1000;
    }
    printf("%d %d\\n", sum, calls);
}
"""
# The top bit of this generator is random, and its lowest bit alternates. Each is set half of the time.
BRANCHES = """
volatile int sink;
#define DEFINE(name, bit) __attribute__((noinline)) void name(unsigned x) { \\
    for (int turn = 0; turn < 100000; turn++) if ((x = x * 1664525 + 1013904223) >> bit & 1) sink = turn; }
DEFINE(at_random, 31)
DEFINE(by_turns, 0)
int main(int count, char **words) { at_random(count); by_turns(count); }
"""


def cycles(body, counts):
    counted = add_counters("\t.type\tf,@function\nf:\n" + body + ".Lfunc_end0:\n")
    counts = [*counts, *[0] * (counted.counters - len(counts))]
    return sum(cost for _, cost in block_cycles(counted.blocks, counts, {"f", "ours"}))


@x86_only
def test_counters_leave_flags_registers_and_the_red_zone_alone(toolchain, tmp_path):
    compiler, source = toolchain.compiler, tmp_path / "main.c"
    source.write_text("int sign(int); int main(void) { return sign(-5) != 9 || sign(0) != 10 || sign(5) != 11; }")
    workload = Workload(name="sign", sources=(source,), run=("{exe}",))
    by_hand = Part(read_object(run_compiler(compiler, (), DELICATE.encode(), "assembler")[0]), DELICATE.encode)
    with linked(workload, compiler, [plain_part(workload, compiler, source), by_hand]) as program:
        profile = BlockCountProfiler(compiler).profile(program, Runner(workload, program.executable))
    assert profile[FunctionId(1, "sign")] > 0


@x86_only
def test_exceptions_thread_locals_computed_gotos_and_inline_assembly_survive_counting(toolchain, tmp_path):
    (tmp_path / "awkward.cpp").write_text(AWKWARD)
    workload = Workload(name="awkward", sources=(tmp_path / "awkward.cpp",), flags=("-fPIC",), run=("{exe}",))
    with plain_program(workload, toolchain.compiler) as program:
        profile = BlockCountProfiler(toolchain.compiler).profile(program, Runner(workload, program.executable))
    assert {function.name for function in profile} == {"main", "_Z5caféi"}


def test_a_loop_waits_for_what_one_turn_hands_to_the_next():
    def loop(second):
        return f".LBB0_1:\n\taddsd\t(%rdi), %xmm0\n\taddsd\t8(%rdi), {second}\n\taddq\t$16, %rdi\n\tjne\t.LBB0_1\n"

    assert cycles(loop("%xmm0"), [1000]) > 1.5 * cycles(loop("%xmm1"), [1000])


@x86_only
def test_a_random_branch_costs_more_than_one_with_a_pattern(toolchain, tmp_path):
    (tmp_path / "branches.c").write_text(BRANCHES)
    workload = Workload(name="branches", sources=(tmp_path / "branches.c",), run=("{exe}",))
    with plain_program(workload, toolchain.compiler) as program:
        profile = BlockCountProfiler(toolchain.compiler).profile(program, Runner(workload, program.executable))
    assert profile[FunctionId(0, "at_random")] > 1.5 * profile[FunctionId(0, "by_turns")]


def test_work_moved_into_a_library_is_still_paid_for():
    assert cycles("\tcallq\tsin@PLT\n", [1]) > 5 * cycles("\tcallq\tours@PLT\n", [1])
    assert cycles("\tjmp\tmemset@PLT\n", [1, 64_000]) > 1000
    assert cycles("\tcallq\tstrlen@PLT\n", [1, 64_000]) > 1000
