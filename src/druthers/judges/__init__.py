"""Scoring and comparing answers: checkers, language models, reward models, PairRM, and panels of them."""
