"""What planning hands to the driver."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from design import InputError, Plan
from design.planner import Prediction
from executor.io.inputs import Source
from executor.planning.cluster import Member

MOST_LOCAL_WORKERS = 128

#: Those arguments of `design.build` that the user has fixed.
Arguments = Mapping[str, Any]
Given = Plan | Arguments


@dataclass(frozen=True)
class Assignment:
    """What is to run, and where."""

    plan: Plan
    #: The worker of each server, and of each standby.
    workers: Mapping[str, Member]
    transport: str
    #: The extents of input in each batch, or None to cut the input by the batches' shares.
    source: Source | None = None
    #: For each batch, the others that could map it if all its mappers are lost.
    standbys: Sequence[Sequence[str]] = ()
    #: The bytes a second that a sender can count on, if known. A slow link repays compression.
    link_rate: float | None = None
    predicted: float | None = None
    why: str | None = None
    #: The bytes a second that all senders together may send, if they share a measured medium.
    pace: float | None = None
    #: The planner's view of the job, if it knows its costs. It says how to cut the work.
    outlook: Prediction | None = None
    #: The worker that was lost while it tried the job, if any.
    lost_in_trial: str | None = None


def given_plan(plan: Plan | None) -> Given:
    if not isinstance(plan, Plan | None):
        raise InputError(f"`plan` must come from design.build or design.load; got {plan!r:.80}")
    return {} if plan is None else plan
