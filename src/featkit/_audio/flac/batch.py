"""The files of most speech corpora, whole, mono and 16-bit, in one call without the GIL."""

from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from featkit._audio.flac import jobs
from featkit._audio.flac.header import plain_layout
from featkit._audio.flac.jobs import FlacJob
from featkit._jit.arena import Arena, address_of


def decode(
    memory: NDArray[np.uint8], spans: Sequence[tuple[int, int]], arena: Arena
) -> list[tuple[NDArray[np.int16], int] | None]:
    """The samples and rate of the file in each span, after which `SPARE_BYTES` must be readable.

    None for any other kind, and for anything odd, which `reader` will explain.
    """
    view, origin, table, used = memory.data, address_of(memory), array("q"), 0
    layouts = [plain_layout(view, start, stop) for start, stop in spans]
    if not (total := sum([layout[1] for layout in layouts])):
        return [None] * len(spans)
    target = address_of(samples := arena.take(2 * total).view(np.int16))
    for (start, length, rate, block), (_, stop) in zip(layouts, spans, strict=True):
        # One of no length has nothing to decode.
        table.fromlist([origin + start, origin + stop, 0, 0, rate, 1, 16, block, 0, length, 1])
        table.fromlist([target + 2 * used, 0, 0, 0, 0])
        used += length
    jobs.run(table, 16, max([stop - start for start, stop in spans]))
    done = np.frombuffer(table, np.int64).reshape(len(spans), -1).T
    are_sound = (done[FlacJob.POSITION] == done[FlacJob.END]) & (
        done[FlacJob.NEXT] == done[FlacJob.STOP]
    )
    results, used = [], 0
    for (_, length, rate, _), is_sound in zip(layouts, are_sound.tolist(), strict=True):
        results.append((samples[used : used + length], rate) if is_sound and length else None)
        used += length
    return results
