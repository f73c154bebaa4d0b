"""Find the input files, on machines that may each hold only some of them."""

import os
from collections.abc import Iterable, Mapping, Sequence
from glob import escape
from pathlib import PurePath, PurePosixPath
from typing import Any

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from design import InputError

#: For each pattern, the size of each file that it matches on one machine.
Listing = list[dict[str, int]]


def is_url(path: str) -> bool:
    return "://" in path


def file_system(path: str) -> Any:
    """fsspec's file system, and the path within it. Only in a URL does `::` chain two."""
    return url_to_fs(path) if is_url(path) else (LocalFileSystem(), PurePath(path).as_posix())


def anchored(pattern: str | os.PathLike[str]) -> str:
    """The pattern in a form that means the same in a worker's working folder."""
    text = os.path.expanduser(os.fspath(pattern))
    if not text:
        raise InputError("an input is the empty string; give a file, a folder or a glob")
    if is_url(text) or os.path.exists(text):
        return text if is_url(text) else os.path.abspath(text)
    is_glob = escape(text) != text
    return os.path.normpath(os.path.join(escape(os.getcwd()) if is_glob else os.getcwd(), text))


def list_files(patterns: Iterable[str]) -> Listing:
    """What each file, folder, glob or URL matches here."""
    listing = []
    for pattern in patterns:
        try:
            listing.append(_matches(pattern))
        except (OSError, ValueError, ImportError) as error:
            raise InputError(f"cannot list {pattern}: {error}") from error
    return listing


def _matches(pattern: str) -> dict[str, int]:
    fs, path = file_system(pattern)
    if fs.exists(path):
        roots = [path]
    else:  # as in a shell, a wildcard passes over hidden files
        asked_for_hidden = PurePosixPath(path).name.startswith(".")
        roots = [p for p in fs.glob(path) if asked_for_hidden or not _hidden(p.rsplit("/")[-1])]
    found = {}
    for root in roots:
        inside = fs.find(root, detail=True, on_error="raise") if fs.isdir(root) else {root: {}}
        for name, info in inside.items():
            if _hidden(name.removeprefix(root)):
                continue
            if info.get("islink") and fs.isdir(name):
                found.update(_matches(name))
            else:
                found[_full_name(pattern, fs.unstrip_protocol(name), name)] = _size(fs, name, info)
    return found


def _size(fs: object, name: str, info: Mapping[str, object]) -> int:
    if info.get("type") != "file":
        info = fs.info(name)  # type: ignore[attr-defined]
    size = info["size"]
    if info["type"] != "file" or not isinstance(size, int):
        raise ValueError(f"{name} is not a regular file of known size")
    return size


def _hidden(relative: str) -> bool:
    return any(part.startswith(".") for part in relative.split("/"))


def _full_name(pattern: str, url: str, path: str) -> str:
    return url + "".join(pattern.partition("::")[1:]) if is_url(pattern) else path


def merge(patterns: Sequence[str], listings: Iterable[Listing]) -> dict[str, int]:
    """Every file once, with its size: in the order of the patterns, then by name."""
    matches: Listing = [{} for _ in patterns]
    for listing in listings:
        for merged, found in zip(matches, listing, strict=True):
            merged.update(found)
    for pattern, merged in zip(patterns, matches, strict=True):
        if not merged:
            raise InputError(f"no input file matches {pattern}")
    return {path: merged[path] for merged in matches for path in sorted(merged)}


def local_files(patterns: Iterable[str]) -> list[str]:
    """The files on this machine that the patterns match."""
    paths = [p.removeprefix("file://") for p in patterns]
    return [path for found in list_files(p for p in paths if not is_url(p)) for path in found]
