"""What `init` and `uninstall` do to agents' settings and AGENTS.md, and what `doctor` says."""

import json
import os
import random
import re
import shutil
import sys

import pytest
from conftest import state

import doneguard

# The file that each agent reads, and the keys that lead to its stop hook.
FILES = {
    "claude": (".claude/settings.local.json", "hooks", "Stop"),
    "codex": (".codex/hooks.json", "hooks", "Stop"),
    "gemini": (".gemini/settings.json", "hooks", "AfterAgent"),
    "copilot": (".github/hooks/doneguard.json", "hooks", "agentStop"),
    "droid": (".factory/hooks.json", "Stop"),
    "qwen": (".qwen/settings.json", "hooks", "Stop"),
    "cursor": (".cursor/hooks.json", "hooks", "stop"),
    "devin": (".devin/hooks.v1.json", "Stop"),
    "kiro": (".kiro/hooks/doneguard.json", "hooks"),
    "goose": (".agents/plugins/doneguard/hooks/hooks.json", "hooks", "Stop"),
    "openhands": (".openhands/hooks.json", "hooks", "Stop"),
}
PLUGINS = {
    "opencode": ".opencode/plugins/doneguard.js",
    "pi": ".pi/extensions/doneguard.ts",
    "amp": ".amp/plugins/doneguard.ts",
}
CLAUDE, GEMINI = FILES["claude"][0], FILES["gemini"][0]
THEIRS = {"hooks": [{"type": "command", "command": "./notify.sh"}]}
PLAIN = (
    json.dumps({"zebra": "é", "hooks": {"AfterAgent": [THEIRS]}, "apple": [1.50, None]}, indent=2)
    + "\n"
)
SETTINGS = {
    "plain": PLAIN,
    "CRLF": PLAIN.replace("\n", "\r\n"),
    "BOM": "\ufeff" + PLAIN,
    "tabs": PLAIN.replace("  ", "\t"),
    "one line": json.dumps(json.loads(PLAIN), separators=(",", ":")),
    "comments": '// top\n{\n  /* "hooks": {} */\n  "url": "http://x/*y*/" // last\n}\n// end\n',
    "comment in a list": '{\n  "hooks": {\n    "AfterAgent": [\n      // none yet\n    ]\n  }\n}\n',
    "comment alone": "{\n  // nothing yet\n}\n",
    "trailing commas": '{\n  "a": [1,],\n  "hooks": {"Other": [],},\n}\n',
    "no hooks": '{\n    "theme": "dark"\n}',
}
EMPTY = {
    "empty file": "",
    "empty object": "{}\n",
    "empty hooks": '{"a": 1, "hooks": {"AfterAgent": []}}\n',
}


@pytest.fixture(autouse=True)
def no_agents(tmp_path, monkeypatch, home, bin_folder):
    """A PATH on which no agent is found, whatever is installed."""
    (tmp_path / "bin").mkdir()
    for name, program in (
        ("git", shutil.which("git")),
        ("sh", shutil.which("sh")),
        ("python3", sys.executable),
    ):
        (tmp_path / "bin" / name).symlink_to(program)
    monkeypatch.setenv("PATH", f"{bin_folder}{os.pathsep}{tmp_path / 'bin'}")


