"""Several reducers, forwarding, sums, racks and uneven pieces: their file and their figures."""

import copy
import json
import re
from fractions import Fraction
from pathlib import Path

import pytest
import xgi
from msgspec.structs import replace

import design
from design import Batch, InputError, Message, Plan, Server, Term, catalogue, export, limits
from design.plan.validate import validate
from tests.design.cases import K5

SAVED = Path(__file__).with_name("version2.plan.json")
FILE = json.loads(SAVED.read_bytes())
PLAN = Plan(
    (
        Server("a", "fast", (), "east"),
        Server("b", "slow", (0,), "east"),
        Server("c", "fast", (0,), "west"),
    ),
    (
        Batch(Fraction(1, 2), ("a",)),
        Batch(Fraction(1, 2), ("a",)),
        Batch(Fraction(1), ("b",), job=1),
    ),
    (
        Message("a", ("b",), (Term(0, 0, plus=(1,)),)),
        Message("b", ("c",), (Term(0, 0, plus=(1,)),)),
        Message("b", ("c",), (Term(2, 0, 0, 3),)),
        Message("b", ("c",), (Term(2, 0, 1, 3, span=2),)),
    ),
    sums=True,
    forwarding=True,
)


def edited(changes, data=FILE):
    data = copy.deepcopy(data)
    for place, value in changes.items():
        *path, last = (int(key) if key.isdigit() else key for key in re.findall(r"\w+", place))
        inner = data
        for key in path:
            inner = inner[key]
        inner[last] = value
    return json.dumps(data)


def test_a_saved_version_2_plan_opens_whole(tmp_path):
    """The file stays as it is for good: it stands for the plans that users have saved."""
    assert design.load(SAVED) == PLAN
    design.save(PLAN, tmp_path / "plan")
    assert (tmp_path / "plan").read_bytes() == SAVED.read_bytes()


def test_the_spellings_for_writing_by_hand(write):
    changes = {
        "servers[0]": {"name": "a", "rack": "east"},
        "messages[0].terms[0].batch": [1, 0],
        "messages[2].terms[0]": {"batch": [2], "function": 0, "to": "1/3"},
        "messages[3].terms[0]": {"batch": 2, "function": 0, "from": "2/6", "to": 1},
    }
    assert design.load(write(edited(changes))) == PLAN


def test_the_stretches_of_a_value_get_one_denominator(write):
    stretches = [{"to": 0.25}, {"from": "25%", "to": "2/3"}, {"from": "2/3"}]
    terms = [{"batch": 2, "function": 0, **stretch} for stretch in stretches]
    plan = design.load(write(edited({"messages": [{**FILE["messages"][2], "terms": terms}]})))
    pieces = [(term.part, term.span, term.parts) for term in plan.messages[0].terms]
    assert pieces == [(0, 3, 12), (3, 5, 12), (8, 4, 12)]


def test_a_version_1_file_means_the_same_as_version_2(k5, write, tmp_path):
    plan = design.load(write(K5.read_text().replace('"version": 1', '"version": 2')))
    assert plan == k5
    design.save(replace(plan, forwarding=True), tmp_path / "again")
    assert json.loads((tmp_path / "again").read_bytes())["version"] == 1


@pytest.mark.parametrize("name", ["cascaded-4-2-2", "camr-6-2", "racks-6-3-2", "star-3-2"])
def test_plans_come_back_equal(name, tmp_path):
    plan = catalogue.plan(name)
    design.save(plan, tmp_path / "plan")
    assert json.loads((tmp_path / "plan").read_bytes())["version"] == 2
    assert design.load(tmp_path / "plan") == plan
    assert len({plan, design.load(tmp_path / "plan")}) == 1


def test_saving_does_not_turn_a_senders_fault_into_forwarding(tmp_path):
    design.save(replace(PLAN, forwarding=False), tmp_path / "plan")
    assert not design.load(tmp_path / "plan").forwarding


TERM = "messages[3].terms[0]"
VALUE = {"batch": 2, "function": 0}


