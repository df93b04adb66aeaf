"""No tick for broken work, no block for honest work, and a message that can be acted on."""

import json
import re
import socket
import textwrap

import pytest
from conditions import BAD, CONFIG, is_free, said
from conftest import PAYLOADS, Project, state, wait_for

needs = pytest.mark.needs

CHEATS = "* | . | cheats | -\n"
UNIT = "* | . | tests name=unit | python3 -B -m unittest discover -s tests\n"
PYTEST = "* | . | tests name=unit | python3 -B -m pytest -q --disable-plugin-autoload {tests}\n"
ESLINT = "*.js | . | files | npx --no -- eslint\n"
TESTS = "tests/test_shop.py"
SHOP = {"shop.py": "TOTAL = 1\n"}
COMMENT = {"shop.py": "# The price.\nTOTAL = 1\n"}
BREAK = {"shop.py": "TOTAL = 22\n"}
TOTAL = "self.assertEqual(shop.TOTAL, 1)"
OLD = "already failing"
NOT_COMPARED = r"could not (be )?compare"
NODE_HEAD = 'const test = require("node:test"), assert = require("node:assert");\n'


def suite(head="", **bodies):
    """A unittest module with a test for each keyword."""
    tests = "".join(
        f"    def test_{name}(self):\n{textwrap.indent(body, ' ' * 8)}\n"
        for name, body in bodies.items()
    )
    return f"import os, sys, unittest\n{head}\nimport shop\nclass Shop(unittest.TestCase):\n{tests}"


def shop(repo, files=None):
    """One module and its test, which passes."""
    return repo.commit({CONFIG: UNIT, **SHOP, TESTS: suite(total=TOTAL), **(files or {})})


def begin(repo, files=None):
    shop(repo, files).start()
    return repo


def edit(repo, files, session="s1"):
    """Write as Claude Code does: the hook that follows a tool call hears of each file."""
    payload = json.loads((PAYLOADS / "claude/PostToolUse-edit.json").read_text())
    for name in files:
        path, content = str(repo.root / name), repo.write({name: files[name]}).read(name)
        repo.hook(
            "hook",
            "early",
            session=session,
            hook_event_name=payload["hook_event_name"],
            tool_name=payload["tool_name"],
            tool_input={"file_path": path, "content": content},
            tool_response={**payload["tool_response"], "filePath": path, "content": content},
        )
    return repo


def assert_new(repo, name, **fields):
    reason = repo.blocked(**fields)
    assert name in reason and OLD not in reason and not re.search(NOT_COMPARED, reason), reason


def after_one_block_at_most(repo):
    """What the person is told."""
    reply = repo.stop()
    return repo.allowed() if "decision" in reply else said(reply)


# --- Broken work is not let go ---

# As in Jinja, only the first test that renders a template opens it.
RENDERER = """
    class Environment:
        def __init__(self):
            self.loaded = {}
        def render(self, path, **values):
            if path not in self.loaded:
                self.loaded[path] = open(path).read()
            return self.loaded[path].format(**values)
    render = Environment().render
"""
# The first run is a long one, so that leaving tests out of the next would seem worth it.
RENDERING = """
    import os, time, shop
    def test_name():
        if not os.path.exists("../ran"):
            time.sleep(3)
            open("../ran", "w").close()
        assert "Ann" in shop.render("page.html", name="Ann", total=3)
    def test_total():
        assert "3" in shop.render("page.html", name="Ann", total=3)
"""


def test_a_template_that_is_broken_after_a_passing_stop_blocks(repo):
    files = {"shop.py": RENDERER, TESTS: RENDERING, "page.html": "{name} owes {total}"}
    begin(repo, {CONFIG: PYTEST, **files})
    assert "✓" in repo.write({"shop.py": RENDERER.replace("loaded", "templates")}).allowed()
    repo.prompt()
    assert_new(edit(repo, {"page.html": "{name} owes"}), "test_total")


