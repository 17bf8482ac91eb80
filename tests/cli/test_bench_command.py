import dataclasses
import importlib.util
import json
import re

import pytest

from cli.drills.samples import MATRIX_PRODUCT
from cli.main import main
from env_service import bench as environment_bench
from env_service.client import OBSERVATIONS
from passopt.bench import infer_costs, keep_speed
from passopt.bench.builds import report
from passopt.bench.builds.platforms import CORTEX_M4
from passopt.bench.builds.programs import PROGRAMS, Edit, Program
from passopt.bench.controls import method_identity
from passopt.bench.infer_costs import generated_source
from passopt.bench.launcher_costs import FileCosts, LauncherCosts, LauncherRecord, ThreadLoad, Timing
from passopt.bench.results import Journal
from passopt.bench.rust import RustBuild, RustTests, Setting
from passopt.bench.searches import Selection
from passopt.corpus.projects import PROJECTS, SourceFile
from passopt.corpus.sources import build_corpus
from passopt.objectives.size import SizeObjective
from passopt.policy.network import load_policy
from passopt.tuning.suite import builtin_workloads

# The argument is known only after inlining, when the compiler no longer passes constants on. Any search does.
GAINING = f"""{MATRIX_PRODUCT}
__attribute__((noinline)) static int work(volatile int *p, int hard) {{
    if (hard) {{ {"p[3] += p[1] * 77;" * 150} }}
    return *p;
}}
static int first(int *flags) {{ return flags[0] - flags[2]; }}
int all(int *p) {{ int flags[3] = {{*p, 1, *p}}; return work(p, first(flags)); }}
"""


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    (folder / "gaining.c").write_text(GAINING)
    (folder / "tiny.c").write_text(generated_source(1))
    return [SourceFile("made", "validation", folder / n, n, "x86-64", ("-w",)) for n in ("gaining.c", "tiny.c")]


@pytest.fixture(scope="module")
def corpus(sources, tmp_path_factory, toolchain, pool):
    return build_corpus(sources, tmp_path_factory.mktemp("corpus"), toolchain.compiler, pool)[0].folder


@pytest.fixture
def bench(corpus, tmp_path, capsys):
    def run(words, status=0):
        always = ["--corpus", str(corpus), "-o", str(tmp_path), "--jobs", "1", "--seeds", "1", "--json"]
        subject, *options = words.split()
        assert main(["bench", subject, *always, *options]) == status
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out)[subject]

    return run


def searches(folder):
    return [json.loads(line)["record"] for line in (folder / "searches.jsonl").read_text().splitlines()]


def test_partial_runs_add_up_and_nothing_is_searched_twice(bench, tmp_path):
    bench("gains --efforts fast --methods policy")
    (comparison,) = bench("gains --efforts 2 --methods policy greedy")
    assert len(searches(tmp_path)) == 2 and comparison["files"] == ["made/gaining.c"]
    assert [cell["method"] for cell in comparison["cells"]] == ["policy", "greedy"]
    for cell in comparison["cells"]:
        assert cell["gain"] > 0.2 and cell["instruction_gain"] > 0.5 and cell["cpu_seconds"] > 0 and not cell["larger"]
    assert bench("gains --report-only") == [comparison] and len(searches(tmp_path)) == 2
    assert (tmp_path / "gains.png").read_bytes().startswith(b"\x89PNG")
    assert "| greedy" in (tmp_path / "gains.md").read_text()

    policy = load_policy()
    dataclasses.replace(policy, mean=policy.mean + 1).save(tmp_path / "other")
    (comparison,) = bench(f"gains --report-only --policy {tmp_path / 'other'}")
    assert [cell["method"] for cell in comparison["cells"]] == ["greedy"]
    assert "no such results" in bench("gains --report-only --engine llvmlite", status=1)


def test_a_cache_changes_no_result_and_gives_no_cpu_time(bench, tmp_path):
    (comparison,) = bench("ablation --efforts 2 --cached")
    gains = {cell["without"]: cell["gain"] for cell in comparison["cells"]}
    assert gains.keys() == {"", *(lever.name for lever in SizeObjective.levers)} and gains["backend"] < gains[""]
    assert all(cell["cpu_seconds"] is None for cell in comparison["cells"])
    bench("gains --efforts 2 --methods policy")
    cached, *_, fresh = searches(tmp_path)
    assert fresh["cpu_seconds"] and cached == fresh | {"cpu_seconds": None}


