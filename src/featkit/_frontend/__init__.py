"""Samples to matrices. No input or output happens here."""
