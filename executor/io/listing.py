"""Find the input files. The client and each worker list what they see, and the client merges."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from glob import escape
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from design import InputError
from executor.io.storage import Disks, FileInfo, file_system, is_url, remote_info, split_url

__all__ = ["FileInfo", "Listing", "absolute", "is_url", "list_files", "local_files", "merge"]

#: For each pattern, the files that it matches on one machine.
Listing = list[dict[str, FileInfo]]

# What Hadoop, Spark and our own jobs leave beside their data.
_MARKER_FILE = re.compile(r"_SUCCESS|_(started|committed)_\d+|_staging-.*\.lock|.*_\$folder\$")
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
        return text
    text = os.path.expanduser(text)
    is_glob = _has_wildcard(text) and not os.path.exists(text)
    through, up, rest = ("/" + text).rpartition("/../")
    base = os.getcwd()
    if up and not _has_wildcard(through):  # the parent of a link is that of its target
        base, text = os.path.realpath(os.path.join(through[1:], "..")), rest.lstrip("/")
    path = os.path.normpath(os.path.join(escape(base) if is_glob else base, text))
    return path + "/" if is_glob and text.endswith("/") else path


def _has_wildcard(text: str) -> bool:
    return any(sign in text for sign in "*?[")


def list_files(patterns: Iterable[str]) -> Listing:
    """What each file, folder, glob or URL matches here."""
    listing, disks = [], Disks()
    for pattern in patterns:
        try:
            tree = _RemoteTree(pattern) if is_url(pattern) else _LocalTree(pattern, disks)
            listing.append(dict(tree.matches(tree.start, tree.steps)))
        except Exception as error:  # each of fsspec's file systems has its own classes
            raise InputError(f"cannot list {pattern}: {str(error) or repr(error)}") from error
    return listing


def local_files(patterns: Iterable[str]) -> Iterator[str]:
    """The files on this machine that the patterns read, be it through a cache or an archive."""
    for pattern in patterns:
        path = absolute(pattern.rpartition("::")[2]) if is_url(pattern) else pattern
        if not is_url(path):
            yield from list_files([path])[0]


def merge(
    patterns: Sequence[str], here: Listing, copies: Iterable[Listing]
) -> list[dict[str, int]]:
    """For each pattern, the size of every file that any machine found, in order of name.

    Where the workers' copies differ, the largest counts, so that none is silently cut short.
    """
    merged = []
    for pattern, own, *theirs in zip(patterns, here, *copies, strict=True):
        sizes: dict[str, int] = {}
        for found in theirs:
            for path, info in found.items():
                sizes[path] = max(info.size, sizes.get(path, 0))
        sizes = {path: info.size for path, info in own.items()} | sizes
        if not sizes:
            raise InputError(f"no input file matches {pattern}")
        merged.append({path: sizes[path] for path in sorted(_literal_first(pattern, [*sizes]))})
    return merged


def _literal_first(pattern: str, paths: list[str]) -> list[str]:
    """If any machine has `log[1].txt`, the name is no glob on those that lack it either."""
    for place, step in enumerate(pattern.split("/")):
        if step == "**":
            break
        if _has_wildcard(step):
            paths = [
                path for path in paths if path.split("/")[place : place + 1] == [step]
            ] or paths
    return paths


def _is_data(name: str, is_folder: bool) -> bool:
    return not (_MARKER_FOLDER if is_folder else _MARKER_FILE).fullmatch(name)


def _is_match(name: str, step: str) -> bool:
    if name.startswith(".") and not step.startswith("."):
        return False
    return fnmatchcase(name, step.replace("[^", "[!"))


def _join(folder: str, name: str) -> str:
    return folder + name if not folder or folder.endswith("/") else f"{folder}/{name}"


def _from_first_wildcard(path: str) -> tuple[str, list[str]]:
    """The folder before a pattern's first wildcard, and the names that follow it."""
    found = re.search(r"[^/]*[*?[].*", path, re.DOTALL)
    return (path[: found.start()], found.group().split("/")) if found else (path, [])


