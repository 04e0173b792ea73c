"""Small Kaldi data directories made of the committed clips, and what Kaldi asks of one."""

from pathlib import Path

import numpy as np

from tests.support.files import CLIPS, clip_samples, wav_bytes


def make_data_dir(name="data/train", recordings=12, segments=0):
    """Three speakers. With `segments`, each recording is cut into so many of half a second."""
    folder, audio = Path(name), Path("audio")
    folder.mkdir(parents=True)
    audio.mkdir(exist_ok=True)
    speech = np.concatenate([clip_samples(path) for path in sorted(CLIPS.iterdir())])
    lists = {"wav.scp": [], "segments": [], "utt2spk": [], "text": []}
    for number in range(recordings):
        speaker = "abc"[3 * number // recordings]
        recording = f"{speaker}-{number:03d}"
        samples = np.roll(speech, 7919 * number)[: 8000 * max(1, segments) + 160 * (number % 9)]
        (audio / f"{recording}.wav").write_bytes(wav_bytes(samples))
        lists["wav.scp"].append(f"{recording} audio/{recording}.wav")
        keys = [f"{recording}-{i:02d}" for i in range(segments)]
        lists["segments"] += [f"{k} {recording} {i / 2} {i / 2 + 0.5}" for i, k in enumerate(keys)]
        lists["utt2spk"] += [f"{key} {speaker}" for key in keys or [recording]]
        lists["text"] += [f"{key} SOME WORDS" for key in keys or [recording]]
    for list_name, lines in lists.items():
        if lines:
            (folder / list_name).write_text("".join(f"{line}\n" for line in lines))
    return folder


def read_list(path):
    return dict(line.partition(" ")[::2] for line in Path(path).read_text().splitlines())


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def stored_bytes(folder):
    """Everything that must not depend on how the work was shared out."""
    folder = Path(folder)
    names = ["utt2num_frames", "utt2dur", "feats_shape", "frame_shift", "global_cmvn.stats"]
    contents = {name: (folder / name).read_bytes() for name in names}
    for index in ("feats.scp", "cmvn.scp"):
        places = [place.rsplit(":", 1) for place in read_list(folder / index).values()]
        archives = dict.fromkeys(path for path, _ in places)
        contents[index] = b"".join(Path(path).read_bytes() for path in archives)
    return contents


def assert_valid(folder):
    """The rules of Kaldi's validate_data_dir.sh, which is no part of its binary package."""
    folder, lists = Path(folder), {}
    by_utterance = ["utt2spk", "feats.scp", "text", "utt2dur", "utt2num_frames", "feats_shape"]
    by_speaker = ["spk2utt", "cmvn.scp", "spk2gender", "spk2warp"]
    for name in [*by_utterance, *by_speaker, "segments", "wav.scp", "reco2dur"]:
        if (folder / name).exists():
            data = (folder / name).read_bytes()
            keys = [line.split()[0] for line in data.splitlines()]
            assert data.endswith(b"\n") and b"\r" not in data and keys == sorted(set(keys)), name
            lists[name] = read_list(folder / name)
    assert lists.keys() >= {"utt2spk", "spk2utt", "feats.scp", "cmvn.scp", "utt2dur"}
    pairs = [(key, owner) for owner, keys in lists["spk2utt"].items() for key in keys.split()]
    assert pairs == list(lists["utt2spk"].items())
    recordings = {rest.split()[0] for rest in lists.get("segments", {}).values()}
    for names, keys in [
        ([*by_utterance, "segments"], lists["utt2spk"].keys()),
        (by_speaker, lists["spk2utt"].keys()),
        (["wav.scp", "reco2dur"], recordings or lists["utt2spk"].keys()),
    ]:
        for name in lists.keys() & names:
            assert lists[name].keys() == keys, name
    assert all(float(x) > 0 for name in ("utt2dur", "utt2num_frames") for x in lists[name].values())
