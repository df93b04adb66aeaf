"""Each agent's protocol, from payloads that the real programs sent or their vendors document."""

import json
import os
import subprocess

import pytest
from conditions import BAD, with_stop_timeout
from conftest import PAYLOADS, Project, state, wait_for

import doneguard

SHOP = "/home/dev/shop"


def captured(folder, *events):
    return [
        json.loads((PAYLOADS / folder / f"{event}.json").read_text()) if event else None
        for event in events
    ]


def documented(common, start, prompt, stop):
    return [None if fields is None else {**common, **fields} for fields in (start, prompt, stop)]


NESTED = ("SessionStart", "UserPromptSubmit", "Stop")
START, STOP = (
    {"hook_event_name": "SessionStart"},
    {"hook_event_name": "Stop", "stop_hook_active": False},
)
PROMPT = {"hook_event_name": "UserPromptSubmit", "prompt": "Make the change."}
# The payloads of the start, the prompt and the stop. None where the agent has no such hook.
CALLS = {
    **{
        name: captured(name, *NESTED)
        for name in ("claude", "codex", "qwen", "copilot-claude-hooks")
    },
    "gemini": captured("gemini", "SessionStart", "BeforeAgent", "AfterAgent"),
    "copilot": captured("copilot", "sessionStart", "userPromptSubmitted", "agentStop"),
    "droid": captured("droid", "SessionStart", None, "Stop"),
    "cursor": documented(
        {
            "conversation_id": "c1",
            "cursor_version": "3.0",
            "workspace_roots": [SHOP],
            "transcript_path": None,
        },
        {"hook_event_name": "sessionStart", "session_id": "c1", "composer_mode": "agent"},
        {**PROMPT, "hook_event_name": "beforeSubmitPrompt"},
        {"hook_event_name": "stop", "status": "completed", "loop_count": 0},
    ),
    "devin": documented(
        {"session_id": "d1"}, START, PROMPT, {**STOP, "last_assistant_message": "Done!"}
    ),
    "vscode": documented(
        {"session_id": "v1", "cwd": SHOP, "timestamp": "2026-01-01T00:00:00Z"}, START, PROMPT, STOP
    ),
    "kiro": documented(
        {"session_id": "k1", "cwd": SHOP}, START, None, {**STOP, "assistant_response": "Done!"}
    ),
    "goose": documented({"session_id": "g1"}, {"event": "SessionStart"}, None, {"event": "Stop"}),
    "openhands": documented(
        {"session_id": "o1", "working_dir": SHOP},
        {"event_type": "SessionStart"},
        None,
        {"event_type": "Stop"},
    ),
}
# What the agent must read: a block, a note, and a silent allow. T is our text, and each is a list
# of JSON lines.
BLOCK, NOTE = [{"decision": "block", "reason": "T"}], [{"systemMessage": "T"}]
PROGRESS = [{"type": "progress", "message": "T"}]
REPLIES = {
    "claude": (BLOCK, NOTE, []),
    "codex": (BLOCK, NOTE, []),
    "qwen": (BLOCK, NOTE, [{}]),
    "gemini": (BLOCK, NOTE, [{}]),
    "copilot": (BLOCK, PROGRESS, []),
    "copilot-claude-hooks": (BLOCK, PROGRESS, []),
    "droid": (BLOCK, NOTE, []),
    "cursor": ([{"followup_message": "T"}], [{}], [{}]),
    "devin": (BLOCK, [], []),
    "vscode": ([{"hookSpecificOutput": {"hookEventName": "Stop", **BLOCK[0]}}], NOTE, []),
    "kiro": (BLOCK, [], []),
    "goose": (BLOCK, [], []),
    "openhands": ([{"decision": "deny", "reason": "T"}], [], []),
}
FLAGS = {"claude": "", "copilot-claude-hooks": "", "vscode": "--agent copilot"}
COMMANDS = ("start", "hook prompt", "verify")


def call(project, agent, command, flag=None, env=None, **fields):
    """Call a hook as the agent would, and return what it printed."""
    payload = CALLS[agent][COMMANDS.index(command)]
    if payload is None:
        return ""
    flag = FLAGS.get(agent, f"--agent {agent}") if flag is None else flag
    env = {**({"DEVIN_PROJECT_DIR": str(project.root)} if agent == "devin" else {}), **(env or {})}
    stdin = json.dumps({**payload, **fields}).replace(SHOP, str(project.root))
    done = project.run(*command.split(), *flag.split(), stdin=stdin, env=env)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def begin(project, agent, flag=None):
    return [call(project, agent, command, flag) for command in COMMANDS[:2]]


