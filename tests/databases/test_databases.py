"""Throwaway databases: real servers, their variables, their end, and the lines `init` writes."""

import base64
import hashlib
import hmac
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
import warnings
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from conftest import ROOT, wait_for

needs = pytest.mark.needs

CONFIG = ".doneguard.conf"
RIG = ROOT / "tests/rigs/with-docker"
# The rig's engine lives as long as one command, so one test runs this file again under it, for the
# tests below.
IN_RIG = "DONEGUARD_TEST_IN_RIG" in os.environ
ALSO_IN_DOCKER = (
    "test_a_client_needs_the_password or test_nothing_is_left or test_the_decoy_sees_no_connection"
    " or test_an_image_that_ends"
)
SAVE_ENV = shlex.join(
    [sys.executable, "-c", "import os, json; json.dump(dict(os.environ), open('../env.json', 'w'))"]
)
PSQL = "psql -X -v ON_ERROR_STOP=1 -At"


@pytest.fixture(autouse=True)
def temp(tmp_path, monkeypatch):
    """A temporary folder of the test's own.

    The machine's Docker engine and databases are out of reach.
    """
    if not IN_RIG:
        monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine")
    for name in list(os.environ):
        if re.search("DATABASE|^DB_|POSTGRES|MYSQL|REDIS|MONGO|DOCKER_CONTEXT|NODE_ENV", name):
            monkeypatch.delenv(name)
    (tmp_path / "temp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temp"))
    return tmp_path / "temp"


class Decoy:
    """Stands where the real database would be, and counts who calls."""

    def __init__(self):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port, self.calls = self.listener.getsockname()[1], 0
        self.address = f"me:real-secret@127.0.0.1:{self.port}"
        threading.Thread(target=self.serve, daemon=True).start()

    def serve(self):
        while True:
            connection, _ = self.listener.accept()
            self.calls += 1
            connection.close()


@pytest.fixture
def decoy():
    return Decoy()


def config(*rows):
    return {CONFIG: "".join(f"* | . | {row}\n" for row in rows)}


def saved_env(project):
    return json.loads(project.read("../env.json"))


def statuses(result):
    return {check["name"]: check["status"] for check in result["checks"]}


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(port))) == 0


def docker(*words, stdin=None):
    return subprocess.run(
        ["docker", *words], input=stdin, capture_output=True, text=True, check=True
    ).stdout


def left_in_docker():
    return docker("ps", "-aq") + docker("volume", "ls", "-q") if IN_RIG else ""


# --- Servers ---

# For each engine: its program, a client's command, and what that prints with the right password.
CLIENTS = {
    "postgres": (
        "psql",
        f"""{PSQL} -h $HOST -p $PORT -U $LOGIN -d $NAME -c "select current_database(), """
        """current_setting('fsync')" """,
        "doneguard_test|off",
    ),
    "mysql": (
        "mariadb",
        "mariadb --no-defaults -h $HOST -P $PORT -u $LOGIN -p$PGPASSWORD $NAME -Ne"
        " 'select database(), @@innodb_flush_log_at_trx_commit'",
        "doneguard_test\t0",
    ),
    "redis": (
        "redis-cli",
        "redis-cli -h $HOST -p $PORT -a $PGPASSWORD -n $NAME config get appendonly",
        "appendonly\nno",
    ),
}


@pytest.fixture
def held(repo):
    """Starts `check` with a database line, and holds the check below it until `release`."""
    started = []

    def start(*modes, options=""):
        wait = "until [ -e ../go ]; do sleep 0.05; done; exit $(cat ../go)"
        rows = [f"{mode} | -" for mode in modes]
        repo.write(config(*rows, f"command name=user {options} | {SAVE_ENV}; touch ../up; {wait}"))
        started.append(
            subprocess.Popen(
                ["doneguard", "check", "--json"], cwd=repo.root, stdout=subprocess.PIPE
            )
        )
        wait_for(lambda: (repo.root / "../up").exists() or started[0].poll() is not None, 150)
        assert (repo.root / "../up").exists(), started[0].stdout.read().decode()
        return started[0], saved_env(repo)

    yield start
    for process in started:
        with process:
            process.terminate()


def release(project, process, code=0):
    project.sh(f"echo {code} >../code && mv ../code ../go")
    return json.loads(process.communicate()[0])


