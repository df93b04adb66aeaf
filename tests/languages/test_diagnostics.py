"""Reading each real tool's failures, and telling the old ones from the new."""

import json
from collections import namedtuple

import pytest
from conftest import DEBIAN_JARS

needs = pytest.mark.needs

# `item` is one failure, with NAME for its id and WORD for a word that shows in its message.
Tool = namedtuple("Tool", "line path item head tail files", defaults=("", "", {}))

TSCONFIG = {
    "tsconfig.json": json.dumps({"compilerOptions": {"strict": True, "lib": ["es5"], "types": []}})
}
PACKAGE = {"package.json": '{"name": "shop"}'}
GO_MOD = {"go.mod": "module example.com/shop\n\ngo 1.21\n"}
CARGO = {"Cargo.toml": '[package]\nname = "shop"\nversion = "0.1.0"\nedition = "2021"\n'}
ESLINT = {"eslint.config.mjs": 'export default [{rules: {"no-undef": "error"}}];'}
BIOME = {"biome.json": '{"linter": {"rules": {"correctness": {"noUndeclaredVariables": "error"}}}}'}
DJANGO = {
    "manage.py": """
        import os, sys
        from django.core.management import execute_from_command_line
        os.environ["DJANGO_SETTINGS_MODULE"] = "settings"
        execute_from_command_line(sys.argv)
    """,
    "settings.py": "SECRET_KEY = 'test'\n",
}
PLUGINS = {"resources": "3.3.0", "compiler": "3.10.1", "surefire": "2.22.3"}
PLUGIN = "<plugin><artifactId>maven-{}-plugin</artifactId><version>{}</version></plugin>"
MAVEN = {
    ".mvn/maven.config": f"-o\n-Dmaven.repo.local={DEBIAN_JARS}\n",
    ".mvn/jvm.config": "-XX:TieredStopAtLevel=1\n",
    "pom.xml": f"""<project><modelVersion>4.0.0</modelVersion>
        <groupId>shop</groupId><artifactId>shop</artifactId><version>1</version>
        <properties><maven.compiler.source>11</maven.compiler.source><maven.compiler.target>11</maven.compiler.target>
        </properties>
        <dependencies><dependency><groupId>junit</groupId><artifactId>junit</artifactId><version>4.x</version>
        </dependency></dependencies>
        <build><plugins>{"".join(PLUGIN.format(*plugin) for plugin in PLUGINS.items())}</plugins>
        </build></project>""",
}
HAS_JARS = needs(
    "javac",
    "maven:junit/junit/4.x",
    *(f"maven:org.apache.maven.plugins/maven-{name}-plugin/{at}" for name, at in PLUGINS.items()),
)

TSC = "filter | npx --no -- tsc --noEmit --pretty false -p ."
TSC7 = "filter | node_modules/typescript7/bin/tsc --noEmit --pretty false -p ."
JS_ERROR = "export const NAME = WORD;"
JS_TEST = 'test("NAME", () => { expect("WORD").toBe("fig"); });'
UNITTEST = "    def test_NAME(self):\n        self.assertEqual('WORD', 'fig')"
CARGO_CHECK = "filter | cargo check --all-targets --message-format short"


def case(name, tools, *fields, marks=(), **more):
    return pytest.param(
        Tool(*fields, **more), id=name, marks=[*marks, *([needs(*tools.split())] if tools else [])]
    )


