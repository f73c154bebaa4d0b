"""What the servers of an attempt are told: who is where, and how fast each may send."""

import secrets
from collections.abc import Mapping, Sequence

from executor.exchange.protocol import Network, Servers
from executor.settings import Settings

LINK_SHARE = 0.99  # the rest is for Dask's own messages
#: Bytes a second. On a faster link, compressing every replica takes longer than it saves.
SLOW_LINK = 32e6


def network(
    settings: Settings,
    transport: str,
    addresses: Mapping[str, str],
    receiver_sets: Sequence[Servers],
    mtu: int,
) -> Network:
    return Network(
        transport=transport,
        addresses=addresses,
        receiver_sets=receiver_sets,
        secret=secrets.token_bytes(32),
        mtu=mtu,
        ttl=settings.ttl,
        groups=settings.multicast_groups,
    )


def rates(rate: float | None, loads: Mapping[str, float]) -> dict[str, float | None]:
    """Each sender's share of the link is its share of the load, so all finish together."""
    total = sum(loads.values())
    return {
        server: rate * LINK_SHARE * load / total if rate and load else None
        for server, load in loads.items()
    }
