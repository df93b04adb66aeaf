"""What the agent and the person read: blocks, the terminal, the Markdown report and the stats."""

import os
import pty
import re
import select
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from conftest import state

COLOUR = r"\x1b\[[\d;]*m"
MIXED = """
    *.txt | . | command name=good | echo quiet
    *.txt | . | command name=bad | echo it broke; false
    *.txt | . | command name=absent | no-such-tool
"""
HOSTILE = [
    "```\n# Heading\n````\n<img src=x onerror=alert(1)> @everyone\n~~~\n| a | b |",
    "`" * 500 + "\n# Heading",
    "text\r```\r# Heading",
    "\x1b[31mred\x1b[0m \x1b]0;title\x07 \x00\x08 \x1b[2J# Heading",
    "::error::# Heading\n  ::add-mask::x",
]


def configured(project, config):
    return project.write({".doneguard.conf": config, "a.txt": ""})


def outside_fences(markdown):
    """The lines that CommonMark does not take for fenced code."""
    fence, lines = "", []
    for line in re.split(r"\r\n?|\n", markdown):
        if fence:
            fence = "" if re.fullmatch(rf" {{0,3}}{fence}`*\s*", line) else fence
        elif opening := re.match(r"(`{3,})[^`]*$", line):
            fence = opening[1]
        else:
            lines.append(line)
    assert not fence
    return lines


@contextmanager
def on_terminal(project, *args, **env):
    """Yields a function that returns all that was shown, once it holds a pattern or the program has
    ended.
    """
    ours, theirs = pty.openpty()
    shown = bytearray()

    def read(pattern="(?!)"):
        with suppress(OSError):
            while (
                not re.search(pattern, shown.decode(errors="replace"))
                and select.select([ours], [], [], 60)[0]
            ):
                if not (chunk := os.read(ours, 65536)):
                    break
                shown.extend(chunk)
        return shown.decode(errors="replace")

    env = {**os.environ, "TERM": "xterm", **env}
    with subprocess.Popen(
        ["doneguard", *args], cwd=project.root, env=env, stdout=theirs, stderr=theirs
    ) as process:
        os.close(theirs)
        try:
            yield read
        finally:
            process.terminate()
            os.close(ours)


@pytest.mark.parametrize(("checks", "letter"), [(1, "x"), (3, "😀"), (14, "x")])
def test_a_block_stays_under_the_limit_names_every_check_and_points_to_the_full_log(
    folder, checks, letter
):
    output = (
        f"first words\n{(letter * 60 + ' .') * 100}\nmiddle words\n{(letter * 60 + ' .') * 100}\n"
        "last words\n"
    )
    names = [f"check-{number:02}" for number in range(checks)]
    config = "".join(f"*.txt | . | command name={name} | cat output; false\n" for name in names)
    folder.write({".doneguard.conf": config, "output": output}).start()
    reason = folder.write({"a.txt": ""}).blocked()
    assert len(reason.encode()) < 10_000
    assert [part for part in (*names, "first words", "last words") if part not in reason] == []
    assert (
        Path(reason.rpartition("The full output is in ")[2]).read_text("utf-8").count(output)
        == checks
    )


def test_a_short_failure_is_not_cut_to_make_room_for_a_long_one(folder):
    config = (
        "* | . | command name=long | seq 20000; false\n"
        "* | . | command name=short | seq -s, 300; false\n"
    )
    assert ",".join(map(str, range(1, 301))) in configured(folder, config).blocked()


def test_a_pipe_gets_one_plain_line_a_check_and_only_a_failures_output(folder):
    text = configured(folder, MIXED).run("check").stdout
    assert re.findall(r"(?m)^(\S) (\w+) +\d+\.\d s", text) == [
        ("✓", "good"),
        ("✗", "bad"),
        ("-", "absent"),
    ]
    assert (
        "it broke" in text and "quiet" not in text and "no-such-tool" in text and "\x1b" not in text
    )


def test_output_that_is_not_text_and_a_locale_that_is_not_utf8_do_no_harm(folder):
    configured(folder, "*.txt | . | command | cat output; false\n").write(
        {"output": b"\xff\x00\x1b[2J caf\xe9 end"}
    )
    done = folder.run("check", env={"PYTHONIOENCODING": "ascii"})
    assert (
        done.returncode == 1
        and "end" in done.stdout
        and done.stdout.replace("\n", "").isprintable()
    )


