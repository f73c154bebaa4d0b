"""Keep a URL's password and query tokens out of errors, reports and logs."""

import re
from urllib.parse import quote, unquote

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
