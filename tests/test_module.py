"""The shape of doneguard.py, and the demo."""

import ast
import re
import subprocess
import symtable
import sys

from conftest import ROOT

SOURCE = (ROOT / "doneguard.py").read_text("utf-8")
NODES = list(ast.walk(ast.parse(SOURCE, feature_version=(3, 9))))
PARTS = ["Head", *re.split(r"(?m)^# --- (.+) ---$", SOURCE)]
SECTIONS = [(name, symtable.symtable(text, name, "exec")) for name, text in zip(PARTS[::2], PARTS[1::2])]


def defined(table):
    names = (one.get_name() for one in table.get_symbols() if one.is_assigned() or one.is_imported())
    return {name for name in names if name.isidentifier() and not name.startswith("__")}


def used(table):
    outer = (one for one in table.get_symbols() if one.is_global() or table.get_name() == "top")
    return {one.get_name() for one in outer if one.is_referenced()}.union(*map(used, table.get_children()))


def test_a_section_uses_only_earlier_sections():
    assert (SECTIONS[1][0], SECTIONS[-1][0]) == ("Errors", "Main") and "UserError" in used(dict(SECTIONS)["Config"])
    forward = [
        f"{name} uses {symbol} from {later}"
        for place, (name, table) in enumerate(SECTIONS)
        for later, other in SECTIONS[place + 1 :]
        for symbol in sorted(used(table) & defined(other))
    ]
    assert forward == []


def test_no_name_is_defined_in_two_sections():
    names = [name for _, table in SECTIONS for name in defined(table)]
    assert {name for name in names if names.count(name) > 1} == set()


def test_only_the_standard_library_is_imported():
    modules = {alias.name for node in NODES if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in NODES if isinstance(node, ast.ImportFrom)}
    done = subprocess.run([sys.executable, "-I", "-S", "-c", f"import {', '.join(modules)}"], capture_output=True)
    assert "json" in modules and done.returncode == 0, done.stderr
    assert not re.search(r"(?m)^dependencies\s*=\s*\[\s*[\"']", (ROOT / "pyproject.toml").read_text("utf-8"))


def test_processes_are_started_in_one_place():
    called = [ast.unparse(node.func) for node in NODES if isinstance(node, ast.Call)]
    starters = r"subprocess\.\w+|Popen|os\.(system|popen|fork\w*|exec\w+|(posix_)?spawn\w*)"
    assert [name for name in called if re.fullmatch(starters, name)] == ["subprocess.Popen"]


def test_the_demo_blocks_and_then_passes_with_nothing_but_python(tmp_path, home):
    env = {"PATH": str(tmp_path), "HOME": str(home), "TMPDIR": str(tmp_path), "PYTHONUTF8": "1"}
    argv = [sys.executable, "-S", ROOT / "demo/run.py"]
    done = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, encoding="utf-8")
    assert (done.returncode, done.stderr) == (0, "")
    assert re.search(r"(?s)not done yet.*40 != 45.*doneguard: ✓ unittest", done.stdout)
    assert [path.name for path in home.iterdir()] == [".gitconfig"]
