"""Compare our YAML and TOML readers with PyYAML and tomllib, on files from public projects.

python tests/compare_readers.py FOLDER...
"""

import sys
from collections import Counter
from pathlib import Path

import yaml

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import doneguard


class TextLoader(yaml.SafeLoader):
    """PyYAML with every scalar as a text, as ours has them."""

    yaml_implicit_resolvers = {"<": yaml.SafeLoader.yaml_implicit_resolvers["<"]}


TextLoader.add_constructor(
    "!reference", lambda loader, node: {"!reference": loader.construct_sequence(node, deep=True)}
)


def same_toml(ours, theirs):
    """Numbers and dates stay texts in ours, so only their places are compared."""
    if isinstance(theirs, dict):
        keys = isinstance(ours, dict) and ours.keys() == theirs.keys()
        return keys and all(same_toml(ours[key], theirs[key]) for key in theirs)
    if isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(same_toml, ours, theirs))
    return ours == theirs if isinstance(theirs, str) else isinstance(ours, str)


def compare(path):
    text = path.read_text("utf-8-sig")
    if path.suffix == ".toml":
        import tomllib

        is_same = same_toml(doneguard.toml_object(text), tomllib.loads(text))
        return "same" if is_same else "DIFFERENT"
    try:
        theirs = yaml.load(text, TextLoader) or ""
    except yaml.YAMLError:
        theirs = None
    try:
        return "same" if doneguard.parse_yaml(text) == theirs else "DIFFERENT"
    except ValueError as error:
        print(f"{path.name}: {error}")
        return "refused by both" if theirs is None else "refused"


def main():
    paths = sorted(path for folder in sys.argv[1:] for path in Path(folder).iterdir())
    results = {path: compare(path) for path in paths}
    print(*(path.name for path in paths if results[path] == "DIFFERENT"), sep="\n")
    print(dict(Counter(results.values())))


if __name__ == "__main__":
    main()
