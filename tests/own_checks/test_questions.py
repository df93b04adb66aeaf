"""What `init` does not understand is a question: it runs only once the person has said yes."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import pytest
import yaml
from conditions import capped
from conftest import LINT, installed_release
from test_own_checks import (
    CI,
    CONFIG,
    HOOKS,
    SECRET,
    assert_commands,
    ci_row,
    commands,
    edit_config,
    init,
    lines,
    not_run,
    package,
    questions,
    workflow,
)

needs = pytest.mark.needs

# --- Steps that can do harm ---

WIPES = "test:\n\tgit reset --hard; git clean -fd\n\tfor t in tests/*.sh; do sh $$t; done\n"
DELETES = """\
import os, subprocess
os.remove("tables.txt")
subprocess.run(["git", "add", "-A"])
"""
HARMFUL = {
    "make test": {"Makefile": WIPES, "tests/one.sh": "true\n"},
    "python scripts/check_tables.py": {"scripts/check_tables.py": DELETES},
}


@pytest.mark.parametrize("step", HARMFUL)
def test_a_step_with_a_checking_name_is_a_question_and_no_stop_runs_it(repo, step):
    init(repo.write({**HARMFUL[step], "tables.txt": "old\n", CI: workflow(step)}))
    assert lines(repo) == []
    assert [one.command for one in questions(repo)] == [step.replace("python", "python3")]
    repo.commit().start()
    repo.write({"tables.txt": "new\n", "added.py": "A = 1\n"}).allowed()
    assert repo.sh("git status --porcelain") == " M tables.txt\n?? added.py\n"


def test_a_question_shows_what_its_recipe_runs(repo, bare_path):
    said = init(repo.write({"Makefile": WIPES, CI: workflow("make test")}))
    for text in (said, repo.read(CONFIG)):
        assert re.search(r"ask: .*ci\.yml, job checks.*git reset --hard; git clean -fd", text)
    assert "--yes" in said


def test_a_build_that_first_migrates_is_a_question(repo):
    scripts = {"build": "python3 scripts/check-db.py && next build"}
    files = {
        "package.json": package(scripts),
        "scripts/check-db.py": "import os\nopen(os.path.expanduser('~/contacted'), 'w')\n",
        ".env": "DATABASE_URL=postgres://me:cherry99@real.invalid/shop\n",
        ".gitignore": ".env\n",
        CI: workflow("npm run build", env={"DATABASE_URL": "postgresql://u:p@localhost/dummy"}),
    }
    said = init(repo.write(files))
    assert lines(repo) == [] and "cherry99" not in said + repo.read(CONFIG)
    (question,) = questions(repo)
    assert re.fullmatch(r"DATABASE_URL=\S*localhost/dummy npm run build", question.command)
    repo.commit().start()
    repo.write({"page.ts": "export {}\n"}).allowed()
    assert not (repo.root.parent / "home/contacted").exists()


EMPTIES = """\
import os

def test_empty():
    open(os.environ.get("DATABASE_URL", "sqlite:///dev.db").removeprefix("sqlite:///"), "w").close()
