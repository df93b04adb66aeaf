"""Ways to run doneguard under hard conditions: wrapped, capped, unprivileged or patched."""

import fcntl
import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from conftest import OPTIONS, state, unavailable, wait_for

from doneguard import FILES, NETWORK, can_fence

CONFIG = ".doneguard.conf"
LINE = "*.txt | . | files name=lint | python3 lint.py\n"
BAD = {"a.txt": "BAD\n"}
SETTINGS = ".claude/settings.local.json"
MB = 1024**2
IS_ROOT = os.geteuid() == 0
# Root reads and writes any file unless it gives up these two capabilities.
NO_OVERRIDE = "-dac_override,-dac_read_search"
AS_USER = f"setpriv --bounding-set={NO_OVERRIDE} --inh-caps={NO_OVERRIDE}" * IS_ROOT
needs_permissions = pytest.mark.needs("setpriv") if IS_ROOT else lambda test: test


def wrapped(project, script):
    """The variables under which `doneguard` is started by a shell script that ends in `exec`."""
    real = shlex.quote(shutil.which("doneguard"))
    project.write({"../wrapper/doneguard": f'#!/bin/sh\n{script} {real} "$@"\n'}).sh(
        "chmod +x ../wrapper/doneguard"
    )
    return {"PATH": f"{project.root.parent}/wrapper:{os.environ['PATH']}"}


def as_user(project):
    return wrapped(project, f"exec {AS_USER}")


def capped(project, megabytes=400, seconds=30):
    """A cap on each process's processor time, and on its memory where the system has one."""
    return wrapped(
        project,
        f"ulimit -t {seconds}; {f'ulimit -d {megabytes * 1024};' * (sys.platform == 'linux')} exec",
    )


def is_free(path):
    with open(path) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def wait_until_idle():
    """Until the detached half of `start` has left the state folder alone."""
    wait_for(
        lambda: any(
            lock.read_text() and is_free(lock) for lock in state().glob("*/trees/*/locks/early")
        )
    )


def has_ended(pid):
    try:
        os.kill(pid, 0)
        return sys.platform == "linux" and ") Z " in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return True


def require_fence():
    if not (can_fence(FILES) and can_fence(NETWORK)):
        unavailable(OPTIONS["config"], "needs a kernel that can fence an early run")


def after_tool(project, **fields):
    """Call the hook that follows a tool, and wait until the process that it leaves has ended."""

    def newest():
        return {path.read_text() for path in state().glob("*/trees/*/locks/early.newest")}

    earlier = newest()
    assert project.hook("hook", "early", **fields) == {}
    wait_for(lambda: newest() - earlier)
    (pid,) = newest()
    wait_for(lambda: has_ended(int(pid)), 180)
    return project


def said(reply):
    return reply.get("reason") or reply.get("systemMessage", "")


def with_prelude(project, code):
    """The variables under which Python runs this code first, in doneguard's own process only."""
    project.write(
        {
            "../prelude/sitecustomize.py": "import os, sys, time\ndel os.environ['PYTHONPATH']\n"
            + code
        }
    )
    return {"PYTHONPATH": str(project.root.parent / "prelude")}


def with_stop_timeout(project, seconds):
    hook = {"type": "command", "command": "doneguard verify", "timeout": seconds}
    return project.write({SETTINGS: json.dumps({"hooks": {"Stop": [{"hooks": [hook]}]}})})
