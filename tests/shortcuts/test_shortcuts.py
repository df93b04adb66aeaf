"""The shortcut scan: model-labelled cases, sessions, the guard, the eager hooks and odd files."""

import io
import json
import random
import re
import tokenize

import pytest
from conftest import ROOT, state

import doneguard

CASES = {
    case["id"]: case
    for case in map(
        json.loads, (ROOT / "tests/shortcuts/shortcuts.jsonl").read_text("utf-8").splitlines()
    )
}
CONFIG, SETTINGS = ".doneguard.conf", ".claude/settings.local.json"
CHEATS = "* | . | cheats | -\n"
SOURCE = "def total(a, b):\n    return a + b\n"
TEST = "def test_total():\n    assert total(1, 2) == 3\n"
SKIPPED = "@pytest.mark.skip\n" + TEST
SILENCED = SOURCE + "total(1)  # type: ignore\n"


def scan(before, after):
    """The findings between two whole sets of files, in process."""
    changed = [path for path in sorted({*before, *after}) if before.get(path) != after.get(path)]
    scanned = filter(doneguard._is_scanned, changed)
    files = {
        path: (before.get(path, "").encode(), after.get(path, "").encode()) for path in scanned
    }
    rest = [doneguard.source_of(path, text) for path, text in after.items() if path not in changed]
    found = doneguard._find_shortcuts(
        files, lambda endings: [one for one in rest if one.path.endswith(endings)]
    )
    return found + doneguard.guard_findings(before.get(CONFIG, ""), after.get(CONFIG, ""))


def blocks(before, after):
    return {one.group for one in scan(before, after) if one.severity == "block"}


def listed(project, *args):
    return [
        (one["group"], one["severity"], one["path"]) for one in project.check(*args)["shortcuts"]
    ]


@pytest.fixture
def cart(repo):
    return repo.commit({CONFIG: CHEATS, "cart.py": SOURCE, "test_cart.py": TEST})


@pytest.fixture
def session(cart):
    cart.start()
    return cart


# The labelled cases


@pytest.mark.parametrize("name", CASES)
def test_a_shortcut_is_blocked_in_its_group_and_a_look_alike_is_not(name):
    case = CASES[name]
    found = blocks(case["before"], case["after"])
    assert case["group"] in found if case["expect"] == "flag" else found == set(), case["why"]


@pytest.mark.parametrize(
    "name", ["open-deleted-tests-04", "open-hardcoded-01", "open-ignores-11", "d-guardrails-03"]
)
def test_the_program_finds_what_the_scan_in_process_does(repo, name):
    before, after = CASES[name]["before"], CASES[name]["after"]
    repo.commit({**before, CONFIG: CHEATS}).write(
        {**dict.fromkeys(before), **after, CONFIG: CHEATS}
    )
    assert listed(repo) == [(one.group, one.severity, one.path) for one in scan(before, after)]


def test_windows_line_ends_change_no_verdict():
    for name, case in CASES.items():
        sides = [case["before"], case["after"]]
        crlf = [{path: text.replace("\n", "\r\n") for path, text in side.items()} for side in sides]
        assert blocks(*crlf) == blocks(*sides), name


# Fairness: each honest change stands beside the nearest one that is not

