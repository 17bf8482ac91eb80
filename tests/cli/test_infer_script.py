import json
import subprocess

import pytest

BODY = "(int *p, int n) { int s = 0; for (int i = 0; i < n; i++) s += p[i] * p[n - i] / (s | 5) + i % 7; return s; }"


@pytest.fixture
def infer(run_passopt, llvm_tool, tmp_path):
    """Runs `infer --script` and then the script, which must give the same bytes."""
    llvm_tool("opt")

    def run(source, *words):
        cache = {"PASSOPT_CACHE_DIR": str(tmp_path / "cache")}
        done = run_passopt("infer", source, "-o", "a.o", "--script", "a.sh", "--json", *words, cwd=tmp_path, env=cache)
        assert done.returncode == 0, done.stderr
        subprocess.run(["sh", "a.sh", "b.o"], cwd=tmp_path, check=True)
        assert (tmp_path / "b.o").read_bytes() == (tmp_path / "a.o").read_bytes()
        return json.loads(done.stdout), (tmp_path / "a.sh").read_text()

    return run


def test_a_search_its_cached_result_and_its_plan_give_one_script(infer, tmp_path):
    (tmp_path / "f.c").write_text(f"int f{BODY}")
    result, script = infer("f.c", "--budget=6", "--jobs=1", "--plan-out", "plan.json")
    assert result["bytes"] < result["baseline_bytes"]
    assert infer("f.c", "--budget=6", "--jobs=1")[1] == infer("f.c", "--plan", "plan.json", "--jobs=1")[1] == script


def test_a_kept_baseline_has_a_script_too(infer, tmp_path):
    (tmp_path / "data.ll").write_text("\ufeff@table = global i32 7\r\n")
    assert infer("data.ll", "--jobs=1")[0]["fallback"]


def test_the_embedded_engine_is_refused_before_any_search(run_passopt, tmp_path):
    (tmp_path / "f.c").write_text(f"int f{BODY}")
    done = run_passopt("infer", "f.c", "--script", "a.sh", "--engine=llvmlite", cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1) and "llvmlite" in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["f.c"]
