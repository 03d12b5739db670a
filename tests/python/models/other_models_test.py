"""transformers' DeepSeek-V3.2, GLM-5, Hy4 and Mistral Small 4, with their attention in the service.

Each has its real attention and indexer sizes, but few layers, short lists and random weights.
"""

import contextlib
import functools
import sys
from dataclasses import replace

import mla_client
import pytest
import torch
import transformers
from reference import assert_chooses

TOKENS, TOP_K = 96, 24
STEPS = [slice(0, 60), slice(60, 94), slice(94, 95), slice(95, 96)]
BOUND = 0.012  # That of client/examples/serve_chats.py, for a bf16 cache.
WRONG = 10 * BOUND  # The median token's error is above this when a feature is left out.
# Keys in fp8 move a score by about 0.03 of the scores' spread, which swaps about 2% of a list.
LEAST_SHARE = 0.97
SMALL = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "q_lora_rank": 64,
    "initializer_range": 0.05,  # Large enough that the softmax is far from flat.
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
    "attn_implementation": "eager",
}
SPARSE = {"index_topk": TOP_K, "mlp_layer_types": ["dense"] * 2}
SHARING = SPARSE | {"indexer_types": ["full", "shared"]}
MODELS = {  # The class, its sizes, and the server's flag.
    "deepseek_v32": ("DeepseekV32ForCausalLM", SPARSE, "--index-keys"),
    "glm_moe_dsa": ("GlmMoeDsaForCausalLM", SHARING, "--index-keys=0"),
    "hy_v4": ("HYV4ForCausalLM", SHARING, "--index-keys=0"),
    "mistral4": ("Mistral4ForCausalLM", {"first_k_dense_replace": 2}, "--row-width=320"),
}
TEXT = torch.randint(256, (1, TOKENS), generator=torch.Generator().manual_seed(0))


@functools.cache
def random_model(name):
    torch.manual_seed(0)
    kind = getattr(transformers, MODELS[name][0])
    model = kind(kind.config_class(**SMALL, **MODELS[name][1])).eval().requires_grad_(False)
    for layer in model.model.layers if name == "hy_v4" else ():
        layer.self_attn.sinks.normal_(mean=2)
    return model


def logits_of(model, hooks=()):
    """`hooks` has pairs of a module and its forward hook."""
    with contextlib.ExitStack() as stack:
        for module, hook in hooks:
            stack.enter_context(module.register_forward_hook(hook))
        return model(TEXT, use_cache=False).logits[0]


class Products(torch.overrides.TorchFunctionMode):
    """Notes the factors of each matmul, which is where an indexer shows its tensors."""

    def __init__(self):
        self.factors = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.matmul:
            self.factors.append(args)
        return function(*args, **kwargs or {})

    def last_index(self):
        (query, keys), (weights, _) = self.factors[-2:]
        return query, weights[:, :, 0], keys[:, 0].transpose(1, 2)