def ask(command, url, password):
    env = {"HOST": url.hostname, "PORT": str(url.port), "LOGIN": url.username, "NAME": url.path[1:]}
    env.update(PGPASSWORD=password, PATH=os.environ["PATH"])
    return subprocess.run(command, shell=True, env=env, capture_output=True, text=True).stdout


@pytest.mark.parametrize(
    "engine", [pytest.param(name, marks=needs(row[0])) for name, row in CLIENTS.items()]
)
def test_a_client_needs_the_password_and_finds_durability_off(repo, held, temp, engine):
    _, command, expected = CLIENTS[engine]
    process, env = held(engine)
    url = urlsplit(env["REDIS_URL" if engine == "redis" else "DATABASE_URL"])
    assert url.hostname == "127.0.0.1" and len(url.password) >= 20
    assert expected in ask(command, url, url.password)
    assert expected not in ask(command, url, "wrong")
    if IN_RIG:
        assert docker("port", docker("ps", "-q").strip()).split()[2:] == [f"127.0.0.1:{url.port}"]
    result = release(repo, process)
    assert statuses(result) == {engine: "passed", "user": "passed"}
    assert re.search(
        "in Docker" if IN_RIG else r" \d+\.\d.*, as installed", result["checks"][0]["reason"]
    )
    assert not (listens(url.port) or list(temp.iterdir()) or left_in_docker())


def mongodb_command(connection, **fields):
    """Sends a command whose values are texts or bytes, and returns the raw reply."""

    def size(data, more):
        return (len(data) + more).to_bytes(4, "little")

    def field(name, value):
        if isinstance(value, bytes):
            return f"\5{name}\0".encode() + size(value, 0) + b"\0" + value
        if isinstance(value, int):
            return f"\x10{name}\0".encode() + value.to_bytes(4, "little")
        return f"\2{name}\0".encode() + size(value, 1) + f"{value}\0".encode()

    body = b"".join(field(*pair) for pair in {**fields, "$db": "admin"}.items()) + b"\0"
    message = bytes(8) + (2013).to_bytes(4, "little") + bytes(5) + size(body, 4) + body
    connection.sendall(size(message, 4) + message)
    return connection.recv(1 << 16)


def mongodb_accepts(url, password):
    """Logs in by SCRAM-SHA-256, as a driver does: MongoDB's server comes without a client."""
    with socket.create_connection((url.hostname, url.port)) as connection:
        assert b"requires authentication" in mongodb_command(connection, listDatabases=1)
        first = f"n={url.username},r=nonce".encode()
        reply = mongodb_command(
            connection, saslStart=1, mechanism="SCRAM-SHA-256", payload=b"n,," + first
        )
        challenge = re.search(rb"(r=nonce[^,]+),s=([^,]+),i=(\d+)", reply)
        salted = hashlib.pbkdf2_hmac(
            "sha256", password.encode(), base64.b64decode(challenge[2]), int(challenge[3])
        )
        key, last = hmac.digest(salted, b"Client Key", "sha256"), b"c=biws," + challenge[1]
        signed = hmac.digest(
            hashlib.sha256(key).digest(), b",".join([first, challenge[0], last]), "sha256"
        )
        proof = base64.b64encode(bytes(a ^ b for a, b in zip(key, signed)))
        reply = mongodb_command(
            connection, saslContinue=1, conversationId=1, payload=last + b",p=" + proof
        )
        return b"v=" in reply and b"errmsg" not in reply


@needs("mongod", "redis-server")
def test_mongodb_needs_the_password_and_runs_beside_another_server(repo, held, temp):
    process, env = held("mongodb", "redis")
    mongodb, redis = urlsplit(env["MONGODB_URI"]), urlsplit(env["REDIS_URL"])
    assert mongodb_accepts(mongodb, mongodb.password) and not mongodb_accepts(mongodb, "wrong")
    assert listens(redis.port) and redis.password != mongodb.password
    assert (env["MONGO_URL"], mongodb.query) == (env["MONGODB_URI"], "authSource=admin")
    assert release(repo, process)["verdict"] == "pass"
    assert not (listens(mongodb.port) or listens(redis.port) or list(temp.iterdir()))


