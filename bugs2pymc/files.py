"""Output files: writability checks and atomic replacement."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from bugs2pymc.errors import make_error

type PathLike = str | os.PathLike[str]


def check_writable(path: PathLike, input_paths: Iterable[PathLike] = ()) -> None:
    """Raise `BugsError` if `path` is not writable or is one of `input_paths`. Call this before a long computation."""
    with _use_temporary_path(path) as (target_path, temporary_path):
        if target_path.exists() and any(
            os.path.exists(input_path) and target_path.samefile(input_path) for input_path in input_paths
        ):
            raise make_error(
                "overwrite", f"{path} is an input of this command", help="choose another name for the output"
            )
        temporary_path.touch()


def write_atomically(path: PathLike, content: str | bytes) -> None:
    """Write `content` to `path`. A killed process or a full disk leaves the old file or the complete new one."""
    with _use_temporary_path(path) as (target_path, temporary_path):
        with temporary_path.open("xb") as file:
            file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        if target_path.exists():
            temporary_path.chmod(target_path.stat().st_mode)  # a fit includes its data, so preserve permissions
        temporary_path.replace(target_path)


@contextmanager
def _use_temporary_path(path: PathLike) -> Iterator[tuple[Path, Path]]:
    """Yield `path` resolved and a temporary path in the same directory. Convert `OSError` to `BugsError`."""
    target_path = Path(os.path.realpath(path))
    temporary_path = target_path.parent / f".bugs2pymc-{secrets.token_hex(6)}.part"
    try:
        if target_path.exists() and not target_path.is_file():
            raise make_error("cannot-write", f"cannot write {path}: it is not a regular file")
        if target_path.exists() and not os.access(target_path, os.W_OK):
            raise make_error("cannot-write", f"cannot write {path}: it is read-only")
        yield target_path, temporary_path
    except OSError as exception:
        raise make_error("cannot-write", f"cannot write {path}: {exception.strerror}") from None
    finally:
        if os.path.exists(temporary_path):
            temporary_path.unlink()
