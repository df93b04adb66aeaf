"""Secrets are in nothing that doneguard stores or shows. Every value here is made up."""

import json
import shlex

import pytest
from conftest import state

from doneguard import redact

VALUE = "Zx81kkQ0-made-up"
BODY = "a1B2c3D4" * 5
KEY = "-----BEGIN {0}-----\n{1}\n{1}\n-----END {0}-----".format("RSA PRIVATE KEY", BODY)
PREFIXES = [
    "ghp_",
    "github_pat_",
    "glpat-",
    "npm_",
    "hf_",
    "xoxb-",
    "sk_live_",
    "sk-ant-",
    "AIza",
    "Bearer ",
]
PLANTED = {
    "shell": "Qv73-of-the-shell",
    "dotenv": "Qv73-of-the-env-file",
    "command": "Qv73-of-the-command",
    "url": "Qv73-of-the-url",
    "shape": "ghp_Qv73" + BODY,
}
ENV = {
    "SERVICE_TOKEN": PLANTED["shell"],
    "DATABASE_URL": f"postgres://app:{PLANTED['url']}@localhost/app",
}
# It fails with every secret in its message, as a careless error handler does.
LEAK = """import os, sys, urllib.parse
url = os.environ["DATABASE_URL"]
found = [os.environ["SERVICE_TOKEN"], open(".env").read().split("=")[1].strip(), sys.argv[2], url]
found += [urllib.parse.urlsplit(url).password, open("a.txt").read().strip()]
print("a.txt:1: refused", *found)
sys.exit(1)
"""
CALL = f"python3 leak.py --password {PLANTED['command']}"


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize(
    "before", ["got ", "\x1b[31m", "'line\\n"], ids=["plain", "coloured", "escaped"]
)
def test_a_well_known_token_is_removed(prefix, before):
    text = redact(f"{before}{prefix}{BODY} back")
    assert BODY[:16] not in text and text.startswith(before) and text.endswith(" back")


@pytest.mark.parametrize(
    "text, secret",
    [
        ("id AKIA" + "Q7" * 8, "Q7Q7"),
        (f"eyJ{BODY}.eyJ{BODY}.{BODY}", BODY),
        (KEY, BODY),
        (KEY.partition("-----END")[0], BODY),
        (json.dumps({"key": KEY}), BODY),
        (f"postgres://app:{VALUE}@db/app", VALUE),
        (f"redis://:p@{VALUE}@db", VALUE),
        (f"API_KEY={VALUE} ./deploy", VALUE),
        (f"E2E_PASSWORD={VALUE} ./deploy", VALUE),
        ("PASSWORD='correct horse battery' ./deploy", "horse"),
        (f"deploy --api-key={VALUE}", VALUE),
        (f"deploy --token '{VALUE}'", VALUE),
    ],
)
def test_keys_and_passwords_in_urls_and_commands_are_removed(text, secret):
    assert secret not in redact(text) and "[redacted]" in redact(text)


@pytest.mark.parametrize(
    "name", ["GH_TOKEN", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "DB_PASS", "SENTRY_DSN"]
)
def test_the_value_of_a_secret_looking_variable_is_removed(name):
    assert redact(f"got {VALUE}.", [(name, VALUE)]) == "got [redacted]."


@pytest.mark.parametrize(
    "text",
    [
        "src/token.ts:12: error TS2322: Type 'string' is not assignable",
        "GET http://localhost:3000/@vite/client",
        "git@github.com:shop/shop.git at 3f786850e387550fdab836ed7e6dc881de23001b",
        "hf_hub_download_with_retry() and npm_package_dependencies",
        "deploy --token $DEPLOY_TOKEN --key-file ./certs/dev.pem",
        "role postgres in /srv/keys/dev",
    ],
)
def test_ordinary_output_is_left_alone(text):
    assert redact(text, [("POSTGRES_PASSWORD", "postgres"), ("KEY_DIR", "/srv/keys/dev")]) == text


@pytest.fixture
def leaky(repo):
    config = (
        f"* | . | cheats | -\n*.txt | . | files name=leak | {CALL}\n*.txt | . | receipt | smoke\n"
    )
    repo.write(
        {
            ".env": f"STRIPE_SECRET={PLANTED['dotenv']}\n",
            "DOD.md": f"Log in with {PLANTED['dotenv']}.\n",
        }
    )
    return repo.commit({".doneguard.conf": config, "leak.py": LEAK, ".gitignore": ".env\n"})


def stored(project):
    """Every file that doneguard wrote, but for the private copies of the project's own files."""
    paths = [*state().rglob("*"), *(project.root / ".doneguard").rglob("*")]
    files = (path for path in paths if path.is_file() and path.parent.name != "blobs")
    return {str(path): path.read_text(errors="replace") for path in files}


def test_a_planted_secret_is_in_no_log_receipt_message_report_or_incident_page(leaky):
    said = {
        "start": leaky.start(env=ENV),
        "prompt": leaky.prompt(f"Use {PLANTED['dotenv']}", env=ENV),
    }
    leaky.write(
        {"a.txt": PLANTED["shape"], "b.py": f"key = '{PLANTED['shape']}'  # type: ignore\n"}
    )
    while_open = stored(leaky)
    said["block"] = leaky.blocked(
        env=ENV, last_assistant_message=f"Tests pass with {PLANTED['shell']}"
    )
    said["note"] = leaky.allowed(env={**ENV, "DONEGUARD_MAX_ATTEMPTS": "1"})
    commands = [
        f"capture --label smoke -- {CALL}",
        "check",
        "check --json",
        "report",
        "gate",
        "gate --json",
    ]
    for command in [*commands, "incident --json", "incident --replay", "stats", "doctor"]:
        done = leaky.run(*shlex.split(command), env={**ENV, "GITHUB_ACTIONS": "true"})
        said[command] = done.stdout + done.stderr
    files = stored(leaky)
    assert all(
        any(kind in path for path in files) for kind in ("logs/", "receipts/", "stops/", ".html")
    )
    assert all(
        "refused [redacted]" in said[one] for one in ("block", "note", commands[0], "report")
    )
    texts = [*said.items(), *while_open.items(), *files.items()]
    leaks = {
        (place, kind)
        for place, text in texts
        for kind, secret in PLANTED.items()
        if secret in str(text)
    }
    # A session keeps a private copy of the config, to run a line that the turn removes.
    assert {
        (place, kind) for place, kind in leaks if not (kind == "command" and "/sessions/" in place)
    } == set()


@pytest.mark.parametrize(
    "secret", [VALUE, KEY, f"{BODY}\n{BODY[::-1]}"], ids=["word", "key", "two lines"]
)
def test_capture_removes_a_secret_that_arrives_in_pieces(repo, secret):
    script = """import os, time
text = "before " + os.environ["SIGNING_KEY"] + " after"
for start in range(0, len(text), 9):
    os.write(2, text[start : start + 9].encode())
    time.sleep(0.005)
"""
    done = repo.run("capture", "--", "python3", "-c", script, env={"SIGNING_KEY": secret})
    assert done.stderr.replace("\n[redacted]", "") == "before [redacted] after"


def test_a_broken_config_line_is_quoted_without_its_secret(linted):
    linted.start()
    linted.write({".doneguard.conf": f"*.txt | . | API_TOKEN={VALUE} | deploy\n"})
    done = linted.run("check")
    assert done.returncode == 2 and VALUE not in done.stderr + linted.blocked()
