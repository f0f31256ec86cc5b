"""Save a copy of a Llama-architecture model that attends only to its last WINDOW tokens.

The copy differs from the original only at long range, so a long-context eval should detect it.

Usage: python -m scripts.short_attention MODEL WINDOW OUTPUT_DIRECTORY
"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, MistralConfig, MistralForCausalLM


def save_sliding_window_model(model_name: str, window_tokens: int, output_directory: str) -> None:
    """Save the model and its tokenizer, with attention limited to `window_tokens`."""
    model = AutoModelForCausalLM.from_pretrained(model_name)
    # Mistral's architecture is Llama's plus a sliding window, so the weights are compatible.
    config = {**model.config.to_dict(), "sliding_window": window_tokens, "model_type": "mistral"}
    windowed_model = MistralForCausalLM(MistralConfig(**config)).to(model.dtype)
    windowed_model.load_state_dict(model.state_dict())
    windowed_model.save_pretrained(output_directory)
    AutoTokenizer.from_pretrained(model_name).save_pretrained(output_directory)


if __name__ == "__main__":
    save_sliding_window_model(sys.argv[1], int(sys.argv[2]), sys.argv[3])
