#!/usr/bin/env python3
"""Try doneguard on real projects as a user would, and print what it got wrong and what it cost.

    tests/trial.py [--commits N] [--skip K] [--mistakes N] [--seed N]
                   [--program PATH] [--quick] [--json FILE] CLONE...

A CLONE is a clean git checkout whose dependencies are installed. Beside it, CLONE.checks holds the
project's own check commands, one shell command a line, taken from its CI. Nothing is installed
here. Both those commands and the config that `doneguard init claude` writes at the clone's HEAD
are run as they are, so read `doneguard init --dry-run` first.

The last N first-parent commits, less the newest K, are played as the turns of one session: a
prompt, uncommitted edits and a stop, with every hook in the settings that `init` wrote. A blocked
agent stops again until it is let go, and then the person commits. Then come planted mistakes, one
a turn. Each fails an own command that passes without it; the others are dropped.

    false blocks   Commits that were sent back. One that the own commands reject in a way that
                   they don't reject its parent is listed apart.
    false ticks    Mistakes that got a ✓. Those let go without one are listed apart.
    lines          What the person reads in the commits' turns. All but the ✓ line is extra.
    head start     The wait at a stop that is sent one test run after the last edit. A test run is
                   the own commands with a word that ends in test, jest or mocha, or else all.
    no head start  The wait at a stop that follows the last edit at once, in a second session.
    CPU            All hooks of a turn with a head start, up to its first stop, and all that they
                   left in the background. Only Linux lets us count detached processes.

Waits and CPU are ratios to the own commands, run in turn on the same commit, and need a quiet
machine. The own commands get one run to warm their caches; a session's first turn gets none.
--quick times nothing: it plays one session, and runs the own commands only to confirm a block or
a mistake.

Each pass has a throwaway home and starts from the clone as it was found, which is kept in
CLONE.saved meanwhile. After a `kill -9`, the next trial puts it back from there. The exit code
is 1 if doneguard changed the project's files, index or installed dependencies.
"""

import argparse
import ctypes
import fcntl
import json
import math
import os
import py_compile
import random
import re
import shlex
import shutil
import signal
import stat
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections import Counter, namedtuple
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SETTINGS = ".claude/settings.local.json"
DEPENDENCY = re.compile(r"(^|/)(node_modules|\.?venv)/")
TOOL_CACHE = re.compile(r"(^|/)(__pycache__|\.cache|\.vite[\w-]*)(/|$)")
SHARED_CACHES = {
    "CARGO_HOME": ".cargo",
    "COREPACK_HOME": ".cache/node/corepack",
    "GOPATH": "go",
    "PRE_COMMIT_HOME": ".cache/pre-commit",
    "RUSTUP_HOME": ".rustup",
    "UV_CACHE_DIR": ".cache/uv",
    "npm_config_cache": ".npm",
    "npm_config_store_dir": ".local/share/pnpm/store",
}
NOT_INHERITED = ("GIT_", "DONEGUARD_", "XDG_", "CLAUDE", "PYTEST_", "PG", "VIRTUAL_ENV")
ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
PR_SET_CHILD_SUBREAPER = 36

Exit = namedtuple("Exit", "code out err seconds cpu")
Mistake = namedtuple("Mistake", "title path content")

# --- Processes ---


class Processes:
    """Starts commands, and counts the CPU of all that descends from them."""

    def __init__(self, root, env):
        self.root, self.env, self.cpu, self.started = root, env, 0.0, []

    def start(self, command, stdin="", out=subprocess.DEVNULL, err=subprocess.DEVNULL):
        with tempfile.TemporaryFile() as source:
            source.write(stdin.encode())
            source.seek(0)
            options = {"cwd": self.root, "env": self.env, "start_new_session": True, "shell": True}
            child = subprocess.Popen(command, stdin=source, stdout=out, stderr=err, **options)
        self.started.append(child)  # or `subprocess` would reap it, and its CPU would be lost
        return child.pid

    def reap(self, flags=0):
        pid, status, usage = os.wait4(-1, flags)
        self.cpu += usage.ru_utime + usage.ru_stime if pid else 0
        return pid, status

    def run(self, command, stdin="", timeout=900):
        """The code is negative if the command ran out of time."""
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            began, cpu = time.monotonic(), self.cpu
            pid = self.start(command, stdin, out, err)
            timer = threading.Timer(timeout, os.killpg, (pid, signal.SIGKILL))
            timer.start()
            try:
                status = next(status for ended, status in iter(self.reap, None) if ended == pid)
            finally:
                timer.cancel()
            seconds, code = time.monotonic() - began, os.waitstatus_to_exitcode(status)
            return Exit(code, text_of(out), text_of(err), seconds, self.cpu - cpu)

    def idle(self, seconds):
        """Let that time pass, but only while something runs. Returns whether all has ended."""
        limit = time.monotonic() + seconds
        try:
            while time.monotonic() < limit:
                if not self.reap(os.WNOHANG)[0]:
                    time.sleep(0.02)
        except ChildProcessError:
            return True
        return False

    def end_all(self):
        """End our own children. Theirs then become ours."""
        while not self.idle(0.1):
            table = subprocess.check_output(["ps", "-A", "-o", "pid=", "-o", "ppid="], text=True)
            for pid, parent in (map(int, row.split()) for row in table.splitlines()):
                if parent == os.getpid():
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)


def text_of(file):
    file.seek(0)
    return file.read().decode(errors="replace")


def git(root, *args, **variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    env.update(GIT_CONFIG_GLOBAL=os.devnull, GIT_OPTIONAL_LOCKS="0", GIT_LITERAL_PATHSPECS="1")
    env.update(variables)
    settings = ["user.name=Person", "user.email=person@example.com", "commit.gpgSign=false"]
    settings += [f"core.hooksPath={os.devnull}", "gc.auto=0", "maintenance.auto=false"]
    options = [word for setting in settings for word in ("-c", setting)]
    return os.fsdecode(subprocess.check_output(["git", *options, *args], cwd=root, env=env))


def git_paths(root, command, *args):
    return git(root, command, "-z", *args).split("\0")[:-1]


# --- Keeping the clone as it was ---


def stamps(root, folder=""):
    """What tells whether each path below the root has changed. A folder precedes its content."""
    found = {}
    for entry in list(os.scandir(os.path.join(root, folder))):
        path, facts = folder + entry.name, entry.stat(follow_symlinks=False)
        if stat.S_ISDIR(facts.st_mode):
            found[path] = "folder"
            found.update(stamps(root, path + "/"))
        elif entry.is_symlink():
            found[path] = "link to " + os.readlink(entry)
        elif stat.S_ISREG(facts.st_mode):
            found[path] = (facts.st_mode, facts.st_size, facts.st_mtime_ns)
    return found


def differing(before, after):
    return sorted(path for path in {*before, *after} if before.get(path) != after.get(path))


def is_installed(path):
    return bool(DEPENDENCY.search(path)) and not TOOL_CACHE.search(path)


def link_or_copy(source, target):
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)


def mirror(source, target):
    """Make the target equal to the source.

    Dependencies and git's objects are too large to copy, and are linked. So a dependency that is
    overwritten in place is reported, but can't be put back.
    """
    wanted, present = stamps(source), stamps(target)
    paths = differing(wanted, present)
    for path in reversed([path for path in paths if path in present]):
        (shutil.rmtree if present[path] == "folder" else os.unlink)(target / path)
    for path in (path for path in paths if path in wanted):
        if wanted[path] == "folder":
            (target / path).mkdir()
            shutil.copymode(source / path, target / path)
        elif is_installed(path) or path.startswith(".git/objects/"):
            link_or_copy(source / path, target / path)
        else:
            shutil.copy2(source / path, target / path, follow_symlinks=False)


@contextmanager
def uninterrupted():
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, *ENDING_SIGNALS})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def saved(root):
    """Yields a copy of the clone. It is named `whole` only while it is."""
    folder = Path(f"{root}.saved")
    whole, part = folder / "whole", folder / "part"
    with open(f"{root}.checks") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            sys.exit(f"{root} is in another trial")
        try:
            if not whole.exists():
                part.mkdir(parents=True, exist_ok=True)
                mirror(root, part)
                part.rename(whole)
            mirror(whole, root)
            yield whole
        finally:
            with uninterrupted():
                if whole.exists():
                    mirror(whole, root)
                    whole.rename(part)
                shutil.rmtree(folder)


