"""From text to ids: by a vocabulary, SentencePiece, a Hugging Face tokenizer or a function."""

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
from featkit._tables.formats.registry import ReadPolicy
from featkit._tables.pack_format import PACK_MANIFEST
from featkit._tables.pack_reader import PackCatalog
from featkit._tables.vocabulary import TokenScheme, Vocabulary
from featkit.training._datasets.options import DatasetOptions, names_of

_USUAL = TokenScheme()
_FIRST_PIECE = re.compile(rb"\n.\n.{2,40}\x15", re.DOTALL)  # of a SentencePiece model


class TextEncoder(NamedTuple):
    name: str
    encode: Callable[[str], list[int]]  # with no start and no end
    start: list[int]
    end: list[int]
    unknown: int | None
    ids: Callable[[], Mapping[str, int]]

    def fields(self, text: str, *, with_bare: bool) -> dict[str, Array]:
        bare = self.encode(text)
        fields = {"tokens": np.array(bare, np.int64)} if with_bare else {}
        if self.start and self.end:
            ids = np.array([*self.start, *bare, *self.end], np.int64)
            fields |= {"word_ids": ids[:-1], "word_ids_next": ids[1:].copy()}
        return fields


def tokens_for(
    options: DatasetOptions, stored: Sequence[Vocabulary], inputs: Inputs, *, checks_ids: bool
) -> TextEncoder | None:
    """`stored` are the vocabularies that the sources bring along."""
    given = {role: getattr(options, f"{role}_token") for role in ("start", "end", "unknown")}
    named = {role: token for role, token in given.items() if token is not None}
    spelling = TokenScheme(options.unit, **named)
    vocabulary, tokenizer = None, options.tokenizer
    if options.vocab is not None:
        vocabulary = _united(
            [_read(name, spelling, inputs, checks_ids) for name in names_of(options.vocab)]
        )
    if tokenizer is None:
        vocabulary = vocabulary or _united(stored)
        return _looking_up(vocabulary, vocabulary.spelling.tokens) if vocabulary else None
    if options.unit != _USUAL.unit:
        raise UsageError("unit and tokenizer both say how text is split", "Give one.")
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = _load_sentencepiece(os.fspath(tokenizer), inputs)
    if hasattr(tokenizer, "piece_to_id"):
        tokens, split = _of_sentencepiece(tokenizer)
    elif hasattr(tokenizer, "get_vocab") and hasattr(tokenizer, "encode"):
        tokens, split = _of_hugging_face(tokenizer)
    elif hasattr(tokenizer, "tokenizer") and hasattr(tokenizer, "feature_extractor"):
        raise UsageError(f"a {type(tokenizer).__name__} is no tokenizer", "Give its .tokenizer.")
    elif callable(tokenizer):
        tokens, split = _of_function(tokenizer), tokenizer
    else:
        kinds = "a SentencePiece model or its path, a Hugging Face tokenizer or a function"
        raise UsageError(f"tokenizer must be {kinds}, not {tokenizer!r:.60}")
    return _looking_up(vocabulary, split) if vocabulary else _with_named(tokens, named)


def _read(vocab: str, spelling: TokenScheme, inputs: Inputs, checks_ids: bool) -> Vocabulary:
    """A file of tokens, or a pack, whose vocabulary comes with its unit and special tokens."""
    if not os.path.isfile(os.path.join(vocab, PACK_MANIFEST)):
        _refuse_a_model(vocab)
        return Vocabulary.read(vocab, spelling.checked(), inputs, checks_ids=checks_ids)
    if not (
        vocabulary := PackCatalog(
            vocab, TableAccess(ReadPolicy(), inputs, InputProblems())
        ).vocabulary()
    ):
        raise DataError(f"the pack {vocab} has no vocabulary", "Make it with --text.")
    if spelling not in (_USUAL, vocabulary.spelling):
        raise UsageError(f"the pack {vocab} has its own unit and special tokens", "Drop those.")
    return vocabulary


def _refuse_a_model(vocab: str) -> None:
    if os.path.isfile(vocab) and os.access(vocab, os.R_OK):
        with open(vocab, "rb") as file:
            if _FIRST_PIECE.match(file.read(64)):
                raise UsageError(f"{vocab} is a SentencePiece model", "Give it as tokenizer=.")