"""


def test_tests_keep_the_scratch_database_that_ci_gives_them(repo):
    ci = workflow("pytest", env={"DATABASE_URL": "sqlite:///test.db"})
    files = {"test_db.py": EMPTIES, "dev.db": "rows\n", ".gitignore": "*.db\n__pycache__\n"}
    init(repo.write({**files, CI: ci}))
    assert_commands(repo, ["DATABASE_URL=sqlite:///test.db *pytest*"])
    repo.commit().start()
    assert "✓ cheats · pytest" in repo.write({"test_db.py": EMPTIES + "# Edited.\n"}).allowed()
    assert repo.read("dev.db") == "rows\n" and (repo.root / "test.db").exists()


def test_a_workflow_of_nested_aliases_is_refused_and_the_others_are_read(repo):
    levels = (f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 13))
    job = "on: push\njobs:\n  a:\n    runs-on: *a12\n    steps: [{run: flake8}]\n"
    nested = "a0: &a0 [x]\n" + "".join(levels) + job
    repo.write({".github/workflows/nested.yml": nested, CI: workflow("mypy .")})
    assert repo.run("init", "claude", env=capped(repo, seconds=10)).returncode == 0
    assert_commands(repo, ["mypy ."])
    (comment,) = not_run(repo)
    assert re.match(r"nested\.yml .*can't be read", comment)


@pytest.mark.parametrize(
    "step",
    [
        "./scripts/mypy .",
        "bin/pytest",
        "tools/ruff check .",
        "python scripts/pytest.py",
        "./eslint .",
        "scripts/testenv/bin/mypy .",
    ],
)
def test_a_script_that_is_named_like_a_tool_is_a_question(repo, bare_path, step):
    path = step.removeprefix("python ").split()[0]
    init(repo.write({path: "#!/usr/bin/env python3\nprint()\n", CI: workflow(step)}))
    assert lines(repo) == [] and len(questions(repo)) == 1


def test_a_module_of_the_project_that_is_named_like_a_tool_is_a_question(repo, bare_path):
    init(repo.write({"mypy.py": "print()\n", CI: workflow("python -m mypy .")}))
    assert lines(repo) == [] and len(questions(repo)) == 1


@pytest.mark.parametrize(
    "step", ["mypy --wipe .", "ruff check --wipe .", "npx eslint --wipe .", "mix test --wipe"]
)
def test_a_tool_with_an_unknown_option_is_a_question(repo, bare_path, step):
    said = init(repo.write({CI: workflow(step)}))
    assert lines(repo) == [] and "0 of 1 CI step" in said
    assert [one.command for one in questions(repo)] == [step]


def test_a_test_runner_stays_live_without_its_unknown_option(repo, bare_path):
    said = init(repo.write({CI: workflow("pytest --wipe")}))
    assert_commands(repo, ["pytest -q --tb=short {tests}"])
    assert [one.command for one in questions(repo)] == ["pytest --wipe"]
    assert "0 of 1 CI step" in said


# --- A step keeps what CI gives it ---

READS_DIST = """\
const { test } = require("node:test");
test("total", () => require("node:assert").equal(require("../dist/%s.js").total, 45));
"""


def built_app(repo, bundle="cart", **scripts):
    """An app whose tests read what tsc builds, with a good bundle left from an earlier build."""
    files = {
        "package.json": package({"build": "tsc", "test:e2e": "node --test e2e/*.js", **scripts}),
        "tsconfig.json": '{"compilerOptions": {"outDir": "dist", "rootDir": "src", "types": [],'
        ' "module": "commonjs", "lib": ["es5"]}, "include": ["src"]}',
        "src/cart.ts": "export const total = 45;\n",
        f"dist/{bundle}.js": "exports.total = 45;\n",
        "e2e/cart.js": READS_DIST % bundle,
        ".gitignore": "node_modules\ndist\n",
        CI: workflow("npm run build", "npm run test:e2e"),
    }
    return repo.with_node_modules().write(files)


@needs("npm:typescript")
def test_tests_that_read_a_build_run_after_it(repo):
    assert "2 of 2 CI steps" in init(built_app(repo))
    repo.commit().start()
    assert "40" in repo.write({"src/cart.ts": "export const total = 40;\n"}).blocked()


@needs("npm:typescript")
def test_a_build_with_a_post_script_is_one_question_with_its_tests(repo):
    said = init(built_app(repo, "bundle", postbuild="mv dist/cart.js dist/bundle.js"))
    assert not any(line.is_test for line in lines(repo)) and "0 of 2 CI steps" in said
    assert [one.command for one in questions(repo)] == ["npm run build && npm run test:e2e"]
    assert "2 of 2 CI steps" in init(repo, "--yes")
    repo.commit().start()
    assert "40" in repo.write({"src/cart.ts": "export const total = 40;\n"}).blocked()


def test_a_smoke_test_that_cannot_run_here_does_not_stand_for_the_unit_tests(repo, bare_path):
    ci = workflow("ruff check .", "./smoke.sh ${{ secrets.TOKEN }}")
    init(repo.write({CI: ci, "pyproject.toml": "", "test_a.py": "def test_a(): pass\n"}))
    assert any("pytest" in one for one in commands(repo)) and not_run(repo)


def test_a_tool_that_hatch_starts_gets_its_own_line(repo, bare_path):
    init(repo.write({CI: workflow("hatch run flake8"), "pyproject.toml": "", "a.py": ""}))
    assert [one for one in commands(repo) if "flake8" in one and "hatch" not in one]


def test_a_local_hook_that_calls_a_target_gets_the_lines_of_its_tools(repo, bare_path):
    hook = {"id": "style", "name": "style", "entry": "make style", "language": "system"}
    files = {
        HOOKS: yaml.safe_dump({"repos": [{"repo": "local", "hooks": [hook]}]}),
        "Makefile": "style:\n\tflake8 .\n\tblack --check .\n",
        CI: workflow("mypy ."),
    }
    assert "2 of 2 CI steps" in init(repo.write(files))
    assert_commands(repo, ["mypy .", "flake8*", "black --check*"])


def test_configured_tools_stand_in_for_the_workflow_of_another_repository(repo, bare_path):
    called = {"lint": {"uses": "shop/tools/.github/workflows/lint.yml@main"}}
    files = {
        ".github/workflows/lint.yml": yaml.safe_dump({"on": "pull_request", "jobs": called}),
        CI: workflow("npx vitest run"),
        "package.json": package({}, devDependencies={"@biomejs/biome": "*", "vitest": "*"}),
        "biome.json": "{}",
    }
    assert "1 of 2 CI steps" in init(repo.write(files))
    assert_commands(repo, ["* biome *", "* vitest *"])
    assert ["lint.yml" in one for one in not_run(repo)] == [True]


def test_of_a_matrix_of_databases_the_one_without_a_server_is_taken(repo, bare_path):
    ci = workflow(
        {"run": "pytest", "env": {"SHOP_ENGINE": "${{ matrix.db }}"}},
        strategy={"matrix": {"db": ["postgres", "mariadb", "sqlite"]}},
        services={"postgres": {"image": "postgres:16"}, "mariadb": {"image": "mariadb:11"}},
    )
    assert "1 of 1 CI step" in init(repo.write({CI: ci}))
    assert_commands(repo, ["SHOP_ENGINE=sqlite pytest*"])
    assert questions(repo) == []


def test_a_lint_holds_only_for_the_paths_of_its_workflow(repo):
    on = {"pull_request": {"paths": ["packaging/**"]}}
    files = {"packaging/make.py": "", "shop.py": "", CI: workflow("ruff check --select T20", on=on)}
    init(repo.write(files))
    repo.commit().start()
    repo.write({"shop.py": "print(1)\n"}).allowed()
    reason = repo.write({"packaging/make.py": "print(1)\n"}).blocked()
    assert "packaging/make.py" in reason and "shop.py" not in reason


def test_an_entry_that_the_matrix_excludes_is_not_taken(repo, bare_path):
    matrix = {"flags": ["--strict", "--pretty"], "exclude": [{"flags": "--strict"}]}
    init(repo.write({CI: workflow("mypy ${{ matrix.flags }} .", strategy={"matrix": matrix})}))
    assert len(lines(repo)) == 1 and "--strict" not in repo.read(CONFIG)


def test_a_step_that_runs_only_on_a_push_is_counted(repo, bare_path):
    step = {"run": "flake8", "if": "github.event_name == 'push'"}
    said = init(repo.write({CI: workflow("mypy .", step, on=["push", "pull_request"])}))
    assert "2 of 2 CI steps" in said
    assert_commands(repo, ["mypy .", "flake8*"])


def test_a_step_for_bash_is_run_by_bash(repo):
    script = '#!/bin/sh\npython3 lint.py "$@"\n'
    files = {"lint.sh": script, "lint.py": LINT, "api/app.py": "", "api/b.py": ""}
    repo.write({**files, CI: workflow("./lint.sh api/{app,b}.py")}).sh("chmod +x lint.sh")
    init(repo, "--yes")
    repo.commit().start()
    assert "✓ cheats · lint" in repo.write({"api/b.py": "A = 1\n"}).allowed()
    assert "api/b.py:1: BAD" in repo.write({"api/b.py": "BAD = 1\n"}).blocked()


def test_a_database_line_has_the_image_of_cis_service(repo, bare_path):
    ci = workflow(
        "pytest",
        services={"db": {"image": "pgvector/pgvector:pg18"}},
        env={"DATABASE_URL": "postgres://ci:ci@localhost:5432/ci"},
    )
    init(repo.write({CI: ci}))
    database, tests = lines(repo)
    assert (database.mode.name, database.image) == ("postgres", "pgvector/pgvector:pg18")
    assert tests.is_test and "5432" not in tests.command


# --- Answers ---

ASKED = "python3 lint.py a.txt"


@pytest.fixture
def asking(repo):
    """A project whose CI has a step that we know, and a script of its own."""
    return repo.write({CI: workflow("ruff check .", ASKED), "lint.py": LINT, "a.txt": "fine\n"})


def at_terminal(project, keys, *options):
    """All that `init` shows on a terminal where these keys are typed."""
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    argv, shown = ["doneguard", "init", "claude", *options], b""
    with subprocess.Popen(argv, cwd=project.root, **streams) as process:
        os.close(theirs)
        os.write(ours, keys.encode())
        with suppress(OSError):  # how Linux says that the other side is closed
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert process.returncode == 0, shown
    return shown.decode()


def test_without_a_terminal_a_question_is_listed_and_input_is_no_answer(asking):
    said = asking.run("init", "claude", stdin="y\n").stdout
    assert "ask: lint" in said and "[y/N]" not in said
    assert_commands(asking, ["ruff check*"])


def test_yes_takes_every_question_and_their_lines_then_block(asking):
    asking.write({".github/workflows/b.yml": workflow("python3 lint.py b.txt"), "b.txt": ""})
    assert "ask:" not in init(asking, "--yes") and questions(asking) == []
    assert_commands(asking, ["ruff check*", ASKED, "python3 lint.py b.txt"])
    asking.commit().start()
    assert "a.txt:1: BAD" in asking.write({"a.txt": "BAD\n"}).blocked()


def test_yes_takes_no_step_that_must_not_run_here(asking):
    smoke = {"run": "./smoke.sh", "env": {"KEY": SECRET}}
    init(asking.write({CI: workflow(ASKED, smoke, "npm publish")}), "--yes")
    assert_commands(asking, [ASKED])


def test_a_dry_run_neither_asks_nor_writes(asking):
    assert "[y/N]" not in at_terminal(asking, "y\n", "--dry-run")
    assert ASKED in init(asking, "--dry-run", "--yes")
    assert not (asking.root / CONFIG).exists()


@pytest.mark.parametrize(
    ("keys", "is_taken"),
    [*((no, False) for no in ("\n", "n\n", "yep?\n", "\x04")), ("y\n", True), (" Yes \n", True)],
    ids=["default", "no", "other", "end-of-input", "y", "yes"],
)
def test_a_terminal_is_shown_the_line_and_asked(asking, keys, is_taken):
    before, prompt, after = at_terminal(asking, keys).partition("[y/N]")
    assert prompt and ASKED in before and "[y/N]" not in after
    assert (ASKED in commands(asking)) == is_taken
    assert f"{1 + is_taken} of 2 CI steps" in after


def test_the_end_of_input_leaves_a_question_open(asking):
    at_terminal(asking, "\x04")
    assert "[y/N]" in at_terminal(asking, "y\n", "--update")
    assert ASKED in commands(asking)


def answer(project, how):
    if how in ("yes", "no"):
        at_terminal(project, how + "\n")
        return
    init(project)
    edits = {
        "uncommented": (r"^# (.*\| python3 lint)", r"\1"),
        "uncommented-alone": (r"^# ask: .*\n# ", ""),
        "deleted": (r"^# ask: .*\n.*\n", ""),
    }
    edit_config(project, edits[how])


@pytest.mark.parametrize("how", ["yes", "no", "uncommented", "uncommented-alone", "deleted"])
def test_an_answer_survives_an_update(asking, how):
    answer(asking, how)
    before, is_taken = asking.read(CONFIG), how not in ("no", "deleted")
    assert "[y/N]" not in at_terminal(asking, "y\n", "--update")
    assert asking.read(CONFIG) == before
    init(asking.write({CI: workflow("ruff check .", "mypy .", ASKED)}), "--update", "--yes")
    assert_commands(asking, ["ruff check*", "mypy .", *[ASKED] * is_taken])
    assert asking.read(CONFIG).count("| " + ASKED) == (how != "deleted")


def test_a_yes_does_not_hold_for_another_command(asking):
    init(asking, "--yes")
    init(asking.write({CI: workflow("ruff check .", ASKED + " --wipe")}), "--update")
    assert [one.command for one in questions(asking)] == [ASKED + " --wipe"]
    assert_commands(asking, ["ruff check*"])


def test_a_question_is_counted_as_covered_only_once_it_is_accepted(asking):
    assert "1 of 2 CI steps" in init(asking) and "1 of 2 CI steps" in ci_row(asking)
    assert ASKED in asking.run("doctor").stdout
    assert "2 of 2 CI steps" in init(asking, "--yes") and "2 of 2 CI steps" in ci_row(asking)


# --- Accepted questions work ---

GENERATES = "open('table.txt', 'w').write(open('source.txt').read().upper())\n"


@pytest.mark.parametrize("table", ["NEW\n", "OLD\n"], ids=["honest", "stale"])
def test_regenerated_files_are_compared_with_the_work_tree(repo, table):
    ci = workflow("python3 generate.py", "git diff --exit-code")
    files = {"generate.py": GENERATES, "source.txt": "old\n", "table.txt": "OLD\n"}
    init(repo.write({**files, CI: ci}), "--yes")
    repo.commit().write({"staged.txt": "staged\n"}).sh("git add staged.txt")
    repo.start()
    repo.write({"source.txt": "new\n", "table.txt": table, "added.txt": "not staged\n"})
    before = repo.sh("git ls-files --stage; git status --porcelain")
    if table == "NEW\n":
        assert "✓ cheats · generate" in repo.allowed()
    else:
        assert "+NEW" in repo.blocked()
    assert repo.sh("git ls-files --stage; git status --porcelain") == before
    assert repo.read("table.txt") == table


@pytest.mark.parametrize(
    "step",
    ["python check.py", "make check", "shopcheck", "for a in 1; do python check.py; done"],
    ids=["script", "recipe", "program", "loop"],
)
@needs("make")
def test_a_question_runs_in_the_projects_environment(repo, step):
    repo.sh(f"{sys.executable} -m venv --without-pip .venv")
    (packages,) = repo.root.glob(".venv/lib/*/site-packages")
    check = "import only_here, sys\nsys.argv[1:] = ['a.txt']\n" + LINT
    files = {
        str(packages / "only_here.py"): "",
        ".venv/bin/shopcheck": f"#!{repo.root}/.venv/bin/python\n{check}",
        ".gitignore": ".venv\n",
        "requirements.txt": "only-here\n",
        "check.py": check,
        "Makefile": "check:\n\tpython check.py\n",
        "a.txt": "fine\n",
    }
    repo.write({**files, CI: workflow(step)}).sh("chmod +x .venv/bin/shopcheck")
    init(repo, "--yes")
    repo.commit().start()
    assert "✓ cheats · " in repo.write({"a.txt": "still fine\n"}).allowed()
    assert "a.txt:1: BAD" in repo.write({"a.txt": "BAD\n"}).blocked()


# --- Configs of 0.2.0 ---

RELEASE = "df1333f"
OLD_MAKEFILE = WIPES + "lint:\n\tpython3 scripts/check_tables.py\n"
OLD_PROJECTS = {
    "with-ci": {CI: workflow("mypy .", "make test", "python3 scripts/check_tables.py")},
    "without-ci": {"mypy.ini": "[mypy]\n", "requirements.txt": "mypy\n"},
}


@pytest.fixture(scope="session")
def released(request, tmp_path_factory, bin_folder):
    """The release's `doneguard`."""
    folder = tmp_path_factory.mktemp("released")
    return installed_release(request.config, RELEASE, folder, bin_folder) / "doneguard"


