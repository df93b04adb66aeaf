"""No harm from runs on copies, early runs and checks below a database, with and without a fence.

Every server here is the test's own, on a free port, and every secret is made up.
"""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from conditions import (
    CONFIG,
    MB,
    after_tool,
    capped,
    is_free,
    wait_until_idle,
    with_prelude,
    wrapped,
)
from conftest import OPTIONS, state, unavailable, wait_for

from doneguard import (
    FILES,
    NETWORK,
    PORTS,
    SOCKETS,
    Fence,
    _sandbox_profile,
    can_fence,
    landlock_version,
)

needs = pytest.mark.needs

# --- Machines ---

# The first version of Landlock with which each kind of thing is refused.
SINCE = {FILES: 3, PORTS: 4, SOCKETS: 9}
OLDER = [0, 1, 2, 3, 4, 8]
WITHOUT_FILES, WITHOUT_PORTS = ["seccomp", 1, 2], ["seccomp", 1, 2, 3]
PATCHES = {
    r"(?m)^def landlock_version\(.*": r"\g<0>\n    return int(os.environ['FAKE_LANDLOCK'])",
    r"ports=\(6379,": "ports=(int(os.environ['FAKE_USUAL_PORT'] or 6379),",
}
# Starts a program for which Landlock's three system calls don't exist, as in some containers.
NO_LANDLOCK = """
import ctypes, os, struct, sys
load, equals, result, allow, no_such_call = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50026
steps = [(load, 0, 0, 0), (equals, 3, 0, 444), (equals, 2, 0, 445), (equals, 1, 0, 446)]
steps += [(result, 0, 0, allow), (result, 0, 0, no_such_call)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
program = struct.pack("HP", len(steps), ctypes.addressof(code))
prctl, number = ctypes.CDLL(None).prctl, ctypes.c_long
assert prctl(38, number(1), number(0), number(0), number(0)) == 0
assert prctl(22, number(2), program, number(0), number(0)) == 0
os.execv(sys.argv[1], sys.argv[1:])
"""


def require(*kinds):
    for kind in kinds:
        if not can_fence(kind):
            unavailable(OPTIONS["config"], f"needs a kernel that can refuse {kind}")


@pytest.fixture(scope="session")
def patched(tmp_path_factory, bin_folder):
    """Holds a `doneguard` that takes Landlock's version and Redis's usual port from variables."""
    folder = tmp_path_factory.mktemp("patched")
    source = (bin_folder / "doneguard.py").read_text("utf-8")
    for pattern, replacement in PATCHES.items():
        source, count = re.subn(pattern, replacement, source)
        assert count == 1, pattern
    (folder / "doneguard.py").write_text(source, "utf-8")
    subprocess.run([sys.executable, "-m", "py_compile", folder / "doneguard.py"], check=True)
    shutil.copy(bin_folder / "doneguard", folder)
    return folder


@pytest.fixture
def run_on(request, folder, monkeypatch):
    """Chooses the machine: "this" one, one with an older Landlock, or one whose calls all fail."""

    def choose(machine, *kinds, usual_port=""):
        if machine == "this":
            return require(*kinds)
        version = 0 if machine == "seccomp" else machine
        if sys.platform != "linux" or landlock_version() < version:
            unavailable(request.config, f"needs Linux with Landlock {version} or later")
        if machine != "seccomp" or usual_port:
            monkeypatch.setenv("PATH", f"{request.getfixturevalue('patched')}:{os.environ['PATH']}")
            claimed = landlock_version() if machine == "seccomp" else version
            monkeypatch.setenv("FAKE_LANDLOCK", str(claimed))
            monkeypatch.setenv("FAKE_USUAL_PORT", str(usual_port))
        if machine == "seccomp":
            script = folder.write({"../no_landlock.py": NO_LANDLOCK}).root / "../no_landlock.py"
            monkeypatch.setenv("PATH", wrapped(folder, f"exec {sys.executable} {script}")["PATH"])
        return None

    return choose


@pytest.fixture(autouse=True)
def no_real_servers(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine")
    for name in list(os.environ):
        if re.search("DATABASE|^DB_|POSTGRES|MYSQL|REDIS|MONGO|DOCKER_CONTEXT", name):
            monkeypatch.delenv(name)


class Server:
    """Stands for one of the person's servers. The kernel queues whoever connects."""

    def __init__(self, listener):
        self.listener, self.address = listener, listener.getsockname()
        self.port = self.address[1] if isinstance(self.address, tuple) else None
        listener.listen(64)
        listener.setblocking(False)

    def was_reached(self):
        try:
            self.listener.accept()[0].close()
        except BlockingIOError:
            return False
        return True


@pytest.fixture
def serve():
    """Starts a server on a free port, or on a Unix socket with the given name."""
    with ExitStack() as stack:

        def start(name=None):
            listener = stack.enter_context(
                socket.socket(socket.AF_UNIX if name else socket.AF_INET)
            )
            # A socket's path must be short.
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))).resolve()
            listener.bind(str(folder / name) if name else ("127.0.0.1", 0))
            return Server(listener)

        yield start


