"""The built-in jobs, and finding a job by the name that a user gave."""

from collections.abc import Callable
from os import PathLike, fspath

from design import InputError
from executor.jobs.base import BlockJob
from executor.jobs.script import load_script
from executor.jobs.sort import Sort
from executor.jobs.wordcount import WordCount

BUILT_IN: dict[str, Callable[[], BlockJob]] = {"sort": Sort, "wordcount": WordCount}


def find_job(job: BlockJob | str | PathLike[str]) -> BlockJob:
    """The job itself, a built-in job by name, or the job that a Python file defines."""
    if isinstance(job, BlockJob):
        return job
    if isinstance(job, str) and job.lower() in BUILT_IN:
        return BUILT_IN[job.lower()]()
    if isinstance(job, str | PathLike) and fspath(job).lower().endswith(".py"):
        return load_script(fspath(job))
    names = ", ".join(BUILT_IN)
    raise InputError(f"job must be {names}, a FILE.py, a MapReduce or a BlockJob; got {job!r}")
