"""How few tests a stop runs on real commits, beside pytest-testmon, and whether it misses a fault.

Usage: python3 tests/selection.py [--python PYTHON] [--with PACKAGE]... LIBRARY_CLONE...

It suits a library whose tests pass in 4 s or more, as click's do. Each gets a copy and an
environment in a temporary folder; the clones are only read. Times are CPU seconds of the whole
process tree. Recording is cheap from Python 3.12, so name such a one with --python; an older one
with `--commits 0 --faults 0` gives only its cost. The exit code is 1 if a fault was missed.
"""

import argparse
import ast
import itertools
import json
import os
import random
import re
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
# What the tests need beside pytest, by the name of the clone.
NEEDS = {
    "markdown": ["pyyaml"],
    "rich": ["attrs", "pygments==2.19.2", "typing_extensions"],
}
# A pytest plugin that says what was chosen, so that doneguard's own word is not needed. A planted
# fault may loop for ever or fail every test, so such a run is ended once it has failed. One that
# chose every test is the full suite, so there is nothing to compare and it is ended at once.
TALLY = """\
import json, os, resource, signal, sys

ran, failed = set(), set()
ENOUGH = int(os.environ.get("TALLY_ENOUGH", 0))


def pytest_sessionstart(session):
    global SESSION
    SESSION = session
    if ENOUGH:
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
        signal.signal(signal.SIGVTALRM, give_up)
        signal.setitimer(signal.ITIMER_VIRTUAL, 10, 1)


def give_up(number, frame):
    SESSION.shouldfail = "stopping after an endless loop"
    raise TimeoutError


def name(node):  # pytest's root, and so each id, depends on the arguments
    return os.path.join(SESSION.config.rootpath, node.nodeid)


def pytest_collectreport(report):
    failed.update([name(report)] * report.failed)


def pytest_collection_finish(session):
    ran.update(map(name, session.items))
    if 0 < int(os.environ.get("TALLY_ALL", 0)) <= len(ran):
        del session.items[:]


def pytest_runtest_logreport(report):
    failed.update([name(report)] * report.failed)
    if ENOUGH:
        signal.setitimer(signal.ITIMER_VIRTUAL, 5, 1)
        if len(failed) >= ENOUGH:
            SESSION.shouldfail = "stopping after %d failures" % ENOUGH


def pytest_sessionfinish(session):
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    is_traced = "doneguard_tracer" in sys.modules
    facts = [str(session.startpath), list(ran), list(failed), is_traced]
    with open(os.environ["TALLY"], "a") as file:
        print(json.dumps(facts), file=file)
"""
SWAPS = {
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
    ast.Is: ast.IsNot,
    ast.IsNot: ast.Is,
    ast.In: ast.NotIn,
    ast.NotIn: ast.In,
    ast.Lt: ast.GtE,
    ast.GtE: ast.Lt,
    ast.Gt: ast.LtE,
    ast.LtE: ast.Gt,
}
KINDS = ["function", "cached", "function", "data", "function", "module", "function"]
NOT_SOURCE = r"(benchmarks|docs|examples|scripts|tools)/"
MAY_CACHE = r"(?i)cache|\bglobal |\bnonlocal |if self\.(\w+) is None:\s+self\.\1 ="


class Result(NamedTuple):
    seconds: float
    code: int
    output: str
    ran: set
    failed: set
    is_traced: bool


