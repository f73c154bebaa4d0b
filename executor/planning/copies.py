"""Which workers hold a copy of each file, and whether the copies are alike."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, NoReturn, TypeVar

from distributed import Client

from design import InputError
from executor.errors import RunFailed
from executor.io.listing import Listing, list_exact
from executor.io.storage import FileInfo, content_digest
from executor.planning.cluster import Member, call, members
from executor.planning.survey import Findings, Survey, Surveys, ask_all, names
from executor.waiting import first, in_thread, together, within

H = TypeVar("H")
T = TypeVar("T")
FileReading = Callable[[str, FileInfo], T]

#: None stands for the client.
WorkerOrClient = Member | None
#: By path, the file as each of its holders sees it.
Copies = Mapping[str, Mapping[WorkerOrClient, FileInfo]]


class HeldFile(NamedTuple):
    size: int
    #: The workers that can read it, paused ones too. `own_disk` is False for a network mount.
    holders: Mapping[Member, FileInfo]


class Located(NamedTuple):
    files: Mapping[str, HeldFile]
    #: Each worker that answered, with its versions, its budget and its MTU.
    workers: Mapping[Member, Findings]


async def locate(client: Client, paths: Sequence[str], dead_after: float) -> Located:
    """Find the holders of these local files. Raises RunFailed if any two copies differ.

    A silent worker is waited for as long as one of the files has no other holder.
    """
    deadline = time.monotonic() + dead_after
    workers = await members(client)
    surveys = Surveys(client, Survey(paths, (), exact=True))

    def has_every_file(answers: Mapping[Member, Findings]) -> bool:
        held = by_path({worker: found.listing for worker, found in answers.items()})
        return all(path in held for path in paths)

    here = asyncio.ensure_future(in_thread(list_exact, paths))
    asked = asyncio.ensure_future(ask_all(surveys, workers, deadline, has_every_file))
    await together([here, asked])
    answers = asked.result()
    silent = [worker for worker in workers if worker not in answers]
    if silent and not has_every_file(answers):
        raise RunFailed(f"no answer from {names(silent)}, which may hold input that no other has")
    listings: dict[WorkerOrClient, Listing] = {
        worker: found.listing for worker, found in answers.items()
    }
    copies = by_path({None: here.result(), **listings})
    check_sizes(copies)
    await check_contents(client, copies, dead_after)
    files = {}
    for path in paths:
        if path not in copies:
            raise InputError(f"neither the client nor any worker has {path}")
        holders = {worker: info for worker, info in copies[path].items() if worker}
        files[path] = HeldFile(next(iter(copies[path].values())).size, holders)
    return Located(files, answers)


def by_path(listings: Mapping[H, Listing]) -> dict[str, dict[H, FileInfo]]:
    copies: dict[str, dict[H, FileInfo]] = defaultdict(dict)
    for holder, listing in listings.items():
        for matches in listing:
            for path, info in matches.items():
                copies[path][holder] = info
    return dict(copies)


def check_sizes(copies: Copies) -> None:
    for path, held in copies.items():
        if len({info.size for info in held.values()}) > 1:
            told = ", ".join(f"{info.size} bytes on {_name(at)}" for at, info in held.items())
            raise RunFailed(f"replicas disagree: {path} has {told}")


async def check_contents(client: Client, copies: Copies, dead_after: float) -> None:
    """Nothing is read of a file that all its holders see as the very same one."""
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

    def __init__(self, worker: Member) -> None:
        super().__init__(worker)
        self.worker = worker

    def __str__(self) -> str:
        return f"no answer from {_name(self.worker)}, whose copies of the input had to be compared"


async def _until_silent(client: Client, worker: Member, dead_after: float) -> NoReturn:
    """Large files take any time to read, so the limit is on answering a trivial call."""
    while True:
        await asyncio.sleep(1)
        await within(dead_after, call(client, worker, time.time))


async def for_each_file(
    client: Client, worker: Member, read: FileReading[T], files: Mapping[str, FileInfo]
) -> dict[str, T]:
    """Have the worker apply the function to each of these files of its own."""
    found = await call(client, worker, _answer, read, files)
    return dict(zip(files, found, strict=True))


async def _answer(read: FileReading[T], files: Mapping[str, FileInfo]) -> list[T] | Exception:
    try:
        return await asyncio.to_thread(_each, read, files)
    except (InputError, RunFailed) as error:
        return type(error)(str(error))  # its cause may not pickle


def _each(read: FileReading[T], files: Mapping[str, FileInfo]) -> list[T]:
    return [read(path, info) for path, info in files.items()]


def _name(holder: WorkerOrClient) -> str:
    return f"worker {holder.name}" if holder else "the client"