def environment(scratch, program):
    """A throwaway home, with `doneguard` started as an installed copy is."""
    for name in ("bin", "home", "tmp"):
        (scratch / name).mkdir()
    shutil.copy(program, scratch / "bin/doneguard.py")
    py_compile.compile(str(scratch / "bin/doneguard.py"), doraise=True)
    launcher = scratch / "bin/doneguard"
    launcher.write_text(f"#!{sys.executable}\nimport sys, doneguard\nsys.exit(doneguard.main())\n")
    launcher.chmod(0o755)
    (scratch / "home/.gitconfig").write_text("[user]\nname=Person\nemail=person@example.com\n")
    return {
        **{name: str(Path.home() / folder) for name, folder in SHARED_CACHES.items()},
        **{name: value for name, value in os.environ.items() if not name.startswith(NOT_INHERITED)},
        "HOME": str(scratch / "home"),
        "XDG_STATE_HOME": str(scratch / "home/.local/state"),
        "TMPDIR": str(scratch / "tmp"),
        "GOCACHE": str(scratch / "go-build"),
        "PATH": f"{scratch / 'bin'}{os.pathsep}{os.environ['PATH']}",
    }


@contextmanager
def fresh_pass(root, copy, program):
    """No pass profits from an earlier one, so each also gets its own copy of Go's cache."""
    with tempfile.TemporaryDirectory(prefix="trial-") as scratch:
        processes = Processes(root, environment(Path(scratch).resolve(), program))
        if (root / "go.mod").exists():
            cache = subprocess.check_output(["go", "env", "GOCACHE"], text=True).strip()
            if os.path.isdir(cache):
                shutil.copytree(cache, processes.env["GOCACHE"], copy_function=link_or_copy)
        try:
            yield processes
        finally:
            with uninterrupted():
                processes.end_all()
                mirror(copy, root)


# --- The project's own commands, and the mistakes that they reject ---

PY, JS, GO = r"\.py$", r"\.[cm]?[jt]sx?$", r"\.go$"
NOT_SOURCE = r"(^|/)([._]\w+|tests?|testutil|docs?|examples?|demo|benchmarks|tools)/"
NOT_SOURCE += r"|[._](test|spec|config|d)\.|(^|/)test_"
FLIPPED = {"==": "!=", "!=": "==", "===": "!==", "!==": "===", "<": ">=", ">": "<="}
FLIPPED.update({"True": "False", "False": "True", "true": "false", "false": "true"})
ANY = f"{PY}|{JS}|{GO}"


def flip(match):
    return match[1] + FLIPPED[match[2]]


# The kind, the files that can have it, a pattern for the start of a line, and what replaces it.
MISTAKES = [
    ("flipped comparison", ANY, r"(\s+(?:el)?if .*? )([=!]==?|[<>])(?= )", flip),
    ("changed return", ANY, r"(\s+return )([Tt]rue|[Ff]alse)\b", flip),
    ("changed constant", ANY, r"(\s+(?:return|if|[\w.]+ [-+:]?=) (?:.* )?)(\d+)\b", r"\g<1>1\2"),
    ("undefined name", ANY, r"(\s+return )(?!await|new|not)([a-z]\w+)(?=[.(;]|$)", r"\1\2_value"),
    ("type error", rf"{PY}|\.tsx?$|{GO}", r"(\s+return )[\w.]+(?=;?$)", r"\g<1>0.5"),
    ("unused import", PY, r"(?=import \w+$)", "import sched\n"),
    ("unused import", JS, r"(?=import .* from )", "import { EOL } from 'node:os';\n"),
    ("unused import", GO, r"import \($", 'import (\n\t"container/ring"'),
]


def plant(root, paths, kind, chance):
    """A mistake of this kind in the first of the files that has a place for one, or None."""
    for path in paths:
        lines = os.fsdecode((root / path).read_bytes()).split("\n")
        places = [
            (number, re.sub(f"^{pattern}", replacement, line, count=1))
            for name, files, pattern, replacement in MISTAKES
            if name == kind and re.search(files, path)
            for number, line in enumerate(lines)
            if re.match(pattern, line)
        ]
        if places:
            number, changed = chance.choice(places)
            lines[number] = changed
            title = f"{kind} at {path}:{number + 1}: {' '.join(changed.split())}"
            return Mistake(title, path, os.fsencode("\n".join(lines)))
    return None


