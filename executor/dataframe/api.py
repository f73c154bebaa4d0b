"""A coded shuffle of a Dask DataFrame."""

from collections.abc import Callable, Hashable
from importlib.util import find_spec
from typing import Any, Unpack

import dask.config
from distributed import Client

from design import InputError, Plan
from executor.client.api import current_client, execute, given_plan
from executor.client.connect import on_loop
from executor.client.graph import finished
from executor.client.report import Report
from executor.client.state import Submission, new_name
from executor.settings import Options, Settings
from executor.waiting import together


def shuffle(
    frame: Any,
    on: Hashable | list[Hashable],
    *,
    plan: Plan | None = None,
    client: Client | None = None,
    on_report: Callable[[Report], object] | None = None,
    **options: Unpack[Options],
) -> Any:
    """A Dask DataFrame of the same rows, in which equal keys are in one partition.

    It runs at once, and leaves one partition for each of the plan's functions on the cluster.
    Frames shuffled into as many partitions have equal keys at the same partition number.
    `on_report` is called with the run's `Report`. The other arguments are those of `run`.
    """
    if not (find_spec("pandas") and find_spec("pyarrow")):
        raise ImportError("shuffle needs pandas and pyarrow: install the `dataframe` extra")
    import dask.dataframe as dd
    from dask.dataframe.dispatch import make_meta

    from executor.dataframe.partitions import Partitions
    from executor.dataframe.regroup import Regroup

    if not isinstance(frame, dd.DataFrame):
        raise InputError(f"frame must be a Dask DataFrame; got {type(frame).__name__}")
    meta, settings = make_meta(frame), Settings(**options)
    job = Regroup(meta, _keys(meta, on))
    client = client or current_client()
    if client is None:
        raise InputError("shuffle needs a Client, on whose cluster the result stays")
    request = Submission(new_name(), job, Partitions(frame, client), settings, stay=True)
    report = execute(request, given_plan(plan), client)
    assert report.results
    parts = client.map(_only, report.results, key=f"coded-partition-{request.name}")
    on_loop(client, together(map(finished, parts)))
    report.results.clear()
    if on_report:
        on_report(report)
    with dask.config.set({"dataframe.convert-string": False}):  # or every object becomes a string
        return dd.from_delayed(parts, meta=meta, verify_meta=False)


def _keys(meta: Any, on: Hashable | list[Hashable]) -> list[Hashable]:
    keys = on if isinstance(on, list) else [on]
    known = [*meta.columns, *(name for name in meta.index.names if name is not None)]
    if not keys:
        raise InputError("on must name at least one column")
    for key in keys:
        if key not in known or list(meta.columns).count(key) > 1:
            raise InputError(f"on must name single columns among {known}; got {key!r}")
    return keys


def _only(results: list[Any]) -> Any:
    return results[0]
