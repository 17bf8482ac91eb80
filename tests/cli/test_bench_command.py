import dataclasses
import importlib.util
import json

import pytest

from cli.drills.samples import MATRIX_PRODUCT
from cli.main import main
from passopt.bench import infer_costs
from passopt.bench.build_reports import BuildRecord, LauncherRecord
from passopt.bench.build_trees import Timing
from passopt.bench.builds import Link, ProjectBuild
from passopt.bench.controls import method_identity
from passopt.bench.infer_costs import generated_source
from passopt.bench.launcher_costs import FileCosts, LauncherCosts, ThreadLoad
from passopt.bench.results import Journal
from passopt.bench.searches import Selection
from passopt.corpus.projects import SourceFile
from passopt.corpus.sources import build_corpus
from passopt.objectives.size import SizeObjective
from passopt.policy.network import load_policy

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


def test_builds_and_launcher_costs_that_were_measured_are_shown_and_not_measured_again(bench, tmp_path):
    policy, took = method_identity("policy", load_policy()), Timing(1.0, 1.0)
    built = ProjectBuild("h3", "c", "cmake", "none", False, (Link("libh3.so", True, 2000, 1900, 0.05),), 1, 9, {})
    Journal(tmp_path / "builds.jsonl", BuildRecord).append(BuildRecord(policy, "default", built))
    files = (FileCosts("a.c", took, took, took, False),)
    costs = LauncherCosts(0.01, 0.02, 2.0, files, 0.5, 2.5, 1, ThreadLoad(1, 1.0), ThreadLoad(2, 1.5))
    Journal(tmp_path / "launcher.jsonl", LauncherRecord).append(LauncherRecord("fast", costs))
    assert len(bench("builds --projects h3")) == len(bench("launcher")) == 1
    assert {"5.00%", "FAIL"} <= {*(tmp_path / "builds.md").read_text().split()}
    assert {"2.50", "NO"} <= {*(tmp_path / "launcher.md").read_text().split()}
    assert "choose from" in bench("builds --projects absent", status=1)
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
