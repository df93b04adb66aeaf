"""`empty`, a tick and a reused pass are claims, and each needs proof."""

import json
import re

import pytest
from conditions import BAD, CONFIG, LINE, said, wrapped
from conftest import LINT, Project

needs = pytest.mark.needs

UNIT = "* | . | tests name=unit | python3 -B -m unittest {tests}\n"
PYTEST = "*.py | . | tests name=unit | python3 -B -m pytest -q --disable-plugin-autoload {tests}\n"
VITEST = "* | . | files name=unit | node_modules/.bin/vitest related --run --globals\n"
NODE = "* | . | tests name=unit | node --test {tests}\n"
TSC = "*.ts | . | filter name=tsc | node_modules/.bin/tsc --noEmit --pretty false -p .\n"


def py_test(head, value):
    """A test that this value is 1."""
    return (
        f"import unittest\n{head}\nclass Shop(unittest.TestCase):\n"
        f"    def test_total(self):\n        self.assertEqual(int({value}), 1)\n"
    )


def assert_caught(repo, path):
    """Turning the 1 in this file into 22 fails the test called total."""
    reason = repo.write({path: repo.read(path).replace("1", "22")}).blocked()
    assert "total" in reason and "22" in reason and "already failing" not in reason, reason


# What can reach a file


@pytest.mark.parametrize(
    "path, reader",
    [
        ("prompts/greet.md", 'open(f"prompts/{name}.md").read()'),
        ("docs/greet.md", 'next(pathlib.Path("docs").glob("*.md")).read_text()'),
    ],
)
def test_a_file_that_is_read_by_a_computed_name_is_tested(repo, path, reader):
    files = {
        CONFIG: UNIT,
        "shop.py": f"import pathlib\ndef load(name):\n    return {reader}\n",
        "test_shop.py": py_test("import shop", "shop.load('gr' + 'eet')"),
        path: "1\n",
    }
    repo.commit(files).start()
    assert_caught(repo, path)


def test_a_module_that_is_imported_through_a_link_is_tested(repo):
    test = py_test("from money.prices import TOTAL", "TOTAL")
    repo.write({CONFIG: UNIT, "shared/prices.py": "TOTAL = 1\n", "test_shop.py": test})
    repo.sh("ln -s shared money")
    repo.commit().start()
    assert_caught(repo, "shared/prices.py")


def js_test(head, value):
    return f'{head}\ntest("total", () => {{ expect({value}).toBe(1); }});\n'


@needs("npm:vitest")
def test_a_mock_that_nothing_imports_is_tested(repo):
    test = js_test('import { total } from "./bank.js";\nvi.mock("./bank.js");', "total")
    files = {
        CONFIG: VITEST,
        "package.json": "{}",
        "src/bank.js": "export const total = 0;\n",
        "src/__mocks__/bank.js": "export const total = 1;\n",
        "src/a.test.js": test,
    }
    repo.with_node_modules().commit(files).start()
    assert_caught(repo, "src/__mocks__/bank.js")


@needs("node")
def test_a_module_behind_an_alias_is_tested(repo):
    test = 'require("node:test")("total", () => require("assert").equal(require("#money"), 1));\n'
    files = {
        CONFIG: NODE,
        "package.json": json.dumps({"imports": {"#money": "./lib/prices.js"}}),
        "lib/prices.js": "module.exports = 1;\n",
        "a.test.js": test,
    }
    repo.commit(files).start()
    assert_caught(repo, "lib/prices.js")


def test_a_python_package_that_depends_on_a_changed_one_is_tested(repo, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(repo.root / "core"))
    files = {
        CONFIG: UNIT.replace("* | .", "*.py | @pyproject.toml"),
        "core/pyproject.toml": '[project]\nname = "shop-core"\n',
        "core/shop_core/__init__.py": "TOTAL = 1\n",
        "core/test_core.py": py_test("import shop_core", "shop_core.TOTAL > 0"),
        "api/pyproject.toml": '[project]\nname = "api"\ndependencies = ["shop-core"]\n',
        "api/test_api.py": py_test("import shop_core", "shop_core.TOTAL"),
    }
    repo.commit(files).start()
    assert_caught(repo, "core/shop_core/__init__.py")


