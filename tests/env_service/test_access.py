"""TLS, the token and Unix sockets."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import trustme
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from env_service.addresses import UnixSocket
from env_service.client import Client
from env_service.connection import Connection
from env_service.credentials import read_token, server_credentials
from passopt.errors import InputError, ServerError
from passopt.objects import read_object

NODE_EXAMPLE = Path(__file__).parents[2] / "examples/node"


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
    with Connection(f"tls://{guarded}").channel as channel:
        assert HealthStub(channel).Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING


def test_a_server_that_the_authority_did_not_certify_is_not_trusted(guarded, files, trusting, refusal):
    trusting.setenv("PASSOPT_TLS_CA", str(files / "other-ca.pem"))
    with Client(f"tls://{guarded}") as client, Client(guarded) as plain:
        assert "TLS to" in refusal("UNAVAILABLE", client.describe)
        assert "use tls://" in refusal("UNAVAILABLE", plain.describe)


def test_the_token_never_crosses_a_network_in_the_clear(monkeypatch):
    monkeypatch.setenv("PASSOPT_TOKEN", "secret")
    addresses = ("tls://build.invalid:1", "127.0.0.1:1", "unix:a", "build.invalid:1", "dns:///build.invalid:1")
    assert [bool(Connection(each).metadata) for each in addresses] == [True] * 3 + [False] * 2  # nothing connects yet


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
