"""The operations that a job needs on its output folder, on a disk or at a URL.

`OutputStore` lists them, and `store_at` gives the `DiskStore` or `UrlStore` for a location.
"""

import os
import posixpath
import re
import secrets
import shutil
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import locket

from design import InputError
from executor.io.listing import absolute, list_files, local_files
from executor.io.storage import LONG_READ_AHEAD
from executor.io.urls import Url, file_system, is_url, split_url, without_secrets

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

Write = Callable[[bytes | memoryview], object]

#: Bytes after which the system is told to start writing, so that little is left for `fsync`.
WRITE_BACK = 2 << 20
#: At a URL, the seconds between two signs of life, and those without one that mean death.
RENEWAL = 4.0
LEASE = 20.0
#: Seconds for which a thread keeps a connection. A server hangs up on one that is left idle.
RECONNECT = 30.0
COPIES_AT_ONCE = 16
#: A cache in front of a URL would hide what other machines write.
_CACHES = re.compile(r"^((simplecache|filecache|blockcache|cached)::)+")


def store_at(location: str | os.PathLike[str]) -> "OutputStore":
    text = _CACHES.sub("", os.fspath(location))
    if not text:
        raise InputError("the output is the empty string; give a folder or a URL")
    if is_url(text):
        text = absolute(text)  # a file:// URL becomes a path
    if is_url(text):
        return UrlStore(text)
    return DiskStore(os.path.abspath(os.path.expanduser(text)))


def new_token() -> str:
    return secrets.token_hex(8)


class OutputStore(ABC):
    """An output folder. Names are relative to it, and every failure is an OSError."""

    #: The path or URL. As text it shows no password.
    location: str
    #: Whether every machine must reach the same folder by this location.
    is_global: bool
    #: Seconds for which a run that has ended may still seem to be alive.
    lingering: float

    # Files

    @abstractmethod
    def list(self, folder: str = "") -> dict[str, int | None]:
        """The size of each file, and None for each folder. A missing folder is empty.

        Nothing is looked up by name before a listing has shown it: NFS remembers a failed lookup.
        """

    @abstractmethod
    def chunks(self, name: str) -> Iterator[bytes]:
        """A file's content."""

    @abstractmethod
    def writing(self, name: str) -> AbstractContextManager[Write]:
        """Write a file. When the block ends well, its content would survive a power cut."""

    @abstractmethod
    def move(self, moves: Mapping[str, str]) -> None:
        """Give files new names, replacing any that have them. A missing file changes nothing."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Remove a file, if it is there."""

    @abstractmethod
    def remove_folder(self, name: str) -> None:
        """Remove a folder of ours and all that is in it, if it is there."""

    def flush(self, folder: str = "") -> None:  # noqa: B027 (optional)
        """Make the folder's list of names survive a power cut."""

    def read(self, name: str) -> bytes | None:
        """None if there is no such file."""
        folder, file = posixpath.split(name)
        try:
            if self.list(folder).get(file) is None:
                return None
            return b"".join(self.chunks(name))
        except FileNotFoundError:
            return None

    def write(self, name: str, content: bytes) -> None:
        with self.writing(name) as write:
            write(content)

    # The folder itself

    def is_missing(self) -> bool:
        """Whether a job would have to make the folder, and so should remove it if it fails."""
        return False

    def remove_if_empty(self) -> None:  # noqa: B027 (optional)
        """Remove the folder that a job has made."""

    @abstractmethod
    def inputs(self, patterns: Sequence[str], chosen: Callable[[str], bool]) -> Iterator[str]:
        """The files of the patterns that lie in the folder under a chosen name, by any path."""

    # Keeping runs and their workers apart

    @abstractmethod
    def hold(self, name: str) -> Callable[[], None]:
        """Make a file that shows this process to be alive, until the returned function is called.

        This makes the output folder too.
        """

    @abstractmethod
    def is_held(self, name: str) -> bool:
        """Whether the process that made the file is alive, or may be."""

    @abstractmethod
    def create_staging(self, staging: str) -> None:
        """Make the folder, with one file `disk-NAME`, however many try at once."""

    @abstractmethod
    def take_over(self, staging: str, turn: str) -> str:
        """The folder that files now pass through on their way in and out of the output."""

    @abstractmethod
    def set_aside(self, name: str, target: str) -> bool:
        """Take a file out of the output. Raises if the target's folder has been taken over.

        Returns False if that happened meanwhile, so that the file may have been another run's.
        """


