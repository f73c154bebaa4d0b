"""The schemes. Each module here lists its own in `SCHEMES`, and is found by being here."""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from design.errors import InputError
from design.scheme import Scheme


@cache
def every() -> tuple[Scheme, ...]:
    modules = (import_module(f"{__name__}.{found.name}") for found in iter_modules(__path__))
    return tuple(scheme for module in modules for scheme in module.SCHEMES)


def names() -> list[str]:
    return list(dict.fromkeys(scheme.name for scheme in every()))


def named(name: object, *, peers: bool = False) -> Scheme:
    """The scheme of that name. Where it has two forms, `peers` asks for the one that takes r."""
    forms = [scheme for scheme in every() if scheme.name == str(name).lower()]
    if not forms:
        raise InputError(f"the scheme must be one of {', '.join(names())}; got {name!r}")
    return max(forms, key=lambda scheme: (scheme.senders == "peers") == peers)
