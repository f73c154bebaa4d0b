"""The client's side of writing an output folder."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from executor.io.output import OutputFolder

#: each(function, {server: args}) runs function(folder, *args) on those servers, all at once.
Each = Callable[[Callable[..., Any], Mapping[str, tuple[Any, ...]]], Awaitable[dict[str, Any]]]
#: (function, section). A part is its sections in order, which are all written on one disk.
Section = tuple[int, int]


async def open_output(each: Each, writers: Sequence[str]) -> dict[str, str]:
    """Get the servers ready to write. Those that share the folder are given the same name."""
    await each(OutputFolder.open, dict.fromkeys(writers, ()))
    return {server: server for server in writers}


async def commit(each: Each, written: Mapping[str, Sequence[Section]]) -> None:
    """Publish what each server wrote. Every live server is listed, even if it wrote nothing."""
    owners = {server: [f for f, _ in some] for server, some in written.items() if some}
    await each(OutputFolder.clear, dict.fromkeys(owners, ()))
    await each(OutputFolder.publish, {server: (own,) for server, own in owners.items()})
    await each(OutputFolder.seal, dict.fromkeys(owners, ()))
