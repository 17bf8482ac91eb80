"""`infer` and `cc` with a shared server."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

from cli.drills.samples import small_functions
from env_service.client import Client
from env_service.limits import ServerLimits
from env_service.local_server import local_server
from env_service.sequence.plan_client import ask_for_plan
from env_service.sequence.service import read_request
from passopt.compiler.unit import load_unit
from passopt.driver.driver import Driver, Options
from passopt.driver.shared_server import PlanReply, SharedServer
from passopt.objectives.objective import objective_named
from passopt.objects.object_file import read_object
from passopt.plans.plan import ModuleStage, Plan

BODY = "(int *p, int n) { int s = 0; for (int i = 0; i < n; i++) s += p[i] * p[n - i] / (s | 5) + i % 7; return s; }"
# Passes gain here at the smallest budget.
TWINS = "".join(f"__attribute__((noinline)) static int twin{i}{BODY}\n" for i in range(3)) + (
    "int all(int *p, int n) { return twin0(p, n) + twin1(p, n + 1) + twin2(p, n + 2); }\n"
)
THUMB = ("--target=thumbv7em-none-eabi", "-mcpu=cortex-m4", "-mfloat-abi=hard", "-Os", "-ffunction-sections", "-g")


@pytest.fixture(scope="module")
def server():
    with local_server(jobs=1) as address:
        yield address


@pytest.fixture
def absent_server():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture
def infer(run_passopt, tmp_path):
    def run(*words, source=TWINS):
        (tmp_path / "a.c").write_text(source)
        done = run_passopt("infer", "a.c", "--json", "--budget=3", "--jobs=1", *words, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout), (tmp_path / "a.o").read_bytes(), done.stderr

    return run


@pytest.mark.parametrize("words", [("--seed=5", "--", *THUMB), ("--exclude=twin1",)], ids=["flags", "exclusion"])
def test_a_server_gives_the_bytes_that_a_local_search_does(infer, server, words):
    served, served_object, said = infer("--server", server, *words)
    local, local_object, _ = infer(*words)
    assert (served["server"], local["server"], said) == (server, None, "")
    assert served_object == local_object and served["tries"] == local["tries"] > 0


def test_without_the_server_infer_works_locally_and_says_so(infer, absent_server):
    result, _, said = infer("--server", absent_server)
    assert said == f"passopt: warning: working locally: no server answers at {absent_server}\n"
    assert result["server"] is None and result["bytes"] < result["baseline_bytes"]


def test_for_speed_infer_works_locally_and_says_so(infer, server):
    result, _, said = infer("--server", server, "--objective=speed")
    assert "working locally: a shared server plans for size only" in said and result["server"] is None


@pytest.mark.skipif(not shutil.which("clang-19"), reason="needs a second LLVM")
def test_with_another_llvm_infer_works_locally_and_names_both(infer, server):
    result, _, said = infer("--server", server, "--cc=clang-19")
    assert "working locally" in said and "has LLVM 22" in said and "this is LLVM 19" in said
    assert result["server"] is None and result["bytes"] < result["baseline_bytes"]


def test_code_that_the_server_refuses_is_searched_locally(infer, server):
    result, _, said = infer("--server", server, source=TWINS + r'asm(".ident \"a\"");')
    assert "working locally on a.c" in said and "refuses the assembly" in said
    assert result["bytes"] < result["baseline_bytes"]


def test_cc_takes_its_plan_from_the_server_or_says_why_not(run_passopt, toolchain, tmp_path, server, absent_server):
    (tmp_path / "a.c").write_text(TWINS)
    (tmp_path / "passopt.toml").write_text(f'server = "{server}"\nbudget = 2\n')
    command = (*toolchain.compiler.command, "-Oz", "-c", "a.c")
    subprocess.run(command, cwd=tmp_path, check=True)
    baseline = read_object((tmp_path / "a.o").read_bytes()).size
    served = run_passopt("cc", *command, cwd=tmp_path, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "working locally" not in served.stderr and "passopt.search.size_search\n" not in served.stderr
    assert "passopt.search.repair\n" in served.stderr and read_object((tmp_path / "a.o").read_bytes()).size < baseline
    alone = run_passopt("cc", *command, "-o", "b.o", cwd=tmp_path, env={"PASSOPT_SERVER": absent_server})
    assert alone.returncode == 0 and "working locally: no server answers" in alone.stderr
    assert (tmp_path / "b.o").read_bytes() == (tmp_path / "a.o").read_bytes()


@pytest.mark.parametrize("thread", [0, -1], ids=["on the main thread", "on another"])
def test_ctrl_c_ends_a_project_without_waiting_for_the_server(passopt_command, toolchain, tmp_path, server, thread):
    (tmp_path / "a.c").write_text(small_functions(200))
    entry = {"directory": str(tmp_path), "file": "a.c", "arguments": [*toolchain.compiler.command, "-c", "a.c"]}
    (tmp_path / "compile_commands.json").write_text(json.dumps([entry]))
    words = ("infer", "compile_commands.json", "--budget=4096", "--server", server)
    command = [sys.executable, "-X", "importtime", passopt_command, *words]

    def heed_interrupts():  # a shell starts its background jobs with them ignored
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, preexec_fn=heed_interrupts) as running:
        try:
            assert any(line.endswith(b" env_service.sequence.plan_client\n") for line in running.stderr)
            others = (each for each in psutil.Process(running.pid).threads() if each.id != running.pid)
            # Linux gives a signal to the thread that is named, if it can.
            os.kill(max(others, key=lambda each: each.user_time).id if thread else running.pid, signal.SIGINT)
            running.communicate(timeout=60)  # or its imports could fill the pipe
            assert running.returncode == 130
        finally:
            running.kill()


def test_the_launcher_loads_no_grpc_until_it_asks_a_server():
    script = "import sys, cli.cc, passopt.launcher.building; sys.exit('grpc' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("plan", "cause"),
    [
        (Plan(stage=ModuleStage(), default="lower-atomic").to_json(), "not in the catalogue"),
        (Plan(stage=ModuleStage()).to_json(), "did not hold"),
        ("{", "is not valid JSON"),
    ],
    ids=["unlisted pass", "no gain", "not JSON"],
)
def test_a_bad_plan_from_a_server_is_not_used(toolchain, pool, plan, cause):
    unit, said = load_unit(b"int f(void) { return 1; }", (), toolchain.compiler, pool, "c"), []
    server = SharedServer("there", lambda _: PlanReply(plan, None, 1, 0), said.append)
    assert server.search(objective_named("size")(replace(unit, name="a.c"), pool)) is None
    assert len(said) == 1 and cause in said[0]


def test_code_at_a_level_that_no_server_has_is_not_sent(toolchain, pool):
    unit, said = load_unit(b"int f(void) { return 1; }", ("-O1",), toolchain.compiler, pool, "c"), []
    assert SharedServer("there", pytest.fail, said.append).search(objective_named("size")(unit, pool)) is None
    assert "not -O1" in said[0]


def test_a_dependency_file_names_the_object(infer, tmp_path):
    infer("--", "-MD", source="int a;")
    assert (tmp_path / "a.d").read_text().startswith("a.o: a.c")


@pytest.mark.parametrize("wanted", [False, True])
def test_the_server_learns_of_secrets_and_of_speed_to_keep(server, monkeypatch, wanted):
    sent, send = [], Client._follow
    monkeypatch.setattr(Client, "_follow", lambda client, *more: sent.append(more[0]) or send(client, *more))
    with Driver(
        Options(no_secrets=wanted, keep_speed=wanted, budget=1, jobs=1), None, SharedServer(server, ask_for_plan, print)
    ) as ours:
        assert ours.optimise_source(TWINS.encode(), (), language="c").server == server
    options = read_request(sent[0], "size", ServerLimits()).request.options
    assert options.no_secrets is options.keep_speed is wanted
