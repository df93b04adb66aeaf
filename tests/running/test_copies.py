"""The copy of the old state must not see the new code, excuse a new failure or leave traces."""

import json
import os

import pytest
from conftest import MODULES

needs = pytest.mark.needs

UNIT = "* | . | tests name=unit | {} -m unittest discover -s tests\n"
TEST = """
    import unittest
    from shop import cart
    class Cart(unittest.TestCase):
        def test_total(self):
            self.assertEqual(cart.TOTAL, 1)
        def test_old(self):
            self.fail("old")
"""
# What setuptools installs where a plain path would expose more than the package.
FINDER = """
import importlib.machinery, os, sys
MAPPING = {{'shop': '{0}/shop'}}
class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name in MAPPING:
            return importlib.machinery.PathFinder.find_spec(name, [os.path.dirname(MAPPING[name])])
sys.meta_path.append(Finder)
"""
NODE_TEST = """
    const test = require("node:test"), assert = require("node:assert");
    test("total", () => assert.strictEqual(require("@shop/lib").total, 1));
    test("old", () => assert.fail("old"));
"""


def with_venv(repo):
    """Gives the project an empty virtual environment, and returns the path of its packages."""
    repo.commit({".gitignore": ".venv\n", ".doneguard.conf": UNIT.format(".venv/bin/python")})
    repo.sh("python3 -m venv --without-pip .venv")
    return repo.sh("echo .venv/lib/*/site-packages").strip()


def assert_only_total_is_new(check):
    assert (check["status"], check["reason"]) == ("failed", "1 old failure not shown"), check[
        "output"
    ]
    assert "total" in check["output"]


@pytest.mark.parametrize("kind", ["path", "finder", "PYTHONPATH"])
@pytest.mark.parametrize("home_of_code", ["src", "lib/python"])
def test_an_editable_install_does_not_lead_the_copy_to_the_new_code(
    repo, kind, home_of_code, monkeypatch
):
    site, code = with_venv(repo), repo.root / home_of_code
    repo.commit(
        {
            f"{code}/shop/__init__.py": "",
            f"{code}/shop/cart.py": "TOTAL = 1\n",
            "tests/test_cart.py": TEST,
        }
    )
    if kind == "path":
        repo.write({f"{site}/shop.pth": f"{code}\n"})
    elif kind == "finder":
        repo.write(
            {
                f"{site}/shop.pth": "import shop_finder\n",
                f"{site}/shop_finder.py": FINDER.format(code),
            }
        )
    else:
        monkeypatch.setenv("PYTHONPATH", str(code))
    repo.write({f"{code}/shop/cart.py": "TOTAL = 22\n"})
    assert_only_total_is_new(repo.check("--base", "HEAD")["unit"])


@needs("py:uv")
def test_a_tool_of_uv_is_started_directly_with_its_environment_active(repo):
    script = "import os, shutil; print(os.getenv('UV'), shutil.which('python')); exit(1)"
    line = f'* | . | command name=which | uv run --no-sync python -c "{script}"\n'
    repo.write({"pyproject.toml": '[project]\nname = "shop"\nversion = "1"\n'})
    repo.sh("uv sync --offline --python python3")
    output = repo.commit({".doneguard.conf": line}).check("--all")["which"]["output"]
    assert output == f"None {repo.root}/.venv/bin/python"


@needs("py:uv")
def test_uv_does_not_point_the_shared_environment_at_the_copy(repo):
    project = (
        '[project]\nname = "shop"\nversion = "1"\n[build-system]\nrequires = ["uv_build"]\n'
        'build-backend = "uv_build"\n'
    )
    repo.write(
        {"pyproject.toml": project, "src/shop/__init__.py": "", "src/shop/cart.py": "TOTAL = 1\n"}
    )
    repo.sh("uv sync --offline --python python3")
    repo.commit(
        {".doneguard.conf": UNIT.format("uv run --offline python"), "tests/test_cart.py": TEST}
    )
    repo.write({"src/shop/cart.py": "TOTAL = 22\n"})
    assert_only_total_is_new(repo.check("--base", "HEAD")["unit"])
    assert repo.sh(".venv/bin/python -c 'import shop; print(shop.__file__)'").startswith(
        str(repo.root)
    )


