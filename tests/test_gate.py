"""The seven rules of a stop, through the real hooks."""


def test_a_failure_blocks_until_it_is_fixed(linted):
    linted.start()
    linted.prompt()
    reason = linted.write({"a.txt": "BAD\n"}).blocked()
    assert "a.txt:1: BAD" in reason and "doneguard check --only lint" in reason
    assert linted.write({"a.txt": "better\n"}).allowed().startswith("doneguard: ✓ lint (")
    assert linted.allowed() == ""
