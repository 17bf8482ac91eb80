"""A project's own build, repeated in a scratch folder with some of its objects replaced.

Only the links that a changed object goes into are run again. Nothing is written in the user's tree.
"""

import os
import shutil
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from elftools.elf.dynamic import DynamicSection
from elftools.elf.elffile import ELFFile

from passopt.compiler.flags import without_side_effects, without_side_files
from passopt.compiler.invocation import expand, run_compiler
from passopt.compiler.toolchain import Compiler, Toolchain, identify, toolchain_for
from passopt.compiler.unit import Unit, front_end_bitcode
from passopt.driver.settings import Settings, load_settings
from passopt.engines.interface import BITCODE_MAGIC
from passopt.engines.pool import EnginePool
from passopt.errors import InputError, PassoptError, ToolchainError
from passopt.launcher.calls import EXCLUDED, speed_plan_path
from passopt.launcher.links.inputs import holds_bitcode
from passopt.objectives.speed import SpeedObjective
from passopt.objects.object_file import ObjectFile, read_contents, read_object
from passopt.plans.admission import same_code
from passopt.plans.exclusions import FunctionPatterns
from passopt.search.options import SearchOptions
from passopt.tuning.commands import Commands, Compile, LinkCall, resolved
from passopt.tuning.merged_module import MergedModule
from passopt.tuning.program import STRIPPING, LinkedProgram, Part
from passopt.tuning.relinking import Archive, Relink, for_linker
from passopt.tuning.replays import WRITES_MORE, reason_against_compile, reason_against_link, reason_not_to_save
from passopt.tuning.running import LIBRARIES
from passopt.tuning.workload import Workload

_MUST_REBUILD = "--build must rebuild everything through passopt cc, as make -B does"


def _code(image: Path) -> list[bytes]:
    contents = read_contents(image.read_bytes())
    return [contents.data(section) for section in contents.sections if section.is_code and section.loaded]


def _compiled(call: Compile) -> tuple[bytes, dict[str, int]]:
    """Return the object and the stack frames that a compile gives now. It writes none of its other files."""
    compiler, flags, source = Compiler(call.compiler, "", ""), without_side_files(call.flags), Path(call.source)
    muting = expand(compiler, flags, source, call.language, call.folder).muting_flags
    return run_compiler(compiler, (*without_side_effects(flags), *muting), source, call.language, call.folder)


def _no_assembly() -> bytes:
    raise InputError("with --build or -flto, the only profiler is wall")


def _settings(folder: Path, source: str) -> Settings:
    with chdir(folder):
        return load_settings(source)


@dataclass(eq=False)
class _Image:
    """The program or one of its shared libraries, and where its link takes each part from."""

    link: Relink
    objects: dict[Path, int] = field(default_factory=dict)  # the part that each input is
    archives: dict[Archive, dict[int, int]] = field(default_factory=dict)  # the part that each member is
    libraries: list["_Image"] = field(default_factory=list)
    plain: Path | None = None  # as it is linked with none of its parts changed

    @cached_property
    def has_lto(self) -> bool:
        return any(holds_bitcode(str(path)) for path in self.link.inputs)

    @cached_property
    def parts(self) -> tuple[int, ...]:
        held = (index for places in self.archives.values() for index in places.values())
        return tuple(dict.fromkeys((*self.objects.values(), *held)))

    @cached_property
    def name(self) -> str:
        """The name by which the loader looks for it."""
        with self.link.first.open("rb") as file:
            tables = (each for each in ELFFile(file).iter_sections() if isinstance(each, DynamicSection))
            names = (str(vars(tag)["soname"]) for table in tables for tag in table.iter_tags("DT_SONAME"))
            return os.path.basename(next(names, self.link.first.name))


