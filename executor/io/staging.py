"""One run's staging folder. Workers change it, and any process may clear up after a dead run.

The whole state of a commit is on disk, so whoever comes next can finish it or undo it:

    _staging-RUN.WRITER.lock       locked for as long as that writer lives
    _staging-RUN/
        disk                       a name for this disk, which all who share it read
        part-00000.SECTION.WRITER  what the writers have written
        claim                      the run is committing, and other runs must wait
        made-folder                the run made the output folder, and removes it if it fails
        commit/TURN/
            new/                   whole parts and `_SUCCESS`, until they are published
            old/                   the earlier output; `replaced/` once all of it is here
            begun                  some disk may have swapped its parts: there is no way back
            alone                  no other disk takes part, so anyone may finish

The output folder changes only by renames into or out of commit/TURN. Whoever takes over renames
TURN first, so a process that was frozen halfway can change nothing when it wakes.
"""

import os
import re
import secrets
import shutil
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import locket

SUCCESS = "_SUCCESS"
PREFIX = "_staging-"
_PART = re.compile(r"part-\d{5,}")


def part_name(function: int) -> str:
    return f"part-{function:05d}"


def is_output(name: str) -> bool:
    return name == SUCCESS or bool(_PART.fullmatch(name))


def new_token() -> str:
    return secrets.token_hex(8)


class Staging:
    """A run's entries in one output folder."""

    def __init__(self, folder: Path, run: str) -> None:
        self.folder, self.run = folder, run
        self.path = folder / f"{PREFIX}{run}"
        self.claim = self.path / "claim"
        self.made_folder = self.path / "made-folder"

    def others(self) -> list["Staging"]:
        """The other runs, live or dead, that have entries in the folder."""
        names = (name for name in os.listdir(self.folder) if name.startswith(PREFIX))
        runs = {name.removeprefix(PREFIX).partition(".")[0] for name in names}
        return [Staging(self.folder, run) for run in sorted(runs - {self.run})]

    def lock(self, writer: str) -> Any:
        """Show that the run is alive. The system drops the lock if the process dies."""
        path = self._beside(f"{writer}.lock")
        lock = locket.lock_file(str(path))
        while True:
            try:
                lock.acquire()
            except OSError:
                path.touch()  # this file system has no locks, so the file alone must do
                return None
            if path.exists():
                return lock
            lock.release()  # another run took the file for dead before it was locked

    def unlock(self, writer: str, lock: Any) -> None:
        if lock:
            lock.release()
        self._beside(f"{writer}.lock").unlink(missing_ok=True)

    def is_in_the_way(self) -> bool:
        """Whether the run is committing, or has left a commit that only a new one can mend."""
        return self.claim.exists() or (not self.is_alive() and os.access(self.path, os.W_OK))

    def is_alive(self) -> bool:
        """Whether any writer holds its lock, or may. The locks of the dead are removed."""
        for path in self._entries_beside():
            if path.suffix == ".lock":
                try:
                    with locket.lock_file(str(path), timeout=0, retry_period=0):
                        path.unlink(missing_ok=True)
                except (locket.LockError, OSError):
                    return True
        return False

    def create(self) -> None:
        """Make the staging folder in one step, unless another writer has made it."""
        if self.disk():
            return
        draft = self._beside(new_token())
        turn = draft / "commit" / "0"
        try:
            for name in ("new", "old"):
                (turn / name).mkdir(parents=True)
            (turn / "new" / SUCCESS).touch()
            (draft / "disk").write_text(new_token())
            draft.rename(self.path)
        except OSError:
            shutil.rmtree(draft, ignore_errors=True)
            if not self.disk():
                raise

    def disk(self) -> str | None:
        try:
            return (self.path / "disk").read_text()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def take_over(self, name: str) -> "Turn":
        """Become the one process that can change the folder. Only a later name may do so."""
        turns = self.path / "commit"
        current = max(os.listdir(turns), default="0")
        if current > name and not name.startswith("end"):
            raise OSError("the commit has passed to another process")
        (turns / current).rename(turns / name)
        return Turn(self.folder, turns / name)

    def settle(self) -> None:
        """Finish or undo the commit of a run that is over, and remove its staging.

        A commit that was cut short on several disks cannot be settled from one of them. Then the
        staging stays, since it holds whatever the folder lacks of the old and the new output.
        """
        with suppress(OSError):  # another process has taken over, or this one may not write
            if self.disk() and not self.take_over(f"end-{new_token()}").settle():
                self.claim.unlink(missing_ok=True)
                self._remove(self._entries_beside())
            else:
                self.discard()

    def discard(self) -> None:
        with suppress(FileNotFoundError):  # half removed, it could be taken for another state
            self.path.rename(self._beside(new_token()))
        self._remove(self._entries_beside())

    def _beside(self, suffix: str) -> Path:
        return self.folder / f"{self.path.name}.{suffix}"

    def _entries_beside(self) -> list[Path]:
        start = self.path.name + "."
        return [self.folder / name for name in os.listdir(self.folder) if name.startswith(start)]

    @staticmethod
    def _remove(paths: Iterable[Path]) -> None:
        for path in paths:
            shutil.rmtree(path, ignore_errors=True)
            with suppress(OSError):
                path.unlink()