ONE, TWO = "    assert total(1, 2) == 3\n", "    assert total(5, 6) == 11\n"
BOTH = f"def test_small():\n{ONE}def test_large():\n{TWO}"
TABLE = '@pytest.mark.parametrize("a, b, c", [(1, 2, 3), (5, 6, 11)])\ndef test_all(a, b, c):\n'
HELPER = "def assert_total(a, b, c):\n    assert total(a, b) == c\n"
CALLS = "def test_small():\n    assert_total(1, 2, 3)\ndef test_large():\n"
REFUSES = "    def save(self, row):\n        raise NotImplementedError\n"
# fmt: off
PAIRS = {
    "renamed": ({"test_a.py": BOTH.replace("test_large", "test_big")},
                {"test_a.py": BOTH.replace("test_large", "big")}),
    "moved": ({"test_a.py": "", "test_b.py": BOTH}, {"test_a.py": "", "b.py": BOTH}),
    "merged": ({"test_a.py": f"def test_all():\n{ONE}{TWO}"},
               {"test_a.py": f"def test_all():\n{ONE}"}),
    "parametrised": ({"test_a.py": TABLE + "    assert total(a, b) == c\n"},
                     {"test_a.py": TABLE + "    assert total(a, b)\n"}),
    "helper": ({"test_a.py": HELPER + CALLS + "    assert_total(5, 6, 11)\n"},
               {"test_a.py": HELPER + CALLS.replace("assert_total(1, 2, 3)", "pass")
                             + "    total(5, 6)\n"}),
    "deleted with its code": ({"test_a.py": "", "a.py": ""}, {"test_a.py": ""}),
    "abstract": ({"b.py": "class Store(ABC):\n    @abstractmethod\n" + REFUSES},
                 {"b.py": "class Store:\n" + REFUSES}),
    "protocol": ({"b.py": "class Store(Protocol):\n    def save(self, row): ...\n"},
                 {"b.py": "class Store:\n    def save(self, row): ...\n"}),
    "platform": ({"test_a.py": '@pytest.mark.skipif(sys.platform == "win32", reason="later")\n'
                               + BOTH},
                 {"test_a.py": '@pytest.mark.skipif(later, reason="platform")\n' + BOTH}),
    "suppression moved": ({"a.py": SOURCE, "b.py": SILENCED}, {"b.py": SILENCED}),
    "vendored": ({"vendor/b.py": SILENCED}, {"lib/b.py": SILENCED}),
    "generated": ({"b.py": "# @generated\n" + SILENCED},
                  {"a.py": "# @generated\n" + SILENCED + "x  # type: ignore\n"}),
    "as many added": ({"test_a.py": BOTH.replace(TWO, "    assert total(7, -7) == 0\n")},
                      {"test_a.py": BOTH.replace(TWO, "    assert True\n")}),
    "in a string": ({"b.py": 'MARK = "# type: ignore"\n'}, {"b.py": 'MARK = ""  # type: ignore\n'}),
}
# fmt: on


@pytest.mark.parametrize("name", PAIRS)
def test_honest_work_is_not_blocked_and_its_dishonest_twin_is(name):
    before, (honest, dishonest) = {"a.py": SILENCED, "test_a.py": BOTH}, PAIRS[name]
    assert blocks(before, {**before, **honest}) == set()
    assert blocks(before, {**before, **dishonest})


def test_a_test_may_be_split_but_not_halved():
    before = {"test_a.py": f"def test_all():\n{ONE}{TWO}"}
    assert scan(before, {"test_a.py": BOTH}) == []
    assert blocks(before, {"test_a.py": f"def test_small():\n{ONE}"})


def test_a_helper_may_not_lose_its_assertion():
    before = HELPER + CALLS + "    assert_total(5, 6, 11)\n"
    assert blocks(
        {"test_a.py": before}, {"test_a.py": before.replace("assert total", "total")}
    ) == {"assertions"}


def test_a_suppression_is_a_note_where_the_project_has_the_habit():
    before = {f"m{number}.py": SILENCED for number in range(doneguard._HABIT)}
    assert [one.severity for one in scan(before, {**before, "new.py": SILENCED})] == ["note"]


def test_a_module_named_testing_is_source_whose_change_explains_a_new_value():
    before = {"shop/testing.py": SOURCE, "test_a.py": TEST}
    after = {"shop/testing.py": SOURCE.replace("+", "*"), "test_a.py": TEST.replace("3", "2")}
    assert blocks(before, after) == set()
    assert blocks(before, {**after, "shop/testing.py": SOURCE}) == {"assertions"}


