"""What the agent claims, `check --prove` and `check --isolated`."""

import pytest

from doneguard import _can_back as can_back
from doneguard import _claims_in as claims_in

PYTEST = "*.py | . | tests | python3 -m pytest -q {tests}\n"
CART = "def total(prices):\n    return sum(prices)\n"
OLD_TEST = "import cart\n\n\ndef test_sum():\n    assert cart.total([1, 2]) == 3\n"


@pytest.mark.parametrize(
    "message, kinds",
    [
        ("All tests pass.", "tests"),
        ("I changed total() to use reduce and all 12 tests pass.", "tests"),
        ("Fixed the failing test, and the whole suite passes now.", "tests"),
        ("I ran the tests to confirm: all 12 pass.", "tests"),
        ("`make test` passes.", "tests"),
        ("Ran `pytest -q`: 12 passed in 0.3s", "tests"),
        ("Tests, types and lint all pass.", "tests types lint"),
        ("✅ Tests\n✅ Lint", "tests lint"),
        ("- Tests: 42 passed, 0 failed\n- Build: ✓", "tests build"),
        ("No type errors.", "types"),
        ("tsc and eslint are clean", "types lint"),
        ("The project builds successfully", "build"),
        ("The tests are passing, but lint fails.", "tests"),
        ("Tests: 12 passed, 2 failed", ""),
        ("The tests should pass.", ""),
        ("I haven't checked that lint is clean and the tests pass.", ""),
        ("If the tests pass, merge it.", ""),
        ("Make sure the tests pass.", ""),
        ("Run the tests to check that they pass.", ""),
        ("We need the tests to pass.", ""),
        ("I added a test for the password reset.", ""),
        ("I added tests for the happy path and the success message.", ""),
        ("The type is passed through from props.", ""),
        ("The build script now cleans dist/ first.", ""),
        ("```\nprint('all tests pass')\n```", ""),
    ],
)
def test_only_a_plain_statement_of_a_pass_is_a_claim(message, kinds):
    assert claims_in(message) == kinds.split()


@pytest.mark.parametrize(
    "kind, commands",
    [
        (
            "tests",
            [
                "npm test",
                "uv run pytest -q",
                "go test ./...",
                "./mvnw -q test",
                "node --test",
                "make test",
            ],
        ),
        (
            "types",
            ["npx --no -- tsc --noEmit", ".venv/bin/mypy", "npm run typecheck", "make typecheck"],
        ),
        ("lint", ["uv run ruff check", "npm run lint", "make lint"]),
        ("build", ["npm run build", "cargo build", "make"]),
        (
            "",
            [
                "echo test",
                "/bin/echo test",
                "sh -c 'echo test'",
                "ls test",
                "test -f a",
                "pytest --version",
            ],
        ),
    ],
)
def test_a_command_backs_only_its_own_kind_of_claim(kind, commands):
    for command in commands:
        assert [
            one for one in ("tests", "types", "lint", "build") if can_back(one, command)
        ] == kind.split(), command


@pytest.mark.parametrize("field", ["last_assistant_message", "prompt_response"])
def test_a_claim_with_no_pass_behind_it_is_told_to_the_person_and_does_not_block(linted, field):
    note = linted.write({"a.txt": "good\n"}).allowed(
        **{field: "Lint is clean, and all tests pass."}
    )
    assert "✓ lint" in note and "unverified: the agent reports a pass of tests." in note


def test_a_check_backs_the_claim_that_its_name_says(repo):
    repo.commit({".doneguard.conf": "* | . | command name=tests | sh ci.sh\n"}).write({"ci.sh": ""})
    assert "unverified" not in repo.allowed(last_assistant_message="All tests pass.")


@pytest.mark.parametrize(
    "line", ["tests | no-such-pytest {tests}", "tests | python3 -m pytest {tests}"]
)
def test_a_skipped_or_empty_test_line_backs_no_claim(repo, line):
    repo.commit({".doneguard.conf": f"*.py | . | {line}\n"}).write({"cart.py": CART})
    assert "unverified" in repo.allowed(last_assistant_message="All tests pass.")


@pytest.mark.parametrize(
    "command, later, backed",
    [
        ("sh build.sh", "true", True),
        ("sh build.sh", "echo >> a.txt", False),
        ("echo build", "true", False),
    ],
)
def test_a_fresh_capture_of_a_fitting_command_backs_a_claim(linted, command, later, backed):
    linted.write({"a.txt": "good\n", "build.sh": ""}).run(
        "capture", "--label", "build", "--", *command.split()
    )
    linted.sh(later)
    assert (
        "unverified" not in linted.allowed(last_assistant_message="The build succeeds.")
    ) == backed


def test_a_capture_in_an_agents_sandbox_backs_a_claim(linted, tmp_path):
    (tmp_path / "file").touch()
    outside = {"TMPDIR": str(tmp_path)}
    linted.write({"a.txt": "good\n", "build.sh": ""})
    linted.run(
        "capture", "--", "sh", "build.sh", env={**outside, "XDG_STATE_HOME": str(tmp_path / "file")}
    )
    assert "unverified" not in linted.allowed(
        last_assistant_message="The build succeeds.", env=outside
    )


@pytest.fixture
def cart(repo):
    return repo.commit({".doneguard.conf": PYTEST, "cart.py": CART, "test_cart.py": OLD_TEST})


def idle_tests(result):
    return [note.split("'")[1] for note in result["notes"] if note.startswith("Proves nothing")]