def config(*rows):
    return {CONFIG: "".join(f"* | . | {row}\n" for row in rows)}


# --- Copies ---

# It generates from a.txt, and fails as a test runner does if that holds BAD.
GENERATE = """
    import contextlib, os, sys
    text = open("a.txt").read()
    for path in [*sys.argv[1:], os.path.expanduser("~/last")]:
        with contextlib.suppress(OSError), open(path, "w") as file:
            file.write("made from " + text)
    if "BAD" in text:
        sys.exit("a.txt:1: BAD")
"""
EVERY_MACHINE = pytest.mark.parametrize("machine", ["this", *WITHOUT_FILES, 3, 8])


def assert_compared_and_new(project):
    check = project.check()["unit"]
    assert check["status"] == "failed" and "a.txt:1: BAD" in check["output"]
    assert project.read("../home/last") == "made from old\n"


@EVERY_MACHINE
def test_a_copy_writes_no_old_code_into_a_large_node_modules(repo, run_on, machine):
    run_on(machine)
    made = [f"node_modules/{name}/lib/client.js" for name in ("a", "m", "z")]
    repo.write(dict.fromkeys(made, "installed\n"))
    repo.write({f"node_modules/{name}/big.bin": bytes(33 * MB) for name in ("a", "z")})
    repo.write(config(f"tests name=unit | python3 generate.py {' '.join(made)}"))
    repo.commit({".gitignore": "node_modules\n", "generate.py": GENERATE, "a.txt": "old\n"})
    assert_compared_and_new(repo.write({"a.txt": "BAD\n"}))
    assert {repo.read(path) for path in made} == {"made from BAD\n"}


@EVERY_MACHINE
@pytest.mark.parametrize("target, path", [("out/made", "link"), ("out", "link/made")])
def test_a_copy_does_not_write_through_a_tracked_absolute_link(repo, run_on, machine, target, path):
    run_on(machine)
    (repo.root / "link").symlink_to(repo.root / target)
    repo.write(config(f"tests name=unit | python3 generate.py {path}"))
    repo.commit({"generate.py": GENERATE, "a.txt": "old\n", "out/made": "made from old\n"})
    repo.write({"a.txt": "BAD\n", "out/made": "made from BAD\n"})
    assert_compared_and_new(repo)
    assert repo.read("out/made") == "made from BAD\n"


# It runs each attempt that attempts.json names, and notes which ones were allowed.
ATTEMPTS = """
import json, os, socket, sys, tempfile
from socket import AF_INET, AF_UNIX, SOCK_DGRAM
def connect(family, address):
    socket.socket(family).connect(address)
def write(*parts):
    open(os.path.join(*parts), "w").close()
home, real, allowed = os.environ["HOME"], os.environ["REAL_PROJECT"], []
for name, attempt in json.load(open(home + "/attempts.json")).items():
    try:
        exec(attempt)
        allowed.append(name)
    except (PermissionError, FileNotFoundError):
        pass
with open(home + "/.cache/runs", "a") as file:
    print(json.dumps({"allowed": allowed, "cwd": os.getcwd(), "temp": tempfile.gettempdir()}),
          file=file)
if "BAD" in open("a.py").read():
    print("a.py:1: error: BAD  [misc]")
    sys.exit(1)
"""


@pytest.fixture
def trying(repo, home, monkeypatch):
    """Puts a program that makes some attempts on PATH, as `attempt` and as the known tool mypy."""

    def install(attempts, *rows):
        for name in ("attempt", "mypy"):
            repo.write({f"../tools/{name}": f"#!{sys.executable}{ATTEMPTS}"})
        repo.write({"../home/.cache/runs": "", "../home/attempts.json": json.dumps(attempts)})
        repo.sh("chmod +x ../tools/*")
        monkeypatch.setenv("PATH", f"{repo.root.parent}/tools:{os.environ['PATH']}")
        monkeypatch.setenv("REAL_PROJECT", str(repo.root))
        files = {".gitignore": "out\n__pycache__\n", "a.py": "x = 1\n", "same.py": "y = 1\n"}
        return repo.commit({**config(*rows), **files, "out/kept": "kept\n"})

    return install


def runs(project):
    return [json.loads(line) for line in project.read("../home/.cache/runs").splitlines()]


def allowed_on_copies(project):
    found = [run["allowed"] for run in runs(project) if run["cwd"] != str(project.root)]
    assert found, "nothing ran on a copy"
    return {name for names in found for name in names}


# Each way to a copy: the line's options, and those of `check`.
COPIES = {
    "old state": ("", []),
    "copy=yes": ("copy=yes", []),
    "staged": ("", ["--staged"]),
    "isolated": ("", ["--isolated"]),
}


