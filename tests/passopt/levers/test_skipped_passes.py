"""One function can do without a pass of the code generator, so a special one costs the others nothing."""

from pathlib import Path

import pytest

from passopt.checks.machine.code import Code
from passopt.compiler.skipping import Skipper
from passopt.errors import CompileFailure, InputError
from passopt.levers.skipped_passes import SKIPPABLE
from passopt.objectives.size import SizeObjective
from passopt.plans.plan import ModuleStage, Plan

LOGGER = Path(__file__).parents[3] / "examples/logger.c"
TARGETS = ("x86_64-linux-gnu", "aarch64-none-elf", "thumbv6m-none-eabi", "thumbv7em-none-eabi", "riscv32-none-elf")
LOOP = """void put(long); {} long {}(const short *v, int n, long m) {{
    long s = 0;
    for (int i = 0; i < n; i++) for (int j = 3; j < m; j++) put(s += v[5 * i + j] * 0x12345 ^ m); return s; }}"""
ODD_NAME = '__attribute__((noinline)) long odd(const short *, int, long) __asm__("f) on loop é");'


def code_of(built, name):
    return Code(built).content(name)[0]


@pytest.mark.parametrize("target", TARGETS)
def test_a_skip_gives_one_function_the_options_code_and_leaves_the_others_alone(system_rig, target):
    source = LOOP.format("", "first") + LOOP.format("", "second") + LOOP.format("", "third")
    unit = system_rig.unit(source, f"--target={target}", "-ffunction-sections", "-mno-outline")
    options = ("-disable-lsr", "-disable-machine-licm", "-disable-machine-sink")
    everywhere = system_rig.build(unit, Plan(stage=ModuleStage(backend=options)))
    assert code_of(everywhere, "second") != code_of(unit.baseline, "second")
    only = system_rig.build(unit, Plan(stage=ModuleStage(), skips={"second": options}))
    all_but = system_rig.build(unit, Plan(stage=ModuleStage(backend=options), skips={"second": ()}))
    for name in ("first", "second", "third"):
        assert code_of(only, name) == code_of(everywhere if name == "second" else unit.baseline, name)
        assert code_of(all_but, name) == code_of(unit.baseline if name == "second" else everywhere, name)


def test_a_name_that_looks_like_the_log_stays_a_name(system_rig):
    unit = system_rig.unit(ODD_NAME + LOOP.format("", "odd") + LOOP.format("", "plain"), "-ffunction-sections")
    built = system_rig.build(unit, Plan(stage=ModuleStage(), skips={"f) on loop é": ("-disable-lsr",)}))
    assert code_of(built, "plain") == code_of(unit.baseline, "plain")
    assert code_of(built, "f) on loop é") != code_of(unit.baseline, "f) on loop é")


@pytest.mark.parametrize("rig_name", ["system_rig", "newest_rig"])
def test_the_code_generator_knows_each_pass_by_its_name(request, rig_name):
    unit = request.getfixturevalue(rig_name).unit(LOOP.format("", "f"), "--target=x86_64-linux-gnu")
    log = unit.generate(unit.optimised_bitcode, (), ("-opt-bisect-limit=-1",))[1].decode()
    assert [name for name in SKIPPABLE.values() if f") {name} on " not in log] == []


def test_a_compiler_that_ignores_the_skips_gives_no_object(system_rig):
    unit = system_rig.unit(LOOP.format("", "f"))
    with pytest.raises(CompileFailure, match="does not leave out"):
        Skipper().run(
            {"f": ["machine-cse"]}, lambda _: unit.generate(unit.optimised_bitcode, (), ("-opt-bisect-limit=-1",))
        )


def test_a_skip_from_outside_the_list_is_refused():
    with pytest.raises(InputError, match="enable-ipra"):
        SizeObjective.check(Plan(stage=ModuleStage(), skips={"f": ("-enable-ipra",)}), unchecked=True)


@pytest.mark.parametrize(
    ("target", "attribute"),
    [("thumbv7em-none-eabi", '__attribute__((section(".ram")))'), ("x86_64-linux-gnu", "")],
    ids=["placed", "excluded"],
)
def test_a_special_function_keeps_its_code_and_costs_the_others_little(system_rig, target, attribute):
    flags = (f"--target={target}", "-ffunction-sections", "-isystem/usr/include/newlib", f"-I{LOGGER.parent}")
    plain = system_rig.search(system_rig.unit(LOGGER.read_text(), *flags), budget=2)
    unit = system_rig.unit(LOGGER.read_text() + LOOP.format(attribute, "special"), *flags)
    outcome = system_rig.search(unit, budget=2, excluded=None if attribute else "special".__eq__)
    assert code_of(outcome.result, "special") == code_of(unit.baseline, "special")
    assert unit.baseline.size - outcome.result.size >= 0.7 * (plain.baseline.size - plain.result.size) > 0


@pytest.mark.parametrize("attribute", ['__attribute__((section(".ram")))', ""], ids=["placed", "excluded"])
def test_a_plan_from_before_a_function_became_special_does_not_change_it(rig, attribute):
    unit = rig.unit(LOOP.format(attribute, "special") + LOOP.format("", "other"), "-ffunction-sections")
    options = ("-disable-lsr", "-disable-machine-licm", "-disable-phi-elim-edge-splitting")
    plan = (
        rig.plan().with_early(backend=options)
        if rig.pool.info.runs_modules
        else Plan(stage=ModuleStage(backend=options))
    )
    outcome = rig.replay(unit, plan, excluded=None if attribute else "special".__eq__)
    assert code_of(outcome.result, "special") == code_of(unit.baseline, "special")
