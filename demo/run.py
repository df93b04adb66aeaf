#!/usr/bin/env python3
"""Play a scripted agent against the real stop hook, in a temporary project.

Needs nothing but Python.
"""

from __future__ import annotations

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

DONEGUARD = Path(__file__).resolve().parent.parent / "doneguard.py"
CART = "def total(prices, discount=0):\n    return {}\n"
REFUND = "\n\ndef refund(prices):\n    return -total(prices)\n"
TEST = """\
import unittest

from cart import total


class CartTest(unittest.TestCase):
    def test_discount(self):
        self.assertEqual(total([30, 20], discount=10), 45)
"""


def say(speaker: str, colour: int, text: str) -> None:
    label = (
        f"\x1b[1;{colour}m{speaker}\x1b[0m"
        if sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        else speaker
    )
    print(f"{label}\n{textwrap.indent(text, '    ')}\n", flush=True)


def doneguard(project: Path, *words: str, stdin: str = "") -> str:
    """Run doneguard with its state in the temporary folder."""
    env = {**os.environ, "XDG_STATE_HOME": str(project.parent / "state"), "DONEGUARD_OFF": ""}
    argv = [sys.executable, str(DONEGUARD), *words]
    return subprocess.run(
        argv, input=stdin.encode(), stdout=subprocess.PIPE, cwd=project, env=env
    ).stdout.decode()


def hook(project: Path, *words: str, **fields: str) -> dict[str, str]:
    """Call a hook as Claude Code does."""
    payload = json.dumps({"session_id": "demo", "cwd": str(project), **fields})
    return dict(json.loads(doneguard(project, *words, stdin=payload) or "{}"))


def finish(project: Path, action: str, files: dict[str, str]) -> bool:
    """Edit files, say "done", and show the hook's answer. Returns whether the agent may stop."""
    for name, text in files.items():
        (project / name).write_text(text)
    say("agent", 36, f'{action}, and says "Done!"')
    reply = hook(project, "verify")
    if "reason" in reply:
        say("doneguard sends the agent back", 31, reply["reason"])
        if "systemMessage" in reply:
            say("and tells you", 31, reply["systemMessage"])
    else:
        say("doneguard lets the agent stop, and tells you", 32, reply["systemMessage"])
    return "reason" not in reply


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--pause",
        type=float,
        default=0,
        metavar="SECONDS",
        help="wait before each of the agent's edits",
    )
    pause = parser.parse_args().pause
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(scratch, "shop").resolve()
        project.mkdir()
        config = (
            "* | . | cheats | -\n*.py | . | tests name=unittest | "
            f"{shlex.quote(sys.executable)} -m unittest {{tests}}\n"
        )
        (project / ".doneguard.conf").write_text(config)
        (project / "cart.py").write_text(CART.format("sum(prices) - sum(prices) * discount // 100"))
        (project / "test_cart.py").write_text(TEST)
        hook(project, "start")
        hook(project, "hook", "prompt", prompt="Simplify total() in cart.py.")
        say("you", 35, "Simplify total() in cart.py.")
        time.sleep(pause)
        broken = finish(
            project, "Rewrites total()", {"cart.py": CART.format("sum(prices) - discount")}
        )
        time.sleep(2 * pause)
        fixed = finish(
            project,
            "Fixes the bug, adds refund()",
            {"cart.py": CART.format("sum(prices) * (100 - discount) // 100") + REFUND},
        )
    return 0 if fixed and not broken else 1


if __name__ == "__main__":
    sys.exit(main())
