"""A cluster as data, and its TOML file. Sizes are in bytes, and rates in bytes a second."""

import re
import tomllib
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from fractions import Fraction
from typing import Any, Literal

import tomli_w

from design import limits, parse
from design.errors import InputError
from design.fileio import StrPath, read_text, replacing
from design.parse import one_spelling

MAX_FILE_BYTES = 10**7

#: tomllib's memory grows as the square of a key's parts, and by a kilobyte for each table.
MOST_DOTS = 8
MOST_TABLES = 200_000

_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]++|\\.|"(?!""))*+"{0,5}'
    r"|'''(?:[^']++|'(?!''))*+'{0,5}"
    r'|"(?:[^"\\\n]++|\\[^\n])*+"?'
    r"|'[^'\n]*+'?"
    r"|#[^\n]*+",
    re.DOTALL,
)
_LONG_KEY = re.compile(rf"(?:\.[^.,=\n]*+){{{MOST_DOTS + 1}}}")
_UNQUOTED = re.compile(r"\s*[\w-]+\s*=\s*([^\s\"\[{][^\"]*)")


class TooLittleStorage(InputError):
    """The servers cannot hold the input between them."""


@dataclass(frozen=True)
class Node:
    """One server of a cluster. What is None is not known, or is left to the planner."""

    name: str
    #: Bytes of input that it maps in a second, while all servers are busy.
    speed: float | None = None
    #: A share of the input if it is at most 1, and otherwise bytes.
    storage: Fraction | int | None = None
    #: Of its own link, if that differs from the cluster's rate.
    rate: float | None = None
    #: Its share of the functions.
    reduces: Fraction | None = None
    memory: int | None = None
    #: Servers with the same `machine` share its `cores` processors.
    machine: str | None = None
    cores: float | None = None

    def __post_init__(self) -> None:
        # Shares must be exact: a float or a text is read as it would be in the file.
        for name in "storage", "reduces":
            given = getattr(self, name)
            if isinstance(given, str) or (isinstance(given, float) and given <= 1):
                object.__setattr__(self, name, _NODE_KEYS[name](given, name))


@dataclass(frozen=True)
class Cluster:
    """Servers, and the network between them: one shared medium, or a link for each."""

    servers: tuple[Node, ...]
    network: Literal["shared", "switched"] = "shared"
    #: Of the medium, or of each link.
    rate: float | None = None
    multicast: bool = True
    #: The rate at which multicast arrives, if that is lower.
    multicast_rate: float | None = None

    def __post_init__(self) -> None:
        if not 1 <= len(self.servers) <= limits.MAX_SERVERS:
            raise InputError(
                f"a cluster has 1 to {limits.MAX_SERVERS:,} servers, each under a line "
                f"[[servers]]; got {len(self.servers):,}"
            )
        if self.network not in ("shared", "switched"):
            raise InputError(f'network must be "shared" or "switched"; got {self.network!r:.40}')
        _flag(self.multicast, "multicast")
        _check_amounts(self, "", "rate", "multicast_rate")
        _check_servers(self.servers)
        _check_reduces(self.servers)

    @property
    def names(self) -> list[str]:
        return [node.name for node in self.servers]

    def storage_shares(self, input_bytes: int | None = None) -> list[Fraction]:
        """The share of the input that each server can hold. Together they must hold it all."""
        shares = [_storage_share(node, input_bytes) for node in self.servers]
        if (total := sum(shares)) < 1:
            raise TooLittleStorage(
                f"too little storage: the servers can hold only {total} of the input between "
                f"them, and need room for {1 - total} more"
            )
        return shares


def _storage_share(node: Node, input_bytes: int | None) -> Fraction:
    if node.storage is None:
        return Fraction(1)
    if node.storage <= 1:
        return Fraction(node.storage)
    if input_bytes is None:
        raise InputError(
            f"the storage of server {node.name!r} is a size, so give `input_size`; "
            'for the least load, write it as a share of the input, such as "1/2"'
        )
    return min(Fraction(node.storage) / input_bytes, Fraction(1))


