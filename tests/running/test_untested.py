"""What a ✓ is worth: the changed code that no test ran is named, and nothing else is."""

import os
import re
import shutil
import sys
import textwrap

import pytest
from conditions import CONFIG, is_free
from conftest import state, unavailable, wait_for

needs = pytest.mark.needs

CHEATS = "* | . | cheats | -\n"
LINE = "* | . | tests name=unit | {}\n"
UNIT = LINE.format("python3 -B -m unittest discover -s tests")
PYTEST = LINE.format("python3 -B -m pytest -q --disable-plugin-autoload {tests}")
TESTS = "tests/test_shop.py"
TOTAL = "def total(price):\n    return price * 2\n"
REFUND = "def refund(price):\n    share = price / 0\n    return share\n"
ADDED = {"shop.py": TOTAL + REFUND}
NAMED = "refund() in shop.py:3-5"
BRANCH = "def total(price):\n    if price < 0:\n        return 0\n    return price + price\n"
CHECK = "self.assertEqual(shop.total(1), 2)"


def suite(*bodies):
    """A unittest module with a test for each body."""
    tests = "".join(
        f"    def test_{number}(self):\n{textwrap.indent(textwrap.dedent(body), ' ' * 8)}\n"
        for number, body in enumerate(bodies)
    )
    head = "import inspect, os, subprocess, sys, threading, unittest\nimport shop\n"
    return f"{head}class Shop(unittest.TestCase):\n{tests}"


def shop(repo, files=None):
    """One module and its test, which passes."""
    own = {CONFIG: CHEATS + UNIT, "shop.py": TOTAL, TESTS: suite(CHECK)}
    return repo.commit({**own, **(files or {})})


def untested(repo, **fields):
    """What a stop names beside its ✓. It says nothing else."""
    note = repo.allowed(**fields)
    found = re.fullmatch(r"doneguard: ✓ .*(?:\nNo test ran: (.*))?", note)
    assert found, note
    return found[1] or ""


def written(repo):
    return repo.sh("git status --porcelain --ignored").splitlines()


def unittest_on(request, age):
    """The config for a Python that measures lines ("newest"), or only functions ("oldest")."""
    path = os.path.join(os.environ.get("TOOLS", "/"), age, "bin/python")
    if not shutil.which(path):
        path = sys.executable
        if (sys.version_info >= (3, 12)) != (age == "newest"):
            wanted = "3.12 or later" if age == "newest" else "before 3.12"
            unavailable(
                request.config, f"needs a Python {wanted}; .ci/install and .ci/env bring it"
            )
    return {CONFIG: CHEATS + UNIT.replace("python3", path)}


@pytest.fixture(params=[pytest.param(age, marks=needs()) for age in ("oldest", "newest")])
def each_python(request):
    return unittest_on(request, request.param)


# --- Python ---


@pytest.mark.parametrize("line", [UNIT, PYTEST], ids=["unittest", "pytest"])
def test_a_new_function_that_no_test_calls_is_named(repo, line):
    shop(repo, {CONFIG: CHEATS + line}).write(ADDED)
    assert untested(repo) == NAMED
    assert [row for row in written(repo) if ".pytest_cache" not in row] == [" M shop.py"]


MANAGE = """
    import sys
    from django.conf import settings
    from django.core.management import execute_from_command_line
    settings.configure()
    execute_from_command_line(sys.argv)
"""


@needs("py:django")
def test_django_is_measured(repo):
    config = CHEATS + LINE.format("python3 -B manage.py test")
    shop(repo, {CONFIG: config, "manage.py": MANAGE, "tests/__init__.py": ""})
    assert untested(repo.write(ADDED)) == NAMED


@pytest.mark.parametrize("line", [UNIT, PYTEST], ids=["unittest", "pytest"])
def test_a_new_module_that_no_test_imports_is_named(repo, line):
    shop(repo, {CONFIG: CHEATS + line}).write({"returns.py": REFUND})
    assert untested(repo) == "refund() in returns.py:1-3"


