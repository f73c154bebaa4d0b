"""Each server's whole view as an SMT-LIB query: no components, no shapes and no XOR decoders."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import chain
from typing import Literal, NamedTuple

from design.plan import Server, Term, Value
from verify.kernel.evidence import Add
from verify.kernel.index import Index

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
    name = cache(_name)
    for server in index.plan.servers:
        if server.reduces:
            view = _View(index, server, adds.get(server.name, ()), name)
            yield Query(server.name, "receiver", view.receiving())
        if server.name in sent:
            view = _View(index, server, adds.get(server.name, ()), name)
            yield Query(server.name, "sender", view.sending(sent[server.name]))


class _View:
    """Writes one query."""

    def __init__(
        self, index: Index, server: Server, adds: Sequence[Add], name: Callable[[Term], str]
    ) -> None:
        self._index, self._plan, self._server = index, index.plan, server
        self._adds, self._name = adds, name
        self._inbox = index.inboxes[server.name]

    def receiving(self) -> str:
        wanted = list(self._pieces(self._index.needs(self._server)))
        lines = ["; What it receives is the same."]
        lines += (f"(assert (not {self._message(n)})) ; message {n}" for n in self._inbox)
        return self._script(self._inbox, wanted, lines, [self._differs([t]) for t in wanted])

    def sending(self, sent: Sequence[int]) -> str:
        if not self._plan.forwarding:
            terms = list(dict.fromkeys(self._terms(sent)))
            return self._script([], terms, [], [self._differs([t]) for t in terms])
        lines = ["; same_N: all that it receives, up to message N, is the same."]
        goals, same = [], "true"
        for n, received in sorted([(n, False) for n in sent] + [(n, True) for n in self._inbox]):
            if received:
                lines.append(f"(declare-const same_{n} Bool)")
                lines.append(f"(assert (=> same_{n} (and {same} (not {self._message(n)}))))")
                same = f"same_{n}"
            else:
                goals.append(f"(and {same} {self._message(n)})")
        return self._script([*self._inbox, *sent], [], lines, goals)

    def _script(
        self, messages: Sequence[int], more: Sequence[Term], lines: list[str], goals: Sequence[str]
    ) -> str:
        added = (term.value for add in self._adds for term in (add.target, *add.addends))
        terms = dict.fromkeys(chain(self._terms(messages), more, self._pieces(added)))
        head, sort = [_BITS], "Bool"
        if self._plan.sums:
            bits = (len(terms) + 1).bit_length()
            sort = f"(_ BitVec {bits})"
            head = [_SUMS, f"(define-fun zero () {sort} (_ bv0 {bits}))"]
        head += [f"(declare-const {self._name(term)} {sort})" for term in terms]
        head.append("; What it maps is the same.")
        mapped = set(self._plan.mapped[self._server.name])
        own = (t for t in terms if t.batch in mapped and mapped.issuperset(t.plus))
        head += [f"(assert (not {self._differs([term])}))" for term in own]
        for add in self._adds:
            addends = [term.value for term in add.addends]
            head.append(f"(assert (=> {self._any([add.target.value])} {self._any(addends)}))")
        goal = f"(assert {_apply('or', goals)})\n"
        return "\n".join([*head, *lines, "; Yet something that it must know differs.", goal])

    def _terms(self, messages: Iterable[int]) -> Iterator[Term]:
        return chain.from_iterable(self._plan.messages[number].terms for number in messages)

    def _pieces(self, values: Iterable[Value]) -> Iterator[Term]:
        return chain.from_iterable(map(self._index.pieces, values))

    def _any(self, values: Iterable[Value]) -> str:
        return _apply("or", [self._differs([piece]) for piece in self._pieces(values)])

    def _message(self, number: int) -> str:
        return self._differs(self._plan.messages[number].terms)

    def _differs(self, terms: Sequence[Term]) -> str:
        names = list(map(self._name, terms))
        if self._plan.sums:
            return f"(distinct zero {_apply('bvxor', names)})"
        return _apply("xor", names)


def _name(term: Term) -> str:
    batches = "+".join(map(str, term.batches)) if term.plus else term.batch
    return f"d_{batches}_{term.function}" + (f"_{term.part}" if term.parts > 1 else "")


def _apply(operator: str, operands: Sequence[str]) -> str:
    """SMT-LIB's `or` and `xor` take two operands or more."""
    if len(operands) > 1:
        return f"({operator} {' '.join(operands)})"
    return operands[0] if operands else "false"
