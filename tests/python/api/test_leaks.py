import gc
import math
import pickle
import weakref
from functools import partial

import peft
import pytest
import torch
import transformers
from token_xray import BlindSpotWarning, LeakReport, leaks
from torch.nn.utils.rnn import pad_sequence
from transformers import DataCollatorWithFlattening

LENGTHS = [5, 7, 4]
ALL_EARLIER = {(1, 0), (2, 0), (2, 1)}


def flatten(sequences):
    return DataCollatorWithFlattening()([{"input_ids": ids} for ids in sequences])


def packed_step(model, sequences):
    batch = DataCollatorWithFlattening()([{"input_ids": ids} for ids in sequences])
    model(**batch, use_cache=False).loss.backward()


def test_documents_keep_to_themselves():
    leaks(packed_step, [5, 7, 4]).assert_no_leak()


def test_a_pass_warns_of_what_the_lengths_hide(recwarn):
    leaks(packed_step).assert_no_leak()
    assert not any(warning.category is BlindSpotWarning for warning in recwarn)
    with pytest.warns(BlindSpotWarning, match="cannot see faults of padding"):
        leaks(packed_step, [4, 4]).assert_no_leak()


def unmarked_step(model, sequences):
    batch = flatten(sequences)
    model(batch["input_ids"], labels=batch["labels"]).loss.backward()


def cause_of(found):
    return next((cause.id for cause in found.check_no_leak().causes), "")


def cells_of(found):
    rows = enumerate(found.matrix)
    return {(i, j) for i, row in rows for j, size in enumerate(row) if i != j and size != 0}


def test_a_failure_names_the_cause_and_the_fix(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN_XRAY_REPORT_DIR", str(tmp_path))
    found = leaks(unmarked_step, LENGTHS)
    with pytest.raises(AssertionError, match=r"(?s)into 0.*nothing tells.*Fix: pass position ids"):
        found.assert_no_leak()
    assert cells_of(found) == ALL_EARLIER
    assert (found.reach, found.unrestarted_positions) == (12, [1, 2])
    assert found.future == found.padding == [0, 0, 0]
    assert len(list(tmp_path.iterdir())) == 1


def test_the_matrix_is_that_of_one_loss_at_a_time():
    seen = []

    def step(model, sequences):
        seen.extend([model, sequences])
        unmarked_step(model, sequences)

    found = leaks(step, LENGTHS)
    model, sequences = seen
    batch = flatten(sequences)
    for i, own in enumerate(sequences):
        labels = batch["labels"].masked_fill(~torch.isin(batch["labels"], torch.tensor(own)), -100)
        loss = model(batch["input_ids"], labels=labels).loss
        (gradient,) = torch.autograd.grad(loss, model.get_input_embeddings().weight)
        want = [float(gradient[ids].norm() / gradient[own].norm()) for ids in sequences]
        assert found.matrix[i] == pytest.approx(want, rel=1e-5, abs=0)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_the_step_keeps_its_gradient_and_checkpointing_turns_the_cache_off(reentrant):
    seen = []

    def train(model, sequences):
        for micro in (sequences[:2], sequences[2:]):
            model(**flatten(micro)).loss.backward()
        return [parameter.grad.clone() for parameter in model.parameters()]

    def step(model, sequences):
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        seen.extend([model, sequences, train(model, sequences)])

    assert cause_of(leaks(step, LENGTHS)) == ("cache-overrides-positions" * (reentrant is None))
    model, sequences, measured = seen
    model.zero_grad()
    assert all(map(torch.equal, measured, train(model, sequences)))

    def leaking(model, sequences):
        model.gradient_checkpointing_enable({"use_reentrant": bool(reentrant)})
        unmarked_step(model, sequences)

    plain = leaks(unmarked_step, LENGTHS).max_leak
    assert leaks(leaking, LENGTHS).max_leak == pytest.approx(plain)


def test_documents_may_be_declared_to_attend():
    leaks(unmarked_step, [5, 7, 4], documents_attend=True).assert_no_leak()
    partly = leaks(unmarked_step, LENGTHS, attending_groups=[[0, 1]])
    assert partly.max_leak == max(partly.matrix[2][:2]) > 0


def one_late(document):
    return torch.cat([document[:1], document[:-1]])


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (lambda document: (document[:, None] == document).tril(), ""),
        (lambda document: document[:, None] == document, "non-causal"),
        (lambda d: (one_late(d)[:, None] == one_late(d)).tril(), "boundary-off-by-one"),
        (lambda d: torch.ones(16, 16).bool().tril().triu(-2), "window-crosses-documents"),
    ],
)
@pytest.mark.parametrize("floating", [False, True])
def test_a_mask_of_queries_by_keys(rule, cause, floating):
    def step(model, sequences):
        batch = flatten(sequences)
        mask = rule((batch["position_ids"][0] == 0).cumsum(0))[None, None]
        if floating:
            mask = torch.where(mask, 0, torch.finfo(torch.float32).min).to(model.dtype)
        model(**batch, attention_mask=mask).loss.backward()

    assert cause_of(leaks(step, LENGTHS)) == cause


