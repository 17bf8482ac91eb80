"""Damaged plans, policies, configs, IR and requests: each must get a clear error or a right result."""

import contextlib
import json
import shutil
import subprocess
import warnings
from collections import Counter
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import hypothesis
from hypothesis import strategies as st

from cli.drills.damage import damaged_bytes, damaged_json, damaged_text
from cli.drills.findings import Finding, none_of
from cli.drills.harness import PATIENCE_SECONDS, Rig
from cli.drills.samples import PROGRAM, PROGRAM_OUTPUT, corpus_of, small_functions
from env_service.client import Client, Connection, StatusError
from env_service.replies import OptimiseResult
from env_service.v1 import environment_pb2, sequence_pb2
from passopt.compiler.toolchain import find_toolchain
from passopt.driver.settings import FILE_NAME, load_settings
from passopt.errors import PassoptError
from passopt.objects.object_file import read_object
from passopt.policy.network import SPEC_FILE, load_policy, shipped_policy
from ppo.config import new_config, read_settings

_CLEAR_STATUSES = ("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED", "NOT_FOUND", "FAILED_PRECONDITION")
_LAUNCHER_CONFIG = """version = 1\neffort = "fast"\nbudget = 3\npolicy = "a"\nserver = "b:1"\njobs = 2
[cache]\nfolder = "c"\nmegabytes = 9\n[plans]\nmode = "record"\n[exclude]\nfiles = ["*.c"]\nfunctions = ["f*"]"""
_TRAINING_CONFIG = 'algorithm = "dqn"\nsteps = 100\ngamma = 0.9\nbatch_size = 8\nclip = 1e-1\npipelines = ["gvn"]'

Case = tuple[st.SearchStrategy[Any], Callable[[Any], object]]  # damaged inputs, and what is done with each


class _Cases:
    def __init__(self, rig: Rig) -> None:
        self._rig, self._compiler = rig, find_toolchain().compiler.command
        self._policy = shutil.copytree(shipped_policy(), rig.folder / "policy")
        limits = ("--limit=budget=16", "--limit=idle_seconds=600", "--limit=episodes=100000")
        self.server = rig.serve(f"--corpus={corpus_of(rig)}", f"--policy={self._policy}", "--jobs=1", *limits)
        self.client, self._output_of = Client(self.server.address), cache(self._run)

    def _run(self, object_code: bytes) -> bytes:
        (self._rig.folder / "program.o").write_bytes(object_code)
        subprocess.run([*self._compiler, "program.o", "-o", "program"], cwd=self._rig.folder, check=True)
        return subprocess.run([self._rig.folder / "program"], capture_output=True, timeout=PATIENCE_SECONDS).stdout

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

    def _ir(self, form: str) -> bytes:
        command = [*self._compiler, "-Oz", form, "-emit-llvm", "-Xclang", "-disable-llvm-passes", "-xc", "-", "-o-"]
        return subprocess.run(command, input=small_functions(2).encode(), capture_output=True, check=True).stdout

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
            (folder := self._rig.folder / "project").mkdir(exist_ok=True)
            (folder / FILE_NAME).write_bytes(damage[1])
            with contextlib.chdir(folder):
                return load_settings("a.c") if damage[0] else new_config(read_settings(folder / FILE_NAME))

        texts = ((True, _LAUNCHER_CONFIG), (False, _TRAINING_CONFIG))
        ways = [st.tuples(st.just(kind), damaged_text(text) | damaged_bytes(text.encode())) for kind, text in texts]
        return st.one_of(ways), use

    def ir(self) -> Case:
        return damaged_text(self._ir("-S").decode()) | damaged_bytes(self._ir("-c")), self._optimise

    @cached_property
    def _connection(self) -> Connection:
        return Connection(self.server.address)

    def requests(self) -> Case:
        def send(damage: tuple[str, bytes]) -> None:
            with self._connection.calling():
                self._connection.channel.unary_unary(f"/passopt.v1.{damage[0]}")(damage[1], timeout=PATIENCE_SECONDS)

        episode = self.client.reset(0, length=10_000, include_task=True)
        options = sequence_pb2.CompileOptions(
            target="aarch64-none-elf", cpu="generic", standard="c11", level=sequence_pb2.LEVEL_OS
        )
        search = {"text": "int f(int a) { return a; }", "language": "LANGUAGE_C", "budget": 1, "frame_growth": 1}
        good = [
            (
                "Environment/Reset",
                environment_pb2.ResetRequest(split=environment_pb2.SPLIT_TRAINING, seed=1, length=2, keep_best=True),
            ),
            ("Environment/Reset", environment_pb2.ResetRequest(task=episode.task, include_task=True)),
            ("Environment/Step", environment_pb2.StepRequest(episode_id=episode.episode_id, action=3)),
            ("Environment/Fork", environment_pb2.ForkRequest(episode_id=episode.episode_id)),
            ("Sequence/Optimise", sequence_pb2.OptimiseRequest(options=options, excluded_functions=["g"], **search)),  # type: ignore[arg-type]
        ]
        return st.one_of(
            [st.tuples(st.just(name), damaged_bytes(each.SerializeToString())) for name, each in good]
        ), send


def _try(name: str, case: Case, examples: int, seed: int) -> list[Finding]:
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
        Finding(f"{name}: right results, and clear errors", f"{counts['results']} and {counts['errors']}"),
        none_of(f"{name}: anything else", problems),
    ]


def run(rig: Rig) -> list[Finding]:
    cases, findings = _Cases(rig), []
    hypothesis.configuration.set_hypothesis_home_dir(rig.folder / "hypothesis")
    sizes = {"plans": (200, 5), "policies": (100, 3), "configs": (3000, 150), "ir": (400, 15), "requests": (1000, 40)}
    with cases.client:
        for name, examples in sizes.items():
            findings += _try(name, getattr(cases, name)(), rig.size(*examples), rig.seed)
        cases.client.describe()
    faults = [line for line in cases.server.said.splitlines() if "Traceback" in line]
    return [*findings, none_of("tracebacks in the log of the server, which still answers", faults)]
