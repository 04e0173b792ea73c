"""Finding the CMVN statistics that `convert --cmvn` applies to each key."""

import functools
import os
from collections.abc import Callable

from featkit._errors import DataError, UsageError, located
from featkit._features.cmvn import Normaliser
from featkit._rows import Array, Rows
from featkit._run.run import Result
from featkit._run.tables import ByOwner
from featkit._streams.names import Name, optional_name
from featkit._tables.access import Access
from featkit._tables.catalogs import open_statistics
from featkit._tables.catalogs.base import Entry


def normaliser(
    name: Name, utt2spk: Name | None, norm_vars: bool, access: Access
) -> Callable[[Result], Array | Rows]:
    """Applies global statistics, or those of each key's speaker, or else of the key itself."""
    if isinstance(found := open_statistics(os.fspath(name), access), Entry):
        if utt2spk is not None:
            raise UsageError(f"{name} holds global statistics", "Drop --utt2spk.")
        # FunASR's am.mvn is a shift and a scale, and makes no sense without either.
        normalise = _checked(found, norm_vars or found.open().encoding == "nnet")
        return lambda result: normalise(result.value)
    table = ByOwner(found, optional_name(utt2spk), access)

    @functools.lru_cache(maxsize=4096)
    def of_owner(owner: str) -> Normaliser:
        try:
            return _checked(table.catalog.entry(owner), norm_vars)
        except KeyError:
            hint = "" if table.speakers else "If they are by speaker, give --utt2spk."
            raise DataError(f"{table.catalog.name} has no statistics for {owner}", hint) from None

    return lambda result: of_owner(table.owner(result.utterance.key))(result.value)


def _checked(entry: Entry, norm_vars: bool) -> Normaliser:
    statistics = entry.read()
    try:
        return Normaliser(statistics, variances=norm_vars)
    except DataError as error:
        raise located(error, entry.where) from None
