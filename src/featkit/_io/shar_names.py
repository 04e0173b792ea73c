"""The names of the files of lhotse Shar, by which the files of one shard find each other.

A shard has a file for each field: `cuts.000001.jsonl.gz`, `recording.000001.tar`,
`features.000001.tar`. The field ends at the first dot. The suffix, here `.000001`, is the same for
all of them, and is empty if the corpus was written as one shard.
"""

import glob
import os
import re
from collections.abc import Iterable

from featkit._errors import DataError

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


def refuse_gap_in_shar(files: Iterable[str]) -> None:
    """Raise `DataError` if, among all the files of a folder, a Shar's cuts skip a number.

    Nothing records how many shards were written, so only a gap shows that one is lost.
    """
    # By the folder, the number of digits and the extension.
    numbers: dict[tuple[str, int, str], set[int]] = {}
    for path in files:
        field, suffix = shar_field_and_suffix(path) or ("", "")
        if field == "cuts" and re.fullmatch(r"\.[0-9]{1,9}", suffix):
            series = os.path.dirname(path), len(suffix) - 1, path.rpartition(suffix)[2]
            numbers.setdefault(series, set()).add(int(suffix[1:]))
    for (folder, digits, ending), found in numbers.items():
        first_absent = min(number + 1 for number in found if number + 1 not in found)
        if first_absent < max(found):
            missing = os.path.join(folder, f"cuts.{first_absent:0{digits}d}{ending}")
            pattern = os.path.join(glob.escape(folder), f"cuts.*{ending}")
            hint = f"Copy or download it. To read only the shards at hand, give '{pattern}'."
            raise DataError(f"the shard {missing} is missing, although later ones are there", hint)