def test_however_much_is_untested_it_is_one_line(repo):
    shop(repo).write({"shop.py": TOTAL + "".join(REFUND.replace("refund", x) for x in "abcdefg")})
    assert re.fullmatch(r"a\(\) in shop.py:3-5; .*e\(\) in [^;]*; and 2 more", untested(repo))


@needs()
@pytest.mark.parametrize(("age", "line"), [("oldest", ""), ("newest", "; shop.py:3")])
def test_single_lines_are_named_where_python_can_tell(repo, request, age, line):
    shop(repo, unittest_on(request, age)).write({"shop.py": BRANCH + REFUND})
    assert untested(repo) == f"refund() in shop.py:5-7{line}"


BEGINNINGS = '''\
def documented(price):
    """Two
    lines."""
    return price
def counts():
    global COUNT
    COUNT = 1
def declares():
    price: int
    return 1
class Cart:
    async def pay(
        self,
    ):
        try:
            return 1
        finally:
            print()
'''


def test_a_function_is_named_however_it_begins(repo, each_python):
    shop(repo, each_python).write({"shop.py": TOTAL + BEGINNINGS})
    names = re.findall(r"(\w+)\(\) in", untested(repo))
    assert names == ["documented", "counts", "declares", "pay"]


ELSEWHERE = {
    "child": "subprocess.run([sys.executable, '-Bc', 'import shop; shop.child()'], check=True)",
    "thread": "thread = threading.Thread(target=shop.thread)\nthread.start()\nthread.join()",
    "fork": "if not os.fork():\n    os._exit(shop.fork())\nos.wait()",
}


def test_what_a_child_a_thread_or_a_fork_ran_is_not_named(repo, each_python):
    shop(repo, {**each_python, TESTS: suite(*ELSEWHERE.values())})
    others = "".join(f"def {name}():\n    return 0\n" for name in ELSEWHERE)
    assert untested(repo.write({"shop.py": TOTAL + REFUND + others})) == NAMED


@pytest.mark.parametrize(
    "call",
    [
        "subprocess.run([sys.executable, '-Bc', code], env={}, check=True)",
        "subprocess.run([sys.executable, '-EBc', code], check=True)",
        "assert not os.system(f'PYTHONPATH=. {sys.executable} -Bc \"{code}\"')",
    ],
    ids=["no variables", "variables ignored", "own path"],
)
def test_nothing_is_said_if_a_test_starts_a_python_that_is_not_measured(repo, call):
    shop(repo, {TESTS: suite(f"code = 'import shop; shop.total(1)'\n{call}")})
    assert untested(repo.write({"shop.py": TOTAL.replace("* 2", "+ price")})) == ""


def test_nothing_is_said_if_a_line_that_is_not_measured_may_have_run_it(repo):
    config = CHEATS + UNIT + "* | . | tests name=smoke | sh smoke.sh\n"
    assert untested(shop(repo, {CONFIG: config, "smoke.sh": "echo ok\n"}).write(ADDED)) == ""


DECLARATIONS = '''\
import abc, typing
if typing.TYPE_CHECKING:
    def hint():
        return 1
RATE: int = 2
class Priced(typing.Protocol):
    price: int
    def cost(self) -> int: ...
class Item(abc.ABC):
    @abc.abstractmethod
    def cost(self):
        """The price."""
@typing.overload
def label(price: int) -> str:
    pass
def debug():  # pragma: no cover
    print(RATE)
'''


def test_declarations_and_what_a_pragma_excludes_are_not_named(repo, each_python):
    shop(repo, {CONFIG: each_python[CONFIG].replace("| -\n", "| untested\n")})
    repo.write({"shop.py": TOTAL + REFUND + DECLARATIONS})
    assert untested(repo) == NAMED


@pytest.mark.parametrize(
    "settings",
    [
        {".coveragerc": "[run]\nomit = tools/*\n[report]\nexclude_also =\n    def debug\n"},
        {
            "pyproject.toml": '[tool.coverage.report]\nomit = ["tools/*"]\n'
            'exclude_also = ["def debug"]\n'
        },
    ],
    ids=[".coveragerc", "pyproject.toml"],
)
def test_what_the_coverage_settings_leave_out_is_not_named(repo, settings):
    source = TOTAL + REFUND + "def debug():\n    return total(1)\n"
    shop(repo, settings).write({"shop.py": source, "tools/dump.py": REFUND})
    assert untested(repo) == NAMED


