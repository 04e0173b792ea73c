"""A folder with Kaldi's names, for PATH."""

import os
import shlex
import sys

from featkit._commands.kaldi import PROGRAMS
from featkit._errors import DataError, UsageError
from featkit._io.outputs import Outputs
from featkit._io.replacing import ANY_FILE
from featkit._io.sinks import reporting_write_errors

_HEAD = b"#!/bin/sh\n# Made by featkit kaldi --link.\n"


def link_programs(folder: str) -> None:
    """They are scripts, so that each runs this very featkit, whatever else PATH has."""
    if not folder:
        raise UsageError("--link is an empty name", "Is a variable not set?")
    paths = {name: os.path.join(folder, name) for name in PROGRAMS}
    with reporting_write_errors(folder):
        os.makedirs(folder, exist_ok=True)
        for path in filter(os.path.lexists, paths.values()):
            if not _is_ours(path):
                raise DataError(f"{path} is there already", "Name a folder without Kaldi in it.")
        with Outputs() as outputs:
            for name, path in paths.items():
                # -P keeps the recipe's folder, and any featkit/ in it, off Python's path.
                line = f'exec {shlex.quote(sys.executable)} -P -m featkit kaldi {name} "$@"\n'
                outputs.archive(path, ANY_FILE).write([_HEAD + os.fsencode(line)])
        for path in paths.values():
            mode = os.stat(path).st_mode
            os.chmod(path, mode | (mode & 0o444) >> 2)


def _is_ours(path: str) -> bool:
    if os.path.islink(path) or not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(len(_HEAD)) == _HEAD
