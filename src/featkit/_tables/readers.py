"""The kinds of table that can be read, and which one a name means."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping

from featkit._errors import DataError, UsageError
from featkit._io.file_types import wrong_type_error
from featkit._io.specifiers import from_bytes, split_offset
from featkit._io.stores import FileStore, read_bytes
from featkit._tables.access import TableAccess
from featkit._tables.ark_reader import ArkCatalog
from featkit._tables.catalog import Catalog, TableEntry
from featkit._tables.file_readers import FileCatalog, FolderCatalog
from featkit._tables.formats import registry
from featkit._tables.formats.statistics import is_wenet_statistics
from featkit._tables.pack_format import PACK_MANIFEST, PACK_RECORDS
from featkit._tables.pack_reader import PackCatalog
from featkit._tables.scp_reader import ScpCatalog
from featkit._tables.stored import StoredArray, split_range

_FIRST_ENTRY = re.compile(rb"[^\0- ]+ (\0B| \[)")


def open_catalog(source: str, access: TableAccess, relocate: Callable[[str], str] = str) -> Catalog:
    """The table that an IN argument names. `relocate` changes the paths in an scp."""
    kind, name, _ = access.inputs.specifier(source)
    if not name:
        raise UsageError("the input is an empty name", "Is a variable not set?")
    if not kind and (form := registry.FOLDER_FORM.fullmatch(name)):
        return FolderCatalog(form[2], access)
    if kind == "scp" or (not kind and name.lower().endswith(".scp")):
        return ScpCatalog(name, access, relocate)
    if not kind and os.path.isdir(name):
        if any(os.path.exists(os.path.join(name, file)) for file in (PACK_MANIFEST, PACK_RECORDS)):
            return PackCatalog(name, access)
        listed = os.path.join(name, "feats.scp")
        if not os.path.exists(listed) and os.path.exists(os.path.join(name, "wav.scp")):
            raise DataError(
                f"the data directory {name} has no feats.scp", "Run featkit fbank --data-dir first."
            )
        return (
            ScpCatalog(listed, access, relocate)
            if os.path.exists(listed)
            else FolderCatalog(name, access)
        )
    path = from_bytes(os.fsencode(name))
    if not kind and name != "-" and os.path.isfile(name):
        access.files.pin(name, [path])
        file = FileStore(access.files, path)
        head = read_bytes(file, 0, 512)
        is_other = not (
            is_wenet_statistics(head) or access.policy.headerless or _FIRST_ENTRY.match(head)
        )
        if is_other and (error := wrong_type_error(head, name, "a table of features")):
            raise error
        if _is_no_archive(name, head, file.size, access):
            return FileCatalog(
                name, lambda: _placed(registry.read_file(file, path, access.policy), path)
            )
    elif not kind and not os.path.exists(name) and split_offset(split_range(name)[0])[0] != name:
        return FileCatalog(name, lambda: {"": access.at(path)})
    return ArkCatalog(name, access)


def open_statistics(name: str, access: TableAccess) -> Catalog | TableEntry:
    """A table of CMVN statistics, or the one matrix of global ones."""
    policy = dataclasses.replace(access.policy, headerless="")
    catalog = open_catalog(name, TableAccess(policy, access.inputs, access.problems))
    catalog = catalog.or_arrays() if isinstance(catalog, ArkCatalog) else catalog
    return (catalog.as_statistics() if isinstance(catalog, FileCatalog) else None) or catalog


def _is_no_archive(name: str, head: bytes, size: int, access: TableAccess) -> bool:
    if access.policy.headerless:
        return not name.lower().endswith(".ark")
    named_so = name.lower().endswith((*registry.FILE_EXTENSIONS, *registry.STATISTICS_EXTENSIONS))
    return registry.has_no_keys(head, size) or (named_so and not _FIRST_ENTRY.match(head))


def _placed(arrays: Mapping[str, StoredArray], path: str) -> Mapping[str, StoredArray]:
    if "" in arrays:
        arrays[""].place = path
    return arrays
