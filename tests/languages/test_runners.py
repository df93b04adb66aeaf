"""Runners and test names beyond the usual ones. What can't be narrowed runs whole."""

import json

import pytest

needs = pytest.mark.needs

CONFIG = ".doneguard.conf"


def status(project, name="unit"):
    check = project.check("--base", "HEAD")[name]
    print(check["reason"], check["output"])
    return check["status"]


# --- A project's own runner ---

# Each runs the files that it is given, or else every file in its folder.
JS_RUNNER = """\
const given = process.argv.slice(2);
const all = require("fs").readdirSync("spec").map((name) => `spec/${name}`);
for (const path of given.length ? given : all) require(`./${path}`);
"""
PY_RUNNER = """\
import glob, runpy, sys
for path in sys.argv[1:] or sorted(glob.glob("checks/*.py")):
    try:
        runpy.run_path(path)
    except AssertionError as error:
        sys.exit(f"{path}: {error}")
"""
JS_PROJECT = {
    "run.js": JS_RUNNER,
    "rate.js": "exports.rate = 20;\n",
    "cart.js": "exports.total = 1;\n",
    "spec/rateSpec.js": 'require("assert")(require("../rate.js").rate === 20, "wrong rate");\n',
}
PY_PROJECT = {
    "run.py": PY_RUNNER,
    "rate.py": "rate = 20\n",
    "cart.py": "total = 1\n",
    "checks/rate_check.py": 'import rate\nassert rate.rate == 20, "wrong rate"\n',
}
PLACES = pytest.mark.parametrize("place", ["{tests}", ""], ids=["placeholder", "bare"])
# A test with a usual name, which passes whatever the rate is, and the module that it imports.
NEIGHBOURS = pytest.mark.parametrize(
    "neighbour", ["", "cart", "rate"], ids=["alone", "beside-unrelated", "beside-related"]
)


@needs("node")
@PLACES
@NEIGHBOURS
def test_a_broken_source_blocks_under_a_node_script_as_the_runner(repo, place, neighbour):
    usual = {"spec/load.test.js": f'require("../{neighbour}.js");\n'} if neighbour else {}
    line = f"* | . | tests name=unit | node run.js {place}\n"
    repo.commit({CONFIG: line, **JS_PROJECT, **usual}).sh("node run.js")
    repo.start()
    assert "wrong rate" in repo.write({"rate.js": "exports.rate = 7;\n"}).blocked()


@PLACES
@NEIGHBOURS
def test_a_broken_source_blocks_under_a_python_script_as_the_runner(repo, place, neighbour):
    usual = {"checks/test_load.py": f"import {neighbour}\n"} if neighbour else {}
    line = f"* | . | tests name=unit | python3 -B run.py {place}\n"
    repo.commit({CONFIG: line, **PY_PROJECT, **usual}).sh("python3 -B run.py")
    repo.start()
    assert "wrong rate" in repo.write({"rate.py": "rate = 7\n"}).blocked()


@PLACES
def test_a_harmless_edit_passes_under_a_script_as_the_runner(repo, place):
    repo.commit({CONFIG: f"* | . | tests name=unit | python3 -B run.py {place}\n", **PY_PROJECT})
    assert status(repo.write({"rate.py": "rate = 2 * 10\n"})) == "passed"


# --- Files that tests share ---

SH_RUNNER = """\
[ $# -gt 0 ] || set -- tests/*_test.sh
for path; do sh "$path" || exit 1; done
"""
SH_TEST = '. ./{helper}\n[ "$(rate)" = 20 ] || {{ echo "wrong rate"; exit 1; }}\n'
# Stands in for Ruby's runners. As they do, it passes a file that holds no test, and loads what
# a file or .rspec requires. The rest of these files is Python as well as Ruby.
RB_RUNNER = """\
import glob, os, re, sys
for path in sys.argv[1:] or glob.glob("*/rate_*.rb"):
    text = open(path).read()
    options = open(".rspec").read() if os.path.exists(".rspec") else ""
    names = re.findall(r'require\\w* "?(\\w+)', options + text)
    shared = "".join(open(f"{os.path.dirname(path)}/{name}.rb").read() for name in names)
    code = shared + re.sub(r"(?m)^require.*", "", text)
    exec(code, {"assert_equal": lambda a, b: a == b or sys.exit("wrong rate")})
"""


def shell_suite(repo, helper):
    line = "* | . | tests name=unit | sh run.sh {tests}\n"
    files = {helper: "rate() { echo 20; }\n", "tests/rate_test.sh": SH_TEST.format(helper=helper)}
    return repo.commit({CONFIG: line, "run.sh": SH_RUNNER, **files})


@pytest.mark.parametrize("helper", ["test_helper.sh", "tests/test_helper.sh", "tests/helpers.bash"])
def test_a_broken_shell_helper_runs_the_tests_that_use_it(repo, helper):
    shell_suite(repo, helper).sh("sh run.sh")
    repo.start()
    assert "wrong rate" in repo.write({helper: "rate() { echo 7; }\n"}).blocked()


@pytest.mark.parametrize(
    ("helper", "test", "head", "files"),
    [
        ("spec/spec_helper.rb", "spec/rate_spec.rb", 'require "spec_helper"', {}),
        ("spec/spec_helper.rb", "spec/rate_spec.rb", "", {".rspec": "--require spec_helper\n"}),
        ("test/test_helper.rb", "test/rate_test.rb", 'require "test_helper"', {}),
        ("test/test_helper.rb", "test/rate_test.rb", 'require_relative "test_helper"', {}),
    ],
    ids=["spec_helper", "rspec-option", "test_helper", "require_relative"],
)
def test_a_broken_ruby_helper_runs_the_tests_that_use_it(repo, helper, test, head, files):
    line = "* | . | tests name=unit | python3 run.py {tests}\n"
    suite = {helper: "RATE = 20\n", test: f"{head}\nassert_equal(20, RATE)\n", **files}
    repo.commit({CONFIG: line, "run.py": RB_RUNNER, **suite}).sh("python3 run.py")
    repo.start()
    assert "wrong rate" in repo.write({helper: "RATE = 7\n"}).blocked()


