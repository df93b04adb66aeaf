"""Whether a failure is old, new or flaky is decided from evidence, or the doubt is said."""

import json
import re
import textwrap

import pytest
from conditions import CONFIG, said

needs = pytest.mark.needs

UNIT = "* | . | tests name=unit | python3 -B -m unittest discover -s tests\n"
IN_VENV = UNIT.replace("python3", ".venv/bin/python")
PYTEST = "*.py | . | tests name=unit | python3 -B -m pytest -q --disable-plugin-autoload {tests}\n"
TSC = "*.ts | . | filter name=tsc | node_modules/.bin/tsc --noEmit --pretty false -p .\n"
TSCONFIG = json.dumps({"compilerOptions": {"strict": True, "lib": ["es5"], "types": []}})
CARGO = '[package]\nname = "shop"\nversion = "0.1.0"\nedition = "2021"\n'
TESTS = "tests/test_shop.py"
COMMENT = {"shop.py": "# The price.\nTOTAL = 1\n"}
BREAK = {"shop.py": "TOTAL = 22\n"}
OLD = "already failing"
NOT_COMPARED = r"could not (be )?compare"


def suite(head="", **bodies):
    """A unittest module with a test for each keyword."""
    tests = "".join(
        f"    def test_{name}(self):\n{textwrap.indent(body, ' ' * 8)}\n"
        for name, body in bodies.items()
    )
    imports = "import os, pathlib, subprocess, time, unittest\nimport shop\n"
    return f"{imports}{head}\nclass Shop(unittest.TestCase):\n{tests}"


def begin(repo, tests, files=None):
    files = {CONFIG: UNIT, "shop.py": "TOTAL = 1\n", TESTS: tests, **(files or {})}
    repo.commit(files).start()
    return repo


def assert_old(repo):
    """It is sent back at most once, as old, and then goes to the person."""
    reply = repo.stop()
    if "decision" in reply:
        assert OLD in reply["reason"], reply["reason"]
        reply = {"systemMessage": repo.allowed()}
    assert re.search(rf"\bold\b|{OLD}", said(reply)), reply


def assert_new(repo, name):
    reason = repo.blocked()
    assert name in reason and OLD not in reason, reason
    return reason


def empty_venv(repo):
    repo.sh("python3 -m venv --without-pip .venv")
    return repo.sh("echo .venv/lib/*/site-packages").strip()


# What is not the failure


@pytest.mark.parametrize(
    "value",
    [
        "{f'item {letter}' for letter in 'abcdefghijkl'}",
        "__import__('datetime').datetime.now()",
        "f'worker {os.getpid()} died'",
    ],
    ids=["set of phrases", "time", "pid"],
)
def test_a_value_that_differs_between_runs_does_not_make_a_failure_new(repo, value):
    begin(repo, suite(old=f"self.fail('got ' + str({value}))"))
    assert_old(repo.write(COMMENT))


def test_a_changed_result_beside_a_value_that_differs_between_runs_is_new(repo):
    begin(repo, suite(total="self.fail('total %s with %s' % (shop.TOTAL, os.getpid()))"))
    assert_new(repo.write(BREAK), "test_total")


FAILS = "self.assertEqual(shop.TOTAL, 5)"


@pytest.mark.parametrize(
    "change",
    [
        {TESTS: suite(price_is_five=FAILS)},
        {TESTS: None, "tests/test_prices.py": suite(price_is_five=FAILS)},
    ],
    ids=["test", "test and file"],
)
def test_a_renamed_failing_test_is_old(repo, change):
    assert_old(begin(repo, suite(total=FAILS)).write(change))


def test_one_test_deleted_and_a_different_one_added_with_the_same_message_is_new(repo):
    begin(repo, suite(tax="self.assertTrue(shop.TAX)"), {"shop.py": "TAX = 0\nTOTAL = 0\n"})
    assert_new(repo.write({TESTS: suite(total="self.assertTrue(shop.TOTAL)")}), "test_total")


CASES = """
    import pytest, shop
    @pytest.mark.parametrize("order", {})
    def test_order(order):
        if not shop.accepts(order["size"]):
            pytest.fail("refused")
"""


def orders(*sizes):
    return CASES.format([{"size": size} for size in sizes])


@pytest.fixture
def ordering(repo):
    """The second of three cases fails. Their ids are order0, order1 and order2."""
    accepts = "def accepts(size):\n    return size != 7\n"
    return begin(repo, orders(3, 7, 9), {CONFIG: PYTEST, "shop.py": accepts})


