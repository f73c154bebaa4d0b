"""What a run shows its user: progress on a terminal, and then a report as text, JSON or HTML."""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from design import Plan
from design.display import counted, html_table, readable_size

WALL = ("prove", "start", "shuffle", "recover", "reduce")
WORK = ("map", "encode", "decode")

#: A label, which is empty if the line above goes on, and its text.
ReportLine = tuple[str, str]
#: A report as its JSON.
Facts = Mapping[str, Any]
#: progress(phase, done, total)
ShowProgress = Callable[[str, int, int], None]


@contextmanager
def progress_bars() -> Iterator[ShowProgress]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda phase, done, total: None
        return
    from rich import progress as rich  # slow to import, and no script needs it
    from rich.console import Console

    columns = (
        rich.TextColumn("{task.description:8}"),
        rich.BarColumn(),
        rich.TaskProgressColumn(),
        rich.TimeElapsedColumn(),
    )
    phases: dict[str, rich.TaskID] = {}
    console = Console(stderr=True)
    with rich.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bars:

        def show(phase: str, done: int, total: int) -> None:
            if phase not in phases:
                phases[phase] = bars.add_task(phase)
            bars.update(phases[phase], completed=done, total=total)

        yield show


@dataclass(frozen=True, repr=False)
class Report:
    """`L_measured` counts each message once, and `wire_bytes` what the senders really sent."""

    L_planned: Fraction
    L_measured: float
    wire_bytes: int
    seconds: Mapping[str, float]
    lost: Sequence[str]
    #: The job's results, if it had no output folder.
    results: list[Any] | None
    _details: Mapping[str, Any] = field(kw_only=True)

    def to_json(self) -> dict[str, Any]:
        """Every figure, as `--json` prints it."""
        return {
            "L_planned": str(self.L_planned),
            "L_measured": self.L_measured,
            "wire_bytes": self.wire_bytes,
            "seconds": dict(self.seconds),
            "lost": list(self.lost),
            **self._details,
        }

    def rows(self) -> Iterator[ReportLine]:
        """The lines of the text and of the table."""
        facts = self.to_json()
        for topic in (_plan, _data, _load, _slow_servers, _sent, _seconds, _losses):
            yield from topic(facts)
        if facts.get("output"):
            yield "Output", facts["output"]

    def __repr__(self) -> str:
        return "\n".join(f"{label:9}{text}" for label, text in self.rows())

    def _repr_html_(self) -> str:
        return html_table((), list(self.rows()))


def total(counts: Collection[Mapping[str, float]], key: str) -> int:
    """The sum of one count over all servers."""
    return round(sum(own.get(key, 0) for own in counts))


def plan_details(plan: Plan) -> dict[str, object]:
    return {
        "L_uncoded": str(plan.uncoded_load),
        "r": str(plan.computation_load),
        "batches": len(plan.batches),
        "messages": len(plan.messages),
    }


def byte_details(counts: Collection[Mapping[str, float]]) -> dict[str, int]:
    """`counts` has one item for each server."""
    return {
        "message_bytes": total(counts, "messages"),
        "compressed_bytes": total(counts, "compressed"),
        "padding_bytes": total(counts, "padding"),
        "repair_bytes": total(counts, "repair"),
        "spilled_bytes": total(counts, "spilled"),
    }


def _plan(facts: Facts) -> Iterator[ReportLine]:
    batches = counted(facts["batches"], "batch", "batches")
    messages = counted(facts["messages"], "message", "messages")
    yield "Plan", f"proved; K = {len(facts['workers'])}, r = {facts['r']}, {batches}, {messages}"
    if facts.get("why"):
        yield "", facts["why"]


def _data(facts: Facts) -> Iterator[ReportLine]:
    source = "the input"
    if "input_bytes" in facts:  # a DataFrame's size is not known
        source = f"{readable_size(facts['input_bytes'])} of input"
    rounds = counted(facts["rounds"], "round", "rounds")
    text = f"{source} gave {readable_size(facts['value_bytes'])} of values, in {rounds}"
    if facts["spilled_bytes"]:
        text += f"; {readable_size(facts['spilled_bytes'])} went to disk"
    yield "Data", text


def _load(facts: Facts) -> Iterator[ReportLine]:
    planned = Fraction(facts["L_planned"])
    padding = facts["padding_bytes"] / max(facts["value_bytes"], 1)
    measured = f"measured {facts['L_measured']:.4f} (padding {padding:.4f})"
    yield (
        "Load",
        f"planned {planned} = {float(planned):.4f}, {measured}, uncoded {facts['L_uncoded']}",
    )


def _slow_servers(facts: Facts) -> Iterator[ReportLine]:
    if facts.get("one_replica"):
        yield "", f"replicas differed in order, so one of each was sent, at {facts['L_run']}"
    elif servers := facts.get("slow_servers"):
        shares = [f"{name} {done['share']:.0%}" for name, done in servers.items()]
        if all(done["sent"] == done["pieces"] for done in servers.values()):
            yield "Slow", "each slow server sent all of its share"
        else:
            load = Fraction(facts["L_run"])
            yield "Slow", f"sent of their shares: {', '.join(shares)}"
            yield "", f"the fast servers sent the rest, which made the load {float(load):.4f}"


def _sent(facts: Facts) -> Iterator[ReportLine]:
    messages = facts["message_bytes"]
    text = f"{readable_size(facts['wire_bytes'])} by {facts['transport']}"
    text += f", for {readable_size(messages)} of messages"
    if facts["compressed_bytes"] < 0.99 * messages:
        text += f" compressed to {readable_size(facts['compressed_bytes'])}"
    if facts["repair_bytes"]:
        text += f"; {readable_size(facts['repair_bytes'])} was repairs"
    yield "Sent", text
    if facts["note"]:
        yield "", facts["note"]


def _seconds(facts: Facts) -> Iterator[ReportLine]:
    seconds = facts["seconds"]

    def times(phases: Sequence[str]) -> str:
        return ", ".join(f"{phase} {seconds[phase]:.2f}" for phase in phases if seconds.get(phase))

    text = f"{seconds['total']:.2f}"
    if facts["predicted_seconds"]:
        text += f" (predicted {facts['predicted_seconds']:.2f})"
    yield "Seconds", f"{text}: {times(WALL)}" if times(WALL) else text
    yield "", f"within the shuffle, on the busiest server: {times(WORK) or 'none'}"


def _losses(facts: Facts) -> Iterator[ReportLine]:
    for loss in facts.get("losses", ()):
        if loss["L_recovery"]:
            cost = f"recovery plan L = {loss['L_recovery']}"
        else:
            cost = "the job did not need it"
        who = f"{loss['server']} (worker {loss['worker']})"
        yield "Lost", f"{who} {loss['reason']}, at {loss['at_seconds']:.1f} s; {cost}"
