"""The parser of .doneguard.conf, and what its globs and folders select."""

import random

import pytest

import doneguard

ROWS = [
    (["*"], ".", "cheats", [], "-"),
    (
        ["*.ts", "*.tsx"],
        "@package.json",
        "filter",
        [],
        "npx --no -- tsc --noEmit --pretty false -p .",
    ),
    (["*.py", "!vendor/**"], ".", "files", [], ".venv/bin/ruff check --output-format concise"),
    (
        ["*.sql"],
        ".",
        "command",
        ["timeout=30", "name=SQL"],
        "cat *.sql | ./scripts/lint-sql.sh || exit 1",
    ),
    (["*"], ".", "redis", [], "-"),
    (["*.{js,jsx}", "src/é/**"], "my app", "tests", [], "node --test {tests}"),
    (["*.tsx", "*.css"], "web", "e2e", [], "npx --no -- playwright test --grep '#smoke  one'"),
]
CLEAN = "".join(
    f"{','.join(g)}|{d}|{' '.join([m, *options])}|{c}\n" for g, d, m, options, c in ROWS
)


def line(text):
    (parsed,) = doneguard.parse_config(text)
    return parsed


def untidy(rng):
    """ROWS as a person or an editor might write them."""

    def gap():
        return rng.choice(["", " ", "   ", "\t", " \t"])

    lines = []
    for globs, folder, mode, options, command in ROWS:
        lines += rng.choices(["", " \t", "# a | b | c | d", "  # café"], k=rng.randrange(3))
        mode = "".join(rng.choice([letter, letter.upper()]) for letter in mode)
        mode = rng.choice([" ", "\t", "  "]).join([mode, *rng.sample(options, len(options))])
        columns = [
            f"{gap()},{gap()}".join(globs),
            folder,
            mode,
            command + rng.choice(["", " # why", "\t# why"]),
        ]
        lines.append("|".join(gap() + column + gap() for column in columns))
    newline = rng.choice(["\n", "\r\n"])
    return rng.choice(["", "\ufeff"]) + newline.join(lines) + rng.choice(["", newline])


def test_an_untidy_file_means_the_same_as_a_clean_one(tmp_path):
    rng, path, expected = random.Random(1), tmp_path / "conf", doneguard.parse_config(CLEAN)
    assert [(list(one.globs), one.mode.name, one.command) for one in expected] == [
        (r[0], r[2], r[4]) for r in ROWS
    ]
    for _ in range(200):
        text = untidy(rng)
        path.write_bytes(text.encode())
        assert doneguard.parse_config(doneguard.read_config(str(path))) == expected, repr(text)


def test_a_damaged_line_is_usable_or_refused_with_its_number():
    rng = random.Random(2)
    pieces = [
        *"|,!*?[]{}()\\/#'\"=@-^.: \té",
        "**",
        "{files}",
        "timeout=",
        "pattern:",
        "[!]",
        "[z-a]",
        "",
    ]
    for _ in range(1500):
        text = list(rng.choice(CLEAN.splitlines()))
        for _ in range(rng.randint(1, 5)):
            text[min(rng.randrange(len(text)), rng.randrange(len(text)))] = rng.choice(pieces)
        try:
            lines = doneguard.parse_config("# first\n" + "".join(text), "conf")
        except doneguard.UserError as error:
            assert str(error).startswith("conf:2: ")
        else:
            assert all(
                one.name and one.timeout > 0 and one.covers("src/a.py") in (True, False)
                for one in lines
            )


@pytest.mark.parametrize(
    ("globs", "covered", "left_out"),
    [
        ("*", ["a", ".env", "a/b/c.py", "new\nline"], []),
        ("*.py", ["a.py", "x/y/.a.py"], ["a.pyc", "apy", "a.py/b.txt", "a.py\n"]),
        ("Makefile", ["Makefile", "x/Makefile"], ["GNUMakefile"]),
        ("src/*.py", ["src/a.py"], ["src/x/a.py", "lib/src/a.py"]),
        ("./src/*.py,/top.py", ["src/a.py", "top.py"], ["x/top.py"]),
        ("src/**/*.py", ["src/a.py", "src/x/y/a.py"], ["a.py", "srcs/a.py"]),
        ("**/tests/**", ["tests/a", "x/tests/y/a"], ["contests/a"]),
        ("*.py,!vendor/**", ["a.py", "x/vendor/a.py"], ["vendor/a.py", "vendor/x/a.py"]),
        ("!*_pb2.py,*.py", ["a.py"], ["x/a_pb2.py", "a.txt"]),
        ("*,!docs/", ["a.md"], ["docs/a.md"]),
        ("*.{ts,tsx},?.c", ["a.ts", "a.tsx", "x/a.c"], ["a.t", "ab.c"]),
        ("app/(shop)/[id]/*.ts", ["app/(shop)/[id]/page.ts"], ["app/shop/id/page.ts"]),
        ("c++/*.[ch]", ["c++/a.c", "c++/a.h"], ["cc/a.c", "c++/a.o"]),
    ],
)
def test_globs(globs, covered, left_out):
    assert list(filter(line(f"{globs} | . | files | lint").covers, covered + left_out)) == covered


