import pickle
import random
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from itertools import count
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

import design
from design import InputError, Message, Term
from tests.verify import plans
from tests.verify.judge import expected_failures, judge, named
from verify import Step, prove
from verify.kernel import prover, solver
from verify.kernel.index import Index


def test_reference_plan_decodes_as_in_the_paper(k5):
    assert prove(k5).steps("f1") == [
        Step(Term(2, 0), (0,), (Term(0, 2), Term(1, 1))),
        Step(Term(5, 0), (1,), (Term(3, 2), Term(4, 1))),
    ]


def test_random_plans_agree_with_gf2_rank():
    rng = random.Random(1)
    proofs = [judge(plans.random_plan(rng), rng) for _ in range(300)]
    verdicts = Counter(proof.verdict for proof in proofs)
    steps = [s for p in proofs if p for server in p.plan.servers for s in p.steps(server.name)]
    assert min(verdicts["proved"], verdicts["refuted"]) > 80
    assert sum(len(step.messages) > 1 for step in steps) > 30


@pytest.mark.parametrize(
    "options",
    [{"r_star": 2}, {"r_star": Fraction(3, 2), "N": 5}, {"scheme": "conventional", "r": 2}],
    ids=["whole", "fractional", "conventional"],
)
def test_mutated_plans_agree_with_gf2_rank(options):
    rng = random.Random(2)
    plan = design.build(6, Fraction(2, 3), **options)
    verdicts = Counter(judge(plans.mutate(plan, rng), rng).verdict for _ in range(50))
    assert min(verdicts["proved"], verdicts["refuted"]) >= 5


def test_direct_pass_matches_its_definition():
    rng = random.Random(3)
    for plan in (plans.random_plan(rng) for _ in range(500)):
        expected = {server.name: {} for server in plan.servers}
        for server in plan.servers:
            for number, m in enumerate(plan.messages):
                lacked = [t for t in m.terms if server.name not in plan.batches[t.batch].mappers]
                alone = len(lacked) == 1 and lacked[0].function in server.reduces
                if alone and server.name in m.receivers:
                    expected[server.name].setdefault(lacked[0], number)
        assert Index(plan).one_shot == expected


def test_the_search_alone_gives_the_same_steps(monkeypatch):
    plan = design.build(7, Fraction(4, 7), r_star=Fraction(3, 2))
    quick = prove(plan)
    monkeypatch.setattr(Index, "_scan", lambda index: None)
    full = prove(plan)
    assert all(set(quick.steps(s.name)) == set(full.steps(s.name)) for s in plan.servers)
    assert quick.shapes == full.shapes


def test_shapes_do_not_grow_with_the_plan():
    small, large = (prove(design.build(K, Fraction(1, 2), r_star=2)) for K in (6, 16))
    assert small.shapes == large.shapes == 1


def test_waste_is_all_that_can_be_dropped():
    rng = random.Random(4)
    wasteful = [proof for _ in range(80) if (proof := prove(plans.random_plan(rng))).waste]
    wasteful = [proof for proof in wasteful if proof]
    assert len(wasteful) > 15
    for proof in wasteful:
        idle = {(waste.message, name) for waste in proof.waste for name in waste.receivers}
        deliveries = [
            replace(message, receivers=(name,))
            for number, message in enumerate(proof.plan.messages)
            for name in message.receivers
            if (number, name) not in idle
        ]
        # Dropping a value's last message forgets its cut, which changes no verdict.
        assert not expected_failures(replace(proof.plan, messages=tuple(deliveries)))
        for delivery in deliveries:
            fewer = tuple(other for other in deliveries if other is not delivery)
            assert expected_failures(replace(proof.plan, messages=fewer))


def test_waste_tells_a_spare_message_from_a_spare_receiver(k5):
    plan = plans.with_message(k5, 0, receivers=("f1", "f2", "f3", "s2"))
    proof = prove(replace(plan, messages=(*plan.messages, k5.messages[1])))
    assert [(w.message, w.receivers, w.whole) for w in proof.waste] == [
        (0, ("s2",), False),
        (2, ("f1", "f2", "f3"), True),
    ]


@pytest.mark.parametrize(
    ("change", "server", "reason"),
    [
        ({"sender": "s2"}, "s2", "sends it in message 0, but has not mapped batch 2"),
        ({"receivers": ("f2", "f3")}, "f1", "is not a receiver of message 0"),
        ({"terms": (Term(0, 2), Term(1, 1))}, "f1", "no message holds it"),
        ({"terms": (Term(2, 0), Term(2, 1))}, "f1", "message 0 mixes it with v(2, 1)"),
        ({"terms": (Term(2, 0, 0, 2),)}, "f1", "no message holds part 1 of its 2"),
        ({"terms": (Term(2, 0, 0, 999),)}, "f1", "no message holds the piece from 1/999 to 1"),
    ],
)
def test_failure_says_why(k5, change, server, reason):
    failures = prove(plans.with_message(k5, 0, **change)).failures
    (failure,) = [f for f in failures if (f.server, f.batch, f.function) == (server, 2, 0)]
    assert reason in failure.reason


