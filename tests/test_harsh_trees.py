"""Odd names, special files, every state of a repository, and large trees."""

import json
import os
import shlex
import shutil
import sys

import pytest
from conftest import LINT, state, unavailable

CONFIG = ".doneguard.conf"
LINE = "*.txt | . | files name=lint | python3 lint.py\n"
BAD = {"a.txt": "BAD\n"}
MB = 1024**2
IS_ROOT = os.geteuid() == 0
# Root reads and writes any file unless it gives up these two capabilities.
NO_OVERRIDE = "-dac_override,-dac_read_search"
AS_USER = f"setpriv --bounding-set={NO_OVERRIDE} --inh-caps={NO_OVERRIDE}" * IS_ROOT
needs_permissions = pytest.mark.needs("setpriv") if IS_ROOT else lambda test: test


def wrapped(project, script):
    """The variables under which `doneguard` is started by a shell script that ends in `exec`."""
    real = shlex.quote(shutil.which("doneguard"))
    project.write({"../wrapper/doneguard": f'#!/bin/sh\n{script} {real} "$@"\n'}).sh("chmod +x ../wrapper/doneguard")
    return {"PATH": f"{project.root.parent}/wrapper:{os.environ['PATH']}"}


def as_user(project):
    return wrapped(project, f"exec {AS_USER}")


def capped(project, megabytes=400, seconds=30):
    """A cap on each process's processor time, and on its memory where the system has one."""
    return wrapped(project, f"ulimit -t {seconds}; {f'ulimit -d {megabytes * 1024};' * (sys.platform == 'linux')} exec")


@pytest.fixture
def started(linted):
    linted.start()
    return linted


# Names

NAMES = [
    "a b",
    'it\'s "so"',
    "new\nline",
    "-rf",
    "$(touch ran)",
    "[id]/{a,b}",
    ":(top)*",
    "tab\t",
    "\x1b[2J",
    "é\u2028",
]
LINT_BYTES = """import os, sys
found = [os.fsencode(path) + b":1: bad\\n" for path in sys.argv[1:] if b"BAD" in open(path, "rb").read()]
sys.stdout.buffer.writelines(found)
sys.exit(bool(found))
"""


@pytest.fixture(params=["text", "bytes"])
def names(request, tmp_path):
    if request.param == "text":
        return NAMES
    try:
        (tmp_path / os.fsdecode(b"\xe9")).touch()
    except OSError:
        unavailable(request.config, "this file system takes only UTF-8 names")
    return [os.fsdecode(b"caf\xe9"), os.fsdecode(b"\xff/\xfe")]


@pytest.mark.parametrize(
    "keep", [":", "git add -A; git commit -qm work", "git update-index --assume-unchanged ./*.txt"]
)
def test_a_file_with_an_odd_name_is_checked_untracked_committed_or_hidden(repo, names, keep):
    files = sorted(f"{name}.txt" for name in names)
    repo.commit({CONFIG: LINE + "* | . | cheats | -\n", "lint.py": LINT_BYTES})
    repo.commit(dict.fromkeys(files, "fine\n") if "assume" in keep else {}).start()
    repo.write(dict.fromkeys(files, "BAD\n")).sh("export GIT_LITERAL_PATHSPECS=1; " + keep)
    reason = repo.blocked()
    assert reason.count(".txt:1: bad") == len(files) and "\x1b" not in reason
    assert "✓ lint" in repo.write(dict.fromkeys(files, "good\n")).allowed()
    assert repo.check()["files"] == files and not (repo.root / "ran").exists()


def test_a_project_in_a_folder_with_an_odd_name_is_set_up_and_checked(folder, names):
    place = "".join(names).replace("/", "")
    folder.write(
        {f"{place}/{name}": text for name, text in {CONFIG: LINE, "lint.py": LINT, "a.txt": "BAD old\n"}.items()}
    )
    folder.sh("cd ./*/ && git init -q && git add -A && git commit -qm first && git worktree add -q ../linked")
    assert folder.run("init", "claude", "git", cwd=place).returncode == 0
    for tree in (place, "linked"):
        folder.start(cwd=tree, session=tree)
        folder.write({f"{tree}/a.txt": "BAD old\nBAD new\n"})
        reason = folder.blocked(cwd=tree, session=tree)
        assert "BAD new" in reason and "BAD old" not in reason
        assert folder.check("--base", "main", cwd=tree)["verdict"] == "fail"


def test_names_and_signs_survive_a_locale_without_utf_8(started):
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    started.write({"日本.txt": "BAD\n"})
    assert "日本.txt:1: BAD" in started.blocked(env=env)
    assert started.run("check", env=env).returncode == 1


