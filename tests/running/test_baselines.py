"""Baselines, and what becomes of an old failure at a stop and in `check`."""

import fcntl

import conftest
import pytest
from conditions import after_tool
from conftest import state, wait_for

# A whole-project linter. It notes where it ran, and waits before and after reading for as long as a
# test holds it.
LINT = """
import glob, os, pathlib, sys, time
home = pathlib.Path.home()

def pause(step):
    with open(home / step, "a") as log:
        print(os.getcwd(), file=log)
    limit = time.time() + 90
    while (home / f"hold-{step}").exists() and time.time() < limit:
        time.sleep(0.02)

pause("began")
paths = sorted(glob.glob("**/*.txt", recursive=True))
found = [f"{p}:{n}: {line.strip()}" for p in paths \
for n, line in enumerate(open(p), 1) if "BAD" in line]
pause("read")
print(*found, sep="\\n")
sys.exit(bool(found))
"""
OLD = "one\ntwo\nthree\nBAD apple\n"
TEST = """
    import unittest, cart
    class Cart(unittest.TestCase):
        def test_total(self):
            self.assertEqual(cart.TOTAL, 1)
        def test_tax(self):
            self.assertEqual(cart.TAX, 1)
"""


@pytest.fixture
def project(repo):
    """One `filter` line, and an old error in old.txt."""
    config = "*.txt | . | filter early=yes name=lint | python3 lint.py\n"
    return repo.commit(
        {".doneguard.conf": config, "lint.py": LINT, "old.txt": OLD, "a.txt": "fine\n"}
    )


@pytest.fixture
def tested(repo):
    """One `tests` line, where test_tax already fails."""
    config = "*.py | . | tests name=unit | python3 -m unittest {tests}\n"
    return repo.commit(
        {".doneguard.conf": config, "cart.py": "TOTAL = 1\nTAX = 2\n", "test_cart.py": TEST}
    )


def places(home):
    return (home / "began").read_text().splitlines()


def finish_baseline(home):
    wait_for((home / "began").exists)
    with open(next(state().glob("**/locks/early"))) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)


def test_start_returns_and_closes_its_pipes_while_the_baseline_runs(project, home):
    (home / "hold-began").touch()
    assert project.start() == {}
    wait_for((home / "began").exists)
    assert not (home / "read").exists()
    (home / "hold-began").unlink()
    finish_baseline(home)
    assert (home / "read").exists()


def test_a_finished_baseline_spares_the_run_on_a_copy(project, home):
    project.start()
    finish_baseline(home)
    project.write({"a.txt": "still fine\n"})
    assert "✓ lint" in project.allowed()
    assert places(home) == [str(project.root)] * 2


def test_an_error_written_while_the_baseline_runs_is_new(project, home):
    (home / "hold-began").touch()
    project.start()
    wait_for((home / "began").exists)
    project.write({"a.txt": "BAD berry\n"})
    (home / "hold-began").unlink()
    finish_baseline(home)
    reason = project.blocked()
    assert "BAD berry" in reason and "BAD apple" not in reason and "already failing" not in reason


@pytest.mark.parametrize(
    ("path", "before"), [("a.txt", "fine\n"), ("new.txt", None)], ids=["edited", "added"]
)
def test_an_error_that_the_baseline_saw_only_in_passing_is_new(project, home, path, before):
    for step in ("began", "read"):
        (home / f"hold-{step}").touch()
    project.start()
    for step, text in (("began", "BAD berry\n"), ("read", before)):
        wait_for((home / step).exists)
        project.write({path: text})
        (home / f"hold-{step}").unlink()
    finish_baseline(home)
    project.write({path: "BAD berry\n"})
    assert "already failing" not in project.blocked()


def test_a_stop_does_not_wait_for_an_unfinished_baseline(project, home):
    only_the_first = 'is_first = not (home / "began").exists()\n\ndef pause'
    held = LINT.replace("def pause", only_the_first).replace("while (", "while is_first and (")
    project.commit({"lint.py": held})
    (home / "hold-began").touch()
    project.start()
    wait_for((home / "began").exists)
    project.write({"a.txt": "still fine\n"})
    assert "✓ lint" in project.allowed()
    read = (home / "read").read_text().splitlines()
    assert [place == str(project.root) for place in read] == [True, False]  # the stop, and its copy


def test_the_old_state_is_run_only_after_a_failure_and_only_once(project, home):
    project.write({"old.txt": "mended\n"})
    assert project.check()["code"] == 0
    assert places(home) == [str(project.root)]
    for text in ("BAD berry\n", "BAD cherry\n"):
        assert project.write({"old.txt": text}).check()["code"] == 1
    assert len([place for place in places(home) if place != str(project.root)]) == 1


def test_an_uncommitted_error_from_before_the_session_is_old(project, home):
    project.write({"draft.txt": "BAD berry\n"}).start()
    project.write({"a.txt": "still fine\n"})
    assert "✓ lint" in project.allowed()


