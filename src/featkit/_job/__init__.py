"""The job loop that every command runs, and the tables that it reads and writes.

Start with `job.py`. The loop knows nothing about audio: a corpus is just one kind of source.
"""
