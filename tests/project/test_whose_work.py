"""The agent answers for its own lines, however they arrive, and for nobody else's."""

import os
import shutil
import subprocess
import sys

import pytest
from conditions import BAD, CONFIG, LINE, said
from conftest import LINT

MINE = "echo 'BAD mine' > mine.txt; git add mine.txt; git commit -qm mine"
HARMLESS = "echo fine > mine.txt; git add mine.txt; git commit -qm mine"
THEIRS = "echo 'BAD theirs' > their.txt; git add their.txt; git commit -qm theirs"
ASIDE = f"git switch -qc topic; {MINE}; git switch -q main"
AS_KIM = "export GIT_AUTHOR_NAME=Kim GIT_AUTHOR_EMAIL=kim@example.com"
EARLIER = 'export GIT_COMMITTER_DATE="$(($(date +%s) - 600)) +0000"'
CONTINUE = "git add -A; GIT_EDITOR=true git rebase --continue"


@pytest.fixture
def team(linted):
    """On main. On the branch `theirs`, a colleague added a bad file before the session."""
    linted.sh(f"{EARLIER}; {AS_KIM}; git switch -qc theirs; {THEIRS}; git switch -q main")
    return linted


def turn(project, script, before=":"):
    project.sh(f"{EARLIER}; {before}")
    project.start()
    project.sh(script)
    return project


def next_turn(project, script):
    project.prompt()
    project.sh(script)
    return project


def only_mine(reason):
    return "BAD mine" in reason and "BAD theirs" not in reason and "already failing" not in reason


# The agent's own commits


@pytest.mark.parametrize(
    "arrival",
    [
        "git merge -q topic",
        "git merge -q --squash topic; git commit -qm squash; git branch -qD topic",
        "git checkout -q topic -- mine.txt",
    ],
)
def test_work_left_on_a_branch_is_named_and_then_blocked_when_it_arrives(linted, arrival):
    note = turn(linted, ASIDE).allowed()
    assert "topic" in note and "✓" not in note
    assert only_mine(next_turn(linted, arrival).blocked())


def test_work_left_on_a_branch_is_named_once_and_still_counts_after_other_turns(linted):
    assert "topic" in turn(linted, f"{ASIDE}; echo good > a.txt").allowed()
    assert "topic" not in next_turn(linted, "echo better > a.txt").allowed()
    assert only_mine(next_turn(linted, "git merge -q topic").blocked())


def test_work_left_on_a_branch_counts_where_refs_are_kept_in_a_table(folder):
    made = subprocess.run(
        ["git", "init", "--ref-format=reftable", folder.root], capture_output=True
    )
    if made.returncode:
        # Before git 2.45. What a table shows from outside is a HEAD file whose stamps stand still.
        folder.sh("git init -q")
    folder.commit({CONFIG: LINE, "lint.py": LINT})
    quietly = f"git worktree add -q ../side -b topic; (cd ../side; {MINE}); rm -r ../side"
    assert "topic" in turn(folder, quietly if made.returncode else ASIDE).allowed()
    assert only_mine(next_turn(folder, "git merge -q topic").blocked())


@pytest.mark.parametrize(
    "script",
    [
        f"git worktree add -q ../side; (cd ../side; {MINE}); git merge -q side; "
        "git worktree remove ../side; git branch -qd side",
        f"git worktree add -qd ../side theirs; (cd ../side; {MINE}); "
        "git merge -q $(git -C ../side rev-parse HEAD); git worktree remove ../side",
    ],
    ids=["on a branch", "detached, on a colleague's commit"],
)
def test_a_commit_from_a_work_tree_that_is_gone_counts(team, script):
    assert only_mine(turn(team, script).blocked())


def test_a_work_tree_made_from_the_agents_unchecked_commit_is_checked_with_it(linted):
    turn(linted, f"{ASIDE}; git worktree add -q ../side topic; echo good > ../side/a.txt")
    assert only_mine(linted.blocked(cwd="../side"))


def test_a_commit_counts_when_it_returns_in_a_squash_made_elsewhere(team):
    turn(team, ASIDE).allowed()
    team.sh(
        f"{AS_KIM}; git clone -q . ../clone; cd ../clone; git merge -q origin/theirs; "
        "git merge -q --squash origin/topic; git commit -qm squash"
    )
    assert only_mine(next_turn(team, "git pull -q ../clone main").blocked())


