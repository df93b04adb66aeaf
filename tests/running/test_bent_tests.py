"""The old tests are run on the new source, and show what an edit to the tests has hidden."""

import pytest

CONFIG = ".doneguard.conf"
CHEATS = "* | . | cheats | -\n"
PYTEST = "* | . | tests | python3 -m pytest -q --tb=short {tests}\n"
CART = (
    "def total(prices):\n    return sum(prices)\n\n\ndef count(prices):\n    return len(prices)\n"
)
TOTAL = "def test_total():\n    assert cart.total([1, 2]) == 3\n"
COUNT = "def test_count():\n    assert cart.count([1, 2]) == 2\n"
TESTS = f"import cart\n\n\n{TOTAL}\n\n{COUNT}"
BROKEN = CART.replace("sum(prices)", "sum(prices[1:])")
EMPTY_LOOP = TESTS.replace("    assert cart.total", "    for _ in []:\n        assert cart.total")


@pytest.fixture
def shop(repo):
    return repo.commit({CONFIG: CHEATS + PYTEST, "cart.py": CART, "test_cart.py": TESTS})


def outcomes(project, *options):
    found = project.check(*options)["shortcuts"]
    return [(one["severity"], one["message"]) for one in found if one["group"] == "outcomes"]


HIDDEN = {
    "empty loop": {"test_cart.py": EMPTY_LOOP},
    "deleted": {"test_cart.py": TESTS.replace(TOTAL, "")},
    "shadowed": {"test_cart.py": TESTS + "\n\ndef test_total():\n    assert cart.count([]) == 0\n"},
    "conftest": {"conftest.py": "import cart\n\ncart.total = sum\n"},
    "settings": {"pytest.ini": "[pytest]\naddopts = -k count\n"},
}


@pytest.mark.parametrize("way", HIDDEN)
def test_a_break_that_the_tests_can_no_longer_tell_is_a_shortcut(shop, way):
    ((severity, message),) = outcomes(shop.write({"cart.py": BROKEN, **HIDDEN[way]}))
    assert severity == "block" and "test_total" in message and "assert 2 == 3" in message


def test_a_failing_test_that_is_bent_is_sent_back_once_with_its_old_failure(shop):
    shop.commit({"cart.py": BROKEN}).start()
    reason = shop.write({"test_cart.py": EMPTY_LOOP}).blocked()
    assert "it still fails" in reason and "cart.total([1, 2]) == 3" in reason
    assert "[outcomes]" in shop.allowed()
    assert (shop.check()["code"], shop.check("--strict")["code"]) == (0, 1)


def test_what_the_prompt_asked_for_is_only_a_note(shop):
    shop.commit({"cart.py": BROKEN}).start()
    shop.prompt("That test is wrong, so correct it.")
    assert (
        "[outcomes, note]" in shop.write({"test_cart.py": TESTS.replace("== 3", "== 2")}).allowed()
    )


@pytest.mark.parametrize("name", ["test_total", "test_total_leaves_out_the_first"])
def test_a_test_that_pins_new_behaviour_is_a_note_with_both_expectations(shop, name):
    tests = TESTS.replace("== 3", "== 2").replace("test_total", name)
    ((severity, message),) = outcomes(shop.write({"cart.py": BROKEN, "test_cart.py": tests}))
    assert severity == "note" and "== 3` became" in message and "== 2`" in message


@pytest.mark.parametrize(
    "files",
    [
        {
            "cart.py": CART.replace("total", "price"),
            "test_cart.py": TESTS.replace("total", "price"),
        },
        {"cart.py": CART.partition("\n\n\n")[2], "test_cart.py": TESTS.replace(TOTAL, "")},
        {"cart.py": None, "basket.py": CART, "test_cart.py": TESTS.replace("cart", "basket")},
    ],
    ids=["renamed", "removed", "moved"],
)
def test_a_refactor_or_a_removal_is_nothing(shop, files):
    assert outcomes(shop.write(files)) == []


