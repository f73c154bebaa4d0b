"""The plan for the survivors, from any plan's data alone.

    every message ── less lost receivers and needless terms ──┬─ sender alive: keep it
                                                              └─ sender lost ──┐
    values of moved functions ── grouped into XORs by who holds them ──────────┤
                                                                               │
        one survivor holds all the terms: it sends the XOR ◄───────────────────┤
        the receivers hold each other's terms: they exchange parts ◄───────────┤
        otherwise: it is sent as a few shorter XORs ◄──────────────────────────┘

Taking a value out of every message is the same as setting it to zero, and each of the three
replacements tells a receiver at least what the XOR would have. So a receiver decodes and forwards
what it did before, however many messages it had to combine.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from fractions import Fraction
from functools import cache
from itertools import chain, islice
from math import lcm
from typing import NamedTuple

from msgspec.structs import replace

from design.cliques import EVERYONE, Want, bits, cliques
from design.errors import InputError, Unrecoverable
from design.exchange import exchange, part_of
from design.limits import MAX_PARTS, Size
from design.plan import Batch, Message, Plan, Server, Term, Value
from design.plan.validate import validate


class _Unsent(NamedTuple):
    """An XOR that needs a sender."""

    receivers: tuple[str, ...]
    terms: tuple[Term, ...]


def recover(plan: Plan, lost: Iterable[str]) -> Plan:
    """The plan for the servers that are left, with no new mapping.

    Batches and functions keep their numbers. Functions with no reducer left are spread evenly over
    the fast servers, in the order of `lost`: adding a server to its end moves only what that server
    reduced. Raises Unrecoverable when a batch has no holder left or no fast server is alive.
    """
    validate(plan)
    in_turn = [lost] if isinstance(lost, str) else list(dict.fromkeys(lost))
    gone = set(in_turn)
    unknown = gone.difference(server.name for server in plan.servers)
    if unknown:
        raise InputError(f"the plan has no server named {', '.join(sorted(map(repr, unknown)))}")
    if not gone:
        return plan
    names = [server.name for server in plan.servers if server.name in gone]
    batches = _surviving_batches(plan, gone, f"without {', '.join(names)}")
    if isinstance(lost, Set):  # it has no order of its own
        in_turn = names
    heirs = _heirs(plan, in_turn)
    scheme = {"name": "recovery", "without": names}
    servers = _surviving_servers(plan, gone, heirs)
    left = Plan(servers, batches, (), scheme, plan.sums, plan.forwarding)
    return replace(left, messages=_Survivors(left, moved=heirs).shuffle(plan.messages))


def with_one_replica(plan: Plan) -> Plan:
    """The plan in which one of each batch's mappers maps it, and every value is sent uncoded.

    Fast servers share the batches evenly where they can. Servers left with no work are dropped.
    """
    fast = set(plan.fast)
    mapped: dict[str, Fraction] = defaultdict(Fraction)
    batches = []
    for batch in plan.batches:
        mapper = min(batch.mappers, key=lambda name: (name not in fast, mapped.get(name, 0)))
        mapped[mapper] += batch.share
        batches.append(replace(batch, mappers=(mapper,)))
    servers = tuple(server for server in plan.servers if server.reduces or server.name in mapped)
    left = Plan(servers, tuple(batches), (), {"name": "one replica"}, plan.sums)
    return replace(left, messages=_Survivors(left, moved=range(plan.functions)).shuffle(()))


def _surviving_batches(plan: Plan, gone: set[str], without: str) -> tuple[Batch, ...]:
    if gone.issuperset(plan.fast):
        raise Unrecoverable(f"{without}, no fast server is alive")
    batches = []
    for number, batch in enumerate(plan.batches):
        mappers = tuple([name for name in batch.mappers if name not in gone])
        if not mappers:
            raise Unrecoverable(f"{without}, batch {number} has no holder")
        batches.append(Batch(batch.share, mappers, batch.job))
    return tuple(batches)


def _heirs(plan: Plan, lost: list[str]) -> dict[int, str]:
    """The new reducer of each function that has lost all of its own, one loss after another."""
    position = {server.name: i for i, server in enumerate(plan.servers)}
    own = {server.name: server.reduces for server in plan.servers}
    reducers_left = [len(names) for names in plan.reducers]
    inherited: dict[str, list[int]] = {name: [] for name in plan.fast}
    for name in lost:
        orphans = []
        for function in own[name]:
            reducers_left[function] -= 1
            if not reducers_left[function]:
                orphans.append(function)
        orphans += inherited.pop(name, [])
        if orphans:
            _deal(orphans, inherited, position[name], own)
    heirs = {}
    for name, functions in inherited.items():
        heirs.update(dict.fromkeys(functions, name))
    return heirs


def _deal(
    orphans: list[int],
    inherited: dict[str, list[int]],
    start: int,
    own: Mapping[str, Sequence[int]],
) -> None:
    """Even out what the heirs inherit. Odd functions go to those with the fewest of their `own`."""
    heirs = list(inherited)
    start %= len(heirs)
    heirs = heirs[start:] + heirs[:start]
    each, odd = divmod(len(orphans) + sum(map(len, inherited.values())), len(heirs))
    due = dict.fromkeys(heirs, each)
    for name in sorted(heirs, key=lambda name: (-len(inherited[name]), len(own[name])))[:odd]:
        due[name] += 1
    functions = iter(orphans)
    for name in heirs:
        inherited[name] += islice(functions, due[name] - len(inherited[name]))


def _surviving_servers(plan: Plan, gone: set[str], heirs: dict[int, str]) -> tuple[Server, ...]:
    gained = defaultdict(list)
    for function, name in heirs.items():
        gained[name].append(function)
    return tuple(
        replace(server, reduces=(*server.reduces, *gained[server.name]))
        for server in plan.servers
        if server.name not in gone
    )


class _Survivors:
    """Finds the messages for a plan that has none yet. Sets of servers are bit masks."""

    def __init__(self, plan: Plan, moved: Iterable[int]) -> None:
        self.plan = plan
        self.bit = {server.name: 1 << i for i, server in enumerate(plan.servers)}
        self.mask = cache(self._mask)
        self.names = cache(self._names)
        self.mappers = [self.mask(batch.mappers) for batch in plan.batches]
        self.reducers = [self.mask(names) for names in plan.reducers]
        # For each job, the functions whose values leave the old messages and are delivered anew.
        self.anew = [set(moved) for _ in range(plan.jobs)]
        self.sent: Counter[str] = Counter()

    def _mask(self, names: tuple[str, ...]) -> int:
        """The set of those that survive."""
        return sum(self.bit.get(name, 0) for name in names)

    def _names(self, mask: int) -> tuple[str, ...]:
        return tuple(self.plan.servers[bit.bit_length() - 1].name for bit in bits(mask))

    def shuffle(self, old: Sequence[Message]) -> tuple[Message, ...]:
        if self.plan.sums:
            self._give_up_lost_sums(old)
        kept, unsent = self._trim(old)
        for clique in cliques(self._wants()):
            receivers = tuple([self.names(want.receiver)[0] for want in clique])
            unsent.append(_Unsent(receivers, tuple([want.term for want in clique])))
        return self._resend(kept, unsent)

    def _holders(self, term: Term) -> int:
        holders = self.mappers[term.batch]
        for batch in term.plus:
            holders &= self.mappers[batch]
        return holders

    def _hold_all(self, terms: Iterable[Term]) -> int:
        holders = EVERYONE
        for term in terms:
            holders &= self._holders(term)
        return holders

    def _lacking(self, names: tuple[str, ...], terms: Sequence[Term]) -> tuple[str, ...]:
        """The survivors among `names` to whom the XOR of these terms is news."""
        lacking = ~self._hold_all(terms)
        if (self.mask(names) & lacking).bit_count() == len(names):
            return names
        return tuple([name for name in names if self.bit.get(name, 0) & lacking])

    def _give_up_lost_sums(self, old: Sequence[Message]) -> None:
        """A lost sender's sum may span batches that no one survivor has mapped."""
        for message in old:
            if message.sender not in self.bit:
                for term in message.terms:
                    if not self._holders(term):
                        self.anew[self.plan.batches[term.batch].job].add(term.function)

    def _needed(self, terms: tuple[Term, ...]) -> tuple[Term, ...]:
        """The terms that a reducer still lacks, and that are not delivered anew."""
        needed = []
        for term in terms:
            job = self.plan.batches[term.batch].job
            if term.function in self.anew[job]:
                continue
            lacking = self.reducers[term.function] & ~self.mappers[term.batch]
            if lacking or self.plan.sums:
                needed.append(term)
        return tuple(needed)

    def _trim(self, old: Sequence[Message]) -> tuple[list[Message], list[_Unsent]]:
        """What is left of the messages: those that have a sender, and those that need one."""
        kept = []
        unsent = []
        for message in old:
            terms = self._needed(message.terms)
            if not terms:
                continue
            receivers = self._lacking(message.receivers, terms)
            if not receivers:
                continue
            if message.sender in self.bit:
                kept.append(Message(message.sender, receivers, terms))
            else:
                unsent.append(_Unsent(receivers, terms))
        # A plan may send the same XOR from two servers. A forwarded copy may rest on the lost one.
        if unsent and not self.plan.forwarding:
            sent = {(message.receivers, message.terms) for message in kept}
            unsent = [xor for xor in unsent if xor not in sent]
        return kept, unsent

    def _wants(self) -> Iterator[Want]:
        """What is delivered anew. Large batches come first, so that like sizes share an XOR."""
        batches = self.plan.batches
        jobs = defaultdict(list)
        for number in sorted(range(len(batches)), key=lambda i: -float(batches[i].share)):
            jobs[batches[number].job].append(number)
        for job, numbers in jobs.items():
            for function in sorted(self.anew[job]):
                for reducer in bits(self.reducers[function]):
                    lacked = [number for number in numbers if not self.mappers[number] & reducer]
                    for term in self._terms(lacked, function):
                        yield Want(reducer, self._holders(term), term)

    def _terms(self, batches: list[int], function: int) -> Iterator[Term]:
        """Terms for these batches: with sums, few of them, each of which one server can add up."""
        terms = [Term(batch, function) for batch in batches]
        if not self.plan.sums:
            yield from terms
            return
        for _, summed in self._by_sender(sorted(terms)):
            first, *rest = [term.batch for term in summed]
            yield Term(first, function, plus=tuple(rest))

    def _by_sender(self, terms: Sequence[Term]) -> Iterator[tuple[str, tuple[Term, ...]]]:
        """Give terms to the server that holds the most, and has sent least, until none is left."""
        while terms:
            if senders := self._hold_all(terms):
                yield min(self.names(senders), key=self.sent.__getitem__), tuple(terms)
                return
            held = Counter(name for term in terms for name in self.names(self._holders(term)))
            sender = min(held, key=lambda name: (-held[name], self.sent[name]))
            given = []
            left = []
            for term in terms:
                if self._holders(term) & self.bit[sender]:
                    given.append(term)
                else:
                    left.append(term)
            yield sender, tuple(given)
            terms = left

    def _from_holders(self, xor: _Unsent) -> Iterator[Message]:
        for sender, terms in self._by_sender(xor.terms):
            if receivers := self._lacking(xor.receivers, terms):
                self.sent[sender] += 1
                yield Message(sender, receivers, terms)

    def _as_exchange(self, xor: _Unsent) -> _Unsent | None:
        """The XOR with each receiver beside the one term that it lacks, if an exchange is best."""
        if self._hold_all(xor.terms):
            return None
        receivers = self.mask(xor.receivers)
        members: list[str] = []
        for term in xor.terms:
            lacking = self.names(receivers & ~self._holders(term))
            if len(lacking) != 1 or lacking[0] in members:
                return None
            members += lacking
        return _Unsent(tuple(members), xor.terms)

    def _resend(self, kept: list[Message], unsent: list[_Unsent]) -> tuple[Message, ...]:
        """All the messages of the new plan."""
        direct: list[Message] = []
        exchanges: list[_Unsent] = []
        for xor in dict.fromkeys(unsent):
            if among := self._as_exchange(xor):
                exchanges.append(among)
            else:
                direct += self._from_holders(xor)
        cuts = _cuts([*kept, *direct], exchanges)
        if cuts is None:
            for xor in exchanges:
                direct += self._from_holders(xor)
            exchanges = []
            cuts = {}
        new = _sliced(_joined(direct), cuts)
        for members, wanted in exchanges:
            for terms in _slices(wanted, cuts, leaving=len(members) - 1):
                new += exchange(members, terms)
        kept = _sliced(kept, cuts)
        if self.plan.forwarding:
            # The new messages are all sent by mappers, and one that is kept may forward them.
            return (*new, *kept)
        return (*kept, *new)


