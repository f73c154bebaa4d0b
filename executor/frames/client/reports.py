"""The report of a DataFrame's shuffle, which also says how its rows moved and why.

The scheduler tells every listening client each shuffle's outcome. It does so before it tells of
the query's result, and over the same connection.
"""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from distributed import Client
from msgspec import msgpack, to_builtins

from design.display import readable_size
from design.errors import log
from executor import transports
from executor.frames.protocol import NAME, ShuffleOutcome
from executor.planning.assignment import Assignment
from executor.report import Report, ReportLine, byte_details, plan_details, total

OnReport = Callable[[Report], object] | None

#: Shuffles that a client remembers, since Dask may compute one again at any time.
REMEMBERED = 1_000
#: Seconds for which `on_report` may hold back the query's result, and all other news from Dask.
LONGEST_CALL = 5.0

_HOW = {
    "direct": "each row sent once, straight to its worker",
    "none": "nothing moved",
    "p2p": "Dask's own P2P shuffle, whose bytes are not counted",
    "tasks": "Dask's own shuffle by tasks, whose bytes are not counted",
}


@dataclass(frozen=True, repr=False)
class FrameReport(Report):
    #: "coded" or "uncoded" for a plan, or else "direct", "p2p", "tasks" or "none".
    method: str = field(kw_only=True)
    why: str = field(kw_only=True)

    def to_json(self) -> dict[str, Any]:
        return {**super().to_json(), "method": self.method, "why": self.why}

    def rows(self) -> Iterator[ReportLine]:
        if self.method not in _HOW:
            yield from super().rows()
        else:
            yield "Shuffle", _HOW[self.method]
            yield "Why", self.why
        if self.method == "direct":
            yield "Sent", readable_size(self.wire_bytes)
        for absentee in self._details.get("went_without", ()):
            yield "Without", "worker {worker} at {address}, which {reason}".format(**absentee)


class Expectation(NamedTuple):
    """What the client knows of a shuffle before it runs."""

    on_report: OnReport
    #: How the rows move if no plan runs, and why.
    method: str
    why: str
    assignment: Assignment | None = None


def without_figures(method: str, why: str, load: Fraction) -> FrameReport:
    return FrameReport(load, float(load), 0, {}, [], [], _details={}, method=method, why=why)


def _report(expected: Expectation, outcome: ShuffleOutcome) -> FrameReport:
    if expected.method != "direct":
        return without_figures(expected.method, expected.why, load=Fraction(1))
    if expected.assignment is None:
        made = _direct(outcome, expected.why)
    elif outcome.why_no_plan:
        made = _direct(outcome, f"its plan did not run: {outcome.why_no_plan}")
    else:
        made = _planned(outcome, expected.assignment, expected.why)
    passed_over = list(outcome.passed_over.values())
    details = {
        **made._details,
        "passed_over": [absentee.worker for absentee in passed_over],
        "went_without": to_builtins([*outcome.lost, *passed_over]),
    }
    return replace(made, lost=[absentee.worker for absentee in outcome.lost], _details=details)


def _direct(outcome: ShuffleOutcome, why: str) -> FrameReport:
    wire = sum(outcome.fetched.values())
    details = {
        "r": "1",
        "value_bytes": outcome.value_bytes,
        "sent_by": outcome.fetched,
        "transport": "unicast",
    }
    return FrameReport(
        L_planned=Fraction(outcome.moved_rows, max(outcome.rows, 1)),
        L_measured=wire / max(outcome.value_bytes, 1),
        wire_bytes=wire,
        seconds={"total": round(outcome.seconds, 3)},
        lost=[],
        results=[],
        _details=details,
        method="direct",
        why=why,
    )


def _planned(outcome: ShuffleOutcome, chosen: Assignment, other_side: str) -> FrameReport:
    """`other_side` says why one side of a join went without the plan, if one did."""
    plan = chosen.plan
    workers = {server.name: chosen.workers[server.name] for server in plan.servers}
    counts = outcome.counts.values()
    sent_by = {}
    for server, worker in workers.items():
        sent = outcome.counts[worker.address].get("wire", 0)
        sent_by[server] = round(sent) + outcome.fetched.get(worker.address, 0)
    seconds = {"total": round(outcome.seconds, 3)}
    for phase in ("encode", "decode"):
        seconds[phase] = round(max(own.get(phase, 0) for own in counts), 3)
    predicted = chosen.predicted_seconds
    details = {
        **plan_details(plan),
        "transport": outcome.transport,
        "rounds": outcome.rounds,
        "value_bytes": outcome.value_bytes,
        **byte_details(counts),
        "sent_by": sent_by,
        "workers": {server: worker.name for server, worker in workers.items()},
        "note": transports.find(outcome.transport).NOTE,
        "predicted_seconds": predicted and round(predicted, 3),
    }
    has_xors = any(len(message.terms) > 1 for message in plan.messages)
    return FrameReport(
        L_planned=plan.load,
        L_measured=total(counts, "messages") / max(outcome.value_bytes, 1),
        wire_bytes=total(counts, "wire") + sum(outcome.fetched.values()),
        seconds=seconds,
        lost=[],
        results=[],
        _details=details,
        method="coded" if has_xors else "uncoded",
        why="; ".join(filter(None, [chosen.why, other_side])),
    )


#: For each client that listens, by the shuffles' tokens.
_expected: WeakKeyDictionary[Client, OrderedDict[str, Expectation]] = WeakKeyDictionary()
_lock = threading.Lock()


def expect(client: Client, token: str, expected: Expectation) -> None:
    """Whoever optimised a shuffle last gets its reports."""
    with _lock:
        if expected.on_report and client not in _expected:
            _expected[client] = OrderedDict()
            client.subscribe_topic(NAME, partial(_hear, _expected[client]))
        if client in _expected:
            by_token = _expected[client]
            by_token[token] = expected
            by_token.move_to_end(token)
            if len(by_token) > REMEMBERED:
                by_token.popitem(last=False)


async def _hear(by_token: Mapping[str, Expectation], event: tuple[float, bytes]) -> None:
    """`on_report` gets a thread, so that it may use the client."""
    _, message = event
    outcome = msgpack.decode(message, type=ShuffleOutcome)
    expected = by_token.get(outcome.token)
    if expected and expected.on_report:
        calling = asyncio.to_thread(_call, expected.on_report, _report(expected, outcome))
        await asyncio.wait([asyncio.ensure_future(calling)], timeout=LONGEST_CALL)


def _call(on_report: Callable[[Report], object], made: Report) -> None:
    try:
        on_report(made)
    except Exception:
        log.exception("on_report failed")
