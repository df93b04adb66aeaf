"""The options and exit codes of `check`, the git hook, and the command line itself."""

import os
import shutil
import subprocess
import sys

import pytest
from conftest import LINT, ROOT

import doneguard

CONFIG = ".doneguard.conf"
LINE = "*.txt | . | files name=lint | python3 lint.py\n"


@pytest.fixture
def busy(repo):
    """A branch with one file in each state, and a main that has moved on."""
    repo.commit(
        {
            CONFIG: "*.txt | . | files | echo\n",
            ".gitignore": "ignored.txt\n",
            "base.txt": "",
            "sub/edit.txt": "",
        }
    )
    repo.sh(
        "git branch topic && : > later.txt && git add . && git commit -qm later && "
        "git switch -q topic"
    )
    repo.commit({"done.txt": ""}).write(
        {"staged.txt": "", "sub/edit.txt": "x", "sub/new.txt": "", "ignored.txt": ""}
    )
    repo.sh("git add staged.txt")
    return repo


def commit(project, options="", cwd="."):
    return subprocess.run(
        f"git commit -m work {options}", shell=True, cwd=project.root / cwd, capture_output=True
    )


@pytest.mark.parametrize(
    ("args", "cwd", "files"),
    [
        ([], ".", "staged.txt sub/edit.txt sub/new.txt"),
        (["--no-cache"], "sub", "staged.txt sub/edit.txt sub/new.txt"),
        (["--staged"], ".", "staged.txt"),
        (["--base", "main"], ".", "done.txt staged.txt sub/edit.txt sub/new.txt"),
        (["--all"], "sub", "base.txt done.txt staged.txt sub/edit.txt sub/new.txt"),
        (["../base.txt", "new.txt"], "sub", "base.txt sub/new.txt"),
        (["sub/"], ".", "sub/edit.txt sub/new.txt"),
    ],
)
def test_the_options_choose_the_files(busy, args, cwd, files):
    assert busy.check(*args, cwd=cwd)["echo"]["output"] == files


@pytest.mark.parametrize(
    ("command", "verdict", "status", "codes"),
    [
        ("true", "pass", "passed", (0, 0)),
        ("exit 3", "fail", "failed", (1, 1)),
        ("nope", "inconclusive", "skipped", (0, 1)),
    ],
)
def test_the_verdict_and_the_exit_codes_without_and_with_strict(
    folder, command, verdict, status, codes
):
    result = folder.write(
        {CONFIG: f"*.txt | . | command name=c | {command}\n", "a.txt": ""}
    ).check()
    assert (result["verdict"], result["c"]["status"]) == (verdict, status)
    assert (result["code"], folder.run("check", "--strict").returncode) == codes


def test_the_json_has_the_documented_keys(linted):
    result = linted.write({"a.txt": "BAD\n"}).check()
    assert {
        "schema_version": 1,
        "verdict": "fail",
        "files": ["a.txt"],
        "shortcuts": [],
    }.items() <= result.items()
    types = {
        "name": str,
        "status": str,
        "seconds": float,
        "cached": bool,
        "reason": str,
        "output": str,
    }
    assert {key: type(result["checks"][0][key]) for key in types} == types


def test_a_clean_tree_is_not_shown_as_passed(linted):
    done = linted.run("check")
    assert done.returncode == 0 and "--all" in done.stdout and "✓" not in done.stdout


def test_only_runs_the_named_checks(folder):
    folder.write({CONFIG: "".join(f"* | . | command name={name} | true\n" for name in "abc")})
    assert [check["name"] for check in folder.check("--only", "c", "--only", "a")["checks"]] == [
        "a",
        "c",
    ]


@pytest.mark.parametrize(
    ("args", "code"), [([], 1), (["--staged", "--strict"], 0), (["--base", "main"], 0)]
)
def test_an_old_failure_fails_only_a_plain_check_and_is_always_listed(linted, args, code):
    linted.commit({"a.txt": "BAD\n"}).write({"a.txt": "new\nBAD\n"}).sh("git add a.txt")
    done = linted.run("check", *args)
    assert done.returncode == code and "a.txt:2: BAD" in done.stdout and "✓" not in done.stdout


