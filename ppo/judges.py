"""The local servers that spot checks are compiled on: one for each LLVM that the remote servers have."""

from collections.abc import Sequence
from contextlib import ExitStack

from env_service.replies import Description
from passopt.cluster.setups import Setup, server_options
from passopt.errors import ServerError, ToolchainError
from passopt.policy.network import Policy
from ppo.console import TROUBLE, say
from ppo.endpoint import Endpoint
from ppo.fleet import Fleet, Member
from ppo.own_server import own_server
from ppo.spot_checks import USUAL_SHARE, CheckedServer, setup_of


def _judge(served: Description, policy: Policy, stack: ExitStack) -> Fleet:
    """Raises ToolchainError if this machine would not give the same episodes."""
    if policy.objective != "size":
        raise ToolchainError("no two machines time a program alike")
    try:
        toolchain = Setup(served.engine, served.compiler.rpartition(" ")[2]).toolchain()
    except ToolchainError as error:
        raise ToolchainError(f"it is {setup_of(served)}, and this machine lacks that LLVM") from error
    server = stack.enter_context(own_server("the server for spot checks", policy, **server_options(toolchain)))
    if setup_of(server.description) != setup_of(served):
        raise ToolchainError(f"it is {setup_of(served)}, and this is {setup_of(server.description)}")
    return stack.enter_context(Fleet([server]))


def with_spot_checks(
    endpoints: Sequence[Endpoint], policy: Policy, share: float | None, stack: ExitStack
) -> list[Member]:
    """With no `share`, a server that cannot be checked is used after a warning. With one it is refused."""
    judges, members = dict[str, Fleet](), list[Member]()
    for endpoint in endpoints:
        setup = setup_of(endpoint.description)
        try:
            if setup not in judges:
                judges[setup] = _judge(endpoint.description, policy, stack)
        except ToolchainError as error:
            if share:
                raise ServerError(f"{endpoint.name} cannot be checked: {error}. --check-share 0 trusts it") from error
            say(f"{endpoint.name} is not checked: {error}", TROUBLE)
            members.append(endpoint)
        else:
            members.append(CheckedServer(endpoint, judges[setup], policy, share or USUAL_SHARE, required=bool(share)))
    return members
