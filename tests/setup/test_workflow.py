"""Pull requests: annotations, the label, and the workflow that `init github` writes."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from conftest import MODULES, ROOT, Project

from doneguard import __version__

needs = pytest.mark.needs

WORKFLOW = ".github/workflows/doneguard.yml"
ACTIONS = {"GITHUB_ACTIONS": "true"}
LINES = "* | . | cheats | -\n*.txt | . | files name=lint | python3 lint.py\n"


@pytest.fixture
def branch(linted):
    linted.commit({".doneguard.conf": LINES}).sh("git checkout -qb work")
    return linted


def report(project, **options):
    return project.run("report", "--strict", "--base", "main", **options)


def test_errors_and_shortcuts_become_annotations_and_stay_out_of_the_report(branch):
    branch.commit({"a,b.txt": "fine\n100% BAD\n", "c.py": "\n\nx = f()  # type: ignore\n"})
    done = report(branch, env=ACTIONS)
    shortcut, error = done.stderr.splitlines()
    assert shortcut.startswith("::error file=c.py,line=3,title=doneguard ignores::")
    assert error == "::error file=a%2Cb.txt,line=2,title=doneguard lint::a,b.txt:2: 100%25 BAD"
    assert (
        done.returncode == 1
        and done.stdout.startswith("## doneguard: fail")
        and "::error" not in done.stdout
    )
    assert report(branch).stderr == ""


def test_an_annotation_names_its_file_from_the_top_of_the_repository(linted):
    linted.sh("mkdir app && git mv .doneguard.conf lint.py a.txt app && git commit -qm move")
    done = linted.write({"app/a.txt": "BAD\n"}).run("check", "--json", cwd="app", env=ACTIONS)
    assert (
        done.stderr.startswith("::error file=app/a.txt,line=1,")
        and json.loads(done.stdout)["verdict"] == "fail"
    )


def test_thousands_of_errors_give_a_report_and_annotations_within_the_limits(branch):
    done = report(branch.commit({"a.txt": "BAD ##[é\n" * 9000}), env=ACTIONS)
    assert len(done.stdout) < 65_536 and len(done.stderr.splitlines()) == 10
    assert done.stderr.endswith("more are in the job's summary.\n")


@pytest.mark.parametrize(
    "config", ["# nothing\n", LINES.replace("*.txt", "b.txt"), LINES.replace(".py", ".py || true")]
)
def test_a_pull_request_that_weakens_the_config_is_reported(branch, config):
    done = report(branch.commit({".doneguard.conf": config}))
    assert done.returncode == 1 and "'lint' is removed or weakened" in done.stdout


@pytest.mark.parametrize(
    "label, text, code",
    [("doneguard: allow", "good", 0), ("bug", "good", 1), ("doneguard: allow", "BAD", 1)],
)
def test_the_label_turns_shortcuts_into_notes_and_excuses_no_failure(
    branch, tmp_path, label, text, code
):
    (tmp_path / "event.json").write_text(
        json.dumps({"pull_request": {"labels": [{"name": label}]}})
    )
    branch.commit({"a.txt": text, "c.py": "x = f()  # type: ignore\n"})
    done = report(branch, env={**ACTIONS, "GITHUB_EVENT_PATH": str(tmp_path / "event.json")})
    assert done.returncode == code and "c.py:1" in done.stdout
    assert ("::notice file=c.py" in done.stderr) == (label != "bug")


@pytest.mark.parametrize(
    "runner, head",
    [
        pytest.param(
            "vitest run", 'import { test, expect } from "vitest"', marks=needs("npm:vitest")
        ),
        pytest.param("jest", "", marks=needs("npm:jest")),
    ],
)
def test_a_failing_test_is_annotated_at_its_line_and_writes_no_summary(repo, home, runner, head):
    repo.with_node_modules().commit(
        {".doneguard.conf": f"* | . | tests | npx --no -- {runner}\n", "package.json": "{}"}
    )
    repo.write({"a.test.js": f'{head}\n\ntest("one", () => {{\n  expect(1).toBe(2)\n}})\n'})
    done = repo.run("report", env={**ACTIONS, "GITHUB_STEP_SUMMARY": str(home / "summary")})
    assert done.stderr.startswith("::error file=a.test.js,line=4,")
    assert not (home / "summary").exists()


def test_a_shallow_clone_with_no_merge_base_names_fetch_depth(branch, tmp_path):
    branch.commit({"a.txt": "good\n"}).sh(
        f"git clone -q --depth 1 --no-single-branch file://$PWD {tmp_path}/clone"
    )
    done = Project(tmp_path / "clone").run("report", "--base", "origin/main")
    assert (
        (done.returncode, done.stdout) == (2, "")
        and "no merge base" in done.stderr
        and "fetch-depth" in done.stderr
    )


@pytest.mark.parametrize(
    "origin, source",
    [
        (None, f"doneguard=={__version__}"),
        (
            {"url": "https://me:pw@git.test/dg", "vcs_info": {"commit_id": "abc"}},
            "git+https://git.test/dg@abc",
        ),
        (
            {"url": "ssh://git@git.test/dg", "vcs_info": {"commit_id": "abc"}},
            "git+ssh://git@git.test/dg@abc",
        ),
        ({"url": "https://files.test/dg.whl", "archive_info": {}}, "https://files.test/dg.whl"),
        (
            {"url": "file:///home/me/dg", "dir_info": {}},
            "git+https://example.com/REPLACE-ME/doneguard.git # PLACEHOLDER",
        ),
    ],
)
def test_the_workflow_installs_doneguard_from_where_this_copy_came(
    linted, tmp_path, origin, source
):
    site = Project(tmp_path / "site")
    records = {"METADATA": "", **({"direct_url.json": json.dumps(origin)} if origin else {})}
    site.write(
        {f"doneguard-{__version__}.dist-info/{name}": text for name, text in records.items()}
    )
    said = linted.sh(
        f"{sys.executable} {shutil.copy(ROOT / 'doneguard.py', site.root)} init github"
    )
    assert f"pipx install {source}" in linted.read(WORKFLOW)
    assert ("local path" in said) == ("PLACEHOLDER" in source)


STACKS = {
    "package.json": '{"devDependencies": {"@playwright/test": "1"}}',
    "playwright.config.ts": "",
    "pnpm-lock.yaml": "",
    "api/requirements.txt": "",
    "tool/uv.lock": "",
    ".doneguard.conf": "*.py | api | files | ruff check\n*.py | tool | files | uv run ruff check\n",
}


@needs("actionlint")
@pytest.mark.parametrize("folder_name", [".", "my app"])
def test_the_workflow_passes_actionlint(repo, folder_name):
    repo.commit({f"{folder_name}/{name}": text for name, text in STACKS.items()}).run(
        "init", "github", cwd=folder_name
    )
    text = repo.read(WORKFLOW)
    assert all(
        step in text for step in ("pnpm install", "playwright install", "pip install -r", "uv sync")
    )
    assert re.search(
        r"(?s)upload-artifact.*if: always.*\.doneguard/evidence.*include-hidden-files: true", text
    )
    assert repo.sh(f"actionlint {WORKFLOW}") == ""


def test_each_package_that_is_no_workspace_member_gets_its_dependencies(repo):
    config = "*.ts | @package.json | filter | npx --no -- tsc\n"
    repo.commit(
        {
            ".doneguard.conf": config,
            "web/package.json": "{}",
            "web/package-lock.json": "{}",
            "web/a.ts": "",
        }
    )
    repo.run("init", "github")
    assert re.search(r'working-directory: "web"\s+run: \|\s+npm ci', repo.read(WORKFLOW))


def test_init_says_that_a_receipt_line_can_not_pass_on_a_runner_without_a_capture(repo):
    done = repo.commit({".doneguard.conf": "* | . | receipt | smoke\n"}).run("init", "github")
    assert "doneguard capture --label smoke" in done.stdout


def run_steps(clone, temporary, base="main"):
    """Run each `run` step as a runner does, on a machine with only Python, Node and pipx.

    Returns the last exit code and the job summary.
    """
    machine, home = temporary / "machine", Path.home()
    (machine / "bin").mkdir(parents=True)
    for name in filter(shutil.which, ("doneguard", "pipx", "node", "npm", "npx")):
        (machine / "bin" / name).symlink_to(shutil.which(name))
    (machine / "bin/python3").symlink_to(os.path.realpath(sys.executable))
    files = {"GITHUB_STEP_SUMMARY": machine / "summary", "GITHUB_PATH": machine / "path"}
    env = {key: value for key, value in os.environ.items() if re.search("CERT|_CA_|PROXY", key)}
    env.update(ACTIONS, **files, BASE=base, HOME=home, CI="true", NPM_CONFIG_PREFIX=machine)
    files["GITHUB_PATH"].write_text(f"/bin\n/usr/bin\n{machine}/bin\n{home}/.local/bin\n")
    (job,) = yaml.safe_load(clone.read(WORKFLOW))["jobs"].values()
    # doneguard itself is on PATH already, and its source here is a placeholder.
    for step in (one for one in job["steps"] if one.get("name") != "Install doneguard"):
        env["PATH"] = ":".join(reversed(files["GITHUB_PATH"].read_text().splitlines()))
        if "run" in step:
            folder, argv = clone.root / step["working-directory"], ["bash", "-ec", step["run"]]
            done = subprocess.run(argv, cwd=folder, env=env, capture_output=True, text=True)
            assert done.returncode == 0 or "BASE" in step["run"], (step, done.stdout, done.stderr)
    return done.returncode, files["GITHUB_STEP_SUMMARY"].read_text("utf-8")


JS_APP = {
    ".gitignore": "node_modules\n",
    "package.json": '{"scripts": {"test": "uvu tests"}, "devDependencies": {"uvu": "0.5.6"}}',
    "tests/cart.js": 'const { test } = require("uvu")\ntest("total", () => {})\ntest.run()\n',
}
PY_APP = {
    ".gitignore": "venv\n.venv\n__pycache__\n",
    "cart.py": "TOTAL = 45\n",
    "test_cart.py": "import cart\n\n\ndef test_total():\n    assert cart.TOTAL == 45\n",
}
PROJECT = '[project]\nname = "shop"\nversion = "1"\nrequires-python = ">=3.10"\n'
OWN_CI = """\
on: pull_request
jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - run: pip install -r ci/pins.txt
      - run: pytest
