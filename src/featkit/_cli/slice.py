"""`featkit slice`."""

from typing import Any

import click

from featkit._cli import shared
from featkit._cli.flags import Flag, KaldiCommand

_PARAMETERS: list[click.Parameter] = [
    *shared.arguments("source", "segments", "output", "index?"),
    Flag(
        "--rule",
        heading="Cutting",
        metavar="NAME",
        help="How times become frames: kaldi as extract-feature-segments, ranges as "
        "subsegment_data_dir.sh, or captions for a caption list.  [default: kaldi]",
    ),
    shared.number(
        "--frame-length",
        "Cutting",
        "MS",
        "For the rule kaldi.  [default: from IN's record, else 25]",
    ),
    shared.switch(
        "--snip-edges",
        "Cutting",
        "For the rule kaldi: drop frames that cross the end.  "
        "[default: from IN's record, else true]",
    ),
    shared.number(
        "--min-segment-length", "Cutting", "X", "Leave out slices of up to so many seconds."
    ),
    Flag("--columns", heading="Cutting", metavar="LIST", help="Keep only these, such as 0-12,40."),
    *shared.frame_rate(),
    *shared.origin("if featkit did not write it: for the frame rate, length and edges"),
    *shared.reading(),
    *shared.output(),
    shared.jobs(),
    *shared.kaldis_standard_flags(),
]


@click.command("slice", cls=KaldiCommand, usage="IN SEGMENTS OUT [OUT_SCP]", params=_PARAMETERS)
def slice_(**flags: Any) -> None:
    """Cut stored features by time.

    IN and OUT are as for convert. SEGMENTS has lines of KEY RECORDING START END, in seconds. With
    --rule captions it has ID, START, END and a sentence between tabs, and the keys are ID-0000,
    ID-0001 and so on. An OUT that ends in .scp gets ranges into IN, and copies nothing.

    \b
    Examples:
      featkit slice feats.scp segments out.ark out.scp
      featkit slice --rule ranges feats.scp segments ranges.scp
      featkit slice --rule captions --frame-rate 5 videos/ captions.tsv npy:slices
    """
    summary = shared.run_job("slice", "slice.slice_features", flags)
    rate = f"; {summary.frame_rate:g} frames a second, from {summary.frame_rate_origin}"
    shared.summarise("slice", summary, more=rate)
