"""Where the back ends on torch are tested: on the GPU if there is one, and else on the CPU."""

import os

from tests.support.oracles import need

BACKENDS = ["torch", "triton", "torchaudio"]
# `make gpu-check` must do without these.
NOT_BESIDE_A_CARD = ("soundfile", "kaldiio", "av", "soxr")


def device():
    need("torch")
    import torch

    if torch.cuda.is_available():
        return "cuda"
    os.environ["TRITON_INTERPRET"] = "1"  # It must be set before Triton is first imported.
    return "cpu"


def where(backend):
    if backend == "cpu":
        return {"backend": backend, "device": "cpu"}
    need(backend)
    return {"backend": backend, "device": device()}
