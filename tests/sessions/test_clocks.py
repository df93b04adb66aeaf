"""A clock that jumps changes no answer."""

import pytest
from conditions import BAD, wait_until_idle, with_prelude


@pytest.fixture
def started(linted):
    linted.start()
    wait_until_idle()
    return linted


@pytest.mark.parametrize("days", [(400, 0, -400), (-400, 0, 400), (0, 400, 0)])
def test_a_clock_that_jumps_between_hooks_changes_no_answer(linted, days):
    prelude = with_prelude(
        linted, "real = time.time\ntime.time = lambda: real() + 86400 * int(os.environ['DAYS'])\n"
    )
    at_start, at_block, at_pass = ({**prelude, "DAYS": str(number)} for number in days)
    linted.write({"b.txt": "BAD from before\n"}).start(env=at_start)
    linted.write(BAD).sh(
        "touch -t 200101010000 a.txt; "
        "GIT_COMMITTER_DATE='2001-01-01 00:00' git commit -qm work a.txt"
    )
    reason = linted.blocked(env=at_block)
    assert "a.txt:1: BAD" in reason and "b.txt" not in reason
    assert "✓ lint" in linted.write({"a.txt": "good\n"}).allowed(env=at_pass)
    assert "a.txt:1: BAD" in linted.write(BAD).blocked(env=at_start)
    assert "ago" in linted.run("stats", env=at_pass).stdout


def test_a_clock_that_jumps_during_a_check_neither_ends_it_nor_makes_its_time_negative(started):
    env = with_prelude(
        started,
        "real, jumps = time.time, iter(range(0, -10**9, -3600))\n"
        "time.time = lambda: real() + next(jumps)\n",
    )
    note = started.write({"a.txt": "good\n"}).allowed(env=env)
    assert "✓ lint" in note and "(-" not in note
