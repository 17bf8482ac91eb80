import shutil
import subprocess
import tempfile

import pytest

from passopt.errors import InputError
from passopt.tuning import scratch
from passopt.tuning.running import RunFailure, Runner
from passopt.tuning.workload import Workload

# Each does more harm with every run. $D is a folder with the files a, b and c.
CHANGES = [
    'rm "$(ls -d "$D"/* | head -n 1)"',
    'for f in "$D"/a*; do mv "$f" "$f.old"; done',
    'echo more >> "$D/a"',
    'touch -r "$D/a" stamp; echo more >> "$D/a"; touch -r stamp "$D/a"; rm stamp',
    'touch "$D/copy$(ls "$D" | wc -l)"',
    'mkdir "$D/folder$(ls "$D" | wc -l)"',
    '(cd "$D" && find . -type f | sort | head -n 1 | xargs truncate -s +1)',
    'chmod 400 "$D/a"',
    'rm -r "$D"/*',
]


def files_in(folder):
    return {
        path.relative_to(folder): (path.lstat().st_mode, path.is_file() and path.read_bytes())
        for path in folder.rglob("*")
    }


def filled(folder):
    folder.mkdir(parents=True)
    for name in "abc":
        (folder / name).write_text(name)
    return folder


def workload(folder, *words, **settings):
    folder.mkdir(exist_ok=True)
    return Workload(name="job", sources=(), run=("{exe}", *map(str, words)), folder=folder, **settings)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["data", ".hidden/deep", "link"])
def test_no_run_changes_the_users_folder_and_each_finds_it_fresh(script, tmp_path, change, name):
    folder = tmp_path / "my wörk"
    filled(folder / ".hidden/deep")
    (folder / "link").symlink_to(filled(folder / "data"))
    before, program = files_in(folder), script("baseline", f"D={name}; ls -R; cat $D/*; {change}")
    runner = Runner(workload(folder), program)
    runner.run(program)
    assert runner.isolated
    assert files_in(folder) == before


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("route", ["absolute", "beside a word", "link", "own folder", "past the limit", "check"])
def test_a_change_that_no_copy_can_take_is_made_once_and_named(script, tmp_path, monkeypatch, change, route):
    folder = tmp_path / "work"
    data = filled(folder / "data" if route in ("own folder", "past the limit") else tmp_path / "data")
    once = filled(tmp_path / "once")
    subprocess.run(["sh", "-c", f"D=once; {change}"], cwd=tmp_path, check=True)
    place = {"beside a word": '$(dirname "$1")', "link": "link", "past the limit": "data"}.get(route, data)
    program = script("changes", f"D={place}; echo 42; {change}")
    job = workload(folder, *["../data/b"] * (route == "beside a word"), check=(str(program),) * (route == "check"))
    (folder / "link").symlink_to("../data")
    if route == "past the limit":
        monkeypatch.setattr(scratch, "COPIED_ENTRIES", 3)
    with pytest.raises(InputError, match=f"stopped after one run, which changed {data}"):
        Runner(job, script("quiet", "echo 42") if route == "check" else program)
    assert files_in(data) == files_in(once)


@pytest.mark.parametrize("change", ['echo more >> "$1"', 'n=$(cat "$1"); echo "$n"more > "$1"'])
def test_a_named_file_outside_that_grows_with_each_run_grows_once(script, tmp_path, change):
    (log := tmp_path / "log").write_text("mine")
    with pytest.raises(InputError, match=str(log)):
        Runner(workload(tmp_path / "work", log), script("baseline", change))
    assert log.read_text() == "minemore\n"


def test_temporary_files_devices_and_outputs_named_to_a_shell_are_no_obstacle(script, tmp_path):
    program = script("baseline", 't=$(mktemp); echo 42 > "$t"; cat "$t" > /dev/stdout; rm "$t"; echo > /dev/null')
    run = ("sh", "-c", f"mkdir -p {tmp_path}/new; {{exe}} >'{tmp_path}/new/my out'")
    runner = Runner(Workload(name="job", sources=(), run=run, folder=filled(tmp_path / "work")), program)
    with pytest.raises(RunFailure, match="my out differs"):
        runner.run(script("wrong", "echo 43"))
    assert (tmp_path / "new/my out").read_text() == "42\n"


def test_a_wrong_run_harms_nothing_that_the_baseline_left_alone(script, tmp_path):
    data = filled(tmp_path / "work/data")
    before, baseline = files_in(data), script("baseline", "cat data/*")
    runner = Runner(workload(data.parent), baseline)
    for wrong in ("rm data/b", f"rm -r data; ln -s {data} data", "echo > data/c; chmod 0 data"):
        with pytest.raises(RunFailure):
            runner.run(script("wrong", f"cat data/*; {wrong}"))
        runner.run(baseline)
    assert files_in(data) == before


@pytest.mark.parametrize("name", ["my temp", "a:b%p$x"])
def test_a_program_is_run_and_profiled_whatever_tmpdir_is_called(
    open_evaluator, two_loops, tmp_path, monkeypatch, name
):
    (tmp_path / name).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / name))
    evaluator = open_evaluator(two_loops, run=("sh", "-c", "{exe} 20000000"), folder=tmp_path)
    assert any(function.source == 0 for function in evaluator.baseline_profile)


@pytest.mark.parametrize("kind", ["notes", "script", "link"])
def test_with_no_output_named_only_a_compiled_program_is_replaced(run_passopt, two_loops, tmp_path, kind):
    shutil.copy(two_loops.sources[0], tmp_path)
    if kind == "link":
        (tmp_path / "loops").symlink_to("gone")
    else:
        (tmp_path / "loops").write_text("#!/bin/sh\n")
        (tmp_path / "loops").chmod(0o755 if kind == "script" else 0o644)
    before = files_in(tmp_path)
    done = run_passopt("tune", "loops.c", "--run", "{exe} 1", cwd=tmp_path)
    assert (done.returncode, "not a compiled program" in done.stderr) == (1, True)
    assert files_in(tmp_path) == before
