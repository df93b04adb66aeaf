"""Random histories, played against a model that knows who wrote each broken line.

No broken line of the agent's is let go unsent, and nobody else's is sent as a new failure.
SEQUENCES=FIRST:LAST picks the seeds, both included. A failure prints a script that replays it.
"""

import json
import os
import random
import re
import shlex
import subprocess
import sys
from collections import Counter

import pytest

FIRST, LAST = map(int, os.environ.get("SEQUENCES", "1:5").split(":"))
FILES = ("a.txt", "b.txt", "c.txt", "new.txt")
SIDES = ("side1", "side2")

# `put FILE N TEXT` adds a line. `settle [TEXT]` keeps both sides of each conflict, adds TEXT to the
# first, and finishes what git had begun. Both note the file in $EDITED.
TOOLS = r"""
export GIT_EDITOR=true
put() {
  touch $1; echo $1 >> "${EDITED:-/dev/null}"
  text=$(awk -v n=$2 -v t="$3" 'NR == n {print t} {print} END {if (NR < n) print t}' $1)
  echo "$text" > $1
}
save() { git add -A; git commit -qm "$@"; }
settle() {
  extra=$1; dir=$(git rev-parse --git-dir)
  for round in 1 2 3 4 5 6 7 8 9; do
    for file in $(git diff --name-only --diff-filter=U); do
      text=$(awk '!/^[<=>]/ && !seen[$0]++' $file); echo "$text" > $file
      [ -z "$extra" ] || echo "$extra" >> $file
      extra=; git add $file; echo $file >> "${EDITED:-/dev/null}"
    done
    if [ -d $dir/rebase-merge ]; then git rebase --continue
    elif git rev-parse -q --verify MERGE_HEAD || git rev-parse -q --verify CHERRY_PICK_HEAD
    then git commit -q --no-edit --allow-empty
    else break; fi
  done
}
"""
SETUP = r"""
git init -q --template= project; cd project
git config maintenance.auto false
echo '*.txt | . | files name=lint | awk -f lint.awk' > .doneguard.conf
echo '/BAD/ {print FILENAME ":" FNR ": " $0; found = 1} END {exit found}' > lint.awk
for name in a b c; do printf "$name%s\n" 1 2 3 4 5 6 7 8 > $name.txt; done
save first
git clone -q --template= --bare . ../origin; git clone -q --template= ../origin ../clone
git remote add origin ../origin; git fetch -q; git branch -qu origin/main
"""
ROLES = {
    "person": 'export GIT_AUTHOR_DATE="$EARLIER" GIT_COMMITTER_DATE="$EARLIER"',
    # Commits count whole seconds, and none crosses to another machine and is built on within one.
    "colleague": "for as in AUTHOR COMMITTER; do export GIT_${as}_NAME=Kim "
    'GIT_${as}_EMAIL=kim@example.com GIT_${as}_DATE="$(($(date +%s) - 1)) +0000"; done',
    "agent": 'EDITED="$TOP/edited"',
}
PRELUDE = "\n".join(
    [
        'TOP=$PWD; EARLIER="$(($(date +%s) - 600)) +0000"' + TOOLS,
        *(f'{who}() ( cd "$1" || exit; {role}; eval "$2" )' for who, role in ROLES.items()),
        r"""hook() ( cd $1; shift; echo '{"session_id": "s", "prompt": "Go."}' | doneguard $* )""",
    ]
)
# Starting Python would be most of a sequence's cost, so each hook is a fork of one process. The
# linter needs no baseline, so the process that takes them is left out.
HOOKS = """
import json, os, sys, doneguard
doneguard.start_detached = lambda *words: None
for request in sys.stdin:
    folder, words = json.loads(request)
    source, sink = os.pipe()
    os.write(sink, json.dumps({"session_id": "s", "prompt": "Go.", "cwd": folder}).encode())
    os.close(sink)
    if not os.fork():
        os.dup2(source, 0)
        os.chdir(folder)
        os._exit(doneguard.main(words))
    os.close(source)
    print("exit", os.wait()[1], flush=True)
"""