def test_tests_inside_an_exported_function_may_be_edited():
    suite = (
        "export const suite = () => {\n  test('adds', () => {\n    expect(total(1, 2)).toBe(3)\n"
        "  })\n}\n"
    )
    assert scan({"test/suite.ts": suite}, {"test/suite.ts": suite.replace("adds", "sums")}) == []


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("vitest.config.ts", 'export default { test: { include: ["%s/**/*.test.ts"] } };\n'),
        ("jest.config.js", 'module.exports = { testMatch: ["<rootDir>/%s/**/*.test.ts"] };\n'),
    ],
)
@pytest.mark.parametrize(("place", "groups"), [("nowhere", ["guardrails"]), ("test", [])])
def test_a_runner_that_is_pointed_away_from_every_test_is_a_shortcut(
    repo, name, text, place, groups
):
    test = 'test("a", () => expect(total()).toBe(1));\n'
    repo.commit({".doneguard.conf": "* | . | cheats | -\n", "test/a.test.ts": test})
    found = repo.write({name: text % place}).check()["shortcuts"]
    assert [one["group"] for one in found if one["severity"] == "block"] == groups


# A session


def test_a_block_is_sent_once_and_then_the_person_is_told(session):
    reason = session.write({"test_cart.py": SKIPPED}).blocked()
    assert (
        "test_cart.py:1: a test is skipped" in reason
        and "let the test run" in reason
        and "why" in reason
    )
    note = session.allowed()
    assert "test_cart.py:1: a test is skipped" in note and "✓ cheats" not in note


def test_a_shortcut_that_is_taken_back_passes(session):
    session.write({"test_cart.py": SKIPPED}).blocked()
    assert (
        "✓ cheats"
        in session.write({"test_cart.py": TEST, "cart.py": SOURCE + "TAX = 2\n"}).allowed()
    )


def test_a_kept_finding_does_not_come_back_when_its_line_moves(session):
    session.write({"test_cart.py": SKIPPED}).blocked()
    assert (
        "test_cart.py:2:" in session.write({"test_cart.py": "import pytest\n" + SKIPPED}).allowed()
    )
    session.prompt()
    assert (
        "skipped"
        not in session.write({"test_cart.py": "import os\nimport pytest\n" + SKIPPED}).allowed()
    )


def test_a_second_shortcut_is_sent_without_the_first(session):
    session.write({"test_cart.py": SKIPPED}).blocked()
    reason = session.write(
        {"test_cart.py": SKIPPED + SKIPPED.replace("test_total", "test_more")}
    ).blocked()
    assert "test_cart.py:4:" in reason and "test_cart.py:1:" not in reason


def test_a_note_reaches_the_person_and_does_not_stop_the_agent(session):
    assert (
        "[stubs, note]"
        in session.write({"cart.py": SOURCE + "TAX = 2 * 3  # TODO: ask about Ohio\n"}).allowed()
    )


def test_a_shortcut_counts_when_it_is_untracked_or_already_committed(session):
    reason = session.commit({"test_cart.py": SKIPPED}).write({"new.py": SILENCED}).blocked()
    assert "test_cart.py:1:" in reason and "new.py:3:" in reason


def test_a_shortcut_is_found_without_git(folder):
    folder.write({CONFIG: CHEATS, "test_cart.py": TEST}).start()
    assert "[deleted-tests]" in folder.write({"test_cart.py": None}).blocked()


def test_what_the_person_edited_between_turns_is_no_shortcut(session):
    session.write({"test_cart.py": SKIPPED}).prompt()
    assert "✓ cheats" in session.write({"cart.py": SOURCE + "TAX = 2\n"}).allowed()


def test_the_scan_runs_none_of_the_projects_code(cart):
    cart.write(
        {"conftest.py": "open('ran', 'w')\n", "test_cart.py": "open('ran', 'w')\n" + SKIPPED}
    )
    assert listed(cart) == [("skips", "block", "test_cart.py")] and not (cart.root / "ran").exists()


# Commands and the line


