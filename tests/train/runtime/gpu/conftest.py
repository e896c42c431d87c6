import pytest
import torch

from tests.train.runtime.gpu.pretend import pretended_gpu

KINDS = ["pretended", *["real"] * torch.cuda.is_available()]


def working_gpu(kind, tf32):
    if kind == "pretended":
        return pretended_gpu(tf32=tf32)
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=tf32)


@pytest.fixture(params=KINDS)
def gpu(request):
    """While a test has this, device="cuda" works, in full float32."""
    with working_gpu(request.param, tf32=False):
        yield


@pytest.fixture(params=KINDS)
def gpu_with_tf32(request):
    """As users get it: by default cuDNN rounds the factors of its products to 10 bits."""
    with working_gpu(request.param, tf32=True):
        yield
