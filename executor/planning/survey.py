"""Before any work: which files does each worker hold, and are the copies alike?

A `Survey` is the question, and a `SurveyReply` is one worker's answer. A job on files has patterns,
and calls `gather_file_holders`. A DataFrame query has exact paths, and calls `locate`.
"""

import asyncio
import os
import platform
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple, NoReturn, TypeVar

import psutil
import zstandard
from distributed import Client, Worker
from distributed.comm.addressing import get_address_host
from msgspec import Struct

from design import InputError
from design.errors import notice
from executor import __version__
from executor.errors import RunFailed
from executor.exchange import store
from executor.io.inputs import Files, in_one
from executor.io.listing import Listing, list_exact, list_files
from executor.io.storage import FileInfo, content_digest
from executor.planning.workers import WorkerInfo, call, in_good_time, list_workers
from executor.waiting import first, in_thread, together, within

#: Their behaviour decides the bytes that replicas must agree on, or how workers talk.
PACKAGES = ("distributed", "numpy", "zstandard")
_MAY_HOLD_INPUT = "which may hold input that no other worker has"

T = TypeVar("T")
FileReading = Callable[[str, FileInfo], T]

#: None stands for the client.
WorkerOrClient = WorkerInfo | None
#: By path, the file as each of its holders sees it.
Copies = Mapping[str, Mapping[WorkerOrClient, FileInfo]]


def versions() -> dict[str, str]:
    """What the client and every worker must have in the same version."""
    found = {"Python": ".".join(platform.python_version_tuple()[:2]), "coded-shuffle": __version__}
    for name in PACKAGES:
        found[name] = import_module(name).__version__
    found["libzstd"] = ".".join(map(str, zstandard.ZSTD_VERSION))
    return found


class SurveyReply(Struct, frozen=True):
    """A worker's answer to a survey."""

    versions: Mapping[str, str]
    listing: Listing
    missing_modules: Sequence[str]
    #: The bytes of memory that it has for each of: its own values, values for coding, datagrams.
    budget: int
    mtu: int


class Survey(Struct, frozen=True):
    """Which of this input and these modules does the worker have, and in which versions?"""

    patterns: Sequence[str]
    modules: Sequence[str]
    #: Whether each pattern is the exact path of a local file.
    exact: bool = False


AskWorker = Callable[[WorkerInfo], Awaitable[SurveyReply]]


class Surveys:
    """Call it with a worker for that worker's reply. It asks each only once."""

    def __init__(self, client: Client, request: Survey) -> None:
        self._client = client
        self._request = request
        self._found: dict[WorkerInfo, SurveyReply] = {}

    async def __call__(self, worker: WorkerInfo) -> SurveyReply:
        if worker not in self._found:
            self._found[worker] = await call(self._client, worker, _survey, self._request)
        return self._found[worker]


async def _ask_all(
    survey: AskWorker,
    workers: Sequence[WorkerInfo],
    deadline: float,
    is_enough: Callable[[Mapping[WorkerInfo, SurveyReply]], bool],
) -> dict[WorkerInfo, SurveyReply]:
    """The answers that come by the deadline, or sooner if those of the prompt workers are enough.

    A worker that has not answered has not said that it holds nothing.
    """
    answers = await in_good_time(survey, workers)
    silent = [worker for worker in workers if worker not in answers]
    if silent and not is_enough(answers):
        notice(f"waiting for {worker_names(silent)}, {_MAY_HOLD_INPUT}")
        left = max(deadline - time.monotonic(), 0)
        answers |= await in_good_time(survey, silent, left, slack=left)
    return {worker: answers[worker] for worker in workers if worker in answers}


def worker_names(workers: Iterable[WorkerInfo]) -> str:
    return ", ".join(f"worker {worker.name}" for worker in workers)


# The input of a job on files


