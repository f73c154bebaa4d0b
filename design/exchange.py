"""The exchange within a group, which schemes and recovery plans share."""

from collections.abc import Iterator, Sequence

from design.plan import Message, Term


def exchange(members: Sequence[str], wanted: Sequence[Term]) -> Iterator[Message]:
    """Serve g members that each want one term and hold all the others, with no outside sender.

    Each term is cut in g − 1 parts, one for each of its holders to send:

        A wants x     A sends      y₀ ⊕ z₀
        B wants y     B sends x₀      ⊕ z₁
        C wants z     C sends x₁ ⊕ y₁
    """
    cut = len(members) - 1
    for i, sender in enumerate(members):
        # Among a term's holders, the sender comes one place earlier if the wanter is before it.
        terms = [part_of(term, i - 1, cut) for term in wanted[:i]]
        terms += [part_of(term, i, cut) for term in wanted[i + 1 :]]
        yield Message(sender, (*members[:i], *members[i + 1 :]), tuple(terms))


def part_of(term: Term, part: int, parts: int) -> Term:
    """One of the equal parts of a term, which may itself be a piece."""
    first = term.part * parts + part * term.span
    return Term(term.batch, term.function, first, term.parts * parts, term.span, term.plus)