class Project:
    """What a program is made of: its links, and the compiles of their objects. Raises InputError.

    Its files last as long as `scratch`. Unless it is `built`, the commands have not been run.
    """

    def __init__(self, commands: Commands, executable: Path, scratch: Path, built: bool = True) -> None:
        self._commands, self.scratch, self.built = commands, scratch.resolve(), built
        self._by_name = defaultdict[str, list[Compile]](list)
        for output, call in commands.compiles.items():
            self._by_name[output.name].append(call)
        self._contents: dict[Compile, bytes] = {}
        self._started: set[Path] = set()
        self.compiles: dict[Compile, int] = {}  # each one's index among the parts
        self.objects: list[ObjectFile] = []
        self.images: dict[Path, _Image] = {}  # each after the libraries that it needs, so the program is the last
        if not (link := commands.links.get(resolved(Path(), str(executable)))):
            raise InputError(f"the build did not link {executable}: {_MUST_REBUILD}, and --exe must be a link's output")
        self.program = self._image(link)
        if not (self.compiles or any(image.has_lto for image in self.images.values())):
            raise InputError(f"the build compiled no object of {executable}: {_MUST_REBUILD}")
        names = Counter(image.name for image in self.libraries)
        if twice := [name for name, count in names.items() if count > 1]:
            raise InputError(f"{executable} has two shared libraries that are named {twice[0]}")

    @property
    def libraries(self) -> list[_Image]:
        return list(self.images.values())[:-1]

    def other_compiles(self, call: Compile) -> list[Compile]:
        """Return the build's other compiles of the same source, as for a library that is both static and shared."""
        in_links = (each for link in self._commands.links.values() for each in link.compiles)
        return [each for each in {*self._commands.compiles.values(), *in_links} - {call} if each.path == call.path]

    def toolchain(self) -> Toolchain:
        """Return the clang that most of the program is compiled with, and its LLVM library."""
        failures = []
        merging = [image.link.call for image in self.images.values() if image.has_lto]
        calls = [(tuple(call.line.compiler), call.folder, "") for call in merging]
        calls = calls or [(call.compiler, call.folder, call.source) for call in self.compiles]
        for compiler, _ in Counter(compiler for compiler, *_ in calls).most_common():
            _, folder, source = next(call for call in calls if call[0] == compiler)
            try:
                library = _settings(folder, source).config.libllvm or None
                return toolchain_for(identify(*compiler), library=library)
            except ToolchainError as failure:
                failures.append(failure)
        raise failures[0]

    def _content(self, call: Compile) -> bytes:
        """Return a compile's object. One that the build has not left is compiled again."""
        if call not in self._contents:
            left = call.output and call.output.is_file() and call.output.read_bytes()
            self._contents[call] = left or _compiled(call)[0]
        return self._contents[call]

    def _is_native(self, call: Compile) -> bool:
        return not self._content(call).startswith(BITCODE_MAGIC)

    def _part(self, call: Compile) -> int:
        if call not in self.compiles:
            self.objects.append(read_object(self._content(call)))
            self.compiles[call] = len(self.compiles)
        return self.compiles[call]

    def _missing(self, link: LinkCall) -> dict[Path, Compile]:
        """Return the inputs of a link that are not objects on disk, each with the compile that makes its object."""
        named = (resolved(link.folder, each.path) for each in link.line.inputs)
        deleted = {path: call for path in named if (call := self._commands.compiles.get(path)) and not path.exists()}
        return deleted | {call.path: call for call in link.compiles}

    def _image(self, call: LinkCall) -> _Image:
        self._started.add(call.output)
        missing = self._missing(call)
        made = {path: self.saved(path, self._content(each), self.scratch) for path, each in missing.items()}
        image = _Image(Relink(call, made, self.scratch))
        if self.built and image.has_lto and (reason := reason_against_link(call)):
            raise InputError(f"cannot tune {call.output.name}, which is built with -flto: {reason}")
        if self.built and not (call.output.is_file() and _code(image.link.first) == _code(call.output)):
            # Under -Os, say, the build has left passopt's code and not the compiler's.
            cause = next((f": {each}" for each in map(reason_against_compile, missing.values()) if each), "")
            raise InputError(f"linking {call.output} again gives other code than the build left there{cause}")
        image.objects = {path: self._part(each) for path, each in missing.items() if self._is_native(each)}
        for path in image.link.inputs:
            if library := self._commands.links.get(path):
                self._add_library(image, library)
            elif (source := self._commands.compiles.get(path)) and self._is_native(source):
                image.objects[path] = self._part(source)
            elif places := dict(self._members(archive := Archive(path))):
                image.archives[archive] = places
        self.images[call.output] = image
        return image

    def _add_library(self, image: _Image, call: LinkCall) -> None:
        if "-shared" not in (each.name for each in call.line.options):  # such as a partial link, which stays as it is
            return
        if call.output in self._started and call.output not in self.images:
            raise InputError(f"{call.output.name} and {image.name} are linked with each other")
        image.libraries.append(self.images.get(call.output) or self._image(call))

    def _members(self, archive: Archive) -> Iterator[tuple[int, int]]:
        """Yield the place and the part of each member that the build compiled."""
        for place, member in enumerate(archive.members):
            for call in self._by_name.get(os.path.basename(member.name), ()):
                with suppress(PassoptError):  # its source has gone too
                    if self._is_native(call) and self._content(call) == member.read():
                        yield place, self._part(call)
                        break

    @staticmethod
    def saved(like: Path, content: bytes, scratch: Path) -> Path:
        """Return a new file for an object. It is named `like` the input, since a linker script may go by that."""
        path = Path(tempfile.mkdtemp(dir=scratch), like.name if like.suffix in (".o", ".obj") else f"{like.stem}.o")
        path.write_bytes(content)
        return path