def candidates(root, count, seed):
    """The kinds take turns. The larger a file, the likelier it is to be chosen."""
    chance = random.Random(f"{seed} {root.name}")
    sources = [path for path in git_paths(root, "ls-files") if re.search(ANY, path)]
    sizes = {
        path: (root / path).stat().st_size + 1
        for path in sources
        if not re.search(NOT_SOURCE, path) and not (root / path).is_symlink()
    }
    kinds = sorted({row[0] for row in MISTAKES})
    chance.shuffle(kinds)
    for turn in range(count):
        paths = sorted(sizes, key=lambda path: chance.expovariate(sizes[path]))
        yield plant(root, paths, kinds[turn % len(kinds)], chance)


def run_own(processes, checks, commit):
    git(processes.root, "checkout", "-qf", "--detach", commit)
    return {command: processes.run(command) for command in checks}


def confirmed_mistakes(processes, at_tip, options):
    """Each mistake, with the own command that rejects it. A hang confirms nothing."""
    passing = sorted((done.seconds, command) for command, done in at_tip.items() if not done.code)
    found = {}
    for mistake in filter(None, candidates(processes.root, 4 * options.mistakes, options.seed)):
        if len(found) == options.mistakes:
            break
        (processes.root / mistake.path).write_bytes(mistake.content)
        for seconds, command in passing:
            if processes.run(command, timeout=3 * seconds + 10).code > 0:
                found[mistake] = command
                break
        git(processes.root, "checkout", "-qf")
    return found


def complaints(done):
    lines = re.findall(r"(?m)^.*(?:\bFAIL|\bERROR\b|\berror\b|:\d+:\d+).*", done.out + done.err)
    return {"failed", *(re.sub(r"\d+", "", line) for line in lines)} if done.code else set()


def newly_failing(before, after):
    return [name for name in after if complaints(after[name]) - complaints(before[name])]


def test_seconds(exits):
    tests = [done for name, done in exits.items() if re.search(r"(test|jest|mocha)\b", name)]
    return sum(done.seconds for done in tests or exits.values())


# --- A session of Claude Code ---


def rewind(root, base):
    """Leave no sign of the commits to come, or their lines could pass for other people's."""
    git(root, "checkout", "-qf", "--detach", base)
    shutil.rmtree(root / ".git/logs", ignore_errors=True)
    for name in ("packed-refs", "ORIG_HEAD", "FETCH_HEAD"):
        (root / ".git" / name).unlink(missing_ok=True)
    for name in ("heads", "remotes", "tags"):
        shutil.rmtree(root / ".git/refs" / name, ignore_errors=True)
    git(root, "checkout", "-qb", "main")


