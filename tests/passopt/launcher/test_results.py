import shutil
import signal
import subprocess
import time

import pytest

from passopt.launcher.calls import read_calls
from passopt.launcher.preprocessed import preprocess

SOURCE = '#include "mix.c"\n#include "é header.h"\nint noisy(void) { int unused; return VALUE; }\n'


@pytest.fixture
def here(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    project.write("a.c", SOURCE)
    project.write("é header.h", "#define VALUE 1\n")
    return project


def digest(*flags):
    inputs = preprocess(read_calls(["clang-22", "-Oz", *flags, "-c", "a.c"])[0])
    return inputs and inputs.digest


def test_a_hit_gives_the_bytes_diagnostics_and_dependencies_of_a_cold_build(here):
    words = ("clang-22", "-Oz", "-g", "-Wall", "-MMD", "-MP", "-c", "a.c", "-o", "out/a.o")
    (here / "out").mkdir()
    plain = here.run(*words).stderr, here.read("out/a.d")
    assert "unused" in plain[0]
    size, objects = here.size("out/a.o"), set()
    for cache in ({}, {}, {"PASSOPT_CACHE_DIR": str(here / "cold")}):
        shutil.rmtree(here / "out")
        (here / "out").mkdir()
        assert (here.cc(*words, **cache).stderr, here.read("out/a.d")) == plain
        objects.add(here.read("out/a.o"))
    assert len(objects) == 1 and here.size("out/a.o") < size
    assert here.stats()["cache_hits"] == 1
    assert "numpy" not in here.cc(*words, PYTHONPROFILEIMPORTTIME="1").stderr
    here.cc(*words, PASSOPT_BUDGET="1")
    assert here.stats()["cache_hits"] == 2


@pytest.mark.parametrize("flags", ["-MD", "-MD -MF x.d -MT goal", "-Wp,-MMD,x.d", "-MMD -MQ a$b -MFx.d"])
def test_a_hit_writes_the_compilers_own_dependency_file(here, flags):
    words = ["clang-22", "-Oz", *flags.split(), "-c", "a.c", "-o", "b.c.o"]
    here.run(*words)
    (written,) = here.folder.glob("*.d")
    expected = written.read_bytes()
    written.unlink()
    assert preprocess(read_calls(words)[0])
    assert written.read_bytes() == expected


def test_the_key_sees_what_preprocessing_hides(here, monkeypatch):
    first = digest()
    assert first == digest() is not None
    here.write("é header.h", "#define  VALUE 1\n")  # a column that a diagnostic might show
    assert digest() != first
    here.write("a.c", "const char *date = __DATE__;")
    dates = set()
    for seconds in ("0", "1000000"):
        monkeypatch.setenv("SOURCE_DATE_EPOCH", seconds)
        dates.add(digest())
    assert len(dates) == 2


def test_the_folder_counts_only_with_debug_information(here, monkeypatch):
    first = digest(), digest("-g")
    monkeypatch.chdir(shutil.copytree(here.folder, here / "../other"))
    monkeypatch.delenv("PWD", raising=False)
    assert digest() == first[0] and digest("-g") != first[1]


def test_inputs_that_the_preprocessor_cannot_see_are_never_cached(here):
    here.run("clang-22", "-Oz", "-x", "c-header", "é header.h", "-o", "h.pch")
    assert digest("-include-pch", "h.pch") is None
    assert digest("-fmodules", "-fmodules-cache-path=modules") is None
    here.write("a.c", '__asm__(".incbin \\"mix.c\\"");')
    assert digest() is None


def test_a_killed_call_leaves_a_whole_object_and_a_usable_cache(project):
    words = ("clang-22", "-Oz", "-c", "mix.c")
    project.run(*words, "-o", "plain.o")
    environment = project.environment | {"PASSOPT_BUDGET": "100000"}
    with subprocess.Popen([project.passopt, "cc", *words], cwd=project.folder, env=environment) as call:
        log = project / "../cache/results/blocks"
        while call.poll() is None and not ((project / "mix.o").exists() and log.exists() and log.stat().st_size):
            time.sleep(0.02)
        call.kill()
    assert call.returncode == -signal.SIGKILL
    assert project.read("mix.o") == project.read("plain.o")
    project.cc(*words)
    assert project.size("mix.o") < project.size("plain.o")
