"""Replace the shuffles of a query that Dask has optimised."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import pandas as pd
from dask.tokenize import tokenize

from executor.connect import on_loop
from executor.frames import hook
from executor.frames.client import building, inputs, reports, traversal
from executor.frames.client.choice import Chooser
from executor.frames.client.inputs import NoPlan, ShuffleInput, Side
from executor.frames.client.reports import OnReport
from executor.frames.expressions import Announcement, Joined, Reported
from executor.frames.hook import Expr
from executor.frames.worker.routing import Routing

SIDE_NAMES = "left", "right"


class Rewriter:
    """Has Dask optimise one query, and then replaces its shuffles."""

    def __init__(self, chooser: Chooser, on_report: OnReport, query: Expr) -> None:
        self._chooser = chooser
        self._on_report = on_report
        self.query, self._disks = inputs.optimised(chooser.client, chooser.settings, query)
        self._exprs = traversal.walk(self.query)
        self._dependents = traversal.dependents(self.query)
        self._reported = {expr.frame._name for expr in self._exprs if isinstance(expr, Reported)}

    def replaced(self) -> Expr:
        """The query with its shuffles replaced. It must be `finished` before it runs."""
        return traversal.rewritten(self.query, self._replace)

    def finished(self, query: Expr, fuse_all: bool = False) -> Expr:
        """`replaced()`, or a query built on it, with its readers pinned and its tasks fused."""
        query = self._disks.read_where_held(query)
        if query is self.query and not fuse_all:
            return query
        return traversal.fused(query, fuse_all)

    def shuffled(self, name: str, sides: Sequence[Side]) -> Sequence[Expr]:
        """Each side's outputs. Shuffles of one `name` must have the same sides."""
        chooser = self._chooser
        plannable: dict[int, ShuffleInput] = {}
        why_not: dict[int, str] = {}
        for number in range(len(sides)):
            try:
                plannable[number] = self._plannable(sides, number)
            except NoPlan as why:
                why_not[number] = str(why)
        fitted = None
        if plannable:
            try:
                choosing = chooser.choose(plannable, sides[0].routing.wanted_outputs)
                fitted = on_loop(chooser.client, choosing)
            except NoPlan as why:
                why_not.update(dict.fromkeys(plannable, str(why)))
        barrier = building.barrier(name, sides, chooser, fitted)
        reasons = _explained(why_not, len(sides))
        assignment = fitted.assignment if fitted else None
        expected = reports.Expectation(self._on_report, "direct", reasons, assignment)
        reports.expect(chooser.client, barrier.token, expected)
        return building.outputs(barrier, sides)

    def _plannable(self, sides: Sequence[Side], number: int) -> ShuffleInput:
        """Raises NoPlan unless several workers may compute each of this side's partitions."""
        others = [*sides[:number], *sides[number + 1 :]]
        inputs.check_exprs(sides[number], others, self._dependents)
        if self._chooser.client.asynchronous:
            raise NoPlan("an asynchronous client cannot wait for a plan")
        shuffle_input = ShuffleInput(sides[number].frame, self._disks, self._with_own_graphs)
        self._chooser.check_side(shuffle_input)
        return shuffle_input

    def _replace(self, old: Expr, expr: Expr) -> Expr:
        """`expr` is `old` on dependencies whose shuffles have been replaced."""
        if old._name in self._reported:  # Dask optimises some queries twice
            return expr
        if isinstance(expr, hook.HashJoinP2P):
            frames = [expr.left, expr.right]
        elif isinstance(expr, hook.P2PShuffle):
            frames = [expr.frame]
        elif isinstance(expr, hook.SimpleShuffle):
            return self._left_to_dask(expr, "tasks", "the query asks for Dask's shuffle by tasks")
        else:
            return expr
        for frame in frames:
            kind = type(frame._meta)
            if kind is not pd.DataFrame:
                why = f"Dask has its own ways with a {kind.__name__}"
                return self._left_to_dask(expr, "p2p", why)
        if isinstance(expr, hook.HashJoinP2P):
            return self._join(old, expr)
        return self._shuffle(old, expr)

    def _shuffle(self, old: Expr, shuffle: Expr) -> Expr:
        wanted = _wanted(shuffle)
        routing = Routing(
            rule="column",
            meta=shuffle._meta,
            outputs=shuffle.npartitions_out,
            on=shuffle.partitioning_index,
            wanted=wanted,
            widen=True,
        )
        frame = shuffle.frame
        original = traversal.unfused(old.frame)
        side = Side(frame, routing, original, [old])
        if _only_hashes(frame, shuffle._meta):  # the split does that faster
            on = frame.partitioning_index
            routing = replace(routing, rule="shuffle", on=on, on_index=bool(frame.index_shuffle))
            side = Side(frame.frame, routing, traversal.unfused(original.frame), [old, original])
        (outputs,) = self.shuffled(shuffle._name, [side])
        return _in_order(outputs, shuffle, wanted)

    def _join(self, old: Expr, join: Expr) -> Expr:
        outputs = join.operand("_npartitions")
        wanted = _wanted(join)
        if wanted and wanted[-1] < len(wanted) and old._name in self._under_heads:
            outputs = len(wanted)  # Dask takes the head of the whole join, not of some partitions
        # A join on two sets of columns makes a new index.
        on_columns = all(_is_on_columns(join, side) for side in SIDE_NAMES)
        sides = []
        for side in SIDE_NAMES:
            frame = getattr(join, side)
            routing = Routing(
                rule="join",
                meta=frame._meta,
                outputs=outputs,
                on=getattr(join, f"shuffle_{side}_on"),
                on_index=getattr(join, f"{side}_index"),
                keep_index=not on_columns,
                wanted=wanted,
                widen=True,
            )
            sides.append(Side(frame, routing, traversal.unfused(getattr(old, side)), [old]))
        name = str(tokenize(join._name, outputs))
        left, right = self.shuffled(name, sides)
        return _in_order(Joined(left, right, name, join._meta, join.kwargs), join, wanted)

    @cached_property
    def _with_own_graphs(self) -> list[Expr]:
        return list(filter(hook.has_own_graph, self._exprs))

    @cached_property
    def _under_heads(self) -> set[str]:
        """The names of the expressions from which the query takes a head."""
        names: set[str] = set()
        for head in self._exprs:
            if isinstance(head, hook.BlockwiseHead):
                names.update(expr._name for expr in traversal.walk(head))
        return names

    def _left_to_dask(self, expr: Expr, method: str, why: str) -> Expr:
        if self._on_report is None:
            return expr
        token = str(tokenize(expr._name))
        expected = reports.Expectation(self._on_report, method, why)
        reports.expect(self._chooser.client, token, expected)
        return Reported(expr, Announcement(token), token)


