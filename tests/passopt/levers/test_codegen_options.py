"""The code generator's options: LLVM ends the process on one that it does not know, and never forgets one."""

import pytest
from msgspec.structs import replace

from passopt.compiler.toolchain import taken_by
from passopt.engines.pool import EnginePool
from passopt.errors import InputError
from passopt.levers import codegen_options
from passopt.objectives.size import SizeObjective

TARGETS = ("x86_64-linux-gnu", "aarch64-none-elf", "thumbv7m-none-eabi", "riscv32-none-elf")
SWITCH = "void g(int); void f(int x) { switch (x) { CASES } }".replace(
    "CASES", "".join(f"case {n}: g(x * x + {n * n}); g({7 * n});" for n in range(6))
)
NO_SMALL_TABLES = ("-min-jump-table-entries=8",)


def slice_of(rig, unit):
    objective = SizeObjective(unit, rig.pool)
    return objective.tasks(objective.first_plan().with_early(backend=()))[0].slice


@pytest.mark.parametrize("target", TARGETS)
def test_the_compiler_and_its_engine_take_every_option(rig, target):
    unit = rig.unit(SWITCH, f"--target={target}")
    architecture = unit.baseline.architecture
    options = (*codegen_options.options_for(architecture), *codegen_options.first_options(architecture, secrets=False))
    options = tuple(dict.fromkeys(options))
    assert set() < set(codegen_options.first_options(architecture)) <= set(codegen_options.options_for(architecture))
    unknown = {"-apply-ext-tsp-for-size"} if rig.compiler.major == 19 else set()
    assert set(options).difference(taken_by(rig.compiler, options)) == unknown
    assert unit.emit(unit.optimised_bitcode, options).functions["f"] > 0
    assert rig.pool.attempt(replace(slice_of(rig, unit), backend=options), ()).code > 0


def test_an_option_reaches_the_final_object(rig):
    unit = rig.unit(SWITCH, f"--target={TARGETS[0]}")
    plain, changed = (unit.emit(unit.optimised_bitcode, options).content for options in ((), NO_SMALL_TABLES))
    assert b".rodata" in plain and b".rodata" not in changed


def test_a_result_does_not_depend_on_the_options_that_were_served_before(rig):
    plain = slice_of(rig, rig.unit(SWITCH, f"--target={TARGETS[0]}"))
    changed = replace(plain, backend=NO_SMALL_TABLES)
    with EnginePool(rig.pool.library, jobs=1) as fresh:
        first, second, again = (fresh.attempt(piece, ()) for piece in (changed, plain, changed))
    assert first.size != second.size
    assert [second, first, again] == [rig.pool.attempt(piece, ()) for piece in (plain, changed, changed)]


@pytest.mark.parametrize("option", ["-enable-unsafe-fp-math", "-tail-merge-size=3", "-disable-lsr -O0", ""])
@pytest.mark.parametrize("unchecked", [False, True])
def test_a_plan_with_an_option_outside_the_list_is_refused(system_rig, option, unchecked):
    plan = system_rig.plan()
    SizeObjective.check(replace(plan, stage=replace(plan.stage, backend=NO_SMALL_TABLES)), unchecked)
    with pytest.raises(InputError, match="back-end option"):
        SizeObjective.check(replace(plan, stage=replace(plan.stage, backend=(option,))), unchecked)


def test_an_untested_target_gets_no_option():
    assert codegen_options.first_options("EM_MIPS") == ()


def test_an_option_that_an_llvm_lacks_is_left_out_and_the_others_apply(rig):
    unit, options = rig.unit(SWITCH, f"--target={TARGETS[0]}"), ("-an-option-of-another-llvm", *NO_SMALL_TABLES)
    objects = [unit.emit(unit.optimised_bitcode, each).content for each in (options, NO_SMALL_TABLES)]
    tries = [rig.pool.attempt(replace(slice_of(rig, unit), backend=each), ()) for each in (options, NO_SMALL_TABLES)]
    assert objects[0] == objects[1] and tries[0] == tries[1]