def test_a_parametrised_id_that_shifts_is_old(ordering):
    assert_old(ordering.write({TESTS: orders(2, 3, 7, 9)}))


def test_a_case_that_shifts_into_the_id_of_a_mended_one_is_new(ordering):
    change = {"shop.py": "def accepts(size):\n    return size != 3\n", TESTS: orders(2, 3, 7, 9)}
    assert_new(ordering.write(change), "order1")


@pytest.mark.parametrize(
    "body",
    [
        "for size in (3, 7, 9):\n    with self.subTest(size=size):\n"
        "        self.assertTrue(size != shop.REFUSED)",
        "for size in (3, 7, 9):\n    self.assertNotEqual(size, shop.REFUSED)",
    ],
    ids=["subtest", "loop"],
)
def test_a_test_that_now_fails_on_other_input_is_new(repo, body):
    begin(repo, suite(sizes=body), {"shop.py": "REFUSED = 7\n"})
    assert_new(repo.write({"shop.py": "REFUSED = 9\n"}), "test_sizes")


@needs("npm:typescript")
def test_types_and_counts_that_tsc_quotes_are_not_the_error_but_the_code_is(repo):
    user = "export const user = { id: 1 };\nexport function greet(a: number) { return a; }\n"
    use = 'import { user, greet } from "./user";\nexport const mail = user.mail;\ngreet();\n'
    files = {CONFIG: TSC, "tsconfig.json": TSCONFIG, "user.ts": user, "use.ts": use}
    repo.with_node_modules().commit(files)
    wider = user.replace("id: 1", "id: 1, age: 2").replace("a: number", "a: number, b = 0")
    check = repo.write({"user.ts": wider}).check("--base", "HEAD")["tsc"]
    assert (check["status"], check["reason"]) == ("passed", "2 old errors in untouched files")
    check = repo.write({"use.ts": use.replace("user.mail", "user.phone")}).check("--base", "HEAD")
    assert check["tsc"]["status"] == "failed" and "phone" in check["tsc"]["output"]


@needs("cargo", "rustfmt")
def test_an_old_rustfmt_diff_in_an_untouched_file_is_old_and_a_new_one_is_new(repo):
    files = {
        CONFIG: "*.rs | . | filter name=fmt | cargo fmt --check\n",
        "Cargo.toml": CARGO,
        "src/lib.rs": "pub mod ugly;\n",
        "src/ugly.rs": "pub fn  old( ) {}\n",
    }
    repo.commit(files).start()
    repo.write({"src/lib.rs": "pub mod ugly;\npub fn tidy() {}\n"}).allowed()
    repo.write({"src/lib.rs": "pub mod ugly;\npub fn  fresh( ) {}\n"})
    assert "ugly.rs" not in assert_new(repo, "lib.rs")


# A faithful copy


def git_says(arguments):
    return f"subprocess.run('git {arguments}', shell=True, text=True, capture_output=True).stdout"


@pytest.mark.parametrize("question", ["describe --tags", "branch --show-current"])
def test_an_old_failing_test_that_asks_git_is_old(repo, question):
    begin(repo, suite(version=f"self.assertEqual({git_says(question)}, 'v2')")).sh("git tag v1")
    assert_old(repo.write(COMMENT))


@pytest.mark.parametrize("place", ["gen", "target"])
def test_an_old_failing_test_that_needs_ignored_generated_code_is_old(repo, place):
    tests = suite(f"from {place} import client", old="self.assertEqual(client.PRICE, 5)")
    begin(repo, tests, {".gitignore": f"{place}/\n", f"{place}/client.py": "PRICE = 1\n"})
    assert_old(repo.write(COMMENT))


@pytest.fixture
def generating(repo):
    """A line writes the ignored client.py from schema.txt, and one test already fails."""
    line = "* | . | command name=codegen | sed 's/^/PRICE = /' schema.txt > client.py\n"
    tests = suite(
        "import client",
        old="self.assertEqual(shop.TOTAL, 5)",
        price="self.assertEqual(client.PRICE, 1)",
    )
    files = {CONFIG: line + UNIT, ".gitignore": "client.py\n", "schema.txt": "1\n"}
    return begin(repo, tests, {**files, "client.py": "PRICE = 1\n"})


def test_ignored_code_is_generated_from_the_old_source_in_the_copy(generating):
    assert "test_old" not in assert_new(generating.write({"schema.txt": "22\n"}), "test_price")


