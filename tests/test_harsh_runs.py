"""Bad payloads, bad state, a full disk, kill -9, misbehaving checks, crowds, clocks and the limits."""

import fcntl
import itertools
import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import state, wait_for
from test_harsh_trees import BAD, CONFIG, LINE, MB, as_user, capped, needs_permissions, wrapped

SETTINGS = ".claude/settings.local.json"
MINE = '{\n  "permissions": {"allow": ["Bash(make)"]} // mine\n}\n'


@pytest.fixture
def started(linted):
    linted.start()
    wait_until_idle()
    return linted


def is_free(path):
    with open(path) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def wait_until_idle():
    """Until the detached half of `start` has left the state folder alone."""
    wait_for(lambda: any(lock.read_text() and is_free(lock) for lock in state().glob("*/trees/*/locks/baseline")))


def said(reply):
    return reply.get("reason") or reply.get("systemMessage", "")


def with_prelude(project, code):
    """The variables under which Python runs this code first, in doneguard's own process only."""
    project.write({"../prelude/sitecustomize.py": "import os, sys, time\ndel os.environ['PYTHONPATH']\n" + code})
    return {"PYTHONPATH": str(project.root.parent / "prelude")}


def with_stop_timeout(project, seconds):
    hook = {"type": "command", "command": "doneguard verify", "timeout": seconds}
    return project.write({SETTINGS: json.dumps({"hooks": {"Stop": [{"hooks": [hook]}]}})})


# Payloads and streams


@pytest.mark.parametrize(
    "feed",
    [
        "exec <&-",
        "exec </dev/zero",
        "mkfifo ../in; exec <>../in",
        "mkfifo ../in; while printf ' '; do sleep 0.2; done >../in 2>&- & exec <../in",
    ],
    ids=["closed", "endless", "silent", "dripping"],
)
def test_a_stop_is_answered_whatever_its_input_does(linted, feed):
    env = {**os.environ, **wrapped(linted.write(BAD), f"{feed}; exec")}
    done = subprocess.run(["doneguard", "verify"], cwd=linted.root, env=env, capture_output=True, timeout=40)
    assert (done.returncode, done.stderr) == (0, b"") and "a.txt:1: BAD" in json.loads(done.stdout)["reason"]


@pytest.mark.parametrize("rest", [b', "message": "caf\xe9"}', b', "message": "a\nb"}', b', "message": "cut', b"}\n{}"])
def test_a_damaged_payload_does_not_lose_the_session_and_its_commits(started, rest):
    env = wrapped(started.commit(BAD).write({"../in": b'{"session_id": "s1"' + rest}), "exec <../in; exec")
    assert "a.txt:1: BAD" in started.blocked(env=env)


def test_a_hook_exits_with_0_when_no_one_reads_its_answer(linted):
    reader, writer = os.pipe()
    os.close(reader)
    options = {"cwd": linted.write(BAD).root, "env": {**os.environ, "PYTHONUNBUFFERED": ""}, "stderr": subprocess.PIPE}
    done = subprocess.run(["doneguard", "verify"], input=b"{}", stdout=writer, **options)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_hook_timeout_that_stands_for_never_still_gets_the_work_checked(linted):
    assert "a.txt:1: BAD" in with_stop_timeout(linted, 99_999_999_999).write(BAD).blocked()


# State


@pytest.mark.parametrize(
    ("part", "damage"),
    [("sessions", b"\0\xff"), ("sessions", b"[" * 100_000), ("snapshots", b""), ("trees", b"\0\xff")],
    ids=["binary session", "deep session", "empty snapshots", "binary store"],
)
def test_committed_work_is_not_passed_in_silence_when_the_state_is_corrupt(started, part, damage):
    for path in state().rglob("*"):
        if path.is_file() and part in path.relative_to(state()).parts:
            path.write_bytes(damage)
    assert "only uncommitted changes were checked" in started.commit(BAD).allowed()
    started.prompt()
    assert "b.txt:1: BAD" in started.commit({"b.txt": "BAD\n"}).blocked()


def test_the_state_of_a_newer_version_is_neither_trusted_nor_harmed(started):
    (session,) = state().glob("*/sessions/*.json")
    session.write_text(json.dumps({**json.loads(session.read_text()), "version": 99, "watches": ["new"]}))
    theirs = state() / "v99/sessions/one.json"
    theirs.parent.mkdir(parents=True)
    theirs.write_text("newer")
    (state() / "log.jsonl").write_text('{"version": 99, "time": 1, "result": {}, "failed": 3}\n\0\xff{"version"')
    assert "a.txt:1: BAD" in started.write(BAD).blocked()
    assert "lint (1)" in started.run("stats").stdout and theirs.read_text() == "newer"


