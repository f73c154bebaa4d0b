"""Which of a query's files a worker has."""

import asyncio
import os
from collections.abc import Iterable
from contextlib import suppress


async def file_sizes(paths: Iterable[str]) -> dict[str, int]:
    def look() -> dict[str, int]:
        sizes = {}
        for path in paths:
            with suppress(OSError):
                sizes[path] = os.stat(path).st_size
        return sizes

    return await asyncio.to_thread(look)
