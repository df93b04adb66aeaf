"""Ratios of whole-process medians, run in pairs.

Usage: .venv/bin/python tests/benchmark.py [ROW...]

Needs what .ci/install brings. It installs this checkout and the other hook runners in a folder of
its own; BENCHMARK_DIR names one to keep between runs, and BENCHMARK_ROUNDS shortens a run. The row
`growth` counts CPU time, and the others need a quiet machine.
"""

import itertools
import json
import os
import resource
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WORK = Path(os.environ.get("BENCHMARK_DIR") or tempfile.mkdtemp(prefix="benchmark-")).resolve()
BIN = WORK / "venv/bin"
ENV = {**os.environ, "HOME": str(WORK / "home"), "XDG_STATE_HOME": "", "XDG_CACHE_HOME": ""}
ENV["PATH"] = os.pathsep.join([str(BIN), str(WORK / "node_modules/.bin"), os.environ["PATH"]])
PYTHON = ["python", "-c", "pass"]
FLOOR = [PYTHON, ["git", "status", "--porcelain"]]
NPX = [
    "tsc --noEmit --pretty false -p .",
    "eslint --no-warn-ignored",
    "vitest related --run --passWithNoTests",
]
NO_OP = {
    ".doneguard.conf": "*.txt | . | files | true\n",
    ".pre-commit-config.yaml": (
        "repos: [{repo: local, hooks: [{id: a, name: a, entry: 'true', language: system}]}]\n"
    ),
    "lefthook.yml": "pre-commit: {commands: {a: {glob: '*.txt', run: 'true {staged_files}'}}}\n",
    ".lintstagedrc.json": '{"*.txt": "true"}\n',
}
RIVALS = ["prek run", "lefthook run pre-commit --no-auto-install", "pre-commit run", "lint-staged"]
SERIAL = itertools.count(1)
PEAK = "import doneguard; doneguard.main(); print(open('/proc/self/status').read())"
ROUNDS = int(os.environ.get("BENCHMARK_ROUNDS", 0))
RELEASE = "d68c227"  # 0.1.0, which has no early runs


def run(project, argv, **fields):
    """The time and the output of one process, which gets a hook's payload."""
    payload = json.dumps(
        {"session_id": project.name, "cwd": str(project), "prompt": "Go on.", **fields}
    ).encode()
    began = time.perf_counter()
    done = subprocess.run(argv, cwd=project, env=ENV, input=payload, capture_output=True)
    seconds = time.perf_counter() - began
    assert done.returncode == 0, (argv, done.stdout[-2000:], done.stderr[-2000:])
    return seconds, done.stdout.decode()


def timed(project, *commands):
    return sum(run(project, argv)[0] for argv in commands)


def megabytes(status):
    return int(status.rpartition("VmHWM:")[2].split()[0]) >> 10


def write(project, files):
    for name, text in files.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text)


def repository(name, files, modules=False, settle=3):
    """A committed project whose session has started, and whose baseline is done."""
    project = WORK / name
    shutil.rmtree(project, ignore_errors=True)
    write(project, {**files, ".gitignore": "node_modules\n"})
    if modules:
        subprocess.run(["cp", "-a", ROOT / "tests/tools/node_modules", project], check=True)
    time.sleep(min(1, settle))  # git reads a file again if it is as young as the index
    timed(
        project,
        ["sh", "-c", "git init -q && git add -A && git commit -qm start && git gc -q && sync"],
    )
    timed(project, ["doneguard", "start"])
    time.sleep(10 if modules else settle)
    return project


def stop(project, edits, expected="\\u2713", program=("doneguard",), head_start=0):
    """The time of the stop that ends a turn with these edits."""
    timed(project, [*program, "hook", "prompt"])
    write(project, edits)
    if head_start:
        timed(project, [*program, "hook", "early"])
        time.sleep(head_start)
    seconds, reply = run(project, [*program, "verify"])
    assert expected in reply if expected else not reply, reply
    return seconds


def medians(actions, rounds):
    """Each round runs every action in turn. The first only warms the caches."""
    times = [[action() for action in actions] for _ in range((ROUNDS or rounds) + 1)][1:]
    return [statistics.median(column) for column in zip(*times)]


