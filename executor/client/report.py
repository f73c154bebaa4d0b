"""What a run cost, as text, JSON or HTML."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from html import escape
from typing import TYPE_CHECKING, Any

from design import Plan
from design.describe import counted
from design.units import readable_size

if TYPE_CHECKING:
    from executor.client.driver import Outcome
    from executor.client.state import Run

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
        rows = "".join(
            f'<tr><th>{label}</th><td style="text-align:left">{escape(text)}</td></tr>'
            for label, text in _rows(self.to_json())
        )
        return f'<table class="tex2jax_ignore mathjax_ignore">{rows}</table>'


def report(plan: Plan, run: "Run", outcome: "Outcome") -> Report:
    journal = run.journal
    tallies = journal.tallies

    def total(key: str) -> int:
        return round(sum(tally.get(key, 0) for tally in tallies.values()))

    busiest = {phase: max((t.get(phase, 0) for t in tallies.values()), default=0) for phase in WORK}
    seconds = {**{p: journal.seconds[p] for p in WALL}, **busiest, "total": journal.now()}
    losses = [
        {
            "server": loss.server,
            "worker": loss.worker,
            "reason": loss.reason,
            "at_seconds": round(loss.seconds, 3),
            "L_recovery": None if loss.load is None else str(loss.load),
        }
        for loss in journal.losses.values()
    ]
    details = {
        "L_uncoded": str(plan.uncoded_load),
        "r": str(plan.computation_load),
        "batches": len(plan.batches),
        "messages": len(plan.messages),
        "transport": outcome.transport,
        "rounds": outcome.rounds,
        "tasks": journal.tasks,
        "input_bytes": outcome.input_bytes if run.request.intake.sized else None,
        "value_bytes": outcome.value_bytes,
        "message_bytes": total("messages"),
        "padding_bytes": total("padding"),
        "repair_bytes": total("repair"),
        "spilled_bytes": total("spilled"),
        "sent_by": {s: round(tallies.get(s, {}).get("wire", 0)) for s in run.crew.workers},
        "workers": {server: worker.name for server, worker in run.crew.workers.items()},
        "losses": losses,
        "output": run.request.folder and str(run.request.folder.path),
        "note": NOTES[outcome.transport],
    }
    return Report(
        plan.load,
        total("messages") / max(outcome.value_bytes, 1),
        total("wire"),
        {phase: round(float(time), 3) for phase, time in seconds.items()},
        list(journal.losses),
        outcome.results,
        _details=details,
    )


NOTES = {
    "unicast": "Unicast sends a copy to each receiver, so it saves no bytes over the same "
    "placement uncoded.",
    "multicast": "Multicast sends each message once. That saves time only where senders share a "
    "medium, or their links are the bottleneck.",
    "relay": "A sender sends each message once and its receivers pass it on. That spares the "
    "senders' links, and saves no bytes in all.",
}


def _rows(facts: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    def size(name: str) -> str:
        return readable_size(facts[f"{name}_bytes"])

    def times(phases: Sequence[str]) -> str:
        return ", ".join(f"{p} {facts['seconds'][p]:.2f}" for p in phases if facts["seconds"][p])

    source = "the input" if facts["input_bytes"] is None else f"{size('input')} of input"
    planned, values = Fraction(facts["L_planned"]), max(facts["value_bytes"], 1)
    yield (
        "Plan",
        (
            f"proved; K = {len(facts['workers'])}, r = {facts['r']}, "
            f"{counted(facts['batches'], 'batch', 'batches')}, "
            f"{counted(facts['messages'], 'message', 'messages')}"
        ),
    )
    yield (
        "Data",
        (
            f"{source} gave {size('value')} of values, in {facts['rounds']} "
            f"round{'s' * (facts['rounds'] != 1)}"
            + f"; {size('spilled')} went to disk"
            * bool(facts["spilled_bytes"])
        ),
    )
    yield (
        "Load",
        (
            f"planned {planned} = {float(planned):.4f}, measured {facts['L_measured']:.4f} "
            f"(padding {facts['padding_bytes'] / values:.4f}), uncoded {facts['L_uncoded']}"
        ),
    )
    yield (
        "Sent",
        (
            f"{size('wire')} by {facts['transport']}, for {size('message')} of messages"
            + f"; {size('repair')} was repairs" * bool(facts["repair_bytes"])
        ),
    )
    yield "", facts["note"]
    yield "Seconds", f"{facts['seconds']['total']:.2f}: {times(WALL)}"
    yield "", f"within the shuffle, on the busiest server: {times(WORK) or 'none'}"
    for loss in facts["losses"]:
        cost = f"recovery plan L = {loss['L_recovery']}" if loss["L_recovery"] else "no cost"
        who = f"{loss['server']} (worker {loss['worker']})"
        yield "Lost", f"{who} {loss['reason']}, at {loss['at_seconds']:.1f} s; {cost}"
    if facts["output"]:
        yield "Output", facts["output"]