"""
# What each manager needs, the project's files, and how its owner has installed it.
MANAGED = {
    "npm": ("npm", JS_APP, "npm install"),
    "pnpm": ("npm:pnpm", JS_APP, f"{MODULES}/.bin/pnpm install"),
    "pip": (
        "py:uv",
        {**PY_APP, "requirements.txt": ""},
        "uv venv venv && uv pip install --python venv pytest",
    ),
    "pip-with-its-own-steps": (
        "py:uv",
        {
            **PY_APP,
            "cart.py": "import six\n\nTOTAL = 45\n",
            "ci/pins.txt": "pytest\nsix\n",
            ".github/workflows/ci.yml": OWN_CI,
        },
        "uv venv && uv pip install -r ci/pins.txt",
    ),
    "uv": (
        "py:uv",
        {**PY_APP, "pyproject.toml": PROJECT + '[dependency-groups]\ntest = ["pytest"]\n'},
        "uv sync --group test",
    ),
    "poetry": (
        "py:poetry",
        {
            **PY_APP,
            "pyproject.toml": PROJECT + "[tool.poetry]\npackage-mode = false\n"
            '[tool.poetry.group.dev.dependencies]\npytest = "*"\n',
        },
        "poetry install",
    ),
}


@needs("bash", "py:pipx")
@pytest.mark.parametrize(
    "files, install",
    [pytest.param(*row[1:], id=name, marks=needs(row[0])) for name, row in MANAGED.items()],
)
def test_the_first_run_on_a_new_machine_is_green(repo, tmp_path, monkeypatch, files, install):
    repo.write(files).sh(install)
    assert repo.commit().run("init", "github").returncode == 0
    repo.commit().sh(f"git clone -q . {tmp_path}/clone")
    monkeypatch.setenv("HOME", str(Project(tmp_path / "new-home").root))
    code, summary = run_steps(Project(tmp_path / "clone"), tmp_path, base="")
    assert code == 0 and re.search(r"(pytest|uvu).*✓ (1 )?passed", summary), summary


@needs("bash", "npm")
@pytest.mark.parametrize(
    "text, code, shown", [("good\n", 0, "✓ passed"), ("BAD\n", 1, "a.txt:1: BAD")]
)
def test_the_steps_of_the_workflow_check_a_pull_request(linted, tmp_path, text, code, shown):
    linted.write(
        {
            "package.json": '{"dependencies": {"tool": "file:tool"}}',
            "tool/package.json": '{"name": "tool"}',
        }
    )
    linted.write(
        {".doneguard.conf": "*.txt | . | files name=lint | python3 node_modules/tool/lint.py\n"}
    )
    linted.sh("mv lint.py tool && mkdir app && mv *.txt package.json tool .doneguard.conf app")
    linted.run("init", "github", cwd="app")
    linted.commit().sh("git checkout -qb work")
    linted.commit({"app/a.txt": text}).sh(
        f"git clone -q . {tmp_path}/clone && git -C {tmp_path}/clone checkout -q -d"
    )
    result = run_steps(Project(tmp_path / "clone"), tmp_path)
    assert result[0] == code and shown in result[1]


@pytest.mark.parametrize("path, before", [(".github/CODEOWNERS", None), ("CODEOWNERS", "* @all\n")])
def test_an_owner_gets_the_config_and_the_workflow_and_uninstall_takes_both_back(
    linted, path, before
):
    linted.commit({path: before} if before else {})
    for owner in ("@first", "@shop/core", "@shop/core"):
        assert linted.run("init", "github", "--owner", owner).returncode == 0
    rules = [line for line in linted.read(path).splitlines() if line.startswith("/")]
    assert rules == ["/.doneguard.conf @shop/core", f"/{WORKFLOW} @shop/core"]
    linted.run("uninstall", "github")
    assert linted.sh("git status --short") == ""


@pytest.mark.parametrize("args", ["github --owner me", "claude --owner @me"])
def test_a_wrong_owner_is_refused(linted, args):
    done = linted.run("init", *args.split())
    assert (
        done.returncode == 2 and "--owner" in done.stderr and linted.sh("git status --short") == ""
    )


def test_an_edited_workflow_is_neither_overwritten_nor_removed(linted):
    linted.run("init", "github")
    edited = linted.read(WORKFLOW).replace("ubuntu-latest", "self-hosted")
    linted.write({WORKFLOW: edited})
    for command in ("init", "uninstall"):
        assert linted.run(command, "github").returncode == 0 and linted.read(WORKFLOW) == edited


def test_a_second_project_of_a_repository_does_not_take_the_first_ones_workflow(repo):
    repo.commit({f"{name}/.doneguard.conf": "* | . | command | true\n" for name in ("api", "web")})
    for name in ("api", "web"):
        repo.run("init", "github", cwd=name)
    repo.run("uninstall", cwd="web")
    (workflow,) = (repo.root / ".github/workflows").iterdir()
    assert 'working-directory: "api"' in workflow.read_text()
