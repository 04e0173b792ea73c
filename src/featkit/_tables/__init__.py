"""Tables: arrays stored under keys, in any format that featkit reads or writes.

To read a table, `readers.open_catalog` turns its name into a `Catalog`, which lists the keys. The
`TableEntry` of a key opens to a `StoredArray`, whose shape is known and whose rows are read on
demand. To write a table, `writers.open_writer` turns its name into a `TableWriter`.

The modules here know how a table's entries are arranged: in an archive, an scp, a folder or a pack.
Those in `formats/` know the bytes of the values, with one module for each format. `provenance.py`
and `history.py` keep track of the front end that made a table, and `api.py` is what users call.
"""
