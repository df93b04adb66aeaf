"""Lock files, migration drift, slow lines and prerequisites, and what a stop says of them."""

import io
import json
import os
import re
import shutil
import tarfile
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from conditions import CONFIG, LINE
from conftest import MODULES
from test_formats_and_linters import contents, init, mend_command, workflow

needs = pytest.mark.needs


# --- Lock files ---


def publish(folder, url, name):
    """An empty package, for npm and for Python."""
    manifest = {"name": name, "version": "1.0.0"}
    with tarfile.open(folder / f"{name}.tgz", "w:gz") as archive:
        data, entry = json.dumps(manifest).encode(), tarfile.TarInfo("package/package.json")
        entry.size = len(data)
        archive.addfile(entry, io.BytesIO(data))
    versions = {"1.0.0": {**manifest, "dist": {"tarball": f"{url}/{name}.tgz"}}}
    listing = {"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": versions}
    (folder / name).write_text(json.dumps(listing))
    (folder / "simple" / name).mkdir(parents=True)
    with zipfile.ZipFile(folder / f"simple/{name}/{name}-1.0-py3-none-any.whl", "w") as wheel:
        info = f"{name}-1.0.dist-info"
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")


@pytest.fixture
def registry(tmp_path, monkeypatch):
    """A local registry, with `apples` and `pears`. Its `asked` lists every request."""

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *args):
            self.server.asked.append(args)

    folder = tmp_path / "registry"
    folder.mkdir()
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=str(folder)))
    server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
    for name in ("apples", "pears"):
        publish(folder, server.url, name)
    for name in list(os.environ):
        if re.search(r"(?i)^(p?npm_|bun_|uv_|pip_|poetry_)|_proxy$", name):
            monkeypatch.delenv(name)
    for name, value in {
        "https_proxy": server.url,  # so that a call to any other registry is seen, and refused
        "no_proxy": "127.0.0.1",
        "npm_config_registry": server.url,
        "npm_config_audit": "false",
        "npm_config_update_notifier": "false",
        "UV_DEFAULT_INDEX": f"{server.url}/simple",
        "POETRY_KEYRING_ENABLED": "false",
        "POETRY_VIRTUALENVS_CREATE": "false",
        "PATH": f"{os.environ['PATH']}:{MODULES}/.bin",
    }.items():
        monkeypatch.setenv(name, value)
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def package_json(url, description, *names):
    manifest = {"name": "shop", "description": description}
    return {"package.json": json.dumps({**manifest, "dependencies": dict.fromkeys(names, "^1")})}


def pyproject(url, description, *names):
    text = f"""
        [project]
        name = "shop"
        version = "1"
        description = "{description}"
        requires-python = ">=3.9"
        dependencies = {json.dumps(names)}
        [[tool.poetry.source]]
        name = "local"
        url = "{url}/simple"
    """
    return {"pyproject.toml": text}


@pytest.mark.parametrize(
    "manifest, lock",
    [
        pytest.param(package_json, "npm install", marks=needs("npm"), id="npm"),
        pytest.param(package_json, "pnpm install", marks=needs("npm:pnpm"), id="pnpm"),
        pytest.param(package_json, "bun install", marks=needs("npm:bun"), id="bun"),
        pytest.param(pyproject, "uv lock", marks=needs("py:uv"), id="uv"),
        pytest.param(pyproject, "poetry lock", marks=needs("py:poetry"), id="poetry"),
    ],
)
def test_a_dependency_that_is_not_locked_blocks_offline(repo, home, registry, manifest, lock):
    manifest = partial(manifest, registry.url)
    repo.write({".gitignore": "node_modules\n", **manifest("A shop", "apples")}).sh(lock)
    for cache in (".npm", ".cache", ".bun"):  # as in a fresh clone
        shutil.rmtree(home / cache, ignore_errors=True)
    assert registry.asked
    registry.asked.clear()
    init(repo)

    repo.write(manifest("A fruit shop", "apples"))
    assert re.match("doneguard: ✓ .*lockfile", repo.allowed())

    repo.write(manifest("A fruit shop", "apples", "pears"))
    before = contents(repo)
    reason = repo.blocked()
    assert "✗ lockfile" in reason
    assert contents(repo) == before
    assert registry.asked == []

    repo.sh(f"unset CI; {mend_command(reason)}")
    assert re.match("doneguard: ✓ .*lockfile", repo.allowed())


