"""`init` takes the checks from a project's CI, hooks and scripts, and says what it leaves out."""

import json
import re
import sqlite3
from contextlib import closing
from fnmatch import fnmatchcase

import pytest
import yaml
from conftest import LINT

import doneguard

CONFIG = ".doneguard.conf"
CI = ".github/workflows/ci.yml"
GITLAB = ".gitlab-ci.yml"
HOOKS = ".pre-commit-config.yaml"
SECRET = "${{ secrets.SHOP_KEY }}"


def workflow(*steps, on="pull_request", **job):
    """A workflow of one job, `checks`. A step that is a text is its `run`."""
    steps = [{"run": step} if isinstance(step, str) else step for step in steps]
    job = {"runs-on": "ubuntu-latest", **job, "steps": [{"uses": "actions/checkout@v4"}, *steps]}
    return yaml.safe_dump({"on": on, "jobs": {"checks": job}}, sort_keys=False)


def package(scripts, **keys):
    return json.dumps({"scripts": scripts, **keys})


def local_hooks(**entries):
    hooks = [
        {"id": name, "name": name, "entry": entry, "language": "system", "pass_filenames": False}
        for name, entry in entries.items()
    ]
    return yaml.safe_dump({"repos": [{"repo": "local", "hooks": hooks}]})