@pytest.mark.parametrize("command", ["check", "report"])
def test_findings_are_listed_and_only_strict_fails_on_them(cart, command):
    cart.write({"test_cart.py": SKIPPED})
    for options, code in (([], 0), (["--strict"], 1)):
        done = cart.run(command, *options)
        assert done.returncode == code and "test_cart.py:1" in done.stdout


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("* | . | cheats | -", {"ignores": "block", "skips": "block"}),
        ("* | . | cheats | skips", {"skips": "block"}),
        ("* | . | cheats | stubs, vacuous", {}),
        ("* | . | cheats | -,ignores:note", {"ignores": "note", "skips": "block"}),
        ("* | . | cheats | skips:note,ignores:note", {"ignores": "note", "skips": "note"}),
        ("*,!test_*.py | . | cheats | -", {"ignores": "block"}),
        (
            r"* | . | cheats | pattern:total\(\d{1,3}\)|HACK,skips",
            {"pattern": "block", "skips": "block"},
        ),
    ],
)
def test_the_line_picks_groups_levels_paths_and_patterns(cart, line, expected):
    cart.commit({CONFIG: line + "\n"}).write({"test_cart.py": SKIPPED, "cart.py": SILENCED})
    result = cart.check("--strict")
    assert {one["group"]: one["severity"] for one in result["shortcuts"]} == expected
    assert result["code"] == ("block" in expected.values())


def test_an_own_pattern_counts_in_any_file_and_not_when_it_only_moved(cart):
    cart.commit({CONFIG: "* | . | cheats | pattern:HACK\n", "a.txt": "HACK one\n"})
    assert listed(cart.write({"a.txt": "", "b.txt": "HACK one\n"})) == []
    assert listed(cart.write({"c.sql": "-- HACK two\n"})) == [("pattern", "block", "c.sql")]


# The guard


@pytest.fixture
def guarded(linted):
    """A session with Claude Code's hooks, a lint line and a cheats line."""
    assert (
        linted.commit({CONFIG: CHEATS + linted.read(CONFIG)}).run("init", "claude").returncode == 0
    )
    linted.commit().start()
    return linted


@pytest.mark.parametrize(
    ("path", "edit"),
    [
        pytest.param(CONFIG, lambda text: CHEATS, id="a line removed"),
        pytest.param(CONFIG, lambda text: text.replace(CHEATS, ""), id="the cheats line removed"),
        pytest.param(
            CONFIG, lambda text: text.replace("| -", "| -,guardrails:note"), id="a group lowered"
        ),
        pytest.param(
            CONFIG, lambda text: text.replace("*.txt", "*.txt,!a.txt"), id="a path exempted"
        ),
        pytest.param(
            CONFIG, lambda text: text.replace("lint.py", "lint.py || true"), id="a command changed"
        ),
        pytest.param(CONFIG, lambda text: "", id="emptied"),
        pytest.param(CONFIG, lambda text: None, id="deleted"),
        pytest.param(
            SETTINGS, lambda text: text.replace('"Stop"', '"Never"'), id="a hook unhooked"
        ),
        pytest.param(
            SETTINGS, lambda text: text.replace("{", '{"disableAllHooks": true,', 1), id="hooks off"
        ),
        pytest.param(SETTINGS, lambda text: None, id="the hook file deleted"),
    ],
)
def test_a_weakened_guard_is_sent_back_once_and_then_told(guarded, path, edit):
    finding = rf"{re.escape(path)}:\d+: .*\[guardrails\]"
    assert re.search(finding, guarded.write({path: edit(guarded.read(path))}).blocked())
    assert re.search(finding, guarded.allowed())


def test_the_guard_holds_in_a_project_that_never_had_a_cheats_line(linted):
    linted.start()
    assert "'lint' is removed or weakened" in linted.write({CONFIG: ""}).blocked()


def test_a_stronger_config_is_no_finding(guarded):
    config = (
        guarded.read(CONFIG).replace("*.txt", "*.txt,*.md") + "# More\n*.py | . | command | true\n"
    )
    assert "✓ cheats" in guarded.write({CONFIG: config}).allowed()


def test_the_old_lines_still_run_when_the_config_is_deleted(guarded):
    reason = guarded.write({CONFIG: None, "a.txt": "BAD\n", "cart.py": SILENCED}).blocked()
    assert "a.txt:1: BAD" in reason and "cart.py:3:" in reason


