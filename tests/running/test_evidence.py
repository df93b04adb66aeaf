"""The `e2e` mode: what a browser run keeps and leaves behind, and the scene of the demo shop."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from conftest import ROOT, Project, unavailable, wait_for

needs = pytest.mark.needs
playwright = needs("npm:@playwright/test")

CONFIG = ".doneguard.conf"
E2E = "* | . | e2e | npx --no -- playwright test\n"
IMPORT = 'import { test, expect } from "@playwright/test"\n'
SERVER = (
    'require("node:http").createServer((_, reply) => reply.end("own")).listen(process.env.PORT, '
    '"127.0.0.1")'
)
PNG = b"\x89PNG"
BROWSERS = Path(os.environ.get("PLAYWRIGHT_BROWSERS_PATH", Path.home() / ".cache/ms-playwright"))


@pytest.fixture(autouse=True)
def port(tmp_path, monkeypatch):
    """A free port in $PORT. The machine's Docker engine is out of reach."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        number = listener.getsockname()[1]
    monkeypatch.setenv("PORT", str(number))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine")
    return number


@pytest.fixture
def browser(request, monkeypatch):
    if not list(BROWSERS.glob("chromium*")):
        unavailable(request.config, "needs Playwright's Chromium; .ci/install brings it")
    monkeypatch.setenv("PLAYWRIGHT_BROWSERS_PATH", str(BROWSERS))


@pytest.fixture
def site(repo):
    """A project with Playwright and a web server, and no tests yet."""
    server = (
        '{ command: "node server.cjs", url: `http://127.0.0.1:${process.env.PORT}`, '
        "reuseExistingServer: true }"
    )
    files = {
        CONFIG: E2E,
        "server.cjs": SERVER,
        "playwright.config.ts": f"export default {{ webServer: {server} }}",
    }
    return repo.with_node_modules().write(files)


def runs(project):
    return sorted((project.root / ".doneguard/evidence").iterdir())


def wrappers(project):
    return [path.name for path in project.root.glob(".doneguard.playwright*")]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


# --- The demo shop ---