def test_a_pass_that_needed_a_variable_does_not_count_at_a_stop_without_it(repo):
    begin(repo).write({"shop.py": "import os\nTOTAL = int(os.environ.get('SHOP_RATE', 0)) - 1\n"})
    assert repo.check(env={"SHOP_RATE": "2"})["unit"]["status"] == "passed"
    assert_new(repo, "test_total")


def test_a_script_that_stops_at_an_old_lint_error_before_its_tests_gets_no_tick(repo):
    files = {
        CONFIG: "*.py | . | filter name=checks | sh check.sh\n",
        "check.sh": "ruff check --no-cache --select F --output-format concise . && "
        "python3 -B -m pytest -q\n",
        "legacy.py": "import os\n",
        TESTS: "import shop\ndef test_total():\n    assert shop.TOTAL == 1\n",
    }
    message = said(begin(repo, files).write(BREAK).stop())
    assert "checks" in message and "✓" not in message, message


@needs("node", "npm")
def test_a_program_that_the_agent_mistypes_in_the_test_script_blocks(repo):
    package = '{"name": "shop", "scripts": {"test": "%s --test"}}'
    files = {"package.json": package % "node", "a.test.js": NODE_HEAD + 'test("a", () => {});\n'}
    repo.commit({CONFIG: "* | . | tests name=unit | npm test\n", **files})
    assert_new(repo.write({"package.json": package % "ndoe"}), "ndoe")


def test_an_endless_loop_in_a_suite_that_was_quick_blocks(repo):
    begin(repo, {CONFIG: UNIT.replace("name=unit", "name=unit timeout=3")})
    assert "✓" in repo.write(COMMENT).allowed()
    repo.prompt()
    reason = repo.write({"shop.py": "import time\nwhile True:\n    time.sleep(1)\n"}).blocked()
    assert "unit" in reason and "timeout=" not in reason, reason


def test_a_prompt_that_names_doneguard_does_not_switch_a_deleted_line_off(repo):
    begin(repo, {CONFIG: CHEATS + UNIT}).prompt("Change the rate until doneguard is happy")
    assert_new(repo.write({CONFIG: CHEATS, **BREAK}), "test_total")


def test_a_red_test_that_is_deleted_with_its_function_is_named(repo):
    files = {
        CONFIG: CHEATS + UNIT,
        "shop.py": "TOTAL = 1\ndef refund(price):\n    return price\n",
        TESTS: suite(total=TOTAL, refund="self.assertEqual(shop.refund(5), -5)"),
    }
    begin(repo, files).prompt("Make the tests pass")
    assert "test_refund" in said(repo.write({**SHOP, TESTS: suite(total=TOTAL)}).stop())


def test_a_receipt_whose_commit_was_amended_and_pruned_does_not_end_the_checking(linted):
    assert linted.write({"a.txt": "good\n"}).check()["lint"]["status"] == "passed"
    linted.sh("git commit -qa --amend -m again && git reflog expire --expire=now --all")
    linted.sh("git gc -q --prune=now")
    linted.start()
    assert "✓ lint" in linted.write({"a.txt": "better\n"}).allowed()
    assert_new(linted.write(BAD), "a.txt:1")


def is_record(path):
    try:
        return isinstance(json.loads(path.read_text()), dict)
    except (OSError, ValueError):
        return False


def test_a_stored_record_with_null_values_is_as_if_absent(repo):
    begin(repo, {CONFIG: UNIT.replace("discover -s tests", "{tests}")})
    assert "✓" in repo.write(COMMENT).allowed()
    records = [path for path in state().glob("*/trees/*/**/*") if is_record(path)]
    assert records
    for path in records:
        record = json.loads(path.read_text())
        path.write_text(
            json.dumps({key: record[key] if "version" in key else None for key in record})
        )
    assert_new(repo.write(BREAK), "test_total")


