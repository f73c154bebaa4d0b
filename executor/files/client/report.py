"""What a run cost, as text, JSON or HTML."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from design.describe import counted
from design.tables import html_table
from design.units import readable_size
from executor import transports
from executor.files.client.start import Layout
from executor.files.client.state import LostServer, Run
from executor.planning.assignment import Assignment

WALL = ("prove", "start", "shuffle", "recover", "reduce")
WORK = ("map", "encode", "decode")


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

    def __repr__(self) -> str:
        return "\n".join(f"{label:9}{text}" for label, text in _rows(self.to_json()))

    def _repr_html_(self) -> str:
        return html_table((), list(_rows(self.to_json())))


def report(run: Run, chosen: Assignment, layout: Layout, results: list[Any] | None) -> Report:
    plan, journal, folder = chosen.plan, run.journal, run.submission.folder
    counts, value_bytes = journal.counts, sum(journal.reduced.values())
    servers = dict.fromkeys([*(server.name for server in plan.servers), *run.servers])

    def total(key: str) -> int:
        return round(sum(own.get(key, 0) for own in counts.values()))

    busiest = {
        phase: max((own.get(phase, 0) for own in counts.values()), default=0) for phase in WORK
    }
    wall = journal.seconds.read()
    seconds = {**{p: wall.get(p, 0) for p in WALL}, **busiest, "total": journal.now()}
    details = {
        "L_uncoded": str(plan.uncoded_load),
        "r": str(plan.computation_load),
        "batches": len(plan.batches),
        "messages": len(plan.messages),
        "transport": run.transport,
        "rounds": layout.shape.slices,
        "tasks": journal.tasks,
        "input_bytes": layout.source.size if run.submission.intake.sized else None,
        "value_bytes": value_bytes,
        "message_bytes": total("messages"),
        "compressed_bytes": total("compressed"),
        "padding_bytes": total("padding"),
        "repair_bytes": total("repair"),
        "spilled_bytes": total("spilled"),
        "sent_by": {server: round(counts.get(server, {}).get("wire", 0)) for server in servers},
        "workers": {server: run.workers[server].name for server in servers},
        "losses": [_loss(server, loss) for server, loss in journal.losses.items()],
        "output": folder and str(folder.path),
        "note": transports.find(run.transport).NOTE,
        "why": chosen.why,
        "predicted_seconds": chosen.predicted and round(chosen.predicted, 3),
    }
    return Report(
        plan.load,
        total("messages") / max(value_bytes, 1),
        total("wire"),
        {phase: round(float(time), 3) for phase, time in seconds.items()},
        list(journal.losses),
        results,
        _details=details,
    )


def _loss(server: str, loss: LostServer) -> dict[str, Any]:
    return {
        "server": server,
        "worker": loss.worker,
        "reason": loss.reason,
        "at_seconds": round(loss.seconds, 3),
        "L_recovery": None if loss.load is None else str(loss.load),
    }


def _rows(facts: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    def size(name: str) -> str:
        return readable_size(facts[f"{name}_bytes"])

    def times(phases: Sequence[str]) -> str:
        return ", ".join(f"{p} {facts['seconds'][p]:.2f}" for p in phases if facts["seconds"][p])

    batches = counted(facts["batches"], "batch", "batches")
    messages = counted(facts["messages"], "message", "messages")
    yield "Plan", f"proved; K = {len(facts['workers'])}, r = {facts['r']}, {batches}, {messages}"
    if facts.get("why"):
        yield "", facts["why"]
    source = "the input" if facts["input_bytes"] is None else f"{size('input')} of input"
    rounds = counted(facts["rounds"], "round", "rounds")
    spilled = f"; {size('spilled')} went to disk" * bool(facts["spilled_bytes"])
    yield "Data", f"{source} gave {size('value')} of values, in {rounds}{spilled}"
    planned = Fraction(facts["L_planned"])
    padding = facts["padding_bytes"] / max(facts["value_bytes"], 1)
    measured = f"measured {facts['L_measured']:.4f} (padding {padding:.4f})"
    yield (
        "Load",
        f"planned {planned} = {float(planned):.4f}, {measured}, uncoded {facts['L_uncoded']}",
    )
    sent = f"{size('wire')} by {facts['transport']}, for {size('message')} of messages"
    if facts["compressed_bytes"] < 0.99 * facts["message_bytes"]:
        sent += f" compressed to {size('compressed')}"
    yield "Sent", sent + f"; {size('repair')} was repairs" * bool(facts["repair_bytes"])
    yield "", facts["note"]
    predicted = f" (predicted {guess:.2f})" if (guess := facts.get("predicted_seconds")) else ""
    yield "Seconds", f"{facts['seconds']['total']:.2f}{predicted}: {times(WALL)}"
    yield "", f"within the shuffle, on the busiest server: {times(WORK) or 'none'}"
    for loss in facts["losses"]:
        cost = f"recovery plan L = {loss['L_recovery']}" if loss["L_recovery"] else "no cost"
        who = f"{loss['server']} (worker {loss['worker']})"
        yield "Lost", f"{who} {loss['reason']}, at {loss['at_seconds']:.1f} s; {cost}"
    if facts["output"]:
        yield "Output", facts["output"]