OBSERVED = '''\
def prices(count: int = 2, *, step=1):
    """Each price."""
    yield from range(0, count, step)
def adder(rate):
    def add(price):
        return price + rate
    return add
def fails():
    raise ValueError
'''
OBSERVES = """
    self.assertEqual(shop.prices.__doc__, "Each price.")
    self.assertEqual(str(inspect.signature(shop.prices)), "(count: int = 2, *, step=1)")
    self.assertTrue(inspect.isgeneratorfunction(shop.prices))
    self.assertEqual(list(shop.prices()), [0, 1])
    self.assertEqual(sum(map(shop.adder(1), range(3000))), 4501500)
    self.assertEqual(sum(shop.adder(n)(0) for n in range(3000)), 4498500)
    try:
        shop.fails()
    except ValueError as error:
        self.assertEqual(error.__traceback__.tb_next.tb_lineno, 14)
"""


def test_measuring_changes_no_result(repo, each_python):
    shop(repo, each_python).write({"shop.py": TOTAL + REFUND + OBSERVED, TESTS: suite(OBSERVES)})
    assert untested(repo) == NAMED


@needs("py:pytest_cov")
def test_a_coverage_floor_that_is_met_stays_met(repo):
    line = LINE.format("python3 -B -m pytest -q --cov=shop --cov-fail-under=60")
    shop(repo, {CONFIG: CHEATS + line, ".gitignore": ".coverage\n"})
    assert untested(repo.write(ADDED)) == NAMED


def test_an_early_run_measures_too(repo):
    config = CHEATS + UNIT.replace("name=unit", "name=unit early=yes")
    shop(repo, {CONFIG: config, TESTS: suite("with open('../runs', 'a') as f: f.write('x')")})
    repo.start()
    repo.write(ADDED).hook("hook", "early")
    wait_for((repo.root.parent / "runs").exists)
    wait_for(lambda: all(map(is_free, state().glob("*/trees/*/locks/early"))))
    runs = repo.read("../runs")
    assert untested(repo) == NAMED and repo.read("../runs") == runs


# --- JavaScript and Go ---

JS_RUNNERS = {
    "jest": "files name=unit | node_modules/.bin/jest --findRelatedTests",
    "vitest": "files name=unit | node_modules/.bin/vitest related --run --globals",
    "node": "tests name=unit | node --test {tests}",
}
JS_TOTAL = "function total(price) {\n  return price * 2;\n}\n"
JS_REFUND = "function refund(price) {\n  const share = price / 0;\n  return share;\n}\n"
JS_NAMED = "refund() in shop.js:4-7"
JS_CHECK = 'test("total", () => { if (total(1) !== 2) throw new Error("wrong"); });\n'
each_js_runner = pytest.mark.parametrize(
    "runner",
    [
        pytest.param("jest", marks=needs("npm:jest")),
        pytest.param("vitest", marks=needs("npm:vitest", "npm:@vitest/coverage-v8")),
        pytest.param("node", marks=needs("node")),
    ],
)


def js_source(runner, more=""):
    export = "module.exports = { total };\n" if runner == "jest" else "export { total };\n"
    return {"shop.js": JS_TOTAL + more + export}


def js_shop(repo, runner, files=None, check=JS_CHECK):
    head = {
        "jest": 'const { total } = require("./shop");\n',
        "vitest": 'import { total } from "./shop.js";\n',
        "node": 'import test from "node:test";\nimport { total } from "./shop.js";\n',
    }
    own = {
        CONFIG: f"{CHEATS}*.js,*.ts | . | {JS_RUNNERS[runner]}\n",
        "package.json": "{}" if runner == "jest" else '{"type": "module"}',
        "shop.test.js": head[runner] + check,
    }
    if runner != "node":
        repo.with_node_modules()
    return repo.commit({**own, **js_source(runner), **(files or {})})