def test_an_old_import_error_of_mypy_is_old(repo):
    """The project's folder is on the import path, as after an editable install."""
    site = empty_venv(repo)
    line = "*.py | . | filter name=mypy | mypy --python-executable .venv/bin/python app\n"
    files = {
        CONFIG: line,
        ".gitignore": ".venv\n",
        "mypy.ini": "[mypy]\ncache_dir = /dev/null\n",
        f"{site}/shop.pth": f"{repo.root}/libs\n",
        "libs/vendored/__init__.py": "",
        "app/main.py": "import vendored\nimport nowhere\nimport app.gone\n",
    }
    repo.commit(files).write({"app/main.py": f"# Starts it.\n{files['app/main.py']}"})
    check = repo.check("--base", "HEAD")["mypy"]
    assert check["status"] == "old", check


HANDLER = """
    import sqlite3
    def status():
        try:
            sqlite3.connect("{}").execute("select {} from orders")
        except sqlite3.Error:
            return 500
        return 200
"""


@pytest.mark.parametrize(
    "database, then",
    [
        ("app.db", "true"),
        ("app.db", "python3 -c \"import sqlite3; sqlite3.connect('app.db').execute('vacuum')\""),
        ("app.db", "python3 -c \"import os; os.truncate('app.db', 5 * 2**30)\""),
    ],
    ids=["untouched", "written since", "too large to copy"],
)
def test_a_broken_handler_is_new_although_it_fails_alike_without_its_database(repo, database, then):
    create = f"import sqlite3; sqlite3.connect('{database}').execute('create table orders (id)')"
    repo.sh(f'mkdir build; python3 -c "{create}"')
    files = {".gitignore": "*.db\nbuild\n", "shop.py": HANDLER.format(database, "id")}
    begin(repo, suite(status="self.assertEqual(shop.status(), 200)"), files).sh(then)
    assert_new(repo.write({"shop.py": HANDLER.format(database, "typo")}), "test_status")


def test_a_bumped_dependency_says_that_the_old_state_could_not_be_compared(repo):
    site = empty_venv(repo)
    files = {CONFIG: IN_VENV, ".gitignore": ".venv\n", "requirements.txt": "money==1.0\n"}
    begin(repo, suite("import money", old=FAILS), {**files, f"{site}/money.py": "V = 1\n"})
    repo.write({"requirements.txt": "money==2.0\n", f"{site}/money.py": "V = 2\n"})
    message = said(repo.stop())
    assert re.search(NOT_COMPARED, message) and OLD not in message, message


# An environment that was already broken


def assert_told_to_the_person(repo, cause):
    reply = repo.stop()
    note = repo.allowed() if "decision" in reply else said(reply)
    assert cause in note and "✓" not in note, note


DJANGO = {
    CONFIG: "*.py | . | tests name=unit | python3 -B manage.py test\n",
    "manage.py": """
        import os, sys
        from django.core.management import execute_from_command_line
        os.environ["DJANGO_SETTINGS_MODULE"] = "settings"
        execute_from_command_line(sys.argv)
    """,
    "settings.py": "import os\nSECRET_KEY = os.environ['SHOP_SETTING']\n",
}


@needs("py:django")
def test_a_runner_that_could_not_start_before_either_is_told_to_the_person(repo):
    begin(repo, suite(fine="pass"), DJANGO).write(COMMENT)
    assert_told_to_the_person(repo, "SHOP_SETTING")


@needs("cargo")
def test_crates_that_could_not_be_fetched_before_either_are_told_to_the_person(
    repo, home, monkeypatch
):
    monkeypatch.setenv("CARGO_HOME", str(home / "cargo"))
    files = {
        CONFIG: "*.rs | . | tests | cargo test --offline\n",
        ".gitignore": "target\nCargo.lock\n",
        "Cargo.toml": f'{CARGO}[dependencies]\nitoa = "1"\n',
        "src/lib.rs": "",
    }
    repo.commit(files).start()
    assert_told_to_the_person(repo.write({"src/lib.rs": "// The shop.\n"}), "itoa")


# Flaky tests

# The number of this run, from 0. The runs in the project are counted apart from those in copies.
COUNT = """
def runs(everywhere=False):
    place = "all" if everywhere else os.getcwd().replace("/", "_")[-200:]
    with open(pathlib.Path.home() / place, "a") as file:
        file.write(".")
        return file.tell() - 1
"""


