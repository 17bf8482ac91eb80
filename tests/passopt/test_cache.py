import fcntl
import os
import random
import shutil
import stat
from pathlib import Path

import pytest

from passopt import cache as cache_module
from passopt.cache import Cache, cache_folder, cache_key, code_identity

KEYS = [cache_key(number) for number in range(40)]


def entries(folder):
    return sorted(folder.glob("??/*"))


@pytest.fixture
def filled(tmp_path):
    cache = Cache(tmp_path)
    for key in KEYS:
        cache.put(key, key * 3)
    return cache


@pytest.fixture
def umask_002():
    before = os.umask(0o002)
    yield
    os.umask(before)


def test_damaged_entries_are_dropped_with_one_warning_and_the_others_stay(filled, tmp_path, capfd):
    rng, (empty, short, copy, *others) = random.Random(0), entries(tmp_path)
    empty.write_bytes(b"")
    short.write_bytes(short.read_bytes()[:-1])
    copy.write_bytes(others[0].read_bytes())
    for path in others[:30]:
        content = bytearray(path.read_bytes())
        content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
        path.write_bytes(content)
    found = {key: value for key in KEYS if (value := Cache(tmp_path).get(key)) is not None}
    assert found == {key: key * 3 for key in sorted(KEYS)[33:]}
    assert capfd.readouterr().err.count("was damaged") == 1


def test_the_least_recently_used_entries_go_when_the_cache_is_full(filled, tmp_path):
    for path in entries(tmp_path):
        os.utime(path, (0, 0))
    small = Cache(tmp_path, 10 * 4096)
    assert small.get(KEYS[0])
    small.put(b"new", b"value")
    assert small.get(KEYS[0]) and small.get(b"new") and len(entries(tmp_path)) == 8


def test_a_held_lock_stops_no_reader_or_writer(filled, tmp_path):
    with open(tmp_path / "blocks") as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)
        full = Cache(tmp_path, 4096)
        full.put(b"new", b"value")
        entries(tmp_path)[0].write_bytes(b"")
        assert (full.get(b"new"), full.get(min(KEYS))) == (b"value", None)


def test_the_default_folder_is_private_even_if_it_was_not(tmp_path, monkeypatch):
    monkeypatch.delenv("PASSOPT_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert stat.S_IMODE(cache_folder().stat().st_mode) == 0o700
    cache_folder().chmod(0o755)
    assert stat.S_IMODE(cache_folder().stat().st_mode) == 0o700


def test_a_folder_that_the_user_made_keeps_their_umask(tmp_path, monkeypatch, umask_002):
    (team := tmp_path / "team").mkdir()
    monkeypatch.setenv("PASSOPT_CACHE_DIR", str(team))
    Cache(cache_folder() / "results").put(KEYS[0], b"value")
    assert {stat.S_IMODE(path.stat().st_mode) for path in (team, *team.rglob("*"))} == {0o775, 0o664}


def test_code_in_any_folder_is_part_of_the_key(tmp_path, monkeypatch):
    shutil.copytree(Path(cache_module.__file__).parents[1] / "cli", tmp_path / "cli")
    monkeypatch.setattr(cache_module, "__file__", str(tmp_path / "passopt/cache.py"))
    (moved := tmp_path / "passopt/new/deep/lever.py").parent.mkdir(parents=True)
    identities = set()
    for path, text in ((moved, "a = 1"), (moved, "a = 2"), (tmp_path / "cli/cc.py", "")):
        path.write_text(text)
        identities.add(code_identity.__wrapped__())
    assert len(identities) == 3
