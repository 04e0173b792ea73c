"""compute-fbank-feats and its like: featkit's own commands, with Kaldi's defaults and options."""

import functools

from featkit._commands.extract import extract_features
from featkit._commands.kaldi.program import KaldiCall, KaldiProgram
from featkit._frontend.kinds import FEATURE_KINDS
from featkit._frontend.presets import PRESETS
from featkit._frontend.settings import extraction_fields
from featkit._job.summaries import TableSummary

_OF_INPUT = "channel", "min_duration"
_OF_OUTPUT = "write_utt2dur", "output_format", "max_feature_vectors", "debug_mel"
_ABOUT = {
    "fbank": "log-mel features",
    "mfcc": "mel-frequency cepstra",
    "plp": "cepstra by perceptual linear prediction",
    "spectrogram": "the log power spectrum",
    "pitch": "each frame's voicing (NCCF) and pitch",
}


def _run(kind: str, call: KaldiCall) -> TableSummary:
    options = {**vars(call.flags), **call.given}
    return extract_features(*call.arguments, features=kind, preset="kaldi", device="cpu", **options)


def _tool(kind: str) -> KaldiProgram:
    own, known = FEATURE_KINDS[kind], extraction_fields(kind)
    names = [
        name
        for group in own.groups
        for name, field in group.fields().items()
        if name == "seed" or (field.metadata["in_kaldi"] and not field.metadata["if_set"])
    ]
    names += _OF_INPUT + _OF_OUTPUT + (("vtln_map", "utt2spk") if "vtln_warp" in names else ())
    return KaldiProgram(
        f"compute-{'kaldi-pitch' if kind == 'pitch' else kind}-feats",
        "WAV OUT",
        f"Compute {_ABOUT[kind]}, as featkit {kind} --preset kaldi does.",
        {name: known[name] for name in names if name not in own.kaldi_lacks or "allow" in name},
        functools.partial(_run, kind),
        PRESETS["kaldi"],
        reads_configs=True,
    )


PROGRAMS = list(map(_tool, FEATURE_KINDS))
