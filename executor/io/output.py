"""The output folder as one worker sees it: check it, write parts, and take a commit's steps.

The client only checks it, and closes it. commit.py calls the steps in order, on all workers, and
staging.py keeps their state in the folder.
"""

import io
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from xxhash import xxh3_64

from design import InputError
from executor.errors import RunFailed
from executor.io.results import (
    SUCCESS,
    PartContent,
    decode_marker,
    encode_marker,
    looks_like_part,
    part_name,
)
from executor.io.staging import CommitTurn, Staged, Staging, run_of
from executor.io.stores import OutputStore, Write, new_token

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

BUFFER = 64 << 10
#: Seconds between two looks at a run that seems dead. Its first lock may just have been made.
SECOND_LOOK = 0.05
#: In the staging folder, it says that this run made the output folder.
_MADE_FOLDER = "made-folder"


class PartSection(NamedTuple):
    """A part is its sections in order, which are all written on one disk."""

    function: int
    section: int


class OutputError(RunFailed):
    """The output folder cannot be written. This is no fault of the job's code."""


class FolderState(NamedTuple):
    """What a worker tells the client about its folder."""

    #: Equal exactly for the workers that share the folder. None if the run has no staging there.
    disk: str | None
    #: Whether there is an earlier output, or another run's commit, that this run must replace.
    is_used: bool
    #: The worker's name as a writer, if it has opened the folder.
    writer: str
    sections: Mapping[PartSection, Staged]