def init(project, *options):
    done = project.run("init", "claude", *options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def lines(project):
    """The config's lines after `cheats`, which must lead it."""
    first, *others = doneguard.parse_config(project.read(CONFIG))
    assert first.mode.name == "cheats"
    return others


def commands(project):
    """Each line's command, after "FOLDER: " unless it runs at the root."""
    return [f"{line.folder}: " * bool(line.folder) + line.command for line in lines(project)]


def questions(project):
    """The lines that are commented out under `# ask:`."""
    rows = re.findall(r"(?m)^# ask: .*\n# (.*)", project.read(CONFIG))
    return doneguard.parse_config("\n".join(rows))


def not_run(project):
    return re.findall(r"(?m)^# not run: (.*)", project.read(CONFIG))


def assert_commands(project, patterns):
    """The config has one line for each pattern, in which * is any text, and no other line."""
    found = commands(project)
    missing = [one for one in patterns if not any(fnmatchcase(text, one) for text in found)]
    assert not missing and len(found) == len(patterns), project.read(CONFIG)


# --- Unfolding ---

MYPY, CLIPPY = "mypy --strict*", "cargo clippy --all-features* -- -D warnings"
API = {"api/notes.txt": ""}
MEMBERS = {
    "packages/a/package.json": package({"lint": "oxlint --type-aware"}, name="a"),
    "packages/b/package.json": package({"lint": "xo"}, name="b"),
}

UNFOLDED = {
    "github-flags": (
        {CI: workflow("mypy --strict .", "cargo clippy --all-features -- -D warnings")},
        [MYPY, CLIPPY],
    ),
    "github-script": (
        {
            **API,
            CI: workflow(
                "set -e\npip install -e .\n# pytest\nmypy \\\n  --strict . && go vet ./...\n"
                "cd api\nexport SHOP_MODE=test\npytest -Werror | tee log.txt\n"
            ),
        },
        [MYPY, "go vet ./...", "api: SHOP_MODE=test pytest *-Werror*"],
    ),
    "github-folders": (
        {
            **API,
            "web/notes.txt": "",
            CI: workflow(
                "mypy --strict .",
                {"run": "npx tsc --noEmit", "working-directory": "./web"},
                defaults={"run": {"working-directory": "api"}},
            ),
        },
        [f"api: {MYPY}", "web: npx --no -- tsc --noEmit*"],
    ),
    "github-environment": (
        {
            CI: "env: {A: top, B: top}\n"
            + workflow(
                {"run": "D=own pytest", "env": {"C": "two words"}},
                env={"B": "job", "C": "job", "FASTAPI_ENV": "development"},
            )
        },
        ["A=top B=job C='two words' FASTAPI_ENV=development D=own pytest*"],
    ),
    "github-matrix": (
        {
            CI: workflow(
                "python${{ matrix.python }} -m pytest ${{ matrix.flags }}",
                strategy={
                    "matrix": {"python": ["3.9", "3.13"], "flags": ["-Werror", "-Werror -l"]}
                },
            )
        },
        ["python3 -m pytest *-Werror*"],
    ),
    "github-conditions": (
        {
            CI: workflow(
                {"run": "mypy --strict .", "if": "runner.os == 'Linux'"},
                {"run": "pyright", "if": "runner.os == 'Windows'"},
                {"run": "flake8", "if": "failure()"},
                {"run": "pylint shop", "continue-on-error": True},
                "black --check . || true",
            )
        },
        [MYPY],
    ),
    "github-triggers": (
        {
            CI: workflow("mypy --strict .", on=["push"]),
            ".github/workflows/night.yml": workflow("flake8", on={"schedule": [{"cron": "0"}]}),
            ".github/workflows/tag.yaml": workflow("pyright", on={"push": {"tags": ["v*"]}}),
            ".github/workflows/asked.yml": workflow("pytest", on="workflow_dispatch"),
        },
        [MYPY],
    ),
    "github-own-action-and-workflow": (
        {
            CI: """
                on: push
                jobs:
                  types:
                    uses: ./.github/workflows/types.yml
                    with: {flags: --strict}
                """,
            ".github/workflows/types.yml": workflow(
                "mypy ${{ inputs.flags }} .", {"uses": "./.github/vet"}, on="workflow_call"
            ),
            ".github/vet/action.yml": """
                inputs: {what: {default: ./cmd/...}}
                runs:
                  using: composite
                  steps:
                    - run: go vet ${{ inputs.what }}
                      shell: bash
                """,
        },
        [MYPY, "go vet ./cmd/..."],
    ),
    "gitlab": (
        {
            **API,
            GITLAB: """
                include: [{local: /ci/rust.yml}]
                variables: {SHOP_MODE: test}
                .python:
                  variables: {STRICT: --strict}
                  before_script: [pip install mypy, cd api]
                .vet:
                  script: [go vet ./...]
                types:
                  extends: .python
                  script: mypy $STRICT .
                vet:
                  script:
                    - !reference [.vet, script]
                asked: {script: [flake8], when: manual}
                optional: {script: [pyright], allow_failure: true}
                tagged: {script: [pytest], only: [tags]}
                """,
            "ci/rust.yml": "clippy:\n  script: [cargo clippy --all-features -- -D warnings]\n",
        },
        [f"api: SHOP_MODE=test *{MYPY}", "SHOP_MODE=test go vet ./...", f"SHOP_MODE=test {CLIPPY}"],
    ),
    "pre-commit": (
        {
            "requirements-dev.txt": "ruff==0.9.0\n",
            HOOKS: """
                repos:
                  - repo: https://example.invalid/ruff-pre-commit
                    rev: v0.9.0
                    hooks:
                      - id: ruff
                        args: [--fix, --select, E9]
                      - id: ruff-format
                  - repo: local
                    hooks:
                      - {id: types, entry: mypy --strict ., language: system, pass_filenames: false}
                      - {id: asked, entry: pyright, language: system, stages: [manual]}
                """,
        },
        ["ruff check *--select E9*", "ruff format --check*", MYPY],
    ),
    "package-scripts": (
        {
            CI: workflow("npm ci", "npm test", "npm run types -- --strict"),
            "package.json": package(
                {
                    "pretest": "run-s 'lint:*'",
                    "lint:js": "oxlint --type-aware",
                    "test": "cross-env TZ=UTC node --test",
                    "types": "tsc --noEmit",
                }
            ),
        },
        ["npx --no -- oxlint *--type-aware*", "TZ=UTC node --test*", "npx --no -- tsc *--strict*"],
    ),
    "package-scripts-without-ci": (
        {"package.json": package({"test": "xo && ava && tsd", "dev": "vite"})},
        ["npx --no -- xo*", "npx --no -- ava*", "npx --no -- tsd"],
    ),
    "python-tool-in-a-package-script": (
        {"package.json": package({"lint": "ruff check ."})},
        ["ruff check*"],
    ),
    "bun": ({"package.json": package({"test": "bun test"})}, ["bun test*"]),
    "pnpm-recursive": (
        {
            **MEMBERS,
            CI: workflow("pnpm -r lint"),
            "package.json": "{}",
            "pnpm-workspace.yaml": "packages: [packages/*]\n",
        },
        ["packages/a: *oxlint *--type-aware*", "packages/b: * xo*"],
    ),
    "yarn-workspace": (
        {
            **MEMBERS,
            CI: workflow("yarn workspace b lint"),
            "package.json": package({}, workspaces=["packages/*"]),
        },
        ["packages/b: * xo*"],
    ),
    "make": (
        {
            CI: workflow("make -C api check LEVEL=--strict"),
            "api/Makefile": "LEVEL ?= --pretty\nMYPY := mypy $(LEVEL)\nexport SHOP_MODE = test\n"
            ".PHONY: check\ncheck: types ## all of it\n\t@echo testing\n\t$(MAKE) unit\n"
            "types:\n\t@$(MYPY) .\n\t-flake8\nunit:\n\tpytest \\\n\t  -Werror\nother:\n\tpyright\n",
        },
        [f"api: SHOP_MODE=test {MYPY}", "api: SHOP_MODE=test pytest *-Werror*"],
    ),
    "make-without-ci": (
        {"Makefile": "lint:\n\tcargo clippy --all-features -- -D warnings\nrun:\n\tpytest\n"},
        [CLIPPY],
    ),
    "just": (
        {
            **API,
            CI: workflow("just check"),
            "justfile": """
                level := "--strict"

                check: types
                    cd api && pytest -Werror

                types *extra:
                    @mypy {{ level }} {{extra}} .
                """,
        },
        [MYPY, "api: pytest *-Werror*"],
    ),
    "just-exports": (
        {CI: workflow("just test"), "justfile": 'export SHOP_MODE := "test"\ntest:\n  pytest\n'},
        ["SHOP_MODE=test pytest*"],
    ),
    "tox": (
        {
            **API,
            CI: workflow("python -m tox"),
            "tox.ini": """
                [tox]
                envlist = py{39,313}, types
                [testenv]
                setenv = SHOP_MODE = test
                commands = pytest {posargs:-Werror}
                [testenv:types]
                setenv =
                changedir = api
                commands = mypy --strict .
                [testenv:other]
                commands = pyright
                """,
        },
        ["SHOP_MODE=test pytest *-Werror*", f"api: {MYPY}"],
    ),
    "tox-in-toml": (
        {
            CI: workflow("tox run -e types"),
            "tox.toml": '[env.types]\ncommands = [["mypy", "--strict", "."]]\n',
        },
        [MYPY],
    ),
    "nox": (
        {
            CI: workflow("nox -s types tests"),
            "noxfile.py": """
                import nox

                @nox.session
                def types(session):
                    session.install("mypy")
                    session.run("mypy", "--strict", ".")

                @nox.session(python=["3.9", "3.13"])
                def tests(session):
                    session.run("pytest", "-Werror", *session.posargs)

                @nox.session
                def other(session):
                    session.run("pyright")
                """,
        },
        [MYPY, "pytest *-Werror*"],
    ),
    "nox-default-sessions-and-environment": (
        {
            CI: workflow("nox"),
            "noxfile.py": """
                import nox

                @nox.session
                def tests(session):
                    session.run("pytest", env={"SHOP_MODE": "test"})
                """,
        },
        ["SHOP_MODE=test pytest*"],
    ),
    "shell-script": (
        {
            **API,
            CI: workflow("bash scripts/check.sh --strict"),
            "scripts/check.sh": """\
                #!/usr/bin/env bash
                set -euo pipefail
                cd "$(dirname "$0")/.."
                (cd api && SHOP_MODE=test pytest -Werror)
                mypy "$@" . || exit 1
                """,
        },
        ["api: SHOP_MODE=test pytest *-Werror*", MYPY],
    ),
    "scripts-that-call-each-other": (
        {
            CI: workflow("npm test"),
            "package.json": package({"test": "npm run lint", "lint": "xo && npm test"}),
        },
        ["npx --no -- xo*"],
    ),
    "rails": (
        {
            "Gemfile": 'gem "rails"\n',
            CI: workflow("bundle install", "bin/rubocop", "bin/brakeman -q", "bin/rails test"),
        },
        ["bin/rubocop*", "bin/brakeman -q", "bin/rails test"],
    ),
    "laravel": (
        {
            "composer.json": package({"test": ["@php artisan test"]}),
            "artisan": "",
            CI: workflow(
                "composer install",
                "php artisan key:generate",
                "vendor/bin/pint --test",
                "composer test",
            ),
        },
        ["vendor/bin/pint --test", "php artisan test"],
    ),
    "elixir": (
        {
            "mix.exs": "",
            CI: workflow(
                "mix deps.get", "mix format --check-formatted", "mix test", env={"MIX_ENV": "test"}
            ),
        },
        ["MIX_ENV=test mix format --check-formatted", "MIX_ENV=test mix test"],
    ),
    "cmake": (
        {
            "CMakeLists.txt": "",
            "support/build.gradle": "",
            CI: workflow(
                "cmake -B build -DSHOP=ON", "cmake --build build", "ctest --test-dir build"
            ),
        },
        ["cmake *-DSHOP=ON*", "cmake --build *", "ctest --test-dir *"],
    ),
    "dotnet": (
        {
            "Shop.sln": "",
            CI: workflow(
                "dotnet restore",
                "dotnet format --verify-no-changes",
                "dotnet build --no-restore",
                "dotnet test --no-build",
            ),
        },
        [
            "dotnet format --verify-no-changes",
            "dotnet build --no-restore",
            "dotnet test --no-build",
        ],
    ),
    "flutter": (
        {
            "pubspec.yaml": "",
            CI: workflow(
                "flutter pub get",
                "dart format --output=none --set-exit-if-changed .",
                "flutter analyze",
                "flutter test",
            ),
        },
        ["dart format --output=none --set-exit-if-changed .", "flutter analyze", "flutter test"],
    ),
}


@pytest.mark.parametrize("name", UNFOLDED)
def test_steps_come_down_to_tools_with_their_flags_folder_and_environment(repo, bare_path, name):
    files, expected = UNFOLDED[name]
    init(repo.write(files))
    assert_commands(repo, expected)
    assert not any("--fix" in command.split() for command in commands(repo))


@pytest.mark.parametrize("name", ["github-script", "gitlab", "pre-commit", "make", "shell-script"])
def test_files_with_crlf_and_a_bom_give_the_same_lines(repo, bare_path, name):
    files, expected = UNFOLDED[name]
    repo.write(files)
    for path in files:
        bom = "\ufeff" * path.endswith((".yml", ".yaml"))
        repo.write({path: (bom + repo.read(path).replace("\n", "\r\n")).encode()})
    init(repo)
    assert_commands(repo, expected)


def test_a_tool_with_a_row_is_narrowed_and_any_other_check_runs_whole(repo, bare_path):
    init(repo.write({CI: workflow("black --check .", "pytest", "mix credo --strict")}))
    black, credo, tests = lines(repo)
    assert (black.mode.name, black.command) == ("files", "black --check")
    assert credo.command == "mix credo --strict" and not credo.mode.appends_files
    assert "{tests}" in tests.command


def test_turbo_builds_what_packages_depend_on_before_their_own_scripts(repo, bare_path):
    types = {"typecheck": "tsc --noEmit"}
    files = {
        CI: workflow("npm run typecheck"),
        "package.json": package({"typecheck": "turbo run typecheck"}, workspaces=["api", "web"]),
        "turbo.json": '{"tasks": {"typecheck": {"dependsOn": ["^build"]}, "build": {}}}',
        "api/package.json": package({**types, "build": "tsc"}, name="api"),
        "web/package.json": package(
            {**types, "build": "vite build"}, name="web", dependencies={"api": "*"}
        ),
    }
    init(repo.write(files))
    assert_commands(repo, ["*turbo run build*", "api: *tsc --noEmit*", "web: *tsc --noEmit*"])
    build = lines(repo)[0]
    assert build.mode.name == "command"
    assert re.findall(r"--filter=(\S+)", build.command) == ["api"]


def test_builds_and_second_suites_are_slow_come_last_and_are_named(repo, bare_path):
    scripts = {"build": "vite build", "test:e2e": "jest -c e2e.json", "test": "jest"}
    steps = workflow("npm run test:e2e", "npm test", "npm run build")
    said = init(repo.write({CI: steps, "package.json": package(scripts)}))
    fast, *slow = lines(repo)
    assert "jest" in fast.command and "e2e" not in fast.command and not fast.slow
    assert [line.slow for line in slow] == [True, True]
    note = next(row for row in said.splitlines() if "are slow" in row)
    for line in slow:
        assert line.name in note and line.covers("src/cart.ts") and not line.covers("README.md")


def test_ci_decides_which_of_two_build_tools_is_used(repo, bare_path):
    files = dict.fromkeys(["pom.xml", "mvnw", "build.gradle", "gradlew"], "")
    init(repo.write({**files, CI: workflow("./mvnw -B verify")}))
    assert {command.split()[0] for command in commands(repo)} == {"./mvnw"}


def test_without_ci_the_kinds_that_the_scripts_leave_out_are_guessed(repo, bare_path):
    tools = dict.fromkeys(["typescript", "jest", "vitest"], "*")
    manifest = package({"test": "jest --env=node"}, devDependencies=tools)
    said = init(repo.write({"package.json": manifest, "tsconfig.json": "{}"}))
    assert_commands(repo, ["* jest *--env=node*", "* tsc --noEmit*"])
    assert "CI step" not in said


@pytest.mark.parametrize(
    "files",
    [{}, {"main.zig": ""}, {CI: workflow("npm publish")}, {CI: "- a list\n"}, {GITLAB: "a: [b]\n"}],
    ids=["empty", "unknown-stack", "only-unsafe", "odd-workflow", "odd-gitlab"],
)
def test_cheats_is_written_even_if_nothing_else_is(repo, bare_path, files):
    init(repo.write(files))
    assert lines(repo) == []


def test_an_accepted_check_without_a_row_blocks_what_it_rejects(repo):
    files = {"lint.py": LINT, "a.txt": "fine\n", "Makefile": "lint:\n\tpython3 lint.py a.txt\n"}
    init(repo.write({**files, CI: workflow("make lint")}), "--yes")
    repo.commit().start()
    assert "✓" in repo.write({"a.txt": "still fine\n"}).allowed()
    assert "BAD cherry" in repo.write({"a.txt": "BAD cherry\n"}).blocked()


# --- What is never imported ---

# Steps by the reason that they must be listed with.
UNSAFE = {
    "deploys|publishes|pushes": [
        "npm publish",
        "cargo publish",
        "twine upload dist/*",
        "git push origin main",
        "docker push shop",
        "kubectl apply -f test.yml",
        "npx vercel --prod",
        "./mvnw deploy",
        "./gradlew test publish",
        "dotnet nuget push shop.nupkg",
        "mix hex.publish",
        "bundle exec rake test release",
    ],
    "installs": [
        "npm install -g eslint",
        "sudo make install",
        "cargo install cargo-nextest",
        "go install example.invalid/lint@latest",
        "cmake --install build",
    ],
    "rewrites": [
        "black .",
        "npx prettier --write .",
        "cargo fmt",
        "gofmt -w .",
        "mix format",
        "dotnet format",
        "vendor/bin/pint",
        "npx standard --fix",
        "clang-format -i main.c",
    ],
    "secret": [
        f"pytest --key {SECRET}",
        {"run": "go test ./...", "env": {"KEY": SECRET}},
        {"run": "./scripts/smoke.sh", "env": {"KEY": "${{ secrets['SHOP_KEY'] }}"}},
        'mix test --token "$SHOP_API_TOKEN"',
    ],
    "database": [
        "bin/rails db:test:prepare test",
        "php artisan migrate --env=testing",
        "mix ecto.reset",
        "python manage.py migrate",
        "alembic upgrade head",
        "npx vitest run --db postgres://db.invalid/shop",
    ],
    "folder of CI's machine": [
        "python tools/verify_disk.py /mnt/nfs",
        "pytest --data-dir=/var/shop",
        "mix test --state '/home/runner/state'",
    ],
    ".": [
        "docker compose run web pytest",
        "pyright --level ${{ steps.pick.outputs.level }}",
        {"run": "Invoke-Pester -Test", "shell": "pwsh"},
        {"run": "cargo test", "working-directory": "made-by-ci"},
    ],
}


@pytest.mark.parametrize("reason", UNSAFE)
def test_an_unsafe_or_doubtful_step_gets_no_line(repo, bare_path, reason):
    init(repo.write({CI: workflow("mypy --strict .", *UNSAFE[reason])}))
    assert_commands(repo, [MYPY])


@pytest.mark.parametrize(
    "step",
    [
        "./scripts/mystery --all",
        "for one in a b; do ./check $one; done",
        "cargo clippy --target wasm32-wasip2",
        "! git grep -n TODO",
    ],
)
def test_a_step_that_we_do_not_understand_is_a_question(repo, bare_path, step):
    init(repo.write({CI: workflow("mypy --strict .", step)}))
    assert_commands(repo, [MYPY])
    assert [step in one.command for one in questions(repo)] == [True]


# A step that only installs or migrates checks nothing, so it need not be listed.
@pytest.mark.parametrize("reason", [one for one in UNSAFE if one not in ("installs", "database")])
def test_a_step_that_is_left_out_is_listed_with_its_place_and_reason(repo, bare_path, reason):
    init(repo.write({CI: workflow("mypy --strict .", *UNSAFE[reason])}))
    listed = "\n".join(not_run(repo))
    texts = (step if isinstance(step, str) else step["run"] for step in UNSAFE[reason])
    starts = (text.removeprefix("npx ").split()[:2] for text in texts)
    pattern = rf".*\(ci\.yml, job checks\): .*(?:{reason})"
    assert [
        one for one in starts if not re.search(re.escape(" ".join(one)) + pattern, listed)
    ] == []


HIDDEN = {
    "script": {"package.json": package({"test": "node test.js && npm publish"})},
    "post-script": {"package.json": package({"test": "node test.js", "posttest": "git push"})},
    "build-script": {
        "package.json": package(
            {"test": "npm run build", "build": "vite build && gh-pages -d dist"}
        )
    },
    "global-install": {"package.json": package({"test": "npm i -g tape && node test.js"})},
    "target": {
        "package.json": package({"test": "make check"}),
        "Makefile": "check: ship\n\t./run $(shell ls)\nship:\n\trsync -a . shop.invalid:\n",
    },
    "shell-branch": {
        "package.json": package({"test": "sh check.sh"}),
        "check.sh": "if ./run; then\n  git push\nfi\n",
    },
    "long-shell-script": {
        "package.json": package({"test": "sh check.sh"}),
        "check.sh": "./run\n" * 100 + "git push\n",
    },
    "other-language": {
        "package.json": package({"test": "python3 check.py"}),
        "check.py": 'import subprocess\nsubprocess.run(["git", "push"])\n',
    },
}


@pytest.mark.parametrize("name", HIDDEN)
def test_an_unsafe_command_behind_a_checking_name_is_not_reached(repo, bare_path, name):
    init(repo.write({**HIDDEN[name], CI: workflow("mypy --strict .", "npm test")}))
    reaching = r"npm|make|check\.(sh|py)|push|gh-pages|rsync"
    assert [command for command in commands(repo) if re.search(reaching, command)] == []
    listed = questions(repo) if name == "other-language" else not_run(repo)
    assert listed or name == "global-install"


@pytest.mark.parametrize(
    "files",
    [
        {CI: workflow("pytest", env={"KEY": SECRET})},
        {GITLAB: "test:\n  script: [pytest]\n  secrets: {KEY: {vault: shop/key}}\n"},
    ],
    ids=["github", "gitlab"],
)
def test_tests_that_ci_runs_with_a_secret_are_not_guessed_back_in(repo, bare_path, files):
    init(repo.write({**files, "requirements.txt": "pytest\n", "test_a.py": "def test_a(): ...\n"}))
    assert not any("pytest" in command for command in commands(repo))
    (comment,) = not_run(repo)
    assert re.fullmatch(r"pytest \(.*\): it uses a secret", comment)


CONNECTIONS = {
    "DATABASE_URL": "postgres://shop:cherry@db.invalid/shop",
    "SHOP_STORE": "mysql://db.invalid/cherry",
    "SHOP_DSN": "dbname=cherry",
    **dict.fromkeys(["PGHOST", "PGDATABASE", "PGPASSWORD", "POSTGRES_DB", "MYSQL_PWD"], "cherry"),
    **dict.fromkeys(["DB_NAME", "DB_HOST", "DBHOST", "ConnectionStrings__Shop"], "cherry"),
    **dict.fromkeys(["REDIS_ADDR", "MONGODB_URI", "SMTP_SERVER", "KAFKA_BROKERS"], "cherry"),
}
ASSIGNED = [f"{name}={value}" for name, value in {**CONNECTIONS, "SHOP_MODE": "test"}.items()]
PLACES_OF_VARIABLES = {
    "job": {CI: workflow("pytest", env={**CONNECTIONS, "SHOP_MODE": "test"})},
    "command": {CI: workflow(" ".join([*ASSIGNED, "pytest"]))},
    "export": {CI: workflow("".join(f"export {one}\n" for one in ASSIGNED) + "pytest")},
    "script": {"package.json": package({"test": " ".join(["cross-env", *ASSIGNED, "jest"])})},
    "tox": {"tox.ini": "\n  ".join(["[testenv]\ncommands = pytest\nsetenv =", *ASSIGNED])},
}


@pytest.mark.parametrize("place", PLACES_OF_VARIABLES)
def test_tests_whose_variables_lead_to_a_hosted_server_are_not_run(repo, bare_path, place):
    said = init(repo.write(PLACES_OF_VARIABLES[place]), "--yes")
    (comment,) = not_run(repo)
    assert lines(repo) == [] and comment.endswith("DATABASE_URL leads to a hosted service")
    assert "cherry" not in said + repo.read(CONFIG)


@pytest.mark.parametrize("name", [one for one in CONNECTIONS if "//" not in CONNECTIONS[one]])
def test_tests_keep_a_connection_variable_or_are_a_question(repo, bare_path, name):
    init(repo.write({CI: workflow("pytest", env={name: CONNECTIONS[name]})}))
    (line,) = lines(repo) + questions(repo)
    assert line.command.startswith(f"{name}={CONNECTIONS[name]} pytest")
    assert questions(repo) or "HOST" not in name


@pytest.mark.parametrize(
    "files",
    [
        {"package.json": package({"build": "DB_HOST=cherry node a.js && node b.js"})},
        {"Makefile": "test:\n\tmkdir out\n\tDATABASE_URL=postgres://db.invalid/cherry ./run\n"},
    ],
    ids=["package", "make"],
)
def test_a_script_that_sets_a_connection_variable_is_not_run_whole(repo, bare_path, files):
    init(repo.write(files))
    assert [one for one in commands(repo) if re.search("npm|make|cherry", one)] == []


def test_init_and_doctor_run_nothing_that_they_read(repo):
    files = {
        CI: workflow("make test", "sh check.sh", "nox -s tests", "echo $(touch ran)"),
        "Makefile": "NOW := $(shell touch ran)\ntest:\n\ttouch ran\n\tmix test\n",
        "check.sh": "touch ran\nmix credo\n",
        "noxfile.py": "open('ran', 'w')\ndef tests(session):\n    session.run('mix', 'dialyzer')\n",
    }
    init(repo.write(files))
    assert "CI step" in repo.run("doctor").stdout
    assert not (repo.root / "ran").exists()


# --- Tools that live only in pre-commit ---

RUFF_HOOK = """
    repos:
      - repo: https://example.invalid/ruff-pre-commit
        rev: v0.9.0
        hooks:
          - {id: ruff, args: [--fix], exclude: ^vendor/}
    """


def test_a_hook_that_is_not_installed_is_a_question(repo, bare_path):
    said = init(repo.write({HOOKS: RUFF_HOOK, "a.py": ""}))
    assert not any("ruff" in command for command in commands(repo))
    assert [one.command for one in questions(repo)] == ["pre-commit run --files"]
    assert "hooks ruff" in said and "0 of 1 CI step" in said


def test_an_installed_hook_runs_from_its_environment_and_changes_no_file(repo, home):
    from ruff.__main__ import find_ruff_bin

    store = home / ".cache/pre-commit"
    (store / "repo1/py_env-python3/bin").mkdir(parents=True)
    (store / "repo1/py_env-python3/bin/ruff").symlink_to(find_ruff_bin())
    row = "https://example.invalid/ruff-pre-commit", "v0.9.0", str(store / "repo1")
    with closing(sqlite3.connect(store / "db.db")) as index, index:
        index.execute("CREATE TABLE repos (repo, ref, path)")
        index.execute("INSERT INTO repos VALUES (?, ?, ?)", row)
    init(repo.write({HOOKS: RUFF_HOOK, "a.py": "", "vendor/b.py": ""}))
    assert_commands(repo, ["{pre-commit}/ruff check*"])
    repo.commit().start()
    reason = repo.write({"a.py": "import os\n", "vendor/b.py": "import re\n"}).blocked()
    assert "a.py" in reason and "F401" in reason and "b.py" not in reason
    assert repo.read("a.py") == "import os\n"


# --- Databases ---

DJANGO = {
    "manage.py": 'import os\nos.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")\n',
    "requirements.txt": "Django\npsycopg\nmysqlclient\n",
    "shop/tests.py": "",
    "shop/migrations/0001_initial.py": "",
    CI: workflow("python manage.py test"),
}
SQLITE_BY_DEFAULT = """
    import os

    DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "shop.sqlite"}}
    if os.getenv("DB") == "postgres":
        DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql", "NAME": "shop"}}
    if os.getenv("DB") == "mysql":
        DATABASES = {"default": {"ENGINE": "django.db.backends.mysql", "NAME": "shop"}}
    """
ONLY_POSTGRES = """
    import os

    DATABASES = {
        "default": {"ENGINE": "django.db.backends.postgresql", "HOST": os.getenv("PGHOST")}
    }
    """
EVERY_DATABASE = workflow(
    {"run": "python manage.py test", "env": {"DB": "${{ matrix.db }}"}},
    strategy={"matrix": {"db": ["sqlite", "postgres", "mysql"]}},
    services={"postgres": {"image": "postgres:16"}, "mysql": {"image": "mysql:8"}},
)


@pytest.mark.parametrize("ci", [DJANGO[CI], EVERY_DATABASE], ids=["plain", "matrix"])
def test_a_project_that_defaults_to_sqlite_gets_no_database_line(repo, bare_path, ci):
    init(repo.write({**DJANGO, "shop/settings.py": SQLITE_BY_DEFAULT, CI: ci}))
    assert not any(line.is_database for line in lines(repo))
    assert_commands(repo, ["*python3 manage.py test*", "*manage.py makemigrations *--check*"])
    assert [line.copy for line in lines(repo) if "makemigrations" in line.command] == [True]


def test_a_project_that_needs_postgres_gets_it_above_the_lines_that_connect(repo, bare_path):
    files = {"shop/settings.py": ONLY_POSTGRES, "requirements.txt": "Django\npsycopg\n"}
    ci = workflow("python manage.py test", services={"db": {"image": "postgres:16"}})
    init(repo.write({**DJANGO, **files, CI: ci}))
    database, *others = lines(repo)
    assert database.mode.name == "postgres" and any(line.is_test for line in others)


# --- Saying what is not covered ---

SMOKE = {"run": "./scripts/smoke.sh", "env": {"KEY": SECRET}}


def ci_row(project):
    """What `doctor` says about CI, with its remedy."""
    rows = project.run("doctor").stdout.replace("\n    ", " ").splitlines()
    return next(row for row in rows if row[2:].startswith("CI "))


def test_init_and_doctor_count_the_steps_and_name_the_rest(repo, bare_path):
    steps = workflow("pip install -e .", "mypy --strict .", "flake8 && pytest", SMOKE, "echo done")
    said = init(repo.write({CI: steps}))
    comment = "./scripts/smoke.sh (ci.yml, job checks): it uses a secret"
    assert not_run(repo) == [comment]
    for output in (said, repo.run("doctor").stdout):
        assert "2 of 3 CI steps" in output and comment in output


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({CI: workflow("mypy .", f"flake8 && pytest --key {SECRET}")}, "pytest"),
        ({CI: workflow("mypy .", {"uses": "shop/spell-check@v1"})}, "shop/spell-check"),
        ({".github/workflows/b.yml": "on: push\njobs:\n\ta: b\n"}, "b.yml.*line 3"),
        ({HOOKS: "repos: !!set {a}\n"}, "pre-commit-config.yaml.*line 1"),
        ({GITLAB: "a: [b\n"}, "gitlab-ci.yml.*line 2"),
        ({".github/workflows/b.yml": workflow("mix test", **{"runs-on": "windows-2025"})}, "Wind"),
    ],
    ids=["half-a-step", "action", "workflow", "pre-commit", "gitlab", "windows"],
)
def test_what_is_not_read_or_not_run_in_full_is_not_counted(repo, bare_path, files, named):
    said = init(repo.write({CI: workflow("mypy ."), **files}))
    assert "1 of 2 CI steps" in said
    (comment,) = not_run(repo)
    assert re.search(named, comment) and comment in said