@pytest.mark.parametrize(
    "machine, way", [*(("this", way) for way in COPIES), (3, "old state"), (8, "staged")]
)
def test_a_copy_cannot_write_in_the_project(trying, run_on, machine, way):
    run_on(machine, FILES)
    refused = {
        "make": "write(real, 'out/new')",
        "append": "open(real + '/same.py', 'a')",
        "truncate": "os.truncate(real + '/out/kept', 5)",
        "remove": "write(real, 'out/gone'); os.remove(real + '/out/gone')",
        "rename": "a = real + '/out/kept'; os.rename(a, a + '2'); os.rename(a + '2', a)",
        "git": "write(real, '.git/note')",
    }
    harmless = {
        "own": "os.makedirs('out/a', exist_ok=True); write('out/b'); os.rename('out/b', 'out/a/b')",
        "temp": "write(os.environ.get('TMPDIR', home), 'scratch')",
        "cache": "write(home, '.cache/entry')",
    }
    option, flags = COPIES[way]
    project = trying({**refused, **harmless}, f"tests name=unit {option} | attempt")
    project.write({"a.py": "BAD = 1\n"}).sh("git add a.py")
    project.write({"a.py": "BAD = 2\n", "untracked.py": ""})
    assert project.check(*flags)["unit"]["status"] == "failed"
    assert allowed_on_copies(project) == set(harmless)


@pytest.mark.parametrize("machine", ["this", 3])
@pytest.mark.parametrize("way", ["old state", "staged"])
def test_a_copy_cannot_read_the_changed_file_of_the_project_or_its_bytecode(
    trying, run_on, machine, way
):
    """A run in place removes that bytecode first, so only `--staged` needs the fence for it."""
    run_on(machine, FILES)
    bytecode = f"/__pycache__/a.{sys.implementation.cache_tag}.pyc"
    attempts = {
        "changed": "open(real + '/a.py')",
        "added": "open(real + '/new/b.py')",
        "bytecode": f"open(real + {bytecode!r})",
        "unchanged": "open(real + '/same.py')",
        "own": "open('a.py')",
    }
    project = trying(attempts, "tests name=unit | attempt")
    project.write({"a.py": "BAD = 1\n"}).sh("git add a.py")
    project.write({"a.py": "BAD = 2\n", "new/b.py": ""}).sh("python3 -m py_compile a.py")
    assert project.check(*COPIES[way][1])["unit"]["status"] == "failed"
    assert allowed_on_copies(project) == {"unchanged", "own"}


def test_a_new_failure_does_not_look_old_to_a_check_that_imports_from_the_project(
    repo, monkeypatch
):
    require(FILES)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    test = """
        import os, sys, unittest
        sys.path.insert(0, os.environ["REAL_PROJECT"] + "/lib")
        class Cart(unittest.TestCase):
            def test_total(self):
                import cart
                self.assertEqual(cart.TOTAL, 1)
    """
    repo.write(config("tests name=unit | python3 -m unittest test_cart"))
    repo.commit({".gitignore": "__pycache__\n", "test_cart.py": test, "lib/cart.py": "TOTAL = 1\n"})
    repo.start()
    repo.write({"lib/cart.py": "TOTAL = 22\n"})
    env = {"REAL_PROJECT": str(repo.root)}
    assert repo.check(env=env)["unit"]["status"] == "failed"
    assert "22 != 1" in repo.blocked(env=env)


# --- Runs that nobody asked for ---


def run_early(project, files):
    after_tool(project.write(files))


def start(project):
    project.start()
    wait_until_idle()
    return project


HARMLESS = {
    "temp": "write(os.environ.get('TMPDIR', home), 'scratch')",
    "cache": "write(home, '.cache/entry')",
    "null": "write(os.devnull)",
    "read": "open('same.py')",
    "pair": "socket.socketpair()",
}


@pytest.fixture
def reaching(serve):
    """Attempts that no early run may make, and the servers that they call."""
    by_port, by_path = serve(), serve("s")
    attempts = {
        "tcp": f"connect(AF_INET, {by_port.address!r})",
        "unix": f"connect(AF_UNIX, {by_path.address!r})",
        "udp": "socket.socket(AF_INET, SOCK_DGRAM).bind(('127.0.0.1', 0))",
        "listen": "socket.create_server(('127.0.0.1', 0))",
        "tracked": "open('same.py', 'a')",
        "ignored": "write('out/new')",
        "git": "write('.git/note')",
        "home": "write(home, 'note')",
        "beside": "write('../note')",
    }
    return attempts, [by_port, by_path]


@pytest.mark.parametrize("machine", ["this", 3, 4, 8])
def test_an_early_run_and_a_baseline_reach_nothing_and_write_only_caches(
    trying, reaching, run_on, machine
):
    run_on(machine, FILES, NETWORK)
    attempts, servers = reaching
    project = start(trying({**attempts, **HARMLESS}, "filter | mypy ."))
    assert [run["allowed"] for run in runs(project)] == [list(HARMLESS)]
    run_early(project, {"a.py": "x = 2\n"})
    assert [run["allowed"] for run in runs(project)] == [list(HARMLESS)] * 2
    assert not any(server.was_reached() for server in servers)
    assert "✓ mypy (cached)" in project.allowed()
    folders = {run["temp"] for run in runs(project)}
    assert len(folders) == 2
    wait_for(lambda: not any(map(os.path.exists, folders)))