TOOLS = [
    case("tsc", "npm:typescript", TSC, "app/(g)/[id]/a.ts", JS_ERROR, files=TSCONFIG),
    case("tsc7", "npm:typescript7", TSC7, "app/(g)/[id]/a.ts", JS_ERROR, files=TSCONFIG),
    case(
        "vue-tsc",
        "npm:vue-tsc",
        TSC.replace(
            " tsc",
            " vue-tsc --skipLibCheck --lib es2020 --moduleResolution bundler --module esnext",
        ),
        "a.vue",
        JS_ERROR,
        '<script lang="ts">',
        "</script>",
        TSCONFIG,
    ),
    case(
        "eslint", "npm:eslint", "files | npx --no -- eslint", "my app/a.js", JS_ERROR, files=ESLINT
    ),
    case(
        "biome-github",
        "npm:@biomejs",
        "files | npx --no -- biome lint --reporter=github",
        "a.js",
        JS_ERROR,
        files=BIOME,
    ),
    case(
        "biome-concise",
        "npm:@biomejs",
        "files | npx --no -- biome lint --reporter=concise",
        "a.js",
        JS_ERROR,
        files=BIOME,
    ),
    case(
        "oxlint", "npm:oxlint", "files | npx --no -- oxlint -f unix -D no-undef", "a.js", JS_ERROR
    ),
    case(
        "oxlint-warnings",
        "npm:oxlint",
        "files | npx --no -- oxlint -f unix --deny-warnings",
        "a.js",
        "let WORD;",
        "export {};",
    ),
    case(
        "ruff-concise",
        "",
        "files | ruff check --select F --output-format concise",
        "my app/a.py",
        "NAME = WORD",
    ),
    case("ruff-full", "", "files | ruff check --select F", "a.py", "NAME = WORD"),
    case(
        "mypy",
        "py:mypy",
        "filter | mypy a.py",
        "a.py",
        "NAME = WORD",
        files={"mypy.ini": "[mypy]\npretty = true\n"},
    ),
    case("pyright", "py:pyright node", "filter | pyright", "a.py", "NAME: int = 'WORD'"),
    case(
        "go-vet",
        "go",
        "filter | go vet ./...",
        "cart/a.go",
        'func NAME() { fmt.Printf("%d", "WORD") }',
        'package cart\nimport "fmt"',
        files=GO_MOD,
    ),
    case(
        "pytest",
        "py:pytest",
        "tests | pytest -q --tb=short {tests}",
        "test_a.py",
        "def test_NAME():\n    assert 'WORD' == object()",
    ),
    case(
        "unittest",
        "",
        "tests | python3 -m unittest {tests}",
        "test_a.py",
        UNITTEST,
        "import unittest\nclass Cart(unittest.TestCase):",
    ),
    case(
        "django",
        "py:django",
        "tests | python3 manage.py test --noinput",
        "tests.py",
        UNITTEST,
        "from django.test import SimpleTestCase\nclass Cart(SimpleTestCase):",
        files=DJANGO,
    ),
    case(
        "vitest",
        "npm:vitest",
        "files | npx --no -- vitest related --run --globals",
        "a.test.js",
        JS_TEST,
        files=PACKAGE,
    ),
    case(
        "jest",
        "npm:jest",
        "files | npx --no -- jest --findRelatedTests",
        "a.test.js",
        JS_TEST,
        files=PACKAGE,
    ),
    case(
        "rspec",
        "rspec",
        "tests | rspec {tests}",
        "spec/a_spec.rb",
        '  it("NAME") { expect("WORD").to eq("fig") }',
        'RSpec.describe "Cart" do',
        "end",
    ),
    case(
        "node",
        "node",
        "tests | node --test {tests}",
        "a.test.js",
        'test("NAME", () => assert.strictEqual("WORD", "fig"));',
        'const test = require("node:test"), assert = require("node:assert");',
    ),
    case(
        "node-tap",
        "node",
        "tests | node --test --test-reporter=tap {tests}",
        "a.test.js",
        'test("NAME", () => assert.strictEqual("WORD", "fig"));',
        'const test = require("node:test"), assert = require("node:assert");',
    ),
    case(
        "go-test",
        "go",
        "tests | go test {test_dirs}",
        "cart/a_test.go",
        'func Test_NAME(t *testing.T) { t.Error("WORD") }',
        'package cart\nimport "testing"',
        files=GO_MOD,
    ),
    case(
        "cargo-test",
        "cargo",
        "tests | cargo test --lib",
        "src/lib.rs",
        '#[test] fn NAME() { assert_eq!("WORD", "fig"); }',
        files=CARGO,
    ),
    case(
        "maven",
        "mvn",
        "tests | mvn -B test",
        "src/test/java/CartTest.java",
        '@org.junit.Test public void NAME() { org.junit.Assert.fail("WORD"); }',
        "public class CartTest {",
        "}",
        MAVEN,
        marks=[HAS_JARS],
    ),
]


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv(
        "PYRIGHT_PYTHON_IGNORE_WARNINGS", "1"
    )  # or it asks PyPI for its newest version


