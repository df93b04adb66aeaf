"""What a released version stored and installed keeps working after an upgrade."""

import json
import os
import re
from pathlib import Path

import pytest
from conftest import LINT, installed_release

needs = pytest.mark.needs

RELEASES = ("d68c227", "df1333f")
CONFIG = ".doneguard.conf"
SETTINGS = ".claude/settings.local.json"
# Every line that runs a command notes it in ~/runs.
LINES = """\
*             | .        | cheats                     | -, stubs:note
*.txt,!lib/** | .        | files name=lint timeout=30 | echo >>~/runs; python3 lint.py
*.txt         | .        | filter name=whole          | echo >>~/runs; python3 lint.py a.txt
*.txt         | web      | files name=web             | echo >>~/runs; python3 ../lint.py {files}
*.txt         | @pkg.ini | command name=member        | echo >>~/runs; test -f pkg.ini
*.py          | .        | command name=generate      | echo >>~/runs
*.py          | .        | tests name=unit            | echo >>~/runs; python3 -m unittest {tests}
"""
NAMES = {"cheats", "lint", "whole", "web", "member", "generate", "unit"}
TEST = """\
import unittest, cart

class Cart(unittest.TestCase):
    def test_total(self):
        self.assertEqual(cart.TOTAL, 45)
"""


@pytest.fixture(scope="session", params=RELEASES)
def released(request, tmp_path_factory, bin_folder):
    folder = tmp_path_factory.mktemp("released")
    return installed_release(request.config, request.param, folder, bin_folder)


@pytest.fixture(autouse=True)
def upgrade(home, released, bin_folder, monkeypatch):
    """`doneguard` is the release until this is called, and then today's in the same place."""
    installed = home / "bin"
    installed.symlink_to(released)
    monkeypatch.setenv("PATH", f"{installed}{os.pathsep}{os.environ['PATH']}")

    def upgrade():
        installed.unlink()
        installed.symlink_to(bin_folder)

    return upgrade


def gate(project, *args):
    done = project.run("gate", "--json", *args)
    rows = json.loads(done.stdout)["checks"]
    return done.returncode, {row["name"].split()[0]: row["status"] for row in rows}


def blocks_left(project):
    for count in range(10):
        if "decision" not in project.stop():
            return count
    raise AssertionError("the agent is trapped")


@pytest.mark.parametrize("args", [[], ["--base", "HEAD"]], ids=["plain", "base"])
def test_its_passes_are_fresh_and_reused_until_an_edit(repo, home, upgrade, args):
    texts = ["a.txt", "web/page.txt", "packages/one/note.txt"]
    code = {
        ".gitignore": "__pycache__\n",
        "lint.py": LINT,
        "cart.py": "TOTAL = 45\n",
        "test_cart.py": TEST,
    }
    repo.commit({CONFIG: LINES, "packages/one/pkg.ini": "", **code, **dict.fromkeys(texts, "")})
    repo.write({"cart.py": "TOTAL = 40 + 5\n", **dict.fromkeys(texts, "good\n")})
    assert [one["status"] for one in repo.check(*args)["checks"]] == ["passed"] * len(NAMES)
    cached = {one["name"]: one["cached"] for one in repo.check(*args)["checks"]}
    runs = (home / "runs").read_text()
    upgrade()
    assert gate(repo, *args) == (0, dict.fromkeys(NAMES, "fresh"))
    checks = repo.check(*args)["checks"]
    assert {one["status"] for one in checks} == {"passed"}
    # Shortcuts are always judged afresh.
    assert {one["name"]: one["cached"] for one in checks} == {**cached, "cheats": False}
    assert sum(cached.values()) >= len(NAMES) - 1 and (home / "runs").read_text() == runs
    assert gate(repo.write({"a.txt": "BAD\n"}), *args)[0] == 1