@pytest.mark.parametrize(
    "options", [{"dtype": torch.bfloat16}, {"dtype": torch.float16}, {"autocast": torch.bfloat16}]
)
def test_it_is_exact_in_half_precision(options):
    leaks(packed_step, LENGTHS, **options).assert_no_leak()
    assert cells_of(leaks(unmarked_step, LENGTHS, **options)) == ALL_EARLIER


@pytest.mark.parametrize("marked", [True, False])
def test_adapters_embeddings_made_ahead_and_a_loss_in_chunks(marked):
    def adapted(model, sequences):
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
        (packed_step if marked else unmarked_step)(model, sequences)

    def by_hand(model, sequences):
        batches = [flatten(sequences[:2]), flatten(sequences[2:])]
        embedded = [model.get_input_embeddings()(batch["input_ids"]) for batch in batches]
        for batch, rows in zip(batches, embedded, strict=True):
            positions = batch["position_ids"] if marked else None
            hidden = model.model(inputs_embeds=rows, position_ids=positions, use_cache=False)[0]
            leaf = hidden.detach().requires_grad_()
            logits = model.lm_head(leaf)[0, :-1]
            torch.nn.functional.cross_entropy(logits, batch["labels"][0, 1:]).backward()
            hidden.backward(leaf.grad)

    assert cells_of(leaks(adapted, LENGTHS)) == (set() if marked else ALL_EARLIER)
    assert cells_of(leaks(by_hand, [5, 7, 4, 8])) == (set() if marked else {(1, 0), (3, 2)})


def test_a_cache_that_is_carried_between_passes():
    def step(model, sequences):
        cache, loss = transformers.DynamicCache(), 0
        for ids in map(torch.tensor, sequences):
            loss = loss + model(ids[None], None, None, cache, labels=ids[None]).loss
        loss.backward()

    found = leaks(step, LENGTHS)
    assert (cause_of(found), cells_of(found)) == ("carried-state", ALL_EARLIER)


def test_a_clean_verdict_on_256_sequences_takes_at_most_16_passes(collate):
    found = leaks(lambda model, s: model(**collate(s)).loss.backward(), [3, 5] * 128)
    found.assert_no_leak()
    assert found.passes + 1 <= 16


@pytest.mark.parametrize(("factor", "cause"), [(0, "no-gradient"), (math.nan, "not-finite")])
def test_no_gradient_and_nan_are_no_reading(factor, cause):
    found = leaks(lambda model, s: (factor * model(**flatten(s)).loss).backward())
    assert (found.check_no_leak().outcome, cause_of(found)) == ("no reading", cause)
    assert math.isnan(found.max_leak)
    with pytest.raises(AssertionError, match="no reading"):
        found.assert_no_leak()


class Convolves(transformers.LlamaForCausalLM):
    """Adds a convolution of three taps, whose weights start at zero."""

    def __init__(self, config):
        super().__init__(config)
        layer, width = self.model.layers[-1], config.hidden_size
        layer.conv = torch.nn.Conv1d(width, width, 3, padding=2, groups=width, bias=False)
        torch.nn.init.zeros_(layer.conv.weight)
        self.model.norm.register_forward_pre_hook(
            lambda _, args: args[0] + layer.conv(args[0].mT)[..., :-2].mT
        )