def goal(figure, limit):
    return f"at most {limit}: {'met' if figure <= limit else 'MISSED'}" if limit else ""


def show(title, limit, mine, other, more=""):
    times = f"{mine * 1000:8.0f} ms /{other * 1000:6.0f} ms = {mine / other:5.2f}"
    print(f"{title:<62}{times}  {goal(mine / other, limit)}{more}", flush=True)


def compare(title, limit, ours, theirs, pairs):
    show(title, limit, *medians([ours, theirs], pairs))


def released():
    """The command that starts the release, with a state folder of its own."""
    source = subprocess.check_output(["git", "show", f"{RELEASE}:doneguard.py"], cwd=ROOT)
    shutil.rmtree(WORK / "release", ignore_errors=True)
    write(WORK / "release", {"doneguard.py": source.decode()})
    subprocess.run([sys.executable, "-m", "compileall", "-q", WORK / "release"], check=True)
    return ["env", f"PYTHONPATH={WORK}/release", f"XDG_STATE_HOME={WORK}/release", "doneguard"]


def texts(count):
    return {f"src/{number // 100}/{number}.txt": f"{number}\n" for number in range(count)}


def touched(count=1):
    return dict.fromkeys(texts(count), f"edit {next(SERIAL)}\n")


def module(number, step=0):
    parent = f'import {{ f{number // 10} }} from "./m{number // 10}.js";\n' if number else ""
    inner = f"f{number // 10}(x)" if number else "x"
    body = f"export function f{number}(x: number): number {{\n  return {inner} + 1;\n}}\n"
    return f"{parent}export const step = {step};\n{body}"


def typescript_files(early=""):
    test = 'import {{ expect, test }} from "vitest";\nimport {{ f{0} }} from "./m{0}.js";\n'
    test += 'test("f{0}", () => expect(f{0}(0)).toBe({1}));\n'
    options = {
        "strict": True,
        "module": "nodenext",
        "target": "es2022",
        "skipLibCheck": True,
        "types": [],
    }
    modes = zip(("filter", "files", f"files{early}"), NPX)
    return {
        ".doneguard.conf": "".join(
            f"*.ts | . | {mode} | npx --no -- {line}\n" for mode, line in modes
        ),
        "package.json": '{"type": "module"}',
        "tsconfig.json": json.dumps({"compilerOptions": options, "include": ["src"]}),
        "eslint.config.js": (
            'import ts from "typescript-eslint";\nexport default ts.configs.recommended;\n'
        ),
        **{f"src/m{number}.ts": module(number) for number in range(300)},
        **{
            f"src/m{number}.test.ts": test.format(number, len(str(number)) + 1)
            for number in range(9, 300, 10)
        },
    }


def typescript():
    project = repository("typescript", typescript_files(), modules=True)
    eager = repository("typescript-early", typescript_files(" early=yes"), modules=True)
    release, lengths = released(), []
    timed(project, [*release, "start"])
    time.sleep(10)

    def edit():
        return {"src/m299.ts": module(299, next(SERIAL))}

    def by_hand():
        return timed(
            project,
            *(
                shlex.split(f"npx --no -- {line}" + " src/m299.ts" * ("tsc" not in line))
                for line in NPX
            ),
        )

    def tools_alone():
        write(project, edit())
        tsc, eslint, vitest = (f"node_modules/.bin/{line}" for line in NPX)
        script = (
            f"{tsc} --incremental --tsBuildInfoFile ../build-info & {eslint} $0; {vitest} $0; wait"
        )
        return timed(project, ["sh", "-c", script, "src/m299.ts"])

    def cold():
        lengths.append(stop(project, edit()))
        return lengths[-1]

    def after_check():
        timed(project, ["doneguard", "hook", "prompt"])
        write(project, edit())
        timed(project, ["doneguard", "check"])
        return stop(project, {}, "vitest (cached)")

    def after_commit():
        timed(project, ["git", "commit", "-qam", "work"])
        return after_check()

    def late(project):
        """It comes as long after the last edit as a stop with no head start takes."""
        return stop(project, edit(), head_start=statistics.median(lengths))

    rows = [
        ("One edit in 300 TS modules", 0, cold),
        ("A stop right after a passing check", 0.05, after_commit),
        ("  in a second turn, with no commit", 0.05, after_check),
        ("A stop one check after the edit", 0.25, lambda: late(project)),
        ("  with early=yes for Vitest", 0.05, lambda: late(eager)),
        ("The tools alone, two at a time", 0, tools_alone),
        ("One edit, in the release", 0, lambda: stop(project, edit(), program=release)),
    ]
    serial, *times = medians([by_hand, *(action for _, _, action in rows)], 5)
    for (title, limit, _), seconds in zip(rows, times):
        show(f"{title} / three npx lines", limit, seconds, serial)
    show("A stop with no head start / the same in the release", 1, times[0], times[-1])


