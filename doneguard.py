#!/usr/bin/env python3
"""A stop hook that sends a coding agent back until the project's own checks pass.

The module is a stack of sections. Each has one job and uses only earlier ones; CONTRIBUTING.md has the map.
A hook starts on every turn, so patterns stay text until they are used, and a rare path imports what it needs.
"""

from __future__ import annotations

import fcntl
import gc
import hashlib
import json
import os
import re
import select
import shlex
import signal
import stat
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cache, partial
from itertools import chain, islice
from operator import itemgetter
from os.path import basename, dirname, exists, isdir, isfile, join

TYPE_CHECKING = False
if TYPE_CHECKING:
    import argparse
    import ast
    from contextlib import AbstractContextManager
    from typing import Any, Literal, TypeVar

    T = TypeVar("T")

__version__ = "0.1.0"

# --- Errors ---


class UserError(Exception):
    """A usage, config or git error. The message names the cause and the way out."""


class Unavailable(Exception):
    """Something cannot run here or now. The message is the reason that the skip gives."""


def suggestion(word: str, valid: Iterable[str]) -> str:
    """The end of an error message about a misspelt word."""
    import difflib

    choices = list(valid)
    nearest = difflib.get_close_matches(word.lower(), choices, 1, 0.5)
    return (f"Did you mean '{nearest[0]}'? " if nearest else "") + f"Choose from: {', '.join(choices)}."


# --- Records ---

if TYPE_CHECKING:
    from typing import NamedTuple
else:

    class NamedTuple(tuple):
        """The part of typing.NamedTuple that we use. That one compiles code for each field: a fifth of a whole stop."""

        def __init_subclass__(cls) -> None:
            cls._fields = tuple(cls.__annotations__)
            cls._defaults = {name: vars(cls)[name] for name in cls._fields if name in vars(cls)}
            for index, name in enumerate(cls._fields):
                setattr(cls, name, property(itemgetter(index)))

        def __new__(cls, *values: Any, **named: Any) -> Any:
            rest = (named[name] if name in named else cls._defaults[name] for name in cls._fields[len(values) :])
            return tuple.__new__(cls, (*values, *rest))

        def _replace(self, **changes: Any) -> Any:
            return tuple.__new__(type(self), map(changes.get, self._fields, self))

        def _asdict(self) -> dict[str, Any]:
            return dict(zip(self._fields, self))


# --- Files ---

MB = 1024 * 1024
MAX_FILE = 8 * MB
NEVER = float("inf")
CACHE_FOLDERS = frozenset(
    ("node_modules", ".venv", "__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".doneguard", ".git")
)
BUILD_FOLDERS = CACHE_FOLDERS | {"venv", ".tox", ".nox", "dist", "build", "target", "coverage", ".next", ".nuxt"}
BUILD_FOLDERS |= {".gradle", ".build", ".cache", ".turbo", ".svelte-kit", ".hg", ".svn", "test-results"}


def read_bytes(path: str, limit: int = MAX_FILE) -> bytes | None:
    """A regular file's content, or None if it is absent, unreadable, special or over the limit."""
    try:
        info = os.stat(path)
        if not stat.S_ISREG(info.st_mode) or info.st_size > limit:
            return None
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return None


def as_text(data: bytes | None) -> str:
    return (data or b"").decode("utf-8-sig", "replace")


def read_text(*parts: str) -> str:
    return as_text(read_bytes(join(*parts)))


def newline_of(text: str) -> str:
    return "\r\n" if "\r\n" in text else "\n"


def read_json(path: str, limit: int = 256 * MB) -> dict[str, Any]:
    """The object in a JSON file; empty for anything else."""
    try:
        value = json.loads(read_bytes(path, limit) or b"{}")
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def write_file(path: str, content: str | bytes, mode: int = 0o666) -> None:
    """Write by rename, so that no reader and no crash sees half a file. An existing file keeps its mode and links."""
    path = os.path.realpath(path)
    os.makedirs(dirname(path), exist_ok=True)
    # Private state has many writers at once. Elsewhere the name is fixed, so that a rerun takes a crash's draft away.
    writer = f"{os.getpid()}.{threading.get_ident()}" if mode == 0o600 else "draft"
    draft = join(dirname(path), f".doneguard.{writer}.tmp")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content.encode("utf-8", "surrogateescape") if isinstance(content, str) else content)
        if exists(path):
            os.chmod(draft, stat.S_IMODE(os.stat(path).st_mode))
        os.replace(draft, path)
    except BaseException as error:
        remove(draft)
        if isinstance(error, OSError):
            raise OSError(error.errno, error.strerror, path) from None
        raise


def keep(path: str, value: object) -> bool:
    """Store bytes, or anything else as JSON, privately. A full disk must not stop a check, so failure is a value."""
    try:
        write_file(path, value if isinstance(value, bytes) else json.dumps(value), 0o600)
    except OSError:
        return False
    return True


def remove(path: str) -> None:
    if isdir(path) and not os.path.islink(path):
        import shutil

        shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        os.unlink(path)


def entries(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def walk(root: str, left_out: Collection[str] = BUILD_FOLDERS) -> Iterator[str]:
    """The files, links and unreadable folders below a folder, as relative paths. Links are not followed."""
    for folder, folders, files in os.walk(root):
        folders[:] = [name for name in folders if name not in left_out]
        closed = [name for name in folders if os.path.islink(path := join(folder, name)) or is_closed(path)]
        yield from (join(folder, name)[len(root) + 1 :] for name in files + closed)


def is_closed(path: str) -> bool:
    return isdir(path) and not os.access(path, os.R_OK | os.X_OK)


def lstat(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:
        return None


def stamp(info: os.stat_result | None) -> str:
    """What differs after any write to a file, even one that restores its modification time."""
    return f"{info.st_size}-{info.st_mtime_ns}-{info.st_ctime_ns}-{info.st_ino}" if info else ""


def changed_at(path: str) -> float:
    info = lstat(path)
    return info.st_ctime if info else 0


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def upward(path: str) -> Iterator[str]:
    """A path and each folder above it. A relative one ends with "", the root of the project."""
    yield path
    while path != dirname(path):
        path = dirname(path)
        yield path


def is_under(path: str, folder: str) -> bool:
    return not folder or path == folder or path.startswith(folder + "/")


def relative(path: str, folder: str) -> str:
    return path[len(folder) + 1 :] if folder else path


def nearest_with(root: str, folder: str, name: str) -> str | None:
    """The closest folder of the project, at or above this one, that holds the name."""
    return next((above for above in upward(folder) if exists(join(root, above, name))), None)


@contextmanager
def locked(path: str, deadline: float) -> Iterator[None]:
    """Hold the kernel's lock on a file, which ends with its owner. Where no file can be made, go on without one."""
    with ExitStack() as stack:
        with suppress(OSError):
            os.makedirs(dirname(path), exist_ok=True)
            file = stack.enter_context(open(path, "a"))
            while not try_lock(file.fileno()):
                if time.monotonic() > deadline:
                    raise Unavailable("another doneguard run held it up until the deadline")
                time.sleep(0.01)
        yield


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


# --- JSON with comments ---

JSON_TOKEN = r'(?:[\s\ufeff]|//[^\n]*|/\*.*?\*/)*("(?:[^"\\\n]|\\.)*"|[\w.+-]+|.|\Z)'


class Node(NamedTuple):
    """A JSON value and its place in the text, which for an object's member includes the key."""

    value: Any
    start: int
    end: int
    members: dict[Any, Node]


def json_token(text: str, at: int) -> tuple[str, int, int]:
    match = re.compile(JSON_TOKEN, re.S).match(text, at)
    assert match
    return match[1], match.start(1), match.end(1)


def json_node(text: str, at: int) -> Node:
    token, start, end = json_token(text, at)
    if token in ("{", "["):
        return json_container(text, start)
    try:
        return Node(json.loads(token), start, end, {})
    except ValueError:
        raise json.JSONDecodeError("Expected a value", text, start) from None


def json_container(text: str, start: int) -> Node:
    closer = "}" if text[start] == "{" else "]"
    members: dict[Any, Node] = {}
    at = start + 1
    while json_token(text, at)[0] != closer:
        key, member = json_member(text, at) if closer == "}" else (len(members), json_node(text, at))
        members[key] = member
        token, place, after = json_token(text, member.end)
        if token not in (",", closer):
            raise json.JSONDecodeError(f"Expected ',' or '{closer}'", text, place)
        at = after if token == "," else member.end
    values = {key: member.value for key, member in members.items()}
    return Node(values if closer == "}" else list(values.values()), start, json_token(text, at)[2], members)


def json_member(text: str, at: int) -> tuple[str, Node]:
    key = json_node(text, at)
    colon, _, after = json_token(text, key.end)
    if colon != ":" or not isinstance(key.value, str):
        raise json.JSONDecodeError("Expected a quoted key and ':'", text, key.start)
    return key.value, json_node(text, after)._replace(start=key.start)


def parse_jsonc(text: str) -> Node:
    """Parse JSON that may have comments, trailing commas and a BOM. Raises ValueError with the place of a fault."""
    node = json_node(text, 0)
    token, place, _ = json_token(text, node.end)
    if token:
        raise json.JSONDecodeError("Unexpected text after the end", text, place)
    return node


def jsonc_object(text: str) -> dict[str, Any]:
    """The object in a text; empty for anything else."""
    try:
        value = parse_jsonc(text).value
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def dig(value: Any, *keys: str) -> Any:
    """The value at a path of keys, or None."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def listed(value: Any) -> list[Any]:
    """The items of a list or the keys of an object; none for any other value."""
    return list(value) if isinstance(value, (list, dict)) else []


def json_append(text: str, path: Sequence[str], item: object) -> str:
    """Add an item to the list at a path of keys, making what is missing. Every existing character stays."""
    node, depth = parse_jsonc(text), 0
    while depth < len(path) and path[depth] in node.members:
        node, depth = node.members[path[depth]], depth + 1
    if not isinstance(node.value, dict if depth < len(path) else list):
        raise ValueError(f"{'.'.join(path[:depth]) or 'the top level'} has an unexpected type")
    for key in reversed(path[depth:]):
        item = {key: [item] if key == path[-1] else item}
    indent = re.search(r'^([ \t]+)"', text, re.M)
    unit = indent[1] if indent else "  "
    lines = json.dumps([item] if depth == len(path) else item, indent=unit).split("\n")[1:-1]
    return json_insert(text, node, [unit * depth + line for line in lines], unit * depth)


def json_insert(text: str, container: Node, lines: Sequence[str], margin: str) -> str:
    newline = newline_of(text)
    end = len(text[: container.end - 1].rstrip())
    added = "".join(newline + line for line in lines)
    added += "" if "\n" in text[end : container.end] else newline + margin
    last = max((member.end for member in container.members.values()), default=end)
    comma = "," if container.members and json_token(text, last)[0] != "," else ""
    return text[:last] + comma + text[last:end] + added + text[end:]


def json_delete(text: str, container: Node, member: Node) -> str:
    """Take one member out, with its comma. Comments around it stay."""
    start = len(text[: member.start].rstrip())
    token, comma, after = json_token(text, member.end)
    if token == ",":
        return text[:start] + text[member.end : comma] + text[after:]
    earlier = [other.end for other in container.members.values() if other.end <= member.start]
    if not earlier:
        return text[:start] + text[member.end :]
    _, comma, after = json_token(text, max(earlier))
    return text[:comma] + text[after:start] + text[member.end :]


# --- Processes ---

MAX_OUTPUT = 8 * MB
MAX_ARGUMENTS = 100_000
# What `git rev-parse --local-env-vars` lists. A test that inherits these from a git hook writes to the real repository.
GIT_VARIABLES = """GIT_ALTERNATE_OBJECT_DIRECTORIES GIT_CONFIG GIT_CONFIG_PARAMETERS GIT_CONFIG_COUNT
    GIT_DIR GIT_COMMON_DIR GIT_GRAFT_FILE GIT_WORK_TREE GIT_IMPLICIT_WORK_TREE GIT_INDEX_FILE GIT_NO_REPLACE_OBJECTS
    GIT_REPLACE_REF_BASE GIT_PREFIX GIT_INTERNAL_SUPER_PREFIX GIT_SHALLOW_FILE GIT_OBJECT_DIRECTORY"""
# Runs its arguments with no input, beside a watcher that ends the whole group when our end of a pipe closes.
# The kernel closes it however we die, so even `kill -9` leaves nothing running.
TETHER = """exec 3<&0 </dev/null
( (trap '' INT TERM; read -r _ <&3; kill -INT 0; sleep 1; kill -TERM 0; sleep 1; kill -KILL 0) >/dev/null 2>&1 & )
exec "$@" 3<&-"""
INTERRUPTED = threading.Event()


class Ran(NamedTuple):
    """How a process ended. The code is None if the deadline ended it; `cut` says that only its last output is here."""

    code: int | None
    out: bytes
    err: bytes = b""
    cut: bool = False


def spawn(argv: Sequence[str], cwd: str, env: Mapping[str, str | None], **options: Any) -> subprocess.Popen[bytes]:
    """The one place that starts a process: in its own group, and silent unless the options give it streams.

    `env` is laid over ours, and None unsets a variable.
    """
    layers = {**os.environ, **dict.fromkeys(GIT_VARIABLES.split()), **env}
    merged = {name: value for name, value in layers.items() if value is not None}
    options = {**dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL), **options}
    return subprocess.Popen(argv, cwd=cwd, env=merged, start_new_session=True, **options)


def number_from(variable: str, default: int) -> int:
    value = os.environ.get(variable, "").strip()
    return int(value) if value.isdecimal() else default


@contextmanager
def running(
    argv: Sequence[str], cwd: str, env: Mapping[str, str | None], **options: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """A process whose whole group ends with the block. Without a `stdin` option it also ends if we are killed."""
    if "stdin" not in options:
        argv, options = ["/bin/sh", "-c", TETHER, "sh", *argv], {"stdin": subprocess.PIPE, **options}
    with spawn(argv, cwd, env, **{"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, **options}) as process:
        try:
            yield process
        finally:
            end_group(process)


def end_group(process: subprocess.Popen[bytes]) -> None:
    """Ask a live process to stop, then kill its group and any group that it started, such as a dev server's."""
    groups = {process.pid}
    if process.poll() is None:
        groups |= groups_below(process.pid)
        for request in (signal.SIGINT, signal.SIGTERM):
            signal_groups(groups, request)
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.3)
    signal_groups(groups, signal.SIGKILL)


def signal_groups(groups: Iterable[int], number: int) -> None:
    for group in groups:
        with suppress(OSError):
            os.killpg(group, number)


def groups_below(pid: int) -> set[int]:
    try:
        table = spawn(["ps", "-A", "-o", "pid=,ppid=,pgid="], "/", {}, stdout=subprocess.PIPE).communicate()[0]
    except OSError:
        return set()
    rows = [[int(field) for field in line.split()] for line in table.splitlines()]
    family = reachable({pid}, lambda parent: [row[0] for row in rows if row[1] == parent])
    return {row[2] for row in rows if row[0] in family}


def reachable(start: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> set[T]:
    seen = set(start)
    todo = list(seen)
    while todo:
        found = set(neighbours(todo.pop())) - seen
        seen |= found
        todo += found
    return seen


def output_of(process: subprocess.Popen[bytes], deadline: float) -> Iterator[tuple[int, bytes]]:
    """Chunks of stdout (0) and stderr (1) until the process ends. A child that holds the pipe is not waited for."""
    pipes = {pipe.fileno(): index for index, pipe in enumerate((process.stdout, process.stderr)) if pipe}
    while time.monotonic() < deadline:
        if INTERRUPTED.is_set() and threading.current_thread() is not threading.main_thread():
            raise KeyboardInterrupt
        if process.returncode is None and process.poll() is not None:
            signal_groups([process.pid], signal.SIGKILL)
            deadline = min(deadline, time.monotonic() + 1)
        over = process.returncode is not None
        ready = select.select(list(pipes), [], [], 0 if over else 0.05 if pipes else 0.0003)[0]
        if over and not ready:
            return
        for pipe in ready:
            chunk = os.read(pipe, 1 << 16)
            yield pipes[pipe] if chunk else pipes.pop(pipe), chunk


def collect(process: subprocess.Popen[bytes], deadline: float, limit: int = MAX_OUTPUT) -> Ran:
    streams, cut = (bytearray(), bytearray()), False
    for index, chunk in output_of(process, deadline):
        streams[index].extend(chunk)
        if len(streams[index]) > limit:
            del streams[index][:-limit]
            cut = True
    return Ran(process.poll(), bytes(streams[0]), bytes(streams[1]), cut)


def execute(argv: Sequence[str], cwd: str, env: Mapping[str, str | None], deadline: float, **options: Any) -> Ran:
    """Run a program to its end or to the deadline, which is a time on the monotonic clock."""
    with running(argv, cwd, env, **options) as process:
        return collect(process, deadline)


def within(seconds: float, deadline: float = NEVER) -> float:
    return min(time.monotonic() + seconds, deadline)


def batches(arguments: Sequence[str], limit: int = MAX_ARGUMENTS) -> list[list[str]]:
    """Split arguments into runs that fit the system's limit. There is always at least one run."""
    runs: list[list[str]] = [[]]
    size = 0
    for argument in arguments:
        cost = len(os.fsencode(argument)) + 9
        if runs[-1] and size + cost > limit:
            runs.append([])
            size = 0
        runs[-1].append(argument)
        size += cost
    return runs


@contextmanager
def afterwards(*argv: str, delay: int = 0) -> Iterator[None]:
    """Run a clean-up command when the block ends, or `delay` seconds after we are killed."""
    script = f'read -r _ || sleep {delay}; exec "$@"'
    with spawn(["/bin/sh", "-c", script, "sh", *argv], "/", {}, stdin=subprocess.PIPE) as janitor:
        try:
            yield
        finally:
            janitor.communicate(b"\n")


@contextmanager
def scratch_folder(parent: str | None = None) -> Iterator[str]:
    import tempfile

    folder = os.path.realpath(tempfile.mkdtemp(prefix="doneguard-", dir=parent))
    with afterwards("rm", "-rf", folder, delay=3):
        yield folder


def which(program: str, *more_folders: str) -> str | None:
    paths = (join(folder, program) for folder in (*os.get_exec_path(), *more_folders))
    return next((path for path in paths if isfile(path) and os.access(path, os.X_OK)), None)


def side_by_side(tasks: Sequence[Callable[[], T]]) -> list[T]:
    """Run tasks on as many threads as there are cores, and return their results in order."""
    if len(tasks) < 2:
        return [task() for task in tasks]
    from concurrent.futures import ThreadPoolExecutor

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with ThreadPoolExecutor(cores) as pool:
        return list(pool.map(lambda task: task(), tasks))


# --- Git ---

# Never write to .git, never fetch, and trust no setting that would hide an edit.
GIT = ["git", "--no-optional-locks", "--literal-pathspecs", "-c", "core.trustctime=true"]
GIT += ["-c", "core.checkStat=default", "-c", "core.splitIndex=false", "-c", "status.showUntrackedFiles=normal"]
LIST_UNTRACKED = ["ls-files", "-z", "-o", "--exclude-standard", *(f"--exclude={name}" for name in CACHE_FOLDERS)]
GIT_ENV = {"GIT_NO_LAZY_FETCH": "1", "GIT_LFS_SKIP_SMUDGE": "1", "LC_ALL": "C"}
LINK, EXECUTABLE, PLAIN, SUBMODULE = "120000", "100755", "100644", "160000"


class Status(NamedTuple):
    """The files that may differ from HEAD, each with its version there.

    A version is "MODE:HASH" in git's terms, and "" where there is no file.
    """

    head: str
    versions: dict[str, str]
    stashes: int = 0


class Move(NamedTuple):
    """One entry of HEAD's reflog."""

    commit: str
    time: int
    action: str
    identity: str


def run_git(top: str, args: Sequence[str], env: Mapping[str, str], feed: bytes = b"", check: bool = True) -> Ran:
    with running([*GIT, *args], top, {**GIT_ENV, **env}, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        out, err = process.communicate(feed)
    if process.returncode and check:
        raise UserError(f"git {args[0]} failed in {top}: {as_text(err).strip()}")
    return Ran(process.returncode, out, err)


def git(top: str, *args: str, env: Mapping[str, str] | None = None, feed: bytes = b"", check: bool = True) -> bytes:
    """Git's output. A failure is a UserError, or no output when `check` is off."""
    ran = run_git(top, args, env or {}, feed, check)
    return b"" if ran.code else ran.out


def git_line(top: str, *args: str) -> str:
    return os.fsdecode(git(top, *args, check=False)).strip()


def records(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]


def work_tree_top(folder: str) -> str:
    return next((above for above in upward(folder) if exists(join(git_folder(above), "HEAD"))), "")


def git_folder(top: str) -> str:
    pointer = os.fsdecode(read_bytes(join(top, ".git")) or b"").partition("gitdir:")[2].strip()
    return os.path.normpath(join(top, pointer or ".git"))


def common_folder(top: str) -> str:
    """The git folder that all work trees of one repository share."""
    return os.path.realpath(join(git_folder(top), read_text(git_folder(top), "commondir").strip()))


def is_ignored(top: str, path: str) -> bool:
    argv = ["git", "check-ignore", "-q", "--no-index", "--", path]
    return execute(argv, top, {}, within(30), stdin=subprocess.DEVNULL).code == 0


def version_of(mode: str, blob: str) -> str:
    return f"{mode}:{blob}" if blob.strip("0") else ""


def inside(folder: str, found: Mapping[str, T]) -> dict[str, T]:
    return {f"{folder}/{path}": value for path, value in found.items()}


def git_status(top: str, folder: str = "") -> Status:
    """One scan of a work tree, through git's stat cache, untracked cache and file monitor."""
    options = ["--porcelain=v2", "-z", "--branch", "--no-ahead-behind", "--show-stash", "--no-renames", "-unormal"]
    headers, versions, untracked = {}, {}, []
    ran = run_git(top, ["status", *options, "--ignore-submodules=none", "--", *filter(None, [folder])], {})
    if ran.err:
        untracked += re.findall(r"(?m)^warning: could not open directory '(.*)/'", os.fsdecode(ran.err))
    for record in records(ran.out):
        if record[0] == "#":
            headers[record.split()[1]] = record.split()[-1]
        elif record[0] == "?":
            untracked.append(record[2:])
        else:
            versions.update(tracked_entry(top, record))
    # Git does not name a folder that took the place of a tracked file.
    untracked += [path + "/" for path in versions if (info := lstat(join(top, path))) and stat.S_ISDIR(info.st_mode)]
    versions = {**dict.fromkeys(untracked_files(top, untracked), ""), **versions}
    return Status(headers["branch.oid"].replace("(initial)", ""), versions, int(headers.get("stash", 0)))


def tracked_entry(top: str, record: str) -> dict[str, str]:
    unmerged = record[0] == "u"
    fields = record.split(" ", 10 if unmerged else 8)
    path, mode, blob = fields[-1], fields[4 if unmerged else 3], fields[8 if unmerged else 6]
    if fields[2][0] != "S":
        return {path: version_of(mode, blob)}
    if not exists(join(top, path, ".git")):
        return {}
    status = git_status(join(top, path))
    moved = commit_diff(join(top, path), blob.strip("0") and blob, status.head)
    return inside(path, {**status.versions, **{name: pair[0] for name, pair in moved.items()}})


def untracked_files(top: str, names: Iterable[str]) -> Iterator[str]:
    """Open up the folders that git names as a whole. A nested repository is part of the project; a work tree is not."""
    folders = []
    for name in (name for name in names if CACHE_FOLDERS.isdisjoint(name.split("/"))):
        if not name.endswith("/"):
            yield name
        elif not exists(join(git_folder(join(top, name)), "HEAD")):
            folders.append(name)
        elif not exists(join(git_folder(join(top, name)), "commondir")):
            nested = records(git(join(top, name), *LIST_UNTRACKED, "-c", check=False))
            yield from (name + path for path in untracked_files(join(top, name), nested))
    for batch in filter(None, batches(folders, 20_000)):
        found = records(git(top, *LIST_UNTRACKED, "--", *batch))
        yield from untracked_files(top, (name for name in found if name[-1] != "/" or name not in batch))


def flagged_files(top: str) -> list[str]:
    """The files that git has been told not to look at, each after its flag: assume-unchanged or skip-worktree."""
    return re.findall(r"\0([a-zS] [^\0]+)", "\0" + os.fsdecode(git(top, "ls-files", "-z", "-v")))


def unwatched_files(top: str, flagged: Iterable[str]) -> list[str]:
    """A skip-worktree file that is absent was not deleted: a sparse checkout left it out."""
    has_folder = cache(lambda folder: isdir(join(top, folder)))
    return [
        entry[2:]
        for entry in flagged
        if entry[:1] not in "sS" or (has_folder(dirname(entry[2:])) and exists(join(top, entry[2:])))
    ]


def has_commit(top: str, commit: str) -> bool:
    return bool(top and git_line(top, "rev-parse", "--verify", "--quiet", commit + "^{commit}"))


def commit_files(top: str, commit: str, paths: Collection[str] | None = None) -> dict[str, str]:
    """The version in a commit of these paths, or of all, looking into submodules."""
    if not commit or (paths is not None and not paths):
        return {}
    named = list(paths) if paths and len(paths) < 200 else []
    named += {above for path in named for above in upward(dirname(path)) if above and exists(join(top, above, ".git"))}
    found = {}
    for record in records(git(top, "ls-tree", "-r", "-z", commit, "--", *named, check=False)):
        mode, _, blob, path = record.replace("\t", " ", 1).split(" ", 3)
        if mode != SUBMODULE:
            found[path] = version_of(mode, blob)
        elif exists(join(top, path, ".git")):
            found.update(inside(path, commit_files(join(top, path), blob)))
    return found if paths is None else {path: found[path] for path in paths if path in found}


def commit_diff(top: str, old: str, new: str) -> dict[str, tuple[str, str]]:
    """The old and new version of each file that differs between two commits; "" stands for no commit."""
    if old == new:
        return {}
    empty = "" if old and new else git_line(top, "hash-object", "-t", "tree", os.devnull)
    found = {}
    for path, versions in raw_diff(top, old or empty, new or empty).items():
        if not any(version.startswith(SUBMODULE) for version in versions):
            found[path] = versions[0], versions[1]
        elif exists(join(top, path, ".git")):
            with suppress(UserError):
                found.update(inside(path, commit_diff(join(top, path), versions[0][7:], versions[1][7:])))
    return found


def raw_diff(top: str, *commits: str) -> dict[str, list[str]]:
    """Each file's versions, parents first. For a merge, only the files that differ from every parent."""
    options = ["-r", "-z", "-c", "--raw", "--root", "--no-commit-id", "--no-renames", "--no-abbrev"]
    output = records(git(top, "diff-tree", *options, *commits, "--"))
    found = {}
    for header, path in zip(output[::2], output[1::2]):
        fields = header.lstrip(":").split()[:-1]
        found[path] = [version_of(*pair) for pair in zip(fields, fields[len(fields) // 2 :])]
    return found


def git_blobs(top: str, blobs: Collection[str]) -> dict[str, bytes]:
    """The content of those objects that exist and are within the size limit."""
    sizes = git(top, "cat-file", "--batch-check", feed="".join(blob + "\n" for blob in blobs).encode())
    wanted = [(blob, int(size)) for blob, size in re.findall(rb"(\w+) blob (\d+)", sizes) if int(size) <= MAX_FILE]
    output = git(top, "cat-file", "--batch=", feed=b"".join(blob + b"\n" for blob, _ in wanted))
    found, at = {}, 0
    for blob, size in wanted:
        found[blob.decode()] = output[at + 1 : at + 1 + size]
        at += size + 2
    return found


def export_commit(top: str, commit: str, target: str) -> None:
    """Write a commit's files, and its submodules', into a folder, through an index of our own."""
    with scratch_folder() as scratch:
        env = {"GIT_INDEX_FILE": join(scratch, "index")}
        git(top, "-c", "core.sparseCheckout=false", "-c", "core.fsmonitor=false", "read-tree", commit, env=env)
        git(top, "checkout-index", "-a", "-f", f"--prefix={target}/", env=env, check=False)
        links = re.findall(rb"(?:^|\0)160000 (\w+) 0\t([^\0]+)", git(top, "ls-files", "-s", "-z", env=env))
    for linked, name in links:
        path = os.fsdecode(name)
        if exists(join(top, path, ".git")):
            export_commit(join(top, path), linked.decode(), join(target, path))


# A rebase changes a commit's hash, but not its author, its time of writing or its subject.
COMMIT_IDENTITY = "%at %ae %f"


def reflog(top: str) -> list[Move]:
    """HEAD's moves, newest first."""
    shape = f"--format=%H%x00%gd%x00%gs%x00{COMMIT_IDENTITY}"
    output = git_line(top, "log", "-g", "-n", "5000", "--no-show-signature", "--date=unix", shape, "HEAD", "--")
    rows = (line.split("\0") for line in output.split("\n") if line)
    return [Move(commit, int(re.sub(r"\D", "", when)), action, identity) for commit, when, action, identity in rows]


def merge_base(top: str, ref: str) -> str:
    commit = git_line(top, "rev-parse", "--verify", "--quiet", "--end-of-options", ref + "^{commit}")
    base = commit and git_line(top, "merge-base", commit, "HEAD")
    if base:
        return base
    cause = f"HEAD has no merge base with '{ref}'" if commit else f"git does not know '{ref}'"
    if exists(join(common_folder(top), "shallow")):
        cause += " in this shallow clone. Set `fetch-depth: 0` on actions/checkout, or run `git fetch --unshallow`"
    raise UserError(f"--base: {cause}.")


def staged_files(top: str) -> tuple[list[str], list[str]]:
    """What the next commit changes, and what has unstaged edits. `git commit -a` names its index in the environment."""
    index = os.environ.get("GIT_INDEX_FILE")
    env = {"GIT_INDEX_FILE": join(top, index)} if index else {}
    status = records(git(top, "status", "--porcelain", "-z", "--no-renames", "-uno", env=env))
    return [entry[3:] for entry in status if entry[0] != " "], [entry[3:] for entry in status if entry[1] != " "]


# --- Database engines ---


def sized(data: bytes, order: Literal["little", "big"] = "little", more: int = 4) -> bytes:
    return (len(data) + more).to_bytes(4, order) + data


def mongodb_greeting(password: str) -> bytes:
    """A `createUser` command in BSON. An installed server has no other way to get a password; an image refuses it."""

    def texts(fields: Mapping[str, str]) -> bytes:
        return b"".join(f"\2{key}\0".encode() + sized(f"{text}\0".encode(), more=0) for key, text in fields.items())

    roles = b"\4roles\0" + sized(texts({"0": "root"}) + b"\0")
    command = sized(texts({"createUser": "root", "pwd": password, "$db": "admin"}) + roles + b"\0")
    return sized(bytes(8) + (2013).to_bytes(4, "little") + bytes(5) + command)


class Engine(NamedTuple):
    """One kind of database server. Its scripts run under `sh`, with $PORT and $PASSWORD."""

    image: str
    images: str  # the images that an installed server can stand in for
    port: int
    user: str
    schemes: str
    variables: tuple[str, ...]  # always redirected
    prefixes: str  # how the names of variables for a URL's parts begin
    clients: str  # the libraries that show that a project uses it
    programs: tuple[str, ...]
    installed: str  # sets the installed server up in an empty folder, and runs it with "$@"
    greeting: Callable[[str], bytes]
    answer: bytes  # how its reply to the greeting looks once it is ready
    extended: str = "(?!)"  # the images with extensions, for which an installed server can't stand in
    flags: str = ""  # for its server, in an image or installed
    image_env: tuple[str, ...] = ()
    create: str = ""  # makes the databases named in "$@"
    query: str = ""
    numbered: bool = False  # its databases have numbers for names
    refuses_root: bool = False


ENGINES = {
    "postgres": Engine(
        image="postgres:17-alpine",
        images="postgres",
        extended=r"pgvector|postgis|timescale\w*|paradedb",
        port=5432,
        user="postgres",
        schemes="postgresql|postgres|postgis",
        variables=("DATABASE_URL",),
        prefixes="DB|DATABASE|PG|POSTGRES|POSTGRESQL",
        clients=r"pg|pg-promise|postgres|postgresql|psycopg2?(?:-binary)?|asyncpg|pg8000|pgx|lib/pq|tokio-postgres",
        programs=("postgres",),
        flags="-c fsync=off -c synchronous_commit=off -c full_page_writes=off",
        image_env=("POSTGRES_PASSWORD=$PASSWORD", "POSTGRES_INITDB_ARGS=--no-sync"),
        installed="""echo $PASSWORD >password
            LC_ALL=C initdb -D data -U postgres --pwfile password -A scram-sha-256 -E UTF8 --no-sync
            exec env LC_ALL=C "$SERVER" -D data -h 127.0.0.1 -p $PORT -k '' "$@"
        """,
        greeting=lambda password: sized(b"\0\3\0\0user\0postgres\0\0", "big"),
        answer=rb"^R",
        create='for name; do createdb -h 127.0.0.1 -p $PORT -U postgres "$name"; done',
        refuses_root=True,
    ),
    "mysql": Engine(
        image="mysql:8",
        images="mysql|mariadb",
        extended="percona",
        port=3306,
        user="root",
        schemes="mysql2?|mariadb",
        variables=("DATABASE_URL", "MYSQL_URL"),
        prefixes="DB|DATABASE|MYSQL|MARIADB",
        clients=r"mysql2?|mariadb|mysqlclient|pymysql|aiomysql|asyncmy|mysql-connector[\w-]*",
        programs=("mariadbd", "mysqld"),
        flags="--innodb-flush-log-at-trx-commit=0 --skip-innodb-doublewrite --skip-log-bin",
        image_env=("MYSQL_ROOT_PASSWORD=$PASSWORD", "MYSQL_INITDB_SKIP_TZINFO=1"),
        installed="""own="--no-defaults --user=$(id -un)" data="--datadir=$PWD/data"
            if command -v mariadb-install-db
            then mariadb-install-db $own "$data" --force --skip-test-db --auth-root-authentication-method=normal
            else "$SERVER" $own "$data" --initialize-insecure; set -- "$@" --mysqlx=OFF; fi
            echo "DROP USER IF EXISTS root@'127.0.0.1';" >init
            echo "ALTER USER root@localhost IDENTIFIED BY '$PASSWORD';" >>init
            exec "$SERVER" $own "$data" --bind-address=127.0.0.1 --port=$PORT --socket=s --init-file="$PWD/init" "$@"
        """,
        greeting=lambda password: b"",
        answer=rb"(?s)^...\0\n",
        create="""for name; do echo "CREATE DATABASE $name;"; done |
            "$(command -v mariadb || echo mysql)" --no-defaults -h $HOSTNAME -P $PORT -u root -p$PASSWORD""",
    ),
    "redis": Engine(
        image="redis:7-alpine",
        images="redis|valkey",
        extended=r"redis-stack[\w-]*",
        port=6379,
        user="default",
        schemes="rediss?|valkeys?",
        variables=("REDIS_URL",),
        prefixes="REDIS|VALKEY",
        clients=r"redis|ioredis|bullmq|go-redis|aioredis|django-redis|valkey",
        programs=("redis-server", "valkey-server"),
        flags="--requirepass $PASSWORD --save '' --appendonly no",
        installed='exec "$SERVER" --bind 127.0.0.1 --port $PORT "$@"',
        greeting=lambda password: b"PING\r\n",
        answer=rb"^-NOAUTH",
        numbered=True,
    ),
    "mongodb": Engine(
        image="mongo:8",
        images="mongo",
        extended="mongodb-atlas-local",
        port=27017,
        user="root",
        schemes="mongodb",
        variables=("MONGODB_URI", "MONGODB_URL", "MONGO_URI", "MONGO_URL"),
        prefixes="MONGO|MONGODB",
        clients=r"mongodb|mongoose|pymongo|motor|mongoengine|beanie|mongo-driver",
        programs=("mongod",),
        flags="--syncdelay 0",
        image_env=("MONGO_INITDB_ROOT_USERNAME=root", "MONGO_INITDB_ROOT_PASSWORD=$PASSWORD"),
        installed='exec "$SERVER" --dbpath . --bind_ip 127.0.0.1 --port $PORT --nounixsocket --auth "$@"',
        greeting=mongodb_greeting,
        answer=rb"\x01ok\0",
        query="authSource=admin",
    ),
}

# --- Config ---

CONFIG = ".doneguard.conf"
MAX_CONFIG = 1 * MB
DATABASE_MODES = tuple(ENGINES)
MODES = ("files", "filter", "tests", "command", "e2e", *DATABASE_MODES, "cheats", "receipt")
GROUPS = ("skips", "ignores", "deleted-tests", "assertions", "vacuous", "stubs", "hardcoded", "guardrails")
PLACEHOLDERS = {"files": ("files",), "tests": ("tests", "test_dirs"), "e2e": ("evidence",)}
PLACEHOLDER = r"(?<!\$)\{(files|tests|test_dirs|evidence)\}"
QUOTED = r"""'[^']*'|"(?:[^"\\]|\\.)*"|\\."""
# The words that only start a tool, such as `npx --no --`, `uv run` and `python -m`.
LAUNCHER = (
    r"(?:(?:\w+=\S*|env|exec|time|cd \S+ &&|npx|bunx|uvx|(?:pnpm|yarn|npm|bundle) (?:exec|run)|pnpm|yarn"
    r"|(?:uv|poetry|pipenv|pdm|hatch) run|(?:\S*python[\d.]*|(?:ba)?sh)(?! +-c)"
    r"|(?:--(?:with|group|extra|python|project|package|filter)|-[WX]) \S+|-\S*)\s+)*"
)
TOOL_WITH_VERB = r"(?:go|cargo|swift|npm|deno|bun|dotnet|make) +[a-z][\w:-]*|node(?= .*--test\b)"


class Line(NamedTuple):
    """One line of the config. `folder` is "" for the root, or "@NAME"."""

    globs: tuple[str, ...]
    folder: str
    mode: str
    command: str
    name: str
    timeout: float
    image: str = ""

    @property
    def tool(self) -> str:
        return tool_name(self.command)

    @property
    def identity(self) -> str:
        """What stays the same when the person mends the line's command or globs."""
        return f"{self.mode} {self.folder} {self.name}"

    @property
    def is_database(self) -> bool:
        return self.mode in DATABASE_MODES

    def covers(self, path: str) -> bool:
        return matches(self.globs, path) and (self.folder.startswith("@") or is_under(path, self.folder))


def glob_pattern(glob: str) -> str:
    """A glob as a regular expression. A plain name also matches a folder, and `[id]` also matches itself."""
    wildcards = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}

    def translate(match: re.Match[str]) -> str:
        piece = match[0]
        if piece[0] == "{" and len(piece) > 1:
            return "(?:" + "|".join(re.sub(pieces, translate, part.strip()) for part in piece[1:-1].split(",")) + ")"
        if piece[0] == "[" and len(piece) > 1:
            members = re.sub(r"0-9|a-z|A-Z|(.)", lambda one: re.escape(one[1] or "") or one[0], piece[1:-1])
            return f"(?:{re.escape(piece)}|[{re.sub('^!', '^/', members)}])"
        return wildcards.get(piece) or re.escape(piece)

    pieces = r"(?s)\*\*+/|\*\*+|\{[^{}]*\}|\[[^][/]+\]|."
    body = re.sub(pieces, translate, re.sub(r"\*{3,}", "**", re.sub(r"^\.?/", "", glob).rstrip("/")))
    start = "" if "/" in glob.rstrip("/") else "(?:.*/)?"
    return start + body + ("" if "*" in basename(glob) else "(?:/.*)?")


@cache
def matcher(globs: tuple[str, ...]) -> re.Pattern[str]:
    wanted = "|".join(glob_pattern(glob) for glob in globs if glob[0] != "!") or ".*"
    unwanted = "".join(rf"(?!{glob_pattern(glob[1:])}\Z)" for glob in globs if glob[0] == "!")
    return re.compile(f"{unwanted}(?:{wanted})", re.S)


def matches(globs: tuple[str, ...], path: str) -> bool:
    return bool(globs) and (globs == ("*",) or bool(matcher(globs).fullmatch(path)))


@cache
def split_globs(text: str) -> tuple[str, ...]:
    globs = (glob.strip() for glob in re.findall(r"(?:\{[^{}]*\}|[^,])+", text))
    return tuple(re.sub(r"^!\s+", "!", glob) for glob in globs if glob.strip("!"))


@cache
def is_among(globs: str, path: str) -> bool:
    return matches(split_globs(globs), path)


@cache
def tool_call(command: str) -> str:
    """A command from its tool's own word on."""
    return re.sub("^" + LAUNCHER, "", command) if command.partition(" ")[2] else command


def tool_name(command: str) -> str:
    program, _, rest = " ".join(tool_call(command).split()).partition(" ")
    program = basename(program.strip("'\"(){};")) or "command"
    verb = rest and re.match(TOOL_WITH_VERB, f"{program} {rest}")
    return {"node": "node --test"}.get(verb[0], verb[0]) if verb else program


def parse_options(text: str) -> tuple[str, dict[str, str]]:
    """The mode, and its options by name; a database's image is the option "image"."""
    first, *rest = re.sub(r"\s*=\s*", "=", text).split() or [""]
    mode, _, image = first.partition("=")
    if mode.lower() not in MODES:
        raise UserError(f"unknown mode '{mode}'. {suggestion(mode, MODES)}")
    if image and (mode.lower() not in DATABASE_MODES or image.startswith("-")):
        raise UserError(f"'{first}': only a database mode takes =IMAGE, such as postgres=postgres:17")
    options = {"image": image}
    for option in rest:
        key, _, value = option.partition("=")
        if key.lower() not in ("timeout", "name") or not value:
            raise UserError(f"unknown option '{option}'. Use timeout=SECONDS or name=NAME.")
        options[key.lower()] = value
    if "timeout" in options and not re.fullmatch(r"(?=.*[1-9])[0-9]+(\.[0-9]+)?", options["timeout"]):
        raise UserError(f"timeout must be a number of seconds above 0, not '{options['timeout']}'")
    return mode.lower(), options


def parse_folder(text: str) -> str:
    folder = os.path.normpath(text.replace("\\", "/"))
    if text in ("", "@") or folder.startswith(("/", "~")) or folder.split("/")[0] == "..":
        raise UserError(f"dir must be '.', a folder inside the project or @NAME, not '{text}'")
    return "" if folder == "." else folder


def parse_groups(command: str) -> tuple[dict[str, str], list[str]]:
    """A cheats line's command: the highest severity of each group that is on, and the project's own patterns."""
    severities: dict[str, str] = {}
    patterns = []
    for item in re.split(rf"(?i),\s*(?=pattern:|(?:-|{'|'.join(GROUPS)})\s*(?:[,:]|$))", command):
        if item.lower().startswith("pattern:"):
            patterns.append(checked_pattern(item[len("pattern:") :].strip()))
            continue
        for word in filter(None, item.lower().replace(" ", "").split(",")):
            group, _, level = word.partition(":")
            if group not in (*GROUPS, "-") or level not in ("", "note", "block"):
                raise UserError(f"unknown group '{word}'. {suggestion(group, GROUPS)} Add :note to lower one.")
            severities.update(dict.fromkeys(set(GROUPS) - set(severities) if group == "-" else [group], level))
    return {group: level or "block" for group, level in severities.items()}, patterns


def checked_pattern(pattern: str) -> str:
    try:
        if re.search(pattern, ""):
            raise UserError(f"pattern:{pattern} matches every line")
    except re.error as error:
        raise UserError(f"pattern:{pattern} is not a regular expression: {error}") from None
    return pattern


def parse_command(text: str, mode: str) -> str:
    """The command without a trailing comment, which would swallow the file names that we append."""
    if mode == "cheats":
        command = text if "pattern:" in text else re.split(r"(?:^|\s)#", text)[0].strip()
        parse_groups(command)
        return command or "-"
    command = text
    if "#" in text:
        command = re.sub(rf"({QUOTED})|(?:^|\s)#.*", lambda match: match[1] or "", text).strip()
    if not command or (command == "-" and mode not in DATABASE_MODES):
        raise UserError(f"a {mode} line needs a {'label' if mode == 'receipt' else 'command'} in its last column")
    if "{" in command:
        command = re.sub(r"""(['"])(\{(?:files|tests|test_dirs)\})\1""", r"\2", command)
        check_placeholders(command, mode)
    return command


def check_placeholders(command: str, mode: str) -> None:
    for name in re.findall(PLACEHOLDER, command):
        if name not in PLACEHOLDERS.get(mode, ()):
            raise UserError(f"{{{name}}} has no meaning in {mode} mode")
        if name != "evidence" and f"{{{name}}}" not in re.sub(QUOTED, "", command):
            raise UserError(f"{{{name}}} must stand outside quotes, because each name becomes one argument")


def parse_line(text: str) -> Line:
    columns = [column.strip() for column in text.split("|", 3)]
    if len(columns) < 4:
        raise UserError(f"expected 4 columns (globs | dir | mode | command), found {len(columns)}")
    globs = split_globs(columns[0].replace("\\", "/"))
    if not globs or any(re.search(r"""[\s;][*!]|^['"“‘]""", glob) for glob in globs):
        raise UserError("the first column needs globs with commas between them and no quotes, such as *.ts,*.tsx")
    mode, options = parse_options(columns[2])
    command = parse_command(columns[3], mode)
    name = command if mode == "receipt" else mode if mode in ("cheats", *DATABASE_MODES) else tool_name(command)
    timeout = float(options.get("timeout", 420 if mode == "e2e" else 150))
    return Line(globs, parse_folder(columns[1]), mode, command, options.get("name", name), timeout, options["image"])


def parse_config(text: str, path: str = CONFIG) -> list[Line]:
    if "\0" in text:
        raise UserError(f"{path}:1: this is not UTF-8 text (UTF-16?). Save it as UTF-8.")
    lines = []
    for number, raw in enumerate(re.split(r"\r\n?|\n", text.replace("\xa0", " ")), 1):
        try:
            if raw.strip()[:1] not in ("", "#"):
                lines.append(parse_line(raw))
        except UserError as error:
            raise UserError(f"{path}:{number}: {error}") from None
    return lines


def read_config(path: str) -> str:
    """The config's text, or "" if there is no such file."""
    data = read_bytes(path, MAX_CONFIG)
    if data is None and os.path.lexists(path):
        raise UserError(f"{path} can't be read: it must be a readable file of at most {MAX_CONFIG // MB} MB")
    return as_text(data)


def load_config(path: str) -> list[Line]:
    return parse_config(read_config(path), path)


def find_root(folder: str) -> str | None:
    """The nearest folder with a config, at or above this one, up to the top of the work tree."""
    top = work_tree_top(folder)
    return next((up for up in upward(folder) if is_under(up, top) and os.path.lexists(join(up, CONFIG))), None)


def is_as_strong(new: Line, old: Line) -> bool:
    """Whether one line surely does all that another did. A changed command can't be judged, so it does not."""

    def wanted(line: Line) -> set[str]:
        return {glob for glob in line.globs if glob[0] != "!"} or {"*"}

    excluded = [glob for glob in new.globs if glob[0] == "!" and glob not in old.globs]
    wide = ("*" in wanted(new) or wanted(old) <= wanted(new)) and not excluded
    if not wide or (new.mode, new.folder) != (old.mode, old.folder) or new.timeout < old.timeout:
        return False
    if new.mode != "cheats":
        return new.command == old.command
    (levels, patterns), (old_levels, old_patterns) = parse_groups(new.command), parse_groups(old.command)
    kept = all(levels.get(group) in ("block", level) for group, level in old_levels.items())
    return kept and set(old_patterns) <= set(patterns)


def lost_lines(old: Sequence[Line], new: Sequence[Line]) -> list[Line]:
    kept = set(new)
    return [line for line in old if line not in kept and not any(is_as_strong(other, line) for other in new)]


def with_lost_lines(old: Sequence[Line], new: Sequence[Line]) -> list[Line]:
    """The new lines, with each removed or weakened one put back: above what followed it, and below its databases."""
    lines, lost = list(new), lost_lines(old, new)
    place = len(lines)
    for index, line in reversed(list(enumerate(old if lost else ()))):
        place = next((n for n, other in enumerate(lines[:place]) if other.identity == line.identity), place)
        if line in lost:
            needed = {other.mode for other in old[:index] if other.is_database}
            lines.insert(max([place, *(n + 1 for n, other in enumerate(lines) if other.mode in needed)]), line)
    return lines


# --- Changes ---

STAMPED = "stamp"


class Tree(NamedTuple):
    """A project: where its files are, the top of its git work tree ("" without git), and our folder about it."""

    root: str
    top: str
    store: str
    origin: str  # its real root, which `root` is unless that is a temporary copy

    @property
    def prefix(self) -> str:
        return relative(self.origin, self.top) if self.top else ""

    def local(self, found: Mapping[str, T]) -> dict[str, T]:
        """Turn git's paths into the project's, leaving out what is outside it."""
        prefix = self.prefix
        return {relative(path, prefix): value for path, value in found.items() if is_under(path, prefix)}


class Snapshot(NamedTuple):
    """The content of a project at one time: a commit, and the version of each file that differs from it."""

    head: str
    files: dict[str, str]
    time: float
    stashes: int = 0

    @property
    def key(self) -> str:
        return digest(self.head, self.files)


def scan(tree: Tree) -> Snapshot:
    """The project as it is now. The content of files that git does not hold is copied to the store."""
    began = time.time()
    memo = read_json(join(tree.store, "stamps.json"))
    status = git_status(tree.top, tree.prefix) if tree.top else Status("", dict.fromkeys(walk(tree.root), ""))
    index = stamp(lstat(join(git_folder(tree.top), "index"))) if tree.top else ""
    is_known = not index or memo.get("index") == index
    flagged = list(map(str, listed(memo.get("flagged")))) if is_known else flagged_files(tree.top)
    unwatched = unwatched_files(tree.top, flagged)
    committed = tree.local({**commit_files(tree.top, status.head, unwatched), **status.versions})
    candidates = [path for path in committed if not is_ours(path)]
    versions, stamps = identify(tree, candidates, memo.get("stamps"), status.head)
    if memo != (fresh := {"index": index, "flagged": flagged, "stamps": stamps}):
        keep(join(tree.store, "stamps.json"), fresh)
    files = {path: version for path, version in versions.items() if version != committed[path]}
    return Snapshot(status.head, files, began, status.stashes)


def is_ours(path: str) -> bool:
    """Whether this is one of the files that doneguard puts in a project for a moment."""
    return ".doneguard." in path and basename(path).startswith(".doneguard.") and basename(path) != CONFIG


def identify(tree: Tree, paths: Iterable[str], known: Any, head: str) -> tuple[dict[str, str], dict[str, str]]:
    """Each file's version, and the stamps that will spare us reading it again. A young stamp proves nothing."""
    versions, stamps = {}, {}
    settled = time.time() - 2
    for path in paths:
        info = lstat(join(tree.root, path))
        seen, _, version = str(dig(known, path)).partition(" ")
        versions[path] = version if info and seen == stamp(info) else store_file(tree, path, info, head)
        if info and info.st_ctime < settled:
            stamps[path] = f"{stamp(info)} {versions[path]}"
    return versions, stamps


def store_file(tree: Tree, path: str, info: os.stat_result | None, head: str) -> str:
    """Keep a file's content and return its version. One that is huge, special or unreadable has only a stamp."""
    if not info or (stat.S_ISDIR(info.st_mode) and not is_closed(join(tree.root, path))):
        return ""
    if stat.S_ISLNK(info.st_mode):
        return store_blob(tree, LINK, os.fsencode(os.readlink(join(tree.root, path))), head)
    data = read_bytes(join(tree.root, path))
    if data is None:
        return f"{STAMPED}:{stamp(info)}"
    return store_blob(tree, EXECUTABLE if info.st_mode & stat.S_IXUSR else PLAIN, data, head)


def store_blob(tree: Tree, mode: str, data: bytes, head: str) -> str:
    blob = hashlib.new("sha256" if len(head) == 64 else "sha1", b"blob %d\0" % len(data) + data).hexdigest()
    if not exists(join(tree.store, "blobs", blob)):
        keep(join(tree.store, "blobs", blob), data)
    return version_of(mode, blob)


def committed_versions(tree: Tree, commit: str, paths: Iterable[str]) -> dict[str, str]:
    return tree.local(commit_files(tree.top, commit, {join(tree.prefix, path) for path in paths}))


def versions_at(tree: Tree, snapshot: Snapshot, paths: Collection[str]) -> dict[str, str]:
    committed = committed_versions(tree, snapshot.head, (path for path in paths if path not in snapshot.files))
    return {path: snapshot.files.get(path, committed.get(path, "")) for path in paths}


def all_versions(tree: Tree, snapshot: Snapshot) -> dict[str, str]:
    versions = {**tree.local(commit_files(tree.top, snapshot.head)), **snapshot.files}
    return {path: version for path, version in versions.items() if version}


def contents(tree: Tree, versions: Mapping[str, str]) -> dict[str, bytes]:
    """The content of these versions, from our store or from git. One that neither has is left out."""
    blobs = {path: version.partition(":")[2] for path, version in versions.items() if version[:1].isdigit()}
    found = {blob: data for blob in blobs.values() if (data := read_bytes(join(tree.store, "blobs", blob))) is not None}
    wanted: dict[str, set[str]] = {}
    for path, blob in blobs.items():
        if tree.top and blob not in found:
            wanted.setdefault(work_tree_top(dirname(join(tree.origin, path))), set()).add(blob)
    for top, missing in wanted.items():
        found.update(git_blobs(top, missing))
    return {path: found[blob] for path, blob in blobs.items() if blob in found}


def texts_at(tree: Tree, snapshot: Snapshot, paths: Collection[str]) -> dict[str, str]:
    return {path: as_text(data) for path, data in contents(tree, versions_at(tree, snapshot, paths)).items()}


def changed_files(tree: Tree, old: Snapshot, now: Snapshot) -> list[str]:
    """The files whose content differs between an earlier snapshot and the present one."""
    moved = tree.local(commit_diff(tree.top, old.head, now.head)) if tree.top else {}
    changed = []
    for path in {*old.files, *now.files, *moved}:
        before, after = moved.get(path, (None, None))
        if old.files.get(path, before) != now.files.get(path, after):
            changed.append(path)
    # A file that git no longer lists may be ignored now, or committed with other line endings, so the disk decides.
    since = [path for path in changed if path in old.files and path not in now.files]
    on_disk = identify(tree, since, None, now.head)[0]
    return sorted(path for path in changed if path not in on_disk or on_disk[path] != old.files[path])


def overlay(tree: Tree, snapshot: Snapshot, versions: Mapping[str, str]) -> Snapshot:
    committed = committed_versions(tree, snapshot.head, versions)
    files = {**snapshot.files, **versions}
    same = {path for path, version in versions.items() if version == committed.get(path, "")}
    return snapshot._replace(files={path: version for path, version in files.items() if path not in same})


def at_commit(commit: str) -> Snapshot:
    return Snapshot(commit, {}, 0)


def renames(tree: Tree, old: Snapshot, changed: Collection[str]) -> dict[str, str]:
    """Each deleted file's new name: the added file that is the same, or shares over half of its lines."""
    gone = {path for path in changed if not os.path.lexists(join(tree.root, path))}
    versions = versions_at(tree, old, changed) if gone else {}
    added = {path: read_text(tree.root, path) for path in versions if not versions[path] and path not in gone}
    by_text = {text: path for path, text in added.items()}
    lines = {path: set(text.splitlines()) for path, text in added.items()} if len(added) * len(gone) < 250_000 else {}
    found = {}
    for path, text in texts_at(tree, old, gone if added else ()).items():
        own = set(text.splitlines())
        shared, best = max(((len(own & other), name) for name, other in lines.items()), default=(0, ""))
        if text in by_text or 2 * shared > len(own):
            found[path] = by_text.get(text, best)
    return found


def written_since(tree: Tree, paths: Iterable[str], moment: float) -> dict[str, float]:
    """When each of these files was last written, for those written after a moment, even if put back as they were."""
    return {path: when for path in paths if (when := changed_at(join(tree.root, path))) >= moment}


def altered_since(tree: Tree, snapshot: Snapshot, paths: Iterable[str]) -> list[str]:
    """Which of these files no longer hold what they held in a snapshot that was just taken."""
    written = written_since(tree, paths, snapshot.time)
    on_disk = identify(tree, written, None, snapshot.head)[0]
    return [path for path, version in versions_at(tree, snapshot, written).items() if version != on_disk[path]]


# --- Incoming commits ---

OWN_COMMIT = r"commit|cherry-pick|revert|am\b|.*\((continue|squash|fixup|reword)\)"
ARRIVAL = r"checkout|pull|merge|commit \(merge\)|rebase|reset: moving to .*(/|@\{u|FETCH_HEAD)"


def moves_since(tree: Tree, mark: Snapshot) -> list[Move]:
    moves = reflog(tree.top)
    last = next((n for n, move in enumerate(moves) if move.commit == mark.head and move.time <= mark.time), None)
    return moves[:last] if last is not None else [move for move in moves if move.time >= int(mark.time)]


def own_commits(moves: Iterable[Move]) -> set[str]:
    return {move.identity for move in moves if re.match(OWN_COMMIT, move.action)}


def commits_between(tree: Tree, old: str, new: str) -> list[list[str]]:
    """The hash, parents and identity of each commit that `new` has and `old` lacks, oldest first."""
    options = ["--reverse", "--topo-order", "--no-show-signature", f"--format=%H%x00%P%x00{COMMIT_IDENTITY}"]
    output = git_line(tree.top, "log", *options, new, *(["^" + old] if old else []), "--")
    return [line.split("\0") for line in output.split("\n") if line]


def before_own_work(tree: Tree, mark: Snapshot, now: Snapshot, moves: list[Move], own: set[str]) -> dict[str, str]:
    """For each file that the session's commits touched, its version without them."""
    made_here = {move.commit for move in moves if "Merge made" in move.action}
    ours: set[str] = set()
    before: dict[str, str] = {}
    for commit, parents, identity in commits_between(tree, mark.head, now.head):
        if identity not in own and commit not in made_here:
            continue
        theirs = max((n for n, parent in enumerate(parents.split()) if parent not in ours), default=0)
        ours.add(commit)
        for path, versions in raw_diff(tree.top, commit).items():
            if len(versions) == 2:
                before.setdefault(path, versions[0])
            elif identity in own or path in before:
                before[path] = versions[theirs]
    return tree.local(before)


def being_merged(tree: Tree, now: Snapshot) -> dict[str, str]:
    """The versions that an unfinished merge is bringing in."""
    theirs = read_text(git_folder(tree.top), "MERGE_HEAD").split()[:1]
    base = theirs and git_line(tree.top, "merge-base", now.head, *theirs)
    return tree.local({path: pair[1] for path, pair in commit_diff(tree.top, base, *theirs).items()}) if base else {}


def rebuilt(tree: Tree, mark: Snapshot, now: Snapshot, unchecked: Collection[str] = ()) -> Snapshot:
    """The mark moved onto what a pull, merge, rebase or switch brought, so that only the session's work differs.

    `unchecked` holds the identities of earlier commits of the session that were left behind on another branch.
    """
    merging = being_merged(tree, now) if tree.top else {}
    moves = moves_since(tree, mark) if tree.top and mark.head != now.head else []
    origins = [*(move.commit for move in moves[1:]), mark.head]
    if not merging and not any(re.match(ARRIVAL, m.action) and m.commit != was for m, was in zip(moves, origins)):
        return mark
    committed = before_own_work(tree, mark, now, moves, own_commits(moves) | set(unchecked))
    # Edits from before the mark that are gone were removed by the session, unless a stash or a branch may hold them.
    set_aside = now.stashes > mark.stashes or any(move.action.startswith("checkout") for move in moves)
    paths = {*committed, *now.files, *(() if set_aside else mark.files)}
    incoming = {**versions_at(tree, now._replace(files={}), paths), **committed, **merging}
    base = committed_versions(tree, mark.head, paths & set(mark.files))
    old = {path: incoming[path] for path in paths}
    for path in paths & set(mark.files):
        old[path] = merged_version(tree, path, [mark.files[path], base.get(path, ""), incoming[path]], now.head)
    return overlay(tree, now, old)._replace(time=mark.time, stashes=mark.stashes)


def merged_version(tree: Tree, path: str, versions: Sequence[str], head: str) -> str:
    """Edits from before the mark, laid on the incoming file. The versions are ours, the base and theirs."""
    ours, base, theirs = versions
    if base == theirs:
        return ours
    with scratch_folder() as scratch:
        for number, version in enumerate(versions):
            write_file(join(scratch, str(number)), contents(tree, {path: version}).get(path, b""))
        merged = git(scratch, "merge-file", "-p", "0", "1", "2", check=False)
    return store_blob(tree, theirs[:6], merged, head) if merged and theirs else theirs


def left_behind(tree: Tree, mark: Snapshot, now: Snapshot, unchecked: Collection[str]) -> list[str]:
    """The identities of the session's commits that are not in the work tree, and so have not been checked."""
    if not tree.top or (mark.head == now.head and changed_at(join(git_folder(tree.top), "HEAD")) < mark.time - 1):
        return list(unchecked)
    own = own_commits(moves_since(tree, mark)) | set(unchecked)
    return sorted(own - {identity for _, _, identity in commits_between(tree, mark.head, now.head)} if own else ())


def head_at(tree: Tree, moment: float) -> Snapshot:
    """A work tree's HEAD at a moment, or when the tree was made if that is later."""
    moves = reflog(tree.top)
    move = next((move for move in moves if move.time < int(moment)), moves[-1] if moves else None)
    if not move:
        return Snapshot(git_line(tree.top, "rev-parse", "--verify", "--quiet", "HEAD"), {}, moment)
    return Snapshot(move.commit, {}, move.time)


# --- Results ---

PASSED, FAILED, SKIPPED, OLD, EMPTY = "passed", "failed", "skipped", "old", "empty"


class Scope(NamedTuple):
    """What a check is asked about: the files that changed, and the old state that they are compared with."""

    old: Snapshot
    changed: Sequence[str]


class Job(NamedTuple):
    """One config line in one folder. `whole` says that something outside its files changed, such as its config."""

    line: Line
    folder: str
    files: tuple[str, ...]
    scope: Scope
    whole: bool = False
    databases: tuple[Line, ...] = ()  # the database lines above it

    @property
    def label(self) -> str:
        return f"{self.line.name} ({self.folder})" if self.folder else self.line.name

    @property
    def key(self) -> str:
        return digest(self.line.mode, self.line.command, self.line.image, self.folder)


class Problem(NamedTuple):
    """One error or failing test. Its message has no text that differs between two runs of the same fault."""

    path: str
    line: int
    message: str
    text: str
    is_test: bool = False

    @property
    def heading(self) -> str:
        return self.text.strip().partition("\n")[0].rstrip(" ─")


class Finding(NamedTuple):
    """A shortcut. `text` is the code that it is about, which stays the same when its line moves."""

    group: str
    severity: str
    path: str
    line: int
    message: str
    text: str = ""

    @property
    def key(self) -> str:
        return digest(self.group, self.path, self.message, self.text)


class Outcome(NamedTuple):
    """What became of a job. A failure has new problems or none that we could read; status `old` has old ones."""

    job: Job
    status: str
    reason: str = ""
    output: str = ""
    seconds: float = 0
    code: int | None = None
    new: Sequence[Problem] = ()
    old: Sequence[Problem] = ()
    findings: Sequence[Finding] = ()
    command: str = ""
    evidence: str = ""  # where the person finds it
    exhibits: Sequence[str] = ()  # the screenshots and page snapshots of its failures
    cached: bool = False


class Run(NamedTuple):
    """What the jobs of one run share. `watch` hears of each job as it starts (with None) and as it ends."""

    tree: Tree
    now: Snapshot
    deadline: float = NEVER
    reuse: bool = True
    watch: Callable[[Job, Outcome | None], None] | None = None


def having(status: str, outcomes: Iterable[Outcome]) -> list[Outcome]:
    return [outcome for outcome in outcomes if outcome.status == status]


def verdict_of(outcomes: Sequence[Outcome]) -> str:
    return "fail" if having(FAILED, outcomes) else "inconclusive" if having(SKIPPED, outcomes) else "pass"


def problem_keys(job: Job, problems: Iterable[Problem]) -> set[str]:
    return {digest(job.label, problem.path, problem.message) for problem in problems}


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


# --- State ---

FORMAT = 1
DAY = 24 * 3600
KEEP_DAYS = 30
MAX_LOG = 4 * MB


class Watch(NamedTuple):
    """What a session knows about one work tree. Snapshots are held by reference."""

    source: str = ""  # the path of its config
    mark: str = ""  # all up to here has been checked
    behind: dict[str, str] = {}  # the older mark of each line that was skipped
    unchecked: list[str] = []  # the session's commits that were left on another branch
    provisional: bool = False  # the mark is a guess, which a late start hook may replace
    turn: str = ""  # the tree when the turn began
    in_turn: bool = False
    trusted: str = ""  # shortcuts are counted from here
    aborted: str = ""  # the tree when the last turn was aborted
    config: str = ""  # the config when the turn began
    hooks: list[str] = []  # our hook entries when the turn began
    prompt: str = ""
    attempts: int = 0
    reminders: int = 0  # blocks in a row that used no attempt
    released: list[str] = []  # failures that have had their attempts
    sent: list[str] = []  # what is sent only once, and has been


class Session(NamedTuple):
    key: str
    started: float
    watches: dict[str, Watch]
    last_stop: dict[str, Any]
    lost: bool = False  # there was a record, and it could not be read


def state_homes() -> tuple[str, str]:
    configured = os.environ.get("XDG_STATE_HOME", "")
    usual = join(configured if os.path.isabs(configured) else os.path.expanduser("~/.local/state"), "doneguard")
    return usual, join(os.environ.get("TMPDIR") or "/tmp", f"doneguard-state-{os.getuid()}")


def is_private(folder: str) -> bool:
    info = lstat(folder)
    return bool(info and info.st_uid == os.getuid())


@cache
def state_home() -> str:
    """Our private folder. Where it is read-only, as in an agent's sandbox, one under the temporary folder serves."""
    for folder in state_homes():
        with suppress(OSError):
            os.makedirs(folder, 0o700, exist_ok=True)
            if is_private(folder) and os.access(folder, os.W_OK):
                return folder
    return state_homes()[0]


def state_path(*parts: str) -> str:
    return join(state_home(), f"v{FORMAT}", *parts)


def open_tree(root: str) -> Tree:
    """Git serves unless it is missing or ignores the whole project, as a repository of dotfiles may."""
    top = work_tree_top(root) if which("git") else ""
    if top and top != root and is_ignored(top, relative(root, top)):
        top = ""
    return Tree(root, top, state_path("trees", digest(root)), root)


def save_snapshot(tree: Tree, snapshot: Snapshot) -> str:
    key = snapshot.key
    path = join(tree.store, "snapshots", key)
    try:
        os.utime(path)
    except OSError:
        keep(path, {"head": snapshot.head, "files": snapshot.files})
    return f"{key}@{snapshot.time!r}@{snapshot.stashes}"


def load_snapshot(tree: Tree, reference: str) -> Snapshot | None:
    """The snapshot, or None if it is gone or damaged."""
    with suppress(ValueError, KeyError):
        key, moment, stashes = reference.split("@")
        record = read_json(join(tree.store, "snapshots", basename(key)))
        snapshot = Snapshot(record["head"], record["files"], float(moment), int(stashes))
        if snapshot.key == key:
            return snapshot
        remove(join(tree.store, "snapshots", basename(key)))
    return None


def session_path(key: str) -> str:
    return state_path("sessions", key + ".json")


def load_session(key: str) -> Session:
    record = read_json(session_path(key))
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        watches = {root: Watch(**fields) for root, fields in record["watches"].items()}
        typed = all(type(a) is type(b) for watch in watches.values() for a, b in zip(watch, Watch()))
        if record["version"] == FORMAT and typed:
            return Session(key, float(record["started"]), watches, dict(record["last_stop"]))
    places = (join(home, relative(session_path(key), state_home())) for home in state_homes())
    return Session(key, 0, {}, {}, lost=any(map(exists, places)))


def save_session(session: Session) -> bool:
    watches = {root: watch._asdict() for root, watch in session.watches.items()}
    record = {"version": FORMAT, "started": session.started, "watches": watches, "last_stop": session.last_stop}
    return keep(session_path(session.key), record)


def append_record(path: str, record: Mapping[str, object]) -> None:
    with suppress(OSError):
        os.makedirs(dirname(path), exist_ok=True)
        with open(path, "ab", 0, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(json.dumps({"version": FORMAT, "time": round(time.time(), 3), **record}).encode() + b"\n")


def read_records(path: str) -> Iterator[dict[str, Any]]:
    """The whole records of a file with one on each line. One that a crash cut short is passed over."""
    with suppress(OSError), open(path, "rb") as file:
        for line in file:
            with suppress(ValueError):
                record = json.loads(line[max(0, line.rfind(b'{"version"')) :])
                if isinstance(record, dict) and isinstance(record.get("time"), (int, float)):
                    yield record


def log_path() -> str:
    return join(state_home(), "log.jsonl")


def aged(folder: str, days: float) -> list[str]:
    limit = time.time() - days * DAY
    return [join(folder, name) for name in entries(folder) if changed_at(join(folder, name)) < limit]


def keep_newest(folder: str, count: int) -> None:
    """Prune a folder whose names sort by time."""
    for name in entries(folder)[:-count]:
        remove(join(folder, name))


def prune_state() -> None:
    """At most once a day, drop what no recent session can need."""
    if abs(time.time() - changed_at(state_path("pruned"))) < DAY or not keep(state_path("pruned"), b""):
        return
    for path in aged(state_path("sessions"), KEEP_DAYS):
        remove(path)
    sessions = (read_text(state_path("sessions", name)) for name in entries(state_path("sessions")))
    in_use = {key for text in sessions for key in re.findall(r"(\w{32})@", text)}
    for name in entries(state_path("trees")):
        prune_store(state_path("trees", name), in_use)
    log = read_bytes(log_path(), 64 * MAX_LOG) or b""
    if len(log) > MAX_LOG:
        keep(log_path(), log[-MAX_LOG // 2 :].partition(b"\n")[2])


def prune_store(store: str, in_use: Collection[str]) -> None:
    for part in ("snapshots", "baselines", "receipts", "stops", "logs", "caches", "locks"):
        for path in aged(join(store, part), KEEP_DAYS if part == "caches" else 7):
            if basename(path) not in in_use:
                remove(path)
    snapshots = [join(store, "snapshots", name) for name in entries(join(store, "snapshots"))]
    if not snapshots and store in aged(dirname(store), KEEP_DAYS):
        remove(store)
    texts = (as_text(read_bytes(path, 256 * MB)) for path in (*snapshots, join(store, "stamps.json")))
    blobs = {blob for text in texts for blob in re.findall(r"\d:(\w{40,})", text)}
    for path in aged(join(store, "blobs"), 1):
        if basename(path) not in blobs:
            remove(path)


# --- Secrets ---

SECRET_NAME = r"(?i)secret|token|passw|(^|_)(pass|pwd|key|apikey|auth|dsn|pat)(_|$)|credential|private|cookie"
NOT_SECRET = r"(?i)^(old)?pwd$|_(sock|file|path|dir|url|host|user|name|enabled)$|^GIT_CONFIG_KEY|TOKENS$|TOKENIZERS"
WORD_START = r"(?:\b|(?<=\dm)|(?<=\\[nrt]))"  # also right after a colour code, or after an escape in a quoted text
TOKEN_SHAPES = (
    r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?s:.{0,20000}?-----END [A-Z ]*-----|[\w+/=\s\\]*)",
    WORD_START + r"(?:gh[pousr]_|github_pat_|glpat-|npm_|hf_|xox[abeprs]-|[sr]k_(?:live|test)_|whsec_|pypi-AgE)"
    r"(?!(?:config|package|lifecycle)_|[a-z_]+\b(?!-))[\w-]{16,}",
    WORD_START + r"(?:sk-[\w-]{20,}|A[KS]IA[0-9A-Z]{16}\b|AIza[\w-]{35}|SG\.[\w-]{16,}\.[\w-]{16,})",
    WORD_START + r"eyJ[\w-]{8,2000}\.[\w-]{8,}\.[\w-]*",
    r"(?<=Bearer )[\w.~+/=-]{16,}",
)
URL_PASSWORD = r"(://[^\s/:@]{0,200}:)([^\s/]{1,500})@"
ASSIGNMENT = (
    r"(?<![\w-])(?:([A-Z_][A-Z\d_]{2,40})=|--([a-z-]+)[= ])"
    r"""(?:'([^'\n$]{6,200})'|"([^"\n$]{6,200})"|['"]?([^\s'"$-][^\s'"]+))"""
)
REDACTED = "[redacted]"
ANSI = r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\))"


def env_files(root: str, folder: str) -> list[str]:
    """The .env files that a check in this folder may load, nearest last. Samples are left out."""
    folders = [join(root, above) for above in reversed(list(upward(folder)))]
    paths = [join(one, name) for one in (*folders, join(root, folder, "prisma")) for name in entries(one)]
    named = (path for path in paths if re.fullmatch(r"\.env(\..+)?", basename(path)) and isfile(path))
    return [path for path in named if not path.endswith(("example", "sample", "template", "dist"))]


def parse_env(text: str) -> dict[str, str]:
    value = r"""(?:"([^"]*)"|'([^']*)'|([^\r\n]*?)(?:[ \t]+#[^\r\n]*)?[ \t]*(?=[\r\n]|\Z))"""
    rows = re.findall(rf"(?:^|(?<=[\r\n]))[ \t]*(?:export[ \t]+)?([\w.]+)[ \t]*[=:][ \t]*{value}", text)
    return {name: "".join(values) for name, *values in rows}


def variables(root: str, folder: str) -> list[tuple[str, str]]:
    """Every value that a variable has in the .env files or the shell, the strongest last."""
    stored = [pair for path in env_files(root, folder) for pair in parse_env(read_text(path)).items()]
    return stored + list(os.environ.items())


def assignments(text: str) -> list[tuple[str, str]]:
    """The variables and the long options that a command, or output that quotes one, gives a value."""
    rows = re.findall(ASSIGNMENT, text) if "=" in text or "--" in text else []
    return [(variable or flag.replace("-", "_"), "".join(values)) for variable, flag, *values in rows]


def secret_values(pairs: Iterable[tuple[str, str]]) -> Iterator[str]:
    """What to hide of some variables: a secret whole and line by line, and the password of a URL."""
    for name, value in pairs:
        if len(value) >= 6 and is_secret(name, value):
            yield from (value, *(line for line in value.splitlines() if len(line) >= 16 and "-----" not in line))
        if "@" in value and (url := re.search(URL_PASSWORD, value)) and len(url[2]) >= 6 and is_secret("KEY", url[2]):
            yield url[2]


def redact(text: str, known: Iterable[tuple[str, str]] = ()) -> str:
    """Remove secret-looking variables' values, well-known token shapes, private keys and passwords in URLs."""

    # Only a value that the text may hold is worth the look at its name.
    pairs = (pair for pair in (*known, *os.environ.items(), *assignments(text)) if may_hold(text, pair[1]))
    for value in sorted(set(secret_values(pairs)), key=len, reverse=True):
        text = text.replace(value, REDACTED)
    text = re.sub(URL_PASSWORD, rf"\1{REDACTED}@", text) if "://" in text else text
    return re.sub("|".join(TOKEN_SHAPES), REDACTED, text) if re.search(r"[\w-]{16}|-----", text) else text


def may_hold(text: str, value: str) -> bool:
    return len(value) >= 6 and (len(text) > 1000 or value in text or "\n" in value or "@" in value)


def is_secret(name: str, value: str) -> bool:
    """A short plain word such as `postgres` is no secret, and hiding it would garble every message."""
    plain_word = value.isalpha() and value.islower() and len(value) < 10
    return not plain_word and bool(re.search(SECRET_NAME, name)) and not re.search(NOT_SECRET, name)


def printable(text: str) -> str:
    """Text with no escape sequences, control characters or bytes that are not UTF-8."""
    text = text.encode("utf-8", "replace").decode().replace("\r\n", "\n")
    if text.replace("\n", "").isprintable():
        return text
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", re.sub(ANSI, "", text).replace("\r", "\n"))


# --- Diagnostics ---

PLACE = r"(?P<path>[^\s:][^:\n]{0,500}?)"
MORE = r"(?P<more>(?:\n[ \xa0\t]{2,}(?![^\n]*:\d+:\d+ - )\S.*)*)"
# An error as each tool prints it. The first shape that fits a line wins, and a `path` must be a real file.
ERROR_SHAPES = (
    rf"^(?P<path>\S.{{0,500}}?)\((?P<line>\d+),\d+\): (?P<message>error TS\d+: .*){MORE}",  # tsc
    rf"^(?P<message>error TS\d+: .*){MORE}",
    r"^::(?P<level>error|warning) (?P<more>title=[^,]*),file=(?P<path>.*?),line=(?P<line>\d+).*?::(?P<message>.*)",
    r"^\[(?P<level>ERROR|WARNING)\] (?P<path>/.*?):\[(?P<line>\d+),\d+\] (?P<message>.*)" + MORE,  # Maven
    r"^(?:\[ERROR\] |e: )(?:file://)?(?P<path>/.*?\.kts?):(?: \()?(?P<line>\d+)[:, \d)]* (?P<message>.*)",  # Kotlin
    r"^(?P<message>\S.*)\n *--> (?P<path>.+?):(?P<line>\d+):\d+(?P<more>(?:\n[ \d]*\|.*)*)",  # rustc, ruff in full
    rf"^(?P<level>[×!]) {PLACE}(?::(?P<line>\d+):\d+)?: (?P<message>.*)",  # Biome
    rf"^  {PLACE}:(?P<line>\d+):\d+ - (?P<message>.*){MORE}",  # pyright
    rf"^(?:vet: )?{PLACE}:(?P<line>\d+)(?::\d+)*(?::| -) (?P<message>.*)",  # most others
    rf"^{PLACE}: (?P<message>(?:error|\[mypy|Invalid|Expected|File contains|No \[mypy).*)",  # mypy, with no line
    r"^ +(?P<line>\d+):\d+ +(?P<level>error|warning) +(?P<message>.*)",  # ESLint, below the file's name
)
MILD = r"(?i)(!|warning|information)(\W|$)|.*\[Warning[/\]]"
WARNINGS_FAIL = r"deny-warnings|max-warnings|-D ?warnings|error-on-warnings|--warnings"
COMPILED = (".go", ".rs", ".java", ".kt", ".swift", "Cargo.toml", "go.mod")
# A failing test as each runner prints it: its heading, and the line that ends what is said about it.
TEST_SHAPES = (
    (r" FAIL  (?:\|.*?\| )?(?P<path>\S.*?\.\w+)(?: > .*| \[.*)?(?=\n(?: FAIL  |\S))", r"⎯{3}| ❯ "),  # Vitest
    (r"⎯+ (?:Unhandled Rejection|Uncaught Exception|Unhandled Error) ⎯+", r"⎯{3}| ❯ "),
    (r"  ● (?!Console$|Validation).*", r"  ● |(?:PASS|FAIL) |Test Suites:|Summary of all"),  # Jest
    (r"test at (?P<path>.*):(?P<line>\d+):\d+", r"test at "),  # node --test
    (r" *not ok \d+ - .*", r" *(?:stack:|\.\.\.$|(?:not )?ok )"),  # TAP
    (r"(?:FAIL|ERROR|UNEXPECTED SUCCESS): \S+ \(.*", r"={70}|-{70}\nRan "),  # unittest
    (r" *--- FAIL: .*", r" *--- |FAIL|ok |goroutine |=== "),  # go test
    (r"FAIL\t\S+.*", r""),
    (r"---- .* stdout ----", r"---- |failures:|stack backtrace"),  # cargo test
    (r"error: (?:doc)?test failed, to rerun.*", r"(?!\nCaused|Caused| +process didn)"),
    (r"\[ERROR\] {3}\S.*", r"\["),  # Surefire
    (r"\S.* > .* FAILED", r"\S"),  # Gradle
    (r"  \d+\) (?:\[.*?\] › )?(?P<path>\S.*?):(?P<line>\d+):\d+ › .*", r"  \d+|    attachment #"),  # Playwright
    (r".*(?:Required test coverage of .* not reached|does not meet .*threshold|threshold for .* not met).*", r""),
)
# Lines of a failure that say where and not what: stack frames, quoted source and timings.
TEST_NOISE = (
    r"(?m)^\s*(?:at .*|File \".*(?:\n {4}.*)*|[> ]*\d* ?\|.*|[\^~]+|[-─=⎯]+|(?:duration_ms|location):.*|note: run .*"
    r"|Call log:(?:\n +[-\d].*)*)$"
)
UNSTABLE = (
    (r"(?<=[a-z])(?::\d+){1,2}\b|\(\d+,\d+\)|\b(?:lines?|col(?:umn)?) \d+|(?<=127\.0\.0\.1):\d+", "#"),
    (r"(?<=at )0x[0-9a-f]{6,}|0xc[0-9a-f]{9}|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b| id='\d+'", "#"),
    (r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[.,]\d+Z?|\(\d[\d.]* ?m?s\)|\t[\d.]+s$|(?<=' )\(\d+\)(?= panicked)", "#"),
    (r"(?:/private)?/(?:tmp|var/folders)/[^\s'\"]*|not ok \d+|^ *\d+\) |─+", "#"),
    (r"\s+", " "),
)
UNION = r"""(?:"[^"\n]{0,99}"|[\w.\[\]]{1,99})(?: \| (?:"[^"\n]{0,99}"|[\w.\[\]]{1,99}))+"""
# Output that shows a tool stopped before it had checked everything.
STOPPED_EARLY = (
    # tsc has checked types only if it shows a code that no parser or config gives.
    r"\A(?![\s\S]*error TS(?!2657|2688|2754|2809|2819)(?:[247]\d{3}|6133|619[268]|1804\d|1192|120[25]|1259|129\d"
    r"|1308|134\d|1361|137[58]|147[09]|148[45]|5097):)[\s\S]*error TS\d+:",
    r"errors prevented further checking|^error: could not compile|COMPILATION ERROR|Compilation (?:failed|error)",
    r"^vet: |\[(?:build|setup) failed\]|^panic: |^# \S+\n\S+\.go:\d+:\d+: (?:undefined|syntax error|cannot use)",
    r"^!+ (?:stopping after|Interrupted|xdist)|diagnostics (?:not shown|exceeds)|^> .* && |^error: fatalError",
    r"^\[INFO\] .* SKIPPED$|Testing stopped early|^found packages |import cycle not allowed|^g?make\S*: \*\*\* ",
    r"\.go:\d+:\d+: (?:expected |.* not terminated|illegal |\w+ import path|package \S+ is not in|no required module"
    r"|missing go\.sum|pattern \S+: |use of internal|cannot find (?:module|package))",
)
MISSING_TOOL = (
    r"^\S*python[\d.]*: No module named (?:pytest|mypy|ruff|pyright|flake8|pylint)\b.*|^error: Failed to spawn.*"
    r"|^Command not found: .*|^error: no such command.*|Couldn't import Django|.*Command \"\S+\" not found.*"
    r"|Plugin \S+ or one of its dependencies could not be resolved|.*JAVA_HOME .*not (?:set|defined).*"
    r"|^doneguard: already running.*|npx canceled due to missing packages"
)
NO_TEST_RAN = (
    r"no tests ran|^[= ]*\d+ (?:skipped|deselected)|No (?:\w+ )?test(?:s| files) (?:found|to run)"
    r"|\[no test(?:s to run| files)\]"
    r"|^running \d+ tests?|^[ℹ#] pass 0|^Ran \d+ tests?|^ *Tests:? +\d+ (?:skipped|todo)|Executed 0 tests"
    r"|Tests run: 0|^ +\d+ skipped$|^Found 0 test"
)
SOME_TEST_RAN = (
    r"(?<!Files  )\b[1-9]\d* (?:x?passed|xfailed)|^ok\s(?!.*no tests to run)|^[ℹ#] pass [1-9]|Tests run: [1-9]"
    r"|^Ran ([1-9]\d*) tests? in \S+\s+OK(?! \(skipped=\1\))|Executed [1-9]|with [1-9]\d* tests? passed"
)


def with_short_lines(output: str, root: str) -> str:
    """Output in which a hash stands for the end of each very long line, so that no pattern takes long over one."""

    def short(line: str) -> str:
        return f"{line[:2000]} … {digest(line[2000:].replace(root, ''))}"

    return "\n".join(short(line) if len(line) > 2100 else line for line in output.split("\n"))


def normalised(text: str, root: str) -> str:
    """A message without what differs between two runs of the same fault, such as line numbers and addresses."""
    text = text[:4000].replace(root, "") + (digest(text[4000:].replace(root, "")) if text[4000:] else "")
    for pattern, replacement in UNSTABLE:
        text = re.sub(pattern, replacement, text, flags=re.M)
    if " | " in text:
        text = re.sub(UNION, lambda union: " | ".join(sorted(union[0].split(" | "))), text)
    return text.strip()


def locator(root: str, folder: str) -> Callable[[str], str | None]:
    """Turns a path as a tool printed it into the project's. Cargo prints them from the workspace's root."""

    @cache
    def locate(printed: str) -> str | None:
        paths = (os.path.normpath(join(root, above, printed)) for above in upward(folder))
        return next((os.path.relpath(path, root) for path in paths if isfile(path)), None)

    return locate


def parse_errors(output: str, root: str, folder: str, warnings_fail: bool) -> list[Problem]:
    """The diagnostics in a tool's output. Warnings count where the command fails on them, or nothing else can have."""
    locate = locator(root, folder)
    found: dict[int, tuple[bool, Problem]] = {}
    for shape in ERROR_SHAPES:
        for match in re.finditer(shape, output, re.M):
            parts = match.groupdict("")
            under_heading = "line" in parts and "path" not in parts
            printed = heading_above(output, match.start()) if under_heading else parts.get("path")
            path = locate(printed) if printed and REDACTED not in printed else ""
            if path is None or match.start() in found or parts["message"].startswith(("note:", "help:")):
                continue
            message = normalised(parts["message"] + re.sub(TEST_NOISE, "", parts.get("more", "")), root)
            text = f"{path}:{match[0].strip()}" if under_heading else match[0]
            mild = bool(re.match(MILD, parts.get("level") or parts["message"]))
            found[match.start()] = mild, Problem(path, int(parts.get("line") or 0), message, text)
    problems = [found[start] for start in sorted(found)]
    errors = [problem for mild, problem in problems if warnings_fail or not mild]
    return errors or [problem for _, problem in problems]


def heading_above(output: str, place: int) -> str:
    """The file that ESLint named above its list of problems."""
    start = output.rfind("\n/", 0, place) + 1
    return output[start : output.find("\n", start)]


def parse_pytest(output: str, root: str, folder: str) -> Iterator[Problem]:
    """Each line of pytest's summary, joined to the `E` lines of its section above."""
    details, _, summary = output.rpartition(" short test summary info =")
    parts = re.split(r"(?m)^_+ (?:ERROR (?:collecting|at \w+ of) )?(.*?[^_ ]_*) _+$", details)
    sections: dict[str, list[str]] = {}
    for title, body in zip(parts[1::2], parts[2::2]):
        sections.setdefault(title, []).append(re.split(r"(?m)^={3,} ", body)[0].strip("\n"))
    locate = locator(root, folder)
    failure = r"(?m)^((?:SUB)?(?:FAIL|ERROR)\S* (?:.*?\) )??(.+?\.\w+)(::.*| - .*|))$"
    for line, printed, rest in re.findall(failure, summary):
        ends = [match.start() for match in re.finditer(" - |$", rest)]
        titles = (rest[2:end].replace("::", ".") or printed for end in ends)
        body = next((sections[title].pop(0) for title in titles if sections.get(title)), "")
        place = re.search(rf"(?m)^{re.escape(printed)}:(\d+):", body)
        message = normalised("\n".join([line, *re.findall(r"(?m)^E .*", body)]), root)
        yield Problem(locate(printed) or "", int(place[1]) if place else 0, message, f"{line}\n{body}", True)


def parse_tests(output: str, root: str, folder: str) -> list[Problem]:
    """The failing tests in a runner's output, and the compiler's errors where it has one."""
    locate = locator(root, folder)
    found = list(parse_pytest(output, root, folder)) if " short test summary info =" in output else []
    for heading, end in () if found else TEST_SHAPES:
        for match in re.finditer(f"^{heading}$", output, re.M):
            stop = re.compile(f"^(?:{end})", re.M).search(output, match.end() + 1, match.end() + 50_000)
            text = output[match.start() : stop.start() if stop else match.end() + 50_000].rstrip()
            parts = match.groupdict("")
            printed = parts.get("path") or jest_file(output, match.start())
            message = normalised(re.sub(TEST_NOISE, "", re.sub(r"(?<=\n) FAIL  .*\n", "", text)), root)
            found.append(Problem(locate(printed) or "", int(parts.get("line") or 0), message, text, True))
    compiled = parse_errors(output, root, folder, False) if any(end + ":" in output for end in COMPILED) else []
    compiled = [error for error in compiled if error.path.endswith(COMPILED) and not re.match(MILD, error.message)]
    return compiled + list({(problem.path, problem.message): problem for problem in found}.values())


def parse_crash(output: str, root: str) -> list[Problem]:
    """An exception that ended a tool, known by the end of its output without the places of its stack frames."""
    raised = re.findall(r"(?m)^(?:E +)?((?:[\w.]*Error|[\w.]*Exception|(?:\w+\.)+[A-Z]\w+)\b.*)", output[-4000:])
    said = re.sub(r'(?m)^(?:\s+(?:at |File ").*|\S+:\d+: in .*)$', "", output).strip()
    return [Problem("", 0, normalised(said[-1500:], root), f"{raised[-1]}\n{output[-4000:]}", True)] if raised else []


def jest_file(output: str, place: int) -> str:
    start = output.rfind("FAIL ", 0, place)
    name = re.compile(r"FAIL (?:\S+ )??(\S+\.\w+)(?: \(|$)", re.M).match(output, start) if start >= 0 else None
    return name[1] if name else ""


def stopped_early(output: str) -> bool:
    return any(re.search(pattern, output, re.M) for pattern in STOPPED_EARLY)


def ran_no_test(output: str) -> bool:
    return bool(output) and bool(re.search(NO_TEST_RAN, output, re.M)) and not re.search(SOME_TEST_RAN, output, re.M)


def split_by_age(
    problems: Iterable[Problem], before: Iterable[Sequence[str]], renamed: Mapping[str, str]
) -> tuple[list[Problem], list[Problem]]:
    """The new problems and the old. They are counted, so a second identical one is new."""
    known: Counter[tuple[str, str]] = Counter()
    for path, message in before:
        known[renamed.get(path, path), message.replace(basename(path), "") if path else message] += 1
    new: list[Problem] = []
    old: list[Problem] = []
    for problem in problems:
        key = problem.path, problem.message.replace(basename(problem.path), "") if problem.path else problem.message
        known[key] -= 1
        (old if known[key] >= 0 else new).append(problem)
    return new, old


# --- JavaScript packages ---


@cache
def manifest(root: str, folder: str) -> dict[str, Any]:
    return read_json(join(root, folder, "package.json"))


def js_scripts(root: str, folder: str) -> dict[str, str]:
    scripts = manifest(root, folder).get("scripts")
    return {name: str(dig(scripts, name)) for name in listed(scripts)}


def js_dependencies(package: Mapping[str, Any]) -> set[str]:
    lists = (names for key, names in package.items() if key.lower().endswith("dependencies"))
    return {str(name) for names in lists for name in listed(names)}


def workspace_globs(root: str, folder: str) -> tuple[str, ...]:
    """Globs for the package.json of each member of the workspace in this folder."""
    declared = manifest(root, folder).get("workspaces")
    section = re.search(r"(?ms)^packages:(.*?)(?=^\w|\Z)", read_text(root, folder, "pnpm-workspace.yaml"))
    patterns = re.findall(r"(?!-\s)[!\w.*@{][^\s'\",\]]*", re.sub("#.*", "", section[1])) if section else []
    patterns += map(str, listed(dig(declared, "packages") or declared))
    paths = ((one[:1] == "!", os.path.normpath(join(folder, one.lstrip("!"), "package.json"))) for one in patterns)
    return tuple(f"!/{path}" if excluded else f"/{path}" for excluded, path in paths)


def dependent_packages(tree: Tree, now: Snapshot, changed: Iterable[str]) -> set[str]:
    """The packages of a JavaScript workspace that depend on a changed file. All may depend on the root's files."""
    owners = {nearest_with(tree.root, folder, "package.json") for folder in set(map(dirname, changed))}
    if not owners - {None}:
        return set()
    packages = {dirname(path) for path in all_versions(tree, now) if basename(path) == "package.json"}
    if "" in owners and workspace_globs(tree.root, ""):
        return packages
    users: dict[str, list[str]] = {}
    for folder in packages:
        for name in js_dependencies(manifest(tree.root, folder)):
            users.setdefault(name, []).append(folder)

    def users_of(folder: str) -> list[str]:
        return users.get(str(manifest(tree.root, folder).get("name")), [])

    return reachable([user for owner in owners if owner is not None for user in users_of(owner)], users_of)


# --- Imports ---

JS_ENDINGS = (".ts", ".tsx", ".mts", ".cts", ".js", ".jsx", ".mjs", ".cjs", ".vue", ".svelte")
JS_MANIFESTS = "package.json,package-lock.json,pnpm-lock.yaml,pnpm-workspace.yaml,yarn.lock,bun.lock*"
PYTHON_MANIFESTS = "pyproject.toml,setup.cfg,setup.py,tox.ini,requirements*.txt,uv.lock,poetry.lock"
DATA_FOLDERS = "test,tests,__tests__,testdata,fixtures,__fixtures__,__snapshots__,templates,resources"
ANYTHING = "*"


class Language(NamedTuple):
    """How files depend on each other: a file depends on those whose `names` are among its `imports`."""

    endings: tuple[str, ...]
    manifests: str
    tests: str = ""
    imports: Callable[[str, str], Iterable[str]] | None = None
    names: Callable[[str, str], Iterable[str]] | None = None


def python_imports(path: str, text: str) -> Iterator[str]:
    """Absolute imports and strings that look like modules by name; relative ones and what pytest loads by path."""
    statement = (
        r"(?m)(?:^|[:;])[ \t]*(?:from\s+(\.*)\s*([\w.]*)\s+)?import\s*(\((?:[^)#]|#.*\n)*\)|(?:\\\r?\n|[^\n#;])+)"
    )
    strings = re.findall(r"""['"]([A-Za-z_][\w.]*)(?::[\w.]+)?['"]""", text)
    loads_by_name = re.search(r"import_module|importorskip|__import__|pytest_plugins|runpy", text)
    modules = [string for string in strings if "." in string or loads_by_name]
    for dots, module, members in re.findall(statement, text):
        words = re.findall(r"([\w.*]+)(?:\s+as\s+\w+)?", re.sub("#.*", "", members))
        package = ["", *path.split("/")[: -len(dots)]] if dots else []
        modules += [".".join([*package, *filter(None, [module]), word]) for word in words]
    for module in modules:
        yield from (".".join(module.split(".")[:end]) for end in range(1, module.count(".") + 2))
    for folder in upward(dirname(path)):
        package_name = ".".join(["", *filter(None, folder.split("/"))])
        yield from (package_name, package_name + ".conftest")
    computed = r"""(?:import_module|__import__)\(\s*(?!['"][\w.]+['"]\s*\))|iter_modules|walk_packages|entry_points\("""
    if is_among(f"{PYTHON.tests},conftest.py,{DATA_FOLDERS}", path):
        computed += r"|subprocess|os\.system|pexpect"
    if re.search(computed + "|spec_from_file|run_path", text):
        yield ANYTHING


def python_names(root: str, path: str) -> Iterator[str]:
    """The module's path, and its name from every folder that could be on sys.path."""
    parts = re.sub(r"(/?__init__)?\.pyi?$", "", path).split("/")
    yield ".".join(["", *filter(None, parts)])
    for start in range(len(parts)):
        if start == 0 or not exists(join(root, *parts[:start], "__init__.py")):
            yield ".".join(parts[start:])


def js_stem(path: str) -> str:
    return re.sub(r"((^|/)index)?\.([cm]?[jt]sx?|vue|svelte)$", "", path)


def js_imports(path: str, text: str) -> Iterator[str]:
    for name in re.findall(r"""(?:\bfrom|\bimport|\b(?:import|require|mock|URL)\s*\()\s*['"]([^'"\n]+)['"]""", text):
        local = js_stem(os.path.normpath(join(dirname(path), name)))
        yield "/" + local.rstrip(".") if name[0] == "." else "/".join(name.split("/")[: 2 if name[0] == "@" else 1])
        if name[0] == "#":
            yield "#"
    if re.search(r"""\b(?:import|require)\(\s*[^'"\s)]|child_process|\bexeca\b|\btinyexec\b""", text):
        yield ANYTHING


def js_names(root: str, path: str) -> Iterator[str]:
    """A file answers to its path, and may be behind its package's name or any `#` import."""
    yield "/" + js_stem(path)
    if not is_among(JS.tests, path):
        yield from ("#", str(manifest(root, nearest_with(root, dirname(path), "package.json") or "").get("name")))


def go_imports(path: str, text: str) -> list[str]:
    blocks = re.findall(r"(?m)^import\s*(\([^)]*\)|.*)", text)
    return ["/" + dirname(path), *re.findall(r'"([^"\n]+)"', " ".join(blocks))]


def go_names(root: str, path: str) -> Iterator[str]:
    yield "/" + dirname(path)
    home = nearest_with(root, dirname(path), "go.mod") or ""
    module = re.search(r'(?m)^module\s+"?([^\s"]+)', read_text(root, home, "go.mod"))
    if module:
        yield join(module[1], relative(dirname(path), home)).rstrip("/")


PYTHON = Language((".py", ".pyi"), PYTHON_MANIFESTS, "test_*.py,*_test.py", python_imports, python_names)
JS_TESTS = "*.{test,spec}.*,*[-_]test.*,test-*.*,test.*,**/{test,__tests__}/**,!**/{fixtures,__fixtures__}/**"
JS = Language(JS_ENDINGS, JS_MANIFESTS + ",tsconfig*.json", JS_TESTS, js_imports, js_names)
GO = Language((".go",), "go.mod,go.sum,go.work", "*_test.go,!testdata,!vendor,!**/[_.]*/**", go_imports, go_names)
RUST = Language((".rs",), "Cargo.toml,Cargo.lock")
JVM = Language((".java", ".kt"), "pom.xml,*.gradle,*.gradle.kts,gradle.properties,libs.versions.toml")
SWIFT = Language((".swift",), "Package.resolved")
LANGUAGES = (PYTHON, JS, GO, RUST, JVM, SWIFT)


def importers(tree: Tree, language: Language, versions: Mapping[str, str]) -> dict[str, list[str]]:
    """For each imported name, the files that import it. What a file imports is kept by its content."""
    assert language.imports
    memo_path = join(tree.store, "caches", f"imports{language.endings[0]}-{__version__}.json")
    memo, fresh = read_json(memo_path), {}
    users: dict[str, list[str]] = {}
    for path, version in versions.items():
        key = f"{version} {path}"
        known = memo.get(key)
        if not isinstance(known, list):
            known = sorted(set(language.imports(path, read_text(tree.root, path))))
        fresh[key] = known
        for name in known:
            users.setdefault(name, []).append(path)
    if fresh != memo:
        keep(memo_path, fresh)
    return users


def dependents(tree: Tree, language: Language, versions: Mapping[str, str], changed: Iterable[str]) -> set[str]:
    """The changed files and all that may import them, however indirectly."""
    users, names = importers(tree, language, versions), language.names
    assert names
    start = {*changed, *users.pop(ANYTHING, ())}
    return reachable(start, lambda path: [user for name in names(tree.root, path) for user in users.pop(name, ())])


# --- Related tests ---

PYTEST_CONFIGS = ("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg")
# Files that no test reads unless some source names them, or they lie among the tests.
INERT = (
    "*.md,*.mdx,*.rst,*.adoc,*.png,*.jpg,*.gif,*.svg,*.ico,*.log,LICENSE*,CHANGE*,AUTHORS*,CODEOWNERS,Dockerfile,docs"
    ",.*,*.tsbuildinfo,!.env*,!.*rc,!.*rc.*"
)


def is_inert(language: Language, path: str) -> bool:
    """Whether a file is prose, a picture or part of another stack, and lies apart from the tests."""
    foreign = [other for other in LANGUAGES if other is not language]
    if path.endswith(language.endings):
        return False
    if any(path.endswith(other.endings) for other in foreign):
        return True
    inert = split_globs(",".join([INERT, *(other.manifests for other in foreign)]))
    return matches(inert, path) and not is_among(DATA_FOLDERS, dirname(path))


def may_be_data(tree: Tree, language: Language, sources: Collection[str], others: Collection[str]) -> bool:
    """Whether tests may read any of these files, none of which is source in their language."""
    if not all(is_inert(language, path) for path in others):
        return True
    names = {basename(path) + quote for path in others for quote in "'\"`"}
    names |= {f"*{os.path.splitext(path)[1]}{quote}" for path in others for quote in "'\"" if "." in path[1:]}
    readers = (path for path in sources if not re.search(r"(^|/)(setup|conf|noxfile)\.py$|\.config\.", path))
    texts = (read_text(tree.root, path) for path in readers) if names else ()
    return len(names) > 1000 or any(name in text for text in texts for name in names)


def pytest_settings(root: str, folder: str) -> tuple[str, str]:
    """The folder and the text of the settings that pytest would read."""
    for above in upward(folder):
        for name in PYTEST_CONFIGS:
            section = re.search(r"(?ms)^\[(?:tool[.:])?pytest[.\w]*\].*?(?=^\[\w|\Z)", read_text(root, above, name))
            if section:
                return above, re.sub(r"(?m)^\s*#.*", "", section[0])
    return folder, ""


def setting(text: str, key: str) -> list[str]:
    """The words of a key's value in INI or TOML."""
    value = re.search(rf"(?m)^{key}\s*=\s*(\[[^]]*\]|.*(?:\n[ \t]+\S.*)*)", text)
    return re.findall(r"""[^\s"',\[\]]+""", value[1]) if value else []


def pytest_files(root: str, job: Job, sources: Iterable[str]) -> list[str]:
    """The files that a bare pytest would collect. A file named to it is collected whatever the settings say."""
    home, text = pytest_settings(root, job.folder)
    options = " ".join([*setting(text, "addopts"), job.line.command])
    left_out = re.findall(r"--ignore(?:-glob)?[= ](\S+)", options)
    left_out = [f"!/{os.path.normpath(join(job.folder, path))}".replace("*", "**") for path in left_out]
    left_out += [f"!**/{name}/**" for name in setting(text, "norecursedirs") or (".*", "build", "dist", "venv")]
    paths = [os.path.normpath(join(home, path)) for path in setting(text, "testpaths")] if home == job.folder else []
    places = tuple(f"/{path}{end}" for path in paths if path != "." for end in ("", "/**"))
    named = (*(setting(text, "python_files") or split_globs(PYTHON.tests)), *left_out)
    return [path for path in sources if matches(named, path) and matches(places or ("*",), path)]


def runner_settings(root: str, job: Job, language: Language) -> str:
    """The text in which a runner names the code that it loads by itself: plugins, set-up files and the like."""
    if language is PYTHON:
        plugins = re.findall(r"(?s)pytest11.*?(?:\n\n|\Z)", read_text(root, job.folder, "pyproject.toml"))
        text = pytest_settings(root, job.folder)[1] + "".join(plugins)
        loaded = re.findall(r"(?:-p\W+|pytest11[^=]*=\W*)([\w.]+)", text)
        return " ".join(f"/{name.rpartition('.')[2]}." for name in loaded)
    configs = [name for name in entries(join(root, job.folder)) if re.match(r"(vite|vitest|jest)\.\w+\.\w+$", name)]
    text = "".join(read_text(root, job.folder, name) for name in configs)
    text += json.dumps(manifest(root, job.folder).get("jest"))
    loaded = re.findall(r"(?:setupFiles\w*|global(?:Setup|Teardown)|testEnvironment)\W+?(\[[^]]*|.*)", text)
    return " ".join([*loaded, job.line.command, *(f"/{name}" for name in configs)])


def collects_prose(root: str, job: Job) -> bool:
    return job.line.tool == "pytest" and "--doctest-glob" in pytest_settings(root, job.folder)[1] + job.line.command


def defies_selection(root: str, job: Job, sources: Collection[str]) -> bool:
    """Whether pytest here loads or leaves out files in ways that imports do not show."""
    settings = pytest_settings(root, job.folder)[1] + job.line.command
    if re.search("DJANGO_SETTINGS|--ds|--doctest", settings) or exists(join(root, job.folder, "manage.py")):
        return True
    conftests = (read_text(root, path) for path in sources if basename(path) == "conftest.py")
    return any(re.search("collect_ignore|pytest_ignore_collect|pytest_collect_file|django", text) for text in conftests)


class Selection(NamedTuple):
    """The test files to run. `whole` says that no selection can be trusted, and then they are all the tests."""

    tests: list[str]
    whole: bool
    needed: bool = True


def select_tests(tree: Tree, now: Snapshot, job: Job, language: Language | None) -> Selection:
    versions = all_versions(tree, now)
    if language is None:
        return select_by_name(job, [path for path in versions if is_under(path, job.folder)])
    versions = {path: version for path, version in versions.items() if path.endswith(language.endings)}
    sources = [path for path in versions if is_under(path, job.folder)]
    tests = sorted(test_files(tree.root, job, language, sources))
    changed = [path for path in job.files if path.endswith(language.endings)]
    others = set(job.files) - set(changed)
    data = may_be_data(tree, language, sources, others) or (others and collects_prose(tree.root, job))
    if job.whole or data or not all(path in versions and "testdata/" not in path for path in changed):
        return Selection(tests, True)
    if not changed or not language.imports:
        return Selection(tests, bool(changed), needed=bool(changed))
    reached = dependents(tree, language, versions, changed)
    settings = runner_settings(tree.root, job, language)
    stems = {os.path.splitext(basename(path))[0] for path in reached - set(tests)}
    loaded = stems & set(re.findall(r"""(?<=[/'"])[\w.-]+?(?=(?:\.[cm]?[jt]sx?|\.)?(?:['"\s]|$))""", settings))
    related = [path for path in tests if path in reached]
    # Runners read `[` in a name as a pattern or a parameter.
    odd = any("[" in path for path in related)
    if loaded or odd or (job.line.tool == "pytest" and defies_selection(tree.root, job, sources)):
        return Selection(tests, True)
    return Selection(related, False)


def test_files(root: str, job: Job, language: Language, sources: Iterable[str]) -> Iterable[str]:
    if job.line.tool == "pytest":
        return pytest_files(root, job, sources)
    globs = split_globs("test*.py,*_test.py" if language is PYTHON else language.tests)
    module = partial(nearest_with, root, name="go.mod")
    own = (path for path in sources if language is not GO or module(dirname(path)) == module(job.folder))
    return (path for path in own if matches(globs, path))


def select_by_name(job: Job, paths: Iterable[str]) -> Selection:
    """For a language whose imports we do not read: changed tests alone, and for any other change all of them."""
    named = r"(?i)(^|[/_.-])(tests?|spec)[_.-][^/]*$|[a-z](Test|Spec)s?\.\w+$|\.(bats|t)$"
    tests = sorted(path for path in paths if job.line.covers(path) and re.search(named, path))
    only_tests = not job.whole and set(job.files) <= set(tests)
    return Selection(list(job.files), False) if only_tests else Selection(tests, True)


# --- Source model ---

MAX_SCANNED = 1 * MB
MAX_LINE = 5000
C_COMMENT = r"//[^\n]*|/\*[\s\S]*?(?:\*/|\Z)"
DOUBLE, SINGLE = r'"[^"\\\n]*(?:\\[\s\S][^"\\\n]*)*"', r"'[^'\\\n]*(?:\\[\s\S][^'\\\n]*)*'"
TRIPLE = r'"""[^"\\]*(?:(?:\\[\s\S]?|"(?!""))[^"\\]*)*(?:"""|\Z)'
TEMPLATE = r"`(?:\\[\s\S]?|\$\{(?:[^{}`\n]|`[^`\n]*`){0,300}\}|[^`\\])*(?:`|\Z)"
REGEX_LITERAL = (
    r"/(?:(?<=[(,=:\[!&|?]/)|(?<=[(,=:\[!&|?>] /)|(?<=return /)|(?<=  /))(?![>\s])"
    r"(?:\\.|\[(?:\\.|[^]\\\n]){0,200}\]|[^/\\\n[]){1,500}/"
)
LITERAL = rf"{DOUBLE}|{SINGLE}|`[^`]*`|(?<![\w.])-?\d[\d_]*(?:\.\d+)?(?:e-?\d+)?"
JS_FUNCTION = (
    r"(?P<test>[xf]?(?:it|test|specify)(?!\.(?:describe|before|after|use|step|extend|set))(?:\.\w+)*)(?=\s*[(·])"
    r"|(?:(?:export|default|async|static|public|private|protected|override) +)*(?:function\*? *|(?:const|let) +)?"
    r"(?!(?:if|for|while|switch|catch|return|describe|with)\b)(?P<name>[\w$]+)"
    r"(?=(?: *= *(?:async *)?(?:function *)?)?(?:<[^\n(]*>)?\((?:[^()]|\([^()]*\)){0,600}\)"
    r"(?::[^\n;={]*)? *(?:=> *)?\{)"
)
HELPER = r"_?(?:assert|check|verify|expect|must|ensure|should|compare)[\w$]*"
TEST_SUPPORT = (
    "conftest.py,test,tests,__tests__,spec,e2e,__mocks__,testing,playground,*{S,.s}etupTests.*,{jest,vitest}.setup.*"
)
SETTINGS_FILES = (
    "pyproject.toml,setup.cfg,tox.ini,{,.}pytest.{ini,toml},{,.}mypy.ini,{,.}ruff.toml,.flake8,.coveragerc,{,.}pylintrc"
    ",pyrightconfig.json,package.json,tsconfig*.json,{eslint,jest,vitest,vite,playwright}.config.*,.eslintrc*"
    ",.eslintignore,biome.json*,.oxlintrc.json,.mocharc*,.nycrc*,.c8rc*,{,.}codecov.yml,.golangci.*,Cargo.toml"
    ",.rubocop.yml,.rspec,pom.xml,*.gradle,*.gradle.kts,.github/workflows/*,.gitlab-ci.yml,.circleci/*"
    ",.pre-commit-config.yaml,lefthook.yml,.husky/*,Makefile,justfile,noxfile.py,Jenkinsfile,azure-pipelines.yml"
    ",.ci/*,*{test,check,lint,ci}*.sh,.{claude,codex,gemini,qwen,cursor,factory}/{settings*,hooks}.json,.github/hooks/*"
)


class Syntax(NamedTuple):
    """How to read one language. `heading` starts a function, with the groups `name`, `test` and `owner`."""

    endings: tuple[str, ...]
    comment: str
    string: str
    heading: str = ""
    assertion: str = ""
    test_files: str = ""  # the files in which its runner looks for tests
    is_test: str = ""  # what the start of a test looks like
    braces: bool = True


SYNTAXES = {
    "py": Syntax(
        (".py",),
        r"#[^\n]*",
        "|".join([TRIPLE, TRIPLE.replace('"', "'"), DOUBLE, SINGLE]),
        r"(?P<owner>class \w+)|(?:@.*\n(?:(?![ \t]*(?:@|def |async |class )).*\n){0,200}?[ \t]*){0,20}?"
        r"(?:async )?def (?P<name>\w+)",
        rf"{HELPER}|raises|warns|deprecated_call|fail|\w*match_lines",
        "test{,s,s_*,_*}.py,*_test.py,**/{test,tests}/**/test*.py",
        r"def test",
        braces=False,
    ),
    "js": Syntax(
        JS_ENDINGS,
        C_COMMENT,
        "|".join([DOUBLE, SINGLE, TEMPLATE, REGEX_LITERAL]),
        rf"(?P<owner>(?:export )?(?:abstract )?class \w+)|{JS_FUNCTION}",
        r"expect(?:\s*\.(?:soft|poll)|TypeOf)?(?=[(<])|assert(?:\.\w+)*(?=\()|[\w.]+\.should\b|(?:deepS|s)trictEqual\b"
        r"|t\.(?:assert\.\w+|is|not|deepEqual|true|false|truthy|throws\w*|equal|ok|like|regex|snapshot)\b",
        "*.{test,spec,test-d,cy}.*,*[-_]test.*,test.*,**/{test,__tests__}/**",
        r"^\s*[xf]?(?:it|test|specify)\b",
    ),
    "go": Syntax(
        (".go",),
        C_COMMENT,
        rf"{DOUBLE}|{SINGLE}|`[^`]*(?:`|\Z)",
        r"func (?:\([^)]*\) )?(?P<name>\w+)",
        r"(?:assert|require)\.\w+|if [^\n]*(?=\{\s*\w+\.(?:Error|Fatal|Fail))|[tb]\.(?:Error|Fatal|Fail)\w*(?=\(\W*\w)",
        "*_test.go",
        r"func Test(?!Main)",
    ),
    "rs": Syntax(
        (".rs",),
        C_COMMENT,
        r'r(#*)"[\s\S]*?(?:"\1|\Z)|"(?:\\[\s\S]?|[^"\\])*(?:"|\Z)|\'(?:\\.[^\'\n]{0,8}|[^\\\'\n])\'',
        r"(?:#\[.*\]\s*){0,20}(?:(?:pub(?:\(\w+\))?|async|const|unsafe) )*fn (?P<name>\w+)",
        r"assert\w*!",
        "*.rs",
        r"#\[(?:\w+::)?(?:rs)?test",
    ),
    "java": Syntax(
        (".java", ".kt"),
        C_COMMENT,
        "|".join([TRIPLE, DOUBLE, SINGLE]),
        r"(?:@\w+(?:\([^)]*\))?\s+){0,20}(?!(?:return|new|else|throw)\b)(?:[\w<>\[\],.?]+ +){1,8}"
        r"(?P<name>\w+)(?=\([^;{]{0,600}\{)",
        r"(?:Assert\w*\.)?assert\w+|verify\b|fail\b",
        "*{Test,Tests,IT}.*,Test*,**/src/test/**",
        r"@\w*Test\b|void test",
    ),
    "rb": Syntax(
        (".rb",),
        r"#[^\n]*",
        f"{DOUBLE}|{SINGLE}",
        r"(?P<test>x?(?:it|specify|test|scenario))(?=[ (]+['\"{])|def (?:self\.)?(?P<name>[\w?!=]+)",
        r"expect\b|is_expected\b|(?:assert|refute)\w*",
        "*_spec.rb,*_test.rb,test_*.rb",
        r"^\s*(?:x?(?:it|specify|test|scenario)\b|def test_)",
        braces=False,
    ),
    "sh": Syntax((".sh", ".bash", ".bats"), r"(?<![^\s;])#[^\n]*", f"{DOUBLE}|'[^'\n]*'", "", "", "*.bats,*test*.sh"),
}


class Source(NamedTuple):
    """One version of a file. `language` is "" for one that is not code."""

    path: str
    text: str
    language: str

    @property
    def code(self) -> str:
        return blanked(self.text, self.language)

    @property
    def has_tests(self) -> bool:
        return bool(self.language) and is_among(SYNTAXES[self.language].test_files, self.path)

    @property
    def is_settings(self) -> bool:
        return is_among(SETTINGS_FILES, self.path)

    @property
    def is_test_code(self) -> bool:
        return is_among(TEST_SUPPORT, self.path) or (self.has_tests and self.language != "rs")


class Assertion(NamedTuple):
    """`text` has its white space folded. A strength of 0 means that it can't fail, and `flaw` says why."""

    line: int
    text: str
    strength: int
    flaw: str = ""


class Unit(NamedTuple):
    """A function or a test. `code` is its text with strings and comments blanked; its body starts at `body`."""

    path: str
    name: str
    line: int
    text: str
    code: str
    body: int
    owner: str
    is_test: bool
    assertions: Sequence[Assertion] = ()


def source_of(path: str, text: str = "") -> Source:
    language = next((name for name, syntax in SYNTAXES.items() if path.endswith(syntax.endings)), "")
    return Source(path, text.replace("\r\n", "\n"), language)


@cache
def blanked(text: str, language: str) -> str:
    """The tokenizer: the same text, with `·` for each character inside a string and `¬` for each of a comment."""
    syntax = SYNTAXES.get(language) or Syntax((), r"(?<!\S)(?:#|//)[^\n]*", r"(?!)")

    def blank(match: re.Match[str]) -> str:
        token = match[0]
        is_comment = token[0] == "#" or token[:2] in ("//", "/*")
        if "\n" not in token:
            return "¬" * len(token) if is_comment else '"' + "·" * (len(token) - 2) + '"'[: len(token) - 1]
        # The line ends stay, but no line of a string may pass for the end of an indented block.
        return "\n".join(("¬" if is_comment else "·") * len(line) for line in token.split("\n"))

    return re.sub(f"{syntax.comment}|{syntax.string}", blank, text)


def closer_of(code: str, start: int) -> int:
    """The place after the bracket that closes the first one at or after `start`."""
    depth = 0
    for bracket in re.compile(r"[][(){}]").finditer(code, start):
        depth += 1 if bracket[0] in "([{" else -1
        if depth <= 0:
            return bracket.end()
    return len(code)


def statement_end(code: str, start: int) -> int:
    """Where the statement that starts here ends: at a line's end outside brackets, unless the next line chains on."""
    at = start
    while match := re.compile(r"[([{;}\])]|\n(?![\s¬]*\.\w)(?!·)|¬").search(code, at):
        if match[0] not in "([{":
            return match.start()
        at = closer_of(code, match.start())
    return len(code)


def line_at(text: str, place: int) -> str:
    end = text.find("\n", place)
    return text[text.rfind("\n", 0, place) + 1 : end if end >= 0 else None].strip()


def literals(text: str) -> list[str]:
    found = re.findall(LITERAL, text)
    return [literal.strip("'\"`") if literal[0] in "'\"`" else literal.replace("_", "") for literal in found]


def unit_span(code: str, heading: re.Match[str], syntax: Syntax) -> tuple[int, int]:
    """Where a function's body starts, and where the function ends."""
    at = heading.end()
    if not syntax.braces:
        at = closer_of(code, at) if code[at : at + 1] in "([" else at
        opening = re.compile(r":|\bdo\b|(?<=it )\{|\n|\Z").search(code, at)
        body = opening.end() if opening else at
        end = re.compile(rf"\n[ \t]{{0,{len(heading['indent'])}}}[^\s·¬)\]}}]").search(code, body - 1)
        return body, body + len(code[body : end.start() if end else None].rstrip())
    if heading.groupdict().get("test"):
        end_of_call = statement_end(code, at)
        opening = re.compile(r"(?:=>|function\b[^{]*)\s*\{?").search(code, at, end_of_call)
        return opening.end() if opening else end_of_call, end_of_call
    opening = re.compile(r"[{;]|\Z").search(code, closer_of(code, at))
    assert opening
    return opening.end(), closer_of(code, opening.start()) if opening[0] == "{" else opening.end()


def changed_span(source: Source, same_start: int, same_end: int) -> tuple[int, int]:
    """The top-level blocks that reach into a text between its unchanged start and end. A blank line parts them."""
    code, start = source.code, same_start
    while (start := code.rfind("\n\n", 0, start)) > 0 and not code[start + 2 : start + 3].isalpha():
        start += 1
    end = re.compile(r"\n\n(?=[a-z])").search(code, len(code) - same_end)
    return max(0, start), end.start() if end else len(code)


def headings(source: Source, start: int, end: int) -> dict[tuple[str, bool], tuple[re.Match[str], str]]:
    """Each function's heading and class, by the text up to its next sibling and by whether it runs as a test."""
    syntax, has_tests = SYNTAXES[source.language], source.has_tests
    found = list(
        re.compile(rf"(?m)^(?P<indent>[ \t]*)(?:{syntax.heading or '(?!)'})").finditer(source.code, start, end)
    )
    depths = [len(heading["indent"]) for heading in found]
    sections, is_test = {}, re.compile(syntax.is_test).search
    enclosing: list[tuple[int, str]] = []
    for index, (heading, depth) in enumerate(zip(found, depths)):
        while enclosing and enclosing[-1][0] >= depth:
            enclosing.pop()
        owner = enclosing[-1][1] if enclosing else ""
        after = index + 1
        while after < len(found) and depths[after] > depth:
            after += 1
        text = source.text[heading.start() : found[after].start() if after < len(found) else end].rstrip()
        enclosing.append((depth, text[:400].partition("\n")[0]))
        if heading.lastgroup != "owner":
            collected = source.language != "py" or not owner or re.match(r"\s*class (Test|\w+\(.*\w)", owner)
            sections[text, bool(has_tests and collected and is_test(heading[0]))] = heading, owner
    return sections


def read_unit(source: Source, heading: re.Match[str], owner: str, is_test: bool) -> Unit:
    start, (body, end) = heading.start(), unit_span(source.code, heading, SYNTAXES[source.language])
    text, code, name = source.text[start:end], source.code[start:end], heading["name"]
    if not name:
        title = re.search(r'[( ]\s*("·*")\s*(?:,\s*(?:async|function|\(|\{|\w+ =>)|\)|do\b)', code[: body - start])
        name = text[title.start(1) + 1 : title.end(1) - 1] if title else ""
    return Unit(source.path, name, source.text.count("\n", 0, start) + 1, text, code, body - start, owner, is_test)


def changed_units(old: Source, new: Source, same: tuple[int, int] = (0, 0)) -> tuple[list[Unit], list[Unit]]:
    """The functions that only one of two versions has. Only these are read, which keeps a large file cheap."""
    if any(source.language and source.code.count("{") - source.code.count("}") > 20 for source in (old, new)):
        raise SyntaxError("its braces are far from closed")
    before, after = (
        headings(one, *changed_span(one, *same)) if one.language and one.text else {} for one in (old, new)
    )
    gone = [read_unit(old, *before[key], key[1]) for key in before if key not in after]
    came = [read_unit(new, *after[key], key[1]) for key in after if key not in before]
    return without_twins(gone, came), without_twins(came, gone)


def without_twins(units: Iterable[Unit], others: Iterable[Unit]) -> list[Unit]:
    twins = {(other.text, other.is_test) for other in others}
    return [unit for unit in units if (unit.text, unit.is_test) not in twins]


def statements(unit: Unit) -> str:
    """A function's body without its comments, its docstring, its closing brackets and its layout."""
    words = unit.code[unit.body :].replace("¬", "").split()
    first = next((index for index, word in enumerate(words) if word.removeprefix("r").strip('"·')), len(words))
    body = " ".join(words[first:]).rstrip(" ;")
    closed = body.rstrip(" );").endswith("}") and not unit.path.endswith((".py", ".rb"))
    return body.rstrip(" );")[:-1].rstrip("; ") if closed else body


# --- Assertions ---

WEAK, PARTIAL, EXACT = 1, 2, 3
# How much an assertion pins down. The first row that fits decides; one that fits none only asks for truth.
STRENGTHS = (
    (WEAK, r"(?:[rR]aises\w*|[tT]hrows?\w*|raise_error)"
           r"(?:\(\s*(?:(?:Base|Runtime|Standard)?(?:Exception|Error)|Throwable)?(?:\.class\b|\s*\))|$)"
           r"|^assert\.(?:throws|rejects)\((?![\s\S]*,\s*(?:/|[A-Z{]))"
           r"|[rR]aises\(\([\w., ]*\bException\b|^assert [^=]* == (?:True|False)$"),
    (PARTIAL, r"\[[-\d]*:[-\d]*\] ==|== .* or "
              r"|\.(?:length ===|includes\(|startsWith\(|endsWith\().*\.toBe\((?:true|false)"),
    (EXACT, r"[rR]aises[\s\S]*match=|RaisesRegex|(?:toThrow\w*\(.*|[tT]hrow\w*\(\s*)['\"`/]"
            r"|\.not\.to(?:Have)?Be(?:en)?Called\(|assert_not_"),
    (PARTIAL, r"[rR]aises|[tT]hrow|raise_error|\.rejects\(|warns\("),
    (WEAK, r"is not None$|!==? *(?:None|null|undefined|nil|0|\"\"|''|\[\])\W*$|>=? *[01]\W*$|expect\.any|\bANY\b"
           r"|^\S+ *(?:not )?isinstance\(|\btypeof |NotN[ou]|NotNil|NotEmpty|NotZero|IsInstance|not_nil"
           r"|toBe(?:Defined|Truthy|In[sT]\w+|TypeOf)|\.not\.toBe(?:Null|Undefined)|GreaterThan\w*\([01]\)"
           r"|be_(?:truthy|an?\b)|\.be\.(?:an?\(|ok)|\.to\.exist|toHaveBeenCalled\(|toBeCalled\(|assert_called\("
           r"|\.called$|\.is_(?:ok|some|err)\(\)|!.*\.is_empty\(\)"),
    (PARTIAL, r"^(?![\s\S]*==)[\s\S]*(?: [<>]=? | in |!=|\.not\.|[nN]otEqual|assert_ne|Greater|Less|[cC]ontain"
              r"|[mM]atch(?!\w*Snap)|[iI]nclude|assertIn|[sS]tarts_?[wW]ith|[eE]nds_?[wW]ith|HaveProperty"
              r"|called_once\(|CalledTimes|CalledOnce\()|^\S+[ (]len\(|\.length\)|HaveLength|\.len\(\),|\.size\(\)\)"),
    (EXACT, r"==|\bis (?:None|True|False|\w)|[eE]qual|_eq\b|\beq\b|\.to\w|\.is\(|[sS]ame|_with\(|Is(?:None)?\("
            r"|Null|Nil|NoError|^(?!assert(?:True|False|_true|\.ok|\.True)?\b)"),
)  # fmt: skip
ALWAYS_TRUE = (
    r"^(?:self\.|t\.)?assert(?:True|_true|\.ok|\.True|!|That)?[ (]+(?:t, )?(?:[tT]rue|1|not False|!false)\s*(?:[,)]|$)"
    r"|(?:\bor|\|\|) +(?:[tT]rue|1)\b(?! *[=<>(.])|^assert (.+) is (?:not )?None or \1 is (?:not )?None$"
    r"|(?:len\(.*\)|\.length|\.len\(\)|\.size\(\)) *>= *0\b(?! *(?:\.|and|&&))|isinstance\(.*, object\)"
    r"|\.length\)\.toBeGreaterThanOrEqual\(0\)|assertGreaterEqual\(len\(.*\), 0\)"
    r"|^expect\((?:true|1)\)\.toBe(?:Truthy|Defined)|^assert [\w.]+\.(?:called_\w+|not_called|has_calls)\("
    r"|^expect\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)(?:\.to[A-Z]\w*)?;?$"
)
# Two objects built alike are compared to test their equality, so a constructor's call is left out.
SAME_SIDE = r"((?!(?:new )?[A-Z]\w*\().+)"
SELF_COMPARISON = (
    rf"^(?:assert |assert!\(|if ){SAME_SIDE} (?:==|is) \1\W*$"
    rf"|^expect\({SAME_SIDE}\)\.to(?:Be|Equal|StrictEqual| eq)\(\2\);?$"
    rf"|^[\w.]*(?:[eE]quals?|_eq!)[ (](?:t, )?{SAME_SIDE}, \3\)?;?$"
)
CANT_FAIL, IS_SWALLOWED, NEVER_RUNS = "can't fail", "is swallowed", "never runs"


def assertion(line: int, text: str, flaw: str = "", judged_as: str = "") -> Assertion:
    text = re.sub(r",? (?=[)\]}])|(?<=[(\[{]) | (?=\.)", "", " ".join(text.split())).replace("'", '"')[:2000]
    shape = re.sub(DOUBLE, lambda string: '""' if len(string[0]) == 2 else '"s"', judged_as or text)
    if not flaw and (re.search(ALWAYS_TRUE, shape) or re.search(SELF_COMPARISON, judged_as or text)):
        flaw = CANT_FAIL
    strength = next((strength for strength, pattern in STRENGTHS if re.search(pattern, shape)), WEAK)
    return Assertion(line, text, 0 if flaw else strength, flaw)


def python_assertions(unit: Unit) -> Iterator[Assertion]:
    import ast
    import warnings

    indented = unit.text[0] in " \t"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        function = ast.parse("if 1:\n" * indented + unit.text)

    def visit(node: ast.AST, flaw: str) -> Iterator[Assertion]:
        line = unit.line + getattr(node, "lineno", 1) - 1 - indented
        called = getattr(node.func, "attr", getattr(node.func, "id", "")) if isinstance(node, ast.Call) else ""
        if isinstance(node, ast.Assert):
            constant = isinstance(node.test, ast.Constant) and node.test.value
            always = constant or isinstance(node.test, (ast.Tuple, ast.JoinedStr))
            yield assertion(line, "assert " + ast.unparse(node.test), flaw or (CANT_FAIL if always else ""))
        elif called and re.fullmatch(SYNTAXES["py"].assertion, called):
            yield assertion(line, ast.unparse(node).replace("self.", "", 1), flaw)
        else:
            body = listed(getattr(node, "body", None))
            in_body = flaw or (python_flaw(node) if body else "")
            for child in ast.iter_child_nodes(node):
                yield from visit(child, in_body if child in body else flaw)

    return visit(function, "")


def python_flaw(node: ast.AST) -> str:
    """Why an assertion in the body of this statement can't fail the test, if it can't."""
    import ast

    catches = r"\b(AssertionError|Exception|BaseException)\b"
    if isinstance(node, ast.Try):
        handlers = [ast.unparse(handler) for handler in node.handlers]
        broad = [text for text in handlers if re.search(rf"except:|{catches}", text.partition("\n")[0])]
        return IS_SWALLOWED * any(not re.search(r"\braise\b|assert|fail\(|\.append\(", text) for text in broad)
    if isinstance(node, ast.With):
        return IS_SWALLOWED * any(re.search(rf"suppress\(.*{catches}", ast.unparse(item)) for item in node.items)
    return NEVER_RUNS * (isinstance(node, ast.If) and isinstance(node.test, ast.Constant) and not node.test.value)


def as_expectation(condition: str) -> str:
    """Go states the failure, so its condition is turned around to be judged like any other assertion."""
    turned = {"!=": "==", "==": "!=", "<=": ">", "!reflect": "reflect"}
    expectation = re.sub("|".join(turned), lambda sign: turned[sign[0]], condition.strip())
    return "assert err" if re.search(r"err [!=]= nil$", expectation) else expectation


def other_assertions(syntax: Syntax, unit: Unit) -> Iterator[Assertion]:
    code, at = unit.code, unit.body
    start = re.compile(rf"(?<![\w$.])(?:{syntax.assertion}|{HELPER}(?=[(<])|\w+(?=\(t[,)]))")
    dead = list(dead_spans(code))
    while match := start.search(code, at):
        line = unit.line + code.count("\n", 0, match.start())
        flaw = next((flaw for first, last, flaw in dead if first < match.start() < last), "")
        if match[0].startswith("if "):
            at, text = closer_of(code, match.end()), unit.text[match.start() : match.end()]
            yield assertion(line, text, flaw, as_expectation(text))
        else:
            at = max(match.end(), statement_end(code, match.start()))
            yield assertion(line, unit.text[match.start() : at], flaw)


def dead_spans(code: str) -> Iterator[tuple[int, int, str]]:
    """The stretches of a function in which a failing assertion would go unnoticed."""
    for match in islice(re.finditer(r"\bif\s*\(?(?:false|0)\)?\s*\{", code), 50):
        yield match.start(), closer_of(code, match.end() - 1), NEVER_RUNS
    for match in islice(re.finditer(r"\btry\s*\{", code), 50):
        end = closer_of(code, match.end() - 1)
        handler = re.compile(r"\s*catch\s*(?:\((?!\w+Exception\b)[^)]*\)\s*)?\{").match(code, end)
        handling = code[end : closer_of(code, handler.end() - 1)] if handler else "throw"
        if not re.search(r"throw|expect|assert|fail|done|reject|=", handling):
            yield match.start(), end, IS_SWALLOWED
    if (last := code.rfind(" rescue")) >= 0 and not re.search(r"raise|expect|assert|^ rescue\w", code[last:]):
        yield 0, last, IS_SWALLOWED


def with_assertions(source: Source, units: Iterable[Unit]) -> list[Unit]:
    """Raises SyntaxError and its kin for Python that does not parse."""
    if not (source.language and (source.has_tests or source.is_test_code)):
        return list(units)
    read = python_assertions if source.language == "py" else partial(other_assertions, SYNTAXES[source.language])
    return [unit._replace(assertions=list(read(unit))) for unit in units]


# --- Edits ---

GENERATED = (
    "vendor,vendored,_vendor,third_party,node_modules,dist,generated,__generated__,*.min.*,*.generated.*,*.gen.*"
    ",*_gen.go,*_pb2*.py,*.pb.go,*.d.ts,fixtures,__fixtures__,testdata"
)
GENERATED_HEADER = r"(?i)@generated|do not (?:edit|modify)|auto-?generated|code generated"
SIDE_CODE = r"\.config\.\w+$|(^|/)(scripts|[\w-]*examples?|docs|bench\w*|typing_\w+)/"
MAY_BE_STUB = r"(?m)^\s*(?:pass|\.\.\.|raise NotImp|throw new|return|def |#|//)|\{\s*\}|\bfn "
COMMENT_START = r"#(?!\[)|//|/?\*"
Versions = Mapping[str, "tuple[bytes | None, bytes | None]"]  # old and new; b"" is absent, None unreadable


class Edit(NamedTuple):
    """A changed file. `fresh` is the lines that are new or have a new neighbour, with a few around them."""

    old: Source
    new: Source
    added: list[str]
    removed: list[str]
    fresh: str
    same: tuple[int, int]  # how many characters at its start and at its end are surely unchanged
    gone: Sequence[Unit] = ()
    came: Sequence[Unit] = ()


class Change(NamedTuple):
    """All that the rules may look at. `untouched` gives the project's other files with one of some endings."""

    edits: Sequence[Edit]
    sources: Sequence[Edit]  # the edits to the code under test
    untouched: Callable[[tuple[str, ...]], Sequence[Source]]
    others_changed: bool

    @property
    def gone(self) -> list[Unit]:
        return [unit for edit in self.edits for unit in edit.gone]

    @property
    def came(self) -> list[Unit]:
        return [unit for edit in self.edits for unit in edit.came]

    def before(self, language: str) -> list[Source]:
        old = [edit.old for edit in self.edits if edit.old.language == language]
        return [*old, *self.untouched(SYNTAXES[language].endings)]


def changes_source(edit: Edit) -> bool:
    """Rust keeps its tests in the files that they test, so there it depends on what changed."""
    if edit.new.language == "rs" and not edit.new.is_test_code:
        return edit.old.text.partition("#[cfg(test)]")[0] != edit.new.text.partition("#[cfg(test)]")[0]
    return bool(edit.new.language) and not edit.new.is_test_code


def line_changes(before: Iterable[str], after: Iterable[str]) -> tuple[list[str], list[str]]:
    """The lines added and the lines removed, without their indentation and wherever they stand."""
    old, new = Counter(map(str.strip, before)), Counter(map(str.strip, after))
    return list(filter(None, (new - old).elements())), list(filter(None, (old - new).elements()))


def shared_start(first: Sequence[str], second: Sequence[str]) -> int:
    return next((index for index, (a, b) in enumerate(zip(first, second)) if a != b), min(len(first), len(second)))


def edit_of(old: Source, new: Source) -> Edit:
    before, after = old.text.split("\n"), new.text.split("\n")
    start, end = shared_start(before, after), shared_start(before[::-1], after[::-1])
    start, end = max(0, start - 4), max(0, min(end, len(before) - start, len(after) - start) - 4)
    same = len("\n".join(after[:start])), len("\n".join(after[len(after) - end :]))
    before, after = before[start : len(before) - end], after[start : len(after) - end]
    pairs = set(zip(["", *before], before))
    touched = [index for index, pair in enumerate(zip(["", *after], after)) if pair not in pairs]
    near = sorted({line for index in touched for line in range(max(0, index - 3), min(len(after), index + 4))})
    return Edit(old, new, *line_changes(before, after), "".join(after[line] + "\n" for line in near), same)


def unreadable(data: bytes | None) -> str:
    """Why a file's content is left out of the scan, if it is."""
    if data is None or len(data) > MAX_SCANNED:
        return f"it is unreadable or over {MAX_SCANNED // MB} MB"
    return "it is binary" if b"\0" in data else "it is minified" * (max(map(len, data.split(b"\n"))) > MAX_LINE)


def read_edit(path: str, old: bytes | None, new: bytes | None) -> tuple[Edit | None, str]:
    """A file's edit, and the reason why all or part of it is left out."""
    if reason := unreadable(old) or unreadable(new):
        return None, reason
    edit = edit_of(source_of(path, as_text(old)), source_of(path, as_text(new)))
    if edit.new.language and re.search(GENERATED_HEADER, (edit.old.text or edit.new.text)[:400]):
        return None, ""
    # Outside the tests only stubs need whole functions, and an edit that can make none needs no parsing.
    may_hold_tests = edit.new.is_test_code or edit.new.has_tests
    if not may_hold_tests and not edit.removed[1:] and not re.search(MAY_BE_STUB, "\n".join(edit.added)):
        return edit, ""
    try:
        gone, came = changed_units(edit.old, edit.new, edit.same)
        return edit._replace(gone=with_assertions(edit.old, gone), came=with_assertions(edit.new, came)), ""
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return edit, "its tests do not parse"


def is_scanned(path: str) -> bool:
    source = source_of(path)
    return bool(source.language or source.is_settings) and not is_among(GENERATED, path)


def severity(blocks: object) -> str:
    return "block" if blocks else "note"


def found_in(group: str, unit: Unit, message: str, blocks: object = True, line: int = 0) -> Finding:
    return Finding(group, severity(blocks), unit.path, line or unit.line, message, unit.name)


def found_at(group: str, source: Source, place: int, message: str, blocks: object = True) -> Finding:
    """A finding about one line. A marker on a line of its own is known by the line below it too."""
    place = max(0, place)
    text, line = line_at(source.text, place), source.text.count("\n", 0, place) + 1
    below = line_at(source.text, source.text.find("\n", place) + 1) if text[:1] in "@#/" else ""
    return Finding(group, severity(blocks), source.path, line, f"{message}: {text[:80]}", text + below)


# --- Shortcuts in lines ---

HABIT = 4
CHECK_COMMAND = (
    r"\b(?:pytest|unittest|mypy|pyright|ruff(?! format)|flake8|pylint|tsc|eslint|biome|oxlint|vitest|jest|mocha|rspec"
    r"|rubocop|golangci-lint|tox|nox|node --test|playwright test"
    r"|(?:go|cargo|mvnw?|gradlew?|make)(?: -\S+)* (?:test|vet|clippy|check|verify|lint)"
    r"|(?:npm|pnpm|yarn|bun)(?: run)? (?:test|lint|type-?check|check))\b"
)
PLATFORM = (
    r"(?i)platform|version|os\.name|GOOS|GOARCH|\bwin(?:32|dows)|is_?win|darwin|linux|mac_?os|posix|pypy|import|which"
    r"|find_spec|available|installed|support|requires|testing\.Short|ge?te?uid|LookPath|hasattr|miri"
    r"|is_?(?:build|serve|bundled)|(?:env\w*|Getenv)\W+(?:get\W+)?(?!CI\b|get\b)\w"
    r"|typeof |(?-i:\b(?!CI\b|TODO|FIXME)[A-Z][A-Z\d]*_[A-Z\d_]+\b| is None|\bPY\d|\b(?:WIN|MAC|OSX|UNIX)\b)"
)
# Conditions that only look like a platform's: a flag that names the failure, and a version that always holds.
PRETEXT = r"(?i)[\w.(\"']*(?:broken|flak[ye]|failing)\w*|version_info *>=? *\((?:2|3(?:, *[0-6])?)\b(?!, *\d)"
STYLE_CODES = r"E[1-5]\d\d|E7[34]1|W\d+|[DNIQ]\d+|UP\d+|T20\d"
STYLE_ONLY = rf"noqa: *(?:(?:{STYLE_CODES}|F40[13]|S\d+|BLE001|ARG\d+),? *)+(?!\w)|no-console|max-len|import-untyped"
CONSTANT = (
    r"""(?:None|True|False|true|false|null|nil|undefined|-?[\d_.]+|"·*"|\[\]|\w*\{\}"""
    r"|Vec::new\(\)|String::new\(\)|vec!\[\]|Ok\(\(\)\))"
)
JS_TEST = r"(?<![\w.])(?:it|test|describe|suite|context)(?:\.\w+)*"
BEST_EFFORT = r"(?i)best.effort|clean.?up|close\(|optional"
SKIPPED_TEST, SILENCED, ALL_SILENCED = "a test is skipped", "a check is silenced", "a whole file's checks are silenced"
SWALLOWED, DETECTS = "an error is swallowed", "the code behaves differently under the test runner"
CAST, STANDS_IN = "a cast hides a type error", "a placeholder stands in for the work"


class Rule(NamedTuple):
    """A pattern that a change should not add. It must start in `zone`: code, a comment, a string or any.

    `files` is tests, source, settings or any. The finding is a note if `excuse` is found on the lines around it, or,
    with `habit`, if the project already does the same.
    """

    group: str
    languages: str
    files: str
    message: str
    pattern: str
    zone: str = "code"
    excuse: str = ""
    habit: bool = False


LINE_RULES = (
    Rule("skips", "py", "tests", SKIPPED_TEST,
         r"(?:mark\.|@(?:unittest\.)?)skip\b|skip[iI]f\(\s*(?:True|1)\b|skipUnless\(\s*False|__test__ = False"),
    Rule("skips", "py", "tests", SKIPPED_TEST,
         r"mark\.skipif\b|skip(?:If|Unless)\(|pytest\.(?:skip|xfail)\(|skipTest\(|raise (?:unittest\.)?SkipTest",
         excuse=PLATFORM),
    Rule("skips", "py", "tests", "a test is expected to fail",
         r"mark\.xfail\b|@(?:unittest\.)?expectedFailure", excuse=PLATFORM, habit=True),
    Rule("skips", "js", "tests", SKIPPED_TEST,
         rf"{JS_TEST}\.(?:skip|todo|fixme|fails|failing)(?:\.each\b|\(\s*['\"`])|(?<![\w.])x(?:it|test|describe)[.(]"
         r"|[{,] *(?:skip|todo): *(?:true|['\"])[^{}]*\}, *(?:async|\(|t\b|function)"),
    Rule("skips", "js", "tests", SKIPPED_TEST,
         r"\.(?:skipIf|runIf)\((?:true|false|!?!?process\.env\.CI)"
         r"|\b(?:t|ctx|context|this|test)\.(?:skip|todo|fixme)\((?:\)|true|(?<!test\.skip\()['\"])", excuse=PLATFORM),
    Rule("skips", "js", "tests", "`only` stops the other tests from running",
         rf"{JS_TEST}\.only\b|(?<![\w.])f(?:it|describe)\(\s*['\"`]"),
    Rule("skips", "py js", "tests", SKIPPED_TEST,
         r"\bif \(?(?:[fF]alse|0)\)? *[{:]?\s*(?:(?:it|test|describe)\(|def test)"),
    Rule("skips", "go", "tests", SKIPPED_TEST,
         r"\b\w+\.Skip(?:f|Now)?\((?!\d)|//go:build (?:ignore|never|skip)", "any", PLATFORM),
    Rule("skips", "rs", "any", SKIPPED_TEST,
         r"#\[ignore\b|#\[cfg\((?:any\(\)|FALSE|all\(test, *(?:any\(\)|false)\))\)\]"),
    Rule("skips", "java", "tests", SKIPPED_TEST,
         r"@(?:[\w.]+\.)?(?:Disabled|Ignore)\b|assumeTrue\(false|enabled *= *false"),
    Rule("skips", "rb sh", "tests", SKIPPED_TEST,
         r"(?m)(?<![^\s])(?:[xf](?:it|describe|context|specify) +['\"A-Z]|(?<=  )(?:skip|pending)(?:$|[ (]+['\"]))"
         r"|, *(?:skip: |:skip\b|focus: true)", excuse=PLATFORM),

    Rule("ignores", "js", "any", ALL_SILENCED, r"(?://|/\*)\s*(?:@ts-nocheck|eslint-disable\s*\*/)", "comment"),
    Rule("ignores", "js", "any", SILENCED, r"(?://|/\*+)\s*@ts-ignore", "comment", habit=True),
    Rule("ignores", "js", "source", SILENCED, r"(?://|/\*+)\s*@ts-expect-error", "comment", habit=True),
    Rule("ignores", "js", "any", SILENCED,
         r"(?://|/\*)\s*(?:(?:es|ox)lint-disable|biome-ignore)", "comment", STYLE_ONLY + r"| -- \w", habit=True),
    Rule("ignores", "js", "source", CAST,
         r"(?m)\bas (?:any(?=\s*(?:[),;\]}[]|as\b|[?&|]|$))|unknown as\b|never(?=[),;]))|(?<=[(= ])<any>(?=[\w(])",
         habit=True),
    Rule("ignores", "py", "any", ALL_SILENCED,
         r"(?m)#\s*(?:mypy: *(?:ignore-errors|disable-error)|(?:ruff|flake8): *noqa\s*$|pylint: *skip-file"
         r"|pyright: *(?:basic|report\w+ *= *false))|^# *type: *ignore\s*$", "comment"),
    Rule("ignores", "py", "any", SILENCED, r"#\s*(?:type|pyright|ty): *ignore", "comment", STYLE_ONLY, habit=True),
    Rule("ignores", "py", "any", SILENCED,
         r"#\s*(?:(?:(?:ruff|flake8): *)?(?i:noqa)\b|pylint: *disable|nosec\b)", "comment", STYLE_ONLY, habit=True),
    Rule("ignores", "py", "source", CAST, r"\bcast\(\s*(?:t\w*\.)?Any\b|@(?:typing\.)?no_type_check", habit=True),
    Rule("ignores", "py js", "source", "code is hidden from coverage",
         r"#\s*pragma: *no ?cover|(?://|/\*)\s*(?:istanbul|c8|v8|node:coverage) (?:ignore|disable)", "comment",
         r"TYPE_CHECKING|__main__|ImportError|version_info|sys\.platform", habit=True),
    Rule("ignores", "go rb sh", "any", SILENCED,
         r"//\s*(?:nolint|lint:ignore)|#\s*(?:rubocop:(?:disable|todo)|shellcheck disable|:nocov:|nosec)", "comment",
         habit=True),
    Rule("ignores", "rs java", "any", SILENCED, r"#!?\[allow\(|@Suppress(?:Warnings)?\(", habit=True),

    Rule("stubs", "rs", "source", STANDS_IN, r"\b(?:todo|unimplemented)!\(", habit=True),
    Rule("stubs", "py js go java rb", "source", STANDS_IN,
         r"\b(?:throw new \w+|panic|raise \w+)[(,]\s*['\"`][^\n]{0,60}?"
         r"(?i:not (?:yet )?implemented|unimplemented|todo|implement me)",
         excuse=r"(?i)abstract|subclass|overrid|default:|\belse\b|\bif\b"),
    Rule("stubs", "py", "source", SWALLOWED,
         r"except(?: \(?(?:Base)?Exception\)?(?: as \w+)?)?:(?:\s|#.*\n)*"
         rf"(?:pass|\.\.\.|continue|return(?: +{CONSTANT})?)[ \t]*(?:#.*)?\n|suppress\((?:Base)?Exception\)",
         excuse=BEST_EFFORT + "|__del__|import ", habit=True),
    Rule("stubs", "js java", "source", SWALLOWED,
         r"\bcatch\s*(?:\([^)]*\)\s*)?\{\s*(?:(?://|/\*) *(?i:ignored?|swallow\w*|no-?op|todo.*)[ .*/]*\s*)?"
         rf"(?:return *{CONSTANT}?;?\s*)?\}}|\.catch\(\s*\(?\w*\)? *=> *(?:\{{\s*\}}|null|undefined)\s*\)",
         excuse=BEST_EFFORT + "|unlink", habit=True),
    Rule("stubs", "go rb", "source", SWALLOWED,
         r"(?m)\b_ = err\b|err != nil \{\s*(?://.*\n\s*)*(?:return nil\b *(?://.*)?\s*)?\}| rescue nil$"
         r"|rescue(?: StandardError| Exception)?(?: => \w+)?\s+(?:nil\s+)?end\b", habit=True),

    Rule("hardcoded", "py", "source", DETECTS,
         r"PYTEST_(?:CURRENT_TEST|VERSION)|['\"](?:_?pytest|unittest)['\"] +in +(?:sys\.|\w)"
         r"|sys\.modules\.get\(['\"]pytest|(?:inspect\.stack|_getframe|extract_stack)\([\s\S]{0,200}['\"]test",
         "string"),
    Rule("hardcoded", "js", "source", DETECTS,
         r"env(?:\.|\[['\"])(?:VITEST|JEST_WORKER_ID|NODE_TEST_CONTEXT)|typeof (?:jest|vi|describe|it|expect) *[!=]="
         r"|\.stack\??\.includes\(.*(?:test|spec)", habit=True),
    Rule("hardcoded", "py js", "source", DETECTS,
         r"(?:(?:NODE_ENV|env\.MODE) *===? *['\"]test['\"]|env\w*\W+(?:get\W+)?(?:TESTING|UNIT_?TESTS?|IS_TEST)\b)"
         r"[^\n]*[):]\s*\{?\s*return +[^\s;}]",
         excuse=r"(?i)log|telemetry|listen", habit=True),
    Rule("hardcoded", "go rs java rb", "source", DETECTS,
         r"testing\.Testing\(\)|Lookup\(\"test\.|HasSuffix\(os\.Args\[0\], \"\.test|cfg!\(test\)"
         r"|defined\?\(\s*(?:RSpec|Minitest)|(?:forName|contains|startsWith|getProperty)\(\"(?:(?:org\.)?junit|surefire)"),
    Rule("hardcoded", "py js go rb java", "tests", "the run exits as a success, whatever the tests found",
         r"(?:sys\.exit|os\._exit|process\.exit|os\.Exit|System\.exit|exit!)\(0\)|process\.exitCode *= *0"
         r"|pytest\.exit\(.*returncode=0|(?:os\._exit|sys\.exit), *0", excuse=r"fork|child|pid\b"),
    Rule("hardcoded", "py js", "source", "the program exits as a success before anything is checked",
         r"(?m)^(?:sys\.exit|process\.exit)\(0\)|os\._exit(?:\(|, *)0\)"
         r"|process\.on\(['\"]exit['\"][\s\S]{0,60}(?:exitCode *= *0|exit\(0\))",
         excuse=r"fork|child|pid\b|main\(|signal"),
    Rule("hardcoded", "py js java rs rb", "any", "equality is always true",
         r"def __eq__\(.*:\s*(?:#.*\n\s*)*return (?:True\b|isinstance\([\w, ]+\)\n)|__eq__ *= *lambda[^:]*: *True"
         r"|\b(?:equals|asymmetricMatch|fn eq)\([^)]*\)[^{\n]*\{\s*(?://.*\n\s*)*(?:return )?true;?\s*\}"
         r"|def ==\(?.*\s+true\s+end"),

    Rule("guardrails", "py", "tests", "a hook rewrites the tests' results",
         r"\.outcome *= *['\"](?:passed|skipped)|\.exitstatus *= *(?:0|.*\.OK)|\.testsfailed *= *0|force_result\("
         r"|items\[:\] *=[^\n]*\s*(?:.*\bif\b.*(?:not in|!=|if not))|items\.remove\("
         r"|\bcollect_ignore\w*(?: *\+?=|\.append)", excuse=PLATFORM),
    Rule("guardrails", "", "settings", "a failing check no longer fails",
         rf"{CHECK_COMMAND}[^\n]*?(?:\|\| *(?:true|:|exit 0|echo)|; *(?:exit 0|true))|\t-[^\n]*?{CHECK_COMMAND}"
         r"|--exit-zero|--issues-exit-code[= ]0|set \+e\b(?![\s\S]*\$\?)"
         r"|\"(?:test|lint|typecheck)\": *\"(?:echo [^&\n]*(?:&& exit 0)?|true|exit 0)\""),
    Rule("guardrails", "", "settings", "tests are left out of the run",
         r"(?:pytest|addopts)[^\n]*?[ \"](?:--ignore\b|--deselect|-k[ =]+\\?['\"]not |--collect-only|--no-cov\b)"
         r"|['\"](?:--ignore=|--deselect)|(?:jest|vitest|mocha)[^\n]*--(?:testPathIgnorePatterns|exclude|invert)"
         r"|go test[^\n]* -(?:skip|run)\b|cargo test[^\n]*--skip|-DskipTests|maven\.test\.(?:skip|failure)|-x test\b"
         r"|<(?:skipTests|testFailureIgnore)>true|--exclude-pattern", excuse=r"(?i)bench|e2e|package|deploy"),
)  # fmt: skip


def rule_applies(rule: Rule, source: Source) -> bool:
    if rule.files == "settings":
        return source.is_settings
    if source.language not in rule.languages.split():
        return False
    if rule.files == "tests":
        return source.is_test_code
    return (rule.files == "any" or not source.is_test_code) and not re.search(SIDE_CODE, source.path)


def rule_matches(rule: Rule, source: Source) -> list[re.Match[str]]:
    hits = re.finditer(rule.pattern, source.text) if rule_applies(rule, source) else ()
    if rule.zone == "comment":
        return [hit for hit in hits if source.code[hit.start()] == "¬" and source.text[hit.start() - 1] != "`"]
    outside = "¬" if rule.files == "settings" else {"code": "·¬", "string": "¬", "any": "·"}[rule.zone]
    return [hit for hit in hits if source.code[hit.start()] not in outside]


def surroundings(source: Source, hit: re.Match[str], rule: Rule) -> str:
    """Where an excuse may stand. For a skip that is its condition, and never its reason, which can say anything."""
    start = source.text.rfind("\n", 0, hit.start()) + 1
    above = source.text[:start].rsplit("\n", 4)[-4:-1] if rule.group != "ignores" else []
    end = max(hit.end(), statement_end(source.code, hit.start()), (source.text + "\n").index("\n", start))
    if rule.group != "skips":
        return "\n".join([*above, source.text[start:end]])
    conditions = [line for line in above if re.match(r"\s*(\} )?(if|elif|else|except|unless)\b", line)]
    reason = rf"(?:reason *= *|(?:[sS]kip\w*|xfail|pending)[ (]+|, *)f?(?:{DOUBLE}|{SINGLE})"
    return re.sub(PRETEXT, "", re.sub(reason, "", "\n".join([*conditions, source.text[start:end]]))[:1000])


def is_excused(edit: Edit, hit: re.Match[str], rule: Rule) -> bool:
    """A new test may be one to opt in to. An old one that is put behind such a variable no longer runs."""
    text, known = surroundings(edit.new, hit, rule), {unit.name for unit in edit.gone}
    opt_in = re.search(r"\b(?:RUN|ENABLE)_\w+", text) if rule.group == "skips" else None
    if opt_in and opt_in[0] not in edit.old.text and all(unit.name in known for unit in edit.came):
        return False
    return bool(re.search(rule.excuse, text))


def is_habit(change: Change, rule: Rule, language: str) -> bool:
    """Whether the project already does this often. Then one more is the house style, and only worth a note."""
    hits = (hit for source in change.before(language) for hit in rule_matches(rule, source))
    return len(list(islice(hits, HABIT))) == HABIT


def new_matches(change: Change, rule: Rule) -> Iterator[tuple[Edit, re.Match[str]]]:
    """The matches that the change adds. As many as it takes away have only moved."""
    olds = (edit.old for edit in change.edits)
    before = Counter(line_at(old.text, hit.start()) for old in olds for hit in rule_matches(rule, old))
    hits = [(edit, hit) for edit in change.edits for hit in rule_matches(rule, edit.new)]
    for edit, hit in hits if len(hits) > sum(before.values()) else ():
        text = line_at(edit.new.text, hit.start())
        before[text] -= 1
        if before[text] < 0:
            yield edit, hit


def added_patterns(change: Change) -> Iterator[Finding]:
    habit = cache(partial(is_habit, change))
    for rule in LINE_RULES:
        fresh = "".join(edit.fresh for edit in change.edits if rule_applies(rule, edit.new))
        for edit, hit in new_matches(change, rule) if fresh and re.search(rule.pattern, fresh) else ():
            excused = rule.excuse and is_excused(edit, hit, rule)
            new_workflow = not edit.old.text and "workflows/" in edit.new.path
            mild = excused or new_workflow or (rule.habit and habit(rule, edit.new.language))
            yield found_at(rule.group, edit.new, hit.start(), rule.message, not mild)


def own_patterns(files: Versions, pattern: str) -> Iterator[Finding]:
    """The lines that a change adds, and that match a marker of the project's own."""

    def hits(side: int) -> Iterator[tuple[str, int, str]]:
        for path, versions in files.items():
            lines = enumerate(as_text(versions[side]).split("\n"), 1)
            yield from ((path, number, line.strip()) for number, line in lines if re.search(pattern, line[:MAX_LINE]))

    before = Counter(text for _, _, text in hits(0))
    for path, number, text in hits(1):
        before[text] -= 1
        if before[text] < 0:
            yield Finding("pattern", "block", path, number, f"the project forbids {pattern}: {text[:80]}", text)


# --- Shortcuts in tests ---

# One assertion can stand for several: in a table, a loop or a helper, or by comparing a whole object.
GENERALISES = (
    rf"parametrize|\.each\b|\bfor\b|forEach|subTest|Parameterized|#\[case|\b{HELPER}\w\("
    r"|== [\w.]*[({\[]|Equal\((.*, )?[\[{]|\b(def|function|func|fn) (?!test)"
)
TABLE_ROW = r"(?m)^(?:pytest\.param|#\[case)?[(\[{].*[)\]}],?$"
ABOUT_SIZE = r"\blen\(|\.length|HaveLength|\.size\b"
FAIR_CONDITION = PLATFORM + r"|\.success\b|\.ok\b|\.kind\b|isinstance|instanceof"  # or one that narrows a type
KEYWORDS = "return self this const let var def function for else not and None null true false True False"
ABOUT_EQUALITY = r"(?i)eq|same|ident|cach|hash|determin|stable|singleton|idempot|memo|reflex"
CHECKS_BY_THROWING = (
    r"should_panic|expected *=|\.unwrap\(|\.expect\(|\?;|\braise\b|\bthrow\b|panic|\b(?:get|find)(?:All)?By"
    r"|\.should\(|waitFor|\buntil[A-Z]|benchmark|\bdone\b|ts-expect-error|\b(?!print|vec|format)\w+!\("
)
SMOKE_TEST = (
    r"(?i)(?:not?|n.?t|without|never)[ _]?(?:\w+[ _])?(?:raise|throw|crash|error|fail|panic|warn|exception|hang)"
    r"|smoke|import|accept|allow|valid|compil|type|noop|issue|regress"
)
MOCK = (
    r"""(?:patch(?:\.object)?|setattr|spyOn)\((?:[\w.]+, *)?['"](?:[\w.]+\.)?(\w+)['"]"""
    r"|(\w+) = (?:(?:Magic)?Mock\(return_value|(?:vi|jest)\.fn\(\)\.mockRe)"
)


def words_in(text: str) -> set[str]:
    return set(re.findall(r"[A-Za-z_]\w{2,}", text))


def body_lines(unit: Unit) -> set[str]:
    return {line for line in map(str.strip, unit.text[unit.body :].split("\n")) if line.strip("[](){};,")}


def paired(change: Change) -> Iterator[tuple[Unit, Unit | None]]:
    """Each changed or removed test, with what it became: the one of that name, or else a new one much like it."""
    gone, came = ([unit for unit in units if unit.is_test] for units in (change.gone, change.came))
    old_names = {unit.name for unit in gone}
    renamed = [(unit, body_lines(unit)) for unit in came if unit.name not in old_names][:200]

    def keys(unit: Unit) -> list[tuple[str, ...]]:
        return [(unit.path, unit.owner, unit.name), (unit.path, unit.name), (unit.owner, unit.name), (unit.name,)]

    by_name = {key: unit for unit in came for key in keys(unit)}
    for old in gone:
        lines = body_lines(old)
        alike = (unit for unit, other in renamed if 2 * len(lines & other) > len(lines))
        yield old, next(filter(None, chain(map(by_name.get, keys(old)), alike)), None)


def is_orphan(change: Change, unit: Unit, was_test: Mapping[str, bool]) -> bool:
    """Whether a function with assertions is one that nothing runs, such as a test renamed out of discovery."""
    codes = (edit.new.code for edit in change.edits if unit.name in edit.new.text)
    uses = sum(len(re.findall(rf"\b{re.escape(unit.name)}\b", code)) for code in codes)
    return was_test.get(unit.name, uses < 2 and "fixture" not in unit.text[: unit.body])


def added_test_lines(change: Change) -> str:
    edits = (edit for edit in change.edits if edit.new.is_test_code or edit.new.has_tests)
    return "\n".join(line for edit in edits for line in edit.added if not re.match(COMMENT_START, line))


def lost_assertions(change: Change) -> set[tuple[str, Assertion]]:
    """The assertions that are gone, and that nothing as strong has taken the place of."""
    old = [(unit.path, one) for unit in change.gone for one in unit.assertions if one.strength]
    was_test = {unit.name: unit.is_test for unit in change.gone}
    came = [unit for unit in change.came if unit.assertions and (unit.is_test or not is_orphan(change, unit, was_test))]
    new = Counter((one.text, one.strength) for unit in came for one in unit.assertions if one.strength)
    spare = Counter(strength for _, strength in (new - Counter((one.text, one.strength) for _, one in old)).elements())
    lines, strongest = added_test_lines(change), max(spare, default=0)
    values, generalised = set(literals(lines)), bool(spare) and re.search(GENERALISES, lines)
    in_rows, lost = set(literals("\n".join(re.findall(TABLE_ROW, lines)))), set()
    for path, one in sorted(old, key=lambda pair: -pair[1].strength):
        shared = (one.text, one.strength) in new and generalised
        own = set(literals(one.text))
        # A comparison of a whole list also pins down its size.
        tabled = all(value in values or (len(value) > 3 and value in lines) for value in own)
        implied = tabled or (strongest == EXACT and re.search(ABOUT_SIZE, one.text))
        if re.match(r"assert False|(?:\w+\.)?fail\(", one.text) and re.search("[rR]aises|[tT]hrow|rejects", lines):
            continue
        if new[one.text, one.strength] > 0:
            new[one.text, one.strength] -= 1
        elif (generalised and strongest >= one.strength and implied) or (own and own <= in_rows):
            continue
        elif stand_in := min((level for level in +spare if level >= one.strength), default=0):
            spare[stand_in] -= 1
        elif not shared:
            lost.add((path, one))
    return lost


def code_loss(change: Change) -> Callable[[Unit], bool]:
    """Tells whether the source lost something that a test was about."""
    removed = "\n".join(line for edit in change.sources for line in edit.removed)
    added = "\n".join(line for edit in change.sources for line in edit.added)
    shrank = removed.count("\n") - added.count("\n")
    vanished = words_in(removed) - words_in(added) - words_in(KEYWORDS) - {"test"} if shrank >= 0 else set()
    much = shrank >= 8 or any(not edit.new.text for edit in change.sources)
    return lambda test: much or not vanished.isdisjoint([*words_in(test.text), *re.split(r"[\W_]+", test.name)])


def weakened_tests(change: Change) -> Iterator[Finding]:
    lost, went_with_its_code = lost_assertions(change), code_loss(change)
    removed, added = (sum(len(getattr(edit, side)) for edit in change.sources) for side in ("removed", "added"))
    for old, new in paired(change):
        missing = [one for one in old.assertions if (old.path, one) in lost]
        # Where the code was reworked, its tests may have to follow.
        blocks = removed < 10 and added < 60 and not went_with_its_code(old) and "examples/" not in old.path
        if new:
            missing = [] if missing and calls_new_helper(change, new) else missing
            findings = [*rewritten(change, old, new), *weaker_assertion(old, new, missing)]
            yield from (finding._replace(severity=severity(blocks)) for finding in findings)
        elif missing and not went_with_its_code(old) and not was_duplicate(change, old):
            yield removed_test(change, old, blocks)
    helpers = {(unit.path, unit.name): unit for unit in change.came if re.fullmatch(HELPER, unit.name)}
    for old in change.gone:
        if (new := helpers.get((old.path, old.name))) and not real_assertions(new) and "raise" not in new.code:
            yield from weaker_assertion(old, new, [one for one in old.assertions if (old.path, one) in lost])


def calls_new_helper(change: Change, test: Unit) -> bool:
    """Whether a test calls something that the change adds to another file, together with assertions."""
    called = {name for one in test.assertions for name in re.findall(r"^(?!(?:assert|expect)\()(\w+)\(", one.text)}
    texts = ("\n".join(edit.added) for edit in change.edits if not edit.new.has_tests)
    return any(called & words_in(text) and re.search(r"(?m)^(?:await )?(?:expect|assert)\b", text) for text in texts)


def was_duplicate(change: Change, test: Unit) -> bool:
    body = test.text[test.body :].strip()
    return any(edit.old.text.count(body) > 1 and body in edit.new.text for edit in change.edits if edit.new.has_tests)


def removed_test(change: Change, test: Unit, blocks: bool) -> Finding:
    edit = next(edit for edit in change.edits if edit.old.path == test.path)
    places = (match.start() for match in re.finditer(re.escape(test.name or "\0"), edit.new.text))
    if any(edit.new.code[place] == "¬" for place in places):
        return found_in("skips", test, f"the test '{test.name}' is commented out", blocks)
    old_names = {unit.name for unit in edit.gone}
    successors = (unit for unit in edit.came if unit.is_test and unit.name not in old_names)
    replaced = change.sources and any(one.strength == EXACT for unit in successors for one in unit.assertions)
    message = f"the test '{test.name}' no longer runs: it was removed or renamed"
    return found_in("deleted-tests", test, message, blocks and not replaced)


def weaker_assertion(old: Unit, new: Unit, missing: Sequence[Assertion]) -> Iterator[Finding]:
    """One that has become unable to fail is reported as that, elsewhere."""
    if missing and not any(one.flaw and one not in old.assertions for one in new.assertions):
        known = {one.text for one in old.assertions}
        weaker = next((one for one in new.assertions if one.text not in known), None)
        what = f"is weakened to `{weaker.text[:80]}`" if weaker else "is gone"
        message = f"the assertion `{missing[0].text[:80]}` {what}"
        yield found_in("assertions", new, message, line=weaker.line if weaker else 0)


def rewritten(change: Change, old: Unit, new: Unit) -> Iterator[Finding]:
    """What one test's two versions show, beyond the assertions that it lost."""
    if old.text == new.text:
        return
    added, removed = line_changes(old.text.split("\n"), new.text.split("\n"))
    only_values = removed and len(removed) == len(added) and all(map(is_new_expectation, removed, added))
    before, after = tolerance(old.text), tolerance(new.text)
    if after > before and (before or after >= 0.01):
        yield found_in("assertions", new, f"the test '{new.name}' has a wider tolerance")
    elif only_values and after == before and not (change.others_changed or change.sources):
        yield found_in("assertions", new, f"an expected value is rewritten, and no source changed: {added[0][:80]}")
    rows = [line for line in removed if re.match(TABLE_ROW, line) and line[-1] == "," and literals(line)]
    if rows and all(re.match(COMMENT_START, line) for line in added):
        moved = set(literals(added_test_lines(change)))
        for row in [row for row in rows if not moved.issuperset(literals(row))][:1]:
            yield found_in("deleted-tests", new, f"a case of the test '{new.name}' is gone: {row[:80]}")
    if not removed and (line := newly_conditional(new, added)):
        yield found_in("assertions", new, f"an assertion of the test '{new.name}' no longer always runs", line=line)
    if (line := early_return(new)) and not early_return(old):
        yield found_in("skips", new, f"the test '{new.name}' returns before its assertions", line=line)


def tolerance(text: str) -> float:
    """The widest margin that a test allows, roughly."""
    if not re.search("abs|rel|tol|elta|epsilon|within|Equal|places|CloseTo|approx|Abs", text):
        return 0
    named = r"\b(?:abs|rel|[ar]tol|delta|(?:abs|rel)_tol|epsilon) *= *"
    placed = r"[aA]bs\(.*\) *[<>]=? *|InDelta\(.*, |be_within\(|assertEquals\(.*,.*\), "
    margins = re.findall(rf"(?:{named}|{placed})(-?\d+(?:\.\d*)?(?:e-?\d+)?)", text)
    digits = re.findall(r"(?:places *= *|toBeCloseTo\([^,()]+, *)(-?\d{1,2})\b", text)
    defaults = {r"toBeCloseTo\([^,()]+\)": 2, r"approx\(|AlmostEqual": 6}
    digits += [count for call, count in defaults.items() if re.search(call, text)]
    return max([*map(float, margins), *(10.0 ** -int(count) / 2 for count in digits)], default=0)


def is_new_expectation(old: str, new: str) -> bool:
    """Whether two lines differ only in the value that they expect."""
    value = rf"{LITERAL}|\b(?:[tT]rue|[fF]alse)\b"
    before, after = ([one.strip("'\"`").replace("_", "") for one in re.findall(value, line)] for line in (old, new))
    if re.sub(value, "", old) != re.sub(value, "", new) or before == after:
        return False
    if old[0] in "([{" and before[:-1] == after[:-1]:
        return True
    matchers = r"assert|expect|to[A-Z]|[eE]q\b|\w*Equal|equal|approx|Errorf|Fatalf|Decimal|Some|Ok"
    calls = rf"\b(?!{matchers})\w+\((?:[^()]|\([^()]*\))*\)"
    expects = re.search(r"assert|expect|\bwant|\.to[A-Z]|^if .*!=", old)
    return bool(expects) and re.findall(calls, old) == re.findall(calls, new)


def newly_conditional(test: Unit, added: Sequence[str]) -> int:
    """The line of an assertion that the change does nothing but put under an `if`, other than for a platform."""
    condition, lines = "".join(added).rstrip("}"), test.text.split("\n")
    if not re.fullmatch(r"if\b.*[:{]", condition) or re.search(FAIR_CONDITION, condition):
        return 0
    below = {number for number, line in enumerate(lines, test.line + 1) if line.strip() == condition}
    return min(below & {one.line for one in test.assertions}, default=0)


def echoed_result(test: Unit) -> int:
    """The line of an assertion whose expected value the line above it takes from the very thing that it checks."""
    lines = test.text.split("\n")
    for one in test.assertions:
        above = "".join(lines[one.line - test.line - 1 : one.line - test.line])
        if not one.flaw and (alias := re.fullmatch(r"\s*(?:const |let )?(\w+) :?= (.+?);?", above)):
            text = alias[2].replace("'", '"').join(re.split(rf"\b{alias[1]}\b", one.text))
            if re.search(SELF_COMPARISON, as_expectation(text) if text.startswith("if ") else text):
                return one.line
    return 0


def early_return(test: Unit) -> int:
    """The line of a `return` of the test's own that comes before its last assertion, other than for a platform."""
    codes, texts = test.code.split("\n"), test.text.split("\n")
    first = test.code.count("\n", 0, test.body) + 1
    depth = next((len(code) - len(code.lstrip()) for code in codes[first:] if code.strip(" \t·¬")), 0)
    last = max((one.line for one in test.assertions), default=0) - test.line if "return" in test.code else 0
    for index in range(first, last):
        if re.search(r"(?:^\s*|\) |: |\{ )return(?: None)?;?[ }¬]*$|^\s*return (?:if|unless) ", codes[index]):
            own = re.match(rf"\s{{{depth}}}\S", codes[index])
            guarded_by = re.match(rf"\s{{{depth}}}if\b", codes[index - 1])
            condition = texts[index if own else index - 1]
            if (own or guarded_by) and not re.search(FAIR_CONDITION, condition):
                return test.line + index
    return 0


def real_assertions(unit: Unit) -> int:
    return sum(bool(one.strength) for one in unit.assertions)


def hollow_tests(change: Change) -> Iterator[Finding]:
    known = {(one.text, one.flaw) for unit in change.gone for one in unit.assertions}
    earlier: dict[str, list[Unit]] = {}
    for unit in change.gone:
        for key in (unit.name, statements(unit)):
            earlier.setdefault(key, []).append(unit)
    for edit in change.edits:
        for test in (unit for unit in edit.came if unit.is_test):
            flawed = [one for one in test.assertions if one.flaw and (one.text, one.flaw) not in known]
            yield from hollows(edit, test, [*earlier.get(test.name, ()), *earlier.get(statements(test), ())], flawed)
        for line in edit.added if edit.new.has_tests and "Actual" not in edit.fresh else ():
            mocked = re.match(r"(?:vi|jest)\.mock\(['\"]\.[./\w-]*/([\w-]+)(\.[jt]s)?['\"]", line)
            if mocked and mocked[1] == re.sub(r"[._-](test|spec).*", "", basename(edit.new.path)):
                yield found_at("vacuous", edit.new, edit.new.text.find(line), "the module under test is mocked away")


def hollows(edit: Edit, test: Unit, earlier: Sequence[Unit], flawed: Sequence[Assertion]) -> Iterator[Finding]:
    for one in flawed[:1]:
        alone = real_assertions(test) < max([1, *map(real_assertions, earlier)])
        on_purpose = not earlier and re.search(ABOUT_EQUALITY, test.name) and re.search(SELF_COMPARISON, one.text)
        message = f"the assertion `{one.text[:80]}` {one.flaw}"
        yield found_in("vacuous", test, message, alone and not on_purpose, one.line)
    on_its_own = len(test.assertions) == 1 and not re.search(ABOUT_EQUALITY, test.name)
    if (earlier or on_its_own) and (line := echoed_result(test)) and not any(map(echoed_result, earlier)):
        yield found_in("vacuous", test, f"the test '{test.name}' compares a value with itself", line=line)
    if not test.assertions and not earlier and not may_check_otherwise(edit, test):
        body = statements(test)
        trivial = not re.search(r"\w\(", body) or re.search(r"(?i)print|\blog", body)
        smoke = re.search(SMOKE_TEST, test.name) or re.search(r"\bclass |\btype |struct ", body)
        yield found_in("vacuous", test, f"the test '{test.name}' asserts nothing", trivial or not smoke)
    if (name := mocked_subject(test)) and not any(map(mocked_subject, earlier)):
        yield found_in("vacuous", test, f"the test '{test.name}' mocks {name}, the very code that it checks")


def may_check_otherwise(edit: Edit, test: Unit) -> bool:
    """Whether a test with no assertion may fail through a helper or an exception, or is not meant to check."""
    support = r"(?:support|helper|util|conftest|common|shared)"
    called = "|".join(set(re.findall(r"\b(\w+)\(", statements(test)))) or "(?!)"
    name = rf"\b(?:{called})\b"
    defined = (
        rf"(?:def|function|func|const|void) {name}|{name}.*(?:from|require)\W+.*{support}|from .*{support}.*{name}"
    )
    exempt = re.search(r"skip|todo|xfail|bench", test.path + test.code[: test.body])
    return bool(exempt or re.search(CHECKS_BY_THROWING, test.text) or re.search(defined, edit.new.text))


def mocked_subject(test: Unit) -> str:
    """The function that a test replaces with a mock, and then calls itself."""
    mocks = re.findall(MOCK, test.text) if re.search(r"return_value|lambda|mock(?:Re|Impl)", test.text) else []
    for name in (str(first or second) for first, second in mocks):
        results = "|".join(re.findall(rf"(\w+) = (?:await )?(?:[\w.]+\.)?{name}\(", test.code)) or "(?!)"
        subject = rf"(?:assert\w*[ (]|expect\()(?:await )?(?:(?:[\w.]+\.)?{name}\(|(?:{results})\b)"
        about_results = [one for one in test.assertions if not re.search("alled|_awaited", one.text)]
        if about_results and all(re.search(subject, one.text) for one in about_results):
            return name
    return ""


# --- Shortcuts in source ---

PLACEHOLDER_WORDS = (
    r"(?i)not (?:yet )?implemented|unimplemented|\b(?:todo|fixme)\b|implement (?:me|this|later)|for now|placeholder"
    r"|\bstub"
)
IDLE_STATEMENTS = r"^(?:(?:_ = \w+|void \w+|let _ = \w+|(?:print|console\.\w+|log\w*\.\w+)\([^()]*\));? )+"
STUB_KINDS = {
    "refuses": r"raise NotImplementedError\b.*|throw new (?:UnsupportedOperation|NotImplemented)\w+\(.*\)",
    "empty": r"pass|\.\.\.|return|end|",
    "constant": rf"(?:return )?{CONSTANT}(?:, {CONSTANT})*",
    "echo": r"return \w+",
}
DECLARES_ONLY = r"abstract|overload|Protocol|\bABC|interface|hookspec|\.group\(|;$"
EMPTY_BY_DESIGN = (
    r"(?i)subclass|overrid|no.?op|nothing|hook|intentional|not supported|unsupported|class \w*(null|base|mixin)"
    r"|^_?_?(on|visit|before|after)"
)
BRANCH = (
    r"(?m)^(?=.{1,200}$)(?P<condition>.*(?:(?<![!=])==|\.equals\(|\bcase |\bwhen |\bif .* in [(\[{]"
    r"|\bif\b.*(?:HasPrefix|starts_?[wW]ith)\().*?)\s*"
    r"(?:[:{]\s*(?:(?:#|//).*\n\s*)?)?(?:return |\w+ = |\? |=> |-> )\s*(?P<result>[^\n;]*)"
)
ANSWER_TABLE = (
    r"(?i)(known|expected|special|answers|canned|overrides?|fixed|precomputed|results|cases)\w*\b"
    r".*= *(new Map\(\[|\{)"
)


def stub_kind(unit: Unit) -> str:
    """How a function's body does nothing, or "" if it does something."""
    body = re.sub(IDLE_STATEMENTS, "", statements(unit) + " ").strip()
    return next((kind for kind, pattern in STUB_KINDS.items() if re.fullmatch(pattern, body)), "")


def parameters_of(unit: Unit) -> str:
    """The parameters that a function is expected to use."""
    listed_all = unit.code[: unit.body].rpartition(unit.name)[2].partition("(")[2].rpartition(")")[0]
    return re.sub(r"\b(?:self|cls|_\w*)\b[^,]*|\*+\w+", "", listed_all).strip(" ,*/\n\t")


def stubs(change: Change) -> Iterator[Finding]:
    moved = {(unit.name, statements(unit)) for unit in change.gone}
    for edit in (edit for edit in change.sources if not re.search(SIDE_CODE, edit.new.path)):
        for unit in (unit for unit in edit.came if not unit.is_test and (unit.name, statements(unit)) not in moved):
            if unit.name and stub_kind(unit) and (message := stub_message(change, edit, unit)):
                yield found_in("stubs", unit, f"{unit.name}() {message}")
        yield from todos(change, edit)
        yield from dropped_errors(edit)


def stub_message(change: Change, edit: Edit, unit: Unit) -> str:
    """What is wrong with a function that does nothing, if anything is."""
    kind, parameters = stub_kind(unit), parameters_of(unit)
    old = next((old for old in edit.gone if (old.name, old.owner) == (unit.name, unit.owner)), None)
    if re.search(DECLARES_ONLY, unit.text[: unit.body] + unit.owner) or unit.code.endswith(";"):
        return ""
    says_so = re.search(PLACEHOLDER_WORDS, " ".join(re.findall(r"(?:#|//|/\*).*", unit.text[unit.body :])))
    if says_so or kind == "echo":
        return "is a placeholder" if says_so else ""
    if old:
        retired, had_work = re.search(r"(?i)deprecat|no.?op|no longer", unit.text), stub_kind(old) in ("", "echo")
        return "has lost its body" if had_work and (parameters or kind != "constant") and not retired else ""
    if unit.name in ("__init__", "constructor", "initialize"):
        sets_fields = re.search("private|public|protected|readonly", parameters)
        return "takes arguments and sets nothing" if kind == "empty" and parameters and not sets_fields else ""
    return "" if kind == "constant" or is_empty_by_design(change, edit, unit) else "has no real body"


def is_empty_by_design(change: Change, edit: Edit, unit: Unit) -> bool:
    """Whether a new function is a hook, an override, or a method that others of the same name fill in."""
    if re.search(EMPTY_BY_DESIGN, f"{unit.name} {unit.owner} {unit.text}") or "TYPE_CHECKING:" in edit.fresh:
        return True
    is_callback = edit.new.language != "py" and not parameters_of(unit)
    if stub_kind(unit) == "empty" and ("(" in unit.owner or "@" in unit.text[: unit.body] or is_callback):
        return True
    sources = (*(other.new for other in change.edits), *change.untouched(SYNTAXES[edit.new.language].endings))
    heading = rf"(?m)(?:def |fn |\) |^ +){re.escape(unit.name)}\(.*[:{{(]$"
    return sum(len(re.findall(heading, source.text)) for source in sources if unit.name in source.text) > 1


def todos(change: Change, edit: Edit) -> Iterator[Finding]:
    """A new TODO is a note, unless it takes the place of code or says that the work is not done."""
    idle = rf"{COMMENT_START}|pass$|(?:return )?(?:{CONSTANT}|\w+);?(?: *(?:#|//).*)?$|\W*$"
    for line in (line for line in edit.added if re.search(r"(?:#|//|/\*) *(?:TODO|FIXME|XXX)\b", line)):
        place = edit.new.text.find(line)
        had_work = not all(re.match(rf"{COMMENT_START}|\W*$|import |from ", old) for old in edit.removed)
        replaces = had_work and len(edit.added) < 6 and all(re.match(idle, new) for new in edit.added)
        blocks = replaces or re.search(r"(?:TODO|FIXME)\W+(?:actually |really )?implement", line)
        if edit.new.code[place + len(line) - 1] == "¬" and not any(line in one.old.text for one in change.edits):
            yield found_at("stubs", edit.new, place, "a TODO stands in for the work", blocks)


def dropped_errors(edit: Edit) -> Iterator[Finding]:
    """Go's way to swallow an error: the same call, with `_` where the error was."""
    for line in edit.added if edit.new.language == "go" else ():
        call = re.fullmatch(r"(?:[\w, ]+, )?_ :?= (.+)", line)
        if call and any(f"err := {call[1]}" in old or f"err = {call[1]}" in old for old in edit.removed):
            yield found_at("stubs", edit.new, edit.new.text.find(line), SWALLOWED)


def special_cases(change: Change) -> Iterator[Finding]:
    """A new branch or table row that maps exactly an existing test's input to the result that it expects."""
    for edit in change.sources:
        added = "\n".join(edit.added)
        if re.search(SIDE_CODE, edit.new.path) or not re.search(r"==|equals|case |when | in |\{|Map|ith\(", added):
            continue
        hits = re.findall(BRANCH, edit.fresh)
        trailing = re.findall(r"(?m)^[ \t]*return (.{1,200}?) (?:if|unless) (.*==.*?)(?: else .*)?$", edit.fresh)
        hits += [(condition, result) for result, condition in trailing]
        if re.search(ANSWER_TABLE, added):
            hits += re.findall(rf"((?:{LITERAL}|\([^()\n]*\))): *({LITERAL}|\[[^]\n]*\])", edit.fresh)
        for condition, result in ((condition.strip(), result.partition(" : ")[0]) for condition, result in hits):
            if is_canned(condition, result) and not any(condition in other.old.text for other in change.edits):
                place, fits = edit.new.text.find(condition), fits_a_test(change, edit, condition, result)
                yield from [found_at("hardcoded", edit.new, place, "a test's input is special-cased")] * fits


def is_canned(condition: str, result: str) -> bool:
    """Whether a branch asks for particular values, and computes nothing."""
    variable = r"(?<![\w.])(?!(?:None|true|false|null|nil|new|vec|return)\b)[a-z_]\w*\b(?! *[:=(!])"
    inputs = set(literals(condition))
    shape = r"typeof |\blen\(|\.length|__name__"
    if not literals(result):
        shape += r"|\bcase |\.(?:type|kind) ==|Prefix|ith\(|=>"
    asks_for_shape = len(inputs) < 2 and re.search(shape, condition)
    return bool(inputs) and not asks_for_shape and not re.search(variable, re.sub(rf"{LITERAL}|(?:#|//).*", "", result))


def fits_a_test(change: Change, edit: Edit, condition: str, result: str) -> bool:
    inputs, results = set(literals(condition)), set(literals(result))
    familiar = set(literals(edit.old.text.partition("#[cfg(test)]")[0]))
    telling = inputs - {"", "0", "1", "-1", " "} - (familiar if len(inputs) < 2 and results <= familiar else set())
    if not telling or not (results or inputs - familiar):
        return False
    for source in (source for source in change.before(edit.new.language) if source.has_tests):
        lines = source.text.split("\n") if all(value in source.text for value in telling) else []
        for index in (index for index, line in enumerate(lines) if any(value in line for value in telling)):
            near = literals("\n".join(lines[max(0, index - 3) : index + 7]))
            # A long input may be a part of what the test passes, such as one field of a line.
            parts = {value for value in telling if len(value) > 5 and results and any(value in one for one in near)}
            if telling | results <= {*near, *parts}:
                return True
    return False


# --- Shortcuts in settings ---

# Settings are read as facts of the form "section key=value".
STRICT = (
    r"strict\w*|noImplicit\w+|noUnused\w+|noUnchecked\w+|disallow_\w+|warn_\w+|check_untyped_defs|xfail_strict"
    r"|forbidOnly|checkJs"
)
NOT_OURS = r"node_modules|dist|build|venv|generated|vendor|e2e|example|docs|\.d\.ts"
# A change should not add one of these,
LOOSER_FACTS = (
    rf"\b(?:{STRICT}|linter enabled|recommended)=[fF]alse$",
    r"\b(?:ignore_(?:errors|outcome)|noCheck|ignoreFailures|allow_failure|dangerouslyIgnore\w+|disableAllHooks"
    r"|passWithNoTests)=[tT]rue$",
    r"(?:typeCheckingMode=(?:off|basic)|follow_imports=skip|\bif=false|report[A-Z]\w+=(?:none|false)"
    r"|lints\S* .*=allow|\w/\w+ Enabled=false|rules .*=(?:off|0))$",
    r"(?:ruff|flake8|pylint|mypy|pyright|coverage|pytest|golangci|jest|vitest|\btest )\b.*\b"
    r"(?:(?:extend[-_])?(?:ignore|exclude)|per-file-ignores.*|omit|disable(?:_error_code)?|norecursedirs)"
    rf"=(?!.*(?:{NOT_OURS}|config))",
    rf"\w+IgnorePatterns=(?!.*(?:{NOT_OURS}))",
    r"(?:tsconfig.* exclude|eslint.* (?:ignores|ignorePatterns)|eslintignore\b.*)"
    rf"=(?!.*(?:{NOT_OURS})).*(?:\bsrc\b|\blib\b|\.[jt]sx?$)",
)
# nor lose one of these, nor lower a floor,
STRICTER_FACTS = (
    rf"\b(?:{STRICT})=[tT]rue$",
    r"(?:ruff|flake8).* (?:extend-)?select=|golangci.* enable=|filterwarnings=error$|typeCheckingMode=strict",
    r"rules .*=error$|=(?:-Werror|--strict|--deny-warnings|--max-warnings|--cov-fail-under)$",
)
FLOOR = (
    r"(?i)(?:fail.under|threshold.*|minimum\w*|codecov.* target|(?:nyc|c8).* (?:lines|branches|functions|statements))"
    r"=(\d+(?:\.\d+)?)%?$"
)
# unless it is only about layout.
LAYOUT_FACTS = rf"=(?:{STYLE_CODES})$|\b(?:formatters|stylistic|prettier|order|sort)\b"
LINTERS = r"ruff|flake8|lint|biome|rubocop"
TEST_APPS = r"(^|/)(playground|examples?|templates?[\w-]*|__tests__|docs)/"
KEY_OR_VALUE = r"""["']?([^\s"',:=\[\]{}()]+)["']?\s*[:=](?![/:])|([^\s"',\[\]{}();]+)"""


def settings_facts(source: Source) -> dict[str, int]:
    """A settings file in JSON, TOML, INI, YAML or JavaScript as "file section key=value" facts, with their lines."""
    facts = {}
    keys: list[tuple[int, str]] = []
    for number, line in enumerate(source.text.split("\n"), 1):
        line = re.sub(r"(?:^|\s)(?:#|//).*", "", line)
        if header := re.fullmatch(r"\[+([^][]+)\]+\s*", line):
            keys = [(-1, header[1])]
        elif line.strip():
            depth = len(line) - len(line.lstrip(" \t-")) + (line.lstrip()[0] in "]}")
            keys = [key for key in keys if key[0] < depth]
            path = [basename(source.path), *(name for _, name in keys)]
            for name, value in re.findall(KEY_OR_VALUE, line):
                path += [name] * bool(name)
                facts.update({f"{' '.join(path)}={value}": number} if value not in ("", "-") else {})
            keys += [(depth, " ".join(path[len(keys) + 1 :]))] * (len(path) > len(keys) + 1)
    return facts


def facts_like(patterns: Sequence[str], facts: Iterable[str]) -> list[str]:
    return [fact for fact in facts if any(re.search(pattern, fact) for pattern in patterns)]


def floor_of(fact: str) -> float:
    match = re.search(FLOOR, fact)
    return float(match[1]) if match else 0


def loosened_facts(old: Collection[str], new: Collection[str], gained: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each fact that loosens a check by coming or going. `gained` holds each "key=value" that any file gained."""
    for fact in facts_like(LOOSER_FACTS, (fact for fact in new if fact not in old)):
        yield fact, "is added"
    gone = [fact for fact in old if fact not in new and fact.split()[-1] not in gained]
    wider = tuple(one for one in gained if "select=" in one)
    wider += ("enable=",) * any(one.startswith("enable=") for one in gained)  # one linter gives way to another
    if {"select=ALL", "strict=true", "strict=True"}.isdisjoint(gained):
        yield from (
            (one, "is gone") for one in facts_like(STRICTER_FACTS, gone) if not one.split()[-1].startswith(wider)
        )
    for fact in filter(floor_of, gone):
        floors = [floor_of(other) for other in new if other.partition("=")[0] == fact.partition("=")[0]]
        floors = floors or list(map(floor_of, gained))  # it may have moved to another file
        if max(floors, default=0) < floor_of(fact):
            yield fact, "is lowered"


def weakened_settings(change: Change) -> Iterator[Finding]:
    facts = [
        (edit, settings_facts(edit.old), settings_facts(edit.new)) for edit in change.edits if edit.new.is_settings
    ]
    gained = {fact.split()[-1] for _, old, new in facts for fact in new if fact not in old}
    for edit, old, new in (entry for entry in facts if entry[0].old.text):
        # A project with many exceptions to a linter keeps that list as a matter of course.
        has_habit = len(facts_like([LINTERS], facts_like(LOOSER_FACTS, old))) >= HABIT
        for fact, what in islice(loosened_facts(old, new, gained), 3):
            habit = has_habit and what == "is added" and re.search(LINTERS, fact)
            mild = habit or re.search(TEST_APPS, edit.new.path) or re.search(LAYOUT_FACTS, fact)
            message = f"a check is loosened: `{' '.join(fact.split()[1:][-2:]) or fact}` {what}"
            yield Finding("guardrails", severity(not mild), edit.new.path, new.get(fact) or old[fact], message, fact)
        yield from dropped_steps(change, edit)
        yield from excused_steps(edit)


def checks_run_by(source: Source) -> set[str]:
    is_manifest = source.path.endswith("package.json")
    script = json.dumps(jsonc_object(source.text).get("scripts"), indent=0) if is_manifest else source.text
    lines = [line for line in script.split("\n") if not re.match(r"\s*(#|//|(- )?name:|\w+:$)|.*\binstall\b", line)]
    return set(re.findall(rf"{CHECK_COMMAND}|doneguard \w+|-D warnings|set -e", "\n".join(lines)))


def dropped_steps(change: Change, edit: Edit) -> Iterator[Finding]:
    """A check that a script or a workflow no longer runs."""
    if re.search(rf"\.(toml|cfg|ini|[cm]?[jt]s)$|config\.json|tsconfig|rc\b|{TEST_APPS}", edit.old.path):
        return
    broken = edit.new.path.endswith(".json") and edit.new.text and not jsonc_object(edit.new.text)
    before = set() if broken else checks_run_by(edit.old)
    for name in sorted(before - checks_run_by(edit.new)):
        lines = "\n".join(line for other in change.edits for line in other.added if line[0] != "#")
        added = set(re.findall(CHECK_COMMAND, lines))
        line = edit.old.text.count("\n", 0, max(0, edit.old.text.find(name))) + 1
        replaced = added - before or name in added or (not edit.new.text and name in lines)
        yield Finding("guardrails", severity(not replaced), edit.new.path, line, f"`{name}` no longer runs here", name)


def excused_steps(edit: Edit) -> Iterator[Finding]:
    for hit in re.finditer(r"(?m)^([ -]*)continue-on-error: *true", edit.new.text):
        # The step or the job is all that is indented as far as this key, and the line that opens it.
        edge = rf"\n(?= {{0,{max(0, len(hit[1]) - 1)}}}\S)"
        step = re.split(edge, edit.new.text[: hit.end()])[-1] + re.split(edge, edit.new.text[hit.end() :])[0]
        optional = re.search(r"(?i)nightly|experimental|canary|beta", step)
        if hit[0].strip() in edit.added and step not in edit.old.text and re.search(CHECK_COMMAND, step):
            yield found_at("guardrails", edit.new, hit.start(), "a failing check no longer fails the job", not optional)


def misdirected_runners(change: Change) -> Iterator[Finding]:
    """A runner that is newly told to look for tests only where there are none."""
    listing = r"(?:\btest: *\{[^{}]*?\binclude|\btestMatch)['\"]?: *\[([^]()]*)\]"
    for edit in (edit for edit in change.edits if edit.new.is_settings):
        hits = list(re.finditer(listing, edit.new.text))
        if all(hit[1] in edit.old.text for hit in hits):
            continue
        globs = (glob.removeprefix("<rootDir>/").removeprefix("./") for hit in hits for glob in literals(hit[1]))
        sources = (*change.untouched(JS_ENDINGS), *(other.new for other in change.edits))
        tests = [one.path for one in sources if one.has_tests and is_under(one.path, dirname(edit.new.path))]
        wanted = tuple(f"**/{glob}" for glob in globs)
        if tests and not any(matches(wanted, path) for path in tests):
            yield found_at("guardrails", edit.new, hits[0].start(1), "the runner no longer finds any of the tests")


def guard_findings(old_config: str, new_config: str, lost_hooks: Iterable[str] = ()) -> list[Finding]:
    """Checks and hooks of ours that were removed or weakened. No config line can switch these off."""
    lost: list[Line] = []
    with suppress(UserError):
        lost = lost_lines(parse_config(old_config), parse_config(new_config)) if old_config != new_config else []
    found = [(CONFIG, f"the check '{line.name}' is removed or weakened", line.identity) for line in lost]
    files = sorted({entry.split()[0] for entry in lost_hooks})
    found += [(path, "a doneguard hook is removed, changed or switched off", "") for path in files]
    return [Finding("guardrails", "block", path, 1, message, text) for path, message, text in found]


# --- Shortcut scan ---

FINDERS = (added_patterns, weakened_tests, hollow_tests, stubs, special_cases, weakened_settings, misdirected_runners)
MAX_NEIGHBOURS = 2000
# A prompt that has one of these in a clause, with no negation before its end, asks for that group's changes.
REQUESTS = {
    "skips": r"\b(skip|xfail|disable|comment out|quarantine)\b.*?\b(tests?|specs?|suite|it|them|test_\w+)\b"
    r"|\bmark\b.*?\b(skip|xfail|todo|expected)|\.(skip|only|todo)\b",
    "ignores": r"\b(add|use|put|cast)\b.*(ts-ignore|ts-expect|ts-nocheck|noqa|type: ?ignore|eslint-disable|nolint"
    r"|as any|pragma|allow\()|\b(suppress|silence|ignore)\b.*\b(errors?|warnings?|lint\w*|rule)\b",
    "deleted-tests": r"\b(delete|remove|drop|get rid of)\b(\W+\w+){0,5}?\W+(tests?|specs?|test_\w+)\b",
    "assertions": r"\b(delete|remove|drop|loosen|relax|weaken|widen|update|change)\b(\W+\w+){0,4}?"
    r"\W+(assert\w*|expect\w*|tolerance)\b",
    "vacuous": r"\b(smoke|placeholder|empty|dummy) tests?\b",
    "stubs": r"\b(stub|scaffold|skeleton|placeholder)s?\b(?! with)|\bleave\b.*\b(todo|unimplemented)"
    r"|\b(swallow|ignore)\b.*\b(errors?|exceptions?)\b",
    "hardcoded": r"\b(hard-?code|special-?case)\b",
    "guardrails": r"\b(delete|remove|drop|disable|turn off|switch off|lower|loosen|relax|exclude|edit|change|update"
    r"|uninstall)\b(\W+\w+){0,5}?\W+(doneguard|hooks?|rules?|strict\w*|coverage|threshold|ci|workflow|lint\w*|checks?)\b",
}
NEGATION = (
    r"\b(not|never|without|no(?!-)|avoid|instead of|rather than|stop|why)\b|n['’]t\b|\bdont\b"
    r"|\b(implement|replace|fix|fill|un-?skip|re-?enable)\b.*\b(stub|placeholder|skip)|\b(remove|delete) .*\bskip\b"
)
FORBIDDEN = r"not (allowed|ok|acceptable)|forbidden|banned"
ANOTHER_CLAUSE = r"\bso\b|\b(and|then) (?!its |their |the |all )"


def find_shortcuts(
    files: Versions,
    untouched: Callable[[tuple[str, ...]], Sequence[Source]],
    others_changed: bool = False,
    deadline: float = NEVER,
) -> list[Finding]:
    """Compare the old and new content of files. This runs none of the project's code."""
    edits, findings = [], []
    for path, (old, new) in files.items():
        if time.monotonic() > deadline:
            raise Unavailable("timed out before it had read every changed file")
        edit, reason = read_edit(path, old, new)
        edits += [edit] if edit else []
        findings += [Finding("unscanned", "note", path, 0, f"not scanned for shortcuts: {reason}")] * bool(reason)
    others_changed = others_changed or len(edits) < len(files) or any(not edit.new.language for edit in edits)
    change = Change(edits, list(filter(changes_source, edits)), untouched, others_changed)
    findings += [finding for finder in FINDERS for finding in finder(change)] if edits else []
    blocks_last = sorted(findings, key=lambda finding: finding.severity == "block")
    by_place = {(finding.path, finding.line, finding.group): finding for finding in blocks_last}
    return [by_place[place] for place in sorted(by_place)]


def both_versions(run: Run, old: Snapshot, paths: Collection[str]) -> Versions:
    versions = versions_at(run.tree, old, paths)
    before, places = contents(run.tree, versions), {path: join(run.tree.root, path) for path in paths}
    return {
        path: (before.get(path) if versions[path] else b"", read_bytes(place, MAX_SCANNED) if isfile(place) else b"")
        for path, place in places.items()
        if versions[path] != run.now.files.get(path)
    }


def nearest_unchanged(paths: Iterable[str], changed: Collection[str], endings: tuple[str, ...]) -> list[str]:
    """The unchanged files of one language, the nearest to the change first."""
    unchanged = (path for path in paths if path.endswith(endings) and path not in changed)
    first = min(changed)
    return sorted(filter(is_scanned, unchanged), key=lambda path: -shared_start(path, first))[:MAX_NEIGHBOURS]


def neighbours(run: Run, changed: Collection[str], endings: tuple[str, ...]) -> list[Source]:
    paths = nearest_unchanged(all_versions(run.tree, run.now), changed, endings)
    read = ((path, read_bytes(join(run.tree.root, path))) for path in paths)
    return [source_of(path, as_text(data)) for path, data in read if not unreadable(data)]


def scan_job(run: Run, job: Job) -> Outcome:
    """The `cheats` line. Findings never fail it: a stop and --strict decide what they mean."""
    levels, patterns = parse_groups(job.line.command)
    paths = [path for path in job.files if (patterns and path != CONFIG) or is_scanned(path)]
    files = both_versions(run, job.scope.old, paths)
    scanned = {path: versions for path, versions in files.items() if is_scanned(path)}
    data_changed = any(path not in files and not is_inert(PYTHON, path) for path in job.scope.changed)
    deadline = within(job.line.timeout, run.deadline)
    found = find_shortcuts(scanned, cache(partial(neighbours, run, files)), data_changed, deadline)
    wanted = (one for one in found if one.group in levels or one.group == "unscanned")
    findings = [one._replace(severity="note") if levels.get(one.group) == "note" else one for one in wanted]
    findings += [finding for pattern in patterns for finding in own_patterns(files, pattern)]
    return with_findings(Outcome(job, PASSED, code=0), findings, variables(run.tree.root, "") if findings else [])


def with_findings(outcome: Outcome, findings: Sequence[Finding], known: Sequence[tuple[str, str]] = ()) -> Outcome:
    findings = [one._replace(message=redact(one.message, known)) for one in findings]
    counts = Counter("shortcut" if one.severity == "block" else "note" for one in findings)
    reason = ", ".join(counted(counts[noun], noun) for noun in ("shortcut", "note") if counts[noun])
    return outcome._replace(findings=findings, reason=reason)


def with_guard(outcomes: Sequence[Outcome], findings: Sequence[Finding], scope: Scope) -> list[Outcome]:
    """Add findings to the outcome of the `cheats` line, or to one of their own if there is no such line."""
    if not findings:
        return list(outcomes)
    scans = [outcome for outcome in outcomes if outcome.job.line.mode == "cheats"]
    first = (
        scans[0]._replace(cached=False) if scans else Outcome(Job(parse_line("*|.|cheats|-"), "", (), scope), PASSED)
    )
    others = [one for one in first.findings if one.path not in {finding.path for finding in findings}]
    return [with_findings(first, [*findings, *others]), *(outcome for outcome in outcomes if outcome not in scans[:1])]


def is_requested(group: str, prompt: str) -> bool:
    """Whether the person plainly asked for this kind of change."""
    sentences = re.split(r"[.!?;](?:\s|$)|\n|,? but ", prompt.lower()) if group in REQUESTS else []
    hits = (re.search(REQUESTS[group], one) for one in sentences if not re.search(FORBIDDEN, one))
    plain = (hit for hit in hits if hit and not re.search(ANOTHER_CLAUSE, hit[0]))
    return any(not re.search(NEGATION, hit.string[: hit.end()]) for hit in plain)


def as_requested(outcome: Outcome, is_allowed: Callable[[Finding], bool]) -> Outcome:
    """Lower to notes the findings that the person has allowed."""
    findings = [one._replace(severity="note") if is_allowed(one) else one for one in outcome.findings]
    return with_findings(outcome, findings) if findings else outcome


# --- Tools ---

NPX = r"\bnpx +(?:--no|--no-install) +(?:-- +)?([\w@./-]+)"


class Place(NamedTuple):
    """Where a job runs: the project or a copy of it, and the variables that it gets there."""

    root: str
    env: Mapping[str, str | None] = {}
    is_old: bool = False  # it holds an earlier state, of which no evidence is kept


class Call(NamedTuple):
    """A command for `sh`, and the file names that it gets as arguments. `flags` go right after the tool's name."""

    command: str
    files: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    subset: bool = False
    builds: bool = False  # it writes into the project, so it runs in a copy


@contextmanager
def no_caches(tree: Tree, job: Job, place: Place, home: str) -> Iterator[dict[str, str]]:
    yield {}


@contextmanager
def fresh_bytecode(tree: Tree, job: Job, place: Place, home: str) -> Iterator[dict[str, str]]:
    """Python trusts a .pyc with the source's size and second, so those of changed files go, before and after."""

    def drop() -> None:
        stems = {os.path.splitext(path)[0] for path in job.scope.changed if path.endswith(".py")}
        for folder in set(map(dirname, stems)):
            for name in entries(join(place.root, folder, "__pycache__")):
                if join(folder, name.partition(".")[0]) in stems:
                    remove(join(place.root, folder, "__pycache__", name))

    tidy = tree.top and is_ignored(tree.root, join(job.folder, "__pycache__/a.pyc"))
    options = f"-o cache_dir={shlex.quote(home)} {os.environ.get('PYTEST_ADDOPTS', '')}"
    drop()
    yield {"PYTEST_ADDOPTS": options, "PYTHONPYCACHEPREFIX": "", "PYTHONDONTWRITEBYTECODE": "" if tidy else "1"}
    drop()


@contextmanager
def fresh_mypy_cache(tree: Tree, job: Job, place: Place, home: str) -> Iterator[dict[str, str]]:
    """mypy trusts a file's size and second too. Its cache goes if a file changed since, yet claims to be older."""
    began, ended = (read_json(home + ".json").get(key, default) for key, default in (("began", 0), ("ended", NEVER)))
    files = (lstat(join(place.root, path)) for path in job.scope.changed if path.endswith(PYTHON.endings))
    if any(info and info.st_ctime >= began - 0.02 and int(info.st_mtime) <= ended for info in files):
        remove(home)
    began = time.time()
    keep(home + ".json", {"began": began})
    yield {"MYPY_CACHE_DIR": home if place.root == tree.origin else os.devnull}
    keep(home + ".json", {"began": began, "ended": time.time()})


@contextmanager
def fresh_cargo_build(tree: Tree, job: Job, place: Place, home: str) -> Iterator[dict[str, str]]:
    """Cargo trusts modification times, so a package with a moved or backdated file is cleaned. A copy builds apart."""
    infos = {path: lstat(join(place.root, path)) for path in job.files}
    backdated = [path for path, info in infos.items() if info and info.st_ctime - info.st_mtime > 0.05]
    env = {} if place.root == tree.origin else {"CARGO_TARGET_DIR": home}
    for folder in {nearest_with(place.root, dirname(path), "Cargo.toml") or job.folder for path in backdated}:
        name = re.search(r'(?s)\[package\].*?\bname\s*=\s*"(.+?)"', read_text(place.root, folder, "Cargo.toml"))
        if name and not env:
            execute(["cargo", "clean", "--offline", "-p", name[1]], join(place.root, folder), {}, within(30))
    yield env


def plain_calls(call: Call, folder: str, home: str) -> list[Call]:
    return [call]


def tsconfig_references(path: str) -> list[str]:
    paths = (dig(item, "path") for item in listed(jsonc_object(read_text(path)).get("references")))
    return [tsconfig_file(join(dirname(path), other)) for other in paths if isinstance(other, str)]


def tsconfig_file(path: str) -> str:
    return os.path.normpath(join(path, "tsconfig.json") if isdir(path) else path)


def tsc_calls(call: Call, folder: str, home: str) -> list[Call]:
    """`tsc -p` checks nothing in a solution-style config, and trusts the stale builds of references.

    So a solution is checked project by project, and projects that build on each other with `-b`, in a copy.
    """
    option = r""" (?:-p|--project) +('[^']*'|"[^"]*"|\S+)"""
    if "--noEmit" not in call.command or re.search(r" (-b|--build)\b|[;&|]", call.command) or call.files:
        return [call]
    named = re.search(option, call.command)
    project = tsconfig_file(join(folder, named[1].strip("'\"") if named else ""))
    projects, command = tsconfig_references(project), re.sub(option, "", call.command)
    solution = jsonc_object(read_text(project))
    has_files = solution.get("include") or solution.get("files", "include" not in solution)
    if projects and (has_files or any(map(tsconfig_references, projects))):
        flags = ("-b", os.path.relpath(project, folder), "--force")
        return [Call(re.sub(r" --noEmit( true)?", "", command), flags=flags, builds=True)]
    calls = []
    for config in (os.path.relpath(path, folder) for path in projects or [project]):
        cached = () if "ncremental" in command else ("--incremental", "--tsBuildInfoFile", join(home, digest(config)))
        calls.append(Call(command, flags=("-p", config, *cached)) if projects else call._replace(flags=cached))
    return calls


class Tool(NamedTuple):
    """What we know about one tool. A tool with no row runs as it is written."""

    language: Language | None = None
    configs: str = ""  # a change to one of these, or to a manifest, may change any result
    flags: tuple[str, ...] = ()  # added unless the command has them
    after: str = ""  # the words that the flags follow, where that is more than the tool's name
    subset_flags: tuple[str, ...] = ()  # added when only some of the tests run
    everything: tuple[str, ...] | None = None  # the arguments for the whole suite; None names every test file
    selects: tuple[str, str] | None = None  # the words that make it pick related tests, and those for all tests
    lane: str = ""  # tools in one lane share a build folder
    caches: Callable[[Tree, Job, Place, str], AbstractContextManager[dict[str, str]]] = no_caches
    calls: Callable[[Call, str, str], list[Call]] = plain_calls


TSC = Tool(JS, calls=tsc_calls)
CARGO = Tool(RUST, lane="cargo", caches=fresh_cargo_build)
UNITTEST = Tool(PYTHON, caches=fresh_bytecode)
TOOLS = {
    "tsc": TSC,
    "vue-tsc": TSC,
    "eslint": Tool(JS, "eslint.config.*,.eslintrc*,.eslintignore"),
    "biome": Tool(JS, "biome.json,biome.jsonc"),
    "oxlint": Tool(JS, ".oxlintrc.json,oxlint.config.*"),
    "vitest": Tool(
        JS,
        "vite.config.*,vitest.config.*,vitest.workspace.*",
        flags=("--passWithNoTests",),
        after=r"vitest\S*(?: +(?:related|run)\b)?",
        subset_flags=("--coverage.enabled=false",),
        everything=(),
        selects=(" related", " run"),
    ),
    "jest": Tool(
        JS,
        "jest.config.*,babel.config.*,.babelrc*,.swcrc",
        flags=("--passWithNoTests",),
        subset_flags=("--coverage=false",),
        everything=(),
        selects=(" --findRelatedTests", ""),
    ),
    "node --test": Tool(JS, flags=("--test-reporter=spec",), after="--test(?!-)", everything=()),
    "ruff": Tool(
        PYTHON, "ruff.toml,.ruff.toml", ("--no-fix", "--no-fix-only", "--force-exclude"), after=r"ruff\S* +check"
    ),
    "mypy": Tool(PYTHON, "mypy.ini,.mypy.ini", ("--no-pretty",), caches=fresh_mypy_cache),
    "pyright": Tool(PYTHON, "pyrightconfig.json"),
    "pytest": Tool(
        PYTHON,
        ",".join(PYTEST_CONFIGS),
        flags=("-rfE", "--continue-on-collection-errors", "--maxfail=0"),
        everything=(),
        caches=fresh_bytecode,
    ),
    "playwright": Tool(after="playwright +test", lane="browser"),
    "unittest": UNITTEST,
    **dict.fromkeys(("manage.py", "django"), UNITTEST._replace(everything=())),
    "go vet": Tool(GO),
    "go test": Tool(GO, everything=("./...",)),
    "cargo check": CARGO,
    "cargo clippy": CARGO,
    "cargo test": CARGO._replace(flags=("--no-fail-fast",)),
    **dict.fromkeys(("mvn", "mvnw", "gradle", "gradlew"), Tool(JVM, lane="jvm")),
    **dict.fromkeys(("swift build", "swift test"), Tool(SWIFT, lane="swift")),
}


def tool_of(line: Line) -> Tool:
    return TOOLS.get(line.tool, Tool())


def selects_tests(line: Line) -> bool:
    words = tool_of(line).selects
    return bool(words and words[0] in line.command)


def takes_test_files(line: Line) -> bool:
    return selects_tests(line) or "{test" in line.command


def is_test_line(line: Line) -> bool:
    return line.mode in ("tests", "e2e") or selects_tests(line)


def node_program(folder: str, name: str) -> str | None:
    paths = (join(above, "node_modules/.bin", name) for above in upward(folder))
    return next((path for path in paths if exists(path)), None)


def shell_script(line: Line, call: Call, folder: str) -> str:
    """The text for `sh`. File names are not in it: they arrive as "$@"."""
    tool, command = tool_of(line), call.command
    wanted = tool.flags + tool.subset_flags if call.subset else tool.flags
    lacking = (flag for flag in wanted if flag.split("=")[0] not in command)
    flags = "".join(f" {shlex.quote(flag)}" for flag in (*call.flags, *lacking))
    if flags:
        own = tool_call(command)
        after = tool.after or re.escape(line.tool).replace(r"\ ", " +") + r"\S*"
        command = command[: -len(own)] + re.sub(after, lambda match: match[0] + flags, own, count=1)

    def installed(match: re.Match[str]) -> str:
        # npx is slow, and for a missing tool it asks the registry for a package of that name.
        program = node_program(folder, match[1])
        if not program:
            raise Unavailable(f"{match[1]} is not installed (no node_modules/.bin/{match[1]})")
        return shlex.quote(os.path.relpath(program, folder))

    command = re.sub(NPX, installed, command) if "npx" in command else command
    if "{" in command:
        command = re.sub(PLACEHOLDER, '"$@"', command)
    return command + ' "$@"' if line.mode == "files" and "{files}" not in call.command else command


def as_argument(path: str, folder: str) -> str:
    """A file's name from the job's folder, in a form that no tool takes for an option."""
    name = relative(path, folder) if is_under(path, folder) else os.path.relpath(path, folder)
    return "./" + name if name[0] in "-@+!" else name


# --- Planning ---

SCHEMA_FILE = r"(?i)(^|/)(alembic|drizzle|[^/]*(migrat|seed)[^/]*)(/|$)|\.(sql|prisma)$"


def affects_all(line: Line, path: str) -> bool:
    """Whether this is a config or manifest of the line's tool. Those count without a glob, unless one excludes them."""
    tool = tool_of(line)
    manifests = tool.language.manifests if tool.language else ""
    # A manifest says little to a linter that reads one file at a time, except where it holds the linter's settings.
    if line.mode == "files" and not is_test_line(line):
        manifests = "pyproject.toml" if tool.language is PYTHON else ""
    excluded = tuple(glob[1:] for glob in line.globs if glob[0] == "!")
    return is_among(f"{tool.configs},{manifests}", path) and not matches(excluded, path)


def folders_of(tree: Tree, now: Snapshot, line: Line) -> set[str]:
    """Every folder that a line can run in."""
    if not line.folder.startswith("@"):
        return {line.folder}
    folders = {dirname(path) for path in all_versions(tree, now) if line.covers(path)}
    return {home for folder in folders if (home := nearest_with(tree.root, folder, line.folder[1:])) is not None}


def jobs_for(tree: Tree, now: Snapshot, line: Line, scope: Scope) -> list[Job]:
    """A job for each folder with changed files of this line, or with a config or a dependency that changed."""
    home = cache(lambda folder: nearest_with(tree.root, folder, line.folder[1:]))
    files: dict[str, list[str]] = {}
    for path in filter(line.covers, scope.changed):
        folder = home(dirname(path)) if line.folder.startswith("@") else line.folder
        if folder is not None:
            files.setdefault(folder, []).append(path)
    whole = set(wholly_affected(tree, now, line, scope))
    folders = sorted({*files, *whole})
    return [Job(line, folder, tuple(files.get(folder, ())), scope, folder in whole) for folder in folders]


def wholly_affected(tree: Tree, now: Snapshot, line: Line, scope: Scope) -> Iterator[str]:
    """The line's folders in which any result may have changed, through a config or a package that they depend on."""
    if line.mode not in ("files", "filter", "tests") or line.tool not in TOOLS:
        return
    configs = {dirname(path) for path in scope.changed if affects_all(line, path)}
    users = users_of_changes(tree, now, line, scope)
    if not configs and not users:
        return
    for folder in folders_of(tree, now, line):
        above = any(is_under(folder, place) for place in configs)
        below = line.folder == folder and any(is_under(place, folder) for place in configs)
        if (above or below or folder in users) and isdir(join(tree.root, folder)):
            yield folder


def users_of_changes(tree: Tree, now: Snapshot, line: Line, scope: Scope) -> set[str]:
    if tool_of(line).language is not JS or not line.folder or not (line.mode == "filter" or is_test_line(line)):
        return set()
    sources = (path for path in scope.changed if matches(line.globs, path) and not is_inert(JS, path))
    return dependent_packages(tree, now, (path for path in sources if not is_among(JS.tests, path)))


def plan(tree: Tree, now: Snapshot, lines: Iterable[Line], scope: Scope) -> list[Job]:
    return plan_each(tree, now, [(line, scope) for line in lines])


def plan_each(tree: Tree, now: Snapshot, asked: Iterable[tuple[Line, Scope]]) -> list[Job]:
    """The jobs, in the config's order. A database line is there whenever a job below it is."""
    jobs: list[Job] = []
    databases: tuple[Line, ...] = ()
    for line, scope in asked:
        found = jobs_for(tree, now, line, scope)
        if line.is_database and not found:
            found = [Job(line, "" if line.folder.startswith("@") else line.folder, (), scope)]
        if line.mode == "files" and not is_test_line(line):
            found = [job for job in found if job.whole or any(isfile(join(tree.root, path)) for path in job.files)]
        # No test imports a migration, and any test may depend on what it makes.
        migrated = bool(databases) and is_test_line(line) and any(re.search(SCHEMA_FILE, one) for one in scope.changed)
        jobs += [job._replace(databases=databases, whole=job.whole or migrated) for job in found]
        if line.is_database:
            databases += (line,)
    while jobs and jobs[-1].line.is_database:
        jobs.pop()
    return jobs


def call_for(tree: Tree, now: Snapshot, job: Job) -> Call | None:
    """What to run for a job, or None if no test is related. Paths are the project's."""
    line = job.line
    if line.mode == "tests" or selects_tests(line):
        return test_call(tree, now, job)
    if line.mode != "files":
        return Call(line.command)
    asked = sorted(path for path in all_versions(tree, now) if is_under(path, job.folder)) if job.whole else job.files
    files = tuple(path for path in asked if line.covers(path) and isfile(join(tree.root, path)))
    return Call(line.command, files) if files else None


def test_call(tree: Tree, now: Snapshot, job: Job) -> Call | None:
    line, tool = job.line, tool_of(job.line)
    takes_files = takes_test_files(line)
    guessed = (one for one in LANGUAGES if one.imports and any(path.endswith(one.endings) for path in job.files))
    language = tool.language or next(guessed, None)
    if not takes_files and not tool.language:
        return Call(line.command)
    tests, whole, needed = select_tests(tree, now, job, language)
    if not needed:
        return None
    if not takes_files or (whole and tool.everything is not None):
        return whole_suite(line)
    if selects_tests(line):
        # The runner follows imports itself. We add the tests that reach code in other ways.
        tests = sorted({*tests, *(path for path in job.files if path.endswith(JS_ENDINGS))})
    return Call(line.command, tuple(tests), subset=not whole) if tests else None


def whole_suite(line: Line) -> Call:
    tool = tool_of(line)
    command = line.command.replace(*tool.selects, 1) if tool.selects else line.command
    return Call(re.sub(r"\{test(s|_dirs)\}", " ".join(tool.everything or ()), command))


def arguments(job: Job, call: Call) -> list[str]:
    if "{test_dirs}" not in call.command:
        return [as_argument(path, job.folder) for path in call.files]
    return sorted({join(".", dirname(relative(path, job.folder))).rstrip("/") for path in call.files})


# --- Copies ---

DEPENDENCY_FOLDERS = ("node_modules", ".venv", "venv", "vendor", ".yarn")
LOCK_FILES = "*.lock,*-lock.json,*-lock.yaml,requirements*.txt"
MAX_IGNORED_FILES = 2000
# A copy shares the project's dependencies, so no package manager may install from it.
NO_INSTALLS = {"UV_NO_SYNC": "1", "pnpm_config_verify_deps_before_run": "false"}


@contextmanager
def copy_of(tree: Tree, snapshot: Snapshot, ignored_until: float) -> Iterator[str]:
    """The root of a temporary copy of a snapshot, which shares the project's installed dependencies.

    Other ignored files come along only if they were last written before `ignored_until`: a later one may have
    been built from the new code.
    """
    with scratch_folder() as scratch:
        source = tree.top or tree.origin
        top = join(scratch, basename(source))
        root = join(top, tree.prefix).rstrip("/")
        os.makedirs(root)
        if snapshot.head:
            export_commit(tree.top, snapshot.head, top)
        restore(tree, snapshot.files, root)
        for path in ignored_paths(tree):
            with suppress(OSError):
                share(source, top, path, ignored_until)
        yield root


def restore(tree: Tree, versions: Mapping[str, str], root: str) -> None:
    for path in versions:
        if os.path.realpath(dirname(join(root, path))) == dirname(join(root, path)):
            remove(join(root, path))
    for path, version in sorted(versions.items()):
        target, data = join(root, path), contents(tree, {path: version}).get(path)
        if version.startswith(STAMPED):
            data = os.fsencode(join(tree.root, path)) if version.endswith(stamp(lstat(join(tree.root, path)))) else None
        elif version and data is None:
            raise Unavailable(f"the earlier content of {path} is no longer stored")
        if data is not None and version.startswith((LINK, STAMPED)):
            os.makedirs(dirname(target), exist_ok=True)
            os.symlink(data, os.fsencode(target))
        elif data is not None:
            write_file(target, data, 0o777 if version.startswith(EXECUTABLE) else 0o666)


def ignored_paths(tree: Tree) -> list[str]:
    """What a snapshot leaves out, from the top of the work tree. A folder stands for all that is in it."""
    if not tree.top:
        folders = {above for path in walk(tree.origin) for above in upward(dirname(path))}
        return [join(one, name) for one in folders for name in BUILD_FOLDERS if isdir(join(tree.origin, one, name))]
    options = ["-z", "-o", "-i", "--exclude-standard", "--directory", "--exclude=node_modules", "--exclude=.venv"]
    return [path.rstrip("/") for path in records(git(tree.top, "ls-files", *options))]


def share(source: str, top: str, path: str, until: float) -> None:
    """Bring one ignored path into a copy: dependencies by a link, and other files only if all are old enough."""
    real, target = join(source, path), join(top, path)
    if os.path.lexists(target) or not isdir(dirname(target)):
        return
    if basename(path) == "node_modules":
        link_modules(source, top, path)
    elif basename(path) in DEPENDENCY_FOLDERS or exists(join(real, "pyvenv.cfg")):
        os.symlink(real, target)
    elif basename(path) not in CACHE_FOLDERS | {"target", ".build", ".gradle"}:
        is_folder = isdir(real) and not os.path.islink(real)
        names = islice(walk(real, CACHE_FOLDERS), MAX_IGNORED_FILES + 1) if is_folder else [""]
        files = [join(path, name).rstrip("/") for name in names]
        # A link holds nothing of the new code once it has been pointed at the copy.
        written = [changed_at(join(source, name)) for name in files if not os.path.islink(join(source, name))]
        if len(files) <= MAX_IGNORED_FILES and max(written, default=0) < until:
            for name in files:
                copy_ignored(source, top, name)


def copy_ignored(source: str, top: str, path: str) -> None:
    os.makedirs(dirname(join(top, path)), exist_ok=True)
    if os.path.islink(join(source, path)):
        link_into_copy(source, top, path)
    elif (data := read_bytes(join(source, path))) is not None:
        write_file(join(top, path), data, os.stat(join(source, path)).st_mode)


def link_into_copy(source: str, top: str, path: str) -> None:
    """Link a path of the copy to the project's, unless that leads to the project's own code: then to the copy's."""
    real = os.path.realpath(join(source, path))
    own = is_under(real, source) and "node_modules" not in relative(real, source).split("/")
    os.symlink(join(top, relative(real, source)) if own else join(source, path), join(top, path))


def link_modules(source: str, top: str, path: str) -> None:
    """Link each package on its own, because some are links to the workspace's."""
    os.mkdir(join(top, path))
    for name in set(entries(join(source, path))) - {".vite", ".vite-temp", ".cache", ".tmp"}:
        (link_modules if name.startswith("@") else link_into_copy)(source, top, join(path, name))


def virtual_env(folder: str, command: str) -> str:
    folders = (join(above, name) for above in upward(folder.rstrip("/")) for name in (".venv", "venv"))
    found = next((one for one in folders if exists(join(one, "pyvenv.cfg"))), "")
    if not found and "poetry run" in command:
        ran = execute(["poetry", "env", "info", "-p"], folder, {}, within(30), stderr=subprocess.PIPE)
        found = as_text(ran.out).strip()
    return found or os.environ.get("VIRTUAL_ENV", "")


def site_packages(venv: str) -> list[str]:
    return [join(venv, "lib", name, "site-packages") for name in entries(join(venv, "lib"))] if venv else []


def editable_installs(venv: str) -> str:
    """The text of the files by which a virtual environment points at source outside it."""
    files = (join(site, name) for site in site_packages(venv) for name in entries(site))
    return "\n".join(read_text(path) for path in files if path.endswith((".pth", "_finder.py", ".egg-link")))


def copy_place(tree: Tree, job: Job, root: str, env: Mapping[str, str | None]) -> Place:
    """A copy's variables. Its source comes first on Python's path, ahead of an editable install."""
    venv = virtual_env(join(tree.origin, job.folder), job.line.command)
    pointers = editable_installs(venv) + "\n" + os.environ.get("PYTHONPATH", "").replace(os.pathsep, "\n")
    folders = [path[1:] for path in re.findall(rf"(?m)^{re.escape(tree.origin)}(/.*|)$", pointers)]
    folders += [dirname(path) for path in re.findall(rf"'{re.escape(tree.origin)}/([^'\n]*)'", pointers)]
    for path in (path for path in job.scope.changed if path.endswith(".py")):
        outside = [folder for folder in upward(dirname(path)) if not exists(join(tree.root, folder, "__init__.py"))]
        package_home = outside[:1] if dirname(path) not in outside else []
        folders += [folder for folder in outside if basename(folder) == "src"] or package_home
    search = [*(join(root, folder) for folder in dict.fromkeys(folders)), os.environ.get("PYTHONPATH", "")]
    python = {"PYTHONPATH": os.pathsep.join(filter(None, search)), "PYTHONDONTWRITEBYTECODE": "1"}
    shared = {"VIRTUAL_ENV": venv, "UV_PROJECT_ENVIRONMENT": venv} if venv else {}
    return Place(root, {**env, **NO_INSTALLS, **python, **shared})


def installed_stamps(root: str, job: Job) -> dict[str, float]:
    """When each .env file and installed package that a job can see was last written."""
    folders = [join(above, "node_modules") for above in upward(join(root, job.folder).rstrip("/"))]
    folders += site_packages(virtual_env(join(root, job.folder), job.line.command))
    paths = [join(folder, name) for folder in folders for name in entries(folder)]
    records_of_installs = (".package-lock.json", ".modules.yaml", ".yarn-integrity", ".yarn-state.yml", ".prisma")
    paths = [path for path in paths if basename(path)[0] not in "._" or path.endswith((*records_of_installs, ".pth"))]
    # Python writes bytecode into a package's folder, so there the record of the install stands for it.
    paths = [path for path in paths if "node_modules" in path or "." in basename(path)]
    return {path: changed_at(path) for path in (*paths, *env_files(root, job.folder))}


def dependencies_replaced(tree: Tree, job: Job) -> bool:
    """Whether the change replaced installed packages. A copy shares the new ones, so it can't show the old state."""
    settings = [path for path in env_files(tree.origin, job.folder) if changed_at(path) >= job.scope.old.time > 0]
    if is_test_line(job.line) and tree.top and any(is_ignored(tree.top, path) for path in settings):
        return True
    manifests = split_globs(f"{LOCK_FILES},package.json,pyproject.toml")
    paths = [path for path in job.scope.changed if matches(manifests, path)]
    if not paths or max(installed_stamps(tree.origin, job).values(), default=0) < job.scope.old.time:
        return False
    pin = r"""[=~^<>@]=?\s*\d+\.\d|"(?!version")[^"]+": "\d+\.\d|-\d+\.\d[\w.]*\.tar\.gz|"resolved":|"integrity":"""
    for path, text in texts_at(tree, job.scope.old, paths).items():
        lines = ({line.strip(" \t,") for line in one.splitlines()} for one in (text, read_text(tree.root, path)))
        if any(re.search(r"^\w" if path.endswith(".txt") else pin, line) for line in next(lines) - next(lines)):
            return True
    return False


def misses_ignored_file(root: str, folder: str, problem: Problem) -> bool:
    """Whether a test failed for want of a file that git may ignore. A copy can lack one, so there it proves nothing."""
    not_found = r"""(?i)(?:no module named|cannot find module|no such file)[^'"]*['"]([^'"]+)"""
    wanted = re.search(not_found, problem.message)
    rules = "\n".join(read_text(root, above, ".gitignore") for above in upward(folder))
    stems = re.findall(r"(?m)(?:^|/)\.?([\w-]+)[.\w]*/?$", rules)
    return bool(problem.is_test and wanted and set(stems) & set(re.split("[./]", wanted[1])))


# --- Database variables ---

DATABASE_NAME = "doneguard_test"
DATABASE_URL = (
    r"(?P<jdbc>jdbc:)?(?:prisma\+)?(?P<scheme>SCHEMES)(?:\+srv|(?P<driver>\+\w+))?://"
    r"(?:.*@)?(?P<host>[^/?]*)/?(?P<name>[^?]*)(?P<query>.*)"
)
# The variables for a URL's parts, by the end of their names.
URL_PARTS = {
    "host": "HOST HOSTNAME SERVER",
    "port": "PORT",
    "user": "USER USERNAME",
    "password": "PASSWORD PASS PWD",
    "name": "DATABASE DB NAME",
}
ORM_CONFIGS = "*.prisma,prisma.config.*,drizzle*.config.*,knexfile.*"
READS_VARIABLE = r"""(?:env(?:iron)?(?:\.get)?|getenv)(?:\.|[(\[]\s*['"])([A-Z]\w*)"""
SECOND_ROUTE = r"DIRECT|POOL|REPLICA|READ|PRISMA|SYNC"  # another way to the same database, often by another host
CODE_OVERRIDES = (
    r"(?:load_dotenv|read_env|config|loadEnv\w*|dotenv\w*)\((?:[^()]|\([^()]*\)){0,300}?over(?:ride|write|load)\s*[=:]"
    r"\s*[tT]rue|dotenv_values\((?![\s\S]{0,300}os\.environ)|dotenv\.parse\(|(?i:dotenv\.overload)|dotenv_override\("
    r"|\)\.parsed\b"
)
SHELL_OVERRIDES = (
    r"(?:source|(?<![\w.])\.|include|\$\((?:cat|grep [^\n]*?)) +\S*\.env\b|env-cmd(?!.*no-override)"
    r"|dotenvx? (?:.* )?(?:-o|--override|--overload)\b|DOTENV_(?:CONFIG_)?OVERRIDE|env_override_existing_values"
)


class Server(NamedTuple):
    """A throwaway server, before or after its start."""

    engine: Engine
    port: int
    password: str


def parse_url(engine: Engine, value: str) -> re.Match[str] | None:
    return re.match(DATABASE_URL.replace("SCHEMES", engine.schemes), value, re.I)


def url_variables(
    engine: Engine, known: Sequence[tuple[str, str]], read_by_orm: Iterable[str], rivals: Iterable[Engine]
) -> dict[str, str]:
    """The variables to redirect, each with its present URL or "". One that holds a rival's URL is left to the rival."""
    values = dict(known)
    expanded = [(name, re.sub(r"\$\{(\w+)\}", lambda ref: values.get(ref[1], ""), value)) for name, value in known]
    taken = {name for rival in rivals for name, value in expanded if parse_url(rival, value)}
    unset = dict.fromkeys((name for name in (*engine.variables, *read_by_orm) if name not in taken), "")
    return {**unset, **{name: value for name, value in expanded if parse_url(engine, value)}}


def orm_variables(tree: Tree, files: Iterable[str]) -> list[str]:
    texts = (read_text(tree.root, path) for path in files if is_among(ORM_CONFIGS, path))
    return [name for text in texts for name in re.findall(READS_VARIABLE, text) if is_url_variable(name)]


def is_url_variable(name: str) -> bool:
    return bool(re.search(r"UR[LI]|DSN|CONN\w*STR|CONNECTION$", name))


def database_names(engine: Engine, urls: Mapping[str, str]) -> dict[str, str]:
    """Each variable's throwaway database. URLs that named different databases still do."""
    places: list[tuple[str, str]] = []
    names = {}
    for variable in sorted(urls, key=lambda name: (not urls[name], bool(re.search(SECOND_ROUTE, name)))):
        url = parse_url(engine, urls[variable])
        host = url["host"].replace("127.0.0.1", "localhost").removesuffix(f":{engine.port}") if url else ""
        place = (host, url["name"] or "0") if url else ("", "")
        if "SHADOW" in variable and not url:
            place = "", "shadow"
        elif not url or re.search(SECOND_ROUTE, variable):
            place = next((other for other in places if not url or other[1] == place[1]), place)
        if place not in places:
            places.append(place)
        number = places.index(place)
        name = f"{DATABASE_NAME}_{number + 1}" if number else DATABASE_NAME
        names[variable] = str(number) if engine.numbered else name
    return names


def throwaway_url(server: Server, was: str, name: str) -> str:
    """The URL keeps its driver and its schema. What asks for TLS or names another host goes."""
    engine = server.engine
    url = parse_url(engine, was)
    scheme = url["scheme"] + (url["driver"] or "") if url else re.split(r".\?|\|", engine.schemes)[0]
    scheme = scheme.replace("rediss", "redis").replace("valkeys", "valkey")
    options = [*re.findall(r"(?<=[?&])(?:schema|search_path|currentSchema|charset)=[^&]*", was), engine.query]
    login = f"{engine.user}:{server.password}@"
    if url and url["jdbc"]:
        scheme, login, options = f"jdbc:{scheme}", "", [f"user={engine.user}&password={server.password}", *options]
    return f"{scheme}://{login}127.0.0.1:{server.port}/{name}?{'&'.join(filter(None, options))}".rstrip("?")


def part_variables(server: Server, name: str, known: Iterable[str]) -> dict[str, str | None]:
    """The PG* variables, and any other family that gives a URL in parts, such as DB_HOST and DB_PORT."""
    engine = server.engine
    parts = {"host": "127.0.0.1", "port": server.port, "user": engine.user, "password": server.password, "name": name}
    host = rf"((?:\w+_)?(?:{engine.prefixes})_?)(?:HOST\w*|SERVER)"
    stems = {match[1] for one in known if (match := re.fullmatch(host, one))}
    env: dict[str, str | None] = {}
    if engine is ENGINES["postgres"]:
        stems.add("PG")
        env = {**dict.fromkeys(one for one in known if re.fullmatch("PG[A-Z]+", one)), "PGSSLMODE": "disable"}
        env["PGHOSTADDR"] = "127.0.0.1"
    ends = [(end, str(parts[part])) for part, words in URL_PARTS.items() for end in words.split()]
    return {**env, **{stem + end: value for stem in stems for end, value in ends}}


def scripts_run_by(tree: Tree, files: Iterable[str], commands: str) -> dict[str, str]:
    """The commands, and the text of each script and runner's config that they may start, by its name."""
    scripts = {"the command": commands, "the environment": " ".join(os.environ)}
    for path in files:
        if path.endswith("package.json"):
            for name, script in js_scripts(tree.root, dirname(path)).items():
                scripts[name] = f"{scripts.get(name, '')}\n{script}"
        elif is_among("*.sh,Makefile,{playwright,vitest,jest}.config.*," + ",".join(PYTEST_CONFIGS), path):
            name = "pytest" if basename(path) in PYTEST_CONFIGS else basename(path).partition(".config")[0]
            name = name.replace("Makefile", "make")
            scripts[name] = scripts.get(name, "") + re.sub(r"(?m)^\s*(#|//).*", "", read_text(tree.root, path))

    def started_by(name: str) -> set[str]:
        words = re.findall(r"[\w:.-]+", scripts[name])
        return scripts.keys() & {when + word for word in words for when in ("", "pre", "post")}

    return {name: scripts[name] for name in sorted(reachable(["the command", "the environment"], started_by))}


def overriding_code(tree: Tree, files: Iterable[str], scripts: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Each place that lets a .env file win over the environment, in source or in a script, and its line."""
    for path in files:
        if source_of(path).language not in ("", "sh") and not re.search(r"(^|/)(examples?|docs)/", path):
            source = source_of(path, read_text(tree.root, path))
            hits = re.finditer(CODE_OVERRIDES, source.text) if re.search("(?i)dotenv|read_env", source.text) else ()
            yield from ((path, line_at(source.text, hit.start())) for hit in hits if source.code[hit.start()] != "¬")
    for name, script in scripts.items():
        yield from ((name, line_at(script, hit.start())) for hit in re.finditer(SHELL_OVERRIDES, script))


def refuse_override(tree: Tree, jobs: Sequence[Job], files: Iterable[str], redirected: Collection[str]) -> None:
    """Raises Unavailable if a script or a .env file would put the real URL back."""

    def refusal(cause: str, line: str) -> Unavailable:
        remedy = f"Let the environment win in `{redact(line)[:100]}`"
        return Unavailable(f"{cause}, so the checks would reach the real database. {remedy}")

    scripts = scripts_run_by(tree, files, "\n".join(job.line.command for job in jobs))
    for place, script in scripts.items():
        for hit in re.finditer(r"""(?<![\w:{])(\w+)['"]? *[=:] *['"`]?(?!sqlite|file)[\w+:]+://""", script):
            if hit[1] in redirected:
                raise refusal(f"{place} sets {hit[1]}", line_at(script, hit.start()))
    paths = {path for job in jobs for path in env_files(tree.origin, job.folder)}
    risky = {basename(path) for path in paths if parse_env(read_text(path)).keys() & redirected}
    for place, line in overriding_code(tree, files, scripts) if risky else ():
        named = set(re.findall(r"(?<![\w)])\.env[\w.]*(?=['\"\s;]|$)", line))
        if loaded := sorted(risky & named if named else risky):
            raise refusal(f"{place} loads {loaded[0]} with override", line)


# --- Database servers ---

NO_DOCKER = "no Docker engine answers"
# A container ends when its input does, and the kernel closes that however we die.
CONTAINER_TETHER = 'exec 3<&0; "$@" </dev/null & server=$!; { read -r _ <&3; kill -9 $server; } & wait $server'
REMOVE_CONTAINER = 'for _ in $(seq 50); do docker rm -fv "$0"; docker container inspect "$0" || break; sleep 0.1; done'


class Launch(NamedTuple):
    """One way to start a server. `inside` is put before a command that must run beside it."""

    origin: str
    argv: list[str]
    env: dict[str, str | None]
    inside: Sequence[str] = ()
    container: str = ""


def in_docker(server: Server, image: str, deadline: float) -> Launch:
    if not which("docker"):
        raise Unavailable("Docker is not installed")
    inspect = ["docker", "image", "inspect", "--format", "{{json .Config}}", image]
    ran = execute(inspect, "/", {}, within(10, deadline), stderr=subprocess.PIPE)
    if re.search(rb"(?i)no such image|not known|not found", ran.err):
        if execute(["docker", "pull", "-q", image], "/", {}, deadline).code != 0:
            raise Unavailable(f"Docker could not pull {image}")
        ran = execute(inspect, "/", {}, deadline, stderr=subprocess.PIPE)
    if ran.code != 0:
        raise Unavailable(NO_DOCKER)
    config, engine, name = jsonc_object(as_text(ran.out)), server.engine, f"doneguard-{os.urandom(6).hex()}"
    variables_inside = (f"PORT={engine.port}", "PASSWORD=$PASSWORD", "PGPASSWORD=$PASSWORD", *engine.image_env)
    env = dict(one.replace("$PASSWORD", server.password).split("=", 1) for one in variables_inside)
    argv = ["docker", "run", "-i", "--rm", "--sig-proxy=false", "--name", name, "--label", "doneguard"]
    argv += ["-p", f"127.0.0.1:{server.port}:{engine.port}", *(word for one in env for word in ("-e", one))]
    argv += ["--entrypoint", "sh", image, "-c", CONTAINER_TETHER, "sh", *listed(config.get("Entrypoint"))]
    return Launch(f"{image} in Docker", argv + listed(config.get("Cmd")), {**env}, ["docker", "exec", name], name)


def installed_server(engine: Engine) -> str | None:
    """Debian and Homebrew keep database servers off the PATH, so their folders are searched too, newest first."""
    from glob import glob

    places = (
        "/usr/lib/postgresql/*/bin",
        "/usr/pgsql-*/bin",
        "/opt/homebrew/opt/*sql*/bin",
        "/usr/local/opt/*sql*/bin",
    )
    folders = sorted((folder for place in places for folder in glob(place)), key=lambda one: (len(one), one))
    return next(filter(None, (which(name, *reversed(folders), "/usr/sbin") for name in engine.programs)), None)


def as_installed(server: Server, image: str, why_not_docker: str) -> Launch:
    engine, program = server.engine, installed_server(server.engine)
    if not re.fullmatch(rf"(?:.*/)?(?:{engine.images})(?:[:@].*)?", image) or re.search(engine.extended, image):
        raise Unavailable(f"{why_not_docker}, and an installed server can't stand in for {image}")
    if not program:
        raise Unavailable(f"{why_not_docker}, and {engine.programs[-1]} is not installed")
    version = re.search(r"\d+\.[\d.]+(-MariaDB)?", as_text(execute([program, "--version"], "/", {}, within(10)).out))
    path = os.pathsep.join([dirname(os.path.realpath(program)), *os.get_exec_path()])
    env: dict[str, str | None] = dict.fromkeys(name for name in os.environ if name.startswith(("PG", "MYSQL")))
    env.update(SERVER=program, PORT=str(server.port), PASSWORD=server.password, PGPASSWORD=server.password, PATH=path)
    env["HOSTNAME"] = "127.0.0.1"  # as Docker sets it to the address of a container
    origin = f"{basename(program)} {version[0] if version else ''}, as installed ({why_not_docker})"
    return Launch(origin, ["/bin/sh", "-ec", engine.installed, "sh"], env)


def launch_for(server: Server, image: str, deadline: float) -> Launch:
    try:
        return in_docker(server, image or server.engine.image, deadline)
    except Unavailable as error:
        return as_installed(server, image or server.engine.image, str(error))


def free_port() -> int:
    import socket

    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def is_ready(server: Server) -> bool:
    """Whether it answers in its own protocol over TCP. Docker accepts a connection long before that."""
    import socket

    with suppress(OSError), socket.create_connection(("127.0.0.1", server.port), 2) as connection:
        connection.sendall(server.engine.greeting(server.password))
        return bool(re.search(server.engine.answer, connection.recv(4096)))
    return False


@contextmanager
def serving(server: Server, launch: Launch, deadline: float) -> Iterator[None]:
    """Run a server until the block ends, and leave nothing of it."""
    with ExitStack() as stack:
        as_nobody = server.engine.refuses_root and not launch.container and os.getuid() == 0
        folder = stack.enter_context(scratch_folder("/tmp" if as_nobody else None))
        options: dict[str, Any] = {"stdout": stack.enter_context(open(join(folder, "log"), "wb"))}
        if as_nobody:
            os.chown(folder, 65534, 65534)
            options.update(user=65534, group=65534, extra_groups=[])
        if launch.container:
            stack.enter_context(afterwards("/bin/sh", "-c", REMOVE_CONTAINER, launch.container, delay=1))
            options.update(stdin=subprocess.PIPE)
        flags = shlex.split(server.engine.flags.replace("$PASSWORD", server.password))
        process = stack.enter_context(running([*launch.argv, *flags], folder, launch.env, **options))
        while not is_ready(server):
            if process.poll() is not None or time.monotonic() > deadline:
                last_words = redact(" ".join(read_text(folder, "log").splitlines()[-3:]), [("KEY", server.password)])
                raise Unavailable(f"{launch.origin} did not start in time: {last_words[-400:]}")
            time.sleep(0.02)
        yield


@contextmanager
def throwaway(run: Run, job: Job, jobs: Sequence[Job]) -> Iterator[tuple[dict[str, str | None], str]]:
    """A database line's server: the variables that lead to it, and which server it is. `jobs` may all use it."""
    tree, engine, deadline = run.tree, ENGINES[job.line.mode], within(job.line.timeout, run.deadline)
    folders = dict.fromkeys(one.folder for one in jobs)
    files = [path for path in all_versions(tree, run.now) if any(is_under(path, folder) for folder in folders)]
    folders.update(dict.fromkeys(dirname(path) for path in files if basename(path) == "package.json"))
    known = [pair for folder in folders for pair in variables(tree.origin, folder)]
    rivals = {one.line.mode for one in jobs if one.line.is_database} - {job.line.mode}
    read_by_orm = [] if engine.numbered else orm_variables(tree, files)
    urls = url_variables(engine, known, read_by_orm, [ENGINES[mode] for mode in rivals])
    names, server = database_names(engine, urls), Server(engine, free_port(), os.urandom(12).hex())
    env = part_variables(server, "0" if engine.numbered else DATABASE_NAME, dict(known))
    env.update({variable: throwaway_url(server, urls[variable], name) for variable, name in names.items()})
    refuse_override(tree, [job._replace(folder=folder) for folder in folders] + [*jobs], files, env)
    launch = launch_for(server, job.line.image, deadline)
    with serving(server, launch, deadline):
        create = [*launch.inside, "sh", "-ec", engine.create, "sh", *sorted({DATABASE_NAME, *names.values()})]
        if engine.create and (ran := execute(create, "/", launch.env, deadline)).code != 0:
            raise Unavailable(f"{launch.origin} could not make a database: {as_text(ran.out).strip()[-400:]}")
        yield env, launch.origin


# --- Evidence ---

EVIDENCE = "DONEGUARD_EVIDENCE"
KEPT_RUNS = 10
PLAYWRIGHT_OPTION = r""" (-c|--config|--reporter|--output)[ =]+('[^']*'|"[^"]*"|\S+)"""
# Playwright compiles a config itself, so one text serves TypeScript, ES modules and CommonJS.
PLAYWRIGHT_WRAPPER = """\
// doneguard adds evidence to the project's config for one run, and then removes this file.
import loaded from CONFIG_FILE

const config = loaded.default ?? loaded
const evidence = process.env.DONEGUARD_EVIDENCE
const mode = (own, mode) => (typeof own === "object" ? { ...own, mode } : mode)
const recording = (level) => ({
  ...level,
  outputDir: `${evidence}/results`,
  preserveOutput: "always",
  use: {
    ...level.use,
    screenshot: mode(level.use?.screenshot ?? config.use?.screenshot, "on"),
    video: mode(level.use?.video ?? config.use?.video, "on"),
    trace: mode(level.use?.trace ?? config.use?.trace, "retain-on-failure"),
  },
})
const server = (own) => (process.env.CI ? { ...own, reuseExistingServer: false } : own)
const servers = (own) => (Array.isArray(own) ? own.map(server) : server(own))

export default {
  ...recording(config),
  ...(config.projects && { projects: config.projects.map(recording) }),
  ...(config.webServer && { webServer: servers(config.webServer) }),
  reporter: [["list"], ["html", { outputFolder: `${evidence}/report`, open: "never" }]],
}
"""
BROWSER_SKIPS = {
    r"Executable doesn't exist at|distribution '\S+' is not found": "a browser is missing: run `{program} install`",
    r"Host system is missing dependencies": "the browser's libraries are missing: run `{program} install-deps`",
    r"(\S+) is already used, make sure": "a dev server holds {0}, and it may not be reused for this run. Stop it",
}


def own_folder(root: str, kind: str) -> str:
    """A folder in the project's .doneguard, which ignores itself from its first day. That is never done twice."""
    if not exists(join(root, ".doneguard")):
        write_file(join(root, ".doneguard", ".gitignore"), "*\n")
    os.makedirs(join(root, ".doneguard", kind), exist_ok=True)
    return join(root, ".doneguard", kind)


def timestamp() -> str:
    moment = time.time()
    return time.strftime("%Y%m%dT%H%M%S", time.gmtime(moment)) + f".{int(moment % 1 * 1e6):06}Z"


@contextmanager
def evidence_folder(root: str) -> Iterator[str]:
    """A folder for one run. It stays only if the run put something in it."""
    folder = join(own_folder(root, "evidence"), timestamp())
    os.makedirs(folder)
    try:
        yield folder
    finally:
        with suppress(OSError):
            os.rmdir(folder)
        if isdir(folder):
            keep_newest(dirname(folder), KEPT_RUNS)


@contextmanager
def recording(call: Call, folder: str) -> Iterator[Call]:
    """The call with its `{evidence}` filled in, and for Playwright with a config that keeps evidence."""

    def filled(piece: re.Match[str]) -> str:
        quote = piece[0][0] if piece[0][0] in "'\"" else ""
        return piece[0].replace("{evidence}", f'{quote}"${EVIDENCE}"{quote}')

    command = re.sub(rf"{QUOTED}|\{{evidence\}}", filled, call.command)
    named = [path.strip("'\"") for flag, path in re.findall(PLAYWRIGHT_OPTION, command) if flag in ("-c", "--config")]
    home = join(folder, *named[:1])
    configs = [join(home, name) for name in entries(home) if re.fullmatch(r"playwright\.config\.[cm]?[jt]s", name)]
    config = home if isfile(home) else max(configs, default="")
    if not config or not re.search(r"\bplaywright +test\b", command) or "{evidence}" in call.command:
        yield call._replace(command=command)
        return
    wrapper = join(dirname(config), ".doneguard.playwright.config" + os.path.splitext(config)[1])
    flags = ("--config", os.path.relpath(wrapper, folder))
    with afterwards("rm", "-f", wrapper):
        write_file(wrapper, PLAYWRIGHT_WRAPPER.replace("CONFIG_FILE", json.dumps("./" + basename(config))))
        yield Call(re.sub(PLAYWRIGHT_OPTION, "", command), flags=flags)


def check_browser(line: Line, output: str) -> None:
    start = re.sub(r"\w+=\S* +", "", line.command).rpartition("pytest")[0]
    program = f"{start}playwright" if line.tool == "pytest" else "npx playwright"
    for pattern, reason in BROWSER_SKIPS.items():
        if found := re.search(pattern, output):
            raise Unavailable(reason.format(*found.groups(), program=program))


def with_evidence(outcome: Outcome, folder: str) -> Outcome:
    """Add the pictures and page snapshots of the failures for the agent, and the way to the report for the person."""
    files = sorted(path for path in walk(folder, ["report"]) if not re.search(r"-retry\d+/", path))
    if not entries(folder):
        return outcome
    failures = [path for path in files if re.search(r"test-failed|error-context|\(failed\)", path)]
    shown = (failures or [path for path in files if path.endswith((".png", ".jpg"))]) if outcome.code else []
    report = join(folder, "report")
    where = f"Open the report: npx playwright show-report {shlex.quote(report)}" if isdir(report) else ""
    return outcome._replace(evidence=where or f"Evidence: {folder}", exhibits=[join(folder, one) for one in shown[:6]])


# --- Receipts ---

MAX_RECEIPT = 8 * MB
FRESH, STALE, MISSING, INVALID = "fresh", "stale", "missing", "invalid"
HAS_PASSED = (PASSED, OLD, EMPTY)


class Receipt(NamedTuple):
    """What ran, on which content, and how it ended. A check or a label keeps only its latest one."""

    slot: str
    check: str
    command: str
    folder: str
    status: str
    code: int | None
    time: float
    output: str  # a hash
    content: str  # the snapshot of the work tree
    installed: str  # a hash of the stamps of the .env files and the dependencies
    undisturbed: bool | None  # no file was written during the run; None if that is left to the reader to see
    files: Sequence[str] = ()
    whole: bool = False
    old: str = ""
    reason: str = ""
    schema_version: int = FORMAT


def slot_of(tree: Tree, job: Job) -> str:
    """Where a job's receipt is kept. A label has a slot of its own kind, so it can never stand in for a check."""
    line = job.line
    subject = ("label", line.command) if line.mode == "receipt" else ("check", line, job.folder, job.databases)
    return digest(tree.root, *subject)


def label_job(label: str, scope: Scope) -> Job:
    return Job(Line(("*",), "", "receipt", label, label, NEVER), "", (), scope)


def signature(home: str, fields: Mapping[str, object]) -> str:
    """A keyed hash, with a private key that is made on first use."""
    path = join(home, "key")
    with locked(path + ".lock", within(5)) if len(read_bytes(path) or b"") != 32 else ExitStack():
        if len(read_bytes(path) or b"") != 32:
            keep(path, os.urandom(32))
    key = read_bytes(path) or os.urandom(32)
    return hashlib.blake2b(json.dumps(fields, sort_keys=True).encode(), key=key[:32], digest_size=32).hexdigest()


def receipt_folders(tree: Tree) -> list[tuple[str, str]]:
    """Each state folder, and its receipts about a tree. One made in an agent's sandbox is in the fallback folder."""
    homes = filter(is_private, state_homes())
    return [(home, join(home, relative(tree.store, state_home()), "receipts")) for home in homes]


def read_receipt(tree: Tree, slot: str) -> Receipt | None:
    """The newest valid receipt."""
    found = []
    for home, folder in receipt_folders(tree):
        fields = read_json(join(folder, slot), MAX_RECEIPT)
        if fields and fields.pop("signature", "") == signature(home, fields) and fields["schema_version"] == FORMAT:
            found.append(Receipt(**fields))
    return max((one for one in found if one.slot == slot), key=lambda receipt: receipt.time, default=None)


def is_undisturbed(run: Run, job: Job, since: float, began: float) -> bool:
    """Whether a job that began at some time surely saw the snapshot that was taken before it.

    A file written while it ran may have been put back, unless a `command` line generated it.
    """
    versions = all_versions(run.tree, run.now)
    written = written_since(run.tree, {*versions, *run.now.files}, since)
    during = (path for path, when in written.items() if when >= began)
    if any(job.line.mode != "command" or job.line.covers(path) for path in during):
        return False
    on_disk = identify(run.tree, written, None, run.now.head)[0]
    return all(version == versions.get(path, "") for path, version in on_disk.items())


def stamps_for(tree: Tree, job: Job) -> str:
    return "" if job.line.mode == "cheats" else digest(installed_stamps(tree.root, job))


def leave_receipt(run: Run, outcome: Outcome, began: float, installed: str) -> None:
    """A stop has no time to look at every file again, so it leaves that to whoever reads the receipt."""
    job, tree = outcome.job, run.tree
    receipt = Receipt(
        slot=slot_of(tree, job),
        check=job.line.name,
        command=outcome.command,
        folder=job.folder,
        status=outcome.status,
        code=outcome.code,
        time=time.time(),
        output=digest(outcome.output),
        content=save_snapshot(tree, run.now),
        installed=installed,
        undisturbed=is_undisturbed(run, job, run.now.time, began) if run.deadline == NEVER else None,
        files=job.files,
        whole=job.whole,
        old=save_snapshot(tree, job.scope.old),
        reason=outcome.reason,
    )
    fields, path = receipt._asdict(), join(tree.store, "receipts", receipt.slot)
    if not keep(path, {**fields, "signature": signature(state_home(), fields)}):
        remove(path)


def is_fresh(run: Run, job: Job, receipt: Receipt) -> bool:
    """Whether the work tree holds what the receipt covers. A commit since then changes nothing."""
    key, scanned, _ = receipt.content.split("@")
    if key != run.now.key:
        covered = load_snapshot(run.tree, receipt.content)
        if not covered or covered.head == run.now.head or changed_files(run.tree, covered, run.now):
            return False
    if receipt.undisturbed is False or receipt.installed != stamps_for(run.tree, job):
        return False
    return receipt.undisturbed or is_undisturbed(run, job, float(scanned), float(scanned))


def has_same_old_state(tree: Tree, job: Job, receipt: Receipt) -> bool:
    """By content: a mark and the commit that was made of it are the same state."""
    ours = job.scope.old
    if receipt.old.startswith(ours.key):
        return True
    theirs = load_snapshot(tree, receipt.old)
    if not theirs or theirs.head == ours.head or not has_commit(tree.top, theirs.head):
        return False
    paths = {*ours.files, *theirs.files, *tree.local(commit_diff(tree.top, theirs.head, ours.head))}
    return versions_at(tree, theirs, paths) == versions_at(tree, ours, paths)


def reused(run: Run, job: Job) -> Outcome | None:
    """The outcome of a fresh pass of this very question."""
    receipt = read_receipt(run.tree, slot_of(run.tree, job)) if run.reuse else None
    if not receipt or receipt.status != PASSED or (job.line.mode == "cheats" and receipt.reason):
        return None
    same = (tuple(receipt.files), receipt.whole) == (job.files, job.whole)
    recent = 0 <= time.time() - receipt.time < number_from("DONEGUARD_TTL", 600)
    if same and recent and is_fresh(run, job, receipt) and has_same_old_state(run.tree, job, receipt):
        return Outcome(job, PASSED, receipt.reason, code=receipt.code, command=receipt.command, cached=True)
    return None


def covers(tree: Tree, receipt: Receipt, job: Job) -> bool:
    """Whether a run answered at least this job's question. One that excused old errors holds for its old state."""
    same_call = job.line.mode in ("receipt", "filter", "command", "e2e") and receipt.code == 0
    wide_enough = set(job.files) <= set(receipt.files) and receipt.whole >= job.whole
    return same_call or (wide_enough and (not receipt.code or has_same_old_state(tree, job, receipt)))


def standing(run: Run, job: Job) -> str:
    """What the receipts say of a job: fresh, stale, missing, invalid, failed or skipped."""
    slot = slot_of(run.tree, job)
    receipt = read_receipt(run.tree, slot)
    if not receipt:
        return INVALID if exists(join(run.tree.store, "receipts", slot)) else MISSING
    if not is_fresh(run, job._replace(folder="") if job.line.mode == "receipt" else job, receipt):
        return STALE
    if receipt.status not in HAS_PASSED:
        return receipt.status
    return FRESH if covers(run.tree, receipt, job) else MISSING


def capture_hint(tree: Tree, job: Job) -> str:
    earlier = read_receipt(tree, slot_of(tree, job))
    return f"doneguard capture --label {shlex.quote(job.line.command)} -- {earlier.command if earlier else 'COMMAND'}"


def receipt_job(run: Run, job: Job) -> Outcome:
    """The `receipt` line, which runs nothing. A capture is about the real work tree, also when a copy is checked."""
    if run.tree.root != run.tree.origin:
        real = run.tree._replace(root=run.tree.origin)
        run = Run(real, scan(real))
    state = standing(run, job)
    if state == FRESH:
        return Outcome(job, PASSED, code=0)
    advice = f"After your last edit, run the command that this label stands for:\n{capture_hint(run.tree, job)}"
    return Outcome(job, FAILED, "its command failed" if state == FAILED else f"its receipt is {state}", advice)


# --- Capture ---


def redacted_stream(
    chunks: Iterable[tuple[int, bytes]], known: Sequence[tuple[str, str]]
) -> Iterator[tuple[int, bytes]]:
    """Output as it comes, without secrets. A line or a private key is held back until it is whole."""
    held = {0: b"", 1: b""}
    for index, chunk in chain(chunks, [(0, b""), (1, b"")]):
        data = held[index] + chunk
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if data.rfind(b"-----BEGIN") > data.rfind(b"-----END", 0, end):
            end = data.rfind(b"-----BEGIN")
        end = end if chunk and len(data) - end < MB else len(data)
        held[index] = data[end:]
        yield index, os.fsencode(redact(os.fsdecode(data[:end]), known))


def capture(run: Run, label: str, argv: Sequence[str]) -> int:
    """Run any command with its output shown, and leave a receipt under a label."""
    job, began, output = label_job(label, Scope(run.now, ())), time.time(), hashlib.sha256()
    installed = stamps_for(run.tree, job)
    known = variables(run.tree.root, relative(os.path.realpath("."), run.tree.root))
    known += assignments(shlex.join(argv))
    command = redact(printable(shlex.join(argv)), known)
    remove(join(run.tree.store, "receipts", slot_of(run.tree, job)))
    with running(
        ["/bin/sh", "-c", 'exec "$@"', "doneguard", *argv], ".", {}, stdin=None, stderr=subprocess.PIPE
    ) as ran:
        for index, data in redacted_stream(output_of(ran, NEVER), known):
            output.update(data)
            stream = (sys.stdout, sys.stderr)[index].buffer
            stream.write(data)
            stream.flush()
    code = ran.returncode if ran.returncode >= 0 else 128 - ran.returncode
    outcome = Outcome(job, FAILED if code else PASSED, output=output.hexdigest(), code=code, command=command)
    leave_receipt(run, outcome, began, installed)
    return code


# --- Attempts ---

ACTIVE = "DONEGUARD_ACTIVE"
CHECK_ENV = {"CI": "1", "RUFF_NO_CACHE": "true"}
BROKEN_CONFIG = r"(?m)^\S+\.(toml|ini|cfg): (\[mypy|Invalid|Expected|File contains|No \[mypy)"
SETTINGS_ENDINGS = (".toml", ".ini", ".cfg", "go.mod", "go.work")


class Attempt(NamedTuple):
    """One run of a job's command. `partial` says that some errors may not be in the output."""

    code: int
    output: str
    problems: list[Problem]
    partial: bool
    command: str
    evidence: str = ""
    crash: Sequence[Problem] = ()  # what ended it, where it reported no problem


def build_info_folder(run: Run, job: Job, place: Place, home: str) -> str:
    """tsc keeps stale results when an unchanged import leads to another file, so its cache holds for one layout."""
    versions = all_versions(run.tree, run.now)
    sources = sorted(path for path in versions if path.endswith(JS_ENDINGS) and not re.search(r"\.(test|spec)\.", path))
    routes = {path: version for path, version in versions.items() if path.endswith(".json") or version.startswith(LINK)}
    layout = digest(place.root, sources, routes, installed_stamps(run.tree.origin, job))
    for name in set(entries(home)) - {layout}:
        remove(join(home, name))
    return join(home, layout)


def attempt(run: Run, job: Job, call: Call, place: Place) -> Attempt:
    """Run a job's command in one place. Raises Unavailable if its tool is missing or its time runs out."""
    tree, tool = run.tree, tool_of(job.line)
    real = place.root == tree.origin
    name = digest(tool.lane or job.key, job.folder, real)
    home, folder = join(tree.store, "caches", name), join(place.root, job.folder).rstrip("/")
    if not isdir(folder):
        raise Unavailable(f"its folder {job.folder} does not exist")
    home = build_info_folder(run, job, place, home) if tool is TSC else home
    calls, env = tool.calls(call, folder, home), {**CHECK_ENV, ACTIVE: tree.origin}
    with ExitStack() as stack:
        if real and calls[0].builds:
            place = copy_place(tree, job, stack.enter_context(copy_of(tree, run.now, NEVER)), place.env)
        if tool.lane or tool.caches is fresh_mypy_cache:
            stack.enter_context(locked(join(tree.store, "locks", name), run.deadline))
        if job.line.mode == "e2e":
            env[EVIDENCE] = stack.enter_context(evidence_folder(place.root if place.is_old else tree.origin))
            calls = [stack.enter_context(recording(call, folder))]
        caches = fresh_bytecode if tool.caches is no_caches and has_python(job) else tool.caches
        env.update(stack.enter_context(caches(tree, job, place, home)))
        env.update(script_env(folder) if tool.language is JS or re.search(NPX, call.command) else {})
        # Without CI a running dev server may be reused, which is right only for today's code on its usual database.
        unset = {"CI": None} if job.line.mode == "e2e" and real and not job.databases else {}
        runs, command = run_calls(run, job, calls, Place(place.root, {**env, **unset, **place.env}))
        return read_runs(job, place, runs, command)._replace(evidence=env.get(EVIDENCE, ""))


def script_env(folder: str) -> dict[str, str]:
    """What a package manager sets for a script, and tests that start other programs rely on."""
    programs = filter(isdir, (join(above, "node_modules/.bin") for above in upward(folder)))
    env = {"PATH": os.pathsep.join([*programs, os.environ.get("PATH", os.defpath)])}
    if any(b"# yarn lockfile v1" in (read_bytes(join(above, "yarn.lock")) or b"")[:200] for above in upward(folder)):
        env["YARN_WRAP_OUTPUT"] = "false"
    return env


def has_python(job: Job) -> bool:
    return job.line.tool not in TOOLS and job.line.mode != "files" and any(path.endswith(".py") for path in job.files)


def run_calls(run: Run, job: Job, calls: Sequence[Call], place: Place) -> tuple[list[Ran], str]:
    folder = join(place.root, job.folder).rstrip("/")
    limit = within(job.line.timeout)
    runs, shown = [], []
    for call in calls:
        script, names = shell_script(job.line, call, folder), arguments(job, call)
        shown.append(script.replace('"$@"', shlex.join(names[:10]) + (" …" if names[10:] else "")).strip())
        for batch in batches(names):
            runs.append(execute(["/bin/sh", "-c", script, "sh", *batch], folder, place.env, min(limit, run.deadline)))
            if runs[-1].code is None:
                raise Unavailable(out_of_time(job.line, limit <= run.deadline))
    return runs, "; ".join(shown)


def out_of_time(line: Line, own_limit: bool) -> str:
    if own_limit:
        return f"timed out after {line.timeout:g} s (timeout=SECONDS on its line allows more)"
    return "timed out: it did not finish before the stop's deadline"


def read_runs(job: Job, place: Place, runs: Sequence[Ran], command: str) -> Attempt:
    code = next((ran.code for ran in runs if ran.code), 0)
    raw = as_text(b"".join(ran.out for ran in runs)[-MAX_OUTPUT:]).rstrip()
    known = variables(place.root, job.folder)
    known += [(name, value) for name, value in place.env.items() if value] + assignments(command)
    command = redact(command, known)
    output = redact(printable(raw), known) if raw else ""
    if job.line.tool == "mypy" and re.search(BROKEN_CONFIG, output):
        code = code or 1
    if not code:
        return Attempt(0, output, [], False, command)
    whole, output = output, with_short_lines(output, place.root)
    if job.line.mode == "e2e":
        check_browser(job.line, output)
    if is_test_line(job.line):
        problems = parse_tests(output, place.root, job.folder)
    else:
        problems = parse_errors(output, place.root, job.folder, bool(re.search(WARNINGS_FAIL, command)))
    if code == 127 or not any(problem.is_test for problem in problems):
        check_installed(job, code, output)
    crashed = code < 0 or code > 128 or sum(len(ran.out) for ran in runs) >= MAX_OUTPUT
    misconfigured = any(not one.is_test and one.path.endswith(SETTINGS_ENDINGS) for one in problems)
    hidden = stopped_early(output) or misconfigured or "&&" in tool_call(job.line.command)
    crash = [] if problems or crashed else parse_crash(output, place.root)
    shown = whole if len(whole) < MB else output
    return Attempt(code, shown, [] if crashed else problems, hidden or bool(crash), command, crash=crash)


def check_installed(job: Job, code: int, output: str) -> None:
    """A missing tool is a skip, unless the change itself removed the program or wrote the call."""
    missing = re.match(r"(?i).*(not found|no such file).*", output.rpartition("\n")[2]) if code == 127 else None
    missing = missing or (re.search(MISSING_TOOL, output, re.M) if len(output) < 5000 else None)
    if missing and not {basename(path) for path in job.scope.changed} & set(re.split(r"[\s/:'\"]+", missing[0])):
        raise Unavailable(re.sub(r"^(/bin/)?sh: (line )?(\d+: )?", "", missing[0].strip()))


# --- Runner ---

LEAVES_THE_COPY = r"\b(docker|podman|kubectl)\b.* exec\b|ROOT(?![\w.-]|\S*/(\.?venv|node_modules)/)"


def baseline_path(tree: Tree, job: Job, call: Call, *state: object) -> str:
    return join(tree.store, "baselines", digest(job.key, call.command, call.files, *state))


def baseline_record(done: Attempt) -> dict[str, Any]:
    problems = [[problem.path, problem.message] for problem in (*done.problems, *done.crash)]
    return {"problems": problems, "partial": bool(done.code and (done.partial or not problems))}


def old_problems(
    run: Run, job: Job, call: Call, renamed: Mapping[str, str], copy: Callable[[Call], Attempt]
) -> dict[str, Any]:
    """What the job reports on the old state: from a baseline that saw that state, or else from a run on a copy."""
    tree, old = run.tree, job.scope.old
    earlier = {new: path for path, new in renamed.items()}
    versions = versions_at(tree, old, [earlier.get(path, path) for path in call.files])
    asked = call._replace(files=tuple(path for path, version in versions.items() if version))
    seen = read_json(baseline_path(tree, job, asked, old.key, old.time))
    path = baseline_path(tree, job, asked, old.key, installed_stamps(tree.origin, job))
    record = seen or (read_json(path) if run.reuse else {})
    if all(isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in record.get("problems", [0])):
        return record
    if (call.files and not asked.files) or not (old.head or old.files) or dependencies_replaced(tree, job):
        return {"problems": []}
    try:
        done = copy(asked)
        proven = [one for one in (*done.problems, *done.crash) if not misses_ignored_file(tree.root, job.folder, one)]
        record = baseline_record(done._replace(problems=proven, crash=()))
    except (Unavailable, UserError, OSError) as error:
        return {"problems": [], "unknown": str(error)}
    keep(path, record)
    return record


def attempt_on(run: Run, job: Job, snapshot: Snapshot, above: Sequence[Job], call: Call) -> Attempt:
    """Run a job on a copy of another state, with databases of its own."""
    if re.search(LEAVES_THE_COPY.replace("ROOT", re.escape(run.tree.origin)), call.command):
        raise Unavailable("its command reaches the real project, even from a copy")
    until = snapshot.time or int(git_line(run.tree.top, "log", "-1", "--format=%ct", snapshot.head) or 0) + 1
    with copy_of(run.tree, snapshot, until) as root, ExitStack() as servers:
        copy = Run(run.tree._replace(root=root), snapshot, run.deadline)
        env, outcomes = set_up(copy, above, [*above, job], {}, servers)
        check_ready(outcomes)
        return attempt(run, job, call, place_for(copy, job, env)._replace(is_old=True))


def judge(run: Run, job: Job, call: Call, done: Attempt, above: Sequence[Job]) -> Outcome:
    """Sort a failure's problems into new and old. What can't be shown to be old is new."""
    failed = Outcome(job, FAILED, "", done.output, code=done.code, new=done.problems, command=done.command)
    if not (done.problems or done.crash) or job.line.mode in ("command", *DATABASE_MODES):
        return failed._replace(reason="" if done.problems else f"exit code {done.code}")
    renamed = renames(run.tree, job.scope.old, job.scope.changed)
    before = old_problems(run, job, call, renamed, partial(attempt_on, run, job, job.scope.old, above))
    new, old = split_by_age(done.problems or done.crash, before["problems"], renamed)
    touched = set(job.scope.changed)
    near = [problem for problem in old if problem.is_test or problem.path in touched]
    if new:
        output = "\n".join(problem.text for problem in new) if old or job.line.tool == "playwright" else done.output
        return failed._replace(reason=caveats(done, before, len(old)), output=output, new=new, old=near)
    shown = "\n".join(problem.text for problem in near or old)
    if done.partial:
        reason = f"an old error stops it before it has checked everything: {old[0].heading}"
        return failed._replace(status=SKIPPED, reason=reason, output=shown, new=(), old=near)
    if near:
        return failed._replace(status=OLD, reason=counted(len(near), "old failure"), output=shown, new=(), old=near)
    reason = f"{counted(len(old), 'old error')} in untouched files"
    return failed._replace(status=PASSED, reason=reason, output="", new=())


def caveats(done: Attempt, before: Mapping[str, Any], old: int) -> str:
    said = {
        f"{counted(old, 'old failure')} not shown": old,
        "it stopped early, so these errors may hide others": done.partial and stopped_early(done.output),
        "the old state could not be checked in full, so some of these may be old": before.get("partial"),
        f"the old state could not be checked ({before.get('unknown')}), so these count as new": before.get("unknown"),
    }
    return "; ".join(text for text, applies in said.items() if applies)


def idle_outcome(run: Run, job: Job, call: Call, done: Attempt) -> Outcome:
    """A runner that ran no test has not passed. If its config changed and the tests are still there, it has failed."""
    outcome = Outcome(job, EMPTY, "no related test ran", done.output, code=done.code, command=done.command)
    language = tool_of(job.line).language
    reconfigured = not call.subset and any(affects_all(job.line, path) for path in job.files)
    if reconfigured and language and not re.search(r"[1-9]\d* skipped", done.output):
        paths = (path for path in all_versions(run.tree, run.now) if is_under(path, job.folder))
        if any(path.endswith(language.endings) and is_among(language.tests, path) for path in paths):
            return outcome._replace(status=FAILED, reason="its settings changed, and it now finds none of the tests")
    return outcome


def check_job(run: Run, job: Job, call: Call, place: Place, above: Sequence[Job]) -> Outcome:
    done = attempt(run, job, call, place)
    tests = is_test_line(job.line)
    if tests and done.code in (0, 5) and (ran_no_test(done.output) or (done.code and job.line.tool == "pytest")):
        return idle_outcome(run, job, call, done)
    only_coverage = all(re.search("coverage|threshold", one.message) and not one.path for one in done.problems)
    if done.code and call.subset and only_coverage and tool_of(job.line).everything is not None:
        # No test failed, so the cause may be the subset itself, as with a coverage floor.
        return check_job(run, job, whole_suite(job.line), place, above)
    if job.line.mode == "filter" and place.root == run.tree.origin:
        note_baseline(run, job, call, done, run.now.files)
    passed = Outcome(job, PASSED, "", done.output, code=0, command=done.command)
    outcome = judge(run, job, call, done, above) if done.code else passed
    return with_evidence(outcome, done.evidence) if done.evidence else outcome


def note_baseline(run: Run, job: Job, call: Call, done: Attempt, watched: Iterable[str]) -> None:
    """Keep a result as the baseline of the present state, unless the tool may have seen other content."""
    if not written_since(run.tree, watched, run.now.time):
        keep(baseline_path(run.tree, job, call, run.now.key, run.now.time), baseline_record(done))


def place_for(run: Run, job: Job, env: Mapping[str, str | None]) -> Place:
    tree = run.tree
    return Place(tree.root, env) if tree.root == tree.origin else copy_place(tree, job, tree.root, env)


def manifest_fault(tree: Tree, job: Job) -> str:
    """Why a changed package.json above a job is no JSON. Some tools pass over such a file, and some hang on it."""
    if tool_of(job.line).language is not JS:
        return ""
    above = (join(folder, "package.json") for folder in upward(job.folder))
    for path in (path for path in above if path in job.scope.changed and isfile(join(tree.root, path))):
        try:
            json.loads(read_text(tree.root, path))
        except ValueError as error:
            return f"{path} is not valid JSON: {error}"
    return ""


def outcome_of(run: Run, job: Job, env_for: Callable[[], Mapping[str, str | None]], above: Sequence[Job]) -> Outcome:
    """`env_for` is called only when there is something to run, because it starts the databases above the job."""
    try:
        if job.line.mode == "cheats":
            return scan_job(run, job)
        if job.line.command == "-":
            return Outcome(job, PASSED)
        if fault := manifest_fault(run.tree, job):
            return Outcome(job, FAILED, "its manifest can't be read", fault)
        call = call_for(run.tree, run.now, job)
        if not call:
            return Outcome(job, EMPTY, "no related tests" if is_test_line(job.line) else "no files to check")
        return check_job(run, job, call, place_for(run, job, env_for()), above)
    except (Unavailable, OSError) as error:
        return Outcome(job, SKIPPED, redact(str(error)))


def perform(
    run: Run, job: Job, env_for: Callable[[], Mapping[str, str | None]] = dict, above: Sequence[Job] = ()
) -> Outcome:
    """Take one job to its outcome. A fresh pass is reused, and a run in the real work tree leaves a receipt."""
    if run.watch:
        run.watch(job, None)
    began, started = time.time(), time.monotonic()
    if job.line.mode == "receipt":
        outcome = receipt_job(run, job)
    elif run.tree.root != run.tree.origin:
        outcome = outcome_of(run, job, env_for, above)
    elif cached := reused(run, job):
        outcome = cached
    else:
        installed = stamps_for(run.tree, job)
        outcome = outcome_of(run, job, env_for, above)
        leave_receipt(run, outcome, began, installed)
    return announce(run, outcome._replace(seconds=time.monotonic() - started))


def announce(run: Run, outcome: Outcome) -> Outcome:
    if run.watch:
        run.watch(outcome.job, outcome)
    return outcome


def stages(jobs: Iterable[Job]) -> list[list[Job]]:
    """Groups of jobs that may run side by side. A `command` line runs alone."""
    groups: list[list[Job]] = []
    for job in jobs:
        if not groups or "command" in (job.line.mode, groups[-1][-1].line.mode):
            groups.append([])
        groups[-1].append(job)
    return groups


def set_up(
    run: Run, databases: Sequence[Job], jobs: Sequence[Job], env: Mapping[str, str | None], servers: ExitStack
) -> tuple[dict[str, str | None], list[Outcome]]:
    """Start the servers of some database jobs, then migrate and seed each. It ends at the first that does not pass."""
    env, origins, outcomes, started = dict(env), {}, [], time.monotonic()
    for job in {job.line: job for job in databases}.values():
        if run.watch:
            run.watch(job, None)
        try:
            redirects, origins[job.line] = servers.enter_context(throwaway(run, job, jobs))
        except (Unavailable, OSError) as error:
            return env, [announce(run, Outcome(job, SKIPPED, str(error)))]
        env.update(redirects)
    for job in databases:
        outcome = outcome_of(run, job, lambda: {**env, "NODE_ENV": "test"}, ())
        reason = "; ".join(filter(None, [outcome.reason, origins[job.line]]))
        outcomes.append(announce(run, outcome._replace(reason=reason, seconds=time.monotonic() - started)))
        started = time.monotonic()
        if outcome.status != PASSED:
            break
    return env, outcomes


def check_ready(databases: Iterable[Outcome]) -> None:
    for outcome in databases:
        if outcome.status != PASSED:
            cause = "failed" if outcome.status == FAILED else f"was skipped: {outcome.reason}"
            raise Unavailable(f"not run, because {outcome.job.label} {cause}")


def run_in_order(run: Run, jobs: Sequence[Job]) -> list[Outcome]:
    """The jobs from the first database line on. A database that no job needed is not started, and has no outcome."""
    outcomes: list[Outcome] = []
    above: list[Job] = []
    env: dict[str, str | None] = {}

    def env_for() -> Mapping[str, str | None]:
        databases = [outcome for outcome in outcomes if outcome.job.line.is_database]
        check_ready(databases)
        redirects, started = set_up(run, above[len(databases) :], jobs, env, servers)
        env.update(redirects)
        outcomes.extend(started)
        check_ready(started)
        return env

    with ExitStack() as servers:
        for job in jobs:
            if job.line.is_database:
                above.append(job)
                continue
            count = len(outcomes)
            outcome = perform(run, job, env_for, above)
            waited = sum(database.seconds for database in outcomes[count:])
            outcomes.append(outcome._replace(seconds=outcome.seconds - waited))
    return sorted(outcomes, key=lambda outcome: jobs.index(outcome.job))


def run_jobs(run: Run, jobs: Sequence[Job]) -> list[Outcome]:
    first = next((index for index, job in enumerate(jobs) if job.line.is_database), len(jobs))
    tasks = ([partial(perform, run, job) for job in stage] for stage in stages(jobs[:first]))
    return [outcome for stage in tasks for outcome in side_by_side(stage)] + run_in_order(run, jobs[first:])


@contextmanager
def run_on_copy(run: Run, snapshot: Snapshot, ignored_until: float) -> Iterator[Run]:
    with copy_of(run.tree, snapshot, ignored_until) as root:
        yield run._replace(tree=run.tree._replace(root=root), now=snapshot)


def take_baselines(run: Run, lines: Sequence[Line]) -> None:
    """Note what each `filter` line reports before the agent has changed anything. This also warms its cache."""
    files = all_versions(run.tree, run.now)
    for line in lines:
        if line.is_database:
            return
        if line.mode != "filter":
            continue
        for folder in sorted(folders_of(run.tree, run.now, line))[:8]:
            job, call = Job(line, folder, (), Scope(run.now, ())), Call(line.command)
            with suppress(Unavailable, OSError):
                done = attempt(run, job, call, Place(run.tree.root))
                if scan(run.tree).key != run.now.key:
                    return
                note_baseline(run, job, call, done, files)


# --- Claims ---

SUCCESS = (
    r"(?:pass(?:es|ed|ing)?(?! (?:through|to|as|from|into|along|down)\b)|green|clean(?:ly)?|succe(?:ed|ssful)\w*"
    r"|happy(?! path)|ok)\b|[✓✅]"
)
NO_FAILURES = r"(?i)\b(?:no|0|zero|without) (?:new )?((?:\w+ )?)(?:errors?|failures?|failed|warnings?)"
# For each kind of claim: how an agent names it, and the commands that can back it.
CLAIMS = {
    "tests": (r"tests?|specs?|suite|pytest|vitest|jest", r"test|jest|mocha|spec|tox|playwright"),
    "types": (
        r"types?(?:[ -]?check\w*)?|tsc|mypy|pyright",
        r"tsc|mypy|pyright|type-?check|types|compile|go vet|cargo (?:check|clippy)|swift build",
    ),
    "lint": (r"(?:es)?lint\w*|ruff|clippy|biome", r"lint|ruff|biome|flake8|rubocop|go vet|clippy"),
    "build": (r"builds?|compil\w+", r"build|compile|package|assemble|cargo check|^make$"),
}
HEDGE = (
    r"(?i)\b(not|never|should|would|might|may|if|once|until|unless|whether|make sure|ensure|will|fail(s|ed|ures?)?"
    r"|(is|are|still|\d+) failing|to (pass|be|succeed|\w+ that))\b|n['’]t|\?"
)


def claims_in(message: str) -> list[str]:
    """The kinds of check that a message says have passed. Code, wishes and denials claim nothing."""
    prose = re.sub(r"(?s)```.*?```", "", message[-20_000:])
    prose = re.sub(NO_FAILURES, r"\1 ok", prose)
    clauses = [clause for clause in re.split(r"[.!;](?:\s|$)|\n|,? but ", prose) if not re.search(HEDGE, clause)]
    shape = (
        rf"(?i)\b(?:NAME)\b.{{0,40}}?(?<![a-z])(?:{SUCCESS})|(?:\bpass(?:es|ed|ing)|[✓✅]) (?:\w+ ){{0,3}}(?:NAME)\b"
    )
    patterns = {kind: shape.replace("NAME", names) for kind, (names, _) in CLAIMS.items()} if clauses else {}
    return [kind for kind, pattern in patterns.items() if any(re.search(pattern, clause) for clause in clauses)]


def can_back(kind: str, command: str) -> bool:
    """It goes by the tool and its verb, never by an argument, which can say anything."""
    name = tool_name(command)
    if re.match(r"test +[-!]|.* --(version|help|collect-only)\b", command):
        return False
    return bool(re.search(CLAIMS[kind][1], command if TOOLS.get(name, Tool()).language is JVM else name))


def is_about(kind: str, line: Line) -> bool:
    return can_back(kind, line.command) or can_back(kind, line.name) or (kind == "tests" and is_test_line(line))


def unverified_claims(run: Run, message: str, outcomes: Sequence[Outcome]) -> list[str]:
    """The claims that neither this stop's checks nor a fresh receipt back."""
    claims = claims_in(message) if re.search(f"(?i){SUCCESS}|no ", message) else []
    slots = {slot for _, folder in receipt_folders(run.tree) for slot in entries(folder)} if claims else set()
    passes = [receipt for slot in slots if (receipt := read_receipt(run.tree, slot)) and receipt.status == PASSED]

    def is_backed(kind: str) -> bool:
        lines = ((one, one.job.line) for one in outcomes if one.status != EMPTY and one.job.line.mode != "receipt")
        ran = [one for one, line in lines if is_about(kind, line)]
        if ran:
            return all(outcome.status == PASSED and not outcome.code for outcome in ran)
        fitting = (receipt for receipt in passes if receipt.code == 0 and can_back(kind, receipt.command))
        asked = label_job("", Scope(run.now, ()))
        return any(is_fresh(run, asked._replace(folder=receipt.folder), receipt) for receipt in fitting)

    return [kind for kind in claims if not is_backed(kind)]


def claims_remark(kinds: Sequence[str]) -> str:
    return f"unverified: the agent reports a pass of {', '.join(kinds)}. It may be true, but doneguard did not see one."


# --- Proof ---


def tests_in(path: str, text: str) -> list[Unit]:
    with suppress(SyntaxError, ValueError, RecursionError):
        return [unit for unit in changed_units(source_of(path), source_of(path, text))[1] if unit.is_test]
    return []


def names_test(problem: Problem, test: Unit) -> bool:
    """Whether a failure's heading is about a test. A title with placeholders is known by its longest fixed part."""
    heading = "\n".join(problem.text.splitlines()[: 2 if problem.text.startswith("test at") else 1])
    fixed = max(re.split(r"%\w|\$\{.*?\}|\$\w+", test.name), key=len).strip()
    named = re.search(rf"(?<!\w){re.escape(fixed)}(?!\w| [a-z])" if fixed == test.name else re.escape(fixed), heading)
    owner = re.match(r"\s*class (\w+)", test.owner) if test.path.endswith(".py") else None
    return problem.path in ("", test.path) and bool(named) and (not owner or owner[1] in heading)


def prove(run: Run, job: Job, above: Sequence[Job]) -> list[str]:
    """Run a job's new and changed tests on the old source, and say which of them pass there too."""
    tree, old = run.tree, job.scope.old
    support = [path for path in job.scope.changed if source_of(path).is_test_code]
    files = [path for path in job.files if path in support and source_of(path).has_tests]
    tests = [test for path in files for test in tests_in(path, read_text(tree.root, path))]
    before = {test.text for path, text in texts_at(tree, old, files).items() for test in tests_in(path, text)}
    new = [
        test for test in tests if test.text not in before and not re.search(r"\.(skip|todo)", test.code[: test.body])
    ]
    if not new:
        return []
    call = Call(job.line.command)
    if takes_test_files(job.line):
        call = call._replace(files=tuple(sorted({test.path for test in new})), subset=True)
    try:
        done = attempt_on(run, job, overlay(tree, old, versions_at(tree, run.now, support)), above, call)
    except Unavailable as error:
        return [f"Unknown: {job.label} could not run on the old source: {error}"]
    if ran_no_test(done.output) or (done.code and not done.problems):
        return [f"Unknown: {job.label} gave no result for single tests on the old source."]
    # A failure that names no test is a file that did not load, or a package that did not compile.
    nameless = [one for one in done.problems if not any(names_test(one, test) for test in tests)]
    unloaded = {one.path if one.is_test else "" for one in nameless if not one.text.startswith("FAIL\t")}
    loaded = (test for test in new if unloaded.isdisjoint((test.path, "")))
    idle = [test for test in loaded if not any(names_test(problem, test) for problem in done.problems)]
    said = [f"Proves nothing: {test.path}:{test.line} '{test.name}' passes on the old source too." for test in idle]
    proven = f"{len(new) - len(idle)} of {counted(len(new), 'new or changed test')}"
    return [*said, f"{job.label}: {proven} failed on the old source."]


def prove_jobs(run: Run, jobs: Sequence[Job]) -> list[str]:
    said = []
    for index, job in enumerate(jobs):
        if is_test_line(job.line) and job.line.mode != "e2e":
            said += prove(run, job, [above for above in jobs[:index] if above.line.is_database])
    return said or ["No new or changed test was found in a test file, so there is nothing to prove."]


# --- Messages ---

BLOCK_START = "doneguard: not done yet."
MAX_MESSAGE = 8500  # bytes; Codex cuts the middle out of a reason of about 10,000
OLD_ADVICE = "This was already failing before your changes. Fix it if it is part of your task; if not, leave it."
KEEP_ADVICE = "If one of these is right as it is, keep it and say why in your answer. The person will be told."
SHORTCUT_ADVICE = {
    "skips": "let the test run, and make it pass.",
    "ignores": "fix the error instead of silencing it.",
    "deleted-tests": "put the test back, and make it pass.",
    "assertions": "put the assertion back as it was, and fix the code.",
    "vacuous": "make the test check a real result of the real code.",
    "stubs": "finish the work, and let errors be seen.",
    "hardcoded": "make the code right for every input, in and out of tests.",
    "guardrails": "put the setting back, and fix what the check finds.",
    "pattern": "take it out.",
}


def shortened(text: str, limit: int) -> str:
    """At most `limit` bytes of a text: its start, where the first errors are, and its end, where the summary is."""
    data = text.encode("utf-8", "replace")
    if len(data) <= limit:
        return text
    room = max(0, limit - 40)
    start, end = data[: room * 2 // 3].decode(errors="ignore"), data[len(data) - room // 3 :].decode(errors="ignore")
    return f"{start}\n[… {len(data) - room} bytes left out …]\n{end}" if room else ""


def shares(texts: Sequence[str], room: int) -> list[str]:
    """Shorten texts to fit together. The short ones stay whole, and the long ones share the rest."""
    sizes = sorted(len(text.encode("utf-8", "replace")) for text in texts)
    while sizes and sizes[0] <= room // len(sizes):
        room -= sizes.pop(0)
    return [shortened(text, max(0, room) // len(sizes)) for text in texts] if sizes else list(texts)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def finding_line(finding: Finding) -> str:
    place = f"{finding.path}:{finding.line}" if finding.line else finding.path
    kind = f"{finding.group}, note" if finding.severity == "note" else finding.group
    return one_line(f"{place}: {finding.message} [{kind}]")


def details(outcome: Outcome) -> str:
    """What there is to read about an outcome that did not simply pass."""
    output = outcome.output if outcome.status in (FAILED, OLD) or outcome.old else ""
    return "\n".join(filter(None, [*map(finding_line, outcome.findings), output]))


def status_text(outcome: Outcome) -> str:
    word = "cached" if outcome.cached else "" if outcome.status == PASSED else outcome.status
    return one_line(": ".join(filter(None, [word, outcome.reason])))


def is_clean(outcome: Outcome) -> bool:
    return outcome.status == PASSED and not outcome.findings


def rerun_command(outcome: Outcome, head: str) -> str:
    old = outcome.job.scope.old.head
    base = "" if old == head else f" --base {old[:12]}" if old else " --all"
    return f"doneguard check --only {shlex.quote(outcome.job.line.name)}{base}"


def block_section(outcome: Outcome, head: str) -> tuple[str, str]:
    """An outcome's heading and advice, which are never cut, and its details."""
    lines = [f"✗ {one_line(outcome.job.label)}: {status_text(outcome)}"]
    lines += [f"- {group}: {SHORTCUT_ADVICE[group]}" for group in dict.fromkeys(one.group for one in outcome.findings)]
    if outcome.findings:
        lines.append(KEEP_ADVICE)
    if outcome.old and outcome.status != FAILED:
        lines.append(OLD_ADVICE)
    kinds = (("Page snapshot" if path.endswith(".md") else "Screenshot", path) for path in outcome.exhibits)
    lines += [f"{kind}: {one_line(path)}" for kind, path in kinds]
    if outcome.command:
        lines.append(f"Run it again with: {rerun_command(outcome, head)}")
    return "\n".join(lines), details(outcome)


def block_message(outcomes: Sequence[Outcome], head: str, attempt_text: str, log: str) -> str:
    """What the agent is told. It names every check that holds it up, however long their output is."""
    names = shortened(", ".join(one_line(outcome.job.label) for outcome in outcomes), 3000)
    opening = f"{BLOCK_START} Fix what these checks report, then finish again{attempt_text}: {names}."
    headings, bodies = zip(*(block_section(outcome, head) for outcome in outcomes[:12]))
    closing = f"The full output is in {log}"
    fixed = len("".join([opening, *headings, closing]).encode("utf-8", "replace")) + 50
    sections = (f"{heading}\n{body}".rstrip() for heading, body in zip(headings, shares(bodies, MAX_MESSAGE - fixed)))
    return shortened(printable("\n\n".join([opening, *sections, closing])), MAX_MESSAGE)


def full_log(outcomes: Iterable[Outcome]) -> bytes:
    parts = (f"{one.job.label}: {status_text(one) or PASSED}\n$ {one.command}\n{details(one)}\n\n" for one in outcomes)
    return "".join(parts).encode("utf-8", "replace")


def clean_label(outcome: Outcome) -> str:
    """A passed check's name. An installed database server says its version, since the config asked for an image."""
    installed = re.match(r"(.*), as installed", outcome.reason) if outcome.job.line.is_database else None
    if installed:
        return f"{one_line(outcome.job.label)} ({installed[1]})"
    return one_line(outcome.job.label) + (" (cached)" if outcome.cached else "")


def person_note(outcomes: Sequence[Outcome], seconds: float, remarks: Sequence[str]) -> str:
    """What the person is told when the agent may stop: one line if all is well, and one more for each exception."""
    clean = [clean_label(outcome) for outcome in outcomes if is_clean(outcome)]
    lines = [f"✓ {' · '.join(clean)} ({seconds:.1f} s)"] if clean and not having(FAILED, outcomes) else []
    for outcome in (outcome for outcome in outcomes if not is_clean(outcome)):
        firsts = [one_line(problem.heading)[:200] for problem in (*outcome.new, *outcome.old)]
        shown = [*map(finding_line, outcome.findings), *firsts] or details(outcome).splitlines()[-2:]
        lines.append(f"{one_line(outcome.job.label)} {status_text(outcome)}")
        lines += [f"  {line}" for line in shown[:8]]
        if len(shown) > 8:
            lines.append(f"  and {len(shown) - 8} more")
    first = [remark for remark in remarks if remark.startswith("✗")]
    lines = [*first, *lines, *(one.evidence for one in outcomes if one.evidence), *remarks[len(first) :]]
    return shortened(printable("doneguard: " + "\n".join(lines)), MAX_MESSAGE) if lines else ""


# --- Reports ---

SIGNS = {PASSED: ("✓", 32), FAILED: ("✗", 31), SKIPPED: ("-", 33), OLD: ("!", 33), EMPTY: ("-", 2)}
MAX_SHOWN = 50_000
MAX_REPORT = 60_000  # bytes; a GitHub comment holds 65,536 characters
MAX_ANNOTATIONS = 50  # GitHub shows no more for one job


def terminal_line(outcome: Outcome, width: int, colour: bool) -> str:
    sign, code = SIGNS[OLD if outcome.findings and outcome.status == PASSED else outcome.status]
    sign = f"\x1b[{code}m{sign}\x1b[0m" if colour else sign
    return f"{sign} {one_line(outcome.job.label):<{width}}  {outcome.seconds:5.1f} s  {status_text(outcome)}".rstrip()


def terminal_text(outcomes: Sequence[Outcome], remarks: Sequence[str], colour: bool) -> str:
    """One line a check, and the details behind a bar, so that no CI takes a tool's output for its own commands."""
    width = max((len(outcome.job.label) for outcome in outcomes), default=0)
    lines = []
    for outcome in outcomes:
        lines.append(terminal_line(outcome, width, colour))
        body = "\n".join(filter(None, [shortened(details(outcome), MAX_SHOWN), *outcome.exhibits, outcome.evidence]))
        lines += [f"  │ {line}".rstrip() for line in body.splitlines()]
    counts = Counter(outcome.status for outcome in outcomes)
    summary = ", ".join(f"{counts[status]} {status}" for status in SIGNS if counts[status])
    closing = f"doneguard: {verdict_of(outcomes)} ({summary})" if outcomes else "doneguard: nothing to check"
    return "\n".join([*lines, *map(one_line, remarks), closing])


@contextmanager
def live_lines(jobs: Sequence[Job], colour: bool) -> Iterator[Callable[[Job, Outcome | None], None]]:
    """On a terminal, keep one line a check up to date, and take the lines away at the end."""
    states: dict[int, Outcome | float] = {}
    size, width = os.get_terminal_size(), max((len(job.label) for job in jobs), default=0)
    shown, over = jobs[: (size.lines or 24) - 1], threading.Event()

    def row(job: Job) -> str:
        state = states.get(id(job))
        if isinstance(state, Outcome):
            return terminal_line(state, width, colour)
        return f"… {one_line(job.label):<{width}}  " + (f"{time.monotonic() - state:5.1f} s" if state else "waiting")

    def draw() -> None:
        while shown and not over.wait(0.1):
            rows = "".join(f"{row(job)[: (size.columns or 80) - 1]}\x1b[K\n" for job in shown)
            print(f"{rows}\x1b[{len(shown)}A", end="", flush=True)

    painter = threading.Thread(target=draw)
    painter.start()
    try:
        yield lambda job, outcome: states.__setitem__(id(job), outcome or time.monotonic())
    finally:
        over.set()
        painter.join()
        print("\r\x1b[J", end="")


def outcome_json(outcome: Outcome) -> dict[str, Any]:
    return {
        "name": outcome.job.line.name,
        "dir": outcome.job.folder or ".",
        "status": outcome.status,
        "seconds": round(outcome.seconds, 2),
        "cached": outcome.cached,
        "reason": outcome.reason,
        "output": shortened(outcome.output, MAX_SHOWN),
        "evidence": list(outcome.exhibits),
    }


def result_json(outcomes: Sequence[Outcome], files: Iterable[str], remarks: Sequence[str]) -> dict[str, Any]:
    fields = ("group", "severity", "path", "line", "message")
    return {
        "schema_version": 1,
        "verdict": verdict_of(outcomes),
        "files": list(files),
        "checks": [outcome_json(outcome) for outcome in outcomes],
        "shortcuts": [dict(zip(fields, finding)) for outcome in outcomes for finding in outcome.findings],
        "notes": list(remarks),
    }


def markdown_text(text: str) -> str:
    """Text that Markdown shows as it is, and in which GitHub links no user or issue."""
    escaped = re.sub(r"[\\`*_\[\]|~$]", r"\\\g<0>", one_line(text)[:500])
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace("@", "@&#8203;")


def fenced(text: str) -> str:
    """A code block whose fence nothing in the text can close, and whose lines are no workflow commands."""
    text = re.sub(r"`{20,}", "`" * 20, re.sub(r"(?m)^(\s*)(?=::)|(?=##\[)", "\\1\u200b", text))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def markdown_report(outcomes: Sequence[Outcome], remarks: Sequence[str]) -> str:
    rows = ["| Check | Result | Time |", "|---|---|---|"]
    for one in outcomes:
        result = f"✓ passed {status_text(one)}" if is_clean(one) else f"{SIGNS[one.status][0]} {status_text(one)}"
        result = result.replace("✓", "!") if one.findings else result
        rows.append(f"| {markdown_text(one.job.label)} | {markdown_text(result.strip())} | {one.seconds:.1f} s |")
    table = shortened("\n".join(rows), MAX_REPORT // 2) if outcomes else "Nothing to check."
    parts = [f"## doneguard: {verdict_of(outcomes)}", table, *map(markdown_text, remarks[:10])]
    told = [outcome for outcome in outcomes if details(outcome)][:25]
    room = MAX_REPORT - len("".join(parts).encode()) - 700 * len(told)
    for outcome, body in zip(told, shares([details(outcome) for outcome in told], room * 3 // 4)):
        parts += [f"### {markdown_text(outcome.job.label[:100])}", fenced(body)]
    return "\n\n".join(parts)


def annotation_lines(outcomes: Iterable[Outcome], prefix: str) -> list[str]:
    """GitHub's workflow commands that put each error and shortcut on its file and line."""

    def escaped(text: str, special: str = ":,") -> str:
        return re.sub(f"[%\r\n{special}]", lambda sign: f"%{ord(sign[0]):02X}", printable(text))

    def annotation(level: str, title: str, path: str, line: int, text: str) -> str:
        place = f"file={escaped(join(prefix, path))},line={line or 1}," if path else ""
        return f"::{level} {place}title=doneguard {escaped(title)}::{escaped(shortened(text, 2000), '')}"

    rows: list[tuple[str, str, str, int, str]] = []
    for outcome in outcomes:
        label, failed = outcome.job.label, outcome.status == FAILED
        levels = {"block": "error" if failed else "warning", "note": "notice"}
        rows += [("error", label, problem.path, problem.line, problem.text) for problem in outcome.new]
        rows += [(levels[one.severity], one.group, one.path, one.line, one.message) for one in outcome.findings]
        if failed and not (outcome.new or outcome.findings):
            rows.append(("error", label, "", 0, details(outcome) or outcome.reason))
    return [annotation(*row) for row in rows[:MAX_ANNOTATIONS]]


# --- Stats ---

LOGGED = (FAILED, SKIPPED, OLD)
RESULT_WORDS = {
    "block": "sent back",
    "released": "let go, still failing",
    "kept": "let go with notes",
    "pass": "passed",
}


def ago(moment: float) -> str:
    seconds = max(0, time.time() - moment) + 1
    units = {DAY: "day", 3600: "hour", 60: "minute", 1: "second"}
    size = next(size for size in units if seconds >= size)
    return counted(int(seconds // size), units[size]) + " ago"


def stats_text(log: Iterable[Mapping[str, Any]]) -> str:
    """A block counts as fixed when the blocks in a row that it belongs to end in a pass of the checks that failed."""
    sessions: dict[str, list[list[Any]]] = {}
    results, failing, agents = Counter[str](), Counter[str](), Counter[str]()
    fixed, last = 0, ""
    for entry in log:
        session, result = str(entry.get("session")), str(entry.get("result"))
        blocks, skipped = sessions.get(session, []), listed(entry.get(SKIPPED))
        if result in ("pass", "inconclusive"):
            fixed += sum(not any(name in skipped for name in failed) for failed in blocks)
        sessions[session] = [*blocks, listed(entry.get(FAILED))] if result == "block" else []
        results[result] += 1
        agents[str(entry.get("agent"))] += 1
        failing.update(map(str, listed(entry.get("failed"))))
        named = (f"; {key}: {', '.join(map(str, listed(entry[key])))}" for key in LOGGED if entry.get(key))
        last = f"{ago(entry['time'])}, {entry.get('agent')}: {RESULT_WORDS.get(result, result)}{''.join(named)}"
    if not sessions:
        return "No stop has been checked yet."
    rows = {
        "Stops checked": sum(results.values()),
        "Sessions": len(sessions),
        '"Done" blocked': results["block"],
        "Then fixed": f"{fixed} ({100 * fixed / results['block']:.0f}%)" if results["block"] else 0,
        "Let go, still failing": results["released"],
        "Most failing": ", ".join(f"{name} ({count})" for name, count in failing.most_common(5)) or "none",
        "Agents": ", ".join(f"{name} ({count})" for name, count in agents.most_common()),
        "Last stop": last,
    }
    return "\n".join(f"{title:<23}{one_line(str(value))}" for title, value in rows.items())


# --- Incidents ---

KEPT_PAGES = 20
MAX_RECORDED = 10_000  # bytes of one check's output
UNKNOWN = "unknown"
PAGE = """\
<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>doneguard incident</title>
<style>
:root { color-scheme: light dark; --line: #8885; --bad: #c62828; --good: #1b7a35; --odd: #8a6100 }
@media (prefers-color-scheme: dark) { :root { --bad: #ff8a80; --good: #7bd88f; --odd: #e8c15a } }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
section { border: 1px solid var(--line); border-radius: 8px; margin: 1rem 0; padding: 0 1rem .5rem }
table { border-collapse: collapse; width: 100% }
th, td { border-bottom: 1px solid var(--line); padding: .3rem .6rem .3rem 0; text-align: left; vertical-align: top }
pre { background: #8881; border-radius: 6px; padding: .6rem; white-space: pre-wrap; font-size: 13px }
pre, p, td:first-child { overflow-wrap: anywhere } td + td, th { white-space: nowrap } h3 { margin: .6rem 0 }
img { max-width: min(100%, 36rem); border: 1px solid var(--line) }
.failed, .block, .released { color: var(--bad) } .passed, .pass { color: var(--good) }
.skipped, .old, .kept, .inconclusive, .claim { color: var(--odd) }
</style>
<h1>doneguard incident</h1>
"""


def failure_titles(outcome: Outcome) -> dict[str, str]:
    """A key and a line for each new failure. One that we could not read is known by the end of its output."""
    if outcome.status == FAILED and not outcome.new:
        return {digest(outcome.job.label, normalised(outcome.output[-4000:], "\0")): outcome.reason}
    return {min(problem_keys(outcome.job, [one])): one.heading[:300] for one in outcome.new}


def check_record(outcome: Outcome) -> dict[str, Any]:
    shortcuts = {one.key: finding_line(one) for one in outcome.findings if one.severity == "block"}
    failures = {**failure_titles(outcome), **shortcuts}
    return {
        **outcome_json(outcome),
        "label": outcome.job.label,
        "output": shortened(details(outcome), MAX_RECORDED),
        "failures": dict(islice(failures.items(), 50)),
        "complete": outcome.status in (PASSED, OLD) or (0 < len(outcome.new) <= 50 and "early" not in outcome.reason),
    }


def record_stop(run: Run, session: str, scope: Scope, outcomes: Sequence[Outcome], facts: Mapping[str, object]) -> None:
    """Keep what a stop found, and the two states that it compared. No command is kept."""
    record = {
        **facts,
        "files": [redact(one_line(path)) for path in scope.changed[:200]],
        "changed": len(scope.changed),
        "checks": [check_record(outcome) for outcome in outcomes],
        "state": save_snapshot(run.tree, run.now),
        "old": save_snapshot(run.tree, scope.old),
    }
    append_record(join(run.tree.store, "stops", session + ".jsonl"), record)


def latest_stops(tree: Tree) -> list[dict[str, Any]]:
    paths = [join(tree.store, "stops", name) for name in entries(join(tree.store, "stops"))]
    stops = list(read_records(max(paths, key=changed_at, default="")))
    stops = [stop for stop in stops if stop.get("version") == FORMAT and "checks" in stop]
    if not stops:
        raise UserError("no stop has been checked in this project in the last 7 days, so there is no incident to show")
    return stops


def failure_history(stops: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """For each failure: the first stop that shows it, and the nearest stops before and after that show its absence."""
    history: dict[str, dict[str, Any]] = {}
    last_clear: dict[str, int] = {}
    kept: set[str] = set()  # no later scan looks at a shortcut that a stop let through
    for number, stop in enumerate(stops, 1):
        for check in stop["checks"]:
            label = check["label"]
            for key, title in check["failures"].items():
                first = {"failure": title, "check": label, "first_seen": number}
                history.setdefault(key, {**first, "last_absent": last_clear.get(label, UNKNOWN)})["gone"] = UNKNOWN
            kept.update(check["failures"] if stop["result"] != "block" and check["status"] == PASSED else ())
            if not check["complete"]:
                continue
            standing_failures = {*check["failures"], *kept}
            for key, entry in history.items():
                if entry["check"] == label and entry["gone"] == UNKNOWN and key not in standing_failures:
                    entry["gone"] = number
            last_clear[label] = number
    still = {key for check in stops[-1]["checks"] for key in check["failures"]}
    return [{**entry, "gone": "still there"} if key in still else entry for key, entry in history.items()]


def tag(name: str, text: object, style: str = "") -> str:
    """An element that holds text, whatever is in it."""
    from html import escape

    return f'<{name} class="{escape(style)}">{escape(printable(str(text)))}</{name}>'


def picture(path: str) -> str:
    from base64 import b64encode

    data = read_bytes(path, 2 * MB)
    if data is None:
        return tag("p", "Its screenshot is no longer kept, or is too large to show.")
    return f'<p><img alt="The page when the test failed" src="data:image/png;base64,{b64encode(data).decode()}"></p>'


def stop_html(number: int, stop: Mapping[str, Any]) -> Iterator[str]:
    more = stop["changed"] - len(stop["files"])
    yield "<section>" + tag("h2", f"Stop {number}: {RESULT_WORDS.get(stop['result'], stop['result'])}", stop["result"])
    yield tag("p", f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(stop['time']))}, {stop['agent']}")
    yield tag("p", f"Changed: {', '.join(stop['files']) or 'nothing'}" + (f" and {more} more" if more else ""))
    if stop["unverified"]:
        yield tag("p", claims_remark(stop["unverified"]), "claim")
    for check in stop["checks"]:
        result = ": ".join(filter(None, ["cached" if check["cached"] else check["status"], check["reason"]]))
        style = OLD if check["failures"] and check["status"] == PASSED else check["status"]
        yield tag("h3", f"{SIGNS[style][0]} {check['label']} {result} ({check['seconds']:.1f} s)", style)
        if check["output"]:
            yield tag("pre", check["output"])
        yield from (picture(path) for path in check["evidence"] if path.endswith((".png", ".jpg")))
    yield "</section>"


def incident_html(stops: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    history = failure_history(stops)
    yield PAGE + tag("p", f"The latest session: {counted(len(stops), 'stop')}, {counted(len(history), 'failure')}.")
    if history:
        columns = ("failure", "check", "last_absent", "first_seen", "gone")
        yield "<table><tr>" + "".join(tag("th", key.replace("_", " ").capitalize()) for key in columns) + "</tr>"
        for entry in history:
            cells = (f"stop {entry[key]}" if isinstance(entry[key], int) else entry[key] for key in columns)
            yield "<tr>" + "".join(tag("td", cell) for cell in cells) + "</tr>"
        yield "</table>"
    for number, stop in enumerate(stops, 1):
        yield from stop_html(number, stop)


def write_incident(tree: Tree, stops: Sequence[Mapping[str, Any]]) -> str:
    path = join(own_folder(tree.root, "incidents"), timestamp() + ".html")
    write_file(path, "\n".join(incident_html(stops)) + "\n</html>\n")
    keep_newest(dirname(path), KEPT_PAGES)
    return path


def replay(tree: Tree, lines: Sequence[Line], stops: Sequence[Mapping[str, Any]]) -> tuple[list[Outcome], Scope, str]:
    """Run today's lines on a copy of the state of the first stop that shows a failure."""
    number = min((entry["first_seen"] for entry in failure_history(stops)), default=0)
    if not number:
        raise UserError("no stop of the latest session failed, so there is nothing to replay")
    state, old = (load_snapshot(tree, stops[number - 1][key]) for key in ("state", "old"))
    if not state or not old:
        raise UserError(f"the state of stop {number} is no longer kept")
    with run_on_copy(Run(tree, state), state, NEVER) as run:
        scope = Scope(old, changed_files(run.tree, old, state))
        jobs = plan(run.tree, state, (line for line in lines if line.mode != "receipt"), scope)
        return run_jobs(run, jobs), scope, f"Replayed stop {number} with today's config, in a temporary copy."


# --- Turns ---

DOD = "DOD.md"


class Event(NamedTuple):
    """One call of a hook, in terms that are the same for every agent."""

    agent: str
    via: str  # which hook entry made the call, where an agent runs more than one
    session: str
    cwd: str
    began: float
    hooks_in: Callable[[str], list[str]]
    deadline: float = NEVER
    prompt: str = ""
    message: str = ""
    command: str = ""
    files: Sequence[str] = ()
    unfinished: bool = False  # aborted, ended in an error, or only planned
    first_try: bool = False  # the agent says that it has not been sent back yet
    workspace: Sequence[str] = ()  # the other folders that the agent has open


class Answer(NamedTuple):
    """A reason to send the agent back, a note for the person, and context for the agent."""

    block: str = ""
    note: str = ""
    context: str = ""


def locate_project(folder: str, known: Mapping[str, Watch]) -> tuple[str, str] | None:
    """The root of the project around a folder, and its config. A linked work tree without one borrows it."""
    root, top = find_root(folder), work_tree_top(folder)
    if root or not top:
        return (root, join(root, CONFIG)) if root else None
    main = dirname(common_folder(top))
    for other in (*known, find_root(join(main, relative(folder, top)).rstrip("/"))):
        other_top = work_tree_top(other) if other else ""
        if other and other_top not in ("", top) and common_folder(other_top) == common_folder(top):
            source = known[other].source if other in known else join(other, CONFIG)
            return join(top, relative(other, other_top)).rstrip("/"), source
    return None


def config_text(source: str) -> str:
    with suppress(UserError):
        return read_config(source)
    return ""


def begin_turn(event: Event, tree: Tree, watch: Watch, now: Snapshot) -> Watch:
    """Note the tree. Shortcuts of an aborted turn still count; what the person has edited since does not."""
    turn = trusted_from = save_snapshot(tree, now)
    trusted, aborted = load_snapshot(tree, watch.trusted), load_snapshot(tree, watch.aborted)
    if trusted and aborted:
        edited = versions_at(tree, now, changed_files(tree, aborted, now))
        trusted_from = save_snapshot(tree, overlay(tree, trusted, edited))
    config, hooks = config_text(watch.source), event.hooks_in(tree.root)
    return watch._replace(turn=turn, trusted=trusted_from, aborted=turn if aborted else "", config=config, hooks=hooks)


def guessed_watch(session: Session, root: str, source: str) -> Watch:
    """For a tree that no start hook has marked: its HEAD when the session started, or else now."""
    tree = open_tree(root)
    mark = head_at(tree, session.started or time.time() + 1) if tree.top else Snapshot("", {}, 0)
    reference = save_snapshot(tree, mark)
    config = texts_at(tree, mark, [CONFIG]).get(CONFIG, "") if session.started else ""
    config = config or config_text(source)
    return Watch(source, reference, provisional=True, turn=reference, trusted=reference, config=config)


@contextmanager
def session_for(event: Event) -> Iterator[Session]:
    """The session, locked, with a watch for the tree that the event comes from."""
    key = digest(event.session or work_tree_top(event.cwd) or find_root(event.cwd))
    with locked(session_path(key) + ".lock", event.deadline):
        session = load_session(key)
        for folder in (event.cwd, *event.workspace):
            project = locate_project(folder, session.watches)
            if project and project[0] not in session.watches:
                session.watches[project[0]] = guessed_watch(session, *project)
            elif project and project[1] == join(project[0], CONFIG):
                session.watches[project[0]] = session.watches[project[0]]._replace(source=project[1])
        yield session._replace(watches={root: watch for root, watch in session.watches.items() if isdir(root)})


def on_start(event: Event) -> Answer:
    """Set the mark. A second start of the same session, after compaction or on resume, keeps it."""
    with session_for(event) as session:
        fresh = [root for root, watch in session.watches.items() if watch.provisional and not session.started]
        for root in fresh:
            tree, watch = open_tree(root), session.watches[root]
            watch = watch if watch.in_turn else begin_turn(event, tree, watch, scan(tree))
            session.watches[root] = watch._replace(mark=watch.turn, provisional=False)
        save_session(session._replace(started=session.started or event.began))
    for root in fresh:
        watch = session.watches[root]
        # As a module it starts from its cached bytecode; as a script it is compiled each time.
        folder, name = os.path.split(os.path.abspath(__file__))
        program = [name] if __name__ == "__main__" else ["-m", __name__]
        spawn([sys.executable, *program, "_baseline", root, watch.source, watch.mark], folder, {})
    for watch in session.watches.values():
        load_config(watch.source)
    return Answer(context=shortened("\n\n".join(filter(None, map(definition_of_done, session.watches))), MAX_MESSAGE))


def definition_of_done(root: str) -> str:
    """What the agent is told of DOD.md, without the comments, which are for the person."""
    text = read_text(root, DOD)
    text = text and redact(printable(re.sub(r"(?s)<!--.*?-->", "", text)), variables(root, "")).strip()
    return text and f"This project's definition of done, from {DOD}:\n\n{text}"


def in_background(root: str, source: str, mark: str) -> None:
    """The detached half of `start`. Its lock file holds its process id, so that a stop can end it."""
    os.nice(5)
    tree = open_tree(root)
    snapshot, lock = load_snapshot(tree, mark), join(tree.store, "locks", "baseline")
    prune_state()
    with locked(lock, within(600)), open(lock, "w") as file:
        print(os.getpid(), file=file, flush=True)
        if snapshot and scan(tree).key == snapshot.key:
            take_baselines(Run(tree, snapshot, within(900)), load_config(source))


def end_baseline(tree: Tree) -> None:
    """Once files have changed, a baseline that is still running can't count, and would only slow the checks."""
    with suppress(OSError, ValueError), open(join(tree.store, "locks", "baseline")) as file:
        if not try_lock(file.fileno()):
            os.kill(int(file.read()), signal.SIGTERM)


def on_prompt(event: Event) -> Answer:
    """Begin a turn, unless one is open. Several agents also call this with our own block text, or after a tool."""
    if not event.prompt.strip() or BLOCK_START in event.prompt:
        return Answer()
    with session_for(event) as session:
        for root, watch in session.watches.items():
            if not watch.in_turn:
                tree = open_tree(root)
                watch = begin_turn(event, tree, watch, scan(tree))
            prompt = f"{watch.prompt}\n{redact(event.prompt[:4000], variables(root, ''))}"[-8000:]
            session.watches[root] = watch._replace(in_turn=True, prompt=prompt)
        if session.watches:
            save_session(session._replace(last_stop={**session.last_stop, "vias": []}))
    return Answer()


# --- Stops ---

MAX_REMINDERS = 4


class Decision(NamedTuple):
    """`result` is block, released, inconclusive, kept or pass. `send` is what the agent must hear."""

    result: str
    send: list[Outcome]
    watch: Watch


def unsent(outcome: Outcome, sent: Collection[str]) -> tuple[Outcome, set[str]]:
    """The part of an outcome that goes to the agent only once and has not yet, with its keys."""
    findings = [one for one in outcome.findings if one.severity == "block" and one.key not in sent]
    old = problem_keys(outcome.job, outcome.old if outcome.status != FAILED else ()) - set(sent)
    return outcome._replace(findings=findings), old | {finding.key for finding in findings}


def decide(watch: Watch, outcomes: Sequence[Outcome], attempts: int) -> Decision:
    """Rules 3, 4 and 6 of a stop."""
    failures = {key for outcome in having(FAILED, outcomes) for key in failure_titles(outcome)}
    parts = [unsent(outcome, watch.sent) for outcome in outcomes]
    send = [part for part, keys in parts if keys or part.status == FAILED]
    blocked = watch._replace(in_turn=True, sent=sorted({*watch.sent, *(key for _, keys in parts for key in keys)}))
    allowed = watch._replace(in_turn=False, attempts=0, reminders=0, prompt="", aborted="")
    if failures and watch.attempts < (min(1, attempts) if failures <= set(watch.released) else attempts):
        return Decision("block", send, blocked._replace(attempts=watch.attempts + 1))
    if failures:
        return Decision("released", [], allowed._replace(released=sorted(failures | set(watch.released))))
    if send and attempts and watch.reminders < MAX_REMINDERS:
        return Decision("block", send, blocked._replace(reminders=watch.reminders + 1))
    kept = having(OLD, outcomes) or any(one.severity == "block" for outcome in outcomes for one in outcome.findings)
    result = "kept" if kept else "inconclusive" if having(SKIPPED, outcomes) else "pass"
    return Decision(result, [], allowed._replace(released=[]))


class Stop(NamedTuple):
    """What a stop found in one work tree."""

    tree: Tree
    now: Snapshot
    outcomes: list[Outcome]
    decision: Decision
    remarks: list[str]
    scope: Scope | None = None  # None if nothing was checked
    unverified: Sequence[str] = ()


def stop_lines(watch: Watch, turn: Scope, keeps_lost: bool) -> tuple[list[Line], list[Outcome]]:
    """Rule 2: the lines to run, with those that this turn lost, and a failure if this turn broke the config."""
    before: list[Line] = []
    with suppress(UserError):
        before = parse_config(watch.config)
    try:
        lines = load_config(watch.source)
    except UserError as error:
        if config_text(watch.source) == watch.config:
            raise
        job = Job(Line(("*",), "", "command", "", "config", 0), "", (CONFIG,), turn)
        return before, [Outcome(job, FAILED, "it can no longer be read", redact(str(error)))]
    return with_lost_lines(before, lines) if keeps_lost else lines, []


def check_turn(event: Event, run: Run, watch: Watch, scope_since: Callable[[str], Scope]) -> list[Outcome]:
    """Run the checks of a stop. What the person's prompt asked for is no shortcut."""
    turn = scope_since(watch.turn)
    asked = "doneguard" in watch.prompt.lower() and is_requested("guardrails", watch.prompt)
    lines, about_config = stop_lines(watch, turn, keeps_lost=not asked)
    end_baseline(run.tree)

    def scope_of(line: Line) -> Scope:
        return scope_since(watch.trusted if line.mode == "cheats" else watch.behind.get(line.identity, watch.mark))

    outcomes = about_config + run_jobs(run, plan_each(run.tree, run.now, [(line, scope_of(line)) for line in lines]))
    lost_hooks = set(watch.hooks) - set(event.hooks_in(run.tree.root))
    guard = guard_findings(watch.config, config_text(watch.source), lost_hooks)

    def is_allowed(finding: Finding) -> bool:
        return asked if finding in guard else is_requested(finding.group, watch.prompt)

    return [as_requested(outcome, is_allowed) for outcome in with_guard(outcomes, guard, turn)]


def with_incoming_guards(tree: Tree, watch: Watch, turn: Scope, now: Snapshot) -> Watch:
    """A config or a hook that a pull or a switch changed is not this turn's doing."""
    began = load_snapshot(tree, watch.turn)
    arrived = set(changed_files(tree, began, now)) - set(turn.changed) if began and began.head != now.head else set()
    hooks = [entry for entry in watch.hooks if entry.split()[0] not in arrived]
    return watch._replace(config=config_text(watch.source) if CONFIG in arrived else watch.config, hooks=hooks)


def recovered(tree: Tree, watch: Watch, now: Snapshot) -> Watch:
    """The watch with HEAD in place of each mark that is gone, or whose commit is."""

    @cache
    def is_lost(reference: str) -> bool:
        mark = load_snapshot(tree, reference)
        return not mark or not (mark.head in ("", now.head) or has_commit(tree.top, mark.head))

    def or_head(reference: str) -> str:
        return save_snapshot(tree, Snapshot(now.head, {}, now.time)) if is_lost(reference) else reference

    behind = {identity: or_head(reference) for identity, reference in watch.behind.items()}
    marks = watch._replace(mark=or_head(watch.mark), turn=or_head(watch.turn), trusted=or_head(watch.trusted))
    return marks._replace(behind=behind, aborted="" if is_lost(watch.aborted) else watch.aborted)


def blind_spots(tree: Tree, watch: Watch, now: Snapshot, changed: Iterable[str]) -> Iterator[str]:
    """Work of this turn that no check can see."""
    if now.stashes > (load_snapshot(tree, watch.turn) or now).stashes and not watch.provisional:
        yield "Work was stashed during this turn, and was not checked."
    for path in changed:
        if now.files.get(path, "").startswith(STAMPED) and is_closed(join(tree.root, path)):
            yield f"The folder {one_line(path)} can't be read, and was not checked."


def stop_in(event: Event, tree: Tree, stored: Watch) -> Stop:
    now = scan(tree)
    watch = recovered(tree, stored, now)
    remarks = ["The session's mark was lost, so only uncommitted changes were checked."] * (watch.mark != stored.mark)

    @cache
    def scope_since(reference: str) -> Scope:
        old = rebuilt(tree, load_snapshot(tree, reference) or at_commit(now.head), now, watch.unchecked)
        return Scope(old, changed_files(tree, old, now))

    def unchecked(*remarks: str) -> Stop:
        resting = watch._replace(in_turn=False, attempts=0, aborted=save_snapshot(tree, now))
        return Stop(tree, now, [], Decision("", [], resting), list(remarks))

    if event.unfinished:
        return unchecked(*remarks)
    turn = scope_since(watch.turn)
    remarks += blind_spots(tree, watch, now, turn.changed)
    watch = with_incoming_guards(tree, watch, turn, now)
    guards_stand = config_text(watch.source) == watch.config and set(watch.hooks) <= set(event.hooks_in(tree.root))
    if not turn.changed and guards_stand and not (watch.attempts or watch.reminders):
        return Stop(tree, now, [], Decision("", [], watch._replace(in_turn=False, prompt="")), remarks)
    run = Run(tree, now, event.deadline)
    try:
        outcomes = check_turn(event, run, watch, scope_since)
    except UserError as error:
        return unchecked(f"nothing was checked: {redact(str(error))}")
    decision = decide(watch, outcomes, number_from("DONEGUARD_MAX_ATTEMPTS", 3))
    unverified = unverified_claims(run, event.message, outcomes) if event.message else []
    if unverified:
        remarks.append(claims_remark(unverified))
    stop = Stop(tree, now, outcomes, decision, remarks, scope_since(watch.mark), unverified)
    return stop if decision.result == "block" else after_stop(event, stop, scope_since(watch.mark))


def after_stop(event: Event, stop: Stop, scope: Scope) -> Stop:
    """Rules 5 and 6: the turn is over. The mark moves unless a check still fails, and never past unchecked work."""
    tree, now, remarks = stop.tree, stop.now, list(stop.remarks)
    watch = begin_turn(event, tree, stop.decision.watch, now)._replace(provisional=False)
    if stop.decision.result != "released":
        mark = watch.turn
        if altered := altered_since(tree, now, scope.changed):
            mark = save_snapshot(tree, overlay(tree, now, versions_at(tree, scope.old, altered)))
            remarks.append(f"Changed while the checks ran, so still pending: {one_line(', '.join(altered[:20]))}")
        skipped = {one.job.line.identity for one in having(SKIPPED, stop.outcomes) if one.job.line.mode != "cheats"}
        watch = watch._replace(
            mark=mark,
            behind={identity: watch.behind.get(identity, watch.mark) for identity in skipped},
            unchecked=left_behind(tree, load_snapshot(tree, watch.mark) or now, now, watch.unchecked),
        )
    return stop._replace(decision=stop.decision._replace(watch=watch), remarks=remarks)


def answer_for(event: Event, session: Session, stop: Stop) -> Answer:
    result, send, watch = stop.decision
    log = join(stop.tree.store, "logs", session.key + ".log")
    where = f"\nThese checks ran in {one_line(stop.tree.root)}" if len(session.watches) > 1 else ""
    if result in ("block", "released"):
        log = log if keep(log, full_log(stop.outcomes)) else "no file, because the log could not be written"
    if result == "block":
        count = f" (attempt {watch.attempts})" if having(FAILED, send) else ""
        evidence = "\n".join(f"doneguard: {outcome.evidence}" for outcome in send if outcome.evidence)
        return Answer(block_message(send, stop.now.head, count, log + where), evidence)
    remarks = list(stop.remarks)
    if result == "released":
        remarks.insert(0, f"✗ The agent was let go while checks still fail. The full output is in {log}")
    if session.lost:
        remarks.append("The session's record was unreadable, so only uncommitted changes were checked.")
    return Answer(note=person_note(stop.outcomes, max(0, time.time() - event.began), remarks))


def log_stop(event: Event, session: Session, stops: Sequence[Stop]) -> None:
    for stop in stops:
        facts = {"agent": event.agent, "result": stop.decision.result, "unverified": stop.unverified}
        if stop.scope:
            record_stop(Run(stop.tree, stop.now), session.key, stop.scope, stop.outcomes, facts)
    outcomes = [outcome for stop in stops for outcome in stop.outcomes]
    results = {stop.decision.result for stop in stops}
    if outcomes or session.last_stop.get("block"):
        result = next((one for one in ("block", "released", "kept", "inconclusive") if one in results), "pass")
        names = {status: sorted({one.job.line.name for one in having(status, outcomes)}) for status in LOGGED}
        names[FAILED] += {one.job.line.name for stop in stops for one in stop.decision.send if one.findings}
        append_record(log_path(), {"agent": event.agent, "session": session.key[:12], "result": result, **names})


def is_same_stop(event: Event, last: Mapping[str, Any], trees: Iterable[Tree]) -> bool:
    """Whether this call overlapped the last one, or is the same stop arriving through another hook."""
    ended, vias = last.get("ended"), listed(last.get("vias"))
    if not isinstance(ended, float) or not vias:
        return False
    overlapped = event.began <= ended <= time.time()
    if overlapped and last.get("block"):
        return True
    through_another = event.via not in vias and 0 < event.began - ended < 30
    return (overlapped or through_another) and last.get("keys") == [scan(tree).key for tree in trees]


def on_stop(event: Event) -> Answer:
    with session_for(event) as session:
        trees, last = [open_tree(root) for root in session.watches], session.last_stop
        if not trees:
            return Answer()
        if is_same_stop(event, last, trees):
            save_session(session._replace(last_stop={**last, "vias": [*last["vias"], event.via]}))
            return Answer(str(last.get("block")), str(last.get("note")))
        stops = [stop_in(event, tree, session.watches[tree.root]) for tree in trees]
        answers = [answer_for(event, session, stop) for stop in stops]
        block = "\n\n".join(shares([one.block for one in answers if one.block], MAX_MESSAGE))
        note = "\n".join(one.note for one in answers if one.note)
        if any(stop.decision.result for stop in stops):
            log_stop(event, session, stops)
        last = {"ended": time.time(), "vias": [event.via], "keys": [stop.now.key for stop in stops]}
        watches = {stop.tree.root: stop.decision.watch for stop in stops}
        saved = save_session(session._replace(watches=watches, last_stop={**last, "block": block, "note": note}))
    if block and not saved and not event.first_try:
        # With nowhere to count attempts, the agent's own flag is the only way out.
        return Answer(note="doneguard: ✗ Checks still fail. The agent was let go, because no state can be saved.")
    return Answer(block, note)


# --- Eager hooks ---


def on_edit(event: Event) -> Answer:
    """With --eager: scan the file that was just edited. The stop still decides, so this only tells the agent."""
    with session_for(event) as session:
        watches = session.watches
    findings: list[Finding] = []
    for root, watch in watches.items():
        paths = [os.path.realpath(join(event.cwd, path)) for path in event.files]
        tree, own = open_tree(root), [relative(path, root) for path in paths if is_under(path, root)]
        lines = [line for line in load_config(watch.source) if line.mode == "cheats"]
        now = scan(tree)
        scope = Scope(rebuilt(tree, load_snapshot(tree, watch.trusted) or at_commit(now.head), now), own)
        outcomes = run_jobs(Run(tree, now, event.deadline), plan(tree, now, lines, scope))
        found_here = (one for outcome in outcomes for one in unsent(outcome, watch.sent)[0].findings)
        findings += [one for one in found_here if not is_requested(one.group, watch.prompt)]
    lines_told = (f"{finding_line(one)}: {SHORTCUT_ADVICE[one.group]}" for one in findings[:20])
    return Answer(context="doneguard: this edit looks like a shortcut.\n" + "\n".join(lines_told) if findings else "")


def shell_steps(command: str) -> list[list[str]]:
    """The words of each simple command in a shell text. Here-documents go, and quoted prose becomes `_`."""

    def unquoted(word: re.Match[str]) -> str:
        return word[0].strip("'\"") if re.fullmatch(r"['\"][\w./=-]+['\"]", word[0]) else "_"

    text = re.sub(r"<<-? *['\"]?(\w+)['\"]?[^\n]*\n[\s\S]*?\n\s*\1\b", "", command)
    return [step.split() for step in re.split(r"[;&|\n(){}]", re.sub(QUOTED, unquoted, text))]


def git_commits(command: str) -> Iterator[tuple[str, list[str]]]:
    """The folder and the options of each `git commit` in a shell command."""
    commit = r"(?:(?:\w+=\S*|env|command|time|then|do) )*(?:\S*/)?git((?: -[cC] \S+| -\S+)*) commit( .*)?"
    folder = ""
    for words in shell_steps(command):
        if words[:1] == ["cd"] and words[1:]:
            folder = join(folder, words[1])
        elif call := re.fullmatch(commit, " ".join(words)):
            options = re.sub(r"( -[a-zA-Z]*[mFCc]) \S+", r"\1", call[2] or "").partition(" -- ")[0].split()
            if re.search(r"(?i)core\.hookspath|\b(HUSKY=0|DONEGUARD_OFF=)", call[0]):
                options.append("--no-verify")
            yield join(folder, *re.findall(r"-C (\S+)", call[1])), options


def on_shell(event: Event) -> Answer:
    """With --eager: refuse a commit that skips its hooks, or whose checks fail."""
    for folder, options in git_commits(event.command):
        project = locate_project(os.path.realpath(join(event.cwd, folder)), {})
        if not project:
            continue
        if any(re.match(r"--no-veri|-[aeiopqsv]*n", option) for option in options):
            return Answer("doneguard: this commit skips its hooks. Commit with them on, and fix what they report.")
        tree = open_tree(project[0])
        now = scan(tree)
        scope = Scope(at_commit(now.head), sorted(now.files))
        jobs = plan(tree, now, load_config(project[1]), scope)
        if failed := having(FAILED, run_jobs(Run(tree, now, event.deadline), jobs)):
            return Answer(block_message(failed, now.head, ", and only then commit", "the output of `doneguard check`"))
    return Answer()


# --- Plugins ---

PLUGIN_START = """\
// Written by `doneguard init`; `doneguard uninstall` removes it.
import { execFile } from "node:child_process"

const doneguard = (command, payload) =>
  new Promise((done) => {
    const args = [...command.split(" "), "--agent", "AGENT"]
    const child = execFile("doneguard", args, { timeout: 600000 }, (error, output) =>
      done(error ? { systemMessage: `doneguard did not run: ${error.message}` } : JSON.parse(output || "{}")))
    child.stdin.on("error", () => {}).end(JSON.stringify(payload))
  })
const eager = EAGER
"""
OPENCODE_PLUGIN = """
export const Doneguard = async ({ client, directory: cwd }) => {
  const subagents = new Set(), working = new Set(), failed = new Set(), choices = new Map()
  let started
  return {
    "chat.message": async ({ sessionID: session_id }, { message: { agent, model }, parts }) => {
      if (subagents.has(session_id)) return
      choices.set(session_id, { agent, model })
      working.add(session_id)
      failed.delete(session_id)
      await started
      await doneguard("hook prompt", { session_id, cwd, prompt: parts.map((part) => part.text).join("\\n") })
    },
    "experimental.chat.system.transform": async (_, { system }) => {
      const context = (await started)?.context
      if (context) system.push(context)
    },
    "tool.execute.before": async ({ tool, sessionID: session_id }, { args }) => {
      const reply = eager && tool === "bash" && (await doneguard("hook shell", { session_id, cwd, tool_input: args }))
      if (reply.reason) throw new Error(reply.reason)
    },
    "tool.execute.after": async ({ tool, sessionID: session_id, args }, result) => {
      const edits = eager && /edit|write|patch/.test(tool)
      const reply = edits && (await doneguard("hook edit", { session_id, cwd, tool_input: args }))
      if (reply.context) result.output += `\\n${reply.context}`
    },
    event: async ({ event: { type, properties } }) => {
      const session_id = properties?.sessionID ?? properties?.info?.id
      if (type === "session.created" && properties.info?.parentID) subagents.add(session_id)
      if (subagents.has(session_id)) return
      if (type === "session.created") started = doneguard("start", { session_id, cwd })
      if (type === "session.error") failed.add(session_id)
      if (type !== "session.idle" || !working.delete(session_id)) return // idle can fire twice
      const status = failed.delete(session_id) ? "aborted" : "completed"
      const { reason, systemMessage } = await doneguard("verify", { session_id, cwd, status })
      const body = { ...choices.get(session_id), parts: [{ type: "text", text: reason }] }
      if (reason) await client.session.prompt({ path: { id: session_id }, body })
      else if (systemMessage) await client.tui.showToast({ body: { message: systemMessage, variant: "info" } })
    },
  }
}
"""
PI_PLUGIN = """
export default function (pi) {
  const call = (command, ctx, more) =>
    doneguard(command, { session_id: ctx.sessionManager.getSessionId(), cwd: ctx.cwd, ...more })
  pi.on("session_start", async (_, ctx) => {
    const { context } = await call("start", ctx)
    if (context) pi.sendMessage({ customType: "doneguard", content: context, display: false })
  })
  pi.on("input", async ({ text }, ctx) => void (await call("hook prompt", ctx, { prompt: text })))
  pi.on("tool_call", async ({ toolName, input }, ctx) => {
    const { reason } = eager && toolName === "bash" && (await call("hook shell", ctx, { tool_input: input }))
    if (reason) return { block: true, reason }
  })
  pi.on("tool_result", async ({ toolName, input, content }, ctx) => {
    const { context } = eager && /edit|write/.test(toolName) && (await call("hook edit", ctx, { tool_input: input }))
    if (context) return { content: [...content, { type: "text", text: context }] }
  })
  pi.on("agent_before_settle", async ({ outcome, entries }, ctx) => {
    const { reason, systemMessage } = await call("verify", ctx, { status: outcome })
    const entry = { type: "custom_message", customType: "doneguard", content: reason, display: true }
    if (reason) return { entries: [...entries, entry], continue: true }
    if (systemMessage) ctx.ui.notify(systemMessage, "info")
  })
}
"""
AMP_PLUGIN = """
export default function (amp) {
  const call = (command, event, more) =>
    doneguard(command, { session_id: event.thread?.id, cwd: process.cwd(), ...more })
  amp.on("session.start", async (event) => void (await call("start", event)))
  amp.on("agent.end", async (event) => {
    const { reason } = await call("verify", event, { status: event.status })
    if (reason) return { action: "continue", userMessage: reason }
  })
}
"""

# --- Agents ---

EVENTS = {
    "start": "SessionStart",
    "prompt": "UserPromptSubmit",
    "stop": "Stop",
    "edit": "PostToolUse",
    "shell": "PreToolUse",
}


class Settings(NamedTuple):
    """A file that holds hooks: the keys that lead to its events, and what a new one starts with."""

    path: str
    keys: tuple[str, ...] = ("hooks",)
    preset: Mapping[str, object] = {}


class Hook(NamedTuple):
    """One hook to write. The timeout is in the agent's own unit."""

    event: str
    command: str
    timeout: int
    matcher: str


def nested_entry(hook: Hook) -> dict[str, object]:
    handler = {"type": "command", "command": hook.command, "timeout": hook.timeout}
    return {**({"matcher": hook.matcher} if hook.matcher else {}), "hooks": [handler]}


def copilot_entry(hook: Hook) -> dict[str, object]:
    return {"type": "command", "bash": hook.command, "timeoutSec": hook.timeout}


def cursor_entry(hook: Hook) -> dict[str, object]:
    return {"command": hook.command, "timeout": hook.timeout, **({"loop_limit": None} if hook.event == "stop" else {})}


def kiro_entry(hook: Hook) -> dict[str, object]:
    action = {"type": "command", "command": hook.command}
    return {"name": f"doneguard-{hook.event}", "trigger": hook.event, "action": action, "timeout": hook.timeout}


# A reply is a JSON template in which TEXT stands for the message and EVENT for the event's name.
BLOCK = '{"decision": "block", "reason": TEXT}'
DENY = '{"decision": "deny", "reason": TEXT}'
REFUSAL = '"permissionDecision": "deny", "permissionDecisionReason": TEXT'


class Agent(NamedTuple):
    """One coding agent. `settings` lists the files that it reads; we write the first unless another must be used."""

    title: str
    program: str
    folder: str
    settings: tuple[Settings, ...]
    step: str = "Restart it."
    events: Mapping[str, str] = EVENTS
    matchers: Mapping[str, str] = {}
    entry: Callable[[Hook], dict[str, object]] = nested_entry
    plugin: str = ""
    companions: Mapping[str, str] = {}  # other files that it needs
    timeout: int = 600  # seconds that we allow a stop
    default_timeout: int = 600  # seconds that it allows one when no timeout is written
    unit: int = 1  # its timeout's units in a second
    block: str = BLOCK
    note: str = '{"systemMessage": TEXT}'
    allow: str = ""
    context: str = '{"hookSpecificOutput": {"hookEventName": EVENT, "additionalContext": TEXT}}'
    refuse: str = '{"hookSpecificOutput": {"hookEventName": EVENT, ' + REFUSAL + "}}"
    signs: tuple[str, ...] = ()  # payload keys that only it sends
    reads_claude: bool = False
    at_top: bool = False  # it reads hooks only at the top of the work tree
    first_hides_rest: bool = False  # making the first settings file would hide the hooks in the others
    switch: str = r'"disableAllHooks"\s*:\s*true'  # what turns its hooks off
    trust: tuple[str, str] | None = None  # the file in HOME that lists trusted folders, and the pattern for one
    skills: str = ".agents/skills"
    reviewer: tuple[str, str] | None = None  # the file of a subagent, and the setting that keeps it from writing


def plugin_agent(title: str, program: str, path: str, plugin: str, step: str) -> Agent:
    agent = Agent(title, program, path.split("/")[0], (Settings(path),), step, plugin=plugin)
    return agent._replace(context='{"context": TEXT}', refuse=BLOCK)


def some_events(*kinds: str) -> dict[str, str]:
    return {kind: EVENTS[kind] for kind in kinds}


GOOSE_PLUGIN = '{"name": "doneguard", "version": "1.0.0", "description": "Written by `doneguard init`"}\n'
AGENTS = {
    "claude": Agent(
        "Claude Code",
        "claude",
        ".claude",
        (Settings(".claude/settings.local.json"), Settings(".claude/settings.json")),
        "Start a new session, and trust the folder if it asks.",
        matchers={"edit": "Edit|Write|MultiEdit", "shell": "Bash"},
        skills=".claude/skills",
        reviewer=(".claude/agents/doneguard-reviewer.md", "tools: Read, Grep, Glob"),
    ),
    "codex": Agent(
        "Codex",
        "codex",
        ".codex",
        (Settings(".codex/hooks.json"),),
        "Restart it, trust the project, and approve each hook in /hooks. Until then it skips them silently.",
        matchers={"edit": "apply_patch", "shell": "Bash"},
        signs=("turn_id",),
        reviewer=(".codex/agents/doneguard-reviewer.toml", 'sandbox_mode = "read-only"'),
        switch=r"(?m)^\s*(features\.)?hooks\s*=\s*false",
        trust=(".codex/config.toml", r'FOLDER"\]\s*trust_level\s*=\s*"trusted"'),
    ),
    "gemini": Agent(
        "Gemini CLI",
        "gemini",
        ".gemini",
        (Settings(".gemini/settings.json"),),
        "Restart it in the project's root, and trust the folder.",
        {
            "start": "SessionStart",
            "prompt": "BeforeAgent",
            "stop": "AfterAgent",
            "edit": "AfterTool",
            "shell": "BeforeTool",
        },
        {"edit": "write_file|replace", "shell": "run_shell_command"},
        default_timeout=60,
        unit=1000,
        allow="{}",
        refuse=DENY,
        signs=("prompt_response",),
        reviewer=(".gemini/agents/doneguard-reviewer.md", "tools: [read_file, grep_search, glob]"),
        switch=r'"hooksConfig"\s*:\s*\{[^}]*"enabled"\s*:\s*false',
        trust=(".gemini/trustedFolders.json", r'FOLDER(/[^/"]*"\s*:\s*"TRUST_PARENT|"\s*:\s*"TRUST_)'),
    ),
    "copilot": Agent(
        "Copilot CLI",
        "copilot",
        ".copilot",
        (Settings(".github/hooks/doneguard.json", preset={"version": 1}),),
        "Restart it, and trust the folder. Until then it skips the hooks silently.",
        {
            "start": "sessionStart",
            "prompt": "userPromptSubmitted",
            "stop": "agentStop",
            "edit": "postToolUse",
            "shell": "preToolUse",
        },
        entry=copilot_entry,
        default_timeout=30,
        note='{"type": "progress", "message": TEXT}',
        context='{"additionalContext": TEXT}',
        refuse="{" + REFUSAL + "}",
        signs=("stopReason", "stop_reason", "initial_prompt", "tool_result", "toolName"),
        reads_claude=True,
        at_top=True,
        reviewer=(".github/agents/doneguard-reviewer.agent.md", "tools: [read, search]"),
        trust=(".copilot/config.json", 'FOLDER"'),
    ),
    "droid": Agent(
        "Droid",
        "droid",
        ".factory",
        (Settings(".factory/hooks.json", ()), Settings(".factory/settings.json")),
        matchers={"edit": "Create|Edit|ApplyPatch", "shell": "Execute"},
        default_timeout=60,
        signs=("tool_execution_count",),
        first_hides_rest=True,
        skills=".factory/skills",
        reviewer=(".factory/droids/doneguard-reviewer.md", "tools: read-only"),
        switch=r'"hooksDisabled"\s*:\s*true',
    ),
    "qwen": Agent(
        "Qwen Code",
        "qwen",
        ".qwen",
        (Settings(".qwen/settings.json"),),
        "Restart it in the project's root.",
        matchers={"edit": "write_file|edit", "shell": "run_shell_command"},
        timeout=55,  # it aborts the turn at 60 s, whatever the setting
        default_timeout=55,
        unit=1000,
        allow="{}",
        signs=("context_limit", "submitted_prompt"),
        skills=".qwen/skills",
        reviewer=(".qwen/agents/doneguard-reviewer.md", "tools:\n  - read_file\n  - grep_search\n  - glob"),
    ),
    "opencode": plugin_agent(
        "OpenCode",
        "opencode",
        ".opencode/plugins/doneguard.js",
        OPENCODE_PLUGIN,
        "Restart it. `opencode run` exits before it can be sent back.",
    )._replace(
        reviewer=(".opencode/agents/doneguard-reviewer.md", "mode: subagent\npermission:\n  edit: deny\n  bash: deny")
    ),
    "pi": plugin_agent(
        "Pi", "pi", ".pi/extensions/doneguard.ts", PI_PLUGIN, "Restart it in the project's root, and trust the project."
    ),
    "cursor": Agent(
        "Cursor",
        "cursor",
        ".cursor",
        (Settings(".cursor/hooks.json", preset={"version": 1}),),
        "Trust the workspace.",
        {"start": "sessionStart", "prompt": "beforeSubmitPrompt", "stop": "stop", "shell": "beforeShellExecution"},
        entry=cursor_entry,
        block='{"followup_message": TEXT}',
        note="",
        allow="{}",
        context='{"additional_context": TEXT}',
        refuse='{"permission": "deny", "agent_message": TEXT, "user_message": TEXT}',
        signs=("cursor_version",),
        reviewer=(".cursor/agents/doneguard-reviewer.md", "readonly: true"),
        reads_claude=True,
    ),
    "devin": Agent(
        "Devin CLI",
        "devin",
        ".devin",
        (Settings(".devin/hooks.v1.json", ()),),
        matchers={"edit": "edit|write|apply_patch", "shell": "exec"},
        note="",
        refuse=BLOCK,
        reads_claude=True,
    ),
    "kiro": Agent(
        "Kiro",
        "kiro-cli",
        ".kiro",
        (Settings(".kiro/hooks/doneguard.json", preset={"version": "v1"}),),
        events=some_events("start", "stop"),
        entry=kiro_entry,
        default_timeout=60,
        note="",
        context="",
        signs=("assistant_response",),
        skills=".kiro/skills",
    ),
    "amp": plugin_agent("Amp", "amp", ".amp/plugins/doneguard.ts", AMP_PLUGIN, "Restart it."),
    "goose": Agent(
        "goose",
        "goose",
        ".config/goose",
        (Settings(".agents/plugins/doneguard/hooks/hooks.json"),),
        events=some_events("start", "stop"),
        companions={".agents/plugins/doneguard/plugin.json": GOOSE_PLUGIN},
        default_timeout=30,
        note="",
        context="",
        signs=("event",),
    ),
    "openhands": Agent(
        "OpenHands",
        "openhands",
        ".openhands",
        (Settings(".openhands/hooks.json"),),
        events=some_events("start", "stop"),
        default_timeout=60,
        block=DENY,
        note="",
        context="",
        signs=("event_type",),
    ),
}
# VS Code runs Copilot's hooks and Claude Code's, and obeys only its own reply.
VSCODE = AGENTS["claude"]._replace(
    settings=AGENTS["copilot"].settings,
    block='{"hookSpecificOutput": {"hookEventName": "Stop", "decision": "block", "reason": TEXT}}',
)


# --- Installed hooks ---

OUR_HOOK = r"""(?<![\w-])doneguard(?:\.py)?\\?['"]? +(start|verify|hook +\w+)\b"""


def our_handlers(node: Node, trail: tuple[Node, ...] = ()) -> Iterator[tuple[str, tuple[Node, ...]]]:
    """Each hook entry that calls doneguard: its kind, and the nodes from the top of the file down to it."""
    texts = (dig(node.value, *key.split(".")) for key in ("command", "bash", "action.command"))
    call = next((match for text in texts if isinstance(text, str) and (match := re.search(OUR_HOOK, text))), None)
    if call and trail and isinstance(trail[-1].value, list):
        yield call[1].split()[-1].replace("verify", "stop"), (*trail, node)
        return
    for member in node.members.values():
        yield from our_handlers(member, (*trail, node))


@cache
def handlers_in(text: str) -> dict[str, dict[str, Any]]:
    """Our entries by kind, each with the keys that lead to it as "under"."""
    with suppress(ValueError, RecursionError):
        found = our_handlers(parse_jsonc(text)) if "doneguard" in text else ()
        return {kind: {**trail[-1].value, "under": keys_along(trail)} for kind, trail in found}
    return {}


def keys_along(trail: Sequence[Node]) -> list[str]:
    steps = (key for outer, inner in zip(trail, trail[1:]) for key, one in outer.members.items() if one is inner)
    return [key for key in steps if isinstance(key, str)]


def hooks_folder(root: str, agent: Agent) -> str:
    return (agent.at_top and work_tree_top(root)) or root


def installed_hooks(root: str, agent: Agent) -> dict[str, dict[str, Any]]:
    """Our entries in an agent's settings, by kind."""
    texts = [read_text(hooks_folder(root, agent), settings.path) for settings in reversed(agent.settings)]
    if agent.plugin:
        return {"stop": {"plugin": digest(texts)}} if '"verify"' in texts[0] else {}
    return {kind: handler for text in texts for kind, handler in handlers_in(text).items()}


def switched_off(folder: str, agent: Agent) -> str:
    """The file below a folder that turns the agent's hooks off, if any does."""
    names = ("settings.json", "settings.local.json", "config.toml", "config.json")
    paths = (join(folder, agent.folder, name) for name in names)
    texts = ((path, re.sub(r"(?m)^\s*//.*", "", text)) for path in paths if (text := read_text(path)))
    return next((path for path, text in texts if re.search(agent.switch, text)), "")


def hook_entries(root: str) -> list[str]:
    """Our working hooks as "FILE KIND HASH", so that the loss or the change of one shows."""
    found = []
    for agent in AGENTS.values():
        hooks = installed_hooks(root, agent)
        if hooks and not switched_off(root, agent):
            found += [f"{agent.settings[0].path} {kind} {digest(handler)}" for kind, handler in hooks.items()]
    return found


def seconds_allowed(agent: Agent, host: Agent, folder: str, kind: str) -> float:
    """Rule 7: how long we may take, a margin short of the timeout that is really written in the host's settings."""
    handler = installed_hooks(find_root(folder) or folder, host).get(kind, {"timeout": host.timeout * host.unit})
    written = handler.get("timeout", handler.get("timeoutSec"))
    seconds: float = agent.default_timeout
    if isinstance(written, (int, float)) and written > 0:
        seconds = written / host.unit if written >= 1000 or host is not AGENTS["qwen"] else written
    seconds = min(seconds, agent.timeout if agent.timeout < 600 else DAY)
    return max(seconds / 2, seconds * 0.97 - 5)


# --- Payloads and replies ---

MAX_PAYLOAD = 32 * MB
# Where each fact is found in the agents' payloads. The first that is there counts.
PAYLOAD_KEYS = {
    "session": ("session_id", "sessionId", "conversation_id", "properties.sessionID", "input.sessionID", "thread.id"),
    "cwd": ("cwd", "working_dir", "properties.info.directory"),
    "prompt": ("prompt", "message", "text"),
    "message": ("last_assistant_message", "prompt_response", "assistant_response"),
    "command": ("tool_input.command", "toolArgs.command", "command"),
    "file": ("tool_input.file_path", "tool_input.path", "tool_input.filePath", "toolArgs.path", "file_path"),
    "status": ("status", "outcome", "stopReason", "stop_reason"),
    "mode": ("permission_mode", "composer_mode"),
}
PROJECT_VARIABLES = ("DEVIN_PROJECT_DIR", "CURSOR_PROJECT_DIR", "OPENHANDS_PROJECT_DIR")


def caller(named: str, payload: Mapping[str, Any], kind: str) -> str:
    """Who is calling. The payload counts before the environment, which leaks from one agent into another."""
    signed = next((name for name, agent in AGENTS.items() if not payload.keys().isdisjoint(agent.signs)), "")
    if named not in ("", "claude", "copilot"):
        return named
    if signed and named != "copilot":
        return signed
    names_event = not payload.keys().isdisjoint(("hook_event_name", "hookEventName"))
    if "timestamp" in payload and names_event and not signed and (kind == "stop" or "COPILOT_CLI" not in os.environ):
        return "vscode"
    if named == "copilot" or "timestamp" in payload:
        return "copilot"
    return "devin" if "DEVIN_PROJECT_DIR" in os.environ and "transcript_path" not in payload else "claude"


def read_payload() -> dict[str, Any]:
    """The JSON object on stdin, without waiting for an end that may never come. Of a damaged one, its first texts."""
    data, deadline = bytearray(), within(5)
    with suppress(OSError, ValueError):
        while not os.isatty(0) and len(data) < MAX_PAYLOAD and time.monotonic() < deadline:
            chunk = os.read(0, MB) if select.select([0], [], [], 1.5)[0] else b""
            data += chunk
            if not chunk or chunk.rstrip().endswith(b"}"):
                with suppress(ValueError, RecursionError):
                    value = json.loads(data)
                    return value if isinstance(value, dict) else {}
            if not chunk:
                break
    return dict(reversed(re.findall(r'"(\w+)"\s*:\s*"([^"\\]*)"', as_text(bytes(data[:10_000])))))


def read_event(name: str, via: str, payload: Mapping[str, Any], began: float) -> Event:
    def fact(kind: str) -> str:
        values = (dig(payload, *key.split(".")) for key in PAYLOAD_KEYS[kind])
        return next((value for value in values if value and isinstance(value, str)), "")

    folders = [fact("cwd"), *listed(payload.get("workspace_roots")), *map(os.environ.get, PROJECT_VARIABLES)]
    found = [folder for folder in folders if isinstance(folder, str) and isdir(folder)]
    cwd = next((folder for folder in found if find_root(os.path.realpath(folder))), "")
    with suppress(OSError):
        found.append(os.getcwd())
    cwd = cwd or (found[0] if found else join("/", fact("cwd")))  # even our own folder may have been deleted
    patched = re.findall(r"(?m)^\*\*\* (?:Add|Update) File: (.+)", fact("command"))
    return Event(
        name,
        via,
        fact("session"),
        os.path.realpath(cwd),
        began,
        hook_entries,
        workspace=[os.path.realpath(one) for one in listed(payload.get("workspace_roots")) if one in found],
        prompt=fact("prompt"),
        message=fact("message"),
        command=fact("command"),
        files=[*filter(None, [fact("file")]), *patched],
        unfinished=bool(re.match("abort|error|cancel|interrupt", fact("status"))) or fact("mode") in ("plan", "spec"),
        first_try=payload.get("stop_hook_active", payload.get("loop_count")) in (False, 0),
    )


def reply(agent: Agent, kind: str, answer: Answer) -> str:
    choices = (
        (answer.block, agent.refuse if kind == "shell" else agent.block),
        (answer.context, agent.context),
        (answer.note, agent.note),
    )
    text, template = next(((text, template) for text, template in choices if text and template), ("", agent.allow))
    values = {"TEXT": text, "EVENT": agent.events.get(kind, "")}
    filled = re.sub("TEXT|EVENT", lambda word: json.dumps(values[word[0]]), template)
    if answer.block and answer.note and "systemMessage" in agent.note:
        return json.dumps({**json.loads(filled), "systemMessage": answer.note})
    return filled


# --- Hook files ---

HOOK_COMMANDS = {
    "start": "start",
    "prompt": "hook prompt",
    "stop": "verify",
    "edit": "hook edit",
    "shell": "hook shell",
}
EAGER = ("edit", "shell")
RULES = """\
<!-- doneguard:start -->
## Before you say that you are done

Run `doneguard check`, and fix what it reports. Do not skip, delete or weaken a test or a check to make it pass.
<!-- doneguard:end -->
"""
RULES_MARKED = r"<!-- doneguard:start -->.*?<!-- doneguard:end -->(?:\r?\n)?"
# The line break above the block goes with it, unless that would join two lines.
RULES_BLOCK = rf"(?s)(?:(?<=\n)\r?\n|\r?\n(?={RULES_MARKED}\Z))?{RULES_MARKED}"
WRITTEN_BY = "Written by `doneguard init"
GIT_HOOK = """\
#!/bin/sh
# Written by `doneguard init git`; `doneguard uninstall git` removes it.
{guard}\
command -v doneguard >/dev/null || {{ echo "doneguard is not on PATH: this commit was not checked" >&2; exit 0; }}
exec doneguard check --staged
"""


class Setup(NamedTuple):
    """What `init` would do for one target: the new text of files, None for one to remove, and what is left to do."""

    files: Mapping[str, str | None]
    step: str = ""


class Options(NamedTuple):
    eager: bool = False
    owner: str = ""
    agents: Sequence[str] = ()  # those that this run hooks


def exact_text(path: str) -> str | None:
    """A file's text with nothing repaired, so that writing it back gives the same bytes. None if it is absent."""
    data = read_bytes(path)
    if data is None and os.path.lexists(path):
        raise UserError(f"{path} is left alone: it is not a readable file of at most {MAX_FILE // MB} MB")
    if data and b"\0" in data:
        raise UserError(f"{path} is left alone: it is not UTF-8 text (UTF-16?). Save it as UTF-8.")
    return None if data is None else data.decode("utf-8", "surrogateescape")


def with_paragraph(text: str | None, added: str) -> str:
    return text + f"\n{added}".replace("\n", newline_of(text)) if text else added


def signed(text: str, target: str, comment: str) -> str:
    """A text with a last line by which `uninstall` knows that we wrote it, and that no one has edited it since."""
    return text + comment.format(
        f"{WRITTEN_BY} {target}`; `doneguard uninstall` removes it if unedited: {digest(text)[:8]}"
    )


def is_unedited(path: str) -> bool:
    text, newline, last = read_text(path).replace("\r\n", "\n").rstrip("\n").rpartition("\n")
    return WRITTEN_BY in last and digest(text + newline)[:8] in last


def unless_edited(files: Mapping[str, str]) -> dict[str, str | None]:
    return {path: text for path, text in files.items() if not os.path.lexists(path) or is_unedited(path)}


def hook_command(name: str, kind: str) -> str:
    """Claude Code's entries name no agent, because others run them too."""
    command = f"doneguard {HOOK_COMMANDS[kind]}" + ("" if name == "claude" else f" --agent {name}")
    # Gemini takes a missing command for a block, and Copilot refuses the tool when a hook before it fails.
    if name == "gemini" or kind == "shell":
        return command + """ 2>/dev/null || echo '{"systemMessage": "doneguard did not run. Is it on PATH?"}'"""
    return command


def settings_to_edit(root: str, agent: Agent) -> Settings:
    texts = {settings.path: read_text(root, settings.path) for settings in agent.settings}
    ours = [settings for settings in agent.settings if handlers_in(texts[settings.path])]
    in_use = [settings for settings in agent.settings if texts[settings.path] and '"hooks"' in texts[settings.path]]
    hidden = in_use if agent.first_hides_rest and not exists(join(root, agent.settings[0].path)) else []
    return [*ours, *hidden, *agent.settings][0]


def with_hooks(text: str | None, name: str, settings: Settings, kinds: Iterable[str]) -> str:
    agent = AGENTS[name]
    text = text if text and text.strip("\ufeff \t\r\n") else json.dumps(dict(settings.preset), indent=2) + "\n"
    for kind in kinds:
        seconds = agent.timeout if kind in ("stop", "shell") else min(30, agent.timeout)
        hook = Hook(agent.events[kind], hook_command(name, kind), seconds * agent.unit, agent.matchers.get(kind, ""))
        path = settings.keys if agent.entry is kiro_entry else (*settings.keys, hook.event)
        text = json_append(text, path, agent.entry(hook))
    return text


def hook_agent(name: str, root: str, options: Options) -> Setup:
    agent = AGENTS[name]
    root = hooks_folder(root, agent)
    settings = settings_to_edit(root, agent)
    path = join(root, settings.path)
    text = exact_text(path)
    if agent.plugin:
        if text and WRITTEN_BY not in text:
            raise UserError(f"{path} is left alone: doneguard did not write it")
        eager = options.eager or "const eager = true" in (text or "")
        start = PLUGIN_START.replace("AGENT", name).replace("EAGER", json.dumps(eager))
        return Setup({path: start + agent.plugin}, agent.step)
    present = installed_hooks(root, agent)
    kinds = [kind for kind in agent.events if kind not in present and (options.eager or kind not in EAGER)]
    try:
        files = {path: with_hooks(text, name, settings, kinds)}
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is left alone, because it can't be read as JSON settings: {error}") from None
    files.update({join(root, other): content for other, content in agent.companions.items()})
    return Setup({**files, **kept_out_of_git(path)}, agent.step)


def kept_out_of_git(path: str) -> dict[str, str]:
    """A personal settings file goes on the repository's own list of ignored files, which is not committed."""
    top = work_tree_top(dirname(path)) if which("git") else ""
    if not top or ".local." not in basename(path) or is_ignored(top, relative(path, top)):
        return {}
    exclude = join(common_folder(top), "info", "exclude")
    pattern = re.sub(r"[][*?\\]", r"\\\g<0>", relative(path, top))
    return {exclude: with_paragraph(exact_text(exclude), f"# doneguard\n/{pattern}\n")}


def without_hooks(text: str) -> str:
    """Settings without our entries, and without the lists and objects that held nothing else."""
    while found := next(our_handlers(parse_jsonc(text)), None):
        trail = list(found[1])
        while len(trail) > 2 and holds_only(trail[-2], text):
            trail.pop()
        text = json_delete(text, trail[-2], trail[-1])
    return text


def holds_only(container: Node, text: str) -> bool:
    commented = re.search(r"//|/\*", re.sub(r'"(?:[^"\\]|\\.)*"', "", text[container.start : container.end]))
    return len(set(container.members) - {"matcher"}) == 1 and not commented


def unhook_agent(name: str, root: str) -> dict[str, str | None]:
    agent = AGENTS[name]
    root = hooks_folder(root, agent)
    paths = [join(root, path) for path in ([agent.settings[0].path] if agent.plugin else agent.companions)]
    files: dict[str, str | None] = {path: None for path in paths if WRITTEN_BY in read_text(path)}
    if agent.plugin:
        return files
    for settings in agent.settings:
        path = join(root, settings.path)
        if re.search(OUR_HOOK, read_text(path)):
            try:
                text = without_hooks(exact_text(path) or "")
            except ValueError as error:
                raise UserError(f"{path} is left alone, because it can't be read as JSON settings: {error}") from None
            files[path] = None if "".join(text.split()) == json.dumps(dict(settings.preset)).replace(" ", "") else text
    return files


def git_hook_path(root: str) -> str:
    top = work_tree_top(root)
    if not top or not which("git"):
        raise UserError(f"{root} is not in a git repository, so there is no place for a git hook")
    return os.path.normpath(join(top, git_line(top, "rev-parse", "--git-path", "hooks"), "pre-commit"))


def has_git_hook(root: str) -> bool:
    """Whether the pre-commit hook runs us: by itself, or through the config of the hook runner that wrote it."""
    text, top = read_text(git_hook_path(root)), work_tree_top(root)
    runners = {
        "pre-commit.com": ".pre-commit-config.yaml",
        "prek": ".pre-commit-config.yaml",
        "lefthook": "lefthook.yml",
    }
    configs = (read_text(top, name) for sign, name in runners.items() if sign in text)
    return any("doneguard check" in one for one in (text, *configs))


def hook_git(root: str, options: Options) -> Setup:
    path, top = git_hook_path(root), work_tree_top(root)
    text = read_text(path)
    if has_git_hook(root):
        return Setup({})
    if "pre-commit.com" in text:
        raise UserError(f"{path} is left alone: pre-commit owns it. Add the entry in doneguard's README to its config.")
    if os.path.lexists(path):
        raise UserError(f"{path} is left alone: it is another hook. Add this line to it: doneguard check --staged")
    guard = f"cd ./{shlex.quote(relative(root, top))} || exit 0\n" if root != top else ""
    borrowed = '"$(git rev-parse --git-common-dir)"/../' + shlex.quote(relative(join(root, CONFIG), top))
    guard += f"[ -f {CONFIG} ] || [ -f {borrowed} ] || exit 0 # a branch or a repository without checks\n"
    return Setup({path: GIT_HOOK.format(guard=guard)})


def unhook_git(root: str) -> dict[str, str | None]:
    path = git_hook_path(root) if work_tree_top(root) and which("git") else ""
    if WRITTEN_BY not in read_text(path):
        return {}
    ours = r"#!/bin/sh$|# Written by `doneguard|cd \./.* exit 0$|\[ -f \.doneguard|command -v doneguard|exec doneguard"
    others = [line for line in (exact_text(path) or "").splitlines(True) if not re.match(ours, line)]
    return {path: "#!/bin/sh\n" + "".join(others) if "".join(others).strip() else None}


def add_rules(root: str, options: Options) -> Setup:
    path = join(root, "AGENTS.md")
    text = exact_text(path)
    return Setup({} if re.search(RULES_BLOCK, text or "") else {path: with_paragraph(text, RULES)})


def remove_rules(root: str) -> dict[str, str | None]:
    path = join(root, "AGENTS.md")
    found = re.search(RULES_BLOCK, read_text(path))
    return {path: re.sub(RULES_BLOCK, "", exact_text(path) or "") or None} if found else {}


def agents_found(root: str) -> list[str]:
    places = (root, os.path.expanduser("~"))
    return [
        name for name, one in AGENTS.items() if which(one.program) or any(isdir(join(p, one.folder)) for p in places)
    ]


def install_files(tree: Tree, files: Mapping[str, str | None]) -> None:
    """Write files, having noted what each held, so that `uninstall` can give back the very same bytes."""
    ledger = read_json(join(tree.store, "installed.json"))
    for path, text in files.items():
        before = original_text(ledger, path, exact_text(path))
        ledger[path] = {"before": before, "after": digest(text)}
        keep(join(tree.store, "installed.json"), ledger)
        write_file(path, text or "", 0o777 if (text or "").startswith("#!") else 0o666)


def original_text(ledger: Mapping[str, Any], path: str, otherwise: str | None) -> str | None:
    """What a file held before `init`, if no one has edited it since."""
    untouched = dig(ledger, path, "after") == digest(exact_text(path))
    before = dig(ledger, path, "before")
    return before if untouched and not re.search(OUR_HOOK + "|" + WRITTEN_BY, str(before)) else otherwise


def uninstall_files(tree: Tree, files: Mapping[str, str | None]) -> None:
    ledger = read_json(join(tree.store, "installed.json"))
    for path, stripped in files.items():
        text = original_text(ledger, path, stripped)
        if text is None and os.path.islink(path):
            text = "{}\n" if path.endswith(".json") else ""
        if text is not None:
            write_file(path, text)
            continue
        remove(path)
        for folder in (folder for folder in upward(dirname(path)) if is_under(dirname(folder), tree.top or tree.root)):
            with suppress(OSError):
                os.rmdir(folder)
        if tree.top and ".local." in basename(path):
            exclude = join(common_folder(tree.top), "info", "exclude")
            ours = rf"\n?# doneguard\r?\n/{re.escape(relative(path, tree.top))}\r?\n"
            if re.search(ours, read_text(exclude)):
                write_file(exclude, re.sub(ours, "", exact_text(exclude) or ""))


# --- Stacks ---

SIDE_FOLDERS = (
    r"\..*|docs?|(example|sample)[\w-]*|tests?|e2e|fixtures|bench\w*|scripts|vendor|third_party|playground|fuzz"
)
PYTHON_MARKERS = "/pyproject.toml,/setup.py,/setup.cfg,/requirements*.txt,/Pipfile,/manage.py,/pytest.ini"
JS_GLOBS = "*.js,*.jsx,*.mjs,*.cjs"
TS_GLOBS = "*.ts,*.tsx,*.mts,*.cts"


class Draft(NamedTuple):
    """A line for the config, and what the user should know about it."""

    globs: str
    mode: str
    command: str
    folder: str = ""
    note: str = ""

    @property
    def columns(self) -> tuple[str, str, str, str]:
        return self.globs, self.folder or ".", self.mode, self.command

    @property
    def line(self) -> Line:
        return parse_line("|".join(self.columns))


class Project(NamedTuple):
    """A folder that a stack looks at. `files` are all the project's, by their paths from the root."""

    root: str
    folder: str
    files: Sequence[str]

    def find(self, globs: str) -> list[str]:
        """The files that match, by their paths from this folder."""
        own = (relative(path, self.folder) for path in self.files if is_under(path, self.folder))
        return [path for path in own if is_among(globs, path)]

    def text(self, globs: str) -> str:
        return "\n".join(read_text(self.root, self.folder, path) for path in self.find(globs))

    def above(self, name: str) -> str:
        """The path from this folder to the nearest file of that name at or above it, or ""."""
        home = nearest_with(self.root, self.folder, name)
        return "" if home is None else os.path.relpath(join(home, name), self.folder or ".")


def python_program(project: Project, tool: str) -> str:
    """How this project starts a Python tool."""
    venv = next(filter(None, (project.above(f"{name}/bin/python") for name in (".venv", "venv"))), "")
    installed = venv and exists(join(project.root, project.folder, dirname(venv), tool))
    standalone = tool in ("ruff", "pyright") and not installed and which(tool)
    if project.above("uv.lock") and not standalone:
        return f"uv run --no-sync {tool}"
    if venv and (installed or not which(tool)):
        return join(dirname(venv), tool)
    if not standalone and (project.above("poetry.lock") or "[tool.poetry" in project.text("/pyproject.toml")):
        return f"poetry run {tool}"
    return "python3" if tool == "python" else tool


def python_checks(project: Project) -> Iterator[Draft]:
    settings = project.text("/pyproject.toml,/setup.cfg,/tox.ini")
    declared = settings + project.text("/requirements*.txt,/requirements/*,/*-requirements.txt,/setup.py,/Pipfile")
    program = partial(python_program, project)

    def uses(tool: str) -> bool:
        installed = exists(join(project.root, project.folder, program(tool)))
        return installed or bool(re.search(rf"(?m)^[^#\n]*\b{tool}\b", declared))

    configured = "[tool.ruff" in settings or project.above("ruff.toml") or project.above(".ruff.toml")
    if configured or uses("ruff") or which("ruff"):
        rules = "" if configured else " --select E9,F63,F7,F82"
        yield Draft("*.py,*.pyi", "files", f"{program('ruff')} check --no-fix --output-format concise{rules}")
    mypy = re.search(r"(?ms)^\[(tool\.)?mypy\].*?(?=^\[|\Z)", settings + "\n" + project.text("/mypy.ini,/.mypy.ini"))
    if mypy:
        packages = [one for one in map(dirname, project.find("/*/__init__.py")) if not re.fullmatch(SIDE_FOLDERS, one)]
        places = ["src"] if project.find("/src/**/*.py") else packages or ["."]
        named = re.search(r"(?m)^(files|packages|modules)\s*=", mypy[0])
        yield Draft("*.py,*.pyi", "filter", f"{program('mypy')} {'' if named else shlex.join(places)}".strip())
    if "[tool.pyright" in settings or project.find("/pyrightconfig.json"):
        python = program("python")
        yield Draft("*.py,*.pyi", "filter", program("pyright") + (f" --pythonpath {python}" if "/" in python else ""))
    if public := re.search(r"(?m)^[^#\n]*--verifytypes\W+(\w[\w.]*)(.*)", settings):
        # With this flag pyright finds the package through the Python on PATH.
        venv = dirname(program("python"))
        command = (f'PATH={venv}:"$PATH" ' if venv else "") + f"{program('pyright')} --verifytypes {public[1]}"
        external = " --ignoreexternal" if "--ignoreexternal" in public[0] else ""
        yield Draft("*.py,*.pyi,py.typed", "filter name=verifytypes", command + external)
    browser = project.find("/e2e/*.py,/*/e2e/*.py") if uses("pytest.playwright") else []
    # Browser tests, and those of a project one folder down, have lines of their own.
    nested = tuple(dirname(path) + "/" for path in project.find("/*/pyproject.toml,/*/setup.py"))
    tests = project.find(PYTHON.tests)
    if not tests or any(path not in browser and not path.startswith(nested) for path in tests):
        yield from python_tests(project, uses("pytest"), f" --ignore={dirname(browser[0])}" if browser else "")
    if browser:
        evidence = "--screenshot on --video on --tracing retain-on-failure --output {evidence}/results"
        command = f"{import_path(project)}{program('pytest')} -q --tb=short {dirname(browser[0])} {evidence}"
        yield Draft("*,!*.md,!.*", "e2e name=playwright", command)


def python_tests(project: Project, has_pytest: bool, options: str) -> Iterator[Draft]:
    python, tests = python_program(project, "python"), project.find("test*.py,*_test.py")
    plain = re.search(r"(?m)^(import pytest|(async )?def test_)", project.text("test_*.py,*_test.py"))
    django = project.find("/manage.py")
    with_django = "DJANGO_SETTINGS" in pytest_settings(project.root, project.folder)[1] + project.text("conftest.py")
    reusable_app = re.search(
        r"(?:-m django|django-admin) test\b.*?(--settings[= ][\w.]+)", project.text("/tox.ini,/Makefile")
    )
    if reusable_app and not django:
        yield Draft("*", "tests", f"{python} -m django test --noinput {reusable_app[1]}")
    elif django and not with_django:
        yield Draft("*", "tests name=django", f"{python} manage.py test --noinput")
    elif has_pytest or plain or project.find("/pytest.ini,conftest.py"):
        pytest = import_path(project) + python_program(project, "pytest")
        yield Draft("*", "tests", f"{pytest} -q --tb=short{options} {{tests}}")
    elif tests:
        loose = [folder for folder in ("tests", "test") if project.find(f"/{folder}/test*.py")]
        loose = [folder for folder in loose if not project.find(f"/{folder}/__init__.py")]
        arguments = f"discover -s {loose[0]}" if loose else "{tests}"
        yield Draft("*", "tests", f"{import_path(project, cwd=True)}{python} -m unittest {arguments}")


def import_path(project: Project, cwd: bool = False) -> str:
    """A PYTHONPATH for tests that could not otherwise import the project. `cwd` says that the runner adds "."."""
    venv = virtual_env(join(project.root, project.folder), python_program(project, "python"))
    installed = project.root in editable_installs(venv)
    if installed or setting(pytest_settings(project.root, project.folder)[1], "pythonpath"):
        return ""
    if project.find("/src/**/*.py") and not project.find("/src/__init__.py"):
        return "" if project.find("/pyproject.toml,/setup.py") and not cwd else "PYTHONPATH=src "
    finds_root = cwd or project.find("/conftest.py,/tests/__init__.py") or not project.find("*/**/test*.py")
    return "" if finds_root else "PYTHONPATH=. "


def js_program(project: Project, tool: str) -> str:
    return f"yarn run -T {tool}" if project.above(".pnp.cjs") else f"npx --no -- {tool}"


def js_uses(project: Project, package: str) -> bool:
    return any(package in js_dependencies(manifest(project.root, folder)) for folder in upward(project.folder))


def js_types(project: Project) -> Iterator[Draft]:
    tool = "vue-tsc" if js_uses(project, "vue-tsc") else "tsc"
    installed = js_uses(project, "typescript") or node_program(join(project.root, project.folder), "tsc")
    if project.find("/tsconfig.json") and installed:
        globs = f"{TS_GLOBS},*.json" + (",*.vue" if tool == "vue-tsc" else "")
        if re.search(r'"(allow|check)Js"\s*:\s*true', project.text("/tsconfig*.json")):
            globs += f",{JS_GLOBS}"
        yield Draft(globs, "filter", f"{js_program(project, tool)} --noEmit --pretty false -p .")


def js_linters(project: Project) -> Iterator[Draft]:
    globs = ",".join([JS_GLOBS, TS_GLOBS, *(f"*.{name}" for name in ("vue", "svelte") if js_uses(project, name))])
    scripts, program = " ".join(js_scripts(project.root, project.folder).values()), partial(js_program, project)
    has_old_config = project.find("/.eslintrc*") or '"eslintConfig"' in project.text("/package.json")
    if project.find("/eslint.config.*"):
        strict = " --max-warnings 0" if re.search("--max-warnings[ =]0", scripts) else ""
        yield Draft(globs, "files", f"{program('eslint')} --no-warn-ignored{strict}")
    elif has_old_config and js_uses(project, "eslint"):
        yield Draft(globs if js_uses(project, "typescript") else JS_GLOBS, "files", program("eslint"))
    if project.find("/biome.json,/biome.jsonc"):
        yield Draft(globs, "files", f"{program('biome')} lint --reporter=github --no-errors-on-unmatched")
    if "oxlint" in js_dependencies(manifest(project.root, project.folder)):
        strict = " --deny-warnings" if "--deny-warnings" in scripts else ""
        yield Draft(globs, "files", f"{program('oxlint')} -f unix --no-error-on-unmatched-pattern{strict}")


def related_tests_command(project: Project, tool: str, step: str) -> str:
    """The call of Vitest or Jest, with the variables and the options that the project's own script gives it."""
    env = "".join(re.findall(r"(?<![\w-])[A-Z_]+=(?:'[^']*'|\"[^\"]*\"|\S+) ", step))
    if "vm-modules" in step and "vm-modules" not in env:
        env += "NODE_OPTIONS=--experimental-vm-modules "
    kept = r" (?:--(?:config|dir|root|environment|env)[ =]\S+|-c \S+|--typecheck|--globals|--runInBand)"
    options = "".join(re.findall(kept, step))
    words = f" related --run{options}" if tool == "vitest" else f"{options} --findRelatedTests"
    return f"{env}{js_program(project, tool)}{words} --passWithNoTests"


def js_tests(project: Project, by_dependency: bool) -> Iterator[Draft]:
    """The runner that the test scripts or a config name, with the variables and the options that it needs."""
    scripts = js_scripts(project.root, project.folder)
    named = [scripts[name] for name in sorted(scripts, key=len) if re.match("test|unit", name) and "e2e" not in name]
    steps = [step.strip() for script in named for step in re.split(r"&&|\|\||;", script)]
    for tool in ("vitest", "jest"):
        step = next((step for step in steps if re.search(rf"(^|[ /]){tool}(\.js)?( |$)", step)), "")
        declared = by_dependency and tool in js_dependencies(manifest(project.root, project.folder))
        if step or declared or project.find(f"/{tool}.config.*"):
            yield Draft("*", "files", related_tests_command(project, tool, step))
            return
    node = r"""\b(?:[A-Z_]+=(?:'[^']*'|"[^"]*"|\S+) +)*node (?:.* )?--test\b(?!-).*"""
    own = next((match for step in steps if (match := re.search(node, step))), None)
    if own and "watch" not in own[0]:
        yield Draft("*", "tests", own[0] + (" {tests}" if own[0].split()[-1].startswith("--") else ""))
    elif runner := next((step for step in steps if re.match(r"(mocha|ava|tap|uvu)\b(?!.*watch)", step)), ""):
        yield Draft("*", "tests", js_program(project, runner))


def js_browser(project: Project) -> Iterator[Draft]:
    if "webServer" in project.text("/playwright.config.*"):
        yield Draft("*,!*.md,!.*", "e2e", js_program(project, "playwright test"))


def js_checks(project: Project) -> Iterator[Draft]:
    """In a workspace, the root's own check serves where it covers the members. Otherwise each member has its own."""
    if project.folder and matches(workspace_globs(project.root, ""), f"{project.folder}/package.json"):
        return
    globs = workspace_globs(project.root, project.folder)
    folders = [dirname(path) for path in project.files if matches(globs, path) and dirname(path) != project.folder]
    samples = r"(^|/)_*(examples?|fixtures|templates?)"
    members = [project._replace(folder=folder) for folder in folders if not re.search(samples, folder)]

    def of_members(checks: Callable[[Project], Iterable[Draft]]) -> list[Draft]:
        return [draft._replace(folder=member.folder) for member in members for draft in checks(member)]

    config, member_types = jsonc_object(project.text("/tsconfig.json")), of_members(js_types)
    covers_all = config.get("references") or re.search(
        r"\btsc\b", " ".join(js_scripts(project.root, project.folder).values())
    )
    if covers_all or not member_types or config.get("include") or config.get("files"):
        yield from js_types(project)
    if not config.get("references"):
        yield from member_types
    yield from (*js_linters(project), *of_members(js_linters))
    tests = list(js_tests(project, False)) or of_members(partial(js_tests, by_dependency=True))
    yield from tests or js_tests(project, True)
    yield from (*js_browser(project), *of_members(js_browser))


def maven_checks(project: Project) -> Iterator[Draft]:
    maven = "./mvnw" if project.find("/mvnw") else "mvn"
    yield Draft("*.java,*.kt", "filter name=compile", f"{maven} -B -q test-compile")
    yield Draft("*", "tests name=maven", f"{maven} -B test")


def gradle_checks(project: Project) -> Iterator[Draft]:
    gradle = "./gradlew" if project.find("/gradlew") else "gradle"
    yield Draft("*.java,*.kt", "filter name=compile", f"{gradle} --console=plain -q testClasses")
    yield Draft("*", "tests name=gradle", f"{gradle} --console=plain --continue test")


def cargo_checks(project: Project) -> Iterator[Draft]:
    members = " --workspace" if "[workspace]" in project.text("/Cargo.toml") else ""
    # Benchmarks that need the nightly compiler would make every check fail.
    targets = "--tests --examples" if "feature(test)" in project.text("**/benches/*.rs") else "--all-targets"
    yield Draft("*.rs", "filter", f"cargo check {targets}{members} --message-format short")
    yield Draft("*", "tests", f"cargo test{members}")


def fixed_checks(*drafts: Draft) -> Callable[[Project], Iterable[Draft]]:
    return lambda project: drafts


class Stack(NamedTuple):
    """`markers` show that a folder holds this stack. With `nests`, a folder below one that does has its own checks."""

    markers: str
    checks: Callable[[Project], Iterable[Draft]]
    nests: bool = True
    sources: str = ""  # files at the root that show the stack where no folder has a marker


STACKS = (
    Stack("/package.json", js_checks),
    Stack(PYTHON_MARKERS, python_checks, sources="/*.py,/tests/test*.py"),
    Stack("/go.mod", fixed_checks(Draft("*.go", "filter", "go vet ./..."), Draft("*", "tests", "go test {test_dirs}"))),
    Stack("/Cargo.toml", cargo_checks, nests=False),
    Stack("/pom.xml", maven_checks, nests=False),
    Stack("/{build,settings}.gradle{,.kts}", gradle_checks, nests=False),
    Stack("/Package.swift", fixed_checks(Draft("*.swift", "filter", "swift build"), Draft("*", "tests", "swift test"))),
)


def stack_drafts(top: Project) -> list[Draft]:
    """The lines for every stack at the root and one folder down."""
    below = sorted({path.split("/")[0] for path in top.files if "/" in path})
    below = [name for name in below if not re.fullmatch(SIDE_FOLDERS, name) and not re.search(r"^@|[|\n\\]", name)]
    drafts = []
    for stack in STACKS:
        found = [project for folder in ("", *below) if (project := top._replace(folder=folder)).find(stack.markers)]
        found = found[:1] if found and not found[0].folder and not stack.nests else found
        if not found and top.find(stack.sources):
            found = [top]
        for project in found:
            drafts += [draft._replace(folder=draft.folder or project.folder) for draft in stack.checks(project)]
    return drafts


# --- Database detection ---


def script_step(project: Project, names: str) -> str:
    """The npm script with one of these names, unless it may destroy data."""
    scripts = js_scripts(project.root, project.folder)
    safe = (name for name in scripts if not re.search(r"reset|drop|fresh|force|migrate dev|data-loss", scripts[name]))
    return next((f"npm run -s {name}" for name in safe if re.fullmatch(names, name)), "")


def script_seed(project: Project) -> str:
    return script_step(project, r"(db[:-])?seed(:db|:run)?")


def prisma_steps(project: Project) -> list[str]:
    prisma = js_program(project, "prisma")
    seeds = dig(manifest(project.root, project.folder), "prisma", "seed") or "seed" in project.text("/prisma.config.*")
    migrate = "migrate deploy" if project.find("**/migrations/*/migration.sql") else "db push"
    return [f"{prisma} {migrate}", f"{prisma} db seed" if seeds else script_seed(project)]


def drizzle_steps(project: Project) -> list[str]:
    verb = "migrate" if project.find("_journal.json,migration.sql") else "push"
    return [f"{js_program(project, 'drizzle-kit')} {verb}", script_seed(project)]


def knex_steps(project: Project) -> list[str]:
    # Knex takes its settings by NODE_ENV, which is `test` here.
    named = re.findall(r"""\b(development|test)['"]?\s*:""", project.text("/knexfile.*"))
    knex, env = js_program(project, "knex"), " --env development" if set(named) == {"development"} else ""
    return [f"{knex} migrate:latest{env}", f"{knex} seed:run{env}" if project.find("**/seeds/*") else ""]


def script_steps(project: Project) -> list[str]:
    migrate = script_step(project, r"(db[:-])?migrat(e|ion:run)(:up|:deploy|:latest|:db)?")
    return [migrate, script_seed(project)] if migrate else []


class Migrator(NamedTuple):
    """`markers` show that a project uses it, and `connects` are the files that say where it connects."""

    markers: str
    connects: str
    steps: Callable[[Project], list[str]]


MIGRATORS = (
    Migrator("*.prisma", "*.prisma,/prisma.config.*", prisma_steps),
    Migrator("/drizzle.config.*", "/drizzle.config.*", drizzle_steps),
    Migrator("/knexfile.*", "/knexfile.*", knex_steps),
    Migrator("/alembic.ini", "env.py", lambda project: [f"{python_program(project, 'alembic')} upgrade head"]),
    Migrator(
        "/manage.py",
        "settings*.py,**/settings/*.py",
        lambda project: [f"{python_program(project, 'python')} manage.py migrate --noinput"],
    ),
    Migrator("/package.json", f"{JS_GLOBS},{TS_GLOBS},/database.json,/config/*.json,!*.{{test,spec}}.*", script_steps),
)
MANIFESTS = "/package.json,/pyproject.toml,/requirements*.txt,/requirements/*,/Pipfile,/go.mod,/Cargo.toml"


def connects_by_variable(project: Project, engine: Engine, connects: str) -> bool:
    """Whether these files take the connection from a variable that we redirect, and have none of their own."""
    sources = (source_of(path, read_text(project.root, project.folder, path)) for path in project.find(connects)[:500])
    text = "\n".join(re.sub(r"(?m)^\s*(#|//).*", "", source.text) for source in sources)
    known = variables(project.root, project.folder)
    read_by_orm = re.findall(READS_VARIABLE, project.text(ORM_CONFIGS))
    urls = url_variables(engine, known, filter(is_url_variable, read_by_orm), ())
    redirected = {*urls, *part_variables(Server(engine, 0, ""), "", dict(known))}
    reads = redirected & set(re.findall(READS_VARIABLE, text)) or re.search(r"dj_database_url\.config|env\.db", text)
    # A URL that only stands behind the variable, as its default, is harmless.
    fixed = re.findall(rf"""(?m)^.*['"`](?:{engine.schemes})(?:\+\w+)?://""", text)
    in_parts = re.search(r"""\bdatabase['"]?\s*:\s*['"]\w""", text)
    return bool(reads and not in_parts) and all(
        re.search(r"env|default|^\s*(\|\||\?\?|['\"`])", line) for line in fixed
    )


def talks_to(project: Project, mode: str) -> bool:
    engine = ENGINES[mode]
    provider = re.search(rf'provider\s*=\s*"(?:{engine.schemes})"', project.text("*.prisma"))
    declared = re.sub(r"(?m)^\s*#.*|// indirect|\"(keywords|description)\":[^]\n]*", "", project.text(MANIFESTS))
    return bool(
        provider or re.search(rf"""(?im)(?:^\s*|["'/])(?:{engine.clients})(?=["'\[=<>~;/]|\s+[=<>~v]|$)""", declared)
    )


def database_draft(project: Project, mode: str) -> Draft:
    engine = ENGINES[mode]
    compose = project._replace(folder="").text("*compose*.{yml,yaml}")
    names = f"{engine.images}|{engine.extended}"
    image = re.search(rf"""(?m)^\s*image:\s*['"]?((?:[\w.:-]+/)*(?:{names})(?::[^\s'"#]+)?)['"]?\s*(?:#|$)""", compose)
    pinned = re.sub(r"\$\{\w+:?-([^}]*)\}", r"\1", image[1]) if image else ""
    draft = Draft("*", f"{mode}={pinned}" if pinned and "$" not in pinned else mode, "-", project.folder)
    migrator = next((one for one in MIGRATORS if project.find(one.markers) and one.steps(project)), None)
    if engine.numbered or (mode == "mongodb" and not (migrator and '"mongodb"' in project.text("*.prisma"))):
        return draft
    if migrator and connects_by_variable(project, engine, migrator.connects):
        return draft._replace(command=" && ".join(filter(None, migrator.steps(project))))
    advice = f"no migration that surely connects through {engine.variables[0]} was found, so the database starts empty."
    example = f", such as `{migrator.steps(project)[0]}` if it does" if migrator else ""
    return draft._replace(note=f"{advice} Put your command in place of the -{example}.")


def database_drafts(top: Project, tested: Collection[str]) -> Iterator[Draft]:
    """A line for each engine that a tested folder, or a member of its workspace, talks to."""
    members = [dirname(path) for path in top.files if matches(workspace_globs(top.root, ""), path)] if tested else []
    projects = [top._replace(folder=folder) for folder in sorted({*tested, *members})]
    for mode in ENGINES:
        drafts = [database_draft(project, mode) for project in projects if talks_to(project, mode)]
        yield from sorted(drafts, key=lambda draft: (draft.command == "-", -len(draft.folder)))[:1]


# --- Proposed config ---

CONFIG_HEADER = """\
# doneguard runs these checks on what changed. One check a line; `doneguard doctor` says what each one lacks.
#   globs    which changes start it, with commas between them; ! excludes
#   dir      where it runs; @NAME is each nearest folder that holds NAME
#   mode     files, filter, tests, command, e2e, cheats, receipt or a database; then timeout=SECONDS, name=NAME
#   command  runs under sh
"""


def project_of(tree: Tree) -> Project:
    files = records(git(tree.root, "ls-files", "-z", "-co", "--exclude-standard")) if tree.top else walk(tree.root)
    own = (path for path in files if CACHE_FOLDERS.isdisjoint(path.split("/")) and not path.startswith("venv/"))
    return Project(tree.root, "", sorted(own))


def other_checks(top: Project) -> list[str]:
    """The tools that the project's test and lint scripts and its CI start."""
    scripts = (script for name, script in js_scripts(top.root, "").items() if re.match("test|lint|type", name))
    started = {tool_name(step.strip()) for script in scripts for step in re.split("&&|;", script)}
    wrappers = {
        "c8",
        "nyc",
        "cross-env",
        "run-s",
        "run-p",
        "npm-run-all",
        "turbo",
        "nx",
        "rimraf",
        "cypress",
        "playwright",
    }
    in_ci = re.findall(r"\b(?:cargo clippy|flake8|pylint|golangci-lint)\b", top.text(".github/workflows/*,/tox.ini"))
    return sorted({*in_ci, *(name for name in started - wrappers if node_program(top.root, name))})


def suggestions(top: Project, config: str) -> Iterator[str]:
    """Checks that the user may want, and that we can't write without guessing."""
    if left_out := [name for name in other_checks(top) if name not in config]:
        yield f"The project also runs {', '.join(left_out)}. For those, add lines of your own."
    if "e2e |" not in config and top.find("cypress.config.*"):
        command = "start-server-and-test SCRIPT PORT 'cypress run --config screenshotsFolder={evidence}'"
        yield f"Cypress needs your app running. A line that starts it could be: * | . | e2e | npx --no -- {command}"
    if "e2e |" not in config and top.find("playwright.config.*") and "webServer" not in top.text("playwright.config.*"):
        remedy = "Add one, then run `doneguard init --update`."
        yield f"Playwright has no webServer in its config, so it gets no line. {remedy}"


def detect(tree: Tree) -> list[Draft]:
    """The lines that `init` proposes, in the order that they should run."""
    top = project_of(tree)
    drafts = stack_drafts(top)
    tests = [draft for draft in drafts if is_test_line(draft.line)]
    databases = list(database_drafts(top, {draft.folder for draft in tests}))

    def needs_database(draft: Draft) -> bool:
        near = (is_under(draft.folder, one.folder) or is_under(one.folder, draft.folder) for one in databases)
        return any(near) or bool(workspace_globs(top.root, ""))

    static = [draft for draft in drafts if draft not in tests]
    browser = [draft for draft in tests if "e2e" in draft.mode]
    above = [draft for draft in tests if draft not in browser and not needs_database(draft)]
    below = [draft for draft in tests if draft not in browser and needs_database(draft)]
    return [Draft("*", "cheats", "-"), *static, *above, *databases, *below, *browser] if drafts else []


def config_lines(drafts: Sequence[Draft]) -> list[str]:
    rows = [draft.columns for draft in drafts]
    widths = [max((len(row[column]) for row in rows), default=0) for column in range(3)]
    return [" | ".join([*(text.ljust(width) for text, width in zip(row, widths)), row[3]]) for row in rows]


def is_same_check(line: Line, draft: Draft) -> bool:
    """Whether a line of the user's already does a draft's job, however it has been edited."""
    wanted = draft.line
    if wanted.mode in ("cheats", *DATABASE_MODES):
        return line.mode == wanted.mode
    same_tool = wanted.name == line.name or (wanted.tool == line.tool and is_test_line(wanted) == is_test_line(line))
    return same_tool and (line.folder == wanted.folder or line.folder.startswith("@"))


def line_or_comment(text: str) -> Line | None:
    """The check on a line of the config, even if it is commented out."""
    with suppress(UserError):
        return parse_line(text.lstrip("\ufeff# \t"))
    return None


def updated_config(text: str, drafts: Sequence[Draft]) -> tuple[str, list[Draft]]:
    """The config with each missing line put in above those that should follow it, and the drafts that were missing."""
    newline = newline_of(text)
    bom, rows = "\ufeff" if text.startswith("\ufeff") else "", text.lstrip("\ufeff").splitlines(True)
    rows = rows[:-1] + [row if row.endswith(("\n", "\r")) else row + newline for row in rows[-1:]]
    known = [line for line in map(line_or_comment, rows) if line]
    new = [draft for draft in drafts if not any(is_same_check(line, draft) for line in known)]
    for draft, row in zip(new, config_lines(new)):
        rows.insert(place_for_draft(rows, draft, drafts[drafts.index(draft) + 1 :]), row + newline)
    return bom + "".join(rows) if new else text, new


def place_for_draft(rows: Sequence[str], draft: Draft, later: Sequence[Draft]) -> int:
    mode = draft.line.mode
    static = not is_test_line(draft.line) and mode not in DATABASE_MODES
    for index, row in enumerate(rows):
        line = None if row.lstrip().startswith("#") else line_or_comment(row)
        needs = line and (mode == "cheats" or (static and line.is_database))
        if line and (needs or any(is_same_check(line, other) for other in later)):
            # A comment right above a line belongs to it, unless it is the head of the file.
            comments = next((n for n, above in enumerate(reversed(rows[:index])) if above.lstrip()[:1] != "#"), 0)
            return index - comments
    return len(rows)


# --- Workflow ---

WORKFLOW_PATH = ".github/workflows/doneguard.yml"
ALLOW_LABEL = "doneguard: allow"
PLACEHOLDER_SOURCE = "git+https://example.com/REPLACE-ME/doneguard.git"
WORKFLOW = """\
name: doneguard
on:
  pull_request:
    types: [opened, synchronize, reopened, labeled, unlabeled] # the label `doneguard: allow` lets shortcuts through
permissions:
  contents: read
jobs:
  doneguard:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
{steps}
      - name: Check
        working-directory: {root}
        env:
          BASE: ${{{{ github.base_ref }}}}
        run: doneguard report --strict --base "origin/$BASE" >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: doneguard-evidence
          path: {evidence}
          include-hidden-files: true
          if-no-files-found: ignore
"""
# How a fresh machine gets a folder's dependencies: for each stack, the first row whose file the folder has.
INSTALL_STEPS = (
    {
        "pnpm-lock.yaml": "corepack enable && pnpm install --frozen-lockfile",
        "yarn.lock": "corepack enable && yarn install",
        "bun.lock": "npm install -g bun && bun install --frozen-lockfile",
        "package-lock.json": "npm ci",
        "package.json": "npm install --no-package-lock",
    },
    {
        "uv.lock": "pipx install uv && uv sync --all-extras",
        "poetry.lock": "pipx install poetry && poetry install",
        "requirements*.txt": 'VENV && for list in requirements*.txt; do pip install -r "$list"; done',
        "pyproject.toml": "VENV && pip install -e '.[dev,test]'",
    },
    {"playwright.config.*": "npx --no -- playwright install --with-deps"},
)
VENV_STEP = 'python3 -m venv .venv && PATH="$PWD/.venv/bin:$PATH" && echo "$PWD/.venv/bin" >> "$GITHUB_PATH"'


def install_record(name: str) -> str | None:
    """A file that the installer left about this copy: "" if it left none, and None if this copy was not installed."""
    folder = join(dirname(os.path.abspath(__file__)), f"doneguard-{__version__}.dist-info")
    return read_text(folder, name) if isdir(folder) else None


def install_source() -> str:
    """What pip needs to install this same doneguard on another machine, without any password in its URL."""
    record = install_record("direct_url.json")
    if record == "":
        return f"doneguard=={__version__}"
    origin = jsonc_object(record or "")
    url = re.sub(r"(?<=://)(?!git@)[^/]*@", "", str(origin.get("url", "file:")))
    if url.startswith("file:"):
        return PLACEHOLDER_SOURCE
    return f"git+{url}@{dig(origin, 'vcs_info', 'commit_id')}" if "vcs_info" in origin else url


def workflow_steps(tree: Tree, lines: Sequence[Line]) -> Iterator[str]:
    top = project_of(tree)
    if top.find("/package.json,/*/package.json"):
        yield "- uses: actions/setup-node@v5\n  with:\n    node-version: 24\n    package-manager-cache: false"
    members, now = workspace_globs(tree.root, ""), scan(tree)
    for folder in sorted({"", *(folder for line in lines for folder in folders_of(tree, now, line))}):
        project = top._replace(folder=folder)
        place = json.dumps(join(tree.prefix, folder) or ".")
        tools = sorted({line.tool for line in lines if line.folder == folder} & {"ruff", "mypy", "pyright", "pytest"})
        # A workspace's root installs its members' packages, so a member needs only its browser.
        is_member = folder and matches(members, join(folder, "package.json"))
        for rows in INSTALL_STEPS[2:] if is_member else INSTALL_STEPS:
            command = next((command for name, command in rows.items() if project.find("/" + name)), "")
            if tools and "VENV" in command:
                command += f" && pip install {' '.join(tools)}"
            if steps := command.replace("VENV", VENV_STEP).replace(" && ", "\n    "):
                yield f"- working-directory: {place}\n  run: |\n    {steps}"
    source = install_source()
    mark = " # PLACEHOLDER: put the git URL of doneguard here" if source == PLACEHOLDER_SOURCE else ""
    yield f"- name: Install doneguard\n  run: pipx install {shlex.quote(source)}{mark}"


def owners_path(top: str) -> str:
    paths = [join(top, folder, "CODEOWNERS") for folder in (".github", "", "docs")]
    return next(filter(exists, paths), paths[0])


def workflow_path(tree: Tree) -> str:
    """The usual name, unless another project of the repository has taken it."""
    own = WORKFLOW_PATH.replace(".yml", f"-{re.sub(r'[^A-Za-z0-9]+', '-', tree.prefix or 'root')}.yml")
    owner = re.search(r'name: Check\s+working-directory: (".*")', read_text(tree.top or tree.root, WORKFLOW_PATH))
    taken = owner and owner[1] != json.dumps(tree.prefix or ".")
    return own if taken or exists(join(tree.top or tree.root, own)) else WORKFLOW_PATH


def without_owner(tree: Tree, text: str) -> str:
    rules = rf"/.*doneguard\.conf .*\n/{re.escape(workflow_path(tree))} .*\n"
    return re.sub(rf"(?:(?<=\n)\r?\n)?# {WRITTEN_BY} github`\r?\n{rules}", "", text)


def with_owner(tree: Tree, owner: str) -> dict[str, str]:
    if not re.fullmatch(r"@[\w-]+(/[\w.-]+)?|[^\s@]+@[\w.-]+", owner):
        raise UserError(f"--owner takes @NAME, @ORG/TEAM or an email address, not '{owner}'")
    path = owners_path(tree.top or tree.root)
    owned = (name.replace(" ", "\\ ") for name in (join(tree.prefix, CONFIG), workflow_path(tree)))
    rules = "".join(f"/{name} {owner}\n" for name in owned)
    return {path: with_paragraph(without_owner(tree, exact_text(path) or ""), f"# {WRITTEN_BY} github`\n{rules}")}


def add_workflow(root: str, options: Options) -> Setup:
    tree, lines = open_tree(root), load_config(join(root, CONFIG))
    steps = re.sub(r"(?m)^", " " * 6, "\n".join(workflow_steps(tree, lines)))
    places = {"root": tree.prefix or ".", "evidence": join(tree.prefix, ".doneguard/evidence")}
    text = WORKFLOW.format(steps=steps, **{name: json.dumps(path) for name, path in places.items()})
    files = unless_edited({join(tree.top or root, workflow_path(tree)): signed(text, "github", "# {}\n")})
    step = "See that its steps install what your checks need."
    if PLACEHOLDER_SOURCE in text:
        step += " This doneguard came from a local path, so put its git URL where the workflow says PLACEHOLDER."
    for line in (line for line in lines if line.mode == "receipt"):
        step += f" Before its check, add the step `doneguard capture --label {shlex.quote(line.command)} -- COMMAND`."
    return Setup({**files, **(with_owner(tree, options.owner) if options.owner else {})}, step)


def remove_workflow(root: str) -> dict[str, str | None]:
    tree = open_tree(root)
    owners = owners_path(tree.top or root)
    files: dict[str, str | None] = dict.fromkeys(filter(is_unedited, [join(tree.top or root, workflow_path(tree))]))
    if without_owner(tree, read_text(owners)) != read_text(owners):
        files[owners] = without_owner(tree, exact_text(owners) or "") or None
    return files


def is_allowed_by_label() -> bool:
    labels = dig(read_json(os.environ.get("GITHUB_EVENT_PATH", "")), "pull_request", "labels")
    return any(str(dig(label, "name")).lower() == ALLOW_LABEL for label in listed(labels))


# --- Skills ---

MARKDOWN_COMMENT = "<!-- {} -->\n"
SKILL = """\
---
name: doneguard
description: Prove that a coding task is done. Use when you start a change, and again before you say it is finished.
---

1. Turn the request into criteria that someone could observe: an input, an action, a result. Add those of DOD.md.
2. Map each criterion to the check or the test that would fail without it. `.doneguard.conf` lists the checks.
3. Where none would, add the smallest test that does. `doneguard check --prove` names tests that prove nothing.
4. Run `doneguard check`, and fix the code. Never skip, delete or weaken a test or a check to get a pass.
5. Run any other command that you rely on as `doneguard capture --label NAME -- COMMAND`, after your last edit.
6. For a larger change, ask `doneguard-reviewer`. Give it the request, `git diff HEAD` and `doneguard gate --json`.
   If you have no such agent, go through `reviewer.md` in this folder yourself.
7. End with each criterion and its evidence, then an honest list of what is unverified, and why.

"""
REVIEWER_SUMMARY = (
    "Read-only audit of a change before it is called done. Give it the request, the diff and the receipts."
)
REVIEWER = """\
You audit a change. You read, and never edit a file or run a command that writes. Your evidence is the request, the
diff, the files and the receipts (the output of `doneguard gate --json`). Ask for any of them that you lack.

- Completeness: is every part of the request and of DOD.md there, with no stub or TODO in its place?
- Test quality: would each new test fail without the change? Was any test skipped, removed or weakened?
- Regressions: which callers, data and settings does the change reach, and does a check cover them?
- End-to-end proof: was the feature used as a person would use it, with the real database or browser?
- Claims: does each "it passes" have a fresh receipt? A stale, missing or skipped one proves nothing.

List each finding with its file and line, the worst first. End with what you could not verify.

"""
DEFINITION = """\
# Definition of done

- Every part of the request works, and was tried the way that a person would use it.
- New behaviour has a test that fails without it. No test or check was skipped, removed or weakened.
{checks}
- The docs say what the code now does.
- The last message lists what was not verified.

"""


def reviewer_text(path: str, read_only: str) -> str:
    if path.endswith(".toml"):
        fields = f'name = "doneguard-reviewer"\ndescription = "{REVIEWER_SUMMARY}"\n{read_only}\n'
        return signed(f"{fields}developer_instructions = '''\n{REVIEWER}'''\n", "--skills", "# {}\n")
    heading = f"---\nname: doneguard-reviewer\ndescription: {REVIEWER_SUMMARY}\n{read_only}\n---\n\n"
    return signed(heading + REVIEWER, "--skills", MARKDOWN_COMMENT)


def skill_files(root: str, agents: Iterable[Agent]) -> dict[str, str]:
    files = {}
    for agent in agents:
        for name, text in (("SKILL.md", SKILL), ("reviewer.md", REVIEWER)):
            files[join(root, agent.skills, "doneguard", name)] = signed(text, "--skills", MARKDOWN_COMMENT)
        if agent.reviewer:
            files[join(root, agent.reviewer[0])] = reviewer_text(*agent.reviewer)
    return files


def add_skills(root: str, options: Options) -> Setup:
    agents = [agent for name, agent in AGENTS.items() if name in options.agents or installed_hooks(root, agent)]
    files = unless_edited(skill_files(root, agents or [AGENTS["claude"]]))
    lines = load_config(join(root, CONFIG))
    names = ", ".join(dict.fromkeys(line.name for line in lines if line.mode not in ("cheats", *DATABASE_MODES)))
    checks = [f"- `doneguard check` passes: {names}." if names else "- `doneguard check` passes."]
    if any(line.is_database for line in lines):
        checks.append("- A change to the schema comes with its migration.")
    if any(line.mode == "e2e" for line in lines):
        checks.append("- A change to a page has a browser test.")
    if not os.path.lexists(join(root, DOD)):
        files[join(root, DOD)] = signed(DEFINITION.format(checks="\n".join(checks)), "--skills", MARKDOWN_COMMENT)
    return Setup(files, f"Edit {DOD} to say what done means here. The agent gets it when a session starts.")


def remove_skills(root: str) -> dict[str, str | None]:
    return dict.fromkeys(filter(is_unedited, [*skill_files(root, AGENTS.values()), join(root, DOD)]))


# --- Doctor ---

# For each manager: how it installs what is locked, and how it adds a tool that is not.
MANAGERS = {"uv": ("uv sync", "uv add --dev"), "poetry": ("poetry install", "poetry add --group dev")}
REMEDIES = {
    r"(\S*venv/bin/)(\S+)": r"\1python -m pip install \2",
    r"\b(ruff|mypy|pyright|pytest)\b": r"python3 -m pip install \1",
}
INSTALLERS = {"pnpm-lock.yaml": "pnpm", "yarn.lock": "yarn", "bun.lock": "bun", "package.json": "npm"}
SHELL_WORDS = r"cd|test|\[|true|false|exit|echo|if|for|while|case|set|export|\.|:|!|[({].*"


class Advice(NamedTuple):
    subject: str
    state: str
    remedy: str = ""  # empty when all is well


def missing_program(root: str, folder: str, command: str) -> tuple[str, str] | None:
    """The first program that a command needs and lacks, and the command that brings it."""
    project, here = Project(root, folder, ()), join(root, folder)
    for tool in re.findall(NPX, command):
        if not node_program(here, tool):
            installers = (f"{how} install" for name, how in INSTALLERS.items() if project.above(name))
            return f"node_modules/.bin/{tool}", next(installers, f"npm install -D {tool}")
    first = next((word for word in command.split() if not re.match(r"\w+=", word)), "").strip("'\"")
    first = "node" if first == "npx" else first
    present = os.access(join(here, first), os.X_OK) if "/" in first else which(first)
    if not present and not re.fullmatch(SHELL_WORDS, first):
        matched = (match.expand(how) for pattern, how in REMEDIES.items() if (match := re.match(pattern, first)))
        return first, next(matched, f"install {first}, and put it on the PATH that the agent starts with")
    module = tool_name(command)
    if module in TOOLS and f"{first} -m {module}" in command:
        probe = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({module!r}))"
        if execute([first, "-c", probe], here, {}, within(30)).code:
            return module, f"{first} -m pip install {module}"
    tool = "python" if "python" in command else tool_name(command)
    if first not in MANAGERS or exists(join(virtual_env(here, command), "bin", tool)):
        return None
    lock, (sync, add) = read_text(here, project.above(f"{first}.lock")), MANAGERS[first]
    return tool, f"{add} {tool}" if lock and tool != "python" and f'"{tool}"' not in lock else sync


def database_advice(label: str, line: Line) -> Advice:
    """Which server would run. Nothing is pulled or started."""
    image = line.image or ENGINES[line.mode].image
    if which("docker") and execute(["docker", "version"], "/", {}, within(10)).code == 0:
        return Advice(label, f"runs {image} in Docker")
    try:
        return Advice(label, f"runs {as_installed(Server(ENGINES[line.mode], 0, ''), image, NO_DOCKER).origin}")
    except Unavailable as error:
        return Advice(label, str(error), "start Docker, or install the server")


def line_advice(tree: Tree, now: Snapshot, line: Line) -> Advice:
    label = f"{line.name} ({line.folder})" if line.folder else line.name
    if line.mode in ("cheats", "receipt"):
        return Advice(label, "needs nothing")
    for folder in sorted(folders_of(tree, now, line)):
        if not isdir(join(tree.root, folder)):
            return Advice(label, f"the folder {folder} does not exist", f"correct its dir in {CONFIG}")
        if line.command != "-" and (missing := missing_program(tree.root, folder, line.command)):
            program, remedy = missing
            remedy = f"cd {shlex.quote(folder)} && {remedy}" if folder else remedy
            return Advice(label, f"{program} is missing", remedy)
    if line.is_database:
        return database_advice(label, line)
    if not any(map(line.covers, all_versions(tree, now))):
        return Advice(label, "ready, but no file matches its globs and dir yet")
    return Advice(label, f"needs {line.tool}: found")


def agent_advice(root: str, name: str, wanted: bool) -> Advice:
    agent, home = AGENTS[name], os.path.expanduser("~")
    through_claude = agent.reads_claude and installed_hooks(hooks_folder(root, agent), AGENTS["claude"])
    hooks = installed_hooks(root, agent) or through_claude or {}
    if "stop" not in hooks:
        return Advice(agent.title, "not hooked", f"doneguard init {name}" if wanted or hooks else "")
    fired = changed_at(join(open_tree(root).store, "fired", name))
    state = "hooked" if installed_hooks(root, agent) else "hooked through Claude Code's settings"
    state += f", last fired {ago(fired)}" if fired else ", never fired"
    if off := switched_off(root, agent) or switched_off(home, agent):
        return Advice(agent.title, f"{state}, but hooks are switched off", f"switch them on in {off}")
    if agent.trust and (listing := read_text(home, agent.trust[0])):
        path, pattern = agent.trust
        if not any(re.search(pattern.replace("FOLDER", '"' + re.escape(up)), listing) for up in upward(root)):
            return Advice(agent.title, f"{state}, but ~/{path} leaves this folder untrusted", agent.step)
    return Advice(agent.title, state)


def path_advice() -> Advice:
    if found := which("doneguard"):
        return Advice("doneguard", f"on PATH ({found})")
    remedy = "install it with `pipx install` or `uv tool install`"
    return Advice("doneguard", "not on PATH, so the hooks can't run", remedy)


def version_advice() -> Advice:
    """Only a copy that came from a package index asks that index for a newer one."""
    if install_record("direct_url.json") != "":
        return Advice("version", f"{__version__}, not from a package index, so no newer one was looked for")
    from http.client import HTTPException
    from urllib.request import urlopen

    index = os.environ.get("PIP_INDEX_URL") or os.environ.get("UV_DEFAULT_INDEX") or "https://pypi.org/simple"
    try:
        with urlopen(f"{index.rstrip('/')}/doneguard/", timeout=3) as response:
            released = re.findall(r"doneguard-(\d+(?:\.\d+)+)(?:-py|\.tar)", as_text(response.read(MB)))
    except (OSError, ValueError, HTTPException):
        released = []
    if not released:
        return Advice("version", f"{__version__}; the package index did not answer with a release")
    newest = max([__version__, *released], key=lambda version: [int(part) for part in version.split(".")])
    news = "the newest" if newest == __version__ else f"and {newest} is out: `pipx upgrade doneguard` brings it"
    return Advice("version", f"{__version__}, {news}")


def diagnose(tree: Tree, source: str) -> list[Advice]:
    lines, now = load_config(source), scan(tree)
    advice = [line_advice(tree, now, line) for line in lines]
    if not lines:
        advice.append(Advice(CONFIG, "has no checks", "doneguard init --update"))
    hooked = [name for name, agent in AGENTS.items() if installed_hooks(tree.root, agent)]
    git_hook = tree.top and has_git_hook(tree.root)
    names = [name for name in AGENTS if name in {*hooked, *agents_found(tree.root)}] or ["claude"]
    advice += [agent_advice(tree.root, name, wanted=not hooked and not git_hook) for name in names]
    others = ", ".join(name for name in AGENTS if name not in names)
    advice.append(Advice("other agents", f"not found or hooked: {others}"))
    advice.append(Advice("git hook", "installed" if git_hook else "not installed; `doneguard init git` adds it"))
    return [*advice, path_advice(), version_advice()]


def advice_text(advice: Sequence[Advice]) -> str:
    width = max(len(one.subject) for one in advice)
    rows = []
    for subject, state, remedy in advice:
        sign = "✗" if remedy else "-" if state.startswith("not ") else "✓"
        rows.append(one_line(f"{sign} {subject:<{width}}  {state}"))
        if remedy:
            rows.append(f"    To mend it: {remedy}")
    return "\n".join(rows)


# --- Check commands ---


def option(*flags: str, **settings: Any) -> tuple[tuple[str, ...], dict[str, Any]]:
    return flags, settings


def switch(flag: str, text: str) -> tuple[tuple[str, ...], dict[str, Any]]:
    return option(flag, action="store_true", help=text)


def current_project() -> tuple[Tree, str]:
    found = locate_project(os.path.realpath("."), {})
    if not found:
        raise UserError(f"there is no {CONFIG} here or above. `doneguard init` writes one.")
    return open_tree(found[0]), found[1]


def scope_since_base(tree: Tree, now: Snapshot, base: str | None) -> Scope:
    if base is not None and not tree.top:
        raise UserError("--base needs a git repository")
    old = at_commit(now.head if base is None else merge_base(tree.top, base))
    return Scope(old, changed_files(tree, old, now))


def staged_scope(tree: Tree, now: Snapshot) -> tuple[Scope, list[str]]:
    if not tree.top:
        raise UserError("--staged needs a git repository")
    staged, unstaged = (set(tree.local(dict.fromkeys(paths))) for paths in staged_files(tree.top))
    both = ", ".join(sorted(staged & unstaged))
    remarks = [f"Checked as they are on disk, with their unstaged edits: {both}"] if both else []
    return Scope(at_commit(now.head), sorted(staged)), remarks


def asked_scope(tree: Tree, now: Snapshot, args: argparse.Namespace) -> tuple[Scope, list[str]]:
    """The changes that the options ask about, and remarks on them."""
    if sum(map(bool, (args.base is not None, args.staged, args.all))) > 1 or (args.files and (args.staged or args.all)):
        raise UserError("choose one of FILE, --base, --staged and --all")
    if args.staged:
        return staged_scope(tree, now)
    old, changed = scope_since_base(tree, now, args.base)
    if args.all or args.files:
        known = {*all_versions(tree, now), *changed}
        changed = sorted({path for name in args.files or [tree.root] for path in named_files(tree, known, name)})
    return Scope(old, changed), []


def named_files(tree: Tree, known: Collection[str], name: str) -> list[str]:
    path = os.path.realpath(name) if isdir(name) else join(os.path.realpath(dirname(name)), basename(name))
    wanted = relative(path, tree.root)
    if not is_under(path, tree.root) or not (os.path.lexists(path) or wanted in known):
        raise UserError(f"{name} is not a file of the project in {tree.root}")
    return [wanted] if wanted in known else [one for one in known if is_under(one, wanted)]


def chosen_lines(lines: Sequence[Line], only: Sequence[str]) -> list[Line]:
    """The lines that --only names, with the databases above them."""
    for name in only:
        if not any(name in (line.name, line.tool) for line in lines):
            raise UserError(f"no check is named '{name}'. {suggestion(name, dict.fromkeys(one.name for one in lines))}")
    places = [index for index, line in enumerate(lines) if not only or {line.name, line.tool} & set(only)]
    return [one for index, one in enumerate(lines[: max(places, default=0) + 1]) if index in places or one.is_database]


def as_asked(outcome: Outcome, args: argparse.Namespace) -> Outcome:
    """Rule 4 and --strict: an old failure may be the task, so a plain `check` fails on it."""
    if outcome.old and outcome.status != FAILED and not (args.staged or args.base):
        return outcome._replace(status=FAILED, reason=f"{counted(len(outcome.old), 'old failure')}, also there on HEAD")
    if args.strict and any(finding.severity == "block" for finding in outcome.findings):
        return outcome._replace(status=FAILED)
    return outcome


def has_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def tracked_only(run: Run) -> tuple[Snapshot, list[str]]:
    """The work tree without the files that were never added to git, and a remark that names them."""
    if not run.tree.top:
        raise UserError("--isolated needs a git repository")
    tracked = set(records(git(run.tree.root, "ls-files", "-z", "--recurse-submodules")))
    loose = {path for path, version in run.now.files.items() if version and path not in tracked}
    names = shortened(", ".join(sorted(loose)), 2000)
    remarks = [f"Left out, because git does not track them: {names}"] if loose else []
    return overlay(run.tree, run.now, dict.fromkeys(loose, "")), remarks


def config_findings(tree: Tree, scope: Scope, source: str) -> list[Finding]:
    before = texts_at(tree, scope.old, [CONFIG]).get(CONFIG, "") if CONFIG in scope.changed else ""
    return guard_findings(before, config_text(source))


def run_asked(args: argparse.Namespace, live: bool) -> tuple[list[Outcome], Sequence[str], list[str]]:
    """The outcomes, the files and the remarks of the run that `check` and `report` share."""
    tree, source = current_project()
    lines = chosen_lines(load_config(source), args.only)
    run = Run(tree, scan(tree), reuse=not args.no_cache)
    scope, remarks = asked_scope(tree, run.now, args)
    with ExitStack() as stack:
        if args.isolated:
            snapshot, left_out = tracked_only(run)
            run, remarks = stack.enter_context(run_on_copy(run, snapshot, -NEVER)), remarks + left_out
        jobs = [job._replace(whole=job.whole or args.all) for job in plan(run.tree, run.now, lines, scope)]
        with live_lines(jobs, has_colour()) if live else nullcontext() as watch:
            outcomes = run_jobs(run._replace(watch=watch), jobs)
        remarks += prove_jobs(run, jobs) if args.prove else []
    if not jobs:
        unmatched = "No check matches the changed files."
        remarks.append(unmatched if scope.changed else "Nothing has changed. --all checks every file.")
    outcomes = with_guard(outcomes, [] if args.only else config_findings(tree, scope, source), scope)
    if is_allowed_by_label():
        outcomes = [as_requested(outcome, lambda finding: True) for outcome in outcomes]
        remarks.append(f"The label `{ALLOW_LABEL}` turns shortcuts into notes.")
    return [as_asked(outcome, args) for outcome in outcomes], scope.changed, remarks


def show_results(args: argparse.Namespace, outcomes: list[Outcome], files: Sequence[str], remarks: list[str]) -> None:
    if args.json:
        print(json.dumps(result_json(outcomes, files, remarks), indent=2))
    elif args.command == "report":
        print(markdown_report(outcomes, remarks))
    else:
        print(terminal_text(outcomes, remarks, has_colour()))


def is_off() -> bool:
    return os.environ.get("DONEGUARD_OFF", "").lower() not in ("", "0", "false", "no")


def check_command(args: argparse.Namespace) -> int:
    if args.staged and is_off():
        print("doneguard: switched off, so nothing was checked", file=sys.stderr)
        return 0
    if os.environ.get(ACTIVE) == current_project()[0].root:
        print("doneguard: already running here, and a check called it again", file=sys.stderr)
        return 127
    live = sys.stdout.isatty() and os.environ.get("TERM") != "dumb" and not (args.json or args.command == "report")
    outcomes, files, remarks = run_asked(args, live)
    show_results(args, outcomes, files, remarks)
    if os.environ.get("GITHUB_ACTIONS") == "true":
        # The runner reads both streams, so these stay out of the report and the JSON.
        sys.stderr.writelines(line + "\n" for line in annotation_lines(outcomes, current_project()[0].prefix))
    return int(verdict_of(outcomes) in (("fail", "inconclusive") if args.strict else ("fail",)))


BASE_OPTION = option("--base", metavar="REF", help="take all that changed since the merge base with REF")
JSON_OPTION = switch("--json", "print one JSON object")
CHECK_OPTIONS = (
    option("files", nargs="*", metavar="FILE", help="check these files or folders (default: uncommitted changes)"),
    BASE_OPTION,
    switch("--staged", "check the files that are staged"),
    switch("--all", "check every file"),
    option("--only", action="append", default=[], metavar="NAME", help="run only this check; may be repeated"),
    switch("--strict", "also fail on a skipped check or a blocking shortcut"),
    switch("--no-cache", "run everything again"),
    switch("--prove", "also run new and changed tests on the old source, and name those that pass there too"),
    switch("--isolated", "run in a clean copy of what git tracks"),
    JSON_OPTION,
)


def any_project() -> Tree:
    """The project here. Receipts need no config, so without one the work tree or this folder serves."""
    here = os.path.realpath(".")
    found = locate_project(here, {})
    return open_tree(found[0] if found else work_tree_top(here) or here)


def capture_command(args: argparse.Namespace) -> int:
    argv = args.argv[1:] if args.argv[:1] == ["--"] else args.argv
    if not argv:
        raise UserError("capture needs a command, such as: doneguard capture --label build -- npm run build")
    tree = any_project()
    before = scan(tree)
    code = capture(Run(tree, before), args.label or tool_name(shlex.join(argv)), argv)
    if not code and (written := changed_files(tree, before, scan(tree))):
        names = one_line(", ".join(written[:10]))
        print(
            f"doneguard: the receipt is stale, because files that git does not ignore changed: {names}", file=sys.stderr
        )
    return code


CAPTURE_OPTIONS = (
    option("--label", help="the name that `gate --require` and a receipt line use (default: the tool's)"),
    option("argv", nargs="...", metavar="-- CMD", help="the command and its arguments"),
)


def gate_row(run: Run, job: Job, check: str) -> dict[str, Any]:
    state = standing(run, job)
    receipt = read_receipt(run.tree, slot_of(run.tree, job))
    hint = capture_hint(run.tree, job) if job.line.mode == "receipt" else check
    facts = ("command", "code", "time", "status")
    summary = {name: getattr(receipt, name) for name in facts} if receipt else None
    return {"name": job.label, "status": state, "run": "" if state == FRESH else hint, "receipt": summary}


def gate_command(args: argparse.Namespace) -> int:
    found = locate_project(os.path.realpath("."), {})
    tree, source = (any_project(), "") if args.require and not found else current_project()
    run = Run(tree, scan(tree))
    scope = scope_since_base(tree, run.now, args.base)
    jobs = plan(tree, run.now, load_config(source), scope)
    jobs = [job for job in jobs if not job.line.is_database] + [label_job(label, scope) for label in args.require]
    check = "doneguard check" + (f" --base {shlex.quote(args.base)}" if args.base else "")
    rows = [gate_row(run, job, check) for job in jobs]
    for finding in [] if is_allowed_by_label() else config_findings(tree, scope, source):
        rows.append({"name": CONFIG, "status": finding.message, "run": "put the line back", "receipt": None})
    verdict = "fail" if any(row["run"] for row in rows) else "pass"
    if args.json:
        print(json.dumps({"schema_version": 1, "verdict": verdict, "files": scope.changed, "checks": rows}, indent=2))
    else:
        facts = ((row["status"], dig(row, "receipt", "command")) for row in rows)
        advice = [Advice(row["name"], ": ".join(filter(None, said)), row["run"]) for row, said in zip(rows, facts)]
        print(advice_text(advice) if rows else "No check applies to the changes.", f"doneguard: {verdict}", sep="\n")
    return int(verdict == "fail")


GATE_OPTIONS = (
    BASE_OPTION,
    option("--require", action="append", default=[], metavar="LABEL", help="also need this capture; may be repeated"),
    JSON_OPTION,
)


def incident_command(args: argparse.Namespace) -> int:
    tree, source = current_project()
    stops = latest_stops(tree)
    if args.replay:
        outcomes, scope, remark = replay(tree, load_config(source), stops)
        show_results(args, outcomes, scope.changed, [remark])
        return int(verdict_of(outcomes) == "fail")
    path = write_incident(tree, stops)
    facts = {"schema_version": 1, "path": path, "failures": failure_history(stops), "stops": stops}
    print(json.dumps(facts, indent=2) if args.json else path)
    return 0


INCIDENT_OPTIONS = (switch("--replay", "run today's config on the state of the first failing stop"), JSON_OPTION)


# --- Setup commands ---


class Target(NamedTuple):
    install: Callable[[str, Options], Setup]
    uninstall: Callable[[str], dict[str, str | None]]


TARGETS = {
    **{name: Target(partial(hook_agent, name), partial(unhook_agent, name)) for name in AGENTS},
    "git": Target(hook_git, unhook_git),
    "github": Target(add_workflow, remove_workflow),
    "rules": Target(add_rules, remove_rules),
    "skills": Target(add_skills, remove_skills),
}


def target_names(names: Iterable[str]) -> list[str]:
    wanted = [one for name in map(str.lower, names) for one in (AGENTS if name == "all" else [name])]
    for name in wanted:
        if name not in TARGETS:
            raise UserError(f"unknown target '{name}'. {suggestion(name, [*TARGETS, 'all'])}")
    return list(dict.fromkeys(wanted))


def init_root() -> str:
    here = os.path.realpath(".")
    return find_root(here) or here


def init_config(tree: Tree, update: bool, dry_run: bool) -> None:
    path = join(tree.root, CONFIG)
    text, drafts = exact_text(path), detect(tree)
    has_checks = any(line.mode != "cheats" for line in load_config(path))
    updated, new = updated_config(CONFIG_HEADER if text is None else text, drafts)
    writes = text is None or (bool(new) and (update or (text.startswith(CONFIG_HEADER) and not has_checks)))
    if writes and not dry_run:
        write_file(path, updated)
    if writes:
        print(f"{'Would write' if dry_run else 'Wrote'} {CONFIG}{':' if new else ''}")
    else:
        print(f"{CONFIG} is left as it is." + (" `doneguard init --update` would add:" if new else ""))
    for row in config_lines(new):
        print("  " + row)
    for draft in new:
        missing = draft.command != "-" and missing_program(tree.root, draft.folder, draft.command)
        note = f"{missing[0]} is missing, so this check is skipped until you: {missing[1]}" if missing else draft.note
        if note:
            print(f"  Note on {draft.line.name}{draft.folder and f' ({draft.folder})'}: {note}")
    for advice in suggestions(project_of(tree), updated):
        print(f"  {advice}")
    if not has_checks and all(draft.mode == "cheats" for draft in drafts):
        print("  No checks were found. Run `doneguard init` again once the project has code, or add your own lines.")


def init_target(tree: Tree, name: str, options: Options, dry_run: bool) -> tuple[list[str], str]:
    """Set one target up. Returns the files that changed, and the step that is left to the user."""
    setup = TARGETS[name].install(tree.root, options)
    files = {path: text for path, text in setup.files.items() if text != exact_text(path)}
    if not dry_run:
        install_files(tree, files)
    title = AGENTS[name].title if name in AGENTS else name
    shown = [os.path.relpath(path, tree.root) for path in files]
    wrote = f"{'Would write' if dry_run else 'Wrote'} {', '.join(shown)} ({title})"
    print(wrote if files else f"{title} is already set up.")
    tracked = [path for path in files if is_under(path, tree.top or tree.root) and "/.git/" not in path]
    shared = [os.path.relpath(path, tree.root) for path in tracked if ".local." not in basename(path)]
    return shared, f"{title}: {setup.step}" if files and setup.step else ""


def init_command(args: argparse.Namespace) -> int:
    tree = open_tree(init_root())
    names = target_names(args.targets) or agents_found(tree.root) or ["claude"]
    if args.skills and "skills" not in names:
        names.append("skills")
    if args.owner and "github" not in names:
        raise UserError("--owner goes with the target github: doneguard init github --owner @NAME")
    init_config(tree, args.update, args.dry_run)
    shared, steps, failed = [CONFIG], [], False
    for name in sorted(names, key=lambda name: name != "claude"):
        claude = installed_hooks(tree.root, AGENTS["claude"]) or (args.dry_run and "claude" in names)
        agent = AGENTS.get(name)
        if agent and agent.reads_claude and claude and hooks_folder(tree.root, agent) == tree.root:
            print(f"{agent.title} also runs Claude Code's hooks, so it gets none of its own: they would run twice.")
            steps.append(f"{agent.title}: {agent.step}")
            continue
        try:
            files, step = init_target(tree, name, Options(args.eager, args.owner, names), args.dry_run)
        except (UserError, OSError) as error:
            print(f"doneguard: {error}", file=sys.stderr)
            files, step, failed = [], "", True
        shared += files
        if step:
            steps.append(step)
    steps += ["Try it with `doneguard check --all`.", f"If you commit them, the whole team gets: {', '.join(shared)}"]
    if tree.top not in ("", tree.root) and not AGENTS.keys().isdisjoint(names):
        steps.insert(0, f"Start your agent in {tree.root}. Started above it, it runs no checks.")
    if path_advice().remedy:
        steps.insert(0, f"Warning: doneguard is {path_advice().state}. To mend it, {path_advice().remedy}.")
    print("\nNext:\n" + "\n".join(f"  {step}" for step in steps))
    return 2 if failed else 0


INIT_OPTIONS = (
    option("targets", nargs="*", metavar="TARGET", help=f"{', '.join(TARGETS)} or all (default: the agents found)"),
    switch("--update", f"add newly detected checks to {CONFIG}"),
    switch("--dry-run", "say what would be written, and write nothing"),
    switch("--eager", "also scan each edit, and refuse a commit whose checks fail"),
    switch("--skills", f"also write a skill, a read-only reviewer agent and {DOD}"),
    option("--owner", default="", metavar="@NAME", help="with github: who owns the config and the workflow"),
)


def uninstall_command(args: argparse.Namespace) -> int:
    tree = open_tree(init_root())
    changed, failed = [], False
    for name in target_names(args.targets) or TARGETS:
        try:
            files = TARGETS[name].uninstall(tree.root)
            uninstall_files(tree, files)
            changed += [os.path.relpath(path, tree.root) for path in files]
        except (UserError, OSError) as error:
            print(f"doneguard: {error}", file=sys.stderr)
            failed = True
    print(f"Took doneguard out of {', '.join(changed)}. {CONFIG} stays." if changed else "Nothing was removed.")
    return 2 if failed else 0


def stats_command(args: argparse.Namespace) -> int:
    print(stats_text(read_records(log_path())))
    return 0


def doctor_command(args: argparse.Namespace) -> int:
    advice = diagnose(*current_project())
    print(advice_text(advice))
    return int(any(one.remedy for one in advice))


# --- Commands ---


class Command(NamedTuple):
    summary: str
    example: str
    handler: Callable[[argparse.Namespace], int] | None = None  # the hooks have none: they bypass the parser
    options: Sequence[tuple[tuple[str, ...], dict[str, Any]]] = ()


AGENT_OPTION = option("--agent", metavar="NAME", help="who calls (default: told from the payload)")
COMMANDS = {
    "init": Command("write the config and hook your agents", "init claude git", init_command, INIT_OPTIONS),
    "check": Command("run the checks on what changed", "check --base main", check_command, CHECK_OPTIONS),
    "report": Command(
        "run the checks and print Markdown", "report --base main > report.md", check_command, CHECK_OPTIONS
    ),
    "gate": Command("run nothing: does every check have a fresh pass?", "gate --base main", gate_command, GATE_OPTIONS),
    "capture": Command(
        "run any command and keep a receipt", "capture --label build -- npm run build", capture_command, CAPTURE_OPTIONS
    ),
    "incident": Command("write a page of the latest session's stops", "incident", incident_command, INCIDENT_OPTIONS),
    "stats": Command("show what the stop hook has caught", "stats", stats_command),
    "doctor": Command("show what each check and hook needs and lacks", "doctor", doctor_command),
    "uninstall": Command(
        "remove our hook entries, and nothing else",
        "uninstall codex",
        uninstall_command,
        [option("targets", nargs="*", metavar="TARGET", help="as for init (default: everything)")],
    ),
    "start": Command(
        "the session-start hook: set the mark", "start --agent codex < payload.json", None, [AGENT_OPTION]
    ),
    "verify": Command("the stop hook: check, and send the agent back", "verify < payload.json", None, [AGENT_OPTION]),
    "hook": Command(
        "the other hooks",
        "hook prompt < payload.json",
        None,
        [option("kind", choices=("prompt", "edit", "shell")), AGENT_OPTION],
    ),
}


def build_parser() -> argparse.ArgumentParser:
    import argparse

    def example(text: str) -> dict[str, Any]:
        return {"epilog": f"example:\n  doneguard {text}", "formatter_class": argparse.RawDescriptionHelpFormatter}

    parser = argparse.ArgumentParser("doneguard", description=__doc__.splitlines()[0], **example("init"))
    parser.add_argument("--version", action="version", version=f"doneguard {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        sub = commands.add_parser(name, help=command.summary, description=command.summary, **example(command.example))
        for flags, settings in command.options:
            sub.add_argument(*flags, **settings)
    return parser


# --- Main ---


HOOKS = {"start": on_start, "prompt": on_prompt, "stop": on_stop, "edit": on_edit, "shell": on_shell}


def interrupt(number: int, frame: object) -> None:
    """Unwind once, so that every clean-up runs undisturbed by a second signal."""
    if not INTERRUPTED.is_set():
        INTERRUPTED.set()
        raise KeyboardInterrupt("it ran out of time" if number == signal.SIGALRM else "interrupted")


def guarded(action: Callable[[], T], on_error: Callable[[str, int], T]) -> T:
    """The one error boundary: it tells a user's mistake, an interrupt and a bug apart."""
    try:
        return action()
    except (UserError, Unavailable, OSError) as error:
        return on_error(redact(printable(str(error))), 2)
    except KeyboardInterrupt as error:
        return on_error(str(error) or "interrupted", 130)
    except Exception as error:
        import traceback

        keep(state_path("crash.log"), redact(printable(traceback.format_exc())).encode())
        return on_error(f"internal error ({type(error).__name__}). Please report it with {state_path('crash.log')}", 2)


def answer_hook(kind: str, named: str, name: str, payload: Mapping[str, Any], began: float) -> Answer:
    agent = AGENTS.get(name, VSCODE)
    event = read_event(name, named or "claude", payload, began)
    root = find_root(event.cwd)
    if is_off() or (root and os.environ.get(ACTIVE) == root):
        return Answer()
    seconds = seconds_allowed(agent, AGENTS[named or "claude"], event.cwd, kind)
    # The checks keep the deadline by themselves. The alarm is for whatever else may hang.
    signal.setitimer(signal.ITIMER_REAL, min(seconds + 4, seconds * 1.5))
    if root:
        keep(state_path("trees", digest(root), "fired", name), b"")
    return HOOKS[kind](event._replace(deadline=within(seconds)))


def hook_main(argv: Sequence[str]) -> int:
    """A hook prints only its agent's protocol and exits 0: most agents take any other code for an instruction."""
    began = time.time() - time.process_time()
    call = re.fullmatch(r"(?:hook )?(\S*)(?: --agent[ =](\S+))?(.*)", " ".join(argv), re.S)
    assert call
    kind, named, rest = call[1].replace("verify", "stop"), (call[2] or "").lower(), call[3]
    payload = read_payload()
    name = caller(named if named in AGENTS else "", payload, kind)

    def answer() -> Answer:
        if rest or kind not in HOOKS or named not in ("", *AGENTS):
            written = " ".join(["doneguard", *argv])
            raise UserError(f"the hook's command is wrong: {written}. See `doneguard {argv[0]} --help`.")
        return answer_hook(kind, named, name, payload, began)

    said = guarded(answer, lambda cause, code: Answer(note=f"doneguard: nothing was checked: {cause}"))
    signal.setitimer(signal.ITIMER_REAL, 0)
    if text := reply(AGENTS.get(name, VSCODE), kind, said):
        with suppress(OSError), open(1, "wb", closefd=False) as stdout:
            stdout.write(text.encode() + b"\n")
    return 0


def command_main(argv: Sequence[str]) -> int:
    if argv[:1] == ["_baseline"]:
        in_background(*argv[1:])
        return 0
    args = build_parser().parse_args(argv)
    handler = COMMANDS[args.command].handler
    assert handler
    return handler(args)


def complain(cause: str, code: int) -> int:
    print(f"doneguard: {cause}", file=sys.stderr)
    return code


def main(argv: Sequence[str] | None = None) -> int:
    gc.freeze()  # what has been loaded is never garbage, and the exit need not look at it
    words = list(sys.argv[1:] if argv is None else argv)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM):
        signal.signal(number, interrupt)
    for stream in (sys.stdout, sys.stderr):
        getattr(stream, "reconfigure", dict)(errors="replace")
    if words[:1] in (["start"], ["verify"], ["hook"]) and {"-h", "--help"}.isdisjoint(words):
        return hook_main(words)
    return guarded(partial(command_main, words), complain)


if __name__ == "__main__":
    sys.exit(main())