def test_a_step_in_several_jobs_and_hooks_gives_one_line_and_counts_once(repo, bare_path):
    twice = dict.fromkeys([CI, ".github/workflows/b.yml"], workflow("mypy --strict ."))
    said = init(repo.write({**twice, HOOKS: local_hooks(types="mypy --strict .")}))
    assert_commands(repo, [MYPY])
    assert "1 of 1 CI step" in said


def test_a_listed_step_stays_one_comment_and_shows_no_password(repo, bare_path):
    steps = [
        "if true; then\n./check a | b | files | c\nfi",
        "./check https://me:cherry99@a.invalid",
    ]
    said = init(repo.write({CI: workflow("mypy --strict .", *steps)}))
    assert_commands(repo, [MYPY])
    assert len(not_run(repo)) == len(questions(repo)) == 1
    assert "cherry99" not in said + repo.read(CONFIG)


@pytest.mark.parametrize(
    ("steps", "expected", "listed"),
    [
        (["mypy .", "make lint", "go vet ./..."], ["mypy .", "flake8*", "go vet ./..."], 0),
        (["mypy --strict .", "make lint"], [MYPY, "flake8*"], 0),
        (["mypy ."], ["mypy ."], 0),
        (["mypy .", "make lint", SMOKE], ["mypy .", "flake8*"], 1),
    ],
    ids=["added", "flag", "removed", "left-out"],
)
def test_doctor_notices_that_ci_changed_and_update_catches_up(
    repo, bare_path, steps, expected, listed
):
    init(repo.write({CI: workflow("mypy .", "make lint"), "Makefile": "lint:\n\tflake8\n"}))
    before = repo.read(CONFIG)
    row = ci_row(repo.write({CI: workflow(*steps)}))
    assert row.startswith("✗") and "has changed" in row and "doneguard init --update" in row
    assert repo.read(CONFIG) == before
    init(repo, "--update")
    assert_commands(repo, expected)
    assert len(not_run(repo)) == listed and "the lines cover" in ci_row(repo)


