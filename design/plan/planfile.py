"""The plan file: JSON, with one server, batch or message a line.

A file may hold millions of terms, so the usual cases have shortcuts. Its messages are decoded
straight into `Message`s, unless one is spelt in a way that only files allow. Keys that are given
twice are looked for only if a count of the colons shows that there may be some.
"""

import json
import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import chain
from math import lcm
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import UNSET, Struct, UnsetType, field
from msgspec.structs import replace

from design import limits, parse
from design.errors import InputError
from design.fileio import StrPath, read_text, replacing
from design.plan import Batch, Message, Plan, Server, Term, Value
from design.plan.validate import fail, validate, validate_typed

#: Where a loaded plan keeps its file's version.
_VERSION = "_version_read"

# msgspec says that a value is not allowed, but not which are.
_HINTS = {
    "$.format`": '; it must be "coded-shuffle-plan"',
    "$.version`": "; this release reads version 1 and version 2",
}


def load(path: StrPath) -> Plan:
    """Read a plan file. A malformed one raises InputError, with the place."""
    return _load(path, needs_messages=True)


def load_placement(path: StrPath) -> Plan:
    """Read a plan file that may leave out its messages."""
    return _load(path, needs_messages=False)


def save(plan: Plan, path: StrPath) -> None:
    """Write a plan file. Equal plans give equal bytes, and a failure leaves `path` as it was."""
    validate(plan)
    with replacing(path) as file:
        file.writelines(_chunks(plan))


def version_read(plan: Plan) -> int | None:
    """The version of the file that the plan was read from, if it was."""
    return vars(plan).get(_VERSION)


def private_copy(plan: Plan) -> Plan:
    """The same frozen data, without `scheme` and the cached tables, which anyone could change."""
    twin = replace(plan, scheme=None)
    vars(twin)[_VERSION] = version_read(plan)
    return twin


# What a file holds


class _Written(Struct, gc=False, forbid_unknown_fields=True):
    """An object as it stands in the file. Encoding it gives back just the keys that it had."""


class _WrittenServer(_Written):
    name: str
    #: Whatever the file has, so that `validate` can say what a role must be.
    role: Any = UNSET
    reduces: tuple[int, ...] | UnsetType = UNSET
    rack: str | int | UnsetType = UNSET


class _WrittenBatch(_Written):
    share: Fraction
    mappers: tuple[str, ...]
    job: int | UnsetType = UNSET


class _WrittenTerm(_Written):
    batch: int | tuple[int, ...]
    function: int
    part: int | UnsetType = UNSET
    parts: int | UnsetType = UNSET
    span: int | UnsetType = UNSET
    start: Fraction | UnsetType = field(default=UNSET, name="from")
    stop: Fraction | UnsetType = field(default=UNSET, name="to")

    @property
    def is_stretch(self) -> bool:
        return self.start is not UNSET or self.stop is not UNSET


class _WrittenMessage(_Written):
    sender: str
    receivers: tuple[str, ...]
    terms: tuple[_WrittenTerm, ...]


_MessageType = TypeVar("_MessageType")


class _WrittenPlan(_Written, Generic[_MessageType]):
    format: Literal["coded-shuffle-plan"]
    version: Literal[1, 2]
    servers: tuple[_WrittenServer, ...]
    batches: tuple[_WrittenBatch, ...]
    messages: tuple[_MessageType, ...] | UnsetType = UNSET
    scheme: Any = UNSET
    sums: bool | UnsetType = UNSET
    forwarding: bool | UnsetType = UNSET


_PlanFile = _WrittenPlan[Message] | _WrittenPlan[_WrittenMessage]


@lru_cache(maxsize=1024, typed=True)
def _share(written: int | str) -> Fraction:
    return parse.literal(written, "A share").value


def _decode_share(_: type, written: object) -> Fraction:
    if not isinstance(written, int | str):
        raise InputError('A share must be a number, or text such as "1/6"')
    return _share(written)


