"""The utterances of any input: a list, a folder, an archive, a manifest or shards.

In the order in which an utterance meets them:

    forms.py       tells the form of AUDIO, and reads it with `manifests/` or `shards/`
    lists.py       joins the segments to it, finds each file, and adds text and speakers
    corpus.py      hands the utterances to a job in batches, and counts them
    opening.py     opens their recordings, also at other speeds (`variants.py`, `views.py`)
    clips.py       cuts each to its samples, and checks those

`api.py` is the public `open_corpus`. Datasets need any row at any time, which `index.py` and
`indexed.py` give them. `data_dir.py` reads the lists of a Kaldi data directory.
"""
