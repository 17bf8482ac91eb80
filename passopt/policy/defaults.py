"""Per-project defaults: the choices for whole files that an adapted policy starts from."""

import warnings

from msgspec import Struct
from msgspec.structs import replace

from passopt import catalogue
from passopt.errors import InputError
from passopt.levers import codegen_options
from passopt.levers.early_pipeline import EARLY_PIPELINES
from passopt.levers.late_pipeline import LATE_PIPELINES
from passopt.plans.plan import ModuleStage


class ProjectDefaults(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A project's early and late module pipelines, by name, and its back-end options. The fields are stored keys."""

    stage: str | None = None
    outlining: bool | None = None  # stored policies may have it, but the outliner is withdrawn
    ending: str = "plain"
    backend: dict[str, tuple[str, ...]] = {}  # by architecture

    def without_withdrawn(self) -> "ProjectDefaults":
        """Return these defaults less withdrawn passes. Only the outliner gets a warning: old policies all merge."""
        if self.outlining or self.ending == "outline":
            warnings.warn(f"the policy's iroutliner is left out: {catalogue.WITHDRAWN['iroutliner']}", stacklevel=2)
        return replace(self, outlining=None, ending="plain" if self.ending in ("merge", "outline") else self.ending)

    def check(self) -> None:
        """Raise InputError if a pipeline or an option is not on its allow-list."""
        for kind, name, known in (
            ("stage", self.stage, (None, *EARLY_PIPELINES)),
            ("ending", self.ending, LATE_PIPELINES),
        ):
            if name not in known:
                raise InputError(f"the {kind} {name!r:.80} is not in the catalogue")
        for options in self.backend.values():
            codegen_options.check_options(options)

    def applied_to(self, usual: ModuleStage, architecture: str, secrets: bool = True) -> ModuleStage:
        """Return `usual` with these defaults. If it starts from optimised IR, or has no options, that stays so."""
        pipeline = EARLY_PIPELINES[self.stage] if self.stage and not usual.optimised else usual.pipeline
        options = self.backend.get(architecture, usual.backend) if usual.backend else ()
        return replace(usual, pipeline=pipeline, backend=codegen_options.allowed(options, secrets))
