"""How `passopt infer` and `passopt cc` ask a shared server for a plan."""

from env_service.client import Client, Progress, StatusError
from env_service.compile_options import options_like
from passopt.driver.shared_server import SERVED_OBJECTIVE, PlanReply, PlanRequest, ServerAway
from passopt.errors import ServerError

_GREETING_SECONDS = 5.0  # a build waits no longer for a server that is silent


def _check_server(client: Client, request: PlanRequest) -> None:
    """Raise ServerError, before any code is sent, unless the server answers and has our LLVM and engine."""
    try:
        theirs, ours = client.describe(_GREETING_SECONDS), request.engine
    except StatusError as error:
        if error.status == "RESOURCE_EXHAUSTED":
            raise
        silent = error.status == "DEADLINE_EXCEEDED"
        raise ServerAway(f"no server answers at {client.address}" if silent else str(error)) from error
    if (theirs.llvm_version, theirs.engine) != (ours.llvm_version, ours.name):
        raise ServerError(
            f"the server at {client.address} has LLVM {theirs.llvm_version[:20]} ({theirs.engine[:20]}), "
            f"and this is LLVM {ours.llvm_version} ({ours.name})"
        )


def ask_for_plan(request: PlanRequest) -> PlanReply:
    """Have the server search the request's unit. Raises ServerAway if it cannot be used at all."""
    options = request.options

    def advance(progress: Progress) -> None:
        if options.progress:
            options.progress(progress.tries, progress.allowed_tries)

    with Client(request.address, keepalive=True) as client:
        _check_server(client, request)
        result = client.optimise(
            request.bitcode,
            budget=options.budget,
            seed=options.seed,
            options=options_like(request.flags),
            objective=SERVED_OBJECTIVE,
            frame_growth=options.frame_growth,
            excluded_functions=request.excluded,
            no_secrets=options.no_secrets,
            keep_speed=options.keep_speed,
            progress=advance,
        )
    return PlanReply(result.plan, result.fallback, result.tries, result.timeouts)