def test_a_change_to_ci_that_alters_no_check_is_no_news(repo, bare_path):
    init(repo.write({CI: workflow("mypy .", SMOKE)}))
    before = repo.read(CONFIG)
    repo.write({CI: "# Ours.\n" + workflow("echo hello", {"name": "T", "run": "mypy ."}, SMOKE)})
    assert "the lines cover" in ci_row(repo)
    init(repo, "--update")
    assert repo.read(CONFIG) == before


def edit_config(project, *replacements):
    text = project.read(CONFIG)
    for pattern, new in replacements:
        text, count = re.subn(pattern, new, text, flags=re.M)
        assert count == 1, text
    project.write({CONFIG: text.encode()})


def test_update_leaves_what_the_person_added_edited_commented_out_or_deleted(repo, bare_path):
    init(repo.write({CI: workflow("mypy .", "flake8", "go vet ./...", "mix credo", SMOKE)}))
    edit_config(
        repo,
        (r"mypy \.$", "mypy --pretty shop"),
        (r"^(.*\| flake8)", r"# \1"),
        (r"^.*\| go vet.*\n", ""),
        (r"\Z", "# Ours.\n*.txt | . | files | python3 lint.py\n"),
    )
    rows = repo.read(CONFIG).splitlines()
    own = [row for row in rows if re.search(r"mypy|flake8|Ours|lint\.py", row)]
    repo.write({CI: workflow("mypy --strict .", "flake8", "go vet ./...", "mix test")})
    init(repo, "--update")
    assert [row for row in repo.read(CONFIG).splitlines() if row in own] == own
    assert_commands(repo, ["mypy --pretty shop", "python3 lint.py", "mix test"])
    assert not_run(repo) == []


