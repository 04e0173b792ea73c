"""Manifests: JSON or delimited text, with a record that names the audio of each utterance.

`readers.py` splits a file into records. A record of lhotse's becomes an utterance in `lhotse.py`.
Any other is a flat row, as NeMo, WeNet, SpeechBrain and Common Voice have: `fields.py` finds which
column holds what, and `rows.py` makes the utterance.
"""
