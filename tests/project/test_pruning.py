"""Old state is dropped by whichever command is in use, also where no start hook ever runs."""

import json
import time

import pytest
from conftest import LINT, Project, state, wait_for

LINE = "*.txt | . | files name=lint | python3 lint.py\n"
MB = 1024 * 1024
SECONDS = 15  # pruning may go on after the command has ended
COMMANDS = pytest.mark.parametrize("command", ["start", "check", "verify", "capture"])


def use(project, command, env=None):
    """Run the command on an uncommitted edit, in a session of the project's own."""
    project.write({"a.txt": "a draft\n"})
    if command in ("start", "verify"):
        assert "decision" not in project.hook(command, session=project.root.name, env=env)
    else:
        words = ["--label", "build", "--", "true"] if command == "capture" else []
        assert project.run(command, *words, env=env).returncode == 0


def later(tmp_path, days):
    """The variables that put Python's clock ahead. A file's change time can't be put back."""
    code = f"import time\nreal = time.time\ntime.time = lambda: real() + {days} * 86400\n"
    clock = Project(tmp_path / "clock").write({"sitecustomize.py": code})
    return {"PYTHONPATH": str(clock.root)}


def stored(*patterns):
    return [path for pattern in patterns for path in state().glob(pattern) if path.is_file()]


def overgrown_log():
    record = {"version": 1, "time": time.time(), "padding": "x" * 1000}
    state().mkdir(0o700, parents=True, exist_ok=True)
    (state() / "log.jsonl").write_text(f"{json.dumps(record)}\n" * 5000)
    return state() / "log.jsonl"


@pytest.fixture
def other(tmp_path):
    """A second repository, which is still in use when the first has been left."""
    project = Project(tmp_path.resolve() / "other")
    project.sh("git init -q")
    return project.commit({".doneguard.conf": LINE, "lint.py": LINT, "a.txt": "fine\n"})


@COMMANDS
def test_the_state_of_a_project_left_long_ago_is_dropped(linted, other, tmp_path, command):
    use(linted, command)
    left = stored("*/trees/**/*", "*/sessions/*")
    assert left
    use(other, command, later(tmp_path, 40))
    wait_for(lambda: not any(path.exists() for path in left), SECONDS)


@COMMANDS
def test_the_log_is_cut_and_recent_state_stays(linted, other, tmp_path, command):
    use(linted, command)
    recent = stored("*/trees/*/receipts/*", "*/trees/*/snapshots/*", "*/sessions/*")
    assert recent
    log = overgrown_log()
    use(other, command, later(tmp_path, 2))
    wait_for(lambda: log.stat().st_size < 4 * MB, SECONDS)
    assert all(path.exists() for path in recent)
    assert [json.loads(line) for line in log.read_text().splitlines()]
