"""What a table may hold for a key besides its array."""

from typing import NamedTuple


class EntryNotes(NamedTuple):
    """An empty text is a transcript of no words. None means that there is no transcript."""

    text: str | None = None
    speaker: str | None = None


NO_NOTES = EntryNotes()
