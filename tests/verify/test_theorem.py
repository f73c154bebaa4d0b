import random
from fractions import Fraction
from itertools import combinations, product

import pytest

import design
from design.pda import violations
from verify.kernel.solver import Solver
from verify.kernel.theorem import ASYMMETRIC, OUTSIDE, PEERS, THEOREMS

RULE = ASYMMETRIC.rule
CORNER = "(maps (column d) (row c))"


def verdicts(theorem):
    return {lemma.name: theorem.prove(lemma, Solver(None)) for lemma in theorem.lemmas}


@pytest.mark.parametrize("theorem", THEOREMS, ids=lambda theorem: theorem.name)
def test_every_lemma_is_proved(theorem):
    assert set(verdicts(theorem).values()) == {"proved"}


@pytest.mark.parametrize(
    ("lemma", "right", "wrong"),
    [
        ("delivered", "(+ r* 1)", "(+ r* 2)"),
        ("once", "k (round m))", "k first)"),
        ("sendable", "(= i (helper t))", "(distinct i (helper t))"),
        (
            "decodable",
            "(store (receivers m) k false)",
            "(store (store (receivers m) k false) one false)",
        ),
        ("useful", "k false", "k true"),
        ("outside-delivered", "(labelled c (topic m))", "(star c)"),
        ("outside-once", "(labelled c (topic m))", "(not (star c))"),
        ("outside-sendable", "(= i (helper v))", "(distinct i (helper v))"),
        ("outside-decodable", CORNER, "(distinct (column d) (column c))"),
        ("peers-delivered", "(- (rank t) 1) (rank t)", "(rank t) (rank t)"),
        ("peers-once", "(- (count (label c)) 1)", "(- (count (label c)) 2)"),
        ("peers-sendable", "(holder (row t))", "(column t)"),
        ("peers-decodable", CORNER, "(distinct (column d) (column c))"),
    ],
)
def test_each_lemma_catches_a_broken_rule(lemma, right, wrong):
    (theorem,) = (t for t in THEOREMS if any(lemma == other.name for other in t.lemmas))
    assert theorem.rule.count(right) == 1
    constants = "(declare-const first Slot)(declare-const one Fast)" * (theorem is ASYMMETRIC)
    broken = theorem._replace(rule=constants + theorem.rule.replace(right, wrong))
    assert verdicts(broken)[lemma] == "refuted"


def test_a_rule_without_messages_is_not_proved_vacuously():
    rule = RULE.replace("(= (size (receivers m)) (+ r* 1))", "false")
    assert verdicts(ASYMMETRIC._replace(rule=rule))["decodable"] == "unknown"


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


def cell(i, k):
    return f"(cell {i} {k})"


def cells_of(table):
    return list(product(range(len(table)), range(len(table[0]))))


def holds_of_array(theorem, table, claims):
    """Whether the claims follow from the rule, with its symbols defined as this table."""

    def lookup(name, argument, sort, values, default):
        cases = "".join(f"(ite (= x {key}) {value} " for key, value in values.items())
        return f"(define-fun {name} ((x {argument})) {sort} {cases}{default}{')' * len(values)})"

    labels = {cell(i, k): table[i][k] for i, k in cells_of(table) if table[i][k]}
    groups = {s: [c for c in labels if labels[c] == s] for s in labels.values()}
    symbols = [
        *(f"(define-sort {name} () Int)" for name in ("Row", "Column", "Label", "Slow", "Slot")),
        "(declare-datatype Cell ((cell (row Row) (column Column))))",
        lookup("star", "Cell", "Bool", dict.fromkeys(labels, "false"), "true"),
        lookup("label", "Cell", "Int", labels, 0),
        lookup("count", "Int", "Int", {s: len(group) for s, group in groups.items()}, 0),
        lookup("rank", "Cell", "Int", {c: groups[s].index(c) for c, s in labels.items()}, 0),
        lookup("holder", "Int", "Int", {i: row.index(None) for i, row in enumerate(table)}, 0),
    ]
    return Solver(None).entails("".join(symbols) + theorem.rule, f"(and true {' '.join(claims)})")


def random_tables(count):
    """Small tables with a star in each row. Many are not valid."""
    rng = random.Random(11)
    for _ in range(count):
        rows = ([None, *rng.choices([None, None, 1, 2, 3, 4], k=2)] for _ in range(3))
        yield [rng.sample(row, 3) for row in rows]


def test_the_rule_calls_the_same_arrays_valid_as_the_reader():
    found = []
    for table in random_tables(30):
        pairs = product(cells_of(table), repeat=2)
        found.append(
            holds_of_array(PEERS, table, (f"(valid {cell(*c)} {cell(*d)})" for c, d in pairs))
        )
        assert found[-1] == (not any(violations(table)))
    assert 5 < sum(found) < 25


def outside_facts(plan, table):
    """With two slow servers, and one function for each column."""
    rows, labels = len(table), sorted({entry for row in table for entry in row if entry})
    for message, (slow, label) in zip(plan.messages, product(range(2), labels), strict=True):
        m, terms = f"(message {slow} {label} 0)", {}
        assert message.sender == f"s{slow + 1}"
        for term in message.terms:
            copy, i = divmod(term.batch, rows)
            assert (term.parts, plan.batches[term.batch].mappers[-1]) == (1, f"s{copy + 1}")
            terms[i, term.function] = f"(value {copy} {i} {term.function} 0)"
        yield from (f"(= (term {m} {cell(*c)}) {value})" for c, value in terms.items())
        yield from (says(f"(carries {m} {cell(*c)})", c in terms) for c in cells_of(table))


def peers_facts(plan, table):
    turns = sorted((table[i][k], i, k) for i, k in cells_of(table) if table[i][k])
    for message, (_, i, k) in zip(plan.messages, turns, strict=True):
        t, terms = cell(i, k), {(term.batch, term.function): term for term in message.terms}
        yield f"(= (sender {t}) {int(message.sender[1:]) - 1})"
        yield from (says(f"(carries {t} {cell(*c)})", c in terms) for c in cells_of(table))
        for c, term in terms.items():
            yield f"(= (part {t} {cell(*c)}) {term.part}) (= (parts {cell(*c)}) {term.parts})"


@pytest.mark.parametrize(
    ("theorem", "slow", "facts_of"),
    [(OUTSIDE, 2, outside_facts), (PEERS, 0, peers_facts)],
    ids=["outside", "peers"],
)
def test_an_array_is_built_by_the_proved_rule(tmp_path, theorem, slow, facts_of):
    wide = [[None, None, 1, 2], [None, 1, None, 3], [1, None, None, 4], [2, 5, None, None]]
    tables = [wide, *(table for table in random_tables(30) if not any(violations(table)))]
    for table in tables:
        (tmp_path / "a").write_text("\n".join(" ".join(str(x or "*") for x in r) for r in table))
        plan = design.from_pda(tmp_path / "a", len(table[0]) + slow)
        for message in plan.messages:
            assert message.receivers == tuple(f"f{term.function + 1}" for term in message.terms)
        placed = (
            says(f"(maps {k} {b % len(table)})", f"f{k + 1}" in batch.mappers)
            for b, batch in enumerate(plan.batches)
            for k in range(len(table[0]))
        )
        assert holds_of_array(theorem, table, [*placed, *facts_of(plan, table)])
