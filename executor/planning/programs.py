"""Each server's program: the XORs and sums by which the proof shows that it gets its values.

No plan runs without a proof, and the workers do only what these programs say.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from design import Plan, Term
from design.recovery import value_of
from executor.errors import NotProved
from executor.exchange.protocol import Function, Servers, ValueKey, as_key_range
from verify import Add, Send, Step, prove
from verify.kernel.solver import DEFAULT_TIMEOUT

Operation = Step | Add | Send
Programs = Mapping[str, Sequence[Operation]]
#: For each server, values that it has from earlier attempts.
Held = Mapping[str, Collection[ValueKey]]

#: In place of a hop: a server has what it maps before the first one.
FROM_THE_START = -1


def proved(plan: Plan, timeout: float | None, what: str = "the plan") -> Programs:
    """Prove the plan, and return its programs. Raises NotProved, which calls the plan `what`."""
    proof = prove(plan, whole=False, timeout=timeout or DEFAULT_TIMEOUT)
    if proof.verdict == "refuted":
        first, *others = proof.failures
        text = (
            f"{what} is refuted, so it was not run: server {first.server}, batch {first.batch}, "
            f"function {first.function}: {first.reason}"
        )
        if others:
            text += f" (`python -m verify` shows {len(others)} more)"
        raise NotProved(text)
    if proof.verdict != "proved":
        raise NotProved(
            f"{what} was not proved, so it was not run: {proof.undecided}; "
            "`proof_timeout` gives the prover longer",
            "unknown",
        )
    return {server.name: proof.program(server.name) for server in plan.servers}


def value_key(term: Term, functions: Sequence[Function]) -> ValueKey:
    """What workers call the value that the term is a part of."""
    if term.plus:
        return term.batches, functions[term.function]
    return term.batch, functions[term.function]


def true_load(plan: Plan, functions: Sequence[Function]) -> Fraction:
    """The plan's L, where some of its functions may be only a `KeyRange` of one of the job's."""
    if all(isinstance(function, int) for function in functions):
        return plan.load
    key_ranges = [as_key_range(function).of for function in functions]
    # Fractions are slow, and the terms have few sizes. So sizes are counted as pairs of integers.
    messages_by_sizes: Counter[frozenset[tuple[int, int]]] = Counter()
    for message in plan.messages:
        sizes = set()
        for term in message.terms:
            share = plan.batches[term.batch].share
            parts = term.parts * key_ranges[term.function]
            sizes.add((share.numerator * term.span, share.denominator * parts))
        messages_by_sizes[frozenset(sizes)] += 1
    sent = Fraction()
    for term_sizes, count in messages_by_sizes.items():
        sent += count * max(Fraction(*size) for size in term_sizes)
    return sent / sum(Fraction(1, count) for count in key_ranges)


def _inputs(operation: Operation) -> Sequence[Term]:
    return operation.addends if isinstance(operation, Add) else operation.known


class Use(NamedTuple):
    """A server's operation on a message that it receives."""

    server: str
    operation: Step | Send


def uses_by_message(programs: Programs) -> dict[int, list[Use]]:
    uses: dict[int, list[Use]] = defaultdict(list)
    for server, program in programs.items():
        for operation in program:
            if not isinstance(operation, Add):
                for message in operation.messages:
                    uses[message].append(Use(server, operation))
    return uses


def still_needed(
    plan: Plan, programs: Programs, functions: Sequence[Function], held: Held
) -> Programs:
    """The programs without the operations that the held values have made needless."""
    batches_of_job = Counter(batch.job for batch in plan.batches)

    def is_reduced(server: str, term: Term) -> bool:
        if plan.sums and len(term.batches) < batches_of_job[plan.batches[term.batch].job]:
            return False  # it is only a part of a sum
        return server in plan.reducers[term.function]

    def needed_of(server: str, used_messages: Collection[int]) -> list[Operation]:
        own = held.get(server, ())
        needed_later: set[ValueKey] = set()
        kept = []
        for operation in reversed(programs[server]):
            if isinstance(operation, Send):
                is_needed = operation.message in used_messages
            else:
                value = value_key(operation.target, functions)
                is_wanted = value in needed_later or is_reduced(server, operation.target)
                is_needed = is_wanted and value not in own
            if is_needed:
                kept.append(operation)
                needed_later.update(value_key(term, functions) for term in _inputs(operation))
        kept.reverse()
        return kept

    # A server that forwards needs what its receivers do, so repeat until nothing changes.
    used: set[int] = set()
    while True:
        needed = {server: needed_of(server, used) for server in programs}
        if not plan.forwarding:
            return needed
        now_used = set(uses_by_message(needed))
        if now_used == used:
            return needed
        used = now_used