@pytest.mark.parametrize("folder", ["web", "web/", "./web"])
def test_only_files_under_dir_count(folder):
    paths = ["web/a.ts", "web/x/a.ts", "a.ts", "website/a.ts", "x/web/a.ts"]
    assert list(filter(line(f"*.ts | {folder} | files | lint").covers, paths)) == paths[:2]


@pytest.mark.parametrize(
    ("rest", "name", "timeout"),
    [
        ("filter | npx --no -- tsc --noEmit", "tsc", 150),
        ("files | .venv/bin/ruff check", "ruff", 150),
        ("tests | uv run --no-sync pytest {tests}", "pytest", 150),
        ("tests | TZ=UTC python3 -m pytest {tests}", "pytest", 150),
        ("command | ./scripts/lint.sh", "lint.sh", 150),
        ("command timeout=30 name=sql | ./scripts/lint.sh", "sql", 30),
        ("e2e | npx --no -- playwright test", "playwright", 420),
        ("postgres=postgres:17-alpine | alembic upgrade head", "postgres", 150),
    ],
)
def test_the_name_and_the_timeout(rest, name, timeout):
    parsed = line(f"* | . | {rest}")
    assert (parsed.name, parsed.timeout) == (name, timeout)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("*.py | . | flies | ruff", "Did you mean 'files'?"),
        ("*.py | . | TEST | pytest", "Did you mean 'tests'?"),
        ("*.py | files | ruff", "4 columns"),
        ("*.py | . | files |", "needs a command"),
        ("*.py | . | files | # later", "needs a command"),
        (" | . | files | ruff", "globs"),
        ("*.py *.pyi | . | files | ruff", "commas"),
        ('"*.py" | . | files | ruff', "quotes"),
        ("*.py | ../other | files | ruff", "inside the project"),
        ("*.py | @ | files | ruff", "@NAME"),
        ("*.py | . | files timeout=soon | ruff", "'soon'"),
        ("*.py | . | files timeout=0 | ruff", "above 0"),
        ("*.py | . | files retries=2 | ruff", "retries=2"),
        ("*.py | . | files=python:3 | ruff", "database"),
        ("*.py | . | command | pytest {tests}", "{tests}"),
        ("*.py | . | files | sh -c 'ruff {files}'", "quotes"),
        ("* | . | cheats | skip", "Did you mean 'skips'?"),
    ],
)
def test_a_bad_line_gives_its_file_its_number_and_the_cause(text, cause):
    with pytest.raises(doneguard.UserError) as error:
        doneguard.parse_config(f"# checks\r\n\r\n{text}\r\n", "my.conf")
    assert str(error.value).startswith("my.conf:3: ") and cause in str(error.value)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (
            {".doneguard.conf": "\n* | . | comand | true\n"},
            ".doneguard.conf:2: unknown mode 'comand'",
        ),
        ({".doneguard.conf": "* | . | command | true\n".encode("utf-16")}, "UTF-8"),
        ({".doneguard.conf/inside": ""}, "can't be read"),
    ],
)
def test_an_unusable_config_exits_with_2(folder, files, cause):
    done = folder.write(files).run("check")
    assert (done.returncode, done.stdout) == (2, "") and cause in done.stderr


def test_the_search_for_the_config_ends_at_the_top_of_the_work_tree(repo):
    repo.write({"../.doneguard.conf": "* | . | command | false\n", "a.txt": ""})
    done = repo.run("check")
    assert done.returncode == 2 and "doneguard init" in done.stderr


def test_an_at_folder_runs_once_in_each_nearest_home_of_a_changed_file(repo):
    homes = ["a", "a/inner", "b", "untouched"]
    repo.commit(
        {
            ".doneguard.conf": "*.txt | @pkg | files | echo\n",
            **{f"{home}/pkg": "" for home in homes},
        }
    )
    repo.write(
        dict.fromkeys(["a/1.txt", "a/deep/2.txt", "a/inner/3.txt", "b/4.txt", "homeless.txt"], "")
    )
    ran = {check["dir"]: check["output"] for check in repo.check()["checks"]}
    assert ran == {"a": "1.txt deep/2.txt", "a/inner": "3.txt", "b": "4.txt"}
