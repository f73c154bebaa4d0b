from fractions import Fraction
from itertools import combinations, product

import pytest

import design
from verify.kernel.solver import Solver
from verify.kernel.theorem import LEMMAS, RULE, prove_lemma


def refuted(rule):
    solver = Solver(None)
    verdicts = {lemma.name: prove_lemma(lemma, solver, rule) for lemma in LEMMAS}
    return {name for name, verdict in verdicts.items() if verdict == "refuted"}


def test_every_lemma_is_proved():
    solver = Solver(None)
    assert {prove_lemma(lemma, solver) for lemma in LEMMAS} == {"proved"}


@pytest.mark.parametrize(
    ("right", "wrong", "lemma"),
    [
        ("(+ r* 1)", "(+ r* 2)", "delivered"),
        ("k (round m))", "k first)", "once"),
        ("(= i (helper t))", "(distinct i (helper t))", "sendable"),
        (
            "(store (receivers m) k false)",
            "(store (store (receivers m) k false) one false)",
            "decodable",
        ),
        ("k false", "k true", "useful"),
    ],
)
def test_each_lemma_catches_a_broken_rule(right, wrong, lemma):
    assert RULE.count(right) == 1
    constants = "(declare-const first Slot)(declare-const one Fast)"
    assert lemma in refuted(constants + RULE.replace(right, wrong))


def test_a_rule_without_messages_is_not_proved_vacuously():
    rule = RULE.replace("(= (size (receivers m)) (+ r* 1))", "false")
    assert prove_lemma(LEMMAS[3], Solver(None), rule) == "unknown"


def group(members):
    text = "((as const Group) false)"
    for k in sorted(members):
        text = f"(store {text} {k} true)"
    return text


def facts(plan, a, b, h):
    """The whole plan in the rule's words. Servers and slots are numbered from 0."""
    fast = {f"f{k + 1}": k for k in range(a)}
    slow = {f"s{i + 1}": i for i in range(b)}
    functions = {f: (fast[s.name], j) for s in plan.servers for j, f in enumerate(s.reduces)}
    assert sorted(functions.values()) == list(product(range(a), range(h)))
    batches, messages = [], []
    for batch in plan.batches:
        (i,) = (slow[name] for name in batch.mappers if name in slow)
        batches.append(f"(batch {i} {group(fast[n] for n in batch.mappers if n in fast)})")
        for kind, servers in ("fast", fast), ("slow", slow):
            for name, k in servers.items():
                yield says(f"({kind}-maps {k} {batches[-1]})", name in batch.mappers)
    for message in plan.messages:
        receivers, (_, j) = (
            [fast[n] for n in message.receivers],
            functions[message.terms[0].function],
        )
        messages.append(m := f"(message {slow[message.sender]} {group(receivers)} {j})")
        assert sorted(functions[term.function][0] for term in message.terms) == sorted(receivers)
        yield from (says(f"(receives {k} {m})", k in receivers) for k in range(a))
        for term in message.terms:
            assert term.parts == 1
            k, j = functions[term.function]
            yield f"(= (term {m} {k}) (value {batches[term.batch]} {k} {j}))"
    assert len({*batches, *messages}) == len(batches) + len(messages)
    groups = [group(g) for size in range(a + 1) for g in combinations(range(a), size)]
    for i, g in product(range(b), groups):
        yield says(f"(has-batch (batch {i} {g}))", f"(batch {i} {g})" in batches)
        for m in (f"(message {i} {g} {j})" for j in range(h)):
            yield says(f"(has-message {m})", m in messages)


def says(fact, holds):
    return fact if holds else f"(not {fact})"


def follows_rule(plan, a, b, h, r_star, solver):
    size = " ".join(f"(ite (select g {k}) 1 0)" for k in range(a))
    sorts = "".join(f"(define-sort {name} () Int)" for name in ("Fast", "Slow", "Slot"))
    concrete = (
        f"{sorts}(define-sort Group () (Array Int Bool))"
        f"(define-fun size ((g Group)) Int (+ 0 {size}))(define-fun r* () Int {r_star})"
    )
    claim = f"(and {' '.join(facts(plan, a, b, h))})"
    return solver.entails(f"{concrete}\n{RULE}", claim)


@pytest.mark.parametrize("a", range(1, 6))
def test_the_constructor_builds_exactly_the_proved_rule(a):
    solver = Solver(None)
    for b, h, r_star in product((1, 2, 3), (1, 2), range(a + 1)):
        plan = design.build(a + b, Fraction(a, a + b), r_star=r_star, N=h * a)
        assert {batch.share for batch in plan.batches} == {Fraction(1, len(plan.batches))}
        assert follows_rule(plan, a, b, h, r_star, solver)


def test_another_plan_does_not_follow_the_rule():
    plan = design.build(5, Fraction(3, 5), r_star=1)
    assert not follows_rule(plan, 3, 2, 1, 2, Solver(None))
