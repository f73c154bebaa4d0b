"""The output folder as one worker sees it. The client uses only `check` and `close`.

commit.py calls the steps in order, on all workers. staging.py keeps their state on disk.
"""

import io
import os
import shutil
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from design import InputError
from executor.errors import RunFailed
from executor.io.listing import local_files
from executor.io.staging import PREFIX, Staging, Turn, is_output, new_token, part_name

BUFFER = 64 << 10
#: Seconds that the workers of a job that has just ended are given to clear up.
CLEARING = 2.0


class OutputError(RunFailed):
    """The output folder cannot be written. This is no fault of the job's code."""


class Writer(NamedTuple):
    """What a worker tells the client about its folder."""

    #: Equal exactly for the workers that share the folder.
    disk: str
    #: The suffix of the files that this worker wrote. Empty if it only sees the folder.
    name: str
    #: Whether the folder holds parts or a marker.
    has_output: bool


class OutputFolder:
    """Each worker keeps one for the whole run. Other workers may or may not share its disk.

    `inputs` are the job's patterns, none of whose files may be replaced.
    """

    _turn: Turn  # set by `prepare`

    def __init__(self, path: Path, overwrite: bool, run: str, inputs: Sequence[str] = ()) -> None:
        self.path, self.overwrite, self.run, self.inputs = path, overwrite, run, inputs
        self._staging = Staging(path, run)
        self._name = ""  # as a writer, once it has opened the folder
        self._lock: Any = None
        self._closed = False
        self._is_new = False  # whether the folder is known to have been made for this run
        self._opening = threading.Lock()  # `close` may come from another thread meanwhile

    def __reduce__(self) -> tuple[Any, ...]:
        return OutputFolder, (self.path, self.overwrite, self.run, self.inputs)

    def check(self) -> None:
        """Clear up after dead runs, and refuse a folder that this run may not change."""
        try:
            self._is_new |= not (exists := self.path.exists())
            if not exists or self._staging.disk():
                return  # the writer that made the staging has checked
            deadline = time.monotonic() + CLEARING
            while self._sweep() and not self.overwrite and time.monotonic() < deadline:
                time.sleep(0.05)
            names = os.listdir(self.path)
        except FileNotFoundError:  # a run that had made it has just removed it
            return
        except OSError as error:
            raise InputError(f"cannot use {self.path} as the output folder: {error}") from None
        self._check_may_replace(n for n in names if not n.startswith(self._staging.path.name))
        if any(map(is_output, names)):
            self._check_apart()

    def check_unused(self) -> None:
        """The check for a worker that writes nothing: only an earlier output matters."""
        if self._needs_clearing():
            self.check()

    def look(self) -> bool:
        """Whether a commit must change this disk, though no writer shares it."""
        if self._staging.disk() or not self._needs_clearing():
            return False
        self.check()
        return True

    def _needs_clearing(self) -> bool:
        with suppress(OSError):
            if any(other.is_in_the_way() for other in self._sweep()):
                return True
        return self._has_output()

    def _check_may_replace(self, names: Iterable[str]) -> None:
        if not self.overwrite and (found := sorted(names)):
            staged = all(name.startswith(PREFIX) for name in found)
            why = f" ({found[0]} belongs to a job that has not ended)" if staged else ""
            raise InputError(
                f"{self.path} is not empty{why}; pass `overwrite=True` to replace its parts"
            )

    def _check_apart(self) -> None:
        """Refuse to replace a file that is also an input, under any name."""
        for path in local_files(self.inputs):
            for name in (Path(path), Path(path).resolve()):
                if is_output(name.name) and name.parent.samefile(self.path):
                    raise InputError(f"{path} is an input, and the output would replace it")

    def _has_output(self) -> bool:
        try:
            return any(map(is_output, os.listdir(self.path)))
        except OSError:
            return False

    def _sweep(self) -> list[Staging]:
        """Settle the dead runs, and return those that remain."""
        for other in self._staging.others():
            if not other.is_alive():
                other.settle()
        return self._staging.others()

    def open(self) -> Writer:
        """Get ready to write."""
        if not self._name:
            self.check()
            try:
                self._join_staging()
            except OSError as error:
                raise InputError(self._complaint(error)) from None
        if not (disk := self._staging.disk()):
            raise OutputError(self._complaint(FileNotFoundError()))
        self._is_new |= self._staging.made_folder.exists()
        return Writer(disk, self._name, self._has_output())

    def _join_staging(self) -> None:
        with self._opening:
            if self._closed:
                raise OSError("the run has ended")
            if self._name:
                return
            made_folder = not self.path.exists()
            self.path.mkdir(parents=True, exist_ok=True)
            name = new_token()
            self._lock, self._name = self._staging.lock(name), name
            self._staging.create()
            if made_folder:
                self._staging.made_folder.touch()

    @contextmanager
    def part(self, function: int, section: int = 0) -> Iterator[BinaryIO]:
        """A file for one section of a function's part. It counts only if the block ends well."""
        with self._staged(self._section(function, section, self._name)) as file:
            yield file

    def _section(self, function: int, section: int, writer: str) -> Path:
        return self._staging.path / f"{part_name(function)}.{section}.{writer}"

    @contextmanager
    def _staged(self, target: Path) -> Iterator[BinaryIO]:
        draft = self._staging.path / f"draft-{new_token()}"
        with self._writing():
            file = io.BufferedWriter(_DraftFile(draft, self), BUFFER)
        try:
            yield file
            with self._writing():
                file.close()
                draft.replace(target)
        finally:
            with suppress(OSError, OutputError):  # the first error is the one to report
                file.close()
            with suppress(OSError):
                draft.unlink()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OutputError(self._complaint(error)) from None

    def _complaint(self, error: OSError) -> str:
        gone = isinstance(error, FileNotFoundError) and self._name
        reason = "this job's staged files were removed" if gone else error.strerror or error
        return f"cannot write to {self.path}: {reason}"

    # The steps of a commit. All but `locate` run on one worker for each disk.

    def locate(self) -> Writer | None:
        """This worker's disk, unless the folder there holds nothing that a commit must change."""
        if self._closed:
            return None
        if not self._name and (disk := self._staging.disk()):
            return Writer(disk, "", self._has_output())
        return self.open() if self._name or self._needs_clearing() else None

    def prepare(
        self, turn: str, parts: Mapping[int, Sequence[tuple[int, str]]], durable: bool
    ) -> None:
        """Make whole parts of their (section, writer) files. `durable` waits for the disk."""
        self.open()
        with self._writing():
            self._turn = self._staging.take_over(turn)
            self._turn.set_alone(False)
            ready = self._turn.parts()
            for function, sections in parts.items():
                if part_name(function) not in ready:
                    files = [self._section(function, *section) for section in sections]
                    self._join(files, self._turn.new / part_name(function), durable)

    def _join(self, sections: Sequence[Path], part: Path, durable: bool) -> None:
        whole = sections[0]
        if len(sections) > 1:  # copied, so that the sections survive if this worker does not
            whole = self._staging.path / f"whole-{new_token()}"
            with self._staged(whole) as file:
                for section in sections:
                    with section.open("rb") as source:
                        shutil.copyfileobj(source, file, 1 << 20)
        if durable:
            with whole.open("rb+") as file:
                os.fsync(file.fileno())
        whole.replace(part)
        for section in sections:
            section.unlink(missing_ok=True)

    def claim(self) -> bool:
        """Whether this run now has the folder to itself.

        Each run puts its claim down before it looks for others, so two cannot both see none.
        """
        with self._writing():
            self._staging.claim.touch()
            if any(other.claim.exists() for other in self._sweep()):
                return False
            if not self._turn.has("replaced"):  # another run may have finished since `check`
                self._check_may_replace(filter(is_output, os.listdir(self.path)))
            return True

    def withdraw(self) -> None:
        """Let another run go first, unless this one has already changed the folder."""
        with self._writing():
            if self._turn.is_untouched():
                self._staging.claim.replace(self._turn.new.with_name("withdrawn"))

    def unseal(self) -> None:
        with self._writing():
            self._turn.unseal()

    def begin(self) -> None:
        with self._writing():
            self._turn.begin()

    def swap(self, functions: Collection[int]) -> None:
        with self._writing():
            self._turn.swap([part_name(function) for function in functions])

    def seal(self) -> None:
        with self._writing():
            self._turn.seal()
            for other in self._staging.others():  # what a cut-short commit kept is now outdated
                if not other.is_alive():
                    with suppress(OSError):
                        other.discard()

    def switch_alone(self, functions: Collection[int]) -> None:
        """All four steps, where there is no other disk to wait for."""
        with self._writing():
            self._turn.set_alone(True)
        self.begin()
        self.unseal()
        self.swap(functions)
        self.seal()

    def close(self, *, everyones: bool = True) -> None:
        """Leave the run. The staging goes if the run is over for everyone, or nobody is left."""
        with self._opening:
            self._closed = True
            lock, self._lock = self._lock, None
        with suppress(OSError):
            self._is_new |= self._staging.made_folder.exists()
            if self._name:
                self._staging.unlock(self._name, lock)
            if everyones or not self._staging.is_alive():
                self._staging.settle()
                # This fails while another is still clearing up, so all try, and the last succeeds.
                if self._is_new:
                    self.path.rmdir()


class _DraftFile(io.FileIO):
    """Reports a full disk as the folder's fault, even from within the job's own code."""

    def __init__(self, path: Path, folder: OutputFolder) -> None:
        super().__init__(path, "xb")
        self._folder = folder

    def write(self, data: Any, /) -> int:
        with self._folder._writing():
            return super().write(data)
