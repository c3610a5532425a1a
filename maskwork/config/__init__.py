"""Settings: what they are, where they come from, and the checks that run before anything is built.

Nothing in this package imports torch, so that `--help` is quick.
"""
