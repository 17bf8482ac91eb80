"""The drill that feeds passopt damaged inputs, and the Hypothesis strategies that damage them."""

import contextlib
import copy
import json
import shutil
import subprocess
import warnings
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

import hypothesis
from hypothesis import strategies as st

from cli.drills.harness import PATIENCE_SECONDS, Figure, Harness, none_of
from cli.drills.samples import PROGRAM, PROGRAM_OUTPUT, small_functions
from env_service.client import OptimiseResult, StatusError
from env_service.v1.environment_pb2 import SPLIT_TRAINING, ForkRequest, ResetRequest, StepRequest
from env_service.v1.sequence_pb2 import LANGUAGE_C, LEVEL_OS, CompileOptions, OptimiseRequest
from passopt import catalogue
from passopt.driver.settings import FILE_NAME, load_settings
from passopt.errors import PassoptError
from passopt.objects.object_file import read_object
from passopt.policy.network import SPEC_FILE, load_policy, shipped_policy
from ppo.config import new_config, read_settings

_CLEAR_STATUSES = ("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED", "NOT_FOUND", "FAILED_PRECONDITION")
_LAUNCHER_CONFIG = """version = 1\neffort = "fast"\nbudget = 3\npolicy = "a"\nserver = "b:1"\njobs = 2
[cache]\nfolder = "c"\nmegabytes = 9\n[plans]\nmode = "record"\n[exclude]\nfiles = ["*.c"]\nfunctions = ["f*"]"""
_TRAINING_CONFIG = 'algorithm = "dqn"\nsteps = 100\ngamma = 0.9\nbatch_size = 8\nclip = 1e-1\npipelines = ["gvn"]'
_PASSES = st.sampled_from([*catalogue.FUNCTION_PASSES, *sorted(catalogue.MODULE_PASSES), "internalize", "(", ""])
_ODD_NUMBERS = (0, -1, 2, 2**64, 1e308, 1e-300, float("nan"))
_ODD: list[object] = [None, True, *_ODD_NUMBERS, "always", "never", "speed", "\0", "\ud800", [], {}]
_VALUES = st.one_of(st.lists(_PASSES, max_size=5).map(",".join), st.sampled_from(_ODD), st.text(max_size=8))
_WORDS = [
    "",
    "-1",
    "1" * 5000,
    "1e999",
    "nan",
    "[",
    "[[a]]",
    "{}",
    '"',
    '"\\u0000"',
    '"~nobody/a"',
    "\r",
    "\ufeff",
    "é",
]

Case = tuple[st.SearchStrategy[Any], Callable[[Any], object]]  # damaged inputs, and what is done with each


@st.composite
def damaged_json(draw: st.DrawFn, document: Any) -> str:
    """Return a document with one value, at any depth, replaced, removed or added to."""
    parent = document = copy.deepcopy(document)
    while True:
        key = draw(st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent))))
        if not (isinstance(parent[key], dict | list) and parent[key] and draw(st.integers(0, 3))):
            break
        parent = parent[key]
    way = draw(st.sampled_from(["replace", "extend", "remove"]))
    if way == "remove":
        del parent[key]
    elif way == "extend" and isinstance(parent[key], str):
        parent[key] += f",{draw(_PASSES)}"
    else:
        parent[key] = draw(_VALUES)
    return json.dumps(document)


@st.composite
def damaged_text(draw: st.DrawFn, text: str) -> bytes:
    """Return a text with one word or line replaced by another of its own, or one word by an odd one."""
    lines = [line.split(" ") for line in text.split("\n") if line]
    at = draw(st.integers(0, len(lines) - 1))
    other = draw(st.sampled_from(lines))
    if draw(st.integers(0, 3)):
        word = draw(st.sampled_from(other) | st.sampled_from(_WORDS))
        lines[at][-1 - draw(st.integers(0, len(lines[at]) - 1))] = word
    else:
        lines[at] = other
    return "\n".join(map(" ".join, lines)).encode()


@st.composite
def damaged_bytes(draw: st.DrawFn, content: bytes) -> bytes:
    """Return content with a byte changed, bytes put in, or the rest cut off. Damage is likeliest near the ends."""
    at = draw(st.integers(-100, 100) | st.integers(0, len(content))) % len(content)
    changed = bytes([content[at] ^ draw(st.integers(1, 255))]) + content[at + 1 :]
    return content[:at] + draw(st.sampled_from([changed, changed, b"", draw(st.binary(max_size=6)) + content[at:]]))


