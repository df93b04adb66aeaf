"""Checks begin while the agent is still writing, and the stop takes their results."""

import itertools
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from conditions import BAD, CONFIG, SETTINGS, after_tool, is_free, require_fence, with_stop_timeout
from conftest import state, wait_for

from doneguard import listening

needs = pytest.mark.needs

LINE = "*.txt | . | {} name=lint | echo >> ../runs; {}python3 lint.py a.txt\n"


def session(project, mode="files early=yes", delay=""):
    project.commit({CONFIG: LINE.format(mode, delay)})
    project.write({"../runs": ""}).start()
    return project


def runs(project):
    return project.read("../runs").count("\n")


def edit(project, files):
    assert project.write(files).hook("hook", "early") == {}


def wait_for_the_end(project, count):
    wait_for(lambda: runs(project) >= count)
    wait_for(lambda: all(map(is_free, state().glob("*/trees/*/locks/early"))))


def test_the_stop_takes_an_early_pass(linted):
    edit(session(linted), {"a.txt": "good\n"})
    wait_for_the_end(linted, 1)
    assert "✓ lint (cached)" in linted.allowed() and runs(linted) == 1


def test_the_stop_runs_an_early_failure_again(linted):
    edit(session(linted), BAD)
    wait_for_the_end(linted, 1)
    before = runs(linted)
    assert "a.txt:1: BAD" in linted.blocked() and runs(linted) == before + 1


def test_the_stop_joins_a_run_that_has_begun(linted):
    edit(session(linted, delay="sleep 1; "), {"a.txt": "good\n"})
    wait_for(lambda: runs(linted))
    assert "✓ lint" in linted.allowed() and runs(linted) == 1


def test_an_early_run_that_comes_after_the_stop_has_begun_starts_nothing(linted):
    session(linted, delay="until [ -e ../go ]; do sleep 0.05; done; ").write({"a.txt": "good\n"})
    with ThreadPoolExecutor() as pool:
        stop = pool.submit(linted.allowed)
        wait_for(lambda: runs(linted))
        try:
            after_tool(linted)
        finally:
            linted.write({"../go": ""})
    assert "✓ lint" in stop.result() and runs(linted) == 1


def test_a_result_counts_only_for_the_content_that_it_saw(linted):
    edit(session(linted), {"a.txt": "good\n"})
    wait_for_the_end(linted, 1)
    assert "a.txt:1: BAD" in linted.write(BAD).blocked()


def test_a_newer_edit_ends_the_run(linted):
    edit(session(linted, delay="grep -q slow a.txt && sleep 100; "), {"a.txt": "slow\n"})
    wait_for(lambda: runs(linted))
    edit(linted, {"a.txt": "good\n"})
    wait_for_the_end(linted, 2)
    assert "✓ lint (cached)" in linted.allowed()


def test_only_lines_that_just_read_or_ask_for_it_start_early(linted):
    modes = ("files", "tests", "command early=yes", "e2e early=yes", "files early=no")
    others = "".join(f"* | . | {mode} name=n{n} | touch ../other\n" for n, mode in enumerate(modes))
    linted.commit({CONFIG: LINE.format("files early=yes", "") + others})
    linted.write({"../runs": ""}).start()
    edit(linted, {"a.txt": "good\n"})
    wait_for_the_end(linted, 1)
    assert not (linted.root.parent / "other").exists()


@pytest.mark.parametrize(("agent", "path"), [("claude", SETTINGS), ("codex", ".codex/hooks.json")])
def test_init_installs_a_hook_that_the_agent_does_not_wait_for(linted, agent, path):
    linted.run("init", agent)
    (entry,) = json.loads(linted.read(path))["hooks"]["PostToolUse"]
    assert "hook early" in entry["hooks"][0]["command"] and entry["hooks"][0]["async"] is True


def test_a_pass_of_check_is_reused_in_every_turn(linted):
    session(linted, "files")
    for name in ("a.txt", "b.txt"):
        linted.prompt()
        linted.write({name: "good\n"}).check()
        assert "✓ lint (cached)" in linted.allowed()
    assert runs(linted) == 2


def test_a_shell_edit_starts_a_run_and_a_command_that_changed_nothing_starts_none(linted):
    def shell(command):
        linted.sh(command)
        return runs(after_tool(linted, tool_name="Bash", tool_input={"command": command}))

    session(linted)
    assert shell("ls") == 0
    assert shell("echo BAD > a.txt") == 1
    assert shell("cat a.txt") == 1  # although a failure has left no result
    assert shell("echo good > a.txt") == 2


def test_an_allowed_stop_ends_an_early_run(linted):
    edit(session(linted, delay="sleep 100; "), {"a.txt": "good\n"})
    wait_for(lambda: runs(linted))
    linted.write({"a.txt": "fine\n"}).allowed()
    wait_for_the_end(linted, 1)
    assert runs(linted) == 1


