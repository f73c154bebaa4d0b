"""The rows of CSV files, as people save them and wherever the cuts fall."""

import csv
import gzip
import io
import random

import pytest

import executor
from design import InputError
from executor import RunFailed
from executor.io import readers, tables
from executor.io.inputs import Files
from executor.io.readers import file_reader
from executor.io.tables import CSV
from tests.executor.data import K5
from tests.executor.io.helpers import PLAN

CLEAN = 'name,note\nann,"one,\ntwo ""2"""\nbob,5" pipe\n'
ROWS = [{"name": "ann", "note": 'one,\ntwo "2"'}, {"name": "bob", "note": '5" pipe'}]


def rows(path, options="csv", encoding="utf-8", rounds=3, order=sorted):
    source = Files([str(path)], file_reader(None, encoding, options)).cut(PLAN)
    blocks = order([(batch, part) for batch in source.batches for part in range(rounds)])
    chunks = {block: source.read(*block, rounds) for block in blocks}
    source.reader.close()
    return [row for block in sorted(chunks) for _, row in chunks[block].rows()]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN[:-1],
        "\ufeff" + CLEAN.replace("name,note", '"name","note"'),
        "\n,\n" + CLEAN.replace("bob", "\n , \nbob") + ",\n\n",
        CLEAN.replace("bob", "\ufeffname,note\nbob"),
        'name;note\r\nann;"one,\ntwo ""2"""\r\nbob;5" pipe\r\n',
        'sep=|\nname|note\rann|"one,\ntwo ""2"""\rbob|5" pipe\r',
        'name\tnote\nann\t"one,\ntwo ""2"""\nbob\t5" pipe\n',
        'name , note\nann, "one,\ntwo ""2"""\nbob, 5" pipe\n',
        ',name,note,,\n0,ann,"one,\ntwo ""2""",,\n1,bob,5" pipe\n',
    ],
)
def test_a_form_reads_as_the_clean_file(text, tmp_path):
    (tmp_path / "a.csv").write_bytes(text.encode())
    assert rows(tmp_path) == ROWS


def test_each_file_has_its_own_header(tmp_path):
    (tmp_path / "a.csv").write_text("Sales\n\nx;Y\n1;2\n")
    (tmp_path / "b.csv").write_text("Sales\n\ny,x\n")
    (tmp_path / "c.csv").write_text("Sales\n\ny,x\n4,3\n")
    found = rows(tmp_path, CSV(skip=1))
    assert [(row["x"], row.get("y"), "Y" in row) for row in found] == [
        ("1", "2", True),
        ("3", "4", True),
    ]


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("a", "utf-8"), ("a", "shift_jis"), ("a", "utf-16"), ("a", "iso2022_jp"), ("a.gz", "utf-8")],
)
def test_every_row_is_read_once_wherever_the_cuts_fall(name, encoding, tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "STEP", 17)
    draw = random.Random(0)
    for _ in range(25):
        cells = ("".join(draw.choices('aポ,"\n\r ', k=draw.randrange(6))) for _ in range(60))
        expected = [{"n": str(n), "te\nxt": cell} for n, cell in enumerate(cells)]
        text = io.StringIO(newline="")
        end = draw.choice(["\n", "\r\n", "\r"])
        writer = csv.DictWriter(text, [*expected[0]], lineterminator=end, quoting=csv.QUOTE_ALL)
        writer.writeheader()
        writer.writerows(expected)
        data = text.getvalue().encode(encoding)
        (tmp_path / name).write_bytes(gzip.compress(data) if name == "a.gz" else data)
        shuffled = lambda blocks: draw.sample(blocks, len(blocks))  # noqa: E731
        assert rows(tmp_path, "csv", encoding, draw.randint(1, 9), shuffled) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Sales\na;b\n1;2\n", r"line 1: the header has one column.*skip=N"),
        ("Sales,\na,b\n1,2\n", r"line 2: the row has 2 fields, and the header names 1.*skip=N"),
        ('a,b\n"x\ny",2\n3\n', "line 4: the row has 1 fields, and the header names 2"),
        ('a,b\n1,2\n3,"open\n4,5\n', "line 3: a quote is not closed"),
        ('a,b\n1,"open\n' + "4,5\n" * 999, "line 2: a quote is still open after 100"),
        ("a;b,c\n1;2,3\n", "line 1: the delimiter may be ',' or ';'"),
        ("a,b,a\n1,2,3\n", "line 1: two columns are named 'a'"),
    ],
    ids=range(7),
)
def test_what_is_unclear_is_named(text, message, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "LONGEST_ROW", 100)
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=f"a.csv, {message}"):
        rows(tmp_path)


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz"])
def test_a_byte_that_is_not_text_is_found_far_below_the_header(name, tmp_path):
    good = b"a,b\n" + b"1,2\n" * 5000
    data = good + b"\xff,3\n"
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    with pytest.raises(InputError, match=f"{name} is not utf-8 text near byte {len(good)};"):
        rows(tmp_path)


def test_a_job_takes_rows_from_python_and_from_a_file(client, tmp_path):
    path = tmp_path / "a.csv"
    path.write_text(CLEAN + CLEAN.partition("\n")[2] * 99)
    job = executor.MapReduce(lambda row: [(0, row)], lambda _, rows: rows, input_format="csv")
    assert executor.run(job, path, client=client).results == [(0, ROWS * 100)]
    (tmp_path / "job.py").write_text(
        'input_format = "csv"\nreducer = max\n'
        'def mapper(row): return [] if row["name"] == "ann" else row["age"]'
    )
    path.write_text(CLEAN)
    with pytest.raises(
        RunFailed, match=r"(?s)a.csv, line 4.*'age'\nThe columns are 'name', 'note'"
    ):
        executor.run(tmp_path / "job.py", path, client=client, plan=K5)