def full_size(model_class):
    with torch.device("meta"):
        return model_class(transformers.LlamaConfig(num_hidden_layers=1))


def test_the_token_map_shows_how_far_a_convolution_reaches():
    def step(model, sequences):
        model.model.layers[0].self_attn.o_proj.requires_grad_(False).weight.zero_()
        packed_step(model, sequences)

    found = leaks(step, [6, 6], full_size(Convolves), token_map=True)
    assert (cause_of(found), found.reach) == ("convolution-crosses-documents", 2)
    for t, row in enumerate(found.token_map):
        assert [size > 0 for size in row] == [t % 6 != 5 and 0 <= t - u < 3 for u in range(12)]


def causal_or_not(model, sequences, causal):
    for ids in map(torch.tensor, sequences):
        mask = torch.ones(1, 1, len(ids), len(ids), dtype=torch.bool)
        model(ids[None], mask.tril() if causal else mask, labels=ids[None]).loss.backward()


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("trainable", [True, False])
def test_attention_that_the_step_sets_to_zero_never_passes_unchecked(causal, trainable):
    def step(model, sequences):
        for layer in model.model.layers:
            torch.nn.init.zeros_(layer.self_attn.o_proj.requires_grad_(trainable).weight)
        causal_or_not(model, sequences, causal)

    assert cause_of(leaks(step)) == (("" if causal else "non-causal") if trainable else "no-mixing")


class StartsAsIdentity(transformers.LlamaForCausalLM):
    """Adds a centred convolution whose outer taps start at zero."""

    holds_the_last_tap = False

    def __init__(self, config):
        super().__init__(config)
        taps = self.taps = torch.nn.Parameter(torch.tensor([0.0, 1.0, 0.0]))
        if self.holds_the_last_tap:
            taps.register_hook(lambda gradient: gradient * torch.tensor([1, 1, 0]))
        self.model.norm.register_forward_pre_hook(
            lambda _, args: torch.nn.functional.pad(args[0], (0, 0, 1, 1)).unfold(1, 3, 1) @ taps
        )


class HoldsTheLastTap(StartsAsIdentity):
    holds_the_last_tap = True


def test_zeros_inside_a_weight_are_filled_if_training_would_move_them():
    step = partial(causal_or_not, causal=True)
    assert cause_of(leaks(step, config=full_size(StartsAsIdentity))) == "look-ahead"
    leaks(step, config=full_size(HoldsTheLastTap)).assert_no_leak()


@pytest.mark.parametrize("fresh", [True, False])
def test_a_detached_cache_may_serve_only_its_own_sequence(fresh):
    def step(model, sequences):
        cache = transformers.DynamicCache()
        for ids in map(torch.tensor, sequences):
            cache = transformers.DynamicCache() if fresh else cache
            for chunk in ids[None].split(4, dim=1):
                model(chunk, past_key_values=cache, labels=chunk).loss.backward()
                for layer in cache.layers:
                    layer.keys, layer.values = layer.keys.detach(), layer.values.detach()

    assert cause_of(leaks(step, [8, 7, 4])) == ("" if fresh else "detached-cache")
    leaks(step, [8, 7, 4], documents_attend=True).assert_no_leak()


def test_a_routers_loss_reaches_every_sequence_but_is_no_leak():
    config = transformers.MixtralConfig(output_router_logits=True, router_aux_loss_coef=1.0)

    def step(model, sequences):
        batch = flatten(sequences)
        batch["labels"][0, : LENGTHS[0]] = -100
        model(**batch, use_cache=False).loss.backward()
        assert model.get_input_embeddings().weight.grad[sequences[0]].norm() > 0

    verdict = leaks(step, LENGTHS, config).assert_no_leak()
    assert "leaks from sequence 0, which sent no gradient" in verdict.blind_spots