class _Tree(ABC):
    """Expands one pattern as a shell does. fsspec's glob enters hidden folders and skips links."""

    #: The folder to start from, and the names and wildcards that lead on from it.
    start: str
    steps: list[str]

    @abstractmethod
    def is_folder(self, path: str) -> bool | None:
        """None if there is nothing of that name."""

    @abstractmethod
    def children(self, folder: str) -> dict[str, bool]:
        """Each name in the folder, and whether it is a folder."""

    @abstractmethod
    def file(self, path: str) -> tuple[str, FileInfo]:
        """The name by which any machine can open the file, and its details."""

    def matches(self, path: str, steps: Sequence[str]) -> Iterator[tuple[str, FileInfo]]:
        if (is_folder := self.is_folder(path)) is not None:
            yield from self._below(path, is_folder, steps)

    def _below(
        self, path: str, is_folder: bool, steps: Sequence[str]
    ) -> Iterator[tuple[str, FileInfo]]:
        if not is_folder:
            if not steps:
                yield self.file(path)
            return
        step, *rest = steps or ["*"]  # a folder stands for all that is in it
        if not _has_wildcard(step):
            yield from self.matches(_join(path, step), rest)
        elif step == "**" and rest:
            yield from self._below(path, True, rest)
            for name, inner in self._chosen(self.children(path), "*"):
                yield from self._below(_join(path, name), inner, steps)
        else:
            children = self.children(path)
            named = [(step, children[step])] if steps and step in children else []
            for name, inner in named or self._chosen(children, step):
                yield from self._below(_join(path, name), inner, rest)

    @staticmethod
    def _chosen(children: dict[str, bool], step: str) -> Iterator[tuple[str, bool]]:
        return (c for c in children.items() if _is_match(c[0], step) and _is_data(*c))


class _LocalTree(_Tree):
    def __init__(self, pattern: str, disks: Disks) -> None:
        self.start, self.steps = _from_first_wildcard(pattern.replace(os.sep, "/"))
        self.start, self._disks = self.start or ".", disks

    def is_folder(self, path: str) -> bool | None:
        return os.path.isdir(path) if os.path.exists(path) else None

    def children(self, folder: str) -> dict[str, bool]:
        with os.scandir(folder) as entries:
            return {entry.name: entry.is_dir() for entry in entries if not _loops(entry)}

    def file(self, path: str) -> tuple[str, FileInfo]:
        return path, self._disks.info(path)


def _loops(entry: os.DirEntry[str]) -> bool:
    """Whether it links to a folder that it was reached through, so that a walk would not end."""
    if not (entry.is_symlink() and entry.is_dir()):
        return False
    link = Path(entry.path)
    return any(parent.resolve().is_relative_to(link.resolve()) for parent in link.parents)


class _RemoteTree(_Tree):
    def __init__(self, url: str) -> None:
        self._fs, path = file_system(url)
        self._before, link, self._after = split_url(url)
        self._details: dict[str, Any] = {}
        self.start, self.steps = _from_first_wildcard(path)
        if self.steps and path.startswith("http") and self.is_folder(path) is not None:
            self.start, self.steps = path, []  # the ? began a query
        # Paths lack the URL's host, port and user, so files are named from the URL itself.
        self._base = link.rstrip("/").removesuffix("/".join(self.steps)) if self.steps else link
        if self.steps and link.endswith("/"):
            self.steps.append("")

    def is_folder(self, path: str) -> bool | None:
        try:
            self._details[path] = self._fs.info(path)
        except FileNotFoundError:
            return None
        return bool(self._fs.isdir(path))  # over HTTP, `info` calls everything a file

    def children(self, folder: str) -> dict[str, bool]:
        children = {}
        for details in self._fs.ls(folder, detail=True):
            name = details["name"].strip("/").removeprefix(folder.strip("/")).lstrip("/")
            if name:  # an object store may list a folder as its own first entry
                self._details[_join(folder, name)] = details
                children[name] = details["type"] == "directory"
        return children

    def file(self, path: str) -> tuple[str, FileInfo]:
        details = self._details[path]
        if details["type"] != "file" or details.get("size") is None:
            details = self._fs.info(path)
        below = path.removeprefix(self.start).lstrip("/")
        link = _join(self._base, below) if below else self._base
        return self._before + link + self._after, remote_info(details)
