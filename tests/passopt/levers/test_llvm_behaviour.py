"""What LLVM, llvmlite and zig really do, and the core must allow for."""

import io
import shutil
import subprocess
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile
from msgspec.structs import replace

from passopt import catalogue
from passopt.catalogue import PREPARE
from passopt.engines.interface import Transform
from passopt.errors import InputError
from passopt.levers.early_pipeline import EARLY_PIPELINES
from passopt.levers.late_pipeline import LATE_PIPELINES
from passopt.objectives.size import SizeObjective
from passopt.plans.plan import ModuleStage, Plan

EXAMPLES = Path(__file__).parents[3] / "examples"
LOOP = "int f(int *p, int n, int k) { int s = 0; for (int i = 0; i < n; i++) s += p[i] * (k + 3); return s; }"
PRINTF = "int printf(const char *, ...);"


def some_plan(rig):
    return rig.plan() if rig.pool.info.runs_modules else Plan(stage=ModuleStage(), default="simplifycfg,sink")


def sections(compiled):
    return {section.name: section for section in ELFFile(io.BytesIO(compiled.content)).iter_sections()}


def test_every_pass_that_an_engine_lists_runs_on_it(rig):
    objective = SizeObjective(rig.unit(LOOP), rig.pool)
    (task,) = objective.tasks(objective.first_plan())
    assert len(rig.pool.info.passes) >= (45 if rig.pool.info.runs_modules else 19)
    assert rig.pool.info.passes.isdisjoint(catalogue.WITHDRAWN)
    for name in sorted(rig.pool.info.passes):
        assert rig.pool.attempt(task.slice, [name]).code > 0, name


def test_opt_accepts_the_catalogue_and_every_stage_as_a_plan_spells_them(system_rig, llvm_tool):
    functions = f"function({','.join(sorted(system_rig.pool.info.passes))})"
    pipeline = ",".join((PREPARE, *EARLY_PIPELINES.values(), functions, *LATE_PIPELINES.values()))
    command = [llvm_tool("opt"), f"-passes={system_rig.pool.spell(pipeline)}", "-disable-output"]
    subprocess.run(command, input=system_rig.unit(LOOP).bitcode, check=True)


@pytest.mark.parametrize(
    "name", ["lower-atomic", "lower-invoke", "internalize", "instcombine", "licm", "default<Oz>", "BitcodeWriterPass"]
)
@pytest.mark.parametrize("place", ["default", "ending"])
def test_a_pass_that_changes_meaning_or_aborts_is_refused(system_rig, name, place):
    with pytest.raises(InputError, match=f"{name}.*not in the catalogue"):
        system_rig.replay(system_rig.unit(""), system_rig.plan(**{place: name}))


@pytest.mark.parametrize("name", sorted(catalogue.WITHDRAWN))
def test_a_withdrawn_pass_is_left_out_with_a_warning(system_rig, name):
    twins = "".join(LOOP.replace("int f", f"int {each}") for each in "abcd")
    with pytest.warns(UserWarning, match=name):
        outcome = system_rig.replay(system_rig.unit(twins), system_rig.plan(default=f"gvn,{name}"))
    assert outcome.plan.default == "gvn"


@pytest.mark.parametrize("name", catalogue.REQUIRED_PASSES)
def test_no_plan_may_drop_lowering_that_a_correct_object_needs(system_rig, name):
    whole = system_rig.plan().stage
    stage = ModuleStage(whole.prepare.replace(name, "sccp"), {}, whole.pipeline.replace(name, "sccp"))
    with pytest.raises(InputError, match=f"leaves out {name}"):
        system_rig.replay(system_rig.unit(""), system_rig.plan(stage=stage))


