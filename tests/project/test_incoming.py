"""Commits that arrive during a session are not the agent's work. Its own commits always are."""

import pytest

LONG = "".join(f"line {number}\n" for number in range(10))
MINE = "echo 'BAD mine' > mine.txt; git add mine.txt; git commit -qm mine"
HARMLESS = "echo fine > mine.txt; git add mine.txt; git commit -qm mine"
ARRIVALS = [
    "git pull -q --no-rebase --no-edit",
    "git pull -q --rebase",
    "git rebase -q theirs",
]
# The reflog counts whole seconds, and no agent leaves a commit and returns to it within the second
# of its start.
LATER = 'export GIT_COMMITTER_DATE="$(($(date +%s) + 5)) +0000"'
CONFLICT = "echo ours > b.txt; git commit -qam ours"


@pytest.fixture
def team(linted):
    """On main, which tracks `theirs`.

    There a colleague has added a bad file and edited two others.
    """
    linted.commit({"long.txt": LONG}, "long").sh("git switch -qc theirs")
    linted.write(
        {"their.txt": "BAD theirs\n", "b.txt": "theirs\n", "long.txt": LONG + "BAD theirs\n"}
    )
    linted.sh("git add -A && git commit -qm theirs --author 'Kim <kim@example.com>'")
    linted.sh("git switch -q main && git branch -qu theirs")
    return linted


def turn(project, script, before=":"):
    project.sh(before)
    project.start()
    project.sh(script)
    return project


@pytest.mark.parametrize(
    "script",
    [
        "git pull -q",
        "git switch -q theirs",
        "git reset -q --hard @{u}",
        "git merge -q --no-ff --no-edit theirs",
        "git merge -q --no-ff --no-commit theirs",
    ],
)
def test_a_turn_that_only_brings_commits_in_is_let_go_in_silence(team, script):
    assert turn(team, script).allowed() == ""


@pytest.mark.parametrize(
    "script",
    [
        *(f"{MINE}; {arrival}" for arrival in ARRIVALS),
        f"git pull -q; {MINE}",
        f"{LATER}; git switch -qc topic theirs; {MINE}; git switch -q main; git merge -q topic",
        f"git switch -qc topic; {MINE}; git switch -q theirs; git cherry-pick topic",
        "echo 'BAD mine' > mine.txt; git switch -q theirs",
        "echo 'BAD mine' > a.txt; git pull -q --rebase --autostash",
        "echo 'BAD mine' > a.txt; git stash -q; git pull -q; git stash pop",
    ],
)
def test_only_the_agents_own_work_is_sent_back(team, script):
    reason = turn(team, script).blocked()
    assert "BAD mine" in reason and "BAD theirs" not in reason


@pytest.mark.parametrize("arrival", ARRIVALS[:2])
def test_good_work_passes_beside_a_colleagues_bad_commit(team, arrival):
    assert "✓ lint" in turn(team, f"{HARMLESS}; {arrival}").allowed()


@pytest.mark.parametrize("arrival", ARRIVALS[:2])
def test_a_commit_from_before_the_session_does_not_become_the_agents_by_a_pull(team, arrival):
    assert turn(team, arrival, before=MINE).allowed() == ""


@pytest.mark.parametrize(
    ("begin", "finish"),
    [
        ("git merge theirs", ":"),
        ("git merge theirs", "git commit -qa --no-edit"),
        ("git rebase theirs", ":"),
        ("git rebase theirs", "git add b.txt; GIT_EDITOR=true git rebase --continue"),
    ],
)
def test_a_conflict_resolution_is_the_agents_work(team, begin, finish):
    reason = turn(
        team, f"! {begin} && echo 'BAD resolved' > b.txt && {finish}", before=CONFLICT
    ).blocked()
    assert "BAD resolved" in reason and "BAD theirs" not in reason


def test_the_baseline_is_rebuilt_on_the_incoming_commit(team):
    reason = turn(team, "git pull -q; echo 'BAD mine' >> their.txt").blocked()
    assert "BAD mine" in reason and "BAD theirs" not in reason


@pytest.mark.parametrize(
    ("before", "script"),
    [
        (":", "git pull -q; rm their.txt"),
        (":", "git pull -q; git checkout -q HEAD~ -- b.txt; git commit -qm undo"),
        ("echo needed > untracked.txt", "rm untracked.txt; git pull -q"),
    ],
)
def test_a_pull_hides_no_deletion_and_no_edit_that_undoes_it(team, before, script):
    team.write({".doneguard.conf": "*.txt | . | command name=build | false\n"})
    assert "build" in turn(team, script, before).blocked()


@pytest.mark.parametrize("name", ["a.txt", "long.txt"])
def test_dirt_from_before_the_session_stays_the_persons_through_an_autostash(team, name):
    team.write({name: "BAD dirt\n" + team.read(name)})
    assert turn(team, "git pull -q --rebase --autostash").allowed() == ""


def test_a_pull_between_turns_is_not_blamed_on_the_next(team):
    assert "✓ lint" in turn(team, "echo good > a.txt").allowed()
    team.sh("git pull -q")
    team.prompt()
    assert "✓ lint" in team.write({"a.txt": "better\n"}).allowed()


@pytest.mark.parametrize("meanwhile", [":", "echo good > other.txt"])
def test_a_commit_left_on_another_branch_is_checked_when_the_agent_returns_to_it(team, meanwhile):
    turn(team, f"git switch -qc topic; {MINE}; git switch -q theirs; {meanwhile}").allowed()
    team.prompt()
    team.sh("git switch -q topic; echo good > a.txt")
    assert "BAD mine" in team.blocked()


def test_the_person_is_told_of_stashed_work_and_it_is_checked_when_it_returns(linted):
    assert "stashed" in turn(linted, "echo BAD > a.txt; git stash -q").allowed()
    linted.prompt()
    assert linted.allowed() == ""
    linted.prompt()
    linted.sh("git stash pop")
    assert "a.txt:1: BAD" in linted.blocked()


def test_a_stash_that_did_not_grow_is_not_mentioned(linted):
    older = "echo older > b.txt; git stash -q"
    note = turn(linted, "echo good > a.txt; git stash -q; git stash pop", before=older).allowed()
    assert "✓ lint" in note and "stash" not in note


def test_a_line_that_an_incoming_commit_removed_is_not_held_against_the_agent(linted):
    branch = (
        "git switch -qc theirs; echo '# none' > .doneguard.conf; git commit -qam theirs; "
        "git switch -q main"
    )
    assert (
        "lint" not in turn(linted, "git merge -q theirs; echo BAD > a.txt", before=branch).allowed()
    )
