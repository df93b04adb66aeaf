"""The shared fixtures: a throwaway home, a real repository, and the real program run in it."""

import functools
import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
from rigs import real_agents

ROOT = Path(__file__).resolve().parent.parent
MODULES = ROOT / "tests/tools/node_modules"
PAYLOADS = ROOT / "tests/payloads"
DEBIAN_JARS = Path("/usr/share/maven-repo")
OPTIONS = {}  # this run's, for the code that has no `request`
# Slow repeats, for one more tool or agent, of what the other cases of a test show.
SWEEP = (
    r"(by_the_valve|refuse_a_bad_commit|agent_is_hooked_and_when.*)\[(?!claude|codex)",
    r"shown_to_block_and_leaves_no_trace\[(?!claude|codex|gemini|cursor|opencode)",
    r"test_opencode_is_not_sent_back|let_go_after_the_fix\[opencode",
    r"in_a_real_project\[(typescript|pytest_project-git URL)",
    r"test_runners\.py.*\[(tap|ava|uvu)\b",
    r"machine_is_green\[(poetry|pip|pnpm)",
    r"leads_elsewhere\[.*tsc5|needs_its_migration\[alembic",
    r"added_one_is_new\[(maven|vue-tsc|pyright)|(gets_no_tick|that_says_so)\[maven",
    r"test_gradle_with_no_tests|changes_no_file\[(xo|svelte)|adds_to_the_slices\[passing",
    r"all_after_a_deletion\[jest|not_locked_blocks_offline\[(poetry|pnpm)",
    r"nothing_is_left_of_a_server\[(failure|timeout)|keeps_the_projects_settings\[.*config\.c?js-",
    r"goes_again\[.*-(with|over)-|only_warns_of_hides_no_result\[dropped",
)


def pytest_addoption(parser):
    parser.addoption(
        "--all",
        action="store_true",
        help="fail a test whose tool is missing, instead of skipping it",
    )
    parser.addoption(
        "--core",
        action="store_true",
        help="leave out every test that needs more than Python and git",
    )
    parser.addoption(
        "--sweep",
        action="store_true",
        help="also run the slow repeats of a test for further tools and agents",
    )
    parser.addoption(
        "--passed",
        type=Path,
        metavar="FILE",
        help="leave out the tests in FILE, and add those that pass",
    )


def pytest_configure(config):
    kinds = "programs on PATH, npm:PACKAGE, py:MODULE, agent:NAME or maven:GROUP/ARTIFACT/VERSION"
    config.addinivalue_line("markers", f"needs(*tools): {kinds}")
    OPTIONS["config"] = config


@functools.cache
def has_recent_node():
    """Vitest, ava and xo crash on a Node before 22."""
    version = shutil.which("node") and subprocess.check_output(["node", "-v"], text=True)
    return bool(version) and int(version[1:].partition(".")[0]) >= 22


def is_installed(tool):
    kind, _, name = tool.rpartition(":")
    if kind == "npm":
        return (MODULES / name).exists() and has_recent_node()
    if kind == "py":
        return (
            subprocess.run([sys.executable, "-c", f"import {name}"], capture_output=True).returncode
            == 0
        )
    if kind == "agent":
        return real_agents.installed(name) and bool(real_agents.node_dir())
    if kind == "maven":  # Maven runs offline, so only this very version will do
        group, artifact, version = name.split("/")
        return DEBIAN_JARS.joinpath(
            *group.split("."), artifact, version, f"{artifact}-{version}.jar"
        ).exists()
    return bool(shutil.which(name))


def unavailable(config, reason):
    (pytest.fail if config.getoption("--all") else pytest.skip)(reason)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--core"):
        items[:] = [item for item in items if not item.get_closest_marker("needs")]
    if not config.getoption("--sweep"):
        items[:] = [item for item in items if not re.search("|".join(SWEEP), item.nodeid)]
    record = config.getoption("--passed")
    if record and record.exists():
        passed = set(record.read_text("utf-8").splitlines())
        items[:] = [item for item in items if item.nodeid not in passed]