class FileHolders:
    """Which workers hold each input file. A paused worker's files count, but it maps none."""

    def __init__(self, input: Files, replies: Mapping[WorkerInfo, SurveyReply]) -> None:
        self.input = input
        self.replies = replies
        self.running = [worker for worker in replies if not worker.paused]
        self.copies = by_path(replies)

    def sizes(self) -> dict[str, int]:
        """The size of each file, in the input's order. Raises if two copies differ in size."""
        sizes = self.input.sizes(*(found.listing for found in self.replies.values()))
        copies = with_client(self.input.here, self.copies)
        check_sizes({path: copies[path] for path in sizes})
        return sizes

    def leaves_nothing_unseen(self) -> bool:
        """Whether no other worker could add a file: each pattern is one file, or is remote."""
        for number, pattern in enumerate(self.input.patterns):
            if pattern in self.copies:  # it is the path of one file
                continue
            matches: list[FileInfo] = []
            for found in self.replies.values():
                matches += found.listing[number].values()
            if not matches or any(info.own_disk for info in matches):
                return False
        return True

    def is_on_one_disk(self, others: Sequence[WorkerInfo]) -> bool:
        """Whether those that answered see just the client's files, and the others share that disk.

        A container may have its host's address, but the client would not see its scratch folder.
        """
        if any(found.listing != self.input.here for found in self.replies.values()):
            return False
        hosts = {get_address_host(worker.address) for worker in self.replies}
        for worker in others:
            if get_address_host(worker.address) not in hosts or not os.path.isdir(worker.folder):
                return False
        return True

    def readers(self, paths: Iterable[str]) -> list[str]:
        """The workers that could map all these files, with the fewest on network mounts first."""
        copies = [self.copies[path] for path in paths]
        mounted = {}
        for worker in self.running:
            if all(worker in held for held in copies):
                mounted[worker.name] = len([held for held in copies if not held[worker].own_disk])
        return sorted(mounted, key=mounted.__getitem__)


async def gather_file_holders(
    workers: Sequence[WorkerInfo], input: Files, survey: AskWorker, dead_after: float
) -> FileHolders:
    """What these workers hold. Raises if one stays silent that may hold input of its own."""

    def is_enough(answers: Mapping[WorkerInfo, SurveyReply]) -> bool:
        file_holders = FileHolders(input, answers)
        silent = [worker for worker in workers if worker not in answers]
        return file_holders.leaves_nothing_unseen() or file_holders.is_on_one_disk(silent)

    answers = await _ask_all(survey, workers, time.monotonic() + dead_after, is_enough)
    if silent := [worker for worker in workers if worker not in answers]:
        if not is_enough(answers):
            raise RunFailed(f"no answer from {worker_names(silent)}, {_MAY_HOLD_INPUT}")
        notice(f"no answer from {worker_names(silent)}; going on with the other workers")
    return FileHolders(input, answers)


# The files of a DataFrame query


class HeldFile(NamedTuple):
    size: int
    #: The workers that can read it, paused ones too. `own_disk` is False for a network mount.
    holders: Mapping[WorkerInfo, FileInfo]


class Located(NamedTuple):
    files: Mapping[str, HeldFile]
    #: Each worker that answered, with its versions, its budget and its MTU.
    workers: Mapping[WorkerInfo, SurveyReply]


async def locate(client: Client, paths: Sequence[str], dead_after: float) -> Located:
    """Find the holders of these local files. Raises RunFailed if any two copies differ.

    A silent worker is waited for as long as one of the files has no other holder.
    """
    deadline = time.monotonic() + dead_after
    workers = await list_workers(client)
    surveys = Surveys(client, Survey(paths, (), exact=True))

    def has_every_file(answers: Mapping[WorkerInfo, SurveyReply]) -> bool:
        held = by_path(answers)
        return all(path in held for path in paths)

    on_client = asyncio.ensure_future(in_thread(list_exact, paths))
    asked = asyncio.ensure_future(_ask_all(surveys, workers, deadline, has_every_file))
    await together([on_client, asked])
    answers = asked.result()
    silent = [worker for worker in workers if worker not in answers]
    if silent and not has_every_file(answers):
        raise RunFailed(
            f"no answer from {worker_names(silent)}, which may hold input that no other has"
        )
    copies = with_client(on_client.result(), by_path(answers))
    check_sizes(copies)
    await check_contents(client, copies, dead_after)
    files = {}
    for path in paths:
        if path not in copies:
            raise InputError(f"neither the client nor any worker has {path}")
        holders = {worker: info for worker, info in copies[path].items() if worker}
        files[path] = HeldFile(next(iter(copies[path].values())).size, holders)
    return Located(files, answers)


# Comparing copies