@needs("node")
@pytest.mark.parametrize(
    "install",
    [
        pytest.param("npm install --offline --no-audit", id="npm", marks=needs("npm")),
        pytest.param(
            "pnpm install --offline --config.update-notifier=false",
            id="pnpm",
            marks=needs("npm:pnpm"),
        ),
        pytest.param("yarn install --offline", id="yarn", marks=needs("npm:yarn")),
    ],
)
def test_a_workspace_link_does_not_lead_the_copy_to_the_new_code(repo, install):
    wanted = "workspace:*" if "pnpm" in install else "1.0.0"
    files = {
        ".gitignore": "node_modules\n",
        ".doneguard.conf": "* | app | tests name=unit | node --test {tests}\n",
        "package.json": '{"private": true, "workspaces": ["app", "lib"]}',
        "pnpm-workspace.yaml": "packages: [app, lib]\n",
        "lib/package.json": '{"name": "@shop/lib", "version": "1.0.0"}',
        "lib/index.js": "exports.total = 1;\n",
        "app/package.json": json.dumps(
            {"name": "app", "version": "1.0.0", "dependencies": {"@shop/lib": wanted}}
        ),
        "app/a.test.js": NODE_TEST,
    }
    repo.write(files).sh(f'PATH="$PATH:{MODULES}/.bin" {install}')
    repo.commit().write({"lib/index.js": "exports.total = 22;\n"})
    assert_only_total_is_new(repo.check("--base", "HEAD")["unit"])


@pytest.fixture
def generated(repo):
    """A project whose code needs an ignored, generated module."""
    files = {
        "shop/__init__.py": "",
        "shop/client.py": "TOTAL = 1\n",
        "shop/cart.py": "from .client import TOTAL\n",
    }
    return repo.commit(
        {
            ".gitignore": "client.py\n",
            ".doneguard.conf": UNIT.format("python3"),
            "tests/test_cart.py": TEST,
            **files,
        }
    )


def test_an_ignored_file_from_before_the_session_is_in_the_copy(generated):
    generated.start()
    reason = generated.write({"shop/cart.py": "from .client import TOTAL\nTOTAL += 1\n"}).blocked()
    assert "test_total" in reason and "test_old" not in reason


def test_a_file_generated_from_the_new_code_does_not_make_its_failure_old(generated):
    generated.start()
    reason = generated.write({"schema.json": "22", "shop/client.py": "TOTAL = 22\n"}).blocked()
    assert "test_total" in reason and "already failing" not in reason


def test_a_setting_lost_from_an_ignored_env_file_is_new_although_the_copy_lacks_it_too(generated):
    cart = (
        "import glob\nTOTAL = int(dict(open(path).read().split('=') for path in "
        "glob.glob('.env'))['TOTAL'])\n"
    )
    generated.commit(
        {".gitignore": "client.py\n.env\n", ".env": "TOTAL=1", "shop/cart.py": cart}
    ).start()
    generated.write({".env": "TAX=1", "shop/tax.json": "1"})
    assert "already failing" not in generated.blocked()


def test_deleting_an_ignored_file_does_not_make_its_absence_old(generated):
    generated.start()
    generated.write(
        {"shop/client.py": None, "shop/cart.py": "from .client import TOTAL\nTAX = 0\n"}
    )
    assert "already failing" not in generated.blocked()


def test_ci_tells_old_from_new_although_its_ignored_files_are_newer_than_the_base(repo):
    site = with_venv(repo)
    repo.commit(
        {
            "shop/__init__.py": "",
            "shop/cart.py": "from money import TOTAL\n",
            "tests/test_cart.py": TEST,
        }
    )
    repo.sh(
        "GIT_COMMITTER_DATE=2020-01-01T00:00:00 git commit -q --amend --no-edit && "
        "git checkout -qb work"
    )
    repo.commit({"shop/cart.py": "from money import TOTAL\nTOTAL += 1\n"}).write(
        {f"{site}/money.py": "TOTAL = 1\n"}
    )
    assert_only_total_is_new(repo.check("--base", "main")["unit"])