def pytest_terminal_summary(terminalreporter, config):
    record, stats = config.getoption("--passed"), terminalreporter.stats
    if record and not hasattr(config, "workerinput"):
        broken = {report.nodeid for report in stats.get("error", [])}  # in a teardown
        passed = {report.nodeid for report in stats.get("passed", [])} - broken
        with record.open("a", encoding="utf-8") as file:
            file.writelines(f"{name}\n" for name in sorted(passed))


def pytest_runtest_setup(item):
    missing = [
        tool for mark in item.iter_markers("needs") for tool in mark.args if not is_installed(tool)
    ]
    if missing:
        unavailable(item.config, f"needs {', '.join(missing)}; .ci/install and .ci/env bring it")


@pytest.fixture(scope="session")
def bin_folder(tmp_path_factory):
    """Holds `doneguard`, started as an installed copy is: by import, with its bytecode cached."""
    folder = tmp_path_factory.mktemp("bin")
    shutil.copy(ROOT / "doneguard.py", folder)
    subprocess.run([sys.executable, "-m", "py_compile", str(folder / "doneguard.py")], check=True)
    (folder / "doneguard").write_text(
        f"#!{sys.executable}\nimport sys, doneguard\nsys.exit(doneguard.main())\n"
    )
    (folder / "doneguard").chmod(0o755)
    return folder


def installed_release(config, commit, folder, bin_folder):
    """Puts a release's `doneguard` in a folder, as bin_folder holds today's."""
    shown = subprocess.run(["git", "show", f"{commit}:doneguard.py"], cwd=ROOT, capture_output=True)
    if shown.returncode:
        unavailable(config, f"needs commit {commit}; fetch the whole history")
    (folder / "doneguard.py").write_bytes(shown.stdout)
    subprocess.run([sys.executable, "-m", "py_compile", folder / "doneguard.py"], check=True)
    shutil.copy(bin_folder / "doneguard", folder)
    return folder


@pytest.fixture(autouse=True)
def home(request, tmp_path, monkeypatch, bin_folder):
    """No test can reach the real home, its state folder, its git settings or the agents installed
    on the machine.
    """
    folder, real = tmp_path / "home", Path.home()
    folder.mkdir()
    (folder / ".gitconfig").write_text(
        "[user]\nname=Test\nemail=test@example.com\n[init]\ndefaultBranch=main\n"
    )
    for name in list(os.environ):
        if name.startswith(
            ("GIT", "DONEGUARD_", "XDG_", "CLAUDE", "PYTEST_", "PG", "VIRTUAL_ENV", "NO_COLOR")
        ):
            monkeypatch.delenv(name)
    for name, default in (
        ("RUSTUP_HOME", ".rustup"),
        ("CARGO_HOME", ".cargo"),
        ("GOCACHE", ".cache/go-build"),
    ):
        monkeypatch.setenv(name, os.environ.get(name, str(real / default)))
    monkeypatch.setenv("HOME", str(folder))
    if not request.node.get_closest_marker("needs"):  # it must not matter which plugins are here
        monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv(
        "PATH",
        os.pathsep.join([str(bin_folder), os.path.dirname(sys.executable), os.environ["PATH"]]),
    )
    return folder


@pytest.fixture
def bare_path(home, bin_folder, monkeypatch):
    """Only git and doneguard are installed, so the config depends on the project alone."""
    (home / "bin").mkdir()
    (home / "bin/git").symlink_to(shutil.which("git"))
    monkeypatch.setenv("PATH", f"{bin_folder}:{home}/bin")


