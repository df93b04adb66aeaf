"""The shape of doneguard.py, and the demo."""

import ast
import re
import subprocess
import symtable
import sys

import pytest
from conftest import ROOT

import doneguard

SOURCE = (ROOT / "doneguard.py").read_text("utf-8")
NODES = list(ast.walk(ast.parse(SOURCE, feature_version=(3, 9))))


def split_at(rule):
    pieces = ["Head", *re.split(rf"(?m)^# {rule} (.+) {rule}$", SOURCE)]
    return dict(zip(pieces[::2], pieces[1::2]))


def tables(texts):
    return [(name, symtable.symtable(text, name, "exec")) for name, text in texts.items()]


PARTS = split_at("===")
SECTIONS = tables(split_at("---"))


def defined(table):
    """From Python 3.12 a comprehension's variables show in the table too, but not as globals."""
    own = (one for one in table.get_symbols() if one.is_assigned() or one.is_imported())
    names = (one.get_name() for one in own if hasattr(doneguard, one.get_name()))
    return {name for name in names if not name.startswith("__")}


def used(table):
    outer = (one for one in table.get_symbols() if one.is_global() or table.get_name() == "top")
    own = {one.get_name() for one in outer if one.is_referenced()}
    return own.union(*map(used, table.get_children()))


def names_in(text):
    """Annotations count too, which a symbol table leaves out."""
    nodes = list(ast.walk(ast.parse(text)))
    notes = [getattr(node, key, None) for node in nodes for key in ("annotation", "returns")]
    inner = (one for note in notes if note for one in ast.walk(note))
    in_notes = {one.id for one in inner if isinstance(one, ast.Name)}
    return used(symtable.symtable(text, "part", "exec")) | in_notes


def test_a_section_uses_only_earlier_sections():
    assert (SECTIONS[1][0], SECTIONS[-1][0]) == ("Errors", "Main")
    assert "UserError" in used(dict(SECTIONS)["Config"])
    forward = [
        f"{name} uses {symbol} from {later}"
        for place, (name, table) in enumerate(SECTIONS)
        for later, other in SECTIONS[place + 1 :]
        for symbol in sorted(used(table) & defined(other))
    ]
    assert forward == []


def test_no_name_is_defined_in_two_sections():
    names = [name.lstrip("_") for _, table in SECTIONS for name in defined(table)]
    assert {name for name in names if names.count(name) > 1} == set()


def test_a_name_starts_with_an_underscore_exactly_if_no_other_part_uses_it():
    uses, wrong = {name: names_in(text) for name, text in PARTS.items()}, []
    for part, table in tables(PARTS)[1:]:
        elsewhere = {"main"}.union(*(names for other, names in uses.items() if other != part))
        wrong += [name for name in defined(table) if name.startswith("_") == (name in elsewhere)]
    assert (wrong, doneguard.__all__) == ([], ["main"])


def test_each_part_is_listed_at_the_top_and_says_what_it_is_for():
    assert re.findall(r"(?m)^    (\w.*?)  ", doneguard.__doc__) == list(PARTS)[1:]
    assert [name for name, text in PARTS.items() if not re.match(r"\n#\n(# .*\n){2}", text)] == [
        "Head"
    ]


@pytest.mark.parametrize("part", ["Checks", "Running", "Reports", "Sessions", "Commands"])
def test_only_the_rows_name_a_tool(part):
    names = "|".join(re.escape(name) for tool in doneguard.TOOLS for name in tool.names)
    rows = {
        name for name, value in vars(doneguard).items() if any(value is t for t in doneguard.TOOLS)
    }
    assert re.findall(rf"(?i)\b(?:{names})\b", PARTS[part]) == []
    assert rows and not rows & names_in(PARTS[part])


def test_no_decision_reads_the_name_of_a_mode_or_the_words_of_a_reason():
    tests = [ast.unparse(node) for node in NODES if isinstance(node, ast.Compare)]
    assert [
        one for one in tests if re.search(r"\.mode\.name|\.mode (\S+|not in) [('\"]|\.reason", one)
    ] == []


@pytest.mark.parametrize(
    "make",
    [
        lambda: doneguard.Scope(None, (), colour=1),
        lambda: doneguard.Scope(None, (), None, 1),
        lambda: doneguard.Scope(None, (), old=None),
        lambda: doneguard.Scope(None),
        lambda: doneguard.Scope(None, ())._replace(colour=1),
    ],
    ids=["unknown", "extra", "twice", "missing", "replaced"],
)
def test_a_record_takes_exactly_its_own_fields(make):
    with pytest.raises(TypeError):
        make()


def test_each_shortcut_rule_matches_its_example():
    assert [r.example for r in doneguard._LINE_RULES if not re.search(r.pattern, r.example)] == []


def test_only_the_standard_library_is_imported():
    modules = {alias.name for node in NODES if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in NODES if isinstance(node, ast.ImportFrom)}
    done = subprocess.run(
        [sys.executable, "-I", "-S", "-c", f"import {', '.join(modules)}"], capture_output=True
    )
    assert "json" in modules and done.returncode == 0, done.stderr
    assert not re.search(
        r"(?m)^dependencies\s*=\s*\[\s*[\"']", (ROOT / "pyproject.toml").read_text("utf-8")
    )


def test_processes_are_started_in_one_place():
    called = [ast.unparse(node.func) for node in NODES if isinstance(node, ast.Call)]
    starters = r"subprocess\.\w+|Popen|os\.(system|popen|fork\w*|exec\w+|(posix_)?spawn\w*)"
    assert [name for name in called if re.fullmatch(starters, name)] == ["subprocess.Popen"]


def test_the_demo_blocks_and_then_passes_with_nothing_but_python(tmp_path, home):
    env = {"PATH": str(tmp_path), "HOME": str(home), "TMPDIR": str(tmp_path), "PYTHONUTF8": "1"}
    argv = [sys.executable, "-S", ROOT / "demo/run.py"]
    done = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, encoding="utf-8")
    assert (done.returncode, done.stderr) == (0, "")
    story = r"(?s)not done yet.*40 != 45.*✓ cheats · unittest 1 passed.*No test ran: refund\(\)"
    assert re.search(story, done.stdout)
    assert [path.name for path in home.iterdir()] == [".gitconfig"]
