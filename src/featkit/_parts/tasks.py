"""What the parts of a job are made of. It is sent to the workers."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from featkit._audio.recordings import RecordingUses
from featkit._corpus.lists import ErrorLocator
from featkit._corpus.utterances import UtteranceList
from featkit._corpus.variants import Variants
from featkit._engines.plan import Backend
from featkit._extraction.provenance import FromAudio, chosen_options
from featkit._frontend.backends import choose_backend, count_usable_gpus
from featkit._frontend.kinds import FeatureOptions
from featkit._frontend.settings import ExtractionSettings, OutputOptions, extraction_fields
from featkit._run.pieces import audio_reader
from featkit._run.run import Reader, Run
from featkit._run.screen import guess_seconds


class ListReader(Reader, Protocol):
    def split(self, utterances: Iterable[Any]) -> Iterable[Any]:
        """What the loop is to be fed for these lines of the list."""


class PartTask(Protocol):
    @property
    def output(self) -> OutputOptions: ...

    @property
    def columns(self) -> int: ...

    @property
    def origin(self) -> FromAudio | None:
        """For the record beside each archive, if it gets one."""

    def options(self) -> dict[str, Any]:
        """As a record has them: those that shape an archive, and are not the `defaults`."""

    def defaults(self) -> dict[str, Any]: ...

    def line_of(self, key: str) -> str:
        """The key of the line of the list that an utterance is from."""

    def backend(self, device: str, name: str, due: Sequence[UtteranceList], jobs: int) -> Backend:
        """With nothing `due`, for a worker."""

    def cards(self, device: str, name: str, due: Sequence[UtteranceList], jobs: int) -> int:
        """How many GPUs it may spread over."""

    def reader(
        self, run: Run, groups: Sequence[UtteranceList], backend: Backend | None
    ) -> ListReader:
        """With no back end it only finds out whether they can be read."""


@dataclass(frozen=True)
class ExtractionTask:
    settings: ExtractionSettings
    places: ErrorLocator
    measures: bool = False  # whole recordings, for a data directory's reco2dur

    @property
    def output(self) -> OutputOptions:
        return self.settings.output

    @property
    def columns(self) -> int:
        return self.settings.features.columns

    @property
    def origin(self) -> FromAudio:
        return FromAudio(self.settings)

    def options(self) -> dict[str, Any]:
        return chosen_options(self.settings)

    def defaults(self) -> dict[str, Any]:
        return {
            name: x.default for name, x in extraction_fields(self.settings.features.name).items()
        }

    def line_of(self, key: str) -> str:
        return Variants(self.settings.inputs).line_of(key)

    def backend(self, device: str, name: str, due: Sequence[UtteranceList], jobs: int) -> Backend:
        if not due:
            return _lasting_backend(device, name, self.settings.features)
        return choose_backend(device, name, self.settings.features, lambda: _seconds(due), jobs)

    def cards(self, device: str, name: str, due: Sequence[UtteranceList], jobs: int) -> int:
        return count_usable_gpus(device, name, self.settings.features, lambda: _seconds(due), jobs)

    def reader(
        self, run: Run, groups: Sequence[UtteranceList], backend: Backend | None
    ) -> ListReader:
        uses = RecordingUses()
        for own in (group.uses for group in groups):
            for source, count in own.counts.items():
                uses.add(source, count, own.ends[source])
        reader = audio_reader(run, self.places, uses, self.settings, backend)
        reader.measures = self.measures
        return reader


def _seconds(groups: Sequence[UtteranceList]) -> float:
    return sum(guess_seconds(utterances.chunks()) for utterances in groups)


@functools.lru_cache(maxsize=4)
def _lasting_backend(device: str, backend: str, options: FeatureOptions) -> Backend:
    """A worker lives long enough to repay starting a GPU."""
    return choose_backend(device, backend, options, lambda: math.inf, 1)
