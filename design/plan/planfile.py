"""The plan file: JSON, with one server, batch or message a line."""

import json
import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from math import lcm
from typing import Any, Generic, Literal, TypeVar

import msgspec
from msgspec import UNSET, Struct, UnsetType, field

from design import limits, parse
from design.errors import InputError
from design.fileio import StrPath, read_text, replacing
from design.parse import one_spelling
from design.plan import Batch, Message, Plan, Server, Term, Value
from design.plan.validate import fail, validate, validate_typed


class _Written(Struct, gc=False, forbid_unknown_fields=True):
    """An object as it stands in the file. Encoding it gives back just the keys that it had."""


class _WrittenServer(_Written):
    name: str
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


class _WrittenMessage(_Written):
    sender: str
    receivers: tuple[str, ...]
    terms: tuple[_WrittenTerm, ...]


M = TypeVar("M")


class _WrittenPlan(_Written, Generic[M]):
    format: Literal["coded-shuffle-plan"]
    version: Literal[1, 2]
    servers: tuple[_WrittenServer, ...]
    batches: tuple[_WrittenBatch, ...]
    messages: tuple[M, ...] | UnsetType = UNSET
    scheme: Any = UNSET
    sums: bool | UnsetType = UNSET
    forwarding: bool | UnsetType = UNSET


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
_PLAIN = msgspec.json.Decoder(_WrittenPlan[Message], dec_hook=_decode_share, float_hook=str)
_GENERAL = msgspec.json.Decoder(
    _WrittenPlan[_WrittenMessage], dec_hook=_decode_share, float_hook=str
)
_ENCODER = msgspec.json.Encoder(enc_hook=_encode_share)

_VERSION = "_version_read"
_OPTIONAL = ("part", "parts", "span", "from", "to")
_OPTIONAL_TWICE = re.compile(rf'"({"|".join(_OPTIONAL)})":[^{{}}]*"\1":')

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


def version_read(plan: Plan) -> int | None:
    """The version of the file that the plan was read from, if it was."""
    return vars(plan).get(_VERSION)


def private_copy(plan: Plan) -> Plan:
    """The same frozen data, without `scheme` and the cached tables, which anyone could change."""
    twin = msgspec.structs.replace(plan, scheme=None)
    vars(twin)[_VERSION] = version_read(plan)
    return twin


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


def _parse(text: str, needs_messages: bool) -> Plan:
    file: _WrittenPlan[Any]
    try:
        file = _PLAIN.decode(text)
        messages = file.messages or ()
        plain = True
    except msgspec.ValidationError:
        # Lists of batches and stretches are not Term's own fields, and take longer to read.
        file = _GENERAL.decode(text)
        messages = _translated(file.messages or ())
        plain = False
    if file.messages is not UNSET:
        file.messages = ()
    elif needs_messages:
        raise InputError("Object missing required field `messages`")
    rest = _ENCODER.encode(msgspec.structs.replace(file, batches=())).decode()
    if not _surely_no_key_twice(text, rest, file.batches, messages):
        _check_keys(text)
    if file.version == 1:
        _check_version_1(file, plain and not ('"span"' in text and _has_spans(messages)))
    plan = Plan(
        _servers(file.servers),
        tuple([Batch(batch.share, batch.mappers, batch.job or 0) for batch in file.batches]),
        messages,
        file.scheme if isinstance(file.scheme, dict) else None,
        sums=file.sums is True,
    )
    validate_typed(plan, limits.MAX_PARTS if file.version == 2 else limits.MAX_VERSION_1_PARTS)
    if file.version == 2 and file.forwarding is not False and _forwards(plan):
        msgspec.structs.force_setattr(plan, "forwarding", True)
    vars(plan)[_VERSION] = file.version
    return plan


def _surely_no_key_twice(
    text: str, rest: str, batches: Sequence[_WrittenBatch], messages: Sequence[Message]
) -> bool:
    """A quick test. Every key has a colon, and a decoder drops all copies of a key but the last.

    `rest` is all that was decoded but the batches and messages, encoded again.
    """
    if "\\" in text and "\\u003" in text:
        return False  # a colon in a name, written as an escape, would hide one that was dropped
    required = 3 * len(messages) + 2 * sum([len(message.terms) for message in messages])
    required += sum([2 if batch.job is UNSET else 3 for batch in batches])
    spare = text.count(":") - rest.count(":") - required
    optional = (text.count(f'"{key}":') for key in _OPTIONAL if f'"{key}":' not in rest)
    return not spare or (spare == sum(optional) and not _OPTIONAL_TWICE.search(text))


def _has_spans(messages: Sequence[Message]) -> bool:
    return any(term.span != 1 for message in messages for term in message.terms)


def _check_keys(text: str) -> None:
    """Refuse a key that an object gives twice. Each object is read as the path to one, or None."""

    def inside(value: object) -> tuple[str, ...] | None:
        if isinstance(value, list):
            for i, item in enumerate(value):
                if path := inside(item):
                    return f"[{i}]", *path
        return value if isinstance(value, tuple) else None

    def repeated(pairs: list[tuple[str, object]]) -> tuple[str, ...] | None:
        seen = set()
        for key, value in pairs:
            if (path := () if key in seen else inside(value)) is not None:
                return f".{key}", *path
            seen.add(key)
        return None

    if path := json.loads(text, object_pairs_hook=repeated, parse_int=str):
        fail("".join(path)[1:], f"The key {path[-1][1:]!r} is given twice")