def set_up(repo, line, files):
    if "npx" in line or "node_modules" in line:
        repo.with_node_modules()
    ignored = "node_modules\ntarget\nCargo.lock\n"
    globs = "*.js,*.py" if line.startswith("files") else "*"
    repo.commit({".doneguard.conf": f"{globs} | . | {line}\n", ".gitignore": ignored, **files})


def result(repo):
    (check,) = repo.check("--base", "HEAD")["checks"]
    return check


def source(tool, gap="", **words):
    items = (tool.item.replace("NAME", name).replace("WORD", word) for name, word in words.items())
    return {tool.path: ("\n" * 4).join([tool.head + gap, *items, tool.tail])}


@pytest.mark.parametrize("tool", TOOLS)
def test_a_moved_failure_is_old_and_a_reworded_or_added_one_is_new(repo, tool):
    set_up(repo, tool.line, {**tool.files, **source(tool, one="apple", two="berry")})

    repo.write(source(tool, "\n" * 9, one="apple", two="berry"))
    check = result(repo)
    assert check["status"] == "old" and "apple" in check["output"] and "berry" in check["output"]

    repo.write(source(tool, "\n" * 9, one="apple", two="cherry", three="damson"))
    check = result(repo)
    assert check["status"] == "failed" and "not shown" in check["reason"]
    assert [word for word in ("apple", "cherry", "damson") if word in check["output"]] == [
        "cherry",
        "damson",
    ]


def test_a_test_with_another_name_is_new_although_its_message_is_old(repo):
    test = "import unittest\nclass Cart(unittest.TestCase):\n    def test_{}(self): assert 0\n"
    set_up(repo, "tests | python3 -m unittest {tests}", {"test_a.py": test.format("total")})
    repo.write({"test_a.py": test.format("tax").replace("assert 0", "tax = 0; assert tax")})
    assert result(repo)["status"] == "failed"


@needs("py:mypy")
def test_a_line_number_inside_a_message_does_not_make_it_new(repo):
    twice = "def total(): ...\ndef total(): ...\n"
    set_up(repo, "filter | mypy a.py", {"a.py": twice})
    repo.write({"a.py": "\n\n" + twice})
    assert result(repo)["status"] == "old"


@needs("npm:typescript")
def test_a_union_that_tsc_reorders_is_not_new(repo):
    wrong = 'declare const size: "x" | "y" | "z";\nexport const other: typeof size = "w";\n'
    set_up(repo, TSC, {**TSCONFIG, "a.ts": "export {};\n", "b.ts": wrong})
    repo.write({"a.ts": 'export type First = "z" | "y";\n'})
    check = result(repo)
    assert check["status"] == "passed", check["output"]


@needs("py:pytest")
def test_pytest_ids_that_hold_a_dash_are_told_apart(repo):
    test = "import pytest\n@pytest.mark.parametrize('x', {})\ndef test_p(x):\n    assert 0\n"
    set_up(repo, "tests | pytest -q --tb=short {tests}", {"test_a.py": test.format(["a - b"])})
    repo.write({"test_a.py": test.format(["a - b", "a - c"])})
    check = result(repo)
    assert (check["status"], check["reason"]) == ("failed", "1 old failure not shown")
    assert "test_p[a - c]" in check["output"]


@needs("py:pytest")
@pytest.mark.parametrize(
    "old",
    [
        pytest.param({"test_a.py": "import cart, gone\n"}, id="collection-error"),
        pytest.param(
            {
                "test_a.py": "import cart\ndef test_a(): assert 0\n",
                "pytest.ini": "[pytest]\naddopts = -x\n",
            },
            id="-x",
        ),
    ],
)
def test_an_old_pytest_failure_does_not_stop_the_later_tests(repo, old):
    test = "import cart\ndef test_total(): assert cart.TOTAL == 1\n"
    set_up(repo, "tests | pytest -q {tests}", {**old, "cart.py": "TOTAL = 1\n", "test_b.py": test})
    repo.write({"cart.py": "TOTAL = 22\n"})
    check = result(repo)
    assert check["status"] == "failed" and "test_total" in check["output"]


