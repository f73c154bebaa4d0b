"""Who decides the plan: the planner, unless the user has given a plan or any of its options."""

from contextlib import AbstractAsyncContextManager

from distributed import Client

from design import InputError, Plan, build, exact, parameters
from executor.files.client.state import Submission
from executor.files.planning.automatic import plan_files
from executor.files.planning.holdings import Survey
from executor.notices import notice
from executor.planning.adaptive import scaled_up
from executor.planning.assignment import MOST_LOCAL_WORKERS, Assignment, Given
from executor.planning.explicit import fit

LOCAL_WORKERS = 5


def _is_left_to_us(given: Given, submission: Submission) -> bool:
    return not (isinstance(given, Plan) or given or submission.settings.fast_names())


def for_local_cluster(given: Given, submission: Submission) -> tuple[Given, list[str]]:
    """What is given, completed for workers that are all alike, and the names of those workers."""
    if _is_left_to_us(given, submission):
        return given, [f"w{n + 1}" for n in range(LOCAL_WORKERS)]
    if not isinstance(given, Plan):
        missing = parameters.missing(given)
        if missing == ["K"]:
            raise InputError("give `K`, the number of local workers to start")
        if "K" in missing:
            given = {**given, "K": LOCAL_WORKERS}
        if "lam" in missing:
            K = exact.whole(given["K"], "K", MOST_LOCAL_WORKERS, least=2)
            notice(f"no λ given: {(K + 1) // 2} of the {K} local workers are taken as fast")
            given = {**given, "lam": f"{(K + 1) // 2}/{K}"}
        given = build(**given)
    return given, [server.name for server in given.servers]


def with_enough_workers(
    client: Client, submission: Submission, given: Given
) -> AbstractAsyncContextManager[None]:
    if isinstance(given, Plan):
        return scaled_up(client, len(given.servers), can_use_more=False)
    if "K" not in parameters.missing(given):
        return scaled_up(client, exact.whole(given["K"], "K", 10**6, least=2), can_use_more=False)
    return scaled_up(client, 1 if _is_left_to_us(given, submission) else 2, can_use_more=True)


async def assign(
    client: Client, submission: Submission, given: Given, survey: Survey
) -> Assignment:
    if _is_left_to_us(given, submission):
        return await plan_files(client, submission, submission.files, survey)
    return await fit(client, given, submission.settings)
