"""From prompts to answers, as transformers' `generate` gives them, without torch."""
