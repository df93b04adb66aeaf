"""Checks leave dependencies alone, show no part of a secret and store little.

Every secret here is made up.
"""

import os
import sysconfig

import pytest
from conditions import BAD, CONFIG, LINE, MB, wait_until_idle
from conftest import LINT, state

needs = pytest.mark.needs

TOKEN = "q7Zk2Vw9Xr4Tn8Bm3Lp6Hs1Jd5Fg0YcA"
TEST = """
    import unittest, shop
    class Shop(unittest.TestCase):
        def test_total(self):
            self.assertEqual(shop.TOTAL, 1)
"""


# Dependencies and ignored files


def test_a_copy_does_not_write_through_a_link_to_a_file_elsewhere(repo):
    line = "* | . | filter name=env copy=yes | grep -q mine .env && echo sample > .env\n"
    repo.commit({CONFIG: line, ".gitignore": ".env\n", "../shared.env": "mine\n"})
    repo.sh("ln -s ../shared.env .env")
    assert repo.check("--all")["env"]["status"] == "passed" and repo.read(".env") == "mine\n"


def test_no_temporary_folder_is_left_where_the_path_has_few_programs(repo, bare_path, tmp_path):
    (tmp_path / "temp").mkdir()
    repo.commit({CONFIG: "* | . | filter name=idle copy=yes | true\n"})
    assert repo.check("--all", env={"TMPDIR": str(tmp_path / "temp")})["code"] == 0
    assert os.listdir(tmp_path / "temp") == []


@needs("py:flit_core", "py:pip")
def test_a_line_that_installs_the_project_does_not_point_its_environment_at_the_copy(repo):
    install = ".venv/bin/pip install -q --no-index --no-build-isolation -e ."
    tests = ".venv/bin/python -m unittest {tests}"
    repo.sh("python3 -m venv --without-pip .venv")
    site = repo.sh("echo .venv/lib/*/site-packages").strip()
    files = {
        CONFIG: f"*.py | . | tests name=unit | {install} && {tests}\n",
        ".gitignore": ".venv\n__pycache__\n",
        ".venv/bin/pip": f"#!{repo.root}/.venv/bin/python\nimport sys\n"
        "from pip._internal.cli.main import main\nsys.exit(main())\n",
        f"{site}/tools.pth": sysconfig.get_path("purelib"),
        "pyproject.toml": '[project]\nname = "shop"\nversion = "1"\ndescription = ""\n'
        '[build-system]\nrequires = []\nbuild-backend = "flit_core.buildapi"\n',
        "src/shop/__init__.py": "TOTAL = 1\n",
        "test_shop.py": TEST,
    }
    repo.commit(files).sh("chmod +x .venv/bin/pip")
    check = repo.write({"src/shop/__init__.py": "TOTAL = 22\n"}).check("--base", "HEAD")["unit"]
    assert check["status"] == "failed" and "test_total" in check["output"], check
    found = repo.sh(".venv/bin/python -c 'import shop; print(shop.__file__)'")
    assert found.startswith(str(repo.root))


@pytest.mark.parametrize(
    "path, writer",
    [
        ("node_modules/client/index.js", "a script"),
        (".venv/lib/client.py", "a line above"),
    ],
)
def test_a_run_on_the_old_state_does_not_write_to_the_ignored_files_of_the_project(
    repo, path, writer
):
    tests = "python3 -B -m unittest"
    config = {
        "a script": "*.py | . | tests name=unit | sh test.sh\n",
        "a line above": f"*.py | . | command | sh gen.sh\n*.py | . | tests name=unit | {tests}\n",
    }
    files = {
        CONFIG: config[writer],
        ".gitignore": path.split("/")[0],
        "gen.sh": f"cat shop.py > {path}\n",
        "test.sh": f"sh gen.sh; {tests}\n",
        "shop.py": "TOTAL = 1\n",
        "test_shop.py": TEST,
        path: "TOTAL = 1\n",
    }
    repo.commit(files).start()
    assert "test_total" in repo.write({"shop.py": "TOTAL = 22\n"}).blocked()
    assert repo.read(path) == "TOTAL = 22\n"


def test_a_test_that_uses_git_in_the_copy_leaves_the_repository_alone(repo):
    uses_git = (
        "import os\nif os.getcwd() != '{}':\n"
        "    os.system('git add -A; git commit -qm x --allow-empty; git tag x; git config a.b c')\n"
    )
    files = {
        CONFIG: "*.py | . | tests name=unit | python3 -B -m unittest\n",
        "shop.py": uses_git.format(repo.root) + "TOTAL = 1\n",
        "test_shop.py": TEST,
    }
    repo.commit(files).write({"shop.py": "TOTAL = 22\n"})
    survey = "git for-each-ref; git ls-files -s; git count-objects; cat .git/config; ls .git"
    before = repo.sh(survey)
    assert repo.check()["verdict"] == "fail"
    assert repo.sh(survey) == before


# Secrets


def pieces(text):
    """The runs of eight characters of the token that this text holds."""
    runs = (TOKEN[start : start + 8] for start in range(len(TOKEN) - 7))
    return [run for run in runs if run in text]