def no_op(count, limit, pairs):
    project = repository(f"files-{count}", {**texts(count), **NO_OP})

    def floor():
        return timed(project, *FLOOR)

    def rival(command):
        write(project, touched())
        timed(project, ["git", "add", *texts(1)])
        return timed(project, command.split())

    compare(
        f"One no-op check, {count:,} files / floor",
        limit,
        lambda: stop(project, touched()),
        floor,
        pairs,
    )
    compare(
        f"Nothing changed, {count:,} files / floor",
        3.0,
        lambda: stop(project, {}, ""),
        floor,
        pairs,
    )
    write(project, touched())
    peak = megabytes(run(project, ["python", "-c", PEAK, "verify"])[1])
    print(f"  our own peak memory: {peak} MB")
    for command in RIVALS:
        compare(
            f"  {command.split()[0]} / floor",
            0,
            lambda command=command: rival(command),
            floor,
            pairs // 2,
        )


def shortcuts():
    def files(serial):
        function = (
            "def f{0}(items):\n    total = sum(item.price for item in items)\n"
            "    return total + {1}\n\n\n"
        )
        test = "def test_f{0}():\n    items = make_items({0})\n    assert f{0}(items) == {1}\n\n\n"
        script = (
            "export function f{0}(xs: Item[]) {{\n  const total = sum(xs);\n  return total + {1};\n"
            "}}\n\n"
        )
        spec = (
            'test("f{0}", () => {{\n  const items = makeItems({0});\n'
            "  expect(f{0}(items)).toBe({1});\n}});\n\n"
        )
        kinds = [
            ("m{}.py", function),
            ("m{}.ts", script),
            ("test_m{}.py", test),
            ("m{}.test.ts", spec),
        ]
        return {
            name.format(number): "".join(
                text.format(number * 100 + one, serial * (one == 50)) for one in range(100)
            )
            for number, (name, text) in zip(range(50), itertools.cycle(kinds))
        }

    scanned = repository("shortcuts", {**files(0), ".doneguard.conf": "* | . | cheats | -\n"})
    plain = repository("no-shortcuts", {**files(0), ".doneguard.conf": "*.txt | . | cheats | -\n"})

    def whole():
        return stop(scanned, files(next(SERIAL)))

    def scan():
        return whole() - stop(plain, files(next(SERIAL)), "")

    compare(
        "The scan of 50 files of 500 lines / Python's start",
        10,
        scan,
        lambda: timed(scanned, PYTHON),
        15,
    )
    compare("  the whole stop / Python's start", 0, whole, lambda: timed(scanned, PYTHON), 15)


def database():
    """Our launch, until a check runs, against the server's set-up script until it answers."""
    sys.path.insert(0, str(ROOT))
    import doneguard

    for mode, engine in doneguard.ENGINES.items():
        config = f"* | . | {mode} | -\n* | . | command | date +%s.%N > ../ready\n"
        project = repository(mode, {".doneguard.conf": config, "a.txt": ""})

        def ours(project=project):
            began = time.time()
            timed(project, ["doneguard", "check", "--all", "--no-cache"])
            return float((WORK / "ready").read_text()) - began

        def alone(engine=engine):
            server = doneguard.Server(engine, doneguard._free_port(), "password")
            launch, began = (
                doneguard._server_command(server, "", doneguard.NEVER),
                time.perf_counter(),
            )
            with doneguard._live_server(server, launch, doneguard.NEVER):
                return time.perf_counter() - began

        mine, own = (
            statistics.median(side)
            for side in zip(*[(ours(), alone()) for _ in range(ROUNDS or 5)])
        )
        print(
            f"{mode}: the server is ready in {own:.2f} s, "
            f"and the check starts {mine - own:.2f} s later (at most 0.5)"
        )