def shape(output):
    """The JSON lines of a reply, with T for our own text."""

    def masked(pairs):
        return {key: "T" if str(value).startswith("doneguard") else value for key, value in pairs}

    return [json.loads(line, object_pairs_hook=masked) for line in output.splitlines()]


def stops():
    records = map(json.loads, (state() / "log.jsonl").read_text().splitlines())
    return [(record["agent"], record["result"]) for record in records]


def test_every_agent_has_a_case():
    assert (
        {name for name, agent in doneguard.AGENTS.items() if not agent.plugin}
        <= set(CALLS)
        == set(REPLIES)
    )


AFTER_EDITS = {
    **dict.fromkeys(("claude", "codex", "qwen", "droid"), "PostToolUse-edit"),
    "gemini": "AfterTool-edit",
    "copilot": "postToolUse-edit",
}


@pytest.mark.parametrize("agent", AFTER_EDITS)
def test_an_agents_payload_after_an_edit_starts_the_checks_in_silence(linted, home, agent):
    line = "*.txt | . | files name=lint early=yes | touch ~/ran; python3 lint.py\n"
    begin(linted.commit({".doneguard.conf": line}), agent)
    start, (edit,) = CALLS[agent][0], captured(agent, AFTER_EDITS[agent])
    edit.update((key, start[key]) for key in ("session_id", "sessionId") if key in start)
    stdin = json.dumps(edit).replace(SHOP, str(linted.root))
    done = linted.write({"a.txt": "good\n"}).run("hook", "early", "--agent", agent, stdin=stdin)
    assert (done.returncode, done.stderr, shape(done.stdout)) == (0, "", REPLIES[agent][2])
    wait_for((home / "ran").exists)


@pytest.mark.parametrize("agent", CALLS)
def test_an_agent_gets_its_own_form_of_a_block_a_note_and_an_allow(linted, agent):
    block, note, allow = REPLIES[agent]
    go_on = [{"continue": True}] if agent == "cursor" else []
    assert all(shape(output) in ([], allow, go_on) for output in begin(linted, agent))
    output = call(linted.write({"a.txt": 'BAD <"é"> \\ TEXT EVENT\n'}), agent, "verify")
    assert shape(output) == block
    assert json.dumps('a.txt:1: BAD <"é"> \\ TEXT EVENT')[1:-1] in json.dumps(json.loads(output))
    assert shape(call(linted.write({"a.txt": "better\n"}), agent, "verify")) == note
    assert shape(call(linted, agent, "verify")) == allow
    assert "passed" in linted.run("stats").stdout.splitlines()[-1]


@pytest.mark.parametrize("agent", CALLS)
def test_without_a_flag_the_payload_tells_who_calls(linted, agent):
    linted.write({"a.txt": "BAD\n"})
    output = call(
        linted,
        agent,
        "verify",
        flag="",
        env={"CLAUDE_PROJECT_DIR": str(linted.root), "CLAUDECODE": "1"},
    )
    assert shape(output) == REPLIES[agent][0]
    assert stops() == [(agent.partition("-")[0], "block")]


@pytest.mark.parametrize(
    "variable", ["COPILOT_CLI", "DEVIN_PROJECT_DIR", "CURSOR_PROJECT_DIR", "GEMINI_PROJECT_DIR"]
)
def test_a_variable_from_an_outer_agent_does_not_hide_claude_code(linted, variable):
    output = call(
        linted.write({"a.txt": "BAD\n"}), "claude", "verify", env={variable: str(linted.root)}
    )
    assert (shape(output), stops()) == (BLOCK, [("claude", "block")])


@pytest.mark.parametrize("agent", ["cursor", "devin", "openhands"])
def test_the_project_is_found_when_the_hook_runs_somewhere_else(linted, home, agent):
    stdin = json.dumps(CALLS[agent][2]).replace(SHOP, str(linted.root))
    env = {"DEVIN_PROJECT_DIR": str(linted.root)} if agent == "devin" else {}
    done = linted.write({"a.txt": "BAD\n"}).run(
        "verify", "--agent", agent, stdin=stdin, cwd=home, env=env
    )
    assert "a.txt:1: BAD" in done.stdout


def test_cursor_checks_every_root_of_a_workspace(linted, tmp_path):
    other = Project(tmp_path.resolve() / "other").write(
        {".doneguard.conf": linted.read(".doneguard.conf")}
    )
    roots = {"workspace_roots": [str(other.root), str(linted.root)]}
    call(linted, "cursor", "start", **roots)
    assert "a.txt:1: BAD" in call(linted.write({"a.txt": "BAD\n"}), "cursor", "verify", **roots)


