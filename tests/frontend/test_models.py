"""`--model`."""

import io
import json
import tarfile
import time
from pathlib import Path

import numpy as np
import pytest
import soundfile

import featkit
from tests.support import definitions, libraries
from tests.support.definitions import assert_as_good
from tests.support.files import extract, refused, run, store, wav_bytes, write
from tests.support.kaldi import read_ark
from tests.support.oracles import need
from tests.support.reference import reference_fbank

pytestmark = pytest.mark.filterwarnings("ignore:.*cover no FFT bin")
from_model = featkit.FrontEnd.from_model

NEMO = """name: a model
model:
  sample_rate: 16000
  preprocessor:
    _target_: nemo.collections.asr.modules.AudioToMelSpectrogramPreprocessor
    sample_rate: ${model.sample_rate}
    normalize: "per_feature"
    window_size: 0.025
    window_stride: 0.01
    window: hann
    features: 80
    n_fft: 512
    log: true
    frame_splicing: 1
    dither: 1e-5
    pad_to: 0
"""
FUNASR = (
    "frontend: WavFrontend\nfrontend_conf:\n  fs: 16000\n  n_mels: 80\n  lfr_m: 7\n  lfr_n: 6\n"
)
WENET = """dataset_conf:
  resample_conf: {resample_rate: 16000}
  speed_perturb: true
  split_with_space: true
  fbank_conf: {num_mel_bins: 80, frame_shift: 10, frame_length: 25, dither: 0.1}
"""


@pytest.fixture
def speech(voice):
    return voice / np.float32(32768)


@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        *((preset, {}) for preset in libraries.CLASSES),
        ("whisper", {"feature_size": 128, "chunk_length": 5, "n_fft": 512, "hop_length": 200}),
        ("whisper", {"sampling_rate": 12000}),
        ("parakeet", {"feature_size": 128, "win_length": 321, "preemphasis": None}),
        ("ast", {"max_length": 500, "mean": -6.8, "std": 5.5, "num_mel_bins": 64}),
        ("ast", {"do_normalize": False, "sampling_rate": 8000}),
        ("w2v-bert", {"padding_value": 1}),
        ("speech2text", {"normalize_means": False}),
        ("speech2text", {"do_ceptral_normalize": False, "num_mel_bins": 40}),
    ],
    ids=str,
)
def test_a_saved_extractor_gives_its_own_features(speech, preset, settings):
    (theirs := libraries.extractor(preset, **settings)).save_pretrained("model")
    for samples in (speech[:16000], speech[:16160]):
        assert_as_good(from_model("model")(samples), libraries.through(theirs)(samples))


def test_a_saved_processor_is_read_too():
    theirs = libraries.extractor("whisper", feature_size=128)
    import transformers

    transformers.WhisperProcessor(theirs, transformers.WhisperTokenizer()).save_pretrained("model")
    assert from_model("model").columns == 128


def test_the_extractor_inside_a_processors_config_beats_the_one_beside_it():
    libraries.extractor("whisper", feature_size=80).save_pretrained("model")
    import transformers

    write("model/processor_config.json", '{"processor_class": "WhisperProcessor"}')
    assert from_model("model").columns == 80
    nested = libraries.extractor("whisper", feature_size=128).to_dict()
    write("model/processor_config.json", json.dumps({"feature_extractor": nested}))
    theirs = transformers.WhisperFeatureExtractor.from_pretrained("model")
    assert from_model("model").columns == theirs.feature_size == 128


