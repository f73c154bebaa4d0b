"""Which worker holds which input file."""

import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from statistics import median

from distributed import Client

from design import InputError
from design.planner import File
from executor.errors import RunFailed
from executor.io.inputs import Files
from executor.io.listing import FileInfo
from executor.notices import notice
from executor.planning.cluster import Member
from executor.planning.survey import Findings
from executor.planning.workers import in_good_time, running, short_of_memory

Survey = Callable[[Member], Awaitable[Findings]]


class Holdings:
    """What the workers found. Those that are paused show what the input is, but map none of it."""

    def __init__(self, intake: Files, findings: Mapping[Member, Findings]) -> None:
        self.intake, self.findings = intake, findings
        self.able = [worker for worker in findings if not worker.paused]
        self._copies: dict[str, dict[Member, FileInfo]] = defaultdict(dict)
        for worker, found in findings.items():
            for matches in found.listing:
                for path, info in matches.items():
                    self._copies[path][worker] = info

    @property
    def usual_copies(self) -> float:
        return median(map(len, self._copies.values())) if self._copies else 0

    def files(self) -> tuple[File, ...]:
        """The input, in its order."""
        sizes = self.intake.sizes(*(found.listing for found in self.findings.values()))
        return tuple(self._file(path, size) for path, size in sizes.items() if size)

    def _file(self, path: str, size: int) -> File:
        copies = self._copies[path]
        if any(info.size != size for info in copies.values()):
            told = ", ".join(f"{info.size} bytes on worker {w.name}" for w, info in copies.items())
            raise RunFailed(f"replicas disagree: {path} has {told}")
        if not copies:
            raise InputError(
                f"no worker holds {path}: the client finds it, but none of the "
                f"{len(self.findings)} workers has a file at that path. Copy it to one of them"
            )
        readers = [worker for worker in copies if not worker.paused]
        if not readers:
            raise RunFailed(f"{short_of_memory(list(copies))}, and no other worker holds {path}")
        holders = [worker for worker in readers if copies[worker].own_disk]
        names = tuple(worker.name for worker in holders or readers)
        return File(path, size, names, not holders, self.intake.reader.splittable(path))

    def readers(self, paths: Iterable[str]) -> list[str]:
        """The workers that could map all these files, from their own disks if possible."""
        copies = [self._copies[path] for path in paths]
        able = [worker for worker in self.able if all(worker in some for some in copies)]
        able.sort(key=lambda worker: sum(not some[worker].own_disk for some in copies))
        return [worker.name for worker in able]


async def find_holdings(
    client: Client, intake: Files, survey: Survey, dead_after: float
) -> Holdings:
    able, paused = await running(client, 1)
    return await among([*able, *paused], intake, survey, dead_after)


async def among(
    workers: Sequence[Member], intake: Files, survey: Survey, dead_after: float
) -> Holdings:
    """Go on without a silent worker only if the input has so many copies that none is missed."""
    deadline = time.monotonic() + dead_after
    answers = await in_good_time(survey, workers)
    silent = [worker for worker in workers if worker not in answers]
    if silent and Holdings(intake, answers).usual_copies <= len(silent):
        notice(f"waiting for {_names(silent)}, which may hold input that no other worker has")
        answers |= await in_good_time(survey, silent, deadline - time.monotonic(), slack=dead_after)
        if silent := [worker for worker in workers if worker not in answers]:
            raise RunFailed(
                f"no answer from {_names(silent)}, which may hold input that no other worker has"
            )
    elif silent:
        notice(f"no answer from {_names(silent)}; going on with the other workers")
    return Holdings(intake, {worker: answers[worker] for worker in workers if worker in answers})


def _names(workers: Sequence[Member]) -> str:
    return ", ".join(f"worker {worker.name}" for worker in workers)