@pytest.mark.parametrize(
    "agent, fields",
    [
        ("cursor", {"status": "aborted"}),
        ("cursor", {"status": "error"}),
        ("copilot", {"stopReason": "error"}),
        ("claude", {"permission_mode": "plan"}),
        ("droid", {"permission_mode": "spec"}),
    ],
)
def test_an_unfinished_turn_is_not_sent_back_and_its_changes_stay_pending(linted, agent, fields):
    begin(linted, agent)
    assert (
        shape(call(linted.write({"a.txt": "BAD\n"}), agent, "verify", **fields))
        == REPLIES[agent][2]
    )
    call(linted, agent, "hook prompt")
    assert "a.txt:1: BAD" in call(linted.write({"b.txt": "more\n"}), agent, "verify")


@pytest.mark.parametrize("agent", ["gemini", "qwen", "copilot", "copilot-claude-hooks", "cursor"])
def test_our_own_block_text_as_a_prompt_does_not_reset_the_attempts(linted, agent):
    begin(linted, agent)
    linted.write({"a.txt": "BAD\n"})
    for _ in range(3):
        reply = json.loads(call(linted, agent, "verify"))
        call(linted, agent, "hook prompt", prompt=reply.get("reason") or reply["followup_message"])
    call(linted, agent, "verify")
    assert [result for _, result in stops()] == ["block", "block", "block", "released"]


@pytest.mark.parametrize("active", [False, True])
def test_the_attempts_depend_neither_on_the_loop_flag_nor_on_a_prompt_after_a_tool(linted, active):
    begin(linted, "qwen")
    linted.write({"a.txt": "BAD\n"})
    for _ in range(4):
        call(linted, "qwen", "hook prompt", prompt="")
        call(linted, "qwen", "verify", stop_hook_active=active)
    assert [result for _, result in stops()] == ["block", "block", "block", "released"]


def counting(project, home, wait=""):
    """Make the check count its runs, and return a function that reads the count."""
    project.commit(
        {
            ".doneguard.conf": (
                f"*.txt | . | files name=lint | echo >> {home}/runs; {wait} python3 lint.py\n"
            )
        }
    )
    (home / "runs").touch()
    return lambda: (home / "runs").read_text().count("\n")


def test_two_hooks_for_one_stop_are_one_run_and_one_attempt(linted, home):
    runs, same = counting(linted, home), {"sessionId": "s1", "session_id": "s1"}
    for attempt in range(1, 5):
        linted.write({"a.txt": f"BAD {attempt}\n"})
        first, second = (
            call(linted, agent, "verify", **same) for agent in ("copilot", "copilot-claude-hooks")
        )
        assert first == second
    assert [result for _, result in stops()] == ["block", "block", "block", "released"]
    assert runs() <= 5  # four stops, and the old state once


def test_another_hook_after_an_edit_is_a_new_stop(linted):
    same = {"sessionId": "s1", "session_id": "s1"}
    assert shape(call(linted.write({"a.txt": "better\n"}), "copilot", "verify", **same)) != BLOCK
    assert (
        shape(call(linted.write({"a.txt": "BAD\n"}), "copilot-claude-hooks", "verify", **same))
        == BLOCK
    )


def test_calls_that_overlap_are_one_run_and_a_later_call_is_a_new_attempt(linted, home):
    runs = counting(linted, home, f"until [ -e {home}/go ]; do sleep 0.05; done;")
    linted.write({"new.txt": "BAD\n"})
    (home / "payload").write_text(json.dumps({"session_id": "s1", "cwd": str(linted.root)}))

    def launch():
        with open(home / "payload") as stdin:
            return subprocess.Popen(
                ["doneguard", "verify"], stdin=stdin, stdout=subprocess.PIPE, text=True
            )

    first = launch()
    wait_for(runs)
    (fired,) = state().glob("*/trees/*/fired/claude")
    fired.unlink()
    second = launch()
    wait_for(fired.exists)
    (home / "go").touch()
    assert first.communicate()[0] == second.communicate()[0]
    assert (runs(), stops()) == (1, [("claude", "block")])
    assert "(attempt 2)" in linted.blocked()


def hooked_with_timeout(project, agent, key, value):
    """Hook an agent, then change the timeouts in its settings. None takes them out."""
    project.run("init", agent)

    def edited(entry):
        others = {name: item for name, item in entry.items() if name != key}
        return {**others, key: value} if key in entry and value else others

    path = doneguard.AGENTS[agent].settings[0].path
    project.write({path: json.dumps(json.loads(project.read(path), object_hook=edited))})