@needs_permissions
@pytest.mark.parametrize(("frozen", "told"), [(".", "only uncommitted changes"), ("v1", "a.txt:1: BAD")])
def test_state_that_turns_read_only_hides_no_commit_and_traps_no_agent(started, tmp_path, frozen, told):
    env = {**as_user(started), "TMPDIR": str(tmp_path)}
    started.commit(BAD).sh(f"chmod -R a-w '{state() / frozen}'")
    first = started.stop(env=env, stop_hook_active=False)
    started.write({"b.txt": "BAD\n"})
    later = [started.stop(env=env, stop_hook_active=True) for _ in range(4)]
    started.sh(f"chmod -R u+w '{state()}'")
    assert told in said(first) and "still fail" in later[-1]["systemMessage"]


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
        assert linted.read(SETTINGS) == before and os.listdir(linted.root / ".claude") == ["settings.local.json"]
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
    """Kill a command before the first of these audit events, then before the second, until it survives."""
    env = {**with_prelude(project, KILL), "EVENTS": events}
    for step in itertools.count():
        project.sh(f"rm -rf ../saved; mkdir -p ../saved '{state()}'; cp -Rp . ../saved/project")
        shutil.copytree(state(), project.root.parent / "saved/state")
        if project.run(*args, stdin='{"session_id": "s1"}', env={**env, "STEP": str(step)}).returncode != -9:
            assert step > 1
            return
        yield step
        project.sh(f"rm -rf .[!.]* * '{state()}'; cp -Rp ../saved/project/. .; mv ../saved/state '{state()}'")


def test_a_stop_that_is_killed_at_any_write_leaves_the_failure_for_the_next(started):
    for step in killed_runs(started.commit(BAD).write({"b.txt": "dirty\n"}), "os.rename tempfile.mkdtemp", "verify"):
        assert "a.txt:1: BAD" in started.blocked(), step


def test_an_init_that_is_killed_at_any_write_loses_no_setting_and_leaves_nothing_to_commit(repo):
    repo.commit({"a.py": ""}).write({SETTINGS: MINE})
    for step in killed_runs(repo, "os.rename", "init", "claude"):
        assert repo.read(SETTINGS) == MINE or "doneguard verify" in repo.read(SETTINGS), step
        assert repo.run("init", "claude").returncode == 0 and repo.read(SETTINGS).count("doneguard verify") == 1
        assert repo.sh("git status --porcelain -uall") == f"?? {CONFIG}\n", step
        assert repo.run("uninstall").returncode == 0 and repo.read(SETTINGS) == MINE, step


def test_a_kill_during_the_run_on_a_copy_leaves_no_process_folder_or_lock(linted, tmp_path):
    hang = "import fcntl, time\nlock = open(sys.argv[1], 'w')\nfcntl.flock(lock, 2)\nprint(1, file=lock, flush=True)\n"
    line = "*.txt | . | files | [ -e .git ] || python3 hang.py ~/lock; python3 lint.py\n"
    linted.commit({CONFIG: line, "hang.py": f"import sys\n{hang}time.sleep(200)\n", "../tmp/keep": ""}).write(BAD)
    lock, env = tmp_path / "home/lock", {**os.environ, "TMPDIR": str(tmp_path / "tmp")}
    with subprocess.Popen(["doneguard", "verify"], cwd=linted.root, env=env, stdin=subprocess.DEVNULL) as hook:
        wait_for(lambda: lock.exists() and lock.read_text())
        hook.kill()
    wait_for(lambda: is_free(lock) and os.listdir(tmp_path / "tmp") == ["keep"])
    assert "a.txt:1: BAD" in linted.write({CONFIG: LINE}).blocked()


# Checks that misbehave

STUBBORN = """import fcntl, os, signal
for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
    signal.signal(number, signal.SIG_IGN)
lock = open("../lock", "w")
fcntl.flock(lock, fcntl.LOCK_EX)
os.fork()
"""


