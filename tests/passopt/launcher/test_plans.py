import json
import re
import shutil

import pytest

WORDS = ("clang-22", "-Oz", "-c", "mix.c")
BASELINE = re.compile(rb"^(?!.*(-###|-emit-llvm)).*-c mix.c", re.MULTILINE)  # among the compiler's logged calls


@pytest.fixture(scope="module")
def recorded(new_project):
    project = new_project()
    project.write("passopt.toml", "[plans]\nmode = 'replay'\nfolder = 'ci/plans'")
    project.cc(*WORDS, f"-I{project.folder}", '-DCOMMIT="a"', PASSOPT_PLANS="record", PASSOPT_BUDGET="4")
    return project


@pytest.fixture
def checkout(recorded, project):
    shutil.copytree(recorded.folder, project.folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.o"))
    return project


def test_another_checkout_replays_to_the_same_bytes_without_a_policy(recorded, checkout):
    done = checkout.cc(*WORDS, f"-I{checkout.folder}", '-DCOMMIT="b"', PYTHONPROFILEIMPORTTIME="1")
    assert checkout.read("mix.o") == recorded.read("mix.o")
    assert "numpy" not in done.stderr
    stats = checkout.stats()
    assert (stats["smaller"], stats["plans_replayed"], stats["plans_stale"]) == (1, 1, 0)


def test_a_replay_digest_spares_the_baseline_but_not_the_diagnostics(recorded, checkout):
    checkout.write("clang-logged", '#!/bin/sh\necho "$@" >> log\nexec clang-22 "$@"\n')
    (checkout / "clang-logged").chmod(0o755)
    checkout.cc("./clang-logged", *WORDS[1:], "-MD")
    assert checkout.read("mix.o") == recorded.read("mix.o")
    assert checkout.read("mix.d").startswith(b"mix.o: mix.c")
    assert not BASELINE.search(checkout.read("log"))
    assert "no previous prototype" in checkout.cc("./clang-logged", *WORDS[1:], "-Wmissing-prototypes").stderr
    assert checkout.read("mix.o") == recorded.read("mix.o")
    assert BASELINE.search(checkout.read("log"))


def test_a_replay_digest_spares_the_baseline_of_a_plan_with_frame_pointers(project):
    calls = "put(a); put(b); put(c); put(d); return a ^ b ^ c ^ d;"
    project.write("mix.c", f"void put(long); long mix(long a, long b, long c, long d) {{ {calls} }}")
    project.write("clang-logged", '#!/bin/sh\necho "$@" >> log\nexec clang-22 "$@"\n')
    (project / "clang-logged").chmod(0o755)
    words = ("./clang-logged", "--target=x86_64-linux-gnu", *WORDS[1:])
    project.cc(*words, PASSOPT_PLANS="record", PASSOPT_POLICY="fixed")
    (plan,) = (project / "passopt-plans").glob("*.json")
    assert json.loads(plan.read_text())["frame_pointers"] == ["mix"]
    recorded = project.read("mix.o")
    project.write("log", "")
    project.cc(*words, PASSOPT_PLANS="replay")
    assert project.read("mix.o") == recorded and not BASELINE.search(project.read("log"))


def test_a_replay_digest_of_version_1_leads_to_a_full_replay(recorded, checkout):
    (digest,) = (checkout / "ci/plans").glob("*.receipt")
    digest.write_text(json.dumps(json.loads(digest.read_text()) | {"version": 1, "baseline_bytes": 99_999}))
    assert checkout.cc(*WORDS).stderr == ""
    assert checkout.read("mix.o") == recorded.read("mix.o")
    assert checkout.stats()["baseline_bytes"] == recorded.stats()["baseline_bytes"]


def test_a_withdrawn_pass_is_left_out_with_one_line(checkout):
    (path,) = (checkout / "ci/plans").glob("*.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"ending": "mergefunc"}))
    lines = checkout.cc(*WORDS).stderr.splitlines()
    assert lines and all(line.startswith("passopt: warning: the plan's mergefunc") for line in lines)


def test_a_stale_plan_is_noticed_and_does_no_harm(checkout):
    checkout.write("mix.c", "unsigned mix(unsigned x, unsigned y) { return x / 3 + y; }")
    checkout.run(*WORDS, "-o", "plain.o")
    assert "stale plan" in checkout.cc(*WORDS).stderr
    assert checkout.size("mix.o") <= checkout.size("plain.o")
    assert checkout.stats()["plans_stale"] == 1
    done = checkout.cc(*WORDS, "-DBUILD=2", check=False, PASSOPT_STRICT="1")
    assert done.returncode == 1 and "stale plan" in done.stderr and not (checkout / "mix.o").exists()


def test_a_plan_survives_flags_that_leave_the_code_unchanged(recorded, checkout):
    checkout.cc(*WORDS, "-DBUILD=124", "-Wall", "-g", "-fstack-usage", "-fno-common", PASSOPT_STRICT="1")
    assert checkout.size("mix.o") == recorded.size("mix.o")


def test_builds_that_differ_keep_a_plan_each(project):
    words = ("clang-22", "--target=arm-none-eabi", "-Oz", "-c", "mix.c")
    recorded = {}
    for cpu in ("-mcpu=cortex-m0", "-mcpu=cortex-m4"):
        project.cc(*words, cpu, "-DBUILD=1", PASSOPT_PLANS="record")
        recorded[cpu] = project.read("mix.o")
    replay = {"PASSOPT_PLANS": "replay", "PASSOPT_STRICT": "1"}
    for cpu, content in recorded.items():
        project.cc(*words, "-DBUILD=2", cpu, **replay)
        assert project.read("mix.o") == content
    done = project.cc(*words, "-mcpu=cortex-m23", check=False, **replay)
    assert done.returncode == 1 and "no plan" in done.stderr and not (project / "mix.o").exists()


def test_a_missing_or_broken_plan_leaves_the_compilers_object(checkout):
    checkout.run(*WORDS, "-o", "plain.o")
    checkout.run(*WORDS, "-Dfirst=other", "-o", "other.o")
    assert "no plan" in checkout.cc(*WORDS, "-Dfirst=other").stderr
    assert checkout.read("mix.o") == checkout.read("other.o")
    (plan,) = (checkout / "ci/plans").glob("mix.c.*.json")
    plan.write_text("<<<<<<< HEAD")
    assert plan.name in checkout.cc(*WORDS).stderr
    assert checkout.read("mix.o") == checkout.read("plain.o")
    assert checkout.stats()["plans_missing"] == 1


def test_neither_a_replay_digest_nor_the_cache_hides_a_new_config_file(project):
    project.write("board.cfg", "")
    words = ("clang-22", "--target=thumbv7em-none-eabi", "--config=./board.cfg", "-Oz", "-c", "mix.c")
    project.cc(*words, PASSOPT_PLANS="record")
    project.cc(*words, PASSOPT_PLANS="replay")
    project.write("board.cfg", "-mllvm -enable-tbaa=false")
    project.cc(*words, PASSOPT_PLANS="replay")
    project.run(*words, "-o", "plain.o")
    assert project.read("mix.o") == project.read("plain.o") and project.stats()["smaller"] == 2
