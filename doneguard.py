#!/usr/bin/env python3
"""A stop hook that sends a coding agent back until the project's own checks pass.

The module is a stack of sections. Each has one job and uses only earlier ones; CONTRIBUTING.md has the map.
A hook starts on every turn, so patterns stay text until they are used, and a rare path imports what it needs.
"""

from __future__ import annotations

import fcntl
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
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from os.path import basename, dirname, exists, isdir, isfile, join
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

if TYPE_CHECKING:
    import argparse
    import ast
    from contextlib import AbstractContextManager

__version__ = "0.1.0"

T = TypeVar("T")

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
    draft = join(dirname(path), f".doneguard.{os.getpid()}.{threading.get_ident()}.tmp")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content.encode("utf-8", "surrogateescape") if isinstance(content, str) else content)
        if exists(path):
            os.chmod(draft, stat.S_IMODE(os.stat(path).st_mode))
        os.replace(draft, path)
    except BaseException:
        remove(draft)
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
    """The files and links below a folder, as relative paths. Links are not followed."""
    for folder, folders, files in os.walk(root):
        folders[:] = [name for name in folders if name not in left_out]
        links = [name for name in folders if os.path.islink(join(folder, name))]
        yield from (join(folder, name)[len(root) + 1 :] for name in files + links)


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
    newline = "\r\n" if "\r\n" in text else "\n"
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
GIT_VARIABLES = (
    r"GIT_(ALTERNATE_OBJECT_DIRECTORIES|CONFIG(_PARAMETERS|_COUNT)?|OBJECT_DIRECTORY|(COMMON_)?DIR|GRAFT_FILE"
    r"|(IMPLICIT_)?WORK_TREE|INDEX_FILE|NO_REPLACE_OBJECTS|REPLACE_REF_BASE|(INTERNAL_SUPER_)?PREFIX|SHALLOW_FILE)"
)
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
    ours = {name: value for name, value in os.environ.items() if name[:4] != "GIT_" or not is_git_variable(name)}
    merged = {name: value for name, value in {**ours, **env}.items() if value is not None}
    options = {**dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL), **options}
    return subprocess.Popen(argv, cwd=cwd, env=merged, start_new_session=True, **options)


def is_git_variable(name: str) -> bool:
    return bool(re.fullmatch(GIT_VARIABLES, name))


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
def scratch_folder() -> Iterator[str]:
    import tempfile

    folder = os.path.realpath(tempfile.mkdtemp(prefix="doneguard-"))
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
GIT += ["-c", "core.checkStat=default", "-c", "core.splitIndex=false"]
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


