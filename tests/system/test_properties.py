"""Seeded random work through the whole program, each compared with a plain model."""

import fnmatch
import json
import random
import shlex

import pytest
from conditions import wait_until_idle
from conftest import state

import doneguard

# Sessions

NAMES = [f"{folder}{name}.txt" for folder in ("", "d/", "d/[id]/") for name in ("a", "-b c", "é")]
# It notes which files it was given, and fails without naming a line, so that no failure can be old.
RECORD = """import json, os, sys
json.dump(sorted(map(os.path.normpath, sys.argv[1:])), open("../given", "w"))
sys.exit(any(open(path).read() == "BAD" for path in sys.argv[1:]))
"""
GIT_STEPS = [
    "git add -A",
    "git add -A; git commit -q --allow-empty -m work",
    "git commit -qa --allow-empty -m work",
    "git commit -qa --allow-empty --amend -m again",
    "git reset -q",
    "git reset -q --soft HEAD~ || :",
    "git checkout -q --detach",
    "git checkout -qB side",
    "git stash -qu && git stash pop -q || :",
]


def texts(project):
    return {name: project.read(name) for name in NAMES if (project.root / name).exists()}


def random_step(rng, project, with_git):
    """One line of shell that an agent might run."""
    present = [shlex.quote(f"./{name}") for name in texts(project)]
    target, text = shlex.quote(f"./{rng.choice(NAMES)}"), rng.choice(["one", "two", "six", "BAD"])
    steps = [f"printf {text} > {target}"] * 3
    if present:
        source = rng.choice(present)
        steps += [f"mv {source} {target} || :", f"rm {source}", f"touch {source}"]
        steps += [f"cp -p {source} ../was; printf {text} > {source}; touch -r ../was {source}"]
    return "mkdir -p 'd/[id]'; " + rng.choice(
        GIT_STEPS if with_git and rng.random() < 0.4 else steps
    )


@pytest.mark.parametrize(("seed", "with_git"), [(1, True), (2, True), (3, False)])
def test_each_stop_checks_exactly_the_files_that_differ_from_the_last_pass(folder, seed, with_git):
    rng, history = random.Random(seed), []
    folder.write(
        {
            ".doneguard.conf": "*.txt | . | files | python3 record.py\n",
            "record.py": RECORD,
            "a.txt": "one",
        }
    )
    folder.sh("git init -q; git add -A; git commit -qm first" if with_git else ":")
    folder.start()
    passed = texts(folder)
    for _ in range(10):
        for _ in range(rng.randint(1, 5)):
            history.append(random_step(rng, folder, with_git))
            folder.sh(history[-1])
        now = texts(folder)
        changed = sorted(name for name in now if now[name] != passed.get(name))
        reply = folder.write({"../given": "[]"}).stop(env={"DONEGUARD_MAX_ATTEMPTS": "99"})
        assert json.loads(folder.read("../given")) == changed, history
        assert ("decision" in reply) == any(now[name] == "BAD" for name in changed), history
        passed = passed if "decision" in reply else now


# Values of the wrong type

VALUES = [
    None,
    True,
    -1,
    1e308,
    "",
    "x@y@z",
    "../\0",
    [],
    [1],
    [[]],
    {},
    {"a": None},
    {"a": {"b": []}},
]


def places(value):
    """Each container in a JSON value, with each of its keys."""
    for key in (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    ):
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("seed", [3])
def test_no_wrong_value_in_the_state_lets_a_failure_through(linted, seed):
    rng = random.Random(seed)
    linted.write({"b.txt": "dirty\n"}).start()
    wait_until_idle()
    linted.write({"a.txt": "BAD\n"}).blocked()
    files = [
        path
        for path in sorted(state().glob("*/**/*"))
        if path.is_file() and path.read_bytes()[:2] == b'{"'
    ]
    saved = {path: path.read_text() for path in files if path.suffix != ".jsonl"}
    for _ in range(12):
        records = {path: json.loads(text) for path, text in saved.items()}
        for path, record in records.items():
            container, key = rng.choice(list(places(record)))
            container[key] = rng.choice(VALUES)
            path.write_text(json.dumps(record))
        reply = linted.stop()
        assert "a.txt:1: BAD" in reply.get("reason", reply.get("systemMessage", "")), records