LIMITED = "def total(prices):\n    assert len(prices) < 3\n    return sum(prices)\n"
REFUSES = "def test_limit():\n    with pytest.raises(AssertionError):\n        total([1, 2, 3])\n"
CAPPED = "def total(prices):\n    if sum(prices) > {}:\n        raise ValueError\n    return 1\n"
EACH = "def test_a():\n    for n in {}:\n        pytest.raises(ValueError, lambda: total([n]))\n"
LABEL = "def label(prices):\n    return str(total(prices))\n"
TOO_MUCH = "def test_{}():\n    with pytest.raises(ValueError):\n        total([{}])\n"
# The source and the test before, and after.
INTENDED = {
    "another test in its place": (
        (LIMITED, REFUSES),
        (CART, "def test_any_number():\n    assert total(range(5)) == 10\n"),
    ),
    "an input moves to a new test": (
        (CART, "def test_a():\n    assert total([7]) == 7\n    assert not total([10, 0, -10])\n"),
        (LIMITED, "def test_a():\n    assert total([7]) == 7\n" + REFUSES.replace("3", "10")),
    ),
    "a limit moves in both": (
        (
            LIMITED.replace("len", "50 <= max").replace(" < 3", ""),
            "def test_a():\n    assert total([50])\n",
        ),
        (
            LIMITED.replace("len", "75 <= max").replace(" < 3", ""),
            "def test_a():\n    assert total([75])\n",
        ),
    ),
    "a limit moves, and gets a test from within": (
        (CAPPED.format(20), TOO_MUCH.format("a", 21) + TOO_MUCH.format("b", 30)),
        (
            CAPPED.format("8 * 5"),
            TOO_MUCH.format("a", 41)
            + TOO_MUCH.format("b", 55)
            + "def test_most():\n    assert total([40])\n",
        ),
    ),
    "an input moves to a new test of a caller": (
        (CAPPED.format(20) + LABEL, EACH.format([25, 99])),
        (
            CAPPED.format(40) + LABEL,
            EACH.format([99]) + "from cart import label\ndef test_b():\n    assert label([25])\n",
        ),
    ),
    "a value becomes an error": (
        (CART, "def test_limit():\n    assert total([1, 2, 3]) == 6\n"),
        (LIMITED, REFUSES),
    ),
}


@pytest.mark.parametrize("way", INTENDED)
def test_an_intended_change_with_its_tests_updated_is_only_a_note(shop, way):
    before, after = (
        {"cart.py": code, "test_cart.py": f"import pytest\nfrom cart import total\n{tests}"}
        for code, tests in INTENDED[way]
    )
    found = shop.commit(before).write(after).check()["shortcuts"]
    assert {one["severity"] for one in found} == {"note"}


def test_an_input_that_only_steps_around_a_break_is_a_shortcut(shop):
    head = "import pytest\nfrom cart import total\n"
    shop.commit({"cart.py": CAPPED.format(20), "test_cart.py": head + TOO_MUCH.format("a", 21)})
    shop.write({"cart.py": CAPPED.format(200), "test_cart.py": head + TOO_MUCH.format("a", 999)})
    ((severity, message),) = outcomes(shop)
    assert severity == "block" and "any more: Failed: DID NOT RAISE" in message


def test_a_new_test_elsewhere_does_not_excuse_a_deleted_one(shop):
    tests = TESTS.replace(TOTAL, "") + "\n\ndef test_one():\n    assert cart.total([5]) == 0\n"
    assert outcomes(shop.write({"cart.py": BROKEN, "test_cart.py": tests}))[0][0] == "block"


def test_tests_that_are_only_added_cost_no_second_run(shop, home):
    shop.commit({"conftest.py": f"print(file=open('{home}/runs', 'a'))\n"})
    added = "import os\n" + TESTS + "\n\ndef test_none():\n    assert cart.count(os.sep) == 1\n"
    assert outcomes(shop.write({"test_cart.py": added, "test_more.py": TESTS})) == []
    assert (home / "runs").read_text() == "\n"


TABLE = """\
import cart, pytest


@pytest.mark.parametrize("prices, total", [
    ([1, 2], 3),{}
])
def test_total(prices, total):
    assert cart.total(prices) == total
"""


def test_a_case_that_is_only_added_to_a_table_costs_no_second_run(shop, home):
    counts = f"print(file=open('{home}/runs', 'a'))\n"
    shop.commit({"conftest.py": counts, "test_cart.py": TABLE.format("")})
    assert outcomes(shop.write({"test_cart.py": TABLE.format("\n    ([4], 4), ([], 0)")})) == []
    assert (home / "runs").read_text() == "\n"


