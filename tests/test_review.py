"""Faults that a reading of the module found."""

import json
import subprocess

import pytest
from conftest import LINT, state, wait_for

CONFIG = ".doneguard.conf"


def with_old_error(project, command, files=None):
    """A whole-project linter, and an error of its own in a file that no test touches."""
    config = f"* | . | filter name=lint | {command}\n"
    return project.commit({CONFIG: config, "lint.py": LINT, "old.txt": "BAD\n", **(files or {})})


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
    [pytest.param("make -s lint", marks=pytest.mark.needs("make")), "python3 lint.py old.txt&&python3 lint.py a.txt"],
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
    repo.commit({CONFIG: config, "test_shell.py": test, "shell.py": "def run(name):\n    return 0\n"})
    repo.write({"shell.py": "def run(name):\n    print(f'Command not found: {name}')\n    return 1\n"})
    assert repo.check()["pytest"]["status"] == "failed"


def test_prose_that_pytest_collects_is_tested(repo):
    settings = "[pytest]\naddopts = --doctest-glob=*.md\n"
    config = "* | . | tests | python3 -m pytest -q {tests}\n"
    repo.commit({CONFIG: config, "pytest.ini": settings, "README.md": ">>> 1 + 1\n2\n"})
    assert repo.write({"README.md": ">>> 1 + 1\n3\n"}).check()["pytest"]["status"] == "failed"


DATABASE, TESTS = "* | . | redis=no-such-image | -\n", "* | . | command name=tests | touch ../reached\n"
OTHER = "* | . | command name=other | true\n"


@pytest.mark.parametrize(
    "edited", [TESTS.replace("touch", "touch -a") + OTHER, OTHER + DATABASE], ids=["database removed", "reordered"]
)
def test_a_check_stays_below_its_database_in_the_turn_that_edits_the_config(repo, tmp_path, edited):
    repo.commit({CONFIG: DATABASE + TESTS + OTHER}).start()
    repo.prompt()
    repo.write({CONFIG: edited}).stop(env={"DOCKER_HOST": f"unix://{tmp_path}/no-engine"})
    assert not (tmp_path / "reached").exists()


def test_narrowing_a_line_that_had_only_exclusions_weakens_it(linted):
    linted.commit({CONFIG: "!*.py,!.* | . | files name=lint | python3 lint.py\n"}).start()
    linted.prompt()
    linted.write({CONFIG: "*.md,!*.py,!.* | . | files name=lint | python3 lint.py\n", "a.txt": "BAD\n"})
    assert "a.txt:1: BAD" in linted.blocked()


def test_a_call_that_overlaps_a_pass_does_not_share_it_after_an_edit(linted, home):
    wait = f"touch {home}/checked; until [ -e {home}/go ]; do sleep 0.05; done"
    linted.commit({CONFIG: f"*.txt | . | files name=lint | python3 lint.py {{files}} || exit; {wait}\n"})
    (home / "payload").write_text(json.dumps({"session_id": "s1", "cwd": str(linted.root)}))

    def launch():
        with open(home / "payload") as stdin:
            return subprocess.Popen(["doneguard", "verify"], stdin=stdin, stdout=subprocess.PIPE, text=True)

    linted.write({"a.txt": "better\n"})
    first = launch()
    wait_for((home / "checked").exists)
    (fired,) = state().glob("*/trees/*/fired/claude")
    fired.unlink()
    linted.write({"b.txt": "BAD\n"})
    second = launch()
    wait_for(fired.exists)
    (home / "go").touch()
    assert "✓" in json.loads(first.communicate()[0])["systemMessage"]
    assert "b.txt:1: BAD" in second.communicate()[0]