def by_path(replies: Mapping[WorkerInfo, SurveyReply]) -> dict[str, dict[WorkerInfo, FileInfo]]:
    """Each file, as each of the workers that have it sees it."""
    copies: dict[str, dict[WorkerInfo, FileInfo]] = defaultdict(dict)
    for worker, found in replies.items():
        for path, info in in_one(found.listing).items():
            copies[path][worker] = info
    return dict(copies)


def with_client(on_client: Listing, copies: Mapping[str, Mapping[WorkerInfo, FileInfo]]) -> Copies:
    """The client's own copies, and then the workers'."""
    merged: dict[str, dict[WorkerOrClient, FileInfo]] = defaultdict(dict)
    for path, info in in_one(on_client).items():
        merged[path][None] = info
    for path, held in copies.items():
        merged[path].update(held.items())
    return dict(merged)


def check_sizes(copies: Copies) -> None:
    for path, held in copies.items():
        if len({info.size for info in held.values()}) > 1:
            told = ", ".join(f"{info.size} bytes on {_name(at)}" for at, info in held.items())
            raise RunFailed(f"replicas disagree: {path} has {told}")


async def check_contents(client: Client, copies: Copies, dead_after: float) -> None:
    """Raises if copies differ in content. One file on a disk that all share is not read."""
    to_read: dict[WorkerOrClient, dict[str, FileInfo]] = defaultdict(dict)
    for path, held in copies.items():
        distinct = {info: holder for holder, info in held.items() if info.size}
        if len(distinct) > 1:
            for info, holder in distinct.items():
                to_read[holder][path] = info
    asked = (_digests_at(client, holder, files, dead_after) for holder, files in to_read.items())
    first_digests: dict[str, str] = {}
    first_holders: dict[str, WorkerOrClient] = {}
    for holder, digests in zip(to_read, await together(asked), strict=True):
        for path, digest in digests.items():
            other = first_holders.setdefault(path, holder)
            if digest != first_digests.setdefault(path, digest):
                raise RunFailed(
                    f"replicas disagree: {path} has one size but different content on "
                    f"{_name(other)} and {_name(holder)}"
                )


async def _digests_at(
    client: Client, holder: WorkerOrClient, files: Mapping[str, FileInfo], dead_after: float
) -> dict[str, str]:
    if holder is None:
        return dict(zip(files, await in_thread(_each, content_digest, files), strict=True))
    try:
        reading = for_each_file(client, holder, content_digest, files)
        return await first(reading, _until_silent(client, holder, dead_after))
    except OSError:
        raise Unanswered(holder) from None


class Unanswered(RunFailed):
    """A worker was lost while it read its copies."""

    def __init__(self, worker: WorkerInfo) -> None:
        super().__init__(worker)
        self.worker = worker

    def __str__(self) -> str:
        return f"no answer from {_name(self.worker)}, whose copies of the input had to be compared"


async def _until_silent(client: Client, worker: WorkerInfo, dead_after: float) -> NoReturn:
    """Large files take any time to read, so the limit is on answering a trivial call."""
    while True:
        await asyncio.sleep(1)
        await within(dead_after, call(client, worker, asyncio.sleep, 0))


async def for_each_file(
    client: Client, worker: WorkerInfo, read: FileReading[T], files: Mapping[str, FileInfo]
) -> dict[str, T]:
    """Have the worker apply the function to each of these files of its own."""
    found = await call(client, worker, _read_each, read, files)
    return dict(zip(files, found, strict=True))


def _name(holder: WorkerOrClient) -> str:
    return f"worker {holder.name}" if holder else "the client"


# On a worker


async def _survey(request: Survey, dask_worker: Worker) -> SurveyReply | InputError:
    try:
        return await asyncio.to_thread(_replies, request, dask_worker)
    except InputError as error:
        return InputError(str(error))  # its cause may not pickle


def _replies(request: Survey, worker: Worker) -> SurveyReply:
    return SurveyReply(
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


async def _read_each(read: FileReading[T], files: Mapping[str, FileInfo]) -> list[T] | Exception:
    try:
        return await asyncio.to_thread(_each, read, files)
    except (InputError, RunFailed) as error:
        return type(error)(str(error))  # its cause may not pickle


def _each(read: FileReading[T], files: Mapping[str, FileInfo]) -> list[T]:
    return [read(path, info) for path, info in files.items()]
