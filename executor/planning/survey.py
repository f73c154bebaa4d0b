"""Before any work: what does each worker have? `answer` runs on the worker."""

import asyncio
import platform
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec

import psutil
import zstandard
from distributed import Client, Worker
from msgspec import Struct

from design import InputError
from executor import __version__
from executor.exchange import store
from executor.exchange.protocol import Request
from executor.io.listing import Listing, list_exact, list_files
from executor.notices import notice
from executor.planning.cluster import Member, call, in_good_time

#: Their behaviour decides the bytes that replicas must agree on, or how workers talk.
PACKAGES = ("distributed", "numpy", "zstandard")


def versions() -> dict[str, str]:
    """What the client and every worker must have in the same version."""
    found = {"Python": ".".join(platform.python_version_tuple()[:2]), "coded-shuffle": __version__}
    for name in PACKAGES:
        found[name] = import_module(name).__version__
    found["libzstd"] = ".".join(map(str, zstandard.ZSTD_VERSION))
    return found


class Findings(Struct, frozen=True):
    versions: Mapping[str, str]
    listing: Listing
    missing_modules: Sequence[str]
    #: The bytes that it can spare for each of: its own values, values for coding, and datagrams.
    budget: int
    mtu: int


class Survey(Request[Findings], frozen=True):
    """Which of this input and these modules does the worker have, and in which versions?"""

    patterns: Sequence[str]
    modules: Sequence[str]
    #: Whether each pattern is the exact path of a local file.
    exact: bool = False


AskWorker = Callable[[Member], Awaitable[Findings]]


class Surveys:
    """What each worker has. Each is asked once, whether for the planner or for the run."""

    def __init__(self, client: Client, request: Survey) -> None:
        self._client = client
        self._request = request
        self._found: dict[Member, Findings] = {}

    async def __call__(self, worker: Member) -> Findings:
        if worker not in self._found:
            self._found[worker] = await call(self._client, worker, answer, self._request)
        return self._found[worker]


async def ask_all(
    survey: AskWorker,
    workers: Sequence[Member],
    deadline: float,
    is_enough: Callable[[Mapping[Member, Findings]], bool],
) -> dict[Member, Findings]:
    """The answers that come by the deadline, or sooner if those of the prompt workers are enough.

    A worker that has not answered has not said that it holds nothing.
    """
    answers = await in_good_time(survey, workers)
    silent = [worker for worker in workers if worker not in answers]
    if silent and not is_enough(answers):
        notice(f"waiting for {names(silent)}, which may hold input that no other worker has")
        left = max(deadline - time.monotonic(), 0)
        answers |= await in_good_time(survey, silent, left, slack=left)
    return {worker: answers[worker] for worker in workers if worker in answers}


def names(workers: Iterable[Member]) -> str:
    return ", ".join(f"worker {worker.name}" for worker in workers)


async def answer(request: Survey, dask_worker: Worker) -> Findings | InputError:
    try:
        return await asyncio.to_thread(_look, request, dask_worker)
    except InputError as error:
        return InputError(str(error))  # its cause may not pickle


def _look(request: Survey, worker: Worker) -> Findings:
    return Findings(
        versions(),
        list_exact(request.patterns) if request.exact else list_files(request.patterns),
        [name for name in request.modules if find_spec(name) is None],
        store.budget(worker),
        _mtu(worker.ip),
    )


def _mtu(host: str) -> int:
    interfaces = psutil.net_if_stats()
    for name, addresses in psutil.net_if_addrs().items():
        if name in interfaces and any(entry.address == host for entry in addresses):
            return int(interfaces[name].mtu) or 1500
    return 1500
