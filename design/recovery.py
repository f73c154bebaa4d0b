"""The plan for the survivors, from any plan's data alone.

    every message ── less lost receivers and moved functions ─┬─ sender alive: keep it
                                                              └─ sender lost ──┐
    values of moved functions ── grouped into XORs by who holds them ──────────┤
                                                                               │
        one survivor holds all the terms: it sends the XOR ◄───────────────────┤
        the receivers hold each other's terms: they exchange parts ◄───────────┤
        otherwise: the XOR is sent as a few shorter sums ◄─────────────────────┘

Taking a function out of every message is the same as setting its values to zero, and each of the
three replacements tells a receiver at least what the XOR would have. So a receiver decodes what
it did before, however many messages it had to combine.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from hashlib import blake2b
from itertools import zip_longest
from math import lcm
from typing import NamedTuple

from design.errors import InputError, Unrecoverable
from design.exchange import exchange, part_of
from design.formats.hypergraph import placement
from design.limits import MAX_VERSION_1_PARTS, Size
from design.plan import Batch, Message, Plan, Server, Term
from design.plan.validate import validate

Holders = Sequence[frozenset[str]]
Value = tuple[int, int]


class _Unsent(NamedTuple):
    """An XOR that needs a sender."""

    receivers: tuple[str, ...]
    terms: tuple[Term, ...]


def recover(plan: Plan, lost: Iterable[str]) -> Plan:
    """The plan for the servers that are left, with no new mapping.

    Batches and functions keep their numbers. A lost reducer's functions move to fast servers.
    Raises Unrecoverable when a batch has no holder left or no fast server is alive.
    """
    validate(plan)
    gone = {lost} if isinstance(lost, str) else set(lost)
    if unknown := gone.difference(server.name for server in plan.servers):
        raise InputError(f"the plan has no server named {', '.join(sorted(map(repr, unknown)))}")
    if not gone:
        return plan
    names = [server.name for server in plan.servers if server.name in gone]
    batches = _surviving_batches(plan, names)
    holders = [frozenset(batch.mappers) for batch in batches]
    heirs = _heirs(plan, gone)
    kept, unsent = _trim(plan.messages, gone, heirs, holders)
    messages = _resend(kept, [*unsent, *_inherited(heirs, holders)], holders)
    scheme = {"name": "recovery", "without": names}
    return Plan(_surviving_servers(plan, gone, heirs), batches, messages, scheme)


def _surviving_batches(plan: Plan, lost: list[str]) -> tuple[Batch, ...]:
    graph = placement(plan)
    graph.remove_nodes_from(lost)
    without = f"without {', '.join(lost)}"
    if not any(role == "fast" for _, role in graph.nodes(data="role")):
        raise Unrecoverable(f"{without}, no fast server is alive")
    batches = tuple(Batch(batch.share, tuple(graph[i])) for i, batch in enumerate(plan.batches))
    for number, batch in enumerate(batches):
        if not batch.mappers:
            raise Unrecoverable(f"{without}, batch {number} has no holder")
    return batches


def _heirs(plan: Plan, gone: set[str]) -> dict[int, str]:
    """The new reducer of each function that has lost its own.

    A function's order of preference does not depend on who is lost, so it stays put when another
    server goes. First choices are dealt in turn, which spreads one loss evenly.
    """
    fast = [server.name for server in plan.servers if server.role == "fast"]
    alive = [name for name in fast if name not in gone]
    heirs = {}
    for position, server in enumerate(plan.servers):
        if server.name in gone:
            others = [name for name in fast if name != server.name]
            for turn, function in enumerate(server.reduces, position):
                first = others[turn % len(others)]
                heirs[function] = _by_lot(function, alive) if first in gone else first
    return heirs


def _by_lot(function: int, names: list[str]) -> str:
    return max(names, key=lambda name: blake2b(f"{function} {name}".encode()).digest())


def _surviving_servers(plan: Plan, gone: set[str], heirs: dict[int, str]) -> tuple[Server, ...]:
    gained = defaultdict(list)
    for function, name in heirs.items():
        gained[name].append(function)
    return tuple(
        Server(server.name, server.role, (*server.reduces, *gained[server.name]))
        for server in plan.servers
        if server.name not in gone
    )


def _lacking(names: Iterable[str], terms: Sequence[Term], holders: Holders) -> tuple[str, ...]:
    """Those of `names` to whom the XOR of these terms is news."""
    know_all = frozenset.intersection(*(holders[term.batch] for term in terms))
    return tuple(name for name in names if name not in know_all)


def _trim(
    messages: Iterable[Message], gone: set[str], heirs: dict[int, str], holders: Holders
) -> tuple[list[Message], list[_Unsent]]:
    """What is left of the messages: those that have a sender, and those that need one."""
    kept, unsent = [], []
    for message in messages:
        terms = tuple([term for term in message.terms if term.function not in heirs])
        alive = [name for name in message.receivers if name not in gone]
        if terms and (receivers := _lacking(alive, terms, holders)):
            if message.sender in gone:
                unsent.append(_Unsent(receivers, terms))
            else:
                kept.append(Message(message.sender, receivers, terms))
    if unsent:
        # A plan may send the same XOR from two servers, for just this case.
        sent = {(message.receivers, message.terms) for message in kept}
        unsent = [xor for xor in unsent if xor not in sent]
    return kept, unsent


def _inherited(heirs: dict[int, str], holders: Holders) -> Iterator[_Unsent]:
    """The values that heirs lack. Heirs that complete the same set of holders share XORs."""
    wants: dict[frozenset[str], dict[str, list[Term]]] = defaultdict(lambda: defaultdict(list))
    for function, heir in heirs.items():
        for batch, mappers in enumerate(holders):
            if heir not in mappers:
                wants[mappers | {heir}][heir].append(Term(batch, function))
    for group in wants.values():
        for terms in zip_longest(*group.values()):
            wanted = {heir: term for heir, term in zip(group, terms, strict=True) if term}
            yield _Unsent(tuple(wanted), tuple(wanted.values()))


def _resend(kept: list[Message], unsent: list[_Unsent], holders: Holders) -> tuple[Message, ...]:
    """All the messages of the new plan."""
    sums: list[Message] = []
    cliques: list[_Unsent] = []
    sent: Counter[str] = Counter()
    for xor in dict.fromkeys(unsent):
        if clique := _as_clique(xor, holders):
            cliques.append(clique)
        else:
            sums += _as_sums(xor, holders, sent)
    cuts = _cuts([*kept, *sums], cliques)
    if cuts is None:
        sums += (message for xor in cliques for message in _as_sums(xor, holders, sent))
        cliques, cuts = [], {}
    # Two XORs can leave the same sum, and once is enough.
    whole = [*kept, *{(message.receivers, message.terms): message for message in sums}.values()]
    messages = [
        Message(message.sender, message.receivers, terms)
        for message in whole
        for terms in _slices(message.terms, cuts, leaving=1)
    ]
    for members, wanted in cliques:
        for terms in _slices(wanted, cuts, leaving=len(members) - 1):
            messages += exchange(members, terms)
    return tuple(messages)


def _as_clique(xor: _Unsent, holders: Holders) -> _Unsent | None:
    """The XOR with each receiver beside the one term that it lacks, if an exchange is best."""
    if frozenset.intersection(*(holders[term.batch] for term in xor.terms)):
        return None
    members = [name for t in xor.terms for name in xor.receivers if name not in holders[t.batch]]
    clique = len(members) == len(set(members)) == len(xor.terms) and all(
        name not in holders[term.batch] for name, term in zip(members, xor.terms, strict=True)
    )
    return _Unsent(tuple(members), xor.terms) if clique else None


def _as_sums(xor: _Unsent, holders: Holders, sent: Counter[str]) -> Iterator[Message]:
    """Have the server that holds the most terms send their sum, until no term is left."""
    left = xor.terms
    while left:
        held = Counter(name for term in left for name in holders[term.batch])
        sender = min(held, key=lambda name: (-held[name], sent[name], name))
        terms = tuple(term for term in left if sender in holders[term.batch])
        left = tuple(term for term in left if sender not in holders[term.batch])
        if receivers := _lacking(xor.receivers, terms, holders):
            sent[sender] += 1
            yield Message(sender, receivers, terms)


def _cuts(messages: list[Message], cliques: list[_Unsent]) -> dict[Value, int] | None:
    """How many times finer each value is cut, or None if that passes the limits.

    A value is cut the same way wherever it appears, so an exchange's cut spreads to every value
    that shares a message with one of its own.
    """
    if not cliques:
        return {}
    from networkx.utils import UnionFind

    every = [xor.terms for xor in cliques]
    exchanged = {_value(term) for terms in every for term in terms}
    # In most plans no other message has one of these values, and need not be followed.
    if any((t.batch, t.function) in exchanged for message in messages for t in message.terms):
        every += [message.terms for message in messages]
    linked = UnionFind()
    for terms in every:
        linked.union(*map(_value, terms))
    cut: dict[Value, int] = {}
    for members, terms in cliques:
        root = linked[_value(terms[0])]
        cut[root] = lcm(cut.get(root, 1), len(members) - 1)
    cuts = {value: cut[root] for value in linked if (root := linked[value]) in cut}
    finest = max(t.parts * cuts.get(_value(t), 1) for terms in every for t in terms)
    # A sum cut in n becomes n messages. So does an exchange of g terms, but g/(g − 1) times over.
    sums = [(cuts.get(_value(m.terms[0]), 1), len(m.terms)) for m in messages]
    sums += [(cuts[_value(ts[0])] * len(ts) // (len(ts) - 1), len(ts) - 1) for _, ts in cliques]
    size = Size(0, sum(n for n, _ in sums), sum(n * length for n, length in sums), 0)
    return cuts if finest <= MAX_VERSION_1_PARTS and size.fits() else None


def _value(term: Term) -> Value:
    return term.batch, term.function


def _slices(
    terms: tuple[Term, ...], cuts: dict[Value, int], leaving: int
) -> list[tuple[Term, ...]]:
    """The XOR as parallel XORs of parts, so cut that `leaving` more parts complete the cut."""
    parts = cuts.get(_value(terms[0]), 1) // leaving
    if parts == 1:
        return [terms]
    return [tuple(part_of(term, part, parts) for term in terms) for part in range(parts)]
