"""TLS, the token and Unix sockets."""

import os
import select
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import grpc
import pytest
import trustme
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from env_service.client import OBSERVATIONS, Client, StatusError
from env_service.transport import TcpAddress, UnixSocket, read_token, server_credentials
from passopt.errors import InputError, ServerError
from passopt.objects.object_file import read_object

NODE_EXAMPLE = Path(__file__).parents[3] / "examples/node"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("access"), trustme.CA()
    issued = authority.issue_cert("127.0.0.1", "localhost")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    trustme.CA().cert_pem.write_to_path(folder / "other-ca.pem")
    issued.private_key_pem.write_to_path(folder / "key.pem")
    # As an editor on Windows saves them.
    (folder / "cert.pem").write_bytes(b"\xef\xbb\xbf" + issued.cert_chain_pems[0].bytes().replace(b"\n", b"\r\n"))
    (folder / "token").write_bytes(b"\xef\xbb\xbfa-token-for-tests\r\n")
    return folder


@pytest.fixture(scope="module")
def guarded(files, serve):
    flags = ("--tls-cert", files / "cert.pem", "--tls-key", files / "key.pem", "--token-file", files / "token")
    with serve(*flags) as (_, address):
        yield address


@pytest.fixture
def trusting(files, monkeypatch):
    monkeypatch.setenv("PASSOPT_TLS_CA", str(files / "ca.pem"))
    return monkeypatch


def test_a_client_with_the_token_is_served_over_tls(guarded, files, trusting):
    trusting.setenv("PASSOPT_TOKEN_FILE", str(files / "token"))
    with Client(f"tls://{guarded}") as client:
        assert client.describe().objective == "size"


@pytest.mark.parametrize("token", ["", "a-token-for-test", "a-token-for-tests-"])
def test_without_the_token_only_health_answers(guarded, trusting, refusal, token):
    trusting.setenv("PASSOPT_TOKEN", token)
    with Client(f"tls://{guarded}") as client:
        assert "PASSOPT_TOKEN" in refusal("UNAUTHENTICATED", client.describe)
        refusal("UNAUTHENTICATED", client.optimise, "", progress=print)
    with Client(f"tls://{guarded}").channel as channel:
        assert HealthStub(channel).Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING


def test_a_server_that_the_authority_did_not_certify_is_not_trusted(guarded, files, trusting, refusal):
    trusting.setenv("PASSOPT_TLS_CA", str(files / "other-ca.pem"))
    with Client(f"tls://{guarded}") as client, Client(guarded) as plain:
        assert "TLS to" in refusal("UNAVAILABLE", client.describe)
        assert "use tls://" in refusal("UNAVAILABLE", plain.describe)


def test_the_token_never_crosses_a_network_in_the_clear(monkeypatch):
    monkeypatch.setenv("PASSOPT_TOKEN", "secret")
    addresses = ("tls://build.invalid:1", "127.0.0.1:1", "unix:a", "build.invalid:1", "dns:///build.invalid:1")
    assert [bool(Client(each).metadata) for each in addresses] == [True] * 3 + [False] * 2  # nothing connects yet


@pytest.mark.parametrize("given", [("--token-file",), ("--tls-cert", "--tls-key")])
def test_beyond_loopback_tls_or_a_token_alone_is_not_enough(run_passopt, tmp_path, given):
    flags = [f"{flag}={tmp_path / 'absent'}" for flag in given]  # so that it could not bind in any case
    refused = run_passopt("serve", "--listen", "0.0.0.0:0", *flags)
    assert refused.returncode == 1 and "is not loopback" in refused.stderr


def test_unusable_credentials_are_named(files, tmp_path):
    (tmp_path / "empty").write_text("\n")
    with pytest.raises(InputError, match="empty does not hold a token"):
        read_token(tmp_path / "empty")
    with pytest.raises(InputError, match=r"other-ca\.pem and .* are not a PEM certificate"):
        server_credentials(files / "other-ca.pem", files / "key.pem")


@pytest.mark.parametrize(
    ("kind", "usable"),
    [("rsa:2048", True), ("P-256", True), ("P-384", True), ("P-521", False), ("ed25519", False), ("ed448", False)],
)
def test_a_key_that_grpc_cannot_use_is_refused_at_the_start(needs, tmp_path, monkeypatch, kind, usable):
    key = ("ec", "-pkeyopt", f"ec_paramgen_curve:{kind}") if kind.startswith("P-") else (kind,)
    files = ("-keyout", "key.pem", "-out", "cert.pem", "-subj", "/CN=localhost")
    subprocess.run([needs("openssl"), "req", "-x509", "-nodes", "-newkey", *key, *files], cwd=tmp_path, check=True)
    if not usable:
        with pytest.raises(InputError, match=r"kind of key in .*cert\.pem"):
            server_credentials(tmp_path / "cert.pem", tmp_path / "key.pem")
        return
    monkeypatch.setenv("PASSOPT_TLS_CA", str(tmp_path / "cert.pem"))
    server = grpc.server(ThreadPoolExecutor(1))
    port = server.add_secure_port("127.0.0.1:0", server_credentials(tmp_path / "cert.pem", tmp_path / "key.pem"))
    server.start()
    with Client(f"tls://localhost:{port}") as client, pytest.raises(StatusError) as answer:
        client.describe()
    server.stop(None)
    assert answer.value.status == "UNIMPLEMENTED"