def hiding(name, tools, line, blocker, fault, marks=()):
    return pytest.param(line, blocker, fault, id=name, marks=[needs(*tools.split()), *marks])


TYPE_ERROR = {"b.ts": "export const b: number = 'b';\n"}
PY_TYPE_ERROR = {"b.py": "b: int = 'b'\n"}
HIDING = [
    hiding(
        "tsc7-syntax",
        "npm:typescript7",
        TSC7,
        {**TSCONFIG, "a.ts": "export const a = ;\n"},
        TYPE_ERROR,
    ),
    hiding(
        "tsc7-jsx",
        "npm:typescript7",
        TSC7,
        {**TSCONFIG, "a.tsx": "export const a = <i /><b />;\n"},
        TYPE_ERROR,
    ),
    hiding(
        "tsc7-conflict", "npm:typescript7", TSC7, {**TSCONFIG, "a.ts": "<<<<<<< HEAD\n"}, TYPE_ERROR
    ),
    hiding(
        "tsc7-types",
        "npm:typescript7",
        TSC7,
        {"tsconfig.json": '{"compilerOptions": {"types": ["gone"]}}', "a.ts": ""},
        TYPE_ERROR,
    ),
    hiding(
        "tsc7-baseUrl",
        "npm:typescript7",
        TSC7,
        {"tsconfig.json": '{"compilerOptions": {"baseUrl": "."}}', "a.ts": ""},
        TYPE_ERROR,
    ),
    hiding("mypy-syntax", "py:mypy", "filter | mypy .", {"a.py": "def (:\n"}, PY_TYPE_ERROR),
    hiding(
        "mypy-conftests",
        "py:mypy",
        "filter | mypy .",
        {"x/conftest.py": "", "y/conftest.py": ""},
        PY_TYPE_ERROR,
    ),
    hiding(
        "cargo-delimiter",
        "cargo",
        CARGO_CHECK,
        {**CARGO, "src/lib.rs": "mod a;\nmod b;\n", "src/a.rs": "fn a() {\n", "src/b.rs": ""},
        {"src/b.rs": 'pub const B: u8 = "b";\n'},
    ),
    hiding(
        "go-vet-type",
        "go",
        "filter | go vet ./...",
        {**GO_MOD, "a/a.go": 'package a\nvar A int = "a"\n'},
        {"b/b.go": 'package b\nimport "example.com/shop/a"\nvar B string = a.A\n'},
    ),
    hiding(
        "go-vet-imports",
        "go",
        "filter | go vet ./...",
        {**GO_MOD, "a/a.go": 'package a\nimport ("fmt\n'},
        {"b/b.go": 'package b\nvar B int = "b"\n'},
    ),
    hiding(
        "go-vet-unknown-import",
        "go",
        "filter | go vet ./...",
        {**GO_MOD, "a/a.go": 'package a\nimport _ "gone"\n'},
        {"b/b.go": 'package b\nvar B int = "b"\n'},
    ),
    hiding(
        "go-test-panic",
        "go",
        "tests | go test {test_dirs}",
        {
            **GO_MOD,
            "a_test.go": 'package a\nimport "testing"\nfunc TestA(t *testing.T) { panic("old") }\n',
        },
        {"b_test.go": 'package a\nimport "testing"\nfunc TestB(t *testing.T) { t.Fail() }\n'},
    ),
    hiding(
        "maven-syntax",
        "mvn",
        "filter | mvn -B -q test-compile",
        {**MAVEN, "src/main/java/A.java": "class A { int a = ; }\n"},
        {"src/main/java/B.java": 'class B { int b = "b"; }\n'},
        marks=[HAS_JARS],
    ),
]


@pytest.mark.parametrize(("line", "blocker", "fault"), HIDING)
def test_an_old_error_that_hides_a_new_one_is_a_skip_that_says_so(repo, line, blocker, fault):
    set_up(repo, line, blocker)
    repo.write(fault)
    check = result(repo)
    assert check["status"] == "skipped", check
    assert "before it has checked everything" in check["reason"]


@needs("npm:typescript7")
def test_errors_that_a_mended_blocker_hid_are_said_to_be_possibly_old(repo):
    set_up(repo, TSC7, {**TSCONFIG, **TYPE_ERROR, "a.ts": "export const a = ;\n"})
    repo.write({"a.ts": "export const a = 1;\n"})
    check = result(repo)
    assert check["status"] == "failed" and "may be old" in check["reason"]


