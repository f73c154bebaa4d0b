"""Which worker holds which input file."""

import os
import time
from collections.abc import Iterable, Mapping, Sequence

from distributed import Client
from distributed.comm.addressing import get_address_host

from design import InputError
from design.planner import File
from executor.errors import RunFailed
from executor.files.client.state import Submission
from executor.io.inputs import Files
from executor.io.listing import Listing
from executor.notices import notice
from executor.planning.cluster import Member, running, short_of_memory
from executor.planning.copies import WorkerOrClient, by_path, check_sizes
from executor.planning.survey import AskWorker, Findings, Surveys, ask_all, names


class Holdings:
    """What the workers found. Those that are paused show what the input is, but map none of it."""

    def __init__(self, intake: Files, findings: Mapping[Member, Findings]) -> None:
        self.intake = intake
        self.findings = findings
        self.able = [worker for worker in findings if not worker.paused]
        self.copies = by_path({worker: found.listing for worker, found in findings.items()})

    def sizes(self) -> dict[str, int]:
        """The input, in its order. Raises if two copies of a file differ in size."""
        listings: dict[WorkerOrClient, Listing] = {
            w: found.listing for w, found in self.findings.items()
        }
        sizes = self.intake.sizes(*listings.values())
        copies = by_path({None: self.intake.here, **listings})
        check_sizes({path: copies[path] for path in sizes})
        return sizes

    def leaves_nothing_unseen(self) -> bool:
        """Whether another worker could add no file: each input is one file, or on no own disk."""
        for number, pattern in enumerate(self.intake.patterns):
            listed = [found.listing[number] for found in self.findings.values()]
            infos = [info for matches in listed for info in matches.values()]
            is_one_file = pattern in self.copies
            if not is_one_file and (not infos or any(info.own_disk for info in infos)):
                return False
        return True

    def is_on_one_disk(self, others: Sequence[Member]) -> bool:
        """Whether all see the very same files as the client, and the others share that disk.

        A container may have its host's address, but the client would not see its scratch folder.
        """
        if any(found.listing != self.intake.here for found in self.findings.values()):
            return False
        hosts = {get_address_host(worker.address) for worker in self.findings}
        for worker in others:
            if get_address_host(worker.address) not in hosts or not os.path.isdir(worker.folder):
                return False
        return True

    def files(self) -> tuple[File, ...]:
        return tuple(self._file(path, size) for path, size in self.sizes().items() if size)

    def _file(self, path: str, size: int) -> File:
        copies = self.copies.get(path)
        if not copies:
            raise InputError(
                f"no worker holds {path}: the client finds it, but none of the "
                f"{len(self.findings)} workers has a file at that path. Copy it to one of them"
            )
        readers = [worker for worker in copies if not worker.paused]
        if not readers:
            raise RunFailed(f"{short_of_memory(list(copies))}, and no other worker holds {path}")
        holders = [worker for worker in readers if copies[worker].own_disk]
        return File(
            path,
            size,
            holders=tuple(worker.name for worker in holders or readers),
            remote=not holders,
            splittable=self.intake.reader.splittable(path),
        )

    def readers(self, paths: Iterable[str]) -> list[str]:
        """The workers that could map all these files, from their own disks if possible."""
        copies = [self.copies[path] for path in paths]
        able = [worker for worker in self.able if all(worker in some for some in copies)]
        able.sort(key=lambda worker: sum(not some[worker].own_disk for some in copies))
        return [worker.name for worker in able]


async def find_holdings(client: Client, submission: Submission, surveys: Surveys) -> Holdings:
    able, paused = await running(client, 1)
    return await among([*able, *paused], submission.files, surveys, submission.settings.dead_after)


async def among(
    workers: Sequence[Member], intake: Files, survey: AskWorker, dead_after: float
) -> Holdings:
    """What these workers hold. Raises if one stays silent that may hold input of its own."""

    def is_enough(answers: Mapping[Member, Findings]) -> bool:
        holdings = Holdings(intake, answers)
        silent = [worker for worker in workers if worker not in answers]
        return holdings.leaves_nothing_unseen() or holdings.is_on_one_disk(silent)

    answers = await ask_all(survey, workers, time.monotonic() + dead_after, is_enough)
    if silent := [worker for worker in workers if worker not in answers]:
        if not is_enough(answers):
            raise RunFailed(
                f"no answer from {names(silent)}, which may hold input that no other worker has"
            )
        notice(f"no answer from {names(silent)}; going on with the other workers")
    return Holdings(intake, answers)
