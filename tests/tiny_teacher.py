"""A SigLIP or CLIP with random weights, small enough to make on the spot: give its folder as `--teacher`."""

import torch

WORDS = ["<pad>", "<unk>", "fog", "rain", "snow", "clear", "night", "day"]


def write_tiny_teacher(folder, family="Siglip"):
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {"vocab_size": len(WORDS), "max_position_embeddings": 16, "bos_token_id": None, "eos_token_id": 0}
    config = getattr(transformers, f"{family}Config")(
        text_config=shape | text, vision_config=shape | {"image_size": 16, "patch_size": 8}
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        getattr(transformers, f"{family}Model")(config).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>").save_pretrained(folder)
    getattr(transformers, f"{family}ImageProcessor")(size={"height": 16, "width": 16}).save_pretrained(folder)
    return folder