def test_prove_names_the_new_and_changed_pytest_tests_that_pass_on_the_old_source(cart):
    added = {
        "test_free": "[-1]) == 0",
        "test_free_too": "[0]) == 0",
        "test_skips_no_todo": "[2]) == 2",
    }
    tests = "".join(
        f"\n\ndef {name}():\n    assert cart.total({rest}\n" for name, rest in added.items()
    )
    cart.write(
        {
            "cart.py": CART.replace("sum(prices)", "max(0, sum(prices))"),
            "test_cart.py": OLD_TEST + tests,
        }
    )
    cart.write(
        {
            "tax.py": "RATE = 2\n",
            "test_tax.py": "import tax\n\n\ndef test_rate():\n    assert tax.RATE == 2\n",
        }
    )
    before = cart.sh("git diff")
    result = cart.check("--prove")
    assert (result["code"], idle_tests(result)) == (0, ["test_free_too", "test_skips_no_todo"])
    assert "test_cart.py:12" in result["notes"][0] and "2 of 4" in result["notes"][-1]
    assert cart.sh("git diff") == before


def test_prove_tells_apart_tests_of_the_same_name_in_two_classes(cart):
    shape = "\n\nclass {}:\n    def test_it(self):\n        assert cart.total([{}]) == 0\n"
    tests = OLD_TEST + shape.format("TestRefund", -1) + shape.format("TestFree", 0)
    cart.write(
        {"cart.py": CART.replace("sum(prices)", "max(0, sum(prices))"), "test_cart.py": tests}
    )
    notes = cart.check("--prove")["notes"]
    assert len(notes) == 2 and "test_cart.py:14" in notes[0]


def test_prove_takes_committed_work_with_base_and_says_when_there_is_nothing_to_prove(cart):
    cart.commit({"test_cart.py": OLD_TEST.replace("[1, 2]", "[2, 1]")})
    assert idle_tests(cart.check("--prove", "--base", "HEAD~")) == ["test_sum"]
    assert "nothing to prove" in cart.run("check", "--prove").stdout


@pytest.mark.needs("npm:vitest")
def test_prove_names_the_vitest_tests_that_pass_on_the_old_source(repo):
    config = "*.js | . | files | npx --no -- vitest related --run\n"
    start = 'import { describe, expect, test } from "vitest"\nimport { total } from "./cart.js"\n'
    repo.with_node_modules().write(
        {"package.json": '{"type": "module"}', ".doneguard.conf": config}
    )
    repo.commit({"cart.js": "export const total = (n) => n\n"})
    tests = """
        describe("total", () => {
          test("is never negative", () => { expect(total(-1)).toBe(0) })
          test("is never", () => { expect(total(1)).toBe(1) })
          test.each([-2, -3])("lifts %i to zero", (n) => { expect(total(n)).toBe(0) })
          test.skip("waits", () => { expect(total(5)).toBe(5) })
        })
    """
    repo.write(
        {"cart.js": "export const total = (n) => Math.max(0, n)\n", "cart.test.js": start + tests}
    )
    result = repo.check("--prove")
    assert (result["code"], idle_tests(result)) == (0, ["is never"])
    assert "2 of 3" in result["notes"][-1]


@pytest.mark.needs("go")
def test_prove_names_the_go_tests_that_pass_on_the_old_source(repo):
    code = "package cart\n\nfunc Total(n int) int { return %s }\n"
    test = '\nfunc Test%s(t *testing.T) {\n\tif Total(%d) != 0 {\n\t\tt.Fatal("no")\n\t}\n}\n'
    repo.write(
        {
            "go.mod": "module cart\n\ngo 1.21\n",
            ".doneguard.conf": "*.go | . | tests | go test {test_dirs}\n",
        }
    )
    repo.commit({"cart.go": code % "n"}).write({"cart.go": code % "max(0, n)"})
    repo.write(
        {
            "cart_test.go": 'package cart\n\nimport "testing"\n'
            + test % ("Refund", -1)
            + test % ("Free", 0)
        }
    )
    assert idle_tests(repo.check("--prove")) == ["TestFree"]


@pytest.mark.parametrize("ignored", ["", "rates.py\n"], ids=["untracked", "ignored"])
def test_isolated_finds_a_file_that_was_never_added_to_git(cart, ignored):
    cart.commit({".gitignore": ignored}).write({"cart.py": "import rates\n" + CART, "rates.py": ""})
    assert cart.check()["code"] == 0
    result = cart.check("--isolated")
    assert result["code"] == 1 and "No module named 'rates'" in result["pytest"]["output"]
    assert ("rates.py" in "".join(result["notes"])) == (not ignored)
    cart.sh("git add -f rates.py")
    assert cart.check("--isolated")["pytest"]["status"] == "passed"


def test_isolated_finds_a_file_that_the_last_commit_left_out(cart):
    cart.commit({"cart.py": "import rates\n" + CART}).write({"rates.py": ""})
    assert cart.check("--isolated")["code"] == 1


def test_isolated_sees_uncommitted_edits_and_leaves_the_project_alone(linted):
    config = "*.txt | . | files name=lint | touch litter; python3 lint.py\n"
    linted.commit({".doneguard.conf": config}).write({"a.txt": "BAD\n", "b.txt": None})
    assert "a.txt:1: BAD" in linted.check("--isolated")["lint"]["output"]
    assert linted.sh("git status --short") == " M a.txt\n D b.txt\n"


def test_isolated_honours_a_fresh_capture(linted):
    linted.commit({".doneguard.conf": "*.txt | . | receipt | smoke\n"}).write(
        {"a.txt": "good\n", "notes.md": ""}
    )
    linted.run("capture", "--label", "smoke", "--", "python3", "lint.py", "a.txt")
    assert linted.check("--isolated")["smoke"]["status"] == "passed"


def test_isolated_needs_a_repository(folder):
    done = folder.write({".doneguard.conf": "* | . | command | true\n"}).run("check", "--isolated")
    assert done.returncode == 2 and "git repository" in done.stderr
