"""Receipts, their reuse, `gate` and `capture`."""

import json
import os
import shutil

import pytest
from conftest import Project, state

import doneguard

CONFIG = "*.txt | . | files name=lint | echo >> ~/runs; sh ~/meanwhile; python3 lint.py\n"
KEEP_TIME = "cp -p a.txt ~/was && echo BAD! > a.txt && touch -r ~/was a.txt"


@pytest.fixture
def edited(linted, home):
    """A change that passes.

    The check counts its runs in ~/runs, and runs the script ~/meanwhile.
    """
    (home / "runs").touch()
    (home / "meanwhile").touch()
    linted.commit({".doneguard.conf": CONFIG, ".gitignore": ".env\nnode_modules\n"})
    return linted.write({"a.txt": "good\n", ".env": "A=1\n", "node_modules/left/index.js": ""})


@pytest.fixture
def checked(edited):
    assert edited.check()["lint"]["status"] == "passed"
    return edited


def runs(home):
    return len((home / "runs").read_text())


def gate(project, *args, **options):
    """The standing of each check. The exit code and the verdict must agree with them."""
    done = project.run("gate", "--json", *args, **options)
    result = json.loads(done.stdout)
    found = {row["name"]: row["status"] for row in result["checks"]}
    assert (done.returncode, result["verdict"]) == (
        (0, "pass") if set(found.values()) <= {"fresh"} else (1, "fail")
    )
    return found


def receipts():
    return sorted(state().glob("*/trees/*/receipts/*"))


def test_a_receipt_says_what_ran_and_is_signed_with_a_private_key(checked):
    (path,) = receipts()
    receipt = json.loads(path.read_text())
    facts = {name: receipt[name] for name in ("schema_version", "check", "folder", "code")}
    assert facts == {"schema_version": 1, "check": "lint", "folder": "", "code": 0}
    assert "python3 lint.py" in receipt["command"]
    assert all(receipt[name] for name in ("time", "output", "content", "signature"))
    assert [one.stat().st_mode & 0o077 for one in (path, state() / "key")] == [0, 0]


@pytest.mark.parametrize(
    ("shift", "reused"), [(-60, True), (3600, False)], ids=["a-minute-old", "from-the-future"]
)
def test_a_pass_is_not_reused_once_the_clock_has_gone_back(checked, shift, reused):
    (path,) = receipts()
    fields = json.loads(path.read_text())
    fields["time"] += shift
    signed = {name: fields[name] for name in doneguard._Receipt._fields}
    path.write_text(json.dumps({**fields, "signature": doneguard._signature(str(state()), signed)}))
    assert checked.check()["lint"]["cached"] == reused


def test_gate_runs_nothing_and_says_what_is_missing_and_what_to_run(edited, home):
    done = edited.run("gate")
    assert (done.returncode, runs(home)) == (1, 0)
    assert "✗ lint  missing" in done.stdout and "doneguard check" in done.stdout
    edited.check()
    assert (gate(edited), runs(home)) == ({"lint": "fresh"}, 1)


def test_gate_asks_only_for_the_checks_that_apply(linted):
    done = linted.write({"notes.md": "text\n"}).run("gate")
    assert done.returncode == 0 and "No check applies" in done.stdout


@pytest.mark.parametrize(
    "edit",
    [
        KEEP_TIME,
        "echo >> lint.py",
        "echo new > notes.md",
        "rm b.txt",
        "mv a.txt c.txt",
        "chmod +x a.txt",
        "echo A=2 > .env",
        "mkdir node_modules/right",
        "echo BAD > b.txt && git commit -qm hidden b.txt",
        "git update-index --assume-unchanged b.txt && echo BAD > b.txt",
    ],
)
def test_any_edit_after_a_pass_makes_it_stale_and_ends_its_reuse(checked, edit):
    checked.sh(edit)
    assert gate(checked) == {"lint": "stale"}
    assert not checked.check()["lint"]["cached"]


@pytest.mark.parametrize("runner", ["check", "stop"])
@pytest.mark.parametrize(
    "edit", ["echo more >> b.txt", "cp -p b.txt ~/was; sleep .1; echo >b.txt; cp -p ~/was b.txt"]
)
def test_an_edit_during_the_run_makes_the_receipt_stale_even_if_it_is_put_back(
    edited, home, runner, edit
):
    (home / "meanwhile").write_text(edit)
    getattr(edited, runner)()
    assert gate(edited) == {"lint": "stale"}


