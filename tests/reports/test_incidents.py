"""The incident page, its JSON and its replay."""

import base64
import json
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
from conftest import state

MARKUP = '</pre><script>alert(1)</script><img src="a.png"> &amp;'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.text, self.tags, self.links = "", set(), []
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def incident(project, *args):
    return json.loads(project.run("incident", "--json", *args).stdout)


def history(project):
    return [
        (one["last_absent"], one["first_seen"], one["gone"])
        for one in incident(project)["failures"]
    ]


@pytest.fixture
def session(linted):
    """Three stops: a pass, a failure in a new file, and its fix."""
    linted.start()
    linted.write({"a.txt": "good\n"}).allowed()
    linted.write({"c.txt": f"BAD {MARKUP}\n"}).blocked(last_assistant_message="All tests pass.")
    linted.write({"c.txt": "mended\n"}).allowed()
    return linted


def test_the_page_stands_alone_shows_each_stop_in_order_and_keeps_output_as_text(session):
    done = session.run("incident")
    page = Page(done.stdout.strip())
    order = (
        "Stop 1: passed.*a.txt.*✓ lint.*Stop 2: sent back.*c.txt.*unverified.*✗ lint.*"
        "c.txt:1: BAD.*Stop 3: passed"
    )
    assert done.returncode == 0 and re.search(order, page.text, re.S) and MARKUP in page.text
    assert page.links == [] and page.tags.isdisjoint({"script", "img", "link"})
    assert ".doneguard" not in session.sh("git status --short")


def test_a_failure_is_placed_between_the_stops_that_show_its_absence(session):
    result = incident(session)
    assert [stop["result"] for stop in result["stops"]] == ["pass", "block", "pass"]
    assert history(session) == [(1, 2, 3)] and Path(result["path"]).is_file()


def test_where_a_check_was_skipped_the_history_says_unknown(linted, home):
    config = (
        "*.txt | . | files name=lint | test -e ~/installed || no-such-tool || exit; "
        "python3 lint.py\n"
    )
    linted.commit({".doneguard.conf": config}).start()
    assert "skipped" in linted.write({"a.txt": "BAD\n"}).allowed()
    (home / "installed").touch()
    linted.write({"b.txt": "good\n"}).blocked()
    assert history(linted) == [("unknown", 2, "still there")]
    (home / "installed").unlink()
    linted.write({"a.txt": "good\n"}).allowed()
    assert history(linted) == [("unknown", 2, "unknown")]


def test_a_shortcut_is_shown_and_one_that_was_kept_is_not_called_gone(repo):
    repo.commit({".doneguard.conf": "* | . | cheats | -\n"}).start()
    repo.write({"a.py": "x = f()  # type: ignore\n"}).blocked()
    repo.allowed()
    repo.write({"b.py": "y = 1\n"}).allowed()
    assert re.search(r"a\.py:1: .*\[ignores\]", Page(incident(repo)["path"]).text)
    assert history(repo) == [("unknown", 1, "unknown")]


def test_a_screenshot_is_inside_the_page_and_a_lost_one_is_said(repo):
    command = "printf picture > {evidence}/test-failed-1.png; false"
    repo.commit({".doneguard.conf": f"*.txt | . | e2e name=browser | {command}\n"}).write(
        {"a.txt": ""}
    ).blocked()
    assert Page(incident(repo)["path"]).links == [
        "data:image/png;base64," + base64.b64encode(b"picture").decode()
    ]
    repo.sh("rm -r .doneguard/evidence")
    assert "no longer kept" in Page(incident(repo)["path"]).text


def test_only_the_latest_session_is_shown(session):
    session.start(session="s2")
    session.write({"b.txt": "good\n"}).allowed(session="s2")
    assert [stop["files"] for stop in incident(session)["stops"]] == [["b.txt"]]
    done = session.run("incident", "--replay")
    assert done.returncode == 2 and "nothing to replay" in done.stderr


def test_without_a_stop_there_is_no_page(linted):
    done = linted.run("incident")
    assert (
        done.returncode == 2
        and "no stop" in done.stderr
        and not (linted.root / ".doneguard").exists()
    )


def test_the_last_twenty_pages_are_kept(linted):
    linted.write({"a.txt": "good\n"}).allowed()
    first = Path(incident(linted)["path"])
    for number in range(25):
        first.with_name(f"20200101T0000{number:02}.000000Z.html").touch()
    second = Path(incident(linted)["path"])
    assert len(list(first.parent.iterdir())) == 20 and first.exists() and second.exists()


def test_a_record_that_was_cut_short_or_damaged_is_passed_over(session):
    (path,) = state().glob("*/trees/*/stops/*")
    path.write_text(path.read_text() + '{"version": 1, "time": 1}\n{"version": 1, "ti')
    assert len(incident(session)["stops"]) == 3


def test_replay_runs_todays_config_on_a_copy_of_the_first_failing_stop(session):
    session.write(
        {".doneguard.conf": "*.txt | . | files name=today | touch litter; python3 lint.py\n"}
    )
    before = session.sh("git status --short")
    done = session.run("incident", "--replay")
    assert done.returncode == 1 and re.search(
        r"(?s)✗ today.*c\.txt:1: BAD.*Replayed stop 2", done.stdout
    )
    assert (session.sh("git status --short"), session.read("c.txt")) == (before, "mended\n")


def test_replay_takes_no_command_from_the_record_or_from_the_config_of_that_time(linted, home):
    linted.commit({".doneguard.conf": "*.txt | . | command name=then | touch ~/ran; false\n"})
    linted.write({"a.txt": "good\n"}).blocked()
    (home / "ran").unlink()
    linted.write({".doneguard.conf": "*.txt | . | command name=now | true\n"})
    assert [(one["name"], one["status"]) for one in incident(linted, "--replay")["checks"]] == [
        ("now", "passed")
    ]
    assert not (home / "ran").exists()


def test_replay_says_when_the_state_is_no_longer_kept(session):
    session.sh(f"rm {state()}/*/trees/*/snapshots/*")
    done = session.run("incident", "--replay")
    assert done.returncode == 2 and "no longer kept" in done.stderr
