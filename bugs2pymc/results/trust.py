"""The warning category for unreliable results."""

import os
import warnings

PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep


class TrustWarning(UserWarning):
    """A result is incomplete or unreliable. The message gives the reason."""


def emit_trust_warnings(*messages: str) -> None:
    """Emit a `TrustWarning` for each of `messages`, attributed to the first stack frame outside this package."""
    for message in messages:
        warnings.warn(message, TrustWarning, stacklevel=2, skip_file_prefixes=(PACKAGE_DIRECTORY,))
