"""Whether another user could change what a path leads to."""

import contextlib
import os
import stat
import sys
from pathlib import Path

if sys.platform != "win32":
    import grp
    import pwd

_MOST_LINKS = 40  # as in Linux


def why_unsafe(path: Path) -> str | None:
    """Looks at each folder and link on the way to an absolute path, as far as that exists."""
    if sys.platform == "win32":  # its access lists do not show in a file's mode
        return None
    here, ahead, links = Path("/"), ["/", *path.parts[1:]], 0
    while ahead and links < _MOST_LINKS:
        entry = Path(os.path.normpath(here / ahead.pop(0)))
        try:
            status = entry.lstat()
        except OSError:
            return None
        # In a user namespace, root's files show another owner.
        if status.st_uid not in (os.geteuid(), 0, os.stat("/").st_uid):
            return f"{entry} belongs to another user"
        if stat.S_ISLNK(status.st_mode):
            ahead, links = [*entry.readlink().parts, *ahead], links + 1
            continue
        # In a sticky folder such as /tmp, only the next entry's owner can replace that entry.
        is_sticky_parent = ahead and status.st_mode & stat.S_ISVTX
        if not is_sticky_parent and (writers := _other_writers(entry, status)):
            return f"{entry} is writable by {writers}"
        here = entry
    return None


def _other_writers(entry: Path, status: os.stat_result) -> str | None:
    if entry == Path(os.devnull):
        return None
    if status.st_mode & stat.S_IWOTH:
        return "all"
    if not status.st_mode & stat.S_IWGRP:
        return None
    # With an access list, the group's bits are the most that any of its entries grants.
    with contextlib.suppress(OSError, AttributeError):
        if "system.posix_acl_access" in os.listxattr(entry):
            return "the users of its access list"
    return None if _is_private(status.st_gid) else f"the group {status.st_gid}"


def _is_private(group_id: int) -> bool:
    """Root's group, or the one that most distributions make for each user alone."""
    if group_id == 0:
        return True
    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(group_id)
    except KeyError:  # a container's user may have no name
        return group_id == os.getegid() == os.geteuid()
    is_namesake = group_id == user.pw_gid and group.gr_name == user.pw_name
    return is_namesake and set(group.gr_mem) <= {user.pw_name}
