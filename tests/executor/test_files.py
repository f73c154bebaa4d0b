"""Files as they come."""

import bz2
import gzip
import lzma
import zipfile

import fsspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from design import InputError
from executor.io.inputs import Files
from executor.io.listing import anchored
from executor.io.readers import file_reader
from executor.jobs.sort import Sort
from tests.executor.data import K5, joined, sorted_records
from tests.executor.simulation import simulate

TEXT = "première ligne\n\nsecond  line\n" + "long " * 3000 + "\nlast\n"


def read(*patterns, rounds=5, encoding="utf-8"):
    """Every block, in input order."""
    source = Files([*map(anchored, patterns)], file_reader(None, encoding)).cut(K5)
    return "".join(source.read(b, r, rounds).data for b in source.batches for r in range(rounds))


FORMS = {
    "plain.txt": TEXT.encode(),
    "crlf.txt": TEXT.replace("\n", "\r\n").encode(),
    "cr.txt": TEXT.replace("\n", "\r").encode(),
    "mark.txt": TEXT.encode("utf-8-sig"),
    "no last newline [é].txt": TEXT[:-1].encode(),
    "packed.txt.gz": gzip.compress(TEXT.encode("utf-8-sig")),
    "PACKED.GZ": gzip.compress(TEXT.encode()),
    "packed.bz2": bz2.compress(TEXT.encode()),
    "packed.xz": lzma.compress(TEXT.encode()),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_form_reads_as_the_clean_file(name, tmp_path):
    (tmp_path / name).write_bytes(FORMS[name])
    assert read(tmp_path / name) == read(tmp_path) == TEXT


@pytest.mark.parametrize("encoding", ["latin-1", "cp1252", "UTF-16", "utf-32-be", "utf-8-sig"])
def test_encodings(encoding, tmp_path):
    (tmp_path / "in").write_bytes(TEXT.encode(encoding))
    assert read(tmp_path, encoding=encoding) == TEXT


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(st.text("aé \r\n\u2028😀", max_size=40), min_size=1, max_size=4), st.integers(1, 9))
def test_every_line_is_read_once_wherever_the_cuts_fall(tmp_path_factory, texts, rounds):
    folder, expected = tmp_path_factory.mktemp("cuts"), ""
    for number, text in enumerate(texts):
        (folder / str(number)).write_bytes(text.encode())
        with open(folder / str(number), encoding="utf-8") as file:
            expected += "".join(line.removesuffix("\n") + "\n" for line in file)
    assert read(folder, rounds=rounds) == expected


def test_ten_thousand_tiny_files(tmp_path):
    for number in range(10_000):
        (tmp_path / f"{number:05}").write_text(str(number))
    assert read(tmp_path).split() == list(map(str, range(10_000)))


def test_globs_folders_and_urls(tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    for name in ("a.txt", "b.log", "sub/c.txt", ".hidden.txt"):
        (tmp_path / name).write_text(name)
    monkeypatch.chdir(tmp_path)
    assert read("*.txt") == "a.txt\n"
    assert read("**/*.txt") == "a.txt\nsub/c.txt\n"
    assert read("b.log", ".") == "b.log\na.txt\nsub/c.txt\n"
    assert read(f"file://{tmp_path}/sub") == "sub/c.txt\n"
    (tmp_path / "a::b.gz").write_bytes(gzip.compress(TEXT.encode()))
    assert read("a::b.gz") == TEXT
    with zipfile.ZipFile("all.zip", "w") as archive:
        archive.writestr("x.txt", TEXT)
    assert read(f"zip://*.txt::{tmp_path}/all.zip") == TEXT
    with fsspec.open("memory://coded/x.txt", "wb") as file:
        file.write(TEXT.encode())
    assert read("memory://coded/*") == TEXT


def test_compressed_records(records):
    expected = sorted_records(joined(records))
    (records / "3.bin.gz").write_bytes(gzip.compress((records / "3.bin").read_bytes()))
    (records / "3.bin").unlink()
    assert b"".join(simulate(K5, Sort(), records, rounds=2)) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("latin.txt", TEXT.encode("latin-1"), r"latin.txt is not utf-8 text near byte 5"),
        ("wide.txt", TEXT.encode("utf-16"), r"wide.txt is not utf-8 text"),
        ("cut.gz", gzip.compress(TEXT.encode())[:-20], r"cannot read .*cut.gz"),
        ("all.TAR.gz", gzip.compress(TEXT.encode()), r"all.TAR.gz is an archive"),
        ("plain.gz", TEXT.encode(), r"cannot read .*plain.gz"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path)