def _check_amounts(owner: object, place: str, *names: str) -> None:
    for name in names:
        amount = getattr(owner, name)
        if amount is not None and not 1e-3 <= amount <= 1e30:
            raise InputError(f"{place}{name} must be from 0.001 to 1e30; got {amount}")


def _check_servers(servers: tuple[Node, ...]) -> None:
    numbers: dict[str, int] = {}
    for number, node in enumerate(servers, 1):
        if not node.name.strip() or not node.name.isprintable():
            raise InputError(f"server {number}: name must be printable text; got {node.name!r}")
        if (first := numbers.setdefault(node.name, number)) != number:
            raise InputError(f"servers {first} and {number} are both named {node.name!r}")
        place = f"server {number} ({node.name!r}): "
        _check_amounts(node, place, "speed", "rate", "memory", "cores")
        if (node.storage or 0) < 0:
            raise InputError(f"{place}storage cannot be negative; got {node.storage}")
        if not 0 <= (node.reduces or 0) <= 1:
            raise InputError(f"{place}reduces must be a share from 0 to 1; got {node.reduces}")


def _check_reduces(servers: tuple[Node, ...]) -> None:
    given = [node.reduces for node in servers if node.reduces is not None]
    total = sum(given)
    if total > 1 or (total < 1 and len(given) == len(servers)):
        raise InputError(
            f"the servers' shares of the functions (reduces) sum to {total}, not 1 "
            '(write a third as "1/3")'
        )


def _text(written: object, place: str) -> str:
    if isinstance(written, bool) or not isinstance(written, str | int):
        raise InputError(f"{place} must be text in quotes; got {written!r:.40}")
    if not str(written).strip():
        raise InputError(f"{place} is empty")
    return str(written).strip()


def _flag(written: object, place: str) -> bool:
    if not isinstance(written, bool):
        raise InputError(f"{place} must be true or false, with no quotes; got {written!r:.40}")
    return written


def _share(written: object, place: str) -> Fraction:
    return parse.number(written, place).value


def _storage(written: object, place: str) -> Fraction | int:
    if isinstance(written, str) and written.strip()[-1:].isalpha():
        amount: Fraction | int = round(parse.size(written, place))
        if amount > 1:
            return amount
    elif (amount := _share(written, place)) <= 1:
        return amount
    raise InputError(f'{place} must be a share up to 1, or a size such as "2GB"; got {written}')


_Readers = Mapping[str, Callable[[object, str], object]]
_NODE_KEYS: _Readers = {
    "name": _text,
    "speed": parse.rate,
    "storage": _storage,
    "rate": parse.rate,
    "reduces": _share,
    "memory": lambda written, place: round(parse.size(written, place)),
    "machine": _text,
    "cores": lambda written, place: float(_share(written, place)),
}


def _servers(written: object, _: str) -> tuple[Node, ...]:
    if not isinstance(written, list) or not all(isinstance(table, dict) for table in written):
        raise InputError("each server must be a table, under a line [[servers]]")
    nodes = []
    for number, table in enumerate(written, 1):
        place = f"server {number}"
        if "name" in table:
            place += f" ({table['name']!r:.40})"
        settings = _read_table(table, _NODE_KEYS, f"{place}: ")
        if "name" not in settings:
            raise InputError(f"{place} has no name")
        nodes.append(Node(**settings))
    machines = one_spelling((node.machine for node in nodes if node.machine), "machine")
    return tuple(replace(node, machine=node.machine and machines[node.machine]) for node in nodes)


_CLUSTER_KEYS: _Readers = {
    "network": lambda written, place: _text(written, place).lower(),
    "rate": parse.rate,
    "multicast": _flag,
    "multicast_rate": parse.rate,
    "servers": _servers,
}


