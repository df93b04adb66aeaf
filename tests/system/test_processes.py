"""How a check's command is started, given its files, and ended."""

import fcntl
import json
import os
import signal
import subprocess
import sys

import pytest
from conditions import BAD, CONFIG, LINE, is_free, with_prelude, with_stop_timeout
from conftest import wait_for

import doneguard

# A worker that ignores polite signals. Its lock is free again only when it is dead.
WORKER = """
import fcntl, signal, time
for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
    signal.signal(number, signal.SIG_IGN)
lock = open("../lock", "w")
fcntl.flock(lock, fcntl.LOCK_EX)
open("../started", "w").close()
time.sleep(200)
"""
RECORD = "import json, sys\nprint(json.dumps(sys.argv[1:]), file=open('../calls', 'a'))\n"


def worker_has_started(project):
    return (project.root / "../started").exists()


def worker_is_dead(project):
    with open(project.root / "../lock") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def with_line(project, line, files=None):
    return project.write({".doneguard.conf": f"*.txt | . | {line}\n", "a.txt": "", **(files or {})})


def calls(project):
    return [json.loads(line) for line in project.read("../calls").splitlines()]


@pytest.mark.parametrize("given", ["", "true"])
def test_a_command_runs_under_sh_with_ci_set_and_no_input(folder, given):
    with_line(folder, 'command name=c | cat; echo "ci=$CI" | tr c C')
    assert folder.check(stdin="typed\n", env={"CI": given})["c"]["output"] == "Ci=true"


# macOS takes the loader's variables away from its own programs, such as /bin/sh.
PROTECTED_SHELL = """
import subprocess
os.environ["DYLD_LIBRARY_PATH"] = "/opt/it's a $lib"
start = subprocess.Popen.__init__
def without_them(self, argv, **options):
    options["env"] = {k: v for k, v in options["env"].items() if not k.startswith("DYLD_")}
    start(self, argv, **options)
subprocess.Popen.__init__ = without_them
"""


def test_a_command_gets_the_variables_that_macos_takes_from_its_shell(folder):
    with_line(folder, 'command name=c | echo "$DYLD_LIBRARY_PATH"')
    result = folder.check(env=with_prelude(folder, PROTECTED_SHELL))
    assert result["c"]["output"] == "/opt/it's a $lib"


def test_a_command_that_signals_its_own_group_fails_and_does_not_take_doneguard_with_it(folder):
    assert with_line(folder, "command name=c | kill -TERM 0").check()["c"]["status"] == "failed"


def test_no_repository_variable_of_git_reaches_a_command(repo):
    names = set(repo.sh("git rev-parse --local-env-vars").split()) - {"GIT_CONFIG_COUNT"}
    with_line(repo, "command name=c | env | grep ^GIT_ | cut -d= -f1")
    result = repo.check(env=dict.fromkeys([*names, "GIT_AUTHOR_NAME"], "elsewhere"))
    assert result["c"]["output"] == "GIT_AUTHOR_NAME"


@pytest.mark.parametrize(
    "command",
    [
        "python3 worker.py & python3 -c 'import time; time.sleep(200)'",
        pytest.param(
            """python3 -c 'import subprocess as s; """
            """s.run(["python3", "worker.py"], start_new_session=True)'""",
            marks=pytest.mark.needs("ps"),
        ),
    ],
    ids=["same group", "own group"],
)
def test_workers_that_hold_the_pipe_are_ended_with_the_command(folder, command):
    folder.write({"worker.py": WORKER})
    with doneguard.live_process(["sh", "-c", command], str(folder.root), {}) as process:
        wait_for(lambda: worker_has_started(folder))
        assert doneguard._wait_for_exit(process, doneguard.deadline_in(0.05)).code is None
    wait_for(lambda: worker_is_dead(folder))


def test_a_run_past_its_time_is_skipped(folder):
    result = with_line(folder, "command name=c timeout=0.1 | sleep 200 & sleep 200").check()
    assert (result["c"]["status"], result["verdict"], result["code"]) == (
        "skipped",
        "inconclusive",
        0,
    )
    assert "timed out" in result["c"]["reason"]