# --- Tests, behind the fence ---

# Each test notes its run in ~/.cache, which the fence leaves open.
PY_TEST = """\
import os, pathlib, unittest, shop
HOME = pathlib.Path.home()
class T(unittest.TestCase):
    def test_it(self):
        with open(HOME / ".cache/runs", "a") as runs:
            print(__name__, file=runs)
        {}
"""
JS_TEST = """\
test("it", () => {
  require("fs").appendFileSync(process.env.HOME + "/.cache/runs", "test_a\\n");
});
"""
GO_TEST = """\
package shop
import ("os"; "testing")
func TestIt(t *testing.T) {
    runs, _ := os.OpenFile(os.Getenv("HOME")+"/.cache/runs", os.O_APPEND|os.O_WRONLY, 0)
    runs.WriteString("test_a\\n")
}
"""
PYTEST = "tests name=unit | PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python3 -m pytest {tests}"
PY_FILES = {"shop.py": "RATE = 2\n", "test_a.py": PY_TEST.format("assert shop.RATE == 2")}
JS_FILES = {"package.json": "{}", "shop.js": "exports.rate = 2;\n"}
REQUIRE = 'require("./shop.js");\n'
VITEST_FILES = {
    **JS_FILES,
    "a.test.js": 'import "./shop.js";\n' + JS_TEST,
    "vitest.config.mjs": "export default { test: { globals: true } };\n",
}
SUITES = {
    "pytest": (PYTEST, PY_FILES),
    "unittest": ("tests name=unit | python3 -m unittest {tests}", PY_FILES),
    "vitest": ("files name=unit | npx --no -- vitest related --run", VITEST_FILES),
    "jest": (
        "files name=unit | npx --no -- jest --findRelatedTests",
        {**JS_FILES, "a.test.js": REQUIRE + JS_TEST},
    ),
    "node": (
        "tests name=unit | node --test {tests}",
        {**JS_FILES, "a.test.js": 'const test = require("node:test");\n' + REQUIRE + JS_TEST},
    ),
    "go": (
        "tests name=unit | go test -count=1 {test_dirs}",
        {"go.mod": "module shop\n", "shop.go": "package shop\n", "a_test.go": GO_TEST},
    ),
}
TOOLS = {"vitest": ["npm:vitest"], "jest": ["npm:jest"], "node": ["node"], "go": ["go"]}
WRITES = "(HOME / 'written').write_text('')"
SKIPS = "try: (HOME / 'written').write_text('')\n        except OSError: self.skipTest('read-only')"


@pytest.fixture
def suite(repo, home):
    """Commits a suite, starts a session, and returns a function that takes the noted runs."""
    require_fence()
    repo.write({"../home/.cache/runs": ""})
    noted = home / ".cache/runs"

    def taken():
        names = noted.read_text().split()
        noted.write_text("")
        return sorted(names)

    def begin(line, files):
        repo.commit({CONFIG: f"* | . | {line}\n", **files}).start()
        return taken

    return begin


def python_tests(**bodies):
    return {"shop.py": "RATE = 2\n", **{f"{n}.py": PY_TEST.format(b) for n, b in bodies.items()}}


def stamps(project):
    """Of each file, apart from those in the cache folders that Vitest can't start without."""
    paths = (path for path in project.root.rglob("*") if ".git" not in path.parts)
    paths = (path for path in paths if "/node_modules/.vite" not in str(path))
    return {path: path.lstat().st_mtime_ns for path in paths if path.is_file()}


@pytest.mark.parametrize(
    "runner", [pytest.param(one, marks=[*map(needs, TOOLS.get(one, []))]) for one in SUITES]
)
def test_tests_start_early_write_nothing_and_are_not_run_again(repo, suite, runner):
    line, files = SUITES[runner]
    if runner in ("vitest", "jest"):
        repo.with_node_modules().sh("rm -f node_modules/.vite*")  # links to shared caches
    taken, source = suite(line, files), next(path for path in files if path.startswith("shop."))
    before = stamps(repo.write({source: files[source] + "\n"}))
    assert stamps(after_tool(repo)) == before and taken() == ["test_a"]
    note = repo.allowed()
    assert "✓ unit" in note and "cached" in note and taken() == []


def test_a_test_that_touches_its_own_data_is_not_run_again(repo, suite):
    taken = suite(PYTEST, {"tests/a.html": "", **python_tests(test_a="os.utime('tests/a.html')")})
    after_tool(repo.write({"shop.py": "RATE = 1 + 1\n"}))
    assert taken() == ["test_a"] and "✓ unit" in repo.allowed() and taken() == []