def test_update_keeps_the_timeout_that_the_person_gave_a_line(repo, bare_path):
    init(repo.write({CI: workflow("mypy .")}))
    edit_config(repo, (r"\| filter", "| filter timeout=900"))
    init(repo.write({CI: workflow("mypy --strict .")}), "--update")
    assert [line.timeout for line in lines(repo)] == [900]


def test_doctor_does_not_count_a_step_whose_line_was_deleted(repo, bare_path):
    init(repo.write({CI: workflow("mypy .", "flake8")}))
    edit_config(repo, (r"^.*\| flake8.*\n", ""))
    assert "2 of 2" not in ci_row(repo)


def test_a_build_that_we_know_only_in_part_is_one_question_with_its_tests(repo, bare_path):
    scripts = {"build": "rewrite-readme && unbuild", "test": "mocha"}
    files = {"package.json": package(scripts), "test/a.js": "require('../dist/a')"}
    init(repo.commit({**files, CI: workflow("npm run build", "npm test")}))
    assert lines(repo) == []
    assert [one.command for one in questions(repo)] == ["npm run build && npm test"]


def test_a_type_check_that_also_builds_for_a_later_check_builds_first(repo, bare_path):
    manifest = package({"test": "xo && tsc && tsd"}, types="dist/index.d.ts")
    files = {"package.json": manifest, "tsconfig.json": '{"compilerOptions": {"outDir": "dist"}}'}
    init(repo.commit({**files, CI: workflow("npm test")}))
    assert_commands(repo, ["npx --no -- tsc", "*xo", "*tsc --noEmit*", "*tsd"])