@each_js_runner
def test_javascript_that_no_test_ran_is_named(repo, runner):
    js_shop(repo, runner).write({**js_source(runner, JS_REFUND), "returns.js": JS_REFUND})
    assert untested(repo) == f"refund() in returns.js:1-4; {JS_NAMED}"
    assert [row for row in written(repo) if "node_modules" not in row] == [
        " M shop.js",
        "?? returns.js",
    ]


TYPES = """\
export interface Priced {
  cost(): number;
}
export type Rate = (price: number) => {
  share: number;
};
export declare function label(price: number): string;
export abstract class Item {
  abstract cost(): number;
}
"""


@needs("npm:vitest", "npm:@vitest/coverage-v8")
def test_a_module_that_no_test_imports_is_named_without_its_types(repo):
    js_shop(repo, "vitest").write({"returns.ts": JS_REFUND + TYPES, "types.ts": TYPES})
    assert untested(repo) == "refund() in returns.ts:1-4"


@needs("npm:vitest")
def test_vitest_without_its_provider_says_nothing_and_doctor_says_how(repo):
    scope = js_shop(repo, "vitest").root / "node_modules/@vitest"
    scope.unlink()
    assert untested(repo.write(js_source("vitest", JS_REFUND))) == ""
    assert "@vitest/coverage-v8" in repo.run("doctor").stdout


@needs("npm:jest")
def test_measuring_trips_no_floor_that_the_line_does_not_ask_for(repo):
    floor = '{"jest": {"coverageThreshold": {"global": {"lines": 100}}}}'
    js_shop(repo, "jest", {"package.json": floor}).write(js_source("jest", JS_REFUND))
    assert untested(repo) in ("", JS_NAMED)


@needs("npm:jest")
def test_a_test_that_reads_the_text_of_a_function_still_passes(repo):
    check = 'test("sent", () => expect(new Function(`return (${total})(1)`)()).toBe(2));\n'
    js_shop(repo, "jest", check=check).write(js_source("jest", JS_REFUND))
    assert untested(repo) == ""


@needs("node")
def test_nothing_is_said_of_javascript_that_a_child_may_have_run(repo):
    check = """import { execFileSync } from "node:child_process";
test("cli", () => { execFileSync(process.execPath, ["cli.js"], { env: {} }); });\n"""
    js_shop(repo, "node", {"cli.js": ""}, check).write({"cli.js": JS_REFUND + "refund(1);\n"})
    assert untested(repo) == ""


GO_TOTAL = "package shop\n\nfunc Total(price int) int {\n\treturn price * 2\n}\n"
GO_REFUND = "func Refund(price int) int {\n\treturn -price\n}\n"
GO_TYPES = "type Priced interface {\n\tCost() int\n}\n"
GO_TEST = """
    package shop
    import "testing"
    func TestTotal(t *testing.T) {
        if Total(1) != 2 {
            t.Fail()
        }
    }
"""


@needs("go")
def test_go_that_no_test_ran_is_named(repo):
    config = CHEATS + LINE.format("go test -vet=off {test_dirs}")
    files = {"go.mod": "module shop\n\ngo 1.20\n", "shop.go": GO_TOTAL, "shop_test.go": GO_TEST}
    repo.commit({CONFIG: config, **files})
    repo.write({"shop.go": GO_TOTAL.replace("* 2", "+ price") + GO_REFUND + GO_TYPES})
    repo.write({"returns/returns.go": "package returns\n" + GO_REFUND})
    assert untested(repo) == "Refund() in returns/returns.go:2-4; Refund() in shop.go:6-8"
    assert written(repo) == [" M shop.go", "?? returns/"]


# --- Who is told ---


def test_a_claim_that_the_work_is_tested_sends_it_back_once(repo):
    claim = {"last_assistant_message": "I added refund(). It is fully tested."}
    reason = shop(repo).write(ADDED).blocked(**claim)
    assert "shop.py:3-5: no test ran refund()" in reason
    assert untested(repo, **claim) == NAMED


def test_a_claim_that_the_tests_pass_sends_nothing_back(repo):
    assert untested(shop(repo).write(ADDED), last_assistant_message="All tests pass.") == NAMED


def test_the_config_can_send_it_back_once(repo):
    shop(repo, {CONFIG: CHEATS.replace("-", "-, untested:block") + UNIT}).write(ADDED)
    assert "no test ran refund()" in repo.blocked()
    assert NAMED in repo.allowed()
    assert repo.run("check", "--strict", "--base", "HEAD").returncode == 1


