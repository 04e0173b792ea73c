"""A folder that Hugging Face's `save_to_disk` wrote, as AUDIO."""

import os

from featkit._corpus.folders import FolderListing
from featkit._corpus.reading import ReadingContext
from featkit._corpus.utterances import Utterances
from featkit._errors import DataError
from featkit._io.saved_datasets import is_saved_dataset, read_saved_dataset, splits_in_cache
from featkit._options.job import ManifestOptions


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
