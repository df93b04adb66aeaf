"""Which tests run for a change.

Each test here notes that it ran, so the real runner shows the selection.
"""

import json

import pytest

needs = pytest.mark.needs

PYTEST = "* | . | tests name=unit | pytest -q {tests}\n"
UNITTEST = "* | . | tests name=unit | python3 -m unittest {tests}\n"
JS_RUNNERS = {
    "vitest": "files name=unit | npx --no -- vitest related --run --globals --no-isolate",
    "jest": "files name=unit | npx --no -- jest --findRelatedTests",
    "node": "tests name=unit | node --test {tests}",
}
RUNNERS = [
    pytest.param(name, marks=needs("node" if name == "node" else f"npm:{name}"))
    for name in JS_RUNNERS
]


def py_test(name, imports=""):
    body = (
        "class T(unittest.TestCase):\n    def test(self):\n"
        f"        (pathlib.Path.home() / 'ran-{name}').touch()\n"
    )
    return f"import pathlib, unittest\n{imports}\n{body}"


def js_test(runner, name, path=""):
    load = f'import "{path}";' if runner == "vitest" else f'require("{path}");'
    head = 'const test = require("node:test");\n' * (runner == "node")
    note = f'require("fs").writeFileSync(process.env.HOME + "/ran-{name}", "")'
    return f'{head}{load if path else ""}\ntest("{name}", () => {{ {note}; }});\n'


def go_test(name, imports=""):
    note = f'os.WriteFile(os.Getenv("HOME")+"/ran-{name}", nil, 0o600)'
    return (
        f'package {name}\nimport (\n"os"\n"testing"\n{imports}\n)\n'
        f"func TestIt(t *testing.T) {{ {note} }}\n"
    )


@pytest.fixture
def ran(repo, home):
    """Makes a change, checks it, and returns the status and the names of the tests that ran."""

    def ran(change):
        for note in home.glob("ran-*"):
            note.unlink()
        check = repo.write(change).check("--base", "HEAD")["unit"]
        print(check["reason"], check["output"])
        return check["status"], " ".join(sorted(note.name[4:] for note in home.glob("ran-*")))

    return ran


@pytest.fixture
def shop(repo):
    """test_a reaches shop/cart.py through what a test puts into it; test_other reaches nothing."""
    files = {
        "shop/__init__.py": "",
        "shop/cart.py": "TOTAL = 1\n",
        "shop/lonely.py": "",
        "README.md": "",
    }
    tests = {"test_a.py": py_test("a", "import shop.cart"), "test_other.py": py_test("other")}
    return repo.commit({".doneguard.conf": UNITTEST, **files, **tests})


@pytest.mark.parametrize(
    ("imports", "files"),
    [
        ("import shop.cart as basket", {}),
        ("import os, shop.cart", {}),
        ("from shop import cart", {}),
        ("from shop import (\n    lonely,  # (unused)\n    cart,\n)", {}),
        ("from shop import lonely, \\\n    cart", {}),
        ("from shop.cart import *", {}),
        ("def later():\n    import shop.cart", {}),
        ("import importlib\nimportlib.import_module('shop.cart')", {}),
        ("import importlib\nimportlib.import_module('shop.' + 'cart')", {}),
        ("from unittest import mock\nmock.patch('shop.cart.TOTAL')", {}),
        ("import subprocess", {}),
        ("import shop", {"shop/__init__.py": "from .cart import TOTAL\n"}),
        ("import shop.lonely", {"shop/__init__.py": "from . import cart\n"}),
        (
            "import shop.web.page",
            {"shop/web/__init__.py": "", "shop/web/page.py": "from ..cart import TOTAL\n"},
        ),
        ("import shop.web.page", {"shop/web/page.py": "from .. import cart\n"}),
        ("import ping", {"ping.py": "import pong\n", "pong.py": "import ping, shop.cart\n"}),
        ("import marked", {"marked.py": "\ufeffimport shop.cart\r\n"}),
    ],
)
def test_python_follows_every_kind_of_import(shop, ran, imports, files):
    shop.commit({"test_a.py": py_test("a", imports), **files})
    assert ran({"shop/cart.py": "TOTAL = 22\n"}) == ("passed", "a")


