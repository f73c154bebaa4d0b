"""Send each message over Dask's connections, once for each receiver."""

import asyncio
from collections.abc import Mapping

from executor.exchange import buffers
from executor.exchange.buffers import Bytes
from executor.exchange.protocol import Servers
from executor.transports import Link, Pacer, Transport, by_receiver


class Unicast(Transport):
    """The payload is the data itself."""

    NOTE = (
        "Unicast sends a copy to each receiver, so it saves no bytes over the same placement "
        "uncoded."
    )

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self._pacer = Pacer(link.rate)

    async def send(self, transfer: int, bundles: Mapping[Servers, Bytes]) -> dict[str, Bytes]:
        size = self.wire_bytes(bundles)
        await asyncio.sleep(self._pacer.book(size))
        self.link.counters.add(wire=size)
        return {
            receiver: some[0] if len(some) == 1 else buffers.join(some)
            for receiver, some in by_receiver(bundles).items()
        }

    async def collect(self, sender: str, payload: Bytes) -> Bytes:
        return payload