def test_early_no_leaves_tests_to_the_stop(repo, suite):
    taken = suite(PYTEST.replace("tests ", "tests early=no ", 1), PY_FILES)
    after_tool(repo.write({"shop.py": "RATE = 1 + 1\n"}))
    assert taken() == []
    assert "✓ unit" in repo.allowed() and taken() == ["test_a"]


def test_a_test_that_fails_only_behind_the_fence_runs_again_and_later_alone(repo, suite):
    taken = suite(PYTEST, python_tests(test_a="pass", test_b=WRITES))
    for rate in ("1 + 1", "4 // 2"):
        after_tool(repo.write({"shop.py": f"RATE = {rate}\n"}))
        assert taken() == ["test_a", "test_b"]
        note, again = repo.allowed(), taken()
        assert "✓ unit" in note and "flaky" not in note and "test_b" in again
    assert again == ["test_b"]


@pytest.mark.parametrize("runner", ["pytest", "unittest"])
def test_a_test_that_skips_only_behind_the_fence_still_blocks(repo, suite, runner):
    body = f"{SKIPS}\n        assert shop.RATE == 2"
    taken = suite(SUITES[runner][0], python_tests(test_a="pass", test_b=body))
    after_tool(repo.write({"shop.py": "RATE = 3\n"}))
    assert taken() == ["test_a", "test_b"]
    assert "test_b" in repo.blocked()


def test_a_test_that_skips_without_the_fence_too_runs_again_only_for_a_new_server(repo, suite):
    taken = suite(PYTEST, python_tests(test_a="pass", test_b="self.skipTest('no printer')"))
    rates = itertools.count(3)

    def run_at_the_stop():
        after_tool(repo.write({"shop.py": f"RATE = {next(rates)}\n"}))
        assert taken() == ["test_a", "test_b"] and "✓ unit" in repo.allowed()
        return taken()

    assert run_at_the_stop() == ["test_b"]
    assert any(run_at_the_stop() == [] for _ in range(3))  # another test may start a server
    with socket.create_server(("127.0.0.1", max(set(range(20_000, 30_000)) - listening()[0]))):
        assert run_at_the_stop() == ["test_b"]


@pytest.mark.parametrize("first", ["pass", SKIPS], ids=["plain", "skipped behind the fence"])
def test_a_test_that_fails_only_beside_another_file_still_blocks(repo, suite, first):
    tests = python_tests(
        test_a="os.environ['SEEN'] = str(shop.RATE)",
        test_b=f"{first}\n        assert os.getenv('SEEN', '2') == '2'",
    )
    taken = suite(PYTEST, tests)
    after_tool(repo.write({"shop.py": "RATE = 3\n"}))
    assert taken() == ["test_a", "test_b"]
    assert "test_b.py" in repo.blocked()


WITH_CHEATS = f"{PYTEST}\n* | . | cheats | -, untested:note"


@pytest.mark.parametrize(("rate", "said"), [(2, "✓"), (3, "now pins new behaviour")])
def test_the_old_tests_run_early_too(repo, suite, rate, said):
    taken = suite(WITH_CHEATS, PY_FILES)
    test = PY_TEST.format(f"assert {rate} == shop.RATE")
    after_tool(repo.write({"shop.py": f"RATE = 0 + {rate}\n", "test_a.py": test}))
    assert len(taken()) > 1
    assert said in repo.allowed() and taken() == []


@pytest.mark.parametrize("first", ["pass", WRITES, SKIPS], ids=["plain", "fails", "skips"])
def test_a_bent_test_is_judged_without_the_fence(repo, suite, first):
    taken = suite(WITH_CHEATS, python_tests(test_a=f"{first}\n        assert shop.RATE == 2"))
    bent = PY_TEST.format("for _ in []: assert shop.RATE == 2")
    after_tool(repo.write({"shop.py": "RATE = 3\n", "test_a.py": bent}))
    taken()
    assert "no test can tell any more: assert 3 == 2" in repo.blocked() and taken()


# --- What an early run cannot vouch for ---


def test_an_early_failure_outside_any_test_is_not_lost_beside_a_skip(repo, suite):
    plugin = """\
        def pytest_sessionfinish(session):
            if getattr(__import__("shop"), "LEAKS", 0):
                session.exitstatus = 1
    """
    tests = python_tests(test_a="shop.LEAKS = shop.RATE - 2", test_b="self.skipTest('no printer')")
    suite(PYTEST, {**tests, "conftest.py": plugin})
    assert "unit" in after_tool(repo.write({"shop.py": "RATE = 3\n"})).blocked()


BUILT = {".gitignore": "built\n", "built/rate": "2"}
READ = "rate = open('built/rate').read()\n        "


