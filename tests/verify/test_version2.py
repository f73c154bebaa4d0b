"""Several reducers, forwarding, uneven pieces and sums."""

import random
from collections import Counter
from fractions import Fraction
from pathlib import Path

import pytest
from msgspec.structs import replace

import design
from design import Batch, InputError, Message, Plan, Server, Term, catalogue
from tests.verify import plans
from tests.verify.judge import judge
from verify import Add, Send, Step, prove


def test_version_1_may_not_forward_and_is_told_the_truth(run):
    result = run("--json --plan", plans.FORWARDING)
    (failure,) = result.data["failures"]
    assert (result.status, failure["server"], failure["message"]) == (1, "b", 1)
    assert "has not mapped batch 0" in failure["reason"]
    assert '"version": 2' in failure["reason"]
    assert (failure["witness"], result.data["witnesses"], result.data["waste"]) == (None, [], [])
    screen = run("--plan", plans.FORWARDING).out
    assert "Witness" not in screen
    assert "nobody" not in screen


def test_version_2_may_forward(run):
    Path("two").write_text(plans.FORWARDING.read_text().replace('"version": 1', '"version": 2'))
    result = run("--plan two --json")
    assert (result.status, result.data["L"], result.data["waste"]) == (0, "2", [])
    program = prove(design.load("two")).program("b")
    assert program == [Step(Term(0, 0), (0,), ()), Send(1, (), (Term(0, 0),))]


@pytest.mark.parametrize("forwarding", [False, True])
def test_a_message_cannot_be_forwarded_before_it_comes(run, forwarding):
    plan = design.load(plans.FORWARDING)
    plan = replace(plan, messages=plan.messages[::-1], forwarding=forwarding)
    (failure,) = judge(plan, random.Random(0)).failures
    assert "version" not in failure.reason
    if forwarding:
        assert "message 1 brings it too late" in failure.reason
        assert "before message 0, b cannot tell" in run(plan=plan).out
    else:
        assert failure.witness is None


def test_an_access_point_forwards_what_it_cannot_decode():
    assert prove(catalogue.plan("star-3-2")).program("ap") == [
        Send(3, (0, 1), ()),
        Send(4, (1, 2), ()),
    ]


def test_a_relay_combines_many_messages():
    base = plans.chain(40, absolute=False)
    relayed = [replace(message, receivers=("q",)) for message in base.messages]
    ends = Message("q", ("r",), (Term(0, 0), Term(39, 0)))
    rest = [Message("s", ("r",), (Term(b, 0),)) for b in range(39)]
    servers = (*base.servers, Server("q", "slow"))
    plan = Plan(servers, base.batches, (*relayed, ends, *rest), forwarding=True)
    assert judge(plan, random.Random(0)).program("q") == [Send(39, tuple(range(39)), ())]


def test_a_relay_that_sends_each_message_too_soon_needs_no_large_elimination():
    base = plans.one_receiver(300, [(b, b + 1) for b in range(299)])
    pairs = ((replace(m, sender="q"), replace(m, receivers=("q",))) for m in base.messages)
    servers = (*base.servers, Server("q", "slow"))
    plan = Plan(servers, base.batches, sum(pairs, ()), forwarding=True)
    proof = prove(plan, whole=False)
    assert sum(failure.server == "q" for failure in proof.failures) == 299
    assert proof.shapes < 10


@pytest.mark.parametrize("sums", [False, True])
def test_random_plans_agree_with_elimination(sums):
    rng = random.Random(9)
    proofs = [judge(plans.random_version_2(rng, sums), rng) for _ in range(60)]
    verdicts = Counter(proof.verdict for proof in proofs)
    programs = [p.program(server.name) for p in proofs if p for server in p.plan.servers]
    assert min(verdicts["proved"], verdicts["refuted"]) > 12
    assert verdicts["unknown"] <= 8 * sums
    assert sum(isinstance(x, Send) for program in programs for x in program) > 30


@pytest.mark.parametrize(
    "name",
    ["cascaded-4-2-2", "hypercube-4-2", "racks-6-3-2", "star-3-2", "compressed-3-2", "camr-6-2"],
)
def test_mutants_of_published_schemes_agree_with_elimination(name):
    rng, plan = random.Random(10), replace(catalogue.plan(name), forwarding=True)
    assert judge(plan, rng).whole
    verdicts = Counter(judge(plans.mutate(plan, rng), rng, whole=False).verdict for _ in range(20))
    assert verdicts["refuted"] >= 5
    assert verdicts["proved"] >= 1
    assert not verdicts["unknown"]


