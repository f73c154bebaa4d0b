"""Find the input files. The client and each worker list what they see, and the client merges."""

import os
import re
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from fnmatch import fnmatchcase
from glob import escape
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from design import InputError
from executor.io.storage import FileInfo, LocalFiles, check_empty, naming, remote_info
from executor.io.urls import Url, file_system, is_url, split_url

#: For each pattern, the files that it matches on one machine.
Listing = list[dict[str, FileInfo]]

# What Hadoop, Spark and our own jobs leave beside their data.
_MARKER_FILE = re.compile(
    r"_SUCCESS|_(started|committed)_\d+|_staging-(.*\.lock|[0-9a-f]+\.[0-9a-f]{16})|.*_\$folder\$"
)
_MARKER_FOLDER = re.compile(r"_temporary|_logs|_spark_metadata|_staging-.*")
_LOCAL_URL = re.compile(r"(file|local)://(localhost(?=/))?")


def absolute(pattern: str | os.PathLike[str]) -> str:
    """The pattern in a form that means the same in a worker's working folder."""
    text = os.fspath(pattern)
    if scheme := _LOCAL_URL.match(text):
        text = text[scheme.end() :]
        text = text if os.path.exists(text) else unquote(text)
    if not text:
        raise InputError("an input is the empty string; give a file, a folder or a glob")
    if is_url(text):
        return Url(text[:])
    text = os.path.expanduser(text)
    is_glob = _has_wildcard(text) and not os.path.exists(text)
    base = os.getcwd()
    # The parent of a link is that of its target, so all up to the last `..` is resolved.
    through, up, rest = ("/" + text).rpartition("/../")
    if up and not _has_wildcard(through):
        base = os.path.realpath(os.path.join(through[1:], ".."))
        text = rest.lstrip("/")
    if is_glob:
        base = escape(base)
    path = os.path.normpath(os.path.join(base, text))
    if is_glob and text.endswith("/"):  # it matches only folders
        path += "/"
    return path


def _has_wildcard(text: str) -> bool:
    return any(sign in text for sign in "*?[")


def list_files(patterns: Iterable[str], on_client: bool = False) -> Listing:
    """What each file, folder, glob or URL matches here.

    A client need not be allowed on the way to the input, since the workers may be another user.
    """
    listing: Listing = []
    disks = LocalFiles()
    for pattern in patterns:
        with naming("list", pattern):
            tree = _RemoteTree(pattern) if is_url(pattern) else _LocalTree(pattern, disks)
            is_out_of_reach = on_client and not is_url(pattern) and not os.path.lexists(tree.start)
            if is_out_of_reach:
                listing.append({})
            else:
                listing.append(dict(tree.matches(tree.start, tree.steps)))
    return listing


def list_exact(paths: Iterable[str]) -> Listing:
    """Each of these local files, if it is here. No name is taken for a glob or a folder."""
    listing: Listing = []
    disks = LocalFiles()
    for path in paths:
        with naming("list", path):
            listing.append({path: disks.info(path)} if os.path.isfile(path) else {})
    return listing


def local_files(patterns: Iterable[str]) -> Iterator[str]:
    """The files on this machine that the patterns read, be it through a cache or an archive."""
    for pattern in patterns:
        path = absolute(pattern.rpartition("::")[2]) if is_url(pattern) else pattern
        if not is_url(path):
            yield from list_files([path], on_client=True)[0]


def merge(
    patterns: Sequence[str], here: Listing, copies: Iterable[Listing]
) -> list[dict[str, int]]:
    """For each pattern, the size of every file that any machine found, in order of name."""
    merged = []
    for pattern, *listed in zip(patterns, here, *copies, strict=True):
        sizes: dict[str, int] = {}
        for found in listed:
            sizes.update((path, info.size) for path, info in found.items())
        if not sizes:
            raise InputError(f"no input file matches {pattern}")
        paths = sorted(_literal_first(pattern, list(sizes)))
        merged.append({path: sizes[path] for path in paths})
    return merged


def _literal_first(pattern: str, paths: list[str]) -> list[str]:
    """If any machine has `log[1].txt`, the name is no glob on those that lack it either."""
    for place, step in enumerate(pattern.split("/")):
        if step == "**":
            break
        if _has_wildcard(step):
            literal = [path for path in paths if path.split("/")[place : place + 1] == [step]]
            paths = literal or paths
    return paths