@pytest.mark.parametrize(
    ("place", "value", "message", "at"),
    [
        ("sums", False, "Only a plan with `sums` has several jobs", "batches[2].job"),
        ("sums", "yes", "Expected `bool`", None),
        ("servers[1].reduces", [0, 0], "already reduced by 'b'", None),
        ("servers[1].rack", " ", "printable", None),
        ("servers[1]", {"name": "b"}, "every server a rack, or none", None),
        ("batches[2].job", 2, "numbered 0 to 1", None),
        ("batches[2].job", -1, "numbered 0 to 1", None),
        ("batches[2].share", "1/2", "Job 1's shares sum to 1/2", "batches"),
        ("messages[0].terms[0].batch", [], "at least one batch", None),
        ("messages[0].terms[0].batch", [0, 0], "each batch once", "messages[0].terms[0]"),
        ("messages[0].terms[0].batch", [0, 2], "different jobs", "messages[0].terms[0]"),
        ("messages[0].terms[0].batch", [0, 3], "from 0 to 2", "messages[0].terms[0]"),
        ("messages[0].terms[0].batch", [-1, 0], "from 0 to 2", None),
        (f"{TERM}.span", 3, "from 1 to 2", None),
        (f"{TERM}.span", 0, "from 1 to 2", None),
        (f"{TERM}.part", 0, "v(2, 0)[0 of 3] and v(2, 0)[0 to 2/3] overlap", TERM),
        (f"{TERM}.parts", 10**101, "from 1 to 1.00e+100", None),
        (f"{TERM}.from", "1/3", "but not both", TERM),
        (TERM, {**VALUE, "from": "1/2", "to": "1/3"}, "got 1/2 and 1/3", None),
        (TERM, {**VALUE, "to": 2}, "got 0 and 2", None),
        (TERM, {**VALUE, "from": ""}, "must be a number", None),
        (TERM, {**VALUE, "form": 0}, "unknown field `form`", None),
    ],
)
def test_a_malformed_file_gives_the_rule_and_the_place(write, place, value, message, at):
    with pytest.raises(InputError, match=re.escape(message)) as error:
        design.load(write(edited({place: value})))
    assert f"`$.{at or place}" in str(error.value)


@pytest.mark.parametrize(
    ("place", "value"),
    [
        ("sums", True),
        ("forwarding", True),
        ("servers[0].rack", "east"),
        ("servers[1].reduces", [0, 1]),
        ("servers[0]", {"name": "f1", "reduces": [0]}),
        ("batches[0].job", 0),
        ("messages[0].terms[0].batch", [0, 1]),
        ("messages[0].terms[0].span", 2),
        ("messages[0].terms[0].to", "1/2"),
    ],
)
def test_a_version_1_file_is_told_to_say_2(write, place, value):
    with pytest.raises(InputError, match='needs "version": 2'):
        design.load(write(edited({place: value}, json.loads(K5.read_text()))))


@pytest.mark.parametrize(
    ("old", "new", "place"),
    [
        ('"messages"', '"messages": [], "messages"', "messages"),
        ('"sums"', '"scheme": {"a": [[{"M": 1, "M": 2}]]}, "sums"', "scheme.a[0][0].M"),
        ('"name": "b"', '"reduces": [], "name": "b"', "servers[1].reduces"),
        ('"name": "a"', '"name": "x", "name": "a\\u003a"', "servers[0].name"),
        ('"job"', '"job": 0, "job"', "batches[2].job"),
        ('"sender": "a"', '"sender": "c", "sender": "a"', "messages[0].sender"),
        ('"batch": 2', '"batch": 1, "b\\u0061tch": 2', "messages[2].terms[0].batch"),
        ('"part": 1', '"part": 0, "part": 1', "messages[3].terms[0].part"),
        ('"part": 1', '"part" : 0, "part": 1', "messages[3].terms[0].part"),
    ],
)
def test_a_key_given_twice_is_refused(write, old, new, place):
    with pytest.raises(InputError, match=re.escape(f"is given twice - at `$.{place}`")):
        design.load(write(SAVED.read_text().replace(old, new, 1)))