class Author:
    """Makes up the steps of one seed, as (who, folder, script). Git may refuse any of them."""

    def __init__(self, seed):
        self.random, self.count = random.Random(seed), 0
        self.branches, self.remotes, self.sides = ["main"], ["origin/main"], []
        self.has_namesake = seed % 4 == 0  # the colleague is the person, on another machine

    def pick(self, *choices):
        return self.random.choice(choices)

    def name(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def line(self, who):
        return self.name(f"{self.pick('BAD', 'BAD', 'fine')}-{who}-")

    def edit(self, who):
        return f"put {self.pick(*FILES)} {self.pick(1, 3, 5, 7, 99)} {self.line(who)}"

    def commit(self, who):
        return f"{self.edit(who)}; save {self.name(who)}"

    def branch(self):
        self.branches.append(self.name("topic"))
        return self.branches[-1]

    def person(self):
        kind = self.pick("commit", "commit", "branch", "branch", "draft", "draft", "stash")
        if kind == "branch":
            back = self.pick("; git switch -q main", "")
            script = f"git switch -qc {self.branch()}; {self.commit('person')}{back}"
        elif kind == "commit":
            script = self.commit("person")
        else:
            script = self.edit("person") + ("; git stash -qu" if kind == "stash" else "")
        return "person", "project", script

    def colleague(self):
        has_request = self.remotes[-1] != "origin/main"
        kind, target = self.pick("main", "main", "branch", *["take"] * 2 * has_request), "main"
        work = self.commit("colleague")
        if kind == "branch":
            target = self.name("theirs")
            self.remotes.append(f"origin/{target}")
        elif kind == "take":
            how = self.pick("--squash", "--no-ff")
            work = f"git merge -q {how} {self.remotes[-1]}; settle; save taken; {work}"
        begin = "unset GIT_AUTHOR_EMAIL GIT_COMMITTER_EMAIL; " * self.has_namesake
        begin += "git fetch -q; git switch -qd origin/main"
        return "colleague", "clone", f"{begin}; {work}; git push -q origin @:refs/heads/{target}"

    def agent(self):
        kinds = {"edit": 5, "commit": 6, "amend": 2, "branch": 3, "aside": 2, "switch": 4}
        kinds |= {"merge": 3, "squash": 2, "pick": 2, "rebase": 2, "reset": 3, "stash": 2}
        kinds |= {"pop": 2, "pull": 4, "push": 2, "tree": 2, "remove": 1}
        [kind] = self.random.choices(list(kinds), list(kinds.values()))
        folder = self.pick("project", "project", *self.sides)
        other = self.pick(*self.branches, self.branches[-1], *self.remotes)
        script = self.arrival(kind, other) or self.local(kind, other)
        return "agent", folder, "git fetch -q; " * (" origin/" in script) + script

    def arrival(self, kind, other):
        """A step that can end in a conflict."""
        commands = {
            "merge": [f"merge -q {other}", f"merge -q --no-ff {other}"],
            "squash": [f"merge -q --squash {other}"],
            "pick": [f"cherry-pick {other}", f"cherry-pick -n {other}"],
            "rebase": [f"rebase -q {other}", f"rebase -q --autostash {other}"],
            "pull": [f"pull -q {how} origin main" for how in ("--no-rebase", "-r --autostash")],
            "pop": ["stash pop -q", "stash apply -q"],
        }
        if kind not in commands:
            return ""
        extra = self.pick("", f" {self.line('agent')}")
        ending = self.pick("", f"; save {self.name('squash')}") if kind == "squash" else ""
        return f"git {self.pick(*commands[kind])}; settle{extra}{ending}"

    def local(self, kind, other):
        if kind == "edit":
            return self.edit("agent")
        if kind in ("commit", "amend"):
            return self.commit("agent") + " --amend" * (kind == "amend")
        if kind == "branch":
            return f"git switch -qc {self.branch()} {self.pick('@', other)}"
        if kind == "aside":
            return f"git switch -qc {self.branch()}; {self.commit('agent')}; git switch -q -"
        if kind == "switch":
            return f"git checkout -q {other}"
        if kind == "reset":
            back = (f"--{how} @~" for how in ("soft", "mixed", "hard"))
            how = self.pick(*back, "--hard", *[f"--hard {other}"] * 2)
            # To throw the person's edit away is to change its file.
            discards = 'git status -s | cut -c4- >> "$EDITED"; ' if "--hard" in how else ""
            return f"{discards}git reset -q {how}"
        if kind == "stash":
            return f"git stash {self.pick('-q', '-qu')}"
        if kind == "push":
            target = self.pick("main", self.name("mine"))
            self.remotes.append(f"origin/{target}")
            return f"git push -q origin @:refs/heads/{target}"
        side = self.pick(*SIDES)
        if kind == "remove" and self.sides:
            return f"git worktree remove --force ../{self.sides.pop()}"
        self.sides.append(side)
        made = f"git worktree add -q ../{side} -b {self.branch()} {self.pick('@', other)}"
        return f"{made} && cd ../{side} && {{ {self.commit('agent')}; }}"

    def steps(self):
        steps = [self.person() for _ in range(self.pick(0, 1, 2, 3))]
        steps += [self.colleague(), ("hook", "project", "start")]
        for _ in range(self.pick(2, 3, 3)):
            steps.append(("hook", "project", "hook prompt"))
            for _ in range(self.pick(1, 2, 3, 4, 5)):
                steps.append(self.pick(*[self.agent] * 6, self.colleague)())
            answer = self.pick("mend", "mend", "mend and commit", "mend and commit", "leave")
            steps.append(("stop", self.pick("project", "project", *self.sides), answer))
        return steps


class Game:
    """Plays steps in an empty folder, and holds each stop to the two promises."""

    def __init__(self, top, hooks):
        self.top, self.hooks = top, hooks
        self.log, self.waiting = [], []
        self.entered = {"project"}  # the work trees that a hook has come from
        self.sent, self.reminded = set(), set()

    def do(self, who, folder, script):
        if "save taken" in script:
            self.waiting.append("sleep 2")
        self.waiting.append(f"{who} {folder} {shlex.quote(script)}")

    def flush(self):
        if self.waiting:
            script = "\n".join([PRELUDE, *self.waiting])
            subprocess.run(["sh", "-c", script], cwd=self.top, capture_output=True, input=b"")
        self.log += self.waiting
        self.waiting = []

    def hook(self, folder, command):
        self.flush()
        self.log.append(f"hook {folder} {command}")
        print(json.dumps([str(self.top / folder), command.split()]), file=self.hooks.stdin)
        self.hooks.stdin.flush()
        reply = {}
        while not (line := self.hooks.stdout.readline()).startswith("exit"):
            reply = json.loads(line)
        said = reply.get("reason") or reply.get("systemMessage", "")
        self.log += [f"#   {text}" for text in said.splitlines() if text]
        assert line == "exit 0\n" and "internal error" not in said, "crash"
        return reply

    def broken(self):
        """Each broken line in the session's work trees, as (folder, file, text)."""
        paths = (self.top / folder / name for folder in sorted(self.entered) for name in FILES)
        return [
            (path.parent.name, path.name, text)
            for path in paths
            if path.exists()
            for text in re.findall(r"BAD-\w+-\d+", path.read_text())
        ]

    def judge_block(self, reason):
        edited = (self.top / "edited").read_text().split()
        # Git can merge one line in twice, and the second copy has no clear author.
        doubled = {text for (_, _, text), count in Counter(self.broken()).items() if count > 1}
        assert "BAD-" in reason, "a block without a broken line"
        for section in reason.split("✗ ")[1:]:
            found = re.findall(r"(\w+\.txt):\d+: (BAD-\w+-\d+)", section)
            if "already failing" not in section:
                for _, text in found:
                    assert "-agent-" in text or text in doubled, f"false blame: {text}"
                    self.sent.add(text)
                continue
            for name, text in found:
                assert name in edited or "-agent-" in text, f"false blame, as old: {text}"
            # A message may repeat an old line beside one that has not been sent yet.
            tree = re.search(r"These checks ran in .*/(\w+)", section)
            lines = {(tree[1] if tree else "project", *line) for line in found}
            assert doubled or not lines <= self.reminded, f"false blame, twice: {found}"
            self.reminded |= lines

    def stop(self, folder, answer):
        self.flush()
        folder = folder if (self.top / folder).exists() else "project"
        self.entered.add(folder)
        for _ in range(8):
            reply = self.hook(folder, "verify")
            mine = [line for line in self.broken() if "-agent-" in line[2]]
            if "decision" not in reply:
                unsent = [text for _, _, text in mine if text not in self.sent]
                assert not unsent, f"false done: {unsent[0]}"
                return
            self.judge_block(reply["reason"])
            for tree, name, text in mine:
                if answer != "leave" and text in self.sent:
                    mend = f'text=$(grep -vx {text} {name}); echo "$text" > {name}'
                    self.do("agent", tree, mend + "; save mend" * ("commit" in answer))
        raise AssertionError("the agent is trapped")

    def play(self, steps):
        self.do("person", ".", "touch edited; " + "; ".join(SETUP.strip().splitlines()))
        for who, folder, script in steps:
            if who == "hook":
                self.hook(folder, script)
            elif who == "stop":
                self.stop(folder, script)
            else:
                self.do(who, folder, script)


def fault_in(steps, top, program):
    """What went wrong in these steps, with the script that replays them; or None."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen([sys.executable, "-c", HOOKS], cwd=program, **pipes) as hooks:
        game = Game(top, hooks)
        try:
            game.play(steps)
        except AssertionError as error:
            return str(error).splitlines()[0], "\n".join(game.log)
    return None


# Seeds that have each shown a fault of another kind.
TELLING = (193, 1275, 2484, 2596, 3163, 4368)


@pytest.mark.parametrize("seed", sorted({*range(FIRST, LAST + 1), *TELLING}))
def test_no_false_done_and_no_false_blame(folder, bin_folder, seed):
    if fault := fault_in(Author(seed).steps(), folder.root, bin_folder):
        replay = f"Run this with sh in an empty folder:\n\n{PRELUDE}\n{fault[1]}"
        pytest.fail(f"SEQUENCES={seed}:{seed}: {fault[0]}\n{replay}", pytrace=False)
