"""Load the job that a user's Python file defines."""

import runpy
import sys
import traceback
from pathlib import Path

from design import InputError
from executor.jobs.base import BlockJob
from executor.jobs.mapreduce import MapReduce


def load_script(path: str) -> BlockJob:
    """The file's `job`, or the job made of its `mapper`, `reducer` and `combiner`."""
    file = Path(path).absolute()
    if not file.is_file():
        raise InputError(f"the job file {path} does not exist")
    sys.path.insert(0, str(file.parent))  # as `python FILE.py` would, for its own modules
    try:
        names = runpy.run_path(str(file), run_name="coded_shuffle_job")
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(file)]
        place = path + (lines[-1] if lines else "")
        raise InputError(f"{place}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(str(file.parent))
    job = names.get("job")
    if isinstance(job, BlockJob):
        return job
    for name, signature in (("mapper", "line"), ("reducer", "key, values")):
        if not callable(names.get(name)):
            raise InputError(f"{path} must define {name}({signature})")
    return MapReduce(names["mapper"], names["reducer"], names.get("combiner"))
