"""Where an output folder can be: on a disk, or at a URL. One commit serves both."""

import os
import re

from design import InputError
from executor.io.listing import absolute
from executor.io.storage import is_url
from executor.io.stores.base import Store
from executor.io.stores.disk import Disk
from executor.io.stores.remote import Remote

__all__ = ["Store", "store_at"]

#: A cache would hide what other machines write.
_CACHES = re.compile(r"^((simplecache|filecache|blockcache|cached)::)+")


def store_at(location: str | os.PathLike[str]) -> Store:
    text = _CACHES.sub("", os.fspath(location))
    if not text:
        raise InputError("the output is the empty string; give a folder or a URL")
    if is_url(text):
        text = absolute(text)  # a file:// URL becomes a path
    if is_url(text):
        return Remote(text)
    return Disk(os.path.abspath(os.path.expanduser(text)))