def _encode_share(share: object) -> str:
    if not isinstance(share, Fraction):
        raise InputError(f"the plan's scheme must be JSON data, but holds a {type(share).__name__}")
    return str(share)


# Decimals stay text until they are read as fractions: 0.1 as a float is not a tenth.
_QUICK = msgspec.json.Decoder(_WrittenPlan[Message], dec_hook=_decode_share, float_hook=str)
_GENERAL = msgspec.json.Decoder(
    _WrittenPlan[_WrittenMessage], dec_hook=_decode_share, float_hook=str
)
_ENCODER = msgspec.json.Encoder(enc_hook=_encode_share)


# Reading


def _load(path: StrPath, needs_messages: bool) -> Plan:
    text = read_text(path, limits.MAX_FILE_BYTES, limits.SMALLER)
    try:
        return _parse(text, needs_messages)
    except (InputError, msgspec.ValidationError) as error:
        hint = "".join(text for place, text in _HINTS.items() if str(error).endswith(place))
        raise InputError(f"{path}: {error}{hint}") from None
    except msgspec.DecodeError as error:
        raise InputError(f"{path}: {_with_line(str(error), text)}") from None
    except RecursionError:
        raise InputError(f"{path}: JSON is nested too deeply") from None


def _with_line(problem: str, text: str) -> str:
    """Turn msgspec's byte offset into the line and column that an editor shows."""
    found = re.search(r" \(byte (\d+)\)", problem)
    if found:
        before = text.encode()[: int(found[1])].decode(errors="ignore")
        there = text[len(before) : len(before) + 20].partition("\n")[0].rstrip()
        problem = f"{problem[: found.start()]}, near {there!r}"
    elif text.strip():
        before = text
    else:
        return "the file is empty"
    line = before.count("\n") + 1
    column = len(before) - before.rfind("\n")
    return f"{problem} - at line {line}, column {column}"


def _parse(text: str, needs_messages: bool) -> Plan:
    file: _PlanFile
    try:
        file = _QUICK.decode(text)
        messages = file.messages or ()
        has_new_terms = '"span"' in text and _has_spans(messages)
    except msgspec.ValidationError:
        file = _GENERAL.decode(text)
        messages = _messages(file.messages or ())
        has_new_terms = True
    if needs_messages and file.messages is UNSET:
        raise InputError("Object missing required field `messages`")
    if _may_repeat_a_key(text, file, messages):
        _check_keys(text)
    if file.version == 1:
        _check_version_1(file, has_new_terms)
    batches = [Batch(batch.share, batch.mappers, batch.job or 0) for batch in file.batches]
    scheme = file.scheme if isinstance(file.scheme, dict) else None
    plan = Plan(_servers(file.servers), tuple(batches), messages, scheme, sums=file.sums is True)
    validate_typed(plan, limits.MAX_PARTS if file.version == 2 else limits.MAX_VERSION_1_PARTS)
    may_forward = file.version == 2 and file.forwarding is not False
    if may_forward and _forwards(plan):
        # A copy would be validated all over again.
        msgspec.structs.force_setattr(plan, "forwarding", True)
    vars(plan)[_VERSION] = file.version
    return plan


def _check_version_1(file: _PlanFile, has_new_terms: bool) -> None:
    advice = 'needs "version": 2'
    if has_new_terms:
        fail("messages", f"A term with `from`, `to`, `span` or a list of batches {advice}")
    new_keys = {
        "sums": file.sums is not UNSET,
        "forwarding": file.forwarding is not UNSET,
        "rack": any(server.rack is not UNSET for server in file.servers),
        "job": any(batch.job is not UNSET for batch in file.batches),
    }
    for key, is_used in new_keys.items():
        if is_used:
            raise InputError(f"The key `{key}` {advice}")
    reducer: dict[int, str] = {}
    for i, server in enumerate(file.servers):
        if server.role is UNSET:
            fail(f"servers[{i}]", f"A server with no `role` {advice}")
        for j, function in enumerate(server.reduces or ()):
            first = reducer.setdefault(function, server.name)
            if first != server.name:
                problem = f"Function {function} is already reduced by {first!r}"
                fail(f"servers[{i}].reduces[{j}]", f"{problem}; a second reducer {advice}")


