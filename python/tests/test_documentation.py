"""The manual's examples, the docstrings and the stubs."""

import ast
import re
import typing
from pathlib import Path

import pytest
from support import output, program

import oxeye

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL)
EXAMPLES = [
    pytest.param(*block, id=f"{page}-{number}")
    for page in ("README.md", "docs/python.md")
    for number, block in enumerate(BLOCK.findall((ROOT / page).read_text(encoding="utf-8")))
]
CLASSES = [it for name in oxeye.__all__ if type(it := getattr(oxeye, name)) is type]
NATIVE = [it for it in CLASSES if hasattr(oxeye._native, it.__name__)]


def methods(native: type) -> set[str]:
    return {name for name in dir(native) if not name.startswith("_")}


@pytest.mark.parametrize(("source", "printed"), EXAMPLES)
def test_an_example(address: str, pytester: pytest.Pytester, source: str, printed: str) -> None:
    """It is given a `client` and its `address`, and must print the text that follows it."""
    if "def test_" in source:
        pytester.makepyfile(source)
        pytester.runpytest_subprocess().assert_outcomes(passed=1)
        return
    given = "address = sys.argv[1]; client = oxeye.Client(address)\n"
    with program(given + source, address) as example:
        assert output(example) == printed.strip()


def test_the_manual_names_every_option() -> None:
    manual = (ROOT / "docs/python.md").read_text(encoding="utf-8")
    manual += (ROOT / "docs/options.md").read_text(encoding="utf-8")
    groups = [getattr(oxeye, name) for name in oxeye.__all__ if name.endswith("Options")]
    names = {name for group in groups for name in typing.get_type_hints(group)}
    assert {name for name in names if not re.search(rf"\b{name}[`=]", manual)} == set()


def test_everything_public_has_a_docstring() -> None:
    assert [it for it in CLASSES if not it.__doc__] == []
    members = [getattr(it, name) for it in NATIVE for name in methods(it)]
    assert [it for it in members if not it.__doc__] == []


def test_the_stubs_have_every_method() -> None:
    """stubtest does not look for those that a class inherits."""
    stub = ast.parse(Path(oxeye.__file__).with_name("_native.pyi").read_text(encoding="utf-8"))
    classes = {it.name: it for it in stub.body if isinstance(it, ast.ClassDef)}

    def declared(name: str) -> set[str]:
        if name not in classes:
            return set()
        own = {it.name for it in classes[name].body if hasattr(it, "name")}
        return own.union(*(declared(ast.unparse(it).split("[")[0]) for it in classes[name].bases))

    assert len(NATIVE) > 30
    assert [(it, name) for it in NATIVE for name in methods(it) - declared(it.__name__)] == []
