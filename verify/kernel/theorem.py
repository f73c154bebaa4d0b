"""Prove schemes correct for every size at once, from the rules in `rules/`.

Each lemma is about arbitrary constants. It may assume a general fact, such as that the array is
valid, only of those constants, so no query has a quantifier.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from verify.kernel.evidence import Verdict
from verify.kernel.solver import Solver, Undecided


class Lemma(NamedTuple):
    """A statement in words, and as `given` implies `claim` in SMT-LIB."""

    name: str
    statement: str
    given: str
    claim: str


class Theorem(NamedTuple):
    """A scheme's `rule` over the symbols `declared`, and what follows under `assumptions`."""

    name: str
    title: str
    declared: str
    rule: str
    assumptions: str
    lemmas: tuple[Lemma, ...]

    def prove(self, lemma: Lemma, solver: Solver) -> Verdict:
        """Have z3 check that the assumptions can be met, and that the claim follows from them."""
        try:
            return "proved" if solver.entails(self._assumptions(lemma), lemma.claim) else "refuted"
        except Undecided:
            return "unknown"

    def script(self, lemma: Lemma) -> str:
        """A standalone query that is unsat exactly when the lemma holds."""
        return f"; {lemma.statement}\n{self._assumptions(lemma)}\n(assert (not {lemma.claim}))\n"

    def _assumptions(self, lemma: Lemma) -> str:
        return (
            f"(set-logic ALL)\n{self.declared}\n{self.rule}{self.assumptions}(assert {lemma.given})"
        )


def _rule(*names: str) -> str:
    folder = Path(__file__).with_name("rules")
    return "\n".join((folder / f"{name}.smt2").read_text(encoding="utf-8") for name in names)


ASYMMETRIC = Theorem(
    "asymmetric",
    "The asymmetric scheme: a fast servers of h functions each, b slow, any r*.",
    """\
(declare-sort Fast 0)
(declare-sort Slow 0)
(declare-sort Slot 0)
(define-sort Group () (Array Fast Bool))
(declare-fun size (Group) Int)
(declare-const r* Int)
""",
    _rule("asymmetric"),
    """
; The claim is about any value v, message m and fast servers k and l.
(declare-const v Value)
(declare-const m Message)
(declare-const k Fast)
(declare-const l Fast)
(define-fun needed ((u Value)) Bool
  (and (has-batch (source u)) (not (fast-maps (reducer u) (source u)))))
(define-fun carrier ((u Value)) Message
  (message (helper (source u)) (store (holders (source u)) (reducer u) true) (slot u)))

; All that is assumed of `size`, and true of every finite set: one more member, one more in size.
(define-fun counts ((g Group) (x Fast)) Bool
  (= (size (store g x true)) (+ (size (store g x false)) 1)))
(assert (counts (holders (source v)) (reducer v)))
(assert (counts (receivers m) k))
(assert (>= r* 0))
""",
    (
        Lemma(
            "delivered",
            "Each needed value is a term of a message that its reducer receives.",
            "(and (needed v) (= m (carrier v)) (= k (reducer v)))",
            "(and (has-message m) (receives k m) (= (term m k) v))",
        ),
        Lemma(
            "once",
            "It is in no other message, and in that message only once.",
            "(and (needed v) (has-message m) (receives k m) (= (term m k) v))",
            "(and (= m (carrier v)) (= k (reducer v)))",
        ),
        Lemma(
            "sendable",
            "The sender of a message has mapped every term.",
            "(and (has-message m) (receives k m))",
            "(and (has-batch (source (term m k))) (slow-maps (sender m) (source (term m k))))",
        ),
        Lemma(
            "decodable",
            "Each receiver has mapped every term but its own.",
            "(and (has-message m) (receives k m) (receives l m) (distinct k l))",
            "(fast-maps l (source (term m k)))",
        ),
        Lemma(
            "useful",
            "Each receiver needs its own term, so nothing is wasted.",
            "(and (has-message m) (receives k m))",
            "(and (needed (term m k)) (= (reducer (term m k)) k))",
        ),
    ),
)

