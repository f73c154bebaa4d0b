"""The rules that one server applied, as instructions that it can run."""

import random
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple, TypeVar, cast

from msgspec import Struct

from design.plan import Plan, Server, Term, Value
from verify.kernel.evidence import Add, Send, Step
from verify.kernel.shapes import ShapeCertificate, XorShape

T = TypeVar("T", bound=Hashable)
Instruction = Step | Add | Send
_TAGS = random.Random(0)


def odd(items: Iterable[T]) -> list[T]:
    """The items that survive an XOR of them all, in order."""
    left: dict[T, None] = {}
    for item in items:
        if item in left:
            del left[item]
        else:
            left[item] = None
    return list(left)


class Cancelling(Struct, gc=False):
    """The server had all the terms of a message but this one."""

    target: Term
    message: int


class SettledShape(NamedTuple):
    """A shape with its decoders, and what it stands for in the plan.

    Its rows are `messages`, then one for each of `sends` messages to form, then terms at hand.
    """

    shape: XorShape
    certificate: ShapeCertificate
    #: The term, or the number of the message to form, that each variable stands for.
    meanings: Sequence[Term | int]
    messages: Sequence[int]
    sends: int

    def term(self, variable: int) -> Term:
        return cast("Term", self.meanings[variable])

    def instructions(self, variables: Iterable[int]) -> Iterator[Step | Send]:
        """These variables' decoders, each written out as one XOR."""
        lines = [{row} for row in range(len(self.shape.rows))]
        for operands in self.certificate.program:
            lines.append(set())
            for operand in operands:
                lines[-1] ^= lines[operand]
        for variable in variables:
            messages, known = self._operands(sorted(lines[self.certificate.decoders[variable]]))
            target = self.meanings[variable]
            if isinstance(target, int):
                yield Send(target, tuple(sorted(messages)), tuple(odd(known)))
            else:
                yield Step(target, tuple(sorted(messages)), tuple(odd(known)))

    def uses(self, variables: Iterable[int]) -> tuple[list[int], list[Term]]:
        """The messages and terms in those instructions, which can be too long to write out.

        Each decoder sends a random tag back through the program. The tags that reach a row an odd
        number of times are those of its users, and they cancel by chance once in 2^128.
        """
        first = len(self.shape.rows)
        program = self.certificate.program
        tags = [0] * (first + len(program))
        for variable in variables:
            tags[self.certificate.decoders[variable]] = _TAGS.getrandbits(128)
        for line in reversed(range(first, len(tags))):
            for operand in program[line - first]:
                tags[operand] ^= tags[line]
        return self._operands([row for row in range(first) if tags[row]])

    def _operands(self, rows: Sequence[int]) -> tuple[list[int], list[Term]]:
        heard = len(self.messages)
        known = [self.term(self.shape.rows[r][0]) for r in rows if r >= heard + self.sends]
        return [self.messages[row] for row in rows if row < heard], known


Applied = Cancelling | Add | SettledShape


class _Useful(NamedTuple):
    #: From the last. A solution has beside it those of its variables that are used.
    entries: list[tuple[Applied, list[int]]]
    messages: set[int]


class Derivation:
    """One server's one-shot terms, and then the `log` of every other rule applied, in order."""

    def __init__(
        self, plan: Plan, server: Server, one_shot: dict[Term, int], totals: Iterable[Value]
    ) -> None:
        self.log: list[Applied] = []
        self._plan = plan
        self._one_shot = one_shot
        self._reduces = frozenset(server.reduces)
        self._totals = tuple(totals)

    def program(self) -> list[Instruction]:
        """The instructions that lead to what the server reduces and forwards."""
        program: list[Instruction] = [self._step(term, n) for term, n in self._one_shot.items()]
        for entry, variables in reversed(self._useful().entries):
            if isinstance(entry, SettledShape):
                program += entry.instructions(variables)
            elif isinstance(entry, Cancelling):
                program.append(self._step(entry.target, entry.message))
            else:
                program.append(entry)
        return program

    def _step(self, target: Term, number: int) -> Step:
        terms = self._plan.messages[number].terms
        return Step(target, (number,), tuple([term for term in terms if term is not target]))

    def steps(self) -> list[Step]:
        """A step for each piece that the server reduces, from messages and mapped terms alone."""
        steps: dict[Term, Step] = {}
        for step in self.program():
            if isinstance(step, Step):
                inner = [steps[term] for term in step.known if term in steps]
                messages = odd(chain(step.messages, *(other.messages for other in inner)))
                mapped = (term for term in step.known if term not in steps)
                known = odd(chain(mapped, *(other.known for other in inner)))
                steps[step.target] = Step(step.target, tuple(sorted(messages)), tuple(known))
        return [step for term, step in steps.items() if term.function in self._reduces]

    def used(self) -> set[int]:
        """The messages that the program reads."""
        steps = [entry for entry in self.log if isinstance(entry, Cancelling)]
        only_cancels = len(steps) == len(self.log) and not self._plan.sums
        if only_cancels and all(step.target.function in self._reduces for step in steps):
            return {*self._one_shot.values(), *(step.message for step in steps)}
        return self._useful().messages.union(self._one_shot.values())

    def _useful(self) -> _Useful:
        """From the end of the log back: the entries whose results are used, and their messages."""
        kept: list[tuple[Applied, list[int]]] = []
        read: set[int] = set()
        needed: set[Hashable] = set(self._totals)
        for entry in reversed(self.log):
            variables: list[int] = []
            if isinstance(entry, SettledShape):
                decoded = entry.certificate.decoders
                variables = [v for v in decoded if self._is_needed(entry.meanings[v], needed)]
                if not variables:
                    continue
                messages, terms = entry.uses(variables)
            elif not self._is_needed(entry.target, needed):
                continue
            elif isinstance(entry, Cancelling):
                messages = [entry.message]
                terms = list(self._step(entry.target, entry.message).known)
            else:
                messages = []
                terms = list(entry.addends)
            kept.append((entry, variables))
            read.update(messages)
            if self._plan.sums:
                needed.update(term.value for term in terms)
            else:
                needed.update(terms)
        return _Useful(kept, read)

    def _is_needed(self, result: Term | int, needed: set[Hashable]) -> bool:
        if isinstance(result, int):
            return True
        if self._plan.sums:  # A piece may come from its whole, or a whole from its pieces.
            return result.value in needed
        return result.function in self._reduces or result in needed