def test_without_opentuner_its_row_is_left_out_with_a_warning(bench, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *more: name != "opentuner" and find(name, *more))
    with pytest.warns(UserWarning, match="OpenTuner is not installed"):
        (comparison,) = bench("gains --efforts 1 --methods fixed opentuner")
    assert [cell["method"] for cell in comparison["cells"]] == ["fixed"]


def test_the_rust_report_gives_the_median_and_shows_every_failure(bench, tmp_path):
    policy = method_identity("policy", load_policy())
    for name, size, passed in (("hexyl", 990, None), ("xml-rs", 950, 7), ("rustdoc-stripper", 900, 2)):
        setting = Setting("1.95.0", policy, 2, name)
        Journal(tmp_path / "rust-builds.jsonl", RustBuild).append(RustBuild(setting, 1000, size, 1.0, size > 900))
        Journal(tmp_path / "rust-tests.jsonl", RustTests).append(RustTests(setting, passed))
    assert bench("rust --report-only")["medians"] == {"Rust 1.95.0, budget 2": pytest.approx(0.05)}
    assert (tmp_path / "rust.md").read_text().count("FAIL") == 2


def test_scaling_runs_the_real_command_on_both_files_once(bench, tmp_path):
    small, large = timings = bench("scaling --functions 3 --efforts 1")
    assert (small["file"], large["file"]) == ("3 functions", "30 functions") and 0 < small["tries"] < large["tries"]
    assert all(each["seconds"] > 0 and each["resident_bytes"] > 10_000_000 for each in timings)
    assert bench("scaling --functions 3 --efforts 1") == timings
    assert "3 functions to 30 functions" in (tmp_path / "scaling.md").read_text()


def test_speed_sets_a_try_beside_opt_and_llc_and_infer_beside_clang(bench, sources, monkeypatch):
    monkeypatch.setattr(infer_costs, "stb_image", lambda target: sources[0])
    monkeypatch.setattr(Selection, "sources", lambda self, targets: sources[:1])
    figures = bench("speed --efforts 1")
    (cost,), (timing,) = figures["tries"], figures["infer"]
    assert cost["slices"] == 3 and cost["try_seconds"] > 0 and cost["process_seconds"] > 0
    assert 0 < cost["llvm_share_of_tries"] <= 1 and 0 < cost["llvm_share_of_search"] <= 1
    assert timing["gain"] > 0.2 and timing["seconds"] > 0 and timing["clang_seconds"] > 0
    assert bench("speed --efforts 1") == figures


def test_the_script_of_a_search_that_gains_has_made_is_run_with_no_new_search(
    bench, sources, tmp_path, monkeypatch, llvm_tool
):
    llvm_tool("opt")
    monkeypatch.setattr(Selection, "sources", lambda self, targets: sources[:1])
    bench("gains --efforts 1 --methods policy")
    (record,) = bench("script --efforts 1")
    (search,) = searches(tmp_path)
    assert record["bytes"] == record["promised_bytes"] == search["bytes"] < search["baseline_bytes"]


def test_a_gain_in_webassembly_is_measured_before_and_after_wasm_opt(bench, sources, toolchain, pool, tmp_path, needs):
    needs("wasm-opt")
    source = dataclasses.replace(sources[0], target="wasm32", flags=("--target=wasm32", "-w"))
    corpus = build_corpus([source], tmp_path / "modules", toolchain.compiler, pool)[0].folder
    (record,) = bench(f"webassembly --efforts 1 --corpus {corpus}")
    before, after = record["baseline"], record["result"]
    assert after["object"] == searches(tmp_path)[0]["bytes"] < before["object"]
    assert after["after_wasm_opt"] < after["linked"] < before["linked"] > before["after_wasm_opt"]


# It prints which compiler built it, as a program that one of them broke would differ.
TELLTALE = """#include <stdio.h>
volatile int limit = 7;
int main(void) { return printf("%d %d\\n", limit > 100, __GNUC__ == 4) < 0; }
"""


