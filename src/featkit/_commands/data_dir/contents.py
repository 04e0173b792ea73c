"""Which utterances a data directory has, which of them end in it, and its lists to match."""

import itertools
from collections.abc import Callable, Container, Sequence

from featkit._audio.sources import Source
from featkit._commands.parts.plan import Part, Timeline, parts_of
from featkit._commands.parts.records import Record, Written
from featkit._commands.parts.stamps import Stamp
from featkit._errors import DataError, Filtered
from featkit._inputs.corpus import UNKNOWN, Corpus
from featkit._inputs.data_dir import DataDir, Lists, spk2utt
from featkit._inputs.extras import Wanted
from featkit._inputs.segments import TO_THE_END
from featkit._inputs.speakers import Speakers
from featkit._inputs.utterances import Utterance, in_chunks
from featkit._run.run import Run
from featkit._run.screen import screened
from featkit._run.settings import Settings
from featkit._streams.names import ReadSpecifier, to_bytes
from featkit._tables.access import Access

_FIX = "To trim the lists until they agree, give --fix-data-dir."


class Contents:
    trimmed, _reads_all_lists = 0, False
    to_fix: tuple[str, ...] = ()  # the lists that stay out of step with the features

    def __init__(
        self, run: Run, directory: DataDir, settings: Settings, access: Access, *, fixing: bool
    ) -> None:
        self._run, self._directory, self._fixing = run, directory, fixing
        self.speakers = Speakers(directory.table("utt2spk"), run.inputs, run.problems).by_utterance
        warps = settings.inputs.vtln_map, settings.inputs.utt2spk  # They beat the directory's own.
        if not warps[0] and directory.has("spk2warp"):
            warps = directory.table("spk2warp"), directory.table("utt2spk")
        elif not warps[0] and directory.has("utt2warp"):
            warps = directory.table("utt2warp"), ""
        audio = ReadSpecifier("scp", directory.file("wav.scp"))
        segments = directory.table("segments") if directory.has("segments") else None
        self._corpus = Corpus(audio, segments, access, settings.manifests, Wanted(*warps))
        self._corpus.is_for_parts = True
        self.places, self._listed = self._corpus.places, list(self._corpus)
        self.timeline = Timeline(self._listed, by_name=True)

    def plan(self, parts: int, only: int | None, stamp: Callable[[Source], Stamp]) -> list[Part]:
        """All parts, or only one. What the lists show to be wrong is left out."""
        run, listed, numbers = self._run, self._listed, self.timeline.split(parts)
        speakers, audio = self._directory.file("utt2spk"), self.places.segments or self.places.audio
        unlisted = self.speakers.keys() - [utterance.key for utterance in listed]
        run.ledger.total = len(listed) + len(unlisted)
        is_clear = not run.problems.count  # Else a key may be missing as its line is malformed.
        misfits, fitting = [], []
        if only:
            listed = [utterance for utterance in listed if numbers[utterance.recording] == only]
        elif is_clear:
            misfits = [(x, f"{x} is in {speakers}, but not in {audio}") for x in sorted(unlisted)]
        for utterance in listed:
            if is_clear and utterance.key not in self.speakers:
                misfits.append((utterance.key, f"{speakers} has no speaker for {utterance.key}"))
            elif utterance.source == UNKNOWN:
                misfits.append((utterance.key, self.places.unknown_recording(utterance).message))
            else:
                fitting.append(utterance)
        self._trim(misfits if self._fixing else [])
        known = [] if self._fixing else [(key, DataError(why, _FIX)) for key, why in misfits]
        self._listed = [
            x for chunk in screened(run, self._corpus, in_chunks(fitting), known) for x in chunk
        ]
        if not only:
            strictly = self._fixing or self._reads_all_lists
            self._lists = Lists(self._directory, run.inputs, strictly=strictly, fixing=self._fixing)
        self._sorted = sorted(self._listed, key=lambda utterance: to_bytes(utterance.key))
        return parts_of(
            in_chunks(self._sorted), numbers, [only] if only else range(1, parts + 1), stamp
        )

    def _trim(self, reasons: list[tuple[str, str]]) -> None:
        self.trimmed += len(reasons)
        self._run.leave_out([(key, Filtered(reason)) for key, reason in reasons])

    def kept(self, records: Sequence[Record]) -> Written:
        """The utterances for feats.scp, sorted."""
        made = {key for x in records for key in x.keys} if self._fixing else ()
        return Written(records, [x.key for x in self._complete(made)])

    def _complete(self, made: Container[str]) -> list[Utterance[Source]]:
        """Sorted. Those that were `made` are trimmed if a list lacks them."""
        lacking = {}
        for x in (utterance for utterance in self._listed if utterance.key in made):
            owners = {"speaker": self.speakers[x.key], "recording": x.recording}
            if name := self._lists.lacking(utterance=x.key, **owners):
                lacking[x.key] = f"{self._directory.file(name)} has no line for {x.key}"
        self._trim(list(lacking.items()))
        return [x for x in self._sorted if x.key not in lacking]

    def _speakers_in_order(self, kept: list[str]) -> list[str]:
        speakers = list(map(self.speakers.__getitem__, kept))
        in_order = sorted(set(speakers), key=to_bytes)
        if [speaker for speaker, _ in itertools.groupby(speakers)] != in_order:
            self._run.warnings.once(
                "speakers",
                "Kaldi wants each speaker's utterances to sort together, and in the speakers' "
                f"order. To get that, start each key in {self._directory.path} with its speaker.",
            )
        return in_order

    def mend(self, kept: list[str]) -> dict[str, list[bytes]]:
        """The lists to write."""
        in_order = self._speakers_in_order(kept)
        cuts = {x.key: x.segment for x in self._listed if x.segment}
        if any(cut.end == TO_THE_END or cut.channel is not None for cut in cuts.values()):
            self._run.warnings.once(
                "segments",
                f"{self.places.segments} has a fifth column or an end of -1, which Kaldi's "
                "programs take, but not its validate_data_dir.sh",
            )
        recordings = sorted({cuts[key].recording for key in kept}, key=to_bytes) if cuts else kept
        lines = spk2utt(self.speakers, kept)
        keys = {"utterance": kept, "speaker": in_order, "recording": recordings}
        mended = self._lists.mended(lines, **keys)
        if self._fixing:
            for name, gaps in self._lists.gaps(**keys).items():
                self._run.warnings.once(
                    name,
                    f"{self._directory.file(name)} lacks {len(gaps)} of its lines, such as that of "
                    f"{gaps[0]}. For Kaldi's validate_data_dir.sh, complete it or remove it.",
                )
            return mended
        is_new = not self._directory.has("spk2utt")
        self.to_fix = tuple(sorted(mended.keys() - ["spk2utt"] * is_new))
        if is_new and len(kept) < len(self.speakers):
            lines = spk2utt(self.speakers, sorted(self.speakers, key=to_bytes))
        return {"spk2utt": lines} if is_new else {}
