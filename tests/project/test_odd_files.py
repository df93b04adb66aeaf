"""Odd names, links, special files, and files that can't be read or written."""

import json
import os

import pytest
from conditions import BAD, CONFIG, LINE, as_user, needs_permissions, with_prelude
from conftest import LINT, unavailable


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
found = [os.fsencode(path) + b":1: bad\\n" \
for path in sys.argv[1:] if b"BAD" in open(path, "rb").read()]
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
        {
            f"{place}/{name}": text
            for name, text in {CONFIG: LINE, "lint.py": LINT, "a.txt": "BAD old\n"}.items()
        }
    )
    folder.sh(
        "cd ./*/ && git init -q && git add -A && git commit -qm first && "
        "git worktree add -q ../linked"
    )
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
    linted.commit(
        {CONFIG: LINE + "* | . | cheats | -\n", "c.py": "", "sub/d.txt": "", "old.txt": "BAD old\n"}
    )
    linted.sh("ln -s self.py self.py; mkfifo early.py" + "; rm -rf .git" * (not with_git))
    linted.start()
    linted.sh(
        "ln -s x.txt y.txt; ln -s y.txt x.txt; ln -s .. sub/up; ln -s nowhere gone.txt; "
        "ln -s /dev/zero zero.py"
    )
    linted.sh(
        "rm b.txt c.py; mkfifo b.txt c.py new.txt .env; ln -s new.txt pipe.txt; "
        "echo fine >> old.txt"
    )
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
    linted.write({locked.split("/")[0] + "/c.txt": "BAD\n", "a.txt": "good\n"}).sh(
        f"chmod 0 {locked}"
    )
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


def test_a_command_that_the_locale_can_not_express_is_a_clear_error(repo):
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = repo.write({CONFIG: "* | . | command | echo café\n"}).run("check", env=env)
    assert done.returncode == 2 and "PYTHONUTF8=1" in done.stderr


# A disk that ignores case, as macOS's does


IGNORE_CASE = """
import builtins, io
list_folder, exact = os.listdir, os.lstat
def on_disk(path):
    try:
        exact(path)
        return path
    except OSError:
        folder, name = os.path.split(path)
    if not name or not folder:
        return path
    folder = on_disk(folder)
    try:
        name = next(one for one in list_folder(folder) if one.lower() == name.lower())
    except (OSError, StopIteration):
        pass
    return os.path.join(folder, name)
def loose(call):
    def loosely(path=".", *more, **options):
        return call(on_disk(path) if isinstance(path, str) else path, *more, **options)
    return loosely
import shutil, subprocess
for name in "stat lstat open listdir scandir access readlink mkdir".split():
    setattr(os, name, loose(getattr(os, name)))
builtins.open = io.open = loose(io.open)
start = subprocess.Popen.__init__
def start_loosely(self, argv, cwd, **options):
    start(self, argv, cwd=on_disk(cwd), **options)
subprocess.Popen.__init__ = start_loosely
"""


@pytest.mark.parametrize("move", ["Shop/Cart.py Shop/cart.py", "Shop moved && git mv moved shop"])
def test_a_rename_in_case_alone_that_breaks_an_import_is_blocked(repo, move):
    env = with_prelude(repo, IGNORE_CASE)
    test = "import unittest\n{}\nclass Test(unittest.TestCase):\n    def test_it(self): pass\n"
    repo.write({"test_total.py": test.format("import Shop.Cart"), "test_other.py": test.format("")})
    line = "*.py | . | tests name=unit | python3 -B -m unittest\n"
    repo.commit({CONFIG: line, "Shop/Cart.py": "TOTAL = 1\n"}).start(env=env)
    repo.sh(f"git config core.ignoreCase true && git mv {move}")
    assert "No module named" in repo.blocked(env=env)
    repo.write({CONFIG: "Shop/Cart.py | . | command name=old | true\n"})
    assert repo.check(env=env)["old"]["status"] == "passed", "the old name counts as changed"


def test_a_payload_may_spell_the_folder_in_another_case(linted):
    env = with_prelude(linted, IGNORE_CASE)
    linted.sh(f"mkdir api && git mv {CONFIG} lint.py a.txt api")
    payload = json.dumps({"session_id": "s1", "cwd": f"{linted.root.parent}/PROJECT/API"})
    linted.commit().run("start", stdin=payload, env=env)
    done = linted.write({"api/a.txt": "BAD\n"}).run("verify", stdin=payload, env=env)
    assert "a.txt:1: BAD" in done.stdout
