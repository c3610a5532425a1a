"""The one door for stored files. What an earlier release wrote comes out of it in today's format.

No other package knows a format's version. docs/formats.md describes the formats, and how to change one.
"""
