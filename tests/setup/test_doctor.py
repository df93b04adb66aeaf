"""`doctor`: what each line and hook needs, what is missing, and the command that mends it."""

import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler
from socketserver import TCPServer

import pytest
from conftest import ROOT, state

import doneguard

CONFIG = ".doneguard.conf"
NEWER = (
    '<a href="/doneguard-99.9.0.tar.gz">x</a> <a href="/doneguard-99.10.0-py3-none-any.whl">x</a>'
)


class Index(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        self.wfile.write(self.server.answer.encode())


@pytest.fixture(autouse=True)
def index(monkeypatch):
    """A package index on the loopback address, and the only one that these tests can ask."""
    with TCPServer(("127.0.0.1", 0), Index) as server:
        server.asked, server.answer = [], ""
        monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{server.server_address[1]}/simple/")
        monkeypatch.setenv("no_proxy", "*")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def row(output, subject):
    """A subject's line, with the remedy below it."""
    return next(
        line
        for line in output.replace("\n    ", " ").splitlines()
        if line[2:].startswith(subject + " ")
    )


def installed_doctor(project, *records):
    """Run a copy with an installer's records beside it, and return its line about the version."""
    site = project.root.parent / "site"
    project.write(
        {f"../site/doneguard-{doneguard.__version__}.dist-info/{name}": "{}" for name in records}
    )
    shutil.copy(ROOT / "doneguard.py", site)
    argv = [sys.executable, site / "doneguard.py", "doctor"]
    done = subprocess.run(argv, cwd=project.root, capture_output=True, encoding="utf-8")
    assert done.stderr == ""
    return row(done.stdout, "version")


def test_a_healthy_project_passes_and_no_check_is_run(linted):
    linted.write({CONFIG: "*.txt | . | command name=c | touch ran\n"}).run("init", "claude", "git")
    done = linted.run("doctor")
    assert done.returncode == 0 and "✗" not in done.stdout and not (linted.root / "ran").exists()
    assert [
        row(done.stdout, subject)[0] for subject in ("c", "Claude Code", "git hook", "doneguard")
    ] == ["✓"] * 4


@pytest.mark.parametrize(
    ("line", "files", "missing", "remedy"),
    [
        (". | files name=c | no-such-tool", [], "no-such-tool", "install no-such-tool"),
        (
            ". | files name=c | A=1 .venv/bin/ruff check",
            [],
            ".venv/bin/ruff",
            ".venv/bin/python -m pip install ruff",
        ),
        (". | files name=c | npx --no -- eslint", ["package.json"], "eslint", "npm install"),
        (
            ". | files name=c | npx --no -- eslint",
            ["package.json", "pnpm-lock.yaml"],
            "eslint",
            "pnpm install",
        ),
        (
            ". | files name=c | npx --no -- eslint",
            ["package.json", "bun.lock"],
            "eslint",
            "bun install",
        ),
        (
            "@pkg | files name=c | npx --no -- tsc",
            ["w/pkg", "w/yarn.lock", "w/a.txt"],
            "tsc",
            "cd w && yarn install",
        ),
        ("gone | files name=c | cat", [], "gone", CONFIG),
    ],
)
def test_what_a_line_lacks_and_what_mends_it(folder, line, files, missing, remedy):
    done = folder.write(
        {CONFIG: f"*.txt | {line}\n", "a.txt": "", **dict.fromkeys(files, "{}")}
    ).run("doctor")
    state, _, how = row(done.stdout, "c").partition("To mend it: ")
    assert done.returncode == 1 and state[0] == "✗" and missing in state and remedy in how


def test_a_module_that_python_lacks_is_not_reported_as_found(folder):
    folder.write({CONFIG: "*.py | . | tests | .venv/bin/python -m pytest {tests}\n", "a.py": ""})
    folder.sh("python3 -m venv --without-pip .venv")
    said = row(folder.run("doctor").stdout, "pytest")
    assert said[0] == "✗" and ".venv/bin/python -m pip install pytest" in said


def test_globs_that_match_nothing_are_pointed_out(folder):
    assert "no file matches" in row(
        folder.write({CONFIG: "*.pyy | . | files | cat\n"}).run("doctor").stdout, "cat"
    )


def test_a_hook_goes_from_missing_to_never_fired_to_fired(linted, home):
    (home / ".claude").mkdir()
    done = linted.run("doctor")
    assert done.returncode == 1 and "doneguard init claude" in row(done.stdout, "Claude Code")
    linted.run("init", "claude")
    assert "never fired" in row(linted.run("doctor").stdout, "Claude Code")
    linted.stop()
    assert "last fired" in row(linted.run("doctor").stdout, "Claude Code")


@pytest.mark.parametrize("name", doneguard.AGENTS)
def test_each_installed_hook_is_shown_to_block_and_leaves_no_trace(linted, name):
    linted.run("init", name)
    said = row(linted.run("doctor").stdout, doneguard.AGENTS[name].title)
    assert "blocks a planted failure; hooked, never fired" in said
    assert not (state() / "log.jsonl").exists()


@pytest.mark.parametrize(
    "command, cause",
    [("/gone/doneguard verify", "not found"), ("doneguard verify >/dev/null", "said nothing")],
)
def test_a_hook_that_can_not_block_is_named(linted, command, cause):
    linted.run("init", "claude")
    settings = ".claude/settings.local.json"
    linted.write({settings: linted.read(settings).replace("doneguard verify", command)})
    done = linted.run("doctor")
    said = row(done.stdout, "Claude Code")
    assert done.returncode == 1 and "let a planted failure through" in said and cause in said


def test_a_check_that_every_recent_stop_skipped_is_named(linted):
    linted.commit({CONFIG: "*.txt | . | command name=c | ! grep -q x a.txt || gone\n"})
    linted.start()
    for text in ("x", "xx"):
        linted.write({"a.txt": text}).allowed()
    assert "skipped at each of its last 2 stops" in linted.run("doctor").stdout
    linted.write({"a.txt": "good"}).allowed()
    assert "skipped at each" not in linted.run("doctor").stdout


def test_it_says_when_the_hooks_could_not_find_doneguard(folder):
    argv = [sys.executable, ROOT / "doneguard.py", "doctor"]
    env = {"PATH": str(folder.root), "HOME": str(folder.root.parent / "home")}
    done = subprocess.run(
        argv, cwd=folder.write({CONFIG: ""}).root, env=env, capture_output=True, encoding="utf-8"
    )
    assert done.returncode == 1 and "not on PATH" in row(done.stdout, "doneguard")


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (f"HTTP/1.0 200 OK\r\n\r\n{NEWER}", "99.10.0 is out"),
        (
            "HTTP/1.0 200 OK\r\n\r\n"
            f"doneguard-{doneguard.__version__}.tar.gz doneguard-99.0rc1.tar.gz",
            "the newest",
        ),
        ("HTTP/1.0 503 Busy\r\n\r\n", "did not answer"),
        ("nonsense", "did not answer"),
    ],
    ids=["newer", "pre-release", "error", "not HTTP"],
)
def test_a_copy_from_an_index_asks_it_for_the_newest_version(folder, index, answer, said):
    index.answer = answer
    assert said in installed_doctor(folder.write({CONFIG: ""}), "INSTALLER")
    assert index.asked == ["/simple/doneguard/"]