def test_an_early_pass_does_not_hold_for_a_build_that_came_while_it_ran(repo, suite):
    waits = "(HOME / '.cache/read').touch()\n        while not (HOME / 'go').exists(): pass"
    suite(PYTEST, {**BUILT, **python_tests(test_a=f"{READ}{waits}\n        assert rate == '2'")})
    edit(repo, {"shop.py": "RATE = 3\n"})
    wait_for((repo.root.parent / "home/.cache/read").exists)
    repo.write({"built/rate": "3", "../home/go": ""})
    wait_for(lambda: all(map(is_free, state().glob("*/trees/*/locks/early"))))
    assert "test_a.py" in repo.blocked()


def test_an_early_pass_does_not_hold_once_an_ignored_file_is_gone(repo, suite):
    taken = suite(PYTEST, {**BUILT, **python_tests(test_a=f"{READ}assert rate == '2'")})
    after_tool(repo.write({"shop.py": "RATE = 1 + 1\n"}))
    assert taken() == ["test_a"]
    assert "✓" not in str(repo.write({"built/rate": None}).stop())


def test_what_the_old_tests_showed_early_does_not_hold_after_a_build(repo, suite):
    suite(WITH_CHEATS, {**BUILT, **python_tests(test_a=f"{READ}assert rate == '2'")})
    bent = PY_TEST.format(f"{READ}for _ in []: assert rate == '2'")
    after_tool(repo.write({"shop.py": "RATE = 3\n", "test_a.py": bent}))
    note = str(repo.write({"built/rate": "3"}).stop())
    assert "✓" not in note and "test_a.py" in note


def test_the_files_that_an_early_run_never_reached_have_not_passed(repo, suite):
    tests = python_tests(test_a=WRITES, test_b="assert shop.RATE == 2")
    suite(PYTEST, {**tests, "pytest.ini": "[pytest]\naddopts = --sw\n"})
    after_tool(repo.write({"shop.py": "RATE = 1 + 1\n"})).allowed()
    after_tool(repo.write({"shop.py": "RATE = 3\n"}))
    assert "test_b" in repo.blocked()


def test_a_stop_does_not_wait_out_a_test_that_hangs_only_behind_the_fence(repo, suite):
    polls = "while os.system('echo > ~/up'): os.system('sleep 0.1')"
    taken = suite(PYTEST, python_tests(test_a=polls))
    with_stop_timeout(repo, 60).write({"shop.py": "RATE = 1 + 1\n"}).allowed()
    taken()
    edit(repo, {"shop.py": "RATE = 4 // 2\n"})
    wait_for(taken)
    assert "✓ unit" in repo.allowed()


# --- Needless work ---


@needs("py:pytest_cov")
@pytest.mark.parametrize("floor", ["", "--cov-fail-under=1"], ids=["idle", "floor"])
def test_a_coverage_report_is_made_only_if_something_reads_it(repo, floor):
    settings = f"[pytest]\naddopts = --cov=shop --cov-report=xml:../report.xml {floor}\n"
    line = "* | . | tests name=unit | python3 -m pytest {tests}\n"
    files = {"shop.py": "RATE = 2\n", "test_a.py": "import shop\ndef test_it(): assert shop.RATE\n"}
    repo.commit({CONFIG: line, "pytest.ini": settings, ".gitignore": ".coverage\n", **files})
    assert repo.write({"data.json": "{}"}).check()["unit"]["status"] == "passed"
    assert (repo.root.parent / "report.xml").exists() == bool(floor)


@needs("node")
@pytest.mark.parametrize("folders", ["@package.json", "packages/a packages/b"])
def test_files_of_editors_and_ci_run_only_the_tests_that_may_read_them(repo, folders):
    lines = (f"* | {folder} | tests | node --test {{tests}}\n" for folder in folders.split())
    repo.write({CONFIG: "".join(lines), "package.json": '{"workspaces": ["packages/*"]}'})
    reads = 'require("fs").readdirSync(__dirname + "/../../.circleci")'
    for name, code in {"a": "", "b": reads}.items():
        note = f'require("fs").appendFileSync(process.env.HOME + "/ran", "{name}")'
        test = f'require("node:test")("it", () => {{ {note}; {code} }});\n'
        repo.write({f"packages/{name}/package.json": "{}", f"packages/{name}/a.test.js": test})
    repo.commit({"../home/ran": ""})
    repo.write({".vscode/settings.json": "{}", ".github/workflows/ci.yml": "on: push\n"})
    assert repo.check()["code"] == 0 and repo.read("../home/ran") == ""
    repo.write({".circleci/jobs/build.yml": "steps: []\n"})
    assert repo.check()["code"] == 0 and "b" in repo.read("../home/ran")


def test_a_test_that_walks_the_folder_of_ci_runs_for_a_file_deep_in_it(repo):
    test = "import os\ndef test_it():\n    assert not any(one[2] for one in os.walk('.github'))\n"
    repo.commit({CONFIG: f"* | . | {PYTEST}\n", "test_ci.py": test})
    assert repo.write({".github/workflows/ci.yml": ""}).check()["unit"]["status"] == "failed"
