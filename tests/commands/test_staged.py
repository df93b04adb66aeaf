"""`check --staged` and the git hook judge what will be committed, and touch nothing."""

import subprocess
import sys

import pytest
from conftest import LINT, Project

needs = pytest.mark.needs

CONFIG = ".doneguard.conf"
LINE = "*.txt | . | files name=lint | python3 lint.py\n"
BAD, GOOD = "BAD\n", "good\n"
TEST = "def test_total():\n    assert total([40, 5]) == 45\n"
SKIPPED = f"import pytest\n\n\n@pytest.mark.skip\n{TEST}"
# What is staged, what is on disk, and whether the commit is sound.
HALVES = pytest.mark.parametrize(
    ("staged", "on_disk", "sound"),
    [(BAD, GOOD, False), (GOOD, BAD, True)],
    ids=["mended-on-disk", "broken-on-disk"],
)


def stage(project, files):
    project.write(files).sh(f"git add -A -- {' '.join(files)}")
    return project


def fingerprint(project):
    """The bytes, times and identity of the index and of every file in the work tree."""
    found = {}
    for path in project.root.rglob("*"):
        name = path.relative_to(project.root)
        ours = not {".git", ".doneguard"}.isdisjoint(name.parts)
        if path.is_file() and (not ours or path.name == "index"):
            info = path.lstat()
            found[name] = (path.read_bytes(), info.st_mtime_ns, info.st_ctime_ns, info.st_ino)
    return found


def judged(project, *args, **options):
    """The result of `check --staged`, which must leave the work tree and the index as they are."""
    before = fingerprint(project)
    result = project.check("--staged", *args, **options)
    assert fingerprint(project) == before
    return result


def outcome(result, name="lint"):
    return result["code"], result[name]["status"]


def expected(sound):
    return (0, "passed") if sound else (1, "failed")


def commit(project, *args):
    argv = ["git", "commit", "-m", "next", *args]
    return subprocess.run(argv, cwd=project.root, capture_output=True, text=True)


@pytest.fixture
def app(repo):
    """A repository whose one check, `app`, runs app.py."""
    line = "*.py | . | command name=app | python3 -B app.py\n"
    return repo.commit({CONFIG: line, "app.py": "import cart\n", "cart.py": "TOTAL = 1\n"})


@pytest.fixture
def hooked(linted):
    assert linted.run("init", "git").returncode == 0
    return linted


# --- check --staged ---


@HALVES
def test_the_staged_half_of_a_file_is_judged(linted, staged, on_disk, sound):
    result = judged(stage(linted, {"a.txt": staged}).write({"a.txt": on_disk}))
    assert outcome(result) == expected(sound) and result["files"] == ["a.txt"]
    assert sound or "a.txt:1: BAD" in result["lint"]["output"]


def test_a_staged_file_that_is_gone_from_the_disk_is_judged(linted):
    stage(linted, {"c.txt": BAD}).write({"c.txt": None})
    assert outcome(judged(linted)) == (1, "failed")


def test_a_staged_file_that_needs_an_untracked_one_fails_until_that_is_staged(app):
    stage(app, {"app.py": "import tax\n"}).write({"tax.py": ""})
    result = judged(app)
    assert outcome(result, "app") == (1, "failed") and "tax" in result["app"]["output"]
    assert outcome(judged(stage(app, {"tax.py": ""})), "app") == (0, "passed")


def test_a_file_that_is_only_intended_to_be_added_is_not_in_the_commit(app):
    stage(app, {"app.py": "import tax\n"}).write({"tax.py": "RATE = 20\n"}).sh("git add -N tax.py")
    assert outcome(judged(app), "app") == (1, "failed")


def test_a_staged_file_that_needs_an_unstaged_edit_fails(app):
    stage(app, {"app.py": "from cart import TAX\n"}).write({"cart.py": "TAX = 20\n"})
    assert outcome(judged(app), "app") == (1, "failed")


