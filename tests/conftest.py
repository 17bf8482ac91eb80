import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from passopt.compiler.toolchain import find_toolchain
from passopt.engines.pool import EnginePool
from passopt.errors import ToolchainError

# As in the command. gRPC's fork handler can abort a child that is started with a preexec_fn, as Ray's are.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped")


def _fail_if_skipped(report, config):
    if report.skipped and config.getoption("--no-skips") and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"--no-skips: {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Where passopt itself names a package that this machine lacks, the test needs it."""
    report = yield
    if call.excinfo and call.excinfo.errisinstance(ToolchainError) and "apt install" in str(call.excinfo.value):
        report.outcome, report.longrepr = "skipped", (str(item.path), item.location[1], str(call.excinfo.value))
    return _fail_if_skipped(report, item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_skipped((yield), collector.config)


@pytest.fixture(scope="session")
def needs():
    """Skips the test unless every program or absolute path named is there. Returns the path of the first."""

    def find(*names):
        found = [name if os.path.isabs(name) and os.path.exists(name) else shutil.which(name) for name in names]
        if missing := [str(name) for name, path in dict(zip(names, found, strict=True)).items() if not path]:
            pytest.skip(f"needs {', '.join(missing)}")
        return str(found[0])

    return find


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache."""
    os.environ["PASSOPT_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def toolchain():
    """The system's clang and its libLLVM."""
    try:
        return find_toolchain(engine="libllvm")
    except ToolchainError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def pool(toolchain):
    with EnginePool(toolchain.library) as started:
        yield started


@pytest.fixture(scope="session")
def embedded_toolchain():
    return find_toolchain(engine="llvmlite")


@pytest.fixture(scope="session")
def embedded_pool(embedded_toolchain):
    with EnginePool(embedded_toolchain.library) as started:
        yield started


@pytest.fixture(scope="session")
def passopt_command():
    return str(Path(sys.executable).with_name("passopt"))


@pytest.fixture(scope="session")
def run_passopt(passopt_command, tmp_path_factory):
    """Runs the installed command, as a user does. `infer` starts with an empty cache, so each run really searches."""

    def run(*words, env=None, **options):
        command = [passopt_command, *map(str, words)]
        cache = {"PASSOPT_CACHE_DIR": str(tmp_path_factory.mktemp("cache"))} if command[1:2] == ["infer"] else {}
        return subprocess.run(command, capture_output=True, text=True, env=os.environ | cache | (env or {}), **options)

    return run


@pytest.fixture(scope="session")
def llvm_tool(toolchain):
    """Finds a program such as `opt`, of the system clang's version."""

    def find(name):
        return shutil.which(f"{name}-{toolchain.compiler.major}") or shutil.which(name) or pytest.skip(f"needs {name}")

    return find
