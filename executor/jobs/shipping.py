"""Find the job that a user named, and bring it to the workers as it stands on the client.

A job file travels as source, and each worker runs it. A job that was given as an object travels
pickled. So does a job file as well, for the workers on which its set-up fails or makes other
data: it may read a file that only the client has, or the clock.
"""

import decimal
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from contextvars import Context, copy_context
from dataclasses import dataclass, field, replace
from os import PathLike, fspath
from typing import Any, NamedTuple

import numpy as np

from design import InputError
from executor.io.readers import FileReader, file_reader
from executor.jobs import pickling
from executor.jobs.base import BlockJob
from executor.jobs.project import Project, ProjectOnDisk, SourceFile
from executor.jobs.sort import Sort
from executor.jobs.thread import process_restored
from executor.jobs.values import JobValue
from executor.jobs.wordcount import WordCount

BUILT_IN: dict[str, Callable[[], BlockJob]] = {"sort": Sort, "wordcount": WordCount}


def is_built_in(job: BlockJob) -> bool:
    """Those keep no state, and neither reuse nor change a buffer. A subclass may."""
    return type(job) in BUILT_IN.values()


class Samples(NamedTuple):
    """The arguments of `BlockJob.prepare`."""

    summaries: Sequence[JobValue]
    functions: int


@dataclass(frozen=True)
class Job:
    """A job on the client."""

    code: BlockJob
    #: In which it was set up. It holds the settings of decimal and of numpy.
    context: Context
    project: ProjectOnDisk | None = None
    samples: Samples | None = None
    #: The `data_digests` of a job file.
    digests: Mapping[str, str] = field(default_factory=dict)

    def reader(self, encoding: str) -> FileReader:
        return file_reader(self.code.record_size, encoding, self.code.input_format)

    def prepared(self, samples: Samples) -> "Job":
        code = self.context.copy().run(self.code.prepare, *samples)
        digests = pickling.data_digests(code, self.project.modules) if self.project else {}
        return replace(self, code=code, samples=samples, digests=digests)


def find_job(job: BlockJob | str | PathLike[str]) -> Job:
    """The job itself, a built-in job by name, or the job that a Python file defines."""
    if isinstance(job, BlockJob):
        return Job(job, copy_context())
    if isinstance(job, str) and job.lower() in BUILT_IN:
        return find_job(BUILT_IN[job.lower()]())
    if isinstance(job, str | PathLike) and fspath(job).lower().endswith(".py"):
        return _from_file(fspath(job))
    names = ", ".join(BUILT_IN)
    raise InputError(f"job must be {names}, a FILE.py, a MapReduce or a BlockJob; got {job!r}")


def _from_file(path: str) -> Job:
    project = ProjectOnDisk(path)
    context = Context()
    with process_restored():
        code = context.run(project.run)
        context.run(decimal.getcontext)  # it is made from a default that will be put back
    return Job(code, context, project, digests=pickling.data_digests(code, project.modules))


class _WithSettings(NamedTuple):
    code: BlockJob
    decimals: decimal.Context
    numpy_errors: Any


class Parcel(NamedTuple):
    """A job as it travels."""

    built_in: BlockJob | None = None
    #: A `_WithSettings`, unless the job can travel only as source.
    pickled: bytes | None = None
    sources: Mapping[str, SourceFile] = {}
    samples: bytes | None = None
    #: The client's `data_digests`.
    digests: Mapping[str, str] = {}
    #: Whether copies of the job may run side by side in one process.
    is_parallel: bool = False

    def open(self) -> BlockJob:
        """The job, set up in the calling thread."""
        try:
            return self.built_in or self._set_up()
        except (Exception, SystemExit) as error:
            kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
            raise InputError(f"cannot load the job: {kind}{error}") from None

    def _set_up(self) -> BlockJob:
        if self.pickled is None:
            return self._from_source()
        if self.sources:
            with suppress(Exception):
                return self._from_source()
        whole: _WithSettings = pickle.loads(self.pickled)
        decimal.setcontext(whole.decimals)
        np.seterr(**whole.numpy_errors)
        return whole.code

    def _from_source(self) -> BlockJob:
        """Raises unless the set-up makes what it made on the client."""
        project = Project(dict(self.sources))
        code = project.run()
        if self.samples:
            code = code.prepare(*pickle.loads(self.samples))
        digests = pickling.data_digests(code, project.modules)
        for variable, expected in self.digests.items():
            if digests.get(variable) != expected:
                raise InputError(
                    f"{variable} is not the same here as on the client, and the job cannot be "
                    "pickled instead. Make it the same everywhere or, if it may differ, make it "
                    "in a function"
                )
        project.publish()
        return code


def pack(job: Job, missing: Iterable[str]) -> bytes:
    """The job's parcel. `missing` has the user's modules that some worker cannot import."""
    if is_built_in(job.code):
        return pickle.dumps(Parcel(built_in=job.code))
    context = job.context.copy()
    whole = _WithSettings(job.code, context.run(decimal.getcontext), context.run(np.geterr))
    if job.project is None:
        parcel = Parcel(pickled=_pickled(whole, missing))
    else:
        parcel = Parcel(sources=job.project.sources, digests=job.digests)
        if job.samples:
            parcel = parcel._replace(samples=_pickled(job.samples, missing))
        if not job.project.imports_late:
            with suppress(InputError):
                parcel = parcel._replace(pickled=_pickled(whole, missing))
    # Copies have their own variables, but would share the process's random generators.
    is_parallel = job.code.deterministic and b"seed" not in pickle.dumps(parcel)
    return pickle.dumps(parcel._replace(is_parallel=is_parallel))


def parcel_of(packed: bytes) -> Parcel:
    parcel: Parcel = pickle.loads(packed)
    return parcel


def _pickled(item: object, missing: Iterable[str]) -> bytes:
    """A worker's own copy of a module lacks what the client did to it, so it is the last resort."""
    with suppress(Exception):
        return pickling.dumps(item, {*missing, *pickling.plain_modules()})
    try:
        return pickling.dumps(item, missing)
    except Exception as error:
        raise InputError(f"the job cannot be sent to the workers: {error}") from error
