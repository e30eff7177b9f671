"""Text extraction from WinBUGS and OpenBUGS compound documents (`.odc`), which are trees of BlackBox stores."""

import struct
from dataclasses import dataclass

import numpy as np

from bugs2pymc import limits
from bugs2pymc.errors import make_error

ODC_MAGIC_BYTES = b"CDOo"
HEADER_BYTES = 8
NIL_TAG, LINK_TAG, STORE_TAG, ELEMENT_TAG, NEW_LINK_TAG = range(0x80, 0x85)
NEW_BASE_TYPE_TAG, NEW_DERIVED_TYPE_TAG, KNOWN_TYPE_TAG = range(0xF0, 0xF3)
RUN_TABLE_END = 0xFF
# A store's body begins with one version byte for each type in its inheritance chain.
TEXT_VERSION_BYTES, FOLD_VERSION_BYTES = 6, 3
# BlackBox's paragraph mark, zero-width space, digit space and two hyphens, which are control characters in Latin-1.
BLACKBOX_CHARACTERS = str.maketrans({"\x0e": "\n", "\x8b": "", "\x8f": " ", "\x90": "-", "\x91": "-", "\0": " "})
# BlackBox stores a 16-bit character with this bit inverted.
WIDE_CHARACTER_BIAS = 0x8000


@dataclass(frozen=True, slots=True)
class Store:
    """The text of one store, and the offset of its next sibling or None. A fold is a pair of stores around text."""

    next_offset: int | None
    text: str = ""
    is_fold_start: bool = False
    is_fold_end: bool = False
    is_collapsed: bool = False


def extract_odc_text(content: bytes, file_name: str) -> str:
    """Return the text of the document `content`, with all folds expanded and without plots and other views."""
    try:
        return StoreReader(content).read_store(len(content), 0).text.translate(BLACKBOX_CHARACTERS)
    except (ValueError, IndexError, struct.error):
        raise make_error(
            "binary-file",
            f"{file_name} is a WinBUGS document (.odc), but it is truncated or corrupt",
            help="copy it again as a binary file, or save it from WinBUGS or OpenBUGS as plain text",
        ) from None


class StoreReader:
    """Reads every store once, in file order, because a type is named at its first use and numbered afterwards."""

    def __init__(self, content: bytes) -> None:
        self.content = content
        self.offset = HEADER_BYTES
        self.type_names: list[bytes] = []
        self.open_text_count = 0

    def seek_forward(self, offset: int, end: int) -> None:
        if not self.offset <= offset <= end:
            raise ValueError(f"offset {offset} is outside {self.offset}:{end}")
        self.offset = offset

    def read_fields(self, layout: str) -> tuple[int, ...]:
        fields = struct.unpack_from(f"<{layout}", self.content, self.offset)
        self.offset += struct.calcsize(f"<{layout}")
        return fields

    def read_type_name(self) -> bytes:
        """Read a type path, which lists a type and its base types, and return the first name."""
        first_index = len(self.type_names)
        while (tag := self.read_fields("B")[0]) in (NEW_DERIVED_TYPE_TAG, NEW_BASE_TYPE_TAG):
            name_end = self.content.index(0, self.offset)
            self.type_names.append(self.content[self.offset : name_end])
            self.offset = name_end + 1
            if tag == NEW_BASE_TYPE_TAG:
                return self.type_names[first_index]
        if tag != KNOWN_TYPE_TAG:
            raise ValueError(f"unknown type tag {tag}")
        (known_index,) = self.read_fields("I")
        return self.type_names[first_index if first_index < len(self.type_names) else known_index]

    def read_store(self, parent_end: int, depth: int) -> Store:
        if depth > limits.MAX_NESTING_DEPTH:
            raise make_error("too-deep", f"folds and views are nested more than {limits.MAX_NESTING_DEPTH} deep")
        (tag,) = self.read_fields("B")
        if tag in (NIL_TAG, LINK_TAG, NEW_LINK_TAG):
            *_, comment, next_distance = self.read_fields("II" if tag == NIL_TAG else "III")
            # An odd comment distinguishes an adjacent sibling from none.
            return Store(self.offset + next_distance if next_distance or comment % 2 else None)
        if tag not in (STORE_TAG, ELEMENT_TAG):
            raise ValueError(f"unknown store tag {tag}")
        type_name = self.read_type_name()
        _, next_distance = self.read_fields("II")
        next_offset = self.offset + next_distance if next_distance else None
        (child_distance,) = self.read_fields("I")
        child_offset = self.offset + child_distance if child_distance else None
        end = self.read_fields("I")[0] + self.offset
        if type_name == b"TextModels.StdModelDesc":
            store = Store(next_offset, self.read_text_model(end, depth))
        elif type_name == b"StdFolds.FoldDesc":
            side, state = self.read_fields(f"{FOLD_VERSION_BYTES}xhh")
            store = Store(next_offset, self.read_children(child_offset, end, depth), side == 0, side != 0, state == 0)
        else:
            store = Store(next_offset, self.read_children(child_offset, end, depth))
        self.seek_forward(end, parent_end)
        return store

    def read_children(self, child_offset: int | None, end: int, depth: int) -> str:
        texts = []
        while child_offset is not None:
            self.seek_forward(child_offset, end)
            child = self.read_store(end, depth + 1)
            texts.append(child.text)
            # The first outermost text is the document's. Only window settings follow it.
            child_offset = child.next_offset if self.open_text_count or not child.text else None
        return "".join(texts)

    def read_text_model(self, end: int, depth: int) -> str:
        """Read a run table and then the characters of its runs."""
        self.read_fields(f"{TEXT_VERSION_BYTES}xI")
        self.open_text_count += 1
        runs: list[int | Store] = []
        attribute_count = 0
        while (attribute_index := self.read_fields("B")[0]) != RUN_TABLE_END:
            if attribute_index == attribute_count:
                self.read_store(end, depth + 1)
                attribute_count += 1
            (signed_length,) = self.read_fields("i")
            if not signed_length:
                self.read_fields("ii")  # the width and height of the embedded view
            runs.append(signed_length or self.read_store(end, depth + 1))
        self.open_text_count -= 1
        text = _expand_folds([self.read_run(run, end) for run in runs])
        if self.offset != end:
            raise ValueError(f"the text ends at {self.offset}, and its store at {end}")
        return text

    def read_run(self, run: int | Store, end: int) -> str | Store:
        start = self.offset
        self.seek_forward(start + (1 if isinstance(run, Store) else abs(run)), end)
        if isinstance(run, Store):
            return run
        encoded_text = self.content[start : self.offset]
        if run > 0:
            return encoded_text.decode("latin_1")
        code_units = np.frombuffer(encoded_text, "<u2") ^ WIDE_CHARACTER_BIAS
        return code_units.astype("<u2").tobytes().decode("utf_16_le", errors="replace")


def _expand_folds(runs: list[str | Store]) -> str:
    """Join `runs`. A collapsed fold stores its content and shows a caption; an expanded fold does the reverse."""
    texts = []
    caption_depth = 0
    for run in runs:
        if isinstance(run, str):
            texts.append("" if caption_depth else run)
        elif caption_depth:
            caption_depth += run.is_fold_start - run.is_fold_end
        elif run.is_fold_start and run.is_collapsed:
            texts.append(run.text)
            caption_depth = 1
        elif not run.is_fold_start:
            texts.append(run.text)
    return "".join(texts)