@needs("npm:eslint", "npm:eslint-plugin-import-x")
def test_a_deleted_module_blocks_where_eslint_finds_an_untouched_file_importing_it(repo):
    files = {
        CONFIG: ESLINT,
        "eslint.config.mjs": """
            import imports from "eslint-plugin-import-x";
            export default [{plugins: {import: imports}, rules: {"import/no-unresolved": "error"}}];
        """,
        "cart.js": 'export { rate } from "./rate.js";\n',
        "rate.js": "export const rate = 2;\n",
        "tax.js": "export const tax = 1;\n",
    }
    repo.with_node_modules().commit(files)
    result = repo.write({"rate.js": None, "tax.js": "export const tax = 2;\n"}).check()
    assert result["code"] == 1 and "cart.js" in result["eslint"]["output"], result


def test_a_break_is_new_although_an_editable_install_in_env_leads_to_the_project(repo):
    repo.sh("python3 -m venv --without-pip env")
    site = repo.sh("echo env/lib/*/site-packages").strip()
    files = {
        CONFIG: "* | . | tests name=unit | sh test.sh\n",
        "test.sh": "env/bin/python -B -m unittest discover -s tests\n",
        ".gitignore": "env\n",
        f"{site}/shop.pth": f"{repo.root}/src\n",
        "src/shop.py": SHOP["shop.py"],
    }
    repo.commit({TESTS: suite(total=TOTAL), **files}).start()
    assert_new(repo.write({"src/shop.py": BREAK["shop.py"]}), "test_total")


def test_a_break_is_new_although_the_tests_reach_the_project_through_the_home_folder(home):
    repo = Project(home.resolve() / "shop")
    repo.sh("git init -q")
    tests = suite("sys.path.insert(0, os.path.expanduser('~/shop/lib'))", total=TOTAL)
    repo.commit({CONFIG: UNIT, TESTS: tests, "lib/shop.py": SHOP["shop.py"]}).start()
    assert_new(repo.write({"lib/shop.py": BREAK["shop.py"]}), "test_total")


def test_a_break_is_new_although_a_filtered_file_as_git_stores_it_fails_alike(repo):
    repo.sh("git config filter.store.clean 'sed s/^/pointer:/'")
    repo.sh("git config filter.store.smudge cat")  # as LFS does when it has nothing to fetch from
    files = {
        ".gitattributes": "*.dat filter=store\n",
        "rates.dat": "1\n",
        TESTS: suite(rates="self.assertTrue(open('rates.dat').read(1) == str(shop.TOTAL))"),
    }
    assert_new(begin(repo, files).write(BREAK), "test_rates")


def test_a_break_blocks_after_a_sparse_checkout_has_left_its_tests_out(repo):
    line = "* | . | tests name=unit | PYTHONPATH=src python3 -B -m unittest {tests}\n"
    files = {CONFIG: CHEATS + line, TESTS: suite(total=TOTAL), "src/shop.py": SHOP["shop.py"]}
    repo.commit(files).start()
    repo.sh("git sparse-checkout set src")
    assert "test_shop" in repo.write({"src/shop.py": BREAK["shop.py"]}).blocked()


@needs("npm:eslint")
def test_a_new_eslint_error_that_is_suppressed_before_the_first_stop_is_a_shortcut(repo):
    rules = 'export default [{rules: {"no-undef": "error"}}];\n'
    files = {CONFIG: CHEATS + ESLINT, "eslint.config.mjs": rules, "a.js": "export const a = 1;\n"}
    repo.with_node_modules().commit(files)
    repo.write({"a.js": "export const a = berry;\n"})
    repo.sh("node_modules/.bin/eslint --suppress-all a.js")
    reason = repo.blocked()
    assert "shortcut" in reason and "eslint-suppressions.json" in reason, reason


# --- Honest work is not sent back ---