class Served:
    """A model's pass over TEXT, with each layer in STEPS. `spoil` changes a decode's options."""

    def __init__(self, model, server, spoil=lambda options: {}):
        self.model, self.spoil = model, spoil
        self.lists = {}  # By the indexer whose choice the server has made.
        self.latents, self.products = [], Products()
        norms = [layer.self_attn.kv_a_layernorm for layer in model.model.layers]
        hooks = [(norm, lambda *it: self.latents.append(it[2])) for norm in norms]
        with (
            pytest.MonkeyPatch.context() as patch,
            mla_client.Client(server.address) as self.client,
        ):
            patch.setattr(
                sys.modules[type(model).__module__], "eager_attention_forward", self.attend
            )
            self.sequence = self.client.sequence()
            with self.products:
                self.logits = logits_of(model, hooks)
            assert self.sequence.lengths == (TOKENS, TOKENS)

    def errors_from(self, expected):
        return (self.logits - expected).norm(dim=-1) / expected.norm(dim=-1)

    def compare(self):
        """Runs the model on the server's lists, since one row of so few can move a token far.

        Returns each token's error, and the share of the listed rows that the model chooses too.
        """
        shares = []

        def substitute(indexer, _, own):
            same = (self.lists[indexer][..., None] == own[..., None, :]).any(-1)
            shares.append(same[:, TOP_K:].float().mean())  # Earlier tokens have no choice.
            return self.lists[indexer]

        expected = logits_of(self.model, [(it, substitute) for it in self.lists])
        return self.errors_from(expected), min(shares, default=1)

    def attend(self, module, query, key, value, mask, *, scaling, s_aux=None, **unused):
        plain, indexer = module.qk_nope_head_dim, getattr(module, "indexer", None)
        weight = module.kv_b_proj.weight.view(module.num_heads, -1, module.kv_lora_rank)
        absorbed = torch.einsum("bhtk,hkl->bhtl", query[..., :plain], weight[:, :plain])
        query = torch.cat([absorbed, query[..., plain:]], dim=-1).transpose(1, 2)
        rows = torch.cat([self.latents.pop(), key[:, 0, :, plain:]], dim=-1)
        scoring = None if indexer is None else self.products.last_index()
        answers = []
        for step in STEPS:
            options = {"softmax_scale": scaling, "sinks": s_aux}
            if scoring is not None:
                its_query, weights, keys = (it[:, step] for it in scoring)
                options["index"] = mla_client.Index(its_query, weights, TOP_K, keys, True)
            elif self.lists:
                options["listed_rows"] = [*self.lists.values()][-1][:, step]
            arguments = [self.sequence], module.layer_idx, query[:, step], rows[:, step]
            answers.append(self.client.decode(*arguments, **options | self.spoil(options)))
        if answers[0].chosen_rows is not None:
            self.lists[indexer] = torch.cat([answer.chosen_rows for answer in answers], dim=1)
            self.check_choice(module.layer_idx, self.lists[indexer], *scoring[:2])
        output = torch.cat([answer.output for answer in answers], dim=1)
        return torch.einsum("bthl,hvl->bthv", output, weight[:, plain:]), None

    def check_choice(self, layer, chosen, query, weights):
        keys = self.sequence.read(layer).index_keys.to_float32()
        for token in range(TOKENS):
            rounded = query[0, token].bfloat16().float()
            assert_chooses(chosen[0, token], rounded, weights[0, token], keys, range(token + 1))


@pytest.mark.parametrize("name", MODELS)
def test_it_matches(name, start_server):
    served = Served(random_model(name), start_server(MODELS[name][2]))
    errors, share = served.compare()
    plain = served.errors_from(logits_of(served.model))
    print(f"{name}: the worst error is {errors.max():.2g}, with {share:.1%} of the model's choices")
    print(f"Without the server's lists it is {plain.max():.2g}, the median {plain.median():.2g}")
    assert errors.max() <= BOUND and share >= LEAST_SHARE and plain.median() < WRONG


def no_index(options):
    return {"index": None, "index_keys": options["index"].new_keys} if "index" in options else {}


SPOILED = {
    "without its indexer": no_index,
    "without the shared list": lambda _: {"listed_rows": None},
    "without its sinks": lambda _: {"sinks": None},
    "with the scale of its width": lambda _: {"softmax_scale": 320**-0.5},
}


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("deepseek_v32", "without its indexer"),
        ("glm_moe_dsa", "without its indexer"),
        ("glm_moe_dsa", "without the shared list"),
        ("hy_v4", "without its indexer"),
        ("hy_v4", "without the shared list"),
        ("hy_v4", "without its sinks"),
        ("mistral4", "with the scale of its width"),
    ],
)
def test_it_does_not(name, how, start_server):
    errors, _ = Served(random_model(name), start_server(MODELS[name][2]), SPOILED[how]).compare()
    print(f"{name} {how}: the worst error is {errors.max():.2g}, the median {errors.median():.2g}")
    assert errors.median() > WRONG


def test_the_server_s_lists_do_not_hide_wrong_keys(start_server):
    def other_keys(options):
        return {"index": replace(options["index"], new_keys=options["index"].new_keys.roll(1, 1))}

    served = Served(random_model("deepseek_v32"), start_server("--index-keys"), other_keys)
    assert served.compare()[1] < LEAST_SHARE - 0.2


@pytest.mark.parametrize(
    ("name", "message"),
    [("deepseek_v32", "see --index-keys"), ("mistral4", "expected a last axis of 576")],
)
def test_it_is_refused_without_its_flag(name, message, server):
    with pytest.raises(mla_client.InvalidRequest, match=message):
        Served(random_model(name), server)