# --- Migration drift ---

DJANGO = {
    "requirements.txt": "django\n",
    "manage.py": """
        import os, sys
        from django.core.management import execute_from_command_line
        os.environ.setdefault("DJANGO_SETTINGS_MODULE", "settings")
        execute_from_command_line(sys.argv)
    """,
    "settings.py": """
        from pathlib import Path
        SECRET_KEY = "test"
        INSTALLED_APPS = ["shop"]
        DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
        FILE = Path(__file__).parent / "shop.db"
        DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": FILE}}
    """,
    "shop/__init__.py": "",
    "shop/migrations/__init__.py": "",
    "shop/models.py": """
        from django.db import models
        class Item(models.Model):
            price = models.IntegerField()
    """,
}
ALEMBIC = {
    "requirements.txt": "alembic\n",
    "alembic.ini": """
        [alembic]
        script_location = migrations
        prepend_sys_path = .
        path_separator = os
        sqlalchemy.url = sqlite:///shop.db
    """,
    "migrations/versions/.gitkeep": "",
    "migrations/script.py.mako": """
        import sqlalchemy as sa
        from alembic import op
        revision = ${repr(up_revision)}
        down_revision = ${repr(down_revision)}
        def upgrade():
            ${upgrades}
    """,
    "migrations/env.py": """
        from alembic import context
        from sqlalchemy import create_engine
        from shop.models import Base
        with create_engine(context.config.get_main_option("sqlalchemy.url")).begin() as connection:
            context.configure(connection=connection, target_metadata=Base.metadata)
            context.run_migrations()
    """,
    "shop/__init__.py": "",
    "shop/models.py": """
        from sqlalchemy import Column, Integer, orm
        Base = orm.declarative_base()
        class Item(Base):
            __tablename__ = "item"
            price = Column(Integer, primary_key=True)
    """,
}


@pytest.mark.parametrize(
    "files, field, make, migrate",
    [
        pytest.param(
            DJANGO,
            "models.IntegerField(null=True)",
            "python3 manage.py makemigrations",
            "python3 manage.py migrate",
            marks=needs("py:django"),
            id="django",
        ),
        pytest.param(
            ALEMBIC,
            "Column(Integer)",
            "alembic revision --autogenerate",
            "alembic upgrade head",
            marks=needs("py:alembic"),
            id="alembic",
        ),
    ],
)
def test_a_model_change_needs_its_migration(repo, files, field, make, migrate):
    repo.write({".gitignore": "shop.db\n__pycache__\n", **files}).sh(f"{make} && {migrate}")
    init(repo)
    [line] = [line for line in repo.read(CONFIG).splitlines() if "name=migrations" in line]
    repo.commit({CONFIG: line + "\n"})
    database = (repo.root / "shop.db").read_bytes()

    repo.write({"shop/models.py": repo.read("shop/models.py") + f"    weight = {field}\n"})
    before = contents(repo)
    reason = repo.blocked()
    assert "✗ migrations" in reason and "weight" in reason
    assert contents(repo) == before

    repo.sh(make)
    assert repo.allowed().startswith("doneguard: ✓ migrations")
    assert (repo.root / "shop.db").read_bytes() == database


@needs("py:alembic")
def test_the_drift_check_does_not_use_the_database_of_the_environment(repo):
    env = ALEMBIC["migrations/env.py"].replace(
        'context.config.get_main_option("sqlalchemy.url")',
        'os.environ.get("DATABASE_URL", "sqlite:///shop.db")',
    )
    repo.write({**ALEMBIC, "migrations/env.py": "        import os" + env})
    init(repo)
    real = repo.root.parent / "real.db"
    result = repo.check("--all", "--only", "migrations", env={"DATABASE_URL": f"sqlite:///{real}"})
    assert "item" in result["migrations"]["output"]
    assert not real.exists()


# --- Slow lines, copies and prerequisites ---

SLOW = "*.txt | . | {} slow=yes name=build | echo ran >> ../runs; ! grep -l HUGE *.txt\n"


