"""Manifests: JSON or delimited text, with a record that names the audio of each utterance.

`readers.py` splits a file into records. A record of lhotse's becomes an utterance in `lhotse.py`.
Any other is a flat row, which passes through these modules:

    dialects.py      whose manifest it is, and that toolkit's rules
    headerless.py    how to tell the tables that have no header, and what their columns are
    fields.py        which column holds what, by the dialect and the options
    rows.py          the utterance
    text_files.py    a transcript that the row has in another file
    ignored_times.py whether the columns that are left over look like times

`described_folders.py` reads a folder of audio by the manifest that lies in it.
"""