def cost(verify):
    """The CPU seconds of a stop and of all that it waits for, and its own peak megabytes."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    reply = verify()
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, megabytes(reply)


def turn(line, files, edits, script="", expected="", **fields):
    """A project after one turn, and its stop. A new project each time, so nothing is cached."""
    shutil.rmtree(WORK / "growth", ignore_errors=True)
    files = {**files, ".doneguard.conf": f"{line}\n"}
    project = repository(f"growth/{next(SERIAL)}", files, settle=0)
    run(project, ["doneguard", "hook", "prompt"], **fields)
    timed(project, ["sh", "-ec", script])
    write(project, edits)

    def verify(command="verify", variables=()):
        reply = run(project, ["env", *variables, "python", "-c", PEAK, command], **fields)[1]
        assert expected in reply and not reply.startswith("Name:"), reply[:2000]
        return reply

    return verify


def each(text, count):
    return "".join(text.replace("#", str(number)) for number in range(count))


def spread(name, text, count):
    return {name.replace("#", str(n)): text.replace("#", str(n)) for n in range(count)}


def printing(text, mode="command", files=None):
    line = f"* | . | {mode} name=loud | ! cat out.txt"
    return turn(line, files or {}, {"out.txt": text}, expected="loud")


def scanning(old, new, script=""):
    return turn("* | . | cheats | -", old, new, script)


def rewriting(name, old, new, count):
    return scanning({name: each(old, count)}, {name: each(new, count)})


def old_errors(count):
    """One file has them all, and the turn moves each of them and adds one."""
    line = """*.py | . | files | awk '/bad/ { print FILENAME ":" FNR ": no" } END { exit 1 }'"""
    edit = {"m.py": each("good(#)\nbad(#)\n", count + 1)}
    return turn(line, {"m.py": each("bad(#)\n", count)}, edit, expected="awk")


def with_store(count, command):
    home = WORK / f"state-{count}"
    record = {"version": 1, "time": 1, "agent": "claude", "session": "s", "result": "pass"}
    shutil.rmtree(home, ignore_errors=True)
    write(home / "doneguard", spread("v1/sessions/#.json", "{}", count))
    write(home / "doneguard", {"log.jsonl": f"{json.dumps(record)}\n" * count * 10})
    verify = turn(TRUE, texts(10), touched())
    return lambda: verify(command, [f"XDG_STATE_HOME={home}"])


def failing_tests(count):
    """A stand-in prints pytest's words, so that only our reading of them is timed."""
    section = "____ test_# ____\ntest_a.py:#: in test_#\nE   assert # == -1\n"
    output = f"=== FAILURES ===\n{each(section, count)}=== short test summary info ===\n"
    output += each("FAILED test_a.py::test_# - assert # == -1\n", count) + f"{count} failed in 1s\n"
    files = {"pytest": "! grep . out.txt\n", "out.txt": "", "test_a.py": each(TEST, count)}
    return turn(PYTEST, files, {"out.txt": output}, "chmod +x pytest", "test_0")


def beside_pytest(files, edits):
    files = {**files, "pytest": "echo 1 passed\n", "test_a.py": each(TEST, 1)}
    return turn(PYTEST, files, edits, "chmod +x pytest; git commit -qam mode")