def test_a_second_identical_error_is_new(project):
    project.start()
    project.write({"old.txt": OLD + "BAD apple\n"})
    reason = project.blocked()
    assert reason.count("BAD apple") == 1 and "already failing" not in reason
    assert "BAD apple" in project.blocked()


def test_an_old_message_in_another_file_is_new(project):
    project.write({"old.txt": "one\n", "a.txt": "fine\nBAD apple\n"})
    assert project.check("--base", "HEAD")["lint"]["status"] == "failed"


def test_a_mended_error_that_comes_back_in_a_later_turn_is_new(project):
    project.start()
    project.write({"old.txt": "mended\n"}).allowed()
    project.prompt()
    assert "already failing" not in project.write({"old.txt": OLD}).blocked()


@pytest.mark.parametrize("mode", ["filter", "files"])
@pytest.mark.parametrize(
    ("files", "status"),
    [
        pytest.param({"old.txt": None, "sub/new.txt": OLD}, "old", id="renamed"),
        pytest.param({"old.txt": None, "new.txt": "zero\n" + OLD}, "old", id="renamed-and-edited"),
        pytest.param(
            {"old.txt": None, "new.txt": OLD + "BAD apple\n"}, "failed", id="renamed-and-doubled"
        ),
        pytest.param({"new.txt": OLD}, "failed", id="copied"),
        pytest.param(
            {"old.txt": None, "new.txt": OLD, "newer.txt": OLD}, "failed", id="renamed-and-copied"
        ),
    ],
)
def test_a_renamed_file_keeps_its_old_errors_and_a_copy_gets_none(project, mode, files, status):
    project.commit({".doneguard.conf": f"*.txt | . | {mode} name=lint | python3 lint.py\n"})
    assert project.write(files).check("--base", "HEAD")["lint"]["status"] == status


@pytest.mark.needs("py:mypy")
def test_a_new_error_in_an_untouched_file_blocks(repo):
    files = {"cart.py": "TOTAL = 1\n", "shop.py": "import cart\ntotal: int = cart.TOTAL\n"}
    repo.commit({".doneguard.conf": "*.py | . | filter | mypy .\n", **files})
    assert "shop.py:2" in repo.write({"cart.py": "TOTAL = 'one'\n"}).blocked()


@pytest.mark.parametrize("mode", ["filter", "files"])
def test_an_old_error_in_a_changed_file_is_sent_back_once_a_session(project, mode):
    project.commit({".doneguard.conf": f"*.txt | . | {mode} name=lint | python3 lint.py\n"}).start()
    reason = project.write({"old.txt": "zero\n" + OLD}).blocked()
    assert "BAD apple" in reason and "already failing" in reason
    note = project.allowed()
    assert "BAD apple" in note and "✓" not in note
    project.prompt()
    assert "BAD apple" in project.write({"old.txt": "zero\nzero\n" + OLD}).allowed()
    project.start(session="s2")
    assert "already failing" in project.write({"old.txt": OLD}).blocked(session="s2")


def test_an_old_failing_test_is_sent_back_once_and_a_new_one_every_time(tested):
    tested.start()
    reason = tested.write({"cart.py": "TOTAL = 1\nTAX = 2\nFEE = 0\n"}).blocked()
    assert "test_tax" in reason and "already failing" in reason
    assert "test_tax" in tested.allowed()
    tested.prompt()
    tested.write({"cart.py": "TOTAL = 5\nTAX = 2\n"})
    for _ in range(3):
        reason = tested.blocked()
        assert "test_total" in reason and "test_tax" not in reason


@pytest.mark.parametrize(
    ("options", "code"),
    [([], 1), (["--staged"], 0), (["--base", "HEAD"], 0), (["--base", "HEAD", "--strict"], 0)],
)
def test_only_a_plain_check_fails_on_an_old_failure_and_all_list_it(tested, options, code):
    tested.write({"cart.py": "TOTAL = 1\nTAX = 2\nFEE = 0\n"}).sh("git add -A")
    done = tested.run("check", *options)
    assert done.returncode == code
    assert "test_tax" in done.stdout and "old" in done.stdout and "✓" not in done.stdout


@pytest.mark.parametrize("options", [[], ["--staged"], ["--base", "HEAD"]])
def test_an_old_error_in_an_untouched_file_never_counts_and_a_new_one_always(project, options):
    project.write({"a.txt": "still fine\n"}).sh("git add -A")
    assert project.check(*options)["lint"]["status"] == "passed"
    project.write({"a.txt": "BAD berry\n"}).sh("git add -A")
    found = project.check(*options)
    assert (found["code"], found["lint"]["output"]) == (1, "a.txt:1: BAD berry")


def test_base_compares_with_the_merge_base_and_not_with_either_tip(project):
    project.sh("git branch work")
    project.commit({"a.txt": "BAD berry\n"}).sh("git checkout -q work")
    project.commit({"a.txt": "BAD berry\n"}, "the same fault")
    assert project.check("--base", "main")["lint"]["output"] == "a.txt:1: BAD berry"


