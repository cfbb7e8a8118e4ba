"""Published language models: fine-tuning, inference and generation."""