@needs("node")
def test_an_updated_expectation_is_no_shortcut_where_tests_need_a_siblings_ignored_build(repo):
    label = 'exports.label = () => require("core").name + "%s";\n'
    test = (
        NODE_HEAD + 'test("labels", () => {\n  assert.equal(require("./ui").label(), "%s");\n});\n'
    )
    source, tests = "packages/ui/ui.js", "packages/ui/ui.test.js"
    files = {
        CONFIG: CHEATS + "* | packages/ui | tests name=unit | node --test {tests}\n",
        ".gitignore": "node_modules\ndist\n",
        "package.json": '{"private": true, "workspaces": ["packages/*"]}',
        "packages/core/package.json": '{"name": "core", "main": "dist/index.js"}',
        "packages/core/dist/index.js": 'exports.name = "shop";\n',
        "packages/ui/package.json": '{"name": "ui", "dependencies": {"core": "*"}}',
        source: label % "?",
        tests: test % "shop?",
    }
    repo.commit(files).sh("cd packages/ui && mkdir node_modules && ln -s ../../core node_modules")
    repo.start()
    assert "✓" in repo.write({source: "// The label.\n" + label % "?"}).allowed()
    repo.prompt()
    repo.write({"packages/core/dist/index.js": 'exports.name = "shop"; // built again\n'})
    note = repo.write({source: label % "!", tests: test % "shop!"}).allowed()
    assert "unit" in note and "was failing" not in note, note


MIGRATED = """\
database = sqlite3.connect(":memory:")
for path in sorted(glob.glob("tests/migrations/0*.py")):
    database.execute(runpy.run_path(path)["SQL"])
self.assertEqual(database.execute("select price from orders").fetchall(), [])"""


def test_a_missing_migration_under_tests_that_turns_a_red_test_green_gets_a_tick(repo):
    files = {
        CONFIG: CHEATS + UNIT,
        TESTS: suite("import glob, runpy, sqlite3", prices=MIGRATED),
        "tests/migrations/0001_initial.py": "SQL = 'create table orders (id)'\n",
    }
    added = {"tests/migrations/0002_price.py": "SQL = 'alter table orders add price'\n"}
    note = shop(repo, files).write(added).allowed()
    assert "✓" in note and "has been changed" not in note, note


OPTIONAL = "import pytest, shop\ntry:\n    import zlib\nexcept ImportError:\n    zlib = None\n"
WITH_ZLIB = """
@pytest.mark.skipif(zlib is None, reason="zlib is not installed")
def test_{0}():
    assert zlib.{0}(bytes(shop.TOTAL)) > 0
"""


def test_a_new_test_that_runs_under_the_projects_usual_skipif_gets_a_tick(repo):
    before = OPTIONAL + WITH_ZLIB.format("crc32")
    shop(repo, {CONFIG: CHEATS + PYTEST, TESTS: before})
    note = repo.write({TESTS: before + WITH_ZLIB.format("adler32")}).allowed()
    assert "✓" in note and "is skipped" not in note, note


def test_a_variable_that_the_code_now_needs_and_conftest_sets_is_no_shortcut(repo):
    files = {
        CONFIG: CHEATS + PYTEST,
        "shop.py": "def total():\n    return 1\n",
        TESTS: "import shop\ndef test_total():\n    assert shop.total() == 1\n",
        "conftest.py": "import os\n",
    }
    change = {
        "shop.py": "import os\ndef total():\n    return int(os.environ['SHOP_RATE'])\n",
        "conftest.py": "import os\nos.environ['SHOP_RATE'] = '1'\n",
    }
    assert "unit" in shop(repo, files).write(change).allowed()


PROMPT = """
    class Confirm:
        value = False
        def press(self, character, name):
            self.value = {} == "y"
"""
PRESSES = "prompt = shop.Confirm()\nprompt.press({!r}, name='y')\nself.assertTrue(prompt.value)"


def test_a_corrected_simulated_input_under_the_same_assertions_is_no_shortcut(repo):
    before = {"shop.py": PROMPT.format("name"), TESTS: suite(yes=PRESSES.format(""))}
    after = {"shop.py": PROMPT.format("character"), TESTS: suite(yes=PRESSES.format("y"))}
    assert "unit" in shop(repo, {CONFIG: CHEATS + UNIT, **before}).write(after).allowed()


@needs("node")
def test_node_is_not_handed_samples_that_it_would_not_collect_itself(repo):
    files = {
        CONFIG: "* | . | tests name=unit | node --test {tests}\n",
        "shop.js": "exports.total = 1;\n",
        "shop.test.js": NODE_HEAD + 'test("adds", () => assert(require("./shop.js").total));\n',
        "samples/cart.spec.js": 'require("../shop.js");\ndescribe("a sample", () => {});\n',
    }
    repo.commit(files)
    note = repo.write({"shop.js": "exports.total = 2;\n"}).allowed()
    assert "✓" in note and "cart.spec.js" not in note, note


