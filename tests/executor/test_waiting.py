import asyncio
from contextlib import suppress

import pytest

from executor.waiting import first, together


async def stubborn():
    with suppress(asyncio.CancelledError):
        await asyncio.Event().wait()
    await asyncio.Event().wait()


async def failing():
    await asyncio.sleep(0)
    raise ValueError("early")


@pytest.mark.parametrize("combine", [first, lambda *some: together(some)])
def test_a_swallowed_cancellation_does_not_hang_a_failure(combine):
    async def main():
        with pytest.raises(ValueError, match="early"):
            await combine(stubborn(), failing())
        return asyncio.all_tasks()

    assert len(asyncio.run(main())) == 1
