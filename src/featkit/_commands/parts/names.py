"""From OUT, with its JOB, to the files of the parts."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from featkit._commands.parts.files import PartFiles, absolute
from featkit._errors import DataError, UsageError
from featkit._run.output import check
from featkit._run.settings import OutputOptions
from featkit._streams.names import WriteSpecifier, output_command, parse_write
from featkit._streams.replacing import ARCHIVE, CUTS, INDEX, refuse_to_replace
from featkit._tables.ark import ArkWriter
from featkit._tables.writers import checked_specifier, is_archive

T = TypeVar("T", bound=OutputOptions)


def part_files(
    output: str, index: str | None, part: int | None, kind: str, cuts: str = ""
) -> tuple[WriteSpecifier, PartFiles]:
    target = checked_specifier(output, index, ARCHIVE)
    folder, name = os.path.split(target.name)
    if not is_archive(output) or target.name == "-" or output_command(target.name) is not None:
        raise UsageError("parts are archives in files", "Write out.JOB.ark out.scp, then convert.")
    _check_names(folder, name, os.path.basename(target.scp or ""), part)
    named = {target.scp or "": INDEX, parse_write(cuts).name if cuts else "": CUTS}
    for pointer, holds in named.items():  # A run with --part opens neither, yet may remove them.
        refuse_to_replace(pointer, holds)
    pointers = [os.path.realpath(pointer) for pointer in named if pointer]
    return target, PartFiles(absolute(folder), name.split("JOB"), pointers, features=kind)


def stored_as(target: WriteSpecifier, options: T) -> T:
    check(options, ArkWriter)
    return replace(options, binary=not target.text if target.kind else options.binary)


def as_named(target: WriteSpecifier, files: PartFiles) -> Callable[[int], str]:
    """An index names each archive as the user did."""
    folder = os.path.dirname(target.name)
    return lambda number: os.path.join(folder, os.path.basename(files.archive(number)))


def _check_names(folder: str, archive: str, index: str, part: int | None) -> None:
    """run.pl puts the part's number in the place of every JOB before featkit sees it."""
    if "JOB" not in archive and str(part) not in re.findall("[0-9]+", archive):
        raise UsageError(
            f"with parts, the archive's own name, {archive}, needs JOB in it",
            "Write out.JOB.ark: each part's number takes its place. Under run.pl, add --part JOB.",
        )
    is_twin = "JOB" not in archive and os.path.splitext(index)[0] == os.path.splitext(archive)[0]
    if "JOB" in index or is_twin or f".{part}." in index:
        raise UsageError(
            f"all parts share one index, so {index} cannot have JOB, or a part's number, in it",
            "Give each part the whole list and the same index. For a split list, drop --parts.",
        )
    if not os.path.isdir(folder or "."):
        only = " JOB counts only in the archive's own name." if "JOB" in folder else ""
        raise DataError(f"there is no folder {folder} for the parts", f"Create it first.{only}")
