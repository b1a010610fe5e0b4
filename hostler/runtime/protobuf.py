"""Writes the few protocol buffer fields that XLA's compile options need."""

from __future__ import annotations


def field(number: int, content: bytes | str | int) -> bytes:
    """A message is its fields, joined. An int is not negative."""
    if isinstance(content, int):
        return _varint(number << 3) + _varint(content)
    data = content.encode() if isinstance(content, str) else content
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _varint(n: int) -> bytes:
    return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + _varint(n >> 7)
