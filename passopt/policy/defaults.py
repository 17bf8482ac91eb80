"""What a policy knows of a project's whole files. A small budget cannot try these choices, so it starts from them."""

import warnings

from msgspec import Struct
from msgspec.structs import replace

from passopt import catalogue
from passopt.errors import InputError
from passopt.levers import codegen_options
from passopt.plans import size_pipelines
from passopt.plans.plan import ModuleStage


class ProjectDefaults(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Each is a name from an allow-list. The defaults leave the search to its own rules."""

    stage: str | None = None
    outlining: bool | None = None  # stored policies may have it, but the outliner is withdrawn
    ending: str = size_pipelines.DEFAULT_ENDING
    backend: dict[str, tuple[str, ...]] = {}  # by architecture

    def without_withdrawn(self) -> "ProjectDefaults":
        """Return these less any use of the outliner, with a warning, and of function merging, which all of them had."""
        if self.outlining or self.ending == "outline":
            warnings.warn(f"the policy's iroutliner is left out: {catalogue.WITHDRAWN['iroutliner']}", stacklevel=2)
        return replace(self, outlining=None, ending="plain" if self.ending in ("merge", "outline") else self.ending)

    def check(self) -> None:
        for kind, name, known in (
            ("stage", self.stage, (None, *size_pipelines.STAGES)),
            ("ending", self.ending, size_pipelines.ENDINGS),
        ):
            if name not in known:
                raise InputError(f"the {kind} {name!r:.80} is not in the catalogue")
        for options in self.backend.values():
            codegen_options.check_options(options)

    def first_stage(self, usual: ModuleStage, architecture: str, secrets: bool = True) -> ModuleStage:
        """Where the `usual` stage does without inlining or back-end options, it has its reasons, and so does this."""
        pipeline = size_pipelines.STAGES[self.stage] if self.stage and not usual.optimised else usual.pipeline
        options = self.backend.get(architecture, usual.backend) if usual.backend else ()
        return replace(usual, pipeline=pipeline, backend=codegen_options.allowed(options, secrets))

    def ending_after(self, stage: ModuleStage) -> str:
        return size_pipelines.DEFAULT_ENDING if stage.optimised else self.ending
