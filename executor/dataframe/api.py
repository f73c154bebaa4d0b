"""Coded shuffles of Dask DataFrames: `coded`, `place` and `shuffle`."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Unpack

from distributed import Client, futures_of

from design import InputError, Plan, exact
from executor.connect import on_loop
from executor.files.client.api import current_client, given_plan
from executor.files.client.graph import finished
from executor.files.client.report import Report
from executor.settings import Options, Settings
from executor.waiting import together

# The other modules need pandas, which is optional, so each function imports those that it uses.
if TYPE_CHECKING:
    from executor.dataframe.client.choice import Chooser

MOST_PARTITIONS = 1_000_000

OnReport = Callable[[Report], object] | None


@contextmanager
def coded(
    plan: Plan | None = None,
    *,
    client: Client | None = None,
    on_report: OnReport = None,
    **options: Unpack[Options],
) -> Iterator[None]:
    """Code the shuffles of the Dask DataFrame queries that this thread computes in the block.

    For each shuffle the planner picks a coded plan or Dask's own P2P. A `plan` is used wherever
    the data allows it. `on_report` is called from another thread with each shuffle's `Report`,
    before the query's result is ready. The other arguments are those of `run`.
    """
    chooser = _chooser("coded", plan, client, options, like_dask=True)
    from executor.dataframe import hook
    from executor.dataframe.client.query import optimised
    from executor.dataframe.client.session import Session

    optimise = partial(optimised, Session(chooser, on_report))
    with hook.as_current(chooser.client), hook.optimising(optimise):
        yield


def place(
    frame: Any,
    plan: Plan | None = None,
    *,
    client: Client | None = None,
    on_report: OnReport = None,
    **options: Unpack[Options],
) -> Any:
    """The same Dask DataFrame, with each partition kept on the workers that the plan has map it.

    It runs at once. Later shuffles of the result, by `shuffle` or inside `coded`, send only the
    plan's messages. The copies go when the frame does. The arguments are those of `shuffle`.
    """
    chooser = _chooser("place", plan, client, options, frame=frame)
    from executor.dataframe import hook
    from executor.dataframe.client import placing

    with hook.as_current(chooser.client):
        placed, report = placing.place(chooser, frame)
    if on_report:
        on_report(report)
    return placed


def shuffle(
    frame: Any,
    on: Hashable | list[Hashable],
    *,
    npartitions: int | None = None,
    ignore_index: bool = False,
    plan: Plan | None = None,
    client: Client | None = None,
    on_report: OnReport = None,
    **options: Unpack[Options],
) -> Any:
    """A Dask DataFrame of the same rows, in which equal keys are in one partition.

    It runs at once, and the result stays on the cluster. By default it has one partition for each
    of the plan's functions, or with no plan for each worker. Frames shuffled into as many
    partitions have equal keys at the same partition number. `on_report` is called with the run's
    `Report`. The other arguments are those of `run`.
    """
    chooser = _chooser("shuffle", plan, client, options, frame=frame)
    from executor.dataframe import hook
    from executor.dataframe.client import query
    from executor.dataframe.client.session import Session
    from executor.dataframe.protocol import Routing

    meta, reports = frame.expr._meta, list[Report]()
    keys = _keys(meta, on)
    outputs = chooser.default_outputs() if npartitions is None else npartitions
    outputs = exact.whole(outputs, "`npartitions`", MOST_PARTITIONS)
    meta = meta.reset_index(drop=True) if ignore_index else meta
    routing = Routing(meta, outputs, keys=keys, keep_index=not ignore_index)
    session = Session(chooser, reports.append)
    with hook.as_current(chooser.client):
        source, disks = query.physical(chooser, frame.expr)
        (rows,) = query.replacement(session, disks, [(source, routing)], or_dask=False)
        rows = query.finished(rows, disks, fuse=True)
        result = chooser.client.persist(hook.new_collection(rows))
    try:
        on_loop(chooser.client, together(map(finished, futures_of(result))))
    except BaseException:
        for future in futures_of(result):  # or the traceback would keep the shuffle going
            future.release()
        raise
    session.on_report = None
    if on_report:
        on_report(reports[-1])
    return result


def _chooser(
    function: str,
    plan: Plan | None,
    client: Client | None,
    options: Options,
    like_dask: bool = False,
    **frames: Any,
) -> "Chooser":
    """Check the arguments that the three functions share."""
    if not (find_spec("pandas") and find_spec("pyarrow")):
        raise ImportError(f"{function} needs pandas and pyarrow: install the `dataframe` extra")
    import dask.dataframe as dd

    from executor.dataframe import hook
    from executor.dataframe.client.choice import Chooser

    hook.check()
    for name, frame in frames.items():
        if not isinstance(frame, dd.DataFrame):
            raise InputError(f"`{name}` must be a Dask DataFrame; got {type(frame).__name__}")
    given_plan(plan)
    if plan and plan.sums:
        raise InputError("`plan` sends sums of values, and rows cannot be summed")
    settings, client = Settings(**options), client or current_client()
    if client is None:
        raise InputError(f"{function} needs a Client, on whose cluster the shuffles run")
    chooser = Chooser(client, plan, settings, like_dask)
    chooser.check()
    return chooser


def _keys(meta: Any, on: Hashable | list[Hashable]) -> tuple[Hashable, ...]:
    keys = on if isinstance(on, list) else [on]
    known = [*meta.columns, *(name for name in meta.index.names if name is not None)]
    if not keys:
        raise InputError("`on` must name at least one column")
    for key in keys:
        if key not in known or list(meta.columns).count(key) > 1:
            raise InputError(f"`on` must name single columns among {known}; got {key!r}")
    return tuple(keys)
