"""Small cases of what went wrong when faults and harmless edits were planted in public projects."""

import json
import sys
import sysconfig

import pytest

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
