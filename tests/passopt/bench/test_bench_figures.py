import sys

import pytest

from passopt.bench.comparisons import Record, Run, compare, comparison_tables
from passopt.bench.results import Journal
from passopt.bench.usage import usage_of
from passopt.errors import InputError, ToolchainError


def record(file, size, method="policy", seed=0, seconds=1.0, baseline=2000):
    run = Run("libllvm", "development", file[0], file, "x86-64", file, method, "", 16, seed)
    fallback = "no candidate was smaller" if size == baseline else None
    return Record(run, baseline, size, 100, 100 if fallback else 81, 2, 32, 0, fallback, seconds)


def test_figures_match_those_worked_out_on_paper():
    first = [record("a1", 1280), record("b1", 8000, baseline=8000, seconds=3.0)]
    second = [record("a1", 1620, seed=1, seconds=None), record("b1", 8000, seed=1, baseline=8000, seconds=5.0)]
    (cell,) = compare(first + second, ["x86-64"])[0].cells
    assert cell.seed_gains == pytest.approx({0: 0.2, 1: 0.1})
    assert (cell.gain, cell.median_gain, cell.instruction_gain) == pytest.approx((0.15, 0.1375, 0.1))
    assert cell.project_gains == pytest.approx({"a": 0.275, "b": 0})
    assert (cell.baseline_bytes, cell.bytes, cell.tries, cell.cpu_seconds) == (10000, 9450, 16, 5)
    assert (cell.fallbacks, cell.fallback_reasons, cell.larger) == (1, {"no candidate was smaller": 2}, 0)


def test_cells_with_different_files_are_never_put_side_by_side():
    records = [record("a1", 1000), record("a2", 2000), record("a1", 1500, "random"), record("a1", 1000, seed=1)]
    whole, part = comparisons = compare(records, ["x86-64"])
    assert [(cell.method, len(cell.seed_gains)) for cell in whole.cells] == [("policy", 1)]
    assert [(cell.method, cell.gain) for cell in part.cells] == [("policy", 0.5), ("random", 0.25)]
    assert "only 1 of the 2 files" in comparison_tables(comparisons)


def test_cpu_time_is_not_given_for_part_of_the_files_and_a_larger_object_shows():
    (cell,) = compare([record("a1", 1000), record("a2", 2001, seconds=None)], ["x86-64"])[0].cells
    assert (cell.cpu_seconds, cell.larger) == (None, 1)


def test_a_journal_goes_on_after_a_line_that_was_cut_short(tmp_path):
    journal, records = Journal(tmp_path / "results.jsonl", Record), [record("a1", 1000), record("a2", 1000)]
    journal.append(records[0])
    journal.path.write_bytes(journal.path.read_bytes() + b'{"version":1,"rec')
    assert journal.read() == records[:1]
    journal.append(records[1])
    assert journal.read() == records


@pytest.mark.parametrize(("text", "cause"), [("junk\n", "line 1"), ('{"version":9,"record":0}\n', "version 9")])
def test_a_journal_that_cannot_be_read_says_why(tmp_path, text, cause):
    (tmp_path / "results.jsonl").write_text(text)
    with pytest.raises(InputError, match=cause):
        Journal(tmp_path / "results.jsonl", Record).read()


def test_a_command_answers_for_its_children():
    child = "import time\nheld = b'x' * 200_000_000\nwhile time.process_time() < 0.3: pass\ntime.sleep(1)"
    used = usage_of(
        [sys.executable, "-c", f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"]
    )
    assert used.cpu_seconds >= 0.3 and used.resident_bytes >= used.proportional_bytes > 200_000_000


def test_a_command_that_fails_is_not_timed():
    with pytest.raises(ToolchainError, match="no good"):
        usage_of([sys.executable, "-c", "raise SystemExit('no good')"])
