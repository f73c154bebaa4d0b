"""Replace the shuffles of a query that Dask has optimised."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import pandas as pd
from dask.tokenize import tokenize

from executor.connect import on_loop
from executor.frames import hook
from executor.frames.client import building, inputs, reports, rewriting
from executor.frames.client.building import Side
from executor.frames.client.choice import Chooser
from executor.frames.client.inputs import NoPlan, OriginalSide, ShuffleInput
from executor.frames.client.reports import OnReport
from executor.frames.expressions import Announcement, Joined, Reported
from executor.frames.hook import Expr
from executor.frames.worker.routing import Routing

SIDES = "left", "right"


class Rewriter:
    """One query, as Dask has optimised it."""

    def __init__(self, chooser: Chooser, on_report: OnReport, query: Expr) -> None:
        self._chooser = chooser
        self._on_report = on_report
        self.query, self._disks = inputs.optimised(chooser.client, chooser.settings, query)
        self._steps = rewriting.steps(self.query)
        self._users = rewriting.users(self.query)
        self._reported = {step.frame._name for step in self._steps if isinstance(step, Reported)}

    def replaced(self) -> Expr:
        """The query with its shuffles replaced. It must be `finished` before it runs."""
        return rewriting.rewritten(self.query, self._replace)

    def finished(self, query: Expr, fuse_all: bool = False) -> Expr:
        """A query on the same files, ready to run."""
        query = self._disks.read_where_held(query)
        if query is self.query and not fuse_all:
            return query
        return rewriting.fused(query, fuse_all)

    def shuffled(
        self, name: str, sides: Sequence[Side], originals: Sequence[OriginalSide]
    ) -> Sequence[Expr]:
        """Each side's outputs. `name` stands for the sides and their routing."""
        chooser = self._chooser
        plannable: dict[int, ShuffleInput] = {}
        why_not: dict[int, str] = {}
        for number, side in enumerate(sides):
            try:
                plannable[number] = self._plannable(side, originals, number)
            except NoPlan as why:
                why_not[number] = str(why)
        planned = None
        if plannable:
            try:
                choosing = chooser.choose(plannable, sides[0].routing.wanted_outputs)
                planned = on_loop(chooser.client, choosing)
            except NoPlan as why:
                why_not.update(dict.fromkeys(plannable, str(why)))
        expected = reports.Expectation("direct", _explained(why_not, len(sides)))
        if planned:
            barrier = building.planned(name, sides, chooser, planned, plannable)
            expected = expected._replace(assignment=planned.assignment)
        else:
            barrier = building.direct(name, sides, chooser.settings)
        reports.expect(chooser.client, barrier.token, expected, self._on_report)
        return building.outputs(barrier, sides)

    def _plannable(
        self, side: Side, originals: Sequence[OriginalSide], number: int
    ) -> ShuffleInput:
        """Raises NoPlan unless several workers may compute each of the side's partitions."""
        others = [*originals[:number], *originals[number + 1 :]]
        inputs.check_steps(originals[number], others, self._users)
        if self._chooser.client.asynchronous:
            raise NoPlan("an asynchronous client cannot wait for a plan")
        graphs = list(filter(hook.has_own_graph, self._steps))
        shuffle_input = ShuffleInput(side.frame, self._disks, graphs)
        self._chooser.check_side(shuffle_input)
        return shuffle_input

    def _replace(self, old: Expr, step: Expr) -> Expr:
        """`step` is `old` on sources whose shuffles have been replaced."""
        if old._name in self._reported:  # Dask optimises some queries twice
            return step
        if isinstance(step, hook.HashJoinP2P):
            frames = [step.left, step.right]
        elif isinstance(step, hook.P2PShuffle):
            frames = [step.frame]
        elif isinstance(step, hook.SimpleShuffle):
            return self._left_to_dask(step, "tasks", "the query asks for Dask's shuffle by tasks")
        else:
            return step
        for frame in frames:
            kind = type(frame._meta)
            if kind is not pd.DataFrame:
                why = f"Dask has its own ways with a {kind.__name__}"
                return self._left_to_dask(step, "p2p", why)
        if isinstance(step, hook.HashJoinP2P):
            return self._join(old, step)
        return self._shuffle(old, step)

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
        original = OriginalSide(rewriting.unfused(old.frame), [old])
        if _only_hashes(frame, shuffle._meta):  # the split does that faster
            on_index = bool(frame.index_shuffle)
            routing = replace(
                routing, rule="shuffle", on=frame.partitioning_index, on_index=on_index
            )
            frame = frame.frame
            hashing = original.frame
            original = OriginalSide(rewriting.unfused(hashing.frame), [old, hashing])
        (outputs,) = self.shuffled(shuffle._name, [Side(frame, routing)], [original])
        return _in_order(outputs, shuffle, wanted)

    def _join(self, old: Expr, join: Expr) -> Expr:
        """Both sides go in one shuffle, so that matching partitions end on one worker."""
        outputs = join.operand("_npartitions")
        wanted = _wanted(join)
        if wanted and wanted[-1] < len(wanted) and old._name in self._under_heads:
            outputs = len(wanted)  # Dask takes the head of the whole join, not of some partitions
        # A join on two sets of columns makes a new index.
        on_columns = all(_is_on_columns(join, side) for side in SIDES)
        sides = []
        originals = []
        for side in SIDES:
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
            sides.append(Side(frame, routing))
            originals.append(OriginalSide(rewriting.unfused(getattr(old, side)), [old]))
        name = str(tokenize(join._name, outputs))
        left, right = self.shuffled(name, sides, originals)
        return _in_order(Joined(left, right, name, join._meta, join.kwargs), join, wanted)

    @cached_property
    def _under_heads(self) -> set[str]:
        """The names of the steps from which the query takes a head."""
        names: set[str] = set()
        for head in self._steps:
            if isinstance(head, hook.BlockwiseHead):
                names.update(step._name for step in rewriting.steps(head))
        return names

    def _left_to_dask(self, step: Expr, method: str, why: str) -> Expr:
        if self._on_report is None:
            return step
        token = str(tokenize(step._name))
        expected = reports.Expectation(method, why)
        reports.expect(self._chooser.client, token, expected, self._on_report)
        return Reported(step, Announcement(token), token)


def _explained(why_not: dict[int, str], sides: int) -> str:
    if len(why_not) == sides and len(set(why_not.values())) == 1:
        return why_not[0]
    return "; ".join(f"on the {SIDES[side]}, {why}" for side, why in sorted(why_not.items()))


def _wanted(step: Expr) -> list[int] | None:
    """The only partitions of the step that the query needs, if not all."""
    return sorted(set(step._partitions)) if step._filtered else None


def _in_order(outputs: Expr, step: Expr, wanted: list[int] | None) -> Expr:
    """The wanted partitions as the query lists them."""
    if wanted is None or wanted == list(step._partitions):
        return outputs
    return hook.Partitions(outputs, [wanted.index(number) for number in step._partitions])


def _only_hashes(step: Expr, meta: pd.DataFrame) -> bool:
    """Whether the step only adds the column of outputs, from keys that are in the frame."""
    if type(step) is not hook.AssignPartitioningIndex or len(step.dependencies()) > 1:
        return False
    return bool(step.frame.ndim == 2 and step.frame._meta.columns.equals(meta.columns))


def _is_on_columns(join: Expr, side: str) -> bool:
    on = getattr(join, f"{side}_on")
    keys = on if isinstance(on, list) else [on]
    return on is not None and all(key in getattr(join, side).columns for key in keys)
