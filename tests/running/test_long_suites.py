"""A suite that is too long for one run goes on in slices of whole files."""

import re

import pytest
from conditions import after_tool, require_fence, with_prelude

CONFIG = ".doneguard.conf"
SHOP = "RATE = 2\n\n\ndef total(a):\n    return a * RATE\n"
REWORDED = {"shop.py": SHOP.replace("a * RATE", "RATE * a")}
LONG = "* | . | tests timeout={} | PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python3 -m pytest {{tests}}\n"
SLOW = (
    "import time, shop\n\n\ndef test_it():\n    time.sleep(0.5)\n    assert shop.total(1) == {}\n"
)
SLOW_SCRIPT = "for file; do echo $file >> ../ran; sleep 0.5; grep -q fine $file || exit 1; done\n"


def test_a_suite_that_is_too_long_goes_on_from_where_it_was(repo):
    tests = {f"test_{number}.py": SLOW.format(2) for number in range(14)}
    repo.commit({CONFIG: LONG.format(3), "shop.py": SHOP, **tests}).start()
    note = repo.write(REWORDED).allowed()
    assert re.search(r"\d+ of 14 test files run, none failed", note) and "✓" not in note
    notes = (repo.allowed() for _ in range(12))
    assert any("✓ pytest" in note for note in notes) and repo.allowed() == ""


def test_a_failure_before_the_time_limit_blocks_and_the_changed_test_goes_first(repo):
    tests = {f"test_{number}.py": SLOW.format(2).replace("0.5", "60") for number in range(3)}
    repo.commit({CONFIG: LONG.format(4), "shop.py": SHOP, **tests}).start()
    repo.write({**REWORDED, "test_2.py": SLOW.format(3)})
    assert "test_2.py::test_it" in repo.blocked()


def test_any_runner_that_takes_files_is_run_in_slices(repo):
    tests = {f"t/test_{number}.txt": "fine\n" for number in range(8)}
    line = "* | . | tests timeout=2 name=suite | sh run.sh {tests}\n"
    repo.commit({CONFIG: line, "run.sh": SLOW_SCRIPT, "shop.txt": "", **tests})
    first = repo.write({"shop.txt": "new"}).check()["suite"]
    assert first["status"] == "skipped" and " of 8 test files run, none failed" in first["reason"]
    assert any(repo.check()["suite"]["status"] == "passed" for _ in range(8))
    assert set(repo.read("../ran").split()) == set(tests)


def test_an_old_failure_that_needs_another_file_before_it_stays_old(repo):
    first = "import os, shop\ndef test_first():\n    os.environ['SEEN'] = str(shop.total(1))\n"
    last = "import os, shop\ndef test_last():\n    assert not os.getenv('SEEN')\n"
    repo.commit({CONFIG: LONG.format(150), "shop.py": SHOP, "test_a.py": first, "test_z.py": last})
    for change in ({}, {"test_z.py": f"# The last.\n{last}"}):
        repo.write({**REWORDED, **change})
        assert repo.check("--base", "HEAD")["pytest"]["status"] == "old"


# It sleeps while ~/slow exists, and ends in a check of its own.
NOTING = """\
import pathlib, time, pytest, shop
HOME = pathlib.Path.home()
def test_it():
    with open(HOME / ".cache/ran", "a") as ran:
        print(__name__, file=ran)
    time.sleep(100 * (HOME / "slow").exists())
    {}
"""
FENCED = "try: (HOME / 'written').touch()\n    except OSError: pytest.skip('read-only')\n    "


@pytest.mark.parametrize(
    ("bodies", "is_broken"),
    [(["pass", "pass"], False), (["assert shop.RATE == 2", FENCED], True)],
    ids=["passing", "a failure and then a skip"],
)
def test_an_early_run_adds_to_the_slices(repo, bodies, is_broken):
    require_fence()
    tests = {f"test_{number}.py": NOTING.format(body) for number, body in enumerate(bodies)}
    repo.write({"../home/slow": "", "../home/.cache/ran": ""})
    repo.commit({CONFIG: LONG.format(6), "shop.py": SHOP, **tests}).start()
    repo.write({"shop.py": SHOP.replace("2", "3")})
    assert repo.check()["pytest"]["status"] == "skipped"
    after_tool(repo.write({"../home/slow": None, "../home/.cache/ran": ""}))
    assert sorted(repo.read("../home/.cache/ran").split()) == ["test_0", "test_1"]
    repo.write({"../home/.cache/ran": ""})
    if is_broken:
        assert "test_0.py::test_it" in repo.blocked()
    else:
        assert "✓ pytest" in repo.allowed() and repo.read("../home/.cache/ran") == ""