def test_staged_says_which_files_differ_on_disk(linted):
    linted.write({"a.txt": "staged\n", "c.txt": "staged\n"}).sh("git add .")
    text = linted.write({"a.txt": "edited\n", "b.txt": "BAD\n"}).run("check", "--staged").stdout
    assert "differ on disk: a.txt, b.txt\n" in text and "BAD" not in text


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ([], "usage:"),
        (["check", "--frobnicate"], "--frobnicate"),
        (["check", "--staged", "--all"], "choose one"),
        (["check", "--base", "nowhere"], "'nowhere'"),
        (["check", "--only", "lnit"], "Did you mean 'lint'?"),
        (["check", "absent.txt"], "absent.txt"),
        (["report", "../home/.gitconfig"], "not a file of the project"),
        (["init", "gti"], "Did you mean 'git'?"),
    ],
)
def test_a_usage_error_exits_with_2_and_is_told_on_stderr(linted, args, cause):
    done = linted.run(*args)
    assert (done.returncode, done.stdout) == (2, "") and cause in done.stderr


@pytest.mark.parametrize(
    "args", [["check", "--staged"], ["check", "--base", "main"], ["init", "git"]]
)
def test_what_needs_a_repository_says_so(folder, args):
    done = folder.write({CONFIG: LINE}).run(*args)
    assert done.returncode == 2 and "git repository" in done.stderr


def test_base_in_a_shallow_clone_says_how_to_deepen_it(linted):
    linted.commit().sh('git clone -q --depth 1 "file://$PWD" ../shallow')
    done = linted.run("check", "--base", "HEAD~1", cwd="../shallow")
    assert done.returncode == 2 and "--unshallow" in done.stderr


def test_check_works_where_no_state_can_be_written(linted, tmp_path):
    env = {"XDG_STATE_HOME": str(linted.root / "lint.py"), "TMPDIR": str(tmp_path)}
    (tmp_path / f"doneguard-state-{os.getuid()}").write_text("in the way")
    assert "a.txt:1: BAD" in linted.write({"a.txt": "BAD\n"}).check(env=env)["lint"]["output"]


def test_a_check_that_calls_doneguard_again_does_not_recurse(folder):
    assert (
        folder.write({CONFIG: "* | . | command name=c | doneguard check\n"}).check()["c"]["status"]
        == "skipped"
    )


@pytest.mark.parametrize(
    "args", [["verify", "--frobnicate"], ["start", "--agent", "nobody"], ["hook"]]
)
def test_a_hook_with_a_bad_flag_exits_with_0_and_tells_the_person(linted, args):
    assert "--help" in linted.hook(*args)["systemMessage"]


def test_the_version_is_the_same_installed_or_run_as_a_file(folder):
    direct = subprocess.check_output(
        [sys.executable, ROOT / "doneguard.py", "--version"], text=True
    )
    assert folder.run("--version").stdout == direct == f"doneguard {doneguard.__version__}\n"


# The git hook


@pytest.mark.parametrize(
    ("setting", "folder_of_hooks"),
    [("", ".git/hooks"), (".githooks", ".githooks"), ("~/hooks", "../home/hooks")],
)
def test_the_git_hook_refuses_a_bad_commit_and_is_where_git_looks(linted, setting, folder_of_hooks):
    linted.sh(f"git config core.hooksPath '{setting}'" if setting else ":")
    assert linted.run("init", "git").returncode == 0
    assert "doneguard check" in linted.read(f"{folder_of_hooks}/pre-commit")
    refused = commit(linted.write({"a.txt": "BAD\n"}), "-a")
    assert refused.returncode == 1 and b"a.txt:1: BAD" in refused.stderr
    assert commit(linted.write({"b.txt": "good\n"}), "b.txt").returncode == 0


def test_a_hook_that_all_repositories_share_leaves_the_others_alone(linted):
    linted.sh("git config --global core.hooksPath '~/hooks' && git init -q ../other")
    linted.run("init", "git")
    assert commit(linted, "--allow-empty", cwd="../other").returncode == 0


def test_the_git_hook_lets_a_branch_without_a_config_commit(linted):
    linted.run("init", "git")
    linted.sh("git switch -q --orphan pages")
    assert commit(linted, "--allow-empty").returncode == 0


def test_the_git_hook_checks_a_linked_work_tree_that_borrows_its_config(repo):
    repo.commit({"lint.py": LINT, "a.txt": ""}).write({CONFIG: LINE}).run("init", "git")
    repo.sh("git worktree add -q ../linked && echo BAD > ../linked/a.txt")
    assert b"a.txt:1: BAD" in commit(repo, "-a", cwd="../linked").stderr