def stored(project):
    paths = [*state().rglob("*"), *(project.root / ".doneguard").rglob("*")]
    return "".join(path.read_text("latin-1") for path in paths if path.is_file())


def test_a_secret_that_pytest_shortens_reaches_no_message(repo):
    test = "import os\ndef test_total():\n    assert os.environ['API_TOKEN'] == 'expected'\n"
    env = {"API_TOKEN": TOKEN}
    line = "*.py | . | tests name=unit | python3 -B -m pytest --disable-plugin-autoload {tests}\n"
    repo.commit({CONFIG: line, "shop.py": ""}).start(env=env)
    reason = repo.write({"test_shop.py": test}).blocked(env=env)
    assert "test_total" in reason and pieces(reason) == []
    assert pieces(stored(repo)) == []


CUTS = (
    'print("a.txt:1: refused", t[:8], t[-8:], "<" + t[9:20] + "...", "x" + t[3:14] + "y")\n'
    'print("a.txt:2: refused", t[:5] + "\\x1b[7m" + t[5:10] + "\\x1b[0m" + t[10:15])\n'
)


@pytest.mark.parametrize("source", ["DATABASE_URL", ".env.local"])
def test_no_part_of_a_known_secret_is_in_any_output(repo, home, source):
    (home / "value").write_text(TOKEN)
    env = {} if ".env" in source else {source: f"postgres://app:{TOKEN}@localhost/app"}
    files = {
        CONFIG: "*.txt | . | files name=leak | python3 leak.py\n",
        ".gitignore": ".env*\n",
        "leak.py": f"t = open('{home}/value').read()\n{CUTS}raise SystemExit(1)\n",
        **({} if env else {source: f'export API_TOKEN="{TOKEN}"\n'}),
    }
    repo.commit(files).start(env=env)
    texts = [repo.write(BAD).blocked(env=env)]
    for command in (["check", "--json"], ["report"], ["capture", "--", "python3", "leak.py"]):
        done = repo.run(*command, env=env)
        texts.append(done.stdout + done.stderr)
    assert all("refused" in text for text in texts)
    assert [pieces(text) for text in [*texts, stored(repo)]] == [[]] * 5


@pytest.mark.parametrize("name, git", [(".env", False), ("api/.env.production", True)])
def test_an_env_file_is_never_stored(folder, name, git):
    folder.write({CONFIG: "* | . | cheats | -\n" + LINE, "lint.py": LINT, "a.txt": "fine\n"})
    if git:
        folder.sh("git init -q")
        folder.commit()
    folder.write({name: f"MAIL_LOGIN={TOKEN}\n"}).start()
    wait_until_idle()
    assert pieces(stored(folder)) == []
    assert "a.txt:1: BAD" in folder.write({**BAD, name: f"MAIL_LOGIN={TOKEN}\nA=1\n"}).blocked()
    assert "✓" in folder.write({"a.txt": "good\n"}).allowed()
    assert pieces(stored(folder)) == []


# Size


def state_size():
    return sum(path.stat().st_size for path in state().rglob("*") if path.is_file())


def test_200_mb_of_untracked_images_leave_the_state_under_100_mb(linted):
    for number in range(100):
        linted.write({f"images/{number}.png": bytes([number])})
        os.truncate(linted.root / f"images/{number}.png", 2 * MB)
    linted.write({"z.txt": "BAD\n"}).start()
    wait_until_idle()
    assert state_size() < 100 * MB
    assert "already failing" in linted.write({"z.txt": "BAD\nfine\n"}).blocked()
    assert "a.txt:1: BAD" in linted.write(BAD).blocked()
    assert state_size() < 100 * MB


def test_a_5_mb_file_that_is_rewritten_in_30_turns_leaves_the_state_under_100_mb(linted):
    rows = os.urandom(5 * MB // 2).hex().encode()
    linted.start()
    for turn in range(30):
        linted.write({"data.csv": rows + b"%d" % turn, "a.txt": f"{turn}\n"})
        assert "✓" in linted.allowed()
        assert state_size() < 100 * MB
    assert "a.txt:1: BAD" in linted.write(BAD).blocked()


def test_gigabytes_of_ignored_files_are_not_copied(repo, home):
    measure = f"import os\nos.system('du -sk . >> {home}/sizes')\n"
    files = {
        CONFIG: "*.py | . | tests name=unit | python3 -B -m unittest\n",
        ".gitignore": "data\n",
        "shop.py": "TOTAL = 1\n",
        "test_shop.py": TEST,
        "test_size.py": measure,
    }
    repo.commit(files)
    for number in range(600):
        repo.write({f"data/{number}.bin": b""})
        os.truncate(repo.root / f"data/{number}.bin", 7 * MB)
    repo.start()
    reason = repo.write({"shop.py": "TOTAL = 22\n"}).blocked()
    assert "test_total" in reason and "already failing" not in reason
    sizes = [int(line.split()[0]) for line in (home / "sizes").read_text().splitlines()]
    assert max(sizes) * 1024 < 1024 * MB
