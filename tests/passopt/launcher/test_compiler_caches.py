"""ccache and sccache, in front of passopt and behind it."""

import shutil
import socket

import pytest

WORDS = ("clang-22", "-Oz", "-c", "mix.c")


@pytest.fixture
def project(project, needs):
    needs("ccache")
    project.environment = {name: value for name, value in project.environment.items() if "CCACHE" not in name}
    project.environment["CCACHE_DIR"] = str(project / "ccache")
    (project / "links").mkdir()
    (project / "links/clang-22").symlink_to(shutil.which("ccache"))
    return project


@pytest.fixture
def sccache(project, needs):
    needs("sccache")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    project.environment |= {
        "SCCACHE_DIR": str(project / "sccache"),
        "SCCACHE_CONF": str(project / "none"),
        "SCCACHE_SERVER_PORT": str(port),
    }
    project.run("sccache", "--start-server")
    yield
    project.run("sccache", "--stop-server")


def built(project, *words, **variables):
    project.run(*words, **variables)
    content = project.read("mix.o")
    (project / "mix.o").unlink()
    return content


def test_a_cache_behind_passopt_neither_hides_its_object_nor_serves_it(project, sccache):
    plain = built(project, "ccache", *WORDS)
    assert built(project, "sccache", *WORDS) == plain
    ours, masked = built(project, "passopt", "cc", *WORDS), f"{project / 'links'}:{project.environment['PATH']}"
    assert ours != plain
    assert built(project, "passopt", "cc", *WORDS, PATH=masked) == ours
    for cache in ("ccache", "sccache"):
        assert built(project, "passopt", "cc", cache, *WORDS) == ours
        assert built(project, cache, *WORDS) == plain
    project.write("passopt.toml", "[exclude]\nfiles = ['mix.c']")
    assert built(project, "passopt", "cc", "ccache", *WORDS) == plain
    assert "direct_cache_hit\t2" in project.run("ccache", "--print-stats").stdout  # what is passed through still hits


@pytest.mark.parametrize("way", ["word", "prefix", "link and prefix", "script"])
def test_ccache_in_front_is_refused_with_the_order_that_works(project, way):
    project.write("clang-script", '#!/bin/sh\npassopt cc clang-22 "$@"\n')
    (project / "clang-script").chmod(0o755)
    words = {
        "word": ("ccache", "passopt", "cc", *WORDS),
        "prefix": ("ccache", *WORDS),
        "link and prefix": ("links/clang-22", *WORDS[1:]),
        "script": ("ccache", "./clang-script", *WORDS[1:]),
    }[way]
    done = project.run(*words, check=False, **{"CCACHE_PREFIX": "passopt cc"} if "prefix" in way else {})
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "passopt cc ccache clang" in done.stderr and not (project / "mix.o").exists()


def test_sccache_in_front_is_refused_with_the_order_that_works(project, sccache):
    done = project.run("sccache", "passopt", "cc", *WORDS, check=False)
    assert done.returncode and "passopt cc sccache clang" in done.stderr and not (project / "mix.o").exists()
