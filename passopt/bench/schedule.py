"""Running the searches that a journal still lacks, several at a time."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from functools import cache

from tqdm import tqdm

from passopt.bench.journal import Journal
from passopt.bench.records import Record, Run
from passopt.bench.searcher import Searcher, Setup
from passopt.errors import PassoptError

_setup: Setup  # in a child process


def _leave_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _start(setup: Setup) -> None:
    global _setup
    _setup = setup
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    threading.Thread(target=_leave_with_parent, daemon=True).start()


@cache
def _searcher() -> Searcher:
    return Searcher(_setup)


def _measure(run: Run, baseline_instructions: int | None) -> Record:
    try:
        return _searcher().measure(run, baseline_instructions)
    except PassoptError as error:
        raise PassoptError(f"{run.project}/{run.file}: {error}") from None


def complete(runs: Sequence[Run], setup: Setup, journal: Journal[Record], jobs: int) -> None:
    """Without a cache, a run that has no CPU time yet is done again."""
    records = journal.read()
    done = {record.run for record in records if setup.cache or record.cpu_seconds is not None}
    instructions = {(record.run.engine, record.run.baseline): record.baseline_instructions for record in records}
    waiting = deque(run for run in dict.fromkeys(runs) if run not in done)
    running: set[Future[Record]] = set()
    others = set(multiprocessing.active_children())
    with (
        ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _start, (setup,)) as processes,
        tqdm(desc="searching", total=len(waiting), unit="search", disable=None) as bar,
    ):
        try:
            while waiting or running:
                while waiting and len(running) < jobs:
                    run = waiting.popleft()
                    running.add(processes.submit(_measure, run, instructions.get((run.engine, run.baseline))))
                finished, running = wait(running, return_when=FIRST_COMPLETED)
                for record in (future.result() for future in finished):
                    journal.append(record)
                    instructions[record.run.engine, record.run.baseline] = record.baseline_instructions
                    bar.update()
        except BrokenProcessPool as error:
            raise PassoptError("a search's process was killed: run the same command to go on") from error
        finally:
            for child in set(multiprocessing.active_children()) - others:
                child.kill()
