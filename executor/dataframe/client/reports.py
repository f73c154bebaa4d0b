"""The report of a DataFrame's shuffle, which also says how its rows moved and why."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from fractions import Fraction
from typing import Any

from design.tables import html_table
from design.units import readable_size
from executor.dataframe.protocol import Sent
from executor.files.client.report import Report

_HOW = {
    "direct": "each row sent once, straight to its worker",
    "none": "nothing moved",
    "p2p": "Dask's own P2P shuffle",
    "tasks": "Dask's own shuffle by tasks, whose bytes are not counted",
}


@dataclass(frozen=True, repr=False)
class FrameReport(Report):
    #: "coded" or "uncoded" for a plan, or else "direct", "p2p", "tasks" or "none".
    method: str = field(kw_only=True)
    why: str = field(kw_only=True)

    def to_json(self) -> dict[str, Any]:
        return {**super().to_json(), "method": self.method, "why": self.why}

    def __repr__(self) -> str:
        if self.method not in _HOW:
            return super().__repr__()
        return "\n".join(f"{label:9}{text}" for label, text in self._rows())

    def _repr_html_(self) -> str:
        return html_table((), self._rows()) if self.method in _HOW else super()._repr_html_()

    def _rows(self) -> list[tuple[str, str]]:
        rows = [("Shuffle", _HOW[self.method]), ("Why", self.why)]
        return rows if self.method == "tasks" else [*rows, ("Sent", readable_size(self.wire_bytes))]


def of_job(report: Report, coded: bool, why: str, fetched: int = 0) -> FrameReport:
    """`fetched` is what was sent for the job before it began."""
    facts = {one.name: getattr(report, one.name) for one in fields(Report)}
    facts.update(results=[], wire_bytes=report.wire_bytes + fetched)
    return FrameReport(**facts, method="coded" if coded else "uncoded", why=why)


def transferred(why: str, workers: Sequence[str], transfers: Sequence[Sent]) -> FrameReport:
    """`workers` has the worker of each output partition."""
    sent_by = Counter[str]()
    for transfer in transfers:
        sent_by[transfer.worker] += transfer.wire_bytes
    outputs = Counter(workers)
    planned = 1 - Fraction(sum(outputs[t.worker] for t in transfers), len(workers) * len(transfers))
    values, wire = sum(transfer.value_bytes for transfer in transfers), sent_by.total()
    seconds = {"total": round(max(t.ended for t in transfers) - min(t.began for t in transfers), 3)}
    details = {"r": "1", "value_bytes": values, "sent_by": dict(sent_by), "transport": "unicast"}
    figures = planned, wire / max(values, 1), wire, seconds
    return FrameReport(*figures, [], [], _details=details, method="direct", why=why)


def unmoved(why: str) -> FrameReport:
    return FrameReport(Fraction(), 0.0, 0, {}, [], [], _details={}, method="none", why=why)


def left_to_dask(method: str, why: str, received: int) -> FrameReport:
    """P2P sends every row, even to the worker that it is on, so its load is 1."""
    return FrameReport(Fraction(1), 1.0, received, {}, [], [], _details={}, method=method, why=why)
