"""Which utterances a data directory has, which of them end in it, and its lists to match."""

import itertools
import os
import shlex
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence

from featkit._audio.segments import TO_THE_END
from featkit._audio.sources import AudioSource
from featkit._corpus.data_dir import LIST_KEY_KINDS, DataDir, DataDirLists, spk2utt_lines
from featkit._corpus.lists import UNLISTED_RECORDING, AnnotationRequest, CorpusLists
from featkit._corpus.utterances import Utterance, in_chunks
from featkit._corpus.variants import Variant, Variants
from featkit._errors import DataError, Filtered
from featkit._frontend.settings import ExtractionSettings
from featkit._io.specifiers import ReadSpecifier, from_bytes, to_bytes
from featkit._options.declare import format_option_value
from featkit._parts.fingerprint import SourceStamp
from featkit._parts.plan import Part, Timeline, parts_of
from featkit._parts.records import JoinedRecords, PartRecord
from featkit._run.run import Run
from featkit._run.screen import screened
from featkit._tables.access import TableAccess
from featkit._tables.lists import SpeakerMap

_FIX = "To trim the lists until they agree, give --fix-data-dir."


class DataDirContents:
    trimmed, _reads_all_lists = 0, False
    to_fix: tuple[str, ...] = ()  # the lists that stay out of step with the features

    def __init__(
        self,
        run: Run,
        directory: DataDir,
        settings: ExtractionSettings,
        access: TableAccess,
        *,
        fixing: bool,
    ) -> None:
        self._run, self._directory, self._fixing = run, directory, fixing
        self.speakers = SpeakerMap(
            directory.table("utt2spk"), run.inputs, run.problems
        ).by_utterance
        warps = settings.inputs.vtln_map, settings.inputs.utt2spk  # They beat the directory's own.
        if not warps[0] and directory.has("spk2warp"):
            warps = directory.table("spk2warp"), directory.table("utt2spk")
        elif not warps[0] and directory.has("utt2warp"):
            warps = directory.table("utt2warp"), ""
        audio = ReadSpecifier("scp", directory.file("wav.scp"))
        segments = directory.table("segments") if directory.has("segments") else None
        self._corpus = CorpusLists(
            audio, segments, access, settings.manifests, AnnotationRequest(*warps)
        )
        self._corpus.is_for_parts = True
        self.places, self._listed = self._corpus.places, list(self._corpus)
        self.timeline = Timeline(self._listed, by_name=True)

    def plan(
        self, parts: int, only: int | None, stamp: Callable[[AudioSource], SourceStamp]
    ) -> list[Part]:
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
            elif utterance.source == UNLISTED_RECORDING:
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
            self._lists = DataDirLists(
                self._directory, run.inputs, strictly=strictly, fixing=self._fixing
            )
        self._sorted = sorted(self._listed, key=lambda utterance: to_bytes(utterance.key))
        return parts_of(
            in_chunks(self._sorted), numbers, [only] if only else range(1, parts + 1), stamp
        )

    def _trim(self, reasons: list[tuple[str, str]]) -> None:
        self.trimmed += len(reasons)
        self._run.leave_out([(key, Filtered(reason)) for key, reason in reasons])

    def kept(self, records: Sequence[PartRecord]) -> JoinedRecords:
        """The utterances for feats.scp, sorted."""
        made = {key for x in records for key in x.keys} if self._fixing else ()
        return JoinedRecords(records, [x.key for x in self._complete(made)])

    def _complete(self, made: Container[str]) -> list[Utterance[AudioSource]]:
        """Sorted. Those that were `made` are trimmed if a list lacks them."""
        first_list_lacking = {}
        for x in (utterance for utterance in self._listed if utterance.key in made):
            owners = {"speaker": self.speakers[x.key], "recording": x.recording}
            if name := self._lists.first_list_lacking(utterance=x.key, **owners):
                first_list_lacking[x.key] = f"{self._directory.file(name)} has no line for {x.key}"
        self._trim(list(first_list_lacking.items()))
        return [x for x in self._sorted if x.key not in first_list_lacking]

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
        lines = spk2utt_lines(self.speakers, kept)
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
            lines = spk2utt_lines(self.speakers, sorted(self.speakers, key=to_bytes))
        return {"spk2utt": lines} if is_new else {}


# MERGED: The data directory that `--speed` makes of another, as perturb_data_dir_speed_3way.sh would.


