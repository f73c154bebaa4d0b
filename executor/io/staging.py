"""One run's staging. Its workers change it, and any process may clear up after a dead run.

The whole state of a commit is in the output folder, so whoever comes next can finish or undo it:

    _staging-RUN.WRITER.lock    held for as long as that writer lives
    _staging-RUN.claim.lock     the run is committing, and other runs must wait
    _staging-RUN/
        disk-NAME               a name for this disk, which all who share it see
        made-folder             the run made the output folder, and removes it if it fails
        part-00000.TOKEN        what the writers have written
        turn-TURN/              on a disk; at a URL, these files lie one level up
            part-00000.TOKEN    whole parts and the marker, until they are published
            _SUCCESS.TOKEN
            intent              what the commit will do; renamed `begun` once there is no way back
            old-*               the earlier output, on a disk

RUN ends in a checksum, so that no name of a user's is taken for ours. Every file that a commit
needs is made before the output changes: from then on it only moves and deletes.

A *turn* is one process's right to change the folder. After a loss another process takes a later
turn, and the earlier one can then change nothing, even if it was only frozen and wakes again.
"""

import re
import time
import zlib
from collections.abc import Callable
from contextlib import suppress

import msgspec
from msgspec import Struct

from executor.io.results import SUCCESS, PartContent, decode_marker
from executor.io.stores import OutputStore, new_token

_ENTRY = re.compile(r"_staging-([0-9a-f]+)([0-9a-f]{8})(\.[0-9a-f]{16}(\.lock)?|\.claim\.lock)?")
_OLD_MARKER = f"old-{SUCCESS}"
#: Seconds before each further try at a step that changes the output.
RETRIES = (0.05, 0.5)


def _checksum(run: str) -> str:
    return f"{zlib.crc32(f'coded-shuffle {run}'.encode()):08x}"


def run_of(name: str) -> str | None:
    """The run whose staging has this entry in an output folder, if any."""
    match = _ENTRY.fullmatch(name)
    if match and match[2] == _checksum(match[1]):
        return match[1]
    return None


class Staged(Struct, frozen=True):
    """A file in the staging that has been written to its end."""

    file: str
    content: PartContent


class Intent(Struct, frozen=True):
    """What a commit does to one disk."""

    turn: str
    #: By the name that each will have.
    parts: dict[str, Staged]
    #: The staged file that will become `_SUCCESS`.
    marker: str
    #: The parts of ours that are in the folder, or may be. Those that are not replaced go.
    earlier: frozenset[str]
    #: No other disk takes part, so anyone may finish.
    alone: bool

    @property
    def files(self) -> set[str]:
        """The staged files that it publishes."""
        return {self.marker, *(part.file for part in self.parts.values())}

    @property
    def names(self) -> set[str]:
        """The parts that the folder may hold while the commit is under way."""
        return {*self.parts, *self.earlier}


class Staging:
    """A run's entries in one output folder."""

    def __init__(self, store: OutputStore, run: str) -> None:
        self.store = store
        self.run = run
        self.name = f"_staging-{run}{_checksum(run)}"
        self.claim = f"{self.name}.claim.lock"

    def others(self) -> list["Staging"]:
        """The other runs, live or dead, that have entries in the folder."""
        runs = {run for name in self.store.list() if (run := run_of(name))}
        return [Staging(self.store, run) for run in sorted(runs - {self.run})]

    def entries(self) -> dict[str, int | None]:
        """The run's files in the output folder, with their sizes, and its folders, with None."""
        return {name: size for name, size in self.store.list().items() if run_of(name) == self.run}

    def files(self) -> list[str]:
        """The names inside the staging folder."""
        if self.name not in self.entries():
            return []
        return list(self.store.list(self.name))

    def lock(self, writer: str) -> str:
        return f"{self.name}.{writer}.lock"

    def is_alive(self) -> bool:
        """Whether any writer holds its lock, or may."""
        locks = (name for name in self.entries() if name.endswith(".lock") and name != self.claim)
        return any(map(self.store.is_held, locks))

    def disk(self) -> str | None:
        """The name of this disk, or None if the run has no staging folder here."""
        return next((name for name in self.files() if name.startswith("disk-")), None)

    def take_over(self, turn: str) -> "CommitTurn":
        """Become the process that changes the folder. Only a later turn may do so."""
        return CommitTurn(self, self.store.take_over(self.name, turn), turn)

    def intended(self) -> set[str]:
        """The parts that the run's commit knows to be ours."""
        turns = [f"{self.name}/{name}" for name in self.files() if name.startswith("turn-")]
        names: set[str] = set()
        for path in (self.name, *turns):
            if intent := CommitTurn(self, path).stored_intent():
                names |= intent.names
        return names

    def settle(self) -> None:
        """Finish or undo the commit of a run that is over, and remove its staging.

        A commit that was cut short on several disks cannot be settled from one of them. Then the
        staging stays, since it holds whatever the folder lacks of the old and the new output.
        """
        with suppress(OSError):  # another process has taken over, or this one may not write
            is_settled = not self.disk() or self.take_over(f"end-{new_token()}").settle()
            self.discard(keep_staged=not is_settled)

    def discard(self, keep_staged: bool = False) -> None:
        """The claim goes last: until then, a frozen worker may have something to publish."""
        for name, size in self.entries().items():
            is_kept = keep_staged and name == self.name
            if size is None and not is_kept:
                self.store.remove_folder(name)
        for name, size in self.entries().items():
            if size is not None:
                with suppress(OSError):  # on Windows, a lock is left for its holder to remove
                    self.store.remove(name)


