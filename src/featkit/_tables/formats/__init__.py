"""The formats of stored arrays, one in each module.

To add a format, write a module that defines a `FileFormat` (see `base.py`; `npy.py` is a small
example), and add it to `FORMATS` in `registry.py`. Every command, dataset and Python function then
reads it, and writes it if it has a writer.
"""
