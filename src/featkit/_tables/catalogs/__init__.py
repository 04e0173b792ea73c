"""The kinds of table that can be read, and which one a name means."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping

from featkit._errors import DataError, UsageError
from featkit._streams.contents import misplaced
from featkit._streams.names import from_bytes, split_offset
from featkit._streams.stores import File, read_bytes
from featkit._tables import values
from featkit._tables.access import Access
from featkit._tables.catalogs.archive import Archive
from featkit._tables.catalogs.base import Catalog, Entry
from featkit._tables.catalogs.files import Arrays, Folder
from featkit._tables.catalogs.pack import Pack
from featkit._tables.catalogs.script import Script
from featkit._tables.packs import MANIFEST, RECORDS
from featkit._tables.ranges import split_range
from featkit._tables.statistics import is_json
from featkit._tables.stored import Stored

_FIRST_ENTRY = re.compile(rb"[^\0- ]+ (\0B| \[)")


def open_catalog(source: str, access: Access, relocate: Callable[[str], str] = str) -> Catalog:
    """The table that an IN argument names. `relocate` changes the paths in an scp."""
    kind, name, _ = access.inputs.specifier(source)
    if not name:
        raise UsageError("the input is an empty name", "Is a variable not set?")
    if not kind and (form := values.FOLDER_FORM.fullmatch(name)):
        return Folder(form[2], access)
    if kind == "scp" or (not kind and name.lower().endswith(".scp")):
        return Script(name, access, relocate)
    if not kind and os.path.isdir(name):
        if any(os.path.exists(os.path.join(name, file)) for file in (MANIFEST, RECORDS)):
            return Pack(name, access)
        listed = os.path.join(name, "feats.scp")
        if not os.path.exists(listed) and os.path.exists(os.path.join(name, "wav.scp")):
            raise DataError(
                f"the data directory {name} has no feats.scp", "Run featkit fbank --data-dir first."
            )
        return Script(listed, access, relocate) if os.path.exists(listed) else Folder(name, access)
    path = from_bytes(os.fsencode(name))
    if not kind and name != "-" and os.path.isfile(name):
        access.files.pin(name, [path])
        file = File(access.files, path)
        head = read_bytes(file, 0, 512)
        is_other = not (is_json(head) or access.policy.headerless or _FIRST_ENTRY.match(head))
        if is_other and (error := misplaced(head, name, "a table of features")):
            raise error
        if _is_no_archive(name, head, file.size, access):
            return Arrays(name, lambda: _placed(values.read_file(file, path, access.policy), path))
    elif not kind and not os.path.exists(name) and split_offset(split_range(name)[0])[0] != name:
        return Arrays(name, lambda: {"": access.at(path)})
    return Archive(name, access)


def open_statistics(name: str, access: Access) -> Catalog | Entry:
    """A table of CMVN statistics, or the one matrix of global ones."""
    policy = dataclasses.replace(access.policy, headerless="")
    catalog = open_catalog(name, Access(policy, access.inputs, access.problems))
    catalog = catalog.or_arrays() if isinstance(catalog, Archive) else catalog
    return (catalog.as_statistics() if isinstance(catalog, Arrays) else None) or catalog


def _is_no_archive(name: str, head: bytes, size: int, access: Access) -> bool:
    if access.policy.headerless:
        return not name.lower().endswith(".ark")
    named_so = name.lower().endswith((*values.FILE_EXTENSIONS, *values.STATISTICS_EXTENSIONS))
    return values.has_no_keys(head, size) or (named_so and not _FIRST_ENTRY.match(head))


def _placed(arrays: Mapping[str, Stored], path: str) -> Mapping[str, Stored]:
    if "" in arrays:
        arrays[""].place = path
    return arrays
