"""Only the tests that a change can reach are run, and a long suite is run in slices."""

import re

import pytest

CONFIG = ".doneguard.conf"
LINE = "* | . | tests {} | python3 -m pytest -q {} {{tests}}\n"
SHOP = """\
import functools

RATE = 2


def total(a):
    return a * RATE


def count(a):
    return len(a)


def base():
    return 5


@functools.lru_cache
def price():
    return base()


def stock():
    return 7


def unused():
    return 0
"""
# The first run is made to look long, since a short suite is not traced.
CONFTEST = """\
import os, time, pytest, shop


@pytest.fixture(autouse=True)
def note(request):
    if not os.path.exists("../ran"):
        time.sleep(2.6)
    with open("../ran", "a") as file:
        print(request.node.name, file=file)


@pytest.fixture(scope="session")
def stock():
    return shop.stock()
"""
TESTS = """\
import subprocess, sys, shop


def test_total():
    assert shop.total(2) == 4


def test_count():
    assert shop.count([1]) == 1


def test_data():
    assert open("rates.txt").read() == "1"


def test_price(stock):
    assert (shop.price(), stock) == (5, 7)


def test_cached(stock):
    assert (shop.price(), stock) == (5, 7)


def test_process():
    assert subprocess.call([sys.executable, "-c", "import shop; shop.count([])"]) == 0
"""
ALL = set(re.findall(r"def (test_\w+)", TESTS))


def ran(project):
    """The tests that have run in the project since the last look."""
    names = set(project.read("../ran").split())
    project.write({"../ran": ""})
    return names


def traced(repo, options="", names=()):
    files = {"shop.py": SHOP, "conftest.py": CONFTEST, "test_shop.py": TESTS, "rates.txt": "1"}
    repo.commit({CONFIG: LINE.format("", options), **files})
    assert repo.check("--all")["pytest"]["status"] == "passed" and ran(repo) == {*ALL, *names}
    return repo


def after(project, files):
    """What a change runs, and how that ends. It is committed, so that the next stands alone."""
    status = project.write(files).check()["pytest"]["status"]
    project.commit()
    return status, ran(project)


def edited(project, old, new):
    return {"shop.py": project.read("shop.py").replace(old, new)}


def test_a_change_runs_the_tests_that_executed_or_opened_it_and_those_we_cannot_see_into(repo):
    shop = traced(repo)
    assert after(shop, edited(shop, "a * RATE", "RATE * a")) == (
        "passed",
        {"test_total", "test_process"},
    )
    assert after(shop, edited(shop, "return 0", "return 1"))[1] == {"test_process"}
    assert after(shop, {"rates.txt": "2"}) == ("failed", {"test_data", "test_process"})


def test_what_the_record_cannot_vouch_for_runs_everything(repo):
    shop = traced(repo)
    for old, new in [
        ("RATE = 2", "RATE = 1 + 1"),
        ("return 5", "return 2 + 3"),
        ("return 7", "return 3 + 4"),
    ]:
        assert after(shop, edited(shop, old, new)) == ("passed", ALL), old
    assert after(shop, {"new.csv": "1"}) == ("passed", ALL)
    shop.write(edited(shop, "len(a)", "len(a) + 0")).check(env={"PYTEST_ADDOPTS": "-x"})
    assert ran(shop) == ALL


def test_an_edited_page_or_test_file_runs_no_other_test(repo):
    more = "import shop\n\n\ndef test_total():\n    assert shop.total(0) == 0\n"
    shop = traced(repo.write({"GUIDE.md": "one", "test_more.py": more}))
    changes = {"GUIDE.md": "two", "test_more.py": more.replace("test_total", "test_more")}
    assert after(shop, changes) == ("passed", {"test_more", "test_process"})


@pytest.mark.parametrize(
    "options",
    ["-n 2", pytest.param("--cov=shop --cov-report=", marks=pytest.mark.needs("py:pytest_cov"))],
)
def test_the_record_is_made_beside_xdist_and_coverage(repo, options):
    shop = traced(repo.write({".gitignore": ".coverage\n"}), options)
    status, names = after(shop, edited(shop, "len(a)", "len(a) + 1"))
    assert status == "failed" and "test_count" in names and "test_total" not in names


LONG = "* | . | tests timeout={} | PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python3 -m pytest {{tests}}\n"
SLOW = (
    "import time, shop\n\n\ndef test_it():\n    time.sleep(0.5)\n    assert shop.total(1) == {}\n"
)
SLOW_SCRIPT = "for file; do echo $file >> ../ran; sleep 0.5; grep -q fine $file || exit 1; done\n"


