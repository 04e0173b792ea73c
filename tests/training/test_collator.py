"""`TrainerCollator` beside each model's own processor, from the file to the model's loss."""

import json
import pickle

import numpy as np
import pytest
import soundfile
import torch
import transformers

import featkit
from featkit.training import AudioDataset, FeatureDataset, TrainerCollator
from tests.support.files import ROOT, wav_bytes, write
from tests.support.oracles import folder, need

TEXTS = {"a": "ONE TWO", "b": "THREE", "c": "FOUR AND FIVE"}
LENGTHS = {"a": 9000, "b": 16000, "c": 12340}  # with odd and even numbers of frames
SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 32}
CTC = {"vocab_size": 29, "pad_token_id": 0}


@pytest.fixture(autouse=True)
def _corpus(voice):
    for number, (key, length) in enumerate(LENGTHS.items()):
        write(f"{key}.wav", wav_bytes(voice[1000 * number :][:length]))
    write("train.csv", "id,wav,text\n" + "".join(f"{k},{k}.wav,{x}\n" for k, x in TEXTS.items()))
    torch.manual_seed(0)


def letters():
    tokens = ["<pad>", "<unk>", "|", *"ABCDEFGHIJKLMNOPQRSTUVWXYZ"]
    write("vocab.json", json.dumps({token: number for number, token in enumerate(tokens)}))
    return transformers.Wav2Vec2CTCTokenizer("vocab.json", bos_token=None, eos_token=None)


class Processor:
    """Parakeet's own processor takes only its own class of tokenizer."""

    def __init__(self, feature_extractor, tokenizer):
        self.feature_extractor, self.tokenizer = feature_extractor, tokenizer


def wav2vec2(mask=False):
    extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=mask)
    config = transformers.Wav2Vec2Config(conv_dim=[16] * 7, **SMALL, **CTC)
    return transformers.Wav2Vec2Processor(extractor, letters()), transformers.Wav2Vec2ForCTC(config)


def w2v_bert():
    extractor = transformers.SeamlessM4TFeatureExtractor(padding_value=1)
    model = transformers.Wav2Vec2BertForCTC(transformers.Wav2Vec2BertConfig(**SMALL, **CTC))
    return transformers.Wav2Vec2BertProcessor(extractor, letters()), model


def parakeet():
    need("librosa")
    config = transformers.ParakeetCTCConfig(encoder_config=SMALL, **CTC)
    processor = Processor(transformers.ParakeetFeatureExtractor(), letters())
    return processor, transformers.ParakeetForCTC(config)


def speech2text():
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "conv_channels": 32}
    config = transformers.Speech2TextConfig(vocab_size=30, eos_token_id=29, **sizes)
    processor = Processor(transformers.Speech2TextFeatureExtractor(), letters())
    return processor, transformers.Speech2TextForConditionalGeneration(config)


def whisper():
    path = folder("FEATKIT_WHISPER")
    processor = transformers.AutoProcessor.from_pretrained(path, language="en", task="transcribe")
    return processor, transformers.AutoModelForSpeechSeq2Seq.from_pretrained(path)


def reference_batch(processor, model):
    """As transformers' guides do it: each example alone, and then the processor's own padding."""
    extractor, tokenizer = processor.feature_extractor, processor.tokenizer
    name = extractor.model_input_names[0]
    clips = [soundfile.read(f"{key}.wav", dtype="float32")[0] for key in TEXTS]
    if isinstance(extractor, transformers.Wav2Vec2FeatureExtractor):
        alone = [{name: extractor(clip, sampling_rate=16000)[name][0]} for clip in clips]
        batch = extractor.pad(alone, return_tensors="pt")
    else:
        batch = extractor(clips, sampling_rate=16000, return_tensors="pt", **padding_of(extractor))
    ids = [tokenizer(text).input_ids for text in TEXTS.values()]
    if model.config.model_type == "speech_to_text":  # Its real tokenizer adds the end.
        ids = [[*row, model.config.eos_token_id] for row in ids]
    tokens = tokenizer.pad({"input_ids": ids}, return_tensors="pt", return_attention_mask=True)
    labels = tokens.input_ids.masked_fill(tokens.attention_mask == 0, -100)
    return dict(batch, labels=labels[:, 1:] if model.config.model_type == "whisper" else labels)


def padding_of(extractor):
    return {} if isinstance(extractor, transformers.WhisperFeatureExtractor) else {"padding": True}


def items_of(route, collator):
    if route == "cells":
        need("datasets")
        import datasets

        cells = [{"bytes": None, "path": f"{key}.wav"} for key in TEXTS]
        dataset = datasets.Dataset.from_dict({"audio": cells, "text": list(TEXTS.values())})
        return list(dataset.cast_column("audio", datasets.Audio(decode=False)))
    if route == "samples" or not collator.front:
        return list(AudioDataset("train.csv", sample_rate=collator.sample_rate))
    return list(AudioDataset("train.csv", collator.front))


def assert_same_batch(ours, theirs, model):
    assert ours.keys() == theirs.keys()
    assert ours["labels"].tolist() == theirs["labels"].tolist()
    for name in ours.keys() - {"labels"}:
        frames = ours[name].shape[1]  # Parakeet's extractor adds a row, which it masks.
        torch.testing.assert_close(
            ours[name], theirs[name][:, :frames], atol=2e-3, rtol=0, check_dtype=False
        )
        assert not theirs[name][:, frames:].any()
    with torch.no_grad():
        losses = [model.eval()(**batch).loss.item() for batch in (ours, theirs)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["feats", "samples", "cells"])