def test_a_session_is_told_once_which_checks_are_left_out(repo):
    steps = "ruff check .", "check-manifest", "npm publish"
    init(repo.write({CI: workflow(*steps), "a.txt": "good\n"}))
    repo.commit().start()
    note = repo.write({"a.txt": "better\n"}).allowed()
    assert "✓" in note and "\nNot checked here: check-manifest. " in note
    repo.prompt()
    note = repo.write({"a.txt": "best\n"}).allowed()
    assert "✓" in note and "Not checked" not in note


def test_a_workflow_of_another_repository_is_listed_and_the_scripts_it_is_given_run(repo):
    job = {"uses": "shop/tools/.github/workflows/run.yml@main", "with": {"commands": '["deps"]'}}
    called = yaml.safe_dump({"on": "pull_request", "jobs": {"scripts": job}})
    init(repo.commit({CI: called, "package.json": package({"deps": "knip --production"})}))
    assert_commands(repo, ["*knip --production"])
    assert ["run.yml" in one for one in not_run(repo)] == [True]


@pytest.mark.parametrize(
    ("step", "command"),
    [
        ("cd qa && phpstan -c ../phpstan.neon", "cd qa && phpstan -c ../phpstan.neon"),
        ("php-cs-fixer fix --dry-run", "php-cs-fixer fix --dry-run"),
        ("cargo +stable fmt --check", "cargo fmt --check"),
    ],
)
def test_a_plain_check_in_an_odd_form_gets_its_line(repo, step, command):
    init(repo.commit({CI: workflow(step), "qa/notes.txt": ""}))
    assert_commands(repo, [command])