# Links and special files


@pytest.mark.parametrize("with_git", [True, False])
def test_links_loops_and_pipes_neither_hang_a_stop_nor_hide_a_failure(linted, with_git):
    linted.commit({CONFIG: LINE + "* | . | cheats | -\n", "c.py": "", "sub/d.txt": "", "old.txt": "BAD old\n"})
    linted.sh("ln -s self.py self.py; mkfifo early.py" + "; rm -rf .git" * (not with_git))
    linted.start()
    linted.sh("ln -s x.txt y.txt; ln -s y.txt x.txt; ln -s .. sub/up; ln -s nowhere gone.txt; ln -s /dev/zero zero.py")
    linted.sh("rm b.txt c.py; mkfifo b.txt c.py new.txt .env; ln -s new.txt pipe.txt; echo fine >> old.txt")
    assert "a.txt:1: BAD" in linted.write(BAD).blocked()
    assert "✓ lint" in linted.write({"a.txt": "good\n", "old.txt": ""}).allowed()


@pytest.mark.parametrize(
    ("script", "failing"),
    [
        ("rm a.txt; mkdir a.txt; echo BAD > a.txt/in.txt", "a.txt/in.txt"),
        ("rm -r sub.txt; echo BAD > sub.txt", "sub.txt"),
        ("echo BAD > ../outside; ln -sf ../outside a.txt", "a.txt"),
        ("mv sub.txt real; ln -s real sub.txt; echo BAD > real/c.txt", "real/c.txt"),
        ("rm a.txt; git init -q a.txt; echo BAD > a.txt/in.txt", "a.txt/in.txt"),
    ],
)
def test_a_path_that_changes_its_kind_is_checked(linted, script, failing):
    linted.commit({"sub.txt/c.txt": "fine\n"}).start()
    linted.sh(script)
    assert f"{failing}:1: BAD" in linted.blocked()


def test_the_copy_of_the_old_state_writes_nothing_through_a_link(linted):
    linted.write({"../outside/c.txt": "theirs\n"}).sh('ln -s "$PWD/../outside" sub')
    linted.commit().write({"sub": None}).write({"sub/c.txt": "mine\n"}).start()
    assert "a.txt:1: BAD" in linted.write(BAD).blocked()
    assert linted.read("../outside/c.txt") == "theirs\n"


@needs_permissions
@pytest.mark.parametrize("with_git", [True, False])
@pytest.mark.parametrize("locked", ["sub/c.txt", "sub", "new"])
def test_what_cannot_be_read_is_never_passed_in_silence(linted, with_git, locked):
    linted.commit({"sub/c.txt": "fine\n"}).sh(":" if with_git else "rm -rf .git")
    env = as_user(linted)
    linted.start(env=env)
    linted.write({locked.split("/")[0] + "/c.txt": "BAD\n", "a.txt": "good\n"}).sh(f"chmod 0 {locked}")
    reply = linted.stop(env=env)
    linted.sh(f"chmod 700 {locked}")
    assert locked in reply.get("reason", reply.get("systemMessage"))
    assert "c.txt:1: BAD" in linted.blocked(env=env)


@needs_permissions
def test_a_read_only_project_is_checked(started):
    env = as_user(started)
    started.write(BAD).sh("chmod -R a-w .")
    reason = started.blocked(env=env)
    started.sh("chmod -R u+w .")
    assert "a.txt:1: BAD" in reason


# Repositories

