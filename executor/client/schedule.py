"""Each server's duties in one round, from a plan and its proof."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from design import Plan, Term
from executor.worker.xor import TermKey

if TYPE_CHECKING:  # workers load this module, and have no use for z3
    from verify import Proof

Servers = tuple[str, ...]
#: (target, messages, known): the target is the XOR of those messages and known terms.
StepKey = tuple[TermKey, tuple[int, ...], tuple[TermKey, ...]]


@dataclass
class Duties:
    """What one server does in one round."""

    #: The functions whose values it needs from each batch that it maps.
    wanted: dict[int, set[int]] = field(default_factory=lambda: defaultdict(set))
    #: Its messages by number, bundled by their receivers.
    bundles: dict[Servers, dict[int, tuple[TermKey, ...]]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    #: Its decoding steps, grouped by the senders whose messages they combine.
    steps: dict[Servers, list[StepKey]] = field(default_factory=dict)
    #: The size of its messages, as a share of one function's values.
    load: float = 0.0

    def want(self, terms: Iterable[TermKey]) -> None:
        for batch, function, _, _ in terms:
            self.wanted[batch].add(function)


Schedule = dict[str, Duties]


def schedule(plan: Plan, proof: "Proof", held: Collection[tuple[int, int]] = ()) -> Schedule:
    """The duties that give each reducer its values, but for the (batch, function) it holds.

    With nothing held, the plan runs as written. Otherwise only what is still needed is sent.
    """
    duties = {server.name: Duties() for server in plan.servers}
    reduces = {server.name: server.reduces for server in plan.servers}
    for number, batch in enumerate(plan.batches):
        for name in batch.mappers:
            own = ((number, f, 0, 1) for f in reduces[name] if (number, f) not in held)
            duties[name].want(own)

    steps = {name: _steps(proof, name, held) for name in duties if reduces[name]}
    users: dict[int, set[str]] = defaultdict(set)
    for name, own_steps in steps.items():
        for _, messages, known in own_steps:
            duties[name].want(known)
            for number in messages:
                users[number].add(name)

    heard: dict[str, set[str]] = defaultdict(set)
    for number, message in enumerate(plan.messages):
        receivers = tuple(
            sorted(users[number] if held else {*message.receivers} - {message.sender})
        )
        if receivers:
            sender, terms = duties[message.sender], tuple(map(_key, message.terms))
            sender.bundles[receivers][number] = terms
            sender.want(terms)
            sender.load += max(float(plan.batches[t[0]].share) / t[3] for t in terms)
            for name in receivers:
                heard[name].add(message.sender)

    for name, senders in heard.items():
        duties[name].steps = _by_senders(plan, senders, steps.get(name, []))
    return duties


def _key(term: Term) -> TermKey:
    return term.batch, term.function, term.part, term.parts


def _steps(proof: "Proof", server: str, held: Collection[tuple[int, int]]) -> list[StepKey]:
    return [
        (_key(step.target), tuple(step.messages), tuple(map(_key, step.known)))
        for step in proof.steps(server)
        if (step.target.batch, step.target.function) not in held
    ]


def _by_senders(
    plan: Plan, senders: Iterable[str], steps: Sequence[StepKey]
) -> dict[Servers, list[StepKey]]:
    """Keep senders apart where steps allow, so that a late one holds up only its own values."""
    group: dict[str, Servers] = {sender: (sender,) for sender in sorted(senders)}
    for _, messages, _ in steps:
        if len(messages) > 1:
            joined = tuple(sorted({s for m in messages for s in group[plan.messages[m].sender]}))
            group.update(dict.fromkeys(joined, joined))
    grouped: dict[Servers, list[StepKey]] = {together: [] for together in group.values()}
    for step in steps:
        grouped[group[plan.messages[step[1][0]].sender]].append(step)
    return grouped


def audiences(schedules: Iterable[Mapping[str, Duties]]) -> list[Servers]:
    """Every set of receivers that some message has."""
    return sorted({to for one in schedules for duties in one.values() for to in duties.bundles})
