"""Each server's whole view as an SMT-LIB query: no components, no shapes and no XOR decoders."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import chain
from typing import Literal, NamedTuple

from design.plan import Server, Term, Value
from verify.kernel.evidence import Add
from verify.kernel.index import Index, in_order

_BITS = """\
; Take any two inputs. d_B_F says that they differ in a given bit of function F's value on batch B,
; and d_B_F_P says so of its piece at part P. A message differs when an odd number of its terms do.
; unsat: inputs that look the same to the server agree on all that it must know.
(set-logic QF_UF)"""
_SUMS = """\
; Take any two inputs and any commutative sum. d_B+C_F is the XOR of the two inputs' sums of
; function F over batches B and C, and d_B+C_F_P is that of its piece at part P. With n such
; differences of any length, some linear map to log2(n + 2) bits sends none to zero that was not.
; All that is assumed of the sum: the same addends, with no batch twice, give the same sum.
; unsat: inputs that look the same to the server agree on all that it must know.
(set-logic QF_BV)"""


class Query(NamedTuple):
    """A script that is unsat if a server can do its duty."""

    server: str
    duty: Literal["receiver", "sender"]
    script: str


def size(index: Index, most: int) -> int:
    """About how many terms the queries hold. Counting stops once that is surely above `most`."""
    plan = index.plan
    if len(plan.messages) > most:
        return len(plan.messages)
    needed = len(plan.batches) * sum(len(server.reduces) for server in plan.servers)
    needed -= sum(len(plan.mapped[s.name]) * len(s.reduces) for s in plan.servers)
    return needed + sum(len(m.terms) * (len(m.receivers) + 1) for m in plan.messages)


def queries(index: Index, adds: Mapping[str, Sequence[Add]]) -> Iterator[Query]:
    """A query for each server that reduces, and one for each that sends.

    `adds` are the sums that each server can form. A query cannot list every way to form a sum.
    """
    sent = defaultdict(list)
    for number, message in enumerate(index.plan.messages):
        sent[message.sender].append(number)
    writer = _ViewWriter(index)
    for server in index.plan.servers:
        own = adds.get(server.name, ())
        if server.reduces:
            yield Query(server.name, "receiver", writer.receiving(server, own))
        if server.name in sent:
            yield Query(server.name, "sender", writer.sending(server, own, sent[server.name]))


class _TermNames(dict[Term, str]):
    def __missing__(self, term: Term) -> str:
        batches = "+".join(map(str, term.batches)) if term.plus else term.batch
        piece = f"_{term.part}" if term.parts > 1 else ""
        name = self[term] = f"d_{batches}_{term.function}{piece}"
        return name


class _ViewWriter:
    """Servers share terms and messages, so each is written once."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._plan = index.plan
        self._name = _TermNames().__getitem__
        self._message = cache(self._write_message)

    def receiving(self, server: Server, adds: Sequence[Add]) -> str:
        inbox = self._index.inboxes[server.name]
        wanted = list(self._pieces(self._index.needs(server)))
        heard = "".join([f"\n  {self._message(number)} ; message {number}" for number in inbox])
        facts = f"; What it receives is the same.\n(assert (not (or false false{heard}\n)))"
        terms = chain(self._terms(inbox), wanted)
        return self._script(server, adds, terms, facts, self._any(wanted))

    def sending(self, server: Server, adds: Sequence[Add], sent: Sequence[int]) -> str:
        if not self._plan.forwarding:
            terms = dict.fromkeys(self._terms(sent))
            return self._script(server, adds, terms, "; It may not forward.", self._any(terms))
        inbox = self._index.inboxes[server.name]
        lines = ["; same_N: all that it receives, up to message N, is the same."]
        goals = []
        same = "true"
        for n, received in in_order(sent, inbox):
            if received:
                lines.append(f"(declare-const same_{n} Bool)")
                lines.append(f"(assert (=> same_{n} (and {same} (not {self._message(n)}))))")
                same = f"same_{n}"
            else:
                goals.append(f"(and {same} {self._message(n)})")
        seen = self._terms([*inbox, *sent])
        return self._script(server, adds, seen, "\n".join(lines), _apply("or", goals))

    def _script(
        self, server: Server, adds: Sequence[Add], seen: Iterable[Term], facts: str, goal: str
    ) -> str:
        added = []
        for add in adds:
            added += [term.value for term in (add.target, *add.addends)]
        terms = dict.fromkeys(chain(seen, self._pieces(added)))
        lines = [_BITS]
        sort = "Bool"
        if self._plan.sums:
            bits = (len(terms) + 1).bit_length()
            sort = f"(_ BitVec {bits})"
            lines = [_SUMS, f"(define-fun zero () {sort} (_ bv0 {bits}))"]
        lines += [f"(declare-const {name} {sort})" for name in map(self._name, terms)]
        mapped = set(self._plan.mapped[server.name])
        own = [t for t in terms if t.batch in mapped and mapped.issuperset(t.plus)]
        lines += "; What it maps is the same.", f"(assert (not {self._any(own)}))"
        for add in adds:
            total = self._any(self._index.pieces(add.target.value))
            addends = self._any(self._pieces(term.value for term in add.addends))
            lines.append(f"(assert (=> {total} {addends}))")
        lines += facts, "; Yet something that it must know differs.", f"(assert {goal})\n"
        return "\n".join(lines)

    def _terms(self, messages: Iterable[int]) -> Iterator[Term]:
        return chain.from_iterable([self._plan.messages[number].terms for number in messages])

    def _pieces(self, values: Iterable[Value]) -> Iterator[Term]:
        return chain.from_iterable(map(self._index.pieces, values))

    def _any(self, terms: Iterable[Term]) -> str:
        """That one of these terms differs."""
        names = list(map(self._name, terms))
        return _apply("or", [f"(distinct zero {x})" for x in names] if self._plan.sums else names)

    def _write_message(self, number: int) -> str:
        """That this message differs."""
        names = list(map(self._name, self._plan.messages[number].terms))
        if self._plan.sums:
            return f"(distinct zero {_apply('bvxor', names)})"
        return _apply("xor", names)


def _apply(operator: str, operands: Sequence[str]) -> str:
    """SMT-LIB's `or` and `xor` take two operands or more."""
    if len(operands) > 1:
        return f"({operator} {' '.join(operands)})"
    return operands[0] if operands else "false"