def ok(project, *words, **options):
    done = project.run(*words, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def contents(project):
    """Every file and folder of the work tree, and git's own list of ignored files."""
    paths = [
        path
        for path in project.root.rglob("*")
        if ".git" not in path.parts or path.name == "exclude"
    ]
    return {
        str(path.relative_to(project.root)): path.is_file() and path.read_bytes() for path in paths
    }


def parsed(text):
    """JSON with comments and trailing commas, read without the product's parser."""
    for noise in (r"//[^\n]*|/\*.*?\*/|\ufeff", r",(?=\s*[]}])"):
        text = re.sub(rf'(?s)("(?:[^"\\]|\\.)*")|{noise}', lambda match: match[1] or "", text)
    return json.loads(text)


def keeps_every_character(before, after):
    rest = iter(after)
    return all(character in rest for character in before)


def nested(command, timeout=600):
    return {"hooks": [{"type": "command", "command": command, "timeout": timeout}]}


STOP_ENTRIES = {
    "claude": nested("doneguard verify"),
    **{
        name: nested(f"doneguard verify --agent {name}")
        for name in ("codex", "droid", "devin", "goose", "openhands")
    },
    "gemini": nested("doneguard verify --agent gemini", 600000),
    "qwen": nested("doneguard verify --agent qwen", 55000),
    "copilot": {"type": "command", "bash": "doneguard verify --agent copilot", "timeoutSec": 600},
    "cursor": {"command": "doneguard verify --agent cursor", "timeout": 600, "loop_limit": None},
    "kiro": {
        "name": "doneguard-Stop",
        "trigger": "Stop",
        "action": {"type": "command", "command": "doneguard verify --agent kiro"},
        "timeout": 600,
    },
}
HOOKS_SUBAGENTS = ("claude", "codex")  # the same entry, under SubagentStop


def test_every_agent_has_a_case():
    assert {*FILES, *PLUGINS} == set(doneguard.AGENTS)


@pytest.mark.parametrize("agent", FILES)
def test_init_writes_the_documented_entry_and_a_timeout_on_every_hook(linted, agent):
    path, *keys = FILES[agent]
    assert path in ok(linted, "init", agent)
    text = re.sub(r" 2>/dev/null \|\|.*'", "", linted.read(path))
    assert doneguard.value_at(json.loads(text), *keys)[-1] == STOP_ENTRIES[agent]
    if agent in HOOKS_SUBAGENTS:
        assert json.loads(text)["hooks"]["SubagentStop"] == [STOP_ENTRIES[agent]]
    assert ("SubagentStop" in text) == (agent in HOOKS_SUBAGENTS)
    assert json.loads(text).get("version") == {"copilot": 1, "cursor": 1, "kiro": "v1"}.get(agent)
    assert "doneguard start" in text and text.count('"timeout') == text.count('"doneguard ')


# The event after a tool, and the tools that must start the checks. None means no matcher.
EARLY_HOOKS = {
    "claude": ("PostToolUse", "Edit Write Bash"),
    "codex": ("PostToolUse", "apply_patch Bash"),
    "gemini": ("AfterTool", "write_file replace run_shell_command"),
    "copilot": ("postToolUse", None),
    "droid": ("PostToolUse", "Create Edit Execute"),
    "qwen": ("PostToolUse", "write_file edit run_shell_command"),
    "cursor": ("afterFileEdit", None),
    "devin": ("PostToolUse", "edit write exec"),
}


@pytest.mark.parametrize("agent", FILES)
def test_init_hooks_the_tools_that_may_edit(linted, agent):
    ok(linted, "init", agent)
    text = linted.read(FILES[agent][0])
    assert text.count("doneguard hook early") == (agent in EARLY_HOOKS)
    if agent in EARLY_HOOKS:
        event, tools = EARLY_HOOKS[agent]
        (entry,) = doneguard.value_at(json.loads(text), *FILES[agent][1:-1], event)
        assert "doneguard hook early" in str(entry) and ("matcher" in entry) == bool(tools)
        assert not tools or set(tools.split()) <= set(entry["matcher"].split("|"))


@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_init_replaces_an_early_hook_that_misses_the_shell_and_keeps_its_neighbour(linted, agent):
    path = FILES[agent][0]
    ok(linted, "init", agent)
    settings = json.loads(linted.read(path))
    (entry,) = settings["hooks"]["PostToolUse"]
    released = {**entry, "matcher": entry["matcher"].partition("|Bash")[0]}  # as 0.2.0 wrote it
    settings["hooks"]["PostToolUse"] = [released, THEIRS]
    ok(linted.write({path: json.dumps(settings, indent=2)}), "init", agent)
    assert json.loads(linted.read(path))["hooks"]["PostToolUse"] == [THEIRS, entry]
    assert "Wrote" not in ok(linted, "init", agent)


@pytest.mark.parametrize("target", [*FILES, *PLUGINS, "rules", "all"])
def test_a_second_init_changes_nothing_and_uninstall_leaves_nothing(linted, target):
    before = contents(linted)
    ok(linted, "init", target)
    hooked = contents(linted)
    assert "Wrote" not in ok(linted, "init", target)
    assert contents(linted) == hooked != before
    ok(linted, "uninstall", target)
    assert contents(linted) == before


def test_files_that_only_we_made_are_removed_although_the_state_folder_is_gone(linted):
    before = contents(linted)
    ok(linted, "init", "copilot", "cursor", "devin", "rules")
    ok(linted, "init", "all")
    shutil.rmtree(state())
    ok(linted, "uninstall")
    assert contents(linted) == before
    assert "Nothing was removed" in ok(linted, "uninstall")


def test_a_dry_run_names_the_files_and_writes_nothing(linted):
    before, said = contents(linted), ok(linted, "init", "all", "rules", "--dry-run")
    assert CLAUDE in said and "AGENTS.md" in said and contents(linted) == before


def test_uninstall_of_one_agent_leaves_the_others(linted):
    ok(linted, "init", "codex")
    before = contents(linted)
    ok(linted, "init", "gemini")
    ok(linted, "uninstall", "gemini")
    assert contents(linted) == before


@pytest.mark.parametrize("form", [*SETTINGS, *EMPTY])
def test_settings_keep_every_character_and_are_given_back(linted, form):
    text = {**SETTINGS, **EMPTY}[form]
    ok(linted.write({GEMINI: text.encode()}), "init", "gemini")
    hooked = linted.read(GEMINI)
    assert keeps_every_character(text, hooked) and "verify" in str(
        parsed(hooked)["hooks"]["AfterAgent"][-1]
    )
    assert hooked.count("\r\n") == (hooked.count("\n") if "\r" in text else 0)
    ok(linted, "uninstall")
    assert linted.read(GEMINI) == text


@pytest.mark.parametrize("form", SETTINGS)
def test_settings_are_given_back_although_the_state_folder_is_gone(linted, form):
    text = SETTINGS[form]
    ok(linted.write({GEMINI: text.encode()}), "init", "gemini")
    shutil.rmtree(state())
    ok(linted, "uninstall")
    slack = {"one line": r"\s", "trailing commas": r"[\s,]"}.get(form, "$^")
    assert re.sub(slack, "", linted.read(GEMINI)) == re.sub(slack, "", text)


def test_what_the_user_edited_after_init_stays(linted):
    edit = ('"zebra"', '// mine\n  "added": true,\n  "zebra"')
    ok(linted.write({GEMINI: PLAIN}), "init", "gemini")
    ok(linted.write({GEMINI: linted.read(GEMINI).replace(*edit)}), "uninstall")
    assert linted.read(GEMINI) == PLAIN.replace(*edit)


def test_init_puts_back_a_hook_that_was_removed_and_uninstall_still_removes_all(linted):
    ok(linted, "init", "claude")
    settings = json.loads(linted.read(CLAUDE))
    stop = settings["hooks"].pop("Stop")
    ok(linted.write({CLAUDE: json.dumps({"model": "opus", **settings})}), "init", "claude")
    assert json.loads(linted.read(CLAUDE))["hooks"] == {**settings["hooks"], "Stop": stop}
    ok(linted, "uninstall")
    assert json.loads(linted.read(CLAUDE)) == {"model": "opus"}


def test_a_file_that_we_made_stays_out_of_git_once_the_user_has_added_to_it(linted):
    ok(linted, "init", "claude")
    assert linted.sh("git status --porcelain") == ""
    settings = json.loads(linted.read(CLAUDE))
    settings["hooks"]["Stop"][0]["hooks"] += THEIRS["hooks"]
    ok(linted.write({CLAUDE: json.dumps({**settings, "model": "opus"})}), "uninstall")
    assert json.loads(linted.read(CLAUDE)) == {"hooks": {"Stop": [THEIRS]}, "model": "opus"}
    assert linted.sh("git status --porcelain") == ""


@pytest.mark.parametrize(
    "command", ["./not-doneguard verify", "doneguard started.sh", "doneguard check"]
)
def test_a_hook_that_only_looks_like_ours_is_someone_elses(linted, command):
    text = json.dumps({"hooks": {"Stop": [nested(command)]}})
    ok(linted.write({CLAUDE: text}), "init", "claude")
    assert '"doneguard verify"' in linted.read(CLAUDE) and '"doneguard start"' in linted.read(
        CLAUDE
    )
    shutil.rmtree(state())
    ok(linted, "uninstall")
    assert json.loads(linted.read(CLAUDE)) == json.loads(text)


def test_a_hook_that_the_user_moved_or_changed_is_not_added_again(linted):
    text = json.dumps({"hooks": {"Stop": [nested("/opt/bin/doneguard verify", 90)]}})
    ok(linted.write({".claude/settings.json": text}), "init", "claude")
    hooks = json.loads(linted.read(".claude/settings.json"))["hooks"]
    assert hooks["Stop"] == json.loads(text)["hooks"]["Stop"]
    assert hooks["SubagentStop"] == [STOP_ENTRIES["claude"]]
    assert b"".join(filter(None, contents(linted).values())).count(b"doneguard verify") == 2


def test_uninstall_finds_a_hook_that_calls_doneguard_by_a_quoted_path(linted):
    settings = {"model": "opus", "hooks": {"Stop": [nested('"$HOME/my tools/doneguard" verify')]}}
    ok(linted.write({CLAUDE: json.dumps(settings)}), "uninstall")
    assert json.loads(linted.read(CLAUDE)) == {"model": "opus"}


@pytest.mark.parametrize("target, path", [("gemini", GEMINI), ("rules", "AGENTS.md")])
def test_a_link_stays_a_link_and_its_file_keeps_its_mode(linted, home, target, path):
    real, link = home / "shared", linted.root / path
    real.write_text(PLAIN)
    real.chmod(0o600)
    link.parent.mkdir(exist_ok=True)
    link.symlink_to(real)
    ok(linted, "init", target)
    assert link.is_symlink() and "doneguard" in real.read_text()
    ok(linted, "uninstall")
    assert (link.is_symlink(), real.read_text(), real.stat().st_mode & 0o777) == (
        True,
        PLAIN,
        0o600,
    )


@pytest.mark.parametrize(
    "target, path, text", [("gemini", GEMINI, "{}\n"), ("rules", "AGENTS.md", "")]
)
def test_a_link_to_an_empty_file_is_emptied_and_not_removed(linted, home, target, path, text):
    real, link = home / "shared", linted.root / path
    real.write_text(text)
    link.parent.mkdir(exist_ok=True)
    link.symlink_to(real)
    ok(linted, "init", target)
    shutil.rmtree(state())
    ok(linted, "uninstall")
    assert link.is_symlink() and "doneguard" not in real.read_text()


@pytest.mark.parametrize(
    "data, cause",
    [
        (b'{\n  "a": 1\n  "b": 2\n}', "line 3"),
        (b'{"a": ', "line 1"),
        (b"{'a': 1}", "line 1"),
        (b"{} {}", "line 1"),
        (b"<<<<<<< HEAD\n{}\n", "line 1"),
        (b"[]", "top level"),
        (b'{"hooks": []}', "hooks"),
        (b'{"hooks": {"Stop": {}}}', "hooks.Stop"),
        ("{}".encode("utf-16"), "UTF-16"),
        pytest.param(b"[" * 5000, "JSON", id="deep"),
    ],
)
def test_settings_that_cannot_be_parsed_are_left_alone_with_the_reason(linted, data, cause):
    done = linted.write({CLAUDE: data}).run("init", "claude", "codex")
    assert done.returncode == 2 and CLAUDE in done.stderr and cause in done.stderr
    assert (linted.root / CLAUDE).read_bytes() == data and "doneguard verify" in linted.read(
        FILES["codex"][0]
    )


def test_uninstall_leaves_broken_settings_alone_and_goes_on(linted):
    ok(linted, "init", "claude", "codex")
    broken = linted.read(CLAUDE)[:-3]
    done = linted.write({CLAUDE: broken}).run("uninstall")
    assert done.returncode == 2 and CLAUDE in done.stderr
    assert linted.read(CLAUDE) == broken and not (linted.root / ".codex").exists()


def test_a_plugin_that_someone_else_wrote_is_neither_replaced_nor_removed(linted):
    done = linted.write({PLUGINS["pi"]: "// mine\n"}).run("init", "pi")
    assert done.returncode == 2 and PLUGINS["pi"] in done.stderr
    ok(linted, "uninstall")
    assert linted.read(PLUGINS["pi"]) == "// mine\n"


def test_droid_gets_no_file_that_would_hide_the_hooks_in_its_settings(linted):
    ok(
        linted.write({".factory/settings.json": json.dumps({"hooks": {"Stop": [THEIRS]}})}),
        "init",
        "droid",
    )
    assert json.loads(linted.read(".factory/settings.json"))["hooks"]["Stop"] == [
        THEIRS,
        STOP_ENTRIES["droid"],
    ]
    assert not (linted.root / ".factory/hooks.json").exists()


def random_settings(rng):
    """Settings as a person might have typed them."""
    newline, strict = rng.choice(["\n", "\r\n"]), rng.random() < 0.4
    gaps = ["", " ", "\n", "\n\t", "\n\n  "] + (
        [] if strict else [' // a, "b" }\n', "/* ], // */", "\n// c\n"]
    )

    def spell(value):
        if not isinstance(value, (dict, list)):
            return json.dumps(value, ensure_ascii=rng.random() < 0.5)
        is_object = isinstance(value, dict)
        items = (
            [f'"{key}":{rng.choice(gaps)}{spell(value[key])}' for key in value]
            if is_object
            else map(spell, value)
        )
        body = ",".join(rng.choice(gaps) + item + rng.choice(gaps) for item in items)
        body += "," * (bool(value) and not strict and rng.random() < 0.3) + rng.choice(gaps)
        return f"{{{body}}}" if is_object else f"[{body}]"

    def some(pairs):
        return dict(rng.sample(sorted(pairs.items()), rng.randint(1, len(pairs))))

    hooks = some(
        {event: [THEIRS] * rng.randint(1, 2) for event in ("Stop", "SessionStart", "Notification")}
    )
    value = some(
        {"hooks": hooks, "a": 'é "// /* \\', "b": [1e3, None, {}], "c": {"hooks": {"Stop": []}}}
    )
    return rng.choice(["", "\ufeff"]) + (
        rng.choice(gaps) + spell(value) + rng.choice(gaps)
    ).replace("\n", newline)


@pytest.mark.parametrize("seed", range(4))
def test_any_settings_gain_our_hooks_and_lose_only_them(linted, seed):
    rng, root = random.Random(seed), str(linted.root)
    tree, target = doneguard.Tree(root, "", str(state()), root), doneguard._TARGETS["codex"]
    path = FILES["codex"][0]
    for text in (random_settings(rng) for _ in range(60)):
        linted.write({path: text.encode()})
        doneguard.install_files(tree, target.install(root, doneguard.SetupOptions()).files)
        hooked, theirs = linted.read(path), parsed(text).get("hooks", {}).get("Stop", [])
        assert keeps_every_character(text, hooked), text
        assert parsed(hooked)["hooks"]["Stop"] == [*theirs, STOP_ENTRIES["codex"]], text
        if rng.random() < 0.5:
            shutil.rmtree(state())
        exact = state().exists()
        doneguard.uninstall_files(tree, target.uninstall(root))
        back = linted.read(path)
        assert back == text if exact else parsed(back) == parsed(text), text
        assert re.sub(r"[\s,]", "", back) == re.sub(r"[\s,]", "", text), text


@pytest.mark.parametrize("forget", [False, True], ids=["", "no state"])
@pytest.mark.parametrize(
    "data", [b"# Notes\n", b"# Notes", b"\xef\xbb\xbf# Notes\r\n\r\n", b"# Caf\xe9\n"]
)
def test_rules_add_one_block_and_give_the_bytes_back(linted, data, forget):
    linted.write({"AGENTS.md": data})
    ok(linted, "init", "rules")
    ok(linted, "init", "rules")
    added = (linted.root / "AGENTS.md").read_bytes()
    assert added.startswith(data) and added.count(b"`doneguard check`") == 1
    assert added.count(b"\r\n") == (added.count(b"\n") if b"\r" in data else 0)
    if forget:
        shutil.rmtree(state())
    ok(linted, "uninstall", "rules")
    assert (linted.root / "AGENTS.md").read_bytes() == data


@pytest.mark.parametrize("start", ["# Notes\n", "# Notes"])
def test_text_below_the_rules_stays_on_its_own_line(linted, start):
    ok(linted.write({"AGENTS.md": start}), "init", "rules")
    ok(linted.write({"AGENTS.md": linted.read("AGENTS.md") + "More.\n"}), "uninstall")
    assert linted.read("AGENTS.md") == "# Notes\nMore.\n"


def test_init_hooks_the_agents_that_it_finds(linted, home, tmp_path):
    (home / ".codex").mkdir()
    (linted.root / ".gemini").mkdir()
    (tmp_path / "bin/qwen").symlink_to(shutil.which("sh"))
    ok(linted, "init")
    assert {name for name, (path, *_) in FILES.items() if (linted.root / path).exists()} == {
        "codex",
        "gemini",
        "qwen",
    }


def test_init_tells_the_steps_that_are_left_and_the_files_that_the_team_would_get(linted):
    said = ok(linted, "init", "claude", "codex", "gemini", "opencode")
    assert (
        re.search("Codex: .*/hooks", said)
        and re.search("Gemini CLI: .*trust", said)
        and "opencode run" in said
    )
    (team,) = (line for line in said.splitlines() if "team" in line)
    assert GEMINI in team and PLUGINS["opencode"] in team and CLAUDE not in team


@pytest.mark.parametrize("command", ["init", "uninstall"])
def test_an_unknown_name_lists_the_valid_ones_and_changes_nothing(linted, command):
    before, done = contents(linted), linted.run(command, "codex", "nobody")
    assert done.returncode == 2 and all(name in done.stderr for name in (*FILES, *PLUGINS, "rules"))
    assert contents(linted) == before


def test_cursor_gets_a_file_for_its_cloud_agents_by_name_and_each_hook_still_runs_once(linted):
    assert "doneguard init cursor" in ok(linted, "init", "all")
    assert not (linted.root / FILES["cursor"][0]).exists()
    ok(linted, "init", "cursor", "--eager")
    linted.write({"a.txt": "BAD\n"})
    assert linted.hook("verify", cursor_version="2") == {}
    assert "BAD" in linted.hook("verify", "--agent", "cursor")["followup_message"]
    (shell,) = parsed(linted.read(FILES["cursor"][0]))["hooks"]["beforeShellExecution"]
    for command in (shell["command"], shell["command"].replace("doneguard hook", "gone")):
        reply = linted.sh(f"""echo '{{"command": "ls"}}' | {{ {command}; }}""")
        assert json.loads(reply)["permission"] == "allow"


@pytest.mark.parametrize("agent", ["copilot", "devin"])
def test_an_agent_that_runs_the_hooks_of_claude_code_gets_none_of_its_own(linted, agent):
    assert "twice" in ok(linted, "init", agent, "claude")
    assert not (linted.root / FILES[agent][0]).exists()


def test_below_the_top_of_a_repository_init_says_where_to_start_and_hooks_copilot_at_the_top(repo):
    before = contents(repo.commit({"app/.doneguard.conf": "* | . | command | true\n"}))
    said = ok(repo, "init", "claude", "copilot", cwd="app")
    assert re.search(r"(?i)start .* in \S*app\b", said) and re.search(
        r"team .*hooks/doneguard\.json", said
    ), said
    assert "doneguard verify" in repo.read(FILES["copilot"][0])
    ok(repo, "uninstall", cwd="app")
    assert contents(repo) == before


def test_claude_codes_hooks_stay_at_the_top_until_the_last_project_below_it_is_unhooked(repo):
    line, settings = "* | . | command | false\n", FILES["claude"][0]
    before = contents(repo.commit({"api/.doneguard.conf": line, "web/.doneguard.conf": line}))
    for project in ("api", "web"):
        ok(repo, "init", "claude", cwd=project)
    assert repo.read(settings) == repo.read(f"api/{settings}") and not repo.sh("git status -s")
    assert (repo.start(), repo.stop()) == ({}, {})
    ok(repo, "uninstall", cwd="api")
    assert repo.read(settings) == repo.read(f"web/{settings}") and not repo.sh("git status -s")
    ok(repo, "uninstall", cwd="web")
    assert contents(repo) == before


def test_uninstall_below_the_top_leaves_the_hooks_of_a_project_at_the_top(linted):
    ok(linted.commit({"api/.doneguard.conf": "* | . | command | true\n"}), "init", "claude")
    before = contents(linted)
    ok(linted, "init", "claude", cwd="api")
    ok(linted, "uninstall", cwd="api")
    assert contents(linted) == before


def row(project, title):
    """One row of `doctor`, with its remedy."""
    said = project.run("doctor").stdout
    found = re.search(rf"(?m)^. {title}  .*(\n    .*)?", said)
    assert found, said
    return found[0]


@pytest.mark.parametrize("agent", [*FILES, *PLUGINS])
def test_doctor_shows_that_an_agent_is_hooked_and_when_it_last_fired(linted, agent):
    title = doneguard.AGENTS[agent].title
    ok(linted, "init", agent)
    assert re.fullmatch("✓ .* hooked, never fired", row(linted, title))
    linted.hook("verify", "--agent", agent)
    assert re.fullmatch("✓ .* hooked, last fired .* ago", row(linted, title))


def test_doctor_says_how_to_hook_an_agent_that_it_finds(linted, home):
    (home / ".codex").mkdir()
    assert re.fullmatch("(?s)✗ .*not hooked.*doneguard init codex", row(linted, "Codex"))
    assert linted.run("doctor").returncode == 1


def test_cursors_setting_is_named_until_it_has_run_a_hook_of_claude_code(linted, home):
    (home / ".cursor").mkdir()
    assert re.search("Cursor: switch on .*third-party", ok(linted, "init", "all"))
    assert re.match("[^✓].*never fired.*third-party.*init cursor", row(linted, "Cursor"))
    linted.hook("verify", cursor_version="2")
    assert re.fullmatch("✓ .* last fired .* ago", row(linted, "Cursor"))


def test_doctor_knows_that_copilot_is_hooked_through_claude_code(linted, home):
    (home / ".copilot").mkdir()
    ok(linted, "init", "claude")
    assert "hooked through Claude Code" in row(linted, "Copilot CLI")


@pytest.mark.parametrize(
    "agent, path, text, word",
    [
        ("claude", ".claude/settings.json", '{"disableAllHooks": true}', "switched off"),
        ("claude", "~/.claude/settings.json", '{"disableAllHooks": true}', "switched off"),
        ("claude", ".claude/settings.json", '{"disableAllHooks": false}', ""),
        ("qwen", "~/.qwen/settings.json", '{\n  // "disableAllHooks": true\n}', ""),
        ("codex", "~/.codex/config.toml", "[features]\nhooks = false\n", "switched off"),
        (
            "gemini",
            "~/.gemini/settings.json",
            '{"hooksConfig": {"enabled": false}}',
            "switched off",
        ),
        ("droid", "~/.factory/settings.json", '{"hooksDisabled": true}', "switched off"),
        (
            "codex",
            "~/.codex/config.toml",
            '[projects."/other"]\ntrust_level = "trusted"\n',
            "untrusted",
        ),
        ("codex", "~/.codex/config.toml", '[projects."ROOT"]\ntrust_level = "trusted"\n', ""),
        ("gemini", "~/.gemini/trustedFolders.json", '{"ROOT": "DO_NOT_TRUST"}', "untrusted"),
        ("gemini", "~/.gemini/trustedFolders.json", '{"ROOT": "TRUST_FOLDER"}', ""),
        ("gemini", "~/.gemini/trustedFolders.json", '{"ROOT/src": "TRUST_PARENT"}', ""),
        ("copilot", "~/.copilot/config.json", '{"trustedFolders": ["ROOT-2"]}', "untrusted"),
        ("copilot", "~/.copilot/config.json", '{"trustedFolders": ["ROOT"]}', ""),
    ],
)
def test_doctor_sees_hooks_that_are_switched_off_or_untrusted(linted, agent, path, text, word):
    ok(linted, "init", agent)
    linted.write({os.path.expanduser(path): text.replace("ROOT", str(linted.root))})
    said = row(linted, doneguard.AGENTS[agent].title)
    assert said.startswith("✗" if word else "✓") and word in said


def test_init_and_doctor_warn_when_doneguard_is_not_on_the_path(linted, bin_folder, tmp_path):
    command = f"PATH={tmp_path}/bin {bin_folder}/doneguard"
    assert "not on PATH" in linted.sh(f"{command} init claude")
    assert re.search("✗ doneguard +not on PATH", linted.sh(f"! {command} doctor"))
