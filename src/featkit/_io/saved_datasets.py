"""The folders that Hugging Face's `save_to_disk` writes, and the names that it gives to shards.

    state.json           a dataset: the names of its Arrow files, in order, and of its split
    dataset_dict.json    several splits, each a dataset in a folder of its name

Such a folder also collects `cache-*.arrow` files from `map` and `filter`, which are no part of it.
"""

import json
import os
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from featkit import _limits as limits
from featkit._errors import DataError

_STATE, _SPLITS, _INFO = "state.json", "dataset_dict.json", "dataset_info.json"
_AGAIN_HINT = "Save, copy or download the dataset again."
# As in train-00001-of-00004.parquet, where older ones have a hash before the extension.
_NUMBERED_SHARD = re.compile(r"(.*-)([0-9]{5})-of-([0-9]{5})(?:-[0-9a-f]+)?(\.arrow|\.parquet)")
# A pattern such as train-0000*, train-*7-of-* or train-0000[0-3]-*, which means only some shards.
_PART_OF_A_NUMBER = re.compile(r"[0-9]\*|[0-9]-of-|[?\[]")


class SavedDataset(NamedTuple):
    files: list[str]  # in order. They have not been looked for.
    state_file: str  # which lists them
    split: str  # or "" if it has no name


def is_saved_dataset(folder: str) -> bool:
    """Other programs write a state.json too, so that alone does not count."""
    if os.path.isfile(os.path.join(folder, _SPLITS)):
        return True
    if not os.path.isfile(os.path.join(folder, _STATE)):
        return False
    return any(name == _INFO or name.endswith(".arrow") for name in os.listdir(folder))


def read_saved_dataset(folder: str) -> SavedDataset:
    """Raises `DataError` if the folder has several splits."""
    if os.path.isfile(splits_file := os.path.join(folder, _SPLITS)):
        splits = _names_in(splits_file, _read_object(splits_file).get("splits"))
        if len(splits) != 1:
            hint = f"Name one, as in {os.path.join(folder, splits[0])}." if splits else _AGAIN_HINT
            raise DataError(f"{folder} has the splits {', '.join(splits) or 'of nothing'}", hint)
        folder = os.path.join(folder, splits[0])

    state_file = os.path.join(folder, _STATE)
    state = _read_object(state_file)
    entries, split = state.get("_data_files"), state.get("_split")
    if isinstance(entries, list):
        entries = [entry.get("filename") if isinstance(entry, dict) else None for entry in entries]
    files = [os.path.join(folder, name) for name in _names_in(state_file, entries)]
    return SavedDataset(files, state_file, split if isinstance(split, str) else "")


def saved_dataset_files(folder: str) -> list[str]:
    return read_saved_dataset(folder).files


def _read_object(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            value = json.loads(file.read(limits.RECORD_CHARACTERS))
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}", _AGAIN_HINT) from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path}: truncated or damaged: {error}", _AGAIN_HINT) from None
    return value if isinstance(value, dict) else {}


def _names_in(path: str, names: Any) -> list[str]:
    """Check a list of the names of files. None may lead elsewhere, or be taken for a command."""
    if not isinstance(names, list) or not all(
        isinstance(name, str) and re.fullmatch(r"\w[^/|\0\ud800-\udfff]*", name) for name in names
    ):
        raise DataError(f"{path}: damaged: it has no list of plain names of files", _AGAIN_HINT)
    return names


def splits_in_cache(folder: str) -> list[str]:
    """Return the splits whose Arrow files lie side by side, as in the cache of `load_dataset`."""
    info_file = os.path.join(folder, _INFO)
    if not os.path.isfile(info_file) or is_saved_dataset(folder):
        return []
    splits = _read_object(info_file).get("splits")
    files = [name for name in os.listdir(folder) if name.endswith(".arrow")]
    names = splits if isinstance(splits, dict) else ()
    return [split for split in names if any(f"-{split}" in file for file in files)]


def with_missing_shards(pattern: str, paths: list[str]) -> list[str]:
    """Add to a pattern's matches the shards that they lack, unless it means only some of a set."""
    wants_all = not _PART_OF_A_NUMBER.search(os.path.basename(pattern))
    return paths + missing_shards(paths) if wants_all else paths


def missing_shards(paths: Iterable[str]) -> list[str]:
    """Return the first shard that is missing from each numbered set of which some are here."""
    sets: dict[tuple[str, str, str], set[int]] = {}
    for match in filter(None, map(_NUMBERED_SHARD.fullmatch, paths)):
        start, number, count, extension = match.groups()
        sets.setdefault((start, count, extension), set()).add(int(number))
    missing = []
    for (start, count, extension), numbers in sets.items():
        first = 1 if int(count) in numbers and 0 not in numbers else 0  # Some count from 1.
        if absent := set(range(first, first + int(count))) - numbers:
            missing.append(f"{start}{min(absent):05d}-of-{count}{extension}")
    return missing
