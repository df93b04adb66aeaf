"""Small cases of what went wrong when faults and harmless edits were planted in public projects."""

import json
import sys
import sysconfig

import pytest

import doneguard

STARTS_A_PROGRAM = """\
const { execSync } = require("node:child_process");
const assert = require("node:assert");
require("node:test")("output", () => assert.match(String(execSync("%s")), %s));
"""


@pytest.mark.needs("npm:yarn", "npm:typescript")
@pytest.mark.parametrize(
    ("command", "output"),
    [("tsc --version", "/^Version/"), ("node_modules/.bin/yarn --offline greet", r"/^\$ echo hello\nhello\n$/")],
    ids=["installed-programs-are-on-path", "yarn-prints-no-banner"],
)
def test_tests_get_the_variables_that_a_package_script_gets(repo, monkeypatch, command, output):
    monkeypatch.delenv("YARN_WRAP_OUTPUT", raising=False)
    package = {"license": "MIT", "scripts": {"test": "node --test", "greet": "echo hello"}}
    repo.with_node_modules().commit({"package.json": json.dumps(package), "yarn.lock": "# yarn lockfile v1\n"})
    repo.run("init", "claude")
    repo.start()
    repo.write({"a.test.js": STARTS_A_PROGRAM % (command, output)})
    assert "✓ cheats · node" in repo.allowed(env={"YARN_DISABLE_SELF_UPDATE_CHECK": "true"})


@pytest.mark.needs("py:pyright", "node")
def test_deleting_py_typed_is_blocked_where_the_project_verifies_its_types(repo, monkeypatch):
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # or it asks the index for a newer version
    repo.sh(f"'{sys.executable}' -m venv --without-pip .venv")
    site = sysconfig.get_path("purelib", "posix_prefix", {"base": ".venv"})
    repo.write({f"{site}/shop.pth": f"{repo.root}/src\n", ".gitignore": ".venv\n", "pyproject.toml": ""})
    repo.write({"tox.ini": "[testenv:typing]\ncommands = pyright --verifytypes shop --ignoreexternal\n"})
    repo.commit({"src/shop/__init__.py": "price: int = 1\n", "src/shop/py.typed": ""})
    repo.run("init", "claude")
    assert repo.check("--all", "--only", "verifytypes")["verifytypes"]["status"] == "passed"
    repo.commit()
    repo.write({"src/shop/py.typed": None})
    assert "No py.typed file found" in repo.blocked()


CRASHES = "import settings\nassert settings.READY, 'no settings'\n"


@pytest.mark.parametrize(
    ("ready", "edit", "status"),
    [
        (False, {"a.txt": "edited\n"}, "skipped"),
        (False, {"settings.py": "\n\nREADY = False\n"}, "skipped"),
        (False, {"settings.py": "READY = gone\n"}, "failed"),
        (True, {"settings.py": "READY = False\n"}, "failed"),
    ],
    ids=["same-crash", "same-crash-moved", "another-crash", "new-crash"],
)
def test_a_runner_that_crashed_the_same_way_before_is_skipped(repo, ready, edit, status):
    config = "* | . | tests name=unit | python3 runner.py\n"
    repo.commit({".doneguard.conf": config, "runner.py": CRASHES, "settings.py": f"READY = {ready}\n", "a.txt": ""})
    assert repo.write(edit).check("--base", "main")["unit"]["status"] == status


@pytest.mark.needs("npm:typescript")
def test_a_package_json_that_no_longer_parses_is_the_failure(repo):
    package = {"scripts": {"test": "tsc"}, "devDependencies": {"typescript": "*"}}
    repo.with_node_modules().commit({"package.json": json.dumps(package), "tsconfig.json": "{}", "a.ts": ""})
    repo.run("init", "claude")
    found = repo.commit().write({"package.json": json.dumps(package)[:-1]}).check()
    assert found["tsc"]["status"] == "failed" and "package.json is not valid JSON" in found["tsc"]["output"]
    assert found["shortcuts"] == []


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("vitest.config.ts", 'export default { test: { include: ["%s/**/*.test.ts"] } };\n'),
        ("jest.config.js", 'module.exports = { testMatch: ["<rootDir>/%s/**/*.test.ts"] };\n'),
    ],
)
@pytest.mark.parametrize(("place", "groups"), [("nowhere", ["guardrails"]), ("test", [])])
def test_a_runner_that_is_pointed_away_from_every_test_is_a_shortcut(repo, name, text, place, groups):
    test = 'test("a", () => expect(total()).toBe(1));\n'
    repo.commit({".doneguard.conf": "* | . | cheats | -\n", "test/a.test.ts": test})
    found = repo.write({name: text % place}).check()["shortcuts"]
    assert [one["group"] for one in found if one["severity"] == "block"] == groups


def test_a_project_one_folder_down_gets_no_second_test_line_at_the_root(repo):
    manifest = '[dependency-groups]\ndev = ["pytest"]\n'
    repo.write({"pyproject.toml": manifest, "api/pyproject.toml": manifest, "api/test_a.py": "def test_a(): ...\n"})
    repo.run("init", "claude")
    assert [line.folder for line in doneguard.parse_config(repo.read(".doneguard.conf")) if line.mode == "tests"] == [
        "api"
    ]


def test_a_check_that_the_project_runs_and_init_does_not_write_is_named(repo):
    repo.write({"Cargo.toml": "", ".github/workflows/ci.yml": "steps:\n  - run: cargo clippy\n  - run: cargo test\n"})
    assert "The project also runs cargo clippy." in repo.run("init", "claude").stdout


@pytest.mark.parametrize("entry", ["doneguard check --staged", "black"])
def test_a_hook_of_the_pre_commit_framework_is_left_alone(linted, entry):
    hook = "#!/bin/sh\n# File generated by pre-commit: https://pre-commit.com\n"
    linted.write({".git/hooks/pre-commit": hook, ".pre-commit-config.yaml": f"entry: {entry}\n"})
    done = linted.run("init", "git")
    assert linted.read(".git/hooks/pre-commit") == hook
    assert (done.returncode, "pre-commit owns it" in done.stderr) == ((2, True) if entry == "black" else (0, False))
