"""Spread the featkit processes of one machine over its GPUs, whoever has started them.

Each GPU has numbered slots, and a process claims the first that is free: slot 0 of any GPU before
slot 1 of any. A slot is a name in Linux's abstract namespace of sockets. Only one process can bind
a name, it needs no file, and it is free again when the process ends in any way. Nothing listens
on these sockets.

This is apart from `devices` so that the processes that tests start need not import torch.
"""

import errno
import itertools
import socket
import threading

_lock = threading.Lock()
# For each set of GPUs: the number of this process's GPU, and the socket that holds its slot.
_claims: dict[tuple[str, ...], tuple[int, socket.socket]] = {}


def assign_gpu(uuids: tuple[str, ...]) -> int:
    """The index in `uuids` of this process's GPU. A second call gives the same answer.

    The GPUs are given by UUID, since each process may have its own numbers for them.
    """
    with _lock:
        if uuids not in _claims:
            holder = socket.socket(socket.AF_UNIX)
            _claims[uuids] = _claim_slot(holder, uuids), holder
        number, _ = _claims[uuids]
        return number


def _claim_slot(holder: socket.socket, uuids: tuple[str, ...]) -> int:
    for attempt in itertools.count():
        slot, number = divmod(attempt, len(uuids))
        try:
            holder.bind(f"\0featkit-{uuids[number]}-{slot}")
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                continue
            # With any other error this system has no such names, and all processes share a GPU.
        break
    return number
