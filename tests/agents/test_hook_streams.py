"""A hook answers whatever becomes of its input and its output."""

import json
import os
import subprocess

import pytest
from conditions import BAD, wait_until_idle, wrapped


@pytest.fixture
def started(linted):
    linted.start()
    wait_until_idle()
    return linted


@pytest.mark.parametrize(
    "feed",
    [
        "exec <&-",
        "exec </dev/zero",
        "mkfifo ../in; exec <>../in",
        "mkfifo ../in; while printf ' '; do sleep 0.2; done >../in 2>&- & exec <../in",
    ],
    ids=["closed", "endless", "silent", "dripping"],
)
def test_a_stop_is_answered_whatever_its_input_does(linted, feed):
    env = {**os.environ, **wrapped(linted.write(BAD), f"{feed}; exec")}
    done = subprocess.run(
        ["doneguard", "verify"], cwd=linted.root, env=env, capture_output=True, timeout=40
    )
    assert (done.returncode, done.stderr) == (0, b"") and "a.txt:1: BAD" in json.loads(done.stdout)[
        "reason"
    ]


@pytest.mark.parametrize(
    "rest", [b', "message": "caf\xe9"}', b', "message": "a\nb"}', b', "message": "cut', b"}\n{}"]
)
def test_a_damaged_payload_does_not_lose_the_session_and_its_commits(started, rest):
    env = wrapped(
        started.commit(BAD).write({"../in": b'{"session_id": "s1"' + rest}), "exec <../in; exec"
    )
    assert "a.txt:1: BAD" in started.blocked(env=env)


def test_a_hook_exits_with_0_when_no_one_reads_its_answer(linted):
    reader, writer = os.pipe()
    os.close(reader)
    options = {
        "cwd": linted.write(BAD).root,
        "env": {**os.environ, "PYTHONUNBUFFERED": ""},
        "stderr": subprocess.PIPE,
    }
    done = subprocess.run(["doneguard", "verify"], input=b"{}", stdout=writer, **options)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")
