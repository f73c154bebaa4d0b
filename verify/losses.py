"""Prove the recovery plan for one loss of servers, or for every loss up to a size."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from math import comb
from typing import NamedTuple

from design import recover
from design.errors import InputError, Unrecoverable
from design.exact import readable
from design.plan import Plan
from verify.proof import Proof
from verify.prover import Certificates, prove_with
from verify.solver import Solver

MAX_LOSSES = 20_000
MAX_WORK = 30_000_000
"""Losses times the plan's terms and mappings."""


class Loss(NamedTuple):
    """The proof of the survivors' plan, or the reason that they can have none."""

    lost: Sequence[str]
    outcome: Proof | Unrecoverable


def prove_loss(plan: Plan, lost: Sequence[str], solver: Solver, known: Certificates) -> Loss:
    """Build the plan for the survivors, and judge it like any other."""
    try:
        return Loss(lost, prove_with(recover(plan, lost), solver, known))
    except Unrecoverable as error:
        return Loss(lost, error)


def worst_loss(plan: Plan, most: int, solver: Solver) -> tuple[Loss, int]:
    """The first loss that is not proved, or else the costliest; and how many were tried."""
    known: Certificates = {}
    worst, highest = None, None
    for tried, lost in enumerate(_losses(plan, most), 1):
        loss = prove_loss(plan, lost, solver, known)
        if isinstance(loss.outcome, Unrecoverable) or not loss.outcome:
            return loss, tried
        if highest is None or loss.outcome.plan.load > highest:
            worst, highest = loss, loss.outcome.plan.load
    assert worst is not None  # The empty loss is always tried.
    return worst, tried


def _losses(plan: Plan, most: int) -> Iterator[Sequence[str]]:
    """Every set of up to `most` servers, after the smallest fatal one, which saves the search."""
    fast = tuple(server.name for server in plan.servers if server.role == "fast")
    fatal = min([fast, *(batch.mappers for batch in plan.batches)], key=len)
    if len(fatal) <= most:
        yield fatal
    names = [server.name for server in plan.servers]
    sizes = range(min(most, len(names)) + 1)
    _refuse_too_many(plan, sum(comb(len(names), size) for size in sizes))
    for size in sizes:
        yield from combinations(names, size)


def _refuse_too_many(plan: Plan, losses: int) -> None:
    size = sum(len(m.terms) for m in plan.messages) + sum(len(b.mappers) for b in plan.batches)
    limit = max(1, min(MAX_LOSSES, MAX_WORK // max(size, 1)))
    if losses > limit:
        raise InputError(
            f"that is {readable(losses)} sets of lost servers, and the limit for a plan of this "
            f"size is {limit:,}: lower --tolerate, or name one set with --without"
        )
