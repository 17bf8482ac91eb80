import os
import subprocess
import sys
from pathlib import Path

import pytest

from passopt.engines.pool import EnginePool
from passopt.toolchain import find_toolchain


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache."""
    os.environ["PASSOPT_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def toolchain():
    """The system's clang and its libLLVM."""
    return find_toolchain(engine="libllvm")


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
def run_passopt(passopt_command):
    """Runs the installed command, as a user does."""

    def run(*words, env=None, **options):
        command = [passopt_command, *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), **options)

    return run