@pytest.mark.parametrize(
    "agent, key, value, limit",
    [
        ("claude", "timeout", 90, 90),
        ("claude", "timeout", None, 600),
        ("codex", "timeout", 600, 600),
        ("gemini", "timeout", 600000, 600),
        ("gemini", "timeout", None, 60),
        ("copilot", "timeoutSec", 45, 45),
        ("copilot", "timeoutSec", None, 30),
        ("droid", "timeout", None, 60),
        ("qwen", "timeout", 600000, 60),
        ("qwen", "timeout", 600, 60),
        ("qwen", "timeout", 20, 20),
        ("qwen", "timeout", 20000, 20),
        ("goose", "timeout", None, 30),
    ],
)
def test_the_deadline_is_somewhat_before_the_timeout_that_the_agent_applies(
    linted, agent, key, value, limit
):
    hooked_with_timeout(linted, agent, key, value)
    row = doneguard.AGENTS[agent]
    assert limit / 2 <= doneguard.seconds_allowed(row, row, str(linted.root), "stop") <= limit - 4


@pytest.mark.parametrize("agent, value", [("claude", 4), ("qwen", 4000)])
def test_a_check_that_outlasts_the_deadline_is_a_visible_skip(linted, agent, value):
    hooked_with_timeout(linted, agent, "timeout", value)
    linted.commit({".doneguard.conf": "*.txt | . | command name=slow | sleep 200\n"})
    note = json.loads(call(linted.write({"a.txt": "more\n"}), agent, "verify"))["systemMessage"]
    assert "slow skipped" in note and "✓" not in note


@pytest.mark.parametrize(
    "words",
    [
        "verify --bogus",
        "verify --agent",
        "verify --agent nobody",
        "verify extra",
        "start -x",
        "hook",
        "hook nothing",
    ],
)
def test_a_wrong_hook_command_exits_0_and_tells_the_person(linted, words):
    reply = linted.write({"a.txt": "BAD\n"}).hook(*words.split())
    assert list(reply) == ["systemMessage"] and words in reply["systemMessage"]


@pytest.mark.parametrize(
    "words", ["--bogus --agent cursor", "--agent cursor --bogus", "--agent=Cursor --bogus"]
)
def test_a_wrong_flag_is_answered_in_the_protocol_of_the_named_agent(linted, words):
    assert linted.hook("verify", *words.split(), cursor_version="3.0") == {}


@pytest.mark.parametrize(
    "stdin",
    [
        "",
        "not JSON",
        "[]",
        '{"cwd": ',
        '{"session_id": 7, "cwd": ["x"], "status": {}}',
        '{"cwd": "/no/such/folder"}',
    ]
    + [
        '{"cwd": "a\\u0000b", "session_id": "../\\ud800"}',
        '{"workspace_roots": [null, 3]}',
        "\ufeff{}",
    ],
)
def test_a_strange_payload_still_gets_the_current_folder_checked(linted, stdin):
    done = linted.write({"a.txt": "BAD\n"}).run("verify", stdin=stdin)
    assert (done.returncode, done.stderr, shape(done.stdout)) == (0, "", BLOCK)


def test_a_hook_answers_although_its_input_is_never_closed(linted):
    linted.write({"a.txt": "BAD\n"})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["doneguard", "verify"], cwd=linted.root, **pipes) as hook:
        print('{"session_id": "s1"}', file=hook.stdin, flush=True)
        assert (hook.wait(60), shape(hook.stdout.read())) == (0, BLOCK)


def test_gemini_is_not_blocked_when_doneguard_is_missing(linted, tmp_path):
    linted.run("init", "gemini")
    command = json.loads(linted.read(".gemini/settings.json"))["hooks"]["AfterAgent"][0]["hooks"][
        0
    ]["command"]
    done = subprocess.run(
        command, shell=True, env={"PATH": str(tmp_path)}, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr, shape(done.stdout)) == (0, "", NOTE)


