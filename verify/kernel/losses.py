"""Prove the recovery plan for one loss of servers, or for every loss up to a size."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import combinations
from math import comb
from typing import NamedTuple

from design import recover
from design.errors import InputError, Unrecoverable
from design.exact import readable
from design.plan import Plan
from verify.kernel.evidence import Judgement
from verify.kernel.prover import Certificates, prove_with
from verify.kernel.solver import Solver

MAX_LOSSES = 20_000
MAX_WORK = 30_000_000
"""Losses times the plan's terms and mappings."""


class Recovery(NamedTuple):
    """The proof of the survivors' plan, or the reason that they can have none."""

    lost: Sequence[str]
    outcome: Judgement | Unrecoverable


def prove_loss(plan: Plan, lost: Sequence[str], solver: Solver, known: Certificates) -> Recovery:
    """Build the plan for the survivors, and judge it like any other."""
    try:
        recovery = recover(plan, lost)
    except Unrecoverable as error:
        return Recovery(lost, error)
    proof = prove_with(recovery, solver, known)
    if lost and not _is_for_survivors(recovery, plan, set(lost)):
        why = "the recovery plan is for other servers or another job, which is a bug in its builder"
        proof = replace(proof, verdict="unknown", failures=(), undecided=why)
    return Recovery(lost, proof)


def _is_for_survivors(recovery: Plan, plan: Plan, lost: set[str]) -> bool:
    """A correct plan recovers nothing if it uses a lost server, maps anew or leaves work out."""
    alive = {(server.name, server.role) for server in plan.servers if server.name not in lost}
    return (
        {(server.name, server.role) for server in recovery.servers} == alive
        and any(role == "fast" for _, role in alive)
        and (recovery.functions, len(recovery.batches)) == (plan.functions, len(plan.batches))
        and all(
            new.share == old.share and set(new.mappers).issubset(old.mappers)
            for new, old in zip(recovery.batches, plan.batches, strict=True)
        )
    )


def worst_loss(plan: Plan, losses: Iterable[Sequence[str]], solver: Solver) -> tuple[Recovery, int]:
    """The first loss that is not proved, or else the costliest; and how many were tried."""
    known: Certificates = {}
    worst, highest = None, None
    for tried, lost in enumerate(losses, 1):
        loss = prove_loss(plan, lost, solver, known)
        if isinstance(loss.outcome, Unrecoverable) or not loss.outcome:
            return loss, tried
        if highest is None or loss.outcome.plan.load > highest:
            worst, highest = loss, loss.outcome.plan.load
    assert worst is not None  # `deciding_losses` is never empty.
    return worst, tried


def deciding_losses(plan: Plan, most: int) -> list[Sequence[str]]:
    """Every set of up to `most` servers, or one such set that is sure to be fatal."""
    names = [server.name for server in plan.servers]
    # With no fast server to begin with, any one loss leaves none alive.
    fast = [server.name for server in plan.servers if server.role == "fast"] or names[:1]
    holders: list[Sequence[str]] = [batch.mappers for batch in plan.batches]
    fatal = min([*holders, fast], key=len)
    if len(fatal) <= most:
        return [fatal]
    _refuse_too_many(plan, sum(comb(len(names), size) for size in range(most + 1)))
    return [lost for size in range(most + 1) for lost in combinations(names, size)]


def _refuse_too_many(plan: Plan, losses: int) -> None:
    size = sum(len(m.terms) for m in plan.messages) + sum(len(b.mappers) for b in plan.batches)
    limit = max(1, min(MAX_LOSSES, MAX_WORK // max(size, 1)))
    if losses > limit:
        raise InputError(
            f"that is {readable(losses)} sets of lost servers, and the limit for a plan of this "
            f"size is {limit:,}: lower --tolerate, or name one set with --without"
        )
