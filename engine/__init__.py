"""Tokens in; tokens or gradients out. It knows nothing of games or rewards, and is handed a loss."""
