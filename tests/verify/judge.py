"""Prove a plan, and check all that the proof says by means that share no code with the prover."""

from collections import defaultdict
from fractions import Fraction
from functools import reduce
from itertools import count, pairwise, zip_longest
from math import lcm
from operator import xor

from design import Term
from verify import Add, Send, Step, prove

SUMS = {
    None: sum,
    "addition": sum,
    "XOR": lambda entries: reduce(xor, entries),
    "maximum": max,
    "addition modulo 3": lambda entries: sum(entries) % 3,
}


def judge(plan, rng, whole=None):
    proof, short = prove(plan, whole=whole), shortfalls(plan)
    assert bool(proof) == (not short)
    if plan.sums:
        assert {f.server for f in proof.failures} <= {server for server, _ in short}
        assert proof.undecided is None or "no input was found" in proof.undecided
    else:
        assert proof.undecided is None
        assert {(f.server, f.message if plan.forwarding else 0) for f in proof.failures} == {
            (server, (what if isinstance(what, int) else None) if plan.forwarding else 0)
            for server, what in short
        }
        assert named(proof, sending=not plan.forwarding) == expected_failures(plan)
    if proof:
        assert_programs_run(proof, rng)
        assert plan.load >= plan.lower_bound
    for failure in proof.failures:
        assert_witness_holds(plan, failure)
    return proof


def named(proof, sending=True):
    return {(f.server, f.batch, f.function) for f in proof.failures if sending or f.message is None}


def maps(plan, name, term):
    return all(name in plan.batches[batch].mappers for batch in term.batches)


def needs(plan, server):
    """The values that a reducer must end with."""
    numbers = range(len(plan.batches))
    wanted = [(b,) for b in numbers]
    if plan.sums:
        wanted = [tuple(b for b in numbers if plan.batches[b].job == j) for j in range(plan.jobs)]
    return [(function, batches) for function in server.reduces for batches in wanted]


def whole(value):
    function, (first, *plus) = value
    return Term(first, function, plus=tuple(plus))


def cuts(plan):
    """The pieces of each value that is sent or needed."""
    ends = {value: {0, 1} for server in plan.servers for value in needs(plan, server)}
    parts = defaultdict(lambda: 1)
    for t in {term for message in plan.messages for term in message.terms}:
        if t.value not in parts:
            parts[t.value], ends[t.value] = t.parts, {0, t.parts}
        ends[t.value] |= {t.part, t.part + t.span}
    return {
        (f, bs): [Term(bs[0], f, x, parts[f, bs], y - x, bs[1:]) for x, y in pairwise(sorted(at))]
        for (f, bs), at in ends.items()
    }


class Span:
    """All that a server can derive, by GF(2) rank and by trying every way to form a sum."""

    def __init__(self, plan, name, pieces):
        self.plan, self.name, self.pieces, self.basis = plan, name, pieces, []
        self.place = defaultdict(count().__next__)

    def rest(self, terms):
        bits = (1 << self.place[term] for term in terms if not maps(self.plan, self.name, term))
        return reduce(lambda v, row: min(v, v ^ row), self.basis, reduce(xor, bits, 0))

    def hear(self, terms):
        if rest := self.rest(terms):
            self.basis.append(rest)

    def has(self, value):
        return not any(self.rest([piece]) for piece in self.pieces[value])

    def add_up(self):
        while new := [v for v in self.pieces if v[1][1:] and not self.has(v) and self.covers(*v)]:
            for piece in self.pieces[new[0]]:
                self.hear([piece])

    def covers(self, function, batches):
        if all(self.name in self.plan.batches[b].mappers for b in batches):
            return True
        inside = [v for v in self.pieces if v[0] == function and set(v[1]) <= set(batches)]
        rests = ([b for b in batches if b not in v[1]] for v in inside if self.has(v))
        return any(self.covers(function, rest) for rest in rests)


def shortfalls(plan):
    """(server, message number or value) for all that cannot be sent or reduced."""
    pieces, found = cuts(plan), set()
    for server in plan.servers:
        span = Span(plan, server.name, pieces)
        for number, message in enumerate(plan.messages):
            mapped = all(maps(plan, message.sender, term) for term in message.terms)
            if message.sender == server.name and not mapped:
                span.add_up()
                if not plan.forwarding or span.rest(message.terms):
                    found.add((server.name, number))
            if server.name in message.receivers:
                span.hear(message.terms)
        span.add_up()
        found |= {(server.name, value) for value in needs(plan, server) if not span.has(value)}
    return found


def expected_failures(plan):
    """(server, batch, function) of what cannot be reduced or, without forwarding, sent."""
    failures = set()
    for server, what in shortfalls(plan):
        if not isinstance(what, int):
            failures.add((server, what[1][0], what[0]))
        elif not plan.forwarding:
            terms = plan.messages[what].terms
            failures |= {(server, t.batch, t.function) for t in terms if not maps(plan, server, t)}
    return failures