class Library:
    def __init__(self, clone, work, options):
        self.clone, self.work, self.root = clone, work, work / "project"
        self.options, self.pytest = options, [work / "venv/bin/pytest", "-q", "--tb=short"]
        self.env = {
            **os.environ,
            "CI": "1",  # as under doneguard
            "HOME": str(work / "home"),
            "XDG_STATE_HOME": str(work / "state"),
            "XDG_CACHE_HOME": "",
            "TALLY": str(work / "tally"),
            "TESTMON_DATAFILE": str(work / "testmon"),
        }
        self.session = "replay"
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)
        for name in ("project", "home", "own"):
            (work / name).mkdir(parents=True)
        (work / "home/.gitconfig").write_text("[user]\nname = A\nemail = a@example.com\n")
        shutil.copy(ROOT / "doneguard.py", work / "own")

    def git(self, *words, **env):
        return subprocess.check_output(
            ["git", *words], cwd=self.root, env={**self.env, **env}, text=True
        )

    def commits(self):
        """The last commits that touch Python, oldest first, after the one before them."""
        count = f"-{self.options.commits + 1}"
        log = self.git(
            "-C", self.clone, "log", "--first-parent", "--format=%h", count, "--", "*.py"
        )
        return log.split()[::-1]

    def write(self, commit):
        """Make the files those of a commit, as an agent would: git is not told."""
        places = f"--git-dir={self.clone / '.git'}", f"--work-tree={self.root}"
        self.git(*places, "read-tree", "-u", "--reset", commit, GIT_INDEX_FILE=self.work / "index")

    def commit(self):
        self.git("add", "-A")
        self.git("commit", "-qm", "work", "--allow-empty")

    def install(self, commit):
        self.git("init", "-q")
        self.write(commit)
        line = f"* | . | tests | {self.pytest[0]} -q --tb=short {{tests}}\n"
        (self.root / ".doneguard.conf").write_text(line)
        self.commit()
        subprocess.run([self.options.python, "-m", "venv", self.work / "venv"], check=True)
        pip = [self.work / "venv/bin/pip", "install", "-qq"]
        packages = [*NEEDS.get(self.clone.name, ()), *self.options.packages]
        subprocess.run([*pip, "pytest", *packages, "-e", self.root], check=True)
        # The peer stays out of the environment, where every run would pay for loading it.
        peer = ["--target", self.work / "peer", "--no-deps", "pytest-testmon", "coverage"]
        subprocess.run([*pip, *peer], check=True)
        (site,) = self.work.glob("venv/lib/*/site-packages")
        (site / "tally.py").write_text(TALLY)
        (site / "tally-1.dist-info").mkdir()
        (site / "tally-1.dist-info/METADATA").write_text("Name: tally\nVersion: 1\n")
        (site / "tally-1.dist-info/entry_points.txt").write_text("[pytest11]\ntally = tally\n")
        self.commit()

    def run(self, argv, **env):
        (self.work / "tally").write_text("")
        payload = json.dumps(
            {"session_id": self.session, "cwd": str(self.root), "prompt": "Go on."}
        )
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        done = subprocess.run(
            argv,
            cwd=self.root,
            env={**self.env, **env},
            input=payload.encode(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
        runs = map(json.loads, (self.work / "tally").read_text().splitlines())
        here = [facts for facts in runs if facts[0] == str(self.root)]
        ran, failed = ({test for facts in here for test in facts[at]} for at in (1, 2))
        output = done.stdout.decode(errors="replace")
        return Result(seconds, done.returncode, output, ran, failed, any(one[3] for one in here))

    def doneguard(self, *words, **env):
        start = f"import sys; sys.path[0] = {str(self.work / 'own')!r}; import doneguard; "
        program = [sys.executable, "-c", start + "sys.exit(doneguard.main())"]
        return self.run([*program, *words], **env)

    def full(self):
        return self.run([*self.pytest, "--continue-on-collection-errors"])

    def testmon(self):
        # Without forceselect, a `-m` in the library's settings turns the selection off.
        return self.run([*self.pytest, "--testmon-forceselect"], PYTHONPATH=self.work / "peer")


def verdict(stop):
    """`blocked`, or what the person reads."""
    try:
        reply = json.loads(stop.output or "{}")
    except ValueError:
        return f"CRASH: {stop.output[-500:]}"
    return "blocked" if reply.get("decision") == "block" else reply.get("systemMessage", "")


def recording(library):
    """The cost of a run that records. A new state folder each time makes it the first."""
    library.full()
    library.doneguard("--version")
    pairs = []
    for _ in range(library.options.pairs):
        shutil.rmtree(library.work / "state", ignore_errors=True)
        pairs.append((library.doneguard("check", "--all"), library.full()))
    ours, plain = (statistics.median(one.seconds for one in side) for side in zip(*pairs))
    full = pairs[-1][1]
    print(
        f"  {len(full.ran):,} tests, {len(full.failed)} failing. A check that records / a plain "
        f"run: {ours:.2f} s / {plain:.2f} s = {ours / plain:.2f} (at most 1.3 from Python 3.12)"
    )
    return full


def turn(library, commit):
    library.doneguard("hook", "prompt")
    library.write(commit)
    return library.doneguard("verify")


def replay(library, commits, full):
    first = library.testmon()
    print(f"  pytest-testmon's first run / a plain run: {first.seconds / full.seconds:.2f}")
    library.doneguard("start")
    rows, untraced = [], 0
    for number, commit in enumerate(commits, 1):
        turn(library, f"{commit}^")  # the commits between, which touch no Python, are not timed
        library.commit()
        stop, peer = turn(library, commit), library.testmon()
        full = full if number % library.options.full_every else library.full()
        library.commit()
        untraced += bool(stop.ran) and not stop.is_traced
        times = [one.seconds / full.seconds for one in (stop, peer)]
        rows.append([*times, *(len(one.ran) / len(full.ran) for one in (stop, peer))])
        print(
            f"    {commit}: stop {len(stop.ran):5} tests {stop.seconds:5.2f} s, "
            f"testmon {len(peer.ran):5} {peer.seconds:5.2f} s, "
            f"all {len(full.ran):5} {full.seconds:5.2f} s  {verdict(stop)[:90]!r}"
        )
        if verdict(stop) == "blocked":
            print(json.loads(stop.output)["reason"][:1500])
    medians = [statistics.median(column) for column in zip(*rows)]
    print(
        "  Median stop / full suite: {:.2f} (at most 0.3), pytest-testmon {:.2f}\n"
        "  Median tests run / all: {:.2f}, pytest-testmon {:.2f}".format(*medians)
    )
    means = [statistics.mean(column) for column in zip(*rows)]
    print("  Mean stop / full suite: {:.2f}, pytest-testmon {:.2f}".format(*means))
    if untraced:
        print(f"  {untraced} of {len(rows)} stops were not traced, as for a suite under 3 s")


def mutation(node):
    """The node to replace and its faulty text, or None."""
    if isinstance(node, ast.Compare) and type(node.ops[0]) in SWAPS:
        operators = [SWAPS[type(node.ops[0])](), *node.ops[1:]]
        return node, f"({ast.unparse(ast.Compare(node.left, operators, node.comparators))})"
    if isinstance(node, (ast.If, ast.IfExp)):
        return node.test, f"(not ({ast.unparse(node.test)}))"
    if isinstance(node, ast.Return) and node.value and ast.unparse(node.value) != "None":
        return node.value, "None"
    if isinstance(node, ast.Constant) and isinstance(node.value, bool):
        return node, repr(not node.value)
    if isinstance(node, ast.Constant) and isinstance(node.value, (int, str)):
        return node, repr(node.value + (1 if isinstance(node.value, int) else "X"))
    return None


def places(node, kind="module"):
    """Each node that can hold a fault, with its kind. Docstrings and annotations can't."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return
    if isinstance(node, (ast.JoinedStr, ast.arg)):
        return
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
        kind = (
            "cached" if kind == "cached" or re.search(MAY_CACHE, ast.unparse(node)) else "function"
        )
        children = node.body
    else:
        children = ast.iter_child_nodes(node)
        yield kind, node
    for child in children:
        if child is not getattr(node, "annotation", None):
            yield from places(child, kind)


def candidates(library):
    """By kind: a path, the bytes to replace in it, and what to put there."""
    found = {kind: [] for kind in KINDS}
    for path in library.git("ls-files", "-z").split("\0")[:-1]:
        if not (library.root / path).is_file():
            continue
        data, is_test = (library.root / path).read_bytes(), re.match(r"tests?/", path)
        if is_test and path.endswith((".toml", ".json", ".yaml", ".yml", ".txt", ".csv")):
            if sign := re.search(rb"(?m)^[^#\n]*?[=:].*?(\w)", data):
                found["data"].append((path, *sign.span(1), b"8" if sign[1] == b"7" else b"7"))
        elif path.endswith(".py") and not is_test and not re.match(NOT_SOURCE, path):
            starts = [0, *itertools.accumulate(map(len, data.splitlines(keepends=True)))]
            for kind, node in places(ast.parse(data)):
                if change := mutation(node):
                    old, text = change
                    start = starts[old.lineno - 1] + old.col_offset
                    end = starts[old.end_lineno - 1] + old.end_col_offset
                    found[kind].append((path, start, end, text.encode()))
    return found


def planted(library):
    """The same faults on every run, with their kinds in turn."""
    found, chance = candidates(library), random.Random(library.options.seed)
    for group in found.values():
        chance.shuffle(group)
    kinds = (kind for kind in KINDS * library.options.faults if found[kind])
    return [(kind, *found[kind].pop()) for kind in itertools.islice(kinds, library.options.faults)]


def judged(library, clean):
    """The stop for the fault that is in place, and how it compares with the full suite."""
    stop = library.doneguard("verify", TALLY_ALL=str(len(clean.ran)))
    if len(stop.ran) >= len(clean.ran):
        return stop, "whole"
    if verdict(stop) == "blocked":
        return stop, "blocked"
    full = library.full()
    return stop, "MISSED" if full.failed - clean.failed or full.code not in (0, 1) else "harmless"


def faults(library):
    """Each fault meets the record that the replay has left, and none gains from an earlier one."""
    state, saved, clean = library.work / "state", library.work / "saved", library.full()
    library.env["TALLY_ENOUGH"] = str(len(clean.failed) + 3)
    library.session, counts = "faults", Counter()
    library.doneguard("check", "--all")
    library.doneguard("start")
    shutil.copytree(state, saved)
    for kind, path, start, end, text in planted(library):
        file = library.root / path
        data = file.read_bytes()
        library.doneguard("hook", "prompt")
        file.write_bytes(data[:start] + text + data[end:])
        stop, result = judged(library, clean)
        counts.update([kind, result])
        line = data.count(b"\n", 0, start) + 1
        note = "" if result in ("blocked", "whole") else verdict(stop)[:90]
        print(
            f"    {result:8} {kind:8} {len(stop.ran):5} tests {stop.seconds:5.2f} s  {path}:{line} "
            f"{text.decode()[:40]!r} {note!r}"
        )
        file.write_bytes(data)
        # Python trusts a .pyc that has its source's size and second.
        for compiled in file.parent.glob(f"__pycache__/{file.stem}.*"):
            compiled.unlink()
        shutil.rmtree(state)
        shutil.copytree(saved, state)
    kinds = ", ".join(f"{counts[kind]} {kind}" for kind in dict.fromkeys(KINDS))
    print(
        f"  Faults ({kinds}): {counts['whole']} choose every test. Of the others, "
        f"{counts['blocked']} are blocked, {counts['harmless']} pass the full suite too, and "
        f"{counts['MISSED']} are caught only by the full suite (at most 0)"
    )
    return counts["MISSED"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("clones", nargs="+", type=Path)
    add("--python", default=sys.executable, help="the Python that runs the libraries' tests")
    add("--with", dest="packages", action="append", default=[], help="a package that tests need")
    add("--commits", type=int, default=20)
    add("--full-every", type=int, default=1, help="time the full suite only on every Nth commit")
    add("--pairs", type=int, default=3, help="pairs of runs for the cost of recording")
    add("--faults", type=int, default=70, help="for each library")
    add("--seed", type=int, default=1)
    options, missed = parser.parse_args(), 0
    sys.stdout.reconfigure(line_buffering=True)
    version = subprocess.check_output([options.python, "-V"], text=True).strip()
    for clone in options.clones:
        with tempfile.TemporaryDirectory(prefix="selection-") as work:
            library = Library(clone.resolve(), Path(work).resolve(), options)
            first, *commits = library.commits()
            print(f"{clone.resolve().name} from {first}, {version}")
            library.install(first)
            full = recording(library) if options.pairs else library.full()
            if commits:
                replay(library, commits, full)
            missed += faults(library) if options.faults else 0
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