class DiskStore(OutputStore):
    """On a disk or a network mount. A rename is atomic, and a lock ends with its process."""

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
                    sizes[entry.name] = _size(entry)
        return sizes

    def chunks(self, name: str) -> Iterator[bytes]:
        with open(self._root / name, "rb") as file:
            while chunk := file.read(1 << 20):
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
        """A new name that belongs to the same run, so that it is cleared up with the rest."""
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

    def set_aside(self, name: str, target: str) -> bool:
        self.move({name: target})
        return True


def _size(entry: os.DirEntry[str]) -> int | None:
    if entry.is_dir():
        return None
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


class UrlStore(OutputStore):
    """At a URL, through fsspec. The file system need only list, read, write and delete files.

    There are no locks, so a process shows that it lives by writing the time to a file. A folder
    cannot be renamed, so whoever ends a run deletes its staged files: a frozen worker then has none
    to copy.
    """

    location: Url
    is_global = True
    lingering = LEASE + 1

    def __init__(self, url: str) -> None:
        self.location = Url(url[:])
        self._per_thread = threading.local()

    def __reduce__(self) -> tuple[object, ...]:
        return UrlStore, (self.location,)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        """Each of fsspec's file systems has classes of its own, and may quote the password."""
        try:
            yield
        except Exception as error:
            self._per_thread.until = 0.0  # the next call connects anew
            kind = FileNotFoundError if isinstance(error, FileNotFoundError) else OSError
            raise kind(without_secrets(str(error) or repr(error), self.location)) from None

    def _connect(self) -> tuple["AbstractFileSystem", str]:
        """A file system that only the caller uses, unless threads can share it; and the folder."""
        import fsspec  # slow to import, and most jobs have no URL

        before, link, after = split_url(self.location.whole)
        # fsspec parses the name of a file in the folder. That is lost if the URL ends otherwise.
        url = f"{before}{link.removesuffix('/')}/_SUCCESS{after}"
        is_shared = fsspec.get_filesystem_class(link.partition("://")[0]).async_impl
        fs, path = fsspec.url_to_fs(
            url, use_listings_cache=False, skip_instance_cache=not is_shared
        )
        if posixpath.basename(path) != "_SUCCESS":
            raise ValueError("the URL must end in the name of a folder")
        return fs, posixpath.dirname(path)

    def _find(self, name: str) -> tuple["AbstractFileSystem", str]:
        """This thread's file system, and the path there."""
        own = self._per_thread
        if time.monotonic() > getattr(own, "until", 0.0):
            own.fs, own.root = self._connect()
            own.until = time.monotonic() + RECONNECT
        if not name:
            return own.fs, own.root
        return own.fs, posixpath.join(own.root, name)

    def list(self, folder: str = "") -> dict[str, int | None]:
        sizes: dict[str, int | None] = {}
        with self._errors(), suppress(FileNotFoundError):
            fs, path = self._find(folder)
            for entry in fs.ls(path, detail=True):
                name = entry["name"].strip("/").removeprefix(path.strip("/")).strip("/")
                if entry["type"] == "directory":
                    sizes.setdefault(name, None)
                else:
                    sizes[name] = entry["size"]
        if sizes.pop("", None):  # an empty object may stand for the folder itself
            raise NotADirectoryError("it is a file")
        return sizes

    def chunks(self, name: str) -> Iterator[bytes]:
        with self._errors():
            fs, path = self._find(name)
            with fs.open(path, "rb", cache_type="none") as file:
                while chunk := file.read(LONG_READ_AHEAD):
                    yield chunk

    @contextmanager
    def writing(self, name: str) -> Iterator[Write]:
        with self._errors():
            fs, root = self._connect()  # other threads may go on with the file
            file = fs.open(posixpath.join(root, name), "wb")

        def write(data: bytes | memoryview) -> None:
            with self._errors():
                file.write(bytes(data))

        try:
            yield write
        except BaseException:
            with suppress(Exception):  # closed, it is removed with the rest; an open upload is not
                file.close()
            raise
        with self._errors():
            file.close()

    def move(self, moves: Mapping[str, str]) -> None:
        with self._errors():
            in_parallel = self._find("")[0].async_impl and len(moves) > 1
        if in_parallel:
            with ThreadPoolExecutor(COPIES_AT_ONCE) as pool:
                list(pool.map(self._move, moves, moves.values()))
        else:
            for source, target in moves.items():
                self._move(source, target)

    def _move(self, source: str, target: str) -> None:
        """Rename, or else copy on the server, or else through this process."""
        from fsspec import AbstractFileSystem

        with self._errors():
            fs, old = self._find(source)
            new = self._find(target)[1]
            # fsspec's general `mv` is no rename, and would take the names for globs.
            can_rename = type(fs).mv is not AbstractFileSystem.mv
            if can_rename:
                if fs.exists(new) and fs.exists(old):  # not every rename replaces
                    fs.rm_file(new)
                fs.mv(old, new)
                return
            try:
                fs.cp_file(old, new)
            except NotImplementedError:
                fs.info(old)  # a missing file must not empty the target
                with self.writing(target) as write:
                    for chunk in self.chunks(source):
                        write(chunk)
        self.remove(source)

    def remove(self, name: str) -> None:
        try:
            with self._errors():
                fs, path = self._find(name)
                fs.rm_file(path)
        except OSError:
            folder, file = posixpath.split(name)
            if file in self.list(folder):
                raise

    def remove_folder(self, name: str) -> None:
        for file in self.list(name):
            self.remove(f"{name}/{file}")
        with suppress(Exception):  # an object store has no folders
            fs, path = self._find(name)
            fs.rmdir(path)

    def inputs(self, patterns: Sequence[str], chosen: Callable[[str], bool]) -> Iterator[str]:
        urls = [Url(pattern[:].rpartition("::")[2]) for pattern in patterns]
        for found in list_files(filter(is_url, urls)):
            for url in found:
                name = posixpath.basename(url)
                if chosen(name):
                    with self._errors():
                        is_inside = _address(*file_system(url)) == _address(*self._find(name))
                    if is_inside:
                        yield url

    def _create(self, name: str, content: bytes) -> None:
        """Write a file, and make its folder if the store has folders. Never make a bucket."""
        try:
            self.write(name, content)
        except OSError:
            with suppress(Exception):  # the second write says what is wrong
                fs, folder = self._find(posixpath.dirname(name))
                if folder.startswith("/") or fs.exists(folder.partition("/")[0]):
                    fs.makedirs(folder, exist_ok=True)
            self.write(name, content)

    def hold(self, name: str) -> Callable[[], None]:
        released = threading.Event()

        def renew() -> None:
            while not released.wait(RENEWAL):
                with suppress(OSError):
                    self.write(name, _now())

        def release() -> None:
            released.set()
            thread.join()

        self._create(name, _now())
        thread = threading.Thread(target=renew, name="coded-shuffle-output", daemon=True)
        thread.start()
        return release

    def is_held(self, name: str) -> bool:
        try:
            content = self.read(name)
            return content is not None and time.time() - float(content) < LEASE
        except (OSError, ValueError):  # it is being written
            return True

    def create_staging(self, staging: str) -> None:
        self._create(f"{staging}/disk-shared", b"")

    def take_over(self, staging: str, turn: str) -> str:
        return staging

    def set_aside(self, name: str, target: str) -> bool:
        """Delete it. No store makes that depend on the staging, so look before and after."""
        staging = posixpath.dirname(target)
        if "disk-shared" not in self.list(staging):
            raise FileNotFoundError(staging)
        self.remove(name)
        return "disk-shared" in self.list(staging)


def _now() -> bytes:
    return f"{time.time():.0f}".encode()


def _address(fs: "AbstractFileSystem", path: str) -> tuple[object, ...]:
    return type(fs), getattr(fs, "host", None), getattr(fs, "port", None), path