def fails_when(repo, condition):
    """A test that passes in a copy, and fails in the project under this condition."""
    return f"self.assertFalse(os.getcwd() == '{repo.root}' and {condition})"


def assert_flaky(repo, name):
    note = repo.allowed()
    assert "flaky" in note and name in note, note


def test_a_test_that_fails_every_other_run_is_flaky(repo):
    tests = suite(COUNT, coin="self.assertTrue(runs(everywhere=True) % 2)", fine="pass")
    assert_flaky(begin(repo, tests).write(COMMENT), "test_coin")


def test_a_flaky_test_leaves_its_check_passed_and_is_named_in_the_reason(repo):
    begin(repo, suite(COUNT, coin=fails_when(repo, "runs() == 0"), fine="pass"))
    result = repo.write(COMMENT).check("--strict")
    assert (result["code"], result["unit"]["status"]) == (0, "passed"), result
    assert "test_coin" in result["unit"]["reason"]


@pytest.mark.parametrize("how", ["written", "edited and committed"])
def test_a_test_of_this_turn_is_never_excused_as_flaky(repo, how):
    coin = fails_when(repo, "runs() == 0")
    begin(repo, suite(COUNT, fine="pass", **({"coin": "pass"} if "edited" in how else {})))
    repo.write({TESTS: suite(COUNT, fine="pass", coin=coin)})
    if "committed" in how:
        repo.commit()
    assert_new(repo, "test_coin")


def test_a_test_that_fails_only_beside_the_others_is_a_failure(repo):
    tests = suite(add="shop.cart().append(1)", empty="self.assertEqual(shop.cart(), [])")
    begin(repo, tests, {"shop.py": "def cart():\n    return []\n"})
    repo.write({"shop.py": "def cart(items=[]):\n    return items\n"})
    assert "flaky" not in assert_new(repo, "test_empty")


def test_a_test_that_is_skipped_in_the_next_run_has_not_passed(repo):
    body = "if runs():\n    self.skipTest('busy')\nself.assertEqual(shop.TOTAL, 1)"
    begin(repo, suite(COUNT, total=body, fine="pass"))
    assert_new(repo.write(BREAK), "test_total")


def test_a_line_for_files_that_the_machine_has_broken_blocks_only_once(repo):
    line = "*.txt | . | files name=hooks | echo could not resolve host; false\n"
    repo.commit({".doneguard.conf": line, "a.txt": ""}).start()
    assert "could not compare" in repo.write({"a.txt": "good\n"}).blocked()
    assert "✓" not in repo.allowed()


def test_a_prerequisite_whose_tool_is_missing_does_not_make_old_failures_new(linted):
    first = "*.txt | . | command name=generate compare=yes | no-such-tool\n"
    linted.commit({".doneguard.conf": first + linted.read(".doneguard.conf"), "a.txt": "BAD\n"})
    assert linted.write({"a.txt": "BAD\ngood\n"}).check("--base", "HEAD")["lint"]["status"] == "old"


@needs("go")
def test_an_old_panic_stays_old_when_the_code_before_it_grows(repo):
    source = "package shop\n\n{}func Total(p *int) int {{ return *p }}\n"
    test = 'package shop\n\nimport "testing"\n\nfunc TestTotal(t *testing.T) { Total(nil) }\n'
    line = "* | . | tests | go test {test_dirs}\n"
    files = {"go.mod": "module shop\n", "shop.go": source.format(""), "shop_test.go": test}
    repo.commit({CONFIG: line, **files}).start()
    grown = 'import "fmt"\n\nfunc init() { _ = fmt.Sprint(1) }\n\n'
    assert_old(repo.write({"shop.go": source.format(grown)}))


def test_a_linter_is_not_failed_by_a_file_that_a_test_makes_for_a_moment(repo):
    waits = "for n in $(seq 100); do [ -e {} ] && break; sleep 0.05; done"
    lint = f"[ -e ../seen ] || {waits.format('made.txt')}; test ! -e made.txt; s=$?; touch ../seen"
    test = f"touch made.txt; {waits.format('../seen')}; rm made.txt"
    files = {"lint.sh": f"{lint}; exit $s\n", "run.sh": test, "a.txt": ""}
    repo.commit({CONFIG: "* | . | filter | sh lint.sh\n* | . | tests | sh run.sh\n", **files})
    assert repo.write({"a.txt": "new"}).check()["verdict"] == "pass"