def _check_version_1(file: _WrittenPlan[Any], equal_parts: bool) -> None:
    advice = 'needs "version": 2'
    if not equal_parts:
        fail("messages", f"A term with `from`, `to`, `span` or a list of batches {advice}")
    for key, owners in (
        ("sums", [file]),
        ("forwarding", [file]),
        ("rack", file.servers),
        ("job", file.batches),
    ):
        if any(getattr(owner, key) is not UNSET for owner in owners):
            raise InputError(f"The key `{key}` {advice}")
    reducer: dict[int, str] = {}
    for i, server in enumerate(file.servers):
        if server.role is UNSET:
            fail(f"servers[{i}]", f"A server with no `role` {advice}")
        for j, function in enumerate(server.reduces or ()):
            if (first := reducer.setdefault(function, server.name)) != server.name:
                problem = f"Function {function} is already reduced by {first!r}"
                fail(f"servers[{i}].reduces[{j}]", f"{problem}; a second reducer {advice}")


def _servers(written: Sequence[_WrittenServer]) -> tuple[Server, ...]:
    racks = one_spelling((str(s.rack) for s in written if s.rack is not UNSET), "rack")
    servers = []
    for server in written:
        role: Any = "fast" if server.role is UNSET else server.role
        role = role.strip().lower() if isinstance(role, str) else role
        rack = None if server.rack is UNSET else racks[str(server.rack)]
        servers.append(Server(server.name, role, server.reduces or (), rack))
    return tuple(servers)


def _translated(messages: tuple[_WrittenMessage, ...]) -> tuple[Message, ...]:
    """Read lists of batches, and put the stretches of each value over one denominator."""
    terms = [
        [_term(term, f"messages[{i}].terms[{j}]") for j, term in enumerate(message.terms)]
        for i, message in enumerate(messages)
    ]
    cuts: dict[Value, int] = {}
    for term, stretch in (pair for pairs in terms for pair in pairs):
        if stretch and (parts := cuts.get(term.value, 1)) <= limits.MAX_PARTS:
            cuts[term.value] = lcm(parts, term.parts)

    def recut(term: Term, stretch: bool) -> Term:
        return term.finer(max(cuts[term.value] // term.parts, 1)) if stretch else term

    return tuple(
        Message(message.sender, message.receivers, tuple([recut(*pair) for pair in pairs]))
        for message, pairs in zip(messages, terms, strict=True)
    )


def _term(t: _WrittenTerm, place: str) -> tuple[Term, bool]:
    """The term, and whether it was written as a stretch, with `from` or `to`."""
    batches = [t.batch] if isinstance(t.batch, int) else sorted(t.batch)
    if not batches:
        fail(f"{place}.batch", "A sum needs at least one batch")
    if stretch := t.start is not UNSET or t.stop is not UNSET:
        part, parts, span = _stretch(t, place)
    else:
        part = t.part or 0
        parts = 1 if t.parts is UNSET else t.parts
        span = 1 if t.span is UNSET else t.span
    return Term(batches[0], t.function, part, parts, span, tuple(batches[1:])), stretch


def _stretch(t: _WrittenTerm, place: str) -> tuple[int, int, int]:
    if not t.part is t.parts is t.span is UNSET:
        fail(place, "Give a piece by `from` and `to`, or by `part` and `parts`, but not both")
    start = 0 if t.start is UNSET else t.start
    stop = 1 if t.stop is UNSET else t.stop
    if not 0 <= start < stop <= 1:
        fail(place, f"A piece needs 0 ≤ `from` < `to` ≤ 1, got {start} and {stop}")
    parts = lcm(start.denominator, stop.denominator)
    return int(start * parts), parts, int((stop - start) * parts)


def _forwards(plan: Plan) -> bool:
    """Whether some sender has not mapped one of its terms."""
    mapped = {name: set(batches) for name, batches in plan.mapped.items()}
    for message in plan.messages:
        own = mapped[message.sender]
        for term in message.terms:
            if term.batch not in own or (term.plus and not own.issuperset(term.plus)):
                return True
    return False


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


def save(plan: Plan, path: StrPath) -> None:
    """Write a plan file. Equal plans give equal bytes, and a failure leaves `path` as it was."""
    validate(plan)
    with replacing(path) as file:
        file.writelines(_chunks(plan))


def _needs_version_2(plan: Plan) -> bool:
    terms = (term for message in plan.messages for term in message.terms)
    return (
        plan.sums
        or plan.servers[0].rack is not None
        or any(len(names) > 1 for names in plan.reducers)
        or (plan.forwarding and _forwards(plan))
        or _has_spans(plan.messages)
        or any(term.parts > limits.MAX_VERSION_1_PARTS for term in terms)
    )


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
        for i, item in enumerate(getattr(plan, key)):
            yield (b",\n    " if i else b"\n    ") + _respelt(_line(item))
        yield b"\n  ]"
    yield b"\n}\n"


_FIRST_PART = re.compile(rb'("function": \d+), "parts"')
_SUM = re.compile(rb'"batch": (\d+)([^{}]*), "plus": \[([\d, ]+)\]')


def _respelt(line: bytes) -> bytes:
    """From msgspec's spelling to the file's: `"part": 0` is shown, and a sum's batches listed."""
    if b'"parts"' in line:
        line = _FIRST_PART.sub(rb'\1, "part": 0, "parts"', line)
    if b'"plus"' in line:
        line = _SUM.sub(rb'"batch": [\1, \3]\2', line)
    return line.replace(b', "rack": null', b"")


def _line(item: object) -> bytes:
    return msgspec.json.format(_ENCODER.encode(item), indent=0)
