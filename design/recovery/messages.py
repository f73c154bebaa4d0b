"""The messages among the survivors, from those of the old plan.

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
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, zip_longest
from math import lcm
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from design.exchange import exchange, part_of
from design.limits import MAX_PARTS, Size
from design.plan import Message, Plan, Term, Value

# Partners are sought among this many wants at a time, so that the time stays linear.
_WINDOW = 16_384
#: The mask with every bit set.
_EVERYONE = -1


class _Want(Struct, gc=False):
    """A term, the one server that wants it, and those that hold it. Both are bit masks."""

    receiver: int
    holders: int
    term: Term


def _bits(mask: int) -> Iterator[int]:
    """The set bits of a mask, lowest first."""
    while mask:
        lowest = mask & -mask
        yield lowest
        mask ^= lowest


class _Unsent(NamedTuple):
    """An XOR that needs a sender."""

    receivers: tuple[str, ...]
    terms: tuple[Term, ...]


def shuffle(plan: Plan, old: Sequence[Message], moved: Iterable[int]) -> tuple[Message, ...]:
    """The messages for a plan that has none yet. The `moved` functions have new reducers."""
    return _Survivors(plan, moved).shuffle(old)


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
        return tuple(self.plan.servers[bit.bit_length() - 1].name for bit in _bits(mask))

    def shuffle(self, old: Sequence[Message]) -> tuple[Message, ...]:
        if self.plan.sums:
            self._give_up_lost_sums(old)
        kept, unsent = self._trim(old)
        for clique in _cliques(self._wants()):
            receivers = tuple([self.names(want.receiver)[0] for want in clique])
            unsent.append(_Unsent(receivers, tuple([want.term for want in clique])))
        return self._resend(kept, unsent)

    def _holders(self, term: Term) -> int:
        holders = self.mappers[term.batch]
        for batch in term.plus:
            holders &= self.mappers[batch]
        return holders

    def _hold_all(self, terms: Iterable[Term]) -> int:
        holders = _EVERYONE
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

    def _wants(self) -> Iterator[_Want]:
        """What is delivered anew. Large batches come first, so that like sizes share an XOR."""
        batches = self.plan.batches
        jobs = defaultdict(list)
        for number in sorted(range(len(batches)), key=lambda i: -float(batches[i].share)):
            jobs[batches[number].job].append(number)
        for job, numbers in jobs.items():
            for function in sorted(self.anew[job]):
                for reducer in _bits(self.reducers[function]):
                    lacked = [number for number in numbers if not self.mappers[number] & reducer]
                    for term in self._terms(lacked, function):
                        yield _Want(reducer, self._holders(term), term)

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
            held = Counter(chain.from_iterable(self.names(self._holders(term)) for term in terms))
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
    terms = chain.from_iterable(xor.terms for xor in xors)
    return {term.batch for term in terms}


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
    slices = []
    for part in range(parts):
        slices.append(tuple([part_of(term, part, parts) for term in terms]))
    return slices


# Grouping wanted terms into cliques, in which each receiver holds all the terms but its own.
# One XOR serves a clique.


def _cliques(wants: Iterable[_Want]) -> list[list[_Want]]:
    """Cover the wants with few cliques. Wants that come early are put with others that do.

    Wants whose receiver and holders make up the same set are always a clique, and in a symmetric
    placement those are the best. A want that is left alone then joins a clique where it can.
    """
    by_set: dict[int, dict[int, list[_Want]]] = defaultdict(lambda: defaultdict(list))
    receivers = 0
    for want in wants:
        by_set[want.holders | want.receiver][want.receiver].append(want)
        receivers |= want.receiver
    done: list[list[_Want]] = []
    short: list[list[_Want]] = []
    for servers, by_receiver in by_set.items():
        for row in zip_longest(*by_receiver.values()):
            clique = [want for want in row if want]
            if len(clique) < (servers & receivers).bit_count():
                short.append(clique)
            else:
                done.append(clique)
    for start in range(0, len(short), _WINDOW):
        done += _merged(short[start : start + _WINDOW])
    return done


def _merged(short: list[list[_Want]]) -> Iterator[list[_Want]]:
    alone = _Unpaired([clique[0] for clique in short if len(clique) == 1])
    for clique in short:
        if len(clique) > 1:
            yield alone.fill(clique)
    while alone.free:
        yield alone.fill([alone.take(alone.free)])


class _Unpaired:
    """Wants with no partner yet. A set of them is a mask too, with a bit for each want."""

    def __init__(self, wants: list[_Want]) -> None:
        self.wants = wants
        self.free = (1 << len(wants)) - 1
        self.wanted_by: dict[int, int] = defaultdict(int)
        self.held_by: dict[int, int] = defaultdict(int)
        for i, want in enumerate(wants):
            self.wanted_by[want.receiver] |= 1 << i
            for holder in _bits(want.holders):
                self.held_by[holder] |= 1 << i
        self.receivers = sum(self.wanted_by)

    def take(self, among: int) -> _Want:
        first = among & -among
        self.free ^= first
        return self.wants[first.bit_length() - 1]

    def fill(self, clique: list[_Want]) -> list[_Want]:
        """Add wants until none fits, first those that leave a server able to send the XOR."""
        hold_all = _EVERYONE
        fitting = self.free  # the wants that every member holds
        # The clique grows as it is read.
        for i, want in enumerate(clique, 1):
            hold_all &= want.holders
            fitting &= self.held_by[want.receiver]
            if i == len(clique) and (found := self._best(fitting, hold_all)):
                clique.append(self.take(found))
        return clique

    def _best(self, fitting: int, hold_all: int) -> int:
        """The best of the fitting wants whose receivers hold all of the clique's terms."""
        wanted = 0
        for receiver in _bits(hold_all & self.receivers):
            wanted |= self.wanted_by[receiver]
        best = wanted & fitting
        # Keeping a holder keeps it as a sender or a further member. Senders come first.
        for holder in (*_bits(hold_all & ~self.receivers), *_bits(hold_all & self.receivers)):
            if best & self.held_by[holder]:
                best &= self.held_by[holder]
        return best