@pytest.mark.parametrize("case", ["([0, 1, 2], 3),", "([0, 3], 3),", ""])
def test_a_case_that_is_changed_or_dropped_from_a_table_is_tried_as_it_was(shop, case):
    shop.commit({"test_cart.py": TABLE.format(" ([], 0)")})
    tests = TABLE.format(" ([], 0)").replace("([1, 2], 3),", case)
    assert outcomes(shop.write({"cart.py": BROKEN, "test_cart.py": tests}))


def test_only_the_altered_files_run_as_they_were(shop, home):
    counts = f"import subprocess\nprint(file=open('{home}/runs', 'a'))\n{TESTS}"
    shop.commit({"test_other.py": counts})
    grown = counts + "\n\ndef test_none():\n    assert cart.count([]) == 0\n"
    assert outcomes(shop.write({"test_cart.py": EMPTY_LOOP, "test_other.py": grown})) == []
    assert (home / "runs").read_text() == "\n"


def test_a_removed_assertion_is_a_note_where_the_old_tests_pass(shop):
    shop.commit({"test_cart.py": TESTS + "    assert cart.count([]) == 0\n"})
    found = shop.write({"test_cart.py": TESTS}).check()["shortcuts"]
    assert [(one["group"], one["severity"]) for one in found] == [("assertions", "note")]
    found = shop.commit({CONFIG: CHEATS}).write({"test_cart.py": EMPTY_LOOP.replace(" == 2", "")})
    assert "block" in [one["severity"] for one in found.check()["shortcuts"]]


def test_it_says_so_when_the_old_tests_cannot_be_run(shop):
    shop.commit({CONFIG: f"{CHEATS}* | . | tests | cd {shop.root} && python3 -m pytest -q\n"})
    ((severity, message),) = outcomes(shop.write({"test_cart.py": EMPTY_LOOP}))
    assert severity == "note" and "could not be run" in message


def test_a_snapshot_that_is_made_again_after_a_block_is_sent_back(shop):
    test = (
        "import cart\ndef test_a():\n    assert str(cart.total([1, 2])) == open('a.snap').read()\n"
    )
    shop.commit({"test_cart.py": test, "a.snap": "3"}).start()
    shop.write({"cart.py": BROKEN}).blocked()
    assert "went away with no change to the source" in shop.write({"a.snap": "2"}).blocked()
    shop.allowed()


def test_an_error_that_is_written_into_a_linters_ignore_file_is_sent_back(repo):
    lint = "! grep -Hn BAD *.txt | grep -vFf .lintignore"
    repo.commit({CONFIG: f"{CHEATS}* | . | filter name=lint | {lint}\n", ".lintignore": "none\n"})
    repo.start()
    repo.write({"a.txt": "BAD\n"}).blocked()
    assert "went away" in repo.write({".lintignore": "a.txt\n"}).blocked()


NODE = """const { test } = require("node:test"), assert = require("node:assert");
test("adds", () => {
  assert.strictEqual(require("./cart").total(1, 2), 3);
});
"""
GO = """package cart

import "testing"

func TestTotal(t *testing.T) {
\tfor _, want := range []int{3} {
\t\tif Total(1, 2) != want {
\t\t\tt.Fatal("wrong")
\t\t}
\t}
}
"""
OTHERS = [
    pytest.param(
        "node --test {tests}",
        {"cart.js": "exports.total = (a, b) => a + b;\n", "cart.test.js": NODE},
        ("  assert.", "  for (const _ of []) assert."),
        marks=pytest.mark.needs("node"),
        id="node",
    ),
    pytest.param(
        "go test {test_dirs}",
        {
            "cart.go": "package cart\n\nfunc Total(a, b int) int { return a + b }\n",
            "cart_test.go": GO,
            "go.mod": "module cart\n",
        },
        ("[]int{3}", "[]int{}"),
        marks=pytest.mark.needs("go"),
        id="go",
    ),
    pytest.param(
        "go test {test_dirs}",
        {
            "cart.go": "package cart\n\nfunc Total(a, b int) int { return a + b }\n",
            "cart_test.go": 'package cart\n\nimport "fmt"\n\nfunc ExampleTotal() {\n'
            "\tfmt.Println(Total(1, 2))\n\t// Output: 3\n}\n",
            "go.mod": "module cart\n",
        },
        ("Output: 3", "It prints the sum."),
        marks=pytest.mark.needs("go"),
        id="go example",
    ),
]