def test_colons_in_names_are_not_taken_for_keys(write):
    plan = design.load(write(SAVED.read_text().replace('"b"', '"tcp://b:1"')))
    assert plan.senders == ("a", "tcp://b:1")


def test_the_batches_of_a_sum_count_towards_the_limit_on_terms(monkeypatch):
    monkeypatch.setattr(limits, "MAX_SIZE", limits.MAX_SIZE._replace(terms=5))
    with pytest.raises(InputError, match="4 messages, 6 terms"):
        design.load(SAVED)


def test_pieces_too_varied_to_add_up_are_refused():
    servers = (Server("a", "fast", tuple(range(50))), Server("b", "fast"))
    messages = tuple(Message("b", ("a",), (Term(0, f, 0, 10**99 + f),)) for f in range(50))
    with pytest.raises(InputError, match="common denominator has over 1000 digits"):
        validate(Plan(servers, (Batch(Fraction(1), ("b",)),), messages))


def test_loads_by_server_and_by_rack(k5):
    half = Fraction(1, 2)
    assert (PLAN.functions, PLAN.jobs, PLAN.load) == (1, 2, 3 * half)
    assert PLAN.sent == {"a": half, "b": 1, "c": 0}
    assert PLAN.received == {"a": 0, "b": half, "c": 1}
    assert (PLAN.load_across_racks, PLAN.load_inside_racks) == (1, half)
    assert k5.load_across_racks is k5.load_inside_racks is None


@pytest.mark.parametrize(("K", "r", "s"), [(3, 1, 2), (4, 2, 2), (4, 2, 4), (6, 2, 2)])
def test_the_cascaded_scheme_meets_the_bound_for_several_reducers(K, r, s):
    plan = design.build(K, r=r, s=s, scheme="cascaded")
    assert plan.load == plan.counting_bound >= plan.receiving_bound


def test_a_server_must_receive_what_it_lacks():
    """With 4, 12 and 12 twelfths stored, the optimum is 2/9."""
    servers = tuple(Server(name, "fast", (i,)) for i, name in enumerate("abc"))
    batches = (Batch(Fraction(1, 3), ("a", "b", "c")), Batch(Fraction(2, 3), ("b", "c")))
    plan = Plan(servers, batches, ())
    assert (plan.counting_bound, plan.lower_bound) == (Fraction(1, 9), Fraction(2, 9))


def test_the_bounds_count_a_sum_once():
    """One message delivers the sum of three batches, where their values would take three."""
    batches = (Batch(Fraction(1, 3), ("b",)),) * 3
    message = Message("b", ("a",), (Term(0, 0, plus=(1, 2)),))
    plan = Plan((Server("a", "fast", (0,)), Server("b", "fast")), batches, (message,), sums=True)
    assert plan.load == plan.counting_bound == plan.receiving_bound == 1
    assert plan.uncoded_load == 3


def test_no_known_scheme_is_below_the_bounds():
    for plan in map(catalogue.plan, catalogue.names()):
        assert plan.lower_bound <= plan.load
        assert 1 <= plan.needed_computation <= plan.computation_load


@pytest.mark.parametrize(("K", "r"), [(3, 2), (6, 3)])
def test_the_computation_that_the_conventional_scheme_needs(K, r):
    stored = Fraction(r, K)
    assert (
        design.build(K, r=r, scheme="conventional").needed_computation == stored + (1 - stored) * r
    )


def test_exports_and_notebooks_show_racks_jobs_and_pieces(tmp_path):
    export.write_hif(PLAN, tmp_path / "plan.json")
    hypergraph = xgi.read_hif(tmp_path / "plan.json")
    assert (hypergraph.nodes["c"]["rack"], hypergraph.edges[2]["job"]) == ("west", 1)
    export.write_graphml(PLAN, tmp_path / "plan")
    assert ">west<" in (tmp_path / "plan").read_text()
    html = PLAN._repr_html_()
    for text in ("2 jobs of sums", "west", "<th>job</th>", "v(0 + 1, 0)", "v(2, 0)[1/3 to 1]"):
        assert text in html