def test_the_likeliest_file_of_a_long_suite_runs_first_and_its_pass_is_not_enough(repo):
    tests = {f"t/test_{name}.txt": f"{name}.txt" for name in ("cart", "price", "shop", "tax")}
    script = "for file; do echo $file >> ~/ran; ! grep broken $(cat $file) || exit 1; done\n"
    line = "* | . | tests name=suite | sh run.sh {tests}\n"
    sources = dict.fromkeys(tests.values(), "fine\n")
    repo.commit({CONFIG: line, "run.sh": script, "../home/ran": "", **tests, **sources})
    # Each file that has run puts the clock on by ten seconds.
    env = with_prelude(
        repo,
        "real, ran = time.monotonic, os.path.expanduser('~/ran')\n"
        "time.monotonic = lambda: real() + 10 * open(ran).read().count('\\n')\n",
    )

    def check(change):
        before = len(repo.read("../home/ran"))
        status = repo.write(change).check(env=env)["suite"]["status"]
        return status, repo.read("../home/ran")[before:].split()

    assert check({"tax.txt": "new\n"}) == ("passed", sorted(tests))
    status, ran = check({"tax.txt": "broken\n"})
    assert (status, set(ran)) == ("failed", {"t/test_tax.txt"})
    status, ran = check({"tax.txt": "broken\n", "cart.txt": "new\n"})
    assert status == "failed" and "t/test_tax.txt" in ran


def sliced(repo, files, folder="."):
    """Commits a suite, starts a session, and makes the suite known as too long."""
    line = LONG.format(3).replace("| . |", f"| {folder} |")
    repo.write({"../home/slow": "", "../home/.cache/ran": ""})
    repo.commit({CONFIG: line, **files}).start()
    assert repo.check("--all")["pytest"]["status"] == "skipped"
    return repo.write({"../home/slow": None})


def two_files(body, folder=""):
    return {f"{folder}test_0.py": NOTING.format(body), f"{folder}test_1.py": NOTING.format("pass")}


def test_a_file_that_failed_in_a_slice_is_never_taken_for_passed(repo):
    sliced(repo, {"shop.py": SHOP, **two_files("assert shop.RATE == 2")})
    repo.commit({"shop.py": SHOP.replace("2", "3")})
    repo.write({"shop.py": SHOP.replace("2", "3") + "\n"})
    assert any(repo.check("--base", "HEAD")["pytest"]["status"] == "old" for _ in range(5))
    assert repo.check()["pytest"]["status"] != "passed"
    assert "test_0.py::test_it" in repo.blocked()


def test_slices_do_not_hold_for_other_variables(repo):
    sliced(repo, {"shop.py": SHOP, **two_files("assert shop.RATE == 2")})
    repo.write({"shop.py": "import os\nRATE = int(os.getenv('SHOP_RATE', 3))\n"})
    checks = (repo.check(env={"SHOP_RATE": "2"})["pytest"]["status"] for _ in range(5))
    assert "passed" in checks and "test_0.py::test_it" in repo.blocked()


def test_slices_do_not_hold_for_a_newer_build(repo):
    built = {".gitignore": "built\n", "built/rate": "2", "shop.py": SHOP}
    sliced(repo, {**built, **two_files("assert open('built/rate').read() == '2'")})
    repo.write({"shop.py": SHOP.replace("2", "3")})
    assert "passed" in (repo.check()["pytest"]["status"] for _ in range(5))
    assert "test_0.py::test_it" in repo.write({"built/rate": "3"}).blocked()


def test_slices_do_not_hold_for_a_change_in_a_package_that_they_import(repo):
    shop = "import sys\nsys.path.append('..')\nfrom lib.rates import RATE\n"
    files = {"api/shop.py": shop, "lib/__init__.py": "", "lib/rates.py": "RATE = 2\n"}
    sliced(repo, {**files, **two_files("assert shop.RATE == 2", "api/")}, "api")
    repo.write({"lib/rates.py": "RATE = 1 + 1\n"})
    assert "passed" in (repo.check()["pytest"]["status"] for _ in range(5))
    assert "test_0.py::test_it" in repo.write({"lib/rates.py": "RATE = 3\n"}).blocked()
