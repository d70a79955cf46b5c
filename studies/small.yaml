# The `short` study with a small model whose model card lists no NLI training data.
extends: short
study: small
model: cross-encoder/ms-marco-MiniLM-L6-v2@233902d25c440f23af6f7d6e94d2946bac0bee0a
learning_rates: [1e-4]
