import pickle

import pytest

from executor.io.urls import Url, without_secrets

SHOWN = {
    "ftp://ann:hunter2@host:21/d/a@b": "ftp://ann:***@b",
    "ftp://ann:hunter2@host:21/d": "ftp://ann:***@host:21/d",
    "ftp://ann:hun/ter@2#@host/d": "ftp://ann:***@host/d",
    "https://hunter2@host/a": "https://***@host/a",
    "https://host/a?v=1&sig=hunter2%2F": "https://host/a?v=***&sig=***",
    "https://host/a?hunter2hunter2hunter2": "https://host/a?***",
    "zip://*.txt::sftp://ann:hunter2@host/a.zip": "zip://*.txt::sftp://ann:***@host/a.zip",
    "http://host:8080/a@b/c?.txt": "http://host:8080/a@b/c?.txt",
    "http://[::1]:8080/a@b": "http://[::1]:8080/a@b",
    "abfs://logs@account/day=1/a": "abfs://logs@account/day=1/a",
}


@pytest.mark.parametrize("whole", SHOWN)
def test_a_url_shows_no_secret_and_keeps_it(whole):
    url = pickle.loads(pickle.dumps(Url(whole)))
    assert (str(url), f"{url}", repr([url])) == (SHOWN[whole], SHOWN[whole], repr([SHOWN[whole]]))
    assert url == url.whole == whole
    assert type(url.whole) is str


@pytest.mark.parametrize(
    ("url", "message", "shown"),
    [
        ("ftp://ann:hun/ter@host", "bad port 'hun'", "bad port '***'"),
        ("ftp://ann:h%40t@host", "530 ann h@t", "530 ann ***"),
        ("http://h/a?v=1&t=hunter2%2F", "1: no /a hunter2/", "1: no /a ***"),
        ("http://h/a?t=x", "403, url='http://other/b?k=y'", "403, url='http://other/b?k=***'"),
    ],
)
def test_a_librarys_message_loses_the_secrets(url, message, shown):
    assert without_secrets(message, Url(url)) == without_secrets(message, url) == shown