ENDINGS = {
    "pass": lambda project, process: release(project, process)["verdict"] == "pass",
    "failure": lambda project, process: release(project, process, 1)["verdict"] == "fail",
    "timeout": lambda project, process: b"timed out" in process.communicate()[0],
    "ctrl-c": lambda project, process: process.send_signal(signal.SIGINT) or process.wait() == 130,
    "kill-9": lambda project, process: process.kill() or process.wait() == -signal.SIGKILL,
}


@needs("psql")
@pytest.mark.parametrize("ending", ENDINGS)
def test_nothing_is_left_of_a_server(repo, held, temp, ending):
    if IN_RIG:  # The official images declare a volume, and the rig's don't.
        docker("build", "-qt", "redis:volume", "-", stdin="FROM redis:7-alpine\nVOLUME /data\n")
    process, env = held(
        "redis=redis:volume" if IN_RIG else "postgres", options="timeout=4" * (ending == "timeout")
    )
    port = urlsplit(env["REDIS_URL" if IN_RIG else "DATABASE_URL"]).port
    if IN_RIG:
        folders = [
            Path(
                docker(
                    "inspect", "-f", "{{(index .Mounts 0).Source}}", docker("ps", "-q").strip()
                ).strip()
            )
        ]
    else:
        data = Path(repo.sh(f"{PSQL} {env['DATABASE_URL']} -c 'show data_directory'").strip())
        folders = [data, data.parent]

    def left():
        processes = [
            line for line in repo.sh("ps -Aww -o args=").splitlines() if f" -p {port} " in line
        ]
        files = [*filter(Path.exists, folders), *temp.iterdir()]
        return listens(port) or files or processes or left_in_docker()

    assert left() and ENDINGS[ending](repo, process)
    if ending == "kill-9":
        wait_for(lambda: not left())
    assert not left()


@needs("docker", "dockerd", "unshare", "ip", "flock", "mariadbd", "redis-server", "py:dotenv")
@needs(*(row[0] for row in CLIENTS.values()))
def test_servers_in_docker(tmp_path):
    script = 'docker run --rm redis:7-alpine redis-server --version && touch "$0" && exec "$@"'
    inner = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--all",
        "-p",
        "no:cacheprovider",
        f"--basetemp={tmp_path}/inner",
    ]
    argv = [RIG, "sh", "-c", script, tmp_path / "started", *inner, __file__, "-k", ALSO_IN_DOCKER]
    done = subprocess.run(
        argv, env={**os.environ, "DONEGUARD_TEST_IN_RIG": "1"}, capture_output=True, text=True
    )
    if not (tmp_path / "started").exists():
        said = (
            "Docker's engine could not start on this machine, "
            "so only the installed servers were tested"
        )
        warnings.warn(f"{said}:\n{done.stderr[-1000:]}", stacklevel=1)
        pytest.skip(said)
    assert done.returncode == 0 and "skipped" not in done.stdout.splitlines()[-1], (
        done.stdout + done.stderr
    )


@needs("redis-server")
def test_a_stop_says_which_installed_version_ran(repo):
    repo.commit(config("redis | -", "command name=user | true")).start()
    repo.write({"a.txt": "new"})
    assert re.search(r"✓ redis \(redis-server \d+\.[\d.]+\) · user", repo.allowed())


@needs("redis-server")
def test_a_server_starts_only_for_a_check_that_is_about_to_run(repo):
    rows = (
        "* | . | command name=above | true\n* | . | redis | echo >>../migrated\n"
        "*.py | . | tests | pytest {tests}\n"
    )
    repo.commit({CONFIG: rows, "test_a.py": "def test_a(): ...\n"})
    assert statuses(repo.write({"a.txt": "new"}).check()) == {"above": "passed"}
    assert statuses(repo.write({"unused.py": "x = 1\n"}).check()) == {
        "above": "passed",
        "pytest": "empty",
    }
    assert not (repo.root / "../migrated").exists()
    repo.write({"test_a.py": "def test_a(): ...\ndef test_b(): ...\n"})
    assert statuses(repo.check()) == {"above": "passed", "redis": "passed", "pytest": "passed"}
    assert repo.check()["pytest"]["cached"] and repo.read("../migrated") == "\n"


