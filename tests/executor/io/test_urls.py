"""Input from real S3, FTP and HTTP servers, which these tests start on loopback."""

import gzip
import json
import os
import re
import secrets
import threading
import traceback
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle
from types import SimpleNamespace

import fsspec
import pytest

import design
import executor
from design import InputError
from executor import RunFailed
from executor.__main__ import files_by_server
from executor.io.listing import list_files
from tests.executor.io.helpers import PLAN, TEXT, blocks, files, read

TWO_BATCHES = design.build(2, 1, r=1, scheme="conventional")


@pytest.fixture(scope="module")
def s3_server():
    import boto3
    import s3fs
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = "http://{}:{}".format(*server.get_host_and_port())
    settings = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        yield boto3.client("s3", endpoint_url=endpoint)
        s3fs.S3FileSystem.clear_instance_cache()
    server.stop()


@pytest.fixture
def s3(s3_server):
    """Files are put by another client, so that fsspec's caches hear nothing of them."""
    bucket = secrets.token_hex(8)
    s3_server.create_bucket(Bucket=bucket)
    return SimpleNamespace(
        url=f"s3://{bucket}",
        put=lambda name, data: s3_server.put_object(Bucket=bucket, Key=name, Body=data),
    )


def put(folder, name, data):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    later = (folder / name).stat().st_mtime + 2 if (folder / name).exists() else None
    (folder / name).write_bytes(data)
    os.utime(folder / name, later and (later, later))  # FTP and HTTP tell only whole seconds


@pytest.fixture
def ftp(tmp_path):
    from pyftpdlib.authorizers import DummyAuthorizer
    from pyftpdlib.handlers import FTPHandler
    from pyftpdlib.ioloop import IOLoop
    from pyftpdlib.servers import FTPServer

    class Handler(FTPHandler):
        authorizer = DummyAuthorizer()
        auth_failed_timeout = 0.001

    Handler.authorizer.add_user("ann", "secret", str(tmp_path))
    server, stop = FTPServer(("127.0.0.1", 0), Handler, IOLoop()), threading.Event()

    def serve():
        while not stop.is_set():
            server.ioloop.loop(0.01, blocking=False)
        server.close_all()

    thread = threading.Thread(target=serve)
    thread.start()
    url = f"ftp://ann:secret@127.0.0.1:{server.address[1]}"
    yield SimpleNamespace(url=url, put=partial(put, tmp_path))
    stop.set()
    thread.join()


@pytest.fixture(params=["s3", "ftp"])
def store(request):
    return request.getfixturevalue(request.param)


def test_folders_files_and_globs(store):
    skipped = ["d/_SUCCESS", "d/.old/x.txt", "d/_temporary/x.txt"]
    for name in ["d/a.txt", "d/a[1].txt", "d/a1.txt", "d/sub/b #2.log", *skipped]:
        store.put(name, name.encode())

    def names(pattern):
        return read(store.url + pattern, rounds=1, plan=TWO_BATCHES).splitlines()

    texts = ["d/a.txt", "d/a1.txt", "d/a[1].txt"]
    assert names("") == names("/d") == names("/d/") == [*texts, "d/sub/b #2.log"]
    assert names("/**/*.txt") == texts
    assert names("/d/a[1].txt") == ["d/a[1].txt"]
    assert names("/d/a?.txt") == ["d/a1.txt"]
    assert names("/d/*/") == ["d/sub/b #2.log"]
    assert not any(info.own_disk for info in list_files([store.url])[0].values())
    with pytest.raises(InputError, match=r"no input file matches .*/nothing"):
        names("/nothing")


def test_large_and_compressed_files(store):
    store.put("a.txt", TEXT.encode() * 40)
    store.put("b.gz", gzip.compress(TEXT.encode()))
    assert read(store.url, rounds=2, plan=TWO_BATCHES) == TEXT * 41


def test_a_second_job_sees_the_files_as_they_are_now(store):
    store.put("d/a", b"ant\n")
    assert read(store.url + "/d", rounds=1, plan=TWO_BATCHES) == "ant\n"
    store.put("d/a", b"antelope\n")
    store.put("d/b", b"bee\n")
    assert read(store.url + "/d", rounds=1, plan=TWO_BATCHES) == "antelope\nbee\n"


def test_a_file_replaced_during_a_job_is_refused(store):
    store.put("a", b"ant\n" * 50)
    source = files(store.url).cut(PLAN)
    store.put("a", b"bee\n" * 50)
    with pytest.raises(RunFailed, match="/a changed while"):
        blocks(source)


def test_an_object_that_stands_for_a_folder_is_no_file(s3):
    s3.put("d/", b"")
    s3.put("d/a", b"ant\n")
    assert (
        read(s3.url, rounds=1, plan=TWO_BATCHES)
        == read(s3.url + "/d", rounds=1, plan=TWO_BATCHES)
        == "ant\n"
    )


