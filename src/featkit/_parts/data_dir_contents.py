"""The utterances of a Kaldi data directory, and the lists that must agree with their features.

Kaldi wants every list of a directory to be sorted, and to have exactly the keys of feats.scp. With
--fix-data-dir, featkit does what fix_data_dir.sh would: it *trims* each utterance that some list
lacks, and rewrites the lists. Without it, the user's lists are only read, and those that are out
of step are named in the summary.

With --speed, the lists are those of a new directory, as perturb_data_dir_speed_3way.sh would make.
"""

import itertools
import os
import shlex
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence

from featkit._audio.segments import TO_THE_END, Segment
from featkit._audio.sources import AudioSource
from featkit._corpus.corpus import preflight
from featkit._corpus.data_dir import LIST_KEY_KINDS, DataDir, DataDirLists, spk2utt_lines
from featkit._corpus.lists import UNLISTED_RECORDING, AnnotationRequest, CorpusLists
from featkit._corpus.utterances import Utterance, in_chunks
from featkit._corpus.variants import Variant, Variants
from featkit._errors import DataError, Filtered
from featkit._frontend.settings import ExtractionSettings
from featkit._io.specifiers import ReadSpecifier, from_bytes, to_bytes
from featkit._job.job import Job
from featkit._job.ledger import Failures
from featkit._options.declare import format_option_value
from featkit._options.job import InputOptions
from featkit._parts.driver import PartsDriver
from featkit._parts.plan import Timeline
from featkit._parts.records import PartRecord
from featkit._tables.access import TableAccess
from featkit._tables.lists import SpeakerMap

ListLines = dict[str, list[bytes]]  # the lines of each list by its name, without line breaks

_FIX_HINT = "To trim the lists until they agree, give --fix-data-dir."