@pytest.mark.parametrize("name", ["localhost", "LocalHost.", "dns:///localhost", "tls://localhost"])
def test_a_client_takes_localhost_for_the_address_that_a_server_does(name, refusal):
    with socket.socket() as meant, socket.socket(socket.AF_INET6) as other:
        meant.bind((TcpAddress.parse("localhost:0").host, 0))
        other.bind(("::1", port := meant.getsockname()[1]))
        other.listen()
        with Client(f"{name}:{port}") as client:
            refusal("UNAVAILABLE", client.describe, timeout=5)
        assert not select.select([other], [], [], 0)[0]


@contextmanager
def relay(target, tunnel=False, user=None):
    """Passes one connection on to `target`, as `user`. Gives its address, and the requests that a tunnel got."""
    requests = []
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as onward:
        if user is not None:
            os.fchown(onward.fileno(), user, user)

        def forward():
            with suppress(OSError, ValueError), listener.accept()[0] as inward:
                if tunnel:
                    requests.append(inward.recv(4096).split()[:2])
                    inward.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                onward.connect((TcpAddress.parse(target).host, TcpAddress.parse(target).port))
                while data := (ready := select.select([inward, onward], [], [])[0][0]).recv(1 << 16):
                    (onward if ready is inward else inward).sendall(data)

        threading.Thread(target=forward, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}", requests


@pytest.mark.parametrize("variable", ["grpc_proxy", "https_proxy"])
def test_tls_goes_through_grpc_proxy_but_not_through_the_webs(guarded, files, trusting, variable):
    trusting.setenv("PASSOPT_TOKEN_FILE", str(files / "token"))
    trusting.setenv("no_grpc_proxy", "elsewhere.invalid")
    with relay(guarded, tunnel=True) as (proxy, requests):
        trusting.setenv(variable, f"http://{proxy}")
        with Client(f"tls://{guarded}") as client:
            assert client.describe().objective == "size"
    assert requests == [[b"CONNECT", guarded.encode()]] * (variable == "grpc_proxy")


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as another user")
def test_with_no_token_only_the_servers_own_user_sees_the_corpus(limited_client, refusal):
    with limited_client() as own, relay(own.address, user=65534) as (address, _), Client(address) as other:
        assert own.reset(0, include_task=True).task.ir
        assert "validation split" in refusal("FAILED_PRECONDITION", own.reset, 0, "validation")
        opened = other.reset(0, include_task=True)
        assert opened.task is None and other.step(opened.episode_id, 1).functions
        assert "its log has the reason" in refusal("FAILED_PRECONDITION", other.reset, 0, "validation")


def test_a_socket_that_others_may_use_shows_no_corpus(limited_client, tmp_path, monkeypatch, refusal):
    monkeypatch.chdir(tmp_path)
    tmp_path.chmod(0o755)
    with limited_client(UnixSocket(Path("socket"))) as client:
        Path("socket").chmod(0o755)
        opened, function, program = client.reset(0, include_task=True), client.functions()[0], client.programs()[0]
        assert opened.task and client.observe(opened.episode_id, "graph")[0].graph
        Path("socket").chmod(0o770)
        assert not client.reset(0, include_task=True).task
        refusal("PERMISSION_DENIED", client.functions)
        for named in ({"function": function}, {"function": "absent"}, {"program": program}):
            refusal("PERMISSION_DENIED", client.reset, **named)
        for kind in OBSERVATIONS:
            refusal("PERMISSION_DENIED", client.observe, opened.episode_id, kind)


def test_a_server_that_passopt_starts_for_itself_is_in_a_private_folder(address):
    assert Path(address.removeprefix("unix:")).parent.stat().st_mode & 0o777 == 0o700


def test_a_unix_socket_serves_and_is_not_taken_from_a_live_server(limited_client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    address = UnixSocket(Path("passopt é%41?.sock"))
    with limited_client(address) as client:
        assert address.path.is_socket() and client.address == f"unix:{address.path}"
        with pytest.raises(ServerError, match="another server does"), limited_client(address):
            pass
        assert client.describe().objective == "size"


@pytest.mark.skipif(
    not (shutil.which("node") and (NODE_EXAMPLE / "node_modules").is_dir()), reason="needs `npm ci` in examples/node"
)
def test_the_javascript_client_gets_an_object_over_tls(guarded, files, program):
    variables = {"PASSOPT_TLS_CA": str(files / "ca.pem"), "PASSOPT_TOKEN_FILE": str(files / "token")}
    command = ["node", NODE_EXAMPLE / "optimise.mjs", guarded.replace("127.0.0.1", "localhost")]
    done = subprocess.run(command, input=program.read_bytes(), capture_output=True, env=os.environ | variables)
    assert done.returncode == 0, done.stderr
    found = read_object(done.stdout)
    assert "gcd" in found.functions and f"{found.size} bytes against".encode() in done.stderr