class Hops(NamedTuple):
    """A message that is made from others must be sent in a later hop than they are."""

    #: The hop in which each message is sent.
    of_messages: Mapping[int, int]
    #: For each server, the hop after which each of its operations can run.
    of_operations: Mapping[str, Sequence[int]]


def hops(programs: Programs) -> Hops:
    sent_in: Counter[int] = Counter()
    if not any(isinstance(operation, Send) for operation in chain(*programs.values())):
        return Hops(sent_in, {server: [0] * len(programs[server]) for server in programs})
    while True:
        before = sent_in.total()
        ready = {server: _put_off_sends(programs[server], sent_in) for server in programs}
        if sent_in.total() == before:
            return Hops(sent_in, ready)


def _put_off_sends(program: Sequence[Operation], sent_in: Counter[int]) -> list[int]:
    """Raise `sent_in` so that each send follows its inputs. Returns each operation's hop."""
    term_hops: dict[Term, int] = {}
    value_hops: dict[object, int] = defaultdict(lambda: FROM_THE_START)
    ready = []
    for operation in program:
        hop = FROM_THE_START
        for term in _inputs(operation):
            hop = max(hop, term_hops.get(term, value_hops[term.value]))
        if not isinstance(operation, Add):
            for message in operation.messages:
                hop = max(hop, sent_in[message])
        if isinstance(operation, Send):
            sent_in[operation.message] = hop + 1
        else:
            target = operation.target
            term_hops[target] = hop
            value_hops[target.value] = max(hop, value_hops[target.value])
        ready.append(max(hop, 0))
    return ready


# Sending in the place of slow servers that fall behind. `design.recovery.crews` finds the servers
# that are *optional*, as others map all that they send, in *crews* of those that share values.
#
# The *backup plan* is the recovery plan without any of them. No value is in the messages of two
# crews, so each crew's values can come by either plan. A reducer runs that plan's steps for them.


class Backup(NamedTuple):
    """The part of the backup plan that stands in for one crew."""

    programs: Programs
    batches: set[int]
    #: By how much the load rises, if all of the crew's values come this way.
    extra_load: Fraction


def backups(
    plan: Plan,
    crews: Sequence[Servers],
    backup_plan: Plan,
    programs: Programs,
    functions: Sequence[Function],
) -> list[Backup]:
    """Divide the backup plan's proved `programs` between the crews."""
    found = []
    for crew, own in zip(crews, _divided(plan, crews, programs), strict=True):
        planned = tuple(message for message in plan.messages if message.sender in crew)
        instead = tuple(backup_plan.messages[number] for number in uses_by_message(own))
        batches: set[int] = set()
        for message in instead:
            for term in message.terms:
                batches.update(term.batches)
        planned_load = true_load(replace(plan, messages=planned), functions)
        backup_load = true_load(replace(backup_plan, messages=instead), functions)
        found.append(Backup(own, batches, backup_load - planned_load))
    return found


def _divided(plan: Plan, crews: Sequence[Servers], programs: Programs) -> Sequence[Programs]:
    """For each crew, the operations that give the values which the plan has it send."""
    crew_of_server = {}
    for number, servers in enumerate(crews):
        crew_of_server.update(dict.fromkeys(servers, number))
    crew_of_value = {}
    for message in plan.messages:
        if message.sender in crew_of_server:
            for term in message.terms:
                crew_of_value[value_of(plan, term)] = crew_of_server[message.sender]
    divided: list[dict[str, list[Operation]]] = [{} for _ in crews]
    for server, program in programs.items():
        for operation in program:
            assert not isinstance(operation, Send), "a plan that forwards has no crews"
            crew = crew_of_value.get(value_of(plan, operation.target))
            if crew is not None:
                divided[crew].setdefault(server, []).append(operation)
    return divided
