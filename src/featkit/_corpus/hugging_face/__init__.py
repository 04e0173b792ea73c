"""Hugging Face's datasets as AUDIO: tables in which one column holds the audio itself.

Their files are shards, and are read by `shards/arrow.py` and `shards/parquet.py`. This package has
what those two share with each other and with a dataset in memory:

    columns.py          finds the column of audio, and the audio of each of its cells
    rows.py             makes utterances of rows, and chooses their keys
    cells.py            reaches one row's audio again, from any thread or worker
    parquet_pages.py    finds the audio within the pages of Parquet

`saved_dataset.py`, `live_dataset.py` and `live_iterable.py` are the forms that are no single file.
"""
