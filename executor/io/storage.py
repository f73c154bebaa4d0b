"""One file, on a disk or at a URL: its size, its version and its bytes. Client and workers."""

import os
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any, NamedTuple

from design import InputError
from executor.errors import RunFailed

#: Mounts whose files lie on other machines. So do those of FUSE, other than `fuseblk`.
_NETWORK_MOUNTS = (
    *("nfs", "cifs", "smb", "ceph", "lustre", "gpfs", "beegfs", "glusterfs", "panfs", "pvfs2"),
    *("wekafs", "afs", "afpfs", "webdav", "9p", "virtiofs", "vboxsf", "fuse.", "macfuse"),
)
#: What fsspec's file systems call a file's version, the most telling first.
_VERSION_KEYS = ("ETag", "generation", "CRC", "mtime", "modify", "Last-Modified")


class FileInfo(NamedTuple):
    """A file as one machine sees it."""

    size: int
    #: Changes when the file does. Copies on different disks have different stamps.
    stamp: str
    #: False for a URL or a network mount.
    own_disk: bool


def is_url(path: str) -> bool:
    return "://" in path


def split_url(url: str) -> tuple[str, str, str]:
    """Split `cache::zip://a.txt::s3://b/c.zip` around its first URL, which names the file."""
    start = url.rfind("::", 0, url.index("://"))
    start = start + 2 if start >= 0 else 0
    link, joint, after = url[start:].partition("::")
    return url[:start], link, joint + after


def file_system(url: str) -> tuple[Any, str]:
    """fsspec's file system and the path within it, with no listing left from an earlier job."""
    from fsspec.core import url_to_fs  # slow to import, and most jobs have no URL

    if is_url(inner := split_url(url)[2].removeprefix("::")):
        url_to_fs(inner)[0].invalidate_cache()
    fs, path = url_to_fs(url)
    fs.invalidate_cache()
    protocol, _, location = split_url(url)[1].partition("://")
    if protocol in ("ftp", "sftp", "ssh"):  # fsspec would end their paths at a ? or #
        path = "/" + location.partition("/")[2].strip("/")
    return fs, path


class Disks:
    """Describes local files. It reads the table of mounts once, so make one for each listing."""

    def __init__(self) -> None:
        self._own: dict[int, bool] = {}

    def info(self, path: str) -> FileInfo:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise ValueError(f"{path} is not a regular file of known size")
        if status.st_dev not in self._own:
            self._own[status.st_dev] = _is_on_own_disk(path)
        own = self._own[status.st_dev]  # a network mount may renumber its inodes
        return FileInfo(status.st_size, _local_stamp(status, with_inode=own), own)


def _is_on_own_disk(path: str) -> bool:
    import psutil

    kinds = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    real = PurePath(os.path.realpath(path))
    kind = next((kinds[str(p)] for p in (real, *real.parents) if str(p) in kinds), "")
    return kind != "fuse" and not kind.startswith(_NETWORK_MOUNTS)


def _local_stamp(status: os.stat_result, with_inode: bool) -> str:
    # A copy can be given the old file's modification time, but not its change time.
    times = f"{status.st_mtime_ns} {status.st_ctime_ns}"
    return f"{times} inode {status.st_ino}" if with_inode else times


def remote_info(details: Mapping[str, Any]) -> FileInfo:
    if details["type"] != "file" or not isinstance(details.get("size"), int):
        raise ValueError(f"{details['name']} is not a regular file of known size")
    stamp = next((str(details[key]) for key in _VERSION_KEYS if details.get(key)), "")
    return FileInfo(details["size"], stamp, own_disk=False)


@contextmanager
def open_input(path: str, size: int, stamp: str | None, read_ahead: int) -> Iterator[Any]:
    """The file's bytes as stored. Raises unless it is still the version that was listed.

    The check follows the reading, so that it also sees a change made meanwhile.
    """
    try:
        file, version = _open_url(path, read_ahead) if is_url(path) else _open_local(path, stamp)
        with file:
            try:
                yield file
            finally:  # a change is the cause of any other error
                size_now, stamp_now = version()
                if size_now != size or (stamp and stamp_now != stamp):
                    raise RunFailed(f"{path} changed while the job was reading it")
    except (InputError, RunFailed, MemoryError):
        raise
    except Exception as error:  # each codec and each file system has its own classes
        raise InputError(f"cannot read {path}: {str(error) or repr(error)}") from error


def _open_local(path: str, stamp: str | None) -> tuple[Any, Callable[[], tuple[int, str]]]:
    file = open(path, "rb")  # noqa: SIM115 (the caller closes it)

    def version() -> tuple[int, str]:
        status = os.fstat(file.fileno())
        return status.st_size, _local_stamp(status, with_inode="inode" in (stamp or ""))

    return file, version


def _open_url(url: str, read_ahead: int) -> tuple[Any, Callable[[], tuple[int, str]]]:
    fs, path = file_system(url)
    file = fs.open(path, "rb", block_size=read_ahead)

    def version() -> tuple[int, str]:
        fs.invalidate_cache()
        size, stamp, _ = remote_info(fs.info(path))
        if split_url(url)[0] and file.seek(0, os.SEEK_END) != size:
            raise OSError("its cached copy is out of date")
        return size, stamp

    return file, version