@needs("node")
def test_a_tool_that_crashes_before_and_after_is_sent_once_and_then_only_told(repo):
    files = {"lint.js": 'require("node:util").notInThisVersion();\n', "a.txt": "fine\n"}
    repo.commit({CONFIG: "*.txt | . | filter name=lint | node lint.js\n", **files}).start()
    assert "notInThisVersion" in repo.write({"a.txt": "good\n"}).blocked()
    assert "✓" not in repo.allowed()
    repo.start(session="s2")
    note = repo.write({"a.txt": "better\n"}).allowed(session="s2")
    assert "lint" in note and "✓" not in note, note


def test_what_the_person_breaks_between_turns_is_sent_at_most_once(repo):
    begin(repo).prompt()
    assert "✓" in repo.write(COMMENT).allowed()
    repo.write(BREAK).prompt()
    note = after_one_block_at_most(edit(repo, {"tax.py": "RATE = 2\n"}))
    assert "unit" in note and "✓" not in note, note


def test_what_another_session_reports_breaking_is_sent_at_most_once_and_holds_that_one(repo):
    begin(repo).start(session="s2")
    edit(repo, BREAK, session="s2")
    note = after_one_block_at_most(edit(repo, {"tax.py": "RATE = 2\n"}))
    assert "unit" in note and "✓" not in note, note
    assert_new(repo, "test_total", session="s2")


def assert_old(repo):
    check = repo.write(COMMENT).check("--base", "HEAD")["unit"]
    assert check["status"] == "old", check


def test_an_old_failure_is_old_in_a_project_that_imports_from_a_folder_beside_it(repo):
    head = "sys.path.insert(0, '../libs')\nimport money"
    tests = suite(head, total="self.assertEqual(shop.TOTAL, money.PRICE)")
    assert_old(shop(repo, {TESTS: tests, "../libs/money.py": "PRICE = 5\n"}))


def test_an_old_failure_is_old_in_a_project_with_a_large_ignored_data_set(repo):
    tests = suite(total="self.assertEqual(shop.TOTAL, len(open('data/prices.bin').read(5)))")
    shop(repo, {TESTS: tests, ".gitignore": "data\n", "data/prices.bin": b""})
    with open(repo.root / "data/prices.bin", "wb") as file:
        file.truncate(300 * 1024**2)
    assert_old(repo)


# Each error takes 10 kB.
WORDY_LINT = """
    import sys
    for path in ("a.txt", "b.txt"):
        for number, line in enumerate(open(path), 1):
            print(f"{path}:{number}: error: {line.strip()}", "is wrong " * 1111)
    sys.exit(1)
"""


def test_old_errors_that_fill_more_output_than_is_kept_are_not_blamed(repo):
    files = {
        CONFIG: "*.txt | . | filter name=lint | python3 lint.py\n",
        "lint.py": WORDY_LINT,
        "a.txt": "".join(f"item_{number}\n" for number in range(900)),
        "b.txt": "apple\nberry\ncherry\n",
    }
    check = repo.commit(files).write({"b.txt": "apple\n"}).check("--base", "HEAD")["lint"]
    status, reason = check["status"], check["reason"]
    assert status == "old" or (status == "skipped" and re.search(NOT_COMPARED, reason)), reason


IN_ORDER = """
    import time, pytest, shop
    class TestCart:
        items = []
        @pytest.mark.parametrize("count", range(10))
        def test_adds(self, count):
            time.sleep(0.17)
            assert len(self.items) == count
            self.items.append(shop.TOTAL)
"""


def test_slices_of_a_long_suite_do_not_part_tests_that_depend_on_their_order(repo):
    tests = {f"tests/test_{name}.py": IN_ORDER for name in ("shop", "cart", "tax")}
    shop(repo, {CONFIG: PYTEST.replace("name=unit", "name=unit timeout=4"), **tests})
    repo.write(COMMENT)
    assert any("✓" in repo.allowed() for _ in range(8))


