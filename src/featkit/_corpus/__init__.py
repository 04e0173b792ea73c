"""The text files of a corpus, as records that know their file and line."""