@pytest.mark.parametrize("project", [".", "web app"])
def test_the_git_hook_checks_a_first_commit_wherever_the_project_is(repo, project):
    repo.write(
        {f"{project}/{CONFIG}": LINE, f"{project}/lint.py": LINT, f"{project}/a.txt": "BAD\n"}
    ).sh("git add .")
    repo.run("init", "git", cwd=project)
    refused = commit(repo)
    assert refused.returncode == 1 and b"a.txt:1: BAD" in refused.stderr


def test_another_hook_is_neither_overwritten_nor_removed(linted):
    theirs = "#!/bin/sh\nexec make lint\n"
    done = linted.write({".git/hooks/pre-commit": theirs}).run("init", "git")
    assert done.returncode == 2 and "doneguard check --staged" in done.stderr
    linted.run("uninstall", "git")
    assert linted.read(".git/hooks/pre-commit") == theirs


def test_a_second_init_changes_nothing_and_uninstall_removes_the_hook(linted):
    linted.run("init", "git")
    hook = linted.read(".git/hooks/pre-commit")
    assert (
        linted.run("init", "git").returncode == 0 and linted.read(".git/hooks/pre-commit") == hook
    )
    assert (
        linted.run("uninstall", "git").returncode == 0
        and not (linted.root / ".git/hooks/pre-commit").exists()
    )
    assert not (linted.root / ".git/doneguard-path").exists()


def commit_from_an_editor(project):
    """The command for a commit whose PATH has neither doneguard nor the checks' tools."""
    project.sh("mkdir ../bin")
    for name in ("git", "cat"):
        (project.root / "../bin" / name).symlink_to(shutil.which(name))
    return f"PATH='{project.root.parent}/bin' git commit -am work 2>&1"


@pytest.mark.parametrize("place", [".", "../linked"])
def test_the_git_hook_works_from_an_editor_whose_path_lacks_doneguard(linted, place):
    linted.sh("git worktree add -q ../linked")
    linted.run("init", "git")
    command = commit_from_an_editor(linted.write({f"{place}/a.txt": "BAD\n"}))
    assert "a.txt:1: BAD" in linted.sh(f"cd {place} && ! {command}")


def test_a_commit_is_allowed_with_a_warning_when_doneguard_is_gone(linted, bin_folder, tmp_path):
    own = shutil.copytree(bin_folder, tmp_path / "installed")
    path = os.environ["PATH"].replace(str(bin_folder), str(own))
    linted.run("init", "git", env={"PATH": path})
    shutil.rmtree(own)
    assert "not checked" in linted.sh(commit_from_an_editor(linted.write({"a.txt": "BAD\n"})))


@pytest.mark.parametrize("place", [".", "../linked"])
def test_a_check_that_calls_git_during_a_commit_does_not_reach_the_real_repository(repo, place):
    fixture = (
        "mkdir ../fixture && cd ../fixture && git init -q && : > stray && git add -A && "
        "git commit -qm stray"
    )
    repo.commit({CONFIG: f"*.txt | . | command name=suite | {fixture}\n", "a.txt": ""}, "first")
    repo.sh("git worktree add -q ../linked")
    repo.run("init", "git", cwd=place)
    settings = repo.read(".git/config")
    assert commit(repo.write({f"{place}/a.txt": "edited\n"}), "-a", cwd=place).returncode == 0
    assert (
        repo.sh("git -C ../fixture ls-files") == "stray\n" and repo.read(".git/config") == settings
    )
    assert repo.sh(
        f"cd {place} && git log --format=%s && git ls-files && git status -s"
    ).split() == [
        *("work", "first"),
        *(CONFIG, "a.txt"),
    ]


@pytest.mark.parametrize("entry", ["doneguard check --staged", "black"])
def test_a_hook_of_the_pre_commit_framework_is_left_alone(linted, entry):
    hook = "#!/bin/sh\n# File generated by pre-commit: https://pre-commit.com\n"
    linted.write({".git/hooks/pre-commit": hook, ".pre-commit-config.yaml": f"entry: {entry}\n"})
    done = linted.run("init", "git")
    assert linted.read(".git/hooks/pre-commit") == hook
    beside = linted.root / ".git/hooks/pre-commit.legacy"
    assert (done.returncode, beside.exists()) == (0, entry == "black")