def test_a_command_line_has_no_old_failures(project):
    project.commit({".doneguard.conf": "*.txt | . | command name=lint | python3 lint.py\n"})
    assert project.write({"a.txt": "still fine\n"}).check("--base", "HEAD")["code"] == 1


def test_old_errors_are_known_without_git(folder):
    config = "*.txt | . | filter name=lint | python3 lint.py\n"
    folder.write({".doneguard.conf": config, "lint.py": LINT, "old.txt": OLD}).start()
    reason = folder.write({"a.txt": "BAD berry\n"}).blocked()
    assert "BAD berry" in reason and "BAD apple" not in reason


def with_old_error(project, command, files=None):
    """A whole-project linter, and an error of its own in a file that no test touches."""
    config = f"* | . | filter name=lint | {command}\n"
    return project.commit(
        {".doneguard.conf": config, "lint.py": conftest.LINT, "old.txt": "BAD\n", **(files or {})}
    )


def test_a_new_error_in_a_file_without_an_ending_is_not_hidden_by_an_old_one(repo):
    with_old_error(repo, "python3 lint.py old.txt bin/deploy", {"bin/deploy": "fine\n"})
    lint = repo.write({"bin/deploy": "BAD\n"}).check()["lint"]
    assert (lint["status"], lint["output"]) == ("failed", "bin/deploy:1: BAD")


def test_a_new_error_counts_when_its_path_holds_a_secret(repo):
    files = {".env": "DB_PASSWORD=book_shop\n", "book_shop/a.txt": "fine\n"}
    with_old_error(repo, "python3 lint.py old.txt book_shop/a.txt", files)
    lint = repo.write({"book_shop/a.txt": "BAD\n"}).check()["lint"]
    assert (lint["status"], lint["output"]) == ("failed", "[redacted]/a.txt:1: BAD")


@pytest.mark.parametrize(
    "command",
    [
        pytest.param("make -s lint", marks=pytest.mark.needs("make")),
        "python3 lint.py old.txt&&python3 lint.py a.txt",
    ],
)
def test_steps_that_an_old_error_cuts_short_have_not_passed(repo, command):
    makefile = b"lint:\n\tpython3 lint.py old.txt\n\tpython3 lint.py a.txt\n"
    with_old_error(repo, command, {"Makefile": makefile, "a.txt": "fine\n"})
    assert repo.write({"a.txt": "BAD\n"}).check()["lint"]["status"] == "skipped"


def test_a_command_that_leaves_the_copy_cannot_show_that_an_error_is_old(repo):
    with_old_error(repo, f"cd {repo.root} && python3 lint.py a.txt", {"a.txt": "fine\n"})
    assert repo.write({"a.txt": "BAD\n"}).check("--base", "main")["lint"]["status"] == "failed"


def test_a_failing_test_that_prints_the_words_for_a_missing_tool_has_failed(repo):
    test = "import shell\ndef test_run():\n    assert shell.run('ls') == 0\n"
    config = "*.py | . | tests | python3 -m pytest -q {tests}\n"
    repo.commit(
        {
            ".doneguard.conf": config,
            "test_shell.py": test,
            "shell.py": "def run(name):\n    return 0\n",
        }
    )
    repo.write(
        {"shell.py": "def run(name):\n    print(f'Command not found: {name}')\n    return 1\n"}
    )
    assert repo.check()["pytest"]["status"] == "failed"


CRASHES = "import settings\nassert settings.READY, 'no settings'\n"


@pytest.mark.parametrize(
    ("ready", "edit", "status"),
    [
        (False, {"a.txt": "edited\n"}, "skipped"),
        (False, {"settings.py": "\n\nREADY = False\n"}, "skipped"),
        (False, {"settings.py": "READY = gone\n"}, "failed"),
        (True, {"settings.py": "READY = False\n"}, "failed"),
    ],
    ids=["same-crash", "same-crash-moved", "another-crash", "new-crash"],
)
def test_a_runner_that_crashed_the_same_way_before_is_skipped(repo, ready, edit, status):
    config = "* | . | tests name=unit | python3 runner.py\n"
    repo.commit(
        {
            ".doneguard.conf": config,
            "runner.py": CRASHES,
            "settings.py": f"READY = {ready}\n",
            "a.txt": "",
        }
    )
    assert repo.write(edit).check("--base", "main")["unit"]["status"] == status


def test_a_tool_of_a_virtual_environment_finds_the_other_programs_of_it(repo):
    repo.sh("python3 -m venv --without-pip .venv && ln -s $(command -v env) .venv/bin/helper")
    line = "*.py | . | command name=c | .venv/bin/python a.py\n"
    script = "import subprocess\nsubprocess.run(['helper', 'true'], check=True)\n"
    assert repo.write({".doneguard.conf": line, "a.py": script}).check()["c"]["status"] == "passed"


def test_what_an_early_run_saw_serves_the_next_turn_as_its_old_state(project, home):
    project.start()
    finish_baseline(home)
    for text in ("good\n", "better\n"):
        project.prompt()
        assert "✓ lint (cached)" in after_tool(project.write({"a.txt": text})).allowed()
    assert set(places(home)) == {str(project.root)}
