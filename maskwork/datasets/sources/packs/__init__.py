"""Packs: tar shards with an index. docs/formats.md describes the format."""
