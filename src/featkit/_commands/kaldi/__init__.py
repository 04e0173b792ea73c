"""Kaldi's programs under their own names, with their command lines and defaults.

`program` says what a program is, and `registry` finds one by name. Each other module holds a
family of them. To add one, write its options class in such a module, list it in that module's
`PROGRAMS`, and name it in the registry.
"""
