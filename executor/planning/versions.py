"""The versions that the client and every worker must share."""

import platform
from collections.abc import Iterable
from importlib import import_module

import zstandard

from executor.version import __version__

#: Their behaviour decides the bytes that replicas must agree on, or how workers talk.
PACKAGES = ("distributed", "numpy", "zstandard")


def versions(packages: Iterable[str]) -> dict[str, str]:
    found = {name: import_module(name).__version__ for name in (*PACKAGES, *packages)}
    return {
        "Python": ".".join(platform.python_version_tuple()[:2]),
        "coded-shuffle": __version__,
        **found,
        "libzstd": ".".join(map(str, zstandard.ZSTD_VERSION)),
    }