def test_each_reducer_of_a_function_must_decode():
    servers = (Server("a", "fast", (0,)), Server("b", "fast", (0,)), Server("s", "slow"))
    plan = Plan(servers, (Batch(Fraction(1), ("s",)),), (Message("s", ("a",), (Term(0, 0),)),))
    assert [failure.server for failure in prove(plan).failures] == ["b"]


def test_a_hole_in_a_finely_cut_value_is_found_at_once():
    n = 10**40
    pieces = Term(0, 0, 0, n, n // 4), Term(0, 0, n // 3, n, n - n // 3)
    plan = replace(
        plans.one_receiver(1, []), messages=tuple(Message("s", ("r",), (t,)) for t in pieces)
    )
    (failure,) = prove(plan).failures
    assert "no message holds the piece from 1/4 to" in failure.reason
    hole = Message("s", ("r",), (Term(0, 0, n // 4, n, n // 3 - n // 4),))
    assert prove(replace(plan, messages=(*plan.messages, hole)))


@pytest.mark.parametrize(
    ("batches", "rows", "sum_"),
    [
        (2, [[(0,), (1,)]], "addition"),
        (3, [[(0, 1)], [(1, 2)]], "addition"),
        (3, [[(0, 1)], [(1, 2)], [(0, 2)]], "XOR"),
        (4, [[(0, 1, 2)], [(0, 1, 3)], [(0, 2, 3)], [(1, 2, 3)]], "addition modulo 3"),
    ],
    ids=["XOR for a sum", "counted twice", "needs halving", "right only for XOR"],
)
def test_a_plan_that_suits_only_some_sums_is_refuted(batches, rows, sum_):
    (failure,) = judge(plans.summed(batches, rows), random.Random(0)).failures
    assert failure.witness.sum == sum_


def test_a_sender_cannot_subtract():
    base = plans.summed(2, [[(0, 1)]], mapped={0})
    back = Message("r", ("s",), (Term(1, 0),))
    plan = replace(base, messages=(*base.messages, back), forwarding=True)
    (failure,) = judge(plan, random.Random(0)).failures
    assert failure.witness.sum == "maximum"
    assert Term(0, 0) in failure.witness.base


def test_a_total_that_is_determined_but_cannot_be_added_up_is_unknown(run):
    result = run("--json", plan=plans.summed(3, [[(0, 1)], [(1, 2)]], mapped={1}))
    assert (result.status, result.data["failures"]) == (3, [])
    assert "r cannot form job 0's total of function 0" in result.data["undecided"]


def test_a_sum_is_formed_to_cancel_it_and_the_right_cover_is_found():
    rows = [[(0,)], [(0, 1), (2, 3)], [(3, 4)], [(4, 5)], [(2, 4)]]
    proof = judge(plans.summed(6, rows, mapped={1}), random.Random(0))
    adds = [x for x in proof.program("r") if isinstance(x, Add)]
    assert [add.target.batches for add in adds] == [(0, 1), (0, 1, 2, 3, 4, 5)]
    assert [waste.message for waste in proof.waste] == [2, 4]
    with pytest.raises(InputError, match="program"):
        proof.steps("r")


def test_reports_give_c_racks_traffic_and_both_bounds(run):
    d3c = run("--json", plan=catalogue.plan("d3c-6-3-2")).data
    assert (d3c["c"], d3c["r"]) == ("3/2", "3")
    star = run("--json", plan=catalogue.plan("star-3-2")).data
    assert (star["received"]["ap"], star["sent"]["ap"]) == ("1/6", "1/9")
    assert (star["L_counting_bound"], star["L_receiving_bound"]) == ("1/6", "1/9")
    plan = catalogue.plan("racks-9-3-2")
    racks = run("--json", plan=plan).data
    assert (racks["L_across_racks"], racks["L_inside_racks"]) == ("1/6", "2/3")
    for report in run(plan=plan).out, prove(plan)._repr_html_():
        assert "Of L, 1/6 goes across racks and 2/3 inside them." in report
        assert "Each receives" in report
    assert r"$\frac{1}{6}$ goes across racks" in run("--latex", plan=plan).out
