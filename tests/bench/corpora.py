"""Corpora of any size, cut at seeded places from a folder of speech."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import soundfile

RATE = 16000


class Corpora:
    """Each is made once, in `store`, which processes may share. `folder` is for outputs."""

    def __init__(self, speech, folder, scale, store=None):
        self.folder, self.scale, self.store = Path(folder), scale, Path(store or folder)
        paths = sorted(path for path in Path(speech).rglob("*") if path.suffix in (".flac", ".wav"))
        clips = [soundfile.read(path, dtype="int16") for path in paths]
        clips = [samples for samples, rate in clips if rate == RATE and samples.ndim == 1]
        if not clips:
            raise SystemExit(f"{speech} has no mono 16 kHz WAV or FLAC files")
        speech = np.concatenate(clips)
        self.speech = np.resize(speech, max(len(speech), 60 * RATE))

    def _cuts(self, hours, shortest, longest):
        rng, left = np.random.default_rng(0), hours * self.scale * 3600 * RATE
        while left > 0:
            length = int(rng.uniform(shortest, longest) * RATE)
            start = rng.integers(len(self.speech) - length)
            yield self.speech[start : start + length]
            left -= length

    def files(self, hours, extension, shortest=2, longest=22):
        """The path of a wav.scp."""
        cuts = self._cuts(hours, shortest, longest)
        return self._saved(f"{hours}h-{shortest}-{longest}", extension, cuts)

    def tiny_files(self, count, extension="wav"):
        """The path of a wav.scp with so many files of 50 ms, at any scale."""
        cuts = itertools.islice(self._cuts(math.inf, 0.05, 0.05), count)
        return self._saved(f"{count}-tiny", extension, cuts)

    def _saved(self, name, extension, cuts):
        folder = self.store / f"{name}-{extension}"
        if folder.exists():
            return folder / "wav.scp"
        folder.mkdir()

        def save(numbered):
            number, samples = numbered
            path = folder / f"utt{number:06d}.{extension}"
            soundfile.write(path, samples, RATE)
            return f"{path.stem} {path}\n"

        with ThreadPoolExecutor(2) as pool:
            lines = pool.map(save, enumerate(cuts))
            (folder / "wav.scp").write_text("".join(lines))
        return folder / "wav.scp"

    def recording(self, hours, count=1):
        """The paths of a wav.scp with so many long WAV files, and of their segments."""
        folder = self.store / f"{hours}h-{count}-recordings"
        if folder.exists():
            return folder / "wav.scp", folder / "segments"
        folder.mkdir()
        cuts, lines, files = list(self._cuts(hours, 2, 22)), [], []
        for index, numbers in enumerate(np.array_split(range(len(cuts)), count)):
            name, start = f"long{index:02d}", 0
            files.append(f"{name} {folder / name}.wav\n")
            with soundfile.SoundFile(folder / f"{name}.wav", "w", RATE, 1) as file:
                for number in numbers:
                    file.write(cuts[number])
                    end = start + len(cuts[number])
                    lines.append(f"utt{number:06d} {name} {start / RATE:.2f} {end / RATE:.2f}\n")
                    start = end
        (folder / "wav.scp").write_text("".join(files))
        (folder / "segments").write_text("".join(lines))
        return folder / "wav.scp", folder / "segments"