@pytest.mark.parametrize(
    "mode, reason",
    [
        ("mongodb", "Docker is not installed, and mongod is not installed"),
        ("postgres=pgvector/pgvector:pg17", "can't stand in for pgvector/pgvector:pg17"),
        ("postgres=postgis/postgis:17-3.5", "can't stand in for postgis/postgis:17-3.5"),
    ],
)
def test_without_a_server_only_the_checks_above_run(repo, bin_folder, home, mode, reason):
    (home / "git").symlink_to(shutil.which("git"))
    repo.write(
        config("command name=above | true", f"{mode} | : >../ran", "command name=below | : >../ran")
    )
    result = repo.check(env={"PATH": f"{bin_folder}:{home}"})
    assert [check["status"] for check in result["checks"]] == ["passed", "skipped", "skipped"]
    assert (result["verdict"], result["code"]) == ("inconclusive", 0)
    assert reason in result["below"]["reason"] and not (repo.root / "../ran").exists()


@needs("mariadb", "mariadbd")
def test_mysql_knows_the_named_time_zones(repo, held):
    url = urlsplit(held("mysql")[1]["DATABASE_URL"])
    query = "select convert_tz('2020-01-01 12:00', 'UTC', 'Asia/Tokyo')"
    client = CLIENTS["mysql"][1].partition(" -Ne")[0]
    assert ask(f'{client} -Ne "{query}"', url, url.password) == "2020-01-01 21:00:00\n"


def test_prisma_on_mongodb_is_a_skip_because_it_needs_a_replica_set(repo):
    schema = {"prisma/schema.prisma": 'datasource db {\n  provider = "mongodb"\n}\n'}
    result = repo.write({**schema, **config("mongodb | -", "command name=below | false")}).check()
    assert statuses(result) == {"mongodb": "skipped", "below": "skipped"}
    assert "replica set" in result["mongodb"]["reason"]


@needs("redis-cli")
def test_an_image_that_ends_at_its_start_gives_way_to_the_installed_server(repo):
    if IN_RIG:
        docker("build", "-qt", "redis:broken", "-", stdin='FROM redis:7-alpine\nCMD ["false"]\n')
    result = repo.write(config("redis=redis:broken | -", "command name=below | true")).check()
    assert statuses(result) == {"redis": "passed", "below": "passed"}
    assert "as installed" in result["redis"]["reason"]
    assert ("did not start" in result["redis"]["reason"]) == IN_RIG and not left_in_docker()


@needs("redis-server")
def test_a_server_that_dies_at_its_start_is_a_skip_with_its_last_words(repo, home, temp):
    (home / "redis-server").write_text('#!/bin/sh\necho "out of memory with $*"; exit 1\n')
    (home / "redis-server").chmod(0o755)
    repo.write(config("redis | -", "command name=below | true"))
    result = repo.check(env={"PATH": f"{home}:{os.environ['PATH']}"})
    assert statuses(result) == {"redis": "skipped", "below": "skipped"} and not list(temp.iterdir())
    assert re.search(r"out of memory .* --requirepass \[redacted\]", result["redis"]["reason"])


# --- Variables ---

CALL_EVERYTHING = f"""
    for url in "$DATABASE_URL" "$SHELL_URL" "$REPORTS_URL" "$LOCAL_URL" "$ORM_URL"; do
        {PSQL} "$url" -c 'select 1'
    done
    {PSQL} -c 'select 1'
    PGPASSWORD=$DB_PASSWORD {PSQL} -h "$DB_HOST" -p "$DB_PORT" \
-U "$DB_USER" "$DB_NAME" -c 'select 1'
    redis-cli -u "$REDIS_URL" ping | grep PONG
    redis-cli -u "$QUEUE" ping | grep PONG
"""
LOAD_AND_CALL = """
    import dotenv, os, sys
    dotenv.load_dotenv(".env")
    dotenv.load_dotenv(".env.local")
    os.execvp("sh", ["sh", *sys.argv[1:], "call.sh"])
"""


