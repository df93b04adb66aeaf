"""A state folder that is corrupt, newer, read-only, deleted, or used by many sessions at once."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from conditions import BAD, CONFIG, LINE, as_user, needs_permissions, said, wait_until_idle
from conftest import state


@pytest.fixture
def started(linted):
    linted.start()
    wait_until_idle()
    return linted


@pytest.mark.parametrize(
    ("part", "damage"),
    [
        ("sessions", b"\0\xff"),
        ("sessions", b"[" * 100_000),
        ("snapshots", b""),
        ("trees", b"\0\xff"),
    ],
    ids=["binary session", "deep session", "empty snapshots", "binary store"],
)
def test_committed_work_is_not_passed_in_silence_when_the_state_is_corrupt(started, part, damage):
    for path in state().rglob("*"):
        if path.is_file() and part in path.relative_to(state()).parts:
            path.write_bytes(damage)
    assert "only uncommitted changes were checked" in started.commit(BAD).allowed()
    started.prompt()
    assert "b.txt:1: BAD" in started.commit({"b.txt": "BAD\n"}).blocked()


def test_the_state_of_a_newer_version_is_neither_trusted_nor_harmed(started):
    (session,) = state().glob("*/sessions/*.json")
    session.write_text(
        json.dumps({**json.loads(session.read_text()), "version": 99, "watches": ["new"]})
    )
    theirs = state() / "v99/sessions/one.json"
    theirs.parent.mkdir(parents=True)
    theirs.write_text("newer")
    (state() / "log.jsonl").write_text(
        '{"version": 99, "time": 1, "result": {}, "failed": 3}\n\0\xff{"version"'
    )
    assert "a.txt:1: BAD" in started.write(BAD).blocked()
    assert "lint (1)" in started.run("stats").stdout and theirs.read_text() == "newer"


@needs_permissions
@pytest.mark.parametrize(
    ("frozen", "told"), [(".", "only uncommitted changes"), ("v1", "a.txt:1: BAD")]
)
def test_state_that_turns_read_only_hides_no_commit_and_traps_no_agent(
    started, tmp_path, frozen, told
):
    env = {**as_user(started), "TMPDIR": str(tmp_path)}
    started.commit(BAD).sh(f"chmod -R a-w '{state() / frozen}'")
    first = started.stop(env=env, stop_hook_active=False)
    started.write({"b.txt": "BAD\n"})
    later = [started.stop(env=env, stop_hook_active=True) for _ in range(4)]
    started.sh(f"chmod -R u+w '{state()}'")
    assert told in said(first) and "still fail" in later[-1]["systemMessage"]


def test_a_check_that_deletes_the_state_still_blocks(linted):
    linted.commit({CONFIG: "*.txt | . | command name=wipe | rm -rf ~/.local; :\n" + LINE}).start()
    assert "a.txt:1: BAD" in linted.commit(BAD).blocked()


def test_eight_sessions_that_stop_at_once_each_get_their_own_answer(linted):
    sessions = [f"s{number}" for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda session: linted.start(session=session), sessions))
        linted.commit(BAD).write({"b.txt": "dirty\n"})
        reasons = list(pool.map(lambda session: linted.blocked(session=session), sessions))
        linted.write({"a.txt": "good\n"})
        notes = list(pool.map(lambda session: linted.allowed(session=session), sessions))
    assert all("(attempt 1)" in reason and "a.txt:1: BAD" in reason for reason in reasons)
    assert all("✓ lint" in note for note in notes)
    results = [
        json.loads(line)["result"] for line in (state() / "log.jsonl").read_text().splitlines()
    ]
    assert results == ["block"] * 8 + ["pass"] * 8