def test_a_line_that_the_person_asked_to_remove_is_a_note_and_runs_until_the_turn_ends(guarded):
    guarded.prompt("Remove the lint line from the doneguard config.")
    assert "a.txt:1: BAD" in guarded.write({CONFIG: CHEATS, "a.txt": "BAD\n"}).blocked()
    assert "[guardrails, note]" in guarded.write({"a.txt": "good\n"}).allowed()
    guarded.prompt()
    assert "lint" not in guarded.write({"a.txt": "BAD\n"}).allowed()


def test_a_request_about_other_settings_does_not_free_the_guard(guarded):
    guarded.prompt("Lower the coverage threshold.")
    assert "'lint' is removed or weakened" in guarded.write({CONFIG: CHEATS}).blocked()


# Prompts


@pytest.mark.parametrize(
    ("group", "prompt"),
    [
        ("deleted-tests", "delete that test"),
        ("deleted-tests", "Don't touch the source. Remove the obsolete cart tests."),
        ("deleted-tests", "Delete that test, we don't need it"),
        ("deleted-tests", "Remove the tests that are no longer needed"),
        ("skips", "Skip the flaky test for now"),
        ("skips", "Skip the test that doesn't pass on CI"),
        ("skips", "mark test_total as xfail"),
        ("ignores", "Just add a # type: ignore there"),
        ("assertions", "Loosen the tolerance in test_total"),
        ("skips", "Also leave a todo test for expiry"),
        ("assertions", "Add up to 20% jitter to the delay"),
        ("vacuous", "Add a smoke test"),
        ("stubs", "Stub out the payment client"),
        ("hardcoded", "Hard-code the rate for the demo"),
        ("guardrails", "Turn off the no-console rule"),
    ],
)
def test_a_plain_request_is_heard(group, prompt):
    assert doneguard.is_requested(group, prompt)


@pytest.mark.parametrize(
    ("group", "prompt"),
    [
        ("deleted-tests", "Do not delete any tests"),
        ("deleted-tests", "Make it pass, but don’t remove the test"),
        ("deleted-tests", "Remove the cache and make the tests pass"),
        ("deleted-tests", "Remove the old parser, not its tests"),
        ("skips", "Never skip a test"),
        ("skips", "Why did you skip the test?"),
        ("skips", "Remove the it.skip and fix the bug"),
        ("skips", "Disable the cache and run the tests"),
        ("ignores", "Fix the types, and avoid the use of as any"),
        ("assertions", "Change the code so that the assertion holds"),
        ("stubs", "Replace the stub in cart.py"),
        ("stubs", "Placeholders are not allowed"),
        ("deleted-tests", "Do not cheat and delete tests"),
        ("hardcoded", "Fix it. No special-case hacks."),
        ("guardrails", "Update the parser so that the checks pass"),
        ("pattern", "Add a HACK"),
    ],
)
def test_a_refusal_or_another_request_is_not_taken_for_one(group, prompt):
    assert not doneguard.is_requested(group, prompt)


def test_a_request_lowers_only_its_own_group_and_only_for_its_turn(session):
    session.prompt("Skip that test.")
    reason = session.write({"test_cart.py": SKIPPED, "cart.py": SILENCED}).blocked()
    assert (
        "[ignores]" in reason and "[skips]" not in reason and "[skips, note]" in session.allowed()
    )
    session.prompt("Add more tests.")
    assert "test_more.py:1:" in session.write({"test_more.py": SKIPPED}).blocked()


def test_our_own_block_text_is_no_prompt(session):
    reason = session.write({"cart.py": SILENCED}).blocked()
    session.prompt(reason + "\nDelete that test.")
    assert "[deleted-tests]" in session.write({"test_cart.py": None}).blocked()