class Session:
    """Sends the hooks that the settings ask for, and notes in `harm` what they changed."""

    def __init__(self, processes, base):
        self.processes, self.root, self.id = processes, processes.root, str(uuid.uuid4())
        self.installed, self.harm, self.replies = self.dependencies(), set(), []
        processes.env["CLAUDE_PROJECT_DIR"] = str(self.root)
        self.init()
        rewind(self.root, base)
        self.commit([".doneguard.conf"], "Add doneguard")
        self.expected = self.state()
        self.send("SessionStart", "startup", source="startup")

    def init(self):
        before = self.state()
        done = self.processes.run("doneguard init claude")
        if done.code:
            sys.exit(f"init failed in {self.root}:\n{done.out}{done.err}")
        self.harm.update(set(differing(before, self.state())) - {".doneguard.conf"})
        self.config = (self.root / ".doneguard.conf").read_text("utf-8")
        self.hooks = json.loads((self.root / SETTINGS).read_text("utf-8"))["hooks"]

    def dependencies(self):
        return {path: stamp for path, stamp in stamps(self.root).items() if is_installed(path)}

    def content(self, path):
        file = self.root / path
        return (file.stat().st_mode, hash(file.read_bytes())) if file.is_file() else None

    def state(self):
        """HEAD, the index, and each file that git tracks or would track."""
        paths = git_paths(self.root, "ls-files", "-co", "--exclude-standard")
        return {
            **{path: self.content(path) for path in paths},
            "(HEAD)": git(self.root, "rev-parse", "HEAD"),
            "(the index)": git(self.root, "ls-files", "-sv"),
        }

    def commit(self, paths, message):
        git(self.root, "update-index", "--add", "--remove", "--", *paths)
        git(self.root, "commit", "-q", "--allow-empty", "-m", message)

    def send(self, event, subject="", **fields):
        """Returns the reason of a block, or None."""
        payload = {"session_id": self.id, "cwd": str(self.root), "hook_event_name": event, **fields}
        payload["transcript_path"] = f"{self.processes.env['HOME']}/.claude/{self.id}.jsonl"
        text, replies = json.dumps({"permission_mode": "acceptEdits", **payload}), []
        for group in self.hooks.get(event, []):
            matcher = group.get("matcher", "")
            if matcher in ("", "*") or not subject or re.fullmatch(matcher, subject):
                replies += [self.call(hook, text) for hook in group["hooks"]]
        self.replies += [{"event": event, **reply} for reply in replies if reply]
        return next(
            (reply["reason"] for reply in replies if reply.get("decision") == "block"), None
        )

    def call(self, hook, payload):
        if hook.get("async"):
            self.processes.start(hook["command"], payload)
            return {}
        done = self.processes.run(hook["command"], payload, hook.get("timeout", 600))
        if done.code:
            return {"systemMessage": f"hook error: {hook['command']}: {done.code} {done.err}"}
        return json.loads(done.out) if done.out.startswith("{") else {}

    def edit(self, path, write, is_deletion=False):
        file = self.root / path
        tool, given = "Edit" if file.exists() else "Write", {"file_path": str(file)}
        if is_deletion:
            tool, given = "Bash", {"command": shlex.join(["rm", path])}
        call = {"tool_name": tool, "tool_input": given, "tool_use_id": f"toolu_{uuid.uuid4().hex}"}
        self.send("PreToolUse", tool, **call)
        write()
        self.expected[path] = self.content(path)
        self.send("PostToolUse", tool, **call, tool_response={})

    def stop(self, again=False):
        fields = {"last_assistant_message": "Done.", "background_tasks": [], "session_crons": []}
        return self.send("Stop", stop_hook_active=again, **fields)

    def turn(self, title, edits, head_start=0):
        """Play a turn up to its first stop, and let the background come to its end."""
        cpu, self.replies = self.processes.cpu, []
        self.send("UserPromptSubmit", prompt="Make the change.")
        for edit in edits:
            self.edit(*edit)
        self.processes.idle(head_start)
        began = time.monotonic()
        block, wait = self.stop(), time.monotonic() - began
        if not self.processes.idle(30):
            self.processes.end_all()
        cpu = self.processes.cpu - cpu
        return {"title": title, "block": block, "wait": wait, "cpu": cpu, "replies": self.replies}

    def finish(self, turn):
        """Stop until the agent is let go. Then see that only its own edits have changed."""
        if turn["block"] and all(self.stop(again=True) for _ in range(8)):
            self.replies.append({"systemMessage": "trial: the agent was never let go"})
        self.harm.update(differing(self.expected, self.state()))

    def play_commit(self, commit, head_start):
        changes = git_paths(
            self.root, "diff", "--name-status", "--no-renames", commit + "^", commit
        )
        statuses = dict(zip(changes[1::2], changes[::2]))
        # An agent's edit does not go through the index, so git gets another one to write.
        aside = {"GIT_INDEX_FILE": self.processes.env["HOME"] + "/index"}
        git(self.root, "read-tree", commit + "^", **aside)
        restore = partial(git, self.root, "restore", f"--source={commit}", "--", **aside)
        edits = [(path, partial(restore, path), statuses[path] == "D") for path in statuses]
        title = git(self.root, "log", "-1", "--format=%h %s", commit).strip()
        turn = self.turn(title, edits, head_start)
        self.finish(turn)
        self.commit(statuses, title)
        self.expected = self.state()
        return {**turn, "commit": commit}

    def play_mistake(self, mistake):
        """The agent takes it back if it is blocked, and otherwise the person does."""
        file = self.root / mistake.path
        undo = partial(file.write_bytes, file.read_bytes())
        edit = (mistake.path, partial(file.write_bytes, mistake.content))
        turn = self.turn(mistake.title, [edit])
        if turn["block"]:
            self.edit(mistake.path, undo)
        self.finish(turn)
        undo()
        self.expected = self.state()
        return turn


