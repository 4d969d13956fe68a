import pytest

pytest.importorskip("triton")

from compile_kernels import adds_to_unset_register

SASS = """
        /*0d40*/                   ULDC.64 UR48, c[0x0][0x308] ;
        /*1680*/              @UP0 UIADD3 UR26, UP1, {}, 0x2, URZ ;
"""


@pytest.mark.parametrize(("source", "is_unset"), [("UR48", False), ("UR49", False), ("UR13", True)])
def test_an_addition_that_reads_an_unset_register_is_found(source, is_unset):
    assert adds_to_unset_register(SASS.format(source)) == is_unset
