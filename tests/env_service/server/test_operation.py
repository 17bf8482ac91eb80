"""What a server that is left running needs: limits, cancellation, progress, a new policy, logs and metrics."""

import json
import shutil
import signal
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import grpc
import psutil
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from cli.drills.samples import PROGRAM, SLOW_SOURCE
from env_service.client import Client
from env_service.limits import ServerLimits
from env_service.local_server import local_server
from env_service.sequence.live_policy import LivePolicy
from env_service.server.confinement import check_nesting
from env_service.server.monitoring import json_logs
from passopt.errors import InputError, LimitError
from passopt.plans.plan import ModuleStage, Plan
from passopt.policy.network import SPEC_FILE, shipped_policy

FORMATS = Path(__file__).parents[2] / "formats"
SMALL = "int f(int a) { return a + 1; }"


def compilers():
    children = psutil.Process().children()
    return [child for child in children if "-ivfsoverlay" in child.as_dict(["cmdline"], [])["cmdline"]]


@pytest.mark.parametrize("progress", [None, lambda _: None], ids=["unary", "stream"])
def test_cancelling_kills_a_compiler_that_is_running(limited_client, wait_for, progress):
    with limited_client() as client, ThreadPoolExecutor() as threads:
        with Client(client.address) as leaving:
            threads.submit(leaving.optimise, SLOW_SOURCE, "c++", progress=progress)
            wait_for(compilers)
        wait_for(lambda: not compilers(), seconds=20)


def test_a_deadline_frees_the_place_of_a_running_compiler(limited_client, refusal, wait_for):
    with limited_client(searches=1) as client, ThreadPoolExecutor() as threads:
        refusal("DEADLINE_EXCEEDED", client.optimise, SLOW_SOURCE, "c++", timeout=1)
        wait_for(lambda: not threads.submit(client.optimise, "", budget=0).exception(), seconds=20)


def test_progress_is_streamed_and_the_result_is_the_same(client):
    events = []
    result = client.optimise(PROGRAM, "c", budget=24, progress=events.append)
    assert result == client.optimise(PROGRAM, "c", budget=24)
    assert [event.tries for event in events] == sorted(event.tries for event in events)
    assert events[-1].phase == "searching" and events[-1].tries <= result.tries <= events[-1].allowed_tries


def test_an_error_ends_a_stream_with_its_status(client, refusal):
    assert "error" in refusal("INVALID_ARGUMENT", client.optimise, "int f( {", "c", progress=lambda _: None)


def test_a_clients_plan_is_replayed(client):
    result = client.optimise((FORMATS / "repaired.c").read_text(), "c", plan=(FORMATS / "plan-3.json").read_text())
    assert result.tries == 0 and result.bytes < result.baseline_bytes


@pytest.mark.parametrize("passes", ["lower-atomic", "gvn),internalize,function(gvn", "no-such-pass"])
def test_a_clients_passes_must_be_in_the_catalogue_though_the_servers_own_need_not(client, refusal, passes):
    refusal("INVALID_ARGUMENT", client.optimise, SMALL, "c", plan=Plan(stage=ModuleStage(), default=passes).to_json())


def test_a_plan_with_half_a_surrogate_pair_is_refused(client, refusal):
    refusal("INVALID_ARGUMENT", client.optimise, SMALL, "c", plan=r'{"version": 1, "fingerprint": "\ud800"}')


def test_a_plan_for_speed_is_said_to_be_predicted(client):
    source = "int sum(int *p, int n) { int s = 0; while (n--) s += *p++; return s; }"
    speed, size = (client.optimise(source, "c", budget=0, objective=name) for name in ("speed", "size"))
    assert (speed.objective, speed.predicted, size.predicted) == ("speed", True, False)
    assert json.loads(speed.plan)["objective"] == "speed" and speed.baseline_bytes > size.baseline_bytes


@pytest.mark.parametrize(
    ("limits", "code", "cause"),
    [
        ({"functions": 1}, f"{SMALL} int g(void) {{ return 1; }}", "2 functions"),
        ({"queued_megabytes": 1}, " " * (2 << 20), "queued"),
        ({"file_megabytes": 1}, 'void f(void) { asm(".p2align 22"); }', "room for its output"),
        ({"memory_megabytes": 1000}, "char a[200000000] = {[199999999] = 1};", "out of memory"),
    ],
    ids=["functions", "queue", "output", "memory"],
)
def test_a_request_past_a_limit_is_refused_and_the_next_is_served(limited_client, refusal, limits, code, cause):
    with limited_client(**limits) as client:
        assert cause in refusal("RESOURCE_EXHAUSTED", client.optimise, code, "c")
        assert client.optimise(SMALL, "c", budget=0).bytes


