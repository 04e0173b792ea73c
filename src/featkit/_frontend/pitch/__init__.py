"""Kaldi's pitch tracker (Ghahremani and others, ICASSP 2014), and the features made of it.

The audio is low-pass filtered and resampled, by default to 4 kHz. For each frame, the tracker
measures the normalised cross-correlation (NCCF) of the signal with itself at each lag. Viterbi's
search then finds the path through the lags that has the best NCCF and the fewest jumps.

`plan` has the sizes and tables, `tracker` runs the search, and `kernel` is its machine code.
`processing` turns NCCF and pitch into features, and `pipeline` joins all that into a front end.
"""