@needs("cargo")
def test_a_crate_that_depends_on_a_changed_one_is_checked(repo):
    package = '[package]\nname = "{}"\nversion = "0.1.0"\nedition = "2021"\n'
    files = {
        CONFIG: "*.rs | @Cargo.toml | filter | cargo check --offline --message-format short\n",
        ".gitignore": "target\nCargo.lock\n",
        "money/Cargo.toml": package.format("money"),
        "money/src/lib.rs": "pub fn total() {}\n",
        "api/Cargo.toml": package.format("api") + '[dependencies]\nmoney = { path = "../money" }\n',
        "api/src/lib.rs": "pub use money::total;\n",
    }
    repo.commit(files).write({"money/src/lib.rs": "pub fn sum() {}\n"})
    result = repo.check()
    assert result["verdict"] == "fail" and "money::total" in json.dumps(result), result


# What a tick covers


@needs("npm:typescript")
def test_a_file_that_tsc_does_not_include_is_named(repo):
    tsconfig = json.dumps({"compilerOptions": {"lib": ["es5"], "types": []}, "include": ["src"]})
    files = {CONFIG: TSC, "tsconfig.json": tsconfig, "src/a.ts": "export const a = 1;\n"}
    repo.with_node_modules().commit(files).start()
    note = repo.write({"scripts/seed.ts": 'export const n: number = "one";\n'}).allowed()
    assert "scripts/seed.ts" in note and "✓" not in note, note


@pytest.mark.parametrize("setting", ["python_version = 3.6", "dropped_option = true"])
def test_a_setting_that_mypy_only_warns_of_hides_no_result(repo, setting):
    line = "*.py | . | filter name=mypy | mypy a.py\n"
    repo.commit({CONFIG: line, "mypy.ini": f"[mypy]\n{setting}\n", "a.py": ""})
    assert repo.write({"a.py": "n: int = 1\n"}).check()["mypy"]["status"] == "passed"
    assert repo.write({"a.py": "n: int = 'one'\n"}).check()["mypy"]["status"] == "failed"


def test_a_file_that_mypy_does_not_include_is_named(repo):
    line = "*.py | . | filter name=mypy | mypy .\n"
    repo.commit({CONFIG: line, "mypy.ini": "[mypy]\nexclude = ^scripts/\n", "src/a.py": ""})
    check = repo.write({"scripts/seed.py": "n: int = 'one'\n"}).check()["mypy"]
    assert check["status"] != "passed" and "scripts/seed.py" in str(check), check


@pytest.mark.parametrize("way", ["linked", "activated", "PYTHONPATH"])
def test_tests_that_import_the_source_of_another_checkout_are_no_pass(repo, monkeypatch, way):
    python = ".venv/bin/python" if way == "linked" else "python3"
    files = {
        CONFIG: UNIT.replace("python3", python),
        ".gitignore": ".venv\n",
        "src/shop/__init__.py": "TOTAL = 1\n",
        "test_shop.py": py_test("import shop", "shop.TOTAL"),
    }
    repo.commit(files).sh("python3 -m venv --without-pip .venv && git worktree add -q ../second")
    second = Project(repo.root.parent / "second")
    if way == "PYTHONPATH":
        monkeypatch.setenv("PYTHONPATH", str(repo.root / "src"))
    else:
        repo.sh('echo "$PWD/src" > "$(echo .venv/lib/*/site-packages)/shop.pth"')
    if way == "linked":
        second.sh("ln -s ../project/.venv .venv")
    if way == "activated":
        monkeypatch.setenv("PATH", str(repo.root / ".venv/bin"), prepend=":")
    check = second.write({"src/shop/__init__.py": "TOTAL = 22\n"}).check()["unit"]
    assert check["status"] == "failed" or (
        check["status"] == "skipped" and str(repo.root) in check["reason"]
    ), check


