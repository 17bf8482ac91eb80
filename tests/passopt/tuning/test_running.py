import os
import sys
from pathlib import Path

import psutil
import pytest

from passopt.errors import InputError
from passopt.supervision import Cancelled, Supervisor, supervised
from passopt.tuning import running
from passopt.tuning.running import RunFailure, Runner
from passopt.tuning.workload import Workload, parse_command


def workload(*words, **settings):
    return Workload(name="job", sources=(), run=("{exe}", *words), **settings)


def failure_of(runner, program):
    with pytest.raises(RunFailure) as caught:
        runner.run(program)
    return caught.value.reason


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("echo 43; echo a > made", "wrong output"),
        ("echo 42; echo b > made", "wrong output"),
        ("echo 42", "wrong output"),
        ("echo 42; echo a > made; echo a > more", "wrong output"),
        ("echo 42; echo a > made; exit 3", "crash"),
        ("echo 42; echo a > made; kill -SEGV $$", "crash"),
    ],
)
def test_a_run_that_differs_from_the_baseline_in_any_way_fails(script, text, reason):
    runner = Runner(workload(), script("baseline", "echo 42; echo a > made"))
    assert runner.run(script("same", "echo a > made; echo 42; echo $$ >&2")) > 0
    assert failure_of(runner, script("other", text)) == reason


def test_a_run_past_its_deadline_is_killed_with_all_that_it_started(script, tmp_path, monkeypatch):
    runner = Runner(workload(), script("baseline", "echo"))
    monkeypatch.setattr(running, "_DEADLINE_SLACK", 1.0)
    assert failure_of(runner, script("hangs", f"sleep 600 & echo $! > {tmp_path}/pid; wait")) == "timeout"
    pid = int((tmp_path / "pid").read_text())
    with pytest.raises(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            pass
        raise psutil.NoSuchProcess(pid)


def test_a_run_that_nobody_wants_any_more_is_ended(script, tmp_path):
    runner, started = Runner(workload(), script("baseline", "echo 42")), tmp_path / "started"
    with supervised(Supervisor(lambda: not started.exists(), 1 << 30, 1 << 30)), pytest.raises(Cancelled):
        runner.run(script("endless", f"touch '{started}'; sleep 600"))


def test_a_run_cannot_take_more_memory_than_its_cap(script):
    runner = Runner(
        workload(memory_bytes=300 << 20), script("baseline", f"{sys.executable} -Sc 'print(len(bytes(1 << 20)))'")
    )
    assert failure_of(runner, script("greedy", f"{sys.executable} -Sc 'bytes(1 << 30)'")) == "crash"


def test_relative_paths_are_read_from_the_users_folder_and_new_files_stay_out_of_it(script, tmp_path):
    folder = tmp_path / "my folder"
    (folder / "data").mkdir(parents=True)
    (folder / "data/in").write_text("near")
    (tmp_path / "above").write_text("far")
    runner = Runner(workload("../above", folder=folder), script("baseline", 'cat data/in "$1" > out'))
    runner.run(script("same", "printf nearfar > out"))
    assert runner.isolated
    assert [path.name for path in folder.iterdir()] == ["data"]


@pytest.mark.parametrize("name", ["out", "sub/deep/out"])
@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("exists", [False, True])
def test_a_file_that_the_baseline_writes_is_compared_and_no_wrong_run_spoils_it(script, tmp_path, name, named, exists):
    folder = tmp_path / "work"
    (folder / "sub/deep").mkdir(parents=True)
    if exists:
        (folder / name).write_text("mine")
        os.utime(folder / name, (1, 1))
    runner = Runner(workload(*[name] * named, folder=folder), script("baseline", f"echo right > {name}"))
    assert runner.isolated
    assert failure_of(runner, script("wrong", f"echo wrong > {name}")) == "wrong output"
    assert failure_of(runner, script("idle", "true")) == "wrong output"
    assert (folder / name).read_text() == "mine" if exists else not (folder / name).exists()


def test_a_named_input_that_the_run_edits_is_fresh_for_each_run_and_stays_as_it_was(script, tmp_path):
    (folder := tmp_path / "work").mkdir()
    (folder / "db").write_text("mine")
    os.utime(folder / "db", (1, 1))
    Runner(workload("db", folder=folder), script("baseline", 'echo more >> "$1"; cat "$1"'))
    assert (folder / "db").read_text() == "mine"


def test_a_file_that_the_command_names_outside_its_folder_is_compared_too(script, tmp_path):
    (folder := tmp_path / "work").mkdir()
    runner = Runner(workload(str(tmp_path / "out"), folder=folder), script("baseline", 'echo right > "$1"'))
    assert not runner.isolated
    assert failure_of(runner, script("idle", "true")) == "wrong output"
    assert failure_of(runner, script("wrong", 'echo wrong > "$1"')) == "wrong output"
    assert (tmp_path / "out").read_text() == "right\n"


def test_a_declared_file_is_compared_even_under_a_check(script, tmp_path):
    (folder := tmp_path / "work").mkdir()
    runner = Runner(workload(check=("true",), outputs=("out",), folder=folder), script("baseline", "echo 1 > out"))
    assert failure_of(runner, script("wrong", "echo 2 > out")) == "wrong output"


def test_the_user_hears_of_output_that_cannot_be_checked(script):
    with pytest.raises(InputError, match="the program's path"):
        Runner(workload(), script("names itself", "echo $0"))
    with pytest.warns(UserWarning, match="only its exit status"):
        Runner(workload(), script("silent", "echo 1 >&2"))


def test_a_check_takes_the_place_of_equal_output(script):
    baseline = script("baseline", "echo ok $$")
    with pytest.raises(InputError, match="even between runs of the baseline"):
        Runner(workload(), baseline)
    runner = Runner(workload(check=("grep", "-q", "^ok")), baseline)
    runner.run(script("right", "echo ok"))
    assert failure_of(runner, script("wrong", "echo bad")) == "wrong output"


def test_a_baseline_that_fails_is_the_users_to_mend(script):
    with pytest.raises(InputError, match="job: the command exited with status 2: no input"):
        Runner(workload(), script("baseline", "echo no input >&2; exit 2"))
    with pytest.raises(InputError, match="no-such-program"):
        Runner(workload(), Path("no-such-program"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("./program 3", "must have {exe}"),
        ("{exe} < in", "no shell"),
        ("{exe} <in", "no shell"),
        ("{exe} 2>/dev/null", "no shell"),
        ("{exe} 'open", "quotation"),
        ("", "not a command"),
    ],
)
def test_a_command_that_would_not_do_what_it_says_is_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_command(text, "--run")


def test_a_commands_words_stay_text(script):
    words = parse_command("{exe} '$(echo no); *' \"a b\"", "--run")
    runner = Runner(workload(*words[1:]), script("baseline", 'printf "%s|" "$@"'))
    runner.run(script("literal", "printf '%s' '$(echo no); *|a b|'"))