class ProjectBuild:
    """The `Build` of a project: each part is compiled and linked as the project's own commands do it."""

    def __init__(self, project: Project, workload: Workload, compiler: Compiler, pool: EnginePool) -> None:
        self._project, self._workload, self._compiler, self._pool = project, workload, compiler, pool
        self._compiles = list(project.compiles)
        merging = [image for image in project.images.values() if image.has_lto]
        self._merged_part = {image: index for index, image in enumerate(merging, len(self._compiles))}
        self._merged = {at: MergedModule(each.link, pool, project.scratch) for each, at in self._merged_part.items()}
        found = [
            *((Path(os.path.relpath(call.path)), Path(speed_plan_path(call.path))) for call in self._compiles),
            *((module.name, module.plan_path) for module in self._merged.values()),
        ]
        objects = (*project.objects, *(module.unit.baseline for module in self._merged.values()))
        self.sources: Sequence[Path] = [source for source, _ in found]
        self.plan_paths: Sequence[Path] = [path for _, path in found]
        self.parts: Sequence[Part] = [Part(built, _no_assembly) for built in objects]

    def _held_by(self, image: _Image) -> tuple[int, ...]:
        return (*image.parts, self._merged_part[image]) if image in self._merged_part else image.parts

    def _reason_against(self, index: int, settings: Settings) -> str | None:
        """Return why a later build would not replay a plan for this part as it was timed."""
        call = self._compiles[index]
        if settings.source_excluded:
            return EXCLUDED
        if self.plan_paths.count(self.plan_paths[index]) > 1:
            return "the program has it compiled in several ways, and a source has one plan"
        if any(index in image.parts for image in self._merged_part):
            return "it is compiled without -flto, for a link that has it"
        links = (image.link for image in self._project.images.values() if index in image.parts)
        if not call.output and any(link.has_option("Map") or link.has_option("dependency-file") for link in links):
            return WRITES_MORE
        if (compiler := identify(*call.compiler)).major != self._compiler.major:
            return f"{compiler.name} is not of the same LLVM as {self._compiler.name}"
        return reason_against_compile(call)

    def objective(self, index: int, options: SearchOptions) -> SpeedObjective:
        if self._project.built and (reason := reason_not_to_save(self.plan_paths[index])):  # it is all the user gets
            raise PassoptError(reason)
        for image in (image for image, part in self._merged_part.items() if part == index):
            no_secrets = options.no_secrets or _settings(image.link.call.folder, "").config.no_secrets
            return self._merged[index].objective(replace(options, no_secrets=no_secrets))
        call = self._compiles[index]
        if reason := self._reason_against(index, settings := _settings(call.folder, call.source)):
            raise PassoptError(reason)
        if not same_code(baseline := read_object(*_compiled(call)), self.parts[index].object):
            raise PassoptError("compiling it again gives other code than the build did")
        return self._objective(call, baseline, settings, options)

    def _objective(
        self, call: Compile, baseline: ObjectFile, settings: Settings, options: SearchOptions
    ) -> SpeedObjective:
        compiler, flags, source = identify(*call.compiler), without_side_files(call.flags), Path(call.source)
        expansion = expand(compiler, flags, source, call.language, call.folder)
        bitcode = front_end_bitcode(compiler, flags, source, call.language, call.folder, expansion)
        unit = Unit(call.source, compiler, flags, bitcode, baseline, call.folder, expansion)
        config = settings.config
        excluded = FunctionPatterns(config.exclude.functions) if config.exclude.functions else None
        options = replace(options, excluded=excluded, no_secrets=options.no_secrets or config.no_secrets)
        return SpeedObjective(unit, self._pool, options)

    def other_builds(self, index: int) -> set[str]:
        found = set()
        for call in self._project.other_compiles(self._compiles[index]) if index not in self._merged else ():
            with suppress(PassoptError):  # a replay gets no further with it
                baseline, settings = read_object(*_compiled(call)), _settings(call.folder, call.source)
                found.add(self._objective(call, baseline, settings, SearchOptions()).fingerprint)
        return found

    def _link(self, image: _Image, changed: dict[int, bytes], more: Sequence[str], output: Path, top: Path) -> None:
        """Link one image into `output`, with the libraries that lie under `top`."""
        image.link.check_inputs()
        project, own = self._project, image.objects.items()
        replaced = {path: project.saved(path, changed[index], top) for path, index in own if index in changed}
        for archive, places in image.archives.items():
            if contents := {place: changed[index] for place, index in places.items() if index in changed}:
                replaced[archive.path] = archive.rewritten(contents, top)
        replaced |= {each.link.call.output: top / LIBRARIES / each.name for each in image.libraries}
        first, last = [], list(more)
        if project.libraries:  # The older kind of search path comes before LD_LIBRARY_PATH, which a run may set.
            beside = f"$ORIGIN/{LIBRARIES}" if image is project.program else "$ORIGIN"
            first = for_linker("-rpath", beside, "-rpath-link", str(top / LIBRARIES))
            last += for_linker("--disable-new-dtags", *(() if image is project.program else ("-soname", image.name)))
        if (merged := self._merged_part.get(image, -1)) not in changed:
            return image.link.run(replaced, output, first, last)
        with self._merged[merged].holding(changed[merged], judged=not more) as (inputs, options):
            image.link.run(replaced, output, [*inputs, *first], [*last, *options])

    def _changed(self, parts: Sequence[Part]) -> dict[int, bytes]:
        return {index: part.object.content for index, part in enumerate(parts) if part is not self.parts[index]}

    @contextmanager
    def linked(self, parts: Sequence[Part], more: Sequence[str] = ()) -> Iterator[LinkedProgram]:
        project, changed = self._project, self._changed(parts)
        with tempfile.TemporaryDirectory(dir=project.scratch) as scratch:
            (top := Path(scratch)).joinpath(LIBRARIES).mkdir()
            paths = {image: top / LIBRARIES / image.name for image in project.libraries}
            paths[project.program] = executable = top / project.program.link.first.name
            for image, path in paths.items():
                if not changed.keys().isdisjoint(self._held_by(image)):
                    self._link(image, changed, more, path, top)
                elif image.plain:
                    shutil.copy(image.plain, path)
                else:
                    self._link(image, {}, (), path, top)
                    image.plain = Path(shutil.copy(path, tempfile.mkdtemp(dir=project.scratch)))
            held = {path: self._held_by(image) for image, path in reversed(paths.items())}
            yield LinkedProgram(self._workload, self._compiler, tuple(parts), executable, held)

    def deliverable(self, program: LinkedProgram) -> bytes:
        """Return nothing for a project that has its own build, and else the program with any stripping flags."""
        if self._project.built:
            return b""
        with tempfile.TemporaryDirectory(dir=self._project.scratch) as scratch:
            stripping = [flag for flag in self._workload.flags + self._workload.link_flags if flag in STRIPPING]
            output = Path(scratch, program.executable.name)
            self._link(self._project.program, self._changed(program.parts), stripping, output, Path(scratch))
            return output.read_bytes()