class _Cases:
    """Each public method returns the Case for one kind of input."""

    def __init__(self, harness: Harness) -> None:
        self._harness = harness
        self._policy = shutil.copytree(shipped_policy(), harness.folder / "policy")
        limits = ("--limit=budget=16", "--limit=idle_seconds=600", "--limit=episodes=100000")
        self.server = harness.serve(harness.corpus_flag, f"--policy={self._policy}", "--jobs=1", *limits)
        self.client, self._output_of = self.server.client, cache(self._run)

    def _run(self, object_code: bytes) -> bytes:
        (self._harness.folder / "program.o").write_bytes(object_code)
        self._harness.compile("program.o", "-o", "program")
        return subprocess.run([self._harness.folder / "program"], capture_output=True, timeout=PATIENCE_SECONDS).stdout

    def _optimise(self, code: bytes, language: str = "ir", plan: str | None = None) -> OptimiseResult:
        result = self.client.optimise(
            code, language, budget=1, plan=plan, include_object=True, timeout=PATIENCE_SECONDS
        )
        if read_object(result.object).size > result.baseline_bytes:
            raise AssertionError("the result is larger than its baseline")
        return result

    def _program(self, plan: str | None = None) -> OptimiseResult:
        result = self._optimise(PROGRAM.encode(), "c", plan)
        if self._output_of(result.object) != PROGRAM_OUTPUT:
            raise AssertionError("the program prints something else")
        return result

    def plans(self) -> Case:
        found = self._program()
        if found.fallback:
            raise PassoptError(f"there is no plan to damage: {found.fallback}")
        return damaged_json(json.loads(found.plan)), self._program

    def policies(self) -> Case:
        def use(damage: tuple[str, bytes]) -> None:
            (self._policy / damage[0]).write_bytes(damage[1])
            try:
                try:
                    self._program()
                except StatusError as error:
                    raise AssertionError(f"the server did not keep its policy: {error}") from error
                load_policy(self._policy)
            finally:
                shutil.copytree(shipped_policy(), self._policy, dirs_exist_ok=True)

        spec = json.loads((self._policy / SPEC_FILE).read_bytes())
        weights = damaged_bytes((self._policy / spec["weights"]).read_bytes())
        specs = damaged_json(spec).map(str.encode)
        return st.tuples(st.just(SPEC_FILE), specs) | st.tuples(st.just(spec["weights"]), weights), use

    def configs(self) -> Case:
        def use(damage: tuple[bool, bytes]) -> object:
            (folder := self._harness.folder / "project").mkdir(exist_ok=True)
            (folder / FILE_NAME).write_bytes(damage[1])
            with contextlib.chdir(folder):
                return load_settings("a.c") if damage[0] else new_config(read_settings(folder / FILE_NAME))

        texts = ((True, _LAUNCHER_CONFIG), (False, _TRAINING_CONFIG))
        ways = [st.tuples(st.just(kind), damaged_text(text) | damaged_bytes(text.encode())) for kind, text in texts]
        return st.one_of(ways), use

    def ir(self) -> Case:
        text, bitcode = (self._harness.ir_of(small_functions(2), form) for form in ("-S", "-c"))
        return damaged_text(text.decode()) | damaged_bytes(bitcode), self._optimise

    def requests(self) -> Case:
        def send(damage: tuple[str, bytes]) -> None:
            with self.client.calling():
                self.client.channel.unary_unary(f"/passopt.v1.{damage[0]}")(damage[1], timeout=PATIENCE_SECONDS)

        episode = self.client.reset(0, length=10_000, include_task=True)
        options = CompileOptions(target="aarch64-none-elf", cpu="generic", standard="c11", level=LEVEL_OS)
        search = OptimiseRequest(language=LANGUAGE_C, budget=1, options=options, excluded_functions=["g"])
        search.text, search.frame_growth = "int f(int a) { return a; }", 1
        good = [
            ("Environment/Reset", ResetRequest(split=SPLIT_TRAINING, seed=1, length=2, keep_best=True)),
            ("Environment/Reset", ResetRequest(task=episode.task, include_task=True)),
            ("Environment/Step", StepRequest(episode_id=episode.episode_id, action=3)),
            ("Environment/Fork", ForkRequest(episode_id=episode.episode_id)),
            ("Sequence/Optimise", search),
        ]
        ways = [st.tuples(st.just(name), damaged_bytes(request.SerializeToString())) for name, request in good]
        return st.one_of(ways), send


def _try(name: str, case: Case, examples: int, seed: int) -> list[Figure]:
    counts, problems = Counter[str](), []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=examples, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
    )
    @hypothesis.given(case[0])
    def attempt(damaged: object) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):
                case[1](damaged)
            counts["results"] += 1
        except Exception as error:
            status = error.status if isinstance(error, StatusError) else _CLEAR_STATUSES[0]
            if isinstance(error, PassoptError) and status in _CLEAR_STATUSES:
                counts["errors"] += 1
            else:
                problems.append(f"{error!r:.150} for {damaged!r:.150}")

    attempt()
    return [
        Figure(f"{name}: right results, and clear errors", f"{counts['results']} and {counts['errors']}"),
        none_of(f"{name}: anything else", problems),
    ]


def mutations(harness: Harness) -> list[Figure]:
    """Damage plans, policies, configs, IR and requests. Each must get a clear error or a right result."""
    cases, figures = _Cases(harness), []
    hypothesis.configuration.set_hypothesis_home_dir(harness.folder / "hypothesis")
    sizes = {"plans": (200, 5), "policies": (100, 3), "configs": (3000, 150), "ir": (400, 15), "requests": (1000, 40)}
    for name, examples in sizes.items():
        figures += _try(name, getattr(cases, name)(), harness.size(*examples), harness.seed)
    cases.client.describe()
    faults = [line for line in cases.server.log.splitlines() if "Traceback" in line]
    return [*figures, none_of("tracebacks in the log of the server, which still answers", faults)]
