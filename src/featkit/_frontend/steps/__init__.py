"""Kaldi's steps, which follow a front end or stored features."""