def test_a_pass_follows_the_content_through_a_touch_and_a_commit(checked):
    checked.sh("touch a.txt b.txt && git checkout -qb work && git commit -qam work")
    assert gate(checked, "--base", "main") == {"lint": "fresh"}
    checked.commit({"a.txt": "BAD\n"})
    assert gate(checked, "--base", "main") == {"lint": "stale"}
    assert "doneguard check --base main" in checked.run("gate", "--base", "main").stdout


def test_a_pass_on_some_files_does_not_cover_the_others(edited):
    assert edited.write({"b.txt": "BAD\n"}).check("a.txt")["code"] == 0
    assert gate(edited) == {"lint": "missing"}
    assert edited.check()["code"] == 1


def test_a_pass_of_a_weaker_line_does_not_count_for_the_real_one(edited):
    edited.write(
        {"a.txt": "BAD\n", ".doneguard.conf": "*.txt | . | files name=lint | true\n"}
    ).check()
    assert gate(edited.write({".doneguard.conf": CONFIG})) == {"lint": "missing"}


def test_taking_a_failing_check_out_of_the_config_does_not_get_through_gate(edited):
    edited.write({"a.txt": "BAD\n", ".doneguard.conf": "# nothing\n"}).check()
    done = edited.run("gate")
    assert done.returncode == 1 and "'lint' is removed or weakened" in done.stdout


@pytest.mark.parametrize("command, status", [("false", "failed"), ("no-such-tool", "skipped")])
def test_a_failure_or_a_skip_is_no_pass_and_is_never_reused(repo, home, command, status):
    repo.commit(
        {".doneguard.conf": f"* | . | command name=one | echo >> ~/runs; {command}\n"}
    ).write({"a": ""})
    assert [repo.check()["one"]["status"] for _ in range(2)] == [status] * 2
    assert (gate(repo), runs(home)) == ({"one": status}, 2)


def test_a_later_failure_on_the_same_content_takes_a_pass_away(checked, home):
    (home / "meanwhile").write_text("kill $PPID")
    assert checked.check("--no-cache")["code"] == 1
    assert gate(checked) == {"lint": "failed"}


def test_an_altered_or_damaged_receipt_is_never_a_pass(edited):
    edited.write({"a.txt": "BAD\n"}).check()
    (path,) = receipts()
    forged = {**json.loads(path.read_text()), "status": "passed", "code": 0}
    unsigned = {name: value for name, value in forged.items() if name != "signature"}
    for text in (
        *map(json.dumps, (forged, unsigned, {**forged, "signature": None}, [])),
        "",
        "{",
        "[" * 100_000,
    ):
        path.write_text(text)
        assert gate(edited) == {"lint": "invalid"}
    path.write_text(json.dumps(forged))
    assert edited.check()["lint"]["status"] == "failed"


@pytest.mark.parametrize("damage", ["oversized", "another key"])
def test_a_true_receipt_is_no_pass_if_it_is_oversized_or_signed_elsewhere(checked, damage):
    (path,) = receipts()
    if damage == "oversized":
        path.write_text(path.read_text() + " " * 9_000_000)
    else:
        (state() / "key").write_bytes(os.urandom(32))
    assert gate(checked) == {"lint": "invalid"}


def test_a_receipt_of_another_project_is_no_pass(checked, tmp_path):
    (passed,) = receipts()
    twin = Project(shutil.copytree(checked.root, tmp_path.resolve() / "twin"))
    assert not twin.check()["lint"]["cached"]
    (own,) = set(receipts()) - {passed}
    shutil.copy(passed, own)
    assert gate(twin) == {"lint": "invalid"}


def test_a_stop_right_after_a_passing_check_runs_nothing_and_says_cached(edited, home):
    edited.write({"a.txt": "fine\n"}).start()
    edited.write({"a.txt": "good\n"}).check()
    assert "✓ lint (cached)" in edited.allowed()
    assert (gate(edited), runs(home)) == ({"lint": "fresh"}, 1)


def test_the_pass_of_a_stop_serves_gate_and_check(edited, home):
    assert "✓ lint" in edited.allowed()
    assert gate(edited) == {"lint": "fresh"}
    assert "cached" in edited.run("check").stdout and runs(home) == 1


@pytest.mark.parametrize(
    "args, env", [(["--no-cache"], {}), ([], {"DONEGUARD_TTL": "0"}), (["--all"], {})]
)
def test_reuse_ends_on_request_with_time_and_for_other_files(checked, home, args, env):
    assert not checked.check(*args, env=env)["lint"]["cached"] and runs(home) == 2


