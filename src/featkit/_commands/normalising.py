"""Finding the CMVN statistics that `convert --cmvn` applies to each key."""

import functools
import logging
import os
from collections.abc import Callable

from featkit._errors import DataError, UsageError, located
from featkit._features.cmvn import Normaliser
from featkit._inputs.speakers import Speakers
from featkit._rows import Array, Rows
from featkit._run.run import Result
from featkit._streams.names import Name
from featkit._tables.access import Access
from featkit._tables.catalogs import open_statistics
from featkit._tables.catalogs.base import Entry

_log = logging.getLogger(__name__)


def normaliser(
    name: Name, utt2spk: Name | None, norm_vars: bool, access: Access
) -> Callable[[Result], Array | Rows]:
    """Applies global statistics, or those of each key's speaker, or else of the key itself."""
    inputs, problems = access.inputs, access.problems
    if isinstance(found := open_statistics(os.fspath(name), access), Entry):
        if utt2spk is not None:
            raise UsageError(f"{name} holds global statistics", "Drop --utt2spk.")
        if found.open().encoding == "nnet" and not norm_vars:
            _log.warning("only the means of %s are applied; FunASR applies --norm-vars too", name)
        normalise = _checked(found, norm_vars)
        return lambda result: normalise(result.value)
    catalog = found
    speakers = None if utt2spk is None else Speakers(os.fspath(utt2spk), inputs, problems)
    problems.refuse_any()
    len(catalog)  # Reads an archive's keys now, and not in several threads at once.

    @functools.lru_cache(maxsize=4096)
    def of_owner(owner: str) -> Normaliser:
        try:
            return _checked(catalog.entry(owner), norm_vars)
        except KeyError:
            hint = "" if speakers else "If they are by speaker, give --utt2spk."
            raise DataError(f"{catalog.name} has no statistics for {owner}", hint) from None

    owner = speakers.of if speakers else str
    return lambda result: of_owner(owner(result.utterance.key))(result.value)


def _checked(entry: Entry, norm_vars: bool) -> Normaliser:
    statistics = entry.read()
    try:
        return Normaliser(statistics, variances=norm_vars)
    except DataError as error:
        raise located(error, entry.where) from None
