import optax
import pytest

import calibrax_fn as cfn
from tests.grid import assert_same_bits
from tests.training.runs import INPUTS, LABELS, linear_state

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("default")]


@pytest.mark.parametrize("library", ["torch", "grain"])
def test_their_sources_stream(library):
    if library == "torch":
        import torch

        pairs = torch.utils.data.TensorDataset(torch.tensor(INPUTS), torch.tensor(LABELS))
        source = cfn.stream(pairs, transform=lambda item: item[0], num_workers=2)
    else:
        import grain

        source = grain.MapDataset.source(range(44)).map(INPUTS.__getitem__)
    train_epoch, state = (
        cfn.make_train_epoch(cfn.supcon_loss, optax.sgd(1), 8),
        linear_state(optax.sgd(1)),
    )
    assert_same_bits(train_epoch(state, source, LABELS), train_epoch(state, INPUTS, LABELS))
