"""The schemes. Each module here lists its own in `SCHEMES`, and is found by being here."""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from design.errors import InputError
from design.scheme import Family, Scheme


def _found() -> tuple[Scheme | Family, ...]:
    modules = (import_module(f"{__name__}.{found.name}") for found in iter_modules(__path__))
    return tuple(scheme for module in modules for scheme in module.SCHEMES)


@cache
def every() -> tuple[Scheme, ...]:
    """The schemes that are arrays: each has one job, and one reducer for a function."""
    return tuple(scheme for scheme in _found() if isinstance(scheme, Scheme))


@cache
def families() -> dict[str, Family]:
    return {scheme.name: scheme for scheme in _found() if isinstance(scheme, Family)}


def names() -> list[str]:
    return [*dict.fromkeys(scheme.name for scheme in every()), *families()]


def family(name: object) -> Family | None:
    return families().get(str(name).lower())


def named(name: object, *, peers: bool = False) -> Scheme:
    """The array scheme of that name. Of two forms, `peers` asks for the one that takes r."""
    forms = [scheme for scheme in every() if scheme.name == str(name).lower()]
    if not forms:
        raise InputError(f"the scheme must be one of {', '.join(names())}; got {name!r}")
    return max(forms, key=lambda scheme: (scheme.senders == "peers") == peers)
