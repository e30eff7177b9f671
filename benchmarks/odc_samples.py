"""A writer of minimal WinBUGS compound documents, for the fuzzer and the tests."""

import struct
from dataclasses import dataclass


@dataclass(frozen=True)
class Fold:
    content: list
    caption: str
    is_collapsed: bool = True


def encode_document(pieces: list) -> bytes:
    """Return an `.odc` file of `pieces`, which are strings, folds, and None for a plot."""
    return b"CDOo\0\0\0\0" + _encode_store("Documents.StdDocumentDesc", b"\0", _encode_text(pieces))


def _encode_store(type_name: str, fields: bytes, child: bytes = b"") -> bytes:
    child_distance = 4 + len(fields) if child else 0
    header = struct.pack("<4I", 0, 0, child_distance, len(fields) + len(child))
    return b"\x82\xf0" + type_name.encode() + b"\0" + header + fields + child


def _encode_text(pieces: list) -> bytes:
    runs = [run for piece in pieces for run in _encode_runs(piece)]
    attributes = _encode_store("TextModels.AttributesDesc", b"\0")
    table = b"".join(b"\0" + attributes * (index == 0) + entry for index, (entry, _) in enumerate(runs)) + b"\xff"
    characters = b"".join(characters for _, characters in runs)
    return _encode_store("TextModels.StdModelDesc", bytes(6) + struct.pack("<I", len(table)) + table + characters)


def _encode_runs(piece: str | Fold | None) -> list[tuple[bytes, bytes]]:
    """Return the run table entries of `piece`, each with its characters."""
    if isinstance(piece, str):
        text = piece.replace("\n", "\r")
        if text.isascii():
            return [(struct.pack("<i", len(text)), text.encode())]
        return [(struct.pack("<i", -2 * len(text)), b"".join(struct.pack("<H", ord(c) ^ 0x8000) for c in text))]
    if piece is None:
        return [(bytes(12) + _encode_store("PlotsViews.ViewDesc", b"\0\1\2"), b"\2")]
    hidden, visible = (piece.content, [piece.caption])[:: 1 if piece.is_collapsed else -1]
    start, end = (
        (
            bytes(12) + _encode_store("StdFolds.FoldDesc", struct.pack("<3xhhx", side, not piece.is_collapsed), child),
            b"\2",
        )
        for side, child in ((0, _encode_text(hidden)), (1, b"\x80" + bytes(8)))
    )
    return [start, *(run for visible_piece in visible for run in _encode_runs(visible_piece)), end]
