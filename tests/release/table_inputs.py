"""The stored features that both sides read. The release makes them, or else NumPy does."""

import pickle

import numpy as np

from tests.release.audio_inputs import lines, speakers_of
from tests.release.case import command
from tests.support.kaldi import read_ark

KEYS = ["first", "second", "long", "long_next"]
LIST = {"first": "short", "second": "medium", "long": "long", "long_next": "short"}


def _write_with_numpy(folder, table):
    np.savez_compressed(folder / "deflated.npz", **{k: v.round() for k, v in table.items()})
    np.savez(folder / "half.npz", **{k: v.astype("f2") for k, v in table.items()})
    (folder / "feats.pkl").write_bytes(pickle.dumps(table))
    (folder / "fortran").mkdir()
    (folder / "spoiled").mkdir()
    for key, matrix in table.items():
        np.save(folder / f"fortran/{key}.npy", np.asfortranarray(matrix))
        spoiled = matrix.copy()
        if key == "long":
            spoiled[-3, 5] = np.nan
        np.save(folder / f"spoiled/{key}.npy", spoiled)


def _write_lists(folder):
    places = dict(line.split() for line in (folder / "feats.scp").read_text().splitlines())
    cuts = {"a": "first 0 1", "b": "long 0.5 359.25", "c": "long 100.004 100.086"}
    cuts |= {"d": "second 3.333 31.2", "e": "long 20 -1", "f": "long_next 0.25 1.5"}
    captions = [("first", 0, 1), ("long", 1.25, 355.5), ("long", 7, 7.001), ("long", 350, 400)]
    (folder / "cut_feats.ark").write_bytes((folder / "feats.ark").read_bytes()[:-200_000])
    cut = places["long"].replace("feats.ark", "cut_feats.ark")
    texts = {
        "ranges.scp": lines(places | {"long": places["long"] + "[17:35000,3:78]"}),
        "piped.scp": lines(places | {"long": "cat in/fortran/long.npy |"}),
        "stale.scp": lines(places | {"long": cut, "second": "in/feats.ark:3"}),
        "keys": "long\nfirst\n",
        "speakers": lines(speakers_of(KEYS)),
        "text": lines({key: f"the words of {key}" for key in KEYS}),
        "cuts": lines(cuts),
        "bad_cuts": lines(cuts | {"g": "long 10 900", "h": "absent 0 1"}),
        "captions": "".join(f"{key}\t{a}\t{b}\tseen at {a}\n" for key, a, b in captions),
    }
    for name, text in texts.items():
        (folder / name).write_text(text)


def write_tables(folder, release):
    def run(line):
        release.check(command(line), folder.parent)

    audio = {key: f"in/{size}/{size}_wav16.wav" for key, size in LIST.items()}
    (folder / "tables.scp").write_text(lines(audio))
    run("fbank in/tables.scp in/feats.ark in/feats.scp")
    _write_with_numpy(folder, read_ark(folder / "feats.ark"))
    _write_lists(folder)
    run("fbank --dither 1 in/tables.scp in/dithered.ark")
    run("fbank in/tiny.scp in/many.ark in/many.scp")
    run("mfcc in/tables.scp ark,t:in/text.ark")
    run("convert --dtype float64 in/feats.scp in/double.ark")
    for name, method in (("cm", 2), ("cm2", 3), ("cm3", 5)):
        run(f"convert --compress --compression-method {method} in/feats.scp in/{name}.ark")
    for output in ("npy:in/npy", "htk:in/htk", "pickle:in/pickle", "in/feats.npz"):
        run(f"convert in/feats.scp {output}")
    run("pack --text in/text --labels in/speakers in/feats.scp in/pack")
    run("cmvn in/feats.scp in/global.stats")
    run("cmvn in/feats.scp in/global.json")
    run("cmvn in/feats.scp ark:in/utterance.stats")
    run("cmvn --utt2spk in/speakers in/feats.scp in/speaker.ark")
