"""A full disk and kill -9 lose no failure and no setting."""

import itertools
import os
import shutil
import subprocess

import pytest
from conditions import BAD, CONFIG, LINE, SETTINGS, is_free, wait_until_idle, with_prelude, wrapped
from conftest import state, wait_for

MINE = '{\n  "permissions": {"allow": ["Bash(make)"]} // mine\n}\n'


@pytest.fixture
def started(linted):
    linted.start()
    wait_until_idle()
    return linted


# A full disk: files can be made, and nothing can be written to them.


def full_disk(project):
    return wrapped(project, "ulimit -f 0; exec")


@pytest.mark.parametrize("from_the_start", [False, True])
def test_on_a_full_disk_a_failure_blocks_and_the_agent_can_get_out(linted, from_the_start):
    env = full_disk(linted)
    linted.start(env=env if from_the_start else {})
    assert "a.txt:1: BAD" in linted.write(BAD).blocked(env=env, stop_hook_active=False)
    assert "still fail" in linted.allowed(env=env, stop_hook_active=True)
    assert linted.check(env=env)["verdict"] == "fail"
    assert "✓ lint" in linted.write({"a.txt": "good\n"}).allowed(env=env)


def test_on_a_full_disk_an_agent_that_does_not_count_its_blocks_is_not_trapped(started):
    env = full_disk(started.write(BAD))
    replies = [started.hook("verify", "--agent", "pi", env=env) for _ in range(4)]
    assert any("still fail" in reply.get("systemMessage", "") for reply in replies)


def test_on_a_full_disk_init_and_uninstall_say_so_and_lose_no_setting(linted):
    env = full_disk(linted.write({SETTINGS: MINE}))
    for command in ("init", "uninstall"):
        before = linted.read(SETTINGS)
        done = linted.run(command, "claude", env=env)
        assert done.returncode == 2 and SETTINGS in done.stderr
        assert linted.read(SETTINGS) == before and os.listdir(linted.root / ".claude") == [
            "settings.local.json"
        ]
        assert linted.run(command, "claude").returncode == 0
    assert linted.read(SETTINGS) == MINE


# kill -9


KILL = """
steps = iter(range(int(os.environ["STEP"]), -1, -1))
def count(event, args):
    if event in os.environ["EVENTS"].split() and not next(steps):
        os.kill(os.getpid(), 9)
sys.addaudithook(count)
"""


def killed_runs(project, events, *args):
    """Kill a command before the first of these audit events, then before the second, until it
    survives.
    """
    env = {**with_prelude(project, KILL), "EVENTS": events}
    for step in itertools.count():
        project.sh(f"rm -rf ../saved; mkdir -p ../saved '{state()}'; cp -Rp . ../saved/project")
        shutil.copytree(state(), project.root.parent / "saved/state")
        if (
            project.run(
                *args, stdin='{"session_id": "s1"}', env={**env, "STEP": str(step)}
            ).returncode
            != -9
        ):
            assert step > 1
            return
        yield step
        project.sh(
            f"rm -rf .[!.]* * '{state()}'; cp -Rp ../saved/project/. .; "
            f"mv ../saved/state '{state()}'"
        )


def test_a_stop_that_is_killed_at_any_write_leaves_the_failure_for_the_next(started):
    for step in killed_runs(
        started.commit(BAD).write({"b.txt": "dirty\n"}), "os.rename tempfile.mkdtemp", "verify"
    ):
        assert "a.txt:1: BAD" in started.blocked(), step


def test_an_init_that_is_killed_at_any_write_loses_no_setting_and_leaves_nothing_to_commit(repo):
    repo.commit({"a.py": ""}).write({SETTINGS: MINE})
    for step in killed_runs(repo, "os.rename", "init", "claude"):
        assert repo.read(SETTINGS) == MINE or "doneguard verify" in repo.read(SETTINGS), step
        assert (
            repo.run("init", "claude").returncode == 0
            and repo.read(SETTINGS).count("doneguard verify") == 2  # Stop and SubagentStop
        )
        assert repo.sh("git status --porcelain -uall") == f"?? {CONFIG}\n", step
        assert repo.run("uninstall").returncode == 0 and repo.read(SETTINGS) == MINE, step


def test_a_kill_during_the_run_on_a_copy_leaves_no_process_folder_or_lock(linted, tmp_path):
    hang = (
        "import fcntl, time\nlock = open(sys.argv[1], 'w')\nfcntl.flock(lock, 2)\n"
        "print(1, file=lock, flush=True)\n"
    )
    line = "*.txt | . | files | grep -q BAD a.txt || python3 hang.py ~/lock; python3 lint.py\n"
    linted.commit(
        {CONFIG: line, "hang.py": f"import sys\n{hang}time.sleep(200)\n", "../tmp/keep": ""}
    ).write(BAD)
    lock, env = tmp_path / "home/lock", {**os.environ, "TMPDIR": str(tmp_path / "tmp")}
    with subprocess.Popen(
        ["doneguard", "verify"], cwd=linted.root, env=env, stdin=subprocess.DEVNULL
    ) as hook:
        wait_for(lambda: lock.exists() and lock.read_text())
        hook.kill()
    wait_for(lambda: is_free(lock) and os.listdir(tmp_path / "tmp") == ["keep"])
    assert "a.txt:1: BAD" in linted.write({CONFIG: LINE}).blocked()
