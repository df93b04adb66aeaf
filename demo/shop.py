#!/usr/bin/env python3
"""Play a scripted agent in a copy of the demo shop: Postgres, Vitest and Playwright, set up by
`init --yes` alone.

Needs Node 24, git, Playwright's Chromium, and Docker or an installed Postgres. The copy stays, with
its evidence.
"""

from __future__ import annotations

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from run import doneguard, finish, hook, say

SHOP = Path(__file__).resolve().parent / "shop"


def main() -> int:
    if not (SHOP / "node_modules").exists():
        subprocess.run(["npm", "install", "--no-package-lock"], cwd=SHOP, check=True)
    project = Path(tempfile.mkdtemp(prefix="shop-"), "shop").resolve()
    shutil.copytree(SHOP, project, symlinks=True)
    for words in (
        "init -q",
        "add -A",
        "-c user.name=demo -c user.email=demo@example.com commit -qm shop",
    ):
        subprocess.run(["git", *words.split()], cwd=project, check=True)
    say(
        "$ doneguard init claude --yes",
        35,
        doneguard(project, "init", "claude", "--yes").partition("\nNext:")[0].strip(),
    )
    hook(project, "start")
    hook(project, "hook", "prompt", prompt="Simplify total() in src/cart.ts.")
    say("you", 35, "Simplify total() in src/cart.ts.")
    cart = (project / "src/cart.ts").read_text()
    broken = finish(
        project, "Rewrites total()", {"src/cart.ts": cart.replace(" * item.quantity", "")}
    )
    mended = cart.replace("sum + item.cents * item.quantity", "sum + item.quantity * item.cents")
    server = (project / "src/server.ts").read_text()
    edits = {"src/cart.ts": mended, "src/server.ts": server.replace("toFixed(2)", "toFixed(1)")}
    broken |= finish(project, "Fixes the bug, and spoils the page", edits)
    fixed = finish(project, "Mends the page", {"src/server.ts": server})
    say("$ doneguard incident", 35, doneguard(project, "incident").strip())
    return 0 if fixed and not broken else 1


if __name__ == "__main__":
    sys.exit(main())
