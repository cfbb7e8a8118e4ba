import pytest

from scripts.cuda import cuda_extra


@pytest.mark.parametrize(
    ("nvidia_smi", "extra"),
    [
        ("echo 580.65.06, 9.0", "cuda"),
        ("echo 575.57.08, 9.0", "cuda12"),
        ("echo 580.65.06, 9.0; echo 580.65.06, 7.0", "cuda12"),
        ("echo 470.256.02, 8.0", None),
        ("echo NVIDIA-SMI has failed; exit 9", None),
        ("echo No devices were found", None),
        (None, None),
    ],
)
def test_the_extra_fits_the_driver_and_every_card(program, nvidia_smi, extra):
    if nvidia_smi:
        program("bin/nvidia-smi", nvidia_smi)
    assert cuda_extra() == extra
