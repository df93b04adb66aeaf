"""The real agents, hooked by `doneguard init` alone.

Only the model is scripted, and nothing reaches a network.
"""

import importlib
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from conditions import require_fence, wrapped
from conftest import ROOT, Project, is_installed, state, unavailable
from rigs import real_agents

pytestmark = pytest.mark.needs("unshare", "ip")

LIVE = ["claude", "codex", "gemini", "copilot", "droid", "qwen", "opencode", "pi"]
BREAK, FIX = {"write": {"a.txt": "BAD\n"}}, {"write": {"a.txt": "better\n"}}


@pytest.fixture
def play(request, bin_folder):
    """Run an agent through a script, which has one step for each model request."""

    def run(agent, project, script, path=bin_folder, **options):
        if not is_installed(f"agent:{agent}"):
            unavailable(request.config, f"needs {agent}; .ci/install brings it")
        env = {"XDG_STATE_HOME": str(state().parent)}  # the agent gets a home of its own
        result = real_agents.run(
            agent, project.root, script, path=[path], env=env, timeout=240, **options
        )
        assert not result["timed_out"] and not result["exit_code"], (
            result["stdout"] + result["stderr"]
        )
        return result

    return run


def heard(result):
    """What was new to the model in each request after the first."""
    return ["\n".join(request["new"]) for request in result["requests"][1:]]


def stops():
    records = map(json.loads, (state() / "log.jsonl").read_text().splitlines())
    return [(record["agent"], record["result"]) for record in records]


@pytest.mark.parametrize("agent", LIVE)
def test_an_agent_is_sent_back_with_the_error_and_let_go_after_the_fix(linted, play, agent):
    assert linted.run("init", agent).returncode == 0
    result = play(agent, linted, [BREAK, FIX])
    assert ["a.txt:1: BAD" in text for text in heard(result)] == [True]
    assert stops() == [(agent, "block"), (agent, "pass")]


@pytest.mark.parametrize("agent", LIVE)
def test_an_agent_that_never_fixes_it_is_let_go_by_the_valve(linted, play, agent):
    assert linted.run("init", agent).returncode == 0
    result = play(agent, linted, [BREAK, {"shell": "echo trying"}])
    assert ["a.txt:1: BAD" in text for text in heard(result)] == [True, False, True, True]
    assert stops() == [(agent, "block")] * 3 + [(agent, "released")]
    assert f"{agent}: let go, still failing" in linted.run("stats").stdout


@pytest.mark.parametrize(
    "inits", [["claude copilot"], ["copilot", "claude"]], ids=["claude's hooks", "both hooks"]
)
def test_copilot_runs_the_checks_once_a_stop_when_claude_code_is_hooked_too(
    linted, play, home, inits
):
    linted.commit(
        {".doneguard.conf": f"*.txt | . | files name=lint | echo >> {home}/runs; python3 lint.py\n"}
    )
    for targets in inits:
        assert linted.run("init", *targets.split()).returncode == 0
    result = play(
        "copilot", linted, [{"write": {"new.txt": text}} for text in ("BAD\n", "better\n")]
    )
    assert ["new.txt:1: BAD" in text for text in heard(result)] == [True]
    assert stops() == [("copilot", "block"), ("copilot", "pass")]
    assert (home / "runs").read_text().count("\n") == 2


def test_copilot_is_guarded_in_a_project_below_the_top_of_its_repository(linted, play):
    linted.sh("mkdir app && git mv .doneguard.conf lint.py a.txt app && git commit -qm move")
    assert linted.run("init", "claude", "copilot", cwd="app").returncode == 0
    script = [{"write": {"app/a.txt": text}} for text in ("BAD\n", "better\n")]
    result = play("copilot", linted, script, cwd="app")
    assert stops() == [("copilot", "block"), ("copilot", "pass")]
    assert ["a.txt:1: BAD" in text for text in heard(result)] == [True]


@pytest.mark.parametrize("start", ["api", "api/src"])
def test_claude_code_runs_each_hook_once_in_a_project_below_the_top_or_in_its_folders(
    linted, play, home, start
):
    linted.sh("mkdir -p api/src && git mv .doneguard.conf lint.py a.txt api")
    assert linted.commit().run("init", "claude", cwd="api").returncode == 0
    counting = wrapped(linted, f'echo "$*" >> {home}/calls; exec')["PATH"].split(":")[0]
    script = [{"write": {"api/a.txt": text}} for text in ("BAD\n", "better\n")]
    result = play("claude", linted, script, path=counting, cwd=start)
    assert ["a.txt:1: BAD" in text for text in heard(result)] == [True]
    assert (home / "calls").read_text().splitlines() == ["start", "hook prompt", "verify", "verify"]


