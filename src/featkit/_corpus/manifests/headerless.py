"""The tables that have no header, and so are recognised by their first lines.

LJSpeech   LJ001-0001|Dr. Who|Doctor Who         with the audio in wavs/LJ001-0001.wav

fairseq    /data/LibriSpeech/train-clean-100     the root, on the first line
           103/1240/103-1240-0000.flac  225360   a path from it, a tab, and its samples
"""

import glob
import itertools
import os
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from featkit._corpus.reading import ReadingContext
from featkit._errors import JobError
from featkit._io.file_types import AUDIO_EXTENSIONS
from featkit._io.records import SEPARATORS, NumberedRecords, RecordFile
from featkit._io.specifiers import to_bytes


class TableLayout(NamedTuple):
    """How a table is written, and what the header would have said if it has none."""

    separator: str
    rows_above: int  # the lines above the header, or if there is none above the first record
    names: tuple[str, ...]
    has_header: bool = False
    root: str = ""  # the folder that the file says its paths start from
    # Adds what the rows leave unsaid. It is also given the table's path.
    complete: Callable[[NumberedRecords, str, ReadingContext], NumberedRecords] | None = None


# Takes the first lines of a file, its path, and any --audio-root. Gives None for another dialect.
LayoutFinder = Callable[[list[str], str, str], TableLayout | None]


def _padded(names: tuple[str, ...], first_row: str, separator: str) -> tuple[str, ...]:
    """A spreadsheet may end every row with empty cells. Their columns have no name."""
    surplus = first_row.count(separator) + 1 - len(names)
    return names + ("",) * surplus if first_row.endswith(separator * surplus) else names


# LJSpeech

_LJSPEECH_ROW = re.compile(rf'"?([^\s{SEPARATORS}"]+)"? *([{SEPARATORS}])')
_LJSPEECH_HEADER = re.compile(r"(id|name)\|", re.IGNORECASE)  # that someone has added
_LJSPEECH_ID = re.compile("LJ[0-9]{3}-[0-9]{4}")
_LJSPEECH_ROWS_TRIED = 5  # since the first files may be missing


def ljspeech_file_name(name: str) -> str:
    """Corpora that copy LJSpeech's layout may write the extension in the id."""
    return name if os.path.splitext(name)[1].lower() in AUDIO_EXTENSIONS else f"{name}.wav"


def ljspeech_layout(lines: list[str], path: str, audio_root: str) -> TableLayout | None:
    """Recognise ids that are LJSpeech's own, or that name files in wavs/ or in --audio-root."""
    has_header = bool(_LJSPEECH_HEADER.match(lines[0]))
    filled = (line for line in lines[has_header:] if line.strip(SEPARATORS + " "))
    rows = list(itertools.islice(filled, _LJSPEECH_ROWS_TRIED))
    starts = [_LJSPEECH_ROW.match(row) for row in rows]
    if not (starts and starts[0]) or _names_other_audio(rows[0][starts[0].end() :]):
        return None
    first_id, separator = starts[0].groups()
    last_cell = rows[0].rstrip(separator + " ").rpartition(separator)[2]
    is_command = separator != "|" and last_cell.endswith("|")
    if is_command or not any(map(str.isalpha, last_cell)):
        return None
    # Between other separators the first row may be a header, so only its own id counts.
    ids = [start[1] for start in starts if start] if separator == "|" else [first_id]
    folders = filter(None, [os.path.join(os.path.dirname(path), "wavs"), audio_root])
    files = (
        os.path.join(os.fsencode(folder), to_bytes(ljspeech_file_name(name)))
        for folder in folders
        for name in ids
    )
    if not (_LJSPEECH_ID.fullmatch(first_id) or any(map(os.path.isfile, files))):
        return None
    if _ends_in_labels(rows, separator):
        return TableLayout(separator, int(has_header), ("id", "text", "label"))
    names = _padded(("id", "text", "normalized_text"), rows[0], separator)
    return TableLayout(separator, int(has_header), names, complete=_with_normalized_text)


