"""Prove the asymmetric scheme correct for every size, from its rule in `asymmetric.smt2`."""

from pathlib import Path
from typing import NamedTuple

from verify.kernel.evidence import Verdict
from verify.kernel.solver import Solver, Undecided

RULE = Path(__file__).with_name("asymmetric.smt2").read_text(encoding="utf-8")

_SORTS = """\
(set-logic ALL)
(declare-sort Fast 0)
(declare-sort Slow 0)
(declare-sort Slot 0)
(define-sort Group () (Array Fast Bool))
(declare-fun size (Group) Int)
(declare-const r* Int)
"""

_SETTING = """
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
"""


class Lemma(NamedTuple):
    """A statement in words, and as `given` implies `claim` in SMT-LIB."""

    name: str
    statement: str
    given: str
    claim: str

    def assumptions(self, rule: str = RULE) -> str:
        """All that the claim may rest on."""
        return f"{_SORTS}\n{rule}{_SETTING}(assert {self.given})"

    def script(self) -> str:
        """A standalone query that is unsat exactly when the lemma holds."""
        return f"; {self.statement}\n{self.assumptions()}\n(assert (not {self.claim}))\n"


LEMMAS = (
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
)


def prove_lemma(lemma: Lemma, solver: Solver, rule: str = RULE) -> Verdict:
    """Have z3 check that the assumptions can be met, and that the claim follows from them."""
    try:
        return "proved" if solver.entails(lemma.assumptions(rule), lemma.claim) else "refuted"
    except Undecided:
        return "unknown"
