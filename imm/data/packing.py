"""Bytes as compressed text, to keep in JSON."""

import base64
import lzma


def packed(data: bytes) -> str:
    return base64.b64encode(lzma.compress(data)).decode()


def unpacked(text: str) -> bytes:
    return lzma.decompress(base64.b64decode(text))