TRUE = "* | . | files | true"
PYTEST = "* | . | tests | ./pytest -q {tests}"
ERRORS = """awk '{ for (n = 0; n < 10; n++) print FILENAME ":1: " $0 n } END { exit 1 }'"""
FUNCTION = "def f#(x):\n    return len(x) + #\n\n\n"
BRANCH = 'def f#(x):\n    if x == "a#":\n        return 1\n    return len(x) + #\n\n\n'
TEST = 'def test_f#():\n    assert f#("a#") == 1\n\n\n'
SPEC = 'test("f#", () => {\n  expect(f#("a#")).toBe(1);\n});\n'
THEIRS = "git -c user.name=B -c user.email=b@example.com commit -qam theirs"
MERGE = "git checkout -qb b; sed -i 1s/x/y/ *.py; {}; git checkout -q -; git merge -q b"
REPEAT = "for n in $(seq {}); do echo $n > src/0/0.txt; git {}; done"
# What grows, its usual size, and the stop at a given size.
GROWTH = [
    ("files", 1000, lambda n: turn(TRUE, texts(n), touched())),
    ("changed files", 200, lambda n: turn(TRUE, texts(2000), touched(n))),
    (
        "errors",
        1000,
        lambda n: turn(f"* | . | files | {ERRORS}", texts(1000), touched(n // 10), "", "awk"),
    ),
    ("new files", 500, lambda n: turn(TRUE, texts(10), spread("new/#.txt", "#\n", n))),
    ("deleted files", 500, lambda n: turn(TRUE, texts(n), {"a.txt": ""}, "rm -r src")),
    (
        "ignored files",
        1000,
        lambda n: beside_pytest({}, {**spread("node_modules/#/a.js", "", n), "m.py": "x = 1\n"}),
    ),
    (
        "config lines",
        30,
        lambda n: turn(each("* | . | files name=c# | true #\n", n), {}, touched()),
    ),
    (
        "changed packages",
        30,
        lambda n: turn(
            "*.js | @package.json | filter | true",
            spread("p#/package.json", '{"name": "p#"}', n),
            spread("p#/a.js", "f(#);\n", n),
        ),
    ),
    ("old errors in one file", 500, old_errors),
    ("failing tests", 500, failing_tests),
    (
        "test files",
        300,
        lambda n: beside_pytest(
            spread("t/test_m#.py", f"import m\n{TEST}", n), {"m.py": "x = 1\n"}
        ),
    ),
    ("CACHE_KEY= values", 2000, lambda n: printing(each("CACHE_KEY=v1-#-9f8e7d\n", n))),
    (
        "secrets in .env and in the output",
        100,
        lambda n: printing(
            each("got s3cr3t#v4lu3x#\n" * 10, n),
            files={".env": each("KEY_#_TOKEN=s3cr3t#v4lu3x#\n", n)},
        ),
    ),
    *(
        (
            f"bytes of short lines, `{mode}`",
            800_000,
            lambda n, m=mode: printing("a\n" * (n // 2), m),
        )
        for mode in ("command", "filter", "tests")
    ),
    ("distinct error lines", 10_000, lambda n: printing(each("out.txt:#: error #\n", n), "filter")),
    ("words in one output line", 20_000, lambda n: printing(each("a.b/#: ", n))),
    (
        "changed docs and sources",
        200,
        lambda n: beside_pytest(spread("m#.py", FUNCTION, n), spread("docs/p#.md", "#\n", n)),
    ),
    (
        "changed modules in a chain",
        200,
        lambda n: beside_pytest(
            {}, {f"m{one}.py": f"import m{one + 1}\n{each(FUNCTION, 3)}" for one in range(n)}
        ),
    ),
    (
        "files that gain a branch",
        100,
        lambda n: scanning(
            {**spread("m#.py", FUNCTION, n), **spread("test_m#.py", TEST, n)},
            spread("m#.py", BRANCH, n),
        ),
    ),
    (
        "new branches in one file",
        200,
        lambda n: scanning(
            {"m.py": each(FUNCTION, n), "test_m.py": each(TEST, n)}, {"m.py": each(BRANCH, n)}
        ),
    ),
    (
        "new TODOs in one file",
        200,
        lambda n: scanning(
            {"m.py": each(FUNCTION, n)},
            {"m.py": each(FUNCTION, n).replace("    return", "    # TODO: implement\n    return")},
        ),
    ),
    (
        "files with a new empty function",
        100,
        lambda n: scanning(
            spread("test_m#.py", TEST, n), spread("m#.py", "def f#(x):\n    pass\n", n)
        ),
    ),
    (
        "deleted tests in one file",
        200,
        lambda n: scanning(
            {"m.py": each(FUNCTION, n), "test_m.py": each(TEST, n)}, {"test_m.py": each(TEST, 1)}
        ),
    ),
    (
        "files that lose their test",
        100,
        lambda n: scanning(
            {**spread("m#.py", FUNCTION, n), **spread("test_m#.py", TEST, n)},
            spread("test_m#.py", "import m#\n", n),
        ),
    ),
    (
        "renamed and changed tests",
        200,
        lambda n: scanning(
            {"m.test.ts": each(SPEC, n)},
            {"m.test.ts": each(SPEC.replace('"f#"', '"g#"').replace("(1)", "(2)"), n)},
        ),
    ),
    (
        "moved test files",
        100,
        lambda n: turn(
            "* | . | cheats | -",
            spread("old/test_m#.py", TEST, n),
            spread("new/test_n#.py", f"import m#\n{TEST}", n),
            "rm -r old",
        ),
    ),
    ("new skips in one file", 200, lambda n: rewriting("m.test.ts", SPEC, f"x{SPEC}", n)),
    ("new ignores in one file", 500, lambda n: rewriting("m.ts", "f(#);\n", "f(# as any);\n", n)),
    (
        "changed lines that look alike",
        1000,
        lambda n: rewriting("m.py", "a()\nb(#)\n", "a()\nc(#)\n", n),
    ),
    (
        "changed assertions in one test",
        200,
        lambda n: scanning(
            {"test_m.py": "def test_f():\n" + each("    assert f(#) == 1\n", n)},
            {"test_m.py": "def test_f():\n" + each("    assert f(#) > 0\n", n)},
        ),
    ),
    (
        "files merged from a colleague",
        100,
        lambda n: scanning(
            spread("m#.py", FUNCTION, n), spread("m#.py", BRANCH, n), MERGE.format(THEIRS)
        ),
    ),
    (
        "claims in the last message",
        1000,
        lambda n: turn(TRUE, {}, touched(), last_assistant_message=each("All # tests pass. ", n)),
    ),
    ("commits", 30, lambda n: turn(TRUE, texts(10), touched(), REPEAT.format(n, "commit -qam $n"))),
    ("stashes", 10, lambda n: turn(TRUE, texts(10), touched(), REPEAT.format(n, "stash -q"))),
    ("stored sessions", 300, lambda n: with_store(n, "verify")),
    ("sessions, for stats", 300, lambda n: with_store(n, "stats")),
]


def growth():
    """CPU time for ten times the work against the usual work, so up to 10 is linear."""
    for title, size, stop_at in GROWTH:
        (usual, _), (large, peak) = cost(stop_at(size)), cost(stop_at(10 * size))
        memory = f"; {peak} MB, {goal(peak, 100)}"
        show(f"{10 * size:,} {title} / {size:,}", 12, large, usual, memory)


ROWS = {
    "typescript": typescript,
    "small": lambda: no_op(1000, 3.5, 40),
    "large": lambda: no_op(100_000, 1.4, 14),
    "shortcuts": shortcuts,
    "database": database,
    "growth": growth,
}


def install():
    if not BIN.exists():
        subprocess.run([sys.executable, "-m", "venv", BIN.parent], check=True)
        subprocess.run(
            [BIN / "pip", "install", "-q", "flit_core", "prek", "lefthook", "pre-commit"],
            check=True,
        )
        subprocess.run(["npm", "install", "--silent", "--prefix", WORK, "lint-staged"], check=True)
        # The floor is a bare Python, so doneguard gets an environment with nothing else to load.
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", WORK / "own"], check=True)
    ENV["PATH"] = f"{WORK}/own/bin{os.pathsep}{ENV['PATH']}"
    subprocess.run([BIN / "pip", "install", "-qU", "pip"], check=True)
    subprocess.run(
        [BIN / "pip", "--python", WORK / "own/bin/python", "install", "-q", ROOT], check=True
    )
    shutil.rmtree(WORK / "home", ignore_errors=True)
    write(
        WORK / "home",
        {".gitconfig": "[user]\nname = Benchmark\nemail = benchmark@example.com\n[gc]\nauto = 0\n"},
    )


def main():
    install()
    for name in sys.argv[1:] or ROWS:
        ROWS[name]()
    if "BENCHMARK_DIR" not in os.environ:
        shutil.rmtree(WORK)


if __name__ == "__main__":
    main()