def test_a_clean_pass_is_reused_against_another_old_state(checked):
    checked.sh("echo between > a.txt && git commit -qam later && echo good > a.txt")
    assert checked.check()["lint"]["cached"]


def test_a_stop_reuses_the_pass_of_a_check_after_the_last_turn_was_committed(edited):
    edited.allowed()
    edited.commit().prompt()
    edited.write({"a.txt": "better\n"}).check()
    assert "✓ lint (cached)" in edited.allowed()


def test_the_time_limit_does_not_apply_to_gate(checked):
    assert gate(checked, env={"DONEGUARD_TTL": "0"}) == {"lint": "fresh"}


def test_receipts_work_without_git(folder):
    folder.write({".doneguard.conf": "* | . | command name=one | true\n"}).check()
    assert gate(folder) == {"one": "fresh"}
    assert gate(folder.write({"a.txt": ""})) == {"one": "stale"}


@pytest.mark.parametrize("end, code", [("exit 0", 0), ("exit 7", 7), ("kill $$", 143)])
def test_capture_passes_on_the_input_the_output_and_the_exit_code(repo, end, code):
    done = repo.run(
        "capture", "--label", "job", "--", "sh", "-c", f"cat; printf err >&2; {end}", stdin="out\n"
    )
    assert (done.returncode, done.stdout, done.stderr) == (code, "out\n", "err")
    assert gate(repo, "--require", "job") == {"job": "failed" if code else "fresh"}


def test_capture_needs_a_command_that_exists(repo):
    assert [repo.run("capture", "--", *argv).returncode for argv in ([], ["no-such-tool"])] == [
        2,
        127,
    ]
    assert gate(repo, "--require", "no-such-tool") == {"no-such-tool": "failed"}


def test_every_required_label_needs_a_fresh_pass_of_its_own(checked):
    checked.run("capture", "--label", "build", "--", "python3", "lint.py", "a.txt")
    required = ("--require", "build", "--require", "smoke")
    assert gate(checked, *required) == {"lint": "fresh", "build": "fresh", "smoke": "missing"}
    done = checked.write({"a.txt": "other\n"}).run("gate", *required)
    assert "✗ build  stale" in done.stdout
    assert "doneguard capture --label build -- python3 lint.py a.txt" in done.stdout


def test_a_captured_echo_never_stands_in_for_a_check(edited):
    edited.write({"a.txt": "BAD\n"}).run("capture", "--label", "lint", "--", "echo", "passed")
    assert gate(edited) == {"lint": "missing"}
    assert edited.run("gate", "--require", "lint").returncode == 1
    assert "a.txt:1: BAD" in edited.blocked()


def test_gate_shows_the_command_behind_a_label(repo):
    repo.run("capture", "--label", "build", "--", "echo", "built")
    assert "echo built" in repo.run("gate", "--require", "build").stdout


def test_a_check_never_stands_in_for_a_label(checked):
    rows = json.loads(checked.run("gate", "--json", "--require", "lint").stdout)["checks"]
    assert [row["status"] for row in rows] == ["fresh", "missing"]


def test_a_capture_that_goes_stale_by_writing_a_file_says_so(repo):
    done = repo.run("capture", "--label", "build", "--", "touch", "bundle.js")
    assert done.returncode == 0 and "stale" in done.stderr and "bundle.js" in done.stderr
    assert gate(repo, "--require", "build") == {"build": "stale"}


def test_a_receipt_line_holds_a_stop_until_its_label_has_a_fresh_pass(repo):
    repo.commit({".doneguard.conf": "*.txt | . | receipt | smoke\n", "sub/keep": ""}).start()
    assert "doneguard capture --label smoke -- COMMAND" in repo.write({"a.txt": "one\n"}).blocked()
    repo.run("capture", "--label", "smoke", "--", "grep", "two", "a.txt")
    assert "its command failed" in repo.blocked()
    repo.run("capture", "--label", "smoke", "--", "grep", "one", "a.txt")
    assert "stale" in repo.write({"a.txt": "two\n"}).blocked()
    repo.run("capture", "--label", "smoke", "--", "grep", "two", "../a.txt", cwd="sub")
    assert "✓ smoke" in repo.allowed()


def test_a_receipt_made_where_the_state_folder_can_not_be_written_counts_outside(edited, tmp_path):
    (tmp_path / "file").touch()
    outside = {"TMPDIR": str(tmp_path)}
    edited.check(env={**outside, "XDG_STATE_HOME": str(tmp_path / "file")})
    assert receipts() == [] and gate(edited, env=outside) == {"lint": "fresh"}