def git(top: str, *args: str, env: Mapping[str, str] | None = None, feed: bytes = b"", check: bool = True) -> bytes:
    """Git's output. A failure is a UserError, or no output when `check` is off."""
    with running(
        [*GIT, *args], top, {**GIT_ENV, **(env or {})}, stdin=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        out, err = process.communicate(feed)
    if process.returncode and check:
        raise UserError(f"git {args[0]} failed in {top}: {as_text(err).strip()}")
    return b"" if process.returncode else out


def git_line(top: str, *args: str) -> str:
    return os.fsdecode(git(top, *args, check=False)).strip()


def records(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]


def work_tree_top(folder: str) -> str:
    return next((above for above in upward(folder) if exists(join(git_folder(above), "HEAD"))), "")


def git_folder(top: str) -> str:
    pointer = read_text(top, ".git").partition("gitdir:")[2].strip()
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
    for record in records(git(top, "status", *options, "--ignore-submodules=none", "--", *filter(None, [folder]))):
        if record[0] == "#":
            headers[record.split()[1]] = record.split()[-1]
        elif record[0] == "?":
            untracked.append(record[2:])
        else:
            versions.update(tracked_entry(top, record))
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


def untracked_files(top: str, names: Iterable[str]) -> list[str]:
    """Open up the folders that git names as a whole. A nested repository is part of the project; a work tree is not."""
    names = [name for name in names if CACHE_FOLDERS.isdisjoint(name.split("/"))]
    folders = [name for name in names if name.endswith("/")]
    found = [name for name in names if not name.endswith("/")]
    options = ["ls-files", "-z", "-o", "--exclude-standard", *(f"--exclude={name}" for name in CACHE_FOLDERS)]
    for batch in batches(folders, 20_000) if folders else ():
        for name in records(git(top, *options, "--", *batch)):
            if not name.endswith("/"):
                found.append(name)
            elif not exists(join(git_folder(join(top, name)), "commondir")):
                found += [name + path for path in records(git(join(top, name), *options, "-c", check=False))]
    return found


def unwatched_files(top: str) -> list[str]:
    """The files on disk that git has been told not to look at: assume-unchanged and skip-worktree."""
    flagged = re.findall(rb"\0([a-zS]) ([^\0]+)", b"\0" + git(top, "ls-files", "-z", "-v"))
    return [os.fsdecode(path) for flag, path in flagged if flag not in b"sS" or exists(join(top, os.fsdecode(path)))]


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
    env = {"GIT_INDEX_FILE": os.path.abspath(index)} if index else {}
    status = records(git(top, "status", "--porcelain", "-z", "--no-renames", "-uno", env=env))
    return [entry[3:] for entry in status if entry[0] != " "], [entry[3:] for entry in status if entry[1] != " "]


# --- Config ---

CONFIG = ".doneguard.conf"
MAX_CONFIG = 1 * MB
DATABASE_MODES = ("postgres", "mysql", "redis", "mongodb")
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
        command = text if "pattern:" in text else text.partition(" #")[0].strip()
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
            lines += [parse_line(raw)] if raw.strip()[:1] not in ("", "#") else []
        except UserError as error:
            raise UserError(f"{path}:{number}: {error}") from None
    return lines


def read_config(path: str) -> str:
    """The config's text, or "" if there is no such file."""
    data = read_bytes(path, MAX_CONFIG)
    if data is None and os.path.lexists(path):
        raise UserError(f"{path} can't be read: it must be a readable file of at most {MAX_CONFIG // MB} MB")
    return as_text(data)


def find_root(folder: str) -> str | None:
    """The nearest folder with a config, at or above this one, up to the top of the work tree."""
    top = work_tree_top(folder)
    return next((up for up in upward(folder) if is_under(up, top) and os.path.lexists(join(up, CONFIG))), None)


def is_as_strong(new: Line, old: Line) -> bool:
    """Whether one line surely does all that another did. A changed command can't be judged, so it does not."""
    wanted, unwanted = ({glob for glob in old.globs if (glob[0] == "!") == flag} for flag in (False, True))
    wide = ("*" in new.globs or wanted <= set(new.globs)) and unwanted >= {g for g in new.globs if g[0] == "!"}
    if not wide or (new.mode, new.folder) != (old.mode, old.folder) or new.timeout < old.timeout:
        return False
    if new.mode != "cheats":
        return new.command == old.command
    (levels, patterns), (old_levels, old_patterns) = parse_groups(new.command), parse_groups(old.command)
    kept = all(levels.get(group) in ("block", level) for group, level in old_levels.items())
    return kept and set(old_patterns) <= set(patterns)


def lost_lines(old: Sequence[Line], new: Sequence[Line]) -> list[Line]:
    return [line for line in old if line not in new and not any(is_as_strong(other, line) for other in new)]


def with_lost_lines(old: Sequence[Line], new: Sequence[Line]) -> list[Line]:
    """The new lines, with each removed or weakened one put back above the line that followed it."""
    lines, lost = list(new), lost_lines(old, new)
    place = len(lines)
    for line in reversed(old):
        if line in lost:
            lines.insert(place, line)
        elif line in lines:
            place = lines.index(line)
    return lines


# --- Changes ---

STAMPED = "stamp"


class Tree(NamedTuple):
    """A project: its root, the top of its git work tree ("" without git), and our folder for what we keep about it."""

    root: str
    top: str
    store: str

    @property
    def prefix(self) -> str:
        return relative(self.root, self.top) if self.top else ""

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
    unwatched = listed(memo.get("unwatched")) if memo.get("index", "") == index or not index else None
    unwatched = unwatched_files(tree.top) if unwatched is None else unwatched
    committed = tree.local({**commit_files(tree.top, status.head, unwatched), **status.versions})
    versions, stamps = identify(tree, [path for path in committed if not is_ours(path)], memo.get("stamps"), status.head)
    if memo != (fresh := {"index": index, "unwatched": unwatched, "stamps": stamps}):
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
    if not info or stat.S_ISDIR(info.st_mode):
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
            wanted.setdefault(work_tree_top(dirname(join(tree.root, path))), set()).add(blob)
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
    # Git may convert line endings, so a file that has been committed since is judged by what is on disk.
    since = [path for path in changed if path in moved and path in old.files and path not in now.files]
    on_disk = identify(tree, since, None, now.head)[0]
    return sorted(path for path in changed if path not in on_disk or on_disk[path] != old.files[path])


def overlay(tree: Tree, snapshot: Snapshot, versions: Mapping[str, str]) -> Snapshot:
    committed = committed_versions(tree, snapshot.head, versions)
    files = {**snapshot.files, **versions}
    same = {path for path, version in versions.items() if version == committed.get(path, "")}
    return snapshot._replace(files={path: version for path, version in files.items() if path not in same})


def at_commit(tree: Tree, commit: str) -> Snapshot:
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


# --- Incoming commits ---

OWN_COMMIT = r"commit|cherry-pick|revert|am\b|.*\((continue|squash|fixup|reword)\)"
ARRIVAL = r"checkout|pull|merge|rebase|reset: moving to .*(/|@\{u|FETCH_HEAD)"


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
    paths = {path for path in changed_files(tree, mark, now) if path in committed or path in now.files}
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
    if not tree.top or (mark.head == now.head and not exists(join(git_folder(tree.top), "HEAD"))):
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
