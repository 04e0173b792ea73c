"""`featkit kaldi --link`: a folder with a script for each program, to be put on PATH.

Scripts, unlike symbolic links, can name this very Python, and so run this featkit whatever else
PATH holds.
"""

import os
import shlex
import sys

from featkit._commands.kaldi.registry import PROGRAM_NAMES
from featkit._errors import DataError, UsageError
from featkit._io.outputs import Outputs
from featkit._io.replacing import ANY_FILE
from featkit._io.sinks import reporting_write_errors

_SCRIPT_HEAD = b"#!/bin/sh\n# Made by featkit kaldi --link.\n"


def link_programs(folder: str) -> None:
    """Write the scripts. Earlier ones of featkit are replaced, and any other file is refused."""
    if not folder:
        raise UsageError("--link is an empty name", "Is a variable not set?")
    paths = {name: os.path.join(folder, name) for name in PROGRAM_NAMES}
    with reporting_write_errors(folder):
        os.makedirs(folder, exist_ok=True)
        for path in paths.values():
            if os.path.lexists(path) and not _is_our_script(path):
                raise DataError(f"{path} is there already", "Name a folder without Kaldi in it.")
        with Outputs() as outputs:
            for name, path in paths.items():
                outputs.archive(path, ANY_FILE).write([_script(name)])
        for path in paths.values():
            _make_executable(path)


def _script(program: str) -> bytes:
    # -P keeps the recipe's folder, and any featkit/ in it, off Python's path.
    line = f'exec {shlex.quote(sys.executable)} -P -m featkit kaldi {program} "$@"\n'
    return _SCRIPT_HEAD + os.fsencode(line)


def _is_our_script(path: str) -> bool:
    if os.path.islink(path) or not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(len(_SCRIPT_HEAD)) == _SCRIPT_HEAD


def _make_executable(path: str) -> None:
    """Let everyone execute the file who may read it."""
    mode = os.stat(path).st_mode
    os.chmod(path, mode | (mode & 0o444) >> 2)
