import pytest
import torch


@pytest.fixture(autouse=True, scope="session")
def _need_a_gpu():
    if not torch.cuda.is_available():
        pytest.skip("torch sees no GPU")
