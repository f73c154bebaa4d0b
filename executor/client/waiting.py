"""Await several things, and leave none of them running."""

import asyncio
from collections.abc import Awaitable, Collection, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


async def together(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but the first failure cancels the rest."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await _stop(tasks)


async def first(*awaitables: Awaitable[T]) -> T:
    """The outcome of whichever ends first, or of the earliest argument in a tie."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        await _stop(tasks)


async def within(seconds: float, awaitable: Awaitable[T]) -> T:
    """Like `asyncio.wait_for`, which in Python 3.11 can swallow its caller's cancellation."""
    async with asyncio.timeout(seconds):
        return await awaitable


async def _stop(tasks: Collection[asyncio.Future[Any]]) -> None:
    """Cancel until they end: code that we await may swallow one cancellation."""
    while running := [task for task in tasks if task.cancel()]:
        await asyncio.wait(running, timeout=0.5)
    for task in tasks:
        if not task.cancelled():
            task.exception()  # marks it as seen, or asyncio would log it