@pytest.mark.parametrize(
    "act",
    ["os.close(1); os.close(2); signal.pause()", "os.kill(os.getpid(), signal.SIGSTOP)", "while 1: print('y' * 999)"],
    ids=["closes its output", "stops itself", "prints forever"],
)
def test_a_check_that_never_ends_and_ignores_signals_is_killed_and_the_others_count(linted, act):
    config = "*.txt | . | command name=stuck timeout=0.7 | exec python3 stuck.py\n" + LINE
    result = linted.commit({CONFIG: config, "stuck.py": STUBBORN + act, "../lock": ""}).write(BAD).check()
    assert (result["stuck"]["status"], result["lint"]["status"]) == ("skipped", "failed")
    wait_for(lambda: is_free(linted.root / "../lock"))


def test_a_git_that_hangs_is_ended_before_the_hooks_timeout(linted):
    linted.commit({".gitattributes": "a.txt filter=slow\n", "stuck.py": STUBBORN + "signal.pause()", "../lock": ""})
    with_stop_timeout(linted, 2).write({"a.txt": "BAD!\n"}).sh("git config filter.slow.clean 'python3 stuck.py'")
    assert "nothing was checked: it ran out of time" in linted.allowed()
    wait_for(lambda: is_free(linted.root / "../lock"))


FLOODS = {
    "200 MB": "for _ in range(200): out(b'a line of noise\\n' * 65536)",
    "binary": "out(random.Random(1).randbytes(1 << 20))",
    "one line": "out(b'a.txt:1: FAILED ' + b'x > not found ' * 70000)",
    "not found": "out(b'not found ' * 100000 + b'\\nthe end'); sys.exit(127)",
    "blank lines": "out(b'--- FAIL: one' + b'\\n' * 200000)",
    "spaces": "out(b'a.txt:1: ' + b' ' * 500000)",
}


@pytest.mark.parametrize(("flood", "mode"), [(flood, "tests") for flood in FLOODS] + [("one line", "filter")])
def test_a_flood_of_output_gives_a_short_printable_block_under_a_cap(repo, flood, mode):
    script = f"import random, sys\nout = sys.stdout.buffer.write\n{FLOODS[flood]}\nout(b'\\nthe end')\nsys.exit(1)\n"
    repo.write({CONFIG: f"*.txt | . | {mode} | python3 flood.py\n", "flood.py": script, **BAD})
    reason = repo.blocked(env=capped(repo))
    assert "the end" in reason and len(reason) < 10_000 and "\0" not in reason and "\x1b" not in reason


@pytest.mark.parametrize("call", ["verify", "start", "hook prompt"])
def test_a_check_that_calls_a_hook_of_its_own_session_neither_waits_nor_moves_the_mark(linted, call):
    again = f"""*.txt | . | command name=again | echo '{{"session_id": "s1", "prompt": "x"}}' | doneguard {call}\n"""
    linted.commit({CONFIG: again + LINE}).start()
    assert "a.txt:1: BAD" in linted.write(BAD).blocked()
    assert "(attempt 2): lint." in linted.blocked()


def test_content_that_was_replaced_while_the_checks_ran_does_not_count_as_checked(linted):
    once = "*.txt | . | command name=fix | [ -e ../fixed ] || { touch ../fixed; echo good > a.txt; }\n"
    linted.commit({CONFIG: once + LINE}).start()
    assert "✓ fix · lint" in linted.write(BAD).allowed()
    linted.prompt()
    assert "a.txt:1: BAD" in linted.write(BAD).blocked()


def test_a_check_that_breaks_a_file_after_it_was_checked_is_not_a_plain_pass(linted):
    linted.commit({CONFIG: LINE + "*.txt | . | command name=spoil | echo BAD > a.txt\n"}).start()
    assert "a.txt" in said(linted.write({"a.txt": "good\n"}).stop())


def test_a_check_that_deletes_the_state_still_blocks(linted):
    linted.commit({CONFIG: "*.txt | . | command name=wipe | rm -rf ~/.local; :\n" + LINE}).start()
    assert "a.txt:1: BAD" in linted.commit(BAD).blocked()


# Crowds and clocks


