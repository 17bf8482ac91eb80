import json
import signal
import subprocess
import time
from pathlib import Path

import pytest

from cli.main import main
from passopt.compiler.unit import front_end_bitcode
from passopt.objectives.size import SizeObjective

QUICK = ("difftest", "--budget", "0", "--jobs", "1", "--target", "x86-64", "--seed", "1", "--json")


@pytest.fixture
def csmith(toolchain, needs):
    needs("csmith", "/usr/include/csmith")


def test_a_resumed_run_adds_to_what_was_done(csmith, tmp_path, capsys):
    for programs in (1, 2):
        assert main([*QUICK, "--programs", str(programs), "--resume", "-o", str(tmp_path)]) == 0
        report = json.loads(capsys.readouterr().out)
        assert report["builds"] == {"random": programs} and report["mismatches"] == []
    assert len((tmp_path / "results.jsonl").read_text().splitlines()) == 2


def test_plans_for_speed_print_what_their_baselines_print(csmith, tmp_path, capsys):
    assert main([*QUICK, "--objective", "speed", "--programs", "2", "-o", str(tmp_path)]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["builds"] == {"random": 2} and report["mismatches"] == []


def test_wrong_code_exits_1_and_leaves_its_source_and_plan(csmith, tmp_path, capsys, monkeypatch):
    def miscompile(objective, plan):
        wrong = b"void print_checksum(void); int main(void) { print_checksum(); }"
        return front_end_bitcode(objective.unit.compiler, objective.unit.flags, wrong, "c")

    monkeypatch.setattr(SizeObjective, "finished", miscompile)
    assert main([*QUICK, "--programs", "1", "-o", str(tmp_path)]) == 1
    printed = capsys.readouterr()
    (finding,) = json.loads(printed.out)["mismatches"]
    assert finding["problem"] == "it prints something else" and "differ from their baselines" in printed.err
    saved = {path.name for path in Path(finding["folder"]).iterdir()}
    assert saved == {"csmith-1.c", "csmith-1.plan.json", "flags.txt", "expected.txt", "found.txt"}


@pytest.mark.parametrize("words", ["--programs 0", "--programs -1", "--jobs 0", "--target vax", "--real doom"])
def test_wrong_usage_exits_2(words):
    with pytest.raises(SystemExit, match="2"):
        main(["difftest", *words.split()])


def test_a_campaign_that_is_stopped_still_prints_its_tallies(passopt_command, needs, tmp_path):
    needs("qemu-x86_64")
    words = "difftest --lever-programs 100000 --engine llvmlite --target x86-64 --jobs 1 --resume --json -o".split()
    journal = tmp_path / "results.jsonl"
    with subprocess.Popen([passopt_command, *words, tmp_path], stdout=subprocess.PIPE) as campaign:
        while campaign.poll() is None and not (journal.exists() and journal.stat().st_size):
            time.sleep(0.05)
        campaign.send_signal(signal.SIGTERM)
        report = json.load(campaign.stdout)
    assert campaign.returncode == -signal.SIGTERM and report["programs"]["x86-64"] >= 1 and report["kinds"]
