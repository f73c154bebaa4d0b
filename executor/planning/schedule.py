"""Turn a plan and its proved programs into each server's schedule for one round.

Real values are uneven, and an XOR pads each term to the longest. So messages that have the same
sender and receivers are joined. The terms for one receiver are laid end to end in a *lane*, and
only the lanes are padded:

                     message 1   message 2         joined
    for receiver A   aaaaaa      AA....            aaaaaaAA.
    for receiver B   bbb...      BBBBBB            bbbBBBBBB

Any other message goes alone, with a lane for each of its terms.
"""

import secrets
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, product
from typing import NamedTuple

from design import Plan, Term
from executor.exchange.protocol import (
    Addition,
    Function,
    HeaderContents,
    Hop,
    Network,
    Schedule,
    Servers,
    TermKey,
)
from executor.planning.programs import (
    Held,
    Programs,
    Use,
    hops,
    still_needed,
    uses_by_message,
    value_key,
)
from executor.settings import Settings
from verify import Add, Send, Step

Schedules = dict[str, Schedule]


def make_schedules(
    plan: Plan,
    programs: Programs,
    functions: Sequence[Function],
    held: Held | None = None,
    *,
    optional: Collection[str] = (),
    batches: Collection[int] | None = None,
) -> Schedules:
    """Each server's schedule. `functions` says what the plan's function numbers stand for.

    With no `held`, the plan runs as written. With it, only what is still needed is sent.
    Nothing is addressed to the `optional` servers. `batches` are those that the programs are for.
    """
    if batches is None:
        batches = range(len(plan.batches))
    if held is not None:
        programs = still_needed(plan, programs, functions, held)
    builder = _Builder(plan, programs, functions, as_written=held is None)
    joined = builder.add_joined_messages()
    builder.add_lone_messages(joined)
    builder.add_steps(joined)
    builder.add_own_values(batches, held or {})
    builder.add_replica_digests(batches, optional)
    return builder.schedules


def network(
    settings: Settings,
    transport: str,
    addresses: Mapping[str, str],
    receiver_sets: Sequence[Servers],
    mtu: int,
) -> Network:
    """What all servers of an attempt are told, so that they can reach each other."""
    return Network(
        transport=transport,
        addresses=addresses,
        receiver_sets=receiver_sets,
        secret=secrets.token_bytes(32),
        mtu=mtu,
        ttl=settings.ttl,
        groups=settings.multicast_groups,
    )


def merge_sets(schedules: Iterable[Schedules], servers: Sequence[str], most: int) -> list[Servers]:
    """Readdress messages until there are at most that many sets of receivers, and return the sets.

    Multicast needs a group for each set, and has few. A server then hears some needless messages.
    """
    schedules = list(schedules)
    sets: set[Servers] = set()
    for one in schedules:
        for schedule in one.values():
            for hop in schedule.hops:
                sets.update(hop.bundles)
    if len(sets) <= most:
        return sorted(sets)
    widened = _widened(sets, servers, most)
    for one in schedules:
        for sender, schedule in one.items():
            for hop in schedule.hops:
                _readdress(hop, sender, widened)
    return sorted(set(widened.values()))


