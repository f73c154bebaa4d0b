"""Per-line jobs give a plain loop's results."""

import datetime as dt
from collections import Counter
from decimal import Decimal
from fractions import Fraction
from itertools import product
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import design
from executor import MapReduce, RunFailed
from executor.jobs.values import dumps, key_bytes, loads
from tests.executor.data import K5, lines, plain_loop
from tests.executor.frames.samples import OBJECTS, PARIS
from tests.executor.simulation import simulate

KEYS = [
    *(1, 1.0, True, np.int64(1), 0.0, -0.0, False, 0.5, Fraction(1, 2), Decimal("0.5")),
    *(2**70, 2.0**70),
    *(
        None,
        "",
        "1",
        b"1",
        "é",
        "e\u0301",
        "😀",
        "\ud800",
        (),
        (1, "a"),
        (1.0, "a"),
        (None, (b"",)),
    ),
    *(float("inf"), frozenset("ab"), dt.date(2020, 1, 1), dt.datetime(2020, 1, 1)),
    *(dt.time(1), dt.time(1, fold=1)),
]
NOON = dt.datetime(2024, 3, 30, 12, tzinfo=PARIS)  # the clocks change that night
REPEATED = dt.datetime(2024, 10, 27, 2, 30, tzinfo=PARIS)
RICH_KEYS = [
    *("fig", np.str_("fig"), np.str_("fig\0"), b"fig", np.bytes_(b"fig"), True, np.True_),
    *(NOON, NOON.astimezone(dt.UTC), NOON.astimezone(ZoneInfo("Asia/Tokyo")), pd.Timestamp(NOON)),
    *(REPEATED, REPEATED.replace(fold=1), REPEATED.astimezone(dt.UTC), NOON.replace(tzinfo=None)),
    *(pd.Timestamp(NOON) + pd.Timedelta(1), pd.Timedelta(1), pd.Timedelta(-1000), pd.NaT, None),
    *(dt.timedelta(microseconds=-1), pd.Interval(0, 1), pd.Interval(0.0, 1.0), (0, 1, "right")),
    *(pd.Period("2024-01"), pd.Period("2024-01-01")),
]
SEEDED = settings(derandomize=True, deadline=None, max_examples=150, database=None)
atoms = st.none() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
keys = st.recursive(atoms | st.sampled_from(KEYS), lambda k: st.tuples(k, k), max_leaves=3)


def test_equal_keys_meet_and_values_keep_the_order_of_lines(tmp_path):
    text = [str(number) for number in range(500)]
    (tmp_path / "in").write_text("\n".join(text))

    def mapper(line):
        yield KEYS[int(line) * 7 % len(KEYS)], line

    results = simulate(K5, MapReduce(mapper, lambda key, values: values), tmp_path, rounds=3)
    expected = plain_loop(mapper, lambda key, values: values, text)
    assert len(results) == len(expected)
    assert {(type(k), k): v for k, v in results} == {(type(k), k): v for k, v in expected.items()}


def test_a_combiner_changes_no_result(text):
    def mapper(line):
        return ((word[0], len(word)) for word in line.split())

    def total(key, values):
        return sum(values)

    expected = plain_loop(mapper, total, lines(text))
    assert dict(simulate(K5, MapReduce(mapper, total, total), text)) == expected


def test_a_plan_of_sums_adds_values_with_the_combiner(text):
    def mapper(line):
        return ((word[0], len(word)) for word in line.split())

    def total(key, values):
        return sum(values)

    plan = design.build(3, scheme="compressed", r=2)
    totals = Counter()
    for key, result in simulate(plan, MapReduce(mapper, total, total), text):
        totals[key] += result
    assert totals == plain_loop(mapper, total, lines(text))


@SEEDED
@given(keys, keys)
def test_key_bytes_are_equal_exactly_when_keys_are(one, other):
    assert (key_bytes(one) == key_bytes(other)) == (len({one, other}) == 1)


def test_keys_of_numpy_and_pandas_meet_those_of_python_that_they_equal():
    for one, other in product(RICH_KEYS, repeat=2):
        same = key_bytes(one) == key_bytes(other)
        assert same == (len({one, other}) == 1), (one, other)


@pytest.mark.parametrize("value", OBJECTS, ids=ascii)
def test_values_keep_their_zones_and_nanoseconds(value):
    copy = loads(dumps(value))
    assert (type(copy), repr(copy)) == (type(value), repr(value))


def test_a_zone_keeps_its_rules():
    next_day = loads(dumps(NOON)) + dt.timedelta(days=1)
    assert next_day.isoformat() == "2024-03-31T12:00:00+02:00"


def test_a_dict_keeps_its_order():
    assert list(loads(dumps({"b": 1, "c": 2, "aa": 3}))) == ["b", "c", "aa"]


@pytest.mark.parametrize(
    "value",
    [[1, (2.0, [True])], {"b": {1, "x"}, 2: None}, Counter("aab"), -0.0, 1j, "\ud800", b"", 2**200],
)
def test_values_keep_their_types(value):
    copy = loads(dumps(value))
    assert (copy, type(copy), dumps(copy)) == (value, type(value), dumps(value))


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ((object(), 1), "key of type object"),
        (([1], 1), "unhashable type: 'list'"),
        ((float("nan"), 1), "NaN cannot be a key"),
        (("key", range(3)), "value of type range"),
        ("ab", r"must yield \(key, value\) pairs; got 'ab'"),
    ],
)
def test_an_unsupported_key_or_value_is_named(pair, message, text):
    with pytest.raises(RunFailed, match=message):
        simulate(K5, MapReduce(lambda line: [pair], lambda key, values: 0), text)


class Returning(MapReduce):
    def reduce(self, values):
        return dict(super().reduce(values))


@pytest.mark.parametrize(
    ("kind", "reducer", "message"),
    [
        (MapReduce, lambda key, values: (v for v in values), "not yield it\nThe key was 'k'"),
        (Returning, lambda key, values: 0, "must yield its results; got a dict"),
    ],
)
def test_a_reducers_mistake_is_named(kind, reducer, message, text):
    with pytest.raises(RunFailed, match=message):
        simulate(K5, kind(lambda line: [("k", 1)], reducer), text)


def test_a_result_that_is_not_json_is_shown():
    with pytest.raises(TypeError, match=r"cannot write \('k', range\(0, 2\)\) as JSON"):
        MapReduce(list, max).format(("k", range(2)))
