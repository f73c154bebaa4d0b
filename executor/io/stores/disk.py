"""An output folder on a disk or a network mount. A rename is atomic, and a lock dies with us."""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import locket

from executor.io.listing import local_files
from executor.io.stores import OutputStore, Write, new_token

CHUNK = 1 << 20
#: Bytes after which the system is told to start writing, so that little is left for `fsync`.
WRITE_BACK = 2 << 20


class Disk(OutputStore):
    is_global = False
    lingering = 2.0  # for its workers to clear up

    def __init__(self, path: str) -> None:
        self.location = path
        self._root = Path(path)

    def list(self, folder: str = "") -> dict[str, int | None]:
        sizes: dict[str, int | None] = {}
        with suppress(FileNotFoundError), os.scandir(self._root / folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    is_folder = entry.is_dir()
                    sizes[entry.name] = None if is_folder else _size(entry)
        return sizes

    def chunks(self, name: str) -> Iterator[bytes]:
        with open(self._root / name, "rb") as file:
            while chunk := file.read(CHUNK):
                yield chunk

    @contextmanager
    def writing(self, name: str) -> Iterator[Write]:
        with open(self._root / name, "wb", buffering=0) as file:
            started = 0

            def write(data: bytes | memoryview) -> None:
                nonlocal started
                rest = memoryview(data)
                while rest:
                    rest = rest[file.write(rest) :]
                waiting = file.tell() - started
                if waiting >= WRITE_BACK:
                    _start_writing(file.fileno(), started, waiting)
                    started += waiting

            yield write
            os.fsync(file.fileno())

    def move(self, moves: Mapping[str, str]) -> None:
        for source, target in moves.items():
            os.replace(self._root / source, self._root / target)

    def remove(self, name: str) -> None:
        (self._root / name).unlink(missing_ok=True)

    def remove_folder(self, name: str) -> None:
        # Half removed under its own name, a staging folder could be taken for another state.
        rubbish = self._beside(name)
        with suppress(FileNotFoundError):
            os.rename(self._root / name, rubbish)
        shutil.rmtree(rubbish, ignore_errors=True)

    def _beside(self, name: str) -> Path:
        return self._root / f"{name.partition('.')[0]}.{new_token()}"

    def flush(self, folder: str = "") -> None:
        _flush(self._root / folder)

    def is_missing(self) -> bool:
        return not self._root.exists()

    def remove_if_empty(self) -> None:
        self._root.rmdir()

    def inputs(self, patterns: Sequence[str], chosen: Callable[[str], bool]) -> Iterator[str]:
        for path in local_files(patterns):
            for name in (Path(path), Path(path).resolve()):
                if chosen(name.name) and name.parent.samefile(self._root):
                    yield path

    def hold(self, name: str) -> Callable[[], None]:
        missing = [folder for folder in (self._root, *self._root.parents) if not folder.exists()]
        self._root.mkdir(parents=True, exist_ok=True)
        for folder in missing:
            _flush(folder.parent)
        lock = locket.lock_file(str(self._root / name))
        try:
            lock.acquire()
        except OSError:
            (self._root / name).touch()  # this file system has no locks, so the file must do
            return lambda: None
        release: Callable[[], None] = lock.release
        return release

    def is_held(self, name: str) -> bool:
        try:
            with locket.lock_file(str(self._root / name), timeout=0, retry_period=0):
                return False
        except (locket.LockError, OSError):
            return True

    def create_staging(self, staging: str) -> None:
        draft = self._beside(staging)
        try:
            (draft / "turn-0").mkdir(parents=True)
            (draft / "turn-0" / "here").touch()  # so that an empty listing means that it is gone
            (draft / f"disk-{new_token()}").touch()
            draft.rename(self._root / staging)
        except OSError:
            shutil.rmtree(draft, ignore_errors=True)
            if staging not in self.list():
                raise

    def take_over(self, staging: str, turn: str) -> str:
        """Rename the folder. A process that was frozen halfway can then change nothing."""
        wanted = f"turn-{turn}"
        current = max((name for name in self.list(staging) if name.startswith("turn-")), default="")
        if not current:
            raise FileNotFoundError(staging)
        if current > wanted and not turn.startswith("end"):
            raise OSError("the commit has passed to another process")
        os.rename(self._root / staging / current, self._root / staging / wanted)
        return f"{staging}/{wanted}"

    def set_aside(self, name: str, target: str) -> None:
        self.move({name: target})


def _size(entry: os.DirEntry[str]) -> int:
    return entry.stat(follow_symlinks=entry.is_file()).st_size  # a link may lead nowhere


def _start_writing(descriptor: int, start: int, length: int) -> None:
    """Linux takes this advice as its cue to write dirty pages, and does not wait for them."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(descriptor, start, length, os.POSIX_FADV_DONTNEED)


def _flush(folder: Path) -> None:
    with suppress(OSError):  # Windows and some mounts cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
