"""What every extraction is asked for, and what it answers."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from featkit._errors import DataError, UsageError
from featkit._features.kinds import KINDS, unknown_kind
from featkit._options.declare import take
from featkit._run.configs import resolve
from featkit._run.settings import RunFlags, Settings
from featkit._streams.inputs import Inputs
from featkit._streams.names import Name, input_command, optional_name
from featkit._streams.permission import AllowCommands

if TYPE_CHECKING:
    from featkit._run.run import Run


def _names(names: Name | Sequence[Name] | None) -> list[str]:
    listed = [names] if isinstance(names, str | os.PathLike) else names or ()
    return [os.fspath(name) for name in listed]


class Choice:
    """The keywords that choose a front end. None is checked here, since no output is open yet.

    With no `kind`, the model or the config tells it.
    """

    applies_statistics = True  # those that a model brings along
    allow_commands: AllowCommands = False

    def __init__(
        self,
        kind: str | None,
        /,
        *,
        preset: str | None = None,
        model: Name | None = None,
        config: Name | Sequence[Name] | None = None,
        global_cmvn: Name | None = None,
        pitch_config: Name | Sequence[Name] | None = None,
        **options: Any,
    ) -> None:
        self._kind, self._preset, self._options = kind, preset, options
        self._model, self._statistics = optional_name(model), optional_name(global_cmvn)
        self.configs = _names(config)
        if configs := [shlex.quote(f"--config={name}") for name in _names(pitch_config) if name]:
            options["pitch_options"] = " ".join([*configs, str(options.get("pitch_options", ""))])
        named: dict[str, object] = {
            "preset": preset,
            "model": model,
            "config": self.configs or None,
        }
        named |= {"global_cmvn": global_cmvn, "features": kind}
        self.given = [name for name, value in named.items() if value is not None] + list(options)

    def add(self, **options: Any) -> None:
        self._options |= options

    def settings(self, inputs: Inputs) -> Settings:
        if "" in (self._model, self._statistics):
            raise UsageError("--model or --global-cmvn is an empty name", "Is a variable not set?")
        kind, statistics, model = self._kind, self._statistics, None
        if self._model:
            from featkit._inputs.models import read_model  # Most runs need none of these.

            if self._preset:
                raise UsageError("--preset and --model both choose the front end", "Give one.")
            wants_statistics = self.applies_statistics and not statistics
            values, own, beside = read_model(self._model, inputs, with_statistics=wants_statistics)
            if (kind := kind or own) != own:
                raise UsageError(f"{self._model} takes {own}, not {kind}", f"Run featkit {own}.")
            if input_command(beside) is not None:  # The toolkit itself would only open a file.
                cause = f"{self._model} names a shell command as its file of CMVN"
                raise DataError(cause, "Give the file with --global-cmvn.")
            model, statistics = (self._model, values), statistics or beside
        if kind is None:
            from featkit._run.front_ends import kind_of

            kind = kind_of(self.configs, inputs)
        if kind not in KINDS:
            raise unknown_kind(kind)
        given = self._preset, self.configs, self._options, inputs
        settings = resolve(*given, allow_commands=self.allow_commands, kind=kind, model=model)
        if not statistics:
            return settings
        from featkit._run.front_ends import with_global_cmvn

        return replace(settings, features=with_global_cmvn(settings.features, statistics, inputs))


def named_front_end(inputs: Inputs, **names: Any) -> Settings | None:
    """For a command on stored features, which may be told what they came from."""
    return choice.settings(inputs) if (choice := Choice(None, **names)).given else None


class Request(Choice):
    """All the keywords of an extraction."""

    def __init__(
        self,
        kind: str | None,
        /,
        *,
        device: str = "auto",
        backend: str = "auto",
        parts: int | None = None,
        part: int | None = None,
        scheduler: str | None = None,
        **options: Any,
    ) -> None:
        self.flags = RunFlags(**take(options, RunFlags))
        super().__init__(kind, **options)
        self.device, self.backend, self.allow_commands = device, backend, self.flags.allow_commands
        self.parts, self.part, self.scheduler = parts, part, scheduler

    @property
    def is_in_parts(self) -> bool:
        return {self.parts, self.part, self.scheduler} != {None}


def summary_fields(run: "Run", settings: Settings) -> dict[str, Any]:
    """Those of a Summary that do not depend on where the work was done."""
    rate = settings.features.sample_frequency
    return run.counts() | {
        "audio_seconds": run.seconds,
        "jobs": run.pool.threads,
        "preset": settings.base,
        "sample_rates": (rate,) if rate else tuple(sorted(run.rates)),
        "resampled": run.utterances - run.rates[rate] if rate else 0,
        "resampler": settings.features.resampler,
        "mixed_down": run.mixed,
        "other_files": tuple(sorted(run.other_files.items(), key=lambda x: (-x[1], x[0]))),
    }


def warn_of_mixed_rates(run: "Run", settings: Settings) -> None:
    if len(run.rates) > 1 and settings.features.sample_frequency is None:
        counts = ", ".join(f"{count} at {rate} Hz" for rate, count in run.rates.most_common())
        run.warnings.once(
            "rates",
            f"mixed sample rates, so a column does not mean one frequency: {counts}. "
            "To resample, give --sample-frequency with --allow-downsample or --allow-upsample.",
        )
