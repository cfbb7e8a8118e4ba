"""Chooses the CUDA extra that this machine's NVIDIA driver and cards can run."""

import subprocess
import sys

# extra: (oldest driver, oldest compute capability), as JAX's wheels require them.
_REQUIREMENTS = {"cuda": (580, 7.5), "cuda12": (525, 5.2)}
_QUERY = ["nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]


def cuda_extra() -> str | None:
    """ "cuda", "cuda12", or None where there is no card that JAX can use."""
    try:
        answer = subprocess.check_output(_QUERY, text=True, stderr=subprocess.DEVNULL, timeout=30)
        cards = [line.split(",") for line in answer.strip().splitlines()]
        driver = min(int(version.split(".")[0]) for version, _ in cards)
        capability = min(float(capability) for _, capability in cards)
    except FileNotFoundError:
        return None
    except (OSError, subprocess.SubprocessError, ValueError):
        print("nvidia-smi reports no working GPU, so CUDA is not installed.", file=sys.stderr)
        return None
    for extra, (oldest_driver, oldest_capability) in _REQUIREMENTS.items():
        if driver >= oldest_driver and capability >= oldest_capability:
            return extra
    print(
        f"NVIDIA driver {driver} with compute capability {capability} is too old for JAX, "
        "so CUDA is not installed.",
        file=sys.stderr,
    )
    return None
