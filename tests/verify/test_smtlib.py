"""cvc5 rechecks the exported queries."""

import random
from functools import partial
from pathlib import Path

import cvc5
import pytest
from msgspec.structs import replace

import design
from design import catalogue
from tests.verify import plans
from tests.verify.judge import shortfalls
from verify import prove
from verify.report import smtlib


def check(script):
    """What cvc5 prints for a script."""
    solver = cvc5.Solver(cvc5.TermManager())
    solver.setOption("strict-parsing", "true")
    parser = cvc5.InputParser(solver)
    parser.setStringInput(cvc5.InputLanguage.SMT_LIB_2_6, script, "query")
    printed = ""
    while not (command := parser.nextCommand()).isNull():
        printed += command.invoke(solver, parser.getSymbolManager())
    return printed.strip()


def answers(folder="proof"):
    return {path.stem: check(path.read_text()) for path in Path(folder).iterdir()}


def test_right_plan_is_all_unsat(run, k5):
    assert run("--smtlib proof", plan=k5).status == 0
    names = ["receiver-0-f1", "receiver-1-f2", "receiver-2-f3", "sender-3-s1", "sender-4-s2"]
    assert answers() == dict.fromkeys(names, "unsat")


@pytest.mark.parametrize(
    ("change", "failing"),
    [({"receivers": ("f1", "f3")}, "receiver-1-f2"), ({"sender": "s2"}, "sender-4-s2")],
)
def test_wrong_plan_is_sat_where_it_fails(run, k5, change, failing):
    assert run("--smtlib proof", plan=plans.with_message(k5, 0, **change)).status == 1
    assert {k: v for k, v in answers().items() if v != "unsat"} == {failing: "sat"}


def check_all(plan):
    """The servers that cvc5 finds unable to do their duty."""
    queries = smtlib.plan_queries(prove(plan, whole=False))
    found = {name: check(f"{query}(check-sat)") for name, query in queries}
    assert set(found.values()) <= {"sat", "unsat"}
    return {name.split("-", 2)[2] for name, answer in found.items() if answer == "sat"}


@pytest.mark.parametrize(
    "make",
    [plans.random_plan, *(partial(plans.random_version_2, sums=sums) for sums in (False, True))],
    ids=["version 1", "forwarding", "sums"],
)
def test_random_plans_fail_at_the_same_servers_as_by_gf2_rank(make):
    rng, wrong = random.Random(7), 0
    for plan in (make(rng) for _ in range(30)):
        failing = check_all(plan)
        assert failing == {server for server, _ in shortfalls(plan)}
        wrong += bool(failing)
    assert 5 < wrong < 25


@pytest.mark.parametrize("name", ["cascaded-4-2-2", "camr-6-2", "racks-6-3-2", "star-3-2"])
def test_published_schemes_are_all_unsat(name):
    assert not check_all(catalogue.plan(name))


def test_a_sum_is_not_taken_for_an_xor():
    assert check_all(plans.summed(2, [[(0,), (1,)]])) == {"r"}


def test_theorem_is_rechecked(run):
    assert run("--theorem --smtlib proof").status == 0
    assert list(answers().values()) == ["unsat"] * 13


def test_names_stay_text(run, k5):
    names = {"f1": "../../x", "f2": '|"(assert false)', "f3": "é" * 300}
    plan = plans.renamed(replace(k5, messages=k5.messages[1:]), names)
    assert run("--smtlib proof", plan=plan).status == 1
    assert sorted(answers().values()) == ["sat", "sat", "sat", "unsat"]
    assert sorted(path.name for path in Path().iterdir()) == ["given.json", "proof"]


def test_a_rerun_replaces_only_its_own_files(run, k5, caplog):
    run("--smtlib proof", plan=design.build(8, "1/2", r_star=2))
    Path("proof/mine.smt2").write_text("(set-logic QF_UF)(check-sat)")
    run("--smtlib proof", plan=k5)
    assert sorted(answers().values()) == ["sat", *["unsat"] * 5]
    assert "mine.smt2" in caplog.text


def test_an_edited_query_is_not_lost(run, k5):
    run("--smtlib proof", plan=k5)
    with Path("proof/sender-3-s1.smt2").open("a") as file:
        file.write("; my note\n")
    before = {path: path.read_bytes() for path in Path("proof").iterdir()}
    result = run("--smtlib proof", plan=k5)
    assert (result.status, "sender-3-s1.smt2 was edited" in result.err) == (2, True)
    assert {path: path.read_bytes() for path in Path("proof").iterdir()} == before
