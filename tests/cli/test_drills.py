"""The quick version of each drill that is more than a timing. docs/operations.md has the full ones' figures."""

import json
import subprocess
import sys

import pytest

from cli import main
from cli.drills import worker_kills
from cli.drills.findings import at_most
from cli.drills.harness import new_rig

DRILLS = ["worker-kills", "trainer-kills", "server-restart", "parent-kill", "bad-storage", "memory", "clients"]


@pytest.mark.parametrize("name", [*DRILLS, "damaged-builds", "mutations", "limits", "step-cost"])
def test_what_must_hold_does(run_passopt, needs, name):
    mounting = ["--map-root-user", "--mount", "true"]
    if name == "bad-storage" and subprocess.run([needs("unshare", "mount"), *mounting]).returncode:
        pytest.skip("this machine allows no mount namespace")
    done = run_passopt("drill", name, "--quick", "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(json.loads(done.stdout)[name]) >= 3


def test_a_finding_that_does_not_hold_fails_the_command(monkeypatch, capsys):
    monkeypatch.setattr(worker_kills, "run", lambda rig: [at_most("losses", 2, 1), at_most("time", 2, 1, timed=True)])
    assert main.main(["drill", "worker-kills", "--quick"]) == 1
    assert capsys.readouterr().err == "passopt: what must hold did not (worker-kills: losses)\n"


def test_memory_is_what_a_command_allocates_and_not_the_files_that_it_maps():
    holder = (
        "import mmap, time; own = b'x' * (64 << 20); file = open('library', 'rb');"
        "mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ); mapped.find(b'x');"
        "print(flush=True); time.sleep(600)"
    )
    with new_rig(0, True, None) as rig:
        (rig.folder / "library").write_bytes(bytes(64 << 20))
        started = rig.start(prefix=[sys.executable, "-c", holder])
        started.process.stdout.readline()
        assert 64 <= started.memory() >> 20 < 80
