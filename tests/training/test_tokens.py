import pickle

import pytest

import featkit
from featkit.training import FeatureDataset
from tests.support.files import refused, run, write
from tests.support.oracles import folder, need


def ids(dataset, row=2):
    """Of "to be to be"."""
    fields = dataset[row].keys() & {"tokens", "word_ids", "word_ids_next"}
    return [dataset[row][name].tolist() for name in sorted(fields)]


def sentencepiece_model(text, **options):
    need("sentencepiece")
    import sentencepiece

    with open("bpe.model", "wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([text] * 9),
            model_writer=file,
            model_type="bpe",
            vocab_size=12,
            minloglevel=2,
            **options,
        )
    return sentencepiece.SentencePieceProcessor("bpe.model")


def test_sentencepiece_as_a_path_or_a_model_and_through_a_vocabulary(table, caplog):
    model = sentencepiece_model("to be or not")
    bare = model.encode("to be to be")
    for tokenizer in (model, "bpe.model"):
        dataset = pickle.loads(pickle.dumps(FeatureDataset("pack", tokenizer=tokenizer)))
        assert ids(dataset) == [bare, [1, *bare], [*bare, 2]] and len(dataset.token_ids) == 12
    assert dataset.unknown_share == 0 and not caplog.text
    pieces = ["<unk>", "<s>", "</s>", *sorted(set(model.encode("to be", out_type=str)))]
    dataset = FeatureDataset("pack", tokenizer=model, vocab=write("vocab", "\n".join(pieces)))
    assert [pieces[n] for n in ids(dataset)[0]] == model.encode("to be to be", out_type=str)
    assert "no SentencePiece model" in refused(FeatureDataset, "pack", tokenizer="text")


def test_a_mismatched_sentencepiece_model_warns_and_missing_end_tokens_can_be_named(table, caplog):
    options = {"bos_id": -1, "eos_id": -1, "user_defined_symbols": ["<sos/eos>"]}
    model = sentencepiece_model("TO BE OR NOT", **options)
    dataset = FeatureDataset("pack", tokenizer=model)
    assert ids(dataset) == [bare := model.encode("to be to be")]
    assert dataset.unknown_share == 0.5 and "50.0% of the tokens are unknown" in caplog.text
    ends = {"start_token": "<sos/eos>", "end_token": "<sos/eos>"}
    assert ids(FeatureDataset("pack", tokenizer=model, **ends))[1:] == [[1, *bare], [*bare, 1]]
    with pytest.raises(ValueError, match="no token <go>"):
        FeatureDataset("pack", tokenizer=model, start_token="<go>")


def test_a_tokenizer_of_hugging_face_keeps_what_it_puts_around_a_text(table):
    need("transformers")
    import tokenizers

    words = {"?": 0, "<a>": 1, "<b>": 2, "<z>": 3, "to": 4}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<a> <b> $0 <z>", special_tokens=list(words.items())[1:4]
    )
    dataset = FeatureDataset("pack", tokenizer=tokenizer)
    assert ids(dataset, 1) == [[4, 0], [1, 2, 4, 0], [2, 4, 0, 3]]
    assert (dataset.unknown_share, dataset.token_ids) == (0.5, words)


@pytest.mark.slow
def test_whispers_tokenizer(table):
    model = folder("FEATKIT_WHISPER")
    need("transformers")
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model, language="de", task="translate")
    whole, dataset = tokenizer("to be to be").input_ids, FeatureDataset("pack", tokenizer=tokenizer)
    assert ids(dataset) == [whole[4:-1], whole[:-1], whole[1:]] and dataset.unknown_share == 0


def test_a_function_gives_ids_or_tokens_for_a_vocabulary(table):
    assert ids(FeatureDataset("pack", tokenizer=str.encode), 1) == [list(b"to be")]
    dataset = FeatureDataset("pack", tokenizer=lambda x: x.split()[::-1], vocab="pack/vocab.txt")
    assert ids(dataset, 1) == [[3, 4], [0, 3, 4], [3, 4, 1]]
    with pytest.raises(ValueError, match="name their vocab"):
        FeatureDataset("pack", tokenizer=str.split)[1]
    with pytest.raises(ValueError, match="list of tokens"):
        FeatureDataset("pack", tokenizer=str.encode, vocab="pack/vocab.txt")


def test_pack_and_the_dataset_warn_of_a_vocabulary_that_does_not_fit(table, caplog):
    write("vocab", "<s>\n</s>\n<unk>\nTO\nbe\n")
    said = run("pack", "--text=text", "--vocab=vocab", "a.scp", "wrong").stderr
    assert "50.0% of the tokens are unknown to vocab" in said and "50.00% of the tokens" in said
    right = featkit.pack("a.scp", "right", text="text", vocab="pack/vocab.txt")
    assert right.unknown_share == FeatureDataset("right").unknown_share == 0 and not caplog.text
    assert FeatureDataset("wrong").unknown_share == 0.5 and "unknown to wrong/vocab" in caplog.text


def test_sentencepiece_settings_add_no_extra_tokens_and_sampling_is_refused(table):
    model = sentencepiece_model("to be or not")
    bare, marking = (
        model.encode("to be to be"),
        type(model)("bpe.model", add_bos=True, add_eos=True),
    )
    assert ids(FeatureDataset("pack", tokenizer=marking)) == [bare, [1, *bare], [*bare, 2]]
    with pytest.raises(ValueError, match="enable_sampling"):
        FeatureDataset("pack", tokenizer=type(model)("bpe.model", enable_sampling=True))
    with pytest.raises(ValueError, match="as tokenizer="):
        FeatureDataset("pack", vocab="bpe.model")


def test_a_tokenizers_truncation_and_padding_are_ignored_and_special_tokens_are_found(table):
    need("transformers")
    import tokenizers

    words = {"<unk>": 0, "<s>": 1, "</s>": 2, "to": 3, "be": 4}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=9)
    dataset = FeatureDataset("pack", tokenizer=tokenizer, start_token="<s>", end_token="</s>")
    assert ids(dataset) == [[3, 4, 3, 4], [1, 3, 4, 3, 4], [3, 4, 3, 4, 2]]
    assert tokenizer.truncation and tokenizer.padding


def test_a_processor_is_refused_with_a_hint_at_its_tokenizer(table):
    def processor(audio):
        raise NotImplementedError

    processor.tokenizer = processor.feature_extractor = None
    with pytest.raises(ValueError, match=r"its \.tokenizer"):
        FeatureDataset("pack", tokenizer=processor)
