"""One whole recording, outside any job."""

import contextlib
import os

from featkit._audio.base import MIX, Samples
from featkit._audio.recordings import Recordings
from featkit._audio.small_files import read_small_files
from featkit._audio.sources import Source
from featkit._errors import DataError, located
from featkit._native.arena import Arena
from featkit._streams.commands import Commands
from featkit._streams.names import Name, from_bytes
from featkit._streams.spool import Spool
from featkit._streams.stores import Memory


def load(audio: Name | bytes, channel: int) -> tuple[Samples, int, int]:
    """One channel or their `MIX`, the rate, and how many channels there are.

    A path is only ever a file: never a command, nor a place in an archive.
    """
    name = "the audio" if isinstance(audio, bytes) else from_bytes(os.fsencode(audio))
    try:
        if isinstance(audio, bytes):
            source = Source(name, 0, "spooled", len(audio), 0, Memory(audio))
        else:
            source = Source(name, 0, "file", os.stat(audio).st_size)
        if not source.size:
            raise DataError("it is empty, or no plain file")
        with (
            Commands() as commands,
            contextlib.closing(Recordings(commands, Spool(), {}, 1)) as files,
        ):
            found = read_small_files([source], Arena())[0] or files.open(source)
            if channel >= found.channels:
                raise DataError(f"it has no channel {channel}, of {found.channels}")
            channel = MIX if channel == MIX and found.channels > 1 else max(0, channel)
            return found.read(0, found.length, channel, Arena()), found.rate, found.channels
    except OSError as error:
        raise DataError(f"cannot read {name}: {error.strerror}") from None
    except DataError as error:
        raise located(error, name) from None
