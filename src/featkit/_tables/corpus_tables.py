"""Features in the formats of corpora: lhotse's cuts and Shar, and Parquet.

Such a file may hold audio, features or both, and only a look inside tells. Each format has a row in
`_FORMATS`, which names a module with this function:

    def find_features(name: str, access: TableAccess) -> FoundFeatures | None

It gives None for anything that holds no features, and does not explain why: the reader of audio, or
of Kaldi's tables, has its turn next.
"""

import glob
import importlib
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, cast

from featkit._errors import DataError, EntryError, UsageError
from featkit._io.file_types import content_type_of, open_and_peek
from featkit._io.shard_ranges import expand_ranges
from featkit._io.specifiers import PathName
from featkit._tables.access import TableAccess
from featkit._tables.catalog import Catalog


class FoundFeatures(NamedTuple):
    # Takes a function that changes the paths in the table, for --relocate.
    open: Callable[[Callable[[str], str]], Catalog]
    has_audio: bool = False  # whether other features could be computed from the same input


class _CorpusFormat(NamedTuple):
    module: str  # It is imported only for an input that may be of this format.
    content_types: tuple[str, ...]  # of one file, as `content_type_of` names them
    file_name: str  # a pattern for the files that make a folder, or a name with `*`, this format


_LHOTSE = "featkit._tables.lhotse.catalog"
_PARQUET = "featkit._tables.parquet.catalog"
_FORMATS = (
    _CorpusFormat(_LHOTSE, ("json", "tar"), r"(.*\.jsonl(\.gz)?|features\.(.*\.)?tar)"),
    _CorpusFormat(_PARQUET, ("parquet", "arrow"), r"(.*\.(parquet|arrow)|dataset_dict\.json)"),
)


class LhotseSet(Protocol):
    """A live `CutSet` or `FeatureSet`."""

    def to_eager(self) -> Any: ...


TableInput = PathName | LhotseSet


class _NameOfSet(str):
    """Goes wherever a table's name goes, and carries the object along, as `LiveAudio` does."""

    value: LhotseSet


def table_name(source: TableInput) -> str:
    """The name of a path or of a live object, for `open_catalog`."""
    if hasattr(source, "to_eager"):
        name = _NameOfSet(f"<{type(source).__name__}>")
        name.value = cast(LhotseSet, source)
        return name
    path = os.fspath(source) if isinstance(source, os.PathLike) else source
    if not isinstance(path, str) or "\0" in path:
        is_dataset = hasattr(source, "to_parquet")
        raise UsageError(
            f"source must be a path with no NUL in it, or a CutSet, not {source!r:.60}",
            "Save it with to_parquet, and give that name." if is_dataset else "",
        )
    return path


def live_set_of(name: str) -> Any:
    """The `CutSet` or `FeatureSet` that a name carries, or None."""
    value = getattr(name, "value", None)
    return value if hasattr(value, "to_eager") else None


def find_stored_features(name: str, access: TableAccess) -> FoundFeatures | None:
    """The features of a file, a folder or a pattern in one of these formats, if it has any."""
    for form in _possible_formats(name, access):
        found: FoundFeatures | None = importlib.import_module(form.module).find_features(
            name, access
        )
        if found:
            return found
    return None


def files_named_by(name: str) -> list[str]:
    """The file itself, or those of a pattern or a range. Empty if the first is no file.

    The first file that is missing comes last, so that it is named when it cannot be read.
    """
    paths: list[str] = []
    for each in [name] if os.path.lexists(name) else expand_ranges(name):
        matches = [each] if os.path.lexists(each) else sorted(glob.glob(each), key=os.fsencode)
        paths += matches or [each]
        if not matches:
            break
    return paths if os.path.isfile(paths[0]) else []


def _possible_formats(name: str, access: TableAccess) -> list[_CorpusFormat]:
    if live_set_of(name) is not None:
        return [form for form in _FORMATS if form.module == _LHOTSE]
    if name == "-" or name.lower().endswith((".ark", ".scp")):
        return []
    try:
        if os.path.isfile(name):
            with open_and_peek(name, access.inputs) as file:
                content_type = content_type_of(file.head)
            return [form for form in _FORMATS if content_type in form.content_types]
        if os.path.isdir(name):
            names = "\n".join(os.listdir(name))
        else:
            names = "" if os.path.lexists(name) else os.path.basename(name)
        return [form for form in _FORMATS if re.search(f"(?m)^{form.file_name}$", names)]
    except EntryError:  # A gzip stream is damaged, and the next reader may not look into one.
        raise
    except (DataError, OSError):  # The next reader will explain it.
        return []