@pytest.mark.parametrize("cart", ["raise SystemExit(1)\n", None], ids=["broken", "deleted"])
def test_unstaged_harm_to_another_file_does_not_fail_the_commit(app, cart):
    stage(app, {"app.py": "from cart import TOTAL\n"}).write({"cart.py": cart})
    assert outcome(judged(app), "app") == (0, "passed")


def test_a_staged_deletion_counts_while_the_file_is_still_on_disk(app):
    app.sh("git rm -q --cached cart.py")
    assert outcome(judged(app), "app") == (1, "failed")


def test_a_file_that_leaves_the_index_is_not_linted(linted):
    stage(linted, {"b.txt": GOOD}).sh("git rm -q --cached a.txt")
    assert outcome(judged(linted.write({"a.txt": BAD}))) == (0, "passed")


@pytest.mark.parametrize(
    ("staged", "on_disk", "found"),
    [(SKIPPED, TEST, [("skips", "test_cart.py")]), (TEST + "\n", SKIPPED, [])],
    ids=["removed-on-disk", "only-on-disk"],
)
def test_shortcuts_are_sought_in_what_is_staged(repo, staged, on_disk, found):
    repo.commit({CONFIG: "* | . | cheats | -\n", "test_cart.py": TEST})
    stage(repo, {"test_cart.py": staged}).write({"test_cart.py": on_disk})
    result = judged(repo, "--strict")
    assert [(one["group"], one["path"]) for one in result["shortcuts"]] == found
    assert result["code"] == len(found)


def test_a_pass_on_disk_is_not_reused_for_what_is_staged(linted):
    stage(linted, {"a.txt": BAD}).write({"a.txt": GOOD})
    assert outcome(linted.check()) == (0, "passed")
    assert outcome(judged(linted)) == (1, "failed")


def test_a_pass_of_what_is_staged_is_not_reused_for_the_disk(linted):
    stage(linted, {"a.txt": GOOD}).write({"a.txt": BAD})
    assert outcome(judged(linted)) == (0, "passed")
    assert linted.run("gate").returncode == 1 and outcome(linted.check()) == (1, "failed")


def test_an_old_failure_in_what_is_staged_is_listed_without_failing(linted):
    linted.commit({"a.txt": BAD})
    stage(linted, {"a.txt": "moved\n" + BAD}).write({"a.txt": "BAD in a new way\n"})
    assert outcome(judged(linted)) == (0, "old")


@HALVES
def test_a_first_commit_is_judged_as_it_is_staged(repo, staged, on_disk, sound):
    stage(repo, {CONFIG: LINE, "lint.py": LINT, "a.txt": staged}).write({"a.txt": on_disk})
    assert outcome(judged(repo)) == expected(sound)


@HALVES
def test_a_project_in_a_subfolder_is_judged_as_it_is_staged(repo, staged, on_disk, sound):
    repo.commit({f"web/{CONFIG}": LINE, "web/lint.py": LINT, "web/a.txt": ""})
    stage(repo, {"web/a.txt": staged, "outside.txt": BAD}).write({"web/a.txt": on_disk})
    result = judged(repo, cwd="web")
    assert outcome(result) == expected(sound) and result["files"] == ["a.txt"]


@HALVES
def test_an_ignored_virtual_environment_serves_the_staged_files(repo, staged, on_disk, sound):
    repo.sh(f"'{sys.executable}' -m venv --without-pip .venv")
    (packages,) = repo.root.glob(".venv/lib/*/site-packages")
    Project(packages).write({"lint.py": LINT})
    line = "*.txt | . | files name=lint | .venv/bin/python -B -m lint\n"
    repo.commit({CONFIG: line, ".gitignore": ".venv\n", "a.txt": ""})
    result = judged(stage(repo, {"a.txt": staged}).write({"a.txt": on_disk}))
    assert outcome(result) == expected(sound)
    assert sound or "a.txt:1: BAD" in result["lint"]["output"]


