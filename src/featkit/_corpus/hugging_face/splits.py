"""The splits of a folder of Parquet or Arrow files, which only their names tell."""

import os
import re

from featkit._corpus.folders import FolderListing
from featkit._errors import DataError

# The words by which `datasets` tells a file's split, in its own name or in a folder's.
_SPLIT_WORD = re.compile(
    r"(?<![A-Za-z])(?:(?P<train>train|training)|(?P<validation>validation|valid|dev|val)"
    r"|(?P<test>test|testing|eval|evaluation))(?![A-Za-z])"
)


def refuse_several_splits(folder: FolderListing) -> None:
    """A repository of the Hub has its test set beside its training set. Few mean to mix them."""
    examples: dict[str, tuple[str, re.Match[str]]] = {}
    for shard in folder.shards:
        path = os.path.relpath(shard, folder.name)
        if path.endswith((".arrow", ".parquet")) and (word := _SPLIT_WORD.search(path)):
            examples.setdefault(str(word.lastgroup), (path, word))
    if len(examples) < 2:
        return
    path, word = examples.get("train") or next(iter(examples.values()))
    any_table = "*" + os.path.splitext(path)[1]
    name_end = path.find("/", word.end())
    one = path[:name_end] if name_end >= 0 else path[: word.end()] + any_table
    every = folder.path(*["*"] * path.count("/"), any_table)
    splits = ", ".join(word[0] for _, word in examples.values())
    hint = f"Name one, as in '{folder.path(one)}', or all with '{every}'."
    raise DataError(f"{folder.name} has the splits {splits}", hint)
