"""A job cut into parts, so that it can be resumed and shared among processes or machines.

A part is a run of whole recordings. It is written to an archive of its own, which is committed
whole and gets a record of what it was made from. A later run keeps the parts whose records still
hold, makes the others, and joins all the records into one index. docs/parts.md has the user's view.

Start with `driver.py`, whose steps are the same for a plain list, a data directory and VAD:

    plan.py            cuts the lists into parts
    fingerprint.py     digests what each part is made from, with help from shell_commands.py
    staleness.py       compares that with the part's record, and says why a part is made again
    maker.py           makes and commits a part; workers.py has that done in other processes
    records.py         the format of a record, and all the records joined into columns
    files.py           where a part's files are, and the locks that keep runs apart

What the parts hold is a `PartTask`: features in `extraction.py`, or decisions in `vad.py`. For a
Kaldi data directory, `data_dir_contents.py` reads and mends the lists, `data_dir_output.py` writes
feats.scp and its companions, and `up_to_date.py` lets a run with nothing to do skip all of this.
"""
