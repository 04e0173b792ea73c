"""The job loop that every command runs, and the tables that it reads and writes.

Start with `job.py`. Nothing here knows about audio.
"""