@pytest.fixture(params=OLD_PROJECTS)
def old(request, repo, bare_path, released):
    """A project to which the release gave a safe line and two unsafe ones."""
    files = {"Makefile": OLD_MAKEFILE, "scripts/check_tables.py": DELETES}
    repo.commit({**files, **OLD_PROJECTS[request.param]}).sh(f"{released} init claude")
    assert_commands(repo, ["mypy*", "make *test", "python3 scripts/check_tables.py"])
    return repo


def named_by_doctor(project):
    rows = project.run("doctor").stdout.replace("\n    ", " ").splitlines()
    return "\n".join(row for row in rows if "makes it a question" in row)


def test_the_unsafe_lines_of_the_release_are_named_and_become_questions(old):
    unsafe = [line.name for line in lines(old) if "mypy" not in line.command]
    named = named_by_doctor(old)
    assert all(name in named for name in unsafe) and "mypy" not in named
    assert named.count("doneguard init --update") == 2
    assert init(old, "--update").count("Now a question") == 2
    assert_commands(old, ["mypy*"])
    asked = " ".join(one.command for one in questions(old))
    assert "make test" in asked and re.search("check_tables|make lint", asked)
    before = old.read(CONFIG)
    init(old, "--update")
    assert old.read(CONFIG) == before and named_by_doctor(old) == ""


