"""Kaldi's pitch tracker (Ghahremani and others, ICASSP 2014), and the features made of it."""
