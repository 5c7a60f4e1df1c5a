"""The manual's code runs, and its API reference is whole. See builders/manual.py for the datasets."""

import re

import numpy as np
import pytest

import demoreel as dr
from builders.manual import CODE, ON_RAY, PAGES, ROOT, blocks_of, run_page

TUTORIAL = "docs/tutorial.md"


@pytest.mark.parametrize("page", [page for page in CODE if page not in [TUTORIAL, *ON_RAY]])
def test_the_python_blocks_run(page, request):
    run_page(page, request)


def test_the_tutorial_trains_a_policy(request):
    names = run_page(TUTORIAL, request)

    assert names["sample"]["action_is_pad"].tolist() == [False] * 3 + [True] * 5
    assert names["loss_after"] < names["loss_before"] / 2
    np.testing.assert_allclose(names["commands"][-1], names["recorded"]["actions"][names["step"] + 7], atol=0.2)


def test_no_python_block_is_overlooked():
    for page in PAGES:
        fences = re.findall(r"(?im)^\W*(?:```|~~~)\W*py", (ROOT / page).read_text(encoding="utf-8"))
        assert len(fences) == len(blocks_of(page)), page


def test_the_api_reference_lists_every_public_name():
    text = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/api/*.md"))
    public = {
        f"{module.__name__}.{name}" for module in (dr, dr.presets, dr.compat, dr.plugins) for name in module.__all__
    }

    modules = {"demoreel.compat", "demoreel.plugins", "demoreel.presets"}
    assert public - set(re.findall(r"(?m)^::: (\S+)", text)) == modules
