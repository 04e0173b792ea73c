"""`TrainerCollator`: batches with the names, the layout and the labels that transformers expects.

transformers is not imported. Its processors, tokenizers and configs are `Any` here.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from featkit._errors import DataError, FeatkitError, UsageError
from featkit._frontend.front_end import FrontEnd, spec_of
from featkit._frontend.load_audio import load_audio
from featkit._rows import Array
from featkit._tables.vocabulary import SUSPICIOUS_UNKNOWN_SHARE, share_of_unknown
from featkit.training._batches import import_torch, pad

_IGNORED_LABEL = -100  # The losses of torch and transformers pass over this id.
_MOST_SPECIAL_TOKENS = 4  # Whisper's language, task, timestamps and end
_PICKLE_VERSION = 1
_DROPPED_FIELDS_HINT = "Trainer drops fields unless it is given remove_unused_columns=False."
_DATASET_TEXT_HINT = (
    "featkit's datasets call it text, so give any text_column to the dataset, and not to the "
    "collator. They serve it only if every record has one."
)

Item = Mapping[str, Any]


class _ModelFacts(NamedTuple):
    """What the labels depend on. The collator keeps these, so a worker needs no copy of a model."""

    has_decoder: bool  # Otherwise the model is trained by CTC.
    start_id: int | None  # which the model itself puts in front of the labels
    end_id: int | None
    max_labels: int | None

    @staticmethod
    def of(model: Any) -> "_ModelFacts":
        config = getattr(model, "config", model)
        if not hasattr(config, "model_type"):
            cause = f"a {type(model).__name__} is neither a model of transformers nor its config"
            raise UsageError(cause, "Call TrainerCollator(processor, model).")
        if not getattr(config, "is_encoder_decoder", False):
            return _ModelFacts(False, None, None, None)
        if hasattr(config, "blank_token_id"):
            cause = f"{config.model_type} is a transducer, whose labels are padded with its blank"
            raise UsageError(cause, "Collate them with PaddedBatch and a function of your own.")
        max_labels = getattr(config, "max_target_positions", None)
        return _ModelFacts(True, config.decoder_start_token_id, config.eos_token_id, max_labels)


class TrainerCollator:
    """The `data_collator` for transformers' `Trainer`, for Whisper and the CTC models.

    An item may come from an `AudioDataset`, a `FeatureDataset` or a dataset of Hugging Face. It has
    `feats`, or `samples`, or an audio cell in `audio_column`. Its labels are the tokens of its
    `text_column`. A `tokenizer` takes the place of the processor's.

    `front` is the model's front end, or None for a model that takes samples, such as wav2vec2.
    `sample_rate` is the model's rate. docs/frameworks.md has an example.

    >>> import transformers
    >>> from featkit.training import AudioDataset, TrainerCollator
    >>> extractor, config = transformers.WhisperFeatureExtractor(), transformers.WhisperConfig()
    >>> collator = TrainerCollator(extractor, config, tokenizer=transformers.ByT5Tokenizer())
    >>> item = AudioDataset("clips", collator.front)[0]
    >>> batch = collator([item | {"text": "a"}, item | {"text": "abc"}])
    >>> tuple(batch["input_features"].shape), int(batch["labels"][0, -1])
    ((2, 80, 3000), -100)
    """

    def __init__(
        self,
        processor: Any,
        model: Any,
        *,
        tokenizer: Any = None,
        text_column: str = "text",
        audio_column: str = "audio",
    ) -> None:
        facts = _ModelFacts.of(model)
        extractor = getattr(processor, "feature_extractor", processor)
        if tokenizer is None:
            tokenizer = getattr(processor, "tokenizer", None)
        if tokenizer is None or not hasattr(extractor, "sampling_rate"):
            cause = f"a {type(processor).__name__} is not a feature extractor with a tokenizer"
            hint = "Give what AutoProcessor.from_pretrained returns, or add tokenizer=."
            raise UsageError(cause, hint)
        self._set_up(extractor, tokenizer, facts, text_column, audio_column)

    def _set_up(
        self,
        extractor: Any,
        tokenizer: Any,
        model: _ModelFacts,
        text_column: str,
        audio_column: str,
    ) -> None:
        self._extractor = extractor
        self._tokenizer = tokenizer
        self._model = model
        self._text_column = text_column
        self._audio_column = audio_column
        self._has_warned_of_unknown = False

        # `from_model` refuses any class that it does not know by name, and so also a subclass.
        takes_samples = type(extractor).__name__ == "Wav2Vec2FeatureExtractor"
        self.front = None if takes_samples else FrontEnd.from_model(extractor)
        self.sample_rate: int = extractor.sampling_rate
        # Whisper takes a window of a fixed number of frames, and needs no mask.
        self._window_frames = 0
        if self.front and (seconds := spec_of(self.front).features.pad_to):
            self._window_frames = round(seconds * self.front.frame_rate)

    def __call__(self, items: Sequence[Item]) -> dict[str, Any]:
        """Return the keywords of the model's `forward`, as tensors."""
        inputs = []
        labels = []
        for number, item in enumerate(items):
            try:
                inputs.append(self._features(item) if self.front else self._samples(item))
                labels.append(self._labels(item))
            except FeatkitError as error:
                name = item.get("key") or item.get("id") or f"item {number} of the batch"
                raise type(error)(f"{name}: {error.message}", error.hint) from None

        batch = self._padded_inputs(inputs)
        self._warn_of_unknown_tokens(labels)
        rows = [np.array(ids, np.int64) for ids in labels]
        batch["labels"] = pad("labels", rows, _IGNORED_LABEL).data
        torch = import_torch()
        return {name: torch.from_numpy(values) for name, values in batch.items()}

    # The model's input

    def _features(self, item: Item) -> Array:
        assert self.front
        feats: Array
        if "feats" in item:
            feats = np.asarray(item["feats"], np.float32)
        elif "samples" in item:
            feats = self.front(np.asarray(item["samples"]), self._rate_of(item))
        else:
            feats = self.front(self._audio_cell(item))

        frames = self._window_frames or len(feats)
        if feats.shape != (frames, self.front.columns):
            wanted = f"({self._window_frames or 'frames'}, {self.front.columns})"
            hint = "Compute them with the collator's own `front`, or with featkit fbank --model."
            raise DataError(f"its feats have the shape {feats.shape}, not {wanted}", hint)
        return feats

    def _samples(self, item: Item) -> Array:
        """Each clip is normalised alone. In a batch, the extractor would count the padding in."""
        hint = f"Give AudioDataset sample_rate={self.sample_rate}, and no front end."
        if "samples" in item:
            samples, rate = np.asarray(item["samples"]), self._rate_of(item)
            if samples.dtype.kind != "f":
                raise UsageError(f"its samples are {samples.dtype}", "Give floats within ±1.")
        elif "feats" in item:
            raise UsageError("it has feats, but this model takes samples", hint)
        else:
            cell = self._audio_cell(item)
            samples, rate = load_audio(cell, self.sample_rate, channel="mix", resampler="soxr")
        if rate != self.sample_rate:
            raise UsageError(f"it is at {rate} Hz, and the model takes {self.sample_rate}", hint)
        return np.asarray(self._extractor(samples, sampling_rate=rate)["input_values"][0])

    def _rate_of(self, item: Item) -> int:
        return int(_field(item, "sample_rate", "Samples need their rate."))

    def _audio_cell(self, item: Item) -> Any:
        return _field(item, self._audio_column, "It needs feats, samples or an audio_column.")

    def _padded_inputs(self, inputs: list[Array]) -> dict[str, Array]:
        extractor = self._extractor
        name = extractor.model_input_names[0]
        padded = pad(name, inputs, extractor.padding_value).data
        if type(extractor).__name__ == "WhisperFeatureExtractor":
            padded = np.ascontiguousarray(padded.transpose(0, 2, 1))  # (clips, bins, frames)
        # A model whose extractor gives no mask, such as wav2vec2-base, does worse with one.
        if self._window_frames or not extractor.return_attention_mask:
            return {name: padded}
        lengths = np.array([self._unmasked_length(values) for values in inputs])
        mask = np.arange(padded.shape[1]) < lengths[:, None]
        return {name: padded, "attention_mask": mask.astype(np.int64)}

    def _unmasked_length(self, values: Array) -> int:
        """w2v-BERT joins frames in pairs, and masks a last row that has only one of them."""
        if type(self._extractor).__name__ != "SeamlessM4TFeatureExtractor":
            return len(values)
        second_frame = values[-1, values.shape[1] // 2 :]
        return len(values) - bool((second_frame == self._extractor.padding_value).all())

    # The labels

    def _labels(self, item: Item) -> list[int]:
        hint = _DATASET_TEXT_HINT if "key" in item else "Name its column with text_column."
        text = _field(item, self._text_column, hint)
        if not isinstance(text, str):
            raise DataError(f"its {self._text_column} is {text!r:.60}, which is not text")
        model = self._model
        ids = list(self._tokenizer(text, add_special_tokens=model.has_decoder)["input_ids"])
        if not model.has_decoder:
            return ids
        if ids[:1] == [model.start_id]:
            del ids[0]
        if model.end_id is not None and ids[-1:] != [model.end_id]:
            ids.append(model.end_id)  # Without it the model never learns to stop.
        if model.max_labels and len(ids) > model.max_labels:
            cause = f"its text has {len(ids)} tokens, and the model takes {model.max_labels}"
            limit = model.max_labels - _MOST_SPECIAL_TOKENS
            hint = f"To leave it out, give the dataset tokenizer= and max_tokens={limit}."
            raise DataError(cause, hint)
        return ids

    def _warn_of_unknown_tokens(self, labels: list[list[int]]) -> None:
        """Text in the wrong case for a CTC vocabulary would train a model to say only <unk>."""
        unknown = self._tokenizer.unk_token_id
        is_also_the_end = unknown == self._model.end_id  # as in Whisper, which knows every byte
        if unknown is None or is_also_the_end or self._has_warned_of_unknown:
            return
        share = share_of_unknown(labels, unknown, "the tokenizer") or 0
        self._has_warned_of_unknown = share > SUSPICIOUS_UNKNOWN_SHARE

    def __getstate__(self) -> dict[str, Any]:
        return {
            "version": _PICKLE_VERSION,
            "extractor": self._extractor,
            "tokenizer": self._tokenizer,
            "model": self._model._asdict(),
            "columns": (self._text_column, self._audio_column),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] != _PICKLE_VERSION:
            cause = f"this collator was pickled in version {state['version']}"
            raise DataError(cause, "Load it with a newer featkit.")
        model = _ModelFacts(**state["model"])
        self._set_up(state["extractor"], state["tokenizer"], model, *state["columns"])


def _field(item: Item, name: str, hint: str) -> Any:
    if name not in item:
        others = f", but only {', '.join(item)}" if item else ""
        raise UsageError(f"it has no {name}{others}", f"{hint} {_DROPPED_FIELDS_HINT}")
    return item[name]
