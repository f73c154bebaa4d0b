"""Rows come back from their bytes as pandas had them, and equal keys hash alike."""

import datetime as dt
import pickle
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from design import InputError
from executor.frames import hook
from executor.frames.protocol import InputPartition
from executor.frames.worker import codec, hashing, tables
from tests.executor.frames.samples import (
    DATES,
    KINDS,
    PARIS,
    TIMES,
    WORDS,
    arrow,
    assert_identical,
    draw,
    objects,
)


def regrouped(frames, targets, outputs):
    """Each output partition, by way of pieces that cut every input partition in two."""
    meta = frames[0].iloc[:0]
    pieces = []
    for number, (frame, where) in enumerate(zip(frames, targets, strict=True)):
        table = as_table(codec.aligned(frame, meta.columns), where)
        for position, ends in enumerate([(0, 1), (1, 3)], 2 * number):
            pieces.append(tables.piece(table, *ends, 3, position))
    shuffled = [piece for piece in reversed(pieces) if tables.rows(piece)]
    arrived = tables.unpack(tables.pack(tables.merge_small(shuffled)))
    return (tables.to_frame(tables.select(arrived, range(n, n + 1)), meta) for n in range(outputs))


def as_table(frame, targets):
    return tables.from_frame(frame, np.array(targets, int), True, InputPartition(0, 0))


def as_bytes(frame, targets):
    return tables.pack([as_table(frame, targets)]).tobytes()


def joined(*columns):
    frames = [pd.DataFrame({"x": column}) for column in columns]
    return next(regrouped(frames, [np.zeros(len(frame), int) for frame in frames], 1)).x


@pytest.mark.parametrize("seed", range(len(KINDS)))
def test_random_frames_come_back_as_pandas_would_regroup_them(seed):
    chance = np.random.default_rng(seed)
    kinds = [list(KINDS)[seed], *chance.choice(list(KINDS), 4)]
    whole = pd.DataFrame({n: draw(kind, 60, chance) for n, kind in enumerate(kinds)})
    if seed % 2:
        whole.index = pd.Index(whole[0], dtype=whole[0].dtype, name="level")
    elif seed % 4:
        whole.index = pd.MultiIndex.from_arrays([draw("zoned", 60, chance), range(60)])
    targets, cuts = chance.integers(3, size=60), sorted(chance.integers(61, size=3))
    spans = [slice(*span) for span in zip([0, *cuts], [*cuts, 60], strict=True)]
    frames = [
        whole.iloc[span, chance.permutation(5) if n else slice(5)] for n, span in enumerate(spans)
    ]
    for output, ours in enumerate(regrouped(frames, [targets[span] for span in spans], 3)):
        assert_identical(ours, whole[targets == output])


@pytest.mark.parametrize("kind", KINDS)
def test_equal_rows_give_equal_bytes_however_they_lie_in_memory(kind):
    column = draw(kind, 40, np.random.default_rng(0))
    copies = [
        column[3:],
        pd.concat([column[3:20], column[20:]]),
    ]
    if kind != "objects":  # their pickles show which of their parts are one object
        copies.append(pickle.loads(pickle.dumps(column[3:])))
    assert len({as_bytes(copy.to_frame(), np.arange(37) % 2) for copy in copies}) == 1


def test_what_lies_under_a_null_is_not_in_the_bytes():
    def digest(hidden):
        data, mask = np.array([1, hidden]), np.array([False, True])
        valid = pa.py_buffer(bytes([1]))
        in_arrow = pa.Array.from_buffers(pa.int64(), 2, [valid, pa.py_buffer(data)])
        columns = pd.arrays.IntegerArray(data, mask), pd.arrays.ArrowExtensionArray(in_arrow)
        return as_bytes(pd.DataFrame(dict(enumerate(columns))), [0, 0])

    assert digest(5) == digest(6)


def test_the_digest_sees_one_value_or_one_target_change():
    def digest(values, targets):
        return as_bytes(pd.DataFrame({"x": values}), targets)

    assert len({digest([1, 2], [0, 1]), digest([1, 3], [0, 1]), digest([1, 2], [0, 0])}) == 3


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("i1", "int64"),
        ("i4", "float64"),
        ("Int8", "i4"),
        ("?", "i1"),
        ("string[pyarrow]", "object strings"),
        ("object strings", "int64"),
        ("zoned", "offset"),
        ("mixed category", "str"),
        ("arrow date", "object dates"),
    ],
)
def test_partitions_of_different_dtypes_are_joined_as_pandas_joins_them(first, second):
    columns = KINDS[first], KINDS[second]
    assert_identical(joined(*columns).to_frame(), pd.concat(columns).to_frame("x"))


@pytest.mark.parametrize("kind", ["Int8", "str", "zoned", "cut", "period", "arrow list"])
@pytest.mark.parametrize("blank", [objects([None]), pd.Series([np.nan])], ids=["None", "NaN"])
def test_a_partition_of_nulls_takes_the_dtype_of_the_others(kind, blank):
    column = joined(blank, KINDS[kind])
    assert column.dtype == KINDS[kind].dtype
    assert list(column.isna()) == [True, *KINDS[kind].isna()]


