"""The traps of single tools: passes that checked nothing, rewritten files and stale caches."""

import json
import os

import pytest

needs = pytest.mark.needs

TSC5 = pytest.param("npx --no -- tsc", id="tsc5", marks=needs("npm:typescript"))
TSC7 = pytest.param("node_modules/typescript7/bin/tsc", id="tsc7", marks=needs("npm:typescript7"))
CARGO = {
    ".doneguard.conf": (
        "*.rs | . | filter name=it | cargo check --all-targets --message-format short\n"
    ),
    ".gitignore": "target\nCargo.lock\n",
    "Cargo.toml": '[package]\nname = "shop"\nversion = "0.1.0"\nedition = "2021"\n',
}


def tsconfig(options=None, **keys):
    return json.dumps(
        {
            "compilerOptions": {
                "lib": ["es5"],
                "types": [],
                "skipLibCheck": True,
                **(options or {}),
            },
            **keys,
        }
    )


def typescript(repo, tsc, files):
    config = f"*.ts | . | filter name=it | {tsc} --noEmit --pretty false -p .\n"
    return repo.with_node_modules().commit({".doneguard.conf": config, **files})


def leftovers(repo):
    return repo.sh("git ls-files --others --exclude=node_modules").split()


def edit_unseen(repo, path, text):
    """An edit that keeps the file's size and modification time."""
    before = os.stat(repo.root / path)
    repo.write({path: text})
    assert os.stat(repo.root / path).st_size == before.st_size
    os.utime(repo.root / path, ns=(before.st_atime_ns, before.st_mtime_ns))
    return repo


@pytest.mark.parametrize("tsc", [TSC5, TSC7])
def test_a_type_error_under_a_solution_style_tsconfig_fails(repo, tsc):
    files = {
        "tsconfig.json": (
            '{\n// As in Vite.\n"files": [], "references": [{"path": "./tsconfig.app.json"},],}'
        ),
        "tsconfig.app.json": tsconfig({"noEmit": True}, include=["src"]),
        "src/a.ts": "export const a = 1;\n",
    }
    check = (
        typescript(repo, tsc, files)
        .write({"src/a.ts": "export const a: string = 1;\n"})
        .check()["it"]
    )
    assert check["status"] == "failed" and "src/a.ts(1,14)" in check["output"]
    assert leftovers(repo) == []


@pytest.mark.parametrize("tsc", [TSC5, TSC7])
def test_composite_projects_are_checked_against_their_sources_and_nothing_is_built_in_place(
    repo, tsc
):
    options = {"composite": True, "outDir": "dist"}
    files = {
        "tsconfig.json": '{"files": [], "references": [{"path": "lib"}, {"path": "app"}]}',
        "lib/tsconfig.json": tsconfig(options),
        "lib/index.ts": "export const total: number = 1;\n",
        "app/tsconfig.json": tsconfig(options, references=[{"path": "../lib"}]),
        "app/index.ts": 'import { total } from "../lib";\nexport const sum: number = total;\n',
    }
    typescript(repo, tsc, files).write({"lib/index.ts": "export const total: number = 22;\n"})
    assert repo.check()["it"]["status"] == "passed"
    check = repo.write({"lib/index.ts": "export const total: string = 'one';\n"}).check()["it"]
    assert check["status"] == "failed" and "app/index.ts(2,14)" in check["output"]
    assert leftovers(repo) == []


@pytest.mark.parametrize("tsc", [TSC7])
def test_a_stale_build_of_a_reference_does_not_pass_a_changed_type(repo, tsc):
    files = {
        ".gitignore": "node_modules\ndist\n*.tsbuildinfo\n",
        "lib/tsconfig.json": tsconfig({"composite": True, "outDir": "dist"}),
        "lib/index.ts": "export const total: number = 1;\n",
        "tsconfig.json": tsconfig(include=["app"], references=[{"path": "lib"}]),
        "app/index.ts": 'import { total } from "../lib";\nexport const sum: number = total;\n',
    }
    typescript(repo, tsc, files).sh(f"{tsc} -b lib")
    assert (
        "app/index.ts(2,14)"
        in repo.write({"lib/index.ts": "export const total = 'one';\n"}).blocked()
    )


@pytest.mark.parametrize("tsc", [TSC7])
def test_incremental_tsc_sees_an_unseen_edit_and_keeps_its_cache_elsewhere(repo, tsc):
    typescript(repo, tsc, {"tsconfig.json": tsconfig({"incremental": True}), "a.ts": ""})
    assert repo.write({"a.ts": "export const a: number = 1;\n"}).check()["code"] == 0
    assert edit_unseen(repo, "a.ts", "export const a: string = 1;\n").check()["code"] == 1
    assert leftovers(repo) == []