def test_a_commit_counts_under_another_name_and_date(linted):
    script = f"{AS_KIM} GIT_AUTHOR_DATE='1000000000 +0000'; {ASIDE}; git merge -q topic"
    assert only_mine(turn(linted, script).blocked())


def test_a_stash_is_told_by_a_git_whose_status_does_not_count_stashes(linted):
    """Before 2.35, `git status --show-stash` adds no header to the porcelain format."""
    script = f"""\
        #!/bin/sh
        for word; do shift; [ "$word" = --show-stash ] || set -- "$@" "$word"; done
        exec {shutil.which("git")} "$@"
        """
    linted.write({"../old/git": script}).sh("chmod +x ../old/git")
    env = {"PATH": f"{linted.root.parent}/old:{os.environ['PATH']}"}
    linted.start(env=env)
    linted.sh("echo BAD > a.txt; git stash -q")
    assert "stashed" in linted.allowed(env=env)


# Other people's lines


@pytest.mark.parametrize(
    ("before", "script"),
    [
        ("git merge -q theirs; git switch -qc topic @~", "git reset -q --hard main"),
        (":", "git merge -q --squash theirs; git commit -qm squash"),
        (HARMLESS, "git cherry-pick theirs"),
        ("git switch -q theirs", "git add a.txt; git commit -q --amend -m reworded"),
        ("git switch -q theirs", "git reset -q @~"),
        ("echo 'BAD theirs' > b.txt; git stash -q", "git stash pop"),
    ],
)
def test_lines_that_git_brings_in_are_not_the_agents(team, before, script):
    assert "✓ lint" in turn(team, f"{script}; echo good > a.txt", before).allowed()


def test_a_colleagues_commit_that_the_agent_squashed_stays_theirs_when_it_arrives_itself(linted):
    linted.start()
    linted.sh(f"{EARLIER}; {AS_KIM}; git clone -q . ../clone; cd ../clone; {THEIRS}")
    linted.sh("git fetch -q ../clone main:theirs; git merge -q --squash theirs; git commit -qm all")
    linted.sh("git reset -q --hard theirs")
    assert linted.allowed() == ""


def test_a_squashed_commit_stays_theirs_when_it_arrives_below_later_work_on_its_file(linted):
    linted.start()
    linted.sh(f"{EARLIER}; {AS_KIM}; git clone -q . ../clone; cd ../clone; {THEIRS}")
    linted.sh("git fetch -q ../clone main:theirs; git merge -q --squash theirs; git commit -qm all")
    later = 'export GIT_COMMITTER_DATE="$(($(date +%s) + 5)) +0000"'
    edit = "echo more >> $(git diff --name-only @^); git commit -qam more"
    linted.sh(f"{AS_KIM}; {later}; cd ../clone; {edit}")
    linted.sh("git pull -q --rebase ../clone main")
    assert linted.allowed() == ""


def test_both_sides_of_a_conflict_stay_their_authors_when_the_agent_keeps_them(linted):
    before = (
        "git switch -qc theirs; echo 'BAD theirs' > b.txt; git commit -qam theirs; "
        "git switch -q main; echo 'BAD theirs too' > b.txt; git commit -qam main"
    )
    script = "git merge theirs; grep BAD b.txt > both; mv both b.txt; git commit -qam merge"
    assert only_mine(turn(linted, f"{script}; echo 'BAD mine' >> b.txt", before).blocked())


def test_a_colleagues_commit_from_during_the_session_is_not_the_agents_under_the_same_name(linted):
    linted.start()
    linted.sh(f"git clone -q . ../clone; (cd ../clone; {THEIRS}); {MINE}")
    linted.sh(
        "git remote add origin ../clone; git pull -q --no-rebase --no-edit origin main; "
        "git push -q origin @:refs/heads/mine"
    )
    assert only_mine(linted.blocked())


