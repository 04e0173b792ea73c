"""One recording, outside any job."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager

from featkit._audio.base import Audio
from featkit._audio.recordings import Recordings, Uses
from featkit._audio.small_files import read_small_files
from featkit._audio.sources import Source
from featkit._errors import DataError, located
from featkit._native.arena import Arena
from featkit._streams.commands import Commands
from featkit._streams.names import Name, from_bytes
from featkit._streams.spool import Spool
from featkit._streams.stores import Memory


def name_of(audio: Name | bytes) -> str:
    return "the audio" if isinstance(audio, bytes) else from_bytes(os.fsencode(audio))


@contextmanager
def opened(audio: Name | bytes, *, whole: bool) -> Iterator[Audio]:
    """A path is only ever a file: never a command, nor a place in an archive.

    Errors, also those in the caller's block, get its name.
    """
    name = name_of(audio)
    try:
        if isinstance(audio, bytes):
            source = Source("", 0, "spooled", len(audio), 0, Memory(audio))
        else:
            status = os.stat(audio)
            source = Source(name, 0, "file", status.st_size, status.st_mtime_ns)
        if not source.size:
            raise DataError("it is empty, or no plain file")
        if whole and (small := read_small_files([source], Arena())[0]):
            yield small
            return
        with Commands() as commands, closing(Recordings(commands, Spool(), Uses(), 1)) as files:
            yield files.open(source)
    except OSError as error:
        raise DataError(f"cannot read {name}: {error.strerror}") from None
    except DataError as error:
        raise located(error, name) from None