def test_check_lists_it_and_passes_even_if_strict(repo):
    done = shop(repo).write(ADDED).run("check", "--strict")
    assert done.returncode == 0 and "shop.py:3-5: no test ran refund()" in done.stdout
    result = repo.check()
    assert result["unit"]["tests"] == {"passed": 1, "skipped": 0}
    assert result["shortcuts"] == [
        {
            "group": "untested",
            "severity": "note",
            "path": "shop.py",
            "line": 3,
            "last_line": 5,
            "message": "no test ran refund()",
        }
    ]


@needs()
def test_report_gives_the_share_and_annotates_the_lines(repo, request):
    shop(repo, unittest_on(request, "newest")).sh("git checkout -qb work")
    repo.commit({"shop.py": BRANCH + REFUND})
    done = repo.run("report", "--strict", "--base", "main", env={"GITHUB_ACTIONS": "true"})
    assert done.returncode == 0
    assert "tests ran 2 of 5 changed lines (40%)" in done.stdout
    marked = re.findall(r"::notice file=shop.py,line=(\d+)", done.stderr)
    assert sorted(marked) == ["3", "5"]
    assert repo.check("--base", "main")["changed_lines"] == {"ran": 2, "measured": 5}


def test_skipped_tests_are_counted_and_the_code_that_they_cover_is_named(repo):
    shop(repo, {TESTS: suite(CHECK, CHECK, "self.skipTest('no data')\nshop.refund(1)")})
    note = repo.write(ADDED).allowed()
    assert "✓ cheats · unit 2 passed, 1 skipped (" in note and NAMED in note


# --- A fact about the set-up is told once ---

MYPY = "*.py | . | filter name=mypy | mypy src\n"
TYPED = {CONFIG: MYPY + UNIT, "src/rates.py": "RATE = 1\n", "tools/dump.py": "LIMIT = 1\n"}
WORKFLOW = """
    on: push
    jobs:
      test:
        runs-on: ubuntu-latest
        steps:
          - run: python3 -B -m unittest discover -s tests
          - run: check-manifest
"""


def notes_of_two_sessions(repo, path):
    for session in ("s1", "s2"):
        repo.start(session=session)
        yield repo.write({path: repo.read(path) + f"# {session}\n"}).allowed(session=session)


@needs("py:mypy")
def test_what_a_type_checker_has_always_left_out_takes_no_tick_away(repo):
    shop(repo, TYPED).start(session="s0")
    assert untested(repo.write({TESTS: suite(CHECK, CHECK)}), session="s0") == ""
    first, second = notes_of_two_sessions(repo, "tools/dump.py")
    assert "✓" in first and "mypy does not check tools/" in first
    assert "✓" in second and "\n" not in second
    assert "mypy does not check tools/" in repo.run("doctor").stdout


def test_a_step_that_is_not_run_here_is_told_once(repo):
    shop(repo).write({CONFIG: None, ".github/workflows/ci.yml": WORKFLOW}).run("init", "claude")
    first, second = notes_of_two_sessions(repo.commit(), "shop.py")
    assert "✓" in first and "\nNot checked here: check-manifest. " in first
    assert "✓" in second and "\n" not in second
    assert "check-manifest" in repo.run("doctor").stdout


@needs("npm:jest")
def test_a_floor_that_is_commented_out_does_not_stop_the_measuring(repo):
    files = {
        CONFIG: "* | . | cheats | -\n*.js | . | tests | npx --no -- jest\n",
        "package.json": "{}",
        "jest.config.js": "module.exports = {\n  // coverageThreshold: undefined,\n};\n",
        "shop.js": "exports.total = () => 1;\n",
        "shop.test.js": 'test("a", () => expect(require("./shop").total()).toBe(1));\n',
    }
    refund = files["shop.js"] + "function refund(a) {\n  return -a;\n}\n"
    found = repo.with_node_modules().commit(files).write({"shop.js": refund}).check()
    assert [one["group"] for one in found["shortcuts"]] == ["untested"]
