"""Files as people type them, files without end, and a solver that runs out of time."""

import json
import os
from fractions import Fraction

import pytest
from msgspec.structs import replace

import design
import verify
from design import InputError, fileio
from design.planner import (
    Cluster,
    Node,
    Workload,
    best_shuffle,
    chart,
    choose,
    least_load,
    linear,
    read_cluster,
)
from design.planner.one_shot import one_shot_programme
from design.planner.placement import Problem
from tests.verify.plans import FORWARDING

ONE = '[[servers]]\nname = "a"\n'
SPELLINGS = [" east 1 ", "East 1", "east  1", "east1", "east\u00a01", "east 1\u200b", "\teast 1"]


@pytest.mark.parametrize("typed", SPELLINGS)
def test_a_rack_is_the_same_however_it_is_typed(write, tmp_path, typed):
    design.save(design.build(3, scheme="conventional", r=2), tmp_path / "plan")
    written = json.loads((tmp_path / "plan").read_text()) | {"version": 2}
    for server, rack in zip(written["servers"], ["east 1", typed, "east 1"], strict=True):
        server["rack"] = rack
    plan = design.load(write(json.dumps(written)))
    assert {server.rack for server in plan.servers} == {"east 1"}
    assert plan.load_across_racks == 0


def test_racks_made_in_python_may_not_look_alike():
    plan = design.build(2, scheme="conventional", r=1)
    first, second = plan.servers
    servers = replace(first, rack="east"), replace(second, rack=" East")
    with pytest.raises(InputError, match="differ only in case or spaces"):
        verify.prove(replace(plan, servers=servers))


@pytest.mark.parametrize("typed", SPELLINGS)
def test_so_is_a_machine(write, typed):
    text = f'{ONE}machine = "east 1"\n[[servers]]\nname = " b "\nmachine = "{typed}"'
    servers = read_cluster(write(text)).servers
    assert [(node.name, node.machine) for node in servers] == [("a", "east 1"), ("b", "east 1")]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (ONE + "a." * 20_000 + "a = 1", "line 3 has a key or value with over 8 dots"),
        ("[" + '"=" . ' * 20_000 + "a]", "over 8 dots"),
        ('x = {y = """a"""", ' + "'a'." * 20_000 + "a = 1}", "over 8 dots"),
        ("".join(f"k{n}.a.a.a.a = 1\n" for n in range(60_000)), "over 200,000 tables"),
        (ONE + 'storage =\u00a0"1/2"', r"no-break space \(U\+00A0\)"),
        (ONE + "storage = “1/2”", "left double quotation mark"),
        (ONE + "storage = 1/2  # a half\u00a0", "go in quotes"),
        (ONE + "storage = 1/2\n", "go in quotes"),
        ("multicast = False\n", "lower case"),
        (ONE + "cores = 1\ncores = 2\n", r"Cannot overwrite.*\)$"),
        (ONE + 'storage = "1/2\n', r"line 3, column \d+\)$"),
        (ONE + 'machine = " "', "machine is empty"),
    ],
    ids=lambda text: ascii(text[-30:]),
)
def test_bad_toml_is_refused_with_its_own_cause(write, text, cause):
    with pytest.raises(InputError, match=cause):
        read_cluster(write(text))


def test_dots_in_names_and_comments_are_no_keys(write):
    name = ".".join("abcdefghijklm")
    assert read_cluster(write(f'# {name}\n[[servers]]\nname = "{name}"')).names == [name]


@pytest.mark.skipif(not os.path.exists("/dev/zero"), reason="needs a file without end")
@pytest.mark.parametrize("read", [design.load, design.from_pda, read_cluster])
def test_a_file_without_end_is_refused(monkeypatch, read):
    monkeypatch.setattr(fileio, "MOST_UNANNOUNCED_BYTES", 10**7)
    with pytest.raises(InputError, match="has over 10,000,000 bytes"):
        read("/dev/zero")


def test_a_plan_that_forbids_forwarding_is_not_told_to_change_its_version(write):
    text = FORWARDING.read_text().replace('"version": 1', '"version": 2, "forwarding": false')
    (failure,) = verify.prove(design.load(write(text))).failures
    assert failure.reason.endswith('but the file has "forwarding": false')


def test_options_are_parsed_or_refused():
    node = Node("a", storage=0.1, reduces="100%")
    assert (node.storage, node.reduces) == (Fraction(1, 10), 1)
    with pytest.raises(InputError, match="multicast must be true or false"):
        Cluster((node,), multicast="no")
    with pytest.raises(InputError, match="`kinds` must be"):
        choose(Cluster((Node("a"),)), Workload.unplaced(10), kinds="coded")
    with pytest.raises(InputError, match="`whole` must be"):
        verify.prove(design.build(5, 0.6), whole="no")


def test_a_time_out_gives_a_plan_that_is_not_called_optimal(monkeypatch, caplog):
    rooms = [Fraction(n, 5) for n in range(1, 5)]
    placement = least_load(rooms, ["1/4"] * 4).plan
    monkeypatch.setattr(linear, "MOST_SECONDS", 0)
    for found in least_load(rooms, ["1/4"] * 4), best_shuffle(placement):
        assert (found.optimal_over, found.searched) == (None, "nothing")
        assert found.standing.method == "counting"
        assert found.bound <= Fraction(3, 10) <= found.plan.load
        assert verify.prove(found.plan).verdict == "proved"
    labels = chart.figure(rooms, placement).axes[0].get_legend_handles_labels()[1]
    assert "least one-shot XOR load" not in labels
    assert "ran out of time" in caplog.text


def test_a_time_out_in_choosing_the_shares_still_gives_a_plan(monkeypatch, caplog):
    monkeypatch.setattr(linear, "MOST_SECONDS", 0)
    plan = least_load(["1/5", "2/5", "3/5"]).plan
    assert verify.prove(plan).verdict == "proved"
    assert "the shares of the functions are equal, and not chosen" in caplog.text


def test_highs_itself_is_stopped(monkeypatch):
    problem = Problem.within([Fraction(n, 10) for n in range(1, 9)], [[k] for k in range(8)])
    programme = one_shot_programme(problem)
    monkeypatch.setattr(linear.time, "monotonic", lambda: 0)
    with pytest.raises(linear.Unsolved, match="Time limit"):
        programme.solve(seconds=1e-6)
