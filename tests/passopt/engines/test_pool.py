"""A worker that dies, hangs or runs out of memory costs one try."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from passopt.engines import pool as pool_module
from passopt.engines.pool import EnginePool, Limits
from passopt.errors import CompileFailure

SMALL = b"define i32 @f(i32 %x) {\n ret i32 %x\n}\n"


def long_function(length):
    lines = (b"%%v%d = mul i64 %%v%d, %%v%d\n" % (n + 1, n, n // 2) for n in range(length))
    return b"define i64 @f(i64 %%v0) {\n%bret i64 %%v%d\n}\n" % (b"".join(lines), length)


def state_of(pid):
    """The kernel's letter for a process: R running, T stopped, Z dead. Z too once it is gone."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    return "Z"


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture(params=["system_rig", "embedded_rig"])
def own_rig(request):
    """With one worker of its own, which has started."""
    shared = request.getfixturevalue(request.param)
    with EnginePool(shared.pool.library, jobs=1) as started:
        started.read(SMALL)
        yield replace(shared, pool=started)


def fails_once(pool, ir):
    with pytest.raises(CompileFailure) as failure:
        pool.read(ir)
    pool.limits = Limits()
    assert [function.name for function in pool.survey(SMALL)] == ["f"]
    assert len(pool.worker_pids) == 1
    return failure.value.reason


def test_a_worker_killed_while_idle_costs_nothing(own_rig):
    (pid,) = own_rig.pool.worker_pids
    os.kill(pid, signal.SIGKILL)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    assert own_rig.pool.survey(SMALL)


def test_a_job_that_runs_past_its_cpu_time_is_a_timeout(own_rig):
    own_rig.pool.limits = Limits(try_seconds=0.01, seconds_per_megabyte=0)
    assert fails_once(own_rig.pool, long_function(200_000)) == "timeout"


def test_a_worker_that_hangs_without_using_the_cpu_is_a_timeout(own_rig, monkeypatch):
    os.kill(own_rig.pool.worker_pids[0], signal.SIGSTOP)
    with monkeypatch.context() as patch, pytest.raises(CompileFailure, match="stopped answering") as failure:
        patch.setattr(pool_module, "_WALL_CLOCK_FACTOR", 0)  # the real wait is over a minute
        patch.setattr(pool_module, "_WALL_CLOCK_SECONDS", 0.1)
        own_rig.pool.read(SMALL)
    assert failure.value.reason == "timeout" and own_rig.pool.survey(SMALL)


def test_a_job_on_a_whole_module_is_run_again_if_its_worker_is_killed(own_rig, monkeypatch):
    send, victims = pool_module.Connection.send_bytes, own_rig.pool.worker_pids

    def send_to_the_dead(connection, message):
        if victims:
            os.kill(victims.pop(), signal.SIGKILL)
        send(connection, message)

    monkeypatch.setattr(pool_module.Connection, "send_bytes", send_to_the_dead)
    assert own_rig.pool.survey(SMALL) and not victims


def test_a_worker_has_a_memory_cap_and_reaching_it_costs_one_job(own_rig):
    (pid,) = own_rig.pool.worker_pids
    assert resource.prlimit(pid, resource.RLIMIT_AS)[0] == Limits().memory_bytes
    in_use = int(Path(f"/proc/{pid}/statm").read_text().split()[0]) * resource.getpagesize()
    resource.prlimit(pid, resource.RLIMIT_AS, (in_use + (32 << 20),) * 2)
    assert fails_once(own_rig.pool, long_function(200_000)) == "memory"


def test_a_try_whose_worker_is_killed_every_time_is_lost_and_the_search_goes_on(own_rig, monkeypatch):
    pool, outcomes, attempt = own_rig.pool, [], own_rig.pool.attempt
    send = pool_module.Connection.send_bytes

    def send_to_the_dead(connection, message):
        os.kill(pool.worker_pids[0], signal.SIGKILL)
        send(connection, message)

    def watched(*given):
        with monkeypatch.context() as patch:
            if len(outcomes) == 2:
                patch.setattr(pool_module.Connection, "send_bytes", send_to_the_dead)
            outcomes.append("failed")
            measurement = attempt(*given)
        outcomes[-1] = "measured"
        return measurement

    monkeypatch.setattr(pool, "attempt", watched)
    found = own_rig.search(
        own_rig.unit("int f(int *p, int n) { int s = 0; while (n--) s += *p++; return s; }"), budget=8
    )
    assert outcomes.count("failed") == 1
    assert outcomes[-1] == "measured" and pool.disturbed
    assert found.fallback in (None, "no candidate was smaller")


def test_invalid_ir_is_an_error_and_not_a_dead_worker(own_rig):
    before = own_rig.pool.worker_pids
    assert (
        fails_once(own_rig.pool, b"define i32 @f() {\n %a = add i32 %b, 1\n %b = add i32 %a, 1\n ret i32 %a\n}")
        == "error"
    )
    assert own_rig.pool.worker_pids == before


def test_no_worker_outlives_a_killed_parent(rig):
    script = (
        "import sys; from passopt.engines.pool import EnginePool; pool = EnginePool(sys.argv[1], 1); pool.info;"
        "print(*pool.worker_pids, flush=True); sys.stdin.read()"
    )
    command = [sys.executable, "-c", script, rig.pool.library]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        worker = int(parent.stdout.readline())
        assert state_of(worker) != "Z"
        parent.kill()
    wait_until(lambda: state_of(worker) == "Z")


def test_a_users_own_modules_do_not_shadow_a_workers(toolchain, tmp_path, monkeypatch):
    for name in ("passopt", "msgspec", "cli"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit(3)")
    monkeypatch.chdir(tmp_path)
    with EnginePool(toolchain.library, jobs=1) as started:
        assert started.survey(SMALL)
