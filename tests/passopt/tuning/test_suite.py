import subprocess
from dataclasses import replace

import pytest

from passopt.corpus import fetch
from passopt.corpus.projects import PROJECTS, SPLITS
from passopt.errors import InputError
from passopt.tuning.program import linked, plain_part
from passopt.tuning.suite import builtin_names, builtin_workloads

# Their libraries take seconds to compile, so only their drivers are.
LARGE = ("double-conversion", "cmark-gfm", "marisa", "clipper", "world", "erfa", "lua", "chipmunk")


def test_there_are_enough_workloads_and_no_project_is_in_two_splits():
    workloads = builtin_workloads()
    assert len({workload.name for workload in workloads}) == len(workloads) >= 20
    assert len(builtin_names("validation")) >= 8
    splits = {project.name: project.split for project in PROJECTS}
    for workload in workloads:
        assert splits.setdefault(workload.project, workload.split) == workload.split
        assert all(source.is_file() for source in workload.sources)
    assert [name for split in SPLITS for name in builtin_names(split)] == builtin_names()


def test_kernels_need_no_download(monkeypatch, tmp_path):
    monkeypatch.setattr(fetch, "sources_folder", lambda: tmp_path / "sources")
    monkeypatch.setenv("PIP_INDEX_URL", tmp_path.as_uri())
    assert [workload.name for workload in builtin_workloads(names=["Stencil", "sorting"])] == ["stencil", "sorting"]


def test_a_name_outside_the_split_is_refused():
    with pytest.raises(InputError, match="no training workload 'littlefs'"):
        builtin_workloads("training", ["littlefs"])
    with pytest.raises(InputError, match="no split 'test'"):
        builtin_workloads("test")


@pytest.fixture(scope="module")
def harness(toolchain):
    (workload,) = builtin_workloads(names=["sorting"])
    return plain_part(workload, toolchain.compiler, workload.sources[-1])


@pytest.mark.parametrize("name", [name for name in builtin_names() if name not in LARGE])
def test_a_workload_prints_a_checksum_that_depends_on_its_rounds_and_seed_alone(toolchain, harness, name):
    (workload,) = builtin_workloads(names=[name])
    workload = replace(workload, flags=(*workload.flags, "-O0"))  # the quickest to compile
    parts = [plain_part(workload, toolchain.compiler, source) for source in workload.sources[:-1]]
    with linked(workload, toolchain.compiler, [*parts, harness]) as program:
        arguments = ("1", "1 0", "2", "1 1", "1 2")
        first, again, *others = (subprocess.check_output([program.executable, *each.split()]) for each in arguments)
    assert first == again
    assert len({first, *others}) == 4


@pytest.mark.parametrize("name", LARGE)
def test_the_driver_of_a_large_library_matches_its_headers(toolchain, name):
    (workload,) = builtin_workloads(names=[name])
    assert "work" in plain_part(workload, toolchain.compiler, workload.sources[0], ["-O0"]).object.functions
