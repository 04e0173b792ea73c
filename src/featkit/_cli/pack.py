"""`featkit pack`."""

from typing import Any

import click

from featkit._cli import shared
from featkit._cli.flags import Flag, KaldiCommand


def _word(name: str, heading: str, metavar: str, help: str) -> Flag:
    return Flag(name, heading=heading, metavar=metavar, help=help)


_PARAMETERS: list[click.Parameter] = [
    *shared.arguments("source", "output"),
    shared.file("--text", "Input", "Transcripts: lines of KEY WORDS."),
    shared.file(
        "--labels", "Input", "A label for each key, such as utt2spk; or a sequence of integers."
    ),
    shared.file("--captions", "Input", "Cut IN by this caption list, as slice does."),
    *shared.frame_rate(" For --captions it is never assumed."),
    *shared.origin("for the pack to record, or that is to be computed from audio"),
    *shared.reading(),
    *shared.of_audio("frame_shift", "seed"),
    shared.file("--global-cmvn", "Audio", "As for fbank."),
    shared.file("--vocab", "Vocabulary", "A token on each line.  [default: built from the text]"),
    _word("--unit", "Vocabulary", "NAME", "word or char.  [default: word]"),
    _word("--start-token", "Vocabulary", "WORD", "[default: <s>]"),
    _word("--end-token", "Vocabulary", "WORD", "[default: </s>]"),
    _word("--unknown-token", "Vocabulary", "WORD", "[default: <unk>]"),
    _word(
        "--shard-size", "Output", "SIZE", "The most bytes in a shard, such as 500M.  [default: 1G]"
    ),
    shared.switch("--shuffle", "Output", "Mix the records across the shards.  [default: true]"),
    shared.number("--seed", "Output", "N", "Seeds the shuffle.  [default: 0]"),
    *shared.output(),
    shared.jobs(),
]


@click.command(cls=KaldiCommand, usage="IN OUT_DIR", params=_PARAMETERS)
def pack(**flags: Any) -> None:
    """Join features, text and labels into a folder to train on.

    IN is as for convert, or it is AUDIO as for fbank, with any of fbank's or mfcc's options: then a
    manifest's speakers are the labels. OUT_DIR gets tar shards, which WebDataset reads in order,
    and a manifest, through which featkit reads any record at random. A pack can be moved, and is an
    IN itself. It holds float32, float16 with --dtype, or a byte a value with --compress.

    \b
    Examples:
      featkit pack --text text --labels utt2spk feats.scp pack
      featkit pack --preset whisper --pad-to 0 cuts.jsonl.gz pack
      featkit pack --captions captions.tsv --frame-rate 5 --dtype float16 videos/ pack
    """
    summary = shared.run_job("pack", "pack.pack", flags)
    share = summary.unknown_share
    unknown = f"; {share:.2%} of the tokens unknown" if share else ""
    preset = f"; preset {summary.preset}" if hasattr(summary, "preset") else ""
    shared.summarise("pack", summary, more=preset + shared.rates(summary) + unknown)