@pytest.mark.parametrize("seed", [1])
def test_no_wrong_value_in_a_payload_breaks_a_hook(linted, seed):
    rng = random.Random(seed)
    keys = sorted({key.split(".")[0] for keys in doneguard._PAYLOAD_KEYS.values() for key in keys})
    keys += ["workspace_roots", "loop_count", "stop_hook_active", "transcript_path"]
    linted.write({"a.txt": "BAD\n"})
    for number, hook in enumerate(
        ["hook prompt", "hook edit", "hook shell", "verify", "verify"] * 2
    ):
        payload = {key: rng.choice(VALUES) for key in rng.sample(keys, 12)}
        done = linted.run(*hook.split(), stdin=json.dumps({**payload, "session_id": str(number)}))
        assert (done.returncode, done.stderr) == (0, ""), payload
        assert (
            ("a.txt:1: BAD" in done.stdout)
            if hook == "verify"
            else done.stdout.strip() in ("", "{}")
        ), payload


# Globs


def fits(parts, names):
    """A glob and a path, folder by folder."""
    if not parts or not names:
        return not parts and not names
    if parts[0] == "**":
        return any(fits(parts[1:], names[skip:]) for skip in range(len(names)))
    return fnmatch.fnmatchcase(names[0], parts[0]) and fits(parts[1:], names[1:])


def test_a_line_covers_the_same_files_as_matching_folder_by_folder():
    rng, matched = random.Random(1), 0
    for _ in range(3000):
        parts = rng.choices(["a", "b", "*", "**", "?", "[ab]"], k=rng.randrange(3))
        parts.append(rng.choice(["*", "*.x", "a*", "*b*.x", "[!a]*"]))
        names = rng.choices(
            ["a", "b", "ab", ".a", "a.x", "b.x", "b\n.x", "aXx"], k=rng.randint(1, 4)
        )
        expected, glob = fits(parts if parts[1:] else ["**", *parts], names), "/".join(parts)
        wanted, unwanted = doneguard.parse_config(
            f"{glob} | . | files | x\n*,!{glob} | . | files | x"
        )
        assert (wanted.covers("/".join(names)), unwanted.covers("/".join(names))) == (
            expected,
            not expected,
        ), glob
        matched += expected
    assert 300 < matched < 2700


# Settings files


def random_value(rng, depth):
    if depth and rng.random() < 0.6:
        items = [random_value(rng, depth - 1) for _ in range(rng.randrange(3))]
        return rng.choice([items, dict(zip(rng.sample(["hooks", "Stop", "é", ""], 2), items))])
    return rng.choice([None, 1.5, 10**30, "doneguard verify", '}, "// \\', "\u2028"])


@pytest.mark.parametrize("seed", [1, 2])
def test_any_order_of_init_and_uninstall_gives_every_settings_file_back(linted, seed):
    rng = random.Random(seed)
    paths = {
        name: agent.settings[0].path for name, agent in doneguard.AGENTS.items() if not agent.plugin
    }
    values = {
        path: {"mine": random_value(rng, 3)} for path in rng.sample(sorted(paths.values()), 8)
    }
    spellings = {"indent": rng.choice([None, 0, 4, "\t"]), "ensure_ascii": rng.random() < 0.5}
    files = {path: json.dumps(value, **spellings).encode() for path, value in values.items()}
    linted.write(files).sh("git add -Af . && git commit -qm settings")
    for _ in range(6):
        command = rng.choice([["init"], ["init", "--eager"], ["uninstall"]])
        assert linted.run(*command, *rng.sample(sorted(paths), 5)).returncode == 0
        assert {path: {"mine": json.loads(linted.read(path))["mine"]} for path in values} == values
    assert linted.sh("git status --porcelain") and linted.run("uninstall").returncode == 0
    assert linted.sh("git status --porcelain --ignored") == ""
