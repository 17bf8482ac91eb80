import fcntl
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cli.stats import summarise
from passopt.launcher import counts


def test_no_count_is_lost_while_the_log_is_added_up(tmp_path, monkeypatch):
    monkeypatch.setenv("PASSOPT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(counts, "_COMPACT_ABOVE_BYTES", 300)
    monkeypatch.setattr(counts, "_LOCK_TRIES", 100_000)  # a busy machine must not pass for a stopped holder
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(counts.count, [("smaller", "", 100, 90), ("passed", "a\treason\n", 0, 0)] * 100))
    summary = summarise(counts.read_totals())
    assert (summary["calls"], summary["bytes_saved"], summary["passed_through"]) == (200, 1000, {"a reason": 100})
    assert Path(counts.log_path()).stat().st_size <= 300


def test_a_call_is_counted_while_another_holds_the_lock(tmp_path, monkeypatch):
    monkeypatch.setenv("PASSOPT_CACHE_DIR", str(tmp_path))
    fcntl.flock(folder := os.open(tmp_path, os.O_RDONLY), fcntl.LOCK_EX)
    counts.count(("smaller", "", 100, 90))
    os.close(folder)
    assert summarise(counts.read_totals())["calls"] == 1
