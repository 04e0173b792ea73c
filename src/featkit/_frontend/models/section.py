"""A part of a model's config, of which every setting is either understood or refused."""

import math
import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from featkit._errors import DataError
from featkit._frontend.presets import OptionValues

_REFERENCE = re.compile(r"\$\{(\.*)([\w.]+)\}")  # OmegaConf's, from the top or relative
USE_FLAGS_HINT = "If featkit's options can say it, give a --preset and flags in place of --model."


class ModelFrontEnd(NamedTuple):
    values: OptionValues
    kind: str = "fbank"
    cmvn_file: str = ""  # a file of global CMVN, if that is the front end's to apply


class ConfigSection:
    def __init__(self, where: str, settings: object, outer: Sequence[object] = ()) -> None:
        if not isinstance(settings := {} if settings is None else settings, Mapping):
            raise DataError(f"{where} should hold settings by name, not {_shown(settings)}")
        self.where, self._left = where, dict(settings)
        self._levels = *outer, settings

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def peek(self, name: str) -> Any:
        return self._left.get(name)

    def take(self, name: str, default: Any = None) -> Any:
        value = self._left.pop(name, default)
        for _ in range(8):  # References may lead in a circle.
            if not (match := isinstance(value, str) and _REFERENCE.fullmatch(value)):
                break
            value = self._levels[-min(len(match[1]), len(self._levels))]
            for part in match[2].split("."):
                if not (isinstance(value, Mapping) and part in value):
                    raise self.refusal(name, match[0], "that is not in this file")
                value = value[part]
        return value

    def inner(self, name: str) -> "ConfigSection":
        return ConfigSection(f"{self.where}: {name}", self.take(name), self._levels)

    def number(self, name: str, default: float, if_null: float | None = None) -> float:
        if (value := self.take(name, default)) is None and if_null is not None:
            return if_null
        try:  # YAML reads 1e-5 as text.
            if math.isfinite(number := float(value)) and not isinstance(value, bool):
                return number
        except (TypeError, ValueError, OverflowError):
            pass
        raise self.refusal(name, value, "it should be a number")

    def text(self, name: str) -> str:
        """Empty if it is left out or null."""
        if not isinstance(value := self.take(name) or "", str) or "\0" in value:
            raise self.refusal(name, value, "it should be text")
        return value

    def choice(self, name: str, default: Any, meanings: Mapping[Any, Any]) -> Any:
        value = self.take(name, default)
        for known, meaning in meanings.items():
            if value == known or str(known).lower() == (isinstance(value, str) and value.lower()):
                return meaning
        raise self.refusal(name, value, f"featkit knows only {', '.join(map(str, meanings))}")

    def switch(self, name: str, default: bool) -> bool:
        return bool(self.choice(name, default, {True: True, False: False}))

    def only(self, **usual: object) -> None:
        for name, value in usual.items():
            self.choice(name, value, {value: None})

    def finish(self, *harmless: str) -> None:
        """The `harmless` settings change no value of one utterance at inference."""
        if unknown := [str(name) for name in self._left if name not in harmless]:
            cause = f"featkit does not know the setting {', '.join(unknown):.200}"
            raise DataError(f"{self.where}: {cause}", USE_FLAGS_HINT)

    def refusal(self, name: str, value: object, why: str) -> DataError:
        return DataError(f"{self.where}: {name} is {_shown(value)}, but {why}", USE_FLAGS_HINT)


def _shown(value: object) -> str:
    return f"{value if isinstance(value, str) else reprlib.repr(value):.200}"
