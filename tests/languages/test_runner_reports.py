"""Each runner's tests are known one by one: which were skipped, and which of them failed."""

from collections import namedtuple

import pytest
from conditions import CONFIG
from test_diagnostics import DJANGO, GO_MOD, HAS_JARS, MAVEN, PACKAGE

needs = pytest.mark.needs

# `frame` is a test file with a place for its TESTS. `skipped` is one test that is skipped.
# `reaches` is one that has HOST in its name, and wants "welcome" in the file PORT.txt.
Runner = namedtuple("Runner", "command path frame skipped reaches files", defaults=("", {}))

UNITTEST = "import pathlib, unittest\n{}\nclass Shop({}):\nTESTS"
UNITTEST_SKIPPED = "    @unittest.skip('later')\n    def test_adds(self): self.fail()\n"
UNITTEST_REACHES = (
    "    locals()['test_reaches[HOST]'] = lambda self: self.assertEqual("
    "pathlib.Path('PORT.txt').read_text(), 'welcome')\n"
)
READ = 'const read = (path) => require("node:fs").readFileSync(path, "utf8");\n'
ASSERT = READ + 'const assert = require("node:assert");\n'
JS_SKIPPED = 'it.skip("adds", () => {});\n'
EXPECTS = 'it("reaches HOST", () => { expect(read("PORT.txt")).toBe("welcome"); });\n'
ASSERTS = 'it("reaches HOST", () => { assert.strictEqual(read("PORT.txt"), "welcome"); });\n'

RUNNERS = {
    "pytest": Runner(
        "python3 -B -m pytest -q --tb=short --disable-plugin-autoload {tests}",
        "test_shop.py",
        "import pathlib, pytest\nclass TestShop:\nTESTS",
        "    @pytest.mark.skip\n    def test_adds(self): assert 0\n",
        "    @pytest.mark.parametrize('host', ['localhost:80', 'localhost:8080'])\n"
        "    def test_reaches(self, host):\n"
        "        answer = pathlib.Path(host.split(':')[1] + '.txt').read_text()\n"
        "        assert answer == 'welcome'\n",
    ),
    "unittest": Runner(
        "python3 -B -m unittest {tests}",
        "test_shop.py",
        UNITTEST.format("", "unittest.TestCase"),
        UNITTEST_SKIPPED,
        UNITTEST_REACHES,
    ),
    "django": Runner(
        "python3 -B manage.py test --noinput",
        "tests.py",
        UNITTEST.format("from django.test import SimpleTestCase", "SimpleTestCase"),
        UNITTEST_SKIPPED,
        files=DJANGO,
    ),
    "vitest": Runner(
        "npx --no -- vitest run --globals", "shop.test.js", "TESTS", JS_SKIPPED, files=PACKAGE
    ),
    "jest": Runner("npx --no -- jest", "shop.test.js", "TESTS", JS_SKIPPED, files=PACKAGE),
    "node": Runner(
        "node --test {tests}",
        "shop.test.js",
        ASSERT + 'const { it } = require("node:test");\nTESTS',
        JS_SKIPPED,
        ASSERTS,
    ),
    "bun": Runner(
        "node_modules/.bin/bun test",
        "shop.test.js",
        'import { expect, it } from "bun:test";\n' + READ + "TESTS",
        JS_SKIPPED,
        EXPECTS,
        PACKAGE,
    ),
    "mocha": Runner(
        "npx --no -- mocha", "test/shop.js", ASSERT + "TESTS", JS_SKIPPED, ASSERTS, PACKAGE
    ),
    "go": Runner(
        "go test {test_dirs}",
        "shop_test.go",
        'package shop\nimport "testing"\nTESTS',
        'func TestAdds(t *testing.T) { t.Skip("later") }\n',
        files=GO_MOD,
    ),
    "maven": Runner(
        "mvn -B test",
        "src/test/java/ShopTest.java",
        "public class ShopTest {\nTESTS}\n",
        "@org.junit.Ignore @org.junit.Test public void adds() {}\n",
        files=MAVEN,
    ),
    "rspec": Runner(
        "rspec {tests}",
        "spec/shop_spec.rb",
        'RSpec.describe "Shop" do\nTESTSend\n',
        '  xit("adds") { expect(1).to eq(2) }\n',
        '  it("reaches HOST") { expect(File.read("PORT.txt")).to eq("welcome") }\n',
    ),
    "phpunit": Runner(
        "phpunit --do-not-cache-result tests",
        "tests/ShopTest.php",
        "<?php\nclass ShopTest extends PHPUnit\\Framework\\TestCase {\nTESTS}\n",
        "function testAdds(): void { $this->markTestSkipped('later'); }\n",
        "static function hosts() { return ['localhost:80' => [80], 'localhost:8080' => [8080]]; }\n"
        "/** @dataProvider hosts */\n"
        "function testReaches($port): void {\n"
        "    $this->assertSame('welcome', file_get_contents($port . '.txt'));\n}\n",
    ),
}
NEEDS = {
    "django": [needs("py:django")],
    "maven": [needs("mvn"), HAS_JARS],
    **{name: [needs(f"npm:{name}")] for name in ("vitest", "jest", "bun", "mocha")},
    **{name: [needs(name)] for name in ("node", "go", "rspec", "phpunit")},
}
EVERY = [pytest.param(one, id=name, marks=NEEDS.get(name, [])) for name, one in RUNNERS.items()]
QUICK = [case for case in EVERY if case.values[0].reaches]


def set_up(repo, runner, tests, files=None):
    if "npx" in runner.command or "node_modules" in runner.command:
        repo.with_node_modules()
    own = {
        CONFIG: f"* | . | tests name=unit | {runner.command}\n",
        ".gitignore": "node_modules\ntarget\n",
        runner.path: runner.frame.replace("TESTS", tests),
    }
    return repo.commit({**own, **runner.files, **(files or {})})


@pytest.mark.parametrize("runner", EVERY)
def test_a_suite_in_which_every_test_is_skipped_gets_no_tick(repo, runner):
    set_up(repo, runner, runner.skipped)
    note = repo.write({runner.path: repo.read(runner.path) + "\n"}).allowed()
    assert "unit" in note and "✓" not in note, note


@pytest.mark.parametrize("runner", QUICK)
def test_a_broken_test_is_new_although_a_red_one_has_its_name_but_for_a_port(repo, runner):
    texts = (
        runner.reaches.replace("HOST", "localhost:PORT").replace("PORT", port)
        for port in ("80", "8080")
    )
    tests = "".join(dict.fromkeys(texts))  # a parametrised test holds both already
    set_up(repo, runner, tests, {"80.txt": "refused", "8080.txt": "welcome"})
    reason = repo.write({"8080.txt": "refused"}).blocked()
    assert "already failing" not in reason and "could not compare" not in reason, reason
    assert all(word in reason for word in ("localhost:8080", "refused", "welcome")), reason