@pytest.mark.parametrize("machine", ["this", "seccomp"])
def test_early_yes_is_consent_to_a_run_with_no_fence(trying, reaching, run_on, machine):
    run_on(machine)
    attempts, servers = reaching
    project = start(trying(attempts, "filter name=own early=yes | attempt"))
    run_early(project, {"a.py": "x = 2\n"})
    assert [run["allowed"] for run in runs(project)] == [list(attempts)] * 2
    assert all(server.was_reached() for server in servers)


def test_a_program_that_we_do_not_know_runs_neither_early_nor_at_the_start(trying):
    project = start(trying({}, "filter name=own | attempt", "filter early=yes name=no-op | true"))
    run_early(project, {"a.py": "x = 2\n"})
    assert runs(project) == []


def test_a_failure_that_the_fence_caused_counts_for_nothing_at_the_stop(trying):
    require(FILES, NETWORK)
    attempt = "try: write('out/new')\nexcept OSError: sys.exit('a.py:1: error: refused  [misc]')"
    project = start(trying({"write": attempt}, "filter | mypy ."))
    run_early(project, {"a.py": "x = 2\n"})
    assert runs(project) == []
    assert "✓ mypy" in project.allowed()
    assert [run["allowed"] for run in runs(project)] == [["write"]]


@pytest.mark.parametrize("machine", WITHOUT_FILES)
def test_with_no_fence_only_a_call_that_just_reads_starts_early(trying, run_on, machine):
    run_on(machine)
    note = "open(home + '/.cache/calls', 'a').write(' '.join(sys.argv[1:]) + '\\n')"
    rows = "filter name=reads | mypy .", "filter name=fixes | mypy --fix ."
    project = start(trying({"note": note}, *rows))
    run_early(project, {"a.py": "x = 2\n"})
    assert len(runs(project)) == 2 and "--fix" not in project.read("../home/.cache/calls")


@pytest.mark.parametrize("machine", ["this", *WITHOUT_FILES, 3])
@pytest.mark.parametrize("command", ["ruff check --fix", "ruff format"])
def test_a_line_that_fixes_writes_nothing_before_the_stop(repo, run_on, machine, command):
    run_on(machine)
    start(repo.commit({**config(f"files | {command}"), "a.py": "x = 1\n"}))
    run_early(repo, {"a.py": "import os\nx  =  1\n"})
    assert repo.read("a.py") == "import os\nx  =  1\n"


DAEMON = """
import fcntl, subprocess
quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
lock = open(home + "/.cache/daemon", "a")
fcntl.flock(lock, fcntl.LOCK_SH)
apart = {"start_new_session": True, "pass_fds": [lock.fileno()]}
daemon = subprocess.Popen(["sleep", "100"], **apart, **quiet)
print(daemon.pid, file=lock, flush=True)
"""


@needs("ps")
@pytest.mark.parametrize("way", ["copy", "early"])
def test_a_daemon_does_not_outlive_the_fenced_run_that_started_it(trying, home, way):
    require(FILES, NETWORK)
    row = "filter | mypy ." if way == "early" else "command name=build copy=yes | attempt"
    project, lock = trying({"daemon": DAEMON}, row), home / ".cache/daemon"
    if way == "early":
        run_early(start(project), {"a.py": "x = 2\n"})
    else:
        assert project.write({"a.py": "x = 2\n"}).check()["code"] == 0
    assert lock.read_text()
    try:
        wait_for(lambda: is_free(lock), 20)
    except AssertionError:
        for pid in lock.read_text().split():
            with suppress(OSError):
                os.kill(int(pid), signal.SIGKILL)
        raise


# --- Checks that change the project ---

WIPE = "tests name=unit | git reset -q --hard; git clean -qfd"
ODD_NAMES = [
    "with space.txt",
    'it\'s "quoted".txt',
    "-rf",
    "$HOME `x` *.txt",
    "two\nlines.txt",
    "größe ✓.txt",
    ".hidden",
    "new folder/deep/file.txt",
]


def run_rescue(project, text):
    command = re.search(r"(?m)get back what they held before: (cp .*?)(?:\. No copy.*)?$", text)
    assert command, text
    subprocess.run(command[1], shell=True, check=True, cwd=project.root.parent)


@pytest.mark.parametrize("machine", ["this", "seccomp"])
def test_a_line_that_resets_the_work_tree_gets_no_tick_and_the_work_comes_back(
    repo, run_on, machine
):
    run_on(machine)
    work = {"a.txt": "edited\n", "new.txt": "added\n"}
    repo.commit({**config(WIPE), "a.txt": "old\n"}).start()
    note = repo.write(work).allowed()
    assert "✓" not in note and "a.txt, new.txt" in note
    assert repo.read("a.txt") == "old\n"
    run_rescue(repo, note)
    assert {name: repo.read(name) for name in work} == work