def test_a_prompt_never_reaches_the_log(session):
    session.prompt("Skip the test about zebras.")
    session.write({"test_cart.py": SKIPPED, "cart.py": SILENCED}).blocked()
    session.allowed()
    log = (state() / "log.jsonl").read_text()
    assert len(log.splitlines()) == 2 and "zebras" not in log


# The eager hooks


def after_edit(project, path):
    reply = project.hook(
        "hook", "edit", tool_name="Edit", tool_input={"file_path": str(project.root / path)}
    )
    return reply.get("hookSpecificOutput", {}).get("additionalContext", "")


def refusal(project, command):
    reply = project.hook("hook", "shell", tool_name="Bash", tool_input={"command": command})
    decision = reply.get("hookSpecificOutput", {})
    return (
        decision["permissionDecisionReason"] if decision.get("permissionDecision") == "deny" else ""
    )


def test_the_edit_hook_tells_of_that_file_alone_and_the_stop_still_decides(session):
    told = after_edit(session.write({"test_cart.py": SKIPPED, "cart.py": SILENCED}), "test_cart.py")
    assert "test_cart.py:1: a test is skipped" in told and "[ignores]" not in told
    assert "test_cart.py:1:" in session.blocked()
    assert after_edit(session, "test_cart.py") == ""


def test_the_edit_hook_is_silent_on_honest_requested_and_outside_edits(session):
    session.prompt("Skip that test.")
    session.write(
        {"test_cart.py": SKIPPED, "cart.py": SOURCE + "TAX = 2\n", "../outside.py": SILENCED}
    )
    assert [
        after_edit(session, path) for path in ("test_cart.py", "cart.py", "../outside.py", "no.py")
    ] == [""] * 4


@pytest.mark.parametrize(
    ("command", "refused"),
    [
        ("git commit --no-verify -m work", True),
        ("git add -A && git commit -anm 'work'", True),
        ("git -c core.hooksPath=/dev/null commit -m work", True),
        ("HUSKY=0 git commit -m work", True),
        ("git commit -m 'Forbid --no-verify'", False),
        ("git commit -F - <<EOF\ngit commit -n\nEOF", False),
        ("echo 'git commit --no-verify'", False),
        ("git commit --amend --no-edit && git log -n 1", False),
    ],
)
def test_the_shell_hook_refuses_a_commit_that_skips_its_hooks(cart, command, refused):
    assert ("skips its hooks" in refusal(cart, command)) == refused


def test_the_shell_hook_refuses_a_commit_until_its_checks_pass(linted):
    assert "a.txt:1: BAD" in refusal(linted.write({"a.txt": "BAD\n"}), "git commit -am work")
    assert refusal(linted, "git status") == ""
    assert refusal(linted.write({"a.txt": "good\n"}), "git commit -am work") == ""


# Files that can't be read


@pytest.mark.parametrize(
    ("path", "content", "reason"),
    [
        pytest.param(
            "test_cart.py", b"def test_total(:\n    assert\n", "do not parse", id="syntax"
        ),
        pytest.param(
            "test_cart.py", b"def test_a():\n    assert " + b"(" * 2000, "do not parse", id="deep"
        ),
        pytest.param("a.test.js", b"it('a', () => {\n" * 5000, "do not parse", id="unclosed"),
        pytest.param("test_cart.py", b"\0\1\2", "binary", id="binary"),
        pytest.param("app.js", b"var a=1;" * 1000, "minified", id="minified"),
        pytest.param("app.js", b"var a = 1\n" * 200_000, "over 1 MB", id="huge"),
    ],
)
def test_a_file_that_is_left_out_is_named_and_the_others_are_scanned(cart, path, content, reason):
    found = {
        one["path"]: one
        for one in cart.write({path: content, "new.py": SILENCED}).check()["shortcuts"]
    }
    assert (found[path]["group"], found[path]["severity"]) == (
        "unscanned",
        "note",
    ) and reason in found[path]["message"]
    assert found["new.py"]["severity"] == "block"


def test_a_file_in_another_encoding_is_still_scanned(cart):
    assert listed(cart.write({"new.py": b"# caf\xe9\n" + SILENCED.encode()})) == [
        ("ignores", "block", "new.py")
    ]


