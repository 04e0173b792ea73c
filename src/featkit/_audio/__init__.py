"""Utterance to samples."""
