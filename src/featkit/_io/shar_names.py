"""The names of the files of lhotse Shar, by which the files of one shard find each other.

A shard has a file for each field: `cuts.000001.jsonl.gz`, `recording.000001.tar`,
`features.000001.tar`. The field ends at the first dot. The suffix, here `.000001`, is the same for
all of them, and is empty if the corpus was written as one shard.
"""

import os
import re

_CUTS_ENDINGS = (".jsonl.gz", ".jsonl")
_TAR_ENDINGS = (".tar", ".tar.gz", ".tgz")
_FILE_NAME = re.compile(
    rf"([^.]+)((?:\..+?)??)({'|'.join(map(re.escape, _CUTS_ENDINGS + _TAR_ENDINGS))})"
)


def shar_field_and_suffix(path: str) -> tuple[str, str] | None:
    """`d/cuts.000001.jsonl.gz` gives `cuts` and `.000001`. None if Shar has no such name."""
    match = _FILE_NAME.fullmatch(os.path.basename(path))
    return (match[1], match[2]) if match else None


def shar_sibling_names(path: str, field: str) -> list[str]:
    """The paths that the file of `field` may have in the same shard, the usual one first."""
    parts = shar_field_and_suffix(path)
    if not parts:
        return []
    _, suffix = parts
    stem = os.path.join(os.path.dirname(path), field + suffix)
    return [stem + ending for ending in (_CUTS_ENDINGS if field == "cuts" else _TAR_ENDINGS)]


def shar_sibling(path: str, field: str) -> str | None:
    """The file of `field`, such as "cuts" or "features", in the same shard, if there is one."""
    return next(filter(os.path.isfile, shar_sibling_names(path, field)), None)