@pytest.mark.parametrize("mode", ["filter", "command"])
def test_a_slow_line_runs_only_after_the_fast_lines_pass(linted, mode):
    linted.commit({CONFIG: SLOW.format(mode) + LINE})
    linted.start()
    linted.write({"a.txt": "BAD and HUGE\n"})
    reason = linted.blocked()
    assert "✗ lint" in reason and "✗ build" not in reason
    assert not (linted.root.parent / "runs").exists()
    assert linted.check()["build"]["status"] == "skipped"

    linted.write({"a.txt": "HUGE\n"})
    assert "✗ build" in linted.blocked()
    linted.write({"a.txt": "small\n"})
    assert linted.allowed().startswith("doneguard: ✓ build · lint")


def test_init_names_a_build_and_a_second_suite_as_slow(repo):
    scripts = {"test": "node --test", "test:e2e": "node --test e2e/", "build": "next build"}
    repo.write({"package.json": json.dumps({"scripts": scripts}), "e2e/pay.test.js": ""})
    repo.write(workflow("npm run build", "npm run test:e2e", "npm test"))
    said = init(repo)
    rows = [line.split("|") for line in repo.read(CONFIG).splitlines() if line[:1] not in "#"]
    slow = [command for _, _, mode, command in rows if "slow=yes" in mode]
    assert len(slow) == 2 and "build" in "".join(slow) and "e2e" in "".join(slow)
    assert "slow" in said.replace("slow=yes", "")


WRITER = """
    import pathlib, sys
    text = pathlib.Path("a.txt").read_text() + pathlib.Path("b.txt").read_text()
    pathlib.Path("a.txt").write_text("rewritten")
    pathlib.Path("b.txt").unlink()
    pathlib.Path("made.txt").write_text("new")
    pathlib.Path("out").mkdir(exist_ok=True)
    pathlib.Path("out/served.txt").write_text("rebuilt")
    sys.exit("the build is broken" if "BAD" in text else 0)
"""


@pytest.mark.parametrize("mode", ["filter slow=yes", "files", "command"])
def test_a_line_with_a_copy_sees_the_change_and_leaves_the_tree_alone(linted, mode):
    line = f"*.txt | . | {mode} copy=yes name=build | python3 build.py\n"
    linted.write({".gitignore": "out\n", "out/served.txt": "being served"})
    linted.commit({CONFIG: line, "build.py": WRITER}).start()
    linted.write({"a.txt": "BAD\n"})
    before = contents(linted)
    assert "the build is broken" in linted.blocked()
    assert contents(linted) == before

    linted.write({"a.txt": "better\n"})
    before = contents(linted)
    assert linted.allowed().startswith("doneguard: ✓ build")
    assert contents(linted) == before
    assert linted.read("out/served.txt") == "being served"


GENERATE = "*.schema | . | {} name=generate | cp api.schema client.txt\n"


@pytest.mark.parametrize("mode", ["command", "command compare=yes"])
@pytest.mark.parametrize(
    "ignored, below",
    [("", LINE), ("client.txt", "*.txt | . | filter name=lint | python3 lint.py *.txt\n")],
    ids=["tracked", "ignored"],
)
def test_files_that_a_prerequisite_writes_start_the_lines_below(linted, mode, ignored, below):
    linted.write({".gitignore": ignored, "api.schema": "fine\n", "client.txt": "fine\n"})
    linted.commit({CONFIG: GENERATE.format(mode) + below})
    linted.write({"api.schema": "BAD\n"})
    assert "client.txt:1: BAD" in linted.blocked()
    # It writes nothing new this time, and the fault is still there.
    assert "client.txt:1: BAD" in linted.blocked()
    linted.write({"api.schema": "better\n"})
    assert linted.allowed().startswith("doneguard: ✓ generate · lint")


def test_a_prerequisite_replaces_stale_files_before_they_are_checked(linted):
    below = "*.schema | . | filter name=lint | python3 lint.py client.txt\n"
    linted.write({".gitignore": "client.txt\n", "api.schema": "fine\n", "client.txt": "BAD\n"})
    linted.commit({CONFIG: GENERATE.format("command compare=yes") + below}).start()
    linted.write({"api.schema": "better\n"})
    assert linted.allowed().startswith("doneguard: ✓ generate · lint")


