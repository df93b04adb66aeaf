"""`init git` and `uninstall` under the real husky, lefthook and pre-commit."""

import subprocess

import pytest
from conftest import Project

needs = pytest.mark.needs

# Each project's own hook leaves a line in ../theirs.
OWN = "echo ran >> ../theirs"
PRE_COMMIT = f"""\
repos:
- repo: local
  hooks:
  - {{id: own, name: own, entry: "sh -c '{OWN}'", language: system, always_run: true}}
"""
MANAGERS = {
    "husky": ("npm:husky", {".husky/pre-commit": f"{OWN}\n"}, "node node_modules/husky/bin.js"),
    "husky-with-an-exit": (
        "npm:husky",
        {".husky/pre-commit": f"{OWN}\nexit 0\n"},
        "node node_modules/husky/bin.js",
    ),
    "lefthook": (
        "npm:lefthook",
        {"lefthook.yml": f"pre-commit:\n  commands:\n    own:\n      run: {OWN}\n"},
        "node_modules/.bin/lefthook install --force",
    ),
    "lefthook-with-local-jobs": (
        "npm:lefthook",
        {
            ".lefthook.yml": "colors: false\n",
            ".lefthook-local.yml": f"pre-commit:\n    jobs:\n        - run: {OWN}\n",
        },
        "node_modules/.bin/lefthook install --force",
    ),
    "pre-commit": ("py:pre_commit", {".pre-commit-config.yaml": PRE_COMMIT}, "pre-commit install"),
    "pre-commit-over-an-older-hook": (
        "py:pre_commit",
        {".pre-commit-config.yaml": PRE_COMMIT},
        "printf '#!/bin/sh\\n' > .git/hooks/pre-commit && chmod +x .git/hooks/pre-commit"
        " && pre-commit install",
    ),
}


def commit(project, text):
    """Whether the commit was made, what was said, and whether the project's own hook ran."""
    theirs = project.root.parent / "theirs"
    theirs.unlink(missing_ok=True)
    project.write({"a.txt": text})
    done = subprocess.run(
        "git add -A && git commit -qm work 2>&1",
        shell=True,
        cwd=project.root,
        capture_output=True,
        text=True,
    )
    return done.returncode == 0, done.stdout, theirs.exists()


@pytest.mark.parametrize(
    "files, install",
    [pytest.param(*row[1:], id=name, marks=needs(row[0])) for name, row in MANAGERS.items()],
)
def test_the_hook_runs_beside_theirs_survives_a_reinstall_and_goes_again(linted, files, install):
    if "node_modules" in install:
        linted.with_node_modules()
    linted.commit(files).sh(install)
    for _ in range(2):
        assert linted.run("init", "git").returncode == 0
    assert "✓ git hook" in linted.run("doctor").stdout
    linted.sh(install)

    made, said, _ = commit(linted, "BAD\n")
    assert not made and said.count("a.txt:1: BAD") == 1
    assert commit(linted, "good\n")[::2] == (True, True)

    assert linted.run("uninstall").returncode == 0
    assert {name: linted.read(name) for name in files} == files
    assert commit(linted, "BAD\n")[::2] == (True, True)


@needs("npm:husky")
def test_an_editor_is_checked_and_a_colleague_without_doneguard_can_commit(
    linted, bin_folder, monkeypatch
):
    linted.with_node_modules().sh("node node_modules/husky/bin.js")
    assert linted.run("init", "git").returncode == 0
    monkeypatch.setenv("PATH", linted.sh("echo $PATH").strip().replace(f"{bin_folder}:", ""))
    assert "a.txt:1: BAD" in commit(linted, "BAD\n")[1]
    linted.sh("git reset -q && git checkout -q a.txt")
    linted.commit().sh("git clone -q . ../colleague && mv node_modules ../colleague")
    colleague = Project(linted.root.with_name("colleague"))
    colleague.sh("node node_modules/husky/bin.js && grep doneguard .husky/pre-commit")
    assert commit(colleague, "BAD\n")[:2] == (True, "")
