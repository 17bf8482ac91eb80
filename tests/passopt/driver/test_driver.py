"""The driver's cache, and what the core loads."""

import json
import re

import pytest

from passopt.driver.driver import Driver, Options
from passopt.driver.settings import users_cache

BODY = "(int *p, int n) { int s = 0; for (int i = 0; i < n; i++) s += p[i] * p[n - i] / (s | 5) + i % 7; return s; }"
SOURCE = "".join(f"__attribute__((noinline)) static int twin{i}{BODY}\n" for i in range(3)) + (
    "int all(int *p, int n) { return twin0(p, n) + twin1(p, n + 1) + twin2(p, n + 2); }\n"
)
EXTRAS = re.compile(
    r"passopt\.(tuning|cluster|portfolio|corpus|mining|adaptation|difftest|bench|objectives\.speed)|ppo\b"
)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PASSOPT_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "a.c").write_text(SOURCE)


def test_infer_gives_the_same_bytes_and_figures_whatever_the_cache_holds(run_passopt, tmp_path):
    def infer(cache, budget=3):
        variables = {"PASSOPT_CACHE_DIR": str(tmp_path / cache)}
        done = run_passopt("infer", "a.c", "--json", "--jobs=1", "--plan-out=plan", "--budget", budget, env=variables)
        written = [(tmp_path / name).read_bytes() for name in ("a.o", "plan")]
        return json.loads(done.stdout) | {"seconds": 0}, written

    def entries():
        return len(list((tmp_path / "cold").glob("results/??/*")))

    cold, stored = infer("cold"), entries()
    assert cold[0]["tries"] and cold[0]["gain"] and stored
    assert infer("cold") == cold and entries() == stored
    infer("with other tries", budget=2)
    assert infer("with other tries") == cold


def test_only_an_equal_request_is_answered_from_the_cache(toolchain, tmp_path):
    def searches(source=SOURCE, flags=(), **options):
        (tmp_path / "a.c").write_text(source)
        with Driver(Options(**{"budget": 1, "jobs": 1} | options), users_cache()) as driver:
            reports = []
            driver.optimise_source(tmp_path / "a.c", flags, progress=lambda *tries: reports.append(tries))
        return bool(reports)

    assert searches() and not searches() and not searches(SOURCE + "// a comment", jobs=2)
    assert searches(SOURCE.replace("% 7", "% 9")) and searches(flags=["-ffunction-sections"])
    for change in (
        {"seed": 1},
        {"no_secrets": True},
        {"keep_speed": True},
        {"frame_growth": 0},
        {"exclude": ["twin1"]},
        {"policy": "random"},
    ):
        assert searches(**change), change


def test_the_cache_follows_passopt_toml_and_a_bad_one_costs_only_the_cache(tmp_path, monkeypatch, capfd):
    monkeypatch.delenv("PASSOPT_CACHE_DIR")
    (config := tmp_path / "passopt.toml").write_text("effort = 'unknown'\ncache.folder = 'ours'")
    assert users_cache("a.c") and (tmp_path / "ours/results").is_dir()
    config.write_text("cache.megabytes = 0")
    assert users_cache("a.c") is None and not capfd.readouterr().err
    config.write_text("cache = [")
    assert users_cache("a.c") is None and "working without the cache" in capfd.readouterr().err


def test_infer_and_cc_for_size_load_no_extras(run_passopt, toolchain):
    for words in (("infer", "a.c", "--jobs=1", "--budget=1"), ("cc", *toolchain.compiler.command, "-Oz", "-c", "a.c")):
        said = run_passopt(*words, env={"PYTHONVERBOSE": "1", "PASSOPT_BUDGET": "1"}).stderr
        loaded = set(re.findall(r"^import '([\w.]+)'", said, re.MULTILINE))
        assert "passopt.policy.network" in loaded, "it has searched"
        assert not set(filter(EXTRAS.match, loaded))
