"""Replace the shuffles of a query that Dask has optimised."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import pandas as pd
from dask.tokenize import tokenize

from executor.connect import on_loop
from executor.frames import hook
from executor.frames.client import building, disks, reports, rewriting
from executor.frames.client.building import Side
from executor.frames.client.choice import Chooser
from executor.frames.client.replicas import NotReplicable, Replicable, check_steps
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
        self.query, self._disks = disks.physical(chooser.client, chooser.settings, query)
        self._steps = rewriting.steps(self.query)
        self._users = rewriting.users(self.query)
        self._reported = {step.frame._name for step in self._steps if isinstance(step, Reported)}

    def replaced(self) -> Expr:
        """The query with its shuffles replaced, ready to run."""
        return self.finished(self.replaced_steps())

    def replaced_steps(self) -> Expr:
        return rewriting.rewritten(self.query, self._replace)

    def finished(self, query: Expr) -> Expr:
        """A query on the same files, ready to run."""
        if query is self.query and not self._disks.private:
            return query
        return rewriting.fused(self._disks.read_where_held(query))

    def shuffled(
        self, name: str, sides: Sequence[Side], originals: Sequence[Sequence[Expr]]
    ) -> Sequence[Expr]:
        """Each side's outputs.

        For each side, `originals` are the steps that this replaces, and then the frame, as Dask
        had them.
        """
        chooser = self._chooser
        routing = sides[0].routing
        outputs = routing.outputs if routing.wanted is None else len(routing.wanted)
        replicable, whys = self._replicable(sides, originals)
        choice = None
        try:
            if replicable:
                choice = on_loop(chooser.client, chooser.choose(replicable, outputs))
        except NotReplicable as why:
            whys.update(dict.fromkeys(replicable, str(why)))
        if choice:
            barrier = building.planned(name, sides, outputs, chooser, choice, replicable)
        else:
            barrier = building.direct(name, sides, outputs, chooser.settings)
        facts = reports.Expectation(
            "direct", _explained(whys, len(sides)), choice and choice.assignment
        )
        reports.expect(chooser.client, barrier.token, facts, self._on_report)
        return building.outputs(barrier, sides)

    def _replicable(
        self, sides: Sequence[Side], originals: Sequence[Sequence[Expr]]
    ) -> tuple[dict[int, Replicable], dict[int, str]]:
        """The sides that several workers may compute, and for the others why not."""
        replicable = {}
        whys = {}
        graphs = [step for step in self._steps if hook.has_own_graph(step)]
        for number, (side, (*shuffle, frame)) in enumerate(zip(sides, originals, strict=True)):
            try:
                check_steps(frame, self._users, shuffle, _other_frames(originals, number))
                if self._chooser.client.asynchronous:
                    raise NotReplicable("an asynchronous client cannot wait for a plan")
                replicable[number] = Replicable(side.frame, self._disks, graphs)
                self._chooser.check_side(replicable[number])
            except NotReplicable as why:
                replicable.pop(number, None)
                whys[number] = str(why)
        return replicable, whys

    def _replace(self, old: Expr, step: Expr) -> Expr:
        if not isinstance(step, hook.SimpleShuffle | hook.HashJoinP2P):
            return step
        if old._name in self._reported:  # Dask optimises some queries twice
            return step
        if not isinstance(step, hook.P2PShuffle | hook.HashJoinP2P):
            return self._left_to_dask(step, "tasks", "the query asks for Dask's shuffle by tasks")
        is_join = isinstance(step, hook.HashJoinP2P)
        for frame in (step.left, step.right) if is_join else (step.frame,):
            if (kind := type(frame._meta)) is not pd.DataFrame:
                why = f"Dask has its own ways with a {kind.__name__}"
                return self._left_to_dask(step, "p2p", why)
        return self._join(old, step) if is_join else self._shuffle(old, step)

    def _shuffle(self, old: Expr, shuffle: Expr) -> Expr:
        wanted = _wanted(shuffle)
        routing = Routing(
            "column", shuffle._meta, shuffle.npartitions_out, shuffle.partitioning_index
        )
        routing = replace(routing, wanted=wanted, widen=True)
        frame = shuffle.frame
        originals = [old, rewriting.unfused(old.frame)]
        if _only_hashes(frame, shuffle._meta):  # the split does that faster
            on, on_index = frame.partitioning_index, bool(frame.index_shuffle)
            routing = replace(routing, rule="shuffle", on=on, on_index=on_index)
            frame = frame.frame
            originals.append(rewriting.unfused(originals[-1].frame))
        (outputs,) = self.shuffled(shuffle._name, [Side(frame, routing)], [originals])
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
        for side in SIDES:
            frame = getattr(join, side)
            on = getattr(join, f"shuffle_{side}_on")
            on_index = getattr(join, f"{side}_index")
            routing = Routing("join", frame._meta, outputs, on, on_index, not on_columns, wanted)
            sides.append(Side(frame, replace(routing, widen=True)))
        name = str(tokenize(join._name, outputs))
        originals = [[old, rewriting.unfused(getattr(old, side))] for side in SIDES]
        left, right = self.shuffled(name, sides, originals)
        return _in_order(Joined(left, right, name, join._meta, join.kwargs), join, wanted)

    @cached_property
    def _under_heads(self) -> set[str]:
        heads = [step for step in self._steps if isinstance(step, hook.BlockwiseHead)]
        return {step._name for head in heads for step in rewriting.steps(head)}

    def _left_to_dask(self, step: Expr, method: str, why: str) -> Expr:
        if self._on_report is None:
            return step
        token = str(tokenize(step._name))
        reports.expect(
            self._chooser.client, token, reports.Expectation(method, why), self._on_report
        )
        return Reported(step, Announcement(token), token)


def _other_frames(originals: Sequence[Sequence[Expr]], side: int) -> list[Expr]:
    return [steps[-1] for number, steps in enumerate(originals) if number != side]


def _explained(whys: dict[int, str], sides: int) -> str:
    if len(whys) == sides and len(set(whys.values())) == 1:
        return whys[0]
    return "; ".join(f"on the {SIDES[side]}, {why}" for side, why in sorted(whys.items()))


def _wanted(step: Expr) -> list[int] | None:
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
