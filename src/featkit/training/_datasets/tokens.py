"""From text to token ids: by a vocabulary, SentencePiece, a Hugging Face tokenizer or a function.

Each of those becomes a `TextEncoder`, which is all that a dataset sees. Tokenizers are recognised
by their methods, so that none of their libraries has to be imported.
"""

import copy
import functools
import operator
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from featkit._errors import DataError, UsageError
from featkit._io.inputs import Inputs
from featkit._io.text import InputProblems
from featkit._rows import Array
from featkit._tables.access import TableAccess
from featkit._tables.formats.base import ReadPolicy
from featkit._tables.pack_format import PACK_MANIFEST
from featkit._tables.pack_reader import PackCatalog
from featkit._tables.vocabulary import TokenScheme, Vocabulary
from featkit.training._datasets.options import DatasetOptions, as_names

_DEFAULT_SCHEME = TokenScheme()
# A SentencePiece model is a protobuf that starts with its first piece: a name, and then a score.
_SENTENCEPIECE_START = re.compile(rb"\n.\n.{2,40}\x15", re.DOTALL)

SplitText = Callable[[str], Sequence[str]]


class TextEncoder(NamedTuple):
    """A way from text to ids, with its special tokens."""

    name: str  # for messages
    encode: Callable[[str], list[int]]  # It adds no start and no end.
    start_ids: list[int]  # none, one, or several as Whisper's language and task are
    end_ids: list[int]
    unknown_id: int | None
    token_ids: Callable[[], Mapping[str, int]]  # It is slow to list for some tokenizers.

    def fields(self, text: str, *, with_tokens: bool) -> dict[str, Array]:
        """Return an item's `word_ids` and `word_ids_next`, and if asked its `tokens`."""
        ids = self.encode(text)
        fields = {"tokens": np.array(ids, np.int64)} if with_tokens else {}
        if self.start_ids and self.end_ids:
            marked = np.array([*self.start_ids, *ids, *self.end_ids], np.int64)
            fields |= {"word_ids": marked[:-1], "word_ids_next": marked[1:].copy()}
        return fields


def make_text_encoder(
    options: DatasetOptions, stored: Sequence[Vocabulary], inputs: Inputs, *, checks_ids: bool
) -> TextEncoder | None:
    """Return the encoder for `vocab` and `tokenizer`, or else for the vocabularies of the packs.

    With both keywords, the tokenizer only splits the text and the vocabulary gives the ids.
    `checks_ids` refuses a file of tokens whose second column is not the line's number.
    """
    special = {
        "start": options.start_token,
        "end": options.end_token,
        "unknown": options.unknown_token,
    }
    named_tokens = {role: token for role, token in special.items() if token is not None}
    vocabulary = None
    if options.vocab is not None:
        scheme = TokenScheme(options.unit, **named_tokens)
        names = as_names(options.vocab)
        vocabulary = _merge([_read_vocabulary(x, scheme, inputs, checks_ids) for x in names])

    if options.tokenizer is None:
        vocabulary = vocabulary or _merge(stored)
        return _from_vocabulary(vocabulary, vocabulary.spelling.tokens) if vocabulary else None
    if options.unit != _DEFAULT_SCHEME.unit:
        raise UsageError("unit and tokenizer both say how text is split", "Give one.")
    encoder, split = _from_tokenizer(options.tokenizer, inputs)
    if vocabulary:
        return _from_vocabulary(vocabulary, split)
    return _with_named_tokens(encoder, named_tokens)


# Vocabularies


def _read_vocabulary(
    name: str, scheme: TokenScheme, inputs: Inputs, checks_ids: bool
) -> Vocabulary:
    """Read a file of tokens, or a pack's vocabulary, which brings its unit and special tokens."""
    if not os.path.isfile(os.path.join(name, PACK_MANIFEST)):
        _refuse_sentencepiece_model(name)
        return Vocabulary.read(name, scheme.checked(), inputs, checks_ids=checks_ids)
    pack = PackCatalog(name, TableAccess(ReadPolicy(), inputs, InputProblems()))
    vocabulary = pack.vocabulary()
    if not vocabulary:
        raise DataError(f"the pack {name} has no vocabulary", "Make it with --text.")
    if scheme not in (_DEFAULT_SCHEME, vocabulary.spelling):
        raise UsageError(f"the pack {name} has its own unit and special tokens", "Drop those.")
    return vocabulary