class Input:
    """Every value as a list of entries, as long as its size says."""

    def __init__(self, plan, entry, add=sum, more=()):
        terms = [*more, *(term for message in plan.messages for term in message.terms)]
        sizes = [Fraction(1 if plan.sums else batch.share) for batch in plan.batches]
        unit = lcm(
            *(s.denominator for s in sizes),
            *((sizes[t.batch] / t.parts).denominator for t in terms),
        )
        self.add = add
        self.values = {
            (b, f): [entry() for _ in range(int(size * unit))]
            for b, size in enumerate(sizes)
            for f in range(plan.functions)
        }

    def flip(self, terms):
        for term in terms:
            entries = self.values[term.batch, term.function]
            entries[len(entries) * term.part // term.parts] ^= 1
        return self

    def of(self, term):
        addends = (self.values[batch, term.function] for batch in term.batches)
        return piece_of([self.add(entries) for entries in zip(*addends, strict=True)], term)

    def sent(self, message):
        return xored(map(self.of, message.terms))


def piece_of(entries, term):
    unit = len(entries) // term.parts
    return entries[unit * term.part : unit * (term.part + term.span)]


def xored(lists):
    """The XOR, padded with zeros, less the zeros at its end."""
    entries = [reduce(xor, column) for column in zip_longest(*lists, fillvalue=0)]
    while entries and not entries[-1]:
        entries.pop()
    return entries


def assert_programs_run(proof, rng):
    """Run each server's program, and its steps, on random integers that are added as integers."""
    plan = proof.plan
    data, pieces = Input(plan, lambda: rng.getrandbits(60) + 1), cuts(plan)
    idle = {(waste.message, name) for waste in proof.waste for name in waste.receivers}
    for server in plan.servers:
        program = proof.program(server.name)
        has = _run(plan, server.name, program, data, pieces, idle)
        assert all(has(whole(value)) for value in needs(plan, server))
        own = [(n, m) for n, m in enumerate(plan.messages) if m.sender == server.name]
        assert sorted(x.message for x in program if isinstance(x, Send)) == [
            n for n, message in own if not all(maps(plan, server.name, t) for t in message.terms)
        ]
        if plan.sums:
            targets = {x.target for x in program if not isinstance(x, Send)}
            assert targets >= set(map(whole, needs(plan, server)))
        else:
            steps = proof.steps(server.name)
            assert all(maps(plan, server.name, term) for step in steps for term in step.known)
            _run(plan, server.name, steps, data, pieces, idle)
            wanted = [piece for value in needs(plan, server) for piece in pieces[value]]
            lacked = [piece for piece in wanted if not maps(plan, server.name, piece)]
            assert sorted(step.target for step in steps) == sorted(lacked)


def _run(plan, name, program, data, pieces, idle):
    """Check that each instruction uses only what is at hand, and gives the true entries."""
    got = set()

    def has(term):
        complete = whole(term.value) in got or got.issuperset(pieces.get(term.value, [None]))
        return maps(plan, name, term) or term in got or complete

    for x in program:
        if isinstance(x, Add):
            assert all(has(term) and term.parts == 1 for term in x.addends)
            added = [sum(column) for column in zip(*map(data.of, x.addends), strict=True)]
            assert added == data.of(x.target)
        else:
            heard = [plan.messages[number] for number in x.messages]
            assert all(name in m.receivers and name != m.sender for m in heard)
            assert idle.isdisjoint((number, name) for number in x.messages)
            assert all(map(has, x.known))
            result = xored([*map(data.sent, heard), *map(data.of, x.known)])
        if isinstance(x, Send):
            assert all(number < x.message for number in x.messages)
            assert result == data.sent(plan.messages[x.message])
        else:
            assert not isinstance(x, Step) or result == data.of(x.target)
            got.add(x.target)
    return has


def assert_witness_holds(plan, failure):
    witness, name = failure.witness, failure.server
    if witness is None:
        assert not plan.forwarding
        assert failure.message is not None
        return
    add, more = SUMS[witness.sum], witness.base + witness.flipped
    first, second = (Input(plan, int, add, more).flip(witness.base) for _ in range(2))
    second.flip(witness.flipped)
    assert not any(maps(plan, name, term) for term in witness.flipped)
    for message in plan.messages[: witness.before]:
        assert name not in message.receivers or first.sent(message) == second.sent(message)
    assert (
        first.values[failure.batch, failure.function]
        != second.values[failure.batch, failure.function]
    )
    if failure.message is not None and plan.forwarding:
        message = plan.messages[witness.before]
        assert (message.sender, witness.before) == (name, failure.message)
        assert first.sent(message) != second.sent(message)
    elif failure.message is None:
        (server,) = (server for server in plan.servers if server.name == name)
        wanted = map(whole, needs(plan, server))
        (term,) = (
            t for t in wanted if t.function == failure.function and failure.batch in t.batches
        )
        assert witness.before is None
        assert first.of(term) != second.of(term)
