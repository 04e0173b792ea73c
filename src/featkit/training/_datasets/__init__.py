"""The two datasets. Start at `base`, which has all that they share.

`features` and `feature_sources` read stored features. `audio` computes features or serves samples,
with `audio_source`, `audio_target`, `waveforms` and `noise`. The other modules are parts of `base`.
"""
