"""passopt in front of rustc. Most calls build a library for other crates, and become rustc at once."""

import os

from passopt.launcher.cargo import freshness
from passopt.launcher.cargo.rustc_call import RustcCall
from passopt.launcher.counts import count
from passopt.launcher.journal import note
from passopt.launcher.launch import become, restore_environment

TYPE_CHECKING = False  # importing typing would slow every call of a build
if TYPE_CHECKING:
    from passopt.driver.shared_server import AskServer

FOLDER_VARIABLE = "PASSOPT_CARGO_FOLDER"  # where the user ran the command. cargo runs rustc in the workspace's root
USERS_WRAPPER_VARIABLE = "PASSOPT_CARGO_WRAPPER"
LIBRARIES_VARIABLE = "PASSOPT_CARGO_LIBRARIES"  # the names of the workspace's own

_NOT_FOR_SIZE = 'the opt-level is not "s" or "z"'


def wrap(words: list[str], ask_server: "AskServer | None" = None) -> int:
    """Do what the command `words` of cargo's does, with a smaller program where that is safe. Return its exit code."""
    restore_environment()
    call = RustcCall([*filter(None, [os.environ.get(USERS_WRAPPER_VARIABLE)]), *words])
    has_exclusions, links = freshness.LINE_TABLES in os.environ, "link" in call.outputs
    is_own = call.crate in os.environ.get(LIBRARIES_VARIABLE, "").split()
    # cargo builds every type that a dependency lists, such as a staticlib, and uses only its archive.
    is_product = call.is_product and (is_own or not call.is_library or "CARGO_PRIMARY_PACKAGE" in os.environ)
    if not (dependency_file := call.dependency_file) or not (is_product or is_own or has_exclusions):
        return become(call.words)
    from passopt.launcher.baseline import run_as_typed
    from passopt.launcher.building import prepare_to_run_commands
    from passopt.termination import die_of

    prepare_to_run_commands()
    variable, is_archive = freshness.SEEN, links and call.is_library
    may_be_searched = (links and call.level) or (is_archive and call.is_for_lto)
    if may_be_searched and not call.has_line_tables:  # it must be built again when the first exclusion comes
        variable = freshness.LINE_TABLES
        call = RustcCall([*call.words, "-Cdebuginfo=line-tables-only"]) if has_exclusions else call
    if is_product and links and call.level:
        from passopt.launcher.cargo.program import build_program

        status, variable = build_program(call, os.environ[FOLDER_VARIABLE], ask_server), freshness.SETTINGS
    elif not (status := run_as_typed(call.words)) and is_product and links:
        count(("passed", _NOT_FOR_SIZE, 0, 0))
        note(str(call.output), "", _NOT_FOR_SIZE)
    if not status and is_own and is_archive and call.level and not call.is_for_lto:
        from passopt.launcher.cargo.libraries import keep_members

        status = keep_members(call)
    if status < 0:
        die_of(-status)
    if not status:
        freshness.depend_on(variable, dependency_file)
    return status
