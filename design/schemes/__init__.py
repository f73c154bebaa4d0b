"""The schemes. Begin with asymmetric.py, the core of this project.

Each module here lists its own in `SCHEMES`, and is found by being here.
"""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from design.errors import InputError
from design.scheme import Family, Scheme


@cache
def every() -> tuple[Scheme, ...]:
    """All the schemes, those with arrays first."""
    found: list[Scheme] = []
    for module in iter_modules(__path__):
        found += import_module(f"{__name__}.{module.name}").SCHEMES
    return tuple(sorted(found, key=lambda scheme: isinstance(scheme, Family)))


def families() -> list[Family]:
    return [scheme for scheme in every() if isinstance(scheme, Family)]


def names() -> list[str]:
    return list(dict.fromkeys(scheme.name for scheme in every()))


def named(name: object, *, peers: bool = False) -> Scheme:
    """The scheme of that name. If it has two forms, `peers` asks for the one that takes r."""
    forms = [scheme for scheme in every() if scheme.name == str(name).lower()]
    if not forms:
        raise InputError(f"the scheme must be one of {', '.join(names())}; got {name!r}")
    senders = "peers" if peers else "slow"
    for scheme in forms:
        if scheme.senders == senders:
            return scheme
    return forms[0]