def test_a_package_init_is_related_to_the_users_of_its_modules(shop, ran):
    assert ran({"shop/__init__.py": "NAME = 'shop'\n"}) == ("passed", "a")


def test_a_changed_test_runs_alone(shop, ran):
    assert ran({"test_other.py": py_test("other", "import os")}) == ("passed", "other")


def test_the_cached_graph_follows_an_import_added_later(shop, ran):
    assert ran({"shop/cart.py": "TOTAL = 22\n"}) == ("passed", "a")
    shop.commit({"test_other.py": py_test("other", "import shop.cart")})
    assert ran({"shop/cart.py": "TOTAL = 333\n"}) == ("passed", "a other")


@pytest.mark.parametrize(
    "change",
    [
        {"shop/lonely.py": None},
        {"shop/lonely.py": None, "shop/alone.py": ""},
        {"pyproject.toml": "[project]\nname = 'shop'\n"},
        {"uv.lock": "version = 1\n"},
        {"requirements-dev.txt": "money\n"},
        {"shop/prices.csv": "1\n"},
        {"fixtures/page.md": "text\n"},
    ],
    ids=lambda change: "+".join(change),
)
def test_a_change_that_imports_cannot_trace_runs_every_test(shop, ran, change):
    assert ran(change) == ("passed", "a other")


def test_prose_that_a_test_names_is_data(shop, ran):
    shop.commit({"test_a.py": py_test("a", "open('README.md').close()")})
    assert ran({"README.md": "Hello\n"}) == ("passed", "a other")


@pytest.mark.parametrize(
    "change", [{"shop/lonely.py": "A = 1\n"}, {"README.md": "Hello\n"}], ids=["source", "prose"]
)
def test_a_change_with_no_related_test_is_empty_and_fails_nothing(shop, ran, change):
    assert ran(change) == ("empty", "")
    assert shop.run("check", "--strict").returncode == 0
    assert shop.allowed() == ""


@needs("py:pytest")
@pytest.mark.parametrize(
    ("files", "change", "expected"),
    [
        pytest.param(
            {
                "conftest.py": "",
                "tests/conftest.py": "import shop.cart\n",
                "tests/test_b.py": py_test("b"),
            },
            {"shop/cart.py": "TOTAL = 22\n"},
            "a b",
            id="conftest-import",
        ),
        pytest.param(
            {"tests/deep/test_b.py": py_test("b")},
            {"tests/conftest.py": "A = 1\n"},
            "b",
            id="conftest",
        ),
        pytest.param(
            {"conftest.py": "pytest_plugins = ['aids']\n", "aids.py": ""},
            {"aids.py": "A = 1\n"},
            "a other",
            id="plugin",
        ),
        pytest.param(
            {"pytest.ini": "[pytest]\npythonpath = .\naddopts = -p aids\n", "aids.py": ""},
            {"aids.py": "A = 1\n"},
            "a other",
            id="plugin-option",
        ),
        pytest.param(
            {
                "pytest.ini": "[pytest]\npythonpath = src\n",
                "src/tax/rate.py": "",
                "tests/test_b.py": py_test("b", "import tax.rate"),
            },
            {"src/tax/rate.py": "A = 1\n"},
            "b",
            id="src-layout",
        ),
        pytest.param(
            {
                "pytest.ini": "[pytest]\npython_files = check_*.py\n",
                "check_b.py": py_test("b", "import shop.cart"),
            },
            {"shop/cart.py": "TOTAL = 22\n"},
            "b",
            id="python_files",
        ),
        pytest.param(
            {
                "pytest.ini": "[pytest]\npythonpath = .\ntestpaths = tests\n",
                "tests/test_b.py": py_test("b", "import shop.cart"),
            },
            {"shop/cart.py": "TOTAL = 22\n"},
            "b",
            id="testpaths",
        ),
        pytest.param({}, {"pytest.ini": "[pytest]\n"}, "a other", id="config"),
        pytest.param({}, {"[id]/test_b.py": py_test("b")}, "a b other", id="brackets"),
    ],
)
def test_pytest_runs_what_it_would_load_by_itself(shop, ran, files, change, expected):
    shop.commit({".doneguard.conf": PYTEST, **files})
    assert ran(change) == ("passed", expected)


