"""A step is placed by what its whole job gives it, and by what that job is for."""

import pytest
from test_own_checks import CI, commands, init, lines, not_run, package, questions, workflow

pytestmark = pytest.mark.usefixtures("bare_path")

OTHER = ".github/workflows/other.yml"
VITE = {"devDependencies": {"vite": "5"}}


@pytest.mark.parametrize(("file", "copy"), [({}, True), ({"DB_DATABASE": ":memory:"}, False)])
def test_tests_on_the_usual_sqlite_file_run_in_a_copy(repo, file, copy):
    ci = workflow("php artisan test", env={"DB_CONNECTION": "sqlite", **file})
    init(repo.write({CI: ci}))
    assert [line.copy for line in lines(repo)] == [copy]


def test_a_key_of_a_matrix_chooses_no_database(repo):
    services = {"db": {"image": "mariadb:${{ matrix.mariadb-version }}"}}
    strategy = {"matrix": {"mariadb-version": ["11.7"]}}
    init(repo.write({CI: workflow("php artisan test", services=services, strategy=strategy)}))
    assert lines(repo)[0].image == "mariadb:11.7"


def test_a_host_that_is_led_to_our_server_brings_its_port(repo):
    ci = workflow("pytest", services={"db": {"image": "mysql:8"}}, env={"APP_MYSQL_HOST": "db"})
    init(repo.write({CI: ci, "app/settings.py": "PORT = env('APP_MYSQL_PORT', 3306)\n"}))
    assert 'APP_MYSQL_PORT="$MYSQL_PORT"' in commands(repo)[-1]


def test_a_job_whose_steps_are_all_known_adds_no_server(repo):
    steps, files = ("npm run build", "mix test"), {"package.json": package({"build": "tsup"})}
    second = workflow(*steps, services={"db": {"image": "postgres:16"}})
    init(repo.write({**files, CI: workflow(*steps), OTHER: second}))
    assert not any(line.is_database for line in lines(repo))


FROM_CI = {"run": 'if [ -n "$(git diff "$BASE")" ]; then ./lint; fi'}
NOT_ASKED = {
    "it rewrites sources": ("node list-tests.js", "git commit -am list && git push"),
    "it only prepares": ("depot configure-docker", "docker compose up -d --build", "./e2e.py"),
    "only CI has (BASE)": ({**FROM_CI, "env": {"BASE": "${{ steps.base.outputs.ref }}"}},),
}


@pytest.mark.parametrize("why", NOT_ASKED)
def test_a_step_that_can_check_nothing_here_is_no_question(repo, why):
    init(repo.write({CI: workflow("pytest"), OTHER: workflow(*NOT_ASKED[why])}))
    assert questions(repo) == [] and why in not_run(repo)[0]


def test_tests_of_an_image_that_ci_builds_are_a_question(repo):
    build = {"uses": "docker/build-push-action@v7", "with": {"load": True}}
    init(repo.write({CI: workflow(build, "npx vitest run e2e")}))
    assert lines(repo) == [] and "vitest" in questions(repo)[0].command


@pytest.mark.parametrize(
    "step", ["if [ ! -f index.html ]; then exit 1; fi", "esbuild db/migrate.ts --outfile=m.js"]
)
def test_a_step_that_can_fail_is_not_passed_over(repo, step):
    assert "1 of 2 CI steps" in init(repo.write({CI: workflow("pytest", step)}))


def test_of_the_steps_in_containers_only_those_that_may_check_are_counted(repo):
    ci = workflow("pytest", "docker compose run web ./test", "docker pull test-server")
    assert "1 of 2 CI steps" in init(repo.write({CI: ci}))


@pytest.mark.parametrize(
    "step", ["./spec -o out.json", "for a in b; do ./spec >c; done", "rm a; ./lint"]
)
def test_a_question_that_writes_runs_in_a_copy(repo, step):
    init(repo.write({CI: workflow("make check"), "Makefile": f"check:\n\t{step}\n"}))
    assert [line.copy for line in questions(repo)] == [True]


def test_a_question_runs_all_the_shards(repo):
    strategy = {"matrix": {"shard": ["1/2", "2/2"]}}
    ci = workflow("./test --shard=${{ matrix.shard }}", strategy=strategy)
    init(repo.write({CI: ci, "test": "#!/usr/bin/env python3\n"}))
    assert [line.command for line in questions(repo)] == ["./test"]


def test_a_check_of_two_workflows_starts_for_the_paths_of_both(repo):
    def for_paths(*paths):
        return workflow("mypy .", on={"pull_request": {"paths": list(paths)}})

    init(repo.write({CI: for_paths("api/**", "!api/dist/**"), OTHER: for_paths("web/**")}))
    (line,) = lines(repo)
    assert line.covers("api/a.py") and line.covers("web/a.py") and not line.covers("docs/a.py")


def test_a_placeholder_of_a_script_list_is_no_argument(repo):
    scripts = {"build": 'run-p "only {@}" --', "only": "vite build"}
    init(repo.write({CI: workflow("npm run build"), "package.json": package(scripts, **VITE)}))
    assert commands(repo) == ["npx --no -- vite build"]


def test_tests_that_one_job_runs_after_its_own_build_are_live_by_another(repo):
    built = workflow("./build", "pytest", env={"DATABASE_URL": "oracle://localhost/shop"})
    init(repo.write({CI: built, OTHER: workflow("pytest")}))
    assert [line.name for line in lines(repo)] == ["pytest"]


@pytest.mark.parametrize("text", ["rm -rf $$(./where)/shop", 'echo "$$(./version)"', "$(info Hi)"])
def test_a_command_that_only_clears_or_shows_something_is_no_question(repo, text):
    init(repo.write({CI: workflow("make all"), "Makefile": f"all:\n\t{text}\n\tpytest\n"}))
    assert questions(repo) == [] and [line.name for line in lines(repo)] == ["pytest"]