def test_coroutines_and_constant_intrinsics_work_with_no_function_passes_at_all(libllvm_rig):
    source = """
        #include <coroutine>
        extern "C" int printf(const char *, ...);
        struct counter {
            struct promise_type {
                int value;
                counter get_return_object() { return {std::coroutine_handle<promise_type>::from_promise(*this)}; }
                std::suspend_always initial_suspend() { return {}; }
                std::suspend_always final_suspend() noexcept { return {}; }
                std::suspend_always yield_value(int next) { value = next; return {}; }
                void return_void() {}
                void unhandled_exception() {}
            };
            std::coroutine_handle<promise_type> handle;
        };
        counter squares(int n) { for (int i = 1; i <= n; i++) co_yield i * i; }
        void never_defined();
        [[gnu::always_inline]] inline int known(int x) { if (!__builtin_constant_p(x)) never_defined(); return x; }
        int main() {
            auto handle = squares(known(3)).handle;
            for (handle(); !handle.done(); handle()) printf("%d ", handle.promise().value);
            handle.destroy();
        }"""
    rig = libllvm_rig
    unit = rig.unit(source, "-std=c++20", language="c++")
    assert rig.run(rig.build(unit, rig.plan(default="")), flags=["-lstdc++"]) == "1 4 9 "


@pytest.mark.parametrize("flag", ["-fsanitize=address", "-fprofile-instr-generate", "-O0"])
def test_instrumented_and_unoptimised_builds_keep_the_compilers_object(rig, flag):
    outcome = rig.search(rig.unit(LOOP, flag))
    assert flag in outcome.fallback
    assert (outcome.result.content, outcome.tries) == (outcome.baseline.content, 0)


@pytest.mark.parametrize("flag", ["-fsanitize=thread", "-finstrument-functions", "-fprofile-generate", "-pg"])
def test_instrumentation_that_no_flag_shows_is_kept(system_rig, flag, tmp_path):
    (tmp_path / "clang.cfg").write_text(flag)
    outcome = system_rig.search(system_rig.unit(LOOP, f"--config={tmp_path}/clang.cfg"), budget=2)
    assert "instrumented" in outcome.fallback
    assert outcome.result.content == outcome.baseline.content


@pytest.mark.parametrize("flag", ["-fropi", "-frwpi"])
def test_relocatable_firmware_gets_no_table_of_absolute_addresses(system_rig, flag):
    cases = "".join(f"case {index}: return {name};" for index, name in enumerate("abcdeg"))
    source = f"extern char a[], b[], c[], d[], e[], g[]; char *f(int x) {{ switch (x) {{ {cases} }} return 0; }}"
    outcome = system_rig.search(system_rig.unit(source, "--target=thumbv7m-none-eabi", flag), budget=2)
    assert flag in outcome.fallback
    assert outcome.result.content == outcome.baseline.content


@pytest.mark.parametrize("engine", ["system_rig", "embedded_rig"])
def test_a_function_that_no_pass_changed_keeps_the_order_of_its_uses(engine, request, llvm_tool):
    if (rig := request.getfixturevalue(engine)).compiler.major < 22:
        pytest.skip("needs clang 22")
    order = "uselistorder i32 %x, { 1, 0 }"
    ir = f"define i32 @f(i32 %x) {{\n %a = add i32 %x, 1\n %b = mul i32 %a, %x\n ret i32 %b\n {order}\n}}"
    ir = f'target triple = "x86_64-unknown-linux-gnu"\n{ir}'
    command = [llvm_tool("opt"), "-S", "-preserve-ll-uselistorder"]
    assert order.encode() in subprocess.check_output(command, input=rig.pool.transform(ir.encode(), Transform()))


def test_an_optnone_that_the_programmer_wrote_is_respected(rig):
    unit = rig.unit(f"__attribute__((optnone)) {LOOP} int g(int x) {{ return x + x; }}")
    assert rig.build(unit, some_plan(rig)).functions["f"] == unit.baseline.functions["f"]


def test_the_final_object_has_the_options_that_the_c_api_lacks(rig):
    source = f"""{PRINTF} int start = 40; static _Thread_local int step = 1;
        __attribute__((constructor)) static void early(void) {{ printf("early "); }}
        int main(void) {{ int x = start + step++; __asm__("" : "+r"(x)); printf("%d", x + 1); }}"""
    unit = rig.unit(source, "-ffunction-sections", "-fdata-sections", "-faddrsig")
    built = rig.build(unit, some_plan(rig))
    assert {".init_array", ".text.main", ".data.start", ".llvm_addrsig"} <= sections(built).keys()
    assert rig.run(built, flags=["-pie"]) == "early 42"


