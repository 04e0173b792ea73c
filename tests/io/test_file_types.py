"""The extensions that `_io` knows, beside the table formats that it cannot import."""

from featkit._io.file_types import TABLE_FORMAT_EXTENSIONS
from featkit._tables.formats.registry import FORMATS


def test_table_format_extensions_are_those_of_the_formats():
    declared = {extension for form in FORMATS for extension in form.extensions}
    missing = sorted(declared - TABLE_FORMAT_EXTENSIONS)
    assert not missing, (
        f"Add {missing} to TABLE_FORMAT_EXTENSIONS in _io/file_types.py. Otherwise a rerun refuses "
        "to replace an scp of such files, and an output so named may become a Kaldi archive."
    )
    unused = sorted(TABLE_FORMAT_EXTENSIONS - declared)
    assert not unused, (
        f"Remove {unused} from TABLE_FORMAT_EXTENSIONS in _io/file_types.py, or list the format "
        "in FORMATS in _tables/formats/registry.py."
    )
