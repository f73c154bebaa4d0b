"""Turn a plan and its proof into each server's duties for one round.

The proof gives each server a program of XORs and sums. This module drops what an earlier attempt
has made needless, puts forwarded messages in later stages, and strings like messages together:
real values are uneven, and padding one long lane costs less than padding each of its terms.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from fractions import Fraction
from itertools import product

import verify
from design import Plan, Term
from executor.exchange.duties import (
    Addition,
    Contents,
    Duties,
    Function,
    Servers,
    Stage,
    TermKey,
    ValueKey,
    as_section,
)

Operation = verify.Step | verify.Add | verify.Send
Programs = Mapping[str, Sequence[Operation]]
#: For each server, values that it has from earlier attempts.
Held = Mapping[str, Collection[ValueKey]]
Schedule = dict[str, Duties]


def schedule(
    plan: Plan,
    programs: Programs,
    functions: Sequence[Function],
    held: Held | None = None,
    *,
    optional: Collection[str] = (),
    batches: Collection[int] | None = None,
) -> Schedule:
    """`functions` says what each of the plan's function numbers stands for.

    With no `held`, the plan runs as written. With it, only what is still needed is sent.
    Nothing is addressed to the `optional` servers. `batches` are those that the programs are for.
    """
    if batches is None:
        batches = range(len(plan.batches))
    return _Scheduler(plan, functions, held).run(programs, batches, optional)


def load(plan: Plan, functions: Sequence[Function]) -> Fraction:
    """The plan's L, given that some of its functions are only sections of the job's."""
    if all(isinstance(function, int) for function in functions):
        return plan.load
    cuts = [as_section(function).of for function in functions]
    shares = [batch.share.as_integer_ratio() for batch in plan.batches]
    kinds = Counter(
        frozenset((shares[t.batch], t.span, t.parts * cuts[t.function]) for t in message.terms)
        for message in plan.messages
    )
    sent = Fraction()
    for kind, count in kinds.items():
        sent += count * max(Fraction(*share) * span / parts for share, span, parts in kind)
    return sent / sum(Fraction(1, cut) for cut in cuts)


def merge_sets(schedules: Iterable[Schedule], servers: Sequence[str], most: int) -> list[Servers]:
    """Merge bundles until there are at most that many sets of receivers, and return the sets.

    Neighbouring servers are put in classes, and sets that touch the same classes become one.
    A server then hears some messages that it has no use for.
    """
    stages = [(s, stage) for one in schedules for s in one for stage in one[s].stages]
    sets = {receivers for _, stage in stages for receivers in stage.bundles}
    if len(sets) <= most:
        return sorted(sets)
    hearing = set().union(*sets)
    order = [server for server in servers if server in hearing]
    for width in range(2, len(order) + 1):
        classes = {server: 1 << number // width for number, server in enumerate(order)}
        touched = {to: sum({*map(classes.__getitem__, to)}) for to in sets}
        if len({*touched.values()}) <= most:
            break
    members: dict[int, set[str]] = defaultdict(set)
    for receivers, kind in touched.items():
        members[kind].update(receivers)
    merged = {kind: tuple(sorted(some)) for kind, some in members.items()}
    for sender, stage in stages:
        bundles, stage.bundles = stage.bundles, {}
        for receivers, messages in bundles.items():
            stage.bundles.setdefault(merged[touched[receivers]], []).extend(messages)
        for receiver in set().union(*stage.bundles) - {sender}:
            stage.contents.setdefault(receiver, Contents())
    return sorted(merged.values())


class _Scheduler:
    def __init__(self, plan: Plan, functions: Sequence[Function], held: Held | None) -> None:
        self._plan, self._functions, self._held = plan, functions, held
        self._mapped = {name: frozenset(batches) for name, batches in plan.mapped.items()}
        self._duties = {server.name: Duties([]) for server in plan.servers}
        self._sizes = [1.0 if plan.sums else float(batch.share) for batch in plan.batches]
        self._job_sizes = Counter(batch.job for batch in plan.batches)
        self._lanes: list[tuple[TermKey, ...]] = []
        self._numbers: dict[Term, int] = {}  # of the lanes that are a single term

    def run(
        self, programs: Programs, batches: Collection[int], optional: Collection[str]
    ) -> Schedule:
        if self._held is not None:
            programs = self._still_needed(programs)
        self._stages, ready = _stages(programs)
        users = _users(programs)
        strings = self._strings(users)
        strung = {number for numbers, _ in strings.values() for number in numbers}
        for (sender, wanters), (numbers, lanes) in strings.items():
            self._add_string(sender, numbers, wanters, lanes)
        sends = {
            op.message: op for ops in programs.values() for op in ops if isinstance(op, verify.Send)
        }
        for number in range(len(self._plan.messages)) if self._held is None else sorted(users):
            if number not in strung:
                self._add_message(number, sends.get(number), users.get(number, ()))
        for server, program in programs.items():
            for op, stage in zip(program, ready[server], strict=True):
                if isinstance(op, verify.Add):
                    self._add_sum(server, op, stage)
                elif isinstance(op, verify.Step) and strung.isdisjoint(op.messages):
                    target = self._lane(server, op.target, at_hand=False)
                    known = tuple([self._lane(server, term) for term in op.known])
                    self._stage(server, stage).steps.append((target, op.messages, known))
        self._add_own_values(batches)
        self._add_fingerprints(batches, optional)
        return self._duties

    def _still_needed(self, programs: Programs) -> Programs:
        """Repeat until nothing changes, since a forwarder needs what its receivers do."""
        used: set[int] = set()
        while True:
            kept = {server: self._sliced(server, ops, used) for server, ops in programs.items()}
            users = _users(kept)
            if not self._plan.forwarding or users.keys() == used:
                return kept
            used = set(users)

    def _sliced(self, server: str, ops: Sequence[Operation], used: set[int]) -> list[Operation]:
        assert self._held is not None
        held, needed, kept = self._held.get(server, ()), set[ValueKey](), list[Operation]()
        for op in reversed(ops):
            if isinstance(op, verify.Send):
                if op.message not in used:
                    continue
            elif (value := self._value(op.target)) in held or not (
                value in needed or self._is_reduced(server, op.target)
            ):
                continue
            kept.append(op)
            needed.update(map(self._value, op.addends if isinstance(op, verify.Add) else op.known))
        return kept[::-1]

    def _is_reduced(self, server: str, term: Term) -> bool:
        job = self._plan.batches[term.batch].job
        whole = not self._plan.sums or len(term.plus) + 1 == self._job_sizes[job]
        return whole and server in self._plan.reducers[term.function]

    def _strings(
        self, users: Mapping[int, Sequence[tuple[str, Operation]]]
    ) -> dict[tuple[str, tuple[Servers, ...]], tuple[list[int], list[list[Term]]]]:
        """Find the messages that can be strung together into one.

        Those have the same sender and receivers, and each receiver has mapped all terms but one.
        Returns, by the sender and each lane's receivers, the messages' numbers and the lanes.
        """
        strings: dict[tuple[str, tuple[Servers, ...]], tuple[list[int], list[list[Term]]]] = {}
        for number, uses in users.items():
            message, wanters = self._plan.messages[number], dict[Term, Servers]()
            for server, op in uses:
                if not (isinstance(op, verify.Step) and self._is_direct(server, op)):
                    break
                wanters[op.target] = (*wanters.get(op.target, ()), server)
            else:
                # In a recovery, a term whose receiver now has it is left out.
                whole = len(wanters) == len(message.terms) and len(uses) == len(message.receivers)
                if (whole or self._held is not None) and self._maps(message.sender, message.terms):
                    key = message.sender, tuple(wanters.values())
                    if key not in strings:
                        strings[key] = [], [[] for _ in wanters]
                    strings[key][0].append(number)
                    for lane, term in zip(strings[key][1], wanters, strict=True):
                        lane.append(term)
        return strings

    def _is_direct(self, server: str, step: verify.Step) -> bool:
        return (
            len(step.messages) == 1
            and self._maps(server, step.known)
            and (len(step.known) + 1 == len(self._plan.messages[step.messages[0]].terms))
        )

    def _maps(self, server: str, terms: Iterable[Term]) -> bool:
        mapped = self._mapped[server]
        for term in terms:
            if term.batch not in mapped or (term.plus and not mapped.issuperset(term.plus)):
                return False
        return True

    def _add_string(
        self, sender: str, numbers: list[int], wanters: Sequence[Servers], lanes: list[list[Term]]
    ) -> None:
        """Several messages as one, under the number of the first."""
        first = len(self._lanes)
        every = tuple(range(first, first + len(lanes)))
        self._lanes += [tuple(map(self._key, terms)) for terms in lanes]
        receivers = tuple(sorted([server for some in wanters for server in some]))
        stage = self._stage(sender, 0)
        stage.bundles.setdefault(receivers, []).append((numbers[0], every, (), every))
        self._duties[sender].load += max([sum(map(self._size, terms)) for terms in lanes])
        for own, terms, servers in zip(every, lanes, wanters, strict=True):
            self._want(sender, own, terms)
            known = tuple([lane for lane in every if lane != own])
            for server in servers:
                self._describe(stage, server, numbers[0], {own: terms})
                self._stage(server, 0).steps.append((own, (numbers[0],), known))
                self._duties[server].lanes[own] = self._lanes[own]
                for lane in known:
                    self._want(server, lane, lanes[lane - first])

    def _add_message(
        self, number: int, send: verify.Send | None, uses: Sequence[tuple[str, Operation]]
    ) -> None:
        message, users = self._plan.messages[number], {server for server, _ in uses}
        sender = message.sender
        receivers = users if self._held is not None else {*message.receivers} - {sender}
        if not receivers or not (send or self._maps(sender, message.terms)):
            return
        lanes = tuple([self._lane(sender, term, at_hand=not send) for term in message.terms])
        known = tuple([self._lane(sender, term) for term in send.known]) if send else lanes
        stage = self._stage(sender, self._stages[number])
        encode = number, lanes, send.messages if send else (), known
        stage.bundles.setdefault(tuple(sorted(receivers)), []).append(encode)
        self._duties[sender].load += max(map(self._size, message.terms))
        for server in receivers:
            stage.contents.setdefault(server, Contents())
        for server in users:
            terms = {lane: [term] for lane, term in zip(lanes, message.terms, strict=True)}
            self._describe(stage, server, number, terms)

    def _describe(
        self, stage: Stage, receiver: str, message: int, lanes: Mapping[int, Sequence[Term]]
    ) -> None:
        if receiver not in stage.contents:
            stage.contents[receiver] = Contents()
        contents = stage.contents[receiver]
        contents.messages.append(message)
        contents.lanes.extend(lanes)
        for terms in lanes.values():
            for term in terms:
                contents.batches.add(term.batch)
                contents.batches.update(term.plus)

    def _add_sum(self, server: str, add: verify.Add, stage: int) -> None:
        """A sum of mapped values needs no step: the worker forms it when it is asked for."""
        for term in add.addends:
            self._lane(server, term)
        if not self._maps(server, [add.target]) and add.addends != (add.target,):
            step = Addition(self._value(add.target), tuple(map(self._value, add.addends)))
            self._stage(server, stage).steps.append(step)

    def _add_own_values(self, batches: Collection[int]) -> None:
        for server in self._plan.servers:
            own = [self._functions[function] for function in server.reduces]
            held = (self._held or {}).get(server.name, ())
            for batch in self._mapped[server.name].intersection(batches):
                if lacking := [function for function in own if (batch, function) not in held]:
                    self._duties[server.name].wanted.setdefault(batch, set()).update(lacking)

    def _add_fingerprints(self, batches: Iterable[int], optional: Collection[str]) -> None:
        """One mapper of each batch shows the others its fingerprint: if possible, a sender.

        So does each optional mapper, and none is shown anything.
        """
        for number in batches:
            mappers = self._plan.batches[number].mappers
            busy = [name for name in mappers if number in self._duties[name].wanted]
            showing = [name for name in busy if name in optional]
            others = [name for name in busy if name not in optional]
            senders = [name for name in others if self._duties[name].load > 0]
            if senders or not showing:
                showing += (senders or others)[:1]
            for sender, receiver in product(showing, others):
                if receiver != sender:
                    contents = self._stage(sender, 0).contents
                    contents.setdefault(receiver, Contents()).batches.add(number)

    def _stage(self, server: str, number: int) -> Stage:
        stages = self._duties[server].stages
        while len(stages) <= number:
            stages.append(Stage())
        return stages[number]

    def _lane(self, server: str, term: Term, at_hand: bool = True) -> int:
        """The number of the lane that is this one term, which the server is now told of."""
        if term not in self._numbers:
            self._numbers[term] = len(self._lanes)
            self._lanes.append((self._key(term),))
        lane = self._numbers[term]
        self._want(server, lane, [term] if at_hand and self._maps(server, [term]) else [])
        return lane

    def _want(self, server: str, lane: int, mapped: Iterable[Term]) -> None:
        duties = self._duties[server]
        duties.lanes[lane] = self._lanes[lane]
        for term in mapped:
            for batch in (term.batch, *term.plus):
                if batch not in duties.wanted:
                    duties.wanted[batch] = set()
                duties.wanted[batch].add(self._functions[term.function])

    def _value(self, term: Term) -> ValueKey:
        return (term.batch, *term.plus) if term.plus else term.batch, self._functions[term.function]

    def _key(self, term: Term) -> TermKey:
        return self._value(term), term.part, term.span, term.parts

    def _size(self, term: Term) -> float:
        function = self._functions[term.function]
        sections = 1 if isinstance(function, int) else function.of
        return self._sizes[term.batch] * (term.span / term.parts) / sections


def _users(programs: Programs) -> dict[int, list[tuple[str, Operation]]]:
    """For each message, the servers that use it and how."""
    users: dict[int, list[tuple[str, Operation]]] = defaultdict(list)
    for server, program in programs.items():
        for op in program:
            if not isinstance(op, verify.Add):
                for number in op.messages:
                    users[number].append((server, op))
    return users


def _stages(programs: Programs) -> tuple[Mapping[int, int], dict[str, list[int]]]:
    """The stage in which each message is sent, and the one after which each operation can run."""
    stages: Counter[int] = Counter()
    if not any(isinstance(op, verify.Send) for program in programs.values() for op in program):
        return stages, {server: [0] * len(program) for server, program in programs.items()}
    while True:
        before = stages.total()
        ready = {server: _ready(program, stages) for server, program in programs.items()}
        if stages.total() == before:
            return stages, ready


def _ready(program: Sequence[Operation], stages: Counter[int]) -> list[int]:
    """When each operation's inputs are there. Moves each forwarded message to the stage after."""
    terms: dict[Term, int] = {}
    values: dict[object, int] = {}
    ready = []
    for op in program:
        inputs, messages = (
            (op.addends, ()) if isinstance(op, verify.Add) else (op.known, op.messages)
        )
        times = [terms.get(term, values.get(term.value, -1)) for term in inputs]
        ready.append(max([-1, *times, *(stages[number] for number in messages)]))
        if isinstance(op, verify.Send):
            stages[op.message] = ready[-1] + 1
        else:
            terms[op.target] = ready[-1]
            values[op.target.value] = max(ready[-1], values.get(op.target.value, -1))
    return [max(stage, 0) for stage in ready]