# --- What public projects really write ---

TASKS = {"format": "biome format", "lint": "biome lint"}
MATRIX = """\
on: pull_request
jobs:
  ci:
    strategy: {matrix: {node: [22, 24], task: [format, lint]}}
    steps: [{run: "npm run ${{ matrix.task }}"}]
"""
HANDED_OVER = """\
on: pull_request
jobs:
  build:
    steps: [{run: npm run build}, {uses: actions/upload-artifact@v7}]
  types:
    needs: build
    steps: [{uses: $/.github/actions/types}]
"""
# The files, and texts that the config must have, or after a ! must not have. A ? stands for
# all that comes before the command of a question.
WRITTEN = {
    "a matrix of scripts": (
        {CI: MATRIX, "package.json": json.dumps({"scripts": TASKS})},
        ["biome format", "biome lint"],
    ),
    "a retry": ({CI: workflow("mix test || mix test --failed")}, ["| mix test\n"]),
    "rake": (
        {
            CI: workflow("bundle exec rake"),
            "Rakefile": "RSpec::Core::RakeTask.new\nRuboCop::RakeTask.new\n"
            "task default: %i[spec rubocop]\n",
        },
        ["bundle exec rspec", "bundle exec rubocop"],
    ),
    "a list in nox": (
        {
            CI: workflow("nox -s lint"),
            "noxfile.py": "@nox.session\ndef lint(session):\n    tool = ['mypy', '--strict']\n"
            "    session.run(*tool, 'src')\n",
        },
        ["mypy --strict src"],
    ),
    "a build that another job gets": (
        {
            CI: HANDED_OVER,
            ".github/actions/types/action.yml": "runs: {steps: [{run: npx tsc, shell: bash}]}\n",
            "package.json": '{"workspaces": ["p/*"], "scripts": {"build": "tsdown"}}',
            "p/a/package.json": '{"name": "a", "main": "dist/a.js"}',
            "p/b/package.json": '{"name": "b", "dependencies": {"a": "*"}}',
        },
        ["command compare=yes", "-- tsc"],
    ),
    "unknown steps beside the tests": (
        {CI: workflow("pytest", "make diffcheck", "bundle exec bake test:external")},
        ["? make diffcheck && bundle exec bake test:external"],
    ),
    "a coverage floor in the settings": (
        {
            CI: workflow("coverage run -m pytest", "coverage report"),
            ".coveragerc": "[report]\nfail_under = 100\n",
        },
        ["? coverage run -m pytest && coverage report"],
    ),
    "an assertion in shell": (
        {CI: workflow("pytest", 'a=$(cat a)\nb=$(cat b)\nif [ "$a" != "$b" ]; then exit 1; fi')},
        ["? bash -ec 'a=$(cat a); b=$(cat b); if ["],
    ),
    "factors of tox": (
        {
            CI: workflow("uvx --with=tox-uv tox run -f ${PYTHON}-unit -f types new"),
            "tox.ini": "[tox]\nenv_list = 3.1{0-3}-unit, types-{old,new}\n[testenv]\ncommands =\n"
            "  3.12-unit: pytest\n  old: pyright\n  new: mypy src\n",
        },
        ["| mypy src\n", "| pytest -q", "!pyright", "!not run"],
    ),
    "a build with a Python of CI's": (
        {CI: workflow("uv build --python 3.14 --python-preference only-managed --wheel")},
        ["| uv build --wheel\n"],
    ),
    "a step in Python": (
        {CI: workflow("flake8", {"run": "import os\nos.rename('a', 'b')\n", "shell": "python"})},
        ["not run: import os os.rename('a', 'b') (", "!not run: os."],
    ),
    "a target that uses a folder of CI's machine": (
        {CI: workflow("make test"), "Makefile": "test:\n\tmkdir a\n\t./runner /mnt/disk\n"},
        ["not run: make test", "!| make", "!? make"],
    ),
    "a command in an environment of tox": (
        {
            CI: workflow("tox exec -e py -- mypy src", "tox -e py"),
            "tox.ini": "[testenv]\ncommands = pytest {posargs}\n",
        },
        ["| mypy src\n", "| pytest -q --tb=short {tests}\n"],
    ),
    "a check of an earlier command's files": (
        {
            CI: workflow("tox -e pack"),
            "tox.ini": "[testenv:pack]\ncommands =\n  python -m build -o {envtmpdir}\n"
            "  python check_files.py {envtmpdir}\n",
        },
        ["? tox -e pack"],
    ),
    "a test of the installed package": (
        {CI: workflow("gem build", "gem install shop-*.gem", "bin/smoke.rb")},
        ["copy=yes | gem build", "? gem build && bin/smoke.rb"],
    ),
    "a recipe that is given a Python": (
        {
            CI: workflow("just python=python3.10 cov"),
            "uv.lock": "",
            "Justfile": 'python := ""\ntidy := "no"\ncov:\n'
            "  uv run {{ if python != '' { '-p ' + python } else { '' } }} pytest -n 2\n"
            '  {{ if tidy == "yes" { "rm .coverage" } else { "" } }}\n',
        },
        ["| uv run --no-sync pytest -n 2"],
    ),
    "a recipe that we can't take apart": (
        {
            CI: workflow("just test"),
            "uv.lock": "",
            "Justfile": "test:\n  uv run {{ env('FLAGS') }} runner\n",
        },
        ["? UV_NO_SYNC=1 uv run --no-sync just test"],
    ),
    "a type check for each version": (
        {
            CI: workflow("tox"),
            "tox.ini": "[testenv]\ncommands =\n"
            + "".join(f"  mypy --python-version=3.{minor} a\n" for minor in (14, 13, 12, 11, 9)),
        },
        ["version=3.9 a", "version=3.14 a"],
    ),
    "benchmarks and a release build": (
        {CI: workflow("go test -bench . ./...", "cargo build --release")},
        ["-benchtime=1x -bench .", "slow=yes | cargo build --release"],
    ),
    "a hook that makes pre-commit clone the others": (
        {
            HOOKS: "repos:\n- {repo: meta, hooks: [{id: check-hooks-apply}]}\n"
            "- {repo: 'https://example.invalid/a', rev: v1, hooks: [{id: a}]}\n"
        },
        ["hooks check-hooks-apply, a)", "? pre-commit run --files"],
    ),
}


@pytest.mark.parametrize("case", WRITTEN)
def test_a_way_of_writing_ci_gives_its_lines(repo, case):
    files, wanted = WRITTEN[case]
    init(repo.write(files))
    config = re.sub(r"(?m)^(# ask: .*\n)#(?:[^|]*\|){3}", r"\1?", repo.read(CONFIG))
    wrong = [text for text in wanted if (text.lstrip("!") in config) == text.startswith("!")]
    assert not wrong, config