def test_categories_that_differ_are_united():
    column = joined(*(pd.Series(some, dtype="category") for some in (["b"], [None], [1], ["a"])))
    assert column.dtype == "category"
    assert list(column.dropna()) == ["b", 1, "a"]


@pytest.mark.parametrize(
    ("names", "message"),
    [("a", "lacks the column 'b'"), ("abc", "has the column 'c'"), ("baa", "'a' names two")],
)
def test_columns_that_the_meta_does_not_have_are_named(names, message):
    with pytest.raises(InputError, match=message):
        codec.aligned(pd.DataFrame(columns=list(names)), pd.Index(["a", "b"]))


def test_a_result_can_be_written_to():
    column = joined(pd.Series([1, 2]))
    column.iloc[0] = 7
    assert list(column) == [7, 2]


@pytest.mark.parametrize(
    "keys", [["int64"], ["f4", "?"], ["uint64", "float64", "i1"], ["str"], ["i4", "str"]], ids=str
)
def test_numbers_and_text_go_where_dask_sends_them(keys):
    frame = pd.DataFrame({key: draw(key, 50, np.random.default_rng(0)) for key in keys})
    frame = frame.replace("a\0c", "c")  # pandas takes strings to end at a NUL, at times
    assert hashing.agrees_with_dask()
    ours = hashing.as_dask_does([frame[key] for key in keys], 24)
    assert list(ours) == list(hook.shuffle_targets(frame, keys, False, 24, frame))


def test_many_strings_go_where_dask_sends_them():
    chance = np.random.default_rng(0)
    words = [chance.bytes(200).hex()[:length] for length in chance.integers(40, size=9000)]
    frame = pd.DataFrame({"key": pd.array([None, *words], "string[pyarrow]")})
    for rows in (frame, frame[5:], pd.concat([frame[:1], frame[:9]]), frame[:1]):
        ours = hashing.as_dask_does([rows.key], 1000)
        assert list(ours) == list(hook.shuffle_targets(rows, ["key"], False, 1000, rows))


def typed(values, *dtypes):
    return [objects(values), *(pd.Series(values, dtype=dtype) for dtype in dtypes)]


NUMBERS = [0, 1, None]
SPANS = [pd.Interval(0, 1), pd.Interval(1, 2), None]
MICROSECONDS = TIMES.floor("us")


@pytest.mark.parametrize(
    "columns",
    [
        [
            *typed(NUMBERS, "float32", "Int8", "category", "int32[pyarrow]", "Sparse[float]"),
            *typed([False, True, None], "boolean"),
            objects([np.False_, np.True_, np.nan]),
            objects([Decimal("-0.0"), Fraction(1), pd.NA]),
            pd.Series([0j, 1, np.nan]),
            arrow([Decimal(0), Decimal(1), None], pa.decimal128(5, 2)),
        ],
        [
            *typed(WORDS, "str", "string[python]", "string[pyarrow]", "category"),
            objects([*map(np.str_, WORDS[:-1]), None]),
            KINDS["arrow string"],
            KINDS["arrow dictionary"],
        ],
        typed(DATES, "date32[pyarrow]", "date64[pyarrow]", "category", "datetime64[s]"),
        [*typed(TIMES, TIMES.dtype, "category"), KINDS["zoned"], KINDS["dateutil"]],
        [
            pd.Series(MICROSECONDS.as_unit("us")),
            objects(MICROSECONDS.tz_convert(PARIS).to_pydatetime()),
            pd.Series(MICROSECONDS, dtype="timestamp[us, tz=UTC][pyarrow]"),
        ],
        typed([dt.timedelta(1), dt.timedelta(0, -1), None], "m8[s]", "duration[ns][pyarrow]"),
        [*typed(SPANS, "interval", "category"), pd.Series(pd.cut([1, 2, 3], [0.0, 1.0, 2.0]))],
        typed([pd.Period("2024-01"), pd.Period("2024-02"), None], "period[M]", "category"),
        [objects([(1, "a"), (2, "a")]), objects([(1.0, np.str_("a")), (Decimal(2), "a")])],
    ],
    ids=["numbers", "strings", "dates", "ns", "us", "durations", "intervals", "periods", "tuples"],
)
def test_a_key_hashes_alike_in_every_dtype(columns):
    (hashes,) = {tuple(hashing.by_value(column.to_frame("key"), ["key"])) for column in columns}
    assert len(set(hashes)) == len(hashes)


@pytest.mark.parametrize("kind", KINDS)
def test_any_column_can_be_a_key(kind):
    column = KINDS[kind]
    forward, backward = (
        hashing.by_value(c.to_frame("key"), ["key"]) for c in (column, column[::-1])
    )
    assert list(forward) == list(backward[::-1])


def test_a_schema_holds_none_of_the_rows_text():
    def schema(rows):
        frame = pd.DataFrame({"city": [f"city {n}" for n in range(rows)]})
        return as_table(frame, [0] * rows).schema

    assert schema(5000) == schema(1)
