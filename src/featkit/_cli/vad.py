"""`featkit vad`."""

from typing import Any

import click

from featkit._cli import shared
from featkit._cli.flags import Flag, KaldiCommand, config_flag, flags_of
from featkit._frontend.steps.options import ComputeVadOptions

_DIRECTORY = "Data directory"
_PARAMETERS: list[click.Parameter] = [
    *shared.arguments("source?", "output?", "index?"),
    *flags_of(ComputeVadOptions),
    Flag(
        "--data-dir",
        heading=_DIRECTORY,
        metavar="DIR",
        help="Read its feats.scp, and leave vad.scp in it. A second run does only what is missing "
        "or stale.",
    ),
    shared.feat_dir(),
    *shared.parts(),
    *shared.reading(),
    shared.switch(
        "--binary", "Output", "If false, a plain OUT is a text archive.  [default: true]"
    ),
    *shared.leaving_out(),
    shared.no_sync(),
    shared.jobs(),
    config_flag(),
    *shared.kaldis_standard_flags(),
]


@click.command(cls=KaldiCommand, usage="(IN OUT [OUT_SCP] | --data-dir DIR)", params=_PARAMETERS)
def vad(**flags: Any) -> None:
    """Decide which frames are voiced, as compute-vad does.

    IN holds features whose first column is the log energy, as that of mfcc is. OUT gets vectors of
    ones and zeros. Both are as for convert. To keep the voiced frames, use --then
    select-voiced-frames.

    \b
    Examples:
      featkit vad mfcc.scp vad.ark vad.scp
      featkit vad --config=conf/vad.conf --data-dir data/train --feat-dir mfcc
    """
    summary = shared.run_job("vad", "vad.compute_vad", flags)
    shared.summarise(
        "vad", summary, counts=shared.made(summary, flags["part"]), filtered="unvoiced"
    )
