"""File reading, encoding detection and text normalization."""

import re
from pathlib import Path

from bugs2pymc import limits
from bugs2pymc.data.odc import ODC_MAGIC_BYTES, extract_odc_text
from bugs2pymc.errors import Source, make_error, suggest_name

# Maps the typographic characters that word processors substitute back to ASCII.
ASCII_REPLACEMENTS = str.maketrans(
    dict.fromkeys("\u223c\u02dc\uff5e", "~")
    | dict.fromkeys("\u2212\u2010\u2011\u2013\u2014", "-")
    | dict.fromkeys("\u00a0\u2002\u2003\u2007\u2009\u202f\u3000", " ")
    | dict.fromkeys("\u2018\u2019", "'")
    | dict.fromkeys("\u201c\u201d", '"')
    | dict.fromkeys("\u2217\u00d7", "*")
    | dict.fromkeys("\u2028\u2029", "\n")
    | dict.fromkeys("\ufeff\u200b\u00ad\x1a", "")
    | {"\u2190": "<-", "\u02c6": "^", "\u2264": "<=", "\u2265": ">=", "\u2260": "!="}
)
# In order of preference. charset_normalizer ranks for prose, and decodes a UTF-8 minus sign as three letters.
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
# charset_normalizer rejects a decoding whose mess ratio reaches this. The value disables that filter in practice.
MESS_RATIO_THRESHOLD = 10


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(limits.MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        help_text = suggest_name(path.name, (sibling.name for sibling in path.parent.glob("*")))
        raise make_error("no-file", f"there is no file {path}", help=help_text) from None
    except (OSError, ValueError) as exception:
        raise make_error("no-file", f"cannot read {path}: {getattr(exception, 'strerror', exception)}") from None
    if len(content) > limits.MAX_FILE_BYTES:
        raise make_error("too-large", f"{path} is larger than the limit of {limits.MAX_FILE_BYTES:,} bytes")
    return content


def read_source(path: Path) -> Source:
    from charset_normalizer import from_bytes

    content = read_bytes(path)
    if content.startswith(ODC_MAGIC_BYTES):
        return make_source(str(path), extract_odc_text(content, str(path)))
    candidates = from_bytes(content, cp_isolation=ENCODINGS, threshold=MESS_RATIO_THRESHOLD, preemptive_behaviour=False)
    best_candidate = min(candidates, key=lambda candidate: ENCODINGS.index(candidate.encoding), default=None)
    if best_candidate is None or "\0" in (text := str(best_candidate)):
        raise make_error("binary-file", f"{path} is not a text file", help="save it as plain text, in UTF-8")
    return make_source(str(path), text)


def make_source(name: str, text: str) -> Source:
    return Source(name, re.sub(r"\r(?:\r?\n)?", "\n", text).translate(ASCII_REPLACEMENTS))
