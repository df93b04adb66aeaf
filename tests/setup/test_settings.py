"""A tool's settings and options are read as the tool reads them."""

import json

import pytest

import doneguard

CONFIG, CI = ".doneguard.conf", ".github/workflows/ci.yml"
STEPS = "on: push\njobs:\n  test:\n    runs-on: ubuntu-latest\n{}    steps:\n      - run: {}\n"


def live(repo, files):
    done = repo.commit(files).run("init", "claude")
    assert done.returncode == 0, done.stderr
    return "\n".join(row for row in repo.read(CONFIG).splitlines() if row[:1] != "#")


def package(*names, **fields):
    return json.dumps({"devDependencies": dict.fromkeys(names, "*"), **fields})


def test_a_web_server_that_is_commented_out_starts_no_app(repo):
    config = "export default {\n  // webServer: {\n  //   command: 'npm run start',\n  // },\n}\n"
    files = {"package.json": package("vitest"), "playwright.config.ts": config}
    assert "playwright" not in live(repo, files)


def test_sqlite_that_is_commented_out_is_no_default(repo):
    engines = "# ENGINE = 'django.db.backends.sqlite3'\nENGINE = 'django.db.backends.postgresql'\n"
    files = {"requirements.txt": "django\npsycopg\n", "manage.py": "", "site/settings.py": engines}
    assert "postgres" in live(repo, {**files, "shop/tests.py": ""})


def test_compiler_options_that_are_commented_out_are_not_set(repo):
    config = '{"compilerOptions": {\n  // "allowJs": true,\n  // "emitDeclarationOnly": true,\n}}'
    lines = live(repo, {"package.json": package("typescript"), "tsconfig.json": config})
    assert "tsc" in lines and "emitDeclarationOnly" not in lines and "*.jsx" not in lines


@pytest.mark.parametrize(
    ("options", "reads"), [("-p .", False), ("--noEmit false", False), ("--noEmit -p .", True)]
)
def test_tsc_only_reads_if_it_is_told_not_to_emit(options, reads):
    assert doneguard.is_reading_call(f"npx --no -- tsc {options}") == reads


PYTEST = {"requirements.txt": "pytest\n", "tests/unit/test_a.py": "", "tests/live/test_b.py": ""}
JS = {"package.json": package("jest", "vitest"), "tests/unit/a.test.js": ""}


@pytest.mark.parametrize(
    ("files", "step", "wanted"),
    [
        (PYTEST, "pytest --cov=shop --cov-branch tests/unit", "testpaths=tests/unit"),
        (JS, "npx vitest run --coverage --coverage.provider v8", "related --run --pass"),
        (JS, "npx jest --runInBand tests/unit", "jest --runInBand tests/unit\n"),
    ],
)
def test_a_line_runs_the_tests_that_ci_runs(repo, files, step, wanted):
    assert wanted in live(repo, {**files, CI: STEPS.format("", step)}) + "\n"


def test_a_set_up_in_the_manifest_that_starts_containers_is_not_run(repo):
    manifest = package("jest", jest={"globalSetup": "<rootDir>/up.js"})
    files = {"package.json": manifest, "up.js": 'require("testcontainers")', "a.test.js": ""}
    assert "jest" not in live(repo, files)


def test_a_jdbc_url_of_ci_stays_one(repo):
    job = (
        "    services:\n      db:\n        image: postgres:17\n    env:\n"
        "      SPRING_DATASOURCE_URL: jdbc:postgresql://localhost:5432/shop\n"
    )
    lines = live(repo, {"pom.xml": "<project/>", CI: STEPS.format(job, "mvn test")})
    assert 'SPRING_DATASOURCE_URL="jdbc:postgresql://$PGHOST:$PGPORT/$PGDATABASE?user=' in lines


def test_each_project_that_tsc_builds_gets_a_line(repo):
    lines = live(repo, {"package.json": package("typescript"), CI: STEPS.format("", "tsc -b a b")})
    assert " -p a" in lines and " -p b" in lines


@pytest.mark.parametrize(("marker", "ending"), [("__init__.py", " {tests}"), ("notes.txt", "")])
def test_unittest_gets_the_related_files_if_it_would_discover_them_all(repo, marker, ending):
    files = {
        CI: STEPS.format("", "python -m unittest"),
        "tests/test_a.py": "",
        f"tests/{marker}": "",
    }
    assert live(repo, files).endswith(f"-m unittest{ending}")
