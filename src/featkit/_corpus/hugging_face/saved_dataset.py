"""A folder that Hugging Face's `save_to_disk` wrote, as AUDIO; and the splits of other folders."""

import os
import re

from featkit._corpus.folders import FolderListing
from featkit._corpus.reading import ReadingContext
from featkit._corpus.utterances import Utterances
from featkit._errors import DataError
from featkit._io.saved_datasets import is_saved_dataset, read_saved_dataset, splits_in_cache
from featkit._options.job import ManifestOptions

# The words by which `datasets` tells a file's split, in its own name or in a folder's.
_SPLIT_WORD = re.compile(
    r"(?<![A-Za-z])(?:(?P<train>train|training)|(?P<validation>validation|valid|dev|val)"
    r"|(?P<test>test|testing|eval|evaluation))(?![A-Za-z])"
)


def matches(folder: FolderListing, options: ManifestOptions) -> bool:
    return is_saved_dataset(folder.name) or len(splits_in_cache(folder.name)) > 1


def read(folder: FolderListing, context: ReadingContext) -> Utterances:
    """Read the rows in the order, and with the keys, that they have in the loaded `Dataset`."""
    # Other folders do not wait for these imports.
    from featkit._corpus.hugging_face.rows import HubKeys
    from featkit._corpus.shards.listing import read_shards

    if splits := splits_in_cache(folder.name):
        hint = f"Name the files of one, as in '{folder.path(f'*-{splits[0]}*.arrow')}'."
        raise DataError(f"{folder.name} has the splits {', '.join(splits)}", hint)
    saved = read_saved_dataset(folder.name)
    context.inputs.guard(os.stat(saved.state_file), saved.state_file)
    context.table_keys = HubKeys(saved.split or "row")
    return read_shards(((saved.state_file, path) for path in saved.files), context)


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
