import pytest
import torch

from cairn_kernels.moe_routing import cases
from cairn_kernels.moe_routing.kernel import route
from cairn_kernels.proof import draw
from cairn_kernels.router_gemm import cases as gemm_cases
from cairn_kernels.router_gemm.kernel import router_logits


def test_the_bias_selects_but_does_not_weigh_and_the_lower_expert_wins_a_tie(device):
    bias = torch.zeros(256, device=device)
    bias[200] = 9
    weights, experts = route(torch.ones(1, 256, device=device), bias, 1.5)
    assert experts.tolist() == [[200, 0, 1, 2, 3, 4]]
    assert weights[0].tolist() == pytest.approx([0.25] * 6)


@pytest.mark.parametrize("hashed", [False, True])
@pytest.mark.parametrize("tokens", [0, 40])
def test_weights_sum_to_the_total(tokens, hashed, device):
    arguments = draw(cases.case(tokens, hashed), device, seed=1)
    cases.PROOF.check(arguments)
    assert route(*arguments)[0].sum(dim=1).tolist() == pytest.approx([1.5] * tokens)


def test_logits_do_not_depend_on_the_batch(device):
    hidden, weight = draw(gemm_cases.case(3), device)
    whole = router_logits(hidden, weight)
    torch.testing.assert_close(router_logits(hidden[2:], weight), whole[2:], rtol=0, atol=1e-6)
    assert router_logits(hidden[:0], weight).shape == (0, 256)
