"""The judging table and the ✓, driven with seeded random facts."""

import random
import re

import pytest
from conftest import ROOT

import doneguard
from doneguard import Facts, Observation, Problem, earns_tick, judge

LINES = [
    "* | . | files | ruff check",
    "* | . | files | ./lint",
    "* | . | filter | mypy",
    "* | . | filter | ./check",
    "* | . | tests | pytest {tests}",
    "* | . | tests | make test",
]
SCOPE = doneguard.Scope(doneguard.at_commit(""), ["a.py"])


def faults(chance):
    kinds = chance.choices(["error", "test"], k=chance.choice([0, 1, 1, 3]))
    return [
        Problem(chance.choice(["a.py", "b.py"]), 1, f"fault {number}", f"fault {number}", kind)
        for number, kind in enumerate(kinds)
    ]


def observation(chance):
    code = chance.choice([None, 0, 0, 1, 1, 2, -9])
    if code is None:
        return Observation(obstacle="it is not there", is_missing=True)
    if not code:
        return Observation(0, none_passed=chance.random() < 0.3)
    return Observation(
        code,
        "output",
        problems=faults(chance),
        stopped_early=chance.random() < 0.2,
        may_have_stopped=chance.random() < 0.2,
        unread=chance.sample("xyz", chance.randrange(3)),
    )


def facts_of(chance, now, before):
    """Faults are sorted as a comparison sorts them: old if the old state has them."""
    job = doneguard.Job(doneguard.parse_line(chance.choice(LINES)), "", ("a.py",), SCOPE)
    old = [one for one in now.faults if before and one in before.faults]
    near = [one for one in old if one.is_test or one.path in SCOPE.changed]
    far, new = (
        [one for one in old if one not in near],
        [one for one in now.faults if one not in old],
    )
    hindrances = {name: name for name in ("wrote", "unfinished", "idle") if chance.random() < 0.1}
    return Facts(job, now, before, new, near, far, **hindrances)


def samples(seed, is_same=False):
    chance = random.Random(seed)
    for _ in range(2000):
        now = observation(chance)
        before = now if is_same else chance.choice([None, observation(chance)])
        yield facts_of(chance, now, before if now.code != 0 else None)


@pytest.mark.parametrize("seed", range(3))
def test_only_a_check_that_ran_to_its_end_on_this_content_gets_a_tick(seed):
    ticked = [facts for facts in samples(seed) if earns_tick(judge(facts))]
    assert any(facts.far for facts in ticked)
    for facts in ticked:
        now = facts.now
        assert now.code is not None and not (now.stopped_early or now.may_have_stopped), facts
        assert not (facts.wrote or facts.unfinished or facts.idle or now.none_passed), facts
        assert not now.code or (now.faults and list(now.faults) == facts.far), facts


@pytest.mark.parametrize("seed", range(3))
def test_a_run_gets_no_tick_beside_what_was_not_seen_or_is_red(seed):
    outcomes = list(map(judge, samples(seed)))
    clean = next(filter(earns_tick, outcomes))
    for other in (one for one in outcomes if earns_tick(clean, beside=[one])):
        assert other.status in ("passed", "old", "empty") and not other.facts.now.none_passed
        assert not any(problem.is_test for problem in other.facts.now.faults), other


@pytest.mark.parametrize("seed", range(3))
def test_what_the_old_state_shows_too_never_blocks_twice(seed):
    blocks = 0
    for outcome in map(judge, samples(seed, is_same=True)):
        first = doneguard._decide(doneguard._TreeState(), [outcome], attempts=3)
        blocks += first.result == "block"
        assert outcome.status != "failed", outcome
        assert doneguard._decide(first.state, [outcome], attempts=3).result != "block", outcome
    assert blocks


def test_a_new_fault_fails_whatever_else_is_true():
    assert {judge(facts).status for facts in samples(0) if facts.new} == {"failed"}


def test_the_guide_for_contributors_has_each_row_of_the_table_in_order():
    guide = (ROOT / "CONTRIBUTING.md").read_text("utf-8").partition("## Judging")[2]
    rows = re.findall(r"(?m)^\| `([\w ]+)` \|.*\| (\w+) \|$", guide.partition("\n## ")[0])
    assert rows == [(name, status) for name, (_, status, _) in doneguard._JUDGING.items()]