def test_a_terminal_shows_a_live_line_for_each_check_while_they_run(folder):
    slow = "*.txt | . | command name=slow | until [ -e ../go ]; do sleep 0.05; done"
    configured(
        folder,
        f"*.txt | . | command name=quick | true\n{slow}\n*.txt | . | command name=last | false\n",
    )
    frame = r"✓\S* quick .*\n… slow +\d+\.\d s.*\n… last +waiting"
    with on_terminal(folder, "check") as read:
        assert re.search(frame, read(frame))
        folder.write({"../go": ""})
        final = re.sub(COLOUR, "", read().rpartition("\x1b[J")[2])
    assert re.findall(r"(?m)^(\S) (\w+)", final) == [("✓", "quick"), ("✓", "slow"), ("✗", "last")]


@pytest.mark.parametrize(
    ("args", "env", "coloured"),
    [
        (["check"], {}, True),
        (["check"], {"NO_COLOR": "1"}, False),
        (["check"], {"TERM": "dumb"}, False),
        (["check", "--json"], {}, False),
        (["report"], {}, False),
    ],
)
def test_colour_on_a_terminal(folder, args, env, coloured):
    with on_terminal(configured(folder, MIXED), *args, **env) as read:
        shown = read()
    assert "it broke" in shown and bool(re.search(COLOUR, shown)) == coloured


def test_the_report_is_a_table_and_then_each_failures_output(folder):
    done = configured(folder, MIXED).run("report")
    table, _, failures = done.stdout.partition("### bad")
    rows = re.findall(r"(?m)^\| (\w+) \| \S (\w+).* \| \d+\.\d s \|$", table)
    assert rows == [("good", "passed"), ("bad", "failed"), ("absent", "skipped")]
    assert "| Check | Result | Time |" in table and "it broke" in failures and done.returncode == 1


@pytest.mark.parametrize(
    "output", HOSTILE, ids=["fences", "long fence", "returns", "escapes", "workflow commands"]
)
def test_output_in_a_report_stays_text(folder, output):
    configured(folder, "*.txt | . | command name=c | cat output; false\n").write(
        {"output": output.encode()}
    )
    report = folder.run("report").stdout
    assert "# Heading" in report and list(filter(None, outside_fences(report)))[-1] == "### c"
    assert not re.search(r"(?m)[\x00\x07\x08\x1b]|^\s*::", report)


def test_a_folders_name_and_a_reason_can_not_break_the_table(folder):
    name = "a|b\n<img src=x> [x](y)"
    folder.write(
        {".doneguard.conf": "* | @pkg | command name=c | echo '<b>x|y: not found'; exit 127\n"}
    )
    report = folder.write({f"{name}/pkg": ""}).run("report").stdout
    rows = [re.sub(r"\\.", "", line) for line in report.splitlines() if line.startswith("|")]
    assert [row.count("|") for row in rows] == [4, 4, 4] and not re.search(r"[<\[]", rows[2])


def test_a_report_of_huge_failures_fits_in_a_pull_request_comment(folder):
    config = "".join(
        f"*.txt | . | command name=c{number} | seq 20000; false\n" for number in range(4)
    )
    report = configured(folder, config).run("report").stdout
    assert (
        len(report) < 65_536
        and report.count("\n20000\n") == 4
        and "### c3" in outside_fences(report)
    )


def stats(project):
    return dict(
        re.split(r" {2,}", line, maxsplit=1) for line in project.run("stats").stdout.splitlines()
    )


def test_stats_count_stops_sessions_blocks_and_fixes(linted):
    assert "No stop" in linted.run("stats").stdout
    linted.write({"a.txt": "BAD\n"}).blocked()
    linted.write({"a.txt": "good\n"}).allowed()
    linted.allowed()
    linted.write({"a.txt": "BAD\n"})
    for _ in range(2):
        linted.hook("verify", "--agent", "codex", session="s2", env={"DONEGUARD_MAX_ATTEMPTS": "1"})
    expected = {
        "Stops checked": "4",
        "Sessions": "2",
        '"Done" blocked': "2",
        "Then fixed": "1 (50%)",
    }
    expected.update(
        {
            "Let go, still failing": "1",
            "Most failing": "lint (3)",
            "Agents": "claude (2), codex (2)",
        }
    )
    assert expected.items() <= stats(linted).items()


def test_a_fix_counts_even_if_another_check_is_skipped(linted):
    linted.commit(
        {".doneguard.conf": linted.read(".doneguard.conf") + "*.txt | . | files | no-such-tool\n"}
    )
    linted.write({"a.txt": "BAD\n"}).blocked()
    note = linted.write({"a.txt": "good\n"}).allowed()
    assert "Passed: lint" in note and "✓" not in note
    assert stats(linted)["Then fixed"] == "1 (100%)"


def test_stats_pass_over_damaged_records(linted):
    state().mkdir(parents=True)
    (state() / "log.jsonl").write_bytes(b'\xff\x00\n[]\n{"time": "x"}\n{"version": 1, "time": 17')
    linted.write({"a.txt": "BAD\n"}).blocked()
    assert stats(linted)["Stops checked"] == "1"
