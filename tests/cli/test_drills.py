"""The quick version of each drill that is more than a timing. docs/operations.md has the full ones' figures."""

import json
import subprocess
import sys

import pytest

from cli import main
from cli.drills import processes
from cli.drills.harness import Harness, at_most

DRILLS = ["worker-kills", "trainer-kills", "server-restart", "parent-kill", "bad-storage", "memory", "clients"]


@pytest.mark.parametrize("name", [*DRILLS, "damaged-builds", "mutations", "limits", "step-cost"])
def test_a_quick_drill_passes_its_checks(run_passopt, needs, name):
    mounting = ["--map-root-user", "--mount", "true"]
    if name == "bad-storage" and subprocess.run([needs("unshare", "mount"), *mounting]).returncode:
        pytest.skip("this machine allows no mount namespace")
    done = run_passopt("drill", name, "--quick", "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(json.loads(done.stdout)[name]) >= 3


def test_a_figure_out_of_bounds_fails_the_command(monkeypatch, capsys):
    monkeypatch.setattr(
        processes, "worker_kills", lambda _: [at_most("losses", 2, 1), at_most("time", 2, 1, timed=True)]
    )
    assert main.main(["drill", "worker-kills", "--quick"]) == 1
    assert capsys.readouterr().err == "passopt: some checks failed (worker-kills: losses)\n"


def test_memory_is_what_a_command_allocates_and_not_the_files_that_it_maps():
    holder = (
        "import mmap, time; own = b'x' * (64 << 20); file = open('library', 'rb');"
        "mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ); mapped.find(b'x');"
        "print(flush=True); time.sleep(600)"
    )
    with Harness(0, True, None) as harness:
        (harness.folder / "library").write_bytes(bytes(64 << 20))
        started = harness.start(prefix=[sys.executable, "-c", holder])
        started.process.stdout.readline()
        assert 64 <= started.megabytes() < 80