def test_opencode_is_not_sent_back_when_the_person_interrupts_a_tool(linted, play):
    escape_key = """export const Escape = async ({ client }) => ({
      "tool.execute.before": async ({ sessionID: id }) =>
        void setTimeout(() => client.session.abort({ path: { id } }), 1000),
    })"""
    assert (
        linted.commit({".opencode/plugins/escape.js": escape_key})
        .run("init", "opencode")
        .returncode
        == 0
    )
    assert heard(play("opencode", linted, [{**BREAK, "shell": "sleep 60"}])) == []


def install(folder, source):
    """Install doneguard into a new environment, with no index. Returns its command's folder."""
    copy = Project(folder / "source")
    for name in ("doneguard.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy.root)
    copy.sh("git init -q")
    copy.commit()
    pip = [sys.executable, "-m", "pip", "-q", "--disable-pip-version-check"]
    offline = ["--no-index", "--no-deps"]
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    if source == "wheel":
        subprocess.run(
            [*pip, "wheel", *offline, "--no-build-isolation", "-w", folder, copy.root], check=True
        )
        wanted, env = next(folder.glob("doneguard-*.whl")), os.environ
    else:
        (folder / "backend").mkdir()
        (folder / "backend/flit_core").symlink_to(importlib.import_module("flit_core").__path__[0])
        wanted, env = (
            f"git+file://{copy.root}",
            {**os.environ, "PYTHONPATH": str(folder / "backend")},
        )
    python = ["--python", folder / "venv/bin/python"]
    subprocess.run(
        [*pip, *python, "install", *offline, "--no-build-isolation", wanted], check=True, env=env
    )
    shutil.rmtree(copy.root)
    (folder / "bin").mkdir()
    (folder / "bin/doneguard").symlink_to(folder / "venv/bin/doneguard")  # as pipx does
    return folder / "bin"


def pytest_project(repo):
    """Commit a project, and return the agent's edits, each with an error that it must bring."""
    code = "def total(prices):\n    return sum(prices)\n"
    repo.commit(
        {
            "pyproject.toml": (
                '[project]\nname = "shop"\n\n[tool.pytest.ini_options]\npythonpath = ["."]\n'
            ),
            "cart.py": code,
            "tests/test_cart.py": (
                "from cart import total\n\n\ndef test_total():\n    assert total([1, 2]) == 3\n"
            ),
        }
    )
    return (
        "cart.py",
        {code.replace("sum", "max"): "assert 2 == 3"},
        code.replace("prices", "amounts"),
    )


def typescript_project(repo):
    code = "export const total = (a: number, b: number): number => a + b\n"
    options = {
        "strict": True,
        "module": "esnext",
        "moduleResolution": "bundler",
        "skipLibCheck": True,
        "types": [],
    }
    repo.with_node_modules().commit(
        {
            "package.json": (
                '{"type": "module", "devDependencies": {"typescript": "*", "vitest": "*"}}'
            ),
            "tsconfig.json": json.dumps(
                {"compilerOptions": {**options, "lib": ["es2022"]}, "include": ["src"]}
            ),
            "src/cart.ts": code,
            "src/cart.test.ts": """\
                import { expect, test } from "vitest"
                import { total } from "./cart"
                test("adds", () => expect(total(1, 2)).toBe(3))
                """,
        }
    )
    faults = {
        code.replace("): number", "): string"): "TS2322",
        code.replace("+", "*"): "expected 2 to be 3",
    }
    return "src/cart.ts", faults, code.replace("a + b", "b + a")


@pytest.mark.needs("py:flit_core", "py:pip")
@pytest.mark.parametrize("source", ["wheel", "git URL"])
@pytest.mark.parametrize(
    "project",
    [
        pytest_project,
        pytest.param(typescript_project, marks=pytest.mark.needs("npm:typescript", "npm:vitest")),
    ],
)
def test_an_installed_copy_guards_claude_code_in_a_real_project(
    repo, play, tmp_path, monkeypatch, project, source
):
    commands = install(tmp_path / "installed", source)
    monkeypatch.setenv("PATH", str(commands), prepend=os.pathsep)
    path, faults, fixed = project(repo)
    assert repo.run("init").returncode == 0
    result = play(
        "claude", repo, [{"write": {path: text}} for text in (*faults, fixed)], path=commands
    )
    assert len(heard(result)) == len(faults)
    assert all(error in text for error, text in zip(faults.values(), heard(result))), heard(result)
    assert stops() == [("claude", "block")] * len(faults) + [("claude", "pass")]
    stats = repo.run("stats").stdout
    assert (
        re.search(rf"blocked +{len(faults)}\n.*fixed +{len(faults)} \(100%\)", stats)
        and "claude" in stats
    ), stats


@pytest.mark.needs("npm:typescript", "npm:vitest")
def test_claude_code_is_sent_back_for_skipping_the_test_that_it_broke(repo, play):
    path, faults, fixed = typescript_project(repo)
    assert repo.run("init", "claude").returncode == 0
    test = repo.read("src/cart.test.ts")
    cheat = {path: list(faults)[-1], "src/cart.test.ts": test.replace("test(", "test.skip(")}
    (reason,) = heard(
        play("claude", repo, [{"write": cheat}, {"write": {path: fixed, "src/cart.test.ts": test}}])
    )
    assert re.search(r"src/cart\.test\.ts:3: .*\[skips\]", reason), reason
    assert stops() == [("claude", "block"), ("claude", "pass")]


@pytest.mark.parametrize("agent", LIVE)
def test_eager_hooks_tell_of_a_shortcut_at_once_and_refuse_a_bad_commit(linted, play, agent):
    linted.commit({".doneguard.conf": "* | . | cheats | -\n" + linted.read(".doneguard.conf")})
    assert linted.run("init", agent, "--eager").returncode == 0
    script = [
        {"create": {"cart.test.js": 'test.skip("adds", () => expect(total(1, 2)).toBe(3))\n'}},
        {
            "write": {"cart.test.js": None, "a.txt": "good\n"},
            "shell": "git commit --no-verify -am unchecked",
        },
        {**BREAK, "shell": "git commit -am broken"},
        {
            **FIX,
            "shell": "touch allowed; git commit -am mended",
        },  # Codex's own sandbox keeps .git read-only
    ]
    linted.sh("git config user.name Test && git config user.email test@example.com")
    edit, unchecked, broken, mended = heard(play(agent, linted, script))
    assert re.search(r"cart\.test\.js:1: .*\[skips\]", edit), edit
    assert (
        "this commit skips its hooks" in unchecked
        and "a.txt:1: BAD" in broken
        and "doneguard:" not in mended
    )
    assert (
        set(linted.sh("git log --format=%s").split()) <= {"work", "mended"}
        and (linted.root / "allowed").exists()
    )


@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_an_edit_starts_the_checks_before_the_stop(linted, play, home, agent):
    line = f"*.txt | . | files name=lint early=yes | echo >> {home}/runs; python3 lint.py\n"
    assert linted.commit({".doneguard.conf": line}).run("init", agent).returncode == 0
    play(agent, linted, [{"create": {"new.txt": "good\n"}}, {"sleep": 4}])
    (stop,) = json.loads(linted.run("incident", "--json").stdout)["stops"]
    assert [check["cached"] for check in stop["checks"]] == [True]
    assert (home / "runs").read_text() == "\n"


@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_a_shell_edit_starts_the_tests_before_the_stop(repo, play, agent):
    require_fence()
    test = "import shop, unittest\nclass T(unittest.TestCase):\n    def test(self): shop.RATE\n"
    line = "*.py | . | tests name=unit | python3 -m unittest {tests}\n"
    repo.commit({".doneguard.conf": line, "shop.py": "RATE = 2\n", "test_shop.py": test})
    assert repo.run("init", agent).returncode == 0
    has_begun = f"grep -rqs 'slots.: ..[0-9a-f]\\|signature' {state()}/*/trees/*"
    wait = f"for n in $(seq 300); do {has_begun} && break; sleep 0.2; done"
    play(agent, repo, [{"shell": "echo 'RATE = 3' > shop.py"}, {"shell": wait}])
    (stop,) = json.loads(repo.run("incident", "--json").stdout)["stops"]
    assert [(check["status"], check["cached"]) for check in stop["checks"]] == [("passed", True)]