class Project:
    """A folder with doneguard in it.

    The hook methods return the reply as a dict, and the others the process.
    """

    def __init__(self, root):
        self.root = root
        root.mkdir(parents=True, exist_ok=True)

    def write(self, files):
        """Write dedented texts or bytes; None deletes."""
        for name, content in files.items():
            path = self.root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if content is None:
                path.unlink()
            else:
                path.write_bytes(
                    content if isinstance(content, bytes) else textwrap.dedent(content).encode()
                )
        return self

    def read(self, name):
        return (self.root / name).read_bytes().decode()

    def sh(self, script):
        done = subprocess.run(script, shell=True, cwd=self.root, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def commit(self, files=None, message="work"):
        self.write(files or {}).sh(f"git add -A && git commit -q --allow-empty -m '{message}'")
        return self

    def with_node_modules(self):
        """Use the JavaScript tools of tests/tools as if they were installed here."""
        if not MODULES.is_dir():
            unavailable(
                OPTIONS["config"], "needs the packages of tests/tools; .ci/install brings them"
            )
        (self.root / "node_modules").mkdir()
        for package in MODULES.iterdir():
            (self.root / "node_modules" / package.name).symlink_to(package)
        return self.write({".gitignore": "node_modules\n"})

    def run(self, *args, stdin="", cwd=".", env=None):
        options = {"cwd": self.root / cwd, "env": {**os.environ, **(env or {})}, "timeout": 300}
        done = subprocess.run(
            ["doneguard", *args], input=stdin, capture_output=True, encoding="utf-8", **options
        )
        assert (
            "Traceback" not in done.stderr and "internal error" not in done.stdout + done.stderr
        ), crash_log()
        return done

    def check(self, *args, **options):
        """The JSON of `check`, with its exit code as "code" and each check also under its name."""
        done = self.run("check", "--json", *args, **options)
        assert done.stdout, done.stderr
        result = json.loads(done.stdout)
        return {
            **{check["name"]: check for check in result["checks"]},
            **result,
            "code": done.returncode,
        }

    def hook(self, *args, session="s1", cwd=".", env=None, **fields):
        payload = {"session_id": session, "cwd": str(self.root / cwd), **fields}
        done = self.run(*args, stdin=json.dumps(payload), cwd=cwd, env=env)
        assert (done.returncode, done.stderr) == (0, "")
        return json.loads(done.stdout or "{}")

    def start(self, **fields):
        return self.hook("start", **fields)

    def prompt(self, text="Make the change.", **fields):
        return self.hook("hook", "prompt", prompt=text, **fields)

    def stop(self, **fields):
        return self.hook("verify", **fields)

    def blocked(self, **fields):
        """The reason of a stop that must be blocked."""
        reply = self.stop(**fields)
        assert reply.get("decision") == "block", reply
        return reply["reason"]

    def allowed(self, **fields):
        """The note of a stop that must be allowed; "" if it is silent."""
        reply = self.stop(**fields)
        assert "decision" not in reply, reply["reason"]
        return reply.get("systemMessage", "")


def state():
    return Path.home() / ".local/state/doneguard"


def crash_log():
    return "".join(path.read_text() for path in state().glob("*/crash.log"))


def wait_for(condition, seconds=60):
    limit = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < limit, "it never happened"
        time.sleep(0.05)


@pytest.fixture
def folder(tmp_path):
    """A project without git."""
    return Project(tmp_path.resolve() / "project")


@pytest.fixture
def repo(folder):
    """An empty repository."""
    folder.sh("git init -q")
    return folder


# A real, tiny linter: it reports each line that holds BAD, as `path:line:text`, and fails if there
# is one.
LINT = """import sys
found = [f"{p}:{n}: {line.strip()}" for p in sys.argv[1:] \
for n, line in enumerate(open(p), 1) if "BAD" in line]
print(*found, sep="\\n")
sys.exit(bool(found))
"""


@pytest.fixture
def linted(repo):
    """A repository whose one check, `lint`, fails on a .txt file that holds BAD."""
    config = "*.txt | . | files name=lint | python3 lint.py\n"
    return repo.commit(
        {".doneguard.conf": config, "lint.py": LINT, "a.txt": "fine\n", "b.txt": "fine\n"}
    )
