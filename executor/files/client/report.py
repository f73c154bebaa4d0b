"""The report of a job on files."""

from collections.abc import Collection
from fractions import Fraction

from executor.files.client.start import Layout
from executor.files.client.state import Delivery, Journal, LostServer, Run
from executor.jobs.values import JobValue
from executor.planning.assignment import Assignment
from executor.report import WALL, WORK, Report, plan_details, total


def report(run: Run, chosen: Assignment, layout: Layout, results: list[JobValue] | None) -> Report:
    plan = chosen.plan
    journal = run.journal
    folder = run.submission.folder
    counts = journal.counts
    value_bytes = sum(journal.reduced.values())
    servers = dict.fromkeys([*(server.name for server in plan.servers), *run.servers])

    details = plan_details(
        plan,
        counts.values(),
        transport=run.transport,
        rounds=layout.shape.rounds,
        value_bytes=value_bytes,
        predicted_seconds=chosen.predicted,
    )
    details |= {
        "tasks": journal.tasks,
        "input_bytes": layout.source.size,
        "sent_by": {server: round(counts.get(server, {}).get("wire", 0)) for server in servers},
        "workers": {server: run.workers[server].name for server in servers},
        "losses": [_loss(server, loss) for server, loss in journal.losses.items()],
        "L_run": str(_load_as_run(plan.load, journal)),
        "slow_servers": {
            server: _work_done(journal.pieces[server].values())
            for server in servers
            if server in journal.pieces
        },
        "one_replica": journal.one_replica_load is not None,
        "unconfirmed_bytes": journal.unconfirmed.total(),
        "output": folder and str(folder.path),
        "why": chosen.why,
    }
    return Report(
        L_planned=plan.load,
        L_measured=total(counts.values(), "messages") / max(value_bytes, 1),
        wire_bytes=total(counts.values(), "wire"),
        seconds=_seconds(journal),
        lost=list(journal.losses),
        results=results,
        _details=details,
    )


def _seconds(journal: Journal) -> dict[str, float]:
    """Wall time by phase, and the busiest server's time for each kind of work."""
    wall = journal.seconds.read()
    seconds = {phase: wall.get(phase, 0) for phase in WALL}
    for phase in WORK:
        seconds[phase] = max((own.get(phase, 0) for own in journal.counts.values()), default=0)
    seconds["total"] = journal.now()
    return {phase: round(float(time), 3) for phase, time in seconds.items()}


def _load_as_run(planned: Fraction, journal: Journal) -> Fraction:
    if journal.one_replica_load is not None:
        return journal.one_replica_load
    deliveries = [one for pieces in journal.pieces.values() for one in pieces.values()]
    return planned + sum(one.extra_load for one in deliveries)


def _work_done(pieces: Collection[Delivery]) -> dict[str, object]:
    sent = [piece.weight for piece in pieces if not piece.is_covered]
    return {"pieces": len(pieces), "sent": len(sent), "share": round(float(sum(sent)), 4)}


def _loss(server: str, loss: LostServer) -> dict[str, object]:
    return {
        "server": server,
        "worker": loss.worker,
        "reason": loss.reason,
        "at_seconds": round(loss.seconds, 3),
        "L_recovery": None if loss.load is None else str(loss.load),
    }