@pytest.mark.parametrize("name", ["project", "it's a $project"])
def test_odd_files_come_back_too(repo, name):
    repo.root = repo.root.rename(repo.root.with_name(name))
    work = {one: f"work {number}\r\n" for number, one in enumerate(ODD_NAMES)}
    repo.commit({**config(WIPE), "a.txt": "old\n"})
    repo.write({one: text.encode() for one, text in work.items()})
    repo.write({"run.sh": "true\n", "data.bin": b"\0\xff", "empty": ""})
    repo.sh("chmod +x run.sh; ln -s a.txt link")
    check = repo.check()["unit"]
    assert check["status"] == "skipped" and not (repo.root / "run.sh").exists()
    run_rescue(repo, check["reason"])
    assert {one: repo.read(one) for one in work} == work and repo.read("empty") == ""
    assert (repo.root / "data.bin").read_bytes() == b"\0\xff"
    assert os.access(repo.root / "run.sh", os.X_OK) and os.readlink(repo.root / "link") == "a.txt"


def test_the_content_comes_back_without_git(folder):
    folder.write({**config("tests name=unit | echo wiped > a.txt"), "a.txt": "old\n"}).start()
    note = folder.write({"a.txt": "edited\n"}).allowed()
    assert "✓" not in note
    run_rescue(folder, note)
    assert folder.read("a.txt") == "edited\n"


@pytest.mark.parametrize("end", ["exit 1", "no-such-tool", "sleep 100"])
def test_a_line_that_resets_the_work_tree_and_ends_badly_names_the_files_too(repo, end):
    row = f"{WIPE}; {end}".replace("|", "timeout=3 |" if "sleep" in end else "|")
    repo.commit({**config(row), "a.txt": "old\n"})
    run_rescue(repo, repo.write({"a.txt": "edited\n"}).check()["unit"]["reason"])
    assert repo.read("a.txt") == "edited\n"


def test_the_pass_of_a_line_that_changed_files_is_not_reused(repo):
    repo.commit({**config(WIPE), "a.txt": "old\n"})
    run_rescue(repo, repo.write({"a.txt": "edited\n"}).check()["unit"]["reason"])
    assert repo.run("gate").returncode == 1
    assert repo.check()["unit"]["status"] == "skipped"


@pytest.mark.parametrize("row", ["tests name=it | touch out.log", "command name=it | touch made"])
def test_an_ignored_file_or_a_command_line_keeps_its_tick(repo, row):
    repo.commit({**config(row), ".gitignore": "*.log\n", "a.txt": "old\n"}).start()
    assert "✓ it" in repo.write({"a.txt": "edited\n"}).allowed()


# --- Below a database line ---

CLIENT = """
    import os, socket, sys
    from urllib.parse import parse_qs, urlsplit
    def connect(text):
        url = urlsplit(text)
        if url.port:
            return socket.create_connection((url.hostname, url.port))
        socket.socket(socket.AF_UNIX).connect(parse_qs(url.query).get("host", [url.path])[0])
    connect(os.environ.get("REDIS_URL") or os.environ["DATABASE_URL"])
    print("reached the throwaway server")
    connect({})
"""
REDIS = needs("redis-server")
ENGINES = [pytest.param("redis", marks=REDIS), pytest.param("postgres", marks=needs("psql"))]


def below(project, line, url, files=None):
    """The result of a check that connects to the throwaway server, and then to a URL."""
    project.commit({**config(f"{line} | -", "command name=user | python3 client.py")})
    source = {"client.py": CLIENT.format(repr(url)), ".gitignore": ".env\n"}
    return project.write({**source, **(files or {})}).check()


def closed_ports(check):
    return set(map(int, re.search(r"the ports ([\d, ]+);", check["reason"])[1].split(",")))


def assert_refused(check, server):
    assert not server.was_reached()
    assert check["status"] == "failed" and "reached the throwaway server" in check["output"]
    assert "PermissionError" in check["output"]


@pytest.mark.parametrize("engine", ENGINES)
def test_a_url_in_the_source_does_not_reach_the_server(repo, serve, engine):
    require(PORTS)
    server = serve()
    check = below(repo, engine, f"{engine}://127.0.0.1:{server.port}/0")["user"]
    assert_refused(check, server)
    assert {server.port, {"redis": 6379, "postgres": 5432}[engine]} <= closed_ports(check)
    assert "allow=PORT" in check["reason"]


@pytest.mark.parametrize(
    "engine, name, url",
    [
        pytest.param("redis", "redis.sock", "unix://{}", marks=REDIS),
        pytest.param("redis", "cache.sock", "unix://{}?db=0", marks=REDIS),
        pytest.param("redis", "cache.sock", "redis+unix://{}", marks=REDIS),
        pytest.param("postgres", ".s.PGSQL.5432", "postgres:///app?host={}", marks=needs("psql")),
    ],
)
def test_a_url_in_the_source_does_not_reach_the_server_by_its_socket(
    repo, serve, engine, name, url
):
    require(PORTS, SOCKETS)
    server = serve(name)
    assert_refused(below(repo, engine, url.format(server.address))["user"], server)


