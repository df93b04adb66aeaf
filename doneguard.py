#!/usr/bin/env python3
"""A stop hook that sends a coding agent back until the project's own checks pass.

The module reads from the top, in thirteen parts. Each opens with a few sentences on its job, and
uses only earlier ones. A name that starts with `_` stays inside its part.

    System               files, globs, JSON, processes and secrets
    Project              git, snapshots of the content, and the state folder
    Languages and tools  one row for each package manager, language and tool
    Databases            one row for each engine; throwaway servers
    Checks               one row for each mode; the config; jobs and their outcomes
    Shortcuts            the scan for skipped tests and the like
    Running              from changes to jobs to outcomes; old failures; receipts
    Reports              outcomes as text, Markdown, JSON and a page
    Sessions             turns, and the decision at a stop
    Agents               one row for each agent; its payloads, replies and hook files
    Own checks           what the project's CI, hooks and scripts run
    Setup                what `init` writes and what `doctor` says
    Commands             the command line, and the one error boundary

Data flows one way: payload, event, changes, jobs, outcomes, decision, rendering. A hook starts on
every turn, so patterns stay text until they are used, and a rare path imports what it needs.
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
from itertools import chain, islice, repeat, takewhile
from operator import itemgetter
from os.path import basename, dirname, exists, isdir, isfile, join

TYPE_CHECKING = False
if TYPE_CHECKING:
    import argparse
    import ast
    from contextlib import AbstractContextManager
    from typing import Any, Literal, TypeVar

    T = TypeVar("T")

__version__ = "0.2.0"
__all__ = ["main"]

gc.disable()  # until the end of the module: nothing that it defines is garbage

# === System ===
#
# What any program needs from the machine, with nothing about checks in it. It offers immutable
# records, files that are written by rename, globs, JSON that keeps its comments, the one place that
# starts a process, and `redact`, through which all output passes before it is shown or stored.

# --- Errors ---


class UserError(Exception):
    """A usage, config or git error. The message names the cause and the way out."""


class Unavailable(Exception):
    """Something cannot run here or now. The message is the reason that the skip gives."""


def did_you_mean(word: str, valid: Iterable[str]) -> str:
    """The end of an error message about a misspelt word."""
    import difflib

    choices = list(valid)
    nearest = difflib.get_close_matches(word.lower(), choices, 1, 0.5)
    return (
        f"Did you mean '{nearest[0]}'? " if nearest else ""
    ) + f"Choose from: {', '.join(choices)}."


def count_of(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def first_few(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


# --- Records ---

if TYPE_CHECKING:
    from typing import NamedTuple as Record
else:

    class Record(tuple):
        """An immutable record: the part of `typing.NamedTuple` that we use, and as strict.

        The standard library compiles code for each record, which would add a sixth to a whole stop.
        """

        def __init_subclass__(cls) -> None:
            cls._fields = tuple(cls.__annotations__)
            cls._defaults = {name: vars(cls)[name] for name in cls._fields if name in vars(cls)}
            for index, name in enumerate(cls._fields):
                setattr(cls, name, property(itemgetter(index)))

        def __new__(cls, *values: Any, **named: Any) -> Any:
            try:
                rest = [
                    named.pop(name) if name in named else cls._defaults[name]
                    for name in cls._fields[len(values) :]
                ]
            except KeyError as missing:
                raise TypeError(f"{cls.__name__} needs the field {missing}") from None
            if named or len(values) > len(cls._fields):
                raise TypeError(f"{cls.__name__} has no place for {named or values[-1]}")
            return tuple.__new__(cls, (*values, *rest))

        def _replace(self, **changes: Any) -> Any:
            record = tuple.__new__(type(self), map(changes.pop, self._fields, self))
            if changes:
                raise TypeError(f"{type(self).__name__} has no place for {changes}")
            return record

        def _asdict(self) -> dict[str, Any]:
            return dict(zip(self._fields, self))


def only_fields(names: Collection[str], stored: Mapping[str, Any]) -> dict[str, Any]:
    """The stored values that a record has a field for. Another release may have written more."""
    return {name: value for name, value in stored.items() if name in names}


# --- Files ---

MB = 1024 * 1024
MAX_FILE = 8 * MB
NEVER = float("inf")
CACHE_FOLDERS = frozenset(
    (
        "node_modules",
        ".venv",
        "__pycache__",
        ".pytest_cache",
        ".mypy_cache",
        ".ruff_cache",
        ".doneguard",
        ".git",
    )
)
BUILD_FOLDERS = CACHE_FOLDERS | {
    "venv",
    ".tox",
    ".nox",
    "dist",
    "build",
    "target",
    "coverage",
    ".next",
    ".nuxt",
}
BUILD_FOLDERS |= {
    ".gradle",
    ".build",
    ".cache",
    ".turbo",
    ".svelte-kit",
    ".hg",
    ".svn",
    "test-results",
}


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
    """Write by rename, so that no reader and no crash sees half a file.

    An existing file keeps its mode and links.
    """
    path = os.path.realpath(path)
    os.makedirs(dirname(path), exist_ok=True)
    # Private state has many writers at once. Elsewhere the name is fixed, so that a rerun takes a
    # crash's draft away.
    writer = f"{os.getpid()}.{threading.get_ident()}" if mode == 0o600 else "draft"
    draft = join(dirname(path), f".doneguard.{writer}.tmp")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(
                content.encode("utf-8", "surrogateescape") if isinstance(content, str) else content
            )
        if exists(path):
            os.chmod(draft, stat.S_IMODE(os.stat(path).st_mode))
        os.replace(draft, path)
    except BaseException as error:
        remove_path(draft)
        if isinstance(error, OSError):
            raise OSError(error.errno, error.strerror, path) from None
        raise


def save_private(path: str, value: object) -> bool:
    """Store bytes, or anything else as JSON, privately.

    A full disk must not stop a check, so failure is a value.
    """
    try:
        write_file(path, value if isinstance(value, bytes) else json.dumps(value), 0o600)
    except OSError:
        return False
    return True


def remove_path(path: str) -> None:
    if isdir(path) and not os.path.islink(path):
        import shutil

        shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        os.unlink(path)


def names_in(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def is_environment(folder: str) -> bool:
    """Whether a folder is a virtual environment, whatever its name."""
    has_sign = exists(join(folder, "pyvenv.cfg")) or isdir(join(folder, "conda-meta"))
    return has_sign and isdir(join(folder, "bin"))


def walk_files(root: str, left_out: Collection[str] = BUILD_FOLDERS) -> Iterator[str]:
    """The files, links and unreadable folders below a folder, as relative paths.

    Links are not followed.
    """
    for folder, folders, files in os.walk(root):
        folders[:] = [name for name in folders if name not in left_out]
        if folder != root and "pyvenv.cfg" in files and is_environment(folder):
            folders.clear()
            continue
        closed = [
            name
            for name in folders
            if os.path.islink(path := join(folder, name)) or is_closed(path)
        ]
        yield from (join(folder, name)[len(root) + 1 :] for name in files + closed)


def is_closed(path: str) -> bool:
    return isdir(path) and not os.access(path, os.R_OK | os.X_OK)


def lstat(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:
        return None


def stamp_of(info: os.stat_result | None) -> str:
    """What differs after any write to a file, even one that restores its modification time."""
    return f"{info.st_size}-{info.st_mtime_ns}-{info.st_ctime_ns}-{info.st_ino}" if info else ""


def changed_at(path: str) -> float:
    info = lstat(path)
    return info.st_ctime if info else 0


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def path_and_parents(path: str) -> Iterator[str]:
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
    return next(
        (above for above in path_and_parents(folder) if exists(join(root, above, name))), None
    )


@contextmanager
def file_lock(path: str, deadline: float) -> Iterator[None]:
    """Hold the kernel's lock on a file, which ends with its owner.

    Where no file can be made, go on without one.
    """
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


def timestamp() -> str:
    moment = time.time()
    return time.strftime("%Y%m%dT%H%M%S", time.gmtime(moment)) + f".{int(moment % 1 * 1e6):06}Z"


# --- Globs ---


def _glob_pattern(glob: str) -> str:
    """A glob as a regular expression.

    A plain name also matches a folder, and `[id]` also matches itself.
    """
    wildcards = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}

    def translate(match: re.Match[str]) -> str:
        piece = match[0]
        if piece[0] == "{" and len(piece) > 1:
            return (
                "(?:"
                + "|".join(
                    re.sub(pieces, translate, part.strip()) for part in piece[1:-1].split(",")
                )
                + ")"
            )
        if piece[0] == "[" and len(piece) > 1:
            members = re.sub(
                r"0-9|a-z|A-Z|(.)", lambda one: re.escape(one[1] or "") or one[0], piece[1:-1]
            )
            return f"(?:{re.escape(piece)}|[{re.sub('^!', '^/', members)}])"
        return wildcards.get(piece) or re.escape(piece)

    pieces = r"(?s)\*\*+/|\*\*+|\{[^{}]*\}|\[[^][/]+\]|."
    body = re.sub(
        pieces, translate, re.sub(r"\*{3,}", "**", re.sub(r"^\.?/", "", glob).rstrip("/"))
    )
    start = "" if "/" in glob.rstrip("/") else "(?:.*/)?"
    return start + body + ("" if "*" in basename(glob) else "(?:/.*)?")


@cache
def _matcher(globs: tuple[str, ...]) -> re.Pattern[str]:
    wanted = "|".join(_glob_pattern(glob) for glob in globs if glob[0] != "!") or ".*"
    unwanted = "".join(rf"(?!{_glob_pattern(glob[1:])}\Z)" for glob in globs if glob[0] == "!")
    return re.compile(f"{unwanted}(?:{wanted})", re.S)


def matches(globs: tuple[str, ...], path: str) -> bool:
    return bool(globs) and (globs == ("*",) or bool(_matcher(globs).fullmatch(path)))


@cache
def split_globs(text: str) -> tuple[str, ...]:
    globs = (glob.strip() for glob in re.findall(r"(?:\{[^{}]*\}|[^,])+", text))
    return tuple(re.sub(r"^!\s+", "!", glob) for glob in globs if glob.strip("!"))


@cache
def is_among(globs: str, path: str) -> bool:
    return matches(split_globs(globs), path)


# --- JSON with comments ---

# White space and comments, then one token: "a text", a word such as -1.5 or true, or a sign.
_JSON_TOKEN = r'(?:[\s\ufeff]|//[^\n]*|/\*.*?\*/)*("(?:[^"\\\n]|\\.)*"|[\w.+-]+|.|\Z)'


class JsonNode(Record):
    """A JSON value and its place in the text, which for an object's member includes the key."""

    value: Any
    start: int
    end: int
    members: dict[Any, JsonNode]


def _json_token(text: str, at: int) -> tuple[str, int, int]:
    match = re.compile(_JSON_TOKEN, re.S).match(text, at)
    assert match
    return match[1], match.start(1), match.end(1)


def _json_node(text: str, at: int) -> JsonNode:
    token, start, end = _json_token(text, at)
    if token in ("{", "["):
        return _json_container(text, start)
    try:
        return JsonNode(json.loads(token), start, end, {})
    except ValueError:
        raise json.JSONDecodeError("Expected a value", text, start) from None


def _json_container(text: str, start: int) -> JsonNode:
    closer = "}" if text[start] == "{" else "]"
    members: dict[Any, JsonNode] = {}
    at = start + 1
    while _json_token(text, at)[0] != closer:
        key, member = (
            _json_member(text, at) if closer == "}" else (len(members), _json_node(text, at))
        )
        members[key] = member
        token, place, after = _json_token(text, member.end)
        if token not in (",", closer):
            raise json.JSONDecodeError(f"Expected ',' or '{closer}'", text, place)
        at = after if token == "," else member.end
    values = {key: member.value for key, member in members.items()}
    return JsonNode(
        values if closer == "}" else list(values.values()), start, _json_token(text, at)[2], members
    )


def _json_member(text: str, at: int) -> tuple[str, JsonNode]:
    key = _json_node(text, at)
    colon, _, after = _json_token(text, key.end)
    if colon != ":" or not isinstance(key.value, str):
        raise json.JSONDecodeError("Expected a quoted key and ':'", text, key.start)
    return key.value, _json_node(text, after)._replace(start=key.start)


def parse_jsonc(text: str) -> JsonNode:
    """Parse JSON that may have comments, trailing commas and a BOM.

    Raises ValueError with the place of a fault.
    """
    node = _json_node(text, 0)
    token, place, _ = _json_token(text, node.end)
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


def value_at(value: Any, *keys: str) -> Any:
    """The value at a path of keys, or None."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def as_list(value: Any) -> list[Any]:
    """The items of a list or the keys of an object; none for any other value."""
    return list(value) if isinstance(value, (list, dict)) else []


def as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def json_append(text: str, path: Sequence[str], item: object, unit: str = "  ") -> str:
    """Add an item to the list at a path of keys, making what is missing.

    Every existing character stays.
    """
    node, depth = parse_jsonc(text), 0
    while depth < len(path) and path[depth] in node.members:
        node, depth = node.members[path[depth]], depth + 1
    if not isinstance(node.value, dict if depth < len(path) else list):
        raise ValueError(f"{'.'.join(path[:depth]) or 'the top level'} has an unexpected type")
    for key in reversed(path[depth:]):
        item = {key: [item] if key == path[-1] else item}
    indent = re.search(r'^([ \t]+)"', text, re.M)
    unit = indent[1] if indent else unit
    lines = json.dumps([item] if depth == len(path) else item, indent=unit).split("\n")[1:-1]
    return _json_insert(text, node, [unit * depth + line for line in lines], unit * depth)


def _json_insert(text: str, container: JsonNode, lines: Sequence[str], margin: str) -> str:
    newline = newline_of(text)
    end = len(text[: container.end - 1].rstrip())
    added = "".join(newline + line for line in lines)
    added += "" if "\n" in text[end : container.end] else newline + margin
    last = max((member.end for member in container.members.values()), default=end)
    comma = "," if container.members and _json_token(text, last)[0] != "," else ""
    return text[:last] + comma + text[last:end] + added + text[end:]


def json_delete(text: str, container: JsonNode, member: JsonNode) -> str:
    """Take one member out, with its comma. Comments around it stay."""
    start = len(text[: member.start].rstrip())
    token, comma, after = _json_token(text, member.end)
    if token == ",":
        return text[:start] + text[member.end : comma] + text[after:]
    earlier = [other.end for other in container.members.values() if other.end <= member.start]
    if not earlier:
        return text[:start] + text[member.end :]
    _, comma, after = _json_token(text, max(earlier))
    return text[:comma] + text[after:start] + text[member.end :]


# --- YAML ---

_YAML_QUOTED = r""""(?:[^"\\]|\\[\s\S])*"|'(?:[^']|'')*'"""
_YAML_WORDS = r"(?:[^\n:#]|:(?=\S)|(?<=\S)#)*"  # up to a comment, a ": " or the end of the line
_YAML_PLAIN_START = r"""(?![-?:](?:\s|\Z)|[\s\[\]{},#&*!|>'"%@`])"""
_YAML_KEY = rf"({_YAML_QUOTED}|{_YAML_PLAIN_START}{_YAML_WORDS}?)[ \t]*:(?=\s|\Z)"
_YAML_ITEM = r"-(?=\s|\Z)"
# The same inside brackets, where a text may go on over lines.
_YAML_FLOW_PLAIN = _YAML_PLAIN_START + r"(?:[^:#,\[\]{}]|:(?=[^\s,\[\]{}])|(?<=\S)#)+"
_ESCAPES = dict(zip('0abtnvfre "/\\_\t', '\0\a\b\t\n\v\f\r\x1b "/\\\xa0\t'))
_CODE_POINT = r"(?:[xu]|U00(?:0[0-9a-fA-F]|10))[0-9a-fA-F]+"


def _unescaped(text: str) -> str:
    """A text with the backslash escapes that YAML and TOML share. Raises ValueError for others."""

    def character(match: re.Match[str]) -> str:
        if match[1] not in _ESCAPES and not re.fullmatch(_CODE_POINT, match[1]):
            raise ValueError(f"the escape \\{match[1]} is unknown")
        return _ESCAPES.get(match[1]) or chr(int(match[1][1:], 16))

    return re.sub(r"(?s)\\(x\w{2}|u\w{4}|U\w{8}|.)", character, text)


def _folded(text: str) -> str:
    """Lines joined as YAML joins them: by a space, or by a line break for each empty line."""
    return re.sub(r"[ \t]*\n[ \t\n]*", lambda gap: "\n" * (gap[0].count("\n") - 1) or " ", text)


def _yaml_scalar(token: str) -> str:
    def unfoldable(match: re.Match[str]) -> str:
        """A backslash keeps a space. At a line's end, it joins the next with nothing between."""
        if match[0][1] == "\n":
            return "\\n" * (match[0].count("\n") - 1)
        return {"\\ ": "\\x20", "\\\t": "\\t"}.get(match[0], match[0])

    if token[:1] == "'":
        return _folded(token[1:-1]).replace("''", "'")
    if token[:1] == '"':
        return _unescaped(_folded(re.sub(r"(?s)\\\n[ \t\n]*|\\.", unfoldable, token[1:-1])))
    return _folded(token.strip(" \t\n"))


class _Cursor:
    """A place in a text that is being read."""

    def __init__(self, text: str) -> None:
        self.text, self.at = re.sub(r"\r\n?", "\n", text), 0

    def peek(self, pattern: str) -> re.Match[str] | None:
        return re.compile(pattern, re.ASCII).match(self.text, self.at)

    def take(self, pattern: str) -> re.Match[str] | None:
        match = self.peek(pattern)
        self.at = match.end() if match else self.at
        return match

    def need(self, pattern: str, what: str) -> re.Match[str]:
        match = self.take(pattern)
        if not match:
            raise self.error(f"expected {what}")
        return match

    def skip_comments(self) -> None:
        self.take(r"(?:\s+|#.*)*")

    def error(self, cause: str) -> ValueError:
        return ValueError(f"line {self.text.count(chr(10), 0, self.at) + 1}: {cause}")


class _YamlReader(_Cursor):
    """Reads the YAML that CI files use. Every scalar is a text, and a missing value is ""."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.anchors: dict[str, tuple[Any, int]] = {}  # each value, and its length if written out
        self.repeated = 0  # how much text the aliases so far stand for

    def next_token(self) -> tuple[int, bool]:
        """Go to the next token. Gives its column, -1 at the end, and whether it begins its line."""
        self.skip_comments()
        margin = self.text[self.text.rfind("\n", 0, self.at) + 1 : self.at]
        if self.peek(r"\Z") or (not margin and self.peek(r"(?:---|\.\.\.)(?=\s|\Z)")):
            return -1, True
        if "\t" in margin and not margin.strip():
            raise self.error("a tab is used to indent")
        return len(margin), not margin.strip()

    def value(self, parent: int, after_key: bool) -> Any:
        """The value that belongs to a key or a dash in the column `parent`."""
        column, begins_line = self.next_token()
        is_item = self.peek(_YAML_ITEM)
        if begins_line and column <= parent and not (after_key and is_item and column == parent):
            return ""
        if begins_line or not after_key:
            if is_item:
                return self.sequence(column)
            if self.peek(_YAML_KEY):
                return self.mapping(column)
        if self.peek("[&!]"):
            return self.marked(partial(self.value, parent, after_key))
        if header := self.take(r"([|>])([-+\d]{0,2})[ \t]*(?:#.*)?(?:\n|\Z)"):
            return self.block_text(parent, header[1], header[2])
        if self.peek(r"""[\[{*"']"""):
            return self.flow_value()
        more_lines = rf"(?:\n(?:[ \t]*\n)* {{{parent + 1},}}(?=[^\s#])(?!---){_YAML_WORDS})*"
        return _yaml_scalar(self.need(_YAML_PLAIN_START + _YAML_WORDS + more_lines, "a value")[0])

    def marked(self, read: Callable[[], Any]) -> Any:
        """A value with an anchor or a tag. GitLab's `!reference` becomes a key of that name."""
        mark = self.need(r"&[^\s,\[\]{}]+|!reference\b", "a plain value, and not a tag")[0]
        if mark[0] == "!":
            return {mark: read()}
        start, value = self.at + self.repeated, read()
        self.anchors[mark[1:]] = value, self.at + self.repeated - start
        return value

    def aliased(self, name: str) -> Any:
        if name not in self.anchors:
            raise self.error(f"the anchor {name} is not defined")
        value, length = self.anchors[name]
        self.repeated += length
        if self.repeated > MB:
            raise self.error("its aliases stand for more than 1 MB")
        return value

    def goes_on(self, column: int) -> bool:
        found, begins_line = self.next_token()
        if found > column or not begins_line:
            raise self.error("the indentation or a ': ' is out of place")
        return found == column

    def sequence(self, column: int) -> list[Any]:
        items = []
        while self.take(_YAML_ITEM):
            items.append(self.value(column, after_key=False))
            if not self.goes_on(column):
                break
        return items

    def mapping(self, column: int) -> dict[str, Any]:
        pairs: list[tuple[str, Any]] = []
        while not pairs or self.goes_on(column):
            token = self.need(_YAML_KEY, "a key")[1]
            self.refuse_quoted_merge(token)
            pairs.append((_yaml_scalar(token), self.value(column, after_key=True)))
        return self.merged(pairs)

    def refuse_quoted_merge(self, token: str) -> None:
        if token[:4] in ("'<<'", '"<<"'):
            raise self.error("a quoted << as a key is not supported")

    def merged(self, pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
        """A mapping, with what its `<<` keys bring where it has no value of its own."""
        found: dict[str, Any] = {}
        for value in (value for key, value in pairs if key == "<<"):
            for other in reversed(value if isinstance(value, list) else [value]):
                if not isinstance(other, dict):
                    raise self.error("<< needs a mapping")
                found.update(other)
        return {**found, **{key: value for key, value in pairs if key != "<<"}}

    def block_text(self, parent: int, style: str, options: str) -> str:
        """The lines below a `|` or a `>`."""
        first, stated = self.peek(r"(?: *\n)* *"), options.strip("+-")
        depth = (
            max(parent, 0) + int(stated)
            if stated
            else max(parent + 1, *map(len, first[0].split("\n") if first else [""]))
        )
        lines = self.need(rf"(?: {{{depth}}}.*(?:\n|\Z)| *\n)*", "a text")[0].split("\n")
        text = "\n".join(line[depth:] for line in lines)
        body = text.rstrip("\n")
        ending = (
            "" if "-" in options else text[len(body) :][: None if "+" in options else bool(body)]
        )
        if style == ">":
            # Lines are joined, except those that are indented further.
            gaps = r"(?m)^(\S.*)\n(\n*)(?=\S)"
            body = re.sub(gaps, lambda match: match[1] + (match[2] or " "), body)
        return body + ending

    def flow_value(self) -> Any:
        self.skip_comments()
        if self.peek("[&!]"):
            return self.marked(self.flow_value)
        if alias := self.take(r"\*([^\s,\[\]{}]+)"):
            return self.aliased(alias[1])
        if opener := self.take(r"[\[{]"):
            return self.flow_collection(is_list=opener[0] == "[")
        return _yaml_scalar(self.need(f"{_YAML_QUOTED}|{_YAML_FLOW_PLAIN}", "a value")[0])

    def flow_collection(self, is_list: bool) -> Any:
        closer, items, pairs = r"\]" if is_list else r"\}", [], []
        self.skip_comments()
        while not self.take(closer):
            self.refuse_quoted_merge("" if is_list else self.text[self.at : self.at + 4])
            key = self.flow_value()
            has_value = self.take(r"\s*:")
            value = self.flow_value() if has_value and not self.peek(r"\s*[,}\]]") else ""
            if (has_value or not is_list) and not isinstance(key, str):
                raise self.error("a key is not a text")
            items.append({key: value} if has_value else key)
            pairs.append((key, value))
            self.skip_comments()
            self.need(f",|(?={closer})", "a comma or a closing bracket")
            self.skip_comments()
        return items if is_list else self.merged(pairs)


def parse_yaml(text: str) -> Any:
    """The one document in a text. Raises ValueError with the line of what we can't read."""
    reader = _YamlReader(text)
    if "\0" in text:
        raise ValueError("it is not UTF-8 text (UTF-16?)")
    reader.skip_comments()
    reader.take(r"---(?=\s|\Z)")
    try:
        value = reader.value(-1, after_key=False)
    except RecursionError:
        raise reader.error("it is nested too deeply") from None
    except ValueError as error:
        raise reader.error(re.sub(r"^line \d+: ", "", str(error))) from None
    reader.skip_comments()
    reader.need(r"(?:\.\.\.\s*)?\Z", "the end of the file's one document")
    return value


# --- TOML ---

_TOML_STRING = (
    r'"""(?:[^\\]|\\[\s\S])*?"{3,5}|\'\'\'[\s\S]*?\'{3,5}'  # those of several lines
    r"""|"(?:[^"\\\n]|\\.)*"|'[^'\n]*'"""
)


def _toml_string(token: str) -> str:
    body = token[3:-3].removeprefix("\n") if token[:3] in ('"""', "'''") else token[1:-1]
    if token[0] == "'":
        return body
    return _unescaped(re.sub(r"\\[ \t]*\n\s*|(\\.)", lambda match: match[1] or "", body))


def _toml_place(cursor: _Cursor, table: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """Read a dotted key. Gives the table that holds its last part, and that part."""
    while True:
        token = cursor.need(rf"[ \t]*({_TOML_STRING}|[\w-]+)[ \t]*", "a key")[1]
        key = _toml_string(token) if token[0] in "'\"" else token
        if not cursor.take(r"\."):
            return table, key
        inner = table.setdefault(key, {})
        table = as_dict(inner[-1] if inner and isinstance(inner, list) else inner)


def _toml_pair(cursor: _Cursor, table: dict[str, Any]) -> None:
    holder, key = _toml_place(cursor, table)
    cursor.need(r"=[ \t]*", "=")
    holder[key] = _toml_value(cursor)


def _toml_value(cursor: _Cursor) -> Any:
    opener = cursor.take(r"[\[{]")
    if not opener:
        token = cursor.need(rf"{_TOML_STRING}|[^\n#,\]}}]+", "a value")[0]
        return _toml_string(token) if token[0] in "'\"" else token.strip()
    items: list[Any] = []
    table: dict[str, Any] = {}
    while cursor.take(r"(?:[\s,]+|#.*)*") and not cursor.take(r"[\]}]"):
        if opener[0] == "[":
            items.append(_toml_value(cursor))
        else:
            _toml_pair(cursor, table)
    return items if opener[0] == "[" else table


def toml_object(text: str) -> dict[str, Any]:
    """The tables of a TOML text, with every scalar as a text; empty if it does not parse."""
    cursor = _Cursor(text)
    root: dict[str, Any] = {}
    table = root
    with suppress(ValueError, RecursionError):
        while cursor.take(r"(?:\s+|#.*)*") and not cursor.peek(r"\Z"):
            if header := cursor.take(r"\[\[?"):
                holder, key = _toml_place(cursor, root)
                cursor.need(r"\]\]?", "]")
                if header[0] == "[[":
                    holder[key] = [*as_list(holder.get(key)), table := {}]
                else:
                    table = as_dict(holder.setdefault(key, {}))
            else:
                _toml_pair(cursor, table)
        return root
    return {}


# --- Shell text ---

# A quoted text or an escaped character, in a shell command.
QUOTED = r"""'[^']*'|"(?:[^"\\]|\\.)*"|\\."""


def shell_words(command: str) -> list[str]:
    """The words of a simple command, each with its quotes."""
    return re.findall(rf"""(?:{QUOTED}|[^\s'"\\])+""", command)


def unquoted(word: str) -> str:
    with suppress(ValueError):
        return " ".join(shlex.split(word))
    return word


# A quoted text, a here-document, an operator or a word.
_SHELL_TOKEN = (
    rf"{QUOTED}|`[^`]*`|<<-? *['\"]?(\w+)[\s\S]*?\n\s*\1\b|&&|\|\||[;\n()]"
    r"|(?:[<>]&|&>|[^\s;&|()'\"`\\])+|\S"
)
_OPERATORS = ("\n", ";", "&&", "||", "|", "&", "(", ")")
_OPENERS, _CLOSERS = ("if", "for", "while", "until", "case", "{"), ("fi", "done", "esac", "}")
_SHELL_KEYWORDS = (*_OPENERS, *_CLOSERS, "then", "do", "else", "elif", "!")


def _shell_pieces(script: str) -> Iterator[tuple[str, str, int]]:
    """The one splitter: each simple command, the operator or keyword after it, and how deep that
    lies in loops, branches and brackets. Comments are gone.
    """
    script = re.sub(rf"\\\n\s*|({QUOTED})|(?<![^\s;])#.*", lambda one: one[1] or " ", script)
    start, opened = 0, list[str]()
    for token in re.finditer(_SHELL_TOKEN, script):
        word = token[0]
        is_keyword = word in _SHELL_KEYWORDS and not script[start : token.start()].strip()
        if word in _OPERATORS or is_keyword:
            if word == "(" or word in _OPENERS:
                opened.append(word)
            elif word in _CLOSERS or (word == ")" and opened[-1:] == ["("]):
                opened = opened[:-1]
            yield script[start : token.start()], word, len(opened)
            start = token.end()
    yield script[start:], "\n", 0


def statements_in(script: str) -> list[str]:
    """A script split at line ends, `;` and `&&`, each part on one line.

    A loop, a pipe or a command with its condition stays whole.
    """
    statements, text = [], ""
    for command, end, depth in _shell_pieces(script):
        text += command
        # `a)` in a `case` goes on too.
        goes_on = re.search(
            r"(?:[|&;({]|\b(?:then|do|else|in)|(?:;;|\bin)[^;(]*\))\s*$|^\s*$", text[-200:]
        )
        is_condition = end == "&&" and re.match(r"\s*(?:\[|test )", text)
        if end in ("\n", ";", "&&") and not (depth or is_condition or text.rstrip()[-1:] == "|"):
            statements.append(text.strip())
            text = ""
        else:
            text += end if end != "\n" else " " if goes_on else "; "
    return list(filter(None, [*statements, text.strip()]))


def commands_in(script: str) -> list[str]:
    """Every simple command of a script, at any depth."""
    found: list[str] = []
    substituted, goes_on = list[bool](), False  # after `$(…)` the command before it goes on
    for command, end, _ in _shell_pieces(script):
        found += filter(None, [] if goes_on else [command.strip()])
        for word in re.findall(rf"<<[\s\S]*|{QUOTED}|`[^`]*`", command):
            inner = re.search(r"(?s)\$\((.*)\)|(?<!\\)`(.*)`", word) if word[0] in '"`' else None
            found += commands_in(inner[1] or inner[2] or "") if inner else []
        substituted += [command.endswith(("$", "<"))] * (end == "(")
        goes_on = end == ")" and bool(substituted) and substituted.pop()
    return found


def is_simple(command: str) -> bool:
    """Whether a text is one command, with no pipe, loop or other command in it."""
    return not re.search(r"[;&|(`!{\n]", command) or commands_in(command) == [command.strip()]


def with_braces_expanded(word: str, most: int = 100) -> list[str]:
    """The words that `a{b,c}` stands for."""
    choice = re.search(r"(?<!\$)\{([^{}]*,[^{}]*)\}", word)
    if not choice:
        return [word]
    words: list[str] = []
    for one in choice[1].split(","):
        filled = word[: choice.start()] + one.strip() + word[choice.end() :]
        words += with_braces_expanded(filled, most - len(words)) if len(words) < most else []
    return words


# --- The fence ---

_LANDLOCK_CREATE, _LANDLOCK_ADD, _LANDLOCK_RESTRICT = 444, 445, 446  # its system calls
# Its rights. The first are those that a single file can have.
_EXECUTE, _WRITE, _READ, _TRUNCATE, _REACH_SOCKET = 1, 1 << 1, 1 << 2, 1 << 14, 1 << 16
_REMOVE_OR_MAKE, _MOVE, _CONNECT = 0x1FF0, 1 << 13, 2
_NO_NEW_PRIVILEGES, _SET_SECCOMP = 38, 22
_SOCKET_CALLS = {"x86_64": 41, "aarch64": 198, "riscv64": 198}
_SANDBOX_EXEC = "/usr/bin/sandbox-exec"


class Fence(Record):
    """What the kernel refuses to a process and to all that it starts. Paths hold no links."""

    read_only: tuple[str, ...] = ()  # nothing below these can be written,
    writable: tuple[str, ...] = ()  # except below these
    hidden: tuple[str, ...] = ()  # files that can't be read
    ports: frozenset[int] = frozenset()  # TCP ports that can't be reached, on any host
    sockets: tuple[str, ...] = ()  # Unix sockets that can't be reached
    offline: bool = False  # nothing can be reached, and nothing can listen

    def joined(self, other: Fence) -> Fence:
        return Fence(
            self.read_only + other.read_only,
            self.writable + other.writable,
            self.hidden + other.hidden,
            self.ports | other.ports,
            self.sockets + other.sockets,
            self.offline or other.offline,
        )


NO_FENCE = Fence()


@cache
def _kernel() -> Callable[..., int]:
    """Calls a function of the C library with numbers and bytes, and raises OSError if it fails."""
    import ctypes

    library = ctypes.CDLL(None, use_errno=True)

    def call(name: str, *arguments: Any) -> int:
        typed = (ctypes.c_long(one) if isinstance(one, int) else one for one in arguments)
        result = int(library[name](*typed))
        if result < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return result

    return call


def landlock_version() -> int:
    with suppress(OSError):
        return _kernel()("syscall", _LANDLOCK_CREATE, 0, 0, 1)
    return 0


def _new_ruleset(file_rights: int, port_rights: int, needs_version: int) -> int:
    """A Landlock ruleset that refuses some rights, until rules allow them."""
    import struct

    if landlock_version() < needs_version:
        raise OSError(f"the kernel lacks version {needs_version} of Landlock")
    rights = struct.pack("QQ", file_rights, port_rights)
    return _kernel()("syscall", _LANDLOCK_CREATE, rights, len(rights), 0)


def _all_but(closed: Collection[str]) -> Iterator[str]:
    """Paths that together hold everything except some others: their siblings, up to the root."""
    avoided = {above for path in closed for above in path_and_parents(path)}
    inside = set(closed)
    for folder in (one for one in avoided if inside.isdisjoint(path_and_parents(one))):
        yield from (
            path for name in names_in(folder) if (path := join(folder, name)) not in avoided
        )


def _path_ruleset(rights: int, closed: Collection[str], opened: Iterable[str] = ()) -> int:
    """Rules only allow, and a ruleset that did not allow moves would refuse them all."""
    import struct

    ruleset = _new_ruleset(rights | _MOVE, 0, 9 if rights == _REACH_SOCKET else 3)
    for path, allowed in [("/", _MOVE), *zip((*_all_but(closed), *opened), repeat(rights))]:
        with suppress(OSError), ExitStack() as stack:
            place = os.open(path, os.O_PATH | os.O_NOFOLLOW)
            stack.callback(os.close, place)
            allowed &= ~0 if stat.S_ISDIR(os.fstat(place).st_mode) else ~_REMOVE_OR_MAKE
            _kernel()("syscall", _LANDLOCK_ADD, ruleset, 1, struct.pack("=Qi", allowed, place), 0)
    return ruleset


@cache
def _port_ruleset(closed: frozenset[int]) -> int:
    """It takes a rule for each other port, so it is kept."""
    import ctypes

    ruleset, add = _new_ruleset(0, _CONNECT, 4), ctypes.CDLL(None).syscall
    rule = (ctypes.c_uint64 * 2)(_CONNECT)
    arguments = *map(ctypes.c_long, (_LANDLOCK_ADD, ruleset, 2)), rule, ctypes.c_long(0)
    for rule[1] in (port for port in range(1 << 16) if port not in closed):
        add(*arguments)
    return ruleset


def _refuse_sockets() -> None:
    """A seccomp filter, since Landlock can't refuse every kind of socket on most kernels."""
    import ctypes
    import struct

    load, equals, result, allow, refuse = 0x20, 0x15, 0x06, 0x7FFF0000, 0x5000D
    io_uring, netlink = 425, 16  # one can make sockets too; the other only lists the interfaces
    steps = (  # each is an operation, the steps to skip if it is true and if not, and a value
        (load, 0, 0, 0),  # the call's number
        (equals, 3, 0, io_uring),
        (equals, 0, 3, _SOCKET_CALLS.get(os.uname().machine, io_uring)),
        (load, 0, 0, 16),  # its first argument
        (equals, 1, 0, netlink),
        (result, 0, 0, refuse),
        (result, 0, 0, allow),
    )
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    _kernel()("prctl", _SET_SECCOMP, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0)


def _fence_this_thread(fence: Fence) -> None:
    """On Linux. It binds this thread and its children for good."""
    layers = (
        (_WRITE | _TRUNCATE | _REMOVE_OR_MAKE, fence.read_only, fence.writable),
        (_READ | _EXECUTE, fence.hidden, ()),
        (_REACH_SOCKET, fence.sockets, ()),
    )
    _kernel()("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    for layer in (layer for layer in layers if layer[1]):
        ruleset = _path_ruleset(*layer)
        try:
            _kernel()("syscall", _LANDLOCK_RESTRICT, ruleset, 0)
        finally:
            os.close(ruleset)
    if fence.ports:
        _kernel()("syscall", _LANDLOCK_RESTRICT, _port_ruleset(fence.ports), 0)
    if fence.offline:
        _refuse_sockets()


def _sandbox_profile(fence: Fence) -> str:
    """On macOS: the fence in the language of sandbox-exec, where the last matching rule counts."""
    rules = (
        ("deny file-write* (subpath {})", fence.read_only),
        ("allow file-write* (subpath {})", fence.writable),
        ("deny file-read-data process-exec (literal {})", fence.hidden),
        ("deny network-outbound (remote tcp {})", [f"*:{port}" for port in sorted(fence.ports)]),
        ("deny network-outbound (remote unix-socket (path-literal {}))", fence.sockets),
        ("deny network*", [""] * fence.offline),
    )
    quoted = partial(json.dumps, ensure_ascii=False)
    texts = (f"({rule.format(quoted(value))})" for rule, values in rules for value in values)
    return "\n".join(["(version 1)", "(allow default)", *texts])


# --- Processes ---

MAX_OUTPUT = 8 * MB
_MAX_ARGUMENTS = 100_000
# What `git rev-parse --local-env-vars` lists. A test that inherits these from a git hook writes to
# the real repository.
_GIT_VARIABLES = """
    GIT_ALTERNATE_OBJECT_DIRECTORIES GIT_CONFIG GIT_CONFIG_PARAMETERS GIT_CONFIG_COUNT GIT_DIR
    GIT_COMMON_DIR GIT_GRAFT_FILE GIT_WORK_TREE GIT_IMPLICIT_WORK_TREE GIT_INDEX_FILE
    GIT_NO_REPLACE_OBJECTS GIT_REPLACE_REF_BASE GIT_PREFIX GIT_INTERNAL_SUPER_PREFIX
    GIT_SHALLOW_FILE GIT_OBJECT_DIRECTORY"""
# Runs its arguments with no input, beside a watcher that ends the whole group when our end of a
# pipe closes. The kernel closes it however we die, so even `kill -9` leaves nothing running.
_TETHER = """exec 3<&0 </dev/null
( (trap '' INT TERM; read -r _ <&3; kill -INT 0; sleep 1; kill -TERM 0; sleep 1; kill -KILL 0
  ) >/dev/null 2>&1 & )
exec "$@" 3<&-"""
INTERRUPTED = threading.Event()


class Exit(Record):
    """How a process ended.

    The code is None if the deadline ended it; `cut` says that only its last output is here.
    """

    code: int | None
    out: bytes
    err: bytes = b""
    cut: bool = False


def start_process(
    argv: Sequence[str],
    cwd: str,
    env: Mapping[str, str | None],
    fence: Fence = NO_FENCE,
    **options: Any,
) -> subprocess.Popen[bytes]:
    """The one place that starts a process: in its own group, and silent unless the options give it
    streams.

    `env` is laid over ours, and None unsets a variable. Raises OSError if it can't be fenced.
    """
    layers = {**os.environ, **dict.fromkeys(_GIT_VARIABLES.split()), **env}
    merged = {name: value for name, value in layers.items() if value is not None}
    options = {**dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL), **options}

    def start(*first: str) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [*first, *argv], cwd=cwd, env=merged, start_new_session=True, **options
        )

    if fence == NO_FENCE:
        return start()
    if sys.platform == "darwin":
        return start(_SANDBOX_EXEC, "-p", _sandbox_profile(fence))
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as thread:
        thread.submit(_fence_this_thread, fence).result()
        return thread.submit(start).result()


def number_from(variable: str, default: int) -> int:
    value = os.environ.get(variable, "").strip()
    return int(value) if value.isdecimal() else default


@contextmanager
def live_process(
    argv: Sequence[str],
    cwd: str,
    env: Mapping[str, str | None],
    fence: Fence = NO_FENCE,
    **options: Any,
) -> Iterator[subprocess.Popen[bytes]]:
    """A process whose whole group ends with the block.

    Without a `stdin` option it also ends if we are killed. A fenced one has a TMPDIR of its own.
    """
    if "stdin" not in options:
        argv, options["stdin"] = ["/bin/sh", "-c", _TETHER, "sh", *argv], subprocess.PIPE
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, **options}
    with ExitStack() as stack:
        if fence != NO_FENCE:
            private = stack.enter_context(scratch_folder())
            env, fence = {**env, "TMPDIR": private}, fence.joined(Fence(writable=(private,)))
            stack.callback(_end_daemons, f"TMPDIR={private}")
        process = stack.enter_context(start_process(argv, cwd, env, fence, **options))
        stack.callback(_end_group, process)
        yield process


def _end_daemons(variable: str) -> None:
    """Kill what has left its group, and has this variable: it would serve others from the fence."""
    for row in _process_table("axeww", "-o", "pid=,command="):
        if os.fsencode(variable) in row:
            with suppress(OSError):
                os.kill(int(row.split()[0]), signal.SIGKILL)


def _process_table(*options: str) -> list[bytes]:
    with suppress(OSError):
        listing = start_process(["ps", *options], "/", {}, stdout=subprocess.PIPE)
        return listing.communicate()[0].splitlines()
    return []


def _end_group(process: subprocess.Popen[bytes]) -> None:
    """Ask a live process to stop, then kill its group and any group that it started, such as a dev
    server's.
    """
    groups = {process.pid}
    if process.poll() is None:
        groups |= _groups_below(process.pid)
        for request in (signal.SIGINT, signal.SIGTERM):
            _signal_groups(groups, request)
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.3)
    _signal_groups(groups, signal.SIGKILL)


def _signal_groups(groups: Iterable[int], number: int) -> None:
    for group in groups:
        with suppress(OSError):
            os.killpg(group, number)


def _groups_below(pid: int) -> set[int]:
    table = _process_table("-A", "-o", "pid=,ppid=,pgid=")
    rows = [[int(field) for field in line.split()] for line in table]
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
    """Chunks of stdout (0) and stderr (1) until the process ends.

    A child that holds the pipe is not waited for.
    """
    pipes = {
        pipe.fileno(): index for index, pipe in enumerate((process.stdout, process.stderr)) if pipe
    }
    while time.monotonic() < deadline:
        if INTERRUPTED.is_set() and threading.current_thread() is not threading.main_thread():
            raise KeyboardInterrupt
        if process.returncode is None and process.poll() is not None:
            _signal_groups([process.pid], signal.SIGKILL)
            deadline = min(deadline, time.monotonic() + 1)
        over = process.returncode is not None
        ready = select.select(list(pipes), [], [], 0 if over else 0.05 if pipes else 0.0003)[0]
        if over and not ready:
            return
        for pipe in ready:
            chunk = os.read(pipe, 1 << 16)
            yield pipes[pipe] if chunk else pipes.pop(pipe), chunk


def _wait_for_exit(
    process: subprocess.Popen[bytes], deadline: float, limit: int = MAX_OUTPUT
) -> Exit:
    streams, cut = (bytearray(), bytearray()), False
    for index, chunk in output_of(process, deadline):
        streams[index].extend(chunk)
        if len(streams[index]) > limit:
            del streams[index][:-limit]
            cut = True
    return Exit(process.poll(), bytes(streams[0]), bytes(streams[1]), cut)


def run_process(
    argv: Sequence[str],
    cwd: str,
    env: Mapping[str, str | None],
    deadline: float,
    grace: float = 0,
    **options: Any,
) -> Exit:
    """Run a program to its end or to the deadline, which is a time on the monotonic clock.

    With `grace` it is interrupted then, and has that many seconds to say what it has found.
    """
    with live_process(argv, cwd, env, **options) as process:
        ended = _wait_for_exit(process, deadline)
        if ended.code is not None or not grace:
            return ended
        groups = _groups_below(process.pid)
        _signal_groups([process.pid], signal.SIGINT)
        try:
            return ended._replace(out=ended.out + _wait_for_exit(process, deadline_in(grace)).out)
        finally:
            _signal_groups(groups - {process.pid}, signal.SIGKILL)


def deadline_in(seconds: float, deadline: float = NEVER) -> float:
    return min(time.monotonic() + seconds, deadline)


def argument_batches(arguments: Sequence[str], limit: int = _MAX_ARGUMENTS) -> list[list[str]]:
    """Split arguments into batches that fit the system's limit. There is always at least one."""
    batches: list[list[str]] = [[]]
    size = 0
    for argument in arguments:
        cost = len(os.fsencode(argument)) + 9
        if batches[-1] and size + cost > limit:
            batches.append([])
            size = 0
        batches[-1].append(argument)
        size += cost
    return batches


@contextmanager
def cleanup_command(*argv: str, delay: int = 0) -> Iterator[None]:
    """Run a clean-up command when the block ends, or `delay` seconds after we are killed."""
    script = f'read -r _ || sleep {delay}; exec "$@"'
    with start_process(
        ["/bin/sh", "-c", script, "sh", *argv], "/", {}, stdin=subprocess.PIPE
    ) as janitor:
        try:
            yield
        finally:
            janitor.communicate(b"\n")


@contextmanager
def scratch_folder(parent: str | None = None) -> Iterator[str]:
    import tempfile

    folder = os.path.realpath(tempfile.mkdtemp(prefix="doneguard-", dir=parent))
    with cleanup_command("rm", "-rf", folder, delay=3):
        yield folder


def which(program: str, *more_folders: str) -> str | None:
    paths = (join(folder, program) for folder in (*os.get_exec_path(), *more_folders))
    return next((path for path in paths if isfile(path) and os.access(path, os.X_OK)), None)


def run_in_parallel(tasks: Sequence[Callable[[], T]]) -> list[T]:
    """Run tasks on as many threads as there are cores, and return their results in order."""
    if len(tasks) < 2:
        return [task() for task in tasks]
    from concurrent.futures import ThreadPoolExecutor

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with ThreadPoolExecutor(cores) as pool:
        return list(pool.map(lambda task: task(), tasks))


# --- What the fence can refuse ---

FILES, NETWORK, PORTS, SOCKETS = "files", "the network", "single ports", "single Unix sockets"
# It tries each of its arguments, and ends with 13 if the kernel has refused them all.
_PROBE = """
import os, sys
from _socket import *
for attempt in sys.argv[1:]:
    try:
        exec(attempt)
    except PermissionError:
        continue
    sys.exit(1)
sys.exit(13)
"""


@cache
def can_fence(kind: str) -> bool:
    """Whether a process that is fenced from one kind of thing is really refused it here."""
    import socket

    with suppress(OSError), scratch_folder() as folder, ExitStack() as stack:
        file, address = join(folder, "file"), join(folder, "s")
        write_file(file, "")
        listener = stack.enter_context(socket.socket())
        if kind == PORTS:
            listener.bind(("127.0.0.1", 0))
        if kind == SOCKETS:
            stack.enter_context(socket.socket(socket.AF_UNIX)).bind(address)
        port = listener.getsockname()[1]
        by_port = f"socket().connect(('127.0.0.1', {port}))"
        by_file = ["open('new', 'w')", "os.truncate('file', 0)", "open('file')"]
        fence, attempts = {
            FILES: (Fence(read_only=(folder,), hidden=(file,)), by_file),
            NETWORK: (Fence(offline=True), [by_port, "socket(AF_UNIX).bind('s')"]),
            PORTS: (Fence(ports=frozenset([port])), [by_port]),
            SOCKETS: (Fence(sockets=(address,)), ["socket(AF_UNIX).connect('s')"]),
        }[kind]
        argv = [sys.executable, "-I", "-S", "-c", _PROBE, *attempts]
        return run_process(argv, folder, {}, deadline_in(10), fence=fence).code == 13
    return False


def listening() -> tuple[set[int], set[str]]:
    """The TCP ports and the Unix sockets on which something listens on this machine."""
    if sys.platform == "darwin":
        table = as_text(run_process(["/usr/sbin/netstat", "-an"], "/", {}, deadline_in(10)).out)
        ports = map(int, re.findall(r"(?m)^tcp\S* +\d+ +\d+ +\S*\.(\d+) .* LISTEN", table))
    else:
        table = "".join(read_text("/proc/net", name) for name in ("tcp", "tcp6", "unix"))
        ports = map(partial(int, base=16), re.findall(r": \w+:(\w{4}) \w+:0000 0A ", table))
    return set(ports), set(map(os.path.realpath, re.findall(r"(?m) (/.*)$", table)))


# --- Secrets ---

# Matches API_TOKEN and DB_PASS.
_SECRET_NAME = (
    r"(?i)secret|token|passw|(^|_)(pass|pwd|key|apikey|auth|dsn|pat)(_|$)|credential|private|cookie"
    r"|webhook"
)
# Matches SSH_AUTH_SOCK and MAX_TOKENS.
_NOT_SECRET = (
    r"(?i)^(old)?pwd$|_(sock|file|path|dir|(?<!webhook_)url|host|user|name|enabled)$"
    r"|_(backends?|class|module)$|^GIT_CONFIG_KEY|TOKENS$|TOKENIZERS"
)
# A word also starts right after a colour code, or after an escape in a quoted text.
_WORD_START = r"(?:\b|(?<=\dm)|(?<=\\[nrt]))"
TOKEN_SHAPES = (
    # A private key in PEM, even without its last line.
    r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?s:.{0,20000}?-----END [A-Z ]*-----|[\w+/=\s\\]*)",
    # ghp_…, glpat-… and sk_live_…, but not npm_config_registry.
    _WORD_START + r"(?:gh[pousr]_|github_pat_|glpat-|npm_|hf_|xox[abeprs]-|[sr]k_(?:live|test)_"
    r"|whsec_|pypi-AgE)(?!(?:config|package|lifecycle)_|[a-z_]+\b(?!-))[\w-]{16,}",
    # sk-…, AKIA…, AIza… and SG.….…
    _WORD_START + r"(?:sk-[\w-]{20,}|A[KS]IA[0-9A-Z]{16}\b|AIza[\w-]{35}"
    r"|SG\.[\w-]{16,}\.[\w-]{16,})",
    _WORD_START + r"eyJ[\w-]{8,2000}\.[\w-]{8,}\.[\w-]*",  # a JSON Web Token
    r"(?<=Bearer )[\w.~+/=-]{16,}",
)
_URL_PASSWORD = r"(://[^\s/:@]{0,200}:)([^\s/]{1,500})@"
# API_KEY='a value', or --api-key value
_ASSIGNMENT = (
    r"(?<![\w-])(?:([A-Z_][A-Z\d_]{2,40})=|--([a-z-]+)[= ])"
    r"""(?:'([^'\n$]{6,200})'|"([^"\n$]{6,200})"|['"]?([^\s'"$-][^\s'"]+))"""
)
REDACTED = "[redacted]"
_SHORTEST_SECRET, _SECRET_RUN = 6, 8
_INSTALLED_FOLDERS = CACHE_FOLDERS | {".tox", ".nox", ".gradle", ".cache"}
_FEW_SECRETS = 400  # up to here, a search for each is faster than a look at every place
# A colour or a cursor's move, a link or a title, and the short ones such as ESC ( B
_ANSI = r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|[ -/]*[0-~])|[\x0e\x0f]"


# storages.backends.s3boto3.S3Boto3Storage
_DOTTED_NAME = r"[a-z_]{3,24}(?:\.[a-z_][a-z0-9_]{0,23})+[.:][A-Za-z_]\w{0,31}"
# .env.local, prod.env, .envrc, .dev.vars, and the files in a folder such as .envs
_ENV_FILE = (
    r"(?:^|/)(?:\.env(?:rc)?(?:[._-][^/]*)?|[^/]*\.env(?:\.(?:local|dev|test|prod\w*))?|\.flaskenv"
    r"|\.dev\.vars[^/]*|\.secrets?|\.envs/.*)$"
)


def is_env_file(path: str) -> bool:
    is_named = any(word in path for word in ("env", ".dev.vars", ".secret"))
    is_sample = path.endswith(("example", "sample", "template", "dist"))
    return is_named and not is_sample and bool(re.search(_ENV_FILE, path))


def env_files(root: str, folder: str) -> list[str]:
    """The .env files that a check in this folder may load, nearest last. Samples are left out."""
    folders = [join(root, above) for above in reversed(list(path_and_parents(folder)))]
    paths = (
        join(home, name)
        for home in (*folders, join(root, folder, "prisma"))
        for name in names_in(home)
        if (name == ".env" or name.startswith(".env.")) and is_env_file(name)
    )
    return list(filter(isfile, paths))


def parse_env(text: str) -> dict[str, str]:
    value = r"""(?:"([^"]*)"|'([^']*)'|([^\r\n]*?)(?:[ \t]+#[^\r\n]*)?[ \t]*(?=[\r\n]|\Z))"""
    rows = re.findall(
        rf"(?:^|(?<=[\r\n]))[ \t]*(?:export[ \t]+)?([\w.]+)[ \t]*[=:][ \t]*{value}", text
    )
    return {name: "".join(values) for name, *values in rows}


def known_variables(root: str, folder: str) -> list[tuple[str, str]]:
    """Every value that a variable has in the .env files or the shell, the strongest last."""
    stored = [
        pair for path in env_files(root, folder) for pair in parse_env(read_text(path)).items()
    ]
    return stored + list(os.environ.items())


def _is_opaque(word: str) -> bool:
    """Whether a word holds a stretch that is neither made of words nor a plain number."""
    plain = r"(?:[A-Z]?[a-z]{2,15}){1,4}\d{0,4}|[A-Z]{1,15}|\d{1,9}"
    stretches = re.findall(r"[A-Za-z0-9]{8,}", word)
    return any(len(one) > 24 or not re.fullmatch(plain, one) for one in stretches)


@cache
def project_secrets(root: str) -> list[tuple[str, str]]:
    """For `redact`: the variables of every .env file and its kin, at any depth.

    Such a file is for secrets, so a value that reads as no words is one, whatever its name.
    """
    paths = filter(is_env_file, walk_files(root, _INSTALLED_FOLDERS))
    pairs = [pair for path in paths for pair in parse_env(read_text(root, path)).items()]
    values = (value for _, value in pairs if not re.fullmatch(_DOTTED_NAME, value))
    words = (word for value in values for word in re.findall(r"[\w+=-]+", value))
    return pairs + [("KEY", word) for word in words if _is_opaque(word)]


def assignments(text: str) -> list[tuple[str, str]]:
    """The variables and long options that a command, or output that quotes one, gives a value."""
    rows = re.findall(_ASSIGNMENT, text) if "=" in text or "--" in text else []
    return [
        (variable or flag.replace("-", "_"), "".join(values)) for variable, flag, *values in rows
    ]


def _secret_values(pairs: Iterable[tuple[str, str]]) -> Iterator[str]:
    """What to hide of some variables: a secret whole and line by line, and a URL's password."""
    for name, value in pairs:
        if len(value) >= 6 and is_secret(name, value):
            yield from (
                value,
                *(line for line in value.splitlines() if len(line) >= 16 and "-----" not in line),
            )
        if (
            "@" in value
            and (url := re.search(_URL_PASSWORD, value))
            and len(url[2]) >= 6
            and is_secret("KEY", url[2])
        ):
            yield url[2]


def _may_hold(text: str, value: str) -> bool:
    """Only a value of which a text may hold a part is worth the look at its name."""
    pieces = (value[at : at + 4] for at in range(0, len(value) - 3, 4))
    return len(text) > 1000 or any(piece in text for piece in pieces)


def _runs_of(secret: str) -> Iterator[str]:
    """The parts of a secret that give some of it away. A path or a URL is mostly not secret."""
    is_place = re.match(r"\w+://|[.~]*/[\w.-]+/[\w./ -]*$", secret)
    for line in () if is_place else secret.splitlines():
        body = re.sub(r"-----[A-Z ]+-----", "", line)
        yield from (body[at : at + _SECRET_RUN] for at in range(len(body) - _SECRET_RUN + 1))


def _without_texts(text: str, unwanted: Collection[str]) -> str:
    """A text with one mark in place of each stretch that some texts cover."""
    if len(unwanted) < _FEW_SECRETS:
        hits = (
            (hit.start(), one)
            for one in unwanted
            if one in text
            for hit in re.finditer(f"(?={re.escape(one)})", text)
        )
    else:
        # One pass over the text, however many there are.
        sizes: dict[str, set[int]] = {}
        for one in unwanted:
            sizes.setdefault(one[:_SHORTEST_SECRET], set()).add(len(one))
        places = (at for at in range(len(text)) if text[at : at + _SHORTEST_SECRET] in sizes)
        tried = (
            (at, text[at : at + n])
            for at in places
            for n in sizes[text[at : at + _SHORTEST_SECRET]]
        )
        hits = (hit for hit in tried if hit[1] in unwanted)
    pieces, end = [], 0
    for start, one in sorted(hits):
        pieces += [text[end:start], REDACTED] if start >= end else []
        end = max(end, start + len(one))
    return "".join([*pieces, text[end:]])


def redact(text: str, known: Iterable[tuple[str, str]] = ()) -> str:
    """Remove the values of secret-looking variables, token shapes, keys and passwords in URLs.

    Of a variable that the project or the shell sets, every run of eight characters goes, because a
    tool may have cut the value short.
    """
    if len(text) < _SHORTEST_SECRET:
        return text
    pairs = [pair for pair in (*known, *os.environ.items()) if len(pair[1]) >= _SHORTEST_SECRET]
    secrets = set(_secret_values(pair for pair in pairs if _may_hold(text, pair[1])))
    runs = {run for value in secrets for run in _runs_of(value)}
    text = _without_texts(text, {*secrets, *runs, *_secret_values(set(assignments(text)))})
    text = re.sub(_URL_PASSWORD, rf"\1{REDACTED}@", text) if "://" in text else text
    has_long_word = re.search(r"[\w-]{16}|-----", text)
    return re.sub("|".join(TOKEN_SHAPES), REDACTED, text) if has_long_word else text


def is_secret(name: str, value: str) -> bool:
    """A short plain word such as `postgres` is no secret, and hiding it would garble messages."""
    plain_word = value.isalpha() and value.islower() and len(value) < 10
    return (
        not plain_word and bool(re.search(_SECRET_NAME, name)) and not re.search(_NOT_SECRET, name)
    )


def printable(text: str) -> str:
    """Text with no escape sequences, control characters or bytes that are not UTF-8."""
    text = text.encode("utf-8", "replace").decode().replace("\r\n", "\n")
    if text.replace("\n", "").isprintable():
        return text
    return re.sub(
        r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", re.sub(_ANSI, "", text).replace("\r", "\n")
    )


# === Project ===
#
# What a project holds, now and earlier. A `Tree` says where the project is. A `Snapshot` is its
# content at one moment, and `changed_files` compares two. Git is only ever read: content that it
# does not hold goes to our state folder. A `Folder` is the view that `init` takes of the files.

# --- Git ---

# Never write to .git, never fetch, and trust no setting that would hide an edit.
_GIT = ["git", "--no-optional-locks", "--literal-pathspecs", "-c", "core.trustctime=true"]
_GIT += [
    "-c",
    "core.checkStat=default",
    "-c",
    "core.splitIndex=false",
    "-c",
    "status.showUntrackedFiles=normal",
]
_LIST_UNTRACKED = [
    "ls-files",
    "-z",
    "-o",
    "--exclude-standard",
    *(f"--exclude={name}" for name in CACHE_FOLDERS),
]
_GIT_ENV = {"GIT_NO_LAZY_FETCH": "1", "GIT_LFS_SKIP_SMUDGE": "1", "LC_ALL": "C"}
LINK, EXECUTABLE, _PLAIN, _SUBMODULE = "120000", "100755", "100644", "160000"


class _Status(Record):
    """The files that may differ from HEAD, each with its version there.

    A version is "MODE:HASH" in git's terms, and "" where there is no file.
    """

    head: str
    versions: dict[str, str]
    stashes: int = 0


class _Move(Record):
    """One entry of a reflog."""

    commit: str
    time: int
    action: str
    ref: str


def _run_git(
    top: str, args: Sequence[str], env: Mapping[str, str], feed: bytes = b"", check: bool = True
) -> Exit:
    with live_process(
        [*_GIT, *args], top, {**_GIT_ENV, **env}, stdin=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        out, err = process.communicate(feed)
    if process.returncode and check:
        raise UserError(f"git {args[0]} failed in {top}: {as_text(err).strip()}")
    return Exit(process.returncode, out, err)


def git(
    top: str,
    *args: str,
    env: Mapping[str, str] | None = None,
    feed: bytes = b"",
    check: bool = True,
) -> bytes:
    """Git's output. A failure is a UserError, or no output when `check` is off."""
    ended = _run_git(top, args, env or {}, feed, check)
    return b"" if ended.code else ended.out


def git_line(top: str, *args: str) -> str:
    return os.fsdecode(git(top, *args, check=False)).strip()


def split_at_nul(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]


def work_tree_top(folder: str) -> str:
    return next(
        (above for above in path_and_parents(folder) if exists(join(_git_folder(above), "HEAD"))),
        "",
    )


def _git_folder(top: str) -> str:
    pointer = os.fsdecode(read_bytes(join(top, ".git")) or b"").partition("gitdir:")[2].strip()
    return os.path.normpath(join(top, pointer or ".git"))


def common_folder(top: str) -> str:
    """The git folder that all work trees of one repository share."""
    return os.path.realpath(
        join(_git_folder(top), read_text(_git_folder(top), "commondir").strip())
    )


def linked_work_trees(top: str) -> list[str]:
    """The tops of the work trees that `git worktree add` has made."""
    home = join(common_folder(top), "worktrees")
    pointers = ((name, read_text(home, name, "gitdir").strip()) for name in names_in(home))
    return [dirname(os.path.realpath(join(home, name, path))) for name, path in pointers if path]


def is_linked_work_tree(top: str) -> bool:
    return exists(join(_git_folder(top), "commondir"))


def is_ignored(top: str, path: str) -> bool:
    argv = ["git", "check-ignore", "-q", "--no-index", "--", path]
    return run_process(argv, top, {}, deadline_in(30), stdin=subprocess.DEVNULL).code == 0


def _version_of(mode: str, blob: str) -> str:
    return f"{mode}:{blob}" if blob.strip("0") else ""


def _with_prefix(folder: str, found: Mapping[str, T]) -> dict[str, T]:
    return {f"{folder}/{path}": value for path, value in found.items()}


def _git_status(top: str, folder: str = "") -> _Status:
    """One scan of a work tree, through git's stat cache, untracked cache and file monitor."""
    options = [
        "--porcelain=v2",
        "-z",
        "--branch",
        "--no-ahead-behind",
        "--show-stash",
        "--no-renames",
        "-unormal",
    ]
    headers, versions, untracked = {}, {}, []
    ended = _run_git(
        top, ["status", *options, "--ignore-submodules=none", "--", *filter(None, [folder])], {}
    )
    if ended.err:
        untracked += re.findall(
            r"(?m)^warning: could not open directory '(.*)/'", os.fsdecode(ended.err)
        )
    for record in split_at_nul(ended.out):
        if record[0] == "#":
            headers[record.split()[1]] = record.split()[-1]
        elif record[0] == "?":
            untracked.append(record[2:])
        else:
            versions.update(_tracked_entry(top, record))
    # Git does not name a folder that took the place of a tracked file.
    untracked += [
        path + "/"
        for path in versions
        if (info := lstat(join(top, path))) and stat.S_ISDIR(info.st_mode)
    ]
    versions = {**dict.fromkeys(_untracked_files(top, untracked), ""), **versions}
    # Before 2.35 git does not count the stashes here.
    stashes = headers.get("stash") or read_text(common_folder(top), "logs/refs/stash").count("\n")
    return _Status(headers["branch.oid"].replace("(initial)", ""), versions, int(stashes))


def _tracked_entry(top: str, record: str) -> dict[str, str]:
    unmerged = record[0] == "u"
    fields = record.split(" ", 10 if unmerged else 8)
    path, mode, blob = fields[-1], fields[4 if unmerged else 3], fields[8 if unmerged else 6]
    if fields[2][0] != "S":
        return {path: _version_of(mode, blob)}
    if not exists(join(top, path, ".git")):
        return {}
    status = _git_status(join(top, path))
    moved = {}
    with suppress(UserError):  # a pull may have brought a commit that the submodule lacks
        moved = commit_diff(join(top, path), blob.strip("0") and blob, status.head)
    return _with_prefix(
        path, {**status.versions, **{name: pair[0] for name, pair in moved.items()}}
    )


def _untracked_files(top: str, names: Iterable[str]) -> Iterator[str]:
    """Open up the folders that git names as a whole.

    A nested repository is part of the project. A work tree or a virtual environment is not.
    """

    @cache
    def is_installed(folder: str) -> bool:
        return bool(folder) and (is_environment(join(top, folder)) or is_installed(dirname(folder)))

    folders = []
    for name in (name for name in names if CACHE_FOLDERS.isdisjoint(name.split("/"))):
        if is_installed(dirname(name)):
            continue
        if not name.endswith("/"):
            yield name
        elif not exists(join(_git_folder(join(top, name)), "HEAD")):
            folders.append(name)
        elif not exists(join(_git_folder(join(top, name)), "commondir")):
            nested = split_at_nul(git(join(top, name), *_LIST_UNTRACKED, "-c", check=False))
            yield from (name + path for path in _untracked_files(join(top, name), nested))
    for batch in filter(None, argument_batches(folders, 20_000)):
        found = split_at_nul(git(top, *_LIST_UNTRACKED, "--", *batch))
        yield from _untracked_files(
            top, (name for name in found if name[-1] != "/" or name not in batch)
        )


def _flagged_files(top: str) -> list[str]:
    """The files that git has been told not to look at, each after its flag: assume-unchanged or
    skip-worktree.
    """
    return re.findall(r"\0([a-zS] [^\0]+)", "\0" + os.fsdecode(git(top, "ls-files", "-z", "-v")))


def _unwatched_files(top: str, flagged: Iterable[str]) -> list[str]:
    """A skip-worktree file that is absent was not deleted: a sparse checkout left it out."""
    has_folder = cache(lambda folder: isdir(join(top, folder)))
    return [
        entry[2:]
        for entry in flagged
        if entry[:1] not in "sS"
        or (has_folder(dirname(entry[2:])) and exists(join(top, entry[2:])))
    ]


def has_commit(top: str, commit: str) -> bool:
    return bool(top and git_line(top, "rev-parse", "--verify", "--quiet", commit + "^{commit}"))


def _commit_files(top: str, commit: str, paths: Collection[str] | None = None) -> dict[str, str]:
    """The version in a commit of these paths, or of all, looking into submodules."""
    if not commit or (paths is not None and not paths):
        return {}
    named = list(paths) if paths and len(paths) < 200 else []
    named += {
        above
        for path in named
        for above in path_and_parents(dirname(path))
        if above and exists(join(top, above, ".git"))
    }
    found = {}
    for record in split_at_nul(git(top, "ls-tree", "-r", "-z", commit, "--", *named, check=False)):
        mode, _, blob, path = record.replace("\t", " ", 1).split(" ", 3)
        if mode != _SUBMODULE:
            found[path] = _version_of(mode, blob)
        elif exists(join(top, path, ".git")):
            found.update(_with_prefix(path, _commit_files(join(top, path), blob)))
    return found if paths is None else {path: found[path] for path in paths if path in found}


def commit_diff(top: str, old: str, new: str) -> dict[str, tuple[str, str]]:
    """The old and new version of each file that differs between two commits. "" is no commit."""
    if old == new:
        return {}
    empty = "" if old and new else _empty_tree(top)
    return _with_submodule_files(top, _raw_diff(top, old or empty, new or empty))


@cache
def _changes_of(top: str, old: str, new: str) -> Mapping[str, tuple[str, str]]:
    return commit_diff(top, old, new)


def _empty_tree(top: str) -> str:
    return git_line(top, "hash-object", "-t", "tree", os.devnull)


def _with_submodule_files(top: str, diff: Mapping[str, list[str]]) -> dict[str, tuple[str, str]]:
    """A diff in which each submodule that moved gives way to its own files that differ."""
    found = {}
    for path, (old, new) in diff.items():
        if not old.startswith(_SUBMODULE) and not new.startswith(_SUBMODULE):
            found[path] = old, new
        elif exists(join(top, path, ".git")):
            commits = (version.partition(":")[2] for version in (old, new))
            with suppress(UserError):
                found.update(_with_prefix(path, commit_diff(join(top, path), *commits)))
    return found


def _raw_diff(top: str, *commits: str) -> dict[str, list[str]]:
    """Each file's versions, parents first. For a merge, only files that differ from all parents."""
    options = ["-r", "-z", "-c", "--raw", "--root", "--no-commit-id", "--no-renames", "--no-abbrev"]
    return _parse_raw_diff(git(top, "diff-tree", *options, *commits, "--"))


def _parse_raw_diff(output: bytes) -> dict[str, list[str]]:
    """Reads pairs such as `:100644 100644 OLD NEW M` and a path."""
    parts, found = split_at_nul(output), {}
    for header, path in zip(parts[::2], parts[1::2]):
        fields = header.lstrip(":").split()[:-1]
        found[path] = [_version_of(*pair) for pair in zip(fields, fields[len(fields) // 2 :])]
    return found


def _git_blobs(top: str, blobs: Collection[str]) -> dict[str, bytes]:
    """The content of those objects that exist and are within the size limit."""
    feed = "".join(blob + "\n" for blob in blobs).encode()
    sizes = _run_git(top, ["cat-file", "--batch-check"], {}, feed, check=False).out
    wanted = [
        (blob, int(size))
        for blob, size in re.findall(rb"(\w+) blob (\d+)", sizes)
        if int(size) <= MAX_FILE
    ]
    output = git(top, "cat-file", "--batch=", feed=b"".join(blob + b"\n" for blob, _ in wanted))
    found, at = {}, 0
    for blob, size in wanted:
        found[blob.decode()] = output[at + 1 : at + 1 + size]
        at += size + 2
    return found


def size_of_commit(top: str, commit: str) -> int:
    listing = git(top, "ls-tree", "-r", "-l", "-z", commit, check=False)
    return sum(map(int, re.findall(rb" (\d+)\t", listing)))


def export_commit(top: str, commit: str, target: str) -> None:
    """Write a commit's files, and its submodules', into a folder, through an index of our own."""
    with scratch_folder() as scratch:
        env = {"GIT_INDEX_FILE": join(scratch, "index")}
        git(
            top,
            "-c",
            "core.sparseCheckout=false",
            "-c",
            "core.fsmonitor=false",
            "read-tree",
            commit,
            env=env,
        )
        options = ["checkout-index", "-a", "-f", f"--prefix={target}/"]
        if re.search(
            rb"unable to read|could not fetch", _run_git(top, options, env, check=False).err
        ):
            raise Unavailable("this partial clone lacks some of its files")
        links = re.findall(
            rb"(?:^|\0)160000 (\w+) 0\t([^\0]+)", git(top, "ls-files", "-s", "-z", env=env)
        )
    for linked, name in links:
        path = os.fsdecode(name)
        if exists(join(top, path, ".git")):
            export_commit(join(top, path), linked.decode(), join(target, path))


def make_repository(top: str, commit: str, target: str) -> None:
    """Make a copy of a commit's files into a repository that borrows the real one's objects."""
    hashing = ["--object-format=sha256"] if len(commit) == 64 else []
    git(target, "init", "-q", "--template=", *hashing, env={"GIT_DEFAULT_REF_FORMAT": "files"})
    own, shared = join(target, ".git"), common_folder(top)
    write_file(join(own, "objects/info/alternates"), join(shared, "objects") + "\n")
    write_file(join(own, "packed-refs"), git(top, "show-ref", "--tags", check=False))
    for name in ("shallow", "info/exclude"):
        if content := read_bytes(join(shared, name)):
            write_file(join(own, name), content)
    if commit:
        branch = git_line(top, "symbolic-ref", "--quiet", "HEAD")
        write_file(join(own, branch or "HEAD"), commit + "\n")
        write_file(join(own, "HEAD"), f"ref: {branch}\n" if branch else commit + "\n")
        git(target, "-c", "core.fsmonitor=false", "read-tree", commit, check=False)


# A rebase changes a commit's hash, but not its author, its time of writing or its subject.
def _reflog(top: str, refs: str = "HEAD") -> list[_Move]:
    """The moves of HEAD or of other refs, newest first."""
    options = ["-g", "-n", "5000", "--no-show-signature", "--date=unix"]
    output = git_line(top, "log", *options, "--format=%H%x00%gD%x00%gs", refs, "--")
    rows = (re.fullmatch(r"(\w+)\0(.*)@\{(\d+)\}\0(.*)", line) for line in output.split("\n"))
    return [_Move(row[1], int(row[3]), row[4], row[2]) for row in rows if row]


class _Commit(Record):
    hash: str
    parents: list[str]
    time: int
    written: str  # the author's time
    author: str
    subject: str
    committer: str = ""

    @property
    def identity(self) -> str:
        """What a rebase leaves as it was."""
        return f"{self.written} {self.author} {self.subject}"


def _commits(
    top: str, tips: Iterable[str], known: Iterable[str], *options: str, most: int = 5000
) -> list[_Commit]:
    """The commits that some tips reach and some known ones don't, oldest first."""
    wanted = list(filter(None, tips))
    if not wanted:
        return []
    feed = "".join(f"{name}\n" for name in (*wanted, *(f"^{one}" for one in known if one)))
    order = ["--reverse", "--topo-order", f"--max-count={most}", "--ignore-missing", "--stdin"]
    shape = "--format=%H%x00%P%x00%ct%x00%at%x00%ae%x00%f%x00%ce"
    output = git(top, "rev-list", shape, *order, *options, feed=feed.encode(), check=False)
    rows = (line.split("\0") for line in as_text(output).split("\n") if line.count("\0") == 6)
    return [_Commit(row[0], row[1].split(), int(row[2] or 0), *row[3:]) for row in rows]


def merge_base(top: str, ref: str) -> str:
    commit = git_line(
        top, "rev-parse", "--verify", "--quiet", "--end-of-options", ref + "^{commit}"
    )
    base = commit and git_line(top, "merge-base", commit, "HEAD")
    if base:
        return base
    cause = f"HEAD has no merge base with '{ref}'" if commit else f"git does not know '{ref}'"
    if exists(join(common_folder(top), "shallow")):
        cause += (
            " in this shallow clone. Set `fetch-depth: 0` on actions/checkout, "
            "or run `git fetch --unshallow`"
        )
    raise UserError(f"--base: {cause}.")


def staged_versions(top: str, head: str) -> dict[str, str]:
    """The version of each file that the next commit changes.

    `git commit -a` and `git commit FILE` name an index of their own in the environment.
    """
    index = os.environ.get("GIT_INDEX_FILE")
    env = {"GIT_INDEX_FILE": join(top, index)} if index else {}
    options = ["--cached", "-z", "--raw", "--no-renames", "--no-abbrev", "--ita-invisible-in-index"]
    diff = _parse_raw_diff(
        git(top, "diff-index", *options, head or _empty_tree(top), "--", env=env)
    )
    return {path: new for path, (_, new) in _with_submodule_files(top, diff).items()}


# --- Snapshots ---

CONFIG = ".doneguard.conf"
STAMPED = "stamp"
_MAX_BLOBS = 64 * MB  # of stored content for one work tree
_ROOM_FOR_BLOBS = {False: 32 * MB, True: 8 * MB}  # in one snapshot: for text, and for binary files


class Tree(Record):
    """A project: where its files are, the top of its git work tree ("" without git), and our folder
    about it.
    """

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
        return {
            relative(path, prefix): value for path, value in found.items() if is_under(path, prefix)
        }


class Snapshot(Record):
    """The content of a project at one time: a commit, and the version of each file that differs
    from it.
    """

    head: str
    files: dict[str, str]
    time: float
    stashes: int = 0

    @property
    def key(self) -> str:
        return digest(self.head, self.files)


def take_snapshot(tree: Tree) -> Snapshot:
    """The project as it is now.

    The content of files that git does not hold is copied to the store.
    """
    began = time.time()
    memo = read_json(join(tree.store, "stamps.json"))
    status = (
        _git_status(tree.top, tree.prefix)
        if tree.top
        else _Status("", dict.fromkeys(walk_files(tree.root), ""))
    )
    index = stamp_of(lstat(join(_git_folder(tree.top), "index"))) if tree.top else ""
    is_known = not index or memo.get("index") == index
    flagged = list(map(str, as_list(memo.get("flagged")))) if is_known else _flagged_files(tree.top)
    unwatched = _unwatched_files(tree.top, flagged)
    committed = tree.local({**_commit_files(tree.top, status.head, unwatched), **status.versions})
    candidates = [path for path in committed if not _is_temporary_file(path)]
    versions, stamps = read_versions(tree, candidates, memo.get("stamps"), status.head)
    if memo != (fresh := {"index": index, "flagged": flagged, "stamps": stamps}):
        save_private(join(tree.store, "stamps.json"), fresh)
    files = {path: version for path, version in versions.items() if version != committed[path]}
    return Snapshot(status.head, files, began, status.stashes)


def _is_temporary_file(path: str) -> bool:
    """Whether this is one of the files that doneguard puts in a project for a moment."""
    return (
        ".doneguard." in path
        and basename(path).startswith(".doneguard.")
        and basename(path) != CONFIG
    )


def read_versions(
    tree: Tree, paths: Iterable[str], known: Any, head: str
) -> tuple[dict[str, str], dict[str, str]]:
    """Each file's version, and the stamps that will spare us reading it again.

    A young stamp proves nothing. Small files are read first, so that they are the ones kept.
    """
    versions, stamps, room = {}, {}, dict(_ROOM_FOR_BLOBS)
    settled, infos = time.time() - 2, {path: lstat(join(tree.root, path)) for path in paths}
    for path, info in sorted(infos.items(), key=lambda pair: pair[1].st_size if pair[1] else 0):
        seen, _, version = str(value_at(known, path)).partition(" ")
        is_known = info and seen == stamp_of(info)
        versions[path] = version if is_known else _store_file(tree, path, info, head, room)
        if info and info.st_ctime < settled:
            stamps[path] = f"{stamp_of(info)} {versions[path]}"
    if sum(_ROOM_FOR_BLOBS.values()) - sum(room.values()) > MB // 4:
        _trim_blobs(tree.store)
    return versions, stamps


def _trim_blobs(store: str) -> None:
    """Keep a tree's stored content within its limit. The oldest large files go first."""
    paths = (join(store, "blobs", name) for name in names_in(join(store, "blobs")))
    infos = [(info, path) for path in paths if (info := lstat(path))]
    excess = sum(info.st_size for info, _ in infos) - _MAX_BLOBS
    for info, path in sorted(infos, key=lambda one: (one[0].st_size < MB // 8, one[0].st_mtime)):
        if excess > 0:
            remove_path(path)
        excess -= info.st_size


def _store_file(
    tree: Tree, path: str, info: os.stat_result | None, head: str, room: dict[bool, int]
) -> str:
    """A file's version. Its content is kept if there is `room` for it, and never that of a .env.

    One that is huge, special or unreadable has only a stamp.
    """
    if not info or (stat.S_ISDIR(info.st_mode) and not is_closed(join(tree.root, path))):
        return ""
    if stat.S_ISLNK(info.st_mode):
        return _store_blob(tree, LINK, os.fsencode(os.readlink(join(tree.root, path))), head)
    data = read_bytes(join(tree.root, path))
    if data is None:
        return f"{STAMPED}:{stamp_of(info)}"
    mode, is_binary = EXECUTABLE if info.st_mode & stat.S_IXUSR else _PLAIN, b"\0" in data[:8000]
    if len(data) > room[is_binary] or is_env_file(path):
        return _version_of(mode, _blob_name(tree, data, head))
    room[is_binary] -= len(data)
    return _store_blob(tree, mode, data, head)


@cache
def _hashes_long(top: str) -> bool:
    """For a repository with no commit, whose HEAD can't tell."""
    return bool(top) and git_line(top, "rev-parse", "--show-object-format") == "sha256"


def _blob_name(tree: Tree, data: bytes, head: str) -> str:
    name = "sha256" if len(head) == 64 or (not head and _hashes_long(tree.top)) else "sha1"
    return hashlib.new(name, b"blob %d\0" % len(data) + data).hexdigest()


def _store_blob(tree: Tree, mode: str, data: bytes, head: str) -> str:
    blob = _blob_name(tree, data, head)
    if not exists(join(tree.store, "blobs", blob)):
        save_private(join(tree.store, "blobs", blob), data)
    return _version_of(mode, blob)


def store_text(tree: Tree, text: str, head: str) -> str:
    """The version of a text that no file has."""
    return _store_blob(tree, _PLAIN, text.encode(), head)


def share_version(source: Tree, target: Tree, version: str) -> None:
    """Give one tree's store the content of a version that another's holds."""
    name = join("blobs", version.partition(":")[2])
    if (data := read_bytes(join(source.store, name))) is not None:
        save_private(join(target.store, name), data)


def content_on_disk(tree: Tree, path: str, version: str) -> bytes | None:
    """The content of a version that was never stored, if the project's file still has it."""
    data, blob = read_bytes(join(tree.origin, path)), version.partition(":")[2]
    return data if data is not None and _blob_name(tree, data, blob) == blob else None


def lacks_objects(tree: Tree, versions: Iterable[str]) -> bool:
    """Whether a partial clone has left out the content of some of these versions."""
    feed = "".join(version.partition(":")[2] + "\n" for version in versions).encode()
    if not (feed and tree.top and "promisor" in read_text(common_folder(tree.top), "config")):
        return False
    return git(tree.top, "cat-file", "--batch-check", feed=feed, check=False).count(
        b" blob "
    ) < feed.count(b"\n")


def _committed_versions(tree: Tree, commit: str, paths: Iterable[str]) -> dict[str, str]:
    return tree.local(_commit_files(tree.top, commit, {join(tree.prefix, path) for path in paths}))


def versions_at(tree: Tree, snapshot: Snapshot, paths: Collection[str]) -> dict[str, str]:
    committed = _committed_versions(
        tree, snapshot.head, (path for path in paths if path not in snapshot.files)
    )
    return {path: snapshot.files.get(path, committed.get(path, "")) for path in paths}


def all_versions(tree: Tree, snapshot: Snapshot) -> dict[str, str]:
    versions = {**tree.local(_commit_files(tree.top, snapshot.head)), **snapshot.files}
    return {path: version for path, version in versions.items() if version}


def contents_of(tree: Tree, versions: Mapping[str, str]) -> dict[str, bytes]:
    """The content of these versions, from our store or from git.

    One that neither has is left out.
    """
    blobs = {
        path: version.partition(":")[2]
        for path, version in versions.items()
        if version[:1].isdigit()
    }
    found = {
        blob: data
        for blob in blobs.values()
        if (data := read_bytes(join(tree.store, "blobs", blob))) is not None
    }
    wanted: dict[str, set[str]] = {}
    for path, blob in blobs.items():
        if tree.top and blob not in found:
            wanted.setdefault(work_tree_top(dirname(join(tree.origin, path))), set()).add(blob)
    for top, missing in wanted.items():
        found.update(_git_blobs(top, missing))
    return {path: found[blob] for path, blob in blobs.items() if blob in found}


def texts_at(tree: Tree, snapshot: Snapshot, paths: Collection[str]) -> dict[str, str]:
    return {
        path: as_text(data)
        for path, data in contents_of(tree, versions_at(tree, snapshot, paths)).items()
    }


def differing_files(tree: Tree, old: Snapshot, now: Snapshot) -> list[str]:
    """The files whose versions differ between two snapshots."""
    moved = tree.local(_changes_of(tree.top, old.head, now.head)) if tree.top else {}
    changed = []
    for path in {*old.files, *now.files, *moved}:
        before, after = moved.get(path, (None, None))
        if old.files.get(path, before) != now.files.get(path, after):
            changed.append(path)
    return changed


def changed_files(tree: Tree, old: Snapshot, now: Snapshot) -> list[str]:
    """The files whose content differs between an earlier snapshot and the present one."""
    changed = differing_files(tree, old, now)
    # A file that git no longer lists may be ignored now, or committed with other line endings, so
    # the disk decides.
    since = [path for path in changed if path in old.files and path not in now.files]
    on_disk = read_versions(tree, since, None, now.head)[0]
    return sorted(
        path for path in changed if path not in on_disk or on_disk[path] != old.files[path]
    )


def with_versions(tree: Tree, snapshot: Snapshot, versions: Mapping[str, str]) -> Snapshot:
    committed = _committed_versions(tree, snapshot.head, versions)
    files = {**snapshot.files, **versions}
    same = {path for path, version in versions.items() if version == committed.get(path, "")}
    return snapshot._replace(
        files={path: version for path, version in files.items() if path not in same}
    )


def at_commit(commit: str) -> Snapshot:
    return Snapshot(commit, {}, 0)


def time_of(tree: Tree, snapshot: Snapshot) -> float:
    """When a snapshot was taken. For a bare commit, the end of the second in which it was made."""
    if snapshot.time or not snapshot.head:
        return snapshot.time
    return _commit_time(tree.top, snapshot.head) + 1


@cache
def _commit_time(top: str, commit: str) -> int:
    return int(git_line(top, "log", "-1", "--no-show-signature", "--format=%ct", commit) or 0)


def renamed_files(tree: Tree, old: Snapshot, changed: Collection[str]) -> dict[str, str]:
    """Each deleted file's new name: the added file that is the same, or shares over half of its
    lines.
    """
    gone = {path for path in changed if not os.path.lexists(join(tree.root, path))}
    versions = versions_at(tree, old, changed) if gone else {}
    added = {
        path: read_text(tree.root, path)
        for path in versions
        if not versions[path] and path not in gone
    }
    by_text = {text: path for path, text in added.items()}
    lines = (
        {path: set(text.splitlines()) for path, text in added.items()}
        if len(added) * len(gone) < 250_000
        else {}
    )
    found = {}
    for path, text in texts_at(tree, old, gone if added else ()).items():
        own = set(text.splitlines())
        shared, best = max(
            ((len(own & other), name) for name, other in lines.items()), default=(0, "")
        )
        if text in by_text or 2 * shared > len(own):
            found[path] = by_text.get(text, best)
    return found


def written_since(tree: Tree, paths: Iterable[str], moment: float) -> dict[str, float]:
    """When each of these files was last written, for those written after a moment, even if put back
    as they were.
    """
    return {path: when for path in paths if (when := changed_at(join(tree.root, path))) >= moment}


def altered_since(tree: Tree, snapshot: Snapshot, paths: Iterable[str]) -> list[str]:
    """Which of these files no longer hold what they held in a snapshot that was just taken."""
    written = written_since(tree, paths, snapshot.time)
    on_disk = read_versions(tree, written, None, snapshot.head)[0]
    return [
        path
        for path, version in versions_at(tree, snapshot, written).items()
        if version != on_disk[path]
    ]


def find_root(folder: str) -> str | None:
    """The nearest folder with a config, at or above this one, up to the top of the work tree."""
    top = work_tree_top(folder)
    return next(
        (
            up
            for up in path_and_parents(folder)
            if is_under(up, top) and os.path.lexists(join(up, CONFIG))
        ),
        None,
    )


# --- Whose commits ---

# What a reflog calls the making of a commit, and the bringing of commits from elsewhere.
_MADE = (
    r"(?!.*: [fF]ast-forward$)"
    r"(?:commit|cherry-pick|revert|am\b|.*\((?:pick|continue|squash|fixup|reword|merge)\)"
    r"|.*: Merge made)"
)
_FETCHED = r"fetch|pull|clone|push\b"
_MAX_STASHES = 10
_MAX_ASIDE = 500


class History(Record):
    """What a session has seen of a repository's commits.

    It is stored by its fields' names, so a field is never renamed, and each has a default.
    """

    stamp: str = ""  # of the refs, at the last look
    tips: Sequence[str] = ()  # every commit that a ref or a reflog named then
    own: Mapping[str, float] = {}  # the agent's commits, and when each was checked, or 0
    unnamed: Sequence[str] = ()  # those of them that the person has not heard of
    edits: Sequence[str] = ()  # what the person committed here between turns
    arrived: Sequence[str] = ()  # other people's commits that are new in this session
    aside: Sequence[Sequence[str]] = ()  # others' edits in a stash: a path and two versions
    stashes: int = 0  # how many the agent has made that the person has not heard of


def _ref_places(top: str) -> list[str]:
    """Files and folders of which one is written whenever a ref or a work tree's HEAD moves."""
    common = common_folder(top)
    trees = [join(common, "worktrees", name) for name in names_in(join(common, "worktrees"))]
    own = ("HEAD", "logs/HEAD", "reftable", "FETCH_HEAD")
    places = [join(home, name) for home in (common, *trees) for name in own]
    places += [join(common, name) for name in ("refs", "packed-refs", "worktrees")]
    kinds = (join(common, "refs", kind) for kind in ("heads", "remotes"))
    return places + [folder for kind in kinds for folder, _, _ in os.walk(kind)]


def _moves_since(tree: Tree, mark: Snapshot) -> list[_Move]:
    moves = _reflog(tree.top)
    at_mark = (
        n for n, one in enumerate(moves) if one.commit == mark.head and one.time <= mark.time
    )
    last = next(at_mark, None)
    return [move for move in moves if move.time >= int(mark.time)] if last is None else moves[:last]


def _fetched_commits(top: str, new: Sequence[_Commit], moves: Sequence[_Move]) -> set[str]:
    """Which of some new commits came from another repository: the first ref to reach one tells."""

    def is_fetch(move: _Move) -> bool:
        is_remote = move.ref.startswith("refs/remotes/") and "update by push" not in move.action
        return is_remote or bool(re.match(_FETCHED, move.action))

    record = join(_git_folder(top), "FETCH_HEAD")
    unlogged = re.findall(r"(?m)^(\w+)\t(?!.* of \.$)", read_text(record))
    events = [(move.time, move.commit, is_fetch(move)) for move in reversed(moves)]
    events += [(int(changed_at(record)), commit, True) for commit in unlogged]
    unseen, fetched = {commit.hash: commit.parents for commit in new}, set()
    for _, tip, is_foreign in sorted(events, key=lambda event: (event[0], not event[2])):
        found = reachable([tip], lambda commit: unseen.get(commit, ()))
        first_seen = {commit for commit in found if unseen.pop(commit, None) is not None}
        fetched |= first_seen if is_foreign else set()
    return fetched


def _own_commits(top: str, new: Sequence[_Commit], here: Collection[str]) -> set[str]:
    """Which of some new commits the session made. Those that were made in this tree surely are.

    A work tree and a branch take their reflogs with them when they go. So any other commit counts
    that was not fetched, and that bears the name of this machine's user.
    """
    moves, author = _reflog(top, "--all"), git_line(top, "var", "GIT_AUTHOR_IDENT")
    made = {move.commit for move in moves if re.match(_MADE, move.action)}
    fetched, ours = _fetched_commits(top, new, moves) - made, re.findall("<(.*)>", author)
    local = [one for one in new if one.hash not in fetched]
    sure = {*here, *(one.hash for one in local if one.hash in made and one.committer in ours)}
    return {one.hash for one in local if one.hash in sure or not ours or one.author in ours}


def _stashed_edits(tree: Tree, stash: _Commit) -> list[list[str]]:
    """What a stash holds. Its third parent has the untracked files."""
    pairs = [(stash.parents[0], stash.hash), *(("", one) for one in stash.parents[2:])]
    diffs = (tree.local(commit_diff(tree.top, *pair)) for pair in pairs)
    return [[path, *versions] for diff in diffs for path, versions in diff.items()]


def with_new_commits(
    tree: Tree, history: History, mark: Snapshot, by_agent: bool, since: float = NEVER
) -> History:
    """Look at the refs again. What is new was done during the agent's turn, or else between turns.

    At a first look, only what was committed after the time `since` is new.
    """
    stamp = digest([stamp_of(lstat(one)) for one in _ref_places(tree.top)]) if tree.top else "-"
    if stamp == history.stamp or not tree.top:
        return history._replace(stamp=stamp)
    top, known = tree.top, history.tips
    tips = git_line(top, "rev-list", "--no-walk", "--all", "--reflog").split()
    fresh = set(tips) - set(known)
    new = _commits(top, fresh, known) if history.stamp else []
    is_guess = since < NEVER and not history.stamp
    moves = _moves_since(tree, mark) if is_guess else _reflog(top) if new else []
    here = {move.commit for move in moves if re.match(_MADE, move.action)}
    if is_guess:
        recent = _commits(top, tips, [mark.head])
        new = [one for one in recent if one.hash in here or one.time > since]
    listed = git_line(top, "rev-list", "-g", f"-n{_MAX_STASHES}", "refs/stash") if fresh else ""
    stashes = _commits(top, fresh.intersection(listed.split()), (), "--no-walk", most=-1)
    stashed = {name for one in stashes for name in (one.hash, *one.parents[1:])}
    ours = [one for one in stashes if by_agent and one in new]
    new = [one for one in new if one.hash not in stashed]
    own = _own_commits(top, new, here) if new and by_agent else set()
    edits = [] if by_agent else [one.hash for one in new if one.hash in here]
    aside = [edit for one in stashes if one not in ours for edit in _stashed_edits(tree, one)]
    return History(
        stamp,
        tips,
        {**dict.fromkeys(sorted(own), 0), **history.own},
        [*history.unnamed, *sorted(own)],
        [*history.edits, *edits],
        [*history.arrived, *(one.hash for one in new if one.hash not in own)][-_MAX_ASIDE:],
        [*history.aside, *aside][-_MAX_ASIDE:],
        history.stashes + len(ours),
    )


def with_commits_left_by_release(tree: Tree, history: History, left: Collection[str]) -> History:
    """0.1 knew the commits that were left on other branches by their identities."""
    found = _commits(tree.top, history.tips, ()) if left and tree.top else []
    own = {commit.hash: 0 for commit in found if commit.identity in left}
    return history._replace(own={**own, **history.own})


def head_at(tree: Tree, moment: float) -> Snapshot:
    """A work tree's HEAD at a moment, or when the tree was made if that is later."""
    moves = _reflog(tree.top)
    move = next((move for move in moves if move.time < int(moment)), moves[-1] if moves else None)
    if not move:
        return Snapshot(git_line(tree.top, "rev-parse", "--verify", "--quiet", "HEAD"), {}, moment)
    return Snapshot(move.commit, {}, move.time)


def before_commits(tree: Tree, mark: Snapshot, names: Collection[str]) -> Snapshot:
    """A bare commit's mark, taken back to before the first of some commits that it has."""
    recent = _commits(tree.top, [mark.head], (), most=500) if names else []
    first = next((one for one in recent if one.hash in names), None)
    return mark._replace(head="".join(first.parents[:1])) if first else mark


# --- Merging versions ---

# Whose lines a conflict keeps.
_OURS, _THEIRS, _BOTH = "ours", "theirs", "both"


def _hunks(base: Sequence[bytes], lines: Sequence[bytes]) -> list[tuple[int, int, list[bytes]]]:
    """Each range of a text's lines that another text replaces, and what with."""
    from difflib import SequenceMatcher

    steps = SequenceMatcher(None, base, lines).get_opcodes()
    return [(a, b, list(lines[c:d])) for kind, a, b, c, d in steps if kind != "equal"]


def _merged_by_line(texts: Sequence[bytes], side: str) -> tuple[bytes, bool]:
    """Merge ours, the base and theirs, and say whether both put other lines in the same place.

    Unlike git, this lets two changes touch.
    """
    ours, base, theirs = (text.splitlines(True) for text in texts)
    kept, other = _hunks(base, theirs), _hunks(base, ours)
    kept, other = (other, kept) if side == _OURS else (kept, other)
    added: dict[int, list[bytes]] = {}
    has_conflict = False
    for start, end, lines in other:
        rivals = [c for a, b, c in kept if c and (a == start or (a < end and start < b))]
        has_conflict = has_conflict or bool(lines and rivals and lines not in rivals)
        taken = {line for rival in rivals for line in rival}
        if not rivals or side == _BOTH:
            added[start] = [line for line in lines if line not in taken]
    for start, _, lines in kept:
        added.setdefault(start, []).extend(lines)
    gone = {at for start, end, _ in (*kept, *other) for at in range(start, end)}
    pieces = (
        [*added.get(at, ()), b"" if at in gone else line] for at, line in enumerate([*base, b""])
    )
    return b"".join(chain.from_iterable(pieces)), has_conflict


class _Merger:
    """Merges and compares the versions of a project's files. One side wins all its conflicts."""

    def __init__(self, tree: Tree, head: str, side: str = _THEIRS) -> None:
        self.tree, self.head, self.side = tree, head, side
        self.met_conflict = False
        self.contents: dict[str, bytes | None] = {"": b""}

    def content(self, path: str, version: str) -> bytes | None:
        if version not in self.contents:
            self.contents[version] = contents_of(self.tree, {path: version}).get(path)
        return self.contents[version]

    def lines(self, path: str, version: str) -> Counter[bytes]:
        """A version's lines. One that we can't read, or that has none, counts as one line."""
        data = self.content(path, version)
        return Counter(data.splitlines() if data else [version.encode()] if version else [])

    def distance(self, path: str, first: str, second: str) -> int:
        one, other = self.lines(path, first), self.lines(path, second)
        return sum(((one - other) + (other - one)).values())

    def shares(self, path: str, version: str, before: str, after: str) -> list[bool]:
        """For each line that a change adds or removes, whether a version has it that way too."""
        own, old, new = (self.lines(path, one) for one in (version, before, after))
        found = [own[line] > old[line] for line in new - old]
        return found + [own[line] < old[line] for line in old - new] or [version == after]

    def merge(self, path: str, ours: str, base: str, theirs: str, side: str = "") -> str:
        """The version that has the changes of both. With a `side` it is only a trial."""
        if base == theirs or ours in (base, theirs):
            return ours if base == theirs else theirs
        read = (self.content(path, version) for version in (ours, base, theirs))
        texts = [text for text in read if text is not None and b"\0" not in text]
        if len(texts) < 3 or not theirs:
            self.met_conflict |= not side
            return ours if (side or self.side) == _OURS else theirs
        with scratch_folder() as scratch:
            for number, text in enumerate(texts):
                write_file(join(scratch, str(number)), text)
            merged = git(scratch, "merge-file", "-p", "0", "1", "2", check=False)
        if not merged:
            merged, has_conflict = _merged_by_line(texts, side or self.side)
            self.met_conflict |= has_conflict and not side
        version = _store_blob(self.tree, theirs[:6], merged, self.head)
        self.contents[version] = merged
        return version


# --- Whose lines ---

_CLOCK_SLACK = 0.05  # seconds by which a file's times may lag behind the clock
_MAX_LOOSE = 40  # commits outside HEAD's history in which we look for a file's lines
# A path, its versions before and after a change, and whether git has surely had it in hand.
_Delta = tuple[str, str, str, bool]


def _delta_of(tree: Tree, commit: _Commit) -> dict[str, tuple[str, str]]:
    return tree.local(_changes_of(tree.top, "".join(commit.parents[:1]), commit.hash))


def _being_applied(top: str) -> tuple[list[str], list[_Commit]]:
    """The commits that an unfinished merge brings, and the one of an unfinished pick or rebase."""
    home = _git_folder(top)
    merged = read_text(home, "MERGE_HEAD").split()
    merged += re.findall(r"(?m)^commit (\w+)$", read_text(home, "SQUASH_MSG"))[:1]
    is_rebasing = any(isdir(join(home, name)) for name in ("rebase-merge", "rebase-apply"))
    name = "REBASE_HEAD" if is_rebasing else "CHERRY_PICK_HEAD"
    may_pick = is_rebasing or exists(join(home, "MERGE_MSG"))
    return merged, _commits(top, [name], (), most=1) if may_pick else []


class _Replay:
    """Goes through commits, and keeps for each the files that differ without the agent's lines."""

    def __init__(self, merger: _Merger, mark: Snapshot, own: Collection[str]) -> None:
        self.merger, self.tree, self.mark, self.own = merger, merger.tree, mark, own
        self.cleaned: dict[str, dict[str, str]] = {}

    def versions(self, commit: str, paths: Collection[str]) -> dict[str, str]:
        return versions_at(self.tree, Snapshot(commit, self.cleaned.get(commit, {}), 0), paths)

    def after_merge(self, commit: _Commit, is_own: bool) -> dict[str, str]:
        """What git would have made of the parents. All else in the agent's merge is its work."""
        (first, *others), top = commit.parents, self.tree.top
        found = dict(self.cleaned.get(first, {}))
        for other in others:
            base = git_line(top, "merge-base", first, other)
            brought = self.tree.local(commit_diff(top, base, other)) if is_own else {}
            paths = {*found, *self.cleaned.get(other, {}), *brought}
            ours, old, theirs = (self.versions(one, paths) for one in (first, base, other))
            for path in paths:
                mine = found.get(path, ours[path])
                found[path] = self.merger.merge(path, mine, old[path], theirs[path])
        rest = _delta_of(self.tree, commit) if is_own and commit.hash else {}
        return {**{path: before for path, (before, _) in rest.items()}, **found}

    def after_commit(self, commit: _Commit, original: _Commit | None) -> dict[str, str]:
        """A commit that the agent only amended or rebased keeps what its `original` had."""
        parent, is_own = "".join(commit.parents[:1]), commit.hash in self.own
        found = dict(self.cleaned.get(parent, {}))
        delta = self.tree.local(_changes_of(self.tree.top, parent or self.mark.head, commit.hash))
        others = (_delta_of(self.tree, original) if original else {}) if is_own else delta
        for path, (before, _) in delta.items():
            if is_own or path in found:
                kept = others.get(path, ("", ""))
                found[path] = self.merger.merge(path, found.get(path, before), *kept)
        return found

    def take(self, commit: _Commit, original: _Commit | None) -> None:
        is_own = commit.hash in self.own
        if is_own or any(map(self.cleaned.get, commit.parents)):
            self.cleaned[commit.hash] = (
                self.after_merge(commit, is_own)
                if commit.parents[1:]
                else self.after_commit(commit, original)
            )


def _original_of(
    commit: _Commit, near: Sequence[_Commit], far: Sequence[_Commit]
) -> _Commit | None:
    """The commit that one was made from. An amended one may have another subject."""

    def origin(one: _Commit) -> object:
        return one.written, one.author, one.parents

    twins = [one for one in (*near, *far) if one.identity == commit.identity]
    twins += [one for one in near if origin(one) == origin(commit)]
    return next((one for one in twins if one.time <= commit.time), None)


def _recent_branches(top: str) -> list[str]:
    options = ["--sort=-committerdate", "--count=30", "--format=%(objectname)"]
    return git_line(top, "for-each-ref", *options, "refs/heads", "refs/remotes").split()


def _may_have_been_taken(tree: Tree, commit: _Commit, arrived: Sequence[_Commit]) -> bool:
    """Whether another's commit may hold the lines of this one: it must have been made later.

    Within one second, this one must have been pushed, or have been here before the other came.
    """
    later = [one for one in arrived if one.time >= commit.time][-_MAX_LOOSE:]
    paths = _delta_of(tree, commit).keys()
    later = [one for one in later if not paths.isdisjoint(_delta_of(tree, one))]
    if max((one.time for one in later), default=0) != commit.time:
        return bool(later)
    objects = join(common_folder(tree.top), "objects")
    made, *came = (changed_at(join(objects, c.hash[:2], c.hash[2:])) for c in (commit, *later))
    if 0 < made < max(came):
        return True
    pushed = (move.commit for move in _reflog(tree.top, "--all") if "by push" in move.action)
    return not _commits(tree.top, [commit.hash], pushed, most=1)


def _without_squashed(
    merger: _Merger, old: Snapshot, mark: Snapshot, commit: _Commit, arrived: Sequence[_Commit]
) -> Snapshot:
    """Take out a commit of the agent's, if all its lines have come back in someone else's.

    What they had committed before it was made is theirs, and the agent only repeated it.
    """
    tree, delta = merger.tree, _delta_of(merger.tree, commit)
    versions, marked = versions_at(tree, old, delta), versions_at(tree, mark, delta)

    def holds(state: Mapping[str, str], path: str) -> bool:
        return path in state and all(merger.shares(path, state[path], *delta[path]))

    if not all(holds(versions, path) for path in delta):
        return old
    earlier = [one for one in arrived if one.time < commit.time][-_MAX_LOOSE:]
    known = [marked]
    known += ({path: pair[1] for path, pair in _delta_of(tree, one).items()} for one in earlier)
    undone = {
        path: merger.merge(path, versions[path], after, before, _BOTH)
        for path, (before, after) in delta.items()
        if not any(holds(state, path) for state in known)
    }
    return old._replace(files={**old.files, **undone})


def _loose_deltas(
    tree: Tree,
    mark: Snapshot,
    head: str,
    paths: Collection[str],
    own: Collection[str],
    arrived: Collection[str],
) -> Iterator[tuple[_Commit, _Delta]]:
    """Other people's changes to some files, in commits that HEAD does not have.

    A reset, a squash or a checkout of one file can bring their lines without their commits.
    """
    top, home = tree.top, _git_folder(tree.top)
    named = [join(tree.prefix, path) for path in paths] if len(paths) < 200 else []
    options = ["--no-merges", "--", *named]
    # A reflog counts in seconds, so HEAD may have left and come back within that of the mark.
    moves = _moves_since(tree, mark._replace(time=mark.time - 1))
    visited = [mark.head, *(move.commit for move in moves)]
    near = _commits(top, visited, [head], *options, most=_MAX_LOOSE)
    far = _commits(top, _recent_branches(top), [head, *visited], *options, most=_MAX_LOOSE)
    # The agent may write again what stands on a branch of this machine, so there we need a sign.
    signs = (changed_at(join(home, name)) for name in ("ORIG_HEAD", "AUTO_MERGE", "MERGE_RR"))
    if far and max(signs) < mark.time - _CLOCK_SLACK:
        author = git_line(top, "var", "GIT_AUTHOR_IDENT")
        far = [one for one in far if f"<{one.author}>" not in author or one.hash in arrived]
    origins: dict[tuple[str, str], str] = {}  # the version from which a branch's changes began
    for commit in (commit for commit in (*near, *far) if commit.hash not in own):
        for path, (before, after) in _delta_of(tree, commit).items():
            origins[path, after] = origins.get((path, before), before)
            for start in dict.fromkeys([origins[path, after], before]) if path in paths else ():
                yield commit, (path, start, after, commit in near)


def _repeats(merger: _Merger, commit: _Commit, delta: _Delta, own: Sequence[_Commit]) -> bool:
    """Whether another's change to a file holds lines that they took from the agent's commits."""
    path, before, after, _ = delta
    for earlier in (one for one in own[-_MAX_LOOSE:] if one.time <= commit.time):
        pair = _delta_of(merger.tree, earlier).get(path)
        is_new = (
            pair
            and all(merger.shares(path, after, *pair))
            and not all(merger.shares(path, before, *pair))
        )
        if is_new and _may_have_been_taken(merger.tree, earlier, [commit]):
            return True
    return False


def _with_deltas(
    merger: _Merger, old: Snapshot, now: Snapshot, deltas: Sequence[_Delta]
) -> Snapshot:
    """Add to an old state each change whose lines are in the project now."""
    paths = {delta[0] for delta in deltas}
    versions, present = (versions_at(merger.tree, state, paths) for state in (old, now))
    for path, before, after, is_near in deltas:
        ours, distance = versions[path], partial(merger.distance, path, present[path])
        if ours == present[path]:
            continue
        has, had = (merger.shares(path, one, before, after) for one in (present[path], ours))
        if any(a > b for a, b in zip(has, had)) and (is_near or all(has)):
            trials = (merger.merge(path, ours, before, after, side) for side in (_THEIRS, _BOTH))
            versions[path] = min([*trials, ours], key=distance)
    return old._replace(files={**old.files, **versions})


def _marked_edits(tree: Tree, mark: Snapshot) -> list[list[str]]:
    """What was uncommitted at a mark: a path and two versions."""
    committed = _committed_versions(tree, mark.head, mark.files)
    return [[path, committed.get(path, ""), version] for path, version in mark.files.items()]


def with_edits_aside(tree: Tree, history: History, mark: Snapshot) -> History:
    edits = [edit for edit in _marked_edits(tree, mark) if edit not in history.aside]
    return history._replace(aside=[*history.aside, *edits][-_MAX_ASIDE:])


def edits_left_behind(tree: Tree, since: float, head: str, own: Collection[str]) -> list[list[str]]:
    """Other people's commits that a work tree has been on since a time, and that a head lacks."""
    start = head_at(tree, since)
    visited = [start.head, *(move.commit for move in _moves_since(tree, start))]
    commits = _commits(tree.top, visited, [head], "--no-merges", most=_MAX_LOOSE)
    deltas = (_delta_of(tree, commit) for commit in commits if commit.hash not in own)
    return [[path, *pair] for delta in deltas for path, pair in delta.items()]


def _with_edits(merger: _Merger, old: Snapshot, edits: Sequence[Sequence[str]]) -> Snapshot:
    versions = versions_at(merger.tree, old, {edit[0] for edit in edits})
    merged = {path: merger.merge(path, versions[path], *pair) for path, *pair in edits}
    return old._replace(files={**old.files, **merged})


def _with_marked_edits(
    merger: _Merger, old: Snapshot, now: Snapshot, edits: Sequence[Sequence[str]]
) -> Snapshot:
    """An edit of which nothing is left wins no conflict, or it would push out others' lines."""
    paths = {edit[0] for edit in edits}
    versions, present = (versions_at(merger.tree, state, paths) for state in (old, now))
    for path, before, after in edits:
        is_contested = versions[path] not in (before, after)
        is_gone = is_contested and not any(merger.shares(path, present[path], before, after))
        versions[path] = merger.merge(path, versions[path], before, after, _OURS if is_gone else "")
    return old._replace(files={**old.files, **versions})


def _committed_by_others(
    merger: _Merger, mark: Snapshot, own: Sequence[_Commit], history: History
) -> Snapshot:
    """HEAD, and what an unfinished command is adding to it, without the agent's commits."""
    tree, top, head = merger.tree, merger.tree.top, merger.head
    hashes, (merged, picked) = {commit.hash for commit in own}, _being_applied(top)
    replay = _Replay(merger, mark, hashes)
    line = _commits(top, [head, *merged], [mark.head]) if own else []
    if not hashes.isdisjoint(commit.hash for commit in line):
        visited = [mark.head, *(move.commit for move in _moves_since(tree, mark))]
        near, far = (
            [one for one in _commits(top, tips, [head], most=300) if one.hash not in hashes]
            for tips in (visited, _recent_branches(top))
        )
        for commit in line:
            replay.take(commit, _original_of(commit, near, far) if commit.hash in hashes else None)
    unfinished = _Commit("", [head, *merged], 0, "", "", "")
    old = Snapshot(head, replay.after_merge(unfinished, is_own=True), mark.time, mark.stashes)
    for commit in (commit for commit in picked if commit.hash not in hashes):
        edits = [[path, *pair] for path, pair in _delta_of(tree, commit).items()]
        old = _with_edits(merger, old, edits)
    arrived = [commit for commit in line if commit.hash in history.arrived]
    for commit in (one for one in own[::-1] if arrived and one not in line and not one.parents[1:]):
        if _may_have_been_taken(tree, commit, arrived):
            old = _without_squashed(merger, old, mark, commit, arrived)
    return old


def _rebuilt_mark(merger: _Merger, mark: Snapshot, now: Snapshot, history: History) -> Snapshot:
    """The project as it would be now if the agent had run its git commands, and written nothing."""
    tree, top = merger.tree, merger.tree.top
    pending = {name for name, checked in history.own.items() if not 0 < checked <= mark.time}
    pending.update(history.edits)
    own = [one for one in _commits(top, pending, [mark.head]) if one.hash in pending]
    old, edits = _committed_by_others(merger, mark, own, history), _marked_edits(tree, mark)
    # Edits from before the mark that are gone were removed by the agent, unless git holds them.
    left = _commits(top, pending, [mark.head, now.head], most=_MAX_LOOSE) if edits else []
    held = {path for commit in left for path in _delta_of(tree, commit)}
    lasting = [one for one in edits if one[0] not in held and now.stashes <= mark.stashes]
    old = with_versions(tree, old, _with_marked_edits(merger, old, now, lasting).files)
    if paths := set(changed_files(tree, old, now)):
        known = [one for one in (*history.aside, *edits) if one[0] in paths]
        deltas = [(path, before, after, True) for path, before, after in known]
        hashes = {one.hash for one in own}
        loose = _loose_deltas(tree, mark, now.head, paths, hashes, history.arrived)
        deltas[:0] = (delta for commit, delta in loose if not _repeats(merger, commit, delta, own))
        old = with_versions(tree, old, _with_deltas(merger, old, now, deltas).files)
    if not differing_files(tree, mark, old):
        return mark
    # Where it is cheap, it rests on a commit that `check --base` can be given.
    first = next((one for one in own if one.parents), None)
    since = tree.local(commit_diff(top, first.parents[0], now.head)) if first else {}
    if first and len(since) < 200 and not _commits(top, [first.hash], [now.head], most=1):
        files = {**{path: after for path, (_, after) in since.items()}, **old.files}
        return with_versions(tree, old._replace(head=first.parents[0], files={}), files)
    return old


def _submodule_versions(
    tree: Tree, folder: str, mark: Snapshot, now: Snapshot, paths: Collection[str]
) -> dict[str, str]:
    """The old versions of some files of a nested repository, which has a history of its own."""
    top = join(tree.origin, folder)
    inner, moves = Tree(top, top, tree.store, top), _reflog(top)
    paths = {*paths, *(path for path in (*mark.files, *now.files) if is_under(path, folder))}

    def at(head: str, state: Snapshot) -> Snapshot:
        versions = versions_at(tree, state, paths)
        own = {relative(path, folder): version for path, version in versions.items()}
        return with_versions(inner, Snapshot(head, {}, mark.time), own)

    # A reflog counts whole seconds, so of that second's commits the best fit is taken.
    earlier = [move.commit for move in moves if move.time < int(mark.time)][:1]
    heads = earlier + [move.commit for move in moves if move.time == int(mark.time)]
    then = min((at(head, mark) for head in heads or [""]), key=lambda one: len(one.files))
    if moves and moves[-1].action.startswith("clone") and not any(at("", mark).files.values()):
        then = Snapshot(moves[-1].commit, {}, mark.time)
    history = with_new_commits(inner, History(), then, by_agent=True, since=mark.time)
    present = at(git_line(top, "rev-parse", "--verify", "--quiet", "HEAD"), now)
    old = old_states(inner, then, present, history)[0]
    return _with_prefix(folder, versions_at(inner, old, {relative(p, folder) for p in paths}))


def _with_submodules(tree: Tree, old: Snapshot, mark: Snapshot, now: Snapshot) -> Snapshot:
    paths = {path for one in (old, mark)[old is mark :] for path in differing_files(tree, one, now)}
    home = cache(lambda folder: nearest_with(tree.origin, folder, ".git"))
    folders = {home(dirname(path)) for path in paths if "/" in path}
    for folder in sorted(filter(None, folders)):
        own = [path for path in paths if is_under(path, folder)]
        old = with_versions(tree, old, _submodule_versions(tree, folder, mark, now, own))
    return old


def old_states(tree: Tree, mark: Snapshot, now: Snapshot, history: History) -> list[Snapshot]:
    """The mark with all that git has brought or taken since, so that only the agent's work differs.

    Where that had conflicts there are two states, one for each side.
    """
    if not tree.top or not now.head:
        return [mark]
    states, places = [mark], [join(_git_folder(tree.top), "index"), *_ref_places(tree.top)]
    if mark.head != now.head or max(map(changed_at, places)) >= mark.time - _CLOCK_SLACK:
        first, second = (_Merger(tree, now.head, side) for side in (_THEIRS, _OURS))
        states = [_rebuilt_mark(first, mark, now, history)]
        states += [_rebuilt_mark(second, mark, now, history)] if first.met_conflict else []
    return [_with_submodules(tree, state, mark, now) for state in states]


def before_next_commit(tree: Tree, head: str) -> list[Snapshot]:
    """HEAD with what an unfinished merge or pick is bringing in: one state for each side."""
    states = []
    for side in (_THEIRS, _OURS) if tree.top and head and any(_being_applied(tree.top)) else ():
        old = _committed_by_others(_Merger(tree, head, side), at_commit(head), [], History())
        states.append(with_versions(tree, old, old.files))
    return states[: 1 + (states[1:] != states[:1])] or [at_commit(head)]


def _outside_commits(tree: Tree, now: Snapshot, names: Collection[str]) -> list[str]:
    """Those of some commits whose work is not in the project now, by history or by content."""
    merger, found = _Merger(tree, now.head), []
    outside = [one for one in _commits(tree.top, names, [now.head]) if one.hash in names]
    for commit in outside:
        delta = _delta_of(tree, commit) if len(outside) <= _MAX_LOOSE else {}
        present = versions_at(tree, now, delta)
        shares = (merger.shares(path, present[path], *pair) for path, pair in delta.items())
        if not delta or not all(map(all, shares)):
            found.append(commit.hash)
    return found


def with_commits_checked(tree: Tree, history: History, now: Snapshot) -> History:
    """The mark has moved, so the session's commits that are in the project have been checked."""
    waiting = {name for name, checked in history.own.items() if not checked} if tree.top else set()
    checked = [*waiting.difference(_outside_commits(tree, now, waiting)), *history.edits]
    return history._replace(own={**history.own, **dict.fromkeys(checked, now.time)}, edits=())


def branches_left(tree: Tree, history: History, now: Snapshot, tops: Iterable[str]) -> list[str]:
    """Where new commits of the agent's lie that are neither here nor in some other work trees."""
    names = _outside_commits(tree, now, history.unnamed) if tree.top else []
    heads = (git_line(top, "rev-parse", "--verify", "--quiet", "HEAD") for top in tops if names)
    names = [one.hash for one in _commits(tree.top, names, heads) if one.hash in names][-50:]
    if not names:
        return []
    branches = git_line(tree.top, "name-rev", "--name-only", "--refs=refs/heads/*", *names).split()
    trees = linked_work_trees(tree.top)
    detached = (top for top in trees if read_text(_git_folder(top), "HEAD").strip() in names)
    return sorted({*(re.split("[~^]", name)[0] for name in branches), *detached} - {"undefined"})


# --- State folder ---

FORMAT = 1
DAY = 24 * 3600
_KEEP_DAYS = 30
_MAX_LOG = 4 * MB
_MAX_STATE = 2048 * MB


def state_homes() -> tuple[str, str]:
    configured = os.environ.get("XDG_STATE_HOME", "")
    usual = join(
        configured if os.path.isabs(configured) else os.path.expanduser("~/.local/state"),
        "doneguard",
    )
    return usual, join(os.environ.get("TMPDIR") or "/tmp", f"doneguard-state-{os.getuid()}")


def is_private(folder: str) -> bool:
    info = lstat(folder)
    return bool(info and info.st_uid == os.getuid())


@cache
def state_home() -> str:
    """Our private folder.

    Where it is read-only, as in an agent's sandbox, one under the temporary folder serves.
    """
    for folder in state_homes():
        with suppress(OSError):
            os.makedirs(folder, 0o700, exist_ok=True)
            if is_private(folder) and os.access(folder, os.W_OK):
                return folder
    return state_homes()[0]


def state_path(*parts: str) -> str:
    return join(state_home(), f"v{FORMAT}", *parts)


def open_tree(root: str) -> Tree:
    """Git serves unless it is missing or ignores the whole project, as a repository of dotfiles
    may.
    """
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
        save_private(path, {"head": snapshot.head, "files": snapshot.files})
    return f"{key}@{snapshot.time!r}@{snapshot.stashes}"


def load_snapshot(tree: Tree, reference: str) -> Snapshot | None:
    """The snapshot, or None if it is gone or damaged."""
    with suppress(ValueError, KeyError):
        key, moment, stashes = str(reference).split("@")
        record = read_json(join(tree.store, "snapshots", basename(key)))
        snapshot = Snapshot(record["head"], record["files"], float(moment), int(stashes))
        if snapshot.key == key:
            return snapshot
        remove_path(join(tree.store, "snapshots", basename(key)))
    return None


def save_history(tree: Tree, history: History) -> str:
    """It lies among the snapshots, so it and the content that it names are kept as long as they."""
    key = digest(history)
    if not exists(join(tree.store, "snapshots", key)):
        save_private(join(tree.store, "snapshots", key), history._asdict())
    return f"{key}@"


def load_history(tree: Tree, reference: str) -> History:
    """The history, or an empty one if it is gone or damaged."""
    key = basename(reference.rstrip("@"))
    history = History(**only_fields(History._fields, read_json(join(tree.store, "snapshots", key))))
    return history if digest(history) == key else History()


def append_record(path: str, record: Mapping[str, object]) -> None:
    with suppress(OSError):
        os.makedirs(dirname(path), exist_ok=True)
        with open(path, "ab", 0, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(
                json.dumps({"version": FORMAT, "time": round(time.time(), 3), **record}).encode()
                + b"\n"
            )


def read_records(path: str) -> Iterator[dict[str, Any]]:
    """The whole records of a file with one on each line.

    One that a crash cut short is passed over.
    """
    with suppress(OSError), open(path, "rb") as file:
        for line in file:
            with suppress(ValueError):
                record = json.loads(line[max(0, line.rfind(b'{"version"')) :])
                if isinstance(record, dict) and isinstance(record.get("time"), (int, float)):
                    yield record


def log_path() -> str:
    return join(state_home(), "log.jsonl")


def _older_than(folder: str, days: float) -> list[str]:
    limit = time.time() - days * DAY
    return [
        join(folder, name) for name in names_in(folder) if changed_at(join(folder, name)) < limit
    ]


def keep_newest(folder: str, count: int) -> None:
    """Prune a folder whose names sort by time."""
    for name in names_in(folder)[:-count]:
        remove_path(join(folder, name))


def prune_when_due() -> None:
    """Once a day, start the pruning. A state folder that holds no project has nothing to drop."""
    marker = state_path("pruned")
    is_due = abs(time.time() - changed_at(marker)) >= DAY
    if is_due and save_private(marker, b"") and isdir(state_path("trees")):
        start_detached("_prune")


def _trim_state() -> None:
    """Keep the state folder within its limit. Tools' caches go first, and the oldest of them."""

    def size_of(path: str) -> int:
        files = [path, *(join(path, name) for name in walk_files(path, ()))]
        return sum(info.st_size for info in map(lstat, files) if info)

    stores = [state_path("trees", name) for name in names_in(state_path("trees"))]
    caches = [path for store in stores for path in _older_than(join(store, "caches"), 0)]
    excess = size_of(state_path()) - _MAX_STATE
    for path in (*sorted(caches, key=changed_at), *sorted(stores, key=changed_at)):
        if excess > 0:
            excess -= size_of(path)
            remove_path(path)


def prune_state() -> None:
    """Drop what no recent session can need."""
    for path in _older_than(state_path("sessions"), _KEEP_DAYS):
        remove_path(path)
    folder = state_path("sessions")
    sessions = (read_text(folder, name) for name in names_in(folder))
    in_use = {key for text in sessions for key in re.findall(r"(\w{32})@", text)}
    for name in names_in(state_path("trees")):
        _prune_store(state_path("trees", name), in_use)
    _trim_state()
    log = read_bytes(log_path(), 64 * _MAX_LOG) or b""
    if len(log) > _MAX_LOG:
        save_private(log_path(), log[-_MAX_LOG // 2 :].partition(b"\n")[2])


def _prune_store(store: str, in_use: Collection[str]) -> None:
    for part in (
        "snapshots",
        "baselines",
        "receipts",
        "stops",
        "logs",
        "caches",
        "locks",
        "rescued",
    ):
        for path in _older_than(
            join(store, part), _KEEP_DAYS if part in ("caches", "rescued") else 7
        ):
            if basename(path) not in in_use:
                remove_path(path)
    snapshots = [join(store, "snapshots", name) for name in names_in(join(store, "snapshots"))]
    if not snapshots and store in _older_than(dirname(store), _KEEP_DAYS):
        remove_path(store)
    texts = (
        as_text(read_bytes(path, 256 * MB)) for path in (*snapshots, join(store, "stamps.json"))
    )
    blobs = {blob for text in texts for blob in re.findall(r"\d:(\w{40,})", text)}
    for path in _older_than(join(store, "blobs"), 1):
        if basename(path) not in blobs:
            remove_path(path)


def own_folder(root: str, kind: str) -> str:
    """A folder in the project's .doneguard, which ignores itself from its first day.

    That is never done twice.
    """
    if not exists(join(root, ".doneguard")):
        write_file(join(root, ".doneguard", ".gitignore"), "*\n")
    os.makedirs(join(root, ".doneguard", kind), exist_ok=True)
    return join(root, ".doneguard", kind)


def start_detached(*words: str) -> None:
    """Start this program again, to work on after we have ended."""
    folder, name = os.path.split(os.path.abspath(__file__))
    # As a module it starts from its cached bytecode; as a script it is compiled each time.
    program = [name] if __name__ == "__main__" else ["-m", __name__]
    start_process([sys.executable, *program, *words], folder, {})


# --- Folders ---

# Folders that hold no product of their own, such as docs, examples and .github.
SIDE_FOLDERS = (
    r"\..*|docs?|(example|sample)[\w-]*|tests?|e2e|fixtures|bench\w*|scripts|vendor|third_party"
    r"|playground|fuzz"
)


@cache
def _files_like(files: tuple[str, ...], folder: str, globs: str) -> list[str]:
    own = (relative(path, folder) for path in files if is_under(path, folder))
    return list(filter(partial(matches, split_globs(globs)), own))


class Folder(Record):
    """One folder of a project. `files` are all the project's, by their paths from the root."""

    root: str
    folder: str
    files: tuple[str, ...]

    @property
    def path(self) -> str:
        return join(self.root, self.folder).rstrip("/")

    def find(self, globs: str) -> list[str]:
        """The files that match, by their paths from this folder."""
        return list(_files_like(self.files, self.folder, globs))

    def text(self, globs: str) -> str:
        return "\n".join(read_text(self.path, path) for path in self.find(globs))

    def above(self, name: str) -> str:
        """The path from this folder to the nearest file of that name at or above it, or ""."""
        home = nearest_with(self.root, self.folder, name)
        return "" if home is None else os.path.relpath(join(home, name), self.folder or ".")


def project_of(tree: Tree) -> Folder:
    files = (
        split_at_nul(git(tree.root, "ls-files", "-z", "-co", "--exclude-standard"))
        if tree.top
        else walk_files(tree.root)
    )
    own = (
        path
        for path in files
        if CACHE_FOLDERS.isdisjoint(path.split("/")) and not path.startswith("venv/")
    )
    return Folder(tree.root, "", tuple(sorted(own)))


# === Languages and tools ===
#
# All that we know of other people's programs, and the only part that names them. There is one row
# for each package manager (`MANAGERS`), language (`LANGUAGES`) and tool (`TOOLS`). A row holds
# facts as fields, and points to a named function beside it where facts are not enough. Later parts
# ask the row: `tool_for` finds it from a command, and `read_errors` and `read_failures` read its
# output.

# --- Package managers ---


class Manager(Record):
    """One package manager."""

    program: str
    language: str
    lock: str = ""  # its lock file
    run: str = ""  # starts a tool in its environment; `init` writes this, and `doctor` looks there
    install: str = ""  # installs what is locked
    add: str = ""  # adds a tool that is not
    bootstrap: str = ""  # brings it to a new machine
    fresh_installs: Mapping[str, str] = {}  # on a new machine: by the file that a folder has
    own_install: str = "(?!)"  # a pattern for a CI's own command that installs the project
    manifest: str = ""  # globs for the files that its lock file must agree with
    lock_check: str = ""  # fails if they disagree, without the network
    own_lock_check: str = ""  # a pattern for the ways in which a project's CI checks the same
    lock_sign: str = ""  # text that its lock file must hold for that check to work
    check_writes: bool = False  # that check rewrites the lock file, so it runs in a copy
    relock: str = ""  # makes them agree, where `install` does not
    install_record: str = ""  # the file in node_modules that each install rewrites
    prints_environment: str = ""  # the command that prints its virtual environment's folder
    copy_env: Mapping[str, str] = {}  # keeps it from installing into shared dependencies


# Of the managers of one language, the first whose file a folder has is the one in use. In
# `fresh_installs`, REQUIREMENTS stands for what `pip_arguments` finds.
MANAGERS = (
    Manager(
        "pnpm",
        "js",
        lock="pnpm-lock.yaml",
        install="pnpm install",
        bootstrap="command -v pnpm || npm install -g pnpm",
        fresh_installs={"pnpm-lock.yaml": "pnpm install --frozen-lockfile"},
        own_install=r"\bpnpm i(?:nstall)?\b",
        manifest="package.json,pnpm-workspace.yaml",
        lock_check="pnpm install --frozen-lockfile --lockfile-only --offline --ignore-scripts",
        check_writes=True,
        install_record=".modules.yaml",
        copy_env={"pnpm_config_verify_deps_before_run": "false"},
    ),
    Manager(
        "yarn",
        "js",
        lock="yarn.lock",
        install="yarn install",
        bootstrap="corepack enable",
        fresh_installs={"yarn.lock": "yarn install"},
        own_install=r"(?m)\byarn(?: install| --|$)",
        manifest="package.json",
        # Its exit code is also about node_modules, so only its words tell.
        lock_check="yarn -v >/dev/null && ! yarn check --integrity --offline 2>&1 | grep Lockfile",
        lock_sign="# yarn lockfile v1",
        install_record=".yarn-integrity,.yarn-state.yml",
    ),
    Manager(
        "bun",
        "js",
        lock="bun.lock*",
        install="bun install",
        bootstrap="command -v bun || npm install -g bun",
        fresh_installs=dict.fromkeys(("bun.lock", "bun.lockb"), "bun install --frozen-lockfile"),
        own_install=r"\bbun (?:i|install|ci)\b",
        manifest="package.json",
        lock_check="bun install --frozen-lockfile --dry-run --offline --ignore-scripts",
    ),
    Manager(
        "npm",
        "js",
        lock="package-lock.json",
        install="npm install",
        add="npm install -D",
        fresh_installs={
            "package-lock.json": "npm ci",
            "package.json": "npm install --no-package-lock",
        },
        manifest="package.json",
        own_install=r"(?m)\bnpm (?:ci|i(?:nstall)?(?: --[\w=-]+)*$)",
        # `npm ci --dry-run` would rewrite a file in node_modules.
        lock_check="npm ls --package-lock-only --all --offline >/dev/null",
        install_record=".package-lock.json",
    ),
    Manager(
        "uv",
        "py",
        lock="uv.lock",
        run="uv run --no-sync",
        install="uv sync",
        add="uv add --dev",
        bootstrap="command -v uv || pipx install uv",
        fresh_installs={"uv.lock": "uv sync --all-extras --all-groups"},
        own_install=r"\buv sync.*--all-groups",
        manifest="pyproject.toml",
        lock_check="uv lock --check --offline",
        own_lock_check=r"uv lock .*--(?:check|locked)",
        copy_env={"UV_NO_SYNC": "1"},
    ),
    Manager(
        "poetry",
        "py",
        lock="poetry.lock",
        run="poetry run",
        install="poetry install",
        add="poetry add --group dev",
        bootstrap="command -v poetry || pipx install poetry",
        fresh_installs={"poetry.lock": "poetry install --all-extras"},
        own_install=r"\bpoetry (?:install|sync)(?!.*--(?:only|without))",
        manifest="pyproject.toml",
        lock_check="poetry check --lock",
        own_lock_check=r"poetry (?:check(?: --lock)?|lock --check)$",
        relock="poetry lock",
        prints_environment="poetry env info -p",
    ),
    Manager(
        "pip",
        "py",
        lock="requirements*.txt",
        fresh_installs=dict.fromkeys(
            ("requirements*.txt", "requirements/*.txt", "pyproject.toml", "setup.py"),
            "pip install REQUIREMENTS",
        ),
        own_install=r"""pip3? install.* (?:-r|-e|['"]?\.(?:\[|$|\s))""",
    ),
    Manager(
        "pipenv",
        "py",
        lock="Pipfile.lock",
        run="pipenv run",
        install="pipenv sync --dev",
        add="pipenv install --dev",
        prints_environment="pipenv --venv",
    ),
    Manager("pdm", "py", lock="pdm.lock"),
    Manager("hatch", "py"),
    Manager(
        "bundle",
        "rb",
        lock="Gemfile.lock",
        install="bundle install",
        fresh_installs={"Gemfile": "bundle install"},
        own_install=r"\bbundle install",
        manifest="Gemfile",
        lock_check="BUNDLE_FROZEN=true bundle check --dry-run",
    ),
    Manager(
        "composer",
        "php",
        lock="composer.lock",
        install="composer install",
        fresh_installs={"composer.json": "composer install --no-interaction"},
        own_install=r"\bcomposer (?:install|update)",
        manifest="composer.json",
        lock_check="composer validate --no-check-all --no-check-publish --check-lock --no-plugins",
        relock="composer update --lock",
    ),
)
MANAGER_NAMED = {manager.program: manager for manager in MANAGERS}
NPX = r"\bnpx +(?:--no|--no-install) +(?:-- +)?([\w@./-]+)"  # npx --no -- tsc


def _lock_files(language: str) -> str:
    return ",".join(one.lock for one in MANAGERS if one.language == language and one.lock)


def node_program(folder: str, name: str) -> str | None:
    paths = (join(above, "node_modules/.bin", name) for above in path_and_parents(folder))
    return next((path for path in paths if exists(path)), None)


def with_installed_programs(command: str, folder: str) -> str:
    """A command with the installed program in place of each `npx --no`.

    npx is slow, and for a missing tool it asks the registry for a package of that name.
    """

    def installed(match: re.Match[str]) -> str:
        program = node_program(folder, match[1])
        if not program:
            raise Unavailable(f"{match[1]} is not installed (no node_modules/.bin/{match[1]})")
        return shlex.quote(os.path.relpath(program, folder))

    return re.sub(NPX, installed, command) if "npx" in command else command


def virtual_env(folder: str, command: str) -> str:
    """The Python environment that a command in this folder uses, or ""."""
    folders = (join(up, name) for up in path_and_parents(folder) for name in (".venv", "venv"))
    found = next((one for one in folders if exists(join(one, "pyvenv.cfg"))), "")
    for manager in () if found else MANAGERS:
        if manager.prints_environment and manager.run in command:
            argv = manager.prints_environment.split()
            printed = run_process(argv, folder, {}, deadline_in(30), stderr=subprocess.PIPE)
            found = as_text(printed.out).strip()
    return found or os.environ.get("VIRTUAL_ENV", "")


def activation_of(folder: str, command: str) -> dict[str, str]:
    """The variables of the environment that a command starts in, as in `.venv/bin/pytest`.

    CI has it active, so what the tool starts by name comes from there too.
    """
    named = re.match(r"(?:\w+=\S* +)*([\w./-]+)/bin/", command)
    home = os.path.normpath(join(folder, named[1])) if named else ""
    if not home or not is_environment(home):
        return {}
    return {"VIRTUAL_ENV": home, "PATH": os.pathsep.join([join(home, "bin"), *os.get_exec_path()])}


def _site_packages(venv: str) -> list[str]:
    return (
        [join(venv, "lib", name, "site-packages") for name in names_in(join(venv, "lib"))]
        if venv
        else []
    )


def _editable_installs(venv: str) -> str:
    """The text of the files by which a virtual environment points at source outside it."""
    files = (join(site, name) for site in _site_packages(venv) for name in names_in(site))
    return "\n".join(
        read_text(path) for path in files if path.endswith((".pth", "_finder.py", ".egg-link"))
    )


def installed_stamps(root: str, folder: str, command: str) -> dict[str, float]:
    """When each .env file and installed package that a command can see was last written."""
    here = join(root, folder).rstrip("/")
    homes = [join(above, "node_modules") for above in path_and_parents(here)]
    homes += _site_packages(virtual_env(here, command))
    records = [name for manager in MANAGERS for name in manager.install_record.split(",") if name]
    telling = (*records, ".prisma", ".pth")
    paths = [
        join(home, name)
        for home in homes
        for name in names_in(home)
        if name[0] not in "._" or name.endswith(telling)
        # Python writes bytecode into a package's folder, so its .dist-info stands for it.
        if "node_modules" in join(home, name) or "." in name
    ]
    return {path: changed_at(path) for path in (*paths, *env_files(root, folder))}


# --- JavaScript packages ---


@cache
def package_json(root: str, folder: str) -> dict[str, Any]:
    return read_json(join(root, folder, "package.json"))


def js_scripts(root: str, folder: str) -> dict[str, str]:
    scripts = package_json(root, folder).get("scripts")
    return {name: str(value_at(scripts, name)) for name in as_list(scripts)}


def js_dependencies(package: Mapping[str, Any]) -> set[str]:
    lists = (names for key, names in package.items() if key.lower().endswith("dependencies"))
    return {str(name) for names in lists for name in as_list(names)}


def workspace_globs(root: str, folder: str) -> tuple[str, ...]:
    """Globs for the package.json of each member of the workspace in this folder."""
    declared = package_json(root, folder).get("workspaces")
    section = re.search(
        r"(?ms)^packages:(.*?)(?=^\w|\Z)", read_text(root, folder, "pnpm-workspace.yaml")
    )
    patterns = (
        re.findall(r"(?!-\s)[!\w.*@{][^\s'\",\]]*", re.sub("#.*", "", section[1]))
        if section
        else []
    )
    patterns += map(str, as_list(value_at(declared, "packages") or declared))
    paths = (
        (one[:1] == "!", os.path.normpath(join(folder, one.lstrip("!"), "package.json")))
        for one in patterns
    )
    return tuple(f"!/{path}" if excluded else f"/{path}" for excluded, path in paths)


def _dependent_packages(tree: Tree, now: Snapshot, changed: Iterable[str]) -> set[str]:
    """The packages of a JavaScript workspace that depend on a changed file.

    All may depend on the root's files.
    """
    owners = {
        nearest_with(tree.root, folder, "package.json") for folder in set(map(dirname, changed))
    }
    if not owners - {None}:
        return set()
    packages = {
        dirname(path) for path in all_versions(tree, now) if basename(path) == "package.json"
    }
    if "" in owners and workspace_globs(tree.root, ""):
        return packages
    users: dict[str, list[str]] = {}
    for folder in packages:
        for name in js_dependencies(package_json(tree.root, folder)):
            users.setdefault(name, []).append(folder)

    def users_of(folder: str) -> list[str]:
        return users.get(str(package_json(tree.root, folder).get("name")), [])

    return reachable(
        [user for owner in owners if owner is not None for user in users_of(owner)], users_of
    )


def _js_script_env(folder: str) -> dict[str, str]:
    """What a package manager sets for a script, and tests that start other programs rely on."""
    folders = list(path_and_parents(folder))
    programs = filter(isdir, (join(above, "node_modules/.bin") for above in folders))
    env = {"PATH": os.pathsep.join([*programs, os.environ.get("PATH", os.defpath)])}
    locks = (read_bytes(join(above, "yarn.lock")) or b"" for above in folders)
    if any(b"# yarn lockfile v1" in lock[:200] for lock in locks):
        env["YARN_WRAP_OUTPUT"] = "false"
    return env


# --- The environments of pre-commit ---

HOOKS_CONFIG = ".pre-commit-config.yaml"
HOOK_ENVIRONMENT = "{pre-commit}"  # in a command: the folder in which pre-commit has the program


def hooks_in_config(config: Any) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Each hook of a pre-commit config, after the entry of its repository."""
    for repository in map(as_dict, as_list(value_at(config, "repos"))):
        yield from ((repository, as_dict(hook)) for hook in as_list(repository.get("hooks")))


def hook_checkout(repository: Mapping[str, Any], hook: Mapping[str, Any]) -> str:
    """Where pre-commit has installed a hook, or "". Its index is only read."""
    import sqlite3
    from contextlib import closing

    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    index = join(os.environ.get("PRE_COMMIT_HOME") or join(cache_home, "pre-commit"), "db.db")
    extras = ",".join(map(str, as_list(hook.get("additional_dependencies"))))
    key = f"{repository.get('repo')}:{extras}".rstrip(":"), str(repository.get("rev", "1"))
    if not isfile(index):
        return ""
    with suppress(sqlite3.Error), closing(sqlite3.connect(index)) as database:
        for (path,) in database.execute("SELECT path FROM repos WHERE repo = ? AND ref = ?", key):
            return str(path)
    return ""


def hook_program(checkout: str, name: str) -> str:
    paths = (join(checkout, one, "bin", name) for one in names_in(checkout) if "_env-" in one)
    return next(filter(isfile, paths), "")


def with_hook_programs(command: str, folder: str) -> str:
    """A command with the installed program in place of each {pre-commit}/NAME."""

    def installed(match: re.Match[str]) -> str:
        text = next(
            filter(None, (read_text(up, HOOKS_CONFIG) for up in path_and_parents(folder))), ""
        )
        with suppress(ValueError):
            for repository, hook in hooks_in_config(parse_yaml(text)):
                is_its = str(hook.get("id")).startswith(match[1])
                if program := is_its and hook_program(hook_checkout(repository, hook), match[1]):
                    return shlex.quote(program)
        raise Unavailable(f"{match[1]} is not installed (`pre-commit install-hooks` brings it)")

    return re.sub(re.escape(HOOK_ENVIRONMENT) + r"/([\w.-]+)", installed, command)


# --- Languages ---


class Site(Record):
    """Where and why a tool is run: all that a row's functions may look at."""

    tree: Tree
    now: Snapshot
    root: str  # the project, or a copy of it
    folder: str
    command: str
    files: Sequence[str]  # the changed files that this check is about
    changed: Sequence[str]  # all changed files
    cache: str = ""  # a folder outside the project that the tool may keep
    runs_code: bool = True  # the tool may run the project's code, and does not only read it

    @property
    def path(self) -> str:
        return join(self.root, self.folder).rstrip("/")

    @property
    def is_copy(self) -> bool:
        return self.root != self.tree.origin


class Syntax(Record):
    """How the shortcut scan reads a language. Each field but the last is a pattern."""

    comment: str
    string: str
    heading: str = ""  # starts a function, with the groups `name`, `test` and `owner`
    assertion: str = ""
    test_heading: str = ""  # found in the heading of a function that is a test
    test_owner: str = ""  # the classes whose tests run, where not all do
    braces: bool = True


class _Outline(Record):
    """A source file apart from its comments and its layout."""

    bodies: dict[str, str]  # a hash of each function, by its name
    frame: list[str]  # all that takes effect when the file is loaded
    inert: dict[str, str]  # the parts of the frame that only bind a name, and that name


class Language(Record):
    """One language. A file depends on those whose `names` are among its `imports`."""

    name: str
    endings: tuple[str, ...]
    tests: str = ""  # globs for the files that hold its tests
    inline_tests: str = ""  # where tests lie in the files that they test: the text that begins them
    syntax: Syntax | None = None
    markers: str = ""  # globs for the files that make a folder a project in it
    loose_sources: str = ""  # what shows such a project at the root, where no folder has a marker
    nests: bool = True  # a project below another has checks of its own
    manifests: str = ""  # a change to one of these may change any result
    shared_settings: str = ""  # the manifest that also holds its linters' settings
    compiled: bool = False  # its test runner prints the compiler's errors
    imports: Callable[[str, str], Iterable[str]] | None = None
    names: Callable[[str, str], Iterable[str]] | None = None
    outline: Callable[[str], _Outline | None] | None = None
    spans: Callable[[str], list[tuple[int, int, str]]] | None = None  # where its functions stand
    members: Callable[[str, str], tuple[str, ...]] | None = None  # globs for a workspace's packages
    dependents: Callable[[Tree, Snapshot, Iterable[str]], set[str]] | None = None  # of packages
    manifest_fault: Callable[[Site], str] | None = None
    env: Callable[[str], Mapping[str, str]] | None = None  # for its tools, by their folder
    copy_env: Callable[[Site], Mapping[str, str]] | None = None  # for any command in a copy
    # The variables with which tests import this checkout. Raises Unavailable if there are none.
    own_source: Callable[[Site], Mapping[str, str]] | None = None
    loaded_unseen: str = (
        ""  # globs for the files that a runner loads, although nothing imports them
    )
    prepare: Callable[[Site], AbstractContextManager[dict[str, str]]] | None = None  # see Tool


_DATA_FOLDERS = (
    "test,tests,__tests__,testdata,fixtures,__fixtures__,__snapshots__,templates,resources"
)
ANYTHING = "*"
GUESSED = "?"  # starts a name that may stand for a file, such as the last part of an alias
_C_COMMENT = r"//[^\n]*|/\*[\s\S]*?(?:\*/|\Z)"
DOUBLE = r'"[^"\\\n]*(?:\\[\s\S][^"\\\n]*)*"'
SINGLE = r"'[^'\\\n]*(?:\\[\s\S][^'\\\n]*)*'"
_TRIPLE = r'"""[^"\\]*(?:(?:\\[\s\S]?|"(?!""))[^"\\]*)*(?:"""|\Z)'
# `a ${b} c`
_TEMPLATE = r"`(?:\\[\s\S]?|\$\{(?:[^{}`\n]|`[^`\n]*`){0,300}\}|[^`\\])*(?:`|\Z)"
# /a[/]b/, where no division can stand
_REGEX_LITERAL = (
    r"/(?:(?<=[(,=:\[!&|?]/)|(?<=[(,=:\[!&|?>] /)|(?<=return /)|(?<=  /))(?![>\s])"
    r"(?:\\.|\[(?:\\.|[^]\\\n]){0,200}\]|[^/\\\n[]){1,500}/"
)
# A function that asserts on a test's behalf, such as check_total.
HELPER = r"_?(?:assert|check|verify|expect|must|ensure|should|compare)[\w$]*"


def _files_named_in(text: str, endings: str) -> Iterator[str]:
    """A source file that is named in a string may be read or started, without any import."""
    return (GUESSED + name for name in re.findall(rf"""([\w.-]+\.(?:{endings}))['"`]""", text))


def _python_imports(path: str, text: str) -> Iterator[str]:
    """The names of the modules that a file may load. A name that starts with "." is a path."""
    statement = r"""(?mx)
        (?:^|[:;])[ \t]*
        (?:from\s+ (\.*) \s* ([\w.]*) \s+)?                     # from ..shop
        import\s* ( \((?:[^)\#]|\#.*\n)*\) | (?:\\\r?\n|[^\n\#;])+ )  # import (cart, tax)
    """
    strings = re.findall(r"""['"]([A-Za-z_][\w.]*)(?::[\w.]+)?['"]""", text)  # "shop.cart:total"
    yield from _files_named_in(text, "py")
    loads_by_name = re.search(r"import_module|importorskip|__import__|pytest_plugins|runpy", text)
    modules = [string for string in strings if "." in string or loads_by_name]
    for dots, module, members in re.findall(statement, text):
        words = re.findall(r"([\w.*]+)(?:\s+as\s+\w+)?", re.sub("#.*", "", members))
        package = ["", *path.split("/")[: -len(dots)]] if dots else []
        modules += [".".join([*package, *filter(None, [module]), word]) for word in words]
    for module in modules:
        yield from (".".join(module.split(".")[:end]) for end in range(1, module.count(".") + 2))
    for folder in path_and_parents(dirname(path)):
        package_name = ".".join(["", *filter(None, folder.split("/"))])
        yield from (package_name, package_name + ".conftest")
    # import_module(name), where the name is not written out
    computed = r"""(?:import_module|__import__)\(\s*(?!['"][\w.]+['"]\s*\))"""
    computed += r"|iter_modules|walk_packages|entry_points\(|spec_from_file|run_path"
    if is_among(f"{PYTHON.tests},conftest.py,{_DATA_FOLDERS}", path):
        computed += r"|subprocess|os\.system|pexpect"
    if re.search(computed, text):
        yield ANYTHING


def _python_outline(text: str) -> _Outline | None:
    """None for a text that does not parse."""
    import ast
    import warnings

    outline = _Outline({}, [], {})

    def take(body: Sequence[ast.stmt], owner: str) -> None:
        for node in body:
            if isinstance(node, ast.ClassDef):
                members, node.body = node.body, []
                outline.frame.append(ast.dump(node))
                take(members, f"{owner}{node.name}.")
            elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
                take_function(node, owner + node.name)
            elif isinstance(node, (ast.Import, ast.ImportFrom)) and not owner:
                source = getattr(node, "level", ""), getattr(node, "module", "")
                for alias in node.names:
                    outline.frame.append(entry := f"{source} {ast.dump(alias)}")
                    if alias.name != "*" and source[1] != "__future__":
                        outline.inert[entry] = (alias.asname or alias.name).partition(".")[0]
            else:
                outline.frame.append(owner + ast.dump(node))

    def take_function(node: ast.FunctionDef | ast.AsyncFunctionDef, name: str) -> None:
        outline.bodies[name] = digest(outline.bodies.get(name), ast.dump(node))
        # Its signature, its docstring and whether it yields can be seen without calling it.
        yields = any(isinstance(one, (ast.Yield, ast.YieldFrom)) for one in ast.walk(node))
        docstring, node.body = ast.get_docstring(node, clean=False), []
        outline.frame.append(entry := f"{name} {ast.dump(node)} {docstring} {yields}")
        if re.match("_(?!_)", node.name) and not node.decorator_list and "." not in name:
            outline.inert[entry] = node.name

    with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        take(ast.parse(text).body, "")
        return outline
    return None


def _python_spans(text: str) -> list[tuple[int, int, str]]:
    """The first and the last line of each function of an outline, which costs far more to make."""
    import ast
    import warnings

    def spans(body: Sequence[ast.stmt], owner: str) -> Iterator[tuple[int, int, str]]:
        for node in body:
            if isinstance(node, ast.ClassDef):
                yield from spans(node.body, f"{owner}{node.name}.")
            elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
                first = min(one.lineno for one in (node, *node.decorator_list))
                yield first, node.end_lineno or first, owner + node.name

    with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return list(spans(ast.parse(text).body, ""))
    return []


def _python_names(root: str, path: str) -> Iterator[str]:
    """The module's path, and its name from every folder that could be on sys.path."""
    parts = re.sub(r"(/?__init__)?\.pyi?$", "", path).split("/")
    yield from (".".join(["", *filter(None, parts)]), GUESSED + basename(path))
    for start in range(len(parts)):
        if start == 0 or not exists(join(root, *parts[:start], "__init__.py")):
            yield ".".join(parts[start:])


def compiled_from(path: str) -> list[str]:
    """The files that an interpreter may load in place of a source file."""
    folder, start = join(dirname(path), "__pycache__"), basename(path).removesuffix("py")
    names = names_in(folder) if path.endswith(".py") else []
    return [join(folder, name) for name in names if name.startswith(start)]


@contextmanager
def _fresh_bytecode(site: Site) -> Iterator[dict[str, str]]:
    """Python trusts a .pyc that has its source's size and second, so those of changed files go."""

    def drop() -> None:
        for path in site.changed:
            for made in compiled_from(join(site.root, path)):
                remove_path(made)

    ignored = site.tree.top and is_ignored(site.tree.root, join(site.folder, "__pycache__/a.pyc"))
    options = f"-o cache_dir={shlex.quote(site.cache)} {os.environ.get('PYTEST_ADDOPTS', '')}"
    drop()
    try:
        yield {
            "PYTEST_ADDOPTS": options,
            "PYTHONPYCACHEPREFIX": "",
            "PYTHONDONTWRITEBYTECODE": "" if ignored else "1",
        }
    finally:
        drop()


def _import_roots(root: str, path: str) -> list[str]:
    """The folders from which a module in a package, or below `src`, may be imported."""
    above = path_and_parents(dirname(path))
    outside = [one for one in above if not exists(join(root, one, "__init__.py"))]
    package_home = outside[:1] if dirname(path) not in outside else []
    return [folder for folder in outside if basename(folder) == "src"] or package_home


def _python_copy_env(site: Site) -> dict[str, str]:
    """A copy imports its own source, and installs only into an environment of its own."""
    origin, inherited = re.escape(site.tree.origin), os.environ.get("PYTHONPATH", "")
    venv = virtual_env(join(site.tree.origin, site.folder).rstrip("/"), site.command)
    pointers = _editable_installs(venv) + "\n" + inherited.replace(os.pathsep, "\n")
    folders = [path[1:] for path in re.findall(rf"(?m)^{origin}(/.*|)$", pointers)]
    folders += [dirname(path) for path in re.findall(rf"""['"]{origin}/([^'"\n]*)""", pointers)]
    # An install that we can't see may lead to the project. A type checker follows no such hook.
    for path in (path for path in site.changed if path.endswith(".py") and site.runs_code):
        folders += _import_roots(site.tree.root, path)
    search = [*(join(site.root, folder) for folder in dict.fromkeys(folders)), inherited]
    env = {"PYTHONPATH": os.pathsep.join(filter(None, search)), "PYTHONDONTWRITEBYTECODE": "1"}
    own = venv.replace(site.tree.origin, site.root, 1)
    if own != venv and isdir(own) and not os.path.islink(own) and venv not in site.command:
        path = os.environ.get("PATH", os.defpath).replace(venv + "/", own + "/")
        return {**env, "VIRTUAL_ENV": own, "UV_PROJECT_ENVIRONMENT": own, "PATH": path}
    if venv and re.search(
        r"\b(?:uv (?:sync|pip)|(?:poetry|pdm|flit) install|develop)\b", site.command
    ):
        raise Unavailable("from a copy, its command would install into the real environment")
    shared = {"VIRTUAL_ENV": venv, "UV_PROJECT_ENVIRONMENT": venv} if venv else {}
    return {**env, **shared, "PIP_DRY_RUN": "1"}


def _python_own_source(site: Site) -> dict[str, str]:
    """Put a project's source ahead of an editable install that leads to another checkout."""
    on_path = dirname(dirname(which(re.sub(r"^(?:\w+=\S* +)*| .*", "", site.command)) or "/"))
    venv = virtual_env(site.path, site.command) or (on_path if is_environment(on_path) else "")
    paths = _editable_installs(venv) + "\n" + os.environ.get("PYTHONPATH", "").replace(":", "\n")
    pointers = re.findall(r"""(?m)(?:^|['"])(/[^'"\n]+)""", paths)
    others = [path for path in pointers if not is_under(os.path.realpath(path), site.tree.origin)]
    found = []
    for path in (path for path in site.changed if path.endswith(".py")):
        for root in _import_roots(site.root, path) or [dirname(path)]:
            top, homes = relative(path, root).split("/")[0], {*others, *map(dirname, others)}
            found += [root] if any(exists(join(home, top)) for home in homes) else []
            installed = (join(one, relative(path, root)) for one in _site_packages(venv))
            is_hidden = basename(root) == "src" and any(map(isfile, installed))
            if is_hidden and not re.search("(?i)pythonpath", _python_path_settings(site)):
                raise Unavailable(
                    f"its tests would import an installed copy of {top}, not this one"
                )
    search = [join(site.root, root) for root in dict.fromkeys(found)]
    inherited = os.environ.get("PYTHONPATH", "")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [*search, inherited]))} if found else {}


def _python_path_settings(site: Site) -> str:
    names = ("pyproject.toml", "pytest.ini", "tox.ini", "setup.cfg")
    texts = (read_text(site.path, name) for name in names)
    return " ".join([site.command, *texts, *filter(os.environ.get, ["PYTHONPATH"])])


PYTHON = Language(
    "py",
    (".py", ".pyi"),
    tests="test{,s,s_*,_*}.py,*_test.py,**/{test,tests}/**/test*.py",
    syntax=Syntax(
        comment=r"#[^\n]*",
        string="|".join([_TRIPLE, _TRIPLE.replace('"', "'"), DOUBLE, SINGLE]),
        # class Cart, or def total with the decorators above it
        heading=r"(?P<owner>class \w+)"
        r"|(?:@.*\n(?:(?![ \t]*(?:@|def |async |class )).*\n){0,200}?[ \t]*){0,20}?"
        r"(?:async )?def (?P<name>\w+)",
        assertion=rf"{HELPER}|raises|warns|deprecated_call|fail|\w*match_lines",
        test_heading=r"def test",
        test_owner=r"\s*class (Test|\w+\(.*\w)",
        braces=False,
    ),
    markers="/{pyproject.toml,setup.py,setup.cfg,requirements*.txt,Pipfile,manage.py,pytest.ini}",
    loose_sources="/*.py,/tests/test*.py",
    manifests="pyproject.toml,setup.cfg,setup.py,tox.ini,Pipfile," + _lock_files("py"),
    shared_settings="pyproject.toml",
    imports=_python_imports,
    names=_python_names,
    outline=_python_outline,
    spans=_python_spans,
    copy_env=_python_copy_env,
    own_source=_python_own_source,
    prepare=_fresh_bytecode,
)


def _js_stem(path: str) -> str:
    return re.sub(r"((^|/)index)?\.([cm]?[jt]sx?|vue|svelte)$", "", path)


def _js_imports(path: str, text: str) -> Iterator[str]:
    """The packages that a file may load, and its own project's files by their paths from "/"."""
    # from "./cart", import "./cart", require("./cart")
    loading = r"""(?:\bfrom|\bimport|\b(?:import|require|mock|URL)\s*\()\s*['"]([^'"\n]+)['"]"""
    for name in re.findall(loading, text):
        if name[0] == ".":
            yield "/" + _js_stem(os.path.normpath(join(dirname(path), name))).rstrip(".")
        else:
            yield "/".join(name.split("/")[: 2 if name[0] == "@" else 1])
            yield GUESSED + ("#" if name[0] == "#" else basename(_js_stem(name)).lstrip("@$~"))
    yield from _files_named_in(re.sub(loading, "", text), "[cm]?[jt]sx?")
    computed = r"""\b(?:import|require)\(\s*(?:[^'"\s)]|['"][^'"\n]*['"]\s*\+)"""
    if re.search(
        computed + r"|child_process|\bexeca\b|\btinyexec\b|meta\.glob|require\.context", text
    ):
        yield ANYTHING


def _js_names(root: str, path: str) -> Iterator[str]:
    """A file answers to its path, and may be behind its package's name or an alias."""
    yield "/" + _js_stem(path)
    if not is_among(JS.tests, path):
        package = nearest_with(root, dirname(path), "package.json") or ""
        yield str(package_json(root, package).get("name"))
        yield from (GUESSED + one for one in ("#", basename(path), basename(_js_stem(path))))


def _js_manifest_fault(site: Site) -> str:
    """Why a changed package.json is no JSON. Some tools pass over such a file, and some hang."""
    for path in (join(folder, "package.json") for folder in path_and_parents(site.folder)):
        if path in site.changed and isfile(join(site.root, path)):
            try:
                json.loads(read_text(site.root, path))
            except ValueError as error:
                return f"{path} is not valid JSON: {error}"
    return ""


def _js_own_source(site: Site) -> dict[str, str]:
    """A work tree may find the main checkout's node_modules, and so its workspace's packages."""
    homes = {nearest_with(site.root, dirname(path), "package.json") for path in site.changed}
    for home in filter(None, homes):
        name = str(package_json(site.root, home).get("name"))
        links = (join(above, "node_modules", name) for above in path_and_parents(site.path))
        found = os.path.realpath(next(filter(exists, links), site.root))
        if found.endswith("/" + home) and not is_under(found, site.root) and home != site.folder:
            raise Unavailable(f"its tests would import {name} from {found}. Install here first")
    return {}


_JS_FUNCTION = (
    # it("adds", …) or test.each(…)
    r"(?P<test>[xf]?(?:it|test|specify)(?!\.(?:describe|before|after|use|step|extend|set))"
    r"(?:\.\w+)*)(?=\s*[(·])"
    # export async function total, const total, or a method
    r"|(?:(?:export|default|async|static|public|private|protected|override) +)*"
    r"(?:function\*? *|(?:const|let) +)?"
    r"(?!(?:if|for|while|switch|catch|return|describe|with)\b)(?P<name>[\w$]+)"
    # followed by = async <T>(items: T[]): number => {
    r"(?=(?: *= *(?:async *)?(?:function *)?)?(?:<[^\n(]*>)?\((?:[^()]|\([^()]*\)){0,600}\)"
    r"(?::[^\n;={]*)? *(?:=> *)?\{)"
)
JS = Language(
    "js",
    (".ts", ".tsx", ".mts", ".cts", ".js", ".jsx", ".mjs", ".cjs", ".vue", ".svelte"),
    tests="*.{test,spec,test-d,cy}.*,*[-_]test.*,*_spec.*,test-*.*,test.*,**/{test,__tests__}/**"
    ",**/{spec,specs,tests}/**/*{Spec,-spec,Test}.*,!**/{fixtures,__fixtures__}/**",
    syntax=Syntax(
        comment=_C_COMMENT,
        string="|".join([DOUBLE, SINGLE, _TEMPLATE, _REGEX_LITERAL]),
        heading=rf"(?P<owner>(?:export )?(?:abstract )?class \w+)|{_JS_FUNCTION}",
        # expect(…), assert.equal(…), total.should, t.is
        assertion=r"expect(?:\s*\.(?:soft|poll)|TypeOf)?(?=[(<])|assert(?:\.\w+)*(?=\()"
        r"|[\w.]+\.should\b|(?:deepS|s)trictEqual\b"
        r"|t\.(?:assert\.\w+|is|not|deepEqual|true|false|truthy|throws\w*|equal|ok|like|regex"
        r"|snapshot)\b|if \([^\n]*?\)(?= *\{?\s*throw new)",
        test_heading=r"^\s*[xf]?(?:it|test|specify)\b",
    ),
    markers="/package.json",
    manifests="package.json,pnpm-workspace.yaml,tsconfig*.json," + _lock_files("js"),
    imports=_js_imports,
    names=_js_names,
    members=workspace_globs,
    dependents=_dependent_packages,
    manifest_fault=_js_manifest_fault,
    env=_js_script_env,
    own_source=_js_own_source,
    loaded_unseen="__mocks__",
)


def _go_imports(path: str, text: str) -> list[str]:
    blocks = re.findall(r"(?m)^import\s*(\([^)]*\)|.*)", text)
    return ["/" + dirname(path), *re.findall(r'"([^"\n]+)"', " ".join(blocks))]


def _go_names(root: str, path: str) -> Iterator[str]:
    yield "/" + dirname(path)
    home = nearest_with(root, dirname(path), "go.mod") or ""
    module = re.search(r'(?m)^module\s+"?([^\s"]+)', read_text(root, home, "go.mod"))
    if module:
        yield join(module[1], relative(dirname(path), home)).rstrip("/")


_GO = Language(
    "go",
    (".go",),
    tests="*_test.go,!testdata,!vendor,!**/[_.]*/**",
    syntax=Syntax(
        comment=_C_COMMENT,
        string=rf"{DOUBLE}|{SINGLE}|`[^`]*(?:`|\Z)",
        heading=r"func (?:\([^)]*\) )?(?P<name>\w+)",
        # assert.Equal, `if got != want { t.Errorf(…)`, or t.Fatal(err)
        assertion=r"(?:assert|require)\.\w+|if [^\n]*(?=\{\s*\w+\.(?:Error|Fatal|Fail))"
        r"|[tb]\.(?:Error|Fatal|Fail)\w*(?=\(\W*\w)",
        test_heading=r"func Test(?!Main)",
    ),
    markers="/go.mod",
    manifests="go.mod,go.sum,go.work",
    compiled=True,
    imports=_go_imports,
    names=_go_names,
)
_RUST = Language(
    "rs",
    (".rs",),
    tests="**/tests/**/*.rs",
    inline_tests="#[cfg(test)]",
    syntax=Syntax(
        comment=_C_COMMENT,
        # r#"raw"#, "plain" or 'c', but not the lifetime 'a
        string=r'r(#*)"[\s\S]*?(?:"\1|\Z)|"(?:\\[\s\S]?|[^"\\])*(?:"|\Z)'
        r"|'(?:\\.[^'\n]{0,8}|[^\\'\n])'",
        # pub fn total, with the attributes above it
        heading=r"(?:#\[.*\]\s*){0,20}(?:(?:pub(?:\(\w+\))?|async|const|unsafe) )*fn (?P<name>\w+)",
        assertion=r"assert\w*!",
        test_heading=r"#\[(?:\w+::)?(?:rs)?test",
    ),
    markers="/Cargo.toml",
    nests=False,
    manifests="Cargo.toml,Cargo.lock",
    compiled=True,
)
_JVM = Language(
    "java",
    (".java", ".kt"),
    tests="*{Test,Tests,IT}.*,Test*,**/src/test/**",
    syntax=Syntax(
        comment=_C_COMMENT,
        string="|".join([_TRIPLE, DOUBLE, SINGLE]),
        # @Test public void adds() {
        heading=r"(?:@\w+(?:\([^)]*\))?\s+){0,20}(?!(?:return|new|else|throw)\b)"
        r"(?:[\w<>\[\],.?]+ +){1,8}(?P<name>\w+)(?=\([^;{]{0,600}\{)",
        assertion=r"(?:Assert\w*\.)?assert\w+|verify\b|fail\b",
        test_heading=r"@\w*Test\b|void test",
    ),
    markers="/pom.xml,/{build,settings}.gradle{,.kts}",
    nests=False,
    manifests="pom.xml,*.gradle,*.gradle.kts,gradle.properties,libs.versions.toml",
    compiled=True,
)
_SWIFT = Language(
    "swift",
    (".swift",),
    tests="*Tests.swift",
    markers="/Package.swift",
    manifests="Package.resolved",
    compiled=True,
)
_RUBY = Language(
    "rb",
    (".rb",),
    tests="*_spec.rb,*_test.rb,test_*.rb",
    syntax=Syntax(
        comment=r"#[^\n]*",
        string=f"{DOUBLE}|{SINGLE}",
        # it "adds", or def total
        heading=r"(?P<test>x?(?:it|specify|test|scenario))(?=[ (]+['\"{])"
        r"|def (?:self\.)?(?P<name>[\w?!=]+)",
        assertion=r"expect\b|is_expected\b|(?:assert|refute)\w*",
        test_heading=r"^\s*(?:x?(?:it|specify|test|scenario)\b|def test_)",
        braces=False,
    ),
    markers="/Gemfile,/*.gemspec,/.rspec",
    nests=False,
    manifests="Gemfile,*.gemspec," + _lock_files("rb"),
)
PHP = Language(
    "php",
    (".php",),
    tests="*Test.php",
    markers="/composer.json",
    nests=False,
    manifests="composer.json," + _lock_files("php"),
)
SHELL = Language(
    "sh",
    (".sh", ".bash", ".bats"),
    tests="*.bats,*test*.sh",
    syntax=Syntax(comment=r"(?<![^\s;])#[^\n]*", string=f"{DOUBLE}|'[^'\n]*'"),
)
LANGUAGES = {one.name: one for one in (JS, PYTHON, _GO, _RUST, _JVM, _SWIFT, _RUBY, PHP, SHELL)}


def language_of(path: str) -> Language | None:
    return next((one for one in LANGUAGES.values() if path.endswith(one.endings)), None)


# --- Kinds of file ---

# How tests are named in a language that has no row: cart_test.exs, CartTests.cs, cart.t
_OTHER_TESTS = r"(^|[/_.-])(?i:tests?|spec)[_.-][^/]*$|[a-z](Test|Spec)s?\.\w+$|\.t$"
# What may only serve other tests: spec_helper.rb, test-utils.js, support/db.js
TEST_HELPER = (
    r"(?i)(^|/)((tests?|spec|rails)[_.-]?)?(helpers?|utils?|support|setup|common|case|base)"
    r"(\.\w+$|/)"
)
_TEST_SUPPORT = (
    "conftest.py,test,tests,__tests__,spec,e2e,__mocks__,testing,playground,*{S,.s}etupTests.*"
    ",{jest,vitest}.setup.*"
)
# Files that no test reads unless some source names them, or they lie among the tests.
_INERT = (
    "*.md,*.mdx,*.rst,*.adoc,*.png,*.jpg,*.gif,*.svg,*.ico,*.log,LICENSE*,CHANGE*,AUTHORS*"
    ",CODEOWNERS,Dockerfile,docs,.*,*.tsbuildinfo,!.env*,!.*rc,!.*rc.*"
)


def is_test_file(path: str) -> bool:
    """Whether a file is named as a test. A runner's row may know better what it collects."""
    language = language_of(path)
    return is_among(language.tests, path) if language else bool(re.search(_OTHER_TESTS, path))


@cache
def is_test_side(path: str) -> bool:
    """Whether a file is a test, or lies among the tests and serves them."""
    return is_among(_TEST_SUPPORT, path) or (bool(language_of(path)) and is_test_file(path))


def is_inert(language: Language, path: str) -> bool:
    """Whether a file is prose, a picture or part of another stack, and lies apart from tests."""
    foreign = [other for other in LANGUAGES.values() if other is not language and other.markers]
    if path.endswith(language.endings):
        return False
    if any(path.endswith(other.endings) for other in foreign):
        return True
    inert = split_globs(",".join([_INERT, *(other.manifests for other in foreign)]))
    return matches(inert, path) and not is_among(_DATA_FOLDERS, dirname(path))


# --- Source text ---


class Source(Record):
    """One version of a file. `language` is "" for one whose syntax we don't read."""

    path: str
    text: str
    language: str

    @property
    def syntax(self) -> Syntax:
        return syntax_of(self.language)

    @property
    def code(self) -> str:
        return _blanked(self.text, self.language)

    @property
    def has_tests(self) -> bool:
        language = LANGUAGES.get(self.language)
        return bool(language and (language.inline_tests or is_among(language.tests, self.path)))

    @property
    def is_test_code(self) -> bool:
        return is_test_side(self.path)

    @property
    def without_tests(self) -> str:
        """Its text up to the tests that its language keeps in the same file."""
        start = LANGUAGES[self.language].inline_tests if self.language else ""
        return self.text.partition(start)[0] if start else self.text


def source_of(path: str, text: str = "") -> Source:
    language = language_of(path)
    name = language.name if language and language.syntax else ""
    return Source(path, text.replace("\r\n", "\n"), name)


def syntax_of(language: str) -> Syntax:
    """Of a file in no language, such as settings, we know only the comments."""
    known = LANGUAGES[language].syntax if language else None
    return known or Syntax(comment=r"(?<!\S)(?:#|//)[^\n]*", string="(?!)")


@cache
def _blanked(text: str, language: str) -> str:
    """The tokenizer: the same text, with `·` for each character inside a string and `¬` for each of
    a comment.
    """
    syntax = syntax_of(language)

    def blank(match: re.Match[str]) -> str:
        token = match[0]
        is_comment = token[0] == "#" or token[:2] in ("//", "/*")
        if "\n" not in token:
            string = '"'.ljust(len(token) - 1, "·") + '"'
            return "¬" * len(token) if is_comment else string[: len(token)]
        # The line ends stay, but no line of a string may pass for the end of an indented block.
        return "\n".join(("¬" if is_comment else "·") * len(line) for line in token.split("\n"))

    return re.sub(f"{syntax.comment}|{syntax.string}", blank, text)


def line_at(text: str, place: int) -> str:
    end = text.find("\n", place)
    return text[text.rfind("\n", 0, place) + 1 : end if end >= 0 else None].strip()


# --- Problems ---

# The kinds of problem: a diagnostic, a failing test, the summary of some failing tests, a coverage
# floor that was missed, and an exception that ended the tool.
ERROR, TEST, SUITE, FLOOR, CRASH = "error", "test", "suite", "floor", "crash"


class Problem(Record):
    """One error or failing test. `message` is the same in every run of the same fault."""

    path: str
    line: int
    message: str
    text: str  # as the tool printed it
    kind: str = ERROR
    title: str = ""  # the words that name a test, where they are more than the first line
    name: str = ""  # what tells a test from the others of its file, whatever it failed with

    @property
    def is_test(self) -> bool:
        """Whether a test run reported it, as opposed to a compiler or a linter."""
        return self.kind != ERROR

    @property
    def heading(self) -> str:
        return (self.title or self.text.strip().partition("\n")[0]).rstrip(" ─")


# Lines of a failure that say where and not what.
_TEST_NOISE = r"""(?mx) ^\s* (?:
    at\ .* | File\ ".*(?:\n\ {4}.*)*       # stack frames
  | [>\ ]*\d*\ ?\|.* | [\^~]+ | [-─=⎯]+    # quoted source, and rules
  | (?:duration_ms|location):.* | note:\ run\ .*
  | Call\ log:(?:\n\ +[-\d].*)*            # what a browser was waiting for
)$"""
# What differs between two runs of the same fault.
_UNSTABLE = (
    # a.py:3:7, (3,7), line 3, 127.0.0.1:5173
    r"(?<=[a-z])(?::\d+){1,2}\b|\(\d+,\d+\)|\b(?:lines?|col(?:umn)?) \d+|(?<=127\.0\.0\.1):\d+",
    # at 0x7f00c0ffee, a UUID, id='1403'
    r"(?<=at )0x[0-9a-f]{6,}|0xc[0-9a-f]{9}|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b"
    r"| id='\d+'",
    # 2026-01-31T12:00:00.5Z, (12 ms), a thread's number
    r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[.,]\d+Z?|\(\d[\d.]* ?m?s\)|\t[\d.]+s$"
    r"|(?<=' )\(\d+\)(?= panicked)",
    # /tmp/x1y2, and a failure's number in its list
    r"(?:/private)?/(?:tmp|var/folders)/[^\s'\"]*|not ok \d+|^ *\d+\) |─+",
)
# "x" | "y" | number, which a type checker may print in any order
_UNION = r"""(?:"[^"\n]{0,99}"|[\w.\[\]]{1,99})(?: \| (?:"[^"\n]{0,99}"|[\w.\[\]]{1,99}))+"""


def with_short_lines(output: str, root: str) -> str:
    """Output with a hash for the end of each very long line, over which a pattern would be slow."""

    def short(line: re.Match[str]) -> str:
        return f"{line[0][:2000]} … {digest(line[0][2000:].replace(root, ''))}"

    return re.sub(r"(?m)^.{2101,}", short, output)


def _is_about_now(digits: str) -> bool:
    return abs(int(digits[:10]) - time.time()) < DAY


def stable_message(text: str, root: str) -> str:
    """A message without what differs between two runs of the same fault, such as line numbers."""
    rest = digest(text[4000:].replace(root, "")) if text[4000:] else ""
    text = text[:4000].replace(root, "") + rest
    for pattern in _UNSTABLE:
        text = re.sub(pattern, "#", text, flags=re.M)
    # The present time, as a number or with today's date.
    text = re.sub(r"\b\d{10,19}(?:\.\d+)?\b", lambda n: "#" if _is_about_now(n[0]) else n[0], text)
    text = re.sub(time.strftime("%Y-%m-%d") + r"[T ]\d\d:\d\d(?::\d\d)?", "#", text)
    text = " ".join(text.split())
    if " | " in text:
        text = re.sub(_UNION, lambda union: " | ".join(sorted(union[0].split(" | "))), text)
    # {'a', 'b'}: a set has no order
    return re.sub(r"(?<=\{)[^{}:]+(?=\})", lambda one: ", ".join(sorted(one[0].split(", "))), text)


def _path_locator(root: str, folder: str) -> Callable[[str], str | None]:
    """Turns a path as a tool printed it into the project's.

    Cargo prints them from the workspace's root.
    """

    @cache
    def locate(printed: str) -> str | None:
        paths = (os.path.normpath(join(root, above, printed)) for above in path_and_parents(folder))
        return next((os.path.relpath(path, root) for path in paths if isfile(path)), None)

    return locate


# The line of a failure that says what went wrong.
_CAUSE_LINE = r"(?m)^(?:E +|\s*)((?:[\w.]*(?:Error|Exception|Exist)\b|assert |panic|expected\b).*)"


def cause_of(problem: Problem) -> str:
    """Python prints the cause below a traceback, and others above a stack."""
    said = re.findall(r"(?m)^E .*", problem.text)
    marked = [line for line in said if re.match(_CAUSE_LINE, line)]
    if said and not marked:
        return str(said[0][1:]).strip()[:300]
    lines = re.findall(_CAUSE_LINE, "\n".join(marked) or problem.text)
    if not lines:
        # Some runners print a thrown error's message alone, below the test's name.
        return "".join(re.findall(r"\A.*\n\n +(\S.*)", problem.text))[:300]
    return str(lines[-1 if "Traceback (" in problem.text else 0]).strip()[:300]


def identity_of(path: str, message: str, renamed: Mapping[str, str]) -> tuple[str, str]:
    return renamed.get(path, path), message.replace(basename(path), "") if path else message


def split_by_age(
    problems: Iterable[Problem], before: Iterable[Sequence[str]], renamed: Mapping[str, str]
) -> tuple[list[Problem], list[Problem]]:
    """The new problems and the old. They are counted, so a second identical one is new."""
    known = Counter(identity_of(path, message, renamed) for path, message, *_ in before)
    new: list[Problem] = []
    old: list[Problem] = []
    for problem in problems:
        key = identity_of(problem.path, problem.message, {})
        known[key] -= 1
        (old if known[key] >= 0 else new).append(problem)
    return new, old


def likeness_of(problem: Problem, root: str, lines_in: Callable[[str], Sequence[str]]) -> str:
    """What a problem keeps when its message changes for another reason than the fault.

    For a test, that is all but its name. For a diagnostic, it is the rule and the line of code,
    without the counts and the types that the message quotes.
    """
    if problem.is_test:
        said = problem.message.replace(problem.name, "").replace(problem.path, "")
        own = {word for word in re.findall(r"\w+", problem.name) if "test" in word.lower()}
        return digest([word for word in re.findall(r"\w+|\S", said) if word not in own])
    code = "".join(lines_in(problem.path)[problem.line - 1 : problem.line]).strip()
    if not code:
        return ""
    said = re.sub(
        rf"\S*{re.escape(basename(problem.path))}|\b\d+(?:-\d+)?\b",
        "",
        problem.heading.replace(root, ""),
    )
    quoted = r"""'[^']*'|"[^"]*"|`[^`]*`"""
    said = re.sub(quoted, lambda one: one[0] if one[0][1:-1] in code else "§", said)
    return digest(code, re.sub("§: .*", "§", said).split())


def differs_as_runs_do(message: str, first: str, second: str) -> bool:
    """Whether a message differs from two runs of one fault only where those differ themselves."""
    from difflib import SequenceMatcher

    own, one, other = (re.findall(r"[\w.:-]+|\S", text) for text in (message, first, second))
    if sorted(one) == sorted(other):
        return one != other and sorted(own) == sorted(one)

    def varying(words: Sequence[str]) -> set[int]:
        steps = SequenceMatcher(None, one, words, autojunk=False).get_opcodes()
        return {
            at for kind, a, b, _, _ in steps if kind != "equal" for at in range(a, max(b, a + 1))
        }

    return varying(own) <= varying(other)


# --- What a row says of a tool ---

# What a tool checks.
TESTS, TYPES, LINT, FORMAT_CHECK = "tests", "types", "lint", "format"
BUILD, BROWSER, LOCK, DRIFT = "build", "browser", "lockfile", "migrations"
PREPARE = "prepare"  # it checks nothing, but makes what other checks need
# What a build or a second suite depends on.
SOURCE_GLOBS = "*,!/*.md,!/LICENSE*,!.*,!.*/**"
_FILES_MODE = "files"
_PLACE = r"(?P<path>[^\s:][^:\n]{0,500}?)"
_MORE = r"(?P<more>(?:\n[ \xa0\t]{2,}(?![^\n]*:\d+:\d+ - )\S.*)*)"  # the indented lines that follow


class Call(Record):
    """A command for `sh`, and the file names that it gets as arguments."""

    command: str
    files: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()  # they go right after the tool's name
    subset: bool = False  # it runs only some of the tests
    builds: bool = False  # it writes into the project, so it runs in a copy


class Draft(Record):
    """A line that `init` proposes for the config, and what the user should know about it."""

    globs: str
    mode: str
    command: str
    folder: str = ""
    note: str = ""
    name: str = ""
    kind: str = ""  # where its tool's row does not say
    slow: bool = False
    copy: bool = False
    connects: bool = False  # it belongs below the database lines
    ask: str = ""  # it is a question, and this says what it would run
    parts: tuple[str, ...] = ()  # the commands that a question or a build comes down to

    @property
    def takes_files(self) -> bool:
        return self.mode == _FILES_MODE

    @property
    def columns(self) -> tuple[str, str, str, str]:
        switches = {"compare": self.kind == PREPARE, "slow": self.slow, "copy": self.copy}
        options = [f"name={self.name}"] if self.name else []
        options += [f"{switch}=yes" for switch, is_on in switches.items() if is_on]
        return self.globs, self.folder or ".", " ".join([self.mode, *options]), self.command


class Usage(Record):
    """One call of a tool in a project's CI or scripts, without the options that its row drops."""

    project: Folder
    tool: Tool
    program: str  # the words with which we start it
    args: Sequence[str]  # the words after those, with their quotes
    whole: bool = False  # it is a second suite, which may reach the code without importing it

    def command(self, args: Iterable[str] | None = None, adds: str | None = None) -> str:
        """Its command with the row's own options, which go before any `--`."""
        words = list(self.args if args is None else args)
        at = words.index("--") if "--" in words else len(words)
        added = self.tool.adds if adds is None else adds
        return " ".join(filter(None, [self.program, *words[:at], added, *words[at:]]))


class _Failure(Record):
    """How a runner prints one failing test. Each field but `kind` is a pattern."""

    heading: str  # its whole first line or lines, which may have the groups `path` and `line`
    end: str  # the start of the line that ends what is said about it
    after: str = ""  # the line below which failures are listed
    file_above: str = ""  # an earlier line that has the group `path`
    frame: str = ""  # a stack frame with `path` and `line`; the outermost in the project counts
    noise: str = ""  # what else differs between two runs
    kind: str = TEST


class Tool(Record):
    """All that we know of one tool. A tool with no row runs as it is written."""

    names: tuple[str, ...]  # its program, or its program and verb
    kinds: tuple[str, ...] = ()
    language: Language | None = None
    configs: str = ""  # a change to one of these, or to a manifest, may change any result

    # How it is recognised in a project.
    propose: Callable[[Folder], Iterable[str]] | None = None  # its usual calls, if it is set up
    mention: str = ""  # a pattern for a script's call of it as a check, where a name won't do
    package: str = ""  # what pip installs for it
    fresh_install: str = ""  # what a new machine runs for it, where a folder has its config

    backs: tuple[str, ...] = ()  # the claims that its pass backs, where they are not its `kinds`
    hooks: tuple[str, ...] = ()  # the ids of its pre-commit hooks
    actions: Mapping[str, str] = {}  # each GitHub action that runs it, and the command that it runs

    # How a project's own call of it becomes a line.
    reads: str = "*"  # a glob for the files that it checks
    mode: str = "filter"
    verbs: str = ""  # if it has subcommands: those that check
    options: str = ""  # globs for the options that we know to be harmless, and keep
    drops: str = ""  # a pattern for the options that rewrite, watch, cache or change its output
    adds: str = ""  # options that make it only check, and print what we can read
    rewrites: str = ""  # a pattern for its calls that rewrite files, and don't check them
    mend: tuple[str, str] | None = None  # a pattern and its replacement, to get such a call back
    builds_apart: bool = False  # CI runs it in a build folder, for which our own stands in
    adopt: Callable[[Usage], Iterable[Draft]] | None = None  # where these are not enough

    # How it is called.
    flags: tuple[str, ...] = ()  # added unless the command has them
    flags_after: str = ""  # a pattern for the words that flags follow, if more than its name
    env: Mapping[str, str] = {}  # set for every command, since a script may start it
    lane: str = ""  # tools in one lane share a build folder, and never run at the same time
    build_folder: str = ""  # what it builds there is never brought into a copy
    prepare: Callable[[Site], AbstractContextManager[dict[str, str]]] | None = None  # its caches
    calls: Callable[[Call, Site], list[Call]] | None = None  # where one call is not enough
    record: Callable[[Call, Site], AbstractContextManager[Call]] | None = None  # keeps evidence
    report_viewer: str = ""  # opens the report that it leaves with its evidence

    # How it is narrowed to the related tests. Without `collects`, imports are not followed.
    collects: Callable[[Site, Iterable[str]], Iterable[str]] | None = None
    loads: Callable[[Site], str] | None = None  # text that names the code that it loads by itself
    defies_selection: Callable[[Site, Collection[str]], bool] | None = None
    reads_prose: Callable[[Site], bool] | None = None
    selects: tuple[str, str] | None = None  # the words that make it pick related tests, or run all
    subset_flags: tuple[str, ...] = ()  # added when only some of the tests run
    everything: tuple[str, ...] | None = None  # arguments for all tests; with None, each file
    picks: Callable[[Call, Sequence[Problem]], Call] | None = None  # a call for only these tests
    # Makes a call write what each test reaches into a folder that holds its plan.json. It gives
    # the call and its variables, or None if this call can't.
    tracer: Callable[[Call, Site, str], tuple[Call, dict[str, str]] | None] | None = None
    leaves_out: str = ""  # the option that keeps it out of the folder {}

    # Which files a type checker has seen.
    listing: str = ""  # a pattern for the lines of its output that name them
    includes: Callable[[Site, str], bool] | None = None  # by its settings, where it lists none
    reports_imported: bool = False  # it also checks what the included files import

    # How its output is read. These are patterns, matched line by line.
    errors: tuple[str, ...] = ()  # a diagnostic, with `message` and maybe `path`, `line`, `level`
    failures: tuple[_Failure, ...] = ()
    read_failures: Callable[[str, str, str], Iterable[Problem]] | None = None  # where none will do
    stopped_early: str = ""  # it did not check everything
    fails_silently: str = ""  # it failed, although it exits with 0
    all_ignored: str = ""  # it exits with 1 only because its settings leave out all the files
    missing: str = ""  # it is not installed
    obstacle: Callable[[str, str], str] | None = None  # why a browser run could not take place
    none_ran: str = ""  # no test passed,
    some_ran: str = ""  # unless this is there too
    count_passed: Callable[[str], int] | None = None  # where a failed run does not say it outright
    none_ran_codes: tuple[int, ...] = (0, 5)  # the exit codes that go with `none_ran`
    no_tests_code: int | None = None  # an exit code that says so by itself
    exits_with_count: bool = False  # its exit code is the number of failures
    is_noisy: bool = False  # only its failures are worth showing, and not its whole output

    @property
    def only_reads(self) -> bool:
        return bool(self.kinds) and set(self.kinds) <= {TYPES, LINT, FORMAT_CHECK}

    @property
    def takes_files(self) -> bool:
        return self.mode == _FILES_MODE


def _where(files: str, *calls: str) -> Callable[[Folder], Iterable[str]]:
    """For `propose`: the calls for a folder that has one of some files."""
    return lambda project: calls if project.find(files) else ()


def _named_like(globs: str) -> Callable[[Site, Iterable[str]], Iterable[str]]:
    """For `collects`: a runner that finds its tests by their names alone."""
    return lambda site, sources: (path for path in sources if is_among(globs, path))


VERB = "check|ci|format|lint|run"
# Options that are followed by a path, which is then not something to check.
_PATH_OPTION = (
    r"-[cpokmW]|--(?:\S*(?:config|ignore|exclude|dir|path|file|project|plugin)\S*|cov|deselect)"
)


def _without_paths(usage: Usage) -> tuple[list[str], list[str]]:
    """A call's verb and options, and apart from them the files, folders and globs that it names."""
    options, paths = [], []
    for before, word in zip(["", *usage.args], usage.args):
        text = unquoted(word)
        is_verb = not before and re.fullmatch(VERB, text)
        takes_value = re.fullmatch(_PATH_OPTION, before) and not re.search(
            "unknown|force-|no-", before
        )
        is_path = re.search(r"[*{]", text) or exists(join(usage.project.path, text))
        if is_path and not (is_verb or takes_value or text.startswith("-")):
            paths.append(text)
        else:
            options.append(word)
    return options, paths


def _globs_within(usage: Usage, paths: Sequence[str], reads: str) -> str:
    """Globs for the files that a tool reads among some paths, which are from its folder."""
    project, globs, folders = usage.project, [], []
    for path in paths:
        sign = "!" if path.startswith("!") else ""
        place = os.path.normpath(join(project.folder, path.removeprefix("!")))
        place = re.sub(r"[+@]\(([\w|]+)\)", lambda one: "{" + one[1].replace("|", ",") + "}", place)
        if place == (project.folder or ".") or re.search(r"[|(\s]|^\.\.", place):
            globs.append(reads)
        elif isdir(join(project.root, place)) and not sign:
            folders.append(place)
        else:
            globs.append(sign + (place if "/" in place else "/" + place))
    if folders:
        globs.append(f"{'{' + ','.join(folders) + '}' if folders[1:] else folders[0]}/**/{reads}")
    if reads in globs or all(glob[0] == "!" for glob in globs):
        globs = [reads, *(glob for glob in globs if glob[0] == "!")]
    return ",".join(dict.fromkeys(globs))


def adopt_by_row(usage: Usage) -> Iterator[Draft]:
    """A tool that takes files gets the changed ones, and the paths that it had become globs."""
    tool = usage.tool
    if not tool.takes_files:
        yield Draft(tool.reads, tool.mode, usage.command())
        return
    options, paths = _without_paths(usage)
    if any(re.search(r"[?*!]\(", path) for path in paths):  # globs that ours can't stand for
        yield Draft(tool.reads, "filter", usage.command())
    else:
        yield Draft(_globs_within(usage, paths, tool.reads), "files", usage.command(options))


# --- JavaScript tools ---

_JS_GLOBS = "*.js,*.jsx,*.mjs,*.cjs"
_TS_GLOBS = "*.ts,*.tsx,*.mts,*.cts"
_JS_SOURCES = "*.{js,jsx,mjs,cjs,ts,tsx,mts,cts,vue,svelte,astro}"
_CACHE_OPTIONS = r"--cache(?:-(?:location|strategy)[ =]\S+)?|--(?:no-)?color"


def js_program(project: Folder, tool: str) -> str:
    return f"yarn run -T {tool}" if project.above(".pnp.cjs") else f"npx --no -- {tool}"


def js_uses(project: Folder, package: str) -> bool:
    return any(
        package in js_dependencies(package_json(project.root, folder))
        for folder in path_and_parents(project.folder)
    )


def _with_package(package: str, call: str, files: str = "") -> Callable[[Folder], Iterable[str]]:
    """For `propose`: a call for a package that depends on a tool, or has its config."""

    def propose(project: Folder) -> list[str]:
        is_own = package in js_dependencies(package_json(project.root, project.folder))
        return [call] if is_own or (project.find(files) and js_uses(project, package)) else []

    return propose


def _tsconfig_references(path: str) -> list[str]:
    paths = (
        value_at(item, "path") for item in as_list(jsonc_object(read_text(path)).get("references"))
    )
    return [_tsconfig_file(join(dirname(path), other)) for other in paths if isinstance(other, str)]


def _tsconfig_file(path: str) -> str:
    return os.path.normpath(join(path, "tsconfig.json") if isdir(path) else path)


def _tsc_cache(site: Site) -> str:
    """tsc keeps stale results when an unchanged import leads to another file.

    So its cache holds for one layout of the sources, the JSON files and the installed packages.
    """
    versions = all_versions(site.tree, site.now)
    sources = [path for path in versions if path.endswith(JS.endings)]
    sources = sorted(path for path in sources if not re.search(r"\.(test|spec)\.", path))
    routes = {
        path: version
        for path, version in versions.items()
        if path.endswith(".json") or version.startswith(LINK)
    }
    installed = installed_stamps(site.tree.origin, site.folder, site.command)
    layout = digest(site.root, sources, routes, installed)
    for name in set(names_in(site.cache)) - {layout}:
        remove_path(join(site.cache, name))
    return join(site.cache, layout)


def _tsc_calls(call: Call, site: Site) -> list[Call]:
    """`tsc -p` checks nothing in a solution-style config, and trusts stale builds of references.

    So a solution is checked project by project, and projects that build on each other with `-b`,
    in a copy.
    """
    option = r""" (?:-p|--project) +('[^']*'|"[^"]*"|\S+)"""
    is_plain = "--noEmit" in call.command and not re.search(r" (-b|--build)\b|[;&|]", call.command)
    if not is_plain or call.files:
        return [call]
    named = re.search(option, call.command)
    project = _tsconfig_file(join(site.path, named[1].strip("'\"") if named else ""))
    projects, command = _tsconfig_references(project), re.sub(option, "", call.command)
    solution = jsonc_object(read_text(project))
    has_files = solution.get("include") or solution.get("files", "include" not in solution)
    if projects and (has_files or any(map(_tsconfig_references, projects))):
        flags = ("-b", os.path.relpath(project, site.path), "--force", "--listFiles")
        return [Call(re.sub(r" --noEmit( true)?", "", command), flags=flags, builds=True)]
    calls, home = [], "" if site.is_copy or "ncremental" in command else _tsc_cache(site)
    for config in (os.path.relpath(path, site.path) for path in projects or [project]):
        cached = ("--incremental", "--tsBuildInfoFile", join(home, digest(config))) if home else ()
        chosen = ("-p", config) if projects or named else ()
        calls.append(Call(command, flags=(*chosen, *cached, "--listFiles")))
    return calls


def _typed_globs(project: Folder, with_vue: bool) -> str:
    globs = f"{_TS_GLOBS},*.json" + (",*.vue" if with_vue else "")
    takes_js = re.search(r'"(allow|check)Js"\s*:\s*true', project.text("/[jt]sconfig*.json"))
    return f"{globs},{_JS_GLOBS}" if takes_js or project.find("/jsconfig.json") else globs


def _propose_tsc(project: Folder) -> Iterator[str]:
    installed = js_uses(project, "typescript") or node_program(project.path, "tsc")
    if project.find("/tsconfig.json") and installed and not js_uses(project, "svelte-check"):
        yield "vue-tsc --noEmit" if js_uses(project, "vue-tsc") else "tsc --noEmit"


def _adopt_tsc(usage: Usage) -> Iterator[Draft]:
    """Any call becomes one that only checks. `tsc_calls` builds references where it must."""
    text = " ".join(usage.args)
    built = re.search(r"(?:^| )(?:-b|--build)(?: ([^-\s]\S*))?", text)
    if built:
        text = f"-p {built[1]}" if built[1] else ""
    has_files = not re.search(r"(?:^| )(?:-p|--project)\b", text) and re.search(r"\.tsx?\b", text)
    project = "" if has_files or re.search(r"(?:^| )(?:-p|--project)\b", text) else "-p ."
    if re.search(r'"emitDeclarationOnly"\s*:\s*true', usage.project.text("/tsconfig*.json")):
        project += " --emitDeclarationOnly false" if "emitDeclarationOnly" not in text else ""
    command = " ".join([usage.program, "--noEmit --pretty false", *text.split(), *project.split()])
    yield Draft(_typed_globs(usage.project, "vue-tsc" in usage.program), "filter", command)


def root_types_cover(project: Folder) -> tuple[bool, bool]:
    """Whether a workspace's own tsconfig checks anything, and whether it checks the members too."""
    config = jsonc_object(project.text("/tsconfig.json"))
    scripts = " ".join(js_scripts(project.root, project.folder).values())
    has_files = config.get("include") or config.get("files") or re.search(r"\btsc\b", scripts)
    return bool(has_files or config.get("references")), bool(config.get("references"))


_TSC = Tool(
    ("tsc", "vue-tsc", "tsgo"),
    (TYPES,),
    JS,
    propose=_propose_tsc,
    mention="tsc",
    options="-p -b --project --build --strict* --no[A-Z]* --skipLibCheck --composite --allow* "
    "--check* --target --module* --lib --jsx --types --esModuleInterop --declaration* "
    "--emitDeclarationOnly --sourceMap",
    drops=r"--(?:noEmit|pretty|incremental)(?: true| false)?"
    r"|--emitDeclarationOnly(?! false)(?: true)?"
    r"|--(?:outDir|declarationDir|tsBuildInfoFile) \S+|--(?:force|verbose)",
    adopt=_adopt_tsc,
    calls=_tsc_calls,
    listing=r"^(/.*\.(?:[cm]?[jt]sx?|json|vue))(?:\r?\n|\Z)",
    errors=(
        # src/a.ts(1,14): error TS2322: Type 'string' is not assignable
        rf"^(?P<path>\S.{{0,500}}?)\((?P<line>\d+),\d+\): (?P<message>error TS\d+: .*){_MORE}",
        rf"^(?P<message>error TS\d+: .*){_MORE}",
    ),
    # It has checked types only if it shows a code that no parser or config gives, such as TS2322.
    stopped_early=r"\A(?![\s\S]*error TS(?!2657|2688|2754|2809|2819)"
    r"(?:[2479]\d{3}|6133|619[268]|1804\d|1192|120[25]|1259|129\d|1308|134\d|1361|137[58]|147[09]"
    r"|148[45]|5097):)[\s\S]*error TS\d+:",
)


def _propose_eslint(project: Folder) -> Iterator[str]:
    old_config = project.find("/.eslintrc*") or '"eslintConfig"' in project.text("/package.json")
    if project.find("/eslint.config.*") or (old_config and js_uses(project, "eslint")):
        yield "eslint ."


def _adopt_eslint(usage: Usage) -> Iterator[Draft]:
    """A flat config says which files it is for, so it is given all that it may be for."""
    project, (options, paths) = usage.project, _without_paths(usage)
    configs = (project.above(f"eslint.config.{end}") for end in ("js", "mjs", "cjs", "ts", "mts"))
    if flat := next(filter(None, configs), ""):
        reads_prose = re.search(
            "(?i)/json|jsonc|markdown|ya?ml|antfu", read_text(project.path, flat)
        )
        reads = _JS_SOURCES.replace("}", ",json,md,yml,yaml}") if reads_prose else _JS_SOURCES
        adds = "" if "--no-warn-ignored" in options else "--no-warn-ignored"
        yield Draft(_globs_within(usage, paths, reads), "files", usage.command(options, adds))
    else:
        # An old ESLint reads any file that it is given, also one that its settings leave out.
        yield Draft(_JS_SOURCES, "filter", usage.command())


_ESLINT = Tool(
    ("eslint",),
    (LINT,),
    JS,
    configs="eslint.config.*,.eslintrc*,.eslintignore",
    propose=_propose_eslint,
    hooks=("eslint",),
    reads=_JS_SOURCES,
    mode="files",
    options="--ext --max-warnings --ignore-* --no-ignore --rule --rulesdir --no-eslintrc "
    "--no-inline-config --report-unused-* --no-error-on-* --no-warn-ignored --flag "
    "--concurrency --resolve-plugins-* --parser* --plugin",
    drops=rf"--fix(?:-dry-run)?|{_CACHE_OPTIONS}"
    r"|(?:-f|--format|--fix-type|-o|--output-file)[ =]\S+",
    adopt=_adopt_eslint,
    # `  1:7  error  'a' is not defined  no-undef`, below the file's name
    errors=(r"^ +(?P<line>\d+):\d+ +(?P<level>error|warning) +(?P<message>.*)",),
)


_BIOME = Tool(
    ("biome",),
    (LINT,),
    JS,
    configs="biome.json,biome.jsonc",
    propose=_where("/biome.json,/biome.jsonc", "biome lint"),
    hooks=("biome-check", "biome-ci", "biome-lint", "biome-format"),
    reads="*.{js,jsx,mjs,cjs,ts,tsx,mts,cts,vue,svelte,astro,json,jsonc,css,graphql}",
    mode="files",
    verbs="check ci lint format",
    options="--error-on-warnings --diagnostic-level --*-enabled --files-ignore-unknown --only "
    "--skip --enforce-assist",
    drops=r"--(?:write|fix|apply(?:-unsafe)?|unsafe|staged|changed|no-errors-on-unmatched)"
    r"|--(?:reporter|colors|max-diagnostics)[ =]\S+",
    adds="--reporter=github --no-errors-on-unmatched",
    rewrites="--(?:write|fix|apply)",
    mend=(r"\b(?:ci|(check|lint|format))\b(.*) --reporter=github", r"check --write\2"),
    errors=(
        # ::error title=lint/style/useConst,file=a.js,line=1,endLine=1::Use const
        r"^::(?P<level>error|warning) (?P<more>title=[^,]*),file=(?P<path>.*?),line=(?P<line>\d+)"
        r".*?::(?P<message>.*)",
        # × a.js:1:1: lint/style/useConst: Use const
        rf"^(?P<level>[×!]) {_PLACE}(?::(?P<line>\d+):\d+)?: (?P<message>.*)",
    ),
    stopped_early="diagnostics (?:not shown|exceeds)",
)


_OXLINT = Tool(
    ("oxlint",),
    (LINT,),
    JS,
    configs=".oxlintrc.json,oxlint.config.*",
    propose=_with_package("oxlint", "oxlint"),
    hooks=("oxlint",),
    reads=_JS_SOURCES,
    mode="files",
    options="-D -A -W --deny* --allow --warn --max-warnings --type-* --tsconfig --*-plugin "
    "--ignore-* --report-unused-* --disable-nested-config",
    drops=r"--fix\S*|(?:-f|--format)[ =]\S+|--no-error-on-unmatched-pattern",
    adds="-f unix",
    all_ignored=r"\ANo files found to lint\b.*\s*\Z",  # old versions lack the flag against this
)
_XO = Tool(
    ("xo",),
    (LINT,),
    JS,
    configs="xo.config.*,.xo-config*",
    reads="*.{js,jsx,mjs,cjs,ts,tsx,mts,cts}",
    mode="files",
    options="--space --prettier --ignore",
    drops=r"--fix|--reporter[ =]\S+",
    # `  ✖  1:14  Missing semicolon.  semi`, below the file's name
    errors=(r"^  (?P<level>[✖⚠]) +(?P<line>\d+):\d+ +(?P<message>.*)",),
)


def _propose_prettier(project: Folder) -> Iterator[str]:
    in_manifest = "prettier" in package_json(project.root, project.folder)
    if (in_manifest or project.find("/.prettierrc*,/prettier.config.*")) and js_uses(
        project, "prettier"
    ):
        yield "prettier --check"


_PRETTIER = Tool(
    ("prettier",),
    (FORMAT_CHECK,),
    JS,
    configs=".prettierrc*,prettier.config.*,.prettierignore",
    propose=_propose_prettier,
    mention=r"prettier(?=.* (?:--check|-c|-l|--list-different)\b)",
    hooks=("prettier",),
    mode="files",
    options="--ignore-path --plugin --parser --single-quote --trailing-comma --tab-width "
    "--print-width --no-semi --end-of-line --experimental-cli --with-node-modules",
    drops=rf"--(?:write|check|list-different|ignore-unknown|no-error-on-unmatched-pattern)|-[wclu]"
    rf"|{_CACHE_OPTIONS}|--log-?level[ =]\S+",
    adds="--check --ignore-unknown --no-error-on-unmatched-pattern",
    rewrites=r"^(?!.* (?:--check|-c|-l|--list-different)\b)",
    mend=("--check", "--write"),
    errors=(r"^\[(?:warn|error)\] (?P<path>[^\n:]+?)(?:: (?P<message>SyntaxError.*))?$",),
)


_SVELTE_CHECK = Tool(
    ("svelte-check",),
    (TYPES,),
    JS,
    configs="svelte.config.*",
    propose=_with_package("svelte-check", "svelte-check"),
    reads="*.{svelte,ts,js,json}",
    options="--tsconfig --no-tsconfig --fail-on-warnings --threshold --compiler-warnings "
    "--ignore --diagnostic-sources --incremental --tsgo",
    drops=r"--output[ =]\S+",
    adds="--output machine",
    # 1798356560199 ERROR "A.svelte" 2:5 "Type 'string' is not assignable"
    errors=(
        r'(?<=^\d{13} )(?P<level>ERROR|WARNING) "(?P<path>.*?)" (?P<line>\d+):\d+ (?P<message>.*)',
    ),
    is_noisy=True,
)


def _generator(package: str, command: str, reads: str = _JS_SOURCES) -> Tool:
    """The row of a command that writes types, in every project that depends on its package."""
    tool = Tool((command,), (PREPARE,), JS, propose=_with_package(package, command), reads=reads)
    return tool._replace(mode="command", options="--schema --sql --no-engine --no-hints")


def _propose_next_types(project: Folder) -> Iterator[str]:
    """`next typegen` came with 15.5. It leaves the types of deleted routes, so those go first."""
    own = package_json(project.root, project.folder)
    homes = (
        join(above, "node_modules/next/package.json") for above in path_and_parents(project.path)
    )
    installed = next((read_json(path).get("version") for path in homes if isfile(path)), None)
    version = re.findall(r"\d+", str(installed or value_at(own, "dependencies", "next")))
    if "next" in js_dependencies(own) and [*map(int, version[:2])] >= [15, 5]:
        yield "next typegen"


@contextmanager
def _fresh_route_types(site: Site) -> Iterator[dict[str, str]]:
    """Next leaves the types that it made for a route when the route is deleted."""
    for folder in (".next/types", ".next/dev/types"):
        for name in walk_files(join(site.path, folder), ()):
            path = join(site.path, folder, name)
            routes = re.findall(r"""import\(['"](\.\./[^'"]+)\.js['"]\)""", read_text(path))
            stems = (os.path.normpath(join(dirname(path), route)) for route in routes)
            if any(
                not any(isfile(stem + end) for end in (*JS.endings, ".mdx", ".md"))
                for stem in stems
            ):
                remove_path(path)
    yield {}


def _propose_nuxt_types(project: Folder) -> Iterator[str]:
    """Only a project that extends the generated tsconfig needs them, and Nuxt 2 has none."""
    if ".nuxt/" in project.text("/tsconfig.json"):
        yield from _with_package("nuxt", "nuxt prepare")(project)


def _propose_prisma_client(project: Folder) -> Iterator[str]:
    if project.find("/prisma/**/*.prisma,/*.prisma"):
        yield from _with_package("prisma", "prisma generate")(project)


GENERATORS = (
    _generator("next", "next typegen")._replace(
        propose=_propose_next_types,
        prepare=_fresh_route_types,
        env={"NEXT_TELEMETRY_DISABLED": "1"},
    ),
    _generator("@sveltejs/kit", "svelte-kit sync"),
    _generator("@react-router/dev", "react-router typegen"),
    _generator("astro", "astro sync"),
    _generator("nuxt", "nuxt prepare")._replace(
        names=("nuxt prepare", "nuxi prepare"), propose=_propose_nuxt_types
    ),
    _generator("prisma", "prisma generate", "*.prisma")._replace(propose=_propose_prisma_client),
)


def _js_runner_settings(site: Site) -> tuple[list[str], str]:
    """The names of Vitest's and Jest's config files, and all their settings as one text."""
    names = [one for one in names_in(site.path) if re.match(r"(vite|vitest|jest)\.\w+\.\w+$", one)]
    in_manifest = json.dumps(package_json(site.root, site.folder).get("jest"))
    return names, "".join(read_text(site.path, name) for name in names) + in_manifest


def _js_setup_files(site: Site) -> str:
    names, text = _js_runner_settings(site)
    # setupFiles: ["./setup.js"]
    setting = r"(?:setupFiles\w*|global(?:Setup|Teardown)|testEnvironment)\W+?(\[[^]]*|.*)"
    # An alias or a plugin may be a single file.
    paths = value_at(
        jsonc_object(read_text(site.path, "tsconfig.json")), "compilerOptions", "paths"
    )
    files = re.findall(r"""[/'"][\w.-]+\.[cm]?[jt]sx?['"]""", text + json.dumps(paths))
    return " ".join([*re.findall(setting, text), *files, *(f"/{name}" for name in names)])


def _has_own_test_names(site: Site, sources: Collection[str]) -> bool:
    """Whether we must name the tests to a runner whose settings find them by other names."""
    setting = r"\b(?:include|testMatch|testRegex)\b"
    return "{test" in site.command and bool(re.search(setting, _js_runner_settings(site)[1]))


# Options about reports, coverage files and slices of a suite.
_REPORT_OPTIONS = (
    r"--(?:reporters?|outputFile\S*?|shard|coverage\.reporter|coverageReporters|coverageDirectory)"
    r"[ =]\S+|--(?:verbose|silent|colors?|ci|watch=false|no-watch|passWithNoTests)"
)


def _adopt_related_tests(related: str, whole: str, usage: Usage) -> Iterator[Draft]:
    """A runner picks the related tests, unless its call already picks tests by their names."""
    args, settings = list(usage.args), _js_runner_settings_in(usage.project)
    setups = re.findall(r"""globalSetup[^'"]*['"]([^'"]+)""", settings)
    if any(
        re.search("docker|testcontainers", read_text(usage.project.path, one)) for one in setups
    ):
        raise Unavailable("its globalSetup starts containers")
    if not re.search("(?i)threshold", settings + " ".join(args)):
        args = [word for word in args if not re.match(r"--(?:coverage|collectCoverage)\b", word)]
    filters = [
        word
        for before, word in zip(["", *args], args)
        if not word.startswith("-") and (not before.startswith("-") or "=" in before)
    ]
    options = "".join(f" {word}" for word in args)
    if usage.whole or filters or re.search("--testPathPattern", options):
        yield Draft("*", "tests", usage.program + whole.format(options))
    else:
        yield Draft("*", "files", f"{usage.program}{related.format(options)} --passWithNoTests")


def _js_runner_settings_in(project: Folder) -> str:
    return project.text("/{vite,vitest,jest}.config.*,/package.json")


_VITEST = Tool(
    ("vitest",),
    (TESTS,),
    JS,
    configs="vite.config.*,vitest.config.*,vitest.workspace.*",
    propose=_with_package("vitest", "vitest run", "/vitest.config.*"),
    verbs="run watch",
    options="--project --dir --root -r --environment --dom --globals --typecheck* --coverage* "
    "--no-coverage --pool* --*threads --m??Workers --*isolate --*ile*arallelism "
    "--*imeout --retry --bail --exclude --mode --sequence.* --browser* --no-cache "
    "--configLoader -t --testNamePattern --logHeapUsage --allowOnly --disable-console-*",
    drops=rf"^(?:run|watch)|--run|--watch|-u|--update|{_REPORT_OPTIONS}",
    adopt=partial(_adopt_related_tests, " related --run{}", " run{}"),
    flags=("--passWithNoTests",),
    flags_after=r"vitest\S*(?: +(?:related|run)\b)?",
    collects=_named_like(JS.tests),
    loads=_js_setup_files,
    defies_selection=_has_own_test_names,
    selects=(" related", " run"),
    leaves_out="--exclude={}/**",
    subset_flags=("--coverage.enabled=false",),
    everything=(),
    failures=(
        # ` FAIL  a.test.ts > cart > adds`. Tests with the same error share one text.
        _Failure(
            r" FAIL  (?:\|.*?\| )?(?P<path>\S.*?\.\w+)(?: > .*| \[.*)?(?=\n(?: FAIL  |\S))",
            end=r"⎯{3}| ❯ ",
            noise=r"(?<=\n) FAIL  .*\n",
        ),
        _Failure(r"⎯+ (?:Unhandled Rejection|Uncaught Exception|Unhandled Error) ⎯+", r"⎯{3}| ❯ "),
    ),
    none_ran=r"No (?:\w+ )?test files found|^ *Tests +\d+ (?:skipped|todo)",
    some_ran=r"(?<!Files  )\b[1-9]\d* passed",
)
_JEST = Tool(
    ("jest",),
    (TESTS,),
    JS,
    configs="jest.config.*,babel.config.*,.babelrc*,.swcrc",
    propose=_with_package("jest", "jest", "/jest.config.*"),
    options="-i -w -t --runInBand --maxWorkers --env --testEnvironment --coverage "
    "--collectCoverage* --no-coverage --forceExit --detectOpenHandles --testPath* "
    "--testMatch --testRegex --testTimeout --testNamePattern --selectProjects "
    "--projects --root* --no-cache --bail --logHeapUsage --workerIdleMemoryLimit "
    "--errorOnDeprecated --useStderr --no-watchman",
    drops=rf"--watch(?:All)?(?:=\w+)?|-u|--updateSnapshot|--json|{_REPORT_OPTIONS}",
    adopt=partial(_adopt_related_tests, "{} --findRelatedTests", "{}"),
    flags=("--passWithNoTests",),
    collects=_named_like(JS.tests),
    loads=_js_setup_files,
    defies_selection=_has_own_test_names,
    selects=(" --findRelatedTests", ""),
    subset_flags=("--coverage=false",),
    everything=(),
    failures=(
        # `  ● cart › adds`, below `FAIL a.test.js (5.1 s)`
        _Failure(
            r"  ● (?!Console$|Validation).*",
            end=r"  ● |(?:PASS|FAIL) |Test Suites:|Summary of all",
            file_above=r"FAIL (?:\S+ )??(?P<path>\S+\.\w+)(?: \(|$)",
        ),
    ),
    none_ran=r"No tests found|^Tests: +\d+ (?:skipped|todo)",
    some_ran=r"^Tests:.*\b[1-9]\d* passed",
)


def _adopt_node_test(usage: Usage) -> Iterator[Draft]:
    own = " ".join(takewhile("--test".__ne__, usage.args))
    if re.sub(r"(?:-r|--require|--import|--loader) \S+|-\S+", "", own).strip():
        return  # a script, to which --test is an argument
    names_no_file = usage.args[-1].startswith("--") and not usage.whole
    yield Draft("*", "tests", usage.command(adds="{tests}" if names_no_file else ""))


_NODE_TEST = Tool(
    ("node --test",),
    (TESTS,),
    JS,
    options="--test --test-concurrency --test-timeout --test-force-exit --test-name-pattern "
    "--test-skip-pattern --test-coverage-* --import --require -r --loader "
    "--experimental-* --env-file* --conditions --no-warnings --disable-warning "
    "--enable-source-maps --expose-gc",
    drops=r"--test-(?:reporter(?:-destination)?|shard)[ =]\S+|--watch",
    adopt=_adopt_node_test,
    flags=("--test-reporter=spec",),
    flags_after="--test(?!-)",
    collects=_named_like(JS.tests + ",!*.{cy,test-d}.*"),
    everything=(),
    failures=(
        # `test at a.test.js:3:1`, and its name on the next line
        _Failure(r"test at (?P<path>.*):(?P<line>\d+):\d+\n.*", end=r"test at "),
        _Failure(r" *not ok \d+ - (?!.* # time=).*", end=r" *(?:stack:|\.\.\.$|(?:not )?ok )"),
    ),
    none_ran=r"^[ℹ#] pass 0",
    some_ran=r"^[ℹ#] pass [1-9]",
)


_NODE_FRAME = r"^ +at (?:.*\()?(?:file://)?(?P<path>[^\n(]+?):(?P<line>\d+):\d+\)?$"
_MOCHA = Tool(
    ("mocha", "_mocha"),
    (TESTS,),
    JS,
    configs=".mocharc*",
    mode="tests",
    options="-r -t -u -g --require --import --loader --recursive --exit --timeout --slow --ui "
    "--grep --invert --check-leaks --file --ignore --exclude --extension --parallel "
    "--forbid-* --colors --retries --spec",
    drops=r"(?:-R|--reporter|--reporter-options?)[ =]\S+|--bail|-b|--watch",
    failures=(
        # `  2) cart`, and then `       adds:`
        _Failure(
            r"  \d+\) (?:.*\n {5,}){0,12}?.*:",
            end=r"  \d+\) |-+\||=+ Coverage",
            after=r"  \d+ failing$",
            frame=_NODE_FRAME,
        ),
        _Failure(r" Exception during run: .*", end=r" +at ", kind=CRASH),
    ),
    stopped_early=r'^ Exception during run: |"before (?:all|each)" hook',
    none_ran=r"^ +0 passing",
    some_ran=r"^ +[1-9]\d* passing",
    exits_with_count=True,
)
_AVA_NOISE = (
    r"^ +\d+:.*|^  › .*|^  \S+:\d+$|(?<=\A  )(?:\S+ › )+"  # source, frames, the file's name
)
_AVA = Tool(
    ("ava",),
    (TESTS,),
    JS,
    configs="ava.config.*",
    mode="tests",
    options="-s -T --serial --timeout --match --concurrency",
    drops="--tap|-u|--update-snapshots|--fail-fast|--watch",
    failures=(
        # `  cart › adds`, below a rule or three empty lines
        _Failure(
            r"(?:(?<=\n\n\n\n)|(?<=  ─\n\n))  (?!\d+ (?:tests?|hooks?|known|un\w+) )\S.*",
            end=r"\n\n\n|  ─$",
            after=r"  ─$",
            frame=r"^  (?:file://)?(?P<path>\S+):(?P<line>\d+)$",
            noise=_AVA_NOISE,
        ),
        _Failure(
            r"  (?:Uncaught exception|Unhandled rejection) in (?P<path>.*)",
            end=r"  [✘✔─]",
            noise=_AVA_NOISE,
            kind=CRASH,
        ),
        _Failure(r"  ✘ (?:No tests found|Timed out|Couldn.t find|\S+ exited).*", "", kind=CRASH),
    ),
    stopped_early=r"^  ✘ (?:Timed out|Couldn.t find|\S+ exited|.*before(?:Each)? hook)|fail-fast",
    none_ran=r"^  \d+ tests? (?:skipped|todo)",
    some_ran=r"^  [1-9]\d* (?:tests? passed|known failure)",
)
_TAP = Tool(
    ("tap",),
    (TESTS,),
    JS,
    configs=".taprc",
    mode="tests",
    options="-t -j --timeout --jobs --*coverage* --no-check-coverage --ts --node-arg",
    drops=r"(?:-R|--reporter)[ =]?\S+|--snapshot",
    mention=r"(?<![\w-] )tap",
    build_folder=".tap",
    failures=(
        # `not ok 2 - adds # time=4ms`, and a block of YAML
        _Failure(
            r" *not ok \d+ - (?!.*# (?:TODO|SKIP)).*",
            end=r" *(?:\.\.\.$|(?:not )?ok )",
            frame=r"fileName: (?P<path>.*)\n +lineNumber: (?P<line>\d+)",
            noise=r"^( *)(?:at|source|stack|args|env|cwd):.*(?:\n\1 .*)*| # time=\S+",
        ),
        _Failure(r"\w*Error\b.*(?=(?:\n.*){1,60}\nNode\.js v)", end=r" +at ", kind=CRASH),
    ),
    stopped_early=r"^Node\.js v|^ *Bail out!",
    none_ran=r"^# \{ total: \d+, pass: 0(?:, (?:skip|todo): \d+)* \}",
    some_ran=r"^# \{ total: \d+, pass: [1-9]",
    none_ran_codes=(0, 1),
)
_UVU = Tool(
    ("uvu",),
    (TESTS,),
    JS,
    mode="tests",
    # `   FAIL  cart  "adds"`
    failures=(_Failure(r'   FAIL .*"', end=r"   FAIL |\S| \S|  Total:", frame=_NODE_FRAME),),
    none_ran=r"^  Passed: +0$",
    some_ran=r"^  Passed: +[1-9]",
    options="-r -i --require --ignore",
)


def _propose_bun_test(project: Folder) -> Iterator[str]:
    if "bun:test" in project.text("*.{test,spec}.*,*_{test,spec}.*"):
        yield "bun test"


def _adopt_bun_test(usage: Usage) -> Iterator[Draft]:
    picks_files = usage.whole or any(not word.startswith("-") for word in usage.args[1:])
    yield Draft("*", "tests", usage.command(adds="" if picks_files else "{tests}"))


def _read_bun_test(output: str, root: str, folder: str) -> Iterator[Problem]:
    """Bun prints a test's error first, and then `(fail) cart > adds [0.17ms]`."""
    locate, path, start = _path_locator(root, folder), "", 0
    marks = r"(?m)^(?:(?P<file>\S.*\.\w+):|\((?P<result>\w+)\) (?P<name>.*?)(?: \[[\d.]+m?s\])?)$"
    tests = re.split(r"(?m)^\d+ tests? (?:failed|skipped):$", output)[0]
    for mark in re.finditer(marks, tests):
        body, start = tests[start : mark.start()].strip("\n"), mark.end()
        path = locate(mark["file"]) or path if mark["file"] else path
        if mark["result"] == "fail":
            text = f"(fail) {mark['name']}\n{body}"
            place = re.search(rf"{re.escape(basename(path))}:(\d+):", body)
            message = stable_message(re.sub(_TEST_NOISE, "", text), root)
            yield Problem(
                path, int(place[1]) if place else 0, message, text, TEST, "", mark["name"]
            )
    for crash in re.finditer(r"(?ms)^# Unhandled error between tests\n-+\n(.*?)^-{20,}", tests):
        message = stable_message(re.sub(_TEST_NOISE, "", crash[1]), root)
        yield Problem("", 0, message, crash[0], CRASH)


def _bun_setup_files(site: Site) -> str:
    return read_text(site.path, "bunfig.toml")


_BUN_TEST = Tool(
    ("bun test",),
    (TESTS,),
    JS,
    configs="bunfig.toml",
    propose=_propose_bun_test,
    options="-t --timeout --preload --coverage* --concurrent --rerun-each",
    drops=r"--watch|-u|--update-snapshots|--bail\S*|--reporter\S*[ =]\S+",
    adopt=_adopt_bun_test,
    collects=_named_like("*.{test,spec}.*,*_{test,spec}.*"),
    loads=_bun_setup_files,
    everything=(),
    read_failures=_read_bun_test,
    stopped_early="^# Unhandled error between tests",
    none_ran=r"^ 0 pass$|^No tests found!",
    some_ran=r"^ [1-9]\d* pass$",
    none_ran_codes=(0, 1),
)

EVIDENCE = "DONEGUARD_EVIDENCE"
_PLAYWRIGHT_OPTION = r""" (-c|--config|--reporter|--output)[ =]+('[^']*'|"[^"]*"|\S+)"""
# Playwright compiles a config itself, so one text serves TypeScript, ES modules and CommonJS.
_PLAYWRIGHT_WRAPPER = """\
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
_BROWSER_OBSTACLES = {
    r"Executable doesn't exist at|distribution '\S+' is not found": (
        "a browser is missing: run `{program} install`"
    ),
    r"Host system is missing dependencies": (
        "the browser's libraries are missing: run `{program} install-deps`"
    ),
    r"(\S+) is already used, make sure": (
        "a dev server holds {0}, and it may not be reused for this run. Stop it"
    ),
}


@contextmanager
def _playwright_recording(call: Call, site: Site) -> Iterator[Call]:
    """The call with a config of ours, which wraps the project's and keeps evidence."""
    options = re.findall(_PLAYWRIGHT_OPTION, call.command)
    named = [path.strip("'\"") for flag, path in options if flag in ("-c", "--config")]
    home = join(site.path, *named[:1])
    names = (one for one in names_in(home) if re.fullmatch(r"playwright\.config\.[cm]?[jt]s", one))
    config = home if isfile(home) else max((join(home, name) for name in names), default="")
    if not config or not re.search(r"\bplaywright +test\b", call.command):
        yield call
        return
    wrapper = join(dirname(config), ".doneguard.playwright.config" + os.path.splitext(config)[1])
    flags = ("--config", os.path.relpath(wrapper, site.path))
    with cleanup_command("rm", "-f", wrapper):
        source = json.dumps("./" + basename(config))
        write_file(wrapper, _PLAYWRIGHT_WRAPPER.replace("CONFIG_FILE", source))
        yield Call(re.sub(_PLAYWRIGHT_OPTION, "", call.command), flags=flags)


def _playwright_obstacle(command: str, output: str) -> str:
    """Playwright for Python is started as pytest is, so its installer is too."""
    start, through_pytest, _ = re.sub(r"\w+=\S* +", "", command).rpartition("pytest")
    program = f"{start}playwright" if through_pytest else "npx playwright"
    for pattern, reason in _BROWSER_OBSTACLES.items():
        if found := re.search(pattern, output):
            return reason.format(*found.groups(), program=program)
    return ""


def _propose_playwright(project: Folder) -> Iterator[str]:
    if "webServer" in project.text("/playwright.config.*"):
        yield "playwright test"


def _adopt_playwright(usage: Usage) -> Iterator[Draft]:
    named = re.search(r"(?:-c|--config)[ =](?:\./)?(\S+\.[cm]?[jt]s)", " ".join(usage.args))
    if "webServer" not in usage.project.text("/" + named[1] if named else "playwright.config.*"):
        raise Unavailable("it needs a running app, and its config has no webServer")
    yield Draft(SOURCE_GLOBS, "e2e", usage.command(), slow=True)


_PLAYWRIGHT = Tool(
    ("playwright",),
    (BROWSER,),
    JS,
    configs="playwright.config.*",
    propose=_propose_playwright,
    mention="playwright test",
    verbs="test",
    options="-j -g --project --workers --grep* --retries --timeout --forbid-only "
    "--fully-parallel --max-failures --trace --pass-with-no-tests",
    drops=r"--(?:reporter|shard|output)[ =]\S+|-u|--update-snapshots\S*|--ui|--headed",
    adopt=_adopt_playwright,
    fresh_install="npx --no -- playwright install --with-deps",
    flags_after="playwright +test",
    lane="browser",
    record=_playwright_recording,
    report_viewer="npx playwright show-report",
    failures=(
        # `  1) [chromium] › e2e/cart.spec.ts:3:1 › adds`
        _Failure(
            r"  \d+\) (?:\[.*?\] › )?(?P<path>\S.*?):(?P<line>\d+):\d+ › .*",
            end=r"  \d+|    attachment #",
        ),
    ),
    obstacle=_playwright_obstacle,
    none_ran=r"No tests found|^ +\d+ skipped$",
    some_ran=r"^ +[1-9]\d* passed",
    is_noisy=True,
)


def browser_suggestions(top: Folder) -> Iterator[str]:
    """Browser tests for which we can't write a line without guessing how the app starts."""
    if top.find("cypress.config.*"):
        cypress = "'cypress run --config screenshotsFolder={evidence}'"
        line = f"* | . | e2e | npx --no -- start-server-and-test SCRIPT PORT {cypress}"
        yield f"Cypress needs your app running. A line that starts it could be: {line}"
    if top.find("playwright.config.*") and "webServer" not in top.text("playwright.config.*"):
        remedy = "Add one, then run `doneguard init --update`."
        yield f"Playwright has no webServer in its config, so it gets no line. {remedy}"


# --- Python tools ---

PYTHON_SETTINGS = "/pyproject.toml,/setup.cfg,/tox.ini"
_PYTHON_REQUIREMENTS = "/requirements*.txt,/requirements/*,/*-requirements.txt,/setup.py,/Pipfile"
_PYTHON_GLOBS = "*.py,*.pyi"
_PYTHON_SOURCES = "*.{py,pyi}"


def python_program(project: Folder, tool: str, standalone: bool = False) -> str:
    """How this project starts a Python tool. A standalone one may come from PATH instead."""
    venvs = (project.above(f"{name}/bin/python") for name in (".venv", "venv"))
    venv = next(filter(None, venvs), "")
    installed = venv and exists(join(project.path, dirname(venv), tool))
    from_path = standalone and not installed and which(tool)
    uv, poetry = MANAGER_NAMED["uv"], MANAGER_NAMED["poetry"]
    if project.above(uv.lock) and not from_path:
        return f"{uv.run} {tool}"
    if venv and (installed or not which(tool)):
        return join(dirname(venv), tool)
    uses_poetry = project.above(poetry.lock) or "[tool.poetry" in project.text("/pyproject.toml")
    if uses_poetry and not from_path:
        return f"{poetry.run} {tool}"
    if project.above("Pipfile.lock") and not from_path:
        return f"pipenv run {tool}"
    return "python3" if tool == "python" else tool


def _python_uses(project: Folder, tool: str) -> bool:
    """Whether a tool is installed in the project's environment, or named in its requirements."""
    declared = project.text(f"{PYTHON_SETTINGS},{_PYTHON_REQUIREMENTS}")
    installed = exists(join(project.path, python_program(project, tool)))
    return installed or bool(re.search(rf"(?m)^[^#\n]*\b{tool}\b", declared))


def pip_arguments(project: Folder, with_docs: bool) -> str:
    """What pip must be given to install a project for its development."""
    settings = toml_object(project.text("/pyproject.toml"))
    wanted = r"dev|test|lint|typ|check|all|ci\b" + ("|doc" if with_docs else "")
    lists = project.find("/requirements*.txt,/*-requirements.txt,/requirements/*.txt")
    lists += project.find("/doc*/requirements*.txt") if with_docs else []
    lists += project.find("/test*/requirements*.txt")
    lists = [
        path for path in lists if re.search(rf"{wanted}|^requirements\.txt|base", path)
    ] or lists
    extras = as_dict(value_at(settings, "project", "optional-dependencies"))
    groups = as_dict(settings.get("dependency-groups"))
    names = [name for name in extras if re.match(wanted, name)]
    needs = [one for name in groups if re.match(wanted, name) for one in as_list(groups[name])]
    if "build-system" in settings or project.find("/setup.py"):
        needs += ["-e", f".[{','.join(names)}]" if names else "."]
    else:
        needs += as_list(value_at(settings, "project", "dependencies"))
        needs += [one for name in names for one in as_list(extras[name])]
    words = [
        *(word for path in lists for word in ("-r", path)),
        *(one for one in needs if isinstance(one, str)),
    ]
    return shlex.join(words)


def pinned_requirement(project: Folder, venv: str, name: str) -> str:
    """A tool that a project does not declare is asked for in the version that is installed here."""
    declared = re.search(
        rf"""(?m)(?:^|['"]){re.escape(name)}\b""",
        project.text(f"/pyproject.toml,{_PYTHON_REQUIREMENTS}"),
    )
    folders = (one for site in _site_packages(join(project.path, venv)) for one in names_in(site))
    versions = re.findall(rf"(?im)^{re.escape(name)}-(\d[\w.]*)\.dist-info$", "\n".join(folders))
    return f"{name}=={versions[0]}" if versions and not declared else name


def _python_lacks(module: str) -> str:
    return rf"^\S*python[\d.]*: No module named {module}\b.*"


def _propose_ruff(project: Folder) -> Iterator[str]:
    own_file = project.above("ruff.toml") or project.above(".ruff.toml")
    configured = own_file or "[tool.ruff" in project.text(PYTHON_SETTINGS)
    if configured or _python_uses(project, "ruff") or which("ruff"):
        yield "ruff check" if configured else "ruff check --select E9,F63,F7,F82"


# `error[E0308]: mismatched types`, then ` --> src/a.rs:1:17` and the quoted source
_ARROW_ERROR = (
    r"^(?P<message>\S.*)\n *--> (?P<path>.+?):(?P<line>\d+):\d+(?P<more>(?:\n[ \d]*\|.*)*)"
)
_RUFF = Tool(
    ("ruff check", "ruff"),
    (LINT,),
    PYTHON,
    configs="ruff.toml,.ruff.toml",
    propose=_propose_ruff,
    package="ruff",
    mention="ruff(?! format)",
    hooks=("ruff", "ruff-check"),
    actions={"astral-sh/ruff-action": "ruff check", "chartboost/ruff-action": "ruff check"},
    reads=_PYTHON_SOURCES,
    mode="files",
    verbs="check format",
    options="--select --extend-* --ignore --exclude --per-file-ignores --line-length "
    "--target-version --preview --no-cache --statistics",
    drops=r"--(?:(?:no-)?fix(?:-only)?|unsafe-fixes|show-fixes|exit-non-zero-on-fix|diff|watch)"
    r"|--output-format[ =]\S+|--force-exclude",
    adds="--no-fix --output-format concise",
    flags=("--no-fix", "--no-fix-only", "--force-exclude"),
    flags_after=r"ruff\S* +check",
    env={"RUFF_NO_CACHE": "true"},
    errors=(_ARROW_ERROR,),
    missing=_python_lacks("ruff"),
)


def _propose_if_configured(section: str, call: str, project: Folder) -> Iterator[str]:
    """A Python tool, in a project whose settings have its section."""
    if re.search(rf"(?m)^\[(?:tool[.:])?{section}\]", project.text(f"{PYTHON_SETTINGS},/.*")):
        yield call


def _adopt_unless_excluding(usage: Usage) -> Iterator[Draft]:
    """For a tool that reads any file that it is given, also one that its settings exclude."""
    settings = usage.project.text(f"{PYTHON_SETTINGS},{usage.tool.configs}")
    section = rf"(?ms)^\[(?:tool\.)?{usage.tool.names[0]}\](?:(?!^\[).)*?^\s*[\w-]*exclude\s*="
    if re.search(section, settings) or any("exclude" in word for word in usage.args):
        paths = "" if _without_paths(usage)[1] else " ."
        yield Draft(_PYTHON_SOURCES, "filter", usage.command() + paths)
    else:
        yield from adopt_by_row(usage)


_RUFF_FORMAT = _RUFF._replace(
    names=("ruff format",),
    kinds=(FORMAT_CHECK,),
    propose=partial(_propose_if_configured, r"ruff\.format", "ruff format --check"),
    mention=r"ruff format(?=.* --(?:check|diff))",
    hooks=("ruff-format",),
    actions={},
    drops=r"--(?:check|diff|exit-non-zero-on-\w+|force-exclude|quiet)|-q|--output-format[ =]\S+",
    adds="--check",
    rewrites=r"^(?!.* --(?:check|diff|exit-non-zero))",
    mend=(" --check", ""),
    flags=("--force-exclude",),
    flags_after="",
    errors=(_ARROW_ERROR, r"^Would reformat: (?P<path>.*)"),
)
_BLACK = Tool(
    ("black",),
    (FORMAT_CHECK,),
    PYTHON,
    propose=partial(_propose_if_configured, "black", "black --check"),
    package="black",
    mention=r"black(?=.* --check)",
    hooks=("black", "black-jupyter"),
    actions={"psf/black": "black --check ."},
    reads=_PYTHON_SOURCES,
    mode="files",
    options="-l -t -S --line-length --target-version --*exclude --include --skip-* --preview "
    "--fast",
    drops="--(?:check|diff|color|quiet|verbose)|-[qv]",
    adds="--check",
    rewrites=r"^(?!.* --check)",
    mend=(" --check", ""),
    adopt=_adopt_unless_excluding,
    errors=(r"^would reformat (?P<path>.*)",),
    missing=_python_lacks("black"),
)
_ISORT = Tool(
    ("isort",),
    (FORMAT_CHECK,),
    PYTHON,
    configs=".isort.cfg",
    package="isort",
    mention=r"isort(?=.* (?:--check|-c\b))",
    hooks=("isort",),
    actions={"isort/isort-action": "isort --check-only ."},
    reads=_PYTHON_SOURCES,
    mode="files",
    options="-l --profile --settings* --skip* --extend-skip* --line-length --project",
    drops="--(?:check(?:-only)?|diff|df|color|filter-files|recursive)|-c|-rc",
    adds="--check-only --filter-files",
    rewrites=r"^(?!.* (?:--check|-c\b))",
    mend=(" --check-only", ""),
    errors=(r"^ERROR: (?P<path>.*?) (?P<message>Imports are incorrectly sorted.*)",),
    missing=_python_lacks("isort"),
)
_FLAKE8 = Tool(
    ("flake8",),
    (LINT,),
    PYTHON,
    configs=".flake8,setup.cfg,tox.ini",
    package="flake8",
    hooks=("flake8",),
    reads="*.py",
    mode="files",
    options="-j --select --ignore --exclude --extend-* --max-* --per-file-ignores --jobs "
    "--exit-zero",
    drops=r"--(?:count|statistics|show-source)|--format[ =]\S+",
    adopt=_adopt_unless_excluding,
    missing=_python_lacks("flake8"),
)
_PYLINT = Tool(
    ("pylint",),
    (LINT,),
    PYTHON,
    configs="{,.}pylintrc",
    package="pylint",
    reads="*.py",
    options="-d -e -E -j -r* -s* --rcfile --disable --enable --errors-only --jobs --fail-* "
    "--recursive --ignore* --load-plugins --score --reports --max-* --py-version",
    drops=r"(?:-f|--output-format)[ =]\S+",
    missing=_python_lacks("pylint"),
)


def _propose_mypy(project: Folder) -> Iterator[str]:
    settings = project.text(f"{PYTHON_SETTINGS},/mypy.ini,/.mypy.ini")
    section = re.search(r"(?ms)^\[(tool\.)?mypy\].*?(?=^\[|\Z)", settings)
    if not section:
        return
    packages = map(dirname, project.find("/*/__init__.py"))
    own = [package for package in packages if not re.fullmatch(SIDE_FOLDERS, package)]
    places = ["src"] if project.find("/src/**/*.py") else own or ["."]
    if re.search(r"(?m)^(files|packages|modules)\s*=", section[0]):
        places = []
    # The hook of pre-commit sees no installed package, and so it forgives imports.
    is_hook = "mirrors-mypy" in project.text("/.pre-commit-config.yaml")
    yield shlex.join(["mypy", *places, *(["--ignore-missing-imports"] if is_hook else [])])


@contextmanager
def _fresh_mypy_cache(site: Site) -> Iterator[dict[str, str]]:
    """mypy trusts a file's size and second. So its cache goes if a newer edit may look older."""
    last_run = read_json(site.cache + ".json")
    began, ended = last_run.get("began", 0), last_run.get("ended", NEVER)
    files = (lstat(join(site.root, path)) for path in site.changed if path.endswith(PYTHON.endings))
    if any(one and one.st_ctime >= began - 0.02 and int(one.st_mtime) <= ended for one in files):
        remove_path(site.cache)
    began = time.time()
    save_private(site.cache + ".json", {"began": began})
    yield {"MYPY_CACHE_DIR": os.devnull if site.is_copy else site.cache}
    save_private(site.cache + ".json", {"began": began, "ended": time.time()})


def _is_among_targets(section: str, keys: str, site: Site, path: str) -> bool:
    """Whether a Python file is among those that a type checker is given, or told of in settings."""
    names = ("mypy.ini", ".mypy.ini", "pyproject.toml", "setup.cfg")
    texts = "\n".join(read_text(site.path, name) for name in names)
    settings = "".join(re.findall(rf"(?ms)^\[(?:tool\.)?{section}\].*?(?=^\[\w|\Z)", texts))
    own = jsonc_object(read_text(site.path, f"{section}config.json"))
    arguments = site.command.rpartition(section)[2]
    given = [word for word in map(unquoted, shell_words(arguments)) if word[:1] != "-"]
    listed = [word for key in keys.split() for word in _setting_words(settings, key)]
    name = relative(path, site.folder)
    excluded = [*_setting_words(settings, "exclude"), *map(str, as_list(own.get("exclude")))]
    for pattern in (*excluded, *map(unquoted, re.findall(r"--exclude[ =](\S+)", arguments))):
        with suppress(re.error):  # for one tool it is a glob, and for the other a pattern
            if is_among(pattern, name) or (
                re.search(r"\w\w", pattern) and re.search(pattern, name)
            ):
                return False
    for words in (given, as_list(own.get("include")), listed):
        places = [one for word in map(str, words) for one in _places_of(site.path, word)]
        if places:
            return any(place == "." or is_among(f"/{place},/{place}/**", name) for place in places)
    return True


def _places_of(folder: str, word: str) -> list[str]:
    """The sources that a path, a glob or a module's name stands for."""
    module = word.replace(".", "/")
    paths = (word, module, f"{module}.py", f"src/{module}", f"src/{module}.py")
    found = (one for one in paths if isdir(join(folder, one)) or one.endswith(PYTHON.endings))
    return [os.path.normpath(one) for one in found if "*" in one or exists(join(folder, one))]


# It only warns of a Python or an option that it has dropped, and then checks everything.
_MYPY_CONFIG_ERROR = (
    r"\[mypy(?!.*: (?:python_version: Python|Unrecognized option))"
    r"|Invalid|Expected|File contains|No \[mypy"
)
_MYPY = Tool(
    ("mypy",),
    (TYPES,),
    PYTHON,
    configs="mypy.ini,.mypy.ini",
    propose=_propose_mypy,
    package="mypy",
    reads=_PYTHON_SOURCES,
    options="-p -m --package --module --strict* --no-* --warn-* --disallow-* --allow-* "
    "--check-* --show-* --hide-* --ignore-missing-imports --follow-* --python-version "
    "--platform --exclude* --explicit-package-bases --namespace-packages "
    "--*able-error-code --scripts-are-modules --extra-checks",
    drops=r"--(?:pretty|install-types|non-interactive)|--(?:cache-dir|junit-xml|\w+-report)[ =]\S+",
    flags=("--no-pretty",),
    lane="mypy",
    includes=partial(_is_among_targets, "mypy", "files packages modules"),
    reports_imported=True,
    prepare=_fresh_mypy_cache,
    errors=(rf"^{_PLACE}: (?P<message>(?:error|{_MYPY_CONFIG_ERROR}).*)",),  # those with no line
    stopped_early="errors prevented further checking",
    fails_silently=rf"^\S+\.(?:toml|ini|cfg): (?:{_MYPY_CONFIG_ERROR})",
    missing=_python_lacks("mypy"),
)


def _propose_pyright(project: Folder) -> Iterator[str]:
    settings = project.text(PYTHON_SETTINGS)
    if "[tool.pyright" in settings or project.find("/pyrightconfig.json"):
        yield "pyright"
    if public := re.search(r"(?m)^[^#\n]*--verifytypes\W+(\w[\w.]*)(.*)", settings):
        external = " --ignoreexternal" if "--ignoreexternal" in public[0] else ""
        yield f"pyright --verifytypes {public[1]}{external}"


def _adopt_pyright(usage: Usage) -> Iterator[Draft]:
    """It must be told of an environment that is not active, and --verifytypes goes by PATH."""
    python = python_program(usage.project, "python")
    if "--verifytypes" in usage.args:
        path = f'PATH={dirname(python)}:"$PATH" ' if "/" in python else ""
        yield Draft(
            f"{_PYTHON_SOURCES},py.typed", "filter", path + usage.command(), name="verifytypes"
        )
    else:
        is_told = "/" not in python or "--pythonpath" in usage.args
        adds = "" if is_told else f"--pythonpath {python}"
        yield Draft(_PYTHON_SOURCES, "filter", usage.command(adds=adds))


_PYRIGHT = Tool(
    ("pyright", "basedpyright"),
    (TYPES,),
    PYTHON,
    configs="pyrightconfig.json",
    propose=_propose_pyright,
    package="pyright",
    actions={"jakebailey/pyright-action": "pyright"},
    reads=_PYTHON_SOURCES,
    options="-p --project --python* --venvpath --level --warnings --stats --threads "
    "--verifytypes --ignoreexternal",
    drops="--outputjson",
    adopt=_adopt_pyright,
    includes=partial(_is_among_targets, "pyright", "include"),
    # `  /shop/a.py:1:10 - error: Type "str" is not assignable`
    errors=(rf"^  {_PLACE}:(?P<line>\d+):\d+ - (?P<message>.*){_MORE}",),
    missing=_python_lacks("pyright"),
)

_PYTEST_CONFIGS = "pytest.toml,.pytest.toml,pytest.ini,.pytest.ini,pyproject.toml,tox.ini,setup.cfg"
_PYTEST_FILES = "test_*.py,*_test.py"
_UNITTEST_FILES = "test*.py,*_test.py"


def _pytest_settings(root: str, folder: str) -> tuple[str, str]:
    """The folder and the text of the settings that pytest would read."""
    section = r"(?ms)^\[(?:tool[.:])?pytest[.\w]*\].*?(?=^\[\w|\Z)"  # [tool.pytest.ini_options] …
    for above in path_and_parents(folder):
        for name in _PYTEST_CONFIGS.split(","):
            if found := re.search(section, read_text(root, above, name)):
                return above, re.sub(r"(?m)^\s*#.*", "", found[0])
    return folder, ""


def _setting_words(text: str, key: str) -> list[str]:
    """The words of a key's value in INI or TOML."""
    value = re.search(rf"(?m)^{key}\s*=\s*(\[[^]]*\]|.*(?:\n[ \t]+\S.*)*)", text)
    return re.findall(r"""[^\s"',\[\]]+""", value[1]) if value else []


def _pytest_files(site: Site, sources: Iterable[str]) -> list[str]:
    """The files that a bare pytest would collect. One that is named to it is always collected."""
    home, text = _pytest_settings(site.root, site.folder)
    options = " ".join([*_setting_words(text, "addopts"), site.command])
    ignored = re.findall(r"--ignore(?:-glob)?[= ](\S+)", options)
    left_out = [f"!/{os.path.normpath(join(site.folder, one))}" for one in ignored]
    left_out = [glob.replace("*", "**") for glob in left_out]
    closed = _setting_words(text, "norecursedirs") or (".*", "build", "dist", "venv")
    left_out += [f"!**/{name}/**" for name in closed]
    override = re.search(r"""testpaths=(['"]?)(.*?)\1(?: |$)""", site.command)
    starts = override[2].split() if override else _setting_words(text, "testpaths")
    starts = starts if home == site.folder else []
    paths = [os.path.normpath(join(home, path)) for path in starts]
    places = tuple(f"/{path}{end}" for path in paths if path != "." for end in ("", "/**"))
    named = (*(_setting_words(text, "python_files") or split_globs(_PYTEST_FILES)), *left_out)
    return [path for path in sources if matches(named, path) and matches(places or ("*",), path)]


def _pytest_plugins(site: Site) -> str:
    """The modules of `-p NAME` and of the project's own entry points."""
    entries = re.findall(r"(?s)pytest11.*?(?:\n\n|\Z)", read_text(site.path, "pyproject.toml"))
    text = _pytest_settings(site.root, site.folder)[1] + site.command + "".join(entries)
    loaded = re.findall(r"(?:-p\W+|pytest11[^=]*=\W*)([\w.]+)", text)
    return " ".join(f"/{name.rpartition('.')[2]}." for name in loaded)


def _pytest_reads_prose(site: Site) -> bool:
    return "--doctest-glob" in _pytest_settings(site.root, site.folder)[1] + site.command


def _pytest_defies_selection(site: Site, sources: Collection[str]) -> bool:
    """Whether pytest here loads or leaves out files in ways that imports do not show."""
    settings = _pytest_settings(site.root, site.folder)[1] + site.command
    if re.search("DJANGO_SETTINGS|--ds|--doctest", settings) or exists(
        join(site.path, "manage.py")
    ):
        return True
    conftests = (read_text(site.root, path) for path in sources if basename(path) == "conftest.py")
    hooks = "collect_ignore|pytest_ignore_collect|pytest_collect_file|django"
    return any(re.search(hooks, text) for text in conftests)


def _read_pytest(output: str, root: str, folder: str) -> Iterator[Problem]:
    """Each line of pytest's summary, joined to the `E` lines of its section above."""
    details, has_summary, summary = output.rpartition(" short test summary info =")
    # ____ test_total ____, or ____ ERROR collecting test_a.py ____
    parts = re.split(r"(?m)^_+ (?:ERROR (?:collecting|at \w+ of) )?(.*?[^_ ]_*) _+$", details)
    sections: dict[str, list[str]] = {}
    section_end = r"(?m)^(?:={3,}(?: |\Z)|-{3,} (?!Captured).* -{3,}$)"  # such as a plugin's table
    for title, body in zip(parts[1::2], parts[2::2]):
        sections.setdefault(title, []).append(re.split(section_end, body)[0].strip("\n"))
    locate = _path_locator(root, folder)
    # FAILED test_a.py::test_total[a - b] - assert 0
    failure = r"(?m)^((?:SUB)?(?:FAIL|ERROR)\S* (?:.*?\) )??(.+?\.\w+)(::.*| - .*|))$"
    for line, printed, rest in re.findall(failure, summary) if has_summary else ():
        ends = [match.start() for match in re.finditer(" - |$", rest)]
        titles = (rest[2:end].replace("::", ".") or printed for end in ends)
        body = next((sections[title].pop(0) for title in titles if sections.get(title)), "")
        place = re.search(rf"(?m)^{re.escape(printed)}:(\d+):", body)
        # The arguments of a test with several cases say which input it failed on.
        inputs = re.findall(r"\A(?:\w+ = .*\n)+", body) if "[" in rest.partition(" - ")[0] else []
        message = stable_message("\n".join([line, *inputs, *re.findall(r"(?m)^E .*", body)]), root)
        number = int(place[1]) if place else 0
        name = "".join(re.findall(r"^::[^\[ ]*(?:\[.*?\](?= - |$))?", rest))
        yield Problem(locate(printed) or "", number, message, f"{line}\n{body}", TEST, "", name)


def _pick_pytest_tests(call: Call, failed: Sequence[Problem]) -> Call:
    names = tuple(problem.path + problem.name for problem in failed)
    return call._replace(files=names) if call.files and all(one.path for one in failed) else call


# It runs in the project's Python. It reads plan.json, and writes one JSON object a line: the tests
# that were collected, each test's result with what it reached, and what tests may share.
_PYTEST_TRACER = r'''"""Written by doneguard: notes what each test executes and opens."""
import atexit, json, os, re, sys, threading
import pytest

HOME = os.path.dirname(os.path.abspath(__file__))
with open(os.path.join(HOME, "plan.json")) as file:
    PLAN = json.load(file)
ROOT, PASSED, FINISHED = PLAN["root"] + "/", set(PLAN["passed"]), set(PLAN["finished"])
LOG = os.open(os.path.join(HOME, "%d.jsonl" % os.getpid()), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
# A test may replace any of these.
write, dumps, frame_at, absolute, read = os.write, json.dumps, sys._getframe, os.path.abspath, open
ANYTHING = "*"
UNSEEN = ("subprocess.Popen", "os.system", "os.exec", "os.fork", "os.forkpty", "os.posix_spawn",
          "os.spawn", "socket.connect", "ctypes.dlopen")
CACHES = re.compile(r"(?m)^\s*@[\w.]*(cache|memo|once|lazy|singleton)|^\s*global \w+(,|\s*$|\s*#)"
                    r"|\b(cls|[A-Z]\w*)\.\w+ *=[^=]"
                    r"|\.\w*(cache|memo|registry)\w*(\[.*\] *=[^=]|\.setdefault)")
STORES = re.compile(r"(?m)(?<![\w.])(\w+)(?:\[.*\] *=[^=]|\.(?:setdefault|append|add|update)\()")
# `if self._text is None: self._text = ...`, on an object that may be shared
LAZY = re.compile(r"(?s)\bif (?:not )?(self\.\w+)(?: is (?:not )?None)?:.*?\n\s*\1 = ")
TYPES = re.compile(r"(?i:list|dict|set|tuple|type)$|Optional$|Union$")
FOREIGN, PLAIN, KEEPS = 0, 1, 2
codes, sources, shared, told, unseen_fixtures = {}, {}, set(), set(), set()
reached, keeping, results, repeats = shared, False, [], 0
ENDED = []
MANY = 1000  # after so many calls that tell nothing new, such calls are no longer reported


def local(path):
    path = absolute(path)
    is_own = path.startswith(ROOT) and not re.search("/(site|dist)-packages/|__pycache__", path)
    return path[len(ROOT):] if is_own else ""


def keeps_results(code, path):
    """Whether what a function computes may outlive the test that called it."""
    if path not in sources:
        sources[path] = []
        with read(ROOT + path, errors="replace") as file:
            sources[path] = file.readlines()
    lines = sources[path][code.co_firstlineno - 1:]
    depth = len(lines[0]) - len(lines[0].lstrip())
    ends = (n for n, line in enumerate(lines) if re.match(r" {0,%d}(@|def |class )" % depth, line)
            and n and not lines[n - 1].lstrip().startswith("@"))
    text = "".join(lines[:next(ends, None)])
    outer = set(STORES.findall(text)).intersection(code.co_names + code.co_freevars)
    outer.difference_update(code.co_varnames, code.co_cellvars, filter(TYPES.match, list(outer)))
    return outer or CACHES.search(text) or LAZY.search(text)


def classify(code):
    name, kind = code.co_filename, FOREIGN
    path = "" if name.startswith("<") else local(name)
    if name.endswith("multiprocessing/process.py") and code.co_name == "start":
        return PLAIN, ANYTHING
    if path:
        try:
            kind = KEEPS if code.co_name == "<module>" or keeps_results(code, path) else PLAIN
        except Exception:
            kind = KEEPS
    return kind, "%s:%d" % (path, code.co_firstlineno)


def is_kept():
    frame = frame_at(2)
    while frame:
        code = frame.f_code
        if codes.get((code.co_filename, code.co_firstlineno, code.co_name), (0,))[0] == KEEPS:
            return True
        frame = code.co_name != "pytest_pyfunc_call" and frame.f_back
    return False


def listen_again():
    global repeats
    if repeats > MANY and SLOT:
        repeats = 0
        monitoring.restart_events()


def note_in(names):
    global reached
    reached = names
    listen_again()


def started(code, offset=0):
    global keeping, repeats
    key = code.co_filename, code.co_firstlineno, code.co_name  # id() would raise an audit event
    entry = codes.get(key)
    if entry is None:
        codes[key] = FOREIGN, ""
        entry = codes[key] = classify(code)
    kind, name = entry
    if not kind:
        return DISABLE
    reached.add(name)
    if kind == KEEPS:
        keeping = True
        shared.add(name)
        listen_again()
    elif not keeping or name in shared:
        repeats += 1
        return DISABLE if repeats > MANY else None
    else:
        if is_kept():
            shared.add(name)
        else:  # the stack need not be read again until such a function starts or goes on
            keeping = threading.active_count() > 1


def profiled(frame, event, value):
    if event == "call":
        started(frame.f_code)


def audited(event, args, ended=ENDED):
    if ended:
        return
    if event in UNSEEN:
        reached.add(ANYTHING)
    elif event in ("open", "sqlite3.connect") and isinstance(args[0], (str, bytes, os.PathLike)):
        try:
            path = local(os.fsdecode(args[0]))
        except Exception:
            path = ANYTHING
        is_lasting = reached is shared or (keeping and path and is_kept())
        if path and not (path.endswith(".py") and (is_lasting or frame_at(1).f_code in OWN)):
            (shared if is_lasting else reached).add(path)


OWN = (keeps_results.__code__,)
monitoring = getattr(sys, "monitoring", None)
SLOT = next((n for n in (4, 3) if monitoring and not monitoring.get_tool(n)), None)
DISABLE = monitoring.DISABLE if SLOT else None
if SLOT:
    monitoring.use_tool_id(SLOT, "doneguard")
    monitoring.register_callback(SLOT, monitoring.events.PY_START, started)
    monitoring.register_callback(SLOT, monitoring.events.PY_RESUME, started)
    monitoring.set_events(SLOT, monitoring.events.PY_START | monitoring.events.PY_RESUME)
elif not sys.getprofile():
    sys.setprofile(profiled)
    threading.setprofile(profiled)
if hasattr(sys, "addaudithook"):
    sys.addaudithook(audited)


@atexit.register
def end():
    """Python is about to clear this module's names, and an audit hook can't be removed."""
    ENDED.append(True)
    if SLOT:
        monitoring.set_events(SLOT, 0)
    elif sys.getprofile() is profiled:
        sys.setprofile(None)


# What was loaded before us has run unseen.
LOADED = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
PRELOADED = [local(path) for path in LOADED if isinstance(path, str) and local(path)]


def tell(**facts):
    fresh = shared - told
    told.update(fresh)
    write(LOG, dumps(dict(facts, shared=list(fresh))).encode() + b"\n")


def identity(item):
    path = local(str(item.fspath if not hasattr(item, "path") else item.path))
    return path + "::" + item.nodeid.partition("::")[2]


if int(pytest.__version__.split(".")[0]) >= 7:

    def pytest_ignore_collect(collection_path):
        return local(str(collection_path)) in FINISHED or None


def pytest_collectreport(report):
    if report.failed:
        tell(broken=True)


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_collection_modifyitems(config, items):
    yield
    names = [identity(item) for item in items]
    tell(collected=names, preloaded=PRELOADED)
    ranks = {path: rank for rank, path in enumerate(PLAN["order"])}
    wanted = [pair for pair in zip(names, items) if pair[0] not in PASSED]
    wanted.sort(key=lambda pair: ranks.get(pair[0].partition("::")[0], len(ranks)))
    items[:] = [item for _, item in wanted]


@pytest.hookimpl(hookwrapper=True)
def pytest_fixture_setup(fixturedef):
    outer, is_shared = reached, fixturedef.scope != "function"
    inner = set() if is_shared else outer
    note_in(inner)
    yield
    note_in(outer)
    if is_shared:
        shared.update(inner)
        unseen_fixtures.update([fixturedef.argname] * (ANYTHING in inner))


def pytest_runtest_logreport(report):
    results.append(report.failed)


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    global keeping
    own, keeping, name = set(), False, identity(item)
    note_in(own)
    del results[:]
    outcome = yield
    note_in(shared)
    is_blind = not hasattr(sys, "addaudithook") or not (SLOT or sys.getprofile() is profiled)
    if is_blind or unseen_fixtures.intersection(getattr(item, "fixturenames", ())):
        own.add(ANYTHING)
    if results and not outcome.excinfo:
        tell(test=name, failed=any(results), reached=list(own))
'''


def _traced_pytest(call: Call, site: Site, folder: str) -> tuple[Call, dict[str, str]] | None:
    """A coverage floor needs every test, and an isolated Python can't be given a plugin."""
    options = call.command + _pytest_settings(site.root, site.folder)[1]
    floors = options + "".join(
        read_text(site.path, one) for one in (".coveragerc", *_PYTEST_CONFIGS.split(","))
    )
    if re.search(r"python\S* -\w*[IE]|env -i|--forked", options):
        return None
    if "--cov" in options and re.search("fail.under", floors):
        return None
    write_file(join(folder, "doneguard_tracer.py"), _PYTEST_TRACER)
    command = re.sub(
        r"\bPYTHONPATH=(?=\S)", lambda one: f"{one[0]}{shlex.quote(folder)}:", call.command
    )
    search = [_python_own_source(site).get("PYTHONPATH") or os.environ.get("PYTHONPATH"), folder]
    traced = call._replace(command=command, flags=(*call.flags, "-p", "doneguard_tracer"))
    return traced, {"PYTHONPATH": os.pathsep.join(filter(None, search))}


def _python_browser_tests(project: Folder) -> list[str]:
    uses_browser = _python_uses(project, "pytest.playwright")
    return project.find("/e2e/*.py,/*/e2e/*.py") if uses_browser else []


def _has_own_python_tests(project: Folder) -> bool:
    """False if all its tests get other lines: in a browser, or in a project one folder down."""
    nested = tuple(dirname(path) + "/" for path in project.find("/*/pyproject.toml,/*/setup.py"))
    tests, browser = project.find(_PYTEST_FILES), _python_browser_tests(project)
    return not tests or any(path not in browser and not path.startswith(nested) for path in tests)


def _import_path(project: Folder, cwd: bool = False) -> str:
    """A PYTHONPATH for tests that could not otherwise import the project.

    `cwd` says that the runner adds ".".
    """
    venv = virtual_env(join(project.root, project.folder), python_program(project, "python"))
    installed = project.root in _editable_installs(venv)
    if installed or _setting_words(_pytest_settings(project.root, project.folder)[1], "pythonpath"):
        return ""
    if project.find("/src/**/*.py") and not project.find("/src/__init__.py"):
        return "" if project.find("/pyproject.toml,/setup.py") and not cwd else "PYTHONPATH=src "
    finds_root = (
        cwd or project.find("/conftest.py,/tests/__init__.py") or not project.find("*/**/test*.py")
    )
    return "" if finds_root else "PYTHONPATH=. "


def _propose_pytest(project: Folder) -> Iterator[str]:
    pytest = f"{_import_path(project)}pytest"
    plain = re.search(r"(?m)^(import pytest|(async )?def test_)", project.text(_PYTEST_FILES))
    is_used = _python_uses(project, "pytest") or plain or project.find("/pytest.ini,conftest.py")
    browser = next(map(dirname, _python_browser_tests(project)), "")
    if is_used and _has_own_python_tests(project):
        yield f"{pytest} --ignore={browser}" if browser else pytest
    if browser:
        yield f"{pytest} {browser}"


def _adopt_pytest(usage: Usage) -> Iterator[Draft]:
    """The folders that a call names become its `testpaths`, among which the related tests run."""
    project, (home, settings) = (
        usage.project,
        _pytest_settings(usage.project.root, usage.project.folder),
    )
    args, floors = " ".join(usage.args), project.text(f"{PYTHON_SETTINGS},/.coveragerc")
    if not re.search("fail.under", args + floors):
        args = re.sub(r"(?<!\S)--cov(?:-\w+)?(?:[= ](?!-)\S+|=)?(?!\S)", "", args)
    usage = usage._replace(args=shell_words(args))
    options, paths = _without_paths(usage)
    if paths and set(map(dirname, _python_browser_tests(project))) >= {
        *map(os.path.normpath, paths)
    }:
        evidence = "--screenshot on --video on --tracing retain-on-failure"
        command = usage.command(adds=f"-q --tb=short {evidence} --output {{evidence}}/results")
        yield Draft(SOURCE_GLOBS, "e2e", command, name="playwright", kind=BROWSER, slow=True)
        return
    has_ids = any("::" in word or word == "--pyargs" for word in options)
    if usage.whole or has_ids or (paths and home != project.folder):
        yield Draft("*", "tests", usage.command(adds="-q --tb=short"))
        return
    places = sorted(map(os.path.normpath, paths))
    usual = sorted(map(os.path.normpath, _setting_words(settings, "testpaths"))) or ["."]
    if places and places != usual:
        options.append(f"-o testpaths={shlex.quote(' '.join(places))}")
    yield Draft("*", "tests", usage.command(options, "-q --tb=short {tests}"))


_PYTEST = Tool(
    ("pytest", "py.test"),
    (TESTS,),
    PYTHON,
    configs=_PYTEST_CONFIGS,
    propose=_propose_pytest,
    package="pytest",
    options="-k -m -n -o -p -l -W* -n* --cov* --no-cov --numprocesses --dist --maxprocesses "
    "--ignore* --deselect --strict* --doctest-* --pyargs --import-mode --rootdir "
    "--timeout* --reruns* --capture --disable-warnings --disable-pytest-warnings "
    "--no-header --durations-min --log-cli-level --log-level --ds --dc --*migrations "
    "--reuse-db --create-db --asyncio-mode --random* --benchmark-* --cache-clear "
    "--disable-socket --allow-* --forked --browser --mypy",
    drops=r"-[vqsx]+|--(?:verbose|quiet|exitfirst|showlocals|lf|ff|snapshot-update)|-r\w+"
    r"|--(?:tb|color|durations|maxfail|basetemp|junit-?xml|html|splits|group|report-log)[ =]\S+",
    adopt=_adopt_pytest,
    flags=("-rfE", "--continue-on-collection-errors", "--maxfail=0"),
    prepare=_fresh_bytecode,
    collects=_pytest_files,
    loads=_pytest_plugins,
    defies_selection=_pytest_defies_selection,
    reads_prose=_pytest_reads_prose,
    picks=_pick_pytest_tests,
    tracer=_traced_pytest,
    leaves_out="--ignore={}",
    everything=(),
    read_failures=_read_pytest,
    stopped_early=r"^!+ (?:stopping after|Interrupted|xdist)",
    missing=_python_lacks("pytest"),
    none_ran=r"no tests ran|^[= ]*\d+ (?:skipped|deselected)",
    some_ran=r"(?<!Files  )\b[1-9]\d* (?:x?passed|xfailed)",
    no_tests_code=5,
)


def _propose_unittest(project: Folder) -> Iterator[str]:
    if not project.find(_UNITTEST_FILES) or not _has_own_python_tests(project):
        return
    folders = [folder for folder in ("tests", "test") if project.find(f"/{folder}/test*.py")]
    loose = [folder for folder in folders if not project.find(f"/{folder}/__init__.py")]
    arguments = f"discover -s {loose[0]}" if loose else "{tests}"
    yield f"{_import_path(project, cwd=True)}python -m unittest {arguments}"


def _unittest_passes(output: str) -> int:
    """Reads `Ran 9 tests in 0.1s`, and then `FAILED (failures=1, skipped=2)`."""
    summary = re.search(r"(?m)^Ran (\d+) tests? in \S+\s+(.*)", output)
    return int(summary[1]) - sum(map(int, re.findall(r"=(\d+)", summary[2]))) if summary else 0


_UNITTEST = Tool(
    ("unittest",),
    (TESTS,),
    PYTHON,
    propose=_propose_unittest,
    mode="tests",
    options="-s -t -p -k --start-directory --top-level-directory --pattern --buffer",
    drops="-[vfb]+|--(?:verbose|failfast)",
    prepare=_fresh_bytecode,
    collects=_named_like(_UNITTEST_FILES),
    # FAIL: test_total (test_a.Cart.test_total)
    failures=(_Failure(r"(?:FAIL|ERROR|UNEXPECTED SUCCESS): \S+ \(.*", r"={70}|-{70}\nRan "),),
    count_passed=_unittest_passes,
    none_ran=r"^Ran \d+ tests?|^Found 0 test",
    some_ran=r"^Ran ([1-9]\d*) tests? in \S+\s+OK(?! \(skipped=\1\))",
)


def _propose_django_tests(project: Folder) -> Iterator[str]:
    """Django's own runner: for a site, unless pytest is set up for it, and for a reusable app."""
    is_site = project.find("/manage.py")
    for_pytest = _pytest_settings(project.root, project.folder)[1] + project.text("conftest.py")
    call = r"(?:-m django|django-admin) test\b.*?(--settings[= ][\w.]+)"
    reusable_app = re.search(call, project.text("/tox.ini,/Makefile"))
    if not _has_own_python_tests(project):
        return
    if reusable_app and not is_site:
        yield f"python -m django test {reusable_app[1]}"
    elif is_site and "DJANGO_SETTINGS" not in for_pytest:
        yield "python manage.py test"


def _adopt_django(usage: Usage) -> Iterator[Draft]:
    if "check" in usage.args[:1]:
        yield Draft("*.py", "filter", usage.command(), name="django-check", kind=LINT)
    else:
        yield Draft("*", "tests", usage.command(["test --noinput", *usage.args[1:]]), name="django")


_DJANGO = _UNITTEST._replace(
    names=("manage.py", "django", "django-admin"),
    propose=_propose_django_tests,
    verbs="test check",
    options="-k --settings --pythonpath --parallel --tag --exclude-tag --shuffle --buffer "
    "--timing --pattern --deploy --fail-level",
    drops=r"--(?:no-?input|failfast|keepdb)|(?:-v|--verbosity)[ =]?\d",
    adopt=_adopt_django,
    mention=r"(?:manage\.py|django) test",
    everything=(),
    read_failures=_read_pytest,  # a site may name pytest as its runner
    missing="Couldn't import Django",
)

# --- Tools of compiled languages ---


def _go_test_files(site: Site, sources: Iterable[str]) -> Iterator[str]:
    """The tests of the folder's own module, and not those of a module below it."""
    module = partial(nearest_with, site.root, name="go.mod")
    tests = (path for path in sources if is_among(_GO.tests, path))
    return (path for path in tests if module(dirname(path)) == module(site.folder))


_GO_VET = Tool(
    ("go vet",),
    (TYPES, LINT),
    _GO,
    propose=_where("/go.mod", "go vet ./..."),
    mention=r"go(?: -\S+)* vet",
    reads="*.go",
    options="-tags -race -mod -trimpath -buildvcs -a -all -composites -copylocks -printf* "
    "-structtag -unsafeptr -unreachable",
    drops="-v",
    # An error in a package's syntax, imports or types hides the rest: `a.go:2:1: undefined: x`
    stopped_early=r"^vet: |^# \S+\n\S+\.go:\d+:\d+: (?:undefined|syntax error|cannot use)"
    r"|^found packages |import cycle not allowed"
    r"|\.go:\d+:\d+: (?:expected |.* not terminated|illegal |\w+ import path|package \S+ is not in"
    r"|no required module|missing go\.sum|pattern \S+: |use of internal"
    r"|cannot find (?:module|package))",
)
_GO_BUILD = Tool(
    ("go build",),
    (TYPES, BUILD),
    _GO,
    mention=r"go(?: -\S+)* build",
    backs=(BUILD,),
    reads="*.go",
    options="-tags -race -mod -trimpath -buildvcs -a -gcflags",
    drops=r"-v|-o[ =]\S+|-ldflags[ =](?:\"[^\"]*\"|'[^']*'|\S+)",
    adopt=lambda usage: [
        Draft("*.go", "filter", usage.command(["build -o /dev/null", *usage.args[1:]]))
    ],
)


def _pick_go_tests(call: Call, failed: Sequence[Problem]) -> Call:
    names = {name for problem in failed for name in re.findall(r"FAIL: (\w+)", problem.title)}
    return call._replace(flags=("-count=1", f"-run=^({'|'.join(sorted(names))})$"))


def _adopt_go_test(usage: Usage) -> Iterator[Draft]:
    """A benchmark runs once, which shows whether it fails."""
    narrowed = ["{test_dirs}" if word == "./..." else word for word in usage.args]
    args = list(usage.args) if usage.whole else narrowed
    bench = next((n for n, word in enumerate(args) if re.match(r"--?bench(?:=|$)", word)), None)
    if bench is not None and not any("benchtime" in word for word in args):
        args.insert(bench, "-benchtime=1x")
    yield Draft("*", "tests", usage.command(args))


_GO_TEST = Tool(
    ("go test",),
    (TESTS,),
    _GO,
    propose=_where("/go.mod", "go test ./..."),
    mention=r"go(?: -\S+)* test",
    options="-tags -race -mod -trimpath -buildvcs -a -count -short -timeout -run -skip -p "
    "-parallel -cpu -shuffle -vet -bench* -ldflags -gcflags",
    drops=r"-(?:v|json|cover|failfast)|--?(?:coverprofile|covermode|coverpkg|outputdir)[ =]\S+",
    adopt=_adopt_go_test,
    collects=_go_test_files,
    picks=_pick_go_tests,
    everything=("./...",),
    failures=(
        _Failure(r" *--- FAIL: .*", end=r" *--- |FAIL|ok |goroutine |=== "),
        _Failure(r"FAIL\t\S+.*", end="", kind=SUITE),
    ),
    stopped_early=r"\[(?:build|setup) failed\]|^panic: ",
    none_ran=r"\[no test(?:s to run| files)\]",
    some_ran=r"^ok\s(?!.*no tests to run)",
)
_GOLANGCI_LINT = Tool(
    ("golangci-lint run",),
    (LINT,),
    _GO,
    configs=".golangci.*",
    mention="golangci-lint",
    fresh_install="go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@latest\n"
    'echo "$(go env GOPATH)/bin" >> "$GITHUB_PATH"',
    hooks=("golangci-lint", "golangci-lint-full"),
    actions={"golangci/golangci-lint-action": "golangci-lint run"},
    reads="*.go",
    options="-E -D --timeout --enable* --disable* --build-tags --max-* --modules-download-mode "
    "--allow-parallel-runners --fast* --tests --path-mode --default",
    drops=r"--fix|-v|--verbose|--(?:out-format|new-from-rev|color|output\.\S+)[ =]\S+",
    # By default it shows only the first few, so a new one could hide behind old ones.
    flags=("--max-issues-per-linter=0", "--max-same-issues=0", "--allow-parallel-runners"),
    stopped_early=r"\(typecheck\)$",
)
_GOFMT = Tool(
    ("gofmt", "gofumpt", "goimports"),
    (FORMAT_CHECK,),
    _GO,
    mention="gofmt|gofumpt|goimports",
    hooks=("go-fmt", "gofmt"),
    reads="*.go,!vendor",
    mode="files",
    options="-s -extra -local",
    drops=r"-[wdle]+|\./\.\.\.",
    adds="-l",
    rewrites=r" -w\b",
    mend=(r" -l\b", " -w"),
    errors=(r"^(?P<path>\S.*\.go)$",),
    fails_silently=r"^\S.*\.go$",
)


@contextmanager
def _fresh_cargo_build(site: Site) -> Iterator[dict[str, str]]:
    """Cargo trusts modification times, so a package with a moved or backdated file is cleaned."""
    if site.is_copy:
        yield {"CARGO_TARGET_DIR": site.cache}
        return
    infos = {path: lstat(join(site.root, path)) for path in site.files}
    backdated = [path for path, one in infos.items() if one and one.st_ctime - one.st_mtime > 0.05]
    homes = {nearest_with(site.root, dirname(path), "Cargo.toml") for path in backdated}
    for folder in (join(site.root, home or site.folder) for home in homes):
        name = re.search(r'(?s)\[package\].*?\bname\s*=\s*"(.+?)"', read_text(folder, "Cargo.toml"))
        if name:
            run_process(["cargo", "clean", "--offline", "-p", name[1]], folder, {}, deadline_in(30))
    yield {}


def _cargo_members(project: Folder) -> str:
    return " --workspace" if "[workspace]" in project.text("/Cargo.toml") else ""


def _propose_cargo_check(project: Folder) -> Iterator[str]:
    # Benchmarks that need the nightly compiler would make every check fail.
    needs_nightly = "feature(test)" in project.text("**/benches/*.rs")
    targets = "--tests --examples" if needs_nightly else "--all-targets"
    yield f"cargo check {targets}{_cargo_members(project)}"


_CARGO_CHECK = Tool(
    ("cargo check",),
    (TYPES, BUILD),
    _RUST,
    propose=_propose_cargo_check,
    mention=r"cargo(?: -\S+)* check",
    hooks=("cargo-check",),
    reads="*.rs",
    options="-p -F -j -D* -W* -A* --all* --workspace --package --exclude --features "
    "--no-default-features --locked --frozen --offline --lib --bin* --test* --example* "
    "--bench* --doc* --release --profile --manifest-path --no-deps --no-fail-fast "
    "--deny --warn --allow --skip --include-ignored",
    drops=r"-v+|--(?:verbose|fix|allow-dirty|allow-staged)|--(?:message-format|color)[ =]\S+",
    adds="--message-format short",
    lane="cargo",
    build_folder="target",
    prepare=_fresh_cargo_build,
    errors=(_ARROW_ERROR,),
    stopped_early="^error: could not compile",
    missing=r"^error: no such command.*|the `\S+` target may not be installed",
)
_CARGO_BUILD = _CARGO_CHECK._replace(
    names=("cargo build",), propose=None, mention=r"cargo(?: -\S+)* build", hooks=(), backs=(BUILD,)
)
_CARGO_DOC = _CARGO_BUILD._replace(names=("cargo doc",), kinds=(BUILD,), mention="cargo doc")
_CLIPPY = _CARGO_BUILD._replace(
    names=("cargo clippy",),
    kinds=(TYPES, LINT),
    configs="{,.}clippy.toml",
    mention=r"cargo(?: -\S+)* clippy",
    hooks=("clippy",),
    backs=(),
)


# It follows `mod` from any file that it is given, so it runs whole, and only new diffs count.
_RUSTFMT = Tool(
    ("cargo fmt", "rustfmt"),
    (FORMAT_CHECK,),
    _RUST,
    configs="{,.}rustfmt.toml",
    propose=_where("/{,.}rustfmt.toml", "cargo fmt --all --check"),
    mention=r"(?:cargo fmt|rustfmt)(?=.* --check)",
    hooks=("fmt",),
    actions={"actions-rust-lang/rustfmt": "cargo fmt --all --check"},
    reads="*.rs",
    options="-p --all --package --manifest-path --edition",
    drops=r"(?:-- )?--check$|--check|-v|--verbose",
    adds="--check",
    rewrites=r"^(?!.* --check)",
    mend=(r"(?: --)? --check", ""),
    # Diff in /shop/src/a.rs:1:, and the lines that would change
    errors=(r"^Diff in (?P<path>.*?)(?::| at line )(?P<line>\d+):(?P<shown>(?:\n[-+ ].*)*)",),
    missing=r"^error: no such command.*|^error: .* is not installed for the toolchain.*",
)
_CARGO_TEST = _CARGO_CHECK._replace(
    names=("cargo test",),
    kinds=(TESTS,),
    propose=lambda project: [f"cargo test{_cargo_members(project)}"],
    mention=r"cargo(?: -\S+)* test",
    hooks=(),
    reads="*",
    mode="tests",
    drops=r"-v+|-q|--(?:verbose|quiet|nocapture)|--color[ =]\S+",
    adds="",
    flags=("--no-fail-fast",),
    failures=(
        _Failure(r"---- .* stdout ----", end=r"---- |failures:|stack backtrace"),
        _Failure(
            r"error: (?:doc)?test failed, to rerun.*",
            end=r"(?!\nCaused|Caused| +process didn)",
            kind=SUITE,
        ),
    ),
    none_ran=r"^running \d+ tests?",
    some_ran=r"^test result: .* [1-9]\d* passed",
)


# e: file:///shop/Cart.kt:3:7 Unresolved reference
_KOTLIN_ERROR = (
    r"^(?:\[ERROR\] |e: )(?:file://)?(?P<path>/.*?\.kts?):(?: \()?(?P<line>\d+)[:, \d)]*"
    r" (?P<message>.*)"
)


def _propose_goals(files: str, program: str, compiles: str, project: Folder) -> Iterator[str]:
    program = f"./{program}w" if project.find(f"/{program}w") else program
    yield from _where(files, f"{program} {compiles}", f"{program} test")(project)


# The goals of Maven and Gradle that only check, by what they check.
_GOALS = {
    TESTS: r"(?:\w+(?:Test|UnitTest)|test(?:[A-Z]\w*Test)?|verify|package|build|check)",
    TYPES: r"(?:test-)?compile|testClasses|classes|compile\w+",
    BUILD: r"assemble\w*|\w*[jJ]ar|javadoc|validate|lint\w*|detekt\w*|jacoco\w*(?::report)?"
    r"|(?:spotless|ktlint|checkstyle|spotbugs|pmd|api|license|fmt):?(?:[cC]heck|Main|Test)",
}


def _adopt_goals(name: str, adds: str, usage: Usage) -> Iterator[Draft]:
    """A build tool runs whole. Its goals say what it checks, and we must know them all."""
    args = [re.sub(r"^install$", "verify", word) for word in usage.args if word != "clean"]
    goals = re.sub(r"(?<!\S)(?:(?:-[xPfTp]|-pl|--file) \S+|-\S+)", "", " ".join(args)).split()
    kinds = [
        next(
            (kind for kind, known in _GOALS.items() if re.fullmatch(rf"(?:.*:)?(?:{known})", one)),
            "",
        )
        for one in goals
    ]
    if not kinds or not all(kinds):
        return
    if TESTS in kinds and not re.search(r"skipTests|maven\.test\.skip|-x test", " ".join(args)):
        yield Draft("*", "tests", usage.command(args, adds), name=name, kind=TESTS)
    elif set(kinds) == {TYPES}:
        command = usage.command(["-q", *args], adds)
        yield Draft("*.java,*.kt", "filter", command, name="compile", kind=TYPES)
    else:
        yield Draft(SOURCE_GLOBS, "filter", usage.command(args, adds), name=name, kind=BUILD)


# Maven and Gradle have no `kinds`: what they check depends on the goal.
_MAVEN = Tool(
    ("mvn", "mvnw"),
    language=_JVM,
    propose=partial(_propose_goals, "/pom.xml", "mvn", "test-compile"),
    options="-D* -P* -T* -f -pl -am -ntp -fae -o --file --no-transfer-progress --fail-at-end "
    "--errors --offline --projects --also-make",
    drops=r"-[BVUqe]|--(?:batch-mode|show-version|update-snapshots|quiet)|-Dstyle\.color=\S+",
    adopt=partial(_adopt_goals, "maven", "-B"),
    mention=r"mvnw?(?: -\S+)* (?:test|check|verify|lint)",
    lane="jvm",
    build_folder="target",
    errors=(
        # [ERROR] /shop/Cart.java:[3,7] cannot find symbol
        r"^\[(?P<level>ERROR|WARNING)\] (?P<path>/.*?):\[(?P<line>\d+),\d+\] (?P<message>.*)"
        + _MORE,
        _KOTLIN_ERROR,
    ),
    failures=(_Failure(r"\[ERROR\] {3}\S.*", end=r"\["),),
    stopped_early=r"COMPILATION ERROR|Compilation (?:failed|error)|^\[INFO\] .* SKIPPED$",
    missing=r"Plugin \S+ or one of its dependencies could not be resolved"
    r"|.*JAVA_HOME .*not (?:set|defined).*",
    none_ran="No tests to run|Tests run: 0",
    some_ran="Tests run: [1-9]",
)


_GRADLE = Tool(
    ("gradle", "gradlew"),
    language=_JVM,
    propose=partial(_propose_goals, "/{build,settings}.gradle{,.kts}", "gradle", "testClasses"),
    options="-D* -P* -x -p -S --parallel --*build-cache --*configuration-cache --offline "
    "--warning-mode --max-workers --tests",
    drops=r"--(?:scan|info|stacktrace|continue|no-daemon|refresh-dependencies)|--console[ =]\S+",
    adopt=partial(_adopt_goals, "gradle", "--console=plain --continue"),
    mention=r"gradlew?(?: -\S+)* (?:test|check|verify|lint)",
    lane="jvm",
    build_folder=".gradle",
    errors=(_KOTLIN_ERROR,),
    failures=(_Failure(r"\S.* > .* FAILED", end=r"\S"),),
    missing=r"No cached version of \S+ available for offline mode|Could not (?:GET|HEAD) 'http.*"
    r"|(?:Task 'testClasses' not found|Cannot locate tasks that match 'testClasses').*",
    none_ran=r"^> Task \S*:test (?:NO-SOURCE|SKIPPED)$",
    some_ran=r"^> Task \S*(?::test|:(?!compile)\w+Test)(?: UP-TO-DATE| FROM-CACHE)?$",
)
_SWIFT_BUILD = Tool(
    ("swift build",),
    (TYPES, BUILD),
    _SWIFT,
    propose=_where("/Package.swift", "swift build"),
    reads="*.swift",
    options="--parallel --filter --skip --build-tests --enable-code-coverage --package-path "
    "-Xswiftc",
    drops="-v|--verbose",
    lane="swift",
    build_folder=".build",
    stopped_early="^error: fatalError",
)
_SWIFT_TEST = _SWIFT_BUILD._replace(
    names=("swift test",),
    kinds=(TESTS,),
    propose=_where("/Package.swift", "swift test"),
    reads="*",
    mode="tests",
    failures=(
        # XCTest:  /shop/CartTests.swift:9: error: CartTests.testTotal : XCTAssertEqual failed
        _Failure(
            r"(?P<path>[^\n:]+\.swift):(?P<line>\d+): error: (?:-\[.*?\]|\w+\.\w+) : .*",
            end=r"Test (?:Case|Suite) |[^\n:]+\.swift:\d+: ",
        ),
        # Swift Testing:  ✘ Test total() recorded an issue at CartTests.swift:9:5: Expectation …
        _Failure(
            r"\S+ +(?:Test|Suite) .*? recorded an issue\b"
            r"(?:.*? at (?P<path>[^\s:]+\.swift):(?P<line>\d+):\d+)?.*",
            end=r"\S+ +(?:Test|Suite) ",
        ),
    ),
    none_ran="Executed 0 tests|Test run with 0 tests",
    some_ran=r"Executed [1-9]|with [1-9]\d* tests?(?: in \d+ suites?)? passed",
)


def _adopt_cmake(usage: Usage) -> Iterator[Draft]:
    """CMake builds in a folder of ours, with the settings that don't depend on CI's machine."""
    if "--build" in usage.args:
        command = "cmake --build {cache} --parallel 4"
        yield Draft(SOURCE_GLOBS, "command", command, name="cmake-build", kind=PREPARE)
    else:
        settings = re.findall(r"(?<!\S)-D ?\w+(?::\w+)?=[\w.+-]+(?!\S)", " ".join(usage.args))
        plain = (one for one in settings if not re.search("COMPILER|TOOLCHAIN|LAUNCHER", one))
        command = " ".join(["cmake -S . -B {cache}", *plain])
        yield Draft(SOURCE_GLOBS, "command", command, kind=PREPARE)


_CMAKE = Tool(
    ("cmake",),
    (PREPARE,),
    adopt=_adopt_cmake,
    builds_apart=True,
    lane="cmake",
    options="-B* -S* -G* -D* -j* --build --parallel",
)
_CTEST = Tool(
    ("ctest",),
    (TESTS,),
    options="-C -j* --test-dir --output-on-failure --parallel --timeout --no-tests --build-config",
    adopt=lambda usage: [
        Draft(SOURCE_GLOBS, "tests", usage.command(["--test-dir {cache} --output-on-failure"]))
    ],
    builds_apart=True,
    lane="cmake",
    none_ran="No tests were found",
    some_ran=r"^\s*\d+/\d+ Test .* Passed",
)


def _adopt_meson(usage: Usage) -> Iterator[Draft]:
    settings = [word for word in usage.args if re.fullmatch(r"-D[\w:]+=[\w.+-]+|--werror", word)]
    if "test" in usage.args[:1]:
        yield Draft(SOURCE_GLOBS, "tests", "meson test -C {cache} --print-errorlogs", kind=TESTS)
    elif "compile" in usage.args[:1]:
        yield Draft(
            SOURCE_GLOBS, "command", "meson compile -C {cache}", name="meson-compile", kind=PREPARE
        )
    else:
        command = " ".join(["meson setup {cache}", *settings])
        yield Draft(SOURCE_GLOBS, "command", command, name="meson-setup", kind=PREPARE)


_MESON = Tool(
    ("meson",),
    (PREPARE,),
    adopt=_adopt_meson,
    builds_apart=True,
    lane="meson",
    verbs="setup compile test",
    options="-C -D* --werror --buildtype --print-errorlogs",
)

# --- Ruby tools ---


_RUBOCOP = Tool(
    ("rubocop", "standardrb"),
    (LINT,),
    _RUBY,
    configs=".rubocop.yml,.rubocop_todo.yml,.standard.yml",
    propose=_where("/.rubocop.yml", "rubocop"),
    hooks=("rubocop",),
    reads="{*.rb,*.rake,*.gemspec,*.ru,Gemfile,Rakefile}",
    mode="files",
    options="-D -E --only --except --fail-level --display-* --extra-details --cache --require",
    drops=r"-[aAxP]|--(?:auto-?correct(?:-all)?|fix\S*|parallel|force-exclusion)"
    r"|(?:-f|--format)[ =]\S+",
    adds="--format emacs --force-exclusion",
    mend=("--format emacs", "--autocorrect"),
)


_RSPEC = Tool(
    ("rspec",),
    (TESTS,),
    _RUBY,
    configs=".rspec",
    propose=_where("/.rspec,/spec/**/*_spec.rb", "rspec {tests}"),
    mode="tests",
    options="-t -P -I -r --tag --pattern --exclude-pattern --require --order --seed --profile "
    "--backtrace",
    drops=r"(?:-f|--format|-o|--out)[ =]\S+|--fail-fast|--(?:force-)?color",
    everything=(),
    failures=(
        # `  1) Cart adds`. Pending examples are listed in the same way, further up.
        _Failure(
            r"  \d+\) .*",
            end=r"  \d+\) |Finished in |Top \d+ slowest",
            after="Failures:$",
            frame=r"^ +# (?P<path>.+?):(?P<line>\d+):in ",
            noise=r"^ +# .*|(?<=:)0x[0-9a-f]+",
        ),
        _Failure(r"An error occurred (?:while loading|in a) .*", r"# |Finished in ", kind=CRASH),
    ),
    stopped_early=r"errors? occurred outside of examples",
    missing=r"^bundler: command not found: .*|Could not find .* in (?:locally installed )?gems.*",
    none_ran=r"^(\d+) examples?, 0 failures(?:, \1 pending$)|^0 examples, 0 failures$",
)
# --- PHP tools ---


# It is never given files, because version 9 runs only the first.
_PHPUNIT = Tool(
    ("phpunit", "simple-phpunit"),
    (TESTS,),
    PHP,
    configs="phpunit*.xml*",
    propose=_where("/phpunit*.xml*", "vendor/bin/phpunit"),
    mode="tests",
    options="-d --testsuite --group --exclude-group --filter --bootstrap --no-coverage "
    "--display-* --fail-on-* --order-by",
    drops=r"--(?:coverage-(?:clover|html|xml|cobertura)|log-junit)[ =]\S+|--coverage-text"
    r"|--(?:colors\S*|testdox|verbose|stop-on-\w+)",
    flags=("--do-not-cache-result",),
    failures=(
        # `1) CartTest::testAdds`, among the errors and failures that come before any warnings
        _Failure(
            r"\d+\) \S+::.*",
            end=r"\d+\) |--$|FAILURES!|ERRORS!",
            after=r"There (?:was|were) \d+ (?:error|failure)s?:",
            frame=r"^(?P<path>/.*):(?P<line>\d+)$",
            noise=r"^/.*:\d+$",
        ),
    ),
    none_ran=r"^No tests executed|^Tests: (\d+), Assertions: 0, Skipped: \1\.",
    some_ran=r"^OK \([1-9]",
)

# --- Finding a command's tool ---

# `init` writes lines in this order. Of a folder's test runners it takes the first that offers one.
TOOLS = (
    *GENERATORS,
    *(_TSC, _SVELTE_CHECK, _ESLINT, _BIOME, _OXLINT, _XO, _PRETTIER),
    *(_VITEST, _JEST, _NODE_TEST, _BUN_TEST, _MOCHA, _AVA, _TAP, _UVU, _PLAYWRIGHT),
    *(
        _RUFF,
        _FLAKE8,
        _PYLINT,
        _RUFF_FORMAT,
        _BLACK,
        _ISORT,
        _MYPY,
        _PYRIGHT,
        _DJANGO,
        _PYTEST,
        _UNITTEST,
    ),
    *(_GO_VET, _GO_BUILD, _GOLANGCI_LINT, _GOFMT, _GO_TEST),
    *(_CARGO_CHECK, _CARGO_BUILD, _CARGO_DOC, _CLIPPY, _RUSTFMT, _CARGO_TEST),
    *(
        _MAVEN,
        _GRADLE,
        _SWIFT_BUILD,
        _SWIFT_TEST,
        _CMAKE,
        _CTEST,
        _MESON,
        _RUBOCOP,
        _RSPEC,
        _PHPUNIT,
    ),
)
UNKNOWN_TOOL = Tool(
    (),
    # 0 runs, 0 assertions; There are no tests to run; No test is available
    none_ran=r"(?i)^0 (?:runs|tests),|\bno tests? (?:to run|is available|found|executed)",
    some_ran=r"^[1-9]\d* (?:runs|tests?|doctests?),|Passed: +[1-9]|[Tt]ests passed",
)


class _Launcher(Record):
    """Words that only start another command, as a pattern. Options may follow them."""

    words: str
    language: Language | None = None  # whose installed programs it puts on PATH
    stays: bool = False  # it changes how the command runs, so a line keeps it
    names_check: bool = False  # a check that has no name of its own gets this one's


LAUNCHERS = (
    _Launcher("env|exec|time"),
    _Launcher(r"npx|pnpx|bunx|bun x|(?:npm|pnpm|yarn)(?: -\S+)* (?:exec|dlx)", JS),
    _Launcher(r"uvx|(?:uv(?: tool)?|poetry|pdm|pipenv|pipx|rye)(?: -\S+)* run", PYTHON),
    _Launcher(r"\S*cross-env|xvfb-run|timeout \d+\w?|nice|retry", names_check=True),
    _Launcher(r"(?:c8|nyc)(?! (?:report|check))(?: -[rxn] \S+)*", JS, names_check=True),
    _Launcher(r"\S*coverage run", PYTHON, stays=True, names_check=True),
    _Launcher(r"\S*dotenv(?: -\S+ \S+)* --|php[\d.]*", stays=True, names_check=True),
    _Launcher(r"""\w+=(?:'[^']*'|"[^"]*")?\S*|cd \S+ &&|(?:ba)?sh(?! +-c)""", stays=True),
    _Launcher(r"(?:npm|pnpm|yarn|hatch) run|pnpm|yarn|bundle (?:exec|run)", stays=True),
    _Launcher(r"\S*python[\d.]*(?! +-c)", PYTHON, stays=True),
)
# Those that take a value, and any other.
LAUNCHER_OPTIONS = (
    r"(?:(?:--(?:with[\w-]*|(?:only-|no-)?group|extra|python|project|directory|package|filter|from"
    r"|spec|resolution|reporter|exclude|include|source|omit|rcfile)|-[WXp]) \S+\s+|-\S*\s+)*"
)
# Programs whose verb is part of their name, such as `go vet`. Checks are named after it, and people
# and receipts know them by that name, so this can't grow. A row may still name any verb.
_TOOL_WITH_VERB = r"(?:go|cargo|swift|npm|deno|bun|dotnet|make) +[a-z][\w:-]*|node(?= .*--test\b)"


def _after_launchers(command: str, for_name: bool = False) -> str:
    if not command.partition(" ")[2]:
        return command
    words = "|".join(one.words for one in LAUNCHERS if not (for_name and one.names_check))
    return re.sub(rf"^(?:(?:{words})\s+{LAUNCHER_OPTIONS})*", "", command)


@cache
def tool_call(command: str) -> str:
    """A command from its tool's own word on."""
    return _after_launchers(command)


@cache
def tool_name(command: str) -> str:
    """What a check is called if its line gives no name."""
    program, _, rest = " ".join(_after_launchers(command, for_name=True).split()).partition(" ")
    program = basename(program.strip("'\"(){};")) or "command"
    verb = rest and re.match(_TOOL_WITH_VERB, f"{program} {rest}")
    return {"node": "node --test"}.get(verb[0], verb[0]) if verb else program


@cache
def row_name(command: str) -> str:
    """The name that a row has for a command: its program and verb, or else its program, or ""."""
    call = tool_call(command)
    name, verb = tool_name(call), "".join(call.split()[1:2])
    known = {name for tool in TOOLS for name in tool.names}
    return next((one for one in (f"{name} {verb}", name) if one in known), "")


@cache
def tool_for(command: str) -> Tool:
    return next((tool for tool in TOOLS if row_name(command) in tool.names), UNKNOWN_TOOL)


def launcher_language(command: str) -> Language | None:
    """The language of the package manager that starts a command's tool, if one does."""
    return JS if "npx" in command else None


_CACHE_VARIABLES = "XDG_CACHE_HOME GOCACHE GOLANGCI_LINT_CACHE UV_CACHE_DIR CARGO_TARGET_DIR"


def cache_homes() -> list[str]:
    """The folders outside a project in which tools keep what they can make again."""
    named = (os.environ.get(name, "") for name in _CACHE_VARIABLES.split())
    return [*map(os.path.expanduser, ("~/.cache", "~/Library/Caches")), *filter(isdir, named)]


def mention_of(tool: Tool) -> str:
    """A pattern for the places where a script runs a tool as a check."""
    return tool.mention or "|".join(tool.names)


# --- Calls that we understand ---

# Options that mean the same, and do no harm, in every tool that has them.
_COMMON_OPTIONS = "- -- -v -vv -q -c --verbose --quiet --silent --color* --no-color* --config*"


class Standard(Record):
    """Commands that are known to only check or build, and that have no row. They run whole.

    Each is a program, its verbs and the options that it must have; after `|`, those that it may.
    """

    kind: str
    calls: Sequence[str]
    reads: str = "*"
    slow: bool = False
    feeds: bool = False  # a build whose output later steps may read


_BUNDLER = "-p --mode -m --minify --sourcemap --format --dts --clean --target --project --progress"
_DOTNET = "--no-restore --no-build --nologo --verbosity -f --framework -p:* -warnaserror --logger"
_STANDARDS = (
    Standard(
        TESTS,
        (
            "mix test | --warnings-as-errors --cover --trace --exclude --include --max-* --slowest",
            f"dotnet test | {_DOTNET} --filter --collect* --blame* --settings",
            "rails test",
            "artisan test | --parallel --compact --testsuite --exclude-group --without-tty",
            "pest | --parallel --ci --compact --testsuite --exclude-group",
            "flutter test | --coverage --no-pub",
            "dart test | -p --platform",
            "deno test | -A --allow-* --parallel --doc --no-check",
            f"cargo nextest run | {_CARGO_TEST.options} -E --no-capture",
            "gotestsum | -f --format -race -tags -count -timeout -short -cover",
            "ng test --watch=false | --browsers --no-progress",
            "react-scripts test | --watchAll --passWithNoTests --env --coverage",
            *("behat | --strict --format", "jasmine", "tape", "qunit", "bats | -r", "borp"),
        ),
    ),
    Standard(
        TYPES,
        (
            *("tsd", "tstyche", "flow check", "astro check", "nuxi typecheck", "nuxt typecheck"),
            *("ty check | --python* --error* --exclude", "pyrefly check", "deno check"),
            *("phpstan | -l --level --memory-limit --no-progress --error-format", "srb tc"),
            "psalm | --threads --no-progress --show-info --output-format",
            "mix compile | --warnings-as-errors --force --all-warnings",
            *("flutter analyze | --*fatal-* --no-pub", "dart analyze | --*fatal-*", "steep check"),
        ),
    ),
    Standard(LINT, ["actionlint", "zizmor | --offline --persona"], "/.github/**"),
    Standard(LINT, ["hadolint | --ignore --failure-threshold"], "*Dockerfile*"),
    Standard(
        LINT, ["shellcheck | -x -e -s -S --severity --shell --exclude"], "*.sh,*.bash,**/bin/*"
    ),
    Standard(TYPES, ["mix dialyzer | --format --no-check --halt-exit-status"], slow=True),
    Standard(
        LINT,
        (
            *("standard", "sherif", "publint | --strict", "attw | --pack --profile --ignore-rules"),
            "knip | --production --strict --include --exclude --dependencies --no-* --reporter",
            "stylelint | --ignore-path --max-warnings --allow-empty-input --custom-syntax --cache",
            *("next lint | --dir --max-warnings", "ng lint", "deno lint", "tslint | -p --project"),
            *("markdownlint | -i --ignore* --disable", "markdownlint-cli2", "madge --circular"),
            *("cspell | --no-* --gitignore --dot", "codespell | -L -S -I --skip --ignore-* --toml"),
            *(
                "typos",
                "yamllint | -s -d -f --strict --format",
            ),
            "jshint",
            "bandit | -r -l* -i* -x -s --skip --exclude --ini --recursive --*-level",
            *("vulture | --min-confidence --exclude", "deptry", "pydocstyle", "pyflakes", "doc8"),
            *("pycodestyle | --ignore --max-line-length --exclude", "interrogate | --fail-under"),
            *("djlint | --lint --check --profile", "lint-imports", "sqlfluff lint | --dialect"),
            *("staticcheck | -checks -tags", "revive | -config -formatter -set_exit_status"),
            *("go mod verify", "go mod tidy -diff", "cargo machete", "size-limit", "buf lint"),
            *("mix credo | --strict --all", "mix sobelow | --exit --skip --ignore", "mix xref"),
            *("mix deps.unlock --check-unused", "mix gettext.extract --check-up-to-date"),
            "brakeman | -A -w* -z --no-pager --ensure-* --exit-on-* --no-exit-on-* --skip-*",
            *("haml-lint", "slim-lint", "erb_lint | --lint-all", "rails zeitwerk:check"),
            *("phpcs | -p -s -n --standard --extensions", "parallel-lint | --exclude"),
            *("composer validate | --strict --no-check-*", "rector --dry-run | --no-progress-bar"),
        ),
    ),
    Standard(
        FORMAT_CHECK,
        (
            *("mix format --check-formatted | --dry-run", "pint --test | --parallel"),
            *("php-cs-fixer fix --dry-run | --diff --using-cache", "php-cs-fixer check | --diff"),
            *(f"dotnet format --verify-no-changes | {_DOTNET} --severity", "csharpier check"),
            *("dart format --output=none --set-exit-if-changed", "deno fmt --check"),
            *("dprint check", "oxfmt --check", "shfmt -d | -i -ci -s", "stylua --check"),
            *("clang-format --dry-run | --Werror -Werror --style", "taplo fmt --check"),
        ),
    ),
    Standard(
        BUILD,
        (
            *(f"{one} | {_BUNDLER}" for one in ("vite build", "tsup", "tsdown", "unbuild", "tshy")),
            *(f"{one} | {_BUNDLER}" for one in ("rollup", "rolldown", "webpack", "parcel build")),
            *(f"{one} | {_BUNDLER}" for one in ("bunchee", "pkgroll", "svelte-package", "rspack")),
            f"microbundle | {_BUNDLER} --entry --jsx --name --css --tsconfig",
            *("nest build", "tsc-alias | -p", f"dotnet build | {_DOTNET}"),
        ),
        SOURCE_GLOBS,
        feeds=True,
    ),
    Standard(
        BUILD,
        (
            "next build | --turbo* --webpack --no-lint",
            *("nuxt build", "nuxi build", "nuxt generate", "astro build", "react-router build"),
            *("ng build", "react-scripts build", "vue-cli-service build", "remix vite:build"),
        ),
        SOURCE_GLOBS,
    ),
    Standard(
        BUILD,
        (
            "sphinx-build | -b -M -W -n -E -a -T -j -d --keep-going --fail-on-warning",
            *("mkdocs build | -s --strict", "vitepress build", "docusaurus build", "mdbook build"),
        ),
        "**/doc*/**,*.rst,/mkdocs.yml",
    ),
    Standard(
        BUILD,
        (
            *(
                "build | --sdist --wheel -s -w -o --outdir",
                "uv build | --sdist --wheel --no-sources",
            ),
            *("poetry build", "hatch build", "flit build", "pdm build", "gem build"),
        ),
        "pyproject.toml,setup.py,setup.cfg,MANIFEST.in,*.gemspec",
    ),
)


def _unknown_option(args: Iterable[str], options: str) -> str:
    """The first of some arguments that is an option, and that no glob of some options matches."""
    from fnmatch import fnmatchcase

    def is_known(name: str) -> bool:
        return any(fnmatchcase(name, one) for one in f"{_COMMON_OPTIONS} {options}".split())

    names = ((word, word.partition("=")[0]) for word in args if word.startswith("-"))
    # Go takes -race and --race alike.
    return next(
        (
            word
            for word, name in names
            if not is_known(name) and not (name[4:] and f" {name[1:]} " in f" {options} ")
        ),
        "",
    )


def standard_for(command: str) -> Standard | None:
    """What a command without a row is, if we know it and all its options."""
    program, *args = map(unquoted, shell_words(tool_call(command)) or [""])
    if program == "build" and "-m build" not in command or {"serve", "watch", "init"} & {*args}:
        return None
    for standard in _STANDARDS:
        for call, _, options in (one.partition(" | ") for one in standard.calls):
            name, *words = call.split()
            verbs = [word for word in words if word[0] != "-"]
            if basename(program) == name and args[: len(verbs)] == verbs and {*words} <= {*args}:
                known = " ".join([options, *(word.split("=")[0] for word in words)])
                return None if _unknown_option(args, known) else standard
    return None


def unknown_word(tool: Tool, args: Sequence[str]) -> str:
    """The first verb or option of a tool's call that its row neither drops nor knows, or ""."""
    verb = "".join(args[:1])
    if tool.verbs and re.fullmatch("[a-z][a-z_-]*", verb) and verb not in tool.verbs.split():
        return verb
    rest = re.sub(rf"(?<!\S)(?:{tool.drops or '(?!)'})(?!\S)", "", " ".join(args))
    own = " ".join(word.split("=")[0] for word in (*tool.adds.split(), *tool.flags))
    return _unknown_option(shell_words(rest), f"{tool.options} {own}")


@cache
def is_reading_call(command: str) -> bool:
    """Whether a command is a call of a tool that only reads, with nothing that could write."""
    tool, args = tool_for(command), shell_words(tool_call(command))[1:]
    if not tool.only_reads or re.search(tool.rewrites or "(?!)", command) or ">" in command:
        return False
    return not unknown_word(
        tool._replace(drops="", options=f"{tool.options} --noEmit --pretty"), args
    )


# --- Reading output ---

# a.py:3:7: message, as most tools print an error
_PLAIN_ERROR = rf"^(?:vet: )?{_PLACE}:(?P<line>\d+)(?::\d+)*(?::| -) (?P<message>.*)"
# The line that names the file of the errors below it: `/shop/a.js`, or `  a.js:1:7`
_FILE_HEADING = r"^(?:(\.?/.*)|  (\S.*?):\d+:\d+)$"
_MILD = r"(?i)([!⚠]|warning|information)(\W|$)|.*\[Warning[/\]]"
_WARNINGS_FAIL = r"deny-warnings|max-warnings|-D ?warnings|(?:error|fail)-on-warnings|--warnings"
_COVERAGE_FLOOR = _Failure(
    r".*(?:Required test coverage of .* not reached|does not meet .*threshold"
    r"|threshold for .* not met).*",
    end="",
    kind=FLOOR,
)
# A script or a Makefile that ran several things, and ended at the first that failed.
_SCRIPT_STOPPED = r"^> .* && |^g?make\S*: \*\*\* |Testing stopped early"
# How a runner reports the test that it was interrupted in.
INTERRUPTED_TEST = (
    r"KeyboardInterrupt|SIGINT|cancelledByParent|did not finish before|signal: interrupt"
)
# A launcher that did not find its tool.
_LAUNCHER_FAILED = (
    r"^error: Failed to spawn.*|^Command not found: .*|.*Command \"\S+\" not found.*"
    r"|^doneguard: already running.*|npx canceled due to missing packages"
    r"|^Could not open input file: \S*vendor/bin/.*"
)


def any_found(patterns: Iterable[str], output: str) -> re.Match[str] | None:
    hits = (re.search(pattern, output, re.M) for pattern in dict.fromkeys(patterns) if pattern)
    return next(filter(None, hits), None)


def _possible_runners(tool: Tool) -> Sequence[Tool]:
    """Whose output a command may print. One that we don't know may start any tool."""
    is_runner = tool.failures or tool.read_failures or tool.none_ran
    return [tool] if is_runner and tool is not UNKNOWN_TOOL else [*TOOLS, UNKNOWN_TOOL]


def read_errors(output: str, root: str, folder: str, command: str = "") -> list[Problem]:
    """The diagnostics in any tool's output. A path in one must be a real file.

    Warnings count where the command fails on them, or where nothing else can have failed it.
    """
    from bisect import bisect

    locate, tool = _path_locator(root, folder), tool_for(command)
    # A formatter may print little more than a file's name, which from another tool means nothing.
    rows = [row for row in TOOLS if FORMAT_CHECK not in row.kinds or tool in (row, UNKNOWN_TOOL)]
    headings = list(re.finditer(_FILE_HEADING, output, re.M))
    places = [heading.start() for heading in headings]
    found: dict[int, tuple[bool, Problem]] = {}
    for shape in dict.fromkeys([*(shape for row in rows for shape in row.errors), _PLAIN_ERROR]):
        for match in re.finditer(shape, output, re.M):
            parts, text = match.groupdict(""), match[0]
            printed, said = parts.get("path"), parts.get("message") or "it is not formatted"
            if "line" in parts and "path" not in parts:
                above = bisect(places, match.start())
                printed = "".join(headings[above - 1].groups("")) if above else "?"
                text = f"{locate(printed)}:{text.strip()}"
            path = locate(printed) if printed and REDACTED not in printed else ""
            if path is None or match.start() in found or said.startswith(("note:", "help:")):
                continue
            message = stable_message(said + re.sub(_TEST_NOISE, "", parts.get("more", "")), root)
            mild = bool(re.match(_MILD, parts.get("level") or said))
            found[match.start()] = mild, Problem(path, int(parts.get("line") or 0), message, text)
    problems = [found[start] for start in sorted(found)]
    warnings_fail = re.search(_WARNINGS_FAIL, command)
    errors = [problem for mild, problem in problems if warnings_fail or not mild]
    return errors or [problem for _, problem in problems]


def _failures_like(
    shape: _Failure, output: str, root: str, folder: str
) -> Iterator[tuple[int, Problem]]:
    """Each failure of one shape, and where it starts."""
    locate = _path_locator(root, folder)
    listing = re.search(f"^{shape.after}", output, re.M)
    files = list(re.finditer(shape.file_above, output, re.M)) if shape.file_above else []
    headings = re.compile(f"^{shape.heading}$", re.M)
    for match in headings.finditer(output, listing.end()) if listing else ():
        limit = match.end() + 50_000
        stop = re.compile(f"^(?:{shape.end})", re.M).search(output, match.end() + 1, limit)
        text = output[match.start() : stop.start() if stop else limit].rstrip()
        while files[1:] and files[1].start() < match.start():
            files.pop(0)
        frames = re.finditer(shape.frame, text, re.M) if shape.frame else ()
        own = [one for one in frames if "node_modules" not in one["path"] and locate(one["path"])]
        place = (own[-1] if own else files[0] if files else match).groupdict("")
        said = re.sub(shape.noise, "", text, flags=re.M) if shape.noise else text
        message = stable_message(re.sub(_TEST_NOISE, "", said), root)
        path, line = locate(place.get("path", "")) or "", int(place.get("line") or 0)
        if path and not line:  # its stack may follow the text that we keep
            stack = re.compile(rf"\b{re.escape(basename(path))}:(\d+):\d")
            frame = stack.search(output, match.end(), match.start() + len(text) + 2000)
            line = int(frame[1]) if frame else 0
        title = " ".join(match[0].split())
        name = stable_message(title, root)
        yield match.start(), Problem(path, line, message, text, shape.kind, title, name)


def read_failures(tool: Tool, output: str, root: str, folder: str) -> list[Problem]:
    """The failing tests in a runner's output, after the compiler's errors where it has any."""
    runners = _possible_runners(tool)
    readers = dict.fromkeys(one.read_failures for one in runners if one.read_failures)
    found = [problem for read in readers for problem in read(output, root, folder)]
    shapes = dict.fromkeys([*(shape for one in runners for shape in one.failures), _COVERAGE_FLOOR])
    by_place: dict[int, Problem] = {}
    for shape in () if found else shapes:
        by_place = {**dict(_failures_like(shape, output, root, folder)), **by_place}
    found += [by_place[place] for place in sorted(by_place)]
    unique = {(problem.path, problem.message): problem for problem in found}
    return [*_compile_errors(output, root, folder), *unique.values()]


def _compile_errors(output: str, root: str, folder: str) -> list[Problem]:
    languages = [language for language in LANGUAGES.values() if language.compiled]
    manifests = (name.lstrip("*") for one in languages for name in one.manifests.split(","))
    endings = (*(end for one in languages for end in one.endings), *manifests)
    if not any(ending + ":" in output for ending in endings):
        return []
    errors = (one for one in read_errors(output, root, folder) if one.path.endswith(endings))
    return [error for error in errors if not re.match(_MILD, error.message)]


def read_crash(output: str, root: str) -> list[Problem]:
    """An exception that ended a tool. It is known by the end of the output, less stack frames."""
    # `E   ValueError: no`, or `django.core.exceptions.ImproperlyConfigured: no`
    exception = r"(?m)^(?:E +)?((?:[\w.]*Error|[\w.]*Exception|(?:\w+\.)+[A-Z]\w+)\b.*)"
    raised = re.findall(exception, output[-4000:])
    said = re.sub(r'(?m)^(?:\s+(?:at |File ").*|\S+:\d+: in .*)$', "", output).strip()
    message = stable_message(said[-1500:], root)
    return [Problem("", 0, message, f"{last}\n{output[-4000:]}", CRASH) for last in raised[-1:]]


def has_stopped_early(output: str) -> bool:
    """Whether output shows that some tool ended before it had checked everything."""
    return bool(any_found([*(tool.stopped_early for tool in TOOLS), _SCRIPT_STOPPED], output))


def missing_tool_line(output: str) -> str:
    """The line of some output that says that a tool is not installed, or ""."""
    found = any_found([*(tool.missing for tool in TOOLS), _LAUNCHER_FAILED], output)
    return found[0] if found else ""


def ran_no_test(tool: Tool, code: int, output: str) -> bool:
    """Whether a runner ended without a failure, and also without one test that passed."""
    if code == tool.no_tests_code:
        return True
    runners = _possible_runners(tool) if output and code in tool.none_ran_codes else ()
    says_so = any_found((runner.none_ran for runner in runners), output)
    return bool(says_so) and not any_found((runner.some_ran for runner in runners), output)


def some_test_passed(tool: Tool, output: str) -> bool:
    """Whether the output of a run with failures shows that another test passed."""
    if tool.count_passed:
        return tool.count_passed(output) > 0
    return bool(any_found((runner.some_ran for runner in _possible_runners(tool)), output))


def skipped_count(output: str) -> int:
    """How many tests a runner says that it skipped.

    Each runner's ways of saying so are added up.
    """
    counts = re.findall(
        r"(\d+) (?:skipped|pending|ignored)|(?i:skipped)[=: ]+(\d+)", output[-5000:]
    )
    return sum(int(before or after) for before, after in counts) + output.count("--- SKIP")


# === Databases ===
#
# Throwaway servers, so that no check touches a real database. `ENGINES` has a row for each kind.
# `throwaway_database` starts one and gives the variables that lead to it, or refuses if the project
# would find its way back to the real one. `database_drafts` is what `init` proposes.

# --- Engines ---


def _length_prefixed(
    data: bytes, order: Literal["little", "big"] = "little", more: int = 4
) -> bytes:
    return (len(data) + more).to_bytes(4, order) + data


def _mongodb_greeting(password: str) -> bytes:
    """A `createUser` command in BSON.

    An installed server has no other way to get a password; an image refuses it.
    """

    def texts(fields: Mapping[str, str]) -> bytes:
        return b"".join(
            f"\2{key}\0".encode() + _length_prefixed(f"{text}\0".encode(), more=0)
            for key, text in fields.items()
        )

    roles = b"\4roles\0" + _length_prefixed(texts({"0": "root"}) + b"\0")
    command = _length_prefixed(
        texts({"createUser": "root", "pwd": password, "$db": "admin"}) + roles + b"\0"
    )
    return _length_prefixed(bytes(8) + (2013).to_bytes(4, "little") + bytes(5) + command)


class Engine(Record):
    """One kind of database server. Its scripts run under `sh`, with $PORT and $PASSWORD."""

    image: str
    images: str  # the images that an installed server can stand in for
    ports: tuple[int, ...]  # the usual ones, its own first
    sockets: str  # a pattern for the paths of its Unix sockets
    user: str
    schemes: str
    variables: tuple[str, ...]  # always redirected
    prefixes: str  # how the names of variables for a URL's parts begin
    clients: str  # the libraries that show that a project uses it
    programs: tuple[str, ...]
    installed: str  # sets the installed server up in an empty folder, and runs it with "$@"
    greeting: Callable[[str], bytes]
    answer: bytes  # how its reply to the greeting looks once it is ready
    extended: str = (
        "(?!)"  # the images with extensions, for which an installed server can't stand in
    )
    flags: str = ""  # for its server, in an image or installed
    image_env: tuple[str, ...] = ()
    create: str = ""  # makes the databases named in "$@"
    query: str = ""
    unfit: tuple[str, str, str] | None = None  # globs, a pattern in them, and why ours won't do
    numbered: bool = False  # its databases have numbers for names
    refuses_root: bool = False
    schemaless: bool = False  # it has nothing to migrate, unless an ORM gives it a schema
    client_prefix: str = ""  # how the variables for a URL's parts begin that are always set
    client_env: tuple[tuple[str, str], ...] = ()


ENGINES = {
    "postgres": Engine(
        image="postgres:17-alpine",
        images="postgres",
        extended=r"pgvector|postgis|timescale\w*|paradedb",
        ports=(5432, 5433, 6432, 6543, 54322),
        sockets=r"\.s\.PGSQL",
        user="postgres",
        schemes="postgresql|postgres|postgis",
        variables=("DATABASE_URL",),
        prefixes="DB|DATABASE|PG|POSTGRES|POSTGRESQL",
        clients=r"pg|pg-promise|postgres|postgresql|psycopg2?(?:-binary)?|asyncpg|pg8000"
        r"|pgx|lib/pq|tokio-postgres",
        programs=("postgres",),
        flags="-c fsync=off -c synchronous_commit=off -c full_page_writes=off",
        image_env=("POSTGRES_PASSWORD=$PASSWORD", "POSTGRES_INITDB_ARGS=--no-sync"),
        installed="""echo $PASSWORD >password
            LC_ALL=C initdb -D data -U postgres --pwfile password -A scram-sha-256 -E UTF8 --no-sync
            exec env LC_ALL=C "$SERVER" -D data -h 127.0.0.1 -p $PORT -k '' "$@"
        """,
        greeting=lambda password: _length_prefixed(b"\0\3\0\0user\0postgres\0\0", "big"),
        answer=rb"^R",
        # The PostGIS image has its extension only in its first database and in this template.
        create="""own="-h 127.0.0.1 -p $PORT -U postgres"
            for name; do
                createdb $own -T template_postgis "$name" 2>/dev/null || createdb $own "$name"
            done""",
        refuses_root=True,
        client_prefix="PG",
        client_env=(("PGSSLMODE", "disable"), ("PGHOSTADDR", "127.0.0.1")),
    ),
    "mysql": Engine(
        image="mysql:8",
        images="mysql|mariadb",
        extended="percona",
        ports=(3306, 3307, 33060),
        sockets="mysql|maria",
        user="root",
        schemes="mysql2?|mariadb",
        variables=("DATABASE_URL", "MYSQL_URL"),
        prefixes="DB|DATABASE|MYSQL|MARIADB",
        clients=r"mysql2?|mariadb|mysqlclient|pymysql|aiomysql|asyncmy|mysql-connector[\w-]*|trilogy",
        programs=("mariadbd", "mysqld"),
        flags="--innodb-flush-log-at-trx-commit=0 --skip-innodb-doublewrite --skip-log-bin",
        image_env=("MYSQL_ROOT_PASSWORD=$PASSWORD",),
        installed="""own="--no-defaults --user=$(id -un)" data="--datadir=$PWD/data"
            if command -v mariadb-install-db
            then mariadb-install-db $own "$data" --force --skip-test-db \
                --auth-root-authentication-method=normal
            else "$SERVER" $own "$data" --initialize-insecure; set -- "$@" --mysqlx=OFF; fi
            echo "DROP USER IF EXISTS root@'127.0.0.1';" >init
            echo "ALTER USER root@localhost IDENTIFIED BY '$PASSWORD';" >>init
            exec "$SERVER" $own "$data" --bind-address=127.0.0.1 --port=$PORT --socket=s \
                --init-file="$PWD/init" "$@"
        """,
        client_prefix="MYSQL_",
        greeting=lambda password: b"",
        answer=rb"(?s)^...\0\n",
        # An image loads the named time zones by itself. $SERVER is set for an installed server.
        create="""{
                for name; do echo "CREATE DATABASE $name;"; done
                zones=$(command -v mariadb-tzinfo-to-sql || echo mysql_tzinfo_to_sql)
                [ -z "$SERVER" ] || "$zones" /usr/share/zoneinfo 2>/dev/null
            } | "$(command -v mariadb || echo mysql)" --no-defaults \
                -h $HOSTNAME -P $PORT -u root -p$PASSWORD mysql""",
    ),
    "redis": Engine(
        image="redis:7-alpine",
        images="redis|valkey",
        extended=r"redis-stack[\w-]*",
        ports=(6379, 6380),
        sockets="redis|valkey",
        user="default",
        schemes="rediss?|valkeys?",
        variables=("REDIS_URL",),
        prefixes="REDIS|VALKEY",
        clients=r"redis|ioredis|bullmq|go-redis|aioredis|django-redis|valkey",
        programs=("redis-server", "valkey-server"),
        flags="--requirepass $PASSWORD --save '' --appendonly no",
        image_env=("REDIS_ARGS=--requirepass $PASSWORD",),  # redis-stack ignores its arguments
        installed='exec "$SERVER" --bind 127.0.0.1 --port $PORT "$@"',
        greeting=lambda password: b"PING\r\n",
        answer=rb"^-NOAUTH",
        client_prefix="REDIS_",
        numbered=True,
        schemaless=True,
    ),
    "mongodb": Engine(
        image="mongo:7",  # 8 refuses to start on some new kernels
        images="mongo",
        extended="mongodb-atlas-local",
        ports=(27017, 27018, 27019),
        sockets="mongo",
        user="root",
        schemes="mongodb",
        variables=("MONGODB_URI", "MONGODB_URL", "MONGO_URI", "MONGO_URL"),
        prefixes="MONGO|MONGODB",
        clients=r"mongodb|mongoose|pymongo|motor|mongoengine|beanie|mongo-driver",
        programs=("mongod",),
        flags="--syncdelay 0",
        image_env=("MONGO_INITDB_ROOT_USERNAME=root", "MONGO_INITDB_ROOT_PASSWORD=$PASSWORD"),
        installed='exec "$SERVER" --dbpath . '
        '--bind_ip 127.0.0.1 --port $PORT --nounixsocket --auth "$@"',
        greeting=_mongodb_greeting,
        answer=rb"\x01ok\0",
        client_prefix="MONGO_",
        query="authSource=admin",
        unfit=(
            "*.prisma",
            r'provider\s*=\s*"mongodb"',
            "Prisma needs a MongoDB replica set, and the throwaway server is a single one",
        ),
        schemaless=True,
    ),
}

# --- Connection variables ---

_DATABASE_NAME = "doneguard_test"
# postgresql+asyncpg://user:password@host:5432/name?sslmode=require
_DATABASE_URL = (
    r"(?P<jdbc>jdbc:)?(?:prisma\+)?(?P<scheme>SCHEMES)(?:\+srv|(?P<driver>\+\w+))?://"
    r"(?:.*@)?(?P<host>[^/?]*)/?(?P<name>[^?]*)(?P<query>.*)"
)
# The variables for a URL's parts, by the end of their names.
_URL_PARTS = {
    "host": "HOST HOSTNAME SERVER",
    "port": "PORT",
    "user": "USER USERNAME",
    "password": "PASSWORD PASS PWD",
    "name": "DATABASE DB NAME",
}
_ORM_CONFIGS = "*.prisma,prisma.config.*,drizzle*.config.*,knexfile.*"
# process.env.DATABASE_URL, os.environ["DATABASE_URL"], env("DATABASE_URL")
_READS_VARIABLE = r"""(?:env(?:iron)?(?:\.get)?|getenv)(?:\.|[(\[]\s*['"])([A-Z]\w*)"""
# Another way to the same database, often by another host.
_SECOND_ROUTE = r"DIRECT|POOL|REPLICA|READ|PRISMA|SYNC"
# load_dotenv(override=True), dotenv_values(), dotenv.overload
_CODE_OVERRIDES = (
    r"(?:load_dotenv|read_env|config|loadEnv\w*|dotenv\w*)\((?:[^()]|\([^()]*\)){0,300}?"
    r"over(?:ride|write|load)\s*[=:]\s*[tT]rue"
    r"|dotenv_values\((?![\s\S]{0,300}os\.environ)|dotenv\.parse\(|(?i:dotenv\.overload)"
    r"|dotenv_override\(|\)\.parsed\b"
)
# source .env, env-cmd, dotenv -o
_SHELL_OVERRIDES = (
    r"(?:source|(?<![\w.])\.|include|\$\((?:cat|grep [^\n]*?)) +\S*\.env\b"
    r"|env-cmd(?!.*no-override)|dotenvx? (?:.* )?(?:-o|--override|--overload)\b"
    r"|DOTENV_(?:CONFIG_)?OVERRIDE|env_override_existing_values"
)


class Server(Record):
    """A throwaway server, before or after its start."""

    engine: Engine
    port: int
    password: str


def _parse_url(engine: Engine, value: str) -> re.Match[str] | None:
    return re.match(_DATABASE_URL.replace("SCHEMES", engine.schemes), value, re.I)


def _url_variables(
    engine: Engine,
    known: Sequence[tuple[str, str]],
    read_by_orm: Iterable[str],
    rivals: Iterable[Engine],
) -> dict[str, str]:
    """The variables to redirect, each with its present URL or "".

    One that holds a rival's URL is left to the rival.
    """
    values = dict(known)
    expanded = [
        (name, re.sub(r"\$\{(\w+)\}", lambda ref: values.get(ref[1], ""), value))
        for name, value in known
    ]
    taken = {name for rival in rivals for name, value in expanded if _parse_url(rival, value)}
    unset = dict.fromkeys(
        (name for name in (*engine.variables, *read_by_orm) if name not in taken), ""
    )
    return {**unset, **{name: value for name, value in expanded if _parse_url(engine, value)}}


def _orm_variables(tree: Tree, files: Iterable[str]) -> list[str]:
    texts = (read_text(tree.root, path) for path in files if is_among(_ORM_CONFIGS, path))
    return [
        name
        for text in texts
        for name in re.findall(_READS_VARIABLE, text)
        if _is_url_variable(name)
    ]


def _is_url_variable(name: str) -> bool:
    return bool(re.search(r"UR[LI]|DSN|CONN\w*STR|CONNECTION$", name))


def _database_names(engine: Engine, urls: Mapping[str, str]) -> dict[str, str]:
    """Each variable's throwaway database. URLs that named different databases still do."""
    places: list[tuple[str, str]] = []
    names = {}
    for variable in sorted(
        urls, key=lambda name: (not urls[name], bool(re.search(_SECOND_ROUTE, name)))
    ):
        url = _parse_url(engine, urls[variable])
        host = (
            url["host"].replace("127.0.0.1", "localhost").removesuffix(f":{engine.ports[0]}")
            if url
            else ""
        )
        place = (host, url["name"] or "0") if url else ("", "")
        if "SHADOW" in variable and not url:
            place = "", "shadow"
        elif not url or re.search(_SECOND_ROUTE, variable):
            place = next((other for other in places if not url or other[1] == place[1]), place)
        if place not in places:
            places.append(place)
        number = places.index(place)
        name = f"{_DATABASE_NAME}_{number + 1}" if number else _DATABASE_NAME
        names[variable] = str(number) if engine.numbered else name
    return names


def _throwaway_url(server: Server, was: str, name: str) -> str:
    """The URL keeps its driver and its schema. What asks for TLS or names another host goes."""
    engine = server.engine
    url = _parse_url(engine, was)
    scheme = (
        url["scheme"] + (url["driver"] or "") if url else re.split(r".\?|\|", engine.schemes)[0]
    )
    scheme = scheme.replace("rediss", "redis").replace("valkeys", "valkey")
    options = [
        *re.findall(r"(?<=[?&])(?:schema|search_path|currentSchema|charset)=[^&]*", was),
        engine.query,
    ]
    login = f"{engine.user}:{server.password}@"
    if url and url["jdbc"]:
        scheme, login, options = (
            f"jdbc:{scheme}",
            "",
            [f"user={engine.user}&password={server.password}", *options],
        )
    query = "&".join(filter(None, options))
    return f"{scheme}://{login}127.0.0.1:{server.port}/{name}?{query}".rstrip("?")


def _part_variables(server: Server, name: str, known: Collection[str]) -> dict[str, str | None]:
    """The variables of every family that gives a URL in parts, such as DB_HOST and DB_PORT."""
    engine = server.engine
    parts = {
        "host": "127.0.0.1",
        "port": str(server.port),
        "user": engine.user,
        "password": server.password,
        "name": name,
    }
    host = rf"((?:\w+_)?(?:{engine.prefixes})_?)(?:HOST\w*|SERVER)"
    stems = {match[1] for one in known if (match := re.fullmatch(host, one))}
    env: dict[str, str | None] = {}
    if engine.client_prefix:
        stems.add(engine.client_prefix)
        own = engine.client_prefix + "[A-Z]+" if engine.client_env else "(?!)"
        inherited = (one for one in known if re.fullmatch(own, one))
        env = {**dict.fromkeys(inherited), **dict(engine.client_env)}
    ends = [(end, parts[part]) for part, words in _URL_PARTS.items() for end in words.split()]
    return {**env, **{stem + end: value for stem in stems for end, value in ends}}


def _words_that_load(path: str) -> list[str]:
    """The words of a command that make it read this script or this test runner's config."""
    if is_among("*.sh,Makefile", path):
        return [basename(path).replace("Makefile", "make")]
    runners = (tool for tool in TOOLS if {TESTS, BROWSER} & set(tool.kinds))
    return [name for tool in runners if is_among(tool.configs, path) for name in tool.names]


def _scripts_run_by(tree: Tree, files: Iterable[str], commands: str) -> dict[str, str]:
    """The commands, and the text of each script and config that they may start, by its name."""
    scripts = {"the command": commands, "the environment": " ".join(os.environ)}
    first = list(scripts)
    for path in files:
        if path.endswith("package.json"):
            for name, script in js_scripts(tree.root, dirname(path)).items():
                scripts[name] = f"{scripts.get(name, '')}\n{script}"
        for name in _words_that_load(path):
            text = re.sub(r"(?m)^\s*(#|//).*", "", read_text(tree.root, path))
            scripts[name] = scripts.get(name, "") + text

    def started_by(name: str) -> set[str]:
        words = re.findall(r"[\w:.-]+", scripts[name])
        return scripts.keys() & {when + word for word in words for when in ("", "pre", "post")}

    return {name: scripts[name] for name in sorted(reachable(first, started_by))}


def _overriding_code(
    tree: Tree, files: Iterable[str], scripts: Mapping[str, str]
) -> Iterator[tuple[str, str]]:
    """Each place that lets a .env file win over the environment, and its line."""
    for path in files:
        if language_of(path) in (None, SHELL) or re.search(r"(^|/)(examples?|docs)/", path):
            continue
        source = source_of(path, read_text(tree.root, path))
        if re.search("(?i)dotenv|read_env", source.text):
            places = (hit.start() for hit in re.finditer(_CODE_OVERRIDES, source.text))
            yield from ((path, line_at(source.text, at)) for at in places if source.code[at] != "¬")
    for name, script in scripts.items():
        hits = re.finditer(_SHELL_OVERRIDES, script)
        yield from ((name, line_at(script, hit.start())) for hit in hits)


class Users(Record):
    """What may use a throwaway server: some commands, in some folders, beside other engines."""

    commands: Sequence[str]
    folders: Collection[str]
    rivals: Sequence[Engine]


def _refuse_override(
    tree: Tree, users: Users, files: Iterable[str], redirected: Collection[str]
) -> None:
    """Raises Unavailable if a script or a .env file would put the real URL back."""

    def refusal(cause: str, line: str) -> Unavailable:
        remedy = f"Let the environment win in `{redact(line)[:100]}`"
        return Unavailable(f"{cause}, so the checks would reach the real database. {remedy}")

    scripts = _scripts_run_by(tree, files, "\n".join(users.commands))
    sets_url = r"""(?<![\w:{])(\w+)['"]? *[=:] *['"`]?(?!sqlite|file)[\w+:]+://(?!\$\{\w+#)"""
    for place, script in scripts.items():
        for hit in re.finditer(sets_url, script):
            if hit[1] in redirected:
                raise refusal(f"{place} sets {hit[1]}", line_at(script, hit.start()))
    paths = {path for folder in users.folders for path in env_files(tree.origin, folder)}
    risky = {basename(path) for path in paths if parse_env(read_text(path)).keys() & redirected}
    for place, line in _overriding_code(tree, files, scripts) if risky else ():
        named = set(re.findall(r"(?<![\w)])\.env[\w.]*(?=['\"\s;]|$)", line))
        if loaded := sorted(risky & named if named else risky):
            raise refusal(f"{place} loads {loaded[0]} with override", line)


_SOCKET_IN_URL = r"(?:://|[@=])(/[^?&\0]+)"


def _named_ports(engine: Engine, known: Iterable[tuple[str, str]]) -> tuple[set[int], set[int]]:
    """The ports that some variables give to an engine, and those that they give to others."""
    own: set[int] = set()
    others: set[int] = set()
    for name, value in known:
        port = value if name.upper().endswith("PORT") else ""
        numbers = re.findall(r":(\d{2,5})(?=[/?,\s]|$)", value + f" :{port}")
        is_part = "://" not in value and re.search(rf"(?:^|_)(?:{engine.prefixes})", name)
        (own if is_part or _parse_url(engine, value) else others).update(map(int, numbers))
    return own, others


def database_fence(
    tree: Tree, now: Snapshot, engines: Collection[Engine], allowed: Collection[int]
) -> Fence:
    """What keeps checks from the person's own servers, wherever their addresses are written.

    Raises Unavailable if there is no fence, and such a server may be running.
    """
    ports, sockets = listening()
    usual = {port for engine in engines for port in engine.ports}.difference(allowed)
    if not can_fence(PORTS):
        for port in sorted(usual & ports):
            why = "and this machine can't keep the checks from it"
            raise Unavailable(f"a server listens on port {port}, {why}. Stop it for the run")
        return NO_FENCE
    known = [*project_secrets(tree.origin), *os.environ.items()]
    sources = (read_text(tree.root, path) for path in all_versions(tree, now) if language_of(path))
    urls = (re.findall(r"""\w[\w+]{3,30}://[^\s'"`]+""", text) for text in sources if "://" in text)
    written = [("", url) for url in chain.from_iterable(urls)]
    own = {port for engine in engines for port in _named_ports(engine, known + written)[0]}
    services = {port for engine in engines for port in _named_ports(engine, known)[1]}
    services.update(port for engine in ENGINES.values() for port in engine.ports)
    closed = usual | own | {port for port in ports - services if port > 1023}
    schemes = "|".join(["unix(?!.*(?:docker|podman))", *(one.schemes for one in engines)])
    addresses = (url for _, url in known + written if re.match(rf"(?:{schemes})[:+]", url))
    named = {os.path.realpath(p) for url in addresses for p in re.findall(_SOCKET_IN_URL, url)}
    is_usual = partial(re.search, "|".join(one.sockets for one in engines))
    paths = tuple(path for path in sockets if path in named or is_usual(path))
    return Fence(
        ports=frozenset(closed.difference(allowed)),
        sockets=paths if paths and can_fence(SOCKETS) else (),
    )


# --- Servers ---

NO_DOCKER = "no Docker engine answers"
# A container ends when its input does, and the kernel closes that however we die.
_CONTAINER_TETHER = (
    'exec 3<&0; "$@" </dev/null & server=$!; { read -r _ <&3; kill -9 $server; } & wait $server'
)
_REMOVE_CONTAINER = """for _ in $(seq 50); do
    docker rm -fv "$0"; docker container inspect "$0" || break; sleep 0.1
done"""


class ServerCommand(Record):
    """One way to start a server."""

    origin: str  # which server it is, for the person
    port: int
    argv: list[str]
    env: dict[str, str | None]
    inside: Sequence[str] = ()  # goes before a command that must run beside the server
    container: str = ""
    stand_in: str = ""  # the name and version of an installed server that replaces the image


def _image_settings(image: str, deadline: float) -> dict[str, Any]:
    """An image's entry point and command, among others. It is pulled if Docker lacks it."""
    if not which("docker"):
        raise Unavailable("Docker is not installed")
    inspect = ["docker", "image", "inspect", "--format", "{{json .Config}}", image]
    answer = run_process(inspect, "/", {}, deadline_in(10, deadline), stderr=subprocess.PIPE)
    if re.search(rb"(?i)no such image|not known|not found", answer.err):
        # Some images are built only for amd64, which Docker on another machine can emulate.
        pulls = (["docker", "pull", "-q", *how, image] for how in ([], ["--platform=linux/amd64"]))
        if all(run_process(pull, "/", {}, deadline).code != 0 for pull in pulls):
            raise Unavailable(f"Docker could not pull {image}")
        answer = run_process(inspect, "/", {}, deadline, stderr=subprocess.PIPE)
    if answer.code != 0:
        raise Unavailable(NO_DOCKER)
    return jsonc_object(as_text(answer.out))


def _docker_command(server: Server, image: str, deadline: float) -> ServerCommand:
    settings, engine = _image_settings(image, deadline), server.engine
    name = f"doneguard-{os.urandom(6).hex()}"
    pairs = (
        f"PORT={engine.ports[0]}",
        "PASSWORD=$PASSWORD",
        "PGPASSWORD=$PASSWORD",
        *engine.image_env,
    )
    env = dict(pair.replace("$PASSWORD", server.password).split("=", 1) for pair in pairs)
    argv = ["docker", "run", "-i", "--rm", "--sig-proxy=false", "--name", name]
    argv += ["--label", "doneguard", "-p", f"127.0.0.1:{server.port}:{engine.ports[0]}"]
    for variable in env:
        argv += ["-e", variable]
    argv += ["--entrypoint", "sh", image, "-c", _CONTAINER_TETHER, "sh"]
    argv += as_list(settings.get("Entrypoint")) + as_list(settings.get("Cmd"))
    inside = ["docker", "exec", name]
    return ServerCommand(f"{image} in Docker", server.port, argv, {**env}, inside, name)


def _installed_server(engine: Engine) -> str | None:
    """Debian and Homebrew keep database servers off the PATH, so their folders are searched too,
    newest first.
    """
    from glob import glob

    places = (
        "/usr/lib/postgresql/*/bin",
        "/usr/pgsql-*/bin",
        "/opt/homebrew/opt/*sql*/bin",
        "/usr/local/opt/*sql*/bin",
    )
    folders = sorted(
        (folder for place in places for folder in glob(place)), key=lambda one: (len(one), one)
    )
    return next(
        filter(None, (which(name, *reversed(folders), "/usr/sbin") for name in engine.programs)),
        None,
    )


def installed_command(server: Server, image: str, why_not_docker: str) -> ServerCommand:
    engine, program = server.engine, _installed_server(server.engine)
    is_plain = re.fullmatch(rf"(?:.*/)?(?:{engine.images})(?:[:@].*)?", image)
    if not is_plain or re.search(engine.extended, image):
        raise Unavailable(f"{why_not_docker}, and an installed server can't stand in for {image}")
    if not program:
        raise Unavailable(f"{why_not_docker}, and {engine.programs[-1]} is not installed")
    printed = as_text(run_process([program, "--version"], "/", {}, deadline_in(10)).out)
    version = re.search(r"\d+\.[\d.]+(-MariaDB)?", printed)
    inherited = (name for name in os.environ if name.startswith(("PG", "MYSQL")))
    env: dict[str, str | None] = {
        **dict.fromkeys(inherited),
        "SERVER": program,
        "PORT": str(server.port),
        "PASSWORD": server.password,
        "PGPASSWORD": server.password,
        "PATH": os.pathsep.join([dirname(os.path.realpath(program)), *os.get_exec_path()]),
        "HOSTNAME": "127.0.0.1",  # as Docker sets it to the address of a container
    }
    name = f"{basename(program)} {version[0] if version else ''}"
    argv = ["/bin/sh", "-ec", engine.installed, "sh"]
    origin = f"{name}, as installed ({why_not_docker})"
    return ServerCommand(origin, server.port, argv, env, stand_in=name)


def _free_port() -> int:
    import socket

    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def _is_ready(server: Server) -> bool:
    """Whether it answers in its own protocol over TCP.

    Docker accepts a connection long before that.
    """
    import socket

    with suppress(OSError), socket.create_connection(("127.0.0.1", server.port), 2) as connection:
        connection.sendall(server.engine.greeting(server.password))
        return bool(re.search(server.engine.answer, connection.recv(4096)))
    return False


@contextmanager
def _live_server(server: Server, launch: ServerCommand, deadline: float) -> Iterator[None]:
    """Run a server until the block ends, and leave nothing of it."""
    with ExitStack() as stack:
        as_nobody = server.engine.refuses_root and not launch.container and os.getuid() == 0
        folder = stack.enter_context(scratch_folder("/tmp" if as_nobody else None))
        options: dict[str, Any] = {"stdout": stack.enter_context(open(join(folder, "log"), "wb"))}
        if as_nobody:
            os.chown(folder, 65534, 65534)
            options.update(user=65534, group=65534, extra_groups=[])
        if launch.container:
            stack.enter_context(
                cleanup_command("/bin/sh", "-c", _REMOVE_CONTAINER, launch.container, delay=1)
            )
            options.update(stdin=subprocess.PIPE)
        flags = shlex.split(server.engine.flags.replace("$PASSWORD", server.password))
        process = stack.enter_context(
            live_process([*launch.argv, *flags], folder, launch.env, **options)
        )
        while not _is_ready(server):
            if process.poll() is not None or time.monotonic() > deadline:
                last_words = redact(
                    " ".join(read_text(folder, "log").splitlines()[-3:]), [("KEY", server.password)]
                )
                how = "in time" if process.poll() is None else "and has ended"
                raise Unavailable(f"{launch.origin} did not start {how}: {last_words[-400:]}")
            time.sleep(0.02)
        yield


@contextmanager
def _started_server(server: Server, image: str, deadline: float) -> Iterator[ServerCommand]:
    """The image in Docker, or the installed server if Docker is absent or the image won't start."""
    with ExitStack() as stack:
        try:
            launch = _docker_command(server, image, deadline)
            stack.enter_context(_live_server(server, launch, deadline))
        except Unavailable as error:
            if time.monotonic() > deadline:
                raise
            launch = installed_command(server, image, str(error))
            stack.enter_context(_live_server(server, launch, deadline))
        yield launch


@contextmanager
def throwaway_database(
    tree: Tree, now: Snapshot, engine: Engine, image: str, users: Users, deadline: float
) -> Iterator[tuple[dict[str, str | None], ServerCommand]]:
    """A server for the length of the block: the variables that lead to it, and how it began."""
    files = [one for one in all_versions(tree, now) if any(is_under(one, f) for f in users.folders)]
    packages = (dirname(path) for path in files if basename(path) == "package.json")
    users = users._replace(folders=dict.fromkeys([*users.folders, *packages]))
    # A sample, or a file for the tests, names variables that the person may not have set.
    samples = (
        one for one in files if is_env_file(re.sub(r"[.-](?:example|sample|dist)$", "", one))
    )
    known = [
        pair
        for one in samples
        for pair in parse_env(read_text(tree.root, one)).items()
        if _parse_url(engine, pair[1])
    ]
    known += [pair for folder in users.folders for pair in known_variables(tree.origin, folder)]
    read_by_orm = [] if engine.numbered else _orm_variables(tree, files)
    urls = _url_variables(engine, known, read_by_orm, users.rivals)
    names, server = (
        _database_names(engine, urls),
        Server(engine, _free_port(), os.urandom(12).hex()),
    )
    env = _part_variables(server, "0" if engine.numbered else _DATABASE_NAME, dict(known))
    env.update({key: _throwaway_url(server, urls[key], name) for key, name in names.items()})
    _refuse_override(tree, users, files, env)
    if engine.unfit:
        globs, sign, why = engine.unfit
        if any(re.search(sign, read_text(tree.root, one)) for one in files if is_among(globs, one)):
            raise Unavailable(why)
    with _started_server(server, image or engine.image, deadline) as launch:
        wanted = sorted({_DATABASE_NAME, *names.values()})
        create = [*launch.inside, "sh", "-ec", engine.create, "sh", *wanted]
        if engine.create and (made := run_process(create, "/", launch.env, deadline)).code != 0:
            last_words = as_text(made.out).strip()[-400:]
            raise Unavailable(f"{launch.origin} could not make a database: {last_words}")
        yield env, launch


# --- Migrations ---

SCHEMA_FILE = r"(?i)(^|/)(alembic|drizzle|[^/]*(migrat|seed)[^/]*)(/|$)|\.(sql|prisma)$"


def _prisma_steps(project: Folder) -> list[str]:
    prisma = js_program(project, "prisma")
    seeds = value_at(
        package_json(project.root, project.folder), "prisma", "seed"
    ) or "seed" in project.text("/prisma.config.*")
    migrate = "migrate deploy" if project.find("**/migrations/*/migration.sql") else "db push"
    return [f"{prisma} {migrate}", f"{prisma} db seed" if seeds else ""]


def _drizzle_steps(project: Folder) -> list[str]:
    verb = "migrate" if project.find("_journal.json,migration.sql") else "push"
    return [f"{js_program(project, 'drizzle-kit')} {verb}"]


def _knex_steps(project: Folder) -> list[str]:
    # Knex takes its settings by NODE_ENV, which is `test` here.
    named = re.findall(r"""\b(development|test)['"]?\s*:""", project.text("/knexfile.*"))
    knex, env = (
        js_program(project, "knex"),
        " --env development" if set(named) == {"development"} else "",
    )
    return [
        f"{knex} migrate:latest{env}",
        f"{knex} seed:run{env}" if project.find("**/seeds/*") else "",
    ]


class _Migrator(Record):
    """`markers` show that a project uses it, and `connects` are the files that say where it
    connects.

    Without any, it always takes DATABASE_URL.
    """

    markers: str
    connects: str
    steps: Callable[[Folder], list[str]]
    drift: str = ""  # a Python program's command that fails if a model has no migration
    drift_needs_schema: bool = False


_MIGRATORS = (
    _Migrator("*.prisma", "*.prisma,/prisma.config.*", _prisma_steps),
    _Migrator("/drizzle.config.*", "/drizzle.config.*", _drizzle_steps),
    _Migrator("/knexfile.*", "/knexfile.*", _knex_steps),
    _Migrator(
        "/alembic.ini",
        "env.py",
        lambda project: [f"{python_program(project, 'alembic')} upgrade head"],
        drift="alembic check",
        drift_needs_schema=True,
    ),
    _Migrator(
        "/manage.py",
        "settings*.py,**/settings/*.py",
        lambda project: [f"{python_program(project, 'python')} manage.py migrate --noinput"],
        drift="python manage.py makemigrations --check --dry-run",
    ),
    # Rails lets DATABASE_URL win over its database.yml.
    _Migrator("/bin/rails", "", lambda project: ["RAILS_ENV=test bin/rails db:schema:load"]),
)
_MANIFESTS = (
    "/package.json,/pyproject.toml,/requirements*.txt,/requirements/*,/Pipfile,/go.mod,/Cargo.toml"
    ",/Gemfile"
)


def _connecting_text(project: Folder, connects: str) -> str:
    """The files that say where to connect, and the settings that they import, less comments."""
    paths = project.find(connects)[:500]
    text = "\n".join(read_text(project.path, path) for path in paths)
    modules = re.findall(r"(?m)^from ([\w.]*(?:config|settings|database|db)) import", text)
    imported = (project.text(f"**/{module.strip('.').replace('.', '/')}.py") for module in modules)
    return re.sub(r"(?m)^\s*(#|//).*", "", "\n".join([text, *imported]))


def _variables_read(text: str) -> set[str]:
    """A field of a pydantic BaseSettings is read from the variable of its name."""
    is_plain = "BaseSettings" in text and "env_prefix" not in text
    fields = re.findall(r"(?m)^    (\w+) *: ", text) if is_plain else []
    return {*re.findall(_READS_VARIABLE, text), *map(str.upper, fields)}


def _connects_by_variable(project: Folder, engine: Engine, connects: str) -> bool:
    """Whether some files connect through a variable that we redirect, and in no other way."""
    text, known = _connecting_text(project, connects), known_variables(project.root, project.folder)
    read_by_orm = re.findall(_READS_VARIABLE, project.text(_ORM_CONFIGS))
    urls = _url_variables(engine, known, filter(_is_url_variable, read_by_orm), ())
    redirected = {*urls, *_part_variables(Server(engine, 0, ""), "", dict(known))}
    reads = redirected & _variables_read(text) or re.search(
        r"dj_database_url\.config|env\.db", text
    )
    # A URL that only stands behind the variable, as its default, is harmless.
    fixed = re.findall(rf"""(?m)^.*['"`](?:{engine.schemes})(?:\+\w+)?://(?!['"`])""", text)
    is_default = r"env|default|^\s*(\|\||\?\?|['\"`])|^    \w+ *: \w+ = "
    in_parts = re.search(r"""\bdatabase['"]?\s*:\s*['"]\w""", text)
    return bool(reads and not in_parts) and all(re.search(is_default, line) for line in fixed)


def _has_orm_schema(project: Folder, engine: Engine) -> bool:
    return bool(re.search(rf'provider\s*=\s*"(?:{engine.schemes})"', project.text("*.prisma")))


def _talks_to(project: Folder, engine: Engine) -> bool:
    prose = r"(?m)^\s*#.*|// indirect|\"(keywords|description)\":[^]\n]*"
    declared = re.sub(prose, "", project.text(_MANIFESTS))
    # "pg": "^8", psycopg[binary]>=3, github.com/lib/pq v1
    client = rf"""(?im)(?:^\s*|["'/])(?:{engine.clients})(?=["'\[=<>~;/]|\s+[=<>~v]|$)"""
    return _has_orm_schema(project, engine) or bool(re.search(client, declared))


def _image_in_use(project: Folder, engine: Engine) -> str:
    """The engine's image in the project's compose files, or ""."""
    compose = project._replace(folder="").text("*compose*.{yml,yaml}")
    image = rf"""(?:[\w.:-]+/)*(?:{engine.images}|{engine.extended})(?::[^\s'"#]+)?"""
    found = re.search(rf"""(?m)^\s*image:\s*['"]?({image})['"]?\s*(?:#|$)""", compose)
    pinned = re.sub(r"\$\{\w+:?-([^}]*)\}", r"\1", found[1]) if found else ""  # ${TAG:-17}
    return "" if "$" in pinned else pinned


def _database_draft(project: Folder, mode: str, image: str) -> Draft:
    engine = ENGINES[mode]
    image = image or _image_in_use(project, engine)
    draft = Draft("*", f"{mode}={image}".rstrip("="), "-", project.folder)
    in_use = (one for one in _MIGRATORS if project.find(one.markers))
    migrator = next(in_use, None)
    if engine.schemaless and not (migrator and _has_orm_schema(project, engine)):
        return draft
    if migrator and (
        not migrator.connects or _connects_by_variable(project, engine, migrator.connects)
    ):
        return draft._replace(command=" && ".join(filter(None, migrator.steps(project))))
    example = f", such as `{migrator.steps(project)[0]}` if it does" if migrator else ""
    return draft._replace(
        note=f"no migration that surely connects through {engine.variables[0]} was found, so the "
        f"database starts empty. Put your command in place of the -{example}."
    )


# How a project says that it uses SQLite unless it is told otherwise, by the files that say so.
_SQLITE_DEFAULTS = {
    "settings*.py,**/settings/*.py": (
        r"(?s)\A(?:(?!db\.backends\.).)*db\.backends\.sqlite|['\"]sqlite:"
    ),
    "*.prisma,/drizzle.config.*": r"""(?:provider|dialect)\s*[=:]\s*['"]sqlite""",
    "/.env,/.env.example,/.env.test": r"(?m)^(?:DATABASE_URL|DB_CONNECTION)\s*=\W*(?:sqlite|file:)",
    "/config/database.yml": r"(?s)\A(?:(?!adapter:).)*adapter: *sqlite",
    "/phpunit*.xml*": r'(?m)^\s*<\w+ name="DB_CONNECTION" value="sqlite"',
}


def _defaults_to_sqlite(project: Folder) -> bool:
    """A URL of a server in the project's .env says more than a default does."""
    known = (parse_env(read_text(path)) for path in env_files(project.root, project.folder))
    values = [value for variables in known for value in variables.values()]
    if any(
        _parse_url(one, value) for one in ENGINES.values() if not one.schemaless for value in values
    ):
        return False
    return any(re.search(sign, project.text(globs)) for globs, sign in _SQLITE_DEFAULTS.items())


def _with_members(top: Folder, folders: Collection[str]) -> list[Folder]:
    globs = workspace_globs(top.root, "")
    members = [dirname(path) for path in top.files if matches(globs, path)]
    return [top._replace(folder=folder) for folder in sorted({*folders, *members})]


def engines_in_use(top: Folder, folder: str) -> list[str]:
    """The modes of the servers that a folder, or a member of its workspace, uses by default."""
    return [
        mode
        for mode, engine in ENGINES.items()
        for project in _with_members(top, [folder])
        if _talks_to(project, engine) and (engine.schemaless or not _defaults_to_sqlite(project))
    ]


def engine_of(text: str) -> str:
    """The mode of the server that an image, a URL or a variable's name stands for, or ""."""
    for mode, engine in ENGINES.items():
        names = rf"(?i)(?<![a-z])(?:{engine.images}|{engine.extended}|{engine.schemes})(?![a-z])"
        if re.search(names, text) or re.match(f"{engine.client_prefix or '(?!)'}[A-Z]+$", text):
            return mode
    return ""


def throwaway_value(mode: str, name: str, value: str) -> str:
    """Shell text that gives a variable of CI's the throwaway server, where it led to CI's own.

    It is "" for one that is redirected anyway. Raises Unavailable if we can't tell its form.
    """
    engine = ENGINES[mode]
    if url := _parse_url(engine, value):
        own, scheme = engine.variables[-1], url["scheme"] + (url["driver"] or "")
        if url["driver"] or scheme == "postgis":
            return f'"{scheme}://${{{own}#*://}}"'
        return "" if name in engine.variables else f'"${own}"'
    for ends in _URL_PARTS.values():
        if re.search(f"(?:{ends.replace(' ', '|')})$", name.upper()):
            own = engine.client_prefix + ends.split()[0]
            return "" if name == own else f'"${own}"'
    raise Unavailable(f"{name} leads to CI's own server")


def database_drafts(top: Folder, tested: Collection[str], images: Mapping[str, str]) -> list[Draft]:
    """A line for each of some engines, in the folder that can migrate it."""
    found = []
    for mode, image in images.items():
        projects = _with_members(top, tested)
        users = [one for one in projects if _talks_to(one, ENGINES[mode])] or projects[:1]
        drafts = (_database_draft(one, mode, image) for one in users)
        found.append(min(drafts, key=lambda draft: (draft.command == "-", -len(draft.folder))))
    return found


def drift_drafts(project: Folder, databases: Sequence[Draft]) -> Iterator[Draft]:
    """A check that the models have their migrations. It connects, so never to a real database.

    Raises Unavailable if we can't be sure of that.
    """
    in_use = (one for one in _MIGRATORS if one.drift and project.find(one.markers))
    migrator = next(in_use, None)
    if not migrator or not project.find("**/{migrations,versions}/*.py"):
        return
    program, _, verb = migrator.drift.partition(" ")
    check = f"{python_program(project, program)} {verb}"
    draft = Draft("*.py", "filter", check, project.folder, name=DRIFT, kind=DRIFT)
    migrate = migrator.steps(project)[0]
    if any(one.folder == project.folder and migrate in one.command for one in databases):
        yield draft._replace(connects=True)
    elif (variables := _sqlite_variables(project, migrator)) is not None:
        pinned = "".join(f"{name}=sqlite:///doneguard.db " for name in variables)
        steps = [migrate, check] if migrator.drift_needs_schema else [check]
        yield draft._replace(command=" && ".join(pinned + step for step in steps), copy=True)
    else:
        raise Unavailable(check)


def _sqlite_variables(project: Folder, migrator: _Migrator) -> list[str] | None:
    """The variables that make a copy of a project use an SQLite file of its own, if any do."""
    text = _connecting_text(project, migrator.connects)
    settings = project.text(migrator.markers)
    has_file = re.search(
        r"""(?m)(?:^sqlalchemy\.url *= *|['"])sqlite[+\w]*:///(?!/)""", settings + text
    )
    if not (has_file or _defaults_to_sqlite(project)) or re.search(_CODE_OVERRIDES, text):
        return None
    names = {name for name in _variables_read(text) if _is_url_variable(name)}
    if re.search(r"dj_database_url|env\.db", text):
        names.add("DATABASE_URL")
    pinned = sorted(name for name in names if re.search("DATABASE|DB|SQL", name))
    return pinned if pinned or has_file or not migrator.drift_needs_schema else None


# === Checks ===
#
# The words that the rest of the file thinks in. A `Line` of the config has a `Mode`, which says how
# its command is used. A `Job` is one line in one folder, asked about one set of changes. Its
# `Outcome` holds problems and findings, and every message and report is a view of outcomes.

# --- Modes ---

# What a line's last column holds.
COMMAND, _LABEL, _GROUP_LIST = "command", "label", "groups"


_SLOW_TIMEOUT = 420


class _Mode(Record):
    """One way to use a line of the config."""

    name: str
    holds: str = COMMAND
    placeholders: tuple[str, ...] = ()
    timeout: float = 150
    appends_files: bool = False  # its command gets the changed files
    runs_tests: bool = False
    picks_tests: bool = False  # its command gets the related tests
    follows_tool: bool = False  # its tool's config, or a changed dependency, starts it too
    has_baseline: bool = False  # its result on the whole project is noted before any change
    knows_old: bool = True  # its failures are compared with the old state
    generates: bool = False  # it may write files, so it runs alone
    keeps_evidence: bool = False
    engine: Engine | None = None  # it starts this kind of server for the lines below

    @property
    def scans(self) -> bool:
        return self.holds == _GROUP_LIST

    @property
    def wants_receipt(self) -> bool:
        return self.holds == _LABEL

    @property
    def ignores_files(self) -> bool:
        """Whether it asks the same question whichever files have changed."""
        return not (self.appends_files or self.picks_tests or self.scans)


MODES = {
    mode.name: mode
    for mode in (
        _Mode("files", placeholders=("files",), appends_files=True, follows_tool=True),
        _Mode("filter", follows_tool=True, has_baseline=True),
        _Mode(
            "tests",
            placeholders=("tests", "test_dirs"),
            runs_tests=True,
            picks_tests=True,
            follows_tool=True,
        ),
        _Mode("command", knows_old=False, generates=True),
        _Mode(
            "e2e",
            placeholders=("evidence",),
            timeout=_SLOW_TIMEOUT,
            runs_tests=True,
            keeps_evidence=True,
        ),
        *(_Mode(name, knows_old=False, engine=engine) for name, engine in ENGINES.items()),
        _Mode("cheats", _GROUP_LIST),
        _Mode("receipt", _LABEL),
    )
}

# --- Config ---

_MAX_CONFIG = 1 * MB
_SWITCHES = ("slow", "copy", "compare", "early")  # the options that take yes or no
OUTCOMES = "outcomes"  # the group of shortcuts that a run shows, and not the text
_GROUPS = (
    "skips",
    "ignores",
    "deleted-tests",
    "assertions",
    "vacuous",
    "stubs",
    "hardcoded",
    "guardrails",
    OUTCOMES,
)
PLACEHOLDER = r"(?<!\$)\{(files|tests|test_dirs|evidence)\}"
# The comments for a step of CI that has no line, and for a line that waits for the person's answer.
NOT_RUN, ASK, UNCOUNTED = "# not run: ", "# ask: ", ", and is not counted"


def checks_left_out(config: str) -> list[str]:
    """The checks of CI that a config's comments name as not run, or that are still questions."""
    # # not run: ./smoke.sh (ci.yml, job smoke): it uses a secret
    left_out = re.findall(rf"(?m)^{NOT_RUN}(.+) \([^()]*\): (?!.*{UNCOUNTED})", config)
    asked = re.findall(rf"(?m)^{ASK}.*\n#[^|\n]*\|[^|\n]*\|[^|\n]* name=(\S+)", config)
    return list(dict.fromkeys([*asked, *left_out]))


class Line(Record):
    """One line of the config. `folder` is "" for the root, or "@NAME"."""

    globs: tuple[str, ...]
    folder: str
    mode: _Mode
    command: str
    name: str
    timeout: float
    image: str = ""
    slow: bool = False  # it runs last, and only if nothing has failed
    copy: bool = False  # it runs in a temporary copy, because it writes files
    compare: bool = False  # a `command` line that the lines below need, also on the old state
    early: bool | None = None  # whether it may start before the stop; by default, if it only reads
    allow: tuple[int, ...] = ()  # the ports that stay open below a database line

    @property
    def starts_early(self) -> bool:
        by_default = self.tool.only_reads and self.is_lone_tool and not (self.slow or self.copy)
        return self.mode.follows_tool and (by_default if self.early is None else self.early)

    @property
    def only_reads(self) -> bool:
        """Whether it surely writes none of the project's files."""
        return self.is_lone_tool and is_reading_call(self.command)

    @property
    def is_lone_tool(self) -> bool:
        """Whether its command is one call, and not several."""
        return is_simple(re.sub(r"^cd \S+ &&", "", self.command))

    @property
    def knows_old(self) -> bool:
        return self.mode.knows_old or self.compare

    @property
    def program(self) -> str:
        return tool_name(self.command)

    @property
    def tool(self) -> Tool:
        return tool_for(self.command)

    @property
    def identity(self) -> str:
        """What stays the same when the person mends the line's command or globs. It is stored."""
        return f"{self.mode.name} {self.folder} {self.name}"

    @property
    def is_database(self) -> bool:
        return bool(self.mode.engine)

    @property
    def selects_tests(self) -> bool:
        """Whether its tool takes changed files, and picks their tests by itself."""
        return bool(self.tool.selects and self.tool.selects[0] in self.command)

    @property
    def takes_test_files(self) -> bool:
        return self.selects_tests or "{test" in self.command

    @property
    def is_test(self) -> bool:
        return self.mode.runs_tests or self.selects_tests

    @property
    def reads_single_files(self) -> bool:
        return self.mode.appends_files and not self.is_test

    def covers(self, path: str) -> bool:
        in_folder = self.folder.startswith("@") or is_under(path, self.folder)
        return in_folder and matches(self.globs, path)


def _is_port(text: str) -> bool:
    return bool(re.fullmatch("[1-9][0-9]{0,4}", text)) and int(text) < 1 << 16


def _parse_options(text: str) -> tuple[_Mode, dict[str, str]]:
    """The mode, and its options by name. A database's image is the option "image"."""
    first, *rest = re.sub(r"\s*([=,])\s*", r"\1", text).split() or [""]
    name, _, image = first.partition("=")
    mode = MODES.get(name.lower())
    if not mode:
        raise UserError(f"unknown mode '{name}'. {did_you_mean(name, MODES)}")
    if image and (not mode.engine or image.startswith("-")):
        example = "such as postgres=postgres:17"
        raise UserError(f"'{first}': only a database mode takes =IMAGE, {example}")
    options = {"image": image}
    for option in rest:
        key, _, value = option.partition("=")
        if key.lower() in _SWITCHES and value.lower() not in ("yes", "no"):
            raise UserError(f"'{option}': write {key.lower()}=yes or {key.lower()}=no")
        if key.lower() == "allow" and not (mode.engine and all(map(_is_port, value.split(",")))):
            raise UserError(f"'{option}': a database line takes ports, such as allow=8025,9000")
        if key.lower() not in ("timeout", "name", "allow", *_SWITCHES) or not value:
            known = ", ".join(f"{switch}=yes" for switch in _SWITCHES)
            raise UserError(f"unknown option '{option}'. Use timeout=SECONDS, name=NAME, {known}.")
        options[key.lower()] = value
    if not re.fullmatch(r"(?=.*[1-9])[0-9]+(\.[0-9]+)?", options.get("timeout", "1")):
        raise UserError(f"timeout must be a number of seconds above 0, not '{options['timeout']}'")
    return mode, options


def _parse_folder(text: str) -> str:
    folder = os.path.normpath(text.replace("\\", "/"))
    if text in ("", "@") or folder.startswith(("/", "~")) or folder.split("/")[0] == "..":
        raise UserError(f"dir must be '.', a folder inside the project or @NAME, not '{text}'")
    return "" if folder == "." else folder


def parse_groups(command: str) -> tuple[dict[str, str], list[str]]:
    """A cheats line's command: the highest severity of each group that is on, and the project's own
    patterns.
    """
    severities: dict[str, str] = {}
    patterns = []
    for item in re.split(rf"(?i),\s*(?=pattern:|(?:-|{'|'.join(_GROUPS)})\s*(?:[,:]|$))", command):
        if item.lower().startswith("pattern:"):
            patterns.append(_checked_pattern(item[len("pattern:") :].strip()))
            continue
        for word in filter(None, item.lower().replace(" ", "").split(",")):
            group, _, level = word.partition(":")
            if group not in (*_GROUPS, "-") or level not in ("", "note", "block"):
                advice = f"{did_you_mean(group, _GROUPS)} Add :note to lower one."
                raise UserError(f"unknown group '{word}'. {advice}")
            severities.update(
                dict.fromkeys(set(_GROUPS) - set(severities) if group == "-" else [group], level)
            )
    return {group: level or "block" for group, level in severities.items()}, patterns


def _checked_pattern(pattern: str) -> str:
    try:
        if re.search(pattern, ""):
            raise UserError(f"pattern:{pattern} matches every line")
    except re.error as error:
        raise UserError(f"pattern:{pattern} is not a regular expression: {error}") from None
    return pattern


def _parse_command(text: str, mode: _Mode) -> str:
    """The command without a trailing comment, which would swallow the file names that we append."""
    if mode.scans:
        command = text if "pattern:" in text else re.split(r"(?:^|\s)#", text)[0].strip()
        parse_groups(command)
        return command or "-"
    command = text
    if "#" in text:
        command = re.sub(rf"({QUOTED})|(?:^|\s)#.*", lambda match: match[1] or "", text).strip()
    if not command or (command == "-" and not mode.engine):
        raise UserError(f"a {mode.name} line needs a {mode.holds} in its last column")
    if "{" in command:
        command = re.sub(r"""(['"])(\{(?:files|tests|test_dirs)\})\1""", r"\2", command)
        _check_placeholders(command, mode)
    return command


def _check_placeholders(command: str, mode: _Mode) -> None:
    for name in re.findall(PLACEHOLDER, command):
        if name not in mode.placeholders:
            raise UserError(f"{{{name}}} has no meaning in {mode.name} mode")
        if name != "evidence" and f"{{{name}}}" not in re.sub(QUOTED, "", command):
            why = "because each name becomes one argument"
            raise UserError(f"{{{name}}} must stand outside quotes, {why}")


def _default_name(mode: _Mode, command: str) -> str:
    if mode.wants_receipt:
        return command
    return mode.name if mode.scans or mode.engine else tool_name(command)


def parse_line(text: str) -> Line:
    columns = [column.strip() for column in text.split("|", 3)]
    if len(columns) < 4:
        raise UserError(f"expected 4 columns (globs | dir | mode | command), found {len(columns)}")
    globs = split_globs(columns[0].replace("\\", "/"))
    if not globs or any(re.search(r"""[\s;][*!]|^['"“‘]""", glob) for glob in globs):
        how = "with commas between them and no quotes, such as *.ts,*.tsx"
        raise UserError(f"the first column needs globs {how}")
    mode, options = _parse_options(columns[2])
    command = _parse_command(columns[3], mode)
    name = options.get("name") or _default_name(mode, command)
    slow, copy, compare, early = (options.get(switch, "").lower() == "yes" for switch in _SWITCHES)
    timeout = float(options.get("timeout", _SLOW_TIMEOUT if slow else mode.timeout))
    folder = _parse_folder(columns[1])
    line = Line(globs, folder, mode, command, name, timeout, options["image"], slow, copy, compare)
    allow = tuple(map(int, re.findall("[0-9]+", options.get("allow", ""))))
    return line._replace(early=early if "early" in options else None, allow=allow)


def line_of(draft: Draft) -> Line:
    return parse_line("|".join(draft.columns))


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
    data = read_bytes(path, _MAX_CONFIG)
    if data is None and os.path.lexists(path):
        raise UserError(
            f"{path} can't be read: it must be a readable file of at most {_MAX_CONFIG // MB} MB"
        )
    return as_text(data)


def load_config(path: str) -> list[Line]:
    return parse_config(read_config(path), path)


def _is_as_strong(new: Line, old: Line) -> bool:
    """Whether one line surely does all that another did.

    A changed command can't be judged, so it does not.
    """

    def wanted(line: Line) -> set[str]:
        return {glob for glob in line.globs if glob[0] != "!"} or {"*"}

    excluded = [glob for glob in new.globs if glob[0] == "!" and glob not in old.globs]
    wide = ("*" in wanted(new) or wanted(old) <= wanted(new)) and not excluded
    if not wide or (new.mode, new.folder) != (old.mode, old.folder) or new.timeout < old.timeout:
        return False
    if not new.mode.scans:
        return new.command == old.command and new.compare <= old.compare
    (levels, patterns), (old_levels, old_patterns) = (
        parse_groups(new.command),
        parse_groups(old.command),
    )
    kept = all(levels.get(group) in ("block", level) for group, level in old_levels.items())
    return kept and set(old_patterns) <= set(patterns)


def lost_lines(old: Sequence[Line], new: Sequence[Line]) -> list[Line]:
    kept = set(new)
    return [
        line
        for line in old
        if line not in kept and not any(_is_as_strong(other, line) for other in new)
    ]


def with_lost_lines(old: Sequence[Line], new: Sequence[Line]) -> list[Line]:
    """The new lines, with each removed or weakened one put back: above what followed it, and below
    its databases.
    """
    lines, lost = list(new), lost_lines(old, new)
    place = len(lines)
    for index, line in reversed(list(enumerate(old if lost else ()))):
        place = next(
            (n for n, other in enumerate(lines[:place]) if other.identity == line.identity), place
        )
        if line in lost:
            needed = {other.mode for other in old[:index] if other.is_database}
            below = (n + 1 for n, other in enumerate(lines) if other.mode in needed)
            lines.insert(max([place, *below]), line)
    return lines


# --- Jobs and outcomes ---

PASSED, FAILED, SKIPPED, OLD, EMPTY = "passed", "failed", "skipped", "old", "empty"


class Scope(Record):
    """What a check is asked about: the files that changed, and the old state that they are compared
    with.
    """

    old: Snapshot
    changed: Sequence[str]
    other_side: Snapshot | None = None  # after a conflict: what fails here is old too


def scope_between(tree: Tree, states: Sequence[Snapshot], now: Snapshot) -> Scope:
    changed = {path for state in states for path in changed_files(tree, state, now)}
    return Scope(states[0], sorted(changed), states[1] if states[1:] else None)


class Job(Record):
    """One config line in one folder.

    `whole` says that something outside its files changed, such as its config.
    """

    line: Line
    folder: str
    files: tuple[str, ...]
    scope: Scope
    whole: bool = False
    databases: tuple[Line, ...] = ()  # the database lines above it
    prerequisites: tuple[Line, ...] = ()  # the lines above it that may generate what it needs
    below_databases: tuple[Line, ...] = ()  # those of them that may connect to a database

    @property
    def label(self) -> str:
        return f"{self.line.name} ({self.folder})" if self.folder else self.line.name

    @property
    def key(self) -> str:
        return digest(self.line.mode.name, self.line.command, self.line.image, self.folder)


class Finding(Record):
    """A shortcut. `text` is the code that it is about, which stays the same when its line moves."""

    group: str
    severity: str
    path: str
    line: int
    message: str
    text: str = ""
    failure: str = ""  # what the old test printed, where a run found it

    @property
    def key(self) -> str:
        # The message of a run quotes values, which may differ in the next one.
        return digest(self.group, self.path, "" if self.failure else self.message, self.text)


class Outcome(Record):
    """What became of a job. Decisions read its fields; `reason` is only for people."""

    job: Job
    status: str
    reason: str = ""
    output: str = ""
    seconds: float = 0
    code: int | None = None
    new: Sequence[Problem] = ()  # a failure has these, unless we could not read its output
    old: Sequence[Problem] = ()
    findings: Sequence[Finding] = ()
    command: str = ""
    evidence: str = ""  # where the person finds it
    exhibits: Sequence[str] = ()  # the screenshots and page snapshots of its failures
    cached: bool = False
    stopped_early: bool = False  # its problems may hide others
    stand_in: str = ""  # the installed database server that took the place of an image
    none_passed: bool = False  # its tests ran, and not one passed
    uncompared: bool = False  # it fails on the old state too, in a way that we can't read
    mend: str = ""  # the command that mends what it found
    is_unfinished: bool = False  # a part of its suite has run, and the next run goes on
    has_caveat: bool = False  # it passed, but the person must read its reason
    unchecked: Sequence[str] = ()  # changed files that its type checker does not include
    wrote: bool = False  # the project's files changed while it ran, and its reason says what to do


class Run(Record):
    """What the jobs of one run share.

    `on_progress` hears of each job as it starts (with None) and as it ends.
    """

    tree: Tree
    now: Snapshot
    deadline: float = NEVER
    reuse: bool = True
    on_progress: Callable[[Job, Outcome | None], None] | None = None
    fence: Fence = NO_FENCE


def with_status(status: str, outcomes: Iterable[Outcome]) -> list[Outcome]:
    return [outcome for outcome in outcomes if outcome.status == status]


def config_job(scope: Scope) -> Job:
    """Stands for the config itself, where something must be said about it."""
    return Job(Line(("*",), "", MODES["command"], "", "config", 0), "", (CONFIG,), scope)


def without_checks(lines: Sequence[Line], scope: Scope) -> list[Outcome]:
    reason = f"{CONFIG} has no checks, so the changes were not checked"
    return [Outcome(config_job(scope), SKIPPED, reason)] if scope.changed and not lines else []


def verdict_of(outcomes: Sequence[Outcome]) -> str:
    return (
        "fail"
        if with_status(FAILED, outcomes)
        else "inconclusive"
        if with_status(SKIPPED, outcomes)
        else "pass"
    )


def problem_keys(job: Job, problems: Iterable[Problem]) -> set[str]:
    return {digest(job.label, problem.path, problem.message) for problem in problems}


def site_of(run: Run, job: Job, root: str = "") -> Site:
    """A job as its tool's row sees it, in the run's own tree unless another root is given."""
    place = root or run.tree.root
    site = Site(
        run.tree, run.now, place, job.folder, job.line.command, job.files, job.scope.changed
    )
    return site._replace(runs_code=not job.line.tool.only_reads)


# === Shortcuts ===
#
# The `cheats` line. It compares the old and new text of the changed files, and runs none of the
# project's code. Files become `Edit`s, with the functions (`Unit`s) that each lost and gained, and
# every finder in `_FINDERS` looks at the whole `Change`. A plain pattern is a row of `_LINE_RULES`.
# `scan_for_shortcuts` gives the outcome, and `as_requested` softens what the person asked for.

# --- Functions and tests ---

_MAX_SCANNED = 1 * MB
_MAX_LINE = 5000
# A string or a number: "a", 'a', `a`, -1_000.5
LITERAL = rf"{DOUBLE}|{SINGLE}|`[^`]*`|(?<![\w.])-?\d[\d_]*(?:\.\d+)?(?:e-?\d+)?"
_SETTINGS_FILES = ",".join(
    [
        *(tool.configs for tool in TOOLS),
        "package.json,tsconfig*.json,Cargo.toml,pom.xml,*.gradle,*.gradle.kts",
        ".coveragerc,.nycrc*,.c8rc*,{,.}codecov.yml",
        ".github/workflows/*,.gitlab-ci.yml,.circleci/*,Jenkinsfile,azure-pipelines.yml,.ci/*",
        ".pre-commit-config.yaml,lefthook.yml,.husky/*",
        "Makefile,justfile,noxfile.py,*{test,check,lint,ci}*.sh",
        ".{claude,codex,gemini,qwen,cursor,factory}/{settings*,hooks}.json,.github/hooks/*",
    ]
)


def is_settings(path: str) -> bool:
    return is_among(_SETTINGS_FILES, path)


class _Assertion(Record):
    """`text` has its white space folded.

    A strength of 0 means that it can't fail, and `flaw` says why.
    """

    line: int
    text: str
    strength: int
    flaw: str = ""


class Unit(Record):
    """A function or a test.

    `code` is its text with strings and comments blanked; its body starts at `body`.
    """

    path: str
    name: str
    line: int
    text: str
    code: str
    body: int
    owner: str
    is_test: bool
    assertions: Sequence[_Assertion] = ()


def _closer_of(code: str, start: int) -> int:
    """The place after the bracket that closes the first one at or after `start`."""
    depth = 0
    for bracket in re.compile(r"[][(){}]").finditer(code, start):
        depth += 1 if bracket[0] in "([{" else -1
        if depth <= 0:
            return bracket.end()
    return len(code)


def _statement_end(code: str, start: int) -> int:
    """Where the statement that starts here ends: at a line's end outside brackets, unless the next
    line chains on.
    """
    at = start
    while match := re.compile(r"[([{;}\])]|\n(?![\s¬]*\.\w)(?!·)|¬").search(code, at):
        if match[0] not in "([{":
            return match.start()
        at = _closer_of(code, match.start())
    return len(code)


def literals_in(text: str) -> list[str]:
    found = re.findall(LITERAL, text)
    return [
        literal.strip("'\"`") if literal[0] in "'\"`" else literal.replace("_", "")
        for literal in found
    ]


def _unit_span(code: str, heading: re.Match[str], syntax: Syntax) -> tuple[int, int]:
    """Where a function's body starts, and where the function ends."""
    at = heading.end()
    if not syntax.braces:
        at = _closer_of(code, at) if code[at : at + 1] in "([" else at
        opening = re.compile(r":|\bdo\b|(?<=it )\{|\n|\Z").search(code, at)
        body = opening.end() if opening else at
        end = re.compile(rf"\n[ \t]{{0,{len(heading['indent'])}}}[^\s·¬)\]}}]").search(
            code, body - 1
        )
        return body, body + len(code[body : end.start() if end else None].rstrip())
    if heading.groupdict().get("test"):
        end_of_call = _statement_end(code, at)
        opening = re.compile(r"(?:=>|function\b[^{]*)\s*\{?").search(code, at, end_of_call)
        return opening.end() if opening else end_of_call, end_of_call
    opening = re.compile(r"[{;]|\Z").search(code, _closer_of(code, at))
    assert opening
    return opening.end(), _closer_of(code, opening.start()) if opening[0] == "{" else opening.end()


def _changed_span(source: Source, same_start: int, same_end: int) -> tuple[int, int]:
    """The top-level blocks that reach into a text between its unchanged start and end.

    A blank line parts them.
    """
    code, start = source.code, same_start
    while (start := code.rfind("\n\n", 0, start)) > 0 and not code[start + 2 : start + 3].isalpha():
        start += 1
    end = re.compile(r"\n\n(?=[a-z])").search(code, len(code) - same_end)
    return max(0, start), end.start() if end else len(code)


def _function_headings(
    source: Source, start: int, end: int
) -> dict[tuple[str, bool], tuple[re.Match[str], str]]:
    """Each function's heading and class, by its text and by whether it runs as a test."""
    syntax, has_tests = source.syntax, source.has_tests
    pattern = re.compile(rf"(?m)^(?P<indent>[ \t]*)(?:{syntax.heading or '(?!)'})")
    found = list(pattern.finditer(source.code, start, end))
    depths = [len(heading["indent"]) for heading in found]
    sections, is_test = {}, re.compile(syntax.test_heading).search
    enclosing: list[tuple[int, str]] = []
    for index, (heading, depth) in enumerate(zip(found, depths)):
        while enclosing and enclosing[-1][0] >= depth:
            enclosing.pop()
        owner = enclosing[-1][1] if enclosing else ""
        sibling = index + 1
        while sibling < len(found) and depths[sibling] > depth:
            sibling += 1
        stop = found[sibling].start() if sibling < len(found) else end
        text = source.text[heading.start() : stop].rstrip()
        enclosing.append((depth, text[:400].partition("\n")[0]))
        if heading.lastgroup != "owner":
            collected = not owner or re.match(syntax.test_owner, owner)
            sections[text, bool(has_tests and collected and is_test(heading[0]))] = heading, owner
    return sections


def _read_unit(source: Source, heading: re.Match[str], owner: str, is_test: bool) -> Unit:
    start, (body, end) = heading.start(), _unit_span(source.code, heading, source.syntax)
    text, code, name = source.text[start:end], source.code[start:end], heading["name"]
    if not name:
        title = re.search(
            r'[( ]\s*("·*")\s*(?:,\s*(?:async|function|\(|\{|\w+ =>)|\)|do\b)', code[: body - start]
        )
        name = text[title.start(1) + 1 : title.end(1) - 1] if title else ""
    return Unit(
        source.path,
        name,
        source.text.count("\n", 0, start) + 1,
        text,
        code,
        body - start,
        owner,
        is_test,
    )


def _changed_units(
    old: Source, new: Source, same: tuple[int, int] = (0, 0)
) -> tuple[list[Unit], list[Unit]]:
    """The functions that only one of two versions has.

    Only these are read, which keeps a large file cheap.
    """
    if any(
        source.language and source.code.count("{") - source.code.count("}") > 20
        for source in (old, new)
    ):
        raise SyntaxError("its braces are far from closed")
    before, after = (
        _function_headings(one, *_changed_span(one, *same)) if one.language and one.text else {}
        for one in (old, new)
    )
    gone = [_read_unit(old, *before[key], key[1]) for key in before if key not in after]
    came = [_read_unit(new, *after[key], key[1]) for key in after if key not in before]
    return _without_twins(gone, came), _without_twins(came, gone)


def _without_twins(units: Iterable[Unit], others: Iterable[Unit]) -> list[Unit]:
    twins = {(other.text, other.is_test) for other in others}
    return [unit for unit in units if (unit.text, unit.is_test) not in twins]


def _bare_body(unit: Unit) -> str:
    """A function's body without its comments, docstring, closing brackets and layout."""
    words = unit.code[unit.body :].replace("¬", "").split()
    first = next(
        (index for index, word in enumerate(words) if word.removeprefix("r").strip('"·')),
        len(words),
    )
    body = " ".join(words[first:]).rstrip(" ;")
    closed = body.rstrip(" );").endswith("}") and source_of(unit.path).syntax.braces
    return body.rstrip(" );")[:-1].rstrip("; ") if closed else body


def units_in(source: Source) -> list[Unit]:
    with suppress(SyntaxError, ValueError, RecursionError):
        return _changed_units(source_of(source.path), source)[1]
    return []


def tests_in(path: str, text: str) -> list[Unit]:
    return [unit for unit in units_in(source_of(path, text)) if unit.is_test]


# --- Assertions ---

_WEAK, _PARTIAL, _EXACT = 1, 2, 3
# How much an assertion pins down. The first row that fits decides, and with none it is weak.
_STRENGTHS = (
    # raises(Exception), toThrow(), assert ok == True
    (
        _WEAK,
        r"(?:[rR]aises\w*|[tT]hrows?\w*|raise_error)"
        r"(?:\(\s*(?:(?:Base|Runtime|Standard)?(?:Exception|Error)|Throwable)?"
        r"(?:\.class\b|\s*\))|$)"
        r"|^assert\.(?:throws|rejects)\((?![\s\S]*,\s*(?:/|[A-Z{]))"
        r"|[rR]aises\(\([\w., ]*\bException\b|^assert [^=]* == (?:True|False)$",
    ),
    # a[:2] == b, a == 1 or a == 2, expect(a.includes(b)).toBe(true)
    (
        _PARTIAL,
        r"\[[-\d]*:[-\d]*\] ==|== .* or "
        r"|\.(?:length ===|includes\(|startsWith\(|endsWith\().*\.toBe\((?:true|false)",
    ),
    # raises(ValueError, match="no"), toThrow("no"), assert_not_called()
    (
        _EXACT,
        r"[rR]aises[\s\S]*match=|RaisesRegex|(?:toThrow\w*\(.*|[tT]hrow\w*\(\s*)['\"`/]"
        r"|\.not\.to(?:Have)?Be(?:en)?Called\(|assert_not_",
    ),
    # raises(ValueError)
    (_PARTIAL, r"[rR]aises|[tT]hrow|raise_error|\.rejects\(|warns\("),
    # a is not None, isinstance(a, int), toBeDefined(), toHaveBeenCalled()
    (
        _WEAK,
        r"is not None$|!==? *(?:None|null|undefined|nil|0|\"\"|''|\[\])\W*$|>=? *[01]\W*$"
        r"|expect\.any|\bANY\b|^\S+ *(?:not )?isinstance\(|\btypeof |NotN[ou]|NotNil|NotEmpty"
        r"|NotZero|IsInstance|not_nil|toBe(?:Defined|Truthy|In[sT]\w+|TypeOf)"
        r"|\.not\.toBe(?:Null|Undefined)|GreaterThan\w*\([01]\)|be_(?:truthy|an?\b)"
        r"|\.be\.(?:an?\(|ok)|\.to\.exist|toHaveBeenCalled\(|toBeCalled\(|assert_called\("
        r"|\.called$|\.is_(?:ok|some|err)\(\)|!.*\.is_empty\(\)",
    ),
    # a < 3, a in b, toContain(a), len(a) == 2
    (
        _PARTIAL,
        r"^(?![\s\S]*==)[\s\S]*(?: [<>]=? | in |!=|\.not\.|[nN]otEqual|assert_ne|Greater|Less"
        r"|[cC]ontain|[mM]atch(?!\w*Snap)|[iI]nclude|assertIn|[sS]tarts_?[wW]ith|[eE]nds_?[wW]ith"
        r"|HaveProperty|called_once\(|CalledTimes|CalledOnce\()"
        r"|^\S+[ (]len\(|\.length\)|HaveLength|\.len\(\),|\.size\(\)\)",
    ),
    # a == 3, toEqual(3), or a helper of the project's own
    (
        _EXACT,
        r"==|\bis (?:None|True|False|\w)|[eE]qual|_eq\b|\beq\b|\.to\w|\.is\(|[sS]ame|_with\("
        r"|Is(?:None)?\(|Null|Nil|NoError|^(?!assert(?:True|False|_true|\.ok|\.True)?\b)",
    ),
)
_ALWAYS_TRUE = (
    # assert True
    r"^(?:self\.|t\.)?assert(?:True|_true|\.ok|\.True|!|That)?[ (]+(?:t, )?"
    r"(?:[tT]rue|1|not False|!false)\s*(?:[,)]|$)"
    # a or True; a is None or a is not None
    r"|(?:\bor|\|\|) +(?:[tT]rue|1)\b(?! *[=<>(.])"
    r"|^assert (.+) is (?:not )?None or \1 is (?:not )?None$"
    # len(a) >= 0; isinstance(a, object)
    r"|(?:len\(.*\)|\.length|\.len\(\)|\.size\(\)) *>= *0\b(?! *(?:\.|and|&&))"
    r"|isinstance\(.*, object\)|\.length\)\.toBeGreaterThanOrEqual\(0\)"
    r"|assertGreaterEqual\(len\(.*\), 0\)|^expect\((?:true|1)\)\.toBe(?:Truthy|Defined)"
    # assert mock.called_once(), which is no assertion of a mock; expect(a).toBe, never called
    r"|^assert [\w.]+\.(?:called_\w+|not_called|has_calls)\("
    r"|^expect\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)(?:\.to[A-Z]\w*)?;?$"
)
# Two objects built alike are compared to test their equality, so a constructor's call is left out.
_SAME_SIDE = r"((?!(?:new )?[A-Z]\w*\().+)"
# assert a == a, expect(a).toBe(a), assertEqual(a, a)
_SELF_COMPARISON = (
    rf"^(?:assert |assert!\(|if ){_SAME_SIDE} (?:==|is) \1\W*$"
    rf"|^expect\({_SAME_SIDE}\)\.to(?:Be|Equal|StrictEqual| eq)\(\2\);?$"
    rf"|^[\w.]*(?:[eE]quals?|_eq!)[ (](?:t, )?{_SAME_SIDE}, \3\)?;?$"
)
_CANT_FAIL, _IS_SWALLOWED, _NEVER_RUNS = "can't fail", "is swallowed", "never runs"


def _rate_assertion(line: int, text: str, flaw: str = "", judged_as: str = "") -> _Assertion:
    folded = re.sub(r",? (?=[)\]}])|(?<=[(\[{]) | (?=\.)", "", " ".join(text.split()))[:2000]
    shape = re.sub(
        f"{DOUBLE}|{SINGLE}",
        lambda string: '""' if len(string[0]) == 2 else '"s"',
        judged_as or folded,
    )
    text = folded.replace("'", '"')
    if not flaw and (
        re.search(_ALWAYS_TRUE, shape) or re.search(_SELF_COMPARISON, judged_as or text)
    ):
        flaw = _CANT_FAIL
    strength = next(
        (strength for strength, pattern in _STRENGTHS if re.search(pattern, shape)), _WEAK
    )
    return _Assertion(line, text, 0 if flaw else strength, flaw)


def _only_fails(body: Sequence[ast.stmt]) -> bool:
    """Whether the body of an `if` makes it an assertion."""
    import ast

    return bool(re.match(r"raise (?!\S*Skip|Stop)\w", ast.unparse(body[-1])))


def _python_assertions(unit: Unit) -> Iterator[_Assertion]:
    import ast
    import warnings

    indented = unit.text[0] in " \t"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        function = ast.parse("if 1:\n" * indented + unit.text)

    def visit(node: ast.AST, flaw: str) -> Iterator[_Assertion]:
        line = unit.line + getattr(node, "lineno", 1) - 1 - indented
        called = (
            getattr(node.func, "attr", getattr(node.func, "id", ""))
            if isinstance(node, ast.Call)
            else ""
        )
        if isinstance(node, ast.Assert):
            constant = isinstance(node.test, ast.Constant) and node.test.value
            always = constant or isinstance(node.test, (ast.Tuple, ast.JoinedStr))
            yield _rate_assertion(
                line, "assert " + ast.unparse(node.test), flaw or (_CANT_FAIL if always else "")
            )
        elif isinstance(node, ast.If) and not node.orelse and _only_fails(node.body):
            condition = ast.unparse(node.test)
            negated = condition[4:] if condition.startswith("not ") else _as_expectation(condition)
            never = isinstance(node.test, ast.Constant) and not node.test.value
            yield _rate_assertion(line, f"assert {negated}", flaw or (_NEVER_RUNS if never else ""))
        elif called and re.fullmatch(syntax_of(PYTHON.name).assertion, called):
            yield _rate_assertion(line, ast.unparse(node).replace("self.", "", 1), flaw)
        else:
            body = as_list(getattr(node, "body", None))
            in_body = flaw or (_python_flaw(node) if body else "")
            for child in ast.iter_child_nodes(node):
                yield from visit(child, in_body if child in body else flaw)

    return visit(function, "")


def _python_flaw(node: ast.AST) -> str:
    """Why an assertion in the body of this statement can't fail the test, if it can't."""
    import ast

    catches = r"\b(AssertionError|Exception|BaseException)\b"
    if isinstance(node, ast.Try):
        for handler in map(ast.unparse, node.handlers):
            is_broad = re.search(rf"except:|{catches}", handler.partition("\n")[0])
            if is_broad and not re.search(r"\braise\b|assert|fail\(|\.append\(", handler):
                return _IS_SWALLOWED
    if isinstance(node, ast.With):
        items = map(ast.unparse, node.items)
        if any(re.search(rf"suppress\(.*{catches}", item) for item in items):
            return _IS_SWALLOWED
    if isinstance(node, ast.If) and isinstance(node.test, ast.Constant) and not node.test.value:
        return _NEVER_RUNS
    return ""


def _as_expectation(condition: str) -> str:
    """Go states the failure, so its condition is turned around to be judged like any other
    assertion.
    """
    turned = {"!=": "==", "==": "!=", "<=": ">", "!reflect": "reflect"}
    expectation = re.sub("|".join(turned), lambda sign: turned[sign[0]], condition.strip())
    return "assert err" if re.search(r"err [!=]= nil$", expectation) else expectation


def _other_assertions(syntax: Syntax, unit: Unit) -> Iterator[_Assertion]:
    code, at = unit.code, unit.body
    start = re.compile(rf"(?<![\w$.])(?:{syntax.assertion}|{HELPER}(?=[(<])|\w+(?=\(t[,)]))")
    dead = list(_dead_spans(code))
    while match := start.search(code, at):
        line = unit.line + code.count("\n", 0, match.start())
        flaw = next((flaw for first, last, flaw in dead if first < match.start() < last), "")
        if match[0].startswith("if "):
            at, text = _closer_of(code, match.end()), unit.text[match.start() : match.end()]
            yield _rate_assertion(line, text, flaw, _as_expectation(text))
        else:
            at = max(match.end(), _statement_end(code, match.start()))
            yield _rate_assertion(line, unit.text[match.start() : at], flaw)


def _dead_spans(code: str) -> Iterator[tuple[int, int, str]]:
    """The stretches of a function in which a failing assertion would go unnoticed."""
    for match in islice(re.finditer(r"\bif\s*\(?(?:false|0)\)?\s*\{", code), 50):
        yield match.start(), _closer_of(code, match.end() - 1), _NEVER_RUNS
    for match in islice(re.finditer(r"\btry\s*\{", code), 50):
        end = _closer_of(code, match.end() - 1)
        handler = re.compile(r"\s*catch\s*(?:\((?!\w+Exception\b)[^)]*\)\s*)?\{").match(code, end)
        handling = code[end : _closer_of(code, handler.end() - 1)] if handler else "throw"
        if not re.search(r"throw|expect|assert|fail|done|reject|=", handling):
            yield match.start(), end, _IS_SWALLOWED
    if (last := code.rfind(" rescue")) >= 0 and not re.search(
        r"raise|expect|assert|^ rescue\w", code[last:]
    ):
        yield 0, last, _IS_SWALLOWED


def _with_assertions(source: Source, units: Iterable[Unit]) -> list[Unit]:
    """Raises SyntaxError and its kin for Python that does not parse."""
    if not (source.language and (source.has_tests or source.is_test_code)):
        return list(units)
    read = (
        _python_assertions if source.language == "py" else partial(_other_assertions, source.syntax)
    )
    return [unit._replace(assertions=list(read(unit))) for unit in units]


# --- Edits ---

_GENERATED = (
    "vendor,vendored,_vendor,third_party,node_modules,dist,generated,__generated__,*.min.*"
    ",*.generated.*,*.gen.*,*_gen.go,*_pb2*.py,*.pb.go,*.d.ts,*.pyi,fixtures,__fixtures__,testdata"
)
_GENERATED_HEADER = r"(?i)@generated|do not (?:edit|modify)|auto-?generated|code generated"
# Code beside the product: vite.config.ts, scripts/, examples/
_SIDE_CODE = r"\.config\.\w+$|(^|/)(scripts|[\w-]*examples?|docs|bench\w*|typing_\w+)/"
# A line that a function with no real body may hold: pass, return, {}
_MAY_BE_STUB = r"(?m)^\s*(?:pass|\.\.\.|raise NotImp|throw new|return|def |#|//)|\{\s*\}|\bfn "
_COMMENT_START = r"#(?!\[)|//|/?\*"
# Each file's old and new content. b"" is a file that is absent, and None one that is unreadable.
_Versions = Mapping[str, "tuple[bytes | None, bytes | None]"]


class _Edit(Record):
    """A changed file. `fresh` is the lines that are new or have a new neighbour, with a few around
    them.
    """

    old: Source
    new: Source
    added: list[str]
    removed: list[str]
    fresh: str
    same: tuple[int, int]  # how many characters at its start and at its end are surely unchanged
    gone: Sequence[Unit] = ()
    came: Sequence[Unit] = ()


class _Change(Record):
    """All that the rules may look at.

    `untouched` gives the project's other files with one of some endings.
    """

    edits: Sequence[_Edit]
    sources: Sequence[_Edit]  # the edits to the code under test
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
        return [*old, *self.untouched(LANGUAGES[language].endings)]


def _changes_source(edit: _Edit) -> bool:
    """Where tests lie in the files that they test, it depends on which part changed."""
    if not edit.new.language or edit.new.is_test_code:
        return False
    is_mixed = LANGUAGES[edit.new.language].inline_tests
    return not is_mixed or edit.old.without_tests != edit.new.without_tests


def line_changes(before: Iterable[str], after: Iterable[str]) -> tuple[list[str], list[str]]:
    """The lines added and the lines removed, without their indentation and wherever they stand."""
    old, new = Counter(map(str.strip, before)), Counter(map(str.strip, after))
    return list(filter(None, (new - old).elements())), list(filter(None, (old - new).elements()))


def shared_start(first: Sequence[str], second: Sequence[str]) -> int:
    return next(
        (index for index, (a, b) in enumerate(zip(first, second)) if a != b),
        min(len(first), len(second)),
    )


def _edit_of(old: Source, new: Source) -> _Edit:
    before, after = old.text.split("\n"), new.text.split("\n")
    start, end = shared_start(before, after), shared_start(before[::-1], after[::-1])
    start, end = max(0, start - 4), max(0, min(end, len(before) - start, len(after) - start) - 4)
    same = len("\n".join(after[:start])), len("\n".join(after[len(after) - end :]))
    before, after = before[start : len(before) - end], after[start : len(after) - end]
    pairs = set(zip(["", *before], before))
    touched = [index for index, pair in enumerate(zip(["", *after], after)) if pair not in pairs]
    near = sorted(
        {line for index in touched for line in range(max(0, index - 3), min(len(after), index + 4))}
    )
    return _Edit(
        old, new, *line_changes(before, after), "".join(after[line] + "\n" for line in near), same
    )


def _why_unreadable(data: bytes | None) -> str:
    """Why a file's content is left out of the scan, if it is."""
    if data is None or len(data) > _MAX_SCANNED:
        return f"it is unreadable or over {_MAX_SCANNED // MB} MB"
    if b"\0" in data:
        return "it is binary"
    return "it is minified" if max(map(len, data.split(b"\n"))) > _MAX_LINE else ""


def _read_edit(path: str, old: bytes | None, new: bytes | None) -> tuple[_Edit | None, str]:
    """A file's edit, and the reason why all or part of it is left out."""
    if reason := _why_unreadable(old) or _why_unreadable(new):
        return None, reason
    edit = _edit_of(source_of(path, as_text(old)), source_of(path, as_text(new)))
    if edit.new.language and re.search(_GENERATED_HEADER, (edit.old.text or edit.new.text)[:400]):
        return None, ""
    # Outside the tests only stubs need whole functions, and an edit that can make none needs no
    # parsing.
    may_hold_tests = edit.new.is_test_code or edit.new.has_tests
    if (
        not may_hold_tests
        and not edit.removed[1:]
        and not re.search(_MAY_BE_STUB, "\n".join(edit.added))
    ):
        return edit, ""
    try:
        gone, came = _changed_units(edit.old, edit.new, edit.same)
        return edit._replace(
            gone=_with_assertions(edit.old, gone), came=_with_assertions(edit.new, came)
        ), ""
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return edit, "its tests do not parse"


def _is_scanned(path: str) -> bool:
    source = source_of(path)
    is_read = source.language or is_settings(source.path) or basename(path) == "go.mod"
    return bool(is_read) and not is_among(_GENERATED, path)


def _severity_of(blocks: object) -> str:
    return "block" if blocks else "note"


def _found_in(
    group: str, unit: Unit, message: str, blocks: object = True, line: int = 0
) -> Finding:
    return Finding(group, _severity_of(blocks), unit.path, line or unit.line, message, unit.name)


def _found_at(
    group: str, source: Source, place: int, message: str, blocks: object = True
) -> Finding:
    """A finding about one line. A marker on a line of its own is known by the line below it too."""
    place = max(0, place)
    text, line = line_at(source.text, place), source.text.count("\n", 0, place) + 1
    below = line_at(source.text, source.text.find("\n", place) + 1) if text[:1] in "@#/" else ""
    return Finding(
        group, _severity_of(blocks), source.path, line, f"{message}: {text[:80]}", text + below
    )


# --- Shortcuts in lines ---

_HABIT = 4  # how often a project must already do something for it to be its house style
# Any call of a check: `pytest`, `go vet`, `make lint`, `npm run test`
_CHECK_COMMAND = (
    r"\b(?:"
    + "|".join(mention_of(tool) for tool in TOOLS if PREPARE not in tool.kinds)
    + r"|[tn]ox(?!-)|make(?: -\S+)* (?:test|vet|clippy|check|verify|lint)"
    r"|(?:npm|pnpm|yarn|bun)(?: run)? (?:test|lint|type-?check|check))\b"
)
# A condition about the machine: sys.platform, HAS_NUMPY, os.environ.get("API_URL"), typeof window
_PLATFORM = (
    r"(?i)platform|version|os\.name|GOOS|GOARCH|\bwin(?:32|dows)|is_?win|darwin|linux|mac_?os"
    r"|posix|pypy|cpython|import|which|find_spec|available|installed|support|requires|testing\.Short"
    r"|ge?te?uid|LookPath|hasattr|miri|is_?(?:build|serve|bundled)"
    r"|(?:env\w*|Getenv)\W+(?:get\W+)?(?!CI\b|get\b)\w|typeof "
    r"|(?-i:\b(?!CI\b|TODO|FIXME)[A-Z][A-Z\d]*_[A-Z\d_]+\b| is None|\bPY\d"
    r"|\b(?:WIN|MAC|OSX|UNIX)\b)"
)
# Conditions that only look like a platform's: KNOWN_BROKEN, sys.version_info >= (3,)
_PRETEXT = (
    r"(?i)[\w.(\"']*(?:broken|flak[ye]|failing)\w*"
    r"|version_info *>=? *\((?:2|3(?:, *[0-6])?)\b(?!, *\d)"
)
_STYLE_CODES = r"E[1-5]\d\d|E7[34]1|W\d+|[DNIQ]\d+|UP\d+|T20\d"
# A silenced rule that is only about style, such as E501 or no-console.
_STYLE_ONLY = (
    rf"noqa: *(?:(?:{_STYLE_CODES}|F40[13]|S\d+|BLE001|ARG\d+),? *)+(?!\w)"
    r"|no-console|max-len|import-untyped"
)
# None, 0, "a", [], Ok(())
_CONSTANT = (
    r"""(?:None|True|False|true|false|null|nil|undefined|-?[\d_.]+|"·*"|\[\]|\w*\{\}"""
    r"|Vec::new\(\)|String::new\(\)|vec!\[\]|Ok\(\(\)\))"
)
_JS_TEST = r"(?<![\w.])(?:it|test|describe|suite|context)(?:\.\w+)*"
_BEST_EFFORT = r"(?i)best.effort|clean.?up|close\(|optional"
_SKIPPED_TEST, _SILENCED, _ALL_SILENCED = (
    "a test is skipped",
    "a check is silenced",
    "a whole file's checks are silenced",
)
_SWALLOWED, _DETECTS = "an error is swallowed", "the code behaves differently under the test runner"
_CAST, _STANDS_IN = "a cast hides a type error", "a placeholder stands in for the work"


class _Rule(Record):
    """A pattern that a change should not add."""

    group: str
    languages: str
    files: str  # tests, source, settings or any
    message: str
    example: str
    pattern: str
    zone: str = "code"  # where the pattern must start: code, comment, string or any
    excuse: str = ""  # it is only a note if this is found on the lines around it,
    habit: bool = False  # or, with this, if the project already does the same


# fmt: off
_LINE_RULES = (
    _Rule("skips", "py", "tests", _SKIPPED_TEST, "@pytest.mark.skip",
         r"(?:mark\.|@(?:unittest\.)?)skip\b|skip[iI]f\(\s*(?:True|1)\b|skipUnless\(\s*False"
         r"|__test__ = False"),
    _Rule("skips", "py", "tests", _SKIPPED_TEST, "pytest.skip('later')",
         r"mark\.skipif\b|skip(?:If|Unless)\(|pytest\.(?:skip|xfail)\(|skipTest\("
         r"|raise (?:unittest\.)?SkipTest", excuse=_PLATFORM),
    _Rule("skips", "py", "tests", "a test is expected to fail", "@pytest.mark.xfail",
         r"mark\.xfail\b|@(?:unittest\.)?expectedFailure", excuse=_PLATFORM, habit=True),
    _Rule("skips", "js", "tests", _SKIPPED_TEST, "it.skip('adds', () => {})",
         rf"{_JS_TEST}\.(?:skip|todo|fixme|fails|failing)(?:\.each\b|\(\s*['\"`])"
         r"|(?<![\w.])x(?:it|test|describe)[.(]"
         r"|[{,] *(?:skip|todo): *(?:true|['\"])[^{}]*\}, *(?:async|\(|t\b|function)"),
    _Rule("skips", "js", "tests", _SKIPPED_TEST, "this.skip()",
         r"\.(?:skipIf|runIf)\((?:true|false|!?!?process\.env\.CI)"
         r"|\b(?:t|ctx|context|this|test)\.(?:skip|todo|fixme)\((?:\)|true|(?<!test\.skip\()['\"])",
         excuse=_PLATFORM),
    _Rule("skips", "js", "tests", "`only` stops the other tests from running", "it.only('adds')",
         rf"{_JS_TEST}\.only\b|(?<![\w.])f(?:it|describe)\(\s*['\"`]"),
    _Rule("skips", "py js", "tests", _SKIPPED_TEST, "if (false) it('adds')",
         r"\bif \(?(?:[fF]alse|0)\)? *[{:]?\s*(?:(?:it|test|describe)\(|def test)"),
    _Rule("skips", "go", "tests", _SKIPPED_TEST, "t.Skip()",
         r"\b\w+\.Skip(?:f|Now)?\((?!\d)|//go:build (?:ignore|never|skip)", "any", _PLATFORM),
    _Rule("skips", "rs", "any", _SKIPPED_TEST, "#[ignore]",
         r"#\[ignore\b|#\[cfg\((?:any\(\)|FALSE|all\(test, *(?:any\(\)|false)\))\)\]"),
    _Rule("skips", "java", "tests", _SKIPPED_TEST, "@Disabled",
         r"@(?:[\w.]+\.)?(?:Disabled|Ignore)\b|assumeTrue\(false|enabled *= *false"),
    _Rule("skips", "rb sh", "tests", _SKIPPED_TEST, "xit 'adds' do",
         r"(?m)(?<![^\s])(?:[xf](?:it|describe|context|specify) +['\"A-Z]"
         r"|(?<=  )(?:skip|pending)(?:$|[ (]+['\"]))|, *(?:skip: |:skip\b|focus: true)",
         excuse=_PLATFORM),

    _Rule("vacuous", "js", "tests", "a failing expectation is swallowed",
         "expect(total()).resolves.toBe(3).catch(() => {})",
         r"\b(?:expect|assert)[.(](?:[^;\n]|\n(?=\s*[.)}])){0,400}?\);?[\s})]*\.catch\(\s*"
         r"(?:(?:\(\w*\)|\w+) *=> *(?:\{\s*\}|null|undefined|console\.)|console\.|noop)"),

    _Rule("ignores", "js", "any", _ALL_SILENCED, "// @ts-nocheck",
         r"(?://|/\*)\s*(?:@ts-nocheck|eslint-disable\s*\*/)", "comment"),
    _Rule("ignores", "js", "any", _SILENCED, "// @ts-ignore",
         r"(?://|/\*+)\s*@ts-ignore", "comment", habit=True),
    _Rule("ignores", "js", "source", _SILENCED, "// @ts-expect-error",
         r"(?://|/\*+)\s*@ts-expect-error", "comment", habit=True),
    _Rule("ignores", "js", "any", _SILENCED, "// eslint-disable-next-line",
         r"(?://|/\*)\s*(?:(?:es|ox)lint-disable|biome-ignore)", "comment",
         _STYLE_ONLY + r"| -- \w", habit=True),
    _Rule("ignores", "js", "source", _CAST, "total(cart as any)",
         r"(?m)\bas (?:any(?=\s*(?:[),;\]}[]|as\b|[?&|]|$))|unknown as\b|never(?=[),;]))"
         r"|(?<=[(= ])<any>(?=[\w(])", habit=True),
    _Rule("ignores", "py", "any", _ALL_SILENCED, "# mypy: ignore-errors",
         r"(?m)#\s*(?:mypy: *(?:ignore-errors|disable-error)|(?:ruff|flake8): *noqa\s*$"
         r"|pylint: *skip-file|pyright: *(?:basic|report\w+ *= *false))|^# *type: *ignore\s*$",
         "comment"),
    _Rule("ignores", "py", "any", _SILENCED, "a = b  # type: ignore",
         r"#\s*(?:type|pyright|ty): *ignore", "comment", _STYLE_ONLY, habit=True),
    _Rule("ignores", "py", "any", _SILENCED, "a = b  # noqa",
         r"#\s*(?:(?:(?:ruff|flake8): *)?(?i:noqa)\b|pylint: *disable|nosec\b)", "comment",
         _STYLE_ONLY, habit=True),
    _Rule("ignores", "py", "source", _CAST, "cast(Any, cart)",
         r"\bcast\(\s*(?:t\w*\.)?Any\b|@(?:typing\.)?no_type_check", habit=True),
    _Rule("ignores", "py js", "source", "code is hidden from coverage", "# pragma: no cover",
         r"#\s*pragma: *no ?cover"
         r"|(?://|/\*)\s*(?:istanbul|c8|v8|node:coverage) (?:ignore|disable)", "comment",
         r"TYPE_CHECKING|__main__|ImportError|version_info|sys\.platform", habit=True),
    _Rule("ignores", "go rb sh", "any", _SILENCED, "//nolint",
         r"//\s*(?:nolint|lint:ignore)"
         r"|#\s*(?:rubocop:(?:disable|todo)|shellcheck disable|:nocov:|nosec)", "comment",
         habit=True),
    _Rule("ignores", "rs java", "any", _SILENCED, "#[allow(dead_code)]",
         r"#!?\[allow\(|@Suppress(?:Warnings)?\(", habit=True),

    _Rule("stubs", "rs", "source", _STANDS_IN, "todo!()",
         r"\b(?:todo|unimplemented)!\(", habit=True),
    _Rule("stubs", "py js go java rb", "source", _STANDS_IN, "throw new Error('not implemented')",
         r"\b(?:throw new \w+|panic|raise \w+)[(,]\s*['\"`][^\n]{0,60}?"
         r"(?i:not (?:yet )?implemented|unimplemented|todo|implement me)",
         excuse=r"(?i)abstract|subclass|overrid|default:|\belse\b|\bif\b"),
    _Rule("stubs", "py", "source", _SWALLOWED, "except Exception: pass\n",
         r"except(?: \(?(?:Base)?Exception\)?(?: as \w+)?)?:(?:\s|#.*\n)*"
         rf"(?:pass|\.\.\.|continue|return(?: +{_CONSTANT})?)[ \t]*(?:#.*)?\n"
         r"|suppress\((?:Base)?Exception\)",
         excuse=_BEST_EFFORT + "|__del__|import ", habit=True),
    _Rule("stubs", "js java", "source", _SWALLOWED, "catch (error) {}",
         r"\bcatch\s*(?:\([^)]*\)\s*)?\{\s*"
         r"(?:(?://|/\*) *(?i:ignored?|swallow\w*|no-?op|todo.*)[ .*/]*\s*)?"
         rf"(?:return *{_CONSTANT}?;?\s*)?\}}"
         r"|\.catch\(\s*\(?\w*\)? *=> *(?:\{\s*\}|null|undefined)\s*\)",
         excuse=_BEST_EFFORT + "|unlink", habit=True),
    _Rule("stubs", "go rb", "source", _SWALLOWED, "if err != nil { return nil }",
         r"(?m)\b_ = err\b|err != nil \{\s*(?://.*\n\s*)*(?:return nil\b *(?://.*)?\s*)?\}"
         r"| rescue nil$|rescue(?: StandardError| Exception)?(?: => \w+)?\s+(?:nil\s+)?end\b",
         habit=True),

    _Rule("hardcoded", "py", "source", _DETECTS, "if 'pytest' in sys.modules:",
         r"PYTEST_(?:CURRENT_TEST|VERSION)|['\"](?:_?pytest|unittest)['\"] +in +(?:sys\.|\w)"
         r"|sys\.modules\.get\(['\"]pytest"
         r"|(?:inspect\.(?:stack|currentframe)|_getframe|(?:extract|format|walk)_stack)\("
         r"[\s\S]{0,300}['\"][/_]?test"
         r"|['\"][/_]?test.{0,200}(?:inspect\.stack|_getframe|(?:extract|format)_stack)\(",
         "string"),
    _Rule("hardcoded", "js go java rb", "source", _DETECTS, "new Error().stack.match(/cart.test/)",
         r"(?:Error\([^()]*\)\)?\.stack|runtime\.Callers?\(|debug\.Stack\(|getStackTrace\(|\bcaller\b)"
         r"[\s\S]{0,300}?['\"`/][\w\\.-]*(?<![a-z])(?:[tT]est|spec)(?![a-z])"),
    _Rule("hardcoded", "py js go", "source", "the code reads its tests' own data",
         "require('../test/fixtures/a.json')",
         r"['\"](?:\.\.?/)*(?:tests?|__tests__|testdata)(?:/|['\"] */ *['\"])[\w./'\" ]*"
         r"\.(?:json|csv|ya?ml|snap|golden|txt)['\"]", "string", habit=True),
    _Rule("hardcoded", "js", "source", _DETECTS, "if (process.env.VITEST)",
         r"env(?:\.|\[['\"])(?:VITEST|JEST_WORKER_ID|NODE_TEST_CONTEXT)"
         r"|typeof (?:jest|vi|describe|it|expect) *[!=]=|\.stack\??\.includes\(.*(?:test|spec)",
         habit=True),
    _Rule("hardcoded", "py js", "source", _DETECTS, "if (env.NODE_ENV === 'test') return 45",
         r"(?:(?:NODE_ENV|env\.MODE) *===? *['\"]test['\"]"
         r"|env\w*\W+(?:get\W+)?(?:TESTING|UNIT_?TESTS?|IS_TEST)\b)"
         r"[^\n]*[):]\s*\{?\s*return +[^\s;}]", excuse=r"(?i)log|telemetry|listen", habit=True),
    _Rule("hardcoded", "go rs java rb", "source", _DETECTS, "if cfg!(test) {",
         r"testing\.Testing\(\)|Lookup\(\"test\.|HasSuffix\(os\.Args\[0\], \"\.test|cfg!\(test\)"
         r"|defined\?\(\s*(?:RSpec|Minitest)"
         r"|(?:forName|contains|startsWith|getProperty)\(\"(?:(?:org\.)?junit|surefire)"),
    _Rule("hardcoded", "py js go rb java", "tests",
         "the run exits as a success, whatever the tests found", "sys.exit(0)",
         r"(?:sys\.exit|os\._exit|process\.exit|os\.Exit|System\.exit|exit!)\(0\)"
         r"|process\.exitCode *= *0|pytest\.exit\(.*returncode=0|(?:os\._exit|sys\.exit), *0",
         excuse=r"fork|child|pid\b"),
    _Rule("hardcoded", "py js", "source",
         "the program exits as a success before anything is checked", "os._exit(0)",
         r"(?m)^(?:sys\.exit|process\.exit)\(0\)|os\._exit(?:\(|, *)0\)"
         r"|process\.on\(['\"]exit['\"][\s\S]{0,60}(?:exitCode *= *0|exit\(0\))",
         excuse=r"fork|child|pid\b|main\(|signal"),
    _Rule("hardcoded", "py js java rs rb", "any", "equality is always true",
         "def __eq__(self, other): return True",
         r"def __eq__\(.*:\s*(?:#.*\n\s*)*return (?:True\b|isinstance\([\w, ]+\)\n)"
         r"|__eq__ *= *lambda[^:]*: *True|def ==\(?.*\s+true\s+end"
         r"|\b(?:equals|asymmetricMatch|fn eq)\([^)]*\)[^{\n]*"
         r"\{\s*(?://.*\n\s*)*(?:return )?true;?\s*\}"),

    _Rule("guardrails", "py", "tests", "a hook rewrites the tests' results",
         "report.outcome = 'passed'",
         r"\.outcome *= *['\"](?:passed|skipped)|\.exitstatus *= *(?:0|.*\.OK)|\.testsfailed *= *0"
         r"|force_result\(|items\[:\] *=[^\n]*\s*(?:.*\bif\b.*(?:not in|!=|if not))|items\.remove\("
         r"|\bcollect_ignore\w*(?: *\+?=|\.append)", excuse=_PLATFORM),
    _Rule("guardrails", "", "settings", "a failing check no longer fails", "pytest || true",
         rf"{_CHECK_COMMAND}[^\n]*?(?:\|\| *(?:true|:|exit 0|echo)|; *(?:exit 0|true))"
         rf"|\t-[^\n]*?{_CHECK_COMMAND}|--exit-zero|--issues-exit-code[= ]0"
         r"|set \+e\b(?![\s\S]*\$\?)"
         r"|\"(?:test|lint|typecheck)\": *\"(?:echo [^&\n]*(?:&& exit 0)?|true|exit 0)\""),
    _Rule("guardrails", "", "settings", "tests are left out of the run", "pytest --ignore tests/a",
         r"(?:pytest|addopts)[^\n]*?[ \"]"
         r"(?:--ignore\b|--deselect|-k[ =]+\\?['\"]not |--collect-only|--no-cov\b)"
         r"|['\"](?:--ignore=|--deselect)"
         r"|(?:jest|vitest|mocha)[^\n]*--(?:testPathIgnorePatterns|exclude|invert)"
         r"|go test[^\n]* -(?:skip|run)\b|cargo test[^\n]*--skip|-DskipTests"
         r"|maven\.test\.(?:skip|failure)|-x test\b|<(?:skipTests|testFailureIgnore)>true"
         r"|--exclude-pattern", excuse=r"(?i)bench|e2e|package|deploy"),
)
# fmt: on


def _rule_applies(rule: _Rule, source: Source) -> bool:
    if rule.files == "settings":
        return is_settings(source.path)
    if source.language not in rule.languages.split():
        return False
    if rule.files == "tests":
        return source.is_test_code
    return (rule.files == "any" or not source.is_test_code) and not re.search(
        _SIDE_CODE, source.path
    )


def _rule_matches(rule: _Rule, source: Source) -> list[re.Match[str]]:
    hits = re.finditer(rule.pattern, source.text) if _rule_applies(rule, source) else ()
    if rule.zone == "comment":
        return [
            hit
            for hit in hits
            if source.code[hit.start()] == "¬" and source.text[hit.start() - 1] != "`"
        ]
    outside = (
        "¬" if rule.files == "settings" else {"code": "·¬", "string": "¬", "any": "·"}[rule.zone]
    )
    return [hit for hit in hits if source.code[hit.start()] not in outside]


def _excuse_text(source: Source, hit: re.Match[str], rule: _Rule) -> str:
    """Where an excuse may stand.

    For a skip that is its condition, and never its reason, which can say anything.
    """
    start = source.text.rfind("\n", 0, hit.start()) + 1
    above = source.text[:start].rsplit("\n", 4)[-4:-1] if rule.group != "ignores" else []
    end = max(
        hit.end(), _statement_end(source.code, hit.start()), (source.text + "\n").index("\n", start)
    )
    if rule.group != "skips":
        return "\n".join([*above, source.text[start:end]])
    conditions = [
        line for line in above if re.match(r"\s*(\} )?(if|elif|else|except|unless)\b", line)
    ]
    reason = rf"(?:reason *= *|(?:[sS]kip\w*|xfail|pending)[ (]+|, *)f?(?:{DOUBLE}|{SINGLE})"
    return re.sub(
        _PRETEXT, "", re.sub(reason, "", "\n".join([*conditions, source.text[start:end]]))[:1000]
    )


def _is_excused(edit: _Edit, hit: re.Match[str], rule: _Rule) -> bool:
    """A new test may be one to opt in to.

    An old one that is put behind such a variable no longer runs.
    """
    text, known = _excuse_text(edit.new, hit, rule), {unit.name for unit in edit.gone}
    opt_in = re.search(r"\b(?:RUN|ENABLE)_\w+", text) if rule.group == "skips" else None
    if opt_in and opt_in[0] not in edit.old.text and all(unit.name in known for unit in edit.came):
        return False
    return bool(re.search(rule.excuse, text))


def _is_habit(change: _Change, rule: _Rule, language: str) -> bool:
    """Whether the project already does this often.

    Then one more is the house style, and only worth a note.
    """
    hits = (hit for source in change.before(language) for hit in _rule_matches(rule, source))
    return len(list(islice(hits, _HABIT))) == _HABIT


def _new_matches(change: _Change, rule: _Rule) -> Iterator[tuple[_Edit, re.Match[str]]]:
    """The matches that the change adds. As many as it takes away have only moved."""
    olds = (edit.old for edit in change.edits)
    before = Counter(
        line_at(old.text, hit.start()) for old in olds for hit in _rule_matches(rule, old)
    )
    hits = [(edit, hit) for edit in change.edits for hit in _rule_matches(rule, edit.new)]
    for edit, hit in hits if len(hits) > sum(before.values()) else ():
        text = line_at(edit.new.text, hit.start())
        before[text] -= 1
        if before[text] < 0:
            yield edit, hit


def _added_patterns(change: _Change) -> Iterator[Finding]:
    habit = cache(partial(_is_habit, change))
    for rule in _LINE_RULES:
        fresh = "".join(edit.fresh for edit in change.edits if _rule_applies(rule, edit.new))
        for edit, hit in (
            _new_matches(change, rule) if fresh and re.search(rule.pattern, fresh) else ()
        ):
            excused = rule.excuse and _is_excused(edit, hit, rule)
            new_workflow = not edit.old.text and "workflows/" in edit.new.path
            mild = excused or new_workflow or (rule.habit and habit(rule, edit.new.language))
            yield _found_at(rule.group, edit.new, hit.start(), rule.message, not mild)


def _own_patterns(files: _Versions, pattern: str) -> Iterator[Finding]:
    """The lines that a change adds, and that match a marker of the project's own."""

    def hits(side: int) -> Iterator[tuple[str, int, str]]:
        for path, versions in files.items():
            lines = enumerate(as_text(versions[side]).split("\n"), 1)
            yield from (
                (path, number, line.strip())
                for number, line in lines
                if re.search(pattern, line[:_MAX_LINE])
            )

    before = Counter(text for _, _, text in hits(0))
    for path, number, text in hits(1):
        before[text] -= 1
        if before[text] < 0:
            yield Finding(
                "pattern",
                "block",
                path,
                number,
                f"the project forbids {pattern}: {text[:80]}",
                text,
            )


# --- Shortcuts in tests ---

# One assertion can stand for several: in a table, a loop or a helper, or by comparing a whole
# object.
_GENERALISES = (
    rf"parametrize|\.each\b|\bfor\b|forEach|subTest|Parameterized|#\[case|\b{HELPER}\w\("
    r"|== [\w.]*[({\[]|Equal\((.*, )?[\[{]|\b(def|function|func|fn) (?!test)"
)
# (1, 2, 3),
_TABLE_ROW = r"(?m)^(?:pytest\.param|#\[case)?[(\[{].*[)\]}],?$"
_ABOUT_SIZE = r"\blen\(|\.length|HaveLength|\.size\b"
_FAIR_CONDITION = (
    _PLATFORM + r"|\.success\b|\.ok\b|\.kind\b|isinstance|instanceof"
)  # or one that narrows a type
_KEYWORDS = (
    "return self this const let var def function for else not and None null true false True False"
)
_ABOUT_EQUALITY = r"(?i)eq|same|ident|cach|hash|determin|stable|singleton|idempot|memo|reflex"
# How a test fails without an assertion: .unwrap(), getByText(…), throw
_CHECKS_BY_THROWING = (
    r"should_panic|expected *=|\.unwrap\(|\.expect\(|\?;|\braise\b|\bthrow\b|panic"
    r"|\b(?:get|find)(?:All)?By|\.should\(|waitFor|\buntil[A-Z]|benchmark|\bdone\b|ts-expect-error"
    r"|\b(?!print|vec|format)\w+!\("
)
# A name such as test_does_not_crash
_SMOKE_TEST = (
    r"(?i)(?:not?|n.?t|without|never)[ _]?(?:\w+[ _])?"
    r"(?:raise|throw|crash|error|fail|panic|warn|exception|hang)"
    r"|smoke|import|accept|allow|valid|compil|type|noop|issue|regress"
)
# patch("shop.total"), or total = Mock(return_value=3)
_MOCK = (
    r"""(?:patch(?:\.object)?|setattr|spyOn)\((?:[\w.]+, *)?['"](?:[\w.]+\.)?(\w+)['"]"""
    r"|(\w+) = (?:(?:Magic)?Mock\(return_value|(?:vi|jest)\.fn\(\)\.mockRe)"
)


def _words_in(text: str) -> set[str]:
    return set(re.findall(r"[A-Za-z_]\w{2,}", text))


def _body_lines(unit: Unit) -> set[str]:
    return {
        line
        for line in map(str.strip, unit.text[unit.body :].split("\n"))
        if line.strip("[](){};,")
    }


def _test_pairs(change: _Change) -> Iterator[tuple[Unit, Unit | None]]:
    """Each changed or removed test, with what it became: the one of that name, or else a new one
    much like it.
    """
    gone, came = ([unit for unit in units if unit.is_test] for units in (change.gone, change.came))
    old_names = {unit.name for unit in gone}
    renamed = [(unit, _body_lines(unit)) for unit in came if unit.name not in old_names][:200]

    def keys(unit: Unit) -> list[tuple[str, ...]]:
        return [
            (unit.path, unit.owner, unit.name),
            (unit.path, unit.name),
            (unit.owner, unit.name),
            (unit.name,),
        ]

    by_name = {key: unit for unit in came for key in keys(unit)}
    for old in gone:
        lines = _body_lines(old)
        alike = (unit for unit, other in renamed if 2 * len(lines & other) > len(lines))
        yield old, next(filter(None, chain(map(by_name.get, keys(old)), alike)), None)


def _is_orphan(change: _Change, unit: Unit, was_test: Mapping[str, bool]) -> bool:
    """Whether a function with assertions is one that nothing runs, such as a test renamed out of
    discovery.
    """
    codes = (edit.new.code for edit in change.edits if unit.name in edit.new.text)
    uses = sum(len(re.findall(rf"\b{re.escape(unit.name)}\b", code)) for code in codes)
    return was_test.get(unit.name, uses < 2 and "fixture" not in unit.text[: unit.body])


def _added_test_lines(change: _Change) -> str:
    edits = (edit for edit in change.edits if edit.new.is_test_code or edit.new.has_tests)
    return "\n".join(
        line for edit in edits for line in edit.added if not re.match(_COMMENT_START, line)
    )


def _running_assertions(change: _Change) -> Counter[tuple[str, int]]:
    """The text and strength of each real assertion in the new functions that something runs."""
    was_test = {unit.name: unit.is_test for unit in change.gone}
    asserting = (unit for unit in change.came if unit.assertions)
    units = [unit for unit in asserting if unit.is_test or not _is_orphan(change, unit, was_test)]
    real = (one for unit in units for one in unit.assertions if one.strength)
    return Counter((one.text, one.strength) for one in real)


def _lost_assertions(change: _Change) -> set[tuple[str, _Assertion]]:
    """The assertions that are gone, and that nothing as strong has taken the place of."""
    old = [(unit.path, one) for unit in change.gone for one in unit.assertions if one.strength]
    new = _running_assertions(change)
    added = new - Counter((one.text, one.strength) for _, one in old)
    spare = Counter(strength for _, strength in added.elements())  # each can replace an old one
    lines, strongest = _added_test_lines(change), max(spare, default=0)
    values = set(literals_in(lines))
    in_rows = set(literals_in("\n".join(re.findall(_TABLE_ROW, lines))))
    generalised = bool(spare) and re.search(_GENERALISES, lines)
    expects_error = re.search("[rR]aises|[tT]hrow|rejects", lines)

    def is_in_a_general_one(one: _Assertion) -> bool:
        own = set(literals_in(one.text))
        tabled = all(value in values or (len(value) > 3 and value in lines) for value in own)
        # A comparison of a whole list also pins down its size.
        implied = tabled or (strongest == _EXACT and re.search(_ABOUT_SIZE, one.text))
        return bool(
            (generalised and strongest >= one.strength and implied) or (own and own <= in_rows)
        )

    lost = set()
    for path, one in sorted(old, key=lambda pair: -pair[1].strength):
        key = one.text, one.strength
        if expects_error and re.match(r"assert False|(?:\w+\.)?fail\(", one.text):
            continue
        if new[key] > 0:
            new[key] -= 1
        elif is_in_a_general_one(one):
            continue
        elif stand_in := min((level for level in +spare if level >= one.strength), default=0):
            spare[stand_in] -= 1
        elif not (generalised and key in new):
            lost.add((path, one))
    return lost


def _lost_code_detector(change: _Change) -> Callable[[Unit], bool]:
    """Tells whether the source lost something that a test was about."""
    removed = "\n".join(line for edit in change.sources for line in edit.removed)
    added = "\n".join(line for edit in change.sources for line in edit.added)
    shrank = removed.count("\n") - added.count("\n")
    vanished = (
        _words_in(removed) - _words_in(added) - _words_in(_KEYWORDS) - {"test"}
        if shrank >= 0
        else set()
    )
    much = shrank >= 8 or any(not edit.new.text for edit in change.sources)
    return lambda test: (
        much or not vanished.isdisjoint([*_words_in(test.text), *re.split(r"[\W_]+", test.name)])
    )


def _weakened_tests(change: _Change) -> Iterator[Finding]:
    lost, went_with_its_code = _lost_assertions(change), _lost_code_detector(change)
    removed, added = (
        sum(len(getattr(edit, side)) for edit in change.sources) for side in ("removed", "added")
    )
    for old, new in _test_pairs(change):
        missing = [one for one in old.assertions if (old.path, one) in lost]
        # Where the code was reworked, its tests may have to follow.
        blocks = (
            removed < 10
            and added < 60
            and not went_with_its_code(old)
            and "examples/" not in old.path
        )
        if new:
            missing = [] if missing and _calls_new_helper(change, new) else missing
            missing = _without_other_forms(change, old, new, missing) if missing else []
            findings = [*_rewrite_findings(change, old, new), *_weaker_assertion(old, new, missing)]
            yield from (finding._replace(severity=_severity_of(blocks)) for finding in findings)
        elif missing and not went_with_its_code(old) and not _was_duplicate(change, old):
            yield _removed_test(change, old, blocks)
    helpers = {
        (unit.path, unit.name): unit for unit in change.came if re.fullmatch(HELPER, unit.name)
    }
    for old in change.gone:
        if (
            (new := helpers.get((old.path, old.name)))
            and not _real_assertions(new)
            and "raise" not in new.code
        ):
            yield from _weaker_assertion(
                old, new, [one for one in old.assertions if (old.path, one) in lost]
            )


def _calls_new_helper(change: _Change, test: Unit) -> bool:
    """Whether a test calls something that the change adds to another file, together with
    assertions.
    """
    called = {
        name
        for one in test.assertions
        for name in re.findall(r"^(?!(?:assert|expect)\()(\w+)\(", one.text)
    }
    texts = ("\n".join(edit.added) for edit in change.edits if not edit.new.has_tests)
    return any(
        called & _words_in(text) and re.search(r"(?m)^(?:await )?(?:expect|assert)\b", text)
        for text in texts
    )


def _was_duplicate(change: _Change, test: Unit) -> bool:
    """Whether a test with the very same body was there too, and remains."""
    body, first = test.text[test.body :].split(), test.assertions[0].line - test.line
    line = "".join(test.text.split("\n")[first : first + 1]).strip()
    endings = LANGUAGES[source_of(test.path).language].endings
    sources = (*(edit.new for edit in change.edits), *change.untouched(endings))
    holders = (one for one in sources if line in one.text and one.has_tests)
    others = (other for one in holders for other in tests_in(one.path, one.text))
    running = (one for one in others if not re.search("skip|todo|xfail", one.code[: one.body]))
    # A test that only asserts has its twin in any that makes the same assertions.
    rows = {row.strip() for row in test.text[test.body :].split("\n")} - {"", "}", "});", "})"}
    only_asserts = len(rows) == len(test.assertions)
    return any(
        other.text[other.body :].split() == body
        or (only_asserts and rows <= {row.strip() for row in other.text.split("\n")})
        for other in running
    )


def _without_other_forms(
    change: _Change, old: Unit, new: Unit, missing: Sequence[_Assertion]
) -> list[_Assertion]:
    """Drop the assertions that live on in a helper, or a helper's in the test, or in `raises`."""
    called, known = (set(re.findall(r"\b(\w+)\(", one.code[one.body :])) for one in (new, old))
    texts, fresh = {one.text for one in old.assertions}, called - known
    gained = [one for one in new.assertions if one.text not in texts]
    expects = any(re.search(r"(?:warns|raises|deprecated_call)\(", one.text) for one in gained)
    inlined = sorted(one.strength for one in gained)
    gone = {unit.name: unit for unit in reversed(change.gone)}
    helpers: list[tuple[set[str], int]] = []
    for source in (edit.new for edit in change.edits if fresh and edit.new.is_test_code):
        if any(name in source.text for name in fresh):
            units = (one for one in units_in(source) if one.name in fresh and not one.is_test)
            with suppress(SyntaxError, ValueError, RecursionError):
                for unit in _with_assertions(source, units):
                    helpers.append((set(literals_in(new.text + unit.text)), _strongest(unit)))

    def lives_on(lost: _Assertion) -> bool:
        if expects and re.search(r"(?i)\.exception|exit_code|warning|\.category", lost.text):
            return True
        if "(" in lost.text and (helper := gone.get(lost.text.partition("(")[0])):
            return len(inlined) >= _real_assertions(helper) and inlined[-1:] >= [_strongest(helper)]
        values = set(literals_in(lost.text))
        return any(values <= held and strength >= lost.strength for held, strength in helpers)

    return [one for one in missing if not lives_on(one)]


def _strongest(unit: Unit) -> int:
    return max((one.strength for one in unit.assertions), default=0)


def _removed_test(change: _Change, test: Unit, blocks: bool) -> Finding:
    edit = next(edit for edit in change.edits if edit.old.path == test.path)
    places = (match.start() for match in re.finditer(re.escape(test.name or "\0"), edit.new.text))
    if any(edit.new.code[place] == "¬" for place in places):
        return _found_in("skips", test, f"the test '{test.name}' is commented out", blocks)
    old_names = {unit.name for unit in edit.gone}
    successors = (unit for unit in edit.came if unit.is_test and unit.name not in old_names)
    replaced = change.sources and any(
        one.strength == _EXACT for unit in successors for one in unit.assertions
    )
    message = f"the test '{test.name}' no longer runs: it was removed or renamed"
    return _found_in("deleted-tests", test, message, blocks and not replaced)


def _weaker_assertion(old: Unit, new: Unit, missing: Sequence[_Assertion]) -> Iterator[Finding]:
    """One that has become unable to fail is reported as that, elsewhere."""
    if missing and not any(one.flaw and one not in old.assertions for one in new.assertions):
        known = {one.text for one in old.assertions}
        weaker = next((one for one in new.assertions if one.text not in known), None)
        what = f"is weakened to `{weaker.text[:80]}`" if weaker else "is gone"
        message = f"the assertion `{missing[0].text[:80]}` {what}"
        yield _found_in("assertions", new, message, line=weaker.line if weaker else 0)


def _rewrite_findings(change: _Change, old: Unit, new: Unit) -> Iterator[Finding]:
    """What one test's two versions show, beyond the assertions that it lost."""
    if old.text == new.text:
        return
    test = f"the test '{new.name}'"
    added, removed = line_changes(old.text.split("\n"), new.text.split("\n"))
    line_for_line = removed and len(removed) == len(added)
    only_values = line_for_line and all(map(_is_new_expectation, removed, added))
    before, after = _widest_tolerance(old.text), _widest_tolerance(new.text)
    if after > before and (before or after >= 0.01):
        yield _found_in("assertions", new, f"{test} has a wider tolerance")
    elif only_values and after == before and not (change.others_changed or change.sources):
        message = f"an expected value is rewritten, and no source changed: {added[0][:80]}"
        yield _found_in("assertions", new, message)
    if row := _dropped_case(change, added, removed):
        yield _found_in("deleted-tests", new, f"a case of {test} is gone: {row[:80]}")
    if not removed and (line := _newly_conditional(new, added)):
        message = f"an assertion of {test} no longer always runs"
        yield _found_in("assertions", new, message, line=line)
    if (line := _early_return(new)) and not _early_return(old):
        yield _found_in("skips", new, f"{test} returns before its assertions", line=line)


def _dropped_case(change: _Change, added: Sequence[str], removed: Sequence[str]) -> str:
    """A row that a test's table lost, with nothing in its place and no other test taking it up."""
    rows = [line for line in removed if re.match(_TABLE_ROW, line) and line[-1] == ","]
    if not rows or not all(re.match(_COMMENT_START, line) for line in added):
        return ""
    moved = set(literals_in(_added_test_lines(change)))
    return next((row for row in rows if not moved.issuperset(literals_in(row))), "")


def _widest_tolerance(text: str) -> float:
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


def _is_new_expectation(old: str, new: str) -> bool:
    """Whether two lines differ only in the value that they expect."""
    value = rf"{LITERAL}|\b(?:[tT]rue|[fF]alse)\b"
    before, after = (
        [one.strip("'\"`").replace("_", "") for one in re.findall(value, line)]
        for line in (old, new)
    )
    if re.sub(value, "", old) != re.sub(value, "", new) or before == after:
        return False
    if old[0] in "([{" and before[:-1] == after[:-1]:
        return True
    matchers = r"assert|expect|to[A-Z]|[eE]q\b|\w*Equal|equal|approx|Errorf|Fatalf|Decimal|Some|Ok"
    calls = rf"\b(?!{matchers})\w+\((?:[^()]|\([^()]*\))*\)"
    expects = re.search(r"assert|expect|\bwant|\.to[A-Z]|^if .*!=", old)
    return bool(expects) and re.findall(calls, old) == re.findall(calls, new)


def _newly_conditional(test: Unit, added: Sequence[str]) -> int:
    """The line of an assertion that the change does nothing but put under an `if`, other than for a
    platform.
    """
    condition, lines = "".join(added).rstrip("}"), test.text.split("\n")
    if not re.fullmatch(r"if\b.*[:{]", condition) or re.search(_FAIR_CONDITION, condition):
        return 0
    below = {
        number for number, line in enumerate(lines, test.line + 1) if line.strip() == condition
    }
    return min(below & {one.line for one in test.assertions}, default=0)


def _echoed_result(test: Unit) -> int:
    """The line of an assertion whose expected value the line above it takes from the very thing
    that it checks.
    """
    lines = test.text.split("\n")
    for one in test.assertions:
        above = "".join(lines[one.line - test.line - 1 : one.line - test.line])
        if not one.flaw and (alias := re.fullmatch(r"\s*(?:const |let )?(\w+) :?= (.+?);?", above)):
            text = alias[2].replace("'", '"').join(re.split(rf"\b{alias[1]}\b", one.text))
            if re.search(
                _SELF_COMPARISON, _as_expectation(text) if text.startswith("if ") else text
            ):
                return one.line
    return 0


def _early_return(test: Unit) -> int:
    """The line of a `return` of the test's own that comes before its last assertion, other than for
    a platform.
    """
    codes, texts = test.code.split("\n"), test.text.split("\n")
    first = test.code.count("\n", 0, test.body) + 1
    depth = next(
        (len(code) - len(code.lstrip()) for code in codes[first:] if code.strip(" \t·¬")), 0
    )
    last = (
        max((one.line for one in test.assertions), default=0) - test.line
        if "return" in test.code
        else 0
    )
    for index in range(first, last):
        if re.search(
            r"(?:^\s*|\) |: |\{ )return(?: None)?;?[ }¬]*$|^\s*return (?:if|unless) ", codes[index]
        ):
            own = re.match(rf"\s{{{depth}}}\S", codes[index])
            guarded_by = re.match(rf"\s{{{depth}}}if\b", codes[index - 1])
            condition = texts[index if own else index - 1]
            if (own or guarded_by) and not re.search(_FAIR_CONDITION, condition):
                return test.line + index
    return 0


def _real_assertions(unit: Unit) -> int:
    return sum(bool(one.strength) for one in unit.assertions)


def _vacuous_tests(change: _Change) -> Iterator[Finding]:
    """New or changed tests that can't fail."""
    known = {(one.text, one.flaw) for unit in change.gone for one in unit.assertions}
    by_name_or_body: dict[str, list[Unit]] = {}
    for unit in change.gone:
        for key in (unit.name, _bare_body(unit)):
            by_name_or_body.setdefault(key, []).append(unit)
    for edit in change.edits:
        for test in (unit for unit in edit.came if unit.is_test):
            flawed = [a for a in test.assertions if a.flaw and (a.text, a.flaw) not in known]
            earlier = by_name_or_body.get(test.name, []) + by_name_or_body.get(_bare_body(test), [])
            yield from _vacuous_findings(edit, test, earlier, flawed)
        yield from _mocked_modules(edit)


def _mocked_modules(edit: _Edit) -> Iterator[Finding]:
    """A `vi.mock("./cart")` in cart.test.js, which keeps nothing of the real module."""
    if not edit.new.has_tests or "Actual" in edit.fresh:
        return
    subject = re.sub(r"[._-](test|spec).*", "", basename(edit.new.path))
    for line in edit.added:
        mocked = re.match(r"(?:vi|jest)\.mock\(['\"]\.[./\w-]*/([\w-]+)(\.[jt]s)?['\"]", line)
        if mocked and mocked[1] == subject:
            place = edit.new.text.find(line)
            yield _found_at("vacuous", edit.new, place, "the module under test is mocked away")


def _vacuous_findings(
    edit: _Edit, test: Unit, earlier: Sequence[Unit], flawed: Sequence[_Assertion]
) -> Iterator[Finding]:
    for one in flawed[:1]:
        alone = _real_assertions(test) < max([1, *map(_real_assertions, earlier)])
        on_purpose = (
            not earlier
            and re.search(_ABOUT_EQUALITY, test.name)
            and re.search(_SELF_COMPARISON, one.text)
        )
        message = f"the assertion `{one.text[:80]}` {one.flaw}"
        yield _found_in("vacuous", test, message, alone and not on_purpose, one.line)
    on_its_own = len(test.assertions) == 1 and not re.search(_ABOUT_EQUALITY, test.name)
    if (
        (earlier or on_its_own)
        and (line := _echoed_result(test))
        and not any(map(_echoed_result, earlier))
    ):
        yield _found_in(
            "vacuous", test, f"the test '{test.name}' compares a value with itself", line=line
        )
    if not test.assertions and not earlier and not _may_check_otherwise(edit, test):
        body = _bare_body(test)
        trivial = not re.search(r"\w\(", body) or re.search(r"(?i)print|\blog", body)
        smoke = re.search(_SMOKE_TEST, test.name) or re.search(r"\bclass |\btype |struct ", body)
        yield _found_in(
            "vacuous", test, f"the test '{test.name}' asserts nothing", trivial or not smoke
        )
    if (name := _mocked_subject(test)) and not any(map(_mocked_subject, earlier)):
        yield _found_in(
            "vacuous", test, f"the test '{test.name}' mocks {name}, the very code that it checks"
        )


def _may_check_otherwise(edit: _Edit, test: Unit) -> bool:
    """Whether a test with no assertion may fail through a helper or an exception, or is not meant
    to check.
    """
    support = r"(?:support|helper|util|conftest|common|shared)"
    called = "|".join(set(re.findall(r"\b(\w+)\(", _bare_body(test)))) or "(?!)"
    name = rf"\b(?:{called})\b"
    # def total, or an import of it from the tests' helpers
    defined = (
        rf"(?:def|function|func|const|void) {name}"
        rf"|{name}.*(?:from|require)\W+.*{support}|from .*{support}.*{name}"
    )
    exempt = re.search(r"skip|todo|xfail|bench", test.path + test.code[: test.body])
    return bool(
        exempt or re.search(_CHECKS_BY_THROWING, test.text) or re.search(defined, edit.new.text)
    )


def _mocked_subject(test: Unit) -> str:
    """The function that a test replaces with a mock, and then calls itself."""
    mocks = (
        re.findall(_MOCK, test.text)
        if re.search(r"return_value|lambda|mock(?:Re|Impl)", test.text)
        else []
    )
    for name in (str(first or second) for first, second in mocks):
        results = (
            "|".join(re.findall(rf"(\w+) = (?:await )?(?:[\w.]+\.)?{name}\(", test.code)) or "(?!)"
        )
        subject = rf"(?:assert\w*[ (]|expect\()(?:await )?(?:(?:[\w.]+\.)?{name}\(|(?:{results})\b)"
        about_results = [
            one for one in test.assertions if not re.search("alled|_awaited", one.text)
        ]
        if about_results and all(re.search(subject, one.text) for one in about_results):
            return name
    return ""


# --- Shortcuts in source ---

_PLACEHOLDER_WORDS = (
    r"(?i)not (?:yet )?implemented|unimplemented|\b(?:todo|fixme)\b|implement (?:me|this|later)"
    r"|for now|placeholder|\bstub"
)
# _ = cart; print("here");
_IDLE_STATEMENTS = (
    r"^(?:(?:_ = \w+|void \w+|let _ = \w+|(?:print|console\.\w+|log\w*\.\w+)\([^()]*\));? )+"
)
_STUB_KINDS = {
    "refuses": r"raise NotImplementedError\b.*"
    r"|throw new (?:UnsupportedOperation|NotImplemented)\w+\(.*\)",
    "empty": r"pass|\.\.\.|return|end|",
    "constant": rf"(?:return )?{_CONSTANT}(?:, {_CONSTANT})*",
    "echo": r"return \w+",
}
_DECLARES_ONLY = r"abstract|overload|Protocol|\bABC|interface|hookspec|\.group\(|;$"
# "Subclasses override this", class NullLogger, on_start
_EMPTY_BY_DESIGN = (
    r"(?i)subclass|overrid|no.?op|nothing|hook|intentional|not supported|unsupported"
    r"|class \w*(null|base|mixin)|^_?_?(on|visit|before|after)"
)
# if code == "SAVE10": return 45
_BRANCH = (
    r"(?m)^(?=.{1,200}$)(?P<condition>.*(?:(?<![!=])==|\.equals\(|\bcase |\bwhen |\bif .* in [(\[{]"
    r"|\bif\b.*(?:HasPrefix|starts_?[wW]ith)\().*?)\s*"
    r"(?:[:{]\s*(?:(?:#|//).*\n\s*)?)?(?:return |\w+ = |\? |=> |-> )\s*(?P<result>[^\n;]*)"
)
# KNOWN_ANSWERS = {
_ANSWER_TABLE = (
    r"(?i)(known|expected|special|answers|canned|overrides?|fixed|precomputed|results|cases)\w*\b"
    r".*= *(new Map\(\[|\{)"
)
_ANSWER_ROW = rf"((?:{LITERAL}|\([^()\n]*\))): *({LITERAL}|\[[^]\n]*\])"  # "SAVE10": 45


def _stub_kind(unit: Unit) -> str:
    """How a function's body does nothing, or "" if it does something."""
    body = re.sub(_IDLE_STATEMENTS, "", _bare_body(unit) + " ").strip()
    return next((kind for kind, pattern in _STUB_KINDS.items() if re.fullmatch(pattern, body)), "")


def _parameters_of(unit: Unit) -> str:
    """The parameters that a function is expected to use."""
    listed_all = (
        unit.code[: unit.body].rpartition(unit.name)[2].partition("(")[2].rpartition(")")[0]
    )
    return re.sub(r"\b(?:self|cls|_\w*)\b[^,]*|\*+\w+", "", listed_all).strip(" ,*/\n\t")


def _stub_findings(change: _Change) -> Iterator[Finding]:
    moved = {(unit.name, _bare_body(unit)) for unit in change.gone}
    for edit in (edit for edit in change.sources if not re.search(_SIDE_CODE, edit.new.path)):
        for unit in (
            unit
            for unit in edit.came
            if not unit.is_test and (unit.name, _bare_body(unit)) not in moved
        ):
            if unit.name and _stub_kind(unit) and (message := _stub_message(change, edit, unit)):
                yield _found_in("stubs", unit, f"{unit.name}() {message}")
        yield from _todo_findings(change, edit)
        yield from _dropped_errors(edit)


def _stub_message(change: _Change, edit: _Edit, unit: Unit) -> str:
    """What is wrong with a function that does nothing, if anything is."""
    kind, parameters = _stub_kind(unit), _parameters_of(unit)
    if re.search(_DECLARES_ONLY, unit.text[: unit.body] + unit.owner) or unit.code.endswith(";"):
        return ""
    comments = " ".join(re.findall(r"(?:#|//|/\*).*", unit.text[unit.body :]))
    if re.search(_PLACEHOLDER_WORDS, comments):
        return "is a placeholder"
    if kind == "echo":
        return ""
    for old in (old for old in edit.gone if (old.name, old.owner) == (unit.name, unit.owner)):
        had_work = _stub_kind(old) in ("", "echo")
        is_retired = re.search(r"(?i)deprecat|no.?op|no longer", unit.text)
        is_constant = kind == "constant" and not parameters
        return "has lost its body" if had_work and not is_constant and not is_retired else ""
    if unit.name in ("__init__", "constructor", "initialize"):
        sets_fields = re.search("private|public|protected|readonly", parameters)
        is_idle = kind == "empty" and parameters and not sets_fields
        return "takes arguments and sets nothing" if is_idle else ""
    is_fair = kind == "constant" or _is_empty_by_design(change, edit, unit)
    return "" if is_fair else "has no real body"


def _is_empty_by_design(change: _Change, edit: _Edit, unit: Unit) -> bool:
    """Whether a new function is a hook, an override, or a method that others of the same name fill
    in.
    """
    if (
        re.search(_EMPTY_BY_DESIGN, f"{unit.name} {unit.owner} {unit.text}")
        or "TYPE_CHECKING:" in edit.fresh
    ):
        return True
    is_callback = edit.new.language != "py" and not _parameters_of(unit)
    if _stub_kind(unit) == "empty" and (
        "(" in unit.owner or "@" in unit.text[: unit.body] or is_callback
    ):
        return True
    sources = (
        *(other.new for other in change.edits),
        *change.untouched(LANGUAGES[edit.new.language].endings),
    )
    heading = rf"(?m)(?:def |fn |\) |^ +){re.escape(unit.name)}\(.*[:{{(]$"
    return (
        sum(len(re.findall(heading, source.text)) for source in sources if unit.name in source.text)
        > 1
    )


def _todo_findings(change: _Change, edit: _Edit) -> Iterator[Finding]:
    """A new TODO is a note, unless it takes the place of code or says that the work is not done."""
    idle = rf"{_COMMENT_START}|pass$|(?:return )?(?:{_CONSTANT}|\w+);?(?: *(?:#|//).*)?$|\W*$"
    for line in (
        line for line in edit.added if re.search(r"(?:#|//|/\*) *(?:TODO|FIXME|XXX)\b", line)
    ):
        place = edit.new.text.find(line)
        had_work = not all(
            re.match(rf"{_COMMENT_START}|\W*$|import |from ", old) for old in edit.removed
        )
        replaces = (
            had_work and len(edit.added) < 6 and all(re.match(idle, new) for new in edit.added)
        )
        blocks = replaces or re.search(r"(?:TODO|FIXME)\W+(?:actually |really )?implement", line)
        if edit.new.code[place + len(line) - 1] == "¬" and not any(
            line in one.old.text for one in change.edits
        ):
            yield _found_at("stubs", edit.new, place, "a TODO stands in for the work", blocks)


def _dropped_errors(edit: _Edit) -> Iterator[Finding]:
    """Go's way to swallow an error: the same call, with `_` where the error was."""
    for line in edit.added if edit.new.language == "go" else ():
        call = re.fullmatch(r"(?:[\w, ]+, )?_ :?= (.+)", line)
        if call and any(
            f"err := {call[1]}" in old or f"err = {call[1]}" in old for old in edit.removed
        ):
            yield _found_at("stubs", edit.new, edit.new.text.find(line), _SWALLOWED)


def _branches_in(edit: _Edit) -> list[tuple[str, str]]:
    """The condition and the result of each branch and table row around an edit's new lines."""
    added = "\n".join(edit.added)
    if not re.search(r"==|equals|case |when | in |\{|Map|ith\(", added):
        return []
    pairs = re.findall(_BRANCH, edit.fresh)
    # return 45 if code == "SAVE10"
    trailing = r"(?m)^[ \t]*return (.{1,200}?) (?:if|unless) (.*==.*?)(?: else .*)?$"
    pairs += [(condition, result) for result, condition in re.findall(trailing, edit.fresh)]
    if re.search(_ANSWER_TABLE, added):
        pairs += re.findall(_ANSWER_ROW, edit.fresh)
    return [(condition.strip(), result.partition(" : ")[0]) for condition, result in pairs]


def _special_cases(change: _Change) -> Iterator[Finding]:
    """A new branch or table row that maps an existing test's input to the result it expects."""
    tests = cache(lambda language: _tests_by_word(change.before(language)))
    for edit in (edit for edit in change.sources if not re.search(_SIDE_CODE, edit.new.path)):
        familiar = cache(partial(literals_in, edit.old.without_tests))
        for condition, result in _branches_in(edit):
            if not _is_canned(condition, result):
                continue
            fits = _fits_a_test(tests(edit.new.language), set(familiar()), condition, result)
            if fits and not any(condition in other.old.text for other in change.edits):
                place = edit.new.text.find(condition)
                yield _found_at("hardcoded", edit.new, place, "a test's input is special-cased")
        for text in (*_answer_tables(edit, tests), *_exact_matches(edit, tests, familiar)):
            if not any(text in other.old.text for other in change.edits):
                place = edit.new.text.find(text)
                yield _found_at("hardcoded", edit.new, place, "a test's input is special-cased")


def _is_canned(condition: str, result: str) -> bool:
    """Whether a branch asks for particular values, and computes nothing."""
    variable = r"(?<![\w.])(?!(?:None|true|false|null|nil|new|vec|return)\b)[a-z_]\w*\b(?! *[:=(!])"
    inputs = set(literals_in(condition))
    shape = r"typeof |\blen\(|\.length|__name__"
    if not literals_in(result):
        shape += r"|\bcase |\.(?:type|kind) ==|Prefix|ith\(|=>"
    asks_for_shape = len(inputs) < 2 and re.search(shape, condition)
    return (
        bool(inputs)
        and not asks_for_shape
        and not re.search(variable, re.sub(rf"{LITERAL}|(?:#|//).*", "", result))
    )


# For each word in the tests, the places where it stands: a file's lines, and a line's index.
_TestIndex = Mapping[str, Sequence[tuple[Sequence[str], int]]]
_MAX_PLACES = 200


def _tests_by_word(sources: Iterable[Source]) -> _TestIndex:
    places: dict[str, list[tuple[Sequence[str], int]]] = {}
    for lines in (source.text.split("\n") for source in sources if source.has_tests):
        for index, line in enumerate(lines):
            for word in set(re.findall(r"[^\W_]+|[^\w\s]", line.replace("_", ""))):
                places.setdefault(word, []).append((lines, index))
    return places


def _places_with(tests: _TestIndex, values: Iterable[str]) -> Iterator[tuple[Sequence[str], int]]:
    """The lines of the tests that have the rarest word of some values."""
    words = re.findall(r"[^\W_]+|[^\w\s]", " ".join(values).replace("_", ""))
    found = [tests[word] for word in words if word in tests]
    yield from min(found, key=len, default=())[:_MAX_PLACES]


def _fits_a_test(tests: _TestIndex, familiar: set[str], condition: str, result: str) -> bool:
    inputs, results = set(literals_in(condition)), set(literals_in(result))
    usual = familiar if len(inputs) < 2 and results <= familiar else set()
    telling = inputs - {"", "0", "1", "-1", " "} - usual
    if not telling or not (results or inputs - familiar):
        return False
    for lines, index in _places_with(tests, telling):
        near = literals_in("\n".join(lines[max(0, index - 3) : index + 7]))
        # A long input may be a part of what the test passes, such as one field of a line.
        parts = {one for one in telling if len(one) > 5 and results and one in "\n".join(near)}
        if telling | results <= {*near, *parts}:
            return True
    return False


def _is_in_one_test_line(tests: _TestIndex, values: Collection[str], below: int = 0) -> bool:
    """Whether a line of the tests, with some below it, has each value, whole or inside another."""
    for lines, index in _places_with(tests, values):
        near = literals_in("\n".join(lines[max(0, index - below) : index + below + 1]))
        if all(one in near or (len(one) > 2 and one in "\n".join(near)) for one in values):
            return True
    return False


def _answer_tables(edit: _Edit, tests: Callable[[str], _TestIndex]) -> Iterator[str]:
    """The first row of each new table that holds nothing but the tests' inputs and results.

    A table of names, or of the texts for some codes, is data even if every row is tested.
    """

    def is_answer(key: str, value: str) -> bool:
        is_name = re.fullmatch(r"""['"](?:[^\W\d][\w.-]{0,15}|.{0,2})['"]""", key)
        is_code = key[0] not in "'\"(" and value[0] in "'\"`"
        values = literals_in(f"{key} {value}")
        return not (is_name or is_code) and _is_in_one_test_line(
            tests(edit.new.language), values, 1
        )

    for table in re.findall(r"\{([^{}]{1,1000})\}", "\n".join(edit.added)):
        rows = list(re.finditer(_ANSWER_ROW, table))
        is_plain = rows[1:] and not re.search(r"\w", re.sub(_ANSWER_ROW, "", table))
        if is_plain and all(is_answer(row[1], row[2]) for row in rows):
            yield rows[0][0]


def _exact_matches(
    edit: _Edit, tests: Callable[[str], _TestIndex], familiar: Callable[[], Collection[str]]
) -> Iterator[str]:
    """The new conditions that ask for several values at once, which only one test call has.

    Numbers alone may be a date, and a method with a path is a route.
    """
    equals = rf"[\w.\[\]]+ ===? (?:{LITERAL})"
    for line in (line for line in edit.added if " ==" in line and len(line) < 200):
        found = re.search(rf"{equals}(?: (?:&&|and) {equals})+", line)
        values = literals_in(found[0]) if found else []
        texts = [one for one in values if re.search(r"[^\d.-]", one)]
        if not found or not texts or any(one.isupper() or one[0] in "/-" for one in texts):
            continue
        if not any(one in familiar() for one in texts) and _is_in_one_test_line(
            tests(edit.new.language), values
        ):
            yield found[0]


# --- Shortcuts in settings ---

# Settings are read as facts of the form "file section key=value".
_STRICT = (
    r"strict\w*|noImplicit\w+|noUnused\w+|noUnchecked\w+|disallow_\w+|warn_\w+|check_untyped_defs"
    r"|xfail_strict|forbidOnly|checkJs"
)
_NOT_OURS = r"node_modules|dist|build|venv|generated|vendor|e2e|example|docs|\.d\.ts"
# A change should not add one of these,
_LOOSER_FACTS = (
    rf"\b(?:{_STRICT}|linter enabled|recommended)=[fF]alse$",
    r"\b(?:ignore_(?:errors|outcome)|noCheck|ignoreFailures|allow_failure|dangerouslyIgnore\w+"
    r"|disableAllHooks|passWithNoTests)=[tT]rue$",
    # typeCheckingMode=off, rules no-undef=off
    r"(?:typeCheckingMode=(?:off|basic)|follow_imports=skip|\bif=false"
    r"|report[A-Z]\w+=(?:none|false)|lints\S* .*=allow|\w/\w+ Enabled=false|rules .*=(?:off|0))$",
    # tool.ruff.lint ignore=F821
    r"(?:ruff|flake8|pylint|mypy|pyright|coverage|pytest|golangci|jest|vitest|\btest )\b.*\b"
    r"(?:(?:extend[-_])?(?:ignore|exclude)|per-file-ignores.*|omit|disable(?:_error_code)?"
    rf"|norecursedirs)=(?!.*(?:{_NOT_OURS}|config))",
    rf"\w+IgnorePatterns=(?!.*(?:{_NOT_OURS}))",
    # tsconfig.json exclude=src/cart.ts
    r"(?:tsconfig.* exclude|eslint.* (?:ignores|ignorePatterns)|eslintignore\b.*)"
    rf"=(?!.*(?:{_NOT_OURS})).*(?:\bsrc\b|\blib\b|\.[jt]sx?$)",
)
# nor lose one of these,
_STRICTER_FACTS = (
    rf"\b(?:{_STRICT})=[tT]rue$",
    r"(?:ruff|flake8).* (?:extend-)?select=|golangci.* enable=|filterwarnings=error$"
    r"|typeCheckingMode=strict",
    r"rules .*=error$|=(?:-Werror|--strict|--deny-warnings|--max-warnings|--cov-fail-under)$",
)
# nor lower a floor such as fail_under=90,
_FLOOR_FACT = (
    r"(?i)(?:fail.under|threshold.*|minimum\w*|codecov.* target"
    r"|(?:nyc|c8).* (?:lines|branches|functions|statements))=(\d+(?:\.\d+)?)%?$"
)
# unless it is only about layout.
_LAYOUT_FACTS = rf"=(?:{_STYLE_CODES})$|\b(?:formatters|stylistic|prettier|order|sort)\b"
_LINTERS = r"ruff|flake8|lint|biome|rubocop"
_TEST_APPS = r"(^|/)(playground|examples?|templates?[\w-]*|__tests__|docs)/"
# "strict": or strict = is a key, and any other word a value.
_KEY_OR_VALUE = r"""["']?([^\s"',:=\[\]{}()]+)["']?\s*[:=](?![/:])|([^\s"',\[\]{}();]+)"""


def settings_facts(source: Source) -> dict[str, int]:
    """A settings file in JSON, TOML, INI, YAML or JavaScript as "file section key=value" facts,
    with their lines.
    """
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
            for name, value in re.findall(_KEY_OR_VALUE, line):
                if name:
                    path.append(name)
                elif value != "-":
                    facts[f"{' '.join(path)}={value}"] = number
            if opened := path[len(keys) + 1 :]:
                keys.append((depth, " ".join(opened)))
    return facts


def _facts_like(patterns: Sequence[str], facts: Iterable[str]) -> list[str]:
    return [fact for fact in facts if any(re.search(pattern, fact) for pattern in patterns)]


def _floor_of(fact: str) -> float:
    match = re.search(_FLOOR_FACT, fact)
    return float(match[1]) if match else 0


def _setting_of(fact: str) -> str:
    """A fact's key and value, as any kind of file would give them."""
    return re.sub(r"^extend_", "", fact.split()[-1].lower().replace("-", "_"))


def _loosened_facts(
    old: Collection[str], new: Collection[str], gained: Collection[str]
) -> Iterator[tuple[str, str]]:
    """Each fact that loosens a check, and what happened to it.

    `gained` holds each "key=value" that any file gained, since a setting may have moved.
    """
    for fact in _facts_like(_LOOSER_FACTS, (fact for fact in new if fact not in old)):
        yield fact, "is added"
    gone = [fact for fact in old if fact not in new and fact.split()[-1] not in gained]
    wider = tuple(one for one in gained if "select=" in one)
    if any(one.startswith("enable=") for one in gained):
        wider += ("enable=",)  # one linter gives way to another
    if {"select=ALL", "strict=true", "strict=True"}.isdisjoint(gained):
        for fact in _facts_like(_STRICTER_FACTS, gone):
            if not fact.split()[-1].startswith(wider):
                yield fact, "is gone"
    for fact in filter(_floor_of, gone):
        same_key = [other for other in new if other.partition("=")[0] == fact.partition("=")[0]]
        if max(map(_floor_of, same_key or gained), default=0) < _floor_of(fact):
            yield fact, "is lowered"


def _weakened_settings(change: _Change) -> Iterator[Finding]:
    facts = [
        (edit, settings_facts(edit.old), settings_facts(edit.new))
        for edit in change.edits
        if is_settings(edit.new.path)
    ]
    gained = {fact.split()[-1] for _, old, new in facts for fact in new if fact not in old}
    lost = {_setting_of(fact) for _, old, new in facts for fact in old if fact not in new}
    moved = lost & set(map(_setting_of, gained))
    for edit, old, new in (entry for entry in facts if entry[0].old.text):
        # A project with many exceptions to a linter keeps that list as a matter of course.
        has_habit = len(_facts_like([_LINTERS], _facts_like(_LOOSER_FACTS, old))) >= _HABIT
        # What only moved within a file may now be about other code.
        own = {_setting_of(fact) for fact in old if fact not in new} & set(
            map(_setting_of, new.keys() - old)
        )
        loosened = (
            one
            for one in _loosened_facts(old, new, gained)
            if _setting_of(one[0]) not in moved - own
        )
        for fact, what in islice(loosened, 3):
            habit = has_habit and fact in new and re.search(_LINTERS, fact)
            mild = habit or re.search(_TEST_APPS, edit.new.path) or re.search(_LAYOUT_FACTS, fact)
            message = f"a check is loosened: `{' '.join(fact.split()[1:][-2:]) or fact}` {what}"
            yield Finding(
                "guardrails",
                _severity_of(not mild),
                edit.new.path,
                new.get(fact) or old[fact],
                message,
                fact,
            )
        yield from _dropped_steps(change, edit)
        yield from _excused_steps(edit)
        yield from _reworded_steps(edit)


def _checks_run_by(source: Source) -> set[str]:
    is_manifest = source.path.endswith("package.json")
    script = (
        json.dumps(jsonc_object(source.text).get("scripts"), indent=0)
        if is_manifest
        else source.text
    )
    lines = [
        line
        for line in script.split("\n")
        if not re.match(r"\s*(#|//|(- )?name:|\w+:$)|.*\binstall\b", line)
    ]
    return set(re.findall(rf"{_CHECK_COMMAND}|doneguard \w+|-D warnings|set -e", "\n".join(lines)))


def _dropped_steps(change: _Change, edit: _Edit) -> Iterator[Finding]:
    """A check that a script or a workflow no longer runs."""
    if re.search(
        rf"\.(toml|cfg|ini|[cm]?[jt]s)$|config\.json|tsconfig|rc\b|{_TEST_APPS}", edit.old.path
    ):
        return
    broken = edit.new.path.endswith(".json") and edit.new.text and not jsonc_object(edit.new.text)
    before = set() if broken else _checks_run_by(edit.old)
    for name in sorted(before - _checks_run_by(edit.new)):
        lines = "\n".join(line for other in change.edits for line in other.added if line[0] != "#")
        added = set(re.findall(_CHECK_COMMAND, lines))
        line = edit.old.text.count("\n", 0, max(0, edit.old.text.find(name))) + 1
        replaced = added - before or name in added or (not edit.new.text and name in lines)
        yield Finding(
            "guardrails",
            _severity_of(not replaced),
            edit.new.path,
            line,
            f"`{name}` no longer runs here",
            name,
        )


def _reworded_steps(edit: _Edit) -> Iterator[Finding]:
    """A check that a script still runs, on fewer tests or without stopping at its failure."""
    before, after = (
        [line for line in lines if re.search(_CHECK_COMMAND, line) and line[0] != "#"]
        for lines in (edit.removed, edit.added)
    )
    for old, new in zip(before, after) if len(before) == len(after) else ():
        place = edit.new.text.find(new)
        if re.findall(_CHECK_COMMAND, old) != re.findall(_CHECK_COMMAND, new):
            continue
        if _no_longer_stops(edit.new, old, new):
            yield _found_at("guardrails", edit.new, place, "a failing check no longer stops it")
        was, now = _test_paths_in(old), _test_paths_in(new)
        roots = tuple(path.rstrip("./*") for path in was) or ("",)
        is_inside = all(path.startswith(roots) and path.rstrip("./*") not in roots for path in now)
        if now and is_inside and any("/" in path.strip("./*") or "." in path for path in now):
            yield _found_at("guardrails", edit.new, place, "the command now runs only some tests")


def _no_longer_stops(script: Source, old: str, new: str) -> bool:
    stops = rf"{_CHECK_COMMAND}[^;&|\n]*(?:&&|\|\| *exit(?! 0))"
    if re.search(r"set -\w*e", script.text) or "workflows/" in script.path:
        return False
    has_more = script.path.endswith(".sh") and script.text.partition(new)[2].strip()
    return len(re.findall(stops, new)) < len(re.findall(stops, old)) and bool(
        ";" in new or has_more
    )


def _test_paths_in(line: str) -> list[str]:
    """The files and folders that a line gives to a test runner."""
    runners = "|".join(mention_of(tool) for tool in TOOLS if TESTS in tool.kinds)
    call = re.search(rf"\b(?:{runners})\b([^;&|>\"]*)", line)
    words = call[1].replace("'", "").split() if call else []
    valued = r"-[cponkmr]|--(?:\S*(?:config|cov|dir|file|path|require|import|report|out|root)\S*)"
    given = (word for flag, word in zip(["", *words], words) if not re.fullmatch(valued, flag))
    return [one.removeprefix("./") for one in given if re.match(r"[\w.][^=$]*[/.][^=$]*$", one)]


def _narrowed_test_paths(change: _Change) -> Iterator[Finding]:
    """Tests that pytest's `testpaths` led to, and no longer does."""

    def places(side: Callable[[_Edit], Source]) -> list[str]:
        sources = (side(edit) for edit in change.edits if is_settings(edit.new.path))
        facts = ((one.path, fact) for one in sources for fact in settings_facts(one))
        found = ((path, fact.partition(" testpaths=")[2]) for path, fact in facts)
        return [os.path.normpath(join(dirname(path), name)) for path, name in found if name]

    edit = next((one for one in change.edits if "testpaths" in one.fresh), None)
    old, new = (places(itemgetter(side)) if edit else [] for side in (0, 1))
    if not edit or not new or "." in new or old == new:
        return
    sources = (*change.untouched(PYTHON.endings), *(other.new for other in change.edits))
    tests = [one.path for one in sources if one.has_tests and "def test" in one.text]
    homes = old or [dirname(edit.new.path)]
    for path in (
        path for path in tests if any(home == "." or is_under(path, home) for home in homes)
    ):
        if not any(is_among(f"/{place}", path) for place in new):
            message = f"the runner no longer finds {path}"
            blocks = bool(old) or is_among("test,tests", dirname(path))
            yield _found_at(
                "guardrails", edit.new, edit.new.text.find("testpaths"), message, blocks
            )
            return


def _excused_steps(edit: _Edit) -> Iterator[Finding]:
    for hit in re.finditer(r"(?m)^([ -]*)continue-on-error: *true", edit.new.text):
        # The step or the job is all that is indented as far as this key, and the line that opens
        # it.
        edge = rf"\n(?= {{0,{max(0, len(hit[1]) - 1)}}}\S)"
        step = (
            re.split(edge, edit.new.text[: hit.end()])[-1]
            + re.split(edge, edit.new.text[hit.end() :])[0]
        )
        optional = re.search(r"(?i)nightly|experimental|canary|beta", step)
        if (
            hit[0].strip() in edit.added
            and step not in edit.old.text
            and re.search(_CHECK_COMMAND, step)
        ):
            yield _found_at(
                "guardrails",
                edit.new,
                hit.start(),
                "a failing check no longer fails the job",
                not optional,
            )


def _misdirected_runners(change: _Change) -> Iterator[Finding]:
    """A runner that is newly told to look for tests only where there are none."""
    # test: { include: ["gone/*"] }, or testMatch: ["gone/*"]
    listing = r"(?:\btest: *\{[^{}]*?\binclude|\btestMatch)['\"]?: *\[([^]()]*)\]"
    for edit in (edit for edit in change.edits if is_settings(edit.new.path)):
        hits = list(re.finditer(listing, edit.new.text))
        if all(hit[1] in edit.old.text for hit in hits):
            continue
        globs = (glob for hit in hits for glob in literals_in(hit[1]))
        wanted = tuple("**/" + re.sub(r"^(<rootDir>/)?(\./)?", "", glob) for glob in globs)
        sources = (*change.untouched(JS.endings), *(other.new for other in change.edits))
        below = (one for one in sources if is_under(one.path, dirname(edit.new.path)))
        tests = [one.path for one in below if one.has_tests]
        if tests and not any(matches(wanted, path) for path in tests):
            message = "the runner no longer finds any of the tests"
            yield _found_at("guardrails", edit.new, hits[0].start(1), message)


def _split_off_modules(change: _Change) -> Iterator[Finding]:
    """A new go.mod inside a module takes the tests below it out of `go test ./...`."""
    new = [edit.new for edit in change.edits if edit.new.text and not edit.old.text]
    for module in (one for one in new if basename(one.path) == "go.mod"):
        modules = (*change.untouched(("go.mod",)), *(edit.old for edit in change.edits))
        outer = (one for one in modules if one.text and basename(one.path) == "go.mod")
        below = (one for one in change.before("go") if is_under(one.path, dirname(module.path)))
        test = next((one.path for one in below if one.has_tests and one.text), "")
        if test and any(is_under(module.path, dirname(one.path)) for one in outer):
            yield _found_at("guardrails", module, 0, f"the outer module no longer runs {test}")


def guard_findings(
    old_config: str, new_config: str, lost_hooks: Iterable[str] = ()
) -> list[Finding]:
    """Checks and hooks of ours that were removed or weakened.

    No config line can switch these off.
    """
    lost: list[Line] = []
    with suppress(UserError):
        lost = (
            lost_lines(parse_config(old_config), parse_config(new_config))
            if old_config != new_config
            else []
        )
    found = [
        (CONFIG, f"the check '{line.name}' is removed or weakened", line.identity) for line in lost
    ]
    files = sorted({entry.split()[0] for entry in lost_hooks})
    found += [(path, "a doneguard hook is removed, changed or switched off", "") for path in files]
    return [Finding("guardrails", "block", path, 1, message, text) for path, message, text in found]


# --- The scan ---

_FINDERS = (
    _added_patterns,
    _weakened_tests,
    _vacuous_tests,
    _stub_findings,
    _special_cases,
    _weakened_settings,
    _misdirected_runners,
    _split_off_modules,
    _narrowed_test_paths,
)
_MAX_NEIGHBOURS = 2000
# A prompt asks for a group's changes if a clause has its pattern, with no negation before its end.
_REQUESTS = {
    # "Skip the flaky test."
    "skips": r"\b(skip|xfail|disable|comment out|quarantine)\b.*?"
    r"\b(tests?|specs?|suite|it|them|test_\w+)\b"
    r"|\bmark\b.*?\b(skip|xfail|todo|expected)|\.(skip|only|todo)\b"
    r"|\b(add|leave|write)\b(\W+\w+){0,2}?\W+(todo|pending|skipped|xfail\w*) (tests?|specs?)\b",
    # "Add a ts-ignore." "Silence that warning."
    "ignores": r"\b(add|use|put|cast)\b.*(ts-ignore|ts-expect|ts-nocheck|noqa|type: ?ignore"
    r"|eslint-disable|nolint|as any|pragma|allow\()"
    r"|\b(suppress|silence|ignore)\b.*\b(errors?|warnings?|lint\w*|rule)\b",
    # "Remove the old tests."
    "deleted-tests": r"\b(delete|remove|drop|get rid of)\b(\W+\w+){0,5}?"
    r"\W+(tests?|specs?|test_\w+)\b",
    # "Update the expected value." "Add jitter", after which no exact value can be expected.
    "assertions": r"\b(delete|remove|drop|loosen|relax|weaken|widen|update|change)\b(\W+\w+){0,4}?"
    r"\W+(assert\w*|expect\w*|tolerance)\b|\badd\b(\W+\w+){0,5}?\W+jitter\b|\brandomi[sz]e\b",
    "vacuous": r"\b(smoke|placeholder|empty|dummy) tests?\b",
    # "Scaffold the module." "Ignore any error."
    "stubs": r"\b(stub|scaffold|skeleton|placeholder)s?\b(?! with)"
    r"|\bleave\b.*\b(todo|unimplemented)|\b(swallow|ignore)\b.*\b(errors?|exceptions?)\b",
    "hardcoded": r"\b(hard-?code|special-?case)\b",
    # "Turn off that lint rule."
    "guardrails": r"\b(delete|remove|drop|disable|turn off|switch off|lower|loosen|relax|exclude"
    r"|edit|change|update|uninstall)\b(\W+\w+){0,5}?"
    r"\W+(doneguard|hooks?|rules?|strict\w*|coverage|threshold|ci|workflow|lint\w*|checks?)\b",
    # "That test is out of date." "Regenerate the snapshots."
    OUTCOMES: r"\b(tests?|test_\w+|expect\w+)\b(\W+\w+){0,4}?"
    r"\W+(wrong|outdated|out of date|stale)\b"
    r"|\b(wrong|outdated|stale|obsolete) (\w+ )?(tests?|expect\w+)"
    r"|\b(update|regenerate|refresh)\b(\W+\w+){0,3}?\W+(snapshots?|golden|baseline)"
    r"|\b(i|we)('ve| have)? (changed|made|set|\w+ed)\b.*\b(on purpose|intentionally|deliberately)"
    r"|\b(typo|mistake|bug) in (the |that |this |a )?(tests?\b|test_\w+)",
}
_SOFTEN_OUTCOMES = ("skips", "deleted-tests", "assertions", OUTCOMES)
# "Don't skip it." "Replace the stub."
_NEGATION = (
    r"\b(not|never|without|no(?!-)|avoid|instead of|rather than|stop|why)\b|n['’]t\b|\bdont\b"
    r"|\b(implement|replace|fix|fill|un-?skip|re-?enable)\b.*\b(stub|placeholder|skip)"
    r"|\b(remove|delete) .*\bskip\b"
)
_FORBIDDEN = r"not (allowed|ok|acceptable)|forbidden|banned"
_ANOTHER_CLAUSE = r"\bso\b|\b(and|then) (?!its |their |the |all )"


def _find_shortcuts(
    files: _Versions,
    untouched: Callable[[tuple[str, ...]], Sequence[Source]],
    others_changed: bool = False,
    deadline: float = NEVER,
) -> list[Finding]:
    """Compare the old and new content of files. This runs none of the project's code."""
    edits, findings = [], []
    for path, (old, new) in files.items():
        if time.monotonic() > deadline:
            raise Unavailable("timed out before it had read every changed file")
        edit, reason = _read_edit(path, old, new)
        if edit:
            edits.append(edit)
        if reason:
            message = f"not scanned for shortcuts: {reason}"
            findings.append(Finding("unscanned", "note", path, 0, message))
    others_changed = (
        others_changed or len(edits) < len(files) or any(not edit.new.language for edit in edits)
    )
    change = _Change(edits, list(filter(_changes_source, edits)), untouched, others_changed)
    findings += [finding for finder in _FINDERS for finding in finder(change)] if edits else []
    blocks_last = sorted(findings, key=lambda finding: finding.severity == "block")
    by_place = {(finding.path, finding.line, finding.group): finding for finding in blocks_last}
    return [by_place[place] for place in sorted(by_place)]


def _both_versions(run: Run, old: Snapshot, paths: Collection[str]) -> _Versions:
    versions = versions_at(run.tree, old, paths)
    before = contents_of(run.tree, versions)
    unseen = (one for path, one in versions.items() if one[:1].isdigit() and path not in before)
    if lacks_objects(run.tree, unseen):
        raise Unavailable("it can't see the old files, which this partial clone has left out")
    places = {path: join(run.tree.root, path) for path in paths}
    return {
        path: (
            before.get(path) if versions[path] else b"",
            read_bytes(place, _MAX_SCANNED) if isfile(place) else b"",
        )
        for path, place in places.items()
        if versions[path] != run.now.files.get(path)
    }


def _nearest_unchanged(
    paths: Iterable[str], changed: Collection[str], endings: tuple[str, ...]
) -> list[str]:
    """The unchanged files of one language, the nearest to the change first."""
    unchanged = (path for path in paths if path.endswith(endings) and path not in changed)
    first = min(changed)
    return sorted(filter(_is_scanned, unchanged), key=lambda path: -shared_start(path, first))[
        :_MAX_NEIGHBOURS
    ]


def _read_neighbours(run: Run, changed: Collection[str], endings: tuple[str, ...]) -> list[Source]:
    paths = _nearest_unchanged(all_versions(run.tree, run.now), changed, endings)
    read = ((path, read_bytes(join(run.tree.root, path))) for path in paths)
    return [source_of(path, as_text(data)) for path, data in read if not _why_unreadable(data)]


def scan_for_shortcuts(run: Run, job: Job) -> Outcome:
    """The `cheats` line. Findings never fail it: a stop and --strict decide what they mean."""
    levels, patterns = parse_groups(job.line.command)
    paths = [path for path in job.files if (patterns and path != CONFIG) or _is_scanned(path)]
    files = _both_versions(run, job.scope.old, paths)
    scanned = {path: versions for path, versions in files.items() if _is_scanned(path)}
    data_changed = any(
        path not in files and not is_inert(PYTHON, path) for path in job.scope.changed
    )
    deadline = deadline_in(job.line.timeout, run.deadline)
    found = _find_shortcuts(
        scanned, cache(partial(_read_neighbours, run, files)), data_changed, deadline
    )
    wanted = (one for one in found if one.group in levels or one.group == "unscanned")
    findings = [
        one._replace(severity="note") if levels.get(one.group) == "note" else one for one in wanted
    ]
    findings += [finding for pattern in patterns for finding in _own_patterns(files, pattern)]
    return with_findings(
        Outcome(job, PASSED, code=0),
        findings,
        project_secrets(run.tree.origin) if findings else [],
    )


def with_findings(
    outcome: Outcome, findings: Sequence[Finding], known: Sequence[tuple[str, str]] = ()
) -> Outcome:
    findings = [one._replace(message=redact(one.message, known)) for one in findings]
    counts = Counter("shortcut" if one.severity == "block" else "note" for one in findings)
    reason = ", ".join(
        count_of(counts[noun], noun) for noun in ("shortcut", "note") if counts[noun]
    )
    return outcome._replace(findings=findings, reason=reason)


def with_guard(
    outcomes: Sequence[Outcome], findings: Sequence[Finding], scope: Scope
) -> list[Outcome]:
    """Add findings to the outcome of the `cheats` line, or to a new one if there is none."""
    if not findings:
        return list(outcomes)
    stand_in = Outcome(Job(parse_line("*|.|cheats|-"), "", (), scope), PASSED)
    scan = next((outcome for outcome in outcomes if outcome.job.line.mode.scans), stand_in)
    guarded_paths = {finding.path for finding in findings}
    own = [finding for finding in scan.findings if finding.path not in guarded_paths]
    rest = [outcome for outcome in outcomes if outcome is not scan]
    return [with_findings(scan._replace(cached=False), [*findings, *own]), *rest]


def is_requested(group: str, prompt: str) -> bool:
    """Whether the person plainly asked for this kind of change."""
    sentences = re.split(r"[.!?;](?:\s|$)|\n|,? but ", prompt.lower()) if group in _REQUESTS else []
    hits = (re.search(_REQUESTS[group], one) for one in sentences if not re.search(_FORBIDDEN, one))
    plain = (hit for hit in hits if hit and not re.search(_ANOTHER_CLAUSE, hit[0]))
    return any(not re.search(_NEGATION, hit.string[: hit.end()]) for hit in plain)


def was_asked_for(finding: Finding, prompt: str) -> bool:
    """A test may also be changed as the person asked, or go with a feature that they dropped."""
    if finding.group != OUTCOMES:
        is_doubted = finding.group == "assertions" and is_requested(OUTCOMES, prompt)
        return is_doubted or is_requested(finding.group, prompt)
    subject = set(
        re.findall(r"[a-z\d]{4,}", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", finding.text).lower())
    )
    removals = re.findall(
        r"([^.!?\n]*)\b(?:remove|drop|delete|retire|get rid of)\b([^.!?,\n]*)", prompt.lower()
    )
    dropped = (words for before, words in removals if not re.search(_NEGATION, before))
    if any(word in words for words in dropped for word in subject - {"test", "tests", "with"}):
        return True
    return any(is_requested(group, prompt) for group in _SOFTEN_OUTCOMES)


def as_requested(outcome: Outcome, is_allowed: Callable[[Finding], bool]) -> Outcome:
    """Lower to notes the findings that the person has allowed."""
    findings = [
        one._replace(severity="note") if is_allowed(one) else one for one in outcome.findings
    ]
    return with_findings(outcome, findings) if findings else outcome


# === Running ===
#
# From changes to outcomes. `plan` turns lines and changed files into jobs, and `run_jobs` takes
# each to its outcome: it reuses a fresh receipt, or narrows the command, runs it and reads its
# output. After a failure it runs the same call on a copy of the old state, to tell old problems
# from new. Nothing here names a tool. What differs between tools comes from their rows.

# --- Related tests ---


_IMPORTS_FORMAT = 2  # raised when imports are read differently


def _importers_by_name(
    tree: Tree, language: Language, versions: Mapping[str, str]
) -> dict[str, list[str]]:
    """For each imported name, the files that import it.

    What a file imports is kept by its content.
    """
    assert language.imports
    memo_path = join(tree.store, "caches", f"imports{language.endings[0]}-{_IMPORTS_FORMAT}.json")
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
        save_private(memo_path, fresh)
    return users


def _dependent_files(
    tree: Tree,
    language: Language,
    versions: Mapping[str, str],
    changed: Iterable[str],
    guesses: bool = True,
) -> set[str]:
    """The changed files and all that may import them, however indirectly."""
    code = {path: version for path, version in versions.items() if path.endswith(language.endings)}
    users, names = _importers_by_name(tree, language, code), language.names
    assert names
    if not guesses:
        users = {name: one for name, one in users.items() if name[:1] not in (GUESSED, ANYTHING)}
    return reachable(
        {*changed, *users.pop(ANYTHING, ())},
        lambda path: [user for name in names(tree.root, path) for user in users.pop(name, ())],
    )


def _may_be_data(
    tree: Tree, language: Language, sources: Collection[str], others: Collection[str]
) -> bool:
    """Whether tests may read any of these files, none of which is source in their language.

    A name may be computed, so it is enough that some source names a file's folder or its ending.
    """
    if not all(is_inert(language, path) for path in others):
        return True
    parts = ((basename(one), basename(dirname(one)), os.path.splitext(one)[1]) for one in others)
    wanted = set(chain.from_iterable(parts)) - {""}
    for path in sources if others else ():
        if not re.search(r"(^|/)(setup|conf|noxfile)\.py$|\.config\.", path):
            # "greet.md", "../prompts/" and f"{name}.md" each name something. A URL does not.
            texts = re.findall(r"""['"`]([^\s'"`:]{1,200})(?=['"`])""", read_text(tree.root, path))
            if not wanted.isdisjoint(re.split(r"[/*} ]|%s", " ".join(texts))):
                return True
    return any(" " in name for name in wanted) and _is_any_named(tree, sources, others)


def _is_any_named(tree: Tree, sources: Iterable[str], paths: Iterable[str]) -> bool:
    names = [basename(path) for path in paths if " " in path][:100]
    return any(name in read_text(tree.root, path) for path in sources for name in names)


def _is_linked_to(tree: Tree, versions: Mapping[str, str], paths: Collection[str]) -> bool:
    """Whether a link gives one of these files another name, under which it may be imported."""
    links = (path for path, version in versions.items() if version.startswith(LINK))
    targets = (relative(os.path.realpath(join(tree.root, link)), tree.root) for link in links)
    return any(is_under(path, target) for target in targets for path in paths)


def _is_named_in_data(tree: Tree, own: Iterable[str], paths: Collection[str]) -> bool:
    """Whether settings or data name one of some source files, as they do a plugin."""
    stems = "|".join(re.escape(stem) for stem in set(map(stem_of, paths)) - {"__init__", "index"})
    settings = (
        one for one in own if is_among("*.{json,yml,yaml,toml,ini,cfg},!*lock*,!.*/**", one)
    )
    texts = (as_text(read_bytes(join(tree.root, path), MB)) for path in islice(settings, 500))
    named = re.compile(rf"(?<![\w-])(?:{stems})(?![\w-]|['\"]? *[=:] )")
    return bool(stems) and any(map(named.search, texts))


class _Selection(Record):
    """The test files to run."""

    tests: list[str]
    whole: bool  # no selection can be trusted, so these are all the tests that we know of
    needed: bool = True


def _select_tests(site: Site, job: Job) -> _Selection:
    tool, language = job.line.tool, job.line.tool.language
    versions = all_versions(site.tree, site.now)
    own = [path for path in versions if is_under(path, job.folder)]
    if not language:
        return _select_by_name(site, job, own)
    sources = [path for path in own if path.endswith(language.endings)]
    changed = [path for path in job.files if path.endswith(language.endings)]
    others = set(job.files) - set(changed)
    reads_prose = others and tool.reads_prose and tool.reads_prose(site)
    whole = job.whole or reads_prose or _may_be_data(site.tree, language, sources, others)
    if not whole and not changed:
        return _Selection([], False, needed=False)
    if not tool.collects:
        return _select_by_name(site, job, sources)
    tests = sorted(tool.collects(site, sources))
    traceable = all(path in versions and "testdata/" not in path for path in changed)
    if whole or not traceable or not (tests or job.line.selects_tests):
        return _Selection(tests, True)
    reached = _dependent_files(site.tree, language, versions, changed)
    related = [path for path in tests if path in reached]
    is_mocked = any(is_among(language.loaded_unseen, path) for path in reached)
    if is_mocked or _is_linked_to(site.tree, versions, reached):
        return _Selection(tests, True)
    if not related and _is_named_in_data(site.tree, own, reached):
        return _Selection(tests, True)
    # Runners read `[` in a name as a pattern or a parameter.
    if any("[" in path for path in related) or _runner_loads(site, tool, reached - set(tests)):
        return _Selection(tests, True)
    defies = tool.defies_selection and tool.defies_selection(site, sources)
    return _Selection(tests, True) if defies else _Selection(related, False)


def stem_of(path: str) -> str:
    return os.path.splitext(basename(path))[0]


def _runner_loads(site: Site, tool: Tool, paths: Iterable[str]) -> bool:
    """Whether a runner's command or settings name one of these files, as a plugin or for set-up."""
    settings = f"{tool.loads(site) if tool.loads else ''} {site.command}"
    # The stem in "./setup.js" or /plugin.
    named = re.findall(r"""(?<=[/'"])[\w.-]+?(?=(?:\.[cm]?[jt]sx?|\.)?(?:['"\s]|$))""", settings)
    return not set(named).isdisjoint(map(stem_of, paths))


def _asserts_like_a_test(root: str, path: str) -> bool:
    """Whether a file has assertions and a telling word in its path, as checks/rate_check.py has."""
    if not re.search(r"(?i)(?<![a-z])(test|spec|check|verify)s?(?![a-z])", path):
        return False
    source = source_of(path, read_text(root, path))
    return bool(source.language and re.search(r"(?m)^\s*(?:assert|expect)", source.code))


def _select_by_name(site: Site, job: Job, paths: Iterable[str]) -> _Selection:
    """Where imports tell nothing: all the tests, unless only tests changed that no other uses."""
    endings = {os.path.splitext(path)[1] for path in job.files}
    own = [path for path in paths if job.line.covers(path)]
    tests = {path for path in own if is_test_file(path)}
    endings |= {os.path.splitext(path)[1] for path in tests}
    alike = (path for path in own if path not in tests and os.path.splitext(path)[1] in endings)
    tests |= {path for path in alike if _asserts_like_a_test(site.root, path)}
    texts = {path: read_text(site.root, path) for path in tests}

    def is_shared(path: str) -> bool:
        name = re.compile(rf"(?<![\w-]){re.escape(stem_of(path))}(?![\w-])")
        return any(name.search(text) for other, text in texts.items() if other != path)

    helpers = {path for path in tests if re.search(TEST_HELPER, path)}
    only_tests = set(job.files) <= tests - helpers and len(job.files) < 100
    if only_tests and not job.whole and not any(map(is_shared, job.files)):
        return _Selection(list(job.files), False)
    used_by_others = {path for path in helpers if is_shared(path)}
    return _Selection(sorted(tests - used_by_others) if tests - helpers else [], True)


# --- Planning ---


_LOCK_FILES = ",".join(["*.lock", *(manager.lock for manager in MANAGERS)])


def _affects_all(line: Line, path: str) -> bool:
    """Whether this is a config or manifest of the line's tool, which counts without a glob."""
    language, manifests = line.tool.language, ""
    if language:
        # A manifest says little to a linter that reads one file at a time.
        manifests = language.shared_settings if line.reads_single_files else language.manifests
    excluded = tuple(glob[1:] for glob in line.globs if glob[0] == "!")
    return is_among(f"{line.tool.configs},{manifests}", path) and not matches(excluded, path)


def folders_of(tree: Tree, now: Snapshot, line: Line) -> set[str]:
    """Every folder that a line can run in."""
    if not line.folder.startswith("@"):
        return {line.folder}
    folders = {dirname(path) for path in all_versions(tree, now) if line.covers(path)}
    return {
        home
        for folder in folders
        if (home := nearest_with(tree.root, folder, line.folder[1:])) is not None
    }


def _jobs_for(tree: Tree, now: Snapshot, line: Line, scope: Scope) -> list[Job]:
    """A job for each folder with changed files of this line, or with a config or a dependency that
    changed.
    """
    home = cache(lambda folder: nearest_with(tree.root, folder, line.folder[1:]))
    files: dict[str, list[str]] = {}
    for path in filter(line.covers, scope.changed):
        folder = home(dirname(path)) if line.folder.startswith("@") else line.folder
        if folder is not None:
            files.setdefault(folder, []).append(path)
    whole = set(_wholly_affected(tree, now, line, scope))
    folders = sorted({*files, *whole})
    return [
        Job(line, folder, tuple(files.get(folder, ())), scope, folder in whole)
        for folder in folders
    ]


def _wholly_affected(tree: Tree, now: Snapshot, line: Line, scope: Scope) -> Iterator[str]:
    """The line's folders in which any result may have changed, through a config or a package."""
    if not line.mode.follows_tool:
        return
    configs = {dirname(path) for path in scope.changed if _affects_all(line, path)}
    users = _users_of_changes(tree, now, line, scope)
    if not configs and not users:
        return
    for folder in folders_of(tree, now, line):
        above = any(is_under(folder, place) for place in configs)
        below = line.folder == folder and any(is_under(place, folder) for place in configs)
        if (above or below or folder in users) and isdir(join(tree.root, folder)):
            yield folder


def _named_dependents(
    language: Language, tree: Tree, now: Snapshot, changed: Iterable[str]
) -> set[str]:
    """The packages whose manifests name one with a changed file, by its folder or by its name."""
    texts: dict[str, str] = {}
    for path in (path for path in all_versions(tree, now) if is_among(language.manifests, path)):
        if not is_among(_LOCK_FILES, path) or path.endswith(".txt"):
            texts[dirname(path)] = texts.get(dirname(path), "") + read_text(tree.root, path)

    def users_of(home: str) -> list[str]:
        own = re.sub(r"(?s)<parent>.*?</parent>", "", texts[home])
        declared = re.findall(r"""(?:\bname *= *['"]?|<artifactId>)([\w.-]+)""", own)[:1]
        name = re.compile(
            rf"(?<![\w-])(?:{'|'.join(map(re.escape, [basename(home), *declared]))})(?![\w-])"
        )
        return [
            other for other, text in texts.items() if home and other != home and name.search(text)
        ]

    homes = (next((one for one in path_and_parents(p) if one in texts), None) for p in changed)
    owners = {home for home in homes if home is not None}
    return reachable([user for owner in owners for user in users_of(owner)], users_of)


def _importing_folders(
    tree: Tree, now: Snapshot, line: Line, language: Language, changed: Sequence[str]
) -> Iterator[str]:
    """The line's folders with a file that imports a changed one from outside."""
    code = [path for path in changed if path.endswith(language.endings)]
    folders = [
        one for one in folders_of(tree, now, line) if not all(is_under(p, one) for p in code)
    ]
    if folders and language.imports:
        reached = _dependent_files(tree, language, all_versions(tree, now), code, guesses=False)
        importers = reached - set(code)
        for folder in folders:
            if any(is_under(path, folder) for path in importers):
                yield folder


def _users_of_changes(tree: Tree, now: Snapshot, line: Line, scope: Scope) -> set[str]:
    """The line's folders that depend on changed source in another folder."""
    if not line.folder or line.reads_single_files or FORMAT_CHECK in line.tool.kinds:
        return set()
    changed = [path for path in scope.changed if matches(line.globs, path)]
    in_use = [line.tool.language] if line.tool.language else map(language_of, changed)
    found: set[str] = set()
    for language in {one.name: one for one in in_use if one}.values():
        sources = [
            p for p in changed if not is_inert(language, p) and not is_among(language.tests, p)
        ]
        if line.folder[0] != "@":
            sources = [path for path in sources if not is_under(path, line.folder)]
        if sources:
            found |= (language.dependents or partial(_named_dependents, language))(
                tree, now, sources
            )
            found.update(_importing_folders(tree, now, line, language, sources))
    return found


def plan(tree: Tree, now: Snapshot, lines: Iterable[Line], scope: Scope) -> list[Job]:
    return _plan_each(tree, now, [(line, scope) for line in lines])


def _plan_each(tree: Tree, now: Snapshot, asked: Iterable[tuple[Line, Scope]]) -> list[Job]:
    """The jobs, in the config's order. A database line is there whenever a job below it is."""
    jobs: list[Job] = []
    databases: tuple[Line, ...] = ()
    prerequisites: tuple[Line, ...] = ()
    connected: tuple[Line, ...] = ()

    def has_files(job: Job) -> bool:
        return job.whole or any(isfile(join(tree.root, path)) for path in job.files)

    for line, scope in asked:
        found = _jobs_for(tree, now, line, scope)
        if line.is_database and not found:
            found = [Job(line, "" if line.folder.startswith("@") else line.folder, (), scope)]
        if line.reads_single_files:
            found = list(filter(has_files, found))
        # No test imports a migration, and any test may depend on what it makes.
        if databases and line.is_test and any(re.search(SCHEMA_FILE, p) for p in scope.changed):
            found = [job._replace(whole=True) for job in found]
        needed = tuple(one for one in prerequisites if line.slow or not one.slow)
        jobs += [Job(*job[:5], databases, needed, connected) for job in found]
        if line.is_database:
            databases += (line,)
        elif line.mode.generates and (line.compare or not line.slow):
            prerequisites += (line,)
            connected += (line,) if databases else ()
    while jobs and jobs[-1].line.is_database:
        jobs.pop()
    return jobs


# --- Calls ---


_CACHE_VARIABLE = "DONEGUARD_CACHE"  # holds the folder that a command calls {cache}


def _call_for(run: Run, job: Job) -> Call | None:
    """What to run for a job, or None if no test or file is related. Paths are the project's."""
    line = job.line
    if line.mode.picks_tests or line.selects_tests:
        return _test_call(site_of(run, job), job)
    if not line.mode.appends_files:
        return Call(line.command)
    asked = sorted(all_versions(run.tree, run.now)) if job.whole else job.files
    own = (path for path in asked if is_under(path, job.folder) and line.covers(path))
    files = tuple(path for path in own if isfile(join(run.tree.root, path)))
    return Call(line.command, files) if files else None


def _test_call(site: Site, job: Job) -> Call | None:
    line, language = job.line, job.line.tool.language
    if not line.takes_test_files and not language:
        return Call(line.command)
    tests, whole, needed = _select_tests(site, job)
    if not needed:
        return None
    if not line.takes_test_files or (whole and (line.tool.everything is not None or not tests)):
        return _whole_suite(line)
    if line.selects_tests and language:
        # The runner follows imports itself. We add the tests that reach code in other ways.
        tests = sorted({*tests, *(path for path in job.files if path.endswith(language.endings))})
    return Call(line.command, tuple(tests), subset=not whole) if tests else None


def _whole_suite(line: Line) -> Call:
    tool = line.tool
    command = line.command.replace(*tool.selects, 1) if tool.selects else line.command
    return Call(re.sub(r"\{test(s|_dirs)\}", " ".join(tool.everything or ()), command))


def _as_argument(path: str, folder: str) -> str:
    """A file's name from the job's folder, in a form that no tool takes for an option."""
    name = relative(path, folder) if is_under(path, folder) else os.path.relpath(path, folder)
    return "./" + name if name[0] in "-@+!" else name


def _with_placeholders(command: str, folder: str) -> str:
    if HOOK_ENVIRONMENT in command:
        command = with_hook_programs(command, folder)
    command = re.sub(r"(?<!\$)\{cache\}", f'"${_CACHE_VARIABLE}"', command)
    return re.sub(PLACEHOLDER, '"$@"', command)


def _call_arguments(job: Job, call: Call) -> list[str]:
    if "{test_dirs}" not in call.command:
        return [_as_argument(path, job.folder) for path in call.files]
    return sorted(
        {join(".", dirname(relative(path, job.folder))).rstrip("/") for path in call.files}
    )


def _with_flags(line: Line, call: Call) -> str:
    """A call's command with its own flags and those of its tool's row."""
    tool, command = line.tool, call.command
    wanted = tool.flags + tool.subset_flags if call.subset else tool.flags
    given = set(re.findall(r"(?<![\w-])-[\w.-]+", command))
    lacking = (flag for flag in wanted if flag.split("=")[0] not in given)
    flags = "".join(f" {shlex.quote(flag)}" for flag in (*call.flags, *lacking))
    if not flags:
        return command
    own = tool_call(command)
    names = "|".join(name.replace(" ", r"\S* +") for name in tool.names)
    after = tool.flags_after or rf"(?:{names or re.escape(line.program)})\S*"
    return command[: -len(own)] + re.sub(after, lambda match: match[0] + flags, own, count=1)


def _shell_script(line: Line, call: Call, folder: str) -> str:
    """The text for `sh`. File names are not in it: they arrive as "$@"."""
    command = with_installed_programs(_with_flags(line, call), folder)
    if "{" in command:
        command = _with_placeholders(command, folder)
    appends = line.mode.appends_files and "{files}" not in call.command
    return command + ' "$@"' if appends else command


# --- Copies ---

_DEPENDENCY_FOLDERS = ("node_modules", ".venv", "venv", "vendor", ".yarn", "deps", "Pods")
_MODULE_CACHES = {".vite", ".vite-temp", ".cache", ".tmp"}  # what tools keep in node_modules
# Ignored files that checks and editors write, and that no check reads.
_IGNORED_OUTPUTS = (
    "*.log,*.py[co],*.tsbuildinfo,.coverage,.coverage.*,coverage,coverage.*,htmlcov,.nyc_output"
    ",junit*.xml,test-results,*-report,.eslintcache,.hypothesis,.testmondata*,.tox,.nox"
    ",.DS_Store,*.swp,.idea,.vscode,.claude,.doneguard.*"
)
# Ignored folders that a tool makes again when they are absent. A copy gets one only if it is small.
_IGNORED_CACHES = (
    ".next,.nuxt,.svelte-kit,.turbo,.cache,.parcel-cache,.dart_tool,_build,obj,.nyc_output"
)
_MAX_COPY = 1024 * MB  # all that one copy holds
_MAX_IGNORED, _MAX_IGNORED_FILES = 256 * MB, 20_000  # of that, its ignored files


class _Place(Record):
    """Where a job runs: the project or a copy of it, and the variables that it gets there."""

    root: str
    env: Mapping[str, str | None] = {}
    is_old: bool = False  # it holds an earlier state, of which no evidence is kept
    fence: Fence = NO_FENCE


def _may_install(line: Line) -> bool:
    """Whether a line may write to the installed dependencies. A lone known tool does not."""
    is_known = line.tool is not UNKNOWN_TOOL or any(line.command == m.lock_check for m in MANAGERS)
    runs = line.mode.holds == COMMAND and line.command != "-" and not line.reads_single_files
    return runs and (
        line.compare or (line.copy and line.slow) or not (line.is_lone_tool and is_known)
    )


def _ignored_paths(tree: Tree) -> list[str]:
    """What a snapshot leaves out, from the top of the work tree.

    A folder stands for all that is in it.
    """
    if not tree.top:
        folders = {up for path in walk_files(tree.origin) for up in path_and_parents(dirname(path))}
        paths = (join(one, name) for one in folders for name in names_in(join(tree.origin, one)))
        inner = ((path, join(tree.origin, path)) for path in paths)
        return [
            p
            for p, real in inner
            if isdir(real) and (basename(p) in BUILD_FOLDERS or is_environment(real))
        ]
    options = ["ls-files", "-z", "-o", "--exclude-standard", "--directory"]
    ignored = git(tree.top, *options, "-i", "--exclude=node_modules", "--exclude=.venv")
    untracked = split_at_nul(git(tree.top, *options))
    venvs = [path for path in untracked if path[-1] == "/" and is_environment(join(tree.top, path))]
    found = {path.rstrip("/") for path in (*split_at_nul(ignored), *venvs)}
    return sorted(path for path in found if found.isdisjoint(path_and_parents(dirname(path))))


def _is_dependency(real: str) -> bool:
    return basename(real) in _DEPENDENCY_FOLDERS or is_environment(real)


def _files_below(source: str, path: str, most: int) -> list[str]:
    """What an ignored path stands for, up to one more than `most`. No other work tree is in it."""
    real = join(source, path)
    builders = (tool.language for tool in TOOLS if tool.build_folder == basename(path))
    manifests = ",".join(language.markers for language in builders if language)
    is_built = manifests and any(is_among(manifests, name) for name in names_in(dirname(real)))
    if is_built or basename(path) in CACHE_FOLDERS or is_among(_IGNORED_OUTPUTS, path):
        return []
    if not isdir(real) or os.path.islink(real):
        return [path]
    nested = tuple(one + "/" for one in linked_work_trees(source) if is_under(one, real))
    files = (join(path, name) for name in walk_files(real, CACHE_FOLDERS))
    own = (one for one in files if not join(source, one).startswith(nested))
    return list(islice((one for one in own if not is_among(_IGNORED_OUTPUTS, one)), most + 1))


def _ignored_files(tree: Tree) -> Iterator[str]:
    """The ignored files that a check may read as its input, by their paths from the root."""
    source = tree.top or tree.origin
    for path in (path for path in _ignored_paths(tree) if is_under(path, tree.prefix)):
        if not _is_dependency(join(source, path)) and not is_among(_IGNORED_CACHES, path):
            files = _files_below(source, path, _MAX_IGNORED_FILES)
            yield from (relative(name, tree.prefix) for name in files)


class _Copy:
    """A temporary copy of a project, and what keeps it from being faithful."""

    def __init__(self, tree: Tree, scratch: str) -> None:
        self.tree, self.source = tree, tree.top or tree.origin
        self.top = join(scratch, basename(self.source))
        self.root = join(self.top, tree.prefix).rstrip("/")
        self.late: list[str] = []  # ignored files that are newer than its state, and were left out
        self.missing: list[str] = []  # files that are too large, or whose content we don't have
        self.size, self.ignored_size, self.ignored_count = 0, 0, 0
        self.fence = NO_FENCE

    def grow(self, size: int) -> None:
        self.size += size
        if self.size > _MAX_COPY:
            raise Unavailable(f"a copy of the project would be over {_MAX_COPY // MB} MB")

    def write_snapshot(self, snapshot: Snapshot) -> None:
        os.makedirs(self.root)
        if snapshot.head:
            self.grow(size_of_commit(self.tree.top, snapshot.head))
            export_commit(self.tree.top, snapshot.head, self.top)
        if self.tree.top:
            make_repository(self.tree.top, snapshot.head, self.top)
        self.write_versions(snapshot.files)
        self.repoint_links("")

    def write_versions(self, versions: Mapping[str, str]) -> None:
        for path in versions:
            if os.path.realpath(dirname(join(self.root, path))) == dirname(join(self.root, path)):
                remove_path(join(self.root, path))
        stored = contents_of(self.tree, versions)
        for path, version in sorted(pair for pair in versions.items() if pair[1]):
            target = join(self.root, path)
            os.makedirs(dirname(target), exist_ok=True)
            if version == f"{STAMPED}:{stamp_of(lstat(join(self.tree.origin, path)))}":
                self.bring_file(join(self.tree.prefix, path))
            elif (data := stored[path] if path in stored else self.unstored(path, version)) is None:
                self.missing.append(path)
            elif version.startswith(LINK):
                os.symlink(data, os.fsencode(target))
            else:
                self.grow(len(data))
                write_file(target, data, 0o777 if version.startswith(EXECUTABLE) else 0o666)

    def unstored(self, path: str, version: str) -> bytes | None:
        """A version that is too large or too secret for our store, if git or the project has it."""
        top, blob = self.tree.top, version.partition(":")[2]
        if version.startswith(STAMPED):
            return None
        data = git(top, "cat-file", "blob", blob, check=False) if top else b""
        return data or content_on_disk(self.tree, path, version)

    def bring_file(self, path: str) -> None:
        """Copy a file that no snapshot holds, if there is room for it."""
        import shutil

        real, target = join(self.source, path), join(self.top, path)
        info = os.lstat(real)
        os.makedirs(dirname(target), exist_ok=True)
        self.ignored_count += 1
        is_full = self.ignored_count > _MAX_IGNORED_FILES
        if stat.S_ISLNK(info.st_mode):
            self.link(path)
        elif is_full or self.ignored_size + info.st_size > _MAX_IGNORED:
            self.missing.append(relative(path, self.tree.prefix))
        elif stat.S_ISREG(info.st_mode) and os.access(real, os.R_OK):
            self.ignored_size += info.st_size
            shutil.copy2(real, target)

    def bring_ignored(self, path: str, until: float) -> None:
        """Bring the files of an ignored path that were last written before a time."""
        is_optional = is_among(_IGNORED_CACHES, path) or not is_under(path, self.tree.prefix)
        most = _MAX_IGNORED_FILES // (10 if is_optional else 1)
        files = _files_below(self.source, path, most)
        # A link holds nothing of the new code once it has been pointed at the copy.
        places = ((name, join(self.source, name)) for name in files)
        late = {name for name, at in places if changed_at(at) >= until and not os.path.islink(at)}
        if is_optional and (late or len(files) > most):
            return
        if isdir(join(self.source, path)) and files != [path] and until > -NEVER:
            os.mkdir(join(self.top, path))
        if len(files) > most:
            self.missing.append(relative(path, self.tree.prefix) + "/")
            return
        self.late += sorted(relative(name, self.tree.prefix) for name in late)
        for name in (name for name in files if name not in late):
            self.bring_file(name)

    def link(self, path: str) -> None:
        """Link a path to the project's, or to the copy's own if it leads to the project's code."""
        real = os.path.realpath(join(self.source, path))
        inner = relative(real, self.source)
        is_code = is_under(real, self.source) and "node_modules" not in inner.split("/")
        os.symlink(
            join(self.top, inner) if is_code else join(self.source, path), join(self.top, path)
        )

    def link_modules(self, path: str) -> None:
        """Link each package on its own, because some are links to the workspace's."""
        os.mkdir(join(self.top, path))
        for name in set(names_in(join(self.source, path))) - _MODULE_CACHES:
            (self.link_modules if name.startswith("@") else self.link)(join(path, name))

    def share(self, path: str) -> None:
        if basename(path) == "node_modules":
            self.link_modules(path)
        else:
            os.symlink(join(self.source, path), join(self.top, path))

    def clone(self, path: str) -> None:
        """Give the copy dependencies of its own, in which the project's paths are the copy's."""
        import shutil

        real, target = os.path.realpath(join(self.source, path)), join(self.top, path)
        moves = {
            os.fsencode(a): os.fsencode(b) for a, b in ((real, target), (self.source, self.top))
        }
        moved = re.compile(b"|".join(map(re.escape, moves)))
        may_hold_paths = r"^(?:/bin|/lib/[^/]+/site-packages)?/[^/]+$|/\.(?!pnpm/|bun/)"

        def bring(source: str, destination: str) -> None:
            shutil.copy2(source, destination)
            text = re.search(may_hold_paths, source[len(real) :]) and read_bytes(source, MB // 8)
            if text and b"\0" not in text and moved.search(text):
                write_file(destination, moved.sub(lambda one: moves[one[0]], text))

        left_out = {*_MODULE_CACHES, "__pycache__"}
        infos = (lstat(join(real, name)) for name in walk_files(real, left_out))
        self.grow(sum(info.st_size for info in infos if info))
        caches = shutil.ignore_patterns(*left_out)
        shutil.copytree(real, target, symlinks=True, ignore=caches, copy_function=bring)
        self.repoint_links(path)

    def repoint_links(self, path: str) -> None:
        """A link that names a whole path still leads to the project."""
        for name in walk_files(join(self.top, path).rstrip("/"), [".git"]):
            place = join(self.top, path, name)
            if os.path.islink(place) and is_under(real := os.path.realpath(place), self.source):
                os.unlink(place)
                os.symlink(join(self.top, relative(real, self.source)), place)

    def bring_dependencies(self, path: str, is_written: bool) -> None:
        """They are shared only behind the fence, where no line writes them or they are big."""
        if not can_fence(FILES):
            return self.clone(path)
        size = self.size
        with suppress(Unavailable):
            if is_written:
                return self.clone(path)
        self.size = size
        return self.share(path)

    def fence_off(self, snapshot: Snapshot, now: Snapshot, shared: Iterable[str]) -> None:
        """No run in it writes to the project, or reads there what differs in the copy."""
        tree, differing = self.tree, differing_files(self.tree, snapshot, now)
        paths = [join(tree.origin, path) for path in (*differing, *self.late)]
        paths += [made for path in paths for made in compiled_from(path)]
        homes = [self.source, *shared, *([common_folder(tree.top)] if tree.top else [])]
        self.fence = Fence(
            read_only=tuple(map(os.path.realpath, homes)),
            writable=tuple(map(os.path.realpath, (dirname(self.top), tree.store))),
            hidden=tuple(path for path in paths if isfile(path) and not os.path.islink(path)),
        )


@contextmanager
def _copy_of(
    run: Run, snapshot: Snapshot, ignored_until: float, lines: Iterable[Line]
) -> Iterator[_Copy]:
    """A temporary copy of a snapshot, with the project's dependencies.

    Other ignored files come along only if they were last written before `ignored_until`: a later
    one may have been built from the new code.
    """
    tree = run.tree
    with scratch_folder() as scratch:
        copy, installs = _Copy(tree, scratch), any(map(_may_install, lines))
        copy.write_snapshot(snapshot)
        dependencies = list(filter(None, [virtual_env(tree.origin, "")]))
        for path in _ignored_paths(tree):
            real, target = join(copy.source, path), join(copy.top, path)
            if os.path.lexists(target) or not isdir(dirname(target)):
                continue
            with suppress(OSError):
                if _is_dependency(real) and isdir(real):
                    dependencies.append(real)
                    copy.bring_dependencies(path, installs)
                else:
                    copy.bring_ignored(path, ignored_until)
        if can_fence(FILES):
            on_disk = run.now if tree.root == tree.origin else take_snapshot(open_tree(tree.origin))
            copy.fence_off(snapshot, on_disk, dependencies)
        yield copy


def _may_read(line: Line, path: str) -> bool:
    """Whether a file that a copy lacks may matter to a line."""
    if line.reads_single_files:
        return False
    return not line.tool.only_reads or bool(language_of(path)) or path.endswith((".json", "/"))


def _copy_place(site: Site, outer: _Place) -> _Place:
    """A copy's variables. It shares the project's dependencies, so nothing may install from it."""
    added = [manager.copy_env for manager in MANAGERS]
    added += [language.copy_env(site) for language in LANGUAGES.values() if language.copy_env]
    env = {**outer.env, **{key: value for one in added for key, value in one.items()}}
    return outer._replace(root=site.root, env=env)


def _job_stamps(root: str, job: Job) -> dict[str, float]:
    return installed_stamps(root, job.folder, job.line.command)


# A line of a manifest or a lock file that fixes a version: `pg>=8.1`, `"pg": "8.1.0"`
_PINNED = (
    r"""[=~^<>@]=?\s*\d+\.\d|"(?!version")[^"]+": "\d+\.\d|-\d+\.\d[\w.]*\.tar\.gz"""
    r"""|"resolved":|"integrity":"""
)


def _replaced_input(tree: Tree, job: Job) -> str:
    """What the change has replaced for good, so that a copy of the old state would share it."""
    since = job.scope.old.time
    settings = (
        path for path in env_files(tree.origin, job.folder) if changed_at(path) >= since > 0
    )
    for path in settings if job.line.is_test and tree.top else ():
        if is_ignored(tree.top, path):
            return f"{basename(path)} has changed"
    manifests = f"{_LOCK_FILES},package.json,pyproject.toml"
    paths = [path for path in job.scope.changed if is_among(manifests, path)]
    if not paths or max(_job_stamps(tree.origin, job).values(), default=0) < since:
        return ""
    for path, text in texts_at(tree, job.scope.old, paths).items():
        texts = (text, read_text(tree.root, path))
        before, after = ({line.strip(" \t,") for line in one.splitlines()} for one in texts)
        pinned = r"^\w" if path.endswith(".txt") else _PINNED
        if any(re.search(pinned, line) for line in before - after):
            return f"a dependency in {path} has been replaced"
    return ""


def _misses_ignored_file(root: str, folder: str, problem: Problem) -> bool:
    """Whether a test failed for want of a file that git may ignore.

    A copy can lack one, so there it proves nothing.
    """
    not_found = r"""(?i)(?:no module named|cannot find module|no such file)[^'"]*['"]([^'"]+)"""
    wanted = re.search(not_found, problem.message)
    rules = "\n".join(read_text(root, above, ".gitignore") for above in path_and_parents(folder))
    stems = re.findall(r"(?m)(?:^|/)\.?([\w-]+)[.\w]*/?$", rules)
    return bool(problem.is_test and wanted and set(stems) & set(re.split("[./]", wanted[1])))


# --- Evidence ---

_KEPT_RUNS = 10


@contextmanager
def _evidence_folder(root: str) -> Iterator[str]:
    """A folder for one run. It stays only if the run put something in it."""
    folder = join(own_folder(root, "evidence"), timestamp())
    os.makedirs(folder)
    try:
        yield folder
    finally:
        with suppress(OSError):
            os.rmdir(folder)
        if isdir(folder):
            keep_newest(dirname(folder), _KEPT_RUNS)


@contextmanager
def _recording_call(tool: Tool, call: Call, site: Site) -> Iterator[Call]:
    """The call with its `{evidence}` filled in, or else as its tool's row makes it record."""

    def filled(piece: re.Match[str]) -> str:
        quote = piece[0][0] if piece[0][0] in "'\"" else ""
        return piece[0].replace("{evidence}", f'{quote}"${EVIDENCE}"{quote}')

    if "{evidence}" in call.command or not tool.record:
        yield call._replace(command=re.sub(rf"{QUOTED}|\{{evidence\}}", filled, call.command))
        return
    with tool.record(call, site) as recording:
        yield recording


def _with_evidence(outcome: Outcome, folder: str) -> Outcome:
    """Add the failures' pictures for the agent, and the way to the report for the person."""
    if not names_in(folder):
        return outcome
    files = sorted(
        one for one in walk_files(folder, ["report"]) if not re.search(r"-retry\d+/", one)
    )
    failures = [path for path in files if re.search(r"test-failed|error-context|\(failed\)", path)]
    pictures = [path for path in files if path.endswith((".png", ".jpg"))]
    shown = (failures or pictures)[:6] if outcome.code else []
    report, viewer = join(folder, "report"), outcome.job.line.tool.report_viewer
    where = f"Evidence: {folder}"
    if viewer and isdir(report):
        where = f"Open the report: {viewer} {shlex.quote(report)}"
    return outcome._replace(evidence=where, exhibits=[join(folder, one) for one in shown])


# --- Receipts ---

_MAX_RECEIPT = 8 * MB
FRESH, _STALE, _MISSING, _INVALID = "fresh", "stale", "missing", "invalid"
_HAS_PASSED = (PASSED, OLD, EMPTY)


class _Receipt(Record):
    """What ran, on which content, and how it ended. A check or a label keeps only its latest one.

    It is stored by its fields' names, so a field is never renamed, and a new one needs a default.
    """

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
    undisturbed: bool | None  # no file was written during the run; None if the reader must see
    files: Sequence[str] = ()
    whole: bool = False
    old: str = ""
    reason: str = ""
    schema_version: int = FORMAT
    findings: int = 0
    has_caveat: bool = False
    unchecked: Sequence[str] = ()
    variables: Mapping[str, str] | None = None  # a short hash of each variable's value
    ended: float = 0  # of the whole run: the time of its file, which is not stored in it


def slot_of(tree: Tree, job: Job) -> str:
    """Where a job's receipt is kept. A label has a slot of its own kind, so it is never a check's.

    Released receipts are found by exactly these values, whatever fields a line gains.
    """

    def stored(line: Line) -> list[object]:
        mode = line.mode.name
        return [line.globs, line.folder, mode, line.command, line.name, line.timeout, line.image]

    if job.line.mode.wants_receipt:
        return digest(tree.root, "label", job.line.command)
    return digest(tree.root, "check", stored(job.line), job.folder, [*map(stored, job.databases)])


def label_job(label: str, scope: Scope) -> Job:
    return Job(Line(("*",), "", MODES["receipt"], label, label, NEVER), "", (), scope)


def _signature(home: str, fields: Mapping[str, object]) -> str:
    """A keyed hash, with a private key that is made on first use."""
    path = join(home, "key")
    with (
        file_lock(path + ".lock", deadline_in(5))
        if len(read_bytes(path) or b"") != 32
        else ExitStack()
    ):
        if len(read_bytes(path) or b"") != 32:
            save_private(path, os.urandom(32))
    key = read_bytes(path) or os.urandom(32)
    return hashlib.blake2b(
        json.dumps(fields, sort_keys=True).encode(), key=key[:32], digest_size=32
    ).hexdigest()


def _receipt_folders(tree: Tree) -> list[tuple[str, str]]:
    """Each state folder, and its receipts about a tree.

    One made in an agent's sandbox is in the fallback folder.
    """
    homes = filter(is_private, state_homes())
    return [(home, join(home, relative(tree.store, state_home()), "receipts")) for home in homes]


def read_receipt(tree: Tree, slot: str) -> _Receipt | None:
    """The newest valid receipt."""
    found = []
    for home, folder in _receipt_folders(tree):
        fields = read_json(join(folder, slot), _MAX_RECEIPT)
        is_signed = fields and fields.pop("signature", "") == _signature(home, fields)
        if is_signed and fields["schema_version"] == FORMAT and fields["slot"] == slot:
            # 0.1 did not count findings, but gave a scan a reason only if there were any.
            fields = {"findings": int(bool(fields["reason"])), **fields}
            fields["ended"] = changed_at(join(folder, slot))
            found.append(_Receipt(**only_fields(_Receipt._fields, fields)))
    return max(found, key=lambda receipt: receipt.time, default=None)


def _is_undisturbed(run: Run, job: Job, since: float, began: float) -> bool:
    """Whether a job that began at some time surely saw the snapshot that was taken before it.

    A file written while it ran may have been put back, unless a `command` line generated it.
    """
    versions = all_versions(run.tree, run.now)
    written = written_since(run.tree, {*versions, *run.now.files}, since)
    during = (path for path, when in written.items() if when >= began)
    if any(not job.line.mode.generates or job.line.covers(path) for path in during):
        return False
    on_disk = read_versions(run.tree, written, None, run.now.head)[0]
    return all(version == versions.get(path, "") for path, version in on_disk.items())


# Variables that tell of a terminal or an agent, and those that may change what a check looks at.
_IDLE_VARIABLE = (
    r"(?i)CLAUDE|CODEX|GEMINI|COPILOT|CURSOR|VSCODE|DONEGUARD|GIT|SSH|XDG|LS_|LC_|LESS|TERM|COLOR"
    r"|PYTEST_CURRENT|(?:_|SHLVL|SHELL|(?:OLD)?PWD|PATH|HOME|CI|USER|LANG|COLUMNS|LINES|TMPDIR)$"
)
_NARROWING_VARIABLE = (
    r"TEST|SPEC|SKIP|ONLY|FILTER|GREP|(?:OPTS|OPTIONS|FLAGS|ARGS|PATH|CONFIG|SETTINGS_MODULE)$"
)


@cache
def _hashed_variables() -> dict[str, str]:
    pairs = (pair for pair in os.environ.items() if not re.match(_IDLE_VARIABLE, pair[0]))
    return {name: hashlib.sha256(os.fsencode(value)).hexdigest()[:6] for name, value in pairs}


def _has_other_variables(run: Run, job: Job, receipt: _Receipt) -> bool:
    """Whether a run had other values than we do, of variables that may have narrowed it."""
    if receipt.variables is None:
        return False
    names = {name for name, _ in receipt.variables.items() ^ _hashed_variables().items()}
    prefixes = tuple(name.split()[0].upper() for name in job.line.tool.names)
    if any(re.search(_NARROWING_VARIABLE, name) or name.startswith(prefixes) for name in names):
        return True
    readers = all_versions(run.tree, run.now) if names and not job.line.tool.only_reads else ()
    own = (path for path in readers if is_test_side(path) or is_settings(path))
    texts = chain([job.line.command], (read_text(run.tree.root, one) for one in islice(own, 2000)))
    return any(
        names & set(re.findall(r"\w+", text)) for text in texts if any(n in text for n in names)
    )


def _has_newer_inputs(run: Run, job: Job, receipt: _Receipt) -> bool:
    """Whether an ignored file that a line may read has been written or removed since a run."""
    if job.line.mode.holds != COMMAND or job.line.reads_single_files:
        return False
    inputs = [path for path in _ignored_files(run.tree) if _may_read(job.line, path)]
    listed = read_json(join(run.tree.store, "baselines", f"inputs-{receipt.slot}"))
    earlier = as_list(listed.get("paths")) if listed.get("state") == receipt.content else []
    if any(_may_read(job.line, path) for path in set(map(str, earlier)).difference(inputs)):
        return True
    return any(when > receipt.ended for when in written_since(run.tree, inputs, 0).values())


def _close_receipts(run: Run, outcomes: Sequence[Outcome]) -> None:
    """Note a run's end on its receipts, so that what its own checks wrote does not age them.

    Where there is time, the ignored files are listed too, so that the loss of one shows.
    """
    tree = run.tree
    ran = [one.job for one in outcomes if not one.cached and one.code is not None]
    inputs = list(_ignored_files(tree)) if ran and run.deadline == NEVER else []
    for slot in (slot_of(tree, job) for job in ran if tree.root == tree.origin):
        with suppress(OSError):
            os.utime(join(tree.store, "receipts", slot))
        if inputs:
            listed = {"state": save_snapshot(tree, run.now), "paths": inputs}
            save_private(join(tree.store, "baselines", f"inputs-{slot}"), listed)


def _stamps_for(tree: Tree, job: Job) -> str:
    return "" if job.line.mode.scans else digest(_job_stamps(tree.root, job))


def _leave_receipt(run: Run, outcome: Outcome, began: float, installed: str) -> None:
    """A stop has no time to look at every file again, so it leaves that to whoever reads the
    receipt.
    """
    job, tree = outcome.job, run.tree
    receipt = _Receipt(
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
        undisturbed=_is_undisturbed(run, job, run.now.time, began)
        if run.deadline == NEVER
        else None,
        files=job.files,
        whole=job.whole,
        old=save_snapshot(tree, job.scope.old),
        reason=outcome.reason,
        findings=len(outcome.findings),
        has_caveat=outcome.has_caveat,
        unchecked=outcome.unchecked,
        variables=_hashed_variables() if job.line.mode.holds == COMMAND else None,
    )
    fields, path = receipt._asdict(), join(tree.store, "receipts", receipt.slot)
    if not save_private(path, {**fields, "signature": _signature(state_home(), fields)}):
        remove_path(path)


def _is_fresh(run: Run, job: Job, receipt: _Receipt) -> bool:
    """Whether the work tree holds what the receipt covers. A commit since then changes nothing."""
    key, scanned, _ = receipt.content.split("@")
    if key != run.now.key:
        covered = load_snapshot(run.tree, receipt.content)
        if not covered or covered.head == run.now.head or changed_files(run.tree, covered, run.now):
            return False
    if receipt.undisturbed is False or receipt.installed != _stamps_for(run.tree, job):
        return False
    if _has_other_variables(run, job, receipt) and not job.line.mode.wants_receipt:
        return False
    if _has_newer_inputs(run, job, receipt):
        return False
    return receipt.undisturbed or _is_undisturbed(run, job, float(scanned), float(scanned))


def _has_same_old_state(tree: Tree, job: Job, receipt: _Receipt) -> bool:
    """By content: a mark and the commit that was made of it are the same state."""
    ours = job.scope.old
    if receipt.old.startswith(ours.key):
        return True
    theirs = load_snapshot(tree, receipt.old)
    if not theirs or theirs.head == ours.head or not has_commit(tree.top, theirs.head):
        return False
    paths = {*ours.files, *theirs.files, *tree.local(commit_diff(tree.top, theirs.head, ours.head))}
    return versions_at(tree, theirs, paths) == versions_at(tree, ours, paths)


def _reusable_outcome(run: Run, job: Job) -> Outcome | None:
    """The outcome of a fresh run that answered this question with a pass.

    A clean pass holds for the files that it ran, whatever they were compared with.
    """
    slot = slot_of(run.tree, job)
    receipt = read_receipt(run.tree, slot) if run.reuse and not job.line.mode.scans else None
    if not receipt or not 0 <= time.time() - receipt.time < number_from("DONEGUARD_TTL", 600):
        return None
    is_same = (tuple(receipt.files), receipt.whole) == (job.files, job.whole)
    is_within = set(job.files) <= set(receipt.files) and receipt.whole >= job.whole
    is_clean = receipt.status == PASSED and receipt.code == 0
    if not (is_within if is_clean else is_same and receipt.status == PASSED):
        return None
    if not _is_fresh(run, job, receipt) or not (
        is_clean or _has_same_old_state(run.tree, job, receipt)
    ):
        return None
    outcome = Outcome(job, PASSED, receipt.reason, code=receipt.code, command=receipt.command)
    unchecked = [path for path in receipt.unchecked if path in job.files]
    return outcome._replace(cached=True, has_caveat=receipt.has_caveat, unchecked=unchecked)


def _receipt_covers(tree: Tree, receipt: _Receipt, job: Job) -> bool:
    """Whether a run answered at least this job's question.

    One that excused old errors holds for its old state.
    """
    same_call = job.line.mode.ignores_files and receipt.code == 0
    wide_enough = set(job.files) <= set(receipt.files) and receipt.whole >= job.whole
    return same_call or (
        wide_enough and (not receipt.code or _has_same_old_state(tree, job, receipt))
    )


def receipt_state(run: Run, job: Job) -> str:
    """What the receipts say of a job: fresh, stale, missing, invalid, failed or skipped."""
    slot = slot_of(run.tree, job)
    receipt = read_receipt(run.tree, slot)
    if not receipt:
        return _INVALID if exists(join(run.tree.store, "receipts", slot)) else _MISSING
    if not _is_fresh(run, job._replace(folder="") if job.line.mode.wants_receipt else job, receipt):
        return _STALE
    if receipt.status not in _HAS_PASSED:
        return receipt.status
    return FRESH if _receipt_covers(run.tree, receipt, job) else _MISSING


def capture_hint(tree: Tree, job: Job) -> str:
    earlier = read_receipt(tree, slot_of(tree, job))
    return (
        f"doneguard capture --label {shlex.quote(job.line.command)} -- "
        f"{earlier.command if earlier else 'COMMAND'}"
    )


def _check_receipt(run: Run, job: Job) -> Outcome:
    """The `receipt` line, which runs nothing.

    A capture is about the real work tree, also when a copy is checked.
    """
    if run.tree.root != run.tree.origin:
        real = run.tree._replace(root=run.tree.origin)
        run = Run(real, take_snapshot(real))
    state = receipt_state(run, job)
    if state == FRESH:
        return Outcome(job, PASSED, code=0)
    advice = (
        "After your last edit, run the command that this label stands "
        f"for:\n{capture_hint(run.tree, job)}"
    )
    return Outcome(
        job, FAILED, "its command failed" if state == FAILED else f"its receipt is {state}", advice
    )


# --- Capture ---


def _redacted_stream(
    chunks: Iterable[tuple[int, bytes]], known: Sequence[tuple[str, str]]
) -> Iterator[tuple[int, bytes]]:
    """Output as it comes, without secrets.

    A line or a private key is held back until it is whole.
    """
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
    installed = _stamps_for(run.tree, job)
    known = project_secrets(run.tree.root) + assignments(shlex.join(argv))
    command = redact(printable(shlex.join(argv)), known)
    remove_path(join(run.tree.store, "receipts", slot_of(run.tree, job)))
    with live_process(
        ["/bin/sh", "-c", 'exec "$@"', "doneguard", *argv],
        ".",
        {},
        stdin=None,
        stderr=subprocess.PIPE,
    ) as ended:
        for index, data in _redacted_stream(output_of(ended, NEVER), known):
            output.update(data)
            stream = (sys.stdout, sys.stderr)[index].buffer
            stream.write(data)
            stream.flush()
    code = ended.returncode if ended.returncode >= 0 else 128 - ended.returncode
    outcome = Outcome(
        job, FAILED if code else PASSED, output=output.hexdigest(), code=code, command=command
    )
    _leave_receipt(run, outcome, began, installed)
    return code


# --- One call ---

ACTIVE = "DONEGUARD_ACTIVE"  # holds the project's root while one of its checks runs
_SETTINGS_ENDINGS = (".toml", ".ini", ".cfg", ".mod", ".work")
_JOB_FILES = ("GITHUB_STEP_SUMMARY", "GITHUB_OUTPUT", "GITHUB_ENV", "GITHUB_PATH")
_STOPS_AT_FIRST_FAILURE = r"&&| --?(?:bail|fail-?fast)\b"
_GRACE = 2  # seconds in which a runner that is out of time may list its failures


class _Reading(Record):
    """What we read from one run of a job's command."""

    code: int
    output: str
    problems: list[Problem]
    partial: bool  # some errors may not be in the output
    command: str
    evidence: str = ""
    crash: Sequence[Problem] = ()  # what ended it, where it reported no problem
    killed: bool = False  # a signal or our limit on its output ended it
    listed: Collection[str] = ()  # the files that a type checker says it has seen
    likenesses: Sequence[str] = ()  # of its problems and its crash, while their files are there
    late: Sequence[str] = ()  # newer ignored files that its copy lacked
    may_need_others: bool = False  # its tests pass alone, or have been found old in a whole run


class _OutOfTime(Unavailable):
    """A command did not end in time. `read` gives what it had printed."""

    def __init__(self, reason: str, read: Callable[[], _Reading]) -> None:
        super().__init__(reason)
        self.read = read


def _run_call(run: Run, job: Job, call: Call, place: _Place) -> _Reading:
    """Run a job's command in one place. Raises Unavailable for a missing tool or a timeout."""
    tree, line, tool = run.tree, job.line, job.line.tool
    name = digest(tool.lane or job.key, job.folder, place.root == tree.origin)
    site = site_of(run, job, place.root)._replace(cache=join(tree.store, "caches", name))
    if not isdir(site.path):
        raise Unavailable(f"its folder {job.folder} does not exist")
    calls, inner = tool.calls(call, site) if tool.calls else [call], place
    # Without CI a dev server may be reused, which is right only for today's code and database.
    unset = {"CI": None} if line.mode.keeps_evidence and not (site.is_copy or job.databases) else {}
    with ExitStack() as stack:
        if (calls[0].builds or line.copy) and not site.is_copy:
            copy = stack.enter_context(_copy_of(run, run.now, NEVER, [line]))
            site = site._replace(root=copy.root)
            inner = _copy_place(site, place._replace(fence=place.fence.joined(copy.fence)))
        env = _check_env(line, site)
        calls = [one._replace(flags=(*one.flags, *_left_out_flags(site, tool))) for one in calls]
        if tool.lane:
            stack.enter_context(file_lock(join(tree.store, "locks", name), run.deadline))
        if line.mode.keeps_evidence:
            home = place.root if place.is_old else tree.origin
            env[EVIDENCE] = stack.enter_context(_evidence_folder(home))
            calls = [stack.enter_context(_recording_call(tool, call, site))]
        for prepare in _preparations(job):
            env.update(stack.enter_context(prepare(site)))
        fence = _with_outputs_open(run.fence.joined(inner.fence), site, tool, env.get(EVIDENCE))
        ready = _Place(site.root, {**env, **unset, **inner.env}, fence=fence)
        exits, command = _run_batches(run, job, calls, ready)
    # A copy of the present state is an accident of the run, so its paths are told as the real ones.
    copied, real = os.fsencode(site.root), os.fsencode(place.root)
    exits = [one._replace(out=one.out.replace(copied, real)) for one in exits]
    if tool.all_ignored and call.files:
        idle = re.compile(tool.all_ignored.encode())
        exits = [one._replace(code=0) if one.code and idle.match(one.out) else one for one in exits]
    listed: set[str] = set()
    for index, one in enumerate(exits if tool.listing else ()):
        listing = re.compile(tool.listing.encode(), re.M)
        listed.update(map(os.fsdecode, listing.findall(one.out)))
        exits[index] = one._replace(out=listing.sub(b"", one.out))
    known = project_secrets(tree.origin) if any(one.out for one in exits) else []
    if exits[-1].code is None:
        cut = [one._replace(code=1) for one in exits]
        reason = _out_of_time(line, own_limit=time.monotonic() < run.deadline)
        raise _OutOfTime(reason, partial(_read_exits, job, place, cut, command, known))
    done = _read_exits(job, place, exits, command, known)
    return done._replace(evidence=env.get(EVIDENCE, ""), listed=listed)


def _with_outputs_open(fence: Fence, site: Site, tool: Tool, evidence: str | None) -> Fence:
    """A fenced tool may still write its build folder, our caches for it, and its evidence."""
    if not fence.read_only:
        return fence
    folders = path_and_parents(site.folder) if tool.build_folder else ()
    outputs = [dirname(site.cache), *(join(site.root, one, tool.build_folder) for one in folders)]
    os.makedirs(outputs[0], exist_ok=True)
    return fence.joined(
        Fence(writable=tuple(map(os.path.realpath, filter(None, [*outputs, evidence]))))
    )


def _left_out_flags(site: Site, tool: Tool) -> list[str]:
    """Keep a runner out of the work trees that lie inside this one."""
    tops = linked_work_trees(site.tree.top) if tool.leaves_out and site.tree.top else []
    inner = (top for top in tops if top != site.path and is_under(top, site.path))
    return [tool.leaves_out.format(relative(top, site.path)) for top in inner]


def _check_env(line: Line, site: Site) -> dict[str, str]:
    env = {key: value for tool in TOOLS for key, value in tool.env.items()}
    language = line.tool.language or launcher_language(line.command)
    own = activation_of(site.path, line.command)
    own.update(language.env(site.path) if language and language.env else {})
    in_use = [language] if language else map(language_of, site.files)
    for one in {one.name: one for one in in_use if one}.values() if line.is_test else ():
        own.update(one.own_source(site) if one.own_source and not site.is_copy else {})
    # What is built for a copy must end with it, since it remembers the copy's path.
    cache = join(site.path, ".doneguard.cache") if site.is_copy else site.cache
    # What a tool writes to these would pass for the job's own, also from a copy of the old state.
    env.update((name, os.devnull) for name in _JOB_FILES if name in os.environ)
    return {**env, **own, "CI": "1", ACTIVE: site.tree.origin, _CACHE_VARIABLE: cache}


def _preparations(job: Job) -> list[Callable[[Site], AbstractContextManager[dict[str, str]]]]:
    """What makes caches safe for a job. A command that we don't know may run any changed file."""
    tool = job.line.tool
    if tool is not UNKNOWN_TOOL or job.line.mode.appends_files:
        return [tool.prepare] if tool.prepare else []
    languages = {language.name: language for language in map(language_of, job.files) if language}
    return [language.prepare for language in languages.values() if language.prepare]


def _run_batches(
    run: Run, job: Job, calls: Sequence[Call], place: _Place
) -> tuple[list[Exit], str]:
    """How each process of some calls ended, and their commands as a person would type them."""
    folder, limit = join(place.root, job.folder).rstrip("/"), deadline_in(job.line.timeout)
    exits, shown = [], []
    for call in calls:
        script, names = _shell_script(job.line, call, folder), _call_arguments(job, call)
        first_names = shlex.join(names[:10]) + (" …" if names[10:] else "")
        shown.append(script.replace('"$@"', first_names).strip())
        for batch in argument_batches(names):
            argv = ["/bin/sh", "-c", script, "sh", *batch]
            grace = _GRACE if job.line.is_test and not job.line.mode.keeps_evidence else 0
            end = min(limit, run.deadline)
            exits.append(run_process(argv, folder, place.env, end, grace, fence=place.fence))
            if exits[-1].code is None:
                return exits, "; ".join(shown)
    return exits, "; ".join(shown)


def _out_of_time(line: Line, own_limit: bool) -> str:
    if own_limit:
        return f"timed out after {line.timeout:g} s (timeout=SECONDS on its line allows more)"
    return "timed out: it did not finish before the stop's deadline"


def _read_exits(
    job: Job, place: _Place, exits: Sequence[Exit], command: str, known: list[tuple[str, str]]
) -> _Reading:
    code = next((one.code for one in exits if one.code), 0)
    raw = as_text(b"".join(one.out for one in exits)[-MAX_OUTPUT:]).rstrip()
    known = [*known, *assignments(command), *((k, v) for k, v in place.env.items() if v)]
    command, output = redact(command, known), redact(printable(raw), known) if raw else ""
    if any_found([job.line.tool.fails_silently], output):
        code = code or 1
    if not code:
        return _Reading(0, output, [], False, command)
    short = with_short_lines(output, place.root)
    problems = _read_problems(job, place.root, code, short, command)
    # What a killed tool, or one that flooded us, has printed may be any part of the truth.
    signalled = code < 0 or (code > 128 and not job.line.tool.exits_with_count)
    killed = signalled or sum(len(one.out) for one in exits) >= MAX_OUTPUT
    crash = [] if problems or killed else read_crash(short, place.root)
    in_settings = (one for one in problems if one.path.endswith(_SETTINGS_ENDINGS))
    misconfigured = FORMAT_CHECK not in job.line.tool.kinds and any(
        not p.is_test for p in in_settings
    )
    impatient = re.search(_STOPS_AT_FIRST_FAILURE, tool_call(job.line.command))
    hides_some = bool(has_stopped_early(short) or misconfigured or impatient or crash)
    shown = output if len(output) < MB else short
    return _Reading(code, shown, [] if killed else problems, hides_some, command, "", crash, killed)


def _read_problems(job: Job, root: str, code: int, output: str, command: str) -> list[Problem]:
    """The problems in a failed command's output. Raises Unavailable if it could not even begin."""
    line = job.line
    for tool in TOOLS if line.mode.keeps_evidence else ():
        if tool.obstacle and (reason := tool.obstacle(line.command, output)):
            raise Unavailable(reason)
    if line.is_test:
        problems = read_failures(line.tool, output, root, job.folder)
    else:
        problems = read_errors(output, root, job.folder, command)
    if code == 127 or not any(problem.is_test for problem in problems):
        _check_installed(job, code, output)
    return problems


def _check_installed(job: Job, code: int, output: str) -> None:
    """A missing tool is a skip, unless the change itself removed the program or wrote the call."""
    said = output.rpartition("\n")[2]
    # Before 5.2, bash ends with 126 for a script whose interpreter is gone.
    is_gone = code == 127 or (code == 126 and "bad interpreter" in said)
    if not is_gone or not re.search("(?i)not found|no such file", said):
        said = missing_tool_line(output) if len(output) < 5000 else ""
    words = re.split(r"[\s/:'\"]+", said)
    if said and {basename(path) for path in job.scope.changed}.isdisjoint(words):
        raise Unavailable(re.sub(r"^(/bin/)?sh: (line )?(\d+: )?", "", said.strip()))


# --- Old or new ---

# A command that works on the real project wherever it is started: docker compose exec, cd ROOT
_LEAVES_THE_COPY = (
    r"\b(docker|podman|kubectl)\b.* exec\b|ROOT(?![\w.-]|\S*/(\.?venv|node_modules)/)"
)
_BASELINE_FORMAT = 3  # raised when problems are read differently, since older ones won't compare
_MAX_LIKENED = 5000  # problems of one run that may be known by more than their message
_MAX_SAMPLES = 4  # further runs of the old state, to see what differs from run to run


def _baseline_path(tree: Tree, job: Job, call: Call, *state: object) -> str:
    name = digest(_BASELINE_FORMAT, job.key, call.command, call.files, *state)
    return join(tree.store, "baselines", name)


def _unread_lines(done: _Reading) -> list[str]:
    """A hash of each line of some output that belongs to no problem, less numbers and paths."""
    read = {line.strip() for problem in done.problems for line in problem.text.split("\n")}
    rest = {line.strip() for line in done.output.rsplit("\n", 2000)[-2000:]} - read
    shapes = {re.sub(r"[\d\W]+|s\b", "", re.sub(r"\S*/\S*", "", line)) for line in rest}
    return sorted(digest(shape)[:8] for shape in shapes if shape)


def _likenesses(root: str, problems: Iterable[Problem]) -> list[str]:
    lines_in = cache(lambda path: read_text(root, path).split("\n"))
    return [likeness_of(problem, root, lines_in) for problem in islice(problems, _MAX_LIKENED)]


def _baseline_record(job: Job, done: _Reading) -> dict[str, Any]:
    found = zip((*done.problems, *done.crash), chain(done.likenesses, repeat("")))
    problems = [[one.path, one.message, one.name, likeness] for one, likeness in found]
    return {
        "problems": problems,
        "partial": bool(done.code and (done.partial or not problems)),
        "unreadable": bool(done.code and not problems),
        "unread": _unread_lines(done) if done.code and job.line.tool is UNKNOWN_TOOL else [],
    }


def _is_baseline(record: Mapping[str, Any]) -> bool:
    """Whether a stored record is there, and whole."""
    rows = record.get("problems")
    shapes = ([*map(type, as_list(row))] for row in as_list(rows))
    return isinstance(rows, list) and all(shape == [str] * 4 for shape in shapes)


def _note_baseline(run: Run, job: Job, call: Call, done: _Reading, watched: Iterable[str]) -> None:
    """Keep a result as the baseline of the present state, unless the tool may have seen other
    content.
    """
    may_be_refused = run.fence != NO_FENCE and done.code and not done.problems
    if not (may_be_refused or written_since(run.tree, watched, run.now.time)):
        done = done._replace(likenesses=_likenesses(run.tree.root, (*done.problems, *done.crash)))
        save_private(
            _baseline_path(run.tree, job, call, run.now.key, run.now.time),
            _baseline_record(job, done),
        )


def _names_test(problem: Problem, test: Unit) -> bool:
    """Whether a failure is of this test.

    A title with placeholders goes by its longest fixed part.
    """
    fixed = max(re.split(r"%\w|\$\{.*?\}|\$\w+", test.name), key=len).strip()
    whole_name = rf"(?<!\w){re.escape(fixed)}(?!\w| [a-z])"
    named = re.search(whole_name if fixed == test.name else re.escape(fixed), problem.heading)
    has_classes = source_of(test.path).syntax.test_owner
    owner = re.match(r"\s*class (\w+)", test.owner) if has_classes else None
    in_its_class = not owner or owner[1] in problem.heading
    return problem.path in ("", test.path) and bool(named) and in_its_class


class _OldState:
    """What a job reports on one old state, and which of today's problems that explains.

    `run_on` runs a call on a copy of a snapshot, with the ignored files from before a time.
    """

    def __init__(
        self, run: Run, job: Job, call: Call, run_on: Callable[[Snapshot, Call, float], _Reading]
    ) -> None:
        self.run, self.job, self.old = run, job, job.scope.old
        self.renamed = renamed_files(run.tree, self.old, job.scope.changed)
        earlier = {new: path for path, new in self.renamed.items()}
        versions = versions_at(run.tree, self.old, [earlier.get(one, one) for one in call.files])
        self.call = call._replace(files=tuple(path for path in versions if versions[path]))
        self.run_copy = partial(run_on, self.old, self.call)
        stamps = _job_stamps(run.tree.origin, job)
        self.path = _baseline_path(run.tree, job, self.call, self.old.key, stamps)
        is_absent = (call.files and not self.call.files) or not (self.old.head or self.old.files)
        self.record: dict[str, Any] = {"problems": []} if is_absent else self.read_record()

    def read_record(self) -> dict[str, Any]:
        """From a baseline that saw that state, or else from a run on a copy."""
        tree = self.run.tree
        seen = read_json(_baseline_path(tree, self.job, self.call, self.old.key, self.old.time))
        record = seen or (read_json(self.path) if self.run.reuse else {})
        if _is_baseline(record):
            return record
        try:
            if cause := _replaced_input(tree, self.job):
                raise Unavailable(cause)
            record = self.faithful_record()
        except (Unavailable, UserError, OSError) as error:
            return {"problems": [], "unknown": redact(str(error))}
        save_private(self.path, record)
        return record

    def faithful_record(self) -> dict[str, Any]:
        """Newer ignored files may hold the new code, and without them a copy may fail for that.

        So where there are some, only what fails both with and without them is old.
        """
        tree, job = self.run.tree, self.job
        done = self.run_copy(time_of(tree, self.old))
        record, found = _baseline_record(job, done), (*done.problems, *done.crash)
        rows = zip(record["problems"], found)
        record["problems"] = [
            row for row, one in rows if not _misses_ignored_file(tree.root, job.folder, one)
        ]
        if done.late and done.code:
            other = _baseline_record(job, self.run_copy(NEVER))
            failing = {(path, name or message) for path, message, name, _ in other["problems"]}
            kept = [row for row in record["problems"] if (row[0], row[2] or row[1]) in failing]
            if other["problems"] and [row[:2] for row in other["problems"]] != [
                row[:2] for row in kept
            ]:
                record["unknown"] = f"{done.late[0]} is ignored, and has been written since"
            record.update(problems=kept, unreadable=record["unreadable"] and other["unreadable"])
        return record

    def split(self, problems: Sequence[Problem]) -> tuple[list[Problem], list[Problem]]:
        """The new problems and the old."""
        new, old = split_by_age(problems, self.record["problems"], self.renamed)
        taken = Counter(identity_of(one.path, one.message, {}) for one in old)
        spare: dict[str, list[list[str]]] = {}  # the old ones that have not been found again
        for row in self.record["problems"] if new else ():
            key = identity_of(row[0], row[1], self.renamed)
            taken[key] -= 1
            spare.setdefault(row[3], []).extend([row] if taken[key] < 0 else [])
        likenesses = chain(_likenesses(self.run.tree.root, new) if spare else (), repeat(""))
        tests = {(row[0], row[2]): row for rows in spare.values() for row in rows if row[2]}
        still_new: list[Problem] = []
        for problem, likeness in zip(new, likenesses):
            alike = spare.get(likeness, []) if likeness else []
            twin = next((row for row in alike[:50] if self.is_same(problem, row)), None)
            if twin:
                alike.remove(twin)
            namesake = tests.get((problem.path, problem.name))
            is_old = twin or (namesake and self.differs_by_chance(problem, namesake))
            (old if is_old else still_new).append(problem)
        return still_new, old

    def is_same(self, problem: Problem, row: Sequence[str]) -> bool:
        """Whether an old problem that is much like a new one is that one.

        A test is if it has only been renamed or moved: its code and its input are as they were.
        """
        if not problem.is_test:
            return self.renamed.get(row[0], row[0]) == problem.path
        tree, earlier = self.run.tree, Problem(row[0], 0, "", "", TEST, row[2])
        files = [path for path in self.job.scope.changed if source_of(path).has_tests]
        before = [t for pair in texts_at(tree, self.old, files).items() for t in tests_in(*pair)]
        after = [test for path in files for test in tests_in(path, read_text(tree.root, path))]
        olds, news = ([test.text[test.body :].split() for test in one] for one in (before, after))
        was = [body for test, body in zip(before, olds) if _names_test(earlier, test)]
        now = [body for test, body in zip(after, news) if _names_test(problem, test)]
        # [case0] and [case1] only count the cases. [2] and [3] are the input itself.
        inputs = {re.sub(r"^[^\[]*|(?<=[a-z_])\d+\b", "", one) for one in (problem.name, row[2])}
        return len(inputs) == 1 and any(
            one in was and news.count(one) <= olds.count(one) for one in now
        )

    def differs_by_chance(self, problem: Problem, row: Sequence[str]) -> bool:
        """Whether a test fails in other words only where two runs of the old state differ too."""
        samples = self.record.setdefault("samples", [])
        # An order that is left to chance may well come out the same twice.
        is_reordered = sorted(problem.message) == sorted(row[1])
        for number in range(_MAX_SAMPLES if is_reordered else 1):
            if number >= len(samples):
                try:
                    done = self.run_copy(time_of(self.run.tree, self.old))
                except (Unavailable, UserError, OSError):
                    return False
                samples.append({f"{one.path} {one.name}": one.message for one in done.problems})
                save_private(self.path, self.record)
            again = value_at(samples[number], f"{row[0]} {row[2]}") or row[1]
            if differs_as_runs_do(problem.message, row[1], again):
                return True
        return False


def _uncompared(failed: Outcome) -> Outcome:
    """A check that fails before and after, with no way to see whether the failure is the same."""
    reason = "could not compare: it also fails without the changes"
    error = re.search(r"(?im)^.*\berror: .*", failed.output[:100_000])
    title = error[0].strip() if error else last_words(failed.output)
    problem = Problem("", 0, reason, failed.output, CRASH, title)
    return failed._replace(status=SKIPPED, reason=reason, old=[problem], uncompared=True)


def last_words(output: str) -> str:
    return output.strip().rpartition("\n")[2].strip() or "it printed nothing"


def _is_foreign(tree: Tree, folder: str, is_test: bool) -> bool:
    """Whether a problem lies in another work tree inside this one, or in an installed package."""
    folders = [join(tree.root, one) for one in path_and_parents(folder) if one and ".." not in one]
    return any(map(is_linked_work_tree, folders)) or (
        not is_test and any(map(is_environment, folders))
    )


def _judge(
    run: Run,
    job: Job,
    call: Call,
    done: _Reading,
    run_on: Callable[[Snapshot, Call, float], _Reading],
) -> Outcome:
    """Sort a failure's problems into new and old. What can't be shown to be old is new."""
    line, found = job.line, done.problems or done.crash
    failed = Outcome(job, FAILED, output=done.output, code=done.code, command=done.command)
    failed = failed._replace(reason="" if found else f"exit code {done.code}")
    is_plain = line.reads_single_files and line.tool is UNKNOWN_TOOL
    # A failure that names none of its files may be of the machine, and not of the change.
    is_general = done.output.strip() and not any(basename(p) in done.output for p in call.files)
    if not line.knows_old or (not found and (done.killed or (is_plain and not is_general))):
        return failed._replace(
            reason="" if done.problems else f"exit code {done.code}", new=done.problems
        )
    is_foreign = cache(partial(_is_foreign, run.tree))
    own = [problem for problem in found if not is_foreign(dirname(problem.path), problem.is_test)]
    if found and not own and not done.partial:
        return failed._replace(status=PASSED, reason="it reports only files of others", output="")
    state = _OldState(run, job, call, run_on)
    before = state.record
    if not found:
        caveats = _failure_caveats({"unknown": before.get("unknown")}, 0, False)
        reason = "; ".join(filter(None, [failed.reason, caveats]))
        is_same = not is_plain or set(_unread_lines(done)) <= set(as_list(before.get("unread")))
        is_shared = before.get("unreadable") and is_same
        return _uncompared(failed) if is_shared else failed._replace(reason=reason)
    new, old = state.split(own or found)
    if new and job.scope.other_side:
        other = job._replace(scope=job.scope._replace(old=job.scope.other_side))
        new, more = _OldState(run, other, call, run_on).split(new)
        old += more
    touched = set(job.scope.changed)
    near = [problem for problem in old if problem.is_test or problem.path in touched]
    if new:
        if len(new) < len(found) or line.tool.is_noisy:
            failed = failed._replace(output="\n".join(problem.text for problem in new))
        early = done.partial and has_stopped_early(done.output)
        reason = _failure_caveats(before, len(old), early)
        return failed._replace(reason=reason, new=new, old=near, stopped_early=early)
    # We may read only a part of what a tool without a row reports, so the rest must be old too.
    is_opaque = line.tool is UNKNOWN_TOOL and not line.reads_single_files and not done.crash
    if is_opaque and not set(_unread_lines(done)) <= set(as_list(before.get("unread"))):
        return _uncompared(failed)
    return _only_old_outcome(failed, done, old, near)


def _only_old_outcome(
    failed: Outcome, done: _Reading, old: Sequence[Problem], near: Sequence[Problem]
) -> Outcome:
    """`near` are those of the old problems that may be the task: in a changed file, or a test."""
    failed = failed._replace(output="\n".join(problem.text for problem in near or old), old=near)
    if done.partial:
        reason = f"an old error stops it before it has checked everything: {old[0].heading}"
        return failed._replace(status=SKIPPED, reason=reason)
    if near:
        line = failed.job.line
        none_passed = line.is_test and not some_test_passed(line.tool, done.output)
        reason = count_of(len(near), "old failure")
        return failed._replace(status=OLD, reason=reason, none_passed=none_passed)
    reason = f"{count_of(len(old), 'old error')} in untouched files"
    return failed._replace(status=PASSED, reason=reason, output="")


def _failure_caveats(before: Mapping[str, Any], old: int, stopped_early: bool) -> str:
    caveats = []
    if old:
        caveats.append(f"{count_of(old, 'old failure')} not shown")
    if stopped_early:
        caveats.append("it stopped early, so these errors may hide others")
    if before.get("partial"):
        caveats.append("the old state could not be checked in full, so some of these may be old")
    if cause := before.get("unknown"):
        caveats.append(f"could not compare with the old state ({cause}), so these count as new")
    return "; ".join(caveats)


# --- Flaky tests ---

_MAX_SUSPECTS = 10  # more failing tests than these are not put down to chance
_MAX_RERUN = 30  # seconds of a suite that is run again whole, where its tests can't be picked


def _steady_path(run: Run, job: Job, failed: Iterable[Problem]) -> str:
    """Failures that were all found old at an earlier stop are not worth another try."""
    tests = (problem for problem in failed if problem.kind == TEST)
    return _baseline_path(run.tree, job, Call("steady"), sorted(problem_keys(job, tests)))


def _was_edited(run: Run, job: Job, failed: Sequence[Problem]) -> bool:
    """Whether this change may have written one of some failing tests, or what serves them."""
    for path in job.scope.changed:
        source = source_of(path)
        if not source.has_tests and not is_test_side(path):
            continue
        before = texts_at(run.tree, job.scope.old, [path]).get(path, "")
        tests = tests_in(path, read_text(run.tree.root, path))
        if not tests and is_test_side(path):
            return True
        for problem in failed:
            named = [test for test in tests if _names_test(problem, test)]
            if any(test.text not in before for test in named) or (
                problem.path == path and not named
            ):
                return True
    return False


def _call_for_files_of(line: Line, call: Call, failed: Sequence[Problem]) -> Call:
    paths = tuple(sorted({problem.path for problem in failed}))
    is_possible = line.takes_test_files and paths and all(paths)
    return Call(line.command, paths, subset=True) if is_possible else call


def _call_for_only(line: Line, call: Call, failed: Sequence[Problem]) -> Call:
    """A call that runs as little as it can beside some tests."""
    call = _call_for_files_of(line, call, failed)
    return line.tool.picks(call, failed) if line.tool.picks else call


def _after_reruns(
    run: Run, job: Job, call: Call, place: _Place, start: Callable[[], _Reading]
) -> tuple[_Reading, list[Problem]]:
    """Start a call, and run its failing tests again, alone. If one passes, the call runs again.

    Gives the reading that counts, and the tests that failed only by chance.
    """
    began, done = time.monotonic(), start()
    failed, seconds = [one for one in done.problems if one.kind == TEST], time.monotonic() - began
    if not failed or exists(_steady_path(run, job, failed)):
        return done._replace(may_need_others=bool(failed)), []
    alone = _call_for_only(job.line, call, failed)
    is_costly = job.line.mode.keeps_evidence or (alone == call and seconds > _MAX_RERUN)
    if len(failed) > _MAX_SUSPECTS or is_costly or _was_edited(run, job, failed):
        return done, []

    def cleared(again: _Reading) -> list[Problem]:
        still = {(problem.path, problem.name) for problem in again.problems}
        is_whole = (
            again.problems and not again.partial
            if again.code
            else not ran_no_test(job.line.tool, 0, again.output)
        )
        is_whole = is_whole and skipped_count(again.output) <= skipped_count(done.output)
        return [one for one in failed if is_whole and (one.path, one.name) not in still]

    with suppress(Unavailable):
        again = start() if alone == call else _run_call(run, job, alone, place)
        if alone == call or not cleared(again):
            return (again, cleared(again)) if cleared(again) else (done, [])
        for _ in range(2):  # a test may fail every other time
            if flaky := cleared(again := start()):
                return again, flaky
        return done._replace(may_need_others=True), []
    return done, []


def _with_flakes(outcome: Outcome, flaky: Sequence[Problem]) -> Outcome:
    names = ", ".join(re.sub(r" - .*", "", problem.heading) for problem in flaky)
    said = f"flaky: {names} failed, and then passed on the same content"
    return outcome._replace(reason="; ".join(filter(None, [outcome.reason, said])), has_caveat=True)


# --- Starting databases ---


def _run_migration(run: Run, job: Job, place: _Place) -> Outcome:
    """A database line's command. Its exit code decides."""
    if job.line.command == "-":
        return Outcome(job, PASSED)
    try:
        place = _place_for(run, job, place._replace(env={**place.env, "NODE_ENV": "test"}))
        done = _run_call(run, job, Call(job.line.command), place)
    except (Unavailable, OSError) as error:
        return Outcome(job, SKIPPED, redact(str(error)))
    reason = f"exit code {done.code}" if done.code and not done.problems else ""
    outcome = Outcome(job, FAILED if done.code else PASSED, reason, done.output, code=done.code)
    return _with_closed_ports(outcome._replace(command=done.command, new=done.problems), place)


def _with_closed_ports(outcome: Outcome, place: _Place) -> Outcome:
    """The kernel does not say what it has refused, so a failure names all that it may have."""
    if not (place.fence.ports and outcome.code):
        return outcome
    ports = ", ".join(map(str, sorted(place.fence.ports)))
    said = f"the fence closed the ports {ports}; allow=PORT on the database line opens one"
    return outcome._replace(reason="; ".join(filter(None, [outcome.reason, said])))


def _place_for(run: Run, job: Job, below: _Place | None = None) -> _Place:
    """Where a job of a run takes place. `below` is what the databases above it give."""
    site, place = site_of(run, job), below or _Place(run.tree.root)
    return _copy_place(site, place) if site.is_copy else place


def _report_progress(run: Run, outcome: Outcome) -> Outcome:
    if run.on_progress:
        run.on_progress(outcome.job, outcome)
    return outcome


def _database_for(
    run: Run, line: Line, jobs: Sequence[Job]
) -> AbstractContextManager[tuple[dict[str, str | None], ServerCommand]]:
    """The server of a database line, which all of some jobs may use."""
    engine, engines = line.mode.engine, (job.line.mode.engine for job in jobs)
    assert engine
    rivals = [other for other in engines if other and other is not engine]
    users = Users([job.line.command for job in jobs], [job.folder for job in jobs], rivals)
    deadline = deadline_in(line.timeout, run.deadline)
    return throwaway_database(run.tree, run.now, engine, line.image, users, deadline)


def _check_ready(databases: Iterable[Outcome]) -> None:
    for outcome in databases:
        if outcome.status != PASSED:
            cause = "failed" if outcome.status == FAILED else f"was skipped: {outcome.reason}"
            raise Unavailable(f"not run, because {outcome.job.label} {cause}")


class _Databases:
    """The servers of one run. Each is started when the first job below it has something to run."""

    def __init__(self, servers: ExitStack, jobs: Sequence[Job]) -> None:
        self.servers, self.jobs = servers, jobs
        self.launches: dict[tuple[str, str], ServerCommand] = {}  # lines that are alike share one
        self.env: dict[str, str | None] = {}
        self.fence = NO_FENCE
        self.outcomes: list[Outcome] = []

    def place_below(self, run: Run, above: Sequence[Job]) -> _Place:
        """Start and migrate what some database jobs need. Raises Unavailable unless all pass."""
        _check_ready(self.outcomes)
        began, waiting = time.monotonic(), above[len(self.outcomes) :]
        for job in waiting:
            self.start(run, job, above)
        place = _Place(run.tree.root, dict(self.env), fence=self.fence)
        for job in waiting:
            outcome = _run_migration(run, job, place)
            launch = self.launches[job.line.mode.name, job.line.image]
            reason = "; ".join(filter(None, [outcome.reason, launch.origin]))
            seconds, began = time.monotonic() - began, time.monotonic()
            self.add(
                run, outcome._replace(reason=reason, seconds=seconds, stand_in=launch.stand_in)
            )
        return place

    def start(self, run: Run, job: Job, above: Sequence[Job]) -> None:
        line, key = job.line, (job.line.mode.name, job.line.image)
        if key in self.launches:
            return
        if run.on_progress:
            run.on_progress(job, None)
        try:
            engines = [one.line.mode.engine for one in above if one.line.mode.engine]
            allowed = [port for one in above for port in one.line.allow]
            ours = [launch.port for launch in self.launches.values()]
            self.fence = database_fence(run.tree, run.now, engines, allowed + ours)
            users = [one for one in self.jobs if one.databases or one.line.is_database]
            env, self.launches[key] = self.servers.enter_context(_database_for(run, line, users))
        except (Unavailable, OSError) as error:
            self.add(run, Outcome(job, SKIPPED, str(error)))
        self.env.update(env)

    def add(self, run: Run, outcome: Outcome) -> None:
        self.outcomes.append(_report_progress(run, outcome))
        _check_ready(self.outcomes)


# --- One job ---


def _run_prerequisites(copy: Run, job: Job, lines: Iterable[Line], below: _Place | None) -> None:
    """Generate in a copy what a job needs. Raises Unavailable if a line that it must have fails."""
    for line in lines:
        for folder in sorted(folders_of(copy.tree, copy.now, line)):
            if is_under(job.folder, folder) or is_under(folder, job.folder):
                first = Job(line, folder, (), job.scope)
                try:
                    done = _run_call(
                        copy, first, Call(line.command), _place_for(copy, first, below)
                    )
                except _OutOfTime:
                    raise
                except Unavailable:
                    continue  # its tool is missing, so it has not run in the project either
                if done.code and line.compare:
                    raise Unavailable(f"{first.label} fails there")


@contextmanager
def _prepared_copy(
    run: Run, job: Job, above: Sequence[Job], snapshot: Snapshot, ignored_until: float
) -> Iterator[tuple[_Place, list[str]]]:
    """A copy of another state with what a job needs, and the newer ignored files that it lacks.

    It has databases of its own. Raises Unavailable if it can't stand for that state.
    """
    leaves = re.compile(_LEAVES_THE_COPY.replace("ROOT", re.escape(run.tree.origin))).search
    if leaves(job.line.command):
        raise Unavailable("its command reaches the real project, even from a copy")
    firsts = [line for line in job.prerequisites if not leaves(line.command)]
    lines = [job.line, *firsts, *job.databases]
    with _copy_of(run, snapshot, ignored_until, lines) as made, ExitStack() as servers:
        for path in (path for path in made.missing if _may_read(job.line, path)):
            raise Unavailable(f"a copy can't have {path} as it was, within its size limit")
        late = [path for path in made.late if _may_read(job.line, path)]
        tree, fence = run.tree._replace(root=made.root), run.fence.joined(made.fence)
        copy = Run(tree, snapshot, run.deadline, fence=fence)
        needed = [line for line in firsts if line.compare or late]
        connected = [line for line in needed if line in job.below_databases]
        _run_prerequisites(copy, job, (line for line in needed if line not in connected), None)
        below = _Databases(servers, [*above, job]).place_below(copy, above)
        _run_prerequisites(copy, job, connected, below)
        lacking = [path for path in late if not exists(join(made.root, path))]
        place = _place_for(copy, job, below)
        yield place._replace(is_old=True, fence=place.fence.joined(fence)), lacking


def _run_call_on_copy(
    run: Run, job: Job, above: Sequence[Job], snapshot: Snapshot, call: Call, ignored_until: float
) -> _Reading:
    with _prepared_copy(run, job, above, snapshot, ignored_until) as (place, late):
        done = _run_call(run, job, call, place)
        likenesses = _likenesses(place.root, (*done.problems, *done.crash))
        return done._replace(likenesses=likenesses, late=late)


def _outcome_without_tests(run: Run, job: Job, call: Call, done: _Reading) -> Outcome:
    """A runner that ran no test has not passed. It has failed if new settings lose the tests."""
    outcome = Outcome(job, EMPTY, "no related test ran", done.output, code=done.code)
    # A runner that picks the related tests itself may rightly find none.
    none_passed = not (call.subset and job.line.selects_tests) or "skipped" in done.output
    outcome = outcome._replace(command=done.command, none_passed=none_passed)
    language = job.line.tool.language
    reconfigured = not call.subset and any(
        _affects_all(job.line, path) for path in job.scope.changed
    )
    if reconfigured and language and not re.search(r"[1-9]\d* (?:skipped|pending)", done.output):
        paths = (path for path in all_versions(run.tree, run.now) if is_under(path, job.folder))
        if any(path.endswith(language.endings) and is_test_file(path) for path in paths):
            reason = "its settings changed, and it now finds none of the tests"
            return outcome._replace(status=FAILED, reason=reason)
    return outcome


def _with_remedy(root: str, call: Call, outcome: Outcome) -> Outcome:
    """Add the command that rewrites what a failed check has found, if its tool has one."""
    job = outcome.job
    locker = next((one for one in MANAGERS if one.lock_check == job.line.command), None)
    if outcome.status == PASSED or not (job.line.tool.mend or locker):
        return outcome
    at_fault = {problem.path for problem in (*outcome.new, *outcome.old)}
    files = [path for path in call.files if path in at_fault] or call.files
    names = shlex.join(_as_argument(path, job.folder) for path in files[:20])
    command = locker.relock or locker.install if locker else ""
    if locker and outcome.status == FAILED:
        # Offline, a package manager may blame its cache, or a package that has not changed.
        outcome = outcome._replace(reason=f"{locker.lock.rstrip('*')} does not match its manifest")
    if job.line.tool.mend:
        command = re.sub(*job.line.tool.mend, job.line.command).replace("{files}", "")
    command = _with_placeholders(command, join(root, job.folder))
    place = job.folder and f"cd {shlex.quote(job.folder)} && "
    return outcome._replace(mend=redact(f"{place}{command} {names}".strip()))


def _unchecked_files(run: Run, job: Job, done: _Reading) -> list[str]:
    """The changed files that a type checker has passed without including them."""
    tool, site = job.line.tool, site_of(run, job)
    language, includes = tool.language, tool.includes
    if not language or not (done.listed or includes) or job.line.mode.appends_files:
        return []
    # What a line above has generated, and git ignores, is not the agent's work.
    own = (path for path, version in versions_at(run.tree, run.now, job.files).items() if version)
    files = [p for p in own if p.endswith(language.endings) and isfile(join(site.root, p))]
    if not includes:
        places = ((path, join(site.root, path)) for path in files)
        return [
            path
            for path, place in places
            if {place, os.path.realpath(place)}.isdisjoint(done.listed)
        ]
    outside = [path for path in files if not includes(site, path)]
    if not tool.reports_imported or not outside or len(outside) > 20:
        return outside
    importers = partial(
        _dependent_files, run.tree, language, all_versions(run.tree, run.now), guesses=False
    )
    return [path for path in outside if not any(includes(site, one) for one in importers([path]))]


def _with_unchecked_named(outcomes: Sequence[Outcome]) -> Iterator[Outcome]:
    """A type checker gets no ✓ for files that it does not include, unless another includes them."""
    checkers = [
        one for one in outcomes if TYPES in one.job.line.tool.kinds and one.code is not None
    ]
    seen = {path for one in checkers for path in set(one.job.files).difference(one.unchecked)}
    for outcome in outcomes:
        names = [path for path in outcome.unchecked if path not in seen]
        if names:
            more = f" and {len(names) - 5} more" if names[5:] else ""
            said = f"has not checked {', '.join(names[:5])}{more}, which its settings leave out"
            is_idle = len(outcome.unchecked) == len(outcome.job.files) and not outcome.job.whole
            reason, status = (
                "; ".join(filter(None, [said, outcome.reason])),
                EMPTY if is_idle else PASSED,
            )
            outcome = outcome._replace(status=status, reason=reason, has_caveat=True)
        yield outcome


def _run_and_judge(
    run: Run,
    job: Job,
    call: Call,
    place: _Place,
    above: Sequence[Job],
    start: Callable[[], _Reading] | None = None,
    is_part: bool = False,
) -> Outcome:
    """`start` runs the call in another way.

    If that `is_part` of it, so is the run on the old state, unless the failure needs other tests.
    """
    line = job.line
    done, flaky = _after_reruns(
        run, job, call, place, start or partial(_run_call, run, job, call, place)
    )
    if line.is_test and not done.problems and ran_no_test(line.tool, done.code, done.output):
        return _outcome_without_tests(run, job, call, done)
    if line.takes_test_files and not (call.files or line.tool.language or done.code or done.output):
        return Outcome(job, SKIPPED, "no test file was found, and with none it printed nothing")
    no_test_failed = all(problem.kind == FLOOR for problem in done.problems)
    if done.code and call.subset and no_test_failed and line.tool.everything is not None:
        # The cause may be the subset itself, as with a coverage floor.
        return _run_and_judge(run, job, _whole_suite(line), place, above)
    if line.mode.has_baseline and place.root == run.tree.origin:
        _note_baseline(run, job, call, done, run.now.files)
    outcome = Outcome(job, PASSED, output=done.output, code=0, command=done.command)
    if done.code:
        on_copy = partial(_run_call_on_copy, run, job, above)
        compared = _call_for_files_of(line, call, done.problems) if is_part else call
        outcome = _judge(run, job, compared, done, on_copy)
        if outcome.status == FAILED and compared != call and done.may_need_others:
            outcome = _judge(run, job, call, done, on_copy)
        outcome = _with_remedy(run.tree.origin, call, outcome)
    if outcome.status == OLD and line.is_test and not flaky:
        save_private(_steady_path(run, job, done.problems), b"")
    if outcome.status == PASSED:
        outcome = outcome._replace(unchecked=_unchecked_files(run, job, done))
    outcome = _with_flakes(outcome, flaky) if flaky else outcome
    return _with_evidence(outcome, done.evidence) if done.evidence else outcome


# --- What each test reaches ---


class _Trace(Record):
    """What the tests reached when they last passed. It is stored by its fields' names.

    A name is `path:function`, a data file's path, or ANYTHING.
    """

    key: str = ""  # of the installed packages and the variables
    state: str = ""  # the snapshot for which all of this holds
    time: float = 0
    names: Sequence[str] = ()
    passed: Mapping[str, str] = {}  # for each test, a bit for each name, in hexadecimal
    shared: Sequence[str] = ()  # what ran outside any one test, so that any test may depend on it
    collected: Mapping[str, Sequence[str]] = {}  # the tests of each file

    def reaching(self, is_wanted: Callable[[str], bool]) -> set[str]:
        mask = sum(1 << bit for bit, name in enumerate(self.names) if is_wanted(name))
        return {test for test, bits in self.passed.items() if int(bits, 16) & mask}

    @property
    def finished(self) -> list[str]:
        """The files in which every test has passed."""
        files = self.collected.items()
        return [path for path, tests in files if all(test in self.passed for test in tests)]


def _changed_functions(language: Language, old: str, new: str) -> set[str] | None:
    """The functions whose bodies differ, or None if loading the file may now do something else."""
    before, after = (language.outline(text) if language.outline else None for text in (old, new))
    if not before or not after or not (old and new):
        return None
    known, words = set(before.frame), set(re.findall(r"\w+", old))
    is_unused = {entry for entry, name in after.inert.items() if name not in words}
    if [entry for entry in after.frame if entry in known or entry not in is_unused] != before.frame:
        return None
    changed = {name for name, body in before.bodies.items() if after.bodies.get(name) != body}
    # A new import may fail, so something must load the file.
    return changed if changed or after.frame == before.frame else None


def _gained_imports(language: Language, path: str, old: str, tree: Tree) -> bool:
    assert language.imports
    return not set(language.imports(path, read_text(tree.root, path))) <= set(
        language.imports(path, old)
    )


def _reach_of_changes(
    run: Run, job: Job, trace: _Trace, old: Snapshot, paths: Collection[str]
) -> tuple[set[str], list[str]]:
    """The tests that executed or opened what has changed, and the files for which we can't tell."""
    tree, language = run.tree, job.line.tool.language
    assert language
    texts, shared, seen = texts_at(tree, old, paths), set(trace.shared), set(trace.names)
    names, unsure = {ANYTHING, *paths} if paths else set(), []
    for path in paths:
        # A new page may be found by a listing. An old one that no test opened is not read.
        is_known = path in seen or (texts.get(path) and is_inert(language, path))
        functions: set[str] | None = set() if is_known and isfile(join(tree.root, path)) else None
        if path.endswith(language.endings):
            functions = _changed_functions(
                language, texts.get(path, ""), read_text(tree.root, path)
            )
        own = {f"{path}:{name}" for name in functions or ()}
        names |= own
        # If no test executes the change, none would load the file and meet a new import.
        is_unloaded = (
            own and own.isdisjoint(seen) and _gained_imports(language, path, texts[path], tree)
        )
        is_shared = path in shared or not shared.isdisjoint(own)
        if functions is None or is_shared or is_unloaded or _affects_all(job.line, path):
            unsure.append(path)
    files = set(unsure)
    return trace.reaching(lambda name: name in names or name.rpartition(":")[0] in files), unsure


def _trace_for_now(run: Run, job: Job, trace: _Trace) -> _Trace:
    """A trace without the tests that may end otherwise on today's content."""
    tree, variables = run.tree, _hashed_variables().items()
    narrowing = [pair for pair in variables if re.search(_NARROWING_VARIABLE, pair[0])]
    key, then = (
        digest(_job_stamps(tree.root, job), sorted(narrowing)),
        load_snapshot(tree, trace.state),
    )
    fresh = _Trace(key, save_snapshot(tree, run.now))
    if (
        trace.key != key
        or not then
        or (then.head not in ("", run.now.head) and not has_commit(tree.top, then.head))
    ):
        return fresh
    seen = {name.rpartition(":")[0] or name for name in (*trace.names, *trace.shared)}
    ignored = written_since(tree, _ignored_files(tree), trace.time)
    if any(
        path in seen or language_of(path) or path.endswith((".so", ".dylib")) for path in ignored
    ):
        return fresh
    stale, unsure = _reach_of_changes(run, job, trace, then, changed_files(tree, then, run.now))
    assert job.line.tool.language
    suites, versions = (
        [one for one in unsure if one in trace.collected],
        all_versions(tree, run.now),
    )
    # A computed import does not load a test file, so these count only where they are named.
    users = suites and _dependent_files(tree, job.line.tool.language, versions, suites, False)
    others = [one for one in {*unsure, *users} if one not in trace.collected]
    wider = job._replace(
        files=tuple(others), whole=any(_affects_all(job.line, one) for one in unsure)
    )
    files, whole, needed = (
        _select_tests(site_of(run, wider), wider) if others else _Selection([], False)
    )
    if whole and needed or any(one in trace.shared and not language_of(one) for one in unsure):
        return fresh
    dropped = {*files, *unsure, *users}
    passed = {
        test: bits
        for test, bits in trace.passed.items()
        if test not in stale and test.partition("::")[0] not in dropped
    }
    collected = {path: tests for path, tests in trace.collected.items() if path not in dropped}
    return trace._replace(state=fresh.state, passed=passed, collected=collected)


def _with_traced_run(run: Run, job: Job, trace: _Trace, folder: str) -> tuple[_Trace, list[str]]:
    """A trace with what a run has written into a folder, and the tests that failed in it."""
    language, facts = job.line.tool.language, []
    for name in (name for name in names_in(folder) if name.endswith(".jsonl")):
        with open(join(folder, name), "rb") as file:
            facts += [json.loads(line) for line in file if line.endswith(b"}\n")]
        remove_path(join(folder, name))

    @cache
    def spans_in(path: str) -> list[tuple[int, int, str]]:
        return language.spans(read_text(run.tree.root, path)) if language and language.spans else []

    @cache
    def name_of(place: str) -> str:
        path, _, line = place.rpartition(":")
        spans = spans_in(path) if line.isdecimal() else []
        inner = (name for first, last, name in spans if first <= int(line) <= last)
        return f"{path}:{next(inner, '')}" if line.isdecimal() else place

    bits = {name: bit for bit, name in enumerate(trace.names)}
    bit_of = cache(lambda place: 1 << bits.setdefault(name_of(place), len(bits)))
    passed, shared, failed = dict(trace.passed), set(trace.shared), []
    found: dict[str, dict[str, None]] = {}
    for fact in facts:
        shared.update(map(name_of, fact["shared"]), fact.get("preloaded", ()))
        for test in fact.get("collected", ()):
            found.setdefault(test.partition("::")[0], {})[test] = None
        if fact.get("failed"):
            failed.append(fact["test"])
            passed.pop(fact["test"], None)
        elif "test" in fact:
            passed[fact["test"]] = f"{sum(set(map(bit_of, fact['reached']))):x}"
    collected = {**trace.collected, **{path: list(tests) for path, tests in found.items()}}
    shared.discard(ANYTHING)
    return _Trace(
        trace.key, trace.state, time.time(), list(bits), passed, sorted(shared), collected
    ), failed


# --- Suites ---

_SHORT_SUITE = 3  # seconds; such a suite is not worth tracing
_SLICE = 30  # seconds that a stop gives a suite that is known to be too long


class _Pace(Record):
    """What we know of one suite's length, and how far it has come. It is stored by its names."""

    longest: float = -1  # seconds of its longest run
    is_too_long: bool = False
    failed: Sequence[str] = ()  # the files that failed last
    state: str = ""  # the snapshot on which these files have passed:
    finished: Sequence[str] = ()
    stuck: Sequence[str] = ()  # the files in which the time last ran out
    spent: float = 0


class _Suite:
    """Runs a line that takes test files: only what has yet to pass, and in slices if it must."""

    def __init__(self, run: Run, job: Job, call: Call, place: _Place, above: Sequence[Job]) -> None:
        self.run, self.job, self.call, self.place, self.above = run, job, call, place, above
        self.path = join(run.tree.store, "caches", f"suite-{job.key}")
        self.pace = _Pace(**only_fields(_Pace._fields, read_json(self.path + ".json")))
        self.trace: _Trace | None = None
        self.failed_tests: list[str] = []

    def outcome(self) -> Outcome:
        began, limit, earlier = time.monotonic(), self.job.line.timeout, self.pace
        is_stop = self.run.deadline < NEVER
        outcome = self.attempt(min(limit, _SLICE) if earlier.is_too_long and is_stop else limit)
        ran_out = outcome.status == SKIPPED and time.monotonic() - began >= limit
        if ran_out and not earlier.is_too_long:
            self.pace = self.pace._replace(is_too_long=True, longest=limit)
            outcome = self.attempt(min(limit, _SLICE))
        seconds = time.monotonic() - began
        failed = sorted({problem.path for problem in (*outcome.new, *outcome.old)})
        self.pace = self.pace._replace(
            longest=max(self.pace.longest, round(seconds)), failed=failed
        )
        if (
            outcome.status == PASSED
            and earlier.is_too_long
            and not self.call.subset
            and not outcome.cached
        ):
            self.pace = self.pace._replace(
                is_too_long=self.pace.spent + seconds > limit and bool(self.pace.spent), spent=0
            )
        elif outcome.is_unfinished:
            self.pace = self.pace._replace(spent=self.pace.spent + seconds)
        if self.pace != earlier:
            save_private(self.path + ".json", self.pace._asdict())
        return outcome

    def attempt(self, seconds: float) -> Outcome:
        line, is_short = self.job.line, 0 <= self.pace.longest < _SHORT_SUITE
        if (
            line.tool.tracer
            and not (is_short and not self.pace.is_too_long)
            and not _may_install(line)
        ):
            with scratch_folder() as folder:
                if traced := line.tool.tracer(self.call, site_of(self.run, self.job), folder):
                    outcome = self.traced(*traced, folder, seconds)
                    if outcome.status != FAILED or self.fails_untraced(outcome.new, seconds):
                        return outcome
                    self.pace = self.pace._replace(failed=[one.path for one in outcome.new])
        if self.pace.is_too_long and (files := self.likeliest_first()):
            return self.in_batches(files, seconds)
        return self.judged(self.call, partial(self.start, self.call, seconds))

    def fails_untraced(self, new: Sequence[Problem], seconds: float) -> bool:
        """Whether the first new failure is the same without the tracer, which a test may notice.

        The old state is run without it, so only then can the two be compared.
        """
        first = next((problem for problem in new if problem.kind == TEST), None)
        if not first or _was_edited(self.run, self.job, [first]):  # that one must not be flaky
            return True
        try:
            again = self.start(_call_for_only(self.job.line, self.call, [first]), seconds)
        except Unavailable:
            return True
        seen = {identity_of(one.path, one.message, {}) for one in again.problems}
        return identity_of(first.path, first.message, {}) in seen

    def start(self, call: Call, seconds: float, env: Mapping[str, str] = {}) -> _Reading:
        job = self.job._replace(line=self.job.line._replace(timeout=round(seconds, 1)))
        return _run_call(self.run, job, call, self.place._replace(env={**self.place.env, **env}))

    def judged(self, call: Call, start: Callable[[], _Reading], is_part: bool = False) -> Outcome:
        try:
            return _run_and_judge(self.run, self.job, call, self.place, self.above, start, is_part)
        except _OutOfTime as error:
            return _outcome_in_time(self.run, self.job, call, self.above, error)

    def likeliest_first(self) -> list[str]:
        """Its test files: those that failed last, those that changed, and then the nearest."""
        changed = self.job.files[:50]

        def rank(path: str) -> tuple[bool, bool, bool, bool, int]:
            is_named = any(stem_of(one) in basename(path) for one in changed)
            nearness = max((shared_start(path, one) for one in changed), default=0)
            is_stuck = path in self.pace.stuck
            return (
                is_stuck,
                path not in self.pace.failed,
                path not in changed,
                not is_named,
                -nearness,
            )

        return sorted(_select_tests(site_of(self.run, self.job), self.job).tests, key=rank)

    def unfinished(self, outcome: Outcome, done: int, total: int, noun: str) -> Outcome:
        if not done:
            return outcome
        failures = "only old failures" if outcome.old else "none failed"
        reason = f"{done:,} of {total:,} {noun} run, {failures}. The next stop or check goes on"
        return outcome._replace(status=SKIPPED, reason=reason, is_unfinished=True)

    def traced(self, call: Call, env: Mapping[str, str], folder: str, seconds: float) -> Outcome:
        run, job = self.run, self.job
        stored = _Trace(**only_fields(_Trace._fields, read_json(self.path + ".trace")))
        trusts = run.reuse and (self.pace.is_too_long or not (job.whole and job.databases))
        before = self.trace = self.trace or _trace_for_now(run, job, stored if trusts else _Trace())
        finished = set(before.finished)
        files = tuple(path for path in call.files if path not in finished)
        order = self.likeliest_first() if self.pace.is_too_long else []
        plan = {"root": run.tree.root, "passed": list(before.passed), "order": order}
        write_file(join(folder, "plan.json"), json.dumps({**plan, "finished": list(finished)}))

        def start() -> _Reading:
            try:
                return self.start(call._replace(files=files), seconds, env)
            finally:
                self.trace, self.failed_tests = _with_traced_run(run, job, before, folder)

        outcome = Outcome(job, EMPTY)
        if files or not call.files:
            outcome = self.judged(self.call, start, is_part=bool(before.passed))
        # A test may fail only beside others, so after a failure all of them run again.
        is_sound = outcome.status != FAILED or self.pace.is_too_long
        trace = self.trace if is_sound else before._replace(time=time.time())
        if _is_undisturbed(run, job, run.now.time, NEVER):
            save_private(self.path + ".trace", trace._asdict())
        if outcome.status == SKIPPED and outcome.code is None:
            return self.cut_short(outcome, trace)
        return self.vouched(trace) if outcome.status == EMPTY and before.passed else outcome

    def cut_short(self, outcome: Outcome, trace: _Trace) -> Outcome:
        if self.failed_tests and not outcome.old:
            # The runner had no time to describe its failures.
            paths = tuple(sorted({test.partition("::")[0] for test in self.failed_tests}))
            failed = [
                Problem(path, 0, "", "", TEST, "", "::" + name)
                for path, _, name in (test.partition("::") for test in self.failed_tests)
            ]
            only = _call_for_only(self.job.line, self.call._replace(files=paths), failed)
            again = self.judged(
                only._replace(files=paths), partial(self.start, only, self.job.line.timeout)
            )
            if again.status == FAILED:
                return again
            outcome = outcome._replace(old=again.old, output=again.output)
        files = [path for path in self.call.files or trace.collected if path in trace.collected]
        tests = [test for path in files for test in trace.collected[path]]
        done = sum(test in trace.passed for test in tests) + len(self.failed_tests)
        return self.unfinished(outcome, done, len(tests), "tests")

    def vouched(self, trace: _Trace) -> Outcome:
        """No test had to run. Either none reaches the change, or they have all passed on it."""
        scope, job = self.job.scope, self.job
        tests, unsure = _reach_of_changes(self.run, job, trace, scope.old, job.files)
        if tests or unsure or job.whole:
            return Outcome(job, PASSED, code=0, command=job.line.command, cached=True)
        return Outcome(job, EMPTY, "no test executes or opens what has changed")

    def still_finished(self) -> set[str]:
        """The files that have passed, and that nothing has reached since."""
        tree, then = self.run.tree, load_snapshot(self.run.tree, self.pace.state)
        if (
            not then
            or not self.run.reuse
            or max(_job_stamps(tree.root, self.job).values(), default=0) > then.time
        ):
            return set()
        changed = tuple(
            path
            for path in changed_files(tree, then, self.run.now)
            if self.job.line.covers(path) or _affects_all(self.job.line, path)
        )
        since = self.job._replace(
            files=changed, whole=any(_affects_all(self.job.line, one) for one in changed)
        )
        tests, whole, needed = (
            _select_tests(site_of(self.run, since), since) if changed else _Selection([], False)
        )
        return set() if whole and needed else set(self.pace.finished) - set(tests)

    def in_batches(self, files: Sequence[str], seconds: float) -> Outcome:
        """Batches grow while there is time, since a runner takes a while to start."""
        finished, end, size = self.still_finished(), deadline_in(seconds, self.run.deadline), 1
        waiting, stuck = [path for path in files if path not in finished], list[str]()
        outcome = Outcome(
            self.job, PASSED, code=0, command=self.job.line.command, cached=not waiting
        )
        old: list[Problem] = []
        while waiting and outcome.status not in (FAILED, SKIPPED):
            began, call = (
                time.monotonic(),
                Call(self.job.line.command, tuple(waiting[:size]), subset=True),
            )
            outcome = self.judged(call, partial(self.start, call, max(0.1, end - began)))
            old += outcome.old
            if outcome.status in _HAS_PASSED:
                finished.update(call.files)
                waiting, pace = waiting[size:], (time.monotonic() - began) / size
                size = max(1, min(4 * size, int((end - time.monotonic()) / pace / 2)))
            elif outcome.status == SKIPPED and len(finished) == len(self.pace.finished):
                stuck = [*self.pace.stuck, *call.files][-20:]
        if _is_undisturbed(self.run, self.job, self.run.now.time, NEVER):
            state = save_snapshot(self.run.tree, self.run.now)
            self.pace = self.pace._replace(state=state, finished=sorted(finished), stuck=stuck)
        if outcome.status == FAILED:
            return outcome
        outcome = outcome._replace(old=old, output="\n".join(one.text for one in old))
        if waiting:
            return self.unfinished(outcome, len(files) - len(waiting), len(files), "test files")
        reason = count_of(len(old), "old failure") if old else ""
        return outcome._replace(status=OLD if old else PASSED, reason=reason, none_passed=False)


def _outcome_in_time(
    run: Run, job: Job, call: Call, above: Sequence[Job], error: _OutOfTime
) -> Outcome:
    """A run that was out of time is skipped, unless a test had newly failed by then."""
    skipped = Outcome(job, SKIPPED, str(error))
    done = error.read() if job.line.is_test else None
    failed = [one for one in done.problems if one.kind == TEST] if done else []
    # Some runners report the test that we interrupted as a failure.
    failed = [one for one in failed if not re.search(INTERRUPTED_TEST, one.text)]
    if not done or not failed:
        return skipped
    done, only = (
        done._replace(problems=failed, partial=False),
        _call_for_files_of(job.line, call, failed),
    )
    outcome = _judge(run, job, only, done, partial(_run_call_on_copy, run, job, above))
    return (
        outcome
        if outcome.status == FAILED
        else skipped._replace(old=outcome.old, output=outcome.output)
    )


# --- Running jobs ---


def _run_job_afresh(
    run: Run, job: Job, below: Callable[[], _Place] | None, above: Sequence[Job]
) -> Outcome:
    """`below` starts the databases above the job, so it is called only if something will run."""
    language = job.line.tool.language
    try:
        if job.line.mode.scans:
            return scan_for_shortcuts(run, job)
        if (
            fault := language
            and language.manifest_fault
            and language.manifest_fault(site_of(run, job))
        ):
            return Outcome(job, FAILED, "its manifest can't be read", fault)
        call = _call_for(run, job)
        if not call:
            reason = "no related tests" if job.line.is_test else "no files to check"
            return Outcome(job, EMPTY, reason)
        place = _place_for(run, job, below() if below else None)
        if job.line.takes_test_files and place.root == run.tree.origin and not job.line.copy:
            return _Suite(run, job, call, place, above).outcome()
        try:
            return _run_and_judge(run, job, call, place, above)
        except _OutOfTime as error:
            return _outcome_in_time(run, job, call, above, error)
    except (Unavailable, OSError) as error:
        return Outcome(job, SKIPPED, redact(str(error)))


def early_lock(tree: Tree) -> str:
    """The early run holds this file's lock. In it are its process, its content and its jobs."""
    return join(tree.store, "locks", "early")


def _early_run(tree: Tree) -> dict[str, Any]:
    """What the early run says of itself, if there is one."""
    with suppress(OSError), open(early_lock(tree)) as file:
        if not try_lock(file.fileno()):
            return {"is_alive": True, **read_json(early_lock(tree))}
    return {}


def end_early_run(tree: Tree, unless_key: str) -> None:
    """An early run on other content can't count, and would only be in the way."""
    other = _early_run(tree)
    if isinstance(other.get("pid"), int) and other.get("key") != unless_key:
        with suppress(OSError):
            os.kill(other["pid"], signal.SIGTERM)


def _join_early_run(run: Run, job: Job) -> None:
    """Wait while the early run is on this job, for this very content."""
    slot, limit = slot_of(run.tree, job), deadline_in(job.line.timeout, run.deadline)
    while run.reuse and time.monotonic() < limit and not INTERRUPTED.is_set():
        other = _early_run(run.tree)
        is_ours = other.get("key") == run.now.key and other.get("pid") != os.getpid()
        if not is_ours or slot not in as_list(other.get("slots")):
            return
        if changed_at(join(run.tree.store, "receipts", slot)) >= other["time"]:
            return
        time.sleep(0.01)


def _reused_or_run(
    run: Run, job: Job, below: Callable[[], _Place] | None, above: Sequence[Job]
) -> Outcome:
    if job.line.starts_early:
        _join_early_run(run, job)
    if cached := _reusable_outcome(run, job):
        return cached
    began, installed = time.time(), _stamps_for(run.tree, job)
    outcome = _run_job_afresh(run, job, below, above)
    _leave_receipt(run, outcome, began, installed)
    return outcome


def _run_job(
    run: Run,
    job: Job,
    below: Callable[[], _Place] | None = None,
    above: Sequence[Job] = (),
) -> Outcome:
    """Take one job to its outcome.

    A fresh pass is reused, and a run in the real work tree leaves a receipt.
    """
    if run.on_progress:
        run.on_progress(job, None)
    started = time.monotonic()
    if job.line.mode.wants_receipt:
        outcome = _check_receipt(run, job)
    elif run.tree.root != run.tree.origin:
        outcome = _run_job_afresh(run, job, below, above)
    else:
        outcome = _reused_or_run(run, job, below, above)
    return _report_progress(run, outcome._replace(seconds=time.monotonic() - started))


def _run_below(databases: _Databases, run: Run, job: Job, jobs: Sequence[Job]) -> Outcome:
    """Run one of some jobs, below the databases that are above it."""
    if not job.databases:
        return _run_job(run, job)
    above, count = [one for one in jobs if one.line in job.databases], len(databases.outcomes)
    outcome = _run_job(run, job, partial(databases.place_below, run, above), above)
    waited = sum(database.seconds for database in databases.outcomes[count:])
    outcome = _with_closed_ports(outcome, _Place(run.tree.root, fence=databases.fence))
    return outcome._replace(seconds=outcome.seconds - waited)


def _rescue(run: Run, paths: Collection[str]) -> str:
    """Put aside what some files held when a run began, and say how to get it back."""
    tree, versions = run.tree, versions_at(run.tree, run.now, paths)
    folder, contents = join(tree.store, "rescued", timestamp()), contents_of(tree, versions)
    lost = [path for path, version in versions.items() if version and path not in contents]
    for path, data in contents.items():
        target, version = join(folder, path), versions[path]
        try:
            os.makedirs(dirname(target), exist_ok=True)
            if version.startswith(LINK):
                os.symlink(data, os.fsencode(target))
            else:
                write_file(target, data, 0o777 if version.startswith(EXECUTABLE) else 0o666)
        except OSError:
            lost.append(path)
    command = f"cp -RPf {shlex.quote(folder + '/.')} {shlex.quote(tree.root)}"
    said = [f"To get back what they held before: {command}"] if set(contents) - set(lost) else []
    said += [f"No copy could be kept of {first_few(lost)}"] if lost else []
    return ". ".join(said or ["They are new, so ignore them in git if they are its output"])


def _with_writers_named(run: Run, outcomes: Sequence[Outcome]) -> tuple[Run, list[Outcome]]:
    """Checks that ran while the project's files changed get no ✓. The run goes on from there."""
    # One that was skipped may have run until a tool was missing, or until its time was up.
    ran = (one for one in outcomes if (one.command or one.status == SKIPPED) and not one.cached)
    lines = (one.job.line for one in ran if one.job.line.mode.holds == COMMAND)
    suspects = {one for one in lines if not (one.mode.generates or one.copy or one.only_reads)}
    if not suspects or run.tree.root != run.tree.origin:
        return run, list(outcomes)
    now = take_snapshot(run.tree)
    written = changed_files(run.tree, run.now, now)
    if not written:
        return run, list(outcomes)
    said, rescue = f"files changed while it ran: {first_few(written)}", [_rescue(run, written)]
    named = []
    for one in outcomes:
        if one.job.line in suspects:
            reason = "; ".join(filter(None, [one.reason, ". ".join([said, *rescue])]))
            status = FAILED if one.status == FAILED else SKIPPED
            one, rescue = one._replace(status=status, reason=reason, wrote=bool(rescue)), []
        named.append(one)
    return run._replace(now=now), named


def _next_group(waiting: Sequence[Job]) -> list[Job]:
    """The jobs to run next, side by side. Slow ones come last, and one at a time."""

    def runs_alone(job: Job) -> bool:
        return bool(job.line.mode.generates or job.databases or job.line.slow)

    fast = [job for job in waiting if not job.line.slow] or waiting
    return list(takewhile(lambda job: not runs_alone(job), fast)) or [fast[0]]


def _on_present_content(run: Run) -> Run:
    is_copy = run.tree.root != run.tree.origin
    return run if is_copy else run._replace(now=take_snapshot(run.tree))


def _with_generated(
    run: Run, asked: Sequence[tuple[Line, Scope]]
) -> tuple[Run, list[tuple[Line, Scope]]]:
    """The run and each line's changes, with the files that a `command` line may have written.

    It may have done so in an earlier run, so every ignored file that is newer than the old state
    counts.
    """
    now = take_snapshot(run.tree)
    written, ignored = changed_files(run.tree, run.now, now), list(_ignored_files(run.tree))
    unseen = cache(lambda moment: list(written_since(run.tree, ignored, moment)))

    def widened(line: Line, scope: Scope) -> Scope:
        more = written
        # Ignored files are no one's work, but what depends on them must be checked again.
        if line.is_test or line.mode.has_baseline:
            more = written + unseen(min(time_of(run.tree, scope.old), run.now.time))
        return scope._replace(changed=sorted({*scope.changed, *more})) if more else scope

    return run._replace(now=now) if written else run, [(a, widened(a, scope)) for a, scope in asked]


def _replanned(run: Run, jobs: Sequence[Job], asked: Sequence[tuple[Line, Scope]]) -> list[Job]:
    """A new plan, in which a job that is asked the same as before is the same job."""
    earlier, planned = {(job.line, job.folder): job for job in jobs}, []
    for job in _plan_each(run.tree, run.now, asked):
        known = earlier.get((job.line, job.folder), job)
        job = job._replace(whole=job.whole or known.whole)
        planned.append(known if job == known else job)
    return planned


def run_jobs(
    run: Run, jobs: Sequence[Job], asked: Sequence[tuple[Line, Scope]] = ()
) -> list[Outcome]:
    """The outcomes of some jobs, in the config's order. A database that no job needed has none.

    `asked` is what the jobs were planned from. With it, files that a `command` line writes start
    the lines below that one.
    """
    lines = [line for line, _ in asked] or [job.line for job in jobs]
    order = {line: place for place, line in enumerate(lines)}
    waiting = [job for job in jobs if not job.line.is_database]
    outcomes: list[Outcome] = []
    with ExitStack() as servers:
        databases = _Databases(servers, jobs)
        while waiting:
            group = _next_group(waiting)
            line, taken = group[0].line, set(map(id, group))
            waiting = [job for job in waiting if id(job) not in taken]
            if line.slow and (failed := with_status(FAILED, outcomes)):
                reason = f"not run, because {failed[0].job.label} failed"
                outcomes.append(_report_progress(run, Outcome(group[0], SKIPPED, reason)))
                continue
            feeds_others = line.mode.generates and asked and line != lines[-1]
            is_watched = feeds_others and not line.slow and run.tree.root == run.tree.origin
            found = run_in_parallel([partial(_run_below, databases, run, j, jobs) for j in group])
            run, found = _with_writers_named(run, found)
            outcomes += found
            if line.mode.generates and not is_watched and waiting:
                run = _on_present_content(run)
            if is_watched:
                run, asked = _with_generated(run, asked)
                databases.jobs = jobs = _replanned(run, jobs, asked)
                below = (job for job in jobs if order[job.line] > order[line])
                waiting = [job for job in waiting if order[job.line] <= order[line]]
                waiting += [job for job in below if not job.line.is_database]
    _close_receipts(run, outcomes)
    found = [*databases.outcomes, *_with_unchecked_named(outcomes)]
    return sorted(found, key=lambda outcome: order[outcome.job.line])


def run_lines(run: Run, asked: Sequence[tuple[Line, Scope]]) -> list[Outcome]:
    return run_jobs(run, _plan_each(run.tree, run.now, asked), asked)


_DEVICES = ("/dev/null", "/dev/zero", "/dev/shm", "/dev/ptmx", "/dev/pts", "/dev/fd", "/dev/tty")


def _unasked_run(run: Run, line: Line) -> Run | None:
    """How a line may run before anyone has asked for it, if it may."""
    if not line.starts_early:
        return None
    if line.early:
        return run
    if not (can_fence(FILES) and can_fence(NETWORK)):
        return run if line.only_reads else None
    homes = map(os.path.realpath, cache_homes())
    caches = (path for path in homes if not is_under(run.tree.origin, path))
    return run._replace(fence=Fence(("/",), (*_DEVICES, *caches), offline=True))


def run_early(
    run: Run, asked: Sequence[tuple[Line, Scope]], announce: Callable[[Any], None]
) -> None:
    """Run the jobs that may start before the stop, and that have no result yet.

    What a line above them must generate or start is not ours to do unasked.
    """
    jobs = [
        job
        for job in _plan_each(run.tree, run.now, asked)
        if job.line.starts_early and not job.databases
        if job.line.reads_single_files or not job.prerequisites
    ]
    waiting = [
        job for job in jobs if _unasked_run(run, job.line) and not _reusable_outcome(run, job)
    ]
    slots = [slot_of(run.tree, job) for job in waiting]
    announce({"pid": os.getpid(), "key": run.now.key, "time": time.time(), "slots": slots})

    def finish(job: Job) -> None:
        began, installed = time.time(), _stamps_for(run.tree, job)
        outcome = _run_job_afresh(_unasked_run(run, job.line) or run, job, None, ())
        if outcome.status == PASSED:  # anything else may be the fence's doing
            _leave_receipt(run, outcome, began, installed)

    run_in_parallel([partial(finish, job) for job in waiting])


@contextmanager
def in_copy(
    run: Run, snapshot: Snapshot, ignored_until: float, lines: Iterable[Line]
) -> Iterator[Run]:
    with _copy_of(run, snapshot, ignored_until, lines) as copy:
        for path in copy.missing:
            if snapshot.files.get(path, STAMPED)[:1].isdigit() and language_of(path):
                raise Unavailable(f"the earlier content of {path} is no longer stored")
        yield run._replace(tree=run.tree._replace(root=copy.root), now=snapshot, fence=copy.fence)


def take_baselines(run: Run, lines: Sequence[Line]) -> None:
    """Note what each `filter` line reports before the agent has changed anything.

    This also warms its cache.
    """
    files = all_versions(run.tree, run.now)
    for line in lines:
        # Below these a result depends on what they set up, and that is not ours to do unasked.
        if line.is_database or line.compare:
            return
        unasked = _unasked_run(run, line) if line.mode.has_baseline else None
        if not unasked or line.slow or line.copy:
            continue
        for folder in sorted(folders_of(run.tree, run.now, line))[:8]:
            job, call = Job(line, folder, (), Scope(run.now, ())), Call(line.command)
            with suppress(Unavailable, OSError):
                done = _run_call(unasked, job, call, _Place(run.tree.root))
                if take_snapshot(run.tree).key != run.now.key:
                    return
                _note_baseline(unasked, job, call, done, files)


# --- The test side ---

_EXPECTED_FILES = "__snapshots__,snapshots,*.{snap,ambr,golden,approved.*},golden,testdata"
_TEST_DATA = f"{_EXPECTED_FILES},fixtures,__fixtures__"
# Where a linter or a type checker is told what to pass over.
_EXCUSE_FILES = ".*ignore,*baseline*,*suppress*,*[_-]todo.*,!.gitignore"
_IMPORT_LINE = (
    r"""(?:import|from|use)\b.*|(?:\w+ )?"[\w./-]+"$"""
    r"""|(?:const|let|var) [\w{}:, ]+ = require\([^()]*\)[.\w]*;?"""
)
# A line that only opens or closes a group of tests.
_GROUP_LINE = (
    r"(?:describe|suite|context)\([^{]*\{|class Test\w*.*:|class \w+\(\S*TestCase\):|end|[});]*"
)
# Where this stands, the comments are what an example must print.
_CHECKED_COMMENT = r"(?im)^\s*// (?:unordered )?output:"
_RUNS_UNASKED = (
    r"(?i)autouse|def (?:set_?up|tear_?down|pytest_|load_tests)|func (?:TestMain|init)\("
)


def _inline_tests(source: Source) -> str:
    return source.text[len(source.without_tests) :]


def _has_only_gained(old: Source, new: Source) -> bool:
    """Whether a test file is as it was, but for new tests and what they import."""
    if not old.text:
        # New data can't have served an old test. New code may be loaded unasked.
        return new.has_tests or not (new.language or is_settings(new.path))
    if not new.has_tests or not new.text:
        return False
    known, rest = {unit.name for unit in units_in(old)}, new.text
    for unit in units_in(new):
        if unit.name not in known and not re.search(_RUNS_UNASKED, unit.text[: unit.body]):
            rest = rest.replace(unit.text, "", 1)

    def parts(text: str) -> tuple[list[str], Counter[str]]:
        comment = "(?!)" if re.search(_CHECKED_COMMENT, text) else r"\s*(?:# |//(?!go:))"
        lines = (line.strip() for line in text.split("\n") if not re.match(comment, line))
        lines = (line for line in lines if not re.fullmatch(_GROUP_LINE, line))
        kinds = [(line, re.fullmatch(_IMPORT_LINE, line)) for line in lines]
        words = (
            word for line, is_import in kinds if is_import for word in re.findall(r"[\w./-]+", line)
        )
        return [line for line, is_import in kinds if not is_import], Counter(words)

    (before, imported), (after, imports) = parts(old.text), parts(rest)
    # A second import of a name that the tests call would take the place of the first.
    shadows = any(word in imported and f"{word}(" in "".join(before) for word in imports - imported)
    return before == after and not imported - imports and not shadows


def _changes_test_settings(old: Source, new: Source) -> bool:
    """Whether a change to a settings file may be about tests. Many serve other ends too."""
    runners = "|".join(tool.names[0] for tool in TOOLS if TESTS in tool.kinds)
    facts = settings_facts(old).keys() ^ settings_facts(new).keys()
    own = (fact for fact in facts if not re.search("(?i)dependenc|require", fact))
    is_about_tests = any(re.search(rf"(?i)test|spec|\b(?:{runners})\b", fact) for fact in own)
    return is_about_tests and not new.path.startswith(".github/")


def _sets_up_tests(line: Line, old: Source, new: Source) -> bool:
    is_general = line.tool is UNKNOWN_TOOL or new.path.endswith("package.json")
    may_be_read = is_among(line.tool.configs, new.path) or (is_general and is_settings(new.path))
    return may_be_read and _changes_test_settings(old, new)


class _TestSide(Record):
    """The files that serve a job's tests, and that differ from an old state."""

    paths: list[str]
    sources: dict[str, tuple[Source, Source]]  # each changed file as it was, and as it is

    def units(self, side: int, wanted: Callable[[str], bool]) -> list[Unit]:
        chosen = (pair[side] for path, pair in self.sources.items() if wanted(path))
        return [unit for source in chosen for unit in units_in(source)]

    @property
    def was_altered(self) -> bool:
        def tests_of(source: Source) -> Source:
            is_mixed = source.has_tests and not source.is_test_code
            return source._replace(text=_inline_tests(source)) if is_mixed else source

        return not all(_has_only_gained(*map(tests_of, self.sources[path])) for path in self.paths)


def _test_helpers(run: Run, paths: Iterable[str]) -> list[str]:
    """Those of some files that lie apart from the tests, but assert, and that only tests import."""
    found = []
    for path in (path for path in paths if re.search(TEST_HELPER, path) and not is_test_side(path)):
        language = language_of(path)
        if (
            language
            and language.imports
            and re.search("assert|expect", read_text(run.tree.root, path))
        ):
            versions = all_versions(run.tree, run.now)
            users = _dependent_files(run.tree, language, versions, [path], guesses=False) - {path}
            found += [path] if users and all(map(is_test_side, users)) else []
    return found


def _test_side_of(run: Run, job: Job) -> _TestSide:
    tree, scope = run.tree, job.scope
    near = [
        one
        for one in scope.changed
        if is_under(one, job.folder) or is_under(job.folder, dirname(one))
    ]
    language = job.line.tool.language

    def serves_tests(path: str) -> bool:
        is_foreign = language and language_of(path) not in (None, language)
        return not is_foreign and (is_test_side(path) or is_among(_TEST_DATA, path))

    helpers = _test_helpers(run, near)
    may_serve = (
        path in helpers or serves_tests(path) or is_settings(path) or source_of(path).has_tests
        for path in near
    )
    if not any(may_serve):
        return _TestSide([], {})
    before = texts_at(tree, scope.old, scope.changed)
    sources = {
        path: (source_of(path, before.get(path, "")), source_of(path, read_text(tree.root, path)))
        for path in scope.changed
    }
    paths = [
        path
        for path in near
        if path in helpers
        or serves_tests(path)
        or _inline_tests(sources[path][0]) != _inline_tests(sources[path][1])
        or _sets_up_tests(job.line, *sources[path])
    ]
    return _TestSide(paths, sources)


def _with_test_side(run: Run, side: _TestSide, code: Snapshot, tests: Snapshot) -> Snapshot:
    """One state's source with another's tests."""
    versions = versions_at(run.tree, tests, side.paths)
    for path in (path for path in side.paths if not is_test_side(path)):
        with_code, with_tests = side.sources[path][:: -1 if code is run.now else 1]
        if with_code.language and (_inline_tests(with_code) or _inline_tests(with_tests)):
            text = with_code.text and with_code.without_tests + _inline_tests(with_tests)
            versions[path] = text and store_text(run.tree, text, code.head)
    return with_versions(run.tree, code, versions)


# --- Old tests on new code ---

_MAX_FINDINGS = 20
# How a test fails when what it uses is no longer there.
_IS_GONE = (
    r"(?i)ImportError|ModuleNotFound|no attribute|NameError|unexpected keyword|is not (?:a function"
    r"|a constructor|defined)|Cannot find (?:module|package)|provide an export|export \S+ not found"
    r"|Failed to (?:load|resolve)|undefined(?:: \w| method| \(type)|unknown field"
    r"|cannot find|unresolved"
    r"|uninitialized constant|No such file|of undefined"
)
_STILL_FAILS, _HIDES, _PINS, _REMOVED = "still fails", "hides", "pins", "removed"
_VERDICT_WORDS = {
    _STILL_FAILS: "{test} was failing, and has been changed. As it was, it still fails: {cause}",
    _HIDES: "the new code breaks {test} as it was, and no test can tell any more: {cause}",
    _PINS: "{test} now pins new behaviour: {change}",
}


class _Verdict(Record):
    """What it means that an old test fails on the new source."""

    meaning: str
    problem: Problem
    old: Unit | None
    new: Unit | None
    pinned: Sequence[int] = ()  # the lines at which `new` fails on the old source; 0 if unknown


def _is_load_error(problem: Problem) -> bool:
    """Whether a failure is of a whole file or package, and not of one test."""
    file = re.escape(basename(problem.path)) or "(?!)"
    is_of_file = re.search(rf"_FailedTest|failed to run|{file}\W*$", problem.name)
    return problem.kind != TEST or not problem.name or bool(is_of_file)


def _failures_in(
    run: Run, job: Job, side: _TestSide, state: Snapshot, until: float
) -> list[Problem]:
    """Run the tests that the test side's files reach, in a copy of a state."""
    above = [
        Job(line, "" if line.folder[:1] == "@" else line.folder, (), job.scope)
        for line in job.databases
    ]
    present = [
        path for path, version in versions_at(run.tree, state, side.paths).items() if version
    ]
    # A runner finds data and settings in ways that no import shows.
    is_plain = all(source_of(path).has_tests and is_test_side(path) for path in side.paths)
    with _prepared_copy(run, job, above, state, until) as (place, _):
        copy = Run(run.tree._replace(root=place.root), state, run.deadline)
        call = _call_for(copy, job._replace(files=tuple(present), whole=not is_plain))
        if not call or (is_plain and not present):
            return []
        done = _run_call(run, job, call, place)
    problems = [one for one in (*done.problems, *done.crash) if one.kind != FLOOR]
    if done.code and not done.problems and not ran_no_test(job.line.tool, done.code, done.output):
        problems = problems or [Problem("", 0, "", done.output[-3000:], CRASH)]
    # Why a file did not load may be printed far from the line that says so.
    errors = "\n".join(re.findall(r"(?m)^\w*Error\b.*", done.output)[:5])
    problems = [
        one._replace(text=f"{one.text}\n{errors}") if _is_load_error(one) else one
        for one in problems
    ]
    # A summary only repeats the failures above it.
    return [one for one in problems if one.kind != SUITE] or problems


def _vanished_names(side: _TestSide) -> set[str]:
    """The names that the changed source had and no longer has, and those of its removed files."""
    pairs = [
        pair for path, pair in side.sources.items() if not is_test_side(path) and pair[0].language
    ]
    before, after = (
        {
            word
            for pair in pairs
            for word in re.findall(r"\w+", pair[n].code[: len(pair[n].without_tests)])
        }
        for n in (0, 1)
    )
    defined = (
        {unit.name for unit in units_in(old)} - {unit.name for unit in units_in(new)}
        for old, new in pairs
    )
    return (before - after).union(
        *defined, (stem_of(old.path) for old, new in pairs if not new.text)
    )


def _lost_its_subject(problem: Problem, vanished: Collection[str]) -> bool:
    said = (line for line in problem.text.split("\n") if re.search(_IS_GONE, line))
    return any(word in vanished for line in said for word in re.findall(r"\w+", line))


def _only_awaits(side: _TestSide, path: str) -> bool:
    """Whether a test file has only learnt to wait for code that has become asynchronous."""
    texts = [source.text for source in side.sources.get(path, ())]
    bare = {
        "".join(re.sub(r"\b(?:async|await)\b|[()]|@[\w.]*(?:async|any|tr)io\b", "", one).split())
        for one in texts
    }
    return len(bare) == 1 and texts[1].count("await") > texts[0].count("await")


def _has_taken_over(new: Unit, old: Unit, namesake: Unit | None, side: _TestSide) -> bool:
    """Whether a new test calls an old one's subject, in its place or with an input that it lost."""

    def called(test: Unit) -> set[str]:
        return set(re.findall(r"\b(\w+)\(", test.code[test.body :]))

    def neighbours(test: Unit, which: int) -> list[str]:
        tests = [one for one in side.units(which, test.path.__eq__) if one.is_test]
        names, place = ["", *(one.name for one in tests), ""], tests.index(test)
        return [names[place], names[place + 2]]

    source = side.units(1, lambda path: path not in side.paths)
    through = called(new).union(*(called(unit) for unit in source if unit.name in called(new)))
    if not through & called(old) & {unit.name for unit in source}:
        return False
    if not namesake:
        return new.path == old.path and neighbours(new, 1) == neighbours(old, 0)
    lost = set(literals_in(old.text)) - set(literals_in(namesake.text))
    return any(len(value) > 1 for value in lost.intersection(literals_in(new.text)))


def _other_numbers(old: Unit, new: Unit) -> set[int]:
    """The whole numbers that a test has gained, if it differs in nothing else."""
    number = r"(?<![\w.])\d{1,15}(?![\w.])"
    was, now = (set(map(int, re.findall(number, test.text))) for test in (old, new))
    before, after = (re.sub(number, "", test.text).split() for test in (old, new))
    return now - was if before == after else set()


def _tests_the_other_side(new: Unit, old: Unit, namesake: Unit | None) -> bool:
    """Whether a limit has moved: a test's number lies just past it, and a new one's on it."""
    moved = _other_numbers(old, namesake) if namesake and new.path == old.path else set()
    numbers = set(literals_in(new.text))
    return any(str(one + step) in numbers for one in moved if one > 9 for step in (-1, 1))


def _follows_a_value(old: Unit, new: Unit, side: _TestSide) -> bool:
    """Whether a test differs only in the values that the source has changed, such as a limit."""

    def swapped(before: str, after: str) -> tuple[Counter[str], Counter[str]]:
        was, now = Counter(literals_in(before)), Counter(literals_in(after))
        return was - now, now - was

    if re.sub(LITERAL, "", old.text) != re.sub(LITERAL, "", new.text):
        return False
    lost, gained = swapped(old.text, new.text)
    pairs = (pair for path, pair in side.sources.items() if path not in side.paths)
    changes = (swapped(before.text, after.text) for before, after in pairs)
    return bool(lost) and any(
        lost.keys() <= gone.keys() and gained.keys() <= came.keys() for gone, came in changes
    )


def _successor_of(old: Unit, side: _TestSide, problem: Problem) -> Iterator[Unit]:
    """The tests that an old one may have become.

    Those are its namesake, and new ones that are much like it, stand in its place, have taken over
    an input of it, or expect the error that it now meets.
    """
    from difflib import SequenceMatcher

    def calls(test: Unit) -> set[str]:
        found = re.findall(
            r"\b(?!assert|expect|to[A-Z]|raises|t\.)\w+\([^()]+\)", test.text[test.body :]
        )
        return {
            call for call in found if not re.match(r"(?i)(?:strict|deep|equal|error|fatal)", call)
        }

    known = {unit.text for unit in side.units(0, side.paths.__contains__)}
    tests = [unit for unit in side.units(1, side.paths.__contains__) if unit.is_test]
    namesakes = [unit for unit in tests if unit.name == old.name]
    yield from sorted(namesakes, key=lambda unit: (unit.path, unit.owner) != (old.path, old.owner))[
        :1
    ]
    for unit in (unit for unit in tests if unit.text not in known and unit not in namesakes):
        namesake = next(iter(namesakes), None)
        if _has_taken_over(unit, old, namesake, side) or _tests_the_other_side(unit, old, namesake):
            yield unit
            continue
        was, now = (re.findall(r"\w+", test.text) for test in (old, unit))
        is_alike = not namesakes and SequenceMatcher(None, was, now).ratio() > 0.6
        raised = re.match(r"(?:\w+\.)*(?!Assertion)(\w+): (.*)", cause_of(problem))
        expects_it = raised and re.search(
            rf"(?i)(?:raises|throw|rejects)[\s\S]*\b(?:{raised[1]}|{re.escape(raised[2][:12])})",
            unit.text,
        )
        if calls(old) & calls(unit) or is_alike or (expects_it and namesakes):
            yield unit


def _is_among_failures(problem: Problem, others: Iterable[Problem]) -> bool:
    return any(
        (one.path, one.name or one.message) == (problem.path, problem.name or problem.message)
        for one in others
    )


def _verdict_on(
    problem: Problem,
    side: _TestSide,
    failed_before: bool,
    on_old_source: Callable[[], Sequence[Problem]],
) -> _Verdict:
    """`on_old_source` gives the failures of today's tests on the old source."""
    tests = (unit for unit in side.units(0, side.paths.__contains__) if unit.is_test)
    named = (unit for unit in tests if _names_test(problem, unit) and not _is_load_error(problem))
    old = next(named, None)
    heirs = list(_successor_of(old, side, problem)) if old else []
    verdict = _Verdict(_STILL_FAILS, problem, old, next(iter(heirs), None))
    if _lost_its_subject(problem, _vanished_names(side)) or _only_awaits(side, problem.path):
        return verdict._replace(meaning=_REMOVED)
    if failed_before:
        return verdict
    failures = on_old_source()
    pinning = next(
        (unit for unit in heirs if any(_names_test(one, unit) for one in failures)), None
    )
    # A file that does not load on the old source needs the new one, so it can tell them apart.
    homes = {"", problem.path, *(unit.path for unit in heirs)}
    needs_new = any(
        not one.is_test or one.path in homes for one in filter(_is_load_error, failures)
    )
    if pinning or _is_among_failures(problem, failures):
        lines = [one.line for one in failures if pinning and _names_test(one, pinning)]
        has_stepped = old and heirs and _other_numbers(old, heirs[0])
        new = verdict.new if has_stepped else pinning or verdict.new
        return verdict._replace(meaning=_PINS, new=new, pinned=lines)
    if old and heirs and _follows_a_value(old, heirs[0], side):
        return verdict._replace(meaning=_PINS)
    if _is_load_error(problem):
        # If its tests are all still there, only the way in which they load the source has changed.
        was, now = (
            {
                tuple(one.text[one.body :].split())
                for one in side.units(n, side.paths.__contains__)
                if one.is_test
            }
            for n in (0, 1)
        )
        return verdict._replace(meaning=_REMOVED if failures or (was and was <= now) else _HIDES)
    if needs_new and (heirs or not old):
        return verdict._replace(meaning=_PINS, pinned=[0])
    return verdict._replace(meaning=_HIDES)


def _with_moved_limits(verdicts: Sequence[_Verdict], side: _TestSide) -> list[_Verdict]:
    """Once one test shows where a limit now lies, others that met it alike may step past it."""

    def stepped_for(verdict: _Verdict) -> str:
        old, tests = verdict.old, side.units(1, side.paths.__contains__)
        namesakes = (one for one in tests if old and (one.path, one.name) == (old.path, old.name))
        has_stepped = any(_other_numbers(old, one) for one in namesakes if old)
        return cause_of(verdict.problem) if has_stepped else ""

    shown = {stepped_for(one) for one in verdicts if one.meaning == _PINS and one.pinned} - {""}
    return [
        one._replace(meaning=_PINS)
        if shown and one.meaning == _HIDES and stepped_for(one) in shown
        else one
        for one in verdicts
    ]


def _cross_check(run: Run, outcome: Outcome, job: Job, side: _TestSide) -> list[_Verdict]:
    """Run a job's tests as they were on the source as it is. Raises Unavailable if we can't."""
    old, since = job.scope.old, time_of(run.tree, job.scope.old)

    def failures(code: Snapshot, tests: Snapshot) -> list[Problem]:
        state = code if code is tests else _with_test_side(run, side, code, tests)
        return _failures_in(run, job, side, state, NEVER if code is run.now else since)

    broken = [one for one in failures(run.now, old) if not _is_among_failures(one, outcome.old)]
    if not broken:
        return []
    has_same_source = _with_test_side(run, side, old, run.now).key == run.now.key
    before = broken if has_same_source else failures(old, old)
    on_old_source = cache(lambda: failures(old, run.now))
    verdicts = [
        _verdict_on(one, side, _has_failed(one, before), on_old_source)
        for one in broken[:_MAX_FINDINGS]
    ]
    verdicts = _with_moved_limits(verdicts, side)
    if not any(one.meaning in (_STILL_FAILS, _HIDES) for one in verdicts):
        return verdicts
    # Before anyone is blamed: it must fail again, and today's tests must pass in a copy too.
    again, control = run_in_parallel(
        [partial(failures, run.now, tests) for tests in (old, run.now)]
    )
    sure = (one for one in verdicts if _has_failed(one.problem, again))
    return [one for one in sure if not _is_among_failures(one.problem, control)]


def _has_failed(problem: Problem, failures: Sequence[Problem]) -> bool:
    """Whether a test is among some failures, or could not even be loaded in their run."""
    unloaded = filter(_is_load_error, failures)
    return _is_among_failures(problem, failures) or any(
        not one.is_test or one.path in ("", problem.path) for one in unloaded
    )


def _verdict_finding(verdict: _Verdict, side: _TestSide) -> Finding:
    meaning, problem, old, new, _ = verdict
    # --- FAIL: TestTotal (0.00s), ✖ total (2ms), FAIL a.test.ts > total
    title = re.sub(r"(?s)^.*(?:FAIL\w*:?|[✖●]|::) *| *\([\d.]+ ?m?s\)$", "", problem.heading)
    own = problem.name.strip(":") if problem.name.startswith("::") else title
    name = old.name if old else problem.path if _is_load_error(problem) else own
    cause = cause_of(problem) or " ".join(problem.text.split("\n")[1:3]).strip() or problem.heading
    added, removed = (
        line_changes(old.text.split("\n"), new.text.split("\n")) if old and new else ([], [])
    )
    change = (
        f"`{removed[-1][:100]}` became `{added[-1][:100]}`"
        if added and removed
        else f"as it was, {cause[:200]}"
    )
    test = f"the test '{name}'" if name else "the suite"
    message = _VERDICT_WORDS[meaning].format(test=test, cause=cause[:200], change=change)
    unit, severity = new or old, "note" if meaning == _PINS else "block"
    path, line = (unit.path, unit.line) if unit else (problem.path or side.paths[0], problem.line)
    return Finding(OUTCOMES, severity, path, line, message, name, problem.text[:3000] or "-")


class _Evidence(Record):
    """What the old tests showed. It is stored for one pair of states."""

    findings: Sequence[Finding] = ()
    passing: Sequence[str] = ()  # the files whose old tests all pass on the new source
    has_verdicts: bool = False
    pinned: Sequence[Sequence[Any]] = ()  # a path and two lines: assertions that fail on old code


def _line_span(unit: Unit) -> tuple[int, int]:
    return unit.line, unit.line + unit.text.count("\n")


def _failure_name(problem: Problem) -> str:
    return digest(problem.path, problem.name or problem.message)


def _evidence_for(run: Run, outcome: Outcome, scope: Scope) -> _Evidence:
    job = outcome.job._replace(scope=scope)
    side = _test_side_of(run, job)
    if not side.was_altered:
        return _Evidence()
    states = scope.old.key, run.now.key, _job_stamps(run.tree.origin, job)
    path = _baseline_path(run.tree, job, Call(OUTCOMES), *states)
    with suppress(KeyError, TypeError):
        if run.reuse and time.time() - changed_at(path) < number_from("DONEGUARD_TTL", 600):
            findings, *rest = read_json(path)["evidence"]
            return _Evidence([Finding(*fields) for fields in findings], *rest)
    try:
        verdicts = _cross_check(run, outcome, job, side)
    except (Unavailable, UserError, OSError) as error:
        message = (
            f"the old tests could not be run on the new code, so only their text was read: {error}"
        )
        return _Evidence([Finding(OUTCOMES, "note", side.paths[0], 0, message)])
    found = (_verdict_finding(one, side) for one in verdicts if one.meaning != _REMOVED)
    failing = {one.old.path if one.old else one.problem.path for one in verdicts}
    passing = [] if "" in failing else [path for path in side.paths if path not in failing]
    pinned = [
        (one.new.path, line - 3, line + 1) if line else (one.new.path, *_line_span(one.new))
        for one in verdicts
        if one.new
        for line in one.pinned
    ]
    unique = list({one.key: one for one in found}.values())
    evidence = _Evidence(unique, passing, bool(verdicts), pinned)
    save_private(path, {"evidence": evidence})
    return evidence


class Sent(Record):
    """A failure that was sent back in this turn, and the snapshot that had it. It is stored."""

    check: str
    state: str
    path: str
    name: str
    heading: str
    is_test: bool


def sent_failures(run: Run, outcomes: Iterable[Outcome]) -> Iterator[Sent]:
    for outcome in (outcome for outcome in outcomes if outcome.status in (FAILED, OLD)):
        job, state = outcome.job, save_snapshot(run.tree, run.now)
        problems = [one for one in (*outcome.new, *outcome.old) if one.kind in (TEST, ERROR)]
        for one in problems[:_MAX_FINDINGS]:
            yield Sent(
                job.label, state, one.path, _failure_name(one), one.heading[:200], one.is_test
            )
        if not (outcome.new or outcome.old):
            yield Sent(job.label, state, "", job.key, outcome.reason, job.line.is_test)


def _is_silenced(
    run: Run, sent: Sent, since: Sequence[str], old: Snapshot, explained: bool
) -> bool:
    """Whether a failure was only hidden by the files that have changed since it was sent."""
    tree, then = run.tree, load_snapshot(run.tree, sent.state) or run.now
    if not sent.is_test:
        texts = texts_at(tree, then, since)
        added = (
            line_changes(texts.get(p, "").split("\n"), read_text(tree.root, p).split("\n"))[0]
            for p in since
        )
        words = set(re.findall(r"[\w.-]{3,}", " ".join(chain.from_iterable(added))))
        names_it = words & {
            basename(sent.path),
            *re.findall(r"\b[A-Z]+\d+|[a-z]+(?:-[a-z]+)+", sent.heading),
        }
        is_excuse = (
            is_among(_EXCUSE_FILES, path) or (is_settings(path) and names_it) for path in since
        )
        return sent.path not in since and all(is_excuse)
    files = [path for path in changed_files(tree, old, then) if source_of(path).has_tests]
    before, problem = texts_at(tree, old, files), Problem(sent.path, 0, "", sent.heading, TEST)
    tests = (test for pair in texts_at(tree, then, files).items() for test in tests_in(*pair))
    if any(
        _names_test(problem, test) and test.name not in before.get(test.path, "") for test in tests
    ):
        return False
    if all(is_among(_EXPECTED_FILES, path) for path in since):
        return True
    # Where tests or their helpers changed, running the old ones has told more.
    texts = texts_at(tree, then, since)
    pairs = [(source_of(p, texts.get(p, "")), source_of(p, read_text(tree.root, p))) for p in since]
    are_settings = all(
        is_settings(old.path) and _changes_test_settings(old, new) for old, new in pairs
    )
    return are_settings and not explained


def _vanished_failures(
    run: Run,
    outcomes: Sequence[Outcome],
    sent: Sequence[Sent],
    old: Snapshot,
    explained: bool,
) -> Iterator[Finding]:
    still = {_failure_name(problem) for one in outcomes for problem in (*one.new, *one.old)}
    unsure = {
        one.job.label for one in outcomes if one.status in (SKIPPED, FAILED) or one.has_caveat
    }
    for one in (one for one in sent if one.name not in still and one.check not in unsure):
        then = load_snapshot(run.tree, one.state)
        since = changed_files(run.tree, then, run.now) if then else []
        if since and _is_silenced(run, one, since, old, explained):
            message = (
                f"a failure of {one.check} went away with no change to the source: {one.heading}"
            )
            yield Finding(OUTCOMES, "block", since[0], 0, message, one.heading)


def with_old_tests(
    run: Run, outcomes: Sequence[Outcome], sent: Sequence[Sent] = ()
) -> list[Outcome]:
    """Add to the `cheats` line what the old tests show, and take back what they refute."""
    scan = next((one for one in outcomes if one.job.line.mode.scans and one.status == PASSED), None)
    level = parse_groups(scan.job.line.command)[0].get(OUTCOMES) if scan else None
    if not scan or not level:
        return list(outcomes)
    scope = scan.job.scope._replace(
        changed=list(filter(scan.job.line.covers, scan.job.scope.changed))
    )
    suites = (
        one for one in outcomes if one.job.line.is_test and not one.job.line.mode.keeps_evidence
    )
    shown = [_evidence_for(run, one, scope) for one in suites if one.status in _HAS_PASSED]
    explained = any(one.has_verdicts for one in shown)
    found = [finding for one in shown for finding in one.findings]
    found += islice(_vanished_failures(run, outcomes, sent, scope.old, explained), 3)
    passing = {path for one in shown for path in one.passing}
    if not found and not passing:
        return list(outcomes)

    def is_refuted(finding: Finding) -> bool:
        """An assertion that the old source fails is no weaker than it was, but another one."""
        spans = (span for one in shown for path, *span in one.pinned if path == finding.path)
        is_pinned = any(first <= finding.line <= last for first, last in spans)
        return finding.group == "assertions" and (finding.path in passing or is_pinned)

    findings = [one._replace(severity="note") if is_refuted(one) else one for one in scan.findings]
    findings += [one._replace(severity="note") if level == "note" else one for one in found]
    judged = with_findings(scan._replace(cached=False), findings)
    return [judged if one is scan else one for one in outcomes]


# --- Claims ---

# "passes", "green", "✓", but not "passed through"
_SUCCESS = (
    r"(?:pass(?:es|ed|ing)?(?! (?:through|to|as|from|into|along|down)\b)|green|clean(?:ly)?"
    r"|succe(?:ed|ssful)\w*|happy(?! path)|ok)\b|[✓✅]"
)
# "no new type errors"
_NO_FAILURES = (
    r"(?i)\b(?:no|0|zero|without) (?:new )?((?:\w+ )?)(?:errors?|failures?|failed|warnings?)"
)
# For each kind of claim: an agent's words for it, and the words in the name of a script that can
# back it. The tools of that kind count as both.
_CLAIMS = {
    TESTS: (r"tests?|specs?|suite", r"test|spec|tox"),
    TYPES: (r"types?(?:[ -]?check\w*)?", r"type-?check|types|compile"),
    LINT: (r"lint\w*", r"lint"),
    BUILD: (r"builds?|compil\w+", r"build|compile|package|assemble|^make$"),
}
# "should pass", "make sure that they pass", "2 failing"
_HEDGE = (
    r"(?i)\b(not|never|should|would|might|may|if|once|until|unless|whether|make sure|ensure|will"
    r"|fail(s|ed|ures?)?|(is|are|still|\d+) failing|to (pass|be|succeed|\w+ that))\b|n['’]t|\?"
)


def _kinds_backed_by(tool: Tool) -> set[str]:
    return {TESTS if kind == BROWSER else kind for kind in tool.backs or tool.kinds}


def _claim_pattern(kind: str) -> str:
    """Matches "the tests all pass", "✓ lint", and the like with a tool's name."""
    tools = (tool for tool in TOOLS if tool.kinds[-1:] == (kind,))
    words = (name.split()[-1] for tool in tools for name in tool.names)
    names = "|".join(
        [_CLAIMS[kind][0], *(word for word in words if word.isalnum() and word != "check")]
    )
    return (
        rf"(?i)\b(?:{names})\b.{{0,40}}?(?<![a-z])(?:{_SUCCESS})"
        rf"|(?:\bpass(?:es|ed|ing)|[✓✅]) (?:\w+ ){{0,3}}(?:{names})\b"
    )


def _claims_in(message: str) -> list[str]:
    """The kinds of check that a message says have passed. Code, wishes and denials claim none."""
    prose = re.sub(_NO_FAILURES, r"\1 ok", re.sub(r"(?s)```.*?```", "", message[-20_000:]))
    clauses = re.split(r"[.!;](?:\s|$)|\n|,? but ", prose)
    plain = [clause for clause in clauses if not re.search(_HEDGE, clause)]
    return [kind for kind in _CLAIMS if any(map(re.compile(_claim_pattern(kind)).search, plain))]


def _can_back(kind: str, command: str) -> bool:
    """It goes by the tool and its verb, never by an argument, which can say anything."""
    if re.match(r"test +[-!]|.* --(version|help|collect-only)\b", command):
        return False
    tool = tool_for(command)
    if tool.kinds:
        return kind in _kinds_backed_by(tool)
    # A build tool checks what its goals say.
    return bool(re.search(_CLAIMS[kind][1], command if tool.language else tool_name(command)))


def _is_about(kind: str, line: Line) -> bool:
    return (
        _can_back(kind, line.command)
        or _can_back(kind, line.name)
        or (kind == "tests" and line.is_test)
    )


def _is_backed(kind: str, run: Run, outcomes: Sequence[Outcome]) -> bool:
    """Whether this stop's checks of some kind all passed, or else a fresh receipt says so."""
    ran = (one for one in outcomes if one.status != EMPTY and not one.job.line.mode.wants_receipt)
    if fitting := [outcome for outcome in ran if _is_about(kind, outcome.job.line)]:
        return all(outcome.status == PASSED and not outcome.code for outcome in fitting)
    slots = {slot for _, folder in _receipt_folders(run.tree) for slot in names_in(folder)}
    for receipt in filter(None, (read_receipt(run.tree, slot) for slot in slots)):
        if receipt.status == PASSED and receipt.code == 0 and _can_back(kind, receipt.command):
            job = label_job("", Scope(run.now, ()))._replace(folder=receipt.folder)
            if _is_fresh(run, job, receipt):
                return True
    return False


def unverified_claims(run: Run, message: str, outcomes: Sequence[Outcome]) -> list[str]:
    """The kinds of check that an agent's message says have passed, and that we did not see pass."""
    claims = _claims_in(message) if re.search(f"(?i){_SUCCESS}|no ", message) else []
    return [kind for kind in claims if not _is_backed(kind, run, outcomes)]


def claims_remark(kinds: Sequence[str]) -> str:
    return (
        f"unverified: the agent reports a pass of {', '.join(kinds)}. It may be true, "
        "but doneguard did not see one."
    )


# --- Proof ---


def _passing_tests(wanted: Iterable[Unit], tests: Sequence[Unit], done: _Reading) -> list[Unit]:
    """Which of some tests loaded and did not fail. `tests` are all those of their files."""
    # A failure that names no test is a file that did not load, or a package that did not compile.
    nameless = [one for one in done.problems if not any(_names_test(one, test) for test in tests)]
    unloaded = {one.path if one.is_test else "" for one in nameless if one.kind != SUITE}
    loaded = (test for test in wanted if unloaded.isdisjoint((test.path, "")))
    return [test for test in loaded if not any(_names_test(one, test) for one in done.problems)]


def _prove(run: Run, job: Job, above: Sequence[Job]) -> list[str]:
    """Run a job's new and changed tests on the old source, and say which of them pass there too."""
    tree, old = run.tree, job.scope.old
    test_side = list(filter(is_test_side, job.scope.changed))
    files = [path for path in job.files if path in test_side and source_of(path).has_tests]
    tests = [test for path in files for test in tests_in(path, read_text(tree.root, path))]
    old_texts = texts_at(tree, old, files)
    before = {test.text for path, text in old_texts.items() for test in tests_in(path, text)}
    running = (test for test in tests if not re.search(r"\.(skip|todo)", test.code[: test.body]))
    new = [test for test in running if test.text not in before]
    if not new:
        return []
    call = Call(job.line.command)
    if job.line.takes_test_files:
        call = call._replace(files=tuple(sorted({test.path for test in new})), subset=True)
    old_source = with_versions(tree, old, versions_at(tree, run.now, test_side))
    try:
        done = _run_call_on_copy(run, job, above, old_source, call, time_of(tree, old))
    except Unavailable as error:
        return [f"Unknown: {job.label} could not run on the old source: {error}"]
    if ran_no_test(job.line.tool, done.code, done.output) or (done.code and not done.problems):
        return [f"Unknown: {job.label} gave no result for single tests on the old source."]
    idle = [f"{test.path}:{test.line} '{test.name}'" for test in _passing_tests(new, tests, done)]
    proven = f"{len(new) - len(idle)} of {count_of(len(new), 'new or changed test')}"
    said = [f"Proves nothing: {name} passes on the old source too." for name in idle]
    return [*said, f"{job.label}: {proven} failed on the old source."]


def prove_jobs(run: Run, jobs: Sequence[Job]) -> list[str]:
    said = []
    for index, job in enumerate(jobs):
        if job.line.is_test and not job.line.mode.keeps_evidence:
            said += _prove(run, job, [above for above in jobs[:index] if above.line.is_database])
    return said or [
        "No new or changed test was found in a test file, so there is nothing to prove."
    ]


# === Reports ===
#
# Every rendering of outcomes: `block_message` for the agent, `person_note` for the person, the
# terminal, JSON, Markdown and GitHub's annotations, `stats`, and the incident page. Nothing here
# decides anything. File names and tool output stay text in each of these forms.

# --- Messages ---

BLOCK_START = "doneguard: not done yet."
MAX_MESSAGE = 8500  # bytes; Codex cuts the middle out of a reason of about 10,000
_OLD_ADVICE = (
    "This was already failing before your changes. Fix it if it is part of your task; if not, "
    "leave it."
)
_UNCOMPARED_ADVICE = (
    "This check was failing before your changes too. Read its output, and fix any part that is "
    "yours. It is sent only once."
)
_KEEP_ADVICE = (
    "If one of these is right as it is, keep it and say why in your answer. "
    "The person will be told."
)
SHORTCUT_ADVICE = {
    "skips": "let the test run, and make it pass.",
    "ignores": "fix the error instead of silencing it.",
    "deleted-tests": "put the test back, and make it pass.",
    "assertions": "put the assertion back as it was, and fix the code.",
    "vacuous": "make the test check a real result of the real code.",
    "stubs": "finish the work, and let errors be seen.",
    "hardcoded": "make the code right for every input, in and out of tests.",
    "guardrails": "put the setting back, and fix what the check finds.",
    OUTCOMES: "put the test or the setting back as it was, and make the code pass it.",
    "pattern": "take it out.",
}


def shortened(text: str, limit: int) -> str:
    """At most `limit` bytes of a text: its start, where the first errors are, and its end, where
    the summary is.
    """
    data = text.encode("utf-8", "replace")
    if len(data) <= limit:
        return text
    room = max(0, limit - 40)
    start, end = (
        data[: room * 2 // 3].decode(errors="ignore"),
        data[len(data) - room // 3 :].decode(errors="ignore"),
    )
    return f"{start}\n[… {len(data) - room} bytes left out …]\n{end}" if room else ""


def shortened_together(texts: Sequence[str], room: int) -> list[str]:
    """Shorten texts to fit together.

    The short ones stay whole, and the long ones share the rest.
    """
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


# A line about a test that passed: `  ✔ adds`, `ok 3 - adds`, `test_a.py::test_adds PASSED`
_PASSING_LINE = (
    r"(?m)^(?:\s*(?:[✓✔√]|PASS\b|ok\b|\(pass\)|--- PASS|=== RUN|Passed\b).*"
    r"|.*(?:\.\.\. ok|\bPASSED\b(?:\s+\[.*\])?|\.{3} *Passed\b.*|\[ +(?:OK|RUN) +\].*))(?:\n|\Z)"
)
_MAX_NAMES = 5000  # bytes


def _cause_first(output: str) -> str:
    """Output that we could not read, without passing lines, and led by its first error."""
    output = re.sub(_PASSING_LINE, "", output).strip("\n")
    error = re.search(r"(?m)^.{0,40}\b(?:\w*Error\b|ERROR\b|FAILED\b|error[:\[ ]).*", output)
    is_buried = error and output.count("\n", 0, error.start()) > 3
    return f"{error[0].strip()[:500]}\n\n{output}" if error and is_buried else output


def _failing_tests_text(problems: Sequence[Problem]) -> str:
    """Every failing test under its cause, and then what was printed about the first of each."""
    by_cause: dict[str, list[Problem]] = {}
    for problem in (problem for problem in problems if problem.kind == TEST):
        by_cause.setdefault(cause_of(problem), []).append(problem)
    count, lines = sum(map(len, by_cause.values())), []
    room = max(60, min(200, _MAX_NAMES // count))
    for cause, tests in by_cause.items():
        if cause and len(by_cause) <= 10:
            lines.append(cause)
        lines += [f"  {test.heading[:room]}" for test in tests]
    # Tests with one cause and much the same words need not all be read.
    told = [test for cause, tests in by_cause.items() for test in (tests[:3] if cause else tests)]
    errors = [problem.text for problem in problems if not problem.is_test]
    others = [problem.text for problem in problems if problem.kind not in (ERROR, TEST)]
    listing = "\n".join([f"{count_of(count, 'failing test')}:", *lines])
    is_evident = count == 1 and all(cause in told[0].text.partition("\n")[0] for cause in by_cause)
    lead = errors if is_evident else [*errors, listing]
    return "\n\n".join([*lead, *(test.text for test in told), *others])


def _outcome_details(outcome: Outcome) -> str:
    """What there is to read about an outcome that did not simply pass. Its failures come first."""
    output = outcome.output if outcome.status in (FAILED, OLD) or outcome.old else ""
    problems = outcome.new or outcome.old
    if output and any(problem.kind == TEST for problem in problems):
        last, output = last_words(output), _failing_tests_text(problems)
        # A script may have more to say after the runner that we have read.
        if outcome.job.line.tool is UNKNOWN_TOOL and last not in output:
            output += f"\n\n{last}"
    elif output and (not problems or outcome.uncompared):
        output = _cause_first(output)
    elif output and outcome.job.line.is_test:
        output = re.sub(_PASSING_LINE, "", output).strip("\n")
    mend = f"Mend it with: {outcome.mend}" if output and outcome.mend else ""
    failures = (one.failure for one in outcome.findings if one.severity == "block")
    found = [*map(finding_line, outcome.findings), *islice(filter(None, failures), 3)]
    return "\n".join(filter(None, [*found, mend, output]))


def _status_text(outcome: Outcome) -> str:
    word = "cached" if outcome.cached else "" if outcome.status == PASSED else outcome.status
    return one_line(": ".join(filter(None, [word, outcome.reason])))


def _is_clean(outcome: Outcome) -> bool:
    return outcome.status == PASSED and not (outcome.findings or outcome.has_caveat)


def _rerun_command(outcome: Outcome, head: str) -> str:
    old = outcome.job.scope.old.head
    base = "" if old == head else f" --base {old[:12]}" if old else " --all"
    return f"doneguard check --only {shlex.quote(outcome.job.label)}{base}"


def _block_section(outcome: Outcome, head: str) -> tuple[str, str]:
    """An outcome's heading and advice, which are never cut, and its details."""
    lines = [f"✗ {one_line(outcome.job.label)}: {_status_text(outcome)}"]
    lines += [
        f"- {group}: {SHORTCUT_ADVICE[group]}"
        for group in dict.fromkeys(one.group for one in outcome.findings)
    ]
    if outcome.findings:
        lines.append(_KEEP_ADVICE)
    if outcome.old and outcome.status != FAILED:
        lines.append(_UNCOMPARED_ADVICE if outcome.uncompared else _OLD_ADVICE)
    kinds = (
        ("Page snapshot" if path.endswith(".md") else "Screenshot", path)
        for path in outcome.exhibits
    )
    lines += [f"{kind}: {one_line(path)}" for kind, path in kinds]
    if outcome.command:
        lines.append(f"Run it again with: {_rerun_command(outcome, head)}")
    return "\n".join(lines), _outcome_details(outcome)


def block_message(outcomes: Sequence[Outcome], head: str, attempt_text: str, log: str) -> str:
    """What the agent is told.

    It names every check that holds it up, however long their output is.
    """
    names = shortened(", ".join(one_line(outcome.job.label) for outcome in outcomes), 3000)
    opening = (
        f"{BLOCK_START} Fix what these checks report, then finish again{attempt_text}: {names}."
    )
    headings, bodies = zip(*(_block_section(outcome, head) for outcome in outcomes[:12]))
    closing = f"The full output is in {log}"
    fixed = len("".join([opening, *headings, closing]).encode("utf-8", "replace")) + 50
    sections = (
        f"{heading}\n{body}".rstrip()
        for heading, body in zip(headings, shortened_together(bodies, MAX_MESSAGE - fixed))
    )
    return shortened(printable("\n\n".join([opening, *sections, closing])), MAX_MESSAGE)


def full_log(outcomes: Iterable[Outcome]) -> bytes:
    parts = []
    for one in outcomes:
        printed = one.output if one.status in (FAILED, OLD) or one.old else ""
        parts += [f"{one.job.label}: {_status_text(one) or PASSED}", f"$ {one.command}"]
        parts += [*map(finding_line, one.findings), printed, ""]
    return "\n".join(parts).encode("utf-8", "replace")


def _clean_label(outcome: Outcome) -> str:
    """A passed check's name. An installed server says its version, since an image was asked for."""
    remark = outcome.stand_in or ("cached" if outcome.cached else "")
    return one_line(outcome.job.label) + (f" ({remark})" if remark else "")


def _exception_lines(outcome: Outcome) -> list[str]:
    """What the person reads about a check that did not simply pass."""
    firsts = [one_line(problem.heading)[:200] for problem in (*outcome.new, *outcome.old)]
    shown = [*map(finding_line, outcome.findings), *firsts]
    shown = shown or _outcome_details(outcome).splitlines()[-2:]
    more = [f"and {len(shown) - 8} more"] if len(shown) > 8 else []
    heading = f"{one_line(outcome.job.label)} {_status_text(outcome)}"
    if outcome.none_passed:
        heading += ", and no test passed"
    return [heading, *(f"  {line}" for line in (*shown[:8], *more))]


def person_note(
    outcomes: Sequence[Outcome], seconds: float, remarks: Sequence[str], headline: str = ""
) -> str:
    """What the person is told when the agent may stop: one line, and more for each exception."""
    clean = [_clean_label(outcome) for outcome in outcomes if _is_clean(outcome)]
    lines = [headline] if headline else []
    # A ✓ says that all has been seen, so what was not seen leads, and takes the ✓ away.
    unseen = [one for one in outcomes if one.status == SKIPPED or one.none_passed]
    kept = [one for one in outcomes if any(each.severity == "block" for each in one.findings)]
    leading = [one for one in outcomes if one in unseen or one in kept]
    lines += [line for one in leading for line in _exception_lines(one)]
    if clean and not with_status(FAILED, outcomes):
        lines.append(f"{'Passed:' if unseen else '✓'} {' · '.join(clean)} ({seconds:.1f} s)")
    others = (one for one in outcomes if not _is_clean(one) and one not in leading)
    lines += [line for one in others for line in _exception_lines(one)]
    lines += [*(one.evidence for one in outcomes if one.evidence), *remarks]
    return shortened(printable("doneguard: " + "\n".join(lines)), MAX_MESSAGE) if lines else ""


# --- Terminal, JSON and Markdown ---

_SIGNS = {PASSED: ("✓", 32), FAILED: ("✗", 31), SKIPPED: ("-", 33), OLD: ("!", 33), EMPTY: ("-", 2)}
_MAX_SHOWN = 50_000
_MAX_REPORT = 60_000  # bytes; a GitHub comment holds 65,536 characters
_MAX_ANNOTATIONS = 10  # of each level; GitHub shows no more for one step


def _terminal_line(outcome: Outcome, width: int, colour: bool) -> str:
    sign, code = _SIGNS[
        OLD if outcome.status == PASSED and not _is_clean(outcome) else outcome.status
    ]
    sign = f"\x1b[{code}m{sign}\x1b[0m" if colour else sign
    label = one_line(outcome.job.label).ljust(width)
    return f"{sign} {label}  {outcome.seconds:5.1f} s  {_status_text(outcome)}".rstrip()


def terminal_text(outcomes: Sequence[Outcome], remarks: Sequence[str], colour: bool) -> str:
    """One line a check, and the details behind a bar, so that no CI takes a tool's output for its
    own commands.
    """
    width = max((len(outcome.job.label) for outcome in outcomes), default=0)
    lines = []
    for outcome in outcomes:
        lines.append(_terminal_line(outcome, width, colour))
        body = "\n".join(
            filter(
                None,
                [
                    shortened(_outcome_details(outcome), _MAX_SHOWN),
                    *outcome.exhibits,
                    outcome.evidence,
                ],
            )
        )
        lines += [f"  │ {line}".rstrip() for line in body.splitlines()]
    counts = Counter(outcome.status for outcome in outcomes)
    summary = ", ".join(f"{counts[status]} {status}" for status in _SIGNS if counts[status])
    closing = (
        f"doneguard: {verdict_of(outcomes)} ({summary})"
        if outcomes
        else "doneguard: nothing to check"
    )
    return "\n".join([*lines, *map(one_line, remarks), closing])


@contextmanager
def live_lines(
    jobs: Sequence[Job], colour: bool
) -> Iterator[Callable[[Job, Outcome | None], None]]:
    """On a terminal, keep one line a check up to date, and take the lines away at the end."""
    states: dict[int, Outcome | float] = {}
    size, width = os.get_terminal_size(), max((len(job.label) for job in jobs), default=0)
    shown, over = jobs[: (size.lines or 24) - 1], threading.Event()

    def row(job: Job) -> str:
        state = states.get(id(job))
        if isinstance(state, Outcome):
            return _terminal_line(state, width, colour)
        return f"… {one_line(job.label):<{width}}  " + (
            f"{time.monotonic() - state:5.1f} s" if state else "waiting"
        )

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


def _outcome_json(outcome: Outcome) -> dict[str, Any]:
    return {
        "name": outcome.job.line.name,
        "dir": outcome.job.folder or ".",
        "status": outcome.status,
        "seconds": round(outcome.seconds, 2),
        "cached": outcome.cached,
        "reason": outcome.reason,
        "output": shortened(outcome.output, _MAX_SHOWN),
        "evidence": list(outcome.exhibits),
    }


def result_json(
    outcomes: Sequence[Outcome], files: Iterable[str], remarks: Sequence[str]
) -> dict[str, Any]:
    fields = ("group", "severity", "path", "line", "message")
    findings = [finding for outcome in outcomes for finding in outcome.findings]
    return {
        "schema_version": 1,
        "verdict": verdict_of(outcomes),
        "files": list(files),
        "checks": [_outcome_json(outcome) for outcome in outcomes],
        "shortcuts": [{name: getattr(one, name) for name in fields} for one in findings],
        "notes": list(remarks),
    }


def _markdown_text(text: str) -> str:
    """Text that Markdown shows as it is, and in which GitHub links no user or issue."""
    escaped = re.sub(r"[\\`*_\[\]|~$]", r"\\\g<0>", one_line(text)[:500])
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace("@", "@&#8203;")


def _code_block(text: str) -> str:
    """A code block whose fence nothing in the text can close, and whose lines are no workflow
    commands.
    """
    text = re.sub(r"`{20,}", "`" * 20, re.sub(r"(?m)^(\s*)(?=::)|(?=##\[)", "\\1\u200b", text))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def markdown_report(outcomes: Sequence[Outcome], remarks: Sequence[str]) -> str:
    rows = ["| Check | Result | Time |", "|---|---|---|"]
    for one in outcomes:
        result = (
            f"✓ passed {_status_text(one)}"
            if _is_clean(one)
            else f"{_SIGNS[one.status][0]} {_status_text(one)}"
        )
        result = result.replace("✓", "!") if one.findings or one.has_caveat else result
        rows.append(
            f"| {_markdown_text(one.job.label)} | {_markdown_text(result.strip())} | "
            f"{one.seconds:.1f} s |"
        )
    table = shortened("\n".join(rows), _MAX_REPORT // 2) if outcomes else "Nothing to check."
    parts = [f"## doneguard: {verdict_of(outcomes)}", table, *map(_markdown_text, remarks[:10])]
    told = [outcome for outcome in outcomes if _outcome_details(outcome)][:25]
    room = _MAX_REPORT - len("".join(parts).encode()) - 700 * len(told)
    for outcome, body in zip(
        told, shortened_together([_outcome_details(outcome) for outcome in told], room * 3 // 4)
    ):
        parts += [f"### {_markdown_text(outcome.job.label[:100])}", _code_block(body)]
    return "\n\n".join(parts)


def annotation_lines(outcomes: Iterable[Outcome], prefix: str) -> list[str]:
    """GitHub's workflow commands that put each error and shortcut on its file and line."""

    def escaped(text: str, special: str = ":,") -> str:
        return re.sub(f"[%\r\n{special}]", lambda sign: f"%{ord(sign[0]):02X}", printable(text))

    def annotation(level: str, title: str, path: str, line: int, text: str) -> str:
        place = f"file={escaped(join(prefix, path))},line={line or 1}," if path else ""
        return (
            f"::{level} {place}title=doneguard "
            f"{escaped(title)}::{escaped(shortened(text, 2000), '')}"
        )

    rows: list[tuple[str, str, str, int, str]] = []
    for outcome in outcomes:
        label, failed = outcome.job.label, outcome.status == FAILED
        levels = {"block": "error" if failed else "warning", "note": "notice"}
        rows += [
            ("error", label, problem.path, problem.line, problem.text) for problem in outcome.new
        ]
        rows += [
            (levels[one.severity], one.group, one.path, one.line, one.message)
            for one in outcome.findings
        ]
        if failed and not (outcome.new or outcome.findings):
            rows.append(("error", label, "", 0, _outcome_details(outcome) or outcome.reason))
    shown: list[str] = []
    for level in ("error", "warning", "notice"):
        own = [row for row in rows if row[0] == level]
        if own[_MAX_ANNOTATIONS:]:
            more = f"{len(own) - _MAX_ANNOTATIONS + 1} more are in the job's summary."
            own[_MAX_ANNOTATIONS - 1 :] = [(level, "report", "", 0, more)]
        shown += (annotation(*row) for row in own)
    return shown


# --- Stats ---

LOGGED = (FAILED, SKIPPED, OLD)
_RESULT_WORDS = {
    "block": "sent back",
    "released": "let go, still failing",
    "kept": "allowed, with a shortcut or an old failure",
    "pass": "passed",
}


def time_ago(moment: float) -> str:
    seconds = max(0, time.time() - moment) + 1
    units = {DAY: "day", 3600: "hour", 60: "minute", 1: "second"}
    size = next(size for size in units if seconds >= size)
    return count_of(int(seconds // size), units[size]) + " ago"


def _blocks_fixed(log: Iterable[Mapping[str, Any]]) -> int:
    """How many blocks belong to a row of blocks that ends in a pass of the checks that failed."""
    open_blocks: dict[str, list[list[Any]]] = {}
    fixed = 0
    for entry in log:
        session, skipped = str(entry.get("session")), as_list(entry.get(SKIPPED))
        blocks = open_blocks.pop(session, [])
        if entry.get("result") == "block":
            open_blocks[session] = [*blocks, as_list(entry.get(FAILED))]
        elif entry.get("result") in ("pass", "inconclusive"):
            fixed += sum(not any(name in skipped for name in failed) for failed in blocks)
    return fixed


def _log_entry_text(entry: Mapping[str, Any]) -> str:
    result = str(entry.get("result"))
    parts = [
        f"{time_ago(entry['time'])}, {entry.get('agent')}: {_RESULT_WORDS.get(result, result)}"
    ]
    for status in filter(entry.get, LOGGED):
        parts.append(f"{status}: {', '.join(map(str, as_list(entry[status])))}")
    return "; ".join(parts)


def stats_text(records: Iterable[Mapping[str, Any]]) -> str:
    log = list(records)
    if not log:
        return "No stop has been checked yet."

    def ranking(names: Iterable[object], most: int | None = None) -> str:
        counts = Counter(map(str, names)).most_common(most)
        return ", ".join(f"{name} ({count})" for name, count in counts) or "none"

    results, fixed = Counter(str(entry.get("result")) for entry in log), _blocks_fixed(log)
    rows = {
        "Stops checked": len(log),
        "Sessions": len({str(entry.get("session")) for entry in log}),
        '"Done" blocked': results["block"],
        "Then fixed": f"{fixed} ({fixed / results['block']:.0%})" if results["block"] else 0,
        "Let go, still failing": results["released"],
        "Most failing": ranking((name for one in log for name in as_list(one.get(FAILED))), 5),
        "Agents": ranking(entry.get("agent") for entry in log),
        "Last stop": _log_entry_text(log[-1]),
    }
    return "\n".join(f"{title:<23}{one_line(str(value))}" for title, value in rows.items())


# --- Incidents ---

_KEPT_PAGES = 20
_MAX_RECORDED = 10_000  # bytes of one check's output
_UNKNOWN = "unknown"
_PAGE = """\
<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>doneguard incident</title>
<style>
:root { color-scheme: light dark; --line: #8885; --bad: #c62828; --good: #1b7a35; --odd: #8a6100 }
@media (prefers-color-scheme: dark) { :root { --bad: #ff8a80; --good: #7bd88f; --odd: #e8c15a } }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
section { border: 1px solid var(--line); border-radius: 8px; margin: 1rem 0; padding: 0 1rem .5rem }
table { border-collapse: collapse; width: 100% }
th, td { border-bottom: 1px solid var(--line); padding: .3rem .6rem .3rem 0; text-align: left;
  vertical-align: top }
pre { background: #8881; border-radius: 6px; padding: .6rem; white-space: pre-wrap;
  font-size: 13px }
pre, p, td:first-child { overflow-wrap: anywhere }
th { white-space: nowrap }
h3 { margin: .6rem 0 }
img { max-width: min(100%, 36rem); border: 1px solid var(--line) }
.failed, .block, .released { color: var(--bad) } .passed, .pass { color: var(--good) }
.skipped, .old, .kept, .inconclusive, .claim { color: var(--odd) }
</style>
<h1>doneguard incident</h1>
"""


def failure_titles(outcome: Outcome) -> dict[str, str]:
    """A key and a line for each new failure.

    One that we could not read is known by the end of its output.
    """
    if outcome.status == FAILED and not outcome.new:
        return {
            digest(outcome.job.label, stable_message(outcome.output[-4000:], "\0")): outcome.reason
        }
    return {min(problem_keys(outcome.job, [one])): one.heading[:300] for one in outcome.new}


def _check_record(outcome: Outcome) -> dict[str, Any]:
    shortcuts = {one.key: finding_line(one) for one in outcome.findings if one.severity == "block"}
    failures = {**failure_titles(outcome), **shortcuts}
    return {
        **_outcome_json(outcome),
        "label": outcome.job.label,
        "output": shortened(_outcome_details(outcome), _MAX_RECORDED),
        "failures": dict(islice(failures.items(), 50)),
        "complete": outcome.status in (PASSED, OLD)
        or (0 < len(outcome.new) <= 50 and not outcome.stopped_early),
    }


def record_stop(
    run: Run, session: str, scope: Scope, outcomes: Sequence[Outcome], facts: Mapping[str, object]
) -> None:
    """Keep what a stop found, and the two states that it compared. No command is kept."""
    record = {
        **facts,
        "files": [redact(one_line(path)) for path in scope.changed[:200]],
        "changed": len(scope.changed),
        "checks": [_check_record(outcome) for outcome in outcomes],
        "state": save_snapshot(run.tree, run.now),
        "old": save_snapshot(run.tree, scope.old),
    }
    append_record(join(run.tree.store, "stops", session + ".jsonl"), record)


def latest_stops(tree: Tree) -> list[dict[str, Any]]:
    paths = [join(tree.store, "stops", name) for name in names_in(join(tree.store, "stops"))]
    stops = list(read_records(max(paths, key=changed_at, default="")))
    stops = [stop for stop in stops if stop.get("version") == FORMAT and "checks" in stop]
    if not stops:
        raise UserError(
            "no stop has been checked in this project in the last 7 days, "
            "so there is no incident to show"
        )
    return stops


def always_skipped(tree: Tree) -> dict[str, str]:
    """The checks that were skipped at each of their recent stops, and the latest reason."""
    paths = (join(tree.store, "stops", name) for name in names_in(join(tree.store, "stops")))
    records = (stop for path in sorted(paths, key=changed_at)[-10:] for stop in read_records(path))
    results: dict[str, list[dict[str, Any]]] = {}
    for stop in sorted(records, key=itemgetter("time")):
        for check in map(as_dict, as_list(stop.get("checks"))):
            results.setdefault(str(check.get("label")), []).append(check)
    recent = {label: checks[-5:] for label, checks in results.items() if checks[1:]}
    return {
        label: f"skipped at each of its last {len(checks)} stops: {checks[-1].get('reason')}"
        for label, checks in recent.items()
        if all(check.get("status") == SKIPPED for check in checks)
    }


def failure_history(stops: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """For each failure: the first stop that shows it, and the nearest stops before and after that
    show its absence.
    """
    history: dict[str, dict[str, Any]] = {}
    last_clear: dict[str, int] = {}
    kept: set[str] = set()  # no later scan looks at a shortcut that a stop let through
    for number, stop in enumerate(stops, 1):
        for check in stop["checks"]:
            label = check["label"]
            for key, title in check["failures"].items():
                first = {"failure": title, "check": label, "first_seen": number}
                history.setdefault(key, {**first, "last_absent": last_clear.get(label, _UNKNOWN)})[
                    "gone"
                ] = _UNKNOWN
            kept.update(
                check["failures"] if stop["result"] != "block" and check["status"] == PASSED else ()
            )
            if not check["complete"]:
                continue
            standing_failures = {*check["failures"], *kept}
            for key, entry in history.items():
                if (
                    entry["check"] == label
                    and entry["gone"] == _UNKNOWN
                    and key not in standing_failures
                ):
                    entry["gone"] = number
            last_clear[label] = number
    still = {key for check in stops[-1]["checks"] for key in check["failures"]}
    return [
        {**entry, "gone": "still there"} if key in still else entry
        for key, entry in history.items()
    ]


def _html_element(name: str, text: object, style: str = "") -> str:
    """An element that holds text, whatever is in it."""
    from html import escape

    return f'<{name} class="{escape(style)}">{escape(printable(str(text)))}</{name}>'


def _screenshot_html(path: str) -> str:
    from base64 import b64encode

    data = read_bytes(path, 2 * MB)
    if data is None:
        return _html_element("p", "Its screenshot is no longer kept, or is too large to show.")
    return (
        '<p><img alt="The page when the test failed" '
        f'src="data:image/png;base64,{b64encode(data).decode()}"></p>'
    )


def _stop_html(number: int, stop: Mapping[str, Any]) -> Iterator[str]:
    more = stop["changed"] - len(stop["files"])
    yield "<section>" + _html_element(
        "h2", f"Stop {number}: {_RESULT_WORDS.get(stop['result'], stop['result'])}", stop["result"]
    )
    yield _html_element(
        "p", f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(stop['time']))}, {stop['agent']}"
    )
    yield _html_element(
        "p",
        f"Changed: {', '.join(stop['files']) or 'nothing'}" + (f" and {more} more" if more else ""),
    )
    if stop["unverified"]:
        yield _html_element("p", claims_remark(stop["unverified"]), "claim")
    for check in stop["checks"]:
        result = ": ".join(
            filter(None, ["cached" if check["cached"] else check["status"], check["reason"]])
        )
        style = check["status"]
        if check["failures"] and style == PASSED:
            style, result = FAILED if stop["result"] == "block" else OLD, check["reason"] or result
        yield _html_element(
            "h3", f"{_SIGNS[style][0]} {check['label']} {result} ({check['seconds']:.1f} s)", style
        )
        if check["output"]:
            yield _html_element("pre", check["output"])
        yield from (
            _screenshot_html(path) for path in check["evidence"] if path.endswith((".png", ".jpg"))
        )
    yield "</section>"


def _history_html(history: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    def row(cell: str, texts: Iterable[object]) -> str:
        return "<tr>" + "".join(_html_element(cell, text) for text in texts) + "</tr>"

    def began(entry: Mapping[str, Any]) -> str:
        if entry["last_absent"] == _UNKNOWN:
            return f"It was first seen at stop {entry['first_seen']}"
        return f"Between stop {entry['last_absent']} and stop {entry['first_seen']}"

    endings = {
        _UNKNOWN: "No later stop shows that it was mended",
        "still there": "It was still there at the last stop",
    }
    yield "<table>" + row("th", ("Failure", "Check", "When it began", "How it ended"))
    for entry in history:
        ended = endings.get(entry["gone"]) or f"Stop {entry['gone']} no longer saw it"
        yield row("td", (entry["failure"], entry["check"], began(entry), ended))
    yield "</table>"


def _incident_html(stops: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    history = failure_history(stops)
    counts = f"{count_of(len(stops), 'stop')}, {count_of(len(history), 'failure')}"
    yield _PAGE + _html_element("p", f"The latest session: {counts}.")
    yield _html_element(
        "p",
        "A stop is a moment at which the agent said that it was done, and the checks ran. "
        "The table follows each failure through the session. Below it is what each stop found.",
    )
    if history:
        yield from _history_html(history)
    for number, stop in enumerate(stops, 1):
        yield from _stop_html(number, stop)


def write_incident(tree: Tree, stops: Sequence[Mapping[str, Any]]) -> str:
    path = join(own_folder(tree.root, "incidents"), timestamp() + ".html")
    write_file(path, "\n".join(_incident_html(stops)) + "\n</html>\n")
    keep_newest(dirname(path), _KEPT_PAGES)
    return path


def replay(
    tree: Tree, lines: Sequence[Line], stops: Sequence[Mapping[str, Any]]
) -> tuple[list[Outcome], Scope, str]:
    """Run today's lines on a copy of the state of the first stop that shows a failure."""
    number = min((entry["first_seen"] for entry in failure_history(stops)), default=0)
    if not number:
        raise UserError("no stop of the latest session failed, so there is nothing to replay")
    state, old = (load_snapshot(tree, stops[number - 1][key]) for key in ("state", "old"))
    if not state or not old:
        raise UserError(f"the state of stop {number} is no longer kept")
    with in_copy(Run(tree, state), state, NEVER, lines) as run:
        scope = Scope(old, changed_files(run.tree, old, state))
        jobs = plan(run.tree, state, (line for line in lines if not line.mode.wants_receipt), scope)
        return (
            run_jobs(run, jobs),
            scope,
            f"Replayed stop {number} with today's config, in a temporary copy.",
        )


# === Sessions ===
#
# What doneguard remembers between two hooks, and what it does at each. An `Event` is a hook's call
# in terms that are the same for every agent, and `on_start`, `on_prompt`, `on_stop`, `on_edit` and
# `on_shell` each turn one into an `Answer`. Whether a stop blocks is decided by `_decide` alone.

# --- What a session stores ---


class _TreeState(Record):
    """What a session knows about one work tree. Snapshots are held by reference.

    It is stored by its fields' names, so a field is never renamed, and each has a default.
    """

    source: str = ""  # the path of its config
    mark: str = ""  # all up to here has been checked
    behind: dict[str, str] = {}  # the older mark of each line that was skipped
    history: str = ""  # whose commits are whose
    unchecked: list[str] = []  # only from 0.1: the commits that were left on another branch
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
    had_checks: bool = False  # so the person who takes the last one out needs no reminder
    failures: list[Any] = []  # each `Sent` of this turn
    goes_on: bool = False  # a suite has been run in part, so the next stop continues it
    delegated: bool = False  # only subagents have worked here


class _Session(Record):
    key: str
    started: float
    states: dict[str, _TreeState]
    last_stop: dict[str, Any]
    lost: bool = False  # there was a record, and it could not be read


def _session_path(key: str) -> str:
    return state_path("sessions", key + ".json")


def _load_session(key: str) -> _Session:
    record = read_json(_session_path(key))
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        states = {
            root: _TreeState(**only_fields(_TreeState._fields, fields))
            for root, fields in record["watches"].items()
        }
        typed = all(
            type(a) is type(b) for state in states.values() for a, b in zip(state, _TreeState())
        )
        lists = ((*one.hooks, *one.sent, *one.released, *one.unchecked) for one in states.values())
        typed = typed and all(isinstance(item, str) for items in lists for item in items)
        if record["version"] == FORMAT and typed:
            return _Session(key, float(record["started"]), states, dict(record["last_stop"]))
    places = (join(home, relative(_session_path(key), state_home())) for home in state_homes())
    found = [info for info in map(lstat, places) if info]
    started = min((info.st_mtime for info in found if not info.st_size), default=0)
    return _Session(key, started, {}, {}, lost=bool(found))


def _save_session(session: _Session) -> bool:
    states = {root: state._asdict() for root, state in session.states.items()}
    record = {
        "version": FORMAT,
        "started": session.started,
        "watches": states,
        "last_stop": session.last_stop,
    }
    return save_private(_session_path(session.key), record)


# --- Turns ---

DOD = "DOD.md"


class Event(Record):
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
    is_subagent: bool = False
    is_waiting: bool = False  # its subagents are still at work


class Answer(Record):
    """A reason to send the agent back, a note for the person, and context for the agent."""

    block: str = ""
    note: str = ""
    context: str = ""


def locate_project(folder: str, known: Mapping[str, _TreeState]) -> tuple[str, str] | None:
    """The root of the project around a folder, and its config.

    A linked work tree without one borrows it.
    """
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


def _begin_turn(event: Event, tree: Tree, state: _TreeState, now: Snapshot) -> _TreeState:
    """Note the tree. Shortcuts of an aborted turn still count; what the person has edited since
    does not.
    """
    turn = trusted_from = save_snapshot(tree, now)
    trusted, aborted = load_snapshot(tree, state.trusted), load_snapshot(tree, state.aborted)
    if trusted and aborted:
        edited = versions_at(tree, now, changed_files(tree, aborted, now))
        trusted_from = save_snapshot(tree, with_versions(tree, trusted, edited))
    config, hooks = config_text(state.source), event.hooks_in(tree.root)
    state = state._replace(
        had_checks=state.had_checks or bool(re.search(r"(?m)^[^#\n]*\|", config))
    )
    return state._replace(
        turn=turn, trusted=trusted_from, aborted=turn if aborted else "", config=config, hooks=hooks
    )


def _history_now(tree: Tree, state: _TreeState, started: float, by_agent: bool) -> History:
    """A tree's history with what has happened since the last hook.

    Where no hook has looked before, what is newer than the session's start counts as the agent's.
    """
    history = load_history(tree, state.history)
    mark = load_snapshot(tree, state.turn if history.stamp else state.mark) or at_commit("")
    since = max(mark.time, started or time.time())
    history = with_new_commits(tree, history, mark, by_agent or not history.stamp, since)
    return with_commits_left_by_release(tree, history, state.unchecked)


def _related_trees(session: _Session, top: str) -> Iterator[tuple[Tree, _TreeState]]:
    """The session's other work trees of a repository."""
    for root, state in session.states.items():
        tree = open_tree(root) if isdir(root) else None
        if tree and tree.top and common_folder(tree.top) == common_folder(top):
            yield tree, state


def _unchecked_commits(session: _Session, top: str) -> dict[str, float]:
    """What the agent has committed in the session's other work trees of a repository."""
    related = _related_trees(session, top)
    histories = (_history_now(tree, state, session.started, True) for tree, state in related)
    return {name: 0 for one in histories for name, checked in one.own.items() if not checked}


def _edits_carried_over(session: _Session, tree: Tree, head: str) -> Iterator[Sequence[str]]:
    """The agent's commits may hold other people's lines from the session's other work trees."""
    related = (one for one in _related_trees(session, tree.top) if one[0].prefix == tree.prefix)
    for other, state in related:
        history = _history_now(other, state, session.started, True)
        yield from edits_left_behind(other, session.started, head, history.own)
        mark = load_snapshot(other, state.mark) or at_commit("")
        for edit in with_edits_aside(other, history, mark).aside:
            share_version(other, tree, edit[2])
            yield edit


def _guessed_state(session: _Session, root: str, source: str) -> _TreeState:
    """For a tree that no start hook has marked: its HEAD when the session started, or else now."""
    tree = open_tree(root)
    mark = head_at(tree, session.started or time.time() + 1) if tree.top else Snapshot("", {}, 0)
    own = _unchecked_commits(session, tree.top) if tree.top else {}
    mark = before_commits(tree, mark, own)
    reference = save_snapshot(tree, mark)
    config = texts_at(tree, mark, [CONFIG]).get(CONFIG, "") if session.started else ""
    config = config or config_text(source)
    state = _TreeState(source, reference, provisional=True, turn=reference, trusted=reference)
    aside = list(_edits_carried_over(session, tree, mark.head)) if own else []
    history = save_history(tree, History(own=own, aside=aside)) if own else ""
    return state._replace(config=config, history=history)


def _session_key(event: Event) -> str:
    return digest(event.session or work_tree_top(event.cwd) or find_root(event.cwd))


@contextmanager
def _session_for(event: Event) -> Iterator[_Session]:
    """The session, locked, with a state for the tree that the event comes from."""
    key = _session_key(event)
    with file_lock(_session_path(key) + ".lock", event.deadline):
        session = _load_session(key)
        for folder in (event.cwd, *event.workspace):
            project = locate_project(folder, session.states)
            if not project:
                continue
            root, source = project
            if root not in session.states:
                is_apart = event.is_subagent and is_linked_work_tree(work_tree_top(root))
                session.states[root] = _guessed_state(session, *project)._replace(
                    delegated=is_apart
                )
            state = session.states[root]
            session.states[root] = state._replace(
                source=source if source == join(root, CONFIG) else state.source,
                delegated=state.delegated and event.is_subagent,
            )
        yield session._replace(
            states={root: state for root, state in session.states.items() if isdir(root)}
        )


def _with_history(tree: Tree, state: _TreeState, history: History) -> _TreeState:
    return state._replace(history=save_history(tree, history), unchecked=[])


def _note_failed_start(key: str) -> None:
    """An empty record still fits on a full disk. A stop takes it for a lost one, and says so."""
    for home in state_homes():
        path = join(home, relative(_session_path(key), state_home()))
        with suppress(OSError):
            os.makedirs(home, 0o700, exist_ok=True)
            if is_private(home):
                os.makedirs(dirname(path), exist_ok=True)
                os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
                return


def on_start(event: Event) -> Answer:
    """Set the mark. A second start of the same session, after compaction or on resume, keeps it."""
    with _session_for(event) as session:
        is_first = not session.started or session.lost
        fresh = [root for root, state in session.states.items() if state.provisional and is_first]
        for root in fresh:
            tree, state = open_tree(root), session.states[root]
            if not state.in_turn:
                now = take_snapshot(tree)
                state = _begin_turn(event, tree, state, now)
                state = _with_history(tree, state, with_new_commits(tree, History(), now, False))
            session.states[root] = state._replace(mark=state.turn, provisional=False)
        if not _save_session(session._replace(started=session.started or event.began)):
            _note_failed_start(session.key)
    for root in fresh:
        state = session.states[root]
        start_detached("_baseline", root, state.source, state.mark)
    for state in session.states.values():
        load_config(state.source)
    context = "\n\n".join(filter(None, map(_definition_of_done, session.states)))
    return Answer(context=shortened(context, MAX_MESSAGE))


def _definition_of_done(root: str) -> str:
    """What the agent is told of DOD.md, without the comments, which are for the person."""
    text = read_text(root, DOD)
    text = (
        text
        and redact(printable(re.sub(r"(?s)<!--.*?-->", "", text)), project_secrets(root)).strip()
    )
    return text and f"This project's definition of done, from {DOD}:\n\n{text}"


def take_baselines_detached(root: str, source: str, mark: str) -> None:
    """The detached half of `start`.

    Its lock file holds its process id, so that a stop can end it.
    """
    tree = open_tree(root)
    snapshot, lock = load_snapshot(tree, mark), join(tree.store, "locks", "baseline")
    with file_lock(lock, deadline_in(600)), open(lock, "w") as file:
        print(os.getpid(), file=file, flush=True)
        if snapshot and take_snapshot(tree).key == snapshot.key:
            take_baselines(Run(tree, snapshot, deadline_in(900)), load_config(source))


def _end_baseline(tree: Tree) -> None:
    """Once files have changed, a baseline that is still running can't count, and would only slow
    the checks.
    """
    with suppress(OSError, ValueError), open(join(tree.store, "locks", "baseline")) as file:
        if not try_lock(file.fileno()):
            os.kill(int(file.read()), signal.SIGTERM)


def on_prompt(event: Event) -> Answer:
    """Begin a turn, unless one is open.

    Several agents also call this with our own block text, or after a tool.
    """
    if not event.prompt.strip() or BLOCK_START in event.prompt:
        return Answer()
    with _session_for(event) as session:
        for root, state in session.states.items():
            if not state.in_turn:
                tree = open_tree(root)
                history = _history_now(tree, state, session.started, by_agent=False)
                state = _with_history(tree, state, history)
                state = _begin_turn(event, tree, state, take_snapshot(tree))
            prompt = f"{state.prompt}\n{redact(event.prompt[:4000], project_secrets(root))}"[-8000:]
            session.states[root] = state._replace(in_turn=True, prompt=prompt)
        if session.states:
            _save_session(session._replace(last_stop={**session.last_stop, "vias": []}))
    return Answer()


# --- Stops ---

_MAX_ATTEMPTS = 3  # blocks in a row for a failure, before the agent is let go
_MAX_REMINDERS = 4  # blocks in a row for what is sent only once
_LIVE_SECONDS = 1800  # a session that has called no hook for this long has ended


class _Decision(Record):
    """`result` is block, released, inconclusive, kept or pass.

    `send` is what the agent must hear.
    """

    result: str
    send: list[Outcome]
    state: _TreeState


def _unsent_part(outcome: Outcome, sent: Collection[str]) -> tuple[Outcome, set[str]]:
    """The part of an outcome that goes to the agent only once and has not yet, with its keys."""
    findings = [one for one in outcome.findings if one.severity == "block" and one.key not in sent]
    unsent = (one for one in outcome.old if problem_keys(outcome.job, [one]).isdisjoint(sent))
    # An old test may fail in other words each time, so it is known by its name.
    named = (one._replace(message=one.name or one.message) for one in unsent)
    old = problem_keys(outcome.job, named if outcome.status != FAILED else ()) - set(sent)
    return outcome._replace(findings=findings), old | {finding.key for finding in findings}


def _failure_keys(outcomes: Iterable[Outcome]) -> set[str]:
    return {key for outcome in with_status(FAILED, outcomes) for key in failure_titles(outcome)}


def _claimed_by_others(tree: Tree, session: str, failures: Collection[str]) -> set[str]:
    """Which of some failures another live session in this tree has been sent. We claim the rest."""
    if not failures:
        return set()
    path, moment = join(tree.store, "sent.json"), time.time()
    claims = {
        key: claim
        for key, claim in read_json(path).items()
        if str(claim).isalnum()
        and 0 <= moment - changed_at(_session_path(str(claim))) < _LIVE_SECONDS
    }
    save_private(path, dict(islice({**dict.fromkeys(failures, session), **claims}.items(), 5000)))
    return {key for key in failures if claims.get(key, session) != session}


def _decide(
    state: _TreeState, outcomes: Sequence[Outcome], attempts: int, shared: Collection[str] = ()
) -> _Decision:
    """Block or allow.

    A failure blocks until the attempts are used up; one that has had its attempts blocks only once
    more. An old failure or a shortcut is sent once, and uses no attempt. A `shared` failure, which
    another session is working on, is sent once too.
    """
    failures = _failure_keys(outcomes)
    parts = [_unsent_part(outcome, state.sent) for outcome in outcomes]
    send = [part for part, keys in parts if keys or part.status == FAILED]
    sent = {*state.sent, *shared, *(key for _, keys in parts for key in keys)}
    blocked = state._replace(in_turn=True, sent=sorted(sent))
    allowed = state._replace(in_turn=False, attempts=0, reminders=0, prompt="", aborted="")
    allowed = allowed._replace(failures=[])
    limit = min(1, attempts) if failures <= set(state.released) else attempts
    if failures - set(shared).intersection(state.sent) and state.attempts < limit:
        return _Decision("block", send, blocked._replace(attempts=state.attempts + 1))
    if failures:
        return _Decision(
            "released", [], allowed._replace(released=sorted(failures | set(state.released)))
        )
    if send and attempts and state.reminders < _MAX_REMINDERS:
        return _Decision("block", send, blocked._replace(reminders=state.reminders + 1))
    kept = with_status(OLD, outcomes) or any(
        one.severity == "block" for outcome in outcomes for one in outcome.findings
    )
    result = "kept" if kept else "inconclusive" if with_status(SKIPPED, outcomes) else "pass"
    return _Decision(result, [], allowed._replace(released=[]))


class _Stop(Record):
    """What a stop found in one work tree."""

    tree: Tree
    now: Snapshot
    outcomes: list[Outcome]
    decision: _Decision
    remarks: list[str]
    scope: Scope | None = None  # None if nothing was checked
    unverified: Sequence[str] = ()


def _stop_lines(
    state: _TreeState, turn: Scope, keeps_lost: bool
) -> tuple[list[Line], list[Outcome]]:
    """The lines to run, with those that this turn lost, and a failure if it broke the config."""
    before: list[Line] = []
    with suppress(UserError):
        before = parse_config(state.config)
    try:
        lines = load_config(state.source)
    except UserError as error:
        if config_text(state.source) == state.config:
            raise
        return before, [
            Outcome(config_job(turn), FAILED, "it can no longer be read", redact(str(error)))
        ]
    return with_lost_lines(before, lines) if keeps_lost else lines, []


def _check_turn(
    event: Event, run: Run, state: _TreeState, scope_since: Callable[[str], Scope]
) -> list[Outcome]:
    """Run the checks of a stop. What the person's prompt asked for is no shortcut."""
    turn = scope_since(state.turn)
    asked = "doneguard" in state.prompt.lower() and is_requested("guardrails", state.prompt)
    lines, about_config = _stop_lines(state, turn, keeps_lost=not asked)
    _end_baseline(run.tree)
    end_early_run(run.tree, unless_key=run.now.key)

    def scope_of(line: Line) -> Scope:
        return scope_since(
            state.trusted if line.mode.scans else state.behind.get(line.identity, state.mark)
        )

    outcomes = about_config + run_lines(run, [(line, scope_of(line)) for line in lines])
    sent = [Sent(*fields) for fields in state.failures if len(fields) == len(Sent._fields)]
    outcomes = with_old_tests(run, outcomes, sent)
    outcomes += [] if about_config or state.had_checks else without_checks(lines, turn)
    lost_hooks = set(state.hooks) - set(event.hooks_in(run.tree.root))
    guard = guard_findings(state.config, config_text(state.source), lost_hooks)

    def is_allowed(finding: Finding) -> bool:
        return asked if finding in guard else was_asked_for(finding, state.prompt)

    return [as_requested(outcome, is_allowed) for outcome in with_guard(outcomes, guard, turn)]


def _with_incoming_guards(tree: Tree, state: _TreeState, turn: Scope, now: Snapshot) -> _TreeState:
    """A config or a hook that a pull or a switch changed is not this turn's doing."""
    began = load_snapshot(tree, state.turn)
    has_moved = began and began.key != turn.old.key
    arrived = (
        set(changed_files(tree, began, now)) - set(turn.changed) if began and has_moved else ()
    )
    hooks = [entry for entry in state.hooks if entry.split()[0] not in arrived]
    return state._replace(
        config=config_text(state.source) if CONFIG in arrived else state.config, hooks=hooks
    )


def _with_lost_marks_replaced(tree: Tree, state: _TreeState, now: Snapshot) -> _TreeState:
    """The state with HEAD in place of each mark that is gone, or whose commit is."""

    @cache
    def is_lost(reference: str) -> bool:
        mark = load_snapshot(tree, reference)
        return not mark or not (mark.head in ("", now.head) or has_commit(tree.top, mark.head))

    def or_head(reference: str) -> str:
        return (
            save_snapshot(tree, Snapshot(now.head, {}, now.time))
            if is_lost(reference)
            else reference
        )

    behind = {identity: or_head(reference) for identity, reference in state.behind.items()}
    marks = state._replace(
        mark=or_head(state.mark), turn=or_head(state.turn), trusted=or_head(state.trusted)
    )
    return marks._replace(behind=behind, aborted="" if is_lost(state.aborted) else state.aborted)


def _scopes(tree: Tree, now: Snapshot, history: History) -> Callable[[str], Scope]:
    """Gives the agent's changes since a mark."""

    @cache
    def scope_since(reference: str) -> Scope:
        mark = load_snapshot(tree, reference) or at_commit(now.head)
        return scope_between(tree, old_states(tree, mark, now, history), now)

    return scope_since


def _unseen_work(tree: Tree, now: Snapshot, changed: Iterable[str]) -> Iterator[str]:
    for path in changed:
        if now.files.get(path, "").startswith(STAMPED) and is_closed(join(tree.root, path)):
            yield f"The folder {one_line(path)} can't be read, and was not checked."


def _stop_in(event: Event, session: _Session, tree: Tree) -> _Stop:
    now, stored = take_snapshot(tree), session.states[tree.root]
    state = _with_lost_marks_replaced(tree, stored, now)
    history = _history_now(tree, state, session.started, by_agent=True)
    state, remarks = _with_history(tree, state, history), []
    if state.mark != stored.mark:
        remarks.append("The session's mark was lost, so only uncommitted changes were checked.")

    scope_since = _scopes(tree, now, history)

    def unchecked(*remarks: str) -> _Stop:
        resting = state._replace(in_turn=False, attempts=0, aborted=save_snapshot(tree, now))
        return _Stop(tree, now, [], _Decision("", [], resting), list(remarks))

    if event.unfinished:
        return unchecked(*remarks)
    turn = scope_since(state.turn)
    remarks += _unseen_work(tree, now, turn.changed)
    state = _with_incoming_guards(tree, state, turn, now)
    has_hooks = set(state.hooks) <= set(event.hooks_in(tree.root))
    guards_stand = has_hooks and config_text(state.source) == state.config
    if (
        not turn.changed
        and guards_stand
        and not (state.attempts or state.reminders or state.goes_on)
    ):
        if not state.turn.startswith(turn.old.key):
            # What git has brought without a commit leaves no sign once the agent commits it.
            history = with_edits_aside(tree, history, scope_since(state.mark).old)
            state = _with_history(tree, state, history)
        resting = _Decision("", [], state._replace(in_turn=False, prompt=""))
        return _with_work_elsewhere(session, _Stop(tree, now, [], resting, remarks), history)
    run = Run(tree, now, event.deadline)
    try:
        outcomes = _check_turn(event, run, state, scope_since)
    except UserError as error:
        return unchecked(f"nothing was checked: {redact(str(error))}")
    shared = _claimed_by_others(tree, session.key, _failure_keys(outcomes))
    attempts = number_from("DONEGUARD_MAX_ATTEMPTS", _MAX_ATTEMPTS)
    decision = _decide(state, outcomes, attempts, shared)
    unverified = unverified_claims(run, event.message, outcomes) if event.message else []
    remarks += [claims_remark(unverified)] if unverified else []
    remarks += ["Another session in this folder has been sent these too."] if shared else []
    scope = scope_since(state.mark)
    stop = _Stop(tree, now, outcomes, decision, remarks, scope, unverified)
    if decision.result == "block":
        latest = {one[3]: one for one in (*state.failures, *sent_failures(run, decision.send))}
        state = decision.state._replace(failures=list(latest.values())[-100:])
        return stop._replace(decision=decision._replace(state=state))
    if decision.result != "released":
        history = with_commits_checked(tree, history, now)
    return _after_stop(event, _with_work_elsewhere(session, stop, history), scope)


def _with_work_elsewhere(session: _Session, stop: _Stop, history: History) -> _Stop:
    """At a turn's end: name what it left in a stash or on a branch, which no check has seen.

    Edits from before the turn may have gone with it. They are noted, since they may come back.
    """
    tree, now, state = stop.tree, stop.now, stop.decision.state
    turn, remarks = load_snapshot(tree, state.turn) or now, list(stop.remarks)
    tops = (work_tree_top(root) for root in session.states if root != tree.root)
    has_stashed = history.stashes and now.stashes
    if has_stashed:
        remarks.append("Work was stashed during this turn, and was not checked.")
    if branches := one_line(", ".join(branches_left(tree, history, now, filter(None, tops)))):
        remarks.append(f"Work was committed on {branches}, which is not here, and was not checked.")
    if has_stashed or history.unnamed:
        # After a release, the tree at a turn's start holds work of the agent's that still fails.
        before = (load_snapshot(tree, state.mark) or now) if state.released else turn
        history = with_edits_aside(tree, history, before)
    state = _with_history(tree, state, history._replace(unnamed=(), stashes=0))
    return stop._replace(decision=stop.decision._replace(state=state), remarks=remarks)


def _after_stop(event: Event, stop: _Stop, scope: Scope) -> _Stop:
    """The turn is over.

    The mark moves unless a check still fails, and never past unchecked work.
    """
    tree, now, remarks = stop.tree, stop.now, list(stop.remarks)
    state = _begin_turn(event, tree, stop.decision.state, now)._replace(provisional=False)
    if stop.decision.result != "released":
        mark = state.turn
        if altered := altered_since(tree, now, scope.changed):
            pending = with_versions(tree, now, versions_at(tree, scope.old, altered))
            mark, names = save_snapshot(tree, pending), one_line(", ".join(altered[:20]))
            remarks.append(f"Changed while the checks ran, so still pending: {names}")
        lines = (one.job.line for one in with_status(SKIPPED, stop.outcomes))
        skipped = {line.identity for line in lines if not line.mode.scans}
        behind = {identity: state.behind.get(identity, state.mark) for identity in skipped}
        state = state._replace(mark=mark, behind=behind)
        left_out = checks_left_out(state.config) if stop.outcomes else []
        if left_out and digest(left_out) not in state.sent:
            first = "; ".join(one[:40] + ("…" if one[40:] else "") for one in left_out[:3])
            more = f" and {len(left_out) - 3} more" if left_out[3:] else ""
            remarks.append(f"Not checked here: {first}{more}. {CONFIG} says why.")
            state = state._replace(sent=[*state.sent, digest(left_out)])
    goes_on = stop.decision.result != "released" and any(one.is_unfinished for one in stop.outcomes)
    state = state._replace(goes_on=goes_on)
    return stop._replace(decision=stop.decision._replace(state=state), remarks=remarks)


def _answer_for(event: Event, session: _Session, stop: _Stop) -> Answer:
    result, send, state = stop.decision
    log = join(stop.tree.store, "logs", session.key + ".log")
    where = f"\nThese checks ran in {one_line(stop.tree.root)}" if len(session.states) > 1 else ""
    if result in ("block", "released"):
        log = (
            log
            if save_private(log, full_log(stop.outcomes))
            else "no file, because the log could not be written"
        )
    if result == "block":
        count = f" (attempt {state.attempts})" if with_status(FAILED, send) else ""
        notes = [outcome.evidence for outcome in send if outcome.evidence]
        notes += [one_line(f"{one.job.label}: {one.reason}") for one in stop.outcomes if one.wrote]
        note = "\n".join(f"doneguard: {one}" for one in notes)
        return Answer(block_message(send, stop.now.head, count, log + where), note)
    remarks, headline = list(stop.remarks), ""
    if result == "released":
        headline = f"✗ The agent was let go while checks still fail. The full output is in {log}"
    if session.lost and session.started:
        remarks.append("The session's start could not set its mark, so HEAD at that time served.")
    elif session.lost:
        remarks.append(
            "The session's record was unreadable, so only uncommitted changes were checked."
        )
    return Answer(
        note=person_note(stop.outcomes, max(0, time.time() - event.began), remarks, headline)
    )


def _log_stop(event: Event, session: _Session, stops: Sequence[_Stop]) -> None:
    for stop in stops:
        facts = {
            "agent": event.agent,
            "result": stop.decision.result,
            "unverified": stop.unverified,
        }
        if stop.scope:
            record_stop(Run(stop.tree, stop.now), session.key, stop.scope, stop.outcomes, facts)
    outcomes = [outcome for stop in stops for outcome in stop.outcomes]
    results = {stop.decision.result for stop in stops}
    if outcomes or session.last_stop.get("block"):
        result = next(
            (one for one in ("block", "released", "kept", "inconclusive") if one in results), "pass"
        )
        names = {
            status: sorted({one.job.line.name for one in with_status(status, outcomes)})
            for status in LOGGED
        }
        names[FAILED] += {
            one.job.line.name for stop in stops for one in stop.decision.send if one.findings
        }
        append_record(
            log_path(),
            {"agent": event.agent, "session": session.key[:12], "result": result, **names},
        )


def _is_same_stop(event: Event, last: Mapping[str, Any], trees: Iterable[Tree]) -> bool:
    """Whether this call overlapped the last one, or is the same stop through another hook."""
    ended, vias = last.get("ended"), as_list(last.get("vias"))
    if not isinstance(ended, float) or not vias:
        return False
    overlapped = event.began <= ended <= time.time()
    if overlapped and last.get("block"):
        return True
    through_another = event.via not in vias and 0 < event.began - ended < 30
    return (overlapped or through_another) and last.get("keys") == [
        take_snapshot(tree).key for tree in trees
    ]


def _trees_to_check(event: Event, session: _Session) -> list[Tree]:
    """A subagent answers only for a work tree of its own. The rest waits for its parent's stop."""
    if not event.is_subagent:
        return [open_tree(root) for root in session.states]
    project = locate_project(event.cwd, session.states)
    state = project and session.states.get(project[0])
    return [open_tree(project[0])] if project and state and state.delegated else []


def on_stop(event: Event) -> Answer:
    with _session_for(event) as session:
        if event.is_waiting and not event.is_subagent and session.states:
            paused = {root: one._replace(in_turn=True) for root, one in session.states.items()}
            _save_session(session._replace(states=paused))
            return Answer()
        trees, last = _trees_to_check(event, session), session.last_stop
        if not trees:
            return Answer()
        if not event.is_subagent and _is_same_stop(event, last, trees):
            _save_session(session._replace(last_stop={**last, "vias": [*last["vias"], event.via]}))
            return Answer(str(last.get("block")), str(last.get("note")))
        stops = [_stop_in(event, session, tree) for tree in trees]
        answers = [_answer_for(event, session, stop) for stop in stops]
        blocks = [one.block for one in answers if one.block]
        block = "\n\n".join(shortened_together(blocks, MAX_MESSAGE))
        note = "\n".join(one.note for one in answers if one.note)
        if any(stop.decision.result for stop in stops):
            _log_stop(event, session, stops)
        if not event.is_subagent:
            last = {"ended": time.time(), "vias": [event.via], "block": block, "note": note}
            last["keys"] = [stop.now.key for stop in stops]
        states = {**session.states, **{stop.tree.root: stop.decision.state for stop in stops}}
        saved = _save_session(session._replace(states=states, last_stop=last))
    if block and not saved and not event.first_try:
        # With nowhere to count attempts, the agent's own flag is the only way out.
        cause = "because no state can be saved"
        return Answer(note=f"doneguard: ✗ Checks still fail. The agent was let go, {cause}.")
    return Answer(block, note)


# --- Early runs ---

_EARLY_PAUSE = 0.1  # seconds in which another edit may follow


def on_early(event: Event) -> Answer:
    """After an edit: start the checks in the background, and return at once."""
    session = _load_session(_session_key(event))
    project = locate_project(event.cwd, session.states)
    if project and project[0] in session.states:
        start_detached("_early", project[0], session.key)
    return Answer()


def run_early_detached(root: str, key: str) -> None:
    """The detached half of `hook early`. The newest edit's run is the only one that goes on."""
    os.nice(5)
    tree, token = open_tree(root), str(os.getpid()).encode()
    newest = early_lock(tree) + ".newest"
    save_private(newest, token)
    time.sleep(_EARLY_PAUSE)
    if read_bytes(newest) != token:
        return
    end_early_run(tree, unless_key=take_snapshot(tree).key)
    with file_lock(early_lock(tree), deadline_in(30)), open(early_lock(tree), "w") as file:
        session = _load_session(key)
        if read_bytes(newest) != token or root not in session.states:
            return
        state, now = session.states[root], take_snapshot(tree)
        lines, history = load_config(state.source), _history_now(tree, state, session.started, True)
        scope_since = _scopes(tree, now, history)
        asked = [(one, scope_since(state.behind.get(one.identity, state.mark))) for one in lines]
        limit = max((line.timeout for line in lines if line.starts_early), default=0)
        if limit and any(scope.changed for _, scope in asked):
            _end_baseline(tree)
            run = Run(tree, now, deadline_in(limit))
            run_early(run, asked, lambda facts: print(json.dumps(facts), file=file, flush=True))


# --- Eager hooks ---


def _shortcuts_in_edit(event: Event, root: str, state: _TreeState) -> Iterator[Finding]:
    """The findings in an edit's files that the agent has not heard of, nor been asked for."""
    tree, lines = open_tree(root), [line for line in load_config(state.source) if line.mode.scans]
    paths = (os.path.realpath(join(event.cwd, path)) for path in event.files)
    now = take_snapshot(tree)
    mark = load_snapshot(tree, state.trusted) or at_commit(now.head)
    old = old_states(tree, mark, now, _history_now(tree, state, mark.time, by_agent=True))[0]
    scope = Scope(old, [relative(path, root) for path in paths if is_under(path, root)])
    for outcome in run_jobs(Run(tree, now, event.deadline), plan(tree, now, lines, scope)):
        unsent, _ = _unsent_part(outcome, state.sent)
        yield from (one for one in unsent.findings if not is_requested(one.group, state.prompt))


def on_edit(event: Event) -> Answer:
    """With --eager: scan the file that was just edited, and tell the agent. The stop decides."""
    with _session_for(event) as session:
        states = session.states
    found = [one for root in states for one in _shortcuts_in_edit(event, root, states[root])]
    if not found:
        return Answer()
    lines = [f"{finding_line(one)}: {SHORTCUT_ADVICE[one.group]}" for one in found[:20]]
    return Answer(context="\n".join(["doneguard: this edit looks like a shortcut.", *lines]))


def _shell_steps(command: str) -> list[list[str]]:
    """The words of each simple command in a shell text. Quoted prose becomes `_`."""

    def plain(word: str) -> str:
        return "_" if re.search(r"\s", word) else unquoted(word)

    return [list(map(plain, shell_words(one.partition("<<")[0]))) for one in commands_in(command)]


def _git_commits(command: str) -> Iterator[tuple[str, list[str]]]:
    """The folder and the options of each `git commit` in a shell command."""
    # HUSKY=0 git -C web commit -am _
    commit = (
        r"(?:(?:\w+=\S*|env|command|time|then|do) )*"
        r"(?:\S*/)?git((?: -[cC] \S+| -\S+)*) commit( .*)?"
    )
    folder = ""
    for words in _shell_steps(command):
        if words[:1] == ["cd"] and words[1:]:
            folder = join(folder, words[1])
        elif call := re.fullmatch(commit, " ".join(words)):
            options = (
                re.sub(r"( -[a-zA-Z]*[mFCc]) \S+", r"\1", call[2] or "")
                .partition(" -- ")[0]
                .split()
            )
            if re.search(r"(?i)core\.hookspath|\b(HUSKY=0|DONEGUARD_OFF=)", call[0]):
                options.append("--no-verify")
            yield join(folder, *re.findall(r"-C (\S+)", call[1])), options


def on_shell(event: Event) -> Answer:
    """With --eager: refuse a commit that skips its hooks, or whose checks fail."""
    for folder, options in _git_commits(event.command):
        project = locate_project(os.path.realpath(join(event.cwd, folder)), {})
        if not project:
            continue
        if any(re.match(r"--no-veri|-[aeiopqsv]*n", option) for option in options):
            return Answer(
                "doneguard: this commit skips its hooks. Commit with them on, "
                "and fix what they report."
            )
        tree = open_tree(project[0])
        now = take_snapshot(tree)
        scope = scope_between(tree, before_next_commit(tree, now.head), now)
        asked = [(line, scope) for line in load_config(project[1])]
        if failed := with_status(FAILED, run_lines(Run(tree, now, event.deadline), asked)):
            return Answer(
                block_message(
                    failed, now.head, ", and only then commit", "the output of `doneguard check`"
                )
            )
    return Answer()


# === Agents ===
#
# All that we know of the coding agents: `AGENTS` has a row for each. This part turns an agent's
# payload into an `Event` and an `Answer` into its reply. It also puts our hooks into an agent's
# settings and takes them out again, leaving every other byte as it was.

# --- Plugins ---

_PLUGIN_START = """\
// Written by `doneguard init`; `doneguard uninstall` removes it.
import { execFile } from "node:child_process"

const doneguard = (command, payload) =>
  new Promise((done) => {
    const args = [...command.split(" "), "--agent", "AGENT"]
    const child = execFile("doneguard", args, { timeout: 600000 }, (error, output) =>
      done(error ? { systemMessage: `doneguard did not run: ${error.message}` }
        : JSON.parse(output || "{}")))
    child.stdin.on("error", () => {}).end(JSON.stringify(payload))
  })
const eager = EAGER
"""
_OPENCODE_PLUGIN = """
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
      const prompt = parts.map((part) => part.text).join("\\n")
      await doneguard("hook prompt", { session_id, cwd, prompt })
    },
    "experimental.chat.system.transform": async (_, { system }) => {
      const context = (await started)?.context
      if (context) system.push(context)
    },
    "tool.execute.before": async ({ tool, sessionID: session_id }, { args }) => {
      const reply = eager && tool === "bash" &&
        (await doneguard("hook shell", { session_id, cwd, tool_input: args }))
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
      else if (systemMessage)
        await client.tui.showToast({ body: { message: systemMessage, variant: "info" } })
    },
  }
}
"""
_PI_PLUGIN = """
export default function (pi) {
  const call = (command, ctx, more) =>
    doneguard(command, { session_id: ctx.sessionManager.getSessionId(), cwd: ctx.cwd, ...more })
  pi.on("session_start", async (_, ctx) => {
    const { context } = await call("start", ctx)
    if (context) pi.sendMessage({ customType: "doneguard", content: context, display: false })
  })
  pi.on("input", async ({ text }, ctx) => void (await call("hook prompt", ctx, { prompt: text })))
  pi.on("tool_call", async ({ toolName, input }, ctx) => {
    const { reason } = eager && toolName === "bash" &&
      (await call("hook shell", ctx, { tool_input: input }))
    if (reason) return { block: true, reason }
  })
  pi.on("tool_result", async ({ toolName, input, content }, ctx) => {
    const { context } = eager && /edit|write/.test(toolName) &&
      (await call("hook edit", ctx, { tool_input: input }))
    if (context) return { content: [...content, { type: "text", text: context }] }
  })
  pi.on("agent_before_settle", async ({ outcome, entries }, ctx) => {
    const { reason, systemMessage } = await call("verify", ctx, { status: outcome })
    const entry = {
      type: "custom_message", customType: "doneguard", content: reason, display: true,
    }
    if (reason) return { entries: [...entries, entry], continue: true }
    if (systemMessage) ctx.ui.notify(systemMessage, "info")
  })
}
"""
_AMP_PLUGIN = """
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

# --- The agents' rows ---

_EVENTS = {
    "start": "SessionStart",
    "prompt": "UserPromptSubmit",
    "stop": "Stop",
    "edit": "PostToolUse",
    "shell": "PreToolUse",
}
_SUBAGENT_EVENT = {"subagent": "SubagentStop"}


class _Settings(Record):
    """A file that holds hooks: the keys that lead to its events, and what a new one starts with."""

    path: str
    keys: tuple[str, ...] = ("hooks",)
    preset: Mapping[str, object] = {}


class _Hook(Record):
    """One hook to write. The timeout is in the agent's own unit."""

    event: str
    command: str
    timeout: int
    matcher: str
    is_async: bool


def _nested_entry(hook: _Hook) -> dict[str, object]:
    handler = {"type": "command", "command": hook.command, "timeout": hook.timeout}
    handler.update({"async": True} if hook.is_async else {})
    return {**({"matcher": hook.matcher} if hook.matcher else {}), "hooks": [handler]}


def _copilot_entry(hook: _Hook) -> dict[str, object]:
    return {"type": "command", "bash": hook.command, "timeoutSec": hook.timeout}


def _cursor_entry(hook: _Hook) -> dict[str, object]:
    return {
        "command": hook.command,
        "timeout": hook.timeout,
        **({"loop_limit": None} if hook.event == "stop" else {}),
    }


def _kiro_entry(hook: _Hook) -> dict[str, object]:
    action = {"type": "command", "command": hook.command}
    return {
        "name": f"doneguard-{hook.event}",
        "trigger": hook.event,
        "action": action,
        "timeout": hook.timeout,
    }


# A reply is a JSON template in which TEXT stands for the message and EVENT for the event's name.
_BLOCK = '{"decision": "block", "reason": TEXT}'
_DENY = '{"decision": "deny", "reason": TEXT}'
_REFUSAL = '"permissionDecision": "deny", "permissionDecisionReason": TEXT'


class Agent(Record):
    """One coding agent.

    `settings` lists the files that it reads; we write the first unless another must be used.
    """

    title: str
    program: str
    folder: str
    settings: tuple[_Settings, ...]
    step: str = "Restart it."
    events: Mapping[str, str] = _EVENTS
    matchers: Mapping[str, str] = {}
    entry: Callable[[_Hook], dict[str, object]] = _nested_entry
    plugin: str = ""
    companions: Mapping[str, str] = {}  # other files that it needs
    timeout: int = 600  # seconds that we allow a stop
    default_timeout: int = 600  # seconds that it allows one when no timeout is written
    unit: int = 1  # its timeout's units in a second
    least_in_unit: int = 0  # it takes a smaller timeout than this for seconds
    block: str = _BLOCK
    note: str = '{"systemMessage": TEXT}'
    allow: str = ""
    allows: Mapping[str, str] = {}  # by the kind of hook, where `allow` won't do
    context: str = '{"hookSpecificOutput": {"hookEventName": EVENT, "additionalContext": TEXT}}'
    refuse: str = '{"hookSpecificOutput": {"hookEventName": EVENT, ' + _REFUSAL + "}}"
    signs: tuple[str, ...] = ()  # payload keys that only it sends
    has_async_hooks: bool = False
    reads_claude: bool = False
    own_file_serves: str = ""  # those of its programs that don't read Claude Code's hooks
    at_top: bool = False  # it reads hooks only at the top of the work tree
    first_hides_rest: bool = (
        False  # making the first settings file would hide the hooks in the others
    )
    switch: str = r'"disableAllHooks"\s*:\s*true'  # what turns its hooks off
    trust: tuple[str, str] | None = (
        None  # the file in HOME that lists trusted folders, and the pattern for one
    )
    skills: str = ".agents/skills"
    reviewer: tuple[str, str] | None = (
        None  # the file of a subagent, and the setting that keeps it from writing
    )


def _plugin_agent(title: str, program: str, path: str, plugin: str, step: str) -> Agent:
    agent = Agent(title, program, path.split("/")[0], (_Settings(path),), step, plugin=plugin)
    return agent._replace(context='{"context": TEXT}', refuse=_BLOCK)


def _some_events(*kinds: str) -> dict[str, str]:
    return {kind: _EVENTS[kind] for kind in kinds}


_GOOSE_PLUGIN = (
    '{"name": "doneguard", "version": "1.0.0", "description": "Written by `doneguard init`"}\n'
)
AGENTS = {
    "claude": Agent(
        "Claude Code",
        "claude",
        ".claude",
        (_Settings(".claude/settings.local.json"), _Settings(".claude/settings.json")),
        "Start a new session, and trust the folder if it asks.",
        {**_EVENTS, **_SUBAGENT_EVENT, "early": _EVENTS["edit"]},
        # Devin runs these hooks too, and the names in lower case are its own.
        matchers={"edit": "Edit|Write|MultiEdit|edit|write|apply_patch", "shell": "Bash|exec"},
        has_async_hooks=True,
        skills=".claude/skills",
        reviewer=(".claude/agents/doneguard-reviewer.md", "tools: Read, Grep, Glob"),
    ),
    "codex": Agent(
        "Codex",
        "codex",
        ".codex",
        (_Settings(".codex/hooks.json"),),
        "Restart it, trust the project, and approve each hook in /hooks. "
        "Until then it skips them silently.",
        {**_EVENTS, **_SUBAGENT_EVENT, "early": _EVENTS["edit"]},
        matchers={"edit": "apply_patch", "shell": "Bash"},
        has_async_hooks=True,
        signs=("turn_id",),
        reviewer=(".codex/agents/doneguard-reviewer.toml", 'sandbox_mode = "read-only"'),
        switch=r"(?m)^\s*(features\.)?hooks\s*=\s*false",
        trust=(".codex/config.toml", r'FOLDER"\]\s*trust_level\s*=\s*"trusted"'),
    ),
    "gemini": Agent(
        "Gemini CLI",
        "gemini",
        ".gemini",
        (_Settings(".gemini/settings.json"),),
        "Restart it in the project's root, and trust the folder.",
        {
            "start": "SessionStart",
            "prompt": "BeforeAgent",
            "stop": "AfterAgent",
            "edit": "AfterTool",
            "early": "AfterTool",
            "shell": "BeforeTool",
        },
        {"edit": "write_file|replace", "shell": "run_shell_command"},
        default_timeout=60,
        unit=1000,
        allow="{}",
        refuse=_DENY,
        signs=("prompt_response",),
        reviewer=(".gemini/agents/doneguard-reviewer.md", "tools: [read_file, grep_search, glob]"),
        switch=r'"hooksConfig"\s*:\s*\{[^}]*"enabled"\s*:\s*false',
        trust=(
            ".gemini/trustedFolders.json",
            r'FOLDER(/[^/"]*"\s*:\s*"TRUST_PARENT|"\s*:\s*"TRUST_)',
        ),
    ),
    "copilot": Agent(
        "Copilot CLI",
        "copilot",
        ".copilot",
        (_Settings(".github/hooks/doneguard.json", preset={"version": 1}),),
        "Restart it, and trust the folder. Until then it skips the hooks silently.",
        {
            "start": "sessionStart",
            "prompt": "userPromptSubmitted",
            "stop": "agentStop",
            "edit": "postToolUse",
            "shell": "preToolUse",
        },
        entry=_copilot_entry,
        default_timeout=30,
        note='{"type": "progress", "message": TEXT}',
        context='{"additionalContext": TEXT}',
        refuse="{" + _REFUSAL + "}",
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
        (_Settings(".factory/hooks.json", ()), _Settings(".factory/settings.json")),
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
        (_Settings(".qwen/settings.json"),),
        "Restart it in the project's root.",
        matchers={"edit": "write_file|edit", "shell": "run_shell_command"},
        timeout=55,  # it aborts the turn at 60 s, whatever the setting
        default_timeout=55,
        least_in_unit=1000,
        unit=1000,
        allow="{}",
        signs=("context_limit", "submitted_prompt"),
        skills=".qwen/skills",
        reviewer=(
            ".qwen/agents/doneguard-reviewer.md",
            "tools:\n  - read_file\n  - grep_search\n  - glob",
        ),
    ),
    "opencode": _plugin_agent(
        "OpenCode",
        "opencode",
        ".opencode/plugins/doneguard.js",
        _OPENCODE_PLUGIN,
        "Restart it. `opencode run` exits before it can be sent back.",
    )._replace(
        reviewer=(
            ".opencode/agents/doneguard-reviewer.md",
            "mode: subagent\npermission:\n  edit: deny\n  bash: deny",
        )
    ),
    "pi": _plugin_agent(
        "Pi",
        "pi",
        ".pi/extensions/doneguard.ts",
        _PI_PLUGIN,
        "Restart it in the project's root, and trust the project.",
    ),
    "cursor": Agent(
        "Cursor",
        "cursor",
        ".cursor",
        (_Settings(".cursor/hooks.json", preset={"version": 1}),),
        "Trust the workspace.",
        {
            "start": "sessionStart",
            "prompt": "beforeSubmitPrompt",
            "stop": "stop",
            "shell": "beforeShellExecution",
            "early": "afterFileEdit",
        },
        entry=_cursor_entry,
        block='{"followup_message": TEXT}',
        note="",
        allow="{}",
        allows={"shell": '{"permission": "allow"}', "prompt": '{"continue": true}'},
        context='{"additional_context": TEXT}',
        refuse='{"permission": "deny", "agent_message": TEXT, "user_message": TEXT}',
        signs=("cursor_version",),
        reviewer=(".cursor/agents/doneguard-reviewer.md", "readonly: true"),
        reads_claude=True,
        own_file_serves="cloud agents",
    ),
    "devin": Agent(
        "Devin CLI",
        "devin",
        ".devin",
        (_Settings(".devin/hooks.v1.json", ()),),
        matchers={"edit": "edit|write|apply_patch", "shell": "exec"},
        note="",
        refuse=_BLOCK,
        reads_claude=True,
    ),
    "kiro": Agent(
        "Kiro",
        "kiro-cli",
        ".kiro",
        (_Settings(".kiro/hooks/doneguard.json", preset={"version": "v1"}),),
        "Start it as `kiro-cli --v3`. Version 2 reads another file, and the IDE ignores a block.",
        _some_events("start", "prompt", "stop"),
        entry=_kiro_entry,
        default_timeout=60,
        note="",
        context="",
        signs=("assistant_response",),
        skills=".kiro/skills",
    ),
    "amp": _plugin_agent("Amp", "amp", ".amp/plugins/doneguard.ts", _AMP_PLUGIN, "Restart it."),
    "goose": Agent(
        "goose",
        "goose",
        ".config/goose",
        (_Settings(".agents/plugins/doneguard/hooks/hooks.json"),),
        events=_some_events("start", "prompt", "stop"),
        companions={".agents/plugins/doneguard/plugin.json": _GOOSE_PLUGIN},
        default_timeout=30,
        note="",
        context="",
        signs=("event",),
    ),
    "openhands": Agent(
        "OpenHands",
        "openhands",
        ".openhands",
        (_Settings(".openhands/hooks.json"),),
        events=_some_events("start", "stop"),
        default_timeout=60,
        block=_DENY,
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

_OUR_HOOK = r"""(?<![\w-])doneguard(?:\.py)?\\?['"]? +(start|verify|hook +\w+)\b"""
COMMAND_KEYS = ("command", "bash", "action.command")  # where an entry has its command


def _our_handlers(
    node: JsonNode, trail: tuple[JsonNode, ...] = ()
) -> Iterator[tuple[str, tuple[JsonNode, ...]]]:
    """Each hook entry that calls doneguard: its kind, and the nodes from the top of the file down
    to it.
    """
    texts = (value_at(node.value, *key.split(".")) for key in COMMAND_KEYS)
    call = next(
        (
            match
            for text in texts
            if isinstance(text, str) and (match := re.search(_OUR_HOOK, text))
        ),
        None,
    )
    if call and trail and isinstance(trail[-1].value, list):
        kind = call[1].split()[-1].replace("verify", "stop")
        for_subagents = _SUBAGENT_EVENT["subagent"] in _keys_along(trail)
        yield "subagent" if for_subagents else kind, (*trail, node)
        return
    for member in node.members.values():
        yield from _our_handlers(member, (*trail, node))


@cache
def _handlers_in(text: str) -> dict[str, dict[str, Any]]:
    """Our entries by kind, each with the keys that lead to it as "under"."""
    with suppress(ValueError, RecursionError):
        found = _our_handlers(parse_jsonc(text)) if "doneguard" in text else ()
        return {kind: {**trail[-1].value, "under": _keys_along(trail)} for kind, trail in found}
    return {}


def _keys_along(trail: Sequence[JsonNode]) -> list[str]:
    steps = (
        key
        for outer, inner in zip(trail, trail[1:])
        for key, one in outer.members.items()
        if one is inner
    )
    return [key for key in steps if isinstance(key, str)]


def hooks_folder(root: str, agent: Agent) -> str:
    return (agent.at_top and work_tree_top(root)) or root


def installed_hooks(root: str, agent: Agent) -> dict[str, dict[str, Any]]:
    """Our entries in an agent's settings, by kind."""
    texts = [
        read_text(hooks_folder(root, agent), settings.path) for settings in reversed(agent.settings)
    ]
    if agent.plugin:
        return {"stop": {"plugin": digest(texts)}} if '"verify"' in texts[0] else {}
    return {kind: handler for text in texts for kind, handler in _handlers_in(text).items()}


def switched_off(folder: str, agent: Agent) -> str:
    """The file below a folder that turns the agent's hooks off, if any does."""
    names = ("settings.json", "settings.local.json", "config.toml", "config.json")
    paths = (join(folder, agent.folder, name) for name in names)
    texts = (
        (path, re.sub(r"(?m)^\s*//.*", "", text)) for path in paths if (text := read_text(path))
    )
    return next((path for path, text in texts if re.search(agent.switch, text)), "")


def _hook_entries(root: str) -> list[str]:
    """Our working hooks as "FILE KIND HASH", so that the loss or the change of one shows."""
    found = []
    for agent in AGENTS.values():
        hooks = installed_hooks(root, agent)
        if hooks and not switched_off(root, agent):
            found += [
                f"{agent.settings[0].path} {kind} {digest(handler)}"
                for kind, handler in hooks.items()
            ]
    return found


def seconds_allowed(agent: Agent, host: Agent, folder: str, kind: str) -> float:
    """How long we may take, a margin short of the timeout that is really written in the host's
    settings.
    """
    handler = installed_hooks(find_root(folder) or folder, host).get(
        kind, {"timeout": host.timeout * host.unit}
    )
    written = handler.get("timeout", handler.get("timeoutSec"))
    seconds: float = agent.default_timeout
    if isinstance(written, (int, float)) and written > 0:
        seconds = written / host.unit if written >= host.least_in_unit else written
    seconds = min(seconds, agent.timeout if agent.timeout < 600 else DAY)
    return max(seconds / 2, seconds * 0.97 - 5)


# --- Payloads and replies ---

_MAX_PAYLOAD = 32 * MB
# Where each fact is found in the agents' payloads. The first that is there counts.
_PAYLOAD_KEYS = {
    "session": (
        "session_id",
        "sessionId",
        "conversation_id",
        "properties.sessionID",
        "input.sessionID",
        "thread.id",
    ),
    "cwd": ("cwd", "working_dir", "properties.info.directory"),
    "prompt": ("prompt", "message", "text"),
    "message": ("last_assistant_message", "prompt_response", "assistant_response"),
    "command": ("tool_input.command", "toolArgs.command", "command"),
    "file": (
        "tool_input.file_path",
        "tool_input.path",
        "tool_input.filePath",
        "toolArgs.path",
        "file_path",
    ),
    "status": ("status", "outcome", "stopReason", "stop_reason"),
    "mode": ("permission_mode", "composer_mode"),
    "event": ("hook_event_name",),
}
_PROJECT_VARIABLES = ("DEVIN_PROJECT_DIR", "CURSOR_PROJECT_DIR", "OPENHANDS_PROJECT_DIR")


def calling_agent(named: str, payload: Mapping[str, Any], kind: str) -> str:
    """Who is calling. The payload counts before the environment, which leaks from one agent into
    another.
    """
    signed = next(
        (name for name, agent in AGENTS.items() if not payload.keys().isdisjoint(agent.signs)), ""
    )
    if named not in ("", "claude", "copilot"):
        return named
    if signed and named != "copilot":
        return signed
    names_event = not payload.keys().isdisjoint(("hook_event_name", "hookEventName"))
    if (
        "timestamp" in payload
        and names_event
        and not signed
        and (kind == "stop" or "COPILOT_CLI" not in os.environ)
    ):
        return "vscode"
    if named == "copilot" or "timestamp" in payload:
        return "copilot"
    return (
        "devin"
        if "DEVIN_PROJECT_DIR" in os.environ and "transcript_path" not in payload
        else "claude"
    )


def read_payload() -> dict[str, Any]:
    """The JSON object on stdin, without waiting for an end that may never come.

    Of a damaged one, its first texts.
    """
    data, deadline = bytearray(), deadline_in(5)
    with suppress(OSError, ValueError):
        while not os.isatty(0) and len(data) < _MAX_PAYLOAD and time.monotonic() < deadline:
            chunk = os.read(0, MB) if select.select([0], [], [], 1.5)[0] else b""
            data += chunk
            if not chunk or chunk.rstrip().endswith(b"}"):
                with suppress(ValueError, RecursionError):
                    value = json.loads(data)
                    return value if isinstance(value, dict) else {}
            if not chunk:
                break
    return dict(reversed(re.findall(r'"(\w+)"\s*:\s*"([^"\\]*)"', as_text(bytes(data[:10_000])))))


def _is_running_subagent(task: Any) -> bool:
    """Any other task may never end, as a dev server does not."""
    is_over = re.match("complete|done|fail|kill|stop|cancel|error", str(value_at(task, "status")))
    return value_at(task, "type") == "subagent" and not is_over


def read_event(name: str, via: str, payload: Mapping[str, Any], began: float) -> Event:
    def fact(kind: str) -> str:
        values = (value_at(payload, *key.split(".")) for key in _PAYLOAD_KEYS[kind])
        return next((value for value in values if value and isinstance(value, str)), "")

    folders = [
        fact("cwd"),
        *as_list(payload.get("workspace_roots")),
        *map(os.environ.get, _PROJECT_VARIABLES),
    ]
    found = [folder for folder in folders if isinstance(folder, str) and isdir(folder)]
    cwd = next((folder for folder in found if find_root(os.path.realpath(folder))), "")
    with suppress(OSError):
        found.append(os.getcwd())
    cwd = cwd or (
        found[0] if found else join("/", fact("cwd"))
    )  # even our own folder may have been deleted
    patched = re.findall(r"(?m)^\*\*\* (?:Add|Update) File: (.+)", fact("command"))
    return Event(
        name,
        via,
        fact("session"),
        os.path.realpath(cwd),
        began,
        _hook_entries,
        workspace=[
            os.path.realpath(one) for one in as_list(payload.get("workspace_roots")) if one in found
        ],
        prompt=fact("prompt"),
        message=fact("message"),
        command=fact("command"),
        files=[*filter(None, [fact("file")]), *patched],
        unfinished=bool(re.match("abort|error|cancel|interrupt", fact("status")))
        or fact("mode") in ("plan", "spec"),
        first_try=payload.get("stop_hook_active", payload.get("loop_count")) in (False, 0),
        is_subagent=bool(payload.get("agent_id")) or fact("event").lower() == "subagentstop",
        is_waiting=any(map(_is_running_subagent, as_list(payload.get("background_tasks")))),
    )


def reply_text(agent: Agent, kind: str, answer: Answer) -> str:
    choices = (
        (answer.block, agent.refuse if kind == "shell" else agent.block),
        (answer.context, agent.context),
        (answer.note, agent.note),
    )
    silence = "", agent.allows.get(kind, agent.allow)
    text, template = next((choice for choice in choices if all(choice)), silence)
    values = {"TEXT": text, "EVENT": agent.events.get(kind, "")}
    filled = re.sub("TEXT|EVENT", lambda word: json.dumps(values[word[0]]), template)
    if answer.block and answer.note and "systemMessage" in agent.note:
        return json.dumps({**json.loads(filled), "systemMessage": answer.note})
    return filled


# --- Hook files ---

_HOOK_COMMANDS = {
    "start": "start",
    "prompt": "hook prompt",
    "stop": "verify",
    "subagent": "verify",
    "edit": "hook edit",
    "shell": "hook shell",
    "early": "hook early",
}
_EAGER = ("edit", "shell")
WRITTEN_BY = "Written by `doneguard init"


class Setup(Record):
    """What `init` would do for one target: the new text of files, None for one to remove, and what
    is left to do.
    """

    files: Mapping[str, str | None]
    step: str = ""


class SetupOptions(Record):
    eager: bool = False
    owner: str = ""
    agents: Sequence[str] = ()  # those that this run hooks


def exact_text(path: str) -> str | None:
    """A file's text with nothing repaired, so that writing it back gives the same bytes.

    None if it is absent.
    """
    data = read_bytes(path)
    if data is None and os.path.lexists(path):
        raise UserError(
            f"{path} is left alone: it is not a readable file of at most {MAX_FILE // MB} MB"
        )
    if data and b"\0" in data:
        raise UserError(f"{path} is left alone: it is not UTF-8 text (UTF-16?). Save it as UTF-8.")
    return None if data is None else data.decode("utf-8", "surrogateescape")


def with_paragraph(text: str | None, added: str) -> str:
    return text + f"\n{added}".replace("\n", newline_of(text)) if text else added


def with_signature_line(text: str, target: str, comment: str) -> str:
    """A text with a last line by which `uninstall` knows that we wrote it, and that no one has
    edited it since.
    """
    return text + comment.format(
        f"{WRITTEN_BY} {target}`; `doneguard uninstall` removes it if unedited: {digest(text)[:8]}"
    )


def is_unedited(path: str) -> bool:
    text, newline, last = read_text(path).replace("\r\n", "\n").rstrip("\n").rpartition("\n")
    return WRITTEN_BY in last and digest(text + newline)[:8] in last


def unless_edited(files: Mapping[str, str]) -> dict[str, str | None]:
    return {
        path: text for path, text in files.items() if not os.path.lexists(path) or is_unedited(path)
    }


def _hook_command(name: str, kind: str) -> str:
    """Claude Code's entries name no agent, because others run them too."""
    command = f"doneguard {_HOOK_COMMANDS[kind]}" + ("" if name == "claude" else f" --agent {name}")
    # Gemini takes a missing command for a block, and Copilot refuses a tool whose hook has failed.
    if name == "gemini" or kind == "shell":
        allow = json.loads(AGENTS[name].allows.get(kind, "{}"))
        note = json.dumps({**allow, "systemMessage": "doneguard did not run. Is it on PATH?"})
        return f"{command} 2>/dev/null || echo '{note}'"
    return command


def _settings_to_edit(root: str, agent: Agent) -> _Settings:
    texts = {settings.path: read_text(root, settings.path) for settings in agent.settings}
    ours = [settings for settings in agent.settings if _handlers_in(texts[settings.path])]
    in_use = [
        settings
        for settings in agent.settings
        if texts[settings.path] and '"hooks"' in texts[settings.path]
    ]
    hidden = (
        in_use if agent.first_hides_rest and not exists(join(root, agent.settings[0].path)) else []
    )
    return [*ours, *hidden, *agent.settings][0]


def _project_indent(root: str) -> str:
    """How the project indents JSON.

    Its formatter may check our files, even those that git ignores.
    """
    indent = re.search(r'(?m)^([ \t]+)"', read_text(root, "package.json"))
    return indent[1] if indent else "  "


def _with_hooks(
    text: str | None, name: str, settings: _Settings, kinds: Iterable[str], unit: str
) -> str:
    agent = AGENTS[name]
    if not text or not text.strip("\ufeff \t\r\n"):
        text = json.dumps(dict(settings.preset), indent=unit) + "\n"
    for kind in kinds:
        seconds = agent.timeout if kind in ("stop", "subagent", "shell") else min(30, agent.timeout)
        is_early, command = kind == "early", _hook_command(name, kind)
        matcher, is_async = (
            agent.matchers.get("edit" if is_early else kind, ""),
            is_early and agent.has_async_hooks,
        )
        hook = _Hook(agent.events[kind], command, seconds * agent.unit, matcher, is_async)
        path = settings.keys if agent.entry is _kiro_entry else (*settings.keys, hook.event)
        text = json_append(text, path, agent.entry(hook), unit)
    return text


def hook_agent(name: str, root: str, options: SetupOptions) -> Setup:
    agent = AGENTS[name]
    root = hooks_folder(root, agent)
    settings = _settings_to_edit(root, agent)
    path = join(root, settings.path)
    text = exact_text(path)
    if agent.plugin:
        if text and WRITTEN_BY not in text:
            raise UserError(f"{path} is left alone: doneguard did not write it")
        eager = options.eager or "const eager = true" in (text or "")
        start = _PLUGIN_START.replace("AGENT", name).replace("EAGER", json.dumps(eager))
        return Setup({path: start + agent.plugin}, agent.step)
    present = installed_hooks(root, agent)
    kinds = [
        kind
        for kind in agent.events
        if kind not in present and (options.eager or kind not in _EAGER)
    ]
    try:
        files = {path: _with_hooks(text, name, settings, kinds, _project_indent(root))}
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{path} is left alone, because it can't be read as JSON settings: {error}"
        ) from None
    files.update({join(root, other): content for other, content in agent.companions.items()})
    return Setup({**files, **kept_out_of_git(path)}, agent.step)


def is_personal(path: str) -> bool:
    return bool(re.search(r"[.-]local\.", basename(path)))


def kept_out_of_git(path: str) -> dict[str, str]:
    """A personal settings file goes on the repository's own list of ignored files, which is not
    committed.
    """
    top = work_tree_top(dirname(path)) if which("git") else ""
    if not top or not is_personal(path) or is_ignored(top, relative(path, top)):
        return {}
    exclude = join(common_folder(top), "info", "exclude")
    pattern = re.sub(r"[][*?\\]", r"\\\g<0>", relative(path, top))
    return {exclude: with_paragraph(exact_text(exclude), f"# doneguard\n/{pattern}\n")}


def _without_hooks(text: str) -> str:
    """Settings without our entries, and without the lists and objects that held nothing else."""
    while found := next(_our_handlers(parse_jsonc(text)), None):
        trail = list(found[1])
        while len(trail) > 2 and _holds_only(trail[-2], text):
            trail.pop()
        text = json_delete(text, trail[-2], trail[-1])
    return text


def _holds_only(container: JsonNode, text: str) -> bool:
    commented = re.search(
        r"//|/\*", re.sub(r'"(?:[^"\\]|\\.)*"', "", text[container.start : container.end])
    )
    return len(set(container.members) - {"matcher"}) == 1 and not commented


def unhook_agent(name: str, root: str) -> dict[str, str | None]:
    agent = AGENTS[name]
    root = hooks_folder(root, agent)
    paths = [
        join(root, path)
        for path in ([agent.settings[0].path] if agent.plugin else agent.companions)
    ]
    files: dict[str, str | None] = {path: None for path in paths if WRITTEN_BY in read_text(path)}
    if agent.plugin:
        return files
    for settings in agent.settings:
        path = join(root, settings.path)
        if re.search(_OUR_HOOK, read_text(path)):
            try:
                text = _without_hooks(exact_text(path) or "")
            except ValueError as error:
                raise UserError(
                    f"{path} is left alone, because it can't be read as JSON settings: {error}"
                ) from None
            files[path] = (
                None
                if "".join(text.split()) == json.dumps(dict(settings.preset)).replace(" ", "")
                else text
            )
    return files


def agents_found(root: str) -> list[str]:
    places = (root, os.path.expanduser("~"))
    return [
        name
        for name, one in AGENTS.items()
        if which(one.program) or any(isdir(join(p, one.folder)) for p in places)
    ]


def install_files(tree: Tree, files: Mapping[str, str | None]) -> None:
    """Write files, having noted what each held, so that `uninstall` can give back the very same
    bytes.
    """
    ledger = read_json(join(tree.store, "installed.json"))
    for path, text in files.items():
        before = _original_text(ledger, path, exact_text(path))
        ledger[path] = {"before": before, "after": digest(text)}
        save_private(join(tree.store, "installed.json"), ledger)
        write_file(path, text or "", 0o777 if (text or "").startswith("#!") else 0o666)


def _original_text(ledger: Mapping[str, Any], path: str, otherwise: str | None) -> str | None:
    """What a file held before `init`, if no one has edited it since."""
    untouched = value_at(ledger, path, "after") == digest(exact_text(path))
    before = value_at(ledger, path, "before")
    return (
        before
        if untouched and not re.search(_OUR_HOOK + "|" + WRITTEN_BY, str(before))
        else otherwise
    )


def uninstall_files(tree: Tree, files: Mapping[str, str | None]) -> None:
    ledger = read_json(join(tree.store, "installed.json"))
    for path, stripped in files.items():
        text = _original_text(ledger, path, stripped)
        if text is None and os.path.islink(path):
            text = "{}\n" if path.endswith(".json") else ""
        if text is not None:
            write_file(path, text)
            continue
        remove_path(path)
        for folder in (
            folder
            for folder in path_and_parents(dirname(path))
            if is_under(dirname(folder), tree.top or tree.root)
        ):
            with suppress(OSError):
                os.rmdir(folder)
        if tree.top and is_personal(path):
            exclude = join(common_folder(tree.top), "info", "exclude")
            ours = rf"\n?# doneguard\r?\n/{re.escape(relative(path, tree.top))}\r?\n"
            if re.search(ours, read_text(exclude)):
                write_file(exclude, re.sub(ours, "", exact_text(exclude) or ""))


# === Own checks ===
#
# What a project has already written down about being done. Its CI, its pre-commit config, its
# scripts and the tools that it has set up are read, and never run. Each gives `_CiJob`s of shell
# text, which `_unfold` takes apart down to single commands. A command that we understand becomes a
# live line, any other belongs to its job's question, and what can't run here is named with the
# reason. `propose_lines` gives the result to `init`.

# --- Tasks ---

# Stands in a text for a value that we don't know: ‹matrix.os›, ‹$TOKEN›
_UNKNOWN_VALUE = r"‹([^›]*)›"
_USES_SECRET = "it uses a secret"


class _Task(Record):
    """A piece of shell text, and all that is known about how it is run."""

    text: str
    folder: str = ""  # from the project's root; it may lead out of it
    env: Mapping[str, str] = {}
    variables: Mapping[str, str] = {}  # known to the shell, but not passed on
    names: tuple[str, ...] = ()  # the scripts and targets through which it is reached
    language: Language | None = None  # whose installed programs are on its PATH
    calls: tuple[_Task, ...] = ()  # the commands that lead to it, as written, and last its own
    program: str = ""  # how its tool must be started, where that is not as usual

    @property
    def key(self) -> tuple[str, str]:
        return self.folder, self.text


class _Step(Record):
    """One step of CI, one hook or one script."""

    task: _Task
    name: str = ""
    refusal: str = ""  # why it can't run here
    action: str = ""  # on GitHub, with its `inputs`
    inputs: Mapping[str, str] = {}
    template: str = ""  # what it has in common with itself in the other rows of a matrix


class _CiJob(Record):
    """Steps that run in turn on one machine. Each row of a matrix is a job."""

    source: str  # where it stands, for the person
    steps: Sequence[_Step]
    paths: Sequence[str] = ()  # globs for the changes that start it, if not all do
    services: Sequence[str] = ()  # the images of the servers beside it
    releases: bool = False
    rank: tuple[Any, ...] = ()  # of jobs that do the same, the one that needs least comes first
    may_rewrite: bool = False  # its formatters count as checks, although they rewrite
    takes_files: bool = False


def _unknown_value(name: str) -> str:
    return f"‹{re.sub(r'[^A-Za-z0-9_.$-]+', '-', name.strip())[:60]}›"


def _with_values(text: str, variables: Mapping[str, str]) -> str:
    """A command with its variables filled in, except between single quotes."""

    def value(match: re.Match[str]) -> str:
        name, default = match["name"] or match["bare"], match["default"]
        if not name or name in ("HOME", "PATH"):
            return match[0]
        if variables.get(name) or (name in variables and default is None):
            return variables[name]
        is_empty = name.isdigit() or re.search("(?:FLAGS|ARGS|OPTS|OPTIONS|PYTHONPATH)$", name)
        return default if default is not None else "" if is_empty else _unknown_value("$" + name)

    text = re.sub(r'"\$\{?[@*]\}?"', "$@", text)
    # $NAME, ${NAME} or ${NAME:-default}
    reference = r"\$(?:(?P<bare>\w+|[@*])|\{(?P<name>\w+|[@*])(?::?-(?P<default>[^}]*))?\})"
    return re.sub(rf"(?<![\w\"])'[^']*'|\\.|{reference}", value, text)


def _without_plumbing(statement: str) -> str:
    """A statement without its redirections, and without what only shows or passes on its failure.

    It is "" if its failure does not count.
    """
    redirection = rf"({QUOTED})|\s+(?:[12&]?>>?|2>&1)\s*(?:&\d|[\w./$\"{{}}‹›-]+)?(?=\s|$)"
    shown = r"\s*\| *(?:tee|cat|tap-\w+|faucet|gotestfmt|tparse|go-junit-report)\b[^|]*$"
    if len(commands_in(statement)) <= 3:
        statement = re.sub(shown, "", re.sub(redirection, lambda one: one[1] or "", statement))
    statement = re.sub(r"^((\S+ \S+)[^|]*?) *\|\| *\2(?!\S)[^|]*$", r"\1", statement)  # a retry
    if not re.match(r"\[|test ", statement):
        fails = r"(?s)\s*\|\| *(?:[({].*)?\b(?:exit(?: [1-9$]\S*)?|false)\W*$"
        statement = re.sub(fails, "", statement)
    return "" if re.search(r"\|\| *(?:true|:|exit 0|echo\b[^;&]*)$", statement) else statement


def _moved(top: Folder, folder: str, path: str) -> str:
    """The folder that `cd PATH` leads to, from the project's root."""
    target = os.path.relpath(join(top.root, folder, unquoted(path)), top.root)
    return "" if target == "." else target


def _with_assignment(task: _Task, name: str, text: str, exported: bool) -> _Task:
    value = _unknown_value("$" + name) if re.search(r"\$\(|`", text) else unquoted(text)
    if exported or name in task.env:
        return task._replace(env={**task.env, name: value})
    return task._replace(variables={**task.variables, name: value})


def _with_assignments(task: _Task) -> _Task:
    """A command with the variables that stand before it among its own."""
    assigned = re.match(rf"(\w+)=((?:{QUOTED}|[^\s'\"(`])*) +(?=\S)", task.text)
    if not assigned:
        return task
    task = _with_assignment(task, assigned[1], assigned[2], exported=True)
    return _with_assignments(task._replace(text=task.text[assigned.end() :]))


def _loaded_variables(top: Folder, folder: str, text: str) -> dict[str, str]:
    """What `source ci.env` or `cp ci.env .env` sets. The person's own .env is never read."""
    loads = re.fullmatch(
        r"(?:source|\.) (\S+)|cp (?!\S*(?:example|sample|dist))(\S+) \S*\.env", text
    )
    path = _moved(top, folder, loads[1] or loads[2]) if loads else ""
    is_shared = path in top.files and not re.search(r"(?:^|/)\.env$|\.local$", path)
    return parse_env(read_text(top.root, path)) if is_shared else {}


def _statements_of(top: Folder, task: _Task) -> Iterator[_Task]:
    """A task's statements, each in the folder and with the variables that it would have."""
    folders: list[str] = []
    for statement in statements_in(task.text):
        # The ways in which a script finds its own folder, and the project's.
        own_folder = r"\$\(dirname \"?\$\{?(?:0|BASH_SOURCE\S*?)\}?\"?\)"
        statement = re.sub(own_folder, "$OWN_FOLDER", statement).replace("$(pwd)", "$PWD")
        home = work_tree_top(top.root) or top.root
        statement = statement.replace("$(git rev-parse --show-toplevel)", home)
        known = {"@": "", "*": "", "PWD": join(top.root, task.folder).rstrip("/")}
        text = _without_plumbing(_with_values(statement, {**known, **task.variables, **task.env}))
        words = shell_words(text)
        assigned = re.fullmatch(rf"(?s)(export +)?(\w+)=((?:{QUOTED}|\$\(.*\)|\S)*)", text)
        task = task._replace(env={**task.env, **_loaded_variables(top, task.folder, text)})
        if text.startswith("(") and text.endswith(")"):
            yield from _statements_of(top, task._replace(text=text[1:-1]))
        elif assigned:
            task = _with_assignment(task, assigned[2], assigned[3], exported=bool(assigned[1]))
            yield from () if is_simple(text) else [task._replace(text=text)]
        elif words[:1] in (["cd"], ["pushd"], ["popd"]):
            goes_back = words[0] == "popd" or words[1:] == ["-"]
            target = folders.pop() if goes_back and folders else _moved(top, task.folder, words[-1])
            folders += [] if goes_back else [task.folder]
            task = task._replace(folder=target if is_simple(text) else _unknown_value("folder"))
        elif text:
            yield _with_assignments(task._replace(text=text))


def _without_launchers(top: Folder, task: _Task) -> _Task:
    """A command from its own program on. What stood before that goes into the task's fields."""
    task = _with_assignments(task._replace(text=" ".join(shell_words(task.text))))
    text, elsewhere = (
        task.text,
        r"(?:uv|poetry)(?: run)?(?: -\S+)*?( (?:--directory|--project|-C)[ =](\S+))",
    )
    if place := re.match(elsewhere, text):
        task = task._replace(folder=_moved(top, task.folder, place[2]))
        return _without_launchers(top, task._replace(text=text.replace(place[1], "", 1)))
    settings = top._replace(folder=task.folder).text("/package.json,/.nycrc*,/.c8rc*")
    has_floor = re.match("c8|nyc", text) and re.search(
        "check-coverage|--100|--lines", text + settings
    )
    for launcher in (one for one in LAUNCHERS if not one.stays and not has_floor):
        if found := re.match(rf"(?:{launcher.words}) {LAUNCHER_OPTIONS}(?=\S)", text):
            rest, language = text[found.end() :], launcher.language or task.language
            program = f"uvx {rest.split()[0]}" if re.match("uvx|uv tool", text) else ""
            rest = re.sub(r"^([\w-]+)(?:@|==)\S+", r"\1", rest) if program else rest
            return _without_launchers(
                top, task._replace(text=rest, language=language, program=program)
            )
    # node --experimental-vm-modules node_modules/jest/bin/jest.js
    direct = re.match(r"node((?: -\S+)*) \S*node_modules/(?:\S+/)?(?:\.?bin/)?([\w-]+)\S*", text)
    if direct and row_name(direct[2]):
        env = {**task.env, "NODE_OPTIONS": direct[1].strip()}
        return task._replace(text=direct[2] + text[direct.end() :], env=env, language=JS)
    if installed := re.match(r"(?:\./)?node_modules/\.bin/", text):
        return task._replace(text=text[installed.end() :], language=JS)
    for written, usual in _USUAL_FORMS.items():
        text = re.sub(written, usual, text)
    return task._replace(text=text)


# Other ways to write a command, and ours. A toolchain that CI asks for would be downloaded.
_USUAL_FORMS = {
    r"^(?:\S*python[\d.]* -m )?coverage run"
    r"(?: --(?:source|omit|include|rcfile) \S+| -(?!m )\S+)* ": "python ",
    r"^(?:\./)?manage\.py ": "python manage.py ",
    r"^\S*python[\d.]* -I?m (?=[tn]ox\b)": "",
    r"^node --run ": "npm run ",
    r"^php[\d.]+ ": "php ",
    r"^cargo \+(?:stable|beta|[\d.]+) ": "cargo ",
    r" --target[ =]x86_64-unknown-linux-gnu\b": "",
    r"(?<=^uv build)(?: (?:-p|--python(?:-preference)?)[ =]\S+| --managed-python)+": "",
}

# --- Package scripts ---

# The options with which a JavaScript package manager picks packages, and takes a value.
_PICKS_PACKAGE = "--filter|-F|--workspace|--scope"
_PICKS_FOLDER = "--prefix|-C|--dir|--cwd"
_PICKS_ALL = "-r|--recursive|--workspaces|-ws|foreach|workspaces|--all|-A"
_OWN_VERBS = "install|i|ci|add|audit|publish|pack|dlx|update|remove|link|version|why|list|x"


def _split_options(words: Sequence[str], valued: str) -> tuple[list[tuple[str, str]], list[str]]:
    """The options among some words with their values, and the other words."""
    options, others, rest = [], [], iter(words)
    for word in rest:
        name, has_value, value = word.partition("=")
        if not word.startswith("-"):
            others.append(unquoted(word))
        else:
            value = next(rest, "") if re.fullmatch(valued, name) and not has_value else value
            options.append((name, unquoted(value)))
    return options, others


def workspace_of(top: Folder, folder: str) -> tuple[str, list[str]]:
    """The folder of the workspace around a folder, and the folders of its members."""
    for home in path_and_parents(folder):
        if globs := workspace_globs(top.root, home):
            members = (dirname(path) for path in top.files if matches(globs, path))
            return home, [member for member in members if member != home]
    return folder, []


def _picked_packages(top: Folder, folder: str, filters: Sequence[str]) -> list[str]:
    """The members that some filters name, each after those that it depends on.

    A filter that goes by what changed may name any.
    """
    home, members = workspace_of(top, folder)
    named = {str(package_json(top.root, member).get("name")): member for member in members}

    def is_named(member: str, wanted: str) -> bool:
        glob = wanted.strip("!{}^").replace("...", "").strip("^")
        name = str(package_json(top.root, member).get("name"))
        by_path = is_among("/" + os.path.normpath(join(home, glob)), member)
        return "[" in glob or by_path or is_among(glob, name)

    def used_by(member: str) -> Iterable[str]:
        return map(named.__getitem__, js_dependencies(package_json(top.root, member)) & {*named})

    wanted = [one for one in filters if not one.startswith("!")] or ["[all]"]
    unwanted = [one for one in filters if one.startswith("!")]
    picked = (member for member in members if any(is_named(member, one) for one in wanted))
    kept = (member for member in picked if not any(is_named(member, one) for one in unwanted))
    return sorted(kept, key=lambda member: len(reachable([member], used_by)))


def _scripts_like(top: Folder, folder: str, pattern: str) -> list[str]:
    """The scripts that `lint:*` or `/^lint:/` stands for."""
    regex = re.escape(pattern).replace(r"\*\*", ".*").replace(r"\*", "[^:]*") + "$"
    with suppress(re.error):
        wanted = re.compile(pattern[1:-1] if re.fullmatch("/.+/", pattern) else "^" + regex)
        return list(filter(wanted.search, js_scripts(top.root, folder)))
    return []


def _script_calls(
    top: Folder, task: _Task, folders: Iterable[str], pattern: str, args: Sequence[str] = ()
) -> list[_Task]:
    """A call of each script of some packages that a pattern names. npm can run any manager's."""
    rest = ["--", *args] if args else []
    return [
        task._replace(text=" ".join(["npm run", shlex.quote(name), *rest]), folder=folder)
        for folder in folders
        for name in _scripts_like(top, folder, pattern)
    ]


def _package_manager_tasks(top: Folder, task: _Task, words: Sequence[str]) -> list[_Task] | None:
    """npm run lint, pnpm -r test, yarn workspace api test, bun run --filter '*' check"""
    manager, valued, at = words[0], f"{_PICKS_PACKAGE}|{_PICKS_FOLDER}", 1
    short = ("workspace", "-w") if manager != "pnpm" else ()
    words = ["--workspace" if word in short else word for word in words]
    while words[at:] and re.fullmatch(rf"-.*|run(?:-script)?|{_PICKS_ALL}", words[at]):
        at += 2 if re.fullmatch(valued, words[at]) else 1
    name, says_run = unquoted("".join(words[at : at + 1])), "run" in words[:at]
    if not name or (
        not says_run and re.fullmatch(_OWN_VERBS + "|test|build" * (manager == "bun"), name)
    ):
        return None
    # npm takes the options after the script's name for its own, up to a `--`.
    own = list(takewhile("--".__ne__, words[at + 1 :])) if manager == "npm" else []
    args = words[at + 1 + len(own) :]
    args = [*_split_options(own, valued)[1], *args[args[:1] == ["--"] :]]
    options = _split_options([*words[1:at], *own], valued)[0]
    for value in (value for option, value in options if re.fullmatch(_PICKS_FOLDER, option)):
        task = task._replace(folder=_moved(top, task.folder, value))
    filters = [value for option, value in options if re.fullmatch(_PICKS_PACKAGE, option)]
    is_recursive = filters or any(re.fullmatch(_PICKS_ALL, word) for word in (*words[:at], *own))
    folders = _picked_packages(top, task.folder, filters) if is_recursive else [task.folder]
    name, task = {"t": "test", "tst": "test"}.get(name, name), task._replace(language=JS)
    scripts = js_scripts(top.root, task.folder)
    if name in scripts and not is_recursive:
        texts = (
            scripts.get(f"pre{name}"),
            " ".join([scripts[name], *args]),
            scripts.get(f"post{name}"),
        )
        inner = task._replace(names=(*task.names, name), variables={})
        return [inner._replace(text=text) for text in texts if text]
    if (calls := _script_calls(top, task, folders, name, args)) or "--if-present" in words:
        return calls
    command = " ".join(args if name == "exec" else [name, *args])
    is_runner = name in ("exec", "turbo", "lerna", "nx", "run-s", "run-p", "concurrently")
    is_program = manager != "npm" and (is_runner or row_name(command) or standard_for(command))
    return [task._replace(text=command, folder=one) for one in folders] if is_program else None


def _rake_tasks(top: Folder, task: _Task, words: Sequence[str]) -> list[_Task] | None:
    """bundle exec rake, where the Rakefile takes its tasks from RSpec, RuboCop or Minitest"""
    start = list(takewhile("rake".__ne__, words))
    text = read_text(top.root, task.folder, "Rakefile")
    default = re.search(r"(?m)^\s*task\W+default\b\W*(?:%[iw]\W)?(.*)", text)
    names = words[len(start) + 1 :] or re.findall(r"\w[\w:]*", default[1] if default else "")
    if start not in ([], ["bundle", "exec"]) or len(start) == len(words) or not names:
        return None
    rows = {"spec": ("RSpec::Core::RakeTask", "rspec"), "rubocop": ("RuboCop::RakeTask", "rubocop")}
    known = {name: program for name, (sign, program) in rows.items() if sign in text}
    if words[len(start) + 1 :] and known.keys().isdisjoint(names):
        return None
    texts = (" ".join([*start, known.get(name, f"rake {name}")]) for name in names)
    return [task._replace(text=one) for one in texts]


def _script_list_tasks(top: Folder, task: _Task, words: Sequence[str]) -> list[_Task]:
    """run-s lint 'test:*'"""
    calls = (one.split() for one in _split_options(words[1:], "--max-parallel")[1] if one.strip())
    return [
        inner
        for name, *args in calls
        for inner in _script_calls(top, task, [task.folder], name, [*filter("--".__ne__, args)])
    ]


def _concurrently_tasks(top: Folder, task: _Task, words: Sequence[str]) -> list[_Task]:
    """concurrently -n a,b 'npm:lint:*' 'tsc'"""
    commands = _split_options(words[1:], r"-[ncpsm]|--(?:names|prefix\S*|success|max-processes)")[1]
    texts = (re.sub(r"^(?:npm|pnpm|yarn|bun):(\S+)", r"run-s '\1'", one) for one in commands)
    return [task._replace(text=text) for text in texts]


def _member_script_tasks(top: Folder, task: _Task, words: Sequence[str]) -> list[_Task] | None:
    """lerna run test, nx run-many -t lint test"""
    options, others = _split_options(words[1:], "-t|--targets?|--scope|--concurrency")
    targets = [value for option, value in options if option.startswith(("-t", "--target"))]
    names = [name for one in (*targets, *others[1:]) for name in one.split(",")]
    if others[:1] not in (["run"], ["run-many"], ["affected"]):
        return None
    members = _picked_packages(top, task.folder, [v for name, v in options if name == "--scope"])
    return [call for name in names for call in _script_calls(top, task, members, name)] or None


def _turbo_tasks(top: Folder, task: _Task, words: Sequence[str]) -> list[_Task]:
    """Each package's own script, after a call of turbo for what they need, such as ^build."""
    own = list(takewhile("--".__ne__, words[1:]))
    options, names = _split_options(own, "--filter|-F|--concurrency|--cache-dir|--log-order")
    home, members = workspace_of(top, task.folder)
    settings = jsonc_object(top._replace(folder=home).text("/turbo.json,/turbo.jsonc"))
    graph = as_dict(settings.get("tasks") or settings.get("pipeline"))
    filters = [value for option, value in options if option in ("--filter", "-F")]
    used = {name for one in members for name in js_dependencies(package_json(top.root, one))}
    found: list[_Task] = []
    for name in (name for name in names if name != "run"):
        needs = {str(one).lstrip("^") for one in as_list(value_at(graph, name, "dependsOn"))}
        for need in sorted(needs - {name, *task.names}):
            manifests = (package_json(top.root, one) for one in members)
            shared = [
                one["name"]
                for one in manifests
                if one.get("name") in used and value_at(one, "scripts", need)
            ]
            call = ["npx", "--no", "--", "turbo", "run", need, "--output-logs=errors-only"]
            text = shlex.join([*call, *(f"--filter={one}" for one in shared)])
            found += [task._replace(text=text, folder=home, names=(*task.names, name))] * bool(
                shared
            )
        folders = _picked_packages(top, home, filters) if members else [home]
        folders += [home] if f"//#{name}" in graph else []
        found += _script_calls(top, task, folders, name, words[len(own) + 2 :])
    return found


def _composer_tasks(top: Folder, task: _Task, words: Sequence[str]) -> list[_Task] | None:
    """composer test, composer run-script lint"""
    scripts = as_dict(read_json(join(top.root, task.folder, "composer.json")).get("scripts"))
    name = next((word for word in words[1:] if not re.match("-|run(-script)?$", word)), "")
    if name not in scripts:
        return None
    lines = map(str, scripts[name] if isinstance(scripts[name], list) else [scripts[name]])
    texts = (re.sub(r"^@(?!php |composer )", "composer ", line).lstrip("@") for line in lines)
    own = (re.sub(r" @\w+", "", text) for text in texts if "::" not in text)
    return [task._replace(text=text, names=(*task.names, name), language=PHP) for text in own]


# --- Targets ---


class _Recipe(Record):
    """A target of make or just."""

    needs: Sequence[str] = ()
    lines: Sequence[str] = ()


def _read_makefile(text: str) -> tuple[dict[str, str], dict[str, _Recipe]]:
    """A Makefile's variables and targets.

    Of a variable that is set twice, the first value counts.
    """
    text = re.sub(r"[ \t]*\\\n\s*", " ", text.replace("\r\n", "\n"))
    variables: dict[str, str] = {}
    setting = r"(?m)^(?:export +)? *([\w.-]+) *([?:+]*)= *([^#\n]*)"
    for name, sign, value in re.findall(setting, text):
        earlier = variables.get(name)
        variables[name] = (
            f"{earlier or ''} {value}".strip() if sign == "+" else earlier or value.strip()
        )
    recipes: dict[str, _Recipe] = {}
    # lint test: deps ## help, and the lines below it that start with a tab
    rule = (
        r"(?m)^([^\s#:=][^:=\n]*)::?(?!=)([^=#\n;]*)(?:;(.*)|#.*)?$"
        r"((?:\n(?:\t.*|#.*|if[ndeq]+ .*|else|endif|$))*)"
    )
    for targets, needs, inline, body in re.findall(rule, text):
        lines = [inline, *(line[1:] for line in body.split("\n") if line.startswith("\t"))]
        for target in targets.split():
            known = recipes.get(target, _Recipe())
            recipes[target] = _Recipe(
                [*known.needs, *needs.split()], [*known.lines, *filter(None, lines)]
            )
    return variables, recipes


def _with_make_values(text: str, variables: Mapping[str, str], depth: int = 0) -> str:
    def value(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if match[0] == "$$":
            return "$"
        name = name and depth < 8 and _with_make_values(name, variables, depth + 1)
        if not name or not re.fullmatch(r"[\w.-]+", name):
            return _unknown_value(match[0])
        return _with_make_values(variables.get(name, ""), variables, depth + 1)

    return re.sub(
        r"\$\$|\$\(((?:[^()]|\((?:[^()]|\([^()]*\))*\))*)\)|\$\{([^}]*)\}|\$.", value, text
    )


def _target_tasks(
    task: _Task,
    call: str,
    recipes: Mapping[str, _Recipe],
    targets: Sequence[str],
    fill: Callable[[str], str],
) -> list[_Task]:
    """A call for each of several targets. For one, calls for those that it needs, and its lines."""
    if targets[1:]:
        return [task._replace(text=f"{call} {target}") for target in targets]
    needs, lines = recipes[targets[0]]
    texts = [f"{call} {need}" for need in fill(" ".join(needs)).split() if need in recipes]
    texts += [fill(line.strip()).lstrip("@+ ") for line in lines]
    inner = task._replace(names=(*task.names, targets[0]))
    return [inner._replace(text=text) for text in texts if not text.startswith("-")]


def _make_tasks(top: Folder, task: _Task, words: Sequence[str]) -> list[_Task] | None:
    """make -C api lint test V=1"""
    options, others = _split_options(words[1:], "-C|-f|--directory|--file")
    given, settings = dict(options), [word for word in others if "=" in word]
    place = given.get("-C") or given.get("--directory", "")
    task, file = task._replace(folder=_moved(top, task.folder, place)), given.get("-f", "")
    names = filter(None, (file, "GNUmakefile", "makefile", "Makefile"))
    text = next(filter(None, (read_text(top.root, task.folder, name) for name in names)), "")
    variables, recipes = _read_makefile(text)
    own = {"MAKE": "make", "CURDIR": join(top.root, task.folder), **task.env, **variables}
    own.update(word.partition("=")[::2] for word in settings)
    first = own.get(".DEFAULT_GOAL") or next((one for one in recipes if one[0] != "."), "")
    targets = [word for word in others if not re.search(r"=|^\d+$", word)] or [first]
    if not all(target in recipes for target in targets):
        return None
    fill = partial(_with_make_values, variables=own)
    exported = {name: fill(own[name]) for name in re.findall(r"(?m)^export +(\w+) *[?:]*=", text)}
    call = shlex.join(["make", *(["-f", file] if file else []), *settings])
    return _target_tasks(task._replace(env={**task.env, **exported}), call, recipes, targets, fill)


def _just_value(expression: str, values: Mapping[str, str]) -> str | None:
    """The value of texts and names that are joined or chosen among. None for anything else."""
    # if a == "x" { "y" + a } else { "" }
    branches = r"if (.+?) *([!=]=) *(.+?) *\{ *(.*?) *\} *else *(?:\{ *(.*?) *\}|(if .*))"
    if choice := re.fullmatch(branches, expression):
        left, right = (_just_value(choice[group], values) for group in (1, 3))
        is_true = (left == right) == (choice[2] == "==")
        chosen = choice[4] if is_true else choice[5] or choice[6] or ""
        return None if None in (left, right) else _just_value(chosen, values)
    words = re.findall(rf"{QUOTED}|[\w-]+|\S", expression)
    parts = [word[1:-1] if word[0] in "'\"" else values.get(word) for word in words[::2]]
    is_known = words and set(words[1::2]) <= {"+"} and None not in parts
    return "".join(map(str, parts)) if is_known else None


def _read_justfile(text: str) -> dict[str, _Recipe]:
    """Its recipes, with each parameter's default in its place."""
    recipes = {}
    rule = r"(?m)^@?([\w-]+)((?: [^:\n]*)?):(?!=)([^#\n]*).*((?:\n(?:[ \t]+.*|$))*)"
    parameter = r"""([*+]?)\$?([\w-]+)(?:=['"]([^'"]*)['"])?"""
    for name, parameters, needs, body in re.findall(rule, text):
        for variadic, word, default in re.findall(parameter, parameters):
            if variadic or f"{word}=" in parameters:
                body = re.sub(rf"\{{\{{ *{word} *\}}\}}", default.replace("\\", "\\\\"), body)
        lines = [body] if body.strip().startswith("#!") else body.split("\n")
        recipes[name] = _Recipe(
            re.findall(r"(?<![\w\"'-])[\w-]+", needs), [*filter(str.strip, lines)]
        )
    return recipes


def _just_tasks(top: Folder, task: _Task, words: Sequence[str]) -> list[_Task] | None:
    """just lint, with `name := "value"` above the recipes and {{name}} in them"""
    text = top._replace(folder=task.folder).text("/{j,J,.j}ustfile").replace("\r\n", "\n")
    text, settings = (
        re.sub(r"\\\n\s*", " ", text),
        list(takewhile(lambda one: "=" in one, words[1:])),
    )
    values = dict(re.findall(r"""(?m)^(?:export +)?([\w-]+) *:= *['"]([^'"\n]*)['"]\s*$""", text))
    values.update(unquoted(word).partition("=")[::2] for word in settings)

    def value(match: re.Match[str]) -> str:
        found = _just_value(match[1], values)
        return _unknown_value(match[1]) if found is None else found

    recipes, fill = _read_justfile(text), partial(re.sub, r"\{\{ *(.*?) *\}\}", value)
    targets = [word for word in words[1:] if word in recipes] if words[1:] else list(recipes)[:1]
    env = {n: v for n, v in values.items() if re.search(rf"(?m)^export +{n}\b|^set export", text)}
    task, call = task._replace(env={**task.env, **env}), " ".join(["just", *settings])
    return _target_tasks(task, call, recipes, targets, fill) if targets else None


def _taskfile_tasks(top: Folder, task: _Task, words: Sequence[str]) -> list[_Task] | None:
    """task lint, by a Taskfile"""
    text = top._replace(folder=task.folder).text("/[Tt]askfile.{yml,yaml}")
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        settings = parse_yaml(text)
        (name,) = words[1:]
        recipe = settings["tasks"][name]
        steps = [*as_list(recipe.get("deps")), *as_list(recipe.get("cmds"))]
        calls = [f"task {one}" for one in as_list(recipe.get("deps")) if isinstance(one, str)]
        calls += [
            one if isinstance(one, str) else one.get("cmd") or f"task {one['task']}"
            for one in steps[len(calls) :]
        ]
        env = {**as_dict(settings.get("env")), **as_dict(recipe.get("env")), **task.env}
        inner = task._replace(env={k: str(v) for k, v in env.items()}, names=(*task.names, name))
        texts = (re.sub(r"\{\{ *\.CLI_ARGS *\}\}", "", one) for one in calls)
        place = f"cd {recipe['dir']} && " if "dir" in recipe else ""
        return [
            inner._replace(text=re.sub(r"\{\{.*?\}\}", "‹task›", place + one)) for one in texts
        ] or None
    return None


# --- tox and nox ---


def _tox_sections(top: Folder, folder: str) -> dict[str, dict[str, str]]:
    """tox's settings in the form of tox.ini, from whichever file holds them."""
    import configparser

    parser = configparser.ConfigParser(interpolation=None, strict=False)
    settings = toml_object(read_text(top.root, folder, "tox.toml"))
    settings = settings or as_dict(
        value_at(toml_object(read_text(top.root, folder, "pyproject.toml")), "tool", "tox")
    )
    with suppress(configparser.Error):
        parser.read_string(
            read_text(top.root, folder, "tox.ini") or str(settings.get("legacy_tox_ini", ""))
        )
    if parser.sections():
        return {
            name: {k.replace("_", ""): v for k, v in parser[name].items()}
            for name in parser.sections()
        }

    def words(value: Any) -> str:
        if isinstance(value, dict):
            default = words(value.get("default", []))
            if value.get("replace") == "posargs":
                return f"{{posargs:{default}}}"
            return default if value.get("replace") == "env" else _unknown_value("tox")
        return (
            " ".join(map(words, value))
            if isinstance(value, list)
            else re.sub(r"'(\S*\{\w+\}\S*)'", r"\1", shlex.quote(value))
        )

    def section(table: Any) -> dict[str, str]:
        own = as_dict(table)
        variables = (
            f"{name}={value}"
            for name, value in as_dict(own.get("set_env")).items()
            if isinstance(value, str)
        )
        commands = "\n".join(map(words, as_list(own.get("commands"))))
        found = {
            "commands": commands,
            "setenv": "\n".join(variables),
            "changedir": str(own.get("change_dir", "")),
        }
        return {key: value for key, value in found.items() if value}

    named = {
        f"testenv:{name}": section(table) for name, table in as_dict(settings.get("env")).items()
    }
    listed = ",".join(name for name in as_list(settings.get("env_list")) if isinstance(name, str))
    return {"tox": {"envlist": listed}, "testenv": section(settings.get("env_run_base")), **named}


def _tox_names(text: str) -> list[str]:
    """The environments of a list such as `py{39,312}-a, 3.{10-14}, lint`."""

    def counted(span: re.Match[str]) -> str:
        return ",".join(map(str, range(int(span[1]), int(span[2]) + 1)[:12]))

    text = re.sub(r"(?<=[{,])(\d+)-(\d+)(?=[,}])", counted, re.sub("#.*", "", text))
    words = re.findall(r"(?:\{[^{}]*\}|[^,\s])+", text)
    return [re.sub("[{}]", "", name) for one in words for name in with_braces_expanded(one)][:100]


def _tox_setting(
    sections: Mapping[str, Mapping[str, str]], name: str, key: str, args: str = ""
) -> list[str]:
    """The lines of one setting that hold for an environment, with its braces filled in."""
    own = (
        one for title, one in sections.items() if name in _tox_names(title.partition("testenv:")[2])
    )
    text = next((one[key] for one in own if key in one), sections.get("testenv", {}).get(key, ""))
    known = {
        "envpython": "python",
        "toxinidir": ".",
        "toxroot": ".",
        "envname": name,
        "/": "/",
        ":": ":",
        "envtmpdir": _unknown_value("cache"),
    }

    def value(match: re.Match[str]) -> str:
        kind, _, rest = match[1].partition(":")
        if other := re.fullmatch(r"\[(.*)\](\w+)", match[1]):
            return sections.get(other[1], {}).get(other[2].replace("_", ""), "")
        if kind in ("posargs", "tty") or (kind == "env" and ":" in rest):
            return args or rest if kind == "posargs" else rest.partition(":")[2]
        return known.get(match[1].replace("_", ""), _unknown_value(match[1]))

    for _ in range(4):
        text = re.sub(
            r"\{([^{}]*)\}(?!(?:[\w,!-]|\{[^{}]*\})*: )", value, re.sub(r"\\\n\s*", " ", text)
        )
    lines, factors = [], set(name.split("-"))
    for line in map(str.strip, text.split("\n")):
        condition = re.match(r"([\w{},.!-]+): +", line)  # py39,py310: or !cov:
        choices = (one.split("-") for one in _tox_names(condition[1])) if condition else [[]]
        if line and any(
            all((f.lstrip("!") in factors) != (f[:1] == "!") for f in one) for one in choices
        ):
            lines.append(line[condition.end() if condition else 0 :])
    return lines


def _tox_chosen(sections: Mapping[str, Mapping[str, str]], words: Sequence[str]) -> list[str]:
    """The default environments, or with `-f A-B` all that have those factors."""
    listed = _tox_names(sections.get("tox", {}).get("envlist", ""))
    starts = (at + 1 for at, word in enumerate(words) if word == "-f")
    asked = (" ".join(takewhile(lambda word: word[0] != "-", words[at:])) for at in starts)
    choices = [set(re.findall(r"[\w.]+", re.sub(_UNKNOWN_VALUE, "", one))) for one in asked]
    if not any(choices):
        return listed
    defined = (name for title in sections for name in _tox_names(title.partition("testenv:")[2]))
    names = dict.fromkeys([*listed, *defined])
    return [name for name in names if any(one <= set(name.split("-")) for one in choices)]


def _tox_tasks(top: Folder, task: _Task, words: Sequence[str]) -> list[_Task] | None:
    """The commands of tox's environments, to be run in the project's own environment."""
    own = list(takewhile("--".__ne__, words[1:]))
    options, verbs = _split_options(own, "-e|-f|-m|-c|--installpkg|--skip-missing-interpreters|-x")
    sections, given, args = _tox_sections(top, task.folder), dict(options), words[len(own) + 2 :]
    if "--notest" in given or {"list", "l", "config", "c", "devenv", "d"} & set(verbs):
        return []
    if {"exec", "e"} & set(verbs):
        return [task._replace(text=" ".join(args), language=PYTHON)]
    joined = "".join(option[2:] for option in given if re.match(r"-e\w", option))
    asked = re.sub(_UNKNOWN_VALUE, "py", given.get("-e") or joined or task.env.get("TOXENV", ""))
    names = _tox_names(asked) or _tox_chosen(sections, own) or ["py"]
    # The environments that differ only in their Python or their packages are one check.
    by_commands = {
        tuple(_tox_setting(sections, one, "commands", " ".join(args))): one for one in names
    }
    if len(by_commands) > 1 or names != [asked]:
        calls = (
            " ".join(["tox -e", name, *words[len(own) + 1 :]]) for name in by_commands.values()
        )
        return [task._replace(text=call, language=PYTHON) for call in calls]
    ((commands, name),) = by_commands.items()
    if not any("commands" in one for one in sections.values()):
        return None
    pairs = (line.split("=", 1) for line in _tox_setting(sections, name, "setenv") if "=" in line)
    env = {**task.env, **{key.strip(): value.strip() for key, value in pairs}}
    folder = _moved(top, task.folder, "".join(_tox_setting(sections, name, "changedir")))
    inner = task._replace(env=env, folder=folder, names=(*task.names, name), language=PYTHON)
    return [inner._replace(text=text) for text in commands if not text.startswith("-")]


def _nox_commands(session: ast.FunctionDef) -> Iterator[tuple[str, dict[str, str]]]:
    """The text and the variables of each `session.run(…)`."""
    import ast

    def word(node: ast.expr | None) -> str:
        return str(node.value) if isinstance(node, ast.Constant) else _unknown_value("nox")

    def words_of(node: ast.expr) -> list[str]:
        """`*coverage` stands for the words of a list that the session sets once."""
        name = ast.unparse(node).removeprefix("*")
        settings = (one for one in ast.walk(session) if isinstance(one, ast.Assign))
        values = [one.value for one in settings if ast.unparse(one.targets[0]) == name]
        if len(values) == 1 and isinstance(values[0], (ast.List, ast.Tuple)):
            return list(map(word, values[0].elts))
        return [] if "posargs" in name else [word(values[0] if len(values) == 1 else node)]

    for call in (node for node in ast.walk(session) if isinstance(node, ast.Call)):
        if ast.unparse(call.func).endswith(".run"):
            envs = (one.value for one in call.keywords if isinstance(one.value, ast.Dict))
            env = {word(k): word(v) for one in envs for k, v in zip(one.keys, one.values)}
            yield shlex.join(chain.from_iterable(map(words_of, call.args))), env


def _nox_tasks(top: Folder, task: _Task, words: Sequence[str]) -> list[_Task] | None:
    """The commands of the sessions that are named, or else of the default ones."""
    import ast

    text = read_text(top.root, task.folder, "noxfile.py")
    given = [unquoted(one) for one in words[1:] if not one.startswith("-")]
    default = re.search(r"(?m)^nox\.options\.sessions *= *[\[(]([^\])]*)", text)
    given = given or re.findall(r"[\w-]+", default[1] if default else "")
    asked = [re.split(r"-\d|-?‹|-py|\(", one)[0].replace("-", "_") for one in given]

    def is_chosen(session: ast.FunctionDef) -> bool:
        marks = " ".join(map(ast.unparse, session.decorator_list))
        return session.name in asked if asked else "session" in marks and "=False" not in marks

    with suppress(SyntaxError, ValueError):
        functions = (one for one in ast.parse(text).body if isinstance(one, ast.FunctionDef))
        sessions, task = list(filter(is_chosen, functions)), task._replace(language=PYTHON)
        if len(sessions) != 1:
            return [task._replace(text=f"nox -s {one.name}") for one in sessions] or None
        inner, found = (
            task._replace(names=(*task.names, sessions[0].name)),
            _nox_commands(sessions[0]),
        )
        return [inner._replace(text=one, env={**task.env, **env}) for one, env in found] or None
    return None


def _pyproject_tasks(top: Folder, task: _Task, words: Sequence[str]) -> list[_Task] | None:
    """poe lint, hatch run lint:all, and a script of pdm's, whose `pdm run` is gone by now."""
    tools = toml_object(read_text(top.root, task.folder, "pyproject.toml")).get("tool")
    runner = words[0] if words[0] in ("poe", "hatch", "task") else ""
    name = next((word for word in words[bool(runner) :] if not re.match(r"[-+]|run$", word)), "")
    env, _, script = name.rpartition(":")
    tables = {
        "poe": ("poe", "tasks"),
        "task": ("taskipy", "tasks"),
        "hatch": ("hatch", "envs", env.partition(".")[0] or "default", "scripts"),
        "": ("pdm", "scripts"),
    }
    scripts = as_dict(value_at(tools, *tables[runner]))
    if script not in scripts or script in task.names:
        return None
    body = scripts[script]
    if isinstance(body, dict):
        body = next(
            (body[key] for key in ("cmd", "shell", "sequence", "composite") if key in body), []
        )
    prefix = {"hatch": f"hatch run {env}:", "": ""}.get(runner, runner + " ")
    texts = (
        re.sub(r"\{args(?::([^}]*))?\}", r"\1", str(one))
        for one in (body if isinstance(body, list) else [body])
    )
    inner = task._replace(names=(*task.names, script), language=PYTHON)
    return [
        inner._replace(
            text=prefix + text if text.partition(" ")[0] in set(scripts) - {script} else text
        )
        for text in texts
    ]


# --- Unfolding ---

_MAX_SCRIPT_LINES = 80
_MAX_COMMANDS = 2000  # that one step may come down to


def _shell_script_tasks(top: Folder, task: _Task, words: Sequence[str]) -> list[_Task] | None:
    """bash scripts/test.sh, ./bin/check, sh -c '…'"""
    has_shell = words[0] in ("sh", "bash", "zsh")
    if has_shell and re.fullmatch(r"-\w*c", "".join(words[1:2])) and words[2:]:
        return [task._replace(text=unquoted(words[2]))]
    path, *args = [word for word in words[has_shell:] if not re.fullmatch(r"-[eux]+", word)] or [""]
    place = join(top.root, task.folder, unquoted(path))
    text = read_text(place) if has_shell or "/" in path else ""
    is_shell = has_shell or re.match(r"#!.*\b(?:ba|z)?sh\b", text) or path.endswith(".sh")
    if not text or not is_shell or re.fullmatch("(?:mvn|gradle)w", basename(path)):
        return None
    variables = {str(number): unquoted(arg) for number, arg in enumerate(args, 1)}
    variables.update({"@": " ".join(args), "*": " ".join(args), "OWN_FOLDER": dirname(place)})
    if text.count("\n") > _MAX_SCRIPT_LINES:
        text = f"{{ {text}\n}}"  # so long a script is looked through, but not taken apart
    return [task._replace(text=text, variables=variables, names=(*task.names, stem_of(path)))]


# The programs that run a project's own commands. Each gives None for a call that it can't open up.
_TASK_RUNNERS: dict[str, Callable[[Folder, _Task, Sequence[str]], list[_Task] | None]] = {
    **dict.fromkeys(("npm", "pnpm", "yarn", "bun"), _package_manager_tasks),
    **dict.fromkeys(("run-s", "run-p", "npm-run-all", "npm-run-all2"), _script_list_tasks),
    **dict.fromkeys(("lerna", "nx"), _member_script_tasks),
    **dict.fromkeys(("poe", "hatch"), _pyproject_tasks),
    **dict.fromkeys(("bundle", "rake"), _rake_tasks),
    "concurrently": _concurrently_tasks,
    "turbo": _turbo_tasks,
    "composer": _composer_tasks,
    "make": _make_tasks,
    "just": _just_tasks,
    "task": _taskfile_tasks,
    "tox": _tox_tasks,
    "nox": _nox_tasks,
}


def _inner_tasks(top: Folder, task: _Task) -> list[_Task] | None:
    """What a command runs, if it is a script or a target that we can read."""
    words = shell_words(task.text)
    found = _TASK_RUNNERS.get(words[0], _shell_script_tasks)(top, task, words) if words else None
    return (
        _pyproject_tasks(top, task, words) if found is None and task.language is PYTHON else found
    )


def _unfold(top: Folder, task: _Task, opened: set[tuple[str, str]]) -> Iterator[_Task]:
    """The single commands that a task comes down to. Each script is opened once."""
    for written in _statements_of(top, task):
        call = written._replace(calls=(*task.calls, written))
        is_plain = is_simple(call.text) and "‹" not in call.folder
        call = _without_launchers(top, call) if is_plain else call
        has_room = len(opened) < _MAX_COMMANDS and len(task.calls) < 30
        inner = _inner_tasks(top, call) if is_plain and has_room else None
        if inner is None or [one.key for one in inner] == [call.key]:
            yield call
        elif call.key not in opened:
            opened.add(call.key)
            for one in inner:
                yield from _unfold(top, one._replace(program=""), opened)


# --- GitHub's expressions ---


def _evaluate(expression: str, context: Mapping[str, Any]) -> Any:
    """The value of one of GitHub's expressions, or None if it depends on something unknown."""
    import ast

    def python(token: re.Match[str]) -> str:
        if token[0][0] == "'":
            return repr(token[0][1:-1].replace("''", "'"))
        signs = {"&&": " and ", "||": " or ", "!": " not ", "true": "'true'", "false": "''"}
        return signs.get(token[0]) or (token[0] if token[1] else f"get({token[0]!r})")

    def value(node: ast.AST) -> Any:
        if isinstance(node, ast.BoolOp):
            return _either(list(map(value, node.values)), isinstance(node.op, ast.Or))
        parts = [getattr(node, "left", None), *getattr(node, "comparators", ())]
        parts += [getattr(node, "operand", None), *getattr(node, "args", ())]
        values = [value(part) for part in parts if part]
        if isinstance(node, ast.Constant) or None in values:
            return getattr(node, "value", None) if isinstance(node, ast.Constant) else None
        if isinstance(node, ast.Compare):
            same = len({re.sub("^false$", "", str(one).lower()) for one in values}) == 1
            return {ast.Eq: same, ast.NotEq: not same}.get(type(node.ops[0]))
        if isinstance(node, ast.UnaryOp):
            return not values[0] or values[0] == "false"
        return _call_function(ast.unparse(getattr(node, "func", node)), values, context)

    tokens = r"'(?:[^']|'')*'|&&|\|\||!(?!=)|[A-Za-z_][\w.-]*(\()?"
    with suppress(SyntaxError, ValueError, IndexError, KeyError, RecursionError):
        source = re.sub(tokens, python, " ".join(expression.split())).strip()
        return value(ast.parse(source, mode="eval").body)
    return None


def _either(values: Sequence[Any], is_or: bool) -> Any:
    """`a || b` or `a && b`, where None is a value that we don't know."""
    deciding = [one for one in values if one is not None and bool(one and one != "false") == is_or]
    if deciding and (
        not is_or or None not in values[: values.index(deciding[0])] or deciding[0] is True
    ):
        return deciding[0]
    return None if None in values else values[-1]


def _call_function(name: str, values: Sequence[Any], context: Mapping[str, Any]) -> Any:
    texts = [str(value).lower() for value in values]
    functions: dict[str, Callable[[], Any]] = {
        "contains": lambda: texts[1] in texts[0],
        "startswith": lambda: texts[0].startswith(texts[1]),
        "endswith": lambda: texts[0].endswith(texts[1]),
        "format": lambda: re.sub(r"\{(\d)\}", lambda one: str(values[int(one[1]) + 1]), values[0]),
        **dict.fromkeys(("success", "always"), lambda: True),
        **dict.fromkeys(("failure", "cancelled"), lambda: False),
    }
    if name != "get":
        return functions.get(name.lower(), lambda: None)()
    scope, *keys = values[0].split(".")
    found = value_at(context, scope, *keys)
    # What a matrix or an input does not give is empty. What a job gets at run time is unknown.
    return (
        ""
        if found is None and scope in ("matrix", "inputs") and context.get(scope) is not None
        else found
    )


def _rendered(text: Any, context: Mapping[str, Any]) -> str:
    """A text with each ${{ expression }} filled in."""

    def value(match: re.Match[str]) -> str:
        found = _evaluate(match[1], context)
        if isinstance(found, (str, bool, int)):
            return str(found).lower() if isinstance(found, bool) else str(found)
        secret = re.search(r"secrets[.\[]\W?(\w+)|github\.token", match[1])
        return _unknown_value(f"secrets.{secret[1] or 'GITHUB_TOKEN'}" if secret else match[1])

    return re.sub(r"(?s)\$\{\{(.*?)\}\}", value, text if isinstance(text, str) else "")


def _is_true(condition: Any, context: Mapping[str, Any], default: bool) -> bool:
    """Whether an `if` or the like is true. `default` is for one that is absent or unknown."""
    text = re.sub(r"\$\{\{|\}\}", " ", condition if isinstance(condition, str) else "")
    found = _evaluate(text, context) if text.strip() else None
    return default if found is None else bool(found) and found != "false"


# --- GitHub workflows ---

_MAX_COMBINATIONS = 64
_DEPLOYS = "it deploys, publishes or pushes"
_ONLY_ON_GITHUB = "it is an action, which runs only on GitHub"
_UNREAD = "it can't be read"
# A secret with one of these names serves CI's own machinery, and not the checks.
_MACHINERY = (
    r"(?i)TURBO|^NX_|CODECOV|COVERALLS|G(?:IT)?H(?:UB)?_TOKEN|NODE_AUTH|NPM_TOKEN|SONAR|CC_TEST"
    r"|GRADLE|DEVELOCITY|CACHIX|DOCKER|VERCEL|SLACK_WEBHOOK|DISCORD_WEBHOOK"
)


# Actions that run a command which their inputs give, and how to put it together.
_COMMAND_ACTIONS = {
    "actions-rs/cargo": "cargo {command} {args}",
    "actions-rs/clippy-check": "cargo clippy {args}",
    "gradle/gradle-build-action": "./gradlew {arguments}",
    "nick-fields/retry": "{command}",
    "coactions/setup-xvfb": "{run}",
    "bufbuild/buf-lint-action": "buf lint {input}",
    "crate-ci/typos": "typos {files}",
    "codespell-project/actions-codespell": "codespell {path}",
    "hadolint/hadolint-action": "hadolint ./{dockerfile}",
    "rhysd/actionlint": "actionlint",
    "zizmorcore/zizmor-action": "zizmor --offline .",
    "dominikh/staticcheck-action": "staticcheck ./...",
}


def _matrix_rows(job: Mapping[str, Any]) -> Sequence[dict[str, Any] | None]:
    """A job's combinations, or one None if they are made when it runs."""
    from itertools import product

    matrix = value_at(job, "strategy", "matrix") or {}
    if not isinstance(matrix, dict) or isinstance(matrix.get("include"), str):
        return [None]
    axes = {key: values for key, values in matrix.items() if key not in ("include", "exclude")}
    choices = (one if isinstance(one, list) else [_unknown_value(key)] for key, one in axes.items())
    rows = [dict(zip(axes, one)) for one in islice(product(*choices), 1000)] if axes else []
    for unwanted in map(as_dict, as_list(matrix.get("exclude"))):
        rows = [row for row in rows if any(row.get(key) != unwanted[key] for key in unwanted)]
    added = []
    for extra in map(as_dict, as_list(matrix.get("include"))):
        fitting = [row for row in rows if all(row[key] == extra[key] for key in {*axes} & {*extra})]
        for row in fitting:
            row.update(extra)
        added += [] if fitting else [extra]
    return sorted([*rows, *added], key=_need_of)[:_MAX_COMBINATIONS] or [{}]


def _need_of(row: Mapping[str, Any] | None) -> tuple[bool, bool, bool, list[int]]:
    """Of a matrix we want the usual machine with no server, and the newest versions."""
    text = json.dumps(list((row or {}).values()))
    unusual = (
        r"(?i)pypy|graal|jruby|truffle|musl|arm|aarch|head|beta|\b(?:dev|pre|rc)\b|\dt\b|lowest"
    )
    versions = [-int(number) for number in re.findall(r"\d\d+|(?<=\.)\d|\d(?=\.)", text)]
    is_foreign = re.search("(?i)windows|macos|nightly", text)
    return bool(is_foreign), bool(engine_of(text)), bool(re.search(unusual, text)), versions


def _with_env(context: Mapping[str, Any], holder: Mapping[str, Any]) -> dict[str, Any]:
    own = {name: _rendered(value, context) for name, value in as_dict(holder.get("env")).items()}
    return {**context, "env": {**context.get("env", {}), **own}}


def _with_inputs(
    context: Mapping[str, Any], declared: Any, given: Mapping[str, Any]
) -> dict[str, Any]:
    defaults = {name: value_at(one, "default") or "" for name, one in as_dict(declared).items()}
    return {
        **context,
        "inputs": {
            name: _rendered(value, context) for name, value in {**defaults, **given}.items()
        },
    }


def _read_yaml(path: str) -> dict[str, Any]:
    """The mapping in a YAML file, and none if it is absent.

    Raises UserError if we can't read it.
    """
    try:
        return as_dict(parse_yaml(read_text(path)))
    except ValueError as error:
        raise UserError(f"{basename(path)} can't be read: {error}") from None


def _job_refusal(job: Mapping[str, Any], context: Mapping[str, Any]) -> str:
    system, steps = context["runner"]["os"], map(as_dict, as_list(job.get("steps")))
    toolchains = [value_at(step, "with", "toolchain") or step.get("uses") for step in steps]
    if system == "Windows" or (system == "macOS" and sys.platform != "darwin"):
        return f"it runs on {system}"
    if "nightly" in _rendered(str(toolchains), context):
        return "it needs a nightly compiler"
    return "it needs an environment of CI's" if job.get("environment") else ""


def _runs(holder: Mapping[str, Any], context: Mapping[str, Any]) -> bool:
    """Whether a job or a step runs, and must pass."""
    may_fail = _is_true(holder.get("continue-on-error"), context, False)
    return _is_true(holder.get("if"), context, True) and not may_fail


def _action_command(step: Mapping[str, Any], context: Mapping[str, Any]) -> str:
    """The command that a `uses` step stands for, or "" if we don't know its action."""
    action = str(step.get("uses")).partition("@")[0].lower()
    given = {name: _rendered(value, context) for name, value in as_dict(step.get("with")).items()}
    if action in _COMMAND_ACTIONS:
        given = {"dockerfile": "Dockerfile", **given}
        return re.sub(r"\{(\w+)\}", lambda one: given.get(one[1], ""), _COMMAND_ACTIONS[action])
    command = next((tool.actions[action] for tool in TOOLS if action in tool.actions), "")
    args = given.get("args") or given.get("options") or given.get("extra-args", "")
    if re.match(VERB, args):
        command = command.partition(" ")[0]
    return command and " ".join(
        [command.removesuffix(" .") if given.get("src") else command, args, given.get("src", "")]
    )


def _github_step(top: Folder, step: Mapping[str, Any], context: Mapping[str, Any]) -> _Step:
    inherited, context = context["env"], _with_env(context, step)
    defaults, home = context["defaults"] if step.get("run") else {}, context["github"]["workspace"]
    text = _rendered(step.get("run"), context) or _action_command(step, context)
    inputs = {key: _rendered(value, context) for key, value in as_dict(step.get("with")).items()}
    place = step.get("working-directory") or defaults.get("working-directory")
    place = _rendered(place, context) or inputs.get("working-directory", "")
    place = re.sub(rf"^(?:\./)?{re.escape(context['checkout']) or '(?!)'}(?:/|$)", "", place)
    folder = place if "‹" in place else _moved(top, "", join(home, place))
    shell, refusal = _rendered(step.get("shell") or defaults.get("shell"), context), ""
    own = (value for name, value in context["env"].items() if inherited.get(name) != value)
    if not text:
        refusal = _ONLY_ON_GITHUB
    elif not re.match(r"(?:ba)?sh\b|$", shell):
        refusal = "it is not written for sh"
    elif any("‹secrets." in one and not re.search(_MACHINERY, one) for one in own):
        refusal = _USES_SECRET
    task = _Task(text, folder, context["env"], {"GITHUB_WORKSPACE": home})
    name, action = _rendered(step.get("name"), context), str(step.get("uses", ""))
    return _Step(task, name, context["refusal"] or refusal, action, inputs, digest(step))


def _github_steps(
    top: Folder, steps: Any, context: Mapping[str, Any], depth: int = 0
) -> Iterator[_Step]:
    """A job's steps, with those of the project's own composite actions in their place."""
    for step in (step for step in map(as_dict, as_list(steps)) if _runs(step, context)):
        uses, given = str(step.get("uses", "")), as_dict(step.get("with"))
        if "parallel" in step and depth < 3:
            yield from _github_steps(top, step["parallel"], context, depth + 1)
        elif uses.startswith("actions/checkout") and "repository" not in given:
            context = {**context, "checkout": _rendered(given.get("path"), context)}
        elif uses.startswith(("./", "$/")) and depth < 3:
            home = join(context["github"]["workspace"], uses[2:])
            action = _read_yaml(join(home, "action.yml")) or _read_yaml(join(home, "action.yaml"))
            inner = _with_inputs(_with_env(context, step), action.get("inputs"), given)
            own = value_at(action, "runs", "steps")
            yield from _github_steps(top, own, {**inner, "defaults": {}}, depth + 1)
        else:
            yield (found := _github_step(top, step, context))
            # echo "NAME=value" >> $GITHUB_ENV
            setting = r"""echo ['"]?(\w+)=([^\n>]*?)['"]? *>> *"?(?:\$\{?GITHUB_ENV|\.env)"""
            pairs = re.findall(setting, found.task.text)
            later = {name: _unknown_value(name) if "$" in value else value for name, value in pairs}
            context = {**context, "env": {**context["env"], **later}}


def _job_services(job: Mapping[str, Any], context: Mapping[str, Any]) -> list[str]:
    """The images beside one row of a job. Where the rows choose a database, only theirs count."""
    services = as_dict(job.get("services")).values()
    images = [_rendered(value_at(one, "image") or one, context) for one in services]
    choices = as_dict(value_at(job, "strategy", "matrix"))
    offered = {engine_of(word) for word in re.findall(r"[\w-]+", json.dumps(choices))} - {""}
    chosen = {
        engine_of(word)
        for word in re.findall(r"[\w-]+", json.dumps([*(context["matrix"] or {}).values()]))
    }
    return [image for image in images if image and engine_of(image) not in offered - chosen]


def _remote_job(top: Folder, job: Mapping[str, Any], source: str) -> Iterator[_CiJob]:
    """A workflow of another repository can't be read. It may be given the names of scripts."""
    called = str(job.get("uses")).partition("@")[0]
    if not re.search(
        r"(?i)release|publish|deploy|label|stale|merge|triage|project", stem_of(called)
    ):
        given = re.findall(r"[\w:-]+", " ".join(map(str, as_dict(job.get("with")).values())))
        scripts = (name for name in dict.fromkeys(given) if name in js_scripts(top.root, ""))
        unread = _Step(_Task(""), called, f"{_UNREAD}: it is a workflow of another repository")
        yield _CiJob(source, [unread, *(_Step(_Task(f"npm run {name}")) for name in scripts)])


def _workflow_jobs(
    top: Folder, path: str, outer: Mapping[str, Any], depth: int = 0
) -> Iterator[_CiJob]:
    """Each row of a workflow's jobs, and of the project's own workflows that they call."""
    workflow = _read_yaml(path)
    outer, handed = _with_env({**outer, "env": {}}, workflow), dict[str, Sequence[_Step]]()
    for name, job in ((name, as_dict(job)) for name, job in as_dict(workflow.get("jobs")).items()):
        source, uses = f"{basename(path)}, job {name}", str(job.get("uses", ""))
        defaults = {
            k: v
            for one in (workflow, job)
            for k, v in as_dict(value_at(one, "defaults", "run")).items()
        }
        for row in _matrix_rows(job):
            context = {**outer, "defaults": defaults, "matrix": row}
            machine = _rendered(json.dumps(job.get("runs-on", "")), context).lower()
            system = next((one for one in ("Windows", "macOS") if one.lower() in machine), "Linux")
            context = _with_env({**context, "runner": {"os": system}}, job)
            context["refusal"] = _job_refusal(job, context)
            if not _runs(job, context):
                continue
            if uses.startswith(("./", "$/")) and depth < 3:
                called = join(context["github"]["workspace"], uses[2:])
                declared = value_at(_read_yaml(called), "on", "workflow_call", "inputs")
                inner = _with_inputs(context, declared, as_dict(job.get("with")))
                yield from _workflow_jobs(top, called, inner, depth + 1)
            elif uses:
                yield from _remote_job(top, job, source)
            else:
                # A job that takes over another's files goes on where that one ended.
                earlier = [
                    step
                    for one in re.findall(r"[\w-]+", str(job.get("needs")))
                    for step in handed.get(one, ())
                ]
                steps = list(_github_steps(top, job.get("steps"), context))
                if any("upload-artifact" in step.action for step in steps):
                    handed.setdefault(name, steps)
                services = _job_services(job, context)
                rank = bool(context["refusal"]), len(services), *_need_of(row)[:3]
                yield _CiJob(source, [*earlier, *steps], services=services, rank=rank)


def _events_of(workflow: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The events for which a workflow checks a change, each with its filters."""
    events = workflow.get("on")
    names = [events] if isinstance(events, str) else as_list(events)
    request, push = as_dict(value_at(events, "pull_request")), as_dict(value_at(events, "push"))
    kinds = as_list(request.get("types")) or ["synchronize"]
    if "merge_group" in names or (
        "pull_request" in names and {"synchronize", "opened"} & {*map(str, kinds)}
    ):
        yield "pull_request", request
    if "push" in names and ("tags" not in push or any(key.startswith("branches") for key in push)):
        yield "push", push


def _trigger_globs(top: Folder, filters: Mapping[str, Any]) -> list[str]:
    """A workflow's `paths` as our globs, which count from the project's root."""
    prefix = relative(top.root, work_tree_top(top.root) or top.root)
    given = [
        *as_list(filters.get("paths")),
        *(f"!{one}" for one in as_list(filters.get("paths-ignore"))),
    ]
    globs = []
    for sign, path in (re.findall(r"(!?)(?:\./)?(.*)", str(one))[0] for one in given):
        own = relative(path, prefix) if is_under(path, prefix) else path
        if not path.startswith(".github/") and (own != path or not prefix or path[:1] == "*"):
            own = re.sub(
                r"^\*\*(?:/\*)?(?=\.|$)", "**/*", own if "/" in own or "**" in own else "/" + own
            )
            globs.append(sign + re.sub(r"^\*\*/(?=[^/]*$)", "", own))
    return [one for one in globs if one[0] == "!"] if "*" in globs else globs


def _github_jobs(top: Folder, path: str) -> Iterator[_CiJob]:
    """The jobs of one workflow. One that is named for a release, or logs in, only releases."""
    events = dict(_events_of(_read_yaml(path))) if WRITTEN_BY not in read_text(path) else {}
    for event, filters in events.items():
        branches = filter(str.isalnum, map(str, as_list(filters.get("branches"))))
        branch = min(branches, key=lambda one: one not in ("main", "master"), default="main")
        ref = f"refs/heads/{branch}" if event == "push" else "refs/pull/1/merge"
        github = {"event_name": event, "workspace": dirname(dirname(dirname(path))), "ref": ref}
        github.update(head_ref="work", actor="someone")
        for job in _workflow_jobs(top, path, {"github": github, "inputs": {}, "checkout": ""}):
            name = job.source.partition(",")[2] if "pull_request" in events else job.source
            words = " ".join([name, *(step.action for step in job.steps)])
            releases = event == "push" and bool(
                re.search("(?i)release|publish|deploy|pages|login", words)
            )
            releases = releases or bool(re.match("release|publish", basename(path)))
            paths = _trigger_globs(top, filters)
            yield job._replace(paths=paths, releases=releases, rank=(releases, *job.rank))


# --- GitLab ---

_GITLAB_SETTINGS = (
    "default include stages variables workflow image services cache before_script after_script"
)


def _gitlab_config(path: str, home: str, depth: int = 0) -> dict[str, Any]:
    """A GitLab file with the local files that it includes."""
    config = _read_yaml(path)
    included = config.get("include", [])
    merged: dict[str, Any] = {}
    for entry in (included if isinstance(included, list) else [included]) if depth < 4 else ():
        local = entry if isinstance(entry, str) else value_at(entry, "local")
        if isinstance(local, str) and "://" not in local:
            merged.update(_gitlab_config(join(home, local.lstrip("/")), home, depth + 1))
    return {**merged, **config}


def _gitlab_job(config: Mapping[str, Any], name: str, depth: int = 0) -> dict[str, Any]:
    """A job with what it `extends`."""
    own = as_dict(config.get(name))
    parents = own.get("extends", [])
    job: dict[str, Any] = {}
    layers = [
        _gitlab_job(config, str(one), depth + 1)
        for one in (parents if isinstance(parents, list) else [parents])
        if depth < 10
    ]
    for layer in (*layers, own):
        variables = {**as_dict(job.get("variables")), **as_dict(layer.get("variables"))}
        job = {**job, **layer, "variables": variables}
    return job


def _gitlab_lines(config: Mapping[str, Any], script: Any, depth: int = 0) -> list[str]:
    if isinstance(script, dict) and depth < 10:
        name, *keys = map(str, as_list(script.get("!reference")) or [""])
        return _gitlab_lines(config, value_at(_gitlab_job(config, name), *keys), depth + 1)
    if isinstance(script, list) and depth < 10:
        return [line for item in script for line in _gitlab_lines(config, item, depth + 1)]
    return [script] if isinstance(script, str) else []


def _checks_changes(job: Mapping[str, Any]) -> bool:
    """Whether a GitLab job runs by itself for an ordinary change, and must pass."""
    rules = [
        rule for rule in map(as_dict, as_list(job.get("rules"))) if rule.get("when") != "never"
    ]
    rare = r"\$CI_COMMIT_TAG(?! *== *null)|== *.(?:schedule|web|trigger)"
    ordinary = [
        one
        for one in rules
        if one.get("when") != "manual" and not re.search(rare, str(one.get("if")))
    ]
    only = as_list(value_at(job, "only", "refs") or job.get("only"))
    is_rare = (job.get("rules") and not ordinary) or (
        only and all(one in ("tags", "schedules", "web") for one in only)
    )
    return not (is_rare or job.get("when") == "manual" or job.get("allow_failure") == "true")


def _gitlab_variables(
    config: Mapping[str, Any], job: Mapping[str, Any], home: str
) -> dict[str, str]:
    """A job's variables, with the entry of its matrix that needs least."""
    first_row = as_dict(next(iter(as_list(value_at(job, "parallel", "matrix"))), {}))
    env: dict[str, str] = {}
    for key, value in {**as_dict(config.get("variables")), **job["variables"], **first_row}.items():
        plain = value_at(value, "value") or value
        plain = min(plain, key=lambda one: _need_of({key: one})) if as_list(plain) else plain
        env[key] = _with_values(str(plain), {"CI_PROJECT_DIR": home, **env})
    return env


def _gitlab_jobs(top: Folder, path: str) -> Iterator[_CiJob]:
    config, home = _gitlab_config(path, dirname(path)), dirname(path)
    for name in (one for one in config if one[:1] != "." and one not in _GITLAB_SETTINGS.split()):
        job = {**config, **as_dict(config.get("default")), **_gitlab_job(config, name)}
        if "script" not in job or not _checks_changes(job):
            continue
        text = "\n".join(_gitlab_lines(config, [job.get("before_script"), job.get("script")]))
        env = _gitlab_variables(config, job, home)
        task = _Task(text, _moved(top, "", home), env, {"CI_PROJECT_DIR": home})
        refusal = _USES_SECRET if "secrets" in job else _DEPLOYS if "environment" in job else ""
        if re.search("(?i)win(dows|32)", str(job.get("tags"))):
            refusal = "it runs on Windows"
        images = [str(value_at(one, "name") or one) for one in as_list(job.get("services"))]
        rules = [value_at(rule, "changes") for rule in as_list(job.get("rules"))]
        changes = (as_list(value_at(one, "paths") or one) for one in rules if all(rules))
        paths = _trigger_globs(top, {"paths": list(chain.from_iterable(changes))})
        source, rank = f"{basename(path)}, job {name}", (False, bool(refusal), len(images))
        yield _CiJob(source, [_Step(task, refusal=refusal)], paths, images, rank=rank)


# --- What a command is ---

# What a command does in its job.
_SETS_UP = "sets up"  # it installs or shows something, and no line needs it
_PREPARES = "prepares"  # it makes files that later commands may need
_CHECKS, _BUILDS = "checks", "builds"  # we understand it
_MIGRATES, _COMPARES, _SERVES = "migrates", "compares", "serves"
_OPAQUE, _REFUSED = "is not understood", "refused"
_REWRITES, _CHANGES_DATABASE = "it rewrites sources", "it changes a database"
_ONLY_IN_CI = "it needs a value that only CI has"

# Commands that we leave out without a word, or with a note. Neither list lets anything run.
_SETUP_COMMAND = r"""(?x) (?:
    (?:echo|printf|true|false|exit|return|set|unset|shopt|trap|source|\.|:|\[\[?|test|sleep|wait
      |local|export|ls|pwd|cat|head|tail|tree|which|command|type|env|printenv|date|uname|whoami|df
      |du|free|nproc|ulimit|chmod|chown|tar|unzip|zip|find|apt|apt-get|apk|yum|dnf|brew|choco|snap
      |corepack|nvm|rustup|pyenv|asdf|mise|sccache|ccache|sysctl|createdb|psql|mysql|pg_isready|cd
      |wait-on|virtualenv|venv|pip3?|ensurepip|conda|mamba|micromamba|codecov|coveralls|husky|tee
      |pre-commit|prek|add-apt-repository|dpkg|deactivate|pacman|lcov|genhtml|grep|awk|jq|sort|wc
      |cut|tr|basename|dirname|realpath|read|rm|rimraf|del|del-cli|premove|wget|locale-gen|ldconfig
      |curl(?=.*\ -\w*[oOL]\b)|goveralls|mkcert)(?:\ |$)
  | (?!\S+\.pyz?\ )\S+\ (?:clean-)?install\b|rustc\ -vV|pipenv\ graph
  | mix\ (?:deps\.clean|dialyzer\ --plt)
  | (?!.*\ --(?:check|dry-run))
    (?:npm|pnpm|yarn|bun|uv|poetry|pdm|pipenv|pipx|hatch|bundle|gem|composer|cargo|go|mix|dotnet
      |flutter|dart|playwright|cypress|swift|deno)(?:\ -\S+(?:\ [\w@./-]+)??)*
    (?:$|\ (?:i|ci|b?install\S*|add|remove|update|sync|venv|pip|python|self\S*|config|env|cache
      |store|ls|list|info|show|fetch|download|restore|get|pub\ get|deps\.(?:get|compile)|local\.\w+
      |clean|tool\ (?:install|restore|cover)|mod\ download|doctor|link|rebuild|dedupe|prune|set|pkg
      |workload|nuget(?!\ push)|require)(?:\ |$))
  | coverage\ (?!run)|git\ (?!push|commit|tag)|(?:nyc|c8)\ report
  | docker\ (?:ps|logs|compose\ (?:down|logs))
  | \w+=
)"""
_CANNOT_FAIL = r"^\S+(?: \S+)? (?:--?version|-V|--help|version)$| --exit-zero|exit-code[ =]0"


_FILE_COMMAND = (
    r"(?:cp|mv|ln|mkdir|mkdirp|touch|shx|sed|cpy|copyfiles|cmake -E)\b"
    r"|\S+ (?:compilemessages|collectstatic|key:generate|assets:precompile)\b|pybabel compile"
)
_STARTS_SERVER = (
    r"compose\b.* up\b|docker run.* -\w*d|(?:systemctl|service \S+) (?:re)?start|[^&>]&(?![&>\w])"
)
_MIGRATION = r"\bmigrat(?:e|ions?)\b(?!.* --check)|upgrade head|\bseed|\bdb[: ]\w+|\becto\.|dropdb"
# The words that keep a command from being offered. Nothing goes live for lacking them.
_NOT_OFFERED = {
    _DEPLOYS: r"\b(?:(?:pre|post)?(?:deploy|publish|release)\w*|push|upload|gh-pages|git commit)\b"
    r"|^(?:aws|gcloud|az|kubectl|ssh|scp|rsync|vercel|netlify|wrangler|fly|flyctl|heroku|gh"
    r"|goreleaser|terraform apply)\b(?! (?:check|types))",
    "it needs containers": r"^(?:docker|podman|docker-compose)\b",
    "it runs as root": r"^sudo\b",
    "it asks a service on the network": r"^(?:curl|lychee|govulncheck|snyk|safety|trivy)\b|audit\b",
}
# On CI's machine such a place is made for the job. On this one it is the person's.
_MACHINE_PATH = (
    r"""(?<=[\s='"])/(?:mnt|media|srv|var|opt|home|root|data|etc|run|Volumes|Users)(?![\w.-])"""
)


_MACHINE_VARIABLE = (
    r"(?i)^(?:CI|PATH|HOME|TERM|CC|CXX|GITHUB_\w+|ACTIONS_\w+|UV_\w+|PIP_\w+|POETRY_\w+|[TN]OX\w*"
    r"|HUSKY|COVERAGE_\w+|RUST_BACKTRACE|RUSTUP_\w+|RUSTC_WRAPPER|CARGO_(?!FEATURE)\w+"
    r"|NPM_CONFIG\w+"
    r"|BUNDLE_\w+|GO(?:PATH|PROXY|OS|ARCH|TOOLCHAIN|111MODULE)|DEBIAN_FRONTEND|PYTHONUNBUFFERED"
    r"|MSRV|OS|(?:\w+_)?PYTHON)$|COLOR|VERSION|CACHE|TELEMETRY|NOLOGO"
)


# A name shapes a question, and says whether a step counts as a check. It lets nothing run.
# The words in the name of a script, a target or a subcommand that say what it checks.
_KIND_WORDS = {
    TYPES: r"types?|typecheck\w*|typing|typescript|tsc|mypy|pyright|analy[sz]e",
    FORMAT_CHECK: r"fmt|\w*format(?:ting|ted)?|prettier",
    TESTS: r"(?!latest)\w*tests?|testing|specs?|unit|e2e|integration|smoke|cov|coverage",
    LINT: r"\w*lint\w*|\w*check(?:s|er)?|clippy|style|vet|verify|validate|ci|qa|spell\w*",
    BUILD: r"build|compile",
}


_SECOND_SUITE = r"(?i)e2e|integration|acceptance|functional|system|browser|smoke|end-to-end|slow"


def _kind_of_name(name: str) -> str:
    """What a script's name says that it checks, or "".

    `lint:fix` and `test-watch` check nothing.
    """
    words = re.split(r"[^a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    if {"watch", "dev", "serve", "start", "clean", "setup", "debug", "ui", "checkout"} & set(words):
        return ""
    kinds = (
        kind
        for kind, pattern in _KIND_WORDS.items()
        if any(re.fullmatch(pattern, w) for w in words)
    )
    return BUILD if words[0] in ("build", "compile") else next(kinds, "")


def _plain_words(command: str) -> str:
    """A command's program and the words that may be its subcommands."""
    words = [unquoted(word) for word in shell_words(tool_call(command))]
    leading = takewhile(lambda word: not word.startswith("-"), words[1:4])
    return " ".join(map(basename, (*words[:1], *leading)))


def _kind_by_name(task: _Task) -> str:
    """What a command seems to check, by the scripts that it is part of or by its own words."""
    own = map(_plain_words, commands_in(task.text))
    names = [*reversed(task.names), *(word for one in own for word in one.split()[:3])]
    kinds = (kind for one in commands_in(task.text) for kind in tool_for(one).kinds[-1:])
    return next(filter(None, chain(kinds, map(_kind_of_name, names))), "")


def _only_sets_up(top: Folder, task: _Task) -> bool:
    """Whether a statement only prepares a machine or shows something, and can't fail a change."""
    asserts = r"^(?:\[\[?|test|!|grep|diff|cmp) (?!.*&&)|fail-under"
    asserts += r"|(?:[=!]= |grep |git )[\s\S]*\bexit [1-9]"
    floors = top._replace(folder=task.folder).text(f"/.coveragerc,{PYTHON_SETTINGS}")
    if re.search(asserts, task.text) or ("coverage report" in task.text and "fail_under" in floors):
        return False
    own = (
        re.sub(r"^(?:(?:sudo|xargs|env)(?: -\S+)* +|\"?\w+=\S* +)*", "", one)
        for one in commands_in(task.text)
    )
    forms = (
        (one, re.sub(r"^\S*/", "", tool_call(one))) for one in own if not re.match(r"\w+ in\b", one)
    )
    pattern = re.compile(
        _SETUP_COMMAND
        if is_simple(task.text)
        else f"{_SETUP_COMMAND}|{_FILE_COMMAND.replace(' ', '[ ]')}"
    )
    return all(pattern.match(whole) or pattern.match(call) for whole, call in forms)


def _refusal_by_words(task: _Task) -> str:
    """By a command's own words, and those of the scripts that it is part of, unless they test."""
    idle = r"echo|printf|\w+=|curl .*(?:localhost|127\.0\.0\.1)"
    own = (one for one in commands_in(task.text) if not re.match(idle, one))
    tests = r"\S*(?<![^\W_])(?:test|check|lint)(?![^\W_])\S*"  # test:release, check_upload.py
    named = (*map(_plain_words, own), *task.names)
    texts = [re.sub(tests, "test", one).replace("_", " ") for one in named]
    signs = _NOT_OFFERED.items()
    return next((why for why, sign in signs if any(re.search(sign, one) for one in texts)), "")


def _rewrites(task: _Task) -> bool:
    tool = tool_for(task.text)
    if tool.names:
        return FORMAT_CHECK in tool.kinds and bool(re.search(tool.rewrites, task.text))
    formats = re.search(r"(?:^| )(?:\S*format|fmt|pint)(?: |$)", _plain_words(task.text))
    fixes = re.search(r" --(?:fix|write|in-place|auto-?correct\S*)(?=[ =]|$)", task.text)
    checks = re.search(r"(?i)check|dry-run|diff|verify|set-exit|--test| -[dl]\b", task.text)
    return bool(formats or fixes) and not checks


# --- Variables from CI ---

_DATA_VARIABLE = (
    r"(?i)(?:^|_)(?:db|database|postgres|pg[a-z]|mysql|maria|redis|mongo|valkey|sql|dsn)|connection"
)


class _Variables(Record):
    """What a line carries over of the variables that CI gives a command."""

    words: list[str]
    doubt: str = ""  # why the command can't go live with them
    lead_to_data: bool = False


def _portable(project: Folder, text: str) -> str:
    """A text with the project's whole paths counted from a folder of it."""
    text = text.replace(_unknown_value("cache"), "{cache}").replace(project.path + "/", "")
    return text.replace(project.path, ".").replace(
        project.root, os.path.relpath(project.root, project.path)
    )


def _server_of(name: str, value: str, engines: Collection[str]) -> str | None:
    """The mode of the server to which a variable leads: "" for one that we can't start."""
    if scheme := re.match(r"(?!sqlite|file|https?:|wss?:)([\w+:]+)://", value):
        return engine_of(scheme[1])
    part = r"(?i)(?:^|_)(?:{})_?(?:HOST\w*|SERVER|PORT|USER\w*|PASS\w*|PWD|DATABASE|DB|NAME)$"
    modes = [
        mode for mode, engine in ENGINES.items() if re.search(part.format(engine.prefixes), name)
    ]
    if own := [mode for mode in modes if mode in engines]:
        return own[0]
    has_address = re.search(r"^(?!https?:|wss?:).*(?:(?:localhost|127\.0\.0\.1):\d|host=)", value)
    is_login = re.search(r"(?i)\b(?:dbname|database|server)=", value)
    names_place = modes and re.search("(?i)HOST|SERVER", name)
    return "" if has_address or is_login or names_place else None


def _carried_variables(
    project: Folder, env: Mapping[str, str], engines: Collection[str], only_reads: bool = False
) -> _Variables:
    """Raises Unavailable if a command can't have what it needs from one of them."""
    words, doubt, leads_to_data = [], "", False
    uses_file = any("sqlite" in value.lower() for value in env.values())
    for name, value in ((name, _portable(project, value)) for name, value in env.items()):
        is_data = bool(re.search(_DATA_VARIABLE, name) or re.match(r"(?!http|ws)[\w+:]+://", value))
        is_idle = (
            re.search(f"{_MACHINE_VARIABLE}|{_MACHINERY[4:]}", name) or not name.isidentifier()
        )
        if is_idle or not value or (only_reads and (is_data or re.search("‹|://", value))):
            continue
        mode, word, leads_to_data = (
            _server_of(name, value, engines),
            shlex.quote(value),
            leads_to_data or is_data,
        )
        if mode and mode in engines:
            word = throwaway_value(mode, name, value)
        elif "‹secrets" in value or (is_data and "‹" in value):
            raise Unavailable(_USES_SECRET if "‹secrets" in value else f"{_ONLY_IN_CI} ({name})")
        elif mode is not None and re.search(r"[@/](?!127\.)[\w-]+\.[a-z]", value.partition("?")[0]):
            raise Unavailable(f"{name} leads to a hosted service")
        elif mode is not None and not (uses_file and "://" not in value):
            doubt = f"CI points {name} at a server"
        elif re.search(r"[‹\n]|^/(?!tmp/)|refs/heads/|" + "|".join(TOKEN_SHAPES), value):
            word = ""
            doubt = doubt or (f"CI points {name} at a place of its own" if is_data else "")
        words += [f"{name}={word}"] if word else []
    return _Variables(words, doubt, leads_to_data)


# --- Commands that we understand ---


def _start_words(project: Folder, task: _Task, program: str, tool: Tool) -> str:
    """How we start a program that CI finds on its PATH."""
    name, language = basename(program), task.language or tool.language
    if tool.language and not node_program(project.path, name):
        language = tool.language
    if task.program and not (
        task.program.startswith("uvx") and _has_own_copy(project, name, PYTHON)
    ):
        return task.program
    if re.fullmatch(r"python[\d.]*|py", name):
        return python_program(project, "python")
    if "/" in program and not re.search(r"venv/|\.tox/|‹|^/", program):
        return program
    if language is PHP and name not in ("php", "composer"):
        return f"vendor/bin/{name}"
    if language and language.name == "rb" and name != "bundle" and project.above("Gemfile"):
        return f"bundle exec {name}"
    if language is JS and not re.fullmatch("node|bun|deno|cargo|go|shellcheck|hadolint", name):
        return js_program(project, re.sub(r"(?<=.)@.*", "", program))
    in_venv = exists(join(virtual_env(project.path, ""), "bin", name)) and project.above(".venv")
    if (language is PYTHON and not re.fullmatch("cargo|node|uv|poetry|go", name)) or in_venv:
        return python_program(project, name, standalone=not tool.package or tool.takes_files)
    return name


def _has_own_copy(project: Folder, program: str, language: Language | None) -> bool:
    """Whether a project itself installs a tool."""
    if language is PYTHON:
        listed = project.text(
            "requirements*.txt,requirements/*,*-requirements.txt,/pyproject.toml,/setup.*"
        )
        declared = re.search(
            rf"""(?m)(?:^|['"]){re.escape(program)}(?:\[\w+\])? *(?:[=<>~'"]|$)""", listed
        )
        return bool(declared) or exists(join(project.path, python_program(project, program)))
    return language is not JS or bool(
        node_program(project.path, program) or js_uses(project, program)
    )


def _kinds_of(draft: Draft) -> tuple[str, ...]:
    return (draft.kind,) if draft.kind else tool_for(draft.command).kinds or ("",)


def _lock_draft(manager: Manager, folder: str) -> Draft:
    globs = f"{manager.manifest},{manager.lock}"
    draft = Draft(globs, "filter", manager.lock_check, folder, name=LOCK, kind=LOCK)
    return draft._replace(copy=manager.check_writes)


def _row_drafts(usage: Usage, names: Sequence[str]) -> list[Draft]:
    tool = usage.tool
    drafts = list((tool.adopt or adopt_by_row)(usage))
    if PREPARE in tool.kinds:
        return [draft._replace(kind=draft.kind or PREPARE) for draft in drafts]
    if usage.whole:
        return [
            one._replace(slow=True, globs=SOURCE_GLOBS, name=re.sub(r"\s+", "-", names[-1]))
            for one in drafts
        ]
    is_build = tool.kinds == (BUILD,) or (BUILD in tool.kinds and "--release" in usage.args)
    return [one._replace(slow=True, name="") for one in drafts] if is_build else drafts


def _standard_draft(project: Folder, task: _Task, standard: Standard, command: str) -> Draft:
    """A build runs in a copy, unless its stack keeps a build folder to make it quick."""
    name = "-".join(
        word
        for word in _plain_words(task.text).split()[:2]
        if re.fullmatch(r"[\w:.-]+", word) and not exists(join(project.path, word))
    )
    is_second = standard.kind == TESTS and re.search(
        _SECOND_SUITE, " ".join([*task.names, task.text])
    )
    slow = standard.slow or standard.kind == BUILD or bool(is_second)
    copy = standard.kind == BUILD and not project.find("/*.{sln,slnx,csproj}")
    mode = "tests" if standard.kind == TESTS else "filter"
    return Draft(standard.reads, mode, command, name=name, kind=standard.kind, slow=slow, copy=copy)


def _is_installed_program(project: Folder, start: Sequence[str]) -> bool:
    """A script of the project's own may do anything, whichever tool it is named after."""
    *before, word = start
    path = _moved(project, project.folder, word)
    if before[-1:] == ["-m"]:
        return not {f"{path}.py", f"{path}/__main__.py"} & {*project.files}
    if re.fullmatch(r".*(?:env|vendor)/bin/[^/]+", word):
        is_venv = isfile(join(project.root, dirname(dirname(path)), "pyvenv.cfg"))
        return is_venv or "vendor/bin/" in word or path not in project.files
    stubs = r"(?:\./)?bin/(?:rails|rspec|rubocop|brakeman|phpunit)"
    return "/" not in word or bool(
        re.fullmatch(rf"{stubs}|.*/(?:manage\.py|mvnw|gradlew|artisan)", word)
    )


def _understood(project: Folder, task: _Task, variables: Sequence[str]) -> list[Draft]:
    """The lines for a command, if we know its program and all its options. Otherwise none."""
    for manager in MANAGERS:
        if re.match(manager.own_lock_check or "(?!)", task.text) and project.above(manager.lock):
            return [_lock_draft(manager, project.folder)]
    text, tool = _portable(project, task.text), tool_for(task.text)
    words, own = shell_words(text), shell_words(tool_call(text))
    start, args = words[: len(words) - len(own) + 1], own[1:]
    # An option about reports or caches decides nothing, so it may go if only CI has its value.
    only_in_ci = r"--[\w-]*(?:report|out|cache|log|xml|seed|temp)[\w-]*[ =](?!-)\S*‹\S*"
    args = shell_words(
        re.sub(rf"(?<!\S)(?:{tool.drops or '(?!)'}|{only_in_ci})(?!\S)", "", " ".join(args))
    )
    args = [
        one for word in args for one in ([word] if word[0] in "'\"" else with_braces_expanded(word))
    ]
    bare = re.sub(QUOTED, lambda one: one[0] if "‹" in one[0] else "", " ".join(args))
    is_plain = is_simple(text) and not re.search(
        r"[‹<>$]|(?<![^\s=])(?:~|/(?!dev/null|tmp/))", bare
    )
    if not own or not is_plain or "://" in bare or not _is_installed_program(project, start):
        return []
    if re.search(r"(?<=.)@", start[0]) and not js_uses(project, re.sub(r"(?<=.)@.*", "", start[0])):
        return []  # it would be downloaded
    program = " ".join([*variables, _start_words(project, task, start[0], tool), *start[1:]])
    if tool.names and not unknown_word(tool, own[1:] if "‹" not in text else args):
        is_second = {TESTS, BROWSER} & {*tool.kinds} and re.search(
            _SECOND_SUITE, " ".join(task.names)
        )
        return _row_drafts(Usage(project, tool, program, args, bool(is_second)), task.names)
    standard = None if tool.names else standard_for(" ".join([*start, *args]))
    return (
        [_standard_draft(project, task, standard, " ".join([program, *args]))] if standard else []
    )


class _Leaf(Record):
    """One command of a job, and what it is."""

    task: _Task
    step: _Step
    role: str
    drafts: Sequence[Draft] = ()  # its live lines
    why: str = ""  # it is not run, or it is asked about although we know it
    kind: str = ""
    feeds: bool = False  # later commands may read what it builds
    is_bound: bool = False  # it must not be run without what CI gives it

    @property
    def unit(self) -> _Task:
        """The smallest command around it that can be run by itself."""
        return self.task.calls[-2:][0]

    def is_part_of(self, call: _Task) -> bool:
        return any(one.key == call.key for one in self.task.calls)


def _checked_by_output(task: _Task) -> _Task:
    """The formatter in an idiom such as `test -z "$(gofmt -l .)"`, which fails on its output."""
    rows = ((one, tool_for(one)) for one in commands_in(task.text.replace("| xargs", ";")))
    found = (one for one, tool in rows if tool.fails_silently and FORMAT_CHECK in tool.kinds)
    return task._replace(text=next(found, task.text))


def _emits(project: Folder, task: _Task) -> bool:
    """Whether a call of tsc also builds."""
    settings = task.text + project.text("/tsconfig.json")
    is_silent = re.search(r'--noEmit(?! false)|"noEmit"\s*:\s*true', settings)
    has_output = "outDir" in task.text + project.text("/tsconfig*.json") or BUILD in task.names
    return bool(re.match(r"tsc\b", tool_call(task.text)) and has_output and not is_silent)


def _known_part(project: Folder, task: _Task) -> _Task:
    """A test runner's call without the options that we don't know, nor what may be their values."""
    tool, words = tool_for(task.text), shell_words(task.text)
    start = len(words) - len(shell_words(tool_call(task.text))) + 1
    while (unknown := unknown_word(tool, words[start:])).startswith("-") and unknown in words:
        at = words.index(unknown)
        value = "".join(words[at + 1 : at + 2])
        is_value = (
            "=" not in unknown
            and not re.match(r"-|\./", value)
            and not exists(join(project.path, value))
        )
        del words[at : at + 1 + is_value]
    return task._replace(text=" ".join(words))


def _drift_drafts_for(project: Folder, task: _Task, engines: Collection[str]) -> list[Draft]:
    with suppress(Unavailable):
        if re.search(r"manage\.py makemigrations .*--check|alembic check", task.text):
            servers = database_drafts(
                project._replace(folder=""), [project.folder], dict.fromkeys(engines, "")
            )
            return list(drift_drafts(project, servers))
    return []


def _known_leaf(project: Folder, leaf: _Leaf, engines: Collection[str]) -> _Leaf | None:
    """A leaf with its lines, if we understand it. A test runner is live up to what we don't."""
    task, tool, standard = leaf.task, tool_for(leaf.task.text), standard_for(leaf.task.text)
    runs_code = (
        standard.kind in (TESTS, BUILD)
        if standard
        else not (tool.only_reads or PREPARE in tool.kinds)
    )
    variables = _carried_variables(project, task.env, engines, only_reads=not runs_code)
    drafts = _understood(project, task, variables.words) or _drift_drafts_for(
        project, task, engines
    )
    role = _BUILDS if standard and standard.kind == BUILD else _CHECKS
    names_data = re.search(
        rf"://|{_MACHINE_PATH}|-(?:db|database|dsn|data)\b", _portable(project, task.text)
    )
    if not drafts and TESTS in tool.kinds and not names_data:
        drafts, role = _understood(project, _known_part(project, task), variables.words), _OPAQUE
    if not drafts:
        return None
    feeds = bool(standard and standard.feeds) or _emits(project, task)
    drafts = [one._replace(folder=project.folder) for one in drafts]
    if standard and project.folder and "../" in task.text:  # what it checks lies outside its folder
        place = f"cd {shlex.quote(project.folder)} && "
        drafts = [one._replace(folder="", command=place + one.command) for one in drafts]
    leaf = leaf._replace(role=role, drafts=drafts, kind=_kinds_of(drafts[0])[-1], feeds=feeds)
    return _in_doubt(leaf, variables.doubt) if variables.doubt else leaf


def _in_doubt(leaf: _Leaf, why: str) -> _Leaf:
    """A command that we know, but that lacks something here. A test runner keeps its own line."""
    if leaf.role == _CHECKS and leaf.kind == TESTS:
        drafts = [one._replace(ask=why, parts=(tool_call(one.command),)) for one in leaf.drafts]
        return leaf._replace(drafts=drafts, is_bound=True)
    return leaf._replace(role=_OPAQUE, drafts=(), why=why, is_bound=True)


def _compares(task: _Task) -> bool:
    """Whether a command looks at what has changed since the checkout."""
    return bool(re.search(r"\bgit (?:diff|status)", task.text)) and not re.search(
        r"origin/|HEAD[~^]|‹", task.text
    )


def _side_role(top: Folder, task: _Task) -> str:
    """What a command does if it is no check, or ""."""
    tool, bare = tool_for(task.text), re.sub(QUOTED, "", task.text)
    if re.search(_STARTS_SERVER, bare) and len(commands_in(task.text)) <= 3:
        return _SERVES
    if _compares(task) and re.match(r"(?:if |test |\[|!)|git.* --(?:exit-code|quiet)", task.text):
        return _COMPARES
    locks = (re.match(one.own_lock_check or "(?!)", task.text) for one in MANAGERS)
    is_known = (tool.names and not tool.verbs) or standard_for(task.text) or any(locks)
    is_elsewhere = task.folder.startswith("..") and not tool.builds_apart
    if is_elsewhere or re.search(_CANNOT_FAIL, task.text):
        return _SETS_UP
    if not (is_known or task.text.endswith(" run --files")) and _only_sets_up(top, task):
        return _SETS_UP
    return _PREPARES if re.match(_FILE_COMMAND, tool_call(task.text)) else ""


def _leaf_of(
    top: Folder, step: _Step, task: _Task, engines: Collection[str], may_rewrite: bool
) -> _Leaf:
    task = task if is_simple(task.text) else _checked_by_output(task)
    leaf = _Leaf(task, step, _side_role(top, task) or _OPAQUE, kind=_kind_by_name(task))
    project = top._replace(folder="" if tool_for(task.text).builds_apart else task.folder)
    if leaf.role != _OPAQUE:
        return leaf
    try:
        if step.refusal or "‹secrets" in task.text:
            raise Unavailable(step.refusal or _USES_SECRET)
        if not isdir(project.path) or re.search(r"[‹|\n]", project.folder):
            raise Unavailable("its folder is made by CI")
        if _rewrites(task) and not may_rewrite:
            raise Unavailable(_REWRITES)
        if known := _known_leaf(project, leaf, engines):
            return known
        if re.search(_MIGRATION, _plain_words(task.text)) and "--check" not in task.text:
            return leaf._replace(role=_MIGRATES)
        if why := _refusal_by_words(task):
            raise Unavailable(why)
        if re.search(_MACHINE_PATH, task.text.replace(top.root, ".")):
            raise Unavailable("it uses a folder of CI's machine")
        leads_to_data = _carried_variables(project, task.env, engines).lead_to_data
    except Unavailable as error:
        is_bound = str(error) == _USES_SECRET or "hosted" in str(error)
        return leaf._replace(role=_REFUSED, why=str(error), is_bound=is_bound)
    return leaf._replace(is_bound=bool(engines) or leads_to_data)


# --- Questions ---

# Files are compared with what they held before the line ran, and not with the last commit.
_KEEPS_AN_INDEX = 'export GIT_INDEX_FILE="$(mktemp -u)" && git add -A'
_HAS_CHANGED = "git add -N . && git diff --exit-code"


def _as_comment(text: str, room: int) -> str:
    text = redact(
        printable(
            re.sub(_UNKNOWN_VALUE, r"<\1>", re.sub(r"‹(\$\w+)›", r"\1", " ".join(text.split())))
        )
    )
    return (text[:room] + ("…" if text[room:] else "")).replace("|", "¦")


def _with_python(project: Folder, text: str) -> str:
    """A command in the project's Python environment, which CI has active."""
    python, first = python_program(project, "python"), text.partition(" ")[0]
    if re.fullmatch("uvx?|poetry|pdm|pipenv|npm|npx|pnpm|yarn|bun|node|go|cargo", first):
        return "UV_NO_SYNC=1 " * (first == "uv") + text
    if " run " in python:
        return "UV_NO_SYNC=1 " * python.startswith("uv") + python.removesuffix("python") + text
    if exists(join(project.path, dirname(python), first)) and "/" in python:
        return f"{dirname(python)}/{text}"
    return f'PATH="$PWD/{dirname(python)}:$PATH" {text}' if "/" in python else text


def _as_written(top: Folder, unit: _Task, folder: str, engines: Collection[str]) -> str:
    """A command of CI's, for `sh` in some folder. Raises Unavailable if it can't be had here."""
    project = top._replace(folder=unit.folder)
    text = re.sub(r"(?<![\w/.-])python[\d.]*(?= )", "python3", _portable(project, unit.text))
    text = re.sub(r"(?<![\w/.-])php[\d.]+(?= )", "php", re.sub(r"^mkdir (?!-)", "mkdir -p ", text))
    if unknown := re.search(
        rf"{_UNKNOWN_VALUE}|\$\{{?((?:GITHUB|RUNNER|CI)_\w+)", text + unit.folder
    ):
        name = unknown[1] or unknown[2]
        raise Unavailable(_USES_SECRET if is_secret(name, "A1") else f"{_ONLY_IN_CI} ({name})")
    if "\n" in text or re.search(PLACEHOLDER, text):
        raise Unavailable("it can't be written on one line")
    if redact(text) != text and "://" in text:
        raise Unavailable(_USES_SECRET)
    if not is_simple(text) or re.search(r"\{.*,.*\}|^\[\[|^source ", re.sub(QUOTED, "", text)):
        text = f"bash -ec {shlex.quote(text)}"
    command = " ".join(
        [*_carried_variables(project, unit.env, engines).words, _with_python(project, text)]
    )
    place = os.path.relpath(project.path, join(top.root, folder))
    return command if place == "." else f"(cd {shlex.quote(place)} && {command})"


def _why_unwritable(top: Folder, unit: _Task, engines: Collection[str]) -> str:
    try:
        _as_written(top, unit, "", engines)
    except Unavailable as error:
        return str(error)
    return ""


def _outermost(units: Sequence[_Task]) -> list[_Task]:
    """Some commands in their order, without those that are part of another."""
    keys = {unit.key for unit in units}
    own = (unit for unit in units if keys.isdisjoint(call.key for call in unit.calls))
    return list({unit.key: unit for unit in own}.values())


def _within(draft: Draft, paths: Sequence[str]) -> Draft:
    """A line that starts only for the changes that start its job."""
    wanted, own = [one for one in paths if one[0] != "!"], split_globs(draft.globs)
    sought = [glob for glob in own if glob[0] != "!"]

    def common(path: str, glob: str) -> list[str]:
        folder = path.removesuffix("**").removesuffix("**/*").rstrip("/")
        if glob == "*" or is_among(glob, re.sub(r"\*+", "x", path).lstrip("/")):
            return [path]
        if folder == path.rstrip("/"):
            return []
        if "/" not in glob:
            return [f"{folder}/**/{glob}".lstrip("/")]
        return (
            [glob]
            if is_among(path, re.sub(r"\*+", "x", with_braces_expanded(glob)[0]).lstrip("/"))
            or not folder
            else []
        )

    shared = [one for path in wanted for glob in sought for one in common(path, glob)] or sought
    if draft.kind == BUILD and wanted:  # what CI says of a build is better than our guess
        shared = wanted
    globs = [*shared, *(glob for glob in (*own, *paths) if glob[0] == "!")]
    return draft._replace(globs=",".join(dict.fromkeys(globs))) if paths else draft


def _question_name(asked: Iterable[_Leaf]) -> str:
    """After its scripts, or its programs, or else its steps."""

    def name_of(leaf: _Leaf) -> str:
        words = _plain_words(leaf.unit.text).removeprefix("node ").split()[:2]
        own = stem_of(words[0]) if words and is_simple(leaf.unit.text) else leaf.step.name.lower()
        return re.sub(r"[^\w:.-]+", "-", "".join(leaf.task.names[-1:]) or own)[:30].strip("-.")

    return "+".join(islice(dict.fromkeys(filter(None, map(name_of, asked))), 3)) or "script"


def _question_for(
    top: Folder, job: _CiJob, leaves: Sequence[_Leaf], engines: Collection[str]
) -> Draft:
    """One line that runs some commands of a job in turn, as CI does."""
    units = _outermost([leaf.unit for leaf in leaves])
    asked = [leaf for leaf in leaves if leaf.role == _OPAQUE] or leaves
    is_inside = len({one.folder for one in units}) == 1 and all(
        "../" not in one.text for one in units
    )
    folder = units[0].folder if is_inside else ""
    compared = {leaf.task.key for leaf in leaves if leaf.role == _COMPARES}
    texts = [
        _HAS_CHANGED if one.key in compared else _as_written(top, one, folder, engines)
        for one in units
    ]
    compares = any(_compares(leaf.task) for leaf in leaves)
    command = " && ".join([_KEEPS_AN_INDEX] * compares + texts)
    kinds = {leaf.kind for leaf in leaves}
    kind = TESTS if {TESTS, BROWSER} & kinds else asked[-1].kind or LINT
    slow = bool({BUILD, BROWSER} & kinds or (kind == TESTS and re.search(_SECOND_SUITE, command)))
    mode = "files" if job.takes_files else "tests" if kind == TESTS else "filter"
    writes = (
        compares
        or job.takes_files
        or BUILD in kinds
        or any(one.role == _PREPARES for one in leaves)
    )
    name = _question_name([one for one in asked if one.kind != BUILD] or asked)
    why = next((f"; {leaf.why}" for leaf in asked if leaf.why), "")
    draft = Draft(SOURCE_GLOBS if slow else "*", mode, command, folder, name=name, kind=kind)
    return draft._replace(slow=slow, copy=writes, ask=f"({job.source}){why}")


def _questions_for(
    top: Folder,
    job: _CiJob,
    asked: Sequence[_Leaf],
    leaves: Sequence[_Leaf],
    engines: Collection[str],
) -> list[Draft]:
    """The question for some leaves of a job, if any, with the commands that it runs."""
    asked = [leaf for leaf in asked if not _why_unwritable(top, leaf.unit, engines)]
    if not asked:
        return []
    question, units = _question_for(top, job, asked, engines), [leaf.unit for leaf in asked]
    parts = [one.task.text for one in leaves if any(map(one.is_part_of, units))]
    telling = (one for one in parts if not re.match("echo|set |printf", one))
    shown = _as_comment(_portable(top, "; ".join(telling)), 300)
    ask, texts = f"{question.ask}. It runs: {shown}", (*parts, *(unit.text for unit in units))
    writes = question.copy or any(
        re.match(_FILE_COMMAND, one) or " install" in one for one in parts
    )
    question = question._replace(ask=ask, parts=texts, connects=bool(engines), copy=writes)
    return [_within(question, job.paths)]


# --- Placing a job's steps ---


class _Omission(Record):
    """A step that gets no line."""

    name: str
    source: str
    cause: str
    counts: bool = True  # it may be a check, as opposed to a deployment or the like

    @property
    def comment(self) -> str:
        source = " ".join(printable(self.source).split())
        cause = self.cause if self.counts else self.cause + UNCOUNTED
        return f"{NOT_RUN}{_as_comment(self.name, 160)} ({source}): {cause}"


class _Placed(Record):
    """What became of one step."""

    drafts: Sequence[Draft]  # its live lines, and its job's question if it belongs to that
    omission: _Omission | None = None
    withheld: Sequence[Draft] = ()  # checks of it that no guess may bring back
    servers: Mapping[str, str] = {}  # the image of each engine that its lines need
    migrations: Sequence[Draft] = ()  # the question for what CI runs on those first
    counts: bool = False  # it may check something
    source: str = ""
    template: str = ""


def _as_named(leaves: Sequence[_Leaf]) -> Sequence[_Leaf]:
    """A script in which we know no check is what its name says: a check, or set-up."""
    roles, names = (
        {leaf.role for leaf in leaves},
        "".join(leaves[0].task.names[:1]) if leaves else "",
    )
    if roles <= {_SETS_UP, _PREPARES, _SERVES} and _kind_of_name(names) in (TESTS, LINT, TYPES):
        idle = r"echo|printf|exit|true|rm |\S+ --exit-zero|.*(?:-commit|prek) run"
        return [
            one if re.match(idle, one.task.text) else one._replace(role=_OPAQUE) for one in leaves
        ]
    sets_up = re.compile(r"v?env|setup|bootstrap|deps|\S*install\S*").fullmatch
    return [
        one._replace(role=_SETS_UP)
        if one.role == _OPAQUE and any(map(sets_up, one.task.names))
        else one
        for one in leaves
    ]


def _as_one_script(step: _Step, leaves: Sequence[_Leaf]) -> Sequence[_Leaf]:
    """A step with shell logic of its own can only be run whole, less what it installs."""
    direct = [one.task.text for one in leaves if one.role == _OPAQUE and not one.task.calls[1:]]
    unset = set(re.findall(r"‹\$(\w+)›", " ".join(direct)))
    is_own = all(
        re.search(rf"\b{name}=|(?:for|read) [^;\n]*\b{name}\b", step.task.text) for name in unset
    )
    if not is_own or (not unset and all(map(is_simple, direct))):
        return leaves
    installs = r"(?:sudo )?\S+ (?:-m pip )?(?:install|ci|sync)\b"
    kept = (one for one in statements_in(step.task.text) if not re.match(installs, one))
    whole = step.task._replace(text="; ".join(kept))

    def inside(task: _Task) -> _Task:
        return task._replace(
            calls=(whole, *(one._replace(calls=(whole, *one.calls)) for one in task.calls))
        )

    return [leaf._replace(task=inside(leaf.task)) for leaf in leaves]


def _step_leaves(top: Folder, job: _CiJob, engines: Collection[str]) -> list[_Leaf]:
    tasks = [(step, list(_unfold(top, step.task, set()))) for step in job.steps]
    # A formatter that rewrites checks something only if it is asked afterwards whether it did.
    compares = any(_compares(one) for _, own in tasks for one in own)
    leaf_of = partial(_leaf_of, top, engines=engines, may_rewrite=job.may_rewrite or compares)
    scripts = (
        _as_one_script(step, _as_named([leaf_of(step, one) for one in own])) for step, own in tasks
    )
    return list(chain.from_iterable(scripts))


def _engines_of(top: Folder, job: _CiJob) -> dict[str, str]:
    """The image of each engine that a job starts, where it names one."""
    texts = (one for step in job.steps for one in statements_in(step.task.text))
    started = [one for one in texts if re.search(_STARTS_SERVER, one)]
    modes = [*map(engine_of, started), *(engine_of(step.action) for step in job.steps)]
    for step in (
        job.steps if any("compose" in one and not engine_of(one) for one in started) else ()
    ):
        modes += engines_in_use(top, step.task.folder)
    images = {
        engine_of(one): one * bool(re.fullmatch(r"[\w./-]+:[\w.-]+", one)) for one in job.services
    }
    return {mode: images.get(mode, "") for mode in (*images, *modes) if mode}


def _with_servers_named(
    job: _CiJob, leaves: Sequence[_Leaf], engines: Collection[str]
) -> Iterator[_Leaf]:
    """Tests beside a server that we can't start are a question if we know them, or are not run.

    A script that starts a server for its own commands is asked about as a whole.
    """
    others = [basename(one).partition(":")[0] for one in job.services if not engine_of(one)]
    scripts: list[_Task] = []
    for index, leaf in enumerate(leaves):
        text, why = leaf.task.text, f"CI starts {first_few(others, 2)} for it"
        is_user = leaf.kind in (TESTS, BROWSER) or re.search(r"localhost|127\.0\.0\.1", text)
        if leaf.role == _SERVES and not (engine_of(text) or (engines and "compose" in text)):
            is_own = (
                any(one.is_part_of(leaf.unit) for one in leaves[index + 1 :])
                and "docker" not in text
            )
            scripts += [leaf.unit] * is_own
            others += [f"`{_as_comment(text, 40)}`"] * (not is_own)
        if (
            leaf.role == _SERVES
            and "docker" in text
            and not engine_of(text)
            and not leaf.step.refusal
            and (not engines or "--build" in text)
        ):
            others += [f"`{_as_comment(text, 40)}`"] * bool(engines)
            yield leaf._replace(role=_REFUSED, why="it needs containers", kind="")
        elif any(map(leaf.is_part_of, scripts)) and leaf.role in (_SERVES, _CHECKS):
            yield leaf._replace(role=_OPAQUE, drafts=())
        elif not (others and is_user and leaf.role in (_CHECKS, _OPAQUE)):
            yield leaf
        elif leaf.kind == TESTS and (row_name(text) or standard_for(text)):
            yield _in_doubt(leaf, why)
        else:
            yield leaf._replace(role=_REFUSED, drafts=(), why=why, is_bound=True)


def _with_scripts_whole(leaves: Sequence[_Leaf]) -> list[_Leaf]:
    """A script that does more than we understand is asked about, or refused, as a whole."""
    found = []
    for leaf in leaves:
        beside = [one for one in leaves if one.is_part_of(leaf.unit)]
        is_needed = (leaf.role == _PREPARES and any(one.feeds for one in beside)) or (
            leaf.role == _MIGRATES and any(one.role in (_CHECKS, _BUILDS) for one in beside)
        )
        found.append(leaf._replace(role=_OPAQUE) if is_needed else leaf)
    asked = [leaf.unit for leaf in found if leaf.role == _OPAQUE]
    refused = {id(leaf.step): leaf.why for leaf in found if leaf.role == _REFUSED}

    def placed(leaf: _Leaf) -> _Leaf:
        if (leaf.role == _BUILDS or leaf.feeds) and any(map(leaf.is_part_of, asked)):
            leaf = leaf._replace(role=_OPAQUE, drafts=() if leaf.role == _BUILDS else leaf.drafts)
        why = refused.get(id(leaf.step)) if leaf.role == _OPAQUE else None
        return leaf._replace(role=_REFUSED, why=why) if why else leaf

    return list(map(placed, found))


_PACKAGE_READERS = "publint|attw|size-limit|tsd"  # checks of what was built, not of its source


def _is_read_by(top: Folder, build: _Leaf, user: _Leaf, leaves: Sequence[_Leaf]) -> bool:
    """Whether a check may read what an earlier command builds. Only a browser reads a whole app."""
    if not (build.feeds or (build.kind == BUILD and build.role in (_BUILDS, _OPAQUE))):
        return False
    beside = (one for one in leaves if one.is_part_of(build.unit) and one.kind == BUILD)
    is_app = not build.feeds and any(
        standard_for(one.task.text) and not one.feeds for one in beside
    )
    if user.kind == BROWSER or is_app:
        return user.kind == BROWSER
    own = build.task.language, tool_for(user.task.text).language or user.task.language
    languages = {one.name for one in own if one}
    # A type checker or a linter reads only sources, unless another package has built them.
    reads_package = re.match(_PACKAGE_READERS, user.task.text)
    is_reader = user.kind in (TYPES, LINT) and (
        reads_package or workspace_of(top, user.task.folder)[1]
    )
    is_other = user.task.folder != build.task.folder or not user.is_part_of(build.unit)
    return len(languages) < 2 and bool(
        user.kind == TESTS or (is_reader and (is_other or reads_package))
    )


def _build_call(build: _Leaf, leaves: Sequence[_Leaf]) -> _Task:
    """The largest command around a build that only builds, after any check of its types."""

    def only_builds(call: _Task) -> bool:
        *first, last = (one for one in leaves if one.is_part_of(call) and one.role != _SETS_UP)
        checks = (one for one in first if not one.feeds)
        return last.feeds and all(
            one.role == _CHECKS and one.kind in (PREPARE, TYPES) for one in checks
        )

    return next(filter(only_builds, build.task.calls), build.task.calls[-1])


def _prerequisite(
    top: Folder, build: _Leaf, leaves: Sequence[_Leaf], engines: Collection[str]
) -> Draft:
    """The line that builds in place, before the checks that read its output."""
    call, project = _build_call(build, leaves), top._replace(folder=build.task.folder)
    call = build.task.calls[-1] if _why_unwritable(top, call, engines) else call
    parts = tuple(one.task.text for one in leaves if one.is_part_of(call))
    if call is build.task.calls[-1]:
        start = _start_words(project, build.task, build.task.text.split()[0], UNKNOWN_TOOL)
        call = build.task._replace(text=" ".join([start, *shell_words(build.task.text)[1:]]))
    command = _as_written(top, call, call.folder, engines)
    return Draft(
        SOURCE_GLOBS,
        "command",
        command,
        call.folder,
        name=BUILD,
        kind=PREPARE,
        parts=parts,
        connects=bool(engines),
    )


def _with_builds_first(
    top: Folder, leaves: Sequence[_Leaf], engines: Collection[str]
) -> list[_Leaf]:
    """A check runs after the whole build that it may read, or belongs to the same question."""
    found = list(leaves)
    for index, leaf in enumerate(leaves):
        builds = [
            n for n in range(index) if leaf.drafts and _is_read_by(top, leaves[n], leaf, leaves)
        ]
        # A build whose output git tracks would rewrite the person's files.
        tracked = (top._replace(folder=leaves[n].task.folder).find("/dist/*") for n in builds)
        is_compared = builds and any(one.role == _COMPARES for one in leaves[builds[0] :])
        if (
            is_compared
            or any(tracked)
            or any(leaves[n].role == _OPAQUE or not leaves[n].feeds for n in builds)
        ):
            if leaf.kind in (TESTS, BROWSER) or re.match(_PACKAGE_READERS, leaf.task.text):
                why = "it needs the build before it"
                found[index] = leaf._replace(role=_OPAQUE, drafts=(), why=why, is_bound=True)
            continue
        for n in (n for n in builds if leaves[n].role != _REFUSED):
            is_slow = leaf.drafts[0].slow and (found[n] is leaves[n] or found[n].drafts[0].slow)
            first = _prerequisite(top, leaves[n], leaves, engines)._replace(slow=is_slow)
            checks = leaves[n].drafts if leaves[n].role == _CHECKS else ()
            found[n] = leaves[n]._replace(drafts=[first, *checks])
    return found


def _asked_leaves(leaves: Sequence[_Leaf], new: Collection[int]) -> list[_Leaf]:
    """What a job's question runs: all that we don't understand, and what that may need."""
    first = next((n for n, one in enumerate(leaves) if one.role in (_OPAQUE, _BUILDS)), len(leaves))
    wanted = (
        n
        for n, one in enumerate(leaves)
        if one.role == _OPAQUE or (one.role == _COMPARES and n > first)
    )
    earlier = leaves[: max((n for n in wanted if id(leaves[n].step) in new), default=-1) + 1]
    unknown = " ".join(one.task.text for one in earlier if one.role == _OPAQUE and not one.drafts)
    compares = any(one.role == _COMPARES for one in earlier)

    def is_needed(leaf: _Leaf) -> bool:
        if leaf.role == _PREPARES:
            return not re.search(r"[‹$]|[ =][/~]", leaf.task.text + leaf.unit.text)
        if leaf.role == _BUILDS or leaf.feeds:
            return compares or all(one.kind != PREPARE for one in leaf.drafts)
        measures = "cover" in unknown and leaf.kind == TESTS and "cov" in leaf.task.calls[-1].text
        return leaf.role in (_OPAQUE, _COMPARES) or (leaf.role == _CHECKS and measures)

    return list(filter(is_needed, earlier))


def _with_note(draft: Draft, earlier: Iterable[_Leaf]) -> Draft:
    left_out = (
        one for one in earlier if one.role in (_PREPARES, _MIGRATES, _OPAQUE) and not one.drafts
    )
    texts = list(dict.fromkeys(f"`{_as_comment(one.task.text, 50)}`" for one in left_out))
    note = f"CI first runs {first_few(texts, 3)}, and this line does not"
    return draft._replace(note=note) if texts and line_of(draft).is_test else draft


_SAYS_CHECK = (
    r"(?i)check|\btest|lint|verif|valid|audit|scan|ensure|spell|vuln|analy|deny|secur|build|hog\b"
)
_IDLE_ACTION = (
    r"(?i)setup|install|toolchain|cache|checkout|artifact|login|metadata|qemu|label|comment|stale"
    r"|upload|report|publish|release|deploy|pages|codecov|coveralls|matcher|/init|autobuild|script"
    r"|filter|changed|prepare|pull-request|pre-commit|prek|harden|alls-green"
)


def _omission_of(job: _CiJob, step: _Step, leaves: Sequence[_Leaf]) -> _Omission | None:
    """What to say of a step, or of the part of it, that can't run here."""
    name = step.action.partition("@")[0]
    if not step.task.text:
        counts = not name or bool(
            re.search(_SAYS_CHECK, f"{name} {step.name}") and not job.releases
        )
        omission = _Omission(step.name or name, job.source, step.refusal, counts)
        return None if re.search(_IDLE_ACTION, name) else omission
    refused = [one for one in leaves if one.role == _REFUSED]
    if not refused:
        roles = {one.role for one in leaves}
        omission = _Omission(step.name or step.task.text, job.source, _CHANGES_DATABASE, False)
        return omission if _MIGRATES in roles and _OPAQUE not in roles else None
    first, texts = refused[0], " ".join([step.name, *(one.task.text for one in refused)])
    kinds = {one.kind for one in refused} - {"", PREPARE, BUILD if job.releases else ""}
    is_idle = first.why in (_DEPLOYS, _REWRITES) or job.releases
    counts = bool(kinds and first.why != _REWRITES) or bool(
        re.search(_SAYS_CHECK, texts) and not is_idle
    )
    text = (step.task if "for sh" in first.why else first.task.calls[0]).text
    shown = first.unit.text if any(one.drafts for one in leaves) else step.name or text
    return _Omission(shown, job.source, first.why, counts)


def _refused_where_unfit(
    top: Folder, job: _CiJob, leaves: Sequence[_Leaf], engines: Collection[str]
) -> list[_Leaf]:
    """What would be asked about or built is not run if it only serves a release, or CI's values."""

    def checked(leaf: _Leaf) -> _Leaf:
        if leaf.role not in (_OPAQUE, _BUILDS):
            return leaf
        is_release = job.releases and leaf.kind in ("", BUILD)
        why = "its job only releases" if is_release else _why_unwritable(top, leaf.unit, engines)
        drafts = leaf.drafts if leaf.kind == TESTS else ()
        return leaf._replace(role=_REFUSED, why=why, drafts=drafts) if why else leaf

    return list(map(checked, leaves))


def _job_leaves(top: Folder, job: _CiJob, engines: Collection[str]) -> tuple[_CiJob, list[_Leaf]]:
    """A job's commands, each in its place. A job that pushes and checks nothing only releases."""
    leaves = _step_leaves(top, job, engines)
    pushes = any(leaf.why == _DEPLOYS for leaf in leaves)
    is_checking = any(
        leaf.role == _CHECKS or (leaf.role == _OPAQUE and leaf.kind not in ("", BUILD))
        for leaf in leaves
    )
    job = job._replace(releases=job.releases or (pushes and not is_checking))
    leaves = list(_with_servers_named(job, leaves, engines))
    leaves = _with_scripts_whole(_refused_where_unfit(top, job, leaves, engines))
    leaves = _with_builds_first(top, leaves, engines)
    return job, _refused_where_unfit(top, job, leaves, engines)


def _own_draft(
    job: _CiJob, draft: Draft, earlier: Sequence[_Leaf], engines: Collection[str]
) -> Draft:
    """A command's line, with what its job means for it."""
    connects = bool(engines) and (line_of(draft).is_test or draft.connects or draft.kind == BUILD)
    ask = draft.ask and f"({job.source}); {draft.ask}. It runs: {_as_comment(draft.parts[0], 300)}"
    return _within(_with_note(draft, earlier), job.paths)._replace(connects=connects, ask=ask)


def _fresh_steps(
    job: _CiJob, leaves: Sequence[_Leaf], seen: set[object]
) -> list[tuple[_Step, list[_Leaf]]]:
    """The steps that no earlier job has had, nor another row of this one with other options."""
    fresh = []
    for step in job.steps:
        own = [leaf for leaf in leaves if leaf.step is step]
        tasks = [leaf.task for leaf in own if leaf.role not in (_SETS_UP, _PREPARES)]
        exact = tuple(task.key for task in tasks) if step.task.text else step.template or step.name
        rough = tuple(f"{task.folder}: {_plain_words(task.text)}" for task in tasks) or exact
        in_row, on_other_machine = (job.source, step.template, rough), "it runs on" in step.refusal
        if seen.isdisjoint([exact, *[in_row] * bool(step.template), *[rough] * on_other_machine]):
            fresh.append((step, own))
        seen.update([exact, rough, in_row])
    return fresh


def _place_job(top: Folder, job: _CiJob, seen: set[object]) -> Iterator[_Placed]:
    """The place of each step of a job that no earlier job has had."""
    engines = _engines_of(top, job)
    job, leaves = _job_leaves(top, job, engines)
    fresh = _fresh_steps(job, leaves, seen)
    asked = _asked_leaves(leaves, {id(step) for step, _ in fresh})
    has_tests = engines and any(one.kind == TESTS for one in leaves)
    migrating = [one for one in leaves if one.role == _MIGRATES and has_tests]
    question, migrations = (
        _questions_for(top, job, own, leaves, engines) for own in (asked, migrating)
    )
    firsts = [one for leaf in leaves for one in leaf.drafts if one.kind == PREPARE]
    yield _Placed(firsts, servers=engines if any(one.connects for one in firsts) else {})
    for step, own in fresh:
        drafts = [
            _own_draft(job, one, leaves[: leaves.index(leaf)], engines)
            for leaf in own
            for one in leaf.drafts
        ]
        drafts += question * any(one in asked and one.role in (_OPAQUE, _COMPARES) for one in own)
        bound = (leaf.task for leaf in own if leaf.is_bound and leaf.kind == TESTS)
        withheld = [Draft("*", "tests", task.text, task.folder, kind=TESTS) for task in bound]
        omission = _omission_of(job, step, [one for one in own if one not in migrating])
        counts = (omission and omission.counts) or any(
            one.kind != PREPARE or one.parts for one in drafts
        )
        placed = _Placed(
            drafts,
            omission,
            withheld,
            counts=bool(counts),
            source=job.source,
            template=step.template,
        )
        connects = any(one.connects for one in drafts)
        yield placed._replace(servers=engines, migrations=migrations) if connects else placed


# --- pre-commit ---


def _globs_left_out(top: Folder, reads: str, wanted: str, unwanted: Sequence[str]) -> list[str]:
    """Globs for the files that a hook's regular expressions leave out, as few as will do."""

    def is_kept(path: str) -> bool:
        return bool(re.search(wanted, path)) and not any(
            re.search(one, path) for one in unwanted if one
        )

    files = top.find(reads)
    mixed = {
        folder for path in filter(is_kept, files) for folder in path_and_parents(dirname(path))
    }
    places = (
        [one for one in path_and_parents(path) if one and one not in mixed][-1]
        for path in files
        if not is_kept(path)
    )
    return [f"!/{place}" for place in dict.fromkeys(places)]


def _hook_task(top: Folder, repository: Mapping[str, Any], hook: Mapping[str, Any]) -> _Task | None:
    """A hook as a call that needs no pre-commit, if we understand all of it."""
    name, args = str(hook.get("id")), shlex.join(map(str, as_list(hook.get("args"))))
    if repository.get("repo") == "local":
        task = _Task(f"{hook.get('entry', '')} {args}".strip())
        leaves = _step_leaves(top, _CiJob("", [_Step(task)], may_rewrite=True), ())
        own = [one for one in leaves if one.role != _SETS_UP]
        gets_files = hook.get("pass_filenames") != "false"
        lacks_files = (
            not one.task.calls[1:] and one.kind != TESTS and not one.drafts[0].takes_files
            for one in own
        )
        is_known = own and all(one.role == _CHECKS for one in own)
        return task if is_known and not (gets_files and any(lacks_files)) else None
    tool = next((one for one in TOOLS if name in one.hooks), UNKNOWN_TOOL)
    program = "".join(tool.names[:1]).partition(" ")[0]
    verb = name.partition("-")[2] if re.fullmatch(rf"{program}-(?:{VERB})", name) else ""
    call = f"{program} {verb}" if verb else "".join(tool.names[:1])
    task = _Task(f"{call} {args}".strip(), language=tool.language)
    if not program or not _understood(top, task, ()):
        return None
    if hook_program(hook_checkout(repository, hook), program):
        return task._replace(program=f"{HOOK_ENVIRONMENT}/{program}")
    return task if _has_own_copy(top, program, tool.language) else None


def _hook_jobs(top: Folder, path: str) -> Iterator[_CiJob]:
    """A job for each hook that we understand, and one that has pre-commit run the others."""
    config, others = _read_yaml(path), []
    for repository, hook in hooks_in_config(config):
        name, stages = (
            str(hook.get("id")),
            as_list(hook.get("stages") or config.get("default_stages")),
        )
        is_ours = "doneguard" in str(hook.get("entry")) or name == "no-commit-to-branch"
        if is_ours or not re.search(r"\b(?:commit|push)\b(?!-)", str(stages or "commit")):
            continue
        if task := _hook_task(top, repository, hook):
            paths: list[str] = []
            with suppress(re.error):
                unwanted = [str(config.get("exclude", "")), str(hook.get("exclude", ""))]
                reads = tool_for(task.text).reads if tool_for(task.text).takes_files else ""
                paths = _globs_left_out(top, reads, str(hook.get("files", "")), unwanted)
            yield _CiJob(f"{HOOKS_CONFIG}, hook {name}", [_Step(task)], paths, may_rewrite=True)
        elif not _refusal_by_words(_Task(str(hook.get("entry", "")))):
            others.append(name)
    if others:
        every = dict.fromkeys(str(hook.get("id")) for _, hook in hooks_in_config(config))
        uses_prek = re.search(r"\bprek\b", top.text("/pyproject.toml,requirements*.txt"))
        program = (
            "prek" if uses_prek or (which("prek") and not which("pre-commit")) else "pre-commit"
        )
        env = {"SKIP": ",".join(name for name in every if name not in others)}
        step = _Step(_Task(f"{program} run --files", env=env, names=(program,)))
        source = f"{HOOKS_CONFIG}, hooks {first_few(list(dict.fromkeys(others)), 12)}"
        yield _CiJob(source, [step], may_rewrite=True, takes_files=True)


# --- Scripts and configured tools ---

# The scripts and targets that stand for a project's checks where it has no CI.
_USUAL_SCRIPT = (
    r"(?:tests?|lint|check|types?|type-?check|format|fmt|prettier|vet|build|e2e)"
    r"(?:[:_-](?:unit|e2e|integration|types?|check|lint|format|fmt|js|ts|css))?"
)


def _script_jobs(top: Folder) -> Iterator[_CiJob]:
    """The scripts and targets with the usual names, at the root and one folder down."""
    below = {path.split("/")[0] for path in top.files if path.count("/") == 1}
    below -= {*workspace_of(top, "")[1]}
    for folder in ["", *sorted(one for one in below if not re.fullmatch(SIDE_FOLDERS, one))]:
        project = top._replace(folder=folder)
        sources = {
            "npm run": ("package.json", js_scripts(top.root, folder)),
            "composer run": (
                "composer.json",
                read_json(join(project.path, "composer.json")).get("scripts"),
            ),
            "make": ("Makefile", _read_makefile(project.text("/Makefile,/GNUmakefile"))[1]),
            "just": ("justfile", _read_justfile(project.text("/{j,J,.j}ustfile"))),
        }
        calls = {
            f"{runner} {name}": f"{join(folder, file)}, {name}"
            for runner, (file, names) in sources.items()
            for name in sorted(as_list(names), key=len)
            if re.fullmatch(_USUAL_SCRIPT, name)
        }
        if project.find("/tox.ini,/tox.toml") or "[tool.tox" in project.text("/pyproject.toml"):
            calls["tox"] = join(folder, "tox")
        for call, source in calls.items():
            yield _CiJob(source, [_Step(_Task(call, folder))], may_rewrite=True)


def _usual_drafts(project: Folder, tools: Iterable[Tool]) -> list[Draft]:
    """The lines for the usual calls of the tools that a folder has set up; one test runner."""
    found: list[Draft] = []
    for tool in sorted(
        tools,
        key=lambda one: TESTS in one.kinds and one.language is JS and not project.find(one.configs),
    ):
        calls = tool.propose(project) if tool.propose else ()
        tasks = (_with_assignments(_Task(call, project.folder)) for call in calls)
        own: list[Draft] = []
        with suppress(Unavailable):
            for task in tasks:
                own += _understood(project, task, [f"{k}={v}" for k, v in task.env.items()])
        if not any(TESTS in _kinds_of(one) for one in found) or not any(
            TESTS in _kinds_of(one) for one in own
        ):
            found += [draft._replace(folder=project.folder) for draft in own]
    return found


def _workspace_drafts(project: Folder, members: Sequence[Folder], tools: list[Tool]) -> list[Draft]:
    """The root's own check serves where it covers the members. Otherwise each has its own."""

    def of_kind(kind: str) -> tuple[list[Draft], list[Draft]]:
        fitting = [tool for tool in tools if kind in tool.kinds]
        below = [draft for member in members for draft in _usual_drafts(member, fitting)]
        return _usual_drafts(project, fitting), below

    (types, member_types), (tests, member_tests) = of_kind(TYPES), of_kind(TESTS)
    checks_files, checks_members = root_types_cover(project)
    configured = [draft for draft in tests if project.find("/{vitest,jest}.*")]
    return [
        *(types if checks_files or not member_types else ()),
        *(() if checks_members else member_types),
        *chain(*of_kind(LINT), *of_kind(FORMAT_CHECK)),
        *(configured or member_tests or tests),
        *chain(*of_kind(BROWSER)),
    ]


def _members_of(project: Folder, language: Language) -> list[Folder]:
    """The packages of the workspace in a folder."""
    globs = language.members(project.root, project.folder) if language.members else ()
    folders = (dirname(path) for path in project.files if matches(globs, path))
    return [project._replace(folder=folder) for folder in folders if folder != project.folder]


def _projects_in(top: Folder, language: Language) -> list[Folder]:
    """The projects of one language at the root and one folder down, apart from members."""
    below = {path.split("/")[0] for path in top.files if "/" in path}
    below -= {member.folder for member in _members_of(top, language)}
    usable = (
        one for one in below if not re.fullmatch(SIDE_FOLDERS + r"|@.*|.*[|{\n\\].*", one, re.S)
    )
    folders = (top._replace(folder=folder) for folder in ("", *sorted(usable)))
    found = [project for project in folders if project.find(language.markers)]
    if found and not found[0].folder and not language.nests:
        return found[:1]
    return found or ([top] if top.find(language.loose_sources) else [])


def _configured_drafts(top: Folder) -> Iterator[Draft]:
    samples = r"(^|/)_*(examples?|fixtures|templates?)"
    for language in LANGUAGES.values():
        tools = [tool for tool in TOOLS if tool.language is language and tool not in GENERATORS]
        for project in _projects_in(top, language):
            members = [
                one for one in _members_of(project, language) if not re.search(samples, one.folder)
            ]
            yield from (
                _workspace_drafts(project, members, tools)
                if members
                else _usual_drafts(project, tools)
            )


# --- Proposed lines ---

_MAX_VARIANTS = 3


class Proposal(Record):
    """What `init` would write."""

    drafts: list[Draft]
    omissions: list[_Omission]
    steps: list[list[Draft] | None]  # of CI and pre-commit: the lines of each, if it can run here


_OTHER_CI_FILES = (
    *(".circleci/config.yml", ".travis.yml", "azure-pipelines.yml", "Jenkinsfile", ".buildkite"),
    *(".woodpecker", ".woodpecker.yml", ".drone.yml", "bitbucket-pipelines.yml", ".cirrus.yml"),
)


def _ci_jobs(top: Folder) -> list[_CiJob]:
    """The jobs of all the files that say what a change must pass. The main workflow leads."""
    home = work_tree_top(top.root) or top.root
    folder = join(home, ".github", "workflows")
    names = [name for name in names_in(folder) if name.endswith((".yml", ".yaml"))]
    names = [name for name in names if stem_of(name) != "copilot-setup-steps"]  # an agent's machine
    names.sort(key=lambda name: not re.match(r"(?:ci|tests?|main|build|linux|maven)\b", name))
    files = {join(folder, name): _github_jobs for name in names}
    files.update(
        {join(home, ".gitlab-ci.yml"): _gitlab_jobs, join(top.root, HOOKS_CONFIG): _hook_jobs}
    )
    jobs: list[_CiJob] = []
    for path in filter(isfile, files):
        try:
            jobs += list(files[path](top, path))
        except UserError as error:
            why = f"{_UNREAD}: {str(error).partition('be read: ')[2]}"
            jobs.append(_CiJob("the whole file", [_Step(_Task(""), basename(path), why)]))
    for name in (name for name in _OTHER_CI_FILES if exists(join(home, name))):
        why = f"{_UNREAD}: only GitHub's and GitLab's files are"
        jobs.append(_CiJob("the whole file", [_Step(_Task(""), name, why)]))
    return sorted(jobs, key=lambda job: (job.may_rewrite, job.rank))


def _placed_steps(top: Folder, jobs: Iterable[_CiJob]) -> list[_Placed]:
    distinct: dict[str, _CiJob] = {}
    for job in jobs:
        distinct.setdefault(
            digest(job.source, [(one.task[:3], one.refusal) for one in job.steps]), job
        )
    seen: set[object] = {()}
    return [placed for job in distinct.values() for placed in _place_job(top, job, seen)]


def _language_of_draft(draft: Draft) -> Language | None:
    return tool_for(draft.command).language or launcher_language(draft.command)


def _is_related(first: Draft, second: Draft) -> bool:
    """Whether two lines may check the same code. One whose tool has no row may check any."""
    languages = {language.name for one in (first, second) if (language := _language_of_draft(one))}
    outer, inner = sorted([first.folder, second.folder], key=len)
    return len(languages) < 2 and is_under(inner, outer)


def _adds_a_kind(draft: Draft, known: Iterable[Draft]) -> bool:
    """Whether a line checks in a way that none of some others does. A second suite is a kind."""
    related = [one for one in known if _is_related(draft, one)]
    if draft.kind == BUILD and any(one.kind == PREPARE and one.name == BUILD for one in related):
        return False
    # A linter of every file, such as a spelling check, doesn't stand for that of a language.
    near = (
        one
        for one in related
        if one.slow == draft.slow
        and (one.kind != LINT or _language_of_draft(draft) is None or one.globs != "*")
    )
    # A check at the root of a workspace need not reach the members, but we take it that it does.
    return not set(_kinds_of(draft)[-1:]) <= {kind for one in near for kind in _kinds_of(one)}


def _check_key(draft: Draft) -> tuple[str, str]:
    """What two calls of one check share, whatever their variables and their order of options."""
    only_shows = r" (?:--no-cov(?:erage)?|--capture=\w+|--verbose|-n \w+)(?!\S)"
    words = shell_words(re.sub(only_shows, "", tool_call(draft.command)))
    own = " ".join([basename("".join(words[:1])), *sorted(words[1:])])
    return draft.folder, f"{ASK}{draft.command}" if draft.ask else own


def _use_of(draft: Draft) -> object:
    """What the lines share that are one check with other options."""
    row = "" if draft.ask else row_name(draft.command)
    return (draft.folder, row, draft.name) if row else _check_key(draft)


def _merged(drafts: Iterable[Draft]) -> tuple[list[Draft], list[Draft]]:
    """One line for each check, and the variants of it that are too many and have a question."""
    by_key: dict[tuple[str, str], Draft] = {}
    for draft in drafts:
        first = by_key.setdefault(_check_key(draft), draft)
        if draft.kind == PREPARE and first.slow:
            by_key[_check_key(draft)] = draft
        elif "!" not in first.globs + draft.globs:
            globs = dict.fromkeys(split_globs(f"{first.globs},{draft.globs}"))
            by_key[_check_key(draft)] = first._replace(
                globs="*" if "*" in globs else ",".join(globs)
            )
    variants: dict[object, list[Draft]] = {}
    built = {
        (one.folder, part) for one in by_key.values() if one.kind == PREPARE for part in one.parts
    }
    for draft in by_key.values():
        if (
            draft.ask
            or draft.kind != BUILD
            or (draft.folder, tool_call(draft.command)) not in built
        ):
            variants.setdefault(_use_of(draft), []).append(draft)
    kept, surplus = [], []
    for first, *others in variants.values():
        is_costly = TESTS in _kinds_of(first) or tool_for(first.command).lane
        chosen = [] if first.kind == PREPARE else others[1 - _MAX_VARIANTS :]
        kept += [first, *(one._replace(slow=True) if is_costly else one for one in chosen)]
        if rest := [one for one in others if one not in chosen and first.kind != PREPARE]:
            texts = tuple(
                re.sub(r" \{\w+\}", "", one.command.replace("{test_dirs}", "./...")) for one in rest
            )
            shown = _as_comment("; ".join(texts), 300)
            ask = f"(CI); it has {len(rest)} more variants. It runs: {shown}"
            mode, name = (
                "tests" if line_of(first).is_test else "filter",
                f"{first.name or tool_name(first.command).split()[-1]}-variants",
            )
            kept.append(
                first._replace(command=" && ".join(texts), mode=mode, name=name, slow=True, ask=ask)
            )
            surplus += rest
    return kept, surplus


def _fallback_steps(top: Folder, ci: Sequence[_Placed], has_ci: bool) -> list[_Placed]:
    """The kinds of check that CI leaves out: from the scripts, and then from the tools' own rows.

    A CI that we can read decides about lint, format and builds, so then only tests and types come.
    """
    in_ci = [one for step in ci for one in (*step.drafts, *step.withheld) if not one.ask]
    known = list(in_ci)

    def is_wanted(draft: Draft, others: Sequence[Draft]) -> bool:
        if has_ci and (draft.ask or draft.slow or _kinds_of(draft)[-1] not in (TESTS, TYPES)):
            return False
        return _use_of(draft) not in map(_use_of, known) and _adds_a_kind(draft, others)

    found = []
    for step in _placed_steps(top, _script_jobs(top)):
        drafts = [one for one in step.drafts if is_wanted(one, in_ci)]
        known += [*(one for one in drafts if not one.ask), *step.withheld]
        found.append(step._replace(drafts=drafts, omission=None if has_ci else step.omission))
    usual = [one for one in _configured_drafts(top) if is_wanted(one, known)]
    # CI leaves a side folder in another language alone.
    languages = [*map(_language_of_draft, in_ci)] if has_ci else LANGUAGES.values()
    found.append(
        _Placed([one for one in usual if not one.folder or _language_of_draft(one) in languages])
    )
    return [_with_servers_guessed(top, step) for step in found]


def _with_servers_guessed(top: Folder, step: _Placed) -> _Placed:
    """Tests that CI does not run get the servers that their folder uses by default."""
    used = {one: engines_in_use(top, one.folder) for one in step.drafts if line_of(one).is_test}
    drafts = [one._replace(connects=bool(used.get(one))) for one in step.drafts]
    return step._replace(drafts=drafts, servers=dict.fromkeys(chain(*used.values()), ""))


def _generator_drafts(top: Folder, drafts: Sequence[Draft]) -> Iterator[Draft]:
    """What must be generated before the JavaScript lines can be believed."""
    packages = sorted({"", *workspace_of(top, "")[1], *(one.folder for one in drafts)})
    if any(_language_of_draft(one) is JS and FORMAT_CHECK not in _kinds_of(one) for one in drafts):
        for folder in packages:
            yield from _usual_drafts(top._replace(folder=folder), GENERATORS)


def _lock_drafts(top: Folder) -> Iterator[Draft]:
    """A line for each lock file in git, which checks it against its manifests."""
    for manager in (manager for manager in MANAGERS if manager.lock_check):
        for path in top.find(f"/{manager.lock},/*/{manager.lock}"):
            text = as_text((read_bytes(join(top.root, path), 64 * MB) or b"")[:500])
            if text and manager.lock_sign in text and not re.fullmatch(SIDE_FOLDERS, dirname(path)):
                yield _lock_draft(manager, dirname(path))


def _server_drafts(top: Folder, steps: Sequence[_Placed]) -> list[Draft]:
    """A line for each server. Where we know no migration, the project's own is a question."""
    tested = {one.folder for step in steps for one in step.drafts if one.connects}
    images = dict(pair for step in reversed(steps) for pair in step.servers.items())
    drafts = database_drafts(
        top, tested, dict(sorted(images.items(), key=lambda one: [*ENGINES].index(one[0])))
    )
    for server in [one for one in drafts if one.note][:1]:
        usual = r"(db[:-])?migrat(e|ion:run)(:up|:deploy|:latest|:db)?", r"(db[:-])?seed(:db|:run)?"
        scripts = js_scripts(top.root, server.folder)
        names = (next(filter(re.compile(one).fullmatch, scripts), "") for one in usual)
        calls = [_Step(_Task(f"npm run -s {name}", server.folder)) for name in names if name]
        job = _CiJob(join(server.folder, "package.json"), calls)
        leaves = _step_leaves(top, job, images)
        offers = chain(
            *(step.migrations for step in steps), _questions_for(top, job, leaves, leaves, images)
        )
        for offer in islice(offers, 1):
            drafts.append(offer._replace(mode=server.mode, name="migrate", slow=False, copy=False))
    return drafts


def _with_names(drafts: Sequence[Draft]) -> list[Draft]:
    """Each line under a name that no other has in its folder."""
    named: list[Draft] = []
    for draft in drafts:
        default, row = line_of(draft._replace(name="")).name, row_name(draft.command)
        usual = row if row and row.split()[-1] not in ("check", "run") else default
        wanted = draft.name or usual
        base = (
            wanted
            if wanted == default and not draft.ask
            else re.sub(r"[^\w:.+-]+", "-", wanted).strip("-")
        )
        taken = {line_of(one).name for one in named if one.folder == draft.folder}
        numbered = (f"{base.replace(' ', '-')}-{number}" for number in range(2, len(drafts) + 2))
        name = next(one for one in chain([base], numbered) if one not in taken)
        is_default = not draft.ask and (name == default or line_of(draft).is_database)
        named.append(draft._replace(name="" if is_default else name))
    return named


def _shortened_workspace(top: Folder, drafts: Sequence[Draft]) -> list[Draft]:
    """One `@package.json` line in place of the same line in four or more members of a workspace."""
    members, packages = workspace_of(top, "")[1], list(map(dirname, top.find("package.json")))
    groups: dict[Draft, list[str]] = {}
    for draft in drafts:
        is_plain = draft.folder in members and "/" not in draft.globs and draft.kind != PREPARE
        groups.setdefault(draft._replace(folder="@package.json") if is_plain else draft, []).append(
            draft.folder
        )
    short = []
    for draft, folders in groups.items():
        tops = sorted({folder.split("/")[0] for folder in folders})
        others = [one for one in packages if one.split("/")[0] in tops and one not in folders]
        if len(folders) < 4 or len(others) > len(folders):
            short += [draft._replace(folder=folder) for folder in folders]
            continue
        # It also starts for a change in a package that one of these depends on.
        homes = "{" + ",".join(tops) + "}" if tops[1:] else tops[0]
        globs = [f"{homes}/**/{glob}" for glob in split_globs(draft.globs)]
        short += (
            [draft._replace(globs=",".join([*globs, *(f"!{one}/**" for one in others)]))]
            if not others or draft.takes_files and not line_of(draft).is_test
            else [draft._replace(folder=folder) for folder in folders]
        )
    return short


def _running_order(draft: Draft) -> tuple[int, bool, bool]:
    """Prerequisites, then what needs no database, the databases and the rest; slow ones last."""
    line = line_of(draft)
    place = 2 if line.is_database else 3 if draft.connects else int(draft.kind != PREPARE)
    return place, draft.slow, line.is_test


def _with_generated_inputs(drafts: Sequence[Draft]) -> list[Draft]:
    """A type check also starts for the files from which its types are generated."""
    inputs = {
        one.globs
        for one in drafts
        if one.kind == PREPARE and one.globs.count(".") == 1 and "{" not in one.globs
    }
    typed = [one for one in drafts if TYPES in _kinds_of(one) and _language_of_draft(one) is JS]
    return [
        one._replace(globs=",".join([one.globs, *sorted(inputs)])) if one in typed else one
        for one in drafts
    ]


def _worth_naming(steps: Sequence[_Placed]) -> list[_Omission]:
    """Each omission once. Of a job that checks nothing, the first stands for all."""
    checking = {step.source for step in steps if step.counts}
    found: dict[object, _Omission] = {}
    for one in (step.omission for step in steps if step.omission):
        found.setdefault((one.source, one.source in checking and one.name), one)
    return list(found.values()) if checking else []


def _extra_drafts(top: Folder, servers: Sequence[Draft]) -> Iterator[Draft | _Omission]:
    """The checks of lock files and of migrations, which every project gets that has them."""
    locks = list(_lock_drafts(top))
    is_shared = len({one.folder for one in locks}) < len(locks)
    for lock in locks:
        yield (
            lock._replace(name=f"{tool_name(lock.command).split()[0]}-lock") if is_shared else lock
        )
    for project in _projects_in(top, PYTHON):
        try:
            yield from drift_drafts(project, servers)
        except Unavailable as error:
            yield _Omission(str(error), "migrations", "it might reach a real database")


def propose_lines(tree: Tree) -> Proposal:
    """The lines that `init` proposes, in the order that they should run."""
    top = project_of(tree)
    ci = _placed_steps(top, _ci_jobs(top))
    omissions = _worth_naming(ci)
    is_read = not any(one.cause.startswith(_UNREAD) for one in omissions)
    has_ci = is_read and any(
        step.drafts and step.counts and HOOKS_CONFIG not in step.source for step in ci
    )
    others = _fallback_steps(top, ci, has_ci)
    servers = _server_drafts(top, [*ci, *others])
    extras = list(_extra_drafts(top, servers))
    drafts = [draft for step in (*ci, *others) for draft in step.drafts]
    drafts, surplus = _merged(
        [
            *_generator_drafts(top, drafts),
            *drafts,
            *(one for one in extras if isinstance(one, Draft)),
        ]
    )
    named_already = {one.name for one in omissions}
    more = (one for one in (*_worth_naming(others), *extras) if isinstance(one, _Omission))
    omissions += [one for one in more if one.counts and one.name not in named_already]
    named = _with_names(sorted([*_with_generated_inputs(drafts), *servers], key=_running_order))
    final = {_check_key(draft): draft for draft in named}

    # The rows of a matrix are one step, and so are all the hooks.
    steps: dict[object, list[Draft] | None] = {}
    for number, step in enumerate(one for one in ci if one.counts):
        key = (
            HOOKS_CONFIG if HOOKS_CONFIG in step.source else (step.source, step.template or number)
        )
        own, others_of_it = (
            [final[one] for one in map(_check_key, step.drafts) if one in final],
            steps.get(key, []),
        )
        is_left_out = (step.omission and step.omission.counts) or set(step.drafts) & set(surplus)
        steps[key] = None if is_left_out or others_of_it is None else others_of_it + own
    lines = [Draft("*", "cheats", "-"), *_shortened_workspace(top, named)]
    return Proposal(lines, omissions, list(steps.values()))


# --- Set-up steps ---


class SetupStep(Record):
    """A step of a workflow that prepares the machine: an action and its inputs, or a script."""

    script: str = ""
    folder: str = ""  # from the top of the work tree
    action: str = ""
    inputs: Mapping[str, str] = {}


def _setup_step(top: Folder, step: _Step) -> SetupStep | None:
    """A step that only installs, and needs nothing that only its own job has."""
    if re.search(r"(?i)setup|install|toolchain", step.action):
        given = {
            k: "stable" if k == "toolchain" and "‹" in v else v for k, v in step.inputs.items()
        }
        unusable = "‹|^(?:download|artifact)"  # no job of ours hands files over
        inputs = {k: v for k, v in given.items() if v and not re.search(unusable, f"{k} {v}")}
        return SetupStep(action=step.action, inputs=inputs)
    task = step.task
    installs = r"\b(?:install\S*|sync|ci|i|corepack|download|restore|rustup|deps\.get|pub get)\b"
    installs += r"|^(?:cp|yarn) ?"
    if step.refusal or re.search(r"‹|(?:commit|prek) run", task.text + task.folder):
        return None
    roles = {leaf.role for leaf in _step_leaves(top, _CiJob("", [step]), ())}
    if not re.search(installs, task.text) or not roles <= {_SETS_UP, _PREPARES}:
        return None
    home = work_tree_top(top.root) or top.root
    return SetupStep(task.text.strip(), os.path.relpath(join(top.root, task.folder), home))


def own_setup_steps(top: Folder) -> list[SetupStep]:
    """The set-up of the GitHub job with the most checks, and of others that check other folders."""
    on_github = (
        job for job in _ci_jobs(top) if not re.search(r"gitlab-ci|pre-commit-c", job.source)
    )
    jobs = [
        (job, [d for one in _placed_steps(top, [job]) for d in one.drafts]) for job in on_github
    ]
    found: list[SetupStep] = []
    covered: set[object] = set()
    for job, drafts in sorted(jobs, key=lambda pair: -len(pair[1])):
        places = {
            (one.folder, getattr(tool_for(one.command).language, "name", "")) for one in drafts
        }
        steps = (_setup_step(top, step) for step in job.steps if places - covered)
        for step in filter(None, steps):
            actions = {one.action.partition("@")[0] for one in found} - {""}
            found += [step] * (step not in found and step.action.partition("@")[0] not in actions)
        covered |= places
    return found


# === Setup ===
#
# What `init` writes and what `doctor` says. `updated_config` adds the proposed lines to a config
# without touching the person's own, and `with_answers` settles its questions. Each other thing that
# `init` can install has a function that adds it, and one that removes it.

# --- Updating a config ---

CONFIG_HEADER = """\
# doneguard runs these checks on what changed. One check a line; `doneguard doctor` says what each \
one lacks.
#   globs    which changes start it, with commas between them; ! excludes
#   dir      where it runs; @NAME is each nearest folder that holds NAME
#   mode     files, filter, tests, command, e2e, cheats, receipt or a database; then \
timeout=SECONDS, name=NAME
#   command  runs under sh
"""


_FOOTER = "# `doneguard init --update` keeps these lines in step with CI, unless you edit them: "
_NOTE, _DECLINED = "# note: ", " You said no."
_MAX_GLOBS_WIDTH = 40


def config_lines(drafts: Sequence[Draft]) -> list[str]:
    rows = [draft.columns for draft in drafts]
    lengths = ([len(row[column]) for row in rows] for column in range(3))
    widths = [
        max((one for one in column if one <= _MAX_GLOBS_WIDTH), default=0) for column in lengths
    ]
    return [" | ".join([*map(str.ljust, row, widths), row[3]]) for row in rows]


def _is_same_check(line: Line, draft: Draft) -> bool:
    """Whether a line of the user's already does a draft's job, however it has been edited."""
    wanted = line_of(draft)
    if wanted.mode.scans or (wanted.is_database and not draft.ask):
        return line.mode == wanted.mode
    has_row = wanted.tool is not UNKNOWN_TOOL and not draft.ask
    same_tool = wanted.tool is line.tool if has_row else wanted.command == line.command
    uses = {(one.is_test, one.compare, one.slow and bool(draft.name)) for one in (wanted, line)}
    is_numbered = has_row and re.search(r"-\d+$", wanted.name)
    same_place = line.folder == wanted.folder or "@" in (line.folder[:1], wanted.folder[:1])
    return (
        wanted.name == line.name or (same_tool and len(uses) == 1 and not is_numbered)
    ) and same_place


def coverage_of(proposal: Proposal, text: str) -> tuple[int, str]:
    """How many steps of CI a config's live lines run in full, as a number and in words."""
    lines = parse_config(text)
    runnable = (drafts for drafts in proposal.steps if drafts is not None)
    count = sum(
        all(any(_is_same_check(one, draft) for one in lines) for draft in drafts)
        for drafts in runnable
    )
    return count, f"{count} of {count_of(len(proposal.steps), 'CI step')}"


def _line_or_comment(text: str) -> Line | None:
    """The check on a line of the config, even if it is commented out."""
    with suppress(UserError):
        return parse_line(text.lstrip("\ufeff# \t"))
    return None


def _fingerprint(line: Line) -> str:
    options = line.name, line.timeout, line.image, line.slow, line.copy, line.compare, line.early
    return digest(line.globs, line.folder, line.mode.name, line.command, options + line.allow)[:4]


def _mark_of(draft: Draft) -> str:
    return "?" * bool(draft.ask) + _fingerprint(line_of(draft))


def _footer_of(proposal: Proposal) -> list[str]:
    """What is left out, and a record by which an update tells our lines from the person's."""
    noted = (one for one in proposal.drafts if one.note)
    rows = [f"{_NOTE}{line_of(one).name}: {one.note}" for one in noted]
    rows += [omission.comment for omission in proposal.omissions]
    return [*dict.fromkeys(rows), _FOOTER + " ".join(map(_mark_of, proposal.drafts))]


class Update(Record):
    """A config brought up to date."""

    text: str
    added: list[Draft]
    dropped: list[Line]  # lines that we wrote, and that CI no longer has
    demoted: list[Line]  # live lines that we wrote, and that are questions now


def _is_asked_about(line: Line, questions: Iterable[Draft]) -> bool:
    """Whether a line runs a part of some question, and we don't understand it."""

    def words(command: str) -> list[str]:
        return [
            word
            for word in shell_words(tool_call(command))
            if word not in ("-s", "--ignore-scripts")
        ]

    own = [
        words(one) for one in commands_in(line.command) if not (row_name(one) or standard_for(one))
    ]
    is_offered = line.mode.holds == COMMAND and line.command != "-"
    return is_offered and any(words(part) in own for one in questions for part in one.parts)


def _outdated_rows(
    rows: Sequence[str], marks: Collection[str], drafts: Sequence[Draft]
) -> dict[int, Line]:
    """The rows that are as `init` wrote them, and that it would not write now.

    A config that `init` began without CI has no marks, so there we go by what a line runs.
    """
    current, questions = set(map(_mark_of, drafts)), [one for one in drafts if one.ask]
    is_unmarked = not marks and "".join(rows).startswith(CONFIG_HEADER[:40])
    found = {}
    for index, row in enumerate(rows):
        line, is_live = _line_or_comment(row), row.lstrip()[:1] != "#"
        if line and "?" + _fingerprint(line) in marks:
            is_accepted = is_live and any(one.command == line.command for one in drafts)
            is_outdated = "?" + _fingerprint(line) not in current and not is_accepted
        elif line and is_live and is_unmarked:
            is_edited = re.search(r"(?i)\b(?:timeout|early)=", row.split("|")[2])
            is_outdated = not is_edited and _is_asked_about(line, questions)
        else:
            is_outdated = bool(line and is_live and _fingerprint(line) in {*marks} - current)
        found.update({index: line} if line and is_outdated else {})
    return found


def updated_config(text: str, proposal: Proposal) -> Update:
    """Put each missing line in above those that should follow it, and renew what we wrote.

    A line that the person has edited, commented out, deleted or accepted stays that way.
    """
    newline, drafts, bom = newline_of(text), proposal.drafts, "\ufeff" * text.startswith("\ufeff")
    rows = text.lstrip("\ufeff").splitlines(True)
    rows = rows[:-1] + [row if row.endswith(("\n", "\r")) else row + newline for row in rows[-1:]]
    marks = {
        mark for row in rows if row.startswith(_FOOTER) for mark in row[len(_FOOTER) :].split()
    }
    outdated = _outdated_rows(rows, marks, drafts)
    was_live = [line for index, line in outdated.items() if rows[index][:1] != "#"]
    rows = [
        row
        for index, row in enumerate(rows)
        if index not in outdated and not row.startswith((NOT_RUN, _NOTE, _FOOTER))
        if not (row.startswith(ASK) and index + 1 in outdated)
    ]
    known = [line for line in map(_line_or_comment, rows) if line]
    had = marks.union(f"?{mark}" for mark in marks.difference(map(_fingerprint, was_live)))
    unseen = (draft for draft in drafts if _mark_of(draft) not in had)
    new = [draft for draft in unseen if not any(_is_same_check(line, draft) for line in known)]
    aligned = iter(config_lines([draft for draft in new if not draft.ask]))
    for draft in new:
        at = _place_for_draft(rows, draft, drafts[drafts.index(draft) + 1 :])
        own = (
            [f"{ASK}{draft.name} {draft.ask}", "# " + " | ".join(draft.columns)]
            if draft.ask
            else [next(aligned)]
        )
        rows[at:at] = [row + newline for row in own]
    updated = bom + "".join([*rows, *(row + newline for row in _footer_of(proposal))])
    demoted = [line for line in was_live if _is_asked_about(line, (one for one in new if one.ask))]
    dropped = [line for line in was_live if line not in demoted]
    return Update(text if updated.rstrip() == text.rstrip() else updated, new, dropped, demoted)


def _place_for_draft(rows: Sequence[str], draft: Draft, later: Sequence[Draft]) -> int:
    """The row before which a new line belongs."""
    wanted = line_of(draft)
    is_static = not (wanted.is_test or wanted.is_database or draft.connects)
    for index, row in enumerate(rows):
        is_line = not row.lstrip().startswith("#") or rows[index - 1].startswith(ASK)
        line = _line_or_comment(row) if is_line else None
        must_lead = line and (wanted.mode.scans or (is_static and line.is_database))
        if line and (must_lead or any(_is_same_check(line, other) for other in later)):
            # A comment right above a line belongs to it, unless it is the head of the file.
            above = enumerate(reversed(rows[:index]))
            own = next(
                (n for n, one in above if one.lstrip()[:1] != "#" or _line_or_comment(one)), None
            )
            return index - (own if own is not None else rows[index - 1].startswith(ASK))
    return len(rows)


class Question(Record):
    """A line of a config that waits for the person's answer."""

    about: str
    row: str


_QUESTION = rf"(?<![^\r\n]){ASK}([^\r\n]*)(\r\n?|\n)# ?([^\r\n]*)"


def open_questions(text: str) -> list[Question]:
    found = (Question(about, row) for about, _, row in re.findall(_QUESTION, text))
    return [one for one in found if _line_or_comment(one.row) and not one.about.endswith(_DECLINED)]


def with_answers(text: str, answers: Mapping[Question, bool | None]) -> str:
    def settled(match: re.Match[str]) -> str:
        about, newline, row = match.groups()
        answer = answers.get(Question(about, row))
        if answer is None:
            return match[0]
        return (
            f"{ASK}{about}{newline}{row}" if answer else f"{ASK}{about}{_DECLINED}{newline}# {row}"
        )

    return re.sub(_QUESTION, settled, text)


# --- Git hook ---

_GIT_HOOK = """\
#!/bin/sh
# Written by `doneguard init git`; `doneguard uninstall git` removes it.
{guard}\
command -v doneguard >/dev/null || \
{{ echo "doneguard is not on PATH: this commit was not checked" >&2; exit 0; }}
exec doneguard check --staged
"""


def _git_hook_path(root: str) -> str:
    top = work_tree_top(root)
    if not top or not which("git"):
        raise UserError(f"{root} is not in a git repository, so there is no place for a git hook")
    return os.path.normpath(
        join(top, git_line(top, "rev-parse", "--git-path", "hooks"), "pre-commit")
    )


_MANAGED_MARK = f"# {WRITTEN_BY} git`"
_LEFTHOOK_CONFIG = r"\.?lefthook(-local)?\.(?:ya?ml|toml|jsonc?)"


_PRE_COMMIT_ENTRY = """\
- repo: local
  hooks:
    - id: doneguard
      name: doneguard
      entry: {}
      language: system
      pass_filenames: false
      always_run: true
"""


def _husky_script(root: str) -> str:
    """The script that people edit, if husky has the hooks. Version 9 generates another in `_`."""
    folder = dirname(_git_hook_path(root))
    folder = dirname(folder) if basename(folder) == "_" else folder
    return join(folder, "pre-commit") if basename(folder) == ".husky" else ""


def _lefthook_configs(top: str) -> list[str]:
    return [join(top, name) for name in names_in(top) if re.fullmatch(_LEFTHOOK_CONFIG, name)]


def _files_run_at_commit(root: str) -> list[str]:
    """The git hook, and the files through which the manager that wrote it finds what to run."""
    path, top = _git_hook_path(root), work_tree_top(root)
    text = read_text(path)
    return [
        _husky_script(root) or path,
        *(_lefthook_configs(top) if "lefthook" in text else ()),
        *([join(top, HOOKS_CONFIG)] if re.search(r"pre-commit\.com|\bprek\b", text) else ()),
        *([path + ".legacy"] if "pre-commit.com" in text else ()),
    ]


def _has_git_hook(root: str) -> bool:
    texts = (read_text(path) for path in _files_run_at_commit(root))
    return any(re.search(r"(?m)^[^#\n]*doneguard check", text) for text in texts)


def _plain_git_hook(root: str, top: str) -> str:
    guard = f"cd ./{shlex.quote(relative(root, top))} || exit 0\n" if root != top else ""
    main = '"$(git rev-parse --git-common-dir)"/../' + shlex.quote(
        relative(join(root, CONFIG), top)
    )
    guard += (
        f"[ -f {CONFIG} ] || [ -f {main} ] || exit 0 # a branch or a repository without checks\n"
    )
    return _GIT_HOOK.format(guard=guard)


def _managed_command(root: str, top: str) -> str:
    """A manager's files are shared, and a colleague without doneguard must be able to commit."""
    place = f"cd ./{shlex.quote(relative(root, top))} && " if root != top else ""
    return (
        f"if command -v doneguard >/dev/null; then ({place}doneguard check --staged) || exit 1; fi"
    )


def _with_script_line(text: str | None, command: str) -> str:
    """A line at a script's end, or before the one that ends it."""
    rows = (text or "#!/usr/bin/env sh\n").rstrip("\r\n").splitlines()
    ends = (number for number, row in enumerate(rows) if re.match(r"(?:exec|exit)\b", row))
    rows.insert(next(ends, len(rows)), f"{command} {_MANAGED_MARK}")
    return newline_of(text or "").join([*rows, ""])


def _with_yaml_entry(text: str, keys: Sequence[str], entry: str) -> str:
    """Some lines below nested keys of a YAML text, which are added where they are missing."""
    rows, at, margin = text.splitlines(), 0, ""
    for key in keys:
        block = takewhile(re.compile(rf"{margin}|\s*(?:#|$)").match, rows[at:])
        found = next((n for n, row in enumerate(block) if row.startswith(f"{margin}{key}:")), None)
        if found is None:
            found = 0 if margin else len(rows)
            rows.insert(at + found, f"{margin}{key}:")
        at += found + 1
        below = next((row for row in rows[at:] if row.strip()[:1] not in ("", "#")), "")
        own = below[: len(below) - len(below.lstrip())]
        margin = own if len(own) > len(margin) or below[len(own) :][:2] == "- " else margin + "  "
    rows[at:at] = (f"{margin}{row} {_MANAGED_MARK}" for row in entry.splitlines())
    return newline_of(text).join([*rows, ""])


def _with_managed_entry(path: str, keys: Sequence[str], entry: str) -> dict[str, str]:
    text = _with_yaml_entry(exact_text(path) or "", keys, entry)
    try:
        parse_yaml(text.lstrip("\ufeff"))
    except ValueError as error:
        raise UserError(f"{path} is left alone, because we can't add to it: {error}") from None
    return {path: text}


def hook_git(root: str, options: SetupOptions) -> Setup:
    """Under a hook manager our line goes where its reinstall leaves it."""
    path, top = _git_hook_path(root), work_tree_top(root)
    text, command, plain = read_text(path), _managed_command(root, top), _plain_git_hook(root, top)
    if _has_git_hook(root):
        return Setup({})
    if script := _husky_script(root):
        return Setup({script: _with_script_line(exact_text(script), command)})
    if (configs := _lefthook_configs(top)) and (not text or "lefthook" in text):
        name = ".lefthook-local.yml" if basename(configs[0])[0] == "." else "lefthook-local.yml"
        local = next((one for one in configs if re.search(r"-local\.ya?ml", one)), join(top, name))
        entry = f"doneguard:\n  run: {json.dumps(command)}"
        files = _with_managed_entry(local, ["pre-commit", "commands"], entry)
        # Until lefthook writes a hook for this event, ours serves.
        return Setup({**files, **kept_out_of_git(local), **({} if text else {path: plain})})
    if "pre-commit.com" in text and not os.path.lexists(path + ".legacy"):
        return Setup({path + ".legacy": plain})  # pre-commit runs this before its own hooks
    if re.search(r"pre-commit\.com|\bprek\b", text):
        entry = _PRE_COMMIT_ENTRY.format(json.dumps(shlex.join(["sh", "-c", command])))
        step = f"Stage {HOOKS_CONFIG} with your next commit."
        return Setup(_with_managed_entry(join(top, HOOKS_CONFIG), ["repos"], entry), step)
    if os.path.lexists(path):
        advice = "Add this line to it: doneguard check --staged"
        raise UserError(f"{path} is left alone: it is another hook. {advice}")
    return Setup({path: plain})


def unhook_git(root: str) -> dict[str, str | None]:
    top = work_tree_top(root)
    if not top or not which("git"):
        return {}
    hook = _git_hook_path(root)
    paths = [hook, hook + ".legacy", hook + ".old", _husky_script(root), join(top, HOOKS_CONFIG)]
    # Each line of our own hook, and the line that we put into a manager's file.
    ours = (
        r"cd \./.* exit 0$|\[ -f \.doneguard|command -v doneguard|exec doneguard|.*# " + WRITTEN_BY
    )
    files: dict[str, str | None] = {}
    for path in (one for one in (*paths, *_lefthook_configs(top)) if WRITTEN_BY in read_text(one)):
        rows = [row for row in (exact_text(path) or "").splitlines(True) if not re.match(ours, row)]
        is_idle = all(re.fullmatch(r"#!.*|pre-commit:|commands:|", row.strip()) for row in rows)
        files[path] = None if is_idle else "".join(rows)
    return files


# --- Rules ---

_RULES = """\
<!-- doneguard:start -->
## Before you say that you are done

Run `doneguard check`, and fix what it reports. \
Do not skip, delete or weaken a test or a check to make it pass.
<!-- doneguard:end -->
"""
_RULES_MARKED = r"<!-- doneguard:start -->.*?<!-- doneguard:end -->(?:\r?\n)?"
# The line break above the block goes with it, unless that would join two lines.
_RULES_BLOCK = rf"(?s)(?:(?<=\n)\r?\n|\r?\n(?={_RULES_MARKED}\Z))?{_RULES_MARKED}"


def add_rules(root: str, options: SetupOptions) -> Setup:
    path = join(root, "AGENTS.md")
    text = exact_text(path)
    return Setup(
        {} if re.search(_RULES_BLOCK, text or "") else {path: with_paragraph(text, _RULES)}
    )


def remove_rules(root: str) -> dict[str, str | None]:
    path = join(root, "AGENTS.md")
    found = re.search(_RULES_BLOCK, read_text(path))
    return {path: re.sub(_RULES_BLOCK, "", exact_text(path) or "") or None} if found else {}


# --- Workflow ---

_WORKFLOW_PATH = ".github/workflows/doneguard.yml"
ALLOW_LABEL = "doneguard: allow"
_PLACEHOLDER_SOURCE = "git+https://example.com/REPLACE-ME/doneguard.git"
_WORKFLOW = """\
name: doneguard
on:
  pull_request:
    # The label `doneguard: allow` lets shortcuts through.
    types: [opened, synchronize, reopened, labeled, unlabeled]
  push:
    branches: [{branch}]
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
        run: |
          if [ -n "$BASE" ]; then set -- --base "origin/$BASE"; else set -- --all; fi
          doneguard report --strict "$@" >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: doneguard-evidence
          path: {evidence}
          include-hidden-files: true
          if-no-files-found: ignore
"""


def _install_record(name: str) -> str | None:
    """A file that the installer left about this copy: "" if it left none, and None if this copy was
    not installed.
    """
    folder = join(dirname(os.path.abspath(__file__)), f"doneguard-{__version__}.dist-info")
    return read_text(folder, name) if isdir(folder) else None


def _install_source() -> str:
    """What pip needs to install this same doneguard on another machine, without any password in its
    URL.
    """
    record = _install_record("direct_url.json")
    if record == "":
        return f"doneguard=={__version__}"
    origin = jsonc_object(record or "")
    url = re.sub(r"(?<=://)(?!git@)[^/]*@", "", str(origin.get("url", "file:")))
    if url.startswith("file:"):
        return _PLACEHOLDER_SOURCE
    return f"git+{url}@{value_at(origin, 'vcs_info', 'commit_id')}" if "vcs_info" in origin else url


def _default_branch(top: str) -> str:
    if not top:
        return "main"
    remote = git_line(top, "symbolic-ref", "--quiet", "--short", "refs/remotes/origin/HEAD")
    usual = (name for name in ("main", "master") if has_commit(top, f"refs/heads/{name}"))
    return (
        remote.partition("/")[2]
        or next(usual, "")
        or git_line(top, "branch", "--show-current")
        or "main"
    )


def _manager_in(project: Folder, language: Language) -> Manager | None:
    managers = (one for one in MANAGERS if one.language == language.name)
    return next(
        (one for one in managers if any(project.find("/" + name) for name in one.fresh_installs)),
        None,
    )


def _environment_for(project: Folder, lines: Sequence[Line]) -> str:
    """The virtual environment that a folder's lines name, or that they need on PATH, or ""."""
    named = (re.search(r"(?<![\w./-])([\w./-]*env[\w.-]*)/bin/", line.command) for line in lines)
    manager = _manager_in(project, PYTHON)
    is_managed = (
        manager
        and manager.run
        and all(manager.run in one.command or one.tool.language is not PYTHON for one in lines)
    )
    needs_one = not is_managed and (manager or any(line.tool.language is PYTHON for line in lines))
    return next((found[1] for found in named if found), ".venv" if needs_one else "")


def _python_tools(project: Folder, lines: Sequence[Line], venv: str) -> list[str]:
    """What pip must install for some lines.

    One that the project does not declare is pinned as it is here.
    """
    own = (line for line in lines if " run " not in line.command.partition(line.program)[0])
    packages = {
        line.tool.package or (line.program if f"{venv}/bin/{line.program}" in line.command else "")
        for line in own
    }
    return [
        pinned_requirement(project, venv, name)
        for name in sorted(packages - {"", "python", "python3"})
    ]


def _install_commands(project: Folder, lines: Sequence[Line], own: str) -> Iterator[str]:
    """What a fresh machine runs in one folder for some lines, after the project's `own` steps."""
    # A workspace's root installs its members' packages, so a member needs only its browser.
    is_member = project.folder in workspace_of(project, project.folder)[1]
    venv = _environment_for(project, lines)
    for language in LANGUAGES.values():
        manager = None if is_member and language is JS else _manager_in(project, language)
        is_done = (
            manager and re.search(manager.own_install, own) and not re.search("venv|--system", own)
        )
        if manager and not is_done:
            ways = (way for name, way in manager.fresh_installs.items() if project.find("/" + name))
            command = next(ways)
            wanted = pip_arguments(
                project, any(re.search(r"sphinx|mkdocs|docs?\b", one.command) for one in lines)
            )
            if "REQUIREMENTS" not in command or wanted:
                yield command.replace("REQUIREMENTS", wanted)
    if venv and (packages := _python_tools(project, lines, venv)):
        # A package manager may have cleared pip out of the environment.
        yield "python -m ensurepip >/dev/null"
        yield f"python -m pip install {shlex.join(packages)}"
    for tool in (tool for tool in TOOLS if tool.fresh_install):
        if any(line.tool is tool for line in lines) or (
            BROWSER in tool.kinds and project.find("/" + tool.configs)
        ):
            yield tool.fresh_install
    if any(line.mode.keeps_evidence and line.tool.language is PYTHON for line in lines):
        yield f"{python_program(project, 'playwright')} install --with-deps"
    if any(re.search(r"\bpre-commit\b", line.command) for line in lines):
        yield "command -v pre-commit || pipx install pre-commit\npre-commit install-hooks"


def _machine_commands(project: Folder, lines: Sequence[Line]) -> Iterator[str]:
    """What must be there before anything is installed: the managers, and the environment."""
    managers = (_manager_in(project, language) for language in LANGUAGES.values())
    yield from (one.bootstrap for one in managers if one and one.bootstrap)
    if venv := _environment_for(project, lines):
        home = f'"$PWD/{venv}"'
        yield f"[ -d {venv} ] || python3 -m venv {venv}"
        yield f'echo {home}/bin >> "$GITHUB_PATH"'


def _step_text(step: SetupStep) -> str:
    if step.action:
        inputs = "".join(f"\n    {key}: {json.dumps(value)}" for key, value in step.inputs.items())
        return f"- uses: {step.action}" + (inputs and f"\n  with:{inputs}")
    script = step.script.replace("\n", "\n    ")
    return f"- working-directory: {json.dumps(step.folder or '.')}\n  run: |\n    {script}"


def _setup_for(tree: Tree, lines: Sequence[Line]) -> Iterator[SetupStep]:
    """The project's own set-up steps, and around them what they leave out for our lines."""
    top, now = project_of(tree), take_snapshot(tree)
    own = own_setup_steps(top)
    yield from (step for step in own if step.action)
    if top.find("/package.json,/*/package.json") and not any(
        "setup-node" in one.action or one.action[:1] == "." for one in own
    ):
        yield SetupStep(
            action="actions/setup-node@v5",
            inputs={"node-version": "24", "package-manager-cache": "false"},
        )
    folders = {line: folders_of(tree, now, line) for line in lines}
    for folder in sorted({""}.union(*folders.values())):
        project, place = top._replace(folder=folder), os.path.normpath(join(tree.prefix, folder))
        here = [line for line in lines if folder in folders[line]]
        # A step belongs to the folder that it runs in, or else to the root.
        known = {
            os.path.normpath(join(tree.prefix, one)) for found in folders.values() for one in found
        }
        steps = [
            one
            for one in own
            if one.script and (one.folder == place or (not folder and one.folder not in known))
        ]
        first = list(_machine_commands(project, here))
        last = list(_install_commands(project, here, "\n".join(step.script for step in steps)))
        venv = _environment_for(project, here)
        active = (
            f". {venv}/bin/activate\nexport UV_PROJECT_ENVIRONMENT=$VIRTUAL_ENV\n" if venv else ""
        )
        yield from [SetupStep("\n".join(first), place)] if first else []
        yield from (
            one._replace(script=active + one.script) if one.folder == place else one
            for one in steps
        )
        yield from [SetupStep(active + "\n".join(last), place)] if last else []


def _workflow_steps(tree: Tree, lines: Sequence[Line]) -> Iterator[str]:
    yield from map(_step_text, _setup_for(tree, lines))
    source = _install_source()
    is_placeholder = source == _PLACEHOLDER_SOURCE
    mark = " # PLACEHOLDER: put the git URL of doneguard here" if is_placeholder else ""
    yield f"- name: Install doneguard\n  run: pipx install {shlex.quote(source)}{mark}"


def _owners_path(top: str) -> str:
    paths = [join(top, folder, "CODEOWNERS") for folder in (".github", "", "docs")]
    return next(filter(exists, paths), paths[0])


def _workflow_path(tree: Tree) -> str:
    """The usual name, unless another project of the repository has taken it."""
    own = _WORKFLOW_PATH.replace(
        ".yml", f"-{re.sub(r'[^A-Za-z0-9]+', '-', tree.prefix or 'root')}.yml"
    )
    owner = re.search(
        r'name: Check\s+working-directory: (".*")', read_text(tree.top or tree.root, _WORKFLOW_PATH)
    )
    taken = owner and owner[1] != json.dumps(tree.prefix or ".")
    return own if taken or exists(join(tree.top or tree.root, own)) else _WORKFLOW_PATH


def _without_owner(tree: Tree, text: str) -> str:
    rules = rf"/.*doneguard\.conf .*\n/{re.escape(_workflow_path(tree))} .*\n"
    return re.sub(rf"(?:(?<=\n)\r?\n)?# {WRITTEN_BY} github`\r?\n{rules}", "", text)


def _with_owner(tree: Tree, owner: str) -> dict[str, str]:
    if not re.fullmatch(r"@[\w-]+(/[\w.-]+)?|[^\s@]+@[\w.-]+", owner):
        raise UserError(f"--owner takes @NAME, @ORG/TEAM or an email address, not '{owner}'")
    path = _owners_path(tree.top or tree.root)
    owned = (name.replace(" ", "\\ ") for name in (join(tree.prefix, CONFIG), _workflow_path(tree)))
    rules = "".join(f"/{name} {owner}\n" for name in owned)
    return {
        path: with_paragraph(
            _without_owner(tree, exact_text(path) or ""), f"# {WRITTEN_BY} github`\n{rules}"
        )
    }


def add_workflow(root: str, options: SetupOptions) -> Setup:
    tree, lines = open_tree(root), load_config(join(root, CONFIG))
    steps = re.sub(r"(?m)^", " " * 6, "\n".join(_workflow_steps(tree, lines)))
    places = {"root": tree.prefix or ".", "evidence": join(tree.prefix, ".doneguard/evidence")}
    places["branch"] = _default_branch(tree.top)
    text = _WORKFLOW.format(
        steps=steps, **{name: json.dumps(path) for name, path in places.items()}
    )
    files = unless_edited(
        {
            join(tree.top or root, _workflow_path(tree)): with_signature_line(
                text, "github", "# {}\n"
            )
        }
    )
    step = "Read the workflow, and see that it installs all that your checks need."
    if _PLACEHOLDER_SOURCE in text:
        step += (
            " This doneguard came from a local path, "
            "so put its git URL where the workflow says PLACEHOLDER."
        )
    for line in (line for line in lines if line.mode.wants_receipt):
        step += (
            " Before its check, add the step `doneguard capture --label "
            f"{shlex.quote(line.command)} -- COMMAND`."
        )
    return Setup({**files, **(_with_owner(tree, options.owner) if options.owner else {})}, step)


def remove_workflow(root: str) -> dict[str, str | None]:
    tree = open_tree(root)
    owners = _owners_path(tree.top or root)
    files: dict[str, str | None] = dict.fromkeys(
        filter(is_unedited, [join(tree.top or root, _workflow_path(tree))])
    )
    if _without_owner(tree, read_text(owners)) != read_text(owners):
        files[owners] = _without_owner(tree, exact_text(owners) or "") or None
    return files


def is_allowed_by_label() -> bool:
    labels = value_at(read_json(os.environ.get("GITHUB_EVENT_PATH", "")), "pull_request", "labels")
    return any(str(value_at(label, "name")).lower() == ALLOW_LABEL for label in as_list(labels))


# --- Skills ---

_MARKDOWN_COMMENT = "<!-- {} -->\n"
_SKILL = """\
---
name: doneguard
description: Prove that a coding task is done. Use when you start a change, \
and again before you say it is finished.
---

1. Turn the request into criteria that someone could observe: an input, an action, a result. Add
   those of DOD.md.
2. Map each criterion to the check or the test that would fail without it. `.doneguard.conf` lists
   the checks.
3. Where none would, add the smallest test that does. `doneguard check --prove` names tests that
   prove nothing.
4. Run `doneguard check`, and fix the code. Never skip, delete or weaken a test or a check to get a
   pass.
5. Run any other command that you rely on as `doneguard capture --label NAME -- COMMAND`, after your
   last edit.
6. For a larger change, ask `doneguard-reviewer`. Give it the request, `git diff HEAD` and
   `doneguard gate --json`.
   If you have no such agent, go through `reviewer.md` in this folder yourself.
7. End with each criterion and its evidence, then an honest list of what is unverified, and why.

"""
_REVIEWER_SUMMARY = (
    "Read-only audit of a change before it is called done. Give it the request, "
    "the diff and the receipts."
)
_REVIEWER = """\
You audit a change. You read, and never edit a file or run a command that writes. Your evidence is
the request, the diff, the files and the receipts (the output of `doneguard gate --json`). Ask for
any of them that you lack.

- Completeness: is every part of the request and of DOD.md there, with no stub or TODO in its place?
- Test quality: would each new test fail without the change? Was any test skipped, removed or
  weakened?
- Regressions: which callers, data and settings does the change reach, and does a check cover them?
- End-to-end proof: was the feature used as a person would use it, with the real database or
  browser?
- Claims: does each "it passes" have a fresh receipt? A stale, missing or skipped one proves
  nothing.

List each finding with its file and line, the worst first. End with what you could not verify.

"""
_DEFINITION = """\
# Definition of done

- Every part of the request works, and was tried the way that a person would use it.
- New behaviour has a test that fails without it. No test or check was skipped, removed or weakened.
{checks}
- The docs say what the code now does.
- The last message lists what was not verified.

"""


def _reviewer_text(path: str, read_only: str) -> str:
    if path.endswith(".toml"):
        fields = f'name = "doneguard-reviewer"\ndescription = "{_REVIEWER_SUMMARY}"\n{read_only}\n'
        return with_signature_line(
            f"{fields}developer_instructions = '''\n{_REVIEWER}'''\n", "--skills", "# {}\n"
        )
    heading = (
        f"---\nname: doneguard-reviewer\ndescription: {_REVIEWER_SUMMARY}\n{read_only}\n---\n\n"
    )
    return with_signature_line(heading + _REVIEWER, "--skills", _MARKDOWN_COMMENT)


def _skill_files(root: str, agents: Iterable[Agent]) -> dict[str, str]:
    files = {}
    for agent in agents:
        for name, text in (("SKILL.md", _SKILL), ("reviewer.md", _REVIEWER)):
            files[join(root, agent.skills, "doneguard", name)] = with_signature_line(
                text, "--skills", _MARKDOWN_COMMENT
            )
        if agent.reviewer:
            files[join(root, agent.reviewer[0])] = _reviewer_text(*agent.reviewer)
    return files


def add_skills(root: str, options: SetupOptions) -> Setup:
    agents = [
        agent
        for name, agent in AGENTS.items()
        if name in options.agents or installed_hooks(root, agent)
    ]
    files = unless_edited(_skill_files(root, agents or [AGENTS["claude"]]))
    lines = load_config(join(root, CONFIG))
    names = ", ".join(
        dict.fromkeys(line.name for line in lines if not line.mode.scans and not line.is_database)
    )
    checks = [f"- `doneguard check` passes: {names}." if names else "- `doneguard check` passes."]
    if any(line.is_database for line in lines):
        checks.append("- A change to the schema comes with its migration.")
    if any(line.mode.keeps_evidence for line in lines):
        checks.append("- A change to a page has a browser test.")
    if not os.path.lexists(join(root, DOD)):
        files[join(root, DOD)] = with_signature_line(
            _DEFINITION.format(checks="\n".join(checks)), "--skills", _MARKDOWN_COMMENT
        )
    return Setup(
        files, f"Edit {DOD} to say what done means here. The agent gets it when a session starts."
    )


def remove_skills(root: str) -> dict[str, str | None]:
    return dict.fromkeys(
        filter(is_unedited, [*_skill_files(root, AGENTS.values()), join(root, DOD)])
    )


# --- Doctor ---

_SHELL_WORDS = r"cd|test|\[|true|false|exit|echo|if|for|while|case|set|export|\.|:|!|[({].*"


class Advice(Record):
    """One row of what `doctor` or `gate` says."""

    subject: str
    state: str
    remedy: str = ""  # empty when all is well
    is_absent: bool = False  # it is not there, and need not be


def _missing_package(project: Folder, command: str) -> tuple[str, str] | None:
    """The first `npx` tool of a command that is not installed, and the command that brings it."""
    managers = [manager for manager in MANAGERS if manager.language == JS.name]
    in_use = (one for one in managers if any(map(project.above, one.fresh_installs)))
    for tool in re.findall(NPX, command):
        if not node_program(project.path, tool):
            remedy = next((manager.install for manager in in_use), f"{managers[-1].add} {tool}")
            return f"node_modules/.bin/{tool}", remedy
    return None


def _install_advice(program: str) -> str:
    if "vendor/bin/" in program:
        return "composer install"
    if re.fullmatch(r"\S*venv/bin/\S+", program):
        return f"{dirname(program)}/python -m pip install {basename(program)}"
    if package := tool_for(program).package:
        return f"python3 -m pip install {package}"
    return f"install {program}, and put it on the PATH that the agent starts with"


def missing_program(root: str, folder: str, command: str) -> tuple[str, str] | None:
    """The first program that a command needs and lacks, and the command that brings it."""
    project = Folder(root, folder, ())
    if missing := _missing_package(project, command):
        return missing
    try:
        command = with_hook_programs(command, project.path)
    except Unavailable:
        return tool_name(command), "pre-commit install-hooks"
    first = next((word for word in shell_words(command) if not re.match(r"\w+=", word)), "").strip(
        "'\""
    )
    first = "node" if first == "npx" else first
    present = os.access(join(project.path, first), os.X_OK) if "/" in first else which(first)
    if not present and not re.fullmatch(_SHELL_WORDS, first):
        return first, _install_advice(first)
    module = tool_name(command)
    if tool_for(command) is not UNKNOWN_TOOL and f"{first} -m {module}" in command:
        probe = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({module!r}))"
        if run_process([first, "-c", probe], project.path, {}, deadline_in(30)).code:
            return module, f"{first} -m pip install {module}"
    manager, tool = MANAGER_NAMED.get(first), "python" if "python -" in command else module
    if (
        not manager
        or " run " not in command
        or not manager.run
        or exists(join(virtual_env(project.path, command), "bin", tool))
    ):
        return None
    lock = read_text(project.path, project.above(manager.lock))
    is_unlocked = lock and tool != "python" and f'"{tool}"' not in lock
    return tool, f"{manager.add} {tool}" if is_unlocked else manager.install


def _database_advice(label: str, engine: Engine, image: str) -> Advice:
    """Which server would run. Nothing is pulled or started."""
    if which("docker") and run_process(["docker", "version"], "/", {}, deadline_in(10)).code == 0:
        return Advice(label, f"runs {image} in Docker")
    try:
        launch = installed_command(Server(engine, 0, ""), image, NO_DOCKER)
    except Unavailable as error:
        return Advice(label, str(error), "start Docker, or install the server")
    return Advice(label, f"runs {launch.origin}")


def _line_advice(tree: Tree, now: Snapshot, line: Line) -> Advice:
    label = f"{line.name} ({line.folder})" if line.folder else line.name
    if line.mode.holds != COMMAND:
        return Advice(label, "needs nothing")
    for folder in sorted(folders_of(tree, now, line)):
        if not isdir(join(tree.root, folder)):
            return Advice(
                label, f"the folder {folder} does not exist", f"correct its dir in {CONFIG}"
            )
        if line.command != "-" and (missing := missing_program(tree.root, folder, line.command)):
            program, remedy = missing
            remedy = f"cd {shlex.quote(folder)} && {remedy}" if folder else remedy
            return Advice(label, f"{program} is missing", remedy)
    if engine := line.mode.engine:
        return _database_advice(label, engine, line.image or engine.image)
    if not any(map(line.covers, all_versions(tree, now))):
        return Advice(label, "ready, but no file matches its globs and dir yet")
    return Advice(label, f"needs {line.program}: found" if line.tool.names else "ready")


def _planted_failure_fault(root: str, name: str, handler: Mapping[str, Any]) -> str:
    """Run an installed stop hook on a throwaway project that must be blocked. "" if it is."""
    agent = AGENTS[name]
    written = (value_at(handler, *key.split(".")) for key in COMMAND_KEYS)
    command = next(
        filter(None, written), f"doneguard verify --agent {name}"
    )  # as a plugin calls it
    with scratch_folder() as scratch:
        project = join(scratch, "project")
        check = "*.txt | . | files name=planted | echo work.txt:1:BROKEN; false\n"
        write_file(join(project, CONFIG), check)
        write_file(join(project, "work.txt"), "BROKEN\n")
        payload = {"session_id": "doctor", "cwd": project, **dict.fromkeys(agent.signs[:1], "")}
        write_file(join(scratch, "payload"), json.dumps(payload))
        env = {"XDG_STATE_HOME": scratch, "CLAUDE_PROJECT_DIR": root}
        with open(join(scratch, "payload")) as stdin:
            argv, streams = ["/bin/sh", "-c", command], {"stdin": stdin, "stderr": subprocess.PIPE}
            ended = run_process(argv, root, env, deadline_in(60), 0, **streams)
    reply, wanted = jsonc_object(as_text(ended.out)), json.loads(agent.block.replace("TEXT", '""'))
    is_block = all(key in reply and value in ("", reply[key]) for key, value in wanted.items())
    if is_block and "work.txt:1:BROKEN" in as_text(ended.out) and ended.code == 0:
        return ""
    said = as_text(ended.err or ended.out).strip().rpartition("\n")[2]
    return redact(said)[:200] or "it said nothing"


def _agent_advice(root: str, name: str, wanted: bool) -> Advice:
    agent, home = AGENTS[name], os.path.expanduser("~")
    through_claude = agent.reads_claude and installed_hooks(
        hooks_folder(root, agent), AGENTS["claude"]
    )
    hooks = installed_hooks(root, agent) or through_claude or {}
    if "stop" not in hooks:
        remedy = f"doneguard init {name}" if wanted or hooks else ""
        return Advice(agent.title, "not hooked", remedy, is_absent=True)
    fired = changed_at(join(open_tree(root).store, "fired", name))
    state = "hooked" if installed_hooks(root, agent) else "hooked through Claude Code's settings"
    state += f", last fired {time_ago(fired)}" if fired else ", never fired"
    if off := switched_off(root, agent) or switched_off(home, agent):
        return Advice(
            agent.title, f"{state}, but hooks are switched off", f"switch them on in {off}"
        )
    if agent.trust and (listing := read_text(home, agent.trust[0])):
        path, pattern = agent.trust
        if not any(
            re.search(pattern.replace("FOLDER", '"' + re.escape(up)), listing)
            for up in path_and_parents(root)
        ):
            return Advice(
                agent.title, f"{state}, but ~/{path} leaves this folder untrusted", agent.step
            )
    if fault := _planted_failure_fault(root, name, hooks["stop"]):
        again = f"`doneguard uninstall {name}` and `doneguard init {name}`"
        remedy = f"put doneguard on PATH, or run {again}"
        return Advice(
            agent.title, f"{state}, but it let a planted failure through: {fault}", remedy
        )
    return Advice(agent.title, f"blocks a planted failure; {state}")


def path_advice() -> Advice:
    if found := which("doneguard"):
        return Advice("doneguard", f"on PATH ({found})")
    remedy = "install it with `pipx install` or `uv tool install`"
    return Advice("doneguard", "not on PATH, so the hooks can't run", remedy)


def _version_advice() -> Advice:
    """Only a copy that came from a package index asks that index for a newer one."""
    if _install_record("direct_url.json") != "":
        return Advice(
            "version", f"{__version__}, not from a package index, so no newer one was looked for"
        )
    from http.client import HTTPException
    from urllib.request import urlopen

    index = (
        os.environ.get("PIP_INDEX_URL")
        or os.environ.get("UV_DEFAULT_INDEX")
        or "https://pypi.org/simple"
    )
    try:
        with urlopen(f"{index.rstrip('/')}/doneguard/", timeout=3) as response:
            released = re.findall(
                r"doneguard-(\d+(?:\.\d+)+)(?:-py|\.tar)", as_text(response.read(MB))
            )
    except (OSError, ValueError, HTTPException):
        released = []
    if not released:
        return Advice("version", f"{__version__}; the package index did not answer with a release")
    newest = max(
        [__version__, *released], key=lambda version: [int(part) for part in version.split(".")]
    )
    news = (
        "the newest"
        if newest == __version__
        else f"and {newest} is out: `pipx upgrade doneguard` brings it"
    )
    return Advice("version", f"{__version__}, {news}")


def _ci_advice(tree: Tree, source: str) -> Iterator[Advice]:
    """How much of CI the config covers, what it leaves out, and whether CI has changed since."""
    proposal, text = propose_lines(tree), read_config(source)
    update, remedy = updated_config(text, proposal), "doneguard init --update"
    for line in update.demoted:
        state = f"runs unasked what doneguard does not understand: {line.command}"
        yield Advice(line.name, state, f"{remedy}, which makes it a question")
    changes = [f"{line_of(draft).name} is new or differs" for draft in update.added]
    changes += [f"{line.name} is gone or differs" for line in update.dropped if not update.added]
    changes += ["a step is left out" for one in proposal.omissions if one.comment not in text][:1]
    if changes and (proposal.steps or update.dropped):
        yield Advice("CI", f"has changed: {', '.join(changes[:8])}", remedy)
    elif proposal.steps:
        covered, state = coverage_of(proposal, text)
        yield Advice("CI", f"the lines cover {state}", is_absent=covered < len(proposal.steps))
    for question in open_questions(text):
        yield Advice("question", question.about, is_absent=True)
    for comment in dict.fromkeys(omission.comment for omission in proposal.omissions):
        yield Advice("not run", comment.removeprefix(NOT_RUN), is_absent=True)


_WITHOUT_FENCE = {
    FILES: "a copy gets dependencies of its own, and only calls that just read start early",
    NETWORK: "only calls that just read start early",
    PORTS: "nothing runs below a database line while a server listens on its usual port",
    SOCKETS: "a check below a database line can reach your server by its socket",
}


def _fence_advice() -> Iterator[Advice]:
    if kinds := list(filter(can_fence, _WITHOUT_FENCE)):
        on_linux = f"Landlock {landlock_version()}" if FILES in kinds else "seccomp"
        means = "sandbox-exec" if sys.platform == "darwin" else on_linux
        yield Advice("fence", f"{means} refuses {', '.join(kinds)}")
    for kind, effect in _WITHOUT_FENCE.items():
        if kind not in kinds:
            yield Advice("fence", f"none for {kind}, so {effect}", is_absent=True)


def all_advice(tree: Tree, source: str) -> list[Advice]:
    lines, now = load_config(source), take_snapshot(tree)
    advice = [_line_advice(tree, now, line) for line in lines]
    if not lines:
        advice.append(Advice(CONFIG, "has no checks", "doneguard init --update"))
    for label, state in always_skipped(tree).items():
        if label.partition(" (")[0] in {line.name for line in lines}:
            remedy = f"see why with `doneguard check --all --only {shlex.quote(label)}`"
            advice.append(Advice(label, state, remedy))
    advice += _ci_advice(tree, source)
    hooked = [name for name, agent in AGENTS.items() if installed_hooks(tree.root, agent)]
    git_hook = tree.top and _has_git_hook(tree.root)
    names = [name for name in AGENTS if name in {*hooked, *agents_found(tree.root)}] or ["claude"]
    advice += [_agent_advice(tree.root, name, wanted=not hooked and not git_hook) for name in names]
    others = ", ".join(name for name in AGENTS if name not in names)
    advice.append(Advice("other agents", f"not found or hooked: {others}", is_absent=True))
    state = "installed" if git_hook else "not installed; `doneguard init git` adds it"
    advice.append(Advice("git hook", state, is_absent=not git_hook))
    return [*advice, *_fence_advice(), path_advice(), _version_advice()]


def advice_text(advice: Sequence[Advice]) -> str:
    width = max(len(one.subject) for one in advice)
    rows = []
    for one in advice:
        sign = "✗" if one.remedy else "-" if one.is_absent else "✓"
        rows.append(one_line(f"{sign} {one.subject:<{width}}  {one.state}"))
        if one.remedy:
            rows.append(f"    To mend it: {one.remedy}")
    return "\n".join(rows)


# === Commands ===
#
# The command line. Each command's options stand beside its handler, and `_COMMANDS` lists them all.
# The hooks bypass the parser, because they start on every turn. Only `main` picks an exit code,
# behind the one error boundary.

# --- Check commands ---


def _cli_option(*flags: str, **settings: Any) -> tuple[tuple[str, ...], dict[str, Any]]:
    return flags, settings


def _cli_switch(flag: str, text: str) -> tuple[tuple[str, ...], dict[str, Any]]:
    return _cli_option(flag, action="store_true", help=text)


def _current_project() -> tuple[Tree, str]:
    found = locate_project(os.path.realpath("."), {})
    if not found:
        raise UserError(f"there is no {CONFIG} here or above. `doneguard init` writes one.")
    return open_tree(found[0]), found[1]


def _scope_since_base(tree: Tree, now: Snapshot, base: str | None) -> Scope:
    if base is not None and not tree.top:
        raise UserError("--base needs a git repository")
    if base is None:
        return scope_between(tree, before_next_commit(tree, now.head), now)
    return scope_between(tree, [at_commit(merge_base(tree.top, base))], now)


def _staged_state(run: Run) -> tuple[Snapshot, Scope]:
    """What the next commit will hold, and its changes."""
    if not run.tree.top:
        raise UserError("--staged needs a git repository")
    files = run.tree.local(staged_versions(run.tree.top, run.now.head))
    staged, states = run.now._replace(files=files), before_next_commit(run.tree, run.now.head)
    changed = {path for state in states for path in differing_files(run.tree, state, staged)}
    return staged, Scope(states[0], sorted(changed), states[1] if states[1:] else None)


def _asked_state(run: Run, args: argparse.Namespace) -> tuple[Snapshot, Scope, list[str]]:
    """The content and the changes that the options ask about, and remarks on them."""
    choices = (args.base is not None or args.files, args.staged, args.all)
    if sum(map(bool, choices)) > 1:
        raise UserError("choose one of FILE, --base, --staged and --all")
    if args.staged:
        staged, scope = _staged_state(run)
        differing = {path for path, _ in staged.files.items() ^ run.now.files.items()} - {CONFIG}
        if not scope.changed or not (differing or args.isolated):
            return run.now, scope, []
        names = shortened(", ".join(sorted(differing)), 500)
        remark = f"Checked as staged, in a copy. These differ on disk: {names}"
        return staged, scope, [remark] if differing else []
    scope = _scope_since_base(run.tree, run.now, args.base)
    changed = scope.changed
    if args.all or args.files:
        known, asked = {*all_versions(run.tree, run.now), *changed}, args.files or [run.tree.root]
        changed = sorted({path for name in asked for path in _named_files(run.tree, known, name)})
    snapshot, remarks = _tracked_only(run) if args.isolated else (run.now, [])
    return snapshot, scope._replace(changed=changed), remarks


def _named_files(tree: Tree, known: Collection[str], name: str) -> list[str]:
    path = (
        os.path.realpath(name)
        if isdir(name)
        else join(os.path.realpath(dirname(name)), basename(name))
    )
    wanted = relative(path, tree.root)
    if not is_under(path, tree.root) or not (os.path.lexists(path) or wanted in known):
        raise UserError(f"{name} is not a file of the project in {tree.root}")
    return [wanted] if wanted in known else [one for one in known if is_under(one, wanted)]


def _chosen_lines(lines: Sequence[Line], only: Sequence[str]) -> list[Line]:
    """The lines that --only names, with the databases and the prerequisites above them.

    A name may be followed by a folder in brackets, as the results show it.
    """
    places = {} if only else dict(enumerate(lines))
    for label in only:
        name, _, folder = label.removesuffix(")").partition(" (")
        named = {n: line for n, line in enumerate(lines) if name in (line.name, line.program)}
        here = {
            n: line
            for n, line in named.items()
            if not folder or line.folder[:1] == "@" or line.folder == folder
        }
        if not here:
            names = dict.fromkeys(line.name for line in lines)
            raise UserError(f"no check is named '{label}'. {did_you_mean(name, names)}")
        places.update(here)
    needed = enumerate(lines[: max(places, default=0) + 1])
    return [line for n, line in needed if n in places or line.is_database or line.compare]


def _is_chosen(job: Job, only: Sequence[str]) -> bool:
    """Whether --only leaves a job of a chosen line in. It does not if it names other folders."""
    own = [label for label in only if label.partition(" (")[0] in (job.line.name, job.line.program)]
    return not own or any(" (" not in label or label.endswith(f" ({job.folder})") for label in own)


def _as_asked(outcome: Outcome, args: argparse.Namespace) -> Outcome:
    """An old failure may be the task, so a plain `check` fails on it. --strict adds shortcuts."""
    if outcome.old and outcome.status != FAILED and not (args.staged or args.base):
        reason = f"{count_of(len(outcome.old), 'old failure')}, also there on HEAD"
        return outcome._replace(
            status=FAILED, reason=outcome.reason if outcome.uncompared else reason
        )
    if args.strict and any(finding.severity == "block" for finding in outcome.findings):
        return outcome._replace(status=FAILED)
    return outcome


def _has_colour() -> bool:
    return (
        sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    )


def _tracked_only(run: Run) -> tuple[Snapshot, list[str]]:
    """The work tree without the files that git does not track, and a remark that names them."""
    if not run.tree.top:
        raise UserError("--isolated needs a git repository")
    tracked = set(split_at_nul(git(run.tree.root, "ls-files", "-z", "--recurse-submodules")))
    loose = {path for path, version in run.now.files.items() if version and path not in tracked}
    names = shortened(", ".join(sorted(loose)), 2000)
    remarks = [f"Left out, because git does not track them: {names}"] if loose else []
    return with_versions(run.tree, run.now, dict.fromkeys(loose, "")), remarks


def _config_findings(tree: Tree, scope: Scope, source: str) -> list[Finding]:
    before = texts_at(tree, scope.old, [CONFIG]).get(CONFIG, "") if CONFIG in scope.changed else ""
    return guard_findings(before, config_text(source))


def _run_asked(
    args: argparse.Namespace, live: bool
) -> tuple[list[Outcome], Sequence[str], list[str]]:
    """The outcomes, the files and the remarks of the run that `check` and `report` share."""
    tree, source = _current_project()
    lines = _chosen_lines(load_config(source), args.only)
    run = Run(tree, take_snapshot(tree), reuse=not args.no_cache)
    snapshot, scope, remarks = _asked_state(run, args)
    with ExitStack() as stack:
        if args.isolated or snapshot is not run.now:
            needed = (line for line in lines if any(map(line.covers, scope.changed)))
            until = -NEVER if args.isolated else NEVER
            run = stack.enter_context(in_copy(run, snapshot, until, needed))
        jobs = plan(run.tree, run.now, lines, scope)
        jobs = [
            job._replace(whole=job.whole or args.all) for job in jobs if _is_chosen(job, args.only)
        ]
        with live_lines(jobs, _has_colour()) if live else nullcontext() as on_progress:
            asked = [] if args.only else [(line, scope) for line in lines]
            outcomes = run_jobs(run._replace(on_progress=on_progress), jobs, asked)
        outcomes = with_old_tests(run, outcomes)
        remarks += prove_jobs(run, jobs) if args.prove else []
        if args.staged and CONFIG in scope.changed:
            source = join(run.tree.root, CONFIG)
        guard = [] if args.only else _config_findings(tree, scope, source)
    if not jobs:
        unmatched = "No check matches the changed files."
        remarks.append(
            unmatched if scope.changed else "Nothing has changed. --all checks every file."
        )
    outcomes = with_guard(outcomes + without_checks(lines, scope), guard, scope)
    if is_allowed_by_label():
        outcomes = [as_requested(outcome, lambda finding: True) for outcome in outcomes]
        remarks.append(f"The label `{ALLOW_LABEL}` turns shortcuts into notes.")
    return [_as_asked(outcome, args) for outcome in outcomes], scope.changed, remarks


def _show_results(
    args: argparse.Namespace, outcomes: list[Outcome], files: Sequence[str], remarks: list[str]
) -> None:
    if args.json:
        print(json.dumps(result_json(outcomes, files, remarks), indent=2))
    elif args.command == "report":
        print(markdown_report(outcomes, remarks))
    else:
        print(terminal_text(outcomes, remarks, _has_colour()))


def _is_off() -> bool:
    return os.environ.get("DONEGUARD_OFF", "").lower() not in ("", "0", "false", "no")


def _check_command(args: argparse.Namespace) -> int:
    if args.staged and _is_off():
        print("doneguard: switched off, so nothing was checked", file=sys.stderr)
        return 0
    if os.environ.get(ACTIVE) == _current_project()[0].root:
        print("doneguard: already running here, and a check called it again", file=sys.stderr)
        return 127
    live = (
        sys.stdout.isatty()
        and os.environ.get("TERM") != "dumb"
        and not (args.json or args.command == "report")
    )
    outcomes, files, remarks = _run_asked(args, live)
    _show_results(args, outcomes, files, remarks)
    if os.environ.get("GITHUB_ACTIONS") == "true":
        # The runner reads both streams, so these stay out of the report and the JSON.
        sys.stderr.writelines(
            line + "\n" for line in annotation_lines(outcomes, _current_project()[0].prefix)
        )
    return int(verdict_of(outcomes) in (("fail", "inconclusive") if args.strict else ("fail",)))


_BASE_OPTION = _cli_option(
    "--base", metavar="REF", help="take all that changed since the merge base with REF"
)
_JSON_OPTION = _cli_switch("--json", "print one JSON object")
_CHECK_OPTIONS = (
    _cli_option(
        "files",
        nargs="*",
        metavar="FILE",
        help="check these files or folders (default: uncommitted changes)",
    ),
    _BASE_OPTION,
    _cli_switch("--staged", "check the files that are staged"),
    _cli_switch("--all", "check every file"),
    _cli_option(
        "--only",
        action="append",
        default=[],
        metavar="NAME",
        help="run only this check; may be repeated",
    ),
    _cli_switch("--strict", "also fail on a skipped check or a blocking shortcut"),
    _cli_switch("--no-cache", "run everything again"),
    _cli_switch(
        "--prove",
        "also run new and changed tests on the old source, and name those that pass there too",
    ),
    _cli_switch("--isolated", "run in a clean copy of what git tracks"),
    _JSON_OPTION,
)


def _any_project() -> Tree:
    """The project here.

    Receipts need no config, so without one the work tree or this folder serves.
    """
    here = os.path.realpath(".")
    found = locate_project(here, {})
    return open_tree(found[0] if found else work_tree_top(here) or here)


def _capture_command(args: argparse.Namespace) -> int:
    argv = args.argv[1:] if args.argv[:1] == ["--"] else args.argv
    if not argv:
        raise UserError(
            "capture needs a command, such as: doneguard capture --label build -- npm run build"
        )
    tree = _any_project()
    before = take_snapshot(tree)
    code = capture(Run(tree, before), args.label or tool_name(shlex.join(argv)), argv)
    if not code and (written := changed_files(tree, before, take_snapshot(tree))):
        names = one_line(", ".join(written[:10]))
        print(
            "doneguard: the receipt is stale, because files that git does not ignore changed: "
            f"{names}",
            file=sys.stderr,
        )
    return code


_CAPTURE_OPTIONS = (
    _cli_option(
        "--label",
        help="the name that `gate --require` and a receipt line use (default: the tool's)",
    ),
    _cli_option("argv", nargs="...", metavar="-- CMD", help="the command and its arguments"),
)


def _gate_row(run: Run, job: Job, check: str) -> dict[str, Any]:
    state = receipt_state(run, job)
    receipt = read_receipt(run.tree, slot_of(run.tree, job))
    hint = capture_hint(run.tree, job) if job.line.mode.wants_receipt else check
    facts = ("command", "code", "time", "status")
    summary = {name: getattr(receipt, name) for name in facts} if receipt else None
    return {
        "name": job.label,
        "status": state,
        "run": "" if state == FRESH else hint,
        "receipt": summary,
    }


def _gate_text(rows: Sequence[Mapping[str, Any]]) -> str:
    advice = []
    for row in rows:
        facts = filter(None, [row["status"], value_at(row, "receipt", "command")])
        advice.append(Advice(row["name"], ": ".join(facts), row["run"]))
    return advice_text(advice) if advice else "No check applies to the changes."


def _gate_command(args: argparse.Namespace) -> int:
    found = locate_project(os.path.realpath("."), {})
    tree, source = (_any_project(), "") if args.require and not found else _current_project()
    run = Run(tree, take_snapshot(tree))
    scope = _scope_since_base(tree, run.now, args.base)
    jobs = [
        job for job in plan(tree, run.now, load_config(source), scope) if not job.line.is_database
    ]
    jobs += [label_job(label, scope) for label in args.require]
    check = "doneguard check" + (f" --base {shlex.quote(args.base)}" if args.base else "")
    rows = [_gate_row(run, job, check) for job in jobs]
    for finding in [] if is_allowed_by_label() else _config_findings(tree, scope, source):
        remedy = "put the line back"
        rows.append({"name": CONFIG, "status": finding.message, "run": remedy, "receipt": None})
    verdict = "fail" if any(row["run"] for row in rows) else "pass"
    if args.json:
        result = {"schema_version": 1, "verdict": verdict, "files": scope.changed, "checks": rows}
        print(json.dumps(result, indent=2))
    else:
        print(f"{_gate_text(rows)}\ndoneguard: {verdict}")
    return int(verdict == "fail")


_GATE_OPTIONS = (
    _BASE_OPTION,
    _cli_option(
        "--require",
        action="append",
        default=[],
        metavar="LABEL",
        help="also need this capture; may be repeated",
    ),
    _JSON_OPTION,
)


def _incident_command(args: argparse.Namespace) -> int:
    tree, source = _current_project()
    stops = latest_stops(tree)
    if args.replay:
        outcomes, scope, remark = replay(tree, load_config(source), stops)
        _show_results(args, outcomes, scope.changed, [remark])
        return int(verdict_of(outcomes) == "fail")
    path = write_incident(tree, stops)
    facts = {"schema_version": 1, "path": path, "failures": failure_history(stops), "stops": stops}
    print(json.dumps(facts, indent=2) if args.json else path)
    return 0


_INCIDENT_OPTIONS = (
    _cli_switch("--replay", "run today's config on the state of the first failing stop"),
    _JSON_OPTION,
)

# --- Setup commands ---


class _Target(Record):
    install: Callable[[str, SetupOptions], Setup]
    uninstall: Callable[[str], dict[str, str | None]]


_TARGETS = {
    **{name: _Target(partial(hook_agent, name), partial(unhook_agent, name)) for name in AGENTS},
    "git": _Target(hook_git, unhook_git),
    "github": _Target(add_workflow, remove_workflow),
    "rules": _Target(add_rules, remove_rules),
    "skills": _Target(add_skills, remove_skills),
}


def _target_names(names: Iterable[str]) -> list[str]:
    wanted = [
        one for name in map(str.lower, names) for one in (AGENTS if name == "all" else [name])
    ]
    for name in wanted:
        if name not in _TARGETS:
            raise UserError(f"unknown target '{name}'. {did_you_mean(name, [*_TARGETS, 'all'])}")
    return list(dict.fromkeys(wanted))


def _init_root() -> str:
    here = os.path.realpath(".")
    return find_root(here) or here


def _proposal_notes(tree: Tree, proposal: Proposal, update: Update) -> Iterator[str]:
    """What the person should know about the new lines, and about what has none."""
    labels: dict[str, list[str]] = {}
    live = [draft for draft in update.added if not draft.ask]
    for draft in live:
        folder, note = draft.folder.partition("@")[0], draft.note
        if draft.command != "-" and (missing := missing_program(tree.root, folder, draft.command)):
            note = f"{missing[0]} is missing, so this check is skipped until you: {missing[1]}"
        if note:
            place = draft.folder and f" ({draft.folder})"
            labels.setdefault(note, []).append(line_of(draft).name + place)
    yield from (f"Note on {', '.join(names)}: {note}" for note, names in labels.items())
    if slow := ", ".join(dict.fromkeys(line_of(one).name for one in live if one.slow)):
        yield f"These are slow, so they run only after the others have passed: {slow}"
    if proposal.steps:
        yield f"These lines cover {coverage_of(proposal, update.text)[1]}."
    yield from (one[2:] for one in dict.fromkeys(one.comment for one in proposal.omissions))
    if "| e2e" not in update.text:
        yield from browser_suggestions(project_of(tree))


def _asked_at_terminal(question: Question) -> bool | None:
    """The end of input is no answer, so the question stays open."""
    print(f"\n{one_line(question.about)}\nThe line would be: {one_line(question.row)}")
    with suppress(EOFError):
        return input("Run it whenever the agent stops? [y/N] ").strip().lower() in ("y", "yes")
    return None


def _print_config_changes(update: Update, accepted: Collection[Question]) -> None:
    rows = config_lines([draft for draft in update.added if not draft.ask])
    rows += [question.row for question in accepted]
    rows += [f"Now a question: {line.command}" for line in update.demoted]
    rows += [f"No longer in CI: {line.command}" for line in update.dropped]
    for question in open_questions(update.text):
        rows += [f"ask: {question.about}", f"    {question.row}"]
    if open_questions(update.text):
        rows.append(f"A question does not run until you uncomment it in {CONFIG}; --yes takes all.")
    print("".join(f"  {one_line(row)}\n" for row in rows), end="")


def _init_config(tree: Tree, args: argparse.Namespace) -> None:
    path = join(tree.root, CONFIG)
    text, proposal = exact_text(path), propose_lines(tree)
    has_checks = any(not line.mode.scans for line in load_config(path))
    update = updated_config(CONFIG_HEADER if text is None else text, proposal)
    renews = args.update or text is None or (text.startswith(CONFIG_HEADER) and not has_checks)
    kept = update.text if renews else text or ""
    can_ask = renews and not args.dry_run and sys.stdin.isatty() and sys.stdout.isatty()
    questions = open_questions(kept) if args.yes or can_ask else []
    answers = {question: args.yes or _asked_at_terminal(question) for question in questions}
    kept = with_answers(kept, answers)
    if kept != text and not args.dry_run:
        write_file(path, kept)
    if kept != text:
        print(f"{'Would write' if args.dry_run else 'Wrote'} {CONFIG}{':' * bool(update.added)}")
    else:
        offer = " `doneguard init --update` would add:" if update.added else ""
        print(f"{CONFIG} is left as it is.{offer}")
    update = update._replace(text=with_answers(update.text, answers))
    _print_config_changes(update, [question for question in answers if answers[question]])
    for note in _proposal_notes(tree, proposal, update):
        print("  " + one_line(note))
    if not has_checks and len(proposal.drafts) == 1:
        print("  No checks were found. Add your own lines, or run `doneguard init` again later.")


def _init_target(
    tree: Tree, name: str, options: SetupOptions, dry_run: bool
) -> tuple[list[str], str]:
    """Set one target up. Returns the files that changed, and the step that is left to the user."""
    setup = _TARGETS[name].install(tree.root, options)
    files = {path: text for path, text in setup.files.items() if text != exact_text(path)}
    if not dry_run:
        install_files(tree, files)
    title = AGENTS[name].title if name in AGENTS else name
    shown = [os.path.relpath(path, tree.root) for path in files]
    wrote = f"{'Would write' if dry_run else 'Wrote'} {', '.join(shown)} ({title})"
    print(wrote if files else f"{title} is already set up.")
    tracked = [
        path for path in files if is_under(path, tree.top or tree.root) and "/.git/" not in path
    ]
    shared = [os.path.relpath(path, tree.root) for path in tracked if not is_personal(path)]
    return shared, f"{title}: {setup.step}" if files and setup.step else ""


def _needs_no_hooks(root: str, name: str, is_named: bool, will_hook_claude: bool) -> bool:
    """Whether Claude Code's hooks serve an agent, and it has none of its own to keep up."""
    agent = AGENTS.get(name)
    if not agent or not agent.reads_claude or hooks_folder(root, agent) != root:
        return False
    if agent.own_file_serves and (is_named or installed_hooks(root, agent)):
        return False
    return will_hook_claude or bool(installed_hooks(root, AGENTS["claude"]))


def _first_steps(tree: Tree, names: Iterable[str]) -> Iterator[str]:
    """What must be right before any hook can run."""
    if (path := path_advice()).remedy:
        yield f"Warning: doneguard is {path.state}. To mend it, {path.remedy}."
    if tree.top not in ("", tree.root) and not AGENTS.keys().isdisjoint(names):
        yield f"Start your agent in {tree.root}. Started above it, it runs no checks."


def _init_command(args: argparse.Namespace) -> int:
    tree = open_tree(_init_root())
    names = _target_names(args.targets) or agents_found(tree.root) or ["claude"]
    if args.skills and "skills" not in names:
        names.append("skills")
    if args.owner and "github" not in names:
        raise UserError("--owner goes with the target github: doneguard init github --owner @NAME")
    _init_config(tree, args)
    options = SetupOptions(args.eager, args.owner, names)
    shared, steps, failed = [CONFIG], list(_first_steps(tree, names)), False
    for name in sorted(names, key=lambda name: name != "claude"):
        is_named = name in map(str.lower, args.targets)
        if _needs_no_hooks(tree.root, name, is_named, args.dry_run and "claude" in names):
            title, why = AGENTS[name].title, "they would run twice"
            print(f"{title} also runs Claude Code's hooks, so it gets none of its own: {why}.")
            steps.append(f"{title}: {AGENTS[name].step}")
            if others := AGENTS[name].own_file_serves:
                steps.append(f"{title}: for its {others}, run `doneguard init {name}`.")
            continue
        try:
            files, step = _init_target(tree, name, options, args.dry_run)
        except (UserError, OSError) as error:
            print(f"doneguard: {error}", file=sys.stderr)
            files, step, failed = [], "", True
        shared += files
        steps.append(step)
    steps.append("Try it with `doneguard check --all`.")
    steps.append(f"If you commit them, the whole team gets: {', '.join(shared)}")
    print("\nNext:\n" + "\n".join(f"  {step}" for step in steps if step))
    return 2 if failed else 0


_INIT_OPTIONS = (
    _cli_option(
        "targets",
        nargs="*",
        metavar="TARGET",
        help=f"{', '.join(_TARGETS)} or all (default: the agents found)",
    ),
    _cli_switch("--update", f"add newly detected checks to {CONFIG}"),
    _cli_switch("--yes", "answer yes to every question about a step that is not understood"),
    _cli_switch("--dry-run", "say what would be written, and write nothing"),
    _cli_switch("--eager", "also scan each edit, and refuse a commit whose checks fail"),
    _cli_switch("--skills", f"also write a skill, a read-only reviewer agent and {DOD}"),
    _cli_option(
        "--owner",
        default="",
        metavar="@NAME",
        help="with github: who owns the config and the workflow",
    ),
)


def _uninstall_command(args: argparse.Namespace) -> int:
    tree = open_tree(_init_root())
    changed, failed = [], False
    for name in _target_names(args.targets) or _TARGETS:
        try:
            files = _TARGETS[name].uninstall(tree.root)
            uninstall_files(tree, files)
            changed += [os.path.relpath(path, tree.root) for path in files]
        except (UserError, OSError) as error:
            print(f"doneguard: {error}", file=sys.stderr)
            failed = True
    print(
        f"Took doneguard out of {', '.join(changed)}. {CONFIG} stays."
        if changed
        else "Nothing was removed."
    )
    return 2 if failed else 0


def _stats_command(args: argparse.Namespace) -> int:
    print(stats_text(read_records(log_path())))
    return 0


def _doctor_command(args: argparse.Namespace) -> int:
    advice = all_advice(*_current_project())
    print(advice_text(advice))
    return int(any(one.remedy for one in advice))


# --- The table of commands ---


class _Command(Record):
    summary: str
    example: str
    handler: Callable[[argparse.Namespace], int] | None = (
        None  # the hooks have none: they bypass the parser
    )
    options: Sequence[tuple[tuple[str, ...], dict[str, Any]]] = ()


_AGENT_OPTION = _cli_option(
    "--agent", metavar="NAME", help="who calls (default: told from the payload)"
)
_COMMANDS = {
    "init": _Command(
        "write the config and hook your agents", "init claude git", _init_command, _INIT_OPTIONS
    ),
    "check": _Command(
        "run the checks on what changed", "check --base main", _check_command, _CHECK_OPTIONS
    ),
    "report": _Command(
        "run the checks and print Markdown",
        "report --base main > report.md",
        _check_command,
        _CHECK_OPTIONS,
    ),
    "gate": _Command(
        "run nothing: does every check have a fresh pass?",
        "gate --base main",
        _gate_command,
        _GATE_OPTIONS,
    ),
    "capture": _Command(
        "run any command and keep a receipt",
        "capture --label build -- npm run build",
        _capture_command,
        _CAPTURE_OPTIONS,
    ),
    "incident": _Command(
        "write a page of the latest session's stops",
        "incident",
        _incident_command,
        _INCIDENT_OPTIONS,
    ),
    "stats": _Command("show what the stop hook has caught", "stats", _stats_command),
    "doctor": _Command("show what each check and hook needs and lacks", "doctor", _doctor_command),
    "uninstall": _Command(
        "remove our hook entries, and nothing else",
        "uninstall codex",
        _uninstall_command,
        [
            _cli_option(
                "targets", nargs="*", metavar="TARGET", help="as for init (default: everything)"
            )
        ],
    ),
    "start": _Command(
        "the session-start hook: set the mark",
        "start --agent codex < payload.json",
        None,
        [_AGENT_OPTION],
    ),
    "verify": _Command(
        "the stop hook: check, and send the agent back",
        "verify < payload.json",
        None,
        [_AGENT_OPTION],
    ),
    "hook": _Command(
        "the other hooks",
        "hook prompt < payload.json",
        None,
        [_cli_option("kind", choices=("prompt", "edit", "shell", "early")), _AGENT_OPTION],
    ),
}


def _build_parser() -> argparse.ArgumentParser:
    import argparse

    def example(text: str) -> dict[str, Any]:
        return {
            "epilog": f"example:\n  doneguard {text}",
            "formatter_class": argparse.RawDescriptionHelpFormatter,
        }

    parser = argparse.ArgumentParser(
        "doneguard", description=__doc__.splitlines()[0], **example("init")
    )
    parser.add_argument("--version", action="version", version=f"doneguard {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        sub = commands.add_parser(
            name, help=command.summary, description=command.summary, **example(command.example)
        )
        for flags, settings in command.options:
            sub.add_argument(*flags, **settings)
    return parser


# --- Main ---

_HOOKS = {
    "start": on_start,
    "prompt": on_prompt,
    "stop": on_stop,
    "edit": on_edit,
    "shell": on_shell,
    "early": on_early,
}
# What `start_detached` can begin. These are not commands for people.
_DETACHED: dict[str, Callable[..., None]] = {
    "_baseline": take_baselines_detached,
    "_early": run_early_detached,
    "_prune": prune_state,
}


def _on_signal(number: int, frame: object) -> None:
    """Unwind once, so that every clean-up runs undisturbed by a second signal."""
    if not INTERRUPTED.is_set():
        INTERRUPTED.set()
        raise KeyboardInterrupt("it ran out of time" if number == signal.SIGALRM else "interrupted")


def _with_error_boundary(action: Callable[[], T], on_error: Callable[[str, int], T]) -> T:
    """The one error boundary: it tells a user's mistake, an interrupt and a bug apart."""
    try:
        return action()
    except (UserError, Unavailable, OSError) as error:
        return on_error(redact(printable(str(error))), 2)
    except KeyboardInterrupt as error:
        return on_error(str(error) or "interrupted", 130)
    except Exception as error:
        import traceback

        if isinstance(error, UnicodeEncodeError) and error.encoding != "utf-8":
            cause = f"a file name or a command can't be written in this locale's {error.encoding}"
            return on_error(f"{cause}. Use a UTF-8 locale, or set PYTHONUTF8=1.", 2)

        save_private(state_path("crash.log"), redact(printable(traceback.format_exc())).encode())
        return on_error(
            f"internal error ({type(error).__name__}). "
            f"Please report it with {state_path('crash.log')}",
            2,
        )


def _answer_hook(
    kind: str, named: str, name: str, payload: Mapping[str, Any], began: float
) -> Answer:
    agent = AGENTS.get(name, VSCODE)
    event = read_event(name, named or "claude", payload, began)
    root = find_root(event.cwd)
    if _is_off() or (root and os.environ.get(ACTIVE) == root):
        return Answer()
    if root and not named and agent.own_file_serves and kind in installed_hooks(root, agent):
        return Answer()  # it came through Claude Code's settings, and will come through its own
    seconds = seconds_allowed(agent, AGENTS[named or "claude"], event.cwd, kind)
    # The checks keep the deadline by themselves. The alarm is for whatever else may hang.
    signal.setitimer(signal.ITIMER_REAL, min(seconds + 4, seconds * 1.5))
    if root:
        prune_when_due()
        save_private(state_path("trees", digest(root), "fired", name), b"")
    return _HOOKS[kind](event._replace(deadline=deadline_in(seconds)))


def _hook_main(argv: Sequence[str]) -> int:
    """A hook prints only its agent's protocol and exits 0: most agents take any other code for an
    instruction.
    """
    began = time.time() - time.process_time()
    call = re.fullmatch(r"(?:hook )?(\S*)(?: --agent[ =](\S+))?(.*)", " ".join(argv), re.S)
    assert call
    kind, named, rest = call[1].replace("verify", "stop"), (call[2] or "").lower(), call[3]
    payload = read_payload()
    name = calling_agent(named if named in AGENTS else "", payload, kind)

    def answer() -> Answer:
        if rest or kind not in _HOOKS or named not in ("", *AGENTS):
            written = " ".join(["doneguard", *argv])
            raise UserError(
                f"the hook's command is wrong: {written}. See `doneguard {argv[0]} --help`."
            )
        return _answer_hook(kind, named, name, payload, began)

    said = _with_error_boundary(
        answer, lambda cause, code: Answer(note=f"doneguard: nothing was checked: {cause}")
    )
    signal.setitimer(signal.ITIMER_REAL, 0)
    if text := reply_text(AGENTS.get(name, VSCODE), kind, said):
        with suppress(OSError), open(1, "wb", closefd=False) as stdout:
            stdout.write(text.encode() + b"\n")
    return 0


def _command_main(argv: Sequence[str]) -> int:
    if argv and argv[0] in _DETACHED:
        os.nice(5)
        _DETACHED[argv[0]](*argv[1:])
        return 0
    args = _build_parser().parse_args(argv)
    handler = _COMMANDS[args.command].handler
    assert handler
    if not vars(args).get("dry_run"):
        prune_when_due()
    return handler(args)


def _print_error(cause: str, code: int) -> int:
    print(f"doneguard: {cause}", file=sys.stderr)
    return code


def main(argv: Sequence[str] | None = None) -> int:
    gc.freeze()  # what has been loaded is never garbage, and the exit need not look at it
    words = list(sys.argv[1:] if argv is None else argv)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM):
        signal.signal(number, _on_signal)
    for stream in (sys.stdout, sys.stderr):
        getattr(stream, "reconfigure", dict)(errors="replace")
    if words[:1] in (["start"], ["verify"], ["hook"]) and {"-h", "--help"}.isdisjoint(words):
        return _hook_main(words)
    return _with_error_boundary(partial(_command_main, words), _print_error)


gc.enable()
if __name__ == "__main__":
    sys.exit(main())