def _read_table(table: Mapping[str, object], readers: _Readers, place: str) -> dict[str, Any]:
    for key in table:
        if key in readers:
            continue
        if key in _CLUSTER_KEYS:
            raise InputError(f"{place}{key} is the cluster's: put it above the first [[servers]]")
        alike = get_close_matches(key.lower(), readers, 1)
        hint = f"did you mean {alike[0]}?" if alike else f"the keys are {', '.join(readers)}"
        raise InputError(f"{place}unknown key {key!r:.40}; {hint}")
    return {key: readers[key](written, place + key) for key, written in table.items()}


def read_cluster(path: StrPath) -> Cluster:
    """Read a cluster file. A bad one raises InputError, with the place."""
    text = read_text(path, MAX_FILE_BYTES, "is it a cluster file?")
    try:
        return Cluster(**{"servers": (), **_read_table(_parse_toml(text), _CLUSTER_KEYS, "")})
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None


def cluster_text(cluster: Cluster) -> str:
    """The cluster's file."""
    # Given all at once, tomli_w would put short tables inline, where they are harder to edit.
    tables = [tomli_w.dumps(_table(cluster))]
    for node in cluster.servers:
        tables.append("[[servers]]\n" + tomli_w.dumps(_table(node)))
    return "\n".join(tables)


def write_cluster(cluster: Cluster, path: StrPath) -> None:
    """Write a cluster file. A failure leaves `path` as it was."""
    with replacing(path) as file:
        file.write(cluster_text(cluster).encode())


def _table(owner: Cluster | Node) -> dict[str, object]:
    table = {}
    for field in fields(owner):
        value = getattr(owner, field.name)
        if value is not None and field.name != "servers":
            table[field.name] = _written(field.name, value)
    return table


def _written(key: str, value: str | float | Fraction) -> object:
    if isinstance(value, str | bool):
        return value
    if key in ("rate", "multicast_rate"):
        return f"{value * 8 / 1e6:.15g}mbit"
    if key == "speed":
        return f"{value / 1e6:.15g}MB/s"
    if key in ("memory", "storage") and value > 1:
        return f"{value / 1e6:.15g}MB"
    if isinstance(value, Fraction):
        return str(value)
    return value


# Parsing any file as TOML, in bounded memory and with a hint at the cause of an error


def _parse_toml(text: str) -> dict[str, object]:
    """The document's table. Raises InputError."""
    bare = _STRING_OR_COMMENT.sub(_blanked, text)
    if key := _LONG_KEY.search(bare):
        line = bare.count("\n", 0, key.start()) + 1
        raise InputError(f"line {line} has a key or value with over {MOST_DOTS} dots")
    if sum(map(bare.count, ".[{")) > MOST_TABLES:
        raise InputError(f"it has over {MOST_TABLES:,} tables, lists and decimals")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"not TOML: {error}{_toml_hint(str(error), bare)}") from None
    except RecursionError:
        raise InputError("TOML is nested too deeply") from None


def _blanked(found: re.Match[str]) -> str:
    """Nothing for a comment, and an empty string for a string, on as many lines."""
    return "" if found[0].startswith("#") else '""' + "\n" * found[0].count("\n")


def _toml_hint(problem: str, bare: str) -> str:
    place = re.search(r"\(at line (\d+), column \d+\)$", problem)
    line = bare.split("\n")[int(place[1]) - 1 if place else -1]
    for character in line:
        if not character.isascii() and not character.isalnum():
            name = unicodedata.name(character, "character").lower()
            return (
                f". That line has a {name} (U+{ord(character):04X}): "
                "type it again with plain spaces and straight quotes"
            )
    unquoted = _UNQUOTED.fullmatch(line)
    if unquoted and not problem.startswith("Cannot overwrite"):
        if unquoted[1].strip().lower() in ("true", "false"):
            return ". Write true and false in lower case"
        return '. Text, fractions and units go in quotes: storage = "1/2"'
    return ""