@pytest.mark.parametrize("fault", ["compiler gone", "full disk"])
def test_a_fault_of_the_servers_machine_is_not_blamed_on_the_request(
    limited_client, refusal, toolchain, tmp_path, fault
):
    full = ("sh", "-c", 'exec "$@" -o - >/dev/full', "sh", *toolchain.compiler.command)
    command = full if fault == "full disk" else (str(tmp_path / "clang"),)
    with limited_client(compiler=replace(toolchain.compiler, command=command)) as client:
        refusal("FAILED_PRECONDITION", client.optimise, SMALL, "c")


def test_brackets_in_strings_and_comments_are_no_nesting():
    limits, deep = ServerLimits(nesting=3), b"(((("
    check_nesting(b'char *s = "\\"%b", c = \'(\'; /* %b */ // %b' % (deep, deep, deep), False, limits)
    check_nesting(b'@s = constant [4 x i8] c"%b" ; %b' % (deep, deep), True, limits)
    with pytest.raises(LimitError, match="limit of 3"):
        check_nesting(b'"a" ' + deep, False, limits)


def test_health_answers_when_no_other_call_is_taken(limited_client, refusal):
    with limited_client(calls=0) as client, Client(client.address).channel as channel:
        refusal("RESOURCE_EXHAUSTED", client.describe)
        assert HealthStub(channel).Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING


def test_bytes_that_are_no_message_are_an_invalid_argument(address):
    with Client(address).channel as channel, pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary("/passopt.v1.Environment/Step")(b"\xff")
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize("setting", ["cores=1", "budget", "budget=-1", "budget=1e3", f"budget={10**30}"])
def test_a_limit_must_be_a_known_name_and_a_whole_number(setting):
    assert ServerLimits().with_settings(["idle-seconds=5"]).idle_seconds == 5
    with pytest.raises(InputError):
        ServerLimits().with_settings([setting])


def test_a_portfolio_can_be_served():
    served = LivePolicy("size", FORMATS / "portfolio-1").current()
    assert len(served.proposer.portfolio.policies) > 1


def test_a_running_server_takes_up_a_new_policy_and_tells_of_it_in_its_log_and_metrics(serve, tmp_path, refusal):
    folder = shutil.copytree(shipped_policy(), tmp_path / "policy")
    with (
        (tmp_path / "log").open("w") as log,
        serve("--policy", folder, "--metrics", "127.0.0.1:0", stderr=log) as (server, address),
        Client(address) as client,
    ):
        first = client.optimise(SMALL, "c", budget=1).policy
        (folder / SPEC_FILE).write_text("{")
        assert client.optimise(SMALL, "c", budget=1).policy == first
        shutil.copytree(FORMATS / "policy-1", folder, dirs_exist_ok=True)
        server.send_signal(signal.SIGHUP)
        assert client.optimise(SMALL, "c", budget=1).policy == LivePolicy("size", folder).current().identity != first
        refusal("NOT_FOUND", client.step, "none\nat all", 0)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        metrics = direct.open(server.stdout.readline().split()[-1]).read().decode()
        server.terminate()
        assert server.wait(60) == 0
    assert 'passopt_calls_total{method="Optimise",status="OK"} 3.0' in metrics
    assert 'passopt_policy_loads_total{result="refused"} 1.0' in metrics and "process_resident_memory" in metrics
    events = [json.loads(line)["event"] for line in (tmp_path / "log").read_text().splitlines()]
    assert events == [
        *("listening", "search", "policy refused", "search", "policy taken up", "search", "call", "draining", "stopped")
    ]


def test_plain_lines_become_records_of_the_log(capfd):
    with json_logs("info"):
        print("compiling a corpus", file=sys.stderr)
    assert json.loads(capfd.readouterr().err)["text"] == "compiling a corpus"


def test_a_child_servers_warnings_reach_the_parents_terminal(capfd):
    with local_server(jobs=1) as address, Client(address) as client:
        client.optimise(SMALL, "c", plan=Plan(stage=ModuleStage(), default="newgvn").to_json())
    assert capfd.readouterr().err.startswith("passopt: warning: the plan's newgvn is left out")


def test_a_log_that_nobody_reads_stops_neither_calls_nor_the_exit(serve, refusal):
    with serve(stderr=-1) as (server, address), Client(address) as client:
        for _ in range(400):  # of some 300 bytes, and a pipe holds 64 KiB
            refusal("NOT_FOUND", client.step, "x" * 40, 0)
        server.terminate()
        assert server.wait(60) == 0


def test_an_episode_opens_on_the_task_that_another_sent_back(client):
    first = client.reset(0, include_task=True)
    assert client.reset(1, task=first.task).functions[0].baseline_cost == first.functions[0].baseline_cost