def _widened(
    sets: Collection[Servers], servers: Sequence[str], most: int
) -> dict[Servers, Servers]:
    """Cut the servers into runs of neighbours. Sets that touch the same runs become one."""
    hearing = set().union(*sets)
    order = [server for server in servers if server in hearing]
    for width in range(2, len(order) + 1):
        run_of = {server: number // width for number, server in enumerate(order)}
        by_runs: dict[frozenset[int], list[Servers]] = defaultdict(list)
        for receivers in sets:
            by_runs[frozenset(map(run_of.__getitem__, receivers))].append(receivers)
        if len(by_runs) <= most:
            break
    widened = {}
    for alike in by_runs.values():
        union = tuple(sorted(set().union(*alike)))
        widened.update(dict.fromkeys(alike, union))
    return widened


def _readdress(hop: Hop, sender: str, widened: Mapping[Servers, Servers]) -> None:
    bundles = hop.bundles
    hop.bundles = {}
    for receivers, messages in bundles.items():
        hop.bundles.setdefault(widened[receivers], []).extend(messages)
    for receiver in set().union(*hop.bundles) - {sender}:
        _contents(hop, receiver)


def _contents(hop: Hop, receiver: str) -> HeaderContents:
    if receiver not in hop.contents:
        hop.contents[receiver] = HeaderContents()
    return hop.contents[receiver]


class _JoinKey(NamedTuple):
    """What messages must have in common to be joined."""

    sender: str
    #: For each term in turn, the servers that decode it.
    decoders: tuple[Servers, ...]


@dataclass
class _JoinedMessages:
    messages: list[int]
    #: In the order of the key's `decoders`.
    lanes: list[list[Term]]


class _Builder:
    """Unless the plan runs `as_written`, a message goes only to the servers that use it."""

    def __init__(
        self, plan: Plan, programs: Programs, functions: Sequence[Function], as_written: bool
    ) -> None:
        self.schedules = {server.name: Schedule([]) for server in plan.servers}
        self._plan = plan
        self._programs = programs
        self._functions = functions
        self._as_written = as_written
        self._uses = uses_by_message(programs)
        self._hops = hops(programs)
        self._mapped = {name: frozenset(batches) for name, batches in plan.mapped.items()}
        self._batch_sizes = [1.0 if plan.sums else float(batch.share) for batch in plan.batches]
        self._lanes: list[tuple[TermKey, ...]] = []
        self._lane_of_term: dict[Term, int] = {}

    # Messages that are joined

    def add_joined_messages(self) -> set[int]:
        """Add the messages that can be joined, and return their numbers."""
        by_key: dict[_JoinKey, _JoinedMessages] = {}
        for number in self._uses:
            decoders = self._one_shot_decoders(number)
            if not decoders:
                continue
            key = _JoinKey(self._plan.messages[number].sender, tuple(decoders.values()))
            if key not in by_key:
                by_key[key] = _JoinedMessages([], [[] for _ in decoders])
            joined = by_key[key]
            joined.messages.append(number)
            for lane, term in zip(joined.lanes, decoders, strict=True):
                lane.append(term)
        numbers = set()
        for key, joined in by_key.items():
            self._add_joined(key, joined)
            numbers.update(joined.messages)
        return numbers

    def _one_shot_decoders(self, number: int) -> dict[Term, Servers] | None:
        """Who decodes each term, if the message can be joined to others.

        For that its sender must have mapped all its terms, and each receiver all but one.
        """
        message = self._plan.messages[number]
        uses = self._uses[number]
        if not self._maps(message.sender, message.terms):
            return None
        decoders: dict[Term, Servers] = {}
        for server, step in uses:
            if not isinstance(step, Step) or len(step.messages) > 1:
                return None
            if len(step.known) + 1 != len(message.terms) or not self._maps(server, step.known):
                return None
            decoders[step.target] = (*decoders.get(step.target, ()), server)
        # Joining leaves out any term or receiver that is not needed.
        is_all_needed = len(decoders) == len(message.terms) and len(uses) == len(message.receivers)
        if self._as_written and not is_all_needed:
            return None
        return decoders

    def _add_joined(self, key: _JoinKey, joined: _JoinedMessages) -> None:
        """The messages go as one, under the number of the first."""
        number = joined.messages[0]
        terms_in = {self._new_lane(terms): terms for terms in joined.lanes}
        lanes = tuple(terms_in)
        receivers = tuple(sorted(chain(*key.decoders)))
        hop = self._hop(key.sender, 0)
        hop.bundles.setdefault(receivers, []).append((number, lanes, (), lanes))
        self.schedules[key.sender].load += max(map(self._size, joined.lanes))
        for lane, decoders in zip(lanes, key.decoders, strict=True):
            self._tell_lane(key.sender, lane, terms_in[lane])
            known = tuple(other for other in lanes if other != lane)
            for server in decoders:
                self._add_to_header(hop, server, number, {lane: terms_in[lane]})
                self._hop(server, 0).steps.append((lane, (number,), known))
                self._tell_lane(server, lane, ())
                for other in known:
                    self._tell_lane(server, other, terms_in[other])

    # Messages that go alone, and decoding them

    def add_lone_messages(self, joined: Collection[int]) -> None:
        forwarded = {}
        for program in self._programs.values():
            for operation in program:
                if isinstance(operation, Send):
                    forwarded[operation.message] = operation
        numbers = range(len(self._plan.messages)) if self._as_written else sorted(self._uses)
        for number in numbers:
            if number not in joined:
                self._add_lone(number, forwarded.get(number), self._uses.get(number, ()))

    def _add_lone(self, number: int, forwarding: Send | None, uses: Sequence[Use]) -> None:
        message = self._plan.messages[number]
        sender = message.sender
        users = {use.server for use in uses}
        receivers = set(message.receivers) - {sender} if self._as_written else users
        if not receivers:
            return
        if forwarding:
            lanes = tuple(self._lane_to_work_out(sender, term) for term in message.terms)
            known = self._known_lanes(sender, forwarding.known)
            encoding = number, lanes, forwarding.messages, known
        elif self._maps(sender, message.terms):
            lanes = self._known_lanes(sender, message.terms)
            encoding = number, lanes, (), lanes
        else:
            return
        hop = self._hop(sender, self._hops.of_messages[number])
        hop.bundles.setdefault(tuple(sorted(receivers)), []).append(encoding)
        self.schedules[sender].load += max(self._size([term]) for term in message.terms)
        for server in receivers:
            _contents(hop, server)
        terms_in = {lane: [term] for lane, term in zip(lanes, message.terms, strict=True)}
        for server in users:
            self._add_to_header(hop, server, number, terms_in)

    def add_steps(self, joined: set[int]) -> None:
        """Add the steps that decode and sum. Joined messages have theirs already."""
        for server, program in self._programs.items():
            for operation, hop in zip(program, self._hops.of_operations[server], strict=True):
                if isinstance(operation, Add):
                    self._add_sum(server, operation, hop)
                elif isinstance(operation, Step) and joined.isdisjoint(operation.messages):
                    target = self._lane_to_work_out(server, operation.target)
                    known = self._known_lanes(server, operation.known)
                    self._hop(server, hop).steps.append((target, operation.messages, known))

    def _add_sum(self, server: str, add: Add, hop: int) -> None:
        """A sum of mapped values needs no step: the worker forms it when it is asked for."""
        self._known_lanes(server, add.addends)
        if self._maps(server, [add.target]) or add.addends == (add.target,):
            return
        total = value_key(add.target, self._functions)
        addends = tuple(value_key(term, self._functions) for term in add.addends)
        self._hop(server, hop).steps.append(Addition(total, addends))

    # What a server keeps for itself, and the check that mappers agree

    def add_own_values(self, batches: Collection[int], held: Held) -> None:
        """A reducer keeps its own functions' values of the batches that it maps."""
        for server in self._plan.servers:
            functions = [self._functions[number] for number in server.reduces]
            own = held.get(server.name, ())
            for batch in self._mapped[server.name].intersection(batches):
                lacking = [function for function in functions if (batch, function) not in own]
                if lacking:
                    self.schedules[server.name].wanted.setdefault(batch, set()).update(lacking)

    def add_replica_digests(self, batches: Iterable[int], optional: Collection[str]) -> None:
        """Have one mapper of each batch, if possible a sender, show the others a digest of it.

        Each optional mapper shows its digest too, but is shown none.
        """
        for batch in batches:
            mappers = self._plan.batches[batch].mappers
            busy = [name for name in mappers if batch in self.schedules[name].wanted]
            showing = [name for name in busy if name in optional]
            essential = [name for name in busy if name not in optional]
            senders = [name for name in essential if self.schedules[name].load > 0]
            if senders:
                showing.append(senders[0])
            elif essential and not showing:
                showing.append(essential[0])
            for sender, receiver in product(showing, essential):
                if receiver != sender:
                    _contents(self._hop(sender, 0), receiver).batches.add(batch)

    # Lanes

    def _new_lane(self, terms: Sequence[Term]) -> int:
        functions = self._functions
        keys = [(value_key(term, functions), term.part, term.span, term.parts) for term in terms]
        self._lanes.append(tuple(keys))
        return len(self._lanes) - 1

    def _lane_to_work_out(self, server: str, term: Term) -> int:
        """The lane for this one term, which the server may have to decode. It is told of it."""
        if term not in self._lane_of_term:
            self._lane_of_term[term] = self._new_lane([term])
        lane = self._lane_of_term[term]
        self._tell_lane(server, lane, ())
        return lane

    def _known_lanes(self, server: str, terms: Iterable[Term]) -> tuple[int, ...]:
        """A lane for each of these terms, which the server has mapped or will have decoded."""
        lanes = []
        for term in terms:
            lane = self._lane_to_work_out(server, term)
            if self._maps(server, [term]):
                self._tell_lane(server, lane, [term])
            lanes.append(lane)
        return tuple(lanes)

    def _tell_lane(self, server: str, lane: int, mapped: Iterable[Term]) -> None:
        """Tell the server what is in the lane, and to keep these terms when it maps them."""
        schedule = self.schedules[server]
        schedule.lanes[lane] = self._lanes[lane]
        for term in mapped:
            for batch in (term.batch, *term.plus):
                if batch not in schedule.wanted:
                    schedule.wanted[batch] = set()
                schedule.wanted[batch].add(self._functions[term.function])

    def _add_to_header(
        self, hop: Hop, receiver: str, message: int, terms_in: Mapping[int, Sequence[Term]]
    ) -> None:
        """Have the sender put the message and these lanes in the receiver's header."""
        contents = _contents(hop, receiver)
        contents.messages.append(message)
        contents.lanes.extend(terms_in)
        for terms in terms_in.values():
            for term in terms:
                contents.batches.add(term.batch)
                contents.batches.update(term.plus)

    def _hop(self, server: str, number: int) -> Hop:
        own = self.schedules[server].hops
        while len(own) <= number:
            own.append(Hop())
        return own[number]

    def _maps(self, server: str, terms: Iterable[Term]) -> bool:
        mapped = self._mapped[server]
        for term in terms:
            if term.batch not in mapped or (term.plus and not mapped.issuperset(term.plus)):
                return False
        return True

    def _size(self, terms: Iterable[Term]) -> float:
        """The terms' total size, as a share of one function's values."""
        size = 0.0
        for term in terms:
            function = self._functions[term.function]
            key_ranges = 1 if isinstance(function, int) else function.of
            size += self._batch_sizes[term.batch] * (term.span / term.parts) / key_ranges
        return size
