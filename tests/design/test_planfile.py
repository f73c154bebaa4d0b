import json
import re
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import design
import verify
from design import Batch, InputError, Message, Plan, Server, Term, limits
from design.plan.validate import validate
from tests.design.cases import K5, named, small_plans


def edited(place, value):
    """The reference file with one value replaced, at a place such as `batches[0].share`."""
    data = inner = json.loads(K5.read_text())
    *path, last = (int(key) if key.isdigit() else key for key in re.findall(r"\w+", place))
    for key in path:
        inner = inner[key]
    inner[last] = value
    return json.dumps(data)


def test_plans_come_back_equal_and_save_to_the_same_bytes(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    for plan in (*small_plans(4), named('é "x"', "雲")):
        design.save(plan, first)
        assert design.load(first) == plan
        design.save(design.load(first), second)
        assert first.read_bytes() == second.read_bytes()


def test_the_layout_is_that_of_the_reference_file(k5, tmp_path):
    design.save(k5, tmp_path / "plan")
    assert (tmp_path / "plan").read_text().splitlines() == K5.read_text().splitlines()


def test_a_failed_save_keeps_the_old_file(k5, write):
    path = write("old")
    with pytest.raises(InputError, match="must be JSON data"):
        design.save(replace(k5, scheme={"name": object()}), path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


def test_a_byte_order_mark_and_crlf_change_nothing(k5, write):
    assert design.load(write("\ufeff" + K5.read_text().replace("\n", "\r\n"))) == k5


def test_a_role_may_be_in_any_letter_case(k5, write):
    assert design.load(write(K5.read_text().replace('"fast"', '"Fast "'))) == k5


def test_a_saved_version_1_plan_opens_whole(tmp_path):
    """The file stays as it is for good: it stands for the plans that users have saved."""
    saved = Path(__file__).with_name("version1.plan.json")
    plan = design.load(saved)
    assert plan == Plan(
        (Server("α", "fast", (2, 0)), Server("node 2", "fast", (1,)), Server("s", "slow")),
        (Batch(Fraction(1, 3), ("α", "s")), Batch(Fraction(2, 3), ("node 2", "s"))),
        (
            Message("s", ("α", "node 2"), (Term(0, 1), Term(1, 0, 0, 2))),
            Message("node 2", ("α",), (Term(1, 0, 1, 2),)),
            Message("s", ("α",), (Term(1, 2),)),
        ),
        {"name": "by hand", "source": {"pages": [3, 4]}},
    )
    assert (plan.load, verify.prove(plan).verdict) == (Fraction(4, 9), "proved")
    design.save(plan, tmp_path / "again")
    assert json.loads((tmp_path / "again").read_bytes()) == json.loads(saved.read_bytes())


def test_a_plan_that_the_first_release_saved_is_saved_again_as_it_was(tmp_path):
    saved = Path(__file__).with_name("released.plan.json")
    plan = design.load(saved)
    assert (plan.load, verify.prove(plan).verdict) == (Fraction(23, 56), "proved")
    design.save(plan, tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == saved.read_bytes()


def test_shares_are_read_exactly(write):
    shares = iter(
        ["0.1", "1e-1", '"10%"', '"1/5"', "0.3000000000000000000001", "0.1999999999999999999999"]
    )
    plan = design.load(write(re.sub('"1/6"', lambda _: next(shares), K5.read_text())))
    assert [batch.share for batch in plan.batches[:3]] == [Fraction(1, 10)] * 3
    assert plan.batches[4].share == Fraction(3, 10) + Fraction(1, 10**22)


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ("format", "plan", '"coded-shuffle-plan"'),
        ("version", 3, "version 1 and version 2"),
        ("servers", [], "1 to 10,000 servers"),
        ("servers[1].name", "f1", "Two servers"),
        ("servers[1].name", "f\n2", "printable"),
        ("servers[1].role", "quick", '"fast" or "slow"'),
        ("servers[1].reduces[0]", 0, "already reduced by 'f1'"),
        ("servers[1].reduces[0]", 10**18, "numbered 0 to 2"),
        ("batches", [], "sum to 0"),
        ("batches[2].share", 0, "above 0"),
        ("batches[2].share", "1/0", "must be a number"),
        ("batches[2].share", "1e999999999", "must be a number"),
        ("batches[2].share", True, "must be a number"),
        ("batches[2].share", [1, 6], "must be a number"),
        ("batches[2].mappers[1]", "f9", "No server is named 'f9'"),
        ("batches[2].mappers", ["f1", "f1"], "listed twice"),
        ("messages[1].sender", "s3", "No server"),
        ("messages[1].receivers[2]", "F1", "there is 'f1'"),
        ("servers[1].role", None, '"fast" or "slow"'),
        ("messages[1].terms", [], "at least one term"),
        ("messages[1].terms[2].batch", 6, "from 0 to 5"),
        ("messages[1].terms[2].batch", -1, "from 0 to 5"),
        ("messages[1].terms[2].function", 3, "from 0 to 2"),
        ("messages[1].terms[2].function", "0", "Expected `int`"),
        ("messages[1].terms[2].part", 1, "from 0 to 0"),
        ("messages[1].terms[2].parts", 0, "from 1 to 10000"),
        ("messages[1].terms[2].parts", 10**18, "from 1 to 10000"),
        ("messages[1].terms[2]", {"batch": 0, "function": 2, "parts": 2}, "cut in 2 here"),
        ("messages[1].terms[2]", {"batch": 0, "functon": 2}, "unknown field `functon`"),
    ],
)
def test_a_malformed_file_gives_the_rule_and_the_place(write, place, value, message):
    with pytest.raises(InputError, match=re.escape(message)) as error:
        design.load(write(edited(place, value)))
    assert f"`$.{place}" in str(error.value)


def test_shares_must_sum_to_one(write):
    with pytest.raises(InputError, match="sum to 7/6"):
        design.load(write(edited("batches[0].share", "1/3")))


def test_broken_json_gives_the_line(write):
    with pytest.raises(InputError, match=r'near .{"name": "f3".*line 7, column 5'):
        design.load(write(K5.read_text().replace("[1]},", "[1]}")))
    with pytest.raises(InputError, match="is empty"):
        design.load(write("\n"))


def test_unreadable_files_are_bad_input(tmp_path, write):
    (tmp_path / "wide").write_text(K5.read_text(), encoding="utf-16")
    deep = write('{"scheme": ' + "[" * 100_000)
    for path, message in [
        ("missing", "cannot read"),
        (".", "cannot read"),
        ("wide", "UTF-8"),
        (deep, "deeply"),
    ]:
        with pytest.raises(InputError, match=message):
            design.load(tmp_path / path)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=3,
)
PLACES = [
    "scheme",
    "servers[0].name",
    "servers[0].reduces",
    "batches[0].share",
    "messages[0].terms[0].parts",
]