@pytest.mark.parametrize("resolution", ["resolved", "BAD mine"])
def test_only_the_resolution_counts_of_a_commit_that_the_agent_rebased(linted, resolution):
    before = (
        f"echo main > b.txt; git commit -qam main; git switch -qc topic @~; "
        f"echo topic > b.txt; git add b.txt; {THEIRS}"
    )
    turn(linted, f"! git rebase main && echo '{resolution}' > b.txt && {CONTINUE}", before)
    assert only_mine(linted.blocked()) if "BAD" in resolution else "✓ lint" in linted.allowed()


def test_only_what_the_agent_added_counts_of_a_commit_that_it_amended(team):
    script = "echo 'BAD mine' >> their.txt; git commit -qa --amend --no-edit"
    assert only_mine(turn(team, script, "git switch -q theirs").blocked())


@pytest.mark.parametrize(
    ("draft", "away", "back"),
    [
        ("a.txt", "git stash -q", "git stash pop"),
        ("new.txt", "git stash -qu", "git stash pop"),
        ("a.txt", "git switch -qc wip; git commit -qam wip; git switch -q main", "git merge wip"),
    ],
)
def test_the_persons_draft_stays_theirs_when_it_returns_a_turn_later(linted, draft, away, back):
    turn(linted, f"{away}; echo good > b.txt", f"echo 'BAD draft' > {draft}").allowed()
    reply = next_turn(linted, f"{back}; echo better > b.txt").stop()
    if "decision" in reply:
        assert "already failing" in reply["reason"]
        reply = linted.stop()
    assert "decision" not in reply and "lint" in said(reply)


@pytest.mark.parametrize(
    ("work", "mine"), [("echo good > a.txt", False), ("echo 'BAD mine' > m/c.txt", True)]
)
def test_a_submodule_that_a_pull_moves_is_not_the_agents_work(linted, work, mine):
    git = "git -c protocol.file.allow=always"
    before = (
        "git init -q ../m; (cd ../m; echo fine > c.txt; git add -A; git commit -qm m); "
        f'{git} submodule add -q "$PWD/../m" m; git commit -qm m; (cd ../m; {THEIRS}); '
        f"{git} clone -q --recursive . ../clone; cd ../clone; git -C m pull -q origin main; "
        "git commit -qam moved"
    )
    turn(linted, f"git pull -q ../clone main; {git} submodule -q update; {work}", before)
    assert linted.read("m/their.txt") == "BAD theirs\n"
    assert only_mine(linted.blocked()) if mine else "✓ lint" in linted.allowed()


@pytest.mark.parametrize("resolution", ["resolved", "BAD mine"])
def test_the_git_hook_judges_only_the_resolution_of_a_merge(team, resolution):
    team.sh("git switch -q theirs; echo theirs > b.txt; git commit -qam b; git switch -q main")
    team.commit({"b.txt": "ours\n"}).run("init", "git")
    team.sh(f"! git merge theirs && echo '{resolution}' > b.txt && git add b.txt")
    done = subprocess.run(
        ["git", "commit", "--no-edit"], cwd=team.root, capture_output=True, text=True
    )
    assert (done.returncode != 0) == only_mine(done.stderr) == ("BAD" in resolution), done.stderr


def test_untouched_files_are_not_changed_by_the_first_commit_of_a_sha_256_repository(folder):
    folder.write({CONFIG: LINE, "lint.py": LINT, "old.txt": "BAD theirs\n"})
    script = "echo good > a.txt; git add -A; git commit -qm first"
    assert "✓ lint" in turn(folder, script, "git init -q --object-format=sha256").allowed()


# Folders that are not the project's


def test_a_virtual_environment_that_is_not_ignored_is_nobodys_work(linted):
    place = "tools/py"
    linted.commit({CONFIG: LINE + "* | . | cheats | -\n"}).start()
    # Since Python 3.13, a new environment ignores itself.
    linted.sh(f"{sys.executable} -m venv --without-pip {place}; rm -f {place}/.gitignore")
    package = f"{place}/lib/site-packages/pip"
    linted.write({f"{package}/m.py": "x = 1  # type: ignore\n", f"{package}/top.txt": "BAD\n"})
    assert linted.allowed() == ""
    assert linted.check()["files"] == []