def _refuse_sentencepiece_model(name: str) -> None:
    if os.path.isfile(name) and os.access(name, os.R_OK):
        with open(name, "rb") as file:
            if _SENTENCEPIECE_START.match(file.read(64)):
                raise UsageError(f"{name} is a SentencePiece model", "Give it as tokenizer=.")


def _merge(vocabularies: Sequence[Vocabulary]) -> Vocabulary | None:
    """Keep the ids of the first vocabulary, and add the new tokens of each later one."""
    if len(vocabularies) < 2:
        return vocabularies[0] if vocabularies else None
    first, *others = vocabularies
    ids = dict(first.ids)
    for other in others:
        if other.spelling != first.spelling:
            cause = f"{first.name} and {other.name} have other units or special tokens"
            raise DataError(cause, "Give one vocab or tokenizer for all.")
        new_tokens = [token for token in other.ids if token not in ids]
        next_id = max(ids.values()) + 1
        ids |= {token: number for number, token in enumerate(new_tokens, next_id)}
    return Vocabulary(ids, first.spelling, "the packs' vocabularies")


def _from_vocabulary(vocabulary: Vocabulary, split: SplitText) -> TextEncoder:
    def encode(text: str) -> list[int]:
        tokens: Any = split(text)  # It may be the user's function.
        if isinstance(tokens, str) or (len(tokens) and not isinstance(tokens[0], str)):
            raise UsageError(f"beside vocab, tokenizer must give a list of tokens: {tokens!r:.60}")
        return vocabulary.look_up(tokens)

    return TextEncoder(
        vocabulary.name,
        encode,
        start_ids=[vocabulary.ids[vocabulary.spelling.start]],
        end_ids=[vocabulary.ids[vocabulary.spelling.end]],
        unknown_id=vocabulary.unknown,
        token_ids=lambda: vocabulary.ids,
    )


# Tokenizers. Each gives an encoder with its own ids, and a function that only splits.


def _from_tokenizer(tokenizer: Any, inputs: Inputs) -> tuple[TextEncoder, SplitText]:
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = _load_sentencepiece(os.fspath(tokenizer), inputs)
    if hasattr(tokenizer, "piece_to_id"):
        return _from_sentencepiece(tokenizer)
    if hasattr(tokenizer, "get_vocab") and hasattr(tokenizer, "encode"):
        return _from_hugging_face(tokenizer)
    if hasattr(tokenizer, "tokenizer") and hasattr(tokenizer, "feature_extractor"):
        raise UsageError(f"a {type(tokenizer).__name__} is no tokenizer", "Give its .tokenizer.")
    if callable(tokenizer):
        return _from_function(tokenizer), tokenizer
    kinds = "a SentencePiece model or its path, a Hugging Face tokenizer or a function"
    raise UsageError(f"tokenizer must be {kinds}, not {tokenizer!r:.60}")


def _load_sentencepiece(path: str, inputs: Inputs) -> Any:
    hint = "For a Hugging Face tokenizer, give the object."
    if os.path.isdir(path):
        raise UsageError(f"{path} is a folder, and no SentencePiece model", hint)
    try:
        import sentencepiece
    except ImportError:
        raise UsageError(f"{path} needs sentencepiece", "Run: pip install sentencepiece") from None
    model = sentencepiece.SentencePieceProcessor()
    with inputs.open(path) as file:
        try:
            model.load_from_serialized_proto(file.read())
        except RuntimeError:
            raise DataError(f"{path} is no SentencePiece model", hint) from None
    return model


