"""The ways to move messages between servers."""

from executor.transports.base import Transport
from executor.transports.multicast import Multicast
from executor.transports.relay import Relay
from executor.transports.unicast import Unicast

TRANSPORTS: dict[str, type[Transport]] = {
    "unicast": Unicast,
    "multicast": Multicast,
    "relay": Relay,
}
