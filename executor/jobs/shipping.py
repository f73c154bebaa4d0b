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
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from design import InputError
from executor.io.readers import FileReader, file_reader
from executor.jobs import pickling, process
from executor.jobs.base import BlockJob
from executor.jobs.project import Project, ProjectOnDisk, Source
from executor.jobs.state import state_digests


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
    #: The `state_digests` of a job file.
    state: Mapping[str, str] = field(default_factory=dict)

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
        return cls(code, context, project, state=state_digests(code, project.modules))

    @property
    def sample_bytes(self) -> int:
        return self.code.sample_bytes

    def reader(self, encoding: str) -> FileReader:
        return file_reader(self.code.record_size, encoding, self.code.input_format)

    def prepared(self, samples: Samples) -> "Job":
        code = self.context.copy().run(self.code.prepare, *samples)
        state = state_digests(code, self.project.modules) if self.project else {}
        return replace(self, code=code, samples=samples, state=state)


class _Pickled(NamedTuple):
    code: BlockJob
    decimals: decimal.Context
    numpy_errors: Any


class _Parcel(NamedTuple):
    #: A `_Pickled`, unless the job can travel only as source.
    pickled: bytes | None
    sources: Mapping[str, Source] = {}
    samples: bytes | None = None
    #: The client's `state_digests`.
    state: Mapping[str, str] = {}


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
    return pickle.dumps(_Parcel(pickled, job.project.sources, samples, job.state))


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
    if parcel.pickled is None:
        return _from_source(parcel)
    if parcel.sources:
        with suppress(Exception):
            return _from_source(parcel)
    whole: _Pickled = pickle.loads(parcel.pickled)
    decimal.setcontext(whole.decimals)
    np.seterr(**whole.numpy_errors)
    return whole.code


def _from_source(parcel: _Parcel) -> BlockJob:
    """Raises unless the set-up makes what it made on the client."""
    project = Project(dict(parcel.sources))
    code = project.run()
    if parcel.samples:
        code = code.prepare(*pickle.loads(parcel.samples))
    state = state_digests(code, project.modules)
    for variable, digest in parcel.state.items():
        if state.get(variable) != digest:
            raise InputError(
                f"{variable} is not the same here as on the client, and the job cannot be pickled "
                "instead. Make it the same everywhere or, if it may differ, make it in a function"
            )
    return code
