"""The survey of audio before extraction. It reads every sample, as the extraction would."""

import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from featkit._audio.base import Audio
from featkit._audio.library import Library
from featkit._audio.opening import STREAM_MAGIC
from featkit._commands.clips import Cutter, Filtered, Outcome
from featkit._commands.cores import checked_jobs
from featkit._commands.inspection.features import no_such_key
from featkit._commands.inspection.findings import Findings, Values, by_frequency
from featkit._commands.ledger import Ledger, Warnings
from featkit._commands.pool import batched, in_order
from featkit._commands.settings import Settings, resolve
from featkit._commands.utterances import Corpus, Utterance, shared_sources
from featkit._commands.weights import weigh
from featkit._errors import DataError, EntryError
from featkit._features.cpu.backend import CpuBackend
from featkit._features.options import INT16_SCALE
from featkit._features.plan import Clip
from featkit._inputs.folders import find_audio
from featkit._native.arena import Arena
from featkit._streams import espnet
from featkit._streams.extensions import AUDIO_EXTENSIONS
from featkit._streams.names import parse_read, split_offset
from featkit._streams.spool import Spool
from featkit._tables.access import Access
from featkit._tables.catalogs.files import FILE_EXTENSIONS

_BATCH_BYTES = 2**21
_AUDIO_WORDS = (b"sox", b"sph2pipe", b"ffmpeg", b"flac", b"wav")


def is_audio(source: str) -> bool:
    """By the name, or by the first entry. A stream is taken for features."""
    name = parse_read(source).name
    if os.path.isdir(name):
        has_features = any(file.lower().endswith(FILE_EXTENSIONS) for file in os.listdir(name))
        return not has_features and next(find_audio(name), None) is not None
    if os.path.basename(name) == "wav.scp" or _has_audio_name(name):
        return True
    head = _head(name, 0, 8192)
    rest = b"".join(head.lstrip(b"\xef\xbb\xbf \r\n").split(None, 1)[1:])
    if rest.startswith((b"RIFF", espnet.AUDIO)):
        return True
    place = rest.partition(b"\n")[0].strip()
    if b"\0" in head or not place:
        return False
    if place.endswith(b"|"):
        return any(word in place for word in _AUDIO_WORDS) and b"feats" not in place
    path, offset = split_offset(os.fsdecode(place))
    return _has_audio_name(path) or _head(path, offset or 0, 8).startswith(
        (*STREAM_MAGIC, espnet.AUDIO)
    )


def _has_audio_name(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in AUDIO_EXTENSIONS


def _head(path: str, offset: int, count: int) -> bytes:
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            file.seek(offset)
            return file.read(count)
    return b""


class _Record(Ledger):
    """Lets everything pass, into the findings."""

    def __init__(self, findings: Findings) -> None:
        super().__init__("all", None, verbose=False)
        self._findings = findings

    def bad(self, failures: Sequence[tuple[str, DataError]]) -> None:
        for key, error in failures:
            self._findings.note(key, error)


class _Surveyor(Cutter):
    def __init__(self, corpus: Corpus, library: Library, settings: Settings) -> None:
        super().__init__(corpus.places, library, settings, Warnings())
        self.forms: dict[str, tuple[int, str]] = {}

    def _cut(self, utterance: Utterance, audio: Audio, arena: Arena) -> Clip | Filtered:
        self.forms[utterance.key] = audio.channels, audio.encoding
        return super()._cut(utterance, audio, arena)


def survey_audio(
    name: str,
    segments: str | None,
    key: str | None,
    jobs: int | None,
    access: Access,
    findings: Findings,
) -> dict[str, Any]:
    inputs, allowed, jobs = access.inputs, access.policy.allow_commands, checked_jobs(jobs)
    settings = resolve(None, (), {"channel": 0}, inputs, allow_commands=allowed)
    ledger, values = _Record(findings), Values()
    report: dict[str, Any] = {}
    counts: dict[str, Counter[Any]] = {
        n: Counter() for n in ("sample_rates", "channels", "encodings")
    }
    with Spool() as spool:
        corpus = Corpus(
            parse_read(name), segments, settings.inputs, inputs, spool, ledger, allowed, findings
        )
        corpus.screen()
        shared = shared_sources(corpus.listed) if key is None else {}
        with Library(inputs.commands, spool, shared, jobs) as library:
            surveyor = _Surveyor(corpus, library, settings)

            def work(batch: list[Utterance]) -> list[tuple[Utterance, Outcome]]:
                return list(zip(batch, surveyor.clips(batch, Arena()), strict=True))

            chosen = (item for item in _until_damage(corpus, findings) if key in (None, item.key))
            batches = batched(chosen, lambda item: weigh(item, _BATCH_BYTES), _BATCH_BYTES)
            done = in_order(
                work, batches, jobs, _BATCH_BYTES, lambda: inputs.commands.stop(kill=True)
            )
            with contextlib.closing(done):
                for utterance, outcome in itertools.chain.from_iterable(done):
                    findings.step(ledger.total)
                    form = surveyor.forms.pop(utterance.key, ())
                    if isinstance(outcome, DataError):
                        findings.note(utterance.key, outcome)
                    elif isinstance(outcome, Clip):
                        rate, samples = outcome.plan.input_rate, outcome.samples
                        findings.measure(len(samples) / rate)
                        for counter, fact in zip(counts.values(), (rate, *form), strict=True):
                            counter[fact] += 1
                        values.add(samples if samples.itemsize == 2 else samples * INT16_SCALE)
                        if key is not None:
                            matrix = CpuBackend().compute([outcome], Arena())[0]
                            report = {"key": key, "shape": list(matrix.shape), "matrix": matrix}
    if key is not None:
        findings.problems = [problem for problem in findings.problems if problem["key"] == key]
        if not report and not findings.problems:
            raise no_such_key(name, key, (utterance.key for utterance in corpus.listed))
    tallies = {title: by_frequency(counter) for title, counter in counts.items()}
    return {"kind": "audio", **findings.lengths(), **tallies, "values": values.report(), **report}


def _until_damage(corpus: Corpus, findings: Findings) -> Iterator[Utterance]:
    try:
        yield from corpus
    except EntryError as error:
        findings.note(error.key, error)