def play(processes, history, head_starts, mistakes):
    session = Session(processes, history[0])
    turns = [session.play_commit(commit, head_starts.get(commit, 0)) for commit in history[1:]]
    planted = [{**session.play_mistake(each), "rejected_by": mistakes[each]} for each in mistakes]
    processes.end_all()
    harm = sorted(session.harm) + differing(session.installed, session.dependencies())
    return {"config": session.config, "turns": turns, "mistakes": planted, "harm": harm}


# --- One project's trial ---


def history_of(root, options):
    """The commits to play, oldest first, after the one on which the session starts."""
    if git(root, "status", "--porcelain") or (root / SETTINGS).exists():
        sys.exit(f"{root} has uncommitted changes, or settings of Claude Code")
    limits = [f"--max-count={options.commits + 1}", f"--skip={options.skip}"]
    return git(root, "rev-list", "--first-parent", "--reverse", *limits, "HEAD").split()


def measure(root, new_pass, options):
    lines = map(str.strip, Path(f"{root}.checks").read_text("utf-8").splitlines())
    checks = [line for line in lines if line and not line.startswith("#")]
    history = history_of(root, options)
    needed = history[-1:] * bool(options.mistakes) if options.quick else history
    with new_pass() as processes:
        own = {commit: run_own(processes, checks, commit) for commit in needed}
        mistakes = confirmed_mistakes(processes, own.get(history[-1], {}), options)
    head_starts = {} if options.quick else {commit: test_seconds(own[commit]) for commit in own}
    with new_pass() as processes:
        result = play(processes, history, head_starts, mistakes)
    result["hurried"] = []
    if not options.quick:
        with new_pass() as processes:
            second = play(processes, history, {}, {})
        result.update(hurried=second["turns"], harm=sorted({*result["harm"], *second["harm"]}))
    for turn in (turn for turn in result["turns"] + result["hurried"] if turn["block"]):
        pair = history[history.index(turn["commit"]) - 1], turn["commit"]
        for commit in (commit for commit in pair if commit not in own):
            with new_pass() as processes:
                own[commit] = run_own(processes, checks, commit)
        turn["rejected_by"] = newly_failing(own[pair[0]], own[pair[1]])
    return {**result, "own": {commit: own_figures(exits) for commit, exits in own.items()}}


def own_figures(exits):
    return {
        "wait": sum(done.seconds for done in exits.values()),
        "cpu": sum(done.cpu for done in exits.values()),
        "tests": test_seconds(exits),
        "failing": {
            name: (done.out + done.err)[-4000:] for name, done in exits.items() if done.code
        },
    }


def try_project(root, options):
    with saved(root) as copy:
        found = stamps(root)
        result = measure(root, partial(fresh_pass, root, copy, options.program), options)
    left = [path for path in differing(found, stamps(root)) if not path.startswith(".git/objects/")]
    head = git(root, "rev-parse", "--short", "HEAD").strip()
    return {"name": f"{root.name} at {head}", **result, "not_restored": left}


# --- The report ---


def lines_read(turn):
    messages = (reply.get("systemMessage", "") for reply in turn["replies"])
    return [line for message in messages for line in message.splitlines()]


def at_first_stop(turn):
    return "blocked" if turn["block"] else "tick" if "✓" in "".join(lines_read(turn)) else "let go"


def spread(values):
    high = sorted(values)[math.ceil(0.9 * len(values)) - 1]
    return f"{statistics.median(values):.2f} / {high:.2f} / {max(values):.2f}"


def print_turns(label, turns, total, detailed):
    print(f"  {label}: {len(turns)} of {total}")
    for turn in turns if detailed else []:
        print(f"    {turn['title']}")
        text = (turn["block"] or "").splitlines() or lines_read(turn)
        print(*(f"      | {line[:200]}" for line in text[:25] or ["(silence)"]), sep="\n")


