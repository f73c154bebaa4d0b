"""Files as they come: line ends, encodings, codecs, damage, and changes during a job."""

import bz2
import gzip
import lzma
import os
from functools import partial

import lz4.frame
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import design
import executor
from design import InputError
from executor import RunFailed
from executor.io.ranges import FileRange
from tests.executor.io.helpers import PLAN, TEXT, blocks, files, read

CODECS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": partial(pa.compress, codec="zstd", asbytes=True),
    "lz4": partial(lz4.frame.compress, content_checksum=True),
}
FORMS = {
    "plain.txt": TEXT.encode(),
    "crlf.txt": TEXT.replace("\n", "\r\n").encode(),
    "cr.txt": TEXT.replace("\n", "\r").encode(),
    "mark.txt": TEXT.encode("utf-8-sig"),
    "no last newline [é].txt": TEXT[:-1].encode(),
    "mark.txt.gz": gzip.compress(TEXT.encode("utf-8-sig")),
    "CAPITALS.GZ": gzip.compress(TEXT.encode()),
    "a::b.gz": gzip.compress(TEXT.encode()),
    "padded.xz": lzma.compress(TEXT[:9].encode()) + bytes(8) + lzma.compress(TEXT[9:].encode()),
    **{f"one.{ending}": pack(TEXT.encode()) for ending, pack in CODECS.items()},
    **{
        f"three.{ending}": pack(TEXT[:9].encode()) + pack(b"") + pack(TEXT[9:].encode())
        for ending, pack in CODECS.items()
    },
}


@pytest.mark.parametrize("name", FORMS)
def test_a_form_reads_as_the_clean_file(name, tmp_path):
    (tmp_path / name).write_bytes(FORMS[name])
    assert read(tmp_path / name) == read(tmp_path) == TEXT


@pytest.mark.parametrize("encoding", ["latin-1", "cp1252", "UTF-16", "utf-32-be", "utf-8-sig"])
def test_encodings(encoding, tmp_path):
    (tmp_path / "in").write_bytes(TEXT.encode(encoding))
    assert read(tmp_path, encoding=encoding) == TEXT


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "gb18030"])
def test_only_a_leading_byte_order_mark_is_dropped(encoding, tmp_path):
    (tmp_path / "in").write_bytes("\ufeffant\n\ufeffbee\n".encode(encoding))
    assert read(tmp_path, encoding=encoding) == "ant\n\ufeffbee\n"


@pytest.mark.parametrize("encoding", ["iso2022_kr", "iso2022_jp_2", "utf-7", "hz"])
def test_an_encoding_with_state_is_not_entered_in_the_middle(encoding, tmp_path):
    text = "山川 一\n" * 40
    (tmp_path / "in").write_bytes(text.encode(encoding))
    assert read(tmp_path, encoding=encoding) == text


def test_a_mark_of_the_other_byte_order_is_refused(tmp_path):
    (tmp_path / "in").write_bytes("\ufeffant\n".encode("utf-16-be"))
    with pytest.raises(InputError, match="is not utf-16-le text near byte 0"):
        read(tmp_path, encoding="utf-16-le")


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(st.text("aé \r\n\u2028😀", max_size=40), min_size=1, max_size=4), st.integers(1, 9))
def test_every_line_is_read_once_wherever_the_cuts_fall(tmp_path_factory, texts, rounds):
    folder, expected = tmp_path_factory.mktemp("cuts"), ""
    for number, text in enumerate(texts):
        (folder / str(number)).write_bytes(text.encode())
        with open(folder / str(number), encoding="utf-8") as file:
            expected += "".join(line.removesuffix("\n") + "\n" for line in file)
    assert read(folder, rounds=rounds) == expected


def test_rounds_go_by_what_files_unpack_to(client, tmp_path):
    line = b"a" * 999 + b"\n"
    (tmp_path / "a.gz").write_bytes(gzip.compress(line * 9000) + gzip.compress(line))
    (tmp_path / "b.bz2").write_bytes(bz2.compress(b""))
    (tmp_path / "c.txt").write_bytes(line * 99)

    class Sizes(executor.BlockJob):
        def map(self, block):
            return {0: str(len(block.data)).encode()}

        def reduce(self, values):
            return [int(bytes(value[:])) for value in values]

    report = executor.run(Sizes(), tmp_path, plan=PLAN, client=client)
    assert sum(report.results) == 9100 * len(line)
    assert max(report.results) < 3_000_000
    assert report.to_json()["input_bytes"] == sum(f.stat().st_size for f in tmp_path.iterdir())


@pytest.mark.parametrize("record_size", [None, 100])
def test_a_compressed_file_is_unpacked_once_for_all_its_rounds(record_size, tmp_path, monkeypatch):
    content = b"".join(b"%0*d\r\n" % (n % 7 * 10 + 8, n) for n in range(700))
    (path := tmp_path / "a.gz").write_bytes(gzip.compress(content))
    source = files(path, record_size=record_size).cut(PLAN).with_unpacked({str(path): len(content)})
    opened = []
    monkeypatch.setattr(
        gzip, "open", lambda file: opened.append(file) or gzip.GzipFile(None, "r", 9, file)
    )
    found = blocks(source, 20)[:20]
    assert len(opened) == 1
    assert max(map(len, found)) < len(content) / 18
    if record_size:
        assert b"".join(found) == content
    else:
        assert "".join(found) == content.decode().replace("\r", "")


