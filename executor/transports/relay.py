"""Send each message once over Dask's connections, and let its receivers pass it on.

sender --- stripe 1 ---> receiver 1 <---+
       --- stripe 2 ---> receiver 2 <---+  each passes its stripe to the others
       --- stripe 3 ---> receiver 3 <---+
"""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from executor.exchange import buffers
from executor.exchange.buffers import Bytes
from executor.exchange.protocol import Servers
from executor.transports import Link, Pacer, Transport, by_receiver
from executor.waiting import together

#: By the bundle's receivers, and by the one that had the stripe from the sender.
Stripes = dict[tuple[Servers, str], Bytes]


class Relayed(NamedTuple):
    """The payload."""

    transfer: int
    #: Of each bundle.
    receivers: list[Servers]


class Relay(Transport):
    NOTE = (
        "A sender sends each message once and its receivers pass it on. That spares the senders' "
        "links, and saves no bytes in all."
    )

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self._held: dict[tuple[str, int], Stripes] = defaultdict(dict)
        self._pacer = Pacer(link.rate)
        self._turn = asyncio.Lock()

    async def send(self, transfer: int, bundles: Mapping[Servers, Bytes]) -> dict[str, Relayed]:
        me = self.link.server
        stripes: dict[str, Stripes] = defaultdict(dict)
        for receivers, data in bundles.items():
            for first, stripe in zip(receivers, np.array_split(data, len(receivers)), strict=True):
                stripes[first][receivers, first] = stripe
        async with self._turn:  # one round at a time on this link, so that the first ends early
            await asyncio.sleep(self._pacer.book(self.wire_bytes(bundles)))
            await self._hand_out(me, transfer, stripes)
        await together(self.link.call(first, Relay.pass_on, me, transfer) for first in stripes)
        sets = by_receiver({receivers: receivers for receivers in bundles})
        return {receiver: Relayed(transfer, some) for receiver, some in sets.items()}

    async def _hand_out(self, sender: str, transfer: int, stripes: Mapping[str, Stripes]) -> None:
        for some in stripes.values():
            self.link.counters.add(wire=sum(map(len, some.values())))
        await together(
            self.link.call(receiver, Relay.hold, sender, transfer, some)
            for receiver, some in stripes.items()
        )

    async def hold(self, sender: str, transfer: int, stripes: Stripes) -> None:
        self._held[sender, transfer].update(stripes)

    async def pass_on(self, sender: str, transfer: int) -> None:
        onward: dict[str, Stripes] = defaultdict(dict)
        for (receivers, first), stripe in self._held[sender, transfer].items():
            if first == self.link.server:
                for receiver in set(receivers) - {first}:
                    onward[receiver][receivers, first] = stripe
        await self._hand_out(sender, transfer, onward)

    async def collect(self, sender: str, payload: Relayed) -> Bytes:
        transfer, sets = payload
        held = self._held.pop((sender, transfer))
        stripes = []
        for receivers in sets:
            stripes += [held[receivers, first] for first in receivers]
        return buffers.join(stripes)

    def close(self) -> None:
        self._held.clear()