def test_the_old_state_is_generated_from_its_own_sources(linted):
    below = "*.schema | . | filter name=lint | python3 lint.py client.txt\n"
    linted.write({".gitignore": "client.txt\n", "api.schema": "BAD before\n"})
    linted.commit({CONFIG: GENERATE.format("command compare=yes") + below})
    linted.write({"api.schema": "BAD before\nBAD now\n"})
    reason = linted.blocked()
    assert "BAD now" in reason and "BAD before" not in reason


# --- What takes the ✓ away ---

OPAQUE = "*.txt | . | {} name=smoke | ! grep -qi broken *.txt || {{ echo it smokes; exit 3; }}\n"


@pytest.mark.parametrize("mode", ["tests", "filter slow=yes copy=yes"])
def test_a_check_with_no_row_that_failed_before_is_sent_once(linted, mode):
    linted.commit({CONFIG: LINE + OPAQUE.format(mode), "b.txt": "broken\n"}).start()
    linted.write({"a.txt": "better\n"})
    reason = linted.blocked()
    assert "could not compare" in reason and "it smokes" in reason
    for edit in ("better\n", "better still\n"):
        note = linted.write({"a.txt": edit}).allowed()
        assert "could not compare" in note.splitlines()[0] and "✓" not in note
    assert linted.check("--strict")["code"] == 1


@pytest.mark.parametrize("mode", ["filter", "tests"])
def test_a_check_with_no_row_that_passed_before_keeps_blocking(linted, mode):
    linted.commit({CONFIG: OPAQUE.format(mode)}).start()
    linted.write({"a.txt": "broken\n"})
    for _ in range(2):
        reason = linted.blocked()
        assert "it smokes" in reason and "could not compare" not in reason


def test_a_skip_leads_the_note_and_there_is_no_tick(linted):
    linted.commit({CONFIG: LINE + "*.txt | . | files | no-such-linter\n"})
    note = linted.write({"a.txt": "better\n"}).allowed()
    assert note.startswith("doneguard: no-such-linter skipped")
    assert "lint (" in note and "✓" not in note


PYTEST = "pytest -q {tests}"
UNITTEST = "import unittest\nclass T(unittest.TestCase):\n"
SKIPPED = {"test_a.py": UNITTEST + "    @unittest.skip('later')\n    def test_a(self): ...\n"}
FAILING = {"test_a.py": UNITTEST + "    def test_a(self): self.fail()\n"}
JS_SKIPPED = "import { test } from '%s';\ntest.skip('adds', () => {});\n"


@pytest.mark.parametrize(
    "command, files",
    [
        pytest.param(PYTEST, SKIPPED, id="pytest-skipped"),
        pytest.param("python3 -m unittest", SKIPPED, id="unittest-skipped"),
        pytest.param("python3 -m unittest", FAILING, id="unittest-old-failures"),
        pytest.param("python3 -m unittest", {"test_a.py": "\n"}, id="unittest-empty"),
        pytest.param(
            "node --test",
            {"a.test.mjs": JS_SKIPPED % "node:test"},
            marks=needs("node"),
            id="node-skipped",
        ),
        pytest.param(
            f"{MODULES}/.bin/bun test",
            {"a.test.js": JS_SKIPPED % "bun:test"},
            marks=needs("npm:bun"),
            id="bun-skipped",
        ),
    ],
)
def test_there_is_no_tick_beside_a_suite_in_which_no_test_passed(linted, command, files):
    linted.commit({CONFIG: f"{LINE}* | . | tests name=suite | {command}\n", **files})
    linted.write({"a.txt": "better\n", **{path: text + "\n" for path, text in files.items()}})
    reply = linted.stop()
    if "already failing" in reply.get("reason", ""):
        reply = linted.stop()
    assert "decision" not in reply, reply["reason"]
    assert reply["systemMessage"].startswith("doneguard: suite")
    assert "✓" not in reply["systemMessage"]


# --- Messages ---

FAILS = [f"fails_{number:02}" for number in range(29)]
PASSES = [f"passes_{number:03}" for number in range(118)]
CAUSE = "the price list is gone"