def test_a_refused_login_is_named(ftp):
    with pytest.raises(InputError, match=r"cannot list ftp://.*530"):
        read(ftp.url.replace("secret", "wrong") + "/d")


def test_workers_read_from_ftp(ftp, client):
    ftp.put("d/a", b"ant bee\n" * 100)
    report = executor.run("wordcount", ftp.url + "/d", plan=PLAN, client=client)
    assert dict(report.results) == {"ant": 100, "bee": 100}


def test_http(tmp_path):
    put(tmp_path, "d/a.gz", gzip.compress(TEXT.encode()))
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            for path in ("d/a.gz", "d/*.gz", "d/"):
                assert read(f"http://127.0.0.1:{server.server_port}/{path}") == TEXT
        finally:
            server.shutdown()


def test_a_cache_in_front_of_a_url():
    with fsspec.open("memory://coded/x.txt", "wb") as file:
        file.write(TEXT.encode())
    assert read("memory://coded/*") == read("simplecache::memory://coded/*") == TEXT
    fsspec.filesystem("memory").pipe("coded/x.txt", b"short\n")
    with pytest.raises(InputError, match="cached copy is out of date"):
        read("simplecache::memory://coded/*")


def test_every_key_under_a_prefix_is_read(s3):
    keys = ["in//b.txt", "in///c/d.txt", "in/a.txt", "in/day", "in/day/e.txt", "inner"]
    for key in keys:
        s3.put(key, f"{key}\n".encode())

    def names(pattern):
        return read(s3.url + pattern, rounds=1, plan=TWO_BATCHES).splitlines()

    assert sorted(names("")) == sorted(keys)
    assert sorted(names("/in")) == sorted(names("/in/*")) == sorted(keys[:-1])
    assert sorted(names("/in/**/*.txt")) == sorted(key for key in keys if key.endswith(".txt"))
    assert names("/in/day") == names("/in/d*") == ["in/day", "in/day/e.txt"]
    assert names("/in/day/") == names("/*/day/*") == ["in/day/e.txt"]
    assert names("/in//b.txt") == names("/in//*.txt") == ["in//b.txt"]
    s3.put("in/f/", b"content")
    with pytest.raises(InputError, match="in/f/ has content"):
        names("/in")


@pytest.fixture
def web():
    """Serves `body` under any name, at most `most` bytes at a time and `end` in all."""
    site = SimpleNamespace(body=TEXT.encode(), most=1000, end=None, listed=None, status=206)

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.answer(200, site.body, site.listed)

        def do_GET(self):
            if "Range" not in self.headers:
                return self.wfile.write(self.answer(200, site.body))
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            body = site.body[: site.end][first : last + 1][: site.most]
            return self.wfile.write(self.answer(site.status, body))

        def answer(self, status, body, length=None):
            self.send_response(status)
            self.send_header("Content-Type", "text/plain")
            self.send_header("Content-Length", len(body) if length is None else length)
            self.end_headers()
            return body

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        site.url = f"http://127.0.0.1:{server.server_port}"
        yield site
        server.shutdown()


def test_a_short_answer_is_not_the_end_of_a_file(web):
    assert read(web.url + "/a.txt", rounds=1) == TEXT
    web.end = 3000
    with pytest.raises(InputError, match=r"cannot read .*a.txt: it ends after 3000 of its"):
        read(web.url + "/a.txt", rounds=1)
    web.listed = 0
    with pytest.raises(InputError, match=r"a\.txt is listed as empty, but is not"):
        read(web.url + "/a.txt")


def test_a_signed_url_of_a_compressed_file_is_unpacked(web):
    web.body = gzip.compress(TEXT.encode())
    assert read(web.url + "/a.gz?signature=x.y") == TEXT


def test_no_password_shows_in_an_error_or_a_log(ftp, web, client, caplog):
    ftp.put("d/a.gz", gzip.compress(b"ant\n"))
    ftp.put("e/a", b"\xff")
    web.status = 403
    failing = executor.MapReduce(lambda line: 1 / 0, max)
    cases = [
        (failing, ftp.url + "/d"),
        ("wordcount", ftp.url + "/e"),
        ("wordcount", ftp.url + "/none"),
        ("wordcount", ftp.url.replace("secret", "secret2")),
        ("wordcount", ftp.url.replace("secret", "secret/2")),
        ("wordcount", web.url + "/a?token=secret"),
    ]
    shown = [json.dumps(files_by_server("wordcount", [ftp.url + "/d"], TWO_BATCHES, "utf-8"))]
    for (job, url), plan in zip(cases, cycle([None, TWO_BATCHES])):
        with pytest.raises((InputError, RunFailed), match=r"\*\*\*") as raised:
            executor.run(job, url, client=client, plan=plan)
        shown += traceback.format_exception(raised.value)
    everything = repr([shown, caplog.text, client.get_worker_logs()])
    assert re.findall(r".{0,150}secret.{0,50}", everything) == []