def _united(stored: Sequence[Vocabulary]) -> Vocabulary | None:
    """The first one's ids stay, and each later one adds the tokens that are new."""
    if len(stored) < 2:
        return stored[0] if stored else None
    first, ids = stored[0], dict(stored[0].ids)
    for other in stored[1:]:
        if other.spelling != first.spelling:
            cause = f"{first.name} and {other.name} have other units or special tokens"
            raise DataError(cause, "Give one vocab or tokenizer for all.")
        new = [token for token in other.ids if token not in ids]
        ids |= {token: number for number, token in enumerate(new, max(ids.values()) + 1)}
    return Vocabulary(ids, first.spelling, "the packs' vocabularies")


def _looking_up(vocabulary: Vocabulary, split: Callable[[str], Any]) -> TextEncoder:
    def encode(text: str) -> list[int]:
        if isinstance(tokens := split(text), str) or (
            len(tokens) and not isinstance(tokens[0], str)
        ):
            raise UsageError(f"beside vocab, tokenizer must give a list of tokens: {tokens!r:.60}")
        return vocabulary.look_up(tokens)

    start, end = ([vocabulary.ids[token]] for token in vocabulary.spelling[1:3])
    return TextEncoder(
        vocabulary.name, encode, start, end, vocabulary.unknown, lambda: vocabulary.ids
    )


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


def _of_sentencepiece(model: Any) -> tuple[TextEncoder, Callable[[str], Any]]:
    if getattr(model, "_enable_sampling", False):
        cause = "with enable_sampling, SentencePiece draws pieces that no run can draw again"
        raise UsageError(cause, "Turn it off, so that resuming is exact.")
    encode, split = (
        functools.partial(model.encode, out_type=kind, add_bos=False, add_eos=False)
        for kind in (int, str)
    )

    def ids() -> dict[str, int]:
        return {model.id_to_piece(number): number for number in range(model.get_piece_size())}

    start, end = ([number] if number >= 0 else [] for number in (model.bos_id(), model.eos_id()))
    return TextEncoder("the SentencePiece model", encode, start, end, model.unk_id(), ids), split


def _of_hugging_face(tokenizer: Any) -> tuple[TextEncoder, Callable[[str], Any]]:
    """One of transformers, or of tokenizers, whose result is an `Encoding`."""
    if hasattr(tokenizer, "no_padding") and (tokenizer.truncation or tokenizer.padding):
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.no_truncation()
        tokenizer.no_padding()

    def encode(text: str, marked: bool = False) -> list[int]:
        found = tokenizer.encode(text, add_special_tokens=marked)
        return list(getattr(found, "ids", found))

    def split(text: str) -> Any:
        if hasattr(tokenizer, "tokenize"):
            return tokenizer.tokenize(text)
        return tokenizer.encode(text, add_special_tokens=False).tokens

    def own(name: str) -> list[int]:
        return [] if (number := getattr(tokenizer, f"{name}_token_id", None)) is None else [number]

    # What it puts around a text can be several tokens, as Whisper's language and task are.
    bare, marked = encode("a"), encode("a", True)
    at = next((i for i in range(len(marked)) if bare and marked[i:][: len(bare)] == bare), 0)
    start, end = marked[:at] or own("bos"), marked[at + len(bare) :] or own("eos")
    unknown = next(iter(own("unk")), None)
    if hasattr(tokenizer, "token_to_id"):
        unknown = tokenizer.token_to_id(
            getattr(tokenizer.model, "unk_token", None) or _USUAL.unknown
        )
    return TextEncoder("the tokenizer", encode, start, end, unknown, tokenizer.get_vocab), split


def _of_function(function: Callable[[str], Any]) -> TextEncoder:
    def encode(text: str) -> list[int]:
        found = function(text)
        try:
            return list(map(operator.index, found))
        except TypeError:
            hint = "If it gives tokens, name their vocab."
            raise UsageError(f"tokenizer must give ids, not {found!r:.60}", hint) from None

    return TextEncoder("the tokenizer", encode, [], [], None, dict)


def _with_named(tokens: TextEncoder, named: Mapping[str, str]) -> TextEncoder:
    """Special tokens that the caller names beat the tokenizer's own."""
    changes: dict[str, Any] = {}
    for role, token in named.items():
        if (number := tokens.ids().get(token)) is None:
            raise UsageError(f"{tokens.name} has no token {token}, the {role}_token")
        changes[role] = number if role == "unknown" else [number]
    return tokens._replace(**changes)