# Their values hold at any speed. vad.scp has one for each frame, and so does not.
_COPIED = ("text", "utt2lang", "utt2warp", "spk2gender", "spk2warp", "reco2file_and_channel")
_OF_EVERY_SOX = (".wav", ".flac", ".sph", ".aiff", ".au")


class SpeedPerturbedContents(DataDirContents):
    _reads_all_lists = True

    def __init__(
        self,
        run: Run,
        directory: DataDir,
        settings: ExtractionSettings,
        access: TableAccess,
        *,
        fixing: bool,
    ) -> None:
        super().__init__(run, directory, settings, access, fixing=fixing)
        self._variants = Variants(settings.inputs)

    def kept(self, records: Sequence[PartRecord]) -> JoinedRecords:
        """From here on, the `speakers` are those of the copies."""
        parsed = {key: self._variants.parse(key) for record in records for key in record.keys}
        made = {line for line, _ in parsed.values()} if self._fixing else ()
        lines = {x.key: x for x in self._complete(made)}
        self._copies = {key: (lines[x], how) for key, (x, how) in parsed.items() if x in lines}
        self._seconds = {name: x for record in records for name, x in record.recordings.items()}
        self._originals = self.speakers
        self.speakers = {
            key: how.renamed(self._originals[x.key]) for key, (x, how) in self._copies.items()
        }
        return JoinedRecords(records, sorted(self._copies, key=to_bytes))

    def mend(self, kept: list[str]) -> dict[str, list[bytes]]:
        self._speakers_in_order(kept)
        lists, first_list_lacking = defaultdict[str, dict[str, str]](dict), set()
        for key in kept:
            for name, own, value in self._entries(key, *self._copies[key]):
                if value is None:
                    first_list_lacking.add(name)
                else:
                    lists[name][own] = f"{own} {value}".rstrip(" ")
        self.to_fix = tuple(sorted(first_list_lacking))
        return {"spk2utt": spk2utt_lines(self.speakers, kept)} | {
            name: [to_bytes(lines[key]) for key in sorted(lines, key=to_bytes)]
            for name, lines in lists.items()
        }

    def _entries(
        self, key: str, line: Utterance[AudioSource], how: Variant
    ) -> Iterator[tuple[str, str, str | None]]:
        """A list, a key in it, and its value unless the original lacks that."""
        recording, seconds = how.renamed(line.recording), self._seconds[line.recording] / how.speed
        yield "utt2spk", key, self.speakers[key]
        yield "utt2uniq", key, self._value("utt2uniq", line.key) or line.key
        yield "wav.scp", recording, _through_sox(line.source, how.speed)
        yield "reco2dur", recording, f"{seconds:.7g}"
        if line.segment:
            cut, (_, *times) = (
                how.moved(line.segment),
                str(self._value("segments", line.key)).split(),
            )
            if how.speed != 1:
                times[:2] = f"{cut.start:.2f}", "-1" if cut.end == TO_THE_END else f"{cut.end:.2f}"
            yield "segments", key, " ".join([recording, *times])
        owners = {"utterance": line.key, "speaker": self._originals[line.key]}
        for name in filter(self._lists.lines.__contains__, _COPIED):
            owner = owners.get(LIST_KEY_KINDS[name], line.recording)
            yield name, how.renamed(owner), self._value(name, owner)

    def _value(self, name: str, key: str) -> str | None:
        line = self._lists.lines.get(name, {}).get(key)
        return line and from_bytes(line.partition(b" ")[2])  # type: ignore[return-value]


def _through_sox(source: AudioSource, speed: float) -> str:
    """For other programs to read, in the words of Kaldi's script."""
    if speed == 1:
        return source.name
    path = shlex.quote(f"./{source.name}" if source.name.startswith("-") else source.name)
    extension = os.path.splitext(source.name)[1].lower()
    if source.kind == "command":
        start = f"{source.name[:-1].rstrip()} | sox -t wav -"
    elif source.kind == "entry":
        start = f"wav-copy {path} - | sox -t wav -"
    elif extension in _OF_EVERY_SOX:
        start = f"sox -t {extension[1:]} {path}"
    else:
        start = f"ffmpeg -nostdin -v error -i {path} -f wav - | sox -t wav -"
    return f"{start} -t wav - speed {format_option_value(speed)} |"