class DataDirContents:
    """Follows a directory's utterances through a job. Call its three methods in their order."""

    _copies_lists = False  # If so, all lists are parsed even without --fix-data-dir.
    _lists: DataDirLists  # after `locate`, in a run that joins

    def __init__(
        self,
        job: Job,
        directory: DataDir,
        settings: ExtractionSettings,
        access: TableAccess,
        *,
        fixing: bool,
    ) -> None:
        self._job = job
        self._directory = directory
        self._settings = settings
        self._fixing = fixing
        self._speakers = SpeakerMap(
            directory.table("utt2spk"), job.inputs, job.problems
        ).by_utterance
        audio = ReadSpecifier("scp", directory.file("wav.scp"))
        segments = directory.table("segments") if directory.has("segments") else None
        warps = _warp_lists(directory, settings.inputs)
        self._corpus_lists = CorpusLists(audio, segments, access, settings.manifests, warps)
        self._corpus_lists.is_for_parts = True
        self._listed = list(self._corpus_lists)  # after `locate`, only those that can be made
        self._sorted: list[Utterance] = []  # the same, by key

        self.locator = self._corpus_lists.locator
        self.timeline = Timeline(self._listed, sort_by_name=True)
        self.trimmed = 0  # utterances
        self.output_speakers: Mapping[str, str] = self._speakers  # for each key of feats.scp
        self.lists_to_fix: tuple[str, ...] = ()  # those that stay out of step with the features

    def locate(self, driver: PartsDriver) -> list[Utterance]:
        """The utterances for the driver's parts, sorted, and with their files found.

        Those that the lists disagree about are trimmed, or without --fix-data-dir count as bad.
        """
        job = self._job
        agreed, disagreements = self._compare_lists(driver)
        bad: Failures = []
        if self._fixing:
            self._trim(disagreements)
        else:
            bad = [(key, DataError(reason, _FIX_HINT)) for key, reason in disagreements]
        located = preflight(job, self._corpus_lists, in_chunks(agreed), bad)
        self._listed = list(itertools.chain.from_iterable(located))
        if driver.joins:
            strictly = self._fixing or self._copies_lists
            self._lists = DataDirLists(
                self._directory, job.inputs, strictly=strictly, fixing=self._fixing
            )
        self._sorted = sorted(self._listed, key=lambda utterance: to_bytes(utterance.key))
        return self._sorted

    def keys_to_index(self, records: Sequence[PartRecord]) -> list[str]:
        """The sorted keys that feats.scp is to have, as far as the parts hold them."""
        made = {key for record in records for key in record.keys} if self._fixing else set()
        return [utterance.key for utterance in self._trim_incomplete(made)]

    def lists_to_write(self, keys: list[str]) -> ListLines:
        """The lists to replace, now that feats.scp is known to have these keys."""
        speakers = self._sorted_speakers(keys)
        recordings = self._sorted_recordings(keys)
        spk2utt = spk2utt_lines(self._speakers, keys)
        keys_by_kind = {"utterance": keys, "speaker": speakers, "recording": recordings}
        mended = self._lists.mended(spk2utt, **keys_by_kind)
        if self._fixing:
            for name, gaps in self._lists.gaps(**keys_by_kind).items():
                self._job.warnings.once(
                    name,
                    f"{self._directory.file(name)} lacks {len(gaps)} of its lines, such as that of "
                    f"{gaps[0]}. For Kaldi's validate_data_dir.sh, complete it or remove it.",
                )
            return mended
        if self._directory.has("spk2utt"):
            self.lists_to_fix = tuple(sorted(mended))
            return {}
        # A missing spk2utt is supplied. It must follow utt2spk, which stays as it is.
        self.lists_to_fix = tuple(sorted(mended.keys() - {"spk2utt"}))
        if len(keys) < len(self._speakers):
            spk2utt = spk2utt_lines(self._speakers, sorted(self._speakers, key=to_bytes))
        return {"spk2utt": spk2utt}

    def _compare_lists(self, driver: PartsDriver) -> tuple[list[Utterance], list[tuple[str, str]]]:
        """The utterances that have both audio and a speaker, and for each other key the reason."""
        job, listed = self._job, self._listed
        utt2spk = self._directory.file("utt2spk")
        audio_list = self.locator.segments or self.locator.audio
        without_audio = self._speakers.keys() - [utterance.key for utterance in listed]
        job.ledger.total = len(listed) + len(without_audio)
        # A key may seem to be missing only because its line is malformed, which is reported anyway.
        are_lists_valid = not job.problems.count

        agreed = []
        disagreements = []
        if not driver.joins:
            listed = [utterance for utterance in listed if driver.wants(utterance.recording)]
        elif are_lists_valid:
            for key in sorted(without_audio):
                disagreements.append((key, f"{key} is in {utt2spk}, but not in {audio_list}"))
        for utterance in listed:
            key = utterance.key
            if are_lists_valid and key not in self._speakers:
                disagreements.append((key, f"{utt2spk} has no speaker for {key}"))
            elif utterance.source == UNLISTED_RECORDING:
                disagreements.append((key, self.locator.unknown_recording(utterance).message))
            else:
                agreed.append(utterance)
        return agreed, disagreements

    def _trim(self, reasons: Sequence[tuple[str, str]]) -> None:
        self.trimmed += len(reasons)
        self._job.leave_out([(key, Filtered(reason)) for key, reason in reasons])

    def _trim_incomplete(self, made: Container[str]) -> list[Utterance]:
        """Trim those of the utterances `made` that some list lacks, and give the others, sorted.

        This comes after the work, so that an edit of a list such as `text` makes no part stale.
        """
        reasons = {}
        for utterance in self._listed:
            key = utterance.key
            if key not in made:
                continue
            name = self._lists.first_list_lacking(
                utterance=key, speaker=self._speakers[key], recording=utterance.recording
            )
            if name:
                reasons[key] = f"{self._directory.file(name)} has no line for {key}"
        self._trim(list(reasons.items()))
        return [utterance for utterance in self._sorted if utterance.key not in reasons]

    def _sorted_speakers(self, keys: list[str]) -> list[str]:
        """The speakers of these sorted keys. Warns if Kaldi would refuse the order of the two."""
        speakers = [self.output_speakers[key] for key in keys]
        in_order = sorted(set(speakers), key=to_bytes)
        if [speaker for speaker, _ in itertools.groupby(speakers)] != in_order:
            self._job.warnings.once(
                "speakers",
                "Kaldi wants each speaker's utterances to sort together, and in the speakers' "
                f"order. To get that, start each key in {self._directory.path} with its speaker.",
            )
        return in_order

    def _sorted_recordings(self, keys: list[str]) -> list[str]:
        """The recordings of these sorted keys. Warns if Kaldi would refuse the segments."""
        segments = {line.key: line.segment for line in self._listed if line.segment}
        if not segments:
            return keys
        if any(x.end == TO_THE_END or x.channel is not None for x in segments.values()):
            self._job.warnings.once(
                "segments",
                f"{self.locator.segments} has a fifth column or an end of -1, which Kaldi's "
                "programs take, but not its validate_data_dir.sh",
            )
        return sorted({segments[key].recording for key in keys}, key=to_bytes)


def _warp_lists(directory: DataDir, options: InputOptions) -> AnnotationRequest:
    """The lists with VTLN's warp factors. Those of --vtln-map beat the directory's own."""
    if not options.vtln_map:
        if directory.has("spk2warp"):
            return AnnotationRequest(directory.table("spk2warp"), directory.table("utt2spk"))
        if directory.has("utt2warp"):
            return AnnotationRequest(directory.table("utt2warp"), "")
    return AnnotationRequest(options.vtln_map, options.utt2spk)


