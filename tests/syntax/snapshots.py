"""A snapshot is one file: the inputs, each under `=== name`, then the message under `=== error`.

Set UPDATE_SNAPSHOTS=1 to regenerate the messages, and review the diff.
"""

import os
import re


def read_sections(snapshot_path):
    parts = re.split(r"^=== (.*)\n", snapshot_path.read_text(encoding="utf-8"), flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def assert_matches_snapshot(snapshot_path, message):
    if os.environ.get("UPDATE_SNAPSHOTS"):
        updated_sections = read_sections(snapshot_path) | {"error": message + "\n"}
        snapshot_path.write_text(
            "".join(f"=== {name}\n{text}" for name, text in updated_sections.items()), encoding="utf-8"
        )
    assert message + "\n" == read_sections(snapshot_path)["error"]
