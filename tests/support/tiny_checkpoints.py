"""Tiny random checkpoints of the real model classes. They exercise our calls; what they output is noise."""

import string

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["cat", "dog", "hot", "potted", "plant", "television", "bird", "st", "bernard", "thing"]


def create_word_tokenizer(words, **settings):
    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[EOS]", *words])}
    core = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, unk_token="[UNK]", eos_token="[EOS]", **settings)


def save_tiny_llama(directory):
    """Like LLaMA-3, it has no padding token, and like Gemma 2 it refuses a system turn."""
    torch.manual_seed(0)
    template = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    template += "{% for message in messages[-1:] %}{{ message.content }}{% endfor %}"
    tokenizer = create_word_tokenizer(WORDS, chat_template=template)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = hf.LlamaConfig(vocab_size=len(tokenizer), eos_token_id=2, **sizes)
    model = hf.LlamaForCausalLM(config)
    model.generation_config.min_new_tokens = 30  # Long enough to name the classes by chance.
    return _save_components(directory, model, tokenizer)


def save_tiny_flux(directory, *, decoder_bias=None, guided=False):
    """Its output sizes are multiples of 4. A `decoder_bias` of -100 gives black images, and NaN gives NaN."""
    import diffusers

    torch.manual_seed(0)
    tokenizer = create_word_tokenizer(WORDS, pad_token="[PAD]", model_max_length=77)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    clip = hf.CLIPTextConfig(vocab_size=len(tokenizer), bos_token_id=1, eos_token_id=2, **sizes)
    t5 = hf.T5Config(vocab_size=len(tokenizer), d_model=8, d_kv=8, d_ff=8, num_layers=1, num_heads=1)
    vae = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(4, 4),
        latent_channels=1,
        norm_num_groups=1,
        shift_factor=0.0,
        mid_block_add_attention=False,
    )
    if decoder_bias is not None:
        torch.nn.init.constant_(vae.decoder.conv_out.bias, decoder_bias)
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=1,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 2, 2),
        guidance_embeds=guided,
    )
    pipeline = diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=vae,
        text_encoder=hf.CLIPTextModel(clip),
        tokenizer=tokenizer,
        text_encoder_2=hf.T5EncoderModel(t5),
        tokenizer_2=tokenizer,
        transformer=transformer,
    )
    return _save_components(directory, pipeline)


def save_tiny_grounding_dino(directory):
    torch.manual_seed(0)
    tokens = [f"[unused{index}]" for index in range(1030)] + WORDS + [str(number) for number in range(200)]
    # The model has BERT's ids for these built in.
    fixed = {0: "[PAD]", 100: "[UNK]", 101: "[CLS]", 102: "[SEP]", 103: "[MASK]", 1012: ".", 1029: "?"}
    tokenizer = hf.BertTokenizer(vocab={fixed.get(index, token): index for index, token in enumerate(tokens)})
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = hf.GroundingDinoConfig(
        backbone_config=hf.SwinConfig(
            embed_dim=8, depths=[1, 1], num_heads=[1, 1], window_size=2, out_indices=[1, 2]
        ),
        text_config=hf.BertConfig(vocab_size=len(tokens), initializer_range=0.5, **sizes),
        d_model=32,
        encoder_layers=1,
        decoder_layers=2,
        encoder_ffn_dim=16,
        decoder_ffn_dim=16,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        num_feature_levels=2,
        num_queries=6,
    )
    model = hf.GroundingDinoForObjectDetection(config)
    torch.nn.init.constant_(model.model.decoder.layer_norm.weight, 0.2)  # Or every score saturates.
    images = hf.GroundingDinoImageProcessor(size={"shortest_edge": 32, "longest_edge": 48})
    return _save_components(directory, model, hf.GroundingDinoProcessor(images, tokenizer))


def save_tiny_owl(directory, family="OwlViT"):
    torch.manual_seed(0)
    letters = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    tokens = ["!", *letters, "<|startoftext|>", "<|endoftext|>"]
    tokenizer = hf.CLIPTokenizer(vocab={token: i for i, token in enumerate(tokens)}, merges=[], pad_token="!")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = {
        "vocab_size": len(tokens),
        "bos_token_id": len(tokens) - 2,
        "eos_token_id": len(tokens) - 1,
        **sizes,
    }
    vision = {"image_size": 32, "patch_size": 8, **sizes}
    config = getattr(hf, f"{family}Config")(text_config=text, vision_config=vision, projection_dim=16)
    model = getattr(hf, f"{family}ForObjectDetection")(config)
    for parameter in [*model.class_head.parameters(), *model.box_head.parameters()]:
        torch.nn.init.normal_(parameter, std=0.1)
    images = getattr(hf, f"{family}ImageProcessor")(size={"height": 32, "width": 32})
    return _save_components(directory, model, getattr(hf, f"{family}Processor")(images, tokenizer))


def save_tiny_siglip(directory):
    torch.manual_seed(0)
    tokenizer = create_word_tokenizer(WORDS, pad_token="[PAD]")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = {"vocab_size": len(tokenizer), "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 12}
    vision = {"image_size": 16, "patch_size": 8}
    model = hf.SiglipModel(hf.SiglipConfig(text_config=text | sizes, vision_config=vision | sizes))
    torch.nn.init.constant_(model.logit_scale, 2)
    torch.nn.init.constant_(model.logit_bias, -1)
    return _save_components(
        directory, model, tokenizer, hf.SiglipImageProcessor(size={"height": 16, "width": 16})
    )


def _save_components(directory, *components):
    for component in components:
        component.save_pretrained(directory)
    return str(directory)
