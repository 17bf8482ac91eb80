"""What a policy knows of a project's whole files. A small budget cannot try these choices, so it starts from them."""

from msgspec import Struct
from msgspec.structs import replace

from passopt import backend, stages
from passopt.errors import InputError
from passopt.plan import ModuleStage


class Habits(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Each is a name from an allow-list. The defaults leave the search to its own rules."""

    stage: str | None = None
    outlining: bool | None = None  # whether the stage outlines, where the budget cannot measure it
    ending: str = stages.DEFAULT_ENDING
    backend: dict[str, tuple[str, ...]] = {}  # by architecture

    def check(self) -> None:
        for kind, name, known in (
            ("stage", self.stage, (None, *stages.STAGES)),
            ("ending", self.ending, stages.ENDINGS),
        ):
            if name not in known:
                raise InputError(f"the {kind} {name!r:.80} is not in the catalogue")
        for options in self.backend.values():
            backend.check_options(options)

    def first_stage(self, usual: ModuleStage, architecture: str) -> ModuleStage:
        """Where the `usual` stage does without inlining or back-end options, it has its reasons, and so does this."""
        pipeline = stages.STAGES[self.stage] if self.stage and not usual.optimised else usual.pipeline
        options = self.backend.get(architecture, usual.backend) if usual.backend else ()
        return replace(usual, pipeline=pipeline, backend=options)

    def ending_after(self, stage: ModuleStage) -> str:
        return stages.DEFAULT_ENDING if stage.optimised else self.ending
