import numpy as np
import pytest
import torch

from vecenv.train.model.encoders import Embedded


@pytest.mark.parametrize("size", [8, 19])
@pytest.mark.parametrize(("counts", "shape"), [([11, 6, 256], (5, 7, 7, 3)), ([4], (9,))])
def test_the_c_path_equals_torchs_in_outputs_and_gradients(counts, shape, size):
    torch.manual_seed(0)
    module = Embedded(np.array(counts), size)
    ids = torch.from_numpy(np.random.default_rng(0).integers(counts, size=shape))
    results = []
    for output in (module(ids.to(torch.uint8)), module(ids)):
        weights = torch.linspace(-1, 1, output.numel()).view_as(output)
        results.append([output, *torch.autograd.grad((output * weights).sum(), module.table)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