def test_a_file_that_cannot_stay_open_is_read_again_from_its_start(tmp_path, monkeypatch):
    monkeypatch.setattr("executor.io.readers.MOST_OPEN", 0)
    (tmp_path / "in").write_bytes(TEXT.encode("utf-16"))
    assert read(tmp_path, encoding="utf-16") == TEXT


def test_a_file_is_known_again_where_fstat_gives_another_change_time(tmp_path, monkeypatch):
    def fstat(descriptor, real=os.fstat):  # as on Windows with Python 3.12
        return os.stat_result(real(descriptor), {"st_ctime_ns": 1})

    (tmp_path / "in").write_text(TEXT)
    monkeypatch.setattr(os, "fstat", fstat)
    assert read(tmp_path) == TEXT


def test_ten_thousand_tiny_files(tmp_path):
    for number in range(10_000):
        (tmp_path / f"{number:05}").write_text(str(number))
    assert read(tmp_path).split() == list(map(str, range(10_000)))


@pytest.mark.parametrize("ending", CODECS)
def test_compressed_records(ending, tmp_path):
    records = bytes(range(250)) * 4
    (tmp_path / "0").write_bytes(records)
    (tmp_path / f"1.{ending}").write_bytes(CODECS[ending](records[::-1]))
    source = files(tmp_path, record_size=100).cut(PLAN)
    assert b"".join(blocks(source, 2)) == records + records[::-1]
    assert len(source.reader.sample(source.batches.values(), 0.1).data) % 100 == 0


def outcome(path, content):
    """The text of a file with that content, or None if it is refused by name."""
    path.write_bytes(content)
    try:
        return files(path).reader.read((FileRange(str(path), len(content), 0, len(content)),)).data
    except InputError as error:
        assert str(path) in str(error)  # noqa: PT017
        return None


@pytest.mark.parametrize("ending", CODECS)
def test_a_file_cut_short_within_any_stream_is_refused(ending, tmp_path):
    first, second = CODECS[ending](b"ant bee\n" * 9), CODECS[ending](b"cow doe\n" * 9)
    for size in {*range(1, len(first + second))} - {len(first)}:
        assert outcome(tmp_path / f"in.{ending}", (first + second)[:size]) is None, size


@pytest.mark.parametrize("ending", CODECS)
def test_a_damaged_byte_in_any_stream_never_changes_the_text(ending, tmp_path):
    pack = CODECS[ending]
    if ending == "zst":  # Arrow writes no checksum
        zstd = pytest.importorskip("backports.zstd")
        pack = partial(zstd.compress, options={zstd.CompressionParameter.checksum_flag: 1})
    whole, path = pack(b"ant bee\n" * 9) + pack(b"cow doe\n" * 9), tmp_path / f"in.{ending}"
    for at, byte in enumerate(whole):
        damaged = whole[:at] + bytes([byte ^ 6]) + whole[at + 1 :]
        assert outcome(path, damaged) in (None, "ant bee\n" * 9 + "cow doe\n" * 9), at
    assert outcome(path, whole + b"more text\n") is None


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("latin.txt", TEXT.encode("latin-1"), r"latin.txt is not utf-8 text near byte 5"),
        ("wide.txt", TEXT.encode("utf-16"), r"wide.txt is not utf-8 text"),
        ("all.TAR.gz", gzip.compress(TEXT.encode()), r"all.TAR.gz is an archive"),
        ("all.tar.zst", TEXT.encode(), r"all.tar.zst is an archive"),
        ("part.snappy", TEXT.encode(), r"part.snappy is compressed"),
        *((f"plain.{end}", TEXT.encode(), rf"cannot read .*plain.{end}") for end in CODECS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path)


def replace(path):
    path.with_name(".new").write_bytes(path.read_bytes().upper())
    path.with_name(".new").replace(path)


def rewrite_keeping_the_time(path):
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # the system's clock is coarse
        path.write_bytes(path.read_bytes().upper())
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "replaced": replace,
    "rewritten": rewrite_keeping_the_time,
    "truncated": lambda path: os.truncate(path, 100),
    "grown": lambda path: os.truncate(path, 2000),
}


@pytest.mark.parametrize("record_size", [None, 100])
@pytest.mark.parametrize("change", CHANGES)
def test_a_file_that_changes_is_refused(change, record_size, tmp_path):
    (tmp_path / "in").write_bytes(b"ant\n" * 250)
    source = files(tmp_path, record_size=record_size).cut(PLAN)
    source.read(0, 0, 1)
    CHANGES[change](tmp_path / "in")
    with pytest.raises(RunFailed, match="in changed while the job was reading it"):
        source.read(len(PLAN.batches) - 1, 0, 1)


def test_a_change_stops_a_job_that_has_no_replicas_to_compare(client, tmp_path):
    path = tmp_path / "in"
    path.write_bytes(b"ant\n" * 5000)

    def mapper(line):
        with open(path, "r+b") as file:
            file.write(b"bee")
        yield line, 1

    job = executor.MapReduce(mapper, lambda key, values: sum(values))
    plan = design.build(3, 1, r=1, scheme="conventional")
    with pytest.raises(RunFailed, match="in changed while the job was reading it"):
        executor.run(job, path, plan=plan, client=client, rounds=2)
