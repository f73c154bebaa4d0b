"""Bring a job to the workers as it stands on the client.

A job file travels as source, and each worker runs it. A job that was given as an object travels
pickled. So does a job file as well, for the workers on which its set-up fails or makes other
data: it may read a file that only the client has, or the clock.
"""

import decimal
import pickle
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from contextvars import Context, copy_context
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from design import InputError
from executor.io.readers import FileReader, file_reader
from executor.jobs import pickling, process
from executor.jobs.base import BlockJob
from executor.jobs.project import Project, ProjectOnDisk, Source
from executor.jobs.state import state_digest


class Samples(NamedTuple):
    """The arguments of `BlockJob.prepare`."""

    summaries: Sequence[Any]
    functions: int


@dataclass(frozen=True)
class Job:
    """A job on the client."""

    code: BlockJob
    #: In which it was set up. It holds the settings of decimal and of numpy.
    context: Context
    project: ProjectOnDisk | None = None
    samples: Samples | None = None

    @classmethod
    def from_object(cls, code: BlockJob) -> "Job":
        return cls(code, copy_context())

    @classmethod
    def from_file(cls, path: str) -> "Job":
        project = ProjectOnDisk(path)
        context = Context()
        with process.restored():
            code = context.run(project.run)
            context.run(decimal.getcontext)  # it is made from a default that will be put back
        return cls(code, context, project)

    @property
    def sample_bytes(self) -> int:
        return self.code.sample_bytes

    def reader(self, encoding: str) -> FileReader:
        return file_reader(self.code.record_size, encoding, self.code.input_format)

    def prepared(self, samples: Samples) -> "Job":
        code = self.context.copy().run(self.code.prepare, *samples)
        return replace(self, code=code, samples=samples)


class _Pickled(NamedTuple):
    code: BlockJob
    decimals: decimal.Context
    numpy_errors: Any


class _Parcel(NamedTuple):
    #: A `_Pickled`, unless the job can travel only as source.
    pickled: bytes | None
    sources: Mapping[str, Source] = {}
    samples: bytes | None = None
    #: The client's `state_digest`.
    state: str = ""


def pack(job: Job, missing: Iterable[str]) -> bytes:
    """`missing` has the user's modules that some worker cannot import."""
    context = job.context.copy()
    whole = _Pickled(job.code, context.run(decimal.getcontext), context.run(np.geterr))
    if job.project is None:
        return pickle.dumps(_Parcel(_pickled(whole, missing)))
    pickled = None
    if not job.project.imports_late:
        with suppress(InputError):
            pickled = _pickled(whole, missing)
    samples = _pickled(job.samples, missing) if job.samples else None
    state = state_digest(job.code, job.project.modules)
    return pickle.dumps(_Parcel(pickled, job.project.sources, samples, state))


def _pickled(item: object, missing: Iterable[str]) -> bytes:
    """A worker's own copy of a module lacks what the client did to it, so it is the last resort."""
    with suppress(Exception):
        return pickling.dumps(item, {*missing, *pickling.plain_modules()})
    try:
        return pickling.dumps(item, missing)
    except Exception as error:
        raise InputError(f"the job cannot be sent to the workers: {error}") from error


def unpack(packed: bytes) -> BlockJob:
    """The job, set up in the calling thread."""
    try:
        return _unpacked(pickle.loads(packed))
    except (Exception, SystemExit) as error:
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        raise InputError(f"cannot load the job: {kind}{error}") from None


def _unpacked(parcel: _Parcel) -> BlockJob:
    project = Project(dict(parcel.sources))
    if parcel.pickled is None:
        return _from_source(project, parcel.samples)
    if parcel.sources:
        with suppress(Exception):
            code = _from_source(project, parcel.samples)
            if state_digest(code, project.modules) == parcel.state:
                return code
    whole: _Pickled = pickle.loads(parcel.pickled)
    decimal.setcontext(whole.decimals)
    np.seterr(**whole.numpy_errors)
    return whole.code


def _from_source(project: Project, samples: bytes | None) -> BlockJob:
    code = project.run()
    return code.prepare(*pickle.loads(samples)) if samples else code