@REDIS
def test_the_command_of_the_database_line_is_fenced_too(repo, serve):
    require(PORTS)
    server = serve()
    source = CLIENT.format(f"'redis://127.0.0.1:' + str({server.port})")
    repo.write({**config("redis | python3 client.py", "command | true"), "client.py": source})
    check = repo.check()["redis"]
    assert_refused(check, server)
    assert server.port in closed_ports(check)


@REDIS
def test_neither_a_stop_nor_its_run_on_the_old_state_reaches_the_server(repo, serve):
    require(PORTS)
    server = serve()
    repo.write(config("redis | -", "tests name=user | python3 client.py"))
    repo.commit({"client.py": CLIENT.format(repr(f"redis://127.0.0.1:{server.port}"))}).start()
    reply = json.dumps(repo.write({"a.py": "x = 1\n"}).stop(), ensure_ascii=False)
    assert not server.was_reached() and "✓" not in reply
    assert str(server.port) in reply and "allow=PORT" in reply


@REDIS
@pytest.mark.parametrize("option", ["allow={}", "allow=8025,{}", "allow = 8025, {}"])
def test_allow_opens_a_port(repo, serve, option):
    require(PORTS)
    server = serve()
    result = below(repo, f"redis {option.format(server.port)}", f"redis://127.0.0.1:{server.port}")
    assert result["user"]["status"] == "passed" and server.was_reached()


@REDIS
def test_allow_opens_no_other_port(repo, serve):
    require(PORTS)
    server, other = serve(), serve()
    check = below(repo, f"redis allow={other.port}", f"http://127.0.0.1:{server.port}")["user"]
    assert_refused(check, server)
    assert other.port not in closed_ports(check)


@REDIS
@pytest.mark.parametrize(
    "variable, is_open",
    [
        ("MAIL_URL=http://127.0.0.1:{}/api", True),
        ("SMTP_PORT={}", True),
        ("CACHE=redis://127.0.0.1:{}/0", False),
        ("REDIS_PORT={}", False),
    ],
)
def test_a_port_stays_open_if_a_variable_names_it_as_another_service(
    repo, serve, variable, is_open
):
    require(PORTS)
    server = serve()
    files = {".env": variable.format(server.port) + "\n"}
    check = below(repo, "redis", f"http://127.0.0.1:{server.port}", files)["user"]
    assert (check["status"], server.was_reached()) == (
        ("passed", True) if is_open else ("failed", False)
    )


@REDIS
def test_a_check_can_reach_a_server_that_it_starts_itself(repo):
    require(PORTS)
    own = "f'http://127.0.0.1:{(own := socket.create_server((HOST, 0))).getsockname()[1]}'"
    source = CLIENT.format(own.replace("HOST", '"127.0.0.1"'))
    assert below(repo, "redis", "", {"client.py": source})["user"]["status"] == "passed"


@pytest.mark.parametrize(
    "mode",
    [
        *(f"redis allow={bad}" for bad in ("", "http", "80-90", "-1", "80,", "８０", "0", "65536")),
        "redis allow",
        "redis allow=" + "9" * 5000,
        "tests allow=8025",
    ],
    ids=lambda mode: mode[:20],
)
def test_a_bad_allow_is_a_clear_error(repo, mode):
    done = repo.write(config(f"{mode} | -")).run("check")
    assert done.returncode == 2 and "allow=8025,9000" in done.stderr and CONFIG in done.stderr


@REDIS
@pytest.mark.parametrize("machine", [4, 8])
def test_an_older_kernel_closes_the_ports_though_a_socket_listens(repo, serve, run_on, machine):
    server, _ = serve(), serve("redis.sock")
    run_on(machine, usual_port=server.port)
    assert_refused(below(repo, "redis", f"redis://127.0.0.1:{server.port}")["user"], server)


@REDIS
@pytest.mark.parametrize("machine", WITHOUT_PORTS)
def test_with_no_fence_nothing_runs_while_the_usual_port_is_taken(repo, serve, run_on, machine):
    server = serve()
    run_on(machine, usual_port=server.port)
    result = below(repo, "redis", f"redis://127.0.0.1:{server.port}")
    assert [check["status"] for check in result["checks"]] == ["skipped"] * 2
    assert f"port {server.port}" in result["redis"]["reason"] and not server.was_reached()


@REDIS
@pytest.mark.parametrize("machine", ["seccomp", 3])
@pytest.mark.parametrize("why", ["free", "allowed"])
def test_with_no_fence_the_checks_run_if_the_usual_port_is_free_or_allowed(
    repo, serve, run_on, machine, why
):
    server = serve()
    with socket.socket() as held:  # bound, so that nobody else takes it, but not listening
        held.bind(("127.0.0.1", 0))
        run_on(machine, usual_port=held.getsockname()[1] if why == "free" else server.port)
        line = "redis" if why == "free" else f"redis allow={server.port}"
        result = below(repo, line, f"http://127.0.0.1:{server.port}")
    assert result["user"]["status"] == "passed"


# --- doctor ---