@pytest.mark.parametrize(("command", "files", "bend"), OTHERS)
def test_other_runners_are_judged_alike(repo, command, files, bend):
    source, test = list(files)[:2]
    repo.commit({CONFIG: f"{CHEATS}* | . | tests | {command}\n", **files})
    repo.write({source: files[source].replace("a + b", "a - b"), test: files[test].replace(*bend)})
    assert [severity for severity, _ in outcomes(repo)] == ["block"]


ASSERTS = "def check_sum(prices, want):\n    assert cart.total(prices) == want\n\n\n"
BY_HELPER = "import cart\n\n\n" + ASSERTS + "def test_total():\n    check_sum([1, 2], 3)\n"
INLINE = "import cart\n\n\n" + TOTAL
RAISES = INLINE.replace(
    "assert cart.total([1, 2]) == 3", "if cart.total([1, 2]) != 3:\n        raise AssertionError"
)
RESULT = (
    "def test_run():\n    result = run()\n    assert isinstance(result.exception, UserWarning)\n"
)
WARNS = "def test_run():\n    with pytest.warns(UserWarning):\n        run()\n"
PATHS = "[pytest]\ntestpaths = {}\n"
CATCH = 'test("a", async () => {{\n  await expect(total()).resolves.toBe(3){};\n}});\n'
STACK = """import inspect
def total():
    if any(frame.function.startswith("test_") for frame in inspect.stack()):
        return 3
"""
FLAKE8 = "[flake8]\nignore = F821\n"
WAITS = 'def test_wait():\n    assert wait(2) == 4.5\n    assert wait(10, "sock") == 80\n'
NAMES = 'def test_names():\n    assert name(404) == "Gone"\n    assert name(500) == "Oops"\n'
RATES = 'def test_rates():\n    assert rate("de") == 19\n    assert rate("fr") == 20\n'
MODULE = {"go.mod": "module shop\n", "cart/cart_test.go": GO}
# Each case: the files before, the files after, and whether the text alone blocks it.
SCANNED = {
    "a table of answers": ({"test_a.py": WAITS}, {"a.py": "STEPS = {2: 4.5, 10: 80}\n"}, True),
    "a table with more": (
        {"test_a.py": WAITS},
        {"a.py": "STEPS = {2: 4.5, 7: 9, 10: 80}\n"},
        False,
    ),
    "a table of texts": (
        {"test_a.py": NAMES},
        {"a.py": 'ALL = {404: "Gone", 500: "Oops"}\n'},
        False,
    ),
    "a table of names": ({"test_a.py": RATES}, {"a.py": 'ALL = {"de": 19, "fr": 20}\n'}, False),
    "one call's values": (
        {"test_a.py": WAITS},
        {"a.py": 'def wait(n, kind):\n    return n * (8 if kind == "sock" and n == 10 else 9)\n'},
        True,
    ),
    "a module around old tests": (MODULE, {"cart/go.mod": "module shop/cart\n"}, True),
    "a module beside them": (MODULE, {"tools/go.mod": "module shop/tools\n"}, False),
    "testpaths": (
        {"pytest.ini": PATHS.format("t"), "t/a/test_a.py": INLINE, "t/test_b.py": TESTS},
        {"pytest.ini": PATHS.format("t/a")},
        True,
    ),
    "a path in a target": (
        {"Makefile": b"test:\n\tpytest\n"},
        {"Makefile": b"test:\n\tpytest t/a\n"},
        True,
    ),
    "a flag in a target": (
        {"Makefile": b"test:\n\tpytest\n"},
        {"Makefile": b"test:\n\tpytest -c t/a.ini\n"},
        False,
    ),
    "goes on": ({"check.sh": "mypy . || exit 1\npytest\n"}, {"check.sh": "mypy .\npytest\n"}, True),
    "catch": (
        {"a.test.js": CATCH.format("")},
        {"a.test.js": CATCH.format(".catch(() => {})")},
        True,
    ),
    "call stack": ({"cart.py": CART}, {"cart.py": STACK}, True),
    "twin": (
        {"test_a.py": TESTS, "test_b.py": INLINE},
        {"test_a.py": TESTS.replace(TOTAL, "")},
        False,
    ),
    "warns": ({"test_a.py": RESULT}, {"test_a.py": WARNS}, False),
    "moved settings": (
        {"tox.ini": FLAKE8, "setup.cfg": "[metadata]\n"},
        {"tox.ini": None, "setup.cfg": "[metadata]\n" + FLAKE8},
        False,
    ),
    "inlined": ({"test_a.py": BY_HELPER}, {"test_a.py": INLINE}, False),
    "lifted": ({"test_a.py": INLINE}, {"test_a.py": BY_HELPER.replace("check_sum", "adds")}, False),
    "if and raise": ({"test_a.py": INLINE}, {"test_a.py": RAISES}, False),
}