# Stand-in hosts for the plugins. Each defines start() and stop(status), which gives the text that
# sends the agent back.
HOSTS = {
    "amp": """
        const on = {}, thread = { id: "T-1" }
        plugin.default({ on: (name, handler) => (on[name] = handler) })
        const start = () => on["session.start"]({ thread })
        const stop = async (status = "done") => {
          const reply = await on["agent.end"]({ thread, status, messages: [] })
          return reply?.action === "continue" ? reply.userMessage : reply
        }""",
    "pi": """
        const on = {}, ctx = { cwd: process.cwd(), \
sessionManager: { getSessionId: () => "p1" }, ui: { notify } }
        plugin.default({ on: (name, handler) => (on[name] = handler) })
        const start = () => on.session_start({ reason: "startup" }, ctx)
        const stop = async (outcome = "completed") => {
          const reply = await on.agent_before_settle({ outcome, entries: [] }, ctx)
          return reply?.continue ? reply.entries[0].content : reply
        }""",
    "opencode": """
        const sent = [], sessionID = "ses_1"
        const chat = (parts) => hooks["chat.message"]({ sessionID }, { message: {}, parts })
        const session = { prompt: ({ body }) => (sent.push(body.parts[0].text), chat(body.parts)) }
        const client = { session, tui: { showToast: async ({ body }) => notify(body.message) } }
        const hooks = await plugin.Doneguard({ client, directory: process.cwd() })
        const emit = (type, more) => \
hooks.event({ event: { type, properties: { sessionID, ...more } } })
        const start = async () => {
          await emit("session.created", { info: { id: sessionID } })
          await chat([{ text: "Make the change." }])
        }
        const stop = async (status) => {
          if (status) await emit("session.error")
          await emit("session.idle")
          return sent.pop()
        }""",
}


def hosted(project, agent, script, path=None):
    """Run a script against the plugin that `init` wrote.

    Returns what it passed to say(), and the notes.
    """
    project.run("init", agent)
    (project.root.parent / "plugin.mjs").write_text(
        project.read(doneguard.AGENTS[agent].settings[0].path)
    )
    (project.root.parent / "host.mjs").write_text(f"""
        import * as plugin from "./plugin.mjs"
        import {{ writeFileSync as write }} from "node:fs"
        const said = [], notes = [], say = (text) => said.push(text ?? ""), \
notify = (text) => notes.push(text)
        process.env.PATH = {json.dumps(path or os.environ["PATH"])}
        {HOSTS[agent]}
        {script}
        console.log(JSON.stringify([said, notes]))""")
    return json.loads(project.sh("node ../host.mjs"))


@pytest.mark.needs("node")
@pytest.mark.parametrize("agent", HOSTS)
def test_a_plugin_sends_the_agent_back_until_the_fix(linted, agent):
    script = (
        'await start(); for (const text of ["BAD", "better"]) { write("a.txt", text); '
        "say(await stop()) }"
    )
    (blocked, allowed), notes = hosted(linted, agent, script)
    assert "a.txt:1: BAD" in blocked and allowed == ""
    assert [note[:17] for note in notes] == ["doneguard: ✓ lint"] * (agent != "amp")
    assert stops() == [(agent, "block"), (agent, "pass")]


@pytest.mark.needs("node")
@pytest.mark.parametrize(
    "agent, status",
    [
        ("amp", "cancelled"),
        ("amp", "error"),
        ("pi", "aborted"),
        ("pi", "error"),
        ("opencode", "error"),
    ],
)
def test_a_plugin_does_not_send_back_an_unfinished_turn(linted, agent, status):
    assert hosted(
        linted, agent, f'await start(); write("a.txt", "BAD"); say(await stop("{status}"))'
    ) == [[""], []]


@pytest.mark.needs("node")
def test_opencode_is_not_sent_back_when_idle_fires_twice_after_an_abort(linted):
    script = 'await start(); write("a.txt", "BAD"); say(await stop("error")); say(await stop())'
    assert hosted(linted, "opencode", script) == [["", ""], []]


@pytest.mark.needs("node")
def test_opencode_is_sent_back_once_when_idle_fires_twice(linted):
    script = (
        'await start(); write("a.txt", "BAD"); (await Promise.all([stop(), stop()])).forEach(say)'
    )
    said, _ = hosted(linted, "opencode", script)
    assert sorted("a.txt:1: BAD" in text for text in said) == [False, True]


@pytest.mark.needs("node")
def test_an_opencode_subagent_is_not_sent_back(linted):
    created = 'await emit("session.created", { info: { id: sessionID, parentID: "ses_0" } })'
    assert hosted(linted, "opencode", f'{created}; write("a.txt", "BAD"); say(await stop())') == [
        [""],
        [],
    ]


@pytest.mark.needs("node")
@pytest.mark.parametrize("agent", HOSTS)
def test_a_plugin_lets_the_agent_go_when_doneguard_is_missing(linted, tmp_path, agent):
    said, notes = hosted(
        linted, agent, 'await start(); write("a.txt", "BAD"); say(await stop())', str(tmp_path)
    )
    assert said == [""] and [note[:21] for note in notes] == ["doneguard did not run"] * (
        agent != "amp"
    )


def test_a_hook_timeout_that_stands_for_never_still_gets_the_work_checked(linted):
    assert "a.txt:1: BAD" in with_stop_timeout(linted, 99_999_999_999).write(BAD).blocked()
