"""Reading and writing files: every failure is an InputError, and no write is left half done."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from design.errors import InputError

StrPath = str | os.PathLike[str]

#: A pipe or a device does not say how long it is, so it is held in memory until it is refused.
MOST_UNANNOUNCED_BYTES = 500_000_000
_PIECE_BYTES = 1 << 20


def read_text(path: StrPath, most: int, advice: str) -> str:
    """The UTF-8 text of a file of at most `most` bytes."""
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size > most:
                raise InputError(f"{path} has {size:,} bytes; the limit is {most:,}; {advice}")
            if size < MOST_UNANNOUNCED_BYTES < most:
                most = MOST_UNANNOUNCED_BYTES
                advice = "that is the limit for a pipe: save it as a file"
            content = bytearray()
            while piece := file.read(_PIECE_BYTES):
                content += piece
                if len(content) > most:
                    raise InputError(f"{path} has over {most:,} bytes; {advice}")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 (byte {error.start}): save it as UTF-8") from None


@contextmanager
def replacing(path: StrPath) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            # A pipe or a device must be written through, not replaced.
            with open(path, "wb") as file:
                yield file
            return
        target = Path(path).resolve()
        draft = target.with_name(f".{os.urandom(8).hex()}.tmp")
        try:
            with draft.open("xb") as file:
                yield file
            if target.exists():
                draft.chmod(target.stat().st_mode)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