@needs("redis-server")
def test_its_pass_below_a_database_line_is_fresh_and_reused(repo, home, upgrade, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{home}/no-engine")
    lines = '* | . | redis | -\n*.txt | . | command name=user | echo "$REDIS_URL" >> ~/runs\n'
    repo.commit({CONFIG: lines}).write({"a.txt": "good\n"})
    assert repo.check()["user"]["status"] == "passed"
    upgrade()
    assert gate(repo) == (0, {"user": "fresh"})
    user = repo.check()["user"]
    assert (user["status"], user["cached"]) == ("passed", True)
    assert (home / "runs").read_text().count("redis://") == 1


def test_its_capture_satisfies_gate_and_a_receipt_line(linted, upgrade):
    linted.commit({CONFIG: "*.txt | . | receipt name=built | build\n"}).write({"a.txt": "good\n"})
    assert linted.run("capture", "--label", "build", "--", "true").returncode == 0
    assert linted.run("capture", "--label", "smoke", "--", "false").returncode == 1
    upgrade()
    assert gate(linted, "--require", "build")[0] == 0
    assert gate(linted, "--require", "smoke")[0] == 1
    assert linted.check()["built"]["status"] == "passed"
    assert gate(linted.write({"a.txt": "edited\n"}), "--require", "build")[0] == 1


@pytest.fixture
def session(linted, upgrade):
    """The release marked a tree with earlier dirt in it, and sent the agent back once."""
    linted.write({"b.txt": "BAD before the session\n"}).start()
    linted.prompt()
    assert "a.txt:1: BAD" in linted.write({"a.txt": "BAD\n"}).blocked()
    upgrade()
    return linted


def test_its_session_keeps_its_count_of_attempts(session):
    assert blocks_left(session) == 2


def test_its_session_keeps_its_mark(session):
    session.commit().start(source="resume")
    reason = session.blocked()
    assert "a.txt:1: BAD" in reason and "b.txt" not in reason
    assert "✓ lint" in session.write({"a.txt": "good\n"}).allowed()


def test_its_stops_are_in_the_stats(linted, upgrade):
    linted.start()
    linted.write({"a.txt": "BAD\n"}).blocked()
    linted.write({"a.txt": "good\n"}).allowed()
    before = linted.run("stats").stdout
    upgrade()
    done = linted.run("stats")
    assert done.returncode == 0 and "lint" in before and "lint" in done.stdout
    assert set(re.findall(r"\d+", before)) <= set(re.findall(r"\d+", done.stdout))


def test_its_stops_are_in_the_incident_and_can_be_replayed(session):
    session.write({"a.txt": "good\n"}).allowed()
    result = json.loads(session.run("incident", "--json").stdout)
    assert [stop["result"] for stop in result["stops"]] == ["block", "pass"]
    assert [(one["first_seen"], one["gone"]) for one in result["failures"]] == [(1, 2)]
    assert "a.txt:1: BAD" in Path(result["path"]).read_text("utf-8")
    replay = session.run("incident", "--replay")
    assert replay.returncode == 1 and "a.txt:1: BAD" in replay.stdout


def test_the_hooks_that_it_wrote_still_run(linted, upgrade):
    assert linted.run("init", "claude", "git").returncode == 0
    upgrade()
    hooks = json.loads(linted.read(SETTINGS))["hooks"]
    payload = json.dumps({"session_id": "s1", "cwd": str(linted.root)})

    def fire(event):
        return linted.sh(f"echo '{payload}' | {{ {hooks[event][0]['hooks'][0]['command']}; }}")

    fire("SessionStart")
    fire("UserPromptSubmit")
    linted.write({"a.txt": "BAD\n"})
    assert json.loads(fire("Stop"))["decision"] == "block"
    assert "a.txt:1: BAD" in linted.sh("! git commit -am work 2>&1")


def test_uninstall_removes_all_that_its_init_wrote(linted, upgrade):
    theirs = {"permissions": {"allow": ["Bash(ls)"]}}
    linted.commit({SETTINGS: json.dumps(theirs, indent=2) + "\n"})
    targets = ["all", "git", "github", "rules"]
    assert linted.run("init", *targets, "--eager", "--skills").returncode == 0
    assert "doneguard" in linted.read(SETTINGS)
    upgrade()
    assert linted.run("uninstall").returncode == 0
    assert json.loads(linted.read(SETTINGS)) == theirs
    assert not (linted.root / ".git/hooks/pre-commit").exists()
    left = linted.sh("git ls-files --others --modified --exclude=.doneguard/").split()
    assert set(left) <= {"DOD.md"}