def _explained(why_not: dict[int, str], sides: int) -> str:
    """Why these sides have no plan. A reason that holds for all is given once."""
    if len(why_not) == sides and len(set(why_not.values())) == 1:
        return why_not[0]
    return "; ".join(f"on the {SIDE_NAMES[side]}, {why}" for side, why in sorted(why_not.items()))


def _wanted(expr: Expr) -> list[int] | None:
    """Those of its partitions that the query needs, or None for all."""
    return sorted(set(expr._partitions)) if expr._filtered else None


def _in_order(outputs: Expr, expr: Expr, wanted: list[int] | None) -> Expr:
    """The wanted partitions as the query lists them."""
    if wanted is None or wanted == list(expr._partitions):
        return outputs
    return hook.Partitions(outputs, [wanted.index(number) for number in expr._partitions])


def _only_hashes(expr: Expr, meta: pd.DataFrame) -> bool:
    """Whether it only adds a column with each row's output, by hashing keys in the frame."""
    if type(expr) is not hook.AssignPartitioningIndex or len(expr.dependencies()) > 1:
        return False
    return bool(expr.frame.ndim == 2 and expr.frame._meta.columns.equals(meta.columns))


def _is_on_columns(join: Expr, side: str) -> bool:
    on = getattr(join, f"{side}_on")
    keys = on if isinstance(on, list) else [on]
    return on is not None and all(key in getattr(join, side).columns for key in keys)
