"""State a plan as SMT-LIB queries for any solver: no components, no shapes, no decoders."""

import hashlib
import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from design.errors import InputError
from design.plan import Plan, Term
from design.storage import replacing
from verify.kernel.reduction import Reduction, View
from verify.kernel.theorem import LEMMAS

_OUR_NAME = re.compile(r"(receiver|sender|theorem)-\d+-[\w-]*\.smt2")
_PREAMBLE = """\
; Take any two inputs. d_B_F says that they differ in a given bit of function F's value on batch B,
; and d_B_F_P says so of its part P. A message differs exactly when an odd number of its terms do.
; unsat: inputs that look the same to the server agree on all that it must know.
(set-logic QF_UF)"""


def plan_queries(plan: Plan) -> Iterator[tuple[str, str]]:
    """A file name and a query for each server that reduces, and for each that sends."""
    reduction = Reduction(plan)
    sent: dict[str, list[Term]] = defaultdict(list)
    for message in plan.messages:
        sent[message.sender] += message.terms
    for place, view in enumerate(reduction.views.values()):
        # A name is the user's text: keep it from ending a comment or leaving the folder.
        label = f"{place}-{re.sub(r'[^A-Za-z0-9_-]', '_', view.name)[:40]}"
        who = f"; Does server {json.dumps(view.name)}"
        if view.reduces:
            needed = list(reduction.needed(view, reduction.heard(view)))
            query = _query(plan, view, view.inbox, needed)
            yield f"receiver-{label}", f"{who} decode every value that it needs?\n{query}"
        if view.name in sent:
            query = _query(plan, view, [], sent[view.name])
            yield f"sender-{label}", f"{who} map every term that it sends?\n{query}"


def theorem_queries() -> Iterator[tuple[str, str]]:
    """A file name and a query for each lemma of the theorem."""
    return ((f"theorem-{n}-{lemma.name}", lemma.script()) for n, lemma in enumerate(LEMMAS))


def _query(plan: Plan, view: View, inbox: Sequence[int], wanted: Sequence[Term]) -> str:
    heard = (term for number in inbox for term in plan.messages[number].terms)
    names = {term: _name(term) for term in dict.fromkeys([*heard, *wanted])}
    lines = [_PREAMBLE, *(f"(declare-const {name} Bool)" for name in names.values())]
    lines.append("; What it maps is the same.")
    lines += (f"(assert (not {name}))" for t, name in names.items() if t.batch in view.mapped)
    lines.append("; What it receives is the same.")
    for number in inbox:
        message = _apply("xor", [names[term] for term in plan.messages[number].terms])
        lines.append(f"(assert (not {message})) ; message {number}")
    lines.append("; Yet something that it must know differs.")
    return "\n".join([*lines, f"(assert {_apply('or', [names[term] for term in wanted])})\n"])


def _name(term: Term) -> str:
    return f"d_{term.batch}_{term.function}" + (f"_{term.part}" if term.parts > 1 else "")


def _apply(operator: str, operands: Sequence[str]) -> str:
    """SMT-LIB's `or` and `xor` take two operands or more."""
    if len(operands) > 1:
        return f"({operator} {' '.join(operands)})"
    return operands[0] if operands else "false"


def write_queries(queries: Iterable[tuple[str, str]], folder: Path) -> None:
    """Replace the queries that an earlier run left in the folder. No other file is touched."""
    try:
        _write(queries, folder)
    except OSError as error:
        raise InputError(f"cannot write in {folder}: {error.strerror}") from None


def _write(queries: Iterable[tuple[str, str]], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    present = sorted(folder.glob("*.smt2"))
    earlier = [path for path in present if _OUR_NAME.fullmatch(path.name)]
    for path in earlier:
        seal, _, body = path.read_bytes().partition(b"\n")
        if seal != _seal(body):
            raise InputError(
                f"{path} was edited, or not written by --smtlib: move it, or name another folder"
            )
    for path in earlier:
        path.unlink()
    for name, query in queries:
        body = f"{query}(check-sat)\n".encode()
        with replacing(folder / f"{name}.smt2") as file:
            file.writelines((_seal(body), b"\n", body))
    if others := sorted(set(present) - set(earlier)):
        logging.getLogger("coded_shuffle").warning(
            "%s also has %d *.smt2 files that are no part of this proof, such as %s",
            *(folder, len(others), others[0].name),
        )


def _seal(body: bytes) -> bytes:
    """A first line by which a later run knows that a file is ours and unchanged."""
    return f"; coded-shuffle sha256 {hashlib.sha256(body).hexdigest()}".encode()
