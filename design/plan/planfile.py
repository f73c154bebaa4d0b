"""The plan file: JSON, with one server, batch or message a line."""

import re
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache
from typing import Any, Literal

import msgspec

from design import exact, limits
from design.errors import InputError
from design.plan.model import Batch, Message, Plan, Server
from design.plan.validate import validate, validate_typed
from design.storage import StrPath, read_text, replacing


class _Server(msgspec.Struct, forbid_unknown_fields=True):
    """A server whose role may be typed in any letter case."""

    name: str
    role: Any
    reduces: tuple[int, ...] = ()

    def tidied(self) -> Server:
        role: Any = self.role.strip().lower() if isinstance(self.role, str) else self.role
        return Server(self.name, role, self.reduces)


class _File(msgspec.Struct, forbid_unknown_fields=True):
    format: Literal["coded-shuffle-plan"]
    version: Literal[1]
    servers: tuple[_Server, ...]
    batches: tuple[Batch, ...]
    messages: tuple[Message, ...]
    scheme: Any = None


@lru_cache(maxsize=1024, typed=True)
def _share(written: int | str) -> Fraction:
    return exact.literal(written, "A share").value


def _decode_share(_: type, written: object) -> Fraction:
    if not isinstance(written, int | str):
        raise InputError('A share must be a number, or text such as "1/6"')
    return _share(written)


def _encode_share(share: object) -> str:
    if not isinstance(share, Fraction):
        raise InputError(f"the plan's scheme must be JSON data, but holds a {type(share).__name__}")
    return str(share)


# msgspec says that a value is not allowed, but not which are.
_HINTS = {
    "$.format`": '; it must be "coded-shuffle-plan"',
    "$.version`": "; this release reads version 1",
}

# Decimals stay text until they are read as fractions: 0.1 as a float is not a tenth.
_DECODER = msgspec.json.Decoder(_File, dec_hook=_decode_share, float_hook=str)
_FIRST_PART = re.compile(rb'("function": \d+), "parts"')
_ENCODER = msgspec.json.Encoder(enc_hook=_encode_share)


def load(path: StrPath) -> Plan:
    """Read a plan file. A malformed one raises InputError, with the place."""
    text = read_text(path, limits.MAX_FILE_BYTES, limits.SMALLER)
    try:
        file = _DECODER.decode(text)
        scheme = file.scheme if isinstance(file.scheme, dict) else None
        servers = tuple(server.tidied() for server in file.servers)
        plan = Plan(servers, file.batches, file.messages, scheme)
        validate_typed(plan)
    except (InputError, msgspec.ValidationError) as error:
        hint = "".join(text for place, text in _HINTS.items() if str(error).endswith(place))
        raise InputError(f"{path}: {error}{hint}") from None
    except msgspec.DecodeError as error:
        raise InputError(f"{path}: {_with_line(str(error), text)}") from None
    except RecursionError:
        raise InputError(f"{path}: JSON is nested too deeply") from None
    return plan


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
    line, column = before.count("\n") + 1, len(before) - before.rfind("\n")
    return f"{problem} - at line {line}, column {column}"


def save(plan: Plan, path: StrPath) -> None:
    """Write a plan file. Equal plans give equal bytes, and a failure leaves `path` as it was."""
    validate(plan)
    with replacing(path) as file:
        file.writelines(_chunks(plan))


def _chunks(plan: Plan) -> Iterator[bytes]:
    yield b'{\n  "format": "coded-shuffle-plan",\n  "version": 1'
    if plan.scheme is not None:
        yield b',\n  "scheme": ' + _line(plan.scheme)
    for key in ("servers", "batches", "messages"):
        yield b',\n  "%s": [' % key.encode()
        for i, item in enumerate(getattr(plan, key)):
            yield (b",\n    " if i else b"\n    ") + _with_first_parts(_line(item))
        yield b"\n  ]"
    yield b"\n}\n"


def _with_first_parts(line: bytes) -> bytes:
    """Spell out `"part": 0` in a cut value: msgspec leaves it out, as a default."""
    return _FIRST_PART.sub(rb'\1, "part": 0, "parts"', line) if b'"parts"' in line else line


def _line(item: object) -> bytes:
    return msgspec.json.format(_ENCODER.encode(item), indent=0)