_ARRAY = """\
(declare-sort Row 0)
(declare-sort Column 0)
(declare-sort Label 0)
(declare-datatype Cell ((cell (row Row) (column Column))))
(declare-fun star (Cell) Bool)
(declare-fun label (Cell) Label)
"""

OUTSIDE = Theorem(
    "outside",
    "Any valid array of any size, with any number of slow servers that send.",
    _ARRAY + "(declare-sort Slow 0)\n(declare-sort Slot 0)\n",
    _rule("array", "outside"),
    """
; The claim is about any value v, message m and cells c and d.
(declare-const v Value)
(declare-const m Message)
(declare-const c Cell)
(declare-const d Cell)
(assert (valid c d))
(define-fun needed ((u Value)) Bool (not (maps (reducer u) (source u))))
(define-fun place ((u Value)) Cell (cell (source u) (reducer u)))
(define-fun carrier ((u Value)) Message (message (helper u) (label (place u)) (slot u)))
""",
    (
        Lemma(
            "outside-delivered",
            "Each needed value is a term of a message that its reducer receives.",
            "(and (needed v) (= m (carrier v)) (= c (place v)))",
            "(and (carries m c) (= (term m c) v) (= (column c) (reducer v)))",
        ),
        Lemma(
            "outside-once",
            "It is in no other message, and in that message only once.",
            "(and (carries m c) (= (term m c) v))",
            "(and (needed v) (= m (carrier v)) (= c (place v)))",
        ),
        Lemma(
            "outside-sendable",
            "The sender of a message has mapped every term.",
            "(carries m c)",
            "(slow-maps (sender m) (term m c))",
        ),
        Lemma(
            "outside-decodable",
            "Each receiver has mapped every term but its own.",
            "(and (carries m c) (carries m d) (distinct c d))",
            "(maps (column d) (source (term m c)))",
        ),
    ),
)

PEERS = Theorem(
    "peers",
    "Any valid array of any size with a star in each row, whose columns send to each other.",
    _ARRAY
    + """\
(declare-fun count (Label) Int)
(declare-fun rank (Cell) Int)
(declare-fun nth (Label Int) Cell)
(declare-fun holder (Row) Column)
""",
    _rule("array", "peers"),
    """
; The claim is about any cells c and d, the message of any cell t, and any part p.
(declare-const c Cell)
(declare-const d Cell)
(declare-const t Cell)
(declare-const p Int)
(assert (and (valid c d) (valid c t) (maps (holder (row t)) (row t))))
(define-fun turn () Int (ite (or (alone c) (< p (rank c))) p (+ p 1)))
(define-fun carrier () Cell (nth (label c) turn))

; `rank` and `nth` number a label's cells from 0, one to one.
(define-fun ranked ((x Cell)) Bool
  (or (star x) (and (<= 0 (rank x)) (< (rank x) (count (label x))) (= (nth (label x) (rank x)) x))))
(define-fun listed ((s Label) (i Int)) Bool
  (=> (and (<= 0 i) (< i (count s))) (and (labelled (nth s i) s) (= (rank (nth s i)) i))))
(assert (and (ranked c) (ranked t) (listed (label c) turn)))
""",
    (
        Lemma(
            "peers-delivered",
            "Each part of a needed value is in a message to its reducer.",
            "(and (not (star c)) (<= 0 p) (< p (parts c)) (= t carrier))",
            "(and (carries t c) (= (part t c) p))",
        ),
        Lemma(
            "peers-once",
            "Each term is such a part, and is in no other message.",
            "(and (carries t c) (= (part t c) p))",
            "(and (<= 0 p) (< p (parts c)) (= t carrier))",
        ),
        Lemma(
            "peers-sendable",
            "The sender of a message has mapped every term.",
            "(carries t c)",
            "(maps (sender t) (row c))",
        ),
        Lemma(
            "peers-decodable",
            "Each receiver has mapped every term but its own.",
            "(and (carries t c) (carries t d) (distinct c d))",
            "(maps (column d) (row c))",
        ),
    ),
)

THEOREMS = (ASYMMETRIC, OUTSIDE, PEERS)


def every_lemma() -> Iterator[tuple[Theorem, Lemma]]:
    for theorem in THEOREMS:
        for lemma in theorem.lemmas:
            yield theorem, lemma
