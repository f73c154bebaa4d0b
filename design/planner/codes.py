"""The XORs for a small pool: which pieces go in each message, so that every receiver decodes all.

Each receiver alone could be served by plain pieces, one in each message that it is matched with.
One by one, a message's plain pieces are then replaced by a single XOR that keeps every receiver's
messages independent, as Jaggi, Sanders and others build multicast network codes. Over one bit such
an XOR may be lacking. The caller then cuts the pieces finer, which acts as a larger field.

A set of pieces is the bits of an integer, as a set of servers is.
"""

import random
from collections.abc import Iterable, Mapping, Sequence

from design.planner.sets import ServerSet, has, members, set_of

PieceSet = int

TRIES = 8


class _Receiver:
    """For each message that it uses, a test: a set of pieces that it lacks.

    A message's test shares an odd number of pieces with that message, and an even number with each
    other one. While such tests exist, the messages are independent and it can decode.
    """

    def __init__(self, lacked: Sequence[int], sendable: Sequence[PieceSet]) -> None:
        self.tests = {message: 1 << piece for message, piece in _matched(lacked, sendable).items()}

    def replace(self, message: int, xor: PieceSet) -> None:
        if (own := self.tests.get(message)) is not None:
            for other, test in self.tests.items():
                if other != message and (test & xor).bit_count() % 2:
                    self.tests[other] = test ^ own


def pool_code(
    holders: Sequence[ServerSet], senders: Sequence[int], receivers: ServerSet
) -> list[PieceSet] | None:
    """An XOR for each of the senders, of pieces that have these holders. None if none was found."""
    sendable = []
    for sender in senders:
        sendable.append(set_of(piece for piece, on in enumerate(holders) if has(on, sender)))
    lacked = []
    for receiver in members(receivers):
        lacked.append([piece for piece, on in enumerate(holders) if not has(on, receiver)])
    order = random.Random(0)
    for _ in range(TRIES):
        listening = [_Receiver(pieces, sendable) for pieces in lacked]
        turns = order.sample(range(len(senders)), len(senders))
        if (xors := _replace_all(listening, sendable, turns)) is not None:
            return xors
        for pieces in lacked:
            order.shuffle(pieces)
    return None


def _replace_all(
    receivers: Sequence[_Receiver], sendable: Sequence[PieceSet], turns: Sequence[int]
) -> list[PieceSet] | None:
    """A message with no suitable XOR waits, since each replacement changes the tests."""
    xors = [0] * len(sendable)
    while turns:
        waiting = []
        for message in turns:
            tests = [r.tests[message] for r in receivers if message in r.tests]
            xor = _passing(tests, sendable[message])
            if xor is None:
                waiting.append(message)
                continue
            xors[message] = xor
            for receiver in receivers:
                receiver.replace(message, xor)
        if len(waiting) == len(turns):
            return None
        turns = waiting
    return xors


def _passing(tests: Sequence[PieceSet], sendable: PieceSet) -> PieceSet | None:
    """The fewest of these pieces that share an odd number with every test."""
    # For each set of tests, a piece whose addition flips just those.
    flips: dict[int, int] = {}
    for piece in members(sendable):
        flips.setdefault(sum(1 << n for n, test in enumerate(tests) if test >> piece & 1), piece)
    all_passed = (1 << len(tests)) - 1
    # A breadth-first search. For each set of tests, the shortest XOR that passes just those.
    xors = {0: 0}
    queue = [0]
    for passed in queue:
        if passed == all_passed:
            return xors[passed]
        for flipped, piece in flips.items():
            if passed ^ flipped not in xors:
                xors[passed ^ flipped] = xors[passed] ^ 1 << piece
                queue.append(passed ^ flipped)
    return None


def _matched(lacked: Sequence[int], sendable: Sequence[PieceSet]) -> dict[int, int]:
    """A message of its own for each piece. The pool's condition is Hall's, so there is one."""
    piece_in: dict[int, int] = {}
    message_of: dict[int, int] = {}
    for new in lacked:
        message: int | None
        message, reached_by = _free_message(new, sendable, piece_in)
        while message is not None:
            piece = piece_in[message] = reached_by[message]
            freed = message_of.get(piece)
            message_of[piece] = message
            message = freed
    return piece_in


def _free_message(
    new: int, sendable: Sequence[PieceSet], piece_in: dict[int, int]
) -> tuple[int, dict[int, int]]:
    """The end of an augmenting path, and for each message on it the piece that is to move in."""
    reached_by: dict[int, int] = {}
    queue = [new]
    for piece in queue:
        for message, pieces in enumerate(sendable):
            if message not in reached_by and pieces >> piece & 1:
                reached_by[message] = piece
                if message not in piece_in:
                    return message, reached_by
                queue.append(piece_in[message])
    raise AssertionError("the senders of a pool send too little")


def messages_used(heard: Mapping[int, PieceSet], wanted: Iterable[PieceSet]) -> tuple[int, ...]:
    """The numbers of the messages whose XORs give the wanted pieces, by Gaussian elimination."""
    #: By its highest piece: an XOR, and the set of messages that it is made of.
    rows: dict[int, tuple[PieceSet, int]] = {}

    def eliminate(pieces: PieceSet, messages: int) -> tuple[PieceSet, int]:
        while pieces.bit_length() in rows:
            other_pieces, other_messages = rows[pieces.bit_length()]
            pieces ^= other_pieces
            messages ^= other_messages
        return pieces, messages

    for number, xor in heard.items():
        pieces, messages = eliminate(xor, 1 << number)
        if pieces:
            rows[pieces.bit_length()] = pieces, messages
    used = 0
    for piece in wanted:
        left, messages = eliminate(piece, 0)
        assert not left, "a receiver cannot decode its pool"
        used |= messages
    return members(used)
