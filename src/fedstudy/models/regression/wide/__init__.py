"""Penalised regressions that are fitted from gradients alone, so that no square matrix is formed or leaves a site."""
