"""A corpus made of the committed clips, in each way that a recording can be given."""

import shlex

import numpy as np
import soundfile

import featkit
from tests.support.files import CLIPS, clip_samples

_RATE = 16000
_SEGMENTS = 6  # of each recording
_SEGMENT_SECONDS = 5


def build(folder, recordings):
    """Writes the data directory data/, feats.scp with an archive for each recording, and long.scp.

    That lists one whole recording of each kind.
    """
    data = folder / "data"
    data.mkdir(parents=True)
    speech = np.concatenate([clip_samples(path) for path in sorted(CLIPS.iterdir())])
    lists = {"wav.scp": [], "segments": [], "utt2spk": [], "text": []}
    for number in range(recordings):
        name = f"rec{number:04d}"
        path = folder / f"{name}.{'flac' if number % 3 == 1 else 'wav'}"
        # Each is another stretch, so that two utterances that change places are seen.
        samples = np.resize(np.roll(speech, 997 * number), _SEGMENTS * _SEGMENT_SECONDS * _RATE)
        soundfile.write(path, samples, _RATE)
        source = f"cat {shlex.quote(str(path))} |" if number % 3 == 2 else path
        lists["wav.scp"].append(f"{name} {source}\n")
        for start in range(0, _SEGMENTS * _SEGMENT_SECONDS, _SEGMENT_SECONDS):
            key = f"{name}-{start:02d}"
            lists["segments"].append(f"{key} {name} {start} {start + _SEGMENT_SECONDS}\n")
            lists["utt2spk"].append(f"{key} {name}\n")
            lists["text"].append(f"{key} from {start} on\n")
    for name, lines in lists.items():
        (data / name).write_text("".join(lines))

    (folder / "long.scp").write_text("".join(lists["wav.scp"][:3]))

    index, cuts = [], folder / "cuts"
    for number in range(recordings):
        cuts.write_text("".join(lists["segments"][number * _SEGMENTS :][:_SEGMENTS]))
        ark, scp = folder / f"{number}.ark", folder / "feats.scp"
        featkit.extract_fbank(
            data / "wav.scp", ark, scp, segments=cuts, allow_commands=True, device="cpu"
        )
        index.append(scp.read_text())
    (folder / "feats.scp").write_text("".join(index))