@pytest.mark.parametrize("tsc", [TSC5, TSC7])
@pytest.mark.parametrize(
    ("away", "back"),
    [
        ("sed -i.bak s/cents/words/ package.json", "mv package.json.bak package.json"),
        ("cp words.ts made.ts", "rm made.ts"),
        ("mv made/ .git/", "mv .git/made ."),
    ],
    ids=["retargeted", "shadowed", "ignored-and-absent"],
)
def test_tsc_does_not_trust_its_cache_when_an_import_leads_elsewhere(repo, tsc, away, back):
    files = {
        ".gitignore": "node_modules\n/made/\n",
        "package.json": '{"imports": {"#price": "./cents.ts"}}',
        "tsconfig.json": tsconfig(
            {"module": "esnext", "moduleResolution": "bundler", "strict": True}
        ),
        "cents.ts": "export const price: number = 1;\n",
        "words.ts": "export const price: string = '';\nexport const taxes: string[] = [];\n",
        "made/index.ts": "export const taxes: number[] = [];\n",
        "both.ts": 'export { price } from "#price";\nexport { taxes } from "./made";\n',
        "all.ts": 'export * from "./both";\n',
        "use.ts": 'import { price, taxes } from "./all";\nexport const sum = price * taxes[0];\n',
    }
    typescript(repo, tsc, files)
    for step in ("true", away, back, away, back):
        repo.sh(step)
        plain = repo.sh(f"{tsc} --noEmit --pretty false -p . || true")
        ours = repo.check("--all", "--no-cache")["it"]
        assert (ours["status"] == "passed", ours["output"].strip()) == (step != away, plain.strip())


@pytest.mark.parametrize(
    ("command", "missing"),
    [
        ("npx --no -- tsc --noEmit", "tsc"),
        ("npx --no-install eslint", "eslint"),
        ("no-such-linter", "no-such-linter"),
        (".venv/bin/ruff check", "ruff"),
        ("python3 -S -m pytest", "pytest"),
    ],
)
def test_a_missing_tool_is_a_skip_that_names_it_and_npx_is_not_asked(repo, home, command, missing):
    repo.commit(
        {
            ".doneguard.conf": f"*.txt | . | filter name=it | {command}\n",
            "bin/npx": "#!/bin/sh\ntouch ~/asked\n",
        }
    )
    repo.sh("chmod +x bin/npx")
    found = repo.write({"a.txt": ""}).check(env={"PATH": f"{repo.root}/bin:{os.environ['PATH']}"})
    assert (found["code"], found["verdict"], found["it"]["status"]) == (
        0,
        "inconclusive",
        "skipped",
    )
    assert missing in found["it"]["reason"] and not (home / "asked").exists()


@needs("npm:eslint")
def test_a_path_without_node_is_a_skip(repo, bin_folder):
    repo.with_node_modules().commit({".doneguard.conf": "*.js | . | files | npx --no -- eslint\n"})
    repo.sh('mkdir ~/bin && ln -s "$(command -v git)" ~/bin')
    note = repo.write({"a.js": ""}).allowed(env={"PATH": f"{bin_folder}:{os.environ['HOME']}/bin"})
    assert "skipped" in note and "node" in note and "✓" not in note


@pytest.mark.parametrize("setting", ["fix = true", "fix-only = true"])
def test_ruff_set_to_fix_reports_the_error_and_rewrites_nothing(repo, setting):
    repo.commit(
        {".doneguard.conf": "*.py | . | files | ruff check --select F\n", "ruff.toml": setting}
    )
    assert "F401" in repo.write({"a.py": "import os\n"}).blocked()
    assert (repo.read("a.py"), leftovers(repo)) == ("import os\n", ["a.py"])


@pytest.mark.parametrize(
    ("tool", "config"),
    [
        pytest.param("ruff", {"ruff.toml": 'exclude = ["made"]', "setup.py": ""}, id="ruff"),
        pytest.param(
            "eslint",
            {"eslint.config.mjs": 'export default [{ignores: ["made"]}];'},
            id="eslint",
            marks=needs("npm:eslint"),
        ),
        pytest.param(
            "biome",
            {"biome.json": '{"files": {"includes": ["**", "!made"]}}'},
            id="biome",
            marks=needs("npm:@biomejs"),
        ),
        pytest.param(
            "oxlint",
            {".oxlintrc.json": '{"ignorePatterns": ["made"]}'},
            id="oxlint",
            marks=needs("npm:oxlint"),
        ),
    ],
)
def test_a_file_that_the_linter_ignores_or_that_is_deleted_does_not_fail(repo, tool, config):
    script = "biome lint" if tool == "biome" else f"{tool} --max-warnings 0"
    manifest = json.dumps({"devDependencies": {tool: "*"}, "scripts": {"lint": script}})
    if tool != "ruff":
        repo.with_node_modules().write({"package.json": manifest})
    repo.write({"gone.js": "", "gone.py": "", **config})
    repo.run("init", "claude")
    repo.commit().write(
        {"made/a.js": "(((\n", "made/a.py": "(((\n", "gone.js": None, "gone.py": None}
    )
    check = repo.check("--only", tool)[tool]
    assert check["status"] == "passed", check["output"]


