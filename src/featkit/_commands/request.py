"""What every extraction is asked for, and what it answers."""

import logging
import os
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from featkit._commands.ledger import Ledger, Progress
from featkit._commands.settings import Settings, resolve
from featkit._streams.inputs import Inputs
from featkit._streams.names import Name

_log = logging.getLogger(__name__)


class Request:
    """The keywords of the public functions. None is checked here, since no output is open yet."""

    def __init__(
        self,
        kind: str,
        /,
        *,
        preset: str | None = None,
        config: Name | Sequence[Name] | None = None,
        jobs: int | None = None,
        device: str = "auto",
        backend: str = "auto",
        skip_bad: int | str | None = None,
        rejects: Name | None = None,
        allow_commands: bool = False,
        command_timeout: float | None = None,
        progress: Progress | None = None,
        **options: Any,
    ) -> None:
        self.started = time.perf_counter()
        self._kind, self._preset, self._options = kind, preset, options
        self.configs = [config] if isinstance(config, str | os.PathLike) else config or ()
        self.jobs, self.device, self.backend = jobs, device, backend
        self.skip_bad, self.rejects = skip_bad, rejects
        self.allow_commands, self.command_timeout = allow_commands, command_timeout
        self.progress: Progress = progress or (lambda done, total: None)

    def settings(self, inputs: Inputs) -> Settings:
        return resolve(
            self._preset,
            [os.fspath(config) for config in self.configs],
            self._options,
            inputs,
            allow_commands=self.allow_commands,
            kind=self._kind,
        )


@dataclass(frozen=True, kw_only=True)
class Summary:
    utterances: int
    frames: int
    audio_seconds: float
    skipped: int
    filtered: int
    elapsed_seconds: float
    device: str
    backend: str
    jobs: int
    preset: str


class Tally:
    """What has been written."""

    def __init__(self) -> None:
        self.utterances, self.frames, self.seconds = 0, 0, 0.0
        self.rates: Counter[int] = Counter()

    def add(self, frames: Sequence[int], seconds: Iterable[float], rates: Iterable[int]) -> None:
        self.utterances += len(frames)
        self.frames += sum(frames)
        self.seconds += sum(seconds)
        self.rates.update(rates)

    def warn_of_mixed_rates(self, settings: Settings) -> None:
        if len(self.rates) > 1 and settings.features.sample_frequency is None:
            _log.warning(
                "mixed sample rates, so a column does not mean one frequency: %s. "
                "To resample, give --sample-frequency with --allow-downsample or --allow-upsample.",
                ", ".join(f"{count} at {rate} Hz" for rate, count in self.rates.most_common()),
            )

    def fields(self, request: Request, ledger: Ledger, settings: Settings) -> dict[str, Any]:
        """Those of a Summary that do not depend on where the work was done."""
        return {
            "utterances": self.utterances,
            "frames": self.frames,
            "audio_seconds": self.seconds,
            "skipped": ledger.skipped,
            "filtered": ledger.filtered,
            "elapsed_seconds": time.perf_counter() - request.started,
            "preset": settings.base,
        }
