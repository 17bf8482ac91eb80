"""In this process, so that TensorFlow loads once."""

import json
from dataclasses import replace

import pytest

from cli.main import main
from passopt.policy.actions import ActionSet
from passopt.policy.defaults import ProjectDefaults
from passopt.policy.network import load_policy
from ppo.model.initialisation import fresh_policy

LOOP = "void f@(int *p, int n, int k) { while (n--) { if (*p++) put(k / @ + (k ^ 9@)); else put(k % 1@); } }\n"


def source(*numbers):
    return "void put(int);\n" + "".join(LOOP.replace("@", str(n)) for n in numbers)


@pytest.fixture
def passopt(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("passopt.adaptation.list_search._EDITS_FOR_EACH_FUNCTION", 1)

    def run(*words):
        return main([*map(str, words)]), *capsys.readouterr()

    return run


def test_an_adapted_policy_gains_more_on_the_projects_later_code(passopt, tmp_path):
    (project := tmp_path / "my prójèct").mkdir()
    (project / "a.c").write_text(source(*range(1, 11)))
    (project / "broken.c").write_text("int f( {")
    unsuited = fresh_policy(
        ActionSet(["stop", "start:reg2mem", "start:reg2mem,adce", "start:reg2mem,dse", "start:sink"]), (8,), 0
    )
    unsuited.actor[-1][1][1:] = 0.6, 0.4, 0.2, 0
    unsuited.save(tmp_path / "old")
    with pytest.warns(UserWarning, match="broken.c is left out"):
        code, out, _ = passopt("adapt", project, "-o", "own", "--policy", "old", "--jobs", 1, "--json")
    report = json.loads(out)
    assert code == 0 and report["improved"] and report["held_back"]["after"] > report["held_back"]["before"]
    assert (report["training_functions"], report["held_back"]["functions"], report["test"]) == (7, 3, None)

    (tmp_path / "later.c").write_text(source(21, 22, 23))
    infer = ("infer", "later.c", "--effort", "fast", "--jobs", 1, "--json", "--policy")
    old, adapted = (json.loads(passopt(*infer, policy)[1]) for policy in ("old", "own"))
    assert adapted["bytes"] < old["bytes"]


@pytest.mark.parametrize("engine", ["libllvm", "llvmlite"])
def test_the_old_policy_stays_unless_the_new_one_is_better(passopt, tmp_path, engine):
    (tmp_path / "a.c").write_text("int one(void) { return ONE; }\nint two(void) { return TWO; }\n")
    entry = {"directory": str(tmp_path), "file": "a.c", "command": "gcc -O2 -DONE=1 -c a.c"}
    (tmp_path / "compile_commands.json").write_text(json.dumps([entry]), encoding="utf-8-sig")
    replace(load_policy(), defaults=ProjectDefaults(stage="light")).save(tmp_path / "own")
    stored = {path.name: path.read_bytes() for path in (tmp_path / "own").iterdir()}
    words = ("--minutes", 0.001, "--engine", engine, "--method", "maml", "--jobs", 1, "--", "-DTWO=2")
    code, out, _ = passopt("adapt", "compile_commands.json", "-o", "own", *words)
    assert code == 0 and "0.00% before, 0.00% after" in out and "no better" in out
    assert {path.name: path.read_bytes() for path in (tmp_path / "own").iterdir()} == stored


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("missing", "-o", "own"), "no such file"),
        (("one.c", "-o", "own"), "2 different functions"),
        (("broken.c", "-o", "own"), "expected"),
        (("one.c", "-o", "one.c/own"), "cannot write"),
        (("one.c", "-o", "own", "--policy", "missing"), "no policy"),
    ],
)
def test_bad_input_gets_one_line_and_no_folder(passopt, tmp_path, words, cause):
    (tmp_path / "one.c").write_text("int one(void) { return 1; }\nint uno(void) { return 1; }\n")
    (tmp_path / "broken.c").write_text("int f( {")
    code, out, error = passopt("adapt", *words, "--jobs", 1)
    assert (code, out, error.count("\n")) == (1, "", 1) and cause in error
    assert not (tmp_path / "own").exists()
