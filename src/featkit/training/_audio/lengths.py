"""The lengths that a corpus's lists do not tell, from the headers of its files."""

import contextlib
import logging

import numpy as np

from featkit._audio.base import FileData
from featkit._audio.formats import stated_length
from featkit._errors import DataError, skippable
from featkit._inputs.segments import NOMINAL_RATE
from featkit._rows import Array
from featkit._streams.stores import Files
from featkit.training._audio.cache import Cached, stamp_of_all
from featkit.training._audio.listing import UNKNOWN_LENGTH, Listing
from featkit.training._audio.reader import Reader

_log = logging.getLogger(__name__)

_MANY_COMMANDS = 1000


def lengths_of(listing: Listing, size: int, reader: Reader, *, skips: bool) -> tuple[Array, Array]:
    """The samples and the rate of the first so many rows. With `skips`, a bad one stays unknown."""
    counts, rates = listing.counts[:size].copy(), listing.rates[:size].copy()
    if not len(unknown := np.flatnonzero(counts == UNKNOWN_LENGTH)):
        return counts, rates
    # A trial with `limit` must not take the place of the whole corpus's.
    cached = Cached((listing.subject, size == len(listing)), b"%d %s" % (size, listing.state))
    if listing.subject and (found := cached.load()) and found[1] == stamp_of_all(found[0]):
        return found[2], found[3]
    rows = unknown.tolist()
    names, commands = [], 0
    for source in (listing.utterance(row).source for row in rows):
        for part in source.parts or [source]:
            commands += part.kind == "command"
            names += [part.name] * (not part.kind)
    if commands >= _MANY_COMMANDS:
        message = (
            "%s: %d commands are run for their lengths. A data directory's utt2dur spares that."
        )
        _log.warning(message, listing.places.audio, commands)
    stamp = stamp_of_all(names) if listing.subject and not commands else None
    files = Files()
    for row in rows:
        try:
            counts[row], rates[row] = _measured(row, reader, files)
        except DataError as error:
            if not skips:
                raise
            skippable(error)
    if stamp and (counts != UNKNOWN_LENGTH).all():
        cached.store((names, stamp, counts, rates))
    return counts, rates


def _measured(row: int, reader: Reader, files: Files) -> tuple[int, int]:
    _, source, segment, *_ = reader.located(row)
    with contextlib.suppress(DataError):  # The reader explains it better.
        data = source.spooled or (source.kind == "file" and FileData(files, source.name))
        if data and not segment and (stated := stated_length(data, NOMINAL_RATE)):
            return stated
    if isinstance(cut := reader.cuts([row], is_ranged=True)[0], DataError):
        raise cut
    return cut.length, cut.audio.rate