@settings(derandomize=True, database=None, deadline=None)
@given(st.sampled_from(PLACES), JSON)
def test_any_edit_is_refused_or_gives_a_usable_plan(tmp_path_factory, place, value):
    path = tmp_path_factory.getbasetemp() / "edited.json"
    path.write_text(edited(place, value))
    try:
        plan = design.load(path)
    except InputError:
        return
    assert 0 < plan.lower_bound <= plan.uncoded_load


@pytest.mark.parametrize(
    ("change", "place"),
    [
        ({"servers": ("f1",)}, "servers[0]"),
        ({"batches": [Batch(Fraction(1), ("f1",))]}, "batches"),
        ({"batches": (Batch(1.0, ("f1",)),)}, "batches[0].share"),
        ({"batches": (Batch(Fraction(1), "f1"),)}, "batches[0].mappers"),
        ({"messages": (Message("s1", ("f1",), (Term(0.0, 0),)),)}, "messages[0].terms[0]"),
        ({"messages": (Message("s1", ("f1",), (Term(9, 0),)),)}, "messages[0].terms[0].batch"),
    ],
)
def test_a_plan_made_in_python_is_checked_even_if_copied_from_a_checked_one(k5, change, place):
    with pytest.raises(InputError, match=re.escape(f"`$.{place}`")):
        validate(replace(k5, **change))


def test_plans_and_files_past_the_limits_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "MAX_SIZE", limits.Size(6, 1, 100, 100))
    with pytest.raises(InputError, match=r"has 6 batches, 2 messages.*resolvable"):
        design.load(K5)
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 100)
    with pytest.raises(InputError, match="bytes; the limit is 100"):
        design.load(K5)


def test_a_short_plan_that_lacks_too_many_values_is_refused():
    plan = named("a", "b")
    servers = (replace(plan.servers[0], reduces=tuple(range(10_000))), plan.servers[1])
    batches = (Batch(Fraction(1, 4000), ("b",)),) * 4000
    with pytest.raises(InputError, match="lack 40,000,000 values"):
        validate(replace(plan, servers=servers, batches=batches))