def _from_sentencepiece(model: Any) -> tuple[TextEncoder, SplitText]:
    if getattr(model, "_enable_sampling", False):
        cause = "with enable_sampling, SentencePiece draws pieces that no run can draw again"
        raise UsageError(cause, "Turn it off, so that resuming is exact.")

    def token_ids() -> dict[str, int]:
        return {model.id_to_piece(number): number for number in range(model.get_piece_size())}

    encode_bare = functools.partial(model.encode, add_bos=False, add_eos=False)
    encoder = TextEncoder(
        "the SentencePiece model",
        functools.partial(encode_bare, out_type=int),
        start_ids=[model.bos_id()] if model.bos_id() >= 0 else [],
        end_ids=[model.eos_id()] if model.eos_id() >= 0 else [],
        unknown_id=model.unk_id(),
        token_ids=token_ids,
    )
    return encoder, functools.partial(encode_bare, out_type=str)


def _from_hugging_face(tokenizer: Any) -> tuple[TextEncoder, SplitText]:
    """Wrap a tokenizer of transformers, or one of tokenizers, whose results are `Encoding`s."""
    if hasattr(tokenizer, "no_padding") and (tokenizer.truncation or tokenizer.padding):
        tokenizer = copy.deepcopy(tokenizer)  # The user's keeps its settings.
        tokenizer.no_truncation()
        tokenizer.no_padding()

    def encode(text: str, add_special_tokens: bool = False) -> list[int]:
        encoded = tokenizer.encode(text, add_special_tokens=add_special_tokens)
        return list(getattr(encoded, "ids", encoded))

    def split(text: str) -> Any:
        if hasattr(tokenizer, "tokenize"):
            return tokenizer.tokenize(text)
        return tokenizer.encode(text, add_special_tokens=False).tokens

    def as_list(attribute: str) -> list[int]:
        number = getattr(tokenizer, attribute, None)
        return [] if number is None else [number]

    if hasattr(tokenizer, "token_to_id"):
        unknown_token = getattr(tokenizer.model, "unk_token", None) or _DEFAULT_SCHEME.unknown
        unknown_id = tokenizer.token_to_id(unknown_token)
    else:
        unknown_id = getattr(tokenizer, "unk_token_id", None)
    # Only a trial shows all that a tokenizer puts around a text.
    before, after = _surrounding(encode("a"), encode("a", add_special_tokens=True))
    encoder = TextEncoder(
        "the tokenizer",
        encode,
        start_ids=before or as_list("bos_token_id"),
        end_ids=after or as_list("eos_token_id"),
        unknown_id=unknown_id,
        token_ids=tokenizer.get_vocab,
    )
    return encoder, split


def _surrounding(inner: list[int], outer: list[int]) -> tuple[list[int], list[int]]:
    """Return the ids of `outer` before and after the place where `inner` is found in it."""
    places = (n for n in range(len(outer)) if outer[n : n + len(inner)] == inner)
    start = next(places, 0)
    return outer[:start], outer[start + len(inner) :]


def _from_function(function: Callable[[str], Any]) -> TextEncoder:
    def encode(text: str) -> list[int]:
        result = function(text)
        try:
            return list(map(operator.index, result))
        except TypeError:
            hint = "If it gives tokens, name their vocab."
            raise UsageError(f"tokenizer must give ids, not {result!r:.60}", hint) from None

    return TextEncoder(
        "the tokenizer", encode, start_ids=[], end_ids=[], unknown_id=None, token_ids=dict
    )


def _with_named_tokens(encoder: TextEncoder, named_tokens: Mapping[str, str]) -> TextEncoder:
    """Put the user's `start_token`, `end_token` and `unknown_token` in place of the tokenizer's."""
    ids = {}
    for role, token in named_tokens.items():
        number = encoder.token_ids().get(token)
        if number is None:
            raise UsageError(f"{encoder.name} has no token {token}, the {role}_token")
        ids[role] = number
    return encoder._replace(
        start_ids=[ids["start"]] if "start" in ids else encoder.start_ids,
        end_ids=[ids["end"]] if "end" in ids else encoder.end_ids,
        unknown_id=ids.get("unknown", encoder.unknown_id),
    )
