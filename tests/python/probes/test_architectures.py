import pytest
import torch
import torch.nn.functional as F
import transformers
from token_xray import xray

# Each default is a full-size model.
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(num_key_value_heads=8, tie_word_embeddings=True),
    "qwen3": transformers.Qwen3Config,
    "gemma3": transformers.Gemma3TextConfig,
    "gemma3 with vision": transformers.Gemma3Config,
    "gpt2": transformers.GPT2Config,
    "mixtral": lambda: transformers.MixtralConfig(output_router_logits=True),
    "512 experts": transformers.Qwen3NextConfig,
    "mamba": transformers.MambaConfig,
    "mamba2": lambda: transformers.Mamba2Config(chunk_size=16),
    "soft cap": lambda: transformers.Gemma2Config(final_logit_softcapping=5.0),
    "logit scale": transformers.CohereConfig,
    "opt": transformers.OPTConfig,
}


@pytest.mark.parametrize("name", CONFIGS)
def test_own_architecture_tells_right_from_wrong(name, collate, mean_of_means):
    config = CONFIGS[name]()
    before = config.to_dict()

    def step(model, sequences):
        assert type(model) is transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        assert model.num_parameters() < 30e6
        model(**collate(sequences)).loss.backward()

    report = xray(step, config=config)
    routed = [spot for spot in report.assert_token_mean().blind_spots if "below" in spot]
    assert len(routed) == (name in ("mixtral", "512 experts"))
    assert report.normalized[3] == pytest.approx([1] * 19, rel=1e-5)
    assert xray(mean_of_means, config=config).check_token_mean().causes[0].id == "microbatch-mean"
    assert config.to_dict() == before


class ShiftsTwice(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None, **kwargs):
        labels = None if labels is None else F.pad(labels[:, 1:], (0, 1), value=-100)
        return super().forward(input_ids, labels=labels, **kwargs)


def test_a_fault_in_the_models_own_forward_is_found(token_mean):
    with torch.device("meta"):
        model = ShiftsTwice(transformers.LlamaConfig(num_hidden_layers=1))
    assert xray(token_mean, config=model).check_token_mean().causes[0].id == "double-shift"


class PenalizesItsLayer(transformers.LlamaForCausalLM):
    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        if output.loss is not None:
            output.loss = output.loss + self.model.layers[0].mlp.up_proj.weight.square().sum()
        return output


def test_a_loss_that_a_dense_model_adds_below_its_head_is_a_blind_spot(token_mean):
    with torch.device("meta"):
        model = PenalizesItsLayer(transformers.LlamaConfig(num_hidden_layers=1))
    spots = xray(token_mean, config=model).assert_token_mean().blind_spots
    assert "the loss that PenalizesItsLayer adds below its head" in spots


def test_a_loss_from_embeddings_and_hidden_states_is_read(collate):
    def step(model, sequences):
        batch = collate(sequences)
        embedded = model.get_input_embeddings()(batch["input_ids"])
        hidden = model(inputs_embeds=embedded, output_hidden_states=True).hidden_states[-1]
        logits = model.lm_head(hidden[:, :-1]).transpose(1, 2)
        F.cross_entropy(logits, batch["labels"][:, 1:]).backward()

    xray(step, [300, 40], config=transformers.Qwen3Config()).assert_token_mean()


class NeedsItsSize(transformers.LlamaForCausalLM):
    def __init__(self, config):
        if config.hidden_size != 4096:
            raise ValueError("the kernel is for 4096 columns")
        super().__init__(config)


def test_what_cannot_be_shrunk_is_refused_with_the_way_round(token_mean):
    with torch.device("meta"):
        rigid = NeedsItsSize(transformers.LlamaConfig(num_hidden_layers=1))
    with pytest.raises(ValueError, match=r"cannot be shrunk.*4096 columns.*LlamaConfig"):
        xray(token_mean, config=rigid)
    with pytest.raises(ValueError, match="no causal language model"):
        xray(token_mean, config=transformers.T5Config())
    with pytest.raises(ValueError, match="cannot be probed"):
        xray(token_mean, config=transformers.BertConfig(is_decoder=True))
    with pytest.raises(TypeError, match="config must be"):
        xray(token_mean, config={"model_type": "llama"})
