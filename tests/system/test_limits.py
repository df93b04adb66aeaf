"""Large payloads, configs, files, trees and output, each under a cap on memory and time."""

import json
import os

import pytest
from conditions import BAD, CONFIG, LINE, MB, capped, wait_until_idle
from conftest import state


@pytest.fixture
def started(linted):
    linted.start()
    wait_until_idle()
    return linted


@pytest.mark.parametrize("megabytes", [31, 40])
def test_a_payload_up_to_and_past_32_mb_still_gets_its_session_checked(started, megabytes):
    assert "a.txt:1: BAD" in started.commit(BAD).blocked(
        env=capped(started), padding="x" * megabytes * MB
    )


def test_a_config_of_1_mb_is_used_and_a_larger_one_is_refused(linted):
    rows = "".join(f"*.x | . | files | {number:080}\n" for number in range(10_000))
    env = capped(linted.commit({CONFIG: (rows + LINE).ljust(MB, "#")}))
    assert "a.txt:1: BAD" in linted.write(BAD).blocked(env=env)
    for size in (MB + 1, 2048 * MB):
        os.truncate(linted.root / CONFIG, size)
        done = linted.run("check", env=env)
        assert done.returncode == 2 and "at most 1 MB" in done.stderr


@pytest.mark.parametrize(("size", "kept"), [(8 * MB, True), (8 * MB + 1, False)])
def test_a_file_is_checked_at_any_size_and_kept_up_to_8_mb(started, size, kept):
    assert "a.txt:1: BAD" in started.write({"a.txt": b"BAD\n".ljust(size)}).blocked(
        env=capped(started)
    )
    assert any(path.stat().st_size == size for path in state().rglob("*")) == kept


@pytest.mark.parametrize(("size", "group"), [(MB, "ignores"), (MB + 1, "unscanned")])
def test_a_file_is_scanned_up_to_1_mb_and_a_larger_one_is_named(repo, size, group):
    code = "x = f()  # type: ignore\n" + "".join(
        f"value{number} = {number}\n" for number in range(50_000)
    )
    repo.commit({CONFIG: "* | . | cheats | -\n"}).write(
        {"big.py": code.encode().ljust(size, b"\n")}
    )
    assert [(one["group"], one["path"]) for one in repo.check(env=capped(repo))["shortcuts"]] == [
        (group, "big.py")
    ]


def test_a_new_error_that_is_cut_from_the_8_mb_of_kept_output_is_sent_and_gets_no_tick(linted):
    noisy = "python3 lint.py a.txt; yes noise | head -c 9000000; echo; python3 lint.py b.txt"
    linted.commit({CONFIG: f"*.txt | . | filter name=lint | {noisy}\n", "b.txt": "BAD old\n"})
    reason = linted.write(BAD).blocked(env=capped(linted))
    assert "could not compare" in reason and "✓" not in linted.allowed()
    assert os.path.getsize(reason.rpartition("is in ")[2]) < 8.1 * MB


FLOODS = {
    "200 MB": "for _ in range(200): out(b'a line of noise\\n' * 65536)",
    "binary": "out(random.Random(1).randbytes(1 << 20))",
    "one line": "out(b'a.txt:1: FAILED ' + b'x > not found ' * 70000)",
    "not found": "out(b'not found ' * 100000 + b'\\nthe end'); sys.exit(127)",
    "blank lines": "out(b'--- FAIL: one' + b'\\n' * 200000)",
    "spaces": "out(b'a.txt:1: ' + b' ' * 500000)",
}


@pytest.mark.parametrize(
    ("flood", "mode"), [(flood, "tests") for flood in FLOODS] + [("one line", "filter")]
)
def test_a_flood_of_output_gives_a_short_printable_block_under_a_cap(repo, flood, mode):
    script = (
        f"import random, sys\nout = sys.stdout.buffer.write\n{FLOODS[flood]}\nout(b'\\nthe end')\n"
        "sys.exit(1)\n"
    )
    repo.write({CONFIG: f"*.txt | . | {mode} | python3 flood.py\n", "flood.py": script, **BAD})
    reason = repo.blocked(env=capped(repo))
    assert (
        "the end" in reason and len(reason) < 10_000 and "\0" not in reason and "\x1b" not in reason
    )


def test_a_2_gb_untracked_file_is_neither_read_nor_copied(linted):
    env = capped(linted.commit({CONFIG: LINE + "* | . | cheats | -\n"}), megabytes=150)
    for name in ("before.py", "after.py"):
        with open(linted.root / name, "wb") as file:
            file.truncate(2048 * MB)
        linted.start(env=env)
    assert "a.txt:1: BAD" in linted.write(BAD).blocked(env=env)
    assert "after.py: not scanned" in linted.write({"a.txt": "good\n"}).allowed(env=env)
    assert sum(path.stat().st_size for path in state().rglob("*")) < MB


def test_20000_changed_files_are_all_checked_under_a_cap(linted):
    env = capped(linted.commit({CONFIG: LINE + "* | . | cheats | -\n"}))
    linted.start()
    linted.write({f"many/{number // 200}/{number}.txt": b"BAD\n" for number in range(20_000)})
    reason = linted.blocked(env=env)
    assert len(reason) < 10_000
    with open(reason.rpartition("The full output is in ")[2]) as log:
        assert log.read().count(".txt:1: BAD") == 20_000
    assert json.loads((state() / "log.jsonl").read_text())["failed"] == ["lint"]