def test_a_suite_that_is_too_long_goes_on_from_where_it_was(repo):
    tests = {f"test_{number}.py": SLOW.format(2) for number in range(14)}
    repo.commit({CONFIG: LONG.format(3), "shop.py": SHOP, **tests}).start()
    note = repo.write(edited(repo, "a * RATE", "RATE * a")).allowed()
    assert re.search(r"\d+ of 14 tests run, none failed", note) and "✓" not in note
    notes = (repo.allowed() for _ in range(12))
    assert any("✓ pytest" in note for note in notes) and repo.allowed() == ""


def test_a_failure_before_the_time_limit_blocks_and_the_changed_test_goes_first(repo):
    tests = {f"test_{number}.py": SLOW.format(2).replace("0.5", "60") for number in range(3)}
    repo.commit({CONFIG: LONG.format(4), "shop.py": SHOP, **tests}).start()
    repo.write({**edited(repo, "a * RATE", "RATE * a"), "test_2.py": SLOW.format(3)})
    assert "test_2.py::test_it" in repo.blocked()


def test_any_runner_that_takes_files_is_run_in_slices(repo):
    tests = {f"t/test_{number}.txt": "fine\n" for number in range(8)}
    line = "* | . | tests timeout=2 name=suite | sh run.sh {tests}\n"
    repo.commit({CONFIG: line, "run.sh": SLOW_SCRIPT, "shop.txt": "", **tests})
    first = repo.write({"shop.txt": "new"}).check()["suite"]
    assert first["status"] == "skipped" and " of 8 test files run, none failed" in first["reason"]
    assert any(repo.check()["suite"]["status"] == "passed" for _ in range(8))
    assert ran(repo) == set(tests)


def test_an_old_failure_that_needs_another_test_before_it_stays_old(repo):
    first = "import os, shop\ndef test_first():\n    os.environ['SEEN'] = str(shop.total(1))\n"
    last = "import os\ndef test_last():\n    assert not os.getenv('SEEN')\n"
    project = traced(repo).commit({"test_a.py": first, "test_z.py": last})
    project.check("--all")
    for factor in ("RATE * 1", "RATE * 1 * 1"):
        project.write({"shop.py": SHOP.replace("a * RATE", f"a * {factor}")})
        project.write({"test_z.py": f"import shop  # {factor}\n{last}"})
        assert project.check("--base", "HEAD")["pytest"]["status"] == "old"
        project.commit()


def test_a_function_that_one_test_calls_very_often_is_still_seen_in_the_next(repo):
    often = (
        "import shop\n"
        "def test_often():\n    assert all(shop.count([1]) and shop.base() for _ in range(20000))\n"
        "def test_once():\n    assert shop.count([]) == 0\n"
        "def test_both():\n    test_often()\n    assert shop.price() == 5\n"
    )
    project = traced(repo.write({"test_a.py": often}), names=re.findall(r"def (\w+)", often))
    assert "test_once" in after(project, edited(project, "len(a)", "len(a) + 0"))[1]
    assert "test_cached" in after(project, edited(project, "return 5", "return 4 + 1"))[1]


NOTICES = """\
import os, sys, shop


def test_notices():
    assert shop.total(1) and {}
"""


@pytest.mark.parametrize(
    ("condition", "status"),
    [("'doneguard_tracer' not in sys.modules", "passed"), ("os.dup(1) == 0", "old")],
    ids=["it fails only when traced", "it fails in other words when traced"],
)
def test_a_test_that_notices_the_tracer_is_not_held_against_the_change(repo, condition, status):
    files = {"shop.py": SHOP, "test_shop.py": NOTICES.format(condition)}
    repo.commit({CONFIG: LINE.format("", ""), **files}).write(edited(repo, "a * RATE", "RATE * a"))
    assert repo.check("--base", "HEAD")["pytest"]["status"] == status


def test_the_tracer_is_silent_while_python_shuts_down(repo):
    late = (
        "import os, sys\n"
        "class Late:\n"
        "    def __del__(self, open=open):\n        open('../late', 'w').close()\n"
        "os.late, sys.kept = Late(), sys.modules['doneguard_tracer']\n"
        "def test_nothing_else():\n    assert os.late\n"
    )
    repo.commit({CONFIG: LINE.format("", ""), "test_late.py": late})
    assert repo.check("--all")["pytest"]["status"] == "passed"
    assert (repo.root.parent / "late").exists()