@needs("node")
@HALVES
def test_ignored_node_modules_serve_the_staged_files(repo, staged, on_disk, sound):
    package = 'exports.good = () => {};\nexports.BAD = () => { throw new Error("no good"); };\n'
    line = "*.js | . | command name=app | node app.js\n"
    repo.write({"node_modules/words/index.js": package, ".gitignore": "node_modules\n"})
    repo.commit({CONFIG: line, "app.js": ""})
    stage(repo, {"app.js": f'require("words").{staged.strip()}();\n'})
    result = judged(repo.write({"app.js": f'require("words").{on_disk.strip()}();\n'}))
    assert outcome(result, "app") == expected(sound)
    assert sound or "no good" in result["app"]["output"]


def test_unstaged_work_stays_in_place_while_the_checks_run(linted, home):
    line = f"*.txt | . | command name=look | ls -ln '{linted.root}'/?.txt > ~/seen\n"
    stage(linted.commit({CONFIG: line}), {"a.txt": "staged\n"})
    linted.write({"a.txt": "one\n", "b.txt": "two\n", "c.txt": "three\n"})
    assert outcome(judged(linted), "look") == (0, "passed")
    # The fence hides what these files hold, but not their sizes.
    assert [row.split()[4] for row in (home / "seen").read_text().splitlines()] == ["4", "4", "6"]
    assert linted.sh("git stash list") == "" and linted.sh("git worktree list").count("\n") == 1


# --- The git hook ---


@HALVES
def test_git_commit_is_judged_by_the_index(hooked, staged, on_disk, sound):
    stage(hooked, {"a.txt": staged}).write({"a.txt": on_disk})
    before = (hooked.root / "a.txt").stat().st_mtime_ns
    done = commit(hooked)
    assert (done.returncode == 0) == sound, done.stderr
    assert sound or "a.txt:1: BAD" in done.stderr
    assert hooked.sh("git show :a.txt") == staged and hooked.read("a.txt") == on_disk
    assert (hooked.root / "a.txt").stat().st_mtime_ns == before


@pytest.mark.parametrize("argument", ["-a", "a.txt"])
@pytest.mark.parametrize(("staged", "on_disk"), [(BAD, GOOD), (GOOD, BAD)], ids=["good", "bad"])
def test_a_commit_from_the_disk_is_judged_by_the_disk(hooked, argument, staged, on_disk):
    done = commit(stage(hooked, {"a.txt": staged}).write({"a.txt": on_disk}), argument)
    assert (done.returncode == 0) == (on_disk == GOOD), done.stderr
    assert hooked.sh("git show :a.txt") == GOOD and hooked.read("a.txt") == on_disk


def test_git_commit_all_does_not_get_an_untracked_file(app):
    app.run("init", "git")
    done = commit(app.write({"app.py": "import tax\n", "tax.py": ""}), "-a")
    assert done.returncode == 1 and "tax" in done.stderr


def test_git_commit_of_one_file_does_not_get_another_that_is_staged(app):
    app.run("init", "git")
    stage(app, {"tax.py": ""}).write({"app.py": "import tax\n"})
    done = commit(app, "app.py")
    assert done.returncode == 1 and "tax" in done.stderr
    assert commit(app, "app.py", "tax.py").returncode == 0


def test_git_commit_of_one_file_is_not_failed_by_another_that_is_staged(app):
    app.run("init", "git")
    stage(app, {"cart.py": "raise SystemExit(1)\n"}).write({"app.py": "from cart import TOTAL\n"})
    done = commit(app, "app.py")
    assert done.returncode == 0, done.stderr
    assert app.sh("git status --short") == "M  cart.py\n"


@HALVES
@pytest.mark.parametrize("place", [".", "web"])
def test_the_hook_judges_a_first_commit_as_it_is_staged(repo, place, staged, on_disk, sound):
    project = Project(repo.root / place)
    stage(project, {CONFIG: LINE, "lint.py": LINT, "a.txt": staged}).run("init", "git")
    project.write({"a.txt": on_disk})
    done = commit(repo)
    assert (done.returncode == 0) == sound, done.stderr
    assert sound or "a.txt:1: BAD" in done.stderr
