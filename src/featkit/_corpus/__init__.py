"""The utterances of any input: a list, a folder, an archive, a manifest or shards.

Each form of input is a generator of utterances, and `forms.py` chooses among them.
"""
