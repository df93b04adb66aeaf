"""The samples, commands and names in README.md and CONTRIBUTING.md."""

import re
import shlex

import pytest
from conftest import ROOT

import doneguard

README, CONTRIBUTING = (
    (ROOT / name).read_text("utf-8") for name in ("README.md", "CONTRIBUTING.md")
)


def blocks(language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", README)


SHOP = {
    ".doneguard.conf": """\
        *    | . | cheats | -
        *.py | . | files  | ruff check --output-format concise
        *.py | . | filter | .venv/bin/mypy --strict cart.py
        *    | . | tests  | python3 -m pytest -q --tb=short {tests}
        """,
    ".gitignore": ".venv\n.*cache\n__pycache__\n",
    "tests/test_cart.py": "from cart import total\n\n\ndef test_discount():\n"
    "    assert total([30, 20], discount=10) == 45\n",
}
CART = "def total(prices: list[int], discount: int = 0) -> int:\n    return sum(prices) {}\n".format


def test_the_four_results_in_the_guide_are_real(repo):
    repo.commit({**SHOP, "cart.py": CART("* (100 - discount) // 100")})
    repo.sh("mkdir -p .venv/bin && ln -s $(command -v mypy) .venv/bin")
    repo.start()
    block = repo.write({"cart.py": CART("- discount")}).blocked()
    test = SHOP["tests/test_cart.py"]
    skipped = "import pytest\n\n" + test.replace("def ", "@pytest.mark.skip\ndef ")
    shortcut = repo.write({"tests/test_cart.py": skipped}).blocked()
    refund = "\n\ndef refund(price: int) -> int:\n    return -price\n"
    cart = CART("- sum(prices) * discount // 100") + refund
    mended = {"tests/test_cart.py": test, "cart.py": cart}
    passed = repo.write(mended).allowed()
    skip = repo.write({".venv/bin/mypy": None, "cart.py": CART("* 9 // 10")}).allowed()
    for sample, said in zip(blocks("console"), (passed, block, skip, shortcut)):
        sample, said = (re.sub(r"\(\S+ m?s\)", "", text).strip() for text in (sample, said))
        assert said.startswith(sample)


def test_every_config_sample_parses():
    assert [len(doneguard.parse_config(sample)) for sample in blocks("text")] == [7, 1]


def test_the_sample_of_a_cheats_line_does_what_it_says(repo):
    repo.commit({".doneguard.conf": blocks("text")[1]})
    repo.write(
        {"a.py": "def f(x):\n    pass\n", "b.txt": "DO NOT SHIP\n", "legacy/c.txt": "DO NOT SHIP\n"}
    )
    assert [(one["path"], one["severity"]) for one in repo.check()["shortcuts"]] == [
        ("a.py", "note"),
        ("b.txt", "block"),
    ]


@pytest.mark.needs("make")
def test_the_commands_succeed_in_their_order(linted):
    linted.commit({"Makefile": b"all:\n\ttrue\n"})
    lines = [
        line
        for block in blocks("sh")
        for line in block.splitlines()
        if line.startswith("doneguard ")
    ]
    results = {line: linted.run(*shlex.split(line, comments=True)[1:]) for line in lines}
    assert (
        len(lines) > 5
        and {line: done.stdout + done.stderr for line, done in results.items() if done.returncode}
        == {}
    )


@pytest.mark.parametrize("name", doneguard._COMMANDS)
def test_a_command_and_its_flags_are_in_the_manual_and_its_example_parses(name):
    command = doneguard._COMMANDS[name]
    flags = [flag for flags, _ in command.options for flag in flags if flag.startswith("--")]
    assert [word for word in (f"`{name}", *flags) if word not in README] == []
    assert (
        doneguard._build_parser().parse_args(re.split(" [<>] ", command.example)[0].split()).command
        == name
    )


def test_every_agent_mode_and_group_is_in_the_manual():
    assert [
        name
        for name in (*doneguard.AGENTS, *doneguard.MODES, *doneguard._GROUPS)
        if f"`{name}`" not in README
    ] == []


def test_every_linked_file_exists_and_the_recording_is_small():
    linked = re.findall(r"\]\((?!https:|#)([^)]+)\)", README)
    assert (
        "demo/demo.gif" in linked and [path for path in linked if not (ROOT / path).exists()] == []
    )
    assert (ROOT / "demo/demo.gif").stat().st_size < 1_000_000


def test_every_link_within_the_manual_has_its_heading():
    headings = {one.lower().replace(" ", "-") for one in re.findall(r"(?m)^#+ (.+)", README)}
    assert set(re.findall(r"\]\(#([^)]+)\)", README)) <= headings


def test_the_map_names_every_part_and_the_path_real_functions():
    parts = re.findall(r"(?m)^# === (.+) ===$", (ROOT / "doneguard.py").read_text("utf-8"))
    assert [name for name in parts if name not in CONTRIBUTING] == []
    path = CONTRIBUTING.split("## The path of one stop")[1].split("##")[0]
    assert [name for name in re.findall(r"`(\w+)`", path) if not hasattr(doneguard, name)] == []
