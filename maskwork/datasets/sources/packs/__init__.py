"""Packs: tar shards with an index. docs/data.md describes the format."""
