import pytest
import torch
import transformers

from dyn_cli.backends.transformers.cpu_linear import HalfWeightLinear, replace_linear_layers
from dyn_cli.commands.bench.workloads import COMMON_WORDS
from tests.support.models import model_dir

needs_fbgemm = pytest.mark.skipif(
    "fbgemm" not in torch.backends.quantized.supported_engines, reason="needs an x86 CPU"
)


@needs_fbgemm
@torch.inference_mode()
def test_a_16_bit_checkpoint_keeps_its_top_tokens_and_its_logprobs():
    folder = model_dir(weights=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    prompt = transformers.AutoTokenizer.from_pretrained(folder)(" ".join(COMMON_WORDS))
    token_ids = torch.tensor([prompt.input_ids])
    expected = model(token_ids).logits.log_softmax(-1)
    replace_linear_layers(model)
    assert isinstance(model.lm_head, HalfWeightLinear)
    actual = model(token_ids).logits.log_softmax(-1)
    assert torch.equal(actual.topk(5).indices, expected.topk(5).indices)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("scale", [1, 2**24], ids=["float32", "beyond float16"])
@torch.inference_mode()
def test_weights_that_float16_would_change_stay_in_float32(scale):
    torch.manual_seed(0)
    model, inputs = torch.nn.ModuleDict({"up_proj": torch.nn.Linear(64, 32)}), torch.randn(1, 3, 64)
    if scale > 1:
        model.up_proj.weight.copy_(model.up_proj.weight.bfloat16() * scale)
    expected = model.up_proj(inputs)
    replace_linear_layers(model)
    torch.testing.assert_close(model.up_proj(inputs) / scale, expected / scale)