def test_the_command_takes_a_model_and_flags_beat_it(clips):
    config = {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": 128}
    Path("model").mkdir()
    write("model/preprocessor_config.json", "\ufeff" + json.dumps(config))
    said = run("fbank", "--model=model", "--pad-to=0", "wav.scp", "out.ark").stderr
    assert "preset from model; at 16000 Hz" in said
    expected = definitions.whisper(clips["spk1-utt1"] / 32768, total=0, bins=128)
    assert_as_good(read_ark("out.ark")["spk1-utt1"], expected)
    run("fbank", "--model=model", "--preset=whisper", "wav.scp", "out.ark", status=2)


def test_a_nemo_config_gives_nemos_features(speech):
    expected = definitions.parakeet(speech)
    assert_as_good(from_model(write("a.yaml", NEMO.replace("\n", "\r\n")))(speech), expected)
    with tarfile.open("a.nemo", "w:gz") as archive:
        (member := tarfile.TarInfo("./model_config.yaml")).size = len(NEMO)
        archive.addfile(member, io.BytesIO(NEMO.encode()))
    assert from_model(".") == from_model("a.nemo") == featkit.FrontEnd("parakeet")
    awkward = NEMO.replace("${model.", "${..").replace("true", '"true"') + "x: !!python/tuple [1]"
    assert from_model(write("a.yaml", awkward)) == from_model("a.nemo")


def test_nemos_defaults_are_20_ms_and_64_bins(speech):
    text = "preprocessor: {_target_: AudioToMelSpectrogramPreprocessor, normalize: NA}"
    emphasised = speech - 0.97 * np.append(0, speech[:-1])
    power = definitions.power(emphasised, 512, 160, 256, "zeros", 320, periodic=False)[:-1]
    expected = np.log(power @ definitions.filters(16000, 512, 64) + 2.0**-24)
    assert_as_good(from_model(write("a.yaml", text))(speech), expected)


@pytest.mark.parametrize(
    ("stamp", "is_old"),
    [
        ("nemo_version: 1.23.0", True),
        ("nemo_version: 2.4.0rc0", True),
        ("nemo_version: 2.4", True),
        ("target: nemo.collections.asr.models.EncDecCTCModel", True),
        ("nemo_version: 2.5.0", False),
        ("nemo_version: 2.10.0", False),
    ],
)
def test_nemo_before_2_5_reflects_and_keeps_the_last_frame(stamp, is_old):
    old = {"edges": "reflect", "drop_last_frame": False} if is_old else {}
    assert from_model(write("a.yaml", f"{NEMO}  {stamp}\n")) == featkit.FrontEnd("parakeet", **old)


def test_nemos_loader_is_that_of_evaluation_and_not_of_training():
    text = NEMO + "  train_ds: {trim_silence: true, augmentor: {speed: {prob: 1}}}\n"
    text += "  validation_ds: null\n  test_ds: {use_lhotse: true, channel_selector: 1}\n"
    expected = featkit.FrontEnd("parakeet", resampler="kaldi", channel=1)
    assert from_model(write("a.yaml", text)) == expected


@pytest.mark.parametrize(
    "text",
    [
        "frontend: default\nfrontend_conf: {fs: 16k}\nnormalize: global_mvn\n",
        "encoder: conformer\nbatch_bins: 4000000\nspecaug: specaug\n",
        "frontend: default\npreprocessor: default\npreprocessor_conf: {noise_apply_prob: 1}\n",
    ],
)
def test_espnet_takes_the_first_channel(speech, text):
    soundfile.write("two.wav", np.stack([speech, speech[::-1]], 1), 16000)
    assert_as_good(from_model(write("a.yaml", text))("two.wav"), definitions.espnet(speech))


def test_espnets_preprocessor_scales_and_pads(speech):
    text = "frontend: default\nspeech_volume_normalize: 0.5\npreprocessor_conf: {speech_length: 3}"
    samples = np.pad(0.5 * speech / abs(speech).max(), (0, 48000 - len(speech)))
    assert_as_good(from_model(write("a.yaml", text))(speech), definitions.espnet(samples))


def test_cam_plus_plus_has_its_own_front_end_whatever_its_config_says(speech, caplog):
    logs = reference_fbank(speech)
    front = from_model(write("a.yaml", FUNASR + "model: CAMPPlus\n"))
    assert_as_good(front(speech), logs - logs.mean(axis=0))
    assert not caplog.text


@pytest.mark.parametrize("text", [WENET, FUNASR])
def test_wenet_and_funasr_resample_as_torchaudio_does(speech, text):
    need("torch")
    import torch
    import torchaudio

    front = from_model(write("a.yaml", text))
    resampled = torchaudio.functional.resample(torch.tensor(speech), 8000, 16000).numpy()
    assert_as_good(front(speech, 8000), front(resampled))


def test_a_wenet_model_truncates_each_end_of_a_segment(voice):
    # 0.345 - 0.14 is a little under 0.205, so WeNet's script has 3,279 samples and a frame fewer.
    write("rec.wav", wav_bytes(voice))
    segments = write("segments", "utt rec 0.14 0.345\n")
    ours = extract("rec.wav", segments=segments, model=write("a.yaml", WENET))["utt"]
    np.testing.assert_array_equal(ours, featkit.fbank(voice[2240:5520]))
    assert len(extract("rec.wav", segments=segments, preset="wenet")["utt"]) == len(ours) - 1


@pytest.mark.parametrize("center", [True, False])
def test_espnet_with_other_settings_is_torchs_transform_and_librosas_filters(speech, center):
    need("torch"), need("librosa")
    import librosa
    import torch

    own = {"fs": "8k", "win_length": 401, "hop_length": 80, "window": "hamming", "center": center}
    own |= {"n_mels": 40, "fmin": 60, "fmax": 3800, "htk": True}
    window, samples = torch.hamming_window(401), torch.tensor(speech)
    spectra = torch.stft(samples, 512, 80, 401, window, center, return_complex=True).abs() ** 2
    weights = librosa.filters.mel(sr=8000, n_fft=512, n_mels=40, fmin=60, fmax=3800, htk=True)
    ours = from_model(write("a.yaml", json.dumps({"frontend_conf": own})))(speech)
    assert_as_good(ours, np.log(np.maximum(weights @ spectra.numpy(), 1e-10)).T)


def test_a_wenet_config_gives_wenets_features(speech):
    assert_as_good(from_model(write("a.yaml", WENET))(speech), featkit.fbank(speech))
    cepstra = from_model(
        write("a.yaml", "dataset_conf: {feats_type: mfcc, mfcc_conf: {num_ceps: 20}}")
    )
    assert_as_good(cepstra(speech), featkit.mfcc(speech, num_ceps=20, use_energy=False))
    assert "Run featkit mfcc" in run("fbank", "--model=a.yaml", "--print-config", status=2).stderr
    whisper = from_model(write("a.yaml", "dataset_conf: {feats_type: log_mel_spectrogram}"))
    assert_as_good(whisper(speech), definitions.whisper(speech, total=0))


@pytest.mark.parametrize("named", ["", "  cmvn_file: /somewhere/else/am.mvn\n"])
def test_funasr_applies_the_statistics_beside_its_config(speech, named):
    shift, scale = np.linspace(-14, -8, 560), np.linspace(0.1, 0.2, 560)
    layers = [
        f"<{name}> 560 560 \n<LearnRateCoef> 0 [ {' '.join(map(str, numbers))} ]\n"
        for name, numbers in (("AddShift", shift), ("Rescale", scale))
    ]
    Path("model").mkdir()
    write("model/am.mvn", f"<Nnet> \n<Splice> 560 560\n[ 0 ]\n{''.join(layers)}</Nnet> \n")
    write("model/config.yaml", FUNASR + named)
    write("kept.conf", (front := from_model("model")).config())
    Path("model/am.mvn").unlink()
    assert_as_good(front(speech), (definitions.funasr(speech) + shift) * scale)
    np.testing.assert_array_equal(featkit.FrontEnd.from_config("kept.conf")(speech), front(speech))


def test_funasr_without_its_statistics_gives_a_warning(caplog):
    from_model(write("config.yaml", FUNASR))
    assert "no CMVN is applied" in caplog.text
    with pytest.raises(featkit.DataError, match=r"lost\.mvn"):
        from_model(write("config.yaml", FUNASR + "  cmvn_file: lost.mvn\n"))


@pytest.mark.parametrize("name", ["touch ran |", "ark:touch ran |", "x; touch ran |", "-"])
def test_a_file_of_statistics_is_never_a_command(speech, name):
    write("x; touch ran |", "")
    write("config.yaml", f"frontend: WavFrontend\nfrontend_conf: {{cmvn_file: '{name}'}}")
    with pytest.raises(featkit.DataError, match=r"(?s)no plain file.*global_cmvn"):
        from_model("config.yaml")
    featkit.compute_cmvn(store("feats.ark", {"utt": featkit.fbank(speech)}), "stats")
    assert from_model("config.yaml", global_cmvn="stats").columns == 80
    assert not Path("ran").exists()


@pytest.mark.parametrize("name", ["touch ran |", "ark:touch ran |", "x; touch ran |"])
def test_a_command_as_cmvn_file_in_a_models_folder_is_refused(name):
    Path("model").mkdir()
    write("model/x; touch ran |", "")  # A file of that name is no safer.
    write("model/config.yaml", f"frontend: WavFrontend\nfrontend_conf:\n  cmvn_file: '{name}'\n")
    assert "--global-cmvn" in refused(from_model, "model")
    rows = np.random.default_rng(0).normal(size=(9, 80)).astype("f4")
    featkit.compute_cmvn(store("f.ark", {"a": rows}), "stats")
    assert from_model("model", global_cmvn="stats").columns == 80
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.json", '{"feature_extractor_type": "ClapFeatureExtractor"}', "is ClapFeatureExtractor"),
        ("a.json", '{"feature_extractor_type": "ASTFeatureExtractor", "x": 1}', "the setting x"),
        ("a.json", '{"feature_extractor_type": "ASTFeatureExtractor", "std": []}', "std is"),
        ("a.json", '{"feature_extractor_type": "WhisperFeatureExtractor", "n_fft": -4}', "least"),
        ("a.json", '{"hidden_size": 3}', "no front end"),
        ("a.json", "{", "cannot be read"),
        ("a.json", "[1]", "settings by name"),
        ("a.yaml", NEMO + "    exact_pad: true\n", "exact_pad is True"),
        (
            "a.yaml",
            NEMO + "    novelty: 1\n",
            "preprocessor: featkit does not know the setting nov",
        ),
        ("a.yaml", NEMO.replace("per_feature", "all_features"), "normalize is all_features"),
        ("a.yaml", NEMO.replace("MelSpectrogram", "MFCC"), "AudioToMFCCPreprocessor"),
        ("a.yaml", NEMO.replace("model.sample", "lost"), "not in this file"),
        ("a.yaml", "frontend: s3prl", "frontend is s3prl"),
        ("a.yaml", "frontend_conf: {frontend_conf: {use_wpe: true}}", "use_wpe is True"),
        ("a.yaml", FUNASR + "  lfr_x: 1\n", "the setting lfr_x"),
        ("a.yaml", WENET.replace("dither", "jitter"), "the setting jitter"),
        ("a.yaml", "x: !!python/object/apply:os.mkdir [ran]", "cannot be read"),
        ("a.yaml", WENET + "  pitch_conf: {}\n", "the setting pitch_conf"),
        ("a.yaml", "collate_conf: {}\ndataset_conf: {sort: true}", "no fbank_conf"),
        ("a.yaml", WENET + "  singal_channel_conf: {chanel: 1}\n", "the setting chanel"),
        ("a.yaml", NEMO + "  nemo_version: latest\n", "nemo_version is latest"),
        ("a.yaml", NEMO + "  validation_ds: {trim_silence: true}\n", "trim_silence is True"),
        ("a.yaml", NEMO + "  test_ds: {pad_min_duration: 1}\n", "pad_min_duration is 1"),
        ("a.yaml", NEMO + "  test_ds: {channel_selector: [0, 1]}\n", "channel_selector is"),
        ("a.yaml", "frontend: default\ninput_size: 83", "input_size is 83"),
        ("a.yaml", "frontend: default\nenh_separator: rnn", "enh_separator is rnn"),
        ("a.yaml", "frontend: default\npreprocessor: spk", "preprocessor is spk"),
        ("a.yaml", "frontend: default\npreprocessor_conf: {gain: 2}", "the setting gain"),
        ("a.yaml", "encoder: stft\nseparator: rnn\nbatch_type: folded", "no front end"),
        ("a.yaml", FUNASR + "model: Emotion2vec\n", "model is Emotion2vec"),
        ("a.yaml", FUNASR + "  cmvn_file: [a, b]\n", "cmvn_file is"),
        ("a.yaml", "model: CAMPPlus\nmodel_args: {feat_dim: 80}", "no front end"),
        ("a.yaml", "a: &a [*a]", "aliases stand for more than"),
        ("a.nemo", "no archive", "cannot be read"),
    ],
)
def test_what_featkit_does_not_know_is_refused_by_name(name, text, cause):
    with pytest.raises(featkit.DataError, match=f"^{name}.*{cause}"):
        from_model(write(name, text))
    assert not Path("ran").exists()


