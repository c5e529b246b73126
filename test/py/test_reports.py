"""The programs of `reports.py` give eager's values, dtypes, strides, mutations and aliases."""

import pytest
from helpers import check
from reports import CASES


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_report(case, device):
    fn, args = case.make(device)
    check(fn, *args, backward=case.kind == "backward")


@pytest.mark.parametrize("case", [c for c in CASES if c.kind == "dynamic"], ids=lambda c: c.name)
def test_report_with_every_size_dynamic(case, device):
    fn, args = case.make(device)
    check(fn, *args, dynamic=True)
