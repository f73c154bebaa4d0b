"""Who decides the plan: the planner, unless the user has given a plan or any of its options."""

from contextlib import AbstractAsyncContextManager

from distributed import Client

from design import InputError, Plan, build, exact, parameters
from executor.files.client.state import Submission
from executor.files.planning.automatic import plan_files
from executor.notices import notice
from executor.planning.adaptive import scaled_up
from executor.planning.assignment import MOST_LOCAL_WORKERS, Arguments, Assignment, Given
from executor.planning.explicit import fit
from executor.planning.survey import Surveys

LOCAL_WORKERS = 5


def _is_left_to_us(given: Given, submission: Submission) -> bool:
    return not (isinstance(given, Plan) or given or submission.settings.fast_names())


def for_local_cluster(given: Given, submission: Submission) -> tuple[Given, list[str]]:
    """What is given, completed for workers that are all alike, and the names of those workers."""
    if _is_left_to_us(given, submission):
        return given, [f"w{n + 1}" for n in range(LOCAL_WORKERS)]
    plan = given if isinstance(given, Plan) else _local_plan(given)
    return plan, [server.name for server in plan.servers]


def _local_plan(given: Arguments) -> Plan:
    arguments = dict(given)
    missing = parameters.missing(arguments)
    if missing == ["K"]:
        raise InputError("give `K`, the number of local workers to start")
    if "K" in missing:
        arguments["K"] = LOCAL_WORKERS
    if "lam" in missing:
        K = exact.whole(arguments["K"], "K", MOST_LOCAL_WORKERS, least=2)
        fast = (K + 1) // 2
        notice(f"no λ given: {fast} of the {K} local workers are taken as fast")
        arguments["lam"] = f"{fast}/{K}"
    return build(**arguments)


def with_enough_workers(
    client: Client, submission: Submission, given: Given
) -> AbstractAsyncContextManager[None]:
    if isinstance(given, Plan):
        return scaled_up(client, len(given.servers), can_use_more=False)
    if "K" not in parameters.missing(given):
        return scaled_up(client, exact.whole(given["K"], "K", 10**6, least=2), can_use_more=False)
    return scaled_up(client, 1 if _is_left_to_us(given, submission) else 2, can_use_more=True)


async def assign(
    client: Client, submission: Submission, given: Given, surveys: Surveys
) -> Assignment:
    if _is_left_to_us(given, submission):
        return await plan_files(client, submission, surveys)
    return await fit(client, given, submission.settings)