def _join(folder: str, name: str) -> str:
    if not folder or folder.endswith("/"):
        return folder + name
    return f"{folder}/{name}"


def _from_first_wildcard(path: str) -> tuple[str, list[str]]:
    """The folder before a pattern's first wildcard, and the names that follow it."""
    if found := re.search(r"[^/]*[*?[].*", path, re.DOTALL):
        return path[: found.start()], found.group().split("/")
    return path, []


class _EntryKind(Enum):
    FILE = auto()
    FOLDER = auto()
    BROKEN_LINK = auto()


class _Listed(NamedTuple):
    """In an object store, one name can be both a file and a folder, and a name can be empty."""

    name: str
    kind: _EntryKind

    def matches(self, wildcard: str) -> bool:
        """A wildcard passes over what is hidden, and over the markers of other jobs."""
        is_hidden = self.name.startswith(".") and not wildcard.startswith(".")
        markers = _MARKER_FOLDER if self.kind is _EntryKind.FOLDER else _MARKER_FILE
        if is_hidden or markers.fullmatch(self.name):
            return False
        return fnmatchcase(self.name, wildcard.replace("[^", "[!"))


class _Tree(ABC):
    """Expands one pattern as a shell does. fsspec's glob enters hidden folders and skips links."""

    #: The folder to start from, and the names and wildcards that lead on from it.
    start: str
    steps: list[str]

    @abstractmethod
    def kinds(self, path: str) -> list[_EntryKind]:
        """The kind of each thing that has this name."""

    @abstractmethod
    def children(self, folder: str) -> list[_Listed]:
        """What is in the folder."""

    @abstractmethod
    def file(self, path: str) -> tuple[str, FileInfo]:
        """The name by which any machine can open the file, and its details."""

    def inside(self, folder: str, name: str) -> str:
        return _join(folder, name)

    def matches(self, path: str, steps: Sequence[str]) -> Iterator[tuple[str, FileInfo]]:
        """The files that these steps lead to from the path."""
        for kind in self.kinds(path):
            yield from self._below(path, kind, steps)

    def _below(
        self, path: str, kind: _EntryKind, steps: Sequence[str]
    ) -> Iterator[tuple[str, FileInfo]]:
        if kind is _EntryKind.BROKEN_LINK:
            raise FileNotFoundError(f"{path} is a link that leads nowhere")
        if kind is _EntryKind.FILE:
            if not steps:
                yield self.file(path)
            return
        step, *rest = steps or ["*"]  # a folder stands for all that is in it
        if not step:
            yield from self._below(path, kind, rest)
        elif not _has_wildcard(step):
            yield from self.matches(self.inside(path, step), rest)
        elif step == "**" and rest:
            yield from self._below(path, kind, rest)
            for child in self.children(path):
                if child.matches("*"):
                    yield from self._below(self.inside(path, child.name), child.kind, steps)
        else:
            children = self.children(path)
            # A name such as `log[1].txt` is a wildcard only if nothing has that very name.
            chosen = [child for child in children if steps and child.name == step]
            chosen = chosen or [child for child in children if child.matches(step)]
            for child in chosen:
                yield from self._below(self.inside(path, child.name), child.kind, rest)


class _LocalTree(_Tree):
    def __init__(self, pattern: str, disks: LocalFiles) -> None:
        start, self.steps = _from_first_wildcard(pattern.replace(os.sep, "/"))
        self.start = start or "."
        self._disks = disks

    def kinds(self, path: str) -> list[_EntryKind]:
        """Unlike `os.path.exists`, it does not take a forbidden folder for an empty one."""
        try:
            is_folder = stat.S_ISDIR(os.stat(path).st_mode)
        except (FileNotFoundError, NotADirectoryError):
            return [_EntryKind.BROKEN_LINK] if os.path.islink(path.rstrip("/")) else []
        return [_EntryKind.FOLDER if is_folder else _EntryKind.FILE]

    def children(self, folder: str) -> list[_Listed]:
        children = []
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_symlink() and not os.path.exists(entry):
                    children.append(_Listed(entry.name, _EntryKind.BROKEN_LINK))
                elif not entry.is_dir():
                    children.append(_Listed(entry.name, _EntryKind.FILE))
                elif not _loops(entry):
                    children.append(_Listed(entry.name, _EntryKind.FOLDER))
        return children

    def file(self, path: str) -> tuple[str, FileInfo]:
        return path, self._disks.info(path)