@pytest.fixture
def short_temp():
    """Chromium puts a socket in $TMPDIR, and pytest's folders are too deep for a socket's path."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder).resolve()


@needs("node", "psql")
def test_the_shop_scene_sends_back_both_failures_with_a_screenshot(
    request, browser, short_temp, port
):
    if not (ROOT / "demo/shop/node_modules").exists():
        unavailable(request.config, "needs the packages of demo/shop; .ci/install brings them")
    with socket.create_server(("127.0.0.1", 0)) as decoy:
        real = f"postgres://me:pw@127.0.0.1:{decoy.getsockname()[1]}/shop"
        env = {**os.environ, "TMPDIR": str(short_temp), "DATABASE_URL": real}
        done = subprocess.run(
            [sys.executable, "-B", ROOT / "demo/shop.py"], env=env, capture_output=True, text=True
        )
        decoy.setblocking(False)
        with pytest.raises(BlockingIOError):
            decoy.accept()
    assert done.returncode == 0, done.stdout + done.stderr
    _, first, blocked, allowed = re.split("sends the agent back|lets the agent stop", done.stdout)
    assert "✗ vitest" in first and "expected 1650 to be 2850" in first
    assert "✗ playwright" in blocked and '"$28.5"' in blocked
    assert Path(re.search("Screenshot: (.*)", blocked)[1]).read_bytes().startswith(PNG)
    assert "$28.5" in Path(re.search("Page snapshot: (.*)", blocked)[1]).read_text()
    server = r"\(postgres [\d.]+\)"
    tests = "vitest 1 passed · playwright 1 passed"
    assert re.search(rf"✓ cheats · tsc · postgres {server} · migrate {server} · {tests}", allowed)
    shop = Project(next(short_temp.glob("shop-*/shop")))
    assert "npm run -s db:migrate && npm run -s db:seed" in shop.read(CONFIG)
    failed, passed = runs(shop)
    for said, run in ((blocked, failed), (allowed, passed)):
        assert (
            f"npx playwright show-report {run}/report" in said
            and (run / "report/index.html").exists()
        )
    assert {path.suffix for path in failed.glob("results/*/*")} == {".png", ".webm", ".zip", ".md"}
    assert {path.suffix for path in passed.glob("results/*/*")} == {".png", ".webm"}
    assert shop.sh("git status --short").split() == ["M", "src/cart.ts", "??", CONFIG]
    assert not wrappers(shop) and not listens(port)


# --- The wrapper ---

OWN_SETTINGS = """{
  timeout: 54321,
  use: { locale: "de-DE", video: { mode: "off", size: { width: 320, height: 200 } } },
  projects: [{ name: "own", outputDir: "out", \
use: { colorScheme: "dark", screenshot: "off", trace: "off" } }],
}"""
# It opens no page, so it needs no browser.
SHOW_SETTINGS = """
test("settings", ({ locale, colorScheme, screenshot, video, trace }, { timeout, project }) => {
  const settings = \
{ locale, colorScheme, screenshot, video, trace, timeout, output: project.outputDir }
  console.log("SETTINGS", JSON.stringify(settings))
})
"""


@playwright
@pytest.mark.parametrize(
    "name, kind, exports, option",
    [
        ("playwright.config.ts", "commonjs", "export default", ""),
        ("playwright.config.js", "module", "export default", ""),
        ("playwright.config.js", "commonjs", "module.exports =", " --reporter=dot"),
        ("playwright.config.cjs", "module", "module.exports =", ""),
        ("e2e/own.config.mjs", "commonjs", "export default", " -c e2e/own.config.mjs"),
    ],
)
def test_the_wrapper_adds_the_evidence_and_keeps_the_projects_settings(
    repo, name, kind, exports, option
):
    files = {"package.json": json.dumps({"type": kind}), name: f"{exports} {OWN_SETTINGS}"}
    repo.with_node_modules().commit(
        {**files, "e2e/a.spec.js": IMPORT + SHOW_SETTINGS, CONFIG: E2E.strip() + option}
    )
    result = repo.check("--all")["playwright"]
    assert result["status"] == "passed", result
    (run,) = runs(repo)
    assert json.loads(re.search("SETTINGS (.*)", result["output"])[1]) == {
        "locale": "de-DE",
        "colorScheme": "dark",
        "timeout": 54321,
        "screenshot": "on",
        "video": {"mode": "on", "size": {"width": 320, "height": 200}},
        "trace": "retain-on-failure",
        "output": str(run / "results"),
    }
    assert (run / "report/index.html").exists() and repo.sh("git status --short") == ""


@playwright
def test_the_wrapper_keeps_the_base_url_that_comes_from_the_servers_port(site, port):
    settings = f'export default {{ webServer: {{ command: "node server.cjs", port: {port} }} }}'
    spec = f'test("base", ({{ baseURL }}) => expect(baseURL).toBe("http://localhost:{port}"))'
    result = site.write({"playwright.config.ts": settings, "a.spec.ts": IMPORT + spec}).check()
    assert result["verdict"] == "pass", result


HANGS = """import { writeFileSync } from "node:fs"
test("hangs", async () => { test.setTimeout(0); writeFileSync("../up", ""); \
await new Promise(() => {}) })
"""


@playwright
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill-9"])
def test_no_wrapper_or_web_server_is_left_after_a_signal(site, port, ending):
    site.commit({"a.spec.ts": IMPORT + HANGS})
    with subprocess.Popen(["doneguard", "check", "--all"], cwd=site.root) as process:
        try:
            wait_for((site.root / "../up").exists)
            assert wrappers(site) == [".doneguard.playwright.config.ts"] and listens(port)
            assert site.check()["files"] == [], "the wrapper is no change"
        finally:
            process.send_signal(ending)
    if ending == signal.SIGKILL:
        wait_for(lambda: not wrappers(site) and not listens(port))
    assert not wrappers(site) and not listens(port)


@playwright
def test_no_wrapper_or_web_server_is_left_after_a_timeout(site, port):
    site.commit({"a.spec.ts": IMPORT + HANGS, CONFIG: E2E.replace("e2e", "e2e timeout=4")})
    result = site.write({"a.spec.ts": f"// Still slow.\n{IMPORT}{HANGS}"}).check()
    assert (
        result["playwright"]["status"] == "skipped"
        and "timed out" in result["playwright"]["reason"]
    )
    assert not wrappers(site) and not listens(port)


# --- Dev servers and browsers ---


class DevServer(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"dev")


@pytest.fixture
def dev_server(port):
    with HTTPServer(("127.0.0.1", port), DevServer) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield
        server.shutdown()


WHO_SERVES = """
test("who", async () => {
  const reply = await fetch(`http://127.0.0.1:${process.env.PORT}`)
  console.log(`served by ${await reply.text()}, CI=${process.env.CI}`)
})
"""


@playwright
def test_without_a_database_the_dev_server_is_reused(site, dev_server, port):
    result = site.write({"a.spec.ts": IMPORT + WHO_SERVES}).check(env={"CI": "true"})
    assert (
        result["verdict"] == "pass"
        and "served by dev, CI=undefined" in result["playwright"]["output"]
    )
    assert listens(port)


@playwright
@needs("redis-server")
def test_with_a_database_a_dev_server_on_the_port_is_a_skip(site, dev_server, port):
    result = site.write(
        {"a.spec.ts": IMPORT + WHO_SERVES, CONFIG: "* | . | redis | -\n" + E2E}
    ).check()
    assert (result["playwright"]["status"], result["code"]) == ("skipped", 0)
    assert f"a dev server holds http://127.0.0.1:{port}" in result["playwright"]["reason"]
    assert listens(port) and not wrappers(site)


@needs("redis-server")
def test_with_a_database_ci_is_set(repo):
    result = repo.write(
        {CONFIG: "* | . | redis | -\n* | . | e2e name=browser | echo CI=$CI\n"}
    ).check()
    assert result["browser"]["output"] == "CI=true"


@playwright
def test_a_missing_browser_is_a_skip_that_names_the_install_command(site, tmp_path):
    site.write(
        {
            "a.spec.ts": IMPORT + 'test("page", async ({ page }) => {})',
            "playwright.config.ts": "export default {}",
        }
    )
    result = site.check(env={"PLAYWRIGHT_BROWSERS_PATH": str(tmp_path / "none")})
    assert (result["playwright"]["status"], result["verdict"]) == ("skipped", "inconclusive")
    assert "`npx playwright install`" in result["playwright"]["reason"] and not wrappers(site)


def test_for_pytest_the_install_command_is_the_one_beside_it(repo):
    said = "BrowserType.launch: Executable doesn't exist at /browsers/chrome"
    repo.write({"test_page.py": f"def test_page():\n    raise OSError({said!r})\n"})
    result = repo.write(
        {CONFIG: f"* | . | e2e name=browser | PYTHONPATH=. {sys.executable} -m pytest\n"}
    ).check()
    assert f"`{sys.executable} -m playwright install`" in result["browser"]["reason"]


# --- Any other runner ---

SHOOTS = "* | . | e2e name=browser | echo picture >{evidence}/page.png; ! grep BAD a.txt\n"


@pytest.mark.parametrize("target", ["{evidence}/a.png", '"{evidence}/a.png"', "'{evidence}/a.png'"])
def test_the_evidence_folder_arrives_as_one_word(tmp_path, target):
    project = Project(tmp_path.resolve() / "it's a $shop")
    project.write({CONFIG: f"* | . | e2e | touch {target}\n"}).sh("git init -q")
    assert project.check()["verdict"] == "pass"
    assert [path.name for path in runs(project)[0].iterdir()] == ["a.png"]


def test_the_agent_gets_another_runners_pictures_and_the_person_their_folder(repo):
    repo.commit({CONFIG: SHOOTS, "a.txt": "fine\n"}).start()
    reason = repo.write({"a.txt": "BAD\n"}).blocked()
    assert "BAD" in reason and f"Screenshot: {runs(repo)[0]}/page.png" in reason
    note = repo.write({"a.txt": "good\n"}).allowed()
    assert f"Evidence: {runs(repo)[1]}" in note


def test_the_last_ten_runs_are_kept(repo):
    older = [f"200001{day:02}T000000.000000Z" for day in range(1, 13)]
    repo.write({f".doneguard/evidence/{name}/page.png": "" for name in older})
    repo.write({CONFIG: SHOOTS, "a.txt": ""}).check()
    *kept, newest = runs(repo)
    assert [run.name for run in kept] == older[-9:] and (
        newest / "page.png"
    ).read_text() == "picture\n"


def test_runs_without_evidence_push_no_evidence_out(repo):
    repo.write(
        {f".doneguard/evidence/200001{day:02}T000000.000000Z/page.png": "" for day in range(1, 11)}
    )
    before = runs(repo)
    result = repo.write(
        {CONFIG: "* | . | e2e name=a | no-such-runner\n* | . | e2e name=b | true\n"}
    ).check()
    assert (result["a"]["status"], result["b"]["status"]) == ("skipped", "passed")
    assert runs(repo) == before


def test_the_folder_ignores_itself_until_the_user_deletes_that_file(repo):
    repo.commit({CONFIG: SHOOTS, "a.txt": "fine\n"}).start()
    repo.write({"a.txt": "one\n"}).allowed()
    assert repo.sh("git status --short") == " M a.txt\n"
    repo.write({".doneguard/.gitignore": None, "a.txt": "two\n"}).allowed()
    assert len(runs(repo)) == 2 and not (repo.root / ".doneguard/.gitignore").exists()
    assert repo.allowed() == "" and repo.check()["files"] == ["a.txt"], "evidence is no change"


# --- init ---


def init(project, files):
    """What `init` says, and the commands of the lines that it writes, by mode."""
    done = project.write(files).run("init", "claude")
    assert done.returncode == 0, done.stderr
    rows = [
        row.split("|", 3) for row in project.read(CONFIG).splitlines() if row[:1] not in ("", "#")
    ]
    return done.stdout, {mode.split()[0]: command.strip() for _, _, mode, command in rows}


VITEST = {"package.json": '{"devDependencies": {"vitest": "*"}}'}
PYTEST_PLAYWRIGHT = {
    "requirements.txt": "pytest-playwright\n",
    "app.py": "",
    "tests/e2e/test_page.py": "import app\n",
}


def test_init_writes_playwright_last_if_it_has_a_web_server(repo):
    _, lines = init(repo, {**VITEST, "playwright.config.ts": "export default { webServer: {} }"})
    assert list(lines.items())[-1] == ("e2e", "npx --no -- playwright test")


@pytest.mark.parametrize(
    "name, advice",
    [
        ("playwright.config.ts", "no webServer"),
        ("cypress.config.ts", "screenshotsFolder={evidence}"),
    ],
)
def test_init_only_advises_where_it_cannot_tell_how_the_app_starts(repo, name, advice):
    said, lines = init(repo, {**VITEST, name: "export default {}"})
    assert advice in said and "e2e" not in lines


def test_init_keeps_pytests_browser_tests_apart_from_the_others(repo):
    _, lines = init(repo, {**PYTEST_PLAYWRIGHT, "tests/test_a.py": "def test_a(): ...\n"})
    assert "--ignore=tests/e2e" in lines["tests"]
    assert lines["e2e"].endswith(
        " tests/e2e -q --tb=short --screenshot on --video on --tracing retain-on-failure "
        "--output {evidence}/results"
    )


def test_init_serves_a_project_with_only_browser_tests(repo):
    _, lines = init(repo, PYTEST_PLAYWRIGHT)
    assert "tests" not in lines and lines["e2e"].startswith("PYTHONPATH=. pytest ")