class OutputFolder:
    """Each worker keeps one for the whole run. Other workers may or may not share its disk.

    `inputs` are the job's patterns, none of whose files may be replaced.
    """

    _turn: CommitTurn  # set by `prepare`
    _parts: dict[str, Staged]

    def __init__(
        self, store: OutputStore, overwrite: bool, run: str, inputs: Sequence[str] = ()
    ) -> None:
        self.store = store
        self.path = store.location
        self.overwrite = overwrite
        self._inputs = inputs
        self._staging = Staging(store, run)
        self._writer = ""
        self._release: Callable[[], None] | None = None
        self._sections: dict[PartSection, Staged] = {}
        self._closed = False
        self._is_new = False  # whether the folder is known to have been made for this run
        self._opening = threading.Lock()  # `close` may come from another thread meanwhile
        self._stepping = threading.Lock()  # after a loss, a step of the last try may still run

    def __reduce__(self) -> tuple[object, ...]:
        return OutputFolder, (self.store, self.overwrite, self._staging.run, self._inputs)

    # Before the work

    def check(self, names: Collection[str] = ()) -> None:
        """Clear up after dead runs, and refuse a folder that this run may not change.

        `names` are the parts that it will write, once they are known.
        """
        try:
            self._is_new |= self.store.is_missing()
            if self._staging.disk():
                return  # the writer that made the staging has checked
            found = self._await_ending_runs()
            self._check_may_replace(found)
            if any(map(_is_output, found)):
                for path in self.store.inputs(self._inputs, _is_output):
                    raise InputError(f"{path} is an input, and the output would replace it")
            has_other_runs = any(map(run_of, found))  # which may be changing the parts
            if names and not has_other_runs:
                self._earlier_parts(names)
        except OSError as error:
            raise InputError(f"cannot use {self.path} as the output folder: {error}") from None

    def _await_ending_runs(self) -> list[str]:
        """Give those that are in the way time to end. Returns what the folder then holds."""
        deadline = time.monotonic()
        if not self.overwrite:
            deadline += self.store.lingering
        while True:
            others = self._sweep()
            found = [name for name in self.store.list() if run_of(name) != self._staging.run]
            is_only_staging = others and all(map(run_of, found))
            is_changing = any(other.claim in found for other in others)
            may_clear = is_only_staging or is_changing
            if not may_clear or time.monotonic() >= deadline:
                return found
            time.sleep(self.store.lingering / 40)

    def _check_may_replace(self, names: Iterable[str]) -> None:
        found = sorted(names)
        if self.overwrite or not found:
            return
        why = ""
        if all(map(run_of, found)):
            why = f" ({found[0]} belongs to a job that has not ended)"
        raise InputError(
            f"{self.path} is not empty{why}; pass `overwrite=True` to replace its parts"
        )

    def _earlier_parts(self, names: Collection[str]) -> set[str]:
        """What a run that writes these parts may remove. Anything else in its way is refused."""
        found = self.store.list()
        files = {name for name, size in found.items() if size is not None}
        like_parts = set(filter(looks_like_part, files))
        folders_in_the_way = {*names, SUCCESS}.intersection(found) - files
        ours: set[str] = set()
        for staging in [self._staging, *self._staging.others()]:
            ours |= staging.intended()

        content = self.store.read(SUCCESS)
        if marker := decode_marker(content):
            ours.update(marker.parts)
            in_the_way = files.intersection(names)
        elif content is None and ours:  # a commit has taken the marker away
            in_the_way = files.intersection(names)
        elif content == b"":  # an empty marker vouches for all that look like parts
            ours |= like_parts
            in_the_way = set()
        else:  # with no marker of ours, any that stayed would pass for a part of the new output
            ours.update(names)
            in_the_way = like_parts

        strangers = folders_in_the_way | (in_the_way - ours)
        if strangers:
            raise InputError(
                f"{min(strangers)} in {self.path} is in the way, and no {SUCCESS} there says that "
                "a job wrote it; move it or delete it"
            )
        return ours & files

    def _sweep(self) -> list[Staging]:
        """Settle the dead runs, and return those that remain."""
        others = self._staging.others()
        if not others:
            return []
        for other in others:
            if _is_dead(other):
                other.settle()
        return self._staging.others()

    def open(self, names: Collection[str] = ()) -> FolderState:
        """Get ready to write, or to commit."""
        if not self._writer:
            self.check(names)
            try:
                self._join_staging()
            except OSError as error:
                raise InputError(self._complaint(error)) from None
        with self._as_output_errors():
            state = self._state()
            if not state.disk:
                raise FileNotFoundError
        return state

    def _join_staging(self) -> None:
        with self._opening:
            if self._closed:
                raise OSError("the run has ended")
            if self._writer:
                return
            writer = new_token()
            is_new = self.store.is_missing()
            self._release = self.store.hold(self._staging.lock(writer))
            self._writer = writer
            self.store.create_staging(self._staging.name)
            if is_new:
                self.store.write(f"{self._staging.name}/{_MADE_FOLDER}", b"")
            self._is_new |= _MADE_FOLDER in self._staging.files()

    def look(self) -> FolderState:
        """For a worker that writes nothing, and may not be able to: only earlier output matters."""
        with suppress(OSError):
            state = self._state()
            if state.is_used:
                self.check()
            return state
        return FolderState(None, False, "", {})

    def _state(self) -> FolderState:
        runs = [self._staging, *self._sweep()]
        found = self.store.list()
        is_used = SUCCESS in found or any(run.claim in found or run.intended() for run in runs)
        return FolderState(self._staging.disk(), is_used, self._writer, dict(self._sections))

    def check_seen(self, writers: Mapping[str, str]) -> None:
        """Refuse a URL that is another place for some worker, as memory:// is."""
        with self._as_output_errors():
            found = self.store.list()
        for name, writer in writers.items():
            if self._staging.lock(writer) not in found:
                raise InputError(f"the client cannot see what {name} writes to {self.path}")

    # Writing

    @contextmanager
    def part(self, function: int, section: int = 0) -> Iterator[BinaryIO]:
        """A file for one section of a function's part. It counts only if the block ends well."""
        with self._staged(function) as raw:
            file = io.BufferedWriter(raw, BUFFER)
            yield file
            file.flush()
        self._sections[PartSection(function, section)] = raw.staged()

    @contextmanager
    def _staged(self, function: int) -> Iterator["_MeasuredFile"]:
        name = f"{part_name(function)}.{new_token()}"
        with ExitStack() as stack:
            with self._as_output_errors():
                to_store = stack.enter_context(self.store.writing(f"{self._staging.name}/{name}"))

            def write(data: bytes | memoryview) -> None:
                with self._as_output_errors():
                    to_store(data)

            with _MeasuredFile(name, write) as file:
                yield file  # an OSError of the job's own code stays the job's
            with self._as_output_errors():
                stack.close()

    @contextmanager
    def _as_output_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OutputError(self._complaint(error)) from None

    def _complaint(self, error: OSError) -> str:
        reason = error.strerror or error
        if isinstance(error, FileNotFoundError) and self._writer:
            reason = "this job's staged files were removed"
        return f"cannot write to {self.path}: {reason}"

    # The steps of a commit. Each runs on one worker for each disk.

    def prepare(self, turn: str, parts: Mapping[int, Sequence[Staged]]) -> dict[str, PartContent]:
        """Make whole parts of their sections."""
        with self._stepping, self._as_output_errors():
            self._turn = self._staging.take_over(turn)
            self._parts = {
                part_name(function): self._joined(function, sections)
                for function, sections in parts.items()
            }
        return self._contents()

    def _contents(self) -> dict[str, PartContent]:
        return {name: part.content for name, part in self._parts.items()}

    def _joined(self, function: int, sections: Sequence[Staged]) -> Staged:
        if len(sections) == 1:
            return sections[0]
        with self._staged(function) as whole:  # the sections stay, in case this worker is lost
            for section in sections:
                for chunk in self.store.chunks(f"{self._staging.name}/{section.file}"):
                    whole.write(chunk)
        return whole.staged()

    def claim(self, everywhere: Mapping[str, PartContent], alone: bool) -> bool:
        """Whether this run now has the folder to itself, and is ready to change it.

        Each run puts its claim down before it looks for others, so two cannot both see none.
        `everywhere` has the parts of all the disks, and `alone` says that this is the only disk.
        """
        with self._stepping, self._as_output_errors():
            self.store.write(self._staging.claim, b"")
            others = self._sweep()
            found = self.store.list()
            if any(other.claim in found for other in others):
                return False
            if not self._turn.has_begun():  # another run may have finished since `check`
                self._check_may_replace(filter(_is_output, found))
            parts = {**everywhere, **self._contents()}
            marker = encode_marker(self._staging.run, parts)
            self._turn.intend(self._parts, marker, self._earlier_parts(parts), alone)
            return True

    def withdraw(self) -> None:
        """Let another run go first."""
        with self._stepping, self._as_output_errors():
            self._turn.withdraw()

    def advance(self, step: Callable[[CommitTurn], None]) -> None:
        with self._stepping, self._as_output_errors():
            self._turn.take(step)

    def close(self, *, everyones: bool = True) -> None:
        """Leave the run. The staging goes if the run is over for everyone, or nobody is left."""
        with self._opening:
            self._closed = True
            if self._release:
                self._release()
                self._release = None
        with suppress(OSError):
            self._is_new |= _MADE_FOLDER in self._staging.files()
            if self._writer:
                self.store.remove(self._staging.lock(self._writer))
            if everyones or not self._staging.is_alive():
                self._staging.settle()
                # This fails while another is still clearing up, so all try, and the last succeeds.
                if self._is_new:
                    self.store.remove_if_empty()


def _is_dead(run: Staging) -> bool:
    if run.is_alive():
        return False
    time.sleep(SECOND_LOOK)
    return not run.is_alive()


def _is_output(name: str) -> bool:
    return name == SUCCESS or looks_like_part(name)


class _MeasuredFile(io.RawIOBase):
    """Measures what is written, for `_SUCCESS`."""

    def __init__(self, name: str, write: Write) -> None:
        self._name = name
        self._write = write
        self._size = 0
        self._digest = xxh3_64()

    def writable(self) -> bool:
        return True

    def write(self, buffer: "ReadableBuffer", /) -> int:
        data = memoryview(buffer)
        self._write(data)
        self._digest.update(data)
        self._size += len(data)
        return len(data)

    def staged(self) -> Staged:
        return Staged(self._name, PartContent(self._size, self._digest.hexdigest()))