def test_sender_may_not_forward_what_it_decoded(k5):
    forward = Message("f1", ("f2",), (Term(2, 0),))
    assert named(prove(replace(k5, messages=(*k5.messages, forward)))) == {("f1", 2, 0)}


@pytest.mark.parametrize(
    ("rows", "failed"),
    [([(0, 0), (1,)], {0}), ([(0, 1, 1), (1,)], set()), ([(0, 2, 2), (1, 2)], set())],
)
def test_repeated_terms_cancel(rows, failed):
    proof = judge(plans.one_receiver(3, rows, mapped={2}), random.Random(5))
    assert {failure.batch for failure in proof.failures} == failed


@pytest.mark.parametrize(
    "plan",
    [
        plans.chain(150),
        plans.chain(150, absolute=False),
        plans.dense(60, 70),
        plans.dense(60, 50),
        plans.dense(60, 30),
        plans.one_receiver(81, [(0, 1), *((b, b + 1, b + 2) for b in range(0, 80, 2))]),
    ],
    ids=["chain", "loose chain", "dense", "dense, too few", "many free", "one decodes"],
)
def test_one_large_component(plan):
    judge(plan, random.Random(6), whole=False)


def test_a_chain_is_decoded_link_by_link():
    program = prove(plans.chain(3000), whole=False).program("r")
    assert max(len(step.messages) + len(step.known) for step in program) == 2


def test_a_misaddressed_message_is_not_called_waste(k5):
    proof = prove(plans.with_message(k5, 0, receivers=("s2",)))
    assert (proof.verdict, proof.waste) == ("refuted", ())


def test_whole_views_are_checked_when_quick_or_asked_for(monkeypatch, k5):
    assert [prove(k5, whole=whole).whole for whole in (None, True, False)] == [True, True, False]
    for limit in "WHOLE_TERMS", "WHOLE_SECONDS":
        with monkeypatch.context() as patch:
            patch.setattr(prover, limit, 1e-9)
            quick, forced = prove(k5), prove(k5, whole=True)
        assert (quick.verdict, quick.whole, forced.whole) == ("proved", False, True)


def test_whole_views_that_were_asked_for_and_not_settled_prove_nothing(monkeypatch, k5):
    run = solver.Solver._run

    def gives_up_on_views(self, script, model):
        return "timeout" if "set-logic" in script else run(self, script, model)

    monkeypatch.setattr(solver.Solver, "_run", gives_up_on_views)
    forced = prove(k5, whole=True)
    assert (forced.verdict, forced.whole) == ("unknown", False)
    assert prove(k5).verdict == "proved"


def test_long_chain_is_decided_with_one_witness():
    assert prove(plans.chain(3000), whole=False).verdict == "proved"
    failures = prove(plans.chain(3000, absolute=False), whole=False).failures
    assert (len(failures), len({failure.witness for failure in failures})) == (3000, 1)


@pytest.mark.parametrize(("size", "timeout"), [(3, 0), (60, 500)])
def test_time_out_is_unknown_and_has_no_steps(monkeypatch, size, timeout):
    """A second passes each time that the prover looks at its clock."""
    monkeypatch.setattr(solver, "time", SimpleNamespace(monotonic=count().__next__))
    proof = prove(plans.dense(size, 2 * size), timeout=timeout)
    assert (proof.verdict, bool(proof), proof.failures) == ("unknown", False, ())
    assert "time limit" in proof.undecided
    with pytest.raises(InputError, match="only a proved plan"):
        proof.steps("r")


@pytest.mark.parametrize("timeout", [-1, float("nan")])
def test_bad_timeout_is_refused(k5, timeout):
    with pytest.raises(InputError, match="timeout"):
        prove(k5, timeout=timeout)


def test_malformed_plan_is_refused(k5):
    with pytest.raises(InputError, match="nobody"):
        prove(plans.with_message(k5, 0, sender="nobody"))


def test_steps_of_an_unknown_server_are_refused(k5):
    with pytest.raises(InputError, match="no server named 'f9'"):
        prove(k5).steps("f9")


def test_proofs_run_in_threads_and_outlive_them():
    cases = [plans.dense(30, messages) for messages in (20, 40) * 4]
    with ThreadPoolExecutor(4) as pool:
        proofs = list(pool.map(lambda plan: prove(plan, whole=False), cases))
    assert [proof.verdict for proof in proofs] == ["refuted", "proved"] * 4
    assert pickle.loads(pickle.dumps(proofs[1])).steps("r") == proofs[1].steps("r")


def test_proving_imports_nothing_heavy():
    program = (
        "import sys, design, verify\n"
        "assert verify.prove(design.load(sys.argv[1]))\n"
        "print({'sympy', 'networkx', 'matplotlib', 'rich'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, plans.K5]).strip() == b"set()"