@pytest.mark.parametrize(("ending", "code"), [("true", "passed"), ("false", "failed")])
def test_an_edited_shell_test_is_run(repo, home, ending, code):
    shell_suite(repo, "tests/test_helper.sh").commit({"tests/cart_test.sh": "true\n"})
    assert status(repo.write({"tests/cart_test.sh": f"touch ~/ran\n{ending}\n"})) == code
    assert (home / "ran").exists()


# --- Mocha, AVA, tap and uvu ---

# For each: its `test` script, a file with a place for its tests, and a test.
TOOLS = {
    "mocha": (
        "mocha",
        'const assert = require("assert");\ndescribe("shop", () => {\nTESTS});\n',
        'it{skip}("{name}", () => {{ assert.strictEqual({values}); }});\n',
    ),
    "ava": (
        "ava",
        'const test = require("ava").default;\nTESTS',
        'test{skip}("{name}", (t) => {{ t.is({values}); }});\n',
    ),
    "tap": (
        "tap --type-strip-only --disable-coverage --allow-empty-coverage",
        'const t = require("tap");\nTESTS',
        't{call}("{name}", async (t) => {{ t.equal({values}); }});\n',
    ),
    "uvu": (
        "uvu test",
        'const assert = require("uvu/assert"), { test } = require("uvu");\nTESTS\ntest.run();\n',
        'test{skip}("{name}", () => {{ assert.is({values}); }});\n',
    ),
}
RATE, TOTAL = "rounds the rate", "adds the prices"
CASES = {RATE: "shop.rate, 20", TOTAL: "shop.total, 45"}


def source(rate=20, total=45):
    return {"shop.js": f"exports.rate = {rate};\nexports.total = {total};\n"}


def suite(tool, names=CASES, skip="", above=""):
    _, frame, test = TOOLS[tool]
    words = {"skip": skip, "call": skip or ".test"}
    tests = "".join(test.format(name=name, values=CASES[name], **words) for name in names)
    text = frame.replace("TESTS", tests)
    return {"test/shop.js": f'{above}const shop = require("../shop.js");\n{text}'}


@pytest.fixture(params=[pytest.param(name, marks=needs(f"npm:{name}")) for name in TOOLS])
def tool(request, repo, tmp_path_factory, monkeypatch):
    """The runner of `repo`, whose two tests pass and whose test line is the one `init` writes."""
    name = request.param
    monkeypatch.setenv("NODE_COMPILE_CACHE", str(tmp_path_factory.getbasetemp() / "node-cache"))
    package = {"name": "shop", "scripts": {"test": TOOLS[name][0]}, "devDependencies": {name: "*"}}
    repo.with_node_modules().write({".gitignore": "node_modules\n.tap\n"})
    repo.write({"package.json": json.dumps(package), **source(), **suite(name)})
    assert repo.run("init", "claude").returncode == 0
    assert f" {name}" in repo.commit().read(CONFIG)
    return name


def test_a_new_failure_blocks_by_its_name_and_its_fix_passes(repo, tool):
    repo.start()
    assert TOTAL in repo.write(source(total=40)).blocked()
    note = repo.write(source(total="40 + 5")).allowed()
    assert "✓" in note and tool in note


def test_an_old_failure_stays_old_when_its_line_moves_and_hides_no_new_one(repo, tool):
    repo.commit(source(rate=7)).write(source(rate=7, total="40 + 5"))
    assert status(repo.write(suite(tool, above="// The shop.\n\n\n")), tool) == "old"
    result = repo.write(source(rate=7, total=40)).check("--base", "HEAD")
    assert (result["code"], result[tool]["status"]) == (1, "failed")
    assert TOTAL in result[tool]["output"]


@pytest.mark.parametrize("tests", [{"skip": ".skip"}, {"names": []}], ids=["all-skipped", "none"])
def test_a_run_in_which_no_test_passed_is_not_a_pass(repo, tool, tests):
    assert status(repo.write(suite(tool, **tests)), tool) != "passed"


# --- Which files the shortcut scan takes for tests ---

TEST_NAMES = ["test-cart.js", "spec/rateSpec.js", "cart_spec.js", "cart-test.js"]
SPEC = """\
describe("cart", () => {
  it("adds the prices", () => {
    expect(total([40, 5])).toBe(45);
  });
});
"""


def shortcuts(repo, path, before, after):
    repo.commit({CONFIG: "* | . | cheats | -\n", path: before})
    found = repo.write({path: after}).check()["shortcuts"]
    return [(one["group"], one["severity"], one["path"], one["line"]) for one in found]


@pytest.mark.parametrize("path", TEST_NAMES)
def test_a_skip_is_found_whatever_the_style_of_the_files_name(repo, path):
    skipped = SPEC.replace("it(", "it.skip(")
    assert shortcuts(repo, path, SPEC, skipped) == [("skips", "block", path, 2)]


@pytest.mark.parametrize("path", ["latest-news.js", "contest.js", "inspect.js"])
def test_a_source_whose_name_only_holds_such_a_word_is_not_a_test(repo, path):
    assert shortcuts(repo, path, SPEC, SPEC.replace("it(", "it.skip(")) == []