def test_a_finished_command_is_not_waited_for_because_of_its_children(folder):
    line = (
        "command name=c | python3 worker.py & until [ -e ../started ]; do sleep 0.02; done; "
        "echo over"
    )
    result = with_line(folder, line, {"worker.py": WORKER}).check()
    assert (result["c"]["status"], result["c"]["output"]) == ("passed", "over")
    wait_for(lambda: worker_is_dead(folder))


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_nothing_outlives_an_interrupted_or_killed_run(folder, number, code):
    with_line(folder, "command | python3 worker.py", {"worker.py": WORKER})
    with subprocess.Popen(
        ["doneguard", "check"], cwd=folder.root, stderr=subprocess.PIPE, text=True
    ) as process:
        wait_for(lambda: worker_has_started(folder))
        process.send_signal(number)
        assert "Traceback" not in process.communicate()[1] and process.returncode == code
    wait_for(lambda: worker_is_dead(folder))


def test_output_is_bounded_and_its_end_is_kept(tmp_path):
    script = f"print('x' * {3 * doneguard.MAX_OUTPUT}, 'the end')"
    ran = doneguard.run_process(
        [sys.executable, "-c", script], str(tmp_path), {}, doneguard.deadline_in(60)
    )
    assert (ran.code, ran.cut, len(ran.out), ran.out[-8:]) == (
        0,
        True,
        doneguard.MAX_OUTPUT,
        b"the end\n",
    )


@pytest.mark.parametrize(("tail", "after"), [(" {files} last", ["last"]), (" # a comment", [])])
def test_file_names_arrive_as_arguments_and_never_as_shell_text_or_options(repo, tail, after):
    names = [
        "$(touch ran).txt",
        "`touch ran`.txt",
        "a b.txt",
        'it\'s "x".txt',
        "*.txt",
        "new\nline.txt",
        "-rf.txt",
    ]
    names += ["app/(g)/[id]/p.txt", "日本.txt", "{files}.txt", "back\\slash.txt", "a.txt"]
    with_line(
        repo, "files | python3 record.py" + tail, {"record.py": RECORD, **dict.fromkeys(names, "")}
    )
    assert repo.check()["verdict"] == "pass" and not (repo.root / "ran").exists()
    (arguments,) = calls(repo)
    assert sorted(map(os.path.normpath, arguments[: len(names)])) == sorted(names)
    assert arguments[len(names) :] == after and "-rf.txt" not in arguments


def test_a_long_list_of_files_goes_in_batches_and_any_batch_can_fail(folder):
    names = [f"{'d' * 200}/{'e' * 200}/{number:0200}.txt" for number in range(400)]
    record = RECORD + f"sys.exit({names[0]!r} in sys.argv)\n"
    with_line(
        folder, "files | python3 record.py", {"record.py": record, **dict.fromkeys(names, "")}
    )
    assert folder.check()["verdict"] == "fail"
    assert len(calls(folder)) > 1 and sum(calls(folder), []) == ["a.txt", *names]


def test_a_deleted_file_starts_a_command_line_and_is_not_passed_to_a_files_line(repo):
    config = "*.txt | . | files | cat\n*.txt | . | command name=whole | true\n"
    repo.commit({".doneguard.conf": config, "a.txt": ""}).write({"a.txt": None})
    assert [(check["name"], check["status"]) for check in repo.check()["checks"]] == [
        ("whole", "passed")
    ]


def test_a_command_line_runs_after_the_lines_above_and_before_those_below(folder):
    config = """
        *.txt | . | filter name=above | seq 50000 >/dev/null; echo above >> ../order
        *.txt | . | command name=alone | seq 50000 >/dev/null; echo alone >> ../order
        *.txt | . | filter name=below | echo below >> ../order
    """
    assert folder.write({".doneguard.conf": config, "a.txt": ""}).check()["verdict"] == "pass"
    assert folder.read("../order").split() == ["above", "alone", "below"]


