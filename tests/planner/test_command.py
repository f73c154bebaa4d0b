"""`python -m design plan`, and cluster files."""

import json
from fractions import Fraction

import pytest
from msgspec.structs import replace

import design
import verify.__main__
from design.planner import Cluster, Node, cluster_text, read_cluster

REFERENCE = 'rate = "100mbit"\n' + "".join(
    f'[[servers]]\nname = "{name}"\nstorage = "{"2/3" if name[0] == "f" else "1/2"}"\n'
    for name in ("f1", "f2", "f3", "s1", "s2")
)
ONE = '[[servers]]\nname = "a"\n'


def test_a_cluster_gets_its_least_load_and_a_chart(run, write, tmp_path):
    status, out, _ = run(f"plan --cluster {write(REFERENCE)} --output p.json --plot p.svg --json")
    found = json.loads(out)
    assert (status, found["L"], found["gap"], found["optimal"]) == (0, "1/9", "0", True)
    proof = json.loads(run("--plan p.json --json", verify.__main__.command)[1])
    assert (proof["verdict"], proof["L"]) == ("proved", "1/9")
    chart = (tmp_path / "p.svg").read_text()
    assert all(label in chart for label in ("bound on any shuffle", "asymmetric", "this plan"))


def test_with_a_size_it_gets_its_least_time(run, write, tmp_path, caplog):
    status, out, _ = run(f"plan --cluster {write(REFERENCE)} --input-size 4GB --output p --json")
    found = json.loads(out)
    assert (status, found["kind"], found["transport"]) == (0, "coded", "multicast")
    assert found["seconds"] * 2 < found["plain_seconds"]
    assert "taken to map 200 MB/s" in caplog.text
    assert str(design.load(tmp_path / "p").load) == found["L"]


def test_a_placement_gets_its_messages(run, tmp_path):
    design.save(replace(design.build(5, 0.6, r_star=2), messages=()), tmp_path / "placed.json")
    status, out, _ = run("plan --placement placed.json --output p.json")
    assert status == 0
    assert "Optimal: with this placement" in out
    assert design.load(tmp_path / "p.json").load == Fraction(1, 9)


def test_only_a_placement_may_leave_out_its_messages(run, tmp_path):
    design.save(design.build(5, 0.6, r_star=2), path := tmp_path / "placed.json")
    written = json.loads(path.read_text())
    del written["messages"]
    path.write_text(json.dumps(written))
    assert run("plan --placement placed.json --output p.json")[0] == 0
    assert design.load(tmp_path / "p.json").load == Fraction(1, 9)
    with pytest.raises(design.InputError, match="missing required field `messages`"):
        design.load(path)


def test_a_batch_that_nobody_maps_is_named(run, tmp_path):
    plan = design.build(5, 0.6)
    batches = (*plan.batches[:-1], replace(plan.batches[-1], mappers=()))
    design.save(replace(plan, batches=batches, messages=()), tmp_path / "placed.json")
    status, _, err = run("plan --placement placed.json")
    assert status == 2
    assert "placed.json: No server maps batch 5 - at `$.batches[5].mappers`" in err


def test_a_cluster_survives_its_file(write):
    nodes = (
        Node(
            'a "b" \\ é😀',
            123456789.5,
            Fraction(1, 3),
            3125000,
            Fraction(1, 4),
            2**31,
            "\x7f",
            1.5,
        ),
        Node("2", storage=2 * 10**9 + 1),
    )
    cluster = Cluster(nodes, "switched", 12.5e6, False, 1e6)
    assert read_cluster(write(cluster_text(cluster))) == cluster


@pytest.mark.parametrize("written", ['"1/2"', "0.5", '"0.5"', '"50%"', '"0,5"', '" 1/2 "'])
def test_a_share_as_people_type_it(write, written):
    cluster = read_cluster(write(f'\ufeffnetwork = "Shared"\r\n{ONE}storage = {written}'))
    assert cluster.servers[0].storage == Fraction(1, 2)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "1 to 10,000 servers"),
        (ONE + "storage = 1/2", "line 3"),
        (ONE + "storage = 2", "server 1 ('a'): storage must be a share up to 1"),
        (ONE + "storage = -0.5", "cannot be negative"),
        (ONE + "storage = nan", "storage must be a number"),
        (ONE + 'storage = "2GB"', "so give --input-size"),
        (ONE + 'storage = "1/3"', "too little storage: the servers can hold only 1/3"),
        (ONE + "speed = 200", "speed must be a rate"),
        (ONE + 'stroage = "1/2"', "did you mean storage?"),
        (ONE + 'network = "shared"', "above the first [[servers]]"),
        (ONE + 'reduces = "1/2"', "sum to 1/2, not 1"),
        (ONE + ONE, "servers 1 and 2 are both named 'a'"),
        (ONE + "[[servers]]", "server 2 has no name"),
        ('[servers]\nname = "a"', "under a line [[servers]]"),
        ('network = "wifi"\n' + ONE, '"shared" or "switched"'),
        ('multicast = "no"\n' + ONE, "true or false"),
    ],
)
def test_a_bad_cluster_file_is_named_with_the_cause(run, write, text, cause):
    path = write(text)
    status, out, err = run(f"plan --cluster {path}")
    assert (status, out) == (2, "")
    assert str(path) in err
    assert cause in err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "give one of"),
        ("--cluster a --placement b", "give one of"),
        ("--placement a --input-size 1GB", "needs --cluster"),
        ("--cluster a --output ./a", "would overwrite"),
        ("--cluster a --plot b.png --input-size 1GB", "for the least load"),
    ],
)
def test_options_that_do_not_go_together(run, line, cause):
    status, _, err = run(f"plan {line}")
    assert status == 2
    assert cause in err
