"""Eager against SDPA attention, in models that fastexp did not write."""

import pytest
import torch

from fastexp import Call, check_pair

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 64}
MODELS = {
    "BertForMaskedLM": ("BertConfig", "bert.encoder.layer.1", "intermediate.intermediate_act_fn"),
    "LlamaForCausalLM": ("LlamaConfig", "model.layers.1", "mlp.act_fn"),
    "GPT2LMHeadModel": ("GPT2Config", "transformer.h.1", "mlp.act"),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_sdpa_passes_and_a_planted_fault_is_named_by_its_block(name, dtype):
    transformers = pytest.importorskip("transformers")
    config, block, activation = MODELS[name]
    torch.manual_seed(0)
    eager, sdpa = (
        getattr(transformers, name)(getattr(transformers, config)(**SIZES, attn_implementation=kind)).to(dtype)
        for kind in ("eager", "sdpa")
    )
    ids = torch.randint(50, (2, 12))
    batch = {"input_ids": ids, "attention_mask": (torch.arange(12) < torch.tensor([[12], [7]])).long()}
    result = check_pair(eager, sdpa, Call(**batch, labels=ids), time_s=0)
    assert (bool(result), result.not_compared) == (True, []), result

    sdpa.get_submodule(f"{block}.{activation}").register_forward_hook(lambda module, args, output: output * 1.003)
    result = check_pair(eager, sdpa, transformers.BatchEncoding(batch), time_s=0)
    assert (bool(result), result.first_divergence) == (False, f"{block}.{activation}")
