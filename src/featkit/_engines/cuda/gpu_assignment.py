"""Spread the featkit processes of one machine over its cards, whoever has started them.

A process holds a seat at its card: a name in Linux's abstract namespace of sockets. Only one can
bind a name, it needs no file, and it is free again when the process ends in any way. Nothing
listens there.
"""

import errno
import itertools
import socket
import threading

_lock = threading.Lock()
_held: dict[tuple[str, ...], tuple[int, socket.socket]] = {}


def assign_gpu(cards: tuple[str, ...]) -> int:
    """The number of this process's card: the first with a free seat in the foremost row.

    The cards are given by UUID, since each process may have its own numbers for them.
    """
    with _lock:
        if cards not in _held:
            seat = socket.socket(socket.AF_UNIX)
            _held[cards] = _bind(seat, cards), seat
        return _held[cards][0]


def _bind(seat: socket.socket, cards: tuple[str, ...]) -> int:
    for place in itertools.count():
        row, number = divmod(place, len(cards))
        try:
            seat.bind(f"\0featkit-{cards[number]}-{row}")
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                continue
        break  # With any other error this system has no such names, and all share a card.
    return number