def _joined(messages: list[Message]) -> list[Message]:
    """Two XORs can leave the same shorter one, and one multicast of it is enough."""
    first: dict[tuple[Term, ...], Message] = {}
    for message in messages:
        same = first.setdefault(message.terms, message)
        if same is not message:
            receivers = tuple(dict.fromkeys(same.receivers + message.receivers))
            first[message.terms] = replace(same, receivers=receivers)
    return list(first.values())


def _cuts(messages: list[Message], exchanges: list[_Unsent]) -> dict[Value, int] | None:
    """How many times finer each value is cut, or None if that passes the limits.

    A value is cut the same way wherever it appears, so an exchange's cut spreads to every value
    that shares a message with one of its own.
    """
    if not exchanges:
        return {}
    xors = [among.terms for among in exchanges]
    # Most messages are on other batches altogether, and then need not be followed.
    if not _batches_of(exchanges).isdisjoint(_batches_of(messages)):
        xors += [message.terms for message in messages]
    cuts: dict[Value, int] = {}
    message_count = len(messages)
    term_count = sum(len(message.terms) for message in messages)
    for linked in _linked(xors, starts=range(len(exchanges))):
        exchanged = [xors[i] for i in linked.xors if i < len(exchanges)]
        sent_whole = [xors[i] for i in linked.xors if i >= len(exchanges)]
        cut = lcm(*[len(xor) - 1 for xor in exchanged])
        finest = max(term.parts for term in chain(*exchanged, *sent_whole))
        if cut * finest > MAX_PARTS:
            return None
        cuts.update(dict.fromkeys(linked.values, cut))
        # A message becomes `cut` messages, and an exchange of g terms g/(g − 1) times as many.
        for xor in sent_whole:
            message_count += cut - 1
            term_count += (cut - 1) * len(xor)
        for xor in exchanged:
            message_count += cut * len(xor) // (len(xor) - 1)
            term_count += cut * len(xor)
    if not Size(batches=0, messages=message_count, terms=term_count, mappings=0).fits():
        return None
    return cuts


