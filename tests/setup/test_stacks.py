"""What `init` writes for each stack, and what it does with a config that is already there."""

import json
import sys
import sysconfig

import pytest

import doneguard

needs = pytest.mark.needs

CONFIG = ".doneguard.conf"
GO = {"go.mod": "module example.com/shop\n\ngo 1.21\n"}
CARGO = {"Cargo.toml": '[package]\nname = "shop"\nversion = "0.1.0"\n'}
PYTEST = {
    "pyproject.toml": '[dependency-groups]\ndev = ["pytest"]\n',
    "test_a.py": "def test_a(): ...\n",
}
UNITTEST = (
    "import unittest\nclass T(unittest.TestCase):\n    def test(self):\n        import cart\n"
)


def package(*dependencies, **keys):
    return json.dumps({"devDependencies": dict.fromkeys(dependencies, "*"), **keys})


def init(project, *options):
    done = project.run("init", "claude", *options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def checks(project):
    """The folder, mode and command of each line that runs a linter, a checker or tests."""
    rows = (
        row.split("|", 3)
        for row in project.read(CONFIG).splitlines()
        if row.strip()[:1] not in ("", "#")
    )
    lines = [
        (folder.strip(), mode.split()[0], command.strip()) for _, folder, mode, command in rows
    ]
    return [line for line in lines if line[1] in ("files", "filter", "tests")]


# Each expected line is its mode and the start of its command.
STACKS = {
    "typescript": (
        {
            "package.json": package("typescript", "eslint", "vitest"),
            "tsconfig.json": "{}",
            "eslint.config.js": "",
        },
        [
            "filter npx --no -- tsc --noEmit",
            "files npx --no -- eslint",
            "files npx --no -- vitest related --run",
        ],
    ),
    "vue": (
        {"package.json": package("typescript", "vue-tsc"), "tsconfig.json": "{}"},
        ["filter npx --no -- vue-tsc --noEmit"],
    ),
    "biome-jest": (
        {
            "package.json": package(
                "@biomejs/biome", scripts={"lint": "biome check --write", "test": "jest -u --watch"}
            ),
            "biome.json": "{}",
        },
        ["files npx --no -- biome check", "files npx --no -- jest --findRelatedTests"],
    ),
    "oxlint-node": (
        {
            "package.json": package(
                "oxlint", scripts={"lint": "oxlint --fix", "test": "node --test"}
            )
        },
        ["files npx --no -- oxlint -f unix", "tests node --test {tests}"],
    ),
    "yarn-pnp": (
        {"package.json": package("typescript"), "tsconfig.json": "{}", ".pnp.cjs": ""},
        ["filter yarn run -T tsc"],
    ),
    "no-tools": (
        {"package.json": package(scripts={"test": 'echo "Error: no test specified" && exit 1'})},
        [],
    ),
    "venv": (
        {
            **PYTEST,
            ".venv/bin/python": "",
            ".venv/bin/pytest": "",
            ".venv/bin/ruff": "",
            ".venv/bin/mypy": "",
        },
        ["files .venv/bin/ruff check", "tests .venv/bin/pytest"],
    ),
    "uv": (
        {**PYTEST, "uv.lock": "", "mypy.ini": "[mypy]\n"},
        ["filter uv run --no-sync mypy", "tests uv run --no-sync pytest"],
    ),
    "poetry": (
        {**PYTEST, "poetry.lock": "", "pyrightconfig.json": "{}"},
        ["filter poetry run pyright", "tests poetry run pytest"],
    ),
    "unittest": ({"setup.py": "", "test_a.py": UNITTEST}, ["tests python3 -m unittest"]),
    "django": ({"manage.py": "", "shop/tests.py": ""}, ["tests python3 manage.py test"]),
    "pytest-django": (
        {"manage.py": "", "pytest.ini": "[pytest]\nDJANGO_SETTINGS_MODULE = a\n"},
        ["tests pytest"],
    ),
    "django-app": (
        {
            "setup.py": "",
            "tox.ini": "commands = python -m django test --settings=tests.settings\n",
            "tests/test_a.py": "",
        },
        ["tests python3 -m django test --noinput --settings=tests.settings"],
    ),
    "go": (GO, ["filter go vet ./...", "tests go test {test_dirs}"]),
    "rust": (CARGO, ["filter cargo check --all-targets", "tests cargo test"]),
    "rust-workspace": (
        {"Cargo.toml": '[workspace]\nmembers = ["a"]\n', "a/Cargo.toml": CARGO["Cargo.toml"]},
        ["filter cargo check --all-targets --workspace", "tests cargo test --workspace"],
    ),
    "maven": ({"pom.xml": "", "a/pom.xml": ""}, ["filter mvn ", "tests mvn "]),
    "maven-wrapper": ({"pom.xml": "", "mvnw": ""}, ["filter ./mvnw ", "tests ./mvnw "]),
    "gradle": ({"build.gradle": ""}, ["filter gradle ", "tests gradle "]),
    "gradle-wrapper": (
        {"settings.gradle.kts": "", "a/build.gradle.kts": "", "gradlew": ""},
        ["filter ./gradlew ", "tests ./gradlew "],
    ),
    "swift": ({"Package.swift": ""}, ["filter swift build", "tests swift test"]),
}


@pytest.mark.parametrize("place", [".", "my app"])
@pytest.mark.parametrize("stack", STACKS)
def test_init_writes_the_tools_that_a_stack_uses_and_none_that_rewrites(
    repo, bare_path, stack, place
):
    files, expected = STACKS[stack]
    init(repo.write({f"{place}/{path}": text for path, text in files.items()}))
    lines = checks(repo)
    assert len(lines) == len(expected), lines
    for (folder, mode, command), start in zip(lines, expected):
        assert folder == place and f"{mode} {command}".startswith(start)
        assert not {"--fix", "--write", "-u", "--watch"} & set(command.split())


@pytest.mark.parametrize(
    "layout",
    [
        {"package.json": package("typescript", workspaces=["packages/*", "!packages/left"])},
        {
            "package.json": package(
                "typescript", workspaces={"packages": ["packages/a", "packages/b"]}
            )
        },
        {
            "package.json": package("typescript"),
            "pnpm-workspace.yaml": "packages:\n  - 'packages/*'\n  - '!**/left'\n",
        },
    ],
    ids=["npm", "yarn", "pnpm"],
)
def test_each_member_of_a_workspace_gets_its_own_tools(repo, bare_path, layout):
    members = {"a": package("vitest"), "b": package("jest"), "left": package("jest")}
    repo.write({f"packages/{name}/package.json": text for name, text in members.items()})
    init(repo.write({**layout, "packages/a/tsconfig.json": "{}"}))
    tools = [(folder, command.split()[3]) for folder, _, command in checks(repo)]
    assert tools == [("packages/a", "tsc"), ("packages/a", "vitest"), ("packages/b", "jest")]


def test_stacks_side_by_side_are_all_found_and_examples_are_not(repo, bare_path):
    init(
        repo.write(
            {
                "api/go.mod": "",
                "core/Cargo.toml": "",
                "examples/go.mod": "",
                "node_modules/go.mod": "",
            }
        )
    )
    assert {folder for folder, _, _ in checks(repo)} == {"api", "core"}


@pytest.mark.parametrize(
    ("config", "unused_import"), [({}, 0), ({"ruff.toml": 'fix = true\nlint.select = ["F"]'}, 1)]
)
def test_ruff_reports_only_fatal_errors_unless_the_project_configures_it(
    repo, config, unused_import
):
    init(repo.write({"requirements.txt": "ruff\n", **config}))
    assert (
        repo.commit().write({"a.py": "import os\n"}).check("--only", "ruff")["code"]
        == unused_import
    )
    assert repo.write({"a.py": "print(gone)\n"}).check("--only", "ruff")["code"] == 1


def layout(name, tools, files, source):
    return pytest.param(files, source, id=name, marks=[needs(tools)] if tools else [])


@pytest.mark.parametrize(
    ("files", "source"),
    [
        layout("unittest-loose", "", {"tests/test_a.py": UNITTEST}, "cart.py"),
        layout(
            "unittest-src",
            "",
            {"tests/__init__.py": "", "tests/test_a.py": UNITTEST},
            "src/cart.py",
        ),
        layout(
            "pytest-flat",
            "py:pytest",
            {"requirements.txt": "pytest\n", "tests/test_a.py": UNITTEST},
            "cart.py",
        ),
        layout(
            "pytest-src",
            "py:pytest",
            {"requirements.txt": "pytest\n", "tests/test_a.py": UNITTEST},
            "src/cart.py",
        ),
    ],
)
def test_the_python_lines_work_as_written(repo, files, source):
    init(repo.write({**files, source: ""}))
    found = repo.commit().write({source: "TOTAL = 1\n"}).check()
    assert {check["status"] for check in found["checks"]} == {"passed"}
    assert "cherry" in repo.write({source: "raise ValueError('cherry')\n"}).blocked()


@needs("node")
@pytest.mark.parametrize(
    "script", ["node --test test/*.js", "SHOP=1 node --test", "node --import ./env.mjs --test"]
)
def test_the_node_test_script_works_as_written(repo, script):
    needed = "if (!process.env.SHOP) throw new Error('no SHOP');" * (
        "SHOP" in script or "env" in script
    )
    test = f'require("node:test")("a", () => {{ {needed} require("../cart.js"); }});'
    files = {"test/a.js": test, "cart.js": "", "env.mjs": "process.env.SHOP = 1;"}
    init(repo.write({"package.json": package(scripts={"test": script}), **files}))
    found = repo.commit().write({"cart.js": "1;\n"}).check()
    assert {check["status"] for check in found["checks"]} == {"passed"}
    assert "cherry" in repo.write({"cart.js": "throw new Error('cherry');\n"}).blocked()


def test_an_empty_folder_is_told_so_and_a_later_init_finds_its_code(folder, bare_path):
    assert "No checks were found" in init(folder)
    assert checks(folder) == [] and folder.run("check").returncode == 0
    init(folder.write(GO))
    assert [mode for _, mode, _ in checks(folder)] == ["filter", "tests"]


@pytest.mark.parametrize("options", [[], ["--update"]])
def test_a_second_init_changes_nothing(repo, bare_path, options):
    for name, (files, _) in STACKS.items():
        repo.write({f"{name}/{path}": text for path, text in files.items()})
    init(repo)
    before = repo.read(CONFIG)
    init(repo, *options)
    assert repo.read(CONFIG) == before


def test_a_new_stack_is_offered_and_only_update_adds_it(repo, bare_path):
    init(repo.write(GO))
    before = repo.write(CARGO).read(CONFIG)
    assert "cargo test" in init(repo) and "cargo test" in init(repo, "--update", "--dry-run")
    assert repo.read(CONFIG) == before
    init(repo, "--update")
    *rows, _footer = repo.read(CONFIG).splitlines()
    assert [row for row in rows if "cargo" not in row] == before.splitlines()[:-1]
    assert [command.split()[0] for _, mode, command in checks(repo) if mode == "tests"] == [
        "go",
        "cargo",
    ]


@pytest.mark.parametrize(
    "own",
    [
        "*.go | . | tests timeout=600 | go test -race {test_dirs}  # slow",
        "*.go | @go.mod | tests name=unit | CGO_ENABLED=0 go test ./...",
        "# * | . | tests | go test {test_dirs}",
        "#*|.|tests|go test {test_dirs}",
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["lf", "crlf"])
def test_update_keeps_an_edited_or_commented_out_line_and_adds_no_twin(
    repo, bare_path, own, newline
):
    init(repo.write({**GO, CONFIG: f"# Ours.{newline}{own}{newline}".encode()}), "--update")
    text = repo.read(CONFIG)
    assert text.startswith("# Ours.") and own + newline in text
    assert (text.count("go test"), text.count("go vet"), text.count(newline)) == (
        1,
        1,
        text.count("\n"),
    )


def test_a_missing_tool_is_named_at_init(repo, bare_path):
    assert "go is missing" in init(repo.write(GO))


@pytest.mark.needs("py:pyright", "node")
def test_deleting_py_typed_is_blocked_where_the_project_verifies_its_types(repo, monkeypatch):
    monkeypatch.setenv(
        "PYRIGHT_PYTHON_IGNORE_WARNINGS", "1"
    )  # or it asks the index for a newer version
    repo.sh(f"'{sys.executable}' -m venv --without-pip .venv")
    site = sysconfig.get_path("purelib", "posix_prefix", {"base": ".venv"})
    repo.write(
        {f"{site}/shop.pth": f"{repo.root}/src\n", ".gitignore": ".venv\n", "pyproject.toml": ""}
    )
    repo.write(
        {"tox.ini": "[testenv:typing]\ncommands = pyright --verifytypes shop --ignoreexternal\n"}
    )
    repo.commit({"src/shop/__init__.py": "price: int = 1\n", "src/shop/py.typed": ""})
    repo.run("init", "claude")
    assert repo.check("--all", "--only", "verifytypes")["verifytypes"]["status"] == "passed"
    repo.commit()
    repo.write({"src/shop/py.typed": None})
    assert "No py.typed file found" in repo.blocked()


def test_a_project_one_folder_down_gets_no_second_test_line_at_the_root(repo):
    manifest = '[dependency-groups]\ndev = ["pytest"]\n'
    repo.write(
        {
            "pyproject.toml": manifest,
            "api/pyproject.toml": manifest,
            "api/test_a.py": "def test_a(): ...\n",
        }
    )
    repo.run("init", "claude")
    assert [
        line.folder
        for line in doneguard.parse_config(repo.read(".doneguard.conf"))
        if line.mode.name == "tests"
    ] == ["api"]


def test_a_check_that_the_project_runs_takes_the_place_of_our_guess(repo, bare_path):
    workflow = "on: push\njobs:\n  a:\n    steps: [{run: cargo clippy}, {run: cargo test}]\n"
    assert "2 of 2 CI steps" in init(repo.write({**CARGO, ".github/workflows/ci.yml": workflow}))
    assert [command.split()[1] for _, _, command in checks(repo)] == ["clippy", "test"]