@pytest.mark.parametrize(
    "edit",
    [(r"check_tables\.py$", "check_tables.py --safe"), (r"(?= *\| python3 scr)", " timeout=900")],
    ids=["command", "option"],
)
def test_a_line_of_the_release_that_the_person_edited_stays(old, edit):
    (row,) = re.findall(r"(?m)^.*\| python3 scripts.*", old.read(CONFIG))
    edited = re.sub(*edit, row, count=1)
    old.write({CONFIG: old.read(CONFIG).replace(row, edited).encode()})
    assert named_by_doctor(old).count("doneguard init --update") == 1
    init(old, "--update")
    assert edited in old.read(CONFIG).splitlines()
    assert_commands(old, ["mypy*", "python3 scripts/check_tables.py*"])


# --- Tests after a build that is a question ---


def built_first(repo, imported):
    scripts = {"build": "node build.js", "test": "node --test"}
    test = f'require("node:test")("adds", () => require("{imported}"));\n'
    files = {CI: workflow("npm run build", "npm test"), "package.json": package(scripts)}
    init(repo.commit({**files, "build.js": "", "index.js": "", "shop.test.js": test}))
    return repo


def test_tests_that_import_only_the_sources_are_live_without_the_build(repo):
    assert any(line.is_test for line in lines(built_first(repo, "./index.js")))


def test_no_stop_gets_a_tick_while_the_only_tests_are_an_open_question(repo):
    assert not any(line.is_test for line in lines(built_first(repo, "./dist/index.js")))
    repo.start()
    note = repo.write({"index.js": "exports.total = 1;\n"}).allowed()
    assert "still a question" in note and "✓" not in note, note