# These lists' values hold at any speed. vad.scp has a value for each frame, and so is not copied.
_COPIED_LISTS = ("text", "utt2lang", "utt2warp", "spk2gender", "spk2warp", "reco2file_and_channel")
_READ_BY_EVERY_SOX = (".wav", ".flac", ".sph", ".aiff", ".au")


class SpeedPerturbedContents(DataDirContents):
    """The contents of the new directory that --speed makes: a copy of everything at each speed."""

    _copies_lists = True
    # After `keys_to_index`:
    _originals: dict[str, tuple[Utterance, Variant]]  # by the key of each copy
    _recording_seconds: dict[str, float]  # at the usual speed

    def keys_to_index(self, records: Sequence[PartRecord]) -> list[str]:
        variants = Variants(self._settings.inputs)
        parsed = {key: variants.parse(key) for record in records for key in record.keys}
        made = {line_key for line_key, _ in parsed.values()} if self._fixing else set()
        lines = {line.key: line for line in self._trim_incomplete(made)}
        self._originals = {
            key: (lines[line_key], variant)
            for key, (line_key, variant) in parsed.items()
            if line_key in lines
        }
        self.output_speakers = {
            key: variant.renamed(self._speakers[line.key])
            for key, (line, variant) in self._originals.items()
        }
        self._recording_seconds = {}
        for record in records:
            self._recording_seconds |= record.recordings
        return sorted(self._originals, key=to_bytes)

    def lists_to_write(self, keys: list[str]) -> ListLines:
        self._sorted_speakers(keys)  # for its warning
        lines_by_list: dict[str, dict[str, str]] = defaultdict(dict)
        incomplete = set()
        for key in keys:
            for name, key_in_list, value in self._list_entries(key):
                if value is None:
                    incomplete.add(name)
                else:
                    lines_by_list[name][key_in_list] = f"{key_in_list} {value}".rstrip(" ")
        self.lists_to_fix = tuple(sorted(incomplete))
        lists = {"spk2utt": spk2utt_lines(self.output_speakers, keys)}
        for name, lines in lines_by_list.items():
            lists[name] = [to_bytes(lines[key]) for key in sorted(lines, key=to_bytes)]
        return lists

    def _list_entries(self, key: str) -> Iterator[tuple[str, str, str | None]]:
        """What one copy adds to each list: the list's name, a key, and that key's value.

        The value is None if the original directory lacks the line.
        """
        line, variant = self._originals[key]
        recording = variant.renamed(line.recording)
        seconds = self._recording_seconds[line.recording] / variant.speed
        yield "utt2spk", key, self.output_speakers[key]
        yield "utt2uniq", key, self._original_value("utt2uniq", line.key) or line.key
        yield "wav.scp", recording, _source_at_speed(line.source, variant.speed)
        yield "reco2dur", recording, f"{seconds:.7g}"
        if line.segment:
            yield "segments", key, f"{recording} {self._segment_times(line.segment, variant)}"
        original_keys = {
            "utterance": line.key,
            "speaker": self._speakers[line.key],
            "recording": line.recording,
        }
        for name in _COPIED_LISTS:
            if name in self._lists.lines:
                original_key = original_keys[LIST_KEY_KINDS[name]]
                yield name, variant.renamed(original_key), self._original_value(name, original_key)

    def _segment_times(self, segment: Segment, variant: Variant) -> str:
        """The start, the end and any channel. At the usual speed they keep their spelling."""
        _, start, end, *channel = str(self._original_value("segments", segment.key)).split()
        if variant.speed != 1:
            moved = variant.moved(segment)
            start = f"{moved.start:.2f}"
            end = "-1" if moved.end == TO_THE_END else f"{moved.end:.2f}"
        return " ".join([start, end, *channel])

    def _original_value(self, name: str, key: str) -> str | None:
        line = self._lists.lines.get(name, {}).get(key)
        return None if line is None else from_bytes(line.partition(b" ")[2])


def _source_at_speed(source: AudioSource, speed: float) -> str:
    """The new wav.scp's command, in the words of Kaldi's script. It is for other programs."""
    if speed == 1:
        return source.name
    path = shlex.quote(f"./{source.name}" if source.name.startswith("-") else source.name)
    extension = os.path.splitext(source.name)[1].lower()
    if source.kind == "command":
        into_sox = f"{source.name[:-1].rstrip()} | sox -t wav -"
    elif source.kind == "entry":
        into_sox = f"wav-copy {path} - | sox -t wav -"
    elif extension in _READ_BY_EVERY_SOX:
        into_sox = f"sox -t {extension[1:]} {path}"
    else:
        into_sox = f"ffmpeg -nostdin -v error -i {path} -f wav - | sox -t wav -"
    return f"{into_sox} -t wav - speed {format_option_value(speed)} |"
