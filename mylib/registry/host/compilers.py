"""Finding the C++ compiler, and naming it for cache keys."""

import functools
import os
import shlex
import signal
import subprocess

from mylib.registry.errors import BuildError

NO_COMPILER = (
    "mylib found no working C++ compiler ({tried}), so PyTorch's own kernels run. "
    "Install g++ or clang++, or name a compiler in the CXX variable."
)


def compiler() -> list[str]:
    """`$CXX` and no other where that is set. Raises `BuildError`."""
    chosen = os.environ.get("CXX")
    names = [chosen] if chosen else ["g++", "clang++", "c++"]
    for name in names:
        command = [name] if os.path.exists(name) else shlex.split(name)
        if command and version(*command) is not None:
            return command
    raise BuildError(NO_COMPILER.format(tried=f"tried {', '.join(names)}"))


@functools.cache
def version(*command: str) -> str | None:
    """None if the command does not run. Only the first line: the others may be translated."""
    for _ in range(2):  # Ctrl-C also reaches what a background thread has started
        try:
            result = subprocess.run(
                [*command, "--version"], capture_output=True, text=True, errors="replace"
            )
        except OSError:
            return None
        if not was_killed(result.returncode):
            break
    return result.stdout.partition("\n")[0] if result.returncode == 0 else None


def was_killed(status: int) -> bool:
    """A wrapper script reports the signal that ended its command as 128 plus the number."""
    return status < 0 or status - 128 in signal.valid_signals()


def identity() -> str | None:
    """None without a compiler. The command counts, since it may be a wrapper or hold flags."""
    try:
        command = compiler()
    except BuildError:
        return None
    return f"{shlex.join(command)}: {version(*command)}"


def users_flags() -> str:
    return os.environ.get("MYLIB_CXXFLAGS", "").strip()