@needs("py:pytest")
@pytest.mark.parametrize(
    ("change", "status"),
    [
        pytest.param(
            {"test_a.py": "import pytest\n@pytest.mark.skip\ndef test_a(): ...\n"},
            "empty",
            id="all-skipped",
        ),
        pytest.param({"test_a.py": "A = 1\n"}, "empty", id="none-collected"),
        pytest.param(
            {"pytest.ini": "[pytest]\naddopts = -k nothing\n"}, "failed", id="config-deselects-all"
        ),
        pytest.param({"shop/cart.py": None}, "failed", id="imported-file-deleted"),
    ],
)
def test_a_run_in_which_no_test_passed_is_no_pass(shop, ran, change, status):
    shop.commit({".doneguard.conf": PYTEST})
    assert ran(change)[0] == status


@needs("py:pytest")
def test_settings_that_lose_every_test_fail_a_line_whose_globs_leave_them_out(shop, ran):
    shop.commit({".doneguard.conf": PYTEST.replace("*", "*.py", 1)})
    assert ran({"pytest.ini": "[pytest]\naddopts = -k nothing\n"})[0] == "failed"


@needs("py:pytest_cov")
def test_a_coverage_floor_is_judged_on_the_whole_suite(shop, ran):
    files = {
        "pytest.ini": "[pytest]\naddopts = --cov=shop --cov-fail-under=100\n",
        "shop/lonely.py": "A = 1\n",
    }
    tests = {"test_other.py": py_test("other", "import shop.lonely"), ".gitignore": ".coverage\n"}
    shop.commit({".doneguard.conf": PYTEST, **files, **tests})
    assert ran({"shop/cart.py": "TOTAL = 22\n"})[0] == "passed"
    assert ran({"shop/cart.py": "def untested():\n    return 1\n"})[0] == "failed"


@needs("go")
def test_go_tests_the_packages_that_depend_on_a_changed_one(repo, ran):
    files = {
        ".doneguard.conf": "* | . | tests name=unit | go test -vet=off -count=1 {test_dirs}\n",
        "go.mod": "module example.com/shop\n\ngo 1.21\n",
        "money/money.go": "package money\n",
        "cart/cart.go": 'package cart\nimport _ "example.com/shop/money"\n',
        "web/web_test.go": go_test("web", '_ "example.com/shop/cart"'),
        "other/other_test.go": go_test("other"),
        "lonely/lonely.go": "package lonely\n",
    }
    repo.commit(files)
    assert ran({"lonely/lonely.go": "package lonely\nvar A = 1\n"}) == ("empty", "")
    assert ran({"money/money.go": "package money\nvar A = 1\n"}) == ("passed", "web")
    assert ran({"lonely/lonely.go": None}) == ("passed", "other web")


@pytest.fixture
def js(repo, runner):
    """a.test.js reaches app/[id]/cart.js through index.js, and other.test.js reaches nothing."""
    load = 'import "./[id]/cart.js";' if runner == "vitest" else 'require("./[id]/cart.js");'
    files = {"package.json": "{}", "app/index.js": load, "app/[id]/cart.js": "", "lonely.js": ""}
    tests = {
        "a.test.js": js_test(runner, "a", "./app/index.js"),
        "other.test.js": js_test(runner, "other"),
    }
    if runner != "node":
        repo.with_node_modules()
    return repo.commit({".doneguard.conf": f"* | . | {JS_RUNNERS[runner]}\n", **files, **tests})


@pytest.mark.parametrize("runner", RUNNERS)
def test_javascript_runs_none_or_the_related_tests_and_all_after_a_deletion(js, ran):
    assert ran({"lonely.js": "1;\n"}) == ("empty", "")
    assert ran({"app/[id]/cart.js": "1;\n"}) == ("passed", "a")
    status, names = ran({"app/[id]/cart.js": None})
    assert status == "failed" and "other" in names


