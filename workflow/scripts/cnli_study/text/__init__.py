"""Tokenization, n-gram counts and near-duplicate search for text in any script."""
