"""Shards: files that hold the audio of many utterances, with their text and speakers.

`listing.py` finds the shards that AUDIO names. Each kind of shard has a module, which is read
twice: once to list the utterances, and once more, just before they are needed, for their audio.
"""
