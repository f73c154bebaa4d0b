"""URLs: their file systems, and keeping their passwords out of errors, reports and logs."""

import re
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote, unquote

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_ONE_CONNECTION = ("ftp", "sftp", "ssh")
_HIDDEN = "***"
#: Each finds one kind of secret, as the group of that name.
_SECRETS = (
    # Users type / and @ in a password unescaped, so it runs to the last @, unless it is a port.
    re.compile(r"://[^:/@\[\]]*:(?!\d*(?:/|::|$))(?P<secret>(?:(?!://).)*)@"),
    re.compile(r"https?://(?P<secret>[^:/@]+)@", re.IGNORECASE),
    re.compile(r"[?&][\w.%-]+=(?P<secret>(?:(?!::)[^&\s'\"])+)"),
    re.compile(r"\?(?P<secret>[\w%~-]{16,})(?![\w%~=.-])"),
)
#: A shorter value in a query is a setting, such as a version, and may be any word of a message.
_SHORTEST_TOKEN = 8


class Url(str):
    """A URL that hides its secrets from `str`, `repr` and f-strings, and so from Dask's logs.

    It compares and pickles as the whole URL. Give libraries `url.whole`.
    """

    __slots__ = ()

    @property
    def whole(self) -> str:
        return super().__str__()

    def __str__(self) -> str:
        return _masked(self.whole)

    def __repr__(self) -> str:
        return repr(str(self))

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)


def is_url(path: str) -> bool:
    return "://" in path


class UrlChain(NamedTuple):
    """Such as `cache::`, `zip://a.txt` and `::s3://b/c.zip`."""

    before: str
    #: The first URL, which names the file.
    link: str
    after: str


def split_url(url: str) -> UrlChain:
    start = url.rfind("::", 0, url.index("://"))
    start = start + 2 if start >= 0 else 0
    link, joint, after = url[start:].partition("::")
    return UrlChain(url[:start], link, joint + after)


def file_system(url: str, private: bool = False) -> tuple["AbstractFileSystem", str]:
    """fsspec's file system and the path within it, with no listing left from an earlier job.

    A `private` one shares no connection that only one thread may use at a time.
    """
    from fsspec.core import url_to_fs  # slow to import, and most jobs have no URL

    url = url.whole if isinstance(url, Url) else url
    _, link, after = split_url(url)
    protocol, _, location = link.partition("://")
    if is_url(inner := after.removeprefix("::")):
        url_to_fs(inner)[0].invalidate_cache()
    options = {"skip_instance_cache": True} if private and protocol in _ONE_CONNECTION else {}
    fs, path = url_to_fs(url, **options)
    fs.invalidate_cache()
    if protocol in _ONE_CONNECTION:  # fsspec would end their paths at a ? or #
        path = "/" + location.partition("/")[2].strip("/")
    return fs, path


def without_secrets(message: str, url: str) -> str:
    """A library's message about the URL, which may quote it whole, in part or escaped anew.

    Raise the result `from None`, or the traceback would show the library's own words.
    """
    for secret in sorted(_spellings(str.__str__(url)), key=len, reverse=True):
        message = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", _HIDDEN, message)
    return re.sub(r"\S*://\S+", lambda found: _masked(found.group()), message)


def _masked(url: str) -> str:
    for pattern in _SECRETS:
        for found in reversed(list(pattern.finditer(url))):
            url = url[: found.start("secret")] + _HIDDEN + url[found.end("secret") :]
    return url


def _spellings(url: str) -> set[str]:
    secrets = set()
    for pattern in _SECRETS:
        for found in pattern.finditer(url):
            secret = found["secret"]
            if found.group().endswith("@"):  # a parser may have cut the password at these signs
                secrets.update([secret, *re.split(r"[/?#@:\[\]]", secret)])
            elif len(secret) >= _SHORTEST_TOKEN:
                secrets.add(secret)
    plain = {unquote(secret) for secret in secrets}
    return {*secrets, *plain, *(quote(secret, safe="") for secret in plain)} - {""}
