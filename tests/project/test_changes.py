"""The change detector, with and without git."""

import os
import random
import shutil

import pytest

import doneguard

FILES = {"a.txt": "one\n", "b.txt": "two\n", "sub/c.txt": "three\n", ".gitignore": "*.log\n"}


def mark(project):
    """Set a mark, and return a function that lists what has changed since."""
    tree = doneguard.open_tree(str(project.root))._replace(store=str(project.root.parent / "store"))
    old = doneguard.take_snapshot(tree)
    return lambda: doneguard.changed_files(tree, old, doneguard.take_snapshot(tree))


def content(root):
    files = (path for path in root.rglob("*") if ".git" not in path.parts and path.is_file())
    return {str(path.relative_to(root)): path.read_bytes() for path in files}


def fingerprint(root):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in [root, *root.rglob("*")]
    }


@pytest.fixture(autouse=True)
def no_remembered_state_folder():
    yield
    doneguard.state_home.cache_clear()


@pytest.fixture(params=["git", "no commit", "no git"])
def project(request, folder):
    scripts = {
        "git": "git init -q && git add -A && git commit -qm first",
        "no commit": "git init -q",
        "no git": ":",
    }
    folder.write(FILES).sh(scripts[request.param])
    return folder


@pytest.mark.parametrize(
    ("script", "changed"),
    [
        ("echo more >> a.txt; rm b.txt", ["a.txt", "b.txt"]),
        ("mv a.txt z.txt; mv sub lib", ["a.txt", "lib/c.txt", "sub/c.txt", "z.txt"]),
        ("cp -p a.txt ../was; echo eno > a.txt; touch -r ../was a.txt", ["a.txt"]),
        ("mv a.txt x; mv b.txt a.txt; mv x b.txt", ["a.txt", "b.txt"]),
        (
            "mkdir -p 'new/[id]'; echo x > 'new/[id]/日本 語.txt'; : > empty",
            ["empty", "new/[id]/日本 語.txt"],
        ),
        (
            "rm -r a.txt sub; mkdir a.txt; echo x > a.txt/x; echo x > sub",
            ["a.txt", "a.txt/x", "sub", "sub/c.txt"],
        ),
        ("chmod +x a.txt; ln -s nowhere dangling; ln -s . loop", ["a.txt", "dangling", "loop"]),
        ("touch a.txt; rm b.txt; echo two > b.txt; mkdir hollow", []),
        ("for d in node_modules sub/__pycache__ .venv; do mkdir $d; echo x > $d/x; done", []),
    ],
)
def test_what_counts_as_a_change(project, script, changed):
    changes = mark(project)
    project.sh(script)
    assert changes() == changed


def test_dirt_from_before_the_mark_counts_only_once_it_changes_again(project):
    changes = mark(project.write({"a.txt": "dirty\n", "b.txt": None, "notes.txt": "mine\n"}))
    assert changes() == []
    project.write({"a.txt": FILES["a.txt"], "notes.txt": "MINE\n"})
    assert changes() == ["a.txt", "notes.txt"]


@pytest.mark.parametrize(
    ("before", "after", "changed"),
    [
        (":", "echo x > a.txt; git commit -qam work", ["a.txt"]),
        (":", "git mv a.txt z.txt; git commit -q --amend -m again", ["a.txt", "z.txt"]),
        (":", "echo x > a.txt; git commit -qam work; echo one > a.txt", []),
        (":", "echo x > a.txt; git add a.txt; echo one > a.txt", []),
        (":", "git rm -qr --cached a.txt sub", []),
        (":", "echo x > run.log; echo x > sub/run.log", []),
        (":", "echo x > new; git add -N new", ["new"]),
        (":", "echo x > a.txt; : > .git/index.lock", ["a.txt"]),
        (":", "git init -q inner; echo x > inner/x; echo x > a.txt", ["a.txt", "inner/x"]),
        (":", "git worktree add -q trees/other", []),
        (":", "git update-index --skip-worktree a.txt; echo x > a.txt", ["a.txt"]),
        ("git update-index --assume-unchanged a.txt", "echo x > a.txt", ["a.txt"]),
        ("git config status.showUntrackedFiles no", "echo x > new", ["new"]),
        ("echo x > a.txt; echo x > new", "git add -A; git commit -qm work", []),
        ("echo x > a.txt; git commit -qam work", "git reset -q HEAD~", []),
        ("echo x > a.txt", "git gc -q --prune=now; echo y > b.txt", ["b.txt"]),
        ("echo x > out.tmp", "echo '*.tmp' >> .gitignore", [".gitignore"]),
        ("git config core.autocrlf true; printf 'x\\r\\n' > a.txt", "git commit -qam work", []),
        (
            "git config core.fileMode false; chmod +x a.txt; echo x > a.txt",
            "git commit -qam work",
            [],
        ),
        (
            "git init -q m; git -C m commit -qm m --allow-empty; git submodule add -q ./m m",
            "echo x > m/x",
            ["m/x"],
        ),
    ],
)
def test_what_counts_in_a_repository(repo, before, after, changed):
    repo.commit(FILES).sh(before)
    changes = mark(repo)
    repo.sh(after)
    assert changes() == changed