def test_a_changed_linter_config_is_tried_on_the_untouched_files(repo):
    files = {"ruff.toml": 'lint.select = ["E9"]', "a.py": "import os\n"}
    repo.commit({".doneguard.conf": "*.py | . | files | ruff check\n", **files})
    assert "F401" in repo.write({"ruff.toml": 'lint.select = ["F"]'}).blocked()


def test_more_file_names_than_one_command_can_hold_are_all_checked(linted):
    names = [f"{'long' * 50}/{number:04}.txt" for number in range(800)]
    assert names[-1] in linted.write({**dict.fromkeys(names, ""), names[-1]: "BAD\n"}).blocked()


@pytest.mark.parametrize(
    "line",
    [
        "tests name=it | python3 -m unittest {tests}",
        "command name=it | python3 -m unittest",
        pytest.param("tests name=it | pytest -q {tests}", marks=needs("py:pytest")),
    ],
)
def test_stale_bytecode_does_not_pass_an_edit(repo, line):
    test = (
        "import unittest, cart\nclass T(unittest.TestCase):\n    def test(self):\n"
        "        assert cart.TOTAL == 1\n"
    )
    files = {".gitignore": "__pycache__\n", "cart.py": "TOTAL = 1\n", "test_cart.py": test}
    repo.commit({".doneguard.conf": f"*.py | . | {line}\n", **files}).sh(
        "python3 -m py_compile cart.py"
    )
    assert (
        edit_unseen(repo, "cart.py", "TOTAL = 2\n").check("--base", "HEAD")["it"]["status"]
        == "failed"
    )


@needs("py:mypy")
def test_a_stale_mypy_cache_does_not_pass_an_edit(repo):
    repo.commit({".doneguard.conf": "*.py | . | filter | mypy .\n"})
    assert repo.write({"a.py": "a: int = 1\n"}).check()["code"] == 0
    assert edit_unseen(repo, "a.py", "a: str = 1\n").check()["code"] == 1
    assert leftovers(repo) == ["a.py"]


@needs("cargo")
def test_a_stale_cargo_build_does_not_pass_an_edit(repo):
    repo.commit({**CARGO, "src/lib.rs": "pub const A: u32 = 1;\n"}).sh(
        "cargo check -q --all-targets"
    )
    check = edit_unseen(repo, "src/lib.rs", "pub const A: f32 = 1;\n").check("--base", "HEAD")["it"]
    assert check["status"] == "failed" and "E0308" in check["output"]


@needs("cargo")
def test_an_old_failure_in_one_cargo_target_does_not_hide_the_next(repo):
    config = {**CARGO, ".doneguard.conf": "* | . | tests name=it | cargo test --tests\n"}
    repo.commit({**config, "src/lib.rs": '#[test] fn old() { panic!("old"); }\n'})
    check = repo.write({"tests/b.rs": '#[test] fn new() { panic!("cherry"); }\n'}).check(
        "--base", "HEAD"
    )["it"]
    assert check["status"] == "failed" and "cherry" in check["output"]


@needs("npm:vitest")
def test_vitest_neither_writes_a_snapshot_nor_accepts_a_focused_test(repo):
    config = "* | . | files name=it | npx --no -- vitest related --run --globals --no-isolate\n"
    tests = {
        "a.test.js": 'test("a", () => expect(1).toMatchSnapshot());',
        "b.test.js": 'test.only("b", () => {});',
    }
    check = repo.with_node_modules().commit({".doneguard.conf": config}).write(tests).check()["it"]
    assert check["status"] == "failed" and "2 failed" in check["output"]
    assert leftovers(repo) == list(tests)


@pytest.mark.needs("npm:typescript")
def test_a_package_json_that_no_longer_parses_is_the_failure(repo):
    package = {"scripts": {"test": "tsc"}, "devDependencies": {"typescript": "*"}}
    repo.with_node_modules().commit(
        {"package.json": json.dumps(package), "tsconfig.json": "{}", "a.ts": ""}
    )
    repo.run("init", "claude")
    found = repo.commit().write({"package.json": json.dumps(package)[:-1]}).check()
    assert (
        found["tsc"]["status"] == "failed"
        and "package.json is not valid JSON" in found["tsc"]["output"]
    )
    assert found["shortcuts"] == []
