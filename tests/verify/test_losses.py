from fractions import Fraction
from itertools import combinations

import pytest
from msgspec.structs import replace

import design
from design import catalogue
from tests.verify import plans
from tests.verify.judge import expected_failures, shortfalls
from tests.verify.plans import REFERENCE
from verify.kernel import losses


@pytest.mark.parametrize(("lost", "load"), [("s1", "5/36"), ("s1,s2", "1/6")])
def test_reference_losses(run, k5, lost, load):
    result = run(f"--without {lost} --json", plan=k5)
    assert (result.status, result.data["L"], result.data["L_intact"]) == (0, load, "1/9")
    assert result.data["without"] == lost.split(",")


@pytest.mark.parametrize("f", range(1, 5))
def test_load_without_slow_servers_follows_the_formula(run, f):
    a, b, r_star = 4, 4, Fraction(2)
    lost = ",".join(f"s{i + 1}" for i in range(f))
    data = run(f"--K 8 --lambda 0.5 --r-star 2 --without {lost} --json").data
    assert data["L"] == str((1 - r_star / a) * ((b - f) / (b * (r_star + 1)) + f / (b * r_star)))


def test_recovery_plan_is_exported(run):
    assert run(f"{REFERENCE} --without s1 --without f2 --export left.json").status == 0
    left = design.load("left.json")
    assert [server.name for server in left.servers] == ["f1", "f3", "s2"]
    assert left.functions == 3
    assert not expected_failures(left)


def test_a_name_may_hold_a_comma(run, k5):
    plan = plans.renamed(k5, {"s1": "rack 1, left"})
    assert run("--json --without", "rack 1, left", plan=plan).data["L"] == "5/36"


def test_losing_every_holder_names_the_batch(run):
    result = run(f"{REFERENCE} --without f2,f3,s1 --json")
    assert (result.status, result.data["failures"][0]["batch"]) == (1, 2)
    assert "batch 2 has no holder" in run(f"{REFERENCE} --without f2,f3,s1").out


@pytest.mark.parametrize(("most", "cases"), [(0, 1), (1, 6), (2, 16)])
def test_tolerate_gives_the_worst_of_all_losses(run, k5, most, cases):
    names = [server.name for server in k5.servers]
    every = (lost for size in range(most + 1) for lost in combinations(names, size))
    worst = max(design.recover(k5, lost).load for lost in every)
    result = run(f"--tolerate {most} --json", plan=k5)
    assert (result.status, result.data["L_worst"], result.data["losses"]) == (0, str(worst), cases)
    assert design.recover(k5, result.data["without"]).load == worst
    assert f" {worst} 6" in run(f"--tolerate {most}", plan=k5).lines[2]


@pytest.mark.parametrize(
    ("line", "lost", "reason"),
    [
        (f"{REFERENCE} --tolerate 3", ["f1", "f2", "s1"], "batch 0 has no holder"),
        (f"{REFERENCE} --r-star 3 --tolerate 3", ["f1", "f2", "f3"], "no fast server is alive"),
        ("--K 30 --lambda 0.5 --r-star 1 --tolerate 99", ["f1", "s1"], "batch 0 has no holder"),
    ],
)
def test_tolerate_is_refuted_naming_the_set(run, line, lost, reason):
    result = run(f"{line} --json")
    assert (result.status, result.data["without"], result.data["L_worst"]) == (1, lost, None)
    assert f"without {', '.join(lost)}, {reason}" in run(line).out


def test_a_wrong_plan_tolerates_nothing(run, k5):
    result = run("--tolerate 1 --json", plan=replace(k5, messages=k5.messages[1:]))
    assert (result.status, result.data["without"], len(result.data["failures"])) == (1, [], 3)


def mapping_everything(plan):
    names = tuple(server.name for server in plan.servers)
    return replace(plan, batches=tuple(replace(b, mappers=names) for b in plan.batches))


def doing_one_function(plan):
    servers = tuple(replace(s, reduces=(0,) * (s.name == "f1")) for s in plan.servers)
    messages = tuple(design.Message("f2", ("f1",), (design.Term(b, 0),)) for b in (2, 5))
    return design.Plan(servers, plan.batches, messages)


@pytest.mark.parametrize(
    "cheat",
    [
        lambda plan, lost: plan,
        lambda plan, lost: mapping_everything(design.recover(plan, lost)),
        lambda plan, lost: doing_one_function(design.recover(plan, lost)),
    ],
    ids=["keeps the lost server", "maps anew", "drops functions"],
)
def test_a_correct_plan_for_another_task_is_no_recovery(run, monkeypatch, k5, cheat):
    assert not expected_failures(cheat(k5, ["s1"]))
    monkeypatch.setattr(losses, "recover", cheat)
    result = run("--without s1 --json", plan=k5)
    assert (result.status, result.data["verdict"]) == (3, "unknown")


@pytest.mark.parametrize("name", ["cascaded-4-2-2", "racks-6-3-2", "star-3-2", "camr-6-2"])
def test_version_2_plans_survive_any_one_loss(run, name):
    plan = catalogue.plan(name)
    result = run("--tolerate 1 --no-whole --json", plan=plan)
    assert (result.status, result.data["losses"]) == (0, len(plan.servers) + 1)
    assert run("--export left.json --without", plan.servers[0].name, plan=plan).status == 0
    assert not shortfalls(design.load("left.json"))


def test_a_builder_that_gives_up_refutes_nothing(run, monkeypatch, k5):
    def give_up(plan, lost):
        raise design.Unrecoverable("too hard")

    monkeypatch.setattr(losses, "recover", give_up)
    for line in "--without s1", "--tolerate 1":
        assert "Verdict: unknown. No plan was built: too hard." in run(line, plan=k5).out
        assert run(f"{line} --json", plan=k5).status == 3