def _batches_of(xors: Iterable[Message | _Unsent]) -> set[int]:
    return {term.batch for xor in xors for term in xor.terms}


class _Linked(NamedTuple):
    """XORs, by number, that are linked by the values that they share."""

    xors: list[int]
    values: list[Value]


def _linked(xors: list[tuple[Term, ...]], starts: Iterable[int]) -> Iterator[_Linked]:
    """The groups that have one of the starting XORs."""
    xors_with = defaultdict(list)
    for i, xor in enumerate(xors):
        for term in xor:
            xors_with[term.value].append(i)
    seen: set[int] = set()
    for start in starts:
        if start in seen:
            continue
        seen.add(start)
        linked = _Linked([start], [])
        for i in linked.xors:  # the list grows as it is read
            for term in xors[i]:
                if others := xors_with.pop(term.value, None):
                    linked.values.append(term.value)
                    linked.xors.extend(set(others) - seen)
                    seen.update(others)
        yield linked


def _sliced(messages: list[Message], cuts: dict[Value, int]) -> list[Message]:
    if not cuts:
        return messages
    sliced = []
    for message in messages:
        for terms in _slices(message.terms, cuts, leaving=1):
            sliced.append(Message(message.sender, message.receivers, terms))
    return sliced


def _slices(
    terms: tuple[Term, ...], cuts: dict[Value, int], leaving: int
) -> list[tuple[Term, ...]]:
    """The XOR as parallel XORs of parts, so cut that `leaving` more parts complete the cut."""
    parts = cuts.get(terms[0].value, 1) // leaving
    if parts == 1:
        return [terms]
    return [tuple([part_of(term, part, parts) for term in terms]) for part in range(parts)]
