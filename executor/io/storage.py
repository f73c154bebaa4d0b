"""One file, on a disk or at a URL: its size, its version and its bytes. Client and workers."""

import io
import os
import socket
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, lru_cache, wraps
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from xxhash import xxh3_128

from design import InputError
from executor.errors import RunFailed, raise_alone
from executor.io.urls import file_system, is_url, split_url, without_secrets

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

T = TypeVar("T")

#: Mounts whose files lie on other machines. So do those of FUSE, other than `fuseblk`.
_NETWORK_MOUNTS = (
    *("nfs", "cifs", "smb", "ceph", "lustre", "gpfs", "beegfs", "glusterfs", "panfs", "pvfs2"),
    *("wekafs", "afs", "afpfs", "webdav", "9p", "virtiofs", "vboxsf", "fuse.", "macfuse"),
)
#: What fsspec's file systems call a file's version, the most telling first.
_VERSION_KEYS = ("ETag", "generation", "CRC", "mtime", "modify", "Last-Modified")
# Bytes fetched from a URL at a time: around a place in a file, and when it is read through.
SHORT_READ_AHEAD = 64 << 10
LONG_READ_AHEAD = 8 << 20


class FileInfo(NamedTuple):
    """A file as one machine sees it. Two machines that give equal ones see the very same file."""

    size: int
    #: Changes when the file does.
    stamp: str
    #: False for a URL or a network mount.
    own_disk: bool
    #: The machine and device that it lies on, unless every machine reaches the same one.
    place: str = ""


class LocalFiles:
    """Describes local files. It reads the table of mounts once, so make one for each listing."""

    def __init__(self) -> None:
        self._is_own: dict[int, bool] = {}  # by device

    def info(self, path: str) -> FileInfo:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise ValueError(f"{path} is not a regular file of known size")
        if status.st_size == 0:
            with open(path, "rb") as file:
                check_empty(path, file.read(1))
        if status.st_dev not in self._is_own:
            self._is_own[status.st_dev] = _is_on_own_disk(path)
        if not self._is_own[status.st_dev]:  # a network mount may renumber its inodes
            return FileInfo(status.st_size, _local_stamp(status, with_inode=False), own_disk=False)
        stamp = _local_stamp(status, with_inode=True)
        return FileInfo(status.st_size, stamp, own_disk=True, place=f"{_machine()} {status.st_dev}")


def check_empty(path: str, content: bytes) -> None:
    """Files under /proc, and those of some mounts and web servers, are all listed as empty."""
    if content:
        raise ValueError(f"{path} is listed as empty, but is not; copy it to a regular file")


@cache
def _machine() -> str:
    """Within one start of one kernel, a device and an inode name one file."""
    import psutil

    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{socket.gethostname()} {psutil.boot_time()}"


def _is_on_own_disk(path: str) -> bool:
    import psutil

    kinds = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    real = PurePath(os.path.realpath(path))
    for folder in (real, *real.parents):
        kind = kinds.get(str(folder))
        if kind is not None:
            return kind != "fuse" and not kind.startswith(_NETWORK_MOUNTS)
    return True


def _local_stamp(status: os.stat_result, with_inode: bool) -> str:
    # A copy can be given the old file's modification time, but not its change time.
    times = f"{status.st_mtime_ns} {status.st_ctime_ns}"
    return f"{times} inode {status.st_ino}" if with_inode else times


def remote_info(url: str, details: Mapping[str, object]) -> FileInfo:
    size = details.get("size")
    if details["type"] != "file" or not isinstance(size, int):
        raise ValueError(f"{url} is not a regular file of known size")
    stamp = next((str(details[key]) for key in _VERSION_KEYS if details.get(key)), "")
    # A cache, or an archive on a disk, is each process's own. A zip's checksums tell those apart.
    chain = split_url(url)
    is_private = chain.before or (chain.after and "CRC" not in details)
    place = f"{_machine()} process {os.getpid()}" if is_private else ""
    return FileInfo(size, stamp, own_disk=False, place=place)