def test_mllvm_options_reach_the_final_object(rig):
    unit = rig.unit(LOOP, "-mllvm", "-align-all-functions=7")
    assert sections(rig.build(unit, some_plan(rig)))[".text"]["sh_addralign"] == 128


@pytest.mark.parametrize("target", ["aarch64-none-elf", "thumbv7em-none-eabi", "riscv32-unknown-elf"])
def test_inline_assembly_for_another_target_does_not_stop_the_search(rig, target):
    unit = rig.unit(f'{LOOP} void pause(void) {{ __asm__ volatile("nop"); }}', f"--target={target}")
    outcome = rig.search(unit, budget=2)
    assert outcome.fallback in (None, "no candidate was smaller")
    assert outcome.tries > 0
    assert outcome.result.architecture == unit.baseline.architecture != "EM_X86_64"


def test_debug_information_changes_no_code_and_stays_valid(rig, llvm_tool):
    plain, debug = (rig.unit(EXAMPLES / "logger.c", *flags) for flags in ((), ("-g",)))
    first, second = (rig.search(unit, budget=2) for unit in (plain, debug))
    assert first.plan == second.plan
    plan = first.plan if first.plan.stage else some_plan(rig)
    without, with_debug = rig.build(plain, plan), rig.build(debug, plan)
    assert sections(without)[".text"].data() == sections(with_debug)[".text"].data()
    assert ".debug_info" in sections(with_debug)
    subprocess.run([llvm_tool("llvm-dwarfdump"), "--verify", "--quiet", rig.save(with_debug)], check=True)


def test_code_that_was_put_back_or_inlined_late_has_valid_debug_information(system_rig, llvm_tool):
    source = f"static {LOOP} int g(int *p) {{ return f(p, *p, 2); }}"
    source += "static int next(int x) { return x + 1; } int h(int x) { return next(x) * 3; }"
    plan = system_rig.plan({"next": "never"}, functions={"g": ""}, ending=LATE_PIPELINES["inline"])
    plan = replace(plan, stage=replace(plan.stage, stock={"g": ("f",)}))
    plain, debug = (system_rig.build(system_rig.unit(source, *flags), plan) for flags in ((), ("-g",)))
    assert plain.functions == debug.functions and plain.functions.keys() == {"g", "h"}
    subprocess.run([llvm_tool("llvm-dwarfdump"), "--verify", "--quiet", system_rig.save(debug)], check=True)


def test_bitcode_from_a_newer_llvm_names_both_versions(oldest_rig, system_rig, tmp_path):
    if system_rig.compiler.major <= oldest_rig.compiler.major:
        pytest.skip("needs a newer clang")
    path = tmp_path / "new.bc"
    path.write_bytes(system_rig.unit(LOOP).optimised_bitcode)
    with pytest.raises(InputError) as refusal:
        oldest_rig.unit(path)
    assert system_rig.compiler.version in str(refusal.value)
    assert oldest_rig.compiler.version in str(refusal.value)


def test_the_embedded_baseline_is_a_true_oz_with_clangs_defaults(embedded_rig):
    unit = embedded_rig.unit(f"#ifdef NDEBUG\n#error zig cc's default\n#endif\n{LOOP}")
    (function,) = embedded_rig.pool.survey(unit.bitcode)
    assert "minsize" in function.attributes
    assert "avx" not in function.settings
    assert ".debug_info" not in sections(unit.baseline)
    assert not unit.baseline.undefined


def test_the_embedded_baseline_has_the_size_of_the_system_clangs(embedded_rig, system_rig):
    if system_rig.compiler.major != embedded_rig.compiler.major:
        pytest.skip("needs a clang of the embedded version")
    embedded, system = (each.unit(EXAMPLES / "logger.c").baseline for each in (embedded_rig, system_rig))
    assert embedded.size == pytest.approx(system.size, rel=0.005)


def test_size_is_text_and_data_as_the_size_program_prints_them(system_rig):
    program = shutil.which("size") or pytest.skip("needs size")
    baseline = system_rig.unit(f'{LOOP} int data[9] = {{1}}, bss[99]; const char text[] = "text";').baseline
    printed = subprocess.run([program, system_rig.save(baseline)], capture_output=True, text=True, check=True).stdout
    assert baseline.size == sum(map(int, printed.splitlines()[1].split()[:2]))