@needs("psql", "redis-cli", "py:dotenv")
def test_the_decoy_sees_no_connection(repo, decoy):
    real, parts = (
        f"postgres://{decoy.address}",
        f"DB_HOST=127.0.0.1\nDB_PORT={decoy.port}\nDB_USER=me\nDB_NAME=app\n",
    )
    stored = (
        f"DATABASE_URL={real}/app\nexport REPORTS_URL='{real}/reports'\n"
        f"QUEUE=redis://{decoy.address}/3\n{parts}"
    )
    shell = {
        "SHELL_URL": f"{real}/app",
        "ORM_URL": f"{real}/orm",
        "REDIS_URL": f"redis://{decoy.address}",
    }
    shell.update(
        PGHOST="127.0.0.1", PGHOSTADDR="127.0.0.1", PGPORT=str(decoy.port), PGSSLMODE="require"
    )
    call = "python3 app.py -e"
    repo.write({"app.py": LOAD_AND_CALL})
    repo.write(
        {".env": stored, ".env.local": f'LOCAL_URL="{real}/app"\n', "call.sh": CALL_EVERYTHING}
    )
    repo.write(config("redis | -", f"postgres | {call}", f"command name=user | {call}"))
    result = repo.check(env=shell)
    assert statuses(result) == {"redis": "passed", "postgres": "passed", "user": "passed"}, result[
        "checks"
    ]
    assert decoy.calls == 0
    subprocess.run([sys.executable, "app.py"], cwd=repo.root, env={**os.environ, **shell})
    assert decoy.calls >= 9, "without doneguard, each of them calls the decoy"


@needs("psql")
def test_each_url_keeps_its_driver_and_stays_as_distinct_as_it_was(repo):
    stored = """
        DATABASE_URL=postgresql+asyncpg://me:pw@db.invalid/app?sslmode=require&schema=shop
        SAME=postgres://other:pw@db.invalid:5432/app
        DIRECT_URL=postgres://me:pw@direct.invalid/app
        OTHER_NAME=postgres://me:pw@db.invalid/reports
        OTHER_HOST=postgres://me:pw@far.invalid/app
        OTHER_PORT=postgres://me:pw@db.invalid:5433/app
        JDBC=jdbc:postgresql://db.invalid/app
        POSTGRES_SERVER=db.invalid
    """
    orm = {
        "prisma/schema.prisma": 'url = env("PRISMA_URL")\nshadowDatabaseUrl = env("SHADOW_URL")',
        "drizzle.config.ts": "export default { dbCredentials: { url: process.env.DRIZZLE_URL } }",
        "knexfile.js": (
            'module.exports = { connection: process.env["KNEX_DSN"], debug: process.env.DEBUG }'
        ),
    }
    repo.write({".env": stored, **orm, **config("postgres | -", f"command | {SAVE_ENV}")})
    kept = {"API_URL": "https://api.invalid/", "PGP_KEY": "armoured", "PG_POOL_SIZE": "5"}
    assert repo.check(env={**kept, "PGSERVICE": "live"})["verdict"] == "pass"
    env = saved_env(repo)
    same = ["DATABASE_URL", "SAME", "DIRECT_URL", "PRISMA_URL", "DRIZZLE_URL", "KNEX_DSN"]
    distinct = ["DATABASE_URL", "OTHER_NAME", "OTHER_HOST", "OTHER_PORT", "SHADOW_URL"]
    urls = {name: urlsplit(env[name]) for name in same + distinct}
    assert {(url.hostname, url.port) for url in urls.values()} == {
        (env["PGHOST"], int(env["PGPORT"]))
    }
    assert {urls[name].path for name in same} == {"/" + env["PGDATABASE"]}
    assert len({urls[name].path for name in distinct}) == len(distinct)
    assert (urls["DATABASE_URL"].scheme, urls["DATABASE_URL"].query) == (
        "postgresql+asyncpg",
        "schema=shop",
    )
    assert env["JDBC"].startswith(f"jdbc:postgresql://127.0.0.1:{env['PGPORT']}/")
    assert (env["POSTGRES_SERVER"], env["POSTGRES_PORT"]) == ("127.0.0.1", env["PGPORT"])
    assert kept.items() <= env.items() and not {"PGSERVICE", "DEBUG"} & env.keys()


def scripts(**named):
    return {"package.json": json.dumps({"scripts": named})}


