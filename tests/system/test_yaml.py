"""The YAML reader: it gives what PyYAML gives, or names what it can't read. It never guesses."""

import random

import pytest
import yaml
from compare_readers import TextLoader

from doneguard import parse_yaml

DOCUMENTS = {
    "empty": "",
    "only-comments": "# a\n\n  # b\n",
    "markers": "# a\n---\na: b\n...\n",
    "no-last-newline": "a:\n  - b",
    "scalars-stay-texts": "on: yes\nv: 3.10\nn: null\nt: ~\no: 010\nd: 2024-01-01\n",
    "missing-values": "a:\nb:\n  -\n  - c\nd:",
    "nested": "a:\n    b:\n     c: d\n    e: f\ng: h\n",
    "indented-top": "  a: b\n  c: d\n",
    "list-in-its-key's-column": "a:\n- b\n- c: d\n  e:\n  - f\ng: h\n",
    "list-in-list": "- - a\n  - b\n-\n  - c\n-   d: e\n    f: g\n",
    "comments": "a: b # c\n# d\ne: # f\n    # g\n  - h#i\n  - 'j # k' # l\n",
    "colons": "a:b: http://c:80/d\ne f : npm run g:h\n",
    "signs-in-plain": "a: -b\nc: ?d\ne: f [g] {h}, *i &j !k |l >m 'n' \"o\"\n",
    "expressions": "if: ${{ a == 'b' && !c }}\nrun: echo ${{ matrix.d }}\n",
    "plain-over-lines": "a: b\n  c\n\n  - d\ne:\n  f\n  g # h\n",
    "single-quotes": "a: 'b ''c'' \\n: d'\n'e: f': ''\n",
    "double-quotes": r'"a": "b\t\"c\"\\ \x41\u00e9\U0001F600\n\/"',
    "quotes-over-lines": "a: 'b\n  c\n\n  d'\ne: \"f \\\n  g\\\n  \\ h\"\n",
    "escaped-space-at-a-line's-end": 'a: "b\\ \n  c"\n',
    "unicode": "név: ✓ 日本語\n",
    "no-break-space": "a: b\u00a0\nc: \u00a0d\n",
    "literal": "a: |\n  b\n    c\n\n  # d\n  e: f\n\ng: h\n",
    "literal-chomping": "a: |-\n  b\n\nc: |+\n  d\n\n\ne: | # f\n  g",
    "literal-stated-depth": "a: |2\n    b\n  c\nd:\n  - |1-\n     e\n",
    "literal-empty": "a: |\nb: >\n\nc: d\n",
    "literal-after-blank-lines": "a: |\n\n\n  b\n",
    "literal-with-tabs": "a: |\n  b\n  \tc\n",
    "literal-then-comment": "a:\n  - |\n    b\n  # c\n  - d\n",
    "folded": "a: >\n  b\n  c\n\n  d\n    e\n  f\ng: >-\n  h\n  i\n",
    "flow": "a: [b, 'c, d', [e], {f: g, h}, i: j, ]\nk: {}\nl: []\n",
    "flow-over-lines": "a: [\n  b, # c\n  d e,\n  {f: g,\n   h: }\n]\n",
    "json": '{"a":["b",{"c":"d"}],"e": 1}',
    "anchors": "a: &x\n  b: c\nd: *x\ne: &y f\ng: [*y, &z h, *z]\n",
    "anchored-items": "- &x\n  a: b\n- *x\n- &y |\n  c\n- *y\n",
    "anchored-list": "a: &x\n- b\nc: *x\n",
    "merge": "x: &x {a: x, b: x}\ny: &y {b: y, c: y}\nz:\n  a: z\n  <<: [*x, *y]\n",
    "gitlab-reference": "a:\n  - !reference [.b, script]\nc: !reference [d, e]\n",
    "repeated-key": "a: b\na: c\n",
}


def theirs(text):
    found = yaml.load(text, TextLoader)
    return "" if found is None else found


