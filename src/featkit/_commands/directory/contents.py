"""Which utterances a data directory has, which of them end in it, and its lists to match."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence

from featkit._commands.directory.planning import Part, Recordings, describe
from featkit._commands.directory.records import Record
from featkit._commands.ledger import Ledger
from featkit._commands.request import Request
from featkit._commands.settings import InputOptions, Settings
from featkit._commands.utterances import UNKNOWN, Corpus, Utterance
from featkit._errors import DataError
from featkit._inputs.data_dir import DataDir, Lists, Owners, spk2utt
from featkit._inputs.segments import TO_THE_END
from featkit._inputs.speakers import Speakers
from featkit._streams.inputs import Inputs
from featkit._streams.lines import Problems
from featkit._streams.names import ReadSpecifier, to_bytes
from featkit._streams.spool import Spool

_log = logging.getLogger(__name__)
_FIX = "To trim the lists until they agree, give --fix-data-dir."


class Contents:
    def __init__(
        self,
        directory: DataDir,
        settings: Settings,
        inputs: Inputs,
        ledger: Ledger,
        request: Request,
        *,
        fixing: bool,
    ) -> None:
        self._directory, self._inputs, self._ledger = directory, inputs, ledger
        self._fixing, self._problems = fixing, Problems()
        self._speakers = Speakers(directory.table("utt2spk"), inputs, self._problems).by_utterance
        self._corpus = Corpus(
            ReadSpecifier("scp", directory.file("wav.scp")),
            directory.table("segments") if directory.has("segments") else None,
            _with_warps(settings.inputs, directory),
            inputs,
            Spool(),  # Only an archive of audio would use it.
            ledger,
            request.allow_commands,
            self._problems,
        )
        self.places = self._corpus.places
        self._recordings = Recordings(self._corpus.listed)
        self.usual_parts = self._recordings.usual_parts
        self.trimmed = 0

    def plan(self, parts: int, only: int | None) -> list[Part]:
        """All parts, or only one. What the lists show to be wrong goes to the ledger."""
        corpus, groups = self._corpus, self._recordings.split(parts)
        unlisted = self._speakers.keys() - {utterance.key for utterance in corpus.listed}
        self._ledger.total = len(corpus.listed) + len(unlisted)
        misfits = []
        if only:
            corpus.listed = groups[only - 1]
        elif not self._problems.count:  # Else a key may be missing only as its line is malformed.
            speakers, audio = self._directory.file("utt2spk"), self.places.segments
            cause = f"is in {speakers}, but not in {audio or self.places.audio}"
            misfits = [(key, f"{key} {cause}") for key in sorted(unlisted)]
        fitting = []
        for utterance in corpus.listed:
            if cause := self._misfit(utterance):
                misfits.append((utterance.key, cause))
            else:
                fitting.append(utterance)
        corpus.listed = fitting
        for key, cause in misfits if self._fixing else ():
            self._trim(key, cause)
        corpus.screen([] if self._fixing else [(k, DataError(why, _FIX)) for k, why in misfits])
        if not only:
            self._lists = Lists(self._directory, self._inputs, strict=self._fixing)
        good = {utterance.key: utterance for utterance in corpus.listed}
        return [
            describe(number, [good[x.key] for x in group if x.key in good], self._inputs.guard)
            for number, group in enumerate(groups, 1)
            if only in (None, number)
        ]

    def _misfit(self, utterance: Utterance) -> str:
        """How the lists disagree about an utterance, or nothing."""
        if utterance.key not in self._speakers and not self._problems.count:
            return f"{self._directory.file('utt2spk')} has no speaker for {utterance.key}"
        if utterance.segment and utterance.source is UNKNOWN:
            return self.places.unknown_recording(utterance.segment).message
        return ""

    def _trim(self, key: str, reason: str) -> None:
        self.trimmed += 1
        self._ledger.filter(key, reason)

    def kept(self, records: Sequence[Record]) -> dict[str, Owners]:
        """The utterances for feats.scp."""
        written, kept = {key for record in records for key in record.keys}, {}
        for utterance in self._corpus.listed:
            if (key := utterance.key) in written:
                owners = Owners(key, self._speakers[key], utterance.recording)
                if self._fixing and (name := self._lists.lacking(owners)):
                    self._trim(key, f"{self._directory.file(name)} has no line for {key}")
                else:
                    kept[key] = owners
        return kept

    def mend(self, kept: Mapping[str, Owners]) -> tuple[dict[str, list[bytes]], list[str]]:
        """The lists to write, and the names of those that stay out of step with the features."""
        speakers = [to_bytes(kept[key].speaker) for key in sorted(kept, key=to_bytes)]
        if speakers != sorted(speakers):
            _log.warning(
                "Kaldi wants each speaker's utterances to sort together, and in the speakers' "
                "order. To get that, start each key in %s with its speaker.",
                self._directory.path,
            )
        cuts = (utterance.segment for utterance in self._corpus.listed if utterance.segment)
        if any(cut.end == TO_THE_END or cut.channel is not None for cut in cuts):
            _log.warning(
                "%s has a fifth column or an end of -1, which Kaldi's programs take, "
                "but not its validate_data_dir.sh",
                self.places.segments,
            )
        mended = self._lists.mended(list(kept.values()))
        if self._fixing:
            return mended, []
        if self._directory.has("spk2utt"):
            return {}, sorted(mended)
        return {"spk2utt": spk2utt(self._speakers)}, sorted(mended.keys() - {"spk2utt"})


def _with_warps(options: InputOptions, directory: DataDir) -> InputOptions:
    """The directory's own warp map, unless a flag or a config names another."""
    if options.vtln_map:
        return options
    if directory.has("spk2warp"):
        names = {"vtln_map": "spk2warp", "utt2spk": "utt2spk"}
    else:
        names = {"vtln_map": "utt2warp"} if directory.has("utt2warp") else {}
    tables = {option: directory.table(name) for option, name in names.items()}
    return dataclasses.replace(options, **tables)  # type: ignore[arg-type]
