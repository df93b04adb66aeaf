"""Work is checked in every state of a repository, and from any folder of it."""

import pytest
from conditions import BAD, CONFIG, LINE, wrapped
from conftest import LINT


@pytest.fixture
def started(linted):
    linted.start()
    return linted


CONFLICT = (
    "git switch -qc side; echo side > b.txt; git commit -qam side; git switch -q main; "
    "echo main > b.txt;"
    "git commit -qam main"
)
SUBMODULE = (
    "git init -q m; echo fine > m/c.txt; git -C m add -A; git -C m commit -qm m; "
    "git submodule add -q ./m m;"
    "git submodule -q absorbgitdirs; git commit -qam m"
)
EDIT = "echo BAD > a.txt"
SITUATIONS = {
    "no commit": ("rm -rf .git; git init -q", EDIT),
    "first commit": ("rm -rf .git; git init -q", f"{EDIT}; git add -A; git commit -qm first"),
    "git arrives": ("rm -rf .git", f"{EDIT}; git init -q; git add -A; git commit -qm first"),
    "git goes": (":", f"{EDIT}; rm -rf .git"),
    "orphan branch": (":", f"git checkout -q --orphan fresh; {EDIT}; git commit -qam work"),
    "orphan branch without a commit": (":", f"git checkout -q --orphan fresh; {EDIT}"),
    "detached head": ("git checkout -q --detach", f"{EDIT}; git commit -qam work"),
    "no reflog": (
        "git config core.logAllRefUpdates false; rm -r .git/logs",
        f"{EDIT}; git commit -qam work",
    ),
    "merge conflict": (CONFLICT, f"git merge side; {EDIT}"),
    "conflict from before": (f"{CONFLICT}; git merge side", EDIT),
    "rebase conflict": (CONFLICT, f"git rebase side; {EDIT}"),
    "rebase from before": (
        f"{CONFLICT}; git rebase side",
        f"{EDIT}; git add -A; GIT_EDITOR=: git rebase --continue",
    ),
    "index.lock": ("touch .git/index.lock", EDIT),
    "no index": (":", f"{EDIT}; rm .git/index"),
    "split index": ("git config core.splitIndex true; git update-index --split-index", EDIT),
    "sha-256": (
        "rm -rf .git; git init -q --object-format=sha256; git add -A; git commit -qm first",
        EDIT,
    ),
    "git folder elsewhere": (
        "git init -q --separate-git-dir ../elsewhere",
        f"{EDIT}; git commit -qam work",
    ),
    "shallow": (
        'git commit -qm two --allow-empty; git clone -q --depth 1 "file://$PWD" ../c; '
        "rm -rf .git; mv ../c/.git .",
        f"{EDIT}; git commit -qam work",
    ),
    "sparse": ("git sparse-checkout set --sparse-index other", EDIT),
    "made sparse": (":", f"git sparse-checkout set other; {EDIT}"),
    "outside the sparse cone": ("git sparse-checkout set other", "mkdir sub; echo BAD > sub/c.txt"),
    "assume-unchanged": ("git update-index --assume-unchanged a.txt", EDIT),
    "skip-worktree and absent": ("git update-index --skip-worktree a.txt; rm a.txt", EDIT),
    "submodule commit": (SUBMODULE, "echo BAD > m/c.txt; git -C m commit -qam work"),
    "submodule commit, recorded": (
        SUBMODULE,
        "echo BAD > m/c.txt; git -C m commit -qam work; git commit -qam m",
    ),
    "submodule set to be ignored": (
        f"{SUBMODULE}; git config submodule.m.ignore all",
        "echo BAD > m/c.txt",
    ),
    "submodule hides new files": (
        f"{SUBMODULE}; git -C m config status.showUntrackedFiles no",
        "echo BAD > m/n.txt",
    ),
    "submodule not checked out": (f"{SUBMODULE}; git submodule -q deinit m", EDIT),
    "submodule removed": (SUBMODULE, f"git rm -q m; {EDIT}"),
    "submodule made plain": (
        SUBMODULE,
        "git rm -q --cached m; rm m/.git; echo BAD > m/c.txt; git add m",
    ),
    "nested commit": (
        "git init -q n",
        "echo BAD > n/c.txt; git -C n add -A; git -C n commit -qm work",
    ),
    "nested twice": ("git init -q n; git init -q n/n", "echo BAD > n/n/c.txt"),
}


@pytest.mark.parametrize("situation", SITUATIONS)
def test_broken_work_is_blocked_in_any_state_of_the_repository(linted, situation):
    before, work = SITUATIONS[situation]
    linted.commit({"sub/c.txt": "fine\n"}).sh(before + "; :")
    linted.start()
    linted.sh(work)
    reason = linted.blocked()
    assert ".txt:1: BAD" in reason and "already failing" not in reason
    linted.sh("for file in $(grep -rl --include='*.txt' BAD .); do echo good > $file; done")
    assert "✓ lint" in linted.allowed()


@pytest.mark.parametrize(
    "rewrite",
    [
        "rm -rf .git; git init -q; git add -A; git commit -qm again",
        "git commit -qa --amend -m again; git reflog expire --expire=now --all; "
        "git gc -q --prune=now",
    ],
    ids=["new history", "pruned"],
)
def test_the_loss_of_the_marks_commit_is_told_and_the_session_goes_on(started, rewrite):
    started.write(BAD).sh(rewrite)
    assert "only uncommitted changes were checked" in started.allowed()
    assert "b.txt:1: BAD" in started.commit({"b.txt": "BAD\n"}).blocked()


@pytest.mark.parametrize("command", ["merge", "rebase"])
def test_conflict_markers_that_the_agent_leaves_are_checked(linted, command):
    linted.commit({CONFIG: "*.txt | . | files name=markers | ! grep -Hn '^======='\n"}).sh(CONFLICT)
    linted.start()
    linted.sh(f"! git {command} side")
    assert "b.txt:3:=======" in linted.blocked()


@pytest.mark.parametrize(
    "damage", ["echo junk > .git/index", "echo '[' > .git/config", "rm -r .git/objects/??"]
)
def test_a_damaged_repository_is_told_and_its_work_stays_pending(started, damage):
    started.write(BAD).sh(f"cp -R .git ../git; {damage}")
    note = started.allowed()
    assert "nothing was checked" in note and "git" in note
    assert started.run("check").returncode == 2
    started.sh("rm -rf .git; mv ../git .git")
    assert "a.txt:1: BAD" in started.blocked()


def test_a_session_that_starts_in_a_subfolder_of_a_project_below_the_top_checks_that_project(repo):
    repo.commit({f"app/{CONFIG}": LINE, "app/lint.py": LINT, "app/deep/keep": ""}).start(
        cwd="app/deep"
    )
    reason = repo.commit({"app/a.txt": "BAD\n", "b.txt": "BAD\n"}).blocked(cwd="app/deep")
    assert "\na.txt:1: BAD" in reason and "b.txt" not in reason


def test_a_hook_whose_folder_was_deleted_still_checks_the_session(started):
    env = wrapped(started, "rmdir ../gone; exec")
    (started.write(BAD).root / "gone").mkdir()
    assert "a.txt:1: BAD" in started.blocked(cwd="gone", env=env)


def test_work_that_a_sparse_checkout_has_taken_off_the_disk_is_named(linted):
    linted.sh("git sparse-checkout set other")
    linted.start()
    linted.sh("mkdir sub; echo BAD > sub/c.txt; git add --sparse sub; git commit -qm work")
    linted.sh("git sparse-checkout reapply")
    assert "Outside the sparse checkout, so not checked: sub/c.txt" in linted.allowed()
