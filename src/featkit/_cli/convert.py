"""`featkit convert`."""

from typing import Any

import click

from featkit._cli import shared
from featkit._cli.flags import Flag, KaldiCommand, config_flag, flags_of
from featkit._errors import UsageError
from featkit._frontend.options import ThenOptions

_PARAMETERS: list[click.Parameter] = [
    *shared.arguments("source", "output", "index?"),
    shared.file(
        "--keys", "Input", "Take only the keys that start this file's lines, in IN's order."
    ),
    Flag(
        "--relocate",
        heading="Input",
        metavar="OLD=NEW",
        multiple=True,
        help="The archives that an scp names under OLD have moved to NEW. May be repeated.",
    ),
    shared.switch("--htk-in", "Input", "Every value is HTK's, also inside an archive."),
    shared.switch("--sphinx-in", "Input", "Every value is Sphinx's."),
    *shared.frame_rate(" For --write-utt2dur and HTK."),
    *shared.reading(),
    shared.file("--cmvn", "CMVN", "Subtract the means of these statistics: global, or a table."),
    shared.file("--utt2spk", "CMVN", "The speaker of each utterance, for statistics by speaker."),
    shared.switch("--norm-vars", "CMVN", "Divide by the standard deviations too."),
    *flags_of(ThenOptions),
    *shared.output(),
    shared.jobs(),
    config_flag(),
    *shared.kaldis_standard_flags(),
]


@click.command(cls=KaldiCommand, usage="IN OUT [OUT_SCP]", params=_PARAMETERS)
def convert(relocate: tuple[str, ...], **flags: Any) -> None:
    """Copy features to another format, as copy-feats does.

    IN is a Kaldi read specifier, - for standard input, x.ark, x.scp, x.npy, x.npz, x.pkl, x.pt, a
    data directory, or a folder with a file for each key. OUT is an archive or a Kaldi specifier,
    npy:DIR, pickle:DIR, htk:DIR, x.npz, x.pkl, x.pt or x.npy. An OUT that ends in .scp is only an
    index into IN, and copies nothing.

    \b
    Examples:
      featkit convert --compress feats.scp small.ark small.scp
      featkit convert --dtype float16 --cmvn global_cmvn feats.scp feats.npz
      featkit convert --then add-deltas --then 'splice-feats --left-context=2' feats.scp wide.ark
      featkit convert feats.ark feats.scp
      featkit convert --relocate /old/exp=/new/exp feats.scp moved.scp
    """
    moves = [move.partition("=") for move in relocate]
    if not all(all(move) for move in moves):
        raise UsageError("--relocate takes OLD=NEW", "For example: --relocate /old/exp=/new/exp.")
    flags["relocate"] = {old: new for old, _, new in moves}
    shared.summarise("convert", shared.run_job("convert", "convert.convert", flags))
