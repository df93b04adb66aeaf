"""The skill, the reviewer and DOD.md."""

import json
import os
import re

import pytest
from rigs import real_agents

SKILL, REVIEWER = ".claude/skills/doneguard/SKILL.md", ".claude/agents/doneguard-reviewer.md"


def untracked(project):
    return set(project.sh("git ls-files -o --exclude-standard").split())


@pytest.mark.parametrize(
    "agent, skills, reviewer, read_only",
    [
        ("claude", ".claude", REVIEWER, "tools: Read, Grep, Glob\n"),
        ("codex", ".agents", ".codex/agents/doneguard-reviewer.toml", 'sandbox_mode = "read-only"'),
        (
            "gemini",
            ".agents",
            ".gemini/agents/doneguard-reviewer.md",
            "tools: [read_file, grep_search, glob]",
        ),
        (
            "copilot",
            ".agents",
            ".github/agents/doneguard-reviewer.agent.md",
            "tools: [read, search]",
        ),
        ("droid", ".factory", ".factory/droids/doneguard-reviewer.md", "tools: read-only"),
        (
            "qwen",
            ".qwen",
            ".qwen/agents/doneguard-reviewer.md",
            "tools:\n  - read_file\n  - grep_search\n  - glob\n-",
        ),
        (
            "opencode",
            ".agents",
            ".opencode/agents/doneguard-reviewer.md",
            "edit: deny\n  bash: deny",
        ),
        ("pi", ".agents", ".agents/skills/doneguard/reviewer.md", "never edit a file"),
    ],
)
def test_each_agent_gets_one_skill_and_a_read_only_reviewer_where_it_looks(
    linted, agent, skills, reviewer, read_only
):
    assert linted.run("init", agent, "--skills").returncode == 0
    assert [path for path in untracked(linted) if "SKILL" in path] == [
        f"{skills}/skills/doneguard/SKILL.md"
    ]
    assert re.match(
        r"---\nname: doneguard\ndescription: [^:\n]+\n---\n",
        linted.read(f"{skills}/skills/doneguard/SKILL.md"),
    )
    assert read_only in linted.read(reviewer)


def test_the_skill_and_the_reviewer_cover_their_steps(linted):
    linted.run("init", "claude", "--skills")
    assert re.search(
        r"(?s)criteria.*Map each.*smallest test.*honest list of what is unverified",
        linted.read(SKILL),
    )
    audit = r"(?s)diff.*receipts.*Completeness.*Test quality.*Regressions.*End-to-end proof.*Claims"
    assert re.search(audit, linted.read(REVIEWER))


def test_skills_go_to_the_agents_hooked_earlier_and_only_when_asked_for(linted):
    linted.run("init", "droid")
    assert untracked(linted) == {".factory/hooks.json"}
    linted.run("init", "git", "--skills", "--dry-run")
    assert untracked(linted) == {".factory/hooks.json"}
    linted.run("init", "git", "--skills")
    assert [path for path in untracked(linted) if "SKILL" in path] == [
        ".factory/skills/doneguard/SKILL.md"
    ]


def test_the_definition_of_done_fits_the_stack(repo):
    config = (
        "* | . | postgres | -\n*.py | . | tests | pytest {tests}\n"
        "* | . | e2e | npx --no -- playwright test\n"
    )
    repo.commit({".doneguard.conf": config}).run("init", "claude", "--skills")
    text = repo.read("DOD.md")
    assert (
        all(words in text for words in ("pytest, playwright", "migration", "browser test"))
        and len(text) < 1000
    )


def test_the_start_hook_hands_over_the_definition_of_done_if_there_is_one(linted):
    assert linted.start() == {}
    linted.write({"DOD.md": "Prices are in cents.\n"}).run("init", "claude", "--skills")
    reply = linted.start()["hookSpecificOutput"]
    assert reply["hookEventName"] == "SessionStart" and reply["additionalContext"].endswith(
        "\nPrices are in cents."
    )
    linted.write({"DOD.md": "A rule.\n" * 9000})
    assert len(linted.start()["hookSpecificOutput"]["additionalContext"]) < 10_000


def test_the_agent_is_not_told_how_to_uninstall_its_checks(linted):
    linted.run("init", "claude", "--skills")
    context = linted.start()["hookSpecificOutput"]["additionalContext"]
    assert "`doneguard check` passes: lint" in context and "uninstall" not in context


def test_uninstall_removes_all_that_was_written(linted):
    linted.run("init", "all", "--skills")
    assert {"DOD.md", SKILL, REVIEWER} < untracked(linted)
    linted.run("uninstall")
    assert sorted(os.listdir(linted.root)) == [
        ".doneguard.conf",
        ".git",
        "a.txt",
        "b.txt",
        "lint.py",
    ]


def test_what_the_user_edited_survives_init_and_uninstall(linted):
    linted.run("init", "claude", "--skills")
    edited = {
        "DOD.md": linted.read("DOD.md") + "- Mine.\n",
        SKILL: linted.read(SKILL).replace("smallest", "best"),
    }
    linted.write(edited).run("init", "claude", "--skills")
    linted.run("uninstall")
    assert {path: linted.read(path) for path in untracked(linted)} == edited


@pytest.mark.needs("unshare", "ip", "agent:claude")
def test_all_three_reach_the_model_of_the_real_claude_code(linted, bin_folder):
    linted.run("init", "claude", "--skills")
    result = real_agents.run("claude", linted.root, path=[bin_folder], raw=True)
    sent = json.dumps(result["requests"][0]["body"])
    assert result["exit_code"] == 0 and "`doneguard check` passes: lint" in sent
    assert "doneguard: Prove that a coding task is done" in sent
    assert re.search(r"doneguard-reviewer: Read-only audit[^(]*\(Tools: Read, Grep, Glob\)", sent)
