"""Strings, names and paths that the readers of IR text and of the compiler's reports must take as they come."""

from passopt.objectives.size import SizeObjective
from passopt.plans.plan import ModuleStage, Plan


def test_a_long_text_is_surveyed_within_the_time_limit_and_names_no_function(rig):
    prose = "You can call it. " * 20_000
    unit = rig.unit(f'const char help[] = "{prose}", mail[] = "me@f"; int f(void) {{ return 1; }}')
    assert [(each.name, each.address_taken) for each in rig.pool.survey(unit.bitcode)] == [("f", False)]


def test_a_placed_function_is_known_by_its_symbol_however_that_is_spelt(rig):
    source = r'__attribute__((section(".ram"))) int f(void) __asm__("größe\\41 x"); int f(void) { return 1; }'
    assert SizeObjective(rig.unit(source), rig.pool).frozen == {r"größe\41 x"}


def test_frames_are_read_whatever_the_path_holds(system_rig, tmp_path):
    source = tmp_path / "a:\t\n\u2028.c"
    source.write_text("void g(char *); void f(void) { char line[400]; g(line); }")
    frames = system_rig.unit(source).baseline.frames
    assert frames.keys() == {"f"} and frames["f"] >= 400


def test_a_placed_function_with_no_name_is_left_alone(rig):
    ir = """define i32 @0(i32 %x) section ".ram" { %a = add i32 %x, 1
        ret i32 %a }
        define i32 @f(i32 %x) { ret i32 %x }"""
    objective = SizeObjective(rig.unit(ir, language="ir"), rig.pool)
    staged = objective.staged(plan := Plan(stage=ModuleStage(), default="reg2mem"))
    after = rig.pool.survey(objective.finished(plan))
    assert {each.name for each in after if each.digest != staged.functions[each.name].digest} == {"f"}