@needs("npm:jest")
@pytest.mark.parametrize("runner", ["jest"])
@pytest.mark.parametrize("path", ["setup.js", "prices.json"])
def test_jest_runs_every_test_for_a_file_that_it_would_relate_to_none(js, ran, path):
    js.commit(
        {
            "jest.config.js": 'module.exports = {setupFiles: ["./setup.js"]};',
            "setup.js": "",
            "prices.json": "1",
        }
    )
    assert ran({path: js.read(path) + "\n"}) == ("passed", "a other")


@needs("npm:jest")
@pytest.mark.parametrize("runner", ["jest"])
def test_a_jest_coverage_floor_does_not_fail_a_subset(js, ran):
    config = {
        "collectCoverage": True,
        "collectCoverageFrom": ["lonely.js"],
        "coverageThreshold": {"global": {"lines": 100}},
    }
    js.commit({"package.json": json.dumps({"jest": config}), "lonely.js": "exports.a = 1;\n"})
    js.commit({"other.test.js": js_test("jest", "other", "./lonely.js")})
    assert ran({"app/[id]/cart.js": "1;\n"}) == ("passed", "a")


@needs("npm:vitest")
@pytest.mark.parametrize("runner", ["vitest"])
def test_a_vitest_config_that_finds_no_test_fails(js, ran):
    assert ran({"vitest.config.mjs": 'export default {test: {include: ["gone/*"]}};'}) == (
        "failed",
        "",
    )


@needs("node")
@pytest.mark.parametrize("runner", ["node"])
def test_node_runs_a_test_in_a_folder_with_brackets(js, ran):
    assert ran({"app/[id]/b.test.js": js_test("node", "b")}) == ("passed", "a b other")


@needs("node")
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"packages/money/index.js": "1;\n"}, "cart money web"),
        ({"packages/money/a.test.js": js_test("node", "money") + "\n"}, "money"),
        ({"package-lock.json": "{}"}, "cart money other web"),
    ],
    ids=["dependency", "test", "lock-file"],
)
def test_a_workspace_also_tests_the_packages_that_depend_on_a_changed_one(
    repo, ran, change, expected
):
    config = "* | @package.json | tests name=unit | node --test {tests}\n"
    repo.write({".doneguard.conf": config, "package.json": '{"workspaces": ["packages/*"]}'})
    for name, used in {"money": [], "cart": ["money"], "web": ["cart"], "other": []}.items():
        manifest = json.dumps({"name": name, "dependencies": dict.fromkeys(used, "*")})
        files = {
            "package.json": manifest,
            "index.js": "",
            "a.test.js": js_test("node", name, "./index.js"),
        }
        repo.write({f"packages/{name}/{path}": text for path, text in files.items()})
    repo.commit()
    assert ran(change)[1] == expected


def test_prose_that_pytest_collects_is_tested(repo):
    settings = "[pytest]\naddopts = --doctest-glob=*.md\n"
    config = "* | . | tests | python3 -m pytest -q {tests}\n"
    repo.commit({".doneguard.conf": config, "pytest.ini": settings, "README.md": ">>> 1 + 1\n2\n"})
    assert repo.write({"README.md": ">>> 1 + 1\n3\n"}).check()["pytest"]["status"] == "failed"


def test_the_root_among_the_test_paths_takes_in_every_test(repo):
    files = {
        ".doneguard.conf": "* | . | tests | python3 -m pytest -q {tests}\n",
        "pytest.ini": "[pytest]\npythonpath = .\ntestpaths = . docs\n",
        "shop.py": "A = 1\n",
        "test_shop.py": "import shop\ndef test_a():\n    assert shop.A == 1\n",
        "docs/test_docs.py": "import shop\ndef test_b():\n    assert shop.A\n",
    }
    assert repo.commit(files).write({"shop.py": "A = 2\n"}).check()["code"] == 1
