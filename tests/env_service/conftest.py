import subprocess
import time
from contextlib import contextmanager

import pytest

from env_service.client import Client, StatusError
from env_service.environment.service import EnvironmentService
from env_service.environment.size import SizeSource
from env_service.limits import ServerLimits
from env_service.local_server import local_server
from env_service.sequence.live_policy import LivePolicy
from env_service.sequence.service import SequenceService
from env_service.server.confinement import ClientCodeLoader
from env_service.server.listener import serving
from env_service.transport import TcpAddress
from passopt.corpus.sources import open_corpora
from passopt.policy.actions import default_actions

PROGRAM = """
int sum(int *p, int n) { int s = 0; for (int i = 0; i < n; i++) s += p[i] > 3 ? p[i] * 7 : -p[i]; return s; }
int find(const char *s, int c) { for (int i = 0; s[i]; i++) if (s[i] == c) return i; return -1; }
void fill(short *p, int n, int v) { while (n-- > 0) { *p++ = v; if (v & 1) v = 3 * v + 1; else v /= 2; } }
unsigned gcd(unsigned a, unsigned b) { while (b) { unsigned r = a % b; a = b; b = r; } return a ? a : 1; }
int most(int *p, int n) { int m = p[0]; for (int i = 1; i < n; i++) if (p[i] > m) m = p[i]; return m; }
"""


@pytest.fixture(scope="session")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("program") / "five.c"
    path.write_text(PROGRAM)
    return path


@pytest.fixture(scope="session")
def address(program):
    """Its own pipelines: one that always grows a loop, and one that LLVM fails."""
    with local_server([program], pipelines=["reg2mem", "no-such-pass"], jobs=2) as started:
        yield started


@pytest.fixture(scope="session")
def client(address):
    with Client(address) as connected:
        yield connected


@pytest.fixture
def limited_client(program, toolchain, pool):
    """A client of a server in this process, with the limits given."""

    @contextmanager
    def start(address=None, compiler=toolchain.compiler, **chosen):
        limits, actions = ServerLimits(**chosen), default_actions()
        source = SizeSource(
            actions, lambda: open_corpora([program], compiler, pool), ClientCodeLoader(compiler, pool, limits)
        )
        environment = EnvironmentService(source, compiler, pool, limits)
        sequence = SequenceService(LivePolicy(), compiler, pool, limits)
        address = address or TcpAddress("127.0.0.1", 0)
        with serving(address, environment, sequence, limits) as bound, Client(str(bound)) as connected:
            yield connected

    return start


@pytest.fixture(scope="session")
def serve(passopt_command):
    """The command itself, on a free port. Gives its process and its address."""

    @contextmanager
    def start(*words, **options):
        command = [passopt_command, "serve", "--listen=127.0.0.1:0", "--jobs=1", *words]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as server:
            try:
                yield server, server.stdout.readline().removeprefix("listening on ").strip()
            finally:
                server.kill()

    return start


@pytest.fixture(scope="session")
def refusal():
    """The error that a call must end with."""

    def refused(status, call, *arguments, **options):
        with pytest.raises(StatusError) as caught:
            call(*arguments, **options)
        assert caught.value.status == status, caught.value
        return str(caught.value)

    return refused


@pytest.fixture(scope="session")
def wait_for():
    def wait(condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    return wait