def aliases(levels, form):
    """Each level holds the one before it ten times. The last is called `top`."""
    lines = ["a0: &a0 {k: v}"]
    lines += [f"a{n + 1}: &a{n + 1} {form % ', '.join([f'*a{n}'] * 10)}" for n in range(levels)]
    return "\n".join([*lines, f"top: &top [*a{levels}]\n"])


USES_OF_AN_ALIAS = [
    "preprocessor: {_target_: *top}",
    "preprocessor: *top",
    "frontend: *top",
    "frontend: WavFrontend\nfrontend_conf: {cmvn_file: *top}",
]


@pytest.mark.parametrize("form", ["[%s]", "{<<: [%s]}"])
@pytest.mark.parametrize("use", USES_OF_AN_ALIAS)
def test_aliases_that_expand_hugely_are_refused_at_once(form, use):
    start = time.process_time()
    with pytest.raises(featkit.DataError, match="aliases stand for more than 1,000,000 values"):
        from_model(write("a.yaml", aliases(30, form) + use))
    assert time.process_time() - start < 2


@pytest.mark.parametrize("use", USES_OF_AN_ALIAS)
def test_a_message_shows_only_the_start_of_a_large_value(use):
    with pytest.raises(featkit.DataError, match=r"\[\[\[") as caught:
        from_model(write("a.yaml", aliases(5, "[%s]") + use))
    assert len(str(caught.value)) < 500


def test_ordinary_aliases_are_read():
    text = "usual: &usual {n_mels: 40}\nfrontend_conf: {<<: *usual, hop_length: 160}"
    assert from_model(write("a.yaml", text)) == featkit.FrontEnd(
        "espnet", num_mel_bins=40, hop_length=160
    )


def test_a_name_on_a_hub_is_not_downloaded():
    with pytest.raises(featkit.DataError, match="Nothing is downloaded"):
        from_model("openai/whisper-tiny")