def _loops(entry: os.DirEntry[str]) -> bool:
    """Whether it links to a folder that it was reached through, so that a walk would not end."""
    if not entry.is_symlink():
        return False
    link = Path(entry.path)
    return any(parent.resolve().is_relative_to(link.resolve()) for parent in link.parents)


class _RemoteTree(_Tree):
    """Its paths are an object store's keys: a folder holds those that go on with one more slash."""

    def __init__(self, url: str) -> None:
        self._fs, path = file_system(url)
        self._before, link, self._after = split_url(url)
        self._is_web = path.startswith(("http://", "https://"))
        self._details: dict[str, Mapping[str, object]] = {}  # fsspec's, of each file seen
        start, self.steps = _from_first_wildcard(path)
        if self.steps and self._is_web and self.kinds(path):
            start = path  # the ? began a query
            self.steps = []
        self.start = start
        #: The URL of `start`. Paths lack the host, port and user, so files are named from this.
        self._base = link
        if self.steps:
            self.start = start.removesuffix("/")
            self._base = link.rstrip("/").removesuffix("/".join(self.steps))
        if link.endswith("/") and not self._is_web:
            self.steps.append("")
        self._root = "/" if path.startswith("/") else ""

    def inside(self, folder: str, name: str) -> str:
        if not folder:
            return self._root + name
        if self._is_web or folder == "/":
            return _join(folder, name)
        return f"{folder}/{name}"  # even after a slash: `a//b` is another key than `a/b`

    def kinds(self, path: str) -> list[_EntryKind]:
        try:
            details = self._fs.info(path or self._root)
        except FileNotFoundError:
            return []
        if details["type"] == "directory":
            return [_EntryKind.FOLDER]
        self._details[path] = details
        if self._is_web or details["type"] != "file":  # over HTTP, `info` calls everything a file
            return [_EntryKind.FOLDER if self._fs.isdir(path) else _EntryKind.FILE]
        if self._has_keys_below(path):
            return [_EntryKind.FILE, _EntryKind.FOLDER]
        return [_EntryKind.FILE]

    def _has_keys_below(self, path: str) -> bool:
        """Only object stores, which fsspec reaches asynchronously, let a file be a folder too."""
        try:
            return bool(self._fs.async_impl and self.children(path))
        except PermissionError:  # one may be allowed to read an object, and not to list
            return False

    def children(self, folder: str) -> list[_Listed]:
        is_empty_name = folder.endswith("/") and folder != "/" and not self._is_web
        if is_empty_name:  # `ls` would drop the slash, and list the folder above
            listed = self._fs.find(folder.rstrip("/"), detail=True).values()
            self._fs.invalidate_cache()  # what `find` leaves there lacks some keys
        else:
            listed = self._fs.ls(folder or self._root, detail=True)
        prefix = self.inside(folder, "").lstrip("/")
        children = set()
        for details in listed:
            key = details["name"].lstrip("/")
            if not key.startswith(prefix):
                continue
            name, slash, rest = key.removeprefix(prefix).partition("/")
            is_folder = details["type"] == "directory" or bool(slash)
            if not (name or rest or self._is_under_empty_name(details, is_folder)):
                continue
            if is_folder:
                children.add(_Listed(name, _EntryKind.FOLDER))
            else:
                children.add(_Listed(name, _EntryKind.FILE))
                self._details[self.inside(folder, name)] = details
        return list(children)

    def _is_under_empty_name(self, details: Mapping[str, object], is_folder: bool) -> bool:
        """Whether an entry with no name is more than the mark that stands for the folder itself."""
        if is_folder:
            return self._fs.async_impl and not self._is_web
        return bool(details.get("size"))

    def file(self, path: str) -> tuple[str, FileInfo]:
        details = self._details[path]
        if details["type"] != "file" or details.get("size") is None:
            details = self._fs.info(path)
        link = self._base
        if path != self.start:
            below = path.removeprefix(self.inside(self.start, ""))
            link = _join(self._base, "") + below
        url = Url(self._before + link + self._after)
        if path.endswith("/") and not self._is_web:
            raise ValueError(f"{url} has content, but cannot be opened by a name that ends in /")
        info = remote_info(url, details)
        if info.size == 0:
            check_empty(url, self._fs.cat_file(path))
        return url, info
