"""On a real Ray cluster of several nodes, all on loopback. Each node has a cache of its own, and no source."""

import importlib.util
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path
from unittest import mock

import psutil
import pytest

from cli.main import main
from passopt.cluster.connection import local_node
from ppo.checkpoint import Logdir

SMALL = ("--episode-length", 2, "--batch-size", 8)
LINES = ("passopt: compiling", "Ray: ", "training for", "checkpoint at", "saved at")
PATIENT = {"RAY_worker_register_timeout_seconds": "600", "RAY_AUTH_MODE": "disabled"}
QUICK_TO_NOTICE = {"RAY_health_check_period_ms": "500", "RAY_health_check_failure_threshold": "3"}


@contextmanager
def node(cache, cpus, head=None, **variables):
    with ExitStack() as stack:
        with (
            mock.patch.dict(os.environ, PATIENT | QUICK_TO_NOTICE | variables, PASSOPT_CACHE_DIR=str(cache)),
            chdir("/"),
        ):
            address = stack.enter_context(local_node(cpus, head))
        yield address


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    """It has no CPU for tasks, so all work must go to other nodes."""
    with mock.patch.dict(os.environ, PATIENT), node(tmp_path_factory.mktemp("head"), 0) as address:
        yield address


def wait_until(condition, process):
    deadline = time.monotonic() + 900
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.2)


def steps_in(folder):
    return state.progress.steps if (state := Logdir(folder).checkpoint()) else 0


def test_training_goes_on_when_a_node_is_lost_and_another_joins(
    head, passopt_command, preferring, tiny_corpus, tmp_path
):
    preferring({}).save(tmp_path / "start")
    run, log = tmp_path / "run", tmp_path / "log"
    (tmp_path / "ppo.py").write_text("raise SystemExit('a file of the user')")
    words = ("-t", "Y", "-l", run, "--ray", head, "--corpus", tiny_corpus, "--steps", 10**6, "--checkpoint-period", 2)
    command = [passopt_command, "train", *map(str, (*words, *SMALL, "--init", "start", "--evaluation-functions", 2))]
    with ExitStack() as first, ExitStack() as second, log.open("w") as errors:
        first.enter_context(node(tmp_path / "first", 1, head))
        with subprocess.Popen(command, stderr=errors, cwd=tmp_path) as trainer:
            try:
                wait_until(lambda: steps_in(run), trainer)
                first.close()
                wait_until(lambda: "0 server(s) on 0 node(s)" in log.read_text(), trainer)
                stalled = steps_in(run)
                second.enter_context(node(tmp_path / "second", 2, head))
                wait_until(lambda: "2 server(s) on 1 node(s)" in log.read_text(), trainer)
                wait_until(lambda: steps_in(run) > stalled + 64, trainer)
                loaded = Path(f"/proc/{trainer.pid}/maps").read_text()
            finally:
                trainer.terminate()
                print(log.read_text())
    assert trainer.returncode == 130 and f"saved at step {steps_in(run)}:" in log.read_text()
    assert all(line.startswith(LINES) for line in log.read_text().splitlines())
    assert "libLLVM" not in loaded and "llvmlite" not in loaded
    assert all(list((tmp_path / name).glob("corpora/*/corpus.json")) for name in ("first", "second"))


@pytest.fixture
def project(tiny_corpus, tmp_path):
    """One file has a header and debug information. Another needs a file that a node cannot find."""
    folder = shutil.copytree(tiny_corpus, tmp_path / "project")
    (folder / "table.bin").write_bytes(b"table")
    (folder / "table.c").write_text('__asm__(".incbin \\"table.bin\\"");\n#include "scale7.c"\n')
    (folder / "debug.c").write_text('#include "scale5.c"\n')
    flags = {"scale3.c": "", "debug.c": "-g", "table.c": ""}
    commands = [
        {"directory": str(folder), "file": name, "command": f"cc -Oz {more} -c {name}"} for name, more in flags.items()
    ]
    (folder / "compile_commands.json").write_text(json.dumps(commands))
    return folder


@pytest.fixture
def infer(run_passopt, toolchain, project, tmp_path):
    def run(name, *words):
        outputs = ("-o", tmp_path / name, "--plan-out", tmp_path / name)
        choices = ("--budget", 3, "--jobs", 1, "--cc", toolchain.compiler.command[0], "--json")
        result = run_passopt("infer", project / "compile_commands.json", *outputs, *choices, *words)
        assert result.returncode == 0, result.stderr
        assert len(json.loads(result.stdout)["files"]) == 3 and json.loads(result.stdout)["gain"] > 0
        return {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}, result.stderr

    return run


def test_a_project_gives_the_same_bytes_on_ray_even_with_a_node_that_has_no_clang(head, infer, tmp_path):
    expected, _ = infer("here")
    for program in ("bash", "cat"):
        (tmp_path / program).symlink_to(shutil.which(program))
    with node(tmp_path / "bare", 1, head, PATH=str(tmp_path)):
        found, errors = infer("on bare", "--ray", head)
        assert found == expected and "a node is left out: it has no clang" in errors
        with node(tmp_path / "able", 1, head):
            found, errors = infer("on able", "--ray", head)
    assert found == expected
    assert [line.split()[2] for line in errors.splitlines() if "searched on this machine" in line] == ["table.c"]


def test_a_local_cluster_stays_on_loopback_has_no_dashboard_and_dies_with_its_parent():
    code = (
        "from passopt.cluster.connection import ray_cluster\n"
        "with ray_cluster('local', 1):\n"
        "    import ray; print(ray.get(ray.remote(lambda: 'ready').remote()), flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        try:
            assert child.stdout.readline() == "ready\n"
            processes = psutil.Process(child.pid).children(recursive=True)
            sockets = [
                each for process in (psutil.Process(child.pid), *processes) for each in process.net_connections()
            ]
            programs = {Path(word).name for process in processes for word in process.cmdline()[:3]}
        finally:
            child.send_signal(signal.SIGKILL)
    assert {end.ip for each in sockets for end in (each.laddr, each.raddr) if end} <= {"127.0.0.1", "::ffff:127.0.0.1"}
    assert sockets and "raylet" in programs and not {"dashboard.py", "ray::Dashboard"} & programs
    _, alive = psutil.wait_procs(processes, 30)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


@pytest.mark.parametrize("words", ["train -t Y -l {0}/run", "infer {0}/compile_commands.json -o {0}/out"])
def test_a_missing_ray_or_cluster_gets_one_line(words, project, monkeypatch, capsys):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    words, find = words.format(project).split(), importlib.util.find_spec
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        for address, cause in (
            (f"127.0.0.1:{reserved.getsockname()[1]}", "no Ray cluster answers"),
            ("x", "HOST:PORT"),
        ):
            assert main([*words, "--ray", address]) == 1
            (line,) = capsys.readouterr().err.splitlines()
            assert cause in line
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *more: None if name == "ray" else find(name, *more))
    assert main([*words, "--ray", "local"]) == 1
    assert capsys.readouterr().err == "passopt: --ray needs Ray: pip install 'passopt[cluster]'\n"


def test_nothing_else_imports_ray():
    code = "import sys, cli.infer, ppo.runs, passopt.cluster.ray_driver; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