@needs("cargo")
def test_a_new_error_that_stops_the_compiler_is_said_to_hide_others(repo):
    workspace = {
        "Cargo.toml": '[workspace]\nmembers = ["shop"]\nresolver = "2"\n',
        "shop/Cargo.toml": CARGO["Cargo.toml"],
    }
    set_up(repo, CARGO_CHECK, {**workspace, "shop/src/lib.rs": 'pub const A: u8 = "a";\n'})
    repo.commit({".doneguard.conf": f"*.rs | shop | {CARGO_CHECK}\n"})
    repo.write({"shop/src/lib.rs": '\npub const A: u8 = "a";\npub const B: u8 = berry;\n'})
    check = result(repo)
    assert check["status"] == "failed" and "berry" in check["output"]
    assert "1 old failure not shown" in check["reason"] and "may hide others" in check["reason"]


def broken(name, tools, line, files):
    return pytest.param(line, files, id=name, marks=[needs(*tools.split())] if tools else [])


@pytest.mark.parametrize(
    ("line", "files"),
    [
        broken("silent", "", "filter | exit 3", {}),
        broken("killed", "", "filter | echo 'a.py:1: error: old'; kill -9 $$", {}),
        broken("ruff", "", "files | ruff check", {"ruff.toml": "select = 3\n"}),
        broken("mypy", "py:mypy", "filter | mypy a.py", {"mypy.ini": "[mypy]\nstrict = perhaps\n"}),
        broken("pyright", "py:pyright node", "filter | pyright", {"pyrightconfig.json": "{"}),
        broken(
            "pytest",
            "py:pytest",
            "tests | pytest -q {tests}",
            {"conftest.py": "import gone\n", "test_a.py": "import a\n"},
        ),
        broken("tsc-no-config", "npm:typescript7", TSC7, {}),
        broken(
            "tsc-no-inputs", "npm:typescript7", TSC7, {"tsconfig.json": '{"include": ["gone"]}'}
        ),
        broken("eslint", "npm:eslint", "files | npx --no -- eslint", {}),
        broken(
            "biome",
            "npm:@biomejs",
            "files | npx --no -- biome lint --reporter=github",
            {"biome.json": '{"lint": 1}'},
        ),
        broken(
            "biome-concise",
            "npm:@biomejs",
            "files | npx --no -- biome lint --reporter=concise",
            {"biome.json": '{"lint": 1}'},
        ),
        broken(
            "oxlint", "npm:oxlint", "files | npx --no -- oxlint -f unix", {".oxlintrc.json": "{"}
        ),
        broken(
            "vitest",
            "npm:vitest",
            "files | npx --no -- vitest related --run",
            {"vitest.config.mjs": "throw 1;"},
        ),
        broken(
            "jest",
            "npm:jest",
            "files | npx --no -- jest --findRelatedTests",
            {"jest.config.js": "throw 1;"},
        ),
        broken("go", "go", "filter | go vet ./...", {"go.mod": "module a\nnonsense\n"}),
        broken("cargo", "cargo", CARGO_CHECK, {"Cargo.toml": "[package\n"}),
    ],
)
def test_a_tool_that_checked_nothing_is_no_pass_although_it_was_broken_before(repo, line, files):
    set_up(repo, line, {"a.py": "", "a.js": "", **files})
    changed = "a.js" if "npx" in line else "a.py"
    repo.write({changed: "\n\n"})
    check = result(repo)
    assert check["status"] in ("failed", "skipped"), check


@needs("npm:vitest")
def test_an_unhandled_rejection_beside_an_old_vitest_failure_is_new(repo):
    old = (
        'test("old", async () => { await new Promise((done) => setTimeout(done)); '
        "expect(1).toBe(2); });\n"
    )
    set_up(
        repo, "files | npx --no -- vitest related --run --globals", {**PACKAGE, "a.test.js": old}
    )
    repo.write(
        {"a.test.js": 'test("new", () => { Promise.reject(new Error("cherry")); });\n' + old}
    )
    check = result(repo)
    assert check["status"] == "failed" and "cherry" in check["output"]
