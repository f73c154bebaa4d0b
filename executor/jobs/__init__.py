"""The built-in jobs, and finding a job by the name that a user gave."""

from collections.abc import Callable
from os import PathLike, fspath

from design import InputError
from executor.jobs.base import BlockJob
from executor.jobs.shipping import Job
from executor.jobs.sort import Sort
from executor.jobs.wordcount import WordCount

BUILT_IN: dict[str, Callable[[], BlockJob]] = {"sort": Sort, "wordcount": WordCount}


def is_built_in(job: BlockJob) -> bool:
    """Those keep no state, and neither reuse nor change a buffer. A subclass may."""
    return type(job) in BUILT_IN.values()


def find_job(job: BlockJob | str | PathLike[str]) -> Job:
    """The job itself, a built-in job by name, or the job that a Python file defines."""
    if isinstance(job, BlockJob):
        return Job.from_object(job)
    if isinstance(job, str) and job.lower() in BUILT_IN:
        return Job.from_object(BUILT_IN[job.lower()]())
    if isinstance(job, str | PathLike) and fspath(job).lower().endswith(".py"):
        return Job.from_file(fspath(job))
    names = ", ".join(BUILT_IN)
    raise InputError(f"job must be {names}, a FILE.py, a MapReduce or a BlockJob; got {job!r}")