@pytest.mark.parametrize(
    ("command", "missing"),
    [
        ("no-such-linter", "no-such-linter"),
        (".venv/bin/ruff check", ".venv/bin/ruff"),
        ("python3 -I -S -m pytest", "pytest"),
        ("npx --no -- tool", "no-such-node"),
    ],
)
def test_a_missing_tool_is_a_skip_that_names_it(folder, command, missing):
    with_line(
        folder,
        f"command name=c | {command}",
        {"node_modules/.bin/tool": "#!/usr/bin/env no-such-node\n"},
    )
    folder.sh("chmod +x node_modules/.bin/tool")
    result = folder.check()
    assert (result["c"]["status"], result["code"]) == ("skipped", 0) and missing in result["c"][
        "reason"
    ]


@pytest.mark.parametrize(
    ("homes", "said"), [([".", "web"], "web a.txt"), (["."], ". a.txt"), ([], "")]
)
def test_an_npx_line_runs_the_nearest_installed_tool_and_never_npx(folder, homes, said):
    programs = {
        f"{home}/node_modules/.bin/tool": f'#!/bin/sh\necho {home} "$@"\n' for home in homes
    }
    programs["../bin/npx"] = "#!/bin/sh\necho npx was called\n"
    folder.write(
        {
            ".doneguard.conf": "*.txt | web/app | files | npx --no -- tool\n",
            "web/app/a.txt": "",
            **programs,
        }
    )
    folder.sh("chmod +x " + " ".join(programs))
    check = folder.check(env={"PATH": f"{folder.root.parent}/bin:{os.environ['PATH']}"})["tool"]
    assert (check["status"], check["output"]) == ("passed" if homes else "skipped", said)


STARTS_A_PROGRAM = """\
const { execSync } = require("node:child_process");
const assert = require("node:assert");
require("node:test")("output", () => assert.match(String(execSync("%s")), %s));
"""


@pytest.mark.needs("npm:yarn", "npm:typescript")
@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("tsc --version", "/^Version/"),
        ("node_modules/.bin/yarn --offline greet", r"/^\$ echo hello\nhello\n$/"),
    ],
    ids=["installed-programs-are-on-path", "yarn-prints-no-banner"],
)
def test_tests_get_the_variables_that_a_package_script_gets(repo, monkeypatch, command, output):
    monkeypatch.delenv("YARN_WRAP_OUTPUT", raising=False)
    package = {"license": "MIT", "scripts": {"test": "node --test", "greet": "echo hello"}}
    repo.with_node_modules().commit(
        {"package.json": json.dumps(package), "yarn.lock": "# yarn lockfile v1\n"}
    )
    repo.run("init", "claude")
    repo.start()
    repo.write({"a.test.js": STARTS_A_PROGRAM % (command, output)})
    assert "✓ cheats · node" in repo.allowed(env={"YARN_DISABLE_SELF_UPDATE_CHECK": "true"})


STUBBORN = """import fcntl, os, signal
for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
    signal.signal(number, signal.SIG_IGN)
lock = open("../lock", "w")
fcntl.flock(lock, fcntl.LOCK_EX)
os.fork()
"""


@pytest.mark.parametrize(
    "act",
    [
        "os.close(1); os.close(2); signal.pause()",
        "os.kill(os.getpid(), signal.SIGSTOP)",
        "while 1: print('y' * 999)",
    ],
    ids=["closes its output", "stops itself", "prints forever"],
)
def test_a_check_that_never_ends_and_ignores_signals_is_killed_and_the_others_count(linted, act):
    config = "*.txt | . | command name=stuck timeout=0.7 | exec python3 stuck.py\n" + LINE
    result = (
        linted.commit({CONFIG: config, "stuck.py": STUBBORN + act, "../lock": ""})
        .write(BAD)
        .check()
    )
    assert (result["stuck"]["status"], result["lint"]["status"]) == ("skipped", "failed")
    wait_for(lambda: is_free(linted.root / "../lock"))


def test_a_git_that_hangs_is_ended_before_the_hooks_timeout(linted):
    linted.commit(
        {
            ".gitattributes": "a.txt filter=slow\n",
            "stuck.py": STUBBORN + "signal.pause()",
            "../lock": "",
        }
    )
    with_stop_timeout(linted, 2).write({"a.txt": "BAD!\n"}).sh(
        "git config filter.slow.clean 'python3 stuck.py'"
    )
    assert "nothing was checked: it ran out of time" in linted.allowed()
    wait_for(lambda: is_free(linted.root / "../lock"))
