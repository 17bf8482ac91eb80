"""The way from `infer` and `cc` to a shared server. gRPC loads only when one is really asked."""

import os

TYPE_CHECKING = False  # importing typing would slow every call of a build
if TYPE_CHECKING:
    from passopt.driver.shared_server import PlanReply, PlanRequest


def ask_server(request: "PlanRequest") -> "PlanReply":
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC would log what we report in one line
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # every child runs another program at once
    from env_service.sequence.plan_client import ask_for_plan

    return ask_for_plan(request)
