import json
from itertools import combinations, count, product
from types import SimpleNamespace

import networkx
import pytest
import z3

import design
import verify
from design.pda import violations
from design.search import best_known, count_messages, counting_bound, decide, search


@pytest.mark.parametrize("shape", [(4, 6, 3), (6, 4, 2)])
def test_four_messages_are_found_and_three_are_impossible(shape):
    found = search(*shape)
    assert (found.answer, found.messages, found.minimal) == ("found", 4, True)
    assert search(*shape, messages=3).answer == "impossible"
    assert count_messages(decide(*shape, 4, seconds=60)[1]) == 4
    assert decide(*shape, 3, seconds=60) == ("impossible", None)


def fewest_by_brute_force(fast, rows, stars):
    """Colour the clash graph of every pattern of stars, with no symmetry broken."""
    best = fast * rows
    for pattern in product(combinations(range(rows), stars), repeat=fast):
        cells = [(i, k) for k in range(fast) for i in range(rows) if i not in pattern[k]]
        clash = networkx.empty_graph(cells)
        clash.add_edges_from(
            ((i, k), (j, m))
            for (i, k), (j, m) in combinations(cells, 2)
            if i not in pattern[m] or j not in pattern[k]
        )
        while best and colourable(clash, cells, best - 1, {}):
            best -= 1
    return best


def colourable(clash, cells, colours, chosen):
    if not cells:
        return True
    free = set(range(min(colours, len(set(chosen.values())) + 1)))
    free -= {chosen.get(other) for other in clash[cells[0]]}
    return any(colourable(clash, cells[1:], colours, {**chosen, cells[0]: c}) for c in free)


@pytest.mark.parametrize(
    "shape", [(3, 3, 1), (3, 4, 2), (4, 3, 1), (4, 3, 2), (3, 4, 1), (5, 3, 1), (4, 4, 2)]
)
def test_symmetry_breaking_and_bounds_lose_no_array(shape):
    fewest = fewest_by_brute_force(*shape)
    assert counting_bound(*shape) <= fewest == search(*shape).messages
    assert decide(*shape, fewest, seconds=60)[0] == "found"
    assert decide(*shape, fewest - 1, seconds=60)[0] == "impossible"


@pytest.mark.parametrize(("shape", "messages"), [((3, 2, 2), 0), ((3, 2, 0), 6), ((1, 1, 0), 1)])
def test_edges(shape, messages):
    found = search(*shape)
    assert (found.messages, found.minimal) == (messages, True)


def test_the_starting_array_is_valid_and_no_worse_than_the_schemes():
    for fast, rows in product(range(1, 9), repeat=2):
        for stars in range(rows + 1):
            table = best_known(fast, rows, stars)
            assert not any(violations(table))
            assert [row[0] for row in table].count(None) == stars
            assert count_messages(table) >= counting_bound(fast, rows, stars)
    assert count_messages(best_known(6, 20, 10)) == 15
    assert count_messages(best_known(9, 9, 3)) == 18


@pytest.fixture
def hurried(monkeypatch):
    """A second passes each time that the search looks at its clock, and z3 gives up at once."""
    monkeypatch.setattr("design.search.time", SimpleNamespace(monotonic=count().__next__))
    z3.set_param("rlimit", 1)
    yield
    z3.set_param("rlimit", 0)


def test_running_out_of_time_proves_nothing(hurried):
    shape = (6, 6, 3)
    bound = counting_bound(*shape)
    assert decide(*shape, bound, seconds=60) == ("unknown", None)
    aims = []
    found = search(*shape, timeout=3, progress=aims.append)
    assert len(aims) == 2
    assert (found.answer, found.minimal, found.at_least) == ("found", False, bound)
    assert not any(violations(found.table))
    assert search(*shape, messages=bound, timeout=3).answer == "unknown"


def test_what_the_command_finds_is_a_pda_file(run, tmp_path, write):
    status, out, err = run("search --fast 6 --rows 4 --stars 2 --output found.txt")
    plan = design.from_pda(tmp_path / "found.txt", 8)
    assert (status, err) == (0, "")
    assert design.from_pda(write(out), 8) == plan
    assert verify.prove(plan).verdict == "proved"
    assert f"L = {plan.load}" in out


@pytest.mark.parametrize(
    ("options", "status", "answer"),
    [("", 0, "found"), ("--messages 3", 1, "impossible"), ("--messages 6", 3, "unknown")],
)
def test_each_answer_has_its_exit_status(run, hurried, options, status, answer):
    code, out, _ = run(f"search --fast 6 --rows 6 --stars 3 --json {options}")
    assert (code, json.loads(out)["answer"]) == (status, answer)


@pytest.mark.parametrize("shape", ["4 6 7", "0 6 3", "1000 1000 3", "40 60 7"])
def test_senseless_or_huge_searches_are_refused(run, shape):
    status, _, err = run("search --fast {} --rows {} --stars {}".format(*shape.split()))
    assert (status, err[:6]) == (2, "Error:")
