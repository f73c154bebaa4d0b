"""Schemes from the literature, at sizes whose loads are known."""

from design.catalogue.published import SCHEMES as _SCHEMES
from design.errors import InputError
from design.plan import Plan

__all__ = ["names", "plan"]

_ENTRIES = {scheme.plan_name(size): (scheme, size) for scheme in _SCHEMES for size in scheme.sizes}


def names() -> list[str]:
    """Each plan's name: its scheme and its parameters, as in "racks-6-3-2"."""
    return list(_ENTRIES)


def plan(name: str) -> Plan:
    """Build the plan of that name."""
    if name not in _ENTRIES:
        raise InputError(f"the name must be one of {', '.join(_ENTRIES)}; got {name!r}")
    scheme, size = _ENTRIES[name]
    return scheme.build(*size)