@pytest.mark.parametrize(
    "make", [whisper, wav2vec2, lambda: wav2vec2(mask=True), w2v_bert, parakeet, speech2text]
)
def test_a_batch_is_that_of_the_processor_and_gives_the_same_loss(make, route):
    processor, model = make()
    collator = TrainerCollator(processor, model)
    ours = collator(items_of(route, collator))
    assert_same_batch(ours, reference_batch(processor, model), model)


@pytest.mark.slow
@pytest.mark.parametrize("format", [None, "numpy", "torch"])
def test_stored_features_give_the_same_batch(format):
    need("datasets")
    import datasets

    processor, model = whisper()
    featkit.extract_fbank("train.csv", "feats.parquet", model=folder("FEATKIT_WHISPER"))
    collator, expected = TrainerCollator(processor, model), reference_batch(processor, model)
    rows = datasets.Dataset.from_parquet("feats.parquet", cache_dir="cache").with_format(format)
    assert_same_batch(collator(list(rows)), expected, model)
    assert torch.equal(
        collator(list(FeatureDataset("feats.parquet")))["labels"], expected["labels"]
    )


def test_the_limit_that_the_hint_names_leaves_a_long_text_out():
    collator = small_whisper(max_target_positions=12)
    with pytest.raises(featkit.DataError, match=r"(?s)c: its text has 14 .*max_tokens=8"):
        collator(list(AudioDataset("train.csv", collator.front)))
    kept = AudioDataset("train.csv", collator.front, tokenizer=letters(), max_tokens=8)
    assert len(collator(list(kept))["labels"]) == 2


def test_the_front_end_of_a_live_extractor_is_that_of_its_saved_config():
    extractor = transformers.WhisperFeatureExtractor(feature_size=128)
    extractor.save_pretrained("saved")
    front = featkit.FrontEnd.from_model(extractor)
    assert front == featkit.FrontEnd.from_model("saved") and front.columns == 128


def small_whisper(**keywords):
    processor = Processor(transformers.WhisperFeatureExtractor(), letters())
    return TrainerCollator(processor, transformers.WhisperConfig(**keywords))


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (
            {"key": "k", "feats": np.zeros((98, 80)), "text": "A"},
            r"k: .*\(98, 80\), not \(3000, 80",
        ),
        ({"samples": np.ones(31 * 16000, "f"), "sample_rate": 16000, "text": "A"}, "item 0.*30"),
        (
            {"feats": np.zeros((3000, 80)), "text": "ABCDEFGHIJ"},
            "11 tokens, and the model takes 10",
        ),
        ({"feats": np.zeros((3000, 80)), "text": None}, "its text is None"),
        ({"feats": np.zeros((3000, 80)), "sentence": "A"}, "no text, but only feats, sentence"),
        ({}, "(?s)it has no audio.*remove_unused_columns=False"),
    ],
)
def test_an_item_that_does_not_fit_is_refused(item, message):
    with pytest.raises(featkit.FeatkitError, match=message):
        small_whisper(max_target_positions=10)([item])


def test_a_model_that_takes_samples_refuses_features_and_other_rates():
    collator = TrainerCollator(*wav2vec2())
    with pytest.raises(featkit.UsageError, match="a: it has feats, but this model takes samples"):
        collator(list(AudioDataset("train.csv", featkit.FrontEnd())))
    with pytest.raises(featkit.UsageError, match="a: it is at 8000 Hz"):
        collator(list(AudioDataset("train.csv", sample_rate=8000)))
    with pytest.raises(featkit.UsageError, match="its samples are int16"):
        collator([{"samples": np.ones(800, np.int16), "sample_rate": 16000, "text": "A"}])


def test_text_in_the_wrong_case_gets_one_warning(caplog):
    collator = TrainerCollator(*wav2vec2())
    item = AudioDataset("train.csv", sample_rate=16000)[0]
    collator([item])
    assert not caplog.records
    for _ in range(2):
        collator([item | {"text": "one"}])
    assert [x.getMessage()[:32] for x in caplog.records] == ["100.0% of the tokens are unknown"]


def test_arguments_of_the_wrong_kind_are_refused():
    processor, model = wav2vec2()
    with pytest.raises(featkit.UsageError, match="neither a model of transformers nor its config"):
        TrainerCollator(model, processor)
    for half in (processor.tokenizer, processor.feature_extractor):
        with pytest.raises(featkit.UsageError, match="not a feature extractor with a tokenizer"):
            TrainerCollator(half, model)
    with pytest.raises(featkit.UsageError, match="is a transducer"):
        TrainerCollator(processor, transformers.ParakeetTDTConfig())


def test_a_pickle_holds_no_model_and_the_stored_one_opens():
    collator = TrainerCollator(*wav2vec2())
    items = list(AudioDataset("train.csv", sample_rate=16000))
    stored = pickle.dumps(collator)
    assert b"ForCTC" not in stored and b"featkit.training._" not in stored
    assert torch.equal(pickle.loads(stored)(items)["labels"], collator(items)["labels"])

    of_version_1 = pickle.loads((ROOT / "tests/data/collator-1.pkl").read_bytes())
    assert of_version_1([items[0]])["labels"].tolist() == [[byte + 3 for byte in b"ONE TWO"]]