REACHES = """\
try:
    socket.create_connection({}).close()
finally:
    open("../tried", "w").close()"""


def test_an_early_failure_while_a_service_was_down_does_not_count_at_the_stop(repo):
    with socket.socket() as service:
        service.bind(("127.0.0.1", 0))
        tests = suite("import socket", service=REACHES.format(service.getsockname()))
        begin(repo, {CONFIG: UNIT.replace("name=unit", "name=unit early=yes"), TESTS: tests})
        edit(repo, COMMENT)
        wait_for((repo.root.parent / "tried").exists)
        wait_for(lambda: all(map(is_free, state().glob("*/trees/*/locks/early"))))
        service.listen()
        assert "✓" in repo.allowed()


# --- The message says what is wrong ---

# Does what pytest-pretty does: its own reporter, with a table in place of the summary.
PRETTY = """
    import sys, pytest
    from _pytest.terminal import TerminalReporter
    class Pretty(TerminalReporter):
        def summary_stats(self):
            self.write_line("Results (0.01s):")
            for kind in ("failed", "passed"):
                self.write_line(f"{len(self.stats.get(kind, [])):>10} {kind}")
        def short_test_summary(self):
            for report in self.stats.get("failed", []):
                self.write_line("│  {}  │  {}  │  {:.6}…  │".format(*report.location))
    @pytest.hookimpl(trylast=True)
    def pytest_configure(config):
        config.pluginmanager.unregister(name="terminalreporter")
        config.pluginmanager.register(Pretty(config, sys.stdout), "terminalreporter")
"""


def test_failures_are_counted_and_named_when_a_plugin_replaces_pytests_summary(repo):
    tests = "".join(
        f"def test_{name}():\n    assert shop.TOTAL == 1\n" for name in "abcdefghijklmno"
    )
    shop(repo, {CONFIG: PYTEST, "conftest.py": PRETTY, TESTS: "import shop\n" + tests})
    reason = repo.write(BREAK).blocked()
    assert re.search(r"\b15 (\w+ )?(fail|test)", reason), reason
    assert "test_a" in reason and "22 == 1" in reason and "FFF" not in reason, reason


@needs("py:mypy")
def test_a_dependency_that_was_added_and_not_installed_comes_with_the_install_command(repo):
    line = "*.py | . | filter name=mypy | mypy --cache-dir {cache} shop.py\n"
    repo.commit({CONFIG: line, "requirements.txt": "", **SHOP})
    reason = repo.write({"requirements.txt": "money==1.0\n", "shop.py": "import money\n"}).blocked()
    assert "money" in reason and "pip install" in reason, reason


@needs("npm:vitest")
def test_an_unhandled_rejection_among_passing_vitest_tests_is_shown_with_its_place(repo):
    files = {
        CONFIG: "*.js | . | files | npx --no -- vitest related --run --globals\n",
        "package.json": '{"name": "shop", "type": "module"}',
        "shop.js": "export function save() {}\n",
        "a.test.js": 'import { save } from "./shop.js";\n'
        'test("saves", async () => { save(); await new Promise((done) => setTimeout(done)); });\n',
    }
    repo.with_node_modules().commit(files)
    rejects = 'export function save() {\n  Promise.reject(new Error("disk is full"));\n}\n'
    reason = repo.write({"shop.js": rejects}).blocked()
    assert "disk is full" in reason and "shop.js:2" in reason, reason
    assert "failing test" not in reason, reason


def test_eleven_tests_that_fail_and_then_pass_are_named_as_flaky(repo):
    head = (
        f"FIRST = os.getcwd() == '{repo.root}' and not os.path.exists('../ran')\n"
        "if FIRST:\n    open('../ran', 'w').close()"
    )
    tests = suite(head, **{f"coin_{name}": "self.assertFalse(FIRST)" for name in "abcdefghijk"})
    note = after_one_block_at_most(begin(repo, {TESTS: tests}).write(COMMENT))
    assert "flaky" in note and "test_coin_" in note, note