@needs("node")
def test_a_workspace_link_into_another_checkout_is_no_pass(repo):
    test = 'require("node:test")("total", () => require("assert").equal(require("money"), 1));\n'
    files = {
        CONFIG: NODE,
        ".gitignore": "node_modules\n",
        "package.json": '{"workspaces": ["money"]}',
        "money/package.json": '{"name": "money"}',
        "money/index.js": "module.exports = 1;\n",
        "a.test.js": test,
    }
    repo.commit(files).sh(
        "mkdir node_modules && ln -s ../money node_modules && git worktree add -q ../second && "
        "ln -s ../project/node_modules ../second"
    )
    second = Project(repo.root.parent / "second")
    check = second.write({"money/index.js": "module.exports = 22;\n"}).check()["unit"]
    assert check["status"] == "failed" or (
        check["status"] == "skipped" and str(repo.root) in check["reason"]
    ), check


@pytest.mark.parametrize("made, caller", [("a.txt", "stop"), ("new.txt", "check")])
def test_a_file_that_a_line_generates_is_checked_by_the_lines_below(linted, made, caller):
    line = f"*.in | . | command name=codegen | cp schema.in {made}\n"
    linted.commit({CONFIG: line + LINE, "schema.in": "fine\n"}).start()
    linted.write({"schema.in": "BAD\n"})
    output = linted.blocked() if caller == "stop" else linted.run("check").stdout
    assert f"{made}:1: BAD" in output


def test_a_config_without_checks_is_inconclusive(repo):
    repo.commit({CONFIG: ""}).write(BAD)
    assert repo.check()["verdict"] == "inconclusive"
    done = repo.run("check", "--strict")
    assert done.returncode == 1 and "no checks" in (done.stdout + done.stderr).lower()


# Reused passes


@pytest.fixture
def passed(repo):
    """`check` has passed, with tests that read ignored files."""
    files = {
        CONFIG: UNIT,
        ".gitignore": "gen/\n.env\n",
        ".env": "TAX=0",
        "gen/client.py": "TOTAL = 1\n",
        "shop.py": "from gen.client import TOTAL\nTOTAL += int(open('.env').read()[4:])\n",
        "test_shop.py": py_test("import shop", "shop.TOTAL"),
    }
    repo.commit(files).start()
    assert repo.write({"shop.py": files["shop.py"] + "# Done.\n"}).check()["verdict"] == "pass"
    return repo


@pytest.mark.parametrize(
    "change",
    [
        {"gen/client.py": "TOTAL = 2\n"},
        {"gen/client.py": None},
    ],
    ids=["rewritten", "deleted"],
)
def test_a_pass_is_not_reused_after_an_ignored_input_changed(passed, change):
    assert "test_shop" in passed.write(change).blocked()


def test_a_pass_of_a_run_that_the_environment_narrowed_is_not_reused(repo):
    test = py_test("import shop", "shop.TOTAL") + "def test_fine():\n    pass\n"
    repo.commit({CONFIG: PYTEST, "shop.py": "TOTAL = 1\n", "test_shop.py": test}).start()
    repo.write({"shop.py": "TOTAL = 22\n"}).check(env={"PYTEST_ADDOPTS": "-k fine"})
    assert repo.run("gate").returncode == 1
    assert "test_total" in repo.blocked()


# What could not be seen


def test_a_start_on_a_full_disk_is_said_at_the_stop(linted):
    env = wrapped(linted, "ulimit -f 0; exec")
    linted.start(env=env)
    linted.prompt(env=env)
    message = said(linted.commit(BAD).stop())
    assert "a.txt:1: BAD" in message or ("start" in message and "✓" not in message), message


def test_a_deleted_test_is_no_pass_in_a_clone_without_old_content(repo):
    files = {"shop.py": "TOTAL = 1\n", "test_shop.py": py_test("import shop", "shop.TOTAL")}
    repo.commit({CONFIG: "* | . | cheats | -\n" + LINE, "lint.py": LINT, **files})
    repo.sh("git config uploadpack.allowFilter true && git checkout -qb work")
    repo.commit({"test_shop.py": None}).sh('git clone -q --filter=blob:none "file://$PWD" ../clone')
    clone = Project(repo.root.parent / "clone")
    done = clone.run("check", "--strict", "--base", "origin/main")
    assert done.returncode == 1 and re.search("test_shop.py|can't see", done.stdout), done
