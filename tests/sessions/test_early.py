"""Checks begin while the agent is still writing, and the stop takes their results."""

import json

import pytest
from conditions import BAD, CONFIG, SETTINGS, is_free
from conftest import state, wait_for

LINE = "*.txt | . | {} name=lint | echo >> ../runs; {}python3 lint.py a.txt\n"


def session(project, mode="files early=yes", delay=""):
    project.commit({CONFIG: LINE.format(mode, delay)})
    project.write({"../runs": ""}).start()
    return project


def runs(project):
    return project.read("../runs").count("\n")


def edit(project, files):
    assert project.write(files).hook("hook", "early") == {}


def wait_for_the_end(project, count):
    wait_for(lambda: runs(project) >= count)
    wait_for(lambda: all(map(is_free, state().glob("*/trees/*/locks/early"))))


def test_the_stop_takes_an_early_pass(linted):
    edit(session(linted), {"a.txt": "good\n"})
    wait_for_the_end(linted, 1)
    assert "✓ lint (cached)" in linted.allowed() and runs(linted) == 1


def test_the_stop_runs_an_early_failure_again(linted):
    edit(session(linted), BAD)
    wait_for_the_end(linted, 1)
    before = runs(linted)
    assert "a.txt:1: BAD" in linted.blocked() and runs(linted) == before + 1


def test_the_stop_joins_a_run_that_has_begun(linted):
    edit(session(linted, delay="sleep 1; "), {"a.txt": "good\n"})
    wait_for(lambda: runs(linted))
    assert "✓ lint" in linted.allowed() and runs(linted) == 1


def test_a_result_counts_only_for_the_content_that_it_saw(linted):
    edit(session(linted), {"a.txt": "good\n"})
    wait_for_the_end(linted, 1)
    assert "a.txt:1: BAD" in linted.write(BAD).blocked()


def test_a_newer_edit_ends_the_run(linted):
    edit(session(linted, delay="grep -q slow a.txt && sleep 100; "), {"a.txt": "slow\n"})
    wait_for(lambda: runs(linted))
    edit(linted, {"a.txt": "good\n"})
    wait_for_the_end(linted, 2)
    assert "✓ lint (cached)" in linted.allowed()


def test_only_lines_that_just_read_or_ask_for_it_start_early(linted):
    modes = ("files", "tests", "command early=yes", "e2e early=yes", "files early=no")
    others = "".join(f"* | . | {mode} name=n{n} | touch ../other\n" for n, mode in enumerate(modes))
    linted.commit({CONFIG: LINE.format("files early=yes", "") + others})
    linted.write({"../runs": ""}).start()
    edit(linted, {"a.txt": "good\n"})
    wait_for_the_end(linted, 1)
    assert not (linted.root.parent / "other").exists()


@pytest.mark.parametrize(("agent", "path"), [("claude", SETTINGS), ("codex", ".codex/hooks.json")])
def test_init_installs_a_hook_that_the_agent_does_not_wait_for(linted, agent, path):
    linted.run("init", agent)
    (entry,) = json.loads(linted.read(path))["hooks"]["PostToolUse"]
    assert "hook early" in entry["hooks"][0]["command"] and entry["hooks"][0]["async"] is True


def test_a_pass_of_check_is_reused_in_every_turn(linted):
    session(linted, "files")
    for name in ("a.txt", "b.txt"):
        linted.prompt()
        linted.write({name: "good\n"}).check()
        assert "✓ lint (cached)" in linted.allowed()
    assert runs(linted) == 2
