"""In this process, so that TensorFlow loads once."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from cli.main import main
from passopt.policy.actions import ActionSet
from passopt.portfolio.portfolio import load_portfolio
from ppo.model.initialisation import fresh_policy
from ppo.portfolio.double_oracle import double_oracle
from ppo.portfolio.record import RunRecord

ACTIONS = ActionSet(["stop", "start:reg2mem", "start:sink,tailcallelim"])
# The stock passes hoist the invariant out of the loop, which costs bytes.
LOOP = """void put(T);
void f@(T *p, int n, int k) { for (int i = 0; i < n; i++) put(p[i] * (k * n + (k ^ @) * (n | 5))); }
"""
FUNCTIONS = {"floats": LOOP.replace("T", "float"), "words": LOOP.replace("T", "int")}


def policy_with(*logits):
    policy = fresh_policy(ACTIONS, (8,), 0)
    policy.actor[-1][1][1:] = logits
    return policy


def test_best_responses_are_added_until_one_adds_little(tmp_path):
    """On a game whose payoffs are written down: each policy's are its two logits."""
    choices = [policy_with(0.9, 0.1), policy_with(0.3, 0.5), policy_with(0.1, 0.45)]
    oracle = SimpleNamespace(
        payoffs=SimpleNamespace(row=lambda proposer: proposer.policy.actor[-1][1][1:].tolist()),
        best_response=lambda mixture, start, name: max(choices, key=lambda p: np.dot(p.actor[-1][1][1:], mixture)),
    )
    _, _, rounds = double_oracle(choices[0], oracle, RunRecord(tmp_path, {}, "inputs"))
    assert [each.value for each in rounds] == pytest.approx([0.1, 0.42])
    assert [each.exploitability for each in rounds] == pytest.approx([0.4, 0], abs=1e-6)
    assert sorted(load_portfolio(tmp_path).shares) == pytest.approx([0.2, 0.8])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With a corpus of two projects, and a first policy whose one try is the worst start."""
    folder = tmp_path_factory.mktemp("game")
    for name, function in FUNCTIONS.items():
        (folder / name).mkdir()
        for file in range(5):
            (folder / name / f"{file}.c").write_text("".join(function.replace("@", f"{file + 2}{n}") for n in range(2)))
    words = ["corpus", *(str(folder / name) for name in FUNCTIONS), "-o", str(folder / "corpus"), "--jobs", "1"]
    assert main([*words, "--target", "x86_64-linux-gnu"]) == 0
    policy_with(1.5, 0).save(folder / "first")
    return folder


@pytest.fixture
def passopt(capsys, folder, monkeypatch):
    monkeypatch.chdir(folder)

    def run(*words):
        capsys.readouterr()
        return main([*map(str, words)]), *capsys.readouterr()

    return run


def test_a_portfolio_trains_resumes_is_mixed_anew_and_drives_infer(passopt, folder):
    command = ("portfolio", "corpus", "-o", "out", "--policy", "first", "--jobs", 1)
    settings = ("--steps", 256, "--learning-rate", 0.02, "--tries", 1, "--functions", 1, "--rounds", 1)
    code, out, _ = passopt(*command, *settings, "--json")
    report = json.loads(out)
    assert code == 0 and report["families"] == ["floats", "words"] and report["classifier_accuracy"] == 1
    assert report["exploitability"] > 0.01 and min(report["table"]["round-1"]) > min(report["table"]["first"])
    assert report["check"]["q-mixing"] == [1, 1]
    assert {"payoff table", "Nash mixture", "best responses", "Q-functions"} <= report["seconds"].keys()

    checkpoint = (folder / "out/runs/round-1/checkpoint.npz").read_bytes()
    code, out, _ = passopt(*command, "--least-gain", 1, "--rounds", 2)
    again = json.loads((folder / "out/report.json").read_text())
    assert code == 0 and "exploitability" in out
    assert (again["table"], again["config"]["steps"]) == (report["table"], 256)
    assert (folder / "out/runs/round-1/checkpoint.npz").read_bytes() == checkpoint
    code, _, error = passopt(*command, "--tries", 2)
    assert code == 1 and "tries = 1" in error

    assert passopt("portfolio", "-o", "out", "--mix", "floats=1", "words=3")[0] == 0
    assert load_portfolio(folder / "out/q-mixing").shares == [0.25, 0.75]
    assert "choose from floats, words" in passopt("portfolio", "-o", "out", "--mix", "parsers=1")[2]
    for policy in ("out", "out/q-mixing"):
        code, out, _ = passopt("infer", "words/0.c", "--policy", policy, "--budget", 2, "--jobs", 1, "--json")
        assert code == 0 and json.loads(out)["tries"] > 0


def test_metatrain_writes_a_policy_and_compares_both_methods(passopt, folder):
    words = ("--policy", "first", "--functions", 2, "--updates", 2, "--jobs", 1, "--json")
    code, out, _ = passopt("metatrain", "corpus", "-o", "meta", *words)
    report = json.loads(out)
    assert code == 0 and (report["tasks"], report["development_tasks"]) == (2, 2)
    assert report["gains"].keys() == {"fine-tuning", "maml"}
    assert json.loads((folder / "meta/policy.json").read_text())["training"]["method"] == "first-order MAML"