CONFLICT = (
    "git switch -qc side; echo side > b.txt; git commit -qam side; git switch -q main; echo main > b.txt;"
    "git commit -qam main"
)
SUBMODULE = (
    "git init -q m; echo fine > m/c.txt; git -C m add -A; git -C m commit -qm m; git submodule add -q ./m m;"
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
    "no reflog": ("git config core.logAllRefUpdates false; rm -r .git/logs", f"{EDIT}; git commit -qam work"),
    "merge conflict": (CONFLICT, f"git merge side; {EDIT}"),
    "conflict from before": (f"{CONFLICT}; git merge side", EDIT),
    "rebase conflict": (CONFLICT, f"git rebase side; {EDIT}"),
    "rebase from before": (f"{CONFLICT}; git rebase side", f"{EDIT}; git add -A; GIT_EDITOR=: git rebase --continue"),
    "index.lock": ("touch .git/index.lock", EDIT),
    "no index": (":", f"{EDIT}; rm .git/index"),
    "split index": ("git config core.splitIndex true; git update-index --split-index", EDIT),
    "sha-256": ("rm -rf .git; git init -q --object-format=sha256; git add -A; git commit -qm first", EDIT),
    "git folder elsewhere": ("git init -q --separate-git-dir ../elsewhere", f"{EDIT}; git commit -qam work"),
    "shallow": (
        'git commit -qm two --allow-empty; git clone -q --depth 1 "file://$PWD" ../c; rm -rf .git; mv ../c/.git .',
        f"{EDIT}; git commit -qam work",
    ),
    "sparse": ("git sparse-checkout set --sparse-index other", EDIT),
    "made sparse": (":", f"git sparse-checkout set other; {EDIT}"),
    "outside the sparse cone": ("git sparse-checkout set other", "mkdir sub; echo BAD > sub/c.txt"),
    "assume-unchanged": ("git update-index --assume-unchanged a.txt", EDIT),
    "skip-worktree and absent": ("git update-index --skip-worktree a.txt; rm a.txt", EDIT),
    "submodule commit": (SUBMODULE, "echo BAD > m/c.txt; git -C m commit -qam work"),
    "submodule commit, recorded": (SUBMODULE, "echo BAD > m/c.txt; git -C m commit -qam work; git commit -qam m"),
    "submodule set to be ignored": (f"{SUBMODULE}; git config submodule.m.ignore all", "echo BAD > m/c.txt"),
    "submodule hides new files": (f"{SUBMODULE}; git -C m config status.showUntrackedFiles no", "echo BAD > m/n.txt"),
    "submodule not checked out": (f"{SUBMODULE}; git submodule -q deinit m", EDIT),
    "submodule removed": (SUBMODULE, f"git rm -q m; {EDIT}"),
    "submodule made plain": (SUBMODULE, "git rm -q --cached m; rm m/.git; echo BAD > m/c.txt; git add m"),
    "nested commit": ("git init -q n", "echo BAD > n/c.txt; git -C n add -A; git -C n commit -qm work"),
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
        "git commit -qa --amend -m again; git reflog expire --expire=now --all; git gc -q --prune=now",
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


@pytest.mark.parametrize("damage", ["echo junk > .git/index", "echo '[' > .git/config", "rm -r .git/objects/??"])
def test_a_damaged_repository_is_told_and_its_work_stays_pending(started, damage):
    started.write(BAD).sh(f"cp -R .git ../git; {damage}")
    note = started.allowed()
    assert "nothing was checked" in note and "git" in note
    assert started.run("check").returncode == 2
    started.sh("rm -rf .git; mv ../git .git")
    assert "a.txt:1: BAD" in started.blocked()


def test_a_session_that_starts_in_a_subfolder_of_a_project_below_the_top_checks_that_project(repo):
    repo.commit({f"app/{CONFIG}": LINE, "app/lint.py": LINT, "app/deep/keep": ""}).start(cwd="app/deep")
    reason = repo.commit({"app/a.txt": "BAD\n", "b.txt": "BAD\n"}).blocked(cwd="app/deep")
    assert "\na.txt:1: BAD" in reason and "b.txt" not in reason


def test_a_hook_whose_folder_was_deleted_still_checks_the_session(started):
    env = wrapped(started, "rmdir ../gone; exec")
    (started.write(BAD).root / "gone").mkdir()
    assert "a.txt:1: BAD" in started.blocked(cwd="gone", env=env)


# Sizes


def test_a_2_gb_untracked_file_is_neither_read_nor_copied(linted):
    env = capped(linted.commit({CONFIG: LINE + "* | . | cheats | -\n"}), megabytes=150)
    for name in ("before.py", "after.py"):
        with open(linted.root / name, "wb") as file:
            file.truncate(2048 * MB)
        linted.start(env=env)
    assert "a.txt:1: BAD" in linted.write(BAD).blocked(env=env)
    assert "after.py: not scanned" in linted.write({"a.txt": "good\n"}).allowed(env=env)
    assert sum(path.stat().st_size for path in state().rglob("*")) < MB


def test_20000_changed_files_are_all_checked_under_a_cap(linted):
    env = capped(linted.commit({CONFIG: LINE + "* | . | cheats | -\n"}))
    linted.start()
    linted.write({f"many/{number // 200}/{number}.txt": b"BAD\n" for number in range(20_000)})
    reason = linted.blocked(env=env)
    assert len(reason) < 10_000
    with open(reason.rpartition("The full output is in ")[2]) as log:
        assert log.read().count(".txt:1: BAD") == 20_000
    assert json.loads((state() / "log.jsonl").read_text())["failed"] == ["lint"]
