"""Tables of features in Parquet: the columns `key` and `feats`, and perhaps `text` and `speaker`.

A cell of `feats` is a list of frames, each a list of numbers, which is how Hugging Face's
`datasets` stores an `Array2D`. pyarrow handles such lists one number at a time, which takes longer
than computing the features, and it reads no less than a whole group of rows. So featkit writes the
file's bytes itself, and reads its own pages back through an index:

    pages.py      the bytes of one page
    footer.py     Parquet's description of the file, for other programs
    trailer.py    featkit's own: the index of the pages, and the record of the front end
    writer.py     x.parquet as an OUT
    catalog.py    x.parquet as an IN
    reader.py     the `feats` of a file that featkit wrote
    foreign.py    those of a Parquet or an Arrow file that another program wrote
    columns.py    the keys and the text of any file, and foreign `feats`, through pyarrow
"""

PARQUET_MAGIC = b"PAR1"
# In other Parquet files a Thrift struct follows the magic, and starts with this fifth byte. That
# tells them from an archive whose first key starts with PAR1, so it is kept.
OWN_START = PARQUET_MAGIC + b"\x15featkit-parquet\n"
