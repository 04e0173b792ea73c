"""Messages are written with flags. A caller in Python is told the keywords that they stand for."""

import re
from collections.abc import Collection

# Only these are changed, so that another program's flags and the user's text stay as they are.
# A test keeps them current.
FLAGS = """
    add-delta-pitch add-normalized-log-pitch add-pov-feature add-raw-log-pitch against
    allow-downsample allow-empty-filters allow-upsample audio-column audio-root backend binary
    blackman-coeff captions cepstral-lifter cepstral-scale channel chunk cmvn columns
    command-timeout compress compress-factor compression-method config data-dir debug-mel delay
    delta-pitch delta-pitch-noise-stddev delta-pitch-scale delta-window deviation-offset device
    dither drop-last-frame dtype dynamic-range edges end-column end-token energy-floor
    exact-pitch-frames feat-dir
    features fix-data-dir format frame-length frame-rate frame-shift frames-per-chunk framing
    global-cmvn high-freq hop-length htk-compat htk-in jobs key-column keys labels log-base
    log-floor log-offset low-freq lowpass-cutoff lowpass-filter-width lpc-order max-f0
    max-feature-vectors max-frames-latency mel-norm mel-scale min-duration min-f0
    min-segment-length model n-fft nccf-ballast nccf-ballast-online no-sync norm-vars
    normalization-left-context normalization-right-context normalize-peak num-ceps num-mel-bins
    omit-unvoiced-utts output-format pad-to pad-with part parts penalty-factor periodic-window
    pitch-config pitch-options pitch-scale pov-offset pov-scale power-offset
    preemphasis-coefficient preemphasis-scope preset print-args process raw-energy
    recompute-frame rejects relocate remove-dc-offset resample-frequency resampler
    return-raw-fft round-to-power-of-two rule sample-frequency sample-scale scheduler seed
    segment-rounding segments shard-size shuffle simulate-first-pass-online skip-bad snip-edges
    soft-min-f0 speaker-column speed speed-dir sphinx-in srand stack-edges stack-fill
    stack-frames stack-shift start-column start-token subtract-mean text text-column then
    tolerance trust-pickle unit unit-variance unknown-token upsample-filter-width use-energy
    use-log-fbank use-power utt2spk vad-energy-mean-scale vad-energy-threshold
    vad-frames-context vad-proportion-threshold value-scale value-shift variance-offset verbose
    vocab vtln-high vtln-low vtln-map vtln-warp win-length window-type with-pitch write-cuts
    write-num-frames write-segments write-text write-utt2dur write-utt2spk
"""
_COMMANDS = "fbank|mfcc|vad|kaldi|convert|cmvn|pack|inspect"
_QUOTED = rf"`[^`\n]*`|(?<!\w)'[^'\n]*'|^  \| .*|\b(?:{_COMMANDS}) --\S+"
_FLAG = re.compile(
    rf"{_QUOTED}|(?<![\w/.-])--([a-z][\w-]*)"
    r"(?:(?:=| (?=[0-9]|all\b|each\b|mix\b))([\w%.,]*[\w%]))?",
    re.MULTILINE,
)
_NUMBERS = re.compile(r"[0-9.]+(,[0-9.]+)*")


def in_python(text: str, more: Collection[str] = ()) -> str:
    """`more` are keywords that are none of featkit's, but that the caller gave."""

    def spelled(match: re.Match[str]) -> str:
        name, value = (match[1] or "").replace("-", "_"), match[2]
        if match[1] not in FLAGS.split() and name not in more:
            return match[0]
        if value is None:
            return name
        if _NUMBERS.fullmatch(value):
            return f"{name}=({value.replace(',', ', ')})" if "," in value else f"{name}={value}"
        return f"{name}={value.title() if value in ('true', 'false') else repr(value)}"

    return _FLAG.sub(spelled, text)