@pytest.mark.parametrize(
    ("before", "after"), [("money==1.0", "money==2.0"), ("money", "money>=2.0")]
)
def test_a_failure_from_an_upgraded_dependency_is_new(repo, before, after):
    site = with_venv(repo)
    files = {
        "shop/__init__.py": "",
        "shop/cart.py": "from money import TOTAL\n",
        "tests/test_cart.py": TEST,
    }
    repo.commit({**files, f"{site}/money.py": "TOTAL = 1\n", "requirements.txt": before}).start()
    reason = repo.write({"requirements.txt": after, f"{site}/money.py": "TOTAL = 22\n"}).blocked()
    assert "test_total" in reason and "already failing" not in reason


def test_adding_a_dependency_does_not_make_an_old_failure_new(repo):
    site = with_venv(repo)
    files = {"shop/__init__.py": "", "shop/cart.py": "TOTAL = 1\n", "tests/test_cart.py": TEST}
    repo.commit({**files, "requirements.txt": "money==1.0\n"}).start()
    repo.write({"requirements.txt": "money==1.0\ntax==1.0\n", f"{site}/tax.py": ""})
    assert "already failing" in repo.blocked()


def test_a_project_below_the_top_of_its_repository_is_copied_with_its_surroundings(repo):
    files = {
        "app/shop/__init__.py": "",
        "app/shop/cart.py": "TOTAL = int(open('../total').read())\n",
        "total": "1",
    }
    repo.commit(
        {**files, "app/.doneguard.conf": UNIT.format("python3"), "app/tests/test_cart.py": TEST}
    )
    repo.write({"app/shop/cart.py": "TOTAL = 22\n"})
    assert_only_total_is_new(repo.check("--base", "HEAD", cwd="app")["unit"])


def test_the_copy_is_removed_and_the_project_is_left_alone(generated, home):
    note = f"import os\nprint(os.getcwd(), file=open('{home}/places', 'a'))\n"
    generated.commit({"shop/__init__.py": note}).write({"shop/cart.py": "TOTAL = 22\n"})
    survey = (
        "git status --porcelain --ignored; git worktree list; git stash list; git count-objects"
    )
    before = generated.sh(survey)
    assert generated.check()["code"] == 1
    assert generated.sh(survey) == before
    (copy,) = set((home / "places").read_text().splitlines()) - {str(generated.root)}
    assert not os.path.exists(copy)


@pytest.mark.parametrize("own, default", [("sha1", "sha256"), ("sha256", "sha1")])
def test_a_copy_has_the_projects_history_whatever_hash_is_the_default(folder, own, default):
    folder.sh(f"git init -q --object-format={own}")
    line = "* | . | command name=log copy=yes | git log --format=%s && git status -s\n"
    folder.commit({".doneguard.conf": line, "a.txt": ""}, "first").write({"a.txt": "edited\n"})
    check = folder.check(env={"GIT_DEFAULT_HASH": default})["log"]
    assert (check["status"], check["output"].split()) == ("passed", ["first", "M", "a.txt"])


def test_a_repository_of_another_owner_is_checked_if_variables_call_it_safe(linted):
    env = {"GIT_TEST_ASSUME_DIFFERENT_OWNER": "1", "GIT_CONFIG_COUNT": "1"}
    env.update(GIT_CONFIG_KEY_0="safe.directory", GIT_CONFIG_VALUE_0="*")
    linted.write({"a.txt": "BAD\n"}).sh("git add a.txt")
    result = linted.write({"a.txt": "good\n"}).check("--staged", env=env)
    assert "a.txt:1: BAD" in result["lint"]["output"]