def test_a_decoder_whose_mask_is_bidirectional():
    def step(model, sequences):
        ids = pad_sequence([torch.tensor(s) for s in sequences], batch_first=True)
        model(ids, ids != 0, labels=ids.masked_fill(ids == 0, -100)).loss.backward()

    leaks(step, LENGTHS, transformers.BertConfig(is_decoder=True)).assert_no_leak()
    found = leaks(step, LENGTHS, transformers.BertConfig())
    assert (cause_of(found), cells_of(found)) == ("non-causal", set())
    assert min(found.future) > 0


@pytest.mark.parametrize("config", [transformers.Llama4Config, transformers.BartConfig])
def test_a_causal_lm_that_is_one_part_of_its_family(config, collate):
    leaks(lambda model, s: model(**collate(s)).loss.backward(), LENGTHS, config()).assert_no_leak()
    assert cells_of(leaks(unmarked_step, LENGTHS, config())) == ALL_EARLIER


def test_flash_attention_is_not_blamed_for_the_kernel_in_its_place():
    config = transformers.LlamaConfig(attn_implementation="flash_attention_2")
    found = leaks(lambda model, s: model(**flatten(s)).loss.backward(), LENGTHS, config)
    assert (found.check_no_leak().outcome, cause_of(found)) == ("no reading", "kernel-replaced")
    assert cause_of(leaks(unmarked_step, LENGTHS, config)) == "no-boundaries"


def test_a_report_is_saved_pickled_and_the_same_for_a_seed(tmp_path):
    found = leaks(unmarked_step, LENGTHS, token_map=True)
    found.save(tmp_path / "leaks.json")
    for copy in (LeakReport.load(tmp_path / "leaks.json"), pickle.loads(pickle.dumps(found))):
        assert (copy.matrix, copy.token_map) == (found.matrix, found.token_map)
        assert str(copy) == str(found)
    assert leaks(unmarked_step, LENGTHS).matrix == found.matrix
    assert leaks(unmarked_step, LENGTHS, seed=1).matrix != found.matrix


def test_it_leaves_the_process_as_it_was():
    models = []

    def step(model, sequences):
        models.append(weakref.ref(model))
        torch.rand(3)
        packed_step(model, sequences)
        raise KeyError("mine")

    state = torch.get_rng_state()
    with torch.no_grad(), pytest.raises(KeyError, match="mine"):
        leaks(step)
    assert torch.equal(state, torch.get_rng_state())
    gc.collect()
    assert models[0]() is None


class HidesItsEmbedding(transformers.LlamaForCausalLM):
    def get_input_embeddings(self):
        return None


class HidesItsState(transformers.LlamaForCausalLM):
    def forward(self, input_ids, **_):
        return (self.model.embed_tokens(input_ids) @ self.lm_head.weight.T,)


@pytest.mark.parametrize(
    ("call", "error", "says"),
    [
        (partial(leaks, packed_step, [5]), ValueError, "at least two"),
        (partial(leaks, packed_step, [2] * 4097), ValueError, "at most 4,096"),
        (partial(leaks, packed_step, [5, 0]), ValueError, r"lengths\[1\] is 0"),
        (partial(leaks, packed_step, [5, 2.5]), TypeError, "list of integers"),
        (partial(leaks, packed_step, tokenmap=True), TypeError, "no option"),
        (partial(leaks, packed_step, documents_attend=[0]), TypeError, "True or False"),
        (partial(leaks, packed_step, attending_groups=[0, 1]), TypeError, "list of integers"),
        (partial(leaks, packed_step, config={}), TypeError, "config must be"),
        (partial(leaks, 3), TypeError, "or a transformers Trainer"),
        (partial(leaks, lambda m, s: m(torch.tensor([[999]]))), ValueError, "id 999"),
        (
            lambda: leaks(packed_step, config=full_size(HidesItsEmbedding)),
            ValueError,
            "embedding of HidesItsEmbedding cannot be found",
        ),
        (
            lambda: leaks(packed_step, config=full_size(HidesItsState)),
            ValueError,
            "final hidden state of HidesItsState cannot be found",
        ),
    ],
)
def test_bad_input_is_refused(call, error, says):
    with pytest.raises(error, match=says):
        call()