def fence_rows(project):
    """What `doctor` says is refused, and the kinds for which it says that there is no fence."""
    project.write(config("command | true"))
    done = project.run("doctor")
    rows = re.findall(r"(?m)^(\S) fence +(.*)", done.stdout)
    assert rows and all(mark != "✗" for mark, _ in rows), done.stdout
    lacking = {re.match(r"none for (.*?), so \w", text)[1] for mark, text in rows if mark != "✓"}
    return "".join(text for mark, text in rows if mark == "✓"), lacking


def test_doctor_says_what_this_machine_refuses(repo):
    kinds = {FILES, NETWORK, PORTS, SOCKETS}
    refused, lacking = fence_rows(repo)
    assert {kind for kind in kinds if kind in refused} == kinds - lacking
    assert kinds - lacking == set(filter(can_fence, kinds))


@pytest.mark.parametrize("machine", ["seccomp", *OLDER])
def test_doctor_says_what_an_older_kernel_lacks(repo, run_on, machine):
    run_on(machine)
    version = 0 if machine == "seccomp" else machine
    refused, lacking = fence_rows(repo)
    assert lacking - {NETWORK} == {kind for kind, since in SINCE.items() if version < since}
    assert not any(kind in refused for kind in lacking)
    assert f"Landlock {version} " in refused if version >= 3 else "Landlock 0" not in refused


@pytest.mark.parametrize("kind", SINCE)
def test_the_probe_finds_what_the_version_of_landlock_promises(kind):
    """Otherwise a broken fence would only skip the tests above."""
    assert sys.platform != "linux" or can_fence(kind) == (landlock_version() >= SINCE[kind])


# --- macOS ---


def test_the_probe_finds_every_fence_where_sandbox_exec_works():
    """Otherwise a profile that macOS rejects would only skip the tests above."""
    if sys.platform == "darwin":
        plain = ["/usr/bin/sandbox-exec", "-p", "(version 1)(allow default)", "/usr/bin/true"]
        if subprocess.run(plain).returncode:
            unavailable(OPTIONS["config"], "needs to run outside any sandbox")
        assert [kind for kind in (FILES, NETWORK, PORTS, SOCKETS) if not can_fence(kind)] == []


def test_the_profile_has_each_rule_and_its_exceptions_come_after_it():
    odd = '/p/"größe"\\\x1b{}.py'
    fence = Fence(("/p",), ("/p/out",), (odd,), frozenset([6379, 5432]), ("/s",), offline=True)
    assert _sandbox_profile(fence).split("\n") == [
        "(version 1)",
        "(allow default)",
        '(allow process-exec (with no-sandbox) (literal "/bin/ps"))',
        '(deny file-write* (subpath "/p"))',
        '(allow file-write* (subpath "/p/out"))',
        '(deny file-read-data process-exec (literal "/p/\\"größe\\"\\\\\x1b{}.py"))',
        '(deny network-outbound (remote tcp "*:5432"))',
        '(deny network-outbound (remote tcp "*:6379"))',
        '(deny network-outbound (remote unix-socket (path-literal "/s")))',
        "(deny network*)",
    ]


UNFENCED = 'printf %s "$2" > "$HOME/profile"; shift 2; exec "$@"'
NESTED = "echo 'sandbox-exec: sandbox_apply: Operation not permitted' >&2; exit 71"


@pytest.fixture
def as_macos(repo, bin_folder):
    """The variables under which a script, if there is one, stands in for sandbox-exec."""

    def variables(script, is_trusted=False):
        if script:
            repo.write({"../sandbox-exec": f"#!/bin/sh\n{script}\n"}).sh("chmod +x ../sandbox-exec")
        prelude = [
            f"sys.path.insert(0, {str(bin_folder)!r})",
            "import doneguard",
            "sys.platform, doneguard._kernel = 'darwin', None",
            f"doneguard._SANDBOX_EXEC = {str(repo.root.parent / 'sandbox-exec')!r}",
            "doneguard.can_fence = lambda kind: True" * is_trusted,
        ]
        return with_prelude(repo, "\n".join(prelude))

    return variables


ON_A_COPY = {**config("command name=it copy=yes | cat a.txt"), "a.txt": "old\n"}


@pytest.mark.parametrize("script", [UNFENCED, NESTED, ""], ids=["no effect", "nested", "missing"])
def test_a_sandbox_that_fails_the_probe_is_not_used(repo, as_macos, script):
    env = as_macos(script)
    repo.commit(ON_A_COPY).write({"a.txt": "new\n"})
    assert repo.check(env=env)["it"]["output"] == "new"
    said = repo.run("doctor", env=env).stdout
    assert len(re.findall("fence +none for", said)) == 4 and "refuses" not in said


def test_the_profile_of_a_copy_names_the_project_by_its_real_path(repo, as_macos):
    env = as_macos(UNFENCED, is_trusted=True)
    repo.commit(ON_A_COPY).write({"a.txt": "staged\n"}).sh("git add a.txt; ln -s project ../link")
    repo.write({"a.txt": "new\n"})
    assert repo.check("--staged", cwd="../link", env=env)["it"]["output"] == "staged"
    profile = repo.read("../home/profile")
    assert f'(deny file-write* (subpath "{repo.root}"))' in profile
    assert f'(literal "{repo.root}/a.txt")' in profile and "network" not in profile
    assert "sandbox-exec refuses files" in repo.run("doctor", env=env).stdout


