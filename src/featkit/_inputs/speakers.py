"""utt2spk."""

from featkit._errors import DataError
from featkit._streams.inputs import Inputs
from featkit._streams.lines import KeyedList, Problems, split_fields


class Speakers:
    def __init__(self, name: str, inputs: Inputs, problems: Problems) -> None:
        file = KeyedList(name, "KEY SPEAKER", inputs, problems)
        self._name = file.name
        self.by_utterance: dict[str, str] = {}
        for lines, keys, speakers in file.blocks():
            self.by_utterance.update(zip(keys, speakers, strict=True))
            if len(split_fields("".join(speakers), 1)) > 1:
                for line, key, speaker in zip(lines, keys, speakers, strict=True):
                    if len(split_fields(speaker)) > 1:
                        hint = "Is this spk2utt, not utt2spk?"
                        file.refuse(line, f"{key} has several speakers", hint, key)

    def all(self) -> set[str]:
        return set(self.by_utterance.values())

    def of(self, key: str) -> str:
        if key not in self.by_utterance:
            raise DataError(f"{key}: it has no speaker in {self._name}")
        return self.by_utterance[key]