def suite(head, test):
    """Passing tests, and then those that call `price`."""
    calls = [*((name, "int") for name in PASSES), *((name, "price") for name in FAILS)]
    body = "".join(test.replace("NAME", name).replace("CALL", call) for name, call in calls)
    return head + body


PYTHON_SUITE = (
    {
        "cart.py": "def price():\n    return 1\n",
        "test_cart.py": suite(
            "from cart import price\n" + UNITTEST, "    def test_NAME(self):\n        CALL()\n"
        ),
    },
    {"cart.py": f"def price():\n    raise LookupError({CAUSE!r})\n"},
)


def js_suite(head=""):
    head += "const { price } = require('./cart');\nconst int = () => 0;\n"
    files = {
        "package.json": "{}",
        "cart.js": "exports.price = () => 1;\n",
        "cart.test.js": suite(head, "it('NAME', () => { CALL(); });\n"),
    }
    return files, {"cart.js": f"exports.price = () => {{ throw new Error({CAUSE!r}); }};\n"}


@pytest.mark.parametrize(
    "command, files, fault",
    [
        pytest.param("pytest -v --color=yes", *PYTHON_SUITE, id="pytest"),
        pytest.param("python3 -m unittest -v", *PYTHON_SUITE, id="unittest"),
        pytest.param(
            "npx --no -- mocha --color cart.test.js",
            *js_suite(),
            marks=needs("npm:mocha"),
            id="mocha",
        ),
        pytest.param(
            "npx --no -- jest --verbose --colors", *js_suite(), marks=needs("npm:jest"), id="jest"
        ),
        pytest.param(
            "FORCE_COLOR=1 node --test",
            *js_suite("const { it } = require('node:test');\n"),
            marks=needs("node"),
            id="node",
        ),
        pytest.param(
            f"FORCE_COLOR=1 {MODULES}/.bin/bun test", *js_suite(), marks=needs("npm:bun"), id="bun"
        ),
    ],
)
def test_a_block_leads_with_the_cause_and_names_every_failing_test(repo, command, files, fault):
    if "npx" in command:
        repo.with_node_modules()
    repo.commit({CONFIG: f"* | . | tests | {command}\n", **files})
    reason = repo.write(fault).blocked()
    assert [name for name in FAILS if name not in reason] == []
    assert reason.index(CAUSE) < min(map(reason.index, FAILS))
    # A runner may quote the source around a failure, with the passing test above it.
    assert [line for line in reason.splitlines() if "passes_" in line and "int()" not in line] == []
    assert not re.search(r"\x1b|\[\d+m", reason) and len(reason) < 10_000


def test_a_runner_with_no_row_is_shown_without_its_passing_lines(repo):
    script = r"""
        for n in $(seq 400); do printf '  \033[32m✓\033[0m passes %s, as it always has\n' $n; done
        grep -q BAD a.txt || exit 0
        printf '\033[2K\r  \033[31m✗ adds up\033[0m\n\033]0;a title\007expected 2, got 3\n'
        exit 1
    """
    repo.commit({CONFIG: "* | . | tests | sh suite.sh\n", "suite.sh": script, "a.txt": "fine\n"})
    reason = repo.write({"a.txt": "BAD\n"}).blocked()
    assert "✗ adds up\nexpected 2, got 3" in reason
    assert "passes" not in reason and "\x1b" not in reason and "a title" not in reason


@pytest.mark.parametrize("folders", [["@package.json"], ["apps/web", "apps/api"]], ids=" ".join)
def test_the_command_to_run_again_names_the_package_and_runs_only_that(linted, folders):
    lines = (f"*.txt | {one} | files name=lint | python3 ../../lint.py\n" for one in folders)
    linted.write({"apps/web/package.json": "{}", "apps/api/package.json": "{}"})
    linted.commit({CONFIG: "".join(lines)})
    linted.write({"apps/web/a.txt": "BAD\n", "apps/api/a.txt": "fine\n"})
    [command] = re.findall(r"(?m)^Run it again with: (.*)", linted.blocked())
    assert "apps/web" in command
    output = linted.sh(f"{command}; test $? = 1")
    assert "a.txt:1: BAD" in output and "apps/api" not in output
