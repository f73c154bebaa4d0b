"""Prove the recovery plan for one loss of servers, or for every loss up to a size."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import combinations
from math import comb
from typing import NamedTuple

from design import recover
from design.display import readable
from design.errors import InputError, Unrecoverable
from design.plan import Batch, Plan, Server
from verify.kernel.evidence import Verdict
from verify.kernel.prover import Judgement, Prover

MAX_LOSSES = 20_000
MAX_WORK = 30_000_000
"""Losses times the plan's terms and mappings."""


class LossCase(NamedTuple):
    """The judgement of the survivors' plan, or the reason that they were given none."""

    lost: Sequence[str]
    outcome: Judgement | Unrecoverable
    verdict: Verdict


class Tolerance(NamedTuple):
    """The first loss that is not proved, or else the costliest, and counts of the cases."""

    worst: LossCase
    tried: int
    #: Those in which z3 confirmed each server's whole view.
    whole: int


def prove_loss(plan: Plan, lost: Sequence[str], prover: Prover) -> LossCase:
    """Build the plan for the survivors, and judge it like any other."""
    gone = set(lost)
    try:
        recovery = recover(plan, lost) if lost else plan
    except Unrecoverable as error:
        # That the builder found no plan does not show that there is none.
        fatal = any(map(gone.issuperset, _vital_sets(plan)))
        return LossCase(lost, error, "refuted" if fatal else "unknown")
    proof = prover.judge(recovery)
    if lost and not _is_for_survivors(recovery, plan, gone):
        why = "the recovery plan is for other servers or another job, which is a bug in its builder"
        proof = replace(proof, verdict="unknown", failures=(), waste=(), undecided=why)
    return LossCase(lost, proof, proof.verdict)


def _vital_sets(plan: Plan) -> list[Sequence[str]]:
    """Sets of servers of which one must live: each batch's mappers, and the fast servers."""
    return [*(batch.mappers for batch in plan.batches), plan.fast]


def _is_for_survivors(recovery: Plan, plan: Plan, lost: set[str]) -> bool:
    """A correct plan recovers nothing if it uses a lost server, maps anew or leaves work out."""
    alive = {server.name: server for server in plan.servers if server.name not in lost}
    servers = {server.name: server for server in recovery.servers}
    if servers.keys() != alive.keys() or any(map(lost.issuperset, _vital_sets(plan))):
        return False
    if recovery.functions != plan.functions or recovery.sums != plan.sums:
        return False
    if len(recovery.batches) != len(plan.batches):
        return False
    keeps_servers = all(_is_same_server(servers[name], alive[name]) for name in alive)
    return keeps_servers and all(map(_is_same_batch, recovery.batches, plan.batches))


def _is_same_server(new: Server, old: Server) -> bool:
    """It may have gained functions."""
    return new.role == old.role and new.rack == old.rack and set(new.reduces) >= set(old.reduces)


def _is_same_batch(new: Batch, old: Batch) -> bool:
    """It may have lost mappers."""
    return new.share == old.share and new.job == old.job and set(new.mappers) <= set(old.mappers)


def worst_loss(plan: Plan, losses: Iterable[Sequence[str]], prover: Prover) -> Tolerance:
    """Prove each loss in turn, until one is not proved."""
    worst = None
    highest = None
    whole = 0
    for tried, lost in enumerate(losses, 1):
        loss = prove_loss(plan, lost, prover)
        if isinstance(loss.outcome, Unrecoverable) or not loss.outcome:
            return Tolerance(loss, tried, whole)
        if loss.outcome.whole:
            whole += 1
        if highest is None or loss.outcome.plan.load > highest:
            worst = loss
            highest = loss.outcome.plan.load
    assert worst is not None  # `deciding_losses` is never empty.
    return Tolerance(worst, tried, whole)


def deciding_losses(plan: Plan, most: int) -> list[Sequence[str]]:
    """Every set of up to `most` servers, or one such set that is sure to be fatal."""
    names = [server.name for server in plan.servers]
    # If a set is empty to begin with, any one loss is fatal.
    fatal = min(_vital_sets(plan), key=len) or names[:1]
    if len(fatal) <= most:
        return [fatal]
    _refuse_too_many(plan, sum(comb(len(names), size) for size in range(most + 1)))
    losses: list[Sequence[str]] = []
    for size in range(most + 1):
        losses += combinations(names, size)
    return losses


def _refuse_too_many(plan: Plan, losses: int) -> None:
    size = sum(len(m.terms) for m in plan.messages) + sum(len(b.mappers) for b in plan.batches)
    limit = max(1, min(MAX_LOSSES, MAX_WORK // max(size, 1)))
    if losses > limit:
        raise InputError(
            f"that is {readable(losses)} sets of lost servers, and the limit for a plan of this "
            f"size is {limit:,}: lower `tolerate`, or name one set with `without`"
        )