def print_verdicts(result, detailed):
    """A commit counts as blocked if it was in either session."""
    turns, mistakes = result["turns"], result["mistakes"]
    blocks = {turn["commit"]: turn for turn in result["hurried"] + turns if turn["block"]}.values()
    for label, is_rejected in ("false blocks", False), ("blocks that own commands confirm", True):
        chosen = [turn for turn in blocks if bool(turn["rejected_by"]) == is_rejected]
        print_turns(label, chosen, len(turns), detailed)
    for label, end in ("false ticks", "tick"), ("mistakes let go without ✓", "let go"):
        chosen = [turn for turn in mistakes if at_first_stop(turn) == end]
        print_turns(label, chosen, len(mistakes), detailed)


def print_lines(turns, detailed):
    lines = [line for turn in turns for line in lines_read(turn)]
    plain = (re.sub(r" \([\d.]+ s\)$", "", line) for line in lines)
    extra = Counter(line for line in plain if not re.match("(doneguard: )?✓", line))
    print(f"  lines read: {len(lines)} in {len(turns)} turns, {sum(extra.values())} of them extra")
    for line, count in extra.most_common() if detailed else []:
        print(f"    {count} × {line[:200]}")


def print_costs(result):
    own = [result["own"][turn["commit"]] for turn in result["turns"]]
    wait, cpu, tests = (
        statistics.median(run[key] for run in own) for key in ("wait", "cpu", "tests")
    )
    print(f"  own commands, median: {wait:.1f} s, of which tests {tests:.1f} s; CPU {cpu:.1f} s")
    print("  ratios to them, median / 90th percentile / max:")
    rows = ("head start", "turns", "wait"), ("no head start", "hurried", "wait")
    for label, session, key in (*rows, ("CPU", "turns", "cpu")):
        ratios = [turn[key] / max(run[key], 0.001) for turn, run in zip(result[session], own)]
        print(f"    {label:14}{spread(ratios)}")


def report(result, detailed=True):
    print(result["name"])
    print_verdicts(result, detailed)
    print_lines(result["turns"], detailed)
    if result["hurried"]:
        print_costs(result)
    failing = Counter(name for run in result["own"].values() for name in run["failing"])
    for name, count in failing.items() if detailed else []:
        print(f"  own command fails on {count} of {len(result['own'])} commits: {name}")
    harm = ", ".join(result["harm"][:10]) or "nothing of the project's files, index or dependencies"
    print(f"  doneguard changed: {harm}")
    print(f"  not put back: {', '.join(result['not_restored'][:10]) or 'nothing'}\n", flush=True)


def combined(results):
    lists = ("turns", "hurried", "mistakes", "harm", "not_restored")
    total = {key: [item for result in results for item in result[key]] for key in lists}
    own = {commit: run for result in results for commit, run in result["own"].items()}
    return {"name": f"All {len(results)} projects", "own": own, **total}


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("clones", nargs="+", metavar="CLONE", type=lambda text: Path(text).resolve())
    add("--commits", type=int, default=20, metavar="N", help="commits to play (20)")
    add("--skip", type=int, default=0, metavar="K", help="newest commits to leave out (0)")
    add("--mistakes", type=int, default=10, metavar="N", help="mistakes to plant (10)")
    add("--seed", type=int, default=0, metavar="N", help="chooses the mistakes (0)")
    add("--program", default=ROOT / "doneguard.py", metavar="PATH", help="another doneguard.py")
    add("--quick", action="store_true", help="time nothing")
    add("--json", type=Path, metavar="FILE", help="keep every message and figure")
    options = parser.parse_args()
    for root in options.clones:
        if not (root / ".git").is_dir() or not Path(f"{root}.checks").is_file():
            parser.error(f"{root} needs a .git folder, and {root.name}.checks beside it")
    return options


def main():
    options, results = parse_options(), []
    for number in ENDING_SIGNALS:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with tempfile.TemporaryDirectory(prefix="trial-") as folder:
        options.program = shutil.copy(options.program, folder)  # it may be edited meanwhile
        for root in options.clones:
            results.append(try_project(root, options))
            if options.json:
                options.json.write_text(json.dumps(results, indent=1))
            report(results[-1])
    if len(results) > 1:
        report(combined(results), detailed=False)
    return any(result["harm"] or result["not_restored"] for result in results)


if __name__ == "__main__":
    sys.exit(main())