def test_a_page_that_lists_no_release_is_no_proof_of_the_newest_version(folder, index):
    index.answer = "HTTP/1.0 200 OK\r\n\r\n<h1>Sign in to use this network</h1>"
    assert "the newest" not in installed_doctor(folder.write({CONFIG: ""}), "INSTALLER")


def test_a_copy_from_a_checkout_or_a_url_asks_nobody(folder, index):
    assert "not from a package index" in row(
        folder.write({CONFIG: ""}).run("doctor").stdout, "version"
    )
    assert "not from a package index" in installed_doctor(folder, "INSTALLER", "direct_url.json")
    assert index.asked == []


@pytest.mark.parametrize(
    "name, command, own, wanted, said",
    [
        ("node", "node --test", "v20.11.1", "22.x", "is 20 here, and 22 in CI"),
        ("node", "node --test", "v22.3.0", "22.11.0", ""),
        ("python", "pytest", "Python 3.9.6", "3.10", "is 3.9 here, and 3.10 in CI"),
        ("python", "pytest", "Python 3.9.6", "3.x", ""),
    ],
)
def test_a_runtime_that_ci_has_in_another_version_is_named(repo, name, command, own, wanted, said):
    workflow = f"""
        on: push
        jobs:
          test:
            runs-on: ubuntu-latest
            steps:
              - uses: actions/setup-{name}@v5
                with:
                  {name}-version: "{wanted}"
              - run: {command}
    """
    repo.write(
        {CONFIG: f"* | . | tests name=t | {command}\n", ".github/workflows/ci.yml": workflow}
    )
    repo.write({f"../bin/{one}": f"#!/bin/sh\necho {own}\n" for one in ("node", "python3")})
    repo.sh("chmod +x ../bin/*")
    done = repo.run("doctor", env={"PATH": f"{repo.root.parent}/bin:{os.environ['PATH']}"})
    assert re.findall(rf"(?m)^[^✓✗] {name} +(.*)", done.stdout) == [said] * bool(said)
