"""Reading a model's config so that every setting is either understood or refused.

A setting that featkit ignored could change the features without anyone noticing. So a reader takes
each setting that it knows out of a `ConfigSection`, and `finish` then refuses what is left.
"""

import math
import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from featkit._errors import DataError
from featkit._frontend.presets import OptionValues

T = TypeVar("T")

USE_FLAGS_HINT = "If featkit's options can say it, give a --preset and flags in place of --model."

# OmegaConf's reference to another setting. `${a.b}` starts from the top of the file, `${.b}` from
# the same section, and `${..b}` from the section around that.
_REFERENCE = re.compile(r"\$\{(\.*)([\w.]+)\}")
_MOST_REFERENCES = 8  # in a row, since they may lead in a circle


class ModelFrontEnd(NamedTuple):
    """What a model's config says of its input."""

    values: OptionValues  # They take the place of a preset.
    kind: str = "fbank"
    cmvn_file: str = ""  # global statistics, if they are for the front end and not for the model


class ConfigSection:
    """One mapping of a JSON or YAML config. Reading a setting removes it.

    `where` names the section in messages. `outer` are the mappings around it, outermost first.
    """

    def __init__(self, where: str, settings: object, outer: Sequence[object] = ()) -> None:
        if settings is None:
            settings = {}
        if not isinstance(settings, Mapping):
            raise DataError(f"{where} should hold settings by name, not {_shortened(settings)}")
        self.where = where
        self._unread = dict(settings)
        self._levels = (*outer, settings)

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def peek(self, name: str) -> Any:
        """Look at a setting, and leave it unread. It is None if it is missing."""
        return self._unread.get(name)

    def take(self, name: str, default: Any = None) -> Any:
        """Read a setting of any type, and follow any references."""
        value = self._unread.pop(name, default)
        for _ in range(_MOST_REFERENCES):
            reference = isinstance(value, str) and _REFERENCE.fullmatch(value)
            if not reference:
                break
            dots, path = reference.groups()
            value = self._levels[-min(len(dots), len(self._levels))] if dots else self._levels[0]
            for part in path.split("."):
                if not (isinstance(value, Mapping) and part in value):
                    raise self.setting_error(name, reference[0], "that is not in this file")
                value = value[part]
        return value

    def subsection(self, name: str) -> "ConfigSection":
        """Read a setting that holds others. A missing one is empty."""
        return ConfigSection(f"{self.where}: {name}", self.take(name), self._levels)

    def number(self, name: str, default: float, if_null: float | None = None) -> float:
        """Read a finite number. A null is refused, unless `if_null` says what it means."""
        value = self.take(name, default)
        if value is None and if_null is not None:
            return if_null
        try:
            number = float(value)  # This takes text too, since YAML reads 1e-5 as text.
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if isinstance(value, bool) or not math.isfinite(number):
            raise self.setting_error(name, value, "it should be a number")
        return number

    def text(self, name: str) -> str:
        """Read text, which is empty if the setting is missing or null."""
        value = self.take(name) or ""
        if not isinstance(value, str) or "\0" in value:
            raise self.setting_error(name, value, "it should be text")
        return value

    def choice(self, name: str, default: object, meanings: Mapping[Any, T]) -> T:
        """Read a setting that must be a key of `meanings`, in any case, and return its meaning."""
        value = self.take(name, default)
        for known, meaning in meanings.items():
            if value == known or (isinstance(value, str) and value.lower() == str(known).lower()):
                return meaning
        raise self.setting_error(name, value, f"featkit knows only {', '.join(map(str, meanings))}")

    def boolean(self, name: str, default: bool) -> bool:
        return self.choice(name, default, {True: True, False: False})

    def require(self, **supported: object) -> None:
        """Read settings that must be missing, or have the one value that featkit supports."""
        for name, value in supported.items():
            self.choice(name, value, {value: None})

    def finish(self, *harmless: str) -> None:
        """Refuse any unread setting but the `harmless`, which change no feature at inference."""
        if unknown := [str(name) for name in self._unread if name not in harmless]:
            cause = f"featkit does not know the setting {', '.join(unknown):.200}"
            raise DataError(f"{self.where}: {cause}", USE_FLAGS_HINT)

    def setting_error(self, name: str, value: object, why: str) -> DataError:
        return DataError(f"{self.where}: {name} is {_shortened(value)}, but {why}", USE_FLAGS_HINT)


def _shortened(value: object) -> str:
    return f"{value if isinstance(value, str) else reprlib.repr(value):.200}"
