"""What we assume of Gradle, Swift and old shells."""

import pytest

needs = pytest.mark.needs

CONFIG = ".doneguard.conf"


def only_check(project):
    (check,) = project.check("--base", "HEAD")["checks"]
    return check


@needs("gradle")
def test_gradle_with_no_tests_no_such_task_or_no_way_to_a_dependency(repo, monkeypatch):
    monkeypatch.setenv("GRADLE_OPTS", "-Dorg.gradle.daemon.idletimeout=5000")
    build = "plugins { id 'java' }\nrepositories { mavenCentral() }\n"
    line = "*.java | . | {} | gradle --offline --console=plain {}\n".format
    repo.commit({".gitignore": "build\n.gradle\n", "build.gradle": build})
    repo.commit({CONFIG: line("tests", "test")}).write({"src/main/java/A.java": "class A {}\n"})
    assert only_check(repo)["status"] == "empty"

    cases = {
        "offline mode": build + "dependencies { implementation 'a:b:1' }\n",
        "'testClasses' not found": "plugins { id 'base' }\n",
    }
    for reason, text in cases.items():
        repo.commit({CONFIG: line("filter", "-q testClasses"), "build.gradle": text})
        check = only_check(repo.write({"src/main/java/A.java": f"class A {{}} // {reason}\n"}))
        assert check["status"] == "skipped" and reason in check["reason"]


# Swift has no build that CI can install, so this prints what its two test libraries do.
SWIFT = """\
#!/bin/sh
[ -f old ] && echo "$PWD/Tests/OldTests.swift:4: error: OldTests.testTax : XCTAssertTrue failed - "
echo "Test Suite 'All tests' ended"
echo "	 Executed 0 tests, with 0 failures (0 unexpected) in 0.0 (0.0) seconds"
if grep -q BAD Cart.swift; then
  echo "✘ Test total() recorded an issue at CartTests.swift:9:5: Expectation failed: 40 == 45"
  echo "✘ Test total() failed after 0.001 seconds with 1 issue."
  exit 1
fi
echo "✔ Test run with 2 tests in 1 suite passed after 0.001 seconds."
[ ! -f old ]
"""


@pytest.mark.parametrize(
    "old, text, status",
    [(False, "good", "passed"), (True, "good", "old"), (True, "BAD", "failed")],
)
def test_swift_testing_is_read_beside_xctest(repo, old, text, status):
    files = {CONFIG: "* | . | tests | ./swift test\n", "swift": SWIFT, "Cart.swift": ""}
    repo.write({**files, "Tests/OldTests.swift": "", **({"old": ""} if old else {})})
    repo.sh("chmod +x swift")
    check = only_check(repo.commit().write({"Cart.swift": text}))
    assert check["status"] == status and ("40 == 45" in check["output"]) == (text == "BAD")


@pytest.mark.parametrize("shell", ["sh", pytest.param("bash-5.0", marks=needs("bash-5.0"))])
def test_a_script_whose_interpreter_is_gone_is_a_skip(repo, shell):
    line = f"*.txt | . | command name=lint | {shell} -c .venv/bin/lint\n"
    repo.write({CONFIG: line, ".venv/bin/lint": "#!/gone/python\n"}).sh("chmod +x .venv/bin/lint")
    assert only_check(repo.commit().write({"a.txt": ""}))["status"] == "skipped"
