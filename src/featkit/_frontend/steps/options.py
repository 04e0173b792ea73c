"""The list of the steps of --then, and those of their options that other commands share.

`--help` and `featkit kaldi` start without NumPy, so nothing here may import it.
"""

import re

from featkit import _limits as limits
from featkit._errors import UsageError
from featkit._options.declare import Options, option, option_group

# One row for each step of --then: its name with any argument, as --help shows it, and the module
# of `featkit._frontend` that defines its `StepProgram`. Each must be a program that Kaldi has,
# since `featkit kaldi` and its --link offer every row as one.
STEP_MODULES = {
    "add-deltas": "steps.deltas",
    "splice-feats": "steps.rearrange",
    "apply-cmvn STATS": "steps.cmvn",
    "apply-cmvn-sliding": "steps.cmvn",
    "transform-feats MATRIX": "steps.projection",
    "subsample-feats": "steps.rearrange",
    "select-feats COLUMNS": "steps.rearrange",
    "select-voiced-frames [VAD]": "steps.voicing",
    "process-kaldi-pitch-feats": "pitch.processing",
}
STEP_USAGES = tuple(STEP_MODULES)

# The end of a warning that starts with the name of a step or a program that decides by energy.
NOT_ENERGY = (
    "takes the first column for the log energy, which in these features it is not. "
    "Use plain MFCC, or fbank with --use-energy."
)

_COLUMN_RANGE = re.compile(r"([0-9]{1,7})(?: *- *([0-9]{1,7}))?")


# The docstring of an option group is its heading in --help.
@option_group
class VadOptions(Options):
    """Voice activity"""

    vad_energy_threshold: float = option(
        5.0, "A frame is loud if its first column is above this...", low=-1e30, high=1e30
    )
    vad_energy_mean_scale: float = option(
        0.5, "...plus so many times that column's mean.", low=0, high=1e6
    )
    vad_frames_context: int = option(0, "Frames on each side that have a say.", low=0, high=10**9)
    vad_proportion_threshold: float = option(
        0.6, "The share of them that must be loud.", low=0, high=1
    )


@option_group
class ComputeVadOptions(VadOptions):
    """Voice activity"""

    omit_unvoiced_utts: bool = option(False, "Leave out utterances with no voiced frame.")


def parse_columns(text: str, what: str) -> list[int]:
    """Parse columns as select-feats spells them: 0-12,20,24-22. Errors call the text `what`.

    A colon is refused, because 0:5 is five columns in Python, six in an scp's range, and only
    column 0 for Kaldi's select-feats, which stops reading a number at anything but a digit.
    """
    columns: list[int] = []
    for part in text.removesuffix(",").split(","):
        match = _COLUMN_RANGE.fullmatch(part.strip())
        if not match:
            hint = "Write 0-12 or 0,2,5-9. Columns count from 0, and a range includes both ends."
            raise UsageError(f"{what} cannot be '{text:.200}'", hint)
        first, last = int(match[1]), int(match[2] or match[1])
        if len(columns) + abs(last - first) >= limits.COLUMNS:
            raise UsageError(f"{what} cannot be more than {limits.COLUMNS}", "Name fewer.")
        columns += range(first, last + 1) if first <= last else range(first, last - 1, -1)
    return columns


def parse_skip_dims(text: str, what: str) -> list[int]:
    """Parse columns as --skip-dims spells them: 13:14:15. Errors call the text `what`."""
    if not re.fullmatch("([0-9]{1,7}(:[0-9]{1,7})*)?", text):
        raise UsageError(f"{what} cannot be '{text}'", "Write 13:14:15, from 0.")
    return [int(word) for word in text.split(":") if word]