@contextmanager
def naming(doing: str, path: str) -> Iterator[None]:
    """Turn whatever a codec or a file system raises into an InputError that names the file."""
    try:
        yield
    except (InputError, RunFailed, MemoryError):
        raise
    except Exception as error:
        cause = str(error) or repr(error)
        if not is_url(path):
            raise InputError(f"cannot {doing} {path}: {cause}") from error
        cause = without_secrets(cause, path)
        raise_alone(InputError(f"cannot {doing} {path}: {cause}"))


class InputFile(io.RawIOBase):
    """A file's bytes as stored. It ends at its listed size, and raises if it ends before.

    A `private` one can stay open, since it shares no connection with other threads.
    """

    def __init__(self, path: str, size: int, stamp: str | None, private: bool = False) -> None:
        self._path = path
        self._size = size
        self._stamp = stamp
        self._position = 0
        self._file: Any = None
        with naming("read", path):
            if is_url(path):
                self._fs, self._name = file_system(path, private)
                # fsspec's own buffers take a short answer for the end of the file.
                self._file = self._fs.open(
                    self._name, "rb", block_size=SHORT_READ_AHEAD, cache_type="none"
                )
            else:
                self._file = io.FileIO(path)

    def buffered(self, read_ahead: int) -> io.BufferedReader:
        return io.BufferedReader(self, read_ahead if is_url(self._path) else io.DEFAULT_BUFFER_SIZE)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Raises unless the file is still the version that was listed.

        The check follows the reading, so that it also sees a change made meanwhile.
        """
        with naming("read", self._path):
            try:
                yield
            finally:  # a change is the cause of any other error
                size, stamp = self._version()
                is_other_version = self._stamp and stamp != self._stamp
                if size != self._size or is_other_version:
                    raise RunFailed(f"{self._path} changed while the job was reading it")

    def _version(self) -> tuple[int, str]:
        if not is_url(self._path):
            # Not fstat: on Windows its change time is not the one that the listing had from stat.
            status = os.stat(self._path)
            return status.st_size, _local_stamp(status, with_inode="inode" in (self._stamp or ""))
        self._fs.invalidate_cache()
        info = remote_info(self._path, self._fs.info(self._name))
        is_cached = split_url(self._path).before
        if is_cached and self._file.seek(0, os.SEEK_END) != info.size:
            raise OSError("its cached copy is out of date")
        return info.size, info.stamp

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        view = memoryview(buffer).cast("B")[: max(self._size - self._position, 0)]
        if not view:
            return 0
        self._file.seek(self._position)
        if is_url(self._path):
            data = self._file.read(len(view))[: len(view)]
            count = len(data)
            view[:count] = data
        else:
            count = self._file.readinto(view)
        if not count:
            raise EOFError(f"it ends after {self._position} of its {self._size} bytes")
        self._position += count
        return count

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        super().close()


@contextmanager
def open_input(
    path: str, size: int, stamp: str | None, read_ahead: int
) -> Iterator[io.BufferedReader]:
    """The file's bytes as stored. Raises unless it is still the version that was listed."""
    stored = InputFile(path, size, stamp)
    with stored.buffered(read_ahead) as file, stored.reading():
        yield file


def once_a_version(read: Callable[[str, FileInfo], T]) -> Callable[[str, FileInfo], T]:
    """Remember what was found in a file, if its versions can be told apart."""
    remembered = lru_cache(maxsize=1 << 16)(read)

    @wraps(read)
    def find(path: str, info: FileInfo) -> T:
        return remembered(path, info) if info.stamp else read(path, info)

    return find


@once_a_version
def content_digest(path: str, info: FileInfo) -> str:
    digest = xxh3_128()
    with open_input(path, info.size, info.stamp, LONG_READ_AHEAD) as file:
        while data := file.read(1 << 20):
            digest.update(data)
    return digest.hexdigest()