def test_builds_runs_every_image_and_marks_one_that_prints_something_else(bench, tmp_path, monkeypatch, needs):
    needs("arm-none-eabi-gcc", "qemu-system-arm", CORTEX_M4.library_folder)
    (root := tmp_path / "telltale").mkdir()
    (root / "main.c").write_text(TELLTALE)
    program = Program("telltale", "validation", CORTEX_M4, lambda: root, "main.c", "", Edit("main.c", "100", "101"))
    monkeypatch.setattr(report, "PROGRAMS", (program,))
    figures = bench("builds --modes full --efforts fast")
    (baselines,), (build,), (medians,) = figures["baselines"], figures["builds"], figures["medians"]
    assert build["plain_image"] == baselines["images"]["full"] and medians["link_cost"] > 0
    assert build["image"]["printed"] == build["edited_image"]["printed"] == baselines["images"]["none"]["printed"]
    plain, code = build["plain_image"], build["image"]["code_bytes"]
    assert 0 < plain["code_bytes"] < plain["bytes"] and medians["code_gain"] == 1 - code / plain["code_bytes"]
    failed = re.findall(r"([\d,]+) FAIL", (tmp_path / "builds.md").read_text())
    assert failed == [f"{baselines['images']['gcc']['bytes']:,}"]
    assert bench("builds --modes full --efforts fast") == figures
    assert "choose from telltale" in bench("builds --projects absent", status=1)


def test_keep_speed_counts_the_instructions_that_run(bench, tmp_path, monkeypatch, needs):
    needs("arm-none-eabi-gcc", "qemu-system-arm", CORTEX_M4.library_folder)
    loop = '__asm__ volatile("1: nop; nop; subs %0, #1; bne 1b" : "+l"(rounds) :: "cc");'
    (source := tmp_path / "counted.c").write_text(f"void work(int rounds) {{ {loop} }}")
    (usual,) = builtin_workloads(names=["stb-dxt"])
    workloads = [
        dataclasses.replace(usual, name=name, sources=(source, usual.sources[-1]), short_run=("", rounds))
        for name, rounds in (("stb-dxt", "1000"), ("littlefs", "9000"))
    ]
    monkeypatch.setattr(keep_speed, "builtin_workloads", lambda *_: workloads)
    few, many = bench("keep-speed --efforts 1")
    assert many["kept"]["instructions"] - few["baseline"]["instructions"] == pytest.approx(4 * 8000, abs=2)


def test_no_program_of_builds_is_one_that_the_policy_trained_on():
    splits = {project.name: project.split for project in PROJECTS}
    assert all(splits.get(program.name, program.split) == program.split != "training" for program in PROGRAMS)


def test_link_scaling_links_a_program_of_about_the_size_asked_for(bench):
    (build,) = bench("link-scaling --kilobytes 1 --efforts 1")
    assert 1_500 < build["image"]["bytes"] <= build["plain_image"]["bytes"] < 3_000  # 1 KB is the C runtime's
    assert build["cost"]["link_resident_bytes"] > 0 and build["relink_seconds"] > 0


def test_environment_gives_the_cost_of_a_step_and_of_each_observation_once(bench, sources, monkeypatch):
    monkeypatch.setattr(environment_bench, "EPISODES", 1)
    costs = bench(f"environment --corpus {sources[1].path}")
    assert list(costs["milliseconds"]) == ["step", *OBSERVATIONS, "all"] and min(costs["milliseconds"].values()) > 0
    assert costs["instructions"] > 0 and bench("environment") == costs


def test_launcher_costs_that_were_measured_are_shown_and_not_measured_again(bench, tmp_path):
    took = Timing(1.0, 1.0)
    files = (FileCosts("a.c", took, took, took, False),)
    costs = LauncherCosts(0.01, 0.02, 2.0, files, 0.5, 2.5, 1, ThreadLoad(1, 1.0), ThreadLoad(2, 1.5))
    Journal(tmp_path / "launcher.jsonl", LauncherRecord).append(LauncherRecord("fast", costs))
    assert len(bench("launcher")) == 1
    assert {"2.50", "NO"} <= {*(tmp_path / "launcher.md").read_text().split()}
    assert "only these efforts" in bench("launcher --efforts 7", status=1)


@pytest.mark.parametrize(
    ("words", "cause"),
    [("--projects made absent", "absent"), ("--split training", "1 KB"), ("--corpus nowhere", "nowhere")],
)
def test_an_empty_selection_gets_one_line(bench, words, cause):
    (line,) = bench(f"gains {words}", status=1).splitlines()
    assert cause in line


@pytest.mark.parametrize("words", ["luck", "--efforts 0", "--efforts slow", "--seeds 0", "--methods luck"])
def test_wrong_usage_exits_2(words):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *words.split()])
