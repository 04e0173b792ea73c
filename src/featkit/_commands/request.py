"""What every extraction is asked for, and what it answers."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from featkit._options.declare import take
from featkit._run.settings import RunFlags, Settings, resolve
from featkit._streams.inputs import Inputs
from featkit._streams.names import Name

if TYPE_CHECKING:
    from featkit._run.run import Run


class Request:
    """The keywords of an extraction. None is checked here, since no output is open yet."""

    def __init__(
        self,
        kind: str,
        /,
        *,
        preset: str | None = None,
        config: Name | Sequence[Name] | None = None,
        device: str = "auto",
        backend: str = "auto",
        parts: int | None = None,
        part: int | None = None,
        scheduler: str | None = None,
        **options: Any,
    ) -> None:
        self.flags = RunFlags(**take(options, RunFlags))
        self._kind, self._preset, self._options = kind, preset, options
        configs = [config] if isinstance(config, str | os.PathLike) else config or ()
        self.configs, self.device, self.backend = [os.fspath(x) for x in configs], device, backend
        self.parts, self.part, self.scheduler = parts, part, scheduler

    def settings(self, inputs: Inputs) -> Settings:
        given = self._preset, self.configs, self._options
        return resolve(*given, inputs, allow_commands=self.flags.allow_commands, kind=self._kind)


def summary_fields(run: "Run", settings: Settings) -> dict[str, Any]:
    """Those of a Summary that do not depend on where the work was done."""
    more = {"audio_seconds": run.seconds, "jobs": run.pool.threads, "preset": settings.base}
    return run.counts() | more


def warn_of_mixed_rates(run: "Run", settings: Settings) -> None:
    if len(run.rates) > 1 and settings.features.sample_frequency is None:
        counts = ", ".join(f"{count} at {rate} Hz" for rate, count in run.rates.most_common())
        run.warnings.once(
            "rates",
            f"mixed sample rates, so a column does not mean one frequency: {counts}. "
            "To resample, give --sample-frequency with --allow-downsample or --allow-upsample.",
        )
