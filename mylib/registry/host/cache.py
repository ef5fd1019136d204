"""Where builds and verdicts are kept. Binaries are loaded from there, so others must not write."""

import contextlib
import os
import stat
import tempfile
from pathlib import Path

import platformdirs

from mylib.registry.errors import warn_once
from mylib.registry.host import permissions

_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH
_UNWRITABLE = Path(os.devnull, "mylib")


def configured() -> Path:
    """The cache that the user's settings name. `folder` decides whether it is used."""
    chosen = os.environ.get("MYLIB_CACHE_DIR")
    # With no home directory, `~` raises, or in an older platformdirs stays in the path.
    with contextlib.suppress(RuntimeError):
        if chosen:
            return Path(chosen).expanduser().absolute()
        if (usual := platformdirs.user_cache_path("mylib")).is_absolute():
            return usual
    return _among_temporary_files()


def folder(*names: str) -> Path:
    """That folder of the cache, or of a private one if others could change it or its binaries."""
    root = configured()
    reason = why_refused(*names)
    if reason is None:
        return root.joinpath(*names)
    private = _among_temporary_files()
    if _why_unsafe(private, names):
        private = _UNWRITABLE
    warn_once(
        f"mylib does not use the cache {root}, because {reason}. It uses a temporary folder. "
        "Correct that, or set MYLIB_CACHE_DIR to another folder. If you trust all who can write "
        "there, set MYLIB_TRUST_CACHE=1.",
        topic=str(root),
    )
    return private.joinpath(*names)


def why_refused(*names: str) -> str | None:
    return None if _is_trusted() else _why_unsafe(configured(), names)


def may_read(file: Path) -> bool:
    return _is_trusted() or permissions.why_unsafe(file) is None


def make_folder(path: Path) -> None:
    """With its parents. Whatever the umask is, they pass our own check."""
    if not path.parent.exists():
        make_folder(path.parent)
    path.mkdir(0o777 if _is_trusted() else 0o777 & ~_OTHERS_WRITE, exist_ok=True)


def protect(file: Path) -> None:
    """Lets a new file pass our own check."""
    if not _is_trusted() and (mode := file.stat().st_mode) & _OTHERS_WRITE:
        file.chmod(mode & ~_OTHERS_WRITE)


def _is_trusted() -> bool:
    return os.environ.get("MYLIB_TRUST_CACHE") == "1"


def _why_unsafe(root: Path, names: tuple[str, ...]) -> str | None:
    paths = [root.joinpath(*names[:depth]) for depth in range(len(names) + 1)]
    with contextlib.suppress(OSError):
        paths += paths[-1].glob("*.so")
    return next(filter(None, map(permissions.why_unsafe, paths)), None)


def _among_temporary_files() -> Path:
    with contextlib.suppress(OSError, AttributeError):  # Windows has no user ids
        private = Path(tempfile.gettempdir(), f"mylib-uid{os.getuid()}")
        private.mkdir(0o700, exist_ok=True)
        is_own = private.lstat().st_uid == os.getuid() and not private.is_symlink()
        if is_own and permissions.why_unsafe(private) is None:
            return private
    return _UNWRITABLE
