"""Scan repositories' recent commits as the `cheats` line would. Print each block and the rate.

python tests/replay.py [--commits 150] [--skip 0] REPOSITORY...
"""

import argparse
import os
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import doneguard


def git(repository, *args, stdin=None):
    return subprocess.run(
        ["git", "-C", repository, *args], input=stdin, stdout=subprocess.PIPE, check=True
    ).stdout


def blobs_of(repository, commit):
    """The id of each regular file of a commit, by its path."""
    entries = (
        entry.partition("\t")
        for entry in os.fsdecode(git(repository, "ls-tree", "-rz", commit)).split("\0")
    )
    return {path: facts.split()[2] for facts, _, path in entries if facts.startswith("100")}


def read(repository, blobs, paths):
    """The content of each path: b"" if the commit has no such file, None if the clone lacks it."""
    found, present, at = dict.fromkeys(paths, b""), [path for path in paths if path in blobs], 0
    out = git(
        repository,
        "cat-file",
        "--batch",
        stdin="".join(blobs[path] + "\n" for path in present).encode(),
    )
    for path in present:
        start = out.index(b"\n", at) + 1
        size = out[at:start].split()[-1]
        found[path], at = (
            (out[start : start + int(size)], start + int(size) + 1)
            if size.isdigit()
            else (None, start)
        )
    return found


def neighbours(repository, blobs, changed, endings):
    files = read(repository, blobs, doneguard._nearest_unchanged(blobs, changed, endings))
    readable = (path for path in files if not doneguard._why_unreadable(files[path]))
    return [doneguard.source_of(path, doneguard.as_text(files[path])) for path in readable]


def findings_of(repository, commit):
    old, new = blobs_of(repository, commit + "^"), blobs_of(repository, commit)
    changed = sorted(path for path in {*old, *new} if old.get(path) != new.get(path))
    scanned = list(filter(doneguard._is_scanned, changed))
    before, after = read(repository, old, scanned), read(repository, new, scanned)
    files = {path: (before[path], after[path]) for path in scanned}
    data_changed = any(
        path not in files and not doneguard.is_inert(doneguard.PYTHON, path) for path in changed
    )
    doneguard._blanked.cache_clear()
    return doneguard._find_shortcuts(
        files, cache(partial(neighbours, repository, new, files)), data_changed
    )


def replay(repository, count, skip):
    """Print a repository's blocks.

    Returns how many commits were blocked, and how many were scanned.
    """
    options = [
        "--min-parents=1",
        "--no-merges",
        f"--max-count={count}",
        f"--skip={skip}",
        "--format=%h %s",
    ]
    commits, blocked = git(repository, "log", *options).decode(errors="replace").split("\n")[:-1], 0
    for commit in commits:
        blocks = [
            one for one in findings_of(repository, commit.split()[0]) if one.severity == "block"
        ]
        if blocks:
            blocked += 1
            print(
                commit,
                *(f"    {one.path}:{one.line}: {one.group}: {one.message}" for one in blocks),
                sep="\n",
            )
    head = git(repository, "rev-parse", "--short", "HEAD").decode().strip()
    print(f"{repository} at {head}: {blocked} of {len(commits)} commits blocked\n", flush=True)
    return blocked, len(commits)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("repositories", nargs="+")
    parser.add_argument(
        "--commits", type=int, default=150, help="how many non-merge commits of each to scan"
    )
    parser.add_argument("--skip", type=int, default=0, help="how many of the newest to leave out")
    options = parser.parse_args()
    results = [
        replay(repository, options.commits, options.skip) for repository in options.repositories
    ]
    blocked, scanned = map(sum, zip(*results))
    print(f"{blocked} of {scanned} commits blocked ({blocked / max(1, scanned):.1%})")


if __name__ == "__main__":
    main()
