"""The parts that are not trusted are broken on purpose, and the verdict must not follow them."""

from itertools import combinations

import pytest
from msgspec.structs import replace

import design
from design import Server, Term
from tests.verify import plans
from verify import Failure, prove
from verify.kernel.evidence import Witness
from verify.kernel.knowledge import Knowledge
from verify.kernel.prover import Prover
from verify.kernel.shapes import ShapeCertificate, XorShape, decodes
from verify.kernel.solver import Solver, Undecided
from verify.search import decoding
from verify.search.decoding import eliminate

# One message, x0 ^ x1 ^ x2, to a server that has mapped x1 and x2.
DIRECT = XorShape(3, ((0, 1, 2), (1,), (2,)), (0,))
RELAYED = replace(design.load(plans.FORWARDING), forwarding=True)
TOO_LATE = replace(RELAYED, messages=RELAYED.messages[::-1])
MIXED = plans.one_receiver(2, [(0, 1)])
OVERLAP = plans.summed(3, [[(0, 1)], [(1, 2)]])
SENT = plans.one_receiver(2, [(0,)])
BYSTANDER = replace(SENT, servers=(*SENT.servers, Server("x", "slow")))
X = Term(0, 0)


def test_z3_accepts_the_right_decoder_and_no_other():
    every = [rows for size in (1, 2, 3) for rows in combinations(range(3), size)]
    accepted = [r for r in every if decodes(DIRECT, ShapeCertificate([r], {0: 3}), Solver(None))]
    assert accepted == [(0, 1, 2)]


def test_contradictory_assumptions_prove_nothing():
    with pytest.raises(Undecided, match="vacuous"):
        Solver(None).entails("(declare-const p Bool)(assert (and p (not p)))", "p")


def test_z3_is_stopped_at_the_deadline():
    pigeons = " ".join(f"p{i}" for i in range(33))
    script = "".join(f"(declare-const {p} (_ BitVec 6))" for p in pigeons.split())
    script += "".join(f"(assert (bvult {p} #b100000))" for p in pigeons.split())
    with pytest.raises(Undecided, match="time limit"):
        Solver(0.2).satisfiable(f"{script}(assert (distinct {pigeons}))")


@pytest.mark.parametrize(
    ("lie", "caught"),
    [
        (ShapeCertificate([], {0: 0, 1: 0}), "z3 rejected"),
        (ShapeCertificate([], {}, [[0], [1]]), "replay"),
    ],
    ids=["false decoder", "false witness"],
)
def test_a_lying_elimination_gives_unknown(monkeypatch, lie, caught):
    monkeypatch.setattr(decoding, "eliminate", lambda shape, solver: lie)
    proof = prove(MIXED)
    assert proof.verdict == "unknown"
    assert caught in proof.undecided


def count_twice(known):
    for number in (0, 1):
        known.cancel(number, OVERLAP.messages[number].terms[0])
    known.add((0, (0, 1, 2)), [(0, (0, 1)), (0, (1, 2))])


@pytest.mark.parametrize(
    ("plan", "cheat", "caught"),
    [
        (MIXED, lambda known: None, "stopped early"),
        (MIXED, lambda known: known.cancel(0, X), "without its other terms"),
        (RELAYED, lambda known: known.cancel(1, X), "not addressed to it"),
        (TOO_LATE, lambda known: known.solve([1], [0], bool, eliminate), "from a later one"),
        (OVERLAP, count_twice, "each batch once"),
        (OVERLAP, lambda known: known.add((0, (0, 1)), [(0, (0,)), (0, (1,))]), "addend"),
    ],
)
def test_the_kernel_refuses_what_does_not_follow(plan, cheat, caught):
    def search(known):
        cheat(known)
        return []

    proof = Prover(search, None, False).judge(plan)
    assert proof.verdict == "unknown"
    assert caught in proof.undecided