def _servers(written: Sequence[_WrittenServer]) -> tuple[Server, ...]:
    racks = [str(server.rack) for server in written if server.rack is not UNSET]
    spelling = parse.one_spelling(racks, "rack")
    servers = []
    for server in written:
        role = server.role
        if role is UNSET:
            role = "fast"
        elif isinstance(role, str):
            role = role.strip().lower()
        rack = None if server.rack is UNSET else spelling[str(server.rack)]
        servers.append(Server(server.name, role, server.reduces or (), rack))
    return tuple(servers)


def _messages(written: Sequence[_WrittenMessage]) -> tuple[Message, ...]:
    """Read lists of batches, and put the stretches of each value over one denominator."""
    terms_of: list[list[Term]] = []
    stretches = []  # their places, as the numbers of a message and of a term in it
    common_parts: dict[Value, int] = {}
    for i, message in enumerate(written):
        terms_of.append([])
        for j, written_term in enumerate(message.terms):
            term = _term(written_term, f"messages[{i}].terms[{j}]")
            terms_of[i].append(term)
            if written_term.is_stretch:
                stretches.append((i, j))
                parts = common_parts.get(term.value, 1)
                if parts <= limits.MAX_PARTS:  # Past that, `validate` will refuse it.
                    common_parts[term.value] = lcm(parts, term.parts)
    for i, j in stretches:
        term = terms_of[i][j]
        terms_of[i][j] = term.finer(max(common_parts[term.value] // term.parts, 1))
    messages = []
    for message, terms in zip(written, terms_of, strict=True):
        messages.append(Message(message.sender, message.receivers, tuple(terms)))
    return tuple(messages)


def _term(term: _WrittenTerm, place: str) -> Term:
    batches = [term.batch] if isinstance(term.batch, int) else sorted(term.batch)
    if not batches:
        fail(f"{place}.batch", "A sum needs at least one batch")
    if term.is_stretch:
        if not term.part is term.parts is term.span is UNSET:
            fail(place, "Give a piece by `from` and `to`, or by `part` and `parts`, but not both")
        start = term.start or 0
        stop = 1 if term.stop is UNSET else term.stop
        if not 0 <= start < stop <= 1:
            fail(place, f"A piece needs 0 ≤ `from` < `to` ≤ 1, got {start} and {stop}")
        parts = lcm(start.denominator, stop.denominator)
        part = int(start * parts)
        span = int((stop - start) * parts)
    else:
        part = term.part or 0
        parts = 1 if term.parts is UNSET else term.parts
        span = 1 if term.span is UNSET else term.span
    return Term(batches[0], term.function, part, parts, span, tuple(batches[1:]))


def _has_spans(messages: Sequence[Message]) -> bool:
    return any(term.span != 1 for term in _terms(messages))


def _terms(messages: Sequence[Message]) -> Iterator[Term]:
    return chain.from_iterable(message.terms for message in messages)


def _forwards(plan: Plan) -> bool:
    """Whether some sender has not mapped one of its terms."""
    mapped = {name: set(batches) for name, batches in plan.mapped.items()}
    for message in plan.messages:
        own = mapped[message.sender]
        for term in message.terms:
            if term.batch not in own or (term.plus and not own.issuperset(term.plus)):
                return True
    return False


# Keys that are given twice. msgspec keeps the last without a word.

_OPTIONAL_IN_TERM = ("part", "parts", "span", "from", "to")
_OPTIONAL_TWICE = re.compile(rf'"({"|".join(_OPTIONAL_IN_TERM)})":[^{{}}]*"\1":')


def _may_repeat_a_key(text: str, file: _PlanFile, messages: Sequence[Message]) -> bool:
    """Each key has a colon, so none was dropped if what was decoded explains every colon."""
    if "\\" in text and "\\u003" in text:
        return True  # A colon in a name, written as an escape, would hide one that was dropped.
    # All but the batches and messages is short, and is simply encoded again.
    no_messages = UNSET if file.messages is UNSET else ()
    rest = _ENCODER.encode(replace(file, batches=(), messages=no_messages)).decode()
    explained = rest.count(":")
    explained += sum([2 if batch.job is UNSET else 3 for batch in file.batches])
    explained += sum([3 + 2 * len(message.terms) for message in messages])
    unexplained = text.count(":") - explained
    if not unexplained:
        return False
    optional = 0
    for key in _OPTIONAL_IN_TERM:
        if f'"{key}":' not in rest:
            optional += text.count(f'"{key}":')
    return unexplained != optional or bool(_OPTIONAL_TWICE.search(text))


class _Repeat(NamedTuple):
    """A key that is given twice, and the way to it from the object or list being read."""

    key: str
    way: str


def _check_keys(text: str) -> None:
    """Read the text again, with each object as the first repeat in it, or None."""
    repeat = json.loads(text, object_pairs_hook=_repeat_in_object, parse_int=str)
    if repeat:
        fail(repeat.way.removeprefix("."), f"The key {repeat.key!r} is given twice")


def _repeat_in_object(pairs: list[tuple[str, object]]) -> _Repeat | None:
    seen = set()
    for key, value in pairs:
        if key in seen:
            return _Repeat(key, f".{key}")
        if inner := _repeat_in(value):
            return _Repeat(inner.key, f".{key}{inner.way}")
        seen.add(key)
    return None


def _repeat_in(value: object) -> _Repeat | None:
    if isinstance(value, list):
        for i, item in enumerate(value):
            if inner := _repeat_in(item):
                return _Repeat(inner.key, f"[{i}]{inner.way}")
    return value if isinstance(value, _Repeat) else None


# Writing


def _chunks(plan: Plan) -> Iterator[bytes]:
    version = 2 if _needs_version_2(plan) else 1
    yield b'{\n  "format": "coded-shuffle-plan",\n  "version": %d' % version
    if plan.sums:
        yield b',\n  "sums": true'
    if version == 2 and not plan.forwarding and _forwards(plan):
        yield b',\n  "forwarding": false'
    if plan.scheme is not None:
        yield b',\n  "scheme": ' + _line(plan.scheme)
    for key in ("servers", "batches", "messages"):
        yield b',\n  "%s": [' % key.encode()
        before = b"\n    "
        for item in getattr(plan, key):
            yield before + _respelt(_line(item))
            before = b",\n    "
        yield b"\n  ]"
    yield b"\n}\n"


def _needs_version_2(plan: Plan) -> bool:
    return (
        plan.sums
        or plan.servers[0].rack is not None
        or any(len(names) > 1 for names in plan.reducers)
        or (plan.forwarding and _forwards(plan))
        or _has_spans(plan.messages)
        or any(term.parts > limits.MAX_VERSION_1_PARTS for term in _terms(plan.messages))
    )


def _line(item: object) -> bytes:
    return msgspec.json.format(_ENCODER.encode(item), indent=0)


_FIRST_PART = re.compile(rb'("function": \d+), "parts"')
_SUM = re.compile(rb'"batch": (\d+)([^{}]*), "plus": \[([\d, ]+)\]')


def _respelt(line: bytes) -> bytes:
    """From msgspec's spelling to the file's: `"part": 0` is shown, and a sum's batches listed."""
    if b'"parts"' in line:
        line = _FIRST_PART.sub(rb'\1, "part": 0, "parts"', line)
    if b'"plus"' in line:
        line = _SUM.sub(rb'"batch": [\1, \3]\2', line)
    return line.replace(b', "rack": null', b"")
