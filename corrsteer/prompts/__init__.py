"""Prompt templates, chat formatting and tokenization."""