def test_a_failing_clean_filter_never_makes_an_edit_pass_for_no_change(linted):
    linted.commit({".gitattributes": "a.txt filter=broken\n"})
    linted.sh("git config filter.broken.clean false && git config filter.broken.required true")
    done = linted.write({"a.txt": "BAD!\n"}).run("check")
    assert (done.returncode, "a.txt" in done.stdout + done.stderr) in ((1, True), (2, True))


def test_a_project_below_the_top_of_the_repository_sees_only_its_own_files(repo):
    repo.commit({**FILES, "sub/.doneguard.conf": "* | . | files | echo\n"})
    repo.write({"a.txt": "x\n", "sub/c.txt": "x\n", "sub/new/d.txt": "x\n", "subway/e.txt": "x\n"})
    assert repo.check(cwd="sub")["files"] == ["c.txt", "new/d.txt"]


def test_a_huge_file_is_tracked_without_being_copied(project):
    with open(project.root / "data.bin", "wb") as file:
        file.truncate(4 * 1024**3)
    changes = mark(project)
    assert changes() == []
    os.truncate(project.root / "data.bin", 5 * 1024**3)
    assert changes() == ["data.bin"]
    (project.root / "data.bin").unlink()
    assert (
        sum(path.stat().st_size for path in project.root.parent.rglob("*") if path.is_file())
        < 1024**2
    )


def random_step(rng, project, with_git):
    names = [
        f"{folder}{name}" for folder in ("", "d/", "d/[id]/", "d/i/") for name in ("a", "b c", "é")
    ]
    present, target = sorted(content(project.root)), project.root / rng.choice(names)
    path = project.root / rng.choice(present) if present else None
    action = rng.choice(
        ["write", "write", "backdate", "rename", "delete", "touch", *["git", "git"] * with_git]
    )
    target.parent.mkdir(parents=True, exist_ok=True)
    if action == "write" or not path:
        target.write_text(rng.choice("xyz"))
    elif action == "backdate":
        was = path.stat()
        path.write_text(rng.choice("xyz"))
        os.utime(path, ns=(was.st_atime_ns, was.st_mtime_ns))
    elif action == "git":
        commit = "git commit -q --allow-empty -m work"
        project.sh(
            rng.choice(
                [
                    f"git add -A; {commit}",
                    f"{commit} -a",
                    f"{commit} --amend",
                    "git add -A",
                    "git reset",
                ]
            )
        )
    else:
        {"rename": lambda: shutil.move(path, target), "delete": path.unlink, "touch": path.touch}[
            action
        ]()


@pytest.mark.parametrize(("seed", "with_git"), [(1, True), (2, True), (3, False)])
def test_random_work_gives_the_same_answer_as_comparing_content(folder, seed, with_git):
    rng, marks = random.Random(seed), []
    folder.write({"a": "x", "d/a": "y"}).sh(
        "git init -q; git add -A; git commit -qm first" if with_git else ":"
    )
    for step in range(30):
        if step % 10 == 0:
            marks.append((content(folder.root), mark(folder)))
        random_step(rng, folder, with_git)
        (old, changes), now = rng.choice(marks), content(folder.root)
        assert changes() == sorted(
            name for name in {*old, *now} if old.get(name) != now.get(name)
        ), step


def test_a_session_leaves_the_work_tree_the_index_and_the_git_folder_untouched(linted):
    linted.write({"a.txt": "BAD\n", "staged.txt": "new\n"}).sh("git add staged.txt && touch b.txt")
    before = fingerprint(linted.root)
    linted.start()
    linted.prompt()
    assert fingerprint(linted.root) == before
    before = fingerprint(linted.write({"a.txt": "BAD\nBAD too\n", "untracked.txt": "new\n"}).root)
    assert "BAD too" in linted.blocked()
    assert linted.check("--staged")["verdict"] == "pass"
    assert fingerprint(linted.root) == before