# The files, the check's command, and the place that the refusal names. REAL is the decoy's URL.
OVERRIDES = {
    "python": (
        {"app.py": "import dotenv\ndotenv.load_dotenv(override=True)\n"},
        "true",
        "app.py loads .env",
    ),
    "node": (
        {"db.js": 'require("dotenv").config({\n  override: true,\n})\n'},
        "true",
        "db.js loads .env",
    ),
    "vitest": (
        {"vitest.config.js": "x = { env: dotenv.config().parsed }"},
        "true",
        "vitest.config.js loads .env",
    ),
    "source": ({}, "set -a; . ./.env; true", "the command loads .env"),
    "script": ({"t.sh": "export $(cat .env | xargs)\n"}, "sh t.sh", "t.sh loads .env"),
    "npm": (
        scripts(test="npm run unit", unit="dotenv -o -- vitest"),
        "npm test",
        "unit loads .env",
    ),
    "npm-pre": (
        scripts(test="vitest", pretest="env-cmd node seed.js"),
        "npm test",
        "pretest loads .env",
    ),
    "inline": ({}, "REDIS_URL=REAL true", "the command sets REDIS_URL"),
    "npm-inline": (scripts(test="REDIS_URL=REAL vitest"), "npm test", "test sets REDIS_URL"),
    "web-server": (
        {"playwright.config.js": 'export default { webServer: { env: { REDIS_URL: "REAL" } } }'},
        "npx --no -- playwright test",
        "playwright sets REDIS_URL",
    ),
}


@pytest.mark.parametrize("files, command, place", OVERRIDES.values(), ids=OVERRIDES)
def test_nothing_runs_where_the_real_database_would_win(repo, decoy, files, command, place):
    files = {
        ".env": "REDIS_URL=REAL\n",
        **files,
        **config("redis | : >../ran", f"command | : >../ran; {command}"),
    }
    result = repo.write(
        {name: text.replace("REAL", f"redis://{decoy.address}") for name, text in files.items()}
    ).check()
    assert [check["status"] for check in result["checks"]] == ["skipped", "skipped"]
    assert place in result["redis"]["reason"] and "real database" in result["redis"]["reason"]
    assert not (repo.root / "../ran").exists() and "real-secret" not in str(result)


@needs("redis-server")
@pytest.mark.parametrize(
    "files",
    [
        {"app.py": "import dotenv\ndotenv.load_dotenv()  # not load_dotenv(override=True)\n"},
        {"app.py": "import dotenv\ndotenv.load_dotenv(override=True)\n", ".env": "COLOUR=red\n"},
        {
            "app.py": "import dotenv\ndotenv.load_dotenv('.env.test', override=True)\n",
            ".env.test": "COLOUR=red\n",
        },
        {
            "playwright.config.js": (
                'x = { env: { REDIS_URL: process.env.REDIS_URL ?? "redis://a" }, url: "http://b" }'
            )
        },
        scripts(dev="dotenv -o -- vite", deploy="REDIS_URL=redis://live.invalid node deploy.js"),
    ],
    ids=["no-override", "no-url", "another-file", "only-a-default", "scripts-not-run"],
)
def test_an_override_that_cannot_reach_the_database_is_let_be(repo, files):
    repo.write(
        {
            ".env": "REDIS_URL=redis://live.invalid\n",
            **files,
            **config("redis | -", "command | : playwright"),
        }
    )
    assert repo.check()["verdict"] == "pass"


# --- Migrations ---


@needs("redis-server")
def test_only_the_migration_gets_node_env_and_the_checks_above_get_no_variable(repo):
    say = 'echo "${NODE_ENV:-none} ${REDIS_URL:+url}" >>../said'
    repo.write(
        config(f"command name=above | {say}", f"redis | {say}", f"command name=below | {say}")
    ).check()
    assert repo.read("../said").splitlines() == ["none ", "test url", "none url"]


@needs("redis-server")
def test_a_failing_migration_is_the_one_failure(repo):
    repo.commit(
        config(
            'redis | echo "no such table in $REDIS_URL"; false', "command name=below | : >../ran"
        )
    ).start()
    reason = repo.write({"a.txt": "new"}).blocked()
    assert reason.count("✗") == 1 and "✗ redis" in reason
    assert "no such table in redis://" in reason and "[redacted]@127.0.0.1" in reason
    assert not (repo.root / "../ran").exists()


