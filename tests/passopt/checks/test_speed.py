"""The check is given two objects from slightly different sources, and then a plan that trades time for bytes."""

import pytest

from passopt.checks.checker import Checker
from passopt.checks.flaw import Rules
from passopt.checks.machine.code import Code
from passopt.checks.pairs import Pair
from passopt.checks.speed import speed_flaw
from passopt.compiler.invocation import run_compiler
from passopt.driver.driver import Driver, Options
from passopt.objects.object_file import read_object
from passopt.plans.plan import parse_plan
from passopt.storage import parse_json

TARGETS = {
    "x86-64": ["--target=x86_64-linux-gnu"],
    "thumb2": ["--target=thumbv7em-none-eabi", "-mcpu=cortex-m4"],
    "aarch64": ["--target=aarch64-none-elf"],
    "riscv32": ["--target=riscv32-unknown-elf", "-march=rv32imac"],
    "wasm32": ["--target=wasm32-wasip1"],
}
PRELUDE = """#define PAD(n) __asm__ volatile(".rept %c0\\nnop\\n.endr" :: "i"(n)); port = 0;
#define LOOP(body) do { body } while (port);
extern volatile int port;
void other(void), fail(int) __attribute__((noreturn));
"""
# NEW is 0 in the baseline and 1 in the candidate.
SLOWER = {
    "leaf": "PAD(NEW ? 9 : 6)",
    "paid_for_outside": "PAD(NEW ? 0 : 200) LOOP(PAD(NEW ? 8 : 4))",
    "paid_for_by_another_loop": "LOOP(PAD(NEW ? 20 : 60)) LOOP(PAD(NEW ? 8 : 4))",
    "paid_for_by_the_outer_loop": "LOOP(PAD(NEW ? 2 : 30) LOOP(PAD(NEW ? 12 : 4)))",
    "usual_path": "LOOP(if (port) { PAD(NEW ? 50 : 60) } PAD(NEW ? 6 : 1))",
    "after_many_tests": "if (port || port || port || port || port || port) return; PAD(NEW ? 40 : 20)",
    "rolled_up": "if (NEW) LOOP(PAD(2)) else { PAD(60) }",
    "calling": "if (NEW) other(); else { PAD(60) } port = 1;",
    "not_inlined": "LOOP(if (NEW) apart(); else { PAD(3) })",
    "table": "LOOP(switch (port) { case 0: PAD(1) break; case 1: PAD(2) break; case 2: PAD(3) break;"
    " case 3: PAD(NEW ? 30 : 4) break; case 4: PAD(5) break; case 5: PAD(6) })",
}
NO_SLOWER = {
    "hoisted": "PAD(NEW ? 3 : 0) LOOP(PAD(NEW ? 4 : 7))",
    "within_the_margin": "LOOP(PAD(NEW ? 41 : 40))",
    "other_order": "LOOP(PAD(NEW ? 30 : 4)) LOOP(PAD(NEW ? 4 : 30))",
    "failing": "if (port) { PAD(NEW ? 40 : 0) fail(1); } port = 1;",
    "inlined": "if (NEW) LOOP(PAD(5)) else looping(); port = 1;",
}
CALLEES = """__attribute__((noinline)) void apart(void) { PAD(3) }
__attribute__((noinline)) void looping(void) { LOOP(PAD(5)) }
"""
# Without loop strength reduction this is smaller, and works out each address in full.
STRIDES = """void mix(int *to, const int *a, const int *b, int n, int step) {
    for (int i = 0; i < n; i++) to[i * 5] = a[i * step] + b[i * 7];
}"""


def objects(toolchain, source, *flags):
    return [
        read_object(*run_compiler(toolchain.compiler, ["-Oz", "-w", f"-DNEW={new}", *flags], source.encode(), "c"))
        for new in (0, 1)
    ]


def slower(baseline, candidate):
    programs = [Checker(each, Rules()).baseline for each in (candidate, baseline)]
    return {name for name in Code(baseline).functions if speed_flaw(Pair.of(name, *programs))}


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_no_loop_or_function_may_run_more_whatever_is_saved_elsewhere(toolchain, target):
    cases = "\n".join(f"void {name}(void) {{ {body} }}" for name, body in (SLOWER | NO_SLOWER).items())
    assert slower(*objects(toolchain, PRELUDE + CALLEES + cases, *target)) == SLOWER.keys()


def test_a_loop_on_vectors_does_not_become_a_plain_one(toolchain):
    source = """typedef int Item __attribute__((vector_size(NEW ? 4 : 16)));
        void add(Item *to, Item *end) { do *to += to[9]; while (++to != end); }"""
    assert slower(*objects(toolchain, source, *TARGETS["x86-64"])) == {"add"}


def test_the_jumps_to_outlined_code_count(system_rig):
    steps = "p[0] = 11; p[1] = 22; p[2] = 33;"
    source = "".join(f"void f{n}(volatile int *p) {{ do {{ {steps} }} while (p[{n + 3}]); }}" for n in range(6))
    flags = (*TARGETS["aarch64"], "-mllvm", "-disable-machine-licm")
    whole, outlined = (system_rig.unit(source, "-Oz", *flags, *more).baseline for more in (["-mno-outline"], []))
    assert len(slower(whole, outlined)) == 6 and not slower(outlined, whole)


@pytest.mark.parametrize(("level", "asked", "kept"), [("-Os", None, True), ("-Os", False, False), ("-Oz", True, True)])
def test_speed_is_kept_at_os_or_if_asked_but_not_in_a_replay(level, asked, kept):
    def optimised(keep_speed, plan=None):
        with Driver(Options(budget=16, jobs=1, keep_speed=keep_speed)) as driver:
            return driver.optimise_source(STRIDES.encode(), (level, *TARGETS["riscv32"]), language="c", plan=plan)

    result, smallest = optimised(asked), optimised(False)
    assert (result.bytes > smallest.bytes) == kept
    assert optimised(asked, parse_plan(parse_json(smallest.plan, ""), "")).object_code == smallest.object_code
