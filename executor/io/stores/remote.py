"""An output folder at a URL, through fsspec. It need only list, read, write and delete files.

There are no locks, so a process shows that it lives by writing the time to a file. A folder cannot
be renamed, so whoever ends a run deletes its staged files: a frozen worker then has none to copy.
"""

import posixpath
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from executor.io import marker
from executor.io.listing import list_files
from executor.io.marker import SUCCESS
from executor.io.storage import LONG_READ_AHEAD
from executor.io.stores import OutputStore, Write
from executor.io.urls import Url, file_system, is_url, split_url, without_secrets

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

#: Seconds between two signs of life.
RENEWAL = 4.0
#: Seconds without one after which a process counts as dead.
LEASE = 20.0
#: Seconds for which a thread keeps a connection. A server hangs up on one that is left idle.
RECONNECT = 30.0
COPIES_AT_ONCE = 16


class Remote(OutputStore):
    location: Url
    is_global = True
    lingering = LEASE + 1

    def __init__(self, url: str) -> None:
        self.location = Url(url[:])
        self._own = threading.local()

    def __reduce__(self) -> tuple[object, ...]:
        return Remote, (self.location,)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        """Each of fsspec's file systems has classes of its own, and may quote the password."""
        try:
            yield
        except Exception as error:
            self._own.until = 0.0
            kind = FileNotFoundError if isinstance(error, FileNotFoundError) else OSError
            raise kind(without_secrets(str(error) or repr(error), self.location)) from None

    def _connect(self) -> tuple["AbstractFileSystem", str]:
        """A file system that only the caller uses, unless threads can share it; and the folder."""
        import fsspec  # slow to import, and most jobs have no URL

        before, link, after = split_url(self.location.whole)
        url = f"{before}{link.removesuffix('/')}/{SUCCESS}{after}"
        is_shared = fsspec.get_filesystem_class(link.partition("://")[0]).async_impl
        fs, path = fsspec.url_to_fs(
            url, use_listings_cache=False, skip_instance_cache=not is_shared
        )
        if posixpath.basename(path) != SUCCESS:
            raise ValueError("the URL must end in the name of a folder")
        return fs, posixpath.dirname(path)

    def _find(self, name: str) -> tuple["AbstractFileSystem", str]:
        """This thread's file system, and the path there."""
        if time.monotonic() > getattr(self._own, "until", 0.0):
            self._own.fs, self._own.root = self._connect()
            self._own.until = time.monotonic() + RECONNECT
        return self._own.fs, posixpath.join(self._own.root, name) if name else self._own.root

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
            if type(fs).mv is not AbstractFileSystem.mv:  # which would take names for globs
                if fs.exists(new) and fs.exists(old):  # not every rename replaces
                    fs.rm_file(new)
                fs.mv(old, new)
                return
            try:
                fs.cp_file(old, new)
            except NotImplementedError:
                fs.info(old)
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

    def set_aside(self, name: str, target: str) -> None:
        """Delete it. No store makes that depend on the staging, so look before and after."""
        staging = posixpath.dirname(target)
        if "disk-shared" not in self.list(staging):
            raise FileNotFoundError(staging)
        self.remove(name)
        if "disk-shared" not in self.list(staging):  # frozen meanwhile: was it a later run's part?
            later = marker.decode(self.read(SUCCESS))
            if later and name in later.parts and name not in self.list():
                self.remove(SUCCESS)


def _now() -> bytes:
    return f"{time.time():.0f}".encode()


def _address(fs: "AbstractFileSystem", path: str) -> tuple[object, ...]:
    return type(fs), getattr(fs, "host", None), getattr(fs, "port", None), path
