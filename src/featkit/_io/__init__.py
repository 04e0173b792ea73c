"""Where bytes come from and go to. Nothing here knows about audio or features.

Naming      specifiers   Kaldi's `ark,t:-`, `command |` and `x.ark:123`
            file_types   what a file holds, by its extension or its first bytes
Reading     inputs       files, standard input and commands, from start to end
            stores       bytes at any offset; `bulk_read` for many small files at once
            spool        bytes from a pipe that are needed later
            snapshots    whether a file has changed while it was read
Parsing     text         lists whose lines start with a key; `records` for JSON and CSV
            cursor       a walk through a binary file or pipe, for `archives` and `tar`
Commands    processes    child processes; `pipefail` sees a failure anywhere in a pipeline
            permission   which files may hold commands
Writing     outputs      all the outputs of a job, which appear together or not at all
            atomic       one such file or folder; `sinks` for pipes, and `disk` for syncing
            replacing    which existing files an output may replace
            sealed       small records with a checksum
"""