class Turn:
    """The right to change an output folder. Every step can be repeated.

    State is read by listing, which raises once another process has taken over.
    """

    def __init__(self, folder: Path, path: Path) -> None:
        self._folder, self._path = folder, path
        self.new = path / "new"

    def has(self, name: str) -> bool:
        return name in os.listdir(self._path)

    def is_untouched(self) -> bool:
        """Whether the folder is still as the run found it."""
        return not (self.has("begun") or self.has("alone") or os.listdir(self._path / "old"))

    def parts(self) -> set[str]:
        """This run's whole parts, published or not."""
        published = os.listdir(self._folder) if self.has("replaced") else []
        return set(filter(_PART.fullmatch, [*published, *os.listdir(self.new)]))

    def unseal(self) -> None:
        """Take `_SUCCESS` away. After a loss it may be this run's own."""
        if self.has(SUCCESS):
            (self._path / SUCCESS).replace(self.new / SUCCESS)
        if SUCCESS in os.listdir(self._folder):
            target = self.new if self.has("replaced") else self._path / "old"
            (self._folder / SUCCESS).replace(target / SUCCESS)

    def begin(self) -> None:
        (self._path / "begun").touch()

    def set_alone(self, alone: bool) -> None:
        if alone:
            (self._path / "alone").touch()
        elif self.has("alone"):
            (self._path / "alone").unlink()

    def swap(self, wanted: Collection[str] | None = None) -> None:
        """Move the old parts out and the new ones in, less any that another disk now holds."""
        if not self.has("replaced"):
            _move_parts(self._folder, self._path / "old")
            (self._path / "old").rename(self._path / "replaced")
        _move_parts(self.new, self._folder)
        for name in () if wanted is None else self.parts().difference(wanted):
            (self._folder / name).replace(self._path / name)

    def seal(self) -> None:
        """Put `_SUCCESS` down. A folder that is left with no parts gets none."""
        if not self._is_sealed():
            target = self._folder if self.parts() else self._path
            (self.new / SUCCESS).replace(target / SUCCESS)

    def settle(self) -> bool:
        """Leave the old output or the new one. False if only the other disks could tell which."""
        if self._is_sealed():
            return True
        if self.has("alone"):
            self.unseal()
            self.swap()
            self.seal()
        elif self.has("begun"):
            return False
        elif SUCCESS in os.listdir(self._path / "old"):
            (self._path / "old" / SUCCESS).replace(self._folder / SUCCESS)
        return True

    def _is_sealed(self) -> bool:
        return SUCCESS not in os.listdir(self.new)


def _move_parts(source: Path, target: Path) -> None:
    for name in filter(_PART.fullmatch, sorted(os.listdir(source))):
        (source / name).replace(target / name)