def _ends_in_labels(rows: list[str], separator: str) -> bool:
    """Some copies of the layout have a speaker or an emotion in place of the normalised text.

    That is one word, and far shorter than the text. No normalising makes that of every row.
    """
    tails = [row.split(separator)[1:] for row in rows]
    if any(len(cells) != 2 for cells in tails):
        return False
    is_shorter = 2 * sum(len(last) for _, last in tails) < sum(len(text) for text, _ in tails)
    return is_shorter and all(len(last.split()) == 1 for _, last in tails)


def _names_other_audio(rest_of_row: str) -> bool:
    """A wav.scp may have LJSpeech's ids as its keys, and then a tab and a path or a command."""
    words = re.split(rf"[\s{SEPARATORS}:]+", rest_of_row.lower())
    return any(os.path.splitext(word)[1] in (*AUDIO_EXTENSIONS, ".ark") for word in words)


def _with_normalized_text(
    rows: NumberedRecords, path: str, context: ReadingContext
) -> NumberedRecords:
    """A row that has only one text has it for both."""
    for line, record in rows:
        if record["text"] is not None:
            record["normalized_text"] = record["normalized_text"] or record["text"]
        yield line, record


# fairseq

_LONGEST_PATH = 4096
# fairseq uses the count only to make batches, so a number in any spelling will do.
_FAIRSEQ_ROW = re.compile(
    rf'"?(.+?)(:[0-9]+:[0-9]+)?"? *([{SEPARATORS}]) *"?[0-9][0-9.eE+]*"?[\s{SEPARATORS}]*'
)


def fairseq_layout(lines: list[str], path: str, audio_root: str) -> TableLayout | None:
    """Recognise one cell, and below it an audio file or a range of a zip, with a count."""
    first_row = next((line for line in lines[1:] if line.strip(SEPARATORS + " ")), "")
    found = _FAIRSEQ_ROW.fullmatch(first_row) if len(first_row) <= _LONGEST_PATH else None
    if not found:
        return None
    file, byte_range, separator = found.groups()
    root = lines[0].rstrip(separator + " ").strip('" ')
    names_audio = byte_range or os.path.splitext(file)[1].lower() in AUDIO_EXTENSIONS
    if not names_audio or separator in root or separator in file:
        return None
    names = _padded(("path", "samples"), first_row, separator)
    return TableLayout(separator, 1, names, root=root, complete=_with_fairseq_words)


def _with_fairseq_words(
    rows: NumberedRecords, path: str, context: ReadingContext
) -> NumberedRecords:
    """Add the transcripts of train.tsv from train.wrd, which has a line for each row."""
    words_file = os.path.splitext(path.removesuffix(".gz"))[0] + ".wrd"
    if context.wants_notes and not context.is_copy:
        context.searches.patterns.append(glob.escape(words_file))
        if os.path.isfile(words_file):
            return _with_words_from(words_file, rows, context)
    return rows


def _with_words_from(name: str, rows: NumberedRecords, context: ReadingContext) -> NumberedRecords:
    hint = "It needs a line for each row. To do without it, rename it."
    texts = _all_lines(RecordFile(f"scp:{name}", "WORDS", context.inputs, context.problems))
    for line, record in rows:
        record["wrd"] = next(texts, None)
        if record["wrd"] is None:
            raise JobError(f"{name} ends before the text of {context.audio_name}:{line}", hint)
        yield line, record
    if any(texts) and not context.problems.count:
        raise JobError(f"{name} has more lines than {context.audio_name} has rows", hint)


def _all_lines(file: RecordFile) -> Iterator[str]:
    """Blank lines count too, since they are empty transcripts."""
    for _, block in file.text():
        yield from (line.strip() for line in block.split("\n")[:-1])
