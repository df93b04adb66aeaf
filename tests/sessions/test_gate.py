"""The seven rules of a stop, through the real hooks."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from conditions import said
from conftest import LINT, state, wait_for

CONFIG = ".doneguard.conf"
LINE = "*.txt | . | files name=lint | python3 lint.py\n"
BAD = {"a.txt": "BAD\n"}


@pytest.fixture
def started(linted):
    linted.start()
    return linted


def blocks_in_a_row(project, **fields):
    """Stop until the agent is let go.

    Returns how often it was sent back, and the note for the person.
    """
    for count in range(10):
        reply = project.stop(**fields)
        if "decision" not in reply:
            return count, reply.get("systemMessage", "")
    raise AssertionError("the agent is trapped")


# Rule 1, and turns


def test_a_turn_that_changes_nothing_is_silent_and_the_persons_edit_is_not_the_agents(started):
    started.write(BAD).prompt()
    assert started.allowed() == ""
    started.prompt()
    assert "✓ lint" in started.write({"b.txt": "good\n"}).allowed()


@pytest.mark.parametrize("fields", [{"status": "aborted"}, {"permission_mode": "plan"}])
def test_an_aborted_or_planning_turn_is_silent_and_its_changes_stay_pending(started, fields):
    assert started.write(BAD).allowed(**fields) == ""
    started.prompt()
    assert "a.txt:1: BAD" in started.write({"b.txt": "good\n"}).blocked()


def test_a_question_after_an_aborted_turn_is_answered_in_silence(started):
    started.write(BAD).allowed(status="aborted")
    started.prompt("What have you done so far?")
    assert started.allowed() == ""


def test_a_prompt_inside_a_turn_does_not_begin_another(started):
    started.prompt()
    started.write(BAD).prompt("One more thing.")
    started.blocked()
    started.prompt("Go on.")
    assert "a.txt:1: BAD" in started.blocked()


def test_dirt_from_before_the_session_is_not_checked(linted):
    linted.write(BAD).start()
    assert "✓ lint" in linted.write({"b.txt": "good\n"}).allowed()


# Rule 2, and the config


def test_only_lines_whose_globs_match_run(linted):
    linted.write({CONFIG: LINE + "*.md | . | command name=docs | false\n"}).start()
    assert linted.write({"c.rst": "BAD\n"}).allowed() == ""
    assert "docs" not in linted.write({"a.txt": "good\n"}).allowed()


def test_broken_work_that_was_committed_is_blocked_and_the_advice_reproduces_it(started):
    advice = (
        started.commit(BAD).blocked().partition("Run it again with: doneguard ")[2].splitlines()[0]
    )
    done = started.run(*advice.split())
    assert done.returncode == 1 and "a.txt:1: BAD" in done.stdout


def test_the_advice_reproduces_a_failure_after_the_first_commit_of_a_repository(repo):
    repo.write({CONFIG: LINE, "lint.py": LINT}).start()
    advice = (
        repo.commit(BAD).blocked().partition("Run it again with: doneguard ")[2].splitlines()[0]
    )
    assert "a.txt:1: BAD" in repo.run(*advice.split()).stdout


def test_a_line_added_during_a_turn_runs_at_once(started):
    assert (
        "extra" in started.write({CONFIG: LINE + "* | . | command name=extra | false\n"}).blocked()
    )


@pytest.mark.parametrize(
    "config",
    [
        None,
        "# " + LINE,
        LINE.replace("*.txt", "*.txt,!a.txt"),
        LINE.replace("python3 lint.py", "true"),
        LINE.replace("name=lint", "name=lint timeout=0.001"),
    ],
    ids=["deleted", "commented", "excluded", "replaced", "hurried"],
)
def test_a_line_lost_during_a_turn_still_runs(started, config):
    assert "a.txt:1: BAD" in started.write({CONFIG: config, **BAD}).blocked()


def test_a_lost_line_runs_until_its_turn_ends_and_no_longer(started):
    started.write({CONFIG: "# none\n", **BAD}).blocked()
    started.blocked()
    assert "✓ lint" in started.write({"a.txt": "good\n"}).allowed()
    started.prompt()
    assert started.write(BAD).allowed() == ""


def test_a_line_removed_between_turns_is_gone_at_once(started):
    started.write({CONFIG: "# none\n"}).prompt()
    assert started.write(BAD).allowed() == ""


def test_a_config_that_this_turn_broke_is_sent_back_with_what_its_lines_find(started):
    reason = started.write({CONFIG: LINE.replace("files", "flies"), **BAD}).blocked()
    assert f"{CONFIG}:1: unknown mode 'flies'" in reason and "a.txt:1: BAD" in reason
    assert "✓ lint" in started.write({CONFIG: LINE, "a.txt": "good\n"}).allowed()


def test_a_config_that_the_person_broke_is_told_to_them_and_the_work_stays_pending(started):
    started.write({CONFIG: "nonsense\n"}).prompt()
    note = started.write(BAD).allowed()
    assert f"{CONFIG}:1:" in note and "✓" not in note
    started.write({CONFIG: LINE}).prompt("Only a question.")
    assert started.allowed() == ""
    started.prompt()
    assert "a.txt:1: BAD" in started.write({"b.txt": "good\n"}).blocked()


# Rules 3, 4 and 5


def test_a_failure_that_was_let_go_is_still_new_in_the_next_turn(started):
    assert blocks_in_a_row(started.write(BAD))[0] == 3
    started.prompt()
    assert "a.txt:1: BAD" in started.write({"b.txt": "good\n"}).blocked()


def test_a_failure_that_returns_after_a_pass_gets_all_its_attempts_again(started):
    assert blocks_in_a_row(started.write(BAD))[0] == 3
    started.prompt()
    assert "✓ lint" in started.write({"a.txt": "good\n"}).allowed()
    started.prompt()
    assert blocks_in_a_row(started.write(BAD))[0] == 3


def test_a_new_shortcut_at_every_stop_does_not_trap_the_agent(repo):
    repo.commit({CONFIG: "* | . | cheats | -\n"}).start()
    replies = [
        repo.write({f"m{number}.py": f"x = {number}  # type: ignore\n"}).stop()
        for number in range(5)
    ]
    assert ["decision" in reply for reply in replies] == [True, True, True, True, False]


def test_a_stop_with_a_skipped_check_is_not_logged_as_a_pass(linted):
    linted.commit({CONFIG: LINE + "* | . | files | no-such-tool\n"}).write(
        {"a.txt": "good\n"}
    ).allowed()
    assert json.loads((state() / "log.jsonl").read_text())["result"] == "inconclusive"


def test_a_failure_blocks_until_it_is_fixed(started):
    started.prompt()
    reason = started.write(BAD).blocked()
    assert "a.txt:1: BAD" in reason and "doneguard check --only lint" in reason
    assert started.write({"a.txt": "better\n"}).allowed().startswith("doneguard: ✓ lint (")
    assert started.allowed() == ""


def test_a_stop_works_without_git(folder):
    folder.write({CONFIG: LINE, "lint.py": LINT, "old.txt": "BAD old\n"}).start()
    reason = folder.write(BAD).blocked()
    assert "a.txt:1: BAD" in reason and "old.txt" not in reason
    assert "✓ lint" in folder.write({"a.txt": "good\n"}).allowed()


def test_an_old_failure_in_a_changed_file_is_sent_once_and_uses_no_attempt(linted):
    linted.commit(BAD).start()
    assert "already failing" in linted.write({"a.txt": "moved down\nBAD\n"}).blocked()
    count, note = blocks_in_a_row(linted.write({"a.txt": "moved down\nBAD\nBAD\n"}))
    assert count == 3 and "still fail" in note
    linted.prompt()
    note = linted.write({"a.txt": "moved\nfurther\nBAD\n"}).allowed()
    assert "old" in note and "✓" not in note


def test_a_pass_moves_the_mark(linted):
    linted.write({CONFIG: "*.txt | . | files | echo >> ../seen\n"}).start()
    linted.write({"a.txt": "good\n"}).allowed()
    linted.write({"b.txt": "good\n"}).allowed()
    assert linted.read("../seen") == "a.txt\nb.txt\n"


def test_an_edit_made_while_the_checks_ran_is_checked_at_the_next_stop(linted):
    linted.write({CONFIG: LINE + "a.txt | . | command name=late | echo BAD > b.txt\n"}).start()
    linted.write({"a.txt": "good\n"}).stop()
    linted.prompt()
    assert "b.txt:1: BAD" in linted.write({"c.txt": "good\n"}).blocked()


def test_a_skipped_check_is_said_and_what_it_could_not_see_never_becomes_old(linted):
    linted.write({CONFIG: LINE.replace("python3", "$PYTHON")}).start()
    for files in (BAD, {"b.txt": "good\n"}):
        note = linted.write(files).allowed(env={"PYTHON": "no-such-python"})
        assert "lint skipped" in note and "no-such-python" in note and "✓" not in note
    reason = linted.write({"c.txt": "good\n"}).blocked(env={"PYTHON": "python3"})
    assert "a.txt:1: BAD" in reason and "already failing" not in reason


# Rules 6 and 7


def test_three_blocks_then_one_for_the_same_failure_and_three_for_another(started):
    count, note = blocks_in_a_row(started.write(BAD))
    assert count == 3 and "a.txt:1: BAD" in note and "✓" not in note
    started.prompt()
    assert started.allowed() == ""
    assert blocks_in_a_row(started.write({"a.txt": "moved down\nBAD\n"}))[0] == 1
    assert blocks_in_a_row(started.write({"b.txt": "BAD too\n"}))[0] == 3


def test_a_pass_gives_the_attempts_back(started):
    env = {"DONEGUARD_MAX_ATTEMPTS": "1"}
    assert "DONEGUARD_" not in started.write(BAD).blocked(env=env)
    assert "✓ lint" in started.write({"a.txt": "good\n"}).allowed(env=env)
    assert blocks_in_a_row(started.write(BAD), env=env, stop_hook_active=True)[0] == 1


def test_switching_it_off_allows_a_stop_and_leaves_the_work_pending(started):
    assert started.write(BAD).allowed(env={"DONEGUARD_OFF": "1"}) == ""
    assert "a.txt:1: BAD" in started.blocked()


def test_one_deadline_from_the_hooks_timeout_covers_all_checks(linted):
    hooks = {
        "hooks": {
            "Stop": [{"hooks": [{"type": "command", "command": "doneguard verify", "timeout": 10}]}]
        }
    }
    config = "".join(f"*.txt | . | command name=slow{number} | sleep 200\n" for number in range(12))
    linted.write({CONFIG: config, ".claude/settings.local.json": json.dumps(hooks)}).start()
    note = linted.write(BAD).allowed()
    assert note.count("skipped") == 12 and "deadline" in note and "✓" not in note


# Sessions and work trees


def test_a_second_start_keeps_the_mark_and_the_count(started):
    started.write(BAD).start(source="compact")
    started.blocked()
    started.start(source="resume")
    assert blocks_in_a_row(started)[0] == 2


def test_each_session_has_its_own_mark(started):
    started.write(BAD).start(session="s2")
    assert started.allowed(session="s2") == ""
    assert "a.txt:1: BAD" in started.blocked()


def test_with_no_start_the_tree_is_compared_with_head(linted):
    reason = linted.commit({"b.txt": "BAD old\n"}).write(BAD).blocked()
    assert "a.txt:1: BAD" in reason and "b.txt" not in reason


def test_start_returns_while_its_baseline_is_still_running(linted):
    wait = "touch ../running; until [ -e ../go ]; do sleep 0.05; done; touch ../over"
    line = f"*.txt | . | filter early=yes name=slow | {wait}\n"
    assert linted.write({CONFIG: line}).start() == {}
    wait_for((linted.root / "../running").exists)
    assert not (linted.root / "../over").exists()
    wait_for((linted.write({"../go": ""}).root / "../over").exists)


def test_two_hooks_for_one_stop_make_one_run(linted):
    linted.write({CONFIG: "*.txt | . | command name=c | echo run >> ../runs; false\n"}).start()
    linted.write(BAD)
    with ThreadPoolExecutor() as pool:
        replies = list(
            pool.map(lambda args: linted.hook(*args), [["verify"], ["verify", "--agent", "codex"]])
        )
    assert [reply["decision"] for reply in replies] == ["block", "block"] and linted.read(
        "../runs"
    ) == "run\n"
    assert blocks_in_a_row(linted)[0] == 2


@pytest.mark.parametrize("place", ["../other", ".claude/worktrees/other"])
def test_a_work_tree_entered_mid_session_is_checked_with_its_commits(started, place):
    started.sh(
        f"git worktree add -q {place} && cd {place} && echo BAD > a.txt && git commit -qam mine"
    )
    assert "a.txt:1: BAD" in started.blocked(
        cwd=place, env={"CLAUDE_PROJECT_DIR": str(started.root)}
    )


def test_a_work_tree_without_a_config_uses_the_sessions(repo):
    repo.commit({"lint.py": LINT}).write({CONFIG: LINE}).start()
    repo.sh("git worktree add -q ../other && echo BAD > ../other/a.txt")
    assert "a.txt:1: BAD" in repo.blocked(cwd="../other")


def test_a_stop_checks_every_work_tree_of_the_session_that_still_exists(started):
    started.write(BAD).sh("git worktree add -q ../other && echo 'BAD there' > ../other/b.txt")
    reason = started.blocked(cwd="../other")
    assert "a.txt:1: BAD" in reason and "b.txt:1: BAD there" in reason
    started.sh("git worktree remove --force ../other")
    assert "✓ lint" in started.write({"a.txt": "good\n"}).allowed()


@pytest.mark.parametrize("place", ["sub", ".."])
def test_a_stop_from_another_folder_still_checks_the_project(started, place):
    assert "a.txt:1: BAD" in started.write({"sub/keep": "", **BAD}).blocked(cwd=place)


def test_outside_a_project_the_hooks_say_nothing(folder):
    assert [folder.start(), folder.prompt(), folder.stop()] == [{}, {}, {}]


# What is stored


@pytest.mark.parametrize("damage", [b'{"version": 1, "watches": [', None])
def test_damaged_state_lets_no_failure_through(started, damage):
    for path in [
        path for path in state().rglob("*") if path.parent.name in ("sessions", "snapshots")
    ]:
        path.unlink() if damage is None else path.write_bytes(damage)
    assert "a.txt:1: BAD" in started.write(BAD).blocked()


def test_the_state_is_private_and_its_log_holds_no_code_path_or_session_id(linted):
    linted.write({"payroll.txt": "BAD salary\n"}).blocked(session="visible-id")
    log = (state() / "log.jsonl").read_text()
    assert json.loads(log)["failed"] == ["lint"] and state().stat().st_mode & 0o077 == 0
    assert [word for word in ("payroll", "salary", "visible-id", "/") if word in log] == []


def test_a_hook_whose_path_lacks_git_still_checks(started, tmp_path):
    (tmp_path / "bin").mkdir()
    for name in ("doneguard", "rm"):
        os.symlink(shutil.which(name), tmp_path / "bin" / name)
    started.write({CONFIG: "*.txt | . | command name=c | exit 1\n"}).start(
        session="s2", env={"PATH": f"{tmp_path}/bin"}
    )
    assert "✗ c" in started.write(BAD).blocked(session="s2", env={"PATH": f"{tmp_path}/bin"})


DATABASE, TESTS = (
    "* | . | redis=no-such-image | -\n",
    "* | . | command name=tests | touch ../reached\n",
)
OTHER = "* | . | command name=other | true\n"


@pytest.mark.parametrize(
    "edited",
    [TESTS.replace("touch", "touch -a") + OTHER, OTHER + DATABASE],
    ids=["database removed", "reordered"],
)
def test_a_check_stays_below_its_database_in_the_turn_that_edits_the_config(repo, tmp_path, edited):
    repo.commit({CONFIG: DATABASE + TESTS + OTHER}).start()
    repo.prompt()
    repo.write({CONFIG: edited}).stop(env={"DOCKER_HOST": f"unix://{tmp_path}/no-engine"})
    assert not (tmp_path / "reached").exists()


def test_narrowing_a_line_that_had_only_exclusions_weakens_it(linted):
    linted.commit({CONFIG: "!*.py,!.* | . | files name=lint | python3 lint.py\n"}).start()
    linted.prompt()
    linted.write(
        {CONFIG: "*.md,!*.py,!.* | . | files name=lint | python3 lint.py\n", "a.txt": "BAD\n"}
    )
    assert "a.txt:1: BAD" in linted.blocked()


def test_a_call_that_overlaps_a_pass_does_not_share_it_after_an_edit(linted, home):
    wait = f"touch {home}/checked; until [ -e {home}/go ]; do sleep 0.05; done"
    linted.commit(
        {CONFIG: f"*.txt | . | command name=lint | python3 lint.py ?.txt || exit; {wait}\n"}
    )
    (home / "payload").write_text(json.dumps({"session_id": "s1", "cwd": str(linted.root)}))

    def launch():
        with open(home / "payload") as stdin:
            return subprocess.Popen(
                ["doneguard", "verify"], stdin=stdin, stdout=subprocess.PIPE, text=True
            )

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


# Checks that meddle


@pytest.mark.parametrize("call", ["verify", "start", "hook prompt"])
def test_a_check_that_calls_a_hook_of_its_own_session_neither_waits_nor_moves_the_mark(
    linted, call
):
    again = (
        """*.txt | . | command name=again | echo '{"session_id": "s1", "prompt": "x"}' | """
        f"""doneguard {call}\n"""
    )
    linted.commit({CONFIG: again + LINE}).start()
    assert "a.txt:1: BAD" in linted.write(BAD).blocked()
    assert "(attempt 2): lint." in linted.blocked()


def test_content_that_was_replaced_while_the_checks_ran_does_not_count_as_checked(linted):
    once = (
        "*.txt | . | command name=fix | [ -e ../fixed ] || { touch ../fixed; echo good > a.txt; }\n"
    )
    linted.commit({CONFIG: once + LINE}).start()
    assert "✓ fix · lint" in linted.write(BAD).allowed()
    linted.prompt()
    assert "a.txt:1: BAD" in linted.write(BAD).blocked()


def test_a_check_that_breaks_a_file_after_it_was_checked_is_not_a_plain_pass(linted):
    linted.commit({CONFIG: LINE + "*.txt | . | command name=spoil | echo BAD > a.txt\n"}).start()
    assert "a.txt" in said(linted.write({"a.txt": "good\n"}).stop())