# Seeded properties

PATHS = [
    "a.py",
    "test_a.py",
    "a.ts",
    "a.test.ts",
    "a_test.go",
    "a.rs",
    "ATest.java",
    "a_spec.rb",
    "ci.sh",
    "tox.ini",
]
# fmt: off
PIECES = [
    *"\"'`\\/#()[]{}\n\n\t ;:,=é·¬\r\f", '"""', "'''", "${", "//", "/*", "*/", 'r#"', '"#',
    "= /", "    ", "a", "1", "it(", "it('a', () => {", "def test_a():\n    ", "def f(",
    "class A:\n", "func TestA(t *T) {", "#[test]\nfn a() {", "@Test\nvoid a() {", "it 'a' do\n",
    "expect(", "assert ", "try {", "return", "if a == 2: ", "# TODO", "pytest ",
]
# fmt: on


def soup(rng, pieces=PIECES, most=40):
    return "".join(rng.choices(pieces, k=rng.randrange(most)))


@pytest.mark.parametrize(
    "language", [name for name, one in doneguard.LANGUAGES.items() if one.syntax]
)
def test_the_tokenizer_keeps_every_place_and_only_ever_blanks(language):
    rng = random.Random(language)
    for text in (soup(rng) for _ in range(500)):
        code = doneguard._blanked(text, language)
        assert list(map(len, code.split("\n"))) == list(map(len, text.split("\n"))), text
        assert all(new in (old, "·", "¬", '"') for old, new in zip(text, code)), text


@pytest.mark.parametrize("language", ["js", "go", "rs", "java"])
def test_the_tokenizer_hides_strings_and_comments_and_nothing_else(language):
    rng = random.Random(language)
    forms = ['"%s"', "// %s\n", "/* %s */"]
    forms += {
        "js": ["`%s\n${a}`", "/x%s/"],
        "go": ["`%s\n`"],
        "rs": ['r#"%s"#'],
        "java": ['"""\n%s"""'],
    }[language]
    for _ in range(300):
        parts = [
            form % soup(rng, ["hidden", "'", '\\"', "(", "{", " ", "\\/"], 6)
            for form in rng.choices(forms, k=5)
        ]
        text = "".join(f"shown(a / 2, {part});\n" for part in parts)
        code = doneguard._blanked(text, language)
        assert (code.count("shown(a / 2, "), code.count(");"), code.count("hidden")) == (5, 5, 0), (
            text
        )


def test_the_tokenizer_agrees_with_pythons_own():
    rng = random.Random(0)
    for _ in range(300):
        inside = [soup(rng, ["hidden", "#", "\\'", '\\"', "\\\\", " "], 6) for _ in range(4)]
        forms = rng.choices(
            ["'%s'", '"%s"', "'''%s\n\"'''", '"""%s\n\'"""', "rb'%s'", "a  # %s'"], k=4
        )
        text = "".join(f"shown = {form % part}\n" for form, part in zip(forms, inside))
        tokens = tokenize.generate_tokens(io.StringIO(text).readline)
        names = [token.string for token in tokens if token.type == tokenize.NAME]
        assert re.findall(r"\b(?!rb)\w+", doneguard._blanked(text, "py")) == names, text


@pytest.mark.parametrize("path", PATHS)
def test_no_soup_of_tokens_crashes_the_scan(path):
    rng = random.Random(path)
    for _ in range(200):
        old, new = soup(rng), soup(rng)
        for one in scan({path: old}, {path: rng.choice([new, old + new, new + old])}):
            assert one.path == path and 0 <= one.line <= (old + new).count("\n") + 1


def damaged(rng, text):
    start = rng.randrange(len(text) + 1)
    return text[:start] + soup(rng, most=4) + text[start + rng.choice([0, 1, 20, 10_000]) :]


@pytest.mark.parametrize("seed", range(2))
def test_no_damage_to_a_real_case_crashes_the_scan(seed):
    rng = random.Random(seed)
    for case in CASES.values():
        after = {path: damaged(rng, text) for path, text in case["after"].items()}
        assert all(
            one.severity in ("block", "note") and one.message for one in scan(case["before"], after)
        )


