"""compute-fbank-feats and its like: featkit's own commands, with Kaldi's defaults and options."""

import functools

from featkit._commands.extract import extract_features
from featkit._commands.kaldi.program import KaldiCall, KaldiProgram
from featkit._frontend.kinds import FEATURE_KINDS
from featkit._frontend.presets import PRESETS
from featkit._frontend.settings import extraction_fields
from featkit._job.summaries import TableSummary
from featkit._options.declare import OptionField

# The options of Kaldi's programs that featkit counts as input or output, and not as features.
_JOB_OPTIONS = (
    "channel",
    "min_duration",
    "write_utt2dur",
    "output_format",
    "max_feature_vectors",
    "debug_mel",
)
_DESCRIPTIONS = {
    "fbank": "log-mel features",
    "mfcc": "mel-frequency cepstra",
    "plp": "cepstra by perceptual linear prediction",
    "spectrogram": "the log power spectrum",
    "pitch": "each frame's voicing (NCCF) and pitch",
}


def _program(kind: str) -> KaldiProgram:
    return KaldiProgram(
        name="compute-kaldi-pitch-feats" if kind == "pitch" else f"compute-{kind}-feats",
        usage="WAV OUT",
        help=f"Compute {_DESCRIPTIONS[kind]}, as featkit {kind} --preset kaldi does.",
        fields=_kaldi_fields(kind),
        function=functools.partial(_compute, kind),
        defaults=PRESETS["kaldi"],
        reads_configs=True,
    )


def _compute(kind: str, call: KaldiCall) -> TableSummary:
    audio, output = call.arguments
    flags = {**vars(call.job_options), **call.given}
    return extract_features(audio, output, features=kind, preset="kaldi", device="cpu", **flags)


def _kaldi_fields(kind: str) -> dict[str, OptionField]:
    """The options that Kaldi's program has. --seed and the --allow options are offered too."""
    options = FEATURE_KINDS[kind]
    names = [
        name
        for group in options.groups
        for name, field in group.fields().items()
        if name == "seed" or (field.metadata["in_kaldi"] and not field.metadata["if_set"])
    ]
    names += _JOB_OPTIONS
    if "vtln_warp" in names:
        names += ["vtln_map", "utt2spk"]
    fields = extraction_fields(kind)
    return {
        name: fields[name]
        for name in names
        if name not in options.kaldi_lacks or name.startswith("allow_")
    }


PROGRAMS = [_program(kind) for kind in FEATURE_KINDS]