@needs("redis-server")
@pytest.mark.parametrize(
    "line, why",
    [
        ("redis | no-such-migrator up", "not found"),
        ("redis | npx --no -- prisma migrate deploy", "prisma is not installed"),
        ("redis timeout=3 | sleep 600", "timed out"),
    ],
)
def test_a_migration_that_cannot_run_skips_the_tests(repo, line, why):
    result = repo.write(config(line, "command name=below | : >../ran")).check()
    assert (statuses(result), result["code"]) == ({"redis": "skipped", "below": "skipped"}, 0)
    assert why in result["below"]["reason"] and not (repo.root / "../ran").exists()


@needs("redis-server")
def test_a_changed_migration_runs_though_no_test_imports_it(repo):
    files = {"migrations/first.py": "x = 1\n", "test_a.py": "def test_a(): ...\n"}
    repo.commit(
        {**files, **config("redis | python3 migrations/first.py", "tests | pytest {tests}")}
    )
    result = repo.write({"migrations/first.py": "x = 1 / 0\n"}).check()
    assert statuses(result) == {"redis": "failed", "pytest": "skipped"}


COUNT_ROWS = f"""
    import os, subprocess

    def test_rows():
        print(os.environ["PGPORT"], file=open(os.environ["PORTS"], "a"))
        assert subprocess.getoutput("{PSQL} -c 'select count(*) from cart'") == "1"

    def test_old():
        assert False
"""


@needs("psql")
def test_the_old_state_gets_a_database_of_its_own_with_the_old_migration(repo, tmp_path):
    seed = "create table cart (n int); insert into cart values (1);\n"
    rows = config(f"postgres | {PSQL} -f seed.sql", "tests | pytest -q {tests}")
    repo.commit({"seed.sql": seed, "test_cart.py": COUNT_ROWS, **rows})
    result = repo.write({"seed.sql": seed.replace("(1)", "(1), (2)")}).check(
        env={"PORTS": str(tmp_path / "ports")}
    )
    assert result["pytest"]["status"] == "failed" and "test_rows" in result["pytest"]["output"]
    assert (
        result["pytest"]["reason"].startswith("1 old failure")
        and "old state" not in result["pytest"]["reason"]
    )
    ports = set((tmp_path / "ports").read_text().split())
    assert len(ports) == 2 and not any(map(listens, ports))


# --- init ---


def node(*dependencies, **named):
    return {
        "package.json": json.dumps(
            {"dependencies": dict.fromkeys(["vitest", *dependencies], "*"), "scripts": named}
        )
    }


def python(*requirements):
    return {
        "requirements.txt": "\n".join(["pytest", *requirements]),
        "test_a.py": "def test_a(): ...\n",
    }


def init(project, files):
    """What `init` says, and the mode and command of each line that it writes."""
    done = project.write(files).run("init", "claude")
    assert done.returncode == 0, done.stderr
    rows = [
        row.split("|", 3) for row in project.read(CONFIG).splitlines() if row[:1] not in ("", "#")
    ]
    return done.stdout, [(mode.strip(), command.strip()) for _, _, mode, command in rows]


