"""The parts that are not trusted are broken on purpose, and the verdict must not follow them."""

from itertools import combinations

import pytest

from tests.verify import plans
from verify import prove
from verify.kernel import certificate
from verify.kernel.elimination import Elimination
from verify.kernel.reduction import Shape
from verify.kernel.solver import Solver, Undecided

# One message, x0 ^ x1 ^ x2, to a server that has mapped x1 and x2.
DIRECT = Shape(3, ((0, 1, 2), (1,), (2,)), (0,))


def test_z3_accepts_the_right_decoder_and_no_other():
    solver, accepted = Solver(None), []
    for rows in (rows for size in (1, 2, 3) for rows in combinations(range(3), size)):
        try:
            certificate.check_decoders(DIRECT, [rows], {0: 3}, solver)
            accepted.append(rows)
        except Undecided:
            continue
    assert accepted == [(0, 1, 2)]


def test_contradictory_assumptions_prove_nothing():
    with pytest.raises(Undecided, match="vacuous"):
        Solver(None).entails("(declare-const p Bool)(assert (and p (not p)))", "p")


def test_z3_is_stopped_at_the_deadline():
    pigeons = " ".join(f"p{i}" for i in range(33))
    script = "".join(f"(declare-const {p} (_ BitVec 6))" for p in pigeons.split())
    script += "".join(f"(assert (bvult {p} #b100000))" for p in pigeons.split())
    with pytest.raises(Undecided, match="time limit"):
        Solver(0.2).ones(f"{script}(assert (distinct {pigeons}))")


@pytest.mark.parametrize(
    ("rows", "solved", "caught"),
    [
        ([(0, 1)], {0: 0, 1: 0}, "z3 rejected"),
        ([(0, 1), (0, 1, 2), (0, 2)], {}, "replay"),
    ],
    ids=["false decoder", "false witness"],
)
def test_a_lying_search_gives_unknown(monkeypatch, rows, solved, caught):
    honest = certificate.eliminate

    def lying(shape, check_time):
        sending = all(len(row) == 1 for row in shape.rows)
        return honest(shape, check_time) if sending else Elimination([], solved, {}, [])

    monkeypatch.setattr(certificate, "eliminate", lying)
    proof = prove(plans.one_receiver(max(map(len, rows)), rows))
    assert proof.verdict == "unknown"
    assert caught in proof.undecided