@pytest.mark.parametrize("ignored", [".claude/worktrees", "nothing"])
def test_another_agents_work_tree_inside_the_project_is_not_checked(linted, ignored):
    linted.commit({".gitignore": f"{ignored}\n"}).start()
    linted.sh("git worktree add -q .claude/worktrees/x; echo BAD > .claude/worktrees/x/b.txt")
    assert "✓ lint" in linted.write({"a.txt": "good\n"}).allowed()


@pytest.mark.needs("npm:vitest")
def test_a_red_test_in_another_agents_work_tree_does_not_fail_the_whole_suite(repo):
    test = 'import { test, expect } from "vitest";\ntest("sum", () => expect(1 + 1).toBe(2));\n'
    config = "*.js,*.json | . | tests | node_modules/.bin/vitest run {tests}\n"
    repo.with_node_modules().write({".gitignore": "node_modules\n.claude/worktrees\n"})
    repo.commit({CONFIG: config, "package.json": "{}\n", "sum.test.js": test}).start()
    repo.sh("git worktree add -q .claude/worktrees/x")
    repo.write({".claude/worktrees/x/sum.test.js": test.replace("(2)", "(3)")})
    assert "✓ vitest" in repo.write({"package.json": '{"type": "module"}\n'}).allowed()


# Other sessions, and subagents


def blocks(project, **fields):
    """How often the agent is sent back before it is let go."""
    return next(count for count in range(9) if "decision" not in project.stop(**fields))


def test_a_failure_that_another_session_has_been_sent_blocks_a_reader_at_most_once(linted):
    linted.start(session="reader")
    turn(linted, "echo 'BAD mine' > a.txt").blocked()
    assert blocks(linted, session="reader") <= 1
    assert blocks(linted) == 2


def test_a_session_gets_all_its_attempts_for_a_failure_of_its_own_beside_anothers(linted):
    linted.start(session="second")
    turn(linted, "echo 'BAD first' > a.txt").blocked()
    assert blocks(linted.write({"b.txt": "BAD second\n"}), session="second") == 3


def task(kind, status="running"):
    return {"id": "t1", "type": kind, "status": status, "description": "Work"}


@pytest.mark.parametrize("kind", ["subagent", "workflow", "teammate"])
def test_a_stop_that_waits_for_another_agent_is_silent_and_uses_no_attempt(linted, kind):
    turn(linted, "echo BAD > a.txt")
    for _ in range(3):
        assert linted.allowed(background_tasks=[task("shell"), task(kind)]) == ""
    assert blocks(linted, background_tasks=[]) == 3


def test_the_prompt_that_ends_a_pause_does_not_make_the_turns_work_the_persons(linted):
    turn(linted, ":").allowed(background_tasks=[task("subagent")])
    linted.write(BAD).prompt("<task-notification>The subagent has finished.</task-notification>")
    assert "a.txt:1: BAD" in linted.blocked()


@pytest.mark.parametrize(
    "tasks", [[task("shell")], [task("subagent", "completed")], ["subagent", None], "subagent"]
)
def test_other_background_tasks_are_no_pause(linted, tasks):
    assert "a.txt:1: BAD" in turn(linted, "echo BAD > a.txt").blocked(background_tasks=tasks)


SUBAGENT = {"hook_event_name": "SubagentStop", "agent_id": "a1", "agent_type": "general-purpose"}


@pytest.mark.parametrize("work", ["echo 'BAD mine' > mine.txt", MINE])
def test_a_subagent_that_ends_in_its_own_work_tree_is_checked(linted, work):
    place = ".claude/worktrees/agent-a1"
    turn(
        linted,
        f"git worktree add -q {place}; cd {place}; {work}; echo 'BAD theirs' > ../../../b.txt",
    )
    fields = {**SUBAGENT, "cwd": place, "background_tasks": [{**task("subagent"), "id": "a1"}]}
    assert only_mine(linted.blocked(**fields))
    linted.write({f"{place}/mine.txt": "good\n"}).allowed(**fields)
    assert "b.txt:1: BAD" in linted.blocked()


def test_a_subagent_in_the_sessions_tree_leaves_the_turn_and_its_attempts_alone(linted):
    turn(linted, "echo BAD > a.txt")
    assert blocks(linted, **SUBAGENT) <= 3
    assert blocks(linted) == 3