PRISMA = 'datasource db {\n  provider = "postgresql"\n  url = env("SHOP_URL")\n}\n'
READS = "connection: process.env.DATABASE_URL"
ALEMBIC = {
    **python("psycopg[binary]>=3"),
    "alembic.ini": "sqlalchemy.url = postgresql://live.invalid/app\n",
}
DJANGO = {**python("django", "psycopg2-binary==2.9"), "manage.py": ""}
MIGRATIONS = {
    "prisma": (
        {
            **node(),
            "prisma/schema.prisma": PRISMA,
            "prisma/migrations/1/migration.sql": "",
            "prisma.config.ts": "seed",
        },
        "npx --no -- prisma migrate deploy && npx --no -- prisma db seed",
    ),
    "prisma-push": ({**node(), "prisma/schema.prisma": PRISMA}, "npx --no -- prisma db push"),
    "drizzle": (
        {
            **node("pg", seed="tsx seed.ts"),
            "drizzle.config.ts": READS,
            "drizzle/meta/_journal.json": "{}",
        },
        "npx --no -- drizzle-kit migrate",
    ),
    "knex": (
        {
            **node("pg"),
            "knexfile.js": f"x = {{ development: {{ {READS} }}, test: {{ {READS} }} }}",
            "seeds/a.js": "",
        },
        "npx --no -- knex migrate:latest && npx --no -- knex seed:run",
    ),
    "knex-without-test-settings": (
        {
            **node("pg"),
            "knexfile.js": f"x = {{ development: {{ {READS} }}, production: {{ {READS} }} }}",
        },
        "npx --no -- knex migrate:latest --env development",
    ),
    "alembic": (
        {**ALEMBIC, "alembic/env.py": 'url = os.environ["DATABASE_URL"]'},
        "alembic upgrade head",
    ),
    "django": (
        {**DJANGO, "site/settings.py": 'DATABASES = {"default": dj_database_url.config()}'},
        "python3 manage.py migrate --noinput",
    ),
}
UNSURE = {
    "no-migrator": node("pg"),
    "destructive-script": {**node("pg", migrate="node up.js --drop"), "db.js": READS},
    "prisma-fixed-url": {
        **node(),
        "schema.prisma": PRISMA.replace('env("SHOP_URL")', '"postgresql://live.invalid/a"'),
    },
    "knex-fixed-url": {
        **node("pg"),
        "knexfile.js": f'a = {{ {READS} }}\nb = {{ connection: "postgres://a/b" }}',
    },
    "knex-fixed-host": {
        **node("pg"),
        "knexfile.js": f'a = {{ {READS} }}\nb = {{ host: "live", database: "app" }}',
    },
    "sequelize-fixed-host": {
        **node("pg", migrate="sequelize db:migrate"),
        "app.js": READS,
        "config/config.json": '{"test": {"database": "app", "host": "live.invalid"}}',
    },
    "alembic-ini": {
        **ALEMBIC,
        "alembic/env.py": '# os.environ["DATABASE_URL"]\nengine_from_config(section)',
    },
    "django-fixed": {
        **DJANGO,
        "site/settings.py": 'DATABASES = {"default": {"NAME": "app", "HOST": "live"}}',
    },
}


def test_a_migration_that_is_the_projects_own_script_is_a_question(repo):
    files = {**node("pg", migrate="node up.js"), "db.js": READS + ' || "postgres://a/b"'}
    assert init(repo, files)[1][-2] == ("postgres", "-")
    assert re.search(r"(?m)^# ask: .*\n# .*postgres.*npm run -s migrate$", repo.read(CONFIG))


@pytest.mark.parametrize("files, command", MIGRATIONS.values(), ids=MIGRATIONS)
def test_init_writes_the_migration_right_above_the_tests(repo, files, command):
    said, lines = init(repo, files)
    assert lines[-2] == ("postgres", command) and re.search(
        "vitest|pytest|manage.py test", lines[-1][1]
    )
    assert "starts empty" not in said


@pytest.mark.parametrize("files", UNSURE.values(), ids=UNSURE)
def test_init_writes_no_migration_that_may_reach_another_database(repo, files):
    said, lines = init(repo, files)
    assert lines[-2] == ("postgres", "-") and "starts empty" in said


@pytest.mark.parametrize(
    "client, image, mode",
    [
        ("pg", "pgvector/pgvector:pg17", "postgres=pgvector/pgvector:pg17"),
        ("pg", "'postgis/postgis:17-3.5' # maps", "postgres=postgis/postgis:17-3.5"),
        ("pg", "postgres:${VERSION:-16}", "postgres=postgres:16"),
        ("pg", "postgrest/postgrest", "postgres"),
        ("mysql2", "mariadb:11", "mysql=mariadb:11"),
        ("ioredis", "redis:8", "redis=redis:8"),
        ("mongoose", "mongo:7", "mongodb=mongo:7"),
    ],
)
def test_init_takes_the_image_from_the_compose_file(repo, client, image, mode):
    _, lines = init(
        repo, {**node(client), "docker-compose.yml": f"services:\n  db:\n    image: {image}\n"}
    )
    assert [line[0] for line in lines] == ["cheats", mode, "files"]


def test_init_adds_no_database_that_the_project_does_not_talk_to(repo):
    _, lines = init(
        repo,
        {**node("pg-mem", "sqlite3"), "compose.yaml": "services:\n  db:\n    image: postgres\n"},
    )
    assert [line[0] for line in lines] == ["cheats", "files"]
