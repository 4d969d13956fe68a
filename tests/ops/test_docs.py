import re

from tests import ROOT


def test_the_examples_of_the_ops_page_run():
    page = (ROOT / "docs" / "ops.md").read_text(encoding="utf-8")
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert names["trained"].shape == names["q"].shape
