"""The quick version of each drill that is more than a timing. docs/operations.md has the full ones' figures."""

import json
import subprocess

import pytest

from cli import main
from cli.drills import worker_kills
from cli.drills.findings import at_most

DRILLS = ["worker-kills", "trainer-kills", "server-restart", "parent-kill", "bad-storage", "memory", "clients"]


@pytest.mark.parametrize("name", [*DRILLS, "mutations", "limits", "step-cost"])
def test_what_must_hold_does(run_passopt, name):
    if name == "bad-storage" and subprocess.run(["unshare", "--map-root-user", "--mount", "true"]).returncode:
        pytest.skip("this machine allows no mount namespace")
    done = run_passopt("drill", name, "--quick", "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(json.loads(done.stdout)[name]) >= 3


def test_a_finding_that_does_not_hold_fails_the_command(monkeypatch, capsys):
    monkeypatch.setattr(worker_kills, "run", lambda rig: [at_most("losses", 2, 1), at_most("time", 2, 1, timed=True)])
    assert main.main(["drill", "worker-kills", "--quick"]) == 1
    assert capsys.readouterr().err == "passopt: what must hold did not (worker-kills: losses)\n"
