import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from env_service.client import Client
from env_service.local_server import local_server
from env_service.transport import TcpAddress
from passopt.errors import ServerError

ROOT = Path(__file__).parents[3]


def children(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    found = []
    for path in lists:
        try:
            found += map(int, path.read_text().split())
        except OSError:  # the thread has ended
            continue
    return found


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_the_server_and_its_workers_end_when_the_parent_is_killed(tmp_path, wait_for):
    (tmp_path / "cli.py").write_text("raise SystemExit('the user has a cli.py too')")
    script = "from env_service.local_server import local_server\nwith local_server(): print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as parent:
        assert parent.stdout.readline() == b"\n"
        (server,) = children(parent.pid)
        family = [server, *children(server)]
        parent.kill()
        wait_for(lambda: not any(map(is_running, family)))
    assert len(family) > 1


def test_the_childs_error_is_relayed_and_not_printed(tmp_path, capfd):
    with pytest.raises(ServerError, match=r"^cannot read .*absent\.c"), local_server([tmp_path / "absent.c"]):
        pass
    assert capfd.readouterr().err == ""


def test_sigterm_lets_a_search_finish_and_no_corpus_is_built_for_it(passopt_command, program, tmp_path, wait_for):
    command = [passopt_command, "serve", "--listen", "localhost:0", "--jobs", "1"]
    environment = os.environ | {"PASSOPT_CACHE_DIR": str(tmp_path / "cache"), "TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            address = server.stdout.readline().removeprefix("listening on ").strip()
            with Client(address) as client, ThreadPoolExecutor() as threads:
                call = threads.submit(client.optimise, program.read_text(), "c", budget=8)
                wait_for(lambda: any(tmp_path.glob("passopt-*")))
                assert not call.done()
                server.send_signal(signal.SIGTERM)
                assert call.result().tries > 0
            assert server.wait(60) == 0
        finally:
            server.kill()
    assert not (tmp_path / "cache/corpora").exists()


def test_two_servers_do_not_share_a_port(address, run_passopt):
    second = run_passopt("serve", "--listen", address, timeout=120)
    assert (second.returncode, second.stdout, len(second.stderr.splitlines())) == (1, "", 1)
    assert f"cannot listen on {address}" in second.stderr


@pytest.mark.parametrize(("flags", "cause"), [((), "add --insecure"), (("--insecure",), "no policy")])
def test_an_address_beyond_loopback_needs_the_flag(run_passopt, tmp_path, flags, cause):
    refused = run_passopt("serve", "--listen", "0.0.0.0:0", "--policy", tmp_path, *flags)  # ends before it binds
    assert refused.returncode == 1 and cause in refused.stderr


def test_only_loopback_addresses_count_as_loopback():
    hosts = ("localhost", "127.0.0.2", "[::1]", "[::]", "0.0.0.0", "localhost.invalid")
    assert [TcpAddress.parse(f"{host}:1").is_loopback for host in hosts] == [True] * 3 + [False] * 3


@pytest.mark.parametrize("words", [("--pipeline", "sroa"), ("--listen", "50051"), ("--jobs", "0")])
def test_wrong_usage_exits_2(run_passopt, tmp_path, words):
    assert run_passopt("serve", "--policy", tmp_path, *words).returncode == 2


def test_a_server_that_is_not_there_is_one_line(refusal):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with Client(address) as client:
            assert refusal("UNAVAILABLE", client.describe) == f"no server answers at {address}"


def test_the_stubs_match_the_proto_files(tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run([ROOT / "scripts/generate-stubs", tmp_path], env=os.environ | {"PATH": path}, check=True)

    def descriptors(folder):
        lines = [line for stub in sorted(folder.glob("*_pb2.py")) for line in stub.read_text().splitlines()]
        return [line for line in lines if "AddSerializedFile" in line]

    assert descriptors(tmp_path) == descriptors(ROOT / "env_service/v1") != []