class CommitTurn:
    """One turn's changes to the output folder on one disk. Every step can be repeated."""

    _intent: Intent  # set by `intend`, or found by `settle`

    def __init__(self, staging: Staging, path: str, name: str = "") -> None:
        self._name = name
        self._staging = staging
        self._store = staging.store
        self._path = path

    def _inside(self, name: str) -> str:
        return f"{self._path}/{name}"

    def _files(self) -> set[str]:
        """Raises once another process has taken over."""
        if not (files := self._store.list(self._path)):
            raise FileNotFoundError(self._path)
        return set(files)

    def _has(self, name: str) -> bool:
        return name in self._files()

    def has_begun(self) -> bool:
        return self._has("begun")

    def withdraw(self) -> None:
        """Give up the claim, unless the run has already changed the folder."""
        if self._files().isdisjoint(("begun", _OLD_MARKER)):
            self._store.move({self._staging.claim: self._inside("withdrawn")})

    def stored_intent(self) -> Intent | None:
        for name in ("begun", "intent"):
            with suppress(ValueError):  # it is missing, or half written
                content = self._store.read(self._inside(name))
                return msgspec.json.decode(content or b"", type=Intent)
        return None

    def intend(
        self, parts: dict[str, Staged], marker: bytes, earlier: set[str], alone: bool
    ) -> None:
        """Get everything ready. After a loss, this replaces what an earlier turn meant to do."""
        store = self._store
        before = self.stored_intent()
        if before and before.turn > self._name:
            raise OSError("the commit has passed to another process")
        has_begun = self.has_begun()
        intent = Intent(self._name, parts, f"{SUCCESS}.{new_token()}", frozenset(earlier), alone)
        store.write(self._inside(intent.marker), marker)
        has_own_folder = self._path != self._staging.name
        if has_own_folder:
            written = intent.files.intersection(self._staging.files())
            store.move({f"{self._staging.name}/{file}": self._inside(file) for file in written})

        missing = intent.files - self._files()
        if before and has_begun:  # an earlier turn may have published them
            missing -= before.files
        if missing:
            raise FileNotFoundError(min(missing))

        store.write(self._inside("intent"), msgspec.json.encode(intent))
        self._intent = intent
        if has_begun:
            self.begin()
        if before:
            for file in before.files - intent.files:
                store.remove(self._inside(file))

    def take(self, step: Callable[["CommitTurn"], None]) -> None:
        """Take one of the steps below. One error does not end a commit halfway."""
        for pause in RETRIES:
            with suppress(OSError):
                return step(self)
            time.sleep(pause)
        return step(self)

    def unseal(self) -> None:
        """Take `_SUCCESS` away. After a loss it may be this run's own."""
        if SUCCESS in self._store.list():
            self._set_aside(SUCCESS, _OLD_MARKER)
        self._store.flush()

    def begin(self) -> None:
        """Note that there is no way back."""
        if self._has("intent") or not self.has_begun():
            self._store.move({self._inside("intent"): self._inside("begun")})
        for folder in (self._path, self._staging.name, ""):
            self._store.flush(folder)

    def swap(self) -> None:
        """Move the new parts in, and the old ones out."""
        store = self._store
        intent = self._intent
        staged = self._files()
        waiting = {name: part.file for name, part in intent.parts.items() if part.file in staged}
        if intent.marker in staged:
            self.unseal()
        outdated = set(intent.earlier.difference(intent.parts))
        if not intent.alone:  # another disk may yet be lost, and the new output with it
            outdated.update(waiting)
        for name in sorted(outdated.intersection(store.list())):
            self._set_aside(name, f"old-{name}.{new_token()}")
        store.move({self._inside(file): name for name, file in waiting.items()})
        store.flush()

    def seal(self) -> None:
        """Put `_SUCCESS` down. A folder that is left with no parts gets none."""
        store = self._store
        intent = self._intent
        if not intent.parts:
            store.remove(self._inside(intent.marker))
        elif not self._is_marked():
            found = store.list()
            for name, part in intent.parts.items():
                if found.get(name) != part.content.size:
                    raise OSError(f"{name} is not as this job wrote it")
            store.move({self._inside(intent.marker): SUCCESS})
        store.flush()
        with suppress(OSError):
            for other in self._staging.others():  # what a cut-short commit kept is now outdated
                if other.intended() and not other.is_alive():
                    other.discard()

    def finish(self) -> None:
        """All the steps, where there is no other disk to wait for."""
        self.begin()
        self.swap()
        self.seal()

    def settle(self) -> bool:
        """Leave the old output or the new one. False if only the other disks could tell which."""
        self._store.remove(self._inside("intent"))  # so that it cannot begin now
        intent = self.stored_intent()
        if intent is None:
            if self._has(_OLD_MARKER) and not self.has_begun():
                self._store.move({self._inside(_OLD_MARKER): SUCCESS})
            return True
        if self._is_marked() or not self._has(intent.marker):
            return True
        if intent.alone:
            self._intent = intent
            self.take(CommitTurn.finish)
        return intent.alone

    def _set_aside(self, name: str, kept_as: str) -> None:
        store = self._store
        if store.set_aside(name, self._inside(kept_as)):
            return
        # This process was frozen meanwhile. If it has deleted a later run's part, that run's
        # marker is no longer true.
        later = decode_marker(store.read(SUCCESS))
        if later and name in later.parts and name not in store.list():
            store.remove(SUCCESS)

    def _is_marked(self) -> bool:
        found = decode_marker(self._store.read(SUCCESS))
        return found is not None and found.run == self._staging.run
