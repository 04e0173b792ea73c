"""What other lists add to an utterance: its warp, its transcript and its speaker."""

from typing import NamedTuple

from featkit._audio.sources import Source
from featkit._errors import DataError
from featkit._inputs.options import NO_COLUMN, ManifestOptions
from featkit._inputs.speakers import Speakers
from featkit._inputs.utterances import Notes, Utterance
from featkit._inputs.warps import Warps
from featkit._streams.names import parse_read
from featkit._tables.access import Access


class Wanted(NamedTuple):
    """The lists to add, which beat a manifest, and what the job does with the notes."""

    vtln_map: str = ""
    utt2spk: str = ""
    text: str = ""
    notes: bool = False
    needs_text: bool = False
    cuts: bool = False


class Extras:
    """It is false if it would neither add nor check anything."""

    def __init__(self, wanted: Wanted, access: Access, options: ManifestOptions) -> None:
        self._wanted, lists = wanted, (access.inputs, access.problems)
        # Every utterance must have a column that is named.
        self._text_column, self._speaker_column = (
            "" if name == NO_COLUMN else name
            for name in (options.text_column, options.speaker_column)
        )
        self._speakers = Speakers(wanted.utt2spk, *lists) if wanted.utt2spk else None
        self._warps = Warps(wanted.vtln_map, self._speakers, *lists) if wanted.vtln_map else None
        self._texts = None
        if wanted.text:
            from featkit._tables.index import Index

            self._texts = Index(parse_read(wanted.text).name, *lists, "KEY [WORDS]")

    def __bool__(self) -> bool:
        wanted = self._wanted
        checks_notes = wanted.needs_text or self._text_column or self._speaker_column
        return bool(
            wanted.vtln_map or wanted.utt2spk or wanted.text or (wanted.notes and checks_notes)
        )

    def added(self, utterance: Utterance[Source], shown: str) -> Utterance[Source]:
        key, notes = utterance.key, utterance.notes or Notes()
        warp = self._warps.factor(key) if self._warps else None
        if not self._wanted.notes:
            return utterance._replace(warp=warp)
        if self._speakers:
            notes = notes._replace(speaker=self._speakers.of(key), by_channel=None)
        if self._texts is not None:
            if key not in self._texts:
                raise DataError(f"{key}: it has no text in {self._texts.name}")
            notes = notes._replace(text=self._texts[key], by_channel=None)
        if notes.speaker is None and not notes.by_channel and (name := self._speaker_column):
            raise DataError(f"{key}: it has no {name}, the --speaker-column, in {shown}")
        if notes.text is None and (self._wanted.needs_text or self._text_column):
            hint = "Name its column with --text-column, or a list of KEY WORDS with --text."
            raise DataError(f"{key}: it has no text in {shown}", hint)
        return utterance._replace(warp=warp, notes=notes)
