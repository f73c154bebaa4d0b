"""Shuffles of Dask DataFrames: `coded`, `enable`, `place` and `shuffle`."""

import secrets
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Unpack

from distributed import Client, futures_of

from design import InputError, Plan, parse
from executor.connect import current_client, on_loop
from executor.errors import RunFailed
from executor.frames.client.reports import OnReport
from executor.planning.explicit import given_plan
from executor.report import Report
from executor.settings import Options, Settings

# The other modules need pandas, which is optional, so each function imports those that it uses.
if TYPE_CHECKING:
    import dask.dataframe as dd
    import pandas as pd

    from executor.frames.client.choice import Chooser
    from executor.frames.hook import Expr

MOST_PARTITIONS = 1_000_000

_enabled = ExitStack()


@contextmanager
def coded(
    plan: Plan | None = None,
    *,
    client: Client | None = None,
    on_report: OnReport = None,
    **options: Unpack[Options],
) -> Iterator[None]:
    """Take over the shuffles of the Dask DataFrame queries that this thread computes in the block.

    A shuffle is coded where its data has copies and that pays. A `plan` is used wherever the data
    allows it. `on_report` is called from another thread with each shuffle's `Report`, before the
    query's result is ready. The other arguments are those of `run`.
    """
    optimise = _optimiser("coded", plan, client, on_report, options)
    from executor.frames import hook

    with ExitStack() as stack:
        if client:
            stack.enter_context(hook.as_current(client))
        stack.enter_context(hook.optimiser.replaced(optimise, threading.get_ident()))
        yield


def enable(
    plan: Plan | None = None, *, on_report: OnReport = None, **options: Unpack[Options]
) -> None:
    """Do what `coded` does from now on, in every thread, on whichever client is current."""
    optimise = _optimiser("enable", plan, None, on_report, options)
    from executor.frames import hook

    disable()
    _enabled.enter_context(hook.optimiser.replaced(optimise, None))


def disable() -> None:
    """Undo `enable`."""
    _enabled.close()


def place(
    frame: "dd.DataFrame",
    plan: Plan | None = None,
    *,
    client: Client | None = None,
    on_report: OnReport = None,
    **options: Unpack[Options],
) -> "dd.DataFrame":
    """The same Dask DataFrame, with each partition kept on the workers that the plan has map it.

    It runs at once. Later shuffles of the result, by `shuffle` or inside `coded`, send only the
    plan's messages. The copies go when the frame does. The arguments are those of `shuffle`.
    """
    chooser = _chooser("place", frame, plan, client, options)
    from executor.frames import hook
    from executor.frames.client import placing

    with hook.as_current(chooser.client):
        placed, report = placing.place(chooser, frame)
    if on_report:
        on_report(report)
    return placed


def shuffle(
    frame: "dd.DataFrame",
    on: Hashable | list[Hashable],
    *,
    npartitions: int | None = None,
    ignore_index: bool = False,
    plan: Plan | None = None,
    client: Client | None = None,
    on_report: OnReport = None,
    **options: Unpack[Options],
) -> "dd.DataFrame":
    """A Dask DataFrame of the same rows, in which equal keys are in one partition.

    It runs at once, and the result stays on the cluster. By default it has one partition for each
    of the plan's functions, or with no plan for each worker. Frames shuffled into as many
    partitions have equal keys at the same partition number. `on_report` is called with the run's
    `Report`. The other arguments are those of `run`.
    """
    chooser = _chooser("shuffle", frame, plan, client, options)
    from executor.frames import hook
    from executor.frames.client.inputs import Side
    from executor.frames.client.placing import await_all
    from executor.frames.client.query import Rewriter
    from executor.frames.worker.routing import Routing

    meta = frame.expr._meta
    keys = _keys(meta, on)
    if npartitions is None:
        npartitions = on_loop(chooser.client, chooser.default_outputs())
    outputs = parse.whole(npartitions, "`npartitions`", MOST_PARTITIONS)
    if ignore_index:
        meta = meta.reset_index(drop=True)
    routing = Routing("equal", meta, outputs, keys, keep_index=not ignore_index)
    reports: list[Report] = []
    with hook.as_current(chooser.client):
        rewriter = Rewriter(chooser, reports.append, frame.expr)
        side = Side(rewriter.replaced(), routing, rewriter.query)
        (rows,) = rewriter.shuffled(secrets.token_hex(16), [side])
        result: dd.DataFrame = chooser.client.persist(hook.new_collection(rewriter.finished(rows)))
    try:
        await_all(futures_of(result))
    except BaseException as error:
        for future in futures_of(result):  # or the traceback would keep the shuffle going
            future.release()
        if isinstance(error, Exception) and not isinstance(error, InputError | RunFailed):
            raise RunFailed(f"the shuffle failed: {type(error).__name__}: {error}") from error
        raise
    if on_report:
        on_report(reports[-1])
    return result


def _optimiser(
    function: str, plan: Plan | None, client: Client | None, on_report: OnReport, options: Options
) -> Callable[["Expr", bool], "Expr"]:
    settings = _settings(function, plan, options)
    from executor.frames import hook
    from executor.frames.client.choice import Chooser
    from executor.frames.client.query import Rewriter
    from executor.frames.client.traversal import fused

    chooser = None
    if first := client or current_client():
        chooser = Chooser(first, plan, settings)
        chooser.check()

    def optimise(query: "Expr", fuse_all: bool) -> "Expr":
        nonlocal chooser
        current = client or current_client()
        if current is None or current.status != "running":  # a local scheduler runs the query
            query = hook.physical(query)
            return fused(query, everywhere=True) if fuse_all else query
        if chooser is None or chooser.client is not current:
            chooser = Chooser(current, plan, settings)
        rewriter = Rewriter(chooser, on_report, query)
        return rewriter.finished(rewriter.replaced(), fuse_all)

    return optimise


def _chooser(
    function: str, frame: "dd.DataFrame", plan: Plan | None, client: Client | None, options: Options
) -> "Chooser":
    settings = _settings(function, plan, options)
    import dask.dataframe as dd

    from executor.frames.client.choice import Chooser

    if not isinstance(frame, dd.DataFrame):
        raise InputError(f"`frame` must be a Dask DataFrame; got {type(frame).__name__}")
    client = client or current_client()
    if client is None:
        raise InputError(f"{function} needs a Client, on whose cluster the shuffles run")
    if client.asynchronous:
        raise InputError(f"{function} blocks: start it through `await asyncio.to_thread(...)`")
    chooser = Chooser(client, plan, settings)
    chooser.check()
    return chooser


def _settings(function: str, plan: Plan | None, options: Options) -> Settings:
    """Check the installation and the arguments. `function` is the one that the user called."""
    if not (find_spec("pandas") and find_spec("pyarrow")):
        raise ImportError(f"{function} needs pandas and pyarrow: install the `dataframe` extra")
    from executor.frames import hook

    hook.check()
    given_plan(plan)
    if plan and plan.sums:
        raise InputError("`plan` sends sums of values, and rows cannot be summed")
    return Settings(**options)


def _keys(meta: "pd.DataFrame", on: Hashable | list[Hashable]) -> tuple[Hashable, ...]:
    keys = on if isinstance(on, list) else [on]
    known = [*meta.columns, *(name for name in meta.index.names if name is not None)]
    if not keys:
        raise InputError("`on` must name at least one column")
    for key in keys:
        if key not in known or list(meta.columns).count(key) > 1:
            raise InputError(f"`on` must name single columns among {known}; got {key!r}")
    return tuple(keys)