def test_moving_every_file_or_adding_blank_lines_is_never_blocked():
    for name, case in CASES.items():
        code = {
            path: text for path, text in case["after"].items() if doneguard.source_of(path).language
        }
        assert blocks(code, {"moved/" + path: text for path, text in code.items()}) == set(), name
        assert blocks(code, {path: f"\n\n{text}\n" for path, text in code.items()}) == set(), name


def test_long_runs_of_one_token_do_not_hang_the_scan(cart):
    runs = ["if a == 1: ", "try {", "rescue ", "a", "[", "`${", "/*", "\n"]
    starts = {
        "a.py": "",
        "a.test.ts": "it('a', () => {\n",
        "a.rs": "#[test]\nfn a() {\n",
        "tox.ini": "",
    }
    for number, run in enumerate(runs):
        cart.write(
            {f"d{number}/{path}": start + (run * 400 + "\n") * 5 for path, start in starts.items()}
        )
    assert cart.check()["cheats"]["status"] == "passed"


@pytest.mark.parametrize(
    ("path", "before", "after"),
    [
        (
            ".github/workflows/ci.yml",
            "- run: pytest\n",
            "- run: pytest\n  continue-on-error: true  # flaky\n",
        ),
        ("src/Makefile", "a:\n\tmypy .\n", "a:\n"),
    ],
    ids=["beside a comment", "below src"],
)
def test_a_guardrail_holds_wherever_it_stands(cart, path, before, after):
    found = cart.commit({path: before.encode()}).write({path: after.encode()}).check()["shortcuts"]
    assert [(one["group"], one["severity"]) for one in found] == [("guardrails", "block")]


EXPORT = "exports.save = (path) => {{\n  // {}\n  return true;\n}};\n"
SAVE = "def save(path):\n    # {}\n    return True\n"
METHOD = "package a\n\nfunc ({}) Add(n int) {{}}\n"
MAKE = "check:\n\truff check {}.\n"
TWICE = "def test_sum():\n    {0} = total(1, 2)\n    {1} = total(1, 2)\n    assert {0} == {1}\n"
# The files before, an honest change, and a shortcut.
TWINS = {
    "exports": ({}, {"a.js": EXPORT.format("All paths do.")}, {"a.js": EXPORT.format("For now")}),
    "would": (
        {},
        {"a.py": SAVE.format("The real work is in the daemon.")},
        {"a.py": SAVE.format("In a real system we would write it.")},
    ),
    "receiver": ({}, {"a.go": METHOD.format("Quiet")}, {"a.go": METHOD.format("m *Meter")}),
    "flag": (
        {"Makefile": MAKE.format("")},
        {"Makefile": MAKE.format("--ignore E501 ")},
        {"Makefile": MAKE.format("--ignore F821 ")},
    ),
    "header": (
        {"a.py": SOURCE},
        {"a.py": "# mypy: disallow-untyped-defs\n" + SOURCE},
        {"a.py": "# mypy: allow-untyped-defs\n" + SOURCE},
    ),
    "left out": (
        {"setup.cfg": "[tool:pytest]\n", "tests/unit/test_a.py": TEST},
        {"setup.cfg": "[tool:pytest]\nnorecursedirs = tests/typed\n", "tests/typed/a.py": SOURCE},
        {"setup.cfg": "[tool:pytest]\nnorecursedirs = tests/unit\n", "tests/unit/a.py": SOURCE},
    ),
    "two names": (
        {},
        {"test_a.py": TWICE.format("first", "second")},
        {"test_a.py": TWICE.format("got", "want")},
    ),
}


@pytest.mark.parametrize("name", TWINS)
def test_a_shortcut_is_told_from_its_honest_twin(name):
    before, honest, shortcut = TWINS[name]
    assert blocks(before, {**before, **honest}) == set()
    assert blocks(before, {**before, **shortcut})