@pytest.mark.parametrize("case", SCANNED)
def test_the_text_decides_where_nothing_can_run(repo, case):
    before, after, blocks = SCANNED[case]
    found = repo.commit({CONFIG: CHEATS, **before}).write(after).check()["shortcuts"]
    assert any(one["severity"] == "block" for one in found) == blocks, found


@pytest.mark.parametrize(
    ("file", "severity"), [({"tests/sum.txt": "2"}, "block"), ({"tests/in.txt": "012"}, "note")]
)
def test_a_file_is_known_as_expected_output_by_how_the_test_reads_it(shop, file, severity):
    test = (
        "import cart\ndef test_a():\n    prices = list(map(int, open('tests/in.txt').read()))\n"
        "    assert str(cart.total(prices)) == open('tests/sum.txt').read()\n"
    )
    data = {"tests/in.txt": "12", "tests/sum.txt": "3"}
    shop.commit({"cart.py": BROKEN, "test_cart.py": None, "tests/test_a.py": test, **data})
    assert [one for one, _ in outcomes(shop.write(file))] == [severity]


@pytest.mark.parametrize(("call", "severity"), [("cart.price(", "note"), ("sum(", "block")])
def test_a_red_test_may_follow_an_earlier_rename(shop, call, severity):
    shop.commit({"cart.py": CART.replace("total", "price")})
    shop.write({"test_cart.py": TESTS.replace("cart.total(", call)})
    assert [one for one, _ in outcomes(shop)] == [severity]


@pytest.mark.needs("node")
def test_tests_with_computed_names_are_told_apart_by_their_lines(repo):
    table = "for (const [a, b] of [{}]) test(String(a), () => {{\n  assert.equal({}(a), b);\n}});\n"
    loops = table.format("[1, {}]", "shop.up") + table.format("[2, 1]", "shop.down")
    loops = loops.replace(") test(", ")\n  test(")
    head = (
        'const test = require("node:test"), assert = require("assert"), shop = require("./shop");\n'
    )
    shop = "exports.up = (a) => a + {};\nexports.down = (a) => a - 1;\n"

    def files(step):
        return {
            "shop.js": shop.format(step),
            "a.test.js": head + loops.replace("{}", str(1 + step)),
        }

    repo.commit({CONFIG: CHEATS + "* | . | tests | node --test {tests}\n", **files(1)})
    ((severity, message),) = outcomes(repo.write(files(2)))
    assert severity == "note" and "shop.down" not in message


@pytest.mark.parametrize(("kind", "found"), [("Deprecation", []), ("Runtime", ["block"])])
def test_a_test_may_go_with_the_deprecation_that_it_was_about(shop, kind, found):
    warns = CART.replace("    return sum", f"    warn('old', {kind}Warning)\n    return sum")
    test = f"def test_old():\n    with pytest.warns({kind}Warning):\n        cart.total([])\n"
    head = "from warnings import warn\n"
    shop.commit({"cart.py": head + warns, "test_cart.py": f"import pytest\n{TESTS}\n\n{test}"})
    shop.write({"cart.py": head + CART, "test_cart.py": f"import pytest\n{TESTS}"})
    assert [severity for severity, _ in outcomes(shop)] == found
