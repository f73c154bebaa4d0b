"""Cut a plan into small questions, most of which are the same. This file is trusted.

A server sees the terms that it mapped and the messages addressed to it. Two messages can help
each other only through a term that the server lacks, so those terms link its messages into
components. A component with its terms renamed 0, 1, 2... is a shape:

    message 4 = A ^ b ^ c          rows   (0, 2, 3)      message 4
    message 9 = A ^ D ^ c     ->          (0, 1, 4)      message 9
    mapped b and c, wants D               (2) (3) (4)    b, c and c again
                                   wanted 1
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cache, cached_property
from itertools import count, product
from operator import attrgetter
from typing import NamedTuple

from design.plan import Plan, Term


class Shape(NamedTuple):
    """Do these XORs of variables determine the wanted variables?"""

    variables: int
    rows: tuple[tuple[int, ...], ...]
    wanted: tuple[int, ...]


class Component(NamedTuple):
    """A shape in its place: variable v is `terms[v]`, and the first rows are `messages`."""

    shape: Shape
    terms: Sequence[Term]
    messages: Sequence[int]


@dataclass
class View:
    """One server's side of a plan. `inbox` has the numbers of the messages addressed to it."""

    name: str
    reduces: frozenset[int]
    mapped: set[int] = field(default_factory=set)
    inbox: list[int] = field(default_factory=list)


class Reduction:
    """A valid plan, indexed so that each server's questions can be read off."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.views = views = {s.name: View(s.name, frozenset(s.reduces)) for s in plan.servers}
        for number, batch in enumerate(plan.batches):
            for name in batch.mappers:
                views[name].mapped.add(number)
        for number, message in enumerate(plan.messages):
            for name in message.receivers:
                views[name].inbox.append(number)

    @cached_property
    def _cuts(self) -> dict[tuple[int, int], int]:
        return {(t.batch, t.function): t.parts for m in self.plan.messages for t in m.terms}

    def lacking(self, view: View) -> int:
        """How many values the server needs and has not mapped."""
        return (len(self.plan.batches) - len(view.mapped)) * len(view.reduces)

    def covers(self, view: View, terms: Iterable[Term]) -> bool:
        """Whether these distinct parts of values that the server lacks are all that it lacks."""
        cuts = Counter(map(attrgetter("parts"), terms))
        return sum(Fraction(n, parts) for parts, n in cuts.items()) == self.lacking(view)

    def heard(self, view: View) -> dict[Term, list[int]]:
        """For each term that reaches the server and that it has not mapped, the messages."""
        carriers = defaultdict(list)
        for number in view.inbox:
            for term in self.plan.messages[number].terms:
                if term.batch not in view.mapped:
                    carriers[term].append(number)
        return dict(carriers)

    def needed(self, view: View, heard: dict[Term, list[int]]) -> Iterator[Term]:
        """The parts that the server must decode. A value stops at its first part never heard."""
        unmapped = (b for b in range(len(self.plan.batches)) if b not in view.mapped)
        for batch, function in product(unmapped, sorted(view.reduces)):
            parts = self._cuts.get((batch, function), 1)
            for part in range(parts):
                yield (term := Term(batch, function, part, parts))
                if term not in heard:
                    break

    def components(self, view: View) -> Iterator[Component]:
        """Every component with a term that the server needs."""
        heard = self.heard(view)
        unvisited = dict(heard)
        done: set[Term] = set()
        for term in self.needed(view, heard):
            if term not in done:
                component = self.receiving(view, self._linked(term, unvisited), term)
                done.update(component.terms)
                yield component

    def _linked(self, start: Term, unvisited: dict[Term, list[int]]) -> list[int]:
        """The messages reached from a term, breadth first, which keeps a chain in order."""
        found: dict[int, None] = {}
        queue = [start]
        for term in queue:
            for number in unvisited.pop(term, ()):
                if number not in found:
                    found[number] = None
                    queue += self.plan.messages[number].terms
        return list(found)

    def receiving(self, view: View, messages: Sequence[int], start: Term) -> Component:
        """Can the server get `start`, and all else that it needs here, from these messages?"""
        rows = [self.plan.messages[number].terms for number in messages]
        lacked = [term for row in rows for term in row if term.batch not in view.mapped]
        variable = {term: v for v, term in enumerate(dict.fromkeys([start, *lacked]))}
        known = [term for row in rows for term in row if term not in variable]
        fresh = count(len(variable))
        seen = [sorted(variable[t] if t in variable else next(fresh) for t in row) for row in rows]
        terms = [*variable, *known]
        seen += ([v] for v in range(len(variable), len(terms)))
        wanted = tuple(v for term, v in variable.items() if term.function in view.reduces)
        return Component(Shape(len(terms), tuple(map(tuple, seen)), wanted), terms, messages)

    def sending(self, number: int) -> Component:
        """Has the sender of this message each of its terms, from mapping alone?"""
        message = self.plan.messages[number]
        mapped = self.views[message.sender].mapped
        rows = tuple((v,) for v, term in enumerate(message.terms) if term.batch in mapped)
        width = len(message.terms)
        return Component(Shape(width, rows, tuple(range(width))), message.terms, ())


class Scan(NamedTuple):
    """Each server's direct terms with a message for each, and the messages with a bad sender."""

    direct: dict[str, dict[Term, int]]
    unsendable: list[int]


def scan(plan: Plan) -> Scan:
    """Find the direct terms: those whose reducer receives a message and lacks only them in it."""
    bit = {server.name: 1 << place for place, server in enumerate(plan.servers)}
    # A valid plan lists no server twice, so a sum of bits is their union.
    mask = cache(lambda names: sum(map(bit.__getitem__, names)))
    everyone = mask(tuple(bit))
    lacks = [everyone ^ mask(batch.mappers) for batch in plan.batches]
    result = Scan({name: {} for name in bit}, [])
    reducer = {f: bit[server.name] for server in plan.servers for f in server.reduces}
    found = {f: result.direct[server.name] for server in plan.servers for f in server.reduces}
    for number, message in enumerate(plan.messages):
        lack_any = lack_several = 0
        for term in message.terms:
            lacking = lacks[term.batch]
            lack_several |= lack_any & lacking
            lack_any |= lacking
        if lack_any & bit[message.sender]:
            result.unsendable.append(number)
        able = mask(message.receivers) & ~lack_several
        for term in message.terms:
            if able & reducer[term.function] & lacks[term.batch]:
                found[term.function].setdefault(term, number)
    return result
