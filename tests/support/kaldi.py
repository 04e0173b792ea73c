"""Real Kaldi, from the folder KALDI_BIN or the PATH."""

import os
import struct
import subprocess
from pathlib import Path

import numpy as np

from tests.support.oracles import kaldi_program
from tests.support.oracles import program as program


def kaldi(name, *arguments, check=True, **settings):
    command = [kaldi_program(name), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, timeout=120, **settings)
    assert result.returncode == 0 or not check, result.stderr.decode(errors="replace")
    return result


def ours(name, *arguments):
    """`featkit kaldi NAME`, in this process."""
    from featkit._cli.main import cli

    cli.main(["kaldi", name, *map(str, arguments)], standalone_mode=False)


def matrix_at(path, offset):
    """A binary float matrix, read without featkit, and also where kaldiio is not installed."""
    with open(path, "rb") as file:
        file.seek(int(offset))
        token, rows, columns = struct.unpack("<6sixi", file.read(15))
        assert token == b"\0BFM \4"
        return np.frombuffer(file.read(4 * rows * columns), "<f4").reshape(rows, columns)


def read_ark(path):
    data, offset, table = Path(path).read_bytes(), 0, {}
    while offset < len(data):
        space = data.index(b" ", offset)
        table[os.fsdecode(data[offset:space])] = matrix = matrix_at(path, space + 1)
        offset = space + 16 + matrix.nbytes
    return table
