"""Output to real S3 and FTP servers, which these tests start on loopback."""

import os
import re
import traceback
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

import design
import executor
from design import InputError
from executor import RunFailed
from tests.executor.io.test_urls import ftp, s3, s3_server, store  # noqa: F401 (fixtures)

# ruff: noqa: F811

THREE = design.build(5, 0.6, r_star=2)
TWO = design.build(3, 2 / 3, r_star=1)
WORDS = [f"w{number}" for number in range(30)]


def set_environment(settings):
    before = {name: os.environ.pop(name, None) for name in settings}
    os.environ.update({name: value for name, value in settings.items() if value is not None})
    return before


@pytest.fixture
def run(client, tmp_path, s3_server):
    """Run a job whose every result is its label, on workers that know the S3 server."""
    (tmp_path / "in").write_text("\n".join(WORDS))

    def run(label, output, plan=TWO, inputs=tmp_path / "in", **options):
        job = executor.MapReduce(lambda line: [(line, 0)], lambda key, values: str(label))
        options = {"patience": float("inf"), **options}
        return executor.run(job, inputs, output, plan=plan, client=client, **options)

    names = [name for name in os.environ if name.startswith("AWS_") or name == "no_proxy"]
    before = client.run(set_environment, {name: os.environ[name] for name in names})
    yield run
    client.run(set_environment, next(iter(before.values())))


@pytest.fixture(autouse=True)
def writable_ftp(monkeypatch):
    monkeypatch.setattr("pyftpdlib.authorizers.DummyAuthorizer.has_perm", lambda *args: True)


def names_at(url):
    fs, path = fsspec.url_to_fs(url, skip_instance_cache=True)
    return sorted(name.rpartition("/")[2] for name in fs.ls(path, detail=False))


def label_at(url):
    table = executor.read_output(url)
    assert sorted(table.key) == sorted(WORDS)
    (label,) = set(table.result)
    return label


def test_an_output_is_written_kept_and_replaced(run, store):
    out = f"{store.url}/a [1]/out/"
    report = run("old", out, THREE)
    assert "secret" not in f"{report!r} {report.to_json()}"
    with pytest.raises(InputError, match="is not empty"):
        run("new", out)
    with pytest.raises(InputError, match="part-00000 is an input"):
        run("new", out, inputs=f"{out}part-00000", overwrite=True)
    store.put("a [1]/out/_staging-notes.txt", b"mine")
    assert label_at(out) == "old"
    run("new", out, overwrite=True)
    assert label_at(out) == "new"
    assert names_at(out) == ["_SUCCESS", "_staging-notes.txt", "part-00000", "part-00001"]


def test_a_failed_job_leaves_nothing_and_overlapping_jobs_leave_one_output(run, s3):
    class Unprintable:
        def __str__(self):
            raise ZeroDivisionError

    with pytest.raises(RunFailed, match="ZeroDivisionError"):
        run(Unprintable(), s3.url)
    assert names_at(s3.url) == []
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(run, label, s3.url, overwrite=True) for label in "ab"]
    assert all(job.result() for job in jobs)
    assert label_at(s3.url) in "ab"
    assert names_at(s3.url) == ["_SUCCESS", "part-00000", "part-00001"]


def test_a_misspelt_bucket_is_not_made(run, s3_server):
    with pytest.raises(InputError, match=r"cannot write to s3://misspelt/out: .*bucket"):
        run("new", "s3://misspelt/out")
    assert "misspelt" not in [bucket["Name"] for bucket in s3_server.list_buckets()["Buckets"]]


def test_a_store_that_the_client_cannot_see_is_refused(run):
    with pytest.raises(InputError, match=r"the client cannot see what worker .* writes to memory:"):
        run("new", "memory://out")


def test_no_error_shows_the_password(run, ftp, client):
    ftp.put("file", b"in the way")
    wrong = ftp.url.replace("secret", "secret2")
    for url in (f"{wrong}/out", f"{ftp.url}/file/out", f"un{ftp.url}/out"):
        for call in (executor.read_output, lambda url: run("new", url)):
            with pytest.raises(InputError, match=r"ann:\*\*\*@") as caught:
                call(url)
            assert not re.search(r"\bsecret", "".join(traceback.format_exception(caught.value)))
    assert "secret" not in str(client.get_worker_logs())
