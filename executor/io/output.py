"""Write an output folder so that it is either complete and marked so, or as it was."""

import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from design import InputError

SUCCESS = "_SUCCESS"
_OURS = re.compile(rf"part-\d{{5,}}|{SUCCESS}")


@dataclass
class OutputFolder:
    """One reducer's view of the folder, which other reducers may or may not share.

    Parts are written to a staging folder. All reducers then `clear`, all `publish` and all
    `seal`, in that order. Each step can be repeated, as it is after a loss.
    """

    path: Path
    overwrite: bool
    run: str
    writer: int = 0
    _old: dict[Path, tuple[int, int]] = field(default_factory=dict)
    _created: bool = False
    _opened: bool = False

    @property
    def _prefix(self) -> str:
        return f"_staging-{self.run}-"

    @property
    def _staging(self) -> Path:
        return self.path / f"{self._prefix}{self.writer}"

    def check(self) -> None:
        """Refuse a folder with content, unless it may be overwritten."""
        try:
            self._created = not self.path.exists()
            content = [] if self._created else list(self.path.iterdir())
        except OSError as error:
            raise InputError(f"cannot use {self.path} as the output folder: {error}") from None
        if not self.overwrite and any(not p.name.startswith(self._prefix) for p in content):
            raise InputError(f"{self.path} is not empty; pass --overwrite to replace its parts")
        self._old = {path: _identity(path) for path in content if _OURS.fullmatch(path.name)}

    def check_apart(self, inputs: Iterable[str]) -> None:
        """Refuse to replace a file that is also an input."""
        old = {os.path.realpath(path) for path in self._old}
        for path in inputs if old else ():
            if os.path.realpath(path) in old:
                raise InputError(f"{path} is an input, and the output would replace it")

    def open(self) -> None:
        if self._opened:
            return
        self.check()
        self._opened = True
        try:
            self._staging.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error}") from None

    def part(self, function: int) -> BinaryIO:
        self._staging.mkdir(exist_ok=True)  # gone, if a reducer was lost while the others sealed
        return (self._staging / _part_name(function)).open("wb")

    def clear(self) -> None:
        """Remove an earlier run's output, marker first, but nothing that has replaced it."""
        for path, identity in sorted(self._old.items()):
            with suppress(FileNotFoundError):
                if _identity(path) == identity:
                    path.unlink()

    def publish(self, functions: Iterable[int]) -> None:
        for name in map(_part_name, functions):
            if (self._staging / name).exists() or not (self.path / name).exists():
                (self._staging / name).replace(self.path / name)

    def seal(self) -> None:
        self.remove_staging(everyones=True)
        (self.path / SUCCESS).touch()

    def remove_staging(self, *, everyones: bool) -> None:
        folders = self.path.glob(f"{self._prefix}*") if everyones else [self._staging]
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)

    def close(self, *, everyones: bool = True) -> None:
        self.remove_staging(everyones=everyones)
        if self._created:
            with suppress(OSError):  # it has content, or another reducer has removed it
                self.path.rmdir()


def _part_name(function: int) -> str:
    return f"part-{function:05d}"


def _identity(path: Path) -> tuple[int, int]:
    status = path.lstat()
    return status.st_ino, status.st_mtime_ns