def test_eight_sessions_that_stop_at_once_each_get_their_own_answer(linted):
    sessions = [f"s{number}" for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda session: linted.start(session=session), sessions))
        linted.commit(BAD).write({"b.txt": "dirty\n"})
        reasons = list(pool.map(lambda session: linted.blocked(session=session), sessions))
        linted.write({"a.txt": "good\n"})
        notes = list(pool.map(lambda session: linted.allowed(session=session), sessions))
    assert all("(attempt 1)" in reason and "a.txt:1: BAD" in reason for reason in reasons)
    assert all("✓ lint" in note for note in notes)
    results = [json.loads(line)["result"] for line in (state() / "log.jsonl").read_text().splitlines()]
    assert results == ["block"] * 8 + ["pass"] * 8


@pytest.mark.parametrize("days", [(400, 0, -400), (-400, 0, 400), (0, 400, 0)])
def test_a_clock_that_jumps_between_hooks_changes_no_answer(linted, days):
    prelude = with_prelude(linted, "real = time.time\ntime.time = lambda: real() + 86400 * int(os.environ['DAYS'])\n")
    at_start, at_block, at_pass = ({**prelude, "DAYS": str(number)} for number in days)
    linted.write({"b.txt": "BAD from before\n"}).start(env=at_start)
    linted.write(BAD).sh("touch -t 200101010000 a.txt; GIT_COMMITTER_DATE='2001-01-01 00:00' git commit -qm work a.txt")
    reason = linted.blocked(env=at_block)
    assert "a.txt:1: BAD" in reason and "b.txt" not in reason
    assert "✓ lint" in linted.write({"a.txt": "good\n"}).allowed(env=at_pass)
    assert "a.txt:1: BAD" in linted.write(BAD).blocked(env=at_start)
    assert "ago" in linted.run("stats", env=at_pass).stdout


def test_a_clock_that_jumps_during_a_check_neither_ends_it_nor_makes_its_time_negative(started):
    env = with_prelude(
        started, "real, jumps = time.time, iter(range(0, -10**9, -3600))\ntime.time = lambda: real() + next(jumps)\n"
    )
    note = started.write({"a.txt": "good\n"}).allowed(env=env)
    assert "✓ lint" in note and "(-" not in note


# The limits, each under a cap on memory and time


@pytest.mark.parametrize("megabytes", [31, 40])
def test_a_payload_up_to_and_past_32_mb_still_gets_its_session_checked(started, megabytes):
    assert "a.txt:1: BAD" in started.commit(BAD).blocked(env=capped(started), padding="x" * megabytes * MB)


def test_a_config_of_1_mb_is_used_and_a_larger_one_is_refused(linted):
    rows = "".join(f"*.x | . | files | {number:080}\n" for number in range(10_000))
    env = capped(linted.commit({CONFIG: (rows + LINE).ljust(MB, "#")}))
    assert "a.txt:1: BAD" in linted.write(BAD).blocked(env=env)
    for size in (MB + 1, 2048 * MB):
        os.truncate(linted.root / CONFIG, size)
        done = linted.run("check", env=env)
        assert done.returncode == 2 and "at most 1 MB" in done.stderr


@pytest.mark.parametrize(("size", "kept"), [(8 * MB, True), (8 * MB + 1, False)])
def test_a_file_is_checked_at_any_size_and_kept_up_to_8_mb(started, size, kept):
    assert "a.txt:1: BAD" in started.write({"a.txt": b"BAD\n".ljust(size)}).blocked(env=capped(started))
    assert any(path.stat().st_size == size for path in state().rglob("*")) == kept


@pytest.mark.parametrize(("size", "group"), [(MB, "ignores"), (MB + 1, "unscanned")])
def test_a_file_is_scanned_up_to_1_mb_and_a_larger_one_is_named(repo, size, group):
    code = "x = f()  # type: ignore\n" + "".join(f"value{number} = {number}\n" for number in range(50_000))
    repo.commit({CONFIG: "* | . | cheats | -\n"}).write({"big.py": code.encode().ljust(size, b"\n")})
    assert [(one["group"], one["path"]) for one in repo.check(env=capped(repo))["shortcuts"]] == [(group, "big.py")]


def test_a_new_error_that_is_cut_from_the_8_mb_of_kept_output_still_fails(linted):
    noisy = "python3 lint.py a.txt; yes noise | head -c 9000000; echo; python3 lint.py b.txt"
    linted.commit({CONFIG: f"*.txt | . | filter name=lint | {noisy}\n", "b.txt": "BAD old\n"})
    reason = linted.write(BAD).blocked(env=capped(linted))
    assert "✗ lint: failed" in reason and os.path.getsize(reason.rpartition("is in ")[2]) < 8.1 * MB