@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["lf", "crlf"])
@pytest.mark.parametrize("name", DOCUMENTS)
def test_a_document_is_read_as_pyyaml_reads_it(name, newline):
    text = DOCUMENTS[name].replace("\n", newline)
    assert parse_yaml(text) == theirs(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a:\n\tb: c\n", "line 2: .*tab"),
        ("'<<': {a: b}\n", "line 1: .*quoted <<"),
        ("a: b\nc: !!binary aGk=\n", "line 2: .*tag"),
        ("a: b\n\nc: *x\n", "line 3: .*anchor x"),
        ("a: b\n---\nc: d\n", "line 2: .*one document"),
        ("a: b\n? c\n: d\n", "line 2: .*key"),
        ("a:\n  {[b]: c}\n", "line 2: .*key"),
        ("a:\n    b: c\n  d: e\n", "line 3: .*indentation"),
        ("a: b\nc: d: e\n", "line 2: .*': '"),
        ("a: b\n- c\n", "line 2: "),
        ("a: b\nc: 'd\n", "line 2: "),
        ("a: b\nc: [d, e", "line 2: .*bracket"),
        ("a: b\nc: {<<: d}", "line 2: .*mapping"),
        ('a: b\nc: "\\q"\n', r"line 2: .*\\q"),
        ('a: b\nc: "\\xZZ"\n', "line 2: "),
        ('a: b\nc: "\\UFFFFFFFF"\n', "line 2: "),
        ("a: b\n".encode("utf-16-le").decode(), "UTF-16"),
        pytest.param("a: " + "[" * 5000, "line 1: .*deep", id="deep"),
    ],
)
def test_what_it_cannot_read_is_named_with_its_line(text, message):
    with pytest.raises(ValueError, match=message):
        parse_yaml(text)


PIECES = [*"ab -:#'\"\\,[]{}&*!|>%@?\né", "run", "  ", ": ", " #", "\n\n", "${{ x }}", "---"]


def random_text(rng):
    return "".join(rng.choices(PIECES, k=rng.randrange(9)))


def random_value(rng, depth):
    kind = rng.choice([str, list, dict]) if depth else str
    if kind is str:
        return random_text(rng)
    values = [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    if values and rng.random() < 0.2:
        values.append(values[0])  # a collection that stands twice is written with an anchor
    if kind is list:
        return values
    return {f"k{n}{random_text(rng)}".replace("\n", ""): one for n, one in enumerate(values)}


def random_document(rng):
    """A text in a random mix of PyYAML's styles."""

    class Dumper(yaml.SafeDumper):
        def represent_text(self, text):
            styles = [None, None, "'", '"'] + ["|", ">"] * (not text.startswith("k"))
            return self.represent_scalar("tag:yaml.org,2002:str", text, rng.choice(styles))

    Dumper.add_representer(str, Dumper.represent_text)
    value = {"k": random_value(rng, 3), "kk": random_value(rng, 2)}
    return yaml.dump(
        value,
        Dumper=Dumper,
        default_flow_style=rng.choice([False, False, None, True]),
        indent=rng.choice([2, 3, 4]),
        width=rng.choice([12, 80]),
        allow_unicode=rng.random() < 0.5,
        explicit_start=rng.random() < 0.2,
    )


def test_whatever_pyyaml_writes_is_read_as_it_reads_it():
    rng = random.Random(1)
    for _ in range(500):
        text = random_document(rng)
        assert parse_yaml(text) == theirs(text), text


def test_a_damaged_document_is_refused_or_read_as_pyyaml_reads_it():
    rng, compared, different = random.Random(2), 0, []
    # PyYAML departs from the standard on `[?a]` and `&a:`.
    pieces = ["", *(piece for piece in PIECES if piece not in ("?", "&"))]
    for _ in range(2000):
        text = rng.choice(list(DOCUMENTS.values()))
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice(pieces) + text[at + rng.randrange(3) :]
        try:
            ours, expected = parse_yaml(text), theirs(text)
        except (ValueError, yaml.YAMLError):
            continue
        compared += 1
        different += [text] if ours != expected and not isinstance(expected, str) else []
    assert different == [] and compared > 500
