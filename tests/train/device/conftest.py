import pytest
import torch

from tests.train.device.pretend import pretended_gpu


@pytest.fixture(params=["pretended", *["real"] * torch.cuda.is_available()])
def gpu(request):
    """While a test has this, device="cuda" works."""
    if request.param == "pretended":
        with pretended_gpu():
            yield
    else:  # cuDNN would round products to 10 bits
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield
