"""The peers, as programs: `python peers.py NAME THREADS wav.scp OUT_DIR`.

Each thread takes its own share of the list and writes its own archive, which is the fastest
arrangement for them: no queue, no lock, no order to keep.
"""

import struct
import sys
import threading


def decoding():
    import soundfile

    def only_decode(path):
        soundfile.read(path, dtype="int16")

    return only_decode


def moving():
    """Reads the file into memory that is used again, and gives as many bytes as the features."""
    import numpy as np

    local = threading.local()

    def only_move(path):
        if not hasattr(local, "memory"):
            local.memory = np.empty(2**21, np.uint8)
        with open(path, "rb", buffering=0) as file:
            frames = ((file.readinto(local.memory) - 44) // 2 - 400) // 160 + 1
        return local.memory[: frames * 320].reshape(frames, 320)

    return only_move


def asrfront():
    import soundfile
    from asrfront.sensevoice import fbank_raw

    return lambda path: fbank_raw(soundfile.read(path, dtype="int16")[0])


def torchaudio():
    import soundfile
    import torch
    from torchaudio.compliance.kaldi import fbank

    def compute(path):
        samples = torch.from_numpy(soundfile.read(path, dtype="int16")[0]).float()
        return fbank(samples[None], num_mel_bins=80, energy_floor=0.0).numpy()

    return compute


def run_share(compute, lines, stem):
    with open(f"{stem}.ark", "wb") as ark, open(f"{stem}.scp", "w") as scp:
        offset = 0
        for key, path in map(str.split, lines):
            if (matrix := compute(path)) is not None:
                offset += ark.write(f"{key} ".encode())
                scp.write(f"{key} {ark.name}:{offset}\n")
                offset += ark.write(struct.pack("<5sbibi", b"\0BFM ", 4, len(matrix), 4, 80))
                offset += ark.write(matrix.data)


def main(name, count, wav_scp, folder):
    compute, count = globals()[name](), int(count)
    with open(wav_scp) as file:
        lines = file.readlines()
    failures = []
    threading.excepthook = failures.append
    threads = [
        threading.Thread(target=run_share, args=(compute, lines[i::count], f"{folder}/{i}"))
        for i in range(count)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if failures:
        raise failures[0].exc_value


if __name__ == "__main__":
    main(*sys.argv[1:])
