"""Front ends: everything that decides which numbers a piece of audio becomes.

To read it in order:

    options.py, kinds.py    the options of fbank, MFCC, PLP, spectrogram and pitch
    presets.py, models/     named sets of those options, and those that a model's config gives
    resolver.py             from keywords, flags, configs, models and presets to...
    settings.py             ...a checked `FrontEndSpec`
    pipeline.py             a spec at one sample rate: `steps/`, a `plan.py` for an engine, `steps/`
    front_end.py            the public `FrontEnd`, with its `stream.py` and its torch `module.py`
    functions.py            the public `fbank` and `mfcc`

This file imports nothing, because `featkit --help` reads the options without NumPy.
"""