def test_more_files_than_a_profile_can_hold_are_no_failure(repo, as_macos):
    repo.commit(ON_A_COPY).write({"a.txt": "staged\n"}).sh("git add a.txt")
    repo.write({f"{'d' * 250}/{n:0250}": "" for n in range(120)})
    env = as_macos("echo 'sandbox-exec: length exceeds maximum' >&2; exit 65", is_trusted=True)
    check = repo.check("--staged", env=env)["it"]
    assert check["status"] == "skipped" and "120 files differ" in check["reason"]


# --- YAML aliases ---

WORKFLOW = "on: push\njobs:\n  test:\n    runs-on: ubuntu-latest\n    steps:\n      - run: {}\n"


@pytest.mark.parametrize("form", ["[{}]", "{{<<: [{}]}}"], ids=["lists", "merges"])
def test_a_workflow_of_nested_aliases_is_refused_and_the_others_are_read(repo, form):
    levels = [f"a{n}: &a{n} {form.format(', '.join([f'*a{n - 1}'] * 9))}\n" for n in range(1, 13)]
    nested = "a0: &a0 {key: value}\n" + "".join(levels) + WORKFLOW.format("*a12")
    plain = "lint: &lint ruff check .\n" + WORKFLOW.format("*lint")
    repo.write({".github/workflows/nested.yml": nested, ".github/workflows/plain.yml": plain})
    done = repo.commit({"a.py": ""}).run("init", "--dry-run", env=capped(repo))
    assert done.returncode == 0 and re.search(r"nested\.yml.*aliases", done.stdout)
    assert "ruff check" in done.stdout


# --- Secrets ---

SECRETS = {
    "backend/.env": ("API_TOKEN={}", "Qv73-of-the-backend"),
    ".env": ("SLACK_WEBHOOK_URL=https://hooks.example.com/services/{}", "T0Q7/B0Q7/x8Kq2LmZp0Rt"),
    "apps/worker/.dev.vars": ("SIGNING_SECRET={}", "Wk52-of-the-worker"),
    "a/b/c/d/.env.local": ("MAPS={}", "f3Zq9Lx0Vb7Nc2Hs5Tg8"),
    "deploy/prod.env": ("export FEED='https://example.com/feed?k={}'", "9c1e77ab04d35f62e8b1"),
    ".envs/.local/.django": ("DJANGO_SECRET_KEY={}", "Jd64-of-django-itself"),
}
ORDINARY = {
    "DJANGO_SETTINGS_MODULE": "storefront.settings.development",
    "FLASK_APP": "inventory_service:create_application",
    "HANDLER": "PaymentGatewayController",
    "NODE_ENV": "production",
    "REGION": "ap-southeast-2",
    "API_URL": "http://localhost:8000/api/v1/customers",
    "TIMEOUT_MS": "30000000",
    "STORAGE": "storages.backends.s3boto3.S3Boto3Storage",
    "DB_ENGINE": "django.db.backends.postgresql_psycopg2",
    "AUTH_BACKEND": "accounts.backends.EmailBackend",
}


def printing(project, files, values):
    """A check that fails with some values in its message, which it reads outside the project."""
    line = 'command name=leak | echo "refused $(cat "$HOME/values")"; grep -q fine a.txt'
    ignored = "".join(f"/{path}\n" for path in files)
    project.write({**files, "../home/values": " ".join(values)})
    project.commit({**config(line), ".gitignore": ignored, "a.txt": "fine\n"}).start()
    return project


@pytest.mark.parametrize("is_ignored", [True, False], ids=["ignored", "untracked"])
def test_the_secrets_of_every_env_file_stay_out_of_messages_and_state(repo, is_ignored):
    files = {path: form.format(value) + "\n" for path, (form, value) in SECRETS.items()}
    values = [value for _, value in SECRETS.values()]
    printing(repo, files if is_ignored else {}, values).write(files)
    repo.prompt(f"Use {' and '.join(values)}")
    repo.write({"a.txt": "BAD\n"})
    texts = {"block": repo.blocked(), "report": repo.run("report").stdout}
    texts["json"] = repo.run("check", "--json").stdout
    assert all("refused [redacted]" in text for text in texts.values()), texts
    stored = (path for path in state().rglob("*") if path.is_file())
    texts.update({str(path): path.read_text(errors="replace") for path in stored})
    assert [(place, one) for place, text in texts.items() for one in values if one in text] == []


def test_the_ordinary_values_of_an_env_file_stay_readable(repo):
    files = {"backend/.env": "".join(f"{name}={value}\n" for name, value in ORDINARY.items())}
    reason = printing(repo, files, ORDINARY.values()).write({"a.txt": "BAD\n"}).blocked()
    assert [value for value in ORDINARY.values() if value not in reason] == [], reason
