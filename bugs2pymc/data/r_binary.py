"""The reader for R's `.RData` and `.rds` files.

The `rdata` package parses them. Its converter fails on the functions and fitted models in a saved workspace, so this
module converts only the vectors and lists of the parse tree.
"""

import warnings
from pathlib import Path
from typing import Any

from bugs2pymc.data.entries import EntrySet
from bugs2pymc.data.files import read_bytes
from bugs2pymc.data.objects import ColumnFrame, make_object_entries
from bugs2pymc.errors import make_error


def read_r_binary(path: Path) -> EntrySet:
    from rdata.parser import parse_data

    content = read_bytes(path)
    try:
        with warnings.catch_warnings(action="ignore"):
            r_object = _convert_node(parse_data(content, extension=path.suffix).object)
    except Exception:  # rdata has no exception base class
        help_text = "in R, save just the numbers: saveRDS(list(N = N, y = y), file)"
        raise make_error("bad-data", f"cannot read {path} as an R data file", help=help_text) from None
    # An .rds file contains one unnamed object, which takes the file's stem as its name.
    return EntrySet(make_object_entries(r_object if type(r_object) is dict else {path.stem: r_object}))


def _convert_node(node: Any) -> Any:
    match node.info.type.name:
        case "REF":
            return _convert_node(node.referenced_object)
        case "SYM":
            return _convert_node(node.value)
        case "CHAR":
            return "NA" if node.value is None else node.value.decode(errors="replace")
        case "STR":
            return [_convert_node(string) for string in node.value]
        case "LIST":
            return _convert_pairlist(node)
        case "LGL" | "INT" | "REAL":
            dim = _convert_pairlist(node.attributes).get("dim")
            if dim is None:
                return node.value.reshape(()) if node.value.size == 1 else node.value
            return node.value.reshape(dim.ravel().tolist(), order="F")
        case "VEC":
            attributes = _convert_pairlist(node.attributes)
            members = dict(zip(attributes.get("names", ()), map(_convert_node, node.value), strict=False))
            return ColumnFrame(members) if "data.frame" in attributes.get("class", ()) else members
    return object()


def _convert_pairlist(node: Any) -> dict[str, Any]:
    """Convert an R pairlist, which stores a workspace's objects or an object's attributes, to a dict."""
    pairs = {}
    while node is not None and node.info.type.name == "LIST":
        if node.tag is not None:
            pairs[_convert_node(node.tag)] = _convert_node(node.value[0])
        node = node.value[1]
    return pairs