@pytest.mark.parametrize(
    ("plan", "failure"),
    [
        (RELAYED, Failure("b", 0, 0, "has just received it", Witness((X,), before=1), 1)),
        (RELAYED, Failure("b", 0, 0, "may forward it", None, 1)),
        (RELAYED, Failure("b", 0, 0, "is not the sender", Witness((X,), before=0), 0)),
        (RELAYED, Failure("c", 0, 0, "gets it later", Witness((X,), before=1))),
        (RELAYED, Failure("a", 0, 0, "maps it", Witness((X,), before=0), 0)),
        (RELAYED, Failure("c", 0, 0, "in another cut", Witness((Term(0, 0, 1, 3),)))),
        (RELAYED, Failure("b", 0, 0, "in no message", Witness((X,), before=-1), -1)),
        (SENT, Failure("s", 0, 0, "has mapped it", None, 0)),
        (SENT, Failure("r", 0, 0, "does not send it", None, 0)),
        (BYSTANDER, Failure("x", 0, 0, "does not reduce it", Witness((X,)))),
        (RELAYED, Failure("c", 0, 0, "nothing differs", Witness(()))),
        (RELAYED, Failure("c", -1, 0, "in no batch", Witness((Term(-1, 0),)))),
        (RELAYED, Failure("c", 0, 0, "past the end", Witness((Term(0, 0, 1, 1),)))),
        (
            plans.summed(2, [[(0, 1)]]),
            Failure("r", 0, 0, "same total", Witness((X, Term(1, 0)), (X,), "addition")),
        ),
    ],
    ids=lambda given: getattr(given, "reason", ""),
)
def test_a_false_failure_is_not_reported(plan, failure):
    proof = Prover(lambda known: [failure], None, False).judge(plan)
    assert (proof.verdict, proof.failures) == ("unknown", ())
    assert "replay" in proof.undecided


def forge_direct_terms(known):
    known.one_shot.update({Term(batch, 0): 0 for batch in range(2)})


def forge_the_placement(known):
    known.plan.mapped[known.server.name] = (0, 1)


def forge_the_index(known):
    forge_direct_terms(known)
    for numbers in known.index.unmapped.values():
        numbers.clear()


def forge_the_solver(known):
    known.solver.entails = lambda *_: True
    known.solve([0], [], bool, lambda *_: ShapeCertificate([], {0: 0, 1: 0}))


def forge_a_settled_decoder(known):
    known.solve([0], [], bool, eliminate).certificate.decoders.update({0: 0, 1: 0})
    known.solve([0], [], bool, eliminate)


def forge_a_query(known):
    known.solve(
        [0], [], bool, lambda *_: ShapeCertificate([], {0: "0 l0) (= x0", 1: "0 l0) (= x1"})
    )


def forge_the_answers(known):
    known.can_reduce = known.can_send = lambda: True
    known.has = bool


@pytest.mark.parametrize(
    "forge",
    [
        forge_direct_terms,
        forge_the_placement,
        forge_the_index,
        forge_the_solver,
        forge_a_settled_decoder,
        forge_a_query,
        forge_the_answers,
    ],
)
def test_nothing_that_the_search_writes_proves_a_wrong_plan(forge):
    def search(known):
        forge(known)
        return []

    plan = plans.one_receiver(2, [(0, 1)])
    assert Prover(search, None, False).judge(plan).verdict == "unknown"
    assert plan.mapped["r"] == ()


def test_a_plans_cached_tables_do_not_reach_the_kernel():
    plan = plans.one_receiver(2, [])
    plan.mapped["r"] = (0, 1)
    assert prove(plan, whole=False).verdict == "refuted"


def test_whole_views_catch_a_fault_in_the_kernel(monkeypatch):
    monkeypatch.setattr(Knowledge, "can_reduce", lambda known: True)
    proof = prove(MIXED)
    assert proof.verdict == "unknown"
    assert "z3 disagrees on the whole view of r" in proof.undecided
